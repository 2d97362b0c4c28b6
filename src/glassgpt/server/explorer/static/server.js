// Requests to the server. If it wants an API key, the user is asked and the request is sent again.

import { recall, remember } from "./storage.js";

const dialog = document.querySelector("#key");
let asking = null; // shared, so that several refused requests open one dialog

export async function get(route, body) {
  return (await send(route, body)).json().catch(brokenOff);
}

/** For what the user did not ask for: it opens no dialog, and gives null for any failure. */
export function peek(route) {
  return request(route)
    .then((response) => (response.ok ? response.json() : null))
    .catch(() => null);
}

/** Whether a request failed because the server no longer has the model that the page shows. */
export const isModelChange = (error) => ["model_changed", "model_not_found"].includes(error.code);

/** Yield each batch of server-sent events. */
export async function* events(route, body, signal) {
  const reader = (await send(route, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(brokenOff);
    if (done) brokenOff();
    const lines = (unfinished + value).split("\n\n");
    unfinished = lines.pop();
    const batch = lines.filter((line) => line !== "data: [DONE]").map((line) => JSON.parse(line.slice("data:".length)));
    const failure = batch.find((event) => event.error);
    if (failure) throw new Error(sentence(failure.error.message));
    yield batch;
    if (batch.length < lines.length) return;
  }
}

function brokenOff() {
  throw new Error("The server stopped in the middle of its answer.");
}

const apiKey = () => recall("sessionStorage", "key");

function request(route, body, signal) {
  const headers = { "Content-Type": "application/json", ...(apiKey() && { Authorization: `Bearer ${apiKey()}` }) };
  return fetch(`explorer/${route}`, { headers, signal, ...(body && { method: "POST", body: JSON.stringify(body) }) });
}

async function send(route, body, signal) {
  const key = apiKey();
  const response = await request(route, body, signal).catch(() => {
    throw new Error("The server does not answer. Is it still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    if (key === apiKey()) await (asking ??= askForKey(Boolean(key)));
    return send(route, body, signal);
  }
  const refusal = (await response.json().catch(() => null))?.error;
  const error = new Error(sentence(refusal?.message ?? `the server answered with status ${response.status}`));
  throw Object.assign(error, { status: response.status, code: refusal?.code });
}

async function askForKey(refused) {
  const input = dialog.querySelector("input");
  dialog.querySelector(".wrong").hidden = !refused;
  dialog.returnValue = input.value = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  asking = null;
  if (!dialog.returnValue) throw new Error("This server needs its API key.");
  remember("sessionStorage", "key", input.value.trim());
}

function sentence(message) {
  const plain = message.replace(/`(\w+)`/g, "$1"); // the server marks the names of arguments
  return `${plain[0].toUpperCase()}${plain.slice(1)}.`;
}
