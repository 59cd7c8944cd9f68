package browser

import (
	"encoding/json"
	"sync"
	"syscall/js"
	"time"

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
	handles []js.Value // of files and folders; an ID is a position plus one
}

// Open takes over the document, starts the worker, and removes what closed or
// crashed tabs left in storage. Call it once.
func Open() *Page {
	p := &Page{
		events: newQueue[Event](),
		drops:  newQueue[func()](),
		warn:   callback(func(event js.Value) { event.Call("preventDefault") }),
	}
	p.staging = newStaging(func() { p.emit(currentAbilities()) })
	global.Call("addEventListener", "pagehide", callback(func(event js.Value) {
		if !event.Get("persisted").Bool() {
			p.staging.clear() // If the tab goes too soon, the next start does it.
		}
	}))
	p.worker = p.startWorker()
	go func() {
		for list := range p.drops.out {
			list()
		}
	}()
	listen(p.handleInput)
	return p
}

// Events returns everything that happens, in order. It is never closed.
func (p *Page) Events() <-chan Event { return p.events.out }

func (p *Page) emit(event Event) { p.events.in <- event }

func (p *Page) fail(code, fix, format string, args ...any) {
	p.emit(Failed{Err: diag.Errorf(code, fix, format, args...)})
}

func (p *Page) handleInput(event js.Value) {
	if event.Get("type").String() == "files" {
		p.list(func(found *listing) error {
			if input := event.Get("input"); input.Truthy() {
				found.input = input.String()
			}
			return found.addItems(event.Get("items"))
		})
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

// Focus moves the keyboard to the first element that matches a CSS selector, if there is one, and unfolds what hides it.
func (p *Page) Focus(selector string) {
	element := document.Call("querySelector", selector)
	if folded, _ := try(element, "closest", "details"); folded.Truthy() {
		folded.Set("open", true)
	}
	_, _ = try(element, "focus")
}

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

// RevealIn scrolls a list, and nothing else, so that the first item that matches is in its middle.
func (p *Page) RevealIn(list, item string) {
	outer := document.Call("querySelector", list)
	if inner, _ := try(outer, "querySelector", item); inner.Truthy() {
		middle := func(element js.Value) float64 {
			box := element.Call("getBoundingClientRect")
			return box.Get("top").Float() + box.Get("height").Float()/2
		}
		outer.Call("scrollBy", 0, middle(inner)-middle(outer))
	}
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

// Chromium drops downloads beyond the tenth in a second.
const downloadGap = 150 * time.Millisecond

// saved takes over the outputs that the worker committed.
func (p *Page) saved(message js.Value) Saved {
	saved := Saved{Folder: message.Get("folder").String(), Area: message.Get("area").String()}
	for _, file := range elements(message.Get("files")) {
		blob := file.Get("blob")
		saved.Outputs = append(saved.Outputs, File{ID: p.keep(blob), Name: file.Get("name").String(), Size: sizeOf(blob)})
	}
	if saved.Area != "" {
		p.staging.hold(saved.Area)
	}
	return saved
}

// Download hands some of a job's staged outputs to the browser. For more than one, Chromium asks
// the user once whether the site may download several files.
func (p *Page) Download(of Saved, outputs ...File) {
	var total int64
	for i, output := range outputs {
		blob, delay := p.handle(output.ID), time.Duration(i)*downloadGap
		total += output.Size
		keepForDownload(of.Area, delay, total)
		time.AfterFunc(delay, func() {
			// A browser that is short of disk may evict what a site has stored.
			if probe(blob) != nil {
				p.emit(Failed{diag.Errorf("output-gone", "Run the job again.", "the browser no longer holds %s", output.Name), output.ID})
				return
			}
			download(output.Name, blob)
		})
	}
}

// DownloadText hands a small file, such as a report, to the browser.
func (p *Page) DownloadText(name string, text []byte) { download(name, newBlob(toJS(text))) }

// SaveOffline downloads the page itself, as it was before anything was opened.
func (p *Page) SaveOffline() { download("depickle.html", newBlob(host.Call("source"))) }

// Discard removes the staged outputs of one job, as soon as their download has had time to finish.
func (p *Page) Discard(saved Saved) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, output := range saved.Outputs {
		p.handles[output.ID-1] = newBlob() // A Blob keeps its bytes on disk.
	}
	p.staging.release(saved.Area)
}

func download(name string, blob js.Value) {
	// Given no type, browsers guess one and may add its extension to the name.
	url := global.Get("URL").Call("createObjectURL", blob.Call("slice", 0, sizeOf(blob), "application/octet-stream"))
	link := document.Call("createElement", "a")
	link.Set("href", url)
	link.Set("download", name)
	link.Call("click")
	time.AfterFunc(time.Second, func() { global.Get("URL").Call("revokeObjectURL", url) })
}
