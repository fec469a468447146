const form = document.getElementById("filters");
const clear = () => change(clearing(FILTERS));

function nothingFound(contests, radii) {
  const why = contests.length && view.get("eps") && !contests.some((contest) => boardsOf(contest).length)
    ? `No table has ε = ${view.get("eps")}. There are tables at ${radii.join(", ")}. `
    : `No row fits these filters${view.get("search") ? ` and the search for “${view.get("search")}”` : ""}. `;
  return html("p", { class: "warning", id: "nothing" }, why, html("button", { class: "action", onclick: clear }, "Clear filters"));
}

function showControls(radii) {
  const sorts = data.columns.filter(({ key }) => data.contests.some((contest) => contest.boards.some((board) => board.columns.includes(key))));
  form.eps.replaceChildren(new Option("headline", ""), ...["all", ...radii].map((name) => new Option(name, name)));
  form.sort.replaceChildren(new Option("as ranked", ""), ...sorts.flatMap(({ key, title }) =>
    [new Option(`${either(title)}, ascending`, key), new Option(`${either(title)}, descending`, `-${key}`)]));
  for (const control of form.querySelectorAll("select, input")) control.value = view.get(control.name) ?? "";
  if (view.get("eps")) form.eps.value = radii.find(isAsked) ?? view.get("eps");
  document.body.dataset.show = accuracy() ? "accuracy" : "risk";
  document.querySelector(`#show [value=${document.body.dataset.show}]`).checked = true;
}

// What has the focus keeps it, and keeps its place on the screen.
function render() {
  const [focused, top] = [document.activeElement.id, document.activeElement.getBoundingClientRect().top];
  const contests = contestsShown();
  const [radii, sections] = [radiiOf(contests), contests.map(section).filter(Boolean)];
  showControls(radii);
  if (!sections.length && data.contests.length) sections.push(nothingFound(contests, radii));
  document.getElementById("contests").replaceChildren(...sections);
  const count = document.querySelectorAll(".row").length;
  form.count.value = `${count.toLocaleString("en")} ${count === 1 ? "row" : "rows"}`;
  const again = document.getElementById(focused);
  if (again) scrollBy(0, again.getBoundingClientRect().top - top);
  again?.focus({ preventScroll: true });
}

function filter({ name, value }) {
  // Typing a name is one step back, not one for each letter.
  const replace = name === "search" && view.has("search");
  view.set(name, value);
  const lost = view.get("eps") && !contestsShown().some((contest) => boardsOf(contest).length);
  change({ [name]: value, ...clearing(lost ? ["eps"] : []) }, { replace });
}

// Below the term where there is room, and else above it.
function explain(term) {
  const [box, place, { clientWidth, clientHeight }] = [document.getElementById("meaning"), term.getBoundingClientRect(), document.documentElement];
  box.textContent = term.dataset.meaning;
  box.style.left = "8px";
  box.showPopover();
  const below = place.bottom + 4 + box.offsetHeight <= clientHeight - 8;
  box.style.left = `${Math.max(8, Math.min(place.left, clientWidth - box.offsetWidth - 8))}px`;
  box.style.top = `${scrollY + Math.max(8, below ? place.bottom + 4 : place.top - 4 - box.offsetHeight)}px`;
}

// A browser takes what lies under the sticky headings for visible, and does not scroll to it.
function uncover(element) {
  const headings = element.closest("tbody")?.closest(".board, .summary")?.querySelector("thead");
  const covered = headings ? headings.getBoundingClientRect().bottom + 8 - element.getBoundingClientRect().top : 0;
  if (covered > 8) scrollBy(0, -covered);
}

// The address holds the view, so a link within the page must not replace it.
function follow(link) {
  const target = document.getElementById(link.hash.slice(1));
  if (!target) change({ ...clearing(FILTERS), ...Object.fromEntries(new URLSearchParams(link.hash.slice(1))) });
  const heading = target ?? document.getElementById("every-row");
  heading.scrollIntoView();
  heading.focus({ preventScroll: true });
}

document.addEventListener("click", (event) => {
  const [term, link] = [event.target.closest("[data-meaning]"), event.target.closest("a[href^='#']")];
  if (term) explain(term);
  if (link && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    follow(link);
  }
});
document.addEventListener("focusin", ({ target }) => target.matches(":focus-visible") && uncover(target));
form.addEventListener("input", ({ target }) => filter(target));
form.addEventListener("submit", (event) => event.preventDefault());
document.getElementById("clear").addEventListener("click", clear);
document.getElementById("show").addEventListener("input", ({ target }) => change({ show: target.value }));
addEventListener("popstate", () => {
  view = new URLSearchParams(location.hash.slice(1));
  render();
});
render();
const anchor = document.getElementById(location.hash.slice(1));
const opened = document.querySelector(".details")?.previousSibling;
if (anchor || [...view.keys()].some((name) => name !== "show")) (anchor ?? opened ?? document.getElementById("every-row")).scrollIntoView();
if (opened) uncover(opened);
