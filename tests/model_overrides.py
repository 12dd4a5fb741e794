"""Mocks of the pretrained loaders, for tests that run the CLI or the page and so cannot inject a `ModelLoader`."""

from contextlib import contextmanager
from unittest.mock import patch

from bcr_core.models import model_cache
from bcr_core.models.encoders import embedder, standalone


def get_embedder_key(repo):
    """Return an embedder's key in `override_models`; the bare `repo` is the key of its image encoder."""
    return f"{repo} with text"


@contextmanager
def override_models(models):
    """Make the loaders return `models[repo]`: a (model, processor) pair, an encoder or an embedder."""

    def patch_loader(module, name, get_key):
        original = getattr(module, name)
        return patch.object(module, name, lambda spec: models.get(get_key(spec)) or original(spec))

    with (
        patch_loader(model_cache, "load_weights", lambda spec: spec.repo),
        patch_loader(model_cache, "is_loaded", lambda spec: spec.repo),
        patch_loader(standalone, "_load_cached_encoder", lambda spec: spec.repo),
        patch_loader(embedder, "_load_cached_embedder", get_embedder_key),
    ):
        yield
