"""The page, in a real browser: with touch events at 360 px, and with a mouse at 1,280."""

import io
import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import kspd_retrieval as kr
from kspd_retrieval._workflows.demo_pictures import FLAVOURS, pack_shot
from tests.photographs import write_picture
from tests.server.page import person_at
from tests.serving import TOKEN, Server, jpeg

NAME = "<img src=x onerror=alert(1)> " + "long" * 20


@pytest.fixture(params=[360, 1280])
def person(request, browser):
    with person_at(browser, request.param) as person:
        yield person


@pytest.fixture
def clerk(browser):
    with person_at(browser, 1280) as person:
        yield person


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def count_of(shop, label):
    return shop.http.get(f"/v1/classes/{label}").json()["count"]


def held(person, pattern):
    """Keep the requests that match from the server. Returns the list that gets their routes."""
    routes = []
    person.page.route(
        pattern, lambda route: routes.append(route) if route.request.method != "GET" else route.continue_()
    )
    return routes


def test_the_main_path(person, shop):
    person.open(shop.url)
    assert "token" not in person.page.url
    person.searches_teaches_and_undoes(NAME)


def test_a_box_is_drawn_in_any_direction_and_the_answer_stays_in_view(person, shop):
    person.open(shop.url)
    person.choose(encoded(Image.open(io.BytesIO(jpeg(1))).resize((800, 600)), "JPEG"))
    expect(person("#verdict")).to_be_in_viewport(ratio=1)
    assert person("#photo").bounding_box()["width"] > 280
    for start, end in (((0.4, 0.1), (0.6, 0.9)), ((0.6, 0.9), (0.4, 0.1))):
        image, _ = person.searched_by(lambda: person.drag(start, end))  # noqa: B023
        assert image.size == pytest.approx((160, 480), abs=4)
    expect(person("#verdict")).to_be_in_viewport(ratio=1)
    assert person.searched_by(lambda: person.press("Whole picture"))[0].size == (800, 600)

    before = person("#photo").bounding_box()["width"]
    if person.has_finger:
        person.touch([(0.4, 0.4), (0.6, 0.6)], [(0.2, 0.2), (0.8, 0.8)])
        assert "arrow" not in person("#search-view").inner_text()
    else:
        person.press("Zoom in")
    assert person("#photo").bounding_box()["width"] > 1.4 * before
    expect(person("#box")).to_be_hidden()
    image, _ = person.searched_by(lambda: person.drag((0.45, 0.45), (0.55, 0.55)))
    assert image.size == pytest.approx((80, 60), abs=3)


@pytest.mark.slow
def test_the_keyboard_moves_a_box_and_a_photograph_can_be_dropped_or_pasted(clerk, shop):
    clerk.open(shop.url)
    clerk.choose(b"no image")
    expect(clerk("#search-error")).to_contain_text("not a JPEG")
    for kind, number in (("drop", 2), ("paste", 0)):
        clerk.bring(kind, [jpeg(number, 50)])
        expect(clerk("#matches li").first).to_contain_text(f"class{number}")
    assert clerk.searched_by(lambda: clerk("#toggle-box").press("Enter"))[0].size == (48, 44)
    assert clerk.searched_by(lambda: clerk.page.keyboard.press("Shift+ArrowUp"))[0].size == (48, 41)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "TIFF"])
