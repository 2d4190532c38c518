// Sends changes one after another, so that none is dropped, and reports each in the server's own words.

const SECONDS_OF_A_NOTICE = 12;
let lastChange = Promise.resolve();
let unsaved = 0;

/** Resolves to the change's outcome: as `request` gives it, or with `error`. `prepare` resolves to its path and options. */
function send(prepare) {
  unsaved += 1;
  lastChange = lastChange.then(async () => {
    try {
      return await request(...(await prepare()));
    } catch (error) {
      const remark = error instanceof Unanswered ? " It may or may not be saved: see History." : "";
      return { error: error.message + remark };
    } finally {
      unsaved -= 1;
    }
  });
  return lastChange;
}

const indexChanged = () => document.dispatchEvent(new Event("indexchange"));

/** Shows a notice, and returns a function that rewrites it. Only a success goes away by itself. */
function notify(text, kind) {
  const notice = element("li", {});
  function rewrite(text, kind, action) {
    if (kind === "done") $("notices").querySelectorAll(".done").forEach((earlier) => earlier.remove());
    notice.className = kind;
    const close = kind !== "busy" && element("button", { ariaLabel: "Dismiss", onclick: () => notice.remove() }, "✕");
    notice.replaceChildren(...[element("span", { role: kind === "failed" ? "alert" : null }, text), action, close].filter(Boolean));
    if (action) action.addEventListener("click", () => notice.remove());
    if (kind === "done") setTimeout(() => notice.remove(), 1000 * SECONDS_OF_A_NOTICE);
    $("notices").append(notice);
    // Showing it again puts it above any dialog.
    $("notices").togglePopover?.(false);
    $("notices").togglePopover?.(true);
  }
  rewrite(text, kind);
  return rewrite;
}

/**
 * Makes a change, and resolves to its outcome. `what` says what is tried. `undone` runs if the user takes it back.
 * For a change that the index's history does not have, `done` says what happened, and `reverse` takes it back.
 */
async function change(what, path, options, { undone, done = "Nothing needed to change", reverse } = {}) {
  const rewrite = notify(`${what}…`, "busy");
  const outcome = await send(async () => [path, await options]);
  if (outcome.error) {
    rewrite(`${what} failed. ${outcome.error}`, "failed");
  } else {
    const last = outcome.changes.at(-1);
    const back = reverse ?? (last && path !== "undo" && (() => undo(last.id).then(({ error }) => error || undone?.())));
    rewrite(`${last?.description ?? done}.`, "done", back && button("Undo", back));
  }
  setTimeout(indexChanged);  // The caller first moves on, as to a renamed class.
  return outcome;
}

const undo = (id) => change("Undoing", "undo", { method: "POST", body: { change: id } });

async function moveImages(ids) {
  const label = await askForLabel(`Move ${counted(ids.length, "image")} to`, { orNone: true });
  if (label !== null) return change("Moving", "images", { method: "PATCH", body: { ids, label } });
}

const removeImages = (ids) => change("Removing", "images/remove", { method: "POST", body: { ids } });

const nextExplanation = onlyTheLatest();

/** Shows a stored image. With the photograph `query`, it also shows what makes the two alike. */
async function openImage(image, query) {
  const dialog = $("image-dialog");
  const signal = nextExplanation();
  $("image-title").textContent = image.label ?? "No label";
  $("image-facts").textContent = [nameOf(image), query && `similarity ${image.score.toFixed(2)}`].filter(Boolean).join(" · ");
  showColumns($("image-columns"), image.meta);
  $("image-class").hidden = !image.label || location.hash === classLink(image.label);
  $("pictures").replaceChildren(pictureOf(image.id));
  dialog.classList.toggle("narrow", !query);
  setState($("image-state"), query ? "Finding what makes them alike…" : "", Boolean(query));
  for (const action of ["class", "label", "remove"]) $(`image-${action}`).onclick = () => dialog.close(action);
  const figure = (src, caption) => element("figure", {}, element("img", { src, alt: "" }), element("figcaption", {}, quiet(caption)));
  if (query) {
    post("explain", { image: query, id: image.id }, signal).then((lit) => {
      setState($("image-state"), "The bright regions make them alike.");
      $("pictures").replaceChildren(figure(lit.query, "Your photograph"), figure(lit.match, "The stored image"));
    }, (error) => signal.aborted || setState($("image-state"), error.message));
  }
  const action = await showDialog(dialog);
  if (action === "class") location.hash = classLink(image.label);
  if (action === "label") moveImages([image.id]);
  if (action === "remove") removeImages([image.id]);
}

addEventListener("beforeunload", (event) => unsaved && event.preventDefault());
