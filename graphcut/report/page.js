// Builds the page from the data that html.py embeds. Names reach the document through
// textContent, and reach Plotly, which reads some HTML, through `text`.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const [BLUE, ORANGE, GREY, RED] = ["#2f6db5", "#d9822b", "#7b8794", "#b3261e"];

const text = (name) => String(name).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const short = (name, most) => text(name.length > most ? "…" + name.slice(1 - most) : name);

function unit(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return [1024 ** power, ["B", "KiB", "MiB", "GiB", "TiB"][power]];
}

function size(bytes) {
  if (bytes === null) return "unknown";
  const [scale, name] = unit(bytes);
  return `${Number((bytes / scale).toPrecision(3))} ${name}`;
}

function add(tag, content, parent = document.querySelector("main")) {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = content;
  return element;
}

function chart(id, title, note, traces, layout) {
  add("h2", title);
  add("p", note);
  const holder = add("div", "");
  holder.className = layout.width ? "scroll" : "";
  const plot = add("div", "", holder);
  plot.id = id;
  const common = {
    height: 340,
    margin: { l: 64, r: 16, t: 28, b: 44 },
    font: { family: "system-ui, sans-serif", color: "#1f2933" },
    hoverlabel: { align: "left", bgcolor: "#fff" },
    legend: { orientation: "h", x: 0, y: 1.12 },
  };
  return Plotly.newPlot(plot, traces, { ...common, ...layout }, { displayModeBar: false, responsive: true });
}

function timelines() {
  const lines = Object.entries(data.timelines);
  if (!lines.length) return null;
  const [scale, name] = unit(Math.max(...lines.flatMap(([, line]) => line.bytes)));
  const traces = lines.map(([label, line], number) => ({
    name: label,
    x: line.steps,
    y: line.bytes.map((bytes) => bytes / scale),
    text: line.alive.map((alive, at) =>
      [
        `<b>${size(line.bytes[at])}</b> in ${short(line.nodes[at], 70)}`,
        ...alive.map((n) => `${size(line.tensors[n][1])}  ${short(line.tensors[n][0], 70)}`),
      ].join("<br>"),
    ),
    hovertemplate: "%{text}<extra></extra>",
    mode: "lines",
    fill: "tozeroy",
    line: { shape: "hv", width: 1.5, color: number < lines.length - 1 ? ORANGE : BLUE },
  }));
  const note = "Estimated for the graph as written. Point at a step to see the largest tensors alive.";
  return chart("timeline", "Memory of activations", note, traces, {
    hovermode: "x",
    showlegend: lines.length > 1,
    xaxis: { title: { text: "nodes run" } },
    yaxis: { title: { text: name }, rangemode: "tozero" },
  });
}

function curve() {
  if (data.curve.length < 2) return null;
  const [scale, name] = unit(data.curve[0].peak_bytes);
  const trace = {
    x: data.curve.map((plan) => plan.peak_bytes / scale),
    y: data.curve.map((plan) => plan.added_time),
    mode: "lines+markers",
    line: { color: BLUE },
    hovertemplate: `%{x:.3~r} ${name} for %{y:.1%} more time<extra></extra>`,
  };
  return chart("curve", "Budget against added time", "Each point is a plan. Both figures are estimates.", [trace], {
    xaxis: { title: { text: name }, rangemode: "tozero" },
    yaxis: { tickformat: ".0%", rangemode: "tozero" },
  });
}

function parts() {
  if (!data.parts.length) return null;
  const place = new Map(data.parts.map(([name], at) => [name, at]));
  const paths = { data: { x: [], y: [] }, control: { x: [], y: [] } };
  const labels = { x: [], y: [], text: [], hovertext: [] };
  let highest = 1;
  for (const flow of data.flows) {
    // Parts lie in running order. Data arcs above them, and control edges below.
    const [from, to] = [place.get(flow.source), place.get(flow.target)];
    const isData = flow.tensors.length > 0;
    const top = Math.sqrt(to - from) * (isData ? 1 : -1);
    const path = isData ? paths.data : paths.control;
    path.x.push(from, from + (to - from) * 0.15, (from + to) / 2, to - (to - from) * 0.15, to, null);
    path.y.push(0, top * 0.7, top, top * 0.7, 0, null);
    highest = Math.max(highest, Math.abs(top));
    if (!isData) continue;
    labels.x.push((from + to) / 2);
    labels.y.push(top);
    labels.text.push(size(flow.bytes));
    labels.hovertext.push(flow.tensors.slice(0, 12).map((name) => short(name, 70)).join("<br>"));
  }
  const edges = (name, path, dash) => ({
    ...path,
    name,
    mode: "lines",
    hoverinfo: "skip",
    line: { shape: "spline", color: GREY, width: 1.5, dash },
  });
  const boxes = {
    x: data.parts.map((_, at) => at),
    y: data.parts.map(() => 0),
    mode: "markers+text",
    text: data.parts.map(([name, , nodes, weights]) => `<b>${short(name, 16)}</b><br>${nodes} nodes<br>${size(weights)}`),
    hovertext: data.parts.map(([name]) => text(name)),
    hoverinfo: "text",
    textposition: "bottom center",
    showlegend: false,
    marker: { symbol: "square", size: 22, color: data.parts.map((part) => (part[1] === "host" ? ORANGE : BLUE)) },
  };
  const traces = [
    edges("data", paths.data, "solid"),
    edges("control edge", paths.control, "dash"),
    { ...labels, mode: "text", textposition: "top center", hoverinfo: "text", showlegend: false },
    boxes,
  ];
  const some = data.allParts > data.parts.length ? ` The first ${data.parts.length} of ${data.allParts} are shown.` : "";
  return chart("parts", "Parts", `They run from left to right.${some}`, traces, {
    width: data.parts.length > 8 ? 125 * data.parts.length : undefined,
    margin: { l: 8, r: 8, t: 28, b: 8 },
    showlegend: true,
    xaxis: { visible: false, range: [-0.6, data.parts.length - 0.4] },
    yaxis: { visible: false, range: [-highest * (paths.control.x.length ? 1.1 : 0.6), highest * 1.25] },
  });
}

