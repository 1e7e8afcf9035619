// A few ready records. They stand still while the queue flows, so that they can be read, and say how old they are.

import { readOfQueue } from "./api.js";
import { byId, el, update } from "./dom.js";
import { table } from "./parts.js";
import { some, span, visible } from "./words.js";

let queue = null;
let looked = null;

const identityOf = ({ incarnation, subscription }) => `${incarnation}/${subscription}`;
const countsOf = ({ size, counters }) => `${size}/${counters.enqueued}/${counters.acknowledged}`;

function value({ text, image, image_left_out, shape }) {
  return el(
    "div.value",
    image && el("img", { src: image, alt: "" }),
    shape.length > 0 && el("span.faint", shape.join("×")),
    !(image && shape.length > 2) && el("bdi.text", visible(text)),
    image_left_out && el("span.faint", "no room for a thumbnail"),
  );
}

function records(preview) {
  if (!preview.records.length) return el("p.faint", "No record is ready.");
  const rows = preview.records.map((record) => [String(record.id), ...record.values.map(value)]);
  return [
    table([">Id", ...preview.records[0].values.map((each) => ` ${visible(each.component)}`)], rows),
    preview.components_left_out > 0 && el("p.faint", `and ${some(preview.components_left_out, "more component")}`),
  ];
}

export async function lookAgain() {
  const look = (looked = {
    identity: identityOf(queue),
    counts: countsOf(queue),
    size: queue.size,
    at: performance.now(),
  });
  const view = await readOfQueue(queue, "preview").then(records, (problem) => el("p.faint", problem.message));
  if (look !== looked) return;
  update(byId("records"), view);
  byId("peek-age").textContent = "";
}

// `latest` is the status of the queue on screen, if there is one.
export async function follow(latest) {
  const before = queue;
  queue = latest;
  byId("peek").hidden = !queue;
  if (!queue) return;
  if (looked?.identity !== identityOf(queue)) {
    update(byId("records"));
    return lookAgain();
  }
  if (looked.counts === countsOf(queue)) return;
  if (!queue.size || !looked.size || !before || countsOf(before) === countsOf(queue)) return lookAgain();
  byId("peek-age").textContent = `as of ${span((performance.now() - looked.at) / 1000)} ago`;
}
