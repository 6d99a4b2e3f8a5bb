// The list of adapters, and one adapter with its curves and checkpoints.

import { get } from "../api.js";
import { lineChart } from "../charts.js";
import { h, show } from "../dom.js";
import { bytes, count, moment, number } from "../format.js";
import { live } from "../live.js";
import { badge, button, card, columns, facts, link, note, pager, row, stack, table } from "../parts.js";
import { files } from "./files.js";

const INITS = { lora: "LoRA", pissa: "PiSSA", orthonormal: "Orthonormal" };
const DETAILS = {
  Model: (adapter) => adapter.model,
  Start: (adapter) => INITS[adapter.init],
  Rank: (adapter) => adapter.settings?.rank,
  Step: (adapter) => count(adapter.step),
  Tier: (adapter) => adapter.tier ?? "at rest",
  Tenant: (adapter) => adapter.tenant,
  "Last used": (adapter) => moment(adapter.used),
};

export function adaptersPage(after) {
  const cells = {
    Adapter: (adapter) => link("adapters", adapter.id, adapter.name ?? adapter.id),
    Status: (adapter) => badge(adapter.status),
    ...DETAILS,
  };
  const none = "No adapters yet. Create one with the SDK, a Tinker client or pissa train.";
  const draw = ({ items, next }) => [table(items, cells, none), pager("adapters", after, next)];
  return stack(h("h1", {}, "Adapters"), card(null, live(() => get("adapters", { after }), draw)));
}

export function adapterPage(id) {
  const load = async () => ({ adapter: await get(`adapters/${id}`), history: await get(`adapters/${id}/history`) });
  const draw = ({ adapter, history }) => {
    const details = Object.entries(DETAILS).map(([name, read]) => [name, read(adapter)]);
    return [
      row(h("h1", {}, adapter.name ?? id), badge(adapter.status)),
      card(null, facts({ Adapter: id, ...Object.fromEntries(details), ...notable(adapter) }), labels(adapter.metadata)),
      columns(curve("Loss per token", history.steps, "loss"), curve("Gradient norm", history.steps, "grad_norm")),
    ];
  };
  return stack(live(load, draw), checkpoints(id));
}

function notable({ left_out, settings }) {
  return {
    ...(settings?.expert_sharing === "outer" && { Experts: "Share their outer factors" }),
    ...(left_out.length > 0 && { "Narrower than the rank": left_out.join(", ") }),
  };
}

function labels(metadata) {
  return Object.keys(metadata).length > 0 && facts(metadata);
}

function curve(title, steps, name) {
  const points = steps.filter((step) => step[name] != null).map((step) => [step.step, step[name]]);
  const heading = h("div", { class: "row spread" }, h("h2", {}, title), h("output", {}, number(points.at(-1)?.[1])));
  return card(heading, lineChart(title, "Step", new Map([[title, points]])));
}

function checkpoints(adapter) {
  const opened = stack();
  const open = (saved) =>
    show(opened, h("h2", {}, `Files of ${saved.name ?? saved.id}`), files(`checkpoints/${saved.id}`, saved.files));
  const cells = {
    Checkpoint: (saved) => saved.id,
    Name: (saved) => saved.name,
    Format: (saved) => saved.format,
    Step: (saved) => count(saved.step),
    Size: (saved) => bytes(saved.size),
    Saved: (saved) => moment(saved.created),
    Expires: (saved) => moment(saved.expires),
    "": (saved) => button("Files", opened, () => open(saved)),
  };
  const draw = ({ items, next }) => [
    table(items, cells, "No checkpoints yet."),
    next && note("These are the newest. For all: ", h("code", {}, "pissa checkpoints list")),
  ];
  return card("Checkpoints", live(() => get("checkpoints", { adapter }), draw), opened);
}
