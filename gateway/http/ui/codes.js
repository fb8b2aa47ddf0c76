// Words for the gateway's codes. A test fails if the gateway gains one that is not here.

export const CAUSES = {
  unsupported: "Not supported",
  context: "Prompt too long",
  too_slow: "Too slow for the floor",
  failed: "Lane failed",
  down: "Lane down",
  resting: "Lane resting",
  drained: "Lane drained",
  loading: "Model loading",
  slots: "No free slot",
  exclusive: "Exclusive partner running",
  context_pool: "Context pool full",
  sparsity: "Too many experts touched",
  unmeasured: "Speed not measured yet",
  speed: "A floor would break",
  stall: "Prefill would stall a stream",
  held: "Behind an earlier request",
  key_limit: "Key at its limit",
  cache: "Waiting for a cached lane",
  residency: "Another model is loaded",
  pausing: "Other work is being paused",
  not_chosen: "Another lane was better",
};

export const PAUSE_CAUSES = {
  priority: "for more urgent work",
  start: "for a start target",
  floor: "to keep a floor",
};

export const MISS_CAUSES = {
  evicted: "the lane's cache no longer had them",
  busy: "another request was using the slot that had them",
  moved: "another lane had them",
};

/** Each has a tone and a word. */
export const JOB_STATES = {
  validating: ["info", "checking"],
  in_progress: ["good", "running"],
  completed: ["idle", "completed"],
  cancelled: ["idle", "cancelled"],
  expired: ["warn", "expired"],
  failed: ["bad", "failed"],
};

/** Any other outcome of an attempt is a fault, and comes in words. */
export const OUTCOMES = { ok: "finished", cancelled: "cancelled", paused: "paused" };

export const ERRORS = {
  alert_undelivered: "alert not delivered",
  alerts_disabled: "alerts are off",
  client_left: "client left",
  client_too_slow: "client stopped reading",
  context_length_exceeded: "prompt too long",
  file_in_use: "file in use",
  floor_unreachable: "no lane fast enough",
  history_unavailable: "history unreadable",
  internal_error: "fault in the gateway",
  invalid_api_key: "key not valid",
  invalid_request: "request not valid",
  job_ended: "job has ended",
  jobs_disabled: "jobs are off",
  lane_failed: "lane failed",
  lane_not_found: "no such lane",
  lane_timeout: "lane timed out",
  method_not_allowed: "method not allowed",
  model_not_found: "no such model",
  no_lane_available: "no lane available",
  not_found: "not found",
  not_managed: "models are not managed here",
  origin_forbidden: "web page not allowed",
  queue_full: "queue full",
  queue_timeout: "waited too long",
  quota_exceeded: "quota spent",
  request_not_found: "no such request",
  request_too_large: "request too large",
  route_forbidden: "route not allowed",
  shutting_down: "gateway stopping",
  start_unreachable: "would start late",
  step_rejected: "a step failed its check",
  storage_limit: "storage limit reached",
  store_full: "store of jobs full",
  store_unavailable: "store of jobs away",
  upload_timeout: "upload stalled",
};

/** For a code from a replica of a later release. */
const spelt = (code) => code.replaceAll("_", " ");

export const cause = (code) => (code ? (CAUSES[code] ?? spelt(code)) : "Waiting for a lane");
export const pauseCause = (code) => PAUSE_CAUSES[code] ?? `for ${spelt(code)}`;
export const jobState = (code) => JOB_STATES[code] ?? ["idle", spelt(code)];
export const failure = ({ error, status }) => (error ? (ERRORS[error] ?? spelt(error)) : `HTTP ${status}`);

export function outcome(attempt) {
  if (attempt.pause_cause) return `paused ${pauseCause(attempt.pause_cause)}`;
  return OUTCOMES[attempt.outcome] ?? attempt.outcome;
}

export function missCause({ cause, message }) {
  if (cause !== "changed") return MISS_CAUSES[cause] ?? spelt(cause);
  return `the client changed ${message === null ? "the beginning of its prompt" : `the message at index ${message}`}`;
}

/** A paused request also waits for room, but it is the pause that made it wait. */
export function whyItWaited({ attempts, wait_cause: code }) {
  const paused = attempts.findLast((attempt) => attempt.pause_cause);
  return paused ? `Paused ${pauseCause(paused.pause_cause)}` : code && cause(code);
}

/** A request by its route and key, or by its id once the status no longer lists it. */
export function requestNamed(id, { lanes, queue, requests }) {
  const found = [...lanes.flatMap((lane) => lane.streams), ...queue, ...requests].find((each) => each.id === id);
  return found ? `a request on ${found.route}${found.key ? ` (key ${found.key})` : ""}` : id;
}

/** "for" whom or what a waiter was paused, if that is known. */
export function pausedFor({ paused }, status) {
  return paused.for ? `for ${requestNamed(paused.for, status)}` : paused.cause && pauseCause(paused.cause);
}
