package browser

import (
	"fmt"
	"math/rand/v2"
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
	changed func() // called when room was given back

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
