const content = JSON.parse(document.getElementById("content").textContent);

// The indices of the categories that are at least half in view.
function inView(axis, count) {
  const [low, high] = [Math.min(...axis.range), Math.max(...axis.range)];
  return [Math.max(0, Math.ceil(low)), Math.min(count, Math.floor(high) + 1)];
}

// A grid too large to label gets a second, labelled heatmap over just the cells in view.
function labelOnZoom(plot) {
  const grid = plot._fullData[0];
  const { zmin, zmax, colorscale, reversescale, textfont } = grid;
  const { x, y, customdata } = plot.data[0];
  const z = plot.calcdata[0][0].z;
  plot.on("plotly_relayout", () => {
    const columns = inView(plot.layout.xaxis, x.length);
    const rows = inView(plot.layout.yaxis, y.length);
    const cut = (cells) => cells.slice(...rows).map((row) => Array.from(row.slice(...columns)));
    const count = (columns[1] - columns[0]) * (rows[1] - rows[0]);
    const data = [plot.data[0]];
    if (count > 0 && count <= content.mostLabels) {
      data.push({
        type: "heatmap", x: x.slice(...columns), y: y.slice(...rows), z: cut(z), text: cut(customdata),
        texttemplate: "%{text}", textfont: { size: textfont ? textfont.size : 11 },
        zmin, zmax, colorscale, reversescale, showscale: false, hoverinfo: "skip",
      });
    }
    if (data.length > 1 || plot.data.length > 1) Plotly.react(plot, data, plot.layout);
  });
}

async function draw() {
  for (const { data, layout } of content.figures) {
    for (const trace of data) if (trace.hovertext === "shared") trace.hovertext = content.hover;
    const zooms = data.length === 1 && data[0].type === "heatmap" && data[0].customdata;
    if (zooms) {
      const hint = document.body.appendChild(document.createElement("p"));
      hint.textContent = `Drag to zoom in: labels appear at ${content.mostLabels} cells. Double-click to zoom out.`;
      hint.style.cssText = "font: 13px system-ui, sans-serif; color: #555";
    }
    const plot = document.body.appendChild(document.createElement("div"));
    await Plotly.newPlot(plot, data, layout, { responsive: !layout.width, displaylogo: false });
    if (zooms) labelOnZoom(plot);
    await new Promise((resolve) => setTimeout(resolve)); // let the browser paint
  }
  document.body.dataset.drawn = "true";
}

draw();
