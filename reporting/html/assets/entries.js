// Renders one entry of the list. Text from the data only ever becomes text nodes.
"use strict";

const SHADE_BOUNDS = [1, 7, 20, 50]; // The largest loss of each shade, in tenths of a nat.
const SHOWN_LOCATION_COUNT = 3;

const getElement = (id) => document.getElementById(id);
const formatNumber = (number) => number.toLocaleString("en");

// `ReportPage.to_dict` in view_model.py defines this data.
const { entries, locations, views, chart } = JSON.parse(getElement("data").textContent);
const entriesByKey = new Map(entries.map((entry) => [entry.key, entry]));

/** Replace the control and format characters in `text`, which a browser would obey or hide, with visible escapes. */
function escapeInvisible(text, newline = "↵") {
  const replacements = { "\n": newline, "\t": "→" };
  return text.replace(
    /[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu,
    (character) => replacements[character] ?? `\\u{${character.codePointAt(0).toString(16)}}`,
  );
}

function createElement(tag, className, children = []) {
  const element = document.createElement(tag);
  element.className = className;
  for (const child of children) element.append(child);
  return element;
}

/** Create a link to the entry with the given `key`. */
function createLink(key, className, children) {
  const link = createElement("a", className, children);
  link.href = `#${key}`;
  return link;
}

/** Return the [start, end] offsets of each match of the search `pattern` in `text`. `pattern` may be null. */
function findMatches(text, pattern) {
  return pattern ? [...text.matchAll(pattern)].map((match) => [match.index, match.index + match[0].length]) : [];
}

/** Return the nodes of `piece`, which starts at `offset` in a longer text, with that text's `matches` highlighted. */
function highlightMatches(piece, offset, matches, newline) {
  const nodes = [];
  let position = 0;
  for (const [matchStart, matchEnd] of matches) {
    const start = Math.max(position, matchStart - offset);
    const end = Math.min(piece.length, matchEnd - offset);
    if (start >= end) continue;
    nodes.push(escapeInvisible(piece.slice(position, start), newline));
    nodes.push(createElement("mark", "", [escapeInvisible(piece.slice(start, end), newline)]));
    position = end;
  }
  nodes.push(escapeInvisible(piece.slice(position), newline));
  return nodes;
}

/** Return the nodes of the whole `text`, with the matches of `pattern` highlighted. */
const highlightText = (text, pattern) => highlightMatches(text, 0, findMatches(text, pattern));

/** Return the grid cells of a text row. A search match may start in the `prompt` that precedes the row. */
function renderRow({ label, notes, pieces = [], losses = [], mismatches, firstMismatch, findingNumbers }, prompt, pattern) {
  const line = createElement("div", "text");
  const mismatchIndices = new Set(mismatches);
  const matches = findMatches(prompt + pieces.join(""), pattern);
  const newline = findingNumbers ? "\n" : "↵"; // A document keeps its line breaks.
  let offset = prompt.length;
  pieces.forEach((piece, index) => {
    const nodes = highlightMatches(piece, offset, matches, newline);
    const findingNumber = findingNumbers?.[index];
    const token = findingNumber ? createLink(findingNumber, "finding", nodes) : createElement("span", "", nodes);
    if (findingNumber && entriesByKey.get(String(findingNumber))?.kind) token.classList.add("secret");
    if (mismatchIndices.has(index)) token.classList.add("mismatch");
    if (index === firstMismatch) token.classList.add("first-mismatch");
    if (index < losses.length) {
      token.classList.add(`shade-${SHADE_BOUNDS.filter((bound) => losses[index] > bound).length}`);
      token.title = `log-prob ${(-losses[index] / 10).toFixed(1)}`;
    }
    line.append(token);
    offset += piece.length;
  });
  const cells = [createElement("div", "label", [label]), line];
  return notes ? [createElement("div", "notes unlabeled", [notes]), ...cells] : cells;
}

/** Return a bar that shows which `ranges` of a document, as fractions of its length, lie in findings. */
function renderStrip(ranges) {
  const strip = createElement("div", "strip unlabeled");
  strip.role = "img";
  strip.ariaLabel = "The positions of the findings in the document";
  for (const [start, end] of ranges) {
    const mark = strip.appendChild(createElement("i", ""));
    mark.style.left = `${100 * start}%`;
    mark.style.width = `${100 * (end - start)}%`;
  }
  return strip;
}

/** Return a collapsible list of an example's other guesses. It opens if `isExpanded`, or if one matches `pattern`. */
function renderCollapsedRows(rows, prompt, pattern, isExpanded) {
  const container = createElement("div", "rows");
  const label = `${formatNumber(rows.length)} more ${rows.length === 1 ? "guess" : "guesses"}`;
  const details = createElement("details", "", [createElement("summary", "notes", [label]), container]);
  const renderOnce = () => {
    if (container.childElementCount) return;
    for (const row of rows) container.append(...renderRow(row, prompt, pattern));
  };
  details.addEventListener("toggle", renderOnce);
  details.open = isExpanded || rows.some((row) => findMatches(joinPieces(row), pattern).length);
  if (details.open) renderOnce();
  return details;
}

const joinPieces = (row) => row?.pieces?.join("") ?? "";

/** Return the nodes that name the first few records of an entry. Those that match `pattern` come first. */
function renderLocations(locationIndices, pattern) {
  const matchingIndices = pattern ? locationIndices.filter((index) => locations[index].search(pattern) >= 0) : [];
  const candidates = [matchingIndices, locationIndices].flatMap((indices) => indices.slice(0, SHOWN_LOCATION_COUNT));
  const shownIndices = [...new Set(candidates)].slice(0, SHOWN_LOCATION_COUNT);
  const nodes = highlightText(shownIndices.map((index) => locations[index]).join(", "), pattern);
  const hiddenCount = locationIndices.length - shownIndices.length;
  return hiddenCount ? [...nodes, ` and ${formatNumber(hiddenCount)} more`] : nodes;
}

/** Return the first line of `entry`: its category, kind, notes, records and document link. */
function renderHeading({ category, isLeak, kind, notes = "", locationIndices, documentKey }, pattern) {
  const heading = createElement("div", "notes", [createElement("b", isLeak ? "leak" : "", [category])]);
  if (kind) heading.append(...highlightText(kind, pattern), " · ");
  heading.append(notes);
  if (locationIndices) heading.append(" · ", ...renderLocations(locationIndices, pattern));
  if (documentKey) heading.append(" · ", createLink(documentKey, "", ["show in document"]));
  return heading;
}

/** Return the article of `entry`, with the matches of `pattern` highlighted, and its other guesses open if `isExpanded`. */
function renderEntry(entry, pattern, isExpanded) {
  const { key, prompt = "", rows = [], mismatchNote, collapsedRows, markedRanges } = entry;
  const article = createElement("article", "rows", [createLink(key, "label", [`#${key}`]), renderHeading(entry, pattern)]);
  article.id = key;
  article.tabIndex = -1;
  if (markedRanges) article.append(renderStrip(markedRanges));
  if (prompt) {
    const nodes = highlightMatches(prompt, 0, findMatches(prompt + joinPieces(rows[0]), pattern));
    article.append(createElement("div", "label", ["prompt"]), createElement("div", "text prompt", nodes));
  }
  for (const row of rows) article.append(...renderRow(row, prompt, pattern));
  if (mismatchNote) article.append(createElement("div", "mismatch-note unlabeled", [escapeInvisible(mismatchNote)]));
  if (collapsedRows) article.append(renderCollapsedRows(collapsedRows, prompt, pattern, isExpanded));
  return article;
}
