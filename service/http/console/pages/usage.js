// What each tenant has used and holds.

import { get } from "../api.js";
import { h } from "../dom.js";
import { bytes, count, duration } from "../format.js";
import { live } from "../live.js";
import { card, stack, table } from "../parts.js";

const CELLS = {
  Tenant: (usage) => usage.tenant,
  "Trained tokens": (usage) => count(usage.trained_tokens),
  "Forward tokens": (usage) => count(usage.forward_tokens),
  "Prompt tokens": (usage) => count(usage.prompt_tokens),
  "Sampled tokens": (usage) => count(usage.sampled_tokens),
  "Init jobs": (usage) => count(usage.jobs),
  "Their time": (usage) => duration(usage.job_seconds),
  Adapters: (usage) => count(usage.adapters),
  Stored: (usage) => bytes(usage.stored_bytes),
};

export function usagePage() {
  return stack(h("h1", {}, "Usage"), card(null, live(() => get("usage"), ({ tenants }) => table(tenants, CELLS))));
}
