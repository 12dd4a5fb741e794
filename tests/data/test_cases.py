import json

import numpy as np
import pytest
from PIL import Image

from bcr_core.data.cases import CaseSource, SamplingRules, load_cases, sample_cases
from bcr_core.data.jsonl import serialise_case
from bcr_core.errors import InputError
from bcr_core.images.boxes import Point
from bcr_core.images.regions import rasterise_regions
from tests.conftest import make_image

LINE = '{"image": "a.png", "object": "The Cats", "boxes": [[1, 2, 30, 40]]}'


def write_coco(directory, images, size=(100, 100)):
    """Write COCO's archive layout. `images` has a list of (category, [x, y, width, height], iscrowd) per image.

    Each segmentation is the upper left half of its box.
    """
    (directory / "val2017").mkdir(parents=True)
    (directory / "annotations").mkdir()
    names = [*sorted({name for image in images for name, *_ in image}), "0"]  # exporters add such an unused one
    data = {"categories": [{"id": n, "name": name} for n, name in enumerate(names)], "images": [], "annotations": []}
    for id, image in enumerate(images):
        make_image(*size, seed=id).save(directory / "val2017" / f"{id}.jpg")
        data["images"].append({"id": id, "file_name": f"{id}.jpg", "width": size[0], "height": size[1]})
        for name, (x, y, width, height), crowd in image:
            annotation = {"image_id": id, "category_id": names.index(name), "bbox": [x, y, width, height]}
            segmentation = [[x, y, x + width, y, x, y + height]]
            data["annotations"].append({**annotation, "iscrowd": crowd, "segmentation": segmentation})
    path = directory / "annotations" / "instances_val2017.json"
    path.write_text(json.dumps(data))
    return path


def write_voc(path, objects, filename="", size=(64, 64)):
    """`objects`: (name, 0-based box) pairs, written with VOC's 1-based minima."""
    parts = [f"<filename>{filename}</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>"]
    for name, (x0, y0, x1, y1) in objects:
        corners = x0 + 1, y0 + 1, x1, y1
        edges = "".join(f"<{tag}>{n}</{tag}>" for tag, n in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True))
        parts.append(f"<object><name>{name}</name><bndbox>{edges}</bndbox></object>")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"<annotation>{''.join(parts)}</annotation>")


def write_lines(path, entries):
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path


def read_regions(case):
    return case.load_inputs()[1].regions


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
def test_invalid_line_rejects_batch_and_is_skipped_in_sample(tmp_path, encoding, suffix):
    path = tmp_path / f"cases{suffix}"
    path.write_bytes(f"{LINE}\r\n\r\n{{oops\r\n{LINE}\r\n".encode(encoding))
    with pytest.raises(InputError, match="line 3: It is not valid JSON"):
        load_cases(CaseSource(path))
    case_list = sample_cases(CaseSource(path), SamplingRules())
    assert [(c.location, c.image, c.object) for c in case_list.cases] == [
        (f"line {n}", tmp_path / "a.png", "cat") for n in (1, 4)
    ]
    assert [skip.location for skip in case_list.skips] == ["line 3"]


@pytest.mark.parametrize("key", ["bbox", "segmentation"])
def test_unknown_key_is_named_in_error(tmp_path, key):
    path = write_lines(tmp_path / "cases.jsonl", [{**json.loads(LINE), key: [[1, 2, 3, 4]]}])
    with pytest.raises(InputError, match=f'unknown key "{key}"'):
        load_cases(CaseSource(path))


def test_all_region_kinds_round_trip(tmp_path):
    make_image(20, 20).save(tmp_path / "a.png")
    square = np.zeros((20, 20), bool)
    square[5:10, 2:8] = True
    Image.fromarray(square).save(tmp_path / "mask.png")
    entries = [
        {"box": [2, 5, 8, 10]},
        {"mask": "mask.png"},
        {"mask": [[2, 5, 8, 5, 8, 10, 2, 10]]},
        {"mask": {"size": [20, 20], "counts": [45, *[5, 15] * 5, 5, 250]}},
        {"point": [3, 6]},
    ]
    path = write_lines(tmp_path / "cases.jsonl", [{"image": "a.png", **entry} for entry in entries])
    *region_cases, point_case = cases = load_cases(CaseSource(path)).cases
    assert len(region_cases) == 4 and all(
        (rasterise_regions(read_regions(case), (20, 20)) == square).all() for case in region_cases
    )
    assert (point_case.object, point_case.load_inputs()[1].points) == (None, [Point(3, 6)])

    (tmp_path / "run").mkdir()
    (tmp_path / "run/again.jsonl").write_text("".join(serialise_case(case, tmp_path / "run") for case in cases))
    reloaded = load_cases(CaseSource(tmp_path / "run/again.jsonl")).cases
    assert [case.identity for case in reloaded] == [case.identity for case in cases]
    before = cases[1].identity
    Image.fromarray(square.T).save(tmp_path / "mask.png")
    assert cases[1].identity != before


