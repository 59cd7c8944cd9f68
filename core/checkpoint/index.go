package checkpoint

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"depickle/core/finding"
	"depickle/core/internal/format/pickle"
	"depickle/core/internal/format/pyjson"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/human"
)

const fixShards = "Give the whole folder, with every shard in it."

// numbered matches "model-00001-of-00003.safetensors".
var numbered = regexp.MustCompile(`^(.*)-(\d{1,6})-of-(0?\d{1,5})(\.\w+)$`)

// openShardSets opens the files that are shards of one state dict, by their index
// or else by their numbers, and returns the other files.
func openShardSets(ctx context.Context, files []source.File) (parts []*Part, rest []source.File) {
	rest = files
	take := func(p *Part) {
		parts = append(parts, p)
		rest = slices.DeleteFunc(slices.Clone(rest), p.has)
	}
	for _, file := range files {
		if isIndex(file) {
			take(openIndexed(ctx, file, rest))
		}
	}
	for {
		i := slices.IndexFunc(rest, func(f source.File) bool { return numbered.MatchString(f.Name) && hasCheckpointName(f.Name) })
		if i < 0 {
			return parts, rest
		}
		take(openNumbered(ctx, rest[i], rest))
	}
}

// isIndex takes "model.safetensors.index.json" at its word, so that a broken one is
// reported. A name such as "search.index.json" has to be borne out by the content.
func isIndex(file source.File) bool {
	weights, _, found := strings.Cut(path.Base(file.Name), ".index.")
	if !found || !strings.HasSuffix(file.Name, ".json") {
		return false
	}
	if hasCheckpointName(weights) {
		return true
	}
	root, _ := pyjson.Read(file)
	return root.Get("weight_map").Exists()
}

// unnumbered returns the name that a shard would have if it were the only one.
func unnumbered(name string) string { return numbered.ReplaceAllString(path.Base(name), "$1$4") }

func openIndexed(ctx context.Context, index source.File, files []source.File) *Part {
	p := &Part{Name: path.Base(index.Name), Format: "shards", Files: []source.File{index}}
	root, err := pyjson.Read(index)
	homes := root.Get("weight_map")
	if p.Err = err; homes.Kind() != tree.Dict { // A JSON error names the file itself.
		p.fail(finding.Problemf("bad-index", "Get the index again, or remove it.", "it has no weight_map"))
	}
	defer p.claimStrays(files)
	if p.Err != nil {
		return p
	}
	var names []string
	for _, home := range homes.Children() {
		name := path.Clean(home.String())
		if !fs.ValidPath(name) || strings.ContainsAny(name, `\:`) {
			p.fail(finding.Problemf("outside-path", "An index may only name files in its own folder, so do not trust this one.",
				"it points outside its folder, to %s", human.Clip(home.String(), 200)))
			continue
		}
		names = append(names, name)
	}
	slices.Sort(names)
	p.join(ctx, slices.Compact(names), files, homes)
	for name, home := range homes.Children() {
		if p.Err == nil && len(name.String()) <= 4096 && !p.Root.Get(name.String()).Exists() {
			p.fail(finding.Problemf("missing-tensor", "The index and the shards are not from the same save. Get both again.",
				"the tensor %s is missing from the shard %s", human.Clip(name.String(), 200), human.Clip(home.String(), 200)))
		}
	}
	return p
}

// claimStrays takes the shards that the index does not name, lest they pass for a checkpoint of their own.
func (p *Part) claimStrays(files []source.File) {
	var strays []string
	for _, file := range files {
		if numbered.MatchString(file.Name) && unnumbered(file.Name)+".index.json" == p.Name && !p.has(file) {
			p.Files, strays = append(p.Files, file), append(strays, path.Base(file.Name))
		}
	}
	if len(strays) > 0 && p.Err == nil {
		p.Findings = append(p.Findings, finding.Finding{
			Severity: finding.Warning, Code: "stray-shards", Path: p.Name,
			Message: "The index does not name " + human.List(strays, 5) + ", so nothing is read from there.",
			Fix:     "Remove shards of an earlier save. If they belong to this one, get the index again.",
		})
	}
}

func (p *Part) has(file source.File) bool {
	return slices.ContainsFunc(p.Files, func(own source.File) bool { return own.Name == file.Name })
}

func openNumbered(ctx context.Context, first source.File, files []source.File) *Part {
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
	p.join(ctx, slices.Compact(names), files, Node{})
	return p
}

// join makes one state dict of the named shards. If two hold the same tensor, homes says which counts.
func (p *Part) join(ctx context.Context, names []string, files []source.File, homes Node) {
	byName := make(map[string]source.File, len(files))
	for _, file := range files {
		byName[path.Base(file.Name)] = file
	}
	root := tree.NewDict()
	var missing []string
	for _, name := range names {
		file, ok := byName[name]
		if !ok {
			missing = append(missing, name)
			continue
		}
		shard, _ := openFile(ctx, file)
		p.Files, p.Globals, p.Findings = append(p.Files, file), append(p.Globals, shard.Globals...), append(p.Findings, shard.Findings...)
		if p.Metadata == nil {
			p.Metadata = shard.Metadata
		}
		if shard.Err != nil {
			p.Err = cmp.Or(p.Err, shard.Err)
			continue
		}
		p.Format = shard.Format + " shards"
		if !tree.IsMapping(shard.Root) {
			p.fail(finding.Problemf("bad-shard", "Open each file by itself.", "the shard %s holds a %s, not a state dict", name, shard.Root.Kind()))
		}
		for key, value := range shard.Root.Children() {
			switch home, taken := homes.Get(key.String()), tree.Of(root).Get(key.String()).Exists(); {
			case taken && !home.Exists():
				p.fail(finding.Problemf("duplicate-name", fixShards, "two shards both hold %s", human.Clip(key.String(), 200)))
			case !taken || path.Clean(home.String()) == name:
				root.Put(key, value)
			}
		}
	}
	if len(missing) > 0 {
		p.fail(finding.Problemf("missing-shard", fixShards, "the set is incomplete, missing %s: %s", human.Count(len(missing), "shard"), human.List(missing, 5)))
	}
	p.Globals = pickle.Merge(p.Globals)
	p.setRoot(tree.Of(root))
}
