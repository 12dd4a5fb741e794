"""Fixtures for `bcr bench`. With the `script` fixture, the method mask hides a gizmo and the method none does not."""

import pytest
from PIL import Image

from tests.data.test_cases import write_lines
from tests.experiments.conftest import make_case_entry, write_gizmo_image


@pytest.fixture
def cases(tmp_path):
    """Return the path of a list of four cases. The image of line 3 does not exist."""
    for index in range(3):
        write_gizmo_image(tmp_path / f"{index}.png", index)
    return write_lines(tmp_path / "cases.jsonl", [make_case_entry(f"{index}.png") for index in (0, 1, 9, 2)])


@pytest.fixture
def run_bench(run_cli, cases, smallest_model, script, tmp_path, monkeypatch):
    """Return a function that runs `bcr bench --json` in `tmp_path`, by default with one step and no checks."""
    monkeypatch.chdir(tmp_path)

    def run_bench(methods, *arguments, source=cases, model=smallest_model):
        options = ["--out", "out", "--model", model, "--reach", "model", "--steps", 1, "--checks", "none", "--json"]
        return run_cli("bench", source, "--methods", methods, *options, *arguments)

    return run_bench


def read_reports(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def get_corner_pixels(image):
    """Return the bytes of a patch outside every box."""
    return image.crop((0, 0, 8, 8)).tobytes()


def is_untransformed(image):
    """Return whether the corner of `image` equals that of 0.png, i.e. no transform was applied."""
    return get_corner_pixels(image) == get_corner_pixels(Image.open("0.png"))
