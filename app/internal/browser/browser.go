// Package browser is everything that the program asks of a browser, and the only
// package that imports syscall/js. The types in this file are plain data and
// build everywhere; the rest builds for js/wasm.
//
// # The page
//
// [Open] returns the [Page]. One goroutine ranges over [Page.Events], changes its
// state and calls [Page.Render]. No method of Page blocks: what takes time ends
// in an event.
//
// Render morphs the HTML into the document. An element is kept, with its focus,
// caret and scroll position, when its parent is kept and it has the same tag, id,
// data-key, data-testid, name and first class as before. What the user typed,
// ticked, chose or opened stays until the view changes that attribute (value,
// checked, selected, open). While a button is held down, nothing is rendered, so that
// it stays under the pointer. The policy blocks style attributes.
//
// A view asks for events with attributes:
//
//	data-on-click="name"   an Action of that name; likewise data-on-input,
//	                       -change, -scroll and -keydown
//	data-arg="text"        the Action's Arg
//	data-keys="Enter ArrowDown"   the keys that data-on-keydown takes
//	data-pick="id"         a click opens the <input type=file> with that id
//
// Every <input type=file>, with or without webkitdirectory, and a drop anywhere
// in the window give [Listing]. While files are dragged over the window, <html>
// has the class "dragging". All of this works before the program has started:
// the events wait. If the program cannot start, the page shows a <p class="fatal">.
//
// # The worker
//
// The same program runs in a worker, where [InWorker] is true. It ranges over
// [Requests], which come from [Page.Send], and answers with [Reply]. The bodies
// mean nothing to this package.
package browser

import (
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A File is a file that the user gave, or that a job wrote and committed.
type File struct {
	ID   int    // never used twice
	Name string // as in source.File
	Size int64
}

// A Folder is a place on the user's disk that a job may write to.
type Folder struct {
	ID   int
	Name string
}

// An Event is an [Action], [Listing], [Dropped], [Picked], [Replied], [Saved],
// [Crashed], [Failed] or [Abilities].
type Event interface{ event() }

// An Action is a DOM event on an element that has a data-on-* attribute.
type Action struct {
	Name      string  // the attribute's value
	Arg       string  // the element's data-arg
	Value     string  // of the control that was used
	Checked   bool    // likewise
	Key       string  // keydown: as in KeyboardEvent.key
	ScrollTop float64 // scroll: the element's offset, in pixels
}

// Listing reports at once that files were dropped, chosen or taken from a sample. Walking
// their folders takes time. Each Listing gets one [Dropped], in order, even if it was stopped.
type Listing struct{ Stop func() }

// Dropped has at least one file, sorted by name within each folder, or else says why not.
type Dropped struct {
	Files []File
	Input string // the ID of the file input that they were chosen with, if any
	Err   error
}

// Picked answers [Page.PickFolder]. Nothing is sent when the user closes the dialog.
type Picked struct{ Folder Folder }

// Replied carries what the worker passed to [Reply].
type Replied struct{ Body []byte }

// Saved reports that a job committed its sink. It comes before the job's next reply.
type Saved struct {
	Outputs []File // They can be read like a drop until [Page.Discard].
	Folder  string // the picked folder that holds them, or "" when they wait for [Page.Download]
	Area    string // of the browser's storage, in which they wait
}

// Crashed reports that the worker died, with all its state and unanswered requests.
// Its unfinished outputs are being removed, and the next [Page.Send] starts another.
type Crashed struct{ Err error }

// Failed reports that a picker, a download or the clipboard did not work.
// Like those of Dropped and Crashed, Err is a *diag.Diagnostic.
type Failed struct {
	Err    error
	Output int // the ID of the one that could not be downloaded, if that is what failed
}

func (Action) event()    {}
func (Listing) event()   {}
func (Dropped) event()   {}
func (Picked) event()    {}
func (Replied) event()   {}
func (Saved) event()     {}
func (Crashed) event()   {}
func (Failed) event()    {}
func (Abilities) event() {}

// A Store is where outputs wait until they are downloaded.
type Store string

// The stores, best first.
const (
	OPFS      Store = "opfs"      // the origin's private file system
	IndexedDB Store = "indexeddb" // parts on disk, joined into a Blob
	Memory    Store = "memory"    // parts in memory
)

const (
	memoryLimit = 256 << 20
	// Firefox loads a Blob made of parts into memory to download it.
	firefoxJoinLimit = 1 << 30
)

// Abilities says what this browser can do here. It is sent soon after the start,
// and again when outputs have been staged or removed. The zero value refuses nothing.
type Abilities struct {
	Store      Store
	Room       int64 // what is left of the site's quota; 0 when the browser does not tell
	PickFolder bool  // whether [Page.PickFolder] works
	Secure     bool  // whether the page came over https, from localhost or from disk
	Firefox    bool
}

// Refuse returns an error that names the way out if this many
// bytes cannot be staged for download. It does not concern a picked folder.
// Nil is no promise, because no browser tells how much disk is free.
func (a Abilities) Refuse(size int64) error {
	limit, reason := a.Room, "this browser lets the page store only %s more"
	switch {
	case a.Store == Memory:
		limit, reason = memoryLimit, "this browser gives the page no storage, and it keeps at most %s in memory"
	case a.Store == IndexedDB && a.Firefox && (limit == 0 || limit > firefoxJoinLimit):
		limit, reason = firefoxJoinLimit, "here Firefox has to hold a download in memory, which the page allows up to %s"
	}
	if limit == 0 || size <= limit {
		return nil
	}
	return diag.Errorf("too-large", a.wayOut(), "the output needs %s of storage, but "+reason, human.Bytes(size), human.Bytes(limit))
}

func (a Abilities) wayOut() string {
	switch {
	case a.PickFolder:
		return "Choose “Save to a folder”, which writes straight to disk, or use the depickle command line."
	case !a.Secure:
		return "Open the page over https or from localhost, or use the depickle command line."
	}
	return "Open the page in a normal window of Chrome or Edge, or use the depickle command line."
}
