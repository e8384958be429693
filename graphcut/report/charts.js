// The charts, from the data of charts.py. Plotly reads some HTML, so names reach it through `text`.
// What lies under the pointer is written below a chart, where a narrow screen cannot cut it.
"use strict";

const [BLUE, ORANGE, GREY, RED, INK] = ["#2f6db5", "#d9822b", "#7b8794", "#b3261e", "#1f2933"];
const CHARACTER_PIXELS = 7.5;
// A smaller share of a step's memory is not listed.
const NOTABLE = 0.001;
// A finger is not exact, so a tap this near to a peak or a plan means that.
const FINGER_PIXELS = 14;
// A tile too small for a label of this size gets none.
const LEAST_FONT = 11;

const text = (name) => String(name).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const short = (name, most) => text(name.length > most ? "…" + name.slice(1 - most) : name);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function unit(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return [1024 ** power, ["B", "KiB", "MiB", "GiB", "TiB"][power]];
}

// The same digits as units.show_size.
function size(bytes) {
  if (bytes === null) return "unknown";
  const [scale, name] = unit(bytes);
  const digits = scale === 1 ? 0 : bytes / scale < 10 ? 2 : 1;
  const format = { minimumFractionDigits: digits, maximumFractionDigits: digits, roundingMode: "halfEven" };
  return `${(bytes / scale).toLocaleString("en", format)} ${name}`;
}

const block = (color) => ({ background: color, height: "11px" });
const stroke = (color, style = "solid") => ({ borderTop: `2px ${style} ${color}` });
const dot = (color) => ({ ...block(color), width: "11px", borderRadius: "50%" });

function legend(parent, entries) {
  const element = add(parent, "div", "", "legend");
  for (const [label, style] of entries) {
    const entry = add(element, "span");
    Object.assign(add(entry, "i").style, style);
    write(entry, label);
  }
}

function plot(parent, id, traces, layout) {
  const element = Object.assign(add(parent, "div"), { id });
  const axis = (own) => ({ fixedrange: true, automargin: true, ticklabelstandoff: 5, ...own, title: { ...own?.title, standoff: 8 } });
  const whole = {
    height: 300,
    margin: { l: 8, r: 20, t: 12, b: 8 },
    font: { family: "system-ui, sans-serif", color: INK },
    showlegend: false,
    dragmode: false, // or a swipe would not scroll the page
    ...layout,
    xaxis: axis(layout.xaxis),
    yaxis: axis(layout.yaxis),
  };
  const quiet = traces.map((trace) => ({ hoverinfo: "none", ...trace }));
  return Plotly.newPlot(element, quiet, whole, { displayModeBar: false, responsive: true });
}

// Call `show` with the pointer's place in the plotting area, in pixels, and that area. A mouse
// points as it moves, and a finger when it lifts: a swipe that scrolls the page is cancelled before.
function onPoint(chart, show) {
  const point = (event) => {
    const area = chart.querySelector(".nsewdrag").getBoundingClientRect();
    show(event.clientX - area.left, event.clientY - area.top, area, event.pointerType !== "mouse");
  };
  chart.addEventListener("pointermove", (event) => event.pointerType === "mouse" && point(event));
  chart.addEventListener("pointerup", point);
}

