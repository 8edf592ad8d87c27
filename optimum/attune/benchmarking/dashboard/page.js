// Draws the page from its embedded data. Text from result files only ever enters the document as text nodes.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const form = document.getElementById("filters");
const find = (selector) => document.querySelector(selector);
const FULL_BAR = { least: 1.5, most: 4 }; // The ratio, or its inverse, at which a table's bars end.
const LISTED_REGRESSIONS = 200;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child != null));
  return node;
}
const note = (...children) => element("span", { className: "note" }, ...children);
const cell = (className, ...children) => element("td", { className }, ...children);
const header = (...columns) =>
  element("tr", {}, ...columns.map(([className, title]) => element("th", { className }, title)));

// Words and numbers

function inUnits(value, units, step, isTick) {
  if (value == null) return "–";
  let index = 0;
  for (; value >= 999.5 && index < units.length - 1; index++) value /= step;
  return `${isTick || !value || value >= 999.5 ? +value.toPrecision(3) : value.toPrecision(3)} ${units[index]}`;
}
const duration = (seconds, isTick) => inUnits(seconds && seconds * 1e9, ["ns", "µs", "ms", "s"], 1000, isTick);
const bytes = (count, isTick) => inUnits(count, ["B", "KiB", "MiB", "GiB", "TiB"], 1024, isTick);
const times = (ratio) => (ratio == null ? "–" : `${ratio < 0.1 ? ratio.toPrecision(2) : ratio.toFixed(ratio < 10 ? 2 : 1)}×`);
const percent = (ratio) => `${ratio >= 1 ? "+" : ""}${((ratio - 1) * 100).toFixed(1)}%`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const setupName = (setup) => [setup.machine, setup.libraries].filter(Boolean).join(" · ");
const commitWords = (run) => [element("code", {}, run.label), ` ${[run.date, run.subject].filter(Boolean).join(" · ")}`];

const METRICS = {
  "": { values: (rival) => rival.median, format: duration, spread: true },
  ratio: { values: (rival) => rival.ratio, format: times, anchor: 1 },
  memory: { values: (rival) => rival.memory, format: bytes, anchor: 0, steps: Array.from({ length: 48 }, (_, power) => 2 ** power) },
};

// Filters, which the address keeps so that a view can be linked to

function readAddress() {
  const wanted = new URLSearchParams(location.hash.slice(1));
  for (const name of ["search", "device", "rival", "metric"]) form.elements[name].value = wanted.get(name) ?? "";
  for (const select of form.querySelectorAll("select")) select.selectedIndex = Math.max(select.selectedIndex, 0);
  form.elements.regressed.checked = wanted.has("regressed");
}

function writeAddress() {
  const chosen = [...new FormData(form)].filter(([, value]) => value);
  history.replaceState(null, "", `#${new URLSearchParams(chosen)}`);
}

/** The cases that pass the filters, each with the rivals to show. */
function selection() {
  const { search, device, rival, regressed } = Object.fromEntries(new FormData(form));
  const words = search.toLowerCase().split(/\s+/);
  return data.setups
    .filter((setup) => !device || setupName(setup) === device)
    .flatMap((setup) =>
      setup.cases.map((task) => {
        const rivals = task.rivals.filter((one) => {
          const haystack = `${task.name} ${one.name} ${setup.machine}`.toLowerCase();
          return (!rival || one.name === rival) && words.every((word) => haystack.includes(word));
        });
        return { setup, task, rivals };
      }),
    )
    .filter(({ rivals }) => rivals.some((one) => !regressed || one.regressions.length));
}

function linkTo(view, text) {
  return element("button", { className: "link", type: "button", onclick: () => view.card.scrollIntoView() }, text);
}

// At a glance

const isStale = (view) => view.task.last < view.setup.runs.length - 1;
const leadOf = (view, rival) => Math.abs(Math.log(rival.ratio[view.task.last]));

