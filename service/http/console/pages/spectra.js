// What the singular values say about the choice of a rank.

import { heatMap, lineChart } from "../charts.js";
import { h, patch, show } from "../dom.js";
import { percent } from "../format.js";
import { card, columns, heading, note, stack } from "../parts.js";

/** A projection's name without its layer. Experts count as one, and if they are `stacked`, so do gate and up. */
function projectionOf({ name, expert }, stacked) {
  if (stacked && expert != null) return name.endsWith("down_proj") ? "stacked down_proj" : "stacked gate_up_proj";
  const kind = name.includes("shared_expert") ? "shared " : expert == null ? "" : "expert ";
  return kind + name.split(".").pop();
}

/** The share of the matrix's energy that each rank from 1 holds. The manifest gives it for the highest. */
function energies({ singular_values: values, energy }) {
  let sum = 0;
  return values.map((value) => (sum += value * value)).map((partial) => (sum ? (energy * partial) / sum : 0));
}

function meanCurve(curves) {
  const length = curves.reduce((least, curve) => Math.min(least, curve.length), Infinity);
  return Array.from({ length }, (_, i) => curves.reduce((sum, curve) => sum + curve[i], 0) / curves.length);
}

const mapValues = (map, change) => new Map([...map].map(([name, value]) => [name, change(value)]));
const mean = (numbers) => numbers.reduce((sum, each) => sum + each, 0) / numbers.length;

export function spectra(matrices, stacked) {
  const projection = (matrix) => projectionOf(matrix, stacked);
  const layerOf = (matrix) => matrix.layer ?? 0;
  const layers = [...new Set(matrices.map(layerOf))].sort((a, b) => a - b);
  const [values, captured] = [stack(), stack()];
  const options = [h("option", { value: "" }, "Mean of all layers"), layers.map((n) => h("option", { value: n }, `Layer ${n}`))];
  const picker = h("select", { "aria-label": "Layer", change: drawCurves }, options);

  function drawCurves() {
    const chosen = matrices.filter((matrix) => picker.value === "" || layerOf(matrix) === Number(picker.value));
    const series = (curve) =>
      mapValues(Map.groupBy(chosen, projection), (group) => meanCurve(group.map(curve)).map((y, i) => [i + 1, y]));
    show(values, lineChart("Singular values", series((matrix) => matrix.singular_values), { across: "Component", up: "Singular value" }));
    const percentages = (matrix) => energies(matrix).map((share) => 100 * share);
    show(captured, lineChart("Energy against rank", series(percentages), { across: "Rank", up: "Share of the energy", unit: "%" }));
  }

  drawCurves();
  return [
    columns(card(heading("Singular values", picker), values), card(heading("Energy captured against rank"), captured)),
    byLayer(matrices, mapValues(Map.groupBy(matrices, projection), (group) => Map.groupBy(group, layerOf))),
    stacked && note("Experts that share a factor are decomposed together, and the figures are those of each layer's stack."),
  ];
}

/** The mean over the matrices that have this rank, and apart from it that of those which end lower. */
function summary(curves, rank) {
  const byRank = Map.groupBy(curves, (curve) => Math.min(rank, curve.length));
  const parts = [...byRank].sort(([a], [b]) => b - a).map(([reached, group]) => {
    const share = percent(mean(group.map((curve) => curve[reached - 1])));
    return reached === rank ? `Rank ${rank} holds ${share} on average.` : `Those that end at rank ${reached} hold ${share}.`;
  });
  return parts.join(" ");
}

function byLayer(matrices, groups) {
  const each = matrices.map(energies);
  const curves = mapValues(groups, (layers) => mapValues(layers, (group) => meanCurve(group.map(energies))));
  const all = [...curves.values()].flatMap((layers) => [...layers.values()]);
  const [highest, largest] = [Math.max(...all.map((c) => c.length)), Math.max(...all.map((c) => c.at(-1)))];
  const [map, reading] = [stack(), h("output")];
  const slider = h("input", { type: "range", min: 1, max: highest, value: highest, input: draw });

  function draw() {
    // Experts may have a rank of their own. Nothing is known beyond a matrix's rank, so its row says where it ends.
    const rows = [...curves].map(([name, layers]) => {
      const reached = Math.min(slider.valueAsNumber, ...[...layers.values()].map((curve) => curve.length));
      return [reached < slider.valueAsNumber ? `${name} at rank ${reached}` : name, mapValues(layers, (curve) => curve[reached - 1])];
    });
    show(reading, summary(each, slider.valueAsNumber));
    patch(map, heatMap("Energy by layer", "Layer", new Map(rows), largest, percent));
  }

  draw();
  return card(
    heading("Energy captured by layer and projection", h("label", { class: "row" }, "Rank", slider)),
    reading,
    map,
    note(`Energy is the share of a matrix's squared Frobenius norm. The fullest colour is ${percent(largest)}.`),
  );
}
