package kernel

// A Grid is a matrix of float32, or a rectangle of one. Its Stride counts elements.
type Grid struct {
	Data               []float32
	Rows, Cols, Stride int
}

// NewGrid returns a grid of zeros.
func NewGrid(rows, cols int) Grid { return GridOf(make([]float32, rows*cols), rows, cols) }

// GridOf lays a grid over the start of data.
func GridOf(data []float32, rows, cols int) Grid {
	return Grid{Data: first(data, rows*cols), Rows: rows, Cols: cols, Stride: cols}
}

// Row returns row i.
func (g Grid) Row(i int) []float32 { return g.Data[i*g.Stride:][:g.Cols] }

// Band returns n rows, starting at row from.
func (g Grid) Band(from, n int) Grid {
	return Grid{Data: g.Data[from*g.Stride:], Rows: n, Cols: g.Cols, Stride: g.Stride}
}

// Columns returns n columns, starting at column from.
func (g Grid) Columns(from, n int) Grid {
	return Grid{Data: g.Data[from:], Rows: g.Rows, Cols: n, Stride: g.Stride}
}

// Weights returns the grid as the right side of a [Product].
func (g Grid) Weights() Weights {
	return Weights{Data: bytesOf(g.Data), Format: F32, Rows: g.Rows, Cols: g.Cols, Stride: 4 * g.Stride, computed: true}
}

// SetTransposed makes g the transpose of src.
func (g Grid) SetTransposed(src Grid) {
	Transpose(bytesOf(g.Data), 4*g.Stride, bytesOf(src.Data), 4*src.Stride, src.Rows, src.Cols, 4)
}

func (g Grid) checkBounds() { matrix(bytesOf(g.Data), 4*g.Stride, g.Rows, 4*g.Cols) }

// Weights are a matrix as a file stores it, with a row for each output. Its Stride counts bytes.
type Weights struct {
	Data               []byte
	Format             Format
	Rows, Cols, Stride int

	computed bool // Data is a Grid's, and so in the machine's byte order
}

// WeightsOf lays a matrix over the start of data.
func WeightsOf(data []byte, f Format, rows, cols int) Weights {
	return Weights{Data: first(data, rows*cols*f.Size()), Format: f, Rows: rows, Cols: cols, Stride: cols * f.Size()}
}

// Band returns n rows, starting at row from.
func (w Weights) Band(from, n int) Weights {
	w.Data, w.Rows = w.Data[from*w.Stride:], n
	return w
}

// WidenRow decodes the first len(dst) elements of row i.
func (w Weights) WidenRow(dst []float32, i int) { w.widen(dst, w.from(i, 0)) }

func (w Weights) from(row, col int) []byte { return w.Data[row*w.Stride+col*w.Format.Size():] }

func (w Weights) widen(dst []float32, src []byte) {
	if w.computed {
		copy(bytesOf(dst), src)
	} else {
		Widen(dst, src, w.Format)
	}
}
