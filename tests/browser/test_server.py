"""Tests of a running server without a browser: the API, concurrency, the file routes and the wheel."""

import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError

from bcr_core.images.boxes import Box
from bcr_core.images.io import load_image
from bcr_core.methods import baselines
from tests.browser.conftest import run_server
from tests.conftest import ROOT, make_image
from tests.helper_models import draw_objects

BOXES = [[20, 10, 60, 50]]


def call_api(url, path, auth=None, **options):
    options = {"boxes": BOXES, "object": "gizmo", "reach": "model", **options}
    arguments = {name: value for name, value in options.items() if value is not None}
    return Client(url, verbose=False, auth=auth).predict(handle_file(path), **arguments, api_name="/conceal")


def test_api_isolates_eight_concurrent_clients(server, models, tmp_path):
    def send_request(index):
        make_image(80, 60, index).save(tmp_path / f"{index}.png")
        return call_api(server[0], tmp_path / f"{index}.png", method="mask", model=models[index % 2])

    with ThreadPoolExecutor(8) as pool:
        for index, (path, result) in enumerate(pool.map(send_request, range(8))):
            assert (
                load_image(path).tobytes()
                == baselines.mask_regions(make_image(80, 60, index), [Box(*BOXES[0])]).tobytes()
            )
            assert (result["model"], Path(path).name) == (models[index % 2], f"{index}-mask.png")


def test_api_accepts_judges_prompts_cover_and_missing_name(server, models, tmp_path):
    make_image(80, 60).save(tmp_path / "a.png")
    options = {"judges": models[1:], "prompts": ["Who is it?"], "cover": True, "jpeg": True}
    path, result = call_api(server[0], tmp_path / "a.png", method="bcr", steps=2, layers="1-2", seed=1, **options)
    assert (Path(path).suffix, list(result["judges"])[:2], result["covered"]) == (".jpg", models, ["gizmo"])
    assert result["prompts"][0]["prompt"] == "Who is it?"
    _, result = call_api(server[0], tmp_path / "a.png", method="mask", object=None)
    assert result["targets"][0]["named_by_model"]


def test_api_covers_found_faces_and_reports_missing_names(server, tmp_path):
    draw_objects(make_image(120, 90), face=[(10, 10, 30, 30), (60, 10, 80, 30)]).save(tmp_path / "a.png")
    options = {"boxes": None, "object": None, "cover_style": "solid"}
    path, result = call_api(server[0], tmp_path / "a.png", find=["faces", "kite"], **options)
    assert [load_image(path).getpixel((x, 20)) for x in (20, 70)] == [(0, 0, 0)] * 2
    assert (result["verdict"], result["covered"], result["note"]) == ("hidden", ["face"], "No kite was found.")
    with pytest.raises(AppError, match="No kite was found"):
        call_api(server[0], tmp_path / "a.png", find=["kite"], **options)


@pytest.mark.parametrize(
    ("size", "options", "expected_error"),
    [((80, 60), {"steps": 9001}, "from 1 to 9000"), ((80, 60), {"model": "smolvlm-500m"}, "not offered")]
    + [((80, 60), {"judges": ["smolvlm-500m"]}, "not offered"), ((80, 60), {"judges": 3}, "wrong type")]
    + [((80, 60), {"steps": 0}, "from 1 to 9000"), ((80, 60), {"object": "a cat and a dog"}, "`object` is")]
    + [((80, 60), {"boxes": BOXES * 33}, "at most 32"), ((2000, 1001), {}, "2 megapixels")],
)
def test_api_enforces_hosting_limits(server, tmp_path, size, options, expected_error):
    make_image(*size).save(tmp_path / "a.jpg")
    with pytest.raises(AppError, match=expected_error):
        call_api(server[0], tmp_path / "a.jpg", **options)


def test_file_route_rejects_upload_paths(server, tmp_path):
    make_image(80, 60).save(tmp_path / "private.jpg")
    call_api(server[0], tmp_path / "private.jpg", method="none")
    (upload,) = server[1].rglob("private.jpg")
    traversal_path = f"{upload.parent.parent}/results/../{upload.parent.name}/private.jpg"
    for route in (f"file={upload}", f"file/{upload}", f"file={traversal_path}"):
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(f"{server[0]}/gradio_api/{route}")


def test_wheel_installs_bcr_studio_and_serves_authenticated_client(always_yes_model, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "tests"))
    install = ["install", "-q", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    shutil.rmtree(source)
    assert {path.parent.name for path in site.glob("*/__init__.py")} == {"bcr_core", "bcr_studio"}
    assert all((site / path.relative_to(ROOT)).exists() for path in (ROOT / "bcr_core").rglob("*.py"))
    ui_files = [path for path in (ROOT / "ui").rglob("*.*") if "__pycache__" not in path.parts]
    assert all((site / "bcr_studio" / path.relative_to(ROOT / "ui")).exists() for path in ui_files)

    make_image(80, 60).save(tmp_path / "a.png")
    variables = {"PYTHONPATH": str(site), "BCR_MODELS": always_yes_model, "BCR_LOGIN": "me:secret"}
    with run_server(tmp_path, tmp_path, (site / "bin" / "bcr", "app"), **variables) as url:
        assert call_api(url, tmp_path / "a.png", ("me", "secret"), method="mask")[1]["method"] == "mask"
        with pytest.raises(ValueError, match="credentials"):
            call_api(url, tmp_path / "a.png")
