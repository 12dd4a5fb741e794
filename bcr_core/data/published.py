"""Rebuild the cases of the published results from their COCO ids."""

import json
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bcr_core import files
from bcr_core.data import coco
from bcr_core.data.annotations import Instance
from bcr_core.data.case import Case
from bcr_core.data.jsonl import serialise_case
from bcr_core.errors import InputError
from bcr_core.events import EventGenerator, Status
from bcr_core.images.io import load_image
from bcr_core.targets import Mark

IDS = Path(__file__).with_suffix(".json")
SERVER = "http://images.cocodataset.org"
ARCHIVE = "annotations/annotations_trainval2017.zip"
ANNOTATIONS = "instances.json"  # the cases' annotations, cached in the output directory
LISTS = {"cases.jsonl": slice(None), "tuning.jsonl": slice(0, None, 2), "held-out.jsonl": slice(1, None, 2)}
TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class CaseId:
    """All instances of one category in one image."""

    split: str  # train2017 or val2017
    image_id: int
    category_id: int

    @property
    def file_name(self) -> str:
        """The image's file name in COCO."""
        return f"{self.image_id:012}.jpg"


def build_dataset(
    output_directory: Path, coco_directory: Path | None = None, server: str = SERVER, masks: bool = False
) -> EventGenerator[list[Case]]:
    """Write the images and `LISTS` to `output_directory`, from the COCO copy in `coco_directory` or from `server`."""
    ids = [CaseId(**entry) for entry in files.read_json(IDS)]
    if coco_directory and not coco_directory.is_dir():
        raise InputError(f"{coco_directory} is not a directory; pass the one with COCO's annotations/ and images.")
    files.check_output_path(output_directory / ANNOTATIONS, overwrite=True)
    annotations = yield from _load_annotations(ids, output_directory / ANNOTATIONS, coco_directory, server)
    cases = [_build_case(case_id, annotations, output_directory, masks) for case_id in ids]
    lists = {
        output_directory / name: "".join(serialise_case(case, output_directory) for case in cases[part])
        for name, part in LISTS.items()
    }
    for path, text in lists.items():
        if path.exists() and path.read_bytes() != text.encode():
            raise InputError(f"{path} already exists with other cases; choose another --out.")
    if not (output_directory / ANNOTATIONS).exists():
        files.write_json(output_directory / ANNOTATIONS, annotations)
    for number, (case_id, case) in enumerate(zip(ids, cases, strict=True), 1):
        yield Status(f"Photo {number} of {len(ids)}")
        _save_image(case_id, case, coco_directory, server)
    for path, text in lists.items():
        files.write_atomically(path, text)
    return cases


def _load_annotations(
    ids: Sequence[CaseId], cache_path: Path, coco_directory: Path | None, server: str
) -> EventGenerator[dict[str, Any]]:
    """Return COCO instances data restricted to the images in `ids`."""
    splits = sorted({case_id.split for case_id in ids})
    if cache_path.exists():
        return _merge_annotations(ids, [cache_path.read_bytes()], cache_path)
    if coco_directory:
        yield Status(f"Reading the annotations in {coco_directory}")
        names = [*(f"instances_{split}.json" for split in splits), ANNOTATIONS]
        paths = [directory / name for directory in (coco_directory / "annotations", coco_directory) for name in names]
        return _merge_annotations(ids, (path.read_bytes() for path in paths if path.is_file()), coco_directory)
    yield Status("Fetching COCO's annotations (about 250 MB)", is_persistent=True)
    with tempfile.TemporaryFile() as download:
        download.writelines(_stream_download(server, ARCHIVE))
        try:
            with zipfile.ZipFile(download) as archive:
                return _merge_annotations(
                    ids, (archive.read(f"annotations/instances_{split}.json") for split in splits), server
                )
        except (zipfile.BadZipFile, KeyError) as error:
            raise InputError(
                f"{server} did not send COCO's annotations; try again, or use --coco DIRECTORY."
            ) from error


def _merge_annotations(ids: Sequence[CaseId], texts: Iterable[bytes], source: Path | str) -> dict[str, Any]:
    image_ids = {case_id.image_id for case_id in ids}

    def filter_entry(entry: dict[str, Any]) -> dict[str, Any] | None:
        """Drop other images' annotations during parsing, to save memory: there are 860,000."""
        return entry if "image_id" not in entry or entry["image_id"] in image_ids else None

    merged: dict[str, dict[int, Any]] = {"images": {}, "annotations": {}, "categories": {}}
    for text in texts:
        try:
            data = json.loads(text, object_hook=filter_entry)
            data["images"] = [image for image in data["images"] if image["id"] in image_ids]
            for key, entries in merged.items():
                entries.update((entry["id"], entry) for entry in data[key] if entry)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{source} has a broken COCO instances file ({error!r}); fetch it again.") from error
    annotated = {(entry["image_id"], entry.get("category_id")) for entry in merged["annotations"].values()}
    for case_id in ids:
        if case_id.image_id not in merged["images"] or (case_id.image_id, case_id.category_id) not in annotated:
            raise InputError(
                f"{source} has no annotations of the photo {case_id.image_id}; "
                f"it needs COCO's annotations/instances_{case_id.split}.json."
            )
    return {key: list(entries.values()) for key, entries in merged.items()}


def _build_case(case_id: CaseId, annotations: dict[str, Any], output_directory: Path, masks: bool) -> Case:
    """Return the case, with boxes rounded to integers as in the published results."""
    entries = [entry for entry in annotations["annotations"] if entry["image_id"] == case_id.image_id]
    entries = [entry for entry in entries if entry["category_id"] == case_id.category_id]
    images, _ = coco.read_annotations(
        {**annotations, "annotations": entries}, output_directory / ANNOTATIONS, output_directory / "images"
    )
    image = next((image for image in images if image.id == case_id.image_id and image.objects), None)
    if image is None:
        raise InputError(f"The annotations of the photo {case_id.image_id} are broken; fetch them again.")
    ((name, instances),) = image.objects.items()

    def build_mark(instance: Instance) -> Mark:
        return (
            ("mask", instance) if masks and instance.segmentation else ("box", [round(edge) for edge in instance.box])
        )

    return Case(
        case_id.file_name,
        output_directory / "images" / case_id.file_name,
        name,
        tuple(map(build_mark, instances)),
        image.size,
    )


def _save_image(case_id: CaseId, case: Case, coco_directory: Path | None, server: str) -> None:
    """Save the case's image unless it exists, and validate its size against the annotation."""
    if case.image.exists():
        case.load_inputs()
        return
    if coco_directory:
        subdirectories = (case_id.split, f"images/{case_id.split}", "images", "")
        path = next(
            (path for name in subdirectories if (path := coco_directory / name / case_id.file_name).is_file()), None
        )
        if path is None:
            raise InputError(f"{coco_directory} has no {case_id.split}/{case_id.file_name}; add it, or omit --coco.")
        data = path.read_bytes()
    else:
        data = b"".join(_stream_download(server, f"{case_id.split}/{case_id.file_name}"))
    case.build_target(load_image(data).size)
    files.write_atomically(case.image, data, overwrite=False)


def _stream_download(server: str, path: str) -> Iterator[bytes]:
    import httpx

    url = f"{server.rstrip('/')}/{path}"
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=TIMEOUT_SECONDS) as response:
            if not response.is_success:
                raise InputError(f"{url} returned HTTP {response.status_code}; try again, or use --coco DIRECTORY.")
            yield from response.iter_bytes()
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise InputError(f"Cannot fetch {url} ({error}); check the connection, or use --coco DIRECTORY.") from error
