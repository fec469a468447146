"use strict";
const [MODEL, DEFENSE, STATUS] = [2, 1, 11];
const form = document.getElementById("filters");
const table = document.getElementById("results");
const blocks = [...table.tBodies].map((body) => ({ body, rows: [...body.rows].slice(1) }));

function filter() {
  const wanted = Object.fromEntries(new FormData(form));
  const fits = (name, value) => !wanted[name] || wanted[name] === value;
  let shown = 0;
  for (const { body, rows } of blocks) {
    const inView =
      ["dataset", "norm", "adversary"].every((name) => fits(name, body.dataset[name])) &&
      (!wanted.headline || "headline" in body.dataset);
    for (const row of rows) {
      row.hidden = !(
        inView &&
        fits("model", row.cells[MODEL].textContent) &&
        fits("status", row.cells[STATUS].firstChild.textContent.trim()) &&
        row.cells[DEFENSE].textContent.toLowerCase().includes(wanted.search.trim().toLowerCase())
      );
      shown += !row.hidden;
    }
    body.hidden = rows.every((row) => row.hidden);
  }
  form.elements.count.value = `${shown} ${shown === 1 ? "row" : "rows"}`;
}

// Rows without a value stay last, whichever way the column is sorted.
function compare(column, sign) {
  const text = (row) => row.cells[column].textContent;
  if ([DEFENSE, MODEL, STATUS].includes(column)) return (a, b) => sign * text(a).localeCompare(text(b));
  const number = (row) => parseFloat(text(row).replace(/[,<>]/g, ""));
  return (a, b) => isNaN(number(a)) - isNaN(number(b)) || sign * (number(a) - number(b)) || 0;
}

function sort(header) {
  const ascending = header.getAttribute("aria-sort") !== "ascending";
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  for (const { body, rows } of blocks) body.append(...[...rows].sort(compare(header.cellIndex, ascending ? 1 : -1)));
}

for (const button of table.tHead.querySelectorAll("button")) {
  button.addEventListener("click", () => sort(button.parentElement));
}
form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());
window.addEventListener("pageshow", filter);
