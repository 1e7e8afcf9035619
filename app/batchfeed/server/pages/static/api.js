// Calls to the server. A token travels only in a header.

import { askForToken, currentToken } from "./token.js";

const LATE_MS = 2000;
const TIMEOUT_MS = 15000;

// With a prefix, if a proxy adds one.
export const SERVER = new URL(".", location).href.replace(/\/$/, "");

export class Problem extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

// The window gets the event "late" if the answer is. A refused token is asked for again.
async function get(path) {
  for (;;) {
    const token = currentToken();
    const headers = token ? { authorization: `Bearer ${token}` } : {};
    const late = setTimeout(() => dispatchEvent(new Event("late")), LATE_MS);
    const options = { headers, signal: AbortSignal.timeout(TIMEOUT_MS), cache: "no-store" };
    const response = await fetch(`.${path}`, options).finally(() => clearTimeout(late));
    if (response.status !== 401) return response;
    if (token === currentToken()) await askForToken(token && "The server does not know that token.");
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

export const readOfQueue = ({ container, name, subscription }, route) =>
  read(`/v1/queues/${name}/${route}`, subscription ? { container, subscription } : { container });
