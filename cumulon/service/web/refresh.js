// Renews the page in place. The reader keeps their place, their focus and any open question.
(() => {
  const SECONDS = 10;
  const switcher = document.getElementById("refreshes"), notice = document.getElementById("notice");
  const byId = (id) => document.getElementById(id);

  function show(next) {
    const old = byId("queue"), focused = document.activeElement;
    const job = focused.closest("article");
    // Jobs come and go above what is being read, and a job that ends moves to another list.
    const places = scrollY === 0 ? [] : [...old.querySelectorAll("article, h2")]
      .map((each) => ({ id: each.id, list: each.parentNode.id, box: each.getBoundingClientRect() }))
      .filter(({ box }) => box.bottom > 0);
    for (const open of old.querySelectorAll("details[open]"))
      next.querySelector(`#${open.id}`)?.setAttribute("open", "");
    const hadFocus = old.contains(focused);
    old.replaceWith(next);
    const place = places.find(({ id, list }) => byId(id)?.parentNode.id === list);
    if (place) scrollBy(0, byId(place.id).getBoundingClientRect().top - place.box.top);
    if (hadFocus) (byId(focused.id) ?? byId(`link-${job?.id}`))?.focus({ preventScroll: true });
  }

  async function refresh() {
    let text = "";
    try {
      // The address that was typed may hold a password, which `fetch` refuses.
      const answer = await fetch(location.origin + location.pathname, { signal: AbortSignal.timeout(30_000) });
      const page = new DOMParser().parseFromString(await answer.text(), "text/html");
      if (answer.status === 401) {
        switcher.checked = false;
        text = "Your token no longer works, so this page is out of date. Reload it to sign in.";
      } else if (!page.getElementById("queue")) {
        throw new Error(answer.statusText);
      } else if (getSelection().isCollapsed) {
        // Otherwise the reader may be copying a path.
        show(page.getElementById("queue"));
      }
    } catch {
      text = "The server does not answer, so this page is out of date.";
    }
    if (notice.textContent !== text) notice.textContent = text;
  }

  async function tick() {
    if (switcher.checked && !document.hidden) await refresh();
    setTimeout(tick, 1000 * SECONDS);
  }
  switcher.parentNode.hidden = false;
  setTimeout(tick, 1000 * SECONDS);
})();
