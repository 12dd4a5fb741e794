"""`bcr doctor`."""

from typing import Annotated

from typer import Option

from bcr_core.cli import options, terminal
from bcr_core.models.loading.catalogue import find_model

RunOption = Annotated[bool, Option("--run", help="Test each method offline, on the model with random weights.")]


def run_doctor(run: RunOption = False, model: options.Model = None, as_json: options.Json = False) -> int:
    """Report the hardware and the models that fit it. With --run, also test each method."""
    spec = find_model(model)

    from bcr_core.diagnostics.doctor import format_report, run_diagnostics

    report = terminal.run_with_progress(run_diagnostics(spec, run))
    terminal.print_result(as_json, report, *format_report(report))
    return 0 if report["ok"] else 3
