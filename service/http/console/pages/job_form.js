// Submits an init job. The server checks every setting; an empty field keeps its default.

import { post } from "../api.js";
import { h, show } from "../dom.js";
import { bytes, count, layout, percent } from "../format.js";
import { attempt, card, facts, row, stack } from "../parts.js";

const DTYPES = ["float32", "bfloat16", "float16"];
const LISTS = ["targets", "exclude_targets"];

function field(name, title, attributes) {
  const wide = ["model", "output", ...LISTS].includes(name);
  return h("label", { class: wide && "wide" }, title, h("input", { name, ...attributes }));
}

const whole = (name, title, placeholder, more) => field(name, title, { type: "number", min: 1, placeholder, ...more });

function choice(name, title, standard, options) {
  const all = [h("option", { value: "" }, standard), options.map((option) => h("option", {}, option))];
  return h("label", {}, title, h("select", { name }, all));
}

function request(form) {
  const read = (input) => {
    if (input.type === "checkbox") return input.checked;
    if (input.type === "number") return input.valueAsNumber;
    return LISTS.includes(input.name) ? input.value.split(/[\s,]+/).filter(Boolean) : input.value.trim();
  };
  const given = [...form.elements].filter((input) => input.name && input.value.trim());
  return Object.fromEntries(given.map((input) => [input.name, read(input)]));
}

function estimate(plan) {
  const shared = new Set(plan.matrices.filter((group) => group.shared).map((group) => `${group.shared} of ${group.target}`));
  return facts({
    Matrices: count(plan.matrices.reduce((sum, group) => sum + group.count, 0)),
    ...(plan.left_out.length > 0 && { "Left out, being narrower than the rank": plan.left_out.join(", ") }),
    "Shared by a layer's experts": [...shared].join(", ") || null,
    "Weights in NF4": plan.quantized_share && percent(plan.quantized_share),
    Layout: layout(plan.layout),
    "Memory per rank": bytes(Math.max(plan.solve_bytes_per_rank, plan.verify_bytes_per_rank)),
    "To write": bytes(plan.bytes_to_write),
  });
}

export function jobForm() {
  const outcome = stack();
  const submit = (event) => {
    event.preventDefault();
    attempt(event.submitter, outcome, async () => {
      if (event.submitter.value === "dry") show(outcome, estimate(await post("init-jobs/dry-run", request(form))));
      else location.hash = `#/jobs/${(await post("init-jobs", request(form))).id}`;
    });
  };
  const usual = [
    field("model", "Model", { required: "", placeholder: "A Hub id, a folder or an s3:// prefix" }),
    whole("rank", "Rank", null, { required: "", value: 32 }),
    field("output", "Output", { placeholder: "The server's store" }),
  ];
  const more = [
    field("targets", "Targets", { placeholder: "All projections" }),
    field("exclude_targets", "Excluded", { placeholder: "Projections or modules, such as experts" }),
    field("alpha", "Alpha", { type: "number", step: "any", placeholder: "The rank" }),
    whole("expert_rank", "Expert rank", "The rank"),
    choice("expert_sharing", "Expert sharing", "None", ["outer"]),
    choice("init", "Start", "PiSSA", ["orthonormal"]),
    choice("dtype", "Residual dtype", "The checkpoint's", DTYPES),
    choice("quantize", "Quantize", "No", ["nf4"]),
    whole("quantize_iterations", "Iterations", "5, if quantized"),
    field("revision", "Revision", { placeholder: "main" }),
    ["tp", "pp", "ep"].map((name) => whole(name, name.toUpperCase(), 1)),
    whole("etp", "ETP", "TP"),
    whole("ranks", "Ranks", "What there is"),
    h("label", { class: "row" }, h("input", { name: "verify", type: "checkbox", checked: "" }), "Verify"),
  ];
  const form = h(
    "form",
    { submit },
    card(
      "New job",
      h("div", { class: "fields" }, usual),
      h("details", {}, h("summary", {}, "More settings"), h("div", { class: "fields" }, more)),
      row(h("button", { class: "primary" }, "Submit"), h("button", { value: "dry" }, "Dry run")),
      outcome,
    ),
  );
  return form;
}