def test_what_is_shown_and_sent_is_small_and_upright(kind, clerk, shop):
    side = 3000 if kind == "JPEG" else 300
    pixels = np.random.default_rng(0).integers(100, size=(side // 2, side, 3), dtype=np.uint8)
    pixels[:, : side // 2, 0] = 255  # After a quarter turn clockwise, the top is red.
    exif = Image.Exif()
    exif[274] = 6
    clerk.open(shop.url)
    image, size = clerk.searched_by(lambda: clerk.choose(encoded(Image.fromarray(pixels), kind, exif=exif)))
    assert image.size == (min(640, side // 2), min(1280, side)) and size < 10**6
    assert image.getpixel((9, 9))[0] > 200 > image.getpixel((9, image.height - 9))[0]
    shown = clerk("#photo").bounding_box()
    assert shown["height"] == pytest.approx(2 * shown["width"], abs=2)


@pytest.mark.slow
def test_sure_unsure_and_absent_read_differently_and_one_tap_teaches(person, shop):
    shop.http.patch("/v1/classes/class1", json={"meta": {"price": "3.20"}})
    person.open(shop.url)
    real = shop.query(jpeg(1, 50), one_per_label=True).json()
    for chances, known, heading in (
        ((0.02, 0.01), False, "Not in the catalogue"),
        ((0.5, 0.3), False, "Not sure"),
        ((0.95, 0.02), True, "class1"),
    ):
        candidates = [each | {"probability": p} for each, p in zip(real["candidates"], chances, strict=False)]
        answer = real | {"known": known, "probability": chances[0], "candidates": candidates}
        person.page.route("**/v1/query", lambda route, _, answer=answer: route.fulfill(json=answer))
        person.choose(jpeg(1, 50))
        expect(person("#name")).to_have_text(heading)
        expect(person("#outcome")).to_contain_text("3.20")
    expect(person("#confirm")).to_be_in_viewport(ratio=1)
    person("#confirm").dblclick()
    expect(person("#verdict")).to_contain_text("You said so")
    assert "%" not in person("#verdict").inner_text() and count_of(shop, "class1") == 10

    person.choose(jpeg(1, 50))
    person.press(person("#candidates button").first)
    expect(person("#notices")).to_contain_text("Moved a photograph that the index already had from 'class1' to")
    person.choose(jpeg(2, 51))
    person.press("It is something else")
    expect(person("#label")).to_have_value("")
    person.name("CLASS2")
    expect(person("#name")).to_have_text("class2")


@pytest.mark.slow
def test_a_filter_ignores_case_shows_itself_and_gives_its_column_to_what_is_taught(person, shop):
    person.open(shop.url)
    person.choose(jpeg(7))
    person.press("Filter")
    expect(person("#values option")).to_have_count(2)
    for value in ("west", "North"):
        person("#value").fill(value)
        person.press("Apply")
    expect(person("#filter-error")).to_contain_text("north, south")
    expect(person("#filtering")).to_contain_text("store is north")
    person.press("It is something else")
    person.name("filtered")
    expect(person("#name")).to_have_text("filtered")
    assert shop.query(jpeg(7), where="store=north").json()["matches"][0]["label"] == "filtered"
    person.press("Clear")
    expect(person("#filtering")).to_be_hidden()


@pytest.mark.slow
def test_many_photographs_each_get_their_outcome(person, shop, tmp_path):
    person.open(shop.url)
    person.bring("drop", [*(jpeg(7, seed) for seed in range(9)), b"no image"])
    person.press("Add 10 photographs")
    person.name("Arla-Standard-Milk")
    expect(person("#add-state")).to_have_text("9 saved, 1 failed")
    expect(person("#uploads li").last).to_contain_text("not a JPEG")
    assert count_of(shop, "Arla-Standard-Milk") == 9 and person.fits()

    for name, number in (("CLASS0", 0), ("fresh", 8)):
        write_picture(tmp_path / "delivery" / name / "1.jpg", number, 90)
    person.drop_folder(tmp_path / "delivery")
    person.press("Add 2 photographs")
    expect(person("#add-state")).to_have_text("2 saved")
    assert (count_of(shop, "class0"), count_of(shop, "fresh")) == (10, 1)

    person.press(person.page.get_by_role("link", name="Classes"))
    person("#class-search").fill("standard milk")
    expect(person("#classes li")).to_have_count(1)
    person.press(person("#classes button").first)
    expect(person("#images li").first).to_have_text("Added photograph")


@pytest.mark.slow
def test_a_class_s_page_keeps_the_place_and_every_change_can_be_undone(person, shop):
    person.page.set_viewport_size({"width": person.page.viewport_size["width"], "height": 420})
    person.open(shop.url, "class/class0")
    expect(person("#images li")).to_have_count(9)
    person.press(person("#images li button").nth(7))
    person.page.go_back()
    expect(person("#image-dialog")).to_be_hidden()
    person.press(person("#images li button").nth(7))
    expect(person("#image-dialog").get_by_role("button", name="Close")).to_be_in_viewport()
    place = person("#class-view").evaluate("view => view.scrollTop")
    person("#image-remove").dblclick()
    expect(person("#images li")).to_have_count(8)
    assert place > 0 and person("#class-view").evaluate("view => view.scrollTop") == pytest.approx(place, abs=30)
    expect(person("#images li button").nth(7)).to_be_focused()
    person.press("Undo", "#notices")
    expect(person("#images li")).to_have_count(9)

    person.page.set_viewport_size({"width": person.page.viewport_size["width"], "height": 900})
    for position in (0, 2):
        person.press(person("#images input").nth(position))
    person.press("Move to", "#selection")
    person.press("No label")
    expect(person("#images li")).to_have_count(7)

    person.press("Edit columns")
    person("#column-fields input").first.fill("price")
    person("#column-fields input").last.fill("2.50")
    person.press("Save")
    expect(person("#class-columns")).to_contain_text("2.50")
    for label, facts in (("a/b+c", "7 images. Formerly class0."), ("CLASS1", "16 images. Formerly a/b+c, class0.")):
        person.press("Rename or merge")
        person.name(label)
        expect(person("#class-facts")).to_have_text(facts)
    person.press("Undo", "#notices")
    expect(person("#class-name")).to_have_text("a/b+c")
    assert person.fits()
    person.press(person.page.get_by_role("link", name="All classes"))
    person.press(person.page.get_by_role("link", name="Images with no label"))
    expect(person("#images li")).to_have_count(2)


@pytest.mark.slow
def test_a_second_change_waits_for_a_slow_one_and_a_late_failure_shows(person, shop):
    person.open(shop.url, "class/class0")
    routes = held(person, "**/v1/images/remove")
    for position in (0, 1):
        person.press(person("#images li button").nth(position))
        person.press("Remove", "#image-dialog")
    expect(person("#notices li")).to_have_text(["Removing…"] * 2)
    routes.pop().fulfill(status=503, json={"detail": "The index is busy."})
    expect(person("#notices .failed")).to_contain_text("Removing failed. The index is busy.")
    person.page.wait_for_timeout(300)
    routes.pop().continue_()
    expect(person("#notices .done")).to_contain_text("Removed an image of 'class0'")
    expect(person("#notices .failed")).to_be_in_viewport()
    assert count_of(shop, "class0") == 8


@pytest.mark.slow
def test_a_hung_request_ends_and_a_proxy_s_answer_is_explained(person, shop):
    person.page.clock.install()
    person.open(shop.url)
    held(person, "**/v1/query")
    person.searched_by(lambda: person.choose(jpeg(0)))
    person.page.clock.fast_forward(61_000)
    expect(person("#search-error")).to_contain_text("took too long")
    for status, words in (
        (200, "wants a login"),
        (413, "A proxy refused"),
        (302, "wants a login"),
        (502, "status 502"),
    ):
        reply = {
            "status": status,
            "content_type": "text/html",
            "body": "<h1>Proxy</h1>",
            "headers": {"Location": "/login"},
        }
        person.page.route("**/v1/query", lambda route, _, reply=reply: route.fulfill(**reply))
        person.press("Try again")
        expect(person("#search-error")).to_contain_text(words)
        expect(person("#search-error")).to_be_in_viewport(ratio=1)
    person.page.unroute("**/v1/query")
    person.press("Try again")
    expect(person("#matches li").first).to_contain_text("class0")


@pytest.mark.slow
def test_kept_queries_are_labelled_or_dismissed_and_come_back_when_that_is_undone(clerk, shop):
    for group in shop.http.get("/v1/queries", params={"limit": 100}).json()["groups"]:
        shop.http.post("/v1/queries/dismiss", json={"ids": [query["id"] for query in group]})
    for seed in range(3):
        assert not shop.query(jpeg(8, seed), where="store=none").json()["known"]
    clerk.open(shop.url, "review")
    group = clerk("#groups .group").filter(has_text="No guess").first
    expect(group.locator("img").first).to_be_visible()
    before = clerk("#groups input").count()
    for name in ("Dismiss", re.compile("Label|Something else")):
        clerk.press(group.get_by_role("button", name=name))
        if name != "Dismiss":
            clerk.name("reviewed")
            expect(clerk("#notices")).to_contain_text("as 'reviewed'")
        expect(clerk("#groups input")).not_to_have_count(before)
        clerk.press("Undo", "#notices")
        expect(clerk("#groups input")).to_have_count(before)


@pytest.mark.slow
def test_a_kiosk_only_searches_until_someone_signs_in(person, shop):
    person.page.goto(shop.url)
    person("#token").fill("wrong")
    person.press("Continue")
    expect(person("#token-error")).to_contain_text("refused")
    person("#token").fill(f"{shop.url}/#token=kiosk")
    person.press("Continue")
    person.choose(jpeg(1, 50))
    expect(person("#matches img").first).to_be_attached()
    for selector in ("#other", "#open-filter", "nav a[href='#classes']"):
        expect(person(selector)).to_be_hidden()
    person.press("Sign in")
    person("#token").fill(TOKEN)
    person.press("Continue")
    expect(person("#other")).to_be_visible()


@pytest.mark.slow
def test_the_outline_lies_on_the_object_with_and_without_a_box(clerk, model_folder, tmp_path):
    for flavour in FLAVOURS[:3]:
        (tmp_path / "pictures" / flavour.label).mkdir(parents=True)
        pack_shot(flavour).reduce(3).save(tmp_path / "pictures" / flavour.label / "front.png")
    kr.Index.build(tmp_path / "index", tmp_path / "pictures", model_folder).close()
    photo = Image.new("RGB", (800, 600), "#556")
    photo.paste(pack_shot(FLAVOURS[1]).crop((120, 20, 320, 420)), (280, 100))
    content = encoded(photo, "JPEG")

    with Server(tmp_path / "index") as server:
        for fields in ({}, {"box": "200,50,600,560"}):
            assert server.query(content, **fields).json()["box"] == pytest.approx([280, 100, 480, 500], abs=9)
        clerk.open(server.url)
        for action in (lambda: clerk.choose(content), lambda: clerk.drag((0.25, 0.08), (0.75, 0.93))):
            clerk.searched_by(action)
            expect(clerk("#name")).to_have_text(FLAVOURS[1].label)
            frame, outline = (clerk(id).bounding_box() for id in ("#photo", "#outline"))
            shares = [(outline["x"] - frame["x"]) / frame["width"], outline["height"] / frame["height"]]
            assert shares == pytest.approx([280 / 800, 400 / 600], abs=0.04)
        clerk.choose(jpeg(0))
        expect(clerk("#name")).to_have_text("Not in the catalogue")
        expect(clerk("#sighting")).to_be_hidden()
