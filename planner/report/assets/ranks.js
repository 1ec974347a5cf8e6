// The charts of time and memory.

const worldSize = data.summary.world_size;

const createIndexTicks = (count) => createTicks(2 ** Math.ceil(Math.log2(Math.max(count / 16, 1))), count - 1);

// `parts` are [name, a value per bar], and so is `limit`. `marked` is [name, bar]. `sheet` is the id of a table with a row per bar.
function drawStack(id, { parts, limit, marked, unit, title, sheet }) {
  const totals = parts[0][1].map(() => 0);
  const half = getPlotWidth(id) / totals.length < 8 ? 0.5 : 0.4;
  const series = parts.map(([name, values], index) => ({
    name,
    colour: getColour(index),
    boxes: values.flatMap((value, bar) => (value ? [[bar - half, bar + half, totals[bar], (totals[bar] += value)]] : [])),
  }));
  if (limit) {
    const points = limit[1].flatMap((value, bar) => [[bar - 0.5, value], [bar + 0.5, value]]);
    series.push({ name: limit[0], colour: TEXT_COLOUR, lines: [{ points, dashed: true }] });
  }
  const max = 1.08 * getMax([...totals, ...(limit ? limit[1] : [])]) || 1;
  series.push({ name: `${marked[0]}: ${title} ${marked[1]}`, colour: TEXT_COLOUR, dots: [[marked[1], totals[marked[1]] + max / 25]], radius: 4 });
  const margin = 0.5 + totals.length / 60; // for the mark of a bar at either end
  drawChart(id, {
    height: 250,
    x: { from: -margin, to: totals.length - 1 + margin, ticks: createIndexTicks(totals.length), title },
    y: { from: 0, to: max, ticks: createRoundTicks(max), title: unit },
    series,
    stops: totals.map((_, bar) => [bar]),
    start: marked[1],
    describe: (bar) => describeRow(sheet, bar),
  });
}

function drawTime() {
  const parts = Object.entries(data.componentNames).map(([part, name]) => [name, data.ranks.map((rank) => rank.ms[part])]);
  const { bound_ms: bound, bottleneck_rank: busiest } = data.summary;
  const limit = bound && ["lower bound", data.ranks.map(() => bound)];
  drawStack("time", { parts, limit, marked: ["busiest", busiest], unit: "ms", title: "rank", sheet: "time-table" });
}

// The ranks of a host pool its memory, so only their total has a budget.
function drawMemory() {
  const resource = getElement("resource").value;
  const [pool, budgets, peaks, fullest, title, sheet] =
    resource === "hbm"
      ? [1, data.ranks.map((rank) => rank.hbm_budget), data.ranks.map((rank) => rank.hbm_peak), data.summary.fullest_rank, "rank", "memory-table"]
      : [data.summary.local_world_size, data.hosts.map((host) => host.budget), data.hosts.map((host) => host.peak), data.summary.fullest_host, "host", "host-table"];
  const pooled = (getBytes) =>
    budgets.map((_, bar) => data.ranks.slice(bar * pool, (bar + 1) * pool).reduce((sum, rank) => sum + getBytes(rank[resource]), 0));
  const stepping = pooled((uses) => Object.values(uses).reduce((a, b) => a + b));
  const used = getMax(peaks.map((peak) => peak.bytes));
  const nearBudget = used > getMax(budgets) / 20; // Otherwise the line would flatten the bars.
  const power = Math.min(4, Math.floor(Math.log2(Math.max(nearBudget ? getMax(budgets) : used, 1)) / 10));
  const scaled = (bytes) => bytes / 1024 ** power;
  const parts = Object.keys(data.ranks[0][resource]).map((use) => [use === "zch" ? "ZCH" : use, pooled((uses) => scaled(uses[use]))]);
  for (const phase of new Set(peaks.map((peak) => peak.phase).filter((phase) => phase !== "stepping"))) {
    parts.push([`more while ${phase}`, peaks.map((peak, bar) => (peak.phase === phase ? scaled(peak.bytes - stepping[bar]) : 0))]);
  }
  const limit = nearBudget && ["budget", budgets.map(scaled)];
  drawStack("memory", { parts, limit, marked: ["fullest", fullest], unit: BYTE_UNITS[power], title, sheet });
}
