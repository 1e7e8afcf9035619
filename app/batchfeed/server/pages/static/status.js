// Keeps the status page up to date. Only the chosen queue is asked about in detail, and a hidden tab asks nothing.

import { Problem, read, readOfQueue } from "./api.js";
import { details, unreadable } from "./details.js";
import { byId, update } from "./dom.js";
import { copy, guide } from "./guide.js";
import { queueList } from "./list.js";
import { placeOf } from "./parts.js";
import { follow, lookAgain } from "./peek.js";
import { askForToken, currentToken, signOut } from "./token.js";
import { count } from "./words.js";

const PAUSE_MS = 1000;
const GUIDE = "#start";
// A container, a queue and perhaps a subscription.
const PLACE = /^#[A-Za-z0-9][\w.-]*(\/[A-Za-z0-9][\w.-]*){1,2}$/;
const ACTIONS = { copy, "look-again": lookAgain, "sign-out": signOut };

let hurry = () => {};

// The address always names what is on screen, so that a copy of it opens the same.
function chosenPlace(status) {
  if (!PLACE.test(location.hash) && location.hash !== GUIDE && status.queues.length) {
    const busy = !status.troubled_count && status.queues.find((queue) => queue.delivery_rate);
    history.replaceState(null, "", `#${placeOf(busy || status.queues[0])}`);
  }
  return PLACE.test(location.hash) ? location.hash.slice(1) : null;
}

// The queue, unless it cannot be read, and what to show.
async function viewOf(place) {
  const [container, name, subscription] = place.split("/");
  try {
    const [queue, { sources }, { mixes }] = await Promise.all([
      readOfQueue({ container, name, subscription }, "status"),
      read("/v1/sources", { container }),
      read("/v1/mixes", { container }),
    ]);
    return [queue, details(queue, sources, mixes)];
  } catch (problem) {
    if (![400, 403, 404].includes(problem.status)) throw problem;
    return [null, unreadable(place, problem)];
  }
}

const chosenEntry = () => document.querySelector(".entry[aria-current]");

function isInView(entry) {
  const { x, y, width, height } = entry.getBoundingClientRect();
  return entry.contains(document.elementFromPoint(x + width / 2, y + height / 2));
}

// The chosen entry comes into view, and stays there as the list changes, until the user scrolls away from it.
function showList(entries) {
  const before = chosenEntry();
  const wasInView = before && isInView(before);
  update(byId("queues"), entries);
  const chosen = chosenEntry();
  if (chosen && (chosen !== before || (wasInView && !isInView(chosen))))
    chosen.scrollIntoView({ block: "nearest", inline: "nearest" });
}

async function refresh() {
  const filter = { match: byId("match").value.trim(), troubled: byId("troubled").checked };
  const status = await read("/v1/status", filter);
  const place = chosenPlace(status);
  const [queue, view] = place ? await viewOf(place) : [null, guide(status)];
  byId("version").textContent = status.version;
  byId("sign-out").hidden = !currentToken();
  byId("troubled-count").textContent = count(status.troubled_count);
  byId("troubled-count").className = `pill ${status.troubled_count ? "warn" : "plain"}`;
  document.title = `${status.troubled_count ? `(${status.troubled_count}) ` : ""}${queue ? `${queue.name} · ` : ""}batchfeed`;
  update(byId("details"), view);
  showList(queueList(status, queue, filter.match || filter.troubled));
  await follow(queue);
}

function showProblem(text) {
  byId("problem").hidden = !text;
  byId("problem").textContent = text ?? "";
  byId("layout").classList.toggle("stale", Boolean(text));
}

async function keepFresh() {
  for (;;) {
    const hurried = new Promise((resolve) => (hurry = resolve));
    try {
      if (!document.hidden) await refresh();
      showProblem(null);
    } catch (problem) {
      if (!(problem instanceof Problem)) console.error(problem);
      if (problem.status === 403 && currentToken()) {
        await askForToken(problem.message);
        continue;
      }
      showProblem(`${problem.message} Trying again.`);
    }
    await Promise.race([hurried, new Promise((resolve) => setTimeout(resolve, PAUSE_MS))]);
  }
}

addEventListener(
  "late",
  () => byId("problem").hidden && showProblem("The server does not answer. These figures are old."),
);
addEventListener("hashchange", () => hurry());
document.addEventListener("visibilitychange", () => hurry());
document.querySelector("aside").addEventListener("input", () => hurry());
document.addEventListener("click", ({ target }) => {
  // Whoever is using the commands keeps them on screen, though the first one makes a queue to show.
  if (target.closest(".empty ol")) history.replaceState(null, "", GUIDE);
  ACTIONS[target.dataset.action]?.(target);
});
keepFresh();
