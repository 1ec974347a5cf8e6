"use strict";
// Boxes, lines and dots on two axes, as SVG. The charting libraries on PyPI take megabytes, and seconds to load.

const LEFT = 56, RIGHT = 20, TOP = 12; // margins, in pixels
const CHARACTER_WIDTH = 7, LINE_HEIGHT = 16; // the size of a label, in pixels
// Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#6b7785", "#c9bb1f"];
const TEXT_COLOUR = "#1c2733";

const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const getColour = (index) => COLOURS[index % COLOURS.length];
const getMax = (values) => values.reduce((a, b) => Math.max(a, b), 0);
const clamp = (value, min, max) => Math.max(min, Math.min(value, max));
const getPlotWidth = (id) => getElement(id).clientWidth - LEFT - RIGHT;

// A phone also resizes when its address bar or keyboard comes and goes.
function onWidthChange(redraw) {
  let width = document.body.clientWidth;
  addEventListener("resize", () => width !== (width = document.body.clientWidth) && redraw());
}

function addShape(parent, tag, attributes, text = "") {
  const shape = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.textContent = text;
  return shape;
}

const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);

const createTicks = (step, max, label = String) =>
  Array.from({ length: Math.floor(max / step) + 1 }, (_, index) => [index * step, label(index * step)]);

function createRoundTicks(max) {
  const power = 10 ** Math.floor(Math.log10(max / 6));
  const step = [1, 2, 5, 10].map((item) => item * power).find((item) => max / item <= 6);
  const notation = max >= 10_000 ? "compact" : "standard";
  return createTicks(step, max, (value) => value.toLocaleString("en", { maximumSignificantDigits: 6, notation }));
}

// Every tick, or every second, fourth and so on, until no labels overlap.
function thinTicks(ticks, toPixels, getLabelSize) {
  const overlaps = ([value, label], position) =>
    position && Math.abs(toPixels(value) - toPixels(ticks[position - 1][0])) < (getLabelSize(label) + getLabelSize(ticks[position - 1][1])) / 2;
  return ticks.some(overlaps) ? thinTicks(ticks.filter((_, position) => position % 2 === 0), toPixels, getLabelSize) : ticks;
}

// An axis is {from, to, ticks: [[value, label]], title, rotated}.
// A series is {name, colour, boxes: [[x0, x1, y0, y1]], lines: [{points: [[x, y]], dashed, faint}], dots: [[x, y]], radius, ring}.
// A mouse, a finger or the arrow keys move a cursor among `stops`, each [x] or [x, y], beginning at number `start`.
// `describe(number)` gives the entries of the readout. No box is under `minBoxPixels` pixels.
function drawChart(id, { height, x, y, series, stops, start = 0, describe, minBoxPixels = 0 }) {
  const [container, width] = [getElement(id), getPlotWidth(id)];
  const longest = Math.max(4, ...x.ticks.map(([, label]) => label.length));
  const bottom = height - (x.rotated ? 16 + 6.5 * longest : 40);
  const left = (value) => (width * (value - x.from)) / (x.to - x.from);
  const top = (value) => bottom - ((bottom - TOP) * (value - y.from)) / (y.to - y.from);
  const point = ([dataX, dataY]) => `${left(dataX)},${top(dataY)}`;
  const extent = (a, b, length = Math.max(Math.abs(a - b), minBoxPixels)) => [(a + b - length) / 2, length];
  const outline = ([x0, x1, y0, y1]) => {
    const [[px, boxWidth], [py, boxHeight]] = [extent(left(x0), left(x1)), extent(top(y0), top(y1))];
    return `M${px},${py}h${boxWidth}v${boxHeight}h${-boxWidth}z`;
  };

  const legend = createElement("ul", { className: "legend" });
  container.replaceChildren(legend);
  const svg = addShape(container, "svg", { height, viewBox: `${-LEFT} 0 ${container.clientWidth} ${height}`, "aria-hidden": true });
  for (const [value, label] of thinTicks(y.ticks, top, () => LINE_HEIGHT)) {
    addShape(svg, "path", { class: "grid", d: `M0,${top(value)}h${width}` });
    addShape(svg, "text", { x: -6, y: top(value) + 4, "text-anchor": "end" }, label);
  }
  for (const [value, label] of x.rotated ? x.ticks : thinTicks(x.ticks, left, (label) => CHARACTER_WIDTH * (label.length + 1))) {
    const transform = `translate(${left(value)},${bottom + (x.rotated ? 10 : 16)}) rotate(${x.rotated ? -65 : 0})`;
    addShape(svg, "text", { class: "tick", transform, "text-anchor": x.rotated ? "end" : "middle" }, label);
  }
  addShape(svg, "text", { x: width / 2, y: height - 4, "text-anchor": "middle" }, x.title);
  addShape(svg, "text", { transform: `translate(${12 - LEFT},${bottom / 2}) rotate(-90)`, "text-anchor": "middle" }, y.title);

  const plot = addShape(svg, "svg", { class: "plot", width, height: bottom }); // which clips what it holds
  for (const { name, colour, boxes = [], lines = [], dots = [], radius = 3, ring } of series) {
    if (!boxes.length && !lines.length && !dots.length) continue;
    const className = boxes.length ? "box" : lines.length ? (lines[0].dashed ? "dashed" : "line") : ring ? "ring" : "dot";
    legend.appendChild(createElement("li", { textContent: name, className })).style.setProperty("--colour", colour);
    const group = addShape(plot, "g", { "aria-label": name, fill: colour, color: colour });
    if (boxes.length) addShape(group, "path", { d: boxes.map(outline).join("") });
    for (const { points, dashed, faint } of lines) {
      addShape(group, "polyline", { class: faint ? "faint" : dashed ? "dashed" : "line", points: points.map(point).join(" ") });
    }
    for (const [dataX, dataY] of dots) addShape(group, "circle", { class: ring ? "ring" : "dot", cx: left(dataX), cy: top(dataY), r: radius });
  }

  const positions = stops.map(([dataX, dataY]) => [left(dataX), dataY === undefined ? undefined : top(dataY)]);
  const surface = addShape(svg, "rect", { class: "surface", y: TOP, width, height: bottom - TOP });
  addCursor(container, addShape(plot, "path", { class: "cursor" }), surface, positions, start, describe);
}

function addCursor(container, cursor, surface, positions, start, describe) {
  const readout = container.appendChild(createElement("ul", { className: "readout", ariaLive: "polite" }));
  const moveTo = (number) => {
    if (!positions.length) return;
    const [px, py] = positions[(container.stop = clamp(number, 0, positions.length - 1))];
    cursor.setAttribute("d", `M${px},${TOP}V9999` + (py === undefined ? "" : `M0,${py}H9999`));
    readout.replaceChildren(...describe(container.stop).map((text) => setIsolatedText(createElement("li"), text)));
  };
  surface.onpointerdown = surface.onpointermove = ({ clientX, clientY }) => {
    const box = surface.getBoundingClientRect();
    const [x, y] = [clientX - box.left, clientY - box.top + TOP];
    const distances = positions.map(([px, py = y]) => Math.hypot(px - x, py - y));
    const nearest = distances.reduce((best, distance, position) => (distance < distances[best] ? position : best), 0);
    if (nearest !== container.stop) moveTo(nearest);
  };
  Object.assign(container, { tabIndex: 0, role: "group", ariaDescription: "The left and right arrow keys read its values" });
  container.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if (!step || event.altKey || event.metaKey) return; // With those, the arrows are the browser's Back and Forward.
    event.preventDefault();
    moveTo(container.stop + step * (event.shiftKey ? 10 : 1));
  };
  moveTo(start);
}
