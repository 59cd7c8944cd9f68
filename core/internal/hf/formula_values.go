package hf

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
)

// compute does one of Python's operations on the values of formulas.
func compute(op string, args []any) any {
	a, b := args[0], args[len(args)-1]
	switch op {
	case "not":
		return !isTrue(a)
	case "==":
		return equal(a, b)
	case "is":
		return kindOf(a) == b || b == "int" && kindOf(a) == "bool"
	case "at":
		return at(a, b)
	case "in":
		return contains(b, a)
	case "merge":
		return merged(a, b)
	case "str":
		return fmt.Sprint(a)
	case "range":
		return numbers(args)
	}
	if x, isNumber := number(a); isNumber && op != "rows" {
		if y, isNumber := number(b); isNumber {
			return arithmetic(op, x, y)
		}
		a, b = b, a // A list is repeated from either side.
	}
	if text, isText := a.(string); isText {
		return onText(op, text, args[1:])
	}
	if op == "rows" {
		return rows(a, args[1:])
	}
	if items, ok := itemsOf(a); ok {
		return onItems(op, a, items, b, args[1:])
	}
	return unknown
}

func arithmetic(op string, x, y float64) any {
	result := math.NaN()
	switch op {
	case "<":
		return x < y
	case "<=":
		return x <= y
	case "+":
		result = x + y
	case "-":
		result = x - y
	case "*":
		result = x * y
	case "/":
		result = x / y
	case "//":
		result = math.Floor(x / y)
	case "%":
		result = x - float64(y*math.Floor(x/y))
	case "**":
		result = math.Pow(x, y)
	case "int":
		result = math.Trunc(x)
	case "round":
		result = math.RoundToEven(x)
	case "ceil":
		result = math.Ceil(x)
	case "log2":
		result = math.Log2(x)
	}
	if math.IsNaN(result) || math.IsInf(result, 0) {
		return unknown
	}
	return result
}

func onText(op, text string, args []any) any {
	other, isText := "", false
	if len(args) == 1 {
		other, isText = args[0].(string)
	}
	switch {
	case op == "+" && isText:
		return text + other
	case op == "split" && isText:
		return listOf(strings.Split(text, other))
	case op == "lower":
		return strings.ToLower(text)
	case op == "strip":
		return strings.TrimSpace(text)
	case op == "len":
		return float64(len(text))
	case op == "int":
		if n, err := strconv.Atoi(text); err == nil {
			return float64(n)
		}
	case op == "slice":
		return string(slice([]byte(text), args))
	}
	return unknown
}

func onItems(op string, holder any, items []any, other any, args []any) any {
	switch op {
	case "len":
		return float64(len(items))
	case "+":
		if more, isList := other.([]any); isList {
			return slices.Concat(items, more)
		}
	case "*":
		if times, isNumber := number(other); isNumber && times*float64(len(items)) <= MaxLayers {
			return slices.Repeat(items, max(whole(times), 0))
		}
	case "slice":
		return slice(items, args)
	case "index":
		if i := slices.IndexFunc(items, func(item any) bool { return equal(item, other) }); i >= 0 {
			return float64(i)
		}
	case "set":
		sorted := slices.SortedFunc(slices.Values(items), func(a, b any) int { return strings.Compare(fmt.Sprint(a), fmt.Sprint(b)) })
		return slices.CompactFunc(sorted, equal)
	case "sum", "min", "max":
		return total(op, items)
	case "items":
		pairs := make([]any, len(items))
		for i, key := range items {
			pairs[i] = []any{key, at(holder, key)}
		}
		return pairs
	case "pairs":
		dict := map[string]any{}
		for _, pair := range items {
			dict[fmt.Sprint(at(pair, 0.0))] = at(pair, 1.0)
		}
		return dict
	}
	return unknown
}

func total(op string, items []any) any {
	var result float64
	for i, item := range items {
		x, isNumber := number(item)
		switch {
		case !isNumber:
			return unknown
		case op == "sum":
			result += x
		case i == 0 || op == "min" == (x < result):
			result = x
		}
	}
	return result
}

// numbers is range. It ends early rather than list more than any model has layers.
func numbers(bounds []any) any {
	if len(bounds) == 1 {
		bounds = []any{0.0, bounds[0]}
	}
	var n [3]float64
	for i, bound := range append(bounds, 1.0)[:3] {
		var isNumber bool
		if n[i], isNumber = number(bound); !isNumber {
			return unknown
		}
	}
	list := []any{}
	for x := n[0]; (n[1]-x)*n[2] > 0 && len(list) < MaxLayers; x += n[2] {
		list = append(list, x)
	}
	return list
}

// rows is zip, and with a start, enumerate.
func rows(start any, holders []any) any {
	var columns [][]any
	for _, holder := range holders {
		items, ok := itemsOf(holder)
		if !ok {
			return unknown
		}
		columns = append(columns, items)
	}
	all := make([]any, len(slices.MinFunc(columns, func(a, b []any) int { return len(a) - len(b) })))
	for i := range all {
		var cells []any
		if first, counts := number(start); counts {
			cells = append(cells, first+float64(i))
		}
		for _, column := range columns {
			cells = append(cells, column[i])
		}
		all[i] = cells
	}
	return all
}

