// The list of tables and its controls. `view` is all of their state, and the browser's history keeps it for Back.

const PAGE_ROWS = 100;
const tables = data.tables.map((table, index) => ({ ...table, index, words: `${table.label}\n${table.words}`.toLowerCase() }));
const controls = ["filter", "rank", "resource"];
const view = { filter: "", rank: "", resource: getElement("resource").value, sort: "ms", descending: true, page: 0, ...history.state };
let chosen = [];
let selectedRank = null; // null while "On rank" is blank or invalid

const findRankRange = (table) => table.runs.findIndex(([first, last]) => first <= selectedRank && selectedRank <= last);

// The text and the value to sort by, which is null for a blank.
function getCell(column, table) {
  const share = selectedRank !== null && column.shares?.[table.index]?.[findRankRange(table)];
  const text = column.texts[table.index];
  return share || [text, column.values ? column.values[table.index] : text === "-" ? null : text];
}

function filterTables() {
  const isRankValid = getElement("rank").validity.valid;
  selectedRank = isRankValid && view.rank !== "" ? Number(view.rank) : null;
  getElement("rank").ariaInvalid = !isRankValid;
  const words = view.filter.toLowerCase().split(/\s+/);
  const column = data.columns.find(({ heading }) => heading === view.sort) ?? data.columns[0];
  const compare = column.values ? (a, b) => a - b : compareText;
  // In either direction: the table with exactly that name first, and those with no value last.
  const tier = (table, text, value) => (table.label.toLowerCase() === view.filter.trim().toLowerCase() ? 0 : value !== null ? 1 : text !== "-" ? 2 : 3);
  chosen = tables
    .filter((table) => words.every((word) => table.words.includes(word)) && (selectedRank === null || findRankRange(table) >= 0))
    .map((table) => [table, ...getCell(column, table)])
    .map(([table, text, value]) => ({ table, value, tier: tier(table, text, value) }))
    .sort((a, b) => a.tier - b.tier || (view.descending ? compare(b.value, a.value) : compare(a.value, b.value)))
    .map(({ table }) => table);
  for (const item of data.columns) item.cell.ariaSort = item !== column ? null : view.descending ? "descending" : "ascending";
  getElement("count").textContent = isRankValid ? `${formatInteger(chosen.length)} of ${formatInteger(tables.length)} tables` : `Enter a rank from 0 to ${worldSize - 1}`;
  getElement("list-note").textContent = selectedRank === null ? "Sizes are totals over all ranks." : `Sizes are the share of rank ${selectedRank}.`;
  drawRows();
  drawMap(chosen);
  drawCurves(chosen);
}

function drawRows() {
  const pages = Math.max(1, Math.ceil(chosen.length / PAGE_ROWS));
  view.page = clamp(view.page, 0, pages - 1);
  getElement("rows").replaceChildren();
  getElement("scroller").scrollTop = 0;
  for (const table of chosen.slice(view.page * PAGE_ROWS, (view.page + 1) * PAGE_ROWS)) {
    const cells = data.columns.map((column) => setIsolatedText(createElement("td", { className: column.cell.className }), getCell(column, table)[0]));
    getElement("rows").insertRow().append(...cells);
  }
  getElement("page").textContent = `Page ${view.page + 1} of ${pages}`;
  getElement("page").parentElement.hidden = pages === 1;
  // A button that is really disabled would lose the keyboard's focus.
  getElement("earlier").ariaDisabled = view.page === 0;
  getElement("later").ariaDisabled = view.page === pages - 1;
}

function updateView(changes, redraw) {
  Object.assign(view, changes);
  redraw();
  history.replaceState(view, "");
}

function changePage({ target }, pages) {
  if (target.ariaDisabled === "true") return;
  updateView({ page: view.page + pages }, drawRows);
  getElement("list").scrollIntoView();
}

function drawAll() {
  drawTime();
  drawMemory();
  filterTables();
}

for (const column of data.columns) {
  const isLong = column.heading === "Table" || column.texts.some((text) => text.length > 30);
  column.cell = getElement("headings").appendChild(createElement("th", { className: column.values ? "" : isLong ? "text long" : "text" }));
  column.cell.appendChild(createElement("button", { textContent: column.heading })).onclick = () =>
    updateView({ sort: column.heading, descending: view.sort === column.heading ? !view.descending : Boolean(column.values), page: 0 }, filterTables);
}
for (const id of controls) getElement(id).value = view[id];
getElement("filter").oninput = getElement("rank").oninput = ({ target }) => updateView({ [target.id]: target.value, page: 0 }, filterTables);
getElement("resource").onchange = ({ target }) => updateView({ resource: target.value }, drawMemory);
getElement("earlier").onclick = (event) => changePage(event, -1);
getElement("later").onclick = (event) => changePage(event, 1);
for (const { id } of document.querySelectorAll("details table")) enableSorting(id);
onWidthChange(drawAll);
drawAll();
