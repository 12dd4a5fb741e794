"""Build targets from an ordered sequence of boxes, masks, points, names and actions."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from PIL import Image

from bcr_core.errors import InputError
from bcr_core.events import EventGenerator, Status
from bcr_core.images.boxes import MAX_BOXES, MAX_COVERAGE, Point, Size, parse_box, parse_point
from bcr_core.images.masks import read_mask
from bcr_core.images.regions import Action, CoverStyle, Region, Target, get_bounding_box, rasterise_regions
from bcr_core.models.detectors.names import DEDICATED_NAMES
from bcr_core.text.lists import split_names
from bcr_core.text.names import MAX_NAME_LENGTH, parse_name

# A kind and its raw value. The kinds are the keys of `REGION_PARSERS` and `OPTION_CHOICES`, "object" and "find".
Mark = tuple[str, Any]

REGION_PARSERS: dict[str, Callable[[Any, Size], Region | Point]] = {
    "box": parse_box,
    "mask": read_mask,
    "point": parse_point,
}
OPTION_CHOICES = {"action": get_args(Action), "cover_style": get_args(CoverStyle)}
FIND_ALIASES = dict.fromkeys(("qr", "qr code", "qrcode", "barcode", "bar code"), "code") | {"writing": "text"}
ORDER_HINT = "pass each object's regions and then its name, as in --box A --object person --box B --object dog"
COVERAGE_RESOLUTION = 1024  # resolution at which the regions' fraction of the image is measured


@dataclass
class MarkGroup:
    """The marks of one target. Its name and options are validated, and its regions are raw values."""

    name: str | None = None
    regions: list[Mark] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # by key of `OPTION_CHOICES`
    is_search: bool = False  # a detector finds its regions

    @property
    def action(self) -> Action:
        """The given action, or else the default."""
        return self.options.get("action") or get_default_action(self.name if self.is_search else None)


@dataclass(frozen=True)
class MarkedTarget:
    """A validated target before any detector has run: its points are not segmented, and a search has no marks."""

    name: str | None
    marks: tuple[Region | Point, ...]
    action: Action = "perturb"
    cover_style: CoverStyle = "fill"
    is_search: bool = False

    @property
    def regions(self) -> list[Region]:
        """The boxes and masks."""
        return [mark for mark in self.marks if not isinstance(mark, Point)]

    @property
    def points(self) -> list[Point]:
        """The points."""
        return [mark for mark in self.marks if isinstance(mark, Point)]


def parse_targets(marks: Iterable[Mark], size: Size) -> list[MarkedTarget]:
    """Return the validated targets for an image of `size`, without loading a model. See `group_marks`."""
    return build_targets(group_marks(list(marks)), size)


def build_targets(groups: Sequence[MarkGroup], size: Size) -> list[MarkedTarget]:
    """Return the validated targets of `groups` for an image of `size`. Those that differ only in regions merge."""
    region_count = sum(len(group.regions) for group in groups)
    if not region_count and not any(group.is_search for group in groups):
        raise InputError("There is no box, mask or point; draw or pass a box (X0,Y0,X1,Y1), or a name to find.")
    if region_count > MAX_BOXES:
        raise InputError(f"There are {region_count} boxes, masks and points; use at most {MAX_BOXES}.")
    regions_by_key: dict[tuple[str | None, Action, CoverStyle, bool], list[Region | Point]] = {}
    for group in groups:
        key = group.name, group.action, group.options.get("cover_style", "fill"), group.is_search
        regions_by_key.setdefault(key, []).extend(REGION_PARSERS[kind](value, size) for kind, value in group.regions)
    targets = [MarkedTarget(key[0], tuple(regions), *key[1:]) for key, regions in regions_by_key.items()]
    _check_coverage(targets, size)
    return targets


def resolve_targets(
    marked_targets: Sequence[MarkedTarget], image: Image.Image, detector: str | None = None
) -> EventGenerator[list[Target]]:
    """Return the targets with each search run and each point segmented. A search may give no region."""
    targets = []
    for target in marked_targets:
        regions: list[Region] = []
        if target.is_search:
            assert target.name
            regions += (yield from find_target(image, target.name, detector, target.action)).regions
        for mark in target.marks:
            if isinstance(mark, Point):
                yield Status(f"Finding the object at {mark.x},{mark.y} with SAM")
                from bcr_core.models.detectors.segmenter import segment_object  # imports torch

                regions.append(segment_object(image, mark))
            else:
                regions.append(mark)
        targets.append(Target(target.name, tuple(regions), target.action, target.cover_style))
    _check_coverage(targets, image.size)
    return targets


def find_target(
    image: Image.Image, name: str, detector: str | None = None, action: Action | None = None
) -> EventGenerator[Target]:
    """Return a target with one region for each instance of `name`, which is from `parse_search_name`.

    An object to perturb is outlined by SAM. One to cover keeps its box, because an outline would show its silhouette.
    """
    from bcr_core.models.detectors.finder import find_regions  # imports cv2

    yield Status(f"Finding: {name}")
    action = action or get_default_action(name)
    regions = find_regions(image, name, detector)
    if regions and name not in DEDICATED_NAMES and action == "perturb":
        yield Status(f"Outlining each {name} with SAM")
        from bcr_core.models.detectors.segmenter import segment_box  # imports torch

        regions = [segment_box(image, get_bounding_box(region)) for region in regions]
    return Target(name, tuple(regions), action)


def get_default_action(search_name: str | None) -> Action:
    """Return "cover" for found faces, text and codes: no perturbation stops a person, a face recogniser or OCR."""
    return "cover" if search_name in DEDICATED_NAMES else "perturb"


def group_marks(marks: Sequence[Mark]) -> list[MarkGroup]:
    """Return one group for each name or search, in order.

    A single "object" names all regions. Of several, each names the regions since the previous one, and may be None.
    An option applies to the target of the preceding mark; before any other mark, it is the default for all.
    """
    has_several_names = sum(kind == "object" for kind, _ in marks) > 1
    defaults: dict[str, Any] = {}
    groups: list[MarkGroup] = []
    open_group = None  # takes the next region or name
    options = defaults
    for kind, value in marks:
        if kind in OPTION_CHOICES:
            choice = parse_option(kind, value)
            if options.setdefault(kind, choice) != choice:
                raise InputError(f"One target has both {options[kind]} and {choice}; {ORDER_HINT}.")
        elif kind == "find":
            groups.append(MarkGroup(parse_search_name(value), is_search=True))
            options = groups[-1].options
        elif kind == "object" or kind in REGION_PARSERS:
            if open_group is None:
                groups.append(open_group := MarkGroup())
            options = open_group.options
            if kind != "object":
                open_group.regions.append((kind, value))
                continue
            open_group.name = parse_single_name(value)
            open_group = None if has_several_names else open_group
        else:
            raise InputError(f"Unknown mark kind {kind!r}; use box, mask, point, object, find or action.")
    if has_several_names and open_group:
        raise InputError(f"A {open_group.regions[0][0]} comes after the last name and has no object; {ORDER_HINT}.")
    for group in groups:
        if len(groups) > 1 and not group.regions and not group.is_search:
            raise InputError(f"The object {group.name!r} has no box, mask or point before it; {ORDER_HINT}.")
        group.options = defaults | group.options
    return groups


def parse_option(kind: str, raw_value: Any) -> Any:
    """Return the validated value of the option `kind`, a key of `OPTION_CHOICES`."""
    choice = str(raw_value).strip().lower()
    if choice not in OPTION_CHOICES[kind]:
        choices = ", ".join(OPTION_CHOICES[kind])
        raise InputError(f"Unknown {kind.replace('_', ' ')} {raw_value!r}; use one of {choices}.")
    return choice


def parse_search_name(raw_name: Any) -> str:
    """Return the normalised name to find: 'Faces' -> 'face', 'QR codes' -> 'code', 'the dogs' -> 'dog'."""
    name = parse_single_name(raw_name, "--find {name!r}") or parse_name(raw_name)
    return FIND_ALIASES.get(name.lower(), name)


def parse_single_name(raw_name: Any, example: str = "--box {box} --object {name!r}") -> str | None:
    """Return the normalised name, or None for None. A list of names is an error, which shows `example` for each."""
    if raw_name is None:
        return None
    if isinstance(raw_name, str) and (name := raw_name.strip().lower().removesuffix("s")) in DEDICATED_NAMES:
        return name  # without loading WordNet
    is_valid = isinstance(raw_name, str) and len(raw_name.strip()) <= MAX_NAME_LENGTH
    names = split_names(raw_name) if is_valid else []
    if len(names) > 1:
        examples = " ".join(example.format(box=box, name=name) for box, name in zip("AB", names, strict=False))
        raise InputError(
            f"{raw_name.strip()!r} names {len(names)} things; pass a target for each, as in {examples} "
            "(or join the words with hyphens if it is one thing)."
        )
    return parse_name(raw_name)


def _check_coverage(targets: Sequence[MarkedTarget | Target], size: Size) -> None:
    """Raise `InputError` if the regions to perturb leave no background, from which the references are inpainted."""
    regions = [region for target in targets if target.action == "perturb" for region in target.regions]
    raster_size = min(size[0], COVERAGE_RESOLUTION), min(size[1], COVERAGE_RESOLUTION)
    if rasterise_regions(regions, size, raster_size).mean() > MAX_COVERAGE:
        raise InputError("The regions cover the whole photo; leave some background unmarked.")
