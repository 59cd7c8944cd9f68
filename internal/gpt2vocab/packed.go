//go:build packedvocab

package gpt2vocab

import _ "embed"

// The file is not on the disk: web/main.go supplies it in an overlay.
//
//go:embed vocabulary.packed
var packed string

// Packed returns every token behind a byte that holds its length.
func Packed() string { return packed }
