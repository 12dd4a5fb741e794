"""GHOST's outer loop: search, decode, and resume the search if the decoded image fails."""

from bcr_core.methods.ghost import decoder
from bcr_core.methods.ghost.ghost_input import Attempt, Attempts, GhostInput
from bcr_core.methods.ghost.search import Candidate, search_embedding
from bcr_core.methods.ghost.settings import GhostSettings
from bcr_core.models.encoders.embedder import load_embedder


def generate_attempts(ghost_input: GhostInput, settings: GhostSettings) -> Attempts:
    """Yield events, and one attempt for each search step that reaches τ, up to `config.attempts`."""
    assert ghost_input.mapper
    config = settings.ghost
    source_image = ghost_input.image
    pipeline = decoder.load_pipeline(config.decoder)
    embedder = load_embedder(ghost_input.mapper.embedder)
    attempt_count = 0
    for item in search_embedding(
        ghost_input.model, embedder, ghost_input.mapper, source_image, ghost_input.object_name, settings
    ):
        if not isinstance(item, Candidate):
            yield item
            continue
        seed = settings.seed * config.seed_stride + attempt_count
        (image,) = yield from decoder.decode_embedding(
            pipeline, item.embedding, source_image, 1, seed, config.diffusion
        )
        yield Attempt(image, item.step, reached_tau=True)
        attempt_count += 1
        if attempt_count == config.attempts:
            return
    if not attempt_count:
        yield Attempt(None, settings.steps, reached_tau=False)
