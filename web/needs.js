// What the page cannot do without. Everything else has a fallback.

/**
 * Whether the browser takes a module whose one function does this to a zero of that type.
 * @param {number[]} zero
 * @param {number[]} instruction
 */
function acceptsInstruction(zero, instruction) {
  const body = [0, ...zero, ...instruction, 0x1a, 0x0b];
  const header = [0, 0x61, 0x73, 0x6d, 1, 0, 0, 0, 1, 4, 1, 0x60, 0, 0, 3, 2, 1, 0];
  return WebAssembly.validate(new Uint8Array([...header, 10, body.length + 2, 1, body.length, ...body]));
}

/**
 * Each check throws or is falsy where the feature is missing.
 * @type {Record<string, () => unknown>}
 */
const needs = {
  "WebAssembly": () => WebAssembly.compileStreaming && acceptsInstruction([0x41, 0], [0xc0]) && // i32.extend8_s
    acceptsInstruction([0x43, 0, 0, 0, 0], [0xfc, 0]), // i32.trunc_sat_f32_s
  "Web Workers": () => Worker,
  "DecompressionStream": () => new DecompressionStream("gzip"),
  "ReadableStream.pipeThrough": () => new Response("").body.pipeThrough,
  "Blob.arrayBuffer": () => Blob.prototype.arrayBuffer,
  "URL.createObjectURL": () => URL.createObjectURL,
  "TextEncoder": () => TextEncoder && TextDecoder,
  "crypto.getRandomValues": () => crypto.getRandomValues,
};

/** @returns {string[]} */
function missingFeatures() {
  return Object.keys(needs).filter((name) => {
    try {
      return !needs[name]();
    } catch {
      return true;
    }
  });
}
