// The small parts that the cards of the status page share.

import { el } from "./dom.js";
import { count, visible } from "./words.js";

export const placeOf = (queue) => `${queue.container}/${queue.name}`;
export const card = (name, title, ...content) =>
  el(`section.card.${name}`, { "data-key": name }, el("h2", title), content);
export const more = (shown, all) => all > shown && el("p.faint", `and ${count(all - shown)} more`);
export const who = (id) => el("span.name", { title: id }, id ?? "–");
export const link = (place, text) => el("a.name", { href: `#${place}`, title: text }, text);
export const pill = ({ tone, headline, verdict }) => el(`span.pill.${tone}`, { title: visible(verdict) }, headline);
export const failure = (text) => el("span.complaint.text", visible(text));

// A heading that begins with ">" is that of a column of numbers. Rows that can have the focus need `keys`.
export function table(headings, rows, keys = []) {
  const cell = (tag, content, column) => el(headings[column].startsWith(">") ? `${tag}.number` : tag, content);
  const head = el(
    "tr",
    headings.map((heading, column) => cell("th", heading.replace(/^>/, ""), column)),
  );
  const body = rows.map((row, index) =>
    el(
      "tr",
      { "data-key": keys[index] ?? null },
      row.map((content, column) => cell("td", content, column)),
    ),
  );
  return el("div.scrolls", el("table", el("thead", head), el("tbody", body)));
}
