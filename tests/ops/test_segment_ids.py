"""Reductions over unsorted ids, and the statistics that they share with lengths."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jops
from tests import oracle
from tests.support import assert_trees_equal, expect_runtime_error, make_data, make_mesh

REDUCTIONS = ["sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "logsumexp"]


def describe_segments(kind, lengths, size):
    """Keyword arguments for consecutive segments, as lengths or as ids."""
    if kind == "lengths":
        return dict(lengths=np.int32(lengths))
    ids = np.repeat(np.arange(len(lengths) + 1), [*lengths, size - sum(lengths)])
    return dict(segment_ids=np.int32(ids), num_segments=len(lengths))


KINDS = pytest.mark.parametrize("kind", ["lengths", "segment_ids"])


@pytest.mark.parametrize("shape, axis", [((200,), 0), ((2, 90, 5), 1)])
@pytest.mark.parametrize("reduce", [*REDUCTIONS, "softmax"])
@given(seed=st.integers(0, 99))
def test_random_ids_match_oracle_and_ignore_padding(reduce, shape, axis, seed, implementation):
    rng = np.random.default_rng(seed)
    ids = rng.choice(9, shape[axis], p=rng.dirichlet([0.3] * 9))
    x = np.float32(rng.integers(6, 11, shape) / 8)
    np.moveaxis(x, axis, 0)[ids == 8] = np.nan
    options = dict(segment_ids=ids, num_segments=8, axis=axis)
    name, options = (
        ("segment_softmax", options) if reduce == "softmax" else ("segment_reduce", options | {"reduce": reduce})
    )
    actual, expected = (getattr(module, name)(x, **options) for module in (jops, oracle))
    np.testing.assert_allclose(actual, expected, rtol=2e-5, strict=True)


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
def test_result_and_gradient_match_pytorch_scatter_reduce(reduce):
    torch = pytest.importorskip("torch")
    ids = np.random.default_rng(0).permutation(40) % 9
    x = torch.tensor(make_data((40, 5)), requires_grad=True)
    index = torch.tensor(ids)[:, None].expand(x.shape)
    expected = torch.full((9, 5), 0.5).scatter_reduce(0, index, x, reduce, include_self=False)
    expected.sum().backward()
    function = partial(jops.segment_reduce, segment_ids=ids, reduce=reduce.removeprefix("a"))
    actual, pull_back = jax.vjp(function, x.detach().numpy())
    assert_trees_equal((actual, pull_back(jnp.ones_like(actual))), (expected.detach(), x.grad), exact=False)


@KINDS
@pytest.mark.parametrize("reduce", ["prod", "var", "std", "max", "logsumexp"])
def test_padding_and_empty_segments_do_not_reach_the_gradient(reduce, kind):
    x = np.float32([1, 2, 4, 3, 5, np.nan, np.inf])
    function = partial(jops.segment_reduce, reduce=reduce, **describe_segments(kind, [3, 0, 2], 7))
    (gradient,) = jax.jit(lambda x: jax.vjp(function, x)[1](jnp.array([1, np.nan, 1])))(x)
    assert np.isfinite(gradient).all() and np.any(gradient[:5]) and not np.any(gradient[5:])


@pytest.mark.parametrize("shape, segment_count", [((10**6,), 70_000), ((200_000, 16), 256)])
def test_long_unsorted_sum_does_not_accumulate_rounding_error(shape, segment_count, implementation):
    ids = np.random.default_rng(0).integers(0, segment_count, shape[0])
    ids[np.arange(len(ids)) % 9 > 0] = 7
    actual = jops.segment_reduce(np.full(shape, 0.1, np.float32), segment_ids=ids, num_segments=segment_count)
    expected = 0.1 * np.bincount(ids, minlength=segment_count)
    np.testing.assert_allclose(actual.reshape(segment_count, -1)[:, 0], expected, rtol=1e-5)


@KINDS
@pytest.mark.parametrize("factors", [[2, 0, 5], [0, 3, 0], [0, 0, 0]])
def test_product_derivatives_are_exact_at_zeros(factors, kind):
    options = describe_segments(kind, [1, 3], 5)

    @jax.jit
    def compute_derivatives(x):
        compute_gradient = jax.grad(lambda x: jops.segment_reduce(x, reduce="prod", **options)[1])
        return compute_gradient(x), jax.jacfwd(compute_gradient)(x), jax.jacfwd(jax.jacrev(compute_gradient))(x)

    gradient, hessian, third = jax.device_get(compute_derivatives(np.float32([7, *factors, np.nan])))
    a, b, c = factors
    np.testing.assert_array_equal(gradient, [0, b * c, a * c, a * b, 0])
    np.testing.assert_array_equal(hessian, np.pad([[0, c, b], [c, 0, a], [b, a, 0]], 1))
    assert third[1, 2, 3] == third[3, 1, 2] == 1 and abs(third).sum() == 6


@KINDS
def test_integer_product_overflow_raises_unless_unchecked(kind):
    multiply = partial(jops.segment_reduce, reduce="prod", **describe_segments(kind, [7], 7))
    assert multiply(np.int32([-(2**16), 2**15, 1, 1, 1, 1, 1])).tolist() == [-(2**31)]
    assert multiply(np.int32([2**30] * 6 + [0])).tolist() == [0]
    for factors in ([2**16, 2**15, 1, 1, 1, 1, 1], [2**30] * 7):
        with expect_runtime_error("a product of x is about"):
            multiply(np.int32(factors)).block_until_ready()
    assert multiply(np.int32([2**30] * 7), check=False).tolist() == [0]


@KINDS
@pytest.mark.parametrize("offset, dtype", [(1e6, "float32"), (-1e7, "float32"), (2 * 10**9, "int32")])
def test_variance_and_gradient_have_two_pass_accuracy(offset, dtype, kind, implementation):
    lengths = [3, 5000, 40]
    x = (offset + np.random.default_rng(0).normal(0, 2, sum(lengths))).astype(dtype)
    function = partial(jops.segment_reduce, reduce="var", ddof=1, **describe_segments(kind, lengths, len(x)))
    segments = np.split(np.float64(x), np.cumsum(lengths)[:-1])
    np.testing.assert_allclose(function(x), [segment.var(ddof=1) for segment in segments], rtol=1e-5)
    if dtype == "float32":
        expected = np.concatenate([2 * (segment - segment.mean()) / (len(segment) - 1) for segment in segments])
        np.testing.assert_allclose(jax.grad(lambda x: function(x).sum())(x), expected, rtol=1e-4, atol=1e-9)


@KINDS
@pytest.mark.parametrize("value", [0.1, 1e6 + 0.3, 3e38])
def test_std_of_equal_values_is_zero_with_zero_gradient(value, kind):
    function = partial(jops.segment_reduce, reduce="std", **describe_segments(kind, [1, 7, 333], 341))
    result, pull_back = jax.vjp(function, jnp.full(341, value))
    assert not result.any() and not pull_back(jnp.ones(3))[0].any()


def test_variance_without_degrees_of_freedom_is_nan():
    x = np.complex64([1, 2j, 4])
    np.testing.assert_allclose(
        jops.segment_reduce(x, [1, 0, 2], "var", ddof=1), np.float32([np.nan, np.nan, 10]), strict=True
    )
    np.testing.assert_array_equal(jops.segment_reduce(x, [1, 0, 2], "var", ddof=1, fill_value=5), [np.nan, 5, 10])


@KINDS
@pytest.mark.parametrize("reduce, expected", [("argmax", [1, 10, 4, 6]), ("argmin", [0, 10, 4, 6])])
def test_first_tie_or_nan_is_the_extremum(reduce, expected, kind, implementation):
    x = np.float32([1, 3, 3, np.inf, np.nan, np.nan, -np.inf, -np.inf, 9, np.nan])
    assert jops.segment_reduce(x, reduce=reduce, **describe_segments(kind, [3, 0, 3, 2], 10)).tolist() == expected


@pytest.mark.parametrize("reduce", ["sum", "prod", "var", "argmax"])
def test_ids_export_with_symbolic_sizes(reduce):
    def reduce_by_ids(x, ids, nodes):
        return jops.segment_reduce(x, segment_ids=ids, num_segments=nodes.shape[0], reduce=reduce)

    arguments = make_data((70, 2)) / 4, np.arange(70, dtype=np.int32) % 6, np.zeros(5, bool)
    types = jax.export.symbolic_args_specs(arguments, ("e, _", "e", "n"))
    exported = jax.export.export(jax.jit(jops.checked(reduce_by_ids)), platforms=["cpu", "cuda", "tpu"])(*types)
    result, ok = exported.call(*arguments)
    assert_trees_equal(result, oracle.segment_reduce(arguments[0], None, reduce, arguments[1], 5), exact=False)
    assert ok


@pytest.mark.filterwarnings("error")
@KINDS
@pytest.mark.parametrize("width", [1, 8])
def test_sums_stay_accurate_under_nested_vmap(width, kind):
    size = 50_000
    options = describe_segments(kind, [size - 5], size)
    name = next(iter(options))

    def compute_statistics(x, operand):
        total, variance = (
            jops.segment_reduce(x, reduce=reduce, **options | {name: operand}) for reduce in ("sum", "var")
        )
        return total, variance, jops.segment_cumsum(x)[-1]

    x = np.full((2, 2, size, width), 0.1, np.float32)
    x[:, :, 0] = 0.2
    total, variance, last = jax.vmap(jax.vmap(compute_statistics))(x, np.tile(options[name], (2, 2, 1)))
    np.testing.assert_allclose(total, 0.1 * (size - 4), rtol=1e-6)
    np.testing.assert_allclose(variance, np.float64(x[0, 0, :-5, 0]).var(), rtol=1e-5)
    np.testing.assert_allclose(last, 0.1 * (size + 1), rtol=1e-6)


@pytest.mark.usefixtures("skip_llvm_optimization")
@pytest.mark.parametrize("width", [1, 40])
@pytest.mark.parametrize("sharded_name", ["x", "ids"])
def test_ops_on_ids_run_under_shard_map(sharded_name, width):
    def compute_loss(x, ids):
        options = dict(segment_ids=ids, num_segments=5)
        groups = jops.group_by(ids, 5)
        results = [jops.segment_reduce(x, reduce=reduce, **options) for reduce in ("sum", "var")]
        results.append(jops.segment_cumsum(jops.segment_softmax(x, **options)[groups.order], groups.lengths, decay=0.5))
        return sum(jnp.sum(jnp.sin(result)) for result in results) + jops.run_lengths(ids, len(ids))[1][0]

    rng = np.random.default_rng(0)
    arrays = dict(x=np.float32(rng.normal(0, 0.01, (4, 2100, width))), ids=rng.integers(0, 5, (4, 2100), np.int32))

    def compute_shard_loss(shard, x):
        return compute_loss(**dict(x=x, ids=arrays["ids"][0]) | {sharded_name: shard[0]})[None]

    mapped = jax.shard_map(
        compute_shard_loss, mesh=make_mesh("Auto", d=4), in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d")
    )
    expected = jax.jit(compute_shard_loss)(arrays[sharded_name][3:], arrays["x"][0])
    np.testing.assert_allclose(
        np.asarray(jax.jit(mapped)(arrays[sharded_name], arrays["x"][0]))[3:], expected, rtol=1e-5
    )
