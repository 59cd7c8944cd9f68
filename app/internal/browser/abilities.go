package browser

import (
	"depickle/internal/diag"
	"depickle/internal/human"
)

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
// and again when staged outputs have been removed. The zero value refuses nothing.
type Abilities struct {
	Store      Store
	Room       int64 // what is left of the site's quota; 0 when the browser does not tell
	PickFolder bool  // whether [Page.PickFolder] works
	Secure     bool  // whether the page came over https, from localhost or from disk
	Firefox    bool
}

// Refuse returns a *finding.Problem that names the way out if this many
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
