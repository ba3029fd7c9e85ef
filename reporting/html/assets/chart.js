// Draws the chart in the pixels of its element, so that the labels keep their size on any screen.

const CHART_MARGINS = { left: 58, right: 4, top: 24, bottom: 42 };
const DASH_LENGTH = 10; // In pixels.

const formatCompact = (number) => number.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
const formatPercent = (number) => number.toLocaleString("en", { style: "percent", maximumSignificantDigits: 3 });

/** Return evenly spaced ticks from 0 to at least `maximum`, with a step of 1, 2 or 5 times a power of ten. */
function computeTicks(maximum) {
  const magnitude = 10 ** Math.floor(Math.log10(maximum / 5));
  const step = magnitude * [1, 2, 5, 10].find((factor) => 5 * factor * magnitude >= maximum * (1 - 1e-9));
  return Array.from({ length: Math.ceil(maximum / step - 1e-9) + 1 }, (_, index) => index * step);
}

/** Append a `tag` element with `attributes` and `text` to `svg`, and return it. */
function addShape(svg, tag, attributes, text = "") {
  const shape = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.textContent = text;
  return shape;
}

/** Draw the step curves in `series` over a logarithmic x axis, replacing the content of `svg`. */
function drawChart(svg, { series, coincidingGroups, xLabel, yLabel, yUnit, isRoc, marker }) {
  const { left, top } = CHART_MARGINS;
  const right = svg.clientWidth - CHART_MARGINS.right;
  const bottom = svg.clientHeight - CHART_MARGINS.bottom;
  const points = series.flat();
  const logXs = (marker ? [...points, marker] : points).map(([x]) => Math.log10(x));
  const maxLogX = Math.max(...logXs);
  const minLogX = Math.min(...logXs, maxLogX - 1);
  const yTicks = computeTicks(Math.max(yUnit === "count" ? 5 : 0.05, ...points.map(([, y]) => y)));
  const scaleX = (x) => left + ((Math.log10(x) - minLogX) / (maxLogX - minLogX)) * (right - left);
  const scaleY = (y) => bottom - (y / yTicks.at(-1)) * (bottom - top);
  const addLabel = (x, y, text) => {
    const label = addShape(svg, "text", { y }, text);
    label.setAttribute("x", Math.min(x, right - label.getComputedTextLength() / 2));
  };

  svg.replaceChildren();
  // A printed page may be narrower than the window. The view box scales the chart to fit it.
  svg.setAttribute("viewBox", `0 0 ${svg.clientWidth} ${svg.clientHeight}`);
  for (let power = Math.ceil(minLogX); power <= maxLogX + 1e-9; power++) {
    const x = 10 ** power;
    addShape(svg, "line", { x1: scaleX(x), x2: scaleX(x), y1: top, y2: bottom });
    addLabel(scaleX(x), bottom + 16, isRoc ? formatPercent(x) : formatCompact(x));
  }
  for (const y of yTicks) {
    addShape(svg, "line", { x1: left, x2: right, y1: scaleY(y), y2: scaleY(y) });
    addShape(svg, "text", { x: left - 20, y: scaleY(y) + 4 }, yUnit === "count" ? formatCompact(y) : formatPercent(y));
  }
  addLabel((left + right) / 2, bottom + 36, xLabel);
  addShape(svg, "text", { transform: `translate(12 ${(top + bottom) / 2}) rotate(-90)` }, yLabel);

  if (marker) {
    const [x, label] = marker;
    addShape(svg, "line", { class: "marker", x1: scaleX(x), x2: scaleX(x), y1: top - 4, y2: bottom });
    addLabel(scaleX(x), top - 8, label);
  }
  if (isRoc) {
    const rates = Array.from({ length: 41 }, (_, index) => 10 ** (minLogX + ((maxLogX - minLogX) * index) / 40));
    addShape(svg, "polyline", { points: rates.map((rate) => `${scaleX(rate)},${scaleY(rate)}`).join(" ") });
    addLabel(scaleX(0.5) - 30, scaleY(0.5), "chance");
  }
  series.forEach(([[firstX, firstY], ...laterPoints], index) => {
    const steps = laterPoints.map(([x, y]) => `H${scaleX(x)}V${scaleY(y)}`).join("");
    // Curves that coincide are drawn as alternating dashes, so that all of them stay visible.
    const group = coincidingGroups.find((indices) => indices.includes(index)) ?? [index];
    const position = group.indexOf(index);
    addShape(svg, "path", {
      class: `series-${index}`,
      d: `M${scaleX(firstX)} ${scaleY(firstY)}${steps}H${right}`,
      "stroke-dasharray": `${DASH_LENGTH * (group.length - position)} ${DASH_LENGTH * position}`,
    });
  });
}

if (chart) {
  const svg = getElement("chart");
  drawChart(svg, chart);
  new ResizeObserver(() => drawChart(svg, chart)).observe(svg.parentElement);
}
