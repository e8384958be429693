// Builds the page from the data that html.py embeds. Names reach the document through
// textContent only. charts.js draws the charts.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
// The rows of a table that show until the reader asks for all.
const ROWS = 20;
// A cell of up to this many characters stays on one line. Longer ones get at least NAME_PIXELS.
const WORD = 14;
const NAME_PIXELS = 130;

function add(parent, tag, content = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: content, className }));
}

// Let a long name break between its components.
function breakable(element, name) {
  for (const piece of name ? name.split(/(?=[/.][^\d])/) : []) {
    element.append(piece);
    if (!element.matches(".figure, .word")) add(element, "wbr");
  }
}

function command(parent, words) {
  const box = add(parent, "div", "", "command");
  const code = add(box, "code");
  for (const word of words.split(/( +)/)) word.trim() ? add(code, "span", word) : code.append(word);
  if (navigator.clipboard) {
    const button = add(box, "button", "Copy");
    button.onclick = () => navigator.clipboard.writeText(words).then(() => (button.textContent = "Copied"));
  }
}

function table(parent, { header, rows, more }) {
  const element = add(parent, "table");
  const titles = header.map((title) => title.replace(/^>/, ""));
  const kinds = header.map((title, at) =>
    title.startsWith(">") ? "figure" : rows.every((row) => row[at].length <= WORD) ? "word" : "",
  );
  if (titles.some(Boolean)) {
    const head = add(add(element, "thead"), "tr");
    titles.forEach((title, at) => add(head, "th", title, kinds[at]));
  }
  const body = add(element, "tbody");
  rows.forEach((cells, number) => {
    const row = add(body, "tr");
    row.hidden = number >= ROWS;
    cells.forEach((cell, at) => {
      const made = add(row, "td", "", kinds[at]);
      breakable(made, cell.trimStart());
      made.style.paddingLeft = `${(cell.length - cell.trimStart().length) / 2}ch`;
      made.dataset.title = at || kinds[at] === "figure" ? titles[at] : "";
      if (!kinds[at]) made.style.minWidth = `${NAME_PIXELS}px`;
    });
  });
  const fit = () => {
    element.className = "";
    element.className = element.offsetWidth > parent.clientWidth ? "stacked" : "";
  };
  fit();
  addEventListener("resize", fit);
  if (rows.length > ROWS) {
    const button = add(parent, "button", `Show all ${rows.length} rows`);
    button.onclick = () => {
      for (const row of body.children) row.hidden = false;
      button.remove();
      fit();
    };
  }
  if (more) add(parent, "p", `${more} more rows are left out; --json lists all.`, "note");
}

function section(parent, { title, blocks, terms }) {
  const element = add(parent, "section");
  add(element, "h2", title);
  const drawn = blocks.map((block) => {
    if (block.chart) return charts[block.chart](element, block.data);
    if (block.header) return table(element, block);
    if (block.command) return command(element, block.command);
    if (block.note) return add(element, "p", block.note, "note");
    const paragraph = add(element, "p");
    add(paragraph, "b", block.label);
    return paragraph.append(block.text);
  });
  const list = terms.length ? add(element, "dl") : null;
  for (const [term, meaning] of terms) {
    const entry = add(list, "div");
    add(entry, "dt", `${term}: `);
    add(entry, "dd", meaning);
  }
  return drawn;
}

const main = document.querySelector("main");
const head = add(main, "header");
document.title = data.command;
command(head, data.command);
add(head, "h1", data.finding);
if (data.sizes) add(head, "p", data.sizes).id = "sizes";
add(head, "p", data.verdict, `banner ${data.tone}`).id = "verdict";
for (const warning of data.warnings) add(head, "p", `Warning: ${warning}`, "banner warning");
Promise.all(data.sections.flatMap((content) => section(main, content))).then(() => (document.body.dataset.ready = "true"));
