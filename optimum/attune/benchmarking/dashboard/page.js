// Draws the page from its embedded data. Text from result files only ever enters the document as text nodes.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const form = document.getElementById("filters");
const find = (selector) => document.querySelector(selector);
const FULL_BAR = { least: 1.5, most: 4 }; // The ratio, or its inverse, at which a table's bars end.
const LISTED = 500; // The longest that a list gets.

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
const peak = (one, run) => (one.memory[run] == null && one.median[run] != null ? "not measured" : bytes(one.memory[run]));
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

// The summary's entries, each beside the benchmark that it is about

const LISTS = { regressions: data.summary.regressions, behind: data.summary.behind_peer, noisy: data.summary.too_noisy };

function attachEntries() {
  const rivals = new Map();
  for (const setup of data.setups) {
    for (const rival of setup.cases.flatMap((task) => task.rivals)) {
      rivals.set(JSON.stringify([setup.machine, setup.libraries, rival.benchmark]), rival);
      for (const list of Object.keys(LISTS)) rival[list] = [];
    }
  }
  for (const [list, entries] of Object.entries(LISTS)) {
    for (const [rank, entry] of entries.entries()) {
      rivals.get(JSON.stringify([entry.device, entry.libraries, entry.benchmark]))[list].push({ ...entry, rank });
    }
  }
}

// Filters, which the address keeps so that a view can be linked to, and gone back to

const wanted = () => new URLSearchParams(location.hash.slice(1));
const CHOICES = { device: "device", rival: "implementation", metric: "metric" };

/** A name that the page does not know stays chosen and matches nothing, so that no other view passes for it. */
function readAddress() {
  const address = wanted();
  const problems = [];
  for (const option of form.querySelectorAll("option.unknown")) option.remove();
  form.elements.search.value = address.get("search") ?? "";
  form.elements.regressed.checked = address.has("regressed");
  for (const [name, noun] of Object.entries(CHOICES)) {
    const [field, given] = [form.elements[name], address.get(name) ?? ""];
    const value = name === "metric" && given === "time" ? "" : given;
    const isListed = [...field].some((choice) => choice.value === value);
    if (!isListed && name !== "metric") field.add(element("option", { className: "unknown", value }, value));
    if (name !== "metric") field.value = value;
    // Setting a radio group's value to "" checks nothing.
    else for (const radio of field) radio.checked = radio.value === (isListed ? value : "");
    const isMachine = name === "device" && data.setups.some((setup) => setup.machine === value);
    if (!isListed && !isMachine) problems.push(`Unknown ${noun} “${value}”: these results have none of that name.`);
  }
  find("#unknown").textContent = problems.join(" ");
  find("#unknown").hidden = !problems.length;
}

function addressOf(...more) {
  return `#${new URLSearchParams([...new FormData(form), ...more].filter(([, value]) => value))}`;
}

// Each change is a step for Back. A word that is typed is one step, not one for each letter.
let isTyping = false;
function onInput({ target }) {
  const isSearch = target === form.elements.search;
  history[isSearch && isTyping ? "replaceState" : "pushState"](null, "", addressOf());
  showAddress();
  isTyping = isSearch;
}

function showAddress() {
  isTyping = false;
  readAddress();
  render();
  const list = wanted().get("list");
  for (const name of Object.keys(LISTS)) find(`#${name}`).classList.toggle("opened", name === list);
  if (Object.hasOwn(LISTS, list ?? "")) jumpTo(find(`#${list}`));
}

function jumpTo(target, focused = target) {
  target.scrollIntoView();
  focused.focus({ preventScroll: true });
}

const searchWords = () => form.elements.search.value.toLowerCase().split(/\s+/);
const holdsAll = (text, words) => words.every((word) => text.includes(word));
const isNamed = (setup, task, rival, words) => holdsAll(`${task.name} ${rival.name} ${setup.machine}`.toLowerCase(), words);

/** A search that names no benchmark is one for commits. Then this tells whether a commit matches. */
function commitSearch() {
  const words = searchWords();
  const names = (setup) => setup.cases.some((task) => task.rivals.some((rival) => isNamed(setup, task, rival, words)));
  if (data.setups.some(names)) return null;
  return ({ commit, label, subject }) => holdsAll(`${commit ?? label ?? ""} ${subject ?? ""}`.toLowerCase(), words);
}

