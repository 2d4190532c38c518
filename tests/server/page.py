"""A person at the page: with a finger on a phone, or with a mouse at a desk."""

import base64
import io
import re
from contextlib import contextmanager

from PIL import Image
from playwright.sync_api import expect

from tests.serving import TOKEN, jpeg

expect.set_options(timeout=30_000)

_BRING = """([kind, named]) => {
    const files = new DataTransfer();
    const bytes = (text) => Uint8Array.from(atob(text), (c) => c.charCodeAt(0));
    for (const [name, text] of named) files.items.add(new File([bytes(text)], name));
    const event = kind === "drop"
        ? new DragEvent(kind, {dataTransfer: files, bubbles: true})
        : new ClipboardEvent(kind, {clipboardData: files, bubbles: true});
    document.body.dispatchEvent(event);
}"""
_NOTE_UPLOADS = """{
    const real = fetch;
    window.fetch = (to, options) => (to === "v1/query" && (window.sent = options.body.get("image")), real(to, options));
}"""


class Person:
    def __init__(self, page, has_finger):
        self.page, self.has_finger = page, has_finger
        self._devtools = page.context.new_cdp_session(page)
        page.add_init_script(_NOTE_UPLOADS)

    def __call__(self, selector):
        return self.page.locator(selector)

    def open(self, url, view="", token=TOKEN):
        self.page.goto(f"{url}/#token={token}")
        expect(self("body")).to_have_attribute("data-may", re.compile("."))
        self.page.evaluate("view => location.hash = view", view)

    def press(self, target, within=None):
        """`target` is a locator, or a button's name."""
        if isinstance(target, str):
            target = (self(within) if within else self.page).get_by_role("button", name=target).first
        self.page.wait_for_timeout(350 if self.has_finger else 0)  # Or it could be the second of a double tap.
        target.tap() if self.has_finger else target.click()

    def choose(self, content):
        self.page.set_input_files("#file", {"name": "photo.jpg", "mimeType": "image/jpeg", "buffer": content})

    def bring(self, kind, contents):
        self.page.evaluate(
            _BRING, [kind, [[f"{n}.jpg", base64.b64encode(each).decode()] for n, each in enumerate(contents)]]
        )

    def drop_folder(self, folder):
        data = {"items": [], "files": [str(folder)], "dragOperationsMask": 1}
        for kind in ("dragEnter", "dragOver", "drop"):
            self._devtools.send("Input.dispatchDragEvent", {"type": kind, "x": 100, "y": 200, "data": data})

    def name(self, label):
        """Type a label into the open dialog, and press Enter."""
        self("#label").fill(label)
        self("#label").press("Enter")

    def _points(self, shares):
        x, y, width, height = self("#photo").bounding_box().values()
        return [{"x": x + across * width, "y": y + down * height} for across, down in shares]

    def touch(self, starts, ends):
        """Move fingers between points of the photograph, given as fractions of its sides."""
        starts, ends = self._points(starts), self._points(ends)
        for step in range(6):
            points = [
                {axis: a[axis] + step / 5 * (b[axis] - a[axis]) for axis in "xy"}
                for a, b in zip(starts, ends, strict=True)
            ]
            self._devtools.send(
                "Input.dispatchTouchEvent", {"type": "touchMove" if step else "touchStart", "touchPoints": points}
            )
        self._devtools.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    def drag(self, start, end):
        if self.has_finger:
            return self.touch([start], [end])
        first, last = self._points([start, end])
        self.page.mouse.move(**first)
        self.page.mouse.down()
        self.page.mouse.move(**last, steps=3)
        return self.page.mouse.up()

    def searched_by(self, action):
        """The file that the page sends as the query that `action` causes."""
        self.page.evaluate("window.sent = null")
        action()
        for _ in range(600):
            if content := self.page.evaluate("async () => sent && [...new Uint8Array(await sent.arrayBuffer())]"):
                return Image.open(io.BytesIO(bytes(content))), len(content)
            self.page.wait_for_timeout(50)
        raise AssertionError("Nothing was searched for.")

    def fits(self):
        parts = self("html, nav, .view:not([hidden]), dialog[open]")
        return parts.evaluate_all("all => all.every(e => e.scrollWidth <= e.clientWidth)")

    def searches_teaches_and_undoes(self, label):
        """The main path. It leaves the index's images as they were."""
        self.choose(jpeg(1, 50))
        expect(self("#outcome")).to_contain_text("class1")
        self.choose(jpeg(7))
        self.press("It is something else")
        self.name(label)
        expect(self("#notices")).to_contain_text(f"Added a photograph as '{label}'")
        self.choose(jpeg(7, 1))
        expect(self("#matches li").first).to_contain_text(label)
        assert self.fits()
        self.press(self.page.get_by_role("link", name="History"))
        self.press("Undo", "#changes")
        expect(self("#changes li").first).to_contain_text("Undid: Added a photograph")


@contextmanager
def person_at(browser, width, **options):
    """The page must raise no error, open no alert, and ask nothing of another host."""
    has_finger, events = width < 600, []
    size = {"width": width, "height": 700}
    with browser.new_context(viewport=size, has_touch=has_finger, is_mobile=has_finger, **options) as context:
        page = context.new_page()
        page.on("pageerror", events.append)
        page.on("dialog", lambda dialog: events.append(dialog.message) or dialog.dismiss())
        page.on(
            "request",
            lambda r: re.match(r"data:|(blob:)?http://(127\.0\.0\.1|shop\.test):", r.url) or events.append(r.url),
        )
        yield Person(page, has_finger)
    assert events == []
