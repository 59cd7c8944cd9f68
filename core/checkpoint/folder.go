package checkpoint

import (
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"depickle/core/internal/assemble"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

const loose = assemble.Loose

// A folder is the files of one directory, sorted by what they hold.
type folder struct {
	name    string
	weights []*Part
	state   []*Part // optimizer, scheduler and the like
	files   []source.File
	strays  []*Part // the files that are no checkpoint, each with what it is instead

	findings []diag.Diagnostic
	isLatest bool // it is the DeepSpeed save that the folder above names
}

func (f *folder) isEmpty() bool { return len(f.weights)+len(f.state) == 0 }

func sortParts(assembled *assemble.Folder) *folder {
	f := &folder{name: assembled.Name, files: assembled.Files, strays: assembled.Strays, findings: assembled.Findings}
	hasAdapter := slices.ContainsFunc(assembled.Parts, isAdapterFile)
	for _, p := range assembled.Parts {
		if p.HoldsWeights() && (!hasAdapter || !isTrainedBeside(p)) {
			f.weights = append(f.weights, p)
		} else {
			f.state = append(f.state, p)
		}
	}
	// With no other weights about, "net_and_optimizer.pt" is judged by its content alone.
	if i := slices.IndexFunc(f.state, (*Part).HasLayers); i >= 0 && len(f.weights) == 0 {
		f.weights = append(f.weights, f.state[i])
		f.state = slices.Delete(f.state, i, i+1)
	}
	return f
}

// isMissed reports whether the user would expect a file that is no checkpoint to have been used.
func isMissed(p *Part) bool {
	switch diag.CodeOf(p.Err) {
	case "unknown-format", "json", assemble.CodeTokenizer:
		return false
	case "truncated", "damaged-zip", "damaged-pickle", "damaged-legacy", "damaged-safetensors", "bad-checksum", "past-limit", "unreadable":
		return true
	}
	return assemble.IsBrokenTokenizer(p.Name, p.Err) || path.Dir(p.Files[0].Name) == loose && p.Size() > 0
}

// checkpoints returns one checkpoint for each set of weights. All share the rest of the
// folder. A training_state.pt with weights in it is both: a checkpoint, and the others' state.
func (f *folder) checkpoints() (found []*Checkpoint) {
	isNamedAsState := func(p *Part) bool { return assemble.RoleOfName(p.Name) != RoleWeights }
	both := slices.DeleteFunc(slices.Clone(f.weights), func(p *Part) bool { return !isNamedAsState(p) })
	for _, main := range f.weights {
		c := &Checkpoint{Name: f.name, Main: main, Parts: append([]*Part{main}, f.state...), Files: f.files, strays: f.strays}
		if !isNamedAsState(main) && len(both) == 1 {
			c.Parts = append(c.Parts, both...)
		}
		if f.name == loose || len(f.weights) > 1 {
			c.Name = path.Join(f.name, main.Name)
		}
		found = append(found, c)
	}
	if len(found) == 0 && len(f.state) > 0 {
		c := &Checkpoint{Name: f.name, Parts: f.state, Files: f.files, strays: f.strays}
		if f.name == loose {
			c.Name = f.state[0].Name
		}
		found = append(found, c)
	}
	for _, c := range found {
		c.findings, c.isLatest = slices.Clone(f.findings), f.isLatest
		f.withholdConfig(c)
	}
	return found
}

func (f *folder) describeUnused(subfolders []string) []diag.Diagnostic {
	if len(subfolders) == 0 {
		return nil
	}
	unused := diag.Infof("unused-folders", "", "Subfolders that hold no checkpoint are not used: %s.", human.List(subfolders, 6))
	return []diag.Diagnostic{unused.At(f.name).By(diag.NotChecked)}
}

// absorb adds the training state and the files of another folder, where it has none of that name.
func (f *folder) absorb(other *folder) {
	for _, p := range other.state {
		if !slices.ContainsFunc(f.state, func(own *Part) bool { return own.Name == p.Name }) {
			f.state = append(f.state, p)
		}
	}
	f.files, f.strays = slices.Concat(f.files, other.files), slices.Concat(f.strays, other.strays)
}

// joinDistributedState moves a distributed checkpoint of nothing but training state
// to the weights it belongs to: those in the folder above or beside it. Accelerate
// writes optimizer_0 beside pytorch_model_fsdp_0.
func joinDistributedState(folders []*folder) []*folder {
	return slices.DeleteFunc(slices.Clone(folders), func(f *folder) bool {
		if f.name == loose || len(f.weights) > 0 || !slices.ContainsFunc(f.state, func(p *Part) bool { return p.Format == assemble.DistributedFormat }) {
			return false
		}
		for _, place := range []func(*folder) string{
			func(other *folder) string { return other.name },
			func(other *folder) string { return path.Dir(other.name) },
		} {
			owners := lists.Where(folders, func(other *folder) bool { return len(other.weights) > 0 && place(other) == path.Dir(f.name) })
			if len(owners) == 1 {
				owners[0].absorb(f)
				return true
			}
		}
		return false
	})
}

// joinTags joins each folder to the DeepSpeed save below it that its file "latest" names.
// If it has weights of its own, as Trainer's has, the save is their training state.
func joinTags(folders []*folder) []*folder {
	saves := map[string][]*folder{}
	for _, f := range folders {
		if slices.ContainsFunc(slices.Concat(f.weights, f.state), isDeepSpeeds) {
			saves[path.Dir(f.name)] = append(saves[path.Dir(f.name)], f)
		}
	}
	joined := map[*folder]bool{}
	for _, above := range folders {
		if above.name == loose || len(saves[above.name]) == 0 {
			continue
		}
		switch save := above.latestOf(saves[above.name]); {
		case save == nil:
		case len(above.weights) > 0:
			above.state, joined[save] = slices.Concat(above.state, save.weights, save.state), true
		default:
			save.absorb(above)
			above.state, save.isLatest = nil, true
		}
	}
	return lists.Where(folders, func(f *folder) bool { return !joined[f] })
}

func isDeepSpeeds(p *Part) bool {
	return strings.HasPrefix(p.Format, assemble.ZeROFormat) || assemble.IsZeROModel(p.Name) || assemble.IsZeROOptimizer(p.Name)
}

// latestOf returns the save that the folder stands for, or nil.
func (f *folder) latestOf(saves []*folder) *folder {
	file, ok := source.Find(f.files, "latest")
	if !ok {
		if len(saves) == 1 && len(f.weights) > 0 {
			return saves[0]
		}
		return nil
	}
	const longestName = 1 << 10
	text, _ := io.ReadAll(source.TextReader(io.NewSectionReader(file, 0, min(file.Size, longestName)))) // A file that cannot be read names no save.
	tag := strings.TrimSpace(string(text))
	if i := slices.IndexFunc(saves, func(save *folder) bool { return path.Base(save.name) == tag }); i >= 0 {
		return saves[i]
	}
	for _, save := range saves {
		save.findings = append(save.findings, diag.Warnf("not-latest", "Add that folder if you want the run's last state.",
			"The file latest names %q, which is not here. This is another save.", human.Clip(tag, 100)).At(save.name))
	}
	return nil
}

// latestAmong returns the save that the given folder stands for, if all the others lie in that folder too.
func latestAmong(found []*Checkpoint) *Checkpoint {
	for _, c := range found {
		top := path.Dir(path.Dir(c.Parts[0].Files[0].Name))
		isOutside := func(other *Checkpoint) bool { return !strings.HasPrefix(other.Parts[0].Files[0].Name, top+"/") }
		if c.isLatest && !strings.Contains(top, "/") && !slices.ContainsFunc(found, isOutside) {
			return c
		}
	}
	return nil
}

// joinRecipeState gives the folder recipe_state, which torchtune writes anew after every epoch, to the weights of that epoch.
func joinRecipeState(folders []*folder) []*folder {
	return slices.DeleteFunc(slices.Clone(folders), func(f *folder) bool {
		if path.Base(f.name) != "recipe_state" || len(f.weights) > 0 || len(f.state) != 1 {
			return false
		}
		epochs, _ := f.state[0].Root.Get("epochs_run").Int()
		name := path.Join(path.Dir(f.name), fmt.Sprintf("epoch_%d", epochs-1))
		owner := slices.IndexFunc(folders, func(other *folder) bool { return other.name == name })
		if owner >= 0 {
			folders[owner].absorb(f)
		}
		return owner >= 0
	})
}
