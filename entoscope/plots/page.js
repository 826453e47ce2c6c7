const content = JSON.parse(document.getElementById("content").textContent);

// The indices of the categories that are at least half in view.
function inView(axis, count) {
  const [low, high] = [Math.min(...axis.range), Math.max(...axis.range)];
  return [Math.max(0, Math.ceil(low)), Math.min(count, Math.floor(high) + 1)];
}

// A grid too large to label gets a trace of text over just the cells in view.
function labelOnZoom(plot) {
  const { zmin, zmax, reversescale } = plot._fullData[0];
  const { x, y, customdata, zmid } = plot.data[0];
  const z = plot.calcdata[0][0].z;
  const isDark = (value) => {
    const share = (value - zmin) / (zmax - zmin);
    return (zmid !== undefined ? Math.abs(2 * share - 1) : reversescale ? 1 - share : share) > 0.57;
  };
  plot.on("plotly_relayout", () => {
    const [left, right] = inView(plot.layout.xaxis, x.length);
    const [bottom, top] = inView(plot.layout.yaxis, y.length);
    const width = plot._fullLayout.xaxis._length / (right - left);
    const labels = { type: "scatter", mode: "text", x: [], y: [], text: [], hoverinfo: "skip", showlegend: false };
    labels.textfont = { color: [], size: [] };
    if ((right - left) * (top - bottom) <= content.mostLabels) {
      for (let row = bottom; row < top; row++) {
        for (let column = left; column < right; column++) {
          const text = customdata[row][column];
          labels.x.push(x[column]);
          labels.y.push(y[row]);
          labels.text.push(text);
          labels.textfont.color.push(isDark(z[row][column]) ? "white" : "#111");
          labels.textfont.size.push(Math.max(1, Math.min(12, width / (0.62 * text.replace(/&.*?;/g, "_").length))));
        }
      }
    }
    const data = labels.text.length ? [plot.data[0], labels] : [plot.data[0]];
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
    await Plotly.newPlot(plot, data, layout, { responsive: !layout.width, displaylogo: false, showSendToCloud: false });
    if (zooms) labelOnZoom(plot);
    await new Promise((resolve) => setTimeout(resolve)); // let the browser paint
  }
  document.body.dataset.drawn = "true";
}

draw();