async function timeline(parent, { lines, budget, marks }) {
  const top = Math.max(budget ?? 0, ...lines.map((line) => line.bytes[line.peak]));
  const [scale, name] = unit(top);
  const colour = (line) => (line === lines.at(-1) ? BLUE : ORANGE);
  // Two graphs differ in length, so they share an axis by the share of their nodes.
  const place = (line, step) => (lines.length > 1 ? step / line.length : step);
  const traces = lines.map((line) => ({
    x: [...line.steps, line.length].map((step) => place(line, step)),
    y: [...line.bytes, line.bytes.at(-1)].map((bytes) => bytes / scale),
    mode: "lines",
    fill: "tozeroy",
    fillcolor: `${colour(line)}30`,
    line: { shape: "hv", width: 1.5, color: colour(line) },
  }));
  const marked = {
    x: marks.map(([step]) => place(lines[0], step + 0.5)),
    y: marks.map(([, bytes]) => bytes / scale),
    mode: "markers",
    marker: { color: INK, size: 7 },
    hoverinfo: "skip",
  };
  const peaks = lines.map((line, number) => {
    const step = line.steps[line.peak] + 0.5;
    const near = number > 0 && Math.abs(line.bytes[line.peak] - lines[0].bytes[lines[0].peak]) < top / 7;
    return {
      x: place(line, step),
      y: line.bytes[line.peak] / scale,
      text: `<b>peak ${size(line.bytes[line.peak])}</b>`,
      font: { color: colour(line) },
      bgcolor: "#ffffffd0",
      arrowcolor: colour(line),
      arrowwidth: 1.5,
      xanchor: step < line.length / 2 ? "left" : "right",
      ax: step < line.length / 2 ? 14 : -14,
      ay: near ? 26 : -18,
    };
  });
  const entries = lines.length > 1 ? lines.map((line) => [line.name, block(colour(line))]) : [];
  if (budget) entries.push([`budget, ${size(budget)}`, stroke(RED, "dashed")]);
  if (marks.length) entries.push(["where a sliced region made its largest tensor", dot(INK)]);
  legend(parent, entries);
  const limit = { type: "line", xref: "paper", x0: 0, x1: 1, y0: budget / scale, y1: budget / scale };
  const drawing = plot(parent, "timeline", [...traces, marked], {
    hovermode: false,
    annotations: peaks,
    shapes: budget ? [{ ...limit, line: { color: RED, width: 1.5, dash: "dash" } }] : [],
    xaxis: {
      title: { text: lines.length > 1 ? "share of the nodes run" : "nodes run" },
      tickformat: lines.length > 1 ? ".0%" : ",d",
      range: [0, place(lines[0], lines[0].length)],
      nticks: 6,
    },
    yaxis: { title: { text: `${name}, ${lines[0].measured ? "measured" : "estimated"}` }, range: [0, (1.18 * top) / scale] },
  });
  const back = add(parent, "button", "Back to the peak");
  const readout = Object.assign(add(parent, "div", "", "readout"), { ariaLive: "polite" });
  const show = (line, point) => {
    const box = add(readout, "div");
    const where = point === line.peak ? "at the peak, in" : "in";
    const title = add(box, "p");
    add(title, "b", `${lines.length > 1 ? `${line.name}: ` : ""}${size(line.bytes[point])}`).style.color = colour(line);
    title.append(` ${where} `);
    breakable(title, line.nodes[point]);
    const rows = line.alive[point]
      .map((number) => line.tensors[number])
      .filter(([, bytes]) => bytes === null || bytes >= line.bytes[point] * NOTABLE);
    const rest = line.bytes[point] - rows.reduce((sum, [, bytes]) => sum + bytes, 0);
    if (rest > line.bytes[point] * NOTABLE) rows.push([line.measured ? "(other tensors, scratch space, buffers held for reuse)" : "(other tensors)", rest]);
    const list = add(box, "table");
    for (const [tensor, bytes] of rows) {
      const row = add(list, "tr");
      add(row, "td", size(bytes), "figure");
      breakable(add(row, "td"), tensor);
    }
  };
  const chart = await drawing;
  const cursor = add(chart, "div", "", "cursor");
  const [first, end] = [lines[0], place(lines[0], lines[0].length)];
  const middle = (line, point) => place(line, line.steps[point] + 0.5);
  const pointAt = (line, x) => Math.max(line.steps.findLastIndex((step) => place(line, step) <= x), 0);
  let current = first.peak;
  const showPeaks = () => {
    readout.replaceChildren();
    for (const line of lines) show(line, line.peak);
    [current, cursor.hidden, back.style.visibility] = [first.peak, true, "hidden"];
  };
  const showAt = (x) => {
    readout.replaceChildren();
    for (const line of lines) show(line, pointAt(line, x));
    [current, cursor.hidden, back.style.visibility] = [pointAt(first, x), false, "visible"];
    const [area, outer] = [chart.querySelector(".nsewdrag"), chart].map((element) => element.getBoundingClientRect());
    const left = area.left - outer.left + (area.width * x) / end;
    Object.assign(cursor.style, { left: `${left}px`, top: `${area.top - outer.top}px`, height: `${area.height}px` });
  };
  showPeaks();
  readout.style.minHeight = `${readout.offsetHeight}px`;
  onPoint(chart, (left, _, area, isFinger) => {
    const x = (end * Math.min(Math.max(left, 0), area.width)) / area.width;
    // A peak may be narrower than a pixel.
    const reach = ((isFinger ? FINGER_PIXELS : 0.5) * end) / area.width;
    showAt(lines.map((line) => middle(line, line.peak)).find((peak) => Math.abs(peak - x) <= reach) ?? x);
  });
  chart.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && showPeaks());
  back.onclick = showPeaks;
  Object.assign(chart, { tabIndex: 0, ariaLabel: "Memory at each step. The arrow keys move from step to step." });
  chart.onkeydown = ({ key }) => {
    const next = current + { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (next in first.steps) showAt(middle(first, next));
    if (key === "Escape") showPeaks();
  };
}

