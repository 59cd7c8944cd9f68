package torch

import (
	"archive/zip"
	"bytes"
	"context"
	"errors"
	"path"
	"strings"

	"depickle/core/finding"
	"depickle/core/internal/pickle"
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
	reader, err := zip.NewReader(file, file.Size)
	if err != nil && !errors.Is(err, zip.ErrInsecurePath) {
		return nil, explainZip(file, err)
	}
	root, err := rootFolder(reader.File)
	if err != nil {
		return nil, err
	}
	a := &archive{file: file, entries: make(map[string]*zip.File, len(reader.File))}
	for _, entry := range reader.File {
		name, ok := strings.CutPrefix(entry.Name, root)
		if !ok {
			continue
		}
		// Readers disagree on which of two equal names counts, which could hide a pickle from us.
		if name = strings.ToLower(name); a.entries[name] != nil {
			return nil, finding.Problemf("damaged-zip", "PyTorch never writes that, so do not load the file. "+fixDamaged,
				"the archive holds %s twice", human.Clip(entry.Name, 200))
		}
		a.entries[name] = entry
	}
	return a, nil
}

// rootFolder finds the folder that holds data.pkl. Its name is arbitrary.
func rootFolder(entries []*zip.File) (string, error) {
	var roots, names []string
	for _, entry := range entries {
		if folder, name := path.Split(entry.Name); name == "data.pkl" {
			roots = append(roots, folder)
		}
		if len(names) < 100 {
			names = append(names, entry.Name)
		}
	}
	switch joined := strings.Join(names, "\n") + "\n"; {
	case len(roots) == 1:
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

func (a *archive) text(ctx context.Context, name string) (string, error) {
	storage, err := a.storage(name)
	if err != nil {
		return "", err
	}
	if storage.Size() > pickle.MaxSize {
		return "", pickle.ErrTooLong
	}
	reader, err := tensor.View(tensor.U8, tensor.Shape{storage.Size()}, storage, 0, nil).Open(ctx)
	if err != nil {
		return "", err
	}
	defer reader.Close()
	return pickle.ReadString(reader, storage.Size())
}

// load reads NAME.pkl, whose storages lie in the folder NAME.
func (a *archive) load(ctx context.Context, name string, d *dialect, log *pickle.Log) (tree.Node, error) {
	data, err := a.text(ctx, name+".pkl")
	if err != nil {
		return tree.Node{}, err
	}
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
	return pickle.Load(data, d, log)
}
