package assemble

import (
	"bytes"
	"context"
	"regexp"
	"slices"
	"sort"

	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// Some downloaders give a file its full size at once. If one stops, the rest is zeros, and
// without checksums only the values show it. They are sampled, so a sound file costs one small read.

// startsAtZero matches the matrices that are zero until they are trained, and the state of optimizers.
var startsAtZero = regexp.MustCompile(`(?i)lora|lokr|hada|oft_|zero|controlnet|adaln|modulation|exp_avg|momentum`)

// leastMissing is how many zeros in a row are no chance.
const leastMissing = 4

// noteZeroTail looks at the tensors with which a file ends, in the order of their bytes. Zero biases, an untrained
// lora_B and the rows that pad a vocabulary are sound, and so is a file in which nothing was ever written.
func (p *Part) noteZeroTail(ctx context.Context, tensors []tensor.Named) {
	const mostSampled = 4096
	var first string            // the tensor in which the zeros start
	var hasMatrix, hasNorm bool // among them
	var unexplained int         // the sum of their suspicion
	for i, t := range slices.Backward(tensors) {
		if t.Size() == 0 {
			continue
		}
		written, ok := writtenElements(ctx, t.Tensor)
		if !ok || len(tensors)-i > mostSampled {
			return
		}
		missing, isMatrix := t.Elements()-written, len(t.Shape()) >= 2
		if missing > 0 {
			first = t.Name
		}
		if isMatrix {
			unexplained += suspicion(t, missing/(t.Elements()/t.Shape()[0]))
		}
		hasNorm = hasNorm || missing >= leastMissing && isNorm(t)
		if written == 0 {
			hasMatrix = hasMatrix || isMatrix
			continue
		}
		if unexplained >= enoughSuspicion || hasNorm && firstNormIsSet(ctx, tensors[:i]) || stopsMidRow(ctx, t.Tensor, written, hasMatrix) {
			p.Faults = append(p.Faults, diag.Faultf("zero-tail", "Get the file again, and compare its checksum with the original's.",
				"From the tensor %s to its end the file holds only zeros, as when a download stops half way.",
				human.Clip(first, 200)).At(p.Name).By(diag.Heuristic))
		}
		return
	}
}

// enoughSuspicion is the suspicion at which a file is taken for unfinished.
const enoughSuspicion = 2

var loraA, loraB = regexp.MustCompile(`(?i)lora[._](a|down)\b`), regexp.MustCompile(`(?i)lora[._](b|up)\b`)

// suspicion weighs the rows of zeros that a matrix ends with. Those of one ordinary matrix may be padding.
func suspicion(t tensor.Named, zeroRows int64) int {
	switch {
	case zeroRows == 0:
		return 0
	case loraA.MatchString(t.Name), loraB.MatchString(t.Name) && zeroRows >= leastMissing && zeroRows < t.Shape()[0]:
		return enoughSuspicion // A starts at random, and B is trained whole or not at all.
	case startsAtZero.MatchString(t.Name):
		return 0
	}
	return 1
}

var normName = regexp.MustCompile(`(?i)(norm|ln_f)\.weight$`)

func isNorm(t tensor.Named) bool { return len(t.Shape()) == 1 && normName.MatchString(t.Name) }

// firstNormIsSet tells the usual norms from those that start at zero, as Gemma's do.
func firstNormIsSet(ctx context.Context, tensors []tensor.Named) bool {
	i := slices.IndexFunc(tensors, isNorm)
	return i >= 0 && !isZero(sample(ctx, tensors[i].Tensor, 0, 1))
}

// sample returns the bytes of some elements, or nil if they cannot be read.
func sample(ctx context.Context, t *tensor.Tensor, first, count int64) []byte {
	span := t.Span(first, min(count, t.Elements()-first))
	data, err := span.Unchecked().Head(ctx, span.Size())
	if err != nil {
		return nil
	}
	return data
}

func isZero(data []byte) bool { return !slices.ContainsFunc(data, func(b byte) bool { return b != 0 }) }

// writtenElements returns how many of a tensor's elements come before the zeros that it ends with.
func writtenElements(ctx context.Context, t *tensor.Tensor) (count int64, ok bool) {
	const window = 1024
	windows := int((t.Elements() + window - 1) / window)
	ok = true
	isBlank := func(i int) bool {
		data := sample(ctx, t, int64(i)*window, window)
		ok = ok && data != nil
		return isZero(data)
	}
	end := windows
	if isBlank(windows - 1) {
		if isBlank(0) && isBlank(windows/2) {
			return 0, ok
		}
		end = max(sort.Search(windows, isBlank), 1)
	}
	first := int64(end-1) * window
	last := bytes.TrimRight(sample(ctx, t, first, window), "\x00")
	width := max(t.DType().Bytes(1), 1)
	return first + (int64(len(last))+width-1)/width, ok
}

// stopsMidRow reports whether dense floats end where no padding and no pruning would end them, with whole rows still to come.
func stopsMidRow(ctx context.Context, t *tensor.Tensor, written int64, matrixFollows bool) bool {
	const dense = 32
	if !t.DType().IsFloat() || len(t.Shape()) == 0 || written < dense {
		return false
	}
	row := t.Elements()
	if len(t.Shape()) > 1 {
		row /= t.Shape()[0]
	}
	rowEnd := (written + row - 1) / row * row
	if rowEnd-written < leastMissing || rowEnd == t.Elements() && !matrixFollows {
		return false
	}
	if previousEnd := rowEnd - row; previousEnd > 0 && isZero(sample(ctx, t, previousEnd-1, 1)) {
		return false // Its columns are padded too.
	}
	before := slices.Collect(slices.Chunk(sample(ctx, t, written-dense, dense), int(t.DType().Bytes(1))))
	return len(before) == dense && !slices.ContainsFunc(before, isZero)
}
