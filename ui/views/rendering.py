"""Template rendering and static files. Template values are autoescaped, so captions and names cannot inject HTML."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from bcr_core.attack.settings import eps_to_levels
from bcr_core.text.prompts import CAPTION_PROMPT

from ..gradio_bridge import LOGIN_CHECK_URL, escape_template, get_file_url
from .status import LABELS

PACKAGE_DIRECTORY = Path(__file__).parents[1]
STATIC_DIRECTORY = Path(__file__).parent / "static"
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
)


def format_range(numbers: Sequence[int]) -> str:
    """Format ascending `numbers` as "9-12" if contiguous, otherwise as "9, 11"."""
    is_contiguous = len(numbers) > 1 and numbers[-1] - numbers[0] == len(numbers) - 1
    return f"{numbers[0]}-{numbers[-1]}" if is_contiguous else ", ".join(map(str, numbers))


_TEMPLATES.filters.update(
    file_url=get_file_url, levels=eps_to_levels, label=LABELS.__getitem__, format_range=format_range
)
_TEMPLATES.globals.update(login_check_url=LOGIN_CHECK_URL, caption_prompt=CAPTION_PROMPT)


def render_template(template: str, **values: Any) -> str:
    """Return the HTML of `templates/<template>.html` rendered with `values`."""
    return _TEMPLATES.get_template(f"{template}.html").render(**values).strip()


def render_gradio_template(template: str, **values: Any) -> str:
    """Return the rendered template, escaped for use as the `html_template` of a `gr.HTML`."""
    return escape_template(render_template(template, **values))


def read_static_files(*names: str) -> str:
    """Return the concatenated contents of the files `names` in `static/`."""
    return "\n".join((STATIC_DIRECTORY / name).read_text(encoding="utf-8") for name in names)


def get_data_directory(name: str, checkout_path: str) -> Path:
    """Return the package's data directory `name` if installed from a wheel, otherwise `checkout_path`."""
    installed_directory = PACKAGE_DIRECTORY / name
    return installed_directory if installed_directory.is_dir() else PACKAGE_DIRECTORY.parent / checkout_path
