// Figures as text. Protobuf's JSON spells 64-bit integers, NaN and infinities as strings, so every
// function here converts first.

export const MISSING = "–";

const finite = (format) => (value, ...rest) =>
  value != null && Number.isFinite(Number(value)) ? format(Number(value), ...rest) : MISSING;

export const count = finite((value) => Math.round(value).toLocaleString("en-US"));
export const fixed = finite((value, digits) => value.toFixed(digits));
export const percent = finite((value, digits = 0) => `${(100 * value).toFixed(digits)}%`);
export const gibibytes = finite((value) => `${(value / 2 ** 30).toFixed(1)} GiB`);
export const compact = finite((value) =>
  value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 }),
);

export const duration = finite((seconds) => {
  if (seconds < 0.9995) return `${Number((seconds * 1e3).toPrecision(3))} ms`;
  if (seconds < 59.5) return `${Number(seconds.toPrecision(seconds < 10 ? 3 : 2))} s`;
  const whole = Math.round(seconds);
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  if (whole < 172800) return `${Math.floor(whole / 3600)} h ${Math.floor(whole / 60) % 60} min`;
  return `${(whole / 86400).toFixed(1)} days`;
});

export const clock = (timestamp) => new Date(timestamp).toLocaleTimeString("en-GB");

export const moment = (timestamp) =>
  timestamp
    ? new Date(timestamp).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "medium" })
    : MISSING;

export const plural = (value, noun) => `${count(value)} ${noun}${Number(value) === 1 ? "" : "s"}`;

/** "JOB_STATE_RUNNING" as "running". */
export const word = (enumValue) =>
  String(enumValue).replace(/^.*_STATE_SET_/, "SET ").split("_").at(-1).toLowerCase();

export const jobName = (job) => job.spec.name || job.job_id;

export const sum = (values) => values.reduce((total, value) => total + Number(value), 0);
export const mean = (values) => sum(values) / values.length;
