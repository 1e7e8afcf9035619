// Calls to the server. A token lives only as long as the tab, and travels only in a header.

import { el } from "./dom.js";

const TOKEN = "batchfeed.token";
const TIMEOUT_MS = 15000;
let asking = null;

export class Problem extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

// Paths are relative, so that the pages work under a proxy's prefix. A refused token is asked for again.
async function get(path) {
  for (;;) {
    const token = sessionStorage.getItem(TOKEN);
    const headers = token ? { authorization: `Bearer ${token}` } : {};
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    const response = await fetch(`.${path}`, { headers, signal, cache: "no-store" });
    if (response.status !== 401) return response;
    if (token === sessionStorage.getItem(TOKEN)) await askForToken(token && "The server does not know that token.");
  }
}

export async function read(path, query = {}) {
  const response = await get(`${path}?${new URLSearchParams(query)}`).catch(() => {
    throw new Problem(0, "The server does not answer.");
  });
  if (response.ok) return response.json();
  const problem = await response.json().catch(() => ({}));
  throw new Problem(response.status, problem.detail ?? `The server answered ${response.status}.`);
}

export const currentToken = () => sessionStorage.getItem(TOKEN);

export function askForToken(complaint) {
  asking ??= new Promise((resolve) => {
    const input = el("input", { type: "password", id: "token", required: "", pattern: "[ -~]+", autocomplete: "off" });
    const form = el(
      "form",
      el("h2", "This server needs a token"),
      el("p.faint", "It is kept until you close this tab."),
      complaint && el("p.complaint", complaint),
      el("label", { for: "token" }, "Token"),
      input,
      el("button.primary", "Continue"),
    );
    const dialog = el("dialog", form);
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      sessionStorage.setItem(TOKEN, input.value.trim());
      dialog.remove();
      asking = null;
      resolve();
    });
    dialog.addEventListener("close", () => dialog.isConnected && dialog.showModal());
    document.body.append(dialog);
    dialog.showModal();
  });
  return asking;
}
