"""`out_sharding` in the ops whose result has a new ragged axis."""

from contextlib import suppress
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jops
from jops.errors import ArgumentError, ShapeError
from tests.support import assert_trees_equal, expect_runtime_error, is_poisoned, make_data, make_mesh

pytestmark = pytest.mark.usefixtures("skip_llvm_optimization")
parametrize_mesh_kinds = pytest.mark.parametrize("kind", ["Auto", "Explicit"])

LENGTHS = np.int32([2, 0, 3, 1])
DATA = make_data((4, 3))
CALLS = {
    "repeat_indices": lambda x, lengths, **options: jops.repeat_indices(lengths, size=8, **options),
    "segments": lambda x, lengths, **options: jops.segments(lengths, 8, **options),
    "repeat_interleave": lambda x, lengths, **options: jops.repeat_interleave(x, lengths, 0, size=8, **options),
    "pack": lambda x, lengths, **options: jops.pack(x, lengths, 8, **options),
    "unpack": lambda x, lengths, **options: jops.unpack(x.reshape(-1), lengths, 3, **options),
}


def assert_sharded(array, mesh, spec):
    assert array.sharding.is_equivalent_to(NamedSharding(mesh, spec), array.ndim)


@parametrize_mesh_kinds
@pytest.mark.parametrize("op", CALLS)
def test_result_has_out_sharding(op, kind):
    mesh = make_mesh(kind, d=4)
    call = partial(CALLS[op], DATA)
    expected = call(LENGTHS)
    results = [call(LENGTHS, out_sharding=NamedSharding(mesh, P("d")))]
    with jax.set_mesh(mesh):
        results.append(call(LENGTHS, out_sharding=P("d")))
        results.append(jax.jit(partial(call, out_sharding=P("d")))(jax.device_put(LENGTHS, P("d"))))
    for result in results:
        assert_trees_equal(result, expected)
        for leaf in jax.tree.leaves(result):
            assert_sharded(leaf, mesh, P() if op == "segments" and leaf is result.offsets else P("d"))


@parametrize_mesh_kinds
@pytest.mark.parametrize("op", ["repeat_interleave", "pack", "unpack"])
def test_gradient_does_not_depend_on_out_sharding(op, kind):
    def compute_loss(x, lengths, **options):
        return (CALLS[op](x, lengths, **options) ** 2).sum()

    expected = jax.jit(jax.grad(compute_loss))(DATA, LENGTHS)
    with jax.set_mesh(make_mesh(kind, d=4)):
        actual = jax.jit(jax.grad(partial(compute_loss, out_sharding=P("d"))))(DATA, LENGTHS)
    assert_trees_equal(actual, expected)


@parametrize_mesh_kinds
@pytest.mark.parametrize("op", ["segments", "pack"])
def test_failed_check_raises_or_poisons_with_out_sharding(op, kind):
    call = partial(CALLS[op], DATA, out_sharding=P("d"))
    excess_lengths = np.int32([3, 3, 3, 3])
    with jax.set_mesh(make_mesh(kind, d=4)):
        with expect_runtime_error("lengths add up to 12"):
            jax.block_until_ready(jax.jit(call)(excess_lengths))
        # Consume the failed effect tokens, or a later test's `jax.effects_barrier` would raise their error.
        with suppress(jax.errors.JaxRuntimeError):
            jax.effects_barrier()
        result, ok = jax.jit(jops.checked(call))(excess_lengths)
    assert not ok
    assert is_poisoned(result)


@parametrize_mesh_kinds
def test_from_sequences_shards_flat_and_replicates_lengths(kind):
    mesh = make_mesh(kind, d=4)
    call = partial(jops.from_sequences, [[1, 2, 3], [4], [5]], 8)
    results = [call(out_sharding=NamedSharding(mesh, P("d")))]
    with jax.set_mesh(mesh):
        results.append(call(out_sharding=P("d")))
        results.append(jax.jit(partial(call, out_sharding=P("d")))())
    for flat, lengths in results:
        assert_trees_equal((flat, lengths), call())
        assert_sharded(flat, mesh, P("d"))
        assert_sharded(lengths, mesh, P())


def test_invalid_out_sharding_raises():
    with pytest.raises(ArgumentError, match=r"segments: out_sharding=.*jax.set_mesh"):
        jops.segments(LENGTHS, 8, out_sharding=P("d"))
    with jax.set_mesh(make_mesh("Explicit", d=4)):
        with pytest.raises(ShapeError, match=r"repeat_indices: out_sharding=.*6 is not a multiple of 4"):
            jops.repeat_indices(LENGTHS, out_sharding=P("d"))
        with pytest.raises(ArgumentError, match=r"pack: out_sharding=.*one entry per axis"):
            jops.pack(DATA, LENGTHS, 8, out_sharding=P("d", None))
