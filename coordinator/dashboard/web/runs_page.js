// The page of `dsv dashboard`: several runs, with their curves overlaid and their samples side by
// side. It reads their folders once, when it loads.

import { address, get } from "./api.js";
import { Charts, validationSetOf, validationSets } from "./charts.js";
import { element, hint, show, stamp, table } from "./dom.js";
import * as format from "./format.js";
import { followTheme } from "./theme.js";

const { document } = globalThis;

const TIMEOUT_MS = 300000;
const FINAL_LOSS_STEPS = 50;
// These settings differ between any two runs.
const OWN_SETTINGS = ["name", "output"];

// The first eight suit both themes, and the rest are spread around the colour wheel.
const TINTS = ["#0b9a8d", "#e07020", "#6570dd", "#d1407f", "#7c9a1c", "#2a9ad6", "#a562c9", "#b8900f"];
const tintOf = (index) => TINTS[index] ?? `hsl(${(index * 137) % 360}, 55%, 50%)`;

/** Names each folder by as few of its last parts as tell it from the others. */
function shortNames(folders) {
  const ending = (folder, parts) => folder.split("/").slice(-parts).join("/");
  return folders.map((folder) => {
    const others = folders.filter((other) => other !== folder);
    let parts = 1;
    while (others.some((other) => ending(other, parts) === ending(folder, parts))) parts += 1;
    return ending(folder, parts);
  });
}

const label = (run) =>
  element("span", { class: "run", title: run.folder, style: { "--tint": run.tint } }, run.name);

const loss = (value) => (Math.abs(value) >= 1000 ? format.compact(value) : format.fixed(value, 4));

function finalLoss(run) {
  const taken = run.steps.filter((step) => !step.skipped);
  const count = Math.min(FINAL_LOSS_STEPS, Math.ceil(taken.length / 10));
  return format.mean(taken.slice(-count).map((step) => step.loss));
}

/** Names a validation set, unless it is the only one. */
function setName(sets, set) {
  if (sets.length < 2) return "";
  return set === "" ? "an unrecorded set" : `set ${sets.filter(Boolean).indexOf(set) + 1}`;
}

/** A validation loss, with the set that `step` validated on. */
function validationCell(sets, value, step) {
  const name = value === undefined || !step ? "" : setName(sets, validationSetOf(step));
  return loss(value) + (name && ` on ${name}`);
}

const lastValidation = (run) => run.steps.findLast((step) => "validation_loss" in step);

function bestCell(sets, run) {
  if (!run.best) return format.MISSING;
  const validated = run.steps.find(({ step }) => step === run.best.step);
  return `${validationCell(sets, run.best.validation_loss, validated)} at step ${format.count(run.best.step)}`;
}

const runColumns = (sets) => [
  ["Run", label],
  ["Steps", (run) => format.count(run.steps.at(-1)?.step ?? 0)],
  ["Final training loss", (run) => loss(finalLoss(run))],
  ["Validation at step 0", ({ steps }) => validationCell(sets, steps[0]?.initial_validation_loss, steps[0])],
  ["Last validation", (run) => validationCell(sets, lastValidation(run)?.validation_loss, lastValidation(run))],
  ["Best checkpoint", (run) => bestCell(sets, run)],
  [
    "Notes",
    ({ divergence }) => (divergence ? [element("span", { class: "badge bad" }, "diverged"), ` ${divergence}`] : ""),
    "wrap",
  ],
];

/** Each validation set gets a chart of its own, so that only comparable losses are overlaid. */
function validationCard(sets, set, runs) {
  const name = setName(sets, set);
  const mayDiffer = set === "" && runs.filter((run) => validationSets([run]).includes("")).length > 1;
  return element(
    "section",
    { class: "card" },
    element("h2", {}, name ? `Validation loss on ${name}` : "Validation loss"),
    mayDiffer ? hint("These runs do not record their validation sets, so their losses may not be comparable.") : null,
    element("div", { class: "chart high", "data-chart": "validation", "data-set": set }),
  );
}

