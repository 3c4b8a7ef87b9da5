"""Stride algebra against enumerated storage indices."""

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jops
from jops._common.layout import Layout
from tests import oracle


@settings(max_examples=600)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(-12, 12)), max_size=4).map(Layout.from_axes))
@example(Layout((3, 2), (2, 3)))
def test_layout_properties_match_enumerated_indices(layout):
    offset = layout.negative_extent if layout.size else 0
    indices = oracle.as_strided(np.arange(layout.extent), *layout, offset)
    unique_count = len(np.unique(indices))
    actual = jops.explain(*layout, offset)
    assert actual.required_storage == indices.max(initial=-1) + 1
    assert actual.overlaps == (unique_count < indices.size)
    assert actual.gaps == (unique_count < actual.required_storage)
    assert actual.contiguous == np.array_equal(indices.ravel(), np.arange(indices.size))


def test_overlap_search_does_not_enumerate_large_layouts():
    assert not Layout((10**5, 10**5), (10**5 + 1, 10**5)).has_overlap()
    assert Layout((10**5 + 1, 10**5 + 2), (10**5 + 1, 10**5)).has_overlap()
