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

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// This file gathers the files of DTensors or ShardedTensors that each rank wrote with torch.save.
// Only recorded placements decide where a piece goes. A tensor that cannot be
// rebuilt exactly is listed under its full shape, and is unreadable.

// A rankInput is one that torch.save wrote, with the distributed tensors that it holds.
type rankInput struct {
	Name string
	Rank *rankState // nil if it holds none
}

// A rankSet is the files that the ranks wrote with one call each, gathered into one tree.
type rankSet struct {
	Name             string  // "model_rank_*.pt", if the names follow a pattern
	Members          []int   // indices of its files, by rank
	Ranks            []int64 // as far as they are known
	Complete         bool
	Root             tree.Node
	Findings, Faults []diag.Diagnostic
	Noticed          *readingLog
	Err              error
}

// gatherRankFiles finds the files that hold distributed tensors, and gathers those that belong together.
func gatherRankFiles(files []rankInput) (sets []rankSet) {
	var ranks []*rankFile
	for i, file := range files {
		switch {
		case file.Rank == nil:
		case file.Rank.err != nil:
			sets = append(sets, rankSet{Name: file.Name, Members: []int{i}, Err: file.Rank.err})
		default:
			ranks = append(ranks, &rankFile{Name: file.Name, index: i, rankState: file.Rank})
		}
	}
	for _, members := range group(ranks) {
		sets = append(sets, gatherSet(members))
	}
	return sets
}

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

var rankDigits = regexp.MustCompile(`\d+`)

// rankPattern returns a name with a "*" for the rank, or "" if the name does not hold the rank.
func rankPattern(name string, rank int64) string {
	for _, at := range slices.Backward(rankDigits.FindAllStringIndex(name, -1)) {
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
		if repeated(same) == nil || slices.ContainsFunc(same, func(f *rankFile) bool { return f.pattern() == "" }) {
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

// repeated returns two files of one rank, or nil.
func repeated(files []*rankFile) []*rankFile {
	for _, same := range lists.GroupBy(files, func(f *rankFile) int64 { return f.rank }) {
		if len(same) > 1 && !same[0].hasNoRank() {
			return same[:2]
		}
	}
	return nil
}

func gatherSet(files []*rankFile) rankSet {
	slices.SortStableFunc(files, func(a, b *rankFile) int { return cmp.Compare(uint64(a.rank), uint64(b.rank)) }) // unknown ranks last
	set := rankSet{Name: files[0].Name}
	if len(files) > 1 {
		set.Name = cmp.Or(sharedPattern(files), set.Name)
	}
	roots := make([]held, len(files))
	for i, f := range files {
		set.Members, roots[i] = append(set.Members, f.index), held{f, f.root}
		if !f.hasNoRank() {
			set.Ranks = append(set.Ranks, f.rank)
		}
	}
	m := newMerger(incomplete(files))
	if root, err := m.merge(roots, "", 0); err != nil {
		set.Err = err
	} else {
		set.Root, set.Err = root, m.mixed
	}
	set.Complete, set.Faults, set.Noticed = m.incomplete == nil, m.faults, &m.noticed
	if !set.Complete {
		set.Findings = append(set.Findings, diag.FromError(diag.Error, set.Name, m.incomplete))
	}
	if patterns := lists.GroupBy(files, (*rankFile).pattern); len(patterns) > 1 && !slices.ContainsFunc(files, func(f *rankFile) bool { return f.pattern() == "" }) {
		set.Faults = append(set.Faults, diag.Faultf("mixed-saves", fixOneSave, "%s and %s fit together, but their names suggest different saves.",
			patterns[0][0].Name, patterns[1][0].Name).At(set.Name).By(diag.Heuristic))
	}
	set.Findings = append(set.Findings, m.findings...)
	return set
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
	parts := f.Parts
	files := make([]rankInput, len(parts))
	for i, p := range parts {
		p.fail(refuseSlices(p.Name, p.Metadata))
		files[i] = rankInput{Name: p.Name, Rank: p.rank}
		if path.Dir(p.Files[0].Name) != f.Name { // Each rank has a folder.
			files[i].Name = p.Files[0].Name
		}
	}
	for _, set := range gatherRankFiles(files) {
		var members []*Part
		for _, i := range set.Members {
			members = append(members, parts[i])
		}
		whole := &Part{Name: path.Base(set.Name), Format: members[0].Format, ranks: set.Ranks, lacksRanks: !set.Complete}
		if len(members) > 1 {
			whole.Format += " shards"
		}
		var unreadable []*Part
		if !set.Complete { // The rank that is missing may be there, in a file that cannot be read.
			unreadable = lists.Where(f.Parts, func(p *Part) bool { return !p.Root.Exists() && pattern(p.Name) == pattern(whole.Name) })
		}
		for _, p := range slices.Concat(members, unreadable) {
			whole.include(p)
		}
		whole.Globals, whole.Findings = pickle.Merge(whole.Globals), append(whole.Findings, set.Findings...)
		whole.fail(set.Err)
		whole.Faults, whole.noticed = append(whole.Faults, set.Faults...), set.Noticed
		if set.Root.Exists() {
			whole.setRoot(set.Root)
		}
		f.replace(unreadable)
		f.replace(members, whole)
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
				kept.setAside(p, wanted{}, kept)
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
