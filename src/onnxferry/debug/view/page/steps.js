// The iteration that is shown, and what each value held then.

// The index of each loop that is pinned. The others show their last iteration.
let pinned = new Map();

function pin(track, sample) {
  pinned = new Map(track.loops.map((loop, depth) => [loop, sample.iteration[depth]]));
}

function sampleNow(track) {
  const now = [];
  const fits = ({ iteration }) => now.every((index, depth) => index === iteration[depth]);
  for (const loop of track?.loops ?? [])
    now.push(pinned.get(loop) ?? loop.track?.samples.findLast(fits)?.iteration[now.length]);
  return track?.samples.findLast(fits);
}

// Of a long run only some iterations are kept, so a missing one may still have run.
function isIdle(track) {
  return !track || (track.samples.length === track.count && !sampleNow(track));
}

function describeIteration(track, sample) {
  return track.loops.map((loop, depth) => `${loop.subtitle} ${sample.iteration[depth]}`).join(", ");
}

// The value whose range a box shows.
function mainWire(box) {
  const shows = data.trace && ["node", "custom", "input", "output", "carried"].includes(box.kind);
  return shows ? (box.writes[0] ?? box.reads[0])?.wire : undefined;
}

function shorten(text, longest) {
  return text.length > longest ? `${text.slice(0, longest - 1)}…` : text;
}

// The range of a value over its iterations, as a band around its mean. A click goes to that iteration.
function rangePlot(track, choose) {
  const finite = track.samples.filter((sample) => sample.low !== null && sample.high !== null);
  const [width, height, left, right, top, bottom] = [300, 78, 56, 292, 10, 60];
  const low = Math.min(...finite.map((sample) => sample.low));
  const high = Math.max(...finite.map((sample) => sample.high));
  const x = (sample) => left + ((right - left) * sample.ordinal) / (track.count - 1);
  const y = (value) =>
    high > low ? bottom - (bottom - top) * ((value / 2 - low / 2) / (high / 2 - low / 2)) : (top + bottom) / 2;
  const line = (samples, value) => samples.map((sample) => `${x(sample)} ${y(value(sample))}`).join("L");
  const mean = (sample) => Math.min(high, Math.max(low, Number(sample.mean) || 0));
  const upright = (sample, style) => element("path", { class: style, d: `M${x(sample)} ${top - 5}V${bottom + 3}` });
  const note = (at, level, anchor, text) => element("text", { x: at, y: level, "text-anchor": anchor }, text);
  const figure = (value) =>
    String(Number(value.toPrecision(3))).length > 7 ? value.toExponential(1) : String(Number(value.toPrecision(3)));
  const now = sampleNow(track);
  const click = (event) => {
    const area = event.currentTarget.getBoundingClientRect();
    const distance = (sample) => Math.abs(x(sample) - ((event.clientX - area.left) * width) / area.width);
    choose(
      track,
      track.samples.reduce((best, sample) => (distance(sample) < distance(best) ? sample : best)),
    );
  };
  return element(
    "svg",
    {
      class: "plot steps",
      viewBox: `0 0 ${width} ${height}`,
      role: "img",
      "aria-label": `Range over all iterations: ${track.range}`,
      click,
    },
    finite.length > 0 && [
      element("path", {
        class: "band",
        d: `M${line(finite, (s) => s.high)}L${line([...finite].reverse(), (s) => s.low)}z`,
      }),
      element("path", {
        class: "mean",
        d: `M${line(
          finite.filter((s) => s.mean || s === finite[0]),
          mean,
        )}`,
      }),
      note(left - 6, top + 4, "end", figure(high)),
      note(left - 6, bottom + 2, "end", figure(low)),
    ],
    track.samples.filter((sample) => sample.nonfinite).map((sample) => upright(sample, "nonfinite")),
    now && upright(now, "cursor"),
    note(left, height - 5, "start", track.samples[0].iteration.join(",")),
    note((left + right) / 2, height - 5, "middle", `${track.count.toLocaleString("en")} iterations`),
    note(right, height - 5, "end", track.samples.at(-1).iteration.join(",")),
  );
}
