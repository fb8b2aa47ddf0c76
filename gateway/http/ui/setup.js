// What changes seldom: the routes, findings about the placement and the clients, and the process itself.

import { h } from "./dom.js";
import { clock, count, duration, floor, joined, whole } from "./format.js";
import { empty, heading, shortened, table, tag, withCode } from "./parts.js";
import { condition } from "./problems.js";

const SHOWN = 10;
const MEMBERS_SHOWN = 12;
const KINDS = { dispatch: "A small model picks the route", steps: "Runs other routes in order" };

export function routes(status, ui) {
  const tones = new Map(status.lanes.map((lane) => [lane.name, condition(lane).tone]));
  const members = (names) => [
    names.slice(0, MEMBERS_SHOWN).map((name) => tag(tones.get(name) ?? "idle", name)),
    names.length > MEMBERS_SHOWN && h("span.quiet", `and ${whole(names.length - MEMBERS_SHOWN)} more `),
  ];
  const row = (route) =>
    h(
      "tr",
      { key: route.name },
      h("td", h("b", route.name)),
      h(
        "td.members",
        route.kind in KINDS ? h("span.quiet", KINDS[route.kind]) : members(route.lanes),
        route.fallback.length > 0 && [h("span.quiet", "else "), members(route.fallback)],
      ),
      h("td.number", floor(route.floor)),
    );
  const matching = status.routes.filter((route) => ui.matches(route.name, ...route.lanes, ...route.fallback));
  const [shown, more] = shortened(ui, "routes", matching, SHOWN);
  const list = shown.length ? table(["Route", "Lanes", "#Floor"], shown.map(row)) : empty("No route to show.");
  return [heading("Routes"), h("div.scroll", list), more];
}

export function findings(status, ui) {
  const matching = status.findings.filter((finding) => ui.matches(finding.lane, finding.code, finding.message));
  const [shown, more] = shortened(ui, "findings", matching, SHOWN, (finding) => finding.warning);
  const item = ({ lane, message, warning }) =>
    h(
      "li",
      tag(warning ? "warn" : "info", warning ? "warning" : "note"),
      h("p", h("b", lane), ": ", withCode(message)),
    );
  return [heading("Findings"), shown.length ? h("ul.findings", shown.map(item)) : empty("Nothing to report."), more];
}

export function about({ version, time, started_at, config, ledger }) {
  return joined(
    `Pacelane ${version}`,
    `up for ${duration(time - started_at)}`,
    `${config.path ?? "config"} loaded at ${clock(config.loaded_at, time)}`,
    config.reloads && count(config.reloads, "reload"),
    ledger.kind === "redis" ? "ledger in Redis" : "ledger in process",
  );
}
