package core

import (
	"fmt"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// scanResult sums up a scan in which every tensor that could be read was sound.
func scanResult(read, all int, parts []*checkpoint.Part) diag.Diagnostic {
	f := diag.Diagnostic{Severity: diag.Info, Code: "scan-clean"}
	count := human.Count(all, "tensor")
	if read < all {
		f.Code, count = "scan-partial", human.Int(read)+" of "+count
	}
	var bare []string
	for _, p := range lists.Where(parts, lacksChecksums) {
		bare = append(bare, p.Name)
	}
	const unseen = "no checksums, so damage that left ordinary numbers cannot be seen."
	switch len(bare) {
	case 0:
		f.Message = "no NaN, no Inf, and every checksum matches."
	case len(parts):
		f.Message = "no NaN and no Inf. There are " + unseen
	default:
		f.Message = fmt.Sprintf("no NaN, no Inf, and the checksums that are recorded match. In %s there are %s", human.List(bare, 3), unseen)
	}
	f.Message = count + " read in full: " + f.Message
	return f
}

// lacksChecksums reports whether damage to some of the part would go unseen.
func lacksChecksums(p *checkpoint.Part) bool {
	isSafetensors := func(file source.File) bool { return strings.HasSuffix(file.Name, ".safetensors") }
	saysSo := func(f diag.Diagnostic) bool { return f.Code == "no-checksums" }
	bareFormat := strings.Contains(p.Format, "safetensors") || strings.HasPrefix(p.Format, "pickle")
	return bareFormat || slices.ContainsFunc(p.Files, isSafetensors) || slices.ContainsFunc(p.Findings, saysSo)
}

// nonFinite spells the counts that are not 0, such as "3 NaN".
func nonFinite(nan, inf int64) []string {
	var kinds []string
	if nan > 0 {
		kinds = append(kinds, human.Int(nan)+" NaN")
	}
	if inf > 0 {
		kinds = append(kinds, human.Int(inf)+" Inf")
	}
	return kinds
}
