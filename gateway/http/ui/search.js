// Asks the gateway's history for what is in the filter, as an id and as a model, since the status has only 50 records.

import { fetchRecord, fetchRecords, fetchUnfinished } from "./api.js";

const TYPING = 200; // ms without a key before the gateway is asked
const REFRESH = 5000; // ms for which an answer stands
const MOST_RECORDS = 200;

export class Search {
  text = ""; // as typed: ids and models are matched exactly
  answer = null; // {records, unfinished, isId, more, incomplete, failure}, once there is one for this text
  #onChange;
  #timer;
  #question = null; // the one whose answer is awaited
  #answeredAt = 0;

  constructor(onChange) {
    this.#onChange = onChange;
  }

  change(text) {
    if (text === this.text) return;
    clearTimeout(this.#timer);
    this.text = text;
    this.answer = this.#question = null;
    if (text) this.#timer = setTimeout(() => this.#ask(), TYPING);
  }

  /** A request that was running may have ended, and a model may have had more. */
  refresh() {
    if (this.answer && !this.#question && Date.now() - this.#answeredAt > REFRESH) this.#ask();
  }

  async #ask() {
    const { text } = this;
    const question = Promise.all([fetchRecord(text), fetchRecords(text, MOST_RECORDS), fetchUnfinished(text)]);
    this.#question = question;
    const answer = await question.then(merged, (error) => ({ records: [], failure: error.message }));
    if (this.#question !== question) return;
    this.#question = null;
    this.answer = answer;
    this.#answeredAt = Date.now();
    this.#onChange();
  }
}

function merged([record, { requests, more, incomplete }, { unfinished }]) {
  const isId = Boolean(record || unfinished?.length);
  return { records: record ? [record, ...requests] : requests, unfinished, isId, more, incomplete };
}
