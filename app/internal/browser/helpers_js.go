package browser

import (
	"errors"
	"sync"
	"syscall/js"

	"depickle/core/source"
)

// mostWorkers caps the pool. Each takes memory, and beyond these a job waits for the browser's reading.
const mostWorkers = 4

// Cores returns how many the browser says that the machine has.
func Cores() int { return host.Get("cores").Int() }

// A Peer is another worker that has the same request.
type Peer = struct {
	Send  func(message []byte)
	Inbox <-chan []byte
}

// Forward passes a request on to the worker's helpers, one for each further core. They get it from [Requests], with
// a sink that writes into the files of the given one. It returns all workers by rank, of which the caller's is 0.
// The page starts the helpers when they are first needed, and ends them with their worker.
func Forward(body []byte, files []source.File, to source.Sink) []Peer {
	size := min(Cores(), mostWorkers)
	ports := make([][]any, size)
	for rank := range ports {
		ports[rank] = make([]any, size)
	}
	var helpers, transferred []any
	for rank := range size {
		for other := rank + 1; other < size; other++ {
			channel := global.Get("MessageChannel").New()
			ports[rank][other], ports[other][rank] = channel.Get("port1"), channel.Get("port2")
		}
		if rank > 0 {
			helpers = append(helpers, ports[rank])
			transferred = append(append(transferred, ports[rank][:rank]...), ports[rank][rank+1:]...)
		}
	}
	list := make([]any, len(files))
	for i, file := range files {
		list[i] = object{"name": file.Name, "blob": blobOf(file)}
	}
	global.Call("postMessage", object{"type": "forward", "body": toJS(body), "files": list, "helpers": helpers}, transferred)

	peers, links := connect(js.ValueOf(ports[0]))
	own, _ := to.(*sink)
	for _, l := range links {
		if own != nil {
			own.helpers = append(own.helpers, l)
		}
		go l.receive(func(message js.Value) { own.serve(l, message) })
	}
	return peers
}

// join completes a request that was forwarded to this worker.
func (r *Request) join(ports js.Value) {
	var links []*link
	r.Peers, links = connect(ports)
	r.Rank = ports.Call("indexOf", nil).Int()
	remote := &remoteSink{leader: links[0], answers: make(chan js.Value, 1), buffers: make(chan js.Value, relayBuffers)}
	for range relayBuffers {
		remote.buffers <- js.Undefined()
	}
	r.Sink = remote
	for _, l := range links {
		go l.receive(remote.handle)
	}
}

// A link is this worker's end of a channel to another. It carries the job's messages,
// which are bytes, in one order with those about outputs, which are objects.
type link struct {
	port     js.Value
	listener js.Func
	received queue[js.Value]
	inbox    chan []byte
	closed   chan struct{}
}

var openLinks []*link

// connect takes the ports of a request, with null for this worker. The links of the request before are closed.
func connect(ports js.Value) ([]Peer, []*link) {
	for _, l := range openLinks {
		l.port.Set("onmessage", nil)
		l.port.Call("close")
		l.listener.Release()
		close(l.received.in)
		close(l.closed)
	}
	peers := make([]Peer, ports.Length())
	openLinks = nil
	for rank, port := range elements(ports) {
		if port.IsNull() {
			continue
		}
		l := &link{port: port, received: newQueue[js.Value](), inbox: make(chan []byte, 64), closed: make(chan struct{})}
		l.listener = callback(func(event js.Value) { l.received.in <- event.Get("data") })
		port.Set("onmessage", l.listener)
		openLinks, peers[rank] = append(openLinks, l), Peer{Send: l.send, Inbox: l.inbox}
	}
	return peers, openLinks
}

func (l *link) send(message []byte) {
	bytes := toJS(message)
	l.post(bytes, bytes.Get("buffer"))
}

func (l *link) post(message any, transferred ...any) {
	l.port.Call("postMessage", message, transferred)
}

func (l *link) receive(aboutOutput func(message js.Value)) {
	for message := range l.received.out {
		if !message.InstanceOf(uint8Array) {
			aboutOutput(message)
			continue
		}
		select {
		case l.inbox <- toGo(message):
		case <-l.closed:
		}
	}
}

