// The view at the shelf: it searches with a photograph, shows the answer, and takes a correction in one tap.

const MATCHES = 12;
const nextSearch = onlyTheLatest();
let chosenFile = null;
let filter = null;  // A column and its value.
let isTaught = false;

const mayTeach = () => document.body.dataset.may === "change";

/** Returns the kind of an answer, its heading, the sentence under that, and the title of the other classes. */
function inWords({ label, known, probability, candidates, matches }) {
  if (!matches.length) return ["absent", "No match", filter ? "No image passes the filter." : "The catalogue is empty."];
  if (label === null) return ["absent", "Similar photographs", "They have no labels, so they do not tell the class."];
  if (known) return ["known", label, `${percent(probability)} sure.`, mayTeach() ? "If not, tap the right one" : "Also possible"];
  const ofAny = candidates.reduce((sum, each) => sum + each.probability, 0);
  if (ofAny >= 0.5) return ["unsure", "Not sure", `It is probably one of these (${percent(ofAny)}).`, mayTeach() ? "Tap the right one" : ""];
  const heading = filter ? "Not among those that pass the filter" : "Not in the catalogue";
  return ["absent", heading, `The chance that it is one of the closest is ${percent(ofAny)}.`, mayTeach() ? "If it is, tap it" : "The closest"];
}

function showVerdict(kind, heading, sentence, meta = {}) {
  $("verdict").className = kind;
  $("verdict").hidden = false;
  $("name").textContent = heading;
  $("chance").textContent = sentence;
  showColumns($("columns"), meta);
}

/** Adds the photograph that was searched for. It is not searched again, since it would only find itself. */
async function teach(label, answer, sent) {
  if (!label || $("teaching").inert) return;
  $("teaching").inert = true;
  const used = filter;
  async function options() {
    // It must pass the filter that it was taught under, by its class's column or else by its own.
    const ofClass = used && (await get(pathOf("classes", label)).catch(() => null))?.meta[used.column];
    const meta = used && used.column !== "label" && ofClass !== used.value && JSON.stringify({ [used.column]: used.value });
    return { method: "POST", body: form({ image: sent.image, label, meta }) };
  }
  const isShown = () => showAnswer.sent === sent;
  const { body, error } = await change(`Adding the photograph as ${label}`, "images", options(), { undone: () => isShown() && search() });
  if (!isShown()) return;
  $("teaching").inert = false;
  if (error) return;
  isTaught = $("details").hidden = true;
  showSighting(null);
  showVerdict("taught", body.label, "You said so. The photograph is in the catalogue.", answer.candidates.find((each) => each.label === label)?.meta);
  $("outcome").scrollTop = 0;
}

function showAnswer(answer, sent) {
  showAnswer.sent = sent;
  const [kind, heading, sentence, title] = inWords(answer);
  showVerdict(kind, heading, sentence, answer.known ? answer.meta : {});
  showSighting(answer.sighting, sent);
  const others = answer.candidates.slice(answer.known ? 1 : 0).filter(({ probability }, rank) => probability >= 0.005 || rank < 2);
  $("candidates-title").textContent = others.length ? title : "";
  $("candidates").replaceChildren(...others.map(({ label, probability, meta }) => {
    const match = answer.matches.find((each) => each.label === label);
    const action = mayTeach() ? () => teach(label, answer, sent) : () => match && openImage(match, sent.image);
    return row(match?.id ?? null, label, summary(meta), percent(probability), action);
  }));
  $("confirm").hidden = !answer.known;
  $("confirm").onclick = () => teach(answer.label, answer, sent);
  $("other").onclick = async () => teach(await askForLabel("What does it show?"), answer, sent);
  $("nearest").hidden = !answer.matches.length;
  $("matches").replaceChildren(...answer.matches.map((match) => {
    const note = `similarity ${match.score.toFixed(2)}`;
    return element("li", {}, card(match.id, match.label ?? nameOf(match), note, () => openImage(match, sent.image)));
  }));
  $("details").hidden = $("teaching").inert = false;
}

async function search() {
  if (!chosenFile) return;
  const signal = nextSearch();
  showAnswer.sent = null;
  isTaught = false;
  $("verdict").hidden = $("details").hidden = $("retry").hidden = true;
  $("search-error").textContent = "";
  showSighting(null);
  setState($("search-state"), "Searching…", true);
  try {
    const canvas = picture ?? (await upright(chosenFile, signal));
    if (signal.aborted) return;
    if (!picture) showPicture(canvas);
    const sent = await small(picture, boxInPixels());
    if (signal.aborted) return;
    const where = filter && JSON.stringify({ [filter.column]: filter.value });
    const answer = await post("query", { image: sent.image, k: MATCHES, one_per_label: true, where }, signal);
    if (signal.aborted) return;
    showAnswer(answer, sent);
  } catch (error) {
    if (signal.aborted) return;
    $("search-error").textContent = error.message;
    $("retry").hidden = false;
  }
  setState($("search-state"), "");
}

function usePhoto(file) {
  chosenFile = file;
  location.hash = "search";
  showPicture(null);
  search();
}

/** After a correction elsewhere on the page, an answer may be out of date. */
function refreshShelf() {
  if (showAnswer.sent && !isTaught && !$("teaching").inert && refreshShelf.seen !== lastChange) search();
  refreshShelf.seen = lastChange;
}

function setFilter(next) {
  filter = next;
  $("filtering").hidden = !filter;
  $("filter-in-use").textContent = filter ? `Only where ${filter.column} is ${filter.value}` : "";
  search();
}

async function openFilter() {
  const options = (values) => values.map((value) => element("option", { value }, value));
  const failed = (error) => (($("filter-error").textContent = error.message), []);
  let values;
  function suggest() {
    values = get(pathOf("columns", $("column").value)).catch(failed);
    values.then((found) => $("values").replaceChildren(...options(found)));
  }
  $("filter-error").textContent = "";
  $("column").replaceChildren();
  $("value").value = filter?.value ?? "";
  $("column").onchange = () => {
    $("value").value = "";
    suggest();
  };
  $("filter-form").onsubmit = async (event) => {
    event.preventDefault();
    const [column, typed, known] = [$("column").value, $("value").value.trim(), (await values) ?? []];
    const value = known.includes(typed) ? typed : known.find((each) => each.toLowerCase() === typed.toLowerCase());
    if (!value && known.length < 1000) {  // The server lists no more than that.
      $("filter-error").textContent = `Nothing has that ${column}. There ${known.length === 1 ? "is" : "are"}: ${known.slice(0, 12).join(", ")}.`;
      return;
    }
    setFilter({ column, value: value ?? typed });
    $("filter-dialog").close();
  };
  showDialog($("filter-dialog"));
  $("column").replaceChildren(...options([...(await get("columns").catch(failed)), "label"]));
  if (filter) $("column").value = filter.column;
  suggest();
}

$("take").onclick = () => $("camera").click();
$("choose").onclick = () => $("file").click();
$("invitation").onclick = () => $(matchMedia("(pointer: coarse)").matches ? "camera" : "file").click();
$("open-filter").onclick = openFilter;
$("clear-filter").onclick = () => setFilter(null);
$("retry").onclick = search;
document.addEventListener("boxchange", search);
