package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/assemble"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// Find opens every checkpoint among the files, those nearest the top first and mere data last. There
// is always one: if no file is a checkpoint, its Err says what they are instead.
// Two folders of one name cannot be told apart, so if they share a file's name, it says that.
// Files named "../NAME" lie above the folder that was given. They only supply a config or a tokenizer.
func Find(ctx context.Context, files []source.File) ([]*Checkpoint, error) {
	byFolder := groupByFolder(withoutReplaced(files))
	above := sortParts(assemble.Open(ctx, outside, byFolder[outside]))
	delete(byFolder, outside)
	if len(byFolder) == 0 {
		return []*Checkpoint{{}}, nil
	}
	if c := ambiguous(files); c != nil {
		return []*Checkpoint{c}, nil
	}
	var assembled []*assemble.Folder
	order := pathOrder()
	for _, name := range slices.SortedFunc(maps.Keys(byFolder), order) {
		slices.SortStableFunc(byFolder[name], func(a, b source.File) int { return order(a.Name, b.Name) })
		assembled = append(assembled, assemble.Open(ctx, name, byFolder[name]))
	}
	var folders []*folder
	for _, f := range assemble.JoinRankFolders(ctx, assembled) {
		folders = append(folders, sortParts(f))
	}
	found := checkpointsIn(folders, above)
	for _, c := range found {
		c.explainCut()
	}
	if len(found) == 0 {
		found = append(found, nothingIn(folders))
	}
	found = slices.Concat(lists.Where(found, func(c *Checkpoint) bool { return !c.isData() }), lists.Where(found, (*Checkpoint).isData))
	return found, ctx.Err()
}

// checkpointsIn gives each folder's checkpoints what belongs to them in other folders.
func checkpointsIn(folders []*folder, above *folder) (found []*Checkpoint) {
	companions := newCompanions(folders, above)
	kept := shareDownwards(joinRecipeState(joinTags(joinDistributedState(folders))))
	homes := lists.Where(kept, func(f *folder) bool { return !f.isEmpty() })
	own := map[*folder][]*Checkpoint{}
	for _, f := range homes {
		own[f] = f.checkpoints()
		for _, c := range own[f] {
			companions.complete(c, f.name, len(homes) == 1 && len(own[f]) == 1)
		}
	}
	unused := unusedBelow(lists.Where(kept, func(f *folder) bool { return !f.isEmpty() || !companions.isUsed(f.name) }))
	for _, f := range homes {
		for _, c := range own[f] {
			c.findings = append(c.findings, f.describeUnused(unused[f])...)
		}
		found = append(found, own[f]...)
	}
	return found
}

// ambiguous stands for two folders that would otherwise be read as one, with the shards or
// the config of either. Loose files may share a name: ranks' files are told apart by content.
func ambiguous(files []source.File) *Checkpoint {
	seen := make(map[string]bool, len(files))
	for _, file := range files {
		if folder := path.Dir(file.Name); seen[file.Name] && folder != loose {
			err := diag.Errorf("several-checkpoints", "Open one at a time, or rename one of the folders.",
				"two of the folders have one name, and both hold %s", human.Clip(file.Name, 200))
			return &Checkpoint{Name: folder, rejected: &Part{Name: folder, Err: err}}
		} else if seen[file.Name] && isJSON(file) {
			err := diag.Errorf("several-checkpoints", "Give only the one you mean.", "two of these files are called %s", human.Clip(file.Name, 200))
			return &Checkpoint{Name: file.Name, rejected: &Part{Name: file.Name, Err: err}}
		}
		seen[file.Name] = true
	}
	return nil
}

func isJSON(file source.File) bool { return path.Ext(file.Name) == ".json" }

// withoutReplaced lets a JSON file that was given by itself stand in for those of its name in the one folder that was given with it.
func withoutReplaced(files []source.File) []source.File {
	byItself, tops := map[string]bool{}, map[string]bool{}
	for _, file := range files {
		if top, _, inFolder := strings.Cut(file.Name, "/"); !inFolder {
			byItself[file.Name] = isJSON(file)
		} else if top != outside {
			tops[top] = true
		}
	}
	if len(tops) > 1 {
		return files
	}
	return lists.Where(files, func(file source.File) bool { return path.Dir(file.Name) == loose || !byItself[path.Base(file.Name)] })
}

// isData reports whether a sound file holds tensors and no layer's: logits, say, or samples.
func (c *Checkpoint) isData() bool {
	isOfLayer := func(leaf tree.Leaf) bool {
		return strings.Contains(leaf.Name, ".") || strings.HasSuffix(leaf.Name, "weight")
	}
	return c.Main != nil && c.Main.Err == nil && !slices.Contains(assemble.UsualNames, c.Main.Name) && !slices.ContainsFunc(c.Main.Leaves, isOfLayer)
}

