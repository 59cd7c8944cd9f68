// Package state is what the page knows and how events change it. It is plain Go:
// the browser is behind [Host], and views only read.
//
// Actions say what the user wants to see. After each event the state works out
// which answer the visible screen still lacks, and asks the worker for that alone.
package state

import (
	"depickle/app/internal/browser"
	"depickle/app/internal/worker"
	"depickle/internal/diag"
)

// Host is the part of [browser.Page] that the state drives.
type Host interface {
	Send(body []byte, files []browser.File, folder *browser.Folder)
	Cancel()
	Clear()
	Copy(text string)
	Discard(outputs ...browser.Output)
	Download(outputs ...browser.Output)
	DownloadText(name string, text []byte)
	Focus(selector string)
	FocusIfLost(selector string)
	OpenSample(name string)
	PickFolder()
	Reopen(folder string, outputs ...browser.Output) []browser.File
	Reveal(selector string)
	SaveOffline()
	ScrollTo(selector string, top float64)
	SetTitle(title string)
	WarnOnLeave(warn bool)
}

// State is all that the page shows.
type State struct {
	Version   string
	Abilities browser.Abilities

	Sets    []*worker.Set // oldest first
	Current *worker.Entry // nil on the first screen
	Jobs    []worker.Job  // those that fit Current, the likeliest first
	Job     worker.Job    // the visible screen
	Fields  Fields
	Inspector
	Trial

	Task    *Task  // what the worker is busy with
	Notice  string // what the last drop or cancel did
	Stopped bool   // the screen's job was cancelled or died, and waits to be asked again
	Copied  string // the text that was last put on the clipboard

	host     Host
	line     line
	results  map[slot]result
	failure  string
	proposed map[Field][]string // by the questions that have been answered
	drops    [][]browser.File   // waiting for the one before to open
	wish     *wish
	guessed  bool                // Job was not the user's choice
	used     map[worker.Ref]bool // adapters that have been merged or loaded
	typed    map[Field]bool      // paths that the user spells out instead of choosing them

	lastTried worker.Job // whose report "Try it" downloads

	desks map[worker.Ref]desk
	seen  map[worker.Ref]int // by clock, when each checkpoint was last dropped or shown
	clock int

	replacement *Replacement
	early       *worker.Set // a config that came before its weights

	kept       []*Outcome // verified, oldest first
	inUse      []*Outcome // given up, but still open as checkpoints
	unverified *Outcome   // of a write that has just failed
	sampling   bool       // a sample has been asked for, and its files have not come yet
	sample     int        // the ID of the first file of the last sample, until a model has been run

	afterRender []func()
}

// Loading returns the state of a page whose program has not started.
func Loading(version string) *State { return &State{Version: version} }

// New returns the state of the first screen.
func New(host Host, version string) *State {
	return &State{
		Version: version, host: host, Fields: Fields{},
		results: map[slot]result{}, used: map[worker.Ref]bool{}, desks: map[worker.Ref]desk{}, seen: map[worker.Ref]int{},
	}
}

// Update applies one event, and reports whether the page may now look different.
func (s *State) Update(event browser.Event) (changed bool) {
	switch event := event.(type) {
	case browser.Action:
		s.act(event)
	case browser.Listing:
		s.line.listings = append(s.line.listings, listing{stop: event.Stop})
	case browser.Dropped:
		s.listed(event)
	case browser.Picked:
		s.wishToWrite(&event.Folder)
	case browser.Replied:
		s.replied(event.Body)
	case browser.Saved:
		s.saved(event)
	case browser.Crashed:
		s.crashed(event.Err)
	case browser.Failed:
		s.mishap(diag.Sentence(event.Err.Error()))
	case browser.Abilities:
		s.Abilities = event
	}
	s.forgetClosed()
	s.releaseUnused()
	s.advance()
	// Scrolling comes with every frame, and shows nothing new until the rows arrive. What is typed shows by itself.
	action, _ := event.(browser.Action)
	name := Action(action.Name)
	return name != Scroll && name != TypePrompt && (name != TypeText || len(action.Value) > LongText)
}

// Rendered does what has to wait until the document shows this state.
func (s *State) Rendered() {
	s.host.WarnOnLeave(s.Writing() || s.hasUntaken() || s.Task != nil && s.Task.Progress != nil)
	s.host.SetTitle(s.title())
	for _, do := range s.afterRender {
		do()
	}
	s.afterRender = nil
}

func (s *State) focus(selector string) {
	s.afterRender = append(s.afterRender, func() { s.host.Focus(selector) })
}

// mishap tells what went wrong outside the jobs. A verified output stays on offer, and work goes on.
func (s *State) mishap(message string) {
	if s.Verified() != nil || s.Task != nil {
		s.Notice, s.Copied = message, ""
	} else {
		s.failure, s.Notice = message, ""
	}
}

// forgive clears what went wrong before, because the user has moved on.
func (s *State) forgive() {
	s.failure, s.Stopped, s.wish, s.Notice, s.unverified = "", false, nil, "", nil
}
