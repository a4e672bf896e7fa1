// Reads the data, and turns its indices into references. Text from it must reach the page only through `element`.

const data = JSON.parse(document.getElementById("data").textContent);
const { boxes, wires } = data;
const root = boxes[0];
const SEVERITIES = ["error", "warning", "note"];
const byId = (id) => document.getElementById(id);

function element(tag, attributes = {}, ...children) {
  const isSvg = ["svg", "g", "rect", "path", "circle", "text", "title"].includes(tag);
  const made = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") made.addEventListener(name, value);
    else made.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) made.append(child);
  return made;
}

function lineage(box) {
  return box ? [...lineage(box.parent), box] : [];
}

function worst(one, other) {
  return SEVERITIES.find((severity) => severity === one || severity === other);
}

function thousands(count) {
  return count.toLocaleString("en");
}

// For a POSIX shell.
function commandLine(...words) {
  const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
  return ["onnxferry", ...words].map(quoted).join(" ");
}

function mark(box, severity) {
  box.severity = worst(box.severity, severity);
  for (const holder of lineage(box)) holder.severityWithin = worst(holder.severityWithin, severity);
}

const tracks = data.trace?.tracks ?? [];
for (const track of tracks) {
  const ends = ([low, high, nonfinite]) => ({ low, high, nonfinite });
  track.loop = boxes[track.loop];
  track.samples = track.samples.map(([ordinal, iteration, form, range, mean, own, span = own]) => ({
    ordinal,
    iteration,
    form: track.forms[form],
    range,
    mean,
    own: ends(own),
    span: ends(span),
  }));
  track.at = new Map(track.samples.map((sample) => [sample.iteration.join(), sample]));
  // The last index in each iteration of the loops further out.
  track.lastIn = new Map(track.samples.map(({ iteration }) => [iteration.slice(0, -1).join(), iteration.at(-1)]));
}

for (const wire of wires) {
  wire.name ??= "";
  wire.path ??= wire.name;
  Object.assign(wire, { track: tracks[wire.track], argument: wires[wire.argument], readers: new Set() });
}

for (const [id, box] of boxes.entries()) {
  [box.width, box.height, box.headingWidth] = box.size;
  Object.assign(box, { id, parent: boxes[box.parent], track: tracks[box.track], name: box.name ?? "", children: [] });
  box.parent?.children.push(box);
  box.title ??= box.name;
  for (const list of ["lines", "aliases", "findings", "attributes", "metadata", "calls", "bodies"]) box[list] ??= [];
  for (const side of ["reads", "writes"])
    box[side] = (box[side] ?? []).map(([role, at]) => ({ role, wire: wires[at] }));
  // As `extract` and `trace` take it. A function that nothing calls has an empty call.
  box.place = box.path && [...box.calls.filter(Boolean), box.path].join(" > ");
  for (const { wire } of box.writes) wire.producer = box;
  for (const { wire } of box.reads) wire.readers.add(box);
  for (const { severity } of box.findings) mark(box, severity);
  if (!box.sheet) continue;
  box.sheet.spots = box.sheet.spots.map(([index, row, x]) => ({ box: boxes[index], row, x }));
  box.sheet.edges = box.sheet.edges.map(([wire, line, spots, offsets, ports, arrives, upward, labelled]) => ({
    wire: wires[wire],
    line,
    spots,
    offsets,
    ports,
    arrives,
    upward,
    labelled,
  }));
}

// Where the trace stopped, and its first NaN and infinity.
const marks = data.trace?.marks ?? [];
const stopMark = marks.find((each) => each.stops);
for (const each of marks) {
  Object.assign(each, { box: boxes[each.box], loop: boxes[each.loop] });
  if (each.box !== root) mark(each.box, each.stops ? "error" : "warning");
}

const profile = (data.trace?.profile ?? []).filter((each) => each.box !== null);
// The worst comes last, and so has its way.
for (const each of profile.toReversed()) {
  each.box = boxes[each.box];
  each.loop = lineage(each.box.parent).findLast((box) => box.loop);
  for (const box of [each.box, ...each.boxes.map((index) => boxes[index])]) {
    box.deviation = each;
    for (const holder of lineage(box)) holder.heat = Math.max(holder.heat ?? 0, each.heat);
  }
}
