"""The baselines' hyperparameters."""

import pytest

from bcr_core.images.boxes import Box
from bcr_core.methods.registry import METHODS
from bcr_core.methods.settings import MethodOptions, parse_settings
from bcr_core.models.loading.catalogue import CATALOGUE, SMALLEST_MODEL
from tests.conftest import make_image


@pytest.mark.parametrize(
    ("method", "weight"), [("blur", "sigma_divisor=3"), ("inpaint", "max_side=32"), ("inpaint", "radius=9")]
)
def test_weight_changes_output_and_identity(method, weight):
    spec, image = CATALOGUE[SMALLEST_MODEL], make_image(80, 60)
    default = parse_settings(spec, method)
    changed = parse_settings(spec, method, MethodOptions(weights=[weight]))
    apply_method = METHODS[method].load_implementation()
    first, second = (apply_method(image, [Box(20, 10, 60, 50)], settings.config) for settings in (default, changed))
    assert first.tobytes() != second.tobytes()
    assert default.identity != changed.identity
