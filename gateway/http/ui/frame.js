// Around the board: the controls in the top bar, and notices that concern the whole page.

import { hasKey } from "./api.js";
import { h } from "./dom.js";
import { clock, since } from "./format.js";

export function controls(status, ui) {
  const [tone, word] = connection(status, ui);
  return [
    h("span.connection", h("i.dot", { class: tone }), word),
    status && h("button", { onclick: ui.toggleStill }, ui.still ? "Go live" : "Hold still"),
    h(
      "button",
      { onclick: ui.switchTheme, "aria-label": "Switch between light and dark", title: "Light or dark" },
      "◐",
    ),
    status && hasKey() && h("button", { onclick: ui.signOut }, "Forget key"),
  ];
}

function connection(status, ui) {
  if (ui.outage) return ["bad", "Unreachable"];
  if (!status) return ["idle", ui.locked ? "Locked" : "Connecting"];
  return ui.still ? ["warn", `Held at ${clock(status.time)}`] : ["good", "Live"];
}

export function notices(status, { outage, failure, dismiss }) {
  return [
    outage &&
      h(
        "div.notice.bad.outage",
        h("h2", `The gateway is unreachable ${since(outage.since, Date.now() / 1000)}`),
        h("p", outage.message, status && ` What follows is how it stood at ${clock(status.time)}.`, " Trying again."),
      ),
    status?.label && h("p.notice.info.label", status.label),
    status?.config.error &&
      h(
        "div.notice.warn",
        h("h2", `The config has an error. That of ${clock(status.config.loaded_at, status.time)} is still in force.`),
        h("pre", status.config.error),
      ),
    failure &&
      h("div.notice.bad.toast", { role: "alert" }, h("p", failure), h("button", { onclick: dismiss }, "Dismiss")),
  ];
}