function glanceRow(view, rival, fullLead) {
  const { last, rivals, best_peer } = view.task;
  const [peer, ratio] = [rivals[best_peer], rival.ratio[last]];
  const isLevel = Math.abs(ratio - 1) <= data.threshold;
  const isUnsure = !isLevel && !rival.differs;
  const verdict = isLevel || isUnsure ? "level" : ratio > 1 ? "faster" : "slower";
  const reach = 50 * Math.min(leadOf(view, rival) / fullLead, 1);
  const bar = element("i", { style: `${ratio > 1 ? "left" : "right"}: 50%; width: ${reach}%` });
  const isUsual = rival === rivals.find((one) => one.role === "ours");
  const name = linkTo(view, view.task.name);
  name.append(note(isUsual ? null : ` ${rival.name}`, isStale(view) ? "\u00a0†" : null));
  const against = element("span", { className: "note narrow" }, `against ${peer.name}`);
  const figures = (one) => `${one.name}: ${duration(one.median[last])}, ${bytes(one.memory[last])}`;
  return element(
    "tr",
    { title: `${figures(rival)}\n${figures(peer)}\nat ${view.setup.runs[last].label}` },
    cell("", name, against),
    cell("peer note wide", peer.name),
    cell(`bar ${verdict}`, element("div", { className: "track" }, bar)),
    cell(`ratio ${verdict}`, `${isUnsure ? "~" : ""}${times(ratio)}`),
    cell("roomy", duration(rival.median[last])),
    cell("roomy note", duration(peer.median[last])),
    cell("roomy", bytes(rival.memory[last])),
    cell("roomy note", bytes(peer.memory[last])),
  );
}

/** Our first rival stands for a case: the automatic choice, unless the filters leave only another. */
function showGlance(views) {
  const cards = data.setups.flatMap((setup) => {
    const rows = views
      .filter((view) => view.setup === setup)
      .map((view) => [view, view.rivals.find((rival) => rival.ratio?.[view.task.last] != null)])
      .filter(([, rival]) => rival);
    if (!rows.length) return [];
    const longest = rows.reduce((lead, row) => Math.max(lead, leadOf(...row)), Math.log(FULL_BAR.least));
    const fullLead = Math.min(longest, Math.log(FULL_BAR.most));
    const figures = ["time", "peer's", "memory", "peer's"].map((title) => ["roomy", title]);
    const key = rows.some(([view]) => isStale(view)) ? "† last measured before the latest run" : "";
    const titles = header(["", key], ["peer wide", "best peer"], ["", ""], ["", "speed"], ...figures);
    const title = element("h3", {}, setup.machine, " ", note(setup.libraries));
    const table = element("table", {}, titles, ...rows.map((row) => glanceRow(...row, fullLead)));
    return [element("div", { className: "card" }, title, table)];
  });
  find("#glance .content").replaceChildren(...cards);
  find("#glance").hidden = !cards.length;
}

// Regressions

function showRegressions(views) {
  const found = views.flatMap((view) =>
    view.rivals.flatMap((rival) => rival.regressions.map((step) => ({ view, rival, step }))),
  );
  const order = ({ view, step }) => view.setup.runs[step.run].order;
  const items = found
    .sort((a, b) => order(b) - order(a) || b.step.ratio - a.step.ratio)
    .slice(0, LISTED_REGRESSIONS)
    .map(({ view, rival, step }) => {
      const base = `since ${view.setup.runs[step.base].label}${step.yardstick ? `, relative to ${step.yardstick}` : ""}`;
      return element(
        "li",
        {},
        element("b", { className: "slower" }, percent(step.ratio)),
        linkTo(view, rival.name === view.task.name ? rival.name : `${view.task.name}: ${rival.name}`),
        element("p", {}, ...commitWords(view.setup.runs[step.run])),
        note(`${percent(step.low)} to ${percent(step.high)} ${base} · ${view.setup.machine}`),
      );
    });
  const listed = found.length > items.length ? `the latest ${items.length} of ${found.length}; ` : "";
  const rule = `over ${+(data.threshold * 100).toFixed(1)}% slower than the run before`;
  const hasHistory = views.some((view) => view.setup.runs.length > 1);
  const none = hasHistory ? `none: no benchmark is shown to be ${rule}` : "none: each device has one run so far";
  find("#regressions .note").textContent = items.length ? listed + rule : none;
  find("#regressions ul").replaceChildren(...items);
  find("#regressions ul").hidden = !items.length;
}

