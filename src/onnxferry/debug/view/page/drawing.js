// Draws the boxes that are in sight. What is folded away has no elements.

const PILLS = ["input", "output", "carried", "undefined"];
let drawn = { boxes: new Map(), edges: [], labels: [] };
// What each element stands for: { box }, { fold } or { wire }.
const meanings = new WeakMap();

function standingFor(meaning, made) {
  meanings.set(made, meaning);
  return made;
}

function draw() {
  arrange(root);
  drawn = { boxes: new Map(), edges: [], labels: [] };
  byId("world").replaceChildren(element("g", {}, drawSheet(root)));
  showReadings();
}

function drawSheet(box) {
  const { spots, edges } = box.sheet;
  const targets = [];
  const lines = [];
  const labels = [];
  // The edges of a bundle coincide, and share their elements.
  const byCourse = new Map();
  for (const edge of edges) {
    const { path, upper, lower } = pathOf(box, edge);
    const course = `${edge.line} ${path}`;
    if (byCourse.has(course) && !edge.labelled) {
      drawn.edges.push({ wire: edge.wire, parts: byCourse.get(course) });
      continue;
    }
    const [first, last] = [spots[edge.spots[0]], spots[edge.spots.at(-1)]];
    const far = last.row - first.row >= edge.spots.length ? " far" : "";
    const parts = [element("path", { class: `edge ${edge.line}${far}`, d: path })];
    const arrow = (d) => parts.push(element("path", { class: `arrow ${edge.line}`, d }));
    if (edge.upward) arrow(`M${upper.join(" ")}l3.5 7h-7z`);
    else if (edge.arrives || (last.box && !last.box.open)) arrow(`M${lower.join(" ")}l3.5 -7h-7z`);
    lines.push(parts.map((part) => standingFor({ wire: edge.wire }, part)));
    const hint = element("title", {}, `${edge.wire.name}: ${edge.wire.type}`);
    targets.push(standingFor({ wire: edge.wire }, element("path", { class: "hit", d: path }, hint)));
    drawn.edges.push({ wire: edge.wire, parts });
    byCourse.set(course, parts);
    if (edge.labelled && first.box && (!first.box.open || edge.ports[0] === null)) {
      const label = element("text", { class: "label", x: upper[0], y: upper[1] + 13 }, edge.wire.label);
      labels.push(standingFor({ wire: edge.wire }, label));
      drawn.labels.push({ wire: edge.wire, text: labels.at(-1) });
    }
  }
  return [targets, lines, labels, spots.map((spot) => spot.box && drawBox(spot.box))];
}

function drawBox(box) {
  const { width, height } = shown(box);
  const severity = box.open ? box.severity : box.severityWithin;
  const at = box.sheet ? { x: 12, "text-anchor": "start" } : { x: width / 2 };
  const lines = box.open ? box.lines.slice(0, box.subtitle ? 1 : 0) : box.lines;
  const inHeading = data.trace && box.kind === "control" && { x: box.headingWidth - 32, y: 17, "text-anchor": "end" };
  const readingAt = mainWire(box) ? { ...at, y: 30 + 13 * lines.length } : inHeading;
  const reading = readingAt && element("text", { class: "reading", ...readingAt });
  const heat = !box.open && box.heat;
  const group = element(
    "g",
    {
      class: ["box", box.style, box.open && "open", heat && "hot", severity].filter(Boolean).join(" "),
      transform: `translate(${box.left} ${box.top})`,
      "data-path": box.path ?? box.module ?? "",
      ...(heat && { style: `--heat: ${Math.round(10 + 65 * heat)}%` }),
    },
    box.kind === "repeat" && !box.open && element("rect", { class: "stack", x: 4, y: 4, width, height, rx: 7 }),
    standingFor({ box }, element("rect", { class: "card", width, height, rx: PILLS.includes(box.kind) ? 14 : 7 })),
    element("text", { class: "title", ...at, y: 17 }, box.title),
    lines.map((line, place) =>
      element("text", { class: place || !box.subtitle ? "row" : "subtitle", ...at, y: 30 + 13 * place }, line),
    ),
    reading,
    box.open && drawSheet(box),
    box.sheet && foldButton(box),
    severity && [
      standingFor({ box }, element("circle", { class: "badge", cx: width - 2, cy: 2, r: 8 })),
      element("text", { class: "mark", x: width - 2, y: 6 }, "!"),
    ],
  );
  drawn.boxes.set(box, { group, reading });
  return group;
}

function foldButton(box) {
  const x = (box.open ? box.headingWidth : box.width) - 25;
  const parts = [
    element("rect", { width: 15, height: 15, rx: 4 }),
    element("path", { d: box.open ? "M4 7.5h7" : "M4 7.5h7M7.5 4v7" }),
  ];
  return element(
    "g",
    { class: "fold", transform: `translate(${x} 5.5)` },
    parts.map((part) => standingFor({ fold: box }, part)),
  );
}

// Puts the shapes and ranges of the iteration that is shown on the edges and boxes, and fades what did not run.
function showReadings() {
  if (!data.trace) return;
  for (const [box, { group, reading }] of drawn.boxes) {
    const { text, idle, nonfinite } = readingOf(box);
    group.classList.toggle("idle", Boolean(idle));
    if (!reading) continue;
    const longest = Math.floor((box.width - 6) / 6.05);
    reading.textContent = text.length > longest ? `${text.slice(0, longest - 1)}…` : text;
    reading.classList.toggle("nonfinite", Boolean(nonfinite));
  }
  for (const { wire, text } of drawn.labels)
    text.textContent = sampleNow(wire.track)?.form.replaceAll(", ", ",") ?? wire.label ?? "";
}

function highlight(box, litWires) {
  for (const [each, { group }] of drawn.boxes) group.classList.toggle("selected", each === box);
  for (const part of canvas.querySelectorAll(".lit")) part.classList.remove("lit");
  for (const { wire, parts } of drawn.edges)
    if (litWires.has(wire)) for (const part of parts) part.classList.add("lit");
}

function drawLegend() {
  if (profile.length) {
    const [least, most] = data.trace.scale;
    byId("legend").append(element("div", {}, `error added: ${least}`, element("span", { class: "heat" }), most));
  }
  const used = new Set(boxes.flatMap((box) => box.sheet?.edges.map((edge) => edge.line) ?? []));
  const meaning = {
    captured: "captured from an outer scope",
    carried: "carried to the next iteration",
    condition: "chooses the branch",
  };
  for (const line of Object.keys(meaning).filter((key) => used.has(key))) {
    byId("legend").append(
      element("div", {}, element("svg", {}, element("path", { class: `edge ${line}`, d: "M0 4h26" })), meaning[line]),
    );
  }
}