// TemplateFolder holds a tokenizer's named chat templates, which count as files of the folder above.
const TemplateFolder = "additional_chat_templates"

// groupByFolder leaves out what only looks like a second checkpoint: the "._" files
// that macOS puts beside every file, and the blobs that a Hugging Face cache's snapshots link to.
func groupByFolder(files []source.File) map[string][]source.File {
	byFolder := map[string][]source.File{}
	for _, file := range files {
		switch folder := path.Dir(file.Name); {
		case isAppleDouble(file):
		case path.Base(folder) != TemplateFolder:
			byFolder[folder] = append(byFolder[folder], file)
		case path.Ext(file.Name) == ".jinja":
			byFolder[path.Dir(folder)] = append(byFolder[path.Dir(folder)], file)
		}
	}
	assemble.HoistUnzipped(byFolder)
	for _, name := range slices.Sorted(maps.Keys(byFolder)) {
		if path.Base(name) == "blobs" && assemble.IsCache(path.Dir(name)) {
			resolveCache(byFolder, path.Dir(name))
		}
	}
	return byFolder
}

// resolveCache keeps the snapshots of a cache or, if it came without them, its blobs under its own name.
func resolveCache(byFolder map[string][]source.File, cache string) {
	blobs := byFolder[cache+"/blobs"]
	delete(byFolder, cache+"/blobs")
	for name, files := range byFolder {
		isVisible := func(file source.File) bool { return !strings.HasPrefix(path.Base(file.Name), ".") }
		if strings.HasPrefix(name, cache+"/snapshots/") && slices.ContainsFunc(files, isVisible) {
			return
		}
	}
	maps.DeleteFunc(byFolder, func(name string, _ []source.File) bool { return strings.HasPrefix(name, cache+"/") })
	byFolder[cache] = append(byFolder[cache], blobs...)
}

func isAppleDouble(file source.File) bool {
	var magic [4]byte
	return strings.HasPrefix(path.Base(file.Name), "._") && file.Size >= 4 && file.Fill(magic[:], 0) == nil && string(magic[:]) == "\x00\x05\x16\x07"
}

// shareDownwards passes on what a folder without weights holds. Loose files, such as a
// config.json, serve every checkpoint. Training state serves the one folder of
// weights directly below it.
func shareDownwards(folders []*folder) (kept []*folder) {
	for _, f := range folders {
		var owners []*folder
		for _, other := range folders {
			if len(f.weights) > 0 || f.name != loose && len(f.state) == 0 {
				break
			}
			if other != f && (f.name == loose && len(other.weights)+len(other.state) > 0 || len(other.weights) > 0 && path.Dir(other.name) == f.name) {
				owners = append(owners, other)
			}
		}
		if len(owners) == 0 || f.name != loose && len(owners) > 1 {
			kept = append(kept, f)
			continue
		}
		for _, owner := range owners {
			owner.absorb(f)
		}
	}
	return kept
}

// unusedBelow gives each folder without a checkpoint to the nearest one above it that has some.
func unusedBelow(folders []*folder) map[*folder][]string {
	homes, unused := map[string]*folder{}, map[*folder][]string{}
	for _, f := range folders { // shallow before deep
		if !f.isEmpty() {
			homes[f.name] = f
			continue
		}
		for above := path.Dir(f.name); above != path.Dir(above); above = path.Dir(above) {
			if home := homes[above]; home != nil {
				unused[home] = append(unused[home], strings.TrimPrefix(f.name, above+"/"))
				break
			}
		}
	}
	return unused
}

// nothingIn stands for files among which there is no checkpoint. It names the
// largest, which is the one most likely meant.
func nothingIn(folders []*folder) *Checkpoint {
	c := &Checkpoint{Name: folders[0].name, Files: folders[0].files}
	for _, f := range folders {
		c.strays = append(c.strays, f.strays...)
	}
	if len(c.strays) == 0 {
		return c
	}
	largest := slices.MaxFunc(c.strays, func(a, b *Part) int { return cmp.Compare(a.Size(), b.Size()) })
	if c.Name == loose {
		c.Name = largest.Name
	}
	if len(c.strays) == 1 || diag.CodeOf(largest.Err) != "json" && !errors.Is(largest.Err, assemble.ErrUnknown) {
		c.rejected = largest
	}
	return c
}

var digits = regexp.MustCompile(`\d+`)

