// One model's cards, kept in step with the state.

import { Attention } from "./attention.js";
import { Continuation } from "./continuation.js";
import { clamp, counted, fillIn, Message, number } from "./dom.js";
import { Heads } from "./heads.js";
import { Patching } from "./patching.js";
import { showPipeline } from "./pipeline.js";
import { showBars, showLens } from "./prediction.js";
import { append, asked, replace } from "./prompt.js";
import { get, isModelChange } from "./server.js";
import { change, changeOwn, ownOf, same, state } from "./state.js";
import { showTokens } from "./tokens.js";

const DIM_DELAY = 400; // milliseconds

const sampling = () => ({ temperature: state.temperature, top_k: state.top_k, top_p: state.top_p });
const contrast = () => ({ answer: state.answer, minus: state.minus });

export class Panel {
  shown = {}; // what the cards were last drawn for
  error = new Message("error", "Try again");
  running = false;
  closed = false;

  /** `tag` tells this model from the others, if there are any. */
  constructor(model, index, tag, { onModelChange, onWriting }) {
    Object.assign(this, { model, index, tag, onModelChange });
    this.root = document.querySelector("#panel").content.firstElementChild.cloneNode(true);
    this.find = (selector) => this.root.querySelector(selector);
    this.continuation = new Continuation(this.find(".continuation"), append, onWriting);
    this.showName();
    if (!model.inside) {
      for (const card of this.root.querySelectorAll(".inside")) card.remove();
      return;
    }
    const choose = (changes) => changeOwn(index, changes);
    this.heads = new Heads(this.find(".heads"), model.inside, choose);
    this.attention = new Attention(this.find(".attention"), model.inside, choose);
    this.patching = new Patching(this.find(".patching"), model.inside);
    for (const control of this.root.querySelectorAll("[data-field]")) {
      control.oninput = () => change({ [control.dataset.field]: control.value });
    }
  }

  showName() {
    const { name, context, inside } = this.model;
    this.find("h2").textContent = this.root.ariaLabel = name;
    const sizes = inside && [
      counted(inside.parameters, "parameter"),
      counted(inside.layers, "layer"),
      counted(inside.heads, "head"),
      `width\u00a0${number(inside.width)}`,
    ];
    const facts = sizes ?? ["your own module, of which only the output can be shown"];
    this.find(".sizes").textContent = [...facts, `context\u00a0${number(context)}`].join(" · ");
    if (this.tag) for (const card of this.root.querySelectorAll(".card")) card.dataset.model = this.tag;
  }

  close() {
    this.closed = true;
    this.continuation.stop();
    this.error.hide();
  }

  /** The chosen head. The address may come from a larger model. */
  get chosen() {
    const { layers = 1, heads = 1 } = this.model.inside ?? {};
    return { layer: clamp(ownOf(this.index).layer, layers), head: clamp(ownOf(this.index).head, heads) };
  }

  /** What every answer depends on. */
  get basis() {
    const off = ownOf(this.index).off.filter((pair) => this.heads?.has(pair));
    return { model: this.model.name, stamp: this.model.stamp, ...asked(), off };
  }

  /** One request at a time: changes made meanwhile become a single further one, so typing needs no delay. */
  async update() {
    this.draw();
    if (this.running) return;
    this.running = this.root.ariaBusy = true;
    const error = await this.catchUp();
    this.report(error, () => this.update());
    this.root.classList.toggle("failed", Boolean(error));
    this.running = this.root.ariaBusy = false;
  }

  /** Returns the error of a request that failed and is still needed, if there is one. */
  async catchUp() {
    for (let need = this.need(); need && !this.closed; need = this.need()) {
      const error = await this.meet(need);
      if (error && same(this.need()?.body, need.body)) return error;
    }
    return null;
  }

  /** What can be drawn without the server. */
  draw() {
    const { basis, chosen } = this;
    this.dimIf(!same(basis, this.shown.basis));
    this.continuation.compare(basis);
    if (!this.model.inside) return;
    for (const control of this.root.querySelectorAll("[data-field]")) fillIn(control, state[control.dataset.field]);
    this.heads.draw(chosen, ownOf(this.index).off, state.colour === "adds" ? { ...basis, ...contrast() } : null);
    this.attention.draw(chosen, ownOf(this.index).row);
    this.patching.draw(state.source ? { ...basis, ...contrast(), source: state.source, site: state.site } : null);
  }

  /** Cards that are behind fade only after a moment, so that a quick answer neither flickers nor restyles them. */
  dimIf(behind) {
    if (behind) this.dimming ??= setTimeout(() => this.root.classList.add("behind"), DIM_DELAY);
    else {
      clearTimeout(this.dimming);
      this.dimming = null;
      this.root.classList.remove("behind");
    }
  }

  /** The most urgent request that the cards lack, or null: its `route`, its `body`, and how to `show` the answer. */
  need() {
    const { basis, chosen } = this;
    const settings = sampling();
    if (!same(basis, this.shown.basis)) {
      const show = (answer) => this.showInspection(answer, basis, settings);
      return { route: "inspect", body: { ...basis, ...settings, ...chosen }, show };
    }
    if (!same(settings, this.shown.settings)) {
      return { route: "next", body: { ...basis, ...settings }, show: (answer) => this.showNext(answer, settings) };
    }
    if (this.attention?.missing) {
      return { route: "attention", body: { ...basis, ...chosen }, show: (answer) => this.addWeights(answer) };
    }
    return this.heads?.need() ?? this.patching?.need() ?? null;
  }

  /** Returns any error that the card itself does not show. */
  async meet({ route, body, show, refuse }) {
    try {
      const answer = await get(route, body);
      if (!this.closed) show(answer);
    } catch (error) {
      if (isModelChange(error)) await this.onModelChange();
      if (!refuse || error.status !== 400) return error;
      refuse(error);
    }
    this.draw();
    return null;
  }

  report(error, retry) {
    if (!error || this.closed) this.error.hide();
    else this.error.show(this.tag ? `${this.tag}: ${error.message}` : error.message, retry);
  }

  /** Something on a card can be acted on only while the card is up to date. */
  ifCurrent(act) {
    return (value) => same(this.basis, this.shown.basis) && act(value);
  }

  showInspection(answer, basis, settings) {
    this.shown = { basis, tokens: answer.tokens };
    this.root.classList.remove("empty");
    showTokens(this.find(".tokens"), answer, basis.chat && !this.model.chat, this.ifCurrent(replace));
    this.showNext(answer.next, settings);
    if (!this.model.inside) return;
    showLens(this.find(".lens"), answer.lens);
    showPipeline(this.find(".pipeline"), answer.pipeline, this.model.inside.layers);
    this.attention.showTokens(answer.tokens, answer.attention.length > 0);
    this.addWeights(answer.attention);
  }

  addWeights(heads) {
    this.attention.add(heads);
    this.heads.showWeights(this.attention.weights, this.shown.tokens.length);
  }

  showNext(next, settings) {
    this.shown.settings = settings;
    showBars(this.find(".next"), next, this.ifCurrent(append));
  }

  async write() {
    this.error.hide();
    try {
      await this.continuation.write(this.basis, sampling(), state.chat && this.model.chat);
    } catch (error) {
      if (isModelChange(error)) await this.onModelChange();
      this.report(error, () => this.update().then(() => this.write()));
    }
  }
}
