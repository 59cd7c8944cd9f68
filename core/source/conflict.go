package source

import "strings"

// This file knows which files must not lie in one folder.

// ConflictingName returns the name of the file that would be a second model beside this one, or "".
// transformers would load model.safetensors and pass over an index of shards.
func ConflictingName(name string) string {
	if single, isIndex := strings.CutSuffix(name, ".index.json"); isIndex {
		return single
	}
	if strings.HasSuffix(name, ".safetensors") {
		return name + ".index.json"
	}
	return ""
}
