// Draws each chart's Vega-Lite spec at the width of its box, in the colours of the page's theme.
// A spec names a colour of frame.css as "var(--blue)". A chart's box gets a "drawn" event, whose
// detail is the Vega view, each time.
(() => {
  const dark = matchMedia("(prefers-color-scheme: dark)");
  const ink = "var(--ink)", faint = "var(--faint)", line = "var(--line)";
  const text = { labelFontSize: 12, titleFontSize: 13, titleFontWeight: "normal", labelColor: faint, titleColor: ink };
  const config = {
    background: null,
    font: "system-ui, sans-serif",
    view: { stroke: null },
    axis: { ...text, gridColor: line, domainColor: line, tickColor: line, labelOverlap: true, labelSeparation: 6 },
    // A label that is centred on a tick near the end would be cut off.
    axisXQuantitative: { labelFlush: 26 },
    legend: { ...text, orient: "bottom", layout: { margin: 20 } },
    text: { color: ink, fontSize: 12 },
  };

  // Data may hold users' text, which stays as it is.
  function themed(value, style) {
    if (typeof value === "string") {
      const name = value.match(/^var\((--[\w-]+)\)$/);
      return name ? style.getPropertyValue(name[1]).trim() : value;
    }
    if (Array.isArray(value)) return value.map((item) => themed(item, style));
    if (value === null || typeof value !== "object") return value;
    const isData = (key) => key === "data" || key === "datasets";
    return Object.fromEntries(
      Object.entries(value).map(([key, item]) => [key, isData(key) ? item : themed(item, style)]),
    );
  }

  const drawn = new Map();
  async function draw(box) {
    const width = box.clientWidth, look = `${width} ${dark.matches}`;
    if (!width || drawn.get(box)?.look === look) return;
    drawn.get(box)?.finalize();
    const style = getComputedStyle(box);
    const spec = { width, autosize: { type: "fit-x", contains: "padding" }, ...JSON.parse(box.querySelector("script").textContent) };
    // With `ast`, Vega interprets its expressions and evaluates no text as code.
    const options = { renderer: "svg", actions: false, ast: true, config: themed(config, style) };
    const { view, finalize } = await vegaEmbed(box.querySelector("div"), themed(spec, style), options);
    drawn.set(box, { look, finalize });
    box.dispatchEvent(new CustomEvent("drawn", { detail: view }));
  }

  const boxes = [...document.querySelectorAll(".chart")];
  let drawing = Promise.resolve();
  window.drawCharts = () =>
    (drawing = drawing.then(async () => {
      for (const box of boxes) await draw(box).catch(console.error);
    }));
  const observer = new ResizeObserver(() => requestAnimationFrame(drawCharts));
  boxes.forEach((box) => observer.observe(box));
  dark.addEventListener("change", drawCharts);
})();
