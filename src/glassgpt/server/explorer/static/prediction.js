// The next-token bars, the logit lens and the pipeline.

import { counted, element, number, percent, styled } from "./dom.js";
import { label, spell } from "./tokens.js";

/** The buttons are kept from one prompt to the next, so that they keep the keyboard's focus. */
export function showBars(card, { top, others, remainder }, onPick) {
  const box = card.querySelector(".bars");
  while (box.children.length < top.length) {
    const track = element("span", "track", element("i"), element("b"));
    box.append(element("button", "bar", element("span", "name"), track, element("span", "value")));
  }
  top.forEach((token, i) => {
    const bar = box.children[i];
    fill(bar, label(token), token.probability);
    styled(bar, { raw: token.raw });
    bar.title = `Append ${spell(token)} (id ${token.id}). Before sampling: ${percent(token.raw)}`;
    bar.onclick = () => onPick(token);
  });
  fill(card.querySelector(".others"), counted(others, "other"), remainder);

  // Models side by side share a scale.
  card.dataset.longest = Math.max(top[0].probability, top[0].raw, remainder);
  const cards = [...document.querySelectorAll("[data-longest]")];
  const longest = Math.max(...cards.map((other) => other.dataset.longest));
  for (const other of cards) styled(other, { longest });
}

function fill(bar, name, share) {
  bar.querySelector(".name").replaceChildren(name);
  bar.querySelector(".value").textContent = percent(share);
  bar.classList.toggle("cut", share === 0);
  styled(bar, { share });
}

export function showLens(card, layers) {
  const winner = layers.at(-1).top[0];
  const heading = card.querySelector("th.rank");
  heading.replaceChildren("Rank of ", label(winner));
  heading.title = heading.textContent;
  const rows = layers.map(({ top, rank }, i) => {
    const cells = top.map((token) => {
      const guess = element("div", "guess", label(token), element("small", "", percent(token.probability)));
      guess.classList.toggle("winner", token.id === winner.id);
      guess.title = spell(token);
      return element("td", "", styled(guess, { share: token.probability }));
    });
    const name = element("th", "", i ? `layer ${i - 1}` : "embed");
    name.scope = "row";
    return element("tr", "", name, ...cells, element("td", rank === 1 ? "rank first" : "rank", number(rank)));
  });
  card.querySelector("tbody").replaceChildren(...rows);
}

export function showPipeline(card, steps, layers) {
  const each = `${number(steps.block.parameters)} each, norms included`;
  card.querySelector(".block > p").replaceChildren(element("b", "", counted(layers, "block")), ` ${each}`);
  for (const node of card.querySelectorAll(".step")) {
    const { shape, parameters, arithmetic } = steps[node.dataset.step];
    node.replaceChildren(
      node.firstChild,
      element("p", "shape", shape.map(number).join(" × ")),
      element("p", "count", parameters ? number(parameters) : "no parameters"),
      element("p", "arithmetic", arithmetic.replaceAll(" × ", "\u00a0×\u00a0").replaceAll("+ ", "+\u00a0")),
    );
  }
}
