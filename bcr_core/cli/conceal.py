"""`bcr conceal`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option
from typer.core import TyperCommand

from bcr_core import api
from bcr_core.batch.inputs import is_batch
from bcr_core.batch.review import Review
from bcr_core.cli import batch, terminal
from bcr_core.cli import options as o
from bcr_core.errors import InputError
from bcr_core.evaluation.verdict import HIDDEN
from bcr_core.events import Status
from bcr_core.files import fit_name
from bcr_core.images.output import FORMAT_SUFFIXES, parse_output_request
from bcr_core.methods.registry import DEFAULT_METHOD, METHODS
from bcr_core.methods.settings import DEFAULT_EPS, DEFAULT_REACH
from bcr_core.pipelines.actions import COVER_METHOD
from bcr_core.pipelines.result import Result
from bcr_core.targets import REGION_PARSERS, Mark, MarkGroup, group_marks

MARK_KINDS = {"box": "box", "mask": "mask", "point": "point", "names": "object", "find": "find", "action": "action"}
# The parameters that a dry run's case list replaces, besides those of `MARK_KINDS`.
REVIEW_PARAMETERS = ("sources", "cover_style", "dry_run", "limit", "images", "masks", "as_json")


class OrderedCommand(TyperCommand):
    """Records the order of the marks, which assigns regions, names and actions to targets."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, order = self.make_parser(ctx).parse_args(args=list(args))
        names = [parameter.name for parameter in order if parameter.name in MARK_KINDS]
        ctx.meta["marks"] = [(MARK_KINDS[name], values[name].pop(0)) for name in names]
        ctx.meta["remaining_arguments"] = [
            parameter.opts[0] if value is True else f"{parameter.opts[0]}={value}"
            for parameter in dict.fromkeys(order)
            if parameter.name not in (*MARK_KINDS, *REVIEW_PARAMETERS)
            for value in (values[parameter.name] if parameter.multiple else [values.get(parameter.name)])
        ]
        return super().parse_args(ctx, args)


