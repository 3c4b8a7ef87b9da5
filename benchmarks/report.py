"""Formats measurements as lines, tables and a plot: `python -m benchmarks.report RESULTS [PLOT]`."""

import json
import sys
from collections import defaultdict
from itertools import chain
from operator import itemgetter
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks.timing import NON_LIBRARY_CANDIDATES

RAGGED_FAMILIES = ("repeat_indices", "repeat_interleave", "segments", "pack")
SLOWDOWN_THRESHOLD = 0.9


def get_library_times(record):
    return {name: ms for name, ms in record["ms"].items() if name not in NON_LIBRARY_CANDIDATES}


def find_fastest_baseline(record):
    return min(get_library_times(record), key=record["ms"].get)


def compute_speedup(record):
    return record["ms"][find_fastest_baseline(record)] / record["ms"]["jops"]


def compute_time_ratio(record, candidate_name):
    return record["ms"]["jops"] / record["ms"][candidate_name]


def compute_temporary_ratio(record):
    return (record["temporary_bytes"] or 0) / (record["input_bytes"] + record["result_bytes"])


def format_label(record):
    return "/".join(record[key] for key in ("benchmark", "mode", "size", "dtype"))


def format_table_row(cells):
    return f"| {' | '.join(cells)} |"


def format_record(record):
    control = "identity" if record["size"] == "small" else "bandwidth"
    fields = [
        f"{format_label(record):52}{record['ms']['jops']:7.3g} ms",
        f"{compute_speedup(record):6.2f}x baseline",
        f"{compute_time_ratio(record, control):5.1f}x {control:9}",
    ]
    if "compile_s" in record:
        fields.append(f"{record['compilations']} compiled {record['compile_s']:.2f} s,")
    if "checked" in record["ms"]:
        fields.append(f"checked {record['ms']['checked']:.3g} ms,")
    fields.append(f"temp {compute_temporary_ratio(record):.1f} |")
    fields += [f"{name} {ms:.3g}" for name, ms in get_library_times(record).items()]
    fields += [f"({name} {reason})" for name, reason in record["excluded"].items()]
    return " ".join(fields)


def is_reported(record):
    """The tables count the whole training steps and the cases of at least a million elements."""
    return record["size"] != "small" and (record["elements"] >= 10**6 or record["family"] == "whole steps")


def group_by_family(records):
    groups = defaultdict(list)
    for record in records:
        groups[record["family"]].append(record)
    return dict(sorted(groups.items()))


def select_size(records, size):
    return [record for record in records if record["size"] == size]


def format_geometric_mean(ratios, template):
    ratios = list(ratios)
    return template.format(geometric_mean(ratios)) if ratios else ""


def _format_family_row(name, records):
    """Page faults dominate the large size, so it has a column of its own."""
    default_records = select_size(records, "default")
    stock_speedups = [1 / compute_time_ratio(record, "jax") for record in default_records if "jax" in record["ms"]]
    cells = [
        name,
        format_geometric_mean(stock_speedups, "{:.1f}x"),
        f"{sum(speedup < SLOWDOWN_THRESHOLD for speedup in stock_speedups)} of {len(stock_speedups)}",
        format_geometric_mean(map(compute_speedup, default_records), "{:.2f}x"),
        format_geometric_mean((compute_time_ratio(record, "bandwidth") for record in default_records), "{:.1f}"),
        format_geometric_mean(map(compute_speedup, select_size(records, "large")), "{:.2f}x"),
    ]
    return format_table_row(cells)


