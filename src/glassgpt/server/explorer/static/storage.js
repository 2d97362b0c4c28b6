// A browser may be set to refuse storage. What is stored then lasts until the page is closed.

const memory = new Map();

/** `kind` is "localStorage" or "sessionStorage". */
export function recall(kind, name) {
  try {
    return memory.get(name) ?? window[kind].getItem(name);
  } catch {
    return null;
  }
}

export function remember(kind, name, value) {
  memory.set(name, value);
  try {
    window[kind].setItem(name, value);
  } catch {
    // It is in `memory`.
  }
}
