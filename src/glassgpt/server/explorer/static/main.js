// The controls that all models share, and keeping up with the server's list of models.

import { fillIn, Message } from "./dom.js";
import { Panel } from "./panel.js";
import { boxText, canUndo, replace, type, undo } from "./prompt.js";
import { get, peek } from "./server.js";
import { change, same, start, state } from "./state.js";
import { recall, remember } from "./storage.js";

const CHECK_INTERVAL = 5000; // milliseconds

const find = (selector) => document.querySelector(selector);
const box = find("#prompt");
const sliders = { temperature: find("#temperature"), top_k: find("#top-k"), top_p: find("#top-p") };
const failure = new Message("error failure", "Try again");
const notice = new Message("notice", "Close");

let models = [];
let panels = [];
let examples = [];

function draw() {
  if (state.text === null && models.length) return change({ text: examples[0] ?? "" });
  if (box.value !== boxText().replace(/\r\n?/g, "\n")) {
    box.value = boxText();
    box.scrollTop = box.scrollHeight;
  }
  find("#undo").disabled = !canUndo();
  find("#chat").checked = state.chat;
  find("#chat").parentNode.hidden = !state.chat && !models.some((model) => model.chat);
  const texts = {
    temperature: state.temperature ? state.temperature.toFixed(2) : "greedy",
    top_k: state.top_k,
    top_p: state.top_p?.toFixed(2),
  };
  for (const [name, slider] of Object.entries(sliders)) {
    fillIn(slider, state[name] ?? slider.max);
    find(`output[for=${slider.id}]`).value = slider.ariaValueText = texts[name] ?? "off";
  }
  for (const panel of panels) panel.update();
}

const isWriting = () => panels.some((panel) => panel.continuation.writing);

function drawContinue() {
  find("#continue").textContent = isWriting() ? "Stop" : "Continue";
}

function continueOrStop() {
  const stop = isWriting();
  for (const panel of panels) {
    if (stop) panel.continuation.stop();
    else panel.write();
  }
  if (!stop) panels[0].continuation.card.scrollIntoView({ block: "nearest" });
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (document.documentElement.style.colorScheme || system) === "dark" ? "light" : "dark";
  document.documentElement.style.colorScheme = theme;
  remember("localStorage", "theme", theme === system ? "" : theme);
}

/** Short names that tell models apart: a letter each, and the parts of their paths that they do not all share. */
function tags(names) {
  const paths = names.map((name) => name.split(/[/\\]/));
  const own = (path) => path.filter((part) => !paths.every((other) => other.includes(part))).join("/");
  return paths.map((path, i) => `${String.fromCodePoint(65 + i)} · ${own(path) || path.at(-1)}`);
}

/** Panels are built again whenever a model changes, so that none mixes the numbers of two. */
function follow(served) {
  if (!served || same(served, models)) return;
  if (models.length) notice.show("The server's models have changed. The page now shows the new ones.");
  for (const panel of panels) panel.close();
  failure.hide();
  models = served;
  const names = models.length > 1 ? tags(models.map((model) => model.name)) : [];
  panels = models.map(
    (model, index) => new Panel(model, index, names[index], { onModelChange: connect, onWriting: drawContinue }),
  );
  examples = models[0].examples.filter((text) => models.every((model) => model.examples.includes(text)));
  find("#panels").replaceChildren(...panels.map((panel) => panel.root));
  find("#example").hidden = examples.length === 0;
  find("#continue").disabled = false;
  draw();
}

async function connect() {
  failure.hide();
  find("#waiting").hidden = models.length > 0;
  try {
    follow(await get("models"));
  } catch (error) {
    failure.show(error.message, connect);
  }
  find("#waiting").hidden = true;
}

async function check() {
  if (!document.hidden) follow(await peek("models"));
}

async function keepChecking() {
  await check();
  setTimeout(keepChecking, CHECK_INTERVAL);
}

document.documentElement.style.colorScheme = recall("localStorage", "theme") ?? "";
box.oninput = () => type(box.value);
box.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) find("#continue").click();
};
for (const [name, slider] of Object.entries(sliders)) {
  const isOff = () => name !== "temperature" && slider.value === slider.max;
  slider.oninput = () => change({ [name]: isOff() ? null : slider.valueAsNumber });
}
find("#chat").onchange = (event) => replace({ text: boxText(), chat: event.target.checked });
find("#continue").onclick = continueOrStop;
find("#undo").onclick = undo;
find("#example").onclick = () => replace({ text: examples[(examples.indexOf(state.text) + 1) % examples.length] });
find("#theme").onclick = switchTheme;
addEventListener("focus", check);
start(draw, (text) => notice.show(text));
await connect();
setTimeout(keepChecking, CHECK_INTERVAL);
