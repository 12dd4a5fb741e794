import json

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFilter
from pycocotools import mask as coco

from bcr_core.errors import InputError
from bcr_core.images.masks import read_mask
from bcr_core.images.regions import Mask, rasterise_regions
from tests.conftest import make_image
from tests.images.test_io import encode_to_bytes

SIZE = (120, 80)
WHITE = Image.new("L", SIZE)
ImageDraw.Draw(WHITE).ellipse((30, 10, 90, 60), fill=255)
OBJECT = np.asarray(WHITE) > 0
LABELS = OBJECT + 2 * rasterise_regions([(100, 60, 112, 72)], SIZE).astype(np.uint8)
RLE = coco.encode(np.asfortranarray(OBJECT.astype(np.uint8)))


def add_alpha(image, alpha):
    image.putalpha(alpha)
    return image


def build_palette_image(indices, palette):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(palette)
    return image


def encode_rotated_mask():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode_to_bytes(WHITE.transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif)


def compute_run_lengths():
    edges = np.flatnonzero(np.diff(OBJECT.T.ravel())) + 1
    return np.diff([0, *edges, OBJECT.size]).tolist()


LOSSLESS_SOURCES = {
    "white on black": encode_to_bytes(WHITE, "PNG"),
    "one bit": encode_to_bytes(WHITE.convert("1"), "PNG"),
    "opaque RGBA": encode_to_bytes(WHITE.convert("RGBA"), "PNG"),
    "zeros and ones": encode_to_bytes(Image.fromarray(OBJECT.astype(np.uint8)), "PNG"),
    "16 bits": encode_to_bytes(Image.fromarray(OBJECT.astype(np.uint16) * 1000), "PNG"),
    "blue on black": Image.fromarray(OBJECT[..., None] * np.uint8([0, 0, 200])),
    "cut-out": encode_to_bytes(add_alpha(make_image(*SIZE), WHITE), "PNG"),
    "faint black brush": encode_to_bytes(add_alpha(Image.new("RGB", SIZE), WHITE.point(lambda v: v // 3)), "PNG"),
    "palette": encode_to_bytes(build_palette_image(OBJECT, [0, 0, 0, 128, 0, 0]), "PNG"),
    "palette, white first": encode_to_bytes(build_palette_image(~OBJECT, [255, 255, 255, 0, 0, 0]), "GIF"),
    "labels": Image.fromarray((OBJECT * np.where(np.arange(120) < 60, 1, 15)).astype(np.uint8)),
    "EXIF rotation": encode_rotated_mask(),
    "booleans": OBJECT,
    "probabilities": OBJECT * 0.9 + 0.05,
    "logits": torch.tensor(OBJECT * 12.0 - 9)[None],
    "nested lists": OBJECT.tolist(),
    "RLE": RLE,
    "RLE as text": {**RLE, "counts": RLE["counts"].decode()},
    "uncompressed RLE": {"size": [80, 120], "counts": compute_run_lengths()},
    "a mask": Mask.from_pixels(OBJECT),
}


@pytest.mark.parametrize("kind", LOSSLESS_SOURCES)
def test_read_mask_decodes_lossless_sources(kind):
    assert read_mask(LOSSLESS_SOURCES[kind], SIZE) == Mask.from_pixels(OBJECT)


@pytest.mark.parametrize(
    "data",
    [encode_to_bytes(WHITE, format, quality=quality) for format in ("JPEG", "WEBP") for quality in (20, 60, 95)]
    + [encode_to_bytes(WHITE.filter(ImageFilter.GaussianBlur(3)), "PNG")],
    ids=range(7),
)
def test_read_mask_excludes_noise_and_soft_edges(data):
    assert (rasterise_regions([read_mask(data, SIZE)], SIZE) != OBJECT).mean() < 0.01


ENCODERS = {
    "PNG": lambda image: encode_to_bytes(image, "PNG"),
    "JPEG": lambda image: encode_to_bytes(image, "JPEG", quality=80),
    "WebP": lambda image: encode_to_bytes(image, "WEBP"),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(2)),
    "resized": lambda image: image.resize((60, 40), Image.Resampling.LANCZOS).resize(SIZE, Image.Resampling.LANCZOS),
}


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("box", [(100, 60, 112, 72), (88, 25, 108, 45)], ids=["separate", "adjacent"])
@pytest.mark.parametrize(
    "colors",
    [(0, 255, 100), (0, 255, 40), (30, 220, 70), ("white", "red", "#ffff80"), ("black", "lime", "navy")],
    ids=str,
)
def test_read_mask_keeps_faint_second_region(encoder, box, colors):
    background, bright, faint = colors
    image = Image.new("RGB" if isinstance(background, str) else "L", SIZE, background)
    image.paste(faint, box)
    image.paste(bright, mask=WHITE)
    second_region = rasterise_regions([box], SIZE) & ~OBJECT
    pixels = rasterise_regions([read_mask(ENCODERS[encoder](image), SIZE)], SIZE)
    assert pixels[OBJECT].mean() > 0.95 and pixels[second_region].mean() > 0.8
    assert pixels[~OBJECT & ~second_region].mean() < 0.08


@pytest.mark.parametrize("channel_count", [1, 3])
def test_read_mask_keeps_low_label_in_16_bit_png(channel_count):
    levels = np.uint16([0, 65535, 1])[LABELS]
    data = cv2.imencode(".png", np.dstack([levels] * channel_count))[1].tobytes()
    assert read_mask(data, SIZE) == Mask.from_pixels(LABELS > 0)


@pytest.mark.parametrize(
    "polygons",
    [[[10, 20, 50, 20, 50, 40, 10, 40]], [10, 20, 50, 20, 50, 40, 10, 40], [(10, 20), (50, 20), (50, 40), (10, 40)]],
)
def test_read_mask_rasterizes_polygons(polygons, tmp_path):
    (path := tmp_path / "mask.json").write_text(json.dumps({"segmentation": polygons}))
    for source in (polygons, path):
        mask = read_mask(source, SIZE)
        assert mask.box == (10, 20, 50, 40) and mask.pixels.all()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (WHITE.resize((60, 40)), "60 x 40 pixels and the photo is 120 x 80"),
        (OBJECT.T, "EXIF orientation"),
        ({**RLE, "size": [10, 10]}, "10 x 10"),
        (Image.new("L", SIZE), "empty"),
        (Image.new("RGBA", SIZE), "empty"),
        (Image.new("L", SIZE, 255), "whole photo"),
        (np.ones((80, 120)), "whole photo"),
        (WHITE.point(lambda v: 255 - v), "looks inverted"),
        (make_image(*SIZE), "looks like a photo"),
        (np.full((80, 120), np.nan), "finite numbers"),
        (b"words", "not an image"),
        ("gone.png", "No such file"),
        ([], "no polygon"),
        ([[10, 20, 50, 20, 50, 40], [1, 2, 30, 40]], "polygon 2, has fewer than 3"),
        ([[10, 20, 50, 20, 50, 40], [130, 2, 140, 2, 140, 9]], "polygon 2, encloses no pixel"),
        (Image.fromarray(~rasterise_regions([(0, 50, 40, 80)], SIZE)), "looks inverted"),
        (encode_to_bytes(Image.fromarray(OBJECT.astype(np.uint8)), "JPEG"), "JPEG file"),
        (encode_to_bytes(WHITE, "TIFF", save_all=True, append_images=[WHITE]), "several frames"),
        (build_palette_image(LABELS, [0, 0, 0, 255, 0, 0, 0, 0, 0]), "palette indices 0 and 2"),
        (LABELS.astype(int) - 1, "negative labels"),
        ([[0.1, 0.1, 0.9, 0.1, 0.5, 0.8]], "fractions"),
        ([[0, 0, 1e9, 0, 5, 50]], "far outside"),
        ({"size": [80, 120], "counts": [5, 5]}, "polygons or RLE"),
        ({**RLE, "counts": RLE["counts"][:20]}, "polygons or RLE"),
        (None, "polygons or RLE"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_mask_rejects_invalid_source(source, cause):
    with pytest.raises(InputError, match=cause):
        read_mask(source, SIZE)
