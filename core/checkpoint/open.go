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
		return []*Checkpoint{nothingIn(folders)}, ctx.Err()
	}
	return slices.Concat(lists.Where(found, func(c *Checkpoint) bool { return !c.isData() }), lists.Where(found, (*Checkpoint).isData)), ctx.Err()
}

// checkpointsIn gives each folder's checkpoints what belongs to them in other folders.
func checkpointsIn(folders []*folder, above *folder) (found []*Checkpoint) {
	companions := newCompanions(folders, above)
	folders = joinTags(passOn(folders, (*folder).ownersOfDistributed))
	folders = passOn(passOn(folders, (*folder).ownersOfRecipe), (*folder).ownersBelow)
	homes := lists.Where(folders, func(f *folder) bool { return !f.isEmpty() })
	byHome := map[string][]*Checkpoint{}
	for _, f := range homes {
		own := f.checkpoints()
		for _, c := range own {
			companions.complete(c, f.Name, len(homes) == 1 && len(own) == 1)
		}
		found, byHome[f.Name] = append(found, own...), own
	}
	noteUnused(lists.Where(folders, func(f *folder) bool { return f.isEmpty() && !companions.isUsed(f.Name) }), byHome)
	return found
}

// noteUnused names each folder to the nearest checkpoints above it.
func noteUnused(folders []*folder, byHome map[string][]*Checkpoint) {
	below := map[string][]string{}
	for _, f := range folders {
		for above := path.Dir(f.Name); above != path.Dir(above); above = path.Dir(above) {
			if byHome[above] != nil {
				below[above] = append(below[above], strings.TrimPrefix(f.Name, above+"/"))
				break
			}
		}
	}
	for home, names := range below {
		unused := diag.Infof("unused-folders", "", "Subfolders that hold no checkpoint are not used: %s.", human.List(names, 6))
		for _, c := range byHome[home] {
			c.findings = append(c.findings, unused.At(home).By(diag.NotChecked))
		}
	}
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

// nothingIn stands for files among which there is no checkpoint. It names the
// largest, which is the one most likely meant.
func nothingIn(folders []*folder) *Checkpoint {
	c := &Checkpoint{Name: folders[0].Name, Files: folders[0].Files}
	for _, f := range folders {
		c.strays = append(c.strays, f.Strays...)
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
	seen, taken := map[*Part]int{}, map[string]int{}
	isNew := func(p *Part) bool {
		seen[p]++
		return seen[p] == 1
	}
	for _, c := range found {
		all.strays = append(all.strays, lists.Where(c.strays, isNew)...)
		for _, p := range lists.Where(c.Parts, isNew) {
			renamed := *p
			renamed.Name = path.Join(path.Dir(p.Files[0].Name), p.Name)
			if taken[renamed.Name]++; taken[renamed.Name] > 1 {
				renamed.Name += fmt.Sprintf(" (%d)", taken[renamed.Name])
			}
			all.Parts = append(all.Parts, &renamed)
		}
	}
	return all
}
