// The list: the entries of the selected view that match the search. Only a window of them is rendered.

const PAGE_SIZE = 40;
const MAX_PRINTED_ENTRIES = 2000;

const toolbarElement = getElement("toolbar");
const filterMenu = getElement("filter");
const searchInput = getElement("search");
const listElement = getElement("entries");
const earlierButton = getElement("earlier");
const moreButton = getElement("more");

let pattern = null;
let matchingEntries = [];
let windowStart = 0; // The rendered entries are matchingEntries.slice(windowStart, windowEnd).
let windowEnd = 0;
let screenArticles = null; // While printing, the articles that were on the screen.

/** Return a case-insensitive pattern for `query`, or null. Any whitespace matches any other, line breaks included. */
function compileQuery(query) {
  const words = query.split(/[\s↵]+/).filter(Boolean);
  const escapedWords = words.map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  return words.length ? new RegExp(escapedWords.join("\\s+"), "gi") : null;
}

/** Return the text of `entry` that a search reads: its kind, and each row after its prompt. Notes are left out. */
function getSearchText(entry) {
  const { kind = "", prompt = "", rows = [], collapsedRows = [] } = entry;
  entry.searchText ??= [kind, prompt, ...[...rows, ...collapsedRows].map((row) => prompt + joinPieces(row))].join("\0");
  return entry.searchText;
}

/** Recompute `pattern` and `matchingEntries` from the filter menu and the search input. */
function applyControls() {
  const query = searchInput.value.trim();
  pattern = compileQuery(query);
  matchingEntries = views[filterMenu.selectedIndex].indices.map((index) => entries[index]);
  if (pattern) {
    const isLocationMatch = locations.map((name) => name.search(pattern) >= 0);
    matchingEntries = matchingEntries.filter(
      (entry) =>
        `#${entry.key}` === query ||
        getSearchText(entry).search(pattern) >= 0 ||
        entry.locationIndices?.some((index) => isLocationMatch[index]),
    );
  }
  showCount();
}

/** Show how many entries match, and how many are printed if `printedCount` is fewer. */
function showCount(printedCount = matchingEntries.length) {
  const { total, noun } = views[filterMenu.selectedIndex];
  const truncation = printedCount < matchingEntries.length ? `; only the first ${formatNumber(printedCount)} are printed` : "";
  getElement("count").value = `${formatNumber(matchingEntries.length)} of ${formatNumber(total)} ${noun}${truncation}`;
}

/** Add the matching entries from `start` to `end`, which adjoin the rendered window, and return their articles. */
function extendWindow(start, end, expandedKeys = []) {
  const articles = matchingEntries.slice(start, end).map((entry) => renderEntry(entry, pattern, expandedKeys.includes(entry.key)));
  if (start < windowStart) listElement.prepend(...articles);
  else listElement.append(...articles);
  windowStart = Math.min(windowStart, start);
  windowEnd = Math.max(windowEnd, start + articles.length);
  earlierButton.hidden = windowStart === 0;
  moreButton.hidden = windowEnd >= matchingEntries.length;
  return articles;
}

/** Replace the rendered window with the matching entries from `start` to `end`, and open those in `expandedKeys`. */
function renderWindow(start, end, expandedKeys) {
  windowStart = start;
  windowEnd = start;
  listElement.replaceChildren();
  extendWindow(start, end, expandedKeys);
}

const findArticle = (key) => [...listElement.children].find((article) => article.id === key);

/** Store the controls, the rendered window and the scroll position in the current history entry. */
function saveState(url = location.href) {
  if (screenArticles) return;
  const state = {
    viewIndex: filterMenu.selectedIndex,
    query: searchInput.value,
    windowStart,
    windowEnd,
    expandedKeys: [...listElement.querySelectorAll("details[open]")].map((details) => details.parentElement.id),
    scrollY,
  };
  history.replaceState(state, "", url);
}

/** Outline the entry with the given `key`, and move the keyboard focus to it without scrolling. */
function markLinkedEntry(key) {
  listElement.querySelector(".linked")?.classList.remove("linked");
  const article = findArticle(key);
  article?.classList.add("linked");
  article?.focus({ preventScroll: true });
}

