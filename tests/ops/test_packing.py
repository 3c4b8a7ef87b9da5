"""`pack`, `unpack` and `from_sequences` against NumPy, on both sides of each threshold."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jops
from jops._core.config import force_implementation
from jops.errors import JopsError
from tests import oracle
from tests.support import (
    assert_movement_matches_oracle,
    assert_trees_equal,
    cpu_only,
    list_selected_implementations,
    make_data,
    parametrize_boundaries,
)


def list_packing_implementations(function, shape, size):
    """`size` is the third argument of `function`: the `size` of `pack`, or the `max_length` of `unpack`."""
    lengths = np.zeros(9, np.int32)
    return list_selected_implementations(lambda x: function(x, lengths, size), make_data(shape))


@pytest.mark.parametrize("entry_shape", [(), (8,), (20,)])
@given(lengths=st.lists(st.integers(0, 6), min_size=7, max_size=7))
def test_pack_and_unpack_match_oracle(implementation, entry_shape, lengths):
    x = make_data((7, 6, *entry_shape))
    lengths = np.int32(lengths)
    flat = jops.pack(x, lengths, 42, fill_value=-1)
    assert_trees_equal(flat, oracle.pack(x, lengths, 42, -1))
    assert_trees_equal(jops.unpack(flat, lengths, 6), oracle.unpack(np.asarray(flat), lengths, 6))
    truncated = np.asarray(flat)[:12]
    expected = oracle.unpack(np.concatenate([truncated, np.zeros_like(flat)]), lengths, 6)
    assert_trees_equal(jops.unpack(truncated, lengths, 6, check=False), expected)


@pytest.mark.parametrize(
    "function, x",
    [
        (partial(jops.pack, size=6), np.float32([[1, np.nan], [1, 1]])),
        (partial(jops.unpack, max_length=3), np.float32([1, 1, 1, np.nan, np.nan])),
    ],
)
def test_padding_does_not_propagate_nan(function, x, implementation):
    result, pull_back = jax.vjp(lambda x: jax.jit(function)(x, jnp.array([1, 2])), x)
    assert result.sum() == 3
    assert pull_back(jnp.where(result == 0, jnp.nan, 1))[0].sum() == 3


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("max_length", [3, 40])
@given(lengths=st.lists(st.integers(0, 50), min_size=5, max_size=5))
def test_unpack_truncates_result_and_gradient(implementation, side, max_length, lengths):
    flat = np.arange(1, 251, dtype=np.float32)
    options = dict(lengths=np.int32(lengths), max_length=max_length, side=side, truncate=True)
    result, pull_back = jax.vjp(partial(jops.unpack, **options), flat)
    assert_trees_equal(result, oracle.unpack(flat, **options))
    assert_trees_equal(pull_back(result)[0], flat * np.isin(flat, result))


@pytest.mark.parametrize("implementation_name", [None, "accelerator", "reference"])
@pytest.mark.parametrize("side", ["right", "left"])
def test_left_truncation_matches_oracle(implementation_name, side, skip_llvm_optimization):
    lengths = np.int32([7, 0, 2, 3, 5, 1])
    options = dict(max_length=3, side=side, truncate="left")
    flat = np.arange(1, 20, dtype=np.float32)
    batch_lengths = np.stack([lengths, lengths[::-1]])
    with force_implementation(implementation_name):
        assert_movement_matches_oracle("unpack", flat, lengths, **options)
        batch = jax.vmap(partial(jops.unpack, flat, **options))(batch_lengths)
    assert_trees_equal(batch, np.stack([oracle.unpack(flat, row, **options) for row in batch_lengths]))


def test_truncate_right_equals_truncate_true():
    for truncate in ("right", True):
        assert jops.unpack([1, 2, 3, 4], [3, 1], 2, truncate=truncate).tolist() == [[1, 2], [4, 0]]


def test_left_truncation_exports_with_symbolic_size():
    unpack = jax.jit(partial(jops.unpack, max_length=2, truncate="left", check=False))
    exported = jax.export.export(unpack)(jops.shapes.data("flat", -1, "int32"), jops.shapes.data("n", -1, "int32"))
    assert exported.call(np.int32([1, 2, 3, 4]), np.int32([3, 1])).tolist() == [[2, 3], [4, 0]]
    # Unchecked, the last sequence ends at the end of `flat`.
    assert exported.call(np.int32([1, 2, 3, 4]), np.int32([1, 9])).tolist() == [[1, 0], [3, 4]]


@parametrize_boundaries(16, 32)
def test_packing_matches_oracle_for_narrow_entries_and_short_sequences(n):
    lengths = np.random.default_rng(n).integers(0, 6, 9)
    assert_movement_matches_oracle("pack", make_data((9, 5, n)), lengths, 40)
    assert_movement_matches_oracle("unpack", make_data((40, n)), lengths, 5)
    assert_movement_matches_oracle("unpack", make_data((40,)), lengths, n)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("shape", [(600, 20), (20, 300), (30, 50, 3)])
@given(seed=st.integers(0, 99), empty_fraction=st.sampled_from([0, 0.5, 1]), is_full=st.booleans())
def test_pack_copies_blocks_up_to_both_ends(shape, side, seed, empty_fraction, is_full):
    """A block may cross the end of `x`, of the sequences, or of a result that crops them."""
    rng = np.random.default_rng(seed)
    lengths = np.int32(rng.integers(is_full * (shape[1] - 1), shape[1] + 1, shape[0]))
    lengths[rng.random(shape[0]) < empty_fraction] = 0
    x = make_data(shape)
    size = 4200 // x[0, 0].size
    expected = np.asarray(oracle.pack(x, lengths, shape[0] * shape[1], side=side, fill_value=-1))[:size]
    assert_trees_equal(jops.pack(x, lengths, size, side=side, fill_value=-1, check=False), expected)


@pytest.mark.parametrize("side, expected", [("left", [3, 4, 6]), ("right", [1, 2, 5])])
def test_unchecked_pack_drops_the_end_of_the_sequence_that_it_crops(side, expected, implementation):
    x = jnp.arange(1.0, 13).reshape(3, 4)
    result, pull_back = jax.vjp(lambda x: jops.pack(x, jnp.array([2, 3, 1]), 3, side=side, check=False), x)
    assert result.tolist() == expected
    assert_trees_equal(pull_back(jnp.ones(3))[0], np.float32(np.isin(x, expected)))


@cpu_only
@pytest.mark.parametrize(
    "entry_size, expected_pack, expected_unpack",
    [(15, "pack_by_runs", "unpack_by_rows"), (16, "pack_by_gather", "reference")],
)
def test_cpu_copies_rows_if_entries_are_narrower_than_cache_line(entry_size, expected_pack, expected_unpack):
    assert f"Pack.{expected_pack}" in list_packing_implementations(jops.pack, (9, 5, entry_size), 40)
    assert f"Unpack.{expected_unpack}" in list_packing_implementations(jops.unpack, (40, entry_size), 5)


@pytest.mark.parametrize("size, expected", [(8191, "reference"), (8192, "pack_by_scatter")])
def test_accelerator_scatters_up_to_padding_ratio(size, expected):
    with force_implementation("accelerator"):
        operands = make_data((2048, 16)), np.ones(2048, np.int32)
        assert f"Pack.{expected}" in list_selected_implementations(partial(jops.pack, size=size), *operands)


@pytest.mark.parametrize("last_length, is_valid", [(4, True), (5, False), (-1, False)])
def test_failed_check_poisons_every_element_of_a_scatter(last_length, is_valid, implementation):
    lengths = np.int32([1, 2] * 1023 + [0, last_length])
    x = make_data((2048, 4))

    def pack_and_differentiate_unpack(x, lengths):
        flat = jops.pack(x, lengths, 5000)
        _, pull_back = jax.vjp(lambda flat: jops.unpack(flat, lengths, 4), jnp.zeros(5000))
        return flat, pull_back(x)[0]

    expected = oracle.pack(x, lengths, 5000) if is_valid else np.full(5000, np.nan, np.float32)
    with jops.checks("poison"):
        assert_trees_equal(jax.jit(pack_and_differentiate_unpack)(x, lengths), (expected, expected))
        with force_implementation("accelerator"):
            selected = list_selected_implementations(pack_and_differentiate_unpack, x, lengths)
    assert "PoisonedPacking.poison_packed_operands" in selected


def test_from_sequences_batches_share_one_compilation(compilations):
    rng = np.random.default_rng(0)
    for count in (3, 5, 4):
        batch = [rng.integers(1, 99, (length, 2)) for length in rng.integers(0, 9, count)]
        flat, lengths = jops.from_sequences(batch, size=40, count=5)
        padded = np.asarray(jops.unpack(flat, lengths, 8))
        actual = [row[:length].tolist() for row, length in zip(padded, lengths, strict=True)]
        assert actual[:count] == [x.tolist() for x in batch]
        assert not flat[lengths.sum() :].any()
        assert not lengths[count:].any()
    assert len(compilations) == 1


@pytest.mark.parametrize(
    "sequences, expected_flat, expected_lengths",
    [
        ([[1, 2], [], (3,)], np.int32([1, 2, 3]), [2, 0, 1]),
        ([[1], jnp.array([2.5])], np.float32([1, 2.5]), [1, 1]),
        ((np.ones((length, 2), np.uint8) for length in (1, 0)), np.uint8([[1, 1]]), [1, 0]),
        ([[], [[True]]], np.array([[True]]), [0, 1]),
        ([], np.float32([]), []),
    ],
)
def test_from_sequences_accepts_mixed_containers(sequences, expected_flat, expected_lengths):
    assert_trees_equal(jops.from_sequences(sequences), (expected_flat, np.int32(expected_lengths)))


@pytest.mark.parametrize(
    "arguments, message",
    [
        (([[1, 2], [3]], 2), "size=2"),
        (([[1, 2], [3]], None, 1), "count=1"),
        (([[1], 2],), "scalar"),
        (([[1], [[2]]],), "shapes"),
        (([[2**40]],), "x64"),
        (([["a"]],), "dtype"),
        ((3,), "list"),
    ],
)
def test_from_sequences_rejects_invalid_arguments(arguments, message):
    for function in (jops.from_sequences, jops.shapes.from_sequences):
        with pytest.raises(JopsError, match=f"from_sequences: .*{message}"):
            function(*arguments)


def test_from_sequences_accepts_abstract_values_only_in_shape_rule():
    types = [jax.ShapeDtypeStruct((length, 2), "int8") for length in (3, 1)]
    assert [x.shape for x in jops.shapes.from_sequences(types, count=4)] == [(4, 2), (4,)]
    with pytest.raises(JopsError, match="outside jax"):
        jax.eval_shape(jops.from_sequences, types)


@pytest.mark.parametrize("batch", [[[], []], [[1], []], [np.int64([3]), np.float32([])]])
def test_from_sequences_converts_to_dtype(batch):
    flat, _ = jops.from_sequences(batch, 3, dtype="int32")
    assert_trees_equal(flat, np.int32([*batch[0], 0, 0, 0][:3]))
    with pytest.raises(JopsError, match="from_sequences: sequences contains 300"):
        jops.from_sequences([[300]], dtype="uint8")
