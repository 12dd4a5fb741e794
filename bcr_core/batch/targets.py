"""The targets of one image, merged from its cases."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from bcr_core import files
from bcr_core.data.annotations import SkippedInput
from bcr_core.data.case import Case
from bcr_core.errors import InputError
from bcr_core.images.boxes import Size
from bcr_core.targets import MarkedTarget


def group_by_image(cases: Sequence[Case]) -> list[list[Case]]:
    """Group `cases` by image file, whichever path or link refers to it."""
    groups = defaultdict(list)
    for case in cases:
        groups[files.get_file_id(case.image) or case.image].append(case)
    return list(groups.values())


def merge_targets(cases: Sequence[Case], size: Size) -> tuple[list[MarkedTarget], list[SkippedInput]]:
    """Return the targets of `cases`, and a skip for each case that is invalid at `size`.

    Cases that differ only in their regions merge, except unnamed ones to perturb, which the model names separately.
    """
    targets: dict[MarkedTarget | int, MarkedTarget] = {}
    skips = []
    for index, case in enumerate(cases):
        if case.is_empty:
            continue
        try:
            target = case.build_target(size)
        except InputError as error:
            skips.append(SkippedInput(case.location, str(error), case.image))
            continue
        key = replace(target, marks=()) if target.name or target.action == "cover" else index
        previous_marks = targets[key].marks if key in targets else ()
        targets[key] = replace(target, marks=tuple(dict.fromkeys(previous_marks + target.marks)))
    if skips and not targets:
        raise InputError(" ".join(dict.fromkeys(skip.cause for skip in skips)))
    return list(targets.values()), skips