async function curve(parent, { plans, measured, budget }) {
  const [scale, name] = unit(Math.max(...[...plans, ...measured].map((point) => point.bytes)));
  const trace = (points, rest) => ({
    x: points.map((point) => point.bytes / scale),
    y: points.map((point) => point.time),
    cliponaxis: false,
    ...rest,
  });
  const traces = [
    trace(plans, { mode: "lines+markers", line: { color: GREY, width: 1.5 }, marker: { size: 6 } }),
    trace(measured, { mode: "markers", marker: { size: 13, color: measured.map((p) => (p.name === "result" ? BLUE : ORANGE)) } }),
  ];
  const describe = (point) => `${point.name ?? "plan"}, ${point.name ? "measured" : "estimated"}: ${size(point.bytes)} in ${point.time.toFixed(2)}x the time`;
  legend(parent, [
    ["plans, estimated", stroke(GREY)],
    ...measured.map((point) => [describe(point), dot(point.name === "result" ? BLUE : ORANGE)]),
    ...(budget ? [[`budget, ${size(budget)}`, stroke(RED, "dashed")]] : []),
  ]);
  const limit = { type: "line", yref: "paper", y0: 0, y1: 1, x0: budget / scale, x1: budget / scale };
  const drawing = plot(parent, "curve", traces, {
    hovermode: false,
    shapes: budget ? [{ ...limit, line: { color: RED, width: 1.5, dash: "dash" } }] : [],
    xaxis: { title: { text: `peak, ${name}` }, rangemode: "tozero", nticks: 6 },
    yaxis: { title: { text: "time, over the original's" }, tickformat: ".2f", ticksuffix: "x" },
  });
  const readout = add(parent, "p", "Point at a plan, or tap it, for its figures.", "note");
  const chart = await drawing;
  onPoint(chart, (left, top, area) => {
    const share = (value, { range: [low, high] }) => (value - low) / (high - low);
    const away = ({ bytes, time }) =>
      Math.hypot(share(bytes / scale, chart.layout.xaxis) * area.width - left, (1 - share(time, chart.layout.yaxis)) * area.height - top);
    const nearest = [...measured, ...plans].reduce((best, point) => (away(point) < away(best) ? point : best));
    if (away(nearest) > 2 * FINGER_PIXELS) return;
    readout.replaceChildren();
    write(readout, describe(nearest));
  });
}

