// Submits an init job. The server checks every setting; an empty field keeps its default.

import { post } from "../api.js";
import { h, show } from "../dom.js";
import { bytes, count, layout, percent } from "../format.js";
import { attempt, card, facts, row, stack } from "../parts.js";

const DTYPES = ["float32", "bfloat16", "float16"];
const LISTS = ["targets", "exclude_targets"];

function control(tag, name, title, attributes, ...children) {
  const wide = ["model", "output", ...LISTS].includes(name);
  const input = h(tag, { name, "aria-describedby": `${name}-fault`, ...attributes }, children);
  return h("div", { class: wide && "wide" }, h("label", {}, title, input), h("p", { class: "fault", id: `${name}-fault` }));
}

const field = (name, title, attributes) => control("input", name, title, attributes);
const whole = (name, title, placeholder, more) => field(name, title, { type: "number", min: 1, placeholder, ...more });

function choice(name, title, standard, options) {
  return control("select", name, title, {}, h("option", { value: "" }, standard), options.map((option) => h("option", {}, option)));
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

/** Unfolds the field and puts the message below it, or without one clears it. */
function mark(input, message) {
  if (message) input.closest("details")?.setAttribute("open", "");
  input.ariaInvalid = message ? "true" : null;
  show(input.form.querySelector(`#${input.name}-fault`), message);
}

/** The server refuses values as "alpha: Input should be…; tp: …". Its other refusals mention a setting in passing. */
function markRefused(form, message) {
  for (const input of form.querySelectorAll("[aria-describedby]")) {
    const own = message.match(new RegExp(`(?:^|; )${input.name}[.\\d]*: ([^;]*)`));
    const mentioned = input.value && input.closest("details") && new RegExp(`\\b${input.name}\\b`, "i").test(message);
    mark(input, own?.[1] ?? (mentioned ? "See the message below." : null));
  }
  form.querySelector("[aria-invalid]")?.focus();
}

export function jobForm() {
  const outcome = stack();
  // The same settings go with the same key, so that submitting again after a lost answer gives the first job.
  const keys = new Map();

  async function dryRun(body) {
    const plan = await post("init-jobs/dry-run", body);
    if (JSON.stringify(request(form)) === JSON.stringify(body)) show(outcome, estimate(plan));
  }

  async function start(body) {
    const text = JSON.stringify(body);
    if (!keys.has(text)) keys.set(text, crypto.getRandomValues(new Uint32Array(4)).join("-"));
    const job = await post("init-jobs", body, { "Idempotency-Key": keys.get(text) });
    if (form.isConnected) location.hash = `#/jobs/${job.id}`;
  }

  function submit(event) {
    event.preventDefault();
    const send = event.submitter.value === "dry" ? dryRun : start;
    attempt(event.submitter, outcome, () =>
      send(request(form)).catch((error) => {
        if (error.status === 422) markRefused(form, error.message);
        throw error;
      }),
    );
  }

  function edit() {
    show(outcome);
    for (const input of form.querySelectorAll("[aria-invalid]")) if (input.validity.valid) mark(input);
  }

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
    { submit, input: edit },
    card(
      "New job",
      h("div", { class: "fields" }, usual),
      h("details", {}, h("summary", {}, "More settings"), h("div", { class: "fields" }, more)),
      row(h("button", { class: "primary" }, "Submit"), h("button", { value: "dry" }, "Dry run")),
      outcome,
    ),
  );
  // The browser cannot point at a field that is folded away. This event does not bubble, so it is caught on its way down.
  form.addEventListener("invalid", ({ target }) => mark(target, target.validationMessage), { capture: true });
  return form;
}
