// Pieces that several sections use.

import { h } from "./dom.js";
import { whole } from "./format.js";

export const heading = (title, note) => h("div.heading", h("h2", title), h("p.quiet", note));
export const empty = (text) => h("p.empty", text);
export const tag = (tone, text) => h("span.tag", { class: tone }, text);

/** A share of a track's length, for CSS. */
export const length = (share) => `${(Math.min(Math.max(share || 0, 0), 1) * 100).toFixed(1)}%`;

/** A button's handlers, for which the second click of a double click and a held key do nothing. */
export const once = (action) => ({
  onclick(event) {
    if (event.detail <= 1) action(event);
  },
  onkeydown(event) {
    if (event.repeat && event.key === "Enter") event.preventDefault();
  },
});

/** Sets what the gateway puts between backticks as code. */
export const withCode = (message) => message.split(/`([^`]+)`/).map((part, i) => (i % 2 ? h("code", part) : part));

/** Each lane's reason for not taking a request. */
export function reasonList(reasons, unlisted = 0) {
  const items = reasons.map(({ lane, message }) => h("li", h("b", lane), ": ", withCode(message)));
  return h("ul.reasons", items, unlisted > 0 && h("li", `and ${whole(unlisted)} more, which pacelane explain gives`));
}

/** A cell under a heading that starts with #. A narrow screen has no headings, and shows `label` in the cell. */
export const numberCell = (label, value) => h("td.number", { "data-label": label }, value);

/** A heading that starts with # is over numbers. */
export function table(headings, rows) {
  const cell = (text) => h(text.startsWith("#") ? "th.number" : "th", { scope: "col" }, text.replace(/^#/, ""));
  return h("table", h("thead", h("tr", headings.map(cell))), h("tbody", rows));
}

/**
 * The first `most` items, and a button that shows the rest. Only a list that is too long to show puts what is
 * `urgent` first; a short one keeps its order, so that nothing moves under the pointer. `list` tells apart
 * lists of the same noun.
 */
export function shortened(ui, noun, items, most, urgent = () => false, list = noun) {
  if (items.length <= most) return [items, null];
  const all = ui.expanded.has(list);
  const ordered = items.toSorted((a, b) => urgent(b) - urgent(a));
  const props = { key: "more", onclick: () => ui.toggle(list) };
  const button = h("button.more", props, all ? `Show fewer ${noun}` : `Show all ${whole(items.length)} ${noun}`);
  return [all ? ordered : ordered.slice(0, most), button];
}
