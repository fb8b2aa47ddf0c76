// What the history says about the chosen period. It changes slowly, and so is asked for far less often than status.

import { fetchOutages, fetchUsage } from "./api.js";

const INTERVAL = 30; // seconds between readings
const WRITE_DELAY = 2; // seconds until a lane's change of state is surely in the history
const HOUR = 3600;
const DAY = 24 * HOUR;

/** A period is `steps` whole UTC hours or days, of which the last is still running. */
export const PERIODS = [
  { name: "24 hours", by: "hour", step: HOUR, steps: 24 },
  { name: "7 days", by: "hour", step: HOUR, steps: 7 * 24 },
  { name: "30 days", by: "day", step: DAY, steps: 30 },
];
export const GROUPS = ["key", "route", "lane"];

export class Past {
  period = PERIODS[0];
  group = null; // until one is chosen: keys, or routes where no request had a key
  reading = null; // {period, since, now, series, groups: {key, route, lane}, outages, incomplete}
  failure = null; // why the last reading failed

  #redraw;
  #now = 0; // the gateway's clock, as of the last status
  #due = 0; // by this browser's steady clock, in seconds
  #states = null;
  #readings = 0;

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

  /** Also disowns a reading in flight. */
  forget() {
    this.#readings++;
    this.#due = 0;
    this.reading = this.failure = null;
  }

  async #read() {
    const mine = ++this.#readings;
    this.#due = performance.now() / 1000 + INTERVAL;
    const answer = await read(this.period, this.#now).catch((error) => error);
    if (mine !== this.#readings) return;
    this.failure = answer instanceof Error ? answer.message : null;
    if (!this.failure) this.reading = answer;
    else if (this.reading?.period !== this.period) this.reading = null; // it would pass for the chosen period's
    this.#redraw();
  }
}

async function read(period, now) {
  const since = (Math.floor(now / period.step) - period.steps + 1) * period.step;
  const sums = [period.by, ...GROUPS].map((by) => fetchUsage(by, since));
  const [outages, ...answers] = await Promise.all([fetchOutages(since), ...sums]);
  const [overTime, key, route, lane] = answers.map((answer) => answer.usage);
  const incomplete = answers.some((answer) => answer.incomplete);
  const rowAt = new Map(overTime.map((row) => [Date.parse(row[period.by]) / 1000, row]));
  const times = Array.from({ length: period.steps }, (_, index) => since + index * period.step);
  const series = times.map((time) => ({ time, row: rowAt.get(time) }));
  return { period, since, now, series, groups: { key, route, lane }, outages, incomplete };
}
