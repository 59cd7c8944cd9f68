// Package torch reads the files that torch.save and torch.jit.save write, as a
// tree of inert values and lazy tensors.
package torch

import (
	"archive/zip"
	"bytes"
	"cmp"
	"context"
	"errors"
	"path"
	"slices"
	"strings"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A File is what was read. Beside an error it still holds the globals met so far.
type File struct {
	Format   string
	Root     tree.Node
	Globals  []diag.Global
	Findings []diag.Diagnostic
	SavedAs  string // a zip's root folder, which torch.save names after the file
	// Tail is the tensors with which a file without checksums ends, in the order of their bytes.
	Tail []tensor.Named
}

const fixDamaged = "Get the file again from its source."

var noChecksums = diag.Infof("no-checksums", "",
	"The file records no checksums, so damage to a tensor's bytes since it was saved cannot be seen.").By(diag.NotChecked)

// IsZip reports whether a file that starts with head is a zip archive.
func IsZip(head []byte) bool {
	return bytes.HasPrefix(head, []byte(localSignature)) || bytes.HasPrefix(head, []byte(endSignature))
}

// IsLegacy reports whether head starts with the pickled magic number of the
// container that torch used before version 1.6.
func IsLegacy(head []byte) bool {
	const binary, decimal = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19", "L119547037146038801333356L"
	return bytes.HasPrefix(head, []byte(decimal)) ||
		len(head) > 0 && head[0] == 0x80 && bytes.Contains(head[:min(len(head), 24)], []byte(binary))
}

// ReadPickle reads a pickle that stands alone, and so has no storages to refer to.
func ReadPickle(file source.File) (File, error) {
	var log pickle.Log
	root, _, err := pickle.Read(file, 0, &dialect{}, &log)
	return File{Format: "pickle", Root: root, Globals: log.Globals()}, err
}

// ReadZip reads the zip container. It touches the directory and the pickle, and no tensor data.
// Beside the error for a file that is cut short it returns the tree, if that survives.
func ReadZip(ctx context.Context, file source.File) (result File, err error) {
	entries, err := readDirectory(file)
	switch {
	case errors.Is(err, pickle.ErrTruncated):
		result, err = readCut(ctx, file)
		if end, _ := readUpTo(file, max(file.Size-4096, 0), 4096); len(bytes.TrimRight(end, "\x00")) == 0 {
			result.Findings = append(result.Findings, diag.Warnf("zero-tail", "",
				"The file ends in zeros, as when a download stops half way in a file that had its full size from the start.").At(path.Base(file.Name)))
		}
	case err == nil:
		result, err = readEntries(ctx, file, entries)
	}
	result.Format = cmp.Or(result.Format, "torch zip")
	return result, err
}

func readEntries(ctx context.Context, file source.File, entries []*entry) (File, error) {
	signature, err := file.Head(int64(len(localSignature)))
	if err != nil {
		return File{}, err
	}
	// torch.load would read such a file as a tar archive or a bare pickle.
	if len(entries) > 0 && string(signature) != localSignature {
		return File{}, ambiguous("it does not start with an entry")
	}
	// torch.load goes by data.pkl, whatever else is there.
	hasPickle := slices.ContainsFunc(entries, func(e *entry) bool { return strings.EqualFold(path.Base(e.name), "data.pkl") })
	if marker := slices.IndexFunc(entries, marksExport); marker >= 0 && !hasPickle {
		root, _ := path.Split(entries[marker].name)
		return readExported(ctx, root, entries)
	}
	return readSaved(ctx, entries)
}

// ReadUnzipped reads the files of an archive that someone unpacked. Its checksums stayed behind.
func ReadUnzipped(ctx context.Context, files []source.File) (File, error) {
	entries := make([]*entry, len(files))
	for i, file := range files {
		entries[i] = &entry{file: file, name: file.Name, size: file.Size, stored: file.Size}
	}
	result, err := readSaved(ctx, entries)
	result.Format = "unzipped " + cmp.Or(result.Format, "torch zip")
	return result, err
}

// readSaved reads what torch.save or torch.jit.save wrote.
func readSaved(ctx context.Context, entries []*entry) (File, error) {
	root, err := rootFolder(entries)
	a := &archive{File: File{SavedAs: path.Base(root)}}
	if err == nil {
		err = a.index(root, entries)
	}
	if err == nil {
		err = a.read(ctx)
	}
	return a.File, err
}

// An archive is the entries below a torch zip's root folder, by their names in lower case, with what was read from them.
type archive struct {
	File
	entries map[string]*entry
	isCut   bool
	dialect dialect
	log     pickle.Log
}

func (a *archive) index(root string, entries []*entry) error {
	a.entries = make(map[string]*entry, len(entries))
	var zipped int64
	for _, e := range entries {
		name, ok := strings.CutPrefix(strings.ToLower(e.name), strings.ToLower(root))
		if !ok {
			continue
		}
		if e.atHeader {
			zipped += min(e.stored, e.file.Size)
			// Entries that share their bytes would make a small file take hours to check.
			if zipped > 2*e.file.Size {
				return damaged("its entries overlap")
			}
		}
		if a.entries[name] != nil {
			return ambiguous("it holds " + human.Clip(e.name, 200) + " twice")
		}
		a.entries[name] = e
	}
	return nil
}

func damaged(format string, args ...any) error {
	return diag.Errorf("damaged-zip", fixDamaged, "the archive is damaged: "+format, args...)
}

func (a *archive) readByteOrder(ctx context.Context) error {
	if a.entries["byteorder"] == nil {
		return nil
	}
	order, err := a.text(ctx, "byteorder")
	if err == nil && order != "big" && order != "little" {
		return diag.Errorf("damaged-zip", fixDamaged, "its byte order is %q", human.Clip(order, 20))
	}
	a.dialect.bigEndian = order == "big"
	return err
}

func (a *archive) read(ctx context.Context) (err error) {
	if err := a.readByteOrder(ctx); err != nil {
		return err
	}
	defer func() { a.Globals = a.log.Globals() }()
	if a.entries["constants.pkl"] != nil {
		return a.readScript(ctx)
	}
	if a.entries["data.pkl"].crc == 0 {
		a.Findings = append(a.Findings, noChecksums)
	}
	a.Root, err = a.load(ctx, "data")
	return err
}

// storage returns an entry's bytes. Like torch, it ignores the case of the name.
func (a *archive) storage(name string) (tensor.Storage, error) {
	switch e := a.entries[strings.ToLower(name)]; {
	case e == nil && a.isCut:
		return nil, pickle.ErrLost
	case e == nil:
		return nil, diag.Errorf("missing-storage", fixDamaged, "the archive is incomplete: its storage %s is missing", human.Clip(name, 100))
	case e.encrypted || e.method != zip.Store && e.method != zip.Deflate:
		return nil, diag.Errorf("zip-method", "Unpack it and zip the folder again with `zip -0 -r`.",
			"the archive is encrypted, or compressed with another method than deflate")
	case e.stored > e.file.Size || e.size > 1<<50 || e.method == zip.Store && e.stored != e.size:
		return nil, damaged("the size of %s is impossible", human.Clip(name, 100))
	default:
		return e, nil
	}
}

// text returns an entry's content, also beside the error for a bad checksum.
func (a *archive) text(ctx context.Context, name string) (string, error) {
	storage, err := a.storage(name)
	if err != nil {
		return "", err
	}
	if storage.Size() > pickle.MaxSize {
		return "", pickle.ErrTooLong
	}
	data, err := pickle.ReadString(storage.Size(), func(p []byte, offset int64) error { return storage.Fill(ctx, p, offset) })
	if err != nil {
		return "", err
	}
	return data, storage.Check(ctx)
}

// load reads NAME.pkl, whose storages lie in the folder NAME.
func (a *archive) load(ctx context.Context, name string) (tree.Node, error) {
	data, fault := a.text(ctx, name+".pkl")
	folder := name + "/"
	a.dialect.storage = func(key string, _ int64) (tensor.Storage, error) { return a.storage(folder + key) }
	// torch.load checks no CRC, so the calls of a pickle with a bad one have to be logged too.
	root, err := pickle.Load(data, &a.dialect, &a.log)
	return root, cmp.Or(fault, err)
}

// otherArchives are the zips that are mistaken for checkpoints, by how the name of an entry ends.
var otherArchives = []struct{ ending, code, cause, fix string }{
	{"/.data/extern_modules", "torch-package", "this is a torch.package archive, which holds Python code beside its pickles",
		"Loading it runs that code. If you trust it, load it with torch.package.PackageImporter and save the model's state_dict()."},
	{"_stable_baselines3_version", "stable-baselines3", "this is a stable-baselines3 archive, in which the network is a file of its own",
		"Unpack it and open policy.pth."},
	{".weights.h5", "keras", "this is a Keras model, not a PyTorch checkpoint", "Open it with Keras."},
	{".npy", "numpy", "this is a NumPy .npz archive, not a PyTorch checkpoint", "Open it with numpy.load."},
}

// rootFolder finds the folder that holds data.pkl, whose name is arbitrary, or says what the archive is instead.
func rootFolder(entries []*entry) (string, error) {
	var roots []string
	for _, e := range entries {
		if folder, name := path.Split(e.name); strings.EqualFold(name, "data.pkl") {
			roots = append(roots, folder)
		}
	}
	roots = slices.Compact(roots)
	for _, other := range otherArchives {
		// A package may hold a data.pkl of its own, but not at the top.
		couldBe := len(roots) == 0 || other.code == "torch-package" && strings.Count(roots[0], "/") > 1
		if couldBe && slices.ContainsFunc(entries, func(e *entry) bool { return strings.HasSuffix(e.name, other.ending) }) {
			return "", diag.Errorf(other.code, other.fix, "%s", other.cause)
		}
	}
	switch len(roots) {
	case 0:
		var names []string
		for _, e := range entries[:min(len(entries), 3)] {
			names = append(names, e.name)
		}
		return "", diag.Errorf("other-zip", "If a checkpoint is inside, unpack the archive and open that.",
			"this zip archive was not written by torch.save: it has no data.pkl, but holds [%s]", human.List(names, 3))
	case 1:
		return roots[0], nil
	}
	return "", diag.Errorf("other-zip", "Zip each folder by itself.", "the archive holds several checkpoints: %s", human.List(roots, 3))
}
