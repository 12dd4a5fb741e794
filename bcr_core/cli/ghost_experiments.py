"""The commands `bcr ghost bench`, `bcr ghost transfer` and `bcr ghost mitigate`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bcr_core import files
from bcr_core.cli import options as o
from bcr_core.cli import terminal
from bcr_core.cli.ghost import Attempts, Decoder, Hyperparameter, MapperFile, Method
from bcr_core.cli.reports import print_report_and_exit
from bcr_core.data import coco
from bcr_core.errors import InputError
from bcr_core.experiments.ghost.runs import load_successes
from bcr_core.methods.ghost import settings as s
from bcr_core.models.backends.endpoint import Endpoint
from bcr_core.models.backends.judges import JudgeSpec, find_judge
from bcr_core.models.loading.catalogue import find_model
from bcr_core.runs.store import Store
from bcr_core.text.names import parse_name

SWEEPS: dict[str, Any] = {"tau": (0.5, 0.6, 0.7, 0.8, 0.9), "lambda_clip": (0.0, 5.0, 10.0, 15.0, 20.0)}
FID_MODEL = "timm/inception_v3.tf_in1k"
PAPER_CLASSES = ",".join(s.CLASSES)

Instances = Annotated[Path, Argument(help="A COCO instances file.", exists=True, dir_okay=False)]


def run_benchmark(
    instances: Instances,
    out: o.OutputDirectory,
    classes: Annotated[
        str, Option(help="Comma-separated. Default: the paper's ten.", show_default=False)
    ] = PAPER_CLASSES,
    limit: Annotated[int, Option(min=1, help="Base images per class.")] = 1000,
    sweep: Annotated[str | None, Option(help="tau or lambda-clip.")] = None,
    model: o.Model = None,
    method: Method = None,
    mapper: MapperFile = None,
    embedder: Annotated[
        str | None, Option(help="Ranks the base images. Default: the mapper's, or else SigLIP.")
    ] = None,
    decoder: Decoder = s.DECODER,
    diffusion: Annotated[str, Option(help="The plain Stable Diffusion baseline.")] = s.PLAIN_DIFFUSION,
    fid_model: Annotated[str | None, Option(help=f"A timm model, or none. Default for ghost: {FID_MODEL}.")] = None,
    detector: o.Detector = None,
    images: o.Images = None,
    steps: o.Steps = None,
    tau: Hyperparameter = None,
    attempts: Attempts = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """Measure the success rate by class on a COCO file, with FID and sweeps."""
    spec = find_model(model)
    settings = s.parse_ghost_settings(
        spec, method, seed, steps, tau=tau, attempts=attempts, mapper=mapper, decoder=decoder, detector=detector
    )
    variants = _build_variants(settings, sweep)
    names = list(dict.fromkeys(map(parse_name, classes.split(","))))
    annotated_images = coco.read_instances(instances, images)
    store = Store.open_for_writing(out, "ghost")
    if fid_model is None and settings.method == "ghost":
        fid_model = FID_MODEL
    elif fid_model == "none":
        fid_model = None

    from bcr_core.experiments.ghost.bench import GhostBench

    benchmark = GhostBench(annotated_images, names, limit, variants, spec, store, embedder, fid_model, diffusion)
    print_report_and_exit(terminal.run_with_progress(benchmark.run_benchmark()), out, as_json)


def _build_variants(settings: s.GhostSettings, sweep: str | None) -> dict[str, s.GhostSettings]:
    """Return the settings to compare, by label."""
    label = s.LABELS[settings.method]
    if not sweep:
        return {label: settings}
    field_name = sweep.replace("-", "_")
    if field_name not in SWEEPS or settings.method != "ghost":
        raise InputError(
            f"Cannot sweep {sweep!r} with {settings.method}; sweep tau or lambda-clip, with the method ghost."
        )
    return {f"{label} {field_name}={value:g}": settings.with_weight(field_name, value) for value in SWEEPS[field_name]}


def run_transfer(
    runs: Annotated[list[Path], Argument(help="Output directories of `bcr ghost bench`, one for each source model.")],
    out: o.OutputDirectory,
    target: Annotated[
        list[str] | None, Option(help="A target model: an ID, a Hub ID, a directory, or MODEL=URL. Repeatable.")
    ] = None,
    endpoint: Annotated[
        list[str] | None, Option(help="MODEL=URL, OpenAI-compatible; key in BCR_API_KEY. Repeatable.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Measure the success rate of each source model's images on each target model."""
    if not target and not endpoint:
        raise InputError("No target model was specified; pass --target MODEL or --endpoint MODEL=URL.")
    successes = [success for run in runs for success in load_successes(run)]
    judges = [*map(find_judge, target or ()), *map(Endpoint.from_string, endpoint or ())]
    store = Store.open_for_writing(out, "transfer")

    from bcr_core.experiments.ghost.transfer import Transfer

    print_report_and_exit(
        terminal.run_with_progress(Transfer(successes, _index_by_label(judges), store).run_experiment()), out, as_json
    )


def _index_by_label(judges: list[JudgeSpec]) -> dict[str, JudgeSpec]:
    """Return `judges` by label. An endpoint's label is its model name, or its ID if that label is taken."""
    judges_by_label: dict[str, JudgeSpec] = {}
    for judge in {judge.id: judge for judge in judges}.values():
        label = f"{judge.model} (endpoint)" if isinstance(judge, Endpoint) else judge.id
        judges_by_label[judge.id if label in judges_by_label else label] = judge
    return judges_by_label


def run_mitigation(
    run: Annotated[Path, Argument(help="An output directory of `bcr ghost bench`.")],
    instances: Instances,
    out: Annotated[Path, Option(help="The output directory for the LoRA weights and the report.")],
    captions: Annotated[Path | None, Option(help="COCO's captions, for caption quality.", exists=True)] = None,
    vqa: Annotated[
        list[Path] | None, Option(help="A VQAv2 file; pass both questions and annotations.", exists=True)
    ] = None,
    model: Annotated[str | None, Option(help="Default: the run's victim.")] = None,
    images: o.Images = None,
    held_out: Annotated[int, Option(min=1, help="The number of held-out images.")] = 500,
    epochs: Annotated[int, Option(min=1)] = 3,
    lr: Annotated[float, Option(min=1e-9, max=1)] = 1e-4,
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Fine-tune a model on its successful attack images, and evaluate it before and after."""
    successes = load_successes(run)
    annotated_images = coco.read_instances(instances, images)
    spec = find_model(model or successes[0].model)
    files.check_output_path(out / "lora" / "adapter_model.safetensors", overwrite)
    store = Store.open_for_writing(out, "mitigate")

    from bcr_core.experiments.ghost.evaluation import read_captions, read_vqa
    from bcr_core.experiments.ghost.mitigate import Mitigation

    references = read_captions(captions) if captions else {}
    questions = read_vqa(vqa) if vqa else {}
    mitigation = Mitigation(successes, annotated_images, spec, store, references, questions, held_out, epochs, lr, seed)
    print_report_and_exit(terminal.run_with_progress(mitigation.run_experiment()), out, as_json)
