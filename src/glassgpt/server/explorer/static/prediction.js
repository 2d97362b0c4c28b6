// The next-token bars and the logit lens.

import { counted, element, number, percent, styled } from "./dom.js";
import { label, spell } from "./tokens.js";

/** The buttons are kept from one prompt to the next, so that they keep the keyboard's focus. */
export function showBars(card, { top, others }, onPick) {
  const box = card.querySelector(".bars");
  while (box.children.length < top.length) {
    const track = element("span", "track", element("i"), element("u"), element("b"));
    box.append(element("button", "bar", element("span", "name"), track, element("span", "value")));
  }
  top.forEach((token, i) => {
    const bar = box.children[i];
    fill(bar, label(token), token);
    styled(bar, { raw: token.raw });
    bar.title = `Append ${spell(token)} (id ${token.id}). Before sampling: ${percent(token.raw)}`;
    bar.onclick = () => onPick([token]);
  });
  fill(card.querySelector(".others"), counted(others.count, "other"), others);
  card.classList.toggle("compared", "unchanged" in others);

  // Models side by side share a scale.
  const lengths = [...top, others].flatMap(({ probability, raw = 0, unchanged = 0 }) => [probability, raw, unchanged]);
  card.dataset.longest = Math.max(...lengths);
  const cards = [...document.querySelectorAll("[data-longest]")];
  const longest = Math.max(...cards.map((other) => other.dataset.longest));
  for (const other of cards) styled(other, { longest });
}

function fill(bar, name, { probability, unchanged }) {
  bar.querySelector(".name").replaceChildren(name);
  const before = unchanged === undefined ? [] : [element("small", "", `${percent(unchanged)} → `)];
  bar.querySelector(".value").replaceChildren(...before, element("span", "", percent(probability)));
  bar.classList.toggle("cut", probability === 0);
  styled(bar, { share: probability, unchanged: unchanged ?? 0 });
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
