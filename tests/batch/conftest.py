"""Under the scripted judges, the method mask hides a gizmo and the method none does not."""

import pytest

from tests.data.test_cases import write_lines
from tests.experiments.conftest import make_case_entry, script, write_gizmo_image  # noqa: F401


@pytest.fixture
def conceal(run_cli, smallest_model, script, tmp_path, monkeypatch):  # noqa: F811
    """A function that runs the command in an empty directory."""
    monkeypatch.chdir(tmp_path)

    def run_command(cases, *arguments, out="out", method="mask", model=smallest_model):
        options = ["--out", out, "--model", model, "--reach", "model", "--method", method, "--json"]
        return run_cli("conceal", cases, *options, *arguments)

    return run_command


@pytest.fixture
def cases(tmp_path):
    for index in range(3):
        write_gizmo_image(tmp_path / f"{index}.jpg", index)
    return write_lines(tmp_path / "cases.jsonl", [make_case_entry(f"{index}.jpg") for index in range(3)])


def list_images(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*.png"))


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def find_leaks(directory, secrets):
    """Return the `secrets` that occur in a path or a file under `directory`."""
    data = b"\n".join(name.encode() + content for name, content in read_files(directory).items())
    return [secret for secret in secrets if str(secret).encode() in data]
