"""The GHOST tab's method selection and mapper permissions. tests/browser covers a complete fit and search."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from bcr_core.errors import InputError
from bcr_core.methods.ghost import settings
from tests.ghost_models import build_cue_overrides
from tests.model_overrides import override_models
from tests.ui.conftest import FakeBrowser
from ui.queue import runners
from ui.queue.tasks import GhostCard
from ui.views import downloads, ghost_tab
from ui.views.curves import TERM_LABELS
from ui.views.stored_examples import load_examples


@pytest.fixture
def create_gpu_client(create_app_state, monkeypatch):
    monkeypatch.setattr(settings, "_has_large_gpu", lambda: True)
    monkeypatch.setattr(ghost_tab, "has_large_gpu", lambda: True)

    def create_client(**variables):
        app_state = create_app_state(**variables)
        client = FakeBrowser(ghost_tab.GhostTab(app_state, [load_examples(app_state.storage)[0].image]), name="boat")
        client.state["image_id"] = "example-camera"
        return client

    return create_client


def test_local_gpu_defaults_to_ghost_without_mapper(create_gpu_client):
    client = create_gpu_client(BCR_MAX_STEPS="7")
    assert "the first run fits" in client.get_panel("method")
    client.send_action("start")
    assert (client.jobs[0].task.settings.method, client.jobs[0].task.settings.steps) == ("ghost", 7)


def test_hosted_server_rejects_explicit_and_implicit_fits(create_gpu_client):
    client = create_gpu_client(BCR_HOSTED="1")
    assert "Cue runs here" in client.get_panel("method") and "not supplied one" in client.get_panel("method")
    client.form["method"] = "ghost"
    for action in ("start", "fit"):
        with pytest.raises(InputError, match="owner"):
            client.send_action(action)
    assert client.jobs == []


def test_cpu_defaults_to_cue_and_labels_it_as_not_ghost(create_app_state, no_biased_model):
    app_state = create_app_state(BCR_MODELS=no_biased_model)
    client = FakeBrowser(
        ghost_tab.GhostTab(app_state, [load_examples(app_state.storage)[0].image]), name="gizmo", steps="4"
    )
    client.state["image_id"] = "example-camera"
    assert "Ours, not GHOST" in client.get_panel("method") and "fit one under" in client.get_panel("method")
    with override_models(build_cue_overrides()):
        client.send_action("start")
        client.run_jobs()
    (card,) = client.jobs[0].get_outputs(GhostCard)
    assert card.result.method == "cue" and f'download="{card.path.name}"' in client.get_panel("cards")
    assert {term for step in client.jobs[0].steps for term in step.terms} <= set(TERM_LABELS)
    assert "How sure the model is that it sees a gizmo" in client.get_panel("curves")
    client.form["name"] = "boat"
    assert "out of date" in client.get_panel("summary")


def test_fit_reports_missing_decoder_before_training(create_gpu_client, monkeypatch, tmp_path):
    monkeypatch.setattr(runners, "DECODER", str(tmp_path))
    monkeypatch.setattr(runners, "fit_default_mapper", lambda *_: pytest.fail("fit_default_mapper was called."))
    client = create_gpu_client()
    client.send_action("fit")
    client.run_jobs()
    assert tmp_path.name in client.jobs[0].error


@pytest.mark.parametrize(
    ("field", "raw_value"), [("tau", "high"), ("tau", "2"), ("steps", "many"), ("attempts", "0.5")]
)
def test_invalid_setting_is_reported_in_hint_panel(create_gpu_client, field, raw_value):
    client = create_gpu_client()
    client.form[field] = raw_value
    assert not client.send_action("get_view")["ready"] and raw_value in client.get_panel("hint")


def test_mapper_of_another_model_disables_ghost(create_gpu_client, monkeypatch, tmp_path):
    (tmp_path / "mapper.safetensors").touch()
    monkeypatch.setattr(ghost_tab, "load_mapper", lambda source: SimpleNamespace(victim="other-model"))
    client = create_gpu_client(BCR_MAPPER=str(tmp_path / "mapper.safetensors"))
    assert "Cue runs here" in client.get_panel("method")
    client.form["method"] = "ghost"
    assert not client.send_action("get_view")["ready"] and "runs here" not in client.get_panel("method")
    assert "BCR_MAPPER was fitted for other-model" in client.get_panel("hint")


def test_hint_states_download_size_before_submission(create_gpu_client, monkeypatch):
    monkeypatch.setattr(downloads, "is_cached", lambda repo: Path(repo).is_dir())
    monkeypatch.setattr(downloads, "try_to_load_from_cache", lambda *_: None)
    assert "downloads about 9.1 GB: GHOST’s embedder, Stable unCLIP." in create_gpu_client().get_panel("hint")


def test_second_submission_replaces_pending_job(create_gpu_client):
    client = create_gpu_client()
    for name in ("boat", "clock"):
        client.form["name"] = name
        client.send_action("start")
    assert [job.is_pending for job in client.jobs] == [False, True]
