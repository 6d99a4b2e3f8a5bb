// A part of a page that keeps itself up to date.

import { h, patch } from "./dom.js";
import { alert, note, stack } from "./parts.js";

const EVERY_MS = 1500;

/**
 * Redraws when what `load` gives has changed, until the part leaves the page or `finished` says so.
 * The element's `refresh` loads at once.
 */
export function live(load, draw, finished = () => false) {
  const [failure, content] = [stack(), stack(note("Loading…"))];
  const element = h("div", { class: "stack live" }, failure, content);
  let shown, timer;
  let latest = 0;

  async function refresh() {
    const turn = ++latest;
    clearTimeout(timer);
    try {
      const data = await load();
      if (turn !== latest) return;
      const text = JSON.stringify(data);
      if (text !== shown) patch(content, draw(data));
      shown = text;
      patch(failure);
      if (finished(data)) return;
    } catch (error) {
      if (turn !== latest) return;
      patch(failure, alert(error.message));
      // What was shown outlasts an outage, but not a refusal such as that it is gone.
      if (error.status < 500) shown = undefined;
      if (shown === undefined) patch(content);
    }
    later();
  }

  function later() {
    timer = setTimeout(() => element.isConnected && (document.hidden ? later() : refresh()), EVERY_MS);
  }

  refresh();
  return Object.assign(element, { refresh });
}
