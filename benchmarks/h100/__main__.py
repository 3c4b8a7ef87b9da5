"""Estimate the time of every benchmark on an H100, for jops and for stock JAX."""

from functools import partial

import jax
import numpy as np

# The CUDA plug-in is used only to compile, and must not search for a device.
jax.config.update("jax_platforms", "cpu")

from benchmarks import report
from benchmarks.command import run_benchmarks
from benchmarks.h100.cases import estimate_jops_cost, list_input_types
from benchmarks.h100.model import estimate_cost
from benchmarks.harness import (
    count_bytes,
    count_elements,
    get_stock_implementations,
    transform_for_mode,
)
from benchmarks.registry import InputGenerator

# "large" has tens of millions of elements. "step" has tens of thousands, like a training step.
SCALES = {"large": 10, "step": 1 / 40}


class PlaceholderGenerator(InputGenerator):
    """Allocates no data, because the cost model uses only shapes and dtypes."""

    targets_cpu = False

    def draw_array(self, *shape):
        return np.broadcast_to(np.zeros((), self.dtype), shape)

    def remove_ties(self, x):
        return x


def list_configurations(benchmark):
    modes = [mode for mode in ("jit", "vmap", "grad") if mode in benchmark.modes]
    dtypes = [dtype for dtype in benchmark.dtypes if dtype != "uint8"]
    for dtype in dtypes:
        for mode in modes:
            yield mode, "large", dtype
            if dtype == benchmark.dtypes[0] and mode != "vmap":
                yield mode, "step", dtype


def prepare_estimate(case, mode):
    input_types = list_input_types(case, mode)
    output_types = jax.eval_shape(transform_for_mode(case.jops, mode), *input_types)
    jops_cost = estimate_jops_cost(case, mode)
    estimate = partial(estimate_cost, donates_input=case.donates_input)
    stock_functions = get_stock_implementations(case).values()
    stock_cost = min(estimate(transform_for_mode(function, mode), *input_types) for function in stock_functions)
    return lambda was_compiled_serially: {
        "elements": max(count_elements(output_types), count_elements(input_types)),
        "result_bytes": count_bytes(output_types),
        "jops": jops_cost._replace(text=None)._asdict(),
        "jax": stock_cost._replace(text=None)._asdict(),
    }


def compute_speedup(record):
    return record["jax"]["microseconds"] / record["jops"]["microseconds"]


def compute_bandwidth_ratio(record):
    return record["jops"]["microseconds"] / record["jops"]["bandwidth_bound"]


def format_record(record):
    jops_cost = record["jops"]
    stock_cost = record["jax"]
    return (
        f"{report.format_label(record):48}{jops_cost['microseconds']:8.1f} us {compute_speedup(record):6.2f}x JAX "
        f"{compute_bandwidth_ratio(record):5.1f}x bandwidth {jops_cost['launches']:3} launches "
        f"{jops_cost['waits']} waits, temp {jops_cost['temporary'] / record['result_bytes']:.1f} "
        f"| JAX {stock_cost['microseconds']:.1f} us, {stock_cost['launches']} launches"
    )


def format_summary(records):
    lines = [
        "| family | vs stock JAX | worst case | time / bandwidth bound | max launches | small: vs stock JAX |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for name, group in (report.group_by_family(records) | {"**all**": records}).items():
        large_records = list(filter(report.is_reported, report.select_size(group, "large")))
        if not large_records:
            continue
        cells = [
            name,
            report.format_geometric_mean(map(compute_speedup, large_records), "{:.2f}x"),
            f"{min(map(compute_speedup, large_records)):.2f}x",
            report.format_geometric_mean(map(compute_bandwidth_ratio, large_records), "{:.1f}"),
            str(max(record["jops"]["launches"] for record in large_records)),
            report.format_geometric_mean(map(compute_speedup, report.select_size(group, "step")), "{:.2f}x"),
        ]
        lines.append(report.format_table_row(cells))
    return "\n".join(lines)


if __name__ == "__main__":
    run_benchmarks(
        description=__doc__,
        metadata={"device": "compile-only H100", "jax": jax.__version__},
        list_configurations=list_configurations,
        scales=SCALES,
        generator_type=PlaceholderGenerator,
        prepare_case=prepare_estimate,
        format_record=format_record,
        format_summary=format_summary,
    )
