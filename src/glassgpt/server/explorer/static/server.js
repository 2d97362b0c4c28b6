// Requests to the server. If it wants an API key, the user is asked and the request is sent again.

const dialog = document.querySelector("#key");
let asking = null; // shared, so that several refused requests open one dialog

export async function get(route, body) {
  return (await send(route, body)).json();
}

/** Yield each batch of server-sent events. */
export async function* events(route, body, signal) {
  const reader = (await send(route, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The server stopped in the middle of its answer.");
    const lines = (unfinished + value).split("\n\n");
    unfinished = lines.pop();
    const batch = lines.filter((line) => line !== "data: [DONE]").map((line) => JSON.parse(line.slice("data:".length)));
    const failure = batch.find((event) => event.error);
    if (failure) throw new Error(sentence(failure.error.message));
    yield batch;
    if (batch.length < lines.length) return;
  }
}

async function send(route, body, signal) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const request = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal };
  const response = await fetch(`explorer/${route}`, request).catch(() => {
    throw new Error("The server does not answer. Is glassgpt serve still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    if (key === sessionStorage.getItem("key")) await (asking ??= askForKey(Boolean(key)));
    return send(route, body, signal);
  }
  const answer = await response.json().catch(() => null);
  throw new Error(sentence(answer?.error?.message ?? `the server answered with status ${response.status}`));
}

async function askForKey(refused) {
  const input = dialog.querySelector("input");
  dialog.querySelector(".wrong").hidden = !refused;
  dialog.returnValue = input.value = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  asking = null;
  if (!dialog.returnValue) throw new Error("This server needs its API key.");
  sessionStorage.setItem("key", input.value.trim());
}

const sentence = (message) => `${message[0].toUpperCase()}${message.slice(1)}.`;
