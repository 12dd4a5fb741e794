// Gradio renders Markdown after load and gives headings no IDs, so this script scrolls to the URL fragment.
// It also adds a class to tables with long cells, whose rows are stacked on narrow screens.

const RETRY_MS = 100;
const MAX_RETRIES = 100;
const LONG_CELL_LENGTH = 50;

/** Return the heading's GitHub-style anchor. */
const getHeadingSlug = (heading) => heading.textContent.trim().toLowerCase().replace(/[^\p{L}\p{N} _-]/gu, "").replaceAll(" ", "-");

function labelCells(table) {
  const headers = [...table.querySelectorAll("th")].map((header) => header.textContent);
  const cells = [...table.querySelectorAll("td")];
  for (const cell of cells) cell.dataset.label = headers[cell.cellIndex];
  table.classList.toggle("long-text", cells.some((cell) => cell.textContent.length > LONG_CELL_LENGTH));
}

function scrollToFragment() {
  const headings = [...document.querySelectorAll(".manual :is(h1, h2, h3)")];
  headings.find((heading) => `#${getHeadingSlug(heading)}` === decodeURIComponent(location.hash))?.scrollIntoView();
}

function waitForRender(remainingRetries) {
  if (document.querySelector(".manual h1")) {
    document.querySelectorAll(".manual table").forEach(labelCells);
    scrollToFragment();
  } else if (remainingRetries) {
    setTimeout(() => waitForRender(remainingRetries - 1), RETRY_MS);
  }
}

addEventListener("hashchange", scrollToFragment);
waitForRender(MAX_RETRIES);
