// Showing tokens, which are runs of bytes and may hold only part of a character.

import { counted, element, number } from "./dom.js";

const MARKS = { " ": "·", "\n": "↵", "\t": "⇥" };
const INVISIBLE = /[\p{C}\p{Z}]/gu;
const CONTROLS = /[^\P{Cc}\n\t]|\p{Bidi_Control}/gu;

const escaped = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;

/** A token on its own, with spaces and invisible characters spelled out. */
export const spell = (token) => token.text.replace(INVISIBLE, (character) => MARKS[character] ?? escaped(character));

export const label = (token) => element("bdi", "token", spell(token));

export function decode(tokens) {
  return new TextDecoder("utf-8", { ignoreBOM: true }).decode(Uint8Array.from(tokens.flatMap((token) => token.bytes)));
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

/** A run as it reads in running text. */
export const prose = (run) => decode(run.tokens).replace(CONTROLS, escaped).replaceAll("\n", "↵\n");

export function showTokens(card, tokens, dropped) {
  const cut = dropped ? ` The context is full, so ${counted(dropped, "token")} fell off the front.` : "";
  card.querySelector(".about").textContent = `${counted(tokens.length, "token")}, each with its id.${cut}`;
  const chips = runs(tokens).map((run) => {
    const parts = run.tokens.map((token) => element("span", "chip", label(token), element("small", "", token.id)));
    if (parts.length === 1) return parts[0];
    const whole = element("span", "whole", label({ text: decode(run.tokens) }), ...parts);
    whole.title = `${number(parts.length)} tokens share these bytes`;
    return whole;
  });
  const box = card.querySelector(".chips");
  box.replaceChildren(...chips);
  if (tokens.length > 40) box.scrollTop = box.scrollHeight; // the end is where the prediction is made
}
