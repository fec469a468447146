// The columns that fit a phone. Its rows show the model, the status and the flags under the name.
const ESSENTIAL = ["rank", "defense", "attacked", "certified"];
const form = document.getElementById("filters");
const columnOf = (key) => data.columns.find((column) => column.key === key);
const fits = (name, value) => !view.get(name) || view.get(name) === value;
const classOf = (key) => [key, columnOf(key).numeric && "number", !ESSENTIAL.includes(key) && "wide"].filter(Boolean).join(" ");

function rowsOf(contest, board) {
  const wanted = (view.get("search") ?? "").trim().toLowerCase();
  const rows = board.rows.filter((row) => {
    const series = contest.series[row.series];
    const names = `${series.label} ${row.cells[board.columns.indexOf("defense")]}`.toLowerCase();
    return fits("model", series.model) && fits("status", row.status) && names.includes(wanted);
  });
  const [, descending, key] = (view.get("sort") ?? "").match(/(-?)(.*)/);
  const [place, sign] = [board.columns.indexOf(key), descending ? -1 : 1];
  if (place < 0) return rows;
  const text = (row) => [either(row.cells[place])].flat()[0];
  const number = (row) => parseFloat(text(row).replace(/[,<>]/g, ""));
  if (!columnOf(key).numeric) return rows.sort((a, b) => sign * text(a).localeCompare(text(b)));
  // Rows without a value stay last, whichever way the column is sorted.
  return rows.sort((a, b) => isNaN(number(a)) - isNaN(number(b)) || sign * (number(a) - number(b)) || 0);
}

function heading(key, where) {
  const [title, meaning] = [either(columnOf(key).title), either(columnOf(key).meaning)];
  const order = { [key]: "ascending", [`-${key}`]: "descending" }[view.get("sort")];
  const sort = () => change({ sort: order === "ascending" ? `-${key}` : key });
  return html("th", { scope: "col", class: classOf(key), "aria-sort": order },
    html("button", { id: `sort.${where}.${key}`, onclick: sort }, title),
    meaning && html("button", { class: "ask", "data-meaning": meaning, "aria-label": `What is ${title}?` }, "?"));
}

function bar(board, row) {
  const [near, far] = [row.bracket[0], row.bracket[1] ?? 1].map(percentOf);
  const style = `--from:${Math.min(near, far)}%;--to:${Math.max(near, far)}%;--floor:${100 * board.floor}%`;
  return html("td", { class: "bar" }, html("i", { class: row.bracket[1] === null && "open", style }));
}

function line(contest, board, row) {
  const series = contest.series[row.series];
  const id = `${contest.id}.${series.id}.${board.name}`;
  const open = listIn("open").includes(id);
  const value = (key) => [either(row.cells[board.columns.indexOf(key)])].flat();
  const status = () => [value("status")[0], (row.flags ?? []).map(([flag, kind]) => [" ", html("button", { class: "flag", "data-meaning": data.flags[kind] }, flag)])];
  const toggle = () => change({ open: toggled(listIn("open"), id).join("_") });

  function cell(key) {
    const [text, aside, mark] = value(key);
    const contents = {
      defense: () => [
        html("button", { id: `open.${id}`, class: "name", "aria-expanded": `${open}`, onclick: toggle }, breakable(text)),
        html("small", { class: "narrow" }, "on ", breakable(value("model")[0]), " · ", status())],
      status,
    }[key]?.() ?? [columnOf(key).numeric ? text : breakable(text), mark && [" ", html("mark", {}, mark)], aside && html("small", {}, aside)];
    return [html("td", { class: classOf(key) }, contents), key === "certified" && bar(board, row)];
  }

  const place = drawn(contest).indexOf(series);
  const tick = { id: `tick.${id}`, type: "checkbox", "aria-label": `Draw ${series.name}`, checked: place >= 0, style: place >= 0 && `accent-color:${look(place).stroke}` };
  return [
    html("tr", { class: row.winner ? "row winner" : "row" },
      html("td", { class: "tick" }, html("input", { ...tick, onchange: () => toggleCurve(contest, series) })), board.columns.map(cell)),
    open && html("tr", { class: "details" }, html("td", { colspan: columnsShown(board) }, details(board, series, row)))];
}

