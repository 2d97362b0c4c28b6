// A streamed continuation, coloured by surprisal.

import { counted, element, styled } from "./dom.js";
import { events } from "./server.js";
import { prose, runs, spell } from "./tokens.js";

const DARKEST_BITS = 16;
const LEAD_CHARACTERS = 120;

const bits = (tokens) => tokens.reduce((sum, token) => sum + token.surprisal, 0);

export class Continuation {
  tokens = [];

  constructor(card, onAdd) {
    this.card = card;
    this.button = card.querySelector("button");
    this.button.onclick = () => onAdd(this.tokens);
  }

  /** Returns when the text ends or `signal` stops it. */
  async write(body, prompt, signal) {
    const lead = prompt.length > LEAD_CHARACTERS ? `…${[...prompt].slice(-LEAD_CHARACTERS).join("")}` : prompt;
    this.tokens = [];
    this.card.hidden = false;
    this.card.ariaBusy = true;
    this.show(lead);
    this.card.scrollIntoView({ block: "nearest" });
    try {
      for await (const batch of events("continue", body, signal)) {
        this.tokens.push(...batch);
        this.show(lead);
      }
    } catch (error) {
      if (!signal.aborted) throw error;
    } finally {
      this.card.ariaBusy = false;
    }
  }

  show(lead) {
    const spans = runs(this.tokens).map((run) => {
      const span = element("span", "written", prose(run));
      span.title = `${run.tokens.map(spell).join(" ")}: ${bits(run.tokens).toFixed(2)} bits`;
      return styled(span, { share: Math.min(1, bits(run.tokens) / DARKEST_BITS) });
    });
    this.card.querySelector(".text").replaceChildren(element("bdi", "lead", lead), ...spans);
    const count = this.tokens.length;
    const mean = count ? `${counted(count, "token")}, mean ${(bits(this.tokens) / count).toFixed(2)} bits` : "";
    this.card.querySelector(".readout").textContent = mean;
    this.button.disabled = count === 0;
  }

  hide() {
    this.card.hidden = true;
  }
}
