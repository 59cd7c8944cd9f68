package assemble

import (
	"cmp"
	"context"
	"path"
	"slices"

	"depickle/core/source"
	"depickle/internal/lists"
)

// JoinRankFolders opens folders again as one where each holds some of a run's ranks and
// none holds all: "run/rank_0" and "run/rank_1" become "run/rank_*".
func JoinRankFolders(ctx context.Context, folders []*Folder) []*Folder {
	folders = joinBy(ctx, joinBy(ctx, folders, (*Folder).withoutRank), (*Folder).withoutName)
	sliced := lists.Where(folders, func(f *Folder) bool { return parallelRank.MatchString(path.Base(f.Name)) })
	for _, group := range lists.GroupBy(sliced, func(f *Folder) string { return withoutParallelRank(f.Name) }) {
		if len(group) > 1 {
			reopenAsOne(ctx, withoutParallelRank(group[0].Name), group)
		}
	}
	return lists.Where(folders, func(f *Folder) bool { return f.Name != "" })
}

// reopenAsOne puts the whole in place of the group's first folder, and empties the others.
func reopenAsOne(ctx context.Context, name string, group []*Folder) {
	var files []source.File
	for _, f := range group {
		files = append(files, f.given...)
		*f = Folder{} // Its trees go before they are read again.
	}
	*group[0] = *Open(ctx, name, files)
	group[0].dropNamesakes()
}

// joinBy joins the folders for which runName is the same, unless two hold the same rank.
func joinBy(ctx context.Context, folders []*Folder, runName func(*Folder) string) []*Folder {
	partial := lists.Where(folders, func(f *Folder) bool { return len(f.ranks()) > 0 })
	for _, group := range lists.GroupBy(partial, runName) {
		var ranks []int64
		for _, f := range group {
			ranks = append(ranks, f.ranks()...)
		}
		slices.Sort(ranks)
		if len(group) > 1 && len(slices.Compact(ranks)) == len(ranks) {
			reopenAsOne(ctx, runName(group[0]), group)
		}
	}
	return lists.Where(folders, func(f *Folder) bool { return f.Name != "" })
}

// ranks lists those that the folder has files of, unless it has a set with all of them.
func (f *Folder) ranks() (ranks []int64) {
	for _, p := range f.Parts {
		if p.ranks != nil && !p.lacksRanks {
			return nil
		}
		ranks = append(ranks, p.ranks...)
	}
	slices.Sort(ranks)
	return slices.Compact(ranks)
}

// withoutRank returns the path of one rank's folder with "*" for that rank.
func (f *Folder) withoutRank() string {
	if ranks := f.ranks(); len(ranks) == 1 {
		return cmp.Or(rankPattern(f.Name, ranks[0]), f.Name)
	}
	return f.Name
}

// withoutName is the same for folders side by side, such as one for each node.
func (f *Folder) withoutName() string { return path.Join(path.Dir(f.Name), "*") }

// dropNamesakes keeps the first of the files that every rank's folder has, such as a config.
func (f *Folder) dropNamesakes() {
	var files []source.File
	for _, same := range lists.GroupBy(f.Files, func(file source.File) string { return path.Base(file.Name) }) {
		files = append(files, same[0])
	}
	seen := map[string]bool{}
	f.Files, f.Parts = files, lists.Where(f.Parts, func(p *Part) bool {
		isRepeated := seen[p.Name] && p.Err == nil && RoleOfName(p.Name) != Weights
		seen[p.Name] = true
		return !isRepeated
	})
}
