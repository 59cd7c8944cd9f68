package app

import (
	"depickle/app/internal/browser"
	"depickle/app/internal/state"
	"depickle/app/internal/view"
	"depickle/app/internal/worker"
)

// Run is the program of both the page and its worker. It never returns.
func Run(version string) {
	if browser.InWorker() {
		runWorker()
	} else {
		runPage(version)
	}
}

func runWorker() {
	w := worker.New(browser.Reply)
	for request := range browser.Requests() {
		w.Handle(request.Body, request.Files, request.Sink)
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
