// The list of queues: the troubled ones, and then the others by container.

import { fill } from "./charts.js";
import { el } from "./dom.js";
import { pill, placeOf } from "./parts.js";
import { count, short } from "./words.js";

const isTroubled = (queue) => ["warn", "bad"].includes(queue.tone);

function entry(queue, isChosen, namesContainer) {
  return el(
    "a.entry",
    { href: `#${placeOf(queue)}`, "data-key": placeOf(queue), "aria-current": isChosen ? "true" : null },
    el(
      "div.spread",
      el("span", namesContainer && el("span.faint", `${queue.container}/`), el("b", queue.name)),
      pill(queue),
    ),
    fill(queue),
    el(
      "div.spread.faint",
      el("span", `${short(queue.size)} ready`),
      el("span", `${short(queue.enqueue_rate)} in · ${short(queue.delivery_rate)} out /s`),
    ),
  );
}

// The queue on screen has an entry even if it is beyond the listed ones, unless a filter is set.
export function queueList(status, shown, isFiltered) {
  const isShown = (queue) => Boolean(shown) && placeOf(queue) === placeOf(shown);
  const queues = status.queues.concat(shown && !isFiltered && !status.queues.some(isShown) ? [shown] : []);
  const groupOf = (queue) => queue && (isTroubled(queue) ? "Troubled" : `In ${queue.container}`);
  const entries = queues.map((queue, index) => [
    groupOf(queue) !== groupOf(queues[index - 1]) && el("h3", groupOf(queue)),
    entry(queue, isShown(queue), isTroubled(queue) && status.containers.length > 1),
  ]);
  const hidden = status.queue_count - queues.length;
  if (isFiltered && !queues.length) return el("p.faint", "No queue matches the filter.");
  return [entries, hidden > 0 && el("p.faint", `and ${count(hidden)} more; use the filter to find them`)];
}
