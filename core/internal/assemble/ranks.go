package assemble

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strconv"

	"depickle/core/internal/format/torch"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// This file gathers the files of DTensors or ShardedTensors that each rank wrote with torch.save.
// Only recorded placements decide where a piece goes. A tensor that cannot be
// rebuilt exactly is listed under its full shape, and is unreadable.

// gatherRanks replaces the files that ranks saved their DTensors or ShardedTensors in by one part for each set.
func gatherRanks(_ context.Context, f *Folder) {
	dropRepeatedRanks(f)
	var files []*rankFile
	for _, p := range f.Parts {
		p.fail(refuseSlices(p.Name, p.Metadata))
		if p.rank == nil {
			continue
		}
		if path.Dir(p.Files[0].Name) != f.Name { // Each rank has a folder.
			p.rank.name = p.Files[0].Name
		}
		files = append(files, p.rank)
	}
	for _, set := range group(files) {
		f.gatherSet(set)
	}
}

// dropRepeatedRanks keeps one of a rank's file and its second download, which would pass for another save.
func dropRepeatedRanks(f *Folder) {
	single := lists.Where(f.Parts, func(p *Part) bool { return len(p.Files) == 1 && p.Err == nil })
	place := func(p *Part) string { return path.Join(path.Dir(p.Files[0].Name), originalName(p.Files[0])) }
	for _, copies := range lists.GroupBy(single, place) {
		kept := slices.MinFunc(copies, func(a, b *Part) int { return cmp.Compare(len(a.Name), len(b.Name)) })
		for _, p := range copies {
			if p != kept && p.rank != nil && torch.HaveSameChecksums(p.Files[0], kept.Files[0]) {
				kept.setAside(p, kept, kept.Name)
				f.replace([]*Part{p})
			}
		}
	}
}

var digits = regexp.MustCompile(`\d+`)

// pattern puts a "*" for every number in a name.
func pattern(name string) string { return digits.ReplaceAllString(name, "*") }

// rankPattern returns a name with a "*" for the rank, or "" if the name does not hold the rank.
func rankPattern(name string, rank int64) string {
	for _, at := range slices.Backward(digits.FindAllStringIndex(name, -1)) {
		if number, err := strconv.ParseInt(name[at[0]:at[1]], 10, 64); err == nil && number == rank {
			return name[:at[0]] + "*" + name[at[1]:]
		}
	}
	return ""
}

func (f *rankFile) pattern() string { return rankPattern(f.name, f.rank) }

// sharedPattern returns the pattern that all the files follow, or "".
func sharedPattern(files []*rankFile) string {
	if len(lists.GroupBy(files, (*rankFile).pattern)) > 1 {
		return ""
	}
	return files[0].pattern()
}

// group puts files together that hold the same distributed tensors. Names settle
// only what the content leaves open: two saves of one model in one folder, and
// the stages of a pipeline, which hold different tensors.
func group(files []*rankFile) (groups [][]*rankFile) {
	var alike [][]*rankFile
	for _, same := range lists.GroupBy(files, func(f *rankFile) uint64 { return f.signature }) {
		if repeated(same) == nil || slices.ContainsFunc(same, (*rankFile).hasNoPattern) {
			alike = append(alike, same)
		} else {
			alike = append(alike, lists.GroupBy(same, (*rankFile).pattern)...)
		}
	}
	for _, stages := range lists.GroupBy(alike, sharedPattern) {
		if all := slices.Concat(stages...); repeated(all) == nil && len(withKnownRank(all)) == len(all) {
			stages = [][]*rankFile{all}
		}
		groups = append(groups, stages...)
	}
	return groups
}

func (f *rankFile) hasNoPattern() bool { return f.pattern() == "" }

func (f *rankFile) number() int64 { return f.rank }

func withKnownRank(files []*rankFile) []*rankFile {
	return lists.Where(files, func(f *rankFile) bool { return f.rank != unknownRank })
}

// repeated returns two files of one rank, or nil.
func repeated(files []*rankFile) []*rankFile { return twins(withKnownRank(files), (*rankFile).number) }

// gatherSet replaces the files that the ranks wrote with one call each by one part.
func (f *Folder) gatherSet(files []*rankFile) {
	slices.SortStableFunc(files, func(a, b *rankFile) int { return cmp.Compare(uint64(a.rank), uint64(b.rank)) }) // unknown ranks last
	members := mapped(files, func(file *rankFile) *Part { return file.part })
	name, format := files[0].name, members[0].Format
	if len(files) > 1 {
		name, format = cmp.Or(sharedPattern(files), name), format+" shards"
	}
	missing := incomplete(files)
	// The rank that is missing may be there, in a file that cannot be read.
	unreadable := lists.Where(f.Parts, func(p *Part) bool {
		return missing != nil && !p.Root.Exists() && pattern(p.Name) == pattern(path.Base(name))
	})
	whole := combine(path.Base(name), slices.Concat(members, unreadable))
	whole.Format, whole.ranks, whole.lacksRanks = format, mapped(withKnownRank(files), (*rankFile).number), missing != nil
	if missing != nil {
		whole.Findings = append(whole.Findings, diag.FromError(diag.Error, name, missing))
	}
	whole.mergeRanks(files, missing)
	if patterns := lists.GroupBy(files, (*rankFile).pattern); len(patterns) > 1 && !slices.ContainsFunc(files, (*rankFile).hasNoPattern) {
		whole.Faults = append(whole.Faults, diag.Faultf("mixed-saves", fixOneSave, "%s and %s fit together, but their names suggest different saves.",
			patterns[0][0].name, patterns[1][0].name).At(name).By(diag.Heuristic))
	}
	f.replace(unreadable)
	f.replace(members, whole)
}

