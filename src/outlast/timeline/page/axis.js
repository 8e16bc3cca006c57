// The time axis that all rows share. Long gaps between launches are drawn shortened, so a position
// on the axis is a time minus what was cut from the gaps before it.

const MIN_SPAN = 0.02;
const TICK_STEPS = [
  ...[0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30],
  ...[1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720].map((minutes) => minutes * 60),
  ...[1, 2, 4, 7, 14, 28, 91, 364].map((days) => days * 86400),
];

const gaps = (() => {
  const running = run.gaps.reduce((rest, [start, end]) => rest - (end - start), run.length);
  const widest = Math.max(running, MIN_SPAN) * Math.min(0.04, 0.2 / run.gaps.length);
  let folded = 0;
  return run.gaps.map(([start, end]) => {
    const [from, width] = [start - folded, Math.min(end - start, widest)];
    folded += end - start - width;
    return { start, end, from, to: from + width };
  });
})();

function positionOf(time) {
  const gap = gaps[search(gaps, (each) => each.start > time) - 1];
  if (!gap) return time;
  if (time >= gap.end) return gap.to + time - gap.end;
  return gap.from + ((time - gap.start) / (gap.end - gap.start)) * (gap.to - gap.from);
}

function timeOf(place) {
  const gap = gaps[search(gaps, (each) => each.from > place) - 1];
  if (!gap) return place;
  if (place >= gap.to) return gap.end + place - gap.to;
  return gap.start + ((place - gap.from) / (gap.to - gap.from)) * (gap.end - gap.start);
}

const view = {
  fullSpan: Math.max(positionOf(run.length), MIN_SPAN),
  from: 0,
  span: 0,
  width: 0, // In pixels.
  start: 0, // The times at its edges.
  end: 0,
  ticks: [],
  listeners: [],

  x: (time) => Math.round(((positionOf(time) - view.from) / view.span) * view.width * 10) / 10,
  inside: (time) => clamp(view.x(time), 0, view.width),
  positionAt: (x) => view.from + (x / view.width) * view.span,
  timeAt: (x) => timeOf(view.positionAt(x)),

  show(from, span) {
    view.span = clamp(span, MIN_SPAN, view.fullSpan);
    view.from = clamp(from + Math.min(span - view.span, 0) / 2, 0, view.fullSpan - view.span);
    [view.start, view.end] = [timeOf(view.from) - 1e-6, timeOf(view.from + view.span) + 1e-6];
    view.ticks = ticks();
    for (const listener of view.listeners) listener();
  },

  zoom(factor, around = view.from + view.span / 2) {
    const span = clamp(view.span * factor, MIN_SPAN, view.fullSpan);
    view.show(around - ((around - view.from) * span) / view.span, span);
  },

  /** With as much room on either side as `margin` times its length. */
  frame(start, end, margin = 1.5) {
    const [from, length] = [positionOf(start), positionOf(end) - positionOf(start)];
    view.show(from - margin * length, (1 + 2 * margin) * length);
  },

  reveal(time) {
    if (time >= view.start && time <= view.end) return;
    view.show(positionOf(time) - view.span / 2, view.span);
  },

  /** The range of indices that are visible, in a list sorted by time. */
  range: (items) => [
    search(items, (item) => item.time >= view.start),
    search(items, (item) => item.time > view.end),
  ],
  visible: (items) => items.slice(...view.range(items)),
};

/** Round times of day, in each launch that is in view. */
function ticks() {
  const room = (view.span < 5 ? 110 : 84) * (view.span / view.width);
  const step = TICK_STEPS.find((each) => each >= room) ?? room;
  const zone = (time) => run.began - dateOf(time).getTimezoneOffset() * 60;
  const found = [];
  for (let launch = 0; launch <= gaps.length; launch++) {
    const start = Math.max(gaps[launch - 1]?.end ?? 0, view.start);
    const end = Math.min(gaps[launch]?.start ?? Infinity, view.end);
    if (start > end) continue;
    for (let n = Math.ceil((start + zone(start)) / step); ; n++) {
      const rough = n * step - zone(start);
      const time = step > 3600 ? n * step - zone(rough) : rough; // Summer time may have begun.
      if (time > end) break;
      const x = view.x(time);
      if (x >= 0 && !(x - found.at(-1)?.x < 70)) found.push({ time, x, step });
    }
  }
  return found;
}

function drawAxis(height) {
  let lastDay = null;
  const labels = view.ticks.map(({ time, x, step }) => {
    const anchor = x > view.width - 30 ? "end" : "middle";
    if (step >= 86400) return caption(x, height - 8, day(time), anchor);
    const newDay = lastDay !== (lastDay = day(time));
    return [
      caption(x, height - 8, clock(time, step), anchor),
      newDay && caption(x, height - 20, lastDay, anchor, "strong"),
    ];
  });
  const marks = view.ticks.map(({ x }) => `M${Math.round(x) + 0.5},${height - 4}v4`);
  return [labels.flat(), path("tick", marks.join(""))];
}
