// A chart as a file that stands by itself: black on white, with its title and its legend.
function standalone(contest, shown) {
  const [lines, entries] = [chartNote(shown), keys(shown)];
  const ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font: "bold 12px sans-serif" });
  const widest = Math.max(...[contest.title, ...entries.map(([name]) => name)].map((text) => ruler.measureText(text).width));
  const [width, legend] = [Math.ceil(Math.max(580, widest + 100)), 290];
  const height = legend + 18 * entries.length + 14 * lines.length + 12;
  const figure = svg("svg", { viewBox: `0 0 ${width} ${height}`, width, height, color: "black", "font-family": "sans-serif", "font-size": 12 },
    svg("rect", { width, height, fill: "white" }),
    svg("text", { x: 54, y: 18, "font-weight": "bold" }, contest.title),
    svg("g", { transform: "translate(10 28)" }, [...plot(contest, shown, width - 20).childNodes]),
    entries.map(([name, shapes], i) => svg("g", { transform: `translate(54 ${legend + 18 * i})` }, shapes, svg("text", { x: 36, y: 10 }, name))),
    lines.map((line, i) => svg("text", { x: 54, y: legend + 18 * entries.length + 14 * (i + 1), "font-size": 10, fill: "#555" }, line)));
  for (const hollow of figure.querySelectorAll("[fill=Canvas]")) hollow.setAttribute("fill", "white");
  return new XMLSerializer().serializeToString(figure);
}

async function download(contest, shown, kind) {
  let href = `data:image/svg+xml;charset=utf-8,${encodeURIComponent(standalone(contest, shown))}`;
  if (kind === "png") {
    const image = html("img", { src: href });
    await image.decode();
    const canvas = html("canvas", { width: 3 * image.width, height: 3 * image.height });
    canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
    href = canvas.toDataURL();
  }
  html("a", { href, download: `${contest.stem}.${kind}` }).click();
}
