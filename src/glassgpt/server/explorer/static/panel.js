// One model's cards, kept in step with the prompt and the sliders.

import { Attention } from "./attention.js";
import { Continuation } from "./continuation.js";
import { counted, number, report } from "./dom.js";
import { showBars, showLens, showPipeline } from "./prediction.js";
import { get } from "./server.js";
import { showTokens } from "./tokens.js";

const same = (a, b) => JSON.stringify(a) === JSON.stringify(b);

export class Panel {
  shown = {}; // the prompt and the sampling settings that the cards show
  running = false;
  overtaken = false;

  /** `controls` gives the current `prompt()` and `sampling()`, and can `append(tokens)`. */
  constructor(model, controls) {
    this.model = model;
    this.controls = controls;
    this.root = document.querySelector("#panel").content.firstElementChild.cloneNode(true);
    this.find = (selector) => this.root.querySelector(selector);
    this.attention = new Attention(this.find(".attention"), model, () => this.update());
    this.continuation = new Continuation(this.find(".continuation"), controls.append);
    this.find("h2").textContent = this.root.ariaLabel = model.name;
    this.find(".sizes").textContent = [
      counted(model.parameters, "parameter"),
      counted(model.layers, "layer"),
      counted(model.heads, "head"),
      `width ${number(model.width)}`,
      `context ${number(model.context)}`,
    ].join(" · ");
    for (const card of this.root.querySelectorAll(".card")) card.dataset.model = model.name;
    this.find(".error button").onclick = () => this.update();
  }

  /** One request at a time: changes made meanwhile become a single further one, so typing needs no delay. */
  async update() {
    this.overtaken = true;
    if (this.running) return;
    this.running = this.root.ariaBusy = true;
    while (this.overtaken) {
      this.overtaken = false;
      const error = await this.fetchChanges().catch((error) => error);
      report(this.find(".error"), error);
      this.root.classList.toggle("stale", Boolean(error));
    }
    this.running = this.root.ariaBusy = false;
  }

  async fetchChanges() {
    const [prompt, sampling] = [this.controls.prompt(), this.controls.sampling()];
    const body = { model: this.model.name, ...prompt };
    if (!same(prompt, this.shown.prompt)) {
      const answer = await get("inspect", { ...body, ...sampling, ...this.attention.chosen });
      this.shown = { prompt, sampling };
      this.root.classList.remove("empty");
      this.showNext(answer.next);
      showLens(this.find(".lens"), answer.lens);
      showPipeline(this.find(".pipeline"), answer.pipeline, this.model.layers);
      this.attention.show(answer.tokens, answer.attention);
      showTokens(this.find(".tokens"), answer.tokens, answer.dropped);
      return;
    }
    if (!same(sampling, this.shown.sampling)) {
      this.showNext(await get("next", { ...body, ...sampling }));
      this.shown.sampling = sampling;
    }
    if (this.attention.missing) this.attention.add(await get("attention", { ...body, ...this.attention.chosen }));
  }

  showNext(next) {
    showBars(this.find(".next"), next, (token) => {
      if (same(this.controls.prompt(), this.shown.prompt)) this.controls.append([token]); // else the bar is out of date
    });
  }

  async write(lead, signal) {
    const body = { model: this.model.name, ...this.controls.prompt(), ...this.controls.sampling() };
    await this.update();
    await this.continuation.write(body, lead, signal).catch((error) => report(this.find(".error"), error));
  }
}
