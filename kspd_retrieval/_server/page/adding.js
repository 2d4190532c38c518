// Adds many photographs, one after another, and shows what became of each.

let uploads = [];
let batchLabel = null;  // With "", they get none. With null, nobody has chosen yet.

const waiting = () => uploads.filter(({ state }) => state === "waiting" || state === "failed");

function showUploads() {
  const count = (state) => uploads.filter((upload) => upload.state === state).length;
  const [sending, done, failed] = ["sending", "done", "failed"].map(count);
  $("add-label").replaceChildren(...(batchLabel === null ? ["Choose their label…"] : ["Label: ", named(batchLabel || "none")]));
  $("add-start").textContent = failed && !count("waiting") ? `Try ${failed} again` : `Add ${counted(waiting().length, "photograph")}`;
  $("add-start").hidden = !waiting().length || sending > 0;
  $("add-clear").hidden = !uploads.length || sending > 0;
  Object.assign($("add-progress"), { hidden: !sending, max: sending + done + failed, value: done + failed });
  const counts = [done && `${done} saved`, failed && `${failed} failed`, sending && `${sending} to go`].filter(Boolean);
  setState($("add-state"), counts.join(", "), sending > 0);
}

function setUpload(upload, state, text, action) {
  upload.state = state;
  const outcome = element("span", { className: state === "failed" ? "bad" : "quiet" }, text);
  upload.node.replaceChildren(...[element("span", {}, named(upload.file.name), outcome), action].filter(Boolean));
  showUploads();
}

/** `found` is as from `droppedFiles`. They join a list only while that is still to be sent. */
function listUploads(found, label) {
  if (!uploads.some(({ state }) => state === "waiting" || state === "sending")) {
    uploads = [];
    $("uploads").replaceChildren();
  }
  for (const { file, folder } of found) {
    const upload = { file, label: label ?? folder, node: element("li", { className: "row" }) };
    uploads.push(upload);
    $("uploads").append(upload.node);
    setUpload(upload, "waiting", upload.label ? `To be added as ${upload.label}` : "Waiting");
  }
  location.hash = "add";
}

async function sendUpload(upload) {
  upload.label ??= batchLabel;
  setUpload(upload, "sending", "In the queue…");
  const { changes, error } = await send(async () => {
    setUpload(upload, "sending", "Sending…");
    const { image } = await small(await upright(upload.file));
    // A folder that is named like a class, but for its case, is that class.
    const [alike] = upload.label ? (await get(`classes?${new URLSearchParams({ search: upload.label, limit: 1 })}`)).classes : [];
    const label = alike?.label.toLowerCase() === upload.label.toLowerCase() && upload.label !== batchLabel ? alike.label : upload.label;
    return ["images", { method: "POST", body: form({ image, label }) }];
  });
  if (error) return setUpload(upload, "failed", error);
  const back = async () => (await undo(changes[0].id)).error || setUpload(upload, "undone", "Undone.");
  setUpload(upload, "done", `${changes[0].description}.`, button("Undo", back));
}

async function chooseBatchLabel() {
  const label = await askForLabel("What do they show?", { orNone: true });
  if (label !== null) batchLabel = label;
  showUploads();
  return label !== null;
}

async function startUploads() {
  if (batchLabel === null && waiting().some(({ label }) => label === undefined) && !(await chooseBatchLabel())) return;
  const sent = waiting().map(sendUpload);
  await Promise.all(sent);
  batchLabel = null;  // The next photographs may show something else.
  showUploads();
  const failed = uploads.filter(({ state }) => state === "failed").length;
  if (failed && location.hash !== "#add") notify(`${counted(failed, "photograph")} could not be added. See Add.`, "failed");
  indexChanged();
}

/** Lets the user choose files. With a label they are added at once. */
function chooseUploads(label) {
  $("add-files").onchange = ({ target }) => {
    listUploads([...target.files].map((file) => ({ file })), label);
    target.value = "";
    if (label) startUploads();
  };
  $("add-files").click();
}

$("add-choose").onclick = () => chooseUploads();
$("class-add").onclick = () => chooseUploads(shownLabel);
$("add-label").onclick = chooseBatchLabel;
$("add-start").onclick = startUploads;
$("add-clear").onclick = () => {
  uploads = [];
  batchLabel = null;
  $("uploads").replaceChildren();
  showUploads();
};
