// Unpacks what is inlined in the page and starts the program.

/**
 * @param {Element} element holds gzipped bytes in base64
 * @param {string} [type]
 * @returns {Response}
 */
function unpack(element, type = "application/octet-stream") {
  const text = element.textContent;
  const bytes = Uint8Array.fromBase64?.(text) ?? Uint8Array.from(atob(text), (c) => c.charCodeAt(0));
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream, { headers: { "Content-Type": type } });
}

/**
 * Says why the page cannot work. Go is not there to render it.
 * @param {string} reason
 */
function showFatal(reason) {
  const message = document.createElement("p");
  message.className = "fatal";
  message.role = "alert";
  message.dataset.testid = "error";
  message.textContent = `depickle cannot run: ${reason.split("\n")[0]}. Reload the page. ` +
    "If that does not help, use a current Chrome, Edge or Firefox with WebAssembly allowed, or the command line.";
  document.querySelector("[data-testid=status]")?.setAttribute("data-state", "failed");
  document.getElementById("app").prepend(message);
}

addEventListener("DOMContentLoaded", async () => {
  const app = document.getElementById("app");
  const firstScreen = app.innerHTML;
  try {
    const modules = {
      program: await WebAssembly.compileStreaming(unpack(document.getElementById("program"), "application/wasm")),
      simd: await unpack(document.getElementById("simd")).arrayBuffer(),
    };
    // Only a worker made from a blob inherits the page's policy.
    const script = URL.createObjectURL(new Blob([document.getElementById("runtime").textContent], { type: "text/javascript" }));

    host.canPickFolder = Boolean(window.showDirectoryPicker);
    host.unpack = unpack;
    host.render = (/** @type {string} */ html) => morph(app, html);
    host.startWorker = (/** @type {string} */ name) => {
      const worker = new Worker(script, { name: "depickle" });
      worker.postMessage({ modules, host: { name, canPickFolder: host.canPickFolder } });
      return worker;
    };
    // The policy forbids the page to fetch even itself.
    host.source = () => {
      const copy = /** @type {Element} */ (document.documentElement.cloneNode(true));
      copy.querySelector("#app").innerHTML = firstScreen;
      copy.querySelector("title").textContent = "depickle";
      return `<!DOCTYPE html>\n${copy.outerHTML}\n`;
    };
    await runGo(modules, showFatal);
  } catch (error) {
    showFatal(String(error));
  }
});
