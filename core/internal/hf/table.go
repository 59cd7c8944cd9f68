package hf

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"sync"

	"depickle/core/internal/tree"
	"depickle/internal/human"
)

// packedRows is written by generate/main.py. Each line has a major version of transformers,
// a space, a model type, a tab and a row as JSON. The row without a name holds what all others share.
//
//go:embed classes.txt.gz
var packedRows []byte

// A table says what the classes of one version of transformers expect.
type table string

const transformers5, transformers4 table = "5", "4"

type rowName struct {
	table     table
	modelType string
}

// unpacked holds as many lines as were needed so far, and the rows that were asked for.
var unpacked = struct {
	sync.Mutex
	rest  *bufio.Reader
	lines map[rowName][]byte
	rows  map[rowName]*row
}{lines: map[rowName][]byte{}, rows: map[rowName]*row{}}

// A row describes a config class and the models that it builds, in formulas.
type row struct {
	Defaults, Derived map[string]any    // of keys: a value, or a formula of the JSON
	Aliases           map[string]string // other names of keys
	Refusals          any               // the keys at fault, if the config is refused
	Renames           any               // of stored tensors, as they are loaded
	Auto              map[string]string // the class that each Auto class chooses
	Classes           map[string]any
	Shared            []any // the formulas that recur
}

// row returns nil for a model type that this version lacks.
func (t table) row(modelType string) *row {
	unpacked.Lock()
	defer unpacked.Unlock()
	name := rowName{t, modelType}
	if r, isParsed := unpacked.rows[name]; isParsed {
		return r
	}
	if unpacked.rest == nil {
		text, err := gzip.NewReader(bytes.NewReader(packedRows))
		mustBeSound(err)
		unpacked.rest = bufio.NewReader(text)
	}
	for unpacked.lines[name] == nil {
		line, err := unpacked.rest.ReadBytes('\n')
		if errors.Is(err, io.EOF) {
			return nil
		}
		mustBeSound(err)
		own, text, _ := bytes.Cut(line, []byte("\t"))
		version, ownType, _ := strings.Cut(string(own), " ")
		unpacked.lines[rowName{table(version), ownType}] = text
	}
	unpacked.rows[name] = &row{}
	mustBeSound(json.Unmarshal(unpacked.lines[name], unpacked.rows[name]))
	return unpacked.rows[name]
}

func mustBeSound(err error) {
	if err != nil {
		panic("the embedded table of classes is damaged: " + err.Error())
	}
}

// read returns a config as this version reads it, or nil if it lacks the model type.
func (t table) read(config tree.Node) *settings {
	e := &evaluation{table: t}
	s, _ := e.newSettings(NewConfig(config).ModelType(), e.fromNode(config, 0)).(*settings)
	return s
}

// readConfig reads a config as the newest version that has its model type does, or returns nil.
func readConfig(config tree.Node) *settings {
	if s := transformers5.read(config); s != nil {
		return s
	}
	return transformers4.read(config)
}

// SettingOf returns the value that transformers gives a key of a config, with its class's defaults, aliases and
// derived sizes. Further keys lead into a part, as in "text_config", "hidden_size". Where the table does not say, it returns what is stored.
func SettingOf(config tree.Node, keys ...string) tree.Node {
	s := readConfig(config)
	if s == nil {
		return config.Get(keys...)
	}
	var value any = s
	for _, key := range keys {
		value = at(value, key)
	}
	return cmp.Or(toNode(value), config.Get(keys...))
}

// settings are a config as its class holds it.
type settings struct {
	modelType string         // the name of its row
	scope     *scope         // of the config as it was read
	json      any            // what the class was given
	values    map[string]any // the keys that were looked up so far
	changed   map[string]any // by a model, on its way to a part of it
}

func (e *evaluation) newSettings(modelType, given any) any {
	name, _ := modelType.(string)
	r := e.table.row(name)
	if name == "" || r == nil || kindOf(given) != "dict" && kindOf(given) != "config" {
		return unknown
	}
	s := &settings{modelType: name, json: given, values: map[string]any{}}
	s.scope = e.newScope(r, s)
	s.refuse(s.scope.value(r.Refusals))
	common := e.table.row("")
	s.refuse(e.newScope(common, s).value(common.Refusals))
	return s
}

func (e *evaluation) newScope(r *row, config *settings) *scope {
	s := &scope{evaluation: e, row: r, config: config, known: map[int]any{}}
	s.model = s
	return s
}

