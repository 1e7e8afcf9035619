// Small SVG charts. They stretch to their box, so their labels are ordinary text beside them.

import { el } from "./dom.js";
import { count, short } from "./words.js";

const stretched = (name, label, ...marks) =>
  el(`svg.${name}`, { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": label }, marks);
const block = (name, x, width, height = 100, ...inside) =>
  el(`rect.${name}`, { x, y: 100 - height, width, height }, inside);
const axis = (...labels) =>
  el(
    "div.axis",
    labels.map((label) => el("span", label)),
  );

export const bar = (part, name = "ready") => stretched("bar", `${Math.round(100 * part)}%`, block(name, 0, 100 * part));

// Against the capacity, or else against a floor that is still to be reached. With neither there is nothing to fill.
export function fill(queue) {
  const floor = queue.closed ? 0 : (queue.default_floor ?? queue.min_after_dequeue);
  if (queue.capacity === null && queue.size >= floor) return null;
  const scale = 100 / (queue.capacity ?? floor);
  return stretched(
    "bar",
    `${count(queue.size)} ready`,
    block("ready", 0, Math.min(100, queue.size * scale)),
    block("below", 0, Math.min(queue.size, floor) * scale),
    floor > 0 && el("line.floor", { x1: floor * scale, x2: floor * scale, y1: -30, y2: 130 }),
  );
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value);
}

// `points` are { age, enqueued, delivered }, oldest first, with ages of up to `seconds`.
export function rates(points, seconds) {
  const top = roundUp(Math.max(1, ...points.flatMap((point) => [point.enqueued, point.delivered])));
  const x = (point) => (100 - (100 * point.age) / seconds).toFixed(2);
  const trace = (key) => points.map((point) => `${x(point)},${(100 - (100 * point[key]) / top).toFixed(2)}`).join("L");
  const chart = stretched(
    "chart",
    "Records a second over the last two minutes",
    [0, 50].map((y) => el("line.grid", { x1: 0, x2: 100, y1: y, y2: y })),
    el("path.area", { d: `M${x(points[0])},100L${trace("enqueued")}V100Z` }),
    ["enqueued", "delivered"].map((key) => el(`path.${key}`, { d: `M${trace(key)}` })),
  );
  return [axis(short(top)), chart, axis("2 min ago", "1 min ago", "now")];
}

export function histogram({ counts, start, width, p99, min = start, max }, of = "lengths", how = "sampled") {
  const [top, step] = [Math.max(...counts), 100 / counts.length];
  const bars = counts.map((records, bin) => {
    const [low, high] = [bin ? start + bin * width : min, bin === counts.length - 1 ? max : start + (bin + 1) * width - 1];
    const tip = el("title", `${low === high ? low : `${low} to ${high}`}: ${count(records)} ${how}`);
    return block("ready", (bin + 0.08) * step, 0.84 * step, records && Math.max(1.5, (100 * records) / top), tip);
  });
  const ends = axis(`${min < start ? "≤" : ""}${count(start)}`, `${max > p99 ? "≥" : ""}${count(p99)}`);
  return [stretched("chart", `Histogram of ${of}`, bars), ends];
}
