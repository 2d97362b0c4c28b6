// Everything that the user has chosen. It lives in the address's fragment, which is never sent to the server, so a view
// can be reloaded and shared. Controls call `change`, and the page redraws from `state`.

const WRITE_INTERVAL = 350; // milliseconds; browsers refuse a page that rewrites its address much more often

// A field has an `initial` value, which is left out of the address. `read` gives undefined for what it cannot read.
const text = (initial) => ({ initial, read: (string) => string });
const choice = (...choices) => ({ initial: choices[0], read: (string) => choices.find((one) => `${one}` === string) });
const within = (initial, pattern, low, high) => ({
  initial,
  read: (string) => (pattern.test(string) && +string >= low && +string <= high ? +string : undefined),
});
const decimal = (initial, high) => within(initial, /^\d+(\.\d+)?$/, 0, high);
const whole = (initial, low = 0, high = 2 ** 20) => within(initial, /^\d+$/, low, high);

function list(separator, item) {
  return {
    initial: [],
    write: (values) => values.map(item.write).join(separator),
    read(string) {
      const values = string.split(separator).map(item.read);
      return values.includes(undefined) ? undefined : values;
    },
  };
}

const HEAD = {
  write: (pair) => pair.join("."),
  read: (string) => (/^\d{1,4}\.\d{1,4}$/.test(string) ? string.split(".").map(Number) : undefined),
};
const TOKEN = {
  write: ({ id, bytes }) => `${id}.${bytes.map((byte) => byte.toString(16).padStart(2, "0")).join("")}`,
  read(string) {
    const [, id, hex] = /^(\d{1,9})\.((?:[\da-f]{2})*)$/.exec(string) ?? [];
    return id && { id: +id, bytes: (hex.match(/../g) ?? []).map((pair) => parseInt(pair, 16)) };
  },
};

const SHARED = {
  text: text(null), // null until the models' examples are known
  appended: list("_", list("-", TOKEN)), // the tokens of each click
  chat: choice(false, true),
  temperature: decimal(1, 2),
  top_k: whole(null, 1, 50),
  top_p: decimal(null, 1),
  colour: choice("attention", "adds"),
  answer: text(""),
  minus: text(""),
  source: text(""),
  site: text("residual"),
};
// Each model has these to itself. In the address, the second model's are layer2, head2 and so on.
const OWN = { layer: whole(0), head: whole(0), row: whole(null), off: list("_", HEAD) };

const initial = (fields) => Object.fromEntries(Object.entries(fields).map(([name, field]) => [name, field.initial]));

export const same = (a, b) => JSON.stringify(a) === JSON.stringify(b);
export const state = {};
export const ownOf = (index) => state.own[index] ?? initial(OWN);

let listeners = {};
let waiting = false;

/** Take the state from the address, now and whenever the user changes that. */
export function start(onChange, onTrouble) {
  listeners = { onChange, onTrouble };
  addEventListener("hashchange", read);
  read();
}

export function change(changes) {
  Object.assign(state, changes);
  listeners.onChange();
  write();
}

export function changeOwn(index, changes) {
  change({ own: { ...state.own, [index]: { ...ownOf(index), ...changes } } });
}

function read() {
  const unreadable = [];
  Object.assign(state, initial(SHARED), { own: {} });
  for (const [key, string] of new URLSearchParams(location.hash.slice(1))) {
    const [, name, place] = /^([a-z_]+)([2-9]|[1-9]\d)?$/.exec(key) ?? [];
    const fields = place || Object.hasOwn(OWN, name) ? OWN : SHARED;
    const value = Object.hasOwn(fields, name) ? fields[name].read(string) : undefined;
    if (value === undefined) unreadable.push(key.slice(0, 20));
    else if (fields === SHARED) state[name] = value;
    else (state.own[(place ?? 1) - 1] ??= initial(OWN))[name] = value;
  }
  if (unreadable.length)
    listeners.onTrouble(`The page could not read ${unreadable.slice(0, 5).join(", ")} in its address.`);
  listeners.onChange();
}

function fragment() {
  const entries = (fields, values, suffix) =>
    Object.entries(fields)
      .filter(([name, field]) => !same(values[name], field.initial))
      .map(([name, field]) => [name + suffix, (field.write ?? String)(values[name])]);
  const suffixOf = (index) => (index === "0" ? "" : Number(index) + 1);
  const own = Object.entries(state.own).flatMap(([index, values]) => entries(OWN, values, suffixOf(index)));
  return `#${new URLSearchParams([...entries(SHARED, state, ""), ...own])}`;
}

function write() {
  if (waiting) return;
  const wanted = fragment();
  if (wanted === (location.hash || "#")) return;
  try {
    history.replaceState(null, "", wanted);
  } catch {
    listeners.onTrouble("The prompt is too long for this browser to keep in the address, so a reload would lose it.");
    return;
  }
  waiting = true;
  setTimeout(() => {
    waiting = false;
    if (fragment() !== wanted) write();
  }, WRITE_INTERVAL);
}
