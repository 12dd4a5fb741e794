import hashlib
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pooch
import pytest

from bcr_core.errors import LoadError
from bcr_core.text.resources import Archive, fetch_archive


@pytest.fixture
def base_url(tmp_path, monkeypatch):
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(("archive_format", "file_name"), [("zip", "data.whl"), ("gztar", "data.tar.gz")])
def test_fetch_archive_verifies_and_downloads_once(tmp_path, base_url, archive_format, file_name):
    (tmp_path / "dict").mkdir()
    (tmp_path / "dict" / "index").write_text("dog")
    path = tmp_path / file_name
    shutil.move(shutil.make_archive(tmp_path / "built", archive_format, tmp_path, "dict"), path)
    archive = Archive("WordNet", f"{base_url}/{file_name}", hashlib.sha256(path.read_bytes()).hexdigest(), "dict")
    with pytest.raises(LoadError):
        fetch_archive(archive._replace(sha256="0" * 64))
    directory = fetch_archive(archive)
    path.unlink()
    assert fetch_archive(archive) == directory and (directory / "index").read_text() == "dog"


def test_fetch_archive_reports_failed_download(base_url):
    with pytest.raises(LoadError, match="WordNet could not be downloaded"):
        fetch_archive(Archive("WordNet", f"{base_url}/missing.tar.gz", "0" * 64, "dict"))
