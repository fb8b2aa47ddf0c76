// One card for each lane: its state, its curve, and each running stream against its floor.

import { curve } from "./curve.js";
import { h } from "./dom.js";
import { duration, floor, joined, outside, percent, ranges, since, speed, whole } from "./format.js";
import { empty, heading, length, once, shortened, tag } from "./parts.js";
import { condition, isBehind, outages, streamsOn } from "./problems.js";

const LANES_SHOWN = 16;
const STREAMS_SHOWN = 32;

export function lanes(status, ui) {
  const matching = status.lanes.filter(ui.matchesLane);
  const urgent = (lane) => (lane.name === ui.revealed ? Infinity : (ui.urgencies.get(lane.name) ?? 0));
  const [shown, more] = shortened(ui, "lanes", matching, LANES_SHOWN, urgent);
  return [
    heading("Lanes", "Curves give each stream's tok/s by the number of streams; hollow points are estimates"),
    shown.length
      ? h(
          "div.lanes",
          shown.map((lane) => card(lane, status.time, ui)),
        )
      : empty("No lane matches."),
    more,
  ];
}

function card(lane, now, ui) {
  const { word, tone } = condition(lane);
  const stopped = outages(lane);
  const model = joined(lane.model, lane.quantization, lane.engine) || lane.url;
  const place = joined(placement(lane), lane.neighbours.length && `beside ${lane.neighbours.join(", ")}`);
  return h(
    "article.card.lane",
    { key: lane.name, class: tone, tabindex: -1, "aria-label": lane.name },
    h(
      "header",
      h("h3", { title: joined(lane.name, lane.url) }, lane.name),
      h("span.states", stopped.length ? stopped.map((outage) => tag(outage.tone, outage.word)) : tag(tone, word)),
      drainButton(lane, ui),
    ),
    h("p.line", { title: model }, model),
    h("p.line.quiet", { title: place }, place),
    curve(lane),
    h(
      "div.streams",
      h(
        "div",
        stopped.map((outage) => outageLine(outage, now)),
      ),
      lane.outside_streams > 0 && h("p.outside.warn", outside(lane.outside_streams)),
      streams(lane),
    ),
    facts(lane),
    lane.server_models > 1 && residency(lane),
  );
}

const outageLine = (outage, now) =>
  h("p.outage", { class: outage.tone }, h("b", `${outage.word} ${since(outage.since, now)}`), " ", outage.detail);

/** The button turns into its opposite, so one gesture must press it only once. A second Enter finds the card. */
function drainButton(lane, ui) {
  const verb = lane.state === "drained" ? "Resume" : "Drain";
  const press = once(({ detail: clicks, target }) => {
    if (!clicks) target.closest(".lane").focus({ preventScroll: true });
    ui.changeLane(lane.name, verb.toLowerCase());
  });
  return h("button", { "aria-label": `${verb} ${lane.name}`, ...press }, verb);
}

function placement({ host, gpus }) {
  if (gpus === null) return host;
  return gpus.length ? `${host} GPU ${ranges(gpus)}` : `${host} CPU`;
}

function streams(lane) {
  const all = lane.streams.toSorted((a, b) => isBehind(b) - isBehind(a));
  if (!all.length) {
    const isIdle = lane.state === "up" && !streamsOn(lane);
    return isIdle && empty(lane.loaded ? "No streams" : "No streams; the model is not loaded");
  }
  const top = 1.05 * Math.max(lane.speed.decode ?? 0, ...all.flatMap((stream) => [stream.speed ?? 0, stream.floor]));
  return h(
    "ul",
    { "aria-label": `Streams on ${lane.name}` },
    all.slice(0, STREAMS_SHOWN).map((stream) => streamRow(stream, top)),
    all.length > STREAMS_SHOWN && h("li.quiet", `and ${whole(all.length - STREAMS_SHOWN)} more`),
  );
}

function streamTone(stream) {
  if (isBehind(stream)) return "bad";
  return stream.priority === "low" ? "info" : "good";
}

function standing({ floor, defended, reserve }) {
  if (!floor) return null;
  if (!defended) return "its floor is out of reach, and is no longer defended";
  return reserve < 0 ? `${duration(-reserve)} behind its floor` : `${duration(reserve)} ahead of its floor`;
}

function streamRow(stream, top) {
  const title = joined(
    stream.id,
    stream.key && `key ${stream.key}`,
    stream.priority !== "normal" && `${stream.priority} priority`,
    stream.sliced && "read in slices",
    `${whole(stream.tokens)} tokens`,
    `running for ${duration(stream.age)}`,
    stream.predicted_speed && `predicted ${speed(stream.predicted_speed)} tok/s`,
    standing(stream),
  );
  const style = { "--speed": length(stream.speed / top), "--floor": length(stream.floor / top) };
  return h(
    "li.stream",
    { key: stream.id, class: streamTone(stream), title },
    h("span.line", stream.route),
    h("span.track", { style, class: stream.floor > 0 && "floored" }),
    h(
      "span.number",
      stream.tokens ? h("b", speed(stream.speed)) : h("span.quiet", "reading"),
      stream.floor > 0 &&
        stream.tokens > 0 &&
        h("span.quiet", ` ${isBehind(stream) ? "<" : "/"} ${floor(stream.floor)}`),
    ),
  );
}

const fact = (name, value, title) => h("div", { title }, h("dt", name), h("dd", value));

function facts(lane) {
  const { slots, limit, speed: known, experts, joules_per_token: joules, paused, pause_price: price } = lane;
  const source = `tok/s; ${known.source}, ${whole(known.samples)} samples`;
  return h(
    "dl.facts",
    fact("Slots", `${streamsOn(lane)}/${whole(slots)}`, limit && `Limited to ${limit.streams} by ${limit.message}`),
    fact(known.source === "declared" ? "Declared" : "Alone", speed(known.decode), source),
    fact("Prefill", whole(known.prefill), "tok/s"),
    paused > 0 && fact("Paused", whole(paused), `A pause here loses ${percent(price)} of the work done`),
    experts && fact("Experts", percent(experts.touched), "Touched by the batch"),
    joules !== null && fact("J/token", joules.toFixed(1)),
  );
}

/** For a lane whose server has other models, which may take its place. */
function residency({ loaded, loads, load_seconds: seconds, max_loaded: room, server_models: models }) {
  const kept = room === null ? whole(room) : `${whole(Math.min(room, models))} of ${whole(models)}`;
  return h(
    "dl.facts",
    fact("Model", loaded ? tag("good", "loaded") : "not loaded"),
    fact("Loads", whole(loads), "Since the gateway started, whoever caused them"),
    fact("Load time", duration(seconds), "As measured"),
    fact("Room", kept, "Models that its server keeps loaded"),
  );
}
