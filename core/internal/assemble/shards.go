package assemble

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"depickle/core/internal/format/pickle"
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
			p.setAside(&Part{Name: path.Base(other.Name), Files: []source.File{other}}, expectedShard{}, &Part{Name: p.Name, Files: p.Files})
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
func listShards(homes tree.Node) (shards []expectedShard, err error) {
	tensors := map[string]map[string]bool{}
	for tensor, home := range homes.Children() {
		name := path.Clean(home.String())
		if leavesFolder(name) {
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
		shards = append(shards, expectedShard{name, tensors[name]})
	}
	return shards, err
}

// leavesFolder reports whether a name from an index could lead out of its folder, on any system.
func leavesFolder(name string) bool {
	name = path.Clean(name)
	return !fs.ValidPath(name) || strings.ContainsAny(name, `\:`)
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
		p.Findings = append(p.Findings, diag.Warnf("stray-shards", "Remove shards of an earlier save. If they belong to this one, get the index again.",
			"The index does not name %s, so nothing is read from there.", human.List(strays, 5)).At(p.Name))
	}
}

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
func siblingsOf(first string, present map[string][]source.File) (shards []expectedShard) {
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
		shards = append(shards, expectedShard{name: name})
	}
	return shards
}

const fixShards = "Give the whole folder, with every shard in it."

// An expectedShard is one file of a set.
type expectedShard struct {
	name    string
	tensors map[string]bool // as the index lists them; nil without an index
}

// isHeldBy reports whether a file holds the tensors that the index lists for the shard, and no others.
func (w expectedShard) isHeldBy(p *Part) bool {
	if p.Err != nil || !tree.IsMapping(p.Root) || p.Root.Len() != len(w.tensors) {
		return false
	}
	for name := range p.Root.Children() {
		if !w.tensors[name.String()] {
			return false
		}
	}
	return true
}

// join makes one state dict of the shards. If two hold the same tensor, the index says which counts.
func (p *Part) join(ctx context.Context, shards []expectedShard, files []source.File) {
	copies := byOriginalName(files)
	others := sync.OnceValue(func() []*Part { return openUnclaimed(ctx, path.Ext(shards[0].name), shards, files) })
	var found []*Part
	var places []expectedShard
	var missing []string
	for _, w := range shards {
		shard := p.choose(ctx, w, slices.Concat(copies[w.name], keptNames(w.name, copies)))
		if shard == nil && w.tensors != nil {
			shard = p.chooseAmong(w, lists.Where(others(), w.isHeldBy))
		}
		if shard == nil {
			missing = append(missing, w.name)
			continue
		}
		p.include(shard)
		found, places = append(found, shard), append(places, w)
	}
	root := p.unite(found, places)
	if len(missing) > 0 {
		p.fail(errMissingShards(missing))
	}
	p.Globals = pickle.Merge(p.Globals)
	p.setRoot(root)
	p.scanRank()
}

func errMissingShards(names []string) error {
	return diag.Errorf("missing-shard", fixShards,
		"the set is incomplete, missing %s: %s", human.Count(len(names), "shard"), human.List(names, 5))
}

// keptNames returns the file of a shard whose own name only looks like that of a copy.
func keptNames(name string, copies map[string][]source.File) []source.File {
	original := originalName(source.File{Name: name})
	if original == name {
		return nil
	}
	return lists.Where(copies[original], func(file source.File) bool { return path.Base(file.Name) == name })
}

// choose opens a shard's file and its copies, and returns the one to read. The others become
// the set's files too, lest one pass for a model of its own.
func (p *Part) choose(ctx context.Context, w expectedShard, files []source.File) *Part {
	var opened []*Part
	for _, file := range files {
		candidate, _ := openFile(ctx, file)
		opened = append(opened, candidate)
	}
	chosen := p.chooseAmong(w, lists.Where(opened, func(candidate *Part) bool {
		return candidate.Err == nil && (candidate.Name == w.name || w.tensors == nil || w.isHeldBy(candidate))
	}))
	if broken := slices.IndexFunc(opened, func(candidate *Part) bool { return candidate.Err != nil }); chosen == nil && broken >= 0 {
		chosen = opened[broken]
	}
	for _, other := range opened {
		if other != chosen {
			p.setAside(other, w, chosen)
		}
	}
	return chosen
}

