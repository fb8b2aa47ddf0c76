// Polls the gateway, holds the page's state, and draws every section from the two.

import { Denied, changeLane, fetchStatus, forgetKey, hasKey, keepKey } from "./api.js";
import { confirmed, withdraw } from "./confirm.js";
import { render } from "./dom.js";
import { controls, notices } from "./frame.js";
import { hardware } from "./hardware.js";
import { JobList } from "./joblist.js";
import { cancellation, jobs } from "./jobs.js";
import { lanes } from "./lanes.js";
import { outages } from "./outages.js";
import { headline, overview, remember } from "./overview.js";
import { Past } from "./past.js";
import { condition, findProblems, urgency } from "./problems.js";
import { queue } from "./queue.js";
import { matchingRecords, requests } from "./requests.js";
import { Search } from "./search.js";
import { about, findings, routes } from "./setup.js";
import { usage } from "./usage.js";

const INTERVAL = 1000; // ms from one answer to the next question
const HIDDEN_INTERVAL = 10_000; // a hidden tab shows only its title
const STORED_THEME = "pacelane-theme";
const SECTIONS = { overview, hardware, queue, jobs, lanes, requests, usage, outages, routes, findings, about };

const element = (id) => document.getElementById(id);
let status = null;
let timer;
let polls = 0;
let pointer = "mouse"; // the kind that was last used

/** What a finger last touched goes on counting as hovered, long after it has left. */
const pointedAt = (selector) => (pointer === "touch" ? null : document.querySelector(`${selector}:hover`));

const ui = {
  filter: "",
  still: false,
  locked: false,
  outage: null, // {since, message} while the gateway does not answer
  failure: null, // why a drain, resume or cancellation failed
  problems: [],
  history: [],
  past: new Past(update),
  jobList: new JobList(update),
  search: new Search(update),
  expanded: new Set(), // long lists that are shown in full
  revealed: null, // the lane that was last jumped to
  urgencies: new Map(), // by lane name; they order the cards, and so stay while the pointer is over those
  openRequest: null,
  requests: [], // the records on show
  requestsAreFinal: false, // false while the history's answer to the filter is still to come
  holding: false, // whether those are being read, and so are not replaced

  matches: (...names) => !ui.filter || names.some((name) => name?.toLowerCase().includes(ui.filter)),
  matchesLane: (lane) => ui.matches(lane.name, lane.host, lane.model, condition(lane).word, ...lane.routes),
  open: (id) => update({ openRequest: id }),
  dismiss: () => update({ failure: null }),
  signOut: () => lock(""),

  toggle(list) {
    if (!ui.expanded.delete(list)) ui.expanded.add(list);
    update();
  },
  toggleStill() {
    update({ still: !ui.still });
    if (!ui.still) return poll();
    stopPolling();
    ui.jobList.disown();
  },
  setFilter(text) {
    element("filter").value = text;
    applyFilter();
  },
  reveal(name) {
    ui.revealed = name;
    ui.setFilter("");
    [...document.querySelectorAll(".lane")].find((card) => card.ariaLabel === name)?.focus();
  },
  changeLane: (name, verb) => attempt(`${verb} ${name}`, changeLane(name, verb)),
  async cancelJob(job) {
    if (await confirmed(cancellation(job))) attempt(`cancel ${job.id}`, ui.jobList.cancel(job.id));
  },
  switchTheme() {
    const { dataset } = document.documentElement;
    const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    dataset.theme = dark ? "light" : "dark";
    localStorage.setItem(STORED_THEME, dataset.theme);
  },
};

async function attempt(what, change) {
  try {
    await change;
    update({ failure: null });
  } catch (error) {
    update({ failure: `Could not ${what}. ${error.message}` });
  }
  poll();
}

function update(changes) {
  Object.assign(ui, changes);
  if (!pointedAt(".lanes")) {
    ui.urgencies = new Map(status?.lanes.map((lane) => [lane.name, urgency(lane)]));
  }
  keepingInPlace(pointedAt(".lane"), draw);
}

/** The sections above the cards grow and shrink, which would put another lane's button under the pointer. */
function keepingInPlace(card, change) {
  const before = card?.getBoundingClientRect().top;
  change();
  if (card?.isConnected) scrollBy(0, card.getBoundingClientRect().top - before);
}

function draw() {
  const hasFocus = element("requests").querySelector("table :focus-visible");
  const isRead = Boolean(ui.openRequest || hasFocus || pointedAt("#requests table"));
  ui.holding = isRead && ui.requests.length > 0 && ui.requestsAreFinal;
  if (!ui.holding) ui.requests = status ? matchingRecords(status, ui) : [];
  ui.requestsAreFinal = !ui.filter || ui.search.answer !== null;
  element("sign-in").hidden = !ui.locked;
  element("board").hidden = !status;
  element("board").classList.toggle("stale", Boolean(ui.outage));
  bringToSight(Boolean(ui.search.answer?.isId));
  for (const [id, view] of Object.entries({ controls, notices })) render(element(id), view(status, ui));
  for (const [id, view] of Object.entries(SECTIONS)) render(element(id), status && view(status, ui));
  const summary = ui.outage ? "The gateway is unreachable" : status && headline(ui.problems);
  document.title = summary ? `${summary} · Pacelane` : "Pacelane";
  render(element("announcement"), summary);
}

/** A request that is found by its id goes above the other sections, which have nothing on it. */
function bringToSight(isFound) {
  const wasFound = element("board").classList.contains("found");
  element("board").classList.toggle("found", isFound);
  if (isFound && !wasFound) scrollTo(0, 0);
}

function applyFilter() {
  const text = element("filter").value.trim();
  ui.search.change(text);
  ui.past.narrow(text.toLowerCase());
  update({ filter: text.toLowerCase(), openRequest: null, requests: [] });
}

/** Also disowns a question in flight, whose answer may be older than what follows. */
function stopPolling() {
  clearTimeout(timer);
  return ++polls;
}

async function poll() {
  const mine = stopPolling();
  const answer = await fetchStatus().catch((error) => error);
  if (mine !== polls) return;
  if (answer instanceof Denied) return lock(hasKey() ? answer.message : "");
  if (!ui.still) timer = setTimeout(poll, document.hidden ? HIDDEN_INTERVAL : INTERVAL);
  if (answer instanceof Error) {
    return update({ outage: { since: ui.outage?.since ?? Date.now() / 1000, message: answer.message } });
  }
  status = answer;
  remember(ui.history, status);
  ui.past.follow(status);
  ui.jobList.follow();
  ui.search.refresh();
  update({ outage: null, locked: false, problems: findProblems(status) });
}

function lock(message) {
  stopPolling();
  forgetKey();
  ui.past.forget();
  ui.jobList.forget();
  withdraw();
  status = null;
  ui.setFilter("");
  update({ locked: true, still: false, outage: null, openRequest: null, history: [] });
  element("key-error").textContent = message;
  element("key").focus();
}

element("sign-in").onsubmit = (event) => {
  event.preventDefault();
  keepKey(element("key").value.trim());
  element("key").value = "";
  poll();
};
element("filter").oninput = applyFilter;
document.onkeydown = (event) => {
  if (event.key === "Escape") update({ openRequest: null, failure: null });
  if (event.key !== "/" || event.target.matches("input") || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  element("filter").focus();
};
document.onpointerdown = document.onpointermove = (event) => {
  pointer = event.pointerType;
};
document.onvisibilitychange = () => {
  if (!document.hidden && !ui.still && !ui.locked) poll();
};

document.documentElement.dataset.theme = localStorage.getItem(STORED_THEME) ?? "";
update();
poll();
