// The list of init jobs, and one job.

import { get, nullIfMissing, post, text } from "../api.js";
import { h } from "../dom.js";
import { bytes, count, duration, layout, moment, number, percent } from "../format.js";
import { live } from "../live.js";
import { alert, badge, button, card, columns, facts, heading, link, note, pager, row, stack, table } from "../parts.js";
import { files } from "./files.js";
import { jobForm } from "./job_form.js";
import { spectra } from "./spectra.js";

const unfinished = (job) => ["queued", "running"].includes(job.status);
const status = (job) => badge(unfinished(job) && job.cancel_requested ? "cancelling" : job.status);

export function jobsPage({ after }) {
  const cells = {
    Job: (job) => link("jobs", job.id),
    Status: status,
    Model: (job) => job.model,
    Rank: (job) => job.rank,
    Tenant: (job) => job.tenant,
    Submitted: (job) => moment(job.created),
    Progress: progress,
  };
  const draw = ({ jobs, next }) => [table(jobs, cells, "No init jobs yet."), pager("jobs", { after }, next)];
  return stack(h("h1", {}, "Init jobs"), jobForm(), card("Jobs", live(() => get("init-jobs", { after }), draw)));
}

export function jobPage(id) {
  const [path, outcome] = [`init-jobs/${encodeURIComponent(id)}`, stack()];
  const cancel = () => post(`${path}/cancel`).then(content.refresh);
  // A job that another tenant has shared comes without its log.
  const load = async () => ({ job: await get(path), log: await text(`${path}/logs`).catch(nullIfMissing) });
  const draw = ({ job, log }) => [
    h(
      "div",
      { class: "row spread" },
      row(h("h1", {}, job.model), status(job)),
      unfinished(job) && !job.cancel_requested && button("Cancel", outcome, cancel),
    ),
    job.error && alert(job.error.message),
    card(
      null,
      facts({
        Job: job.id,
        Tenant: job.tenant,
        Submitted: moment(job.created),
        Attempts: job.attempts,
        Time: job.started && job.finished && duration((new Date(job.finished) - new Date(job.started)) / 1000),
        Progress: progress(job),
      }),
    ),
    card(heading("Settings", note("The others are at their defaults.")), facts(settingsOf(job))),
    job.status === "succeeded" && live(() => get(`${path}/manifest`), (manifest) => results(job, manifest), () => true),
    log !== null && card("Log", h("pre", {}, log || "Nothing has been logged.")),
  ];
  const content = live(load, draw, ({ job }) => !unfinished(job));
  return stack(outcome, content);
}

/** By their names in the API. */
function settingsOf({ settings: { model, rank, output, ...others } }) {
  const given = Object.entries({ rank, ...others, output }).filter(([, value]) => value != null);
  return Object.fromEntries(given.map(([name, value]) => [name, [value].flat().join(", ")]));
}

function progress(job) {
  if (!job.progress) return null;
  const { stage, done, total } = job.progress;
  return row(h("progress", total ? { value: done, max: total } : {}), stage);
}

function results(job, manifest) {
  const { settings } = manifest;
  const orthonormal = settings.init === "orthonormal";
  const size = Object.values(manifest.files).reduce((sum, file) => sum + file.size, 0);
  const stages = Object.entries(manifest.seconds).map(([stage, seconds]) => [stage, duration(seconds)]);
  return [
    spectra(manifest.matrices, settings.expert_sharing === "outer"),
    columns(
      verification(manifest.verification, orthonormal ? "original + adapter" : "residual + adapter"),
      card(
        "Decomposition",
        facts({ Start: orthonormal ? "Orthonormal, with no residual" : "PiSSA", "Expert sharing": settings.expert_sharing }),
        facts({ Matrices: count(manifest.matrices.length), Layout: layout(manifest.layout), Written: bytes(size) }),
        facts(Object.fromEntries(stages)),
      ),
    ),
    Boolean(settings.quantize) && quantization(manifest),
    card(
      "Files",
      note("They are at ", h("code", {}, job.output), "."),
      note("To copy them all and check their hashes: ", h("code", {}, `pissa jobs download ${job.id} FOLDER`)),
      files(`init-jobs/${job.id}`, { "manifest.json": {}, ...manifest.files }),
    ),
  ];
}

function quantization({ settings, matrices, quantized_share: share }) {
  const quantized = matrices.filter((matrix) => matrix.nf4_error != null);
  const mean = (name) => percent(quantized.reduce((sum, matrix) => sum + matrix[name], 0) / quantized.length);
  return card(
    "Quantization",
    facts({
      "Weights in NF4": percent(share),
      Iterations: settings.quantize_iterations,
      "Error of a matrix": mean("nf4_error"),
      "In plain NF4": mean("plain_nf4_error"),
    }),
    note("Errors are means, relative to the Frobenius norm. Embeddings, the head and routed experts are not quantized."),
  );
}

function verification(result, subject) {
  if (!result) return card("Verification", note("This job ran without verification."));
  return card(
    row(h("h2", {}, "Verification"), badge(result.mean_error <= result.limit ? "passed" : "failed")),
    facts({
      "Mean error": number(result.mean_error),
      Largest: number(result.max_error),
      [`${result.dtype}'s own noise`]: number(result.noise),
      "Plain NF4's error": number(result.nf4?.plain_error),
      Limit: number(result.limit),
      "Not due to quantizing": number(result.nf4?.unexplained_error),
    }),
    note(`Log-probabilities of ${subject} against the source: ${result.tokens} tokens, by ${result.verifier}.`),
  );
}
