"""Times several candidates in interleaved timing batches."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

ROUND_COUNT = 10
MIN_BATCH_SECONDS = 0.005
QUEUE_SECONDS = 0.003
MAX_QUEUE_LENGTH = 32
# The candidates that are not baseline libraries: jops itself, and the control measurements.
NON_LIBRARY_CANDIDATES = ("jops", "checked", "bandwidth", "identity")


class Candidate(NamedTuple):
    call: Callable
    wait_for_result: Callable  # blocks until its argument is computed, and returns it

    def __call__(self, call_count=1):
        for _ in range(call_count - 1):
            self.call()
        return self.wait_for_result(self.call())


def _run_timing_batch(candidate, best_seconds, queue_calls):
    """Samples `candidate` for MIN_BATCH_SECONDS, and at least three times if it is fast. Returns the new best time."""
    batch_start = time.perf_counter()
    sample_count = 0
    while True:
        call_count = min(int(QUEUE_SECONDS / best_seconds) + 1, MAX_QUEUE_LENGTH) if queue_calls else 1
        sample_start = time.perf_counter()
        candidate(call_count)
        best_seconds = min(best_seconds, (time.perf_counter() - sample_start) / call_count)
        sample_count += 1
        has_enough_samples = sample_count >= 3 or best_seconds >= 0.01
        if has_enough_samples and time.perf_counter() - batch_start >= MIN_BATCH_SECONDS:
            return best_seconds


def measure_best_times(candidates, queue_calls=False):
    """Returns each candidate's minimum seconds per call.

    With `queue_calls`, several calls share one synchronisation, as in a training loop. The order of the candidates is
    reversed in every round, because one library's spinning threads slow down the next. A candidate that is much slower
    than the fastest baseline library is skipped in later rounds.
    """
    best_seconds = dict.fromkeys(candidates, math.inf)
    library_names = [name for name in candidates if name not in NON_LIBRARY_CANDIDATES]
    for round_index in range(ROUND_COUNT):
        for name in reversed(candidates) if round_index % 2 else candidates:
            if round_index > 0 and name != "jops":
                fastest_library_seconds = min(best_seconds[library] for library in library_names)
                if best_seconds[name] > max(0.03, 3 * fastest_library_seconds):
                    continue
            best_seconds[name] = _run_timing_batch(candidates[name], best_seconds[name], queue_calls)
    return best_seconds
