"use strict";
// The figures under the pointer. Recorded text enters the page only as textContent.

const tip = document.getElementById("tip");

function make(name, text = "", className = "") {
  return Object.assign(document.createElement(name), { textContent: text, className });
}

function tipRow(name, value, className) {
  const row = make("div");
  row.append(make("span", name, className), make("b", value));
  return row;
}

function graphRows(plot, clientX) {
  const box = plot.getBoundingClientRect();
  const x = (1000 * (clientX - box.left)) / box.width;
  const times = JSON.parse(plot.dataset.times);
  const at = times.findIndex(([left, right]) => left <= x && x <= right);
  if (at < 0) return [];
  const series = JSON.parse(plot.dataset.series);
  const rows = series.map(([name, colour, values]) => tipRow(name, values.split("|")[at], `swatch ${colour}`));
  return [tipRow(times[at][2], "", "dim"), ...rows];
}

function showTip({ target, clientX, clientY }) {
  const plot = !target.closest(".mark rect") && target.closest(".plot");
  const rows = plot ? graphRows(plot, clientX) : (target.tipRows?.() ?? []);
  tip.replaceChildren(...rows);
  tip.hidden = !rows.length;
  tip.style.left = "0";
  const beside = (at, size, room) => `${Math.max(at + 16 + size < room ? at + 14 : at - 14 - size, 0)}px`;
  tip.style.top = beside(clientY, tip.offsetHeight, document.documentElement.clientHeight);
  tip.style.left = beside(clientX, tip.offsetWidth, document.documentElement.clientWidth);
}

document.body.addEventListener("pointermove", showTip);
document.body.addEventListener("pointerleave", () => (tip.hidden = true));
document.addEventListener("scroll", () => (tip.hidden = true));
