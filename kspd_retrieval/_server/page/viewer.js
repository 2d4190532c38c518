// Shows the photograph, and lets one pointer draw a box on it in any direction. Two fingers or the wheel zoom.

const MOST_ZOOM = 8;
const LEAST_DRAG = 12;  // In pixels of the screen.
const pointers = new Map();
let picture = null;
let box = null;  // Left, top, right and bottom, as fractions of the picture's sides.
let view = { zoom: 1, x: 0.5, y: 0.5 };  // x and y are the fractions that lie in the middle.
let dragStart = null;

const clamp = (value, low, high) => Math.min(high, Math.max(low, value));

function place(target, [left, top, right, bottom]) {
  const [x, y, width, height] = [left, top, right - left, bottom - top].map((share) => `${100 * share}%`);
  Object.assign(target.style, { left: x, top: y, width, height });
}

function layOut() {
  const { clientWidth, clientHeight } = $("viewer");
  if (!picture || !clientWidth) return;
  const scale = view.zoom * Math.min(clientWidth / picture.width, clientHeight / picture.height);
  const [width, height] = [scale * picture.width, scale * picture.height];
  const inside = (share, seen) => (seen >= 1 ? 0.5 : clamp(share, seen / 2, 1 - seen / 2));
  view = { zoom: view.zoom, x: inside(view.x, clientWidth / width), y: inside(view.y, clientHeight / height) };
  const [left, top] = [clientWidth / 2 - view.x * width, clientHeight / 2 - view.y * height];
  Object.assign($("stage").style, { left: `${left}px`, top: `${top}px`, width: `${width}px`, height: `${height}px` });
}

function fractionsAt({ x, y }) {
  const stage = $("stage").getBoundingClientRect();
  return [(x - stage.x) / stage.width, (y - stage.y) / stage.height];
}

/** Zooms, and moves what was at the point `from` of the screen to the point `to`. */
function zoomBy(factor, from, to = from) {
  const before = from && fractionsAt(from);
  view.zoom = clamp(view.zoom * factor, 1, MOST_ZOOM);
  layOut();
  if (!from) return;
  const after = fractionsAt(to);
  view.x += before[0] - after[0];
  view.y += before[1] - after[1];
  layOut();
}

function drawBox(shown) {
  $("box").hidden = !shown;
  if (shown) place($("box"), shown);
}

function setBox(next) {
  box = next;
  drawBox(box);
  $("toggle-box").textContent = box ? "Whole picture" : "Box";
  $("box-help").hidden = Boolean(box);
}

function changeBox(next) {
  setBox(next);
  document.dispatchEvent(new Event("boxchange"));
}

const boxInPixels = () => box?.map((share, side) => Math.round(share * (side % 2 ? picture.height : picture.width)));

function showPicture(canvas) {
  picture = canvas;
  $("invitation").hidden = Boolean(picture);
  $("viewer").hidden = $("tools").hidden = !picture;
  setBox(null);
  if (!picture) return;
  Object.assign($("photo"), { width: picture.width, height: picture.height }).getContext("2d").drawImage(picture, 0, 0);
  view.zoom = 1;
  layOut();
}

/** Draws what keypoints found in the part that was `sent`, or clears it. */
function showSighting(sighting, sent) {
  $("sighting").style.display = sighting ? "" : "none";
  if (!sighting) return;
  place($("sighting"), box ?? [0, 0, 1, 1]);
  $("sighting").setAttribute("viewBox", `0 0 ${sent.width} ${sent.height}`);
  $("outline").setAttribute("points", sighting.outline.join(" "));
  $("points").setAttribute("d", sighting.points.map((point) => `M${point}h0`).join(""));
}

/** Returns the box from the start of the drag to the pointer, or null if that is too small to be meant. */
function dragged(event) {
  const [[x0, y0], [x1, y1]] = [dragStart, event].map((point) => fractionsAt(point).map((share) => clamp(share, 0, 1)));
  const [across, down] = [Math.abs(x1 - x0), Math.abs(y1 - y0)];
  const onScreen = Math.min(across * $("stage").offsetWidth, down * $("stage").offsetHeight);
  if (onScreen < LEAST_DRAG || Math.min(across * picture.width, down * picture.height) < 2) return null;
  return [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];
}

function pinch() {
  const [a, b] = pointers.values();
  return { x: (a.x + b.x) / 2, y: (a.y + b.y) / 2, distance: Math.max(1, Math.hypot(a.x - b.x, a.y - b.y)) };
}

$("viewer").onpointerdown = (event) => {
  if (event.button) return;
  $("viewer").setPointerCapture(event.pointerId);
  pointers.set(event.pointerId, { x: event.x, y: event.y });
  dragStart = pointers.size === 1 ? pointers.get(event.pointerId) : null;
  drawBox(box);
};
$("viewer").onpointermove = (event) => {
  if (!pointers.has(event.pointerId)) return;
  const before = pointers.size === 2 && pinch();
  pointers.set(event.pointerId, { x: event.x, y: event.y });
  if (before) zoomBy(pinch().distance / before.distance, before, pinch());
  else if (dragStart) drawBox(dragged(event) ?? box);
};
$("viewer").onpointerup = $("viewer").onpointercancel = (event) => {
  pointers.delete(event.pointerId);
  const next = dragStart && event.type === "pointerup" && dragged(event);
  dragStart = null;
  if (next) changeBox(next);
  else drawBox(box);
};
// Otherwise Chromium takes a quick drag for a fling, and spends the next tap on stopping it.
$("viewer").addEventListener("touchmove", (event) => event.preventDefault(), { passive: false });
$("viewer").addEventListener("wheel", (event) => {
  event.preventDefault();
  zoomBy(Math.exp(-event.deltaY / 400), event);
}, { passive: false });
$("zoom-in").onclick = () => zoomBy(1.5);
$("zoom-out").onclick = () => zoomBy(1 / 1.5);
new ResizeObserver(layOut).observe($("viewer"));

$("toggle-box").onclick = () => {
  changeBox(box ? null : [0.2, 0.2, 0.8, 0.8]);
  if (box) $("box").focus({ preventScroll: true });
};
$("box").onkeydown = (event) => {
  const [axis, step] = { ArrowLeft: [0, -0.04], ArrowRight: [0, 0.04], ArrowUp: [1, -0.04], ArrowDown: [1, 0.04] }[event.key] ?? [];
  if (!step) return;
  event.preventDefault();
  const next = [...box];
  const shift = event.shiftKey ? 0 : clamp(step, -box[axis], 1 - box[axis + 2]);
  next[axis] += shift;
  next[axis + 2] = event.shiftKey ? clamp(box[axis + 2] + step, box[axis] + 0.08, 1) : box[axis + 2] + shift;
  changeBox(next);
};