function modules() {
  if (!data.modules.length) return null;
  // A shared weight counts in each module that reads it, so children may outweigh their parent.
  const own = (key) => {
    const left = new Map(data.modules.map((module) => [module.scope, module[key]]));
    for (const module of data.modules) left.set(module.parent, left.get(module.parent) - module[key]);
    return data.modules.map((module) => Math.max(left.get(module.scope), 0));
  };
  const measures = { weights: "weight_bytes", activations: "activation_bytes", nodes: "nodes" };
  const choices = Object.entries(measures).filter(([, key]) => data.modules.some((module) => module[key]));
  const number = new Map(data.modules.map((module, at) => [module.scope, `m${at}`]));
  const trace = {
    type: "treemap",
    ids: [...number.values()],
    parents: data.modules.map((module) => number.get(module.parent) ?? ""),
    labels: data.modules.map((m) => text(m.parent ? m.scope.slice(m.parent.length + 1) : m.scope)),
    values: own(choices[0][1]),
    hovertext: data.modules.map(
      (m) =>
        `<b>${text(m.scope)}</b><br>${m.nodes} nodes<br>${size(m.weight_bytes)} of weights<br>` +
        `${size(m.activation_bytes)} of activations` +
        (m.unknown_sizes ? `, and ${m.unknown_sizes} of unknown size` : ""),
    ),
    hoverinfo: "text",
    maxdepth: 4,
  };
  const buttons = choices.map(([label, key]) => ({ label, method: "restyle", args: [{ values: [own(key)] }] }));
  const some = data.allModules > data.modules.length ? ` The ${data.modules.length} largest of ${data.allModules} are shown.` : "";
  return chart("modules", "Modules", `Click a module to open it.${some}`, [trace], {
    height: 440,
    margin: { l: 0, r: 0, t: 44, b: 0 },
    treemapcolorway: ["#8fb8e3", "#f0bd8a", "#9fd1b5", "#c6b3e0", "#e8a9a9", "#c3cbd3"],
    updatemenus: [{ type: "buttons", direction: "right", x: 0, y: 1.11, xanchor: "left", buttons }],
  });
}

function errors() {
  if (!data.errors?.bars.length) return null;
  const { bars, shares } = data.errors;
  const longest = Math.max(...bars.map((bar) => bar.value ?? 0)) || 1;
  const end = longest * 1.25; // room for a label; a bar with no number runs off the scale
  const figure = (value) => (shares ? `${(100 * value).toFixed(1)}%` : value.toPrecision(2));
  const kindOf = (bar) => (bar.value === null ? "NaN or no result" : bar.culprit ? "culprit" : "no culprit");
  const markers = {
    "NaN or no result": { color: "#fbe3e0", line: { color: RED, width: 1.5 }, pattern: { shape: "/", fgcolor: "#eeb0a8" } },
    culprit: { color: ORANGE },
    "no culprit": { color: BLUE },
  };
  const traces = Object.entries(markers).map(([name, marker]) => {
    const own = bars.filter((bar) => kindOf(bar) === name);
    return {
      type: "bar",
      orientation: "h",
      name,
      marker,
      y: own.map((bar) => bars.indexOf(bar)),
      x: own.map((bar) => bar.value ?? end),
      width: 0.7,
      text: own.map((bar) => (bar.value === null ? name : figure(bar.value))),
      textposition: own.map((bar) => (bar.value === null ? "inside" : "outside")),
      cliponaxis: false,
      hovertext: own.map((bar) => [bar.name, ...bar.notes].map(text).join("<br>")),
      hoverinfo: "text",
    };
  });
  const [title, note, axis] = shares
    ? ["The worst layers", "The error at the outputs with only that layer converted, as a share of the whole candidate's.", "share of the squared error"]
    : ["Error by module", "The largest error of any node, as a share of its tensor's length.", "relative error"];
  const characters = innerWidth < 600 ? 20 : 48;
  return chart("errors", title, note, traces, {
    height: 130 + 26 * bars.length,
    barmode: "overlay",
    showlegend: true,
    legend: { orientation: "h", x: 0, xref: "container", y: 1, yanchor: "bottom" },
    xaxis: { title: { text: axis }, range: [0, end], tickformat: shares ? ".0%" : "" },
    yaxis: { range: [bars.length - 0.5, -0.5], tickvals: bars.map((_, at) => at), ticktext: bars.map((bar) => short(bar.name, characters)), ticksuffix: " ", automargin: true },
  });
}

document.title = data.title;
add("h1", data.title);
const drawn = [errors, timelines, curve, parts, modules].map((draw) => draw());
add("h2", "Figures");
add("pre", data.summary);
Promise.all(drawn).then(() => (document.body.dataset.ready = "true"));
