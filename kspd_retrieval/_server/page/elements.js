// Builds the parts that the views share. A user's text only ever becomes a text node.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

const button = (text, onclick, className = "") => element("button", { type: "button", onclick, className }, text);
const quiet = (text) => element("span", { className: "quiet" }, text);
const named = (text) => element("bdi", {}, text);
const percent = (share) => `${Math.min(99, Math.round(100 * share))}%`;
const counted = (count, one, many = `${one}s`) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
const summary = (meta) => Object.values(meta).filter(Boolean).slice(0, 3).join(" · ");
const nameOf = (image) => (image.is_copy ? "Added photograph" : image.path);
const classLink = (label) => `#class/${encodeURIComponent(label)}`;

function setState(target, text, isBusy = false) {
  target.textContent = text;
  target.classList.toggle("busy", isBusy);
}

function showColumns(list, meta) {
  const rows = Object.entries(meta).filter(([, value]) => value);
  list.replaceChildren(...rows.map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value))));
}

/** Returns a function whose every call gives a new signal, and aborts the one before. */
function onlyTheLatest() {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return controller.signal;
  };
}

// An <img> cannot send the token, so a picture is fetched once it comes into view.
const whenSeen = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    whenSeen.unobserve(target);
    get(target.dataset.path).then(
      (blob) => {
        const image = element("img", { src: URL.createObjectURL(blob), alt: "", draggable: false });
        image.onload = () => URL.revokeObjectURL(image.src);
        target.replaceChildren(image);
      },
      () => target.replaceChildren(quiet("No picture")),
    );
  }
});

function thumbnail(path) {
  const frame = element("span", { className: "thumbnail" });
  if (!path) return frame;
  frame.dataset.path = path;
  whenSeen.observe(frame);
  return frame;
}

const pictureOf = (id) => thumbnail(id && pathOf("images", id));

function card(id, title, note, onclick) {
  return element("button", { className: "card", onclick }, pictureOf(id), named(title), quiet(note));
}

function row(id, title, note, end, onclick) {
  const words = element("span", {}, element("strong", {}, named(title)), quiet(note));
  return element("li", {}, element("button", { className: "row", onclick }, id !== undefined && pictureOf(id), words, end));
}

/** Shows a dialog that the Back button closes, and resolves to its `returnValue` once it has closed. */
function showDialog(dialog) {
  return new Promise((resolve) => {
    const goneBack = () => {
      dialog.onclose = null;
      dialog.close();
      resolve(dialog.returnValue);
    };
    history.pushState("dialog", "");
    addEventListener("popstate", goneBack, { once: true });
    dialog.onclose = () => history.back();
    dialog.returnValue = "";
    dialog.showModal();
    dialog.scrollTop = 0;
  });
}

/**
 * Asks for a class, and resolves to its label, or to null if the user gives up. A label that differs from a class's only
 * in case is that class. `own` is the class that is being renamed, and with `orNone` the answer may be "".
 */
async function askForLabel(title, { own = null, orNone = false } = {}) {
  const dialog = $("label-dialog");
  const next = onlyTheLatest();
  let chosen = null;
  const choose = (label) => () => {
    chosen = label;
    dialog.close();
  };
  async function suggest() {
    const typed = $("label").value.trim();
    const signal = next();
    $("label-choices").replaceChildren();
    setState($("label-state"), "Looking…", true);
    const found = await get(`classes?${new URLSearchParams({ search: typed, limit: 12 })}`, signal).catch((error) => error);
    if (signal.aborted) return;
    setState($("label-state"), found.message ?? "");
    if (!found.classes) return;
    const others = found.classes.filter(({ label }) => label !== own);
    const isTyped = (label) => label.toLowerCase() === typed.toLowerCase();
    const same = others.find(({ label }) => label === typed) ?? others.find(({ label }) => isTyped(label));
    const note = ({ count, meta }) => (own ? `Merge into its ${counted(count, "image")}` : summary(meta) || counted(count, "image"));
    const rows = others.map((each) => row(each.image, each.label, note(each), "", choose(each.label)));
    const isFormer = !own && others.some((each) => each.former_labels.some(isTyped));
    const isNew = typed && !same && !isFormer && typed !== own;
    if (isNew) rows.push(row(undefined, typed, own ? "Rename it to this" : "Make this a new class", "+", choose(typed)));
    if (orNone && !typed) rows.unshift(row(undefined, "No label", "", "", choose("")));
    $("label-choices").replaceChildren(...rows);
    // Enter makes a new class only if none could have been meant.
    return same?.label ?? (isNew && (own || !others.length) ? typed : null);
  }
  $("label-title").textContent = title;
  $("label").value = own ?? "";
  $("label").oninput = suggest;
  $("label-form").onsubmit = async (event) => {
    event.preventDefault();
    const label = await suggest();
    if (label) choose(label)();
    else $("label-choices").querySelector("button")?.focus();
  };
  const closed = showDialog(dialog);
  $("label").select();
  suggest();
  await closed;
  return chosen;
}

// The second tap of a double tap would land on whatever the first has put there.
let hasJustActed = false;
for (const kind of ["mousedown", "click"]) {
  document.addEventListener(kind, (event) => {
    if (event.detail < 2) {
      hasJustActed = Boolean(event.target.closest("button:not(.repeats)"));
    } else if (hasJustActed) {
      event.stopPropagation();
      event.preventDefault();
    }
  }, true);
}
