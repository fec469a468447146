// The palette of Okabe and Ito. Curves differ in dash as well, so that they survive print.
const COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "currentColor"];
const DASHES = ["", "7 3", "7 3 2 3", "2 3"];
const look = (i) => ({ stroke: COLOURS[i % COLOURS.length], "stroke-dasharray": DASHES[i % DASHES.length] });

function drawn(contest) {
  const name = `curves.${contest.id}`;
  if (!view.has(name)) return contest.leaders.map((place) => contest.series[place]);
  return listIn(name).flatMap((id) => contest.series.filter((series) => series.id === id));
}

function toggleCurve(contest, series) {
  change({ [`curves.${contest.id}`]: toggled(drawn(contest).map((each) => each.id), series.id).join("_") || "none" });
}

function ticks(reach) {
  const power = 10 ** Math.floor(Math.log10(reach / 5));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((each) => reach / each <= 6);
  return Array.from({ length: Math.floor(reach / step + 1e-9) + 1 }, (_, i) => +(i * step).toPrecision(3));
}

function chart(contest, boards) {
  const shown = drawn(contest);
  const [width, height, left, bottom, top] = [Math.min(560, innerWidth - 32), 250, 44, 38, 8];
  const reach = contest.boards.at(-1).eps || 1;
  const highest = Math.max(...contest.boards.map((b) => b.floor), ...shown.flatMap(({ curve }) => [...curve[1], ...curve[2]]));
  const most = [0.1, 0.2, 0.3, 0.5, 1].find((each) => each >= highest) ?? 1;
  const x = (eps) => +(left + ((width - left - 4) * eps) / (1.04 * reach)).toFixed(1);
  const y = (risk) => +(top + (height - bottom - top) * (accuracy() ? risk / most : 1 - risk / most)).toFixed(1);
  const points = (pairs) => pairs.map(([eps, risk]) => `${x(eps)},${y(risk)}`).join(" ");
  // The floor is known at the grid alone. Under whole curves each value holds until the next, as a chord could cross them.
  const isWhole = ({ curve }) => curve[0].length > curve[3].length;
  const whole = shown.some(isWhole);
  const until = (board, next) => (next ? (whole ? next : board).eps : 1.04 * reach);
  const steps = contest.boards.flatMap((b, i) => [[b.eps, b.floor], [until(b, contest.boards[i + 1]), b.floor]]);

  function bracket(series, i) {
    const [eps, attacked, proven, measured] = series.curve;
    const { stroke } = look(i);
    const along = (risks) => (eps.length > 1 ? eps.map((e, j) => [e, risks[j]]) : [0.96, 1.04].map((f) => [f * eps[0], risks[0]]));
    const [near, far] = [attacked, proven].map((risks) => along(risks).filter((_, j) => along(proven)[j][1] !== null));
    const mark = (j) => ({ cx: x(eps[j]), cy: y(attacked[j]), r: 3.2, stroke, fill: proven[j] === null ? "Canvas" : stroke });
    const told = (risk) => (risk === null ? "none" : `${percentOf(risk).toFixed(1)}%`);
    const tip = (j) => `${series.name}, ε = ${eps[j]}: ${told(attacked[j])}, certified ${told(proven[j])}`;
    return svg("g", { class: "curve" },
      far.length > 0 && svg("polygon", { class: "band", points: points([...near, ...[...far].reverse()]), fill: stroke }),
      svg("polyline", { points: points(far), "stroke-width": 0.7, ...look(i) }),
      svg("polyline", { class: "attacked", points: points(along(attacked)), "stroke-width": 2, ...look(i) }),
      measured.map((j) => svg("circle", mark(j), svg("title", {}, tip(j)))));
  }

  const terms = Object.fromEntries(Object.entries(data.terms).map(([key, term]) => [key, either(term)]));
  const key = (...shapes) => svg("svg", { viewBox: "0 0 28 12", width: 28, height: 12 }, shapes);
  const middle = (top + height - bottom) / 2;
  return html("figure", {},
    svg("svg", { class: "chart", viewBox: `0 0 ${width} ${height}`, width, role: "img", "aria-label": `${terms.attacked} against ε` },
      ticks(most).map((risk) => [
        svg("line", { class: "grid", x1: left, x2: width - 4, y1: y(risk), y2: y(risk) }),
        svg("text", { x: left - 6, y: y(risk) + 4, "text-anchor": "end" }, `${Math.round(percentOf(risk))}`)]),
      ticks(reach).map((eps) => svg("text", { x: x(eps), y: height - bottom + 17, "text-anchor": "middle" }, `${eps}`)),
      svg("text", { x: (left + width) / 2, y: height - 4, "text-anchor": "middle" }, "ε"),
      svg("text", { transform: `translate(11 ${middle}) rotate(-90)`, "text-anchor": "middle" }, `${terms.attacked} (%)`),
      svg("polygon", { class: "floor", points: points([[steps[0][0], 0], ...steps, [1.04 * reach, 0]]) }),
      boards.length === 1 && svg("line", { class: "here", x1: x(boards[0].eps), x2: x(boards[0].eps), y1: top, y2: height - bottom }),
      shown.map(bracket)),
    html("figcaption", {},
      html("ul", {},
        shown.map((series, i) => html("li", {}, key(svg("line", { x2: 28, y1: 6, y2: 6, "stroke-width": 2.5, ...look(i) })), html("span", {}, breakable(series.name)))),
        html("li", {}, key(svg("rect", { class: "floor", width: 28, height: 12 })), `the ${terms.floor}`)),
      html("p", { class: "note" }, `A line is what attacks found, and its band reaches to the ${terms.certified}. Marks are the ε of the tables, and a hollow one has no trusted certificate.`,
        !shown.every(isWhole) && " A straight line from mark to mark is no bound.")));
}
