// A metric, or the time of a step, over time.

const NOT_FINITE = { nan: NaN, inf: Infinity, "-inf": -Infinity };
const OUTLIER = 6; // How many times the range of most values an outlier lies beyond them.

function pointsOf(series, format) {
  const [breaks, undone] = [new Set(series.breaks), new Set(series.undone)];
  return series.times.map((time, place) => ({
    time,
    step: series.steps[place],
    value: NOT_FINITE[series.values[place]] ?? series.values[place],
    first: breaks.has(place),
    undone: undone.has(place),
    note() {
      const facts = [stepOf(this), moment(time), this.undone && "this step was made again later"];
      return note(null, `${series.name}: ${format(this.value)}`, facts);
    },
  }));
}

/** The range to draw for these values. They are halved, so that large ones do not overflow. */
function rangeOf(values, trim) {
  const sorted = Float64Array.from(values, (value) => value / 2).sort();
  const cut = trim && sorted.length >= 20 ? Math.ceil(sorted.length / 100) : 0;
  const [most, least] = [sorted.at(-1 - cut), sorted[cut]];
  const reach = OUTLIER * Math.max(most - least, Math.abs(most) / 20);
  const low = sorted[search(sorted, (value) => value >= least - reach)];
  const high = sorted[search(sorted, (value) => value > most + reach) - 1];
  const flat = high - low <= Math.abs(high) * 1e-6;
  const pad = flat ? Math.abs(high) / 10 || 0.5 : high / 20 - low / 20;
  return [low - pad, high + pad];
}

function roundValues(low, high) {
  const rough = high / 4 - low / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((each) => each * power >= rough * 0.75);
  const first = Math.ceil(low / step);
  return Array.from({ length: 7 }, (_, n) => (first + n) * step).filter((value) => value <= high);
}

class CurveRow extends Row {
  /** `panel` holds its controls. */
  constructor(panel, height, format) {
    super("", "", height);
    Object.assign(this, { panel, format });
    this.element.tabIndex = 0;
    panel.append(this.element);
    panel.addEventListener("change", () => this.draw());
  }

  choose(series) {
    this.items = pointsOf(series, this.format);
    this.element.setAttribute("aria-label", `The curve of ${series.name}`);
  }

  y({ value }) {
    return clamp(this.unclamped(value), this.top, this.height - 6);
  }

  unclamped(value) {
    if (!Number.isFinite(value)) return 0;
    const share = (this.scaled(value) / 2 - this.low) / (this.high - this.low);
    const y = this.height - 6 - share * (this.height - 6 - this.top);
    return Number.isNaN(y) ? Infinity : Math.round(y * 10) / 10; // NaN: a negative's logarithm.
  }

  /** Of the points beside the pointer, the nearest; a spike is too thin to be hit exactly. */
  at(x, y) {
    const beside = super.at(x);
    const next = search(this.items, (item) => view.x(item.time) >= x);
    const near = beside.length ? beside : this.items.slice(Math.max(next - 1, 0), next + 1);
    const distance = (item) => Math.hypot(3 * (view.x(item.time) - x), this.y(item) - y);
    const visible = view.visible(near);
    return visible.length ? [visible.reduce((a, b) => (distance(b) < distance(a) ? b : a))] : [];
  }

  shapes() {
    const [from, to] = view.range(this.items);
    const points = this.items.slice(Math.max(from - 1, 0), to + 1);
    const inView = this.items.slice(from, to);
    const nonFinite = inView.filter((point) => !Number.isFinite(point.value));
    const log = this.panel.querySelector(".log").checked;
    this.scaled = log ? Math.log10 : (value) => value;
    this.top = nonFinite.length ? 22 : 8;
    const values = points.map((point) => this.scaled(point.value)).filter(Number.isFinite);
    const trim = this.panel.querySelector(".trim").checked;
    [this.low, this.high] = values.length ? rangeOf(values, trim) : [0, 1];
    const beyond = inView.filter(
      (point) => Number.isFinite(point.value) && this.y(point) !== this.unclamped(point.value),
    );
    const key = (shape, words) => [symbol(shape), words];
    put(
      this.panel.querySelector(".hint"),
      inView.some((point) => point.undone) && key(path("undone", "M1,7h13"), "made again later"),
      beyond.length && key(path("beyond", "M7,3l4,7h-8z"), "off the scale"),
      nonFinite.length && key(mark("failure", 7, 7), "not finite"),
    );
    const inside = svg("svg", { width: view.width, height: this.height }, this.lines(points));
    const levels = values.length ? this.levels(log) : [];
    const marks = [this.arrows(beyond), this.nonFiniteMarks(nonFinite)];
    return [backdrop.shapes(this.height), levels, inside, ...marks];
  }

