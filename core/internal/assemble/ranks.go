package assemble

import (
	"cmp"
	"context"
	"fmt"
	"hash/maphash"
	"maps"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// This file gathers the files of DTensors or ShardedTensors that each rank wrote with torch.save.
// Only recorded placements decide where a piece goes. A tensor that cannot be
// rebuilt exactly is listed under its full shape, and is unreadable.

// scanRank reads the distributed tensors of a file's tree, and returns nil if there are none.
// It empties their objects, whose descriptions are most of what hundreds of ranks would keep in memory.
func scanRank(name string, root tree.Node) *rankState {
	r := &rankState{
		name: name, root: root, rank: unknownRank, world: map[int64]bool{},
		locals: map[*tree.Container]*local{}, meshes: map[*tree.Container]*mesh{},
	}
	r.err = r.scan(root, 0, 0, map[*tree.Container]bool{})
	if r.err == nil && r.signature == 0 {
		return nil
	}
	for object := range r.locals {
		object.Args, object.State = nil, tree.Node{}
	}
	r.meshes = nil
	return r
}

const (
	maxWork = 16_000_000
	// flatName is what FSDP calls its flat parameters in a LOCAL_STATE_DICT.
	flatName = "_flat_param"
)

var (
	seed          = maphash.MakeSeed()
	errTooComplex = tree.TooLarge("gathering its shards takes more than %s steps or %d levels", human.Int(maxWork), tree.MaxDepth)
)

func isFlatName(key string) bool { return strings.HasSuffix("."+clip(key), "."+flatName) }

// clip keeps the end of a path, which is what tells it from its neighbours.
func clip(path string) string { return path[max(len(path)-400, 0):] }

// scan reads the distributed tensors below n. Place is a hash of the path to n.
func (r *rankState) scan(n tree.Node, place uint64, depth int, seen map[*tree.Container]bool) error {
	c := tree.Unwrap(n)
	if c == nil || seen[c] {
		return nil
	}
	seen[c] = true
	if depth > tree.MaxDepth || r.work > maxWork {
		return errTooComplex
	}
	if l := r.readLocal(n); l != nil {
		r.locals[c] = l
		r.signature += maphash.String(seed, fmt.Sprint(place, l.shape)) | 1
		return nil
	}
	for key, child := range n.Children() {
		r.work++
		if child.Kind() == tree.Tensor && isFlatName(key.String()) {
			r.signature++
		}
		if tree.Unwrap(child) == nil {
			continue
		}
		if err := r.scan(child, 31*place+maphash.String(seed, clip(key.String())), depth+1, seen); err != nil {
			return err
		}
	}
	return nil
}

// rankPattern returns a name with a "*" for the rank, or "" if the name does not hold the rank.
func rankPattern(name string, rank int64) string {
	for _, at := range slices.Backward(digits.FindAllStringIndex(name, -1)) {
		if number, err := strconv.ParseInt(name[at[0]:at[1]], 10, 64); err == nil && number == rank {
			return name[:at[0]] + "*" + name[at[1]:]
		}
	}
	return ""
}

func (f *rankFile) pattern() string { return rankPattern(f.Name, f.rank) }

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
		if all := slices.Concat(stages...); repeated(all) == nil && !slices.ContainsFunc(all, (*rankFile).hasNoRank) {
			stages = [][]*rankFile{all}
		}
		groups = append(groups, stages...)
	}
	return groups
}

func (f *rankFile) hasNoRank() bool { return f.rank == unknownRank }

func (f *rankFile) hasNoPattern() bool { return f.pattern() == "" }

// repeated returns two files of one rank, or nil.
func repeated(files []*rankFile) []*rankFile {
	for _, same := range lists.GroupBy(files, func(f *rankFile) int64 { return f.rank }) {
		if len(same) > 1 && !same[0].hasNoRank() {
			return same[:2]
		}
	}
	return nil
}

