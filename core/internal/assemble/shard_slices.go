package assemble

import (
	"regexp"

	"depickle/internal/diag"
)

var (
	rankPrefix  = regexp.MustCompile(`^shard-\d+-`)
	innerOffset = regexp.MustCompile(`"saved_offsets":\s*\[[0,\s]*[1-9]`)
)

// refuseSlices recognises a safetensors file in which HuggingFaceStorageWriter saved one rank's
// slices as if they were whole tensors. It records no full shapes, so a missing rank could go unseen.
// Only the name gives away the first rank, whose offsets are all zero.
func refuseSlices(name string, metadata map[string]string) error {
	offsets, ok := metadata["DCP_SHARDING_INFO"]
	if !ok || !rankPrefix.MatchString(name) && !innerOffset.MatchString(offsets) {
		return nil
	}
	return diag.Errorf("unsupported-shards", "Join the files with PyTorch's consolidate_safetensors_files, or save with enable_consolidation=True.",
		"it holds one rank's slices from HuggingFaceStorageWriter, which does not record the shapes of the whole tensors")
}
