// Shows one of the maps, and the figures and the command of the cell that is chosen in it.
(() => {
  const element = (id) => document.getElementById(id);
  const { cells, first } = JSON.parse(element("cells").textContent);
  const row = element("map-row"), column = element("map-column"), views = new Map();
  let chosen;

  function choose(at) {
    const cell = cells[(chosen = at)];
    row.value = cell.row;
    column.value = cell.column;
    element("cell-name").textContent = cell.name;
    element("cell-verdict").textContent = cell.verdict;
    // A line must not break at a flag's hyphens.
    const word = (textContent) => Object.assign(document.createElement("span"), { textContent });
    element("cell-command").replaceChildren(...cell.command.split(" ").flatMap((each) => [" ", word(each)]).slice(1));
    element("cell-taking").hidden = !cell.command;
    Object.values(cell.figures).forEach((figure, line) => {
      element("cell-figures").rows[line].cells[1].textContent = figure;
    });
    views.forEach((view) => view.signal("chosen", at).runAsync());
  }

  for (const select of [row, column])
    select.addEventListener("change", () =>
      choose(cells.findIndex((cell) => cell.row === row.value && cell.column === column.value)),
    );
  for (const box of document.querySelectorAll(".map .chart"))
    box.addEventListener("drawn", ({ detail: view }) => {
      views.set(box, view);
      view.addEventListener("click", (_, item) => item?.datum?.at >= 0 && choose(item.datum.at));
      view.signal("chosen", chosen).runAsync();
    });
  const buttons = document.querySelectorAll("button[aria-controls]");
  for (const button of buttons)
    button.addEventListener("click", () => {
      for (const each of buttons) {
        each.setAttribute("aria-pressed", each === button);
        element(each.getAttribute("aria-controls")).hidden = each !== button;
      }
    });
  choose(first);
})();
