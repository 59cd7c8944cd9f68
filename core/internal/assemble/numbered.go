package assemble

import (
	"context"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"

	"depickle/core/internal/tree"
	"depickle/core/source"
)

// numbered matches "model-00001-of-00003.safetensors".
var numbered = regexp.MustCompile(`^(.*)-(\d{1,6})-of-(0?\d{1,5})(\.\w+)$`)

// unnumbered returns the name that a shard would have if it were the only one.
func unnumbered(name string) string { return numbered.ReplaceAllString(path.Base(name), "$1$4") }

// openNumbered opens the shards that have no index, but say in their names how many there are.
func openNumbered(ctx context.Context, f *Folder) {
	for {
		i := slices.IndexFunc(f.Files, func(file source.File) bool { return numbered.MatchString(file.Name) && HasCheckpointName(file.Name) })
		if i < 0 {
			return
		}
		f.Take(readNumbered(ctx, f.Files[i], f.Files))
	}
}

func readNumbered(ctx context.Context, first source.File, files []source.File) *Part {
	match := numbered.FindStringSubmatch(path.Base(first.Name))
	count, _ := strconv.Atoi(match[3])
	names := []string{match[0]}
	for i := range count + 1 {
		name := fmt.Sprintf("%s-%0*d-of-%s%s", match[1], len(match[2]), i, match[3], match[4])
		if i > 0 || slices.ContainsFunc(files, func(f source.File) bool { return path.Base(f.Name) == name }) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	p := &Part{Name: unnumbered(first.Name), Format: "shards"}
	p.join(ctx, slices.Compact(names), files, tree.Node{})
	return p
}
