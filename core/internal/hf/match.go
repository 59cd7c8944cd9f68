package hf

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/lists"
)

// A match is what from_pretrained would make of some tensors, as one class.
type match struct {
	class   *Class
	located map[string][]Piece

	refusals  []string // why the config builds no model
	missing   []string
	misshaped []misshaped
	surplus   []string // tensors that show the config to be another model's, or the model to be wrapped
	used      []string // tensors that it drops although the model computed with them
	unused    []string // tensors that it drops at no loss, such as another head
	doubled   []string // those of the surplus whose parameter is stored under another name too
	unknown   []string // what could not be checked
}

type misshaped struct {
	name      string
	shape     tensor.Shape
	parameter Parameter
	fault     string // in words
}

func (m *match) faults() int {
	return len(m.refusals) + len(m.missing) + len(m.misshaped) + len(m.surplus)
}

// bestMatch returns nil if the table lacks the model type. Version 4 gets a say about what version 5 did not write.
func bestMatch(config tree.Node, tensors []tensor.Named) *match {
	best := transformers5.match(config, tensors)
	version, _ := config.Get("transformers_version").Text()
	named := NewConfig(config).Class()
	if best != nil && (best.faults()+len(best.used) == 0 && (named == "" || named == best.class.Name) || version >= "5") {
		return best
	}
	older := transformers4.match(config, tensors)
	switch {
	case best == nil:
		return older
	case older == nil || older.faults()+len(older.used) > 0:
		return best
	case best.faults() > 0, best.class.Name != older.class.Name, slices.ContainsFunc(best.used, func(name string) bool { return older.class.tiedTo(name) == "" }):
		return older
	}
	best.used = nil // They are second names of tensors that it does load.
	return best
}

// match tries the class that a config names, or if the model type has no such class, each that it has.
func (t table) match(config tree.Node, tensors []tensor.Named) (best *match) {
	s := t.read(config)
	if s == nil {
		return nil
	}
	named := NewConfig(config).Class()
	names := s.classNames()
	if i := slices.IndexFunc(names, func(name string) bool { return strings.EqualFold(name, named) }); i >= 0 {
		return s.build(names[i]).match(tensors)
	}
	auto := s.scope.row.Auto
	onlyGenerates := auto["AutoModelForCausalLM"] != "" && auto["AutoModelForMaskedLM"] == ""
	for _, name := range names {
		class := s.anew().build(name)
		// A language model that has lost its head would pass for a bare body, if its names did not tell.
		if named == "" && onlyGenerates && best != nil && !class.HasHead() && hasPrefix(tensors, best.class.Prefix) {
			continue
		}
		if m := class.match(tensors); best == nil || m.compare(best) < 0 {
			best = m
		}
	}
	return best
}

// compare prefers the class that takes more of the tensors, so that a head with a fault does not pass for one to drop.
func (m *match) compare(other *match) int {
	dropped := func(m *match) int { return len(m.surplus) + len(m.used) + len(m.unused) }
	return cmp.Or(cmp.Compare(dropped(m), dropped(other)), cmp.Compare(m.faults(), other.faults()))
}

func (c *Class) match(tensors []tensor.Named) *match {
	l := c.newLocator()
	located, others := l.locate(tensors)
	m := l.judge(located)
	for _, t := range others {
		m.drop(l, t)
	}
	return m
}

// judge holds the pieces that were found against each parameter.
func (l *locator) judge(located map[string][]Piece) *match {
	c := l.Class
	m := &match{class: c, located: located, refusals: c.config.scope.refusals, unknown: slices.Clone(c.unknown)}
	isStored := make([]bool, len(c.Parameters))
	for _, p := range c.Parameters {
		if pieces := located[p.Name]; len(pieces) > 0 {
			isStored[c.index[cmp.Or(p.TiedTo, p.Name)]] = true
			m.checkPieces(p, m.withoutDoubles(pieces))
		}
	}
	for i, p := range c.Parameters {
		// BatchNorm counts from zero if its counter is missing.
		isOptional := func() bool {
			return strings.HasSuffix(p.Name, ".num_batches_tracked") || matchesAny(p.Name, c.optional...)
		}
		if p.TiedTo == "" && !isStored[i] && !isOptional() {
			m.missing = append(m.missing, m.nameAsStored(l, i))
		}
	}
	return m
}

