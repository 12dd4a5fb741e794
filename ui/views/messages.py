"""The schema of client messages, and the per-request snapshot of a client's state."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, FiniteFloat, StringConstraints

from bcr_core.errors import InputError
from bcr_core.images.regions import Action, CoverStyle

from ..queue.jobs import JobRecord
from ..queue.tasks import SourceImage

NOT_FOUND_MESSAGE = "The requested item was not found on the server; reload the page."

NormalizedBox = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]  # fractions of the image size


class DrawnRegion(BaseModel):
    """A normalised box, or the ID of a server-side mask."""

    box: NormalizedBox | None = None
    mask: str | None = None
    found_as: str | None = None  # the name of the search that found it


class DrawnTarget(BaseModel):
    """A target in the editor's representation."""

    name: str = ""
    regions: list[DrawnRegion] = []
    action: Action | None = None  # None until the user or a search sets it
    cover_style: CoverStyle = "fill"
    searched_name: str | None = None  # of its last completed search; with that name it needs no region


class PendingSearch(BaseModel):
    """A search whose results the browser has not yet added to the targets of `image_ids`."""

    name: str
    action: Action | None = None
    image_ids: list[str]


class ClientMessage(BaseModel):
    """A request from the browser: an action and the complete form state at the time it was sent."""

    client_id: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")]
    action: str
    is_page_hidden: bool = False  # its polls may then be throttled
    image_id: str | None = None  # the image in the editor
    selected_method: str | None = None  # the method of the primary card
    targets: dict[str, list[DrawnTarget]] = {}  # by image ID
    searches: dict[str, PendingSearch] = {}  # by search ID
    form: dict[str, Any] = {}
    digests: dict[str, str] = {}  # of the panels that the browser has rendered
    item: str = ""  # ID of the card, image, mask, search or preview that the action refers to
    text: str = ""  # a prompt, a name to find, a judge ID or a file name
    upload: str = ""
    point: tuple[FiniteFloat, FiniteFloat] = (0, 0)  # click position, as fractions of the image size


@dataclass(frozen=True)
class TabSnapshot:
    """A client's message, with that client's images and jobs on one tab."""

    message: ClientMessage
    images: list[SourceImage]  # examples, then uploads
    image: SourceImage  # the selected image
    jobs: list[JobRecord]

    @property
    def client_id(self) -> str:
        """The client's secret ID."""
        return self.message.client_id

    @property
    def uploaded_images(self) -> list[SourceImage]:
        """The client's images, excluding examples."""
        return [image for image in self.images if not image.is_example]

    @property
    def image_jobs(self) -> list[JobRecord]:
        """The jobs of the selected image."""
        return [job for job in self.jobs if job.image == self.image]

    def get_image(self, image_id: str | None) -> SourceImage:
        """Return the client's image with `image_id`; raise `InputError` if there is none."""
        for image in self.images:
            if image.id == image_id:
                return image
        raise InputError(NOT_FOUND_MESSAGE)

    def get_image_title(self, image: SourceImage) -> str:
        """Return a title that distinguishes `image` from others with the same file name."""
        if image.is_example:
            return "Example"
        return f"Photo {self.uploaded_images.index(image) + 1} of {len(self.uploaded_images)}"