// gatherSet replaces the files that the ranks wrote with one call each by one part.
func (f *Folder) gatherSet(files []*rankFile) {
	slices.SortStableFunc(files, func(a, b *rankFile) int { return cmp.Compare(uint64(a.rank), uint64(b.rank)) }) // unknown ranks last
	name, format := files[0].Name, files[0].part.Format
	if len(files) > 1 {
		name, format = cmp.Or(sharedPattern(files), name), format+" shards"
	}
	members, roots := make([]*Part, len(files)), make([]held, len(files))
	var ranks []int64
	for i, file := range files {
		members[i], roots[i] = file.part, held{file, file.root}
		if !file.hasNoRank() {
			ranks = append(ranks, file.rank)
		}
	}
	m := newMerger(incomplete(files))
	var unreadable []*Part
	if m.incomplete != nil { // The rank that is missing may be there, in a file that cannot be read.
		unreadable = lists.Where(f.Parts, func(p *Part) bool { return !p.Root.Exists() && pattern(p.Name) == pattern(path.Base(name)) })
	}
	whole := combine(path.Base(name), slices.Concat(members, unreadable))
	whole.Format, whole.ranks, whole.lacksRanks, whole.noticed = format, ranks, m.incomplete != nil, &m.noticed

	root, err := m.merge(roots, "", 0)
	whole.fail(cmp.Or(err, m.mixed))
	if err == nil {
		whole.setRoot(root)
	}
	if m.incomplete != nil {
		whole.Findings = append(whole.Findings, diag.FromError(diag.Error, name, m.incomplete))
	}
	whole.Findings, whole.Faults = append(whole.Findings, m.findings...), append(whole.Faults, m.faults...)
	if patterns := lists.GroupBy(files, (*rankFile).pattern); len(patterns) > 1 && !slices.ContainsFunc(files, (*rankFile).hasNoPattern) {
		whole.Faults = append(whole.Faults, diag.Faultf("mixed-saves", fixOneSave, "%s and %s fit together, but their names suggest different saves.",
			patterns[0][0].Name, patterns[1][0].Name).At(name).By(diag.Heuristic))
	}
	f.replace(unreadable)
	f.replace(members, whole)
}

// incomplete says why the files are not those of one whole run, if they are not.
func incomplete(files []*rankFile) error {
	if twice := repeated(files); twice != nil {
		return diag.Errorf("repeated-rank", fixOneSave, "%s and %s both hold the shards of rank %d", twice[0].Name, twice[1].Name, twice[0].rank)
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
	var names []string
	for _, rank := range slices.Sorted(maps.Keys(absent)) {
		names = append(names, fmt.Sprint("rank ", rank))
	}
	return diag.Errorf("missing-rank", "Give the files of all ranks together, or the folder that holds them.",
		"the shards of %s are missing (the run had %s)", human.List(names, 8), human.Count(total, "rank"))
}

var digits = regexp.MustCompile(`\d+`)

// scanRank comes right after a file is opened, because it frees most of a rank's tree.
func (p *Part) scanRank() {
	p.rank = scanRank(p.Name, p.Root)
	if p.rank != nil {
		p.Leaves = nil
	}
}

// gatherRanks replaces the files that ranks saved their DTensors or ShardedTensors in by one part for each set.
func gatherRanks(_ context.Context, f *Folder) {
	dropRepeatedRanks(f)
	var files []*rankFile
	for _, p := range f.Parts {
		p.fail(refuseSlices(p.Name, p.Metadata))
		switch {
		case p.rank == nil:
		case p.rank.err != nil:
			p.fail(p.rank.err)
			p.Root, p.rank = tree.Node{}, nil
		case path.Dir(p.Files[0].Name) != f.Name: // Each rank has a folder.
			files = append(files, &rankFile{p.rank, p.Files[0].Name, p})
		default:
			files = append(files, &rankFile{p.rank, p.Name, p})
		}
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
			a, b := p.Files[0], kept.Files[0]
			if p != kept && p.rank != nil && a.Size == b.Size && haveSameChecksums(a, b, a.Size) {
				kept.setAside(p, expectedShard{}, kept)
				f.replace([]*Part{p})
			}
		}
	}
}

// pattern puts a "*" for every number in a name.
func pattern(name string) string { return digits.ReplaceAllString(name, "*") }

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
	group[0].dropRepeatedFiles()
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

// dropRepeatedFiles keeps the first of the files that every rank's folder has, such as a config.
func (f *Folder) dropRepeatedFiles() {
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
