// One stored image in a dialog, and the changes that a user can make to the index.

const REMOVE = "Remove from the index";
const nextPictures = onlyTheLatest();
const nextSuggestions = onlyTheLatest();
let openedImage = null;

/** Runs one change at a time for a form. `work` resolves to the sentence that tells what it did. */
async function change(form, errorLine, work) {
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  errorLine.textContent = "";
  try {
    notify(await work());
    $("image-dialog").close();
    document.dispatchEvent(new Event("indexchange"));
  } catch (error) {
    errorLine.textContent = error.message;
  } finally {
    form.ariaBusy = null;
  }
}

async function suggestLabels(event) {
  const signal = nextSuggestions();
  const wanted = new URLSearchParams({ search: event.target.value, limit: 12 });
  const found = await callForJson(`classes?${wanted}`, { signal }).catch(() => null);
  if (found) fillOptions($("labels"), found.classes.map(({ label }) => label));
}

async function litPictures(id, question, signal) {
  const lit = await post("explain", { ...question, id }, signal);
  const figure = (src, caption) =>
    element("figure", {}, element("img", { src, alt: "" }), element("figcaption", { className: "quiet" }, caption));
  return [figure(lit.query, "Your photograph"), figure(lit.match, "The match")];
}

/** With the `question` that found the image, it shows what makes the two alike. */
async function openImage(image, question) {
  const signal = nextPictures();
  const columns = Object.entries(image.meta).filter(([, value]) => value);
  openedImage = image;
  $("image-title").replaceChildren(...breakable(image.label ?? "No label"));
  $("image-facts").textContent = [image.path, ...columns.map((pair) => pair.join(": "))].join(" · ");
  $("image-label").value = image.label ?? "";
  $("image-error").textContent = "";
  $("remove").textContent = REMOVE;
  $("pictures").replaceChildren();
  $("image-dialog").classList.toggle("single", !question);
  $("image-dialog").showModal();
  setState($("image-state"), "Loading…", true);
  try {
    const pictures = question
      ? await litPictures(image.id, question, signal)
      : [element("figure", {}, await storedPicture(image.id))];
    if (signal.aborted) return;
    $("pictures").replaceChildren(...pictures);
    setState($("image-state"), question ? "The bright regions make the two alike, and the outlined ones most." : "");
  } catch (error) {
    if (!signal.aborted) setState($("image-state"), error.message);
  }
}

$("label-form").onsubmit = (event) => {
  event.preventDefault();
  change($("label-form"), $("image-error"), async () => {
    const body = JSON.stringify({ label: $("image-label").value });
    const headers = { "Content-Type": "application/json" };
    const { label } = await callForJson(imagePath(openedImage.id), { method: "PATCH", headers, body });
    return label ? `The image is now labelled ${label}.` : "The image now has no label.";
  });
};

$("remove").onclick = () => {
  if ($("remove").textContent === REMOVE) {
    $("remove").textContent = "Press again to remove it";
    return;
  }
  change($("label-form"), $("image-error"), async () => {
    await call(imagePath(openedImage.id), { method: "DELETE" });
    return "The image was removed.";
  });
};

for (const input of [$("teach-label"), $("image-label")]) input.oninput = input.onfocus = suggestLabels;
