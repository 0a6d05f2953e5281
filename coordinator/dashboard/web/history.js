// A job's events, sorted into what the page shows.

export class History {
  sequence = 0;
  /** By step. Steps that a later attempt repeats are dropped. */
  steps = [];
  /** Every event but steps and samples, oldest first. */
  notes = [];
  samples = [];
  layoutChanges = [];

  add(event) {
    this.sequence = Number(event.sequence);
    if (event.step) {
      const step = Number(event.step.step);
      this.#rewindTo(step - 1);
      this.steps.push({ ...event.step, step });
    } else if (event.sample) {
      this.samples.push(event);
    } else {
      if (event.started) this.#rewindTo(Number(event.started.resumed_step));
      if (event.layout_change) {
        this.layoutChanges.push({ ...event.layout_change, attempt: event.attempt });
      }
      this.notes.push(event);
    }
  }

  #rewindTo(step) {
    while (this.steps.at(-1)?.step > step) this.steps.pop();
  }

  /** The first step that ran sparse, if any has. */
  sparseFrom() {
    return this.steps.find((step) => step.stage === "STAGE_SPARSE")?.step;
  }

  /** The last step before a dense finish; Infinity while the job is sparse. */
  sparseUntil() {
    const last = this.steps.findLast((step) => step.stage === "STAGE_SPARSE");
    return last === this.steps.at(-1) ? Infinity : last?.step;
  }

  /** The steps on which another layout came into use. */
  layoutSwitches() {
    return this.steps
      .filter((step, i) => i > 0 && step.layout_version !== this.steps[i - 1].layout_version)
      .map((step) => step.step);
  }
}
