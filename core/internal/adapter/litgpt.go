package adapter

// LitGPT keeps the factors as bare parameters, as Microsoft's loralib does, and the frozen layer under "linear".
// In a fused attention layer, A stacks a factor for each of query, key and value that is adapted.
var LitGPT = &Dialect{
	Name:      "litgpt",
	MergeWith: "Merge it with the library that trained it: litgpt merge_lora, or loralib's eval().",
	Stacks:    true,
	read: func(f File) []Key {
		factors := []ending{{".lora_A", A}, {".lora_B", B}}
		if !hasEnding(f.Names, factors) {
			return nil
		}
		return readEndings(f.Names, factors, []ending{{".linear.weight", Frozen}, {".linear.bias", Frozen}})
	},
}
