// Shows one stored image in a dialog, where the user can change its label or remove it.

const REMOVE = "Remove from the index";
const nextPictures = onlyTheLatest();
const nextSuggestions = onlyTheLatest();
let openedImage = null;

/** Changes the index, unless the form is busy. `work` resolves to a sentence on what it did. */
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

function captioned(src, caption) {
  const text = element("figcaption", { className: "quiet" }, caption);
  return element("figure", {}, element("img", { src, alt: "" }), text);
}

async function highlightedPictures(id, query, signal) {
  const pictures = await post("explain", { ...query, id }, signal);
  return [captioned(pictures.query, "Your photograph"), captioned(pictures.match, "The match")];
}

/** Opens the dialog. Given the `query` that found the image, it shows what makes the two alike. */
async function openImage(image, query) {
  const signal = nextPictures();
  const columns = Object.entries(image.meta).filter(([, value]) => value);
  openedImage = image;
  $("image-title").replaceChildren(...breakable(image.label ?? "No label"));
  const facts = [image.path, ...columns.map(([name, value]) => `${name}: ${value}`)];
  $("image-facts").textContent = facts.join(" · ");
  $("image-label").value = image.label ?? "";
  $("image-error").textContent = "";
  $("remove").textContent = REMOVE;
  $("pictures").replaceChildren();
  $("image-dialog").classList.toggle("single", !query);
  $("image-dialog").showModal();
  setState($("image-state"), "Loading…", true);
  try {
    const pictures = query
      ? await highlightedPictures(image.id, query, signal)
      : [element("figure", {}, await storedPicture(image.id))];
    if (signal.aborted) return;
    $("pictures").replaceChildren(...pictures);
    const legend = "The bright regions make the two images alike. The outlined ones count most.";
    setState($("image-state"), query ? legend : "");
  } catch (error) {
    if (!signal.aborted) setState($("image-state"), error.message);
  }
}

$("label-form").onsubmit = (event) => {
  event.preventDefault();
  change($("label-form"), $("image-error"), async () => {
    const body = JSON.stringify({ label: $("image-label").value });
    const headers = { "Content-Type": "application/json" };
    const request = { method: "PATCH", headers, body };
    const { label } = await callForJson(imagePath(openedImage.id), request);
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

for (const input of [$("teach-label"), $("image-label")]) {
  input.oninput = suggestLabels;
  input.onfocus = suggestLabels;
}
