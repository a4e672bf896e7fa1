// The iteration that is shown, and what each box and value did then.

// `at` has an index for `loop` and for each loop around it. All other loops show their last iteration.
// `span` is the first and the last iteration that charts show, if not all.
const time = { loop: undefined, at: [], span: undefined };
const loops = boxes.filter((box) => box.loop && (box.track || box.reach !== undefined));

function loopsAround(box) {
  return lineage(box).filter((each) => each.loop);
}

// Negative if the one comes first. An iteration equals those within it.
function compare(one, other) {
  return one.map((index, depth) => index - other[depth]).find(Boolean) ?? 0;
}

// The iteration within a box, and its `gap`: why nothing is known of it, if so.
function situation(box, { loop, at } = time) {
  const pinned = loopsAround(loop);
  const iteration = [];
  let gap;
  let isLast = true;
  for (const holder of lineage(box)) {
    if (holder.opaque) gap ??= "not seen";
    if (holder.kind === "function" && !holder.op) gap ??= "not run";
    if (!holder.loop && holder.kind !== "branch") continue;
    const { track } = holder;
    const last = track?.lastIn.get(iteration.join());
    const index = pinned.includes(holder) ? at[iteration.length] : last;
    const asked = data.trace.asked[iteration.length];
    if (holder.loop) iteration.push(index);
    const sample = track?.at.get(iteration.join());
    isLast &&= sample === track?.samples.at(-1);
    if (sample) continue;
    if (!holder.loop) gap ??= "not run";
    else if (asked && (index ?? 0) <= holder.reach && !(index >= asked[0] && index < asked[1])) gap ??= "not recorded";
    else gap ??= index < last ? "not kept" : "not run";
  }
  return { iteration, gap, isLast };
}

function sampleNow(track) {
  return track?.at.get(situation(track.loop).iteration.join());
}

// Why a value that this box gives or takes has no sample now. Empty for a constant, which is never recorded.
function whyNone(box, wire) {
  const { gap, isLast } = situation(box.parent);
  const isConstant = wire.weight || wire.producer?.op === "Constant";
  if (gap || isConstant) return gap ?? "";
  if (wire.argument?.producer) return whyNone(wire.argument.producer, wire.argument);
  return wire.argument ? "" : stopMark && isLast ? "not run" : "not recorded";
}

function branchTaken(box) {
  return box.children.find((child) => child.kind === "branch" && !situation(child).gap);
}

function describeIteration(loop, iteration) {
  return loopsAround(loop)
    .map((each, depth) => `${each.subtitle} ${iteration[depth]}`)
    .join(", ");
}

// The value whose range a box shows.
function mainWire(box) {
  const shows = data.trace && ["node", "custom", "input", "output", "carried"].includes(box.kind);
  return shows ? (box.writes[0] ?? box.reads[0])?.wire : undefined;
}

// What a box says of the iteration that is shown, and whether it did not run in it.
function readingOf(box) {
  const wire = mainWire(box);
  if (!wire) {
    const { gap, iteration } = situation(box);
    const around = situation(box.parent).gap;
    const text = box.loop
      ? (gap ?? `iteration ${iteration.at(-1)}`)
      : box.op === "If" && (around ?? branchTaken(box)?.name);
    return { text: text || "", idle: (box.loop ? around : gap) === "not run" };
  }
  const sample = situation(box.parent).gap === "not run" ? undefined : sampleNow(wire.track);
  if (!sample) return { text: whyNone(box, wire), idle: whyNone(box, wire) === "not run" };
  if (sample.own.nonfinite) return { text: `${thousands(sample.own.nonfinite)} NaN or infinite`, nonfinite: true };
  return { text: box.deviation?.heat ? `adds ${box.deviation.added}` : sample.range || sample.form };
}

// As `--iteration` takes it: the indices that both share, and then a range.
function iterationText(first, last = first) {
  const depth = first.findIndex((index, at) => index !== last[at]);
  return (depth < 0 ? first : [...first.slice(0, depth), `${first[depth]}-${last[depth]}`]).join();
}

function samplesInSpan(track) {
  if (!time.span || !loopsAround(track.loop).some((loop) => loopsAround(time.loop).includes(loop)))
    return track.samples;
  const [first, last] = time.span;
  return track.samples.filter(({ iteration }) => compare(iteration, first) >= 0 && compare(iteration, last) <= 0);
}

// What `--iteration` must be to keep what is asked for and missing. Nothing if it is all here.
function missingIterations() {
  const isMissing = (at) => ["not kept", "not recorded"].includes(situation(time.loop, { loop: time.loop, at }).gap);
  const samples = time.span && time.loop.track ? samplesInSpan(time.loop.track) : [];
  const hasHoles = samples.length > 0 && samples.at(-1).ordinal - samples[0].ordinal >= samples.length;
  if (hasHoles || time.span?.some(isMissing)) return iterationText(...time.span);
  return isMissing(time.at) ? iterationText(time.at) : undefined;
}
