// A question before something that cannot be undone. The gesture that raised it must not also answer it: the focus
// starts on "no", for a second Enter, and "yes" wakes late, for a second click or tap that lands on it.

import { h, render } from "./dom.js";
import { once } from "./parts.js";

const WAKES_AFTER = 1000; // ms

const dialog = document.getElementById("question");
let timer;

/** Resolves to whether the answer was yes. */
export function confirmed({ title, subject, consequence, no, yes }) {
  const draw = (disabled) =>
    render(
      dialog,
      h("h2", { id: "question-title" }, title),
      h("p.quiet", subject),
      h("p", consequence),
      h(
        "div.row",
        h("button", { autofocus: "", ...once(withdraw) }, no),
        h("button.danger", { disabled, ...once(() => dialog.close("yes")) }, yes),
      ),
    );
  draw("");
  clearTimeout(timer);
  timer = setTimeout(draw, WAKES_AFTER, null);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      if (dialog.open) return; // the event comes late, and this one is from the question before
      clearTimeout(timer);
      dialog.replaceChildren();
      resolve(dialog.returnValue === "yes");
    };
  });
}

/** Answers no, if a question is open. */
export const withdraw = () => dialog.close();
