"""`bcr bench`, `bcr cases` and `bcr report`."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bcr_core.batch.layout import create_output_predicate
from bcr_core.cli import options as shared
from bcr_core.cli import terminal
from bcr_core.cli.reports import print_report_and_exit
from bcr_core.data import published
from bcr_core.data.cases import CaseSource, SamplingRules, sample_cases
from bcr_core.errors import InputError
from bcr_core.experiments.bench.headline import format_headline
from bcr_core.experiments.bench.methods import select_base_method
from bcr_core.experiments.bench.options import CHECKS, MAX_CAPTION_TOKENS, BenchOptions, parse_checks
from bcr_core.experiments.bench.studies import STUDIES, select_methods
from bcr_core.methods.settings import DEFAULT_EPS, DEFAULT_REACH, MethodOptions, parse_seed
from bcr_core.models.backends.judges import JudgeSpec, find_judge
from bcr_core.models.detectors.names import parse_detector
from bcr_core.models.loading.catalogue import ModelSpec, find_model, find_size_variant
from bcr_core.text.names import parse_name
from bcr_core.text.prompts import CAPTION_TOKENS
from bcr_core.transforms.defences import parse_defences

Against = Annotated[
    str | None, Option(help="The base method of the paired differences. Default: bcr-plus, bcr or the first.")
]


def run_benchmark(
    cases: Annotated[
        list[Path], Argument(help="One or more data sets: JSON Lines, a COCO instances file or a VOC directory.")
    ],
    output_directory: shared.OutputDirectory,
    methods: Annotated[
        str | None, Option(help="NAME, NAME@STEPS, FILE.py:FUNCTION or NAME=DIRECTORY, comma-separated. Default: all.")
    ] = None,
    study: Annotated[str | None, Option(help=", ".join(STUDIES))] = None,
    models: Annotated[
        list[str] | None,
        Option("--model", help="An id from `bcr models`, a Hub id or a directory. Repeatable. Default: by hardware."),
    ] = None,
    reach: shared.Reach = DEFAULT_REACH,
    surrogates: shared.Surrogates = None,
    transfer: Annotated[
        str | None, Option(help="The judge of the transfer score, or none. Default: the other SmolVLM size.")
    ] = None,
    judges: shared.Judges = None,
    checks: Annotated[
        str | None, Option(help=f"Additional evaluations: {', '.join(CHECKS)} or none. Default: all.")
    ] = None,
    defences: Annotated[
        str | None, Option(help="jpeg:50, blur:1, resize:0.5, crop:0.8, noise:4 or FILE.py:FUNCTION; comma-separated.")
    ] = None,
    through: shared.Through = None,
    detector: shared.Detector = None,
    caption_tokens: Annotated[
        int, Option(min=CAPTION_TOKENS, max=MAX_CAPTION_TOKENS, help="The token limit of each caption.")
    ] = CAPTION_TOKENS,
    eps: shared.Eps = str(DEFAULT_EPS),
    layers: shared.Layers = None,
    steps: shared.Steps = None,
    step_size: shared.StepSize = None,
    seconds: Annotated[
        float | None, Option(help="Time limit on each method's optimisation, for equal-time comparisons.")
    ] = None,
    seed: shared.Seed = 0,
    seeds: Annotated[int, Option(min=1, max=100, help="The number of seeds per method, starting at --seed.")] = 1,
    against: Against = None,
    whole_image: shared.WholeImage = False,
    weights: shared.Weights = None,
    limit: shared.Limit = None,
    image_directories: Annotated[
        list[Path] | None,
        Option("--images", help="The image directory, if not beside the annotations. Once, or once per data set."),
    ] = None,
    masks: shared.Masks = False,
    category: Annotated[list[str] | None, Option(help="Sample only this category. Repeatable.")] = None,
    max_instances: Annotated[
        int, Option(help="Sample categories with at most this many instances in the image.")
    ] = SamplingRules.max_instances,
    min_area: Annotated[
        float, Option(help="Sample objects whose boxes cover at least this fraction of the image.")
    ] = SamplingRules.min_area,
    speed: Annotated[bool, Option("--speed", help="Time the published loop in the same run.")] = False,
    as_json: shared.Json = False,
) -> None:
    """Compare methods with the BCR paper's metrics and the verdict."""
    method_options = MethodOptions(
        eps=eps,
        layers=layers,
        steps=steps,
        step_size=step_size,
        seed=seed,
        whole_image=whole_image,
        weights=weights,
        reach=reach,
        surrogates=surrogates,
        through=through,
        seconds=seconds,
    )
    specs = [find_model(model) for model in models] if models else [find_model(None)]
    parse_seed(seed + seeds - 1)
    check_names = parse_checks(checks)
    model_options = []
    for spec in specs:
        variants = select_methods(methods, study, spec, method_options)
        options = BenchOptions(
            spec=spec,
            methods=variants,
            base_method=select_base_method(against, [variant.name for variant in variants]),
            detector=parse_detector(detector),
            transfer=_parse_transfer_model(transfer, spec),
            judges=[find_judge(judge) for judge in judges or ()],
            defences=parse_defences(defences),
            seed_count=seeds,
            measure_speed=speed,
            checks=check_names,
            caption_tokens=caption_tokens,
        )
        model_options.append(options)
    rules = SamplingRules(seed, limit, tuple(map(parse_name, category or ())), max_instances, min_area)
    samples = [sample_cases(source, rules) for source in _build_sources(cases, image_directories or [], masks)]

    from bcr_core.experiments.bench.comparison import run_benchmarks

    summary = terminal.run_with_progress(run_benchmarks(samples, rules, model_options, output_directory))
    print_report_and_exit(summary, output_directory, as_json, format_headline)


