package export

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"sync/atomic"

	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// Failure returns the error for an output that is not what it should be.
func Failure(format string, args ...any) error {
	return diag.Errorf("verification-failed",
		"Nothing was kept. Check the free space and the health of the disk, and try again; if it recurs, report it.",
		"verification failed: "+format, args...)
}

// verify trusts nothing that writing computed: it parses the stored files as any input, and holds them against a fresh
// read of the sources. It runs after the last write, so it also sees what a later write or the closing of a file has damaged.
func (w *writer) verify(ctx context.Context, stored map[string]source.File) ([]model.Check, error) {
	var own, shared []item
	total := w.OutputBytes
	for i, it := range w.items {
		switch {
		case it.param.Compute == nil || w.pool.Size() == 1:
			shared = append(shared, it)
		case w.wrote[i]: // Its check may go on from what was proved while it was computed.
			own = append(own, it)
		default:
			total -= it.output.Size()
		}
	}
	tensor.StartStage(ctx, "Verifying", total)
	written, err := w.readBack(ctx, stored)
	if err != nil {
		return nil, err
	}
	if err := w.verifyItems(ctx, written, own, shared); err != nil || !w.pool.Leads() {
		return nil, err
	}
	checks := w.describeChecks()
	for _, run := range w.checks {
		check, err := run(ctx, written)
		if err != nil {
			return nil, err
		}
		checks = append(checks, check)
	}
	return checks, nil
}

// A workerResult is what one worker has found on its own.
type workerResult struct {
	Verified int            // items
	Figures  map[int][]byte // those of the plan that it has filled in
}

// verifyItems returns once every item has passed in some worker, and the leader has what they measured.
func (w *writer) verifyItems(ctx context.Context, written *Written, own, shared []item) error {
	var verified atomic.Int64
	verifyEach := func(pool *tensor.Pool, items []item) error {
		_, err := tensor.Share(ctx, pool, outputsOf(items), func(ctx context.Context, i int) (bool, error) {
			verified.Add(1)
			return true, items[i].blame(items[i].verifyIn(ctx, written))
		})
		return err
	}
	if err := verifyEach(nil, own); err != nil {
		return err
	}
	if err := verifyEach(w.pool, shared); err != nil {
		return err
	}
	return w.collectResults(ctx, int(verified.Load()))
}

func (it item) verifyIn(ctx context.Context, written *Written) error {
	t := written.Tensors[it.param.Name]
	if t == nil || t.DType() != it.output.DType() || !slices.Equal(t.Shape(), it.output.Shape()) {
		return Failure("it is missing from the header, or has another dtype or shape there")
	}
	return it.verify(ctx, t)
}

func (w *writer) collectResults(ctx context.Context, verified int) error {
	figures, own := slices.Clone(w.figures), workerResult{Verified: verified, Figures: map[int][]byte{}}
	for _, it := range w.items {
		if it.quantized != nil {
			figures = append(figures, &it.quantized.loss)
		}
	}
	if !w.pool.Leads() {
		// This is where a helper's sink finds that a file has changed, which the leader has to know before it commits.
		if err := w.sink.Commit(); err != nil {
			return err
		}
		for i, figure := range figures {
			data, err := binary.Append(nil, binary.LittleEndian, figure)
			if err != nil {
				return err
			}
			if slices.Max(data) > 0 {
				own.Figures[i] = data
			}
		}
	}
	others, err := tensor.Collect(ctx, w.pool, own)
	for _, r := range others {
		verified += r.Verified
		for i, data := range r.Figures {
			_, undecodable := binary.Decode(data, binary.LittleEndian, figures[i])
			err = cmp.Or(err, undecodable)
		}
	}
	switch {
	case err != nil:
		return err
	case w.pool.Leads() && verified != len(w.items):
		return Failure("%s of %s were checked", human.Int(verified), human.Count(len(w.items), "tensor"))
	}
	return w.collect()
}

