package pickle

import (
	"errors"
	"math/big"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/tree"
)

const maxIntSize = 4300 // Python's own limit on digits; longer ints take quadratic time

var errBadNumber = errors.New("a number is malformed or too long")

// literal returns the value that an instruction pushes, if it takes nothing from the stack.
func (m *machine) literal(in instruction) (value any, ok bool, err error) {
	switch text := in.operand; in.opcode {
	case opBinString, opShortBinString, opBinUnicode, opShortBinUnicode, opBinUnicode8:
		return text, true, nil // Nothing can be done to a string, so it needs no box.
	case opBinBytes, opShortBinBytes, opBinBytes8, opByteArray8:
		value = tree.ByteString(text)
	case opString:
		value, err = unquote(text)
	case opUnicode:
		value = unescapeUnicode(text)
	case opInt, opLong:
		value, err = parseInt(text)
	case opLong1, opLong4:
		value, err = twosComplement(text)
	case opFloat:
		if value, err = strconv.ParseFloat(text, 64); err != nil {
			err = errBadNumber
		}
	case opEmptyList:
		value = &tree.Container{Kind: tree.List}
	case opEmptyDict:
		value = tree.NewDict()
	case opEmptySet:
		value = &tree.Container{Kind: tree.Set}
	case opGlobal:
		module, name, _ := strings.Cut(text, "\n")
		value = m.global(module, name)
	case opExt1, opExt2, opExt4:
		value = m.global("copyreg", "extension_"+strconv.FormatUint(littleEndian(text), 10))
	default:
		return nil, false, nil
	}
	return m.box(tree.Of(value)), true, err
}

func parseInt(text string) (any, error) {
	if text == "00" || text == "01" {
		return text == "01", nil
	}
	if len(text) <= maxIntSize {
		if value, ok := new(big.Int).SetString(strings.TrimSuffix(text, "L"), 10); ok {
			return smallest(value), nil
		}
	}
	return nil, errBadNumber
}

func twosComplement(data string) (any, error) {
	if len(data) > maxIntSize {
		return nil, errBadNumber
	}
	bigEndian := []byte(data)
	slices.Reverse(bigEndian)
	value := new(big.Int).SetBytes(bigEndian)
	if len(data) > 0 && bigEndian[0] >= 0x80 {
		value.Sub(value, new(big.Int).Lsh(big.NewInt(1), uint(8*len(data))))
	}
	return smallest(value), nil
}

func smallest(value *big.Int) any {
	if value.IsInt64() {
		return value.Int64()
	}
	return value
}

// unquote reads Python 2's repr of a str.
func unquote(text string) (string, error) {
	if len(text) < 2 || text[0] != text[len(text)-1] || text[0] != '\'' && text[0] != '"' {
		return "", errors.New("a string lacks its quotes")
	}
	var out []byte
	for rest := text[1 : len(text)-1]; rest != ""; {
		if rest[0] == '\\' && len(rest) > 1 {
			if value, multibyte, tail, err := strconv.UnquoteChar(rest, rest[1]); err == nil && !multibyte {
				out, rest = append(out, byte(value)), tail
				continue
			}
		}
		out, rest = append(out, rest[0]), rest[1:]
	}
	return string(out), nil
}

// unescapeUnicode reads Python's raw-unicode-escape: Latin-1 with \u and \U escapes.
func unescapeUnicode(text string) string {
	var out strings.Builder
	for text != "" {
		value, tail := rune(text[0]), text[1:]
		if strings.HasPrefix(text, `\u`) || strings.HasPrefix(text, `\U`) {
			if escaped, _, after, err := strconv.UnquoteChar(text, 0); err == nil {
				value, tail = escaped, after
			}
		}
		out.WriteRune(value)
		text = tail
	}
	return out.String()
}
