// Starts the page: shows the view that the address names, and hands it the files that the user brings.

const scrollOf = new Map();
let route = null;

const views = {
  search: refreshShelf,
  classes: () => classes.load(),
  class: showClass,
  add: showUploads,
  review: () => groups.load(),
  history: () => changes.load(),
};

function showView() {
  if (location.hash.startsWith("#token=")) {
    storeToken(location.hash);
    history.replaceState(null, "", location.pathname);
    showSession();
  }
  const [, given, rest = ""] = location.hash.match(/^#?([^/]*)(?:\/(.*))?/);
  const name = given === "unlabelled" ? "class" : Object.hasOwn(views, given) ? given : "search";
  if (route?.hash !== location.hash) {
    if (route) scrollOf.set(route.hash, route.view.scrollTop);
    route = { hash: location.hash, name, view: $(`${name}-view`), label: new URLSearchParams(`l=${rest}`).get("l") };
    for (const view of document.querySelectorAll(".view")) view.hidden = view !== route.view;
    const tab = name === "class" ? "#classes" : `#${name}`;
    for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === tab ? "page" : null;
    route.view.scrollTop = scrollOf.get(route.hash) ?? 0;
    document.body.dataset.view = name;
  }
  views[name](route.label);
}

async function showSession() {
  const session = await get("session").catch(() => null);
  if (session) document.body.dataset.may = session.may;
  keepsQueries = session?.keeps_queries;
  const isIn = Boolean(storedToken()) && session?.may === "change";
  $("sign").hidden = false;
  $("sign").textContent = isIn ? "Sign out" : "Sign in";
  $("sign").onclick = isIn ? () => (localStorage.removeItem(TOKEN_KEY), location.reload()) : () => askForToken(false);
}

/** One photograph is a query, except where the user is adding. Several are added. */
function useFiles(found) {
  const isAdding = route.name === "add" || (route.name === "class" && route.label);
  if (!found.length) notify("That has no files. Save the picture, or copy it and paste it here.", "failed");
  else if (found.length === 1 && !(mayTeach() && isAdding)) usePhoto(found[0].file);
  else if (mayTeach()) listUploads(found, route.name === "class" && route.label ? route.label : undefined);
  else notify("Search with one photograph at a time. Adding several needs the token.", "failed");
}

const loose = (files) => [...files].map((file) => ({ file }));

$("file").onchange = $("camera").onchange = ({ target }) => {
  if (target.files.length) useFiles(loose(target.files));
  target.value = "";  // Otherwise the same file could not be chosen twice.
};
document.addEventListener("paste", ({ clipboardData }) => clipboardData.files.length && useFiles(loose(clipboardData.files)));
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.toggle("dropping", event.type === "dragover");
  if (event.type !== "drop") return;
  droppedFiles(event.dataTransfer).then(useFiles, () => notify("That folder cannot be read. Choose its files instead.", "failed"));
};

addEventListener("hashchange", showView);
document.addEventListener("indexchange", showView);
document.addEventListener("tokenchange", showSession);
const hasLink = location.hash.startsWith("#token=");
showView();
if (!hasLink) showSession();
