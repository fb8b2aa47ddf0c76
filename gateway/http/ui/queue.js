// Who waits and why. Most waits are over before anyone looks, so those that ended lately follow.

import { cause, pausedFor, whyItWaited } from "./codes.js";
import { h } from "./dom.js";
import { clock, count, duration, endOf, floor, joined, whole } from "./format.js";
import { empty, heading, reasonList, shortened, tag } from "./parts.js";

const REASONS_SHOWN = 2;
const ENDED_SHOWN = 8;

export function queue(status, ui) {
  const matches = (each) => ui.matches(each.id, each.route, each.key, ...each.reasons.map((reason) => reason.lane));
  const waiters = status.queue.filter(matches);
  const ended = status.requests.filter((record) => record.wait_cause && matches(record)).slice(0, ENDED_SHOWN);
  const unlisted = status.queued - status.queue.length;
  const waited = (record) =>
    entry(record, tag("idle", whyItWaited(record)), record.wait, clock(endOf(record), status.time), ui);
  const paused = status.paused ? `, ${whole(status.paused)} of them paused` : "";
  return [
    heading("Queue", status.queued ? `${count(status.queued, "request")} waiting${paused}` : ""),
    h(
      "div.scroll",
      { tabindex: 0, role: "group", "aria-label": "Waiting requests" },
      h(
        "ol.waiters",
        waiters.map((waiter) => waiting(waiter, status, ui)),
      ),
      !waiters.length && empty(status.queued ? "No waiting request matches." : "Nothing is waiting."),
      unlisted > 0 && h("p.quiet", `and ${whole(unlisted)} more`),
      ended.length > 0 && [h("h3.quiet", "Waited lately"), h("ol.waiters", ended.map(waited))],
    ),
  ];
}

function waiting(waiter, status, ui) {
  const { paused, priority } = waiter;
  const note = joined(priority !== "normal" && `${priority} priority`, waiter.late && "late");
  if (!paused) return entry(waiter, tag("warn", cause(waiter.cause)), waiter.waited, note, ui);
  const when = paused.tokens ? `after ${count(paused.tokens, "token")}` : "while reading";
  const where = paused.lane && `on ${paused.lane}`;
  const whom = pausedFor(waiter, status);
  const why = whom && h("p.why", `Paused ${whom}`);
  return entry(waiter, tag("info", `Paused ${when}`), paused.seconds, joined(where, note), ui, why);
}

function entry(request, label, seconds, note, ui, why) {
  const [reasons, more] = shortened(ui, "reasons", request.reasons, REASONS_SHOWN, undefined, request.id);
  const allShown = reasons.length === request.reasons.length;
  const about = joined(request.floor && `floor ${floor(request.floor)}`, request.key, note);
  return h(
    "li",
    { key: request.id, title: request.id },
    h(
      "div.row",
      h("span.whose", h("b", request.route), " ", h("span.quiet", about)),
      label,
      h("b.number", duration(seconds)),
    ),
    why,
    reasonList(reasons, allShown && request.unlisted_reasons),
    more,
  );
}
