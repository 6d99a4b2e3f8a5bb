// The pools, with their ranks, memory and queues.

import { get } from "../api.js";
import { h } from "../dom.js";
import { bytes, count, duration, layout, moment } from "../format.js";
import { live } from "../live.js";
import { alert, badge, card, facts, note, row, stack, table } from "../parts.js";

export function poolsPage() {
  const none = h("p", { class: "empty" }, "No pool has been started. The operator starts one with pissa pools start.");
  const draw = ({ pools }) => (pools.length ? pools.map(pool) : card(null, none));
  return stack(h("h1", {}, "Pools"), live(() => get("pools"), draw));
}

function pool({ id, name, status, silent_seconds: silent, error, settings, adapter_bytes: used, ranks, paused, ...rest }) {
  const cells = {
    Rank: (each) => each.rank,
    Node: (each) => each.node,
    Device: (each) => each.device,
    "Host memory": (each) => bytes(each.host_bytes),
    "GPU memory": (each) => (each.gpu_bytes == null ? null : bytes(each.gpu_bytes)),
  };
  // A silent coordinator gives no figures, and zeros would be wrong.
  const known = !silent || status === "ready";
  const element = card(
    row(h("h2", {}, name), badge(silent ? "not answering" : status)),
    silent > 0 && alert(`The pool has not answered for ${duration(silent)}. It is frozen or in one long call. Its requests are kept.`),
    status === "stopped" && note("The pool is stopped. Its requests are kept, and run once it starts."),
    error && alert(error.message),
    ...paused.map(({ tenant, until, reason }) => alert(`${tenant} is paused until ${moment(until)}. ${reason}`)),
    facts({
      Pool: id,
      Layout: layout(rest.layout),
      Dtype: settings.dtype,
      "Queued requests": count(rest.queued_requests),
      ...(known && {
        "Adapters on the device": `${bytes(used.device ?? 0)} of ${bytes(settings.device_bytes)}`,
        "In host memory": `${bytes(used.host ?? 0)} of ${bytes(settings.host_bytes)}`,
        "In storage": bytes(used.storage ?? 0),
        Recoveries: rest.recoveries,
      }),
    }),
    known && table(ranks, cells, "No ranks are running."),
  );
  element.dataset.key = id;
  return element;
}
