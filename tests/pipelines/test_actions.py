import io

import numpy as np
import pytest
from PIL import Image

from bcr_core import InputError, conceal
from bcr_core.images import covers
from bcr_core.images.boxes import Box
from bcr_core.images.io import encode_image
from bcr_core.images.regions import Mask
from bcr_core.models.detectors import objects, segmenter
from tests.conftest import make_image
from tests.face_detector import FACE_COLOUR, face_detector  # noqa: F401
from tests.text_images import BARCODE_BOX, TEXT_BOX, draw_barcode, draw_text

FACE_BOX = Box(160, 120, 200, 170)


def draw_face(image):
    image.paste(FACE_COLOUR, FACE_BOX)
    return image


@pytest.mark.parametrize("style", ["fill", "solid", "pixelate"])
@pytest.mark.parametrize(("draw", "box"), [(draw_text, TEXT_BOX), (draw_barcode, BARCODE_BOX)])
def test_cover_is_hidden_and_fails_its_check_if_it_changes_nothing(draw, box, style, monkeypatch):
    result = conceal(draw(), box, action="cover", cover_style=style)
    assert (result.verdict, result.model, result.steps, result.covered) == ("hidden", "none", 0, ["region"])
    assert result.to_dict()["targets"][0]["action"] == "cover"
    monkeypatch.setattr(covers, "cover_regions", lambda image, regions, style: image)
    result = conceal(draw(), box, action="cover", cover_style=style)
    assert result.verdict == "partly hidden" and result.evidence[0].answer in ("KX47PLM", "WIFI:S:home;P:hunter2;;")


@pytest.mark.parametrize(("style", "expected"), [("fill", "hidden"), ("pixelate", "partly hidden")])
def test_face_that_is_detected_through_pixelation_is_not_hidden(face_detector, style, expected):  # noqa: F811
    result = conceal(draw_face(draw_text("")), find="Faces", cover_style=style)
    assert (result.verdict, [cell.judge for cell in result.grid]) == (expected, ["face detector"])


def test_search_without_a_match_is_not_seen():
    result = conceal(draw_text(), find="QR code")
    assert (result.verdict, result.targets, result.summary) == ("not seen", [], "No code was found.")


def test_covering_precedes_perturbing_at_the_output_size(always_yes_model, monkeypatch):
    class FixedDetector:
        def locate_objects(self, image, name):
            return [Box(150, 100, 250, 200)]

        def has_class(self, name):
            return False

    monkeypatch.setattr(objects, "_load_cached_detector", lambda name: FixedDetector())
    monkeypatch.setattr(segmenter, "segment_box", lambda image, box: Mask.from_pixels(np.ones((60, 60)), box[:2]))
    options = {"model": always_yes_model, "reach": "model", "steps": 1, "max_side": 128}
    result = conceal(draw_barcode(), find=["code", "dog"], cover_style="solid", **options)
    code, dog = result.targets
    assert (code.action, code.verdict, dog.action, dog.boxes) == ("cover", "hidden", "perturb", [(75, 50, 105, 80)])
    assert result.verdict == dog.verdict != "hidden" and result.steps == 1
    pixels = np.asarray(result.image)
    assert pixels.shape == (128, 128, 3) and not pixels[62:108, 17:63].any()
    assert (pixels[50:80, 75:105] != 200).any() and (pixels[:45] == 200).all()


@pytest.mark.parametrize(
    ("source_format", "options", "expected"),
    [
        ("JPEG", {"find": "code"}, "JPEG"),
        ("WEBP", {"find": "code"}, "JPEG"),
        ("PNG", {"find": "code"}, "PNG"),
        ("JPEG", {"box": TEXT_BOX}, "PNG"),
        ("PNG", {"find": "code", "quality": 60}, "JPEG"),
        ("JPEG", {"find": "code", "format": "WebP"}, "WEBP"),
    ],
)
def test_output_format(source_format, options, expected):
    result = conceal(encode_image(draw_barcode(), source_format), action="cover", **options)
    assert Image.open(io.BytesIO(result.data)).format == expected


def test_default_quality_decreases_until_the_file_is_at_most_twice_its_source():
    source = encode_image(make_image(400, 300), "WEBP", 75)
    assert (
        len(conceal(source, find="code").data) <= 2 * len(source) < len(conceal(source, find="code", quality=85).data)
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"action": "blur"}, "perturb, cover"),
        ({"cover_style": "blur"}, "fill, solid, pixelate"),
        ({"action": "perturb", "cover_style": "solid"}, "--action cover"),
        ({"format": "gif"}, "png, jpeg or webp"),
        ({"format": "png", "quality": 80}, "lossless"),
        ({"format": "png", "out": "a.jpg"}, "disagree"),
        ({"quality": 0}, "1 to 100"),
        ({"max_side": 2}, "at least 16"),
        ({"find": "dog and cat"}, "--find 'dog' --find 'cat'"),
        ({"dry_run": True}, "pass paths"),
    ],
)
def test_invalid_options(options, cause):
    with pytest.raises(InputError, match=cause):
        conceal(draw_barcode(), **{"find": "code", **options})
