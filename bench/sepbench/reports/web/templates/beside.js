// The ticked rows of a contest side by side, at every ε.
function beside(contest) {
  const rows = picked(contest);
  if (!rows.length) return null;
  const rowOf = (board, series) => board.rows.find((row) => contest.series[row.series] === series);
  const value = (board, series, key) => {
    if (!rowOf(board, series) || !board.columns.includes(key)) return "–";
    const [text, , caveat] = cellOf(board, rowOf(board, series), key);
    return [text, caveat && [" ", html("mark", {}, caveat)]];
  };
  const line = (key, where, boardOf) => html("tr", {},
    html("th", { scope: "row" }, either(columnOf(key).title), where),
    rows.map((series) => html("td", { class: "number" }, value(boardOf(series), series, key))));
  const boards = contest.boards.filter((board) => rows.some((series) => rowOf(board, series)));
  const once = (key) => boards[0].columns.includes(key) && line(key, "", (series) => boards.find((board) => rowOf(board, series)));
  const untick = () => change(clearing([`curves.${contest.id}`]));
  return html("div", { class: "beside" }, html("table", {},
    html("caption", {}, html("b", {}, "Side by side. "), rows.length === 1 && "Tick another row to put it here. ",
      html("button", { class: "action", onclick: untick }, "Untick all")),
    html("tr", {}, html("td"), rows.map((series) => html("th", { scope: "col", class: "number" }, breakable(series.name)))),
    html("tbody", {}, once("clean"),
      boards.map((board) => ["attacked", "certified"].filter((key) => board.columns.includes(key)).map((key) => line(key, ` at ε\xa0=\xa0${board.name}`, () => board))),
      ["time", "single"].map(once))));
}
