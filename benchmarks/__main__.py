"""Time the benchmarks on JAX's default device."""

from benchmarks import report
from benchmarks.command import run_benchmarks
from benchmarks.harness import prepare_timing
from benchmarks.libraries import ON_CPU, describe_machine
from benchmarks.registry import TIMED_SCALES, InputGenerator


def list_configurations(benchmark):
    """Yields (mode, size, dtype): every mode at the default size, then the other dtypes and sizes one at a time."""
    main_dtype, *other_dtypes = benchmark.dtypes
    main_mode = "jit" if "jit" in benchmark.modes else benchmark.modes[0]
    for mode in benchmark.modes:
        yield mode, "default", main_dtype
    for dtype in other_dtypes:
        yield main_mode, "default", dtype
    if benchmark.is_scalable:
        yield main_mode, "large" if ON_CPU else "step", main_dtype
    if "eager" in benchmark.modes:
        yield "eager", "small", main_dtype


if __name__ == "__main__":
    run_benchmarks(
        description=__doc__,
        metadata=describe_machine(),
        list_configurations=list_configurations,
        scales=TIMED_SCALES,
        generator_type=InputGenerator,
        prepare_case=prepare_timing,
        format_record=report.format_record,
        format_summary=report.format_summary,
    )
