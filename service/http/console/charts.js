// Line charts and heat maps in SVG.

import { h, svg } from "./dom.js";
import { markLabels, number } from "./format.js";
import { row, stack } from "./parts.js";

const [WIDTH, HEIGHT, RIGHT, TOP, BOTTOM, LETTER] = [520, 240, 26, 8, 38, 7.5];
const COLOURS = 8;

/** Round values that enclose the given ones. */
function ticks(values, whole) {
  const [low, high] = [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
  const span = Math.max(high - low, 1e-3 * Math.abs(high)) || 1;
  const unit = 10 ** Math.floor(Math.log10(span / 5));
  const step = Math.max(whole ? 1 : 0, [1, 2, 5, 10].find((times) => span / (times * unit) <= 7) * unit);
  const first = Math.floor(low / step);
  return Array.from({ length: Math.max(2, Math.ceil(high / step) - first + 1) }, (_, i) => (first + i) * step);
}

function scale(marks, from, to) {
  return (value) => from + ((to - from) * (value - marks[0])) / (marks.at(-1) - marks[0]);
}

const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);

const widest = (texts) => LETTER * Math.max(...texts.map((text) => text.length));
const look = (index) => `series-${index % COLOURS} ${index < COLOURS ? "" : "dashed"}`;

/** `series` maps each name to [x, y] points, with whole numbers for x. `across` and `up` name the axes. */
export function lineChart(title, series, { across, up, unit = "", legend = series.size > 1 }) {
  const all = [...series.values()].flat();
  if (!all.length) return h("p", { class: "empty" }, "Nothing to draw yet.");
  const [xs, ys] = [ticks(all.map(([x]) => x), true), ticks(all.map(([, y]) => y))];
  const [xLabels, yLabels] = [markLabels(xs), markLabels(ys).map((text) => text + unit)];
  const left = 34 + widest(yLabels);
  const [x, y] = [scale(xs, left, WIDTH - RIGHT), scale(ys, HEIGHT - BOTTOM, TOP)];
  const lines = [...series].map(([name, points], index) =>
    svg(
      "g",
      { class: look(index) },
      svg("polyline", { points: points.map(([a, b]) => `${x(a)},${y(b)}`).join(" ") }, svg("title", {}, name)),
      points.length <= 64 &&
        points.map(([a, b]) => svg("circle", { cx: x(a), cy: y(b), r: 2 }, svg("title", {}, `${name}, ${a}: ${number(b)}${unit}`))),
    ),
  );
  const chart = svg(
    "svg",
    { class: "chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
    ys.map((value, i) => [
      svg("line", { class: "grid", x1: left, x2: WIDTH - RIGHT, y1: y(value), y2: y(value) }),
      label(left - 8, y(value) + 4, "end", yLabels[i]),
    ]),
    xs.map((value, i) => label(x(value), HEIGHT - BOTTOM + 17, "middle", xLabels[i])),
    label((left + WIDTH - RIGHT) / 2, HEIGHT - 3, "middle", across),
    svg("g", { transform: "rotate(-90)" }, label(-(TOP + HEIGHT - BOTTOM) / 2, 11, "middle", up)),
    lines,
  );
  const names = [...series.keys()].map((name, i) => h("span", { class: look(i) }, h("b", {}, name)));
  return stack(chart, legend && h("div", { class: "legend" }, row(names)));
}

/** `rows` maps each name to a Map from column to a value of at most `largest`. */
export function heatMap(title, across, rows, largest, format) {
  const columns = [...new Set([...rows.values()].flatMap((cells) => [...cells.keys()]))].sort((a, b) => a - b);
  const [left, width, tall] = [12 + widest([...rows.keys()]), 2 * WIDTH, 20];
  const wide = (width - left) / columns.length;
  const x = (column) => left + columns.indexOf(column) * wide;
  const chart = svg(
    "svg",
    { class: "chart wide", viewBox: `0 0 ${width} ${rows.size * tall + BOTTOM}`, role: "img", "aria-label": title },
    [...rows].map(([name, cells], index) => [
      label(left - 8, index * tall + 14, "end", name),
      [...cells].map(([column, value]) => {
        const box = { x: x(column), y: index * tall, width: wide - 2, height: tall - 2, rx: 2 };
        const hint = svg("title", {}, `${name}, ${across.toLowerCase()} ${column}: ${format(value)}`);
        return svg("rect", { ...box, class: "cell", opacity: 0.04 + (0.96 * value) / (largest || 1) }, hint);
      }),
    ]),
    columns
      .filter((_, index) => index % Math.ceil(24 / wide) === 0)
      .map((column) => label(x(column) + wide / 2 - 1, rows.size * tall + 13, "middle", column)),
    label((left + width) / 2, rows.size * tall + BOTTOM - 4, "middle", across),
  );
  return h("div", { class: "scroll" }, chart);
}
