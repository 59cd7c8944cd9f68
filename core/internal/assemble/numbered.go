package assemble

import (
	"context"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"

	"depickle/core/source"
)

// numbered matches "model-00001-of-00003.safetensors".
var numbered = regexp.MustCompile(`^(.*)-(\d{1,6})-of-(0?\d{1,5})(\.\w+)$`)

// unnumbered returns the name that a shard would have if it were the only one.
func unnumbered(name string) string { return numbered.ReplaceAllString(path.Base(name), "$1$4") }

// openNumbered opens the shards that have no index, but say in their names how many there are.
func openNumbered(ctx context.Context, f *Folder) {
	for {
		i := slices.IndexFunc(f.Files, isNumbered)
		if i < 0 {
			return
		}
		first := originalName(f.Files[i])
		p := &Part{Name: unnumbered(first), Format: "shards"}
		p.join(ctx, siblingsOf(first, byOriginalName(f.Files)), f.Files)
		f.Take(p)
	}
}

func isNumbered(file source.File) bool {
	return hasCheckpointName(file.Name) && numbered.MatchString(originalName(file))
}

// siblingsOf lists the shards that one shard's name implies. Some writers count from 0.
func siblingsOf(first string, present map[string][]source.File) (shards []wanted) {
	match := numbered.FindStringSubmatch(first)
	count, _ := strconv.Atoi(match[3])
	names := []string{first}
	for i := range count + 1 {
		name := fmt.Sprintf("%s-%0*d-of-%s%s", match[1], len(match[2]), i, match[3], match[4])
		if i > 0 || present[name] != nil {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		shards = append(shards, wanted{name: name})
	}
	return shards
}
