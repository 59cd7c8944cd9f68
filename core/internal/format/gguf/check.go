package gguf

import (
	"context"
	"fmt"
	"io"
	"math"
	"slices"

	"github.com/x448/float16"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
)

// A Loss sums up what quantizing has cost.
type Loss struct {
	Error, Signal float64 // the sums of the squared errors, and of the squared weights
}

// Plus returns the loss of two parts together.
func (l Loss) Plus(other Loss) Loss { return Loss{l.Error + other.Error, l.Signal + other.Signal} }

// Relative returns the root mean square of the errors, as a share of that of the weights.
func (l Loss) Relative() float64 {
	if l.Error == 0 {
		return 0
	}
	return math.Sqrt(l.Error / l.Signal)
}

// Bound returns the most that the root mean square of a block's errors may be, as a share of the block's
// largest magnitude. It is one step, if the type's levels were spread evenly from minus that to plus that.
func (t Type) Bound() float64 {
	codes := layouts[t].codes
	return 2 / float64(codes.High-codes.Low)
}

// finestStep is the smallest float16. A block of tiny weights may be off by a few of them besides.
const finestStep = 0x1p-24

// A BlockError says which block does not match its source.
type BlockError struct {
	Block   int64
	Problem string
}

func (e *BlockError) Error() string { return fmt.Sprintf("block %d %s", e.Block, e.Problem) }

// Check decodes the stored bytes of a quantized tensor and holds each block against the source.
func (t Type) Check(ctx context.Context, stored, source *tensor.Tensor) (Loss, error) {
	reader, err := source.Open(ctx)
	if err != nil {
		return Loss{}, err
	}
	defer reader.Close()
	c, dtype, floats, buffer := newChecker(t), source.DType(), make([]float32, batch), kernel.GetBuffer(kernel.Chunk)
	defer kernel.PutBuffer(buffer)
	blockBytes := int(dtype.Bytes(int64(c.block)))
	err = tensor.Stream(ctx, int64(c.bytes), func(_ int64, chunks [][]byte) error {
		for blocks := range slices.Chunk(chunks[0], len(buffer)/blockBytes*c.bytes) {
			src := buffer[:len(blocks)/c.bytes*blockBytes]
			if _, err := io.ReadFull(reader, src); err != nil {
				return err
			}
			for first, weights := range dtype.Floats(src, floats) {
				if err := c.check(blocks[first/c.block*c.bytes:], weights); err != nil {
					return err
				}
			}
		}
		return nil
	}, stored)
	return c.loss, err
}

// A checker decodes blocks and holds them against their source. It shares no code with the quantizer.
type checker struct {
	layout
	bound      float64
	unpack     func(block []byte, levels []kernel.Levels, codes []byte)
	levels     []kernel.Levels
	deviations []kernel.Deviation
	encoded    []byte

	blocks int64 // how many have passed
	loss   Loss
}

var unpackers = map[Type]func(block []byte, levels []kernel.Levels, codes []byte){
	Q8_0: unpackQ8_0, Q5_0: unpackQ5_0, Q5_1: unpackQ5_1, Q4K: unpackQ4K, Q5K: unpackQ5K, Q6K: unpackQ6K,
}

func newChecker(t Type) *checker {
	l := layouts[t]
	return &checker{
		layout: l, bound: t.Bound(), unpack: unpackers[t],
		levels: make([]kernel.Levels, batch/l.group), deviations: make([]kernel.Deviation, batch/l.group), encoded: make([]byte, batch),
	}
}

// check takes the next blocks, which hold at most a batch of weights. The bound finds levels that do not
// suit their block. It would not find one wrong code, so each has to be the nearest too.
func (c *checker) check(stored []byte, source []float32) error {
	blocks, each := len(source)/c.block, c.block/c.group
	for b := range blocks {
		c.unpack(stored[b*c.bytes:][:c.bytes], c.levels[b*each:][:each], c.encoded[b*c.block:][:c.block])
	}
	kernel.Measure(c.deviations[:blocks*each], source, c.encoded, c.levels, c.codes)
	for b := range blocks {
		var loss Loss
		var peak float32
		for g := b * each; g < (b+1)*each; g++ {
			d, l := c.deviations[g], c.levels[g]
			// The slack is for the roundings of float32.
			if float64(d.Miss) > math.Abs(float64(l.Step))*0.5001+math.Abs(float64(l.Offset))*0x1p-21 {
				return &BlockError{c.blocks, "gives a weight another level than the nearest to its source"}
			}
			loss = loss.Plus(Loss{float64(d.Error), float64(d.Signal)})
			peak = max(peak, d.Peak)
		}
		allowed := c.bound*float64(peak) + 4*finestStep
		if within := loss.Error <= allowed*allowed*float64(c.block); !within { // NaN is not within
			return &BlockError{c.blocks, fmt.Sprintf("is off by %.3g, where %.3g is allowed", math.Sqrt(loss.Error/float64(c.block)), allowed)}
		}
		c.loss = c.loss.Plus(loss)
		c.blocks++
	}
	return nil
}