// anew returns the config as it was read, with no model's refusals and no work counted.
func (s *settings) anew() *settings {
	other, _ := (&evaluation{table: s.scope.table}).newSettings(s.modelType, s.json).(*settings)
	return other
}

func (s *settings) realName(key string) string { return cmp.Or(s.scope.row.Aliases[key], key) }

func (s *settings) get(key string) any {
	key = s.realName(key)
	if value, isChanged := s.changed[key]; isChanged {
		return value
	}
	if _, isKnown := s.values[key]; !isKnown {
		s.values[key] = s.derive(key)
	}
	return s.values[key]
}

func (s *settings) derive(key string) any {
	stored := lookUp(s.json, key)
	for _, in := range []*scope{s.scope, s.scope.newScope(s.scope.table.row(""), s.scope.config)} {
		if formula, isDerived := in.row.Derived[key]; isDerived {
			if value := in.value(formula); value != absent {
				return value
			}
		}
		if value, hasDefault := in.row.Defaults[key]; hasDefault && stored == absent {
			return in.value(value)
		} else if hasDefault {
			break
		}
	}
	return stored
}

func (s *settings) with(key string, value any) *settings {
	other := *s
	other.changed = map[string]any{}
	maps.Copy(other.changed, s.changed)
	other.changed[s.realName(key)] = value
	return &other
}

// perLayer lists a config for each layer, with the keys that per_layer_config changes for it.
func perLayer(config, changes any) any {
	layers := make([]any, min(max(whole(lookUp(config, "num_hidden_layers")), 0), MaxLayers))
	for i := range layers {
		layers[i] = config
	}
	numbers, _ := itemsOf(changes)
	for _, number := range numbers {
		if i, err := strconv.Atoi(fmt.Sprint(number)); err == nil && 0 <= i && i < len(layers) {
			layers[i] = merged(config, at(changes, number))
		}
	}
	return layers
}

// refuse notes each fault in the value of a refusal, which names the keys of this config that cause it.
func (s *settings) refuse(refusal any) {
	for _, keys := range textsIn(refusal) {
		var facts []string
		for key := range strings.FieldsSeq(keys) {
			switch value := s.get(key).(type) {
			case []any:
				facts = append(facts, fmt.Sprintf("%s has %s", s.realName(key), human.Count(len(value), "item")))
			case float64, bool, string:
				facts = append(facts, s.realName(key)+" is "+human.Clip(toNode(value).String(), 60))
			case nil:
				facts = append(facts, s.realName(key)+" is null")
			}
		}
		if len(facts) == 0 {
			facts = []string{"it sets " + strings.ReplaceAll(keys, " ", ", ") + " as it does"}
		}
		if fault := strings.Join(facts, " and "); len(s.scope.refusals) < 3 && !slices.Contains(s.scope.refusals, fault) {
			s.scope.refusals = append(s.scope.refusals, fault)
		}
	}
}

// textsIn lists the texts in a value and its lists.
func textsIn(value any) (texts []string) {
	switch v := value.(type) {
	case string:
		if v != "" {
			return []string{v}
		}
	case []any:
		for _, item := range v {
			texts = append(texts, textsIn(item)...)
		}
	}
	return texts
}

// fromNode makes a config a value. One from a pickle may hold itself, and nothing deeper than its parts' parts matters.
func (e *evaluation) fromNode(n tree.Node, depth int) any {
	if !e.spend(50) {
		return unknown
	}
	if text, isText := n.Text(); isText {
		return text
	}
	if on, isBool := n.Bool(); isBool {
		return on
	}
	if x, isNumber := n.Float(); isNumber {
		return x
	}
	switch {
	case !n.IsSet():
		return nil
	case depth > 8:
		return unknown
	case tree.IsMapping(n):
		dict := map[string]any{}
		for key, item := range n.Children() {
			dict[key.String()] = e.fromNode(item, depth+1)
		}
		return dict
	}
	list := []any{}
	for _, item := range n.Children() {
		list = append(list, e.fromNode(item, depth+1))
	}
	return list
}

// toNode returns a node that does not exist for anything but a scalar, or a list of those.
func toNode(value any) tree.Node {
	switch v := value.(type) {
	case nil, bool, string:
		return tree.Of(v)
	case float64:
		if v == math.Trunc(v) && math.Abs(v) < 1<<53 {
			return tree.Of(int64(v))
		}
		return tree.Of(v)
	case []any:
		items := make([]tree.Node, len(v))
		for i, item := range v {
			if items[i] = toNode(item); !items[i].Exists() {
				return tree.Node{}
			}
		}
		return tree.Sequence(tree.List, items...)
	}
	return tree.Node{}
}
