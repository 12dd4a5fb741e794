"""Built-in methods, plug-ins and directories of images as benchmark methods."""

import textwrap
import time

from pytest import approx

from bcr_core import files
from bcr_core.methods.bcr import Bcr
from tests.conftest import make_image
from tests.data.test_cases import write_lines
from tests.experiments.conftest import BOX, make_case_entry, read_result_rows, write_gizmo_image


def test_external_methods_report_measured_eps(run_bench, script, tmp_path):
    (tmp_path / "mine.py").write_text("def brighten(photo, boxes, eps):\n    return photo.point(lambda v: v + 7)\n")
    (tmp_path / "external/not-hidden").mkdir(parents=True)
    make_image(64, 64, 5).save(tmp_path / "external/not-hidden/0.png")
    make_image(64, 65, 5).save(tmp_path / "external/1.png")
    _, summary, _ = run_bench("none,mine.py:brighten,theirs=external")
    brighten = summary["methods"]["brighten"]
    assert (brighten["n"], brighten["outside"], brighten["eps_used"]) == (3, 1, approx(7 / 255))
    assert summary["methods"]["theirs"]["n"] == 1 and len(summary["skipped"]) == 3
    assert summary["paired"]["methods"]["brighten"]["SSIM"]["mean"] == approx(brighten["SSIM"] - 1)
    assert (
        run_bench("none", source="out/cases.jsonl")[1]["methods"]["none"]["n"] == 3
        and script.completed_methods == ["none"] * 3
    )


def test_directory_requires_one_image_per_case(run_bench, tmp_path):
    two = write_lines(tmp_path / "two.jsonl", [make_case_entry("0.png"), make_case_entry("0.png", object="widget")])
    write_gizmo_image(tmp_path / "external/0.png", boxes=[])
    status, _, stderr = run_bench("theirs=external", source=two)
    assert status == 2 and "0-gizmo.png" in stderr
    write_gizmo_image(tmp_path / "external/0-gizmo.png", boxes=[])
    write_gizmo_image(tmp_path / "external/0-widget.png")
    run_bench("theirs=external", source=two)
    assert [row["verdict"] for row in read_result_rows(tmp_path / "out")] == ["hidden", "visible"]


def test_plugin_receives_gradients_and_returns_tensor(run_bench, tmp_path):
    source = """
        def fgsm(photo, x, mask, model):
            model.yes_log_odds(x.requires_grad_()).backward()
            return x - mask * x.grad.sign() * 60 / 255
        """
    (tmp_path / "mine.py").write_text(textwrap.dedent(source))
    fgsm = run_bench("mine.py:fgsm", "--limit", 1, "--through", "jpeg:50")[1]["methods"]["fgsm"]
    assert (fgsm["eps_used"], fgsm["outside"], fgsm["allowed"]["through"]) == (approx(60 / 255), 0, "jpeg:50")


def test_output_matches_conceal_for_unnamed_target(run_bench, run_cli, smallest_model, tmp_path):
    unnamed_cases = write_lines(tmp_path / "c.jsonl", [{"image": "0.png", "box": BOX}])
    run_bench("bcr-plus@2", source=unnamed_cases)
    (row,) = read_result_rows(tmp_path / "out")
    options = ["--model", smallest_model, "--reach", "model", "--steps", 2, "--out", "conceal.png"]
    run_cli("conceal", "0.png", "--box", ",".join(map(str, BOX)), *options)
    assert (row["object"], row["steps"]) == ("gizmo", 2)
    assert files.hash_file(tmp_path / "out" / row["picture"]) == files.hash_file(tmp_path / "conceal.png")


def test_step_limits_seeds_and_base_method(run_bench, tmp_path):
    _, summary, _ = run_bench("bcr@1,bcr@2,mask", "--seeds", 2, "--against", "mask", "--limit", 1)
    rows = read_result_rows(tmp_path / "out")
    expected = [("bcr@1", 1, 0), ("bcr@1", 1, 1), ("bcr@2", 2, 0), ("bcr@2", 2, 1), ("mask", 0, 0)]
    assert [(row["method"], row["steps"], row["seed"]) for row in rows] == expected
    first = summary["methods"]["bcr@1"]
    assert (first["n"], first["SSIM"]) == (1, approx((rows[0]["SSIM"] + rows[1]["SSIM"]) / 2))
    assert first["seed_deviation"]["SSIM"] == approx(abs(rows[0]["SSIM"] - rows[1]["SSIM"]) / 2**0.5) != 0
    assert summary["paired"]["methods"]["bcr@1"]["SSIM"]["mean"] == approx(first["SSIM"] - rows[4]["SSIM"])


def test_warm_up_is_excluded_from_seconds(run_bench, tmp_path, monkeypatch):
    delays = [1000.0]
    elapsed = []

    def compute_losses_with_delay(self, x, compute_losses=Bcr.compute_losses):
        elapsed.extend(delays)
        delays.clear()
        return compute_losses(self, x)

    monkeypatch.setattr(Bcr, "compute_losses", compute_losses_with_delay)
    monkeypatch.setattr(time, "perf_counter", lambda clock=time.perf_counter: clock() + sum(elapsed))
    run_bench("bcr@1,bcr@2", "--limit", 1)
    assert elapsed and all(row["seconds"] < 1000 for row in read_result_rows(tmp_path / "out"))


def test_run_images_are_rescored_by_target(run_bench, tmp_path):
    entries = [make_case_entry("0.png"), make_case_entry("0.png", boxes=[[0, 0, 12, 12]])]
    run_bench("mask", source=write_lines(tmp_path / "a.jsonl", entries))
    expected = [(row["boxes"], row["picture_sha256"]) for row in read_result_rows(tmp_path / "out")]
    reordered = write_lines(tmp_path / "b.jsonl", [*reversed(entries), make_case_entry("0.png", object="widget")])
    status, summary, _ = run_bench("again=out/pictures/mask", "--out", "second", source=reordered)
    actual = [(row["boxes"], row["picture_sha256"]) for row in read_result_rows(tmp_path / "second")]
    assert (status, actual[::-1], len(summary["skipped"])) == (0, expected, 1)
    assert expected[0][1] != expected[1][1]


def test_rescoring_uses_latest_settings_and_lowest_seed_of_one_method(run_bench, tmp_path):
    run_bench("bcr", "--limit", 1, "--eps", "1/255")
    run_bench("bcr", "--limit", 1, "--seeds", 2)
    expected = read_result_rows(tmp_path / "out")[0]["picture_sha256"]
    run_bench("again=out/pictures", "--limit", 1)
    assert [row["picture_sha256"] for row in read_result_rows(tmp_path / "out")] == [expected]
    status, _, stderr = run_bench("again=out/pictures", "--limit", 1)
    assert status == 2 and "several methods" in stderr
