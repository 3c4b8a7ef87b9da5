"""Bounds on the kernel launches and memory of every op and its gradient, compiled ahead of time for an H100."""

import jax
import numpy as np
import pytest

import jops
from benchmarks.h100.model import estimate_cost
from tests.support import COUNT_NAMES
from tests.table import COLLECTIVES, TABLE, ArraySpec

pytest.importorskip("jax_cuda13_plugin")

pytest.importorskip("nvidia.cu13")

# JAX cannot load a cached executable for a compile-only device, and warns each time that it tries.
pytestmark = pytest.mark.usefixtures("disable_compilation_cache")


VECTOR_LENGTH, MATRIX_WIDTH = 2_000_003, 3001


# (size of the symbolic sample, maximum kernel launches, maximum launches of the gradient, maximum ratio of temporary
# memory to the bytes of the inputs and the result). Run-time checks are enabled, under `jops.checked`.
BOUNDS = {
    "as_strided": (VECTOR_LENGTH, 3, 4, 0.4),
    "set": (VECTOR_LENGTH, 3, 4, 0.8),
    "as_strided_scatter": (VECTOR_LENGTH, 5, 7, 0.5),
    "unfold": (MATRIX_WIDTH, 1, 1, 0),
    "fold": (VECTOR_LENGTH, 2, 2, 0.25),
    "rolling": (VECTOR_LENGTH, 4, 14, 3),
    "im2col": (VECTOR_LENGTH, 1, 1, 0),
    "col2im": (VECTOR_LENGTH // 10, 1, 1, 0),
    "segment_reduce": (VECTOR_LENGTH, 32, 21, 1),
    "segment_softmax": (VECTOR_LENGTH, 29, 37, 2),
    "segment_cumsum": (VECTOR_LENGTH, 40, 40, 2),
    "group_by": (VECTOR_LENGTH, 20, None, 3),
    "run_lengths": (VECTOR_LENGTH, 24, 26, 2),
    "constant_pad_nd": (MATRIX_WIDTH, 1, 4, 0.1),
    "pad_to": (VECTOR_LENGTH, 5, 4, 0.8),
    "pad_to_multiple": (VECTOR_LENGTH, 1, 1, 0),
    "repeat_indices": (VECTOR_LENGTH, 20, None, 0.4),
    "segments": (VECTOR_LENGTH, 22, None, 0.3),
    "repeat_interleave": (VECTOR_LENGTH, 4, 5, 0.55),
    "pack": (VECTOR_LENGTH, 6, 4, 0.3),
    "unpack": (VECTOR_LENGTH, 4, 6, 0.3),
    "full": (VECTOR_LENGTH, 1, 2, 0.01),
    "empty": (VECTOR_LENGTH, 1, None, 0),
    "assign_value": (VECTOR_LENGTH, 1, 1, 0),
    "int_array": (VECTOR_LENGTH, 1, None, 0),
    "shape_broadcast": (8, 2, None, 0),
    "eye": (MATRIX_WIDTH, 1, None, 0),
    "tril_indices": (VECTOR_LENGTH, 1, None, 0),
    "triu_indices": (VECTOR_LENGTH, 1, None, 0),
    "pack_triangle": (MATRIX_WIDTH, 2, 2, 0.3),
    "unpack_triangle": (VECTOR_LENGTH, 2, 1, 0),
    "uniform": (VECTOR_LENGTH, 2, None, 0),
    "gaussian": (VECTOR_LENGTH, 2, None, 0),
    "truncated_gaussian": (VECTOR_LENGTH, 2, None, 0),
    "randint": (VECTOR_LENGTH, 2, None, 0),
    "randperm": (VECTOR_LENGTH, 14, None, 7),
    "recv": (VECTOR_LENGTH, 2, 2, 0.2),
    "shift": (VECTOR_LENGTH, 1, 3, 0.7),
    "halo": (VECTOR_LENGTH, 3, 5, 0.1),
}

COLLECTIVE_CALLS = {
    "recv": lambda x: jops.recv(x, 1, "i"),
    "shift": lambda x: jops.shift(x, "i"),
    "halo": lambda x: jops.halo(x, 2, 2, 0, "i"),
}


def build_program(op, size):
    """The op as a function of its float operands and its other operands, and the types of both."""
    if op in COLLECTIVE_CALLS:
        mapped = jax.vmap(COLLECTIVE_CALLS[op], axis_name="i")
        return lambda floats, others: mapped(floats["x"]), {"x": jax.ShapeDtypeStruct((4, size), np.float32)}, {}
    sample = TABLE[op].symbolic(size)
    arrays = {name: value for name, value in sample.items() if isinstance(value, ArraySpec | np.ndarray | np.generic)}
    floats = {name: value for name, value in arrays.items() if isinstance(value, ArraySpec) and name not in COUNT_NAMES}
    return (
        lambda floats, others: getattr(jops, op)(**sample | floats | others),
        {name: jax.ShapeDtypeStruct(x.shape, np.float32) for name, x in floats.items()},
        {
            name: jax.ShapeDtypeStruct(x.shape, getattr(x, "dtype", np.int32))
            for name, x in arrays.items()
            if name not in floats
        },
    )


def assert_cost_within_bounds(function, types, max_launches, max_memory_ratio):
    estimate = estimate_cost(jops.checked(function), *types)
    io_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((types, jax.eval_shape(function, *types))))
    # Writing the `ok` flag may take one more launch.
    assert (
        estimate.waits == 0
        and estimate.launches <= max_launches + 1
        and estimate.temporary <= max_memory_ratio * io_bytes + 2**16
    )


