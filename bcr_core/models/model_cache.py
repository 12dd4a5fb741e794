"""The in-memory checkpoint cache. Small models are never evicted; large ones are when memory is insufficient."""

import importlib
import threading
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from bcr_core.errors import LoadError
from bcr_core.events import EventGenerator, Status
from bcr_core.models.adapters.base import Adapter
from bcr_core.models.loading import hardware
from bcr_core.models.loading.catalogue import FAMILIES, SMALLEST_MODEL, Checkpoint, ModelSpec
from bcr_core.models.loading.hub import get_cached_gb, load_pretrained
from bcr_core.models.loading.revision import FileFingerprint, get_file_fingerprints

LARGE_GB = 2.0  # larger models may be evicted

Weights = tuple[Any, Any]  # the model and its processor


@dataclass(frozen=True)
class _CacheEntry:
    weights: Weights
    spec: Checkpoint
    fingerprints: tuple[FileFingerprint, ...]  # of a local directory's files at load time


_entries: dict[str, _CacheEntry] = {}  # keyed by repository, so that specs of one checkpoint share its weights
_lock = threading.Lock()


def load_adapter(spec: ModelSpec) -> Adapter:
    """Return a new adapter for `spec` on the cached weights."""
    return create_adapter(spec, *load_weights(spec))


def load_adapter_with_progress(spec: ModelSpec) -> EventGenerator[Adapter]:
    """Return `load_adapter(spec)`, yielding download progress."""
    hf_model, processor = yield from load_weights_with_progress(spec)
    return create_adapter(spec, hf_model, processor)


def load_weights(spec: Checkpoint) -> Weights:
    """Return the cached model and processor. They are reloaded if a local directory's files have changed."""
    with _lock:
        if not is_loaded(spec):
            _entries.pop(spec.repo, None)
            evict_models(spec)
            fingerprints = get_file_fingerprints(spec.repo)
            hf_model, processor = read_weights(spec, hardware.get_dtype())
            _entries[spec.repo] = _CacheEntry((hf_model, processor), spec, fingerprints)
        return _entries[spec.repo].weights


def load_weights_with_progress(spec: Checkpoint) -> EventGenerator[Weights]:
    """Return `load_weights(spec)`, yielding download progress."""
    if is_loaded(spec):
        return load_weights(spec)
    future: Future[Weights] = Future()

    def load_in_thread() -> None:
        try:
            future.set_result(load_weights(spec))
        except BaseException as error:
            future.set_exception(error)

    yield Status(f"Loading {spec.id}")
    start_time = time.perf_counter()
    gb_at_start = get_cached_gb(spec.repo)
    threading.Thread(
        target=load_in_thread, daemon=True
    ).start()  # a daemon, so that Ctrl-C does not wait for a download
    while not wait([future], 0.5).done:
        gb = get_cached_gb(spec.repo)
        if gb_at_start < gb < spec.gb:
            yield Status(f"Downloading {spec.id}: {gb:.2f} of {spec.gb:.1f} GB")
        elif gb_at_start < gb:  # some checkpoints are stored in fp32, at twice the size
            yield Status(f"Downloading and loading {spec.id}: {gb:.2f} GB")
        else:
            yield Status(f"Loading {spec.id} ({time.perf_counter() - start_time:.0f} s)")
    return future.result()


def is_loaded(spec: Checkpoint) -> bool:
    """Return whether `spec` is cached and its files are unchanged."""
    entry = _entries.get(spec.repo)
    return entry is not None and entry.fingerprints == get_file_fingerprints(spec.repo)


def evict_models(spec: Checkpoint) -> None:
    """Evict the oldest large models until `spec` fits in memory. Raise `LoadError` if it cannot fit alone."""
    if reason := hardware.check_memory(spec):
        raise LoadError(f"{spec.id} {reason}; use {SMALLEST_MODEL}.")
    evictable = [entry.spec for entry in _entries.values() if entry.spec.gb > LARGE_GB]
    while (
        evictable
        and spec.gb > LARGE_GB
        and sum(map(hardware.estimate_required_gb, [spec, *evictable])) > hardware.get_memory_gb()
    ):
        del _entries[evictable.pop(0).repo]
        hardware.release_memory()


def read_weights(spec: Checkpoint, dtype: torch.dtype) -> Weights:
    """Return a frozen, uncached model of `dtype` on the compute device, and its processor."""

    def load_checkpoint(**hub_options: bool) -> Weights:
        processor = transformers.AutoProcessor.from_pretrained(spec.repo, trust_remote_code=False, **hub_options)
        hf_model, loading_info = transformers.AutoModelForImageTextToText.from_pretrained(
            spec.repo,
            dtype=dtype,
            device_map=hardware.get_device(),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **hub_options,
        )
        if missing := loading_info["missing_keys"]:  # transformers initialises them randomly
            raise LoadError(f"{spec.id} lacks {len(missing)} of its weights, such as {min(missing)}; copy it again.")
        return hf_model.eval().requires_grad_(False), processor

    # Tensors created in a caller's inference mode cannot be used in autograd.
    with hardware.translate_memory_errors(spec.id, LoadError), torch.inference_mode(False):
        return load_pretrained(
            spec.repo, load_checkpoint, None if spec.id == SMALLEST_MODEL else SMALLEST_MODEL, name=spec.id
        )


def get_adapter_class(spec: ModelSpec) -> type[Adapter]:
    """Return the adapter class of `spec.family`."""
    module, name = FAMILIES[spec.family].split(".")
    return getattr(importlib.import_module(f"bcr_core.models.adapters.{module}"), name)


def create_adapter(spec: ModelSpec, hf_model: Any, processor: Any) -> Adapter:
    """Freeze `hf_model` and return it wrapped in its family's adapter."""
    return get_adapter_class(spec)(spec, hf_model.eval().requires_grad_(False), processor)
