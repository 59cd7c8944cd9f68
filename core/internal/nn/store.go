package nn

import (
	"context"
	"fmt"
	"io"
	"runtime"
	"slices"
	"sync"

	"depickle/core/internal/kernel"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/internal/lists"
)

// A matrix is a weight, wherever it is. A vector is a matrix of one column.
type matrix struct {
	name       string
	source     *tensor.Tensor
	format     kernel.Format
	rows, cols int
	twin       *matrix // one that this seems to repeat
	offset     float32 // is added to the values of a small one

	held   kernel.Weights // its place in the store, once it has one
	loaded bool           // whether it is there
	values []float32      // of a small one, once it has been used
}

func newMatrix(name string, source *tensor.Tensor) *matrix {
	if source.DType() == tensor.F64 {
		source = source.Cast(tensor.F32)
	}
	m := &matrix{name: name, source: source, format: tensor.Formats[source.DType()], rows: 1}
	if shape := source.Shape(); len(shape) > 0 {
		m.rows = int(max(shape[0], 1))
	}
	m.cols = int(source.Elements()) / m.rows
	return m
}

func aboutTensor(name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("tensor %s: %w", name, err)
}

// widen reads the whole matrix into values, unless it is there.
func (m *matrix) widen(ctx context.Context) error {
	if m.values != nil {
		return nil
	}
	data, err := m.source.Head(ctx, m.source.Size())
	if err != nil {
		return aboutTensor(m.name, err)
	}
	m.values = make([]float32, m.rows*m.cols)
	kernel.Widen(m.values, data, m.format)
	for i := range m.values {
		m.values[i] += m.offset
	}
	return nil
}

func (m *matrix) grid() kernel.Grid { return kernel.GridOf(m.values, m.rows, m.cols) }

// A block is large enough that handing it to a core costs little, and small enough that a stop is noticed at once.
const (
	smallestBlock = 64 << 10
	largestBlock  = 2 << 20
	mostBlockRows = 1024 // Each core holds the logits of a block for a whole window.
)

// blockRows gives each core several blocks, so that they finish together.
func (m *matrix) blockRows(cores int) int {
	rowBytes := m.cols * m.format.Size()
	size := min(max(m.rows*rowBytes/(3*cores), smallestBlock), largestBlock)
	return kernel.Padded(min(max(size/rowBytes, 1), mostBlockRows))
}

// eachBlock visits all of a matrix's rows, in blocks that start at row first, several at a time.
// If it is not loaded, the cores take turns to read their next block, so one reads while the others compute.
func (p *pass) eachBlock(m *matrix, visit func(first int, block kernel.Weights, room *scratch)) {
	if p.err != nil {
		return
	}
	rows := m.blockRows(cores())
	var stream *blockStream
	if !m.loaded {
		reader, err := m.source.Open(p.ctx)
		if err != nil {
			p.err = aboutTensor(m.name, err)
			return
		}
		defer reader.Close()
		stream = &blockStream{matrix: m, reader: reader, step: rows}
	}
	p.inParallel(lots(m.rows, rows), func(task int, room *scratch) (err error) {
		var block kernel.Weights
		first := task * rows
		if stream == nil {
			block = m.held.Band(first, min(rows, m.rows-first))
		} else if first, block, err = stream.next(room); err != nil {
			return aboutTensor(m.name, err)
		}
		visit(first, block, room)
		tensor.AddProgress(p.ctx, int64(block.Rows*block.Stride))
		return nil
	})
}

// A blockStream gives a matrix's next block to whoever asks first.
type blockStream struct {
	*matrix
	step int

	turn   sync.Mutex
	reader io.Reader
	row    int
	err    error
}

func (s *blockStream) next(room *scratch) (first int, block kernel.Weights, err error) {
	s.turn.Lock()
	defer s.turn.Unlock()
	first, rows := s.row, min(s.step, s.rows-s.row)
	s.row += rows
	data := atLeast(&room.bytes, rows*s.cols*s.format.Size())
	if s.err == nil {
		_, s.err = io.ReadFull(s.reader, data)
	}
	return first, kernel.WeightsOf(data, s.format, rows, s.cols), s.err
}

// A Store holds the weights of networks, and what they have in common only once. The zero value is ready to use.
type Store struct {
	networks []*Network
	matrices map[matrixKey]*matrix
	pool     pool
}

type matrixKey struct {
	source    any
	transform string
	slice     int // from 1, or 0 for the whole tensor
}

func (s *Store) matrix(t model.Param) *matrix { return s.shared(t, 0, t.Value) }

// slice returns t[i] of a tensor with three dimensions.
func (s *Store) slice(t model.Param, i int) *matrix {
	return s.shared(t, 1+i, func() *tensor.Tensor { return t.Value().Select(int64(i)) })
}

