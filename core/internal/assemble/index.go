package assemble

import (
	"context"
	"io/fs"
	"path"
	"slices"
	"strings"

	"depickle/core/finding"
	"depickle/core/internal/format/pyjson"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// openIndexed opens the shards that an index such as model.safetensors.index.json lists.
func openIndexed(ctx context.Context, f *Folder) {
	for _, index := range lists.Where(f.Files, isIndex) {
		f.Take(readIndex(ctx, index, f.Files))
	}
}

// isIndex takes "model.safetensors.index.json" at its word, so that a broken one is
// reported. A name such as "search.index.json" has to be borne out by the content.
func isIndex(file source.File) bool {
	weights, _, found := strings.Cut(path.Base(file.Name), ".index.")
	if !found || !strings.HasSuffix(file.Name, ".json") {
		return false
	}
	if HasCheckpointName(weights) {
		return true
	}
	root, _ := pyjson.Read(file)
	return root.Get("weight_map").Exists()
}

func readIndex(ctx context.Context, index source.File, files []source.File) *Part {
	p := &Part{Name: path.Base(index.Name), Format: "shards", Files: []source.File{index}}
	root, err := pyjson.Read(index)
	homes := root.Get("weight_map")
	p.Err = err // A JSON error names the file itself.
	if homes.Kind() != tree.Dict {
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
