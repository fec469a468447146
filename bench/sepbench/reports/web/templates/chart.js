// A row keeps its look in every view: a colour for its defense, and a dash and a mark for its parameters and model.
// The first colours are those of Okabe and Ito. Shapes are styled by attributes, so that a saved chart looks the same.
const COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "currentColor", "#8A63D2", "#999933", "#A6573C", "#E0245E", "#6B8E9B"];
const DASHES = ["none", "7 3", "7 3 2 3", "2 3"];
const MARKS = ["M-3.3 0a3.3 3.3 0 1 0 6.6 0a3.3 3.3 0 1 0-6.6 0", "M-3-3h6v6h-6z", "M0-4l4 7h-8z", "M0-4.2l4.2 4.2-4.2 4.2-4.2-4.2z", "M0 4l4-7h-8z"];
const FLOOR = { fill: "#888", "fill-opacity": 0.4, stroke: "#888", "stroke-width": 0.7 };

function look(series) {
  const [defense, own] = series.look;
  const variant = own + Math.floor(defense / COLOURS.length);
  return { stroke: COLOURS[defense % COLOURS.length], "stroke-dasharray": DASHES[variant % DASHES.length], mark: MARKS[variant % MARKS.length] };
}

function mark(series, x, y, hollow, ...children) {
  const { stroke, mark: d } = look(series);
  return svg("path", { d, transform: `translate(${x} ${y})`, stroke, fill: hollow ? "Canvas" : stroke }, children);
}

function stroke(series, points, width, name) {
  const { mark, ...dashed } = look(series);
  return svg("polyline", { class: name, points, fill: "none", "stroke-linejoin": "round", "stroke-width": width, ...dashed });
}

const keys = (shown) => [
  ...shown.map((series) => [series.name, [stroke(series, "0,6 28,6", 2), mark(series, 14, 6, !series.proven)]]),
  [`the ${either(data.terms.floor)}`, svg("rect", { width: 28, height: 12, ...FLOOR })]];

const isWhole = ({ curve }) => curve[0].length > curve[3].length;
const chartNote = (shown) => [
  `A line is what attacks found, and its band reaches to the ${either(data.terms.certified)}.`,
  "Marks are the ε of the tables, and a hollow one has no proved certificate.",
  ...(shown.every(isWhole) ? [] : ["A straight line from mark to mark is no bound."])];

function ticks(reach) {
  const power = 10 ** Math.floor(Math.log10(reach / 5));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((each) => reach / each <= 6);
  return Array.from({ length: Math.floor(reach / step + 1e-9) + 1 }, (_, i) => +(i * step).toPrecision(3));
}

function plot(contest, shown, width, here) {
  const [height, left, bottom, top] = [250, 44, 38, 8];
  const reach = Math.max(contest.boards.at(-1).eps, ...shown.map(({ curve }) => curve[0].at(-1))) || 1;
  const highest = Math.max(...contest.boards.map((b) => b.floor), ...shown.flatMap(({ curve }) => [...curve[1], ...curve[2]]));
  const most = [0.1, 0.2, 0.3, 0.5, 1].find((each) => each >= highest) ?? 1;
  const x = (eps) => +(left + ((width - left - 4) * eps) / (1.04 * reach)).toFixed(1);
  const y = (risk) => +(top + (height - bottom - top) * (accuracy() ? risk / most : 1 - risk / most)).toFixed(1);
  const points = (pairs) => pairs.map(([eps, risk]) => `${x(eps)},${y(risk)}`).join(" ");
  // The floor is known at the grid alone. Under whole curves each value holds until the next, as a chord could cross them.
  const until = (board, next) => (next ? (shown.some(isWhole) ? next : board).eps : 1.04 * reach);
  const steps = contest.boards.flatMap((b, i) => [[b.eps, b.floor], [until(b, contest.boards[i + 1]), b.floor]]);

  function bracket(series) {
    const [eps, attacked, proven, measured] = series.curve;
    const along = (risks) => (eps.length > 1 ? eps.map((e, j) => [e, risks[j]]) : [0.96, 1.04].map((f) => [f * eps[0], risks[0]]));
    const bounded = along(proven).map(([, risk]) => risk !== null);
    const [near, far] = [attacked, proven].map((risks) => along(risks).filter((_, j) => bounded[j]));
    const tip = (j) => `${series.name}, ε = ${eps[j]}: ${percent(attacked[j])}, certified ${percent(proven[j])}`;
    return svg("g", { class: "curve" },
      far.length > 0 && svg("polygon", { class: "band", points: points([...near, ...[...far].reverse()]), fill: look(series).stroke, opacity: 0.18 }),
      stroke(series, points(far), 0.7),
      stroke(series, points(along(attacked)), 2, "attacked"),
      measured.map((j) => mark(series, x(eps[j]), y(attacked[j]), !series.proven, svg("title", {}, tip(j)))));
  }

  const rate = either(data.terms.attacked);
  const label = (place, text) => svg("text", { "text-anchor": "middle", fill: "currentColor", ...place }, text);
  return svg("svg", { class: "chart", viewBox: `0 0 ${width} ${height}`, width, height, role: "img", "aria-label": `${rate} against ε` },
    ticks(most).map((risk) => [
      svg("line", { x1: left, x2: width - 4, y1: y(risk), y2: y(risk), stroke: "#888", opacity: 0.27 }),
      label({ x: left - 6, y: y(risk) + 4, "text-anchor": "end" }, `${Math.round(percentOf(risk))}`)]),
    ticks(reach).map((eps) => label({ x: x(eps), y: height - bottom + 17 }, `${eps}`)),
    label({ x: (left + width) / 2, y: height - 4 }, "ε"),
    label({ transform: `translate(11 ${(top + height - bottom) / 2}) rotate(-90)` }, `${rate} (%)`),
    svg("polygon", { class: "floor", points: points([[steps[0][0], 0], ...steps, [1.04 * reach, 0]]), ...FLOOR }),
    here && svg("line", { x1: x(here.eps), x2: x(here.eps), y1: top, y2: height - bottom, stroke: "#888", "stroke-dasharray": "2 3" }),
    shown.map(bracket));
}

function chart(contest, tables) {
  const shown = drawn(contest, tables);
  const save = (kind) => html("button", { class: "action", id: `save.${contest.id}.${kind}`, onclick: () => download(contest, shown, kind) }, kind.toUpperCase());
  return html("figure", {},
    plot(contest, shown, Math.min(560, document.documentElement.clientWidth - 32), tables.length === 1 && tables[0][0]),
    html("figcaption", {},
      html("ul", {}, keys(shown).map(([name, shapes]) =>
        html("li", {}, svg("svg", { viewBox: "0 0 28 12", width: 28, height: 12 }, shapes), html("span", {}, breakable(name))))),
      html("p", { class: "note" }, chartNote(shown).join(" ")),
      html("p", { class: "saving" }, "Download this chart: ", save("svg"), " ", save("png"))));
}
