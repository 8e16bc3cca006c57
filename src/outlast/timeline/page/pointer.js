// Rows on the time axis, and what the pointer and the keys do with them.
//
// A row's `items` are in order of `time`. Each has a `note()` that describes it, and perhaps a
// `span` of time to zoom to.

const REACH = 8; // How near to an item the pointer must be, in pixels.
const NOTES_SHOWN = 3;

/** A description: a bold line, a dim one, and a block of evidence. */
function note(symbol, headline, facts, detail = "") {
  return html(
    "div",
    { class: "note" },
    html("p", {}, symbol, html("bdi", {}, headline)),
    html("p", { class: "dim" }, facts.filter(Boolean).join(" · ")),
    detail && html("pre", {}, detail),
  );
}

const tip = {
  show(notes, x, top, bottom) {
    const element = byId("tip");
    put(element, notes);
    element.hidden = false;
    const { offsetWidth: width, offsetHeight: height } = element;
    const fits = bottom + height + 12 < innerHeight;
    const right = document.documentElement.clientWidth - width - 8;
    element.style.left = `${Math.max(Math.min(x + 12, right), 8)}px`;
    element.style.top = `${Math.max(fits ? bottom + 6 : top - height - 6, 4)}px`;
  },

  hide() {
    byId("tip").hidden = true;
    for (const cursor of document.querySelectorAll(".cursor")) cursor.remove();
  },
};

let opened = null;

/** Zooms to an item, and keeps its whole description up, to be read and copied. */
function openItem(item) {
  opened = item;
  put(byId("opened-text"), item.note(true));
  byId("opened").hidden = false;
  if (item.span) view.frame(...item.span);
  else if (view.span > 120) view.frame(item.time - 15, item.time + 15);
  else view.reveal(item.time);
  if (item.lane != null) lanes.reveal(item.lane);
}

function closeItem() {
  opened = null;
  byId("opened").hidden = true;
  tip.hide();
}

class Row {
  /** `label` is in the gutter, and `name` is for a screen reader. */
  constructor(name, label, height, items = []) {
    Object.assign(this, { height, items, current: -1 });
    this.plot = svg("svg", { class: "plot", height, "aria-hidden": true });
    this.element = html(
      "div",
      { class: "row", role: "group", "aria-label": name, "aria-describedby": "keys" },
      html("div", { class: "label" }, label),
      this.plot,
    );
    if (items.length) this.element.tabIndex = 0;
    this.element.addEventListener("keydown", (event) => this.onKey(event));
    this.element.addEventListener("focus", () => this.onFocus());
    this.element.addEventListener("blur", tip.hide);
    this.plot.addEventListener("pointerdown", (event) => this.onPress(event));
    this.plot.addEventListener("pointermove", (event) => event.buttons || this.onHover(event));
    this.plot.addEventListener("pointerleave", () => {
      tip.hide();
      byId("hairline").hidden = true;
    });
    this.plot.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
  }

  draw() {
    this.plot.setAttribute("width", view.width);
    put(this.plot, this.shapes());
  }

  shapes() {
    return [];
  }

  y(_item) {
    return this.height / 2;
  }

  /** What the pointer is on. */
  at(x, _y) {
    const from = search(this.items, (item) => view.x(item.time) >= Math.max(x - REACH, -1));
    const to = search(this.items, (item) => view.x(item.time) > x + REACH);
    return this.items.slice(from, to);
  }

  offset(event) {
    const { left, top } = this.plot.getBoundingClientRect();
    return [clamp(event.clientX - left, 0, view.width), event.clientY - top];
  }

  point(items, x) {
    tip.hide();
    if (!items.length) return;
    const byWeight = [...items].sort((a, b) => (b.weight ?? 0) - (a.weight ?? 0));
    const notes = byWeight.slice(0, NOTES_SHOWN).map((item) => item.note(false));
    for (const each of notes.slice(1)) each.querySelector("pre")?.remove();
    const more = items.length - notes.length;
    const hint = `and ${withCommas(more)} more: click to zoom in`;
    if (more) notes.push(html("p", { class: "dim" }, hint));
    const [first] = byWeight;
    if (!first.wide) {
      const centre = { cx: view.inside(first.time), cy: this.y(first) };
      this.plot.append(svg("circle", { class: "cursor", r: first.kind ? 9 : 4, ...centre }));
    }
    const { left, top, bottom } = this.plot.getBoundingClientRect();
    tip.show(notes, left + x, top, bottom);
  }

