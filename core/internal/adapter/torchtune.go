package adapter

// Torchtune keeps the factors as the layers lora_a and lora_b. Its names are those of its own model code.
var Torchtune = &Dialect{
	Name: "torchtune",
	MergeWith: "Beside it, torchtune saves the merged model and, for a Hugging Face base, " +
		"an adapter_model.safetensors in PEFT's names. Use those.",
	read: func(f File) []Key {
		factors := []ending{{".lora_a.weight", A}, {".lora_b.weight", B}}
		if !hasEnding(f.Names, factors) {
			return nil
		}
		return readEndings(f.Names, factors, []ending{{".magnitude", Magnitude}})
	},
}