// withoutDoubles leaves one piece for each place in a parameter. Of several, transformers takes one without a word.
func (m *match) withoutDoubles(pieces []Piece) []Piece {
	if len(pieces) == 1 {
		return pieces
	}
	taken := map[[2]int]bool{}
	return lists.Where(pieces, func(piece Piece) bool {
		place := [2]int{piece.Part, piece.Expert}
		hasPlace := !piece.Converted || piece.Expert >= 0 || !strings.Contains(piece.by.sources[piece.Part], expertNumber)
		if taken[place] && hasPlace || piece.Converted != pieces[0].Converted {
			m.surplus, m.doubled = append(m.surplus, piece.Name), append(m.doubled, piece.Name)
			return false
		}
		taken[place] = true
		return true
	})
}

func (m *match) checkPieces(p Parameter, pieces []Piece) {
	if p.Shape == nil {
		return
	}
	note := func(piece Piece, wanted string) {
		fault := fmt.Sprintf("%s is %s instead of %s", piece.Name, piece.Shape(), wanted)
		m.misshaped = append(m.misshaped, misshaped{piece.Name, piece.Shape(), p, fault})
	}
	var converted []Piece
	for _, piece := range pieces {
		switch {
		case !p.Buffer && !piece.DType().IsFloat() && !strings.HasPrefix(string(piece.DType()), "F8"):
			note(piece, "floats: it holds "+piece.DType().Torch())
		case piece.Converted:
			converted = append(converted, piece)
		case !slices.Equal(piece.Shape(), p.Shape):
			note(piece, p.Shape.String())
		}
	}
	if len(converted) == 0 {
		return
	}
	if converted[0].Expert >= 0 && len(p.Shape) > 0 {
		if lacking := missingExperts(converted, p.Shape[0]); len(lacking) > 0 {
			m.missing = append(m.missing, lacking...)
			return
		}
		if i := slices.IndexFunc(converted, func(piece Piece) bool { return !slices.Equal(piece.Shape(), converted[0].Shape()) }); i >= 0 {
			note(converted[i], converted[0].Shape().String()+" like "+converted[0].Name)
			return
		}
	}
	if shape, isKnown := loadedShape(converted, p.Shape); !isKnown {
		m.unknown = append(m.unknown, p.Name)
	} else if !slices.Equal(shape, p.Shape) {
		note(converted[0], fmt.Sprintf("making up, with any other pieces, the %s of %s", p.Shape, p.Name))
	}
}

// nameAsStored spells a missing parameter as the file spells its neighbours.
func (m *match) nameAsStored(l *locator, i int) string {
	all := m.class.Parameters
	for _, offset := range []int{1, -1, 2, -2} {
		if n := i + offset; n >= 0 && n < len(all) && len(m.located[all[n].Name]) > 0 {
			if name, ok := l.storedName(all[i].Name, all[n].Name, m.located[all[n].Name][0].Name); ok {
				return name
			}
		}
	}
	return all[i].Name
}

var (
	// constants are what older versions saved, and newer ones make themselves.
	constants = regexp.MustCompile(`(rotary_emb\.inv_freq|(^|\.)position_ids|\.relative_position_index|\.masked_bias|\.(attn|attention)\.(bias|causal_mask))$`)
	// trainingOnly lie in a body, but no forward pass of another class needs them.
	trainingOnly = regexp.MustCompile(`(^|\.)(pooler\.|mask_token$|masked_spec_embed$)`)
)

