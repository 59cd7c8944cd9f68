package browser

import (
	"cmp"
	"strings"
	"syscall/js"

	"depickle/internal/diag"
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

	// A worker and its helpers end together.
	helpers []*workerHandle
	leader  *workerHandle
}

func (p *Page) startWorker() *workerHandle {
	w := &workerHandle{name: p.staging.nextWorker()}
	w.worker = host.Call("startWorker", w.name)
	w.listener = callback(func(event js.Value) {
		if message := event.Get("data"); message.Truthy() {
			p.handleMessage(w, message)
		} else if thrown := event.Get("message"); thrown.Truthy() {
			event.Call("preventDefault")
			p.crashed(w, thrown.String())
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

// forward gives each of a worker's helpers a request, with its ports to the others.
func (p *Page) forward(w *workerHandle, message js.Value) {
	for i, ports := range elements(message.Get("helpers")) {
		if i == len(w.helpers) {
			w.helpers = append(w.helpers, p.startWorker())
			w.helpers[i].leader = w
		}
		request := object{"body": message.Get("body"), "files": message.Get("files"), "ports": ports}
		w.helpers[i].worker.Call("postMessage", request, ports.Call("filter", global.Get("Boolean")))
	}
}

// Cancel ends the worker and its helpers at once, removes its unfinished outputs and starts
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
	for _, helper := range w.helpers {
		p.bury(helper)
	}
	go p.staging.abandon(w.name)
	for _, file := range w.unfinished {
		go func() {
			if name := file.Get("name").String(); removeEntry(file.Get("folder"), name) != nil {
				p.fail("left-behind", "Delete it yourself: it is not verified.", "the unfinished %s could not be removed from the folder", name)
			}
		}()
	}
}

func (p *Page) handleMessage(w *workerHandle, message js.Value) {
	switch message.Get("type").String() {
	case "reply":
		p.emit(Replied{toGo(message.Get("body"))})
	case "forward":
		p.forward(w, message)
	case "locked":
		// A worker that is ended from outside sends no event, but its lock comes free.
		go func() {
			if awaitLock(w.name) == nil {
				p.crashed(w, "the browser ended it")
			}
		}()
	case "unfinished":
		w.unfinished = elements(message.Get("files"))
		message.Get("answer").Call("postMessage", nil)
	case "saved":
		w.unfinished = nil
		p.emit(p.saved(message))
		go p.staging.changed()
	case "died":
		p.crashed(w, message.Get("reason").String())
	}
}

func (p *Page) crashed(w *workerHandle, reason string) {
	if w.dead {
		return
	}
	p.bury(cmp.Or(w.leader, w))
	const fix = "Your files are untouched. Try again, or use the depickle command line."
	first, _, _ := strings.Cut(reason, "\n")
	switch lower := strings.ToLower(reason); {
	case strings.Contains(lower, "out of memory"), strings.Contains(lower, "allocation failed"):
		p.emit(Crashed{diag.Errorf("out-of-memory", fix, "the page's worker ran out of memory")})
	default:
		p.emit(Crashed{diag.Errorf("worker-died", fix, "the page's worker stopped (%s)", human.Clip(first, 200))})
	}
}
