package hf

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/lists"
)

// A stack is a numbered list of modules, such as "model.layers", with the numbers that have a tensor.
type stack struct {
	name    string
	present map[int64]bool
}

// gaps counts the layers below count that have no tensor.
func (s stack) gaps(count int64) int64 {
	gaps := count
	for number := range s.present {
		if number < count {
			gaps--
		}
	}
	return gaps
}

// lacks names them.
func (s stack) lacks(count int64) (names []string) {
	for i := range min(count, MaxLayers) {
		if !s.present[i] {
			names = append(names, s.name+"."+strconv.FormatInt(i, 10))
		}
	}
	return names
}

// stacksOf finds the outermost lists. Those within a layer, such as experts, count something else.
func stacksOf(tensors []tensor.Named) (stacks []stack) {
	found := map[string]map[int64]bool{}
	for _, t := range tensors {
		steps := strings.Split(t.Name, ".")
		for i, step := range steps {
			number, err := strconv.ParseInt(step, 10, 32)
			if err != nil {
				continue
			}
			name := strings.Join(steps[:i], ".")
			if found[name] == nil {
				found[name] = map[int64]bool{}
			}
			found[name][number] = true
			break
		}
	}
	for _, name := range slices.Sorted(maps.Keys(found)) {
		stacks = append(stacks, stack{name, found[name]})
	}
	return stacks
}

// A count is a number of layers in a config, with the part of the model that it is of.
type count struct {
	layers  int64
	side    string // "encoder", "decoder", or "" if the key does not say
	ofTower bool   // it is of the vision or audio model beside a language model
}

var (
	countKey  = regexp.MustCompile(`^(?:num_|n_)?(?:(encoder|decoder)_)?(?:hidden_)?layers?$`)
	towerName = regexp.MustCompile(`vision|visual|image|audio|speech`)
)

// countsIn lists those of one config. Beside counts for each side, a plain one is a leftover, except in T5.
func countsIn(config tree.Node) []count {
	var plain, sided []count
	for key, value := range config.Children() {
		match := countKey.FindStringSubmatch(key.String())
		layers, _ := value.Int()
		switch {
		case match == nil || layers <= 0:
		case match[1] != "":
			sided = append(sided, count{layers: layers, side: match[1]})
		case key.String() == "num_layers" && config.Get("num_decoder_layers").Exists():
			sided = append(sided, count{layers: layers, side: "encoder"})
		default:
			plain = append(plain, count{layers: layers})
		}
	}
	if len(sided) > 0 {
		return sided
	}
	return plain
}

func countsOf(config tree.Node) []count {
	counts := countsIn(textConfig(config))
	for _, tower := range []string{"vision_config", "audio_config"} {
		for _, c := range countsIn(config.Get(tower)) {
			counts = append(counts, count{layers: c.layers, side: c.side, ofTower: true})
		}
	}
	return counts
}

// textConfig returns the config of the language model, which may be the whole.
func textConfig(config tree.Node) tree.Node {
	if text := config.Get("text_config"); text.Len() > 0 {
		return text
	}
	return config
}

// missingLayers names the layers that a config counts and that no stack can be holding.
func missingLayers(config tree.Node, class string, tensors []tensor.Named) (missing []string) {
	stacks := stacksOf(tensors)
	hasTowers := config.Get("vision_config").Len()+config.Get("audio_config").Len() > 0
	// Other classes may be one side or one tower of the model that their config describes.
	hasAllParts := strings.HasSuffix(class, "ForConditionalGeneration")
	for _, c := range countsOf(config) {
		candidates := lists.Where(stacks, func(s stack) bool {
			return strings.Contains(s.name, c.side) && (!hasTowers || towerName.MatchString(s.name) == c.ofTower)
		})
		if len(candidates) == 0 && (len(stacks) == 0 || hasAllParts && !c.ofTower) {
			candidates = []stack{{name: strings.TrimPrefix(c.side+".layers", ".")}}
		}
		if len(candidates) > 0 {
			closest := slices.MinFunc(candidates, func(a, b stack) int { return cmp.Compare(a.gaps(c.layers), b.gaps(c.layers)) })
			missing = append(missing, closest.lacks(c.layers)...)
		}
	}
	return slices.Compact(missing)
}
