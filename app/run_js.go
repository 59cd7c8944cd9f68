package app

import (
	"fmt"

	"depickle/app/internal/browser"
	"depickle/app/internal/view"
)

// Run is the program of both the page and its worker. It never returns.
func Run(version string) {
	if browser.InWorker() {
		for request := range browser.Requests() {
			browser.Reply(fmt.Appendf(nil, "%d files", len(request.Files)))
		}
	}
	page := browser.Open()
	page.Render(view.Page("empty", version))
	for event := range page.Events() {
		switch event := event.(type) {
		case browser.Dropped:
			page.Send(nil, event.Files, nil)
		case browser.Replied:
			page.Render(view.Page("ready", string(event.Body)))
		}
	}
}
