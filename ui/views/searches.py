"""The results of Find, in the editor's representation."""

from typing import Any

from bcr_core.images.regions import Mask

from ..queue.jobs import JobRecord
from ..queue.tasks import FindOutput, FindTask
from .forms import normalize_box
from .messages import TabSnapshot


def list_search_results(snapshot: TabSnapshot) -> list[dict[str, Any]]:
    """Return an entry for each job that the browser awaits: with `regions` if it is done, or `error` if it failed."""
    results = []
    for job in snapshot.jobs:
        search = snapshot.message.searches.get(job.task.id) if isinstance(job.task, FindTask) else None
        if not isinstance(job.task, FindTask) or not search or job.image.id not in search.image_ids:
            continue
        result: dict[str, Any] = {"search_id": job.task.id, "image_id": job.image.id}
        if outputs := job.get_outputs(FindOutput):
            result["action"] = outputs[0].action
            result["regions"] = [
                {"mask": _get_mask_id(job, index), "point": normalize_box(region.box, job.image.size)[:2]}
                if isinstance(region, Mask)
                else {"box": normalize_box(region, job.image.size)}
                for index, region in enumerate(outputs[0].regions)
            ]
        elif not job.is_pending:
            result["error"] = job.error or "The search was stopped; click Find again."
        results.append(result)
    return results


def get_found_masks(job: JobRecord) -> dict[str, Mask]:
    """Return mask ID -> mask for the masks that `job` found; empty if it is not a search."""
    return {
        _get_mask_id(job, index): region
        for output in job.get_outputs(FindOutput)
        for index, region in enumerate(output.regions)
        if isinstance(region, Mask)
    }


def _get_mask_id(job: JobRecord, index: int) -> str:
    assert isinstance(job.task, FindTask)
    return f"{job.task.id}-{job.id}-{index}"
