package source

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"depickle/internal/diag"
	"depickle/internal/option"
)

// Dir returns a sink that writes into a folder, making it if need be. Files have
// temporary names until Commit, and no file is ever replaced. It refuses a folder that holds a model's files.
func Dir(path string) Sink { return &dirSink{path: filepath.Clean(path)} }

type dirSink struct {
	path    string
	made    []string // folders that did not exist, innermost first
	staging string
	lock    *os.File
	outputs []*dirOutput
}

func (d *dirSink) Create(name string, _ int64) (Output, error) {
	if name != filepath.Base(name) || !filepath.IsLocal(name) {
		return nil, diag.Errorf("bad-name", "Rename the file.", "%q cannot name an output", name)
	}
	if _, err := os.Lstat(filepath.Join(d.path, name)); err == nil {
		return nil, errExists(filepath.Join(d.path, name))
	}
	if d.staging == "" {
		if err := d.refuseLoaded(nil); err != nil {
			return nil, err
		}
		if err := d.stage(); err != nil {
			return nil, d.explain(err)
		}
	}
	output := &dirOutput{sink: d, name: name}
	output.path, output.flag = filepath.Join(d.staging, name+partialSuffix), os.O_RDWR|os.O_CREATE|os.O_EXCL
	if err := output.use(func(*os.File) error { return nil }); err != nil {
		return nil, d.explain(err)
	}
	output.flag = os.O_RDWR
	d.outputs = append(d.outputs, output)
	return output, nil
}

// refuseLoaded looks at all in the folder but its own files.
func (d *dirSink) refuseLoaded(own []string) error {
	entries, _ := os.ReadDir(d.path) // Writing says what is wrong with the folder.
	for _, entry := range entries {
		if err := RefuseLoaded(d.path, entry.Name()); err != nil && !slices.Contains(own, entry.Name()) {
			return err
		}
	}
	return nil
}

// loaded matches the files that transformers, PEFT, diffusers and Ollama read from a model's folder without being told to.
var loaded = regexp.MustCompile(`(?i)^(` + strings.Join([]string{
	`(\w+_)?config\.json`, `model_index\.json`, `modules\.json`, `Modelfile`, `model\.gguf`,
	`(model|pytorch_model|adapter_model|diffusion_pytorch_model)([.-][\w.-]+)?\.(safetensors|bin)(\.index\.json)?`,
	`tokenizer\.(json|model)`, `(special_tokens_map|added_tokens|tekken)\.json`, `vocab\.(json|txt)`, `merges\.txt`, `(\w*piece|spm)[\w.]*\.model`,
	`chat_template\.(jinja|json)`, `additional_chat_templates`,
}, "|") + `)$`)

// RefuseLoaded returns an error if a loader would mix this file of a folder into a model that is written there.
func RefuseLoaded(folder, name string) error {
	if !loaded.MatchString(name) {
		return nil
	}
	return diag.Errorf("output-exists", "Choose a new or an empty folder: nothing is overwritten.",
		"%s exists already, and a loader would take it for part of the output", filepath.Join(folder, name))
}

// RefuseInputFolder returns an error if the sink writes into the folder of one of the files.
func RefuseInputFolder(sink Sink, inputs []File) error {
	d, isDir := sink.(*dirSink)
	if !isDir {
		return nil
	}
	output, err := os.Stat(d.path)
	if err != nil {
		return nil //nolint:nilerr // A folder that is still to be made holds no input.
	}
	seen := map[string]bool{}
	for _, input := range inputs {
		file, isOnDisk := input.ReaderAt.(*diskFile)
		if !isOnDisk {
			continue
		}
		dir := file.path
		for range max(strings.Count(input.Name, "/"), 1) { // up to the folder that was given
			if dir = filepath.Dir(dir); seen[dir] {
				break
			}
			seen[dir] = true
			if info, err := os.Stat(dir); err == nil && os.SameFile(info, output) {
				return diag.Errorf("output-is-input", "Choose a new folder, which may lie inside this one.", "%s is the folder of the input %s", d.path, input.Name)
			}
		}
	}
	return nil
}

func (d *dirSink) stage() (err error) {
	for dir := d.path; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Lstat(dir); !errors.Is(err, fs.ErrNotExist) {
			break
		}
		d.made = append(d.made, dir)
	}
	if err := os.MkdirAll(d.path, 0o777); err != nil {
		return err
	}
	removeAbandoned(d.path)
	if d.staging, err = os.MkdirTemp(d.path, stagingPrefix); err != nil {
		return err
	}
	d.lock, _, err = lockStaging(d.staging)
	return err
}

func (d *dirSink) Commit() error {
	published, err := d.publishAll()
	if err != nil {
		for _, name := range published {
			_ = os.Remove(filepath.Join(d.path, name))
		}
		return d.explain(err)
	}
	d.made = nil
	return d.Discard()
}

