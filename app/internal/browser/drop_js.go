package browser

import (
	"cmp"
	"context"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"syscall/js"

	"depickle/internal/diag"
)

// maxFiles keeps a stray drop, such as a home folder, from looking like a hang.
const maxFiles = 50_000

// OpenSample lists the files of web/samples/name, as if that folder had been dropped.
func (p *Page) OpenSample(name string) {
	p.list(func(found *listing) error { return found.addSample(name) })
}

// list sends [Listing] now, and [Dropped] with what fill has found.
func (p *Page) list(fill func(*listing) error) {
	found := &listing{page: p}
	p.emit(Listing{Stop: func() { found.stopped.Store(true) }})
	p.drops.in <- func() { p.emit(found.result(fill(found))) }
}

type listing struct {
	page    *Page
	files   []File
	input   string
	stopped atomic.Bool
}

func (l *listing) result(err error) Dropped {
	switch {
	case diag.CodeOf(err) != "":
	case err != nil:
		err = diag.Errorf("unreadable", "Try “Choose files” or “Choose folder”.", "the browser could not list what was dropped: %v", err)
	case len(l.files) == 0:
		err = diag.Errorf("no-files", "Browsers pass over symbolic links, which a model cache is made of. Drop the files themselves, or use the command line.",
			"there is no file in that folder")
	default:
		return Dropped{Files: l.files, Input: l.input}
	}
	return Dropped{Err: err}
}

func (l *listing) addSample(name string) error {
	for _, element := range elements(document.Call("querySelectorAll", "script[data-sample]")) {
		file := element.Get("dataset").Get("sample").String()
		if !strings.HasPrefix(file, name+"/") {
			continue
		}
		blob, err := call(host.Call("unpack", element), "blob")
		if err == nil {
			err = l.add(file, blob)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// addItems walks the items that web/input.js took from a drop or a file input.
func (l *listing) addItems(items js.Value) error {
	for _, item := range elements(items) {
		if err := l.addItem(item); err != nil {
			return err
		}
	}
	// Browsers list a folder in any order. What was given by itself keeps its place.
	top := func(f File) string { name, _, _ := strings.Cut(f.Name, "/"); return name }
	place := map[string]int{}
	for i, file := range slices.Backward(l.files) {
		place[top(file)] = i
	}
	slices.SortStableFunc(l.files, func(a, b File) int {
		return cmp.Or(place[top(a)]-place[top(b)], slices.Compare(strings.Split(a.Name, "/"), strings.Split(b.Name, "/")))
	})
	return nil
}

func (l *listing) addItem(item js.Value) error {
	if entry := item.Get("entry"); entry.Truthy() {
		return l.addFolder(entry.Get("name").String(), entry)
	}
	if promise := item.Get("handle"); promise.Truthy() {
		handle, err := await(promise)
		if err != nil || !handle.Truthy() {
			return err
		}
		return l.addFolder(handle.Get("name").String(), handle)
	}
	file := item.Get("file")
	if !file.Truthy() {
		return nil
	}
	name := cmp.Or(file.Get("webkitRelativePath").String(), file.Get("name").String())
	if strings.Contains(path.Dir(name), "/.") {
		return nil // It lies in a hidden folder.
	}
	return l.add(name, file)
}

// addFolder takes a FileSystemDirectoryEntry or a FileSystemDirectoryHandle.
func (l *listing) addFolder(name string, folder js.Value) error {
	children, err := childrenOf(folder)
	if err != nil {
		return err
	}
	for _, child := range children {
		if l.stopped.Load() {
			return context.Canceled
		}
		base := child.Get("name").String()
		if child.Get("isFile").Truthy() || child.Get("kind").String() == "file" {
			err = l.addChild(name+"/"+base, child)
		} else if !strings.HasPrefix(base, ".") {
			err = l.addFolder(name+"/"+base, child)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func childrenOf(folder js.Value) (children []js.Value, err error) {
	if folder.Get("values").Truthy() {
		return collect(folder.Call("values"))
	}
	reader := folder.Call("createReader")
	for {
		batch, err := wait(func(resolve, reject js.Func) { reader.Call("readEntries", resolve, reject) })
		if err != nil || batch.Length() == 0 {
			return children, err
		}
		children = append(children, elements(batch)...)
	}
}

func (l *listing) addChild(name string, child js.Value) (err error) {
	var file js.Value
	if child.Get("kind").Truthy() {
		file, err = call(child, "getFile")
	} else {
		file, err = wait(func(resolve, reject js.Func) { child.Call("file", resolve, reject) })
	}
	switch {
	case threw(err, "NotFoundError"): // A broken link, or a run that is tidying up its checkpoints.
		return nil
	case err != nil:
		return err
	}
	return l.add(name, file)
}

func (l *listing) add(name string, blob js.Value) error {
	if len(l.files) == maxFiles {
		return diag.Errorf("too-many-files", "Give the checkpoint's own folder.", "there are more than %d files", maxFiles)
	}
	l.files = append(l.files, File{ID: l.page.keep(blob), Name: name, Size: sizeOf(blob)})
	return nil
}
