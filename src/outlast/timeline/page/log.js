// The incidents that are in view, as a list that can be searched.

const PAGE = 50;

const log = {
  limit: PAGE,

  begin() {
    byId("log-filter").addEventListener("input", log.restart);
    byId("log-kind").addEventListener("change", log.restart);
    byId("more").addEventListener("click", () => {
      const known = log.limit;
      log.limit += 4 * PAGE;
      log.list();
      byId("entries").children[known].firstChild.focus();
    });
  },

  restart() {
    log.limit = PAGE;
    log.list();
  },

  list() {
    const [wanted, kind] = [byId("log-filter").value.trim().toLowerCase(), byId("log-kind").value];
    const has = (text) => text?.toLowerCase().includes(wanted);
    const found = view
      .visible(incidents)
      .filter((each) => !kind || each.kind === kind)
      .filter((each) => !wanted || has(each.text) || has(run.details[each.detail]));
    const where = view.span < view.fullSpan ? ", in the time shown" : "";
    const some = found.length < incidents.length ? `${withCommas(found.length)} of ` : "";
    byId("log-count").textContent = `${some}${withCommas(incidents.length)}${where}`;
    put(byId("entries"), found.slice(0, log.limit).map(log.entry));
    byId("more").hidden = found.length <= log.limit;
  },

  entry(incident) {
    const button = html(
      "button",
      { type: "button" },
      html("span", { class: "when" }, moment(incident.time)),
      html("span", { class: "kind" }, icon(incident.kind), incident.kind),
      html("bdi", {}, incident.text),
      incident.then && html("span", { class: "dim" }, incident.then),
    );
    button.addEventListener("click", () => {
      openItem(incident);
      byId("chart").scrollIntoView();
      byId("opened-text").focus();
    });
    return html("li", {}, button);
  },
};
