package assemble

import (
	"context"
	"slices"

	"depickle/core/internal/format/pickle"
	"depickle/core/source"
	"depickle/internal/lists"
)

// gatherZeRO replaces the files of a DeepSpeed save by two parts, the model and the optimizer.
// A file that is there alone stays as it is, so that it can be looked into.
func gatherZeRO(ctx context.Context, f *Folder) {
	models := lists.Where(f.Parts, func(p *Part) bool { return IsZeROModel(p.Name) })
	optimizers := lists.Where(f.Parts, func(p *Part) bool { return IsZeROOptimizer(p.Name) })
	members := slices.Concat(models, optimizers)
	if len(members) < 2 {
		return
	}
	files := make([]ZeROFile, len(members))
	for i, p := range members {
		files[i] = ZeROFile{Name: p.Name, Root: p.Root, Err: p.Err}
	}
	save := gatherZeROSave(ctx, files)
	var all []source.File
	for _, p := range members {
		all = append(all, p.Files...)
	}
	var halves []*Part
	if len(models) > 0 {
		halves = append(halves, joinHalf(ModelPart, save.Format, save.Model, models, all))
	}
	if len(optimizers) > 0 {
		halves = append(halves, joinHalf(ZeROOptimizerPart, save.Format, save.Optimizer, optimizers, all))
	}
	halves[0].Findings = append(halves[0].Findings, save.Findings...)
	f.replace(members, halves...)
}

func joinHalf(name, format string, half ZeROHalf, members []*Part, all []source.File) *Part {
	if len(members) == 1 && IsZeROModel(members[0].Name) {
		name = members[0].Name
	}
	// The weights of stage 3 lie in the optimizer's files, so the limit on a tree's size goes by all of them.
	whole := &Part{Name: name, Format: format, Files: all}
	if half.Root.Exists() {
		whole.setRoot(half.Root)
	}
	whole.Files = nil
	for _, p := range members {
		whole.include(p)
	}
	whole.Globals = pickle.Merge(whole.Globals)
	whole.fail(half.Err)
	return whole
}
