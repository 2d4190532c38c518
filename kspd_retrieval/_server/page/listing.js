// A list that grows by pages, and that keeps its length, its scroll position and the focus when it is refreshed.

const PAGE = 48;

class Listing {
  /**
   * `fetch(after, signal)` resolves to a page's `items`, and to the `next` page's `after` or null. `build` returns an
   * item's element, and `empty` the text for no items.
   */
  constructor(host, className, { fetch, build, empty, shown = () => {} }) {
    Object.assign(this, { fetch, build, empty, shown, items: [], nodes: new Map(), pages: 1, latest: onlyTheLatest() });
    this.list = element("ul", { className });
    this.state = element("p", { className: "state", ariaLive: "polite" });
    this.more = button("Show more", () => this.load(this.pages + 1), "repeats");
    this.retry = button("Try again", () => this.load());
    this.more.hidden = this.retry.hidden = true;
    host.append(this.list, this.state, this.more, this.retry);
  }

  restart() {
    this.list.replaceChildren();
    this.items = [];
    this.more.hidden = true;
    return this.load(1);
  }

  async load(pages = this.pages) {
    const signal = this.latest();
    const items = [];
    let next;
    this.retry.hidden = true;
    if (!this.items.length) setState(this.state, "Loading…", true);
    try {
      for (let page = 0; page < pages && next !== null; page++) {
        const found = await this.fetch(next, signal);
        items.push(...found.items);
        next = found.next;
      }
    } catch (error) {
      if (signal.aborted) return;
      setState(this.state, error.message);
      this.retry.hidden = false;
      return;
    }
    if (signal.aborted) return;
    Object.assign(this, { items, pages });
    this.more.hidden = next === null;
    setState(this.state, items.length ? "" : this.empty());
    this.reconcile();
    this.shown();
  }

  reconcile() {
    const focused = [...this.list.children].findIndex((node) => node.contains(document.activeElement));
    const keys = this.items.map((item) => JSON.stringify(item));
    const nodes = new Map(keys.map((key, i) => [key, this.nodes.get(key) ?? this.build(this.items[i])]));
    for (const [key, node] of this.nodes) {
      if (!nodes.has(key)) node.remove();
    }
    [...nodes.values()].forEach((node, i) => this.list.children[i] === node || this.list.insertBefore(node, this.list.children[i] ?? null));
    this.nodes = nodes;
    if (focused >= 0 && !this.list.contains(document.activeElement)) {
      this.list.children[Math.min(focused, nodes.size - 1)]?.querySelector("button")?.focus({ preventScroll: true });
    }
  }
}

/** Returns a `fetch` for a route that takes an offset, and gives its `total`. */
function byOffset(path, key, parameters = () => ({}), seen = () => {}) {
  return async (offset = 0, signal) => {
    const found = await get(`${path}?${new URLSearchParams({ ...parameters(), offset, limit: PAGE })}`, signal);
    seen(found);
    return { items: found[key], next: offset + PAGE < found.total ? offset + PAGE : null };
  };
}