func (s *Store) shared(t model.Param, slice int, value func() *tensor.Tensor) *matrix {
	if s.matrices == nil {
		s.matrices = map[matrixKey]*matrix{}
	}
	key := matrixKey{t.Source.Identity(), fmt.Sprintf("%#v", t.Transform), slice}
	if t.Compute != nil { // Its source is only what it is made from.
		key.source = t.Value()
	}
	if s.matrices[key] == nil {
		s.matrices[key] = newMatrix(t.Name, value())
	}
	return s.matrices[key]
}

// Share takes over the weights that another store has loaded and this one needs too, such as the base of another adapter.
func (s *Store) Share(other *Store) {
	for key, m := range s.matrices {
		if theirs := other.matrices[key]; theirs != nil && theirs.loaded {
			m.held, m.loaded = theirs.held, true
		}
	}
}

// parts lists what generating needs: the large matrices, each once, and the updates.
func (s *Store) parts() (large []*matrix, updates []*lowRank) {
	for _, n := range s.networks {
		large = append(large, n.embeddings...)
		for _, l := range n.linears {
			if l.lowRank != nil {
				large, updates = append(large, l.lowRank.base), append(updates, l.lowRank)
			} else {
				large = append(large, l.weight)
			}
		}
	}
	seen := map[*matrix]bool{}
	return slices.DeleteFunc(large, func(m *matrix) bool {
		repeated := seen[m]
		seen[m] = true
		return repeated
	}), updates
}

// Bytes returns the memory that the weights take once they are loaded.
func (s *Store) Bytes() int64 {
	large, updates := s.parts()
	total := sourceBytes(lists.Where(large, hasNoTwin))
	for _, u := range updates {
		total += 4 * (u.a.source.Elements() + u.b.source.Elements())
	}
	return total
}

func hasNoTwin(m *matrix) bool { return m.twin == nil }

func sourceBytes(matrices []*matrix) (total int64) {
	for _, m := range matrices {
		total += m.source.Size()
	}
	return total
}

// Load reads the weights that are not loaded yet, so it goes on from where a stopped call ended.
func (s *Store) Load(ctx context.Context) error {
	large, updates := s.parts()
	large = lists.Where(large, func(m *matrix) bool { return !m.loaded })
	if len(large) > 0 {
		tensor.StartStage(ctx, "Loading", sourceBytes(large))
	}
	if err := loadAll(ctx, lists.Where(large, hasNoTwin)); err != nil {
		return err
	}
	for _, m := range large {
		if err := m.loadAsTwin(ctx); err != nil {
			return err
		}
	}
	updates = lists.Where(updates, func(u *lowRank) bool { return u.gains == nil })
	return s.pool.do(ctx, len(updates), func(i int, _ *scratch) error { return updates[i].load(ctx) })
}

func loadAll(ctx context.Context, matrices []*matrix) error {
	makeRoom(lists.Where(matrices, func(m *matrix) bool { return m.held.Data == nil }))
	sources := make([]*tensor.Tensor, len(matrices))
	for i, m := range matrices {
		sources[i] = m.source
	}
	return tensor.Each(ctx, sources, func(ctx context.Context, i int) error {
		m := matrices[i]
		err := m.source.ReadInto(ctx, m.held.Data)
		m.loaded = err == nil
		return aboutTensor(m.name, err)
	})
}

// makeRoom places matrices in one allocation, each at the start of a cache line.
func makeRoom(matrices []*matrix) {
	const line = 64
	size := sourceBytes(matrices) + line*int64(len(matrices))
	if size > 64<<20 {
		runtime.GC() // WebAssembly memory never shrinks, so the room of an earlier model has to be used again.
	}
	room := make([]byte, size)
	kernel.PreferLargePages(room)
	for _, m := range matrices {
		m.held = kernel.WeightsOf(room, m.format, m.rows, m.cols)
		room = room[lots(len(m.held.Data), line)*line:]
	}
}

// loadAsTwin shares the twin's memory if their checksums, or else their bytes, are the same.
func (m *matrix) loadAsTwin(ctx context.Context) (err error) {
	if m.loaded {
		return nil
	}
	twin := m.twin.source
	same := twin.Checksum() != 0 && twin.Checksum() == m.source.Checksum()
	if same {
		tensor.AddProgress(ctx, m.source.Size())
	} else if same, err = m.source.Equal(ctx, tensor.FromBytes(twin.DType(), twin.Shape(), m.twin.held.Data)); err != nil {
		return aboutTensor(m.name, err)
	}
	if !same {
		m.twin = nil
		return loadAll(ctx, []*matrix{m})
	}
	m.held, m.loaded = m.twin.held, true
	return nil
}
