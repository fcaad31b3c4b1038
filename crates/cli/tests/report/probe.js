// Appended to a report: uses the map as a reader would, and leaves what it saw in the page as JSON.
{
  const canvas = document.getElementById("map");
  const box = canvas.getBoundingClientRect();
  const point = (type, x, y) => {
    const at = { clientX: box.left + x * box.width, clientY: box.top + y * box.height };
    canvas.dispatchEvent(new PointerEvent(type, at));
    return document.getElementById("tip").textContent;
  };
  const seen = { errors, text: document.body.innerText };
  seen.whole = point("pointermove", 0.9, 0.4);
  point("pointerdown", 0.2, 0.8);
  point("pointerup", 0.8, 0.9);
  seen.zoomed = point("pointermove", 0.9, 0.4);
  document.getElementById("reset").click();
  seen.reset = point("pointermove", 0.9, 0.4);
  seen.injected = "injected" in window || document.images.length > 0;

  const result = document.createElement("script");
  result.type = "application/json";
  result.id = "seen";
  result.textContent = JSON.stringify(seen).replaceAll("<", "\\u003c");
  document.body.append(result);
}
