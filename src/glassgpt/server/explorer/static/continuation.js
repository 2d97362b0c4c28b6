// A streamed continuation, coloured by surprisal.

import { clamp, counted, element, onArrows, styled } from "./dom.js";
import { events } from "./server.js";
import { same } from "./state.js";
import { decode, label, prose, runs, spell } from "./tokens.js";

const DARKEST_BITS = 16;
const LEAD_CHARACTERS = 120;

const bits = (tokens) => tokens.reduce((sum, token) => sum + (token.surprisal ?? 0), 0);
const asBytes = (token) => ({ ...token, text: token.bytes.map((byte) => `\\x${byte.toString(16)}`).join("") });

export class Continuation {
  tokens = [];
  runs = [];
  chosen = null; // the run whose surprisal is read out
  writing = null; // stops the text while it is being written

  constructor(card, onAdd, onWriting) {
    Object.assign(this, { card, onWriting });
    this.find = (selector) => card.querySelector(selector);
    this.find("button").onclick = () => {
      card.hidden = true;
      onAdd(this.tokens);
    };
    const text = this.find(".text");
    text.onpointerover = text.onpointerdown = (event) => {
      const index = [...text.querySelectorAll(".written")].indexOf(event.target);
      if (index >= 0) this.choose(index);
    };
    onArrows(text, (down, across) => this.choose(clamp((this.chosen ?? -1) + down + across, this.runs.length)));
  }

  /** Returns when the text ends or is stopped. `isReply` says that the prompt is a chat message. */
  async write(basis, sampling, isReply) {
    this.stop();
    const writing = new AbortController();
    Object.assign(this, { basis, writing, tokens: [], chosen: null });
    this.setLead(basis, isReply);
    this.card.hidden = false;
    this.card.ariaBusy = true;
    this.compare(basis);
    this.onWriting();
    this.show();
    try {
      for await (const batch of events("continue", { ...basis, ...sampling }, writing.signal)) {
        this.tokens.push(...batch);
        this.show();
      }
    } catch (error) {
      if (!writing.signal.aborted) throw error;
    } finally {
      if (this.writing === writing) this.stop();
    }
  }

  stop() {
    this.writing?.abort();
    this.writing = null;
    this.card.ariaBusy = false;
    this.onWriting();
  }

  /** After a click on a bar or a head, the text fades but keeps its place, so that nothing moves under the pointer. */
  compare(basis) {
    if (!this.basis) return;
    const outdated = !same(basis, this.basis);
    if (outdated) this.stop();
    if (basis.text !== this.basis.text || basis.chat !== this.basis.chat) this.card.hidden = true;
    this.card.classList.toggle("outdated", outdated);
    this.find("button").disabled = outdated || this.tokens.length === 0;
  }

  /** The end of the prompt. A character that it leaves unfinished goes with the new tokens, which finish it. */
  setLead({ text, appended }, isReply) {
    const last = runs(appended).at(-1)?.tokens ?? [];
    const whole = new TextEncoder().encode(decode(last)).length;
    const unfinished = last.flatMap((token) => token.bytes).slice(whole);
    this.begun = unfinished.length ? [asBytes({ bytes: unfinished })] : [];
    const characters = [...(text + (isReply ? "\n" : "") + decode(appended))];
    this.lead = (characters.length > LEAD_CHARACTERS ? "…" : "") + characters.slice(-LEAD_CHARACTERS).join("");
  }

  show() {
    this.runs = runs([...this.begun, ...this.tokens]);
    const slid = this.runs.findIndex((run) => run.tokens.some((token) => token.slid));
    const spans = this.runs.map((run, i) => {
      const span = element("span", i === slid ? "written slid" : "written", prose(run));
      span.title = `${run.tokens.map(spell).join(" ")}: ${bits(run.tokens).toFixed(2)} bits`;
      return styled(span, { share: Math.min(1, bits(run.tokens) / DARKEST_BITS) });
    });
    this.find(".text").replaceChildren(element("bdi", "lead", this.lead), ...spans);
    this.find(".note").hidden = slid < 0;
    const count = this.tokens.length;
    const mean = count ? `${counted(count, "token")}, mean ${(bits(this.tokens) / count).toFixed(2)} bits` : "";
    this.find(".mean").textContent = mean;
    this.find("button").disabled = count === 0;
    this.choose(this.chosen);
  }

  choose(index) {
    this.chosen = index;
    this.card.querySelectorAll(".written").forEach((span, i) => span.classList.toggle("current", i === index));
    const run = this.runs[index];
    const parts = run ? [...run.tokens.map(label), ` ${bits(run.tokens).toFixed(2)} bits`] : [];
    this.find(".readout").replaceChildren(...parts);
  }
}
