import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from bcr_core import files
from bcr_core.errors import InputError, format_error
from bcr_core.images.io import encode_image, is_grey, load_image
from tests.conftest import make_image

IMAGE = make_image(96, 64)
T = Image.Transpose
STORED_TRANSPOSES = {2: T.FLIP_LEFT_RIGHT, 3: T.ROTATE_180, 4: T.FLIP_TOP_BOTTOM, 5: T.TRANSPOSE, 6: T.ROTATE_90}
STORED_TRANSPOSES |= {7: T.TRANSVERSE, 8: T.ROTATE_270}


def encode_to_bytes(image, format, **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def compute_mean_error(a, b):
    assert a.size == b.size and a.mode == "RGB"
    return np.abs(np.asarray(a, int) - np.asarray(b)).mean()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_load_image_applies_exif_orientation(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = IMAGE.transpose(STORED_TRANSPOSES[orientation]) if orientation > 1 else IMAGE
    assert (
        compute_mean_error(
            load_image(
                encode_to_bytes(stored, format, exif=exif.tobytes(), quality=95)
                if format != "TIFF"
                else encode_to_bytes(stored, format, exif=exif)
            ),
            IMAGE,
        )
        < 6
    )


def test_load_image_accepts_cmyk_with_wrong_suffix_and_unicode_name(tmp_path):
    (path := tmp_path / "é 写真 [1] 100%.png").write_bytes(encode_to_bytes(IMAGE.convert("CMYK"), "JPEG", quality=98))
    assert compute_mean_error(load_image(path), IMAGE) < 3


def test_load_image_scales_16_bit_levels():
    grey = np.asarray(IMAGE.convert("L"))
    assert (
        compute_mean_error(
            load_image(encode_to_bytes(Image.fromarray(grey.astype(np.uint16) * 257), "PNG")),
            Image.fromarray(grey).convert("RGB"),
        )
        == 0
    )


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_load_image_composites_alpha_on_white(mode):
    image = Image.new(mode, (20, 20))
    assert (
        load_image(encode_to_bytes(image, "PNG", **({"transparency": 0} if mode == "P" else {}))).getpixel((3, 3))
        == (255,) * 3
    )


def test_load_image_applies_icc_profile():
    """A profile whose red and green primaries are swapped shows stored red as green."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"gXYZ", b"rXYZ").replace(b"....", b"gXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "wide".encode("utf-16-be"))
    red, green, _ = load_image(encode_to_bytes(Image.new("RGB", (20, 20), "red"), "PNG", icc_profile=swapped)).getpixel(
        (0, 0)
    )
    assert red < 5 and green > 250


def test_load_image_returns_first_frame():
    first, second = (Image.new("RGB", (20, 20), colour) for colour in ("red", "blue"))
    assert (
        compute_mean_error(load_image(encode_to_bytes(first, "GIF", save_all=True, append_images=[second])), first) == 0
    )


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_encode_strips_metadata(format):
    exif = Image.Exif()
    exif.get_ifd(0x8825)[1] = "N"
    exif[0x010E] = "secret"
    data = encode_image(load_image(encode_to_bytes(IMAGE, "JPEG", exif=exif, comment="secret", xmp=b"secret")), format)
    assert b"secret" not in data and not Image.open(io.BytesIO(data)).getexif()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "HEIF", "AVIF", "BMP", "TIFF", "GIF"])
def test_load_image_rejects_truncated_file(format):
    data = encode_to_bytes(IMAGE, format)
    for end in (0, *range(12, 500, 3), *range(500, len(data) - 30, len(data) // 20)):
        with pytest.raises(InputError, match="truncated"):
            load_image(data[:end])


def test_load_image_rejects_heic_with_missing_tiles():
    data = encode_to_bytes(make_image(192, 128), "HEIF", tile_size=64)
    assert load_image(data + b"\xff\xff\xff\xffproprietary trailer").size == (192, 128)
    for end in (len(data) * 2 // 3, len(data) - 1):
        with pytest.raises(InputError, match="truncated"):
            load_image(data[:end])


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "HEIF"])
def test_is_grey_detects_small_colored_region(format):
    grey = IMAGE.convert("L").convert("RGB")
    assert is_grey(load_image(encode_to_bytes(grey, format))) and is_grey(
        load_image(encode_to_bytes(grey.convert("L"), format))
    )
    grey.paste("red", (10, 10, 14, 14))
    assert not is_grey(load_image(encode_to_bytes(grey, format)))


@pytest.mark.parametrize("side", [11_000, 60_000])
@pytest.mark.filterwarnings("error")
def test_load_image_rejects_pixel_count_from_header(side):
    data = bytearray(encode_to_bytes(IMAGE, "PNG"))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(InputError, match="120 megapixels"):
        load_image(bytes(data))


def test_load_image_rejects_oversized_invalid_and_missing_files(tmp_path):
    with (path := tmp_path / "big.jpg").open("wb") as file:
        file.truncate(100_000_001)
    for source, cause in ((path, "100 MB"), (b"words", "not an image"), (tmp_path / "gone.png", "No such file")):
        with pytest.raises(InputError, match=cause):
            load_image(source)


def test_failed_write_preserves_existing_file(tmp_path):
    def generate_chunks():
        yield "half"
        raise OSError(28, "No space left on device")

    (path := tmp_path / "a.txt").write_text("old")
    with pytest.raises(OSError) as failure:
        files.write_atomically(path, generate_chunks())
    assert format_error(failure.value) == f"No space left on device ({path}); fix that and run it again."
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"
