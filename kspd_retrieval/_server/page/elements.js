// Builds the page's small parts. Text is inserted only as text nodes, so it is never read as HTML.

const THUMBNAILS_AT_ONCE = 4;
// Each lane is a chain of promises, which loads one thumbnail after another.
const thumbnailLanes = Array.from({ length: THUMBNAILS_AT_ONCE }, () => Promise.resolve());
let noticeTimer;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Returns the text as nodes, with a chance to break the line after each underscore and dot. */
function breakable(text) {
  return text.split(/(?<=[_.])/).flatMap((part) => [part, element("wbr", {})]);
}

function fillOptions(list, values) {
  list.replaceChildren(...values.map((value) => new Option(value, value)));
}

function counted(count, one, many) {
  return `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
}

/** Formats a probability. It is capped at 99%, since no answer is certain. */
function percent(probability) {
  return `${Math.min(99, Math.round(100 * probability))}%`;
}

function setState(line, text, busy = false) {
  line.textContent = text;
  line.classList.toggle("busy", busy);
}

function notify(text) {
  $("notice").textContent = text;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => ($("notice").textContent = ""), 6000);
}

/** An <img> cannot send the token, so the picture is fetched first. */
async function storedPicture(id) {
  const address = URL.createObjectURL(await (await call(imagePath(id))).blob());
  return element("img", { src: address, alt: "", onload: () => URL.revokeObjectURL(address) });
}

/** Returns a placeholder that fills later. Few load at once, to leave the server free to search. */
function thumbnail(id) {
  const place = element("span", { className: "thumbnail quiet" });
  const load = async () => {
    // After this pause the card is in the page, unless a newer answer has already replaced it.
    await new Promise((resolve) => setTimeout(resolve));
    if (place.isConnected) place.append(await storedPicture(id).catch(() => "No picture"));
  };
  thumbnailLanes.push(thumbnailLanes.shift().then(load));
  return place;
}

function card(id, title, note, onclick) {
  const titleLine = element("span", {}, ...breakable(title));
  const noteLine = element("span", { className: "quiet" }, note);
  const contents = [thumbnail(id), titleLine, noteLine];
  return element("li", {}, element("button", { className: "card", onclick }, ...contents));
}

/** Returns a function that makes abort signals. Each call aborts the previous call's signal. */
function onlyTheLatest() {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return controller.signal;
  };
}
