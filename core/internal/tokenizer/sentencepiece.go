package tokenizer

import (
	"cmp"
	"math"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"google.golang.org/protobuf/encoding/protowire"

	"depickle/core/source"
	"depickle/internal/human"
)

// The fields of sentencepiece_model.proto that decide the ids.
const (
	modelPieces, modelTrainer, modelNormalizer, modelDenormalizer = 1, 2, 3, 5

	pieceText, pieceScore, pieceKind = 1, 2, 3

	trainerAlgorithm, trainerSpaceAsSuffix, trainerByteFallback = 3, 24, 35
	trainerBOS, trainerEOS, trainerPad                          = 46, 47, 48

	normalizerName, normalizerRules, normalizerDummyPrefix, normalizerTrims, normalizerEscapes = 1, 2, 3, 4, 5
)

// The kinds of piece.
const (
	normalPiece = 1 + iota
	unknownPiece
	controlPiece
	userPiece
	unusedPiece
)

var algorithms = map[uint64]string{1: "unigram", 2: "BPE", 3: "word", 4: "character"}

// spaceMark stands for a space in SentencePiece's tokens.
const spaceMark = "▁"

// A field of a protobuf message is a number or bytes.
type field struct {
	number uint64
	bytes  []byte
}

// A protoMessage holds every occurrence of each field.
type protoMessage map[protowire.Number][]field

func parseMessage(data []byte) (protoMessage, error) {
	m := protoMessage{}
	for len(data) > 0 {
		number, kind, size := protowire.ConsumeField(data)
		if size < 0 || len(m[number]) == maxTokens {
			return nil, damaged("this SentencePiece model is cut short or damaged")
		}
		_, _, tagSize := protowire.ConsumeTag(data)
		var f field
		switch value := data[tagSize:size]; kind {
		case protowire.VarintType:
			f.number, _ = protowire.ConsumeVarint(value)
		case protowire.Fixed32Type:
			bits, _ := protowire.ConsumeFixed32(value)
			f.number = uint64(bits)
		case protowire.BytesType:
			f.bytes, _ = protowire.ConsumeBytes(value)
		default:
		}
		m[number], data = append(m[number], f), data[size:]
	}
	return m, nil
}

// last returns the occurrence that counts. An absent field is empty.
func (m protoMessage) last(n protowire.Number) field {
	if len(m[n]) == 0 {
		return field{}
	}
	return m[n][len(m[n])-1]
}

// isOn reads a switch that is on by default.
func (m protoMessage) isOn(n protowire.Number) bool { return len(m[n]) == 0 || m.last(n).number != 0 }

// isSentencePiece knows a model by its start: a piece, which is a text and a score.
func isSentencePiece(_ string, head []byte) bool {
	const pieceTag, scoreTag = 0x0A, 0x15
	if len(head) < 4 || head[0] != pieceTag || head[2] != pieceTag {
		return false
	}
	score := 4 + int(head[3])
	return score < len(head) && head[score] == scoreTag && int(head[1]) > int(head[3])
}

func readSentencePiece(file source.File, _ Hints) (*definition, error) {
	data, err := readAll(file)
	if err != nil {
		return nil, err
	}
	model, err := parseMessage(data)
	if err != nil {
		return nil, err
	}
	trainer, trainerErr := parseMessage(model.last(modelTrainer).bytes)
	normalizer, normalizerErr := parseMessage(model.last(modelNormalizer).bytes)
	denormalizer, denormalizerErr := parseMessage(model.last(modelDenormalizer).bytes)
	if err := cmp.Or(trainerErr, normalizerErr, denormalizerErr); err != nil {
		return nil, err
	}
	switch algorithm := algorithms[cmp.Or(trainer.last(trainerAlgorithm).number, 1)]; {
	case len(model[modelNormalizer]) == 0: // It follows the pieces.
		return nil, damaged("this SentencePiece model is cut short")
	case algorithm != "BPE":
		return nil, unsupported("SentencePiece's %s models", cmp.Or(algorithm, "newer"))
	case len(normalizer.last(normalizerRules).bytes) > 0:
		return nil, unsupported("SentencePiece's normalizer %s", human.Clip(string(normalizer.last(normalizerName).bytes), 40))
	case len(denormalizer.last(normalizerRules).bytes) > 0:
		return nil, unsupported("SentencePiece's denormalizers")
	case trainer.last(trainerSpaceAsSuffix).number != 0:
		return nil, unsupported("SentencePiece's treat_whitespace_as_suffix")
	case !normalizer.isOn(normalizerEscapes):
		return nil, unsupported("SentencePiece without escape_whitespaces")
	}

	d := &definition{bpe: bpeSettings{Type: "BPE", FuseUnknown: true, ByteFallback: trainer.last(trainerByteFallback).number != 0}}
	if err := d.readPieces(model[modelPieces]); err != nil {
		return nil, err
	}
	d.markSpaces(normalizer.isOn(normalizerDummyPrefix), normalizer.isOn(normalizerTrims))
	control := func(name protowire.Number, usual string) string {
		return d.firstAdded(cmp.Or(string(trainer.last(name).bytes), usual))
	}
	d.bos, d.eos, d.pad = control(trainerBOS, "<s>"), control(trainerEOS, "</s>"), control(trainerPad, "<pad>")
	d.surround(d.bos, "")
	return d, nil
}

