// Calls to the server. The page's scripts are joined into one module, so they share their names.

const $ = (id) => document.getElementById(id);

let tokenPrompt = null;

/** Keeps a token that came in the link, and takes it out of the address bar. */
function takeTokenFromLink() {
  if (!location.hash.startsWith("#token=")) return;
  sessionStorage.setItem("token", decodeURIComponent(location.hash.slice("#token=".length)));
  history.replaceState(null, "", location.pathname);
}

/** Resolves to whether the user gave one. Requests that are refused together share one prompt. */
function askForToken() {
  tokenPrompt ??= new Promise((resolve) => {
    const dialog = $("token-dialog");
    $("token-error").textContent = sessionStorage.getItem("token") ? "The server refused the last token." : "";
    $("token").value = dialog.returnValue = "";
    dialog.onclose = () => {
      if (dialog.returnValue) sessionStorage.setItem("token", $("token").value.trim().split("#token=").pop());
      tokenPrompt = null;
      resolve(Boolean(dialog.returnValue));
    };
    dialog.showModal();
  });
  return tokenPrompt;
}

/** `fetch`, with the token. It throws an error whose message can be shown as it is. */
async function call(path, options = {}) {
  for (;;) {
    const token = sessionStorage.getItem("token");
    const headers = { ...options.headers, ...(token && { Authorization: `Bearer ${token}` }) };
    const response = await fetch(`v1/${path}`, { ...options, headers }).catch(() => {
      throw new Error("The server does not answer. Check that it is running, and try again.");
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const refusal = await response.json().catch(() => ({}));
      throw new Error(refusal.detail ?? `The server failed, with the status ${response.status}. Try again.`);
    }
    const hasNewToken = token !== sessionStorage.getItem("token") || (await askForToken());
    if (!hasNewToken) throw new Error("That needs the server's token.");
  }
}

async function callForJson(path, options) {
  return (await call(path, options)).json();
}

/** Sends the fields that have a value as a form. */
function post(path, fields, signal) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) if (value) body.append(name, value);
  return callForJson(path, { method: "POST", body, signal });
}

function imagePath(id) {
  return `images/${encodeURIComponent(id)}`;
}
