package core

import (
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"strconv"

	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// The sizes of a preview.
const (
	histogramBins = 48
	heatMapSide   = 48
	firstValues   = 24
)

// A Preview shows one tensor's values, all of which went into it. Complex values count by magnitude.
type Preview struct {
	Stats tensor.Stats `json:"stats"`
	// Histogram counts the finite values in equal bins from Stats.Min to Stats.Max.
	Histogram []int64 `json:"histogram"`
	// HeatMap has a row of cells for each band of rows, if the tensor is a matrix.
	// A cell is the mean magnitude of its block, or NaN if that holds a NaN or an Inf.
	// Further dimensions are laid side by side as columns.
	HeatMap [][]diag.Number `json:"heat_map,omitempty"`
	First   []string        `json:"first"`
}

// NewPreview reads a tensor twice: once for its range, and once for the pictures.
func NewPreview(ctx context.Context, t tensor.Named) (_ *Preview, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("tensor %s: %w", human.Clip(t.Name, 200), err)
		}
	}()
	tensor.StartStage(ctx, "Reading", 2*t.Size())
	p := &Preview{Histogram: make([]int64, histogramBins)}
	if p.Stats, err = t.Stats(ctx); err != nil {
		return nil, err
	}
	grid := newGrid(t.Shape())
	// Halving keeps the range of float64 extremes finite.
	low, width := float64(p.Stats.Min)/2, float64(p.Stats.Max/2-p.Stats.Min/2)
	err = t.Values(ctx, func(first int64, values []float64) {
		grid.add(first, values)
		for _, value := range values {
			if place := (value/2 - low) / width; place >= 0 && place <= 1 {
				p.Histogram[min(int(place*histogramBins), histogramBins-1)]++
			} else if width == 0 && value == float64(p.Stats.Min) {
				p.Histogram[histogramBins/2]++
			}
		}
	})
	if err != nil {
		return nil, err
	}
	p.HeatMap = grid.means()
	p.First, err = spellFirst(ctx, t.Tensor)
	return p, err
}

// A grid sums a matrix block by block. It is nil for a tensor that is no matrix.
type grid struct {
	rows, cols, height, width int64
	sums, counts              []float64
}

func newGrid(shape tensor.Shape) *grid {
	for len(shape) > 2 && shape[0] == 1 {
		shape = shape[1:]
	}
	if len(shape) < 2 || shape.Elements() == 0 {
		return nil
	}
	g := &grid{rows: shape[0], cols: shape[1:].Elements()}
	g.height, g.width = min(g.rows, heatMapSide), min(g.cols, heatMapSide)
	g.sums, g.counts = make([]float64, g.height*g.width), make([]float64, g.height*g.width)
	return g
}

func (g *grid) add(first int64, values []float64) {
	for g != nil && len(values) > 0 {
		row, col := first/g.cols, first%g.cols
		x := col * g.width / g.cols
		run := values[:min(((x+1)*g.cols+g.width-1)/g.width-col, int64(len(values)))]
		cell := row*g.height/g.rows*g.width + x
		for _, value := range run {
			g.sums[cell] += math.Abs(value)
		}
		g.counts[cell] += float64(len(run))
		first, values = first+int64(len(run)), values[len(run):]
	}
}

func (g *grid) means() (rows [][]diag.Number) {
	for y := int64(0); g != nil && y < g.height; y++ {
		row := make([]diag.Number, g.width)
		for x := range g.width {
			row[x] = diag.Number(g.sums[y*g.width+x] / g.counts[y*g.width+x])
		}
		rows = append(rows, row)
	}
	return rows
}

// spellFirst prints the first elements exactly: float64 would round a 64-bit integer.
func spellFirst(ctx context.Context, t *tensor.Tensor) ([]string, error) {
	dtype, values := t.DType(), make([]float64, min(t.Elements(), firstValues))
	data, err := t.Head(ctx, dtype.Bytes(int64(len(values))))
	if err != nil {
		return nil, err
	}
	dtype.Decode(values, data)
	texts := make([]string, len(values))
	for i, value := range values {
		switch {
		case dtype == tensor.I64:
			texts[i] = strconv.FormatInt(int64(binary.LittleEndian.Uint64(data[8*i:])), 10)
		case dtype == tensor.U64:
			texts[i] = strconv.FormatUint(binary.LittleEndian.Uint64(data[8*i:]), 10)
		case dtype == tensor.Bool:
			texts[i] = strconv.FormatBool(value != 0)
		case value == math.Trunc(value) && math.Abs(value) < 1e10:
			texts[i] = strconv.FormatFloat(value, 'f', -1, 64)
		default:
			texts[i] = strconv.FormatFloat(value, 'g', 6, 64)
		}
	}
	return texts, nil
}
