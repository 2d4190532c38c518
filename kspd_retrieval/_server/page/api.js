// Calls the server's API. The page's scripts are joined into one module, so they share one scope.

const $ = (id) => document.getElementById(id);
const TOKEN_KEY = `kspd token ${new URL(".", location).pathname}`;
const SECONDS_TO_WAIT = 60;
const LOGIN = "Something in front of the server wants a login. Reload this page.";

let tokenPrompt = null;

const storedToken = () => localStorage.getItem(TOKEN_KEY);

/** `text` is a token, or a link that ends in one. */
function storeToken(text) {
  const [, inLink] = text.split("#token=");
  let token = inLink ?? text;
  try {
    if (inLink) token = decodeURIComponent(inLink);
  } catch {}  // It has a bare percent sign.
  localStorage.setItem(TOKEN_KEY, token.replace(/[^ -~]/g, "").trim());
}

/** Resolves to whether the user entered a token. Concurrent requests share one prompt. */
function askForToken(wasRefused) {
  tokenPrompt ??= new Promise((resolve) => {
    const dialog = $("token-dialog");
    $("token-error").textContent = wasRefused ? "The server refused the last token." : "";
    $("token").value = dialog.returnValue = "";
    dialog.onclose = () => {
      if (dialog.returnValue) storeToken($("token").value);
      tokenPrompt = null;
      resolve(Boolean(dialog.returnValue));
      if (dialog.returnValue) document.dispatchEvent(new Event("tokenchange"));
    };
    dialog.showModal();
  });
  return tokenPrompt;
}

/** An error after which nobody knows whether the server did what was asked. */
class Unanswered extends Error {}

function errorFor(response, detail) {
  if (detail) return new Error(detail);
  if (response.ok || response.type === "opaqueredirect" || [401, 403, 407].includes(response.status)) return new Error(LOGIN);
  if (response.status === 413) return new Error("A proxy refused this file as too large. Save it as a JPEG first.");
  return new Unanswered(`The server does not answer: a proxy reports the status ${response.status}.`);
}

/** Resolves to the response and its whole body. */
async function exchange(path, { method, body, signal }, token) {
  const headers = { "X-Requested-With": "kspd", "X-KSPD-Token": token ?? "" };
  if (body && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const ending = new AbortController();
  signal?.addEventListener("abort", () => ending.abort());
  const timer = setTimeout(() => ending.abort(), 1000 * SECONDS_TO_WAIT);
  try {
    const response = await fetch(`v1/${path}`, { method, body, headers, signal: ending.signal, redirect: "manual" });
    const isJson = response.status !== 204 && response.headers.get("Content-Type")?.includes("json");
    return [response, await (isJson ? response.json() : response.blob())];
  } catch {
    throw new Unanswered(ending.signal.aborted ? "The server took too long." : "The server does not answer.");
  } finally {
    clearTimeout(timer);
  }
}

/**
 * Calls a path under /v1, and resolves to its JSON or its picture as `body`, and to the `changes` that it made.
 * A thrown error's message is fit to show the user.
 */
async function request(path, options = {}) {
  for (;;) {
    const token = storedToken();
    const [response, body] = await exchange(path, options, token);
    if (response.ok && !body.type?.includes("html")) {
      const changes = (response.headers.get("X-KSPD-Change")?.split(", ") ?? []).map((each) => each.split(" "));
      return { body, changes: changes.map(([id, words]) => ({ id, description: decodeURIComponent(words) })) };
    }
    if (response.status !== 401 || !body.detail) throw errorFor(response, body.detail);
    // Another request may have got a new token meanwhile. If so, try that one before asking.
    if (token === storedToken() && !(await askForToken(Boolean(token)))) throw new Error("That needs the server's token.");
  }
}

const get = async (path, signal) => (await request(path, { signal })).body;

/** Returns a form with those of the fields that have a value. */
function form(fields) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) {
    if (value) body.append(name, value);
  }
  return body;
}

const post = async (path, fields, signal) => (await request(path, { method: "POST", body: form(fields), signal })).body;
const pathOf = (kind, name) => `${kind}/${encodeURIComponent(name)}`;
