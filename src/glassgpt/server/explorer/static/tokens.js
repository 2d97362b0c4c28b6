// Showing tokens, which are runs of bytes and may hold only part of a character.

import { button, counted, element, number } from "./dom.js";

const MARKS = { " ": "·", "\n": "↵", "\t": "⇥" };
// What draws nothing: controls, spaces, joiners and selectors, a blank Braille cell, and a mark with no letter to sit on.
const INVISIBLE = /[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]|^\p{Mn}|^\p{Me}/gu;
const CONTROLS = /[^\P{Cc}\n\t]|\p{Bidi_Control}/gu;

const escaped = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;

/** A token on its own, with spaces and invisible characters spelled out. */
export const spell = (token) => token.text.replace(INVISIBLE, (one) => MARKS[one] ?? escaped(one)) || "∅";

export const label = (token) => element("bdi", "token", spell(token));

const bytesOf = (tokens) => Uint8Array.from(tokens.flatMap((token) => token.bytes));

/** The characters of some tokens. One that they leave unfinished is left out. */
export function decode(tokens) {
  return new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytesOf(tokens), { stream: true });
}

/** Tokens in the shortest runs that split no character. */
export function runs(tokens) {
  const result = [];
  tokens.forEach((token, index) => {
    const insideCharacter = token.bytes[0] >> 6 === 0b10 && result.length > 0;
    if (insideCharacter) result.at(-1).tokens.push(token);
    else result.push({ start: index, tokens: [token] });
  });
  return result;
}

/** A run's characters or, if its bytes make none, the bytes. */
function textOf(run) {
  try {
    return new TextDecoder("utf-8", { ignoreBOM: true, fatal: true }).decode(bytesOf(run.tokens));
  } catch {
    return run.tokens.map((token) => token.text).join("");
  }
}

/** A run as it reads in running text. */
export const prose = (run) => textOf(run).replace(CONTROLS, escaped).replaceAll("\n", "↵\n");

/** The box has one height, and holds the notes too, so that the bars below it never move. */
export function showTokens(card, { tokens, dropped, differences }, unworded, onRetokenise) {
  const differing = new Set(differences?.positions);
  const chips = runs(tokens).map((run) => {
    const parts = run.tokens.map((token, i) => {
      const className = differing.has(run.start + i) ? "chip differs" : "chip";
      return element("span", className, label(token), element("small", "", token.id));
    });
    if (parts.length === 1) return parts[0];
    const whole = element("span", "whole", label({ text: textOf(run) }), ...parts);
    whole.title = `${number(parts.length)} tokens share these bytes`;
    return whole;
  });
  const note = (...children) => chips.push(element("p", "note", ...children));
  if (dropped) note(`The context is full, so ${counted(dropped, "token")} fell off the front.`);
  if (unworded) note("This model has no chat template, so it reads the plain text.");
  if (differences) {
    const why = element("span", "", "Typed, this text gives other tokens than the marked ones, and so other numbers.");
    const cure = button("retokenise", () => onRetokenise(differences), "Re-tokenise");
    note(why, cure);
  }
  card.querySelector(".about").textContent = `${counted(tokens.length, "token")}, each with its id.`;
  const box = card.querySelector(".chips");
  box.replaceChildren(...chips);
  requestAnimationFrame(() => box.scrollTo(0, box.scrollHeight)); // the end is where the prediction is made
}
