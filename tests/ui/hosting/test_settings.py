import pytest

from bcr_core.errors import InputError
from ui.hosting.settings import read_hosting_settings


@pytest.mark.parametrize(
    ("value", "host", "hosted"),
    [("0", "127.0.0.1", False), ("false", "0.0.0.0", False), ("1", "127.0.0.1", True)]
    + [("", "127.0.0.1", False), ("", "0.0.0.0", True)],
)
def test_hosted_flag_overrides_host_default(monkeypatch, value, host, hosted):
    monkeypatch.setenv("BCR_HOSTED", value)
    assert read_hosting_settings(host).hosted is hosted


def test_settings_ignore_empty_entries_and_variables(monkeypatch):
    monkeypatch.setenv("BCR_MODELS", " smolvlm-500m, ,smolvlm-256m,")
    monkeypatch.setenv("BCR_MAX_STEPS", "")
    hosting = read_hosting_settings("0.0.0.0")
    assert (list(hosting.models), hosting.max_steps) == (["smolvlm-500m", "smolvlm-256m"], 300)


@pytest.mark.parametrize(
    ("name", "value"),
    [("BCR_HOSTED", "maybe"), ("BCR_MAX_STEPS", "nan"), ("BCR_LOGIN", "me"), ("BCR_MAPPER", "gone.safetensors")],
)
def test_invalid_variable_raises_error_with_its_name(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=name):
        read_hosting_settings("127.0.0.1")
