"""The two records of an output file: the full row, which is private, and the public row."""

from pydantic import ConfigDict

from bcr_core.batch.layout import get_name
from bcr_core.methods.registry import METHODS
from bcr_core.models.loading.catalogue import CATALOGUE
from bcr_core.pipelines.actions import COVER_METHOD, NO_MODEL
from bcr_core.runs.store import Row

REDACTED = "custom"  # replaces a model or method that is not built in, whose name may be a path


class PublicRow(Row):
    """A line of results.jsonl in the output directory. No field may depend on a target or a source path."""

    model_config = ConfigDict(extra="forbid")

    picture: str  # the output file's path, relative to the output directory
    sha256: str  # of the output file
    verdict: str
    model: str
    method: str
    reach: str = "model"
    eps: float
    seed: int
    steps: int

    @property
    def name(self) -> str:
        """The output file's path without the verdict's subdirectory."""
        return get_name(self.picture)


class BatchRow(PublicRow):
    """The fields of `Result`, with the source and the request that produced it."""

    model_config = ConfigDict(extra="allow")

    image: str  # the source path
    image_sha256: str | None = None
    request: str | None = None  # a hash of the source, its cases and the options, without weights or revisions
    case_hashes: list[str] | None = None  # None in a migrated row
    skipped: list[str] = []  # a message for each case of the image that could not be used

    @property
    def is_migrated(self) -> bool:
        """Whether version 0.2.0 or earlier wrote the row."""
        return self.case_hashes is None

    def to_public(self) -> PublicRow:
        """Return the fields that may be published."""
        fields = self.model_dump(include=set(PublicRow.model_fields))
        fields["model"] = self.model if self.model in (*CATALOGUE, NO_MODEL) else REDACTED
        fields["method"] = self.method if self.method in (*METHODS, COVER_METHOD) else REDACTED
        return PublicRow(**fields)
