// Adapts asv's pages to the dashboard: what a graph shows and on what, its commits and verdicts,
// and what wasn't measured. It reads the keys that graphs.py adds to index.json.
"use strict";

const MULTIPLES = {
  seconds: { ns: 1e-9, µs: 1e-6, ms: 1e-3, s: 1 },
  bytes: { B: 1, kB: 1e3, MB: 1e6, GB: 1e9 },
};
const SHADES = { crashed: "#f8d7d5", worsened: "#fde6cf", improved: "#dff0e0" };

let benchmark = null; // the one on show
let chosen = new Set(); // the numbers of its cases that the reader has chosen

function describeCommit(short) {
  return `${short} ${escapeHtml($.asv.main_json.subjects[short])}`;
}

// `value` in the multiple of `unit` that suits `typical`.
function amount(value, unit, typical = value) {
  const multiples = Object.entries(MULTIPLES[unit] ?? { [unit === "unit" ? "" : unit]: 1 });
  const [name, size] = multiples.findLast(([, size]) => Math.abs(typical) >= size) ?? multiples[0];
  return `${(value / size).toLocaleString("en", { maximumSignificantDigits: 4 })}&nbsp;${name}`;
}

function showGraph(params, showInAsv) {
  const index = $.asv.main_json;
  params.benchmark = params.benchmark.replace(/\.time_per_op$/, "");
  if (!Object.hasOwn(index.benchmarks, params.benchmark)) return location.replace("#/");
  benchmark = index.benchmarks[params.benchmark];
  document.title = `rlstore: ${benchmark.name}`;

  // asv asks for the file of every line that any benchmark has, so tell it only of this one's.
  const valuesOf = (key) => [...new Set(benchmark.lines.map((line) => line[key]))];
  index.graph_param_list = benchmark.lines;
  index.params = { machine: valuesOf("machine"), workload: valuesOf("workload") };
  if (params["x-axis-scale"]?.[0] === "even") delete params["x-axis-scale"]; // they always are

  const choices = benchmark.param_names.map((name, place) => {
    params[`p-${name}`] ??= benchmark.first_choice[name];
    return params["x-axis"]?.[0] === name ? benchmark.params[place] : params[`p-${name}`];
  });
  const isChosen = (values) => values.every((value, place) => choices[place].includes(value));
  chosen = new Set(benchmark.cases.flatMap((values, number) => (isChosen(values) ? [number] : [])));

  $("#graph-frame").toggleClass("empty", ![...chosen].some((number) => benchmark.measured[number]));
  const asked = benchmark;
  $.get(`about-${asked.name}.html?${$.asv.main_timestamp}`, (text) => {
    if (asked !== benchmark) return;
    $("#about").html(text).find("[data-cases]").each((_, part) => {
      $(part).toggle(part.dataset.cases.trim().split(" ").some((number) => chosen.has(+number)));
    });
  });
  showInAsv(params);
}

function markCommits(options, width) {
  const marks = benchmark.marks.filter((mark) => mark.kind === "break" || chosen.has(mark.case));
  const noteAt = (x) => {
    const here = marks.filter((mark) => mark.revision === x);
    const badges = here.map((mark) => `<b class="badge ${mark.kind}">${mark.text}</b>`);
    return [...new Set(badges)].join(" ");
  };
  const [first, last] = benchmark.span;
  const axis = options.xaxes[0];
  axis.min ??= first - 0.5;
  axis.max ??= last + 0.5;
  axis.axisLabel = "";
  const commits = [];
  for (let x = Math.ceil(axis.min); x <= axis.max; x++) {
    const short = $.asv.get_commit_hash(x);
    commits.push({ x, short, subject: $.asv.main_json.subjects[short], note: noteAt(x) });
  }
  axis.ticks = commitTicks(commits, width - 80);
  const inOrder = ["improved", "worsened", "crashed", "break"]; // the last is drawn on top
  options.grid.markings = inOrder.flatMap((kind) =>
    marks.filter((mark) => mark.kind === kind).map(({ revision: x }) =>
      kind === "break"
        ? { color: colourOf(kind), lineWidth: 2, xaxis: { from: x - 0.4, to: x - 0.4 } }
        : { color: SHADES[kind], xaxis: { from: x - 0.5, to: x + 0.5 } },
    ),
  );
}

function adaptGraph(plot, options) {
  const axis = options.yaxes[0];
  if (axis.axisLabel) { // it has none where the scale is relative to a point
    axis.axisLabel = "";
    axis.tickFormatter = (y, { max }) => amount(y, benchmark.unit, axis.transform ? y : max);
  }
  options.series.lines.lineWidth = 2;
  options.legend.container = $("#graph-frame > .key").empty();
  options.legend.noColumns = 2;
  options.legend.labelFormatter = (label, series) => {
    if (series.data.every((point) => point[1] === null)) return null;
    return escapeHtml(label.replace(/(^|; )(\w+)-/g, "$1$2: "));
  };
  if (options.xaxes[0].axisLabel === "commits") markCommits(options, plot.getPlaceholder().width());
}

function adaptTile(options) {
  options.series.points.show = true; // a lone point has no line
  options.xaxes[0].autoscaleMargin = 0.05;
  options.yaxes[0].autoscaleMargin = 0.25;
}

$.plot.plugins.push({
  init(plot) {
    plot.hooks.processOptions.push((_, options) => {
      const place = plot.getPlaceholder();
      if (place.is("#main-graph")) adaptGraph(plot, options);
      if (place.is(".benchmark-plot")) adaptTile(options);
    });
  },
});

$(() => {
  $("#graph").after('<div class="key"></div><div id="about"></div>').parent().attr("id", "graph-frame");
  $.asv.pretty_unit = amount;
  const register = $.asv.register_page;
  register("regressions", () => location.replace("index.html"));
  register("summarylist", () => location.replace("list.html"));
  $.asv.register_page = (name, show) =>
    register(name, (params) => {
      if (name === "graphdisplay") return showGraph(params, show);
      document.title = "rlstore: graphs";
      show(params);
    });
});
