// Where everything on a sheet goes, given which of its boxes are unfolded. geometry.py does the same for pictures.

const CLOSEST = 12;

function shown(box) {
  return box.open ? box.frame : box;
}

// Moves each spot right by as much as those left of it need, so that what was in line stays in line.
function arrange(box) {
  const { spots, edges, rows } = box.sheet;
  const { spacing, margin } = data.sizes;
  for (const spot of spots) if (spot.box?.open) arrange(spot.box);
  const halves = spots.map((spot) => (spot.box ? shown(spot.box).width / 2 : 0));
  const columns = new Map();
  for (const at of [...spots.keys()].sort((one, other) => spots[one].x - spots[other].x)) {
    if (!columns.has(spots[at].x)) columns.set(spots[at].x, []);
    columns.get(spots[at].x).push(at);
  }
  const xs = Array(spots.length);
  const rights = Array(rows).fill(-Infinity);
  const nearest = (at) => rights[spots[at].row] + spacing - 2 + halves[at];
  let shift = 0;
  for (const [x, column] of columns) {
    for (const at of column) shift = Math.max(shift, nearest(at) - x);
    for (const at of column) {
      xs[at] = Math.max(x + shift, nearest(at));
      rights[spots[at].row] = xs[at] + halves[at];
    }
  }
  const heading = box.parent ? box.headingWidth : 0;
  const left = xs.reduce(
    (least, x, at) => Math.min(least, x - (spots[at].row ? halves[at] + margin : heading)),
    Infinity,
  );
  const frame = (box.frame = { width: heading, xs: xs.map((x) => x - left), tops: [], bottoms: [] });

  const heights = Array(rows).fill(0);
  const sideways = Array(rows).fill(0);
  heights[0] = box.parent ? data.sizes.heading : 0;
  for (const [at, spot] of spots.entries()) {
    frame.width = Math.max(frame.width, frame.xs[at] + halves[at] + margin);
    if (spot.box) heights[spot.row] = Math.max(heights[spot.row], shown(spot.box).height);
  }
  straighten(box, halves, heading);
  for (const edge of edges) {
    const track = trackOf(box, edge);
    for (let step = 1; step < track.length; step++) {
      const { row } = spots[edge.spots[step - 1]];
      sideways[row] = Math.max(sideways[row], Math.abs(track[step] - track[step - 1]));
    }
  }
  let y = 0;
  for (const [row, height] of heights.entries()) {
    frame.tops.push(y);
    frame.bottoms.push(y + height);
    y += height + (row === 0 ? 12 : row === rows - 2 ? 26 : 36) + Math.min(56, Math.floor(sideways[row] / 7));
  }
  frame.height = frame.tops[rows - 1];
  for (const [at, spot] of spots.entries()) {
    if (spot.box) Object.assign(spot.box, { left: frame.xs[at] - halves[at], top: frame.tops[spot.row] });
  }
}

// Moves ports and waypoints in line with the box, or the port of an unfolded one, at their edge's end.
function straighten(box, halves, heading) {
  const { spots, edges } = box.sheet;
  const { xs, width } = box.frame;
  const { margin } = data.sizes;
  const wanted = new Map();
  for (const edge of edges) {
    const track = trackOf(box, edge);
    const ends = [-1, 0].filter((end) => spots[edge.spots.at(end)].box);
    const end = ends.find((each) => spots[edge.spots.at(each)].box.open) ?? (ends.length === 1 ? ends[0] : null);
    if (end === null) continue;
    for (const at of edge.spots) if (!spots[at].box && !wanted.has(at)) wanted.set(at, track.at(end));
  }
  const rows = Array.from({ length: box.sheet.rows }, () => []);
  for (const at of [...xs.keys()].sort((one, other) => xs[one] - xs[other])) rows[spots[at].row].push(at);
  for (const [number, row] of rows.entries()) {
    // Once in each direction, so that a bundle of edges can move either way.
    for (const place of [...row.keys(), ...[...row.keys()].reverse()]) {
      const [before, at, after] = [row[place - 1], row[place], row[place + 1]];
      if (!wanted.has(at)) continue;
      const least = place ? xs[before] + halves[before] + CLOSEST : number ? margin : heading;
      const most = after === undefined ? width - margin : xs[after] - halves[after] - CLOSEST;
      xs[at] = Math.max(least, Math.min(most, wanted.get(at)));
    }
  }
}

// The edge's x in each row.
function trackOf(box, edge) {
  const track = edge.spots.map((at) => box.frame.xs[at]);
  for (const [end, at] of [0, track.length - 1].entries()) {
    const child = box.sheet.spots[edge.spots[at]].box;
    const port = edge.ports[end];
    track[at] += child?.open && port !== null ? child.frame.xs[port] - child.frame.width / 2 : edge.offsets[end];
  }
  return track;
}

// An SVG path, with its upper and its lower end. It bends only between rows, so it meets no box.
function pathOf(box, edge) {
  const { tops, bottoms } = box.frame;
  const spots = edge.spots.map((at) => box.sheet.spots[at]);
  const track = trackOf(box, edge);
  const start = tops[spots[0].row] + (spots[0].box ? shown(spots[0].box).height : 0);
  let path = `M${track[0]} ${start}`;
  for (let step = 1; step < spots.length; step++) {
    const [upper, lower] = [spots[step - 1], spots[step]];
    const leaves = bottoms[upper.row] + (upper.row ? data.sizes.drop : 0);
    const lands = tops[lower.row] - (step === spots.length - 1 ? 6 : 0);
    const middle = (leaves + lands) / 2;
    path += `V${leaves}C${track[step - 1]} ${middle} ${track[step]} ${middle} ${track[step]} ${lands}V${tops[lower.row]}`;
  }
  return { path, upper: [track[0], start], lower: [track.at(-1), tops[spots.at(-1).row]] };
}

// The upper left corner in the whole drawing.
function cornerOf(box) {
  return lineage(box)
    .slice(1)
    .reduce(([x, y], each) => [x + each.left, y + each.top], [0, 0]);
}
