// The heat map of every block's heads, which can be scrubbed through training.

import { get, jobPath } from "./api.js";
import { element } from "./dom.js";
import * as format from "./format.js";

// Heads of a trained model crowd between 0.9 and 0.99 sparse, so those scales are logarithmic.
// `place` maps a value onto its scale, and `value` maps it back. The colours cover at least
// `leastSpan` of it, since heads that hardly differ should not look as if they did.
const STATISTICS = {
  sparsity: {
    meaning: "The share of keys that a query can do without, and still keep 90% of its attention.",
    place: (value) => -Math.log10(Math.max(1 - value, 1e-3)),
    value: (place) => 1 - 10 ** -place,
    leastSpan: 1,
  },
  density: {
    meaning: "The share of keys that each head attends to.",
    place: (value) => -Math.log10(Math.max(value, 1e-3)),
    value: (place) => 10 ** -place,
    leastSpan: 1,
  },
  error: {
    meaning: "How far each head's output is from that of exact attention, as a share of it.",
    place: Number,
    value: Number,
    leastSpan: 0.1,
  },
  kept_mass: {
    meaning: "The share of each head's attention that falls on the keys chosen for it.",
    place: Number,
    value: Number,
    leastSpan: 0.25,
  },
};
// Lightness falls steadily, so that it reads without colour vision.
const RAMP = [[250, 243, 200], [176, 220, 170], [72, 180, 165], [28, 116, 148], [28, 48, 104]];
const FRAME_MS = 300;
const MOVES = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

function shade(share) {
  const place = Math.min(Math.max(share || 0, 0), 1) * (RAMP.length - 1);
  const low = Math.min(Math.floor(place), RAMP.length - 2);
  const mixed = RAMP[low].map((channel, i) => channel + (RAMP[low + 1][i] - channel) * (place - low));
  return `rgb(${mixed.map(Math.round).join(" ")})`;
}

function describe(block, index, head) {
  return (
    `Block ${block}, head ${index}: sparsity ${format.fixed(head.sparsity, 2)}, ` +
    `density ${format.fixed(head.density, 2)}, error ${format.fixed(head.error, 2)}, ` +
    `kept mass ${format.fixed(head.kept_mass, 2)}` +
    (head.dense ? ", runs dense" : "")
  );
}

export class HeadMap {
  statistic = "sparsity";
  /** The steps that have a snapshot, and the one asked for; null follows the newest. */
  steps = [];
  pinned = null;
  /** Rows of {cell, block, head}. */
  grid = [];
  /** By statistic, the least and the most place seen. Colours then compare across profiles. */
  ranges = {};

