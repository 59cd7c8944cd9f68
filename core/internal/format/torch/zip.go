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
	var signature [4]byte
	if err := file.Fill(signature[:], 0); err != nil {
		return File{}, err
	}
	// torch.load would read such a file as a tar archive or a bare pickle.
	if len(entries) > 0 && string(signature[:]) != localSignature {
		return File{}, ambiguous("it does not start with an entry")
	}
	// torch.load goes by data.pkl, whatever else is there.
	hasPickle := slices.ContainsFunc(entries, func(e *entry) bool { return strings.EqualFold(path.Base(e.name), "data.pkl") })
	root, isExported := exportedRoot(entries)
	if hasPickle || !isExported {
		return readSaved(ctx, entries)
	}
	a, err := newArchive(root, entries)
	if err != nil {
		return File{}, err
	}
	return readExported(ctx, a)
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
	if err != nil {
		return File{}, err
	}
	a, err := newArchive(root, entries)
	if err != nil {
		return File{}, err
	}
	result, err := a.read(ctx)
	result.SavedAs = path.Base(root)
	return result, err
}

// An archive is the entries below a torch zip's root folder, by their names in lower case.
type archive struct {
	entries map[string]*entry
	isCut   bool
}

func newArchive(root string, entries []*entry) (*archive, error) {
	a := &archive{entries: make(map[string]*entry, len(entries))}
	var zipped int64
	for _, e := range entries {
		name, ok := strings.CutPrefix(strings.ToLower(e.name), strings.ToLower(root))
		if !ok {
			continue
		}
		if e.locate != nil {
			zipped += min(e.stored, e.file.Size)
			// Entries that share their bytes would make a small file take hours to check.
			if zipped > 2*e.file.Size {
				return nil, diag.Errorf("damaged-zip", fixDamaged, "the archive is damaged: its entries overlap")
			}
		}
		if a.entries[name] != nil {
			return nil, ambiguous("it holds " + human.Clip(e.name, 200) + " twice")
		}
		a.entries[name] = e
	}
	return a, nil
}

func (a *archive) dialect(ctx context.Context) (*dialect, error) {
	if a.entries["byteorder"] == nil {
		return &dialect{}, nil
	}
	order, err := a.text(ctx, "byteorder")
	if err == nil && order != "big" && order != "little" {
		err = diag.Errorf("damaged-zip", fixDamaged, "its byte order is %q", human.Clip(order, 20))
	}
	return &dialect{bigEndian: order == "big"}, err
}

func (a *archive) read(ctx context.Context) (result File, err error) {
	d, err := a.dialect(ctx)
	if err != nil {
		return result, err
	}
	var log pickle.Log
	defer func() { result.Globals = log.Globals() }()
	if _, scripted := a.entries["constants.pkl"]; scripted {
		return readScript(ctx, a, d, &log)
	}
	if a.entries["data.pkl"].crc == 0 {
		result.Findings = append(result.Findings, noChecksums)
	}
	result.Root, err = a.load(ctx, "data", d, &log)
	return result, err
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
		return nil, diag.Errorf("damaged-zip", fixDamaged, "the archive is damaged: the size of %s is impossible", human.Clip(name, 100))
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
func (a *archive) load(ctx context.Context, name string, d *dialect, log *pickle.Log) (tree.Node, error) {
	data, fault := a.text(ctx, name+".pkl")
	folder := name + "/"
	d.storage = func(key string, _ int64) (tensor.Storage, error) { return a.storage(folder + key) }
	// torch.load checks no CRC, so the calls of a pickle with a bad one have to be logged too.
	root, err := pickle.Load(data, d, log)
	return root, cmp.Or(fault, err)
}
