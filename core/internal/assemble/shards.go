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
		p := &Part{Name: name, Format: "shards", Files: []source.File{copies[name][0]}}
		p.readIndex(ctx, f.Files)
		p.claimStrays(f.Files)
		for _, other := range copies[name][1:] {
			p.setAside(newPart(other), &Part{Name: name, Files: p.Files}, name)
		}
		f.take(p)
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

func (p *Part) readIndex(ctx context.Context, files []source.File) {
	root, err := tree.ReadJSON(p.Files[0])
	homes := root.Get("weight_map")
	p.Err = err // A JSON error names the file itself.
	if homes.Kind() != tree.Dict {
		p.fail(diag.Errorf("bad-index", "Get the index again, or remove it.", "it has no weight_map"))
		return
	}
	shards, err := listShards(homes)
	p.fail(err)
	p.join(ctx, shards, files)
	for name, home := range homes.Children() {
		if p.Err == nil && len(name.String()) <= maxName && !p.Root.Get(name.String()).Exists() {
			p.fail(diag.Errorf("missing-tensor", "The index and the shards are not from the same save. Get both again.",
				"the tensor %s is missing from the shard %s", human.Clip(name.String(), 200), human.Clip(home.String(), 200)))
		}
	}
}

// listShards turns an index's weight_map inside out. Beside an error it returns the shards inside the folder.
func listShards(homes tree.Node) (_ []shard, err error) {
	tensors := map[string]map[string]bool{}
	for key, home := range homes.Children() {
		name := path.Clean(home.String())
		if leavesFolder(name) {
			err = cmp.Or(err, diag.Errorf("outside-path", "An index may only name files in its own folder, so do not trust this one.",
				"it points outside its folder, to %s", human.Clip(home.String(), 200)))
			continue
		}
		if tensors[name] == nil {
			tensors[name] = map[string]bool{}
		}
		tensors[name][key.String()] = true
	}
	return mapped(slices.Sorted(maps.Keys(tensors)), func(name string) shard { return shard{name: name, tensors: tensors[name]} }), err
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
		name, isSame := originalName(file), func(own source.File) bool { return own.Name == file.Name }
		if numbered.MatchString(name) && unnumbered(name)+".index.json" == p.Name && !slices.ContainsFunc(p.Files, isSame) {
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
	for i := slices.IndexFunc(f.Files, isNumbered); i >= 0; i = slices.IndexFunc(f.Files, isNumbered) {
		first := originalName(f.Files[i])
		p := &Part{Name: unnumbered(first), Format: "shards"}
		p.join(ctx, siblingsOf(first, byOriginalName(f.Files)), f.Files)
		f.take(p)
	}
}

func isNumbered(file source.File) bool {
	return hasCheckpointName(file.Name) && numbered.MatchString(originalName(file))
}

// siblingsOf lists the shards that one shard's name implies. Some writers count from 0.
func siblingsOf(first string, present map[string][]source.File) []shard {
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
	return mapped(slices.Compact(names), func(name string) shard { return shard{name: name} })
}

const fixShards = "Give the whole folder, with every shard in it."

// A shard is one file of a set.
type shard struct {
	name    string
	tensors map[string]bool // as the index lists them; nil without an index
	found   *Part
}

// isHeldBy reports whether a file holds the tensors that the index lists for the shard, and no others.
func (s shard) isHeldBy(p *Part) bool {
	if p.Err != nil || !tree.IsMapping(p.Root) || p.Root.Len() != len(s.tensors) {
		return false
	}
	for name := range p.Root.Children() {
		if !s.tensors[name.String()] {
			return false
		}
	}
	return true
}

// join finds the shards among the files, and makes one state dict of them.
func (p *Part) join(ctx context.Context, shards []shard, files []source.File) {
	copies := byOriginalName(files)
	for _, file := range lists.Where(files, isRenamed) { // A shard's own name may only look like that of a copy.
		copies[path.Base(file.Name)] = append(copies[path.Base(file.Name)], file)
	}
	others := sync.OnceValue(func() []*Part { return openUnclaimed(ctx, shards, files) })
	for i, s := range shards {
		found := p.choose(s, openFiles(ctx, copies[s.name]))
		if found == nil && s.tensors != nil {
			found = p.chooseAmong(s, lists.Where(others(), s.isHeldBy))
		}
		if found != nil {
			shards[i].found = found
			p.include(found)
		}
	}
	p.Globals = pickle.Merge(p.Globals)
	p.unite(shards)
	p.scanRank()
}

// choose returns which of a shard's file and its copies to read. The others become
// the set's files too, lest one pass for a model of its own.
func (p *Part) choose(s shard, copies []*Part) *Part {
	chosen := p.chooseAmong(s, lists.Where(copies, func(candidate *Part) bool {
		return candidate.Err == nil && (candidate.Name == s.name || s.tensors == nil || s.isHeldBy(candidate))
	}))
	if broken := slices.IndexFunc(copies, func(candidate *Part) bool { return candidate.Err != nil }); chosen == nil && broken >= 0 {
		chosen = copies[broken]
	}
	for _, other := range copies {
		if other != chosen {
			p.setAside(other, chosen, s.name)
		}
	}
	return chosen
}

// chooseAmong returns the first of the files that could be the shard, or nil.
func (p *Part) chooseAmong(s shard, usable []*Part) *Part {
	if len(usable) == 0 {
		return nil
	}
	chosen := usable[0]
	if chosen.Name == s.name {
		return chosen
	}
	for _, other := range usable[1:] {
		if !looksAlike(chosen.Files[0], other.Files[0]) {
			p.fail(diag.Errorf("several-checkpoints", "Remove the one that belongs to another model.",
				"%s and %s differ, and either could be the shard %s", chosen.Name, other.Name, s.name))
		}
	}
	because := "it holds exactly the tensors that the index lists for that shard"
	if s.tensors == nil {
		because = "its name is that of a second download of it"
	}
	p.Findings = append(p.Findings, diag.Warnf("renamed-shard", "Another model of this architecture has shards like these, so make sure that all the files are from one download.",
		"It is read as %s, because %s.", s.name, because).At(chosen.Name).By(diag.Heuristic))
	return chosen
}

// setAside takes a copy that is not read as the file of this name, and says why.
func (p *Part) setAside(other, chosen *Part, name string) {
	unused := diag.Diagnostic{Severity: diag.Warning, Code: "unused-copy", Path: other.Name}
	switch {
	case other.Err != nil:
		unused.Message = fmt.Sprintf("It cannot be read, and %s is used instead.", chosen.Name)
	case chosen == nil || chosen.Err != nil:
		unused.Message = fmt.Sprintf("It is not used as %s, because it holds other tensors than the index lists.", name)
	case looksAlike(chosen.Files[0], other.Files[0]):
		unused.Severity, unused.Message = diag.Info, fmt.Sprintf("It looks like a copy of %s, and is not used.", chosen.Name)
	default:
		unused.Message = fmt.Sprintf("It differs from %s, which is used.", chosen.Name)
		unused.Fix = "If two models were downloaded to this folder, give only the files of the one you mean."
	}
	p.Files, p.Globals, p.Findings = append(p.Files, other.Files...), append(p.Globals, other.Globals...), append(p.Findings, unused)
}

// openUnclaimed opens the files that could be a shard under quite another name.
func openUnclaimed(ctx context.Context, shards []shard, files []source.File) []*Part {
	return openFiles(ctx, lists.Where(files, func(file source.File) bool {
		name := originalName(file)
		isShard := numbered.MatchString(name) || slices.ContainsFunc(shards, func(s shard) bool { return s.name == name })
		isOtherFormat := hasCheckpointName(name) && path.Ext(name) != path.Ext(shards[0].name)
		return !isShard && !isOtherFormat && !slices.Contains(UsualNames, name)
	}))
}

// unite puts the entries of the shards into one dict. If two hold the same tensor, the index says which counts.
func (p *Part) unite(shards []shard) {
	root, present := tree.NewDict(), lists.Where(shards, func(s shard) bool { return s.found != nil })
	for _, s := range present {
		if p.Metadata == nil {
			p.Metadata = s.found.Metadata
		}
		if s.found.Err != nil && !IsCut(s.found.Err) {
			continue
		}
		p.Format = s.found.Format + " shards"
		if !tree.IsMapping(s.found.Root) {
			p.fail(diag.Errorf("bad-shard", "Open each file by itself.",
				"the shard %s holds a %s, not a state dict", s.found.Name, s.found.Root.Kind()))
		}
		for key, value := range s.found.Root.Children() {
			switch name := key.String(); {
			case !tree.Of(root).Get(name).Exists() || s.tensors[name]:
				root.Put(key, value)
			case p.Err == nil && !slices.ContainsFunc(present, func(other shard) bool { return other.tensors[name] }):
				p.fail(diag.Errorf("duplicate-name", fixShards, "two shards both hold %s", human.Clip(name, 200)))
			}
		}
	}
	if missing := lists.Where(shards, func(s shard) bool { return s.found == nil }); len(missing) > 0 {
		p.fail(diag.Errorf("missing-shard", fixShards, "the set is incomplete, missing %s: %s",
			human.Count(len(missing), "shard"), human.List(mapped(missing, func(s shard) string { return s.name }), 5)))
	}
	p.setRoot(tree.Of(root))
}
