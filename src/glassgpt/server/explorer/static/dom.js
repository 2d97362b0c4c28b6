// Building the page. Strings only ever become text nodes, so no prompt can become markup.

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export function button(className, onClick, ...children) {
  return Object.assign(element("button", className, ...children), { type: "button", onclick: onClick });
}

/** Set CSS variables, which the style sheet turns into widths and colours. */
export function styled(node, variables) {
  for (const [name, value] of Object.entries(variables)) node.style.setProperty(`--${name}`, value);
  return node;
}

/** Give a control a value. One that has it already is left alone, so that its caret stays where it is. */
export function fillIn(control, value) {
  if (control.value !== `${value}`) control.value = value;
}

/** A line at the top of the page. It stays in view by itself, so the page never has to scroll to it. */
export class Message {
  constructor(className, action) {
    const act = button("", () => this.act(), action);
    this.root = element("div", className, element("span"), act);
    this.root.role = "alert";
  }

  show(text, act = () => this.hide()) {
    this.root.firstChild.textContent = text;
    this.act = act;
    if (!this.root.isConnected) document.querySelector("#messages").append(this.root);
  }

  hide() {
    this.root.remove();
  }
}

export const range = (count) => Array.from({ length: count }, (_, i) => i);
export const clamp = (index, count) => Math.max(0, Math.min(count - 1, index));

/** The row and column of a grid that a pointer is over. */
export function cellAt(event, rows, columns) {
  const box = event.currentTarget.getBoundingClientRect();
  const index = (share, count) => clamp(Math.floor(share * count), count);
  return [index((event.clientY - box.top) / box.height, rows), index((event.clientX - box.left) / box.width, columns)];
}

const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

/** Call `move` with the rows down and the columns across that an arrow key asks for. */
export function onArrows(node, move) {
  node.addEventListener("keydown", (event) => {
    if (!ARROWS[event.key] || event.altKey || event.metaKey) return;
    event.preventDefault();
    move(...ARROWS[event.key]);
  });
}

const NUMBERS = new Intl.NumberFormat("en");
const SIGNED = new Intl.NumberFormat("en", {
  minimumFractionDigits: 2,
  maximumFractionDigits: 2,
  signDisplay: "exceptZero",
});

export const number = (value) => NUMBERS.format(value);
export const signed = (value) => SIGNED.format(value).replace("-", "−");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function percent(share) {
  if (share === 0) return "0%";
  if (share >= 0.9995) return "100%";
  return share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
}
