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

type stagedOutput struct {
	area string // empty in a picked folder
	blob js.Value
}

// saved takes over the outputs that the worker committed.
func (p *Page) saved(message js.Value) Saved {
	p.mu.Lock()
	defer p.mu.Unlock()
	saved, area := Saved{Folder: message.Get("folder").String()}, message.Get("area").String()
	for _, file := range elements(message.Get("files")) {
		p.outputs++
		blob := file.Get("blob")
		saved.Outputs = append(saved.Outputs, Output{ID: p.outputs, Name: file.Get("name").String(), Size: sizeOf(blob)})
		p.staged[p.outputs] = stagedOutput{area, blob}
		if area != "" {
			p.staging.hold(area)
		}
	}
	return saved
}

// Download hands staged outputs to the browser. For more than one, Chromium asks
// the user once whether the site may download several files.
func (p *Page) Download(outputs ...Output) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var total int64
	for i, output := range outputs {
		staged, ok := p.staged[output.ID]
		delay := time.Duration(i) * downloadGap
		if total += output.Size; ok {
			keepForDownload(staged.area, delay, total)
		}
		time.AfterFunc(delay, func() {
			// A browser that is short of disk may evict what a site has stored.
			if !ok || probe(staged.blob) != nil {
				p.emit(Failed{diag.Errorf("output-gone", "Run the job again.", "the browser no longer holds %s", output.Name), output.ID})
				return
			}
			download(output.Name, staged.blob)
		})
	}
}

// Reopen returns outputs as the files of a folder with this name. They can be read until they are discarded.
func (p *Page) Reopen(folder string, outputs ...Output) (files []File) {
	for _, output := range outputs {
		p.mu.Lock()
		blob := p.staged[output.ID].blob
		p.mu.Unlock()
		files = append(files, File{ID: p.keep(blob), Name: folder + "/" + output.Name, Size: output.Size})
	}
	return files
}

// DownloadText hands a small file, such as a report, to the browser.
func (p *Page) DownloadText(name string, text []byte) {
	download(name, global.Get("Blob").New([]any{toJS(text)}))
}

// SaveOffline downloads the page itself, as it was before anything was opened.
func (p *Page) SaveOffline() {
	download("depickle.html", global.Get("Blob").New([]any{host.Call("source")}))
}

// Discard removes the staged outputs of one job, as soon as their download has had time to finish.
func (p *Page) Discard(outputs ...Output) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, output := range outputs {
		p.staging.release(p.staged[output.ID].area)
		delete(p.staged, output.ID)
	}
}

// Clear removes every staged output, each as soon as its download has had time to finish.
func (p *Page) Clear() {
	p.mu.Lock()
	defer p.mu.Unlock()
	clear(p.staged)
	p.staging.clear()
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
