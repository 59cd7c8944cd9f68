package tree

import (
	"cmp"
	"math"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"depickle/internal/human"
)

// Repr spells a node much as Python's repr does, in at most limit characters, with secrets masked.
// Its cost follows the limit, whatever the node holds.
func Repr(n Node, limit int) string { return ReprAt("", n, limit) }

// ReprAt is [Repr] for the value of a key, or of a path that ends in one, which may tell that it is a secret.
func ReprAt(key string, n Node, limit int) string {
	p := printer{room: 4*limit + 4}
	p.value(key, n)
	return human.Clip(p.String(), limit)
}

// Verbatim is [Repr] with nothing masked. It is for the arguments of a dangerous call, which must not be able to hide.
func Verbatim(n Node, limit int) string {
	p := printer{room: 4*limit + 4, verbatim: true}
	p.node(n)
	return human.Clip(p.String(), limit)
}

// Masked stands in for a secret.
const Masked = "<hidden>"

const secretName = `(?:(?:hub|hf|auth|access|api|bearer|refresh|session|github|wandb)[_-]?token|(?:api|access|secret|private|wandb)[_-]?key|` +
	`secret|password|passwd|credentials?|authorization)`

var (
	secretKey = regexp.MustCompile(`(?i)` + secretName + `(\._val)?$`)
	// Under any other key that ends in "token", a long word is a credential, and "<|endoftext|>" is not.
	tokenKey, credential = regexp.MustCompile(`(?i)token$`), regexp.MustCompile(`^[\w.=+/-]{16,}$`)
	// In any text: the keys of some services, a password in a URL, and a secret's name with its value, as in a command line or in JSON.
	secretInText = regexp.MustCompile(`\b(?:hf_|gh[pos]_|sk-(?:[a-z]+-)?)[A-Za-z0-9]{20}[\w-]*|(://[^/\s:@]*:)[^/\s@]+(@)|` +
		`(?i:(` + secretName + `["']?\s*[=:]\s*["']?|--[\w-]*` + secretName + `\s+)[^\s"',}&]+)`)
)

// Every match of secretInText has one of these, and looking for them is far quicker.
var secretHints = strings.Fields("token key secret passw credential authorization hf_ ghp_ gho_ ghs_ sk- ://")

// MaskSecrets hides those that show by their form, or by a name before them.
func MaskSecrets(text string) string {
	if lower := strings.ToLower(text); !slices.ContainsFunc(secretHints, func(hint string) bool { return strings.Contains(lower, hint) }) {
		return text
	}
	return secretInText.ReplaceAllString(text, "${1}${3}"+Masked+"${2}")
}

// IsSecret reports whether its key shows a text to be one.
func IsSecret(key, text string) bool {
	key = key[max(len(key)-100, 0):]
	return text != "" && (secretKey.MatchString(key) || tokenKey.MatchString(key) && len(text) < 4096 && credential.MatchString(text))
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
	room     int // bytes
	depth    int
	verbatim bool
}

func (p *printer) full() bool { return p.Len() >= p.room }

func (p *printer) write(text string) { p.WriteString(text[:min(len(text), p.room)]) }

func (p *printer) quote(text string) {
	if text = text[:min(len(text), p.room)]; !p.verbatim {
		text = MaskSecrets(text)
	}
	p.write("'" + human.Printable(escapes.Replace(text)) + "'")
}

// value spells what lies under a key.
func (p *printer) value(key string, n Node) {
	if text, _ := n.Text(); !p.verbatim && IsSecret(key, text) {
		n = Of(Masked)
	}
	p.node(n)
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
	separator, before := "", ""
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
		key, _ := item.Key.Text()
		p.value(cmp.Or(key, before), item.Value)
		if before, _ = item.Value.Text(); !strings.HasPrefix(before, "--") { // A flag names the next word of a command line.
			before = ""
		}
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
		holders := c.holders(nil)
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
