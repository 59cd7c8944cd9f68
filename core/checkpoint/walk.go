package checkpoint

import (
	"cmp"
	"context"
	"maps"
	"path"
	"slices"
	"strings"
	"sync"

	"depickle/core/internal/assemble"
	"depickle/core/source"
	"depickle/internal/lists"
)

// batchSize is how many numbered saves of one run are open at a time.
const batchSize = 16

// An Opener gives back a checkpoint that [Walk] has visited, and reads its headers again if need be.
type Opener func(context.Context) (*Checkpoint, error)

// Walk visits the checkpoints that [Find] would return, in memory that does not grow
// with the length of a run. For that to hold, visit has to keep the opener and not the checkpoint.
func Walk(ctx context.Context, files []source.File, visit func(*Checkpoint, Opener)) error {
	rest, batches := splitRuns(ctx, files)
	found, err := Find(ctx, rest)
	if err != nil {
		return err
	}
	seen, before := map[string]bool{}, map[int][]int{}
	for _, c := range found {
		seen[c.Name] = true
	}
	for i, b := range batches {
		at := b.placeAmong(found)
		before[at] = append(before[at], i)
	}
	cache := &batchCache{batches: batches}
	for at, kept := range found {
		for _, i := range before[at] {
			opened, err := cache.open(ctx, i)
			if err != nil {
				return err
			}
			for _, c := range opened {
				if !seen[c.Name] {
					seen[c.Name] = true
					visit(c, cache.opener(i, c.Name))
				}
			}
		}
		visit(kept, func(context.Context) (*Checkpoint, error) { return kept, nil })
	}
	return nil
}

// A batch is some saves of a run, and the files around them that any of them may need.
type batch struct {
	own, shared []source.File
	last        []source.File // the run's last save
}

// placeAmong returns that of the checkpoint which the batch goes before.
func (b batch) placeAmong(found []*Checkpoint) int {
	return max(0, slices.IndexFunc(found, func(c *Checkpoint) bool {
		return len(c.Parts) > 0 && slices.ContainsFunc(b.last, func(file source.File) bool { return file.Name == c.Parts[0].Files[0].Name })
	}))
}

// A batchCache keeps the batch that was used last, so that a pass in order opens each once.
type batchCache struct {
	batches []batch

	mu    sync.Mutex
	index int
	found []*Checkpoint
}

func (b *batchCache) open(ctx context.Context, index int) ([]*Checkpoint, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.found == nil || b.index != index {
		b.found = nil
		found, err := Find(ctx, slices.Concat(b.batches[index].shared, b.batches[index].own))
		if err != nil {
			return nil, err
		}
		b.index, b.found = index, found
	}
	return b.found, nil
}

func (b *batchCache) opener(index int, name string) Opener {
	return func(ctx context.Context) (*Checkpoint, error) {
		found, err := b.open(ctx, index)
		if i := slices.IndexFunc(found, func(c *Checkpoint) bool { return c.Name == name }); i >= 0 {
			return found[i], nil
		}
		return nil, cmp.Or(err, source.ErrChanged)
	}
}

// splitRuns takes the saves of long runs out of the files. The first and the last of each run stay, and are opened
// with every batch: the rules for what lies beside a run, such as DeepSpeed's "latest", then see it as they would whole.
func splitRuns(ctx context.Context, files []source.File) (rest []source.File, batches []batch) {
	rest = files
	var folders []string
	for _, names := range longSeries(files) {
		folder := path.Dir(names[0])
		saves, others := takeSaves(rest, names)
		if len(saves) <= batchSize || !areSeparate(ctx, saves[0], saves[len(saves)-1]) {
			continue
		}
		rest = slices.Concat(others, saves[0], saves[len(saves)-1])
		for some := range slices.Chunk(saves[1:len(saves)-1], batchSize) {
			folders, batches = append(folders, folder), append(batches, batch{own: slices.Concat(some...), last: saves[len(saves)-1]})
		}
	}
	shared := map[string][]source.File{}
	for i, folder := range folders {
		if shared[folder] == nil {
			shared[folder] = lists.Where(rest, func(file source.File) bool {
				home := path.Dir(file.Name)
				return folder == loose || home == loose || home == outside || within(home, folder) || within(folder, home)
			})
		}
		batches[i].shared = shared[folder]
	}
	return rest, batches
}

func within(name, folder string) bool { return strings.HasPrefix(name+"/", folder+"/") }

// longSeries returns the files and folders that lie side by side in large numbers, with names that differ only in their digits.
func longSeries(files []source.File) (series [][]string) {
	names := map[string]bool{}
	for _, file := range files {
		for name := file.Name; name != path.Dir(name) && !names[name]; name = path.Dir(name) {
			names[name] = true
		}
	}
	series = lists.GroupBy(slices.SortedFunc(maps.Keys(names), pathOrder()), func(name string) string {
		return path.Join(path.Dir(name), digits.ReplaceAllString(path.Base(name), "0"))
	})
	return lists.Where(series, func(names []string) bool { return len(names) > batchSize })
}

// takeSaves returns the files of each of a series' names. A file beside them goes with the
// save whose number it has, as optim_000060_rank0.pt does with model_000060.pt.
func takeSaves(files []source.File, names []string) (saves [][]source.File, others []source.File) {
	folder, byName, byNumber := path.Dir(names[0]), map[string]int{}, map[string][]int{}
	for i, name := range names {
		byName[name] = i
		for _, number := range digits.FindAllString(path.Base(name), -1) {
			byNumber[number] = append(byNumber[number], i)
		}
	}
	saveOf := func(name string) (int, bool) {
		for above := name; above != path.Dir(above); above = path.Dir(above) {
			if i, ok := byName[above]; ok {
				return i, true
			}
		}
		for _, number := range digits.FindAllString(path.Base(name), -1) {
			if owners := byNumber[number]; len(owners) == 1 && path.Dir(name) == folder && assemble.RoleOfName(path.Base(name)) != RoleWeights {
				return owners[0], true
			}
		}
		return 0, false
	}
	saves = make([][]source.File, len(names))
	for _, file := range files {
		if i, ok := saveOf(file.Name); ok {
			saves[i] = append(saves[i], file)
		} else {
			others = append(others, file)
		}
	}
	return lists.Where(saves, func(own []source.File) bool { return len(own) > 0 }), others
}

// areSeparate tells the saves of a run from the shards and ranks of one model, which are numbered too.
func areSeparate(ctx context.Context, first, last []source.File) bool {
	found, err := Find(ctx, slices.Concat(first, last))
	if err != nil || len(found) < 2 || found[0].Main == nil {
		return false
	}
	// A crash may have damaged the last.
	return found[0].Err() == nil && (len(found) > 2 || found[1].Main == nil || found[1].Err() != nil || haveSameTensors(found[0].Main, found[1].Main))
}
