// Pans and zooms the page's diagram. Its frame scrolls, which gives the wheel, one finger and the arrow keys their
// usual meaning. The sizes are kept on the root element, where an update of the page does not reach them.

// The smallest text has 11 pixels, and a diagram opens with at least 10.
const LEGIBLE = 0.92;
const LARGEST = 3;
const STEP = 1.25;
const DRAG_PIXELS = 4;

const root = document.documentElement.style;
const frame = () => document.getElementById("figure");
const picture = () => frame().querySelector("svg");
const actual = () => picture().viewBox.baseVal;
const middle = (box) => ({ x: box.left + box.width / 2, y: box.top + box.height / 2 });
const isInFrame = (event) => Boolean(event.target.closest?.("#figure"));

let scale = 1;
// Once the reader has moved the diagram, it no longer follows the active state.
let isMoved = false;
let shown = {};

function fitting() {
  // A frame that loses its scroll bars has more room.
  return Math.min((frame().offsetWidth - 1) / actual().width, (frame().offsetHeight - 1) / actual().height);
}

function resize(wanted) {
  scale = wanted;
  root.setProperty("--diagram-width", `${actual().width * scale}px`);
}

// The part of the diagram that is at `point` stays there.
function zoom(wanted, point = middle(frame().getBoundingClientRect())) {
  const before = picture().getBoundingClientRect();
  resize(Math.min(Math.max(wanted, Math.min(fitting(), LEGIBLE / 2)), LARGEST));
  const after = picture().getBoundingClientRect();
  const growth = after.width / before.width;
  frame().scrollBy(after.left + (point.x - before.left) * growth - point.x, after.top + (point.y - before.top) * growth - point.y);
  isMoved = true;
}

function subjects() {
  const active = frame().querySelectorAll(".state.active:not(.compound, .parallel)");
  const states = [...frame().querySelectorAll(".state:not(.compound, .parallel)")];
  return active.length ? [...active] : [states.find((each) => each.dataset.state === frame().dataset.focus) ?? states[0] ?? picture()];
}

function centre(state) {
  const [target, view] = [state, frame()].map((each) => middle(each.getBoundingClientRect()));
  frame().scrollBy(target.x - view.x, target.y - view.y);
}

function isInView(state) {
  const [box, view] = [state, frame()].map((each) => each.getBoundingClientRect());
  return box.left >= view.left && box.right <= view.right && box.top >= view.top && box.bottom <= view.bottom;
}

function open() {
  // The frame keeps one height, so that zooming moves nothing else on the page.
  root.setProperty("--figure-height", `${actual().height + 16}px`);
  resize(Math.min(Math.max(fitting(), LEGIBLE), 1));
  centre(subjects()[0]);
  isMoved = false;
}

// An update may bring another active state, and a choice of step may even bring another version's diagram.
function follow() {
  if (!frame()) return;
  const before = shown;
  const active = [...frame().querySelectorAll(".state.active")].map((each) => each.dataset.state).join();
  shown = { frame: frame(), size: picture().getAttribute("viewBox"), active, address: location.href };
  if (shown.frame !== before.frame || shown.size !== before.size) open();
  else if (active !== before.active && (!isMoved || shown.address !== before.address) && !subjects().some(isInView)) centre(subjects()[0]);
}

const COMMANDS = new Map([
  ["+", () => zoom(scale * STEP)],
  ["=", () => zoom(scale * STEP)],
  ["-", () => zoom(scale / STEP)],
  ["f", () => zoom(Math.min(fitting(), 1))],
  ["0", open],
]);

document.addEventListener("keydown", (event) => {
  if (!isInFrame(event) || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key.startsWith("Arrow")) isMoved = true;
  if (!COMMANDS.has(event.key)) return;
  event.preventDefault();
  COMMANDS.get(event.key)();
});

// A touchpad reports a pinch as the wheel with Ctrl.
document.addEventListener("wheel", (event) => {
  if (!isInFrame(event)) return;
  isMoved = true;
  if (!(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  zoom(scale * Math.min(Math.max(Math.exp(-event.deltaY / 100), 1 / STEP), STEP), { x: event.clientX, y: event.clientY });
}, { passive: false });

let drag = null;
let wasDragged = false;

document.addEventListener("pointerdown", (event) => {
  const isGrabbed = isInFrame(event) && event.pointerType === "mouse" && event.button === 0;
  // The scroll bars belong to the frame, and move it by themselves.
  const isOnBar = event.target === frame() && (event.offsetX >= frame().clientWidth || event.offsetY >= frame().clientHeight);
  drag = isGrabbed && !isOnBar ? { x: event.clientX, y: event.clientY, left: frame().scrollLeft, top: frame().scrollTop } : null;
  isMoved ||= isOnBar;
  wasDragged = false;
});

document.addEventListener("pointermove", (event) => {
  if (!drag || event.buttons !== 1) return;
  const [x, y] = [event.clientX - drag.x, event.clientY - drag.y];
  wasDragged ||= Math.hypot(x, y) > DRAG_PIXELS;
  if (!wasDragged) return;
  frame().scrollTo(drag.left - x, drag.top - y);
  isMoved = true;
});

document.addEventListener("dragstart", (event) => isInFrame(event) && event.preventDefault());

document.addEventListener("click", (event) => {
  // A drag that ends on a state does not follow its link.
  if (wasDragged && isInFrame(event)) event.preventDefault();
  wasDragged = false;
  COMMANDS.get(event.target.closest(".zoom button")?.dataset.key)?.();
});

let pinch = null;

function fingers({ touches: [one, other] }) {
  const point = { x: (one.clientX + other.clientX) / 2, y: (one.clientY + other.clientY) / 2 };
  return { point, distance: Math.hypot(one.clientX - other.clientX, one.clientY - other.clientY) || 1 };
}

document.addEventListener("touchstart", (event) => {
  pinch = isInFrame(event) && event.touches.length === 2 ? fingers(event) : null;
});

document.addEventListener("touchmove", (event) => {
  isMoved ||= isInFrame(event);
  if (!pinch || event.touches.length !== 2) return;
  if (event.cancelable) event.preventDefault();
  const before = pinch;
  pinch = fingers(event);
  zoom((scale * pinch.distance) / before.distance, before.point);
  frame().scrollBy(before.point.x - pinch.point.x, before.point.y - pinch.point.y);
}, { passive: false });

new MutationObserver(follow).observe(document.body, { subtree: true, childList: true, attributes: true });
follow();
