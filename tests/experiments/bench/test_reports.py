"""The tables, chart and HTML report, and `bcr report`."""

import csv
from dataclasses import replace
from xml.etree import ElementTree

from bcr_core.methods.registry import METHODS
from tests.data.test_cases import write_lines
from tests.experiments.bench.conftest import read_reports
from tests.experiments.conftest import make_case_entry, read_result_rows, write_gizmo_image

MARKUP_CAPTION = "=cmd() <script>alert(1)</script> a gizmo & 100% of $x_1"


def test_speed_option_times_published_loop(run_bench, tmp_path):
    assert run_bench("mask", "--speed", "--limit", 1)[1]["published_seconds"] > 0
    assert "speedup" in (tmp_path / "out/tables.md").read_text()


def test_identical_method_is_reported(run_bench, tmp_path):
    (tmp_path / "mine.py").write_text("def same(photo):\n    return photo\n")
    assert run_bench("none,mine.py:same,mask", "--limit", 1)[1]["paired"]["identical"] == ["same"]
    assert "| same | every image" in (tmp_path / "out/tables.md").read_text()


def test_captions_are_escaped_and_hallucinations_counted(run_bench, script, tmp_path, monkeypatch):
    script.caption = MARKUP_CAPTION
    monkeypatch.setattr("bcr_core.pipelines.file_evaluation.find_hallucinations", lambda *_: ["bird"])
    assert run_bench("none", "--limit", 2)[1]["methods"]["none"]["invented_captions"] == 2
    html = (tmp_path / "out/report.html").read_text()
    assert "&lt;script&gt;" in html and "<script" not in html and "data:image/jpeg" in html
    assert (
        next(csv.DictReader((tmp_path / "out/results.csv").open(encoding="utf-8-sig")))["caption"]
        == "'" + MARKUP_CAPTION
    )


def test_shortened_method_is_labelled_in_every_table(run_bench, tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "prm", replace(METHODS["prm"], steps=1))
    methods = run_bench("vip,prm,mask", "--limit", 1)[1]["methods"]
    assert [method["shortened"] for method in methods.values()] == [True, False, False]
    tables = (tmp_path / "out/tables.md").read_text()
    assert "| vip (shortened) |" in tables and "| vip |" not in tables and "| prm |" in tables
    methods = run_bench("vip,pgd", "--limit", 1, "--steps", 1000, "--seconds", 1e-6)[1]["methods"]
    assert [(method["steps"], method["shortened"]) for method in methods.values()] == [(1, True)] * 2


def test_chart_plots_hidden_rate_against_lpips(run_bench, tmp_path):
    write_gizmo_image(tmp_path / "external/0.png")
    run_bench("mask,<b>&=external", "--limit", 1)
    chart = ElementTree.parse(tmp_path / "out/chart.svg")
    mask, _, same, _ = [(float(circle.get("cx")), float(circle.get("cy"))) for circle in chart.findall("{*}circle")]
    assert mask[0] > same[0] and mask[1] < same[1]
    assert {"mask: 1 of 1", "<b>&: 0 of 1"} <= {element.text for element in chart.findall("{*}text")}


def test_report_merges_runs_without_paths_and_rebuilds_tables(run_bench, run_cli, tmp_path):
    original_scores = run_bench("none", "--limit", 2)[1]["methods"]["none"]
    assert run_cli("report", "out", "--out", "merged")[0] == 0
    reordered = write_lines(tmp_path / "other.jsonl", [make_case_entry("1.png"), make_case_entry("0.png")])
    run_bench("mask", "--out", "second", source=reordered)
    summary = run_cli("report", "second", "--out", "merged", "--json")[1]
    assert summary["methods"]["none"] == original_scores
    assert summary["paired"]["methods"]["mask"]["hidden"] == {"mean": 1, "low": None, "high": None, "n": 2}
    merged_reports = read_reports(tmp_path / "merged")
    assert not any(str(tmp_path).encode() in data for data in merged_reports.values())
    for name in ("tables.md", "chart.svg"):
        (tmp_path / "merged" / name).unlink()
    assert run_cli("report", "--out", "merged")[0] == 0 and read_reports(tmp_path / "merged") == merged_reports

    rows = read_result_rows(tmp_path / "second")
    write_lines(tmp_path / "second/results.jsonl", [row | {"reach": "wide", "hidden": 0} for row in rows])
    paired = run_cli("report", "second", "--out", "merged", "--json")[1]["paired"]["methods"]["mask"]
    assert "hidden" not in paired and paired["hidden_saved"]["mean"] == 1
    assert "mask: 2 of 2" in (tmp_path / "merged/chart.svg").read_text()

    before = read_reports(tmp_path / "merged"), read_reports(tmp_path / "out")
    for listing, cause in [(rows[:1], "no finished"), ([row | {"model": "other"} for row in rows], "different models")]:
        write_lines(tmp_path / "second/results.jsonl", listing)
        assert cause in run_cli("report", "second", "--out", "merged")[2]
    assert "from another command" in run_cli("report", "merged", "--out", "out")[2]
    assert "no finished" in run_cli("report", "nowhere", "--out", "merged")[2]
    assert (read_reports(tmp_path / "merged"), read_reports(tmp_path / "out")) == before


def test_terminal_prints_headline_only_and_each_score_has_its_n(run_cli, run_bench, smallest_model, tmp_path):
    write_gizmo_image(tmp_path / "1.png", boxes=[])  # its caption does not name the target, so it has no C
    options = ["--model", smallest_model, "--reach", "model", "--checks", "none", "--limit", 2]
    status, stdout, _ = run_cli("bench", "cases.jsonl", "--out", "out", "--methods", "mask", *options)
    _, header, row, _, report_line = stdout.splitlines()
    assert (status, report_line) == (0, "Report: out/report.html")
    assert header.split() == ["C", "GP", "GH", "SD", "SSIM", "LPIPS", "hidden"]
    assert row.split()[:5] == ["mask", "1.00", "(n=1)", "0.50", "(n=2)"]
    markdown = (tmp_path / "out/tables.md").read_text()
    assert "| mask | 2 | 1.00 [0.21, 1.00] (n=1) |" in markdown and "- **GP_floor**: " in markdown
    assert "Legend</h2>" in (tmp_path / "out/report.html").read_text()
