"""Loading and validating GHOST's components. Missing weights and memory are reported before a mapper is fitted."""

from pathlib import Path

from bcr_core.errors import InputError, LoadError
from bcr_core.events import EventGenerator, Status
from bcr_core.methods.ghost import decoder
from bcr_core.methods.ghost.fit import fit_default_mapper
from bcr_core.methods.ghost.mapper import Mapper, load_mapper, resolve_mapper_path
from bcr_core.methods.ghost.published import fetch_published_mapper, load_published_mapper
from bcr_core.methods.ghost.scores import format_scores
from bcr_core.methods.ghost.settings import EMBEDDER, PUBLISHED, GhostSettings, build_missing_mapper_error, find_mapper
from bcr_core.models import model_cache
from bcr_core.models.encoders.embedder import load_embedder
from bcr_core.models.loading import hardware
from bcr_core.models.loading.catalogue import ModelSpec

DECODER_PEAK_FACTOR = 1.4  # the decoder's peak memory as a multiple of its weights
OVERHEAD_GB = 2.5  # the mapper, the detector, and the CUDA context


def fetch_mapper_file(spec: ModelSpec, settings: GhostSettings) -> Path:
    """Return the local path of the run's mapper, downloading it if necessary."""
    source = find_mapper(spec, settings.ghost.mapper)
    if not source:
        raise build_missing_mapper_error(spec)
    return fetch_published_mapper(spec.id) if source == PUBLISHED else resolve_mapper_path(source)


def prepare_mapper(spec: ModelSpec, settings: GhostSettings) -> Mapper:
    """Return the mapper on the compute device, validated against the victim and the decoder."""
    path = fetch_mapper_file(spec, settings)
    mapper = load_published_mapper(path, spec.id) if path.suffix == ".pt" else load_mapper(str(path))
    mapper.check_victim(spec.id)
    check_components(spec, mapper.embedder, settings.ghost.decoder)
    return mapper.to(hardware.get_device())


def fit_mapper_if_missing(spec: ModelSpec, settings: GhostSettings) -> EventGenerator[None]:
    """Fit a mapper for the victim on the COCO sample if `find_mapper` finds none."""
    if find_mapper(spec, settings.ghost.mapper):
        return
    yield Status(f"{spec.id} has no mapper yet, so one is fitted first, on a sample of COCO", is_persistent=True)
    check_components(spec, EMBEDDER, settings.ghost.decoder)
    yield from model_cache.load_adapter_with_progress(spec)
    scores = yield from fit_default_mapper(spec)
    yield Status(format_scores(scores), is_persistent=True)


def check_components(spec: ModelSpec, embedder_repo: str, decoder_repo: str) -> None:
    """Load the decoder and the embedder. Raise if their widths differ or memory is insufficient with the victim."""
    pipeline = decoder.load_pipeline(decoder_repo)
    decoder_gb = DECODER_PEAK_FACTOR * decoder.compute_weights_gb(pipeline)
    required_gb = hardware.estimate_weights_gb(spec) + decoder_gb + OVERHEAD_GB
    available_gb = hardware.get_memory_gb()
    if required_gb > available_gb:
        raise LoadError(
            f"GHOST with {spec.id} needs about {required_gb:.0f} GB and this device has {available_gb:.0f}; "
            "use a smaller model, or the method cue."
        )
    embedder = load_embedder(embedder_repo)
    embedder.offload_model()
    if embedder.width != decoder.get_embedding_width(pipeline):
        raise InputError(
            f"The embedder {embedder_repo} has width {embedder.width} and the decoder expects "
            f"{decoder.get_embedding_width(pipeline)}; fit a mapper with the decoder's own embedder."
        )
