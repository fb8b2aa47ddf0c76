// A lane's learned curve: the speed of each stream by the number of streams, with the floor across it.

import { h } from "./dom.js";
import { count, floor, speed, whole } from "./format.js";
import { streamsOn } from "./problems.js";

const [WIDTH, HEIGHT] = [300, 104];
const [LEFT, RIGHT, TOP, BOTTOM] = [16, 284, 16, 86];
const LABELS = 8; // points that have room for their numbers

export function curve(lane) {
  const points = lane.curve;
  if (!points.length) return h("p.empty.curve", "No speed is known yet.");
  const fastest = Math.max(lane.floor ?? 0, ...points.map((point) => point.speed));
  const y = (value) => Math.round(BOTTOM - ((BOTTOM - TOP) * value) / fastest);
  // Evenly spaced, since a lane with hundreds of slots reports only some of its batch sizes.
  const x = (i) => Math.round(points.length > 1 ? LEFT + ((RIGHT - LEFT) * i) / (points.length - 1) : WIDTH / 2);
  const path = (some) => some.map((point, i) => `${x(i)},${y(point.speed)}`).join(" ");
  const measured = points.slice(0, points.findLastIndex((point) => point.measured) + 1);
  const running = streamsOn(lane) ? points.findIndex((point) => point.streams >= streamsOn(lane)) : -1;
  const every = Math.ceil(points.length / LABELS);
  const mark = (point, i) =>
    h(
      "g",
      { class: `${point.measured ? "measured" : "estimated"} ${point.speed < lane.floor ? "under" : ""}` },
      i === running && h("circle.now", { cx: x(i), cy: y(point.speed), r: 8 }),
      h("circle", { cx: x(i), cy: y(point.speed), r: every > 2 ? 1.5 : 3 }),
      i % every === 0 && [
        h("text.value", { x: x(i), y: y(point.speed) - 7 }, whole(Math.floor(point.speed + 1e-6))),
        h("text", { x: x(i), y: HEIGHT - 4 }, point.streams),
      ],
    );
  return h(
    "svg.curve",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": describe(lane) },
    lane.floor > 0 &&
      h(
        "g.floor",
        h("rect", { x: 0, y: y(lane.floor), width: WIDTH, height: BOTTOM - y(lane.floor) }),
        h("line", { x1: 0, x2: WIDTH, y1: y(lane.floor), y2: y(lane.floor) }),
        h("text", { x: 5, y: Math.min(y(lane.floor) + 13, BOTTOM - 2) }, `floor ${floor(lane.floor)}`),
      ),
    h("line.axis", { x1: 0, x2: WIDTH, y1: BOTTOM, y2: BOTTOM }),
    h("polyline.estimated", { points: path(points) }),
    h("polyline", { points: path(measured) }),
    points.map(mark),
  );
}

function describe(lane) {
  const point = (each) => `${each.measured ? "" : "about "}${speed(each.speed)} with ${count(each.streams, "stream")}`;
  return `Tokens a second: ${lane.curve.map(point).join(", ")}.${lane.floor ? ` Floor ${floor(lane.floor)}.` : ""}`;
}