// History

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** By its place among all the case's rivals, so that filtering changes no colour. */
function colourOf(task, rival) {
  const isOurs = (one) => one.role === "ours" || task.rivals.every((other) => other.role === "other");
  const palette = [...(isOurs(rival) ? colour("ours").split(/\s+/) : []), ...colour("others").split(/\s+/)];
  return palette[task.rivals.filter((one) => isOurs(one) === isOurs(rival)).indexOf(rival) % palette.length];
}

function legendRow(view, rival, run) {
  const step = rival.regressions.find((one) => one.run === run);
  const swatch = element("i", { className: `swatch ${rival.role === "peer" ? "dashed" : ""}` });
  swatch.style.color = colourOf(view.task, rival);
  const remarks = [rival.role === "peer" && "peer", run === view.task.last && rival.facts].filter(Boolean).join(", ");
  const measured = rival.median[run] != null;
  return element(
    "tr",
    {},
    cell("", swatch, rival.name, " ", note(remarks), step && element("b", { className: "slower" }, ` ${percent(step.ratio)}`)),
    cell("", duration(rival.median[run])),
    cell("wide note", measured ? `±${((50 * (rival.q3[run] - rival.q1[run])) / rival.median[run]).toFixed(1)}%` : "–"),
    cell("", times(rival.ratio?.[run])),
    cell("", bytes(rival.memory[run])),
    cell("wide note", duration(rival.first_call[run])),
  );
}

function showLegend(view, run) {
  if (view.shownRun === run) return;
  view.shownRun = run;
  view.commit.replaceChildren(...commitWords(view.setup.runs[run]));
  view.legend.replaceChildren(
    header(["", ""], ["", "median"], ["wide", "spread"], ["", "vs peer"], ["", "memory"], ["wide", "first call"]),
    ...view.rivals.map((rival) => legendRow(view, rival, run)),
  );
}

/** Rings each regression, and names its commit where the name before it leaves room. */
function markRegressions(chart, view, rivals, metric) {
  const { ctx, bbox } = chart;
  const pixel = uPlot.pxRatio;
  const marks = rivals.flatMap((rival) => rival.regressions.map(({ run }) => [run, metric.values(rival)[run]]));
  ctx.save();
  ctx.strokeStyle = ctx.fillStyle = colour("slower");
  ctx.font = `${11 * pixel}px ui-monospace, monospace`;
  ctx.textAlign = "center";
  ctx.textBaseline = "bottom";
  ctx.setLineDash([]);
  let freeFrom = 0;
  for (const [run, value] of marks.sort((a, b) => a[0] - b[0])) {
    if (value == null || run < chart.scales.x.min || run > chart.scales.x.max) continue;
    const [x, y] = [chart.valToPos(run, "x", true), chart.valToPos(value, "y", true)];
    ctx.lineWidth = 2 * pixel;
    ctx.beginPath();
    ctx.arc(x, y, 5 * pixel, 0, 2 * Math.PI);
    ctx.stroke();
    const label = view.setup.runs[run].label;
    const half = ctx.measureText(label).width / 2;
    if (x - half < freeFrom) continue;
    freeFrom = x + half + 6 * pixel;
    ctx.fillRect(x - pixel / 2, bbox.top, pixel, Math.max(y - 5 * pixel - bbox.top, 0));
    ctx.fillText(label, x, bbox.top - pixel);
  }
  ctx.restore();
}

/** A band needs two runs, so a lone run gets a box. */
function markLoneSpreads(chart, view, rivals, placeOf) {
  for (const rival of rivals) {
    const run = rival.median.findIndex((value) => value != null);
    if (run !== rival.median.findLastIndex((value) => value != null)) continue;
    const [top, bottom] = [rival.q3, rival.q1].map((edge) => chart.valToPos(edge[run], "y", true));
    chart.ctx.save();
    chart.ctx.fillStyle = `${colourOf(view.task, rival)}55`;
    chart.ctx.fillRect(chart.valToPos(run + placeOf(rival), "x", true) - 14 * uPlot.pxRatio, top, 28 * uPlot.pxRatio, bottom - top);
    chart.ctx.restore();
  }
}

