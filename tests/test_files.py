import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bcr_core import files
from bcr_core.errors import InputError


@pytest.fixture(params=["hard links", "no hard links"])
def directory(request, tmp_path, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError(1, "Operation not permitted")

    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", raise_permission_error)
    return tmp_path


def test_write_preserves_concurrently_created_file(directory):
    def generate_parts():
        yield "ours"
        (directory / "a").write_text("theirs")

    with pytest.raises(InputError, match="already exists"):
        files.write_atomically(directory / "a", generate_parts(), overwrite=False)
    assert {path.name: path.read_text() for path in directory.iterdir()} == {"a": "theirs"}


def test_exclusive_write_accepts_new_path_and_rejects_dangling_symlink(directory):
    files.write_atomically(directory / "a", b"ours", overwrite=False)
    assert {path.name: path.read_text() for path in directory.iterdir()} == {"a": "ours"}
    (directory / "link").symlink_to(directory / "nowhere")
    with pytest.raises(InputError, match="already exists"):
        files.write_atomically(directory / "link", b"ours", overwrite=False)
    with pytest.raises(InputError, match="already exists"):
        files.check_output_path(directory / "link", overwrite=False)


@given(st.text(min_size=1, max_size=8), st.integers(1, 300))
def test_fit_name_keeps_the_longest_prefix_within_255_bytes(text, repeat_count):
    stem = text * repeat_count
    name = files.fit_name(stem, "-2.png")
    prefix = name.removesuffix("-2.png")
    assert len(name.encode()) <= 255 and name.endswith("-2.png") and stem.startswith(prefix)
    assert prefix == stem or len(f"{stem[: len(prefix) + 1]}-2.png".encode()) > 255
