package export

import (
	"path"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

var (
	noTokenizer = diag.Diagnostic{
		Severity: diag.Info, Code: "no-tokenizer",
		Message: "No tokenizer files came with the checkpoint, so a tokenizer is still needed.",
		Fix:     "Add the files of the tokenizer that it was trained with, or load that tokenizer by name.",
	}
	customCode = diag.Diagnostic{
		Severity: diag.Warning, Code: "custom-code", Basis: diag.NotChecked,
		Message: "The model comes with Python code of its own, which is carried over unexamined.",
		Fix:     "Loading it with trust_remote_code=True runs that code, so read it first.",
	}
	missingCode = diag.Diagnostic{
		Severity: diag.Warning, Code: "missing-code", Path: configName, Basis: diag.NotChecked,
		Message: "Its auto_map names Python code, and none came with the checkpoint.",
		Fix:     "Add the model's .py files, unless transformers knows this model or fetches them from another repository.",
	}
	sentenceModules = diag.Diagnostic{
		Severity: diag.Warning, Code: "sentence-modules", Path: "modules.json", Basis: diag.Heuristic,
		Message: "This is a sentence-transformers model, and only its transformer is written. " +
			"Its pooling and later steps are not carried over.",
		Fix: "To get the same embeddings, put the new weights into a copy of the original folder.",
	}
	unusedShardSize = diag.Diagnostic{
		Severity: diag.Info, Code: "unused-option",
		Message: "The shard size is not used, because PEFT reads an adapter from one file only.",
	}
)

func (f *finishing) note(note diag.Diagnostic) { f.findings = append(f.findings, note) }

// carry adds the files that the model is loaded with, and says what is still missing.
func (f *finishing) carry(l loader) error {
	var from []*checkpoint.Checkpoint
	for _, c := range f.sources() {
		from = append(from, &checkpoint.Checkpoint{Files: slices.DeleteFunc(slices.Clone(c.Files), f.replaces)})
	}
	also := []string{l.needs}
	if f.CarriesConfig && len(f.specialIDs) == 0 {
		also = append(also, configName)
	}
	if f.text != nil {
		also = append(also, f.text.unread)
	}
	hasTokenizer, err := f.added.Carry(from, also...)
	if err != nil {
		return err
	}
	if f.text != nil {
		f.added.Extras = append(f.added.Extras, f.text.written...)
	} else if !hasTokenizer && f.config.Get("vocab_size").IsSet() {
		f.note(noTokenizer)
	}
	if slices.ContainsFunc(f.added.Extras, func(file source.File) bool { return path.Ext(file.Name) == ".py" }) {
		f.note(customCode)
	} else if f.config.Get("auto_map").Len() > 0 {
		f.note(missingCode)
	}
	f.noteLeftBehind()
	return f.noteCutJSON()
}

func (f *finishing) noteLeftBehind() {
	carried := map[string]bool{configName: true}
	for _, file := range f.added.Extras {
		carried[path.Base(file.Name)] = true
	}
	if f.text != nil && f.text.found != nil {
		carried[f.text.found.FileName()] = true // The plan says what was made from it.
	}
	var names []string
	for _, file := range f.Source.Files {
		if name := path.Base(file.Name); !carried[name] && !strings.HasPrefix(name, ".") {
			names = append(names, name)
		}
	}
	if len(names) > 0 {
		left := Change{Kind: LeftOut, Subject: "other files", Text: "Not carried over: " + human.List(names, 12) + "."}
		f.added.Changes = append(f.added.Changes, left)
	}
	if slices.Contains(names, sentenceModules.Path) {
		f.note(sentenceModules)
	}
}

func (f *finishing) noteCutJSON() error {
	for _, file := range f.added.Extras {
		isMadeHere := f.text != nil && slices.ContainsFunc(f.text.written, func(made source.File) bool { return made.Name == file.Name })
		if path.Ext(file.Name) != ".json" || isMadeHere {
			continue
		}
		cut, err := tree.IsCutJSON(file)
		if err != nil {
			return err
		}
		if cut {
			f.note(diag.Diagnostic{
				Severity: diag.Warning, Code: "cut-json", Path: path.Base(file.Name),
				Message: "This file is empty or cut short. It is carried over as it is, and Python will fail to read it.",
				Fix:     "Get it again from the model's source, and put it in the place of this one.",
			})
		}
	}
	return nil
}
