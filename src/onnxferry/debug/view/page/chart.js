// A value over its iterations: its range as a band around its mean, or on a log scale its largest magnitude.

let isLogScale = false;
const CHART = { width: 300, height: 118, left: 56, right: 292, top: 10, bottom: 100 };

function figure(value) {
  const text = String(Number(value.toPrecision(3)));
  return text.length > 7 ? value.toExponential(1) : text;
}

// A sample's span also covers the dropped iterations after it.
function curves(samples, x) {
  const { left, top, bottom } = CHART;
  const size = ({ low, high }) => Math.max(Math.abs(low), Math.abs(high));
  const steps = samples.flatMap((sample, at) => {
    const next = samples[at + 1];
    const dropped = next && next.ordinal > sample.ordinal + 1;
    return [
      { x: x(sample), ...sample.own },
      ...(dropped ? [sample, next].map((s) => ({ x: x(s), ...sample.span })) : []),
    ];
  });
  const finite = steps.filter((step) => step.low !== null && (!isLogScale || size(step) > 0));
  if (!finite.length) return [];
  const low = finite.reduce((least, step) => Math.min(least, isLogScale ? size(step) : step.low), Infinity);
  const high = finite.reduce((most, step) => Math.max(most, isLogScale ? size(step) : step.high), -Infinity);
  const scaled = (value) => (isLogScale ? Math.log10(Math.max(value, low)) : value / 2);
  const share = (value) => (high > low ? (scaled(value) - scaled(low)) / (scaled(high) - scaled(low)) : 0.5);
  const y = (value) => bottom - (bottom - top) * Math.max(0, Math.min(1, share(value)));
  const upper = finite.map((step) => `${step.x} ${y(isLogScale ? size(step) : step.high)}`);
  const lower = finite.map((step) => `${step.x} ${isLogScale ? bottom : y(step.low)}`).reverse();
  const line = samples
    .filter((sample) => sample.mean)
    .map((sample) => `${x(sample)} ${y(isLogScale ? size(sample.own) : Number(sample.mean))}`);
  return [
    element("path", { class: "band", d: `M${[...upper, ...lower].join("L")}z` }),
    line.length > 0 && element("path", { class: "mean", d: `M${line.join("L")}` }),
    element("text", { x: left - 6, y: top + 4, "text-anchor": "end" }, figure(high)),
    element("text", { x: left - 6, y: bottom + 2, "text-anchor": "end" }, figure(low)),
  ];
}

// A click goes to an iteration, and a drag zooms to a range of them.
function plot(track, samples) {
  const { width, height, left, right, top, bottom } = CHART;
  const [first, last] = [samples[0], samples.at(-1)];
  const x = (sample) =>
    left + ((right - left) * (sample.ordinal - first.ordinal)) / (last.ordinal - first.ordinal || 1);
  const upright = (sample, style) => element("path", { class: style, d: `M${x(sample)} ${top - 5}V${bottom + 3}` });
  const note = (at, anchor, text) => element("text", { x: at, y: height - 5, "text-anchor": anchor }, text);
  const xOf = (event) => {
    const area = event.currentTarget.getBoundingClientRect();
    return ((event.clientX - area.left) * width) / area.width;
  };
  const nearest = (at) =>
    samples.reduce((best, each) => (Math.abs(x(each) - at) < Math.abs(x(best) - at) ? each : best));
  const firstBad = track.samples.find((sample) => sample.own.nonfinite);
  const brush = element("rect", { class: "brush", y: 0, width: 0, height: bottom + 3 });
  let pressed;
  const pointerdown = (event) => {
    pressed = xOf(event);
    event.currentTarget.setPointerCapture(event.pointerId);
  };
  const pointermove = (event) => {
    if (pressed === undefined) return;
    brush.setAttribute("x", Math.min(pressed, xOf(event)));
    brush.setAttribute("width", Math.abs(pressed - xOf(event)));
  };
  const pointerup = (event) => {
    if (pressed === undefined) return;
    const [from, to] = [pressed, xOf(event)].sort((one, other) => one - other);
    const onMark = samples.includes(firstBad) && Math.abs(x(firstBad) - from) < 3;
    if (to - from < 5 || nearest(from) === nearest(to)) goTo(track.loop, (onMark ? firstBad : nearest(from)).iteration);
    else goTo(track.loop, nearest(from).iteration, [nearest(from).iteration, nearest(to).iteration]);
  };
  const now = sampleNow(track);
  const label = `Range over all iterations: ${track.range}`;
  return element(
    "svg",
    {
      class: "plot steps",
      viewBox: `0 0 ${width} ${height}`,
      role: "img",
      "aria-label": label,
      pointerdown,
      pointermove,
      pointerup,
    },
    curves(samples, x),
    samples
      .filter((sample) => sample.own.nonfinite)
      .map((sample) => upright(sample, sample === firstBad ? "nonfinite first" : "nonfinite")),
    samples.includes(now) && upright(now, "cursor"),
    brush,
    note(left, "start", first.iteration.join()),
    note((left + right) / 2, "middle", `${thousands(last.ordinal - first.ordinal + 1)} iterations`),
    note(right, "end", last.iteration.join()),
  );
}

function chart(track) {
  const samples = samplesInSpan(track);
  const button = (name, click, more) => element("button", { "data-key": name, click, ...more }, name);
  const switchScale = () => {
    isLogScale = !isLogScale;
    showSelection();
  };
  // To half of the samples, around the iteration that is shown.
  const zoomIn = () => {
    const count = Math.max(2, Math.ceil(samples.length / 2));
    const middle = Math.max(0, samples.indexOf(sampleNow(track)));
    const start = Math.max(0, Math.min(samples.length - count, middle - Math.floor(count / 2)));
    goTo(track.loop, samples[middle].iteration, [samples[start].iteration, samples[start + count - 1].iteration]);
  };
  return [
    samples.length > 0 && plot(track, samples),
    element(
      "div",
      { class: "tools" },
      button("Log scale", switchScale, { "aria-pressed": isLogScale, title: "The largest magnitude, on a log scale" }),
      samples.length > 2 && button("Zoom in", zoomIn),
      time.span && button("All iterations", () => goTo(time.loop, time.at, null)),
    ),
  ];
}