// incomplete says why the files are not those of one whole run, if they are not.
func incomplete(files []*rankFile) error {
	if twice := repeated(files); twice != nil {
		return diag.Errorf("repeated-rank", fixOneSave, "%s and %s both hold the shards of rank %d", twice[0].name, twice[1].name, twice[0].rank)
	}
	absent := map[int64]bool{}
	for _, f := range files {
		maps.Copy(absent, f.world)
	}
	total := len(absent)
	for _, f := range files {
		delete(absent, f.rank)
	}
	if len(absent) == 0 {
		return nil
	}
	names := mapped(slices.Sorted(maps.Keys(absent)), func(rank int64) string { return fmt.Sprint("rank ", rank) })
	return diag.Errorf("missing-rank", "Give the files of all ranks together, or the folder that holds them.",
		"the shards of %s are missing (the run had %s)", human.List(names, 8), human.Count(total, "rank"))
}

// JoinRankFolders opens folders again as one where each holds some of a run's ranks and
// none holds all: "run/rank_0" and "run/rank_1" become "run/rank_*".
func JoinRankFolders(ctx context.Context, folders []*Folder) []*Folder {
	for _, runName := range []func(*Folder) string{(*Folder).withoutRank, (*Folder).withoutName} {
		partial := lists.Where(folders, func(f *Folder) bool { return len(f.ranks()) > 0 })
		for _, group := range lists.GroupBy(partial, runName) {
			ranks := slices.Concat(mapped(group, (*Folder).ranks)...)
			if len(group) > 1 && twins(ranks, func(rank int64) int64 { return rank }) == nil {
				reopenAsOne(ctx, runName(group[0]), group)
			}
		}
	}
	sliced := lists.Where(folders, func(f *Folder) bool { return parallelRank.MatchString(path.Base(f.Name)) })
	for _, group := range lists.GroupBy(sliced, func(f *Folder) string { return withoutParallelRank(f.Name) }) {
		if len(group) > 1 {
			reopenAsOne(ctx, withoutParallelRank(group[0].Name), group)
		}
	}
	return lists.Where(folders, func(f *Folder) bool { return f.Name != "" })
}

// reopenAsOne puts the whole in place of the group's first folder, and empties the others.
// Of the files that every rank's folder has, such as a config, it keeps the first.
func reopenAsOne(ctx context.Context, name string, group []*Folder) {
	var files []source.File
	for _, f := range group {
		files = append(files, f.given...)
		*f = Folder{} // Its trees go before they are read again.
	}
	whole, seen := Open(ctx, name, files), map[string]bool{}
	byName := lists.GroupBy(whole.Files, func(file source.File) string { return path.Base(file.Name) })
	whole.Files = mapped(byName, func(same []source.File) source.File { return same[0] })
	whole.Parts = lists.Where(whole.Parts, func(p *Part) bool {
		isRepeated := seen[p.Name] && p.Err == nil && RoleOfName(p.Name) != Weights
		seen[p.Name] = true
		return !isRepeated
	})
	*group[0] = *whole
}

// ranks lists those that the folder has files of, unless it has a set with all of them.
func (f *Folder) ranks() (ranks []int64) {
	for _, p := range f.Parts {
		if len(p.ranks) > 0 && !p.lacksRanks {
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

// A rankNumber is for the trainers that record a rank only in a file's name. Its first submatch is that rank.
type rankNumber struct{ *regexp.Regexp }

// of returns 0 for a name without a rank.
func (n rankNumber) of(p *Part) int { return n.in(p.Name) }

func (n rankNumber) in(name string) (rank int) {
	if match := n.FindStringSubmatch(name); match != nil {
		rank, _ = strconv.Atoi(match[1]) // One that overflows is the largest int, and so out of range.
	}
	return rank
}

func (n rankNumber) sorted(files []*Part) []*Part {
	return slices.SortedStableFunc(slices.Values(files), func(a, b *Part) int { return cmp.Compare(n.of(a), n.of(b)) })
}

// callRoll returns two files of one rank, the files of no rank of the run, and the ranks without a file.
func (n rankNumber) callRoll(files []*Part, ranks int) (twice, surplus []*Part, missing []int) {
	present := map[int]bool{}
	for _, p := range files {
		present[n.of(p)] = true
	}
	for rank := range ranks {
		if !present[rank] {
			missing = append(missing, rank)
		}
	}
	return twins(files, n.of), lists.Where(files, func(p *Part) bool { return n.of(p) >= ranks }), missing
}

// checkSaved refuses a rank's file that was saved as another rank's.
// torch.save calls the folder inside its archive after the file, and renaming the file does not change that.
func (n rankNumber) checkSaved(files []*Part) error {
	for _, p := range files {
		if n.MatchString(p.Name) && n.MatchString(p.savedAs) && n.of(p) != n.in(p.savedAs) {
			return diag.Errorf("mixed-ranks", "Give each file the name that it was saved under, and get any that is then missing.",
				"%s is another rank's file: it was saved as %s", p.Name, human.Clip(p.savedAs, 200)+path.Ext(p.Name))
		}
	}
	return nil
}
