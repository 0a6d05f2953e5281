// Picks the page for the address, keeps it fresh, and says when it is not.

import { Refusal } from "./api.js";
import { ClusterPage } from "./cluster_page.js";
import { element, empty } from "./dom.js";
import { clock } from "./format.js";
import { JobPage } from "./job_page.js";
import { followTheme } from "./theme.js";

const { document, scrollTo } = globalThis;

const POLL_MS = 1000;

const root = document.getElementById("page");
const banner = document.getElementById("banner");
const connection = document.getElementById("connection");

let page = null;

function setName(name) {
  document.getElementById("crumb").textContent = name;
  document.title = `${name || "Cluster"} · DSV`;
}

function setConnection(error, lastUpdate) {
  const text = error ? "Disconnected" : "Live";
  if (connection.textContent !== text) connection.textContent = text;
  connection.className = `badge ${error ? "bad" : "good"}`;
  root.classList.toggle("stale", Boolean(error));
  banner.hidden = !error;
  if (!error) return;
  const cause =
    error instanceof Refusal
      ? `The coordinator answered ${error.status}: ${error.message.trim()}.`
      : "The coordinator does not answer.";
  const age = lastUpdate ? ` This page is as it was at ${clock(lastUpdate)}.` : "";
  const message = `${cause}${age} Trying again.`;
  if (banner.textContent !== message) banner.textContent = message;
}

function showMissingJob() {
  root.replaceChildren(
    element("h1", {}, "No such job"),
    element("section", { class: "card" }, empty("It was deleted, or the address is mistyped.")),
  );
}

// Ends when another page takes `mine`'s place.
async function keepFresh(mine) {
  let lastUpdate = null;
  while (page === mine) {
    let error = null;
    if (!document.hidden || !lastUpdate) {
      await mine.refresh().catch((caught) => (error = caught));
      if (page !== mine) return;
      if (error?.status === 404) {
        setConnection(null);
        return showMissingJob();
      }
      if (error) console.warn(error);
      else lastUpdate = Date.now();
      setConnection(error, lastUpdate);
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

function route() {
  page?.close?.();
  const jobId = location.hash.match(/^#\/jobs\/([\w.-]+)$/)?.[1];
  setName(jobId ?? "");
  const mine = jobId
    ? new JobPage(root, jobId, (name) => page === mine && setName(name))
    : new ClusterPage(root);
  page = mine;
  keepFresh(mine);
}

addEventListener("hashchange", () => {
  route();
  scrollTo(0, 0);
  root.focus({ preventScroll: true });
});
followTheme(() => page?.restyle?.());
route();
