"""Model loading at startup on a ZeroGPU Space."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from bcr_core.errors import EXPECTED_ERRORS, InputError, format_error
from bcr_core.evaluation import metrics
from bcr_core.events import run_to_completion
from bcr_core.methods.cue.method import load_encoders
from bcr_core.methods.ghost.settings import find_mapper, parse_ghost_settings
from bcr_core.models import model_cache
from bcr_core.models.detectors.faces import load_face_detector
from bcr_core.models.detectors.objects import get_default_detector, load_detector
from bcr_core.models.detectors.segmenter import load_segmenter
from bcr_core.models.encoders import find_encoder, get_default_surrogates
from bcr_core.models.encoders.standalone import load_encoder
from bcr_core.pipelines.ghost_setup import prepare_mapper
from bcr_core.pipelines.judge_selection import get_held_out_judge
from bcr_core.text.resources import load_resources

from ..queue.runners import is_small_model
from .settings import HostingSettings

logger = logging.getLogger(__name__)


def preload_models(hosting: HostingSettings) -> None:
    """Load every model that a job can use. A forked worker's loads are discarded, and count against the quota."""
    if sum(not is_small_model(spec) for spec in hosting.models.values()) > 1:
        raise InputError("BCR_MODELS lists more than one large model; ZeroGPU supports at most one.")
    for spec in hosting.models.values():
        model_cache.load_adapter(spec)
    for load in _list_auxiliary_loaders(hosting):
        try:
            load()
        except EXPECTED_ERRORS as error:  # not fatal: only jobs that use this model fail
            logger.warning("Not preloaded: %s", format_error(error))


def _list_auxiliary_loaders(hosting: HostingSettings) -> list[Callable[[], Any]]:
    offered_models = hosting.models.values()
    loaders: list[Callable[[], Any]] = [load_resources, load_segmenter, load_face_detector, metrics.load_models]
    loaders += [partial(model_cache.load_adapter, get_held_out_judge(spec)) for spec in offered_models]
    loaders += [partial(load_encoder, find_encoder(name)) for name in get_default_surrogates()]
    loaders += [partial(load_detector, name) for name in {get_default_detector(), get_default_detector("owlv2")}]
    loaders.append(lambda: run_to_completion(load_encoders()))
    if find_mapper(hosting.default_model):  # last, because the cache holds only the most recent embedder
        loaders.append(
            partial(prepare_mapper, hosting.default_model, parse_ghost_settings(hosting.default_model, "ghost"))
        )
    return loaders
