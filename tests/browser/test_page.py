"""End-to-end tests in Chromium. Tests that need no browser are in tests/ui."""

import base64
import io
import re
import zipfile

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from pytest import approx

from bcr_core import ask
from bcr_core.images.io import decode_image, encode_image, load_image
from tests.browser.conftest import LAPTOP, PHONE, PageDriver, run_server
from tests.conftest import make_image
from tests.helper_models import draw_objects, locate_rectangles


def get_changed_box(image, data):
    rows, columns = np.nonzero((np.asarray(image) != np.asarray(decode_image(data))).any(-1))
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_initial_viewport_contains_required_controls(open_page, screen):
    driver = open_page(**screen)
    settings = [driver.page.get_by_label(label, exact=True) for label in ("Model", "Layers", "ε")]
    for locator in (driver.page.locator(".intro"), driver.image, driver.name_input, driver.conceal_button, *settings):
        expect(locator).to_be_in_viewport(ratio=1)
    assert driver.image.bounding_box()["height"] > 330
    expect(driver.page.get_by_text("Your photo is sent to this server")).to_be_in_viewport()
    assert driver.page.evaluate("document.documentElement.scrollWidth") <= screen["viewport"]["width"]


def test_conceal_flow_handles_exif_rotated_image(open_page, models, tmp_path):
    driver, exif, name = open_page(), Image.Exif(), "<b>${1+1}{{x}}gizmo"
    exif[0x0112] = 6
    make_image(300, 400).save(tmp_path / "turned.jpg", exif=exif)
    driver.select_files(tmp_path / "turned.jpg")
    expect(driver.page.locator(".card")).to_have_count(0)
    expect(driver.conceal_button).to_be_disabled()
    expect(driver.page.locator("#hint")).to_contain_text("no box")
    driver.drag_pointer(0.5, 0.6, 0.25, 0.2)
    driver.name_input.fill(name)
    driver.select_methods(["BCR+", "VIP", "BCR"], 3)
    driver.conceal_button.dblclick()
    expect(driver.status).to_contain_text("Done")
    ids = driver.page.locator(".card").evaluate_all("cards => cards.map(card => card.id)")
    assert ids == ["card-clean", "card-vip", "card-bcr", "card-bcr-plus"]
    expect(driver.page.locator("#curves")).to_contain_text("leaning to yes")
    expect(driver.page.locator("#compare h2")).to_contain_text(name)
    expect(driver.page.locator("#grid [role=cell]").first).to_have_text(re.compile("visible|never seen"))

    card = driver.page.locator("#card-bcr-plus")
    data = driver.download_file(card.locator("a[download]"))
    assert get_changed_box(load_image(tmp_path / "turned.jpg"), data) == approx((100, 60, 200, 180), abs=2)
    assert driver.page.request.get(card.locator("> img").evaluate("image => image.src")).body() == data
    caption = ask(data, model=models[0])["caption"].replace("\0", "").rstrip(",;: ")
    assert card.locator(".caption").text_content().rstrip("…").split() == caption.split()

    card.get_by_text("Details").click()
    expect(card.locator("figure img")).to_have_js_property("naturalWidth", 400)

    driver.click_menu_item("bcr-plus", "Make a JPEG")
    driver.get_button("Add this judge").click()
    expect(driver.page.locator("#grid [role=rowheader]").nth(1)).to_contain_text(models[1])
    driver.click_menu_item("vip", "Make a JPEG")
    assert (
        Image.open(io.BytesIO(driver.download_file(driver.page.locator("#card-vip").get_by_text("JPEG")))).format
        == "JPEG"
    )
    driver.click_menu_item("vip", "Show large")
    expect(driver.page.locator("#compare .slider")).to_contain_text("VIP")
    driver.page.get_by_label("Put your own question").fill("What is it?")
    driver.get_button("Ask").click()
    expect(driver.page.locator("#answers .reply")).to_have_count(4)