/** Turns nested settings into pairs of a key's full name and its value as text. */
function flatten(settings, prefix = "") {
  return Object.entries(settings ?? {}).flatMap(([key, value]) =>
    value !== null && typeof value === "object" && !Array.isArray(value)
      ? flatten(value, `${prefix}${key}.`)
      : [[prefix + key, typeof value === "string" ? value : JSON.stringify(value)]],
  );
}

function settingsTable(runs) {
  const known = runs.filter((run) => run.settings);
  const values = known.map((run) => new Map(flatten(run.settings)));
  const keys = [...new Set(values.flatMap((map) => [...map.keys()]))].filter(
    (key) => !OWN_SETTINGS.includes(key) && new Set(values.map((map) => map.get(key))).size > 1,
  );
  const columns = known.map((run, index) => [label(run), (key) => values[index].get(key) ?? format.MISSING, "wrap"]);
  return table([["Key", (key) => element("code", {}, key)], ...columns], keys.sort(), "None.");
}

// Release 0.2.0 stored no prompts with its samples.
const promptOf = (sample) => sample.prompt || `Prompt ${sample.index + 1}`;

/** A row for each prompt and a column for each run, with its newest sample up to `step`. */
function samplesTable(runs, step) {
  const cell = (run) => (prompt) => {
    const sample = run.samples.findLast((each) => each.step <= step && promptOf(each) === prompt);
    if (!sample) return format.MISSING;
    const src = address(`runs/${run.index}/samples/${sample.step}/${sample.index}`);
    const caption = `Step ${format.count(sample.step)}`;
    const name = `${run.name}, ${caption}: ${prompt}`;
    const video = element("video", { src, controls: "", loop: "", preload: "auto", "aria-label": name });
    return element("figure", {}, video, element("figcaption", {}, caption));
  };
  const sampled = runs.filter((run) => run.samples.length > 0);
  return table(
    [["Prompt", (prompt) => prompt, "wrap"], ...sampled.map((run) => [label(run), cell(run)])],
    [...new Set(runs.flatMap((run) => run.samples.map(promptOf)))],
    "Set samples.every_steps to see videos of a run.",
  );
}

function showSamples(parts, runs) {
  const { slider, samples } = parts;
  const steps = [...new Set(runs.flatMap((run) => run.samples.map((sample) => sample.step)))];
  steps.sort((a, b) => a - b);
  parts.scrubber.hidden = steps.length === 0;
  slider.max = steps.length - 1;
  slider.value = slider.max;
  let playing = false;
  const applyPlaying = () => {
    parts.play.textContent = playing ? "Pause" : "Play";
    for (const video of samples.querySelectorAll("video")) {
      if (!playing) {
        video.pause();
        continue;
      }
      video.currentTime = 0;
      video.play().catch(console.warn);
    }
  };
  const update = () => {
    parts.sampled.textContent = `step ${format.count(steps[slider.value])}`;
    show(samples, samplesTable(runs, steps[slider.value]));
    applyPlaying();
  };
  slider.addEventListener("input", update);
  parts.play.addEventListener("click", () => {
    playing = !playing;
    applyPlaying();
  });
  update();
}

let redraw = () => {};
followTheme(() => redraw());

try {
  const { count } = await get("runs");
  const runs = await Promise.all(Array.from({ length: count }, (_, index) => get(`runs/${index}`, TIMEOUT_MS)));
  const names = shortNames(runs.map((run) => run.folder));
  runs.forEach((run, index) => Object.assign(run, { index, name: names[index], tint: tintOf(index) }));

  const root = document.getElementById("page");
  const parts = stamp(root, "runs-page");
  const sets = validationSets(runs);
  show(parts.runs, table(runColumns(sets), runs));
  parts.losses.prepend(...(sets.length > 0 ? sets : [""]).map((set) => validationCard(sets, set, runs)));
  show(parts.settings, settingsTable(runs));
  showSamples(parts, runs);
  const charts = new Charts(root, parts.charts);
  redraw = () => charts.draw(runs);
  redraw();
} catch (error) {
  Object.assign(document.getElementById("banner"), {
    hidden: false,
    textContent: `The runs could not be read: ${error.message}`,
  });
}
