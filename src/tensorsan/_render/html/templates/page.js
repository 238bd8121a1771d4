
"use strict";
// A report's text only ever reaches the page as text nodes.
const root = document.documentElement;
const dataOf = (element) => JSON.parse(element.querySelector(":scope > script").textContent);
const spelled = (number) => number.toLocaleString("en-US");
const foldable = (name) => name.split(/(?<=[./])(?=\D)/).flatMap((part) => [part, document.createElement("wbr")]);

function offerTheme(button) {
  let dark = matchMedia("(prefers-color-scheme: dark)").matches;
  button.hidden = false;
  button.onclick = () => (root.style.colorScheme = (dark = !dark) ? "dark" : "light");
}

function explainCells(area) {
  const tip = document.getElementById("tip");
  const { rows, columns, cells } = dataOf(area);
  const index = (share, length) => Math.max(0, Math.min(length - 1, Math.floor(share * length)));
  area.onpointerleave = () => (tip.hidden = true);
  area.onpointermove = ({ clientX: x, clientY: y }) => {
    const box = area.getBoundingClientRect();
    const row = index((y - box.top) / box.height, rows.length);
    const column = index((x - box.left) / box.width, columns.length);
    [cells[row][column], rows[row], columns[column]].forEach((text, at) => (tip.children[at].textContent = text));
    tip.hidden = false;
    tip.style.left = `${Math.max(4, Math.min(x + 14, root.clientWidth - tip.offsetWidth - 4))}px`;
    tip.style.top = `${y > tip.offsetHeight + 14 ? y - tip.offsetHeight - 10 : y + 16}px`;
  };
}

// Only one page of rows is ever in the document. A cell's code is both its rank and the index of its text.
function driveTable(section) {
  const { columns, tones } = dataOf(section);
  const [search, status, back, on] = ["input", "output", ".back", ".on"].map((name) => section.querySelector(name));
  const headers = [...section.querySelectorAll("th")];
  const pageRows = Number(section.dataset.rows);
  const all = Uint32Array.from(tones.keys());
  let sorted = all;
  let shown = all;
  let first = 0;

  function draw() {
    const body = section.querySelector("tbody");
    body.replaceChildren();
    for (const row of shown.subarray(first, first + pageRows)) {
      const line = Object.assign(body.insertRow(), { className: tones[row] });
      for (const { style, texts, codes, bars } of columns) {
        const cell = Object.assign(line.insertCell(), { className: style });
        cell.append(...foldable(texts[codes[row]]));
        if (bars) cell.style.setProperty("--bar", bars[codes[row]]);
      }
    }
    if (!search) return;
    const last = Math.min(first + pageRows, shown.length);
    status.value = last ? `${spelled(first + 1)} to ${spelled(last)} of ${spelled(shown.length)}` : "No match";
    back.disabled = first === 0;
    on.disabled = last === shown.length;
  }

  function filter() {
    const searched = columns.filter(({ style }) => style !== "count" && style !== "magnitude");
    shown = sorted;
    for (const word of search?.value.toLowerCase().match(/\S+/g) ?? []) {
      const hits = searched.map(({ texts }) => texts.map((text) => text.toLowerCase().includes(word)));
      shown = shown.filter((row) => searched.some(({ codes }, at) => hits[at][codes[row]]));
    }
    first = 0;
    draw();
  }

  headers.forEach((header, at) => {
    const { style, codes } = columns[at];
    const largestFirst = (style === "count" || style === "magnitude") && columns[at].title !== "#";
    header.onclick = () => {
      const descending = header.ariaSort ? header.ariaSort === "ascending" : largestFirst;
      headers.forEach((other) => other.removeAttribute("aria-sort"));
      header.ariaSort = descending ? "descending" : "ascending";
      sorted = all.slice().sort((a, b) => (descending ? codes[b] - codes[a] : codes[a] - codes[b]) || a - b);
      filter();
    };
  });
  if (!search) return;
  search.oninput = filter;
  back.onclick = () => ((first -= pageRows), draw());
  on.onclick = () => ((first += pageRows), draw());
}

// In a notebook the page sits in a frame, which should be as tall as it is.
function fitFrame(frame) {
  new ResizeObserver(() => (frame.style.height = `${root.offsetHeight}px`)).observe(root);
}

offerTheme(document.getElementById("theme"));
document.querySelectorAll(".area:has(> script)").forEach(explainCells);
document.querySelectorAll(".listing").forEach(driveTable);
if (window.frameElement) fitFrame(window.frameElement);
