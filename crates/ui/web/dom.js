// Making and updating elements. Strings only ever become text nodes and attribute values.

/** @typedef {Node | string | false | null} Child */

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} id */
export const field = (id) => /** @type {HTMLInputElement} */ (byId(id));

/**
 * @param {Element} parent
 * @param {...Child} children
 */
export function fill(parent, ...children) {
  parent.replaceChildren(...children.filter((child) => child !== false && child !== null));
}

/**
 * @param {string} name A tag with its classes, such as `span.count.bad`.
 * @param {...Child} children
 */
export function el(name, ...children) {
  const [tag = "", ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  fill(element, ...children);
  return element;
}

/**
 * @param {string} tag
 * @param {Record<string, string>} attributes
 * @param {...Child} children
 */
export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  fill(element, ...children);
  return element;
}

/**
 * Sets an element's text, and hides it if there is none.
 * @param {string} id
 * @param {string} text
 */
export function say(id, text) {
  const element = byId(id);
  element.hidden = text === "";
  if (element.textContent !== text) element.textContent = text;
}

/** @type {WeakMap<Element, {key: string, json: string}>} */
const painted = new WeakMap();

/**
 * Makes the children of `parent` show `items`. An item keeps its element, so that focus and clicks survive.
 * @template Item
 * @template {Element} E
 * @param {Element} parent
 * @param {Item[]} items
 * @param {(item: Item) => string} keyOf
 * @param {() => E} create
 * @param {(element: E, item: Item) => void} paint Called only for an item that is new or has changed.
 */
export function sync(parent, items, keyOf, create, paint) {
  const wanted = new Set(items.map(keyOf));
  /** @type {Map<string, E>} */
  const kept = new Map();
  for (const child of [...parent.children]) {
    const key = painted.get(child)?.key;
    if (key !== undefined && wanted.has(key)) kept.set(key, /** @type {E} */ (child));
    else child.remove();
  }
  const focused = document.activeElement;
  let next = parent.firstElementChild;
  for (const item of items) {
    const [key, json] = [keyOf(item), JSON.stringify(item)];
    const element = kept.get(key) ?? create();
    if (painted.get(element)?.json !== json) paint(element, item);
    painted.set(element, { key, json });
    if (element === next) next = next.nextElementSibling;
    else parent.insertBefore(element, next);
  }
  if ((focused instanceof HTMLElement || focused instanceof SVGElement) && focused !== document.activeElement)
    focused.focus({ preventScroll: true });
}

/**
 * Makes the children of `list` one stop for Tab, and lets the arrow keys move among them.
 * @param {HTMLElement} list
 */
export function walkByArrows(list) {
  const children = () => /** @type {HTMLElement[]} */ ([...list.children]);
  const keepOneStop = () => {
    const all = children();
    const stop =
      all.find((child) => child === document.activeElement) ?? all.find((child) => child.tabIndex === 0);
    for (const child of all) child.tabIndex = child === (stop ?? all[0]) ? 0 : -1;
  };
  new MutationObserver(keepOneStop).observe(list, { childList: true });
  list.addEventListener("focusin", keepOneStop);
  list.addEventListener("keydown", (event) => {
    const all = children();
    const at = all.indexOf(/** @type {HTMLElement} */ (event.target));
    const to = { ArrowUp: at - 1, ArrowDown: at + 1, Home: 0, End: all.length - 1 }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    all[to]?.focus();
  });
}

/**
 * Lets an element that is no button be used like one.
 * @param {HTMLElement | SVGElement} element
 * @param {() => void} action
 */
export function onActivate(element, action) {
  element.onclick = action;
  element.onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    action();
  };
}
