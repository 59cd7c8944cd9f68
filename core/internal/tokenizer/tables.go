package tokenizer

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"fmt"
	"iter"
	"path"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"unicode/utf8"

	"depickle/core/internal/format/torch"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/human"
)

const (
	endOfText = "<|endoftext|>"
	gpt2Ranks = 50256
	gpt2Size  = gpt2Ranks + 1 // with endOfText
)

// builtIn is kept, because the page plans again whenever an option changes.
var builtIn = sync.OnceValue(func() definition { return *gpt2From(gpt2Tokens()) })

// PrepareGPT2 derives the merges of the built-in vocabulary now, which is otherwise done when they are first needed.
func PrepareGPT2() { builtIn() }

func gpt2From(ranked []string) *definition {
	d := fromRanks(ranked, gpt2Words)
	d.tokens = append(d.tokens, endOfText)
	d.add(addedToken{ID: len(ranked), Content: endOfText, Special: true})
	d.bos, d.eos = endOfText, endOfText
	return d
}

// fromRanks takes over the bytes of each token, in the order in which they are merged.
func fromRanks(ranked []string, words string) *definition {
	d := byteLevel(words)
	for rank, raw := range ranked {
		ranked[rank] = spellBytes(raw)
	}
	d.tokens, d.merges = ranked, deriveMerges(ranked, func(id int) int32 { return int32(id) })
	return d
}

// llama3Specials follow Llama 3's ranks. The gaps, and the rest up to 256, are reserved tokens, numbered in order.
var (
	llama3Specials  = map[int]string{0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}
	llama31Specials = map[int]string{4: "finetune_right_pad_id", 8: "eom_id", 10: "python_tag"}
)

func llama3From(ranked []string, since31 bool) *definition {
	d := fromRanks(ranked, llama3Words)
	d.bpe.IgnoreMerges = true
	reserved := 0
	for i := range 256 {
		name := llama3Specials[i]
		if since31 && name == "" {
			name = llama31Specials[i]
		}
		if name == "" {
			name = fmt.Sprintf("reserved_special_token_%d", reserved)
			reserved++
		}
		d.Added = append(d.Added, addedToken{ID: len(ranked) + i, Content: "<|" + name + "|>", Special: true})
	}
	d.bos, d.eos, d.endsOfTurn = "<|begin_of_text|>", "<|end_of_text|>", []string{"<|eom_id|>", "<|eot_id|>"}
	d.surround(d.bos, "")
	return d
}

var rankLines = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^\s*([A-Za-z0-9+/]{2}==[ \t]+\d+\s+){2}`) })

// isRankFile knows tiktoken's files by their first lines, which are single bytes in base64 with their ranks.
func isRankFile(_ string, head []byte) bool { return rankLines().Match(head) }

func readRankFile(file source.File, hints Hints) (*definition, error) {
	text, err := readText(file)
	if err != nil {
		return nil, err
	}
	var ranked vocabulary
	for number, fields := range fieldsOfLines(text) {
		token, tokenErr := base64.StdEncoding.DecodeString(fields[0])
		rank, rankErr := strconv.Atoi(fields[len(fields)-1])
		if len(fields) != 2 || tokenErr != nil || rankErr != nil {
			return nil, damaged("line %d is not a token in base64 and its rank", number)
		}
		if err := ranked.put(rank, string(token)); err != nil {
			return nil, err
		}
	}
	if err := checkDistinct(ranked); err != nil {
		return nil, err
	}
	if len(ranked) == gpt2Ranks {
		return gpt2From(ranked), nil
	}
	// The scaled rotary came with Llama 3.1, as did three more special tokens.
	rotary := cmp.Or(textAt(hints.Config, "rope_scaling", "rope_type"), textAt(hints.Config, "rope_parameters", "rope_type"))
	return llama3From(ranked, rotary == "llama3"), nil
}

// checkDistinct refuses a vocabulary with gaps or repeats, whose ids tokenizer.json would not keep.
func checkDistinct(tokens []string) error {
	ids := indexOf(tokens)
	for id, token := range tokens {
		if token == "" {
			return damaged("no token has the id %d", id)
		}
		if other := int(ids[token]); other != id {
			return damaged("the ids %d and %d have the same token", id, other)
		}
	}
	if len(tokens) == 0 {
		return damaged("it has no tokens")
	}
	return nil
}

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// fieldsOfLines yields the lines that are not blank, with their numbers.
func fieldsOfLines(text []byte) iter.Seq2[int, []string] {
	return func(yield func(int, []string) bool) {
		number := 0
		for line := range strings.Lines(lineEnds.Replace(string(text))) {
			number++
			if fields := strings.Fields(line); len(fields) > 0 && !yield(number, fields) {
				return
			}
		}
	}
}

// isPickle takes a meta.pkl however it starts, so that a damaged one is reported. Other pickles have to show a table.
func isPickle(name string, head []byte) bool {
	hasTable := bytes.Contains(head, []byte("stoi")) || bytes.Contains(head, []byte("itos"))
	return strings.HasPrefix(name, "meta") && path.Ext(name) == ".pkl" || bytes.HasPrefix(head, []byte{0x80}) && hasTable
}

// readCharacters reads nanoGPT's meta.pkl, in which stoi maps characters to ids and itos maps them back.
// It returns nil for a pickle that has neither.
func readCharacters(file source.File, _ Hints) (*definition, error) {
	pickled, err := torch.ReadPickle(file)
	if err != nil {
		return nil, err
	}
	stoi, itos := pickled.Root.Get("stoi"), pickled.Root.Get("itos")
	if stoi.Len() == 0 && itos.Len() == 0 {
		return nil, nil
	}
	var tokens vocabulary
	for character, id := range stoi.Children() {
		if err := tokens.putCharacter(id, character); err != nil {
			return nil, err
		}
	}
	for id, character := range itos.Children() {
		if err := tokens.putCharacter(id, character); err != nil {
			return nil, err
		}
	}
	// BPE without merges takes a text character by character, and Fuse puts no spaces between them.
	d := &definition{bpe: bpeSettings{Type: "BPE"}, tokens: tokens}
	d.Decoder = &step{Type: "Fuse"}
	return d, checkDistinct(tokens)
}

func (v *vocabulary) putCharacter(key, value tree.Node) error {
	id, isInt := key.Int()
	character, isText := value.Text()
	switch {
	case !isInt || id != int64(int32(id)):
		return damaged("it has the id %s", human.Clip(key.String(), 40))
	case !isText || !utf8.ValidString(character) || utf8.RuneCountInString(character) != 1:
		return unsupported("a table of tokens other than single characters, such as %s", tree.Repr(value, 40))
	case id >= 0 && id < int64(len(*v)) && (*v)[id] == character:
		return nil
	}
	return v.put(int(id), character)
}
