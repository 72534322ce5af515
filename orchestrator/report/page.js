const colour = (name) => getComputedStyle(document.body).getPropertyValue(name);
const line = colour("--line");
const axis = { gridcolor: line, linecolor: line, zeroline: false, automargin: true, ticklabelstandoff: 4 };
const template = {
  layout: {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("--soft") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    colorway: ["#3b74e0", "#e08a1e", "#1f9d76", "#a45ee5", "#d6456b", "#1aa3c4", "#8a8f2a", "#7d8597"],
    margin: { l: 12, r: 16, t: 24, b: 46 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    xaxis: axis,
    yaxis: axis,
  },
};
const config = { responsive: true, displayModeBar: false };

const drawn = [...document.querySelectorAll(".chart")].map((chart) => {
  const { data, layout } = JSON.parse(chart.nextElementSibling.textContent);
  chart.style.height = `${layout.height}px`;
  return Plotly.newPlot(chart, data, { ...layout, height: undefined, template }, config);
});
Promise.all(drawn).then(() => document.body.classList.add("drawn"));
