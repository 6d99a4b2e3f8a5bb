// The list of adapters, and one adapter with its curves and checkpoints.

import { get } from "../api.js";
import { h } from "../dom.js";
import { moment, number } from "../format.js";
import { live } from "../live.js";
import { address, badge, card, columns, facts, heading, link, pager, row, stack, table, values } from "../parts.js";
import { checkpointList } from "./checkpoints.js";
import { DETAILS, MEASURES, historyChart, historyReader, points } from "./history.js";

const PRESENCE = {
  Tier: (adapter) => adapter.tier ?? "at rest",
  Tenant: (adapter) => adapter.tenant,
  "Last used": (adapter) => moment(adapter.used),
};

export function adaptersPage({ after }) {
  const cells = {
    Adapter: (adapter) => link("adapters", adapter.id, adapter.name ?? adapter.id),
    Status: (adapter) => badge(adapter.status),
    ...DETAILS,
    ...PRESENCE,
  };
  const none = "No adapters yet. Create one with the SDK, a Tinker client or pissa train.";
  const draw = ({ items, next }) => [table(items, cells, none), pager("adapters", { after }, next)];
  return stack(h("h1", {}, "Adapters"), card(null, live(() => get("adapters", { after }), draw)));
}

export function adapterPage(reference) {
  const read = historyReader();
  const draw = (adapter) => [
    h(
      "div",
      { class: "row spread" },
      row(h("h1", {}, adapter.name ?? adapter.id), badge(adapter.status)),
      h("a", { href: address("curves", { adapters: adapter.id }) }, "Compare its curves"),
    ),
    card(null, facts({ Adapter: adapter.id, ...values(adapter, { ...DETAILS, ...PRESENCE }), ...notable(adapter) }), facts(adapter.metadata)),
    columns(Object.keys(MEASURES).map((measure) => curve(measure, adapter.steps))),
  ];
  return stack(live(() => read(reference), draw), card("Checkpoints", checkpointList({ adapter: reference })));
}

function notable({ left_out, settings }) {
  return {
    ...(settings?.expert_sharing === "outer" && { Experts: "Share their outer factors" }),
    ...(left_out.length > 0 && { "Narrower than the rank": left_out.join(", ") }),
  };
}

function curve(measure, steps) {
  const last = h("output", {}, number(points(steps, measure).at(-1)?.[1]));
  return card(heading(MEASURES[measure], last), historyChart(measure, [[MEASURES[measure], steps]], false));
}
