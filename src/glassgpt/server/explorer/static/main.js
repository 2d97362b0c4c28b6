// The controls, which all models' panels share.

import { report } from "./dom.js";
import { Panel } from "./panel.js";
import { get } from "./server.js";
import { decode } from "./tokens.js";

const find = (selector) => document.querySelector(selector);
const box = find("#prompt");

let panels = [];
let examples = [];
let typed = "";
let appended = []; // a list of tokens for each click; the box shows `typed` and then these
let writing = null; // stops the continuations while they run

const controls = {
  prompt: () => ({ text: typed, appended: appended.flat().map(({ id, bytes }) => ({ id, bytes })) }),
  sampling: () => ({ temperature: find("#temperature").valueAsNumber, top_k: limit("#top-k"), top_p: limit("#top-p") }),
  append: (tokens) => setPrompt(typed, [...appended, [...tokens]]),
};

/** A slider that is off at its right end. */
function limit(selector) {
  const slider = find(selector);
  return slider.value === slider.max ? null : slider.valueAsNumber;
}

function setPrompt(text, tokens = []) {
  [typed, appended] = [text, tokens];
  const whole = typed + decode(appended.flat());
  if (box.value !== whole) {
    box.value = whole;
    box.scrollTop = box.scrollHeight;
  }
  find("#undo").disabled = appended.length === 0;
  writing?.abort();
  for (const panel of panels) {
    panel.update();
    panel.continuation.hide();
  }
}

function slide() {
  const { temperature, top_k, top_p } = controls.sampling();
  const warmth = temperature ? temperature.toFixed(2) : "greedy";
  const texts = { temperature: warmth, "top-k": top_k, "top-p": top_p?.toFixed(2) };
  for (const [id, text] of Object.entries(texts)) {
    find(`output[for=${id}]`).value = find(`#${id}`).ariaValueText = text ?? "off";
  }
  for (const panel of panels) panel.update();
}

async function continueOrStop() {
  if (writing) return writing.abort();
  writing = new AbortController();
  find("#continue").textContent = "Stop";
  await Promise.all(panels.map((panel) => panel.write(box.value, writing.signal)));
  find("#continue").textContent = "Continue";
  writing = null;
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (document.documentElement.style.colorScheme || system) === "dark" ? "light" : "dark";
  document.documentElement.style.colorScheme = theme;
  localStorage.setItem("theme", theme === system ? "" : theme);
}

async function connect() {
  report(find("#failure"), null);
  find("#waiting").hidden = false;
  try {
    const models = await get("models");
    panels = models.map((model) => new Panel(model, controls));
    examples = models[0].examples.filter((text) => models.every((model) => model.examples.includes(text)));
    find("#panels").replaceChildren(...panels.map((panel) => panel.root));
    find("#example").hidden = examples.length === 0;
    find("#continue").disabled = false;
    setPrompt(box.value || (examples[0] ?? ""));
    slide();
  } catch (error) {
    report(find("#failure"), error);
  }
  find("#waiting").hidden = true;
}

document.documentElement.style.colorScheme = localStorage.getItem("theme") ?? "";
box.oninput = () => setPrompt(box.value);
box.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) find("#continue").click();
};
find("#sampling").oninput = slide;
find("#continue").onclick = continueOrStop;
find("#undo").onclick = () => setPrompt(typed, appended.slice(0, -1));
find("#example").onclick = () => setPrompt(examples[(examples.indexOf(typed) + 1) % examples.length]);
find("#theme").onclick = switchTheme;
find("#failure button").onclick = connect;
connect();
