// Starts the Go program. The page runs this script, and so does its worker.

/**
 * What app/internal/browser uses of JavaScript. page.js adds the page's part.
 * Events wait in the inbox until Go has started and replaced deliver.
 * @type {{inbox: object[], deliver: (event: object) => void, [name: string]: unknown}}
 */
globalThis.host = { inbox: [], deliver: (event) => void host.inbox.push(event) };

/**
 * Go grows its memory in small steps, and each one makes the browser collect its own garbage.
 * Go uses what it finds at the start first, and pages that it never touches take no memory.
 * @param {WebAssembly.Memory} memory
 */
function reserve(memory) {
  const pages = (384 << 20) / 65536;
  try {
    memory.grow(pages);
  } catch {
    // A small device may refuse, and Go then grows it as it needs.
  }
}

/**
 * Runs the program, and calls died with the reason if it ever stops.
 * @param {{program: WebAssembly.Module, simd: ArrayBuffer}} modules
 * @param {(reason: string) => void} died
 */
async function runGo(modules, died) {
  // Go gives the reason for a fatal error only on standard error.
  let printed = "";
  const write = fs.writeSync;
  fs.writeSync = (/** @type {number} */ fd, /** @type {Uint8Array} */ bytes) => {
    if (fd === 2 && printed.length < 2000) printed += new TextDecoder().decode(bytes);
    return write(fd, bytes);
  };
  const go = new Go();
  go.exit = (/** @type {number} */ code) => died(printed || `exit status ${code}`);
  try {
    const instance = await instantiateWithSIMD(modules.program, go.importObject, modules.simd);
    host.memory = instance.exports.mem;
    if (!globalThis.document) reserve(instance.exports.mem);
    await go.run(instance);
  } catch (error) {
    died(String(error));
  }
}

if (!globalThis.document) {
  /** @param {unknown} reason */
  const died = (reason) => postMessage({ type: "died", reason: String(reason) });
  // A stack overflow is thrown at whichever timer or promise resumed Go.
  onerror = (message) => (died(message), true);
  onunhandledrejection = (event) => (died(event.reason), event.preventDefault());
  onmessage = async (first) => {
    onmessage = (event) => host.deliver(event.data);
    Object.assign(host, first.data.host);
    await readThroughPageIfNeeded(first.ports[0]);
    runGo(first.data.modules, died);
  };
}
