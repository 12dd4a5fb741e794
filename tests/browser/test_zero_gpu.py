"""The app as a ZeroGPU Space, against a local mock of the scheduler."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
from playwright.sync_api import expect

from tests.browser.conftest import LAPTOP, PageDriver, run_server

TOKEN = "mock.e30.mock"  # a JWT whose payload is an empty JSON object


class MockSchedulerHandler(BaseHTTPRequestHandler):
    """Records each request, and allocates a GPU unless `server.is_quota_exceeded` is set."""

    def do_POST(self):
        url = urlsplit(self.path)
        self.server.requests.append((url.path, dict(parse_qsl(url.query))))
        is_rejected = self.server.is_quota_exceeded and url.path == "/schedule"
        allocation = {"idle": True, "nvidiaIndex": 0, "nvidiaUUID": "mock", "allowToken": "mock"}
        body = json.dumps({"left": 3, "wait": 3600} if is_rejected else allocation).encode()
        self.send_response(429 if is_rejected else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def scheduler():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockSchedulerHandler) as server:
        server.requests = []
        server.is_quota_exceeded = False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_jobs_use_client_token_and_release_gpu(browser, scheduler, always_yes_model, tmp_path):
    (tmp_path / "cgroup").write_text("0::/mock")
    variables = {
        "BCR_MODELS": always_yes_model,
        "SPACES_ZERO_DEVICE_API_URL": f"http://127.0.0.1:{scheduler.server_port}",
        "ZEROGPU_PROC_SELF_CGROUP_PATH": str(tmp_path / "cgroup"),
        "ZEROGPU_OFFLOAD_DIR": str(tmp_path / "offload"),
        "OMP_NUM_THREADS": "1",  # OpenMP threads are not fork-safe
        "CUDA_VISIBLE_DEVICES": "",
    }
    with (
        run_server(tmp_path, command=("-m", "tests.browser.zero_gpu"), **variables) as url,
        browser.new_page(**LAPTOP, extra_http_headers={"X-IP-Token": TOKEN}) as page,
    ):
        driver = PageDriver(page, url, tmp_path)
        driver.prepare_comparison(["BCR"], 300)
        driver.conceal_button.click()
        expect(driver.status).to_contain_text("BCR: step")
        driver.get_button("Stop").click()
        driver.select_methods(["BCR+", "VIP", "BCR"], 2)
        driver.conceal_button.click()
        expect(page.locator(".card a[download$='.png']")).to_have_count(3)

        page.get_by_role("tab", name="GHOST").click()
        page.get_by_label("Something that is not in the photo").fill("gizmo")
        page.locator("#ghost-method").select_option("pixel")
        driver.get_button("Make the model see it").click()
        expect(page.locator("#ghost-result")).to_contain_text("already yes")
        expect(page.locator("#ghost-status")).to_contain_text("Done")

        scheduler.is_quota_exceeded = True
        page.get_by_role("tab", name="Conceal an object").click()
        driver.conceal_button.click()
        expect(driver.status.get_by_text("3s left). Try again in 1:00:00")).to_be_in_viewport()
        expect(page.locator(".card a[download$='.png']")).to_have_count(3)

    schedule_requests = [values for path, values in scheduler.requests if path == "/schedule"]
    assert [values["token"] for values in schedule_requests] == [TOKEN] * 4
    assert int(schedule_requests[0]["durationSeconds"]) > int(schedule_requests[1]["durationSeconds"])
    assert [values["fail"] for path, values in scheduler.requests if path == "/release"] == ["false"] * 3
