// Each job: how far it has got, when it will end, and why it waits.

import { jobState } from "./codes.js";
import { h } from "./dom.js";
import { clock, count, joined, percent, whole, wholeDuration } from "./format.js";
import { empty, heading, length, once, shortened, tag } from "./parts.js";

const ENDED_SHOWN = 2;
const MOST_SHOWN = 8;
const MODELS_SHOWN = 3;

const hasEnded = (job) => ["completed", "cancelled", "expired", "failed"].includes(job.status);
const canCancel = (job) => ["validating", "in_progress"].includes(job.status);
const state = (job) => (job.waiting_for ? ["warn", "waiting"] : jobState(job.status));
const linesRun = ({ request_counts: lines }) => lines.completed + lines.failed;

export function jobs(status, ui) {
  const { jobs: all, failure } = ui.jobList;
  if (!all.length && !failure) return null;
  const unfinished = (list) => list.filter((job) => !hasEnded(job)).length;
  const matching = all.filter((job) => ui.matches(job.id, job.key, state(job)[1], ...job.models));
  const [shown, more] = shortened(ui, "jobs", matching, Math.min(unfinished(matching) + ENDED_SHOWN, MOST_SHOWN));
  return [
    heading("Jobs", unfinished(all) ? `${whole(unfinished(all))} unfinished` : ""),
    failure && h("p.remark.warn", `Could not read the jobs. ${failure}`, all.length > 0 && " These are out of date."),
    h("ul.jobs", shown.map((job) => item(job, status.time, ui))),
    all.length > 0 && !matching.length && empty("No job matches."),
    more,
  ];
}

function item(job, now, ui) {
  const [tone, word] = state(job);
  const cancel = once(() => ui.cancelJob(job));
  const remark = job.waiting_for ?? firstError(job);
  return h(
    "li.job",
    { key: job.id, class: tone, "aria-label": job.id },
    h(
      "div.whose",
      h("div.row", h("b.line", { title: job.models.join(", ") }, models(job)), tag(tone, word)),
      h("p.line.quiet", { title: joined(job.key, job.id) }, job.key && [h("bdi", job.key), " · "], job.id),
    ),
    progress(job),
    h("dl", ending(job, now), saved(job)),
    canCancel(job) && h("button", { "aria-label": `Cancel ${job.id}`, ...cancel }, "Cancel"),
    remark && h("p.remark", remark),
  );
}

/** They are not known until the file has been checked. */
function models({ models: names, endpoint }) {
  const unlisted = names.length - MODELS_SHOWN;
  return (names.slice(0, MODELS_SHOWN).join(", ") || endpoint) + (unlisted > 0 ? ` and ${whole(unlisted)} more` : "");
}

function firstError({ errors }) {
  const [first, ...others] = errors?.data ?? [];
  if (!first) return null;
  return joined(first.line && `Line ${first.line}`, first.message, others.length && count(others.length, "more error"));
}

function progress(job) {
  const { total, failed } = job.request_counts;
  if (!total) return h("div.progress");
  const run = linesRun(job);
  const range = { role: "progressbar", "aria-label": "Lines run", "aria-valuemax": total, "aria-valuenow": run };
  return h(
    "div.progress",
    h(
      "p.row",
      h("span", `${whole(run)} of ${count(total, "line")}`),
      failed > 0 && tag("bad", `${whole(failed)} failed`),
      h("b.number", `${Math.floor((100 * run) / total)}%`), // rounded down, so that 100% means every line
    ),
    h("div.gauge", { ...range, style: { "--part": length(run / total) } }),
  );
}

const fact = (name, value, note) => h("div", h("dt.quiet", name), h("dd", h("b", value), " ", h("span.quiet", note)));

function ending(job, now) {
  if (hasEnded(job)) {
    const ended = job[`${job.status}_at`];
    return fact("Ended", clock(ended, now), `after ${wholeDuration(ended - job.created_at)}`);
  }
  const estimate = job.estimated_completion_at;
  if (!estimate) return fact("Finishes", null, "not known yet");
  return fact("Finishes", clock(estimate, now), estimate > now ? `in about ${wholeDuration(estimate - now)}` : "soon");
}

function saved({ usage }) {
  const tokens = usage?.input_tokens_details.cached_tokens ?? 0;
  return fact("Tokens saved", whole(tokens), tokens > 0 && `(${percent(tokens / usage.input_tokens)} of input)`);
}

/** What to ask before a job is cancelled. */
export function cancellation(job) {
  const { total } = job.request_counts;
  const lost = total ? `The ${count(total - linesRun(job), "line")} still to run` : "Its lines";
  return {
    title: "Cancel this job?",
    subject: joined(job.key, models(job), job.id),
    consequence: `${lost} will be dropped. Its results so far are kept. This cannot be undone.`,
    no: "Keep it",
    yes: "Cancel the job",
  };
}
