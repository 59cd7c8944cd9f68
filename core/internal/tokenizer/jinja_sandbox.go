package tokenizer

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/ardanlabs/jinja"

	"depickle/core/internal/tree"
)

// Limits on a chat template. docs/tokenizers.md lists them.
const (
	maxTemplateSize = 128 << 10
	maxTagTokens    = 2000
	maxDepth        = 32 // of statements, of calls, and of a value
	maxValueSize    = 4 << 20
	maxPrinted      = 4 * maxValueSize // A macro's text is printed again by its caller.
	maxWork         = 128 << 20        // the sizes of all values that one rendering uses
	maxRenderTime   = 2 * time.Second

	itemSize = 64 // what any value counts for, beside its text
)

var (
	errValueSize = fmt.Errorf("it makes a value of more than %d MiB", maxValueSize>>20)
	errDepth     = fmt.Errorf("it nests calls or values more than %d deep", maxDepth)
	errWork      = errors.New("it takes too many steps")
	errTime      = fmt.Errorf("it takes more than %v", maxRenderTime)
	errNamespace = errors.New("it puts a namespace inside another value")
)

// A sandbox counts what one rendering uses. Whatever the library does to values takes time and memory in step
// with their sizes, or is done here instead. No value can come to hold itself: only a namespace can be changed, as
// in transformers, and none may be inside another value.
type sandbox struct {
	work, printed, calls int
	deadline             time.Time
	namespaces           map[*jinja.Dict]bool
	err                  error // is kept, because the library drops one that arises in a slice
}

// The arguments of a call. Those of a filter or a method start with the value that it applies to.
type arguments struct {
	positional []jinja.Value
	named      map[string]jinja.Value
}

// get returns an argument by its name or its place, and an undefined value if it is absent.
func (a arguments) get(at int, name string) jinja.Value {
	if at < len(a.positional) {
		return a.positional[at]
	}
	return a.named[name]
}

func (a arguments) text(at int, name string) string { return printed(a.get(at, name)) }

func (a arguments) number(at int, name string, otherwise int) int {
	if value := a.get(at, name); value.IsInt() {
		return int(min(max(value.AsInt(), -maxValueSize-1), maxValueSize+1))
	}
	return otherwise
}

type function func(*sandbox, arguments) (jinja.Value, error)

// globals returns what a rewritten template calls.
func (s *sandbox) globals() map[string]jinja.Value {
	all := map[string]function{
		"__size": (*sandbox).size, "__print": (*sandbox).print, "__call": (*sandbox).call, "__items": listFilter,
		"__store": (*sandbox).store, "__method": (*sandbox).method, "__times": times, "__bound": bound,
		"namespace": (*sandbox).namespace, "range": numbers, "raise_exception": raise, "__unknown": unknownFilter,
	}
	for name, filter := range filters {
		all["__"+name] = filter
	}
	globals := make(map[string]jinja.Value, len(all))
	for name, f := range all {
		globals[name] = s.callable(f)
	}
	return globals
}

func (s *sandbox) callable(f function, bound ...jinja.Value) jinja.Value {
	return jinja.NewCallable("function", func(positional []jinja.Value, named map[string]jinja.Value) (value jinja.Value, err error) {
		if s.err == nil {
			value, err = f(s, arguments{slices.Concat(bound, positional), named})
			s.err = cmp.Or(s.err, err)
		}
		return value, s.err
	})
}

func (s *sandbox) spend(size int) error {
	s.work += size
	switch {
	case size > maxValueSize:
		return errValueSize
	case s.work > maxWork:
		return errWork
	case time.Now().After(s.deadline):
		return errTime
	}
	return nil
}

// size counts a value, and passes it on.
func (s *sandbox) size(a arguments) (jinja.Value, error) {
	value := a.get(0, "")
	size, err := s.measure(value, 0)
	return value, cmp.Or(err, s.spend(size))
}

func (s *sandbox) measure(value jinja.Value, depth int) (size int, err error) {
	var inner []jinja.Value
	switch {
	case depth > maxDepth:
		return 0, errDepth
	case value.IsString():
		size = len(value.AsString())
	case value.IsList():
		inner = value.AsList().Items
	case value.IsDict() && depth > 0 && s.namespaces[value.AsDict()]:
		return 0, errNamespace
	case value.IsDict():
		for key, item := range value.AsDict().Data {
			size, inner = size+len(key), append(inner, item)
		}
	}
	for _, item := range inner {
		more, err := s.measure(item, depth+1)
		if size += more; err != nil || size > maxValueSize {
			return 0, cmp.Or(err, errValueSize)
		}
	}
	return size + itemSize, nil
}

func (s *sandbox) print(a arguments) (jinja.Value, error) {
	text := a.text(0, "")
	if s.printed += len(text); s.printed > maxPrinted {
		return jinja.Value{}, fmt.Errorf("it writes more than %d MiB", maxPrinted>>20)
	}
	return jinja.NewString(text), s.spend(itemSize)
}

