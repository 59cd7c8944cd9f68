//go:build js

// Command exercise is a bare page through which the browser tests drive package
// browser, with sizes and failures that no checkpoint fixture gives. A click on
// #run carries out the command in its data-arg, and every event is added to #log.
package main

import (
	"encoding/json"
	"fmt"
	"html"

	"depickle/app/internal/browser"
)

type command struct {
	Do       string
	Text     string
	ToFolder bool

	From, Size int64 // the range of the first file to work on; Size 0 is the rest
	Chunk      int64
	Outputs    int
}

type exercise struct {
	page    *browser.Page
	log     string
	stage   string // HTML under test
	files   []browser.File
	folder  browser.Folder
	outputs []browser.Output
}

func main() {
	if browser.InWorker() {
		work()
	}
	e := exercise{page: browser.Open()}
	e.render()
	for event := range e.page.Events() {
		e.handle(event)
		e.render()
	}
}

func (e *exercise) render() {
	e.page.Render(`<p data-testid="status" data-state="empty"></p><div id="stage">` + e.stage + `</div>
		<input type="file" multiple id="files"><input type="file" webkitdirectory id="folder">
		<button id="run" data-on-click="run">Run</button><ol id="log" hidden>` + e.log + `</ol>`)
}

func (e *exercise) handle(event browser.Event) {
	text, _ := json.Marshal(event)
	switch event := event.(type) {
	case browser.Action:
		if event.Name == "run" {
			e.run([]byte(event.Arg))
			return
		}
	case browser.Dropped:
		e.files = event.Files
	case browser.Picked:
		e.folder = event.Folder
	case browser.Saved:
		e.outputs = event.Outputs
	case browser.Replied:
		text = event.Body
	}
	e.log += fmt.Sprintf(`<li class="%s">%s</li>`, fmt.Sprintf("%T", event)[len("browser."):], html.EscapeString(string(text)))
}

func (e *exercise) run(body []byte) {
	var c command
	if err := json.Unmarshal(body, &c); err != nil {
		panic(err)
	}
	switch c.Do {
	case "render":
		e.stage = c.Text
	case "clipboard":
		e.page.Copy(c.Text)
	case "warn":
		e.page.WarnOnLeave(c.Text != "")
	case "pick":
		e.page.PickFolder()
	case "download":
		e.page.Download(e.outputs...)
	case "clear":
		e.page.Clear()
	case "cancel":
		e.page.Cancel()
	default:
		var folder *browser.Folder
		if c.ToFolder {
			folder = &e.folder
		}
		e.page.Send(body, e.files, folder)
	}
}