/** The cases that pass the filters, each with the rivals and entries to show, and the run to show first. */
function selection() {
  const { device, rival, regressed } = Object.fromEntries(new FormData(form));
  const [words, isCommit] = [searchWords(), commitSearch()];
  return data.setups
    .filter((setup) => !device || [setupName(setup), setup.machine].includes(device))
    .flatMap((setup) => {
      const runs = isCommit ? [...setup.runs.keys()].filter((run) => isCommit(setup.runs[run])) : [];
      const covers = (entry) => !isCommit || runs.includes(entry.position) || entry.commits?.some(isCommit);
      const runOf = (one) =>
        runs.findLast((run) => one.median[run] != null) ?? [...one.regressions, ...one.noisy].find(covers)?.position;
      return setup.cases.map((task) => {
        const matches = (one) => (isCommit ? runOf(one) != null : isNamed(setup, task, one, words));
        const rivals = task.rivals.filter((one) => (!rival || one.name === rival) && matches(one));
        return { setup, task, rivals, covers, run: isCommit && rivals.length ? runOf(rivals[0]) : task.last };
      });
    })
    .filter(({ rivals, covers }) => rivals.some((one) => !regressed || one.regressions.some(covers)));
}

function showFoundCommits() {
  const isCommit = commitSearch();
  const known = [...data.setups.flatMap((setup) => setup.runs), ...Object.values(LISTS).flat().flatMap((entry) => entry.commits ?? [])];
  const found = isCommit ? known.filter(isCommit).map((one) => `${one.commit?.slice(0, 7) ?? one.label} ${one.subject}`) : [];
  const distinct = [...new Set(found)];
  find("#found").textContent = `${counted(distinct.length, "commit")} found: ${distinct.slice(0, 5).join("; ")}${distinct.length > 5 ? "; …" : ""}`;
  find("#found").hidden = !distinct.length;
}

function linkTo(view, text, run = view.run) {
  const onclick = () => (selectRun(view, run), jumpTo(view.card, view.plot));
  return element("button", { className: "link", type: "button", onclick }, text);
}

// At a glance

const peerAt = (task, run) => task.rivals[task.best_peers[run]];

/** The run before `run` that had a best peer, if that was another one. */
function otherPeerBefore(task, run) {
  const before = task.best_peers.findLastIndex((peer, other) => other < run && peer != null);
  return before >= 0 && peerAt(task, run) && peerAt(task, before) !== peerAt(task, run) ? before : null;
}

function formerRatio(task, rival, run) {
  const before = otherPeerBefore(task, run);
  if (before == null || rival.ratio?.[before] == null) return null;
  return element("span", { className: "note line" }, `before: ${times(rival.ratio[before])} against ${peerAt(task, before).name}`);
}

const isStale = (view) => view.task.last < view.setup.runs.length - 1;
const leadOf = (view, rival) => Math.abs(Math.log(rival.ratio[view.task.last]));

function glanceRow(view, rival, fullLead) {
  const { last, rivals } = view.task;
  const [peer, ratio] = [peerAt(view.task, last), rival.ratio[last]];
  const isLevel = Math.abs(ratio - 1) <= data.threshold;
  const isUnsure = !isLevel && !rival.differs;
  const verdict = isLevel || isUnsure ? "level" : ratio > 1 ? "faster" : "slower";
  const reach = 50 * Math.min(leadOf(view, rival) / fullLead, 1);
  const bar = element("i", { style: `${ratio > 1 ? "left" : "right"}: 50%; width: ${reach}%` });
  const isUsual = rival === rivals.find((one) => one.role === "ours");
  const name = linkTo(view, view.task.name);
  name.append(note(isUsual ? null : ` ${rival.name}`, isStale(view) ? "\u00a0†" : null));
  const against = element("span", { className: "note narrow" }, `against ${peer.name}`);
  const figures = (one) => `${one.name}: ${duration(one.median[last])}, ${peak(one, last)}`;
  return element(
    "tr",
    { title: `${figures(rival)}\n${figures(peer)}\nat ${view.setup.runs[last].label}` },
    cell("", name, against, formerRatio(view.task, rival, last)),
    cell("peer note wide", peer.name),
    cell(`bar ${verdict}`, element("div", { className: "track" }, bar)),
    cell(`ratio ${verdict}`, `${isUnsure ? "~" : ""}${times(ratio)}`),
    cell("roomy", duration(rival.median[last])),
    cell("roomy note", duration(peer.median[last])),
    cell("roomy", peak(rival, last)),
    cell("roomy note", peak(peer, last)),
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
    const key = rows.some(([view]) => isStale(view)) ? "case († last measured before the latest run)" : "case";
    const titles = header(["", key], ["peer wide", "best peer"], ["", ""], ["", "speed"], ...figures);
    const title = element("h3", {}, setup.machine, " ", note(setup.libraries));
    const table = element("table", {}, titles, ...rows.map((row) => glanceRow(...row, fullLead)));
    return [element("div", { className: "card" }, title, table)];
  });
  find("#glance .content").replaceChildren(...cards);
  find("#glance").hidden = !cards.length;
}

