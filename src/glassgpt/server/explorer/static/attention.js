// The attention card: every head in miniature, the chosen head's matrix, and one of its rows as text.

import { element, number, percent, styled } from "./dom.js";
import { label, prose, runs, spell } from "./tokens.js";

const [RED, GREEN, BLUE] = [85, 114, 246];
const MOST_LABELS = 32;
const MOST_CELLS = 256; // along a side of the matrix; a longer prompt is pooled
const OVERVIEW_PIXELS = 600;
const LISTED = 5;

// Most weights are small, so colour follows their square root.
const shade = (weight) => Math.sqrt(weight);

export class Attention {
  heads = new Map();
  tokens = [];

  constructor(card, model, onChoose) {
    this.model = model;
    this.find = (selector) => card.querySelector(selector);
    this.slider = this.find(".focus input");
    const [layer, head] = [this.find(".layer"), this.find(".head")];
    layer.append(...Array.from({ length: model.layers }, (_, i) => new Option(i)));
    head.append(...Array.from({ length: model.heads }, (_, i) => new Option(i)));
    layer.onchange = head.onchange = () => {
      this.showHead();
      onChoose();
    };
    this.find(".overview").onclick = (event) => {
      [layer.selectedIndex, head.selectedIndex] = cellAt(event, model.layers, model.heads);
      layer.onchange();
    };
    this.slider.oninput = () => this.showRow();
    this.find(".plot").onpointermove = this.find(".plot").onpointerdown = (event) => {
      const [row] = cellAt(event, this.tokens.length, 1);
      if (row === this.slider.valueAsNumber) return;
      this.slider.value = row;
      this.showRow();
    };
    styled(card, { layers: model.layers, heads: model.heads });
  }

  get chosen() {
    return { layer: this.find(".layer").selectedIndex, head: this.find(".head").selectedIndex };
  }

  get weights() {
    return this.heads.get(this.place(this.chosen));
  }

  /** Whether the chosen head has yet to be fetched. */
  get missing() {
    return this.heads.size > 0 && !this.weights;
  }

  place({ layer, head }) {
    return layer * this.model.heads + head;
  }

  show(tokens, heads) {
    this.tokens = tokens;
    this.runs = runs(tokens);
    this.heads.clear();
    this.find(".views").hidden = heads.length === 0;
    this.find(".too-long").hidden = heads.length > 0;
    if (heads.length === 0) return;

    this.slider.max = tokens.length - 1;
    this.slider.value = tokens.length - 1;
    const labelled = tokens.length <= MOST_LABELS;
    styled(this.find(".matrix"), { tokens: tokens.length }).classList.toggle("ends", !labelled);
    for (const axis of [".rows", ".columns"]) {
      const names = labelled ? tokens.map(label) : ["0", number(tokens.length - 1)];
      this.find(axis).replaceChildren(...names.map((name) => element("span", "", name)));
    }
    this.find(".text").replaceChildren(...this.runs.map((run) => element("span", "", prose(run))));
    this.add(heads);
    this.find(".note").textContent =
      this.heads.size === this.model.layers * this.model.heads
        ? "Layers down, heads across."
        : "Layers down, heads across. In a long prompt, a head loads when you click it.";
  }

  add(heads) {
    for (const head of heads) this.heads.set(this.place(head), unpack(head.weights));
    this.showOverview();
    this.showHead();
  }

  showOverview() {
    const { layers, heads } = this.model;
    const pitch = Math.max(4, Math.floor(OVERVIEW_PIXELS / Math.max(layers, heads)));
    const gap = Math.ceil(pitch / 20);
    const image = new ImageData(heads * pitch, layers * pitch);
    for (let place = 0; place < layers * heads; place++) {
      const [left, top] = [(place % heads) * pitch + gap, Math.floor(place / heads) * pitch + gap];
      paint(image, left, top, pitch - 2 * gap, this.heads.get(place), this.tokens.length);
    }
    put(this.find(".overview canvas"), image);
  }

  showHead() {
    styled(this.find(".overview"), this.chosen);
    this.find(".views").classList.toggle("missing", this.missing);
    if (!this.weights) return;
    const side = Math.min(this.tokens.length, MOST_CELLS);
    const image = new ImageData(side, side);
    paint(image, 0, 0, side, this.weights, this.tokens.length);
    put(this.find(".plot canvas"), image);
    this.showRow();
  }

  showRow() {
    if (!this.weights) return;
    const row = this.slider.valueAsNumber;
    const weights = Array.from(rowOf(this.weights, row), (weight) => weight / 65535);
    styled(this.find(".plot"), { row });
    this.slider.ariaValueText = `token ${row}, ${spell(this.tokens[row])}`;
    this.find(".caption").replaceChildren(`Token ${number(row)}, `, label(this.tokens[row]), ", draws on");

    const text = this.find(".text");
    this.runs.forEach(({ start, tokens }, i) => {
      const span = text.children[i];
      const total = weights.slice(start, start + tokens.length).reduce((sum, weight) => sum + weight, 0);
      styled(span, { share: shade(total) });
      span.className = start > row ? "later" : row < start + tokens.length ? "current" : "";
    });
    const strongest = [...weights.keys()].sort((a, b) => weights[b] - weights[a]).slice(0, LISTED);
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

/** A head's lower triangle, row by row, in 65,535ths. */
function unpack(base64) {
  const bytes = atob(base64);
  const weights = new Uint16Array(bytes.length / 2);
  for (let i = 0; i < weights.length; i++) weights[i] = bytes.charCodeAt(2 * i) | (bytes.charCodeAt(2 * i + 1) << 8);
  return weights;
}

const rowStart = (row) => (row * (row + 1)) / 2;
const rowOf = (weights, row) => weights.subarray(rowStart(row), rowStart(row + 1));

/** Draw a head as a square. A pixel that covers several weights shows the largest, so thin lines survive. */
function paint({ data, width }, left, top, side, weights, count) {
  const edges = Array.from({ length: side + 1 }, (_, pixel) => Math.floor((pixel * count) / side));
  for (let y = 0; y < side; y++) {
    for (let x = 0; x < side && edges[x] <= edges[y]; x++) {
      let largest = 0;
      for (let row = edges[y]; weights && row < Math.max(edges[y + 1], edges[y] + 1); row++) {
        const end = Math.min(row + 1, Math.max(edges[x + 1], edges[x] + 1));
        for (let column = edges[x]; column < end; column++) largest = Math.max(largest, weights[rowStart(row) + column]);
      }
      const at = 4 * ((top + y) * width + left + x);
      data[at] = RED;
      data[at + 1] = GREEN;
      data[at + 2] = BLUE;
      data[at + 3] = 15 + 240 * shade(largest / 65535);
    }
  }
}

function put(canvas, image) {
  canvas.width = image.width;
  canvas.height = image.height;
  canvas.getContext("2d").putImageData(image, 0, 0);
}

function cellAt(event, rows, columns) {
  const box = event.currentTarget.getBoundingClientRect();
  const index = (share, count) => Math.max(0, Math.min(count - 1, Math.floor(share * count)));
  return [index((event.clientY - box.top) / box.height, rows), index((event.clientX - box.left) / box.width, columns)];
}
