package checkpoint

import (
	"context"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"depickle/core/finding"
	"depickle/core/internal/assemble/shard"
	"depickle/core/internal/format/pickle"
	"depickle/core/source"
	"depickle/internal/lists"
)

// isPieces tells a data file of a distributed checkpoint. By its content it would
// pass for a torch zip that holds its last piece.
func isPieces(file source.File) bool { return path.Ext(file.Name) == ".distcp" }

// openDistributed opens the files of one folder that torch.distributed.checkpoint wrote, and returns the others.
func openDistributed(ctx context.Context, folder string, files []source.File) (parts []*Part, rest []source.File) {
	metadata := lists.Where(files, func(f source.File) bool {
		return !isPieces(f) && !hasCheckpointName(f.Name) && shard.IsMetadata(f)
	})
	if len(metadata) == 0 && !slices.ContainsFunc(files, isPieces) {
		return nil, files
	}
	p := &Part{Name: path.Base(folder)}
	if folder == loose {
		p.Name = ".metadata"
	}
	chosen, err := chooseMetadata(metadata, files)
	p.fail(err)
	read, err := shard.OpenFolder(ctx, chosen, files)
	p.fail(err)
	for _, file := range files {
		isMetadata := slices.ContainsFunc(metadata, func(m source.File) bool { return m.Name == file.Name })
		if name := path.Base(file.Name); isMetadata || isPieces(file) || read.Used[name] || name == ".metadata" {
			p.Files = append(p.Files, file)
		} else {
			rest = append(rest, file)
		}
	}
	p.Format, p.Globals, p.Findings = read.Format, read.Globals, read.Findings
	if p.Err == nil {
		p.setRoot(read.Root)
	}
	return []*Part{p}, rest
}

// ofRank matches the files that a rank writes: "__3_0.distcp" and, if the ranks
// did not coordinate, "__3.metadata".
var ofRank = regexp.MustCompile(`^__(\d{1,5})[._]`)

// chooseMetadata returns the metadata of the whole run, or else that of every rank.
func chooseMetadata(metadata, files []source.File) ([]source.File, error) {
	const fix = "Give the whole folder. Names that start with a dot are hidden, and are easily left behind when files are copied or selected."
	var names []string
	for _, file := range metadata {
		names = append(names, path.Base(file.Name))
		if !ofRank.MatchString(path.Base(file.Name)) {
			return []source.File{file}, nil
		}
	}
	if len(metadata) == 0 {
		return nil, finding.Problemf("missing-metadata", fix, "these are pieces of a distributed checkpoint, and its .metadata file is missing or damaged")
	}
	// Ranks count from 0, so if every file's rank is below the number of metadata files, none is skipped.
	for rank := 0; ; rank++ {
		name := fmt.Sprintf("__%d.metadata", rank)
		if slices.Contains(names, name) {
			continue
		}
		if rank < len(names) || slices.ContainsFunc(files, func(f source.File) bool { return strings.HasPrefix(path.Base(f.Name), fmt.Sprintf("__%d_", rank)) }) {
			return metadata, finding.Problemf("missing-metadata", fix, "the folder is missing %s", name)
		}
		return metadata, nil
	}
}

// gatherRanks replaces the files that ranks saved their shards in by one part for each set.
func gatherRanks(parts []*Part) []*Part {
	files := make([]shard.File, len(parts))
	for i, p := range parts {
		p.fail(shard.RefuseSlices(p.Name, p.Metadata))
		files[i] = shard.File{Name: p.Name, Root: p.Root}
	}
	gathered := slices.Clone(parts)
	for _, set := range shard.Gather(files) {
		whole := &Part{Name: set.Name, Format: parts[set.Members[0]].Format}
		if len(set.Members) > 1 {
			whole.Format += " shards"
		}
		for _, i := range set.Members {
			whole.include(parts[i])
			gathered[i] = nil
		}
		// The rank that is missing may be there, in a file that cannot be read.
		for i, p := range gathered {
			if !set.Complete && p != nil && !p.Root.Exists() && digits.ReplaceAllString(p.Name, "*") == digits.ReplaceAllString(set.Name, "*") {
				whole.include(p)
				gathered[i] = nil
			}
		}
		whole.Globals, whole.Findings = pickle.Merge(whole.Globals), append(whole.Findings, set.Findings...)
		whole.fail(set.Err)
		if set.Err == nil {
			whole.setRoot(set.Root)
		}
		gathered[slices.Min(set.Members)] = whole
	}
	return slices.DeleteFunc(gathered, func(p *Part) bool { return p == nil })
}

// include makes another part's files, remarks and error p's own.
func (p *Part) include(other *Part) {
	p.Files, p.Globals, p.Findings = append(p.Files, other.Files...), append(p.Globals, other.Globals...), append(p.Findings, other.Findings...)
	if p.Err == nil {
		p.Err = other.Err
	}
}

// joinDistributedState moves a distributed checkpoint of nothing but training state
// to the weights it belongs to: those in the folder above or beside it. Accelerate
// writes optimizer_0 beside pytorch_model_fsdp_0.
func joinDistributedState(folders []*folder) []*folder {
	return slices.DeleteFunc(slices.Clone(folders), func(f *folder) bool {
		if f.name == loose || len(f.weights) > 0 || !slices.ContainsFunc(f.state, func(p *Part) bool { return p.Format == shard.FolderFormat }) {
			return false
		}
		for _, place := range []func(*folder) string{
			func(other *folder) string { return other.name },
			func(other *folder) string { return path.Dir(other.name) },
		} {
			owners := lists.Where(folders, func(other *folder) bool { return len(other.weights) > 0 && place(other) == path.Dir(f.name) })
			if len(owners) == 1 {
				owners[0].absorb(f)
				return true
			}
		}
		return false
	})
}
