"""The entry point of `python -m ui.examples [NAME...]`, which regenerates the examples' stored results."""

import sys
from collections.abc import Collection
from dataclasses import asdict

from bcr_core import files
from bcr_core.events import Step
from bcr_core.pipelines.result import Result

from .queue.runners import run_task
from .views.forms import DEFAULT_METHODS
from .views.rendering import format_range
from .views.stored_examples import build_example_task, get_index_path, get_result_path, list_example_sources

REACH = "model"  # the less visible perturbation; a stored card states that its verdict covers one model


def regenerate_examples(names: Collection[str] = ()) -> None:
    """Regenerate the examples in `names` (all if empty): the first with `DEFAULT_METHODS`, the others with BCR+."""
    for index, (source_path, target) in enumerate(list_example_sources()):
        if names and source_path.stem not in names:
            continue
        methods = DEFAULT_METHODS[:1] if index else DEFAULT_METHODS
        records = []
        steps = []
        task = build_example_task(target, methods, REACH)
        for item in run_task(task, source_path):
            if isinstance(item, Step):
                steps.append(asdict(item))
            elif isinstance(item, Result):
                print(f"{item.object}, {item.method}: {item.verdict} in {item.seconds:.0f} s. {item.after.caption}")
                files.write_atomically(get_result_path(source_path, item.method), item.data)
                # Recorded because the default layers may change.
                layers = task.select_method(item.method).runs[0].config.model_dump().get("layers")
                records.append({"result": item.to_dict(), "layers": layers and format_range(layers), "steps": steps})
                steps = []
        files.write_json(get_index_path(source_path), records)


if __name__ == "__main__":
    regenerate_examples(sys.argv[1:])
