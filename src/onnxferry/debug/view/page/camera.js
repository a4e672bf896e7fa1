// Pan and zoom.

const camera = { x: 0, y: 0, scale: 1 };
const canvas = byId("canvas");
// Whether the pointer moved while it was down, so that letting go is no click.
let dragged = false;

function aim(changes) {
  Object.assign(camera, changes);
  byId("world").setAttribute("transform", `translate(${camera.x} ${camera.y}) scale(${camera.scale})`);
}

function zoom(factor, x = canvas.clientWidth / 2, y = canvas.clientHeight / 2) {
  const scale = Math.min(4, Math.max(Math.min(0.02, camera.scale), camera.scale * factor));
  const ratio = scale / camera.scale;
  aim({ scale, x: x - (x - camera.x) * ratio, y: y - (y - camera.y) * ratio });
}

// Shows the whole drawing. If it must be legible and is too large for that, it shows where the drawing begins.
function fit(mustBeLegible) {
  const { width, height } = root.frame;
  const { clientWidth, clientHeight } = canvas;
  const across = (clientWidth - 16) / width;
  const whole = Math.max(Math.min(across, (clientHeight - 24) / height, 1.15), 1e-4);
  const scale = mustBeLegible && whole < 0.85 ? Math.min(1, Math.max(across, 0.75)) : whole;
  const first = inReadingOrder(root)[0];
  const spare = clientWidth - width * scale;
  const onFirst = first ? clientWidth / 2 - (first.left + shown(first).width / 2) * scale : 0;
  aim({
    scale,
    x: spare >= 0 ? spare / 2 : Math.max(spare, Math.min(0, onFirst)),
    y: Math.max(12, (clientHeight - height * scale) / 2),
  });
}

// Brings a box into sight, unless it is there.
function centre(box) {
  const [x, y] = cornerOf(box);
  const { width, height } = shown(box);
  const { clientWidth, clientHeight } = canvas;
  const inSight = (start, size, room) => start > 0 && start + size * camera.scale < room;
  const isLegible = camera.scale >= 0.7;
  const [left, top] = [camera.x + x * camera.scale, camera.y + y * camera.scale];
  if (isLegible && inSight(left, width, clientWidth) && inSight(top, height, clientHeight)) return;
  const scale = isLegible ? camera.scale : 0.85;
  const middle = (size, room) => Math.min(size * scale, room - 80) / 2;
  aim({
    scale,
    x: clientWidth / 2 - x * scale - middle(width, clientWidth),
    y: clientHeight / 2 - y * scale - middle(height, clientHeight),
  });
}

canvas.addEventListener(
  "wheel",
  (event) => {
    event.preventDefault();
    const unit = event.deltaMode ? 30 : 1;
    const area = canvas.getBoundingClientRect();
    const [across, down] = event.shiftKey ? [event.deltaX || event.deltaY, 0] : [event.deltaX, event.deltaY];
    if (event.ctrlKey || event.metaKey) {
      zoom(
        Math.exp(-Math.max(-30, Math.min(30, event.deltaY * unit)) / 120),
        event.clientX - area.left,
        event.clientY - area.top,
      );
    } else aim({ x: camera.x - across * unit, y: camera.y - down * unit });
  },
  { passive: false },
);

let grip = null;
canvas.addEventListener("pointerdown", (event) => {
  if (event.button || !event.isPrimary) return;
  grip = { x: event.clientX, y: event.clientY, from: { ...camera } };
  dragged = false;
});
addEventListener("pointermove", (event) => {
  if (!grip || !event.isPrimary) return;
  const [across, down] = [event.clientX - grip.x, event.clientY - grip.y];
  dragged ||= Math.hypot(across, down) > 4;
  canvas.classList.toggle("dragging", dragged);
  if (dragged) aim({ x: grip.from.x + across, y: grip.from.y + down });
});
for (const name of ["pointerup", "pointercancel"]) {
  addEventListener(name, () => {
    grip = null;
    canvas.classList.remove("dragging");
  });
}
