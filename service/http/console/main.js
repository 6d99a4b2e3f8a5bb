// Signs in, and shows the page that the address names.

import { get, key } from "./api.js";
import { h, show } from "./dom.js";
import { adapterPage, adaptersPage } from "./pages/adapters.js";
import { comparePage } from "./pages/compare.js";
import { jobPage, jobsPage } from "./pages/jobs.js";
import { poolsPage } from "./pages/pools.js";
import { usagePage } from "./pages/usage.js";
import { alert, card, note } from "./parts.js";

const SECTIONS = new Map([
  ["jobs", { title: "Init jobs", list: jobsPage, one: jobPage }],
  ["adapters", { title: "Adapters", list: adaptersPage, one: adapterPage }],
  ["compare", { title: "Compare", list: comparePage }],
  ["pools", { title: "Pools", list: poolsPage }],
  ["usage", { title: "Usage", list: usagePage }],
]);
const [page, navigation, account] = ["page", "navigation", "account"].map((id) => document.getElementById(id));

function signIn(message) {
  key.forget();
  const input = h("input", { type: "password", required: "", pattern: "\\s*[!-~]+\\s*", autocomplete: "off" });
  const submit = (event) => {
    event.preventDefault();
    key.set(input.value.trim());
    route();
  };
  const form = card(
    "Sign in",
    note("A tenant's key shows that tenant's work. The administrator's is in admin.key, in the server's data folder."),
    message && alert(message),
    h("label", {}, "API key", input),
    h("button", { class: "primary" }, "Sign in"),
  );
  show(navigation);
  show(account);
  show(page, h("form", { class: "narrow", submit }, form));
  input.focus();
}

async function greet() {
  const name = h("span");
  show(account, name, h("button", { click: () => signIn() }, "Sign out"));
  show(name, (await get("usage").catch(() => ({}))).caller);
}

function route() {
  if (!key.get()) return signIn();
  if (!account.firstChild) greet();
  const [, name, id, after] = (location.hash || "#/jobs").match(/^#\/(\w+)(?:\/([\w-]+))?(?:\?after=(\d+))?$/) ?? [];
  const tab = ([each, { title }]) => h("a", { href: `#/${each}`, "aria-current": each === name && "page" }, title);
  show(navigation, [...SECTIONS].map(tab));
  const draw = SECTIONS.get(name)?.[id ? "one" : "list"];
  show(page, draw ? draw(id ?? after) : alert("There is no such page."));
}

addEventListener("hashchange", route);
addEventListener("refused", (event) => key.get() && signIn(event.detail));
route();
