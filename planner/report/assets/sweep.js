// A sweep's cost against its throughput and, with a step target, against its step time.

function drawCosts(id, xKey, xTitle, target) {
  const { lines, costTitle } = data;
  const points = [...data.points].sort((a, b) => a[xKey] - b[xKey]);
  const getPosition = (point) => [point[xKey], point.cost];
  const maxX = 1.08 * getMax([target ?? 0, ...points.map((point) => point[xKey])]) || 1;
  const maxCost = 1.08 * getMax(points.map(({ cost }) => cost)) || 1;
  const series = lines.map((name, index) => {
    const positions = points.filter(({ line }) => line === name).sort((a, b) => a.ranks - b.ranks).map(getPosition);
    return { name, colour: getColour(index), lines: [{ points: positions }], dots: positions, radius: 4 };
  });
  if (target) series.push({ name: "target", colour: TEXT_COLOUR, lines: [{ points: [[target, 0], [target, maxCost]], dashed: true }] });
  series.push({ name: "cheapest", colour: TEXT_COLOUR, dots: points.filter(({ cheapest }) => cheapest).map(getPosition), radius: 9, ring: true });
  drawChart(id, {
    height: 360,
    x: { from: 0, to: maxX, ticks: createRoundTicks(maxX), title: xTitle },
    y: { from: 0, to: maxCost, ticks: createRoundTicks(maxCost), title: costTitle },
    series,
    stops: points.map(getPosition),
    start: points.findIndex(({ cheapest }) => cheapest),
    describe: (index) => describeRow("points", points[index].row),
  });
}

function drawAll() {
  drawCosts("costs", "speed", "samples a second", data.target.samples_per_second);
  if (data.target.step_ms) drawCosts("steps", "step", "step ms", data.target.step_ms);
}

for (const { row, cheapest } of data.points) getRows("points")[row].classList.toggle("selected", cheapest);
enableSorting("points");
onWidthChange(drawAll);
drawAll();
