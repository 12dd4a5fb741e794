"""`bcr app`, `bcr models`, `bcr ask` and `bcr speed`."""

from typing import Annotated

from typer import Option

from bcr_core import api
from bcr_core.cli import options, terminal
from bcr_core.methods.settings import parse_reach
from bcr_core.models.loading.catalogue import find_model


def serve_app(
    port: Annotated[int | None, Option(min=1, max=65535, help="Default: the first free port from 7860.")] = None,
    host: Annotated[str | None, Option(help="Default: 127.0.0.1 (local connections only).")] = None,
) -> None:
    """Start the web UI."""
    from bcr_studio.server import serve  # the installed name of ui/

    serve(host, port)


def print_models(as_json: options.Json = False) -> None:
    """List the models, and whether this machine can run each."""
    from bcr_core.diagnostics.doctor import format_models, list_models
    from bcr_core.models.loading import hardware

    rows = list_models()
    device = hardware.explain_device()
    terminal.print_result(as_json, {"device": device, "models": rows}, device, *format_models(rows))


def ask_model(
    photo: options.ImagePath,
    name: options.Name = None,
    prompt: Annotated[str | None, Option(help="A custom prompt.")] = None,
    model: Annotated[
        str | None, Option(help="An id from `bcr models`, any image-text-to-text Hub id or directory, or MODEL=URL.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Print a model's caption and answers for an image."""
    with terminal.show_progress() as listener:
        response = api.ask(photo, name, prompt, model=model, on_event=listener)
    lines = [f"Caption: {response['caption'] or '(no answer)'}"]
    if "object" in response:
        lines += [f"{p_yes:.2f}  {question}" for question, p_yes in response["p_yes"].items()]
        lines.append(f"{response['model']} {'sees' if response['sees'] else 'does not see'} the {response['object']}.")
    if "answer" in response:
        lines.append(f"Answer: {response['answer'] or '(no answer)'}")
    terminal.print_result(as_json, response, *lines)


def report_speed(
    model: options.Model = None,
    random_weights: Annotated[bool, Option("--random-weights", help="Use random weights; download nothing.")] = False,
    box_share: Annotated[float, Option(min=0.001, max=0.9, help="Box area, as a fraction of the model's view.")] = 0.15,
    repeats: Annotated[int, Option(min=1, max=100, help="Steps of the published loop to time, out of its 100.")] = 5,
    reach: Annotated[str, Option(help="wide: time BCR+ with both reaches. model: time model reach only.")] = "wide",
    as_json: options.Json = False,
) -> None:
    """Time the published BCR loop and BCR+."""
    spec = find_model(model)
    is_wide = parse_reach(reach) == "wide"

    from bcr_core.diagnostics.speed import format_measurements, measure_speed

    measurements = terminal.run_with_progress(measure_speed(spec, random_weights, box_share, repeats, is_wide))
    terminal.print_result(as_json, measurements, *format_measurements(measurements))
