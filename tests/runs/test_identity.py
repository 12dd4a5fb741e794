from bcr_core.evaluation import verdict
from bcr_core.runs.identity import get_verdict_identity
from bcr_core.text import prompts


def test_identity_changes_with_revision(monkeypatch):
    identity = get_verdict_identity()
    monkeypatch.setattr(verdict, "REVISION", verdict.REVISION + 1)
    assert get_verdict_identity() != identity


def test_identity_changes_with_prompt_text(monkeypatch):
    identity = get_verdict_identity()
    monkeypatch.setattr(prompts, "CAPTION_PROMPT", "Write a caption.")
    assert get_verdict_identity() != identity


def test_identity_ignores_constant_names_and_docstrings(monkeypatch):
    identity = get_verdict_identity()
    monkeypatch.setattr(prompts, "RENAMED_PROMPT", prompts.CAPTION_PROMPT, raising=False)
    monkeypatch.delattr(prompts, "CAPTION_PROMPT")
    monkeypatch.setattr(prompts, "__doc__", "Edited.")
    assert get_verdict_identity() == identity
