// The latest request records, or those that the filter finds.
// A row opens to show each attempt, and each lane's reason for not taking it.

import { cause, failure, missCause, outcome, pausedFor, requestNamed, whyItWaited } from "./codes.js";
import { h } from "./dom.js";
import { clock, count, duration, endOf, floor, joined, outside, speed, whole } from "./format.js";
import { empty, heading, numberCell, reasonList, shortened, table, tag } from "./parts.js";

const REQUESTS_SHOWN = 12;
const COLUMNS = [
  "Ended",
  "Route",
  "Lane",
  "Result",
  "Why it waited",
  "#Wait",
  "#First token",
  "#Tokens in",
  "#Out",
  "#Predicted",
  "#Speed",
  "#Floor",
];
const ATTEMPT_COLUMNS = [
  "Step",
  "Lane",
  "Model",
  "Outcome",
  "#Wait",
  "#First token",
  "#Time",
  "#Tokens",
  "#Predicted",
  "#Speed",
  "#Floor",
];

/** Resuming on the same lane is no change of lane. */
const lanesOf = ({ attempts }) =>
  attempts.filter((each, i) => !(each.resumes && each.lane === attempts[i - 1].lane)).map((each) => each.lane);
const takesOver = (attempt) => attempt.continues && !attempt.resumes;

/** What a client can ask for, and what the lanes run. */
function modelsOf({ routes, lanes }) {
  const names = [...routes.map((route) => route.name), ...lanes.flatMap((lane) => lane.model ?? [])];
  return [...new Set(names)].sort();
}

/** Newest first: the history's answer to the filter, and those of the latest records that match it. */
export function matchingRecords(status, ui) {
  const { text, answer } = ui.search;
  if (!text) return status.requests;
  const isOfModel = (record) => record.route === text || record.model === text;
  const hasText = (record) => {
    const { id, reply_id, client_id, route, chosen, model, key, user, error } = record;
    const names = [id, reply_id, client_id, route, chosen, model, key, user, record.tag, ...lanesOf(record)];
    return ui.matches(...names, error, error && failure(record));
  };
  const latest = status.requests.filter(modelsOf(status).includes(text) ? isOfModel : hasText);
  const byId = new Map([...(answer?.records ?? []), ...latest].map((record) => [record.id, record]));
  return [...byId.values()].sort((a, b) => endOf(b) - endOf(a));
}

export function requests(status, ui) {
  const [shown, more] = shortened(ui, "requests", ui.requests, REQUESTS_SHOWN);
  const rows = shown.map((record) => [
    row(record, status.time, ui),
    record.id === ui.openRequest && details(record, status),
  ]);
  const live = unfinished(status, ui);
  const caveat = caveatOf(ui.search.answer);
  return [
    h(
      "div.row.top",
      heading("Recent requests", ui.holding ? "Held still while you read" : "Speeds are in tok/s"),
      modelChoice(status, ui),
    ),
    live.length > 0 && h("ul.unfinished", live),
    shown.length > 0 && h("div.scroll", table(COLUMNS, rows)),
    !shown.length && !live.length && !caveat && empty(whyEmpty(ui.search)),
    caveat && h("p.quiet.caveat", caveat),
    more,
  ];
}

function whyEmpty({ text, answer }) {
  if (!text) return "No requests yet.";
  if (!answer) return "Searching…";
  return "No request matches.";
}

function caveatOf(answer) {
  if (answer?.failure) return `Could not search the history. ${answer.failure}`;
  if (answer?.incomplete) return "Some requests may be missing: a replica did not answer, or the history has a gap.";
  return answer?.more && `These are the latest ${whole(answer.records.length)}. pacelane requests lists older ones.`;
}

function modelChoice(status, ui) {
  const models = modelsOf(status);
  const chosen = models.includes(ui.search.text) ? ui.search.text : "";
  return h(
    "select",
    { "aria-label": "Model", value: chosen, onchange: ({ target }) => ui.setFilter(target.value) },
    h("option", { value: "" }, "All models"),
    models.map((name) => h("option", { key: name, value: name }, name)),
  );
}

/** Running and waiting requests have no record yet, so one whose id is in the filter gets a line. */
function unfinished(status, ui) {
  const { lanes, queue, time } = status;
  const sighted = (ui.search.answer?.unfinished ?? []).filter(({ id }) => !ui.requests.some((each) => each.id === id));
  const isWanted = ({ id }) => id.toLowerCase() === ui.filter || sighted.some((each) => each.id === id);
  const line = (request, label, ...facts) =>
    h("li", label, " ", h("b", request.route), " ", joined(...facts, request.floor && `floor ${floor(request.floor)}`));
  const running = (stream, lane) =>
    line(
      stream,
      tag("good", "running"),
      `on ${lane.name} for ${duration(stream.age)}`,
      count(stream.tokens, "token"),
      stream.speed !== null && `${speed(stream.speed)} tok/s`,
    );
  const waiting = (waiter) =>
    waiter.paused
      ? line(waiter, tag("info", "paused"), pausedFor(waiter, status), count(waiter.paused.tokens, "token"))
      : line(waiter, tag("warn", "waiting"), duration(waiter.waited), cause(waiter.cause));
  if (!ui.filter) return [];
  // Status lists only the front of this replica's own queue.
  const listed = new Set([...lanes.flatMap((lane) => lane.streams), ...queue].map(({ id }) => id));
  const elsewhere = (each) => line(each, tag("warn", "waiting"), duration(time - each.time));
  return [
    ...lanes.flatMap((lane) => lane.streams.filter(isWanted).map((stream) => running(stream, lane))),
    ...queue.filter(isWanted).map(waiting),
    ...sighted.filter(({ id }) => !listed.has(id)).map(elsewhere),
  ];
}

