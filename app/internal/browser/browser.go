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
// checked, selected, open). The policy blocks style attributes.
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

// A File is a file that the user gave.
type File struct {
	ID   int    // never used twice
	Name string // as in source.File
	Size int64
}

// An Output is a file that a job wrote and committed.
type Output struct {
	ID   int
	Name string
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
type Listing struct {
	Stop func() `json:"-"`
}

// Dropped has at least one file, sorted by name within each folder, or else says why not.
type Dropped struct {
	Files []File
	Err   error
}

// Picked answers [Page.PickFolder]. Nothing is sent when the user closes the dialog.
type Picked struct{ Folder Folder }

// Replied carries what the worker passed to [Reply].
type Replied struct{ Body []byte }

// Saved reports that a job committed its sink. It comes before the job's next reply.
type Saved struct {
	Outputs []Output
	Folder  string // the picked folder that holds them, or "" when they wait for [Page.Download]
}

// Crashed reports that the worker died, with all its state and unanswered requests.
// Its unfinished outputs are being removed, and the next [Page.Send] starts another.
type Crashed struct{ Err error }

// Failed reports that a picker, a download or the clipboard did not work.
// Like those of Dropped and Crashed, Err is a *finding.Problem.
type Failed struct{ Err error }

func (Action) event()    {}
func (Listing) event()   {}
func (Dropped) event()   {}
func (Picked) event()    {}
func (Replied) event()   {}
func (Saved) event()     {}
func (Crashed) event()   {}
func (Failed) event()    {}
func (Abilities) event() {}
