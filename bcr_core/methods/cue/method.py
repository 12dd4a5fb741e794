"""Cue's entry point: select the region, and run the optimisation loop on it."""

from bcr_core.attack.loop import run_attack
from bcr_core.events import EventGenerator, Status
from bcr_core.methods.configs.ghost import CueConfig, SimilarityConfig
from bcr_core.methods.cue.objective import Cue
from bcr_core.methods.cue.placement import select_region
from bcr_core.methods.cue.similarity import TextSimilarity, load_crop_encoder
from bcr_core.methods.ghost.ghost_input import Attempt, Attempts, GhostInput
from bcr_core.methods.ghost.settings import CUE_ENCODER, SALIENCY_ENCODER, GhostSettings
from bcr_core.models.encoders.embedder import load_embedder
from bcr_core.models.encoders.standalone import load_encoder


def load_encoders() -> EventGenerator[None]:
    """Load cue's encoders before a run, so that its duration excludes their download."""
    download_gb = CUE_ENCODER.gb + SALIENCY_ENCODER.gb
    yield Status(
        f"Loading {CUE_ENCODER.id} and {SALIENCY_ENCODER.id} (a download of {download_gb:.1f} GB the first time)"
    )
    load_embedder(CUE_ENCODER.repo)  # first, since its error suggests no option of `bcr conceal`
    load_crop_encoder(SimilarityConfig().crop_side)
    load_encoder(SALIENCY_ENCODER)


def generate_attempts(ghost_input: GhostInput, settings: GhostSettings) -> Attempts:
    """Yield the loop's step events, then one attempt."""
    config = settings.config
    assert isinstance(config, CueConfig)
    yield Status("Selecting the cue's region")
    similarity = TextSimilarity(ghost_input.object_name, config.similarity)
    region = select_region(ghost_input.image, ghost_input.clean.views.visible_box, similarity, config.placement)
    image, steps = yield from run_attack(Cue(ghost_input, region, similarity, settings.loop, config))
    yield Attempt(image, steps)
