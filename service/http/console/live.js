// A part of a page that keeps itself up to date.

import { show } from "./dom.js";
import { alert, note, stack } from "./parts.js";

const EVERY_MS = 1500;

/** Redraws when what `load` gives has changed, until the part leaves the page or `finished` says so. */
export function live(load, draw, finished = () => false) {
  const [failure, content] = [stack(), stack(note("Loading…"))];
  const element = stack(failure, content);
  let shown;

  async function refresh() {
    try {
      const data = await load();
      const text = JSON.stringify(data);
      if (text !== shown) show(content, draw(data));
      shown = text;
      show(failure);
      if (finished(data)) return;
    } catch (error) {
      show(failure, alert(error.message));
      if (shown === undefined) show(content);
    }
    later();
  }

  function later() {
    setTimeout(() => element.isConnected && (document.hidden ? later() : refresh()), EVERY_MS);
  }

  refresh();
  return element;
}
