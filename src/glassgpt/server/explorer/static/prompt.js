// The ways in which the prompt changes, and Undo for those that the browser's own undo does not see.

import { change, state } from "./state.js";
import { decode } from "./tokens.js";

const MOST_UNDONE = 100;

let earlier = []; // prompts that a button replaced

const bare = (tokens) => tokens.map(({ id, bytes }) => ({ id, bytes }));

/** The prompt as the server takes it. */
export const asked = () => ({ text: state.text, appended: state.appended.flat(), chat: state.chat });

/** What the box shows. In a chat, appended tokens are the model's reply, and no part of the message. */
export const boxText = () => (state.text ?? "") + (state.chat ? "" : decode(state.appended.flat()));

export const canUndo = () => state.appended.length + earlier.length > 0;

export function type(text) {
  earlier = [];
  change({ text, appended: [] });
}

export function append(tokens) {
  change({ appended: [...state.appended, bare(tokens)] });
}

/** `appended` is a list of tokens. */
export function replace({ text, appended = [], chat = state.chat }) {
  const before = { text: state.text, appended: state.appended, chat: state.chat };
  const after = { text, appended: appended.length ? [bare(appended)] : [], chat };
  earlier = [...earlier, { before, clicks: after.appended.length }].slice(-MOST_UNDONE);
  change(after);
}

export function undo() {
  if (state.appended.length > (earlier.at(-1)?.clicks ?? 0)) change({ appended: state.appended.slice(0, -1) });
  else change(earlier.pop().before);
}
