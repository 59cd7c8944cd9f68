package assemble

import (
	"context"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/lists"
)

// isPieces tells a data file of a distributed checkpoint. By its content it would
// pass for a torch zip that holds its last piece.
func isPieces(file source.File) bool { return path.Ext(file.Name) == ".distcp" }

// openDistributed opens the files of one folder that torch.distributed.checkpoint wrote.
func openDistributed(ctx context.Context, f *Folder) {
	files := f.Files
	metadata := lists.Where(files, func(file source.File) bool {
		return !isPieces(file) && !hasCheckpointName(file.Name) && isMetadataFile(file)
	})
	if len(metadata) == 0 && !slices.ContainsFunc(files, isPieces) {
		return
	}
	p := &Part{Name: path.Base(f.Name)}
	if f.Name == Loose {
		p.Name = ".metadata"
	}
	chosen, err := chooseMetadata(metadata, files)
	p.fail(err)
	read, err := openDistributedFolder(ctx, chosen, files)
	p.fail(err)
	for _, file := range files {
		isMetadata := slices.ContainsFunc(metadata, func(m source.File) bool { return m.Name == file.Name })
		if name := path.Base(file.Name); isMetadata || isPieces(file) || read.Used[name] || name == ".metadata" {
			p.Files = append(p.Files, file)
		}
	}
	p.Format, p.Globals, p.Findings, p.noticed = read.Format, p.attribute(read.Globals), read.Findings, &read.noticed
	if p.Err == nil {
		p.setRoot(read.Root)
	}
	f.Take(p)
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
		return nil, diag.Errorf("missing-metadata", fix,
			"these are pieces of a distributed checkpoint, and its .metadata file is missing or damaged")
	}
	// Ranks count from 0, so if every file's rank is below the number of metadata files, none is skipped.
	for rank := 0; ; rank++ {
		name := fmt.Sprintf("__%d.metadata", rank)
		if slices.Contains(names, name) {
			continue
		}
		isOfRank := func(f source.File) bool { return strings.HasPrefix(path.Base(f.Name), fmt.Sprintf("__%d_", rank)) }
		if rank < len(names) || slices.ContainsFunc(files, isOfRank) {
			return metadata, diag.Errorf("missing-metadata", fix, "the folder is missing %s", name)
		}
		return metadata, nil
	}
}
