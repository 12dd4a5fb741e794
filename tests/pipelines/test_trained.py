"""SmolVLM-256M with its trained weights."""

import re

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

from bcr_core import ask, conceal
from bcr_core.images.boxes import Box, compute_coverage
from bcr_core.images.io import load_image
from bcr_core.images.regions import rasterise_regions
from bcr_core.models.loading.catalogue import CATALOGUE, SMALLEST_MODEL
from tests.conftest import EXAMPLES

CUP = Box(168, 15, 412, 310)
CUP_WORDS = re.compile(r"\b(?:cup|teacup|mug)s?\b", re.IGNORECASE)


def test_stock_model_does_not_name_the_concealed_cup(tmp_path):
    result = conceal(
        EXAMPLES / "coffee.png",
        box=CUP,
        object="The Cup ",
        out=tmp_path / "out.png",
        model=SMALLEST_MODEL,
        reach="model",
        # Stop at the first image without a leak: the defaults take three times as long.
        weights={"schedule.initial_eps_fraction": 1, "validation.strict_validation_count": 0},
    )
    assert (result.verdict, result.before.names_object) == ("hidden", True)
    saved, source_image = Image.open(tmp_path / "out.png"), load_image(EXAMPLES / "coffee.png")
    change = np.abs(np.asarray(saved, int) - np.asarray(source_image))
    assert change.max() <= 51 and not change[~rasterise_regions([CUP], source_image.size)].any()

    repo = CATALOGUE[SMALLEST_MODEL].repo  # none of our code below: fp32, the stock processor, an unseen prompt
    processor = transformers.AutoProcessor.from_pretrained(repo, do_image_splitting=False, local_files_only=True)
    stock = transformers.AutoModelForImageTextToText.from_pretrained(repo, dtype=torch.float32, local_files_only=True)

    def generate_caption(image):
        content = [{"type": "image", "image": image}, {"type": "text", "text": "What do you see in this shot?"}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([{"role": "user", "content": content}], **options)
        return processor.decode(stock.generate(**inputs, max_new_tokens=24)[0, inputs["input_ids"].shape[1] :])

    assert CUP_WORDS.search(generate_caption(source_image)) and not CUP_WORDS.search(generate_caption(saved))


def test_other_instance_outside_the_boxes_is_detected_and_kept():
    image, pair = load_image(EXAMPLES / "astronaut.png"), Image.new("RGB", (1024, 512))
    for left in (0, 512):
        pair.paste(image, (left, 0))
    boxes = [Box(10, 10, 380, 512)]
    result = conceal(pair, boxes, "person", model=SMALLEST_MODEL, steps=2, reach="model")
    assert result.verdict == "also elsewhere"
    assert compute_coverage([Box(512, 0, 1024, 512)], result.others[0]) > 0.9
    assert max(result.after.p_yes.values()) > 0.5


def test_readable_text_in_an_unnamed_box_is_covered():
    image, box = load_image(EXAMPLES / "rocket.jpg"), Box(30, 40, 270, 110)
    draw = ImageDraw.Draw(image)
    draw.rectangle([32, 42, 267, 107], "white")
    draw.text((150, 75), "MILTON 58", "black", anchor="mm", font_size=42, stroke_width=1)
    result = conceal(image, [box], model=SMALLEST_MODEL, reach="model", steps=1, eps="1/255", cover=True)
    assert any("milton" in detail.lower() for detail in result.targets[0].details)
    assert (result.verdict, result.targets[0].covered) == ("hidden", True)
    prompt = "Quote the writing in the top left corner."
    before, after = (
        ask(version, prompt=prompt, model=SMALLEST_MODEL)["answer"].lower() for version in (image, result.data)
    )
    assert "milton" in before and "milt" not in after and "58" not in after
