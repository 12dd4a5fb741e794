"""Studies, and the validation of options."""

import pytest

from bcr_core import files
from bcr_core.experiments.bench.studies import select_methods
from bcr_core.methods.registry import METHODS
from bcr_core.methods.settings import MethodOptions
from bcr_core.models.loading.catalogue import find_model
from tests.experiments.conftest import read_result_rows

SPEC = find_model("smolvlm-256m-single")


@pytest.mark.parametrize(
    ("study", "count", "last"),
    [("ablation", 5, "bcr without stat"), ("layers", 3, "bcr late"), ("eps", 5, "bcr 51/255")],
)
def test_study_expands_method_into_variants(study, count, last):
    variants = select_methods("bcr", study, SPEC, MethodOptions())
    assert (len(variants), variants[-1].name) == (count, last)
    assert len({files.hash_values(variant.settings.identity) for variant in variants}) == count


def test_default_ablation_has_rows_of_table_3():
    names = [variant.name for variant in select_methods(None, "ablation", SPEC, MethodOptions())]
    assert names == ["bcr", *(f"bcr without {term}" for term in ("tv", "pres", "dict", "stat")), "vip"]


def test_study_labels_rows_and_progress_with_variant(run_bench, tmp_path):
    _, _, stderr = run_bench("bcr", "--study", "eps", "--limit", 1)
    names = [f"bcr {levels}/255" for levels in (4, 8, 16, 32, 51)]
    assert [row["method"] for row in read_result_rows(tmp_path / "out")] == names
    assert all(f"{name} step 1 of" in stderr and f"{name}: Scoring" in stderr for name in names)


def test_bcr_plus_ablation_zeroes_each_term():
    full_method, *ablated = select_methods("bcr-plus", "ablation", SPEC, MethodOptions(reach="model"))
    assert len(ablated) >= 4
    for method in ablated:
        term = method.name.removeprefix("bcr-plus without ")
        assert term in METHODS["bcr-plus"].terms and full_method.settings.config.weights[term]
        assert method.settings.config.weights == full_method.settings.config.weights | {term: 0}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["mask,prm", "--study", "ablation"], "change nothing"),
        (["bcr", "--study", "ablation", "--weight", "tv=0"], "change nothing"),
        (["bcr-plus", "--study", "layers"], "change nothing"),
        (["blur", "--study", "eps"], "change nothing"),
        (["mask", "--weight", "tv=0"], "belongs to the method bcr"),
        (["mask,Mask"], "repeats"),
        (["mask", "--against", "bcr"], "not among"),
        (["mask", "--defences", "jpeg"], "needs a strength"),
        (["mask", "--defences", "sharpen:2"], "Unknown defence"),
        (["mask", "--masks"], "COCO"),
        (["mask", "--checks", "jpeg,all"], "Unknown check 'all'"),
        (["bcr@many"], "use an integer"),
        (["mask", "--caption-tokens", "0"], "caption-tokens"),
        (["mask", "--images", "a", "--images", "b"], "once per data set"),
        (["mask", "--through", "jpeg:50"], "no effect"),
        (["bcr", "--through", "crop:0.8"], "use --through crop with pgd"),
        (["bcr", "--seconds", "0"], "time limit"),
    ],
)
def test_invalid_option_prints_one_line_and_writes_nothing(run_bench, tmp_path, arguments, cause):
    status, _, stderr = run_bench(*arguments)
    assert (status, stderr.count("\n")) == (2, 1) and cause in stderr and not (tmp_path / "out").exists()
