"""`bcr models` and `bcr doctor`: the hardware report and the models that fit."""

from importlib.metadata import version
from typing import Any

from bcr_core.events import EventGenerator
from bcr_core.models.loading import hardware
from bcr_core.models.loading.catalogue import CATALOGUE, ModelSpec, find_model
from bcr_core.models.loading.hub import is_cached

CHECK_LINE = "{outcome:8}{name:16}{seconds:5.1f} s {peak_gb:5.1f} GB  {detail}"


def list_models() -> list[dict[str, Any]]:
    """Return one row per catalogue model: its metadata, whether it fits in memory and whether it is cached."""
    default = find_model(None)
    rows = []
    for spec in CATALOGUE.values():
        memory_error = hardware.check_memory(spec)
        metadata = {name: getattr(spec, name) for name in ("id", "repo", "gb", "depth", "licence", "presets")}
        status = {
            "default": spec == default,
            "fits": not memory_error,
            "why_not": memory_error,
            "cached": is_cached(spec.repo),
        }
        rows.append(metadata | status)
    return rows


def format_models(rows: list[dict[str, Any]]) -> list[str]:
    """Return the `rows` of `list_models` as the lines of a table."""
    lines = []
    for row in rows:
        notes = ["the default" if row["default"] else "", "cached" if row["cached"] else "", row["why_not"]]
        metadata = "{id:24}{gb:5.1f} GB  {depth} layers  {licence:18}".format(**row)
        lines.append((metadata + "; ".join(filter(None, notes))).rstrip())
    return lines


def run_diagnostics(spec: ModelSpec, run: bool) -> EventGenerator[dict[str, Any]]:
    """Return the report of `bcr doctor --json`. With `run`, it includes `checks` on random weights for `spec`."""
    report: dict[str, Any] = {
        "device": str(hardware.get_device()),
        "explanation": hardware.explain_device(),
        "precision": hardware.get_precision(),
        "memory_gb": round(hardware.get_memory_gb(), 1),
        "versions": {name: version(name) for name in ("torch", "transformers")},
        "model": spec.id,
        "models": list_models(),
    }
    if run:
        from bcr_core.diagnostics.checks import run_checks

        report["checks"] = yield from run_checks(spec)
    report["ok"] = not any(check["outcome"] == "failed" for check in report.get("checks", ()))
    return report


def format_report(report: dict[str, Any]) -> list[str]:
    """Return the `report` of `run_diagnostics` as lines of text."""
    versions = ", ".join(f"{name} {package_version}" for name, package_version in report["versions"].items())
    lines = [report["explanation"], versions, *format_models(report["models"]), ""]
    if "checks" not in report:
        return [*lines, f"To try each method on random weights of {report['model']}'s shapes, add --run."]
    lines.append(f"On random weights of {report['model']}'s shapes:")
    return lines + [CHECK_LINE.format(**check) for check in report["checks"]]
