// Panning and zooming the map, by pointer and by keyboard.

import { byId } from "./dom.js";

/** Below this, names cannot be read. Only the user zooms out further. */
const READABLE = 0.85;
const [SMALLEST, LARGEST_FIT, LARGEST] = [0.05, 1.1, 2];
const MARGIN = 24;
const KEY_STEP = 80;
const ZOOM_STEP = 1.25;
/** A pointer that moved less than this has clicked. */
const DRAG_FROM = 4;

const [viewport, canvas] = [byId("viewport"), byId("canvas")];
const view = { x: 0, y: 0, scale: 1 };
let content = { width: 0, height: 0, anchor: [0, 0] };
/** Until the user moves the map, it follows the drawing and the window. */
let following = true;

/**
 * @param {number} value
 * @param {number} least
 * @param {number} most
 */
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

/** @param {Partial<typeof view>} change */
function move(change) {
  Object.assign(view, change);
  canvas.style.transform = `translate(${Math.round(view.x)}px, ${Math.round(view.y)}px) scale(${view.scale})`;
}

/**
 * Centres what fits, and else the anchor.
 * @param {number} smallest
 */
function fit(smallest) {
  const [width, height] = [viewport.clientWidth - 2 * MARGIN, viewport.clientHeight - 2 * MARGIN];
  const scale = clamp(
    Math.min(width / (content.width || 1), height / (content.height || 1)),
    smallest,
    LARGEST_FIT,
  );
  const offset = (/** @type {number} */ room, /** @type {number} */ size, anchor = 0) => {
    const spare = room - size * scale;
    return MARGIN + (spare >= 0 ? spare / 2 : clamp(room / 2 - anchor * scale, spare, 0));
  };
  const [anchorX, anchorY] = content.anchor;
  move({ x: offset(width, content.width, anchorX), y: offset(height, content.height, anchorY), scale });
}

function follow() {
  if (following) fit(READABLE);
}

function fitAll() {
  following = false;
  fit(SMALLEST);
}

/**
 * @param {number} x
 * @param {number} y
 */
function pan(x, y) {
  following = false;
  move({ x: view.x + x, y: view.y + y });
}

/** @param {number} factor */
function zoom(factor, x = viewport.clientWidth / 2, y = viewport.clientHeight / 2) {
  following = false;
  const scale = clamp(view.scale * factor, SMALLEST, LARGEST);
  const ratio = scale / view.scale;
  move({ x: x - (x - view.x) * ratio, y: y - (y - view.y) * ratio, scale });
}

/**
 * @param {typeof content} drawing `anchor` is the point to show if not all fits.
 * @param {boolean} isNew Whether it shows something else than before.
 */
export function frame(drawing, isNew) {
  content = drawing;
  following ||= isNew;
  follow();
}

new ResizeObserver(follow).observe(viewport);
byId("zoom-in").onclick = () => zoom(ZOOM_STEP);
byId("zoom-out").onclick = () => zoom(1 / ZOOM_STEP);
byId("zoom-fit").onclick = fitAll;

viewport.addEventListener("wheel", (event) => {
  event.preventDefault();
  const { left, top } = viewport.getBoundingClientRect();
  // A pinch on a touchpad comes as small steps with the Control key.
  zoom(
    Math.exp(-clamp(event.deltaY * (event.ctrlKey ? 5 : 1), -100, 100) / 500),
    event.x - left,
    event.y - top,
  );
});

/** @type {PointerEvent | undefined} */
let grip;
viewport.onpointerdown = (event) => {
  grip = event;
};
viewport.onpointermove = (event) => {
  if (event.buttons !== 1) grip = undefined;
  if (!grip) return;
  const [x, y] = [event.x - grip.x, event.y - grip.y];
  if (!viewport.hasPointerCapture(event.pointerId) && Math.hypot(x, y) < DRAG_FROM) return;
  viewport.setPointerCapture(event.pointerId);
  grip = event;
  pan(x, y);
};

/** @type {Record<string, () => void>} */
const KEYS = {
  ArrowLeft: () => pan(KEY_STEP, 0),
  ArrowRight: () => pan(-KEY_STEP, 0),
  ArrowUp: () => pan(0, KEY_STEP),
  ArrowDown: () => pan(0, -KEY_STEP),
  "+": () => zoom(ZOOM_STEP),
  "=": () => zoom(ZOOM_STEP),
  "-": () => zoom(1 / ZOOM_STEP),
  0: fitAll,
};
viewport.onkeydown = (event) => {
  const action = KEYS[event.key];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
};

// Tab may lead to a box that is out of sight.
viewport.addEventListener("focusin", ({ target }) => {
  if (!(target instanceof Element) || target === viewport || !target.matches(":focus-visible")) return;
  const [inner, outer] = [target.getBoundingClientRect(), viewport.getBoundingClientRect()];
  const x = clamp(0, outer.left + MARGIN - inner.left, outer.right - MARGIN - inner.right);
  const y = clamp(0, outer.top + MARGIN - inner.top, outer.bottom - MARGIN - inner.bottom);
  if (Math.hypot(x, y) > MARGIN) pan(x, y);
});
