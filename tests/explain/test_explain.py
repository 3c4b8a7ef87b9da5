"""The output of `explain`, parsed from its HTML and compared with enumerated storage indices."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jops
from jops._common.layout import Layout
from jops._explain.pictures import _GREY, count_reads

axes = st.tuples(st.sampled_from([1, 2, 3, 7, 20]), st.sampled_from([0, 1, 1, 2, 3, 7, 20, 45, -1, -3, -40]))
layouts = st.lists(axes, max_size=3).map(Layout.from_axes)


def render_html(*arguments, **options):
    return jops.explain(*arguments, **options)._repr_html_()


def compute_expected_reads(layout, offset, storage_size):
    indices = offset + sum(np.ix_(*(np.arange(size) * stride for size, stride in layout.axes)))
    return np.bincount(np.ravel(indices), minlength=storage_size)


def parse_panels(html):
    return ElementTree.fromstring(html).findall("svg")


def list_labels(panel):
    return [text.text for text in panel.iter("text")]


def list_read_counts(panel):
    return [text.text for text in panel.iter("text") if text.get("fill") == "#111"]


@given(layouts, st.integers(0, 5), st.integers(1, 9))
def test_count_reads_is_exact(layout, padding, bin_width):
    offset = layout.negative_extent + padding
    edges = list(range(0, padding + layout.extent + 2 * bin_width, bin_width))
    expected = compute_expected_reads(layout, offset, edges[-1]).reshape(-1, bin_width).sum(1)
    assert count_reads(layout, offset, edges) == expected.tolist()


@pytest.mark.parametrize("layout", [((20, 4), (4, 1)), ((20, 3), (4, 1)), ((2, 30), (20, 1)), ((40,), (2,)), ((), ())])
def test_boxes_are_grey_if_unread_and_underlined_if_shared(layout):
    styles = re.findall(r'<span style="(display[^"]*)">', render_html(*layout, 2, storage=90))[:90]
    reads = compute_expected_reads(Layout(*layout), 2, 90)
    assert [_GREY in style for style in styles] == (reads == 0).tolist()
    assert ["box-shadow" in style for style in styles] == (reads > 1).tolist()


@given(layouts)
def test_grey_bins_are_not_read(layout):
    offset = layout.negative_extent + 50
    storage_size = layout.extent + 100
    overview = parse_panels(render_html(*layout, offset, storage=storage_size))[0]
    grey_rects = [rect for rect in overview.iter("rect") if rect.get("fill") == _GREY]
    read_centres = (np.flatnonzero(compute_expected_reads(layout, offset, storage_size)) + 0.5) * 600 / storage_size
    assert grey_rects
    for rect in grey_rects:
        left = float(rect.get("x"))
        right = left + float(rect.get("width"))
        # A rectangle is at least one pixel wide, and the next one is drawn over it.
        assert not ((left + 0.1 < read_centres) & (read_centres < right - 1)).any()


def test_frames_show_overlap_and_storage_end():
    html = render_html((2998, 400), (160, 1), storage=480_000)
    _, first_rows, last_rows = parse_panels(html)
    assert "2998 rows of 400 cells" in html
    assert "start 160 apart and share 240 cells" in html
    assert list_read_counts(first_rows)[:5] == ["1", "2", "3", "2", "3"]
    assert list_read_counts(last_rows)[-3:] == ["3", "2", "1"]
    assert {"[2997, :]", "storage ends at 480000", "0"} <= set(list_labels(last_rows))


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        (((12, 7, 512, 64), (131072, 16384, 64, 1)), ["84 rows of 32768", "share 16384 cells", "[11, 6, :, :]"]),
        (((300, 200), (1, 300)), ["200 rows of 300 cells", "share no cells", "[:, 199]"]),
        (((30, 20), (-10, -1), 309), ["read backwards", "going backwards, and share 10 cells"]),
        (((50, 200), (0, 1)), ["are the same cells", ">50</text>"]),
        (((50, 5), (4, 2)), ["5 cells, 2 apart", "share 3 cells"]),
        (((50, 5), (4, 3)), ["share no cells"]),
        (((), (), 500), ["1 row of 1 cell"]),
        (((10**6, 10**6), (1, 1)), ["too many to count"]),
    ],
)
def test_row_description_contains_phrases(arguments, phrases):
    html = render_html(*arguments)
    assert [phrase for phrase in phrases if phrase not in html] == []


@pytest.mark.parametrize("storage", [None, 0, 10, 10**15])
@pytest.mark.parametrize(
    "layout",
    [((0, 5), (5, 1)), ((3, 3), (2**70, 2**71)), ((10**6, 10**3, 10**3), (10**6, 1, 10**3)), ((9, 40), (7, 3))],
)
def test_html_is_small_and_well_formed(layout, storage):
    html = render_html(*layout, storage=storage)
    assert ElementTree.fromstring(html).tag == "div"
    assert len(html) < 80_000


def test_small_layout_shows_every_element():
    html = render_html((2, 3), (2, 1), storage=4)
    assert "does NOT fit" in html
    assert "dashed #d00" in html
    assert html.count(">2</span>") == 3


def test_large_layout_is_abridged():
    explanation = jops.explain((10**6, 10**3, 10**3), (10**6, 1, 10**3))
    assert str(10**12 - 1) in repr(explanation)
    assert len(repr(explanation).splitlines()) < 20
    assert len(explanation._repr_html_()) < 80_000


def test_overlap_search_raises_at_work_limit():
    stride = np.random.default_rng(0).integers(10**12, 2 * 10**12, 8) * 1000 + np.arange(8) ** 3
    with pytest.raises(ValueError, match=r"explain: .*exceeded its work limit"):
        jops.explain((20,) * 8, stride)


def test_overlap_search_accepts_strides_beyond_64_bits():
    assert jops.explain((3, 3), (2**70, 2**71)).overlaps
    assert not jops.explain((3, 2), (2**71, 3 * 2**70)).overlaps