/** Logarithmic where rivals lie far apart; otherwise at least a tenth of the value high, so that noise looks small. */
function valueScale(columns, metric) {
  let [low, high] = [metric.anchor || Infinity, metric.anchor || 0];
  for (const value of columns.flat()) if (value != null) [low, high] = [Math.min(low, value), Math.max(high, value)];
  if (metric.anchor !== 0 && low > 0 && high / low > 4) return { distr: 3, range: [low / 1.3, high * 1.3] };
  const margin = Math.max((high - low) * 0.1, high * 0.05) || 1;
  return { range: [metric.anchor === 0 ? 0 : Math.max(low - margin, 0), high + margin] };
}

function drawChart(view) {
  const metric = METRICS[form.elements.metric.value];
  const runs = view.setup.runs;
  const rivals = view.rivals.filter((rival) => metric.values(rival)?.some((value) => value != null));
  if (!rivals.length) return view.plot.replaceChildren(note("Not recorded for this benchmark."));

  // In a history of one run, the rivals stand side by side instead of hiding each other.
  const isLone = runs.length === 1;
  const placeOf = (rival) => (isLone ? (1.6 * (rivals.indexOf(rival) - (rivals.length - 1) / 2)) / Math.max(rivals.length, 6) : 0);
  const places = isLone ? rivals.map(placeOf) : runs.map((_, run) => run);
  const column = (rival, values) => (isLone ? rivals.map((one) => (one === rival ? values[0] : null)) : values);

  const [columns, series, bands] = [[], [{}], []];
  for (const rival of rivals) {
    const stroke = colourOf(view.task, rival);
    const values = metric.values(rival);
    const isSparse = values.filter((value) => value != null).length <= 30;
    const points = { show: isSparse, size: isLone ? 8 : 5, fill: stroke };
    columns.push(column(rival, values));
    series.push({ stroke, width: isSparse ? 2 : 1.25, dash: rival.role === "peer" ? [4, 3] : [], spanGaps: true, points });
    if (!metric.spread) continue;
    for (const edge of [rival.q3, rival.q1]) {
      columns.push(column(rival, edge));
      series.push({ stroke: "transparent", spanGaps: true, points: { show: false } });
    }
    bands.push({ series: [series.length - 2, series.length - 1], fill: `${stroke}2a` });
  }

  const line = { stroke: colour("line"), width: 1 };
  const axis = { stroke: colour("note"), font: `11px ${getComputedStyle(document.body).fontFamily}`, ticks: { show: false }, grid: line };
  const scale = valueScale(columns, metric);
  const roundDigits = scale.range[1] / scale.range[0] < 200 ? "125" : "1";
  const filter = (_, ticks) => ticks.map((tick) => (!scale.distr || roundDigits.includes(tick.toExponential(0)[0]) ? tick : null));
  const options = {
    width: view.plot.clientWidth,
    height: view.plot.clientHeight,
    padding: [16, 28, 0, 0],
    legend: { show: false },
    cursor: { y: false, points: { show: false } },
    series,
    bands,
    scales: { x: { time: false, range: (_, low, high) => (isLone ? [-1, 1] : [low - 0.2, high + 0.2]) }, y: scale },
    axes: [
      {
        ...axis,
        size: 22,
        space: 76,
        grid: { show: false },
        incrs: [1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 1e5],
        values: (_, ticks) => ticks.map((run) => runs[run]?.label ?? ""),
      },
      {
        ...axis,
        size: 62,
        space: 28,
        ...(metric.steps && { incrs: metric.steps }),
        grid: { ...line, filter },
        filter,
        values: (_, ticks) => ticks.map((tick) => (tick == null ? "" : metric.format(tick, true))),
      },
    ],
    hooks: {
      draw: [
        (chart) => markLoneSpreads(chart, view, metric.spread ? rivals : [], placeOf),
        (chart) => markRegressions(chart, view, metric === METRICS.memory ? [] : rivals, metric),
      ],
      setCursor: [(chart) => showLegend(view, isLone ? 0 : (chart.cursor.idx ?? view.task.last))],
    },
  };
  view.chart = new uPlot(options, [places, ...columns], view.plot);
}

