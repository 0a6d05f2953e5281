// The charts of a job's steps, with the stage switch and layout changes marked.

import { element, empty } from "./dom.js";
import * as format from "./format.js";

// Longer runs are averaged down to this many points.
const MOST_POINTS = 400;

const overRanks = (reduce) => (step) =>
  step.rank_attention_seconds.length ? reduce(step.rank_attention_seconds) : undefined;

const CHARTS = {
  loss: {
    tick: (value) => Number(value.toPrecision(3)),
    series: { Training: (step) => step.loss, Validation: (step) => step.validation_loss },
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
    .map((step) => ({ x: step.step, y: Number(valueOf(step)) }))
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

function drawMarks(chart, { sparseFrom, layoutSwitches }) {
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

function optionsFor(kind) {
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

class StepChart {
  constructor(holder) {
    this.holder = holder;
    this.kind = CHARTS[holder.dataset.chart];
    holder.append(empty("No step has ended yet."));
  }

  draw(history) {
    if (!this.chart && history.steps.length === 0) return;
    this.marks = { sparseFrom: history.sparseFrom(), layoutSwitches: history.layoutSwitches() };
    this.chart ??= this.#create();
    const datasets = Object.entries(this.kind.series).map(([label, valueOf], index) => {
      const data = pointsOf(history.steps, valueOf);
      const tint = colour(`series-${index}`);
      // Keeping the object keeps a series hidden that the user has switched off.
      const kept = this.chart.data.datasets.find((dataset) => dataset.label === label) ?? {};
      return Object.assign(kept, {
        label,
        data,
        borderColor: tint,
        backgroundColor: tint,
        borderWidth: this.kind.stacked ? 0 : 1.5,
        pointRadius: data.length < 30 && !this.kind.stacked ? 2.5 : 0,
        fill: this.kind.stacked ? (index === 0 ? "origin" : "-1") : false,
      });
    });
    this.chart.data.datasets = datasets.filter((dataset) => dataset.data.length > 0);
    this.chart.options = optionsFor(this.kind);
    this.chart.update();
    const newest = this.chart.data.datasets.map(
      ({ label, data }) => `${label} ${this.kind.tick(data.at(-1).y)}`,
    );
    this.chart.canvas.setAttribute("aria-label", `By step. Newest: ${newest.join(", ")}`);
  }

  #create() {
    const canvas = element("canvas", { role: "img" });
    this.holder.replaceChildren(canvas);
    Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
    Chart.defaults.font.size = 11;
    const marks = { id: "marks", afterDatasetsDraw: (chart) => drawMarks(chart, this.marks) };
    return new Chart(canvas, { type: "line", options: optionsFor(this.kind), plugins: [marks] });
  }

  close() {
    this.chart?.destroy();
  }
}

export const chartsIn = (root) =>
  [...root.querySelectorAll("[data-chart]")].map((holder) => new StepChart(holder));
