// Puts one prompt to a base and to an adapter or a checkpoint of it, side by side.

import { events, get } from "../api.js";
import { h, show } from "../dom.js";
import { alert, attempt, card, columns, note, row, stack } from "../parts.js";

const ENDINGS = { stop: "Ended by itself", length: "Cut off at the limit" };

export function comparePage() {
  const content = stack(note("Loading…"));
  const draw = ({ data }) => {
    const tuned = data.filter((model) => model.parent);
    show(content, tuned.length ? comparison(tuned) : card(null, h("p", { class: "empty" }, "No adapters to compare yet.")));
  };
  get("models").then(draw, (error) => show(content, alert(error.message)));
  return stack(h("h1", {}, "Compare"), content);
}

function comparison(models) {
  const number = (attributes) => h("input", { type: "number", required: "", ...attributes });
  const model = h("select", {}, models.map(({ id }) => h("option", { value: id }, id)));
  const route = h("select", {}, h("option", { value: "chat/completions" }, "A chat message"), h("option", { value: "completions" }, "Text to continue"));
  const temperature = number({ value: 0, min: 0, step: "any" });
  const limit = number({ value: 128, min: 1 });
  const prompt = h("textarea", { required: "", rows: 4 });
  const [outcome, answers, send] = [stack(), columns(), h("button", { class: "primary" }, "Send")];
  let underWay = new AbortController();

  function submit(event) {
    event.preventDefault();
    const { id, parent } = models[model.selectedIndex];
    const input = route.value === "completions" ? { prompt: prompt.value } : { messages: [{ role: "user", content: prompt.value }] };
    // With one seed for both, they differ only where the adapter does.
    const body = { ...input, temperature: temperature.valueAsNumber, max_tokens: limit.valueAsNumber, seed: Math.floor(Math.random() * 2 ** 31) };
    const { signal } = (underWay = new AbortController());
    addEventListener("hashchange", stop, { once: true });
    const sides = [answer("Base", parent), answer("Adapter", id)];
    show(answers, sides.map((side) => side.element));
    attempt(send, outcome, () => Promise.all(sides.map((side) => side.fill(route.value, body, signal))));
  }

  function stop() {
    underWay.abort();
  }

  const fields = h(
    "div",
    { class: "fields" },
    h("label", { class: "wide" }, "Adapter or checkpoint", model),
    h("label", {}, "Send as", route),
    h("label", {}, "Temperature", temperature),
    h("label", {}, "Most tokens", limit),
  );
  const buttons = row(send, h("button", { type: "button", click: stop }, "Stop"));
  return stack(h("form", { submit }, card(null, fields, h("label", {}, "Prompt", prompt), buttons, outcome)), answers);
}

function answer(title, model) {
  const [reasoning, text, ending] = [h("p", { class: "answer quiet" }), h("p", { class: "answer" }), stack(note("Waiting…"))];

  async function fill(route, body, signal) {
    let reason;
    try {
      for await (const { choices: [choice], usage } of events(route, { ...body, model, stream: true, stream_options: { include_usage: true } }, signal)) {
        if (choice?.delta?.reasoning_content) reasoning.append(choice.delta.reasoning_content);
        text.append(choice?.text ?? choice?.delta.content ?? "");
        reason = choice?.finish_reason ?? reason;
        show(ending, usage && note(`${ENDINGS[reason]}, after ${usage.completion_tokens} tokens.`));
      }
    } catch (error) {
      show(ending, signal.aborted ? note("Stopped.") : alert(error.message));
    }
  }

  const element = card(`${title}: ${model}`, reasoning, text, ending);
  element.setAttribute("aria-label", title);
  return { element, fill };
}