function historyCard(view) {
  view.plot = element("div", { className: "chart", role: "img", ariaLabel: `History of ${view.task.name}` });
  view.commit = element("p", { className: "commit note" });
  view.legend = element("table", {});
  showLegend(view, view.task.last);
  const title = element("h3", {}, view.task.name, " ", note(setupName(view.setup)));
  return (view.card = element("article", { className: "card" }, title, view.plot, view.commit, view.legend));
}

// A chart exists only while it is near the screen, so that hundreds of long histories cost little.
let shown = new Map();
const nearScreen = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      const view = shown.get(target);
      view?.chart?.destroy();
      if (view) view.chart = null;
      if (view && isIntersecting) drawChart(view);
    }
  },
  { rootMargin: "800px" },
);

function render() {
  nearScreen.disconnect();
  for (const view of shown.values()) view.chart?.destroy();
  const views = selection();
  find("#history .content").replaceChildren(...views.map(historyCard));
  showGlance(views);
  showRegressions(views);
  find("main").hidden = !views.length;
  find("#nothing").hidden = views.length > 0 || !data.setups.length;
  shown = new Map(views.map((view) => [view.plot, view]));
  for (const plot of shown.keys()) nearScreen.observe(plot);
}

// The test matrix

function matrixEntry({ status, counts, reasons, cells }) {
  const className = status.replaceAll(" ", "-");
  if (!cells.length) return cell(className, status);
  const share = status.startsWith("passed") ? counts.passed : counts[status];
  const title = element("summary", {}, status, " ", note(share < cells.length ? `${share} of ${cells.length}` : null));
  const lines = cells.map(([dtype, feature, outcome, reason]) =>
    element("li", {}, `${feature}, ${dtype}: ${outcome}${reason ? ` (${reason})` : ""}`),
  );
  const details = element("details", {}, title, element("ul", { className: "note" }, ...lines));
  return cell(className, details, reasons.length ? note(reasons.join("; ")) : null);
}

function showMatrix({ columns, rows }) {
  const titles = columns.map(({ name, origin }) => element("th", {}, element("b", {}, name), element("p", {}, origin)));
  find("#matrix table").append(
    element("tr", {}, element("th", {}), element("th", {}, "backend"), ...titles),
    ...rows.map((row) => element("tr", {}, cell("", row.subject), cell("", row.backend), ...row.entries.map(matrixEntry))),
  );
  find("#matrix").hidden = find("#to-matrix").hidden = false;
  find("#to-matrix").onclick = () => find("#matrix").scrollIntoView();
}

function start() {
  const rivals = data.setups.flatMap((setup) => setup.cases.flatMap((task) => task.rivals));
  const runs = data.setups.reduce((sum, setup) => sum + setup.runs.length, 0);
  const machines = new Set(data.setups.map((setup) => setup.machine)).size;
  find("#summary").textContent = `${counted(rivals.length, "benchmark")} · ${counted(runs, "run")} · ${counted(machines, "device")}`;
  for (const name of data.setups.map(setupName)) form.elements.device.add(new Option(name, name));
  for (const name of [...new Set(rivals.map((rival) => rival.name))].sort()) form.elements.rival.add(new Option(name, name));

  find("#skipped").hidden = !data.skipped.length;
  find("#skipped summary").textContent = `${counted(data.skipped.length, "file")} skipped`;
  for (const problem of data.skipped) find("#skipped ul").append(element("li", {}, problem));

  if (data.matrix) showMatrix(data.matrix);

  form.onsubmit = (event) => event.preventDefault();
  document.addEventListener("input", () => (writeAddress(), render()));
  addEventListener("hashchange", () => (readAddress(), render()));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", render);
  new ResizeObserver(() => {
    for (const { chart, plot } of shown.values()) chart?.setSize({ width: plot.clientWidth, height: plot.clientHeight });
  }).observe(find("#history"));
  readAddress();
  render();
}

start();
