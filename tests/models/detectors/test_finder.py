import numpy as np
import pytest
import zxingcpp
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from bcr_core.errors import InputError, LoadError
from bcr_core.images.boxes import Box, compute_coverage
from bcr_core.images.regions import Mask, rasterise_regions
from bcr_core.models.detectors import faces, ocr
from bcr_core.models.detectors.finder import build_region, check_findable, find_regions
from tests.face_detector import FACE_COLOUR, face_detector  # noqa: F401
from tests.text_images import draw_barcode, draw_text


def test_small_and_large_faces_of_a_large_image_are_found_once(face_detector):  # noqa: F811
    image = Image.new("RGB", (4000, 3000), "grey")
    expected = [Box(100, 2900, 132, 2940), Box(600, 200, 800, 440), Box(1500, 500, 3300, 2700)]
    for box in expected:
        image.paste(FACE_COLOUR, box)
    regions = find_regions(image, "face")
    assert [compute_coverage([region], box) for region, box in zip(regions, expected, strict=True)] == [1, 1, 1]
    assert all(region.area < 2.5 * box.area for region, box in zip(regions, expected, strict=True))


def test_unavailable_face_model_names_the_path_variable(tmp_path, monkeypatch):
    def fail_download(local_files_only):
        raise OSError

    monkeypatch.delenv(faces.PATH_VARIABLE, raising=False)
    monkeypatch.setattr(faces, "_download_model", fail_download)
    faces._load_cached_detector.cache_clear()
    with pytest.raises(LoadError, match="Cannot fetch.*BCR_FACE_MODEL"):
        check_findable("face", None)
    (tmp_path / "model.onnx").write_text("not a model")
    monkeypatch.setenv(faces.PATH_VARIABLE, str(tmp_path / "model.onnx"))
    with pytest.raises(LoadError, match="Cannot open.*model.onnx"):
        check_findable("face", None)


def draw_linear_barcode():
    barcode = zxingcpp.create_barcode("12345678", zxingcpp.BarcodeFormat.Code128)
    image = Image.new("RGB", (400, 400), "white")
    image.paste(Image.fromarray(np.asarray(zxingcpp.write_barcode_to_image(barcode))).resize((300, 90)), (50, 150))
    return image


@pytest.mark.parametrize("degrees", [0, 35])
@pytest.mark.parametrize(("name", "draw"), [("text", draw_text), ("code", draw_barcode), ("code", draw_linear_barcode)])
def test_regions_contain_all_ink_at_any_rotation(name, draw, degrees, monkeypatch):
    monkeypatch.setattr(ocr, "LOCATE_MIN_SIDE", 0)
    image = draw().rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
    (region,) = find_regions(image, name)
    is_inside = rasterise_regions([region], image.size)
    assert isinstance(region, Mask) == bool(degrees) and not is_inside.all()
    assert is_inside[np.asarray(image.convert("L")) < 100].all()


@pytest.mark.parametrize(("name", "hint"), [("tattoo", "--find text"), ("woman", "--find 'person'")])
def test_name_outside_the_vocabulary_of_detr_names_other_detectors(name, hint):
    with pytest.raises(InputError, match=f"owlv2 or grounding-dino.*{hint}"):
        check_findable(name, "detr")
    check_findable(name, "owlv2")
    check_findable("dog", "detr")


@given(st.lists(st.tuples(st.integers(-20, 80), st.integers(-20, 80)), min_size=4, max_size=4))
def test_region_contains_each_vertex_inside_the_image(vertices):
    region = build_region(np.array(vertices), 0.2, (60, 50))
    is_inside = rasterise_regions([region] if region else [], (60, 50))
    assert all(is_inside[y, x] for x, y in vertices if 0 <= x < 60 and 0 <= y < 50)