// The answer, and its three lists

/** Only the runs are measured, so any commit between two of them may be the cause. */
function commitRange({ runs }, entry) {
  const [base, head] = [runs[entry.previous_position], runs[entry.position]];
  const count = entry.commits?.length;
  if (count === 1) return element("p", {}, ...commitWords(head), note(` after ${base.label}`));
  const range = [element("code", {}, `${base.label}..${head.label}`), ` ${count ? counted(count, "commit") : "the runs"}`];
  const end = note([count ? "up to" : "ending with", head.date, head.subject].filter(Boolean).join(" "));
  if (!count) return element("p", {}, range[0], " ", head.date || head.subject ? end : null);
  const details = element("details", {}, element("summary", {}, ...range, " ", end));
  const line = ({ commit, subject }) => element("p", { className: "note" }, element("code", {}, commit.slice(0, 7)), ` ${subject}`);
  details.addEventListener("toggle", () => details.append(...entry.commits.map(line)), { once: true });
  return details;
}

function listItem({ view, rival, entry }, figure, className, ...details) {
  const name = rival.name === view.task.name ? rival.name : `${view.task.name}: ${rival.name}`;
  return element("li", {}, element("b", { className }, figure), linkTo(view, name, entry.position), ...details);
}

function stepItem(found, className) {
  const { view, rival, entry } = found;
  const figure = (run) => (entry.metric === "memory" ? bytes(rival.memory[run]) : duration(rival.median[run]));
  const facts = [
    `${entry.metric} ${figure(entry.previous_position)} → ${figure(entry.position)}`,
    entry.high != null && entry.low < entry.high && `${percent(entry.low)} to ${percent(entry.high)}`,
    entry.remark,
    entry.recovered && "recovered since",
    view.setup.machine,
  ];
  return listItem(found, percent(entry.ratio), className, commitRange(view.setup, entry), note(facts.filter(Boolean).join(" · ")));
}

function behindItem(found) {
  const { view, entry } = found;
  const words = `against ${entry.peer} at ${view.setup.runs[entry.position].label} · ${view.setup.machine}`;
  return listItem(found, times(entry.speed), "slower", element("p", { className: "note" }, words));
}

/** Fills a list, in the summary's order, and gives all its entries. */
function showList(list, views, item, heading) {
  const found = views
    .flatMap((view) => view.rivals.flatMap((rival) => rival[list].filter(view.covers).map((entry) => ({ view, rival, entry }))))
    .sort((a, b) => a.entry.rank - b.entry.rank);
  find(`#${list} h2 .note`).textContent = (found.length > LISTED ? `the first ${LISTED} of ${found.length}; ` : "") + heading(found.length);
  find(`#${list} ul`).replaceChildren(...found.slice(0, LISTED).map(item));
  find(`#${list} ul`).hidden = !found.length;
  return found;
}

function showCount(list, count, words, className) {
  const link = find(`#answer [data-list=${list}]`);
  link.href = addressOf(["list", list]);
  link.onclick = () => void (link.hash === location.hash && showAddress());
  link.replaceChildren(element("b", { className: count ? className : "level" }, count.toLocaleString("en")), ` ${words}`);
}

