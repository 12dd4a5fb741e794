"""Contact sheets: thumbnails with their regions outlined and numbered."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from bcr_core.images.regions import Mask, Region, Target, get_bounding_box

TILE_SIDE = 640
CAPTION_HEIGHT = 28
COLUMN_COUNT = 3
TILES_PER_SHEET = 12
FONT_SIZE = 15
BACKGROUND = "#202020"
ACTION_COLOURS = {"cover": "#ffd020", "perturb": "#30e0ff"}


def draw_tile(
    image: Image.Image, instances: Sequence[tuple[Target, Region]], first_number: int, title: str
) -> Image.Image:
    """Return a captioned thumbnail of `image` with `instances` outlined, and numbered from `first_number`."""
    thumbnail = ImageOps.contain(image, (TILE_SIDE - 8, TILE_SIDE - 8))
    scale = thumbnail.width / image.width
    tile = Image.new("RGB", (TILE_SIDE, thumbnail.height + CAPTION_HEIGHT), BACKGROUND)
    tile.paste(thumbnail, (0, CAPTION_HEIGHT))
    draw = ImageDraw.Draw(tile)
    numbers_by_label: dict[str, list[int]] = {}
    for number, (target, region) in enumerate(instances, first_number):
        colour = ACTION_COLOURS[target.action]
        x0, y0, x1, y1 = get_bounding_box(region)
        for polygon in region.to_polygons() if isinstance(region, Mask) else [[x0, y0, x1, y0, x1, y1, x0, y1]]:
            vertices = np.reshape(polygon, (-1, 2)) * scale + (0, CAPTION_HEIGHT)
            draw.polygon(vertices.ravel().tolist(), outline=colour, width=2)
        position = min(x0 * scale, TILE_SIDE - 2 * FONT_SIZE), max(y0 * scale, FONT_SIZE) + CAPTION_HEIGHT
        left, top, right, bottom = draw.textbbox(position, str(number), anchor="lb", font_size=FONT_SIZE)
        draw.rectangle((left - 2, top - 2, right + 1, bottom + 1), colour)
        draw.text(position, str(number), "black", anchor="lb", font_size=FONT_SIZE)
        numbers_by_label.setdefault(f"{target.action} {target.name or 'region'}", []).append(number)
    ranges = [f"{label} {_format_range(numbers)}" for label, numbers in numbers_by_label.items()]
    caption = f"{title[-30:]}: {', '.join(ranges) or f'nothing found {first_number}'}"
    draw.text((2, CAPTION_HEIGHT - 4), " ".join(caption.split()), "white", anchor="ld", font_size=FONT_SIZE)
    return tile


def draw_sheet(tiles: Sequence[Image.Image]) -> Image.Image:
    """Return `tiles` in rows of `COLUMN_COUNT`."""
    rows = [tiles[start : start + COLUMN_COUNT] for start in range(0, len(tiles), COLUMN_COUNT)]
    offsets = np.cumsum([0, *(max(tile.height for tile in row) + 8 for row in rows)]).tolist()
    sheet = Image.new("RGB", (TILE_SIDE * len(rows[0]), offsets[-1]), BACKGROUND)
    for index, tile in enumerate(tiles):
        row_index, column_index = divmod(index, COLUMN_COUNT)
        sheet.paste(tile, (column_index * TILE_SIDE, offsets[row_index]))
    return sheet


def _format_range(numbers: Sequence[int]) -> str:
    return f"{numbers[0]}-{numbers[-1]}" if len(numbers) > 1 else str(numbers[0])
