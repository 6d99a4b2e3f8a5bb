// Signs in, and shows the page that the address names.

import { get, key } from "./api.js";
import { h, show } from "./dom.js";
import { adapterPage, adaptersPage } from "./pages/adapters.js";
import { checkpointPage, checkpointsPage } from "./pages/checkpoints.js";
import { comparePage } from "./pages/compare.js";
import { curvesPage } from "./pages/curves.js";
import { jobPage, jobsPage } from "./pages/jobs.js";
import { poolsPage } from "./pages/pools.js";
import { usagePage } from "./pages/usage.js";
import { alert, card, note } from "./parts.js";

const SECTIONS = new Map([
  ["jobs", { title: "Init jobs", list: jobsPage, one: jobPage }],
  ["adapters", { title: "Adapters", list: adaptersPage, one: adapterPage }],
  ["curves", { title: "Curves", list: curvesPage }],
  ["checkpoints", { title: "Checkpoints", list: checkpointsPage, one: checkpointPage }],
  ["compare", { title: "Compare", list: comparePage }],
  ["pools", { title: "Pools", list: poolsPage }],
  ["usage", { title: "Usage", list: usagePage }],
]);
const SILENT = "The server is not answering. What this page shows may be out of date.";
const [page, navigation, account, silence] = ["page", "navigation", "account", "silence"].map((id) => document.getElementById(id));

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

/** An id or a name from the address. One that was typed with a bare % stands for itself. */
function unescaped(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

function route() {
  if (!key.get()) return signIn();
  if (!account.firstChild) greet();
  const [, name, id, query] = (location.hash || "#/jobs").match(/^#\/(\w+)(?:\/([^?]+))?(\?.*)?$/) ?? [];
  const tab = ([each, { title }]) => h("a", { href: `#/${each}`, "aria-current": each === name && "page" }, title);
  show(navigation, [...SECTIONS].map(tab));
  const draw = SECTIONS.get(name)?.[id ? "one" : "list"];
  show(page, draw ? draw(id ? unescaped(id) : Object.fromEntries(new URLSearchParams(query))) : alert("There is no such page."));
}

addEventListener("hashchange", route);
addEventListener("refused", (event) => key.get() && signIn(event.detail));
addEventListener("silence", (event) => show(silence, event.detail && SILENT));
route();
