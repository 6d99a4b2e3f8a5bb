// The pieces that pages are made of.

import { h, show } from "./dom.js";

export const stack = (...children) => h("div", { class: "stack" }, children);
export const row = (...children) => h("div", { class: "row" }, children);
export const columns = (...children) => h("div", { class: "columns" }, children);
export const note = (...children) => h("p", { class: "quiet" }, children);
export const badge = (status) => h("span", { class: `badge ${status}` }, status);
export const alert = (message) => h("p", { class: "error", role: "alert" }, message);
export const link = (section, id, text = id) => h("a", { href: `#/${section}/${id}` }, text);

export function card(title, ...children) {
  return h("section", { class: "card" }, typeof title === "string" ? h("h2", {}, title) : title, children);
}

export function facts(values) {
  const pairs = Object.entries(values).filter(([, value]) => value != null);
  return h("dl", {}, pairs.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))));
}

/** `cells` maps each heading to a function of an item. */
export function table(items, cells, whenEmpty) {
  if (!items.length) return h("p", { class: "empty" }, whenEmpty);
  const cell = (value) => h("td", { title: typeof value === "string" && value.length > 40 && value }, value ?? "–");
  const head = h("tr", {}, Object.keys(cells).map((name) => h("th", {}, name)));
  const body = items.map((item) => h("tr", {}, Object.values(cells).map((read) => cell(read(item)))));
  return h("div", { class: "scroll" }, h("table", {}, h("thead", {}, head), h("tbody", {}, body)));
}

/** Links between the pages of a list. */
export function pager(section, after, next) {
  const older = next && h("a", { href: `#/${section}?after=${next}` }, "Older →");
  return (after || next) && row(after && h("a", { href: `#/${section}` }, "← Newest"), older);
}

/** Runs an action with its button disabled, and puts its failure in `outcome`. */
export async function attempt(button, outcome, action) {
  button.disabled = true;
  show(outcome);
  try {
    await action();
  } catch (error) {
    show(outcome, alert(error.message));
  } finally {
    button.disabled = false;
  }
}

export function button(text, outcome, action) {
  const element = h("button", { type: "button", click: () => attempt(element, outcome, action) }, text);
  return element;
}
