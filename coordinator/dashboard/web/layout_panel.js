// One layout at a time: each rank's load before and after it, and who computes what in each block.

import { get, jobPath } from "./api.js";
import { element, empty, hint, meter, show, table } from "./dom.js";
import * as format from "./format.js";

// A block with more work items than this is described but not drawn.
const MOST_ITEMS = 400;
// Successive ranks' hues differ by the golden angle, so that neighbours never look alike.
const hueOf = (rank) => (180 + rank * 137.5) % 360;

function loadsView(title, before, after, total) {
  const view = element("div", { "data-loads": title }, element("h3", {}, title));
  if (!after) {
    view.append(hint("Too few steps have run under this layout."));
    return view;
  }
  const change = (valueOf, text) =>
    [before, after].filter(Boolean).map((cost) => text(valueOf(cost))).join(" → ");
  const longest = Math.max(...after.rank_seconds, ...(before?.rank_seconds ?? []));
  const rows = after.rank_seconds.flatMap((seconds, rank) => [
    element("span", {}, `rank ${rank}`),
    element(
      "div",
      {},
      before ? meter("before", [before.rank_seconds[rank] / longest, "before"]) : null,
      meter("after", [seconds / longest]),
    ),
    element("span", {}, change((cost) => cost.rank_seconds[rank], format.duration)),
  ]);
  view.append(
    hint(
      `Imbalance ${change((cost) => cost.imbalance, (value) => format.fixed(value, 2))}, ` +
        `${total} ${change((cost) => cost[`${total}_seconds`], format.duration)}` +
        (before ? "" : ". No earlier step ran at this density."),
    ),
    element("div", { class: "loads scroll" }, rows),
  );
  return view;
}

function effectView(layout) {
  const { effect } = layout;
  if (!effect) return hint("The layout that the job started on.");
  return [
    hint("Each rank's attention time in a step, before (grey) and after the change."),
    element(
      "div",
      { class: "effect" },
      loadsView("Predicted", effect.predicted_before, effect.predicted_after, "attention"),
      loadsView("Measured", effect.measured_before, effect.measured_after, "step"),
    ),
  ];
}

function pieceView(item, heads) {
  const share = item.query_end - item.query_begin;
  const selective = item.key_transfer === "KEY_TRANSFER_SELECTED";
  const title =
    `Head ${item.head}, ${format.percent(share)} of its queries, on rank ${item.rank}` +
    (selective ? ", which fetches only the selected keys" : "");
  const room = share / heads;
  return element(
    "span",
    {
      class: selective ? "piece selective" : "piece",
      title,
      style: { width: `${100 * share}%`, "--hue": hueOf(item.rank) },
    },
    room > 0.1 ? `rank ${item.rank}` : room > 0.02 ? `${item.rank}` : "",
  );
}

function stripView({ items }) {
  if (items.length > MOST_ITEMS) return format.plural(items.length, "work item");
  const heads = Array.from({ length: items.at(-1).head + 1 }, () => element("span"));
  for (const item of items) heads[item.head].append(pieceView(item, heads.length));
  return element("div", { class: "strip" }, heads);
}

const BLOCK_COLUMNS = [
  ["Block", ({ index }) => `${index}`],
  ["Heads in order, by the rank that computes their queries", stripView],
  ["Why", ({ reason }) => reason, "wrap"],
];

export class LayoutPanel {
  /** The version asked for; null follows the newest. */
  pinned = null;

  constructor(parts, jobId) {
    this.parts = parts;
    this.jobId = jobId;
    parts.versions.addEventListener("change", () => {
      const version = Number(parts.versions.value);
      this.pinned = version === this.newest ? null : version;
      // The page's next refresh asks again, and reports a failure.
      this.#load().catch(() => {});
    });
  }

  /** `stepped` says whether steps have ended since the last call. */
  async refresh(job, changes, stepped) {
    const { parts } = this;
    parts.versions.hidden = changes.length === 0;
    if (!job.training) return show(parts.effect, empty("The job has not started."));
    // Every attempt starts on layout 0.
    const last = changes.at(-1);
    this.newest = last?.attempt === job.attempt ? Number(last.version) : 0;
    const choices = changes.map(({ version, step }) => [
      version,
      `Layout ${version}, planned at step ${format.count(step)}`,
    ]);
    choices.unshift([0, "Layout 0, at the start"]);
    show(parts.versions, choices.reverse().map(([value, text]) => element("option", { value }, text)));
    parts.versions.value = this.#wanted();
    const unmeasured = this.layout?.effect && !this.layout.effect.measured_after;
    if (Number(this.layout?.version) !== this.#wanted() || (unmeasured && stepped)) await this.#load();
  }

  #wanted() {
    return this.pinned ?? this.newest;
  }

  async #load() {
    const version = this.#wanted();
    const layout = await get(jobPath(this.jobId, `/layouts/${version}`)).catch((error) => {
      if (error.status !== 404) throw error;
      return { version, blocks: [] };
    });
    if (version !== this.#wanted()) return;
    this.layout = layout;
    const rows = layout.blocks.map((block, index) => ({ ...block, index }));
    show(this.parts.effect, rows.length ? effectView(layout) : null);
    show(this.parts.blocks, table(BLOCK_COLUMNS, rows, "This layout is no longer kept."));
  }
}