// serve does for a helper what only the worker that holds an output can.
func (s *sink) serve(helper *link, message js.Value) {
	file, answer := s.sharedOutput(message.Get("name").String()), object{"type": "answer"}
	switch kind := message.Get("type").String(); {
	case kind == "write":
		bytes := message.Get("bytes")
		if file != nil {
			file.relay(bytes, int64(message.Get("offset").Float()))
		}
		helper.post(object{"type": "buffer", "buffer": bytes.Get("buffer")}, bytes.Get("buffer"))
		return
	case file == nil:
		answer["failed"] = true
	case kind == "open":
		if staged, ok := file.placedFile.(*opfsFile); ok && staged.isShared() {
			answer["handle"] = staged.handle
		}
	case kind == "finish":
		stored, err := file.Finish()
		if answer["failed"] = err != nil; err == nil {
			answer["blob"] = blobOf(stored)
		}
	}
	helper.post(answer)
}

// sharedOutput returns nil once the helpers have been dismissed.
func (s *sink) sharedOutput(name string) *output {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.helpers == nil {
		return nil
	}
	return s.file(name)
}

// dismissHelpers has them close the files, which cannot be removed while they are open.
func (s *sink) dismissHelpers() {
	for _, l := range s.helpers {
		l.post(object{"type": "dismissed"})
	}
	s.helpers = nil
}

// relay writes what a helper has sent. An error is kept for [output.Finish].
func (o *output) relay(bytes js.Value, offset int64) {
	data := relayed.Get().(*[relaySize]byte)
	defer relayed.Put(data)
	if _, err := o.WriteAt(data[:js.CopyBytesToGo(data[:], bytes)], offset); err != nil {
		o.relayErr = err
	}
}

// So many buffers go back and forth, which bounds how far a helper gets ahead.
const relayBuffers, relaySize = 4, 1 << 20

var relayed = sync.Pool{New: func() any { return new([relaySize]byte) }}

// A remoteSink is a helper's. Its files are those that its leader creates and commits.
type remoteSink struct {
	leader           *link
	answers, buffers chan js.Value

	asking sync.Mutex
	opened opfsArea
}

var errDismissed = errors.New("the output is no longer being written")

func (s *remoteSink) handle(message js.Value) {
	switch message.Get("type").String() {
	case "answer":
		s.answers <- message
	case "buffer":
		s.buffers <- message.Get("buffer")
	case "dismissed":
		s.opened.release()
	}
}

func (s *remoteSink) await(from chan js.Value) (js.Value, error) {
	select {
	case value := <-from:
		return value, nil
	case <-s.leader.closed:
		return js.Undefined(), errDismissed
	}
}

func (s *remoteSink) ask(kind, name string) (js.Value, error) {
	s.asking.Lock()
	defer s.asking.Unlock()
	s.leader.post(object{"type": kind, "name": name})
	answer, err := s.await(s.answers)
	if err == nil && answer.Get("failed").Truthy() {
		err = errDismissed
	}
	return answer, err
}

func (s *remoteSink) Create(name string, _ int64) (source.Output, error) {
	// By the time that a helper uses a file, its leader has made it.
	return &remoteOutput{sink: s, name: name, open: sync.OnceValues(func() (*opfsFile, error) {
		answer, err := s.ask("open", name)
		if err != nil || !answer.Get("handle").Truthy() {
			return nil, err
		}
		return s.opened.open(name, answer.Get("handle"))
	})}, nil
}

func (s *remoteSink) Commit() error {
	s.opened.release()
	return probeInputs()
}

func (s *remoteSink) Discard() error {
	s.opened.release()
	forgetReads()
	return nil
}

// A remoteOutput is written in place where two workers can open one file, as in Chromium's OPFS.
// Elsewhere its bytes go through the leader, and are read back from the finished Blob.
type remoteOutput struct {
	sink *remoteSink
	name string
	open func() (*opfsFile, error) // nil elsewhere
}

func (o *remoteOutput) WriteAt(p []byte, offset int64) (n int, err error) {
	if file, err := o.open(); err != nil {
		return 0, err
	} else if file != nil {
		return file.WriteAt(p, offset)
	}
	for n < len(p) {
		buffer, err := o.sink.await(o.sink.buffers)
		if err != nil {
			return n, err
		}
		if buffer.IsUndefined() {
			buffer = global.Get("ArrayBuffer").New(relaySize)
		}
		bytes := uint8Array.New(buffer, 0, min(len(p)-n, relaySize))
		count := js.CopyBytesToJS(bytes, p[n:])
		o.sink.leader.post(object{"type": "write", "name": o.name, "offset": offset + int64(n), "bytes": bytes}, buffer)
		n += count
	}
	return n, nil
}

func (o *remoteOutput) Finish() (source.File, error) {
	if file, err := o.open(); err != nil {
		return source.File{}, err
	} else if file != nil {
		return file.Finish()
	}
	answer, err := o.sink.ask("finish", o.name)
	if err != nil {
		return source.File{}, err
	}
	return storedFile(o.name, answer.Get("blob"), explainStore), nil
}