def _collect_overheads(records):
    """Returns a list of (value, record) for each kind of overhead."""
    warm_records = [record for record in select_size(records, "default") if record["mode"] != "cold"]
    # Reversed, so that each key keeps the record of the benchmark's first dtype.
    main_records = {(record["benchmark"], record["mode"]): record for record in reversed(warm_records)}
    ms_per_byte = {key: record["ms"]["jops"] / record["result_bytes"] for key, record in main_records.items()}
    compile_times = [(record["compile_s"], record) for record in warm_records if "compile_s" in record]
    return {
        "small eager call / jitted identity": [
            (compute_time_ratio(record, "identity"), record) for record in select_size(records, "small")
        ],
        "first small eager call / that of stock JAX": [
            (record["compile_s"] / record["jax_compile_s"], record)
            for record in select_size(records, "small")
            if "jax_compile_s" in record
        ],
        "ragged op under `vmap` / one unbatched call": [
            (ms_per_byte[name, "vmap"] / ms_per_byte[name, "jit"], record)
            for (name, mode), record in main_records.items()
            if mode == "vmap" and record["family"] in RAGGED_FAMILIES and (name, "jit") in main_records
        ],
        "seconds to trace and compile": compile_times,
        "seconds to trace and compile a sampler": [
            (seconds, record) for seconds, record in compile_times if record["family"] == "samplers"
        ],
        "temporary memory / (input + result)": [
            (compute_temporary_ratio(record), record)
            for record in filter(is_reported, records)
            if record["temporary_bytes"] is not None
        ],
    }


def format_summary(records):
    groups = group_by_family(filter(is_reported, records))
    lines = [
        "| family | vs stock JAX | cases below 0.9x | vs fastest baseline | time / bandwidth bound "
        "| large: vs fastest baseline |",
        "|---|--:|--:|--:|--:|--:|",
        *(_format_family_row(name, group) for name, group in groups.items()),
        _format_family_row("**all**", list(chain(*groups.values()))),
        "",
        "| overhead | median | 90th percentile | maximum |",
        "|---|--:|--:|---|",
    ]
    for name, pairs in _collect_overheads(records).items():
        if not pairs:
            continue
        median, percentile_90 = np.quantile([value for value, _ in pairs], (0.5, 0.9))
        maximum, record = max(pairs, key=itemgetter(0))
        suffix = f" (`{record['benchmark']}`)" if maximum > median else ""
        lines.append(f"| {name} | {median:.2g} | {percentile_90:.2g} | {maximum:.3g}{suffix} |")
    return "\n".join(lines)


def format_slowdowns(records):
    """Lists the benchmarks with a default-size case below SLOWDOWN_THRESHOLD, each with its worst case."""
    lines = ["| family | benchmark (worst case, fastest library) |", "|---|---|"]
    for family, group in group_by_family(filter(is_reported, select_size(records, "default"))).items():
        worst_cases = {}
        for record in sorted(group, key=compute_speedup):
            name = record["benchmark"]
            speedup = compute_speedup(record)
            if speedup < SLOWDOWN_THRESHOLD and name not in worst_cases:
                configuration = record["mode"] if record["dtype"].endswith("32") else record["dtype"]
                worst_cases[name] = f"`{name}` {speedup:.2f}x ({configuration}, {find_fastest_baseline(record)})"
        if worst_cases:
            lines.append(format_table_row([family, ", ".join(worst_cases.values())]))
    return "\n".join(lines)


def plot_speedups(records, path):
    from matplotlib.figure import Figure

    groups = group_by_family(filter(is_reported, select_size(records, "default")))
    figure = Figure(figsize=(8, 1.2 + 0.32 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for family_index, group in enumerate(groups.values()):
        speedups = [compute_speedup(record) for record in group]
        colors = ["#2a78b5" if speedup >= SLOWDOWN_THRESHOLD else "#d1495b" for speedup in speedups]
        axes.scatter(speedups, [family_index] * len(speedups), 16, colors, alpha=0.6)
        axes.scatter(geometric_mean(speedups), family_index, 220, "black", marker="|")
    axes.axvline(1, color="grey", linewidth=1)
    axes.axvline(2, color="grey", linewidth=1, linestyle=":")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(groups)), groups)
    axes.invert_yaxis()
    axes.set_xlabel("speedup over the fastest baseline library (dot: one case, bar: geometric mean)")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    metadata, *measurements = map(json.loads, Path(sys.argv[1]).read_text().splitlines())
    print(metadata, format_summary(measurements), format_slowdowns(measurements), sep="\n\n")
    if sys.argv[2:]:
        plot_speedups(measurements, sys.argv[2])
