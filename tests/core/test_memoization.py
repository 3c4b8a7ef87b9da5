"""A cached shape rule still validates each new vector of lengths or ids."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jops
from jops.errors import JopsError
from tests.support import assert_trees_equal, make_data

CALLS = {
    "repeat_indices": partial(jops.repeat_indices, size=7),
    "unchecked": partial(jops.repeat_indices, size=7, check=False),
    "size from values": lambda counts: jops.shapes.repeat_indices(counts).shape,
    "repeat_interleave": partial(jops.repeat_interleave, jnp.arange(3.0), size=6),
    "pack": partial(jops.pack, jnp.asarray(make_data((3, 3))), size=7),
    "unpack": partial(jops.unpack, jnp.arange(7.0), max_length=3),
    "segment_reduce": partial(jops.segment_reduce, jnp.arange(7.0)),
    "ids": lambda ids: jops.segment_reduce(jnp.arange(3.0), segment_ids=ids, num_segments=3),
    "group_by": partial(jops.group_by, num_segments=2),
}


@pytest.mark.parametrize("name", CALLS)
@given(vectors=st.lists(st.lists(st.integers(-1, 4), min_size=3, max_size=3), min_size=2, max_size=6))
def test_cached_call_equals_uncached_call(name, vectors):
    """A NumPy vector is never cached."""
    for vector in map(np.int32, vectors):
        try:
            expected = CALLS[name](vector)
        except JopsError as error:
            with pytest.raises(type(error)) as raised:
                CALLS[name](jnp.asarray(vector))
            assert str(raised.value) == str(error)
        else:
            assert_trees_equal(CALLS[name](jnp.asarray(vector)), expected)


def test_rule_is_skipped_for_values_within_accepted_bounds(monkeypatch):
    jops.repeat_indices(jnp.array([5, 4, 0, 0]), size=11)
    monkeypatch.delattr("jops.shapes._repeat.summarize_counts")
    assert jops.repeat_indices(jnp.array([0, 1, 0, 2]), size=11).tolist() == [1, 3, 3] + [4] * 8
