// Unpacks what is inlined in the page and starts the program.

/**
 * @param {Element} element holds what pack in main.go made
 * @param {string} [type]
 * @returns {Response}
 */
function unpack(element, type = "application/octet-stream") {
  const binary = atob(element.textContent);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream, { headers: { "Content-Type": type } });
}

const otherWays = "a current Chrome, Edge, Firefox or Safari with WebAssembly allowed, or the command line";

/**
 * Says why the page cannot work. Go is not there to render it.
 * @param {string} reason
 * @param {string} [remedy]
 */
function showFatal(reason, remedy = `Reload the page. If that does not help, use ${otherWays}.`) {
  const message = document.createElement("p");
  message.className = "fatal";
  message.setAttribute("role", "alert");
  message.dataset.testid = "error";
  message.textContent = `depickle cannot run: ${reason.split("\n")[0]}. ${remedy}`;
  document.querySelector("[data-testid=status]")?.setAttribute("data-state", "failed");
  document.getElementById("app").prepend(message);
}

addEventListener("DOMContentLoaded", async () => {
  const app = document.getElementById("app");
  const firstScreen = app.innerHTML;
  const missing = missingFeatures();
  if (missing.length > 0) return showFatal(`this browser lacks ${missing.join(", ")}`, `Use ${otherWays}.`);
  try {
    const fused = await unpack(document.getElementById("fused")).arrayBuffer();
    const modules = {
      program: await WebAssembly.compileStreaming(unpack(document.getElementById("program"), "application/wasm")),
      simd: WebAssembly.validate(fused) ? fused : await unpack(document.getElementById("simd")).arrayBuffer(),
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
      const cores = navigator.hardwareConcurrency || 1;
      worker.postMessage({ modules, host: { name, cores, canPickFolder: host.canPickFolder, rehearsal } }, [offerReads()]);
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