def fetch_cases(
    output_directory: Annotated[Path, Option("--out", help="The output directory for the images and case lists.")],
    coco: Annotated[Path | None, Option(help="A local copy of COCO 2017, to use instead of downloading.")] = None,
    server: Annotated[str, Option(help="COCO's server, or a mirror with its layout.")] = published.SERVER,
    masks: Annotated[bool, Option("--masks", help="Use COCO's segmentations instead of its boxes.")] = False,
    as_json: shared.Json = False,
) -> None:
    """Download the COCO images of the published results, and write their case lists."""
    cases = terminal.run_with_progress(published.build_dataset(output_directory, coco, server, masks))
    counts = {str(output_directory / name): len(cases[part]) for name, part in published.LISTS.items()}
    terminal.print_result(as_json, {"cases": counts}, *(f"{path}: {count} cases" for path, count in counts.items()))


def build_report(
    output_directory: Annotated[Path, Option("--out", help="The output directory. Its existing methods are kept.")],
    runs: Annotated[list[Path] | None, Argument(help="Outputs of `bcr bench`. Omit to rebuild the tables.")] = None,
    against: Against = None,
    as_json: shared.Json = False,
) -> None:
    """Merge benchmark runs into one set of per-case rows, tables and a chart, without images or paths."""
    from bcr_core.experiments.bench.collect import collect_runs

    summary = collect_runs(runs or [], output_directory, against)
    paths = f"Tables: {output_directory / 'tables.md'}", f"Chart: {output_directory / 'chart.svg'}"
    terminal.print_result(as_json, summary, *format_headline(summary), "", *paths)


def _build_sources(paths: Sequence[Path], image_directories: Sequence[Path], masks: bool) -> list[CaseSource]:
    """Return one source per path. A single image directory applies to all of them."""
    if len(image_directories) not in (0, 1, len(paths)):
        raise InputError(
            f"--images is given {len(image_directories)} times for {len(paths)} data sets; "
            "pass it once, or once per data set."
        )
    directories = cycle(image_directories)
    return [CaseSource(path, next(directories, None), masks, create_output_predicate()) for path in paths]


def _parse_transfer_model(raw_value: str | None, spec: ModelSpec) -> JudgeSpec | None:
    if raw_value is None:
        return find_size_variant(spec)
    return None if raw_value.strip().lower() == "none" else find_judge(raw_value)
