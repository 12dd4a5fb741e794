"""ZeroGPU logic that is testable on a CPU: duration estimates, error messages and preloading."""

from dataclasses import replace
from datetime import timedelta

import pytest
from spaces import zero
from spaces.zero import client, config

from bcr_core.errors import ModelError
from bcr_core.images.boxes import Box
from bcr_core.images.regions import Target
from bcr_core.methods.settings import parse_settings
from bcr_core.models.loading.catalogue import CATALOGUE
from ui.hosting import preload, zero_gpu
from ui.hosting.gpu_time import apply_time_limits, estimate_gpu_seconds
from ui.hosting.settings import read_hosting_settings
from ui.queue.tasks import CompareTask, SegmentTask
from ui.views.forms import DEFAULT_METHODS


@pytest.mark.parametrize("model", ["llava-1.5-7b", "smolvlm-256m-single"])
def test_two_default_comparisons_and_segmentation_fit_anonymous_quota(model, monkeypatch):
    monkeypatch.setattr(config, "get_config", lambda: {"duration_factor": 1.5})
    spec = CATALOGUE[model]
    runs = tuple(parse_settings(spec, method) for method in DEFAULT_METHODS)
    task = CompareTask(spec, (Target("dog", (Box(0, 0, 9, 9),)),), runs, shortened=True)
    requested_seconds = estimate_gpu_seconds(task)
    total = timedelta(seconds=2 * requested_seconds + estimate_gpu_seconds(SegmentTask("m", (1, 1))))
    assert client.get_duration_seconds(total, "large") <= 120
    limits = [settings.seconds for settings in apply_time_limits(task, requested_seconds).runs]
    assert limits[0] == 2 * min(limits) > 6 and sum(limits) < requested_seconds
    assert estimate_gpu_seconds(replace(task, shortened=False)) > requested_seconds


def execute_with_error(monkeypatch, error):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(zero_gpu, "run_on_gpu", raise_error)
    list(zero_gpu.execute_task(SegmentTask("m", (1, 1)), None))


# Messages as raised by spaces/zero/client.py and spaces/zero/wrappers/.
@pytest.mark.parametrize(
    ("error_type", "message", "expected_text"),
    [
        (
            zero.ZeroGPUQuotaExceeded,
            "You have exceeded your ZeroGPU quota (54s requested vs. 12s left). Try again in 3:02:01. ",
            r"free GPU time .* 12s left\). Try again in 3:02:01\.",
        ),
        (zero.ZeroGPUQuotaExceeded, "You have exceeded your ZeroGPU runs limit. ", "number of ZeroGPU runs"),
        (zero.ZeroGPUQuotaExceeded, "Space app has reached its GPU limit. Try re-running", "without a Hugging Face"),
        (zero.ZeroGPUQueueTimeout, "No GPU was available after 60s. <a style=", "No GPU became free"),
        (zero.ZeroGPUIllegalDuration, "The requested GPU duration (900s) is larger than the maximum", "fewer steps"),
        (zero.ZeroGPUPendingCreditsExceeded, "You have too many ZeroGPU credits allocated", "let them finish"),
        (zero.ZeroGPUTaskAborted, "GPU task aborted while waiting for `on_gpu` task", "ended the job"),
        (zero.ZeroGPUClientError, "No GPU was available", "No GPU was available; try again"),
        (zero.ZeroGPUClientError, "Expired ZeroGPU proxy token", "click the same button again"),
    ],
)
def test_execute_task_maps_zero_gpu_errors_to_messages(monkeypatch, error_type, message, expected_text):
    with pytest.raises(ModelError, match=expected_text):
        execute_with_error(monkeypatch, error_type(message))


def test_execute_task_reraises_worker_exception(monkeypatch):
    with pytest.raises(RecursionError):
        execute_with_error(monkeypatch, zero.ZeroGPUTaskException("RecursionError", RecursionError(), "Traceback"))


def test_preload_continues_after_auxiliary_model_error(monkeypatch):
    loaded = []

    def raise_model_error():
        raise ModelError("Cannot fetch SAM; try later.")

    monkeypatch.setenv("BCR_MODELS", "smolvlm-256m-single")
    monkeypatch.setattr(preload, "load_segmenter", raise_model_error)
    monkeypatch.setattr(preload, "load_resources", lambda: loaded.append("text"))
    monkeypatch.setattr(preload, "load_face_detector", raise_model_error)
    monkeypatch.setattr(preload, "find_mapper", lambda spec: None)
    monkeypatch.setattr(preload, "load_detector", lambda name: loaded.append("detector"))
    monkeypatch.setattr(preload, "load_encoders", lambda: (loaded.append(name) for name in ["cue"]))
    monkeypatch.setattr(preload.metrics, "load_models", lambda: loaded.append("metrics"))
    for module, name in ((preload.model_cache, "load_adapter"), (preload, "load_encoder")):
        monkeypatch.setattr(module, name, lambda spec: loaded.append(spec.id))
    preload.preload_models(read_hosting_settings("0.0.0.0"))
    assert {"smolvlm-256m-single", "smolvlm-500m-single", "siglip-base", "metrics", "detector", "cue"} <= set(loaded)
    assert "text" in loaded
