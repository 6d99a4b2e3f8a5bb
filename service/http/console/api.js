// Calls the server. The key lasts as long as the tab, and travels only in a header.

const RANGE_BYTES = 32 * 2 ** 20;
// A little above the time that the server gives a silent pool before it answers without it.
const OVERDUE_MS = 6000;
const GIVE_UP_MS = 30_000;
const overdue = new Set();

export const key = {
  get: () => sessionStorage.getItem("key"),
  set: (value) => sessionStorage.setItem("key", value),
  forget: () => sessionStorage.removeItem("key"),
};

/** A frozen server refuses nothing, and shows only by its silence. The body may take as long as it needs. */
async function watchedFetch(url, options) {
  const reading = new AbortController();
  const announce = () => dispatchEvent(new CustomEvent("silence", { detail: overdue.size > 0 }));
  const warn = () => {
    overdue.add(reading);
    announce();
  };
  const timers = [setTimeout(warn, OVERDUE_MS), setTimeout(() => reading.abort(), GIVE_UP_MS)];
  try {
    return await fetch(url, { ...options, signal: reading.signal });
  } finally {
    timers.forEach((timer) => clearTimeout(timer));
    if (overdue.delete(reading)) announce();
  }
}

async function send(path, { headers, ...options } = {}) {
  // Checking a job or waiting for a pool may rightly take minutes.
  const ask = options.method === "POST" ? fetch : watchedFetch;
  let response;
  try {
    response = await ask(`v1/${path}`, { ...options, headers: { Authorization: `Bearer ${key.get()}`, ...headers } });
  } catch {
    throw new Error("The server does not answer.");
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message = body.error?.message ?? `The server answered ${response.status}.`;
  if (response.status === 401) dispatchEvent(new CustomEvent("refused", { detail: message }));
  throw Object.assign(new Error(message), { status: response.status });
}

export async function get(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null);
  return (await send(`${path}?${new URLSearchParams(given)}`)).json();
}

/** For a `catch`: what is not there, or is not the caller's to see, becomes null. */
export const nullIfMissing = (error) => (error.status === 404 ? null : Promise.reject(error));

export const text = async (path) => (await send(path)).text();

export async function post(path, body, more = {}) {
  const headers = { "Content-Type": "application/json", ...more };
  return (await send(path, { method: "POST", headers, body: JSON.stringify(body) })).json();
}

/** The events of a streamed answer. Aborting hangs up, and the server then stops its work. */
export async function* events(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const response = await send(path, { method: "POST", headers, body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n\n");
    unfinished = lines.pop();
    for (const data of lines.map((line) => line.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The server's answer broke off.");
}

/** In ranges, since the server would buffer a large file for a slow receiver. */
export async function download(owner, name, size) {
  const path = `${owner}/files/${name.split("/").map(encodeURIComponent).join("/")}`;
  const parts = [];
  do {
    const first = parts.length * RANGE_BYTES;
    const headers = size ? { Range: `bytes=${first}-${first + RANGE_BYTES - 1}` } : {};
    parts.push(await (await send(path, { headers })).blob());
  } while (parts.length * RANGE_BYTES < size);
  const href = URL.createObjectURL(new Blob(parts));
  Object.assign(document.createElement("a"), { href, download: name.split("/").pop() }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
