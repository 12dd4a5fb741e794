import os
import signal
import subprocess
import sys

import pytest
from PIL import Image

from bcr_core.models import model_cache
from bcr_core.models.inference.generation import AdapterAnswerer
from bcr_core.models.loading.catalogue import CATALOGUE
from tests.conftest import ROOT, make_image, run_bcr_subprocess

VALID_OPTIONS = {"--box": "20,10,60,50", "--object": "gizmo", "--model": "smolvlm-256m-single", "--reach": "model"}


@pytest.fixture
def image_path(tmp_path):
    make_image(80, 60).save(tmp_path / "photo.jpg")
    return tmp_path / "photo.jpg"


def flatten_options(options):
    return [part for name, value in options.items() if value is not None for part in (name, value)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"--box": None}, "no box"),
        ({"--object": "person and dog"}, "--object"),
        ({"--box": "90,70,99,99"}, "outside"),
        ({"--box": "0,0,80,60"}, "whole photo"),
        ({"--layers": "9-13", "--method": "mask"}, "1 to 12"),
        ({"--eps": "16"}, "did you mean 16/255"),
        ({"--eps": "0"}, "out of range"),
        ({"--eps": "nan"}, "out of range"),
        ({"--steps": "0"}, "steps"),
        ({"--steps": "many"}, "--steps"),
        ({"--seed": "-1"}, "seed"),
        ({"--method": "magic"}, "Unknown method"),
        ({"--model": "gpt"}, "Unknown model"),
        ({"--weight": "tau=0", "--method": "bcr"}, "tau"),
        ({"--weight": "tv=0"}, "method bcr"),
        ({"--reach": "far"}, "Unknown reach"),
        ({"--surrogate": "eye", "--reach": "wide"}, "eye"),
        ({"--judge": "gpt"}, "Unknown model"),
        ({"--prompt": " "}, "empty"),
        ({"--out": "x.gif"}, ".png, .jpg or .webp"),
        ({"--out": "README.md"}, "already exists"),
    ],
)
def test_invalid_input_gives_one_line_error_before_loading_models(run_cli, image_path, monkeypatch, change, cause):
    monkeypatch.setattr(model_cache, "load_adapter_with_progress", None)
    monkeypatch.chdir(ROOT)
    status, stdout, stderr = run_cli("conceal", image_path, *flatten_options(VALID_OPTIONS | change))
    assert (status, stdout, stderr.count("\n")) == (2, "", 1) and cause in stderr


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_verdict_is_computed_from_saved_file(run_cli, image_path, always_yes_model, suffix, monkeypatch):
    encoded_images, encode = [], AdapterAnswerer.encode_image
    monkeypatch.setattr(
        AdapterAnswerer,
        "encode_image",
        lambda self, image, like=None: encoded_images.append(image) or encode(self, image, like),
    )
    out = image_path.with_name("out" + suffix)
    status, report, _ = run_cli(
        "conceal",
        image_path,
        *flatten_options(VALID_OPTIONS | {"--model": always_yes_model}),
        "--steps",
        2,
        "--out",
        out,
        "--json",
    )
    assert status == 3 and report["seconds"] > 0
    assert (report["model"], report["method"], report["eps"], report["steps"]) == (always_yes_model, "bcr-plus", 0.2, 2)
    assert Image.open(out).format == {".png": "PNG", ".jpg": "JPEG"}[suffix]
    assert encoded_images[-1].tobytes() == Image.open(out).tobytes() != Image.open(image_path).tobytes()
    response = run_cli("ask", out, "--object", "gizmo", "--prompt", "What?", "--model", always_yes_model, "--json")[1]
    assert response["p_yes"] == pytest.approx(report["after"]["p_yes"], abs=0.02) and "answer" in response


def test_models_command_lists_catalogue(run_cli):
    assert [row["id"] for row in run_cli("models", "--json")[1]["models"]] == list(CATALOGUE)


def test_help_imports_no_heavy_library():
    code = "import sys, bcr_core.cli; print({'torch', 'transformers', 'gradio', 'cv2'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT).stdout == "set()\n"
    assert "conceal" in run_bcr_subprocess("--help").stdout


def test_ctrl_c_exits_130_and_leaves_no_file(image_path, always_yes_model):
    command = [
        sys.executable,
        "-m",
        "bcr_core",
        "conceal",
        image_path,
        *flatten_options(VALID_OPTIONS | {"--model": always_yes_model}),
    ]
    command += ["--method", "bcr", "--steps", "9999", "--out", image_path.with_name("out.png")]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        cwd=ROOT,
        preexec_fn=lambda: signal.signal(2, signal.default_int_handler),
    ) as process:
        next(line for line in process.stderr if "step 1 " in line)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert list(image_path.parent.iterdir()) == [image_path]


def test_missing_model_offline_gives_one_line_error(image_path, tmp_path):
    process = run_bcr_subprocess(
        "ask",
        image_path,
        "--model",
        "smolvlm-500m",
        env={**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)},
    )
    assert process.returncode == 2 and "Traceback" not in process.stderr
    assert "Cannot fetch or open smolvlm-500m" in process.stderr and "smolvlm-256m-single" in process.stderr