def test_every_op_has_bounds():
    assert {*BOUNDS} == {*TABLE, *COLLECTIVES}


@pytest.mark.parametrize("op", BOUNDS)
def test_forward_and_backward_cost_is_within_bounds(op):
    size, max_forward_launches, max_backward_launches, max_memory_ratio = BOUNDS[op]
    function, *types = build_program(op, size)
    assert_cost_within_bounds(function, types, max_forward_launches, max_memory_ratio)
    assert bool(types[0]) == bool(max_backward_launches)
    if max_backward_launches:
        cotangent = jax.tree.leaves(jax.eval_shape(function, *types))[0]
        assert_cost_within_bounds(
            lambda cotangent, x, others: jax.vjp(lambda x: jax.tree.leaves(function(x, others))[0], x)[1](cotangent),
            [cotangent, *types],
            max_backward_launches,
            max_memory_ratio,
        )


@pytest.mark.parametrize("op", ["uniform", "gaussian", "truncated_gaussian"])
def test_sampler_gradient_cost_is_within_bounds(op):
    def compute_loss(first, second, key):
        return (getattr(jops, op)(key, VECTOR_LENGTH, first, second) ** 2).sum()

    scalar = jax.ShapeDtypeStruct((), np.float32)
    key = jax.ShapeDtypeStruct((2,), np.uint32)
    estimate = estimate_cost(jops.checked(jax.grad(compute_loss, (0, 1))), scalar, scalar, key)
    assert estimate.waits == 0 and estimate.launches <= 12 and estimate.temporary <= 14 * VECTOR_LENGTH


def test_raising_check_is_rejected_on_compile_only_device():
    with pytest.raises(jops.errors.ArgumentError, match=r"repeat_indices: .*compile-only device.*jops\.checked"):
        estimate_cost(lambda counts: jops.repeat_indices(counts, size=9), jax.ShapeDtypeStruct((3,), np.int32))


def test_tpu_program_has_no_64_bit_arithmetic():
    for op in ("uniform", "randint", "randperm", "tril_indices", "repeat_indices"):
        function, *types = build_program(op, VECTOR_LENGTH)
        assert "i64>" not in jax.jit(jops.checked(function)).trace(*types).lower(lowering_platforms=("tpu",)).as_text()
