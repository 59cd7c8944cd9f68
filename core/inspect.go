package core

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/format/pickle"
	"depickle/core/internal/hf"
	"depickle/core/internal/lora"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// InspectOptions ask for more than the headers tell. Each of them reads every
// tensor, and so also checks every checksum.
type InspectOptions struct {
	Scan  bool `json:"scan,omitempty"`  // look for NaN and Inf
	Stats bool `json:"stats,omitempty"` // the same, with statistics
	Hash  bool `json:"hash,omitempty"`
	// All makes [InspectFiles] list the tensors and settings of every checkpoint of a run, as Stats and Hash do. It reads no tensor.
	All bool `json:"all,omitempty"`

	Pool *Pool `json:"-"`
}

// TensorInfo is one row of the tensor table.
type TensorInfo struct {
	Path    string          `json:"path"`
	DType   tensor.DType    `json:"dtype"`
	Shape   tensor.Shape    `json:"shape"`
	Bytes   int64           `json:"bytes"`
	Role    checkpoint.Role `json:"role"`
	TiedTo  string          `json:"tied_to,omitempty"` // the first path of the same view of the same storage
	Problem string          `json:"problem,omitempty"` // why it cannot be read, or what is wrong with its values
	Fault   string          `json:"fault,omitempty"`   // the problem in a word or two: "3 NaN", "sparse"
	SHA256  string          `json:"sha256,omitempty"`
	Stats   *tensor.Stats   `json:"stats,omitempty"`

	diverged bool
}

// Inspect shows what is inside a checkpoint. Even when it fails, the report holds
// what could be read, such as the calls in a pickle that is cut short.
func Inspect(ctx context.Context, c *checkpoint.Checkpoint, options InspectOptions) *Report {
	return run(ctx, "inspect", []*checkpoint.Checkpoint{c}, func(ctx context.Context, r *Report) error {
		r.Summary, r.Settings, r.Globals = Describe(ctx, c), settings(c), c.Globals()
		for _, p := range c.Parts {
			if p.Err != nil && !errors.Is(c.Err(), p.Err) {
				r.Findings = append(r.Findings, diag.FromError(diag.Error, p.Name, p.Err))
			}
			if p.Err != nil && strings.HasPrefix(strings.ToLower(p.Format), "torch") {
				r.Findings = append(r.Findings, diag.Warnf("calls-incomplete", "Python may get further than depickle did, so do not take the list for an all-clear.",
					"It could not be read in full, so the list of what it would call may be incomplete.").At(p.Name).By(diag.NotChecked))
			}
		}
		unreadable := checkSideFiles(c, r)
		if verdict := storedFit(ctx, c); verdict != nil {
			r.Fit, r.Findings = &verdict.Fit, append(r.Findings, verdict.Findings()...)
		}
		t := newTable(c)
		if (options.Scan || options.Stats || options.Hash) && c.Err() == nil {
			if err := t.read(ctx, options); err != nil {
				return err
			}
			if err := r.collectFindings(ctx, options.Pool); err != nil {
				return err
			}
		}
		r.Tensors, r.Findings = t.rows, append(r.Findings, t.findings()...)
		return cmp.Or(c.Err(), unreadable)
	})
}

// checkSideFiles reports the JSON files that do not parse. It returns the error of one that is past a
// limit, or of any file that was given by itself and cannot be read.
func checkSideFiles(c *checkpoint.Checkpoint, r *Report) (unreadable error) {
	for _, name := range []string{"config.json", "adapter_config.json", train.StateFile} {
		file, _ := c.File(name)
		switch _, err := c.JSON(name); {
		case err == nil:
		case file.Name == name || diag.CodeOf(err) == "past-limit":
			unreadable = cmp.Or(unreadable, err)
		default:
			r.Findings = append(r.Findings, diag.FromError(diag.Error, "", err))
		}
	}
	for _, p := range c.Parts {
		if len(p.Files) > 0 && path.Dir(p.Files[0].Name) == "." {
			unreadable = cmp.Or(unreadable, p.Err)
		}
	}
	return unreadable
}

// InspectFiles shows several checkpoints as one tree, and the checkpoints of runs as a summary.
// It fails if one that was given by itself cannot be read.
func InspectFiles(ctx context.Context, files []source.File, options InspectOptions) *Report {
	all, err := List(ctx, files)
	if err != nil {
		return Failure("inspect", err)
	}
	var r *Report
	runs := Runs(ctx, all)
	// Files that were named one by one are what the user wants to look into.
	isFolder := func(each *Run) bool { return len(each.Checkpoints) > 1 && each.Name != "." }
	if slices.ContainsFunc(runs, isFolder) && !options.All && !options.Stats && !options.Hash {
		r = inspectRuns(ctx, runs, all, options)
	} else {
		r = inspectTogether(ctx, all, options)
	}
	if i := slices.IndexFunc(all, func(s *Saved) bool { return s.err != nil && path.Dir(s.Path) == "." }); i >= 0 && r.Status == Done {
		r.fail(all[i].err)
	}
	return r
}

