// The run's data, and helpers for elements and formatting. Text is never parsed as markup.

const run = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter(Boolean));
  return element;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS(byId("bar").namespaceURI, tag), attributes, children);
}

function put(parent, ...children) {
  parent.replaceChildren(...children.flat(2).filter(Boolean));
}

const path = (kind, d) => d && svg("path", { class: kind, d });
const box = (x, y, width, height) => `M${x},${y}h${width}v${height}h${-width}z`;

function caption(x, y, words, anchor = "start", kind = "") {
  return svg("text", { x, y, "text-anchor": anchor, class: kind }, words);
}

/** Binary search: the first index from which on `reached` is true. */
function search(list, reached) {
  let [low, high] = [0, list.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (reached(list[middle])) high = middle;
    else low = middle + 1;
  }
  return low;
}

const twoDigits = (number) => String(Math.floor(number)).padStart(2, "0");
const withCommas = (number) => number.toLocaleString("en-US");
const count = (number, noun) => `${withCommas(number)} ${noun}${number === 1 ? "" : "s"}`;

function duration(seconds) {
  if (seconds > 0 && seconds < 0.1) return `${+(seconds * 1000).toPrecision(2)} ms`;
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
  const [minutes, hours] = [Math.floor(seconds / 60), Math.floor(seconds / 3600)];
  if (minutes < 60) return `${minutes} m ${twoDigits(seconds % 60)} s`;
  if (hours < 48) return `${hours} h ${twoDigits(minutes % 60)} m`;
  return `${Math.floor(hours / 24)} d ${hours % 24} h`;
}

function percent(share) {
  if (share > 0 && share < 0.0005) return "<0.1%";
  return share < 1 && share >= 0.9995 ? ">99.9%" : `${(100 * share).toFixed(1)}%`;
}

function number(value, digits = 6) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "+∞" : "−∞";
  const [rounded, size] = [+value.toPrecision(digits), Math.abs(value)];
  return size && (size < 1e-3 || size >= 1e6) ? rounded.toExponential() : String(rounded);
}

// Times are in seconds from the run's first event, and are shown in the reader's time zone.
const dateOf = (time) => new Date(Math.round((run.began + time) * 1000));
const DAYS = new Intl.DateTimeFormat("en-US", { month: "short", day: "numeric" });
const day = (time) => DAYS.format(dateOf(time));

/** To the minute, the second or a part of that, as `precision` in seconds asks. */
function clock(time, precision = 1) {
  const date = dateOf(time);
  const minute = `${twoDigits(date.getHours())}:${twoDigits(date.getMinutes())}`;
  if (precision >= 60) return minute;
  const decimals = clamp(Math.ceil(-Math.log10(precision) - 1e-9), 0, 3);
  const fraction = (date.getMilliseconds() / 1000).toFixed(3).slice(1, decimals + 2);
  return `${minute}:${twoDigits(date.getSeconds())}${decimals ? fraction : ""}`;
}

const moment = (time, precision = 1) => `${day(time)} ${clock(time, precision)}`;
