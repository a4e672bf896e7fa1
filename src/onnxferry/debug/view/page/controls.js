// Selecting, folding, searching and stepping.

const MOST_RESULTS = 50;
const loops = boxes.filter((box) => box.kind === "control" && box.track);
let selection = { box: root };
let steppedLoop = loops.reduce(
  (best, loop) => (loop.track.loops.length > best.track.loops.length ? loop : best),
  loops[0],
);

function showSelection() {
  const { box, wire } = selection;
  highlight(box, new Set(wire ? [wire] : [...box.reads, ...box.writes].map((end) => end.wire)));
  byId("panel").replaceChildren(element("div", {}, wire ? describeWire(wire) : describeBox(box)));
}

function select(chosen) {
  selection = chosen;
  const loop = lineage(chosen.box ?? chosen.wire.sources[0]).findLast((box) => loops.includes(box));
  if (loop && loop !== steppedLoop) stepThrough(loop);
  showSelection();
  byId("panel").scrollTop = 0;
}

function redraw() {
  draw();
  showSelection();
}

// The box's corner stays where it is on the screen, if that is in sight.
function toggle(box) {
  const [x, y] = cornerOf(box);
  box.open = !box.open;
  redraw();
  const [newX, newY] = cornerOf(box);
  aim({ x: camera.x + (x - newX) * camera.scale, y: camera.y + (y - newY) * camera.scale });
  if (camera.y + newY * camera.scale < 0 || camera.x + newX * camera.scale < 0) centre(box);
}

function reveal(box) {
  const folded = lineage(box.parent).filter((holder) => !holder.open);
  for (const holder of folded) holder.open = true;
  if (folded.length) draw();
  select({ box });
  centre(box);
}

function foldAll(open) {
  for (const box of boxes) if (box.sheet && box !== root) box.open = open;
  redraw();
  fit(0.8);
}

canvas.addEventListener("click", (event) => {
  if (dragged) return;
  const meaning = meanings.get(event.target) ?? { box: root };
  if (meaning.fold) toggle(meaning.fold);
  else if (event.detail === 2 && meaning.box === selection.box && meaning.box?.sheet && meaning.box !== root)
    toggle(meaning.box);
  else select(meaning);
});
byId("unfold-all").addEventListener("click", () => foldAll(true));
byId("fold-all").addEventListener("click", () => foldAll(false));
byId("zoom-in").addEventListener("click", () => zoom(1.3));
byId("zoom-out").addEventListener("click", () => zoom(1 / 1.3));
byId("fit").addEventListener("click", () => fit());

// Search

let results = [];
let chosenResult = 0;

function matches(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const whole = query.trim().toLowerCase();
  const found = boxes.filter((box) => {
    if (box === root || box.kind === "section") return false;
    box.names ??= [nameOf(box), box.subtitle, box.name, box.op, ...box.aliases]
      .filter(Boolean)
      .map((name) => name.toLowerCase());
    return words.length && words.every((word) => box.names.some((name) => name.includes(word)));
  });
  const rank = (box) =>
    box.path?.toLowerCase() === whole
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
      { role: "option", "aria-selected": place === chosenResult, mousedown: () => takeResult(place) },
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
  byId("search").blur();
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
  if (event.key === "Escape") byId("search").blur();
  if (!move) return;
  event.preventDefault();
  chosenResult = Math.max(0, Math.min(Math.min(results.length, MOST_RESULTS) - 1, chosenResult + move));
  showResults();
});

// Stepping

function goTo(track, sample) {
  pin(track, sample);
  steppedLoop = track.loops.findLast((loop) => loops.includes(loop)) ?? steppedLoop;
  showIteration();
  showSelection();
}

// Keeps the indices of the loops that the new one shares with the old.
function stepThrough(loop) {
  steppedLoop = loop;
  const now = sampleNow(loop.track) ?? loop.track.samples[0];
  const kept = loop.track.loops.every((each, depth) => pinned.get(each) === now.iteration[depth]);
  if (!kept) pin(loop.track, now);
  showIteration();
}

function showIteration() {
  const { track } = steppedLoop;
  const now = sampleNow(track);
  const place = track.samples.indexOf(now);
  const kept =
    track.samples.length < track.count ? ` (${track.samples.length} of ${track.count.toLocaleString("en")} kept)` : "";
  byId("loop").value = steppedLoop.id;
  Object.assign(byId("slider"), { max: track.samples.length - 1, value: place });
  byId("when").textContent = now ? describeIteration(track, now) + kept : "not kept";
  byId("back").disabled = place <= 0;
  byId("forward").disabled = place === track.samples.length - 1;
  showReadings();
}

function stepTo(place) {
  const sample = steppedLoop?.track.samples[place];
  if (sample) goTo(steppedLoop.track, sample);
}

const step = (by) => stepTo(Number(byId("slider").value) + by);
byId("back").addEventListener("click", () => step(-1));
byId("forward").addEventListener("click", () => step(1));
byId("slider").addEventListener("input", () => step(0));
byId("loop").addEventListener("change", () => {
  stepThrough(boxes[byId("loop").value]);
  showSelection();
});

addEventListener("keydown", (event) => {
  if (event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  const action = {
    "/": () => byId("search").select(),
    "+": () => zoom(1.3),
    "-": () => zoom(1 / 1.3),
    f: () => fit(),
    Escape: () => select({ box: root }),
    ArrowLeft: () => step(-1),
    ArrowRight: () => step(1),
    ArrowUp: () => aim({ y: camera.y + 80 }),
    ArrowDown: () => aim({ y: camera.y - 80 }),
  }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
});

// Start

const stopped = data.trace?.stop;
if (stopped?.box) for (const holder of lineage(boxes[stopped.box])) holder.severityWithin = "error";
if (stopped?.box) boxes[stopped.box].severity = "error";
if (steppedLoop) {
  byId("stepper").hidden = false;
  byId("loop").append(
    ...loops.map((loop) => element("option", { value: loop.id }, [...loop.calls, loop.path].join(" > "))),
  );
  pin(steppedLoop.track, steppedLoop.track.samples[0]);
  if (stopped?.at.length) pinned = new Map(stopped.at.map(([loop, index]) => [boxes[loop], index]));
  showIteration();
}
drawLegend();
redraw();
fit(0.8);
if (stopped?.box) reveal(boxes[stopped.box]);
document.body.dataset.ready = "yes";
