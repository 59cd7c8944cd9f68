package browser

import (
	"crypto/rand"
	"strconv"
	"strings"
	"syscall/js"
	"time"
)

// Staged bytes lie in areas: a folder in OPFS or a database in IndexedDB, named
// "depickle-TAB.WORKER.N". A worker makes them and removes those that it does not
// commit. The page removes the rest: its own when they are cleared or their
// worker dies, and another tab's once that tab is gone.
const areaPrefix = "depickle-"

type staging struct {
	tab     string
	workers int
	held    map[string]bool // areas of saved outputs
}

func newStaging() *staging {
	return &staging{tab: areaPrefix + rand.Text(), held: map[string]bool{}}
}

func (s *staging) nextWorker() string {
	s.workers++
	return s.tab + "." + strconv.Itoa(s.workers)
}

func (s *staging) hold(area string) {
	if area != "" {
		s.held[area] = true
	}
}

func (s *staging) downloading(string, time.Duration, []Output) {}

func (s *staging) clear() {
	for area := range s.held {
		delete(s.held, area)
		go removeArea(area)
	}
}

func (s *staging) abandon(worker string) {
	go func() {
		root, _ := call(navigator.Get("storage"), "getDirectory")
		names, _ := collect(root.Call("keys"))
		for _, name := range names {
			if area := name.String(); strings.HasPrefix(area, worker+".") && !s.held[area] {
				removeArea(area)
			}
		}
	}()
}

func removeArea(area string) {
	root, _ := call(navigator.Get("storage"), "getDirectory")
	_, _ = call(root, "removeEntry", area, object{"recursive": true})
}

func removeUnfinished([]js.Value) {}
