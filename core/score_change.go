package core

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"depickle/internal/diag"
)

// A Change is what an adapter does to the loss on one text.
type Change struct {
	Loss float64 `json:"loss"` // the adapted model's less the base's, so below 0 is better
	// Margin is half the width of a 95% confidence interval around Loss, for more text of the same kind. It is NaN for too short a text.
	Margin diag.Number `json:"margin"`
	// Verdict is "better", "worse", or "unclear" if the interval holds 0.
	Verdict string `json:"verdict"`
	Summary string `json:"summary"`
	// Tokens are those whose surprise changed most, either way, the largest change first.
	Tokens []ChangedToken `json:"tokens"`
}

// A ChangedToken is one token's log-probability without the adapter and with it.
type ChangedToken struct {
	Index   int     `json:"index"` // in the score's IDs and Pieces
	Text    string  `json:"text"`
	Base    float32 `json:"base"`
	Adapted float32 `json:"adapted"`
}

func (s *Score) change() *Change {
	rises := make([]float64, len(s.Logprobs))
	for i, logprob := range s.Logprobs {
		rises[i] = float64(s.Base.Logprobs[i] - logprob)
	}
	c := &Change{Loss: s.Loss - s.Base.Loss, Margin: diag.Number(marginOfMean(rises)), Verdict: "unclear", Tokens: s.mostChanged(rises)}
	direction, verdict := "lowers", "better"
	if c.Loss > 0 {
		direction, verdict = "raises", "worse"
	}
	change := fmt.Sprintf("%s the loss from %.3f to %.3f", direction, s.Base.Loss, s.Loss)
	by := fmt.Sprintf(", by %.3f ± %.3f", math.Abs(c.Loss), float64(c.Margin))
	switch {
	case len(c.Tokens) == 0:
		c.Summary = "The adapter changes nothing on this text."
	case !c.Margin.Finite():
		c.Summary = "Too little text to tell: the adapter " + change + ", which could be chance."
	case math.Abs(c.Loss) <= float64(c.Margin):
		c.Summary = "No clear difference: the adapter " + change + by + ", which could be chance. A longer text would tell."
	default:
		c.Summary, c.Verdict = "The model is "+verdict+" with the adapter, which "+change+by+".", verdict
	}
	return c
}

func (s *Score) mostChanged(rises []float64) []ChangedToken {
	const shown = 10
	var order []int
	for i, rise := range rises {
		if rise != 0 {
			order = append(order, i)
		}
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(math.Abs(rises[b]), math.Abs(rises[a])) })
	tokens := []ChangedToken{}
	for _, i := range order[:min(len(order), shown)] {
		token := ChangedToken{Index: s.Place(i), Base: s.Base.Logprobs[i], Adapted: s.Logprobs[i]}
		if s.Pieces != nil {
			token.Text = s.Pieces[token.Index]
		}
		tokens = append(tokens, token)
	}
	return tokens
}

// studentT holds the 97.5th percentile of Student's t, by degrees of freedom from 2 on.
var studentT = []float64{
	4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228,
	2.201, 2.179, 2.160, 2.145, 2.131, 2.120, 2.110, 2.101, 2.093,
}

// marginOfMean uses batch means. Neighbouring tokens rise and fall together, so it takes √n runs of them, at most 20, as the samples.
func marginOfMean(values []float64) float64 {
	runs := min(int(math.Sqrt(float64(len(values)))), len(studentT)+2)
	if runs < 3 {
		return math.NaN()
	}
	whole, squares := mean(values), 0.0
	for i := range runs {
		deviation := mean(values[i*len(values)/runs:(i+1)*len(values)/runs]) - whole
		squares += deviation * deviation
	}
	return studentT[runs-3] * math.Sqrt(squares/float64(runs*(runs-1)))
}

func mean(values []float64) (sum float64) {
	for _, v := range values {
		sum += v
	}
	return sum / float64(len(values))
}
