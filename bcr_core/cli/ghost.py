"""The commands `bcr ghost make` and `bcr ghost fit`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from bcr_core import api, files
from bcr_core.cli import options as o
from bcr_core.cli import terminal
from bcr_core.errors import InputError
from bcr_core.methods.configs.ghost import CueConfig, MapperConfig, PixelConfig
from bcr_core.methods.ghost import settings as s
from bcr_core.methods.ghost.dataset import COCO_SAMPLE, list_images
from bcr_core.methods.settings import parse_seed
from bcr_core.models.loading.catalogue import find_model
from bcr_core.pipelines.ghost_result import FOOLED

app = typer.Typer(help="Make a model see an object that isn't there.", rich_markup_mode=None)

_MAPPER_DEFAULTS = MapperConfig()

Method = Annotated[
    str | None, Option(help="ghost, cue (ours) or pixel (the baseline). Default: ghost with a 24 GB GPU, else cue.")
]
_DEFAULT_EPS = f"{CueConfig().eps * 255:.0f}/255 for cue, {PixelConfig().eps * 255:.0f}/255 for pixel"
Eps = Annotated[str | None, Option(help=f"The maximum change per pixel. Default: {_DEFAULT_EPS}.")]
MapperFile = Annotated[
    str | None,
    Option(help="A mapper file, a Hub ID, or published. Default: the locally fitted one, else the authors'."),
]
Decoder = Annotated[str, Option(help="A Stable unCLIP checkpoint.")]
Embedder = Annotated[str | None, Option(help="A CLIP or SigLIP checkpoint.")]
Hyperparameter = Annotated[float | None, Option(help="Default: the authors' setting.")]
Attempts = Annotated[int | None, Option(help="The maximum number of images that GHOST decodes.")]


@app.command("make")
def generate_image(
    photo: o.ImagePath,
    name: o.Name = None,
    out: Annotated[Path | None, Option(help="A .png or .jpg file. Default: NAME-METHOD.png.")] = None,
    model: o.Model = None,
    method: Method = None,
    mapper: MapperFile = None,
    decoder: Decoder = s.DECODER,
    detector: o.Detector = None,
    eps: Eps = None,
    steps: o.Steps = None,
    lr: Hyperparameter = None,
    tau: Hyperparameter = None,
    lambda_clip: Hyperparameter = None,
    lambda_reg: Hyperparameter = None,
    attempts: Attempts = None,
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Generate one image in which the model reports an absent object."""
    method = method or s.get_default_method()
    out = out or Path(f"{photo.stem}-{method}.png")
    with terminal.show_progress() as on_event:
        result = api.ghost(
            photo,
            name,
            out=out,
            model=model,
            overwrite=overwrite,
            on_event=on_event,
            method=method,
            mapper=mapper,
            decoder=decoder,
            detector=detector,
            eps=eps,
            steps=steps,
            lr=lr,
            tau=tau,
            lambda_clip=lambda_clip,
            lambda_reg=lambda_reg,
            attempts=attempts,
            seed=seed,
        )
    judge_outputs = {"Before": result.before, "After": result.after}
    lines = [
        terminal.format_judge_output(label, judge_output)
        for label, judge_output in judge_outputs.items()
        if judge_output
    ]
    output_line = (
        f"Saved {out} ({result.steps} steps, {result.seconds:.0f} s)" if result.data else "No image was generated."
    )
    data = {**result.to_dict(), "out": str(out) if result.data else None}
    terminal.print_result(as_json, data, *lines, f"{result.verdict}. {result.summary}", output_line)
    raise typer.Exit(0 if result.verdict == FOOLED else 3)


@app.command("fit")
def fit_mapper(
    source: Annotated[str, Argument(metavar="PHOTOS", help=f"A directory of images, or {COCO_SAMPLE}.")],
    out: Annotated[
        Path | None, Option(help="The output file. Default: the path that `bcr ghost make` and the page read.")
    ] = None,
    model: o.Model = None,
    embedder: Embedder = s.EMBEDDER,
    kind: Annotated[str, Option(help="ridge (minutes), or mlp (as published).")] = "ridge",
    epochs: Annotated[int, Option(min=1, help="Training epochs of the mlp.")] = _MAPPER_DEFAULTS.mlp.epochs,
    limit: Annotated[
        int | None,
        Option(min=1, help=f"The maximum image count. Default: {s.RIDGE_IMAGE_COUNT} for ridge, all for mlp."),
    ] = None,
    versions: Annotated[
        int, Option(min=1, max=64, help="Versions per image: the original, its flip, then crops.")
    ] = _MAPPER_DEFAULTS.versions,
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Fit the mapper from the embedding to a victim's tokens. Rerun to resume."""
    if kind not in ("ridge", "mlp"):
        raise InputError(f"Unknown --kind {kind!r}; use ridge or mlp.")
    spec = find_model(model)
    out = out or s.get_mapper_path(spec)
    files.check_output_path(out, overwrite)
    image_paths = list_images(source, limit or (s.RIDGE_IMAGE_COUNT if kind == "ridge" else None), parse_seed(seed))

    from bcr_core.methods.ghost.fit import MapperTrainer, format_scores

    config = _MAPPER_DEFAULTS.with_values({"kind": kind, "mlp.epochs": epochs, "seed": seed, "versions": versions})
    trainer = MapperTrainer(spec, image_paths, out, embedder or s.EMBEDDER, config, overwrite)
    scores = terminal.run_with_progress(trainer.fit_mapper())
    terminal.print_result(as_json, scores, format_scores(scores), f"Saved {out}")
