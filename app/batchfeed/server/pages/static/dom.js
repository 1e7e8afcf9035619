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

// Changes only what differs, so that a selection, the focus and a click in progress outlive an update.
export function update(parent, ...wanted) {
  wanted = wanted.flat(Infinity).filter(Boolean);
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((fresh, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else if (old.nodeType === Node.TEXT_NODE) {
      if (old.data !== fresh.data) old.data = fresh.data;
    } else {
      for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      update(old, [...fresh.childNodes]);
    }
  });
}

// A heading that begins with ">" is that of a column of numbers.
export function table(headings, rows) {
  const cell = (tag, content, column) => el(headings[column].startsWith(">") ? `${tag}.number` : tag, content);
  const head = el("tr", headings.map((heading, column) => cell("th", heading.replace(/^>/, ""), column)));
  const body = rows.map((row) => el("tr", row.map((content, column) => cell("td", content, column))));
  return el("div.scrolls", el("table", el("thead", head), el("tbody", body)));
}

export const byId = (id) => document.getElementById(id);

export function showProblem(text) {
  byId("problem").hidden = !text;
  byId("problem").textContent = text ?? "";
}
