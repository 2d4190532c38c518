"""The page, in a real browser."""

import base64
import io
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

import kspd_retrieval as kr
from kspd_retrieval._workflows.demo_pictures import FLAVOURS, pack_shot
from tests.browsers import chromium
from tests.serving import TOKEN, Server, jpeg

NAME = "<img src=x onerror=alert(1)> " + "long" * 20
SEND_FILE = """([kind, text]) => {
    const files = new DataTransfer();
    files.items.add(new File([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))], "sent.jpg"));
    const event = kind === "drop"
        ? new DragEvent(kind, {dataTransfer: files, bubbles: true})
        : new ClipboardEvent(kind, {clipboardData: files, bubbles: true});
    document.body.dispatchEvent(event);
}"""

expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    """It must raise no error, open no alert, and ask nothing of another host."""
    events = []
    with chromium() as browser:
        page = browser.new_page()
        page.on("pageerror", events.append)
        page.on("dialog", lambda dialog: events.append(dialog.message) or dialog.dismiss())
        page.on("request", lambda r: re.match(r"data:|(blob:)?http://127\.0\.0\.1:", r.url) or events.append(r.url))
        yield page
    assert events == []


def choose(page, content):
    page.set_input_files("#file", {"name": "photo.jpg", "mimeType": "image/jpeg", "buffer": content})


def fits(page):
    return page.locator("html, dialog[open]").evaluate_all("all => all.every(e => e.scrollWidth <= e.clientWidth)")


def sent_box(page, action):
    """The box of the query that `action` causes."""
    page.evaluate(
        "window.real ??= fetch; window.sent = null; fetch = (to, o) => (window.sent ??= o.body, real(to, o)); 0"
    )
    action()
    return [int(side) for side in page.evaluate("sent.get('box')").split(",")]


@pytest.mark.slow
@pytest.mark.parametrize("width", [360, 1280])
def test_a_class_that_is_taught_outlives_a_restart(page, folder, width):
    page.set_viewport_size({"width": width, "height": 760})
    with Server(folder, token=None) as server:
        page.goto(server.link)
        expect(page.locator("#size")).to_have_text("36 images, 4 classes")
        assert "token" not in page.url
        choose(page, jpeg(1, 50))
        expect(page.locator("#verdict")).to_contain_text("class1")
        choose(page, jpeg(7))
        page.get_by_label("Teach it").fill(NAME)
        page.get_by_role("button", name="Add this photograph").click()
        expect(page.locator("#name")).to_have_text(NAME)
        assert fits(page)

    choose(page, jpeg(7))
    expect(page.locator("#search-error")).to_contain_text("The server does not answer")
    with Server(folder, port=server.port):
        page.get_by_role("button", name="Try again").click()
        expect(page.locator("#name")).to_have_text(NAME)

        page.locator("#matches button").first.click()
        expect(page.locator("#pictures img")).to_have_count(2)
        assert fits(page)
        assert page.locator("#pictures img").first.bounding_box()["width"] > 300
        page.get_by_label("Its label").fill("corrected")
        page.keyboard.press("Enter")
        expect(page.locator("#token-error")).to_contain_text("refused")  # The fresh token went with the first server.
        page.get_by_label("Token", exact=True).fill(TOKEN)
        page.keyboard.press("Enter")
        expect(page.locator("#name")).to_have_text("corrected")

        page.get_by_role("link", name="Classes").click()
        page.locator("#listing").get_by_role("button", name="corrected").click()
        expect(page.locator("#browsing")).to_have_text("corrected")
        expect(page.locator("#listing img")).to_have_count(1)
        page.locator("#listing button").click()
        page.get_by_role("button", name="Remove from the index").click()
        page.get_by_role("button", name="Press again").click()
        expect(page.locator("#classes-state")).to_have_text("This class has no images.")
        expect(page.locator("#size")).to_have_text("36 images, 4 classes")


def test_dropping_pasting_boxing_and_filtering(page, server):
    page.goto(server.url)
    choose(page, b"no image")
    expect(page.locator("#search-error")).to_contain_text("not a JPEG")
    for kind, number in (("drop", 2), ("paste", 0)):
        page.evaluate(SEND_FILE, [kind, base64.b64encode(jpeg(number, 50)).decode()])
        expect(page.locator("#verdict")).to_contain_text(f"class{number}")
    expect(page.locator("#matches img")).to_have_count(12)

    x, y, width, height = page.locator("#photo").bounding_box().values()
    page.mouse.move(x + width * 3 / 4, y + height / 2)
    page.mouse.down()
    page.mouse.move(x + width / 4, y - 20)
    assert sent_box(page, page.mouse.up) == [20, 0, 60, 36]
    page.get_by_role("button", name="Use the whole picture").press("Enter")
    assert sent_box(page, lambda: page.keyboard.press("Enter")) == [16, 14, 64, 58]
    assert sent_box(page, lambda: page.keyboard.press("ArrowRight")) == [19, 14, 67, 58]
    assert sent_box(page, lambda: page.keyboard.press("Shift+ArrowUp")) == [19, 14, 67, 55]

    page.locator("summary").press("Enter")
    expect(page.locator("#values option")).to_have_count(2)
    page.get_by_label("Value").fill("south")
    page.keyboard.press("Enter")
    expect(page.locator("#verdict")).to_contain_text(re.compile("class[23]"))
    page.get_by_label("Value").fill("west")
    page.keyboard.press("Enter")
    expect(page.locator("#verdict")).to_contain_text("No image passes the filter.")


def test_the_api_s_docs_need_no_other_host(page, server):
    page.goto(f"{server.url}/docs")
    expect(page.get_by_text("/v1/query")).to_be_visible()


@pytest.mark.slow
def test_the_outline_lies_on_the_object_with_and_without_a_box(page, model_folder, tmp_path):
    for flavour in FLAVOURS[:3]:
        (tmp_path / "pictures" / flavour.label).mkdir(parents=True)
        pack_shot(flavour).reduce(3).save(tmp_path / "pictures" / flavour.label / "front.png")
    kr.Index.build(tmp_path / "index", tmp_path / "pictures", model_folder).close()
    photo = Image.new("RGB", (800, 600), "#556")
    photo.paste(pack_shot(FLAVOURS[1]).crop((120, 20, 320, 420)), (280, 100))
    photo.save(content := io.BytesIO(), "JPEG")

    with Server(tmp_path / "index") as server:
        for fields in ({}, {"box": "200,50,600,560"}):
            assert server.query(content.getvalue(), **fields).json()["box"] == pytest.approx(
                [280, 100, 480, 500], abs=9
            )
        page.goto(server.link)
        choose(page, content.getvalue())
        expect(page.locator("#name")).to_have_text(FLAVOURS[1].label)
        frame, outline = (page.locator(id).bounding_box() for id in ("#photo", "#outline"))
        shares = [(outline["x"] - frame["x"]) / frame["width"], outline["height"] / frame["height"]]
        assert shares == pytest.approx([280 / 800, 400 / 600], abs=0.04)
        choose(page, jpeg(0))
        expect(page.locator("#name")).to_have_text("Unknown")
        expect(page.locator("#sighting")).to_be_hidden()