  constructor(parts, jobId) {
    this.parts = parts;
    this.jobId = jobId;
    parts.ramp.style.background = `linear-gradient(90deg, ${RAMP.map((rgb) => `rgb(${rgb})`)})`;
    parts.heads.querySelector(".choice").addEventListener("change", (event) => {
      this.statistic = event.target.value;
      if (this.snapshot) this.#paint();
    });
    parts.slider.addEventListener("input", () => {
      this.stop();
      this.#goTo(parts.slider.valueAsNumber);
    });
    parts.play.addEventListener("click", () => (this.timer ? this.stop() : this.#play()));
    parts.map.addEventListener("keydown", (event) => this.#move(event));
    for (const type of ["focusin", "pointerover"]) {
      parts.map.addEventListener(type, (event) => this.#point(event.target));
    }
  }

  async refresh(job, steps) {
    this.steps = steps.map(Number);
    this.parts["no-heads"].textContent =
      job.spec.attention === "ATTENTION_DENSE"
        ? "This job runs dense attention, so its heads are not profiled."
        : "No head has been profiled yet.";
    if (steps.length === 0) return;
    this.parts.slider.max = steps.length - 1;
    this.parts.slider.value = this.#index();
    await this.#load();
  }

  stop() {
    clearInterval(this.timer);
    this.timer = null;
    this.parts.play.textContent = "Play";
  }

  // Old snapshots are thinned out, so the pinned one may be gone.
  #index() {
    if (this.pinned === null) return this.steps.length - 1;
    return Math.max(0, this.steps.findLastIndex((step) => step <= this.pinned));
  }

  #goTo(index) {
    this.pinned = index < this.steps.length - 1 ? this.steps[index] : null;
    this.parts.slider.value = index;
    // The page's next refresh asks again, and reports a failure.
    this.#load().catch(() => this.stop());
  }

  #play() {
    if (this.pinned === null) this.#goTo(0);
    this.parts.play.textContent = "Pause";
    this.timer = setInterval(() => {
      if (this.pinned === null) this.stop();
      else if (this.shown === this.steps[this.#index()]) this.#goTo(this.#index() + 1);
    }, FRAME_MS);
  }

  async #load() {
    const step = this.steps[this.#index()];
    if (step !== this.shown) {
      const snapshot = await get(jobPath(this.jobId, `/sparsity?step=${step}`));
      if (step !== this.steps[this.#index()]) return;
      this.snapshot = snapshot;
      this.shown = step;
      this.#paint();
    }
    const text = `step ${format.count(this.snapshot.step)}, ${format.word(this.snapshot.stage)}`;
    this.parts.profiled.textContent = this.pinned === null ? `${text} (newest)` : text;
    this.parts.slider.setAttribute("aria-valuetext", text);
  }

  // The longer side runs across.
  #build(blocks, heads) {
    const across = blocks > heads;
    const [rows, columns] = across ? [heads, blocks] : [blocks, heads];
    const [rowName, columnName] = across ? ["head", "block"] : ["block", "head"];
    const range = (length) => Array.from({ length }, (_, i) => i);
    this.roomy = columns <= 16 && rows <= 10;
    this.grid = range(rows).map((row) =>
      range(columns).map((column) => ({
        cell: element("td", { tabindex: row + column === 0 ? 0 : -1 }),
        block: across ? column : row,
        head: across ? row : column,
      })),
    );
    const label = (scope, name, index, length) => {
      const text = index === 0 || length <= 8 ? `${name} ${index}` : `${index}`;
      return element("th", { scope }, length <= 16 || index % 4 === 0 ? text : "");
    };
    const { map } = this.parts;
    map.style.setProperty("--rows", rows);
    map.style.setProperty("--columns", columns);
    map.replaceChildren(
      element("tr", {}, element("th"), range(columns).map((i) => label("col", columnName, i, columns))),
      ...this.grid.map((cells, i) =>
        element("tr", {}, label("row", rowName, i, rows), cells.map(({ cell }) => cell)),
      ),
    );
    this.parts["no-heads"].hidden = true;
    this.parts["map-body"].hidden = false;
  }

  #widenRange() {
    const { statistic, ranges } = this;
    const places = this.snapshot.blocks
      .flatMap((block) => block.heads.map((head) => STATISTICS[statistic].place(head[statistic])))
      .concat(ranges[statistic] ?? []);
    const [least, most] = (ranges[statistic] = [Math.min(...places), Math.max(...places)]);
    const { leastSpan } = STATISTICS[statistic];
    const low = Math.max(0, Math.min(least, most - leastSpan));
    return [low, Math.max(most - low, leastSpan)];
  }

  #paint() {
    const { blocks } = this.snapshot;
    const { meaning, place, value: valueAt } = STATISTICS[this.statistic];
    const [low, span] = this.#widenRange();
    if (this.grid.length === 0) this.#build(blocks.length, blocks[0].heads.length);
    for (const { cell, block, head: index } of this.grid.flat()) {
      const head = blocks[block].heads[index];
      const value = head[this.statistic];
      cell.textContent = this.roomy ? format.fixed(value, 2) : "";
      const share = (place(value) - low) / span;
      cell.style.backgroundColor = shade(share);
      cell.style.color = share > 0.66 ? "#fff" : "#101514";
      cell.classList.toggle("dense", head.dense);
      cell.setAttribute("aria-label", describe(block, index, head));
    }
    this.parts.map.setAttribute("aria-label", `${this.statistic.replace("_", " ")} of each head`);
    this.parts.meaning.textContent = meaning;
    const ticks = [0, 0.5, 1].map((share) => format.fixed(valueAt(low + share * span), 2));
    this.parts.ticks.replaceChildren(...ticks.map((tick) => element("span", {}, tick)));
    this.#point(this.pointed ?? this.grid[0][0].cell);
  }

  #point(cell) {
    if (cell.tagName !== "TD") return;
    this.pointed = cell;
    this.parts.readout.textContent = cell.getAttribute("aria-label");
  }

  #move(event) {
    const move = MOVES[event.key];
    if (!move) return;
    event.preventDefault();
    const from = event.target;
    const to = this.grid[from.parentElement.rowIndex - 1 + move[0]]?.[from.cellIndex - 1 + move[1]];
    if (!to) return;
    for (const stop of this.parts.map.querySelectorAll("[tabindex='0']")) stop.tabIndex = -1;
    to.cell.tabIndex = 0;
    to.cell.focus();
  }
}
