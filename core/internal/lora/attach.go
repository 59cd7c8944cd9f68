package lora

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

// A slot is one tensor of the merged model.
type slot struct {
	model.Param                // as the base has it
	base        *tensor.Tensor // its value
	loaded      string         // the parameter of the class that it is loaded into, or ""
	tiedTo      *slot          // the stored tensor that the class ties it to
	implied     bool           // the base leaves it out, as tied
	isNew       bool           // it is a layer of the head that the adapter brings along
	isConv1D    bool

	// replacement is the adapter's whole tensor, which takes the base's place.
	replacement *tensor.Tensor
	// private says that it comes from modules_to_save, so a tied tensor does not see it.
	private bool
	// shared is the adapter's copy of the base tensor, which a tied tensor does see.
	shared *tensor.Tensor
	tokens *trainedRows
	// module updates this weight, or this bias if isBias. Of a stacked parameter, experts has the updates that fall to this tensor.
	module  *module
	isBias  bool
	experts []adapter.Update
}

// start returns the tensor before any update.
func (s *slot) start() *tensor.Tensor { return cmp.Or(s.replacement, s.base) }

func (s *slot) asStored() tensor.Named { return tensor.Named{Name: s.Name, Tensor: s.base} }

// storage is equal for tensors that are tied by their class, or are one in a state.
func (s *slot) storage() any { return cmp.Or(s.tiedTo, s).base.Identity() }

func (s *slot) touched() bool {
	return s != nil && (s.replacement != nil || s.module != nil || s.tokens != nil)
}

// An adaptedModel is a base with the parts of an adapter put in their places.
type adaptedModel struct {
	*model.Model // a clone of the base, whose parameters the slots stand for
	slots        []*slot
	byName       map[string]*slot
	rename       option.Renames

	class           *hf.Class
	pieces          map[string][]hf.Piece // by the name of a parameter as it is loaded
	byLooseName     map[string][]*slot
	embedding, head *slot // each may be nil

	match   Match
	misfits []string       // the mismatched, with their shapes
	dropped []tensor.Named // the base's own head
	untied  bool
	factors *factorCache
}

func newAdaptedModel(base *model.Model, rename option.Renames) *adaptedModel {
	am := &adaptedModel{Model: base.Clone(), rename: rename, match: newMatch(), factors: new(factorCache)}
	for _, p := range base.Params {
		am.slots = append(am.slots, &slot{Param: p, base: p.Value()})
	}
	am.setClass(hf.ClassOrGuess(am.Config, am.stored()))
	return am
}

func newMatch() Match {
	return Match{Missing: []string{}, Unexpected: []string{}, Mismatched: []string{}}
}

func (m *Match) misses() int { return len(m.Unexpected) + len(m.Mismatched) }

func (am *adaptedModel) stored() (tensors []tensor.Named) {
	for _, s := range am.slots {
		if !s.implied {
			tensors = append(tensors, s.asStored())
		}
	}
	return tensors
}

// setClass finds each tensor's place in a class, and gives a slot to those that the base leaves out as tied.
func (am *adaptedModel) setClass(class *hf.Class) {
	am.slots = slices.DeleteFunc(am.slots, func(s *slot) bool { return s.implied })
	am.class, am.pieces, am.byName, am.byLooseName = class, class.Locate(am.stored()), map[string]*slot{}, map[string][]*slot{}
	for _, s := range am.slots {
		s.loaded, s.tiedTo, am.byName[s.Name] = "", nil, s
		if am.Config.IsMultimodal() {
			am.byLooseName[looseName(s.Name)] = append(am.byLooseName[looseName(s.Name)], s)
		}
	}
	holders := map[string]*slot{} // the first stored one of each set of tied parameters
	for _, p := range class.Parameters {
		for _, piece := range am.pieces[p.Name] {
			am.byName[piece.Name].loaded = p.Name
		}
		root := cmp.Or(p.TiedTo, p.Name)
		holders[root] = cmp.Or(holders[root], am.holding(p.Name))
	}
	for _, p := range class.Parameters {
		s, holder := am.holding(p.Name), holders[cmp.Or(p.TiedTo, p.Name)]
		if s == nil && holder != nil {
			s = &slot{Param: holder.Param, base: holder.base, loaded: p.Name, implied: true}
			s.Name = am.storedName(p.Name, holder)
			am.add(s)
		}
		if s != holder {
			s.tiedTo = holder
		}
	}
	am.embedding, am.head = am.holding(class.Embedding+".weight"), am.holding(class.Head+".weight")
}