// chooseAmong returns the first of the files that could be the shard, or nil.
func (p *Part) chooseAmong(w expectedShard, usable []*Part) *Part {
	if len(usable) == 0 {
		return nil
	}
	chosen := usable[0]
	if chosen.Name == w.name {
		return chosen
	}
	for _, other := range usable[1:] {
		if !looksAlike(chosen.Files[0], other.Files[0]) {
			p.fail(diag.Errorf("several-checkpoints", "Remove the one that belongs to another model.",
				"%s and %s differ, and either could be the shard %s", chosen.Name, other.Name, w.name))
		}
	}
	because := "it holds exactly the tensors that the index lists for that shard"
	if w.tensors == nil {
		because = "its name is that of a second download of it"
	}
	p.Findings = append(p.Findings, diag.Warnf("renamed-shard", "Another model of this architecture has shards like these, so make sure that all the files are from one download.",
		"It is read as %s, because %s.", w.name, because).At(chosen.Name).By(diag.Heuristic))
	return chosen
}

// setAside takes a copy of a shard that is not read, and says why.
func (p *Part) setAside(other *Part, w expectedShard, chosen *Part) {
	unused := diag.Diagnostic{Severity: diag.Warning, Code: "unused-copy", Path: other.Name}
	switch {
	case other.Err != nil:
		unused.Message = fmt.Sprintf("It cannot be read, and %s is used instead.", chosen.Name)
	case chosen == nil || chosen.Err != nil:
		unused.Message = fmt.Sprintf("It is not used as %s, because it holds other tensors than the index lists.", w.name)
	case looksAlike(chosen.Files[0], other.Files[0]):
		unused.Severity, unused.Message = diag.Info, fmt.Sprintf("It looks like a copy of %s, and is not used.", chosen.Name)
	default:
		unused.Message = fmt.Sprintf("It differs from %s, which is used.", chosen.Name)
		unused.Fix = "If two models were downloaded to this folder, give only the files of the one you mean."
	}
	p.Files, p.Globals, p.Findings = append(p.Files, other.Files...), append(p.Globals, other.Globals...), append(p.Findings, unused)
}

// openUnclaimed opens the files that could be a shard under quite another name.
func openUnclaimed(ctx context.Context, extension string, shards []expectedShard, files []source.File) (parts []*Part) {
	for _, file := range files {
		name := originalName(file)
		isShard := numbered.MatchString(name) || slices.ContainsFunc(shards, func(w expectedShard) bool { return w.name == name })
		isOtherFormat := hasCheckpointName(name) && path.Ext(name) != extension
		if isShard || isOtherFormat || slices.Contains(UsualNames, name) {
			continue
		}
		if p, recognised := openFile(ctx, file); recognised {
			parts = append(parts, p)
		}
	}
	return parts
}

// unite puts the entries of the shards into one dict.
func (p *Part) unite(shards []*Part, places []expectedShard) tree.Node {
	root := tree.NewDict()
	isListed := func(name string) bool {
		return slices.ContainsFunc(places, func(w expectedShard) bool { return w.tensors[name] })
	}
	for i, shard := range shards {
		if p.Metadata == nil {
			p.Metadata = shard.Metadata
		}
		if shard.Err != nil && !IsCut(shard.Err) {
			continue
		}
		p.Format = shard.Format + " shards"
		if !tree.IsMapping(shard.Root) {
			p.fail(diag.Errorf("bad-shard", "Open each file by itself.",
				"the shard %s holds a %s, not a state dict", shard.Name, shard.Root.Kind()))
		}
		for key, value := range shard.Root.Children() {
			switch name := key.String(); {
			case !tree.Of(root).Get(name).Exists() || places[i].tensors[name]:
				root.Put(key, value)
			case p.Err == nil && !isListed(name):
				p.fail(diag.Errorf("duplicate-name", fixShards, "two shards both hold %s", human.Clip(name, 200)))
			}
		}
	}
	return tree.Of(root)
}
