"""`bcr cases`, against a synthetic COCO in a directory and on a local server."""

import json
import shutil
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from bcr_core.data import published
from bcr_core.data.cases import CaseSource, load_cases
from bcr_core.errors import InputError
from bcr_core.events import run_to_completion
from tests.conftest import make_image

IDS = [published.CaseId(**entry) for entry in json.loads(published.IDS.read_text())]
TRIANGLE = [[10, 10, 40, 10, 10, 30]]


@pytest.fixture
def coco(tmp_path):
    """COCO's archive layout. Each image has the expected object and one of another category."""
    root = tmp_path / "coco"
    (root / "annotations").mkdir(parents=True)
    categories = [{"id": case_id.category_id, "name": "dog"} for case_id in IDS] + [{"id": 99, "name": "cat"}]
    with zipfile.ZipFile(root / published.ARCHIVE, "w") as archive:
        for split in ("train2017", "val2017"):
            (root / split).mkdir()
            data = {"images": [], "annotations": [], "categories": categories}
            for case_id in [*(case_id for case_id in IDS if case_id.split == split), published.CaseId(split, 7, 1)]:
                make_image(64, 48).save(root / split / case_id.file_name)
                data["images"].append(
                    {"id": case_id.image_id, "file_name": case_id.file_name, "width": 64, "height": 48}
                )
                for category in (case_id.category_id, 99):
                    identifiers = {
                        "id": 100 * case_id.image_id + category,
                        "image_id": case_id.image_id,
                        "category_id": category,
                    }
                    data["annotations"].append({**identifiers, "bbox": [9.6, 10.2, 30.2, 20], "segmentation": TRIANGLE})
            path = root / f"annotations/instances_{split}.json"
            path.write_text(json.dumps(data))
            archive.write(path, path.relative_to(root))
    return root


@pytest.fixture
def server(coco, monkeypatch):
    """Yield the server URL and the list of requested paths."""
    requested_paths = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requested_paths.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=coco)) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{http_server.server_port}", requested_paths
        http_server.shutdown()


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_build_downloads_in_order_and_resumes(server, coco, tmp_path):
    address, requested_paths = server
    output_directory = tmp_path / "out"
    missing = coco / IDS[3].split / IDS[3].file_name
    missing.rename(tmp_path / "aside")
    with pytest.raises(InputError, match="HTTP 404"):
        run_to_completion(published.build_dataset(output_directory, server=address))
    assert not (output_directory / "cases.jsonl").exists()
    (tmp_path / "aside").rename(missing)
    requested_paths.clear()
    run_to_completion(published.build_dataset(output_directory, server=address))
    assert requested_paths == [f"/{case_id.split}/{case_id.file_name}" for case_id in IDS[3:]]
    expected = [
        {"image": f"images/{case_id.file_name}", "object": "dog", "boxes": [[10, 10, 40, 30]]} for case_id in IDS
    ]
    assert read_json_lines(output_directory / "cases.jsonl") == expected and len(expected) == 26
    assert (
        read_json_lines(output_directory / "tuning.jsonl"),
        read_json_lines(output_directory / "held-out.jsonl"),
    ) == (expected[::2], expected[1::2])


def test_cases_command_reads_masks_from_local_copy(run_cli, coco, tmp_path):
    assert run_cli("cases", "--out", tmp_path / "out", "--coco", coco, "--masks")[0] == 0
    _, target = load_cases(CaseSource(tmp_path / "out/held-out.jsonl")).cases[0].load_inputs()
    assert target and read_json_lines(tmp_path / "out/cases.jsonl")[0]["masks"] == [TRIANGLE]


def test_build_preserves_existing_case_list(coco, tmp_path):
    (tmp_path / "cases.jsonl").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        run_to_completion(published.build_dataset(tmp_path, coco))
    assert (tmp_path / "cases.jsonl").read_text() == "mine" and not (tmp_path / "images").exists()


@pytest.mark.parametrize(
    ("corrupt_copy", "cause"),
    [
        (lambda coco: (coco / "annotations/instances_val2017.json").unlink(), "instances_val2017.json"),
        (lambda coco: (coco / "annotations/instances_val2017.json").write_text("{"), "broken"),
        (lambda coco: shutil.rmtree(coco / "train2017"), "has no train2017/"),
        (lambda coco: make_image(32, 48).save(coco / IDS[0].split / IDS[0].file_name), "was annotated at"),
    ],
)
def test_build_rejects_corrupt_local_copy(coco, tmp_path, corrupt_copy, cause):
    corrupt_copy(coco)
    with pytest.raises(InputError, match=cause):
        run_to_completion(published.build_dataset(tmp_path / "out", coco))
    assert not list(tmp_path.glob("out/images/*"))


def test_build_rejects_non_zip_response(server, coco, tmp_path):
    (coco / published.ARCHIVE).write_text("<html>Sign in</html>")
    with pytest.raises(InputError, match="did not send"):
        run_to_completion(published.build_dataset(tmp_path / "out", server=server[0]))
