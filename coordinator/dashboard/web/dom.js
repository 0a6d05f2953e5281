// Builds elements. Strings only ever become text nodes, so nothing that a job says is markup.

const { document } = globalThis;

export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  const { style = {}, ...rest } = attributes;
  for (const [name, value] of Object.entries(rest)) node.setAttribute(name, value);
  for (const [name, value] of Object.entries(style)) node.style.setProperty(name, value);
  node.append(...children.flat().filter((child) => child != null));
  return node;
}

/** Fills `root` from a template, and returns its `data-part` elements by name. */
export function stamp(root, templateId) {
  root.replaceChildren(document.getElementById(templateId).content.cloneNode(true));
  const parts = [...root.querySelectorAll("[data-part]")];
  return Object.fromEntries(parts.map((part) => [part.dataset.part, part]));
}

/** Gives `parent` these children, but leaves alone what has not changed: its focus, the user's
 * selection in it, and a video that is playing. */
export function show(parent, ...children) {
  const wanted = element("div", {}, ...children);
  patchChildren(parent, wanted);
}

function patchChildren(old, wanted) {
  const children = [...wanted.childNodes];
  children.forEach((child, index) => {
    const present = old.childNodes[index];
    if (!present) old.append(child);
    else if (!present.cloneNode().isEqualNode(child.cloneNode())) present.replaceWith(child);
    else patchChildren(present, child);
  });
  while (old.childNodes.length > children.length) old.lastChild.remove();
}

export const empty = (text) => element("p", { class: "empty" }, text);
export const hint = (text) => element("p", { class: "hint" }, text);

/** `columns` are [title, cellOf(row), class]. With no rows, the table is `emptyText`. */
export function table(columns, rows, emptyText) {
  if (rows.length === 0) return empty(emptyText);
  const titles = columns.map(([title]) => element("th", { scope: "col" }, title));
  const cells = (row) =>
    columns.map(([, cellOf, kind = ""]) => element("td", { class: kind }, cellOf(row)));
  return element(
    "table",
    { class: "list" },
    element("thead", {}, element("tr", {}, titles)),
    element("tbody", {}, rows.map((row) => element("tr", {}, cells(row)))),
  );
}

export function figure(name, value, note = "") {
  return element(
    "div",
    { "data-figure": name },
    element("dt", {}, name),
    element("dd", {}, value),
    element("dd", { class: "hint" }, note),
  );
}

/** A bar of parts laid end to end; each is [share of the whole, class]. */
export function meter(label, ...parts) {
  const bars = parts.map(([share, kind = ""]) =>
    element("span", { class: kind, style: { width: `${100 * share}%` } }),
  );
  return element("div", { class: "meter", role: "img", "aria-label": label, title: label }, bars);
}

const TONES = {
  running: "good", succeeded: "good", ready: "good", best: "good",
  starting: "warn", stopping: "warn", draining: "warn", queued: "warn",
  failed: "bad", lost: "bad", "set aside": "bad", unsound: "bad",
};

export const toneOf = (state) => TONES[state] ?? "";
export const badge = (state) => element("span", { class: `badge ${toneOf(state)}` }, state);
