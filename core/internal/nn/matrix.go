package nn

import (
	"context"
	"fmt"
	"io"
	"sync"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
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
