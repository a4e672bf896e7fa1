// Finds boxes by name, op or path.

const MOST_RESULTS = 50;
let results = [];
let chosenResult = 0;

function matches(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const whole = query.trim().toLowerCase();
  const found = boxes.filter((box) => {
    if (box === root || ["section", "ends"].includes(box.kind)) return false;
    box.names ??= [nameOf(box), box.subtitle, box.name, box.op, ...box.aliases]
      .filter(Boolean)
      .map((name) => name.toLowerCase());
    return words.length && words.every((word) => box.names.some((name) => name.includes(word)));
  });
  const rank = (box) =>
    nameOf(box).toLowerCase() === whole
      ? 0
      : box.names.some((name) => name === whole || name.endsWith(`/${whole}`))
        ? 1
        : 2;
  return [0, 1, 2].flatMap((level) => found.filter((box) => rank(box) === level));
}

function showResults() {
  const option = (box, place) =>
    element(
      "div",
      { role: "option", "aria-selected": place === chosenResult, pointerdown: () => takeResult(place) },
      element("b", {}, box.title),
      element("code", {}, box.kind === "output" ? box.subtitle : nameOf(box)),
    );
  const more = results.length - MOST_RESULTS;
  const note = !results.length ? "Nothing matches." : more > 0 && `and ${more.toLocaleString("en")} more`;
  byId("results").replaceChildren(
    ...results.slice(0, MOST_RESULTS).map(option),
    ...(note ? [element("div", { class: "faint" }, note)] : []),
  );
  byId("results").hidden = !byId("search").value.trim();
  byId("results").children[chosenResult]?.scrollIntoView({ block: "nearest" });
}

function takeResult(place) {
  if (!results[place]) return;
  canvas.focus();
  reveal(results[place]);
}

for (const name of ["input", "focus"]) {
  byId("search").addEventListener(name, () => {
    [results, chosenResult] = [matches(byId("search").value), 0];
    showResults();
  });
}
byId("search").addEventListener("blur", () => (byId("results").hidden = true));
byId("search").addEventListener("keydown", (event) => {
  const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.key === "Enter") takeResult(chosenResult);
  if (event.key === "Escape") canvas.focus();
  if (!move) return;
  event.preventDefault();
  chosenResult = Math.max(0, Math.min(Math.min(results.length, MOST_RESULTS) - 1, chosenResult + move));
  showResults();
});
