package checkpoint

import (
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"depickle/core/internal/assemble"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// joinTags joins each folder to the DeepSpeed save below it that its file "latest" names.
// If it has weights of its own, as Trainer's has, the save is their training state.
func joinTags(folders []*folder) []*folder {
	saves := map[string][]*folder{}
	for _, f := range folders {
		if slices.ContainsFunc(slices.Concat(f.weights, f.state), isDeepSpeeds) {
			saves[path.Dir(f.name)] = append(saves[path.Dir(f.name)], f)
		}
	}
	joined := map[*folder]bool{}
	for _, above := range folders {
		if above.name == loose || len(saves[above.name]) == 0 {
			continue
		}
		switch save := above.latestOf(saves[above.name]); {
		case save == nil:
		case len(above.weights) > 0:
			above.state, joined[save] = slices.Concat(above.state, save.weights, save.state), true
		default:
			save.absorb(above)
			above.state, save.isLatest = nil, true
		}
	}
	return lists.Where(folders, func(f *folder) bool { return !joined[f] })
}

func isDeepSpeeds(p *Part) bool {
	return strings.HasPrefix(p.Format, assemble.ZeROFormat) || assemble.IsZeROModel(p.Name) || assemble.IsZeROOptimizer(p.Name)
}

// latestOf returns the save that the folder stands for, or nil.
func (f *folder) latestOf(saves []*folder) *folder {
	file, ok := (&Checkpoint{Files: f.files}).File("latest")
	if !ok {
		if len(saves) == 1 && len(f.weights) > 0 {
			return saves[0]
		}
		return nil
	}
	const longestName = 1 << 10
	decoded := transform.NewReader(io.NewSectionReader(file, 0, min(file.Size, longestName)), unicode.BOMOverride(transform.Nop))
	text, _ := io.ReadAll(decoded) // A file that cannot be read names no save.
	tag := strings.TrimSpace(string(text))
	if i := slices.IndexFunc(saves, func(save *folder) bool { return path.Base(save.name) == tag }); i >= 0 {
		return saves[i]
	}
	for _, save := range saves {
		save.findings = append(save.findings, diag.Diagnostic{
			Severity: diag.Warning, Code: "not-latest", Path: save.name,
			Message: fmt.Sprintf("The file latest names %q, which is not here. This is another save.", human.Clip(tag, 100)),
			Fix:     "Add that folder if you want the run's last state.",
		})
	}
	return nil
}

// latestAmong returns the save that the given folder stands for, if all the others lie in that folder too.
func latestAmong(found []*Checkpoint) *Checkpoint {
	for _, c := range found {
		top := path.Dir(path.Dir(c.Parts[0].Files[0].Name))
		isOutside := func(other *Checkpoint) bool { return !strings.HasPrefix(other.Parts[0].Files[0].Name, top+"/") }
		if c.isLatest && !strings.Contains(top, "/") && !slices.ContainsFunc(found, isOutside) {
			return c
		}
	}
	return nil
}
