// Keeps the selection, what is unfolded and the iteration in the URL's fragment, and starts the page from it.

const foldable = boxes.filter((box) => box.sheet && box !== root);
const openAtFirst = new Set(foldable.filter((box) => box.open));
let remembered;

// Such as `0-4,7`, of the places among the boxes that fold.
function runsOf(test) {
  const runs = [];
  for (const [place, box] of foldable.entries()) {
    if (!test(box)) continue;
    if (runs.at(-1)?.at(-1) === place - 1) runs.at(-1)[1] = place;
    else runs.push([place]);
  }
  return runs.map((run) => run.join("-")).join();
}

function boxesIn(runs) {
  const ends = runs ? runs.split(",").map((run) => run.split("-").map(Number)) : [];
  return ends.flatMap((run) => foldable.slice(run[0], run.at(-1) + 1));
}

function address() {
  const { box, wire } = selection;
  const optional = {
    open: runsOf((each) => each.open && !openAtFirst.has(each)),
    fold: runsOf((each) => !each.open && openAtFirst.has(each)),
    loop: time.loop?.place,
    at: time.at.join(),
    span: time.span?.join("-"),
    scale: isLogScale && "log",
  };
  const chosen = wire ? ["value", wire.path] : box.place || box === root ? ["node", box.place ?? ""] : ["box", box.id];
  const fields = new URLSearchParams([chosen, ...Object.entries(optional).filter(([, text]) => text)]);
  if (box && box !== root && !drawn.boxes.has(box)) fields.set("fold", optional.fold);
  return `#${String(fields).replace(/%2F|%2C/g, decodeURIComponent)}`;
}

function remember() {
  // A notebook's frame has no URL of its own.
  if (address() === remembered || location.protocol === "about:") return;
  history.pushState(null, "", (remembered = address()));
}

// What the fragment does not give, or gives wrongly, is as the page first opens.
function restore() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const folding = runsOf((box) => box.open);
  for (const box of foldable) box.open = openAtFirst.has(box);
  for (const box of boxesIn(fields.get("open"))) box.open = true;
  for (const box of boxesIn(fields.get("fold"))) box.open = false;

  const deepest = loops.reduce(
    (best, each) => (loopsAround(each).length > loopsAround(best).length ? each : best),
    loops[0],
  );
  const loop = loops.find((each) => each.place === fields.get("loop")) ?? deepest;
  const indices = (text) => (/^\d+(,\d+)*$/.test(text) ? text.split(",").map(Number) : []);
  const [at, span] = [indices(fields.get("at")), fields.get("span")?.split("-").map(indices)];
  time.loop = loop;
  time.at = at.length === loopsAround(loop).length ? at : loop ? firstIteration(loop) : [];
  time.span = loop && span?.length === 2 && span.every((end) => end.length) ? span : undefined;
  isLogScale = fields.get("scale") === "log";

  const wire = wires.find((each) => each.path === fields.get("value"));
  const box = boxes.find((each) => each.place === fields.get("node") || String(each.id) === fields.get("box"));
  selection = wire ? { wire } : { box: box ?? root };
  // A link that says nothing of folding unfolds the way to its node.
  const hidden = fields.has("open") || fields.has("fold") ? [] : lineage(box?.parent);
  for (const holder of hidden) holder.open = true;
  if (!remembered || folding !== runsOf((each) => each.open)) {
    draw();
    fit(true);
  }
  showIteration();
  showSelection();
  const shownBox = lineage(box ?? wire?.producer).findLast((each) => drawn.boxes.has(each));
  if (shownBox) centre(shownBox);
  if (stopMark && !location.hash) visit(stopMark);
  remembered = address();
}

// After the handlers that act on these.
for (const name of ["click", "pointerup", "keydown", "change"]) addEventListener(name, remember);
addEventListener("popstate", restore);
drawLegend();
restore();
document.body.dataset.ready = "yes";
