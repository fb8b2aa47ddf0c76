// The admin API. Paths are relative to the page, so that it works behind a proxy's path prefix.

const STORED_KEY = "pacelane-key";
const TIMEOUT = 5000; // ms
const NOT_PACELANE = "Something other than Pacelane answers at this address.";

/** The gateway wants an admin key, and was given none or another. */
export class Denied extends Error {}

export const hasKey = () => sessionStorage.getItem(STORED_KEY) !== null;
export const keepKey = (key) => sessionStorage.setItem(STORED_KEY, key);
export const forgetKey = () => sessionStorage.removeItem(STORED_KEY);

export async function fetchStatus() {
  const status = await call("GET", "admin/status");
  if (!Array.isArray(status?.lanes)) throw new Error(NOT_PACELANE);
  return status;
}

export async function fetchJobs() {
  const answer = await call("GET", "admin/jobs");
  if (!Array.isArray(answer?.jobs)) throw new Error(NOT_PACELANE);
  return answer.jobs;
}

export const cancelJob = (id) => call("POST", `admin/jobs/${encodeURIComponent(id)}/cancel`);
export const fetchUsage = (by, since, only = []) =>
  call("GET", `admin/usage?${new URLSearchParams([["by", by], ["since", since], ...only])}`);
export const fetchOutages = async (since) => (await call("GET", `admin/outages?since=${since}`)).outages;
export const fetchRecords = (model, limit) => call("GET", `admin/requests?${new URLSearchParams({ model, limit })}`);
export const fetchUnfinished = (id) => call("GET", `admin/unfinished?${new URLSearchParams({ id })}`);
export const changeLane = (name, verb) => call("POST", `admin/lanes/${encodeURIComponent(name)}/${verb}`);

/** By the gateway's id, the reply's or the client's. Null if there is none. */
export async function fetchRecord(id) {
  if (id === "." || id === "..") return null; // a browser would read these as a step along the path
  try {
    return await call("GET", `admin/requests/${encodeURIComponent(id)}`);
  } catch (error) {
    if (error.cause === 404) return null;
    throw error;
  }
}

async function call(method, path) {
  const headers = hasKey() ? { authorization: `Bearer ${asBytes(sessionStorage.getItem(STORED_KEY))}` } : {};
  let response, text;
  try {
    response = await fetch(path, { method, headers, cache: "no-store", signal: AbortSignal.timeout(TIMEOUT) });
    text = await response.text();
  } catch (error) {
    throw new Error(error.name === "TypeError" ? "The connection failed." : `No answer in ${TIMEOUT / 1000} s.`);
  }
  const body = parse(text);
  if (response.ok) return body;
  // A gateway with no keys refuses a host name that it does not know, and no key would cure that.
  const Failure = [401, 403].includes(response.status) && body?.error?.code !== "origin_forbidden" ? Denied : Error;
  throw new Failure(body?.error?.message ?? `The answer was HTTP ${response.status}.`, { cause: response.status });
}

/** A header holds bytes, and `fetch` refuses a character that is not one. */
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}
