// The jobs in the gateway's store. They are asked for apart from status, so that a slow database cannot hold up the page.

import { Denied, cancelJob, fetchJobs } from "./api.js";

const INTERVAL = 2000; // ms from one answer to the next question

export class JobList {
  jobs = [];
  failure = null; // why the last reading failed; `jobs` is then from an earlier one

  #redraw;
  #due = 0; // by this browser's steady clock; Infinity while a reading is in flight
  #readings = 0;

  constructor(redraw) {
    this.#redraw = redraw;
  }

  /** Called with each status, so that it rests whenever the page's polling does. */
  follow() {
    if (performance.now() >= this.#due && !document.hidden) this.#read();
  }

  async cancel(id) {
    const cancelled = await cancelJob(id);
    this.disown(); // a reading from before would bring the job back to life
    this.jobs = this.jobs.map((job) => (job.id === id ? cancelled : job));
  }

  /** Drops a reading in flight. */
  disown() {
    this.#readings++;
    this.#due = 0;
  }

  forget() {
    this.disown();
    this.jobs = [];
    this.failure = null;
  }

  async #read() {
    const mine = ++this.#readings;
    this.#due = Infinity;
    const answer = await fetchJobs().catch((error) => error);
    if (mine !== this.#readings) return;
    this.#due = performance.now() + INTERVAL;
    if (answer instanceof Denied) return; // the next status is denied too, and locks the page
    this.failure = answer instanceof Error ? answer.message : null;
    if (!this.failure) this.jobs = answer;
    this.#redraw();
  }
}
