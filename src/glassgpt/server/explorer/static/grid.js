// A grid of layers down and heads or tokens across, which can be coloured by signed numbers.

import { element, signed, styled } from "./dom.js";
import { label } from "./tokens.js";

/** `columns` holds a string or a node for each. Returns the grid, the box of its cells, and the cells by row. */
export function buildGrid(layers, columns) {
  const names = (className, list) => element("div", className, ...list.map((name) => element("span", "", name)));
  const cells = layers.map(() => columns.map(() => element("i")));
  const box = element("div", "cells", ...cells.flat());
  const root = element("div", "grid", names("across", columns), names("down", layers), box);
  return { root: styled(root, { columns: columns.length }), box, cells };
}

/** Colour cells by their values, and write the scale's ends in the legend. */
export function colour(cells, values, legend) {
  const reach = values.flat().reduce((most, value) => Math.max(most, Math.abs(value)), 0);
  values.forEach((row, i) => {
    row.forEach((value, j) => {
      styled(cells[i][j], { share: Math.abs(value) / (reach || 1) }).classList.toggle("negative", value < 0);
      cells[i][j].title = signed(value);
    });
  });
  legend.replaceChildren(signed(-reach), element("i"), signed(reach));
}

/** The words for what an answer's numbers measure. */
export function measured({ answer, minus }) {
  return ["the logit of ", label({ text: answer }), ...(minus === null ? [] : [" minus ", label({ text: minus })])];
}
