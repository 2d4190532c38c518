// The classes view: all classes, or the images of one. The address says which: #classes or #classes/LABEL.

const nextListing = onlyTheLatest();

function browsedLabel() {
  return decodeURIComponent(location.hash.slice("#classes/".length));
}

/** A page is its cards, where the next one starts or null, and what to say if there are no cards. */
async function pageOfClasses(start, signal) {
  const offset = start ?? 0;
  const search = $("class-search").value;
  const { classes, total } = await callForJson(`classes?${new URLSearchParams({ search, offset })}`, { signal });
  const open = (label) => () => (location.hash = `classes/${encodeURIComponent(label)}`);
  return {
    cards: classes.map(({ label, count, image }) => card(image, label, counted(count, "image", "images"), open(label))),
    next: offset + classes.length < total ? offset + classes.length : null,
    ifEmpty: search ? "No class has such a name." : "There are no classes yet. Search with a photograph, and teach it.",
  };
}

async function pageOfImages(start, signal) {
  const wanted = new URLSearchParams({ label: browsedLabel(), after: start ?? -1 });
  const { images, next } = await callForJson(`images?${wanted}`, { signal });
  const cards = images.map((image) => card(image.id, image.path, "", () => openImage(image)));
  return { cards, next, ifEmpty: "This class has no images." };
}

/** With no `start` it begins again. */
async function browse(start = null) {
  if ($("classes-view").hidden) return;
  const signal = nextListing();
  const label = browsedLabel();
  $("browsing").textContent = label || "Classes";
  $("finding").hidden = Boolean(label);
  $("classes-error").textContent = "";
  $("more").hidden = true;
  if (start === null) $("listing").replaceChildren();
  setState($("classes-state"), "Loading…", true);
  const page = await (label ? pageOfImages : pageOfClasses)(start, signal).catch((error) => error);
  if (signal.aborted) return;
  if (page instanceof Error) {
    setState($("classes-state"), "");
    $("classes-error").textContent = page.message;
    return;
  }
  $("listing").append(...page.cards);
  if (start !== null) page.cards[0]?.firstChild.focus();
  setState($("classes-state"), $("listing").children.length ? "" : page.ifEmpty);
  $("more").hidden = page.next === null;
  $("more").onclick = () => browse(page.next);
}

$("class-search").oninput = () => browse();
document.addEventListener("indexchange", () => browse());
