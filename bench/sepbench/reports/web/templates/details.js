// What a row opens to.
const pair = (term, ...meaning) => [html("dt", {}, term), html("dd", {}, meaning)];

function seeds(series, row) {
  const titles = ["clean", "attacked", "certified"].map((key) => either(columnOf(key).title));
  const rate = (risk) => html("td", { class: "number" }, percent(risk));
  return html("table", { class: "seeds" },
    html("tr", {}, ["Seed", ...titles].map((title) => html("th", { class: "number" }, title))),
    row.seeds.map(([seed, ...risks]) => html("tr", {}, html("td", { class: "number" }, seed), risks.map(rate))));
}

function examples(series, board) {
  const within = series.examples.filter((example) => example.distance <= board.eps * 1.0001);
  if (!within.length) return "This page holds none at this ε. After the command above, sepbench show runs/row shows what attacks find.";
  return html("div", { class: "examples" }, within.map((example) => html("div", {},
    example.original && ["original", "adversarial"].map((which) => html("img", { alt: which, src: `data:image/png;base64,${example[which]}` })),
    html("p", {},
      `Row ${example.index}, class ${example.label}`, example.answer && `; answer: ${example.answer}`,
      `; change of size ${+example.distance.toPrecision(3)}.`, example.changes && example.changes.split("; ").map((each) => html("small", {}, each))))));
}

function details(board, series, row) {
  const command = series.commands[row.command ?? 0];
  const copy = (event) => navigator.clipboard.writeText(command).then(() => (event.target.textContent = "Copied"));
  return html("dl", {},
    pair("What it is", series.about, series.params && html("small", {}, series.params)),
    pair("Command", html("code", { class: "command" }, command.split(/ (?=--)/).map((part, i) => [i > 0 && " ", html("span", {}, part)])),
      navigator.clipboard && html("button", { class: "action", onclick: copy }, "Copy"),
      html("small", {}, `Made by sepbench ${series.release}`, series.adversary && `, with version ${series.adversary} of the adversary`, ". Another version may give other figures.")),
    pair("Seeds", seeds(series, row)),
    pair("Tuned values", Object.keys(series.tuned).length ? Object.entries(series.tuned).map(([seed, values]) => html("div", {}, `Seed ${seed}: ${values}`)) : "None."),
    pair("Proof", row.status === "attack only" ? "None. " : `${series.proof || "Yes"}. `, series.notes.join(" ")),
    (row.flags ?? []).map(([flag, kind]) => pair(flag, data.flags[kind])),
    pair("Adversarial examples", examples(series, board)));
}
