"""Resolves and loads judges. Importing this module does not import torch."""

import os

from bcr_core.events import EventGenerator
from bcr_core.models.answerer import Answerer
from bcr_core.models.backends.endpoint import Endpoint
from bcr_core.models.loading.catalogue import Checkpoint, ModelSpec, find_checkpoint, find_model

# Each has an `id` for display and an `identity` for the keys of stored rows. A ModelSpec is a Checkpoint too.
JudgeSpec = Checkpoint | Endpoint

NO_CHAT_TEMPLATE = ("blip-2",)  # families whose prompt format is defined only in their adapter


def find_judge(raw_value: str | os.PathLike[str] | None) -> JudgeSpec:
    """Return the spec for a catalogue ID, a Hub ID, a directory or MODEL=URL; None selects the default model.

    An endpoint is sent a test request, so that a wrong URL, key or model fails before any model is loaded.
    """
    if raw_value is None:
        return find_model(None)
    name = os.fspath(raw_value)
    if "://" in name or ("=" in name and not os.path.exists(name)):
        endpoint = Endpoint.from_string(name)
        endpoint.answerer.verify_connection()
        return endpoint
    checkpoint = find_checkpoint(name)
    return find_model(name) if checkpoint.family in NO_CHAT_TEMPLATE else checkpoint


def load_judge(spec: JudgeSpec) -> EventGenerator[Answerer]:
    """Return the answerer for `spec`, yielding download progress. A checkpoint that is in memory is reused."""
    if isinstance(spec, Endpoint):
        spec.answerer.verify_connection()
        return spec.answerer

    from bcr_core.models import model_cache
    from bcr_core.models.backends.stock import StockAnswerer
    from bcr_core.models.inference.generation import AdapterAnswerer

    if isinstance(spec, ModelSpec):
        return AdapterAnswerer((yield from model_cache.load_adapter_with_progress(spec)))
    model, processor = yield from model_cache.load_weights_with_progress(spec)
    return StockAnswerer(spec.id, model, processor)