def conceal_images(
    context: Context,
    sources: Annotated[
        list[Path],
        Argument(help="Photos and directories; or cases: JSON Lines, a COCO file or a directory of VOC files."),
    ],
    find: Annotated[
        list[str] | None, Option(help="Mark every face, text, code (QR or barcode) or named object. Repeatable.")
    ] = None,
    box: Annotated[list[str] | None, Option(help="X0,Y0,X1,Y1 in pixels of the upright photo. Repeatable.")] = None,
    mask: Annotated[list[str] | None, Option(help="A file with the region in white on black. Repeatable.")] = None,
    point: Annotated[list[str] | None, Option(help="X,Y on an object, which SAM outlines. Repeatable.")] = None,
    names: Annotated[
        list[str] | None,
        Option("--object", help="What it is. Optional. Of several, each names the regions given since the last."),
    ] = None,
    action: Annotated[
        list[str] | None,
        Option(
            help="perturb or cover, for the target before it; given first, for all. "
            "Default: cover for a found face, text or code, otherwise perturb."
        ),
    ] = None,
    cover_style: Annotated[str | None, Option(help="fill (default), solid or pixelate, for every cover.")] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Write the targets as an editable case list and contact sheets, and stop.")
    ] = False,
    prompts: o.Prompts = None,
    out: Annotated[
        Path | None, Option(help="A .png, .jpg or .webp file (default: NAME-concealed.png), or a directory.")
    ] = None,
    format: Annotated[
        str | None, Option(help="png, jpeg or webp. Default: png; with --find, jpeg for a lossy source.")
    ] = None,
    quality: Annotated[int | None, Option(help="JPEG or WebP quality, from 1 to 100.")] = None,
    max_side: Annotated[int | None, Option(help="Downscale to this longer side, in pixels, first.")] = None,
    model: o.Model = None,
    method: Annotated[str, Option(help=f"{', '.join(METHODS)} or FILE.py:FUNCTION.")] = DEFAULT_METHOD,
    reach: o.Reach = DEFAULT_REACH,
    surrogates: o.Surrogates = None,
    judges: o.Judges = None,
    detector: o.Detector = None,
    cover: o.Cover = False,
    eps: o.Eps = str(DEFAULT_EPS),
    layers: o.Layers = None,
    steps: o.Steps = None,
    step_size: o.StepSize = None,
    seed: o.Seed = 0,
    whole_image: o.WholeImage = False,
    weights: o.Weights = None,
    through: o.Through = None,
    jpeg: Annotated[bool, Option("--jpeg", help="The same as --format jpeg.")] = False,
    limit: o.Limit = None,
    images: o.Images = None,
    masks: o.Masks = False,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Perturb or cover regions so that models can no longer tell what is there, and check the saved files."""
    marks: list[Mark] = context.meta["marks"]
    request = parse_output_request(format or ("jpeg" if jpeg else None), quality, max_side)
    if jpeg and request.format != "JPEG":
        raise InputError(f"--jpeg and --format {format} disagree; omit one of them.")
    source = sources[0] if len(sources) == 1 else sources
    if out is None and not dry_run and not is_batch(source, out):
        suffix = FORMAT_SUFFIXES[request.resolve_options(sources[0], bool(find)).format]
        out = Path(fit_name(sources[0].stem, f"-concealed{suffix}"))
    with terminal.show_progress() as listener:
        outcome = api.conceal(
            source,
            targets=[_to_target(group) for group in group_marks(marks)],
            action=marks[0][1] if marks and marks[0][0] == "action" else None,
            cover_style=cover_style,
            dry_run=dry_run,
            prompt=prompts,
            out=out,
            format=request.format,
            quality=quality,
            max_side=max_side,
            model=model,
            method=method,
            reach=reach,
            surrogate=surrogates,
            judge=judges,
            detector=detector,
            cover=cover,
            eps=eps,
            layers=layers,
            steps=steps,
            step_size=step_size,
            seed=seed,
            whole_image=whole_image,
            weights=weights,
            through=through,
            limit=limit,
            images=images,
            masks=masks,
            overwrite=overwrite,
            on_event=listener,
        )
        if find and not dry_run:
            listener(Status("Detectors can miss a target; look at each file before you post it.", is_persistent=True))
    if isinstance(outcome, Review):
        batch.print_review(outcome, context.meta["remaining_arguments"] + ["--out=DIRECTORY"] * (not out), as_json)
    elif isinstance(outcome, Result):
        terminal.print_result(as_json, {**outcome.to_dict(), "out": str(out)}, *_format_result(outcome, out))
        raise Exit(0 if outcome.verdict == HIDDEN else 3)
    elif outcome and out:
        raise Exit(batch.print_outcome(outcome, out, as_json))


def _to_target(group: MarkGroup) -> dict[str, Any]:
    """Return `group` as an element of `api.conceal`'s `targets`."""
    if group.is_search:
        return {"find": group.name, **group.options}
    regions = {kind: [value for mark_kind, value in group.regions if mark_kind == kind] for kind in REGION_PARSERS}
    return {"object": group.name, **regions, **group.options}


def _format_result(result: Result, out: Path | None) -> list[str]:
    is_perturbed = result.method != COVER_METHOD
    outputs = {"Before": result.before, "After": result.after} if is_perturbed else {}
    lines = [terminal.format_judge_output(label, output) for label, output in outputs.items()]
    for prompt_result in result.prompts:
        before = " ".join(prompt_result.before.split())
        after = " ".join(prompt_result.after.split()) + " (still leaks)" * prompt_result.leaked
        lines += [prompt_result.prompt, f"  Before: {before}", f"  After: {after}"]
    if len(result.grid) > 1 or not is_perturbed:
        width = max((len(cell.judge) for cell in result.grid), default=0)
        lines += [f"{cell.judge:{width}}  {cell.sharing:14}{cell.verdict}" for cell in result.grid]
    lines += terminal.format_evidence("Inferred from the rest of the photo:", result.inferred)
    lines += terminal.format_evidence("Evidence:", result.evidence)
    lines.append(f"{result.verdict}: {result.summary}")
    lines += [f"  --box {','.join(map(str, other))}" for other in result.others]
    uncovered = [target for target in result.targets if not target.covered]
    if any(target.verdict != HIDDEN for target in uncovered):
        lines.append("--cover covers each target that is not hidden.")
    if any(target.verdict == HIDDEN and (target.is_text or target.is_person) for target in uncovered):
        lines.append("--action cover hides the regions from people too.")
    cost = f"{result.steps} steps, {result.seconds:.0f} s, SSIM {result.ssim:.3f}"
    return [*lines, f"Saved {out} ({cost if is_perturbed else f'{len(result.boxes)} regions covered'})"]
