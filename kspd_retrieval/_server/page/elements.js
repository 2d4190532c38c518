// Small parts of the page. Text enters it only as text nodes, never as HTML.

const THUMBNAILS_AT_ONCE = 4;
const thumbnailLanes = Array.from({ length: THUMBNAILS_AT_ONCE }, () => Promise.resolve());
let noticeTimer;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** The text, with a place to break the line after each _ and dot. */
function breakable(text) {
  return text.split(/(?<=[_.])/).flatMap((part) => [part, element("wbr", {})]);
}

function fillOptions(list, values) {
  list.replaceChildren(...values.map((value) => new Option(value, value)));
}

function counted(count, one, many) {
  return `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
}

/** Never 100%, which no answer deserves. */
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

/** Only a few load at once, so that they leave the server's queue to the searches. */
function thumbnail(id) {
  const place = element("span", { className: "thumbnail quiet" });
  const load = async () => {
    await new Promise((resolve) => setTimeout(resolve));  // By then its card is in the page, unless a newer answer has replaced it.
    if (place.isConnected) place.append(await storedPicture(id).catch(() => "No picture"));
  };
  thumbnailLanes.push(thumbnailLanes.shift().then(load));
  return place;
}

function card(id, title, note, onclick) {
  const lines = [element("span", {}, ...breakable(title)), element("span", { className: "quiet" }, note)];
  return element("li", {}, element("button", { className: "card", onclick }, thumbnail(id), ...lines));
}

/** Gives a function that cancels the work that it last started, and returns a signal for the next. */
function onlyTheLatest() {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return controller.signal;
  };
}
