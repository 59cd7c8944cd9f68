package convert

import (
	"slices"
	"strings"

	"depickle/core/internal/export"
	"depickle/core/internal/tree"
	"depickle/internal/human"
)

// leaveOutSettings names what the weights' file holds beside tensors. No config carries it,
// and the model may not load without it: Whisper is built from its dims.
func (j *job) leaveOutSettings(r *export.Recipe) {
	const mostKeys = 50
	main := j.checkpoint.Main
	if main == nil || tree.IsModule(main.Root) {
		return
	}
	withTensors := map[string]bool{}
	for _, t := range j.checkpoint.Tensors() {
		key, _, _ := strings.Cut(t.Name, ".")
		withTensors[key] = true
	}
	var names, groups, values []string
	for key, value := range main.Root.Children() {
		name := human.Clip(key.String(), 100)
		first, _, _ := strings.Cut(name, ".")
		if !value.IsSet() || value.Kind() == tree.Tensor || withTensors[first] {
			continue
		}
		if len(names) < mostKeys {
			names = append(names, name)
		}
		if fields := fieldsOf(value); len(fields) > 0 {
			groups = append(groups, name+" ("+human.List(fields, 4)+")")
		} else {
			values = append(values, name)
		}
	}
	if len(names) > 0 {
		r.Changes = append(r.Changes, export.Change{
			Kind: export.LeftOut, Subject: "settings", Names: names,
			Text: "Settings and other values that safetensors has no place for: " + human.List(slices.Concat(groups, values), 12) + ".",
		})
	}
}

func fieldsOf(value tree.Node) (fields []string) {
	if value.Kind() != tree.Dict && value.Kind() != tree.Object {
		return nil
	}
	for key := range value.Children() {
		fields = append(fields, key.String())
	}
	return fields
}