func inspectTogether(ctx context.Context, all []*Saved, options InspectOptions) *Report {
	opened := make([]*checkpoint.Checkpoint, len(all))
	for i, s := range all {
		var err error
		if opened[i], err = s.Open(ctx); err != nil {
			return Failure("inspect", err)
		}
	}
	return Inspect(ctx, checkpoint.Join(opened), options)
}

// inspectRuns keeps of each checkpoint what it would call and what is wrong with it, and the summary of the latest.
func inspectRuns(ctx context.Context, runs []*Run, all []*Saved, options InspectOptions) *Report {
	return run(ctx, "inspect", nil, func(ctx context.Context, r *Report) error {
		r.Runs = runs
		latest := runs[0].Checkpoints[len(runs[0].Checkpoints)-1]
		for i, s := range all {
			c, err := s.Open(ctx)
			if err != nil {
				return err
			}
			own := Inspect(withinPass(ctx, "Reading", i, len(all)), c, options)
			if own.cause != nil && (ctx.Err() != nil || own.ErrorCode == "past-limit") {
				return own.cause
			} else if own.cause != nil {
				own.Findings = append(own.Findings, diag.FromError(diag.Error, "", own.cause))
			}
			for _, f := range own.Findings {
				if f.Severity != diag.Info || strings.HasPrefix(f.Code, "scan-") {
					r.Findings = append(r.Findings, about(s, f))
				}
			}
			if s == latest {
				r.Summary, r.Fit = own.Summary, own.Fit
			}
			for _, global := range own.Globals {
				for j := range global.Uses {
					global.Uses[j].File = path.Join(s.Path, strings.TrimPrefix(global.Uses[j].File, path.Base(s.Path)))
				}
			}
			r.Globals = pickle.Merge(append(r.Globals, own.Globals...))
		}
		return nil
	})
}

type table struct {
	tensors  []tensor.Named
	rows     []TensorInfo
	original []int              // the row that each is tied to, or its own
	problems []*diag.Diagnostic // nil for a sound row
	scanned  bool
	parts    []*checkpoint.Part
}

func newTable(c *checkpoint.Checkpoint) *table {
	tensors, roles := c.Tensors(), c.Roles()
	t := &table{
		tensors: tensors, parts: c.Parts,
		rows: make([]TensorInfo, len(tensors)), original: c.Originals(), problems: make([]*diag.Diagnostic, len(tensors)),
	}
	for i, named := range tensors {
		t.rows[i] = TensorInfo{Path: named.Name, DType: named.DType(), Shape: named.Shape(), Bytes: named.Size(), Role: roles[i]}
		if original := t.original[i]; original != i {
			t.rows[i].TiedTo = human.Clip(tensors[original].Name, 300)
		}
		if err := named.Err(); err != nil {
			t.fail(i, err)
		}
	}
	return t
}

// fail notes why a row's tensor cannot be read.
func (t *table) fail(i int, err error) {
	severity := diag.Error
	if diag.Unsupported(err) {
		severity = diag.Warning
	}
	t.problems[i] = new(diag.FromError(severity, t.rows[i].Path, err))
	t.rows[i].Fault = strings.ReplaceAll(cmp.Or(diag.CodeOf(err), "unreadable"), "-", " ")
}

func (t *table) read(ctx context.Context, options InspectOptions) error {
	var rows []int
	var tensors []*tensor.Tensor
	var total int64
	for i, named := range t.tensors {
		if t.original[i] == i && named.Err() == nil {
			rows, tensors, total = append(rows, i), append(tensors, named.Tensor), total+named.Size()
		}
	}
	t.scanned = options.Scan || options.Stats
	if t.scanned && options.Hash {
		total *= 2
	}
	tensor.StartStage(ctx, "Reading", total)
	readings, err := tensor.Share(ctx, options.Pool, tensors, func(ctx context.Context, i int) (reading, error) {
		r, err := readTensor(ctx, tensors[i], options)
		if err == nil || errors.Is(err, source.ErrChanged) || diag.CodeOf(err) == "" {
			return r, err
		}
		r.Failure = new(diag.Of(err))
		return r, nil
	})
	if err != nil {
		return err
	}
	for i, r := range readings {
		t.note(rows[i], r, options)
	}
	return nil
}

// A reading is what the bytes of one tensor show.
type reading struct {
	SHA256  string
	Stats   tensor.Stats
	Failure *diag.Diagnostic
}

func readTensor(ctx context.Context, t *tensor.Tensor, options InspectOptions) (r reading, err error) {
	if options.Hash {
		if r.SHA256, err = t.SHA256(ctx); err != nil {
			return reading{}, err
		}
	}
	if options.Stats {
		r.Stats, err = t.Stats(ctx)
	} else if options.Scan {
		r.Stats.NaN, r.Stats.Inf, err = t.CountNonFinite(ctx)
	}
	return r, err
}

