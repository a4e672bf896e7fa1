// The side panel: all that is known of the model, a box or a value.

const MOST_LISTED = 100;
const MOST_RANKED = 12;

function section(title, ...content) {
  return content.flat(Infinity).some(Boolean) && [element("h3", {}, title), content];
}

function facts(pairs) {
  return (
    pairs?.length > 0 &&
    element(
      "dl",
      {},
      pairs.map(([key, text]) => [element("dt", {}, key), element("dd", {}, text)]),
    )
  );
}

function listed(items, show) {
  const more = items.length - MOST_LISTED;
  return [
    items.slice(0, MOST_LISTED).map(show),
    more > 0 && element("p", { class: "faint" }, `and ${thousands(more)} more`),
  ];
}

function link(text, click) {
  return element("button", { class: "link", click }, text);
}

function boxLink(box) {
  return element(
    "div",
    {},
    link(nameOf(box), () => reveal(box)),
    box.op && element("span", { class: "faint" }, ` ${box.name}`),
  );
}

function wireLink(wire) {
  return link(wire.name || "(no name)", () => select({ wire }));
}

function breakable(path) {
  return path.split("/").map((part, place) => [place > 0 && ["/", element("wbr")], part]);
}

function nameOf(box) {
  return box.place ?? box.module ?? (box.kind === "layer" ? box.subtitle : box.name);
}

function prose(text) {
  return text && element("p", { class: "prose" }, text);
}

// An op's documentation is Markdown, of which only code spans are kept.
function withCode(text) {
  return text.split("`").map((part, place) => (place % 2 ? element("code", {}, part) : part));
}

function histogram(counts) {
  const most = Math.max(...counts);
  const bar = (count, at) => {
    const height = count ? Math.max(1, (34 * count) / most) : 0;
    return element("rect", { class: "bar", x: 6 + at * 9, y: 38 - height, width: 8, height });
  };
  return element(
    "svg",
    { class: "plot", viewBox: "0 0 300 40", role: "img", "aria-label": "Histogram" },
    counts.map(bar),
  );
}

function recorded(wire, withChart) {
  if (!data.trace) return false;
  const { track } = wire;
  const sample = sampleNow(track);
  const rows = sample
    ? [
        ["at", describeIteration(track.loop, sample.iteration)],
        ["shape", sample.form],
        ["range", sample.range],
        ["mean", sample.mean],
      ]
    : [["now", wire.producer && whyNone(wire.producer, wire)]];
  const hasChart = withChart && track?.count > 1 && track.range;
  return [facts([...rows, ["error", wire.error]].filter(([, text]) => text)), hasChart && chart(track)];
}

function describeValue({ role, wire }, withChart) {
  return element(
    "div",
    { class: "value" },
    role && element("span", { class: "faint" }, `${role} `),
    selection.wire !== wire && wireLink(wire),
    element("div", {}, element("code", { class: "faint" }, wire.type)),
    prose(wire.doc),
    facts(wire.weight?.facts),
    wire.weight?.histogram && histogram(wire.weight.histogram),
    recorded(wire, withChart),
  );
}

function describeFinding({ severity, code, target, message, fix }, box) {
  return element(
    "div",
    { class: `finding ${SEVERITIES.includes(severity) ? severity : "note"}` },
    element("b", {}, `${severity} ${code}`),
    target && element("span", { class: "faint" }, ` for ${target}`),
    box && boxLink(box),
    prose(message),
    fix && element("p", { class: "faint" }, fix),
  );
}

function describeManual(op) {
  if (!Object.hasOwn(data.manuals, op ?? "")) return false;
  const manual = data.manuals[op];
  if (!manual)
    return section("Custom op", element("p", {}, withCode("It has no definition. Pass one with `--ops FILE.py`.")));
  return [
    section(
      "About this op",
      manual.paragraphs.map((text) => element("p", {}, withCode(text))),
    ),
    Object.entries(manual.tables).map(([title, rows]) =>
      section(`Its ${title}`, facts(rows.map(([name, ...rest]) => [name, withCode(rest.filter(Boolean).join(" · "))]))),
    ),
  ];
}

function describeMark(each) {
  const lines = each.message.split("\n").map((line) => line.match(/^ {2}(\w+) {2,}(.*)$/)?.slice(1) ?? line);
  const [said, rows] = [lines.filter((line) => typeof line === "string"), lines.filter(Array.isArray)];
  const heading = said.join("\n").replace(/^(stopped|the|in) /, (word) => word[0].toUpperCase() + word.slice(1));
  return element(
    "div",
    { class: `finding ${each.stops ? "error" : "warning"}` },
    element("b", { class: "prose" }, heading),
    !each.stops && data.trace.asked.length > 0 && element("p", {}, "That is among the iterations that were recorded."),
    each.box !== root &&
      element(
        "div",
        {},
        link("Go there", () => visit(each)),
      ),
    facts(rows),
  );
}

function describeDeviation({ added, total, counterpart, boxes: members, loop, at }) {
  const rows = [
    ["adds", added],
    ["with inherited", total],
    ["worst at", loop && describeIteration(loop, at)],
    ["measured over", members.length > 1 && `${members.length} nodes`],
    ["counterpart", counterpart],
  ];
  return section("Relative error", facts(rows.filter(([, text]) => text)));
}

function ranking(box) {
  const within = profile.filter((each) => each.added !== "0" && lineage(each.box.parent).includes(box));
  const rows = within.slice(0, MOST_RANKED).map((each) => [each.added, link(nameOf(each.box), () => visit(each))]);
  return section("Adds the most error", rows.length > 0 && element("div", { id: "ranking" }, facts(rows)));
}

