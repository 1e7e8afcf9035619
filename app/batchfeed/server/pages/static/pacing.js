// The cards of a paced queue: its versions and lags, and its open tickets.

import { histogram } from "./charts.js";
import { el } from "./dom.js";
import { card, more, table, who } from "./parts.js";
import { count, some, span } from "./words.js";

function versions({ spec, published, next_update, ready, stored, dropped, lags }) {
  const terms = `${some(spec.groups_per_version, "group")} a version · max lag ${spec.max_lag} · ${spec.too_stale} if too stale`;
  const figures = [published, next_update, ready, stored, dropped].map(count);
  const most = lags.length - 1;
  const chart = histogram({ counts: lags, start: 0, width: 1, p99: most, max: most }, "lags", "dealt");
  return card(
    "pacing",
    ["Pacing", el("span.faint", terms)],
    table([">Published", ">Next update", ">Groups ready", ">Stored", ">Dropped"], [figures]),
    lags.some(Boolean)
      ? el("figure", el("figcaption.faint", "Groups dealt at each lag"), chart)
      : el("p.faint", "No group is dealt yet."),
  );
}

function tickets({ oldest_tickets, open_tickets, passed_tickets, discarded, expired }) {
  const rows = oldest_tickets.map((each) => [
    who(each.key),
    count(each.version),
    span(each.seconds),
    who(each.worker),
    who(each.via),
  ]);
  const counts = `${count(open_tickets)} open · ${count(passed_tickets)} passed on · ${count(discarded)} discarded · ${count(expired)} expired`;
  const list = rows.length
    ? table(["Oldest", ">Version", ">Open for", "Worker", "Via"], rows)
    : el("p.faint", "None is open.");
  return card("tickets", ["Tickets", el("span.faint", counts)], list, more(rows.length, open_tickets));
}

export const pacing = (queue) =>
  queue.pacing && el("div.pair", { "data-key": "paced" }, versions(queue.pacing), tickets(queue.pacing));
