"""`--dry-run`: write the targets as an editable case list with contact sheets, and conceal nothing."""

import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bcr_core import files
from bcr_core.batch.private_directory import create_state_directory
from bcr_core.batch.targets import group_by_image, merge_targets
from bcr_core.data import jsonl
from bcr_core.data.case import Case
from bcr_core.data.cases import CaseList
from bcr_core.errors import InputError
from bcr_core.events import EventGenerator, Status
from bcr_core.images.contact_sheet import TILES_PER_SHEET, draw_sheet, draw_tile
from bcr_core.images.io import encode_image, load_image
from bcr_core.images.regions import Mask, Region, Target
from bcr_core.targets import resolve_targets

CASES_FILE = "cases.jsonl"


@dataclass
class Review:
    """The files that a dry run wrote, and what it found."""

    cases: Path
    contact_sheets: list[Path] = field(default_factory=list)
    image_count: int = 0
    region_counts: Counter[str] = field(default_factory=Counter)  # by target name
    nothing_found: list[Path] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


def write_review(case_list: CaseList, detector: str | None, limit: int | None) -> EventGenerator[Review]:
    """Write the review of the first `limit` images to a new private directory, since it shows every target.

    An image with a skipped entry is left out, so that the case list cannot conceal it without that entry.
    """
    directory = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=create_state_directory("reviews")))
    review = Review(directory / CASES_FILE, skipped=[str(skip) for skip in case_list.skips])
    incomplete_ids = {files.get_file_id(skip.image) for skip in case_list.skips if skip.image} - {None}
    case_groups = group_by_image(case_list.cases)[:limit]
    lines: list[str] = []
    tiles = []
    for number, cases in enumerate(case_groups, 1):
        path = cases[0].image
        yield Status(f"{number} of {len(case_groups)}: {path.name}", is_persistent=True)
        try:
            image = load_image(path)
            marked_targets, skips = merge_targets(cases, image.size)
            if skips or files.get_file_id(path) in incomplete_ids:
                raise InputError(" ".join(["It is left out until its entries are valid.", *map(str, skips)]))
            targets = yield from resolve_targets(marked_targets, image, detector)
        except InputError as error:
            review.skipped.append(f"{path}: {error}")
        else:
            instances = [(target, region) for target in targets for region in target.regions]
            tiles.append(draw_tile(image, instances, len(lines) + 1, cases[-1].output_name or path.name))
            lines += _serialise_instances(cases, instances)
            review.image_count += 1
            review.region_counts.update(target.name or "region" for target, _ in instances)
            review.nothing_found += [] if instances else [path]
        if tiles and (len(tiles) == TILES_PER_SHEET or number == len(case_groups)):
            review.contact_sheets.append(directory / f"contact-sheet-{len(review.contact_sheets) + 1}.jpg")
            files.write_atomically(review.contact_sheets[-1], encode_image(draw_sheet(tiles), "JPEG"))
            tiles = []
    if not lines:
        raise InputError(f"No photo could be reviewed; the first error is in {review.skipped[0]}")
    files.write_atomically(review.cases, lines)
    return review


def _serialise_instances(cases: Sequence[Case], instances: Sequence[tuple[Target, Region]]) -> Iterator[str]:
    """Yield one line for each of an image's `instances`, or a line without a region if there is none."""
    path = cases[0].image.absolute()
    output_name = next((case.output_name for case in cases if case.output_name), path.stem)
    if not instances:
        yield jsonl.serialise_case(Case("", path, None, (), output_name=output_name))
    prompts = tuple(dict.fromkeys(prompt for case in cases for prompt in case.prompts))
    for target, region in instances:
        mark = ("mask", region.to_polygons()) if isinstance(region, Mask) else ("box", list(region))
        cover_style = None if target.cover_style == "fill" else target.cover_style
        case = Case("", path, target.name, (mark,), None, target.action, cover_style, prompts, output_name)
        yield jsonl.serialise_case(case)
