// Selecting and folding, by pointer and by keys.

const PAN_STEP = 80;
let selection = { box: root };

function showSelection() {
  const { box, wire } = selection;
  const panel = byId("panel");
  const focused = panel.contains(document.activeElement) && document.activeElement;
  highlight(
    box,
    new Set(
      wire
        ? [wire]
        : endsOf(box)
            .flat()
            .map((end) => end.wire),
    ),
  );
  panel.replaceChildren(element("div", {}, wire ? describeWire(wire) : describeBox(box)));
  // The keyboard goes on from where it was.
  const again = [...panel.querySelectorAll("[data-key]")].find((each) => each.dataset.key === focused.dataset?.key);
  if (focused) (again ?? panel).focus({ preventScroll: true });
}

function select(chosen) {
  selection = chosen;
  const loop = loopsAround(chosen.box ?? chosen.wire.producer?.parent).at(-1);
  const isNew = loops.includes(loop) && !loopsAround(time.loop).includes(loop);
  if (!(isNew && stepThrough(loop))) showSelection();
  byId("panel").scrollTop = 0;
}

function redraw() {
  draw();
  showSelection();
}

// The box's corner stays where it is on the screen, if that is in sight.
function toggle(box) {
  const [x, y] = cornerOf(box);
  box.open = !box.open;
  redraw();
  const [newX, newY] = cornerOf(box);
  aim({ x: camera.x + (x - newX) * camera.scale, y: camera.y + (y - newY) * camera.scale });
  if (camera.y + newY * camera.scale < 0 || camera.x + newX * camera.scale < 0) centre(box);
}

function reveal(box) {
  const folded = lineage(box.parent).filter((holder) => !holder.open);
  for (const holder of folded) holder.open = true;
  if (folded.length) draw();
  select({ box });
  centre(box);
}

function foldAll(open) {
  for (const box of boxes) if (box.sheet && box !== root) box.open = open;
  redraw();
  fit(true);
}

// The boxes in sight, from the top, each before those within it.
function inReadingOrder(holder) {
  const sorted = holder.children.toSorted((one, other) => one.top - other.top || one.left - other.left);
  return sorted.flatMap((box) => [box, ...(box.open ? inReadingOrder(box) : [])]);
}

function selectNext(by) {
  const order = inReadingOrder(root);
  const current = lineage(selection.box ?? selection.wire.producer).findLast((box) => drawn.boxes.has(box));
  const next = order[order.indexOf(current) + by];
  if (next) reveal(next);
}

function selectHolder() {
  const holder = (selection.box ?? selection.wire.producer)?.parent ?? root;
  if (holder === root) select({ box: root });
  else reveal(holder);
}

function toggleSelected() {
  const { box } = selection;
  if (box?.sheet && drawn.boxes.has(box)) toggle(box);
}

canvas.addEventListener("click", (event) => {
  if (dragged) return;
  const meaning = meanings.get(event.target) ?? { box: root };
  if (meaning.fold) toggle(meaning.fold);
  else if (event.detail === 2 && meaning.box === selection.box && meaning.box?.sheet && meaning.box !== root)
    toggle(meaning.box);
  else select(meaning);
});
byId("unfold-all").addEventListener("click", () => foldAll(true));
byId("fold-all").addEventListener("click", () => foldAll(false));
byId("zoom-in").addEventListener("click", () => zoom(1.3));
byId("zoom-out").addEventListener("click", () => zoom(1 / 1.3));
byId("fit").addEventListener("click", () => fit());

const darkPreferred = matchMedia("(prefers-color-scheme: dark)");
const setTheme = (isDark) => document.documentElement.classList.toggle("dark", isDark);
darkPreferred.addEventListener("change", () => setTheme(darkPreferred.matches));
byId("theme").addEventListener("click", () => setTheme());
setTheme(darkPreferred.matches);

addEventListener("keydown", (event) => {
  if (event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  // Buttons and the panel have their own use for these.
  if (event.target.matches("button") && ["Enter", " "].includes(event.key)) return;
  if (byId("panel").contains(event.target) && !event.shiftKey && ["ArrowUp", "ArrowDown"].includes(event.key)) return;
  const pan = (across, down) => aim({ x: camera.x - across * PAN_STEP, y: camera.y - down * PAN_STEP });
  const sideways = (by) => (time.loop && !event.shiftKey ? step(by) : pan(by, 0));
  const action = {
    "/": () => byId("search").select(),
    "+": () => zoom(1.3),
    "-": () => zoom(1 / 1.3),
    f: () => fit(),
    j: () => selectNext(1),
    k: () => selectNext(-1),
    u: selectHolder,
    i: () => byId("iteration").select(),
    p: () => byId("panel").focus(),
    Enter: toggleSelected,
    " ": toggleSelected,
    Escape: () => {
      canvas.focus();
      select({ box: root });
    },
    ArrowLeft: () => sideways(-1),
    ArrowRight: () => sideways(1),
    ArrowUp: () => pan(0, -1),
    ArrowDown: () => pan(0, 1),
  }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
});
