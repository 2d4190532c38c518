// Starts the page: shows the view that the address names, and the size of the index.

async function showSize() {
  try {
    const { count, labels } = await callForJson("info");
    const sizes = [counted(count, "image", "images"), counted(labels, "class", "classes")];
    $("size").textContent = sizes.join(", ");
  } catch (error) {
    $("size").textContent = error.message;
  }
}

function showView() {
  takeTokenFromLink();
  const browsing = location.hash.startsWith("#classes");
  $("search-view").hidden = browsing;
  $("classes-view").hidden = !browsing;
  $("to-search").ariaCurrent = browsing ? null : "page";
  $("to-classes").ariaCurrent = browsing ? "page" : null;
  browse();
  if (browsing) $("browsing").focus();
}

setState($("search-state"), "The answer will show here.");
window.onhashchange = showView;
document.addEventListener("indexchange", showSize);
showView();
showSize();
