package browser

import (
	"encoding/json"
	"sync"
	"syscall/js"

	"depickle/internal/diag"
)

var document = global.Get("document")

// A Page is the document, its worker, and the files that the two have seen.
type Page struct {
	events queue[Event]
	drops  queue[func()] // listed one at a time, to keep their order
	warn   js.Func

	worker  *workerHandle
	staging *staging

	mu      sync.Mutex
	handles []js.Value           // of files and folders; an ID is a position plus one
	staged  map[int]stagedOutput // by ID
	outputs int                  // how many there have been
}

// Open takes over the document, starts the worker, and removes what closed or
// crashed tabs left in storage. Call it once.
func Open() *Page {
	p := &Page{
		events: newQueue[Event](),
		drops:  newQueue[func()](),
		warn:   callback(func(event js.Value) { event.Call("preventDefault") }),
		staged: map[int]stagedOutput{},
	}
	p.staging = newStaging(func() { p.emit(currentAbilities()) })
	global.Call("addEventListener", "pagehide", callback(func(event js.Value) {
		if !event.Get("persisted").Bool() {
			p.Clear() // If the tab goes too soon, the next start does it.
		}
	}))
	p.worker = p.startWorker()
	go p.listDrops()
	listen(p.handleInput)
	return p
}

// Events returns everything that happens, in order. It is never closed.
func (p *Page) Events() <-chan Event { return p.events.out }

func (p *Page) emit(event Event) { p.events.in <- event }

func (p *Page) fail(code, fix, format string, args ...any) {
	p.emit(Failed{diag.Errorf(code, fix, format, args...)})
}

func (p *Page) handleInput(event js.Value) {
	if event.Get("type").String() == "files" {
		p.list(func(found *listing) error { return found.addItems(event.Get("items")) })
		return
	}
	var action Action
	if json.Unmarshal([]byte(event.Get("action").String()), &action) == nil {
		p.emit(action)
	}
}

func (p *Page) keep(handle js.Value) (id int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.handles = append(p.handles, handle)
	return len(p.handles)
}

func (p *Page) handle(id int) js.Value {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.handles[id-1]
}

// Render makes the page show html.
func (p *Page) Render(html string) { host.Call("render", html) }

// SetTitle sets the text of the tab.
func (p *Page) SetTitle(title string) { document.Set("title", title) }

// Focus moves the keyboard to the first element that matches a CSS selector, if there is one.
func (p *Page) Focus(selector string) { _, _ = try(document.Call("querySelector", selector), "focus") }

// FocusIfLost does the same without scrolling, and only if the element that had the keyboard is gone.
func (p *Page) FocusIfLost(selector string) {
	if document.Get("activeElement").Equal(document.Get("body")) {
		_, _ = try(document.Call("querySelector", selector), "focus", object{"preventScroll": true})
	}
}

// Reveal scrolls just enough to show the first element that matches.
func (p *Page) Reveal(selector string) {
	_, _ = try(document.Call("querySelector", selector), "scrollIntoView", object{"block": "nearest"})
}

// ScrollTo sets the scroll offset of the first element that matches, in pixels.
func (p *Page) ScrollTo(selector string, top float64) {
	_, _ = try(document.Call("querySelector", selector), "scrollTo", object{"top": top})
}

// WarnOnLeave says whether the browser should ask before the tab is closed.
func (p *Page) WarnOnLeave(warn bool) {
	if warn {
		global.Call("addEventListener", "beforeunload", p.warn)
	} else {
		global.Call("removeEventListener", "beforeunload", p.warn)
	}
}

// Copy puts text on the clipboard. Call it in answer to an [Action].
func (p *Page) Copy(text string) {
	// Unlike navigator.clipboard, this works on plain http too.
	fill := callback(func(event js.Value) {
		event.Get("clipboardData").Call("setData", "text/plain", text)
		event.Call("preventDefault")
	})
	defer fill.Release()
	document.Call("addEventListener", "copy", fill)
	defer document.Call("removeEventListener", "copy", fill)
	if document.Call("execCommand", "copy").Bool() {
		return
	}
	go func() {
		if _, err := call(navigator.Get("clipboard"), "writeText", text); err != nil {
			p.fail("no-clipboard", "Select the text and copy it yourself.", "the browser did not let the page copy")
		}
	}()
}

// PickFolder asks the user for a folder to write to, and sends [Picked]. Call it
// in answer to an [Action], and only if [Abilities] allows it.
func (p *Page) PickFolder() {
	go func() {
		handle, err := call(global, "showDirectoryPicker", object{"id": "depickle", "mode": "readwrite"})
		switch {
		case err == nil:
			p.emit(Picked{Folder{ID: p.keep(handle), Name: handle.Get("name").String()}})
		case !threw(err, "AbortError"):
			p.fail("no-folder", "Download the files instead.", "the browser did not open the folder: %v", err)
		}
	}()
}
