// Passes what the user does to Go. These listeners are in place before the first
// screen shows, so nothing done while the program starts is lost.

// Pressing a button ends an edit, whose result could move the button away before it is released.
addEventListener("pointerdown", (event) => event.button === 0 && event.target.closest?.("button, summary") && holdRendering(), { capture: true });
addEventListener("click", resumeRendering, { capture: true });
for (const type of ["pointerup", "pointercancel", "blur"]) {
  addEventListener(type, () => setTimeout(resumeRendering, 100)); // No click may follow.
}

/**
 * What the first click of a double click was on. The second must not press what has appeared there since, nor a button again.
 * @type {Element | null}
 */
let firstClicked = null;

for (const type of ["click", "input", "change", "keydown", "scroll"]) {
  addEventListener(type, (event) => {
    const element = event.target.closest?.(`[data-on-${type}]`);
    if (type === "click" && event.detail === 1) firstClicked = element;
    if (!element) return;
    if (type === "click" && event.detail > 1 && (element !== firstClicked || element.matches(".button"))) return;
    if (type === "keydown") {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      if (event.key === "Enter" && (event.shiftKey || event.isComposing)) return;
      if (!element.dataset.keys?.split(" ").includes(event.key)) return;
      event.preventDefault();
    }
    host.deliver({
      type: "action",
      action: JSON.stringify({
        name: element.getAttribute(`data-on-${type}`),
        arg: element.dataset.arg,
        value: String(event.target.value ?? ""),
        checked: event.target.checked,
        key: event.key,
        scrollTop: type === "scroll" ? element.scrollTop : undefined,
      }),
    });
  }, { capture: true }); // Scroll events do not bubble.
}

addEventListener("click", (event) => {
  const button = event.target.closest?.("[data-pick]");
  if (button) document.getElementById(button.dataset.pick).click();
});

addEventListener("change", ({ target }) => {
  if (target.type !== "file") return;
  host.deliver({ type: "files", input: target.id, items: Array.from(target.files, (file) => ({ file })) });
  target.value = ""; // Choosing the same file again has to count as a change.
});

/** @param {DragEvent} event */
const carriesFiles = (event) => event.dataTransfer.types.includes("Files");

/** How many nested elements the pointer has entered while dragging files. */
let dragDepth = 0;

/** @param {number} depth */
function setDragDepth(depth) {
  dragDepth = Math.max(depth, 0);
  document.documentElement.classList.toggle("dragging", dragDepth > 0);
}

addEventListener("dragenter", (event) => carriesFiles(event) && setDragDepth(dragDepth + 1));
addEventListener("dragleave", (event) => carriesFiles(event) && setDragDepth(dragDepth - 1));
// A render may remove the element under the pointer, whose dragleave is then lost.
addEventListener("pointermove", () => dragDepth > 0 && setDragDepth(0));
addEventListener("dragover", (event) => {
  if (!carriesFiles(event)) return;
  event.preventDefault();
  event.dataTransfer.dropEffect = "copy";
});

addEventListener("drop", (event) => {
  if (!carriesFiles(event)) return;
  event.preventDefault();
  setDragDepth(0);
  // The items can be opened only during this event.
  const items = Array.from(event.dataTransfer.items).filter((item) => item.kind === "file").map((item) => {
    const entry = item.webkitGetAsEntry();
    if (!entry?.isDirectory) return { file: item.getAsFile() };
    // Chromium cannot list an entry for a page that was opened from disk.
    return location.protocol === "file:" && item.getAsFileSystemHandle ? { handle: item.getAsFileSystemHandle() } : { entry };
  });
  host.deliver({ type: "files", items });
});
