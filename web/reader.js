// Reads Blobs in the worker, into buffers that Go lends.

/**
 * Stands in for a BYOB reader, which Safari lacks before 26.4. It reads slices, because
 * a plain stream may run ahead of its reader without a bound.
 */
class SliceReader {
  /** @param {Blob} blob */
  constructor(blob) {
    this.blob = blob;
    this.offset = 0;
    /** @type {Promise<ArrayBuffer> | null} */
    this.ahead = null;
  }

  /** @param {number} size */
  nextSlice(size) {
    const slice = host.readBlob(this.blob.slice(this.offset, this.offset + size));
    this.offset += size;
    slice.catch(() => {}); // A slice that is read ahead may never be awaited.
    return slice;
  }

  /**
   * @param {Uint8Array} view always of the same length
   * @param {{min: number}} options
   * @returns {Promise<{value: Uint8Array}>}
   */
  async read(view, { min }) {
    const followsOn = this.offset > 0;
    const bytes = await (this.ahead ?? this.nextSlice(followsOn ? view.length : min));
    this.ahead = followsOn && this.offset < this.blob.size ? this.nextSlice(view.length) : null;
    const value = view.subarray(0, bytes.byteLength);
    value.set(new Uint8Array(bytes));
    bytes.transfer?.(0); // This frees it now, and not at the next collection.
    return { value };
  }

  async cancel() {
    this.ahead = null;
  }
}

/** Asked of an empty Blob, since a stream starts to read as soon as it is made. */
const hasBYOB = (() => {
  try {
    return Boolean(new Blob().stream().getReader({ mode: "byob" }));
  } catch {
    return false;
  }
})();

/** @type {(blob: Blob) => Promise<ArrayBuffer>} */
host.readBlob = (blob) => blob.arrayBuffer();

/** @type {(blob: Blob) => ReadableStreamBYOBReader | SliceReader} */
host.openReader = (blob) => hasBYOB ? blob.stream().getReader({ mode: "byob" }) : new SliceReader(blob);

/**
 * In WebKit, the worker of a page on disk can read no Blob, not even its own. The page then reads for it.
 * @param {MessagePort} page what offerReads returned
 */
async function readThroughPageIfNeeded(page) {
  if (await new Blob(["."]).arrayBuffer().catch(() => null)) return;
  host.openReader = (blob) => new SliceReader(blob);
  host.readBlob = (blob) => new Promise((resolve, reject) => {
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = ({ data }) => {
      port1.close();
      if (data instanceof ArrayBuffer) resolve(data);
      else reject(data);
    };
    page.postMessage(blob, [port2]);
  });
}

/** @returns {MessagePort} where a worker can have the page read a Blob */
function offerReads() {
  const { port1, port2 } = new MessageChannel();
  port1.onmessage = ({ data: blob, ports: [answer] }) => blob.arrayBuffer().then(
    (/** @type {ArrayBuffer} */ bytes) => answer.postMessage(bytes, [bytes]),
    (/** @type {Error} */ { name, message }) => answer.postMessage({ name, message }),
  );
  return port2;
}
