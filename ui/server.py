"""Construction and launch of the Gradio app."""

import os
import signal
import sys
import threading
from contextlib import suppress

import gradio as gr
from starlette.middleware import Middleware

from bcr_core.errors import EXPECTED_ERRORS
from bcr_core.models import model_cache
from bcr_core.models.loading.hub import is_cached

from . import api_endpoint
from .app_state import AppState
from .gradio_bridge import LAYOUT_CSS, ResultsOnlyMiddleware, patch_server_function_requests
from .hosting.preload import preload_models
from .hosting.settings import HostingSettings, is_zero_gpu, read_hosting_settings
from .hosting.storage import Storage
from .queue.runners import is_small_model, run_task
from .views import manual
from .views.conceal_tab import ConcealTab
from .views.ghost_tab import GhostTab
from .views.rendering import STATIC_DIRECTORY, read_static_files
from .views.stored_examples import load_examples

MAX_EVENTS = 256  # size of Gradio's event queue, through which actions reach the job queue


def build_app(app_state: AppState) -> gr.Blocks:
    """Return the app: both tabs, the API endpoint and the manual's pages."""
    examples = load_examples(app_state.storage)
    with gr.Blocks(title="BCR Studio", analytics_enabled=False, fill_width=True) as blocks:
        gr.HTML(f"<h1>{read_static_files('logo.svg')}BCR Studio</h1>", elem_id="brand", apply_default_css=False)
        with gr.Tabs(elem_id="tabs"):
            with gr.Tab("Conceal an object"):
                ConcealTab(app_state, examples).mount_component(blocks)
            with gr.Tab("GHOST"):
                GhostTab(app_state, [example.image for example in examples]).mount_component(blocks)
        api_endpoint.add_conceal_endpoint(app_state)
    manual.add_pages(blocks)
    return blocks.queue(max_size=MAX_EVENTS, api_open=False)


def create_theme() -> gr.Theme:
    """Return a theme that matches page.css and uses only fonts bundled with Gradio."""
    return gr.themes.Default(
        primary_hue="indigo",
        font=[gr.themes.LocalFont("IBM Plex Sans", weights=(400, 700)), "system-ui", "sans-serif"],
        font_mono=[gr.themes.LocalFont("IBM Plex Mono", weights=(400,)), "ui-monospace", "monospace"],
    ).set(body_background_fill_dark="#0f1117")


def warm_up_model(hosting: HostingSettings) -> None:
    """Load the default model. Expected errors are suppressed, because the first job reports them."""
    with suppress(*EXPECTED_ERRORS):
        model_cache.load_adapter(hosting.default_model)


def serve(host: str | None = None, port: int | None = None) -> None:
    """Serve the app on `host` and `port` until the process exits."""
    host = host or os.environ.get("GRADIO_SERVER_NAME") or ("0.0.0.0" if "SPACE_ID" in os.environ else "127.0.0.1")
    task_runner = run_task
    if is_zero_gpu():  # `spaces` must be imported before `read_hosting_settings` initialises CUDA
        from .hosting.zero_gpu import execute_task

        task_runner = execute_task
    hosting = read_hosting_settings(host)
    storage = Storage(hosting.ttl_minutes)
    os.environ["GRADIO_TEMP_DIR"] = str(storage.root)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that `atexit` deletes the storage directory
    if hosting.zero_gpu:
        patch_server_function_requests()
        preload_models(hosting)
    elif hosting.hosted or (is_small_model(hosting.default_model) and is_cached(hosting.default_model.repo)):
        threading.Thread(target=warm_up_model, args=(hosting,), daemon=True).start()
    app_state = AppState(hosting, storage, task_runner)
    app_state.start_threads()
    build_app(app_state).launch(
        server_name=host,
        server_port=port,
        share=False,
        auth=hosting.login,
        max_file_size=hosting.max_bytes,
        app_kwargs={"middleware": [Middleware(ResultsOnlyMiddleware, results_directory=storage.results_directory)]},
        theme=create_theme(),
        css=LAYOUT_CSS + read_static_files("page.css", "editor.css", "progress.css", "results.css", "manual.css"),
        favicon_path=STATIC_DIRECTORY / "logo.svg",
        footer_links=[],
        run_history=False,
        enable_monitoring=False,
        ssr_mode=False,
    )
