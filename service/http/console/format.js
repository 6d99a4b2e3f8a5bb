// Numbers and times as people read them.

export const count = (value) => value.toLocaleString("en-US");
export const percent = (share) => `${Number((100 * share).toPrecision(3))}%`;
export const moment = (text) => text && new Date(text).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export function number(value) {
  if (value == null) return null;
  const size = Math.abs(value);
  return size && (size < 1e-3 || size >= 1e6) ? value.toExponential(1) : String(Number(value.toPrecision(4)));
}

/** The labels of evenly spaced marks, with just the digits that tell them apart. */
export function markLabels(marks) {
  const power = (value) => Math.floor(Math.log10(value) + 1e-6);
  const [last, first] = [power(marks[1] - marks[0]), power(Math.max(...marks.map(Math.abs)))];
  const digits = Math.max(0, -last);
  if (first >= -3 && first < 6) return marks.map((mark) => mark.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits }));
  return marks.map((mark) => (mark ? mark.toExponential(first - last) : "0"));
}

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(size || 1) / 10));
  return `${Number((size / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 120) return `${Number(seconds.toFixed(1))} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function layout({ tp, pp, ep, etp, ranks }) {
  const experts = ep > 1 || etp !== tp ? ` EP=${ep} ETP=${etp}` : "";
  return `TP=${tp} PP=${pp}${experts} on ${ranks} rank${ranks > 1 ? "s" : ""}`;
}
