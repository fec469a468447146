// The view lives in the address, so that a link, a reload and the Back button all restore it.
const data = JSON.parse(document.getElementById("data").textContent);
let view = new URLSearchParams(location.hash.slice(1));

const accuracy = () => (view.has("show") ? view.get("show") === "accuracy" : data.accuracy);
const either = (value) => (value?.modes ? value.modes[+accuracy()] : value);
const percentOf = (risk) => 100 * (accuracy() ? 1 - risk : risk);
const percent = (risk) => (risk === null ? "–" : `${percentOf(risk).toFixed(1)}%`);
const listIn = (name) => (view.get(name) ?? "").split("_").filter(Boolean);
const toggled = (items, item) => (items.includes(item) ? items.filter((each) => each !== item) : [...items, item]);

function change(changes, { replace = false } = {}) {
  for (const [name, value] of Object.entries(changes)) value ? view.set(name, value) : view.delete(name);
  history[replace ? "replaceState" : "pushState"](null, "", `#${view}`);
  render();
}

// Text only ever enters the page as a text node, so no name can become markup.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// A spec breaks after its separators, and elsewhere only if it must.
const breakable = (text) => text.split(/(?<=[:,+])(?=\S)/).map((part) => [part, html("wbr")]);
