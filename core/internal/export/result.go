package export

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"depickle/internal/diag"
	"depickle/internal/human"
)

// A Result exists only for an output that passed verification.
type Result struct {
	Verified bool `json:"verified"`
	// Headline says what was proved. Of a model it is "Verified" only if that is whole.
	Headline string  `json:"headline"`
	Checks   []Check `json:"checks"`
	Files    []File  `json:"files"`

	SourceBytes       int64   `json:"source_bytes"`
	OutputBytes       int64   `json:"output_bytes"`
	DifferenceBytes   int64   `json:"difference_bytes"` // output less source
	DifferencePercent float64 `json:"difference_percent"`
	Sizes             string  `json:"sizes"` // those figures and their reasons, in words

	Plan     *Plan             `json:"-"`
	Findings []diag.Diagnostic `json:"-"`
}

func (p *Plan) result(checks []Check, findings []diag.Diagnostic) *Result {
	r := &Result{
		Verified: true, Headline: p.headline(), Checks: checks, Files: p.Files, Plan: p, Findings: findings,
		SourceBytes: p.SourceBytes, OutputBytes: p.OutputBytes, DifferenceBytes: p.OutputBytes - p.SourceBytes,
	}
	r.DifferencePercent = 100 * float64(r.DifferenceBytes) / float64(max(r.SourceBytes, 1))
	direction := "smaller"
	if r.DifferenceBytes > 0 {
		direction = "larger"
	}
	r.Sizes = fmt.Sprintf("Source %s, output %s: %s bytes (%.1f%%) %s. %s", human.Bytes(r.SourceBytes), human.Bytes(r.OutputBytes),
		human.Int(max(r.DifferenceBytes, -r.DifferenceBytes)), math.Abs(r.DifferencePercent), direction, p.reasons())
	return r
}

func (p *Plan) headline() string {
	proved := "An exact copy"
	if slices.ContainsFunc(p.items, func(it item) bool { return it.Verify != nil }) {
		proved = "A correct merge"
	} else if slices.ContainsFunc(p.items, func(it item) bool { return it.rounded != it.Tensor }) {
		proved = "A correctly rounded copy"
	}
	switch {
	case p.Fit == nil:
		return "Verified"
	case p.Fit.Verdict == diag.Fits:
		return "Verified: a whole " + p.Fit.Class
	case p.Fit.Verdict == diag.DoesNotFit:
		return proved + " that will not load as " + cmp.Or(p.Fit.Class, "a whole model")
	}
	return proved + ", not checked for wholeness"
}

// reasons says where the difference in size comes from.
func (p *Plan) reasons() string {
	var leftOut, added, sentences []string
	for _, change := range p.Changes {
		if reason := change.Subject + " (" + human.Bytes(change.Bytes) + ")"; change.Bytes > 0 && change.Kind == LeftOut {
			leftOut = append(leftOut, reason)
		} else if change.Bytes > 0 && change.Kind == Added {
			added = append(added, reason)
		}
	}
	if len(leftOut) > 0 {
		sentences = append(sentences, "Left out: "+strings.Join(leftOut, ", ")+".")
	}
	if len(added) > 0 {
		sentences = append(sentences, "Added: "+strings.Join(added, ", ")+".")
	}
	var saved int64
	for _, it := range p.items {
		saved += it.uncast().Size() - it.output.Size()
	}
	if saved > 0 {
		sentences = append(sentences, "The cast saves "+human.Bytes(saved)+".")
	} else if saved < 0 {
		sentences = append(sentences, "The cast adds "+human.Bytes(-saved)+".")
	}
	if len(sentences) == 0 {
		return "The difference is in the container."
	}
	return strings.Join(sentences, " ")
}
