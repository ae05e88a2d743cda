// The dashboard's components. Each exported function maps JSON from the master to a list of nodes, in which
// falsy entries are ignored. Strings become text nodes and are never parsed as HTML.

import { formatCount, formatDuration, formatNumber, formatPercent, formatSize, joinFields } from "./formatting.js";

const MAX_LISTED_WORKERS = 100;
const MAX_PARTITION_BARS = 100;
const TICK_INTERVALS_SECONDS = [0.01, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600];
const ANOMALY_LABELS = { straggler: "straggler", backup: "backup", rerun: "rerun", failed: "failed", lost: "worker lost" };

/** Create an element from a `selector` such as "div.item". Falsy attributes and children are omitted. */
function createElement(selector, { style, ...attributes }, ...children) {
  const [tagName, ...classNames] = selector.split(".").filter(Boolean);
  const element = document.createElement(tagName);
  element.classList.add(...classNames);
  Object.assign(element.style, style);
  for (const [name, value] of Object.entries(attributes)) {
    if (value) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

const createMutedText = (text, selector = "span") => createElement(`${selector}.muted`, {}, text);
const createBadge = (state) => createElement(`span.badge.${state}`, {}, state);
const createLegendItem = (fill, label) => createElement("span", {}, createElement(`i.fill.${fill}`, {}), label);
const sumValues = (values) => values.reduce((total, value) => total + value, 0);

/** Create a stacked bar with one segment for each `{ fill, value }`. */
function createStackedBar(segments, total) {
  const elements = segments.map(({ fill, value }) =>
    createElement(`div.fill.${fill}`, { style: { width: formatPercent(value, total) } }));
  return createElement("div.stacked-bar", {}, elements);
}

/** Render the header's summary of workers, slots and jobs. */
export function renderClusterSummary({ address, jobs, workers }) {
  const liveWorkers = workers.filter((worker) => worker.state !== "dead");
  const busySlotCount = sumValues(liveWorkers.map((worker) => worker.maps + worker.reduces));
  const slotCount = 2 * sumValues(liveWorkers.map((worker) => worker.slots));
  const runningJobCount = jobs.filter((job) => job.state === "running").length;
  const slotUsage = `${formatNumber(busySlotCount)} of ${formatCount(slotCount, "slot")} busy`;
  const jobStatus = `${formatCount(runningJobCount, "job")} running`;
  return [joinFields(address, formatCount(liveWorkers.length, "worker"), slotUsage, jobStatus)];
}

/** Render the job list, newest first. */
export function renderJobList(jobs, selectedJobId) {
  return jobs.toReversed().map((job) =>
    createElement("a.item", { href: `#job=${encodeURIComponent(job.id)}`, "aria-current": job.id === selectedJobId },
      createElement("b", {}, job.name),
      createBadge(job.state),
      createMutedText(joinFields(job.id, job.user)),
      createMutedText(formatDuration(job.seconds))));
}

/** Render the worker list. Dead and draining workers come first, but take at most a fifth of the limit. */
export function renderWorkerList(workers) {
  const inactiveWorkers = workers.filter(({ state }) => state !== "alive").reverse().slice(0, MAX_LISTED_WORKERS / 5);
  const activeWorkers = workers.filter(({ state }) => state === "alive");
  const items = [...inactiveWorkers, ...activeWorkers].slice(0, MAX_LISTED_WORKERS).map(createWorkerItem);
  const omittedCount = workers.length - items.length;
  return [...items, omittedCount && createMutedText(`and ${formatNumber(omittedCount)} more: see zmr workers`, "div.item")];
}

function createWorkerItem(worker) {
  const status = worker.state === "dead"
    ? `silent ${formatDuration(Math.round(worker.silent_s))}`
    : `${worker.maps + worker.reduces}/${2 * worker.slots} busy`;
  return createElement("div.item", {},
    createElement("span", {}, worker.id),
    createBadge(worker.state),
    createMutedText(joinFields(worker.rack, worker.address)),
    createMutedText(status));
}

/** Render a job's name, state, failure and performance warnings. */
export function renderJobHeading(job) {
  const { failure } = job;
  const errorText = failure && [failure.message, failure.detail, failure.replay].filter(Boolean).join("\n\n");
  return [
    createElement("div.title", {},
      createElement("h1", {}, job.name),
      createBadge(job.state),
      createMutedText(joinFields(job.phase, formatDuration(job.seconds))),
      createMutedText(job.output)),
    job.waiting && createElement("p.warning", {}, `Waiting: ${job.waiting}`),
    failure && createElement("pre.error", {}, errorText),
    ...job.hints.map((warning) => createMutedText(`Hint: ${warning}`, "p")),
  ];
}

/** Render the name of each stage that has started, and a progress bar for its map phase and its reduce phase. */
export function renderPhases(job) {
  return job.steps.flatMap((stage, stageIndex) => [
    stage.name && stage.state !== "waiting" ? createElement("div", {}, createMutedText(stage.name)) : null,
    createPhaseRow(job, stageIndex, "map", stage.maps, stage.input_bytes),
    createPhaseRow(job, stageIndex, "reduce", stage.reducers, sumValues(stage.partition_bytes)),
  ]);
}

function createPhaseRow(job, stageIndex, taskType, { total, completed, running, reused, seconds }, sizeBytes) {
  if (!total) return null;
  const tasksPerSecond = seconds && (completed - reused) / seconds;
  const throughput = tasksPerSecond > 0 && joinFields(
    `${formatNumber(tasksPerSecond, tasksPerSecond < 1 ? 3 : 1)} tasks/s`,
    `${formatSize((tasksPerSecond * sizeBytes) / total)}/s`);
  const runningText = running && `${formatNumber(running)} ${job.state === "running" ? "running" : "stopped"}`;
  return createElement("div.phase", {},
    createElement("b", {}, job.step_count > 1 ? `${taskType}-${stageIndex}` : taskType),
    createStackedBar([{ fill: taskType, value: completed }, { fill: `${taskType}.running`, value: running }], total),
    createElement("span", {},
      `${formatNumber(completed)} of ${formatNumber(total)} `,
      createMutedText(joinFields(" ", runningText, formatDuration(seconds), throughput))));
}

/** Render the timeline's legend, with the count of each anomaly that occurs. */
export function renderLegend(anomalyCounts) {
  const anomalyItems = Object.entries(ANOMALY_LABELS).map(([anomaly, label]) =>
    anomalyCounts[anomaly] && createLegendItem(anomaly, `${label} (${formatNumber(anomalyCounts[anomaly])})`));
  return [createLegendItem("map", "map"), createLegendItem("reduce", "reduce"), ...anomalyItems];
}

/** Render the time axis and one lane for each worker, with the bars of `selectedTask` highlighted. */
export function renderTimeline({ durationSeconds, attemptCount, workerCount, lanes }, selectedTask) {
  if (!attemptCount) return [createMutedText("No attempts yet, or none retained: only recent jobs have a timeline.")];
  if (!lanes.length) return [createMutedText("No worker of this job matches the filter.")];
  const tickSeconds = TICK_INTERVALS_SECONDS.find((interval) => durationSeconds / interval <= 10)
    ?? 3600 * Math.ceil(durationSeconds / 36000);
  const ticks = Array.from({ length: Math.ceil((0.96 * durationSeconds) / tickSeconds) }, (_, index) => {
    const style = { left: formatPercent(index * tickSeconds, durationSeconds) };
    return createElement("span", { style }, formatDuration(index * tickSeconds));
  });
  const rowHeightPixels = lanes.length > 8 ? 7 : 13;
  const totals = `${formatCount(workerCount, "worker")} and ${formatCount(attemptCount, "attempt")}`;
  return [
    createElement("div.axis", {}, createElement("span", {}), createElement("div.track", {}, ticks)),
    ...lanes.map((lane) => createLane(lane, durationSeconds, rowHeightPixels, selectedTask)),
    workerCount > lanes.length && createMutedText(`The ${lanes.length} with the most anomalies, of ${totals}.`, "p"),
  ];
}

function createLane({ workerId, rack, isAlive, rowCount, bars }, durationSeconds, rowHeightPixels, selectedTask) {
  const barElements = bars.map((bar) => {
    const barSeconds = bar.endSeconds - bar.startSeconds;
    const style = {
      left: formatPercent(bar.startSeconds, durationSeconds),
      width: formatPercent(barSeconds, durationSeconds),
      top: `${bar.rowIndex * rowHeightPixels}px`,
      height: `${rowHeightPixels - 1}px`,
    };
    const description = bar.attemptCount > 1
      ? `${bar.taskName} and ${formatNumber(bar.attemptCount - 1)} more`
      : `${bar.taskName}, attempt ${bar.attemptNumber}: ${bar.status}`;
    const title = joinFields(description, formatDuration(barSeconds), ANOMALY_LABELS[bar.anomaly]);
    const element = createElement(`div.bar.fill.${bar.anomaly || bar.taskType}`, { style, title, "data-task": bar.taskName });
    element.classList.toggle("anomalous", Boolean(bar.anomaly));
    element.classList.toggle("selected", bar.taskName === selectedTask);
    return element;
  });
  return createElement(isAlive ? "div.lane" : "div.lane.dead", {},
    createElement("div", { title: joinFields(workerId, rack) }, isAlive ? workerId : `✕ ${workerId}`),
    createElement("div.track", { style: { height: `${rowCount * rowHeightPixels}px` } }, barElements));
}

/** Render the partition sizes of the last stage that has a shuffle. Each bar shows the largest partition of a range. */
export function renderPartitions(job) {
  const stage = job.steps.findLast((candidate) => sumValues(candidate.partition_bytes));
  if (!stage) return [createMutedText("No map output to shuffle.")];
  const sizes = stage.partition_bytes;
  const sortedSizes = sizes.toSorted((left, right) => left - right);
  const maxBytes = sortedSizes.at(-1);
  const medianBytes = sortedSizes[Math.floor(sizes.length / 2)];
  const partitionsPerBar = Math.ceil(sizes.length / MAX_PARTITION_BARS);
  const bars = Array.from({ length: Math.ceil(sizes.length / partitionsPerBar) }, (_, index) => {
    const offset = index * partitionsPerBar;
    const barBytes = Math.max(...sizes.slice(offset, offset + partitionsPerBar));
    const title = `partition ${sizes.indexOf(barBytes, offset)}: ${formatSize(barBytes)}`;
    const fill = barBytes > 3 * medianBytes ? "straggler" : "reduce";
    return createElement(`div.fill.${fill}`, { style: { height: formatPercent(barBytes, maxBytes) }, title });
  });
  const [largestKey] = stage.heaviest_keys;
  return [
    createElement("div.histogram", {}, bars),
    createMutedText(joinFields(`median ${formatSize(medianBytes)}`, `largest ${formatSize(maxBytes)}`), "p"),
    largestKey && createMutedText(`Largest key: ${largestKey.key}, ${formatCount(largestKey.values, "value")}`, "p"),
  ];
}

/** Render a job's input bytes and shuffle bytes by locality level. */
export function renderLocality({ locality }) {
  return [
    ...createLocalityChart("Input", [
      { fill: "reduce", label: "on host", value: locality.input_on_host },
      { fill: "map", label: "on rack", value: locality.input_on_rack },
      { fill: "straggler", label: "off rack", value: locality.input_off_rack },
      { fill: "other", label: "shared storage", value: locality.input_unplaced },
    ]),
    ...createLocalityChart("Shuffle", [
      { fill: "reduce", label: "on worker", value: locality.shuffle_on_worker },
      { fill: "map", label: "on rack", value: locality.shuffle_on_rack },
      { fill: "straggler", label: "off rack", value: locality.shuffle_off_rack },
    ]),
  ];
}

function createLocalityChart(title, levels) {
  const segments = levels.filter(({ value }) => value);
  const totalBytes = sumValues(segments.map(({ value }) => value));
  const legendItems = segments.map(({ fill, label, value }) =>
    createLegendItem(fill, `${formatNumber((100 * value) / totalBytes, 0)}% ${label}`));
  return [
    createElement("div", {}, `${title} `, createMutedText(formatSize(totalBytes))),
    createStackedBar(segments, totalBytes),
    createElement("div.legend", {}, legendItems),
  ];
}

/** Render a job's counters, with the user-defined counters before the built-in ones. */
export function renderCounters(job) {
  const counters = Object.entries(job.counters).sort(([left], [right]) => left.startsWith("zmr.") - right.startsWith("zmr."));
  return counters.map(([name, value]) =>
    createElement("div.item", {}, createElement("span", { title: name }, name), createElement("span", {}, formatNumber(value))));
}

/** Render log events, each followed by its captured task output, if any. */
export function renderLog(events) {
  if (!events.length) return [createMutedText("The master's log has no matching events.")];
  return events.map(([timestamp, level, name, { job, text, ...fields }]) => {
    const definedFields = Object.entries(fields).filter(([, value]) => value !== null);
    return createElement("div", {},
      createMutedText(new Date(1000 * timestamp).toLocaleTimeString("en-GB")),
      createElement(["warning", "error"].includes(level) ? `b.${level}` : "b", {}, name),
      definedFields.map(([field, value]) => `${field}=${value}`).join(" "),
      text && createElement("pre", {}, text));
  });
}
