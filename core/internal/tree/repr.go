package tree

import (
	"math"
	"math/big"
	"strconv"
	"strings"

	"depickle/internal/human"
)

// Repr spells a node much as Python's repr does, in at most limit characters.
// Its cost follows the limit, whatever the node holds.
func Repr(n Node, limit int) string {
	p := printer{room: 4*limit + 4}
	p.node(n)
	return human.Clip(p.String(), limit)
}

// FormatFloat spells a float as Python does, so that 1.0 stays a float.
func FormatFloat(value float64) string {
	switch size := math.Abs(value); {
	case math.IsNaN(value):
		return "nan"
	case math.IsInf(value, 0):
		return strings.TrimPrefix(strings.ToLower(strconv.FormatFloat(value, 'g', -1, 64)), "+")
	case size != 0 && (size < 1e-4 || size >= 1e16):
		return strconv.FormatFloat(value, 'e', -1, 64)
	case value == math.Trunc(value):
		return strconv.FormatFloat(value, 'f', 1, 64)
	}
	return strconv.FormatFloat(value, 'f', -1, 64)
}

var (
	escapes  = strings.NewReplacer(`\`, `\\`, `'`, `\'`)
	brackets = map[Kind]string{List: "[]", Tuple: "()", Set: "{}", Dict: "{}", Object: "()"}
)

type printer struct {
	strings.Builder
	room  int // bytes
	depth int
}

func (p *printer) full() bool { return p.Len() >= p.room }

func (p *printer) write(text string) { p.WriteString(text[:min(len(text), p.room)]) }

func (p *printer) quote(text string) {
	p.write("'" + human.Printable(escapes.Replace(text[:min(len(text), p.room)])) + "'")
}

func (p *printer) node(n Node) {
	if p.full() {
		return
	}
	if t := n.Tensor(); t != nil {
		p.write("tensor(" + string(t.DType()) + " " + t.Shape().String() + ")")
		return
	}
	switch value := n.value.(type) {
	case none:
		p.write("None")
	case bool:
		p.write(map[bool]string{true: "True", false: "False"}[value])
	case int64:
		p.write(strconv.FormatInt(value, 10))
	case *big.Int:
		p.write(value.String())
	case float64:
		p.write(FormatFloat(value))
	case string:
		p.quote(value)
	case ByteString:
		p.write("b")
		p.quote(string(value))
	case *Container:
		p.container(value)
	}
}

func (p *printer) container(c *Container) {
	brackets := brackets[c.Kind]
	if c.Kind == Global || c.Kind == Object {
		p.write(c.Class)
	}
	if brackets == "" {
		return
	}
	if p.depth == MaxDepth {
		p.write("…")
		return
	}
	p.depth++
	defer func() { p.depth-- }()
	p.write(brackets[:1])
	separator := ""
	for item := range shown(c) {
		if p.full() {
			return
		}
		p.write(separator)
		if name, ok := item.Key.Text(); ok && c.Kind == Object {
			p.write(name)
			p.write("=")
		} else if item.Key.Exists() {
			p.node(item.Key)
			p.write(": ")
		}
		p.node(item.Value)
		separator = ", "
	}
	if c.Kind == Tuple && len(c.Items) == 1 {
		p.write(",")
	}
	p.write(brackets[1:])
}

// shown yields what stands between a container's brackets.
func shown(c *Container) func(func(Item) bool) {
	return func(yield func(Item) bool) {
		for _, arg := range c.Args {
			if !yield(Item{Value: arg}) {
				return
			}
		}
		holders := c.holders()
		for _, holder := range holders {
			for _, item := range holder.Items {
				if !yield(item) {
					return
				}
			}
		}
		if c.Kind == Object && len(holders) == 1 && c.State.IsSet() {
			yield(Item{Key: Of("state"), Value: c.State})
		}
	}
}