// A span over hidden columns would make room for them.
function columnsShown(board) {
  const keys = board.columns.filter((key) => !narrow.matches || ESSENTIAL.includes(key));
  return 1 + keys.length + (roomy.matches && keys.includes("certified"));
}

function section(contest) {
  const wanted = view.get("eps");
  const boards = wanted ? contest.boards.filter((b) => wanted === "all" || wanted === b.name) : [contest.boards[contest.headline]];
  const filled = boards.map((board) => [board, rowsOf(contest, board)]).filter(([, rows]) => rows.length);
  const bracket = "The range from what attacks found to what certificates allow, on a scale from 0 to 100%. It is hatched where no certificate bounds it, and no classifier reaches the dark grey.";
  return filled.length > 0 && html("section", {},
    html("h3", {}, contest.title),
    html("p", { class: "note" }, `${contest.about} ${contest.ties}`),
    contest.notes.length > 0 && html("p", { class: "warning" }, contest.notes.join(" ")),
    chart(contest, boards),
    filled.map(([board, rows]) => html("table", { class: "board" },
      html("caption", {}, html("b", {}, `ε = ${board.name}. `), either(board.about)),
      html("thead", {}, html("tr", {}, html("td", { class: "tick" }), board.columns.map((key) => [
        heading(key, `${contest.id}.${board.name}`),
        key === "certified" && html("th", { scope: "col", class: "bar" }, "Bracket", html("button", { class: "ask", "data-meaning": bracket, "aria-label": "What is the bracket?" }, "?"))]))),
      html("tbody", {}, rows.map((row) => line(contest, board, row))))));
}

function render() {
  const focused = document.activeElement.id;
  const contests = data.contests.filter((c) => ["dataset", "norm", "adversary"].every((name) => fits(name, c[name])));
  const radii = [...new Set(contests.flatMap((contest) => contest.boards.map((board) => board.name)))].sort((a, b) => a - b);
  if (![null, "all", ...radii].includes(view.get("eps"))) view.delete("eps");
  form.eps.replaceChildren(new Option("headline", ""), ...["all", ...radii].map((name) => new Option(name, name)));
  for (const control of form.querySelectorAll("select, input")) control.value = view.get(control.name) ?? "";
  document.body.dataset.show = accuracy() ? "accuracy" : "risk";
  document.querySelector(`#show [value=${document.body.dataset.show}]`).checked = true;
  document.getElementById("contests").replaceChildren(...contests.map(section).filter(Boolean));
  const count = document.querySelectorAll(".row").length;
  form.count.value = `${count.toLocaleString("en")} ${count === 1 ? "row" : "rows"}`;
  document.getElementById(focused)?.focus({ preventScroll: true });
}

function explain(term) {
  const [box, place] = [document.getElementById("meaning"), term.getBoundingClientRect()];
  box.textContent = term.dataset.meaning;
  box.showPopover();
  box.style.left = `${Math.max(8, Math.min(place.left, document.documentElement.clientWidth - box.offsetWidth - 8))}px`;
  box.style.top = `${scrollY + place.bottom + 4}px`;
}

function follow(link) {
  const target = Object.fromEntries(new URLSearchParams(link.hash.slice(1)));
  change({ ...target, model: "", status: "", search: "", eps: "" });
  document.getElementById("every-row").scrollIntoView();
}

// These are the widths of the style sheet.
const [narrow, roomy] = [matchMedia("screen and (max-width: 1099px)"), matchMedia("screen and (min-width: 1200px)")];
for (const width of [narrow, roomy]) width.addEventListener("change", render);
document.addEventListener("click", (event) => {
  const [term, link] = [event.target.closest("[data-meaning]"), event.target.closest("a[data-view]")];
  if (term) explain(term);
  if (link && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    follow(link);
  }
});
// Typing a name is one step back, not one for each letter.
form.addEventListener("input", ({ target }) => change({ [target.name]: target.value }, { replace: target.name === "search" && view.has("search") }));
form.addEventListener("submit", (event) => event.preventDefault());
document.getElementById("show").addEventListener("input", ({ target }) => change({ show: target.value }));
addEventListener("popstate", () => {
  view = new URLSearchParams(location.hash.slice(1));
  render();
});
render();
if ([...view.keys()].some((name) => !["show", "skipped"].includes(name))) {
  (document.querySelector(".details")?.previousSibling ?? document.getElementById("every-row")).scrollIntoView();
}
