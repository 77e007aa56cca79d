"use strict";

const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const [search, dtype, news, clean, nothing] = ["search", "dtype", "news", "clean", "nothing"].map(
  (id) => document.getElementById(id),
);
const chips = all("nav button");
const findings = all("details");
const rows = all("tbody tr");
const withFindings = new Set(findings.map((each) => each.dataset.op));

// A search for an op's whole name finds that op alone: "sum" is not "cumsum".
function matcher() {
  const words = search.value.trim().toLowerCase();
  const isOp = rows.some((row) => row.dataset.op.toLowerCase() === words);
  return ({ op, cause = "" }) =>
    isOp ? op.toLowerCase() === words : `${op} ${cause}`.toLowerCase().includes(words);
}

function filter() {
  const matches = matcher();
  const verdicts = chips.filter((chip) => chip.ariaPressed === "true").map((chip) => chip.value);
  for (const finding of findings) {
    const data = finding.dataset;
    finding.hidden = !(
      matches(data) &&
      (!verdicts.length || verdicts.includes(data.verdict)) &&
      (!dtype.value || data.dtypes.split(" ").includes(dtype.value)) &&
      (!news.checked || data.new)
    );
  }
  for (const group of all("article")) group.hidden = all("details", group).every((e) => e.hidden);
  const shown = findings.filter((each) => !each.hidden);
  const ops = new Set(shown.map((each) => each.dataset.op));
  for (const row of rows) {
    const isClean = !withFindings.has(row.dataset.op) && matches(row.dataset);
    row.hidden = !(ops.has(row.dataset.op) || (isClean && (clean.checked || search.value)));
  }
  nothing.hidden = shown.length > 0;
  if (shown.length) shown[0].open = true;
}

for (const control of [search, dtype, news, clean]) control.addEventListener("input", filter);
for (const chip of chips) {
  chip.addEventListener("click", () => {
    chip.ariaPressed = String(chip.ariaPressed !== "true");
    filter();
  });
}
document.querySelector("tbody").addEventListener("click", ({ target }) => {
  const op = target.closest("tr")?.dataset.op ?? "";
  const column = target.dataset.dtype ?? "";
  const isChosen = search.value === op && dtype.value === column; // a second click undoes the first
  [search.value, dtype.value] = isChosen ? ["", ""] : [op, column];
  filter();
});
for (const button of all("pre button")) {
  button.addEventListener("click", () => {
    getSelection().selectAllChildren(button.nextElementSibling);
    navigator.clipboard?.writeText(button.nextElementSibling.textContent);
  });
}
filter();
