// Reads the data, and turns its indices into references. Text from it must reach the page only through `element`.

const data = JSON.parse(document.getElementById("data").textContent);
const { boxes, wires } = data;
const root = boxes[0];
const SEVERITIES = ["error", "warning", "note"];
const byId = (id) => document.getElementById(id);

function element(tag, attributes = {}, ...children) {
  const isSvg = ["svg", "g", "rect", "path", "circle", "text"].includes(tag);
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

const tracks = data.trace?.tracks ?? [];
for (const track of tracks) {
  track.loops = track.loops.map((index) => boxes[index]);
  track.samples = track.samples.map(([ordinal, iteration, form, range, mean, low, high, nonfinite]) => ({
    ordinal,
    iteration,
    form: track.forms[form],
    range,
    mean,
    low,
    high,
    nonfinite,
  }));
}

for (const wire of wires) {
  wire.name ??= "";
  wire.path ??= wire.name;
  wire.track = tracks[wire.track];
  for (const ends of ["sources", "targets"]) wire[ends] = (wire[ends] ?? []).map((index) => boxes[index]);
}

for (const [id, box] of boxes.entries()) {
  [box.width, box.height, box.headingWidth] = box.size;
  Object.assign(box, { id, parent: boxes[box.parent], track: tracks[box.track], name: box.name ?? "" });
  box.title ??= box.name;
  for (const list of ["lines", "aliases", "findings", "attributes", "metadata", "calls"]) box[list] ??= [];
  for (const side of ["reads", "writes"])
    box[side] = (box[side] ?? []).map(([role, at]) => ({ role, wire: wires[at] }));
  for (const { severity } of box.findings) {
    box.severity = worst(box.severity, severity);
    for (const holder of lineage(box)) holder.severityWithin = worst(holder.severityWithin, severity);
  }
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
