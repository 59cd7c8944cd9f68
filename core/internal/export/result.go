package export

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"depickle/core/internal/model"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A Result exists only for an output that passed verification.
type Result struct {
	Verified bool `json:"verified"`
	// Usable is false for a faithful output that is of no use as it is: it will not load, holds NaN or Inf, or has another fault.
	Usable bool `json:"usable"`
	// Headline says what was proved. Of a model it is "Verified" only if that is whole.
	Headline string        `json:"headline"`
	Checks   []model.Check `json:"checks"`
	Files    []File        `json:"files"`
	// Quantization is nil unless the output has lost precision in that way.
	Quantization *Quantization `json:"quantization,omitempty"`

	SourceBytes       int64   `json:"source_bytes"`
	OutputBytes       int64   `json:"output_bytes"`
	DifferenceBytes   int64   `json:"difference_bytes"` // output less source
	DifferencePercent float64 `json:"difference_percent"`
	Sizes             string  `json:"sizes"` // those figures and their reasons, in words

	Plan     *Plan             `json:"-"`
	Findings []diag.Diagnostic `json:"-"`
}

func (p *Plan) result(checks []model.Check, findings []diag.Diagnostic) *Result {
	for _, check := range checks {
		findings = append(findings, check.Findings...)
	}
	checks = slices.DeleteFunc(checks, func(c model.Check) bool { return c.Title == "" })
	headline, usable := p.headline(findings)
	r := &Result{
		Verified: true, Usable: usable, Headline: headline, Checks: checks, Files: p.Files, Plan: p, Findings: findings,
		SourceBytes: p.SourceBytes, OutputBytes: p.OutputBytes, DifferenceBytes: p.OutputBytes - p.SourceBytes,
	}
	if q := p.quantization(); q != nil {
		r.Quantization, r.Checks = q, append(r.Checks, q.check())
		r.Headline += fmt.Sprintf(", quantized to %s with an error of %.2g%%", q.Mix, 100*q.Error)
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

func (p *Plan) headline(findings []diag.Diagnostic) (headline string, usable bool) {
	proved := "An exact copy"
	if slices.ContainsFunc(p.items, item.isComputed) {
		proved = "A correct merge"
	} else if slices.ContainsFunc(p.items, item.isCast) {
		proved = "A correctly rounded copy"
	}
	proved = cmp.Or(p.proves, proved)
	switch {
	case p.Fit != nil && p.Fit.Verdict == diag.DoesNotFit:
		return proved + " that will not load as " + cmp.Or(p.Fit.Class, "a whole model"), false
	case slices.ContainsFunc(findings, func(f diag.Diagnostic) bool { return f.Code == nonFiniteCode || f.Code == overflowCode }):
		return proved + " that holds NaN or Inf", false
	case p.dropsWeights:
		return proved + " that runs as " + p.Fit.Class + " without some of its weights", false
	case p.faulty || slices.ContainsFunc(findings, isFault):
		return proved + " of a faulty model", false
	case p.Headline != "":
		return p.Headline, !p.Unusable
	case p.Fit == nil:
		return "Verified", true
	case p.Fit.Derived:
		return "Verified: it loads as " + p.Fit.Class, true
	case p.Fit.Verdict == diag.Fits:
		return "Verified: a whole " + p.Fit.Class, true
	}
	return proved + ", not checked for wholeness", true
}

// reasons says where the difference in size comes from.
func (p *Plan) reasons() string {
	var leftOut, added, sentences []string
	for _, change := range p.Changes {
		if reason := change.Subject + " (" + human.Bytes(change.Bytes) + ")"; change.Bytes > 0 && change.Kind == model.LeftOut {
			leftOut = append(leftOut, reason)
		} else if change.Bytes > 0 && change.Kind == model.Added {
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
		saved += it.param.Value().Size() - it.output.Size()
	}
	switch {
	case saved > 0 && p.mix != "":
		sentences = append(sentences, "Quantizing saves "+human.Bytes(saved)+".")
	case saved > 0:
		sentences = append(sentences, "The cast saves "+human.Bytes(saved)+".")
	case saved < 0:
		sentences = append(sentences, "The cast adds "+human.Bytes(-saved)+".")
	}
	if len(sentences) == 0 {
		return "The difference is in the container."
	}
	return strings.Join(sentences, " ")
}
