// Usage and promises kept over hours and days, who used what, and how much of each quota is spent.

import { h } from "./dom.js";
import { count, duration, whole } from "./format.js";
import { empty, length, shortened, table, tag } from "./parts.js";
import { GROUPS, PERIODS } from "./past.js";

const SHOWN = 8;
const BAR = 0.8; // of a step's width
const NEARLY_SPENT = 0.9;
const COMPACT = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });
const HEADINGS = [
  "Name",
  "Share",
  "#Tokens",
  "#Requests",
  "#Errors",
  "#Read again",
  "#Floors kept",
  "#Starts kept",
  "#Good",
];
const PROMISES = [
  { title: "Floors kept", kept: "floors_kept", of: "floors" },
  { title: "Starts kept", kept: "starts_kept", of: "starts" },
  { title: "Good requests", kept: "good", of: "judged" },
];

const tokensOf = (row) => row.prompt_tokens + row.completion_tokens;
/** Rounded down, so that 100% means that none was missed. */
const share = (kept, of) => (of ? `${Math.floor((1000 * kept) / of) / 10}%` : "–");

export function usage(status, ui) {
  const { past } = ui;
  const problem = status.history?.problem;
  const periods = choice("Period", PERIODS, past.period, (each) => each.name, (each) => past.choosePeriod(each));
  return [
    h("div.heading", h("h2", "History"), h("p.quiet", "in UTC"), periods),
    problem && h("p.notice.warn", problem),
    past.failure && h("p.notice.warn", `The history could not be read. ${past.failure}`),
    past.reading?.incomplete && h("p.notice.warn", "These figures may be too low, since some usage is missing, or is counted under (others)."),
    past.reading && overPeriod(past, ui),
    status.quotas?.length > 0 && quotas(status, ui),
  ];
}

function choice(label, options, chosen, name, choose) {
  const button = (option) =>
    h("button", { "aria-pressed": String(option === chosen), onclick: () => choose(option) }, name(option));
  return h("div.choice", { role: "group", "aria-label": label }, options.map(button));
}

function overPeriod(past, ui) {
  const { reading } = past;
  const { scope } = reading;
  if (!reading.series) {
    const many = `${count(scope.names.length, scope.group)} match the filter. Type more of a name.`;
    return empty(scope.group ? many : `No key, user, tag, route or lane of the last ${reading.period.name} matches.`);
  }
  if (!reading.series.some((step) => step.row)) return empty(`No request ended in the last ${reading.period.name}.`);
  return h(
    "div",
    { "aria-busy": String(!past.isCurrent) },
    scope && h("p.scope", `Only the ${scope.group}${scope.names.length > 1 ? "s" : ""} `, scope.names.map(listed)),
    h(
      "div.charts",
      tokenChart(reading),
      requestChart(reading),
      missChart(reading),
      PROMISES.map((each) => promiseChart(reading, each)),
    ),
    breakdown(past, ui),
  );
}

const listed = (name, index) => [index > 0 && ", ", h("b", h("bdi", name))];
const total = ({ series }, field) => series.reduce((sum, { row }) => sum + (row?.[field] ?? 0), 0);

function tokenChart(reading) {
  const parts = [
    { name: "completion", tone: "info", value: (row) => row.completion_tokens },
    { name: "prompt", tone: "info pale", value: (row) => row.prompt_tokens },
  ];
  const tokens = total(reading, "prompt_tokens") + total(reading, "completion_tokens");
  return chart(reading, "Tokens", COMPACT.format(tokens), parts);
}

function requestChart(reading) {
  const parts = [
    { name: "served", tone: "info", value: (row) => row.requests - row.errors },
    { name: "with an error", tone: "bad", value: (row) => row.errors },
  ];
  return chart(reading, "Requests", whole(total(reading, "requests")), parts);
}

function missChart(reading) {
  const parts = [{ name: "prompt tokens that missed a cache", tone: "warn", value: (row) => row.cache_miss_tokens }];
  const lost = tokensAndTime(total(reading, "cache_miss_tokens"), total(reading, "cache_miss_seconds"));
  return chart(reading, "Read again", lost, parts);
}

const tokensAndTime = (tokens, seconds) => COMPACT.format(tokens) + (seconds ? ` in ${duration(seconds)}` : "");

function promiseChart(reading, { title, kept, of }) {
  const parts = [
    { name: "kept", tone: "good pale", value: (row) => row[kept] },
    { name: "missed", tone: "bad", value: (row) => row[of] - row[kept] },
  ];
  return chart(reading, title, share(total(reading, kept), total(reading, of)), parts, { asShares: true });
}

