// The heading, the figures and the goodput bar.

function showSummary() {
  const { goodput, state } = run;
  document.title = `${run.name} · Outlast timeline`;
  byId("name").textContent = run.name;
  byId("state").textContent = byId("state").className = state;

  const style = { year: "numeric", timeZoneName: "short" };
  const parts = new Intl.DateTimeFormat("en-US", style).formatToParts(dateOf(0));
  const part = (type) => parts.find((each) => each.type === type).value;
  const began = `began ${day(0)}, ${part("year")}, ${clock(0)} ${part("timeZoneName")}`;
  const launches = run.launches > 1 ? ` · ${withCommas(run.launches)} launches` : "";
  const where = html("bdi", {}, run.location);
  put(byId("where"), where, state !== "empty" && ` · ${began}${launches}`);

  const waiting = run.waiting_for && ` It was waiting for ${run.waiting_for}.`;
  const reason = {
    empty: "The event log has no events yet.",
    running: `The run was live when this was drawn, as of ${moment(run.length)}.${waiting}`,
    crashed: `The run vanished with no ending. Its last sign of life was at ${moment(run.length)}.`,
    finished: "",
  }[state] ?? run.reason;
  byId("reason").textContent = reason;
  byId("reason").hidden = !reason;
  put(byId("alarms"), run.alarms.map((text) => html("li", {}, text)));
  byId("alarms").hidden = !run.alarms.length;
  byId("left-out").textContent = `Only in events.jsonl: ${run.left_out.join("; ")}.`;
  byId("left-out").hidden = !run.left_out.length;
  if (state === "empty") return;

  const timed = run.sampled && goodput.wall_s > 0;
  const figures = [
    timed && ["Goodput", percent(goodput.ratio)],
    ["Running time", duration(goodput.wall_s)],
    run.step != null && ["Step", withCommas(run.step)],
    ["Nodes", withCommas(nodes.length)],
    ["Failures", withCommas(run.failures)],
    ["Checkpoints", withCommas(run.saves)],
  ].filter(Boolean);
  const figure = ([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value));
  put(byId("figures"), figures.map(figure));
  byId("goodput").hidden = !timed;
  if (timed) showGoodput();
}

function showGoodput() {
  const { parts_s: seconds, wall_s: wall, not_running_s: idle } = run.goodput;
  const parts = Object.entries(run.parts).map(([part, name]) => {
    return { part, name, share: seconds[part] / wall };
  });
  const words = ({ part, name, share }) => `${name} ${percent(share)}, ${duration(seconds[part])}`;
  let left = 0;
  const pieces = parts.map((each) => {
    const size = { x: `${100 * left}%`, width: `${100 * each.share}%`, height: 20 };
    left += each.share;
    return svg("rect", { ...size, fill: paint(each.part) }, svg("title", {}, words(each)));
  });
  put(byId("bar"), pieces);
  byId("bar").setAttribute("aria-label", parts.map(words).join("; "));
  const entry = ({ part, name, share }) => {
    const length = share > 0 && html("span", { class: "dim" }, ` ${duration(seconds[part])}`);
    return html("li", {}, swatch(part), `${name} `, html("b", {}, percent(share)), length);
  };
  const between = idle >= 1 && [swatch("gap"), `not counted: ${duration(idle)} between launches`];
  put(byId("parts"), parts.map(entry), between && html("li", { class: "dim" }, between));
}
