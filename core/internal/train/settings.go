package train

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A reader takes settings out of a dict. It remembers which, since any other may change the forward pass.
type reader struct {
	source  string
	dict    tree.Node
	known   []string
	foreign []string
	err     error
}

func newReader(source string, dict tree.Node, err error) *reader {
	if err == nil && (dict.Kind() != tree.Dict || dict.Len() == 0) {
		err = diag.Errorf("bad-config", "Replace it with the model's own.", "%s holds no settings", source)
	}
	return &reader{source: source, dict: dict, err: err}
}

// get returns the first of a setting's spellings that is set.
func (r *reader) get(keys ...string) (key string, value tree.Node) {
	r.known = append(r.known, keys...)
	for _, key := range keys {
		if r.dict.Get(key).IsSet() {
			return key, r.dict.Get(key)
		}
	}
	return keys[0], tree.Node{}
}

func (r *reader) refuse(key, wanted string) {
	r.err = cmp.Or[error](r.err, diag.Errorf("bad-config", "Write it as "+wanted+", without quotes.",
		"%s gives %s as %s", r.source, key, tree.Repr(r.dict.Get(key), 40)))
}

// number returns a positive number, or 0 if it is not set.
func (r *reader) number(keys ...string) float64 {
	key, value := r.get(keys...)
	number, _ := value.Float()
	if valid := number > 0 && !math.IsInf(number, 0) && value.Kind() != tree.Bool; value.IsSet() && !valid {
		r.refuse(key, "a positive number")
		return 0
	}
	return number
}

// size returns a positive whole number, or 0 if it is not set.
func (r *reader) size(key string) int64 {
	number := r.number(key)
	if number != math.Trunc(number) || number > math.MaxInt32 {
		r.refuse(key, "a whole number")
		return 0
	}
	return int64(number)
}

func (r *reader) flag(key string) bool {
	_, value := r.get(key)
	if value.IsSet() && value.Kind() != tree.Bool {
		r.refuse(key, "true or false")
	}
	set, _ := value.Bool()
	return set
}

// ignore passes over settings that leave the logits as they are, or that the shapes show.
func (r *reader) ignore(keys string) { r.known = append(r.known, strings.Fields(keys)...) }

// require notes a setting that is not as Llama has it. The trainer's default stands for one that is absent.
func (r *reader) require(wanted, fallback any, keys ...string) {
	key, value := r.get(keys...)
	if !value.IsSet() {
		value = tree.Of(fallback)
	}
	got, isNumber := value.Float()
	want, _ := tree.Of(wanted).Float()
	if isNumber && got != want || !isNumber && value.String() != tree.Of(wanted).String() {
		r.reject(key, value)
	}
}

func (r *reader) reject(key string, value tree.Node) {
	r.foreign = append(r.foreign, human.Clip(key, 60)+" = "+tree.Repr(value, 60))
}

// finish completes l with the faults, and with each setting that nobody asked for and that is switched on.
func (r *reader) finish(l Llama) Llama {
	for key, value := range r.dict.Children() {
		number, isNumber := value.Float()
		on, isFlag := value.Bool()
		isOff := !value.IsSet() || isFlag && !on || isNumber && number == 0
		if !isOff && !slices.Contains(r.known, key.String()) {
			r.reject(key.String(), value)
		}
	}
	l.Source, l.Err = r.source, r.err
	if r.err == nil {
		l.Foreign = r.foreign
	}
	return l
}
