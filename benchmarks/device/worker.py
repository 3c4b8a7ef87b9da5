"""Times and models one case for each line of the input. Workers compile in parallel, but time one at a time."""

import faulthandler
import fcntl
import json
import os
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path

import jax

from benchmarks.command import create_case
from benchmarks.h100.cases import estimate_jops_cost
from benchmarks.harness import prepare_timing
from benchmarks.registry import BENCHMARKS, TIMED_SCALES, InputGenerator

# Compiling or timing a case for longer is a hang, which would block the other workers.
TIMEOUT_SECONDS = 60


@contextmanager
def hold_lock(path, mode):
    """A file lock is released even if its process is killed."""
    with path.open("a") as file:
        fcntl.flock(file, mode)
        faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


def describe_exception(error):
    traceback.print_exception(error)
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def model_case(case, mode):
    try:
        cost = estimate_jops_cost(case, mode)
    except Exception as error:
        return {"model_error": describe_exception(error)}
    return {"modelled_ms": cost.microseconds / 1000, "launches": cost.launches}


def measure_case(labels, seed, lock_path):
    benchmark = next(benchmark for benchmark in BENCHMARKS if benchmark.name == labels["benchmark"])
    with hold_lock(lock_path, fcntl.LOCK_SH):
        jax.clear_caches()
        case = create_case(benchmark, labels, TIMED_SCALES, InputGenerator, seed)
        measure = prepare_timing(case, labels["mode"], times_checked=True)
        model = model_case(case, labels["mode"])
    with hold_lock(lock_path, fcntl.LOCK_EX):
        return measure(was_compiled_serially=False) | model


if __name__ == "__main__":
    # Only replies may reach the pool, whatever a library prints.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    for line in sys.stdin:
        print(line, file=sys.stderr, flush=True)
        try:
            reply = measure_case(json.loads(line), seed=int(sys.argv[1]), lock_path=Path(sys.argv[2]))
        except Exception as error:
            reply = {"error": describe_exception(error)}
        print(json.dumps(reply), file=replies, flush=True)
