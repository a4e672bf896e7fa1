// The bar that steps through a loop.

// A span is dropped when the iteration leaves it.
function goTo(loop, at, span = time.span) {
  const isSameNest = loopsAround(loop)[0] === loopsAround(time.loop)[0] || span !== time.span;
  const holds = span && isSameNest && compare(at, span[0]) >= 0 && compare(at, span[1]) <= 0;
  Object.assign(time, { loop, at, span: holds ? span : undefined });
  showIteration();
  showSelection();
}

// Keeps the iteration that the loop shows. Returns whether it has one.
function stepThrough(loop) {
  const { iteration } = situation(loop);
  if (!iteration.includes(undefined)) goTo(loop, iteration);
  return !iteration.includes(undefined);
}

function firstIteration(loop) {
  return loop.track?.samples[0].iteration ?? loopsAround(loop).map(() => 0);
}

function keptIterations() {
  return time.loop?.track?.samples.map((sample) => sample.iteration) ?? [];
}

function showIteration() {
  showReadings();
  if (!time.loop) return;
  const [kept, count] = [keptIterations(), time.loop.track?.count ?? 0];
  const { gap } = situation(time.loop);
  const share = kept.length < count && `${thousands(kept.length)} of ${thousands(count)} kept`;
  const missing = missingIterations();
  byId("loop").value = time.loop.id;
  byId("iteration").value = time.at.join();
  byId("iteration").setCustomValidity("");
  byId("slider").max = Math.max(0, kept.length - 1);
  byId("slider").value = kept.findLastIndex((each) => compare(each, time.at) <= 0);
  byId("when").textContent = describeIteration(time.loop, time.at) + (gap || share ? ` (${gap ?? share})` : "");
  byId("back").setAttribute("aria-disabled", !neighbour(-1));
  byId("forward").setAttribute("aria-disabled", !neighbour(1));
  byId("keep").hidden = !missing;
  byId("keep").lastElementChild.textContent = commandLine(
    "view",
    ...data.trace.arguments,
    "--iteration",
    missing ?? "",
    "-o",
    "kept.html",
  );
}

// The kept iteration before or after the one that is shown.
function neighbour(by) {
  return keptIterations()[by > 0 ? "find" : "findLast"]((each) => compare(each, time.at) * by > 0);
}

function step(by) {
  if (neighbour(by)) goTo(time.loop, neighbour(by));
}

// Such as `2,5` or `2,100-200`. Fewer indices choose a loop further out.
function takeTypedIteration() {
  const field = byId("iteration");
  const [, start, end] = field.value.replaceAll(" ", "").match(/^(\d{1,15}(?:,\d{1,15})*)(?:-(\d{1,15}))?$/) ?? [];
  const first = start?.split(",").map(Number) ?? [];
  const loop = loopsAround(time.loop)[first.length - 1];
  if (loop && !(Number(end) < first.at(-1))) {
    return goTo(loop, first, end === undefined ? time.span : [first, first.with(-1, Number(end))]);
  }
  const names = loopsAround(time.loop).map((each) => each.subtitle);
  field.setCustomValidity(`Type an index from 0 for ${names.join(", ")}. The last may be a range, such as 100-200.`);
  field.reportValidity();
}

byId("back").addEventListener("click", () => step(-1));
byId("forward").addEventListener("click", () => step(1));
byId("slider").addEventListener("input", () => goTo(time.loop, keptIterations()[byId("slider").value] ?? time.at));
byId("iteration").addEventListener("change", takeTypedIteration);
byId("iteration").addEventListener("keydown", (event) => {
  if (event.key === "Enter") takeTypedIteration();
  if (event.key === "Escape") canvas.focus();
});
byId("loop").addEventListener("change", () => {
  const loop = boxes[byId("loop").value];
  if (!stepThrough(loop)) goTo(loop, firstIteration(loop));
});
byId("loop").append(...loops.map((loop) => element("option", { value: loop.id }, loop.place)));
byId("stepper").hidden = !loops.length;

// Shows the node and the iteration of a stop, a first NaN or an error.
function visit({ box, loop, at, stops }) {
  if (stops === "limit") {
    // That iteration was not begun.
    loop = loopsAround(loop).findLast((each) => each.track);
    at = loop?.track.samples.at(-1).iteration;
  }
  if (loops.includes(loop)) goTo(loop, at);
  if (box !== root) reveal(box);
}
