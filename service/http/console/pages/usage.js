// What each tenant has used and holds.

import { get } from "../api.js";
import { h } from "../dom.js";
import { bytes, count, duration } from "../format.js";
import { live } from "../live.js";
import { card, note, row, stack, table } from "../parts.js";

const CELLS = {
  Tenant: (usage) => usage.tenant,
  "Trained tokens": (usage) => count(usage.trained_tokens),
  "Forward tokens": (usage) => count(usage.forward_tokens),
  "Prompt tokens": (usage) => count(usage.prompt_tokens),
  "Sampled tokens": (usage) => count(usage.sampled_tokens),
  "Init jobs": (usage) => count(usage.jobs),
  "Their time": (usage) => duration(usage.job_seconds),
  "Adapters now": (usage) => count(usage.adapters),
  "Stored now": (usage) => bytes(usage.stored_bytes),
};

function period({ since, until }) {
  if (!since && !until) return "All work so far.";
  return `Work from ${since ?? "the beginning"} through ${until ?? "today"}, by days in UTC.`;
}

export function usagePage() {
  const day = () => h("input", { type: "date", max: "9999-12-31", change: () => content.refresh() });
  const [since, until] = [day(), day()];
  const load = async () => {
    const days = { since: since.value || null, until: until.value || null };
    return { days, ...(await get("usage", days)) };
  };
  const content = live(load, ({ days, tenants }) => [note(period(days)), table(tenants, CELLS)]);
  return stack(h("h1", {}, "Usage"), card(null, row(h("label", {}, "First day", since), h("label", {}, "Last day", until)), content));
}
