// Charts of figures by step, for one job or for several runs at once.

import { element, empty } from "./dom.js";
import * as format from "./format.js";

const { Chart, Path2D, document, getComputedStyle } = globalThis;

// Longer runs are averaged down to this many points.
const MOST_POINTS = 400;
const MOST_NAMED_METRICS = 24;
// A chart that allows it turns logarithmic when its values span more than this factor.
const WIDEST_LINEAR_SPAN = 100;

const overRanks = (reduce) => (step) =>
  step.rank_attention_seconds?.length ? reduce(step.rank_attention_seconds) : undefined;

function plain(value) {
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(3));
  return size >= 1e5 || (size < 1e-3 && size > 0) ? rounded.toExponential() : rounded;
}

const training = (step) => (step.skipped ? undefined : step.loss);

// Two validation losses can be compared only if they are on the same validation set. The set of a
// step that names none is "".
export const validationSetOf = (step) => step.validation_set ?? "";
const validationOn = (set) => (step) => (validationSetOf(step) === set ? step.validation_loss : undefined);

/** The validation sets that these runs used, in order of first use. */
export function validationSets(runs) {
  const validated = runs.flatMap((run) => withStepZero(run.steps)).filter((step) => "validation_loss" in step);
  return [...new Set(validated.map(validationSetOf))];
}

/** A job whose validation set has changed gets a line for each set. */
function lossSeries(run) {
  const lines = validationSets([run]).map((set, index) => [
    index === 0 ? "Validation" : `Validation on set ${index + 1}`,
    validationOn(set),
  ]);
  return { Training: training, ...Object.fromEntries(lines) };
}

// An `optional` chart is hidden while it has no data, and a `dashed` series is a line to compare with.
// `series` may be a function of the run and of the chart's element.
const CHARTS = {
  loss: { tick: plain, mayBeLog: true, series: lossSeries },
  training: { tick: plain, mayBeLog: true, series: { Training: training } },
  validation: { tick: plain, mayBeLog: true, series: (_run, { dataset }) => ({ Validation: validationOn(dataset.set) }) },
  // These two are 0 for a program that does not report them.
  rate: { tick: plain, fromZero: true, series: { "Learning rate": (step) => step.learning_rate || null } },
  norm: { tick: plain, mayBeLog: true, series: { "Gradient norm": (step) => step.gradient_norm || null } },
  seconds: { tick: format.duration, fromZero: true, series: { Step: (step) => step.step_seconds } },
  density: { tick: format.percent, fromZero: true, series: { Density: (step) => step.density } },
  cosine: {
    tick: (value) => Number(value.toFixed(4)),
    optional: true,
    dashed: "Target",
    series: {
      Cosine: (step) => step.gradient_check?.cosine,
      Target: (step) => step.gradient_check?.target_cosine,
    },
  },
  distance: {
    tick: (value) => format.percent(value, 1),
    optional: true,
    fromZero: true,
    series: { Distance: (step) => step.gradient_check?.prediction_distance },
  },
  throughput: {
    tick: format.compact,
    fromZero: true,
    series: { "Tokens a second": (step) => step.tokens / step.step_seconds },
  },
  parts: {
    tick: format.duration,
    fromZero: true,
    stacked: true,
    series: {
      Forward: (step) => step.times?.forward_seconds,
      Backward: (step) => step.times?.backward_seconds,
      Update: (step) => step.times?.update_seconds,
      Data: (step) => step.times?.data_seconds,
    },
  },
  ranks: {
    tick: format.duration,
    fromZero: true,
    series: {
      Mean: overRanks(format.mean),
      Slowest: overRanks((seconds) => Math.max(...seconds)),
      Fastest: overRanks((seconds) => Math.min(...seconds)),
    },
  },
};

function pointsOf(steps, valueOf) {
  const points = steps
    .map((step) => ({ x: step.step, y: Number(valueOf(step) ?? NaN) }))
    .filter((point) => Number.isFinite(point.y));
  const stride = Math.ceil(points.length / MOST_POINTS);
  const averaged = [];
  for (let first = 0; first < points.length; first += stride) {
    const run = points.slice(first, first + stride);
    averaged.push({ x: run.at(-1).x, y: format.mean(run.map((point) => point.y)) });
  }
  return averaged;
}

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

function drawMarks(chart, { sparseFrom, layoutSwitches = [] }) {
  const { ctx, chartArea: area, scales } = chart;
  ctx.save();
  ctx.fillStyle = ctx.strokeStyle = colour("muted");
  for (const step of layoutSwitches) {
    const x = scales.x.getPixelForValue(step);
    ctx.fill(new Path2D(`M${x} ${area.bottom - 6}l4 6h-8z`));
  }
  if (sparseFrom > 1) {
    const x = scales.x.getPixelForValue(sparseFrom);
    ctx.setLineDash([3, 3]);
    ctx.stroke(new Path2D(`M${x} ${area.top - 12}V${area.bottom}`));
    ctx.font = `11px ${Chart.defaults.font.family}`;
    ctx.textAlign = x > area.right - 50 ? "right" : "left";
    ctx.fillText("sparse", x + (ctx.textAlign === "left" ? 5 : -5), area.top - 4);
  }
  ctx.restore();
}

