// Lists of checkpoints, and one checkpoint. They outlive their adapters.

import { get } from "../api.js";
import { h } from "../dom.js";
import { bytes, count, moment } from "../format.js";
import { live } from "../live.js";
import { card, facts, link, pager, stack, table, values } from "../parts.js";
import { files } from "./files.js";

const DETAILS = {
  Format: (saved) => saved.format,
  Step: (saved) => count(saved.step),
  Size: (saved) => bytes(saved.size),
  Saved: (saved) => moment(saved.created),
  Expires: (saved) => moment(saved.expires),
};
const ORIGIN = {
  Adapter: (saved) => link("adapters", saved.adapter),
  Tenant: (saved) => saved.tenant,
};

/** Those of one adapter, if the query names it. */
export function checkpointList({ adapter, after }, more = {}) {
  const cells = { Checkpoint: (saved) => link("checkpoints", saved.id, saved.name ?? saved.id), ...more, ...DETAILS };
  const draw = ({ items, next }) => [table(items, cells, "No checkpoints yet."), pager("checkpoints", { adapter, after }, next)];
  return live(() => get("checkpoints", { adapter, after }), draw);
}

export function checkpointsPage(query) {
  const title = query.adapter ? `Checkpoints of ${query.adapter}` : "Checkpoints";
  return stack(h("h1", {}, title), card(null, checkpointList(query, ORIGIN)));
}

export function checkpointPage(reference) {
  const draw = (saved) => [
    h("h1", {}, saved.name ?? saved.id),
    card(
      null,
      facts({ Checkpoint: saved.id, Model: saved.model, ...values(saved, ORIGIN), Rank: saved.settings.rank, ...values(saved, DETAILS) }),
      facts(saved.metadata),
    ),
    card("Files", files(`checkpoints/${saved.id}`, saved.files)),
  ];
  return live(() => get(`checkpoints/${encodeURIComponent(reference)}`), draw, () => true);
}
