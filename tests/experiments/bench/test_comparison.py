"""Several models and data sets in one command."""

import csv
from functools import partial

from PIL import Image

from bcr_core.experiments.bench.headline import format_headline
from tests.data.test_cases import write_lines
from tests.experiments.bench.conftest import get_corner_pixels
from tests.experiments.conftest import has_red, make_case_entry, read_result_rows


def test_models_and_datasets_are_tabulated_side_by_side(run_bench, script, smallest_model, always_yes_model, tmp_path):
    for dataset, image_name in (("coco", "0.png"), ("voc", "1.png")):
        (tmp_path / dataset).mkdir()
        write_lines(tmp_path / dataset / "cases.jsonl", [make_case_entry(tmp_path / image_name)])
    (tmp_path / "weak").symlink_to(smallest_model)
    (tmp_path / "robust").symlink_to(always_yes_model)
    first_corner = get_corner_pixels(Image.open("0.png"))
    script.is_visible = lambda judge, image: (
        has_red(image) or (judge == "robust" and get_corner_pixels(image) == first_corner)
    )
    run_comparison = partial(
        run_bench, "mask", "voc/cases.jsonl", "--model", "robust", source="coco/cases.jsonl", model="weak"
    )
    status, summary, _ = run_comparison()
    with (tmp_path / "out/tables.csv").open(encoding="utf-8-sig") as file:
        cells = {(cell["row"], cell["column"]): cell["value"] for cell in csv.DictReader(file)}
    rates = [
        cells[f"{dataset}/cases: mask", f"{model} C"] for dataset in ("coco", "voc") for model in ("weak", "robust")
    ]
    assert (status, rates) == (0, ["1.0", "0.0", "1.0", "1.0"])
    assert read_result_rows(tmp_path / "out/voc-cases/robust")[0]["image"] == str(tmp_path / "1.png")
    assert format_headline(summary)[1].split()[:4] == ["weak", "C", "weak", "GP"]
    assert run_comparison()[0] == 0 and script.completed_methods == ["mask"] * 4
    assert "from another command" in run_bench("mask")[2]


def test_repeated_model_or_dataset_is_rejected(run_bench, cases, smallest_model, tmp_path):
    for arguments in (["--model", smallest_model], [cases]):
        status, _, stderr = run_bench("mask", *arguments)
        assert status == 2 and "occurs 2 times" in stderr and not (tmp_path / "out").exists()
