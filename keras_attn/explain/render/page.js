"use strict";
// A user's text only ever becomes a text node, through `make` or `replaceChildren`.

const DEEPEST = [8, 48, 107];
const MIDDLE = [66, 146, 198];
const UPRIGHT = /^[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}]/u;
const tip = document.getElementById("tip");

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const range = (count) => [...Array(count).keys()];
const isolated = (text) => make("bdi", {}, text);

function showTip(event, ...parts) {
  tip.replaceChildren(...parts);
  tip.hidden = false;
  tip.style.left = "0"; // Measured with room, or it would wrap at the window's edge.
  const left = Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20);
  const below = event.clientY + 18 + tip.offsetHeight < innerHeight;
  tip.style.left = `${Math.max(left, 0)}px`;
  tip.style.top = `${event.clientY + (below ? 18 : -10 - tip.offsetHeight)}px`;
}

function unpack(base64) {
  const bytes = atob(base64);
  const at = (i) => (bytes.charCodeAt(2 * i) + 256 * bytes.charCodeAt(2 * i + 1)) / 65535;
  return new Float32Array(bytes.length / 2).map((_, i) => at(i));
}

// The weights of one choice. A layer or a head is its index or "mean"; a layer may be "rollout".
function weightsOf(data, layer, head) {
  if (layer === "rollout") return data.rollout;
  const chosen = (choice, count) => (choice === "mean" ? range(count) : [Number(choice)]);
  const [layers, heads] = [chosen(layer, data.layers), chosen(head, data.heads)];
  const mean = new Float32Array(data.rows.length * data.columns.length);
  for (const index of layers.flatMap((l) => heads.map((h) => l * data.heads + h))) {
    for (let i = 0; i < mean.length; i++) mean[i] += data.weights[index * mean.length + i];
  }
  return mean.map((sum) => sum / (layers.length * heads.length));
}

function blue(shade) {
  const [from, to] = shade < 0.5 ? [[255, 255, 255], MIDDLE] : [MIDDLE, DEEPEST];
  const along = shade < 0.5 ? 2 * shade : 2 * shade - 1;
  return [...from.map((channel, i) => channel + along * (to[i] - channel)), 255];
}

const COLOURS = range(256).map((step) => blue(step / 255));

// One pixel for each weight, which the style sheet enlarges.
function paint(canvas, data, weights) {
  const image = new ImageData(data.columns.length, data.rows.length);
  const top = weights.reduce((a, b) => Math.max(a, b), 0) || 1;
  weights.forEach((weight, i) => image.data.set(COLOURS[Math.round((255 * weight) / top)], 4 * i));
  Object.assign(canvas, { width: image.width, height: image.height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

// The large matrix with its labels. `show` gives it its weights.
function labelledMatrix(data) {
  const cell = Math.max(data.rows.length, data.columns.length) > 30 ? 16 : 24;
  const [rows, columns] = [data.rows.map(isolated), data.columns.map(isolated)];
  columns.forEach((label) => label.classList.toggle("upright", UPRIGHT.test(label.textContent)));
  const canvas = make("canvas", { role: "img", ariaLabel: "Attention weights" });
  canvas.style.cssText = `width: ${cell * columns.length}px; height: ${cell * rows.length}px`;
  const element = make("div", { className: "matrix" },
    make("div", { className: "columns" }, ...columns),
    make("div", { className: "rows" }, ...rows),
    canvas);
  element.style.setProperty("--cell", `${cell}px`);

  let shown;
  const point = (...labels) => {
    for (const label of [...rows, ...columns]) label.classList.toggle("pointed", labels.includes(label));
  };
  const index = (offset, labels) => Math.max(0, Math.min(Math.floor(offset / cell), labels.length - 1));
  canvas.addEventListener("pointerleave", () => point());
  canvas.addEventListener("pointermove", (event) => {
    const [row, column] = [index(event.offsetY, rows), index(event.offsetX, columns)];
    const weight = shown[row * columns.length + column].toFixed(3);
    point(rows[row], columns[column]);
    showTip(event, isolated(data.rows[row]), " → ", isolated(data.columns[column]), ` ${weight}`);
    event.stopPropagation();
  });
  return { element, show: (weights) => paint(canvas, data, (shown = weights)) };
}

function menu(name, count) {
  const numbered = range(count).map((index) => new Option(index + 1, index));
  return make("select", { name }, new Option("mean of all", "mean"), ...numbered);
}

// A small picture of every head of every layer, and of the rollout. A click chooses one.
function headGrid(data, choose) {
  const cell = (layer, head, title) => {
    const picture = paint(make("canvas"), data, weightsOf(data, layer, head));
    const onclick = () => choose(layer, head);
    return make("td", {}, make("button", { title, value: `${layer} ${head}`, onclick }, picture));
  };
  const row = (name, ...cells) => make("tr", {}, make("th", {}, name), ...cells);
  const heads = range(data.heads);
  const table = make("table", {},
    row("", ...heads.map((h) => make("th", {}, `head ${h + 1}`))),
    ...range(data.layers).map((l) =>
      row(`layer ${l + 1}`, ...heads.map((h) => cell(l, h, `layer ${l + 1}, head ${h + 1}`)))));
  if (data.rollout) table.append(row("rollout", cell("rollout", "mean", "rollout")));
  return make("div", { className: "heads" }, table);
}

function addControls(panes, data, matrix) {
  const [layer, head] = [menu("layer", data.layers), menu("head", data.heads)];
  if (data.rollout) layer.append(new Option("rollout", "rollout"));
  const choose = (layerChoice, headChoice) => {
    head.disabled = layerChoice === "rollout";
    [layer.value, head.value] = [layerChoice, head.disabled ? "mean" : headChoice];
    matrix.show(weightsOf(data, layer.value, head.value));
    for (const button of panes.querySelectorAll("button")) {
      button.setAttribute("aria-pressed", button.value === `${layer.value} ${head.value}`);
    }
  };
  const onchange = () => choose(layer.value, head.value);
  panes.before(make("div", { className: "controls", onchange },
    make("label", {}, "Layer", layer), make("label", {}, "Head", head)));
  panes.append(headGrid(data, choose));
}

function drawOnceOpen(details) {
  if (!details.open || details.querySelector(".panes")) return;
  const data = JSON.parse(details.dataset.matrices);
  data.weights = unpack(data.weights);
  data.rollout &&= unpack(data.rollout);
  const matrix = labelledMatrix(data);
  matrix.show(weightsOf(data, "mean", "mean"));
  const panes = details.appendChild(make("div", { className: "panes" }, matrix.element));
  if (data.layers * data.heads > 1) addControls(panes, data, matrix);
}

for (const details of document.querySelectorAll("details")) {
  drawOnceOpen(details);
  details.addEventListener("toggle", () => drawOnceOpen(details));
}

// One listener for all words, however many there are.
document.addEventListener("pointermove", (event) => {
  const text = event.target.dataset?.tip;
  if (text) showTip(event, isolated(event.target.textContent), ` ${text}`);
  else tip.hidden = true;
});
document.documentElement.addEventListener("pointerleave", () => (tip.hidden = true));

// In a notebook the page lies in a frame, which grows to fit it.
if (window.frameElement) {
  const fit = () => (window.frameElement.style.height = `${document.body.offsetHeight + 1}px`);
  new ResizeObserver(fit).observe(document.body);
}
