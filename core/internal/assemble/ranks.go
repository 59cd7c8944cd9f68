package assemble

import (
	"context"
	"regexp"
	"slices"

	"depickle/core/internal/assemble/shard"
	"depickle/core/internal/format/pickle"
	"depickle/internal/lists"
)

var digits = regexp.MustCompile(`\d+`)

// gatherRanks replaces the files that ranks saved their DTensors or ShardedTensors in by one part for each set.
func gatherRanks(_ context.Context, f *Folder) {
	parts := f.Parts
	files := make([]shard.File, len(parts))
	for i, p := range parts {
		p.fail(shard.RefuseSlices(p.Name, p.Metadata))
		files[i] = shard.File{Name: p.Name, Root: p.Root}
	}
	for _, set := range shard.Gather(files) {
		var members []*Part
		for _, i := range set.Members {
			members = append(members, parts[i])
		}
		whole := &Part{Name: set.Name, Format: members[0].Format}
		if len(members) > 1 {
			whole.Format += " shards"
		}
		var unreadable []*Part
		if !set.Complete { // The rank that is missing may be there, in a file that cannot be read.
			unreadable = lists.Where(f.Parts, func(p *Part) bool { return !p.Root.Exists() && pattern(p.Name) == pattern(set.Name) })
		}
		for _, p := range slices.Concat(members, unreadable) {
			whole.include(p)
		}
		whole.Globals, whole.Findings = pickle.Merge(whole.Globals), append(whole.Findings, set.Findings...)
		whole.fail(set.Err)
		if set.Err == nil {
			whole.setRoot(set.Root)
		}
		f.replace(unreadable)
		f.replace(members, whole)
	}
}

// pattern puts a "*" for every number in a name.
func pattern(name string) string { return digits.ReplaceAllString(name, "*") }
