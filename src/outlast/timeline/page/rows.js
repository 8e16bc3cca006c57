// The rows for the job as a whole: its activity, its incidents and its checkpoints.

const WEIGHTS = {
  failure: 3, damaged: 3, warning: 2, decision: 2, kept: 2, recovery: 1, gone: 0, notice: 0,
};
const stepOf = (item) => item.step != null && `step ${withCommas(item.step)}`;

function lastLines(text, most) {
  const lines = text.split("\n");
  const last = lines.slice(-most).map((line) => line.replace(/^(.{150}).+/su, "$1…"));
  return (lines.length > most ? ["…", ...last] : last).join("\n");
}

const incidents = run.incidents.map((incident) => {
  const { time, kind, seconds } = incident;
  const detail = run.details[incident.detail] ?? "The details are only in the event log.";
  const then = kind === "failure" && seconds != null && `training again after ${duration(seconds)}`;
  return {
    ...incident,
    weight: WEIGHTS[kind],
    span: seconds && (kind === "recovery" ? [time - seconds, time] : [time, time + seconds]),
    then,
    note(full) {
      const facts = [moment(time, 0.01), stepOf(incident), then];
      return note(icon(kind), incident.text, facts, full ? detail : lastLines(detail, 6));
    },
  };
});
const ofKind = (...kinds) => incidents.filter((incident) => kinds.includes(incident.kind));

const checkpoints = run.checkpoints.map((saved) => {
  const kind = saved.trouble ? "damaged" : saved.fate === "kept" ? "kept" : "gone";
  const facts = () => [moment(saved.time), stepOf(saved), saved.facts, saved.status, saved.fate];
  const detail = [saved.trouble, saved.metrics].filter(Boolean).join("\n");
  return {
    time: saved.time,
    kind,
    weight: WEIGHTS[kind],
    note: () => note(icon(kind), `checkpoint ${saved.name}`, facts(), detail),
  };
});

function interval(start, end, activity) {
  const name = { useful: "training", gap: "not running" }[activity] ?? run.parts[activity];
  const headline = `${name}: ${duration(end - start)}`;
  const facts = () => [`${moment(start, 0.01)} to ${moment(end, 0.01)}`];
  const describe = () => note(swatch(activity), headline, facts());
  return { time: start, start, end, activity, span: [start, end], wide: true, note: describe };
}

const pauses = run.pauses.map((pause) => interval(...pause));

class ActivityRow extends Row {
  constructor() {
    const idle = run.gaps.map(([start, end]) => interval(start, end, "gap"));
    const intervals = [];
    let time = 0;
    for (const each of [...pauses, ...idle].sort((a, b) => a.start - b.start)) {
      if (each.start > time) intervals.push(interval(time, each.start, "useful"));
      intervals.push(each);
      time = each.end;
    }
    if (run.length > time) intervals.push(interval(time, run.length, "useful"));
    super("What the job was doing", "Job", 26, intervals);
  }

  at(x) {
    const time = view.timeAt(x);
    return [this.items[search(this.items, (each) => each.end >= time)]].filter(Boolean);
  }

  /** A pause too short to have a width is a notch, as deep as its share of that pixel. */
  shapes() {
    const [top, tall] = [4, 18];
    const [drawn, notches, labels] = [{ useful: box(0, top, view.width, tall) }, new Map(), []];
    const add = (activity, d) => (drawn[activity] = (drawn[activity] ?? "") + d);
    for (const { start, end, activity } of this.items) {
      if (activity === "useful" || end <= view.start || start >= view.end) continue;
      const [left, right] = [view.inside(start), view.inside(end)];
      if (right - left >= 1.5 || activity === "gap") {
        add(activity, box(left, top, right - left, tall));
      } else {
        const [column, share] = [Math.floor(left), ((end - start) / view.span) * view.width];
        const notch = notches.get(column) ?? { activity, most: share, share: 0 };
        if (share > notch.most) Object.assign(notch, { activity, most: share });
        notches.set(column, { ...notch, share: notch.share + share });
      }
      if (right - left < 28) continue;
      const [words, x] = [duration(end - start), (left + right) / 2];
      const width = 6 * words.length + 10;
      if (activity !== "gap" && right - left < width + 16) continue;
      const plate = { class: "plate", x: x - width / 2, y: top + 2, width, height: 14, rx: 7 };
      labels.push(svg("rect", plate), caption(x, 17, words, "middle", "strong"));
    }
    const solid = {};
    for (const [x, { activity, share }] of notches) {
      const deep = clamp(share * tall, 3, tall);
      solid[activity] = (solid[activity] ?? "") + box(x, top + tall - deep, 1.5, deep);
    }
    return [
      Object.entries(drawn).map(([activity, d]) => svg("path", { d, fill: paint(activity) })),
      Object.entries(solid).map(([activity, d]) => svg("path", { d, fill: `var(--${activity})` })),
      labels,
    ];
  }
}

class MarkRow extends Row {
  constructor(name, items) {
    const tally = html("b");
    super(name, [html("bdi", {}, name), tally], 24, items);
    this.tally = tally;
  }

  shapes() {
    const [items, y] = [view.visible(this.items), this.height / 2];
    const behind = backdrop.shapes(this.height);
    this.tally.textContent = withCommas(items.length);
    if (items.length > view.width / 14) {
      const rare = items.filter((item) => item.weight >= 2);
      if (rare.length > 20) return [behind, histogram(items, this.height)];
      const common = items.filter((item) => item.weight < 2);
      return [behind, histogram(common, this.height), clusters(rare, y)];
    }
    const lengths = items
      .filter((item) => item.kind === "recovery" && item.span)
      .map(({ span: [start, end] }) => `M${view.inside(start)},${y}H${view.inside(end)}`);
    return [behind, path("length", lengths.join("")), clusters(items, y)];
  }
}

function jobRows() {
  const decisions = ofKind("decision");
  return [
    run.sampled && new ActivityRow(),
    new MarkRow("Failures", ofKind("failure")),
    new MarkRow("Recoveries", ofKind("recovery")),
    decisions.length && new MarkRow("Bad steps", decisions),
    new MarkRow("Checkpoints", checkpoints),
    new MarkRow("Other events", ofKind("warning", "notice")),
  ].filter(Boolean);
}
