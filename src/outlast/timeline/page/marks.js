// Shapes and patterns. Each meaning has its own, so that none depends on colour alone.

const DIAMOND = "m0,-6l5,6l-5,6l-5,-6z";
const CROSS = "m0,-2.4l3.4,-3.4l2.4,2.4l-3.4,3.4l3.4,3.4l-2.4,2.4l-3.4,-3.4l-3.4,3.4l-2.4,-2.4"
  + "l3.4,-3.4l-3.4,-3.4l2.4,-2.4z";
const SHAPES = {
  failure: CROSS,
  damaged: CROSS,
  warning: "m0,-6l6,11h-12z",
  decision: "m0,6l6,-11h-12z",
  recovery: "m-4.5,0a4.5,4.5 0 1 0 9,0a4.5,4.5 0 1 0 -9,0z",
  notice: "m-3,-3h6v6h-6z",
  kept: DIAMOND,
  gone: "m0,-4l3.3,4l-3.3,4l-3.3,-4z",
};
const HATCHES = {
  useful: "",
  redone: "M0,0L6,6M6,0L0,6",
  startup: "M3,2.4v1.2",
  recovery: "M0,6L6,0M-1,1L1,-1M5,7L7,5",
  checkpoint: "M0,3H6",
  waiting_for_nodes: "M3,0V6",
  shutdown: "M3,0V6M0,3H6",
};

const paint = (part) => `url(#${part}-pattern)`;
const mark = (kind, x, y) => path(`mark ${kind}`, `M${x},${y}${SHAPES[kind]}`);
const symbol = (shape) => svg("svg", { class: "icon", "aria-hidden": true }, shape);
const icon = (kind) => symbol(mark(kind, 7, 7));
const swatch = (part) => symbol(svg("rect", { width: 14, height: 14, rx: 3, fill: paint(part) }));

function definePatterns() {
  const pattern = (name, ground, stroke, d) =>
    svg(
      "pattern",
      { id: `${name}-pattern`, width: 6, height: 6, patternUnits: "userSpaceOnUse" },
      svg("rect", { width: 6, height: 6, fill: `var(--${ground})` }),
      d && svg("path", { d, stroke: `var(--${stroke})`, "stroke-width": 1.1, opacity: 0.75 }),
    );
  put(
    byId("patterns"),
    Object.entries(HATCHES).map(([part, d]) => pattern(part, part, "card", d)),
    pattern("gap", "card", "line", "M0,0L6,6M-1,5L1,7M5,-1L7,1"),
  );
}

/** Overlapping marks merge into the most important one, with a count if there is room. */
function clusters(items, y) {
  const found = [];
  for (const item of items) {
    const [x, last] = [view.x(item.time), found.at(-1)];
    if (!last || x - last.x > REACH) found.push({ x, item, size: 1 });
    else {
      last.size++;
      if (item.weight > last.item.weight) last.item = item;
    }
  }
  return found.flatMap(({ x, item, size }, place) => {
    const room = (found[place + 1]?.x ?? view.width + 20) - x > 16 + 7 * String(size).length;
    const label = size > 1 && room && caption(x + 8, y + 4, String(size), "start", "strong over");
    return [mark(item.kind, x, y), label];
  });
}

/** For items that are too dense to draw one by one: a bar for every six pixels. */
function histogram(items, height) {
  const bins = new Map();
  for (const item of items) {
    const left = Math.min(Math.floor(view.x(item.time) / 6) * 6, view.width - 5);
    const bin = bins.get(left) ?? bins.set(left, { size: 0, item }).get(left);
    bin.size++;
    if (item.weight > bin.item.weight) bin.item = item;
  }
  const most = Math.max(4, ...[...bins.values()].map((bin) => bin.size));
  const bars = {};
  for (const [left, { size, item }] of bins) {
    const tall = Math.max((size / most) * (height - 6), 2);
    bars[item.kind] = (bars[item.kind] ?? "") + box(left, height - 3 - tall, 5, tall);
  }
  return Object.entries(bars).map(([kind, d]) => path(kind, d));
}

/** What lies behind every row: the ticks, the gaps between launches, and recoveries. */
const backdrop = {
  gaps: [],
  bands: [],

  update() {
    const wide = (intervals, least) =>
      intervals
        .filter(({ start, end }) => end > view.start && start < view.end)
        .map(({ start, end }) => [view.inside(start), view.inside(end), end - start])
        .filter(([left, right]) => right - left >= least);
    backdrop.gaps = wide(gaps, 0.5);
    backdrop.bands = wide(pauses.filter((pause) => pause.activity === "recovery"), 2);
  },

  shapes(height) {
    const boxes = (spans) => spans.map(([x, right]) => box(x, 0, right - x, height)).join("");
    return [
      path("grid", view.ticks.map(({ x }) => `M${Math.round(x) + 0.5},0v${height}`).join("")),
      path("band", boxes(backdrop.bands)),
      backdrop.gaps.length && svg("path", { d: boxes(backdrop.gaps), fill: paint("gap") }),
    ];
  },
};
