package assemble

import (
	"context"
	"path"
	"slices"
	"strings"

	"depickle/core/internal/format/torch"
	"depickle/core/source"
	"depickle/internal/lists"
)

// What torch.save and torch.jit.save put at the top of their archive.
var (
	unzippedFiles   = []string{"data.pkl", "constants.pkl", "version", "byteorder", ".format_version", ".storage_alignment"}
	unzippedFolders = []string{"data", "constants", "code", ".data"}
)

func isUnzippedMember(folder, name string) bool {
	within, isBelow := strings.CutPrefix(name, folder+"/")
	first, _, isDeeper := strings.Cut(within, "/")
	return isBelow && (isDeeper && slices.Contains(unzippedFolders, first) || slices.Contains(unzippedFiles, within))
}

// HoistUnzipped lists the subfolders of an unzipped checkpoint with its top, where [Open] finds them.
func HoistUnzipped(byFolder map[string][]source.File) {
	for top, files := range byFolder {
		hasPickle := slices.ContainsFunc(files, func(file source.File) bool { return file.Name == top+"/data.pkl" })
		// A script's data.pkl may lie beside a folder of data too, but storages are named by number.
		hasStorages := slices.ContainsFunc(byFolder[top+"/data"], func(file source.File) bool { return pattern(path.Base(file.Name)) == "*" })
		if !hasPickle || !hasStorages {
			continue
		}
		for name, below := range byFolder {
			if isUnzippedMember(top, name+"/") {
				byFolder[top] = append(byFolder[top], below...)
				delete(byFolder, name)
			}
		}
	}
}

// openUnzipped opens the folder that a torch.save file was unpacked to.
func openUnzipped(ctx context.Context, f *Folder) {
	files := lists.Where(f.Files, func(file source.File) bool { return isUnzippedMember(f.Name, file.Name) })
	if !slices.ContainsFunc(files, func(file source.File) bool { return path.Dir(file.Name) != f.Name }) {
		return
	}
	at := slices.IndexFunc(files, func(file source.File) bool { return file.Name == f.Name+"/data.pkl" })
	if at < 0 {
		return
	}
	files[0], files[at] = files[at], files[0]
	p := &Part{Name: path.Base(f.Name), Files: files}
	p.setContent(torch.ReadUnzipped(ctx, files))
	f.Take(p)
}
