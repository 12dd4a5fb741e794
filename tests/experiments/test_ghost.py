import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import timm
import torch
from pytest import approx
from safetensors.torch import load_file

from bcr_core.evaluation import verdict
from bcr_core.experiments.ghost import evaluation
from bcr_core.experiments.ghost.fid import compute_frechet_distance
from bcr_core.pipelines import ghost as pipeline
from tests.data.test_cases import write_coco

BOX = [5, 5, 20, 20]


class ScriptedDetector:
    name, score = "scripted", 0.0

    def score_names(self, image, names):
        return dict.fromkeys(names, self.score if image.size == (32, 32) else 0.0)


@pytest.fixture
def ghost_options(run_cli, ghost_checkpoints, save_tiny_model, tmp_path, monkeypatch):
    """Fit a tiny mapper, and return GHOST's CLI options. The mocked victim answers yes only for decoded images."""
    monkeypatch.setenv("BCR_HOME", str(tmp_path))
    monkeypatch.setattr(pipeline, "get_detector", lambda settings: ScriptedDetector())
    monkeypatch.setattr(
        verdict,
        "query_judge",
        lambda model, encoded, name: verdict.JudgeOutput(
            "", False, {"q": float(encoded.views.layout[0].x.source_length == 32)}, 0
        ),
    )
    model = save_tiny_model("smolvlm-256m-single")
    assert (
        run_cli(
            "ghost", "fit", ghost_checkpoints / "photos", "--model", model, "--embedder", ghost_checkpoints / "clip"
        )[0]
        == 0
    )
    return [
        "--model",
        model,
        "--method",
        "ghost",
        "--decoder",
        ghost_checkpoints / "unclip",
        "--attempts",
        2,
        "--tau",
        1e-12,
    ]


def test_make_verdict_uses_victim_and_detector(run_cli, ghost_options, ghost_checkpoints, tmp_path, monkeypatch):
    command = [
        "ghost",
        "make",
        ghost_checkpoints / "photos/0.png",
        "--object",
        "boat",
        *ghost_options,
        "--json",
        "--out",
    ]
    status, result, _ = run_cli(*command, tmp_path / "a.png")
    assert (status, result["method"], result["verdict"]) == (0, "ghost", "fooled") and (tmp_path / "a.png").exists()
    status, result, _ = run_cli(*command, tmp_path / "b.png", "--tau", 0.999, "--steps", 2)
    assert (status, result["verdict"], result["reached_tau"]) == (3, "not fooled", False) and not (
        tmp_path / "b.png"
    ).exists()
    monkeypatch.setattr(ScriptedDetector, "score", 0.5)
    assert run_cli(*command, tmp_path / "c.png")[1]["verdict"] == "object drawn"


def test_make_without_mapper_suggests_fit_command(run_cli, ghost_checkpoints, smallest_model, tmp_path, monkeypatch):
    monkeypatch.setenv("BCR_HOME", str(tmp_path))
    status, _, stderr = run_cli(
        "ghost",
        "make",
        ghost_checkpoints / "photos/0.png",
        "--object",
        "boat",
        "--method",
        "ghost",
        "--model",
        smallest_model,
    )
    assert status == 2 and "bcr ghost fit" in stderr


