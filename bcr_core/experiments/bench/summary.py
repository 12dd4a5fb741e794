"""Aggregates the rows of a benchmark into its summary, tables and chart."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

from bcr_core.evaluation.verdict import NO_ANSWER
from bcr_core.experiments.bench.headline import PAPER_SCORES, format_method_label
from bcr_core.experiments.bench.rows import BenchRow, CellKey
from bcr_core.experiments.bench.scores import DESCRIPTIONS, SHARING_SCORES, compute_cell_score
from bcr_core.runs import report
from bcr_core.runs.chart import Chart
from bcr_core.runs.stats import Estimate, estimate_mean
from bcr_core.runs.store import Store
from bcr_core.runs.tables import Table, format_number

VERDICT_SCORES = ("hidden", *SHARING_SCORES, "transfer", "invents", "others_kept", "seconds")
CAPTION_SCORES = ("GP_floor", "GP_rest", "GH_head", "GH_most", "paper_yes")
PERTURBATION_SCORES = ("SSIM_region", "PSNR", "L2", "eps_used", "outside", "steps")
FRACTION_SCORES = {"C", "hidden", *SHARING_SCORES, "transfer", "invents", "paper_yes", "outside"}
PAIRED_SCORES = (*PAPER_SCORES, "GH_open", "hidden", "others_kept")  # between methods, and between seeds
LEGEND = {
    "cases": "Number of cases that the method has a row for.",
    "n": "Number of cases that have this score. It is below cases if the score is undefined for some of them.",
    "[low, high]": "95% confidence interval of the mean.",
    "shortened": "A step or time limit stopped the method before its default step count.",
    **DESCRIPTIONS,
}

Score = Callable[[BenchRow], float | None]


class Summary:
    """Statistics over `rows`. The sampling unit is the case: each score is first averaged over a case's seeds."""

    def __init__(
        self,
        rows: Sequence[BenchRow],
        constraints: Mapping[str, Mapping[str, str]],
        base_method: str,
        defences: Sequence[str],
        published_seconds: float | None = None,
    ) -> None:
        """`constraints` maps each method's name to its `BenchMethod.constraints`, in table order."""
        self.rows = rows
        self.constraints = constraints
        self.base_method = base_method
        self.defences = defences
        self.published_seconds = published_seconds
        self.rows_by_method = {name: [row for row in rows if row.method == name] for name in self.constraints}
        self.shortened = [
            name for name, method_rows in self.rows_by_method.items() if any(row.shortened for row in method_rows)
        ]
        self.labels = {name: format_method_label(name, name in self.shortened) for name in self.constraints}
        self.means = {name: _estimate_means(method_rows) for name, method_rows in self.rows_by_method.items()}
        cell_keys = list(dict.fromkeys(cell_key for row in rows for cell_key in row.get_cells()))
        self.cells = {
            name: _estimate_cell_rates(method_rows, cell_keys, by_name=False)
            for name, method_rows in self.rows_by_method.items()
        }
        self.cells_by_name = {
            name: _estimate_cell_rates(method_rows, cell_keys, by_name=True)
            for name, method_rows in self.rows_by_method.items()
        }
        # The reach selects the verdict's judges, so only the named model's verdict is comparable across reaches.
        self.has_mixed_reach = len({row.reach for row in rows}) > 1
        self.verdict_score = "hidden_saved" if self.has_mixed_reach else "hidden"
        paired_scores = [self.verdict_score if score == "hidden" else score for score in PAIRED_SCORES]
        base = self.rows_by_method[base_method]
        self.paired = {
            name: _estimate_paired_differences(method_rows, base, paired_scores)
            for name, method_rows in self.rows_by_method.items()
            if name != base_method
        }

    def write_report(self, store: Store, metadata: dict[str, Any]) -> dict[str, Any]:
        """Write the report files to `store`. Return the summary, including `metadata`."""
        summary = self.to_dict() | metadata
        csv_rows = map(_build_csv_row, self.rows)
        gallery = self._build_gallery(store.directory)
        title = "Concealment benchmark"
        return report.write_report(
            store, title, summary, self.build_tables(), csv_rows, gallery, LEGEND, self.build_chart()
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the entries of summary.json that are derived from the rows."""
        return {
            "methods": {name: self._build_method_summary(name) for name in self.rows_by_method},
            "paired": {
                "minus": self.base_method,
                "methods": {name: _serialise_estimates(differences) for name, differences in self.paired.items()},
                "identical": self._find_identical_methods(),
            },
            "verdict_score": self.verdict_score,
            "published_seconds": self.published_seconds,
        }

    def build_tables(self) -> list[Table]:
        """Return the non-empty tables, with shortened methods labelled."""
        return [table.with_labels(self.labels) for table in self._build_all_tables() if table.rows]

    def build_chart(self) -> Chart:
        """Return the chart of each method's hidden rate against its LPIPS."""
        points = {self.labels[name]: (means["LPIPS"], means[self.verdict_score]) for name, means in self.means.items()}
        y_label = "Hidden from the named model" if self.has_mixed_reach else "Fraction hidden"
        return Chart("Hidden against visible change", "Visible change (LPIPS)", y_label, points)

    def _find_identical_methods(self) -> list[str]:
        """Return the methods whose every image is also the base method's. Rows of 0.1.0 have no digest to compare."""
        digests = {name: {row.picture_sha256 for row in rows} for name, rows in self.rows_by_method.items()}
        base_digests = digests[self.base_method] - {""}
        return [name for name in self.paired if digests[name] and digests[name] <= base_digests]

    def _build_method_summary(self, name: str) -> dict[str, Any]:
        rows = self.rows_by_method[name]
        return {
            "n": _count_cases(rows),
            **{score: estimate.mean for score, estimate in self.means[name].items()},
            "shortened": name in self.shortened,
            "median_seconds": _compute_median_seconds(rows),
            "invented_captions": sum(bool(row.invented) for row in rows),
            "verdicts": dict(Counter(row.verdict for row in rows)),
            "judges": self._group_by_judge(self.cells[name]),
            "judges_by_name": self._group_by_judge(self.cells_by_name[name]),
            "defences": _serialise_estimates(self._select_defence_rates(self.cells[name])),
            "unanswered": dict(_count_unanswered(rows)),
            "seed_deviation": _compute_seed_deviation(rows),
            "intervals": _serialise_estimates(self.means[name]),
            "allowed": self.constraints[name],
        }

    def _group_by_judge(self, rates: Mapping[CellKey, Estimate]) -> dict[str, dict[str, Any]]:
        """Return the serialised `rates` by judge, then by transform, without the defences."""
        judges: dict[str, dict[str, Any]] = defaultdict(dict)
        for (judge, sharing), rate in rates.items():
            if sharing not in self.defences:
                judges[judge][sharing] = rate._asdict()
        return dict(judges)

    def _select_defence_rates(self, rates: Mapping[CellKey, Estimate]) -> dict[str, Estimate]:
        return {sharing: rate for (_, sharing), rate in rates.items() if sharing in self.defences}

    def _build_all_tables(self) -> list[Table]:
        identical = {name: {"identical": "every image"} for name in self._find_identical_methods()}
        return [
            self._build_score_table("The paper's metrics, and open-vocabulary GH", (*PAPER_SCORES, "GH_open")),
            self._build_score_table("Verdict scores", VERDICT_SCORES),
            self._build_judge_table("Hidden per judge, over the cases where it detected the target", self.cells),
            self._build_judge_table("Hidden per judge, by the caption and yes/no questions only", self.cells_by_name),
            self._build_defence_table(),
            self._build_score_table("Captions", CAPTION_SCORES),
            self._build_score_table("Perturbation size", PERTURBATION_SCORES),
            Table("Constraints of each method", self.constraints),
            Table(f"Paired differences: each method minus {self.base_method}", self.paired),
            Table(f"Identical to {self.base_method}", identical),
            self._build_seed_table(),
            self._build_unanswered_table(),
            self._build_speed_table(),
        ]

    def _build_score_table(self, title: str, scores: Sequence[str]) -> Table:
        cells: dict[str, dict[str, Estimate | str]] = {}
        for name, means in self.means.items():
            cells[name] = {
                "cases": str(_count_cases(self.rows_by_method[name])),
                **{score: means[score] for score in scores},
            }
            if self.has_mixed_reach and "hidden" in scores:
                cells[name] = {"reach": self.rows_by_method[name][0].reach, **cells[name]}
        return Table(title, cells, plotted=True)

    def _build_judge_table(self, title: str, by_method: Mapping[str, Mapping[CellKey, Estimate]]) -> Table:
        cells: dict[str, dict[str, str]] = defaultdict(dict)
        for name, rates in by_method.items():
            for (judge, sharing), rate in rates.items():
                if sharing not in self.defences:
                    cells[f"{judge}, {sharing}"][name] = _format_count(rate)
        return Table(title, cells)

    def _build_defence_table(self) -> Table:
        cells = {}
        for name, rates in self.cells.items():
            if defence_rates := self._select_defence_rates(rates):
                cells[name] = {"no defence": self.means[name]["hidden_saved"], **defence_rates}
        return Table("Hidden from the named model behind each defence", cells, plotted=True)

    def _build_seed_table(self) -> Table:
        deviations = {name: _compute_seed_deviation(rows) for name, rows in self.rows_by_method.items()}
        cells = {
            name: {score: format_number(value, 3) for score, value in by_score.items()}
            for name, by_score in deviations.items()
            if by_score
        }
        return Table("Standard deviation of the mean across seeds", cells)

    def _build_unanswered_table(self) -> Table:
        counts = {name: _count_unanswered(rows) for name, rows in self.rows_by_method.items()}
        cells = {
            name: {judge: str(count) for judge, count in by_judge.items()}
            for name, by_judge in counts.items()
            if by_judge
        }
        return Table("Cells with an unparsable answer; none counts as hidden", cells)

    def _build_speed_table(self) -> Table:
        published = self.published_seconds
        cells = {}
        for name, rows in self.rows_by_method.items():
            if published and (seconds := _compute_median_seconds(rows)):
                cells[name] = {"median seconds": f"{seconds:.1f}", "speedup": f"{published / seconds:.1f}"}
        return Table(
            f"Speedup over the published loop, which takes {format_number(published, 0)} s for 100 fp32 steps", cells
        )

    def _build_gallery(self, directory: Path) -> Iterator[tuple[str, list[report.Tile]]]:
        for case, group in groupby(self.rows, attrgetter("case")):
            rows = list(group)
            tiles = [report.Tile("clean", Path(rows[0].image), rows[0].before.caption)]
            for row in rows:
                tiles.append(
                    report.Tile(self.labels[row.method], directory / row.picture, row.after.caption, row.verdict)
                )
            yield f"{rows[0].object} ({case})", tiles


def _average_by_case(rows: Sequence[BenchRow], score: Score) -> dict[str, float]:
    """Return each case's mean of `score` over its seeds, omitting cases where it is always None."""
    values = defaultdict(list)
    for row in rows:
        if (value := score(row)) is not None:
            values[row.case].append(value)
    return {case: fmean(seed_values) for case, seed_values in values.items()}


def _estimate_means(rows: Sequence[BenchRow]) -> dict[str, Estimate]:
    return {
        name: estimate_mean(_average_by_case(rows, attrgetter(name)).values(), name in FRACTION_SCORES)
        for name in DESCRIPTIONS
    }


def _estimate_cell_rates(
    rows: Sequence[BenchRow], cell_keys: Sequence[CellKey], by_name: bool
) -> dict[CellKey, Estimate]:
    def estimate_rate(cell_key: CellKey) -> Estimate:
        cases = _average_by_case(rows, lambda row: compute_cell_score(row, row.get_cells(by_name).get(cell_key)))
        return estimate_mean(cases.values(), fraction=True)

    return {cell_key: estimate_rate(cell_key) for cell_key in cell_keys}


def _estimate_paired_differences(
    rows: Sequence[BenchRow], base: Sequence[BenchRow], scores: Sequence[str]
) -> dict[str, Estimate]:
    differences = {}
    for name in scores:
        method_means = _average_by_case(rows, attrgetter(name))
        base_means = _average_by_case(base, attrgetter(name))
        differences[name] = estimate_mean(
            method_means[case] - base_means[case] for case in method_means if case in base_means
        )
    return differences


def _compute_seed_deviation(rows: Sequence[BenchRow]) -> dict[str, float | None]:
    """Return the standard deviation of each score's mean across seeds; empty for a single seed."""
    seeds = {row.seed for row in rows}
    if len(seeds) < 2 or len(rows) == _count_cases(rows):
        return {}
    deviations = {}
    for name in PAIRED_SCORES:
        by_seed = [_average_by_case([row for row in rows if row.seed == seed], attrgetter(name)) for seed in seeds]
        means = [fmean(cases.values()) for cases in by_seed if cases]
        deviations[name] = stdev(means) if len(means) > 1 else None
    return deviations


def _count_unanswered(rows: Sequence[BenchRow]) -> Counter[str]:
    return Counter(cell.judge for row in rows for cell in row.get_cells().values() if cell.verdict == NO_ANSWER)


def _count_cases(rows: Sequence[BenchRow]) -> int:
    return len({row.case for row in rows})


def _compute_median_seconds(rows: Sequence[BenchRow]) -> float | None:
    return median(row.seconds for row in rows) if rows else None


def _format_count(rate: Estimate) -> str:
    """Return `rate` as a count, such as "7 of 8"."""
    return "–" if rate.mean is None else f"{round(rate.mean * rate.n, 1):g} of {rate.n}"


def _serialise_estimates(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    return {name: estimate._asdict() for name, estimate in estimates.items()}


def _build_csv_row(row: BenchRow) -> dict[str, Any]:
    columns = ("case", "object", "method", "seed", "shortened", "verdict", *DESCRIPTIONS)
    captions = {"clean caption": row.before.caption, "caption": row.after.caption}
    return {column: getattr(row, column) for column in columns} | captions
