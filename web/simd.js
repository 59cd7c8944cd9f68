/**
 * Instantiates the Go program and links the SIMD kernels of simd/ to it.
 *
 * Go imports the kernels and the kernels import Go's memory, so Go is given
 * trampolines that find their targets later. Without SIMD, Go uses its own kernels.
 *
 * @param {WebAssembly.Module} program the compiled Go program
 * @param {WebAssembly.Imports} imports the `importObject` of a `Go` from wasm_exec.js
 * @param {BufferSource} simdBytes the contents of simd.wasm
 * @returns {Promise<WebAssembly.Instance>} the instance to hand to `go.run`
 */
async function instantiateWithSIMD(program, imports, simdBytes) {
  const available = WebAssembly.validate(simdBytes);
  /** @type {Record<string, Function>} */
  const kernels = {};
  /** @type {WebAssembly.ModuleImports} */
  const simd = {};
  for (const { module, name } of WebAssembly.Module.imports(program)) {
    if (module === "simd") simd[name] = (/** @type {number[]} */ ...args) => kernels[name](...args);
  }
  simd.available = () => available;

  const instance = await WebAssembly.instantiate(program, { ...imports, simd });
  if (available) {
    const linked = await WebAssembly.instantiate(simdBytes, { go: { memory: instance.exports.mem } });
    Object.assign(kernels, linked.instance.exports);
  }
  return instance;
}
