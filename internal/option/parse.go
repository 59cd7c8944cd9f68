package option

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"depickle/internal/human"
)

// A Row is one option, bound to a field of some [Options].
type Row struct {
	Name, Help string
	Choices    []string // all its values, if they are few
	IsSwitch   bool     // it needs no value
	// Set reads a value as it was typed. Its error is a clause that says what to type.
	Set func(text string) error
}

// Row returns the option of that name, which has to be one of the table's.
func (o *Options) Row(name string) Row {
	table := o.Table()
	return table[slices.IndexFunc(table, func(r Row) bool { return r.Name == name })]
}

// A parser reads one kind of value.
type parser[T any] struct {
	parse    func(text string) (T, error)
	choices  []string
	isSwitch bool
}

func row[T any](name string, field *T, p parser[T], help string) Row {
	set := func(text string) error {
		value, err := p.parse(text)
		if err == nil {
			*field = value
		}
		return err
	}
	return Row{Name: name, Help: help, Choices: p.choices, IsSwitch: p.isSwitch, Set: set}
}

var (
	text    = parser[string]{parse: func(text string) (string, error) { return text, nil }}
	onOff   = parser[bool]{parse: parseSwitch, isSwitch: true}
	whole   = parser[int64]{parse: ParseWhole}
	number  = parser[float64]{parse: ParseNumber}
	share   = parser[float64]{parse: ParseShare}
	size    = parser[int64]{parse: parseSize}
	dtype   = parser[string]{parse: parseDType, choices: []string{"f32", "f16", "bf16"}}
	renames = parser[Renames]{parse: parseRenames}
)

// optional is for an option whose zero is a value like any other.
func optional[T any](p parser[T]) parser[*T] {
	parse := func(text string) (*T, error) {
		value, err := p.parse(text)
		return &value, err
	}
	return parser[*T]{parse: parse, choices: p.choices, isSwitch: p.isSwitch}
}

func oneOf(choices ...string) parser[string] {
	parse := func(text string) (string, error) {
		if text = strings.ToLower(text); text != "" && !slices.Contains(choices, text) {
			last := len(choices) - 1
			return "", fmt.Errorf("choose %s or %s", strings.Join(choices[:last], ", "), choices[last])
		}
		return text, nil
	}
	return parser[string]{parse: parse, choices: choices}
}

func parseSwitch(text string) (bool, error) {
	on, err := strconv.ParseBool(text)
	if err != nil {
		return false, errors.New("give true or false")
	}
	return on, nil
}

// A separator counts only between groups of three digits. Elsewhere it may be a decimal comma.
var grouped = regexp.MustCompile(`^[1-9]\d{0,2}([,_ ]\d{3})+$`)

// ParseWhole reads a count.
func ParseWhole(text string) (int64, error) {
	if grouped.MatchString(text) {
		text = strings.NewReplacer(",", "", "_", "", " ", "").Replace(text)
	}
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < 0 {
		return 0, errors.New("give a whole number, such as 12")
	}
	return n, nil
}

// ParseNumber takes a decimal point or comma.
func ParseNumber(text string) (float64, error) {
	if grouped.MatchString(text) {
		return 0, errors.New("leave out the separator, or write a decimal point")
	}
	x, err := strconv.ParseFloat(strings.Replace(text, ",", ".", 1), 64)
	if err != nil || math.IsNaN(x) || math.IsInf(x, 0) {
		return 0, errors.New("give a number, in digits")
	}
	return x, nil
}

// ParseShare takes "30%" for 0.3.
func ParseShare(text string) (float64, error) {
	percent, isPercent := strings.CutSuffix(text, "%")
	x, err := ParseNumber(strings.TrimSpace(percent))
	if isPercent {
		x /= 100
	}
	return x, err
}

func parseSize(text string) (int64, error) {
	bytes, err := human.ParseBytes(text)
	if err != nil {
		return 0, errors.New("give a size, such as 5GB or 500MB")
	}
	return bytes, nil
}

// dtypeNames are the spellings of safetensors, torch and the trainers' flags.
var dtypeNames = map[string]string{
	"f32": "F32", "fp32": "F32", "float32": "F32", "float": "F32",
	"f16": "F16", "fp16": "F16", "float16": "F16", "half": "F16",
	"bf16": "BF16", "bfloat16": "BF16",
}

func parseDType(text string) (string, error) {
	name, known := dtypeNames[strings.TrimPrefix(strings.ToLower(text), "torch.")]
	if !known {
		return "", errors.New("choose f32, f16 or bf16")
	}
	return name, nil
}

// Renames are rules FROM=TO with commas between them, each of which replaces the start of a name.
type Renames string

func parseRenames(text string) (Renames, error) {
	for rule := range strings.SplitSeq(text, ",") {
		if !strings.Contains(rule, "=") {
			return "", errors.New("write it as FROM=TO, either of which may be empty")
		}
	}
	return Renames(text), nil
}

// Apply renames by the rule with the longest FROM that the name starts with.
func (rules Renames) Apply(name string) string {
	renamed, longest := name, -1
	for rule := range strings.SplitSeq(string(rules), ",") {
		from, to, _ := strings.Cut(rule, "=")
		if rest, applies := strings.CutPrefix(name, from); applies && len(from) > longest {
			renamed, longest = to+rest, len(from)
		}
	}
	return renamed
}
