"""Every CPU loop is one native function that updates its arrays in place.

A loop that XLA interprets is 50 times slower, and one that copies is quadratic. XLA reports the first only in its log,
and its decision depends on the sizes of the arrays, so a subprocess compiles each program for a million elements.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jops
from tests.support import cpu_only

N = 10**6


def make_gradient_program(function):
    return lambda x, index: jax.vjp(lambda x: function(x, index), x)[1](function(x, index))


def reduce_unsorted(reduce):
    return lambda x, ids: jops.segment_reduce(x, reduce=reduce, segment_ids=ids, num_segments=N // 2)


def run_interpreted_loop(x, counts):
    """Its body is a kernel that uses several threads."""
    return lax.fori_loop(0, counts[0], lambda index, x: jnp.sin(x), x)


# Each is a function of `N` floats and `N` integers.
PROGRAMS = {
    **{
        f"ids {mean}": lambda x, counts, mean=mean: jops.repeat_indices(counts, size=int(mean * N)) for mean in (0.5, 4)
    },
    "segments": lambda x, counts: jops.segments(counts, 20 * N),
    "repeat": make_gradient_program(lambda x, counts: jops.repeat_interleave(x, counts, size=4 * N)),
    "sparse repeat": make_gradient_program(lambda x, counts: jops.repeat_interleave(x, counts, size=N // 2)),
    "repeat rows": lambda x, counts: jops.repeat_interleave(x.reshape(-1, 40), counts[::40], 0, size=9 * N),
    "pack": lambda x, counts: jops.pack(jnp.tile(x[:, None], 20), counts, 9 * N),
    "pack left": lambda x, counts: jops.pack(jnp.tile(x[:, None], 200), counts, 9 * N, side="left"),
    "triangle": lambda x, counts: jops.triu_indices(3000),
    "narrow triangle": lambda x, counts: jops.tril_indices(N, 3),
    "softmax": make_gradient_program(jops.segment_softmax),
    "long softmax": make_gradient_program(lambda x, counts: jops.segment_softmax(jnp.tile(x, 64), counts)),
    **{
        reduce: make_gradient_program(lambda x, counts, reduce=reduce: jops.segment_reduce(x, counts, reduce))
        for reduce in ("max", "var", "logsumexp")
    },
    "rows": make_gradient_program(lambda x, counts: jops.segment_reduce(jnp.tile(x[:, None], 99), counts, "var")),
    "scan": lambda x, counts: jops.segment_cumsum(x, counts, decay=jnp.cos(x)),
    "scan of rows": lambda x, counts: jops.segment_cumsum(jnp.tile(x[:, None], 99), counts, decay=0.5),
    "unsorted var": reduce_unsorted("var"),
    "unsorted logsumexp": reduce_unsorted("logsumexp"),
    "group_by": lambda x, ids: jops.group_by(ids, N // 2),
    "run_lengths": lambda x, counts: jops.run_lengths(counts, N // 2),
    "shuffle": lambda x, counts: jops.randperm(counts[0], N, dtype=counts.dtype),
    "partial shuffle": lambda x, counts: jops.randperm(counts[0], N, N // 2, dtype=counts.dtype),
    "control": run_interpreted_loop,
}


def log_loop_faults(dtype):
    """Compile each program, and print its name and its faults among XLA's messages."""
    jax.config.update("jax_enable_x64", dtype == "int64")
    types = jax.ShapeDtypeStruct((N,), "float32"), jax.ShapeDtypeStruct((N,), dtype)
    for name, program in PROGRAMS.items():
        print(f"program: {name}", file=sys.stderr, flush=True)
        text = jax.jit(program).lower(*types).compile().as_text()
        if not 0 < text.count(" while(") <= text.count("xla_cpu_small_call"):
            print("fault: a loop is not marked as native", file=sys.stderr, flush=True)
        if re.search(r"\[\d{5,}[\d,]*\]\S* copy\(", text[: text.index("ENTRY")]):
            print("fault: a loop copies an array", file=sys.stderr, flush=True)


@cpu_only
@pytest.mark.skipif(os.cpu_count() < 2, reason="XLA interprets a loop only in order to use several threads")
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_cpu_loops_are_native_and_in_place(dtype):
    environment = dict(TF_CPP_MIN_LOG_LEVEL="0", TF_CPP_VMODULE="thunk_emitter=3", JAX_ENABLE_COMPILATION_CACHE="false")
    command = [sys.executable, "-c", f"from {__name__} import log_loop_faults; log_loop_faults({dtype!r})"]
    log = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=os.environ | environment, capture_output=True, text=True, check=True
    ).stderr
    sections = [section.split("\n", 1) for section in log.split("program: ")[1:]]
    faults = {name: re.findall("fault: .*|as a call thunk: .*", messages) for name, messages in sections}
    assert any("as a call thunk" in fault for fault in faults.pop("control")), "XLA's message has changed."
    assert {name: messages for name, messages in faults.items() if messages} == {}
