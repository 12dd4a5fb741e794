"""The manual as app routes. docs/ghost.md is served at /ghost.md, so relative links work unchanged."""

import base64
import mimetypes
import re
from pathlib import Path

import gradio as gr

from .rendering import get_data_directory, read_static_files, render_gradio_template

MANUAL_DIRECTORY = get_data_directory("manual", "docs")
LINK_PATTERN = re.compile(r"(!?)\[([^\]\n]*)\]\(([^)\s]+)\)")
MATH_DELIMITERS = [{"left": "$$", "right": "$$", "display": True}, {"left": "$`", "right": "`$", "display": False}]
FIRST_PAGES = ("page", "results", "methods", "ghost")  # the others follow alphabetically


def read_page_titles() -> dict[str, str]:
    """Return file name -> first heading for each page, in navigation order."""
    paths = sorted(
        MANUAL_DIRECTORY.glob("*.md"), key=lambda path: ([*FIRST_PAGES, path.stem].index(path.stem), path.name)
    )
    return {path.name: path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ") for path in paths}


def add_pages(app: gr.Blocks) -> None:
    """Add a route to `app` for each page of the manual."""
    pages = read_page_titles()
    for name, title in pages.items():
        with app.route(title, name, show_in_navbar=False):
            navigation = render_gradio_template("manual", pages=pages, current=name)
            gr.HTML(html_template=navigation, js_on_load=read_static_files("manual.js"), apply_default_css=False)
            gr.Markdown(
                render_markdown(MANUAL_DIRECTORY / name), elem_classes="manual", latex_delimiters=MATH_DELIMITERS
            )


def render_markdown(path: Path) -> str:
    """Return the Markdown at `path` with images inlined and with links to unserved files removed."""

    def rewrite_link(link: re.Match[str]) -> str:
        is_image, text, target = link.groups()
        target_path = path.parent / target.partition("#")[0]
        if target.startswith("#"):  # Gradio's <base> element would resolve a bare fragment to the root page
            return f"[{text}]({path.name}{target})"
        if "://" in target or (target_path.parent == MANUAL_DIRECTORY and target_path.suffix == ".md"):
            return link[0]
        if is_image and target_path.is_file():
            data = base64.b64encode(target_path.read_bytes()).decode()
            return f"![{text}](data:{mimetypes.guess_type(target_path)[0]};base64,{data})"
        return text

    return LINK_PATTERN.sub(rewrite_link, path.read_text(encoding="utf-8"))
