package state_test

import (
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	"depickle/app/internal/browser"
	"depickle/app/internal/state"
	"depickle/app/internal/view"
	"depickle/app/internal/worker"
	"depickle/core/source"
	"depickle/internal/testing/fixture"
)

// A session is the page without a browser: the real state, views and worker, with
// files and outputs on disk. The worker gets its requests only in settle, so a test
// can act while they wait.
type session struct {
	*state.State
	t *testing.T

	worker   *worker.Worker
	events   chan browser.Event
	requests []func()
	files    []source.File // by ID
	output   string        // the folder that the last job committed
	scratch  string
	sent     int
	clears   int
	samples  int
	warns    bool              // on leaving
	stops    int               // of listings
	texts    map[string][]byte // downloaded
	page     string            // as rendered after the last event
}

// Rendering makes much garbage and keeps little, so without a ballast a quarter of the time goes to collecting.
func TestMain(m *testing.M) {
	defer runtime.KeepAlive(make([]byte, 128<<20))
	m.Run()
}

func newSession(t *testing.T) *session {
	t.Helper()
	s := &session{t: t, scratch: t.TempDir(), texts: map[string][]byte{}}
	s.State = state.New(host{s}, "test")
	host{s}.Cancel()
	t.Cleanup(func() { s.worker.Stop() })
	return s
}

type host struct{ s *session }

func (h host) Send(body []byte, given []browser.File, _ *browser.Folder) {
	var files []source.File
	for _, f := range given {
		files = append(files, source.File{Name: f.Name, Size: h.s.files[f.ID].Size, ReaderAt: h.s.files[f.ID]})
	}
	h.s.sent++
	dir := filepath.Join(h.s.scratch, strconv.Itoa(h.s.sent))
	h.s.requests = append(h.s.requests, func() { h.s.worker.Handle(body, files, sink{source.Dir(dir), dir, h.s}) })
}

func (h host) Cancel() {
	events := make(chan browser.Event, 1<<12)
	h.s.events, h.s.requests = events, nil
	h.s.worker = worker.New(func(body []byte) { events <- browser.Replied{Body: body} })
}

func (h host) DownloadText(name string, text []byte) { h.s.texts[name] = text }
func (h host) WarnOnLeave(warn bool)                 { h.s.warns = warn }
func (h host) OpenSample(string)                     { h.s.samples++ }
func (h host) Discard(browser.Saved)                 { h.s.clears++ }
func (host) Copy(string)                             {}
func (host) Download(browser.Saved, ...browser.File) {}
func (host) Focus(string)                            {}
func (host) FocusIfLost(string)                      {}
func (host) PickFolder()                             {}
func (host) Reveal(string)                           {}
func (host) RevealIn(string, string)                 {}
func (host) SaveOffline()                            {}
func (host) ScrollTo(string, float64)                {}
func (host) SetTitle(string)                         {}

type sink struct {
	source.Sink
	dir string
	s   *session
}

func (k sink) Commit() error {
	err := k.Sink.Commit()
	entries, _ := os.ReadDir(k.dir)
	var saved browser.Saved
	for _, entry := range entries {
		saved.Outputs = append(saved.Outputs, browser.File{Name: entry.Name()})
	}
	k.s.output = k.dir
	k.s.events <- saved
	return err
}

// event applies one event, and renders every state that it leads through.
func (s *session) event(event browser.Event) {
	if saved, ok := event.(browser.Saved); ok {
		for i, output := range saved.Outputs {
			f := fixture.Files(s.t, filepath.Join(s.output, output.Name))[0]
			saved.Outputs[i].ID, saved.Outputs[i].Size = len(s.files), f.Size
			s.files = append(s.files, f)
		}
	}
	s.Update(event)
	s.page = view.Page(s.State)
	if unmet := s.unmetRemedy(s.page); unmet != "" {
		s.t.Error(unmet)
	}
	s.Rendered()
}

// settle lets the worker answer until nothing is asked any more.
func (s *session) settle() {
	for len(s.requests) > 0 {
		s.step()
	}
}

// step lets it answer one request.
func (s *session) step() {
	handle := s.requests[0]
	s.requests = s.requests[1:]
	handle()
	for answered, events := false, s.events; !answered; {
		event := <-events
		if replied, ok := event.(browser.Replied); ok {
			reply, _ := worker.DecodeReply(replied.Body)
			answered = reply.Progress == nil
		}
		s.event(event)
	}
}

// dropping starts a drop, and returns the event that ends it.
func (s *session) dropping(files ...source.File) browser.Dropped {
	s.event(browser.Listing{Stop: func() { s.stops++ }})
	var dropped browser.Dropped
	for _, f := range files {
		dropped.Files = append(dropped.Files, browser.File{ID: len(s.files), Name: f.Name, Size: f.Size})
		s.files = append(s.files, f)
	}
	return dropped
}

// drop takes absolute paths, or names below testdata/cases.
func (s *session) drop(paths ...string) {
	s.t.Helper()
	var files []source.File
	for _, path := range paths {
		if !filepath.IsAbs(path) {
			path = fixture.Path(s.t, path)
		}
		files = append(files, fixture.Files(s.t, path)...)
	}
	s.event(s.dropping(files...))
	s.settle()
}

func (s *session) do(action state.Action, arg string) {
	s.event(browser.Action{Name: string(action), Arg: arg})
	s.settle()
}

func (s *session) set(field state.Field, value string) {
	s.t.Helper()
	s.shows(`id="` + string(field) + `"`)
	s.event(browser.Action{Name: string(state.Edit), Arg: string(field), Value: value})
	s.settle()
}

func (s *session) open(job worker.Job) {
	s.t.Helper()
	if !slices.Contains(s.Jobs, job) {
		s.t.Fatalf("the jobs are %v, without %s", s.Jobs, job)
	}
	s.do(state.Show, string(job))
}

func (s *session) expect(phase state.Phase, job worker.Job) {
	s.t.Helper()
	if s.Phase() != phase || s.Job != job {
		s.t.Fatalf("%s is %s, want %s to be %s; the problem is %q", s.Job, s.Phase(), job, phase, s.Problem())
	}
}

func (s *session) expectOpen(names ...string) {
	s.t.Helper()
	var got []string
	for _, e := range s.Entries() {
		got = append(got, e.Name)
	}
	if !slices.Equal(got, names) {
		s.t.Fatalf("the open checkpoints are %q, want %q", got, names)
	}
}

func (s *session) shows(html string) {
	s.t.Helper()
	if !strings.Contains(s.page, html) {
		s.t.Fatalf("the %s screen lacks %s; the problem is %q", s.Job, html, s.Problem())
	}
}

// write runs the visible job and checks its output against a case.
func (s *session) write(name string) {
	s.t.Helper()
	s.shows(`data-testid="` + string(s.Job) + `"`)
	s.do(state.Write, "")
	s.expect(state.PhaseVerified, s.Job)
	fixture.Load(s.t, name).CheckOutput(s.t, s.output)
}