func (am *adaptedModel) add(s *slot) {
	am.slots, am.byName[s.Name] = append(am.slots, s), s
	am.pieces[s.loaded] = []hf.Piece{{Named: s.asStored(), Expert: -1, Parts: 1}}
}

// storedName names a parameter that the base lacks. Older multimodal files keep the head beside the language model.
func (am *adaptedModel) storedName(loaded string, beside *slot) string {
	if older := "language_model." + loaded; strings.HasPrefix(beside.Name, "language_model.model.") && am.loadedName(older) == loaded {
		return older
	}
	return loaded
}

// holding returns the one tensor that is a parameter of the class as it stands, or nil.
func (am *adaptedModel) holding(loaded string) *slot {
	pieces := am.pieces[loaded]
	if len(pieces) != 1 || pieces[0].Converted && path.Ext(pieces[0].Name) != path.Ext(loaded) {
		return nil
	}
	// Stacked experts may be stored transposed, which their shape shows.
	if pieces[0].Converted && (pieces[0].Expert >= 0 || len(pieces[0].Shape()) != 3) {
		return nil
	}
	return am.byName[pieces[0].Name]
}

// loadedName returns the parameter of the class that transformers would load a tensor of this name into, or "".
func (am *adaptedModel) loadedName(name string) string {
	if _, isOwn := am.class.Parameter(name); isOwn {
		return name
	}
	for loaded, pieces := range am.class.Locate([]tensor.Named{{Name: name}}) {
		if !pieces[0].Converted {
			return loaded
		}
	}
	return ""
}

// looseName leaves out the steps that versions of transformers move around in the names of a multimodal model.
func looseName(name string) string {
	moves := func(step string) bool { return step == "model" || step == "language_model" || step == "vision_model" }
	return strings.Join(slices.DeleteFunc(strings.Split(name, "."), moves), ".")
}

// find looks up a name of the adapter's, which is that of the loaded model and need not be the stored one.
// A head keeps its name when the rename only moves the body.
func (am *adaptedModel) find(name string) *slot {
	renamed := am.rename.Apply(name)
	if s := am.byName[renamed]; s != nil {
		return s
	}
	if s := am.holding(am.loadedName(renamed)); s != nil {
		return s
	}
	if s := am.holding(strings.TrimPrefix(renamed, am.class.Prefix)); s != nil {
		return s
	}
	if alike := am.byLooseName[looseName(renamed)]; len(alike) == 1 {
		return alike[0]
	}
	if module, _ := splitLeaf(name); module == am.class.Head {
		return am.holding(name)
	}
	return nil
}

// weightName returns the tensor that a module updates, which nn.MultiheadAttention names differently.
func (am *adaptedModel) weightName(m *module) string {
	if m.bare {
		return m.Name
	}
	if attention := join(m.Name, "in_proj_weight"); am.byName[am.rename.Apply(attention)] != nil {
		return attention
	}
	return join(m.Name, "weight")
}

func (am *adaptedModel) weightOf(m *module) *slot { return am.find(am.weightName(m)) }

