// The dashboard's state, event handlers and polling loop.

import * as components from "./components.js";

const POLL_INTERVAL_MS = 1000;
const MAX_EVENTS = 200;

class UnauthorizedError extends Error {}

const renderedPropsById = new Map();
let logState = { queryKey: "", cursor: 0, events: [] };
let timelineQueryKey = "";
let pendingTimelineRequest = null;
let isRefreshRequested = false;
let interruptSleep = () => {};

const getElement = (id) => document.getElementById(id);
const getInputValue = (id) => getElement(id).value.trim();

function requestRefresh() {
  isRefreshRequested = true;
  interruptSleep();
}

/** Return the job id in the URL fragment. A token there is moved to session storage. */
function parseFragment() {
  const fragment = new URLSearchParams(location.hash.slice(1));
  if (fragment.has("token")) {
    sessionStorage.token = fragment.get("token");
    history.replaceState(null, "", location.pathname); // Keeps the token out of bookmarks and screenshots.
  }
  return fragment.get("job");
}

async function fetchJson(path, query = {}) {
  const headers = { Authorization: `Bearer ${encodeURIComponent(sessionStorage.token ?? "")}` };
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, { headers });
  if (response.status === 401) throw new UnauthorizedError();
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** Render `component` into element `id`, but only if `props` changed, so that text selections and tooltips persist. */
function updateElement(id, component, ...props) {
  const serializedProps = JSON.stringify(props);
  if (renderedPropsById.get(id) === serializedProps) return;
  getElement(id).replaceChildren(...component(...props).filter(Boolean));
  renderedPropsById.set(id, serializedProps);
}

async function refreshDashboard() {
  const selectedJobId = parseFragment();
  const cluster = await fetchJson("cluster");
  const job = cluster.jobs.find(({ id }) => id === selectedJobId) ?? cluster.jobs.at(-1);
  updateElement("cluster", components.renderClusterSummary, cluster);
  updateElement("jobs", components.renderJobList, cluster.jobs, job?.id);
  updateElement("workers", components.renderWorkerList, cluster.workers);
  if (job) {
    // The timeline is not awaited, because it can take seconds for a large job.
    pendingTimelineRequest ??= refreshTimeline(job).catch(console.error).finally(() => (pendingTimelineRequest = null));
    await Promise.all([refreshReport(job.id), refreshLog(job.id)]);
  }
  getElement("job").hidden = !job;
  getElement("no-job").hidden = Boolean(job);
}

async function refreshReport(jobId) {
  const report = await fetchJson("job", { job: jobId });
  updateElement("heading", components.renderJobHeading, report);
  updateElement("phases", components.renderPhases, report);
  updateElement("partitions", components.renderPartitions, report);
  updateElement("locality", components.renderLocality, report);
  updateElement("counters", components.renderCounters, report);
}

async function refreshTimeline(job) {
  const workerFilter = getInputValue("worker-filter");
  const selectedTask = getInputValue("task");
  const queryKey = JSON.stringify([job.id, job.state, workerFilter, selectedTask]);
  if (job.state !== "running" && queryKey === timelineQueryKey) return;
  const timeline = await fetchJson("timeline", { job: job.id, worker: workerFilter });
  timelineQueryKey = queryKey;
  updateElement("legend", components.renderLegend, timeline.anomalyCounts);
  updateElement("timeline", components.renderTimeline, timeline, selectedTask);
}

async function refreshLog(jobId) {
  const selectedTask = getInputValue("task");
  const queryKey = `${jobId} ${selectedTask}`;
  if (logState.queryKey !== queryKey) logState = { queryKey, cursor: 0, events: [] };
  const { cursor, events } = await fetchJson("log", { job: jobId, task: selectedTask, cursor: logState.cursor });
  logState = { queryKey, cursor, events: [...logState.events, ...events].slice(-MAX_EVENTS) };
  getElement("log-title").textContent = selectedTask ? `Log of ${selectedTask}` : "Log";
  updateElement("log", components.renderLog, logState.events);
}

function setConnectionStatus(status) {
  getElement("connection-status").textContent = status;
  getElement("connection-status").className = `badge ${status}`;
}

function setLoginVisible(isVisible) {
  getElement("login").hidden = !isVisible;
  getElement("dashboard").hidden = isVisible;
}

async function pollMaster() {
  try {
    await refreshDashboard();
    setLoginVisible(false);
    setConnectionStatus("live");
  } catch (error) {
    if (error instanceof UnauthorizedError) {
      setLoginVisible(true);
      setConnectionStatus(sessionStorage.token ? "unauthorized" : "");
    } else {
      setConnectionStatus("unreachable");
      console.error(error);
    }
  }
}

addEventListener("hashchange", () => {
  getElement("task").value = "";
  requestRefresh();
});
getElement("task").addEventListener("input", requestRefresh);
getElement("worker-filter").addEventListener("input", requestRefresh);
getElement("timeline").addEventListener("pointerdown", ({ target }) => {
  if (!target.dataset.task) return;
  getElement("task").value = target.dataset.task;
  getElement("log-card").scrollIntoView({ behavior: "smooth", block: "nearest" });
  requestRefresh();
});
getElement("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.token = getInputValue("token").split("token=").at(-1).trim();
  getElement("token").value = "";
  requestRefresh();
});

while (true) {
  isRefreshRequested = false;
  if (!document.hidden) await pollMaster();
  if (!isRefreshRequested) {
    const { promise, resolve } = Promise.withResolvers();
    interruptSleep = resolve;
    setTimeout(resolve, POLL_INTERVAL_MS);
    await promise;
  }
}
