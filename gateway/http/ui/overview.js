// The top of the page: what is wrong and since when, and four figures with their recent history.

import { h } from "./dom.js";
import { count, duration, since, whole } from "./format.js";
import { shortened } from "./parts.js";

const PROBLEMS_SHOWN = 8;
const HISTORY = 90; // readings

/** Adds a reading to the history, which starts when the page opens. */
export function remember(history, status) {
  const streams = status.lanes.flatMap((lane) => lane.streams);
  const output = streams.reduce((sum, stream) => sum + (stream.speed ?? 0), 0);
  history.push({ streams: streams.length, output, queued: status.queued });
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
  const judged = status.requests.filter((record) => record.floor_kept !== null).reverse();
  const kept = judged.filter((record) => record.floor_kept).length;
  const ticks = h(
    "div.ticks",
    judged.map((record) => h("i", { class: record.floor_kept ? "good" : "bad" })),
  );
  return h(
    "dl.figures",
    figure(
      "Floors kept",
      judged.length ? whole(kept) : "–",
      judged.length ? `of the last ${judged.length}` : "",
      ticks,
    ),
    figure("Streams", whole(now.streams), `on ${busy} of ${count(status.lanes.length, "lane")}`, trend("streams")),
    figure("Output", whole(now.output), "tok/s", trend("output")),
    figure("Waiting", whole(now.queued), longest ? `up to ${duration(longest)}` : "", trend("queued")),
  );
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
