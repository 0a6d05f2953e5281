// Workers, their devices, and the jobs that run on them or wait for them.

import { get } from "./api.js";
import { badge, element, empty, figure, hint, meter, show, stamp, table } from "./dom.js";
import * as format from "./format.js";

const link = (jobId, name) => element("a", { href: `#/jobs/${jobId}` }, name || jobId);
const stepsOf = (job) => `${format.count(job.step)} / ${format.count(job.steps)}`;

const JOB = ["Job", (job) => link(job.job_id, job.name), "wrap"];
const STATE = ["State", (job) => badge(format.word(job.state))];
const RANKS = ["Ranks", (job) => format.count(job.ranks)];
const STEP = ["Step", stepsOf];
const LOSS = ["Loss", (job) => format.fixed(job.loss, 4)];
const WHY = ["Why", (job) => job.reason, "wrap"];

const RUNNING = [
  JOB, STATE, RANKS, STEP,
  ["Progress", (job) => meter(stepsOf(job), [job.step / job.steps])],
  LOSS,
  ["Density", (job) => format.percent(job.density, 1)],
  ["Time left", (job) => format.duration(job.seconds_left)],
];
const WAITING = [
  JOB, STATE, RANKS,
  ["Priority", (job) => format.count(job.priority)],
  ["Submitted", (job) => format.moment(1000 * job.submitted)],
  WHY,
];
const ENDED = [JOB, STATE, STEP, LOSS, ["Ended", (job) => format.moment(1000 * job.ended)], WHY];

function slotView(slot, worker, jobs) {
  const holder = jobs.find((job) => job.job_id === slot.job_id);
  const idle = format.word(worker.state) === "ready" ? "free" : "unavailable";
  const use = slot.job_id ? link(slot.job_id, holder?.name) : idle;
  const view = element("div", { class: "slot" }, hint(slot.device), element("p", {}, use));
  if (slot.busy !== undefined) {
    const [used, total] = slot.memory.map((bytes) => format.gibibytes(bytes));
    const text = `${format.percent(slot.busy)} busy, ${used} of ${total}`;
    view.append(meter(text, [slot.busy]), hint(text));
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
    worker.reason ? hint(worker.reason) : null,
    worker.slots.map((slot) => slotView(slot, worker, jobs)),
    worker.more_slots ? hint(`and ${format.plural(worker.more_slots, "more slot")}`) : null,
  );
}

function deviceFigures(slots) {
  return Object.entries({ GPU: "GPUs in use", CPU: "CPU slots in use" }).map(([kind, name]) =>
    figure(name, (slots[`DEVICE_KIND_${kind}`] ?? [0, 0]).join(" / ")),
  );
}

function workersFigure(counts) {
  const trouble = ["WORKER_STATE_LOST", "WORKER_STATE_SET_ASIDE"]
    .filter((state) => counts[state])
    .map((state) => `${counts[state]} ${format.word(state)}`);
  return figure("Workers ready", format.count(counts.WORKER_STATE_READY ?? 0), trouble.join(", "));
}

function pager({ number, size, total, items }) {
  if (total <= size) return [];
  const button = (text, to) =>
    element("button", to < 0 || to * size >= total ? { disabled: "" } : { "data-turn": to - number }, text);
  const range = `${format.count(number * size + 1)} to ${format.count(number * size + items.length)}`;
  return [button("Previous", number - 1), button("Next", number + 1), hint(`${range} of ${format.count(total)}`)];
}

export class ClusterPage {
  /** The page shown of each list that has pages. */
  pages = { running: 0, waiting: 0, workers: 0 };

  constructor(root) {
    this.parts = stamp(root, "cluster-page");
    for (const list of Object.keys(this.pages)) {
      this.parts[`${list}-pager`].addEventListener("click", ({ target }) => {
        if (!target.dataset.turn) return;
        this.pages[list] = Math.max(this.pages[list] + Number(target.dataset.turn), 0);
        this.refresh().catch(console.warn);
      });
    }
  }

  async refresh() {
    const query = () => String(new URLSearchParams(this.pages));
    const asked = query();
    const cluster = await get(`cluster?${asked}`);
    if (asked !== query()) return;

    const { parts } = this;
    const { running, waiting, ended, workers } = cluster;
    for (const list of Object.keys(this.pages)) {
      this.pages[list] = cluster[list].number;
      show(parts[`${list}-pager`], pager(cluster[list]));
    }
    show(
      parts.figures,
      figure("Jobs running", format.count(running.total)),
      figure("Jobs waiting", format.count(waiting.total)),
      workersFigure(cluster.worker_counts),
      deviceFigures(cluster.slots),
    );
    const columns = running.items.some((job) => job.reason) ? [...RUNNING, WHY] : RUNNING;
    show(parts.running, table(columns, running.items, "Nothing is running. Start a job with dsv submit."));
    show(parts.waiting, table(WAITING, waiting.items, "No job is waiting."));
    show(parts.ended, table(ENDED, ended, "No job has ended yet."));
    show(
      parts.workers,
      workers.total
        ? workers.items.map((worker) => workerView(worker, running.items))
        : empty("No worker has registered. Start dsv-worker on each node."),
    );
  }
}
