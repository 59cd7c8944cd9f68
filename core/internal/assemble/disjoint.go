package assemble

import (
	"context"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// joinDisjoint joins the parts of one model that have only a number to go by, such as
// torchtune's hf_model_0001_0.pt and hf_model_0002_0.pt. The saves of one run are
// numbered just so, but they hold the same names.
func joinDisjoint(_ context.Context, f *Folder) {
	joined := map[*Part]bool{}
	for _, series := range numberedSeries(f.Parts) {
		members := mapped(series, func(m numberedPart) *Part { return m.Part })
		sound := lists.Where(members, func(p *Part) bool { return p.Err == nil })
		shards := asShards(series)
		if len(sound) < 2 || shards == nil || slices.ContainsFunc(members, func(p *Part) bool { return joined[p] }) || !areDisjointStateDicts(sound) {
			continue
		}
		if doubt := whyNotOneModel(sound); doubt != "" {
			apart := diag.Infof("parts-not-joined", "If they are one, name them as shards: model-00001-of-00002.bin, and so on.",
				"%s are not read as one model, because %s.", human.List(namesOf(sound), 5), doubt).By(diag.Heuristic)
			for _, p := range sound {
				p.Findings = append(p.Findings, apart.At(p.Name))
			}
			continue
		}
		whole := combine(series[0].pattern, members)
		whole.unite(shards)
		whole.Findings = append(whole.Findings, diag.Warnf("parts-joined", "Nothing in the files says which save they are from. If they are not of one, give only those that are.",
			"%s are read as one model: no index lists them, but they hold different tensors that fit together.", human.List(namesOf(members), 5)).At(whole.Name).By(diag.Heuristic))
		f.replace(members, whole)
		for _, p := range members {
			joined[p] = true
		}
	}
}

// A numberedPart is a file, with one of the numbers in its name picked out.
type numberedPart struct {
	*Part
	pattern       string // the name, with "*" for the number
	number, width int
}

// numberedSeries returns the groups of files whose names differ in one number only.
func numberedSeries(parts []*Part) [][]numberedPart {
	var all []numberedPart
	for _, p := range parts {
		if len(p.Files) != 1 || RoleOfName(p.Name) != Weights {
			continue
		}
		for _, at := range digits.FindAllStringIndex(p.Name, -1) {
			if number, err := strconv.Atoi(p.Name[at[0]:at[1]]); err == nil {
				all = append(all, numberedPart{p, p.Name[:at[0]] + "*" + p.Name[at[1]:], number, at[1] - at[0]})
			}
		}
	}
	return lists.GroupBy(all, func(m numberedPart) string { return m.pattern })
}

// asShards adds the files that the numbers skip. If most would be, the numbers do not count parts, and it returns nil.
func asShards(series []numberedPart) (shards []shard) {
	present, last := map[int]bool{}, 0
	for _, m := range series {
		shards, present[m.number], last = append(shards, shard{found: m.Part}), true, max(last, m.number)
	}
	if last >= 2*len(series) {
		return nil
	}
	for number := 1; number < last; number++ {
		if !present[number] {
			shards = append(shards, shard{name: strings.Replace(series[0].pattern, "*", fmt.Sprintf("%0*d", series[0].width, number), 1)})
		}
	}
	return shards
}

func areDisjointStateDicts(parts []*Part) bool {
	seen := map[string]bool{}
	for _, p := range parts {
		if !tree.IsMapping(p.Root) || len(p.Leaves) == 0 {
			return false
		}
		for key, value := range p.Root.Children() {
			if value.Kind() != tree.Tensor || seen[key.String()] {
				return false
			}
			seen[key.String()] = true
		}
	}
	return true
}

// layerNumber splits "model.layers.7.mlp.weight" at its first number.
var layerNumber = regexp.MustCompile(`^(.+?\.)\d+(\..+)$`)

// An outline is what a part's names and shapes tell of its model.
type outline struct {
	part   *Part
	roots  map[string]bool     // the first word of the names of its numbered layers
	sizes  map[int64]bool      // of all dimensions
	layers map[string][]string // the dtypes and shapes that a tensor has in the numbered layers
}

func outlineOf(p *Part) outline {
	o := outline{part: p, roots: map[string]bool{}, sizes: map[int64]bool{}, layers: map[string][]string{}}
	for _, leaf := range p.Leaves {
		for _, size := range leaf.Shape() {
			o.sizes[size] = true
		}
		if match := layerNumber.FindStringSubmatch(leaf.Name); match != nil {
			root, _, _ := strings.Cut(leaf.Name, ".")
			name, form := match[1]+"*"+match[2], fmt.Sprint(leaf.DType(), " ", leaf.Shape())
			o.roots[root] = true
			if !slices.Contains(o.layers[name], form) {
				o.layers[name] = append(o.layers[name], form)
			}
		}
	}
	return o
}

// whyNotOneModel returns what speaks against the parts being of one model, or "". Its
// layers have to go on from file to file, and what lies outside them has to have their width.
func whyNotOneModel(parts []*Part) string {
	outlines := mapped(parts, outlineOf)
	layered := lists.Where(outlines, func(o outline) bool { return len(o.layers) > 0 })
	if len(layered) == 0 {
		return "they have no numbered layers that would go on from one to the next"
	}
	for i, o := range layered[1:] {
		if doubt := o.whyNotAfter(layered[i]); doubt != "" {
			return doubt
		}
	}
	for _, o := range outlines {
		for _, leaf := range o.part.Leaves {
			shape := leaf.Shape()
			if len(o.layers) == 0 && len(shape) == 2 && !slices.ContainsFunc(layered, func(l outline) bool { return l.sizes[shape[1]] }) {
				return fmt.Sprintf("%s in %s has a width that the layers do not have", human.Clip(leaf.Name, 200), o.part.Name)
			}
		}
	}
	return ""
}

func (o outline) whyNotAfter(previous outline) string {
	if !slices.ContainsFunc(slices.Collect(maps.Keys(o.roots)), func(root string) bool { return previous.roots[root] }) {
		return fmt.Sprintf("the layers in %s are not named like those in %s", o.part.Name, previous.part.Name)
	}
	for _, name := range slices.Sorted(maps.Keys(o.layers)) {
		forms, before := o.layers[name], previous.layers[name]
		if before != nil && !slices.ContainsFunc(forms, func(form string) bool { return slices.Contains(before, form) }) {
			return fmt.Sprintf("%s is %s in %s and %s in %s", human.Clip(name, 200), before[0], previous.part.Name, forms[0], o.part.Name)
		}
	}
	return ""
}
