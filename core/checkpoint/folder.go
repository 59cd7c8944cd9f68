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

// A folder is the files of one directory, with its parts sorted by what they hold.
type folder struct {
	*assemble.Folder
	weights  []*Part
	state    []*Part // optimizer, scheduler and the like
	isLatest bool    // it is the DeepSpeed save that the folder above names
}

func (f *folder) isEmpty() bool { return len(f.weights)+len(f.state) == 0 }

func sortParts(assembled *assemble.Folder) *folder {
	f := &folder{Folder: assembled}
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
	add := func(main *Part, parts []*Part) {
		c := &Checkpoint{Name: f.Name, Main: main, Parts: parts, Files: f.Files, strays: f.Strays, findings: slices.Clone(f.Findings), isLatest: f.isLatest}
		if f.Name == loose || len(f.weights) > 1 {
			c.Name = path.Join(f.Name, parts[0].Name)
		}
		f.withholdConfig(c)
		found = append(found, c)
	}
	both := lists.Where(f.weights, func(p *Part) bool { return assemble.RoleOfName(p.Name) != RoleWeights })
	for _, main := range f.weights {
		parts := append([]*Part{main}, f.state...)
		if len(both) == 1 && both[0] != main {
			parts = append(parts, both[0])
		}
		add(main, parts)
	}
	if len(found) == 0 && len(f.state) > 0 {
		add(nil, f.state)
	}
	return found
}

// absorb adds the training state and the files of another folder, where it has none of that name.
func (f *folder) absorb(other *folder) {
	for _, p := range other.state {
		if !slices.ContainsFunc(f.state, func(own *Part) bool { return own.Name == p.Name }) {
			f.state = append(f.state, p)
		}
	}
	f.Files, f.Strays = slices.Concat(f.Files, other.Files), slices.Concat(f.Strays, other.Strays)
}

// passOn gives what each folder without weights holds to its owners, if it has any, and returns the folders that remain.
func passOn(folders []*folder, ownersOf func(*folder, []*folder) []*folder) []*folder {
	return lists.Where(folders, func(f *folder) bool {
		if len(f.weights) > 0 {
			return true
		}
		owners := ownersOf(f, folders)
		for _, owner := range owners {
			owner.absorb(f)
		}
		return len(owners) == 0
	})
}

// onlyWithWeights returns the folder with weights whose path matches, unless there are several.
func onlyWithWeights(folders []*folder, matches func(name string) bool) []*folder {
	if found := lists.Where(folders, func(f *folder) bool { return len(f.weights) > 0 && matches(f.Name) }); len(found) == 1 {
		return found
	}
	return nil
}

// ownersOfDistributed gives a distributed checkpoint of nothing but training state to the weights in the
// folder above or beside it. Accelerate writes optimizer_0 beside pytorch_model_fsdp_0.
func (f *folder) ownersOfDistributed(folders []*folder) []*folder {
	if f.Name == loose || !slices.ContainsFunc(f.state, func(p *Part) bool { return p.Format == assemble.DistributedFormat }) {
		return nil
	}
	if above := onlyWithWeights(folders, func(name string) bool { return name == path.Dir(f.Name) }); above != nil {
		return above
	}
	return onlyWithWeights(folders, func(name string) bool { return path.Dir(name) == path.Dir(f.Name) })
}

// ownersOfRecipe gives the folder recipe_state, which torchtune writes anew after every epoch, to the weights of that epoch.
func (f *folder) ownersOfRecipe(folders []*folder) []*folder {
	if path.Base(f.Name) != "recipe_state" || len(f.state) != 1 {
		return nil
	}
	epochs, _ := f.state[0].Root.Get("epochs_run").Int()
	name := path.Join(path.Dir(f.Name), fmt.Sprintf("epoch_%d", epochs-1))
	return lists.Where(folders, func(other *folder) bool { return other.Name == name })
}

// ownersBelow gives loose files, such as a config.json, to every checkpoint, and
// training state to the one folder of weights directly below it.
func (f *folder) ownersBelow(folders []*folder) []*folder {
	switch {
	case f.Name == loose:
		return lists.Where(folders, func(other *folder) bool { return other != f && !other.isEmpty() })
	case len(f.state) > 0:
		return onlyWithWeights(folders, func(name string) bool { return path.Dir(name) == f.Name })
	}
	return nil
}

// joinTags joins each folder to the DeepSpeed save below it that its file "latest" names.
// If it has weights of its own, as Trainer's has, the save is their training state.
func joinTags(folders []*folder) []*folder {
	saves := map[string][]*folder{}
	for _, f := range folders {
		if slices.ContainsFunc(slices.Concat(f.weights, f.state), isDeepSpeeds) {
			saves[path.Dir(f.Name)] = append(saves[path.Dir(f.Name)], f)
		}
	}
	joined := map[*folder]bool{}
	for _, above := range folders {
		if above.Name == loose || len(saves[above.Name]) == 0 {
			continue
		}
		switch save := above.latestOf(saves[above.Name]); {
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
	file, ok := source.Find(f.Files, "latest")
	if !ok {
		if len(saves) == 1 && len(f.weights) > 0 {
			return saves[0]
		}
		return nil
	}
	const longestName = 1 << 10
	text, _ := io.ReadAll(source.TextReader(io.NewSectionReader(file, 0, min(file.Size, longestName)))) // A file that cannot be read names no save.
	tag := strings.TrimSpace(string(text))
	if i := slices.IndexFunc(saves, func(save *folder) bool { return path.Base(save.Name) == tag }); i >= 0 {
		return saves[i]
	}
	for _, save := range saves {
		save.Findings = append(save.Findings, diag.Warnf("not-latest", "Add that folder if you want the run's last state.",
			"The file latest names %q, which is not here. This is another save.", human.Clip(tag, 100)).At(save.Name))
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