// printed is Python's str, but that an undefined value gives nothing.
func printed(value jinja.Value) string {
	switch {
	case value.IsUndefined():
		return ""
	case value.IsString():
		return value.AsString()
	case value.IsFloat():
		return tree.FormatFloat(value.AsFloat())
	}
	return value.String()
}

func (s *sandbox) call(a arguments) (jinja.Value, error) {
	callee := a.get(0, "")
	switch {
	case !callee.IsCallable():
		return callee, errors.New("it calls a function or method that does not exist here")
	case s.calls == maxDepth:
		return callee, errDepth
	}
	s.calls++
	defer func() { s.calls-- }()
	result, err := callee.AsCallable().Fn(a.positional[1:], a.named)
	if err != nil {
		return result, err
	}
	return s.size(arguments{positional: []jinja.Value{result}})
}

func (s *sandbox) namespace(a arguments) (jinja.Value, error) {
	namespace, initial := jinja.NewDict(), map[string]jinja.Value{}
	if given := a.get(0, ""); given.IsDict() {
		maps.Copy(initial, given.AsDict().Data)
	}
	maps.Copy(initial, a.named)
	for _, name := range slices.Sorted(maps.Keys(initial)) {
		namespace.AsDict().Set(name, initial[name])
	}
	s.namespaces[namespace.AsDict()] = true
	return namespace, nil
}

// store is {% set namespace.name = value %}.
func (s *sandbox) store(a arguments) (jinja.Value, error) {
	namespace, value := a.get(0, ""), a.get(2, "")
	switch {
	case !namespace.IsDict() || !s.namespaces[namespace.AsDict()]:
		return value, errors.New("it sets an attribute of something that is no namespace")
	case value.IsDict() && s.namespaces[value.AsDict()]:
		return value, errNamespace
	}
	namespace.AsDict().Set(a.text(1, ""), value)
	return value, nil
}

// mutators are the methods that the library has and transformers forbids.
var mutators = []string{"append", "insert", "pop", "update"}

func (s *sandbox) method(a arguments) (jinja.Value, error) {
	value, name := a.get(0, ""), a.text(1, "")
	switch {
	case value.IsDict():
		return value.AsDict().Data[name], nil
	case value.IsString() && textMethods[name] != nil:
		return s.callable(textMethods[name], value), nil
	}
	return jinja.Undefined(), nil
}

// bound keeps the end of a slice within what a value can hold, since the library walks all the way there.
func bound(_ *sandbox, a arguments) (jinja.Value, error) {
	if !a.get(0, "").IsInt() {
		return jinja.Value{}, errors.New("it slices by something that is no whole number")
	}
	return jinja.NewInt(int64(a.number(0, "", 0))), nil
}

func times(_ *sandbox, a arguments) (jinja.Value, error) {
	left, right := a.get(0, ""), a.get(1, "")
	float := func(v jinja.Value) float64 {
		if v.IsInt() {
			return float64(v.AsInt())
		}
		return v.AsFloat()
	}
	switch {
	case left.IsInt() && right.IsInt():
		return jinja.NewInt(left.AsInt() * right.AsInt()), nil
	case left.IsNumber() && right.IsNumber():
		return jinja.NewFloat(float(left) * float(right)), nil
	case left.IsString() && right.IsInt():
		return joined(make([]string, max(a.number(1, "", 0), 0)+1), left.AsString())
	}
	return left, errors.New("it multiplies values that are no numbers")
}

// joined is strings.Join within the limit.
func joined(parts []string, separator string) (jinja.Value, error) {
	if int64(len(parts)-1)*int64(len(separator)) > maxValueSize {
		return jinja.Value{}, errValueSize
	}
	return jinja.NewString(strings.Join(parts, separator)), nil
}

func listOf[T any](items []T, value func(T) jinja.Value) (jinja.Value, error) {
	if len(items) > maxValueSize/itemSize {
		return jinja.Value{}, errValueSize
	}
	values := make([]jinja.Value, len(items))
	for i, item := range items {
		values[i] = value(item)
	}
	return jinja.NewList(values), nil
}

// numbers is range.
func numbers(_ *sandbox, a arguments) (jinja.Value, error) {
	start, stop, step := 0, a.number(0, "", 0), a.number(2, "", 1)
	if len(a.positional) > 1 {
		start, stop = stop, a.number(1, "", 0)
	}
	var all []int64
	for i := start; (step > 0 && i < stop || step < 0 && i > stop) && len(all) <= maxValueSize/itemSize; i += step {
		all = append(all, int64(i))
	}
	return listOf(all, jinja.NewInt)
}

func raise(_ *sandbox, a arguments) (jinja.Value, error) {
	return jinja.Value{}, refusal(a.text(0, "message"))
}

func unknownFilter(_ *sandbox, a arguments) (jinja.Value, error) {
	return jinja.Value{}, fmt.Errorf("the filter %s is not implemented", a.text(1, ""))
}
