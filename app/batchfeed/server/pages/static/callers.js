// The cards about those who call a queue: its producers, its consumers, and whoever waits.

import { bar } from "./charts.js";
import { el } from "./dom.js";
import { card, failure, more, table, who } from "./parts.js";
import { count, percent, some, span, visible } from "./words.js";

export function producers(queue) {
  const state = (each) => {
    if (each.error !== null) return failure(each.error);
    if (each.finished) return el("span.faint", "finished");
    if (each.idle_seconds === null) return el("span.faint", "not seen lately");
    return each.idle_seconds < 2 ? "sending" : `silent for ${span(each.idle_seconds)}`;
  };
  const rows = queue.producers.map((each) => [who(each.id), count(each.records), state(each)]);
  const list = rows.length
    ? table(["Producer", ">Records", "State"], rows)
    : el("p.faint", "None with a name, and none lately.");
  return card("producers", "Producers", list, more(rows.length, queue.producer_count));
}

const replicaOf = ({ replica }) => (replica === undefined ? "" : `, replica ${replica}`);

function lag({ lag, lag_seconds, is_slow }, worst) {
  if (lag_seconds >= 0.5)
    return el("span.lag", `${some(lag, "step")}, ${span(lag_seconds)}`, bar(lag_seconds / worst, "short"));
  return is_slow ? el("span.pill.warn", "Slow") : el("span.faint", lag ? some(lag, "step") : "in step");
}

function lastSeen({ idle_seconds, has_left }) {
  if (idle_seconds === null) return el("span.faint", "not lately");
  return has_left ? `left ${span(idle_seconds)} ago` : idle_seconds < 2 ? "now" : `${span(idle_seconds)} ago`;
}

export function consumers(queue) {
  const rows = queue.consumers.flatMap((consumer) => {
    const worst = Math.max(2, ...consumer.ranks.map((rank) => rank.lag_seconds));
    return consumer.ranks.map((rank, index) => [
      index === 0 && who(consumer.id),
      index === 0 && count(consumer.held),
      `${rank.rank}/${consumer.world_size}${replicaOf(rank)}`,
      count(rank.acked),
      lastSeen(rank),
      consumer.ranks.length > 1 && lag(rank, worst),
    ]);
  });
  const headings = ["Consumer", ">Held", ">Rank", ">Step", "Seen", "Lag"];
  const list = rows.length ? table(headings, rows) : el("p.faint", "None.");
  return card("consumers", "Consumers", list, more(queue.consumers.length, queue.consumer_count));
}

export function loops(queue) {
  const rows = queue.consumers.flatMap((consumer) =>
    consumer.ranks
      .filter((rank) => rank.loop)
      .map(({ rank, replica, is_slow, loop }) => [
        who(consumer.id),
        el(is_slow ? "span.pill.warn" : "span", `${rank}${replicaOf({ replica })}`),
        loop.stuck_seconds ? `none for ${span(loop.stuck_seconds)}` : (loop.steps / loop.seconds).toFixed(1),
        percent(loop.data_share),
        consumer.ranks.length > 1 ? percent(loop.peer_share) : "–",
        percent(loop.cpu_share),
        loop.place && [el("code", visible(loop.place)), el("span.faint", ` ${percent(loop.place_share)}`)],
      ]),
  );
  const headings = ["Consumer", ">Rank", ">Steps /s", ">Waits for data", ">Waits for ranks", ">CPU", "Most often at"];
  return rows.length > 0 && card("loops", "Where the training loops' time goes", table(headings, rows));
}

export function waiters(queue) {
  const all =
    queue.this_server.waiting_trainers + queue.this_server.waiting_producers + (queue.pacing?.waiting_workers ?? 0);
  const rows = queue.waiters.map((each) => [each.operation, who(each.id), span(each.seconds), visible(each.reason)]);
  const list = rows.length ? table(["Call", "Who", ">For", "Why"], rows) : el("p.faint", "Nobody, right now.");
  return card("waiters", "Who waits", list, more(rows.length, all));
}
