// The classes view. At #classes it lists all classes, and at #classes/LABEL the images of one.

const nextListing = onlyTheLatest();

function browsedLabel() {
  return decodeURIComponent(location.hash.slice("#classes/".length));
}

function classCard({ label, count, image }) {
  const open = () => {
    location.hash = `classes/${encodeURIComponent(label)}`;
  };
  return card(image, label, counted(count, "image", "images"), open);
}

/**
 * Fetches one page of the listing, as `pageOfImages` does too. It resolves to the page's `cards`,
 * the start of the `next` page or null, and the text to show `ifEmpty`.
 */
async function pageOfClasses(start, signal) {
  const offset = start ?? 0;
  const search = $("class-search").value;
  const wanted = new URLSearchParams({ search, offset });
  const { classes, total } = await callForJson(`classes?${wanted}`, { signal });
  const end = offset + classes.length;
  const ifEmpty = search
    ? "No class has such a name."
    : "There are no classes yet. Search with a photograph, and then add it with a label.";
  return { cards: classes.map(classCard), next: end < total ? end : null, ifEmpty };
}

async function pageOfImages(start, signal) {
  const wanted = new URLSearchParams({ label: browsedLabel(), after: start ?? -1 });
  const { images, next } = await callForJson(`images?${wanted}`, { signal });
  const cards = images.map((image) => card(image.id, image.path, "", () => openImage(image)));
  return { cards, next, ifEmpty: "This class has no images." };
}

/** Appends the page that begins at `start`. With no `start`, the listing is loaded afresh. */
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
  const fetchPage = label ? pageOfImages : pageOfClasses;
  const page = await fetchPage(start, signal).catch((error) => error);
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
