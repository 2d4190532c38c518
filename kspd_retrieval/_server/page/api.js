// Calls the server's API. The page's scripts are joined into one module, so they share one scope.

const $ = (id) => document.getElementById(id);

let tokenPrompt = null;

/** Keeps a token that came in the link, and takes it out of the address bar. */
function takeTokenFromLink() {
  if (!location.hash.startsWith("#token=")) return;
  sessionStorage.setItem("token", decodeURIComponent(location.hash.slice("#token=".length)));
  history.replaceState(null, "", location.pathname);
}

/** Resolves to whether the user entered a token. Concurrent requests share one prompt. */
function askForToken() {
  tokenPrompt ??= new Promise((resolve) => {
    const dialog = $("token-dialog");
    const wasRefused = Boolean(sessionStorage.getItem("token"));
    $("token-error").textContent = wasRefused ? "The server refused the last token." : "";
    $("token").value = "";
    dialog.returnValue = "";
    dialog.onclose = () => {
      if (dialog.returnValue) {
        // The user may paste the whole link that the server printed.
        const token = $("token").value.trim().split("#token=").pop();
        sessionStorage.setItem("token", token);
      }
      tokenPrompt = null;
      resolve(Boolean(dialog.returnValue));
    };
    dialog.showModal();
  });
  return tokenPrompt;
}

/** Fetches a path under /v1 with the token. A thrown error's message is fit to show the user. */
async function call(path, options = {}) {
  for (;;) {
    const token = sessionStorage.getItem("token");
    const headers = { ...options.headers };
    if (token) headers.Authorization = `Bearer ${token}`;
    const response = await fetch(`v1/${path}`, { ...options, headers }).catch(() => {
      throw new Error("The server does not answer. Check that it is running, and try again.");
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const refusal = await response.json().catch(() => ({}));
      const fallback = `The server failed, with the status ${response.status}. Try again.`;
      throw new Error(refusal.detail ?? fallback);
    }
    // Another request may have got a new token meanwhile. If so, try that one before asking.
    if (token !== sessionStorage.getItem("token")) continue;
    if (!(await askForToken())) throw new Error("That needs the server's token.");
  }
}

async function callForJson(path, options) {
  return (await call(path, options)).json();
}

/** Posts a form with those of the fields that have a value, and resolves to the JSON answer. */
function post(path, fields, signal) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) {
    if (value) body.append(name, value);
  }
  return callForJson(path, { method: "POST", body, signal });
}

function imagePath(id) {
  return `images/${encodeURIComponent(id)}`;
}