function showAnswer(views) {
  const rule = `over ${+(data.threshold * 100).toFixed(1)}% more time or memory than before`;
  const hasHistory = views.some((view) => view.setup.runs.length > 1);
  const none = hasHistory ? `none is shown to take ${rule}` : "none: each device has one run so far";
  const regressed = (found) => stepItem(found, found.entry.recovered ? "level" : "slower");
  const regressions = showList("regressions", views, regressed, (count) => (count ? `${rule}; the largest first` : none)).length;
  const behind = showList("behind", views, behindItem, (count) => (count ? "in the latest run; the furthest first" : "none")).length;
  const once = data.summary.measured_once.length;
  const others = once ? `. In all the results, ${counted(once, "benchmark")} had one run only` : "";
  const doubt = (count) => (count ? "the latest run may hide a slowdown; the largest change first" : "none") + others;
  const noisy = new Set(showList("noisy", views, (found) => stepItem(found, "level"), doubt).map(({ rival }) => rival)).size;
  showCount("regressions", regressions, regressions === 1 ? "regression" : "regressions", "slower");
  showCount("behind", behind, `${behind === 1 ? "case" : "cases"} behind a peer`, "slower");
  showCount("noisy", noisy, "too noisy to judge", "");
}

// History

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** By its place among all the case's rivals, so that filtering changes no colour. */
function colourOf(task, rival) {
  const isOurs = (one) => one.role === "ours" || task.rivals.every((other) => other.role === "other");
  const palette = [...(isOurs(rival) ? colour("ours").split(/\s+/) : []), ...colour("others").split(/\s+/)];
  return palette[task.rivals.filter((one) => isOurs(one) === isOurs(rival)).indexOf(rival) % palette.length];
}

const MEMORY_WORDS = { slower: "more", faster: "less" };

/** A regression wherever it is, and every verdict at the latest run. */
function verdictsAt(rival, run) {
  const named = (metric, words) => (metric === "memory" ? `memory ${MEMORY_WORDS[words] ?? words}` : words);
  const steps = rival.regressions.filter((step) => step.position === run);
  const others = rival.latest
    .filter((step) => step.run === run && step.verdict !== "slower" && (step.metric === "time" || step.verdict !== "unchanged"))
    .map((step) => named(step.metric, step.verdict) + (step.remark && ` (${step.remark})`));
  return [
    ...steps.map((step) => element("b", { className: "slower" }, ` ${named(step.metric, percent(step.ratio))}`)),
    others.length ? element("span", { className: "note line" }, others.join("; ")) : null,
  ];
}

function legendRow(view, rival, run) {
  const swatch = element("i", { className: `swatch ${rival.role === "peer" ? "dashed" : ""}` });
  swatch.style.color = colourOf(view.task, rival);
  const role = rival === peerAt(view.task, run) ? "best peer" : rival.role === "peer" && "peer";
  const remarks = [role, run === view.task.last && rival.facts].filter(Boolean).join(", ");
  const measured = rival.median[run] != null;
  return element(
    "tr",
    {},
    cell("", swatch, rival.name, " ", note(remarks), ...verdictsAt(rival, run), formerRatio(view.task, rival, run)),
    cell("", duration(rival.median[run])),
    cell("wide note", measured ? `±${((50 * (rival.q3[run] - rival.q1[run])) / rival.median[run]).toFixed(1)}%` : "–"),
    cell("", times(rival.ratio?.[run])),
    cell("", peak(rival, run)),
    cell("wide note", duration(rival.first_call[run])),
  );
}

function showLegend(view, run) {
  if (view.shownRun === run) return;
  view.shownRun = run;
  const peer = peerAt(view.task, run);
  view.commit.replaceChildren(...commitWords(view.setup.runs[run]));
  view.legend.replaceChildren(
    header(["", ""], ["", "median"], ["wide", "spread"], ["against", `vs ${peer?.name ?? "peer"}`], ["", "memory"], ["wide", "first call"]),
    ...view.rivals.map((rival) => legendRow(view, rival, run)),
  );
}

/** The run that a chart's table returns to when the pointer leaves, and that a screen reader reads out. */
function selectRun(view, run) {
  const metric = METRICS[form.elements.metric.value];
  const figures = view.rivals.map((rival) => `${rival.name} ${metric.format(metric.values(rival)?.[run])}`);
  view.run = run;
  Object.assign(view.plot, { ariaValueNow: run, ariaValueText: `${view.setup.runs[run].label}: ${figures.join(", ")}` });
  if (view.chart && view.setup.runs.length > 1) view.chart.setCursor({ left: view.chart.valToPos(run, "x"), top: 0 }, false);
  showLegend(view, run);
}

