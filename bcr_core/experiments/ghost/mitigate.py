"""`bcr ghost mitigate`: LoRA fine-tuning on successful attack images, balanced with true positives."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import torch.nn.functional as F

from bcr_core.data.annotations import AnnotatedImage
from bcr_core.errors import InputError
from bcr_core.events import EventGenerator, Status, Step
from bcr_core.experiments.ghost.evaluation import Evaluation, VqaQuestion
from bcr_core.experiments.ghost.runs import Success
from bcr_core.images.io import load_image
from bcr_core.methods.ghost.questions import format_questions
from bcr_core.models import model_cache
from bcr_core.models.adapters.base import Adapter
from bcr_core.models.inference.generation import AdapterAnswerer, build_direct_turn
from bcr_core.models.inference.prompt_batch import create_prompt_batch
from bcr_core.models.inference.tower import encode_image
from bcr_core.models.loading import hardware
from bcr_core.models.loading.catalogue import ModelSpec
from bcr_core.runs import report
from bcr_core.runs.store import Store
from bcr_core.runs.tables import Table, format_number

LORA_RANK = 8
LORA_MODULES = ("q_proj", "v_proj", "q", "v")  # the language model's modules that get a LoRA adapter


class Example(NamedTuple):
    """A training example: an image, an object name, and whether the object is present."""

    image_path: Path
    object: str
    is_present: bool


@dataclass
class Mitigation:
    """One fine-tuning run, evaluated before and after training."""

    successes: Sequence[Success]
    annotated_images: list[AnnotatedImage]
    spec: ModelSpec
    store: Store
    captions: dict[Any, list[str]]
    vqa: dict[Any, list[VqaQuestion]]
    held_out_count: int
    epochs: int
    lr: float
    seed: int

    def split_examples(self) -> tuple[list[tuple[Example, Example]], list[AnnotatedImage]]:
        """Return (attack image, real image of its object) training pairs, and the held-out images."""
        rng = random.Random(self.seed)
        pairs = []
        for success in self.successes:
            positive_images = [image for image in self.annotated_images if success.object in image.objects]
            if positive_images:
                negative = Example(success.image_path, success.object, is_present=False)
                positive = Example(rng.choice(positive_images).path, success.object, is_present=True)
                pairs.append((negative, positive))
        used_names = {success.original.name for success in self.successes}
        used_names |= {positive.image_path.name for _, positive in pairs}
        unused_images = [
            image for image in self.annotated_images if image.objects and image.path.name not in used_names
        ]
        if not pairs or not unused_images:
            raise InputError(
                "The COCO file needs images that contain the objects, and others to hold out; use a larger file."
            )
        rng.shuffle(unused_images)
        unused_images.sort(key=lambda image: image.id not in self.vqa)  # images with VQA questions first
        return pairs, unused_images[: self.held_out_count]

    def run_experiment(self) -> EventGenerator[dict[str, Any]]:
        """Evaluate, train, save the LoRA weights, evaluate again, and write the report. Return its summary."""
        pairs, held_out = self.split_examples()
        evaluation = Evaluation(self.annotated_images, held_out, self.captions, self.vqa, self.seed)
        yield Status(f"Loading {self.spec.id}")
        model_cache.evict_models(self.spec)
        with hardware.translate_memory_errors(self.spec.id):
            # Bypass the model cache, since training modifies the model.
            model = model_cache.create_adapter(self.spec, *model_cache.read_weights(self.spec, hardware.get_dtype()))
            before = yield from evaluation.evaluate_model(AdapterAnswerer(model), "before")
            lora_model = yield from self._train_lora(model, pairs)
            lora_model.save_pretrained(self.store.directory / "lora", save_embedding_layers=False)
            after = yield from evaluation.evaluate_model(AdapterAnswerer(model), "after")
        summary = {
            "scores": {name: {"before": before[name], "after": after[name]} for name in before},
            "model": self.spec.id,
            "pairs": len(pairs),
            "held_out": [image.path.name for image in held_out],
            "epochs": self.epochs,
            "lr": self.lr,
            "rank": LORA_RANK,
            "seed": self.seed,
        }
        cells = {
            name: {"before": format_number(before[name], 3), "after": format_number(after[name], 3)} for name in before
        }
        table = Table(f"On {len(held_out)} held-out images", cells)
        return report.write_report(self.store, "GHOST mitigation", summary, [table])

    def _train_lora(self, model: Adapter, pairs: list[tuple[Example, Example]]) -> EventGenerator[Any]:
        torch.manual_seed(self.seed)
        lora_model = _add_lora(model)
        optimiser = torch.optim.AdamW([weight for weight in lora_model.parameters() if weight.requires_grad], self.lr)
        rng = random.Random(self.seed)
        order = [pair for _ in range(self.epochs) for pair in rng.sample(pairs, len(pairs))]
        start_time = time.perf_counter()
        for number, pair in enumerate(order, 1):
            optimiser.zero_grad()
            terms = {}
            for example in pair:
                loss = _compute_answer_loss(model, example, rng.choice(format_questions(example.object)))
                loss.backward()
                terms["yes" if example.is_present else "no"] = loss.item()
            optimiser.step()
            yield Step("LoRA", number, len(order), terms, time.perf_counter() - start_time)
        return lora_model


def _add_lora(model: Adapter) -> Any:
    language_modules = set(model.language_model.modules())
    targets = [
        name
        for name, module in model.hf_model.named_modules()
        if module in language_modules and name.rpartition(".")[2] in LORA_MODULES
    ]
    return peft.get_peft_model(
        model.hf_model, peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules=targets)
    )


def _compute_answer_loss(model: Adapter, example: Example, question: str) -> torch.Tensor:
    """Return the scalar negative log-probability of the correct answer, summed over its token variants."""
    encoded = encode_image(model, load_image(example.image_path))
    batch = create_prompt_batch(model, encoded.views, [build_direct_turn(model, question)])
    first_token_logits = batch.compute_logits(encoded.tokens)[0][0]
    yes_ids, no_ids = model.yes_no_ids
    return -F.log_softmax(first_token_logits, -1)[yes_ids if example.is_present else no_ids].logsumexp(0)
