// Calls the server. The key lasts as long as the tab, and travels only in a header.

const RANGE_BYTES = 32 * 2 ** 20;

export const key = {
  get: () => sessionStorage.getItem("key"),
  set: (value) => sessionStorage.setItem("key", value),
  forget: () => sessionStorage.removeItem("key"),
};

async function send(path, { headers, ...options } = {}) {
  let response;
  try {
    response = await fetch(`v1/${path}`, { ...options, headers: { Authorization: `Bearer ${key.get()}`, ...headers } });
  } catch {
    throw new Error("The server does not answer.");
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message = body.error?.message ?? `The server answered ${response.status}.`;
  if (response.status === 401) dispatchEvent(new CustomEvent("refused", { detail: message }));
  throw new Error(message);
}

export async function get(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null);
  return (await send(`${path}?${new URLSearchParams(given)}`)).json();
}

export const text = async (path) => (await send(path)).text();

export async function post(path, body) {
  const headers = { "Content-Type": "application/json" };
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