def test_editor_supports_mouse_keyboard_and_two_targets(open_page):
    driver = open_page()
    driver.upload_images("a.png")

    def get_box_fractions():
        box, image = driver.boxes.first.bounding_box(), driver.image.bounding_box()
        corner = [(box[axis] - image[axis]) / image[side] for axis, side in (("x", "width"), ("y", "height"))]
        return approx([*corner, box["width"] / image["width"], box["height"] / image["height"]], abs=0.005)

    driver.drag_pointer(0.2, 0.2, 0.5, 0.6)
    driver.drag_pointer(0.3, 0.4, 0.4, 0.5)
    assert get_box_fractions() == [0.3, 0.3, 0.3, 0.4]
    driver.drag_pointer(0.6, 0.7, 0.7, 0.8)
    assert get_box_fractions() == [0.3, 0.3, 0.4, 0.5]
    for key in ["ArrowLeft"] * 3 + ["Shift+ArrowUp"] * 3:
        driver.page.keyboard.press(key)
    assert get_box_fractions() == [0.27, 0.3, 0.4, 0.47]
    driver.page.keyboard.press("Delete")
    expect(driver.boxes).to_have_count(0)
    driver.page.keyboard.press("Enter")
    assert get_box_fractions() == [0.35, 0.35, 0.3, 0.3]

    driver.name_input.fill("cat")
    driver.get_button("Add a target").click()
    driver.page.keyboard.type("dog")
    expect(driver.page.locator("#hint")).to_contain_text("no box for “dog”")
    driver.drag_pointer(0.7, 0.7, 0.8, 0.9)
    expect(driver.boxes).to_have_text([re.compile("cat"), re.compile("dog")])
    driver.select_methods(["Blur"])
    driver.conceal_button.click()
    expect(driver.page.locator("#compare h2")).to_contain_text("the cat and the dog")
    driver.page.get_by_label("Delete box 1").click()
    expect(driver.boxes).to_have_text([re.compile("dog")])
    expect(driver.page.locator("#card-blur")).to_contain_text("Out of date")


def test_editor_draws_inside_other_target_and_restores_state_after_undo_and_reload(open_page):
    driver = open_page()
    driver.upload_images("a.png")
    driver.name_input.fill("person")
    driver.drag_pointer(0.2, 0.1, 0.8, 0.9)
    outer_box = driver.boxes.first.bounding_box()
    driver.get_button("Add a target").click()
    driver.page.keyboard.type("face")
    driver.drag_pointer(0.4, 0.3, 0.6, 0.5)
    expect(driver.boxes).to_have_text([re.compile("person"), re.compile("face")])
    assert driver.boxes.first.bounding_box() == outer_box
    driver.page.keyboard.press("Control+z")
    expect(driver.boxes).to_have_count(1)
    driver.get_button("Redo").click()
    expect(driver.boxes).to_have_count(2)
    expect(driver.get_button("Redo")).to_be_disabled()

    driver.page.get_by_role("tab", name="GHOST").click()
    driver.page.reload()
    expect(driver.get_button("Make the model see it")).to_be_visible()
    driver.page.get_by_role("tab", name="Conceal an object").click()
    expect(driver.page.locator(".target.active input")).to_have_value("face")


def test_find_marks_all_images_and_covers_all_faces_but_removed_one(open_page, tmp_path):
    driver = open_page()
    faces = [(60, 100, 120, 160), (240, 100, 300, 160)]
    paths = [tmp_path / f"{index}.png" for index in range(3)]
    for path, face_count in zip(paths, (2, 1, 0), strict=True):
        draw_objects(make_image(400, 300), face=faces[:face_count]).save(path)
    driver.select_files(*paths)
    expect(driver.get_button("Find in all 3 photos")).to_be_visible()
    driver.name_input.fill("faces")
    driver.get_button("Find in all 3 photos").click()
    expect(driver.page.locator(".search-status")).to_contain_text("3 found in 2 of 3 photos")
    expect(driver.page.get_by_label("Action")).to_have_value("fill")
    driver.page.get_by_label("Delete box 1").click()
    driver.name_input.fill("kite")  # a second search from the same row keeps the first one's regions
    driver.get_button("Find").click()
    expect(driver.page.locator(".search-status")).to_contain_text("“kite”: 0 found")
    expect(driver.boxes).to_have_text([re.compile("face")])
    driver.get_button("Run all 3 photos").click()
    expect(driver.page.locator("#batch a[download]")).to_have_count(2)
    expect(driver.page.locator("#batch li").last).to_contain_text("No “face” was found")
    archive = zipfile.ZipFile(io.BytesIO(driver.download_file(driver.get_button("Download all"))))
    assert [locate_rectangles(decode_image(archive.read(path.name)), "face") for path in paths[:2]] == [faces[:1], []]