func (w *writer) readBack(ctx context.Context, stored map[string]source.File) (*Written, error) {
	for _, file := range w.files {
		if size := stored[file.Name].Size; size != file.Size {
			return nil, Failure("%s holds %s bytes instead of %s", file.Name, human.Int(size), human.Int(file.Size))
		}
	}
	written := &Written{Tensors: make(map[string]*tensor.Tensor, len(w.items)), Files: stored}
	for _, file := range w.places.Files {
		tensors, err := w.read(stored[file.Name])
		if err != nil {
			return nil, Failure("the header of %s does not read back as it was written", file.Name)
		}
		for _, t := range tensors {
			written.Tensors[t.Name] = t.Tensor
		}
	}
	if !w.pool.Leads() {
		return written, nil
	}
	for _, file := range w.starts {
		start := stored[file.Name]
		start.Size = file.Size
		if equal, err := asTensor(start).Equal(ctx, asTensor(file)); err != nil {
			return nil, err
		} else if !equal {
			return nil, Failure("%s does not read back as it was written", file.Name)
		}
	}
	return written, nil
}

// derivations words the check of each kind of derived tensor.
var derivations = []struct {
	proof               tensor.Proofs
	title, noun, detail string
}{
	{tensor.Joined, "Joins", "joined tensor", "taken apart again and compared with the pieces, by other code than joined them."},
	{tensor.Sliced, "Splits", "tensor", "cut from a larger one compared row by row with it, by other code than cut them."},
	{tensor.Permuted, "Row order", "reordered tensor", "compared row by row with the source, by other code than reordered them."},
	{tensor.Transposed, "Transposes", "transposed tensor", "compared element by element with the untransposed source, by other code than wrote them."},
	{tensor.Rounded, "Rounding", "cast tensor", "found to hold the nearest value to each of the source's, by other code than cast them."},
}

func (p *Plan) describeChecks() []model.Check {
	copied, rounded := 0, map[string]int{}
	derived := make([]int, len(derivations))
	for _, it := range p.items {
		if it.isComputed() {
			continue
		}
		copied++
		if it.isCast() {
			rounded[it.output.DType().Torch()]++
		}
		for kind, d := range derivations {
			if (it.param.Proofs(it.output.DType()))&d.proof != 0 {
				derived[kind]++
			}
		}
	}
	checks := []model.Check{{Title: "Read back", Detail: fmt.Sprintf("%s read back after the last write. The %s header parses and lists %s.",
		human.Count(len(p.Files), "file"), p.Format, human.Count(len(p.items), "tensor"))}}
	if copied > 0 {
		sentences := []string{human.Count(copied, "tensor") +
			" compared with a fresh read of the source: every bit is equal. So is every checksum that the source records; " +
			"safetensors and legacy files record none."}
		for _, dtype := range slices.Sorted(maps.Keys(rounded)) {
			sentences = append(sentences, fmt.Sprintf("For %s of them that is the source rounded to %s.", human.Int(rounded[dtype]), dtype))
		}
		checks = append(checks, model.Check{Title: "Bit for bit", Detail: strings.Join(sentences, " ")})
	}
	for kind, count := range derived {
		if words := derivations[kind]; count > 0 {
			checks = append(checks, model.Check{Title: words.title, Detail: human.Count(count, words.noun) + " " + words.detail})
		}
	}
	return checks
}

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
	var sentences []string
	list := func(title string, kind model.ChangeKind) {
		var reasons []string
		for _, change := range p.Changes {
			if change.Kind == kind && change.Bytes > 0 {
				reasons = append(reasons, change.Subject+" ("+human.Bytes(change.Bytes)+")")
			}
		}
		if len(reasons) > 0 {
			sentences = append(sentences, title+": "+strings.Join(reasons, ", ")+".")
		}
	}
	list("Left out", model.LeftOut)
	list("Added", model.Added)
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
	return cmp.Or(strings.Join(sentences, " "), "The difference is in the container.")
}
