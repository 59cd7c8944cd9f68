package browser

import (
	"cmp"
	"errors"
	"path"
	"slices"
	"strings"
	"syscall/js"

	"depickle/core/finding"
)

// maxFiles keeps a stray drop, such as a home folder, from looking like a hang.
const maxFiles = 50_000

// OpenSample sends [Dropped] with the files of web/samples/name, as if that folder had been dropped.
func (p *Page) OpenSample(name string) {
	p.drops.in <- func() ([]File, error) {
		found := listing{page: p}
		for _, element := range elements(document.Call("querySelectorAll", "script[data-sample]")) {
			file := element.Get("dataset").Get("sample").String()
			if !strings.HasPrefix(file, name+"/") {
				continue
			}
			blob, err := call(host.Call("unpack", element), "blob")
			if err == nil {
				err = found.add(file, blob)
			}
			if err != nil {
				return nil, err
			}
		}
		return found.files, nil
	}
}

func (p *Page) listDrops() {
	for list := range p.drops.out {
		files, err := list()
		_, explained := errors.AsType[*finding.Problem](err)
		switch {
		case explained:
			p.emit(Failed{err})
		case err != nil:
			p.fail("unreadable", "Try “Choose files” or “Choose folder”.", "the browser could not list what was dropped: %v", err)
		case len(files) == 0:
			p.fail("no-files", "Browsers pass over symbolic links, which a model cache is made of. Drop the files themselves, or use the command line.",
				"there is no file in that folder")
		default:
			p.emit(Dropped{files})
		}
	}
}

// list walks the items that web/input.js took from a drop or a file input.
func (p *Page) list(items js.Value) ([]File, error) {
	found := listing{page: p}
	for _, item := range elements(items) {
		if err := found.addItem(item); err != nil {
			return nil, err
		}
	}
	// Browsers list a folder in any order. What was given by itself keeps its place.
	top := func(f File) string { name, _, _ := strings.Cut(f.Name, "/"); return name }
	place := map[string]int{}
	for i, file := range slices.Backward(found.files) {
		place[top(file)] = i
	}
	slices.SortStableFunc(found.files, func(a, b File) int {
		return cmp.Or(place[top(a)]-place[top(b)], slices.Compare(strings.Split(a.Name, "/"), strings.Split(b.Name, "/")))
	})
	return found.files, nil
}

type listing struct {
	page  *Page
	files []File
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
		return finding.Problemf("too-many-files", "Give the checkpoint's own folder.", "there are more than %d files", maxFiles)
	}
	l.files = append(l.files, File{ID: l.page.keep(blob), Name: name, Size: sizeOf(blob)})
	return nil
}
