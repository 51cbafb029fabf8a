// The front page's charts, drawn by flot from each element's `data-chart`.
"use strict";

// An address of asv's own form, as in index.html#control.Sample.time_per_op, is that of a graph.
if (/^#(\/|\w+\.)/.test(location.hash)) location.replace(`graphs.html${location.hash}`);

const LOGARITHMIC = { transform: Math.log, inverseTransform: Math.exp };
const KINDS = {
  same: ["no change", "#a6a6a6"],
  unsure: ["too noisy to tell", colourOf("unsure")],
  improved: ["improved", colourOf("improved")],
  worsened: ["worse", colourOf("worsened")],
  crashed: ["crashed", colourOf("crashed")],
};

// `series` are flot's, with a third value to each point: the text to show when it is pointed at.
function scatter(chart, series, axes) {
  const dots = series.map((each) => ({ ...each, points: { fillColor: each.color } }));
  $.plot(chart, dots.filter((each) => each.data.length), {
    series: { points: { show: true, radius: 3 }, shadowSize: 0 },
    legend: { container: chart.next(".key"), noColumns: 6 },
    ...axes,
    grid: { hoverable: true, borderWidth: 1, borderColor: "#ccc", ...axes.grid },
  });
  chart.off("plothover").on("plothover", (_, __, item) => {
    chart.attr("title", item ? item.series.data[item.dataIndex][2] : null);
  });
}

const percent = (ratio) => `${ratio > 1 ? "+" : ""}${Math.round(100 * (ratio - 1))}%`;

function drawChanges(chart) {
  const { commits, dots } = chart.data("chart");
  const ratio = (dot) => Math.max(1 + (dot.change ?? 0), 0.01);
  const high = 1.05 * Math.max(1.2, ...dots.map(ratio));
  const low = Math.min(0.9, ...dots.map(ratio)) / 1.05;
  const span = Math.log(high / low);
  const top = high * Math.exp(span / 10); // crashes have a row of their own
  const series = Object.entries(KINDS).map(([status, [label, color]]) => ({
    label,
    color,
    data: dots.flatMap((dot, index) => {
      const x = dot.x + ((index * 0.618) % 1) * 0.4 - 0.2; // apart, so that equal dots all show
      const crashed = status === "crashed";
      const text = `${dot.name}: ${crashed ? "crashed" : percent(ratio(dot))}`;
      return dot.status === status ? [[x, crashed ? top : ratio(dot), text]] : [];
    }),
  }));
  const levels = [1];
  for (const level of [2, 0.5, 1.2, 0.8, 5, 0.2, 10, 0.1, 100, 1.5, 3, 1.1, 0.9]) {
    const apart = levels.every((other) => Math.abs(Math.log(level / other)) > span / 10);
    if (apart && level > low && level < high) levels.push(level);
  }
  scatter(chart, series, {
    xaxis: {
      min: -0.5,
      max: commits.length - 0.5,
      tickLength: 0,
      ticks: commitTicks(commits.map((commit, x) => ({ ...commit, x })), chart.width() - 60),
    },
    yaxis: {
      ...LOGARITHMIC,
      min: low,
      max: top * Math.exp(span / 15),
      ticks: [...levels.map((level) => [level, percent(level)]), [top, "crashed"]],
    },
    grid: { markings: [{ color: "#f0f0f0", yaxis: { from: 1 / 1.05, to: 1.05 } }] },
  });
}

function drawPeers(chart) {
  const rows = chart.data("chart");
  const families = [...new Set(rows.map((row) => row.family))];
  const colours = { TorchRL: "#3b75af", cpprb: "#e1812c", "another peer, or plain code": "#8c8c8c" };
  const series = Object.entries(colours).map(([label, color]) => ({ label, color, data: [] }));
  for (const row of rows) {
    for (const [peer, ratio] of Object.entries(row.ratios)) {
      const { data } = series.find((each) => each.label === peer) ?? series.at(-1);
      data.push([ratio, -families.indexOf(row.family), `${row.name}: ${ratio.toFixed(2)}× ${peer}`]);
    }
  }
  const ratios = series.flatMap((each) => each.data.map(([ratio]) => ratio));
  chart.height(40 + 24 * families.length);
  scatter(chart, series, {
    xaxis: {
      ...LOGARITHMIC,
      min: Math.min(1, ...ratios) / 1.3,
      max: Math.max(2, ...ratios) * 1.3,
      ticks: [0.01, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 1000].map((x) => [x, `${x}×`]),
    },
    yaxis: {
      min: 0.5 - families.length,
      max: 0.5,
      ticks: families.map((family, index) => [-index, escapeHtml(family)]),
    },
    grid: { markings: [{ color: "#333", lineWidth: 1, xaxis: { from: 1, to: 1 } }] },
  });
}

function drawAll() {
  if (!$("main").width()) return; // flot refuses to draw in a window that has no room
  $(".chart.changes").each((_, chart) => drawChanges($(chart)));
  $(".chart.peers").each((_, chart) => drawPeers($(chart)));
}

$(drawAll);
$(window).on("resize", drawAll);
