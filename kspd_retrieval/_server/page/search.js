// The search view: a photograph goes in, and its answer comes out.

const MATCHES = 12;
const nextSearch = onlyTheLatest();
let photo = null;
let filter = null;

function question() {
  return { image: photo, box: boxInPixels() };
}

/** The heading, and the sentence under it. */
function inWords({ label, known, probability, matches }) {
  if (!matches.length && filter) return ["No match", "No image passes the filter."];
  if (!matches.length) return ["No match", "The index is empty. Teach it below."];
  if (label === null) return ["No name", "These images have no labels yet. Teach it below."];
  if (known) return [label, `The probability that this is right is ${percent(probability)}.`];
  return ["Unknown", `It may be none of the classes. The best guess is ${label}, at ${percent(probability)}.`];
}

function candidateRow({ label, probability }) {
  const bar = element("meter", { value: probability, ariaHidden: "true" });
  return element("li", {}, element("span", {}, label), bar, element("span", {}, percent(probability)));
}

function showAnswer(answer, asked) {
  const [heading, sentence] = inWords(answer);
  $("name").replaceChildren(...breakable(heading));
  $("chance").textContent = sentence;
  $("verdict").classList.toggle("known", answer.known);
  const others = answer.candidates.slice(1).filter(({ probability }) => probability >= 0.005);
  $("others").hidden = !others.length;
  $("candidates").replaceChildren(...others.map(candidateRow));
  const matchCard = (match) =>
    card(match.id, match.label ?? match.path, `similarity ${match.score.toFixed(2)}`, () => openImage(match, asked));
  $("nearest").hidden = !answer.matches.length;
  $("matches").replaceChildren(...answer.matches.map(matchCard));
}

async function search() {
  if (!photo) return;
  const signal = nextSearch();
  const asked = question();
  $("outcome").ariaBusy = "true";
  $("search-error").textContent = $("teach-error").textContent = "";
  $("retry").hidden = true;
  setState($("search-state"), "Searching…", true);
  const answer = await post("query", { ...asked, k: MATCHES, where: filter }, signal).catch((error) => error);
  if (signal.aborted) return;
  const failed = answer instanceof Error;
  $("outcome").ariaBusy = null;
  setState($("search-state"), "");
  $("verdict").hidden = $("details").hidden = failed;
  $("retry").hidden = !failed;
  if (failed) $("search-error").textContent = answer.message;
  else showAnswer(answer, asked);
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
  if (shown) $("frame").style.setProperty("--ratio", $("photo").naturalWidth / $("photo").naturalHeight);
};

$("choose").onclick = $("invitation").onclick = () => $("file").click();
$("take").onclick = () => $("camera").click();
$("file").onchange = $("camera").onchange = (event) => {
  usePhoto(event.target.files[0]);
  event.target.value = "";  // Or the same file could not be chosen twice.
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
    const added = await post("images", { ...question(), label });
    $("teach-label").value = "";
    return `Added as ${added.label}.`;
  });
};

async function suggestValues() {
  fillOptions($("values"), await callForJson(`columns/${encodeURIComponent($("column").value)}`).catch(() => []));
}

fillOptions($("column"), ["label"]);
$("filter").ontoggle = async () => {
  if (!$("filter").open || filter) return;
  fillOptions($("column"), [...(await callForJson("columns").catch(() => [])), "label"]);
  suggestValues();
};
$("column").onchange = () => {
  $("value").value = "";
  suggestValues();
};
$("filter-form").onsubmit = (event) => {
  event.preventDefault();
  const [column, value] = [$("column").value, $("value").value.trim()];
  filter = value ? JSON.stringify({ [column]: value }) : null;
  $("filter-in-use").textContent = value ? `: ${column} is ${value}` : "";
  search();
};
