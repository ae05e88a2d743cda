// Text formatting of numbers, sizes and durations.

const SIZE_UNITS = ["B", "KB", "MB", "GB", "TB"];

/** Join the non-empty `fields` with a separator. */
export function joinFields(...fields) {
  return fields.filter(Boolean).join(" · ");
}

/** Format `value` as a CSS percentage of `total`. */
export function formatPercent(value, total) {
  return `${total ? (100 * value) / total : 0}%`;
}

/** Format `value` with thousands separators. */
export function formatNumber(value, maximumFractionDigits = 3) {
  return Number(value).toLocaleString("en", { maximumFractionDigits });
}

/** Format `count` with the singular or plural of `noun`. */
export function formatCount(count, noun) {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** Format `sizeBytes` in decimal units. */
export function formatSize(sizeBytes) {
  const unitIndex = Math.min(SIZE_UNITS.length - 1, Math.floor(Math.log10(Math.max(sizeBytes, 1)) / 3));
  const scaledSize = sizeBytes / 1000 ** unitIndex;
  return `${formatNumber(scaledSize, scaledSize < 100 ? 1 : 0)} ${SIZE_UNITS[unitIndex]}`;
}

/** Format `seconds` with at most two units, such as "3 min 20 s". */
export function formatDuration(seconds) {
  if (seconds < 60) return `${formatNumber(seconds, seconds < 1 ? 3 : 1)} s`;
  const [majorUnit, minorUnit] = seconds < 3600 ? ["min", "s"] : ["h", "min"];
  const minorUnitCount = Math.floor(seconds < 3600 ? seconds : seconds / 60);
  const remainder = minorUnitCount % 60;
  return `${Math.floor(minorUnitCount / 60)} ${majorUnit}${remainder ? ` ${remainder} ${minorUnit}` : ""}`;
}
