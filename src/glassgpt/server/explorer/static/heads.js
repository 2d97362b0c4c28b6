// The grid of heads: each one's pattern in miniature or what it adds to a token, and switches to turn them off.

import { button, cellAt, clamp, element, onArrows, range, signed, styled } from "./dom.js";
import { buildGrid, colour, measured } from "./grid.js";
import { same } from "./state.js";
import { paint, put } from "./weights.js";

const BAND = 16; // a model with more layers than this is shown in several grids, side by side
const PITCH = 32; // pixels for each miniature
const GAP = 2;

export class Heads {
  off = [];
  result = {}; // the `question` last asked, with its `answer` or its `error`

  constructor(card, { layers, heads }, choose) {
    Object.assign(this, { card, layers, heads, choose });
    this.find = (selector) => card.querySelector(selector);
    const depth = Math.ceil(layers / Math.ceil(layers / BAND));
    const firsts = range(layers).filter((layer) => layer % depth === 0);
    this.bands = firsts.map((first) => this.buildBand(range(layers).slice(first, first + depth)));
    this.cells = this.bands.flatMap((band) => band.cells);

    const box = styled(this.find(".bands"), { bands: this.bands.length, heads });
    box.append(...this.bands.map((band) => band.root));
    onArrows(box, (down, across) => {
      choose({ layer: clamp(this.chosen.layer + down, layers), head: clamp(this.chosen.head + across, heads) });
    });
    const switchChosen = () => this.toggle([this.chosen.layer, this.chosen.head]);
    box.onkeydown = (event) => event.key === "Enter" && switchChosen();
    box.ondblclick = (event) => event.target.closest(".cells") && switchChosen();
    this.find(".switch").onclick = switchChosen;
  }

  buildBand(layers) {
    const band = { ...buildGrid(layers, range(this.heads)), layers, canvas: element("canvas") };
    band.box.prepend(band.canvas);
    band.box.onclick = (event) => {
      const [row, head] = cellAt(event, layers.length, this.heads);
      this.choose({ layer: layers[row], head });
    };
    return band;
  }

  has([layer, head]) {
    return layer < this.layers && head < this.heads;
  }

  toggle(pair) {
    const others = this.off.filter((other) => !same(other, pair));
    this.choose({ off: others.length < this.off.length ? others : [...others, pair] });
  }

  /** `weights` holds those of the heads that have been fetched, for `count` tokens. */
  showWeights(weights, count) {
    for (const { layers, canvas } of this.bands) {
      const image = new ImageData(this.heads * PITCH, layers.length * PITCH);
      for (const [row, layer] of layers.entries()) {
        for (const head of range(this.heads)) {
          paint(image, head * PITCH + GAP, row * PITCH + GAP, PITCH - 2 * GAP, weights.get(`${layer}.${head}`), count);
        }
      }
      put(canvas, image);
    }
    this.partial = weights.size > 0 && weights.size < this.layers * this.heads;
  }

  /** `question` asks what the heads add, or is null while the grid shows their attention. */
  draw(chosen, off, question) {
    if (!same(off, this.off)) this.showOff(off);
    Object.assign(this, { chosen, off, question });
    const { layer, head } = chosen;
    this.find(".chosen")?.classList.remove("chosen");
    this.cells[layer][head].classList.add("chosen");
    const isOff = off.some((pair) => same(pair, [layer, head]));
    this.find(".switch").textContent = `Switch ${layer}.${head} ${isOff ? "on" : "off"}`;

    const { answer, error } = question ? this.result : {};
    this.card.classList.toggle("adds", Boolean(question));
    this.card.classList.toggle("coloured", Boolean(answer));
    this.card.classList.toggle("outdated", Boolean(this.need()));
    this.find(".readout").replaceChildren(...this.readout(answer, error));
  }

  readout(answer, error) {
    if (error) return [element("span", "refusal", error.message)];
    const hint = this.partial ? " In a long prompt, a head loads when you click it." : "";
    if (!answer) return [`Layers down, heads across.${hint}`];
    const { layer, head } = this.chosen;
    const share = element("b", "", signed(answer.heads[layer][head]));
    return [`Head ${layer}.${head} adds `, share, " to ", ...measured(answer), `, which is ${signed(answer.total)}.`];
  }

  showOff(off) {
    for (const cell of this.card.querySelectorAll(".cells .off")) cell.classList.remove("off");
    const switches = off.map((pair) => {
      this.cells[pair[0]]?.[pair[1]]?.classList.add("off");
      const name = pair.join(".");
      const chip = button("", () => this.toggle(pair), this.has(pair) ? `${name} ×` : `${name} (no such head) ×`);
      return Object.assign(chip, { ariaLabel: `Switch ${name} on` });
    });
    const all = button("all-on", () => this.choose({ off: [] }), "All on");
    this.find(".switched").replaceChildren(...(off.length ? ["Off:", ...switches, all] : []));
  }

  need() {
    const { question } = this;
    if (!question || same(question, this.result.question)) return null;
    const show = (answer) => {
      this.result = { question, answer };
      colour(this.cells, answer.heads, this.find(".legend"));
    };
    return { route: "attribution", body: question, show, refuse: (error) => (this.result = { question, error }) };
  }
}
