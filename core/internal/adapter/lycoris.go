package adapter

import "strings"

// lycorisPrefix starts the names that LyCORIS gives when it wraps a model by itself.
const lycorisPrefix = "lycoris_"

// lycorisTensors maps the start of what follows a module's name to the method that it gives away.
// LyCORIS saves in kohya's format, and its LoCon without any of these is plain LoRA.
var lycorisTensors = []struct{ prefix, method string }{
	{"hada_", "LoHa"}, {"lokr_", "LoKr"}, {"oft_", "OFT"}, {"on_input", "IA3"}, {"a1.weight", "GLoRA"},
	{"lora_mid.", "LoCon with a Tucker core (lora_mid)"}, {"dora_scale", "weight decomposition (dora_scale)"},
	{"diff", "whole differences (diff)"}, {"w_norm", "trained norms"}, {"b_norm", "trained norms"},
}

// lycorisMethod names the method of LyCORIS that a tensor belongs to, and its module.
func lycorisMethod(name string) (method, module string) {
	for _, t := range lycorisTensors {
		at := strings.LastIndex(name, "."+t.prefix)
		if at >= 0 && !strings.Contains(strings.TrimSuffix(name[at+1:], ".weight"), ".") {
			return "LyCORIS's " + t.method, name[:at]
		}
	}
	return "", ""
}

// setLyCORISAside marks all tensors of such a module as foreign: its factors alone do not give its update.
func setLyCORISAside(names []string, keys []Key) {
	modules := map[string]bool{}
	for i, name := range names {
		if method, module := lycorisMethod(name); method != "" {
			keys[i].Part, keys[i].Method, modules[module] = Foreign, method, true
		}
	}
	for i, key := range keys {
		if modules[key.Name] {
			keys[i].Part = Foreign
		}
	}
}
