"""A fake judge whose answers depend on which coloured squares an image contains."""

import re

import numpy as np
from PIL import Image

from bcr_core.images.boxes import Box
from bcr_core.models.answerer import Answer

RED, GREEN, BLUE = (250, 0, 0), (0, 250, 0), (0, 0, 250)
BOXES = {RED: Box(10, 10, 50, 50), GREEN: Box(70, 10, 110, 50), BLUE: Box(130, 10, 170, 50)}


def make_image_with(*colours):
    image = Image.new("RGB", (200, 120), (200, 200, 200))
    for colour in colours:
        image.paste(colour, BOXES[colour])
    return image


class ScriptedAnswerer:
    """Red is a man with glasses in a blue jacket, green a sign that reads KX47 PLM, and blue a tower."""

    id = "scripted"

    def __init__(self, silent=False, min_fraction=0.0):
        self.silent, self.min_fraction, self.encoding_count = silent, min_fraction, 0

    def encode_image(self, image, like=None):
        self.encoding_count += 1
        pixels = np.asarray(image, int)
        return {colour for colour in BOXES if (np.abs(pixels - colour).max(-1) < 40).mean() > self.min_fraction}

    def answer_queries(self, images, queries):
        return [[self.answer_prompt(colours, query.prompt) for query in queries] for colours in images]

    def answer_prompt(self, colours, prompt):
        if self.silent:
            return Answer(None, None)
        phrases = {RED: "a man in a blue jacket", GREEN: "a sign", BLUE: "a tall tower"}
        description = ", ".join(["a field", *(phrases[colour] for colour in phrases if colour in colours)])
        visible_words = set(re.findall(r"\w{3,}", description)) | ({"glasses"} if RED in colours else set())
        if RED in colours and "smiling" not in prompt:
            visible_words.add("person")
        if "yes or no" in prompt.lower() or prompt.startswith("Is there"):
            return Answer("", 0.9 if visible_words & set(re.findall(r"\w+", prompt)) else 0.05)
        if re.search(r"\b(say|read|Read|plate)\b", prompt):
            return Answer('It says "KX47 PLM".' if GREEN in colours else "Nothing.", 0.0)
        if re.search(r"colou?r", prompt):
            return Answer("Blue." if RED in colours else "White.", 0.0)
        return Answer(f"The image shows {description}.", 0.0)