function row(record, now, ui) {
  const open = record.id === ui.openRequest;
  const time = clock(endOf(record), now);
  return h(
    "tr.request",
    { key: record.id, onclick: () => ui.open(open ? null : record.id) },
    h(
      "td",
      h("button.link.disclosure", { "aria-expanded": open, "aria-label": `${time}, request ${record.id}` }, time),
    ),
    h("td.words", h("b", record.route ?? "–"), record.chosen && ` → ${record.chosen}`),
    h("td.words", lanesOf(record).join(" → ") || "–"),
    h("td.words.result", result(record)),
    h("td.words.why.quiet", whyItWaited(record)),
    numberCell("Wait", record.wait_cause ? duration(record.wait) : "–"),
    numberCell("First token", duration(record.first_token)),
    numberCell("Tokens in", whole(record.prompt_tokens)),
    numberCell("Out", whole(record.completion_tokens)),
    numberCell("Predicted", speed(record.predicted_speed)),
    numberCell("Speed", h("b", speed(record.speed))),
    numberCell("Floor", floor(record.floor)),
  );
}

function result(record) {
  if (record.status === 499) return tag("idle", "client left");
  if (record.error || record.status >= 400) return tag("bad", failure(record));
  const floorTag = record.below_floor
    ? tag("warn", "served below floor")
    : { true: tag("good", "floor kept"), false: tag("bad", "floor missed"), null: tag("idle", "ok") }[
        record.floor_kept
      ];
  return [
    floorTag,
    record.start_kept === false && tag("warn", "started late"),
    record.pauses > 0 && tag("info", record.pauses > 1 ? `paused ${record.pauses}×` : "paused"),
    record.restarts > 0 && tag("info", record.restarts > 1 ? `restarted ${record.restarts}×` : "restarted"),
    record.attempts.some(takesOver) && tag("info", "continued"),
    record.cache_miss && tag("info", "read again"),
    record.prompt_cut && tag("warn", "prompt cut"),
  ];
}

function details(record, status) {
  const about = joined(
    record.api,
    record.key && `key ${record.key}`,
    record.user && `user ${record.user}`,
    record.tag && `tag ${record.tag}`,
    `HTTP ${record.status}`,
    record.error && `error code ${record.error}`,
    `${duration(record.seconds)} in all`,
    record.start_within && `start target ${duration(record.start_within)}`,
    record.cached_tokens && `${count(record.cached_tokens, "token")} cached`,
    record.pauses && `paused for ${duration(record.paused)}, ${count(record.read_again, "token")} read again`,
    record.reply_id && `reply's id ${record.reply_id}`,
    record.client_id && `client's id ${record.client_id}`,
    record.trace_id && `trace ${record.trace_id}`,
  );
  return h(
    "tr.details",
    { key: `details ${record.id}` },
    h(
      "td",
      { colspan: COLUMNS.length },
      h("p", h("code", record.id), " ", h("span.quiet", about)),
      record.attempts.length > 0 && table(ATTEMPT_COLUMNS, record.attempts.map(attemptRow)),
      record.outside_streams > 0 && h("p.quiet", `Up to ${outside(record.outside_streams)} ran beside it.`),
      record.attempts.filter(paidForMiss).map((attempt) => h("p.quiet", readAgain(attempt.cache_miss))),
      [...new Set(record.attempts.flatMap((each) => givingWay(each, record, status)))].map((sentence) => h("p.quiet", sentence)),
      record.reasons.length > 0 && [h("h3.quiet", "Why lanes did not take it"), reasonList(record.reasons)],
    ),
  );
}

/** A lane that failed before its first token is not known to have read the prompt. */
const paidForMiss = ({ cache_miss: miss, tokens, outcome }) =>
  miss && (tokens > 0 || ["ok", "cancelled", "paused"].includes(outcome));

function readAgain(miss) {
  const cost = miss.seconds ? ` in about ${duration(miss.seconds)}` : "";
  return `${count(miss.tokens, "token")} read again${cost}, as ${missCause(miss)}.`;
}

/** Sentences on whom an attempt gave way to, and on what kept it from resuming. */
function givingWay({ paused_for: request, restarted, way, why_not_resumed: why }, { pauses }, status) {
  const could = pauses ? "Could not be" : "Could not have been";
  return [
    request && `Paused for ${requestNamed(request, status)}${restarted ? ", and restarted" : ""}.`,
    why && `${could} ${way === "run_on" ? "paused after its first token" : "resumed"}, as ${why}.`,
  ].filter(Boolean);
}

function attemptRow(attempt) {
  const tone = { ok: "good", cancelled: "idle", paused: "info" }[attempt.outcome] ?? "bad";
  return h(
    "tr.attempt",
    h("td.words", attempt.step ?? attempt.route),
    h("td.words", h("b", attempt.lane)),
    h("td.words", attempt.model),
    h("td.words.result", tag(tone, outcome(attempt)), takesOver(attempt) && tag("info", "continued")),
    numberCell("Wait", duration(attempt.wait)),
    numberCell("First token", duration(attempt.first_token)),
    numberCell("Time", duration(attempt.seconds)),
    numberCell("Tokens", whole(attempt.tokens)),
    numberCell("Predicted", speed(attempt.predicted_speed)),
    numberCell("Speed", speed(attempt.speed)),
    numberCell("Floor", floor(attempt.floor)),
  );
}