function parts(parent, { parts, flows }) {
  const colour = (device) => (device === "host" ? ORANGE : BLUE);
  const devices = [...new Set(parts.map((part) => part.device))];
  legend(parent, [
    ...devices.map((device) => [device ? `runs on the ${device}` : "a part", block(colour(device))]),
    ...(flows.some((flow) => !flow.control) ? [["tensors", stroke(GREY)]] : []),
    ...(flows.some((flow) => flow.control) ? [["control edge", stroke(GREY, "dashed")]] : []),
  ]);
  const grid = Object.assign(add(parent, "div"), { id: "parts" });
  const heaviest = Math.max(1, ...parts.map((part) => part.weights));
  parts.forEach((part, at) => {
    const box = add(grid, "div", "", "part");
    Object.assign(box.style, { gridRow: `${2 * at + 1} / span 2`, borderLeftColor: colour(part.device) });
    add(box, "b", part.name);
    const taken = part.taken === 0 ? "" : `, receives ${size(part.taken)}`;
    add(box, "span", `${count(part.nodes, "node")}, ${size(part.weights)} of weights${taken}`, "note");
    Object.assign(add(box, "div", "", "weights").style, { width: `${(100 * part.weights) / heaviest}%`, background: colour(part.device) });
  });
  // Arcs have a column of their own, so that none crosses a label. A longer one swings wider.
  const spans = [...new Set(flows.map((flow) => flow.to - flow.from))].sort((a, b) => a - b);
  const lane = Math.min(12, parent.clientWidth / 6 / spans.length);
  for (const flow of flows) {
    const arc = add(grid, "div", "", flow.control ? "arc control" : "arc");
    const width = 18 + lane * (spans.indexOf(flow.to - flow.from) + flow.control / 2);
    Object.assign(arc.style, { gridRow: `${2 * flow.from + 2} / ${2 * flow.to + 2}`, width: `${width}px` });
  }
}

async function modules(parent, { modules, measures }) {
  const choices = add(parent, "div", "", "choices");
  const figure = (measure, value) => (measure.key === "nodes" ? count(value, "node") : size(value));
  const treemap = (measure) => {
    const shown = measure.shown.map((number) => modules[number]);
    const number = new Map(shown.map((module, at) => [module.scope, at]));
    const left = shown.map((module) => module[measure.key]); // what is not within a tile of its own
    for (const module of shown) if (module.parent) left[number.get(module.parent)] -= module[measure.key];
    const tiles = shown.map((module, at) => ({
      parent: module.parent ? `m${number.get(module.parent)}` : "",
      label: module.parent ? module.scope.slice(module.parent.length + 1) : module.scope,
      value: Math.max(left[at], 0),
      whole: module[measure.key],
      module,
    }));
    tiles.push(...measure.rest.map(([label, value]) => ({ parent: "", label, value, whole: value })));
    return {
      type: "treemap",
      ids: tiles.map((_, at) => `m${at}`),
      parents: tiles.map((tile) => tile.parent),
      labels: tiles.map((tile) => `${text(tile.label)} · ${figure(measure, tile.whole)}`),
      text: tiles.map((tile) => `${text(tile.label)}<br><b>${figure(measure, tile.whole)}</b>`),
      textinfo: "text",
      values: tiles.map((tile) => tile.value),
      customdata: tiles.map((tile) => ({ module: tile.module })),
      hoverinfo: "none",
      tiling: { pad: 2 },
      marker: { pad: { t: 22, l: 3, r: 3, b: 3 } },
      maxdepth: parent.clientWidth < 600 ? 3 : 4,
    };
  };
  const hovered = add(parent, "p", "Point at a module for its figures.", "note hovered");
  const drawing = plot(parent, "modules", [treemap(measures[0])], {
    height: 400,
    margin: { l: 0, r: 0, t: 24, b: 0 },
    uniformtext: { minsize: LEAST_FONT, mode: "hide" },
    treemapcolorway: ["#8fb8e3", "#f0bd8a", "#9fd1b5", "#c6b3e0", "#e8a9a9", "#c3cbd3"],
  });
  const omitted = add(parent, "p", "", "note");
  const label = add(add(parent, "p"), "label", "Click a module to open it and to get its --tag, or choose one: ");
  const list = add(label, "select");
  add(list, "option", "").value = "";
  const sorted = [...modules].sort((a, b) => a.scope.localeCompare(b.scope, "en", { numeric: true }));
  for (const module of sorted) add(list, "option", module.scope).value = modules.indexOf(module);
  const chosen = Object.assign(add(parent, "div"), { id: "tag", ariaLive: "polite" });
  const chart = await drawing;
  const choose = (measure) => {
    for (const button of choices.children) button.ariaPressed = button.textContent === measure.name;
    const some = measure.shown.length < measure.all;
    omitted.textContent = some ? `The ${measure.shown.length} largest of ${count(measure.all, "module")} are drawn, by ${measure.name}.` : "";
  };
  for (const measure of measures) {
    add(choices, "button", measure.name).onclick = () => {
      choose(measure);
      Plotly.react(chart, [treemap(measure)], chart.layout);
    };
  }
  choose(measures[0]);
  const pick = (module) => {
    list.value = module ? modules.findIndex(({ scope }) => scope === module.scope) : "";
    module ? offer(chosen, module.about, module.tag) : chosen.replaceChildren();
  };
  list.onchange = () => pick(modules[list.value]);
  chart.on("plotly_treemapclick", ({ points }) => pick(points[0].customdata?.module));
  chart.on("plotly_hover", ({ points }) => (hovered.textContent = points[0].customdata?.module?.about ?? hovered.textContent));
}

