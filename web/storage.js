// The parts of writing that Go cannot do through syscall/js without a copy or a leak.

/**
 * Reads or writes a range of Go's memory.
 * @param {FileSystemSyncAccessHandle} file
 * @param {"read" | "write"} method
 * @param {number} address
 * @param {number} length
 * @param {number} at the offset in the file
 * @returns {number}
 */
host.transfer = (file, method, address, length, at) =>
  file[method](new Uint8Array(host.memory.buffer, address, length), { at });

/**
 * The collector does not know how big a Blob is, so it lets dead ones pile up.
 * It does count array buffers, and these are never touched, so they take no memory.
 * @type {ArrayBuffer[]}
 */
const ballast = [];

/** @param {number} size */
function addBallast(size) {
  ballast.push(new ArrayBuffer(size));
  if (ballast.length > 32) ballast.shift();
}

host.provokeCollector = async () => {
  for (let i = 0; i < 48; i++) {
    addBallast(16 << 20);
    await new Promise((resolve) => setTimeout(resolve, 5));
  }
  ballast.length = 0;
};

/**
 * Stores bytes and returns them as a Blob that lies on disk. Go must not see the
 * first Blob, which is in memory: it would hold on to it until its own next collection.
 * @param {IDBDatabase} database
 * @param {number} key
 * @param {Uint8Array} bytes
 * @returns {Promise<Blob>}
 */
host.storeBlob = (database, key, bytes) => new Promise((resolve, reject) => {
  addBallast(2 * bytes.length);
  const write = database.transaction("parts", "readwrite", { durability: "relaxed" });
  write.objectStore("parts").put(new Blob([bytes]), key);
  write.onabort = () => reject(write.error);
  write.oncomplete = () => {
    const read = database.transaction("parts").objectStore("parts").get(key);
    read.onsuccess = () => resolve(read.result);
    read.onerror = () => reject(read.error);
  };
});

/**
 * Whether IndexedDB takes Blobs, which it does not in Safari's private windows.
 * The database's creation is called off, so nothing is left.
 * @returns {Promise<boolean>}
 */
host.canStoreBlobs = () => new Promise((resolve) => {
  let stored = false;
  const open = indexedDB.open("depickle-trial");
  open.onupgradeneeded = () => {
    open.result.createObjectStore("parts").put(new Blob(["."]), 0).onsuccess = () => {
      stored = true;
      open.transaction.abort();
    };
  };
  open.onerror = (event) => {
    event.preventDefault();
    resolve(stored);
  };
});
