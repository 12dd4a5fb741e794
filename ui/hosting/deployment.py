"""Deployment of this checkout to a Hugging Face Space."""

from pathlib import Path
from typing import Annotated

import typer
from huggingface_hub import HfApi, SpaceCard, SpaceHardware
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

ROOT = Path(__file__).parents[2]
# An allowlist, because a checkout may also contain private images and results.
UPLOAD_PATTERNS = ["app.py", "README.md", "LICENSE", "requirements.txt", "bcr_core/*", "ui/*", "assets/*", "docs/*"]
MAX_PRELOAD_ENTRIES = 10  # the Hub's limit on `preload_from_hub`
ERROR_HINTS = {
    401: "log in with `hf auth login` and a token that can write",
    402: "this account may not use that hardware; pick another with --hardware",
    403: "use a name of your own account, and a token that can write",
}


def deploy_space(
    space: Annotated[str, typer.Argument(help="USER/NAME")],
    hardware: Annotated[SpaceHardware, typer.Option(help="The hardware of a new Space.")] = SpaceHardware.ZERO_A10G,
    private: Annotated[bool, typer.Option(help="Make a new Space private.")] = False,
) -> None:
    """Create the Space if it does not exist, and upload the app. `zero-a10g` is the Hub's name for ZeroGPU."""
    api = HfApi()
    try:
        validate_header(ROOT / "README.md")
        repo_url = api.create_repo(
            space, repo_type="space", space_sdk="gradio", space_hardware=hardware, private=private, exist_ok=True
        )
        api.upload_folder(
            repo_id=repo_url.repo_id,
            repo_type="space",
            folder_path=ROOT,
            allow_patterns=UPLOAD_PATTERNS,
            ignore_patterns=["*__pycache__*"],
            commit_message="Upload BCR Studio",
        )
    except HFValidationError:
        typer.echo(f"{space!r} is not a valid Space ID; expected USER/NAME.", err=True)
        raise typer.Exit(2) from None
    except HfHubHTTPError as error:
        status_code = error.response.status_code
        hint = ERROR_HINTS.get(status_code, "try again later")
        typer.echo(f"The Hub refused {space} ({status_code}: {error.server_message}); {hint}.", err=True)
        raise typer.Exit(2) from None
    except ValueError as error:
        typer.echo(f"The header of README.md is invalid: {error}", err=True)
        raise typer.Exit(2) from None
    typer.echo(f"Uploaded. The Space is being built at {repo_url}")


def validate_header(readme_path: Path) -> None:
    """Raise `ValueError` if the Hub would reject the YAML header of `readme_path`."""
    card = SpaceCard.load(readme_path)
    entry_count = len(card.data.get("preload_from_hub", []))
    if entry_count > MAX_PRELOAD_ENTRIES:
        raise ValueError(f"preload_from_hub has {entry_count} entries; use at most {MAX_PRELOAD_ENTRIES}.")
    card.validate()