function onChartKey(view, event) {
  const runs = [...view.setup.runs.keys()].filter((run) => view.rivals.some((rival) => rival.median[run] != null));
  const [earlier, later] = [runs.findLast((run) => run < view.run), runs.find((run) => run > view.run)];
  const moves = { ArrowLeft: earlier, ArrowRight: later, Home: runs[0], End: runs.at(-1) };
  if (!Object.hasOwn(moves, event.key) || event.altKey || event.metaKey) return;
  event.preventDefault();
  selectRun(view, moves[event.key] ?? view.run);
}

/** A speed against another peer is another quantity, so each peer is named where it takes over. */
function markPeers(chart, { task }) {
  const { ctx, bbox } = chart;
  const changes = [...task.best_peers.keys()].filter((run) => otherPeerBefore(task, run) != null);
  if (!changes.length) return;
  ctx.save();
  ctx.fillStyle = colour("note");
  ctx.font = `${11 * uPlot.pxRatio}px ${getComputedStyle(document.body).fontFamily}`;
  ctx.textBaseline = "bottom";
  let freeUpTo = Infinity;
  for (const run of [task.best_peers.findIndex((peer) => peer != null), ...changes].reverse()) {
    const [x, label] = [chart.valToPos(run, "x", true), ` ${peerAt(task, run).name} `];
    if (x < bbox.left || x > bbox.left + bbox.width) continue;
    const width = ctx.measureText(label).width;
    const left = Math.min(x, bbox.left + bbox.width - width);
    ctx.fillRect(x, bbox.top, 1, bbox.height);
    if (left + width > freeUpTo) continue;
    ctx.textAlign = "left";
    ctx.fillText(label, (freeUpTo = left), bbox.top + bbox.height);
  }
  ctx.restore();
}

/** Rings each regression, and names its run where the name before it leaves room. */
function markRegressions(chart, view, rivals, metric) {
  const { ctx, bbox } = chart;
  const pixel = uPlot.pxRatio;
  const isShown = (step) => (step.metric === "memory") === (metric === METRICS.memory);
  const marks = rivals.flatMap((rival) => rival.regressions.filter(isShown).map(({ position }) => [position, metric.values(rival)[position]]));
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
  if (!rivals.length) return view.plot.replaceChildren(note("Not measured for this benchmark."));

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
        (chart) => markRegressions(chart, view, rivals, metric),
        (chart) => metric === METRICS.ratio && markPeers(chart, view),
      ],
      setCursor: [(chart) => showLegend(view, isLone ? 0 : (chart.cursor.idx ?? view.run))],
    },
  };
  view.chart = new uPlot(options, [places, ...columns], view.plot);
}

function historyCard(view) {
  view.plot = element("div", {
    className: "chart",
    role: "slider",
    tabIndex: 0,
    ariaLabel: `History of ${view.task.name}; the arrow keys choose a run`,
    ariaValueMin: 0,
    ariaValueMax: view.setup.runs.length - 1,
    onkeydown: (event) => onChartKey(view, event),
  });
  view.commit = element("p", { className: "commit note" });
  view.legend = element("table", {});
  selectRun(view, view.run);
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
  showAnswer(views);
  showFoundCommits();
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
  const rowName = (name) => element("td", { role: "rowheader" }, name);
  find("#matrix table").append(
    element("tr", {}, element("th", {}, "subject"), element("th", {}, "backend"), ...titles),
    ...rows.map((row) => element("tr", {}, rowName(row.subject), rowName(row.backend), ...row.entries.map(matrixEntry))),
  );
  find("#matrix").hidden = find("#to-matrix").hidden = false;
  find("#to-matrix").onclick = () => jumpTo(find("#matrix"));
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
  document.addEventListener("input", onInput);
  form.elements.search.onblur = () => (isTyping = false);
  addEventListener("hashchange", showAddress);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", render);
  new ResizeObserver(() => {
    for (const { chart, plot } of shown.values()) chart?.setSize({ width: plot.clientWidth, height: plot.clientHeight });
  }).observe(find("#history"));
  attachEntries();
  showAddress();
}

start();
