package assemble

import (
	"cmp"
	"context"
	"path"
	"regexp"
	"slices"

	"depickle/core/internal/format/pickle"
	"depickle/internal/lists"
)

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
	for _, namesakes := range lists.GroupBy(single, place) {
		kept := slices.MinFunc(namesakes, func(a, b *Part) int { return cmp.Compare(len(a.Name), len(b.Name)) })
		for _, p := range namesakes {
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