func (d *definition) readPieces(pieces []field) error {
	d.tokens = make([]string, len(pieces))
	mergeable, scores := make([]string, len(pieces)), make([]float32, len(pieces))
	for id, f := range pieces {
		piece, err := parseMessage(f.bytes)
		if err != nil {
			return err
		}
		token := string(piece.last(pieceText).bytes)
		if !utf8.ValidString(token) {
			return damaged("the piece %d is not text", id)
		}
		d.tokens[id], scores[id] = token, math.Float32frombits(uint32(piece.last(pieceScore).number))
		switch cmp.Or(piece.last(pieceKind).number, normalPiece) {
		case normalPiece:
			mergeable[id] = token
		case unknownPiece:
			d.unknown, d.bpe.Unknown = token, token
			fallthrough
		case controlPiece:
			d.Added = append(d.Added, addedToken{ID: id, Content: token, Special: true})
		case userPiece:
			d.userDefined = append(d.userDefined, addedToken{ID: id, Content: token})
		case unusedPiece:
			return unsupported("SentencePiece models with a restricted vocabulary")
		}
	}
	if err := checkDistinct(d.tokens); err != nil {
		return err
	}
	ascending := slices.Sorted(slices.Values(scores))
	ranks := make([]int32, len(scores))
	for id, score := range scores {
		lower, _ := slices.BinarySearch(ascending, score)
		ranks[id] = int32(len(scores) - lower)
	}
	d.merges = deriveMerges(mergeable, func(id int) int32 { return ranks[id] })
	d.keepSymbolsWhole()
	return nil
}

// keepSymbolsWhole makes each user-defined symbol a word. As an added token, it would get a space mark behind it.
func (d *definition) keepSymbolsWhole() {
	var symbols []string
	longestFirst := func(a, b addedToken) int { return cmp.Compare(len(b.Content), len(a.Content)) }
	for _, symbol := range slices.SortedStableFunc(slices.Values(d.userDefined), longestFirst) {
		symbols = append(symbols, regexp.QuoteMeta(symbol.Content))
	}
	if len(symbols) > 0 {
		d.PreTokenizer, d.bpe.IgnoreMerges = isolate(strings.Join(symbols, "|")), true
	}
}

// markSpaces treats spaces as SentencePiece does. Metaspace would not: it adds no mark to a text that starts with a space.
func (d *definition) markSpaces(dummyPrefix, trims bool) {
	var normalizers []*step
	decoders := []*step{replace(pattern{String: spaceMark}, " "), {Type: "ByteFallback"}, {Type: "Fuse"}}
	if trims {
		normalizers = append(normalizers, replace(pattern{Regex: `\A +`}, ""), replace(pattern{Regex: ` {2,}`}, " "))
	}
	if dummyPrefix {
		normalizers = append(normalizers, &step{Type: "Prepend", Prepend: spaceMark})
		decoders = append(decoders, &step{Type: "Strip", Content: new(" "), Start: new(1), Stop: new(0)})
	}
	normalizers = append(normalizers, replace(pattern{String: " "}, spaceMark))
	if trims {
		normalizers = append(normalizers, replace(pattern{Regex: spaceMark + `+\z`}, ""))
	}
	d.Normalizer, d.Decoder = &step{Type: "Sequence", Normalizers: normalizers}, &step{Type: "Sequence", Decoders: decoders}
}