// drop sorts a tensor that no parameter takes.
func (m *match) drop(l *locator, t tensor.Named) {
	c := m.class
	loaded, _ := l.loadedNames(t)
	name := loaded[0]
	bare, isInBody := strings.CutPrefix(name, c.Prefix)
	isInBody = isInBody && c.Prefix != ""
	stack, layer, _, _ := tensor.SplitLayer(bare)
	layers, isInLayer := c.lengths[stack]
	if !isInLayer {
		layers, isInLayer = c.lengths[c.Prefix+stack]
	}
	_, isBesideWeight := c.index[l.withPrefix(name[:strings.LastIndexByte(name, '.')+1]+"weight")]
	switch {
	case isWrapped(t.Name) || adapter.MayBeLoRA(t.Name):
		m.surplus = append(m.surplus, t.Name)
	case constants.MatchString(name), matchesAny(name, c.ignored...) && !isBesideWeight:
	case len(c.Parameters) == 0, slices.ContainsFunc(c.unknown, func(module string) bool { return strings.HasPrefix(bare, strings.TrimPrefix(module, c.Prefix)+".") }):
	case isInLayer && layer >= layers+c.config.draftLayers():
		m.surplus = append(m.surplus, t.Name)
	case isBesideWeight, isInLayer && layer < layers, isInBody && !isInLayer && !trainingOnly.MatchString(name):
		m.used = append(m.used, t.Name)
	default:
		m.unused = append(m.unused, t.Name)
	}
}

// draftLayers counts those after the last that predict further tokens, which transformers does not build.
func (s *settings) draftLayers() int {
	return max(whole(s.get("num_nextn_predict_layers")), whole(lookUp(s.get("text_config"), "num_nextn_predict_layers")), 0)
}

// needsVersion5 says what transformers 4 cannot load, or returns "".
func (m *match) needsVersion5() string {
	c := m.class
	head, _ := c.Parameter(c.Head + ".weight")
	var hasBareBody, hasOwnHead, hasEmbedding bool
	for _, p := range c.Parameters {
		if pieces := m.located[p.Name]; len(pieces) > 0 {
			hasBareBody = hasBareBody || pieces[0].gotPrefix && c.Prefix+pieces[0].Name == p.Name && len(c.renamed) == 1
			hasOwnHead = hasOwnHead || !strings.HasPrefix(p.Name, c.Prefix)
			hasEmbedding = hasEmbedding || p.Name != head.Name && cmp.Or(p.TiedTo, p.Name) == head.TiedTo
		}
	}
	switch {
	case hasBareBody && hasOwnHead:
		return fmt.Sprintf("The names of the body lack their prefix %q, although there is a head.", c.Prefix)
	case head.TiedTo == c.Embedding+".weight" && !hasEmbedding:
		return "The tied embedding is stored only under the head's name."
	}
	return ""
}

func isWrapped(name string) bool {
	return tensor.WrapperIn(name) != "" || strings.HasPrefix(name, adapter.Wrapper)
}

func hasPrefix(tensors []tensor.Named, prefix string) bool {
	return slices.ContainsFunc(tensors, func(t tensor.Named) bool { return strings.HasPrefix(t.Name, prefix) })
}

// lacksBody reports a fault that no head could explain.
func (m *match) lacksBody() bool {
	return len(m.refusals)+len(m.surplus) > 0 || slices.ContainsFunc(m.missing, func(name string) bool { return tensor.PlaceOf(name).Exists() }) ||
		slices.ContainsFunc(m.misshaped, func(wrong misshaped) bool { return tensor.PlaceOf(wrong.name).Exists() })
}

// whyUsable knows the two ways in which sound models are published without all that their class expects. It returns "" for any other.
func (m *match) whyUsable(tensors []tensor.Named) string {
	c := m.class
	if len(m.missing) == 0 || m.faults() > len(m.missing) {
		return ""
	}
	if len(m.missing) == 1 && strings.HasSuffix(m.missing[0], "masked_spec_embed") {
		return c.Name + " finds every tensor but " + m.missing[0] + ", which only training uses."
	}
	body := c.config.scope.row.Auto["AutoModel"]
	isPretraining := strings.HasSuffix(c.Name, "ForMaskedLM") || strings.HasSuffix(c.Name, "ForPreTraining")
	if !isPretraining || body == "" || hasPrefix(tensors, c.Prefix) {
		return ""
	}
	if bare := c.config.anew().build(body).match(tensors); bare.faults()+len(bare.unused) == 0 {
		return fmt.Sprintf("It is a whole %s, as AutoModel loads it, without the head of the %s that its config.json names.", body, c.Name)
	}
	return ""
}