async function errors(parent, { bars, axis, shares, kinds }) {
  const longest = Math.max(...bars.map((bar) => bar.value ?? 0)) || 1;
  const end = longest * (parent.clientWidth < 600 ? 1.25 : 1.1); // room for a label; a bar with no number runs off the scale
  const figure = (value) => (shares ? `${(100 * value).toFixed(1)}%` : String(Number(value.toPrecision(3))));
  const NONE = "NaN or no result";
  const kindOf = (bar) => (bar.value === null ? NONE : kinds[bar.bad ? 0 : 1]);
  const markers = {
    [NONE]: { color: "#fbe3e0", line: { color: RED, width: 1.5 }, pattern: { shape: "/", fgcolor: "#eeb0a8" } },
    [kinds[0]]: { color: ORANGE },
    [kinds[1]]: { color: BLUE },
  };
  const groups = Object.keys(markers)
    .map((kind) => [kind, bars.filter((bar) => kindOf(bar) === kind)])
    .filter(([, own]) => own.length);
  const traces = groups.map(([kind, own]) => ({
    type: "bar",
    orientation: "h",
    marker: markers[kind],
    y: own.map((bar) => bars.indexOf(bar)),
    x: own.map((bar) => bar.value ?? end),
    width: 0.42,
    text: own.map((bar) => (bar.value === null ? kind : figure(bar.value))),
    textposition: kind === NONE ? "inside" : "outside",
    constraintext: "none",
    cliponaxis: false,
    hoverinfo: "skip",
  }));
  legend(parent, groups.map(([kind]) => [kind, { ...block(markers[kind].color), outline: kind === NONE ? `1px solid ${RED}` : "" }]));
  // A name stands above its bar, where it has the whole width.
  const characters = Math.floor((parent.clientWidth - 30) / CHARACTER_PIXELS);
  const names = bars.map((bar, at) => ({ x: 0, y: at - 0.43, text: short(bar.name, characters), xanchor: "left", showarrow: false }));
  await plot(parent, "errors", traces, {
    height: 64 + 40 * bars.length,
    margin: { l: 14, r: 14, t: 0, b: 8 },
    barmode: "overlay",
    hovermode: false,
    annotations: names,
    xaxis: { title: { text: axis }, range: [0, end], tickformat: shares ? ".0%" : ".3~g", nticks: 6 },
    yaxis: { range: [bars.length - 0.6, -0.7], visible: false },
  });
}

const charts = { timeline, curve, parts, modules, errors };
