// Package worker does all the work behind the page, and defines the messages
// between the two. It builds natively, so tests run it beside the page's state.
//
// The page ends its worker to cancel and replaces one that dies, so a worker holds
// nothing that the page cannot ask for again.
package worker

import (
	"bytes"
	"encoding/json"
	"time"

	"depickle/app/internal/browser"
	"depickle/core"
	"depickle/internal/option"
)

// A Job is something that can be done with a checkpoint.
type Job string

// The jobs.
const (
	Convert Job = "convert"
	Inspect Job = "inspect"
	Health  Job = "health"
	Resume  Job = "resume"
	Compare Job = "compare"
	Check   Job = "check"
	Extract Job = "extract"
	Load    Job = "load"
	Merge   Job = "merge"
	Try     Job = "try"
	Average Job = "average"

	// These have no screen of their own.
	Preview  Job = "preview"
	Generate Job = "generate"
	Chat     Job = "chat"
	Score    Job = "score"

	// These fill the table of a run.
	Runs     Job = "runs" // finds those among the open checkpoints
	CheckRun Job = "check-run"
	Rank     Job = "rank"
)

// RunsModel reports whether the job computes with the model that Try opens.
func (j Job) RunsModel() bool { return j.Generates() || j == Score }

// OpensModel reports whether the job is Try or one of those.
func (j Job) OpensModel() bool { return j == Try || j.RunsModel() }

// FillsTable reports whether the job is about a whole run, and so outlasts the screen of one checkpoint.
func (j Job) FillsTable() bool { return j == Runs || j == CheckRun || j == Rank }

// Generates reports whether the job has that model write, for which it loads the weights.
func (j Job) Generates() bool { return j == Generate || j == Chat }

// Writes reports whether the job ends in files.
func (j Job) Writes() bool {
	return j == Convert || j == Extract || j == Load || j == Merge || j == Average
}

// A Ref names one checkpoint of a [Set]. The zero value names none.
type Ref struct{ Set, Index int }

// A Query is a job with all that its answer depends on.
type Query struct {
	Job Job
	// Of and With are a model and an adapter for Load, Merge and Try, an adapter and its
	// base for Check, and A and B for Compare. Other jobs have only Of.
	Of, With Ref

	Options option.Options `json:",omitzero"`
	Scan    bool           `json:",omitzero"` // of Inspect
	Tensor  int            `json:",omitzero"` // the row that Preview shows

	Run      core.RunOptions `json:",omitzero"`
	Text     string          `json:",omitzero"` // to score
	TextFile int             `json:",omitzero"` // in its place, the ID of the file that comes with the request
	Series   []Ref           `json:",omitzero"` // the steps of a run, or for Runs one checkpoint of each set
}

// Key is the same for queries that have the same answer.
func (q Query) Key() string { return string(marshal(q)) }

// A Request asks for one of Open, Query, Rows, Browse and Stop. An Open, a Query
// or a Stop cancels the query that is still running. Only that query answers a Stop.
type Request struct {
	ID   int
	Keep []int // the sets that are still open

	Open   *Open
	Query  *Query
	Write  bool         // carry out the query's plan
	AsFile bool         // answer with the query's whole report in Reply.File
	OfRun  *core.Report // what the table of a run adds to that file
	Rows   *RowsQuery
	Faults []Row // what a scan found, with the first Rows about its checkpoint
	Browse *BrowseQuery
	Stop   bool
}

// Open makes a set of the files that come with the request.
type Open struct {
	Set   int   // its ID, never used for other files
	Files []int // the ID of each file
	Into  []Ref // checkpoints that the files may complete, the likeliest first
	// Confirmed is set when the user has said that they belong to the first of those.
	Confirmed bool
}

// A Set is files that belong together, and the checkpoints among them. A config.json
// in one set never describes a model in another.
type Set struct {
	ID          int
	Files       []browser.File
	Checkpoints []*Entry // never empty
	Joined      Ref      // the checkpoint that lacked the files, whose set this one replaces
	MayJoin     Ref      // or else one to which they might belong, which only the user knows
	Refusal     string   // why the files are nothing to open or to keep for later, if so
}

// An Entry is what the headers tell about a checkpoint, and so which jobs fit it.
type Entry struct {
	Ref
	Name    string
	Summary *core.Summary
	Files   []string // the names of those that it uses
	Broken  bool     // its weights cannot be used, or it is no checkpoint
	// Incomplete is set while its files are sound, and wait for shards, ranks or any weights at all.
	Incomplete bool
	// Salvageable is set if it is cut short, and some of its weights survive.
	Salvageable bool
	// Published is set if its weights have the name that transformers or PEFT loads from a folder.
	Published bool
	Dangers   []Danger
	// Preferred is set for the one that the command line would take from its set.
	Preferred bool
	Branches  []string // the upper paths of its tree that hold weights

	HasWeights bool
	HasState   bool // of an optimizer, whose health can be judged
	HasHistory bool // a log of the loss, which can be drawn without an optimizer
	Resumable  bool
	IsGPT2     bool
	MayRun     bool
	LoRA       core.LoRAContents

	// The page sets Written for an output that it has opened, and Merged if an adapter went into that.
	Written, Merged bool `json:"-"`
}

// A Danger is what one file's pickle would call that can run code or reach files.
type Danger struct {
	File  string
	Calls []string
}

// A Reply answers the request with its ID. Any number with Progress come before the last.
type Reply struct {
	ID       int
	Progress *Progress
	Took     time.Duration

	Set      *Set
	Report   *core.Report // without the long lists that the page does not show
	Preview  *core.Preview
	Faults   []Row // of a scan
	Rows     *Rows
	Branches *Branches
	File     []byte `json:"-"`

	Defaults *Defaults // of Try
	Runs     []*Run
}

// Progress says how far the current stage has come, and in what time.
type Progress struct {
	core.Progress
	Elapsed time.Duration
	Written *Written // while generating, when Done and Total count tokens
}

// Encode returns the body of a message to the worker.
func (r Request) Encode() []byte { return marshal(r) }

// encode puts File after the JSON, so that the page need not parse it.
func (r Reply) encode() []byte { return append(append(marshal(r), '\n'), r.File...) }

// DecodeReply reads the body of a message from the worker.
func DecodeReply(body []byte) (r Reply, err error) {
	body, r.File, _ = bytes.Cut(body, []byte("\n"))
	err = json.Unmarshal(body, &r)
	return r, err
}

func marshal(message any) []byte {
	body, err := json.Marshal(message)
	if err != nil {
		panic(err) // Messages are plain data. The page reports a worker that dies.
	}
	return body
}
