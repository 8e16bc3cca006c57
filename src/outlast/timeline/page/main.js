// Puts the page together. The URL holds the visible time range, so that a view can be shared.

function switchTheme() {
  const { dataset } = document.documentElement;
  const dark = matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = (dataset.theme ?? (dark ? "dark" : "light")) === "dark" ? "light" : "dark";
}

function showAddress() {
  const [start, end] = location.hash.slice(1).split("-").map(Number);
  if (end > start && Number.isFinite(end)) view.frame(start, end, 0);
  else view.show(0, view.fullSpan);
}

let addressTimer = 0;

/** Browsers refuse an address that changes many times a second. */
function updateAddress() {
  const times = [view.start, view.end].map((time) => +Math.max(time, 0).toFixed(3));
  const [file] = location.href.split("#");
  const address = view.span < view.fullSpan ? `${file}#${times.join("-")}` : file;
  clearTimeout(addressTimer);
  addressTimer = setTimeout(() => history.replaceState(null, "", address), 200);
}

/** The failure after, or before, the open one. With none open, the first or the last in view. */
function neighbouringFailure(direction) {
  const failures = ofKind("failure");
  const [from, to] = view.range(failures);
  const place = failures.indexOf(opened);
  if (place >= from && place < to) return failures[place + direction];
  return failures[direction > 0 ? from : to - 1];
}

/** Returns whether the width of the plots has changed. */
function measure() {
  const gutter = byId("axis").querySelector(".label").offsetWidth;
  const width = Math.max(byId("chart").clientWidth - gutter - 20, 60);
  return view.width !== (view.width = width);
}

function showChart() {
  const axis = new Row("Time", "", 32);
  axis.shapes = () => drawAxis(axis.height);
  const [job, curves] = [jobRows(), curveRows()];
  const key = [icon("kept"), "kept", icon("gone"), "deleted since"];
  put(byId("checkpoint-key"), checkpoints.length && key);
  put(byId("axis"), axis.element);
  put(byId("rows"), job.map((row) => row.element));

  const middle = () =>
    opened && view.visible([opened]).length ? positionOf(opened.time) : undefined;
  const actions = {
    "zoom-in": () => view.zoom(1 / 3, middle()),
    "zoom-out": () => view.zoom(3, middle()),
    "zoom-all": () => view.show(0, view.fullSpan),
    previous: () => openItem(neighbouringFailure(-1)),
    next: () => openItem(neighbouringFailure(1)),
    close: closeItem,
  };
  for (const [id, action] of Object.entries(actions)) byId(id).addEventListener("click", action);
  const keys = { "+": "zoom-in", "=": "zoom-in", "-": "zoom-out", 0: "zoom-all", Escape: "close" };
  addEventListener("keydown", (event) => {
    const typing = event.target.matches("input[type=search], select");
    if (!(typing || event.ctrlKey || event.metaKey || event.altKey)) actions[keys[event.key]]?.();
  });

  view.listeners.push(() => {
    tip.hide();
    backdrop.update();
    for (const row of [axis, ...job, lanes, ...curves]) row.draw();
    log.restart();
    const zoomed = view.span < view.fullSpan;
    byId("span").textContent = zoomed ? `${duration(view.end - view.start - 2e-6)} shown` : "";
    byId("zoom-all").disabled = byId("zoom-out").disabled = !zoomed;
    byId("previous").disabled = !neighbouringFailure(-1);
    byId("next").disabled = !neighbouringFailure(1);
    updateAddress();
  });
  const longest = nodes.reduce((most, node) => Math.max(most, node.name.length), 0);
  document.documentElement.style.setProperty("--names", `${7 * longest + 64}px`);
  measure();
  showAddress();
  lanes.begin();
  lanes.draw();
  log.begin();
  addEventListener("hashchange", showAddress);
  new ResizeObserver(() => {
    requestAnimationFrame(() => measure() && view.show(view.from, view.span));
  }).observe(byId("chart"));
}

definePatterns();
showSummary();
byId("theme").addEventListener("click", switchTheme);
if (run.state !== "empty") showChart();
else for (const id of ["goodput", "chart", "log", "keys"]) byId(id).hidden = true;
