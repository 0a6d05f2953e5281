// The server's JSON routes. Addresses are relative, so a proxy may serve them under a prefix.

const TIMEOUT_MS = 10000;

/** The server answered, with an error. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// A page opened with a token in its address may not fetch relative to that address.
export const address = (path) =>
  `${location.origin}${location.pathname.replace(/[^/]*$/, "")}api/${path}`;

export const jobPath = (jobId, rest = "") => `jobs/${encodeURIComponent(jobId)}${rest}`;
export const sampleAddress = (jobId, sequence) => address(jobPath(jobId, `/samples/${sequence}`));

export async function get(path, timeoutMs = TIMEOUT_MS) {
  const response = await fetch(address(path), { signal: AbortSignal.timeout(timeoutMs) });
  if (!response.ok) throw new Refusal(response.status, await response.text());
  return response.json();
}
