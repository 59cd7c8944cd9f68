package source

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"sync"
	"syscall"

	"depickle/internal/diag"
)

// maxIdle is how many files stay open between reads or writes. A run has a file for
// each of its ranks, which can be more than a process may have open.
const maxIdle = 32

// A handle is a file on disk that is opened when it is needed.
type handle struct {
	path string
	flag int

	// These are guarded by pool.
	file  *os.File
	users int
	err   error // it was closed for good, or closing it failed
}

var pool = struct {
	sync.Mutex
	idle []*handle // open and unused, the oldest first
	room int
}{room: maxIdle}

// use calls do with the open file.
func (h *handle) use(do func(*os.File) error) error {
	file, err := h.acquire()
	if err != nil {
		return err
	}
	defer h.release()
	return do(file)
}

func (h *handle) acquire() (_ *os.File, err error) {
	pool.Lock()
	defer pool.Unlock()
	if h.err != nil {
		return nil, h.err
	}
	for h.file == nil {
		h.file, err = os.OpenFile(h.path, h.flag, 0o666)
		if errors.Is(err, syscall.EMFILE) && len(pool.idle) > 0 {
			pool.room = len(pool.idle) / 2 // The rest of the program opens files too.
			trimPool()
		} else if err != nil {
			return nil, err
		}
	}
	h.leavePool()
	h.users++
	return h.file, nil
}

func (h *handle) release() {
	pool.Lock()
	defer pool.Unlock()
	h.users--
	if h.users == 0 && h.file != nil {
		pool.idle = append(pool.idle, h)
	}
	trimPool()
}

func trimPool() {
	for len(pool.idle) > pool.room {
		pool.idle[0].shut()
	}
}

func (h *handle) leavePool() {
	pool.idle = slices.DeleteFunc(pool.idle, func(other *handle) bool { return other == h })
}

// shut keeps the error, because a network disk may report a failed write only now.
func (h *handle) shut() {
	if h.file != nil {
		h.leavePool()
		h.err, h.file = h.file.Close(), nil
	}
}

// close ends the file's use, and returns the error of any closing.
func (h *handle) close() error {
	pool.Lock()
	defer pool.Unlock()
	h.shut()
	err := h.err
	h.err = fs.ErrClosed
	if errors.Is(err, fs.ErrClosed) {
		return nil
	}
	return err
}

// explainTooManyOpen returns nil for any other error.
func explainTooManyOpen(err error) error {
	if !errors.Is(err, syscall.EMFILE) && !errors.Is(err, syscall.ENFILE) {
		return nil
	}
	return diag.Errorf("too-many-open-files", "Raise the limit (ulimit -n 1024), or close other programs.",
		"the system allows no more open files")
}
