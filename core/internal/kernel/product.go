package kernel

import (
	"sync"
)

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

// Product sets dst to x · wᵀ, summing in float32. Unlike [LowRank], it sums in whatever order is
// fastest, so machines differ in the last bits.
func Product(dst, x Grid, w Weights) {
	if dst.Rows != x.Rows || dst.Cols != w.Rows || x.Cols != w.Cols {
		panic("kernel: the shapes of a product do not agree")
	}
	if dst.Rows == 0 || dst.Cols == 0 {
		return
	}
	dst.checkBounds()
	x.checkBounds()
	matrix(w.Data, w.Stride, w.Rows, w.Cols*w.Format.Size())

	space := productSpaces.Get().(*productSpace)
	defer productSpaces.Put(space)
	if x.Rows < fewestRowsToPack {
		for r := range x.Rows {
			space.dots(dst.Row(r), x.Row(r), w)
		}
		return
	}
	for r := 0; r < x.Rows; r += blockRows {
		rows := min(blockRows, x.Rows-r)
		for c := 0; c < w.Rows; c += blockCols {
			cols := min(blockCols, w.Rows-c)
			space.block(dst.Band(r, rows).Columns(c, cols), x.Band(r, rows), w.Band(c, cols))
		}
	}
}

// A product of many rows is bound by arithmetic, so it is cut up to keep the arithmetic fed. A tile of
// sums stays in registers, its rows of x in the L1 cache, and a block's panels and sums in L2.
const (
	fewestRowsToPack = 8
	blockRows        = 516 // 512 and a little, to be a multiple of every tile's height
	blockCols        = 128 // The vector routines know this as the stride of the sums.
	blockDepth       = 256
	tallestTile      = 6
	widestTile       = 16
	depthStep        = 4
)

type productSpace struct {
	sums   [blockRows * blockCols]float32
	panels [blockDepth * blockCols]float32
	edge   [tallestTile * blockDepth]float32 // the rows of x that do not fill a tile
	turned [4 * widestTile * blockDepth]byte // a panel before it is widened
}

var productSpaces = sync.Pool{New: func() any { return new(productSpace) }}

// A tileShape is how many sums a machine keeps in registers.
type tileShape struct{ rows, cols int }

func tile() tileShape {
	if vector.addTiles != nil {
		return vector.tile
	}
	return tileShape{4, 4}
}

// block computes a product of at most blockRows by blockCols.
func (s *productSpace) block(dst, x Grid, w Weights) {
	tile := tile()
	whole, cols := x.Rows-x.Rows%tile.rows, roundUp(w.Rows, tile.cols)
	clear(s.sums[:roundUp(x.Rows, tile.rows)*blockCols])
	for k := 0; k < x.Cols; k += blockDepth {
		part := x.Columns(k, min(blockDepth, x.Cols-k))
		s.pack(w, k, part.Cols, tile.cols)
		if whole > 0 {
			addTiles(s.sums[:], part.Band(0, whole), s.panels[:], cols)
		}
		if whole < x.Rows {
			edge := GridOf(s.edge[:], tile.rows, part.Cols)
			clear(edge.Data)
			for r := whole; r < x.Rows; r++ {
				copy(edge.Row(r-whole), part.Row(r))
			}
			addTiles(s.sums[whole*blockCols:], edge, s.panels[:], cols)
		}
	}
	for r := range dst.Rows {
		copy(dst.Row(r), s.sums[r*blockCols:])
	}
}

// pack turns depth columns of w, from column k on, into panels. A panel is width rows of w, transposed
// and widened, so that a tile reads it from front to back.
func (s *productSpace) pack(w Weights, k, depth, width int) {
	size := w.Format.Size()
	turned := s.turned[:depth*width*size]
	for r := 0; r < w.Rows; r += width {
		if w.Rows-r < width {
			clear(turned)
		}
		transposeBlock(turned, width*size, w.from(r, k), w.Stride, min(width, w.Rows-r), depth, size)
		w.widen(s.panels[r*depth:][:depth*width], turned)
	}
}

// addTiles adds x times the panels to the first cols columns of sums. Both are whole tiles.
func addTiles(sums []float32, x Grid, panels []float32, cols int) {
	depth, width := x.Cols, tile().cols
	done := bulk(vector.addTiles != nil, depth, depthStep)
	if done > 0 {
		vector.addTiles(&sums[0], &x.Data[0], uintptr(4*x.Stride), &panels[0], uintptr(4*depth*width),
			uintptr(x.Rows), uintptr(cols), uintptr(done))
	}
	if done == depth {
		return
	}
	for r := 0; r < x.Rows; r += 2 {
		upper, lower := x.Row(r)[done:], x.Row(r + 1)[done:]
		for c := 0; c < cols; c += 4 {
			panel := panels[(c-c%width)*depth:]
			addSmallTile(sums[r*blockCols+c:], upper, lower, panel[done*width+c%width:], width)
		}
	}
}

// addSmallTile adds two rows times four columns of a panel, which with their sums fit any machine's registers.
func addSmallTile(sums, upper, lower, panel []float32, width int) {
	u, l := sums[:4], sums[blockCols:][:4]
	u0, u1, u2, u3, l0, l1, l2, l3 := u[0], u[1], u[2], u[3], l[0], l[1], l[2], l[3]
	lower = lower[:len(upper)]
	for k, a := range upper {
		b, p := lower[k], panel[k*width:k*width+4]
		u0, u1, u2, u3 = u0+a*p[0], u1+a*p[1], u2+a*p[2], u3+a*p[3]
		l0, l1, l2, l3 = l0+b*p[0], l1+b*p[1], l2+b*p[2], l3+b*p[3]
	}
	u[0], u[1], u[2], u[3], l[0], l[1], l[2], l[3] = u0, u1, u2, u3, l0, l1, l2, l3
}

// dotStreams is how many rows a vector routine reads at once. A product of one row is bound by memory,
// which serves several long streams faster than one, so each takes its own quarter of the matrix.
const dotStreams = 4

// dots sets dst to w · x, reading each weight once and storing none.
func (s *productSpace) dots(dst, x []float32, w Weights) {
	routine := vector.dots[w.Format]
	done := bulk(routine != nil && w.Rows >= dotStreams, len(x), floatStep)
	if done == 0 {
		clear(dst)
	} else {
		routine(&dst[0], &x[0], &w.Data[0], uintptr(w.Stride), uintptr(w.Rows/dotStreams), uintptr(done))
		if w.Rows%dotStreams != 0 {
			last := w.Rows - dotStreams
			routine(&dst[last], &x[0], &w.from(last, 0)[0], uintptr(w.Stride), 1, uintptr(done))
		}
	}
	for k := done; k < len(x); k += len(s.edge) {
		part := x[k:min(k+len(s.edge), len(x))]
		widened := s.edge[:len(part)]
		for r := range dst {
			w.widen(widened, w.from(r, k))
			dst[r] += dot32(part, widened)
		}
	}
}

func dot32(x, y []float32) float32 {
	var s0, s1, s2, s3 float32
	i := 0
	for ; i+4 <= len(x); i += 4 {
		a, b := x[i:i+4], y[i:i+4]
		s0, s1, s2, s3 = s0+a[0]*b[0], s1+a[1]*b[1], s2+a[2]*b[2], s3+a[3]*b[3]
	}
	for ; i < len(x); i++ {
		s0 += x[i] * y[i]
	}
	return (s0 + s1) + (s2 + s3)
}

// Padded rounds a length up to one that the vector routines take whole.
func Padded(n int) int { return roundUp(n, floatStep) }

func roundUp(n, step int) int { return (n + step - 1) / step * step }
