// What the front page's charts and asv's graphs share.
"use strict";

const escapeHtml = (text) => $("<span>").text(text).html();
const colourOf = (kind) => getComputedStyle(document.documentElement).getPropertyValue(`--${kind}`);

// Ticks for as many of `commits` as fit in `width` pixels: those with a note, then the newest.
// Each commit has `x`, `short`, `subject`, and perhaps `note`, which is HTML.
function commitTicks(commits, width) {
  const pitch = width / Math.max(commits.length, 1);
  const room = Math.min(Math.max(pitch, 90), 200);
  const rank = (commit) => (commit.note ? 0 : 1);
  const shown = [];
  for (const commit of commits.slice().reverse().sort((a, b) => rank(a) - rank(b))) {
    if (shown.every((other) => Math.abs(other.x - commit.x) * pitch >= room - 1)) shown.push(commit);
  }
  return shown.map((commit) => [
    commit.x,
    `<div class="tick" style="width: ${room - 8}px">` +
      `<a class="hash" href="commits/${commit.short}/index.html">${commit.short}</a>` +
      `<div class="subject">${escapeHtml(commit.subject)}</div>${commit.note || ""}</div>`,
  ]);
}