func slice[T any](items []T, bounds []any) []T {
	step := 1
	if bounds[2] != nil {
		step = whole(bounds[2])
	}
	first, last := 0, len(items)
	if step < 0 {
		first, last = len(items)-1, -1
	}
	place := func(bound any, otherwise int) int {
		i := whole(bound)
		if bound == nil {
			return otherwise
		} else if i < 0 {
			i += len(items)
		}
		return min(max(i, min(first, last)), max(first, last))
	}
	part := []T{}
	for i, end := place(bounds[0], first), place(bounds[1], last); step > 0 && i < end || step < 0 && i > end; i += step {
		part = append(part, items[i])
	}
	return part
}

// lookUp finds a key or an index, or returns absent.
func lookUp(holder, key any) any {
	name, isName := key.(string)
	index, isIndex := key.(float64)
	switch h := holder.(type) {
	case shared:
		return lookUp(h.value, key)
	case *settings:
		return h.get(name)
	case *module:
		return h.get(name)
	case map[string]any:
		if isIndex {
			name = fmt.Sprint(index)
		}
		if found, has := h[name]; has {
			return found
		}
	case string:
		return lookUp(listOf(strings.Split(h, "")), key)
	case []any:
		if n := float64(len(h)); isIndex && -n <= index && index < n {
			return h[int(index+n)%len(h)]
		}
	}
	if holder == unknown || !isName && !isIndex {
		return unknown
	}
	return absent
}

func at(holder, key any) any {
	if found := lookUp(holder, key); found != absent {
		return found
	}
	return unknown
}

func contains(holder, item any) any {
	switch h := holder.(type) {
	case string:
		part, isText := item.(string)
		return isText && strings.Contains(h, part)
	case []any:
		if slices.Contains(h, any(unknown)) {
			return unknown
		}
		return slices.ContainsFunc(h, func(other any) bool { return equal(item, other) })
	case nil:
		return unknown
	}
	return lookUp(holder, item) != absent
}

// with returns a copy in which a key has a value, or none.
func with(holder, key, value any) any {
	switch h := holder.(type) {
	case *settings:
		return h.with(fmt.Sprint(key), value)
	case *module:
		fields := slices.Clone(h.fields)
		if i := slices.Index(fields, key); i >= 0 && i%2 == 0 {
			fields[i+1] = value
		}
		return &module{fields}
	case map[string]any:
		changed := maps.Clone(h)
		changed[fmt.Sprint(key)] = value
		return changed
	case []any:
		if lookUp(h, key) != absent && key != unknown {
			changed := slices.Clone(h)
			changed[(whole(key)+len(h))%len(h)] = value
			return changed
		}
	}
	return unknown
}

func merged(holder, other any) any {
	dict, isDict := other.(map[string]any)
	if !isDict {
		return other // A config has every key.
	}
	for key, value := range dict {
		if value != absent {
			holder = with(holder, key, value)
		}
	}
	return holder
}

// itemsOf returns what Python's for would go through.
func itemsOf(value any) ([]any, bool) {
	switch v := value.(type) {
	case []any:
		return v, true
	case string:
		return listOf(strings.Split(v, "")), true
	case map[string]any:
		return listOf(slices.DeleteFunc(slices.Sorted(maps.Keys(v)), func(key string) bool { return v[key] == absent })), true
	}
	return nil, false
}

func listOf(texts []string) []any {
	list := make([]any, len(texts))
	for i, text := range texts {
		list[i] = text
	}
	return list
}

func kindOf(value any) string {
	switch v := value.(type) {
	case bool:
		return "bool"
	case string:
		return "str"
	case []any:
		return "list"
	case map[string]any:
		return "dict"
	case *settings:
		return "config"
	case float64:
		if v == math.Trunc(v) {
			return "int"
		}
		return "float"
	}
	return ""
}

func number(value any) (float64, bool) {
	if on, isBool := value.(bool); isBool && on {
		return 1, true
	} else if isBool {
		return 0, true
	}
	x, isNumber := value.(float64)
	return x, isNumber
}

// whole returns a number as a count or an index, or 0.
func whole(value any) int {
	x, _ := number(value)
	return int(min(max(x, -math.MaxInt32), math.MaxInt32))
}

func isTrue(value any) bool {
	if x, isNumber := number(value); isNumber {
		return x != 0
	}
	if items, ok := itemsOf(value); ok {
		return len(items) > 0
	}
	return value != nil && value != absent
}

func equal(a, b any) bool {
	switch first := a.(type) {
	case []any:
		second, isList := b.([]any)
		return isList && slices.EqualFunc(first, second, equal)
	case map[string]any:
		second, isDict := b.(map[string]any)
		return isDict && maps.EqualFunc(first, second, equal)
	case weight, shared:
		return false
	}
	x, isNumber := number(a)
	y, isAlsoNumber := number(b)
	return isNumber && isAlsoNumber && x == y || a == b
}
