// The charts of the tables that the list has chosen.

const MAX_LABELS = 64;
const MAX_CURVES = 6;
const LOWER_HEIGHT = worldSize > 32 ? 440 : 320;

const formatInteger = new Intl.NumberFormat("en").format;

// Few tables are labelled. Among many, the button shows the few around the cursor, and then all again.
function drawMap(chosen, first = null, start = 0) {
  const maxLabels = Math.min(MAX_LABELS, Math.floor(getPlotWidth("map") / LINE_HEIGHT));
  const shown = first === null ? chosen : chosen.slice(first, first + maxLabels);
  const labelled = shown.length <= maxLabels;
  const [boxWidth, boxHeight] = [labelled ? 0.43 : 0.5, worldSize > 64 ? 0.5 : 0.46];
  const runs = shown.flatMap((table, index) => table.runs.map(([low, high]) => ({ table, position: index + 1, low, high })));
  const series = data.shardings.map((name, index) => ({
    name,
    colour: getColour(index),
    boxes: runs.filter((run) => run.table.sharding === name).map(({ position, low, high }) => [position - boxWidth, position + boxWidth, low - boxHeight, high + boxHeight]),
  }));
  const onHost = labelled ? runs.filter((run) => run.table.onHost) : [];
  series.push({ name: "weights on the host", colour: TEXT_COLOUR, dots: onHost.map(({ position, low, high }) => [position, (low + high) / 2]) });
  const names = labelled
    ? { ticks: shown.map((table, index) => [index + 1, table.short]), rotated: true }
    : { ticks: createRoundTicks(shown.length).slice(1), title: "table, in the list's order" };
  const getText = (heading, table) => data.columns.find((column) => column.heading === heading).texts[table.index];
  drawChart("map", {
    height: LOWER_HEIGHT,
    x: { from: 0.5 - shown.length / 200, to: 0.5 + Math.max(shown.length * 1.005, 1), ...names },
    y: { from: worldSize - 0.5, to: -0.5, ticks: createIndexTicks(worldSize), title: "rank" },
    series,
    stops: shown.map((_, index) => [index + 1]),
    start,
    describe: (position) => [shown[position].label, shown[position].sharding, getText("Kernel", shown[position]), `on ${getText("Ranks", shown[position])}`],
    minBoxPixels: 1.5, // so that one table of thousands stays visible
  });
  Object.assign(getElement("zoom"), { hidden: chosen.length <= maxLabels, textContent: first === null ? "Zoom in at the cursor" : "Show all" });
  getElement("zoom").onclick = () => {
    const position = getElement("map").stop;
    if (first !== null) return drawMap(chosen, null, first + position);
    const from = clamp(position - Math.floor(maxLabels / 2), 0, chosen.length - maxLabels);
    drawMap(chosen, from, position - from);
  };
}

// Like a logarithm, this spreads the small load factors out, but it is defined at 0.
const scaleFactor = (factor) => factor ** 0.25;

// Rates change linearly with the load factor, which is a curved path on this axis.
const interpolatePoints = (points) =>
  points.flatMap(([factor, rate], position) => {
    const [earlier, earlierRate] = points[Math.max(position - 1, 0)];
    return [0.01, 0.1, 0.3, 0.6, 1].map((t) => [scaleFactor(earlier + t * (factor - earlier)), earlierRate + t * (rate - earlierRate)]);
  });

function drawCurves(chosen) {
  if (!getElement("curves")) return;
  const cached = chosen.filter((table) => table.curve);
  const shown = cached.slice(0, MAX_CURVES);
  const series = shown.map(({ short, curve: { parts, range, sharedPoints, chosen: [factor, rate] } }, index) => ({
    name: short,
    colour: getColour(index),
    lines: [
      ...parts.map(({ source, points }, position) => ({
        points: interpolatePoints([...(position ? parts[position - 1].points.slice(-1) : []), ...points]),
        dashed: source !== "measured",
      })),
      ...(sharedPoints ? [{ points: interpolatePoints(sharedPoints), faint: true }] : []),
      ...(range ? [{ points: range.map((end) => [scaleFactor(factor), end]) }] : []),
    ],
    dots: [[scaleFactor(factor), rate]],
    radius: 5,
  }));
  const readings = shown.flatMap(({ label, curve }) => {
    const sharedRates = new Map(curve.sharedPoints);
    const describeShared = (factor) =>
      curve.sharedPoints ? `, or ${sharedRates.get(factor).toFixed(1)}% with its whole cache at this factor (shared with ${curve.sharedWith})` : "";
    return curve.parts.flatMap(({ source, points }) =>
      points.map(([factor, rate]) => ({ factor, text: `${label}: ${rate.toFixed(1)}% ${source}${describeShared(factor)}` })),
    );
  });
  const factors = [...new Set(readings.map(({ factor }) => factor))].sort((a, b) => a - b);
  const notes = [
    shown.length < cached.length && `The list's first ${shown.length} of ${formatInteger(cached.length)}.`,
    "Thin curves change one table's load factor, with placements fixed. Dots mark the plan.",
    shown.some(({ curve }) => curve.sharedPoints) && "Wide curves change the factors of all tables that share its cache.",
    shown.some(({ curve }) => curve.range) && "Vertical lines are ranges.",
    series.some(({ lines }) => lines.some(({ dashed }) => dashed)) && "Dashed parts are assumed or extrapolated.",
  ];
  getElement("curve-note").textContent = shown.length ? notes.filter(Boolean).join(" ") : "No cached table that is read matches.";
  drawChart("curves", {
    height: LOWER_HEIGHT,
    x: { from: -0.02, to: 1.02, ticks: [0, 0.01, 0.1, 0.5, 1].map((factor) => [scaleFactor(factor), String(factor)]), title: "cache load factor" },
    y: { from: -3, to: 103, ticks: createTicks(25, 100, (rate) => `${rate}%`), title: "hit rate" },
    series,
    stops: factors.map((factor) => [scaleFactor(factor)]),
    start: factors.indexOf(shown[0]?.curve.chosen[0]),
    describe: (position) => [`load factor ${factors[position]}`, ...readings.filter(({ factor }) => factor === factors[position]).map(({ text }) => text)],
  });
}
