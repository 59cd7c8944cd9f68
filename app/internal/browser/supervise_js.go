package browser

import (
	"encoding/json"
	"strings"
	"syscall/js"

	"depickle/core/finding"
	"depickle/internal/human"
)

// A workerHandle is the page's side of one worker's life.
type workerHandle struct {
	name     string
	worker   js.Value
	listener js.Func
	dead     bool
	// unfinished lists files in picked folders that have to go if the worker dies.
	unfinished []js.Value
}

func (p *Page) startWorker() *workerHandle {
	w := &workerHandle{name: p.staging.nextWorker()}
	w.worker = host.Call("startWorker", w.name)
	w.listener = callback(func(event js.Value) {
		if message := event.Get("data"); message.Truthy() {
			p.handleMessage(w, message)
		} else {
			p.crashed(w, "the browser did not start it")
		}
	})
	w.worker.Set("onmessage", w.listener)
	w.worker.Set("onerror", w.listener)
	return w
}

// Send passes a request to the worker. Its sink writes to the folder, or stages
// files for download if that is nil.
func (p *Page) Send(body []byte, files []File, folder *Folder) {
	if p.worker.dead {
		p.worker = p.startWorker()
	}
	list := make([]any, len(files))
	for i, file := range files {
		list[i] = object{"name": file.Name, "blob": p.handle(file.ID)}
	}
	message := object{"body": toJS(body), "files": list}
	if folder != nil {
		message["folder"] = p.handle(folder.ID)
	}
	p.worker.worker.Call("postMessage", message)
}

// Cancel ends the worker at once, removes its unfinished outputs and starts
// another, which knows nothing. Saved outputs stay. Events of the old worker
// that were already waiting still arrive.
func (p *Page) Cancel() {
	p.bury(p.worker)
	p.worker = p.startWorker()
}

func (p *Page) bury(w *workerHandle) {
	if w.dead {
		return
	}
	w.dead = true
	w.worker.Set("onmessage", nil)
	w.worker.Set("onerror", nil)
	w.worker.Call("terminate")
	w.listener.Release()
	p.staging.abandon(w.name)
	go removeUnfinished(w.unfinished)
}

func (p *Page) handleMessage(w *workerHandle, message js.Value) {
	switch message.Get("type").String() {
	case "reply":
		p.emit(Replied{toGo(message.Get("body"))})
	case "abilities":
		var abilities Abilities
		if json.Unmarshal(toGo(message.Get("body")), &abilities) == nil {
			abilities.PickFolder = global.Get("showDirectoryPicker").Truthy()
			p.emit(abilities)
		}
	case "unfinished":
		w.unfinished = elements(message.Get("files"))
	case "saved":
		w.unfinished = nil
		p.emit(p.saved(message))
	case "died":
		p.crashed(w, message.Get("reason").String())
	}
}

func (p *Page) saved(message js.Value) Saved {
	saved := Saved{Folder: message.Get("folder").String()}
	for _, file := range elements(message.Get("files")) {
		output := Output{ID: p.keep(file), Name: file.Get("name").String(), Size: sizeOf(file.Get("blob"))}
		saved.Outputs = append(saved.Outputs, output)
		p.staging.hold(file.Get("area").String())
	}
	return saved
}

func (p *Page) crashed(w *workerHandle, reason string) {
	if w.dead {
		return
	}
	p.bury(w)
	const fix = "Your files are untouched. Try again, or use the depickle command line."
	first, _, _ := strings.Cut(reason, "\n")
	switch lower := strings.ToLower(reason); {
	case strings.Contains(lower, "out of memory"), strings.Contains(lower, "allocation failed"):
		p.emit(Crashed{finding.Problemf("out-of-memory", fix, "the page's worker ran out of memory")})
	default:
		p.emit(Crashed{finding.Problemf("worker-died", fix, "the page's worker stopped (%s)", human.Clip(first, 200))})
	}
}