/** A bar for each hour or day, with its `parts` stacked from the bottom. With `asShares`, every bar is full height. */
function chart({ series, period }, title, figure, parts, { asShares = false } = {}) {
  const steps = series.map(({ time, row }) => ({ time, values: parts.map((part) => (row ? part.value(row) : 0)) }));
  const heightOf = ({ values }) => values.reduce((sum, value) => sum + value);
  const peak = Math.max(...steps.map(heightOf));
  const totals = parts.map((_, index) => steps.reduce((sum, step) => sum + step.values[index], 0));
  const inWords = (values) => parts.map((part, index) => `${whole(values[index])} ${part.name}`).join(", ");

  function bar(step, x) {
    if (!heightOf(step)) return null;
    let y = 1;
    const pieces = parts.map((part, index) => {
      const height = step.values[index] / (asShares ? heightOf(step) : peak);
      y -= height;
      return h("rect", { class: part.tone, x, y, width: BAR, height });
    });
    const tip = h("title", `${moment(step.time, period.by)}: ${inWords(step.values)}`);
    return h("g", tip, h("rect.column", { x, y: 0, width: BAR, height: 1 }), pieces);
  }

  const drawing = { viewBox: `0 0 ${steps.length} 1`, preserveAspectRatio: "none", role: "img" };
  const label = `${title} over ${period.name}: ${inWords(totals)}`;
  const entry = ({ tone, name }, index) =>
    h("li", h("i.dot", { class: tone }), `${COMPACT.format(totals[index])} ${name}`);
  return h(
    "figure.chart",
    { class: asShares ? "shares" : null },
    h(
      "figcaption",
      h("h3.quiet", title),
      h("strong", figure),
      !asShares && h("span.quiet", `peak ${COMPACT.format(peak)} ${period.by === "day" ? "a day" : "an hour"}`),
    ),
    h("svg", { ...drawing, "aria-label": label }, steps.map(bar)),
    h("p.ends.quiet", h("span", moment(steps[0].time, period.by)), h("span", "now")),
    h("ul.legend.quiet", parts.map(entry)),
  );
}

/** In UTC, as the history's days and the quotas are. */
function moment(time, by) {
  const date = new Date(time * 1000);
  const day = date.toLocaleDateString("en-GB", { day: "numeric", month: "short", timeZone: "UTC" });
  return by === "day" ? day : `${day} ${date.toISOString().slice(11, 16)}`;
}

function breakdown(past, ui) {
  const { groups } = past.reading;
  const group = past.group ?? (groups.key.some((row) => row.key !== null) ? "key" : "route");
  const rows = groups[group].toSorted((a, b) => tokensOf(b) - tokensOf(a));
  const [shown, more] = shortened(ui, `${group}s by usage`, rows, SHOWN);
  const allTokens = groups[group].reduce((sum, row) => sum + tokensOf(row), 0);
  const line = (row) =>
    h(
      "tr",
      { key: row[group] ?? "" },
      h("td", { title: row[group] }, row[group] === null ? h("span.quiet", `no ${group}`) : h("b", row[group])),
      h("td", gauge("info", tokensOf(row) / allTokens)),
      h("td.number", { title: count(tokensOf(row), "token") }, COMPACT.format(tokensOf(row))),
      h("td.number", whole(row.requests)),
      h("td.number", whole(row.errors)),
      h("td.number", tokensAndTime(row.cache_miss_tokens, row.cache_miss_seconds)),
      PROMISES.map(({ kept, of }) => h("td.number", share(row[kept], row[of]))),
    );
  return h(
    "div.breakdown",
    choice("Usage by", GROUPS, group, (each) => `By ${each}`, (each) => past.chooseGroup(each)),
    h("div.scroll", table(HEADINGS, shown.map(line))),
    more,
  );
}

const gauge = (tone, part) => h("div.gauge", { class: tone, style: { "--part": length(part) } });

function quotas(status, ui) {
  const used = (quota) => quota.spent / quota.tokens;
  const matching = status.quotas.filter((quota) => ui.matches(quota.key));
  const [shown, more] = shortened(ui, "quotas", matching, SHOWN, (quota) => used(quota) >= NEARLY_SPENT);
  function item(quota) {
    const spent = quota.spent >= quota.tokens;
    const period = quota.per === "day" ? "today" : `this ${quota.per}`;
    const tone = spent ? "bad" : used(quota) >= NEARLY_SPENT ? "warn" : "good";
    return h(
      "li",
      { key: quota.key },
      h("p.row", h("b.line", quota.key), spent && tag("bad", "spent")),
      gauge(tone, used(quota)),
      h("p", `${quota.incomplete ? "at least " : ""}${whole(quota.spent)} of ${count(quota.tokens, "token")} ${period}`),
      h("p.quiet", `renews in ${duration(quota.renews - status.time)}`),
    );
  }
  return shown.length > 0 && h("div.quotas", h("h3", "Quotas"), h("ul", shown.map(item)), more);
}
