package assemble

import (
	"context"
	"path"

	"depickle/core/finding"
	"depickle/core/internal/format/pickle"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/human"
)

const fixShards = "Give the whole folder, with every shard in it."

// join makes one state dict of the named shards. If two hold the same tensor, homes says which counts.
func (p *Part) join(ctx context.Context, names []string, files []source.File, homes tree.Node) {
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
		p.include(shard)
		if p.Metadata == nil {
			p.Metadata = shard.Metadata
		}
		if shard.Err != nil {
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
