"""The detectors' names, in a module without heavy imports so that options can be validated quickly."""

from bcr_core.errors import InputError

DETECTORS = {
    "detr": "facebook/detr-resnet-50",
    "owlv2": "google/owlv2-base-patch16-ensemble",
    "grounding-dino": "IDEA-Research/grounding-dino-tiny",
}

FACE = "face"
TEXT = "text"
CODE = "code"  # QR codes and other barcodes
DEDICATED_NAMES = (FACE, TEXT, CODE)  # the target names that have their own detector


def parse_detector(raw_value: str | None) -> str | None:
    """Return a key of `DETECTORS`. None stays None, which selects the default for the hardware."""
    if raw_value is not None and raw_value.strip().lower() not in DETECTORS:
        raise InputError(f"Unknown detector {raw_value!r}; use one of {', '.join(DETECTORS)}.")
    return raw_value and raw_value.strip().lower()
