// Where the user is, and all that they have chosen. It stands in the address, so that Back, Reload and links work.

const BLANK = {
  tab: "",
  namespace: "",
  /** A box whose connections alone are drawn. */
  focus: "",
  all: "",
  chatter: "",
  find: "",
  /** The selected box, or with `to` the selected line. */
  from: "",
  to: "",
  /** The UUID of the selected row. */
  flow: "",
  text: "",
  verdict: "",
  protocol: "",
  node: "",
  address: "",
};

/** @typedef {typeof BLANK} State */

export const state = { ...BLANK };

export function readAddress() {
  const hash = new URLSearchParams(location.hash.slice(1));
  Object.assign(state, Object.fromEntries(Object.keys(BLANK).map((key) => [key, hash.get(key) ?? ""])));
}

/** A link to this view. It never has the secret. */
export function link() {
  const hash = new URLSearchParams(Object.entries(state).filter(([, value]) => value));
  return new URL(`#${hash}`, location.href).href;
}

/**
 * Changes the state as a step that Back undoes.
 * @param {Partial<State>} change
 */
export function pushState(change) {
  Object.assign(state, change);
  if (link() !== location.href) history.pushState(null, "", link());
}

/** @param {Partial<State>} change */
export function replaceState(change) {
  Object.assign(state, change);
  history.replaceState(null, "", link());
}
