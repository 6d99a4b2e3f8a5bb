// What the pages about adapters share: their details, and their loss and gradient norm by step.

import { get } from "../api.js";
import { lineChart } from "../charts.js";
import { count } from "../format.js";

const INITS = { lora: "LoRA", pissa: "PiSSA", orthonormal: "Orthonormal" };

export const MEASURES = { loss: "Loss per token", grad_norm: "Gradient norm" };
export const DETAILS = {
  Model: (adapter) => adapter.model,
  Start: (adapter) => INITS[adapter.init],
  Rank: (adapter) => adapter.settings?.rank,
  Step: (adapter) => count(adapter.step),
};

/** Gives a function that loads an adapter with its `steps`. They may be thousands, so they are read only when it has moved on. */
export function historyReader() {
  const known = new Map();
  return async (id) => {
    const adapter = await get(`adapters/${encodeURIComponent(id)}`);
    const version = `${adapter.step} ${adapter.used}`;
    if (known.get(id)?.version !== version) known.set(id, { version, ...(await get(`adapters/${adapter.id}/history`)) });
    return { ...adapter, steps: known.get(id).steps };
  };
}

export const points = (steps, measure) => steps.filter((step) => step[measure] != null).map((step) => [step.step, step[measure]]);

/** `named` holds pairs of a name and steps. */
export function historyChart(measure, named, legend) {
  const series = new Map(named.map(([name, steps]) => [name, points(steps, measure)]));
  return lineChart(MEASURES[measure], series, { across: "Step", up: MEASURES[measure], legend });
}
