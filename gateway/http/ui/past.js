// What the history says about the chosen period. It changes slowly, and so is asked for far less often than status.

import { fetchOutages, fetchUsage } from "./api.js";

const INTERVAL = 30; // seconds between readings
const WRITE_DELAY = 2; // seconds until a lane's change of state is surely in the history
const HOUR = 3600;
const DAY = 24 * HOUR;
const TYPING_PAUSE = 250; // ms
const MOST_NAMES = 40; // that a filter may stand for, since they go in a URL

/** A period is every UTC hour that its `span` back from now touches, as for `pacelane usage --since`. */
export const PERIODS = [
  { name: "24 hours", by: "hour", step: HOUR, span: DAY },
  { name: "7 days", by: "hour", step: HOUR, span: 7 * DAY },
  { name: "30 days", by: "day", step: DAY, span: 30 * DAY },
];
export const GROUPS = ["key", "user", "tag", "route", "lane"];

export class Past {
  period = PERIODS[0];
  filter = ""; // the page's, in lower case
  group = null; // until one is chosen: keys, or routes where no request had a key
  reading = null; // {period, filter, scope, since, now, series, groups: {key, user, …}, outages, incomplete}
  failure = null; // why the last reading failed

  #redraw;
  #now = 0; // the gateway's clock, as of the last status
  #due = 0; // by this browser's steady clock, in seconds
  #states = null;
  #readings = 0;
  #typing;

  constructor(redraw) {
    this.#redraw = redraw;
  }

  /** Takes each status, so that it rests whenever the page's polling does. */
  follow(status) {
    const steady = performance.now() / 1000;
    const states = status.lanes.map((lane) => lane.state).join();
    if (this.#states !== null && states !== this.#states) this.#due = Math.min(this.#due, steady + WRITE_DELAY);
    this.#states = states;
    this.#now = status.time;
    if (steady >= this.#due && !document.hidden) this.#read();
  }

  choosePeriod(period) {
    this.period = period;
    this.#read();
    this.#redraw();
  }

  chooseGroup(group) {
    this.group = group;
    this.#redraw();
  }

  narrow(filter) {
    if (filter === this.filter) return;
    this.filter = filter;
    clearTimeout(this.#typing);
    if (this.#now) this.#typing = setTimeout(() => this.#read(), TYPING_PAUSE);
  }

  /** Whether the reading is of what is chosen now. */
  get isCurrent() {
    return this.reading?.period === this.period && this.reading.filter === this.filter;
  }

  /** Also disowns a reading in flight. */
  forget() {
    this.#readings++;
    clearTimeout(this.#typing);
    this.#due = this.#now = 0;
    this.reading = this.failure = null;
  }

  async #read() {
    const mine = ++this.#readings;
    this.#due = performance.now() / 1000 + INTERVAL;
    const answer = await read(this.period, this.filter, this.#now).catch((error) => error);
    if (mine !== this.#readings) return;
    this.failure = answer instanceof Error ? answer.message : null;
    if (!this.failure) this.reading = answer;
    else if (!this.isCurrent) this.reading = null; // it would pass for what is chosen
    this.#redraw();
  }
}

async function read(period, filter, now) {
  const since = Math.floor(now - period.span);
  const [outages, everyone] = await Promise.all([fetchOutages(since), sums(period, since, now)]);
  const scope = filter ? scopeOf(filter, everyone.groups) : null;
  const reading = { period, filter, scope, since, now, outages };
  if (!scope) return { ...reading, ...everyone };
  if (scope.names.length === 0 || scope.names.length > MOST_NAMES) return { ...reading, series: null };
  const only = scope.names.map((name) => [scope.group, name]);
  return { ...reading, ...(await sums(period, since, now, only)) };
}

async function sums({ by, step }, since, now, only) {
  const answers = await Promise.all([by, ...GROUPS].map((each) => fetchUsage(each, since, only)));
  const [overTime, ...grouped] = answers.map((answer) => answer.usage);
  const rowAt = new Map(overTime.map((row) => [Date.parse(row[by]) / 1000, row]));
  const [first, last] = [since, now].map((time) => Math.floor(time / step));
  const times = Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);
  return {
    series: times.map((time) => ({ time, row: rowAt.get(time) })),
    groups: Object.fromEntries(GROUPS.map((group, index) => [group, grouped[index]])),
    incomplete: answers.some((answer) => answer.incomplete),
  };
}

/** What a filter stands for: the name that it spells out, or else all that contain it, in the first group with any. */
function scopeOf(filter, groups) {
  for (const matches of [(name) => name === filter, (name) => name.includes(filter)]) {
    for (const group of GROUPS) {
      const names = groups[group].map((row) => row[group]).filter((name) => name && matches(name.toLowerCase()));
      if (names.length) return { group, names };
    }
  }
  return { group: null, names: [] };
}
