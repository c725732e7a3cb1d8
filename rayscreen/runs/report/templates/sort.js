const headings = document.querySelectorAll("#leaderboard th");
headings.forEach((heading, column) => heading.addEventListener("click", () => {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  headings.forEach((other) => other.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const body = heading.closest("table").tBodies[0];
  const rows = Array.from(body.rows, (row) => {
    const cell = row.cells[column];
    return { row, value: Number(cell.dataset.value), text: cell.textContent };
  });
  // Text and empty cells come after the numbers, whichever way those run.
  rows.sort((a, b) =>
    isNaN(a.value) - isNaN(b.value) || sign * (a.value - b.value || a.text.localeCompare(b.text)));
  body.replaceChildren(...rows.map(({ row }) => row));
}));
