package convert

import (
	"path"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/export"
	"depickle/core/finding"
	"depickle/core/source"
	"depickle/internal/human"
)

// carry adds the files that the model is loaded with, and says what is still missing.
func (j *job) carry(r *export.Recipe, needsTokenizer bool, also ...string) (tokenizer bool, err error) {
	if tokenizer, err = r.Carry([]*checkpoint.Checkpoint{j.checkpoint}, also...); err != nil {
		return false, err
	}
	if needsTokenizer && !tokenizer {
		j.note(finding.Finding{
			Severity: finding.Info, Code: "no-tokenizer",
			Message: "No tokenizer files came with the checkpoint, so a tokenizer is still needed.",
			Fix:     "Add the files of the tokenizer that it was trained with, or load that tokenizer by name.",
		})
	}
	j.noteCode(r)
	j.noteLeftBehind(r)
	return tokenizer, nil
}

func (j *job) noteCode(r *export.Recipe) {
	if slices.ContainsFunc(r.Extras, func(file source.File) bool { return path.Ext(file.Name) == ".py" }) {
		j.note(finding.Finding{
			Severity: finding.Warning, Code: "custom-code", Basis: finding.NotChecked,
			Message: "The model comes with Python code of its own, which is carried over unexamined.",
			Fix:     "Loading it with trust_remote_code=True runs that code, so read it first.",
		})
	} else if j.given.Get("auto_map").Len() > 0 {
		j.note(finding.Finding{
			Severity: finding.Warning, Code: "missing-code", Path: "config.json", Basis: finding.NotChecked,
			Message: "Its auto_map names Python code, and none came with the checkpoint.",
			Fix:     "Add the model's .py files, unless transformers knows this model or fetches them from another repository.",
		})
	}
}

func (j *job) noteLeftBehind(r *export.Recipe) {
	carried := map[string]bool{"config.json": true}
	for _, file := range r.Extras {
		carried[path.Base(file.Name)] = true
	}
	var names []string
	for _, file := range j.checkpoint.Files {
		if name := path.Base(file.Name); !carried[name] && !strings.HasPrefix(name, ".") {
			names = append(names, name)
		}
	}
	if len(names) > 0 {
		r.Changes = append(r.Changes, export.Change{Kind: export.LeftOut, Subject: "other files", Text: "Not carried over: " + human.List(names, 12) + "."})
	}
	if slices.Contains(names, "modules.json") {
		j.note(finding.Finding{
			Severity: finding.Warning, Code: "sentence-modules", Path: "modules.json", Basis: finding.Heuristic,
			Message: "This is a sentence-transformers model, and only its transformer is converted. Its pooling and later steps are not carried over.",
			Fix:     "To get the same embeddings, put the converted weights into a copy of the original folder.",
		})
	}
}
