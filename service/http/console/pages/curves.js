// Several adapters' curves in one pair of charts. The address holds the choice, so it can be kept or passed on.

import { get, nullIfMissing } from "../api.js";
import { h } from "../dom.js";
import { number } from "../format.js";
import { live } from "../live.js";
import { address, card, columns, link, note, pager, stack, table } from "../parts.js";
import { DETAILS, MEASURES, historyChart, historyReader, points } from "./history.js";

export function curvesPage({ adapters = "", after }) {
  const [chosen, read] = [new Set(adapters.split(",").filter(Boolean)), historyReader()];
  const query = () => ({ adapters: [...chosen].join(","), after });

  async function load() {
    const ids = [...chosen];
    const [page, ...found] = await Promise.all([get("adapters", { after }), ...ids.map((id) => read(id).catch(nullIfMissing))]);
    return { page, drawn: found.filter(Boolean), gone: ids.filter((_, index) => !found[index]) };
  }

  function choose({ target }) {
    if (target.checked) chosen.add(target.value);
    else chosen.delete(target.value);
    history.replaceState(null, "", address("curves", query()));
    content.refresh();
  }

  function draw({ page, drawn, gone }) {
    const elsewhere = drawn.filter(({ id }) => !page.items.some((listed) => listed.id === id));
    const steps = new Map(drawn.map((adapter) => [adapter.id, adapter.steps]));
    const box = ({ id, name }) =>
      h("input", { type: "checkbox", value: id, checked: chosen.has(id) && "", "aria-label": `Draw ${name ?? id}`, change: choose });
    const cells = {
      Draw: box,
      Adapter: (adapter) => link("adapters", adapter.id, adapter.name ?? adapter.id),
      ...DETAILS,
      Tenant: (adapter) => adapter.tenant,
      "Last loss": ({ id }) => number(points(steps.get(id) ?? [], "loss").at(-1)?.[1]),
    };
    return [
      columns(Object.keys(MEASURES).map((measure) => card(MEASURES[measure], chart(measure, drawn)))),
      card(
        "Adapters",
        gone.length > 0 && note(`Not found, perhaps deleted: ${gone.join(", ")}.`),
        table([...page.items, ...elsewhere], cells, "No adapters yet."),
        pager("curves", query(), page.next),
      ),
    ];
  }

  const content = live(load, draw);
  return stack(h("h1", {}, "Curves"), content);
}

function chart(measure, adapters) {
  if (!adapters.length) return h("p", { class: "empty" }, "Choose adapters below.");
  // Names are unique only within a tenant, and the administrator sees all.
  const several = new Set(adapters.map((adapter) => adapter.tenant)).size > 1;
  const label = ({ id, name, tenant }) => (several ? `${tenant}: ` : "") + (name ?? id);
  return historyChart(measure, adapters.map((adapter) => [label(adapter), adapter.steps]), true);
}
