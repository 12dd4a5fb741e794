"""Hand-written lists and annotation tools' exports are read completely or rejected."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bcr_core.data.annotations import rotate_box
from bcr_core.data.cases import CaseSource, load_cases
from bcr_core.errors import InputError
from tests.conftest import make_image
from tests.data.test_cases import read_regions

BOX = (10, 20, 30, 60)


@pytest.fixture
def load(tmp_path):
    """Return a function that writes a file next to the 100 x 80 image park.png and loads its cases."""
    make_image(100, 80).save(tmp_path / "park.png")

    def write_and_load(name, text, masks=False):
        (tmp_path / name).write_text(text)
        return load_cases(CaseSource(tmp_path if name.endswith(".xml") else tmp_path / name, masks=masks))

    return write_and_load


def build_lines(second_line):
    return '{"image": "park.png", "box": [1, 2, 8, 9]}\n' + second_line


def build_coco(image=(), annotation=(), extra_images=()):
    image = {"id": 1, "file_name": "park.png", "width": 100, "height": 80, **dict(image)}
    annotation = {"image_id": 1, "category_id": 1, "bbox": [10, 20, 20, 40], **dict(annotation)}
    images = [image, *({**image, **extra_image} for extra_image in extra_images)]
    return json.dumps({"images": images, "categories": [{"id": 1, "name": "dog"}], "annotations": [annotation]})


def build_bndbox(xmin, ymin, xmax, ymax):
    return f"<bndbox><xmin>{xmin}</xmin><ymin>{ymin}</ymin><xmax>{xmax}</xmax><ymax>{ymax}</ymax></bndbox>"


@pytest.mark.parametrize(
    "line",
    [
        '{"Image": "park.png", " BOX": [10, 20, 30, 60]}',
        '{"image": "Park.PNG", "box": [10, 20, 30, 60]}',
        '{"image": "park.png", "box": ["10", "20", "30", "60"]}',
    ],
)
def test_line_variants_resolve_to_same_image(load, line):
    first, second = load("cases.jsonl", build_lines(line)).cases
    assert first.image.samefile(second.image) and read_regions(second) == [BOX]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"image": "park.png", "box": [10, 20, 30, 60],}', "not valid JSON"),
        ('{"image": "park.png", "box": [1, 2, 3, 4], "box": [5, 6, 7, 8]}', 'duplicate key "box"'),
        ('{"image": "park.png", "box": [1, 2, 3, 4], "Box": [5, 6, 7, 8]}', 'duplicate key "box"'),
        ('{"photo": "park.png", "box": [10, 20, 30, 60]}', '"image"'),
        ('{"image": "", "box": [10, 20, 30, 60]}', '"image"'),
        ('{"image": "album\\tpark.png", "box": [10, 20, 30, 60]}', "control character"),
        ('{"image": "prak.png", "box": [10, 20, 30, 60]}', "may mean"),
        ('{"image": "album/park.jpg", "box": [10, 20, 30, 60]}', "may mean"),
    ],
)
def test_unattributable_line_rejects_list(load, line, cause):
    with pytest.raises(InputError, match=f"line 2: .*{cause}"):
        load("cases.jsonl", build_lines(line))


def test_skipped_line_records_its_image(load):
    case_list = load("cases.jsonl", build_lines('{"image": "PARK.png", "bbox": [10, 20, 30, 60]}'))
    assert case_list.skips[0].image.samefile(case_list.cases[0].image)


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize(
    ("image", "annotation"),
    [
        ({"file_name": "../../label-studio/media/upload/1/park.png"}, {"segmentation": []}),
        ({"file_name": "/data/upload/1/0a1b2c3d-park.png"}, {}),
        ({"file_name": "/data/local-files/?d=album%5Cx/park.png"}, {}),
        ({"file_name": "C:\\album\\Park.PNG"}, {}),
        ({}, {"image_id": "1", "bbox": ["10", "20", "20.0", "40"]}),
        ({}, {"bbox": [0, 30, 40, 20], "attributes": {"rotation": 90.0}}),
        ({}, {"iscrowd": 1, "segmentation": {"size": [80, 100], "counts": [820, *[40, 40] * 19, 40, 5620]}}),
    ],
)
def test_coco_exports_yield_annotated_region(load, image, annotation, masks):
    (case,) = load("coco.json", build_coco(image, annotation), masks).cases
    (region,) = read_regions(case)
    assert getattr(region, "box", region) == BOX


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (build_coco({"width": 80, "height": 100}), "EXIF"),
        (build_coco(annotation={"image_id": 2}), "image_id.*any photo"),
        (build_coco(annotation={"angle": 0.5}), "rotation"),
        (build_coco(extra_images=[{"file_name": "other.png"}]), "image id 1"),
        (build_coco(extra_images=[{"id": 2, "file_name": "upload/park.png"}]), "and another one"),
        (build_coco()[:-1] + ', "annotations": []}', 'duplicate key "annotations"'),
    ],
)
def test_ambiguous_coco_export_is_rejected(load, text, cause):
    with pytest.raises(InputError, match=cause):
        load("coco.json", text).cases[0].load_inputs()


@pytest.mark.parametrize(
    "body",
    [
        build_bndbox(11, 21, 30, 60),
        build_bndbox(11, 31, 30, 60) + f"<part><name>head</name>{build_bndbox(15, 21, 25, 35)}</part>",
        build_bndbox(1, 31, 40, 50)
        + "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>",
    ],
)
def test_voc_box_is_one_based_and_inclusive(load, body):
    size = "<size><width>100</width><height>80</height></size>"
    (case,) = load("Park.xml", f"<annotation>{size}<object><name>dog</name>{body}</object></annotation>").cases
    assert read_regions(case) == [BOX]


@pytest.mark.parametrize("text", ["<annotation>", "<annotations><image/></annotations>"])
def test_unparsable_voc_file_rejects_list(load, text):
    with pytest.raises(InputError, match="any photo"):
        load("park.xml", text)


@given(st.floats(-360, 360))
def test_rotate_box_keeps_center_and_never_shrinks(degrees):
    x0, y0, x1, y1 = rotate_box(BOX, degrees)
    assert (x0 + x1, y0 + y1) == pytest.approx((40, 80)) and (x1 - x0) * (y1 - y0) > 799.99
