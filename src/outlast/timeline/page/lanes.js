// A lane for each node. Only those that are scrolled into view exist as elements.

const LANE_HEIGHT = 22;
const FEW_LANES = 12;

const nodes = run.lanes.map((lane, place) => ({ ...lane, place, incidents: [], failures: 0 }));
for (const incident of incidents) {
  if (incident.lane == null) continue;
  nodes[incident.lane].incidents.push(incident);
  nodes[incident.lane].failures += incident.kind === "failure";
}
const ranked = nodes.some((node) => node.spans.some((span) => span.roles.length));

/** A node's spans, cut where its ranks changed. With no role, it is starting or a spare. */
function segmentsOf(node) {
  return node.spans.flatMap((span) => {
    const roles = [[span.joined, ranked ? "" : "in the job"], ...span.roles];
    const segments = roles.map(([start, role], place) => {
      const end = roles[place + 1]?.[0] ?? span.left ?? run.length;
      const facts = () => [
        `joined ${moment(span.joined)}`,
        span.left != null && `${span.lost ? "lost" : "left"} ${moment(span.left)}: ${span.reason}`,
      ];
      const describe = () => note(null, `${node.name}: ${role || "waiting, or a spare"}`, facts());
      return { time: start, end, role, wide: true, note: describe };
    });
    return segments.filter((segment) => segment.end > segment.time || segment === segments.at(-1));
  });
}

class LaneRow extends Row {
  constructor(node) {
    const segments = segmentsOf(node);
    const tally = node.failures && html("b", { class: "bad" }, `× ${withCommas(node.failures)}`);
    const label = [html("bdi", { title: node.name }, node.name), tally];
    const items = [...segments, ...node.incidents].sort((a, b) => a.time - b.time);
    super(`${node.name}, ${count(node.failures, "failure")}`, label, LANE_HEIGHT, items);
    Object.assign(this, { node, segments });
  }

  at(x) {
    const [marks, time] = [super.at(x).filter((item) => item.kind), view.timeAt(x)];
    const under = this.segments.filter((segment) => segment.time <= time && time <= segment.end);
    return marks.length ? marks : under.slice(-1);
  }

  shapes() {
    let [working, idle] = ["", ""];
    for (const { time, end, role } of this.segments) {
      if (end < view.start || time > view.end) continue;
      const [left, right] = [view.inside(time), view.inside(end)];
      if (role) working += box(left, 6, Math.max(right - left, 1), LANE_HEIGHT - 12);
      else idle += `M${left},${LANE_HEIGHT / 2}H${right}`;
    }
    const marks = clusters(view.visible(this.node.incidents), LANE_HEIGHT / 2);
    return [backdrop.shapes(LANE_HEIGHT), path("idle", idle), path("working", working), marks];
  }

  leave(direction) {
    const neighbour = lanes.listed[lanes.listed.indexOf(this.node) + direction];
    if (neighbour) lanes.reveal(neighbour.place).element.focus();
    else super.leave(direction);
  }
}

/** All nodes at once, by name: a bad node or rack is a stripe, and an outage a column. */
class NodeMap extends Row {
  constructor() {
    const failures = ofKind("failure").filter((failure) => failure.lane != null);
    const label = html("bdi", {}, "All, by name");
    super("The failures of all nodes", label, clamp(nodes.length, 48, 110), failures);
  }

  y({ lane }) {
    return +(3 + ((lane + 0.5) / nodes.length) * (this.height - 6)).toFixed(1);
  }

  at(x, y) {
    return super.at(x).filter((failure) => Math.abs(this.y(failure) - y) <= 4);
  }

  shapes() {
    const failures = view.visible(this.items);
    const field = path("field", box(0, 0, view.width, this.height));
    const behind = [field, backdrop.shapes(this.height)];
    if (failures.length <= 60) {
      return [...behind, failures.map((each) => mark("failure", view.x(each.time), this.y(each)))];
    }
    const often = Math.max(3, (5 * this.items.length) / nodes.length);
    const dots = (some, size) =>
      some.map((each) => box(view.x(each.time) - 1, this.y(each) - 1, size, size)).join("");
    const repeated = failures.filter((each) => nodes[each.lane].failures >= often);
    const others = path(repeated.length ? "failure faint" : "failure", dots(failures, 2));
    return [...behind, others, path("failure", dots(repeated, 2.5))];
  }
}

const lanes = {
  listed: nodes,
  rows: new Map(), // By node.
  map: null,

  begin() {
    const many = nodes.length > FEW_LANES;
    byId("node-filter").hidden = byId("node-order").hidden = !many;
    byId("node-order").value = many ? "trouble" : "name";
    if (many && nodes.some((node) => node.failures)) {
      lanes.map = new NodeMap();
      put(byId("node-map"), lanes.map.element);
    }
    put(
      byId("node-key"),
      [symbol(path("working", box(0, 3, 14, 8))), "has ranks"],
      [symbol(path("idle", "M0,7h14")), "waiting, or a spare"],
    );
    byId("node-filter").addEventListener("input", lanes.list);
    byId("node-order").addEventListener("change", lanes.list);
    byId("lanes").addEventListener("scroll", lanes.arrange);
    lanes.list();
  },

  list() {
    const wanted = byId("node-filter").value.trim().toLowerCase();
    lanes.listed = nodes.filter((node) => node.name.toLowerCase().includes(wanted));
    const byTrouble = (a, b) => b.failures - a.failures || b.incidents.length - a.incidents.length;
    if (byId("node-order").value === "trouble") lanes.listed.sort(byTrouble);
    const failed = lanes.listed.filter((node) => node.failures).length;
    const of = wanted ? `${withCommas(lanes.listed.length)} of ` : "";
    byId("node-count").textContent =
      `${of}${count(nodes.length, "node")}, ${failed ? withCommas(failed) : "none"} with failures`;
    byId("lane-stack").style.height = `${lanes.listed.length * LANE_HEIGHT}px`;
    byId("lanes").scrollTop = 0;
    lanes.rows.clear();
    put(byId("lane-stack"));
    lanes.arrange();
  },

  /** Makes the rows that have come into view, and drops the others. Existing rows stay put. */
  arrange() {
    const first = Math.max(Math.floor(byId("lanes").scrollTop / LANE_HEIGHT) - 2, 0);
    const wanted = lanes.listed.slice(first, first + FEW_LANES + 5);
    for (const [node, row] of lanes.rows) {
      if (wanted.includes(node)) continue;
      row.element.remove();
      lanes.rows.delete(node);
    }
    wanted.forEach((node, place) => {
      if (lanes.rows.has(node)) return;
      const row = new LaneRow(node);
      row.element.style.top = `${(first + place) * LANE_HEIGHT}px`;
      byId("lane-stack").insertBefore(row.element, byId("lane-stack").children[place] ?? null);
      lanes.rows.set(node, row);
      row.draw();
    });
  },

  /** Scrolls to a node's row and returns that, unless the filter hides it. */
  reveal(place) {
    const [panel, top] = [byId("lanes"), lanes.listed.indexOf(nodes[place]) * LANE_HEIGHT];
    if (top < 0) return null;
    panel.scrollTop = clamp(panel.scrollTop, top + LANE_HEIGHT - panel.clientHeight, top);
    lanes.arrange();
    return lanes.rows.get(nodes[place]);
  },

  draw() {
    lanes.map?.draw();
    for (const row of lanes.rows.values()) row.draw();
  },
};
