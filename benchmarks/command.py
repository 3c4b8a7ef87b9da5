"""The command line shared by the timed benchmark and the H100 cost model."""

import argparse
import json
import re
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, groupby
from pathlib import Path

import jax

from benchmarks import families  # noqa: F401  (the import registers the benchmarks)
from benchmarks.registry import BENCHMARKS, VMAP_BATCH_SIZE
from benchmarks.report import format_label


def _parse_options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "patterns", nargs="*", help="regular expressions that 'family/benchmark/mode/size/dtype' must all match"
    )
    parser.add_argument("--seed", type=int, default=0, help="seed for the shapes; tune on one and report on another")
    parser.add_argument("--save", type=Path, help="write the measurements to this file, as JSON lines")
    parser.add_argument("--jobs", type=int, default=1, help="number of cases compiled in parallel; timing is serial")
    parser.add_argument("--strict", action="store_true", help="fail if a baseline library is excluded from a case")
    return parser.parse_args()


def select_cases(list_configurations, patterns):
    """Yields (benchmark, labels) for each configuration that matches all `patterns`."""
    for benchmark in BENCHMARKS:
        for mode, size, dtype in list_configurations(benchmark):
            labels = dict(family=benchmark.family, benchmark=benchmark.name, mode=mode, size=size, dtype=dtype)
            path = f"{benchmark.family}/{format_label(labels)}"
            if all(re.search(pattern, path) for pattern in patterns):
                yield benchmark, labels


def create_case(benchmark, labels, scales, generator_type, seed):
    scale = scales[labels["size"]]
    if not benchmark.is_scalable:
        scale = min(scale, 1)
    if labels["mode"] == "vmap":
        scale /= VMAP_BATCH_SIZE
    return benchmark.make_case(generator_type((seed, zlib.crc32(benchmark.name.encode())), scale, labels["dtype"]))


def _group_cases(cases, group_size):
    """Yields the groups to compile in parallel. A "cold" case clears JAX's caches, so it is a group of one."""
    for is_cold, consecutive_cases in groupby(cases, lambda case: case[1]["mode"] == "cold"):
        yield from batched(consecutive_cases, 1 if is_cold else group_size)


def run_benchmarks(
    *, description, metadata, list_configurations, scales, generator_type, prepare_case, format_record, format_summary
):
    """Measures the selected cases, and prints a line for each and then a summary.

    `prepare_case(case, mode)` compiles a case and returns `measure(was_compiled_serially)`, which returns a dict.
    """
    options = _parse_options(description)
    metadata = metadata | {"seed": options.seed}
    print(metadata)

    def compile_case(benchmark, labels):
        return prepare_case(create_case(benchmark, labels, scales, generator_type, options.seed), labels["mode"])

    records = []
    with ThreadPoolExecutor(options.jobs) as pool:
        for group in _group_cases(select_cases(list_configurations, options.patterns), options.jobs):
            jax.clear_caches()
            # A single case stays on the main thread, because the allocator uses other arenas for other threads.
            is_serial = len(group) == 1
            map_cases = map if is_serial else pool.map
            pending = list(map_cases(compile_case, *zip(*group, strict=True)))
            for _, labels in group:
                # Popping frees the arrays of a case before the next one is timed.
                records.append(labels | pending.pop(0)(was_compiled_serially=is_serial))
                print(format_record(records[-1]), flush=True)
            if options.save:
                lines = [json.dumps(record, separators=(",", ":")) + "\n" for record in (metadata, *records)]
                options.save.write_text("".join(lines))
    print(format_summary(records))
    excluded = {format_label(record): record["excluded"] for record in records if record.get("excluded")}
    if options.strict and excluded:
        sys.exit(f"Baseline libraries were excluded: {excluded}")
