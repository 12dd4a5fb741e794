"""Contract tests for each private or undocumented Gradio interface that ui/gradio_bridge.py depends on."""

import re
from pathlib import Path

import gradio as gr
import gradio.utils
import httpx
import pytest
from gradio.context import LocalContext
from starlette.middleware import Middleware

from tests.conftest import ROOT
from ui import gradio_bridge


@pytest.fixture(scope="module")
def frontend_source():
    """Return the concatenated CSS and JavaScript of Gradio's frontend, excluding large third-party bundles."""
    assets = Path(gr.__file__).parent / "templates" / "frontend" / "assets"
    paths = [path for path in assets.iterdir() if path.suffix in (".css", ".js") and path.stat().st_size < 300_000]
    return "".join(path.read_text(encoding="utf-8") for path in paths)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Yield (app, URL, directory) of a minimal app that uses the bridge and allows `directory` on the file routes."""

    def get_request_type(_):
        return isinstance(LocalContext.request.get(), gr.Request)

    def echo_payload(event: gr.EventData):
        return gradio_bridge.get_event_payload(event)

    directory = tmp_path_factory.mktemp("bridge")
    with gr.Blocks(analytics_enabled=False) as blocks:
        component = gr.HTML(js_on_load="trigger('action')", server_functions=[get_request_type], elem_id="component")
        component.action(echo_payload, outputs=gr.JSON(), api_name="echo", queue=False)
    middleware = [Middleware(gradio_bridge.ResultsOnlyMiddleware, results_directory=directory / "results")]
    app, url, _ = blocks.launch(
        server_name="127.0.0.1",
        prevent_thread_lock=True,
        quiet=True,
        ssr_mode=False,
        allowed_paths=[str(directory)],
        app_kwargs={"middleware": middleware},
    )
    yield app, url, directory
    blocks.close()


def test_get_event_payload_returns_posted_event_data(server):
    _, url, _ = server
    payload = {"action": "start", "point": [0.5, 1]}
    response = httpx.post(f"{url}gradio_api/run/echo", json={"data": [], "event_data": payload})
    assert response.json()["data"] == [payload]


def test_patch_gives_server_functions_a_gradio_request(server, monkeypatch):
    _, url, _ = server
    components = httpx.get(f"{url}config").json()["components"]
    (component_id,) = [component["id"] for component in components if component["props"].get("elem_id") == "component"]
    body = {"component_id": component_id, "fn_name": "get_request_type", "data": [], "session_hash": "test"}
    assert httpx.post(f"{url}gradio_api/component_server/", json=body).json() is False  # otherwise delete the patch
    monkeypatch.setattr(gradio.utils, "get_function_with_locals", gradio.utils.get_function_with_locals)
    gradio_bridge.patch_server_function_requests()
    assert httpx.post(f"{url}gradio_api/component_server/", json=body).json() is True


@pytest.mark.parametrize(("subdirectory", "expected_status"), [("results", 200), ("uploads", 403)])
def test_file_routes_serve_only_results_directory(server, subdirectory, expected_status):
    _, url, directory = server
    path = directory / subdirectory / "a b#1.png"
    path.parent.mkdir()
    path.write_bytes(b"content")
    file_url = url + gradio_bridge.get_file_url(path)
    for route in (file_url, file_url.replace("file=", "file/")):
        response = httpx.get(route)
        assert response.status_code == expected_status
        assert (response.content == b"content") == (expected_status == 200)


def test_gradio_has_no_file_route_that_middleware_ignores(server):
    app, _, _ = server
    file_routes = {path for path in app.openapi()["paths"] if re.search(r"/file\b", path)}
    assert file_routes == {"/gradio_api/file={path_or_url}", "/gradio_api/file/{path}"}


def test_layout_css_classes_exist_in_gradio_frontend(frontend_source):
    class_names = set(re.findall(r"\.([a-z][a-z-]+)", gradio_bridge.LAYOUT_CSS)) - {"tab", "manual"}
    assert class_names and not {name for name in class_names if name not in frontend_source}


def test_escape_template_replaces_metacharacters_with_entities():
    assert gradio_bridge.escape_template("<b>${a}`</b>") == "<b>&#36;&#123;a&#125;&#96;</b>"


def test_create_error_escapes_html():
    assert gradio_bridge.create_error("<b>").message == "&lt;b&gt;"


def test_only_bridge_uses_gradio_internals():
    pattern = re.compile(r"\bgradio\.(?!server|trigger|upload)\w|\._data\b|gradio_api/|\bgr\.(utils|context|_)")
    paths = [path for path in (ROOT / "ui").rglob("*.*") if path.suffix in (".py", ".js", ".html")]
    assert [path.name for path in paths if pattern.search(path.read_text(encoding="utf-8"))] == ["gradio_bridge.py"]