/** Render `entry` and scroll to it. The filter and the search change only if they hide it. */
function revealEntry(entry) {
  if (!matchingEntries.includes(entry)) {
    const entryIndex = entries.indexOf(entry);
    filterMenu.selectedIndex = views.findIndex((view) => view.indices.includes(entryIndex));
    searchInput.value = "";
    applyControls();
    listElement.replaceChildren();
  }
  if (!findArticle(entry.key)) {
    const index = matchingEntries.indexOf(entry);
    const start = index < PAGE_SIZE ? 0 : index;
    renderWindow(start, start + PAGE_SIZE);
  }
  findArticle(entry.key).scrollIntoView();
}

/** Show the current history entry: its saved state if it has one, or else the entry that the URL names. */
function restoreLocation() {
  const state = history.state;
  const key = location.hash.slice(1);
  if (state && views[state.viewIndex]) {
    filterMenu.selectedIndex = state.viewIndex;
    searchInput.value = state.query;
    applyControls();
    renderWindow(state.windowStart, state.windowEnd, state.expandedKeys);
    scrollTo(0, state.scrollY);
  } else {
    applyControls();
    renderWindow(0, PAGE_SIZE);
    if (entriesByKey.has(key)) revealEntry(entriesByKey.get(key));
  }
  markLinkedEntry(key);
  saveState();
}

/** Follow a plain click on a link to an entry, so that Back returns to the same position and filter. */
function handleLinkClick(event) {
  const link = event.target.closest("a");
  const entry = entriesByKey.get(link?.hash.slice(1));
  if (!entry || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  saveState();
  history.pushState(null, "", link.href);
  if (link.closest("article").id !== entry.key) revealEntry(entry);
  markLinkedEntry(entry.key);
  saveState();
}

/** Rebuild the list after the filter or the search changed, and scroll back to its start if that is off screen. */
function handleControlChange() {
  const listStart = getElement("list-start");
  const wasScrolled = listStart.getBoundingClientRect().top < 0;
  applyControls();
  renderWindow(0, PAGE_SIZE);
  if (wasScrolled) listStart.scrollIntoView();
  saveState(location.href.split("#")[0]);
}

/** Replace the rendered window with all matching entries, up to `MAX_PRINTED_ENTRIES`, with every guess expanded. */
function renderForPrint() {
  screenArticles ??= [...listElement.children];
  const printedEntries = matchingEntries.slice(0, MAX_PRINTED_ENTRIES);
  listElement.replaceChildren(...printedEntries.map((entry) => renderEntry(entry, pattern, true)));
  showCount(printedEntries.length);
}

/** Put back the articles that were on the screen before printing. */
function restoreAfterPrint() {
  if (!screenArticles) return;
  listElement.replaceChildren(...screenArticles);
  screenArticles = null;
  showCount();
}

/** Render another page when the "Show more" button nears the viewport, unless that would move it from the focus. */
function handleMoreButtonVisibility(observations) {
  if (observations.at(-1).isIntersecting && !screenArticles && document.activeElement !== moreButton) {
    extendWindow(windowEnd, windowEnd + PAGE_SIZE);
  }
}

function updateToolbarHeight() {
  document.documentElement.style.setProperty("--toolbar-height", `${toolbarElement.offsetHeight}px`);
}

history.scrollRestoration = "manual";
searchInput.addEventListener("input", handleControlChange);
filterMenu.addEventListener("change", handleControlChange);
listElement.addEventListener("click", handleLinkClick);
moreButton.addEventListener("click", () => extendWindow(windowEnd, windowEnd + PAGE_SIZE)[0]?.focus());
earlierButton.addEventListener("click", () => extendWindow(Math.max(0, windowStart - PAGE_SIZE), windowStart).at(-1)?.focus());
new IntersectionObserver(handleMoreButtonVisibility, { rootMargin: "600px" }).observe(moreButton);
new ResizeObserver(updateToolbarHeight).observe(toolbarElement);
addEventListener("scrollend", () => saveState());
addEventListener("popstate", restoreLocation);
addEventListener("pageshow", ({ persisted }) => persisted && restoreLocation());
addEventListener("beforeprint", renderForPrint);
addEventListener("afterprint", restoreAfterPrint);
updateToolbarHeight();
restoreLocation();