function optionsFor(kind, logarithmic = false) {
  const grid = { color: colour("line"), borderColor: colour("line"), drawTicks: false };
  const ticks = { color: colour("muted"), padding: 6, maxTicksLimit: 6, maxRotation: 0 };
  return {
    animation: false,
    parsing: false,
    maintainAspectRatio: false,
    layout: { padding: { top: 14 } },
    interaction: { mode: "nearest", axis: "x", intersect: false },
    scales: {
      x: {
        type: "linear",
        bounds: "data",
        min: 0,
        // The tick at the newest step would crowd the round one before it.
        afterBuildTicks: (axis) => axis.ticks.length > 2 && axis.ticks.pop(),
        grid: { ...grid, display: false },
        ticks: { ...ticks, maxTicksLimit: 9, precision: 0, includeBounds: false },
      },
      y: {
        type: logarithmic ? "logarithmic" : "linear",
        // A logarithmic axis keeps only its powers of ten.
        afterBuildTicks: (axis) => {
          if (logarithmic) axis.ticks = axis.ticks.filter(({ value }) => /^1e/.test(value.toExponential()));
        },
        beginAtZero: kind.fromZero,
        stacked: kind.stacked,
        grid,
        ticks: { ...ticks, callback: (value) => (value === 0 ? "0" : kind.tick(value)) },
      },
    },
    plugins: {
      legend: {
        position: "bottom",
        labels: { color: colour("muted"), boxWidth: 9, boxHeight: 9 },
      },
      tooltip: {
        callbacks: {
          title: ([item]) => `Step ${format.count(item.raw.x)}`,
          label: (item) => `${item.dataset.label}: ${kind.tick(item.raw.y)}`,
        },
      },
    },
  };
}

/** Step 1 carries the validation loss of step 0, which gets a point of its own. */
function withStepZero(steps) {
  const { initial_validation_loss: loss, validation_set } = steps[0] ?? {};
  return loss === undefined ? steps : [{ step: 0, validation_loss: loss, validation_set }, ...steps];
}

class StepChart {
  constructor(holder, kind) {
    this.holder = holder;
    this.kind = kind;
    holder.append(empty("There is nothing to show yet."));
  }

  draw(runs, marks) {
    const { kind } = this;
    const datasets = runs.flatMap((run) => this.#datasetsOf(run)).filter(({ data }) => data.length > 0);
    if (kind.optional) this.holder.closest(".card").hidden = datasets.length === 0;
    if (!this.chart && datasets.length === 0) return;
    this.marks = marks;
    this.chart ??= this.#create();
    const values = datasets.flatMap(({ data }) => data.map((point) => point.y));
    const least = Math.min(...values);
    const logarithmic = kind.mayBeLog && least > 0 && Math.max(...values) > WIDEST_LINEAR_SPAN * least;
    this.chart.data.datasets = datasets;
    this.chart.options = optionsFor(kind, logarithmic);
    this.chart.update();
    const newest = datasets.map(({ label, data }) => `${label} ${kind.tick(data.at(-1).y)}`);
    this.chart.canvas.setAttribute("aria-label", `By step. Newest: ${newest.join(", ")}`);
  }

  // A named run has one colour for all its series. An unnamed one has a colour for each.
  #datasetsOf(run) {
    const { kind } = this;
    const steps = withStepZero(run.steps);
    const all = typeof kind.series === "function" ? kind.series(run, this.holder) : kind.series;
    return Object.entries(all).map(([series, valueOf], index) => {
      const data = pointsOf(steps, valueOf);
      const dashed = series === kind.dashed;
      // Starting at the axis makes a line even of a single point.
      if (dashed && data.length > 0) data.unshift({ x: 0, y: data[0].y });
      const tint = run.tint ?? colour(`series-${index % 4}`);
      const label = !run.name ? series : index === 0 ? run.name : `${run.name}: ${series.toLowerCase()}`;
      // Keeping the object keeps a series hidden that the user has switched off.
      const kept = this.chart?.data.datasets.find((old) => old.run === run.index && old.label === label);
      return Object.assign(kept ?? {}, {
        run: run.index,
        label,
        data,
        borderColor: tint,
        backgroundColor: dashed ? "transparent" : tint,
        borderDash: dashed ? [5, 4] : [],
        borderWidth: kind.stacked ? 0 : 1.5,
        pointRadius: data.length < 30 && !kind.stacked && !dashed ? 2.5 : 0,
        fill: kind.stacked ? (index === 0 ? "origin" : "-1") : false,
      });
    });
  }

  #create() {
    const canvas = element("canvas", { role: "img" });
    this.holder.replaceChildren(canvas);
    Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
    Chart.defaults.font.size = 11;
    const marks = { id: "marks", afterDatasetsDraw: (chart) => drawMarks(chart, this.marks) };
    return new Chart(canvas, { type: "line", options: optionsFor(this.kind), plugins: [marks] });
  }
}

/** The `data-chart` elements in `root`, and a chart in `shelf` for each metric that a program names. */
export class Charts {
  #named = new Set();

  constructor(root, shelf) {
    this.shelf = shelf;
    this.charts = [...root.querySelectorAll("[data-chart]")].map(
      (holder) => new StepChart(holder, CHARTS[holder.dataset.chart]),
    );
  }

  /** Each of `runs` has `steps`. Where there are several, each also has an `index`, a `name` and a `tint`. */
  draw(runs, marks = {}) {
    for (const step of runs.flatMap((run) => run.steps)) {
      for (const name of Object.keys(step.metrics ?? {})) this.#addNamed(name);
    }
    for (const chart of this.charts) chart.draw(runs, marks);
  }

  close() {
    for (const { chart } of this.charts) chart?.destroy();
  }

  #addNamed(name) {
    if (this.#named.has(name) || this.#named.size === MOST_NAMED_METRICS) return;
    this.#named.add(name);
    const holder = element("div", { class: "chart", "data-metric": name });
    this.shelf.append(element("section", { class: "card" }, element("h2", {}, name), holder));
    this.charts.push(new StepChart(holder, { tick: plain, series: { [name]: (step) => step.metrics?.[name] } }));
  }
}
