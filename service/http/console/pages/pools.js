// The pools, with their ranks, memory and queues.

import { get } from "../api.js";
import { h } from "../dom.js";
import { bytes, count, layout, moment } from "../format.js";
import { live } from "../live.js";
import { alert, badge, card, facts, row, stack, table } from "../parts.js";

export function poolsPage() {
  const none = h("p", { class: "empty" }, "No pool has been started. The operator starts one with pissa pools start.");
  const draw = ({ pools }) => (pools.length ? pools.map(pool) : card(null, none));
  return stack(h("h1", {}, "Pools"), live(() => get("pools"), draw));
}

function pool({ name, status, error, settings, adapter_bytes: used, ranks, paused, ...rest }) {
  const cells = {
    Rank: (each) => each.rank,
    Node: (each) => each.node,
    Device: (each) => each.device,
    "Host memory": (each) => bytes(each.host_bytes),
    "GPU memory": (each) => (each.gpu_bytes == null ? null : bytes(each.gpu_bytes)),
  };
  return card(
    row(h("h2", {}, name), badge(status)),
    error && alert(error.message),
    ...paused.map(({ tenant, until, reason }) => alert(`${tenant} is paused until ${moment(until)}. ${reason}`)),
    facts({
      Layout: layout(rest.layout),
      Dtype: settings.dtype,
      "Queued requests": count(rest.queued_requests),
      "Adapters on the device": `${bytes(used.device ?? 0)} of ${bytes(settings.device_bytes)}`,
      "In host memory": `${bytes(used.host ?? 0)} of ${bytes(settings.host_bytes)}`,
      "In storage": bytes(used.storage ?? 0),
      Recoveries: rest.recoveries,
    }),
    table(ranks, cells, "No ranks are running."),
  );
}
