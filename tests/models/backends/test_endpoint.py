"""An endpoint as a judge, against a mock server on 127.0.0.1."""

import asyncio
import base64
import contextlib
import io
import json
import socket
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from bcr_core.errors import InputError, LoadError
from bcr_core.events import run_to_completion
from bcr_core.models import chat_client
from bcr_core.models.answerer import Answer, Query
from bcr_core.models.backends import endpoint
from bcr_core.models.backends.judges import find_judge, load_judge
from tests.conftest import make_image

NO_ANSWER = Answer(None, None)
HTML_RESPONSE = b"HTTP/1.0 200 OK\r\n\r\n<html>Sign in</html>"
DROPPED_CONNECTION = b""
SLOW_BODY = [b"HTTP/1.0 200 OK\r\n\r\n", *[b" "] * 500]
SLOW_HEADERS = [b"HTTP/1.0 200 OK\r\nX-Padding: ", *[b"x"] * 500]


def build_response(status, body=None, retry_after=""):
    return f"HTTP/1.0 {status} Status\r\nRetry-After: {retry_after}\r\n\r\n{json.dumps(body)}".encode()


def build_completion(content, finish_reason="stop", **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish_reason}
    return build_response(200, {"choices": [choice]})


def decode_data_url(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def ask_judge(spec, query_count=1):
    judge = run_to_completion(load_judge(spec))
    return judge.answer_queries([judge.encode_image(make_image(8, 8))], [Query("A dog?")] * query_count)[0]


@pytest.fixture
def server(monkeypatch):
    """Sends `responses` in order and repeats the last one. A list is sent in chunks, 20 ms apart."""
    state = SimpleNamespace(responses=[build_completion("Yes")], bodies=[], keys=[], delays=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/chat/completions"
            state.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            state.keys.append(self.headers["Authorization"])
            response = state.responses.pop(0) if len(state.responses) > 1 else state.responses[0]
            if isinstance(response, bytes):
                self.wfile.write(response)
                return
            with contextlib.suppress(OSError):
                for chunk in response:
                    self.wfile.write(chunk)
                    time.sleep(0.02)

    monkeypatch.setenv("BCR_API_KEY", "s3cret")
    clock = SimpleNamespace(sleep=state.delays.append, time=time.time, monotonic=time.monotonic)
    monkeypatch.setattr(chat_client, "time", clock)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        state.judge = f"org/model=http://127.0.0.1:{http_server.server_port}/v1/"
        yield state
        http_server.shutdown()


@pytest.fixture
def spec(server):
    """An endpoint that has passed its test request."""
    verified_spec = find_judge(server.judge)
    server.bodies.clear()
    return verified_spec


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (build_completion("<think>No...</think>**Yes**."), Answer("**Yes**.", 1.0)),
        (build_completion([{"type": "thinking", "thinking": "yes"}, {"type": "text", "text": "No"}]), Answer("No", 0)),
        (build_completion("A lawn with no people."), Answer("A lawn with no people.", None)),
        (build_completion(""), NO_ANSWER),
        (build_completion(None), NO_ANSWER),
        (build_completion("<think>Yes, that looks like"), NO_ANSWER),
        (build_completion("No, wait, that looks like", "length"), NO_ANSWER),
        (build_completion("No", "content_filter"), NO_ANSWER),
        (build_completion("No", "SAFETY"), NO_ANSWER),
        (build_response(200, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}), NO_ANSWER),
        (build_completion("No.", refusal="I will not."), NO_ANSWER),
        (build_completion("No, I can't help with that."), NO_ANSWER),
        (build_completion("No, s3cret"), Answer("No, [BCR_API_KEY]", 0.0)),
    ],
    ids=range(13),
)
def test_answer_parses_completion_without_retry(server, spec, response, expected):
    server.responses = [response]
    assert ask_judge(spec) == [expected]
    assert (len(server.bodies), set(server.keys)) == (1, {"Bearer s3cret"})
    assert "s3cret" not in repr(spec) + spec.id + spec.identity


def test_answer_works_inside_running_event_loop(spec):
    async def ask_in_loop():
        return ask_judge(spec)

    assert asyncio.run(ask_in_loop()) == [Answer("Yes", 1.0)]


def test_temperature_is_dropped_if_error_names_it(server):
    server.responses = [build_response(400, {"error": "Unsupported value: 'temperature'"}), build_completion("Yes")]
    assert ask_judge(find_judge(server.judge))[0].p_yes == 1
    assert [body.get("temperature") for body in server.bodies] == [0, None, None]


def test_other_400_keeps_temperature_and_affects_one_query(server, spec, caplog):
    server.responses = [build_response(400, {"error": "content policy"}), build_completion("Yes")]
    assert ask_judge(spec, 2) == [NO_ANSWER, Answer("Yes", 1.0)]
    assert [body["temperature"] for body in server.bodies] == [0, 0]
    assert "status 400" in caplog.text


def test_retry_delay_follows_retry_after(server, spec):
    date = formatdate(time.time() + 30, usegmt=True)
    failures = [build_response(429, retry_after=7), build_response(503, retry_after=date), DROPPED_CONNECTION]
    server.responses = [*failures, build_completion("No")]
    assert ask_judge(spec)[0].p_yes == 0
    assert server.delays == [7, pytest.approx(28, abs=3), 4]


