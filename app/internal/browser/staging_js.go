package browser

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"syscall/js"
	"time"
)

// staging is the page's charge of the areas. A worker removes those that it does
// not commit. The page removes the rest: its own when they are cleared or their
// worker dies, and another tab's once that tab is gone.
type staging struct {
	tab     string
	changed func() // called when the room may have changed

	mu       sync.Mutex
	workers  int
	held     map[string]bool // the areas of saved outputs
	sentinel js.Value
}

const tabIDLength = 16

func isArea(name string) bool {
	tab, _, _ := strings.Cut(name, ".")
	return strings.HasPrefix(tab, areaPrefix) && len(tab) == len(areaPrefix)+tabIDLength
}

func newStaging(changed func()) *staging {
	s := &staging{tab: fmt.Sprintf("%s%0*x", areaPrefix, tabIDLength, rand.Uint64()), changed: changed, held: map[string]bool{}}
	go func() {
		if !holdLock(s.tab) {
			s.sentinel, _ = openDatabase(s.tab)
		}
		changed()
		s.sweepOthers()
	}()
	return s
}

// holdLock takes a Web Lock for as long as this page or worker lives.
func holdLock(name string) (ok bool) {
	never := global.Get("Promise").Call("race", []any{})
	_, err := wait(func(resolve, reject js.Func) {
		keep := js.FuncOf(func(js.Value, []js.Value) any { resolve.Invoke(); return never })
		if request, err := try(navigator.Get("locks"), "request", name, keep); err == nil {
			request.Call("catch", reject)
		} else {
			reject.Invoke(err.Error())
		}
	})
	return err == nil
}

// awaitLock waits until whoever called holdLock is gone. It fails where there are no locks.
func awaitLock(name string) error {
	_, err := call(navigator.Get("locks"), "request", name, global.Get("Boolean"))
	return err
}

func (s *staging) sweepOthers() {
	others := map[string]bool{}
	for _, area := range listAreas(areaPrefix) {
		tab, _, _ := strings.Cut(area, ".")
		if tab == s.tab || others[tab] {
			continue
		}
		others[tab] = true
		go func() {
			// Plain http has no locks. There a tab keeps an empty database open, which cannot be deleted meanwhile.
			if awaitLock(tab) == nil || deleteDatabase(tab) == nil {
				s.sweep(tab + ".")
			}
		}()
	}
}

// sweep removes the areas with this prefix that are not held.
func (s *staging) sweep(prefix string) {
	areas := listAreas(prefix)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, area := range areas {
		if !s.held[area] {
			go s.remove(area)
		}
	}
}

func (s *staging) nextWorker() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.workers++
	return fmt.Sprintf("%s.%d", s.tab, s.workers)
}

// abandon removes what a dead worker did not commit.
func (s *staging) abandon(worker string) {
	s.sweep(worker + ".")
	time.Sleep(3 * time.Second) // It may have been making another area as it went.
	s.sweep(worker + ".")
}

func (s *staging) hold(area string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.held[area] = true
}

func (s *staging) release(area string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.held[area] {
		delete(s.held, area)
		go s.remove(area)
	}
}

func (s *staging) clear() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for area := range s.held {
		go s.remove(area)
	}
	clear(s.held)
}

func (s *staging) remove(area string) {
	time.Sleep(time.Until(keptUntil(area)))
	if removeArea(area) == nil { // If not, the next start tries again.
		_, _ = try(localStorage, "removeItem", area)
	}
	releaseBlobs()
	s.changed()
}

// keepForDownload protects an area for as long as a slow disk needs for size
// bytes, because no browser tells when a download has finished. The note is in
// localStorage since a download outlives its tab.
func keepForDownload(area string, delay time.Duration, size int64) {
	const bytesPerSecond = 20e6
	until := time.Now().Add(delay + 2*time.Second + time.Duration(float64(size)/bytesPerSecond*float64(time.Second)))
	if until.After(keptUntil(area)) {
		_, _ = try(localStorage, "setItem", area, strconv.FormatInt(until.UnixMilli(), 10))
	}
}

func keptUntil(area string) time.Time {
	note, _ := try(localStorage, "getItem", area)
	millis, _ := strconv.ParseInt(note.String(), 10, 64)
	return time.UnixMilli(millis)
}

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

// fixedAbilities leaves out the room, which changes.
func fixedAbilities() Abilities {
	return Abilities{
		Store:      bestStore(),
		PickFolder: host.Get("canPickFolder").Bool(),
		Secure:     global.Get("isSecureContext").Bool(),
		Firefox:    strings.Contains(navigator.Get("userAgent").String(), "Firefox/"),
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
