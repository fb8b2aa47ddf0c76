// Numbers and times in words. What the gateway does not know is null, and is shown as a dash.

const UNKNOWN = "–";
const DAY = 86400;
const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });

const known = (format) => (value) => (value === null || value === undefined ? UNKNOWN : format(value));

export const whole = known((value) => WHOLE.format(value));
export const percent = known((share) => `${Math.round(share * 100)}%`);
export const gibibytes = known((bytes) => (bytes / 2 ** 30).toFixed(0));
export const floor = (value) => (value ? String(Number(value.toFixed(2))) : UNKNOWN);
export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
export const outside = (streams) => `${count(streams, "stream")} from outside the gateway`;
export const endOf = (record) => record.time + record.seconds;
export const joined = (...parts) => parts.filter(Boolean).join(" · ");

/** Rounded down, so that a speed just under its floor never reads as the floor. */
export const speed = known((value) => (value < 100 ? (Math.floor(value * 10 + 1e-6) / 10).toFixed(1) : whole(value)));

export const duration = known((value) => {
  const seconds = Math.max(value, 0);
  const units = (size) => Math.floor(seconds / size);
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 9.95) return `${seconds.toFixed(1)} s`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 3600) return `${units(60)} min`;
  if (seconds < 2 * DAY) return `${units(3600)} h ${units(60) % 60} min`;
  return `${units(DAY)} days`;
});

/** In the browser's time zone, with the date unless it is the same as that of `now`. */
export function clock(time, now = time) {
  const date = new Date(time * 1000);
  const sameDay = date.toDateString() === new Date(now * 1000).toDateString();
  const day = sameDay ? "" : `${date.toLocaleDateString("en-GB", { day: "numeric", month: "short" })} `;
  return day + date.toLocaleTimeString("en-GB");
}

/** With no fraction of a second. */
export function wholeDuration(value) {
  const seconds = Math.max(Math.round(value), 0);
  return seconds < 10 ? `${seconds} s` : duration(seconds);
}

export const since = (time, now) => `since ${clock(time, now)} (${wholeDuration(now - time)})`;

/** Runs of consecutive numbers, as [first, last]. */
export function runs(numbers) {
  const found = [];
  for (const number of [...numbers].sort((a, b) => a - b)) {
    if (found.at(-1)?.[1] === number - 1) found.at(-1)[1] = number;
    else found.push([number, number]);
  }
  return found;
}

export const ranges = (numbers) =>
  runs(numbers)
    .map(([a, b]) => (a === b ? a : `${a}–${b}`))
    .join(", ");
