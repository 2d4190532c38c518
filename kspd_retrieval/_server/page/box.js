// Lets the user draw a box on the photograph, to search for one part of it.
// A box is { left, top, right, bottom }, as fractions of the picture's width and height.

const SMALLEST_BOX = 0.04;
const BOX_STEP = 0.04;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
let box = null;
let drag = null;  // During a drag: the point where it started, and the box from before it.

function clamp(value, low, high) {
  return Math.min(high, Math.max(low, value));
}

function showBox(next) {
  box = next;
  $("box").hidden = !box;
  $("frame").classList.toggle("boxed", Boolean(box));
  $("toggle-box").textContent = box ? "Use the whole picture" : "Draw a box";
  $("box-help").textContent = box
    ? "Drag to draw a new box. The arrow keys move the box. With Shift, they resize it."
    : "Drag across the picture to search for one part of it.";
  if (!box) return;
  const sides = [box.top, 1 - box.right, 1 - box.bottom, box.left];
  $("box").style.inset = sides.map((share) => `${100 * share}%`).join(" ");
}

/** Shows the box, and starts a search with it. */
function chooseBox(next) {
  showBox(next);
  document.dispatchEvent(new Event("boxchange"));
}

/** Returns the box as the server takes it, "LEFT,TOP,RIGHT,BOTTOM", or null if there is none. */
function boxInPixels() {
  if (!box) return null;
  const { naturalWidth: width, naturalHeight: height } = $("photo");
  const sides = [box.left * width, box.top * height, box.right * width, box.bottom * height];
  return sides.map(Math.round).join(",");
}

/** Returns the pointer's position, as fractions of the picture. */
function pointOf(event) {
  const { x, y, width, height } = $("photo").getBoundingClientRect();
  return {
    x: clamp((event.clientX - x) / width, 0, 1),
    y: clamp((event.clientY - y) / height, 0, 1),
  };
}

$("frame").onpointerdown = (event) => {
  if (event.button !== 0) return;
  drag = { start: pointOf(event), before: box };
  $("frame").setPointerCapture(event.pointerId);
};

$("frame").onpointermove = (event) => {
  if (!drag) return;
  const { start } = drag;
  const end = pointOf(event);
  const left = Math.min(start.x, end.x);
  const right = Math.max(start.x, end.x);
  const top = Math.min(start.y, end.y);
  const bottom = Math.max(start.y, end.y);
  const isLargeEnough = Math.min(right - left, bottom - top) >= SMALLEST_BOX;
  showBox(isLargeEnough ? { left, top, right, bottom } : drag.before);
};

$("frame").onpointerup = () => {
  if (drag && box !== drag.before) chooseBox(box);
  drag = null;
};

// The browser cancels a drag when it turns out that the finger is scrolling the page.
$("frame").onpointercancel = () => {
  if (drag) showBox(drag.before);
  drag = null;
};

$("toggle-box").onclick = () => {
  chooseBox(box ? null : { left: 0.2, top: 0.2, right: 0.8, bottom: 0.8 });
  if (box) $("box").focus();
};

$("box").onkeydown = (event) => {
  if (!(event.key in ARROWS)) return;
  event.preventDefault();
  const { left, top, right, bottom } = box;
  const [x, y] = ARROWS[event.key].map((direction) => direction * BOX_STEP);
  if (event.shiftKey) {
    showBox({
      left,
      top,
      right: clamp(right + x, left + SMALLEST_BOX, 1),
      bottom: clamp(bottom + y, top + SMALLEST_BOX, 1),
    });
  } else {
    const across = clamp(x, -left, 1 - right);
    const down = clamp(y, -top, 1 - bottom);
    showBox({ left: left + across, top: top + down, right: right + across, bottom: bottom + down });
  }
};

$("box").onkeyup = (event) => {
  if (event.key in ARROWS) chooseBox(box);
};
