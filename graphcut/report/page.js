// Builds the page from the data that html.py embeds. Names reach the document through
// textContent only. charts.js draws the charts.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
// The rows of a table that show until the reader asks for all.
const ROWS = 20;
// A cell of up to this many characters stays on one line. Longer ones get at least NAME_PIXELS.
const WORD = 14;
const NAME_PIXELS = 130;

// What must not break across lines: a flag, or a number with its unit.
const WHOLE = /((?<![\w-])--?[a-z][\w-]{0,28}|(?<![\w.])\d[\d,]{0,18}(?:\.\d{1,16})?(?:e[+-]\d+|%|x| (?:[KMGT]iB|B|ms|dB)\b)?|\btop-1)/;

function write(element, content) {
  content.split(WHOLE).forEach((piece, at) => {
    if (at % 2) element.append(Object.assign(document.createElement("span"), { textContent: piece, className: "whole" }));
    else if (piece) element.append(piece);
  });
  return element;
}

function add(parent, tag, content = "", className = "") {
  const element = parent.appendChild(Object.assign(document.createElement(tag), { className }));
  return tag === "option" ? Object.assign(element, { textContent: content }) : write(element, content);
}

// Let a long name break between its components.
function breakable(element, name) {
  for (const piece of name ? name.split(/(?=[/.][^\d])/) : []) {
    write(element, piece);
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

// Show a command with its own caption in `box`, in place of what was there.
function offer(box, caption, words) {
  box.replaceChildren();
  add(box, "p", caption);
  if (words) command(box, words);
}

function table(parent, { header, rows, more, button, commands }) {
  const element = add(parent, "table");
  const offered = commands && Object.assign(add(parent, "div", "", "offer"), { ariaLive: "polite" });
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
    if (commands?.[number]) {
      const name = cells[0].trim();
      const made = Object.assign(add(add(row, "td", "", "action"), "button", button), { ariaLabel: `${button} ${name}` });
      made.onclick = () => {
        offer(offered, name, commands[number]);
        offered.scrollIntoView({ block: "nearest" });
      };
    }
  });
  const fit = () => {
    element.className = "";
    element.className = element.offsetWidth > parent.clientWidth ? "stacked" : "";
  };
  fit();
  addEventListener("resize", fit);
  if (rows.length > ROWS) {
    const all = add(parent, "button", `Show all ${rows.length} rows`);
    all.onclick = () => {
      for (const row of body.children) row.hidden = false;
      all.remove();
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
    if (block.lead) add(element, "p", block.lead);
    if (block.command) return command(element, block.command);
    if (block.note) return add(element, "p", block.note, "note");
    const paragraph = add(element, "p");
    add(paragraph, "b", block.label);
    return write(paragraph, block.text);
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
document.title = data.command || "graphcut";
if (data.command) command(head, data.command);
add(head, "h1", data.finding);
if (data.sizes) add(head, "p", data.sizes).id = "sizes";
add(head, "p", data.verdict, `banner ${data.tone}`).id = "verdict";
for (const warning of data.warnings) add(head, "p", `Warning: ${warning}`, "banner warning");
Promise.all(data.sections.flatMap((content) => section(main, content))).then(() => (document.body.dataset.ready = "true"));
