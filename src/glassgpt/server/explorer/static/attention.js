// The attention card: the chosen head's matrix, and one of its rows as text.

import { cellAt, clamp, element, fillIn, number, percent, range, styled } from "./dom.js";
import { label, prose, runs, spell } from "./tokens.js";
import { paint, put, rowOf, shade, unpack } from "./weights.js";

const MOST_LABELS = 32; // along a side; in a longer prompt, every second, third... token has one
const MOST_CELLS = 256; // along a side; a longer prompt is pooled
const LISTED = 5;

export class Attention {
  weights = new Map(); // by "layer.head"
  tokens = [];
  hovered = null; // the row under the pointer, which is shown in passing; the pinned one comes back afterwards
  drawn = {};

  constructor(card, { layers, heads }, choose) {
    this.find = (selector) => card.querySelector(selector);
    this.slider = this.find(".focus input");
    for (const [name, count] of Object.entries({ layer: layers, head: heads })) {
      const menu = this.find(`.${name}`);
      menu.append(...range(count).map((i) => new Option(i)));
      menu.onchange = () => choose({ [name]: menu.selectedIndex });
    }
    const pin = (row) => choose({ row: row === this.tokens.length - 1 ? null : row }); // null follows the last token
    const rowAt = (event) => cellAt(event, this.tokens.length, 1)[0];
    const plot = this.find(".plot");
    this.slider.oninput = () => pin(this.slider.valueAsNumber);
    plot.onclick = (event) => pin(rowAt(event));
    plot.onpointermove = (event) => this.hover(event.pointerType === "touch" ? null : rowAt(event));
    plot.onpointerleave = () => this.hover(null);
  }

  get current() {
    return this.weights.get(this.place);
  }

  /** Whether the chosen head has yet to be fetched. */
  get missing() {
    return this.weights.size > 0 && !this.current;
  }

  showTokens(tokens, drawable) {
    Object.assign(this, { tokens, runs: runs(tokens), weights: new Map(), hovered: null });
    this.find(".views").hidden = !drawable;
    this.find(".too-long").hidden = drawable;
    if (!drawable) return;
    this.slider.max = tokens.length - 1;
    const step = tokens.length <= MOST_LABELS ? 1 : Math.ceil(tokens.length / 24);
    const labelled = range(tokens.length).filter((i) => (tokens.length - 1 - i) % step === 0);
    const tick = (i) => {
      const position = step > 1 ? [element("small", "", number(i))] : [];
      return styled(element("span", "", ...position, label(tokens[i])), { at: i });
    };
    for (const axis of [".rows", ".columns"]) this.find(axis).replaceChildren(...labelled.map(tick));
    styled(this.find(".matrix"), { tokens: tokens.length, labels: labelled.length });
    this.find(".text").replaceChildren(...this.runs.map((run) => element("span", "", prose(run))));
  }

  add(heads) {
    for (const { layer, head, weights } of heads) this.weights.set(`${layer}.${head}`, unpack(weights));
  }

  draw({ layer, head }, pinned) {
    Object.assign(this, { place: `${layer}.${head}`, pinned });
    fillIn(this.find(".layer"), layer);
    fillIn(this.find(".head"), head);
    this.find(".views").classList.toggle("missing", this.missing);
    this.redraw();
  }

  hover(row) {
    this.hovered = row;
    this.redraw();
  }

  redraw() {
    const [weights, count] = [this.current, this.tokens.length];
    if (!weights) return;
    const pinned = clamp(this.pinned ?? count, count);
    const row = this.hovered ?? pinned;
    this.slider.value = pinned;
    this.slider.ariaValueText = `token ${pinned}, ${spell(this.tokens[pinned])}`;
    styled(this.find(".plot"), { pinned, row });
    if (weights !== this.drawn.weights) {
      const side = Math.min(count, MOST_CELLS);
      const image = new ImageData(side, side);
      paint(image, 0, 0, side, weights, count);
      put(this.find(".plot canvas"), image);
    }
    if (weights !== this.drawn.weights || row !== this.drawn.row) this.showRow(row, rowOf(weights, row));
    this.drawn = { weights, row };
  }

  showRow(row, weights) {
    this.find(".caption").replaceChildren(`Token ${number(row)}, `, label(this.tokens[row]), ", draws on");
    const text = this.find(".text");
    this.runs.forEach(({ start, tokens }, i) => {
      const span = text.children[i];
      const total = weights.slice(start, start + tokens.length).reduce((sum, weight) => sum + weight, 0);
      styled(span, { share: shade(total) });
      span.classList.toggle("later", start > row);
      span.classList.toggle("current", start <= row && row < start + tokens.length);
    });
    const strongest = [...weights.keys()].toSorted((a, b) => weights[b] - weights[a]).slice(0, LISTED);
    const items = strongest.map((i) => {
      const name = element("span", "name", element("small", "", number(i)), label(this.tokens[i]));
      const track = element("span", "track", element("i"));
      const item = element("li", "bar", name, track, element("span", "value", percent(weights[i])));
      return styled(item, { share: weights[i] });
    });
    styled(this.find("ol"), { digits: number(row).length }).replaceChildren(...items);
    if (this.tokens.length > MOST_LABELS) text.scrollTop = this.find(".current").offsetTop - text.clientHeight / 2;
  }
}