func (t *table) note(i int, r reading, options InspectOptions) {
	row, stats := &t.rows[i], r.Stats
	if row.SHA256 = r.SHA256; options.Stats && r.Failure == nil {
		row.Stats = new(stats)
	}
	if kinds := nonFinite(stats.NaN, stats.Inf); len(kinds) > 0 {
		row.Fault = strings.Join(kinds, ", ")
		row.diverged = row.Role != checkpoint.RoleOther && train.HasDiverged(row.Path, stats.NaN, stats.Inf)
		t.problems[i] = new(diag.Warnf("non-finite", "If these are weights or moments, the run had diverged: try an earlier checkpoint.",
			"It holds %s NaN and %s Inf values.", human.Int(stats.NaN), human.Int(stats.Inf)).At(row.Path))
	}
	if r.Failure != nil {
		t.fail(i, r.Failure)
	}
}

// findings completes the rows of tied tensors, and lists what is wrong. Tensors
// that fail for one cause, such as a missing rank, share a finding.
func (t *table) findings() (findings []diag.Diagnostic) {
	others, read, sound := map[string]int{}, 0, true
	for i, original := range t.original {
		row := &t.rows[i]
		row.SHA256, row.Stats, row.Fault = t.rows[original].SHA256, t.rows[original].Stats, t.rows[original].Fault
		if t.problems[original] == nil {
			read++
			continue
		}
		if row.Problem = t.problems[original].Message; original != i {
			continue
		}
		sound = sound && t.problems[i].Severity != diag.Error && t.problems[i].Code != "non-finite"
		if _, repeated := others[row.Problem]; repeated && t.tensors[i].Err() != nil {
			others[row.Problem]++
		} else {
			findings, others[row.Problem] = append(findings, *t.problems[i]), 0
		}
	}
	for i, f := range findings {
		if count := others[f.Message]; count > 0 {
			findings[i].Message += " The same goes for " + human.Count(count, "other tensor") + "."
		}
	}
	if t.scanned && sound {
		findings = append(findings, scanResult(read, len(t.rows), t.parts))
	}
	return findings
}

// scanResult sums up a scan in which every tensor that could be read was sound.
func scanResult(read, all int, parts []*checkpoint.Part) diag.Diagnostic {
	f := diag.Diagnostic{Severity: diag.Info, Code: "scan-clean"}
	count := human.Count(all, "tensor")
	if read < all {
		f.Code, count = "scan-partial", human.Int(read)+" of "+count
	}
	var bare []string
	for _, p := range lists.Where(parts, lacksChecksums) {
		bare = append(bare, p.Name)
	}
	const unseen = "no checksums, so damage that left ordinary numbers cannot be seen."
	switch len(bare) {
	case 0:
		f.Message = "no NaN, no Inf, and every checksum matches."
	case len(parts):
		f.Message = "no NaN and no Inf. There are " + unseen
	default:
		f.Message = fmt.Sprintf("no NaN, no Inf, and the checksums that are recorded match. In %s there are %s", human.List(bare, 3), unseen)
	}
	f.Message = count + " read in full: " + f.Message
	return f
}

// lacksChecksums reports whether damage to some of the part would go unseen.
func lacksChecksums(p *checkpoint.Part) bool {
	isSafetensors := func(file source.File) bool { return strings.HasSuffix(file.Name, ".safetensors") }
	saysSo := func(f diag.Diagnostic) bool { return f.Code == "no-checksums" }
	bareFormat := strings.Contains(p.Format, "safetensors") || strings.HasPrefix(p.Format, "pickle")
	return bareFormat || slices.ContainsFunc(p.Files, isSafetensors) || slices.ContainsFunc(p.Findings, saysSo)
}

// nonFinite spells the counts that are not 0, such as "3 NaN".
func nonFinite(nan, inf int64) []string {
	var kinds []string
	if nan > 0 {
		kinds = append(kinds, human.Int(nan)+" NaN")
	}
	if inf > 0 {
		kinds = append(kinds, human.Int(inf)+" Inf")
	}
	return kinds
}

// storedFit judges the weights of a checkpoint as they are stored. It returns nil if there are none.
func storedFit(ctx context.Context, c *checkpoint.Checkpoint) *hf.FitResult {
	if absent := absentFromIndex(c); len(absent) > 0 {
		config, _ := c.Config()
		return hf.Incomplete(config.Node, absent)
	}
	weights, err := c.PlainWeights("")
	if err != nil {
		return nil
	}
	if lora.Identify(c).Role == lora.RoleAdapter {
		return hf.OfAdapter()
	}
	stored, _ := model.Of(c, weights) // Inspect has a finding for a damaged config.
	return stored.StoredFit(ctx)
}

// absentFromIndex lists the tensors that an index promises and its shards do not hold.
func absentFromIndex(c *checkpoint.Checkpoint) (names []string) {
	if code := diag.CodeOf(c.Err()); c.Main == nil || code != "missing-shard" && code != "missing-tensor" {
		return nil
	}
	if first := c.Main.Files[0]; path.Ext(first.Name) == ".json" {
		index, _ := tree.ReadJSON(first)
		for name := range index.Get("weight_map").Children() {
			if !c.Main.Root.Get(name.String()).Exists() {
				names = append(names, name.String())
			}
		}
	}
	return names
}
