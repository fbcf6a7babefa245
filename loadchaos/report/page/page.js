"use strict";
{
  const root = document.documentElement;
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  const setTheme = (dark) => {
    root.dataset.theme = dark ? "dark" : "light";
    dispatchEvent(new Event("themechange"));
  };
  prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
  document.getElementById("theme").addEventListener("click", () => {
    setTheme(root.dataset.theme ? root.dataset.theme === "light" : !prefersDark.matches);
  });

  // A link to a finding opens it.
  const reveal = (hash) => document.getElementById(hash.slice(1))?.closest("details")?.setAttribute("open", "");
  addEventListener("hashchange", () => reveal(location.hash));
  reveal(location.hash);

  // A long timeline starts at the request that showed the finding, or else at its end, next to the moment.
  // A long text starts at its marked part.
  const scrollToEvidence = ({ target }) => {
    target.querySelectorAll("pre mark").forEach((mark) => (mark.parentNode.scrollTop = mark.offsetTop - 160));
    const rows = target.matches(".finding[open]") && target.querySelector(".rows");
    if (rows) rows.scrollTop = (rows.querySelector(".culprit")?.offsetTop ?? rows.scrollHeight) - rows.clientHeight / 2;
  };
  document.addEventListener("toggle", scrollToEvidence, true);
  document.querySelectorAll(".finding[open]").forEach((target) => scrollToEvidence({ target }));

  // Paper cannot be clicked, so what is closed is opened while the page is printed. One example of each finding is enough.
  addEventListener("beforeprint", () => {
    const closed = document.querySelectorAll("details:not([open], .raw, .example)");
    closed.forEach((details) => (details.open = true));
    addEventListener("afterprint", () => closed.forEach((details) => (details.open = false)), { once: true });
  });

  const copy = async (button) => {
    const listing = button.previousElementSibling;
    try {
      await navigator.clipboard.writeText(listing.textContent);
      button.textContent = "Copied";
    } catch {
      // A page served over plain HTTP has no clipboard API.
      getSelection().selectAllChildren(listing);
      button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 3000);
  };

  addEventListener("click", ({ target }) => {
    if (target.matches("button.copy")) copy(target);
    if (target.matches("a[href^='#']")) reveal(target.hash);
  });
}
