"""Every operand of every op, sharded along each of its axes, gives the result and the gradient of one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jops
from tests.support import (
    TRACEABLE_OPS,
    build_arguments,
    expect_runtime_error,
    make_data,
    make_mesh,
    partition_arguments,
)
from tests.table import KEY, ArraySpec, i32

pytestmark = pytest.mark.usefixtures("skip_llvm_optimization")


SMALL, LARGE = 4, 4096

MESH_KINDS = pytest.mark.parametrize("kind", ["Auto", "Explicit"])


def make_lengths(count, max_length):
    return np.random.default_rng(count).integers(0, max_length + 1, count, np.int32)


def make_samples(n):
    """Arguments for each op, in which four devices divide every axis of every array."""
    lengths = make_lengths(n, 4)
    long_lengths = make_lengths(4, 16 * n)
    ids = dict(segment_ids=make_lengths(4 * n, n), num_segments=n)
    parameters = dict(key=KEY, shape=(n, 4))
    positive = make_data((n, 4)) + 1
    return [
        ("as_strided", dict(x=ArraySpec(n, 8), shape=(n, 5), stride=(7, -1), offset=i32(5))),
        ("set", dict(x=ArraySpec(4), source=ArraySpec(n, 8), shape=(2 * n, 3), stride=(2, 1), offset=i32(3))),
        (
            "as_strided_scatter",
            dict(x=ArraySpec(n, 8), src=ArraySpec(n, 4), shape=(n, 4), stride=(7, 1), offset=i32(2)),
        ),
        ("as_strided_scatter", dict(x=ArraySpec(n, 8), src=ArraySpec(n, 4), shape=(n, 4), stride=(2, 1), reduce="sum")),
        ("unfold", dict(x=ArraySpec(4, 4 * n), axis=1, size=5, step=2, padding="same", fill_value=ArraySpec())),
        ("fold", dict(windows=ArraySpec(4, n, 8), axis=1, step=3, reduce="mean", weights=np.float32(range(1, 9)))),
        ("rolling", dict(x=ArraySpec(4, 4 * n), axis=1, size=11, padding="causal", reduce="std")),
        ("rolling", dict(x=ArraySpec(4, 4 * n), axis=1, size=4 * n, reduce="max")),
        ("im2col", dict(x=ArraySpec(4, 4, n, 4), size=3, padding=1)),
        ("col2im", dict(columns=ArraySpec(4, 16, 4 * n), shape=(n + 1, 5), size=2)),
        ("constant_pad_nd", dict(x=ArraySpec(n, 4), pad=(1, 2, -1, 5), value=ArraySpec())),
        ("pad_to", dict(x=ArraySpec(n, 4, 4, 4), shape=(n + 4, 7, 4, 4), offset=np.int32([3, 1, 0, 0]))),
        ("pad_to_multiple", dict(x=ArraySpec(n, 4), multiple=3, axis=(0, 1))),
        ("repeat_indices", dict(repeats=lengths, size=4 * n)),
        ("segments", dict(lengths=lengths, size=4 * n)),
        ("repeat_interleave", dict(x=ArraySpec(n, 4), repeats=lengths, axis=0, size=4 * n, fill_value=ArraySpec())),
        ("pack", dict(x=ArraySpec(n, 4), lengths=lengths, size=4 * n)),
        ("pack", dict(x=ArraySpec(n, 4, 4), lengths=lengths, size=4 * n, side="left")),
        ("unpack", dict(flat=ArraySpec(4 * n, 4), lengths=lengths, max_length=4)),
        ("segment_reduce", dict(x=ArraySpec(4 * n, 4), lengths=lengths, reduce="mean")),
        ("segment_reduce", dict(x=ArraySpec(4 * n), lengths=lengths, reduce="min", fill_value=0)),
        ("segment_reduce", dict(x=ArraySpec(64 * n), lengths=long_lengths, reduce="logsumexp", fill_value=0)),
        ("segment_softmax", dict(x=ArraySpec(4 * n, 4), lengths=lengths)),
        ("segment_cumsum", dict(x=ArraySpec(4 * n, 4), lengths=lengths, reverse=True)),
        ("segment_cumsum", dict(x=ArraySpec(4 * n, 4), decay=make_data((4 * n, 4)) / 8, axis=-2)),
        ("segment_reduce", dict(x=ArraySpec(4 * n, 4), **ids, reduce="std", fill_value=0)),
        ("segment_softmax", dict(x=ArraySpec(4 * n), **ids)),
        ("group_by", ids),
        ("run_lengths", dict(x=lengths, size=n)),
        ("assign_value", dict(values=ArraySpec(4 * n), shape=(n, 4))),
        ("int_array", dict(values=lengths, dtype="int8")),
        ("shape_broadcast", dict(x_shape=lengths, y_shape=np.ones(4, np.int32))),
        ("pack_triangle", dict(x=ArraySpec(4, n, 8), offset=-1)),
        ("unpack_triangle", dict(flat=ArraySpec(n, 36), rows=8)),
        ("uniform", parameters | dict(low=-positive, high=positive)),
        ("gaussian", parameters | dict(mean=ArraySpec(4), std=positive)),
        ("truncated_gaussian", parameters | dict(low=-positive, high=positive[0])),
        ("randint", parameters | dict(low=-np.int32(positive), high=np.int32([1, 2, 3, 4]))),
    ]


def get_shardable_names(sample):
    return [name for name, value in sample.items() if getattr(value, "shape", ()) and name != "key"]


def list_cases():
    """All operands along their first axis, then along their second, and so on; and each operand separately."""
    for n in (SMALL, LARGE):
        for index, (op, sample) in enumerate(make_samples(n)):
            names = get_shardable_names(sample)
            for axis in range(max(len(sample[name].shape) for name in names)):
                axes = {name: min(axis, len(sample[name].shape) - 1) for name in names}
                for kind in ("Auto", "Explicit"):
                    yield pytest.param(op, sample, axes, kind, id=f"{op}-{index}-{n}-axis{axis}-{kind}")
            for name in names if n == SMALL and len(names) > 1 else ():
                yield pytest.param(op, sample, {name: 0}, "Explicit", id=f"{op}-{index}-{n}-only-{name}")


def shard_array(x, mesh, axis=0):
    return jax.device_put(x, NamedSharding(mesh, P(*[None] * axis, "d")))


def test_every_op_with_an_array_operand_has_a_sample():
    assert {op for op, _ in make_samples(SMALL)} == set(TRACEABLE_OPS) - {"full", "randperm"}


@pytest.mark.parametrize("op, sample, axes, kind", list(list_cases()))
def test_sharded_operands_match_one_device(op, sample, axes, kind):
    function, operands = partition_arguments(op, build_arguments(sample))

    def compute_result_and_gradient(operands):
        floats = {name: x for name, x in operands.items() if x.dtype == np.float32}
        if not floats:
            return function(operands)
        result, pull_back = jax.vjp(lambda floats: function(operands | floats), floats)
        return result, pull_back(jnp.cos(result))

    expected = jax.jit(compute_result_and_gradient)(operands)
    mesh = make_mesh(kind, d=4)
    sharded = operands | {name: shard_array(operands[name], mesh, axis) for name, axis in axes.items()}
    with jax.set_mesh(mesh):
        actual = jax.jit(compute_result_and_gradient)(sharded)
    for leaves in zip(*map(jax.tree.leaves, jax.device_get((actual, expected))), strict=True):
        np.testing.assert_allclose(*leaves, rtol=1e-4, atol=1e-4, strict=True)


@MESH_KINDS
@pytest.mark.parametrize("row_count", [4, 8, 64, 4096])
def test_pack_with_lengths_from_a_sharded_mask(row_count, kind):
    x = make_data((row_count, 16))
    mesh = make_mesh(kind, d=4)
    mask = np.arange(16) < make_lengths(row_count, 16)[:, None]
    pack = jax.jit(lambda x, mask: jops.pack(x, mask.sum(1), 16 * row_count))
    actual = np.asarray(pack(shard_array(x, mesh), shard_array(mask, mesh)))
    np.testing.assert_array_equal(actual[: mask.sum()], x[mask])


@MESH_KINDS
@pytest.mark.parametrize("counts", [[2**31 - 1, 2**31 - 1, 2, 0], [2**30] * 8, [1, -1, 1, 1]])
def test_invalid_sharded_lengths_raise(counts, kind):
    with expect_runtime_error("repeat_indices: repeats"):
        jax.jit(lambda n: jops.repeat_indices(n, size=9))(shard_array(i32(counts), make_mesh(kind, d=4))).tolist()


@MESH_KINDS
@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize("length", [64, 16, 2])
def test_sharded_min_and_max_propagate_nan(length, reduce, kind):
    x = np.arange(64, dtype=np.float32) - 20
    x[37] = np.nan
    expected = getattr(np, reduce)(x.reshape(-1, length), 1)
    sharded = shard_array(x, make_mesh(kind, d=4))
    np.testing.assert_array_equal(jops.segment_reduce(sharded, [length] * (64 // length), reduce), expected)
    exported = jax.export.export(jax.jit(lambda x: jops.segment_reduce(x, [length] * (64 // length), reduce)))(x)
    np.testing.assert_array_equal(jax.jit(exported.call)(shard_array(x, make_mesh("Auto", d=4))), expected)
    np.testing.assert_array_equal(jops.rolling(sharded, 0, length, length, reduce=reduce), expected)


@pytest.mark.parametrize(
    "function, expected_type",
    [
        (lambda x: jops.repeat_interleave(x, 2, 0), "float32[16@d,4]"),
        (lambda x: jops.repeat_interleave(x, 2), "float32[64@d]"),
        (lambda x: jops.constant_pad_nd(x, (0, 0, 1, 3)), "float32[12@d,4]"),
        (lambda x: jops.constant_pad_nd(x, (0, 0, 1, 0)), "float32[9,4]"),
        (lambda x: jops.pad_to(x, (16, 5)), "float32[16@d,5]"),
        (lambda x: jops.pad_to_multiple(x, 12, 0), "float32[12@d,4]"),
        (lambda x: jops.rolling(x, 0, 3, padding="causal"), "float32[8@d,4]"),
        (lambda x: jops.gaussian(0, (8, 4), std=x), "float32[8@d,4]"),
        (lambda x: jops.uniform(0, (3, 8, 4), high=x), "float32[3,8@d,4]"),
    ],
)
def test_result_keeps_explicit_sharding(function, expected_type):
    x = make_data((8, 4))
    sharded = shard_array(x, make_mesh("Explicit", d=4))
    for actual in (function(sharded), jax.jit(function)(sharded)):
        assert str(jax.typeof(actual)) == expected_type
        np.testing.assert_allclose(actual, function(x), rtol=1e-6)
