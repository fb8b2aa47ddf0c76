// The top of the page: what is wrong and since when, and figures with their recent history.

import { pauseCause } from "./codes.js";
import { h } from "./dom.js";
import { count, duration, since, whole } from "./format.js";
import { shortened } from "./parts.js";

const PROBLEMS_SHOWN = 8;
const HISTORY = 90; // readings

/** Adds a reading to the history, which starts when the page opens. */
export function remember(history, status) {
  const streams = status.lanes.flatMap((lane) => lane.streams);
  const flowing = status.lanes.flatMap((lane) => (lane.silent_since ? [] : lane.streams));
  const output = flowing.reduce((sum, stream) => sum + (stream.speed ?? 0), 0);
  history.push({ streams: streams.length, output, queued: status.queued, paused: status.paused });
  history.splice(0, history.length - HISTORY);
}

export function headline(problems) {
  if (!problems.length) return "All lanes are up";
  return problems[0].title + (problems.length > 1 ? `, and ${whole(problems.length - 1)} more` : "");
}

export const overview = (status, ui) => [verdict(status, ui), figures(status, ui.history), otherProblems(status, ui)];

const title = ({ lane, title }, ui) => (lane ? h("button.link", { onclick: () => ui.reveal(lane) }, title) : title);
const when = (problem, now) => h("span.when", problem.since ? since(problem.since, now) : "");

function verdict(status, ui) {
  const [worst] = ui.problems;
  const warnings = status.findings.filter((finding) => finding.warning).length;
  const calm = `No stream is under its floor.${warnings ? ` Findings has ${count(warnings, "warning")}.` : ""}`;
  return h(
    "div.card.verdict",
    { class: worst?.tone ?? "good" },
    h("span.sign", { "aria-hidden": true }, worst ? "!" : "✓"),
    h(
      "div",
      h("div.lead", h("h2", worst ? title(worst, ui) : headline([])), worst && when(worst, status.time)),
      h("p.quiet", worst ? worst.detail : calm),
    ),
  );
}

function otherProblems(status, ui) {
  const [others, more] = shortened(ui, "other problems", ui.problems.slice(1), PROBLEMS_SHOWN);
  const line = (problem) =>
    h(
      "li",
      { key: problem.title, class: problem.tone },
      h("i.dot"),
      h("b", title(problem, ui)),
      when(problem, status.time),
      h("span.quiet", problem.detail),
    );
  return others.length > 0 && h("div.card.problems", h("ul", others.map(line)), more);
}

function figures(status, history) {
  const now = history.at(-1);
  const trend = (name) => sparkline(history.map((reading) => reading[name]));
  const busy = status.lanes.filter((lane) => lane.streams.length).length;
  const longest = Math.max(0, ...status.queue.map((waiter) => waiter.waited));
  return h(
    "dl.figures",
    score("Good requests", status.requests, "good"),
    score("Started in time", status.requests, "start_kept"),
    score("Floors kept", status.requests, "floor_kept"),
    figure("Streams", whole(now.streams), `on ${busy} of ${count(status.lanes.length, "lane")}`, trend("streams")),
    figure("Output", whole(now.output), "tok/s", trend("output")),
    figure("Waiting", whole(now.queued), longest ? `up to ${duration(longest)}` : "", trend("queued")),
    figure("Paused", whole(now.paused), pausesLately(status.requests), trend("paused")),
  );
}

/** How many records have `field` true, of those that could be judged, with a tick for each. */
function score(name, records, field) {
  const judged = records.filter((record) => typeof record[field] === "boolean").reverse();
  const kept = judged.filter((record) => record[field]).length;
  const ticks = judged.map((record) => h("i", { class: record[field] ? "good" : "bad" }));
  const note = judged.length ? `of the last ${judged.length}` : "";
  return figure(name, judged.length ? whole(kept) : "–", note, h("div.ticks", ticks));
}

function pausesLately(records) {
  const causes = records.flatMap((record) => record.attempts.flatMap((attempt) => attempt.pause_cause ?? []));
  if (!causes.length) return "";
  const price = records.reduce((sum, record) => sum + record.read_again, 0);
  const byCause = [...new Set(causes)].map(
    (code) => `${causes.filter((each) => each === code).length} ${pauseCause(code)}`,
  );
  const title = `${byCause.join(", ")}; ${count(price, "token")} read again`;
  return h("span", { title }, `now, ${whole(causes.length)} lately`);
}

const figure = (name, value, note, picture) =>
  h("div.card", h("dt", name), h("dd", h("strong", value), " ", h("span.quiet", note)), h("dd.trend", picture));

function sparkline(values) {
  const top = Math.max(...values, 1);
  const points = values.map((value, i) => `${i},${(29 - (27 * value) / top).toFixed(1)}`).join(" ");
  const width = Math.max(values.length - 1, 10);
  return h(
    "svg",
    { viewBox: `0 0 ${width} 30`, preserveAspectRatio: "none", "aria-hidden": true },
    h("polygon", { points: `0,30 ${points} ${values.length - 1},30` }),
    h("polyline", { points }),
  );
}
