package torch

import (
	"context"
	"encoding/binary"

	"depickle/core/finding"
	"depickle/core/internal/format/pickle"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/core/tensor"
	"depickle/internal/human"
)

// ReadLegacy reads the container from before torch 1.6: five pickles (a magic
// number, a version, system facts, the data and the storages' keys), then each
// storage as an element count and little-endian bytes.
func ReadLegacy(file source.File) (result File, err error) {
	result.Format = "torch legacy"
	var log pickle.Log
	defer func() { result.Globals = log.Globals() }()

	storages := map[string]*legacyStorage{}
	d := &dialect{storage: func(key string, size int64) (tensor.Storage, error) {
		if storages[key] == nil {
			storages[key] = &legacyStorage{file: file, size: size}
		}
		return storages[key], nil
	}}
	var pickles [5]tree.Node
	var offset int64
	for i := range pickles {
		if pickles[i], offset, err = pickle.Read(file, offset, d, &log); err != nil {
			return result, err
		}
	}
	for _, key := range pickles[4].Children() {
		storage := storages[key.String()]
		if storage == nil || storage.start != 0 {
			return result, finding.Problemf("damaged-legacy", fixDamaged, "the file is damaged: its list of storages does not fit its tensors")
		}
		if storage.size > file.Size-offset-8 {
			return result, pickle.ErrTruncated
		}
		storage.start = offset + 8
		offset = storage.start + storage.size
	}
	for key, storage := range storages {
		if storage.start == 0 {
			return result, finding.Problemf("missing-storage", fixDamaged, "the file is incomplete: its storage %s is missing", human.Clip(key, 100))
		}
	}
	result.Root, result.Findings = pickles[3], []finding.Finding{noChecksums}
	return result, nil
}

// A legacyStorage learns its place only after the pickle, when the keys are read.
type legacyStorage struct {
	file        source.File
	start, size int64
}

func (s *legacyStorage) Size() int64      { return s.size }
func (s *legacyStorage) Checksum() uint32 { return 0 }

func (s *legacyStorage) Fill(_ context.Context, p []byte, offset int64) error {
	return s.file.Fill(p, s.start+offset)
}

// Check looks at the count before the bytes. It is all the format offers, and it
// shows when bytes were lost or added earlier in the file.
func (s *legacyStorage) Check(context.Context) error {
	var field [8]byte
	if err := s.file.Fill(field[:], s.start-8); err != nil {
		return err
	}
	count := int64(binary.LittleEndian.Uint64(field[:]))
	for width := int64(1); width <= 16; width *= 2 {
		if s.size%width == 0 && s.size/width == count {
			return nil
		}
	}
	return finding.Problemf("damaged-legacy", fixDamaged, "the file is damaged: the length before its storage is wrong")
}