FAILURES = [
    pytest.param(build_response(401, {"error": "bad key s3cret"}), "status 401", 1, id="wrong key"),
    pytest.param(build_response(404), "status 404", 1, id="wrong model"),
    pytest.param(build_response(307), "status 307", 1, id="redirect"),
    pytest.param(build_response(500), "status 500", 4, id="server error"),
    pytest.param(build_response(429, retry_after=3600), "status 429", 1, id="delay beyond deadline"),
    pytest.param(build_response(200, {"choices": []}), "not a chat completion", 4, id="no choices"),
    pytest.param(HTML_RESPONSE, "not a chat completion", 4, id="HTML"),
    pytest.param(DROPPED_CONNECTION, "RemoteProtocolError", 4, id="dropped connection"),
]


@pytest.mark.parametrize(("response", "cause", "request_count"), FAILURES)
def test_find_judge_raises_if_test_request_fails(server, response, cause, request_count):
    server.responses = [response]
    with pytest.raises(LoadError, match=cause) as failure:
        find_judge(server.judge)
    assert "s3cret" not in str(failure.value)
    assert len(server.bodies) == request_count


def test_find_judge_raises_if_server_is_stopped(server):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))  # bound but not listening
        with pytest.raises(LoadError, match="ConnectError"):
            find_judge(f"model=http://127.0.0.1:{closed_socket.getsockname()[1]}/v1")


@pytest.mark.parametrize(("response", "cause", "request_count"), FAILURES)
def test_later_failure_is_no_answer_and_is_not_repeated(server, spec, caplog, response, cause, request_count):
    server.responses = [response]
    assert ask_judge(spec, 3) + ask_judge(spec) == [NO_ANSWER] * 4
    assert len(server.bodies) == request_count
    assert caplog.text.count(cause) == 1 and "s3cret" not in caplog.text


@pytest.mark.parametrize("response", [SLOW_BODY, SLOW_HEADERS], ids=["body", "headers"])
def test_slow_response_is_cancelled_at_deadline(server, spec, monkeypatch, caplog, response):
    monkeypatch.setattr(chat_client, "DEADLINE_SECONDS", 0.5)
    server.responses = [response]
    start_time = time.monotonic()
    assert ask_judge(spec, 20) == [NO_ANSWER] * 20
    assert time.monotonic() - start_time < 5  # one whole response takes 10 s, as do 20 deadlines
    assert "within 0.5 s" in caplog.text


def test_requests_resume_after_cooldown(server, spec, monkeypatch):
    monkeypatch.setattr(endpoint, "COOLDOWN_SECONDS", 0)
    server.responses = [build_response(401), build_completion("Yes")]
    assert ask_judge(spec, 2) == [NO_ANSWER, Answer("Yes", 1.0)]


def test_encode_fits_incompressible_image_in_5_mb(spec):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (960, 1280, 3), np.uint8))
    url = spec.answerer.encode_image(noise)
    assert len(url) < 5_000_000
    assert decode_data_url(url).tobytes() == noise.tobytes()
    assert decode_data_url(spec.answerer.encode_image(Image.new("RGB", (3024, 4032)))).size == (960, 1280)


@pytest.fixture
def conceal_command(server, always_yes_model, tmp_path):
    make_image(64, 64).save(tmp_path / "source.png")
    target = ["--box", "8,8,40,40", "--object", "gizmo", "--method", "blur", "--reach", "model"]
    options = ["--model", always_yes_model, "--judge", server.judge, "--out", tmp_path / "out.png", "--json"]
    return ["conceal", tmp_path / "source.png", *target, *options]


def test_conceal_rejects_wrong_key_without_sending_source_image(run_cli, server, conceal_command):
    server.responses = [build_response(401)]
    status, _, stderr = run_cli(*conceal_command)
    assert status == 2 and "status 401" in stderr
    (body,) = server.bodies
    assert len(decode_data_url(body["messages"][0]["content"][0]["image_url"]["url"]).getcolors()) == 1


def test_conceal_saves_file_if_endpoint_fails_later(run_cli, server, conceal_command, tmp_path):
    server.responses = [build_completion("Yes"), build_response(500)]
    status, result, _ = run_cli(*conceal_command)
    assert (status, result["judges"][server.judge]["verdict"]) == (3, "no answer")
    assert len(server.bodies) == 1 + chat_client.MAX_ATTEMPTS
    assert len(list(tmp_path.rglob("out*.png"))) == 1


@pytest.mark.parametrize(
    "raw_value",
    [
        "m=https://me:s3cret@127.0.0.1/v1",
        "m=https://127.0.0.1/v1?key=s3cret",
        "m=https://127.0.0.1:s3cret/v1",
        "https://s3cret@127.0.0.1",
        "m=s3cret",
    ],
)
def test_malformed_endpoint_is_rejected_without_echo(raw_value):
    with pytest.raises(InputError, match="MODEL=https") as failure:
        find_judge(raw_value)
    assert "s3cret" not in str(failure.value)
