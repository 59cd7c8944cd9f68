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

	"depickle/core/finding"
	"depickle/core/internal/format/pickle"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/core/tensor"
	"depickle/internal/human"
)

// ReadZip reads the zip container. It touches the directory and the pickle, and no tensor data.
func ReadZip(ctx context.Context, file source.File) (result File, err error) {
	result.Format = "torch zip"
	a, err := openArchive(file)
	if err != nil {
		return result, err
	}
	d := &dialect{}
	if _, ok := a.entries["byteorder"]; ok {
		order, err := a.text(ctx, "byteorder")
		if err != nil {
			return result, err
		}
		if d.bigEndian = order == "big"; !d.bigEndian && order != "little" {
			return result, finding.Problemf("damaged-zip", fixDamaged, "its byte order is %q", human.Clip(order, 20))
		}
	}
	var log pickle.Log
	defer func() { result.Globals = log.Globals() }()
	if _, scripted := a.entries["constants.pkl"]; scripted {
		return readScript(ctx, a, d, &log)
	}
	if a.entries["data.pkl"].CRC32 == 0 {
		result.Findings = append(result.Findings, noChecksums)
	}
	result.Root, err = a.load(ctx, "data", d, &log)
	return result, err
}

// An archive is the entries below a torch zip's root folder.
type archive struct {
	file    source.File
	entries map[string]*zip.File
}

func openArchive(file source.File) (*archive, error) {
	directory := &rationed{File: file, left: maxDirectory}
	reader, err := zip.NewReader(directory, file.Size)
	directory.opened = true
	if err != nil && !errors.Is(err, zip.ErrInsecurePath) {
		return nil, explainZip(file, err)
	}
	root, err := rootFolder(reader.File)
	if err != nil {
		return nil, err
	}
	a := &archive{file: file, entries: make(map[string]*zip.File, len(reader.File))}
	var stored uint64
	for _, entry := range reader.File {
		name, ok := strings.CutPrefix(strings.ToLower(entry.Name), strings.ToLower(root))
		if !ok {
			continue
		}
		// Entries that share their bytes would make a small file take hours to check.
		if stored += min(entry.CompressedSize64, uint64(file.Size)); stored > 2*uint64(file.Size) {
			return nil, finding.Problemf("damaged-zip", fixDamaged, "the archive is damaged: its entries overlap")
		}
		// Readers disagree on which of two equal names counts, which could hide a pickle from us.
		if a.entries[name] != nil {
			return nil, finding.Problemf("damaged-zip", "PyTorch never writes that, so do not load the file. "+fixDamaged,
				"the archive holds %s twice", human.Clip(entry.Name, 200))
		}
		a.entries[name] = entry
	}
	return a, nil
}

// maxDirectory is room for 500,000 entries. archive/zip would hold any number.
const maxDirectory = 64 << 20

// A rationed file gives out only so many bytes until the archive is opened.
type rationed struct {
	source.File
	left   int
	opened bool
}

func (r *rationed) ReadAt(p []byte, offset int64) (int, error) {
	if !r.opened {
		if r.left -= len(p); r.left < 0 {
			return 0, tree.TooLarge("the archive's directory is larger than %d MiB", maxDirectory>>20)
		}
	}
	return r.File.ReadAt(p, offset)
}

// rootFolder finds the folder that holds data.pkl. Its name is arbitrary.
func rootFolder(entries []*zip.File) (string, error) {
	var roots, names []string
	for _, entry := range entries {
		if folder, name := path.Split(entry.Name); strings.EqualFold(name, "data.pkl") {
			roots = append(roots, folder)
		}
		if len(names) < 100 {
			names = append(names, entry.Name)
		}
	}
	switch joined := strings.Join(names, "\n") + "\n"; {
	case len(roots) > 0 && !slices.ContainsFunc(roots, func(root string) bool { return root != roots[0] }):
		return roots[0], nil
	case len(roots) > 1:
		return "", finding.Problemf("other-zip", "Zip each folder by itself.", "the archive holds several checkpoints: %s", human.List(roots, 3))
	case strings.Contains(joined, ".weights.h5\n"):
		return "", finding.Problemf("keras", "Open it with Keras.", "this is a Keras model, not a PyTorch checkpoint")
	case strings.Contains(joined, ".npy\n"):
		return "", finding.Problemf("numpy", "Open it with numpy.load.", "this is a NumPy .npz archive, not a PyTorch checkpoint")
	}
	return "", finding.Problemf("other-zip", "If a checkpoint is inside, unpack the archive and open that.",
		"this zip archive was not written by torch.save: it has no data.pkl, but holds [%s]", human.List(names[:min(len(names), 3)], 3))
}

// explainZip tells a cut from other damage by the directory's last record, which is written last.
func explainZip(file source.File, err error) error {
	if finding.CodeOf(err) != "" {
		return err
	}
	const recordSize = 22
	tail := make([]byte, min(file.Size, 64<<10+recordSize))
	if err := file.Fill(tail, file.Size-int64(len(tail))); err != nil {
		return err
	}
	if at := bytes.LastIndex(tail, []byte("PK\x05\x06")); at < 0 || len(tail)-at < recordSize {
		return pickle.ErrTruncated
	}
	return finding.Problemf("damaged-zip", fixDamaged, "the archive's directory is damaged")
}

// storage returns an entry's bytes. Like torch, it ignores the case of the name.
func (a *archive) storage(name string) (*entryStorage, error) {
	const encrypted = 1
	switch entry := a.entries[strings.ToLower(name)]; {
	case entry == nil:
		return nil, finding.Problemf("missing-storage", fixDamaged, "the archive is incomplete: its storage %s is missing", human.Clip(name, 100))
	case entry.Flags&encrypted != 0 || entry.Method != zip.Store && entry.Method != zip.Deflate:
		return nil, finding.Problemf("zip-method", "Unpack it and zip the folder again with `zip -0 -r`.",
			"the archive is encrypted, or compressed with another method than deflate")
	case entry.CompressedSize64 > uint64(a.file.Size) || entry.UncompressedSize64 > 1<<50 ||
		entry.Method == zip.Store && entry.CompressedSize64 != entry.UncompressedSize64:
		return nil, finding.Problemf("damaged-zip", fixDamaged, "the archive is damaged: the size of %s is impossible", human.Clip(name, 100))
	default:
		return &entryStorage{archive: a, entry: entry}, nil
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
	opened := map[string]tensor.Storage{}
	d.storage = func(key string, _ int64) (tensor.Storage, error) {
		if opened[key] == nil {
			storage, err := a.storage(name + "/" + key)
			if err != nil {
				return nil, err
			}
			opened[key] = storage
		}
		return opened[key], nil
	}
	// torch.load checks no CRC, so the calls of a pickle with a bad one have to be logged too.
	root, err := pickle.Load(data, d, log)
	return root, cmp.Or(fault, err)
}
