import secrets

import pytest
import torch

from bcr_core.models import model_cache
from bcr_core.models.loading.catalogue import find_model
from tests.conftest import make_image
from tests.helper_models import override_helper_models
from ui.app_state import AppState
from ui.hosting.settings import read_hosting_settings
from ui.hosting.storage import Storage
from ui.views.conceal_tab import ConcealTab
from ui.views.stored_examples import load_examples

BOX = [0.25, 0.2, 0.5, 0.6]


class FakeBrowser:
    """A test double for the page's JavaScript: it stores the form state and sends it with each action."""

    def __init__(self, tab, **form):
        self.tab = tab
        self.state = {"client_id": secrets.token_hex(16), "image_id": None, "targets": {}, "form": form}
        self.form = self.state["form"]

    def send_action(self, action, **fields):
        return self.tab.handle_message({**self.state, "action": action, **fields})

    def write_upload(self, image):
        path = self.tab.app_state.storage.root / secrets.token_hex(8) / "upload"
        path.parent.mkdir()
        image.save(path, "PNG")
        return str(path)

    def add_image(self, name="photo.png", seed=0, box=BOX):
        image_id = self.send_action("add_image", upload=self.write_upload(make_image(80, 60, seed)), text=name)
        self.state["targets"][image_id] = [{"name": "gizmo", "regions": [{"box": box}]} if box else {}]
        self.state["image_id"] = image_id
        return image_id

    def run_jobs(self):
        while self.tab.app_state.worker.run_next_job():
            pass

    def get_panel(self, name):
        return self.send_action("get_view")["panels"][name]["html"]

    @property
    def jobs(self):
        return self.tab.app_state.job_queue.list_jobs(self.state["client_id"])


@pytest.fixture
def create_app_state(monkeypatch, tmp_path, always_yes_model):
    """Return a factory of `AppState` for given environment variables. Its worker thread is not started."""

    def create_instance(**variables):
        monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
        for name, value in {"BCR_MODELS": always_yes_model, "BCR_HOME": str(tmp_path), **variables}.items():
            monkeypatch.setenv(name, value)
        hosting = read_hosting_settings("127.0.0.1")
        return AppState(hosting, Storage(hosting.ttl_minutes))

    with override_helper_models():
        yield create_instance


@pytest.fixture
def create_conceal_tab(create_app_state):
    def create_instance(**variables):
        app_state = create_app_state(**variables)
        return ConcealTab(app_state, load_examples(app_state.storage))

    return create_instance


@pytest.fixture
def client(create_conceal_tab):
    return FakeBrowser(create_conceal_tab(), reach="model", methods=["mask"], steps="2")


@pytest.fixture(scope="session")
def no_biased_model(always_yes_model, tmp_path_factory):
    """Return a checkpoint of the always-yes model modified to be biased towards no, so no image is `already yes`."""
    spec = find_model(always_yes_model)
    model, processor = model_cache.read_weights(spec, torch.float32)
    yes_ids, no_ids = model_cache.create_adapter(spec, model, processor).yes_no_ids
    head = model.get_output_embeddings().weight.data
    head[yes_ids] = head[yes_ids[0]].clone()
    head[no_ids] = head[yes_ids[0]].clone()
    head[no_ids, 0] += 0.5
    directory = str(tmp_path_factory.mktemp("doubting"))
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory
