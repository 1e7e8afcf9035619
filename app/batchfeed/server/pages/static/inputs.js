// The cards about what the server itself puts into a queue: sources and mixes.

import { bar } from "./charts.js";
import { el } from "./dom.js";
import { card, failure, link, more, table, who } from "./parts.js";
import { count, percent, size, visible } from "./words.js";

const MOST_SHOWN = 20;

const share = (part) => el("span.lag", percent(part), bar(part));

export function sources(queue, all) {
  const own = all.filter((source) => source.spec.queue === queue.name);
  const rows = own
    .slice(0, MOST_SHOWN)
    .map((each) => [
      who(each.name),
      el(each.error ? "span.complaint" : "span", each.state),
      each.bytes_total ? share(each.bytes_read / each.bytes_total) : size(each.bytes_read),
      `${count(each.epoch)} of ${each.spec.num_epochs ?? "∞"}`,
      count(each.records),
      count(each.skipped),
      each.error ? failure(each.error.detail) : el("span.faint", visible(each.current_files.slice(0, 3).join(", "))),
    ]);
  const headings = ["Source", "State", "Read", ">Epochs", ">Records", ">Skipped", "Now"];
  return rows.length > 0 && card("sources", "Sources", table(headings, rows), more(rows.length, own.length));
}

function stateOf(mix, input) {
  if (input.ended) return el("span.faint", "ended");
  return input.awaited ? el("span.pill.warn", "Waited for") : mix.state;
}

// The mix that fills the queue, and those that take from it.
export function mixes(queue, all) {
  const own = all.filter((mix) => [mix.name, ...mix.inputs.map((input) => input.queue)].includes(queue.name));
  const shown = own.slice(0, MOST_SHOWN);
  const inputs = shown.flatMap((mix) => mix.inputs.map((input) => [mix, input]));
  const rows = inputs.map(([mix, input]) => {
    const given = mix.inputs.reduce((sum, each) => sum + each.amount_since, 0);
    return [
      input === mix.inputs[0] && link(`${mix.container}/${mix.name}`, mix.name),
      link([mix.container, input.queue, input.subscription].filter(Boolean).join("/"), input.queue),
      percent(input.share),
      given ? share(input.amount_since / given) : "–",
      count(input.records),
      count(input.epoch + 1),
      stateOf(mix, input),
    ];
  });
  const keys = inputs.map(([mix, input]) => `${mix.name}/${input.queue}`);
  const list = table(["Mix", "Input", ">Wanted", "Given", ">Records", ">Epoch", "State"], rows, keys);
  const errors = shown.map((mix) => mix.error && el("p", who(mix.name), " ", failure(mix.error.detail)));
  return rows.length > 0 && card("mixes", "Mixes", list, errors, more(shown.length, own.length));
}
