// The steps from tokens to probabilities, as the server lists them for this model.

import { counted, element, number } from "./dom.js";

export function showPipeline(card, { before, block, block_parameters, parallel, after }, layers) {
  const each = ` ${number(block_parameters)} each, norms included`;
  const title = element("p", "", element("b", "", counted(layers, "block")), each);
  const inside = element("div", parallel ? "steps parallel" : "steps", ...block.map(drawStep));
  const blocks = element("div", "block", title, inside);
  card.querySelector(".steps").replaceChildren(...before.map(drawStep), blocks, ...after.map(drawStep));
}

function drawStep({ name, shape, parameters, arithmetic, note }) {
  const sum = arithmetic === number(parameters) ? "" : arithmetic;
  return element(
    "div",
    "step",
    element("h4", "", name),
    element("p", "shape", shape.map(number).join(" × ")),
    element("p", "count", parameters ? number(parameters) : "no parameters"),
    element("p", "arithmetic", sum.replaceAll(" × ", "\u00a0×\u00a0").replaceAll("+ ", "+\u00a0")),
    ...(note ? [element("p", "particular", note)] : []),
  );
}
