// Package layer finds the transformer block that a tensor's name points into.
package layer

import (
	"regexp"
	"strconv"
)

var block = regexp.MustCompile(`(?:^|\.)(?:layers?|h|blocks?|[a-z]+_blocks)\.(\d{1,9})\.`)

// Split cuts "model.layers.3.mlp.up_proj.weight" into the stack "model.layers",
// the layer 3 and the rest, "mlp.up_proj.weight". An encoder and a decoder number
// their layers alike, and differ in the stack.
func Split(name string) (stack string, index int, rest string, ok bool) {
	at := block.FindStringSubmatchIndex(name)
	if at == nil {
		return "", 0, name, false
	}
	index, _ = strconv.Atoi(name[at[2]:at[3]])
	return name[:at[2]-1], index, name[at[1]:], true
}
