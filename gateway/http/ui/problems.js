// What is wrong, worst first. A tone is "good", "idle", "warn" or "bad", and is also a CSS class.

import { cause, failure } from "./codes.js";
import { count, duration, endOf, floor, outside, speed } from "./format.js";

const FLOOR_TOKENS = 16; // a floor applies to replies of at least this many tokens
const LONG_WAIT = 30; // seconds; a shorter wait is admission at work
const RECENT = 300; // seconds for which a failed request or a missed floor is news
const TONES = { down: "bad", resting: "bad", silent: "bad", loading: "warn", drained: "warn" };

export const isBehind = (stream) =>
  stream.tokens >= FLOOR_TOKENS && stream.speed !== null && stream.speed < stream.floor;

/** The gateway's own and those from outside it, which take slots all the same. */
export const streamsOn = (lane) => lane.streams.length + (lane.outside_streams ?? 0);

const isSlow = (lane) => lane.speed.decode !== null && lane.speed.decode < lane.floor;

/** Each state that keeps a lane from serving, worst first, with when it began and why. */
export function outages(lane) {
  const drained = lane.state === "drained";
  const health = drained ? lane.health : lane;
  const found = [];
  if (health.state !== "up") {
    found.push({ word: health.state, since: health.since, detail: health.detail });
  } else if (lane.silent_since) {
    found.push({ word: "silent", since: lane.silent_since, detail: "its streams get no tokens" });
  }
  if (drained) found.push({ word: "drained", since: lane.drained_since });
  return found.map((outage) => ({ ...outage, tone: TONES[outage.word] ?? "warn" }));
}

/** A lane's state in a word or two, which is "slow" for one that is up but under a floor. */
export function condition(lane) {
  const all = outages(lane);
  if (all.length) return { word: all.map((outage) => outage.word).join(" and "), tone: all[0].tone };
  if (isSlow(lane) || lane.streams.some(isBehind)) return { word: "slow", tone: "warn" };
  return streamsOn(lane) ? { word: "running", tone: "good" } : { word: "idle", tone: "idle" };
}

/** 0 if nothing is wrong, and higher the worse it is. */
export const severity = (trouble) => ({ warn: 1, bad: 2 })[trouble?.tone] ?? 0;
export const urgency = (lane) => severity(condition(lane));

export function gpuTrouble(gpu) {
  if (gpu.fault) return { tone: "bad", what: "has a fault", detail: gpu.fault };
  if (gpu.throttled?.length) return { tone: "warn", what: "is throttled", detail: gpu.throttled.join(", ") };
  return gpu.low_memory ? { tone: "warn", what: "is low on memory" } : null;
}

/** Each has a tone and a title, and may have a detail, the time when it began, and the name of a lane. */
export function findProblems(status) {
  const all = [
    ...gatewayProblems(status),
    ...routeProblems(status),
    ...status.lanes.flatMap(laneProblems),
    ...status.hosts.flatMap(hostProblems),
    ...status.findings.flatMap(sharedGpuProblems),
    ...queueProblems(status),
    ...requestProblems(status),
  ];
  return all.sort((a, b) => severity(b) - severity(a));
}

function* gatewayProblems({ state, config, ledger, alerts }) {
  if (state === "starting") yield { tone: "warn", title: "The gateway is starting" };
  if (state === "stopping") yield { tone: "bad", title: "The gateway is stopping", detail: "new requests are refused" };
  if (config.error) yield { tone: "warn", title: "The config has an error", detail: "the last good one is in force" };
  if (alerts?.error) yield { tone: "warn", title: "Alerts are not being delivered", detail: alerts.error };
  if (!ledger.connected) {
    yield { tone: "bad", title: "Redis is unreachable", detail: "this replica cannot see the others' streams" };
  }
}

function* routeProblems({ routes, lanes }) {
  const byName = new Map(lanes.map((lane) => [lane.name, lane]));
  for (const route of routes.filter((each) => each.kind === "lanes")) {
    const members = [...route.lanes, ...route.fallback].flatMap((name) => byName.get(name) ?? []);
    if (members.every((lane) => !["up", "loading"].includes(lane.state))) {
      const since = Math.max(0, ...members.map((lane) => lane.since));
      yield { tone: "bad", title: `Route ${route.name} has no lane`, detail: "its requests are refused", since };
    }
  }
}

function laneProblems(lane) {
  const { word, tone } = condition(lane);
  const problem = { tone, title: `${lane.name} is ${word}`, lane: lane.name };
  const [outage] = outages(lane);
  if (outage) return { ...problem, detail: outage.detail, since: outage.since };
  if (isSlow(lane)) {
    const detail = `${speed(lane.speed.decode)} tok/s alone, under a floor of ${floor(lane.floor)}`;
    return { ...problem, detail, since: lane.speed.slow_since };
  }
  const behind = lane.streams.filter(isBehind);
  if (!behind.length) return [];
  const slowest = speed(Math.min(...behind.map((stream) => stream.speed)));
  const beside = lane.outside_streams ? `, beside ${outside(lane.outside_streams)}` : "";
  return { ...problem, detail: `${count(behind.length, "stream")} under the floor, down to ${slowest} tok/s${beside}` };
}

function hostProblems({ name, agent, gpus }) {
  const problems = gpus.flatMap((gpu) => {
    const trouble = gpuTrouble(gpu);
    return trouble ? { ...trouble, title: `GPU ${gpu.index} on ${name} ${trouble.what}` } : [];
  });
  if (agent?.state !== "silent") return problems;
  return [{ tone: "warn", title: `The agent on ${name} is silent`, since: agent.since }, ...problems];
}

function sharedGpuProblems({ code, warning, lane, message }) {
  if (code !== "other_program" || !warning) return [];
  return { tone: "warn", title: `Another program loads the GPU of ${lane}`, detail: message, lane };
}

/** Paused work and batch work are meant to wait. */
function* queueProblems({ queue, time }) {
  const urgent = queue.filter((waiter) => !waiter.paused && waiter.priority !== "low");
  const long = urgent.filter((waiter) => waiter.waited >= LONG_WAIT).sort((a, b) => b.waited - a.waited);
  if (long.length) {
    const title = `${count(long.length, "request")} waiting over ${duration(LONG_WAIT)}`;
    yield { tone: "warn", title, detail: `${long[0].route}: ${cause(long[0].cause)}`, since: time - long[0].waited };
  }
}

/** A continued answer also sat through its change of lanes, which is no fault of the lane that finished it. */
function whereMissed({ lane, attempts }) {
  const resumed = attempts.findIndex((attempt) => attempt.continues && !attempt.resumes);
  return resumed > 0 ? `continued after ${attempts[resumed - 1].lane} failed` : `on ${lane}`;
}

function* requestProblems({ requests, time }) {
  const recent = requests.filter((record) => time - endOf(record) < RECENT);
  const kinds = [
    ["failed or timed out", (record) => record.status >= 500 || record.status === 429, failure],
    ["missed the floor", (record) => record.floor_kept === false && !record.below_floor, whereMissed],
  ];
  for (const [what, test, describe] of kinds) {
    const records = recent.filter(test);
    if (!records.length) continue;
    const detail = [...new Set(records.map(describe))].join(", ");
    const title = `${count(records.length, "recent request")} ${what}`;
    yield { tone: "warn", title, detail, since: endOf(records.at(-1)) };
  }
}
