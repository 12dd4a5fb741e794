"""Every dependency on Gradio's private or undocumented interfaces; tests/ui/test_gradio_bridge.py pins each one."""

import html
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

import gradio as gr
import gradio.utils
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

TEMPLATE_METACHARACTERS = "{}$`@\\"  # `gr.HTML` evaluates `html_template` with Handlebars and as a template literal
LOGIN_CHECK_URL = "gradio_api/login_check"  # responds with 401 if the login is missing or no longer valid

# Overrides for the class names in Gradio's own DOM.
LAYOUT_CSS = """
.gradio-container { overflow: visible !important; }
.gradio-container .app { max-width: 1280px !important; padding: 4px clamp(14px, 3vw, 32px) 24px !important; }
.nav-holder { display: none; }
.html-container { padding: 0 !important; }
.block:has(.tab) { overflow: visible !important; }
.block.manual { max-width: 860px; margin: 0 auto; }
.manual .prose h1 { margin-top: 8px; }
.manual .prose :is(p, li) { font-size: var(--text); line-height: 1.6; }
#tabs .tab-wrapper { height: 44px; margin-bottom: 0; padding: 0; }
#tabs .tab-container { height: 44px; justify-content: flex-end; }
#tabs .tabitem { padding: 0; }
"""


def get_event_payload(event: gr.EventData) -> Any:
    """Return the JSON value that a `gr.HTML` script passed to `trigger`."""
    return event._data


def escape_template(markup: str) -> str:
    """Return `markup` with `TEMPLATE_METACHARACTERS` as HTML entities, for use as an `html_template`."""
    return markup.translate({ord(character): f"&#{ord(character)};" for character in TEMPLATE_METACHARACTERS})


def create_error(message: str, title: str = "Error") -> gr.Error:
    """Return a `gr.Error` that displays `message` as text; Gradio renders error messages as HTML."""
    return gr.Error(html.escape(message, quote=False), title=title, print_exception=False)


def get_file_url(path: Path) -> str:
    """Return the URL of `path` on Gradio's file route, relative to the page."""
    return f"gradio_api/file={quote(path.as_posix())}"


def patch_server_function_requests() -> None:
    """Wrap the Starlette request that Gradio passes to server functions in the `gr.Request` that ZeroGPU expects."""
    original_function = gradio.utils.get_function_with_locals

    def get_function_with_locals(*args: Any, request: Any, **kwargs: Any) -> Any:
        if isinstance(request, Request):
            request = gr.Request(request)
        return original_function(*args, request=request, **kwargs)

    gradio.utils.get_function_with_locals = get_function_with_locals


class ResultsOnlyMiddleware:
    """Restricts Gradio's file routes to `results_directory`. By default they also serve uploads, with EXIF data."""

    def __init__(self, app: ASGIApp, results_directory: Path) -> None:
        self.app = app
        self.results_directory = results_directory

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope.get("path", "")
        _, file_prefix, path = route.partition("/file=" if "/file=" in route else "/gradio_api/file/")
        if file_prefix and not Path(os.path.abspath(path)).is_relative_to(self.results_directory):
            await PlainTextResponse("Only result files are served.", 403)(scope, receive, send)
        else:
            await self.app(scope, receive, send)
