package browser

import (
	"encoding/json"
	"syscall/js"

	"depickle/core/source"
)

// InWorker reports whether this instance of the program is the worker.
func InWorker() bool { return document.IsUndefined() }

// A Request is what the page passed to [Page.Send].
type Request struct {
	Body  []byte
	Files []source.File // They stay readable during later requests.
	// Sink costs nothing until it is used. Its Commit sends [Saved] to the page.
	Sink source.Sink
}

// Requests returns the page's requests, in order. Call it once, in the worker.
func Requests() <-chan Request {
	messages, requests := newQueue[js.Value](), make(chan Request)
	listen(func(message js.Value) { messages.in <- message })
	go func() {
		body, _ := json.Marshal(Abilities{Store: OPFS, Secure: true})
		post(object{"type": "abilities", "body": toJS(body)})
		for message := range messages.out {
			request := Request{Body: toGo(message.Get("body")), Sink: &sink{}}
			for _, file := range elements(message.Get("files")) {
				request.Files = append(request.Files, openBlob(file.Get("name").String(), file.Get("blob")))
			}
			requests <- request
		}
	}()
	return requests
}

// Reply sends [Replied] to the page, at once even if the worker stays busy.
func Reply(body []byte) { post(object{"type": "reply", "body": toJS(body)}) }

func post(message object) { global.Call("postMessage", message) }
