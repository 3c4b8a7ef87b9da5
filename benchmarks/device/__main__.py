"""Run the quick tests on JAX's default device, then time the benchmarks there and compare them with the H100 model."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from itertools import chain, zip_longest
from pathlib import Path

# Several processes share the device.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from benchmarks import report
from benchmarks.command import select_cases
from benchmarks.device.pool import run_tasks
from benchmarks.libraries import describe_machine

# The rest of the time is for the benchmarks.
TEST_TIME_FRACTION = 0.4


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="regular expressions that select cases, as in `-m benchmarks`")
    parser.add_argument("--output", type=Path, default=Path("device-results"), help="the directory for the results")
    parser.add_argument("--seconds", type=float, default=450, help="stop after this long, and summarise the results")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 16), help="the number of processes")
    parser.add_argument("--seed", type=int, default=2, help="the seed for the shapes")
    parser.add_argument("--tests", default="quick", help="the pytest marker expression; empty for no tests")
    return parser.parse_args()


def run_tests(options):
    """Returns whether the tests passed. Their log is written as they run."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-n", str(options.jobs), "-m", options.tests]
    log_path = options.output / "tests.log"
    with log_path.open("w") as log:
        # `timeout` interrupts pytest together with its workers, so that it still reports its failures.
        time_limit = ["timeout", "--signal=INT", "--kill-after=10", str(TEST_TIME_FRACTION * options.seconds)]
        status = subprocess.run(time_limit + command, stdout=log, stderr=subprocess.STDOUT, check=False).returncode
    print(*log_path.read_text().splitlines()[-10:], f"The tests exited with status {status}.", sep="\n", flush=True)
    return status == 0


def list_configurations(benchmark):
    for mode in ("jit", "grad"):
        if mode in benchmark.modes:
            yield mode, "default", benchmark.dtypes[0]
            yield mode, "step", benchmark.dtypes[0]


def order_cases(cases):
    """Takes the families in turn, so that a run that stops early has covered them all. Each whole step comes first."""
    queues = defaultdict(list)
    for labels in sorted(cases, key=lambda labels: (labels["size"], labels["mode"] != "jit")):
        is_whole_step = labels["family"] == "whole steps"
        queues[labels["benchmark"] if is_whole_step else (labels["family"], labels["size"])].append(labels)
    return list(filter(None, chain(*zip_longest(*queues.values()))))


def format_result(record):
    if "error" in record:
        return f"{report.format_label(record):52}FAILED: {record['error']}"
    times = record["ms"]
    model = f"{record['modelled_ms']:.3g} ms" if "modelled_ms" in record else record["model_error"]
    baselines = ", ".join(f"{name} {ms:.3g} ms" for name, ms in report.get_library_times(record).items())
    return (
        f"{report.format_label(record):52}measured {times['jops']:.3g} ms, checked {get_checked_time(record):.3g} ms, "
        f"modelled {model} | {baselines}"
    )


def get_checked_time(record):
    """An op with no run-time check is the same program under `jops.checked`."""
    return record["ms"].get("checked", record["ms"]["jops"])


def format_summary(records):
    lines = [
        "| family | size | cases | vs stock JAX | vs PyTorch | checked: vs stock JAX | checked: measured / modelled |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for name, family_records in (report.group_by_family(records) | {"**all**": records}).items():
        for size in ("default", "step"):
            if not (group := report.select_size(family_records, size)):
                continue
            columns = [
                [record["ms"]["jax"] / record["ms"]["jops"] for record in group if "jax" in record["ms"]],
                [record["ms"]["torch"] / record["ms"]["jops"] for record in group if "torch" in record["ms"]],
                [record["ms"]["jax"] / get_checked_time(record) for record in group if "jax" in record["ms"]],
                [get_checked_time(record) / record["modelled_ms"] for record in group if "modelled_ms" in record],
            ]
            means = [report.format_geometric_mean(ratios, "{:.2f}x") for ratios in columns]
            lines.append(report.format_table_row([name, size, str(len(group)), *means]))
    return "\n".join(lines)


def run_benchmarks(options, deadline):
    """Returns whether any case ran, and none failed."""
    cases = order_cases([labels for _, labels in select_cases(list_configurations, options.patterns)])
    command = [sys.executable, "-m", "benchmarks.device.worker", str(options.seed), str(options.output / "lock")]
    records = []
    with (options.output / "results.jsonl").open("w") as results, (options.output / "workers.log").open("w") as log:

        def report_result(record):
            records.append(record)
            print(json.dumps(record), file=results, flush=True)
            print(format_result(record), flush=True)

        print(json.dumps(describe_machine() | {"seed": options.seed}), file=results, flush=True)
        run_tasks(command, cases, report_result, worker_count=options.jobs, deadline=deadline, log=log)
    measured = [record for record in records if "error" not in record]
    counts = f"{len(measured)} measured, {len(records) - len(measured)} failed, {len(cases) - len(records)} not reached"
    summary = f"{describe_machine()}\n\n{format_summary(measured)}\n\nCases: {counts}.\n"
    (options.output / "summary.md").write_text(summary)
    print(summary)
    return 0 < len(measured) == len(records)


if __name__ == "__main__":
    options = parse_options()
    deadline = time.monotonic() + options.seconds
    options.output.mkdir(parents=True, exist_ok=True)
    tests_passed = not options.tests or run_tests(options)
    sys.exit(0 if run_benchmarks(options, deadline) and tests_passed else 1)
