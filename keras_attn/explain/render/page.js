"use strict";
// A user's text only ever becomes a text node, through `make` or `replaceChildren`.

const DEEPEST = [110, 50, 0];
const MIDDLE = [230, 159, 0];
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

function decode(base64) {
  const text = atob(base64);
  return new DataView(new Uint8Array(text.length).map((_, i) => text.charCodeAt(i)).buffer);
}

function unpack({ top, shares }) {
  const bytes = decode(shares);
  return new Float32Array(bytes.byteLength / 2).map((_, i) => (top * bytes.getInt16(2 * i, true)) / 32767);
}

// Three decimals would show every weight of a long input as 0.
const format = (weight) => (weight > 0 && weight < 0.01 ? weight.toPrecision(2) : weight.toFixed(3));
const formatSigned = (score) => (score < 0 ? "-" : "+") + format(Math.abs(score));
const clamp = (index, count) => Math.max(0, Math.min(Math.floor(index), count - 1));

// The row and the column under the pointer, of an element that is cut into so many.
function cellAt(event, element, rows, columns) {
  const box = element.getBoundingClientRect();
  const [down, across] = [(event.clientY - box.top) / box.height, (event.clientX - box.left) / box.width];
  return [clamp(down * rows, rows), clamp(across * columns, columns)];
}

// The weights of one choice. A layer or a head is its index or "mean"; a layer may be "rollout".
function weightsOf(data, layer, head) {
  if (layer === "rollout") return data.rollout;
  const chosen = (choice, count) => (choice === "mean" ? range(count) : [Number(choice)]);
  const [layers, heads] = [chosen(layer, data.layers), chosen(head, data.heads)];
  const mean = new Float32Array(data.rows.labels.length * data.columns.labels.length);
  for (const index of layers.flatMap((l) => heads.map((h) => l * data.heads + h))) {
    for (let i = 0; i < mean.length; i++) mean[i] += data.weights[index * mean.length + i];
  }
  return mean.map((sum) => sum / (layers.length * heads.length));
}

function orange(shade) {
  const [from, to] = shade < 0.5 ? [[255, 255, 255], MIDDLE] : [MIDDLE, DEEPEST];
  const along = shade < 0.5 ? 2 * shade : 2 * shade - 1;
  return [...from.map((channel, i) => channel + along * (to[i] - channel)), 255];
}

const ORANGES = range(256).map((step) => orange(step / 255));
const veil = (colour, opacity) => range(256).map((step) => [...colour, opacity * step]);
const VEIL = veil(MIDDLE, 0.7);
const [FOR, AGAINST] = [[77, 184, 94], [176, 116, 230]].map((colour) => veil(colour, 0.9));

const largest = (weights) => weights.reduce((a, b) => Math.max(a, Math.abs(b)), 0) || 1;