  levels(log) {
    const [low, high] = [this.low, this.high].map((half) => clamp(2 * half, -1e308, 1e308));
    let values = roundValues(low, high);
    if (log && high - low > 2.5) values = values.filter(Number.isInteger).map((n) => 10 ** n);
    else if (log) {
      const powers = [0, 1, 2, 3].map((n) => 10 ** (Math.floor(low) + n));
      const round = powers.flatMap((power) => [power, 2 * power, 5 * power]);
      values = high - low > 1 ? round : roundValues(10 ** low, 10 ** high);
    }
    return values.flatMap((value) => {
      const y = Math.round(this.unclamped(value)) + 0.5;
      if (!(y >= this.top && y <= this.height - 5)) return [];
      return [path("grid", `M0,${y}H${view.width}`), caption(-8, y + 4, this.format(value), "end")];
    });
  }

  /** Where many points share a pixel, the line is their median, over a band of their extremes. */
  lines(points) {
    const drawn = { envelope: "", undone: "", curve: "" };
    let [column, last] = [null, null];
    const flush = () => {
      if (!column) return;
      const { x, ys, kind, joined } = column;
      const y = ys.sort((a, b) => a - b)[ys.length >> 1];
      if (ys.length > 1) drawn.envelope += `M${x},${ys[0]}V${ys.at(-1)}`;
      if (joined && last.kind !== kind) drawn[kind] += `M${last.x},${last.y}`;
      drawn[kind] += joined ? `L${x},${y}` : `M${x - 0.5},${y}h0.5`;
      [column, last] = [null, { x, y, kind }];
    };
    let broken = true;
    for (const point of points) {
      broken ||= point.first;
      if (!Number.isFinite(point.value)) {
        broken = true;
        continue;
      }
      const [x, kind] = [view.x(point.time), point.undone ? "undone" : "curve"];
      const shared = column && Math.floor(x) === Math.floor(column.x);
      if (!shared) flush();
      column ??= { x, ys: [], kind, joined: !broken };
      if (kind === "curve") column.kind = kind;
      column.ys.push(this.y(point));
      broken = false;
    }
    flush();
    return Object.entries(drawn).map(([kind, d]) => path(kind, d));
  }

  arrows(points) {
    const arrows = points.map((point) => {
      const [x, y] = [Math.round(view.x(point.time)), this.y(point)];
      return y === this.top ? `M${x},${y - 7}l4,7h-8z` : `M${x},${y + 6}l4,-7h-8z`;
    });
    return path("beyond", [...new Set(arrows)].join(""));
  }

  /** A cross for what is not finite, named where there is room, and a line where they run on. */
  nonFiniteMarks(points) {
    const [shapes, columns] = [[], new Set()];
    let [free, named] = [-Infinity, null];
    for (const { time, value } of points) {
      const [x, name] = [view.x(time), number(value)];
      columns.add(`M${Math.round(x) - 1},17h2v3h-2z`);
      if (x < (name === named ? free + 80 : free)) continue;
      const label = x > view.width - 20 ? [x - 8, 12, name, "end"] : [x + 8, 12, name, "start"];
      shapes.push(mark("failure", x, 8), caption(...label, "bad over"));
      [free, named] = [x + 42, name];
    }
    return [path("failure", [...columns].join("")), ...shapes];
  }
}

function curveRows() {
  const showEmpty = (panel, words) => {
    for (const control of panel.querySelectorAll("label, select")) control.hidden = true;
    panel.querySelector("h2").after(html("span", {}, words));
  };
  const [rows, menu] = [[], byId("metric-name")];
  if (run.metrics.length) {
    const row = new CurveRow(byId("metric"), 150, (value) => number(value));
    put(menu, run.metrics.map((series) => html("option", {}, series.name)));
    menu.addEventListener("change", () => row.choose(run.metrics[menu.selectedIndex]));
    row.choose(run.metrics[0]);
    rows.push(row);
  } else {
    showEmpty(byId("metric"), "None was recorded. They come from step.record, commit or report.");
  }
  if (run.step_times.times.length) {
    const seconds = (s) => (s && s < 1 ? `${number(s * 1000, 4)} ms` : `${number(s, 4)} s`);
    rows.push(new CurveRow(byId("step-time"), 96, seconds));
    rows.at(-1).choose(run.step_times);
  } else {
    showEmpty(byId("step-time"), "No steps were timed. Outlast does not see a plain script's.");
  }
  return rows;
}