def test_rejected_login_replaces_status_with_login_prompt(open_page):
    driver = open_page()
    driver.prepare_comparison(["BCR"], 9000)
    driver.conceal_button.click()
    expect(driver.status).to_contain_text("BCR: step")
    driver.page.route(re.compile("component_server|login_check"), lambda route: route.fulfill(status=401, json={}))
    expect(driver.get_button("Log in again")).to_be_in_viewport()
    expect(driver.page.get_by_text("BCR: step").first).to_be_hidden()
    driver.page.unroute_all()
    driver.get_button("Stop").click()


def test_mask_renders_only_on_its_image(open_page, tmp_path):
    driver = open_page()
    driver.upload_images("a.png", "b.png")
    Image.fromarray(np.tri(300, 400, -150, bool)).save(tmp_path / "mask.png")
    driver.page.locator(".mask-file input").set_input_files(tmp_path / "mask.png")
    mask = driver.page.locator("#box-editor .mask")
    expect(mask).to_have_attribute("style", re.compile("data:image/png"))
    assert "data:image/png" in mask.evaluate("node => getComputedStyle(node, '::before').maskImage")
    assert (mask.bounding_box()["x"], mask.bounding_box()["y"]) == approx(driver.to_screen_point(0, 0.5), abs=1)
    driver.page.get_by_label("Photo 2 of 2").click()
    expect(mask).to_have_count(0)


def test_touch_edits_20_pixel_box_after_pinch_zoom(open_page):
    driver = open_page(**PHONE)
    driver.upload_images("large.jpg", size=(1600, 1200))
    session = driver.page.context.new_cdp_session(driver.page)

    def dispatch_swipe(*gestures):
        """Dispatch a touch gesture; each item of `gestures` is one finger's (start, end) in viewport coordinates."""
        for event_type, point_index in (("touchStart", 0), ("touchMove", 1), ("touchEnd", None)):
            points = (
                []
                if point_index is None
                else [dict(zip("xy", gesture[point_index], strict=True)) for gesture in gestures]
            )
            session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
            driver.page.wait_for_timeout(60)

    def pixel_to_screen(x, y):
        return driver.to_screen_point(x / 1600, y / 1200)

    x, y = pixel_to_screen(800, 600)
    dispatch_swipe(((x - 15, y), (x - 120, y)), ((x + 15, y), (x + 120, y)))
    expect(driver.page.locator("#box-editor .level")).to_have_text("8×")
    dispatch_swipe((pixel_to_screen(790, 590), pixel_to_screen(810, 610)))
    dispatch_swipe((pixel_to_screen(800, 600), pixel_to_screen(820, 610)))
    dispatch_swipe((pixel_to_screen(835, 625), pixel_to_screen(845, 630)))
    expect(driver.boxes).to_have_count(1)
    driver.select_methods(["Blur"])
    driver.name_input.fill("gizmo")
    driver.conceal_button.click()
    data = driver.download_file(driver.page.locator("#card-blur a[download]"))
    original = load_image(driver.directory / "0" / "large.jpg")
    assert get_changed_box(original, data) == approx((810, 600, 840, 625), abs=1)


def test_form_retains_values_and_displays_validation_errors(open_page, models):
    driver = open_page()
    driver.prepare_comparison(["BCR"], 2)
    hint, eps, layers = driver.page.locator("#hint"), driver.page.get_by_label("ε"), driver.page.get_by_label("Layers")
    eps.fill("9")
    expect(hint).to_contain_text("did you mean 9/255")
    expect(driver.conceal_button).to_be_disabled()
    eps.fill("5/255")
    layers.fill("2-9")
    expect(hint).to_contain_text("from 1 to 3")
    layers.fill("1-2")
    driver.drag_pointer(0.01, 0.7, 0.1, 0.9)
    driver.page.get_by_label("Delete box 1").click()
    expect(hint).to_contain_text("never sees the shaded margin; move the box")
    driver.page.get_by_label("Model", exact=True).select_option(models[1])
    expect(driver.conceal_button).to_be_enabled()
    assert (eps.input_value(), layers.input_value(), driver.name_input.input_value()) == ("5/255", "1-2", "gizmo")


