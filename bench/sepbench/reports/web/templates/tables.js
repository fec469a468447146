// A contest's tables. On a narrow screen the style sheet moves some cells to a second line, under their `data-label`.
const classOf = (key) => (columnOf(key).numeric ? `${key} number` : key);
const ask = (title, meaning) => html("button", { class: "ask", "data-meaning": meaning, "aria-label": `What is ${title}?` }, "?");

function heading(key, where) {
  const [title, meaning] = [either(columnOf(key).title), either(columnOf(key).meaning)];
  const order = { [key]: "ascending", [`-${key}`]: "descending" }[view.get("sort")];
  const sort = () => change({ sort: order === "ascending" ? `-${key}` : key });
  return [
    html("th", { scope: "col", class: classOf(key), "aria-sort": order },
      html("button", { id: `sort.${where}.${key}`, onclick: sort }, title), meaning && ask(title, meaning)),
    key === "certified" && html("th", { scope: "col", class: "bar" }, html("span", {}, "Bracket"), ask("the bracket", data.bracket))];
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
  const toggle = () => change({ open: toggled(listIn("open"), id).join("_") });

  function cell(key) {
    const [text, aside, caveat] = cellOf(board, row, key);
    const contents = {
      defense: () => html("button", { id: `open.${id}`, class: "name", "aria-expanded": `${open}`, onclick: toggle }, breakable(text)),
      status: () => [text, (row.flags ?? []).map(([flag, kind]) => [" ", html("button", { class: "flag", "data-meaning": data.flags[kind] }, flag)])],
    }[key]?.() ?? [columnOf(key).numeric ? text : breakable(text), caveat && [" ", html("mark", {}, caveat)], aside && html("small", {}, aside)];
    return [html("td", { class: classOf(key), "data-label": either(columnOf(key).title) }, contents), key === "certified" && bar(board, row)];
  }

  const tick = { id: `tick.${id}`, type: "checkbox", "aria-label": `Compare ${series.name}`, checked: picked(contest).includes(series) };
  const span = 1 + board.columns.length + board.columns.includes("certified");
  return [
    html("tr", { class: row.winner ? "row winner" : "row" },
      html("td", { class: "tick" }, html("input", { ...tick, onchange: () => pick(contest, series) })), board.columns.map(cell)),
    open && html("tr", { class: "details" }, html("td", { colspan: span }, details(board, series, row)))];
}

function table(contest, board, rows) {
  return [
    html("table", { class: "board" },
      html("caption", {}, html("b", {}, `ε = ${board.name}. `), either(board.about)),
      html("thead", {}, html("tr", {}, html("td", { class: "tick" }), board.columns.map((key) => heading(key, `${contest.id}.${board.name}`)))),
      html("tbody", {}, sorted(board, rows).map((row) => line(contest, board, row)))),
    html("p", { class: "note ranks" }, rows.some((row) => row.winner) && `${data.bold} `, either(board.ranks))];
}

function section(contest) {
  const tables = boardsOf(contest).map((board) => [board, rowsOf(contest, board)]).filter(([, rows]) => rows.length);
  return tables.length > 0 && html("section", {},
    html("h3", {}, contest.title),
    html("p", { class: "note" }, `${contest.about} ${contest.ties}`),
    contest.notes.length > 0 && html("p", { class: "warning" }, contest.notes.join(" ")),
    chart(contest, tables),
    beside(contest),
    tables.map(([board, rows]) => table(contest, board, rows)));
}
