// Hosts, their NVLink boards and GPUs, with each lane drawn under the GPUs that it runs on.

import { h } from "./dom.js";
import { count, gibibytes, joined, percent, ranges, runs, since, whole } from "./format.js";
import { empty, heading, length, shortened, tag } from "./parts.js";
import { condition, gpuTrouble, severity, streamsOn, urgency } from "./problems.js";

const HOSTS_SHOWN = 4;
const WIDEST = 8; // GPUs in a row
const LANES_SHOWN = 24; // per host, of those that are on no GPU

export function hardware(status, ui) {
  const lanesOf = Map.groupBy(status.lanes, (lane) => lane.host);
  const hosts = status.hosts
    .map((host) => ({ ...host, lanes: lanesOf.get(host.name) ?? [] }))
    .filter((host) => ui.matches(host.name) || host.lanes.some(ui.matchesLane));
  const urgent = (host) =>
    Math.max(isSilent(host), ...host.lanes.map(urgency), ...host.gpus.map(gpuTrouble).map(severity));
  const [shown, more] = shortened(ui, "hosts", hosts, HOSTS_SHOWN, urgent);
  return [
    heading("Hardware", "Each lane sits under its GPUs, with its number of streams"),
    hosts.length
      ? h(
          "div.hosts",
          shown.map((host) => hostView(host, status.time, ui)),
        )
      : empty("No host matches."),
    more,
  ];
}

const isSilent = (host) => host.agent?.state === "silent";

function hostView(host, now, ui) {
  // With no inventory and no agent, a GPU is known only because a lane or a board names it.
  const named = [...host.nvlink.flat(), ...host.lanes.flatMap((lane) => lane.gpus ?? [])];
  const gpus = new Map([...named.map((index) => ({ index })), ...host.gpus].map((gpu) => [gpu.index, gpu]));
  const loose = [...gpus.keys()].filter((index) => !host.nvlink.flat().includes(index));
  const boards = (title, indices) =>
    rows(indices).map((row) =>
      board(
        title,
        row.map((index) => gpus.get(index)),
        host.lanes,
        ui,
      ),
    );
  const power = host.gpus.reduce((sum, gpu) => sum + (gpu.power ?? 0), 0);
  return h(
    "div.host",
    { key: host.name },
    h(
      "div.heading",
      h("h3", host.name),
      h("p.quiet", joined(inventory(host.gpus), power && `${whole(power)} W`)),
      isSilent(host) && tag("warn", `agent silent ${since(host.agent.since, now)}`),
    ),
    h(
      "div.boards",
      host.nvlink.map((indices) => boards("NVLink", indices)),
      boards(host.nvlink.length ? "Not on NVLink" : "GPUs", loose),
      shelf("CPU", host, (lane) => lane.gpus?.length === 0, ui),
      shelf("GPUs not declared", host, (lane) => lane.gpus === null, ui),
    ),
  );
}

function rows(indices) {
  const sorted = indices.toSorted((a, b) => a - b);
  return [...Map.groupBy(sorted, (_, position) => Math.floor(position / WIDEST)).values()];
}

function inventory(gpus) {
  const byName = Map.groupBy(
    gpus.filter((gpu) => gpu.name),
    (gpu) => gpu.name,
  );
  return [...byName].map(([name, cards]) => `${cards.length} × ${name}`).join(", ");
}

function board(title, gpus, lanes, ui) {
  const indices = gpus.map((gpu) => gpu.index);
  const chips = lanes.flatMap((lane) => {
    const columns = (lane.gpus ?? []).map((index) => indices.indexOf(index) + 1).filter(Boolean);
    return runs(columns).map(([first, last]) => chip(lane, ui, first, last));
  });
  return h(
    "div.board",
    { class: title === "NVLink" && "linked", style: { "--columns": gpus.length } },
    h("h4", title),
    h("div.sockets", gpus.map(gpuView), chips),
  );
}

function shelf(title, host, belongs, ui) {
  const lanes = host.lanes.filter((lane) => belongs(lane) && ui.matchesLane(lane));
  const [shown, more] = shortened(ui, `lanes of ${host.name} (${title})`, lanes, LANES_SHOWN, urgency);
  return (
    lanes.length > 0 &&
    h(
      "div.board.shelf",
      h("h4", title),
      h(
        "div.sockets",
        shown.map((lane) => chip(lane, ui)),
      ),
      more,
    )
  );
}

function gpuView(gpu) {
  const trouble = gpuTrouble(gpu);
  const has = (field) => gpu[field] !== null && gpu[field] !== undefined;
  const memory = has("memory_used") && `${gibibytes(gpu.memory_used)} of ${gibibytes(gpu.memory_total)} GiB`;
  const busy = has("utilization") && percent(gpu.utilization);
  const heat = has("temperature") && `${whole(gpu.temperature)} °C`;
  const title = joined(
    `GPU ${gpu.index}`,
    gpu.name,
    busy && `${busy} busy`,
    memory,
    heat,
    has("power") && `${whole(gpu.power)} W`,
    trouble?.what,
    trouble?.detail,
  );
  const style = { "--busy": length(gpu.utilization), "--used": length(gpu.memory_used / gpu.memory_total) };
  return h(
    "div.gpu",
    { class: trouble?.tone, style, title, role: "img", "aria-label": title },
    h("b", gpu.index, trouble && " !"),
    h("span", busy),
    h("span.quiet", heat),
    memory && h("i.memory"),
  );
}

function chip(lane, ui, first, last) {
  const { word, tone } = condition(lane);
  const title = joined(
    lane.name,
    word,
    count(streamsOn(lane), "stream"),
    lane.gpus?.length && `GPU ${ranges(lane.gpus)}`,
  );
  const style = { "grid-column": first && `${first} / ${last + 1}` };
  const props = { key: `${first} ${lane.name}`, class: tone, style, title, "aria-label": title };
  return h(
    "button.chip",
    { ...props, onclick: () => ui.reveal(lane.name) },
    h("b", lane.name),
    h("span", urgency(lane) ? word : streamsOn(lane)),
  );
}
