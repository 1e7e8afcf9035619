// The token lives only as long as the tab. Servers under different prefixes of one host do not get each other's.

import { el } from "./dom.js";

const KEY = `batchfeed.token ${new URL(".", location).pathname}`;
let asking = null;

export const currentToken = () => sessionStorage.getItem(KEY);

// The page starts again with nothing on it, and asks for a token.
export function signOut() {
  sessionStorage.removeItem(KEY);
  location.reload();
}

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
      sessionStorage.setItem(KEY, input.value.trim());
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
