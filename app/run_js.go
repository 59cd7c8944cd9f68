package app

import (
	"context"
	"runtime"
	"runtime/debug"
	"time"

	"depickle/app/internal/browser"
	"depickle/app/internal/state"
	"depickle/app/internal/view"
	"depickle/app/internal/worker"
	"depickle/core"
)

// Run is the program of the page, its worker and that one's helpers. It never returns.
func Run(version string) {
	// Garbage stays resident for good, so a heap full of buffers may grow by only a quarter. The ballast
	// is never touched and takes no memory. It spares a small heap constant collections.
	debug.SetGCPercent(25)
	defer runtime.KeepAlive(make([]byte, 48<<20))

	if browser.InWorker() {
		runWorker()
	} else {
		runPage(version)
	}
}

func runWorker() {
	w, helper := worker.New(browser.Reply), worker.NewHelper()
	if w.Yield = browser.Yield; browser.Cores() > 1 {
		w.Forward = browser.Forward
	}
	idle, busy := context.WithCancel(context.Background())
	defer busy()
	go rehearse(idle)
	for request := range browser.Requests() {
		busy()
		if request.Rank == 0 {
			w.Handle(request.Body, request.Files, request.Sink)
		} else {
			helper.Handle(request.Body, request.Files, request.Sink, core.NewPool(request.Rank, request.Peers))
		}
	}
}

// rehearse uses the time in which the user looks for a file. Sleeping lets a request in.
func rehearse(ctx context.Context) {
	file, ok := browser.Rehearsal()
	for round := 0; ok && round < 12; round++ {
		if time.Sleep(10 * time.Millisecond); ctx.Err() != nil {
			return
		}
		worker.Rehearse(ctx, file)
	}
	if time.Sleep(10 * time.Millisecond); ok && ctx.Err() == nil {
		core.PrepareGPT2Tokenizer()
	}
}

func runPage(version string) {
	page := browser.Open()
	s := state.New(page, version)
	page.Render(view.Page(s))
	for event := range page.Events() {
		if s.Update(event) {
			page.Render(view.Page(s))
			s.Rendered()
		}
	}
}