  onHover(event) {
    const [x, y] = this.offset(event);
    const items = this.at(x, y);
    this.point(items, x);
    this.plot.classList.toggle("on-mark", items.some((item) => item.kind));
    overlay("hairline", x, x);
  }

  onClick(x, y) {
    const items = this.at(x, y).filter((item) => item.kind || item.span);
    if (!items.length) return;
    const [start, end] = [items[0].time, items.at(-1).time];
    if (items.length > NOTES_SHOWN && end - start > MIN_SPAN) view.frame(start, end, 0.1);
    else openItem(items.reduce((best, item) => (item.weight > best.weight ? item : best)));
  }

  /** A drag zooms to what it covers, or with Shift, pans. It survives a redraw of this row. */
  onPress(press) {
    if (press.button) return;
    const [[x, y], from, drag] = [this.offset(press), view.from, new AbortController()];
    const reached = (event) => clamp(x + event.clientX - press.clientX, 0, view.width);
    const listen = (type, listener) => addEventListener(type, listener, { signal: drag.signal });
    const finish = () => {
      drag.abort();
      byId("brush").hidden = true;
    };
    listen("pointermove", (event) => {
      const moved = ((event.clientX - press.clientX) / view.width) * view.span;
      if (press.shiftKey) view.show(from - moved, view.span);
      else overlay("brush", x, reached(event));
    });
    listen("pointercancel", finish);
    listen("pointerup", (event) => {
      finish();
      const [left, right] = [Math.min(x, reached(event)), Math.max(x, reached(event))];
      if (press.shiftKey) return;
      if (right - left < 5) this.onClick(x, y);
      else view.show(view.positionAt(left), view.positionAt(right) - view.positionAt(left));
    });
  }

  /** The plain wheel is left to scroll the page. A pinch arrives as the wheel with Ctrl. */
  onWheel(event) {
    const sideways = event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY);
    if (event.ctrlKey || event.metaKey) {
      const factor = Math.exp(clamp(event.deltaY, -50, 50) / 100);
      view.zoom(factor, view.positionAt(this.offset(event)[0]));
    } else if (sideways) view.show(view.positionAt(event.deltaX || event.deltaY), view.span);
    else return;
    event.preventDefault();
  }

  onFocus() {
    const [from, to] = view.range(this.items);
    if (this.current < from || this.current >= to) this.current = from < to ? from : from - 0.5;
    if (from < to && this.element.matches(":focus-visible")) {
      requestAnimationFrame(() => document.activeElement === this.element && this.go(this.current));
    }
  }

  go(place) {
    this.current = clamp(place, 0, this.items.length - 1);
    const item = this.items[this.current];
    view.reveal(item.time);
    this.point([item], view.inside(item.time));
  }

  onKey(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const stride = event.shiftKey ? Math.ceil(view.visible(this.items).length / 10) || 1 : 1;
    const action = {
      ArrowLeft: () => this.go(Math.ceil(this.current) - stride),
      ArrowRight: () => this.go(Math.floor(this.current) + stride),
      Home: () => this.go(0),
      End: () => this.go(Infinity),
      ArrowUp: () => this.leave(-1),
      ArrowDown: () => this.leave(1),
      Enter: () => this.items[this.current] && openItem(this.items[this.current]),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }

  leave(direction) {
    const rows = [...document.querySelectorAll(".row[tabindex]")];
    rows[rows.indexOf(this.element) + direction]?.focus();
  }
}

/** Lays the brush or the hairline over all the rows. */
function overlay(id, x, otherX) {
  const element = byId(id);
  element.style.left = `calc(var(--gutter) + ${Math.min(x, otherX)}px)`;
  element.style.width = `${Math.abs(x - otherX)}px`;
  element.hidden = false;
}
