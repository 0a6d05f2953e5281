// Workers, their devices, and the jobs that run on them or wait for them.

import { get } from "./api.js";
import { badge, element, empty, figure, hint, meter, show, stamp, table } from "./dom.js";
import * as format from "./format.js";

const link = (jobId, text) => element("a", { href: `#/jobs/${jobId}` }, text);
const stepOf = (job) => job.last_step?.step ?? 0;
const stepsOf = (job) => `${format.count(stepOf(job))} / ${format.count(job.spec.steps)}`;

const JOB = ["Job", (job) => link(job.job_id, format.jobName(job)), "wrap"];
const STATE = ["State", (job) => badge(format.word(job.state))];
const RANKS = ["Ranks", (job) => format.count(job.placements.length || job.spec.parallel.ranks)];
const STEP = ["Step", stepsOf];
const LOSS = ["Loss", (job) => format.fixed(job.last_step?.loss, 4)];
const WHY = ["Why", (job) => job.state_reason, "wrap"];

const RUNNING = [
  JOB, STATE, RANKS, STEP,
  ["Progress", (job) => meter(stepsOf(job), [stepOf(job) / job.spec.steps])],
  LOSS,
  ["Density", (job) => format.percent(job.last_step?.density, 1)],
  ["Time left", (job) => format.duration(job.seconds_left)],
];
const WAITING = [
  JOB, STATE, RANKS,
  ["Priority", (job) => format.count(job.spec.scheduling.priority)],
  ["Submitted", (job) => format.moment(job.create_time)],
  WHY,
];
const ENDED = [JOB, STATE, STEP, LOSS, ["Ended", (job) => format.moment(job.end_time)], WHY];

function slotView(slot, worker, jobs) {
  const holder = jobs.find((job) => job.job_id === slot.job_id);
  const idle = format.word(worker.state) === "ready" ? "free" : "unavailable";
  const use = holder ? link(holder.job_id, format.jobName(holder)) : slot.job_id || idle;
  const view = element("div", { class: "slot" }, hint(slot.device_name), element("p", {}, use));
  if (slot.utilization !== undefined) {
    const text =
      `${format.percent(slot.utilization)} busy, ${format.gibibytes(slot.memory_used_bytes)} ` +
      `of ${format.gibibytes(slot.memory_bytes)}`;
    view.append(meter(text, [slot.utilization]), hint(text));
  }
  return view;
}

function workerView(worker, jobs) {
  const title = [element("h3", {}, worker.worker_id), badge(format.word(worker.state))];
  return element(
    "div",
    { class: "worker" },
    element("div", { class: "heading" }, title),
    hint(worker.address),
    worker.slots.map((slot) => slotView(slot, worker, jobs)),
  );
}

function deviceFigures(workers) {
  const slots = workers.filter((each) => format.word(each.state) !== "lost").flatMap((each) => each.slots);
  return Object.entries({ gpu: "GPUs in use", cpu: "CPU slots in use" }).map(([kind, name]) => {
    const all = slots.filter((slot) => format.word(slot.kind) === kind);
    return figure(name, `${all.filter((slot) => slot.job_id).length} / ${all.length}`);
  });
}

export class ClusterPage {
  constructor(root) {
    this.parts = stamp(root, "cluster-page");
  }

  async refresh() {
    const { jobs, workers } = await get("cluster");
    const inState = (items, ...states) =>
      items.filter((item) => states.includes(format.word(item.state)));
    const running = inState(jobs, "starting", "running", "stopping");
    const queued = inState(jobs, "queued")
      .reverse()
      .sort((a, b) => b.spec.scheduling.priority - a.spec.scheduling.priority);
    const waiting = [...queued, ...inState(jobs, "paused")];
    const ended = inState(jobs, "succeeded", "failed", "cancelled");
    const lost = inState(workers, "lost").length;

    const { parts } = this;
    show(
      parts.figures,
      figure("Jobs running", format.count(running.length)),
      figure("Jobs waiting", format.count(waiting.length)),
      figure("Workers ready", format.count(inState(workers, "ready").length), lost ? `${lost} lost` : ""),
      deviceFigures(workers),
    );
    show(parts.running, table(RUNNING, running, "Nothing is running. Start a job with dsv submit."));
    show(parts.waiting, table(WAITING, waiting, "No job is waiting."));
    show(parts.ended, table(ENDED, ended, "No job has ended yet."));
    show(
      parts.workers,
      workers.length
        ? workers.map((worker) => workerView(worker, jobs))
        : empty("No worker has registered. Start dsv-worker on each node."),
    );
  }
}