// attach finds the place of everything in the adapter. What does not match is
// recorded, and only what cannot be merged at all is an error.
func (am *adaptedModel) attach(ctx context.Context, a *selection) error {
	seen := map[string]bool{}
	for _, e := range a.nonLoRATensors() {
		name := a.plainName(e.Key)
		switch s := am.find(name); {
		case s != nil && e.Key.Part == adapter.Tokens:
			am.attachTokens(s, e, a.config)
		case s != nil:
			s.replace(e, a)
		case !seen[name]:
			am.match.Unexpected = append(am.match.Unexpected, name)
		}
		seen[name] = true
	}
	for _, m := range a.modules {
		am.attachModule(m)
	}
	if len(am.match.Unexpected) == 0 {
		if err := am.followTies(ctx, a.config); err != nil {
			return err
		}
	}
	for _, s := range am.slots {
		am.checkShapes(s, !a.dialect.Pipeline && (a.config.On("fan_in_fan_out") || am.mayBeConv1D(s)))
	}
	slices.Sort(am.match.Unexpected)
	slices.Sort(am.match.Mismatched)
	am.match.Mismatched = slices.Compact(am.match.Mismatched)
	am.match.Total = len(seen) + len(a.modules)
	am.match.Matched = max(am.match.Total-am.match.misses(), 0)
	return nil
}

func (s *slot) replace(e entry, a *selection) {
	// PEFT's files give a saved copy the plain name.
	maySave := a.role != RoleFull && (!a.config.Exists() || a.config.Saves(e.Key.Name))
	private := e.Key.Part == adapter.Saved || e.Key.Part == adapter.Plain && maySave
	if !private || a.config.TiesSaved() && e.Key.Part != adapter.Frozen {
		s.shared = e.Tensor
	}
	if private || !s.private {
		s.replacement, s.private = e.Tensor, private
	}
}

func (am *adaptedModel) attachModule(m *module) {
	if m.Kind == kindExperts {
		am.attachExperts(m)
		return
	}
	s := am.weightOf(m)
	if s == nil || s.module != nil {
		am.match.Unexpected = append(am.match.Unexpected, m.Name)
		return
	}
	if s.module = m; !m.hasBias() {
		return
	}
	if s = am.find(join(m.Name, "bias")); s == nil {
		am.match.Unexpected = append(am.match.Unexpected, join(m.Name, "bias"))
		return
	}
	s.module, s.isBias = m, true
}

func (am *adaptedModel) misfit(name string, inAdapter, inBase tensor.Shape) {
	am.match.Mismatched = append(am.match.Mismatched, name)
	am.misfits = append(am.misfits, fmt.Sprintf("%s is %s in the adapter and %s in the base", name, inAdapter, inBase))
}

func (am *adaptedModel) checkShapes(s *slot, mayBeConv1D bool) {
	have := s.start().Shape()
	if !slices.Equal(have, s.base.Shape()) && !am.mayResize(s) {
		am.misfit(s.Name, have, s.base.Shape())
	}
	if s.tokens != nil && !s.tokens.fit(have) {
		am.misfit(fmt.Sprintf("%s, up to row %d,", s.Name, slices.Max(s.tokens.rows)), s.tokens.values.Shape(), have)
	}
	if s.module == nil || !s.module.isSound() || s.experts != nil {
		return
	}
	want := s.module.weightShape()
	if s.isBias {
		want = s.module.B.Shape()[:1]
	}
	asConv1D := s.module.Kind == kindLinear && slices.Equal(tensor.Shape{want[len(want)-1], want[0]}, have) && mayBeConv1D
	if !slices.Equal(want, have) && (s.isBias || !asConv1D) {
		am.misfit(s.module.Name, want, have)
	}
}

// mismatch explains an incomplete match, and proposes a rename if one would give every name a place.
func (am *adaptedModel) mismatch(a *selection) error {
	cause := fmt.Sprintf("the adapter does not fit the base: matched %d of %d", am.match.Matched, am.match.Total)
	fix := "Use the base that the adapter was trained on" + inParentheses(a.config.BaseName()) + ", saved with the same head and vocabulary."
	if components := a.components(); len(components) > 0 {
		fix = "Give one model of the pipeline that it was trained for, as diffusers saves it: the folder " + human.List(components, 4) + "."
	}
	if len(am.match.Unexpected) > 0 {
		cause += "; the base has no " + human.List(am.match.Unexpected, 3)
		am.match.Rename = am.proposeRename(a)
	}
	if len(am.misfits) > 0 {
		cause += "; " + human.List(am.misfits, 2)
	}
	if rename := am.match.Rename; rename != nil {
		return diag.Asking(diag.Errorf("lora-no-match", rename.proposal(), "%s", cause), rename.question())
	}
	return diag.Errorf("lora-no-match", fix, "%s", cause)
}

