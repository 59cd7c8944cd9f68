package browser

import (
	"runtime"
	"strings"
	"sync"
	"syscall/js"
	"time"
)

// Staged bytes lie in areas. An area is a folder in OPFS or a database in
// IndexedDB, named "depickle-TAB.WORKER.N".
const areaPrefix = "depickle-"

// Even naming these throws when the user has blocked storage.
var indexedDB, localStorage = property("indexedDB"), property("localStorage")

func property(name string) js.Value {
	value, _ := try(global.Get("Reflect"), "get", global, name)
	return value
}

// opfsRoot is undefined on plain http, and in Chromium for a page opened from disk.
var opfsRoot = sync.OnceValue(func() js.Value {
	root, _ := call(navigator.Get("storage"), "getDirectory")
	return root
})

var bestStore = sync.OnceValue(func() Store {
	if opfsRoot().Truthy() {
		return OPFS
	}
	if _, err := call(indexedDB, "databases"); err != nil {
		return Memory
	}
	if can, err := call(host, "canStoreBlobs"); err != nil || !can.Bool() {
		return Memory
	}
	return IndexedDB
})

var userAgent = navigator.Get("userAgent").String()

// fixedAbilities leaves out the room, which changes.
func fixedAbilities() Abilities {
	return Abilities{
		Store:      bestStore(),
		PickFolder: host.Get("canPickFolder").Bool(),
		Secure:     global.Get("isSecureContext").Bool(),
		Firefox:    strings.Contains(userAgent, "Firefox/"),
	}
}

func currentAbilities() Abilities {
	a := fixedAbilities()
	if estimate, err := call(navigator.Get("storage"), "estimate"); err == nil {
		// To hide the disk's size, Chromium claims 10 GiB of room however much more there is.
		if room := int64(estimate.Get("quota").Float() - estimate.Get("usage").Float()); a.Firefox || room < 9<<30 {
			a.Room = max(room, 1)
		}
	}
	return a
}

// awaitRequest waits for an IDBRequest.
func awaitRequest(request js.Value) (js.Value, error) {
	_, err := wait(func(resolve, reject js.Func) {
		request.Set("onsuccess", resolve)
		request.Set("onerror", reject)
	})
	if err != nil {
		return js.Undefined(), exceptionOf(request.Get("error"))
	}
	return request.Get("result"), nil
}

func openDatabase(name string) (js.Value, error) {
	request, err := try(indexedDB, "open", name)
	if err != nil {
		return request, err
	}
	upgrade := callback(func(js.Value) { request.Get("result").Call("createObjectStore", "parts") })
	defer upgrade.Release()
	request.Set("onupgradeneeded", upgrade)
	return awaitRequest(request)
}

// deleteDatabase waits until nobody has it open.
func deleteDatabase(name string) error {
	request, err := try(indexedDB, "deleteDatabase", name)
	if err == nil {
		_, err = awaitRequest(request)
	}
	return err
}

// listAreas looks in every store, and among the notes that downloads leave.
// Other pages on the same origin may use these too.
func listAreas(prefix string) (areas []string) {
	var names []js.Value
	if keys, err := try(opfsRoot(), "keys"); err == nil {
		names, _ = collect(keys)
	}
	if databases, err := call(indexedDB, "databases"); err == nil {
		for _, database := range elements(databases) {
			names = append(names, database.Get("name"))
		}
	}
	if localStorage.Truthy() {
		names = append(names, elements(global.Get("Object").Call("keys", localStorage))...)
	}
	for _, name := range names {
		if area := name.String(); strings.HasPrefix(area, prefix) && isArea(area) {
			areas = append(areas, area)
		}
	}
	return areas
}

func removeArea(area string) error {
	switch bestStore() {
	case OPFS:
		return removeEntry(opfsRoot(), area)
	case IndexedDB:
		return deleteDatabase(area)
	default:
		return nil
	}
}

// removeEntry keeps trying for a while, because a worker that was ended takes
// up to two seconds to let go of its files.
func removeEntry(folder js.Value, name string) (err error) {
	for pause := 25 * time.Millisecond; pause < 20*time.Second; pause += pause / 2 {
		_, err = call(folder, "removeEntry", name, object{"recursive": folder.Equal(opfsRoot())})
		if !threw(err, "NoModificationAllowedError", "InvalidModificationError", "InvalidStateError") {
			break
		}
		time.Sleep(pause)
	}
	if threw(err, "NotFoundError") {
		return nil
	}
	return err
}

// releaseBlobs hurries both garbage collectors. The bytes behind a Blob from a
// spool stay on disk for as long as anything refers to it.
func releaseBlobs() {
	if bestStore() == OPFS {
		return
	}
	runtime.GC()
	time.Sleep(50 * time.Millisecond) // Finalizers drop Go's references.
	_, _ = call(host, "provokeCollector")
}
