const RELOAD_SECONDS = 15;
const PAPER_WIDTH = 680; // in pixels, between the margins of A4
const AXIS = { automargin: true, zeroline: false, exponentformat: "e", minexponent: 6, separatethousands: true };
const touch = matchMedia("(pointer: coarse)").matches;
const template = { layout: {
  font: { family: "system-ui, sans-serif", size: 12 },
  margin: { l: 50, r: 12, t: 8, b: 42 },
  paper_bgcolor: "rgba(0,0,0,0)",
  plot_bgcolor: "rgba(0,0,0,0)",
  hovermode: "closest",
  hoverlabel: { bgcolor: "#1b2330", bordercolor: "#8a94a4", font: { color: "#fff", size: 13 }, align: "left" },
  legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
  xaxis: { ...AXIS, title: { standoff: 8 } },
  yaxis: { ...AXIS, title: { standoff: 8 } },
} };

// A finger that drags a chart scrolls the page; a mouse zooms, and a double click undoes that.
const charts = document.querySelectorAll(".chart");
for (const chart of charts) {
  const [traces, layout] = JSON.parse(chart.nextElementSibling.textContent);
  const dragmode = touch ? false : "zoom";
  // The tool bar has a button that uploads the chart.
  Plotly.newPlot(chart, traces, { showlegend: false, dragmode, template, ...layout }, { displayModeBar: false });
  // The browser would repeat a tap as a mouse's click, and Plotly take the two for a double click.
  chart.addEventListener("touchend", (event) => event.cancelable && event.preventDefault());
}

// The page is laid out for paper only after `beforeprint`, so the charts' widths are set by hand.
let printing = false;
function fit(chart) {
  const share = chart.closest(".figures") ? (chart.closest(".thirds") ? 0.32 : 0.48) : 1;
  const width = printing ? share * PAPER_WIDTH : chart.clientWidth;
  if (width !== (chart.layout.width ?? chart.firstChild.firstChild.clientWidth)) {
    Plotly.relayout(chart, { width, height: chart.clientHeight });
  }
}
const observer = new ResizeObserver((entries) => entries.forEach(({ target }) => fit(target)));
charts.forEach((chart) => observer.observe(chart));
for (const event of ["beforeprint", "afterprint"]) {
  addEventListener(event, () => {
    printing = event === "beforeprint";
    charts.forEach(fit);
  });
}

const running = document.querySelector("[data-expires]");
if (running) {
  const isOverdue = Date.now() > 1000 * running.dataset.expires;
  running.hidden = isOverdue;
  document.getElementById("overdue").hidden = !isOverdue;
  if (!isOverdue) setTimeout(() => location.reload(), 1000 * RELOAD_SECONDS);
}

const headings = document.querySelectorAll("#leaderboard th");
headings.forEach((heading, column) => heading.addEventListener("click", () => {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  headings.forEach((other) => other.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const body = heading.closest("table").tBodies[0];
  const rows = Array.from(body.rows, (row) => {
    const cell = row.cells[column];
    return { row, value: Number(cell.dataset.value), text: cell.textContent };
  });
  // Text and empty cells come after the numbers, whichever way those run.
  rows.sort((a, b) =>
    isNaN(a.value) - isNaN(b.value) || sign * (a.value - b.value || a.text.localeCompare(b.text)));
  body.replaceChildren(...rows.map(({ row }) => row));
}));
