// Unpacks what is inlined in the page and starts the program.

/**
 * @param {string} text Ascii85, with "~" in place of "<"
 * @returns {Uint8Array}
 */
function fromAscii85(text) {
  const digits = new TextEncoder().encode(text + "uuuu"); // The last group may be short.
  const words = new DataView(new ArrayBuffer(Math.ceil(text.length / 5) * 4));
  for (let i = 0, at = 0; at < words.byteLength; at += 4) {
    let word = 0;
    for (const end = i + 5; i < end; i++) word = (word * 85 + (digits[i] === 126 ? 60 : digits[i]) - 33) | 0;
    words.setInt32(at, word);
  }
  return new Uint8Array(words.buffer, 0, Math.floor(text.length * 4 / 5));
}

/**
 * @param {Element} element holds what pack in assemble.go made
 * @param {string} [type]
 * @returns {Response}
 */
function unpack(element, type = "application/octet-stream") {
  const stream = new Response(fromAscii85(element.textContent)).body.pipeThrough(new DecompressionStream("gzip"));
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
    const sample = document.querySelector("[data-sample='nanogpt-run/ckpt.pt']");
    let rehearsal = sample && await unpack(sample).arrayBuffer();
    // Only a worker made from a blob inherits the page's policy.
    const script = URL.createObjectURL(new Blob([document.getElementById("runtime").textContent], { type: "text/javascript" }));

    host.canPickFolder = Boolean(window.showDirectoryPicker);
    host.unpack = unpack;
    host.render = (/** @type {string} */ html) => morph(app, html);
    host.startWorker = (/** @type {string} */ name) => {
      const worker = new Worker(script, { name: "depickle" });
      worker.postMessage({ modules, host: { name, canPickFolder: host.canPickFolder, rehearsal } });
      rehearsal = null; // Later workers find the code compiled.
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
