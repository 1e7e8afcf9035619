// Builds and updates elements. A string only ever becomes a text node, so nothing that users send can be markup.

const SVG_TAGS = new Set(["svg", "path", "rect", "line", "title"]);

// `name` is a tag with optional classes, as in "span.faint". A plain object among the children gives attributes.
export function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  for (const child of children.flat(Infinity)) {
    if (child === null || child === undefined || child === false) continue;
    if (child.constructor !== Object) node.append(child);
    else for (const [key, value] of Object.entries(child)) if (value !== null) node.setAttribute(key, value);
  }
  return node;
}

const keyOf = (node) => node?.dataset?.key;

// Changes only what differs, so that a selection, the focus and a click in progress outlive an update. A node with a
// `data-key` stays the one for that key, wherever it moves to.
export function update(parent, ...wanted) {
  wanted = wanted.flat(Infinity).filter(Boolean);
  const [focused, keys] = [document.activeElement, new Set(wanted.map(keyOf))];
  for (const old of [...parent.children]) if (keyOf(old) && !keys.has(keyOf(old))) old.remove();
  const keyed = new Map([...parent.children].map((old) => [keyOf(old), old]));
  wanted.forEach((fresh, index) => {
    const here = parent.childNodes[index] ?? null;
    const old = keyOf(fresh) ? keyed.get(keyOf(fresh)) : !keyOf(here) && here;
    const kept = old?.nodeName === fresh.nodeName ? patch(old, fresh) : fresh;
    if (kept !== here) parent.insertBefore(kept, here);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  if (focused !== document.activeElement) focused.focus({ preventScroll: true }); // A move takes the focus away.
}

function patch(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  update(old, [...fresh.childNodes]);
  return old;
}

export const byId = (id) => document.getElementById(id);