// pathOrder puts shallow before deep, and checkpoint-900 before checkpoint-1000.
func pathOrder() func(a, b string) int {
	depth := func(name string) int {
		if name == loose {
			return -1
		}
		return strings.Count(name, "/")
	}
	keys := map[string]string{}
	padded := func(name string) string {
		if keys[name] == "" {
			keys[name] = digits.ReplaceAllStringFunc(name, func(number string) string { return fmt.Sprintf("%020s", number) })
		}
		return keys[name]
	}
	return func(a, b string) int {
		return cmp.Or(cmp.Compare(depth(a), depth(b)), cmp.Compare(padded(a), padded(b)), cmp.Compare(a, b))
	}
}

// Open opens the one checkpoint that the files make up. In a folder that holds
// more, it takes what transformers would load and says so; failing that, it
// returns an error that lists them.
func Open(ctx context.Context, files []source.File) (*Checkpoint, error) {
	if c := ambiguous(files); c != nil {
		return nil, c.Err()
	}
	found, err := Find(ctx, files)
	if err != nil {
		return nil, err
	}
	// A repository that was cloned without Git LFS offers no choice, only its fault.
	if len(found) == 1 || !slices.ContainsFunc(found, func(c *Checkpoint) bool { return c.Err() == nil }) {
		return found[0], nil
	}
	chosen := Preferred(found)
	var others []string
	for _, c := range found {
		if c != chosen && c.Err() != nil {
			others = append(others, c.Name+" (unreadable)")
		} else if c != chosen {
			others = append(others, c.Name)
		}
	}
	if chosen == nil {
		return nil, diag.Errorf("several-checkpoints", "Give the path of the one you mean.", "there are %d checkpoints here: %s", len(others), human.List(others, 8))
	}
	if chosen.Main != nil && !isAdapterFile(chosen.Main) {
		chosen.adapter = obvious(lists.Where(found, func(c *Checkpoint) bool { return hasWeights(c) && isAdapterFile(c.Main) && c.home() == chosen.home() }))
	}
	chosen.findings = append(chosen.findings, diag.Warnf("several-checkpoints", "To use one of those, give its path.",
		"This is the checkpoint that was used. The folder also holds %s.", human.List(others, 8)).At(chosen.Name))
	return chosen, nil
}

// Preferred returns the one among several checkpoints that their folder stands for, or nil.
func Preferred(found []*Checkpoint) *Checkpoint {
	if len(found) == 0 || len(found[0].Parts) == 0 {
		return nil
	}
	return cmp.Or(latestAmong(found), obvious(found))
}

// obvious returns the checkpoint that a folder stands for, if all lie in that one folder.
func obvious(found []*Checkpoint) *Checkpoint {
	if len(found) == 0 {
		return nil
	}
	top, _, _ := strings.Cut(found[0].home(), "/")
	if top == loose || slices.ContainsFunc(found, func(c *Checkpoint) bool { return !strings.HasPrefix(c.home()+"/", top+"/") }) {
		return nil
	}
	if models := lists.Where(found, func(c *Checkpoint) bool { return !c.isData() }); slices.ContainsFunc(models, hasWeights) {
		found = models
	}
	if len(found) == 1 {
		return found[0]
	}
	level := lists.Where(found, func(c *Checkpoint) bool { return c.home() == top && hasWeights(c) })
	if len(level) == 1 {
		return level[0]
	}
	for _, name := range assemble.UsualNames {
		if i := slices.IndexFunc(level, func(c *Checkpoint) bool { return c.Main.Name == name && c.Err() == nil }); i >= 0 {
			return level[i]
		}
	}
	return nil
}

func (c *Checkpoint) home() string { return path.Dir(c.Parts[0].Files[0].Name) }

func hasWeights(c *Checkpoint) bool { return c.Main != nil }

// Join shows several checkpoints as one tree, in which each file lies under its path.
func Join(found []*Checkpoint) *Checkpoint {
	if len(found) == 1 {
		return found[0]
	}
	all := &Checkpoint{Name: human.Count(len(found), "checkpoint")}
	seen, taken := map[*Part]bool{}, map[string]int{}
	for _, c := range found {
		for _, p := range c.strays {
			if !seen[p] {
				seen[p], all.strays = true, append(all.strays, p)
			}
		}
		for _, p := range c.Parts {
			if seen[p] {
				continue
			}
			renamed := *p
			renamed.Name = path.Join(path.Dir(p.Files[0].Name), p.Name)
			if taken[renamed.Name]++; taken[renamed.Name] > 1 {
				renamed.Name += fmt.Sprintf(" (%d)", taken[renamed.Name])
			}
			seen[p], all.Parts = true, append(all.Parts, &renamed)
		}
	}
	return all
}
