// One queue in detail: its verdict and figures, and the other cards in their order.

import * as callers from "./callers.js";
import * as charts from "./charts.js";
import { el } from "./dom.js";
import { CHART_SECONDS, ratesOf } from "./history.js";
import * as inputs from "./inputs.js";
import { pacing } from "./pacing.js";
import { card, failure, link, pill, placeOf, table, who } from "./parts.js";
import { count, percent, size, visible } from "./words.js";

const COMPONENTS_SHOWN = 12;

export function unreadable(place, problem) {
  const [container, , subscription] = place.split("/");
  if (problem.status !== 403) return card("empty", `There is no ${subscription ? "subscription" : "queue"} ${place}`);
  const button = el("button.primary", { type: "button", "data-action": "sign-out" }, "Use another token");
  return card("empty", `Your token may not see the container ${container}`, button);
}

export function details(queue, sources, mixes) {
  return [
    title(queue),
    el(`div.verdict.${queue.tone}`, el("b", queue.headline), el("p", visible(afterHeadline(queue)))),
    queue.error !== null &&
      !queue.verdict.includes(queue.error) &&
      card("error", "The error in full", el("p", failure(queue.error))),
    subscriptions(queue),
    tiles(queue),
    pacing(queue),
    callers.loops(queue),
    el("div.pair", rates(queue), lengths(queue)),
    el("div.pair", callers.producers(queue), callers.consumers(queue)),
    callers.waiters(queue),
    inputs.sources(queue, sources),
    inputs.mixes(queue, mixes),
  ];
}

// A verdict stands alone in a terminal, and so may begin with its headline.
function afterHeadline({ headline, verdict }) {
  const rest = verdict.startsWith(`${headline}: `) ? verdict.slice(headline.length + 2) : verdict;
  return rest[0].toUpperCase() + rest.slice(1);
}

function title({ name, container, kind, closed, spec }) {
  const durable = spec.durable === false ? "not durable" : spec.durable && "durable";
  const traits = [container, kind, durable, closed ? "closed" : "open"].filter(Boolean).join(" · ");
  const shape = (each) => (each.shape?.length === 0 ? "" : ` [${each.shape?.join(", ") ?? "any"}]`);
  const chip = (each) => el("code", `${visible(each.name)}: ${each.dtype}${shape(each)}`);
  const hidden = spec.components.length - COMPONENTS_SHOWN;
  const chips = [
    spec.components.slice(0, COMPONENTS_SHOWN).map(chip),
    hidden > 0 && el("span.faint", `and ${count(hidden)} more`),
  ];
  return el("div.title", el("h1", name), el("span.faint", traits), el("div.chips", chips));
}

function subscriptions(queue) {
  if (!queue.subscriptions) return null;
  const name = (id) => id || "(default)";
  const rows = queue.subscriptions.map((each) => [
    each.id ? link(`${placeOf(queue)}/${each.id}`, each.id) : who(name(each.id)),
    count(each.size),
    count(each.held),
    `${count(each.epoch + 1)} of ${each.epochs ?? "∞"}`,
    count(each.delivery_rate),
    pill(each),
  ]);
  const keys = queue.subscriptions.map((each) => name(each.id));
  const list = table(["Subscription", ">Ready", ">Held", ">Epoch", ">Out /s", "Cause"], rows, keys);
  const shown = el("p.faint", "The trainers' figures below are those of ", who(name(queue.subscription)), ".");
  return card("subscriptions", "Subscriptions", list, shown);
}

function tiles(queue) {
  const here = queue.this_server;
  const tile = (name, title, value, bar, note) =>
    el(`div.card.tile.${name}`, el("h2", title), el("strong", value), bar, el("span.faint", note));
  const bounds = [
    queue.min_after_dequeue > 0 && `floor ${count(queue.min_after_dequeue)}`,
    queue.default_floor !== null && `default floor ${count(queue.default_floor)}`,
    queue.capacity ? `capacity ${count(queue.capacity)}` : "no capacity set",
    `${count(queue.held)} held`,
  ];
  const efficiency = here.padding_efficiency;
  return el(
    "div.tiles",
    tile("fill", "Ready", count(queue.size), charts.fill(queue), bounds.filter(Boolean).join(" · ")),
    tile(
      "bytes",
      "Bytes",
      size(queue.bytes),
      queue.max_bytes && charts.bar(queue.bytes / queue.max_bytes),
      queue.max_bytes ? `of ${size(queue.max_bytes)}` : "no limit of its own",
    ),
    tile(
      "starved",
      "Trainers starved",
      percent(here.starved_share),
      charts.bar(here.starved_share, "short"),
      `${count(here.waiting_trainers)} waiting now`,
    ),
    tile(
      "blocked",
      "Producers blocked",
      percent(here.blocked_share),
      charts.bar(here.blocked_share),
      `${count(here.waiting_producers)} waiting now`,
    ),
    tile(
      "padding",
      "Padding efficiency",
      efficiency === null ? "–" : percent(efficiency),
      charts.bar(efficiency ?? 0),
      efficiency === null ? "no padded batch yet" : "real elements",
    ),
  );
}

function rates(queue) {
  const { enqueued, acknowledged, returned, truncated = 0, skipped } = queue.counters;
  const legend = el(
    "span.legend",
    el("span.enqueued", `${count(queue.enqueue_rate)} in`),
    el("span.delivered", `${count(queue.delivery_rate)} out`),
  );
  const again = returned + queue.this_server.resent;
  const kept = queue.kept ? ` (${count(queue.kept)} kept for going back)` : "";
  const totals = `${count(enqueued)} enqueued · ${count(acknowledged)} acknowledged${kept} · ${count(again)} redelivered`;
  return card(
    "rates",
    ["Records a second", legend],
    charts.rates(ratesOf(queue), CHART_SECONDS),
    el("p.faint", totals),
    truncated + skipped > 0 && el("p.faint", `Too long: ${count(truncated)} truncated · ${count(skipped)} skipped`),
  );
}

function lengths(queue) {
  const each = queue.lengths.map((sample) => {
    const about = sample.counts.reduce((sum, records) => sum + records) < sample.records ? "about " : "";
    const facts = `min ${count(sample.min)} · median ${about}${count(sample.median)} · max ${count(sample.max)}`;
    const caption = el(
      "figcaption.spread",
      who(visible(sample.component)),
      el("span.faint", facts, sample.unit === "bytes" && " bytes"),
    );
    return el(
      "figure",
      caption,
      sample.min < sample.max ? charts.histogram(sample) : el("p.faint", "All are equally long."),
    );
  });
  const why = queue.counters.enqueued
    ? "No record with a length that varies has been here since the queue was loaded."
    : "No records yet.";
  return card("lengths", "Lengths", each.length ? el("div.figures", each) : el("p.faint", why));
}
