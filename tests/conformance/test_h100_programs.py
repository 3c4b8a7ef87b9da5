"""Properties of programs compiled for an H100: few launches in a training step, no serial loop, no atomic sums."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from benchmarks.h100.model import estimate_cost
from tests.support import TRACEABLE_OPS, build_arguments, partition_arguments
from tests.table import TABLE

pytest.importorskip("jax_cuda13_plugin")
pytest.importorskip("nvidia.cu13")

# JAX cannot load a cached executable for a compile-only device, and warns each time that it tries.
pytestmark = pytest.mark.usefixtures("disable_compilation_cache")

SIZE = 50_000


def make_types(shape, segment_count):
    return jax.ShapeDtypeStruct(shape, np.float32), jax.ShapeDtypeStruct((segment_count,), np.int32)


# (maximum launches for 250 segments, and for 10000; function of `SIZE` floats and the lengths). Checks are included.
STEP_OPS = {
    "repeat_indices": (4, 6, lambda x, lengths: jops.repeat_indices(lengths, size=SIZE)),
    "segments": (5, 7, lambda x, lengths: jops.segments(lengths, SIZE)),
    "repeat_interleave": (4, 6, lambda x, lengths: jops.repeat_interleave(x[: len(lengths)], lengths, size=SIZE)),
    "pack": (4, 6, lambda x, lengths: jops.pack(x.reshape(len(lengths), -1), lengths, SIZE // 2)),
    "unpack": (4, 4, lambda x, lengths: jops.unpack(x, lengths, 2 * SIZE // len(lengths))),
    "sum": (6, 8, jops.segment_reduce),
    "mean": (8, 9, partial(jops.segment_reduce, reduce="mean")),
    "var": (15, 19, partial(jops.segment_reduce, reduce="var")),
    "softmax": (10, 15, jops.segment_softmax),
    "cumsum": (8, 9, jops.segment_cumsum),
    "decayed cumsum": (8, 9, lambda x, lengths: jops.segment_cumsum(x, lengths, decay=0.9)),
}


@pytest.mark.parametrize("name", STEP_OPS)
def test_op_in_training_step_needs_few_launches(name):
    *launch_limits, function = STEP_OPS[name]
    for segment_count, max_launches in zip((250, 10_000), launch_limits, strict=True):
        assert estimate_cost(jops.checked(function), *make_types((SIZE,), segment_count)).launches <= max_launches


def test_ops_that_share_lengths_compute_offsets_and_ids_once():
    def count_instructions(function):
        text = estimate_cost(jops.checked(function), *make_types((2**23,), 2**21)).text
        # Elementwise instructions are left out, because XLA copies them into each consumer.
        return [len(re.findall(rf" (?:reduce|scatter)\(.*jops\.{op}\.", text)) for op in ("RunOffsets", "RunIds")]

    def apply_three_ops(x, lengths):
        return jops.segment_softmax(x, lengths), jops.segment_cumsum(x, lengths), jops.segments(lengths, len(x))

    offset_count, id_count = count_instructions(lambda x, lengths: jops.segments(lengths, len(x)))
    assert min(offset_count, id_count) > 2
    assert count_instructions(apply_three_ops) == [offset_count, id_count]


def has_atomic_float_sum(function, *types):
    """Whether the program has a scatter of floats whose indices may repeat."""
    scatters = re.findall(r"= (?:b?f|c)\d+\S* scatter\(.*", estimate_cost(jops.checked(function), *types).text)
    return any("unique_indices=true" not in scatter for scatter in scatters)


def compute_repeat_gradient(cotangent, lengths):
    x = jnp.zeros((len(lengths), *cotangent.shape[1:]))
    return jax.vjp(lambda x: jops.repeat_interleave(x, lengths, 0, size=len(cotangent)), x)[1](cotangent)


@pytest.mark.parametrize("function", [jops.segment_reduce, jops.segment_softmax, compute_repeat_gradient])
@pytest.mark.parametrize("shape, segment_count", [((SIZE,), 20_000), ((10**7,), 100_000), ((10**6, 64), 2000)])
def test_sums_over_lengths_are_deterministic(function, shape, segment_count):
    assert not has_atomic_float_sum(function, *make_types(shape, segment_count))


@pytest.mark.parametrize("shape, step", [((5000, 1024), 256), ((5000, 1024), 8), ((40, 100_000), 1), ((4000, 256), 3)])
def test_folds_are_deterministic(shape, step):
    assert not has_atomic_float_sum(lambda x: jops.fold(x, 0, step), jax.ShapeDtypeStruct(shape, np.float32))


def test_short_segments_and_short_steps_of_large_arrays_are_atomic():
    """The exceptions that the manual states. They also show that atomics are detected."""
    assert has_atomic_float_sum(lambda x: jops.fold(x, 0, 3), jax.ShapeDtypeStruct((10**5, 256), np.float32))
    assert has_atomic_float_sum(jops.segment_reduce, *make_types((10**6, 64), 200_000))


def list_programs(op, dtype):
    """The lowered result and gradient of each of the op's samples that supports `dtype`."""
    for sample in TABLE[op].samples:
        function, operands = partition_arguments(op, build_arguments(sample, dtype))

        def compute_result_and_gradient(operands, function=function):
            result, pull_back = jax.vjp(function, operands)
            is_inexact = [jnp.issubdtype(x.dtype, jnp.inexact) for x in jax.tree.leaves(result)]
            gradients = jax.tree.leaves(pull_back(result)) if all(is_inexact) else []
            return result, [x for x in gradients if x.dtype != jax.dtypes.float0]

        try:
            traced = jax.jit(jops.checked(compute_result_and_gradient)).trace(operands)
        except jops.errors.DTypeError:
            continue
        yield traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("op", TRACEABLE_OPS)
def test_no_op_has_loop_or_scatter_that_xla_expands_into_one(op, x64):
    """XLA expands a scatter of elements wider than 64 bits."""
    programs = [text for dtype in (np.uint8, jnp.bfloat16, np.complex128) for text in list_programs(op, dtype)]
    assert programs
    for text in programs:
        assert "stablehlo.while" not in text
        assert not re.search(r"}\) : \(tensor<[\dx]*complex<f64>>, tensor<[\dx]*u?i\d+>", text)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, lengths: jops.pack(x.reshape(len(lengths), -1), lengths, SIZE),
        lambda x, lengths: jops.segment_reduce(x, segment_ids=jnp.tile(lengths, 5), num_segments=9, reduce="prod"),
    ],
)
def test_complex128_scatter_compiles_to_no_loop(function, x64):
    types = jax.ShapeDtypeStruct((SIZE,), np.complex128), jax.ShapeDtypeStruct((10_000,), np.int32)
    assert " while(" not in estimate_cost(jops.checked(function), *types).text
