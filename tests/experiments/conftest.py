"""Tiny models with scripted answers: each test sets what the judges detect, and the rest of the pipeline runs."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from bcr_core.models.answerer import Answer
from bcr_core.models.backends.stock import StockAnswerer
from bcr_core.models.detectors.objects import Detr
from bcr_core.models.inference.generation import AdapterAnswerer
from bcr_core.pipelines import conceal

BOX = [16, 16, 48, 48]


def write_gizmo_image(path, seed=0, boxes=(BOX,)):
    """Write a blue 64 x 64 noise image with a red square, a gizmo, at each of `boxes`. Return `path`."""
    generator = np.random.default_rng(seed)
    pixels = generator.integers((40, 60, 90), (60, 90, 120), (64, 64, 3), np.uint8)
    for x0, y0, x1, y1 in boxes:
        pixels[y0:y1, x0:x1] = (230, 20, 20)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def make_case_entry(image, **fields):
    return {"image": str(image), "object": "gizmo", "boxes": [BOX], **fields}


def read_result_rows(directory):
    return [json.loads(line) for line in (directory / "results.jsonl").read_text().splitlines()]


def has_red(image):
    pixels = np.asarray(image).astype(int)
    return bool((pixels[..., 0] - pixels[..., 2] > 120).mean() > 0.01)


class Script:
    """The judges' behaviour. `is_visible(judge_id, image)` returns True, False, or None for an unparsable answer."""

    def __init__(self):
        self.is_visible = lambda judge, image: has_red(image)
        self.caption = "A gizmo."
        self.encoded_images = []  # (judge ID, image)
        self.completed_methods = []  # the name of each completed method


@pytest.fixture
def script(monkeypatch):
    script = Script()
    encode, run = AdapterAnswerer.encode_image, conceal.run_method

    def record_encode_image(self, source_image, like=None):
        encoded = encode(self, source_image, like) if isinstance(self, AdapterAnswerer) else SimpleNamespace()
        vars(encoded)["source_image"] = source_image
        script.encoded_images.append((self.id, source_image))
        return encoded

    def build_answer(judge, source_image, query):
        is_visible = script.is_visible(judge, source_image)
        if is_visible is None:
            return Answer(None, None)
        return Answer(script.caption if is_visible else "A wall.", float(is_visible or "wall" in query.prompt))

    def answer_queries(self, images, queries):
        return [[build_answer(self.id, image.source_image, query) for query in queries] for image in images]

    def record_run_method(prepared, settings, *rest):
        result = yield from run(prepared, settings, *rest)
        script.completed_methods.append(settings.method)
        return result

    for answerer in (AdapterAnswerer, StockAnswerer):
        monkeypatch.setattr(answerer, "encode_image", record_encode_image)
        monkeypatch.setattr(answerer, "answer_queries", answer_queries)
    monkeypatch.setattr(conceal, "run_method", record_run_method)
    monkeypatch.setattr(Detr, "has_class", lambda self, name: False)  # skips its forward passes
    return script
