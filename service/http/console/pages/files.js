// The files of an artifact or a checkpoint, each with its download.

import { download } from "../api.js";
import { bytes } from "../format.js";
import { button, stack, table } from "../parts.js";

export function files(owner, records) {
  const outcome = stack();
  const cells = {
    File: ([name]) => name,
    Size: ([, { size }]) => (size == null ? null : bytes(size)),
    "": ([name, { size }]) => button("Download", outcome, () => download(owner, name, size)),
  };
  return stack(outcome, table(Object.entries(records), cells));
}