func halfAt(block []byte, at int) float32 { return float16.Frombits(le.Uint16(block[at:])).Float32() }

// eight returns the same field of eight bytes: width bits, from the bit shift on.
func eight(block []byte, at int, shift, width uint) uint64 {
	return le.Uint64(block[at:]) >> shift & (0x0101010101010101 * (1<<width - 1))
}

// less subtracts n from each of eight bytes below 128. Their top bits lend what is needed.
func less(codes, n uint64) uint64 {
	const tops = 0x8080808080808080
	return (codes | tops - 0x0101010101010101*n) ^ tops
}

// spread has the bits of each byte as eight bytes.
var spread = func() (table [256]uint64) {
	for b := range table {
		for bit := range 8 {
			table[b] |= uint64(b>>bit&1) << (8 * bit)
		}
	}
	return table
}()

func unpackQ8_0(block []byte, levels []kernel.Levels, codes []byte) {
	levels[0] = kernel.Levels{Step: halfAt(block, 0)}
	copy(codes, block[2:])
}

// unpackFiveBits reads four bytes of top bits, and sixteen of nibbles.
func unpackFiveBits(packed, codes []byte, zero uint64) {
	for i := range 4 {
		le.PutUint64(codes[8*i:], less(eight(packed, 4+i%2*8, uint(i/2*4), 4)|spread[packed[i]]<<4, zero))
	}
}

func unpackQ5_0(block []byte, levels []kernel.Levels, codes []byte) {
	levels[0] = kernel.Levels{Step: halfAt(block, 0)}
	unpackFiveBits(block[2:], codes, 16)
}

func unpackQ5_1(block []byte, levels []kernel.Levels, codes []byte) {
	levels[0] = kernel.Levels{Step: halfAt(block, 0), Offset: halfAt(block, 2)}
	unpackFiveBits(block[4:], codes, 0)
}

// unpackSixBitScales reads the first sixteen bytes of Q4_K and Q5_K.
func unpackSixBitScales(block []byte, levels []kernel.Levels) {
	d, dmin, packed := halfAt(block, 0), halfAt(block, 2), block[4:16]
	for g := range levels {
		scale, least := packed[g]&63, packed[g+4]&63
		if g >= 4 {
			scale, least = packed[g+4]&15+packed[g-4]/64*16, packed[g+4]/16+packed[g]/64*16
		}
		levels[g] = kernel.Levels{Step: d * float32(scale), Offset: -dmin * float32(least)}
	}
}

func unpackQ4K(block []byte, levels []kernel.Levels, codes []byte) {
	unpackSixBitScales(block, levels)
	for i := 0; i < 256; i += 8 {
		le.PutUint64(codes[i:], eight(block, 16+i>>6<<5+i&31, uint(i>>5&1*4), 4))
	}
}

func unpackQ5K(block []byte, levels []kernel.Levels, codes []byte) {
	unpackSixBitScales(block, levels)
	for i := 0; i < 256; i += 8 {
		le.PutUint64(codes[i:], eight(block, 48+i>>6<<5+i&31, uint(i>>5&1*4), 4)|eight(block, 16+i&31, uint(i>>5), 1)<<4)
	}
}

func unpackQ6K(block []byte, levels []kernel.Levels, codes []byte) {
	d := halfAt(block, 208)
	for g := range levels {
		levels[g] = kernel.Levels{Step: d * float32(int8(block[192+g]))}
	}
	for i := 0; i < 256; i += 8 {
		low, high := eight(block, i>>7<<6+i&63, uint(i>>6&1*4), 4), eight(block, 128+i>>7<<5+i&31, uint(i>>5&3*2), 2)
		le.PutUint64(codes[i:], less(low|high<<4, 32))
	}
}
