import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.conftest import ROOT, make_image
from tests.ui.conftest import no_biased_model  # noqa: F401 (pytest fixture)

expect.set_options(timeout=60_000)
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}
LAPTOP = {"viewport": {"width": 1280, "height": 800}}


@contextmanager
def run_server(directory, cwd=ROOT, command=("-m", "tests.browser.tiny", "app"), **variables):
    """Start the app in a subprocess that stores its files in `directory`, and yield its URL."""
    env = {
        **os.environ,
        "PYTHONUNBUFFERED": "1",
        "PYTHONPATH": str(ROOT),  # for `tests`; `cwd` takes precedence
        "GRADIO_TEMP_DIR": str(directory),
        "BCR_HOME": str(directory),
        **variables,
    }
    with subprocess.Popen([sys.executable, *command], cwd=cwd, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(match[0] for line in process.stdout if (match := re.search(r"http://127\.0\.0\.1:\d+", line)))
        finally:
            process.terminate()


@pytest.fixture(scope="session")
def models(always_yes_model, save_tiny_model):
    return [always_yes_model, save_tiny_model("blip2-flan-t5-xl")]


@pytest.fixture(scope="session")
def server(models, tmp_path_factory):
    """Yield (URL, storage directory) of a hosted app, started from a copy of only the files that a Space receives."""
    space_directory, directory = tmp_path_factory.mktemp("space"), tmp_path_factory.mktemp("served")
    for name in ("bcr_core", "ui", "assets", "docs"):
        shutil.copytree(ROOT / name, space_directory / name)
    shutil.copy(ROOT / "app.py", space_directory)
    limits = {"BCR_MAX_STEPS": "9000", "BCR_MAX_MEGAPIXELS": "2", "BCR_MAX_MEGABYTES": "5"}
    with run_server(directory, space_directory, BCR_MODELS=",".join(models), BCR_HOSTED="1", **limits) as url:
        yield url, directory


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS)


class PageDriver:
    def __init__(self, page, url, directory):
        self.page = page
        self.directory = directory
        self.errors = []
        page.on("pageerror", lambda error: self.errors.append(error))
        page.set_default_timeout(60_000)
        page.goto(url)
        self.status = page.locator("#status")
        self.image = page.locator("#box-editor img")
        self.boxes = page.locator("#box-editor .box")
        self.name_input = page.get_by_label("Object", exact=True)
        self.conceal_button = self.get_button("Conceal")
        expect(page.locator("#card-clean")).to_contain_text("Stored result")

    def get_button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def select_files(self, *paths):
        self.page.locator("#upload input").set_input_files(paths)

    def upload_images(self, *names, size=(400, 300)):
        paths = [self.directory / str(seed) / name for seed, name in enumerate(names)]
        for seed, path in enumerate(paths):
            path.parent.mkdir(exist_ok=True)
            make_image(*size, seed).save(path)
        count = self.page.locator("[data-tab=conceal] .thumb").count()
        self.select_files(*paths)
        expect(self.page.locator("[data-tab=conceal] .thumb")).to_have_count(count + len(names))
        expect(self.page.locator("#hint")).to_contain_text("no box")
        expect(self.image).to_have_js_property("naturalWidth", size[0])

    def to_screen_point(self, x, y):
        """Return the viewport coordinates of the image point (`x`, `y`), given as fractions of the image size."""
        area = self.image.bounding_box()
        return area["x"] + x * area["width"], area["y"] + y * area["height"]

    def drag_pointer(self, *fractions):
        self.page.locator("#box-editor").evaluate("editor => editor.scrollIntoView({block: 'nearest'})")
        self.page.mouse.move(*self.to_screen_point(*fractions[:2]))
        self.page.mouse.down()
        self.page.mouse.move(*self.to_screen_point(*fractions[2:]), steps=3)
        self.page.mouse.up()

    def select_methods(self, methods, steps=""):
        self.page.get_by_role("radio", name="This model").check()
        if not self.page.locator("#steps").is_visible():
            self.page.get_by_text("Methods and more", exact=True).click()
        for label in ("BCR+", "VIP", "BCR", "Blur"):
            self.page.get_by_role("checkbox", name=label, exact=True).set_checked(label in methods)
        self.page.locator("#steps").fill(str(steps))

    def prepare_comparison(self, methods, steps=""):
        self.upload_images("my photo.png")
        self.drag_pointer(0.25, 0.2, 0.5, 0.6)
        self.name_input.fill("gizmo")
        self.select_methods(methods, steps)

    def click_menu_item(self, method, item):
        card = self.page.locator(f"#card-{method}")
        card.get_by_text("More", exact=True).click()
        card.get_by_role("button", name=item).click()

    def download_file(self, link):
        with self.page.expect_download() as download:
            link.click()
        return download.value.path().read_bytes()


@pytest.fixture
def open_page(browser, server, tmp_path):
    drivers = []

    def create_driver(**options):
        drivers.append(PageDriver(browser.new_context(**{**LAPTOP, **options}).new_page(), server[0], tmp_path))
        return drivers[-1]

    yield create_driver
    for driver in drivers:
        driver.page.context.close()
        assert not driver.errors
