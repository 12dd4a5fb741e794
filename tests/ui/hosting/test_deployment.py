"""Space deployment against a local mock of the Hub, the Space's requirements, and its preload list."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml
from packaging.requirements import Requirement

from bcr_core.evaluation.fidelity import VGG
from bcr_core.evaluation.metrics import SENTENCE_ENCODER
from bcr_core.models.detectors import segmenter
from bcr_core.models.detectors.names import DETECTORS
from bcr_core.models.encoders import ENCODERS
from bcr_core.models.loading.catalogue import CATALOGUE
from tests.conftest import ROOT
from ui.hosting.deployment import MAX_PRELOAD_ENTRIES, validate_header

HEADER = yaml.safe_load((ROOT / "README.md").read_text(encoding="utf-8").split("---")[1])


class MockHubHandler(BaseHTTPRequestHandler):
    """Mocks the Hub API for a free account, which can create Spaces only on ZeroGPU."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        url = f"{self.server.url}/spaces/me/studio"
        if self.path == "/api/repos/create":
            self.server.created = json.loads(body)
            if self.server.created.get("hardware") != "zero-a10g":
                return self.send_json({"error": "Payment required"}, 402)
            return self.send_json({"url": url})
        if self.path == "/api/validate-yaml" and self.server.header_error:
            return self.send_json({"errors": [{"message": self.server.header_error}]}, 400)
        if "/preupload/" in self.path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            return self.send_json(
                {"files": [{"path": p, "uploadMode": "regular", "shouldIgnore": False} for p in paths]}
            )
        if "/commit/" in self.path:
            lines = map(json.loads, body.splitlines())
            self.server.files += [line["value"]["path"] for line in lines if line["key"] == "file"]
            return self.send_json({"commitUrl": f"{url}/commit/{'0' * 40}", "commitOid": "0" * 40})
        return self.send_json({})

    def do_GET(self):
        self.send_json({"error": "Not found"}, 404)

    def send_json(self, value, status=200):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files = []
        server.created = None
        server.header_error = ""
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def run_deploy(hub, home, *options):
    mock_variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_TOKEN": "mock", "HF_HUB_DISABLE_XET": "1"}
    env = {**os.environ, **mock_variables, "HF_HUB_OFFLINE": "0"}
    command = [sys.executable, "-m", "ui.deploy", "me/studio", *options]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


def test_deploy_creates_zero_gpu_space_and_uploads_only_app_files(hub, tmp_path):
    process = run_deploy(hub, tmp_path)
    assert process.returncode == 0, process.stderr
    assert (hub.created["type"], hub.created["sdk"]) == ("space", "gradio")
    expected_roots = {"app.py", "README.md", "LICENSE", "requirements.txt", "bcr_core", "ui", "assets", "docs"}
    assert {path.partition("/")[0] for path in hub.files} == expected_roots
    assert "ui/views/templates/conceal.html" in hub.files and not any(path.endswith(".pyc") for path in hub.files)


def test_deploy_reports_http_error_without_traceback(hub, tmp_path):
    process = run_deploy(hub, tmp_path, "--hardware", "cpu-basic")
    assert (process.returncode, hub.files) == (2, [])
    assert "pick another with --hardware" in process.stderr and "Traceback" not in process.stderr


@pytest.mark.parametrize(("python", "expected_version"), [(HEADER["python_version"], "2.13.0"), ("3.11.9", "2.14.1")])
def test_requirements_cap_torch_only_for_space_python_version(python, expected_version):
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    torch = [
        requirement
        for requirement in (Requirement(line) for line in lines if line[:1].isalpha())
        if requirement.name == "torch"
    ]
    applicable = [
        requirement
        for requirement in torch
        if not requirement.marker or requirement.marker.evaluate({"python_full_version": python})
    ]
    assert (
        max(v for v in ("2.13.0", "2.14.1") if all(v in requirement.specifier for requirement in applicable))
        == expected_version
    )


def test_deploy_validates_header_before_creating_space(hub, tmp_path):
    hub.header_error = "colorTo is not a colour"
    process = run_deploy(hub, tmp_path)
    assert (process.returncode, hub.created) == (2, None)
    assert hub.header_error in process.stderr and "Traceback" not in process.stderr


def test_validate_header_rejects_too_many_preload_entries(tmp_path):
    header = {"preload_from_hub": [f"user/model-{index}" for index in range(MAX_PRELOAD_ENTRIES + 1)]}
    (tmp_path / "README.md").write_text(f"---\n{yaml.safe_dump(header)}---\n")
    with pytest.raises(ValueError, match="has 11 entries"):
        validate_header(tmp_path / "README.md")


def test_readme_header_preloads_known_models_within_limit():
    known_repos = {spec.repo for spec in (*CATALOGUE.values(), *ENCODERS.values())}
    known_repos |= {segmenter.REPO, SENTENCE_ENCODER, VGG, *DETECTORS.values()}
    repos = [line.split()[0] for line in HEADER["preload_from_hub"]]
    assert len(repos) <= MAX_PRELOAD_ENTRIES
    assert {CATALOGUE["llava-1.5-7b"].repo} <= set(repos) <= known_repos


def test_only_zero_gpu_module_requires_spaces():
    assert not re.search(r"^spaces\b", (ROOT / "requirements.txt").read_text(), re.MULTILINE)
    sources = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "ui").rglob("*.py")}
    pattern = re.compile(r"^(from|import) .*\b(spaces|zero_gpu)\b", re.MULTILINE)
    assert [name for name, source in sources.items() if pattern.search(source)] == ["zero_gpu.py"]
