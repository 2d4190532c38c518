// The views at the desk: the classes, one class's page, the queries to review, and the history.

const classes = new Listing($("classes"), "cards", {
  fetch: byOffset("classes", "classes", () => ({ search: $("class-search").value }), ({ total }) => {
    $("size").textContent = total.toLocaleString("en");
  }),
  build: ({ label, count, image, meta }) => {
    const note = [counted(count, "image"), summary(meta)].filter(Boolean).join(" · ");
    return element("li", {}, card(image, label, note, () => (location.hash = classLink(label))));
  },
  empty: () => ($("class-search").value ? "No class has all those words." : "There are no classes yet."),
});
$("class-search").oninput = () => classes.load(1);

let shownLabel;  // With "", the page shows the images that have none.
let shownClass = null;

const tickedIn = (list) => [...list.querySelectorAll("input:checked")].map((input) => input.value);
const tick = (value, ariaLabel, checked = false) => element("input", { type: "checkbox", className: "needs-change", value, ariaLabel, checked });

function showSelection() {
  const count = tickedIn(images.list).length;
  $("selection").hidden = !images.items.length;
  $("selected").textContent = count ? `${count} selected` : "Select all shown";
  $("select-all").checked = count > 0 && count === images.items.length;
  $("selection-label").disabled = $("selection-remove").disabled = !count;
}

const images = new Listing($("images"), "cards", {
  async fetch(after = -1, signal) {
    const found = await get(`images?${new URLSearchParams({ label: shownLabel, unlabelled: !shownLabel, after, limit: PAGE })}`, signal);
    return { items: found.images, next: found.next };
  },
  build: (image) => element("li", {}, card(image.id, nameOf(image), summary(image.meta), () => openImage(image)), tick(image.id, `Select ${nameOf(image)}`)),
  empty: () => (shownLabel ? "This class has no images." : "Every image has a label."),
  shown: showSelection,
});
images.list.onchange = showSelection;
$("select-all").onchange = () => {
  for (const input of images.list.querySelectorAll("input")) input.checked = $("select-all").checked;
  showSelection();
};
$("selection-label").onclick = () => moveImages(tickedIn(images.list));
$("selection-remove").onclick = () => {
  removeImages(tickedIn(images.list));
  $("selection-remove").disabled = true;
};

const nextClass = onlyTheLatest();

async function showClass(label) {
  const signal = nextClass();
  $("class-name").textContent = label || "Images with no label";
  if (label === shownLabel) {
    images.load();
  } else {
    shownLabel = label;
    $("class-record").hidden = $("selection").hidden = true;
    $("class-facts").textContent = "";
    images.nodes.clear();
    images.restart();
  }
  if (!label) return;
  const found = await get(pathOf("classes", label), signal).catch((error) => error);
  if (signal.aborted) return;
  $("class-record").hidden = !found.label;
  if (!found.label) {
    $("class-facts").textContent = found instanceof Unanswered ? found.message : "No class has this label now.";
  } else if (found.label !== label) {
    location.replace(classLink(found.label));
  } else {
    shownClass = found;
    const formerly = found.former_labels.length ? `. Formerly ${found.former_labels.join(", ")}` : "";
    $("class-facts").textContent = `${counted(found.count, "image")}${formerly}.`;
    $("class-remove").hidden = !found.count;
    showColumns($("class-columns"), found.meta);
  }
}

$("class-rename").onclick = async () => {
  const own = shownLabel;
  const label = await askForLabel("Rename, or merge into another class", { own });
  const undone = () => location.hash === classLink(label) && location.replace(classLink(own));
  if (label) change("Renaming", pathOf("classes", own), { method: "PATCH", body: { label } }, { undone });
};
$("class-remove").onclick = () => change("Removing", pathOf("classes", shownLabel), { method: "DELETE" });

function columnField(name = "", value = "") {
  const input = (label, text) => element("input", { value: text, ariaLabel: label, placeholder: label, maxLength: 256 });
  const column = Object.assign(input("Column", name), { readOnly: Boolean(name) });
  const cell = input(name || "Value", value);
  cell.oninput = () => (column.required = Boolean(cell.value));
  return element("div", { className: "pair" }, column, cell);
}

$("another-column").onclick = () => $("column-fields").append(columnField());
$("class-edit").onclick = async () => {
  const { label, meta: before } = shownClass;
  $("column-fields").replaceChildren(...Object.entries(before).map((pair) => columnField(...pair)), columnField());
  if ((await showDialog($("columns-dialog"))) !== "save") return;
  // Only what was edited is sent, so that a colleague's change to another column stays.
  const pairs = [...$("column-fields").children].map(({ children }) => [...children].map((input) => input.value.trim()));
  const meta = Object.fromEntries(pairs.filter(([name, value]) => name && value !== (before[name] ?? "")));
  change("Saving the columns", pathOf("classes", label), { method: "PATCH", body: { meta } });
};

const MOST_IN_A_GROUP = 24;
let keepsQueries = false;

function reviewGroup(group) {
  const shown = group.slice(0, MOST_IN_A_GROUP);
  const pictures = element("ul", { className: "cards" }, shown.map(({ id, label, probability, time }) => {
    const note = `${label ?? "No guess"} ${percent(probability)}, ${new Date(time).toLocaleDateString()}`;
    return element("li", {}, element("label", { className: "card" }, thumbnail(pathOf("queries", id)), quiet(note), tick(id, note, true)));
  }));
  const node = element("li", { className: "group" }, element("h3", {}, counted(group.length, "query", "queries")), pictures);
  async function act(what, path, extra, words) {
    const ids = tickedIn(pictures);
    if (!ids.length) return notify("Tick at least one query.", "failed");
    node.inert = true;
    await change(what, `queries/${path}`, { method: "POST", body: { ids, ...extra } }, words?.(ids));
    node.inert = false;
  }
  const teach = (label) => label && act(`Adding as ${label}`, "label", { label });
  const dismiss = () => act("Dismissing", "dismiss", {}, (ids) => ({
    done: `Dismissed ${counted(ids.length, "query", "queries")}`,
    reverse: () => change("Undoing", "queries/restore", { method: "POST", body: { ids } }, { done: "They are back on the list" }),
  }));
  const guess = shown.reduce((best, each) => (each.probability > best.probability ? each : best)).label;
  const other = button(guess ? "Something else…" : "Label…", async () => teach(await askForLabel("What do they show?")));
  node.append(element("div", { className: "buttons" }, guess && button(["It is ", named(guess)], () => teach(guess), "primary"), other, button("Dismiss", dismiss)));
  return node;
}

const groups = new Listing($("groups"), "", {
  fetch: byOffset("queries", "groups"),
  build: reviewGroup,
  empty: () => (keepsQueries ? "There is nothing to review." : "This server keeps no queries. Start it with --keep-queries DAYS."),
});

const changes = new Listing($("changes"), "rows", {
  fetch: byOffset("history", "changes"),
  build({ id, time, origin, action, description, undone, undoes }) {
    const words = element("span", {}, element(undone ? "s" : "span", {}, description), quiet(`${new Date(time).toLocaleString()} · ${origin}`));
    const isOfTheModel = ["rebuild", "retrain", "rollback"].includes(action);
    const end = undone ? quiet("undone") : isOfTheModel ? quiet("by command") : button(undoes ? "Redo" : "Undo", () => undo(id));
    return element("li", { className: "row" }, words, end);
  },
  empty: () => "Nothing has changed in the last 30 days.",
});