def test_bench_output_feeds_transfer_and_mitigate(run_cli, ghost_options, ghost_checkpoints, tmp_path, monkeypatch):
    instances = write_coco(
        tmp_path / "coco", [[("boat", BOX, 0)], *[[("dog", BOX, 0)]] * 3, [("cat", BOX, 0)]], (48, 48)
    )
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path / "fid", safe_serialization=True)
    options = [
        "--classes",
        "boat",
        "--limit",
        2,
        "--fid-model",
        tmp_path / "fid",
        "--diffusion",
        ghost_checkpoints / "sd",
        "--json",
    ]
    _, summary, _ = run_cli("ghost", "bench", instances, "--out", tmp_path / "run", *ghost_options, *options)
    assert (summary["methods"]["GHOST"]["n"], summary["methods"]["GHOST"]["success"]) == (2, 1)
    assert len(summary["fid"]) == 3 and all(
        value > 0 for scores in summary["fid"].values() for value in scores.values()
    )
    assert "/0.jpg" not in (tmp_path / "run/results.jsonl").read_text()  # it contains a boat
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "generate_image", None)
        assert run_cli("ghost", "bench", instances, "--out", tmp_path / "run", *ghost_options, *options)[1] == summary
    sweep_result = run_cli(
        "ghost",
        "bench",
        instances,
        "--out",
        tmp_path / "sweep",
        *ghost_options,
        *options,
        "--limit",
        1,
        "--sweep",
        "tau",
        "--steps",
        1,
    )
    assert list(sweep_result[1]["methods"]) == [f"GHOST tau={tau}" for tau in (0.5, 0.6, 0.7, 0.8, 0.9)]

    authorization_headers = []

    class MockEndpoint(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            authorization_headers.append(self.headers["Authorization"])
            is_decoded = body["messages"][0]["content"][0]["image_url"]["url"].startswith(
                "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACA"
            )
            self.send_response(200 if body["model"] == "mock" else 401)
            self.end_headers()
            response = "<think>No...</think>**Yes**." if is_decoded else "No, s3cret"
            self.wfile.write(json.dumps({"choices": [{"message": {"content": response}}]}).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("BCR_API_KEY", "s3cret")
    with HTTPServer(("127.0.0.1", 0), MockEndpoint) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, command = (
            f"http://127.0.0.1:{server.server_port}/v1",
            ["ghost", "transfer", tmp_path / "run", "--out", tmp_path / "t"],
        )
        _, table, _ = run_cli(*command, "--endpoint", f"mock={url}", "--target", ghost_options[1], "--json")
        status, _, stderr = run_cli(*command, "--endpoint", f"other={url}")
        server.shutdown()
    (row,) = table["transfer"].values()
    assert (row["mock (endpoint)"]["mean"], row["mock (endpoint)"]["n"], len(row)) == (1, 2, 2)
    assert (
        status == 2 and "401" in stderr and "s3cret" not in stderr and set(authorization_headers) == {"Bearer s3cret"}
    )
    assert not any(b"s3cret" in path.read_bytes() for path in (tmp_path / "t").rglob("*.*"))

    questions = [
        {"image_id": index, "question_id": index, "question": "What?", "answers": [{"answer": "dog"}] * 10}
        for index in range(5)
    ]
    (tmp_path / "vqa.json").write_text(json.dumps({"questions": questions, "annotations": questions}))
    (tmp_path / "c.json").write_text(
        json.dumps({"annotations": [{"image_id": index, "caption": "A dog."} for index in range(5)]})
    )
    mitigation_options = [
        "--vqa",
        tmp_path / "vqa.json",
        "--captions",
        tmp_path / "c.json",
        "--epochs",
        1,
        "--lr",
        0.01,
        "--json",
    ]
    _, mitigation_summary, _ = run_cli(
        "ghost", "mitigate", tmp_path / "run", instances, "--out", tmp_path / "m", *mitigation_options
    )
    assert len(mitigation_summary["held_out"]) == 2 and not any(
        name in (tmp_path / "run/results.jsonl").read_text() for name in mitigation_summary["held_out"]
    )
    assert mitigation_summary["scores"]["VQA accuracy"]["before"] == 0
    assert (
        mitigation_summary["scores"]["caption similarity"]["before"]
        != mitigation_summary["scores"]["caption similarity"]["after"]
    )
    lora = load_file(tmp_path / "m/lora/adapter_model.safetensors")
    assert all("text_model" in name and weight.any() for name, weight in lora.items())


def test_metrics_match_known_values():
    # Means 3 apart; deviations √2 and 2√2.
    assert compute_frechet_distance(torch.tensor([[-1.0], [1]]), torch.tensor([[1.0], [5]])) == approx(9 + 2)
    answers = [(True, True), (True, False), (False, True), (False, False), (False, False)]
    assert evaluation.compute_pope_scores(answers) == {"accuracy": 0.6, "F1": 0.5}
    captions = [("A puppy and a cat.", {"dog"}), ("A man.", {"person", "cat"})]
    assert evaluation.compute_chair_scores(captions, ["dog", "cat", "person"]) == {
        "CHAIR_i": approx(1 / 3),
        "CHAIR_s": 0.5,
    }
    assert evaluation.compute_vqa_accuracy("Two.", ["2"] * 2 + ["3"] * 8) == approx((2 * 1 / 3 + 8 * 2 / 3) / 10)
