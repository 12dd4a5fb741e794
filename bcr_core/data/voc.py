"""Read directories of PASCAL VOC files, the format of ImageNet's boxes."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any
from xml.etree import ElementTree

from bcr_core.data.annotations import AnnotatedImage, Instance, SkippedInput, rotate_box
from bcr_core.data.paths import normalize_name
from bcr_core.errors import InputError
from bcr_core.images.io import SUFFIXES
from bcr_core.text.names import parse_name

IMAGE_DIRECTORIES = ("Data", "JPEGImages")  # ILSVRC's and VOC's, beside Annotations/


def read_annotations(
    directory: Path, image_directory: Path | None, is_result: Callable[[Path], bool]
) -> tuple[list[AnnotatedImage], list[SkippedInput]]:
    """Return the image of each XML file under `directory`, and the unusable entries. `is_result` excludes images."""
    directory = Path(os.path.abspath(directory))
    documents = {}
    skips = []
    for path in _list_files(directory, {".xml"}):
        try:
            documents[path] = ElementTree.parse(path).getroot()
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            skips.append(SkippedInput(str(path.relative_to(directory)), f"it is not a VOC annotation ({error})."))
    # PureWindowsPath splits at either kind of slash.
    file_names = {path: PureWindowsPath(root.findtext("filename", "").strip()).name for path, root in documents.items()}
    finder = _ImageFinder(file_names, _list_candidate_images(directory, image_directory), is_result)
    images = []
    for path, root in documents.items():
        location = str(path.relative_to(directory))
        image_path = None
        try:
            if root.tag != "annotation":
                raise InputError(f"its root element is <{root.tag}>; export it as PASCAL VOC.")
            image_path = finder.find_image(path)
            image = AnnotatedImage(path.stem, location, image_path, _parse_size(root))
        except InputError as error:
            skips.append(SkippedInput(location, str(error), image_path))
            continue
        skips += _add_objects(image, root)
        images.append(image)
    return images, skips


def _list_files(directory: Path, suffixes: set[str]) -> list[Path]:
    paths = (path for path in directory.rglob("*") if path.suffix.lower() in suffixes)
    return sorted(path for path in paths if not path.name.startswith("."))


def _list_candidate_images(directory: Path, image_directory: Path | None) -> list[Path]:
    if image_directory:
        return _list_files(Path(os.path.abspath(image_directory)), SUFFIXES)
    siblings = [Path(re.sub(r"\bAnnotations\b", name, str(directory))) for name in IMAGE_DIRECTORIES]
    return [path for root in dict.fromkeys([directory, *siblings]) for path in _list_files(root, SUFFIXES)]


class _ImageFinder:
    """Matches XML files to images. Names repeat across directories, so an image belongs to the nearest XML files."""

    def __init__(self, file_names: dict[Path, str], images: list[Path], is_result: Callable[[Path], bool]) -> None:
        self.file_names = file_names  # XML path -> its <filename>
        by_stem = defaultdict(list)
        for image in images:
            by_stem[normalize_name(image.stem)].append(image)
        self.candidates = {}
        self.nearest: dict[Path, tuple[bool, int]] = {}  # image path -> proximity of its nearest XML file
        self.mixed_directories = set()  # directories that contain both images and XML files
        for path, name in file_names.items():
            stems = {normalize_name(path.stem), normalize_name(Path(name).stem)}
            self.candidates[path] = [image for stem in stems for image in by_stem[stem] if not is_result(image)]
            for image in self.candidates[path]:
                self.nearest[image] = max(self.nearest.get(image, (False, 0)), _compute_proximity(path, image))
                if image.parent == path.parent:
                    self.mixed_directories.add(path.parent)

    def find_image(self, path: Path) -> Path:
        """Return the image of the XML file `path`, or its expected path if there is none."""
        matches = [image for image in self.candidates[path] if _compute_proximity(path, image) == self.nearest[image]]
        if path.parent in self.mixed_directories:
            matches = [image for image in matches if image.parent == path.parent]
        if not matches:
            return path.with_name(f"{path.stem}{Path(self.file_names[path]).suffix or '.JPEG'}")
        ranks = {image: self._rank_image(path, image) for image in matches}
        best = sorted(image for image in matches if ranks[image] == max(ranks.values()))
        if len(best) > 1:
            raise InputError(f"{best[0]} and {best[1]} could both be its photo; keep one, or use --images.")
        return best[0]

    def _rank_image(self, path: Path, image: Path) -> tuple[object, ...]:
        return _compute_proximity(path, image), image.stem == path.stem, image.name == self.file_names[path]


def _compute_proximity(path: Path, image: Path) -> tuple[bool, int]:
    """Return whether the paths share a directory, and the number of directory names that they have in common."""
    return image.parent == path.parent, len(set(image.parent.parts) & set(path.parent.parts))


def _parse_size(root: ElementTree.Element) -> tuple[int, int]:
    try:
        width, height = (round(float(root.findtext(f"size/{side}", ""))) for side in ("width", "height"))
    except (ValueError, OverflowError):
        width = height = 0
    if min(width, height) < 1:
        raise InputError("it has no image size; add <size> with <width> and <height>.")
    return width, height


def _add_objects(image: AnnotatedImage, root: ElementTree.Element) -> list[SkippedInput]:
    """Add the valid objects to `image`, and return a `SkippedInput` for each invalid one."""
    skips = []
    for number, element in enumerate(root.iter("object"), 1):
        try:
            box = _parse_object_box(element)
            name = _parse_label(element.findtext("name", "").strip())
        except (ValueError, KeyError) as error:
            skips.append(
                SkippedInput(
                    f"{image.location}, object {number}", f"it has no valid <name> or <bndbox> ({error}).", image.path
                )
            )
        else:
            image.objects.setdefault(name, []).append(Instance(box))
    return skips


def _parse_object_box(element: ElementTree.Element) -> tuple[float, ...]:
    """Return the 0-based bounds, right and bottom excluded, of an <object> and its parts."""
    if element.find("bndbox") is None:
        raise ValueError("<bndbox> is missing")
    degrees = float(element.findtext("attributes/attribute[name='rotation']/value") or 0)
    x0, y0, x1, y1 = zip(*(_parse_bndbox(bndbox) for bndbox in element.iter("bndbox")), strict=True)
    return rotate_box((min(x0), min(y0), max(x1), max(y1)), degrees)


def _parse_bndbox(bndbox: ElementTree.Element) -> tuple[float, ...]:
    """Convert from VOC's 1-based, inclusive coordinates."""
    xmin, ymin, xmax, ymax = (float(bndbox.findtext(tag, "")) for tag in ("xmin", "ymin", "xmax", "ymax"))
    return max(xmin - 1, 0), max(ymin - 1, 0), xmax, ymax


def _parse_label(label: str) -> str:
    """Return the object name for `label`; for a WordNet id, its first lemma."""
    if re.fullmatch(r"n\d{8}", label):
        label = _load_imagenet_info().label_name_to_description(label).split(",")[0]
    return parse_name(label)


@cache
def _load_imagenet_info() -> Any:
    from timm.data import ImageNetInfo

    return ImageNetInfo()