function describeBody({ place, captures, carries }, box) {
  const typed = (index) =>
    element("div", {}, wireLink(wires[index]), element("code", { class: "faint" }, ` ${wires[index].type}`));
  const stages = (indices) =>
    ["starts as", "comes in as", "goes on as", "ends as"]
      .map((stage, at) => [stage, wires[indices[at]]?.name && typed(indices[at])])
      .filter(([, shownAs]) => shownAs);
  return [
    section("Body", element("code", { class: "path" }, breakable(place)), extraction(box, place)),
    section(
      "It carries",
      listed(carries, (indices) => element("div", { class: "value" }, facts(stages(indices)))),
    ),
    section("It captures", listed(captures, typed)),
  ];
}

function extraction(box, place) {
  if (!data.arguments || box.calls.includes("")) return false;
  const [model, ...flags] = data.arguments;
  const words = [model, place].some((word) => word.startsWith("-"))
    ? [...flags, "-o", "part.onnx", "--", model, place]
    : [model, place, ...flags, "-o", "part.onnx"];
  return element("code", { class: "command" }, commandLine("extract", ...words));
}

// What a box reads and writes. For a group, the values that cross its border.
function endsOf(box) {
  if (box.op || !box.sheet || box === root) return [box.reads, box.writes];
  return [0, -1].map((end) => {
    const crossing = box.sheet.edges.filter((edge) => !box.sheet.spots[edge.spots.at(end)].box);
    return [...new Set(crossing.map((edge) => edge.wire))].map((wire) => ({ wire }));
  });
}

function describeRuns(box) {
  if (!data.trace || situation(box).gap === "not seen") return false;
  const [recordedOnly, count] = [data.trace.asked.length > 0 && loopsAround(box).length > 0, box.track?.count ?? 0];
  const times = `${thousands(count)} ${count === 1 ? "time" : "times"} in ${recordedOnly ? "what was recorded" : "this run"}`;
  const taken = box.op === "If" && branchTaken(box);
  const when = loopsAround(box).length ? ` at ${describeIteration(box, situation(box).iteration)}` : "";
  if (taken) return element("p", {}, `It took ${taken.name}${when}.`);
  return (box.loop || box.kind === "branch") && element("p", {}, `${box.loop ? "Its body ran" : "Taken"} ${times}.`);
}

function help() {
  const rows = [
    ["click", "a box or an edge for its details"],
    ["double-click", "unfold and fold"],
    ["drag, scroll", "move; with Ctrl, scrolling zooms"],
    ["j, k, u", "the next, previous or enclosing box"],
    ["Enter", "unfold and fold"],
    ["p, Esc", "into this panel, and out"],
    ["+, -, f", "zoom in, out, or to the whole"],
    [time.loop ? "Shift arrows" : "arrows", "move"],
    ...(time.loop ? [["←, →, i", "step through the iterations, or type one"]] : []),
  ];
  return section("Using this page", facts(rows));
}

function describeBox(box) {
  const within = box.sheet
    ? boxes.filter((each) => each !== box && each.findings.length && lineage(each).includes(box))
    : [];
  const members = ["layer", "module", "repeat", "section", "ends"].includes(box.kind) ? box.children : [];
  const weights = members.flatMap((member) => member.reads.filter(({ wire }) => wire.weight));
  const role = !box.op ? box.subtitle : !box.op.endsWith(box.name) && `${box.name} layer`;
  const [reads, writes] = endsOf(box);
  const value = !box.op && !box.sheet && (writes[0] ?? reads[0]).wire;
  const path = box.place ?? box.module ?? value.path;
  const outputs = section(
    "Outputs",
    listed(writes, (end) => describeValue(end, true)),
  );
  const inputs = section(
    "Inputs",
    listed(reads, (end) => describeValue(end, false)),
  );
  const body = box.kind === "branch" && box.parent.bodies.find(({ place }) => place === box.place);
  return [
    element("h2", {}, box.op ?? box.name),
    path && element("code", { class: "path" }, breakable(path)),
    role && element("p", { class: "faint" }, role),
    marks.filter((each) => box === root || lineage(each.box).includes(box)).map(describeMark),
    box === root && prose(data.trace?.agreement),
    describeRuns(box),
    box.deviation && describeDeviation(box.deviation),
    facts(box.facts),
    ranking(box),
    prose(box.doc),
    section(
      "Findings",
      box.findings.map((finding) => describeFinding(finding)),
      listed(within, (each) => each.findings.map((finding) => describeFinding(finding, each))),
    ),
    section("Attributes", facts(box.attributes)),
    box.bodies.map((each) => describeBody(each, box)),
    body && section("As a model of its own", extraction(box, body.place)),
    value ? describeUse(value) : data.trace ? [outputs, inputs] : [inputs, outputs],
    section("It holds", listed(members, boxLink)),
    section(
      "Weights",
      listed(weights, (end) => describeValue(end)),
    ),
    describeManual(box.op),
    box.op && box.kind !== "weight" && section("As a model of its own", extraction(box, box.place)),
    section("Metadata", facts(box.metadata)),
    box === root && help(),
  ];
}

function describeUse(wire) {
  return [
    describeValue({ wire }, true),
    section(
      "Producer",
      wire.producer ? wire.producer !== selection.box && boxLink(wire.producer) : element("p", {}, wire.origin),
    ),
    section("Passed by the caller as", wire.argument && wireLink(wire.argument)),
    section(
      "Readers",
      listed(
        [...wire.readers].filter((box) => box !== selection.box),
        boxLink,
      ),
    ),
  ];
}

function describeWire(wire) {
  return [element("h2", {}, "Value"), element("code", { class: "path" }, breakable(wire.path)), describeUse(wire)];
}
