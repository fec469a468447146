// Which contests, tables and rows the view asks for. The chart and the tables both show just these.
const FILTERS = ["dataset", "norm", "adversary", "model", "status", "eps", "search"];
const fits = (name, value) => !view.get(name) || view.get(name) === value;
const columnOf = (key) => data.columns.find((column) => column.key === key);
const cellOf = (board, row, key) => [either(row.cells[board.columns.indexOf(key)])].flat();
const clearing = (names) => Object.fromEntries(names.map((name) => [name, ""]));

const contestsShown = () => data.contests.filter((c) => ["dataset", "norm", "adversary"].every((name) => fits(name, c[name])));
const radiiOf = (contests) => [...new Set(contests.flatMap((c) => c.boards.map((board) => board.name)))].sort((a, b) => a - b);

// An address may spell ε in any way, such as 1.0 or 8/255. Tables print six digits.
function isAsked(name) {
  const [top, bottom = 1] = view.get("eps").split("/");
  return Math.abs(top / bottom - name) <= 1e-5 * name;
}

function boardsOf(contest) {
  if (!view.get("eps")) return [contest.boards[contest.headline]];
  return contest.boards.filter((board) => view.get("eps") === "all" || isAsked(board.name));
}

// Every word must occur. "or", or a comma and a space, starts another search.
function isFound(series) {
  const text = `${series.label} ${series.name} ${series.about} ${series.proof}`.toLowerCase();
  const searches = (view.get("search") ?? "").toLowerCase().split(/,(?:\s|$)|\sor\s/).filter((each) => each.trim());
  return !searches.length || searches.some((each) => each.split(/\s+/).every((word) => text.includes(word)));
}

const picked = (contest) => listIn(`curves.${contest.id}`).flatMap((id) => contest.series.filter((series) => series.id === id));
const pick = (contest, series) => change({ [`curves.${contest.id}`]: toggled(picked(contest), series).map((each) => each.id).join("_") });

// A ticked row stays, so that a search can look for the next one to put beside it.
function rowsOf(contest, board) {
  const kept = picked(contest);
  return board.rows.filter((row) => {
    const series = contest.series[row.series];
    return kept.includes(series) || (fits("model", series.model) && fits("status", row.status) && isFound(series));
  });
}

function sorted(board, rows) {
  const [, descending, key] = (view.get("sort") ?? "").match(/(-?)(.*)/);
  if (!board.columns.includes(key)) return rows;
  const [sign, text] = [descending ? -1 : 1, (row) => cellOf(board, row, key)[0]];
  const number = (row) => parseFloat(text(row).replace(/[,<>]/g, ""));
  if (!columnOf(key).numeric) return [...rows].sort((a, b) => sign * text(a).localeCompare(text(b)));
  // Rows without a value stay last, whichever way the column is sorted.
  return [...rows].sort((a, b) => isNaN(number(a)) - isNaN(number(b)) || sign * (number(a) - number(b)) || 0);
}

// The ticked rows. Without any: every row if they are few, and else each table's first and the leading defenses.
function drawn(contest, tables) {
  if (picked(contest).length) return picked(contest);
  const present = [...new Set(tables.flatMap(([, rows]) => rows.map((row) => row.series)))];
  const first = [...tables.map(([, rows]) => rows[0].series), ...contest.leaders.filter((place) => present.includes(place))];
  const count = present.length <= data.curves.most ? present.length : Math.max(new Set(first).size, data.curves.fewest);
  return [...new Set([...first, ...present])].slice(0, count).map((place) => contest.series[place]);
}
