import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bcr_core.errors import InputError
from bcr_core.images.boxes import Box, compute_coverage, parse_boxes, rescale_boxes
from bcr_core.images.regions import rasterise_regions
from bcr_core.models.views import View, Views, build_raster_cells

SIZE = (60, 40)
sizes = st.tuples(st.integers(16, 200), st.integers(16, 200))


@st.composite
def generate_boxes(draw, size):
    (x0, x1), (y0, y1) = (sorted(draw(st.sets(st.integers(0, side), min_size=2, max_size=2))) for side in size)
    return Box(x0, y0, x1, y1)


@pytest.mark.parametrize(
    "raw_value",
    ["1,2,30,20", " 1, 2, 30, 20 ", "1 2 30 20", "[1.2,2,29.6,20]", (1, 2, 30, 20), ["1", "2", "30", "20"]]
    + [np.array([1, 2, 30, 20]), np.float32([1, 2, 30, 20]), list(np.int64([1, 2, 30, 20]))]
    + [torch.tensor([1.0, 2, 30, 20], requires_grad=True), list(torch.tensor([1, 2, 30, 20]))],
)
def test_parse_boxes_accepts_strings_and_arrays(raw_value):
    assert parse_boxes([raw_value], SIZE) == parse_boxes(raw_value, SIZE) == [Box(1, 2, 30, 20)]


@pytest.mark.parametrize(
    ("raw_value", "cause"),
    [
        ([], "no box"),
        (["1,2,3"], "four numbers"),
        (["1,2,nan,4"], "four numbers"),
        (["5,5,5,9"], "no area"),
        (["70,0,90,9"], "outside"),
        (["0,0,30,40", "30,0,60,40"], "whole photo"),
        (["0.1,0.1,0.6,0.9"], "fractions"),
        ([[0.3, 0.2, 1.002, 0.9]], "fractions"),
        ([[-0.01, 0.2, 0.5, 1.2]], "fractions"),
        ([[0.5, 0.5, 0.2, 0.3]], "fractions"),
        (["0,0,1,1"], "fractions"),
        ([[30, 20, 10, 5]], "x, y, width, height.*here 30,20,40,25"),
        ([[30, 2, 10, 25]], "x, y, width, height.*here 30,2,40,27"),
        ([[50, 35, 20, 10]], "ends before it starts"),
        (np.zeros((0, 4)), "no box"),
        (np.ones((2, 5)), "four numbers"),
        (7, "four numbers"),
        (["1,1,3,3"] * 33, "at most 32"),
    ],
)
def test_parse_boxes_rejects_invalid_box(raw_value, cause):
    with pytest.raises(InputError, match=cause):
        parse_boxes(raw_value, SIZE)


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_parse_boxes_splits_2d_array(array):
    boxes = parse_boxes(array([[1, 2, 30, 20], [5, 5, 9, 9]]), SIZE)
    assert boxes == [Box(1, 2, 30, 20), Box(5, 5, 9, 9)] and type(boxes[0].x0) is int


def test_parse_boxes_clips_to_image():
    assert parse_boxes(["-5,30,20,99"], SIZE) == [Box(0, 30, 20, 40)]


@given(st.lists(generate_boxes(SIZE), min_size=1, max_size=4), generate_boxes(SIZE))
def test_covered_fraction_matches_pixel_count(boxes, region):
    assert compute_coverage(boxes, region) == pytest.approx(
        rasterise_regions(boxes, SIZE)[rasterise_regions([region], SIZE)].mean()
    )


@given(generate_boxes(SIZE), sizes)
def test_rescaled_box_contains_original(box, new_size):
    (scaled,) = rescale_boxes([box], SIZE, new_size)
    assert scaled.area > 0 and compute_coverage(rescale_boxes([scaled], new_size, SIZE), box) == 1


@given(generate_boxes(SIZE), st.integers(-8, 20))
def test_roi_selects_patches_that_overlap_box(box, left):
    view = View.resize_image(SIZE, (120, 80)).with_window(left, 0, 80)
    doubled = rasterise_regions([Box(*(2 * edge for edge in box))], (120, 80))
    expected = [
        doubled[r * 16 : r * 16 + 16, max(0, left + c * 16) : left + c * 16 + 16].any()
        for r in range(5)
        for c in range(5)
    ]
    assert Views(None, [view], build_raster_cells(5, cls=True), 16, "").get_roi_mask([box])[0].tolist() == [
        False,
        *expected,
    ]
