"""Properties of the compiled programs: compilation counts, loops and memory. Nothing is timed."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from tests.support import build_arguments, partition_arguments
from tests.table import KEY, TABLE


def compile_for_shapes(function, *shapes, dtype="float32"):
    return jax.jit(function).lower(*(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)).compile()


@pytest.mark.parametrize("op", TABLE)
def test_eager_call_compiles_once(op, compilations):
    for seed in range(2):
        function, traced = partition_arguments(op, build_arguments(TABLE[op].samples[0], seed=seed))
        function(traced)
    assert len(compilations) == 1


@pytest.mark.parametrize("values, program_count", [((3, 4, 5), 4), ((0, 3, 0, 4), 8)])
def test_operands_other_than_0_and_1_share_one_program(values, program_count, compilations):
    x = np.arange(19.0)
    for value in values:
        jops.as_strided(x, 2, 1, value)
        jops.pad_to(x, 29, value / 7, offset=value)
        jops.repeat_interleave(x, np.roll(np.arange(19), value), size=200, fill_value=value)
        jops.uniform(value, 3, -value, 1 + value)
    assert len(compilations) == program_count


def test_negative_zero_is_not_specialized_as_zero():
    assert [np.signbit(jops.pad_to(np.ones(1), 2, value)[1]) for value in (0.0, -0.0, 0)] == [False, True, False]


def test_program_size_does_not_grow_with_window_size():
    def get_program_length(window):
        gradient = jax.grad(lambda x: jnp.sum(jops.unfold(x, 0, window, 2) ** 2))
        return len(jax.jit(gradient).lower(jnp.zeros(20_000)).as_text())

    assert get_program_length(4096) < 1.5 * get_program_length(8)


@pytest.mark.parametrize(
    "function, shapes, max_bytes",
    [
        (lambda x: jops.rolling(x, 0, 1024), [(10**6,)], 9 * 10**6),
        (jax.grad(lambda x: jops.rolling(x, 0, 1024).var()), [(10**6,)], 17 * 10**6),
        (lambda x: jops.gaussian(KEY, 25 * 10**6, x), [()], 5 * 10**6),
        (lambda x: jops.randperm(KEY + x.astype(np.uint32), 10**9, 256), [()], 10**5),
        (lambda x, counts: jops.repeat_interleave(x, counts.astype(int), size=10**6), [(1000,), (1000,)], 9 * 10**6),
        (
            jax.grad(
                lambda x, offsets: jax.vmap(lambda offset: jops.as_strided(x, (8, 8), (1000, 1), offset))(
                    offsets.astype(int)
                ).sum()
            ),
            [(10**6,), (1000,)],
            5 * 10**6,
        ),
    ],
)
def test_temporary_memory_is_proportional_to_input_and_result(function, shapes, max_bytes):
    assert compile_for_shapes(function, *shapes).memory_analysis().temp_size_in_bytes < max_bytes


@pytest.mark.parametrize(
    "gather, shape, indices",
    [
        (jax.vmap(jax.vmap(lambda x, offsets: jops.as_strided(x, 64, 1, offsets), (None, 0))), (8, 480_000), (8, 1000)),
        (jax.vmap(jax.vmap(lambda x, offsets: jops.as_strided(x, 64, 1, offsets)), (None, 0)), (8, 480_000), (1000, 8)),
        (
            jax.vmap(jax.vmap(lambda x, offsets: jops.as_strided(x, 64, 1, offsets), (0, None)), (None, 0)),
            (8, 480_000),
            (1000,),
        ),
        (jax.vmap(lambda x, offsets: jops.set(x, None, 64, 1, offsets), (None, 0)), (10**6,), (1000,)),
        (jax.vmap(lambda x, counts: jops.unpack(x, counts, 16), (None, 0)), (10**6, 2), (1000, 4)),
        (jax.vmap(lambda x, counts: jops.pack(x, counts, 64), (None, 0)), (4, 10**6), (1000, 4)),
        (
            jax.vmap(lambda x, counts: jops.repeat_interleave(x, counts, 0, size=4), (None, 0)),
            (10**4, 100),
            (100, 10**4),
        ),
    ],
)
def test_gradient_of_unbatched_operand_uses_one_buffer(gather, shape, indices, implementation):
    gradient = jax.grad(lambda x, offsets: jnp.sum(gather(x, offsets.astype(int)) ** 2))
    assert compile_for_shapes(gradient, shape, indices).memory_analysis().temp_size_in_bytes < 50 * 10**6


@pytest.mark.parametrize(
    "function, shape", [(lambda x: jops.pack(x, np.full(len(x), 9)), (800, 64)), (jops.pack_triangle, (600, 600))]
)
def test_4_bit_values_are_not_written_in_loops(function, shape):
    """Each iteration would unpack the whole array."""
    assert not re.search(r"while.*xi4>", jax.jit(function).lower(jnp.ones(shape, "int4")).as_text())