def test_job_persists_across_invalid_uploads_and_reload_until_resubmitted(open_page, tmp_path):
    driver = open_page()
    driver.prepare_comparison(["Blur", "BCR"], 9000)
    driver.conceal_button.click()
    expect(driver.status).to_contain_text("BCR: step")
    expect(driver.page.locator("#curves")).to_contain_text("background kept")

    (tmp_path / "notes.png").write_text("words")
    (tmp_path / "heavy.png").write_bytes(bytes(6_000_000))
    make_image(120, 90).save(tmp_path / "good.png")
    driver.select_files(*(tmp_path / name for name in ("notes.png", "heavy.png", "good.png")))
    expect(driver.page.locator(".errors p")).to_contain_text(["notes.png is not an image", "heavy.png is over 5 MB"])
    expect(driver.image).to_have_js_property("naturalWidth", 120)
    expect(driver.page.locator(".card")).to_have_count(0)
    expect(driver.status).to_contain_text("Photo 1 of 2")

    driver.page.get_by_label("Photo 1 of 2").click()
    expect(driver.boxes).to_have_count(1)
    driver.page.goto("about:blank")
    driver.page.go_back()
    expect(driver.status).to_contain_text("BCR: step")
    expect(driver.page.locator("#card-blur a[download]")).to_be_visible()
    expect(driver.name_input).to_have_value("gizmo")
    expect(driver.boxes).to_have_count(1)

    driver.page.get_by_label("ε").fill("4/255")
    driver.select_methods(["BCR"], 2)
    driver.conceal_button.click()
    expect(driver.status).to_contain_text("Done")
    expect(driver.page.locator("#card-bcr")).to_contain_text("(4/255), 2 steps")
    driver.page.reload()
    expect(driver.page.locator(".card a[download$='.png']")).to_have_count(2)


def test_queue_position_is_displayed_and_advances_on_stop_or_disconnect(open_page):
    first, second = open_page(), open_page(**PHONE)
    first.prepare_comparison(["BCR"], 9000)
    second.prepare_comparison(["BCR"], 9000)
    expect(second.page.locator(".thumb")).to_have_count(5)  # 4 examples and only this client's upload
    first.conceal_button.click()
    expect(first.status).to_contain_text("BCR: step")
    second.conceal_button.click()
    expect(second.status.get_by_text("place 1 in the queue")).to_be_in_viewport(ratio=1)
    for selector in ("#brand", "#limits"):
        second.page.locator(selector).scroll_into_view_if_needed()
        expect(second.get_button("Stop")).to_be_in_viewport(ratio=1)
    first.get_button("Stop").click()
    expect(first.status).to_contain_text("Stopped")
    expect(second.status).to_contain_text("BCR: step")

    first.page.get_by_role("tab", name="GHOST").click()
    expect(first.page.get_by_text("owner has not supplied one")).to_be_visible()
    first.page.get_by_text("GHOST’s own settings", exact=True).click()
    expect(first.page.get_by_label("τ")).to_be_visible()
    expect(first.get_button("Fit a mapper")).to_be_hidden()
    first.page.get_by_label("Something that is not in the photo").fill("gizmo")
    first.page.locator("#ghost-method").select_option("pixel")
    first.get_button("Make the model see it").click()
    expect(first.page.locator("#ghost-status").get_by_text("place 1 in the queue")).to_be_in_viewport(ratio=1)
    second.page.close()
    expect(first.page.locator("#ghost-result")).to_contain_text("already yes")


