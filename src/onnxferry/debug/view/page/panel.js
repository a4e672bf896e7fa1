// The side panel: all that is known of the model, a box or a value.

const MOST_LISTED = 100;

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
    more > 0 && element("p", { class: "faint" }, `and ${more.toLocaleString("en")} more`),
  ];
}

function link(text, box) {
  return box ? element("button", { class: "link", click: () => reveal(box) }, text) : element("code", {}, text);
}

function breakable(path) {
  return path.split("/").map((part, place) => [place > 0 && ["/", element("wbr")], part]);
}

function nameOf(box) {
  return box.path ?? (box.kind === "layer" ? box.subtitle : box.name);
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

function recorded(wire, withPlot) {
  const { track } = wire;
  if (!track) return data.trace && !wire.weight && element("div", { class: "faint" }, "not computed in this run");
  const sample = sampleNow(track);
  const now = sample
    ? [
        ["at", describeIteration(track, sample)],
        ["shape", sample.form],
        ["range", sample.range],
        ["mean", sample.mean],
      ]
    : [["now", isIdle(track) ? "not computed in this iteration" : "this iteration was not kept"]];
  return [facts(now.filter(([, text]) => text)), withPlot && track.count > 1 && track.range && rangePlot(track, goTo)];
}

function describeValue({ role, wire }, target, withPlot) {
  return element(
    "div",
    { class: "value" },
    role && element("span", { class: "faint" }, `${role} `),
    link(wire.name, target),
    element("div", {}, element("code", { class: "faint" }, wire.type)),
    prose(wire.doc),
    facts(wire.weight?.facts),
    wire.weight?.histogram && histogram(wire.weight.histogram),
    recorded(wire, withPlot),
  );
}

function describeFinding({ severity, code, target, message, fix }, box) {
  return element(
    "div",
    { class: `finding ${SEVERITIES.includes(severity) ? severity : "note"}` },
    element("b", {}, `${severity} ${code}`),
    target && element("span", { class: "faint" }, ` for ${target}`),
    box && element("div", {}, link(nameOf(box), box)),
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

function describeStop(box) {
  const stop = data.trace?.stop;
  if (!stop || (box !== root && box.id !== stop.box)) return false;
  const where = box === root && stop.box > 0 && element("div", {}, link(nameOf(boxes[stop.box]), boxes[stop.box]));
  const lines = stop.message.split("\n").map((line) => line.match(/^ {2}(\w+) {2,}(.*)$/)?.slice(1) ?? line);
  const [said, rows] = [lines.filter((line) => typeof line === "string"), lines.filter(Array.isArray)];
  const heading = element(
    "b",
    { class: "prose" },
    said.join("\n").replace(/^(stopped|the|in) /, (word) => word[0].toUpperCase() + word.slice(1)),
  );
  return element("div", { class: "finding error" }, heading, where, facts(rows));
}

function describeBox(box) {
  const within = box.sheet
    ? boxes.filter((each) => each !== box && each.findings.length && lineage(each).includes(box))
    : [];
  const members = box.kind === "layer" ? box.sheet.spots.flatMap((spot) => spot.box ?? []) : [];
  const weights = members.flatMap((member) => member.reads.filter(({ wire }) => wire.weight));
  const role = !box.op ? box.subtitle : !box.op.endsWith(box.name) && `${box.name} layer`;
  const isValue = !box.op && !box.sheet;
  const path = box.path ?? (isValue ? box.reads[0]?.wire.path : undefined);
  const outputs = section(
    isValue ? "Value" : "Outputs",
    listed(box.writes, (end) => describeValue(end, end.wire.targets[0], true)),
  );
  const inputs = section(
    isValue ? "Value" : "Inputs",
    listed(box.reads, (end) => describeValue(end, end.wire.sources[0], isValue)),
  );
  return [
    element("h2", {}, box.op ?? box.name),
    path && element("code", { class: "path" }, breakable(path)),
    role && element("p", { class: "faint" }, role),
    box.calls.some(Boolean) && element("p", { class: "faint" }, `called by ${box.calls.join(" > ")}`),
    describeStop(box),
    box === root && [prose(data.trace?.agreement), facts(data.facts)],
    data.trace &&
      box.kind === "branch" &&
      element("p", {}, `Taken ${(box.track?.count ?? 0).toLocaleString("en")} times in this run.`),
    prose(box.doc),
    section(
      "Findings",
      box.findings.map((finding) => describeFinding(finding)),
      listed(within, (each) => each.findings.map((finding) => describeFinding(finding, each))),
    ),
    section("Attributes", facts(box.attributes)),
    data.trace ? [outputs, inputs] : [inputs, outputs],
    section(
      "Nodes",
      listed(members, (member) => element("div", {}, link(nameOf(member), member))),
    ),
    section(
      "Weights",
      listed(weights, (end) => describeValue(end)),
    ),
    describeManual(box.op),
    section("Metadata", facts(box.metadata)),
    box === root &&
      section(
        "Using this page",
        facts([
          ["click", "a box or an edge for its details"],
          ["+ and −", "unfold and fold; so does a double click"],
          ["drag, scroll", "move; with Ctrl, scrolling zooms"],
          ...(byId("stepper").hidden ? [] : [["← and →", "step through the iterations"]]),
        ]),
      ),
  ];
}

function describeWire(wire) {
  const ends = (list) => listed([...new Set(list)], (box) => element("div", {}, link(nameOf(box), box)));
  return [
    element("h2", {}, "Value"),
    element("code", { class: "path" }, breakable(wire.path)),
    describeValue({ wire }, undefined, true),
    section("From", ends(wire.sources)),
    section("To", ends(wire.targets)),
  ];
}
