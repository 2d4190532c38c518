// The search view: it sends a photograph to the server, and shows the answer.

const MATCHES = 12;
const nextSearch = onlyTheLatest();
let photo = null;
let filter = null;

/** Returns the form fields that describe the query: the photograph and its box. */
function queryFields() {
  return { image: photo, box: boxInPixels() };
}

/** Returns the heading of an answer, and the sentence under it. */
function inWords({ label, known, probability, matches }) {
  if (!matches.length && filter) {
    return { heading: "No match", sentence: "No image passes the filter." };
  }
  if (!matches.length) {
    return { heading: "No match", sentence: "The index is empty. Add this photograph below." };
  }
  if (label === null) {
    const sentence = "These matches have no labels, so they do not tell the class.";
    return { heading: "Similar photographs", sentence };
  }
  const chance = percent(probability);
  if (known) {
    return { heading: label, sentence: `The probability that this is right is ${chance}.` };
  }
  const sentence = `It may be none of the classes. The best guess is ${label}, at ${chance}.`;
  return { heading: "Unknown", sentence };
}

function candidateRow({ label, probability }) {
  const bar = element("meter", { value: probability, ariaHidden: "true" });
  const figure = element("span", {}, percent(probability));
  return element("li", {}, element("span", {}, label), bar, figure);
}

function matchCard(match, query) {
  const note = `similarity ${match.score.toFixed(2)}`;
  return card(match.id, match.label ?? match.path, note, () => openImage(match, query));
}

/** Draws what keypoints found over the photograph, or clears it. */
function showSighting(sighting) {
  $("sighting").style.display = sighting ? "" : "none";
  $("outline").setAttribute("points", sighting?.outline.join(" ") ?? "");
  $("points").setAttribute("d", sighting?.points.map((point) => `M${point}h0`).join("") ?? "");
}

function showAnswer(answer, query) {
  showSighting(answer.sighting);
  const { heading, sentence } = inWords(answer);
  $("name").replaceChildren(...breakable(heading));
  $("chance").textContent = sentence;
  $("verdict").classList.toggle("known", answer.known);
  // The first candidate is the heading. Those that would round to 0% are left out.
  const others = answer.candidates.slice(1).filter(({ probability }) => probability >= 0.005);
  $("others").hidden = !others.length;
  $("candidates").replaceChildren(...others.map(candidateRow));
  $("nearest").hidden = !answer.matches.length;
  $("matches").replaceChildren(...answer.matches.map((match) => matchCard(match, query)));
}

async function search() {
  if (!photo) return;
  const signal = nextSearch();
  const query = queryFields();
  $("outcome").ariaBusy = "true";
  $("search-error").textContent = $("teach-error").textContent = "";
  $("retry").hidden = true;
  showSighting(null);
  setState($("search-state"), "Searching…", true);
  const fields = { ...query, k: MATCHES, where: filter };
  const answer = await post("query", fields, signal).catch((error) => error);
  if (signal.aborted) return;
  const failed = answer instanceof Error;
  $("outcome").ariaBusy = null;
  setState($("search-state"), "");
  $("verdict").hidden = $("details").hidden = failed;
  $("retry").hidden = !failed;
  if (failed) $("search-error").textContent = answer.message;
  else showAnswer(answer, query);
}

async function usePhoto(file) {
  if (!file) return;
  photo = file;
  location.hash = "search";
  showBox(null);
  $("invitation").hidden = $("verdict").hidden = $("details").hidden = true;
  URL.revokeObjectURL($("photo").src);
  $("photo").src = URL.createObjectURL(file);
  await search();
  $("verdict").scrollIntoView({ block: "nearest" });
}

$("photo").onload = $("photo").onerror = (event) => {
  const shown = event.type === "load";
  $("preview").hidden = $("toggle-box").hidden = !shown;
  $("no-preview").hidden = shown;
  if (!shown) return;
  const { naturalWidth, naturalHeight } = $("photo");
  $("frame").style.setProperty("--ratio", naturalWidth / naturalHeight);
  $("sighting").setAttribute("viewBox", `0 0 ${naturalWidth} ${naturalHeight}`);
};

$("choose").onclick = $("invitation").onclick = () => $("file").click();
$("take").onclick = () => $("camera").click();
$("file").onchange = $("camera").onchange = (event) => {
  usePhoto(event.target.files[0]);
  event.target.value = "";  // Otherwise the same file could not be chosen twice.
};
document.addEventListener("paste", (event) => usePhoto(event.clipboardData.files[0]));
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.toggle("dropping", event.type === "dragover");
  if (event.type !== "drop") return;
  if (event.dataTransfer.files.length) usePhoto(event.dataTransfer.files[0]);
  else notify("That is not a file. Save the picture, or copy it and paste it here.");
};
$("retry").onclick = search;
document.addEventListener("boxchange", search);
document.addEventListener("indexchange", search);

$("teach-form").onsubmit = (event) => {
  event.preventDefault();
  change($("teach-form"), $("teach-error"), async () => {
    const label = $("teach-label").value.trim();
    if (!label) throw new Error("Type a label first.");
    const added = await post("images", { ...queryFields(), label });
    $("teach-label").value = "";
    return `Added as ${added.label}.`;
  });
};

async function suggestValues() {
  const path = `columns/${encodeURIComponent($("column").value)}`;
  fillOptions($("values"), await callForJson(path).catch(() => []));
}

fillOptions($("column"), ["label"]);
$("filter").ontoggle = async () => {
  if (!$("filter").open || filter) return;
  const columns = await callForJson("columns").catch(() => []);
  fillOptions($("column"), [...columns, "label"]);
  suggestValues();
};
$("column").onchange = () => {
  $("value").value = "";
  suggestValues();
};
$("filter-form").onsubmit = (event) => {
  event.preventDefault();
  const column = $("column").value;
  const value = $("value").value.trim();
  filter = value ? JSON.stringify({ [column]: value }) : null;
  $("filter-in-use").textContent = value ? `: ${column} is ${value}` : "";
  search();
};