// One pixel for each weight, which the style sheet enlarges.
function paint(canvas, columns, weights, colours = ORANGES, top = largest(weights)) {
  const image = new ImageData(columns, weights.length / columns);
  weights.forEach((weight, i) =>
    image.data.set((weight < 0 ? AGAINST : colours)[Math.round((255 * Math.abs(weight)) / top)], 4 * i));
  Object.assign(canvas, { width: image.width, height: image.height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

// A long matrix is coloured up to the median of its rows' largest weights, as in a plot.
function paintMatrix(canvas, data, weights) {
  const [rows, columns] = [data.rows.labels.length, data.columns.labels.length];
  const peaks = new Float32Array(rows).map((_, i) => Math.max(...weights.subarray(i * columns, (i + 1) * columns)));
  const top = (data.long && peaks.sort()[Math.floor(rows / 2)]) || Infinity;
  return paint(canvas, columns, weights.map((weight) => Math.min(weight, top)));
}

// The labels along one side of a matrix: of every cell, or of a few.
function side(axis, className, edge) {
  const element = make("div", { className });
  element.style.setProperty("--cell", `${axis.cell}px`);
  if (!axis.ticks) {
    const upright = (text) => (edge === "left" && UPRIGHT.test(text) ? "upright" : "");
    element.append(...axis.labels.map((text) => make("bdi", { className: upright(text) }, text)));
    return element;
  }
  element.className = `ticks ${edge}`;
  for (const [cell, text] of axis.ticks) {
    element.appendChild(isolated(text)).style[`margin-${edge}`] = `${(cell + 0.5) * axis.cell}px`;
  }
  return element;
}

// The large matrix with its labels. `show` gives it its weights.
function labelledMatrix(data) {
  const { rows, columns } = data;
  const [height, width] = [rows.labels.length, columns.labels.length];
  const sides = [side(rows, "rows", "top"), side(columns, "columns", "left")];
  const canvas = make("canvas", { role: "img", ariaLabel: "Attention weights" });
  canvas.style.cssText = `width: ${columns.cell * width}px; height: ${rows.cell * height}px`;
  const element = make("div", { className: "matrix" }, sides[1], sides[0], canvas);

  let shown;
  const point = (cell) => {
    for (const label of element.querySelectorAll(".pointed")) label.classList.remove("pointed");
    cell.forEach((index, i) => sides[i].matches(".ticks") || sides[i].children[index].classList.add("pointed"));
  };
  canvas.addEventListener("pointerleave", () => point([]));
  canvas.addEventListener("pointermove", (event) => {
    const [row, column] = cellAt(event, canvas, height, width);
    const weight = format(shown[row * width + column]);
    point([row, column]);
    showTip(event, isolated(rows.labels[row]), " → ", isolated(columns.labels[column]), ` ${weight}`);
    event.stopPropagation();
  });
  return { element, show: (weights) => paintMatrix(canvas, data, (shown = weights)) };
}

function menu(name, count, names = []) {
  const numbered = range(count).map((i) => new Option(names[i] ? `${i + 1}: ${names[i]}` : i + 1, i));
  return make("select", { name }, new Option("mean of all", "mean"), ...numbered);
}

// A small picture of every head of every layer, and of the rollout. A click chooses one.
function headGrid(data, choose) {
  const cell = (layer, head, title) => {
    const picture = paintMatrix(make("canvas"), data, weightsOf(data, layer, head));
    picture.classList.toggle("smooth", picture.width > 64);
    const onclick = () => choose(layer, head);
    return make("td", {}, make("button", { title, value: `${layer} ${head}`, onclick }, picture));
  };
  const row = (name, title, ...cells) => make("tr", {}, make("th", { title }, name), ...cells);
  const heads = range(data.heads).map((h) => `${data.headName} ${h + 1}`);
  const table = make("table", {},
    row("", "", ...heads.map((name) => make("th", {}, name))),
    ...range(data.layers).map((l) => row(`layer ${l + 1}`, data.layerNames[l] ?? "",
      ...heads.map((name, h) => cell(l, h, `layer ${l + 1}, ${name}`)))));
  if (data.rollout) table.append(row("rollout", "", cell("rollout", "mean", "rollout")));
  return make("div", { className: "heads" }, table);
}

function addControls(panes, data, matrix) {
  const [layer, head] = [menu("layer", data.layers, data.layerNames), menu("head", data.heads)];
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
    make("label", { hidden: layer.length < 3 }, "Layer", layer),
    make("label", { hidden: head.length < 3 }, "Head", head)));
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
  if (data.layers * data.heads > 1 || data.rollout) addControls(panes, data, matrix);
}

for (const details of document.querySelectorAll("details")) {
  drawOnceOpen(details);
  details.addEventListener("toggle", () => drawOnceOpen(details));
}

for (const overlay of document.querySelectorAll(".overlay")) {
  const { grid: [rows, columns], signed, weights, shades } = JSON.parse(overlay.dataset.overlay);
  const both = [weights, shades].map(unpack);
  overlay.querySelectorAll("canvas").forEach((canvas, number) => {
    const [own, depths] = both.map((all) => all.subarray(number * rows * columns, (number + 1) * rows * columns));
    paint(canvas, columns, depths, signed ? FOR : VEIL).addEventListener("pointermove", (event) => {
      const [row, column] = cellAt(event, canvas, rows, columns);
      showTip(event, (signed ? formatSigned : format)(own[row * columns + column]));
      event.stopPropagation();
    });
  });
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
