package checkpoint

import (
	"context"
	"errors"
	"path"
	"regexp"
	"slices"
	"strings"

	"depickle/core/finding"
	"depickle/core/source"
	"depickle/internal/human"
)

// loose is the folder of the files that were given by themselves.
const loose = "."

// A folder is the files of one directory, sorted by what they hold.
type folder struct {
	name    string
	weights []*Part
	state   []*Part // optimizer, scheduler and the like
	files   []source.File
	doubts  []*Part  // the files that are no checkpoint, each with what it is instead
	unused  []string // the subfolders that hold no checkpoint
}

func hasCheckpointName(name string) bool {
	return slices.Contains([]string{".pt", ".pth", ".bin", ".ckpt", ".safetensors"}, strings.ToLower(path.Ext(name)))
}

func openFolder(ctx context.Context, name string, files []source.File) *folder {
	f := &folder{name: name}
	distributed, files := openDistributed(ctx, name, files)
	parts, files := openShardSets(ctx, files)
	for _, file := range files {
		if ctx.Err() != nil {
			break
		}
		switch p, recognised := openFile(ctx, file); {
		case recognised && (p.Err == nil || hasCheckpointName(p.Name)), p.isBrokenCheckpoint(name == loose):
			parts = append(parts, p)
		case p.isBrokenTokenizer():
			f.doubts = append(f.doubts, p)
		default:
			f.files, f.doubts = append(f.files, file), append(f.doubts, p)
		}
	}
	for _, p := range gatherRanks(append(distributed, parts...)) {
		if p.holdsWeights() {
			f.weights = append(f.weights, p)
		} else {
			f.state = append(f.state, p)
		}
	}
	// With no other weights about, "net_and_optimizer.pt" is judged by its content alone.
	if i := slices.IndexFunc(f.state, (*Part).hasLayers); i >= 0 && len(f.weights) == 0 {
		f.weights = append(f.weights, f.state[i])
		f.state = slices.Delete(f.state, i, i+1)
	}
	return f
}

// isBrokenCheckpoint tells a failed download, which has to be reported, from a
// data file that happens to end in .bin.
func (p *Part) isBrokenCheckpoint(givenByName bool) bool {
	if slices.ContainsFunc(p.Globals, isDangerous) {
		return true
	}
	if !hasCheckpointName(p.Name) {
		return false
	}
	return givenByName || !errors.Is(p.Err, errUnknown) || path.Ext(p.Name) != ".bin" ||
		roleOfName(p.Name) != RoleWeights || slices.Contains(usualNames, p.Name)
}

// isBrokenTokenizer finds what a failed download left under a tokenizer's name, lest it be carried over.
func (p *Part) isBrokenTokenizer() bool {
	code := finding.CodeOf(p.Err)
	return (code == "lfs-pointer" || code == "html") && tokenizerName.MatchString(p.Name)
}

var tokenizerName = regexp.MustCompile(`token|vocab|merges|piece|tekken|spm|bpe`)

// isMissed reports whether the user would expect a file that is no checkpoint to have been used.
func (p *Part) isMissed() bool {
	switch finding.CodeOf(p.Err) {
	case "unknown-format", "json":
		return false
	case "truncated", "damaged-zip", "damaged-pickle", "damaged-legacy", "damaged-safetensors", "bad-checksum", "past-limit", "unreadable":
		return true
	}
	return p.isBrokenTokenizer() || path.Dir(p.Files[0].Name) == loose && p.Size() > 0
}

// checkpoints returns one checkpoint for each set of weights. All share the rest of the
// folder. A training_state.pt with weights in it is both: a checkpoint, and the others' state.
func (f *folder) checkpoints() (found []*Checkpoint) {
	isNamedAsState := func(p *Part) bool { return roleOfName(p.Name) != RoleWeights }
	both := slices.DeleteFunc(slices.Clone(f.weights), func(p *Part) bool { return !isNamedAsState(p) })
	for _, main := range f.weights {
		c := &Checkpoint{Name: f.name, Main: main, Parts: append([]*Part{main}, f.state...), Files: f.files, strays: f.doubts}
		if !isNamedAsState(main) && len(both) == 1 {
			c.Parts = append(c.Parts, both...)
		}
		if f.name == loose || len(f.weights) > 1 {
			c.Name = path.Join(f.name, main.Name)
		}
		found = append(found, c)
	}
	if len(found) == 0 && len(f.state) > 0 {
		c := &Checkpoint{Name: f.name, Parts: f.state, Files: f.files, strays: f.doubts}
		if f.name == loose {
			c.Name = f.state[0].Name
		}
		found = append(found, c)
	}
	for _, c := range found {
		c.findings = f.describeUnused()
	}
	return found
}

func (f *folder) describeUnused() []finding.Finding {
	if len(f.unused) == 0 {
		return nil
	}
	unused := finding.Finding{
		Severity: finding.Info, Code: "unused-folders", Basis: finding.NotChecked, Path: f.name,
		Message: "Subfolders that hold no checkpoint are not used: " + human.List(f.unused, 6) + ".",
	}
	if slices.Contains(f.unused, "additional_chat_templates") {
		unused.Severity, unused.Fix = finding.Warning, "Copy additional_chat_templates into any output, or its tokenizer has only the default template."
	}
	return []finding.Finding{unused}
}

// absorb adds the training state and the files of another folder, where it has none of that name.
func (f *folder) absorb(other *folder) {
	for _, p := range other.state {
		if !slices.ContainsFunc(f.state, func(own *Part) bool { return own.Name == p.Name }) {
			f.state = append(f.state, p)
		}
	}
	f.files, f.doubts = slices.Concat(f.files, other.files), slices.Concat(f.doubts, other.doubts)
}
