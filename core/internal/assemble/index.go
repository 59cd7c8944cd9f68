package assemble

import (
	"cmp"
	"context"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"

	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// openIndexed opens the shards that an index such as model.safetensors.index.json lists.
func openIndexed(ctx context.Context, f *Folder) {
	copies := byOriginalName(lists.Where(f.Files, isIndex))
	for _, name := range slices.Sorted(maps.Keys(copies)) {
		index := copies[name][0]
		p := readIndex(ctx, index, f.Files)
		for _, other := range copies[name][1:] {
			p.setAside(&Part{Name: path.Base(other.Name), Files: []source.File{other}}, wanted{}, &Part{Name: p.Name, Files: p.Files})
		}
		f.Take(p)
	}
}

// isIndex takes "model.safetensors.index.json" at its word, so that a broken one is
// reported. A name such as "search.index.json" has to be borne out by the content.
func isIndex(file source.File) bool {
	weights, _, found := strings.Cut(originalName(file), ".index.")
	if !found || !strings.HasSuffix(file.Name, ".json") {
		return false
	}
	if hasCheckpointName(weights) {
		return true
	}
	root, _ := tree.ReadJSON(file)
	return root.Get("weight_map").Exists()
}

func readIndex(ctx context.Context, index source.File, files []source.File) *Part {
	p := &Part{Name: originalName(index), Format: "shards", Files: []source.File{index}}
	root, err := tree.ReadJSON(index)
	homes := root.Get("weight_map")
	p.Err = err // A JSON error names the file itself.
	if homes.Kind() != tree.Dict {
		p.fail(diag.Errorf("bad-index", "Get the index again, or remove it.", "it has no weight_map"))
	}
	defer p.claimStrays(files)
	if p.Err != nil {
		return p
	}
	shards, err := listShards(homes)
	p.fail(err)
	p.join(ctx, shards, files)
	for name, home := range homes.Children() {
		if p.Err == nil && len(name.String()) <= 4096 && !p.Root.Get(name.String()).Exists() {
			p.fail(diag.Errorf("missing-tensor", "The index and the shards are not from the same save. Get both again.",
				"the tensor %s is missing from the shard %s", human.Clip(name.String(), 200), human.Clip(home.String(), 200)))
		}
	}
	return p
}

// listShards turns an index's weight_map inside out. Beside an error it returns the shards inside the folder.
func listShards(homes tree.Node) (shards []wanted, err error) {
	tensors := map[string]map[string]bool{}
	for tensor, home := range homes.Children() {
		name := path.Clean(home.String())
		if !fs.ValidPath(name) || strings.ContainsAny(name, `\:`) {
			err = cmp.Or(err, diag.Errorf("outside-path", "An index may only name files in its own folder, so do not trust this one.",
				"it points outside its folder, to %s", human.Clip(home.String(), 200)))
			continue
		}
		if tensors[name] == nil {
			tensors[name] = map[string]bool{}
		}
		tensors[name][tensor.String()] = true
	}
	for _, name := range slices.Sorted(maps.Keys(tensors)) {
		shards = append(shards, wanted{name, tensors[name]})
	}
	return shards, err
}

// claimStrays takes the shards that the index does not name, lest they pass for a checkpoint of their own.
func (p *Part) claimStrays(files []source.File) {
	var strays []string
	for _, file := range files {
		name := originalName(file)
		if numbered.MatchString(name) && unnumbered(name)+".index.json" == p.Name && !p.has(file) {
			p.Files, strays = append(p.Files, file), append(strays, path.Base(file.Name))
		}
	}
	if len(strays) > 0 && p.Err == nil {
		p.Findings = append(p.Findings, diag.Diagnostic{
			Severity: diag.Warning, Code: "stray-shards", Path: p.Name,
			Message: "The index does not name " + human.List(strays, 5) + ", so nothing is read from there.",
			Fix:     "Remove shards of an earlier save. If they belong to this one, get the index again.",
		})
	}
}