def test_batch_processes_images_with_duplicate_names(open_page):
    driver = open_page()
    driver.upload_images("same.png", "same.png", "other.png")
    driver.drag_pointer(0.25, 0.2, 0.5, 0.6)
    driver.name_input.fill("gizmo")
    driver.select_methods(["Blur"])
    driver.page.get_by_label("Photo 2 of 3: same.png").click()
    expect(driver.boxes).to_have_count(0)
    driver.drag_pointer(0.5, 0.5, 0.75, 0.9)
    driver.get_button("Run all 3 photos").click()
    expect(driver.page.locator("#batch a[download]")).to_have_count(2)
    expect(driver.page.locator("#batch li").last).to_contain_text("no box")
    archive = zipfile.ZipFile(io.BytesIO(driver.download_file(driver.get_button("Download all"))))
    first_file, second_file = map(archive.read, archive.namelist())
    assert get_changed_box(make_image(400, 300, 0), first_file) == approx((100, 60, 200, 180), abs=2)
    assert get_changed_box(make_image(400, 300, 1), second_file) == approx((200, 150, 300, 270), abs=2)


def test_editor_loads_pasted_dropped_and_example_images(open_page):
    driver = open_page()
    dispatch_script = """([kind, data]) => {
        const transfer = new DataTransfer();
        const bytes = Uint8Array.from(atob(data), c => c.charCodeAt(0));
        transfer.items.add(new File([bytes], "image.png", {type: "image/png"}));
        const options = {clipboardData: transfer, dataTransfer: transfer, bubbles: true};
        const event = new (kind == "paste" ? ClipboardEvent : DragEvent)(kind, options);
        document.querySelector("#box-editor img").dispatchEvent(event);
    }"""
    for event_type, width in (("paste", 120), ("drop", 140)):
        driver.page.evaluate(
            dispatch_script, [event_type, base64.b64encode(encode_image(make_image(width, 90))).decode()]
        )
        expect(driver.image).to_have_js_property("naturalWidth", width)
        expect(driver.name_input).to_have_value("")
    driver.page.get_by_label("Example: coffee").click()
    expect(driver.name_input).to_have_value("spoon")
    expect(driver.page.locator("#card-bcr-plus > img")).to_have_js_property("naturalWidth", 600)


def test_manual_pages_fit_phone_viewport(open_page, server):
    page = open_page(**PHONE).page
    links = page.locator("#limits a").evaluate_all("links => links.map(link => link.href)")
    for link in [f"{server[0]}/ghost.md", *links]:
        page.goto(link)
        expect(page.locator(".manual table").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
    expect(page.get_by_role("heading", name="The API")).to_be_in_viewport()


def test_ghost_tab_stops_fit_then_fits_mapper_and_generates_image(
    browser, ghost_checkpoints, no_biased_model, tmp_path
):
    tiny = {"BCR_EMBEDDER": str(ghost_checkpoints / "clip"), "BCR_DECODER": str(ghost_checkpoints / "unclip")}
    with run_server(tmp_path, BCR_MODELS=no_biased_model, **tiny) as url, browser.new_page() as page:
        driver = PageDriver(page, url, tmp_path)
        status = page.locator("#ghost-status")
        page.get_by_role("tab", name="GHOST").click()
        expect(page.locator("#ghost-about")).to_contain_text("not GHOST")
        page.get_by_text("GHOST’s own settings", exact=True).click()
        page.get_by_label("Photos to fit on").fill(str(ghost_checkpoints / "photos"))
        driver.get_button("Fit a mapper").click()
        driver.get_button("Stop").click()
        expect(status).to_contain_text("Stopped")
        driver.get_button("Fit a mapper").click()
        expect(page.locator("#ghost-fit")).to_contain_text("Fitted on")
        expect(driver.get_button("Fit again")).to_be_visible()
        expect(page.locator("#ghost-about")).to_contain_text("GHOST runs here")

        for label, text in {"Something that is not in the photo": "gizmo", "τ": "0.001", "Attempts": "1"}.items():
            page.get_by_label(label).fill(text)
        page.locator("#ghost-steps").fill("3")
        driver.get_button("Make the model see it").click()
        expect(page.locator("#ghost-result h3")).to_have_text("GHOST")
        assert decode_image(driver.download_file(page.locator("#ghost-result a[download]"))).width >= 16
