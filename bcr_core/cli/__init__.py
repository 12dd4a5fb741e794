"""The `bcr` command."""

import sys

import typer

from bcr_core.cli import bench, conceal, doctor, ghost, ghost_experiments, tools
from bcr_core.errors import format_error, is_expected

app = typer.Typer(
    help="Hide an object from a vision-language model, or make it see one that isn't there.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("app")(tools.serve_app)
app.command("conceal", cls=conceal.OrderedCommand)(conceal.conceal_images)
app.command("models")(tools.print_models)
app.command("doctor")(doctor.run_doctor)
app.command("ask")(tools.ask_model)
app.command("bench")(bench.run_benchmark)
app.command("cases")(bench.fetch_cases)
app.command("report")(bench.build_report)
app.command("speed")(tools.report_speed)
ghost.app.command("bench")(ghost_experiments.run_benchmark)
ghost.app.command("transfer")(ghost_experiments.run_transfer)
ghost.app.command("mitigate")(ghost_experiments.run_mitigation)
app.add_typer(ghost.app, name="ghost")


def main() -> None:
    """Run the CLI. Exit status: 0 success, 2 invalid input, 3 negative verdict or failed rows, 130 interrupted."""
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="bcr", standalone_mode=False)
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except Exception as error:
        if hasattr(error, "format_message"):  # a usage error; typer does not export the class
            print(f"{error.format_message().rstrip('.')}; see --help.", file=sys.stderr)
        elif is_expected(error):
            print(format_error(error), file=sys.stderr)
        else:
            raise
        status = 2
    sys.exit(status or 0)
