// The patching map: how far the answer's logit moves when one activation is taken from a second prompt.

import { cellAt, clamp, element, number, onArrows, range, signed } from "./dom.js";
import { buildGrid, colour, measured } from "./grid.js";
import { same } from "./state.js";
import { label } from "./tokens.js";

export class Patching {
  result = {}; // the `question` last asked, with its `error`, or its `answer` and the layers of `changes` that have come
  chosen = null; // [layer, column]

  constructor(card, { layers, sites }) {
    Object.assign(this, { card, layers });
    this.find = (selector) => card.querySelector(selector);
    this.find("select").append(...sites.map((site) => new Option(site.replaceAll("_", " "), site)));
    onArrows(this.find(".map"), (down, across) => {
      const [layer, column] = this.chosen ?? [0, 0];
      if (this.result.answer) this.choose([clamp(layer + down, layers), clamp(column + across, this.columns)]);
    });
  }

  /** `question` is null while there is no second prompt. */
  draw(question) {
    this.question = question;
    const { answer, error } = question ? this.result : {};
    this.card.classList.toggle("coloured", Boolean(answer));
    this.card.classList.toggle("outdated", Boolean(question) && !same(question, this.result.question));
    this.find(".invitation").hidden = Boolean(answer || error);
    this.find(".refusal").textContent = error?.message ?? "";
  }

  /** The layers come a few at a time, so a sweep shows as it grows, and stops when the question changes. */
  need() {
    const { question } = this;
    const { changes = [], error } = same(question, this.result.question) ? this.result : {};
    if (!question || error || changes.length === this.layers) return null;
    return {
      route: "patch",
      body: { ...question, first_layer: changes.length },
      show: (answer) => {
        if (changes.length === 0) this.build(answer);
        this.result = { question, answer, changes: [...changes, ...answer.changes] };
        colour(this.cells, this.result.changes, this.find(".legend"));
        this.choose(this.chosen);
      },
      refuse: (refusal) => (this.result = { question, error: refusal }),
    };
  }

  build(answer) {
    this.columns = answer.changes[0].length;
    const name = ({ source, target }) => element("span", source.id === target.id ? "" : "differs", label(target));
    const { root, box, cells } = buildGrid(range(this.layers), answer.tokens?.map(name) ?? range(this.columns));
    root.classList.toggle("by-token", Boolean(answer.tokens));
    box.onpointermove = box.onpointerdown = (event) => this.choose(cellAt(event, this.layers, this.columns));
    Object.assign(this, { cells, chosen: null });
    this.find(".map").replaceChildren(root);
    const ends = ` is ${signed(answer.target)} for the first prompt and ${signed(answer.source)} for the second.`;
    this.find(".ends").replaceChildren("Unpatched, ", ...measured(answer), ends);
  }

  choose(chosen) {
    this.chosen = chosen;
    const [layer, column] = chosen ?? [];
    const { changes, answer } = this.result;
    this.find(".chosen")?.classList.remove("chosen");
    this.cells[layer]?.[column].classList.add("chosen");
    if (!changes[layer]) return this.find(".readout").replaceChildren("Point at a cell to read it.");
    const token = answer.tokens?.[column];
    const where = token ? [`token ${number(answer.start + column)} (`, label(token.source), ")"] : [`head ${column}`];
    const change = element("b", "", signed(changes[layer][column]));
    const words = [`Layer ${layer}, `, ...where, " of the second prompt moves it by ", change, "."];
    this.find(".readout").replaceChildren(...words);
  }
}
