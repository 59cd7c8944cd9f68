package model

import (
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
)

// readRotaryTable returns what older torchtitan's freqs_cis shows. Its row for position 1 holds one turn
// for each pair of a head, by the angle theta^(-pair/pairs). That gives the head size, and theta.
func (l *llama) readRotaryTable(ctx context.Context, queries int64) (train.Llama, error) {
	at := slices.IndexFunc(l.tables, func(t tensor.Named) bool {
		return strings.HasSuffix(t.Name, "freqs_cis") && t.DType() == tensor.C64 && len(t.Shape()) == 2 && t.Shape()[0] > 1
	})
	if at < 0 {
		return train.Llama{}, nil
	}
	table := l.tables[at]
	pairs := table.Shape()[1]
	const mostPairs = 4096
	if pairs == 0 || pairs > mostPairs || queries%(2*pairs) != 0 {
		return train.Llama{}, nil
	}
	shown := train.Llama{Source: table.Name, Heads: queries / (2 * pairs), Context: table.Shape()[0]}
	rows, err := table.Head(ctx, tensor.C64.Bytes(2*pairs))
	if err != nil {
		return shown, fmt.Errorf("tensor %s: %w", table.Name, err)
	}
	part := func(i int64) float64 {
		return float64(math.Float32frombits(binary.LittleEndian.Uint32(rows[4*(2*pairs+i):])))
	}
	angles := make([]float64, pairs)
	for i := range pairs {
		angles[i] = math.Atan2(part(2*i+1), part(2*i))
	}
	if theta, ok := rotaryBase(angles); ok {
		shown.Stated = train.Numerics{Theta: theta, Scaling: train.Scaling{Kind: train.Unscaled}}
	}
	return shown, nil
}

// frequenciesRuleOut holds a base against Meta's rope.freqs, whose 16 bits are too few to give one.
func (l *llama) frequenciesRuleOut(ctx context.Context, theta float64) (ruledOut bool) {
	for _, t := range l.tables {
		if t.Name != "rope.freqs" {
			continue
		}
		// A table that cannot be read rules out nothing, and is not written.
		_ = t.Values(tensor.WithoutProgress(ctx), func(first int64, angles []float64) {
			for i, angle := range angles {
				ratio := angle * math.Pow(theta, float64(first+int64(i))/float64(t.Elements()))
				ruledOut = ruledOut || angle > 0 && math.Abs(ratio-1) > 0.02
			}
		})
	}
	return ruledOut
}

// rotaryBase returns the roundest base that gives all the angles, to float32's precision. Scaled ones have none.
func rotaryBase(angles []float64) (theta float64, ok bool) {
	pairs := float64(len(angles))
	if pairs < 2 {
		return 0, false
	}
	estimate := math.Pow(angles[len(angles)-1], -pairs/(pairs-1))
	for digits := range 7 {
		theta, _ = strconv.ParseFloat(strconv.FormatFloat(estimate, 'e', digits, 64), 64)
		fits := theta > 1
		for i, angle := range angles {
			fits = fits && math.Abs(angle*math.Pow(theta, float64(i)/pairs)-1) < 3e-6
		}
		if fits {
			return theta, true
		}
	}
	return 0, false
}
