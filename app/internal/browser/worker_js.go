package browser

import (
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"syscall/js"

	"depickle/core/source"
)

// InWorker reports whether this instance of the program is the worker.
func InWorker() bool { return document.IsUndefined() }

// A Request is what the page passed to [Page.Send], or in a helper what its worker passed to [Forward].
type Request struct {
	Body  []byte
	Files []source.File // They stay readable during later requests.
	// Sink costs nothing until it is used. Its Commit sends [Saved] to the page.
	Sink source.Sink

	// Only a helper has these: its place among all workers that have the request.
	Rank  int
	Peers []Peer
}

// Requests returns the page's requests, in order. Call it once, in the worker.
func Requests() <-chan Request {
	source.CreateScratch = createScratch
	go func() {
		if holdLock(host.Get("name").String()) {
			post(object{"type": "locked"})
		}
	}()
	messages, requests := newQueue[js.Value](), make(chan Request)
	listen(func(message js.Value) { messages.in <- message })
	go func() {
		for message := range messages.out {
			request := Request{Body: toGo(message.Get("body")), Sink: &sink{folder: message.Get("folder")}}
			if ports := message.Get("ports"); ports.Truthy() {
				request.join(ports)
			}
			for _, file := range elements(message.Get("files")) {
				request.Files = append(request.Files, inputFile(file.Get("name").String(), file.Get("blob")))
			}
			// Cached bytes would hide that a file has changed since the last request.
			forgetReads()
			requests <- request
		}
	}()
	return requests
}

// Rehearsal returns a small checkpoint if this is the page's first worker.
func Rehearsal() (_ source.File, ok bool) {
	data := host.Get("rehearsal")
	if !data.Truthy() {
		return source.File{}, false
	}
	return source.Bytes("ckpt.pt", toGo(uint8Array.New(data))), true
}

// Reply sends [Replied] to the page, at once even if the worker stays busy.
func Reply(body []byte) { post(object{"type": "reply", "body": toJS(body)}) }

func post(message object) { global.Call("postMessage", message) }

var areas atomic.Int64

func newArea() string { return fmt.Sprintf("%s.%d", host.Get("name").String(), areas.Add(1)) }

type scratchFile struct {
	io.ReaderAt
	io.WriterAt
	place place
}

func createScratch(size int64) (source.Scratch, error) {
	if bestStore() == Memory && size > memoryLimit {
		return nil, explainStore(io.ErrShortWrite)
	}
	area, err := openArea(newArea())
	if err != nil {
		return nil, err
	}
	file, err := area.create("scratch", size)
	if err != nil {
		_ = scratchFile{place: area}.Close()
		return nil, err
	}
	return scratchFile{file.(io.ReaderAt), file, area}, nil
}

func (f scratchFile) Close() error {
	f.place.release()
	return f.place.remove()
}

var echo struct {
	sync.Mutex
	channel js.Value
}

// Yield lets the worker take the requests that came while it computed. Sleeping would too, but a timer takes 4 ms.
func Yield() {
	echo.Lock()
	defer echo.Unlock()
	if echo.channel.IsUndefined() {
		echo.channel = global.Get("MessageChannel").New()
	}
	_, _ = wait(func(resolve, _ js.Func) {
		echo.channel.Get("port1").Set("onmessage", resolve)
		echo.channel.Get("port2").Call("postMessage", nil)
	})
}