func inParentheses(name string) string {
	if name == "" {
		return ""
	}
	return " (" + name + ")"
}

func (am *adaptedModel) proposeRename(a *selection) *Rename {
	var wanted []string
	for _, e := range a.nonLoRATensors() {
		wanted = append(wanted, a.plainName(e.Key))
	}
	for _, m := range a.modules {
		wanted = append(wanted, am.weightName(m))
	}
	return proposeRename(slices.Sorted(maps.Keys(am.byName)), func(rules option.Renames) []string {
		trial := *am
		trial.rename = rules
		return lists.Where(wanted, func(name string) bool { return trial.find(name) == nil })
	})
}

// A Rename is a proposal to replace the prefix From by To. Each is empty or ends in a dot.
type Rename struct {
	From string `json:"from"`
	To   string `json:"to"`
	// Also is a further rule.
	Also *Rename `json:"also,omitempty"`
}

// String spells the rules as option.Rename takes them.
func (r *Rename) String() string {
	var rules []string
	for ; r != nil; r = r.Also {
		rules = append(rules, r.From+"="+r.To)
	}
	return strings.Join(rules, ",")
}

func (r *Rename) proposal() string {
	var changes []string
	flag := r.String()
	for ; r != nil; r = r.Also {
		change := fmt.Sprintf("%q becomes %q", r.From, r.To)
		if r.From == "" {
			change = fmt.Sprintf("%q is added", r.To)
		} else if r.To == "" {
			change = fmt.Sprintf("%q is removed", r.From)
		}
		changes = append(changes, change)
	}
	return fmt.Sprintf("Everything matches if, at the start of the adapter's names, %s. Accept that rename (--rename %s) if this is the right model.",
		strings.Join(changes, " and "), flag)
}

func (r *Rename) question() *diag.Question { return diag.Ask(option.Rename, r.String()) }

// proposeRename adds one rule after another until none of an adapter's names is unplaced among
// a model's. It gives up, with nil, when no rule helps or two help equally.
func proposeRename(names []string, unplaced func(option.Renames) []string) (rename *Rename) {
	const mostRules = 4 // A multimodal model needs one for each of its parts.
	left := unplaced("")
	for rules := 0; len(left) > 0; rules++ {
		var best *Rename
		var tied bool
		for _, candidate := range renamesOf(left[0], names) {
			candidate.Also = rename
			if next := unplaced(option.Renames(candidate.String())); len(next) < len(left) {
				best, tied, left = candidate, false, next
			} else if len(next) == len(left) && best != nil {
				tied = true
			}
		}
		if rename = best; best == nil || tied || rules == mostRules {
			return nil
		}
	}
	return rename
}

// renamesOf lists the rules that turn a name into those that share the longest ending with it.
// None moves an update to another layer.
func renamesOf(name string, names []string) (rules []*Rename) {
	const most = 8
	steps, longest := strings.Split(name, "."), 2
	for _, other := range names {
		otherSteps, shared := strings.Split(other, "."), 0
		for shared < min(len(steps), len(otherSteps)) && steps[len(steps)-1-shared] == otherSteps[len(otherSteps)-1-shared] {
			shared++
		}
		if shared > longest {
			rules, longest = nil, shared
		}
		ending := strings.Join(steps[len(steps)-shared:], ".")
		rule := &Rename{From: strings.TrimSuffix(name, ending), To: strings.TrimSuffix(other, ending)}
		if shared == longest && !inLayer(rule.From+"x") && !inLayer(rule.To+"x") && plainPrefix.MatchString(rule.From+rule.To) {
			rules = append(rules, rule)
		}
	}
	if len(rules) > most {
		return nil
	}
	return rules
}

// plainPrefix keeps a proposal safe to paste into a shell.
var plainPrefix = regexp.MustCompile(`^[\w.-]{0,200}$`)
