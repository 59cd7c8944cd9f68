package train

import (
	"cmp"
	"context"
	"slices"
	"strconv"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
)

// A Param is one parameter that an optimizer lists, or has state for.
type Param struct {
	ID        int64  // a later optimizer's ids go on where the one before ends
	Name      string // if the optimizer recorded it
	Optimizer int
	Group     int       // counted across optimizers; -1 if no group lists it
	State     tree.Node // absent if it has none
}

// Step returns the number of updates that the parameter has had, if the state counts them.
func (p Param) Step(ctx context.Context) (*int64, error) { return ReadCount(ctx, p.State.Get("step")) }

// Tensors returns the tensors of the state under their keys, without the step counter.
func (p Param) Tensors() (found []tensor.Named) {
	const widest = 32
	for _, holder := range []tree.Node{p.State, p.State.Get("__bnb_optimizer_quant_state__")} {
		if !tree.IsMapping(holder) || holder.Len() > widest {
			continue
		}
		for key, value := range holder.Children() {
			if t := value.Tensor(); t != nil && key.String() != "step" {
				found = append(found, tensor.Named{Name: key.String(), Tensor: t})
			}
		}
	}
	return found
}

// fullSize are the keys under which optimizers keep a tensor of the parameter's shape.
var fullSize = []string{"exp_avg", "exp_avg_sq", "momentum_buffer", "state1", "square_avg", "sum", "variance"}

// Shape returns the parameter's shape, if its state gives it away.
func (p Param) Shape() (tensor.Shape, bool) {
	for _, t := range p.Tensors() {
		if slices.Contains(fullSize, t.Name) {
			return t.Shape(), true
		}
	}
	// Adafactor keeps a matrix's second moment as the means of its rows and of its columns.
	for _, keys := range [][2]string{{"exp_avg_sq_row", "exp_avg_sq_col"}, {"row_var", "col_var"}} {
		rows, columns := p.State.Get(keys[0]).Tensor(), p.State.Get(keys[1]).Tensor()
		if rows != nil && columns != nil && len(columns.Shape()) > 0 {
			shape, width := slices.Clone(rows.Shape()), columns.Shape()[len(columns.Shape())-1]
			if keys[0] == "row_var" && len(shape) > 0 { // PyTorch keeps the dimension that it averages over.
				shape = shape[:len(shape)-1]
			}
			return append(shape, width), true
		}
	}
	return nil, false
}

// Params lists the parameters of optimizers' state dicts, sorted by id. State that
// is keyed by name gets the ids that it would otherwise have had.
func Params(optimizers Saved) ([]Param, error) {
	list := lister{budget: 4 << 20}
	for i, n := range optimizers.Nodes {
		if state := n.Get("state"); !tree.IsMapping(state) {
			return nil, diag.Errorf("bad-optimizer", fixSaveAgain,
				"%s: the optimizer's state is %s, not a dict", optimizers.Source, Describe(state))
		}
		list.add(i, n)
		if list.budget < 0 {
			return nil, tree.TooLarge("%s lists millions of parameters", optimizers.Source)
		}
	}
	return list.params, nil
}

type lister struct {
	params []Param
	groups int
	budget int // a small file can name one long list many times
}

func (l *lister) add(optimizer int, n tree.Node) {
	first, offset := len(l.params), int64(0)
	if first > 0 {
		offset = l.params[first-1].ID + 1
	}
	index := map[string]int{}
	param := func(key tree.Node) *Param {
		text := key.String()
		if _, ok := index[text]; !ok {
			p := Param{Optimizer: optimizer, Group: -1}
			var err error
			// A distributed checkpoint spells ids as text.
			if p.ID, err = strconv.ParseInt(text, 10, 64); err != nil {
				p.ID, p.Name = int64(len(index)), text
			}
			p.ID += offset
			index[text], l.params = len(l.params), append(l.params, p)
		}
		l.budget--
		return &l.params[index[text]]
	}
	for _, group := range n.Get("param_groups").Children() {
		position := 0
		for _, key := range group.Get("params").Children() {
			p := param(key)
			name, _ := group.Get("param_names").At(position).Text()
			p.Group, p.Name = l.groups, cmp.Or(p.Name, name)
			position++
		}
		l.groups, l.budget = l.groups+1, l.budget-1
		if l.budget < 0 {
			return
		}
	}
	for key, state := range n.Get("state").Children() {
		param(key).State = state
	}
	slices.SortStableFunc(l.params[first:], func(a, b Param) int { return cmp.Compare(a.ID, b.ID) })
}

// Kind names the optimizer by its settings and by what it keeps for its parameters. It is empty when those do not tell.
func Kind(optimizers Saved, params []Param) string {
	keys := map[string]bool{}
	for _, n := range optimizers.Nodes {
		for _, setting := range []string{"ns_steps", "dampening"} {
			keys[setting] = keys[setting] || n.Get("param_groups").At(0).Get(setting).Exists()
		}
	}
	for _, p := range params {
		for _, t := range p.Tensors() {
			keys[t.Name] = true
			keys["quantized"] = keys["quantized"] || slices.Contains(fullSize, t.Name) && t.DType().Bits() <= 8
		}
	}
	for _, sign := range []struct{ key, kind string }{
		{"quantized", "8-bit"}, {"state1", "bitsandbytes"}, {"second_momentum_buffer", "Muon and Adam"},
		{"exp_avg_sq_row", "Adafactor"}, {"row_var", "Adafactor"},
		{"exp_avg_sq", "Adam"}, {"acc_delta", "Adadelta"}, {"square_avg", "RMSprop"}, {"sum", "Adagrad"}, {"ns_steps", "Muon"},
		{"dampening", "SGD"},
	} {
		if keys[sign.key] {
			return sign.kind
		}
	}
	return ""
}
