// Appended to a page: uses it as a reader would, and leaves what it saw in the outer page as JSON.
{
  const seen = { errors };
  const find = (selector) => document.querySelector(selector);
  const tip = () => (find("#tip").hidden ? "" : find("#tip").textContent);
  const point = (selector, type, x, y) => {
    const box = find(selector).getBoundingClientRect();
    const at = { clientX: box.left + x * box.width, clientY: box.top + y * box.height, pointerType: "touch" };
    find(selector).dispatchEvent(new PointerEvent(type, at));
    return tip();
  };
  const tap = (selector, x, y) => ["pointerdown", "pointerup"].forEach((type) => point(selector, type, x, y));
  const press = (key) => find(".map").dispatchEvent(new KeyboardEvent("keydown", { key }));
  /** The frames in the dialog, which it closes. */
  const opened = () => {
    const frames = [...document.querySelectorAll("dialog[open] li")].map((frame) => frame.textContent);
    find("dialog").close();
    return frames;
  };
  try {
    seen.text = document.body.innerText;
    /* steps */
  } catch (error) {
    errors.push(String(error));
  }
  seen.width = document.documentElement.scrollWidth;
  seen.injected = "injected" in window || document.images.length > 0;

  const result = parent.document.createElement("script");
  result.type = "application/json";
  result.id = "seen";
  result.textContent = JSON.stringify(seen).replaceAll("<", "\\u003c");
  parent.document.body.append(result);
}
