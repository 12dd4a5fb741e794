"""Device selection, with mocked GPUs."""

import os
import platform
import shutil
import subprocess
import sys

import pytest
import torch

from bcr_core.models.loading import cuda_build, hardware
from bcr_core.models.loading.catalogue import CATALOGUE
from bcr_core.models.loading.cuda_build import Gpu
from tests.conftest import ROOT, run_bcr_subprocess


@pytest.fixture
def mock_hardware(monkeypatch):
    """Return a function that mocks two GPUs of type `gpu`, and a torch build for the version `cuda`."""

    def apply_mocks(gpu, cuda, initialises=True):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(cuda_build, "detect_gpu", lambda: gpu)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpu and cuda and initialises))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_120"])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: divmod(round(gpu.capability * 10), 10))

    return apply_mocks


@pytest.mark.parametrize("capability", [7.5, 8.9, 9.0, 13.0])
def test_get_device_follows_local_rank(mock_hardware, monkeypatch, capability):
    mock_hardware(Gpu("GPU", capability, 580), "13.0")
    for rank, index in enumerate([0, 1, 0]):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        assert hardware.get_device() == torch.device("cuda", index)


@pytest.mark.parametrize(
    ("gpu", "cuda", "initialises", "expected_fragments"),
    [
        (None, "13.0", False, ["no NVIDIA GPU"]),
        (Gpu("RTX 4090", 8.9, 581), None, False, ["CPU-only", "RTX 4090 is unused", "--torch-backend cu130"]),
        (Gpu("GTX 1080", 6.1, 580), "13.0", True, ["no kernels for the GTX 1080", "--torch-backend cu126"]),
        (Gpu("A100", 8.0, 550), "13.0", False, ["driver 550", "--torch-backend cu126"]),
        (Gpu("RTX 5090", 12.0, 570), "13.0", False, ["update NVIDIA's driver"]),
        (Gpu("K80", 3.7, 470), "13.0", False, ["no current torch"]),
    ],
)
def test_models_command_explains_unused_gpu(mock_hardware, run_cli, gpu, cuda, initialises, expected_fragments):
    mock_hardware(gpu, cuda, initialises)
    assert hardware.get_device().type == "cpu"
    _, listing, _ = run_cli("models")
    assert all(fragment in listing for fragment in ["Running on the CPU", *expected_fragments]), listing


def test_host_memory_respects_container_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "CONTAINER_LIMITS", [tmp_path / "limit", tmp_path / "missing"])
    (tmp_path / "limit").write_text("max\n")
    assert hardware.get_host_memory_gb() > 1
    (tmp_path / "limit").write_text("1000000000\n")
    assert hardware.get_host_memory_gb() == 1


@pytest.mark.skipif(hardware.is_on_gpu() or platform.machine() != "x86_64", reason="needs an x86 CPU as the device")
def test_bf16_on_an_avx2_cpu_is_a_one_line_error():
    process = run_bcr_subprocess("doctor", env=os.environ | {"BCR_PRECISION": "bf16", "ONEDNN_MAX_CPU_ISA": "AVX2"})
    assert process.returncode == 2
    assert process.stderr.startswith("BCR_PRECISION is 'bf16'") and process.stderr.count("\n") == 1


ZERO_GPU_SCRIPT = """
import sys, torch
if not torch.version.cuda:  # a Space always has a CUDA build
    torch.version.cuda, torch.cuda.get_arch_list = "13.0", lambda: ["sm_90", "sm_120"]
from spaces.zero.torch import patching
patching.patch()
from bcr_core.models import model_cache
from bcr_core.models.loading.catalogue import find_model
for directory in sys.argv[1:]:
    model = model_cache.load_adapter(find_model(directory)).hf_model
    devices = {tensor.device.type for tensor in [*model.parameters(), *model.buffers()]}
    print(*devices)
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="ZeroGPU's emulation is for machines without a GPU")
def test_every_family_loads_under_zerogpu_emulation(save_tiny_model):
    directories = [save_tiny_model(id) for id in {CATALOGUE[id].family: id for id in CATALOGUE}.values()]
    command = [sys.executable, "-c", ZERO_GPU_SCRIPT, *directories]
    process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert process.stdout.splitlines() == ["cuda"] * len(directories), process.stderr


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("index_status", [0, 1])
def test_make_tries_torch_index_and_falls_back_to_pip(tmp_path, index_status):
    python = tmp_path / "bin" / "python"
    python.parent.mkdir()
    python.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n[ "$2" != uv ] || exit {index_status}\n')
    python.chmod(0o755)
    command = ["make", f"VENV={tmp_path}", "PYTHON=true", f"{tmp_path}/.installed"]
    process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    *_, torch_command, project_command = (tmp_path / "calls").read_text().splitlines()
    assert "--torch-backend auto" in torch_command and project_command == "-m pip install -e ."
    assert ("usual build follows" in process.stdout) == bool(index_status)