def test_sample_cases_counts_exclusions(tmp_path):
    good = ("dog", [10, 20, 30, 40], 0)
    crowd = ("dog", [0, 0, 9, 9], 1)
    small = ("dog", [1, 1, 5, 5], 0)
    source = CaseSource(write_coco(tmp_path, [[good], [good, crowd], [good] * 4, [small], [], [("cat", good[1], 0)]]))
    sample = sample_cases(source, SamplingRules(categories=("dog",)))
    assert [(case.image.name, read_regions(case)) for case in sample.cases] == [("0.jpg", [(10, 20, 40, 60)])]
    reasons = ["crowd", "many instances", "area out of range", "no annotation", "other category"]
    assert sample.excluded == dict.fromkeys(reasons, 1)
    assert len(load_cases(source).cases) == 9


def test_masks_option_uses_coco_segmentations(tmp_path):
    path = write_coco(tmp_path, [[("dog", [10, 20, 40, 40], 0)]])
    (case,) = sample_cases(CaseSource(path, masks=True), SamplingRules()).cases
    pixels = rasterise_regions(read_regions(case), (100, 100))
    assert pixels[22, 12] and not pixels[58, 48] and pixels.sum() == pytest.approx(800, rel=0.05)
    assert json.loads(serialise_case(case, tmp_path))["masks"] == [[[10, 20, 50, 20, 10, 60]]]


def test_sampling_is_seeded_and_prefix_stable(tmp_path):
    source = CaseSource(write_coco(tmp_path, [[("dog", [0, 0, 50, 50], 0), ("cat", [9, 9, 50, 50], 0)]] * 12))
    few, more, other = (
        sample_cases(source, SamplingRules(seed, limit)).cases for seed, limit in ((0, 4), (0, 8), (1, 4))
    )
    assert few == more[:4] != other


def test_voc_resolves_wordnet_ids(tmp_path):
    (tmp_path / "Data/val").mkdir(parents=True)
    make_image(64, 64).save(tmp_path / "Data/val/a.JPEG")
    write_voc(tmp_path / "Annotations/val/a.xml", [("n01443537", (5, 6, 50, 60)), ("dog", (0, 1, "", 3))])
    (tmp_path / "Annotations/val/b.xml").write_text("<annotation>")
    sample = sample_cases(CaseSource(tmp_path / "Annotations/val"), SamplingRules())
    assert [(case.object, read_regions(case)) for case in sample.cases] == [("goldfish", [(5, 6, 50, 60)])]
    assert sorted(skip.location for skip in sample.skips) == ["a.xml, object 2", "b.xml"]


@pytest.mark.parametrize(
    ("xml", "jpg"),
    [("{}", "{}"), ("{}/labels", "{}/photos"), ("labels/{}", "photos/{}"), ("Annotations/{}", "JPEGImages/{}")],
)
def test_voc_matches_duplicate_names_to_nearest_image(tmp_path, xml, jpg):
    days = ("day1", "day2", "day3")
    for day in days:
        write_voc(tmp_path / xml.format(day) / "0001.xml", [("dog", (5, 6, 50, 60))], "0001.jpg")
    images = [tmp_path / jpg.format(day) / "0001.jpg" for day in days[:2]]
    for image in images:
        image.parent.mkdir(parents=True, exist_ok=True)
        image.touch()
        image.with_suffix(".png").touch()
    *present, missing = (case.image for case in load_cases(CaseSource(tmp_path)).cases)
    assert present == images and not missing.exists()


def test_voc_rejects_ambiguous_image(tmp_path):
    write_voc(tmp_path / "a.xml", [("dog", (5, 6, 50, 60))])
    for directory in ("x", "y"):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "a.jpg").touch()
    with pytest.raises(InputError, match="could both be its photo"):
        load_cases(CaseSource(tmp_path))


def test_list_without_cases_is_rejected(tmp_path):
    path = tmp_path / "cases.jsonl"
    path.write_text("image,object\n")
    with pytest.raises(InputError, match="line 1"):
        load_cases(CaseSource(path))
