// The pieces that pages are made of.

import { h, show } from "./dom.js";

export const stack = (...children) => h("div", { class: "stack" }, children);
export const row = (...children) => h("div", { class: "row" }, children);
export const columns = (...children) => h("div", { class: "columns" }, children);
export const note = (...children) => h("p", { class: "quiet" }, children);
export const badge = (status) => h("span", { class: "badge", "data-status": status }, status);
export const alert = (message) => h("p", { class: "error", role: "alert" }, message);
export const link = (section, id, text = id) => h("a", { href: `#/${section}/${id}` }, text);

export const heading = (title, ...controls) => h("div", { class: "row spread" }, h("h2", {}, title), controls);

export function card(title, ...children) {
  return h("section", { class: "card" }, typeof title === "string" ? h("h2", {}, title) : title, children);
}

/** What a table's `cells` give for one item, for use as facts. */
export const values = (item, cells) => Object.fromEntries(Object.entries(cells).map(([name, read]) => [name, read(item)]));

export function facts(named) {
  const pairs = Object.entries(named).filter(([, value]) => value != null);
  return pairs.length > 0 && h("dl", {}, pairs.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))));
}

/** `cells` maps each heading to a function of an item. A row stays with its item's `id` when others come and go. */
export function table(items, cells, whenEmpty) {
  if (!items.length) return h("p", { class: "empty" }, whenEmpty);
  const cell = (value) => h("td", { title: typeof value === "string" && value.length > 40 && value }, value ?? "–");
  const head = h("tr", {}, Object.keys(cells).map((name) => h("th", {}, name)));
  const body = items.map((item) => h("tr", { "data-key": item.id }, Object.values(cells).map((read) => cell(read(item)))));
  return h("div", { class: "scroll" }, h("table", {}, h("thead", {}, head), h("tbody", {}, body)));
}

export function address(section, query) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return given.size ? `#/${section}?${given}` : `#/${section}`;
}

/** Links between the pages of a list. They keep the rest of the query. */
export function pager(section, query, next) {
  const to = (after, text) => h("a", { href: address(section, { ...query, after }), "data-key": text }, text);
  return query.after || next ? row(query.after ? to(null, "← Newest") : null, next && to(next, "Older →")) : null;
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
  const element = h("button", { type: "button", "data-key": text, click: () => attempt(element, outcome, action) }, text);
  return element;
}
