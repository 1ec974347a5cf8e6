// Shared behaviour of the pages' tables and text.

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const compareText = new Intl.Collator("en", { numeric: true }).compare;

// Words with a right-to-left letter, and the spaces between them. Punctuation after a name is not part of it.
const RTL_WORD = "[^\\s,:;]*[\\u0590-\\u08ff\\ufb1d-\\ufdff\\ufe70-\\ufefc][^\\s,:;]*(?<!\\.)";
const RTL_NAME = new RegExp(`(${RTL_WORD}(?: ${RTL_WORD})*)`);

// Without <bdi>, a right-to-left name reorders the numbers and names next to it.
function setIsolatedText(node, text) {
  const parts = /[\u0590-\ufefc]/.test(text) ? text.split(RTL_NAME) : [text];
  node.replaceChildren(...parts.map((part, index) => (index % 2 ? createElement("bdi", { textContent: part }) : part)));
  return node;
}

// The body rows of a table in their original order, whichever way it is sorted.
const getRows = (id) => (getElement(id).originalRows ??= [...getElement(id).tBodies[0].rows]);

// One row as the entries of a chart's readout.
function describeRow(id, index) {
  const headings = getElement(id).tHead.rows[0].cells;
  const pairs = [...getRows(id)[index].cells].map((cell, column) => [headings[column].textContent, cell.textContent.trim()]);
  return pairs.filter(([, text]) => text !== "-").map((pair) => pair.join(" ").trim());
}

function parseNumber(text) {
  return parseFloat(text.replaceAll(",", "")) * 1024 ** Math.max(0, BYTE_UNITS.indexOf(text.split(" ")[1]));
}

// Blank cells sort last in either direction.
function enableSorting(id) {
  const headings = [...getElement(id).tHead.rows[0].cells];
  for (const [column, heading] of headings.entries()) {
    const getText = (row) => row.cells[column].textContent.trim();
    const compare = heading.classList.contains("text") ? compareText : (a, b) => parseNumber(a) - parseNumber(b);
    const button = createElement("button", { textContent: heading.textContent });
    heading.replaceChildren(button);
    button.onclick = () => {
      const sign = heading.ariaSort === "ascending" ? -1 : 1;
      for (const other of headings) other.ariaSort = other !== heading ? null : sign > 0 ? "ascending" : "descending";
      const compareRows = (a, b) => (getText(a) === "-") - (getText(b) === "-") || sign * compare(getText(a), getText(b));
      getElement(id).tBodies[0].append(...[...getRows(id)].sort(compareRows));
    };
  }
}

// Scrolls a focused heading out from under the sticky first column.
document.addEventListener("focusin", ({ target }) => {
  const heading = target.closest(".scroll th:not(:first-child)");
  if (!heading) return;
  const overlap = heading.parentNode.cells[0].getBoundingClientRect().right - heading.getBoundingClientRect().left;
  const scroller = heading.closest(".scroll");
  const excess = heading.getBoundingClientRect().right - scroller.getBoundingClientRect().left - scroller.clientWidth;
  // Scrolling between a pointer's press and release would cancel its click.
  if (target.matches(":focus-visible")) scroller.scrollLeft += overlap > 0 ? -overlap : Math.max(excess, 0);
});

for (const node of document.querySelectorAll("dd")) setIsolatedText(node, node.textContent);
