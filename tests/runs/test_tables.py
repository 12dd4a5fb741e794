from pytest import approx

from bcr_core.runs import tables
from bcr_core.runs.stats import estimate_mean


def test_renderers_escape_special_characters():
    table = [tables.Table("t", {"<script> a dog & 100% of $x_1|": {"a": "b"}})]
    assert r"a dog \& 100\% of \$x\_1" in "".join(tables.render_latex(table))
    assert r"\<script\>" in "".join(tables.render_markdown(table)) and r"\|" in "".join(tables.render_markdown(table))


def test_estimate_mean_matches_known_intervals():
    assert estimate_mean([1] * 8 + [0] * 2 + [None], fraction=True) == approx((0.8, 0.490, 0.943, 10), abs=1e-3)
    assert estimate_mean([None]) == (None, None, None, 0)
    assert estimate_mean([0, 1] * 200)[1:3] == approx((0.451, 0.549), abs=0.006)


def test_bootstrap_interval_requires_ten_cases():
    assert estimate_mean(range(9)) == (4, None, None, 9)
    assert estimate_mean(range(10)).low < 4.5 < estimate_mean(range(10)).high
