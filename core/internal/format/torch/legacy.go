package torch

import (
	"cmp"
	"context"
	"encoding/binary"
	"maps"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// ReadLegacy reads the container from before torch 1.6: five pickles (a magic
// number, a version, system facts, the data and the storages' keys), then each
// storage as an element count and little-endian bytes.
// Beside the error for a file that is cut short among its storages it returns the tree.
func ReadLegacy(file source.File) (File, error) {
	if isTar, err := isAlsoTar(file); err != nil || isTar {
		return File{Format: legacyFormat}, cmp.Or(err, errAlsoTar)
	}
	result, lost, err := readLegacy(file, nil)
	if err != nil || len(lost) == 0 {
		return result, err
	}
	// Which storages are lost shows only after the tensors have been built on them.
	result, _, err = readLegacy(file, lost)
	return result, cmp.Or(err, pickle.ErrTruncated)
}

const legacyFormat = "torch legacy"

var errAlsoTar = diag.Errorf("damaged-legacy", "PyTorch never writes that, so do not load the file. "+fixDamaged,
	"the file is also a tar archive, and torch.load would run the pickles in that instead")

// isAlsoTar goes by the checksum of the first block, which is all that Python's tarfile asks for.
func isAlsoTar(file source.File) (bool, error) {
	const blockSize, fieldStart, fieldEnd = 512, 148, 156
	block, err := readUpTo(file, 0, blockSize)
	if err != nil || len(block) < blockSize {
		return false, err
	}
	field, _, _ := strings.Cut(string(block[fieldStart:fieldEnd]), "\x00")
	recorded, _ := strconv.ParseInt(strings.TrimSpace(field), 8, 64)
	if block[fieldStart] == 0x80 { // GNU's base 256
		recorded = int64(binary.BigEndian.Uint64(block[fieldStart:]) << 8 >> 8)
	}
	copy(block[fieldStart:fieldEnd], "        ")
	var signed, unsigned int64
	for _, b := range block {
		signed, unsigned = signed+int64(int8(b)), unsigned+int64(b)
	}
	return recorded == signed || recorded == unsigned, nil
}

// readLegacy returns the keys of the storages that the file ends before. The tensors of those that are known to be lost are unreadable.
func readLegacy(file source.File, knownLost map[string]bool) (result File, lost map[string]bool, err error) {
	result.Format = legacyFormat
	var log pickle.Log
	defer func() { result.Globals = log.Globals() }()

	storages := map[string]*legacyStorage{}
	d := &dialect{storage: func(key string, size int64) (tensor.Storage, error) {
		if storages[key] == nil {
			storages[key] = &legacyStorage{file: file, size: size}
		}
		if knownLost[key] {
			return nil, pickle.ErrLost
		}
		return storages[key], nil
	}}
	var pickles [5]tree.Node
	var offset int64
	for i := range pickles {
		if pickles[i], offset, err = pickle.Read(file, offset, d, &log); err != nil {
			return result, nil, err
		}
	}
	lost = map[string]bool{}
	var last *legacyStorage
	for _, key := range pickles[4].Children() {
		storage := storages[key.String()]
		if storage == nil || storage.start != 0 {
			return result, nil, diag.Errorf("damaged-legacy", fixDamaged, "the file is damaged: its list of storages does not fit its tensors")
		}
		storage.start, last = offset+8, storage
		if storage.size > file.Size-storage.start {
			lost[key.String()] = true
		}
		offset = min(storage.start+storage.size, file.Size)
	}
	unlisted := lists.Where(slices.Collect(maps.Keys(storages)), func(key string) bool { return storages[key].start == 0 })
	if len(unlisted) > 0 {
		return result, nil, diag.Errorf("missing-storage", fixDamaged,
			"the file is incomplete: its storage %s is missing", human.Clip(slices.Min(unlisted), 100))
	}
	result.Root, result.Findings = pickles[3], []diag.Diagnostic{noChecksums}
	leaves, _ := tree.Leaves(result.Root) // Whoever takes the tree meets the same limits.
	if i := slices.IndexFunc(leaves, func(leaf tree.Leaf) bool { return leaf.Fills(last) }); i >= 0 {
		result.Tail = []tensor.Named{leaves[i].Named} // Before the last storage, zeros show in the lengths.
	}
	return result, lost, nil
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
	if count == 0 {
		return diag.Errorf("damaged-legacy", fixDamaged, "the file holds zeros where its storage should start, as when a download stops half way")
	}
	return diag.Errorf("damaged-legacy", fixDamaged, "the file is damaged: the length before its storage is wrong")
}