// publishAll looks at the folder last, so that of two runs that race, the later sees the other's files.
func (d *dirSink) publishAll() (published []string, err error) {
	for _, output := range d.outputs {
		if err := output.close(); err != nil {
			return published, err
		}
		if err := publish(output.path, filepath.Join(d.path, output.name)); err != nil {
			return published, err
		}
		published = append(published, output.name)
	}
	return published, d.refuseLoaded(published)
}

// publish links rather than renames, because a rename would replace a file that
// appeared in the meantime.
func publish(staged, final string) error {
	if os.Link(staged, final) == nil {
		return nil
	}
	if _, err := os.Lstat(final); err == nil {
		return errExists(final)
	}
	return os.Rename(staged, final) // This file system has no hard links.
}

func (d *dirSink) Discard() error {
	for _, output := range d.outputs {
		_ = output.close()
	}
	_ = d.lock.Close()
	err := os.RemoveAll(d.staging)
	for _, dir := range d.made {
		_ = os.Remove(dir) // It stays if somebody else has put something there.
	}
	*d = dirSink{path: d.path}
	return err
}

func (d *dirSink) explain(err error) error {
	cause, ok := errors.AsType[syscall.Errno](err)
	switch {
	case !ok:
		return err
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		return diag.Errorf("no-space", "Free some space or choose another disk.", "there is no space left for %s", d.path)
	case errors.Is(err, syscall.EFBIG):
		return diag.Asking(diag.Errorf("file-too-large",
			"Write smaller files (--max-shard-size 2GB), or choose another disk. FAT32 holds 4 GB in one.",
			"a file in %s would be larger than its disk or a limit on file sizes allows", d.path), diag.Ask(option.MaxShardSize))
	case errors.Is(err, fs.ErrNotExist) && d.staging != "":
		return diag.Errorf("folder-gone", "Run it again, and leave the folder in place until it is done.",
			"%s was deleted or moved while it was being written", d.path)
	}
	return cmp.Or(explainTooManyOpen(err),
		diag.Errorf("unwritable", "Choose a folder that you can write to.", "cannot write to %s: %v", d.path, cause))
}

func errExists(path string) error {
	return diag.Errorf("output-exists", "Choose another folder or move that file: nothing is overwritten.", "%s exists already", path)
}

type dirOutput struct {
	handle
	sink *dirSink
	name string
}

func (o *dirOutput) WriteAt(p []byte, offset int64) (n int, err error) {
	err = o.use(func(file *os.File) error {
		n, err = file.WriteAt(p, offset)
		return err
	})
	return n, o.sink.explain(err)
}

func (o *dirOutput) ReadAt(p []byte, offset int64) (n int, err error) {
	err = o.use(func(file *os.File) error {
		n, err = file.ReadAt(p, offset)
		return err
	})
	return n, o.sink.explain(err)
}

func (o *dirOutput) Finish() (File, error) {
	info, err := os.Stat(o.path)
	if err != nil {
		return File{}, o.sink.explain(err)
	}
	return File{Name: o.name, Size: info.Size(), ReaderAt: o}, nil
}

// Outputs are written in a hidden folder inside their own. Its writer holds a lock
// on a file there, which the system gives up when the process ends, however it does.
const (
	stagingPrefix = ".depickle-"
	partialSuffix = ".partial"
	lockName      = "lock"
)

// lockStaging returns the open lock file, and whether this process now holds it.
func lockStaging(staging string) (*os.File, bool, error) {
	lock, err := os.OpenFile(filepath.Join(staging, lockName), os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return nil, false, err
	}
	return lock, tryLock(lock), nil
}

// removeAbandoned removes the staging folders of runs that were killed.
func removeAbandoned(dir string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		staging := filepath.Join(dir, entry.Name())
		if !entry.IsDir() || !strings.HasPrefix(entry.Name(), stagingPrefix) || !holdsOnlyPartials(staging) {
			continue
		}
		lock, isAbandoned, err := lockStaging(staging)
		if err != nil {
			continue
		}
		_ = lock.Close()
		if isAbandoned {
			_ = os.RemoveAll(staging)
		}
	}
}

// holdsOnlyPartials is false for a folder without any, whose writer may be about to lock it.
func holdsOnlyPartials(staging string) bool {
	entries, _ := os.ReadDir(staging)
	entries = slices.DeleteFunc(entries, func(entry fs.DirEntry) bool { return entry.Name() == lockName })
	isForeign := func(entry fs.DirEntry) bool {
		return !entry.Type().IsRegular() || filepath.Ext(entry.Name()) != partialSuffix
	}
	return len(entries) > 0 && !slices.ContainsFunc(entries, isForeign)
}
