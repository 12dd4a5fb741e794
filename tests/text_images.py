"""Images with text or a barcode at a known position."""

import numpy as np
import zxingcpp
from PIL import Image, ImageDraw

from bcr_core.images.boxes import Box

TEXT_BOX = Box(20, 20, 220, 80)
BARCODE_BOX = Box(20, 110, 140, 230)


def draw_text(text="KX47 PLM", box=TEXT_BOX, image=None):
    image = image.copy() if image else Image.new("RGB", (256, 256), (200, 200, 200))
    draw = ImageDraw.Draw(image)
    draw.rectangle([box.x0, box.y0, box.x1 - 1, box.y1 - 1], "white")
    draw.text((box.x0 + 8, (box.y0 + box.y1) / 2), text, "black", anchor="lm", font_size=36)
    return image


def draw_barcode(payload="WIFI:S:home;P:hunter2;;", box=BARCODE_BOX):
    barcode = zxingcpp.create_barcode(payload, zxingcpp.BarcodeFormat.QRCode)
    modules = Image.fromarray(np.asarray(zxingcpp.write_barcode_to_image(barcode)))
    image = Image.new("RGB", (256, 256), (200, 200, 200))
    image.paste(modules.resize((box.x1 - box.x0, box.y1 - box.y0), Image.Resampling.NEAREST), box)
    return image
