// Building the page. Strings only ever become text nodes, so no prompt can become markup.

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** Set CSS variables, which the style sheet turns into widths and colours. */
export function styled(node, variables) {
  for (const [name, value] of Object.entries(variables)) node.style.setProperty(`--${name}`, value);
  return node;
}

/** Show an error in a box, or hide the box if there is none. */
export function report(box, error) {
  box.hidden = !error;
  box.querySelector("span").textContent = error ? error.message : "";
  if (error) box.scrollIntoView({ block: "nearest" });
}

const NUMBERS = new Intl.NumberFormat("en");

export const number = (value) => NUMBERS.format(value);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function percent(share) {
  if (share === 0) return "0%";
  return share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
}
