package worker

import (
	"bytes"
	"encoding/json"
	"io"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"depickle/core"
	"depickle/core/source"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

// memorySink holds the outputs of all workers.
type memorySink struct {
	sync.Mutex
	files     map[string][]byte
	committed bool

	helped chan struct{} // closed by a helper's first write
	help   func()
	spoils bool // whether helpers write wrong bytes
}

// A workerSink holds the leader back until a helper has written, which tiny files would not give it the time for.
type workerSink struct {
	*memorySink
	leads bool
}

type memoryOutput struct {
	workerSink
	name string
	data []byte
}

func (s workerSink) Create(name string, size int64) (source.Output, error) {
	s.Lock()
	defer s.Unlock()
	if s.files[name] == nil {
		s.files[name] = make([]byte, size)
	}
	return memoryOutput{s, name, s.files[name]}, nil
}

func (s workerSink) Commit() error {
	if s.leads {
		s.committed = true
	}
	return nil
}

func (s workerSink) Discard() error { return nil }

func (o memoryOutput) WriteAt(p []byte, offset int64) (int, error) {
	if !o.leads {
		o.help()
	} else if offset > 0 {
		<-o.helped
	}
	n := copy(o.data[offset:], p)
	if o.spoils && !o.leads {
		o.data[offset] ^= 1
	}
	return n, nil
}

func (o memoryOutput) Finish() (source.File, error) { return source.Bytes(o.name, o.data), nil }

// A team is a worker and its helpers, for which no job is too small.
type team struct {
	t       *testing.T
	worker  *Worker
	replies chan Reply
	sink    *memorySink
	sets    []int

	forwards        int
	read, helpsRead atomic.Int64 // bytes of the inputs, by all and by the helpers
}

type countedReader struct {
	io.ReaderAt
	bytes *atomic.Int64
}

func (r countedReader) ReadAt(p []byte, offset int64) (int, error) {
	r.bytes.Add(int64(len(p)))
	return r.ReaderAt.ReadAt(p, offset)
}

func counted(files []source.File, bytes *atomic.Int64) []source.File {
	files = slices.Clone(files)
	for i, file := range files {
		files[i].ReaderAt = &countedReader{file.ReaderAt, bytes}
	}
	return files
}

func shareEveryJob(t *testing.T) {
	t.Helper()
	bytes, work := leastSharedBytes, leastScoredWork
	leastSharedBytes, leastScoredWork = 0, 0
	t.Cleanup(func() { leastSharedBytes, leastScoredWork = bytes, work })
}

func newTeam(t *testing.T, workers int, sets ...[]source.File) *team {
	t.Helper()
	m := &team{t: t, replies: make(chan Reply, 1), sink: &memorySink{files: map[string][]byte{}, helped: make(chan struct{})}}
	m.sink.help = sync.OnceFunc(func() { close(m.sink.helped) })
	m.worker = New(func(body []byte) {
		if reply, _ := DecodeReply(body); reply.Progress == nil {
			m.replies <- reply
		}
	})
	var helpers []*Helper
	for range workers - 1 {
		helpers = append(helpers, NewHelper())
		t.Cleanup(helpers[len(helpers)-1].Stop)
	}
	m.worker.Forward = func(body []byte, files []source.File, _ source.Sink) []core.Peer {
		peers := fixture.Peers(workers)
		for i, helper := range helpers {
			helper.Handle(body, counted(files, &m.helpsRead), workerSink{m.sink, false}, core.NewPool(1+i, peers[1+i]))
		}
		m.forwards++
		return peers[0]
	}
	if workers == 1 {
		m.worker.Forward = nil
		m.sink.help()
	}
	for i, files := range sets {
		m.sets = append(m.sets, 1+i)
		m.ask(Request{Open: &Open{Set: 1 + i, Files: make([]int, len(files))}}, counted(files, &m.read)...)
	}
	return m
}

func (m *team) ask(r Request, files ...source.File) Reply {
	m.t.Helper()
	r.Keep = m.sets
	m.worker.Handle(r.Encode(), files, workerSink{m.sink, true})
	select {
	case reply := <-m.replies:
		return reply
	case <-time.After(30 * time.Second):
		m.t.Fatal("the workers wait for each other")
		return Reply{}
	}
}

// do plans a job that writes before it carries it out, as the page does.
func (m *team) do(q Query) *core.Report {
	m.t.Helper()
	if q.Of = (Ref{Set: 1}); len(m.sets) > 1 {
		q.With = Ref{Set: 2}
	}
	reply := m.ask(Request{Query: &q})
	if q.Job.Writes() {
		reply = m.ask(Request{Query: &q, Write: true})
	}
	return reply.Report
}

func setsOf(t *testing.T, paths ...string) (sets [][]source.File) {
	t.Helper()
	for _, path := range paths {
		sets = append(sets, fixture.Files(t, fixture.Path(t, path)))
	}
	return sets
}

func TestOutputsAndReportsDoNotDependOnTheNumberOfWorkers(t *testing.T) {
	shareEveryJob(t)
	for name, job := range map[string]struct {
		Query
		paths []string
		says  string // what only comes back from the workers that found it
	}{
		"gather":   {Query{Job: Convert}, []string{"zero/stage-3/run"}, "Joins"},
		"shards":   {Query{Job: Convert, Options: option.Options{DType: "F16", MaxShardSize: 20_000}}, []string{"forward/long/model"}, "Rounding"},
		"merge":    {Query{Job: Merge}, []string{"lora/merge-bf16/base", "lora/merge-bf16/adapter"}, "of their elements unchanged"},
		"quantize": {Query{Job: Convert, Options: option.Options{To: "gguf", Quantize: "q8_0"}}, []string{"field/chat-qwen3/model"}, "with an error of 0."},
		"compare":  {Query{Job: Compare}, []string{"lora/merge-bf16/base", "lora/merge-bf16/merged.safetensors"}, `"changed"`},
		"scan":     {Query{Job: Inspect, Scan: true}, []string{"lora/verify-nan"}, "NaN"},
	} {
		t.Run(name, func(t *testing.T) {
			alone := newTeam(t, 1, setsOf(t, job.paths...)...)
			want := ReportFile(alone.do(job.Query))
			if !bytes.Contains(want, []byte(job.says)) || alone.sink.committed != job.Job.Writes() {
				t.Fatalf("one worker reports %s", want)
			}
			for _, workers := range []int{2, 4} {
				m := newTeam(t, workers, setsOf(t, job.paths...)...)
				if got := ReportFile(m.do(job.Query)); !bytes.Equal(got, want) || m.forwards == 0 {
					t.Errorf("%d workers report\n%s\nand one\n%s", workers, got, want)
				}
				if !maps.EqualFunc(m.sink.files, alone.sink.files, bytes.Equal) {
					t.Errorf("%d workers write other bytes", workers)
				}
			}
		})
	}
}

func TestWhatAHelperWritesIsVerified(t *testing.T) {
	shareEveryJob(t)
	for job, paths := range map[Job][]string{Convert: {"zero/stage-3/run"}, Merge: {"lora/merge-bf16/base", "lora/merge-bf16/adapter"}} {
		m := newTeam(t, 3, setsOf(t, paths...)...)
		m.sink.spoils = true
		if r := m.do(Query{Job: job}); r.ErrorCode != "verification-failed" || m.sink.committed {
			t.Errorf("%s: got %q, and committed is %v", job, r.Error, m.sink.committed)
		}
	}
}

// flatStorage is a file of 32 tensors that all lie in one storage, which has one checksum.
func flatStorage(t *testing.T) []byte {
	t.Helper()
	const elements = 1 << 14
	var opcodes strings.Builder
	for i := range 32 {
		opcodes.WriteString(fixture.Text("part"+strings.Repeat("s", i)) + fixture.View("0", 32*elements, i*elements, elements))
	}
	return fixture.TorchZip(t, "}("+opcodes.String()+"u", map[string][]byte{"0": bytes.Repeat([]byte{1, 2, 3, 4}, 32*elements)})
}

func TestWorkersShareTheChecksumOfOneStorage(t *testing.T) {
	shareEveryJob(t)
	file := flatStorage(t)
	m := newTeam(t, 3, []source.File{source.Bytes("model.pt", file)})
	if r := m.do(Query{Job: Convert}); r.Verification == nil {
		t.Fatal(r.Error)
	}
	if times := float64(m.read.Load()) / float64(len(file)); times > 2.5 {
		t.Errorf("the file was read %.1f times, and not once to write and once to verify", times)
	}
	for _, damaged := range []int{len(file) / 8, len(file) / 3, len(file) * 7 / 8} {
		file := slices.Clone(file)
		file[damaged] ^= 1
		m := newTeam(t, 3, []source.File{source.Bytes("model.pt", file)})
		if r := m.do(Query{Job: Convert}); r.ErrorCode != "bad-checksum" || m.sink.committed {
			t.Errorf("damage at %d gives %q", damaged, r.Error)
		}
	}
}

func TestWorkersScoreAWindowTogether(t *testing.T) {
	shareEveryJob(t)
	conversations := string(fixture.Read(t, fixture.Path(t, "field/chat-qwen3/held-out.jsonl")))
	for _, text := range []string{conversations, strings.Repeat("The fox and the crow were friends. ", 60)} {
		var scores [2]*core.Score
		for i, workers := range []int{1, 3} {
			m := newTeam(t, workers, setsOf(t, "field/chat-qwen3/model", "field/chat-qwen3/adapter")...)
			r := m.do(Query{Job: Score, Text: text})
			if scores[i] = r.Score; r.Score == nil || (m.helpsRead.Load() > 0) != (workers > 1) {
				report, _ := json.Marshal(r)
				t.Fatalf("%d workers report %s", workers, report)
			}
		}
		alike := func(a, b float32) bool { return math.Abs(float64(a-b)) < 1e-4 }
		if !slices.EqualFunc(scores[0].Logprobs, scores[1].Logprobs, alike) || !alike(float32(scores[0].Base.Loss), float32(scores[1].Base.Loss)) {
			t.Errorf("one worker finds a loss of %v, and three of %v", scores[0].Loss, scores[1].Loss)
		}
	}
}

func TestSmallJobsHaveNoHelpers(t *testing.T) {
	m := newTeam(t, 2, setsOf(t, "field/chat-qwen3/model")...)
	m.sink.help()
	for _, q := range []Query{{Job: Convert}, {Job: Score, Text: strings.Repeat("The fox. ", 60)}} {
		if r := m.do(q); r.Status != core.Done || m.forwards > 0 {
			t.Errorf("%s: %q after %d requests to helpers", q.Job, r.Error, m.forwards)
		}
	}
}
