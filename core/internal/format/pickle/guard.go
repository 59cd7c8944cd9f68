package pickle

import (
	"errors"
	"io"
	"math/big"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/nlpodyssey/gopickle/types"

	"depickle/core/internal/tree"
)

// A guard stands between a pickle and gopickle, and hands on one rewritten
// instruction at a time.
//
// Left alone, gopickle allocates whatever length a file declares, panics on some
// opcodes and keys, builds a few classes behind its hooks' back, and reads an
// undefined memo id as None. So the guard lets through only opcodes that move
// the stack or hold a number of fixed size. All else is built here, and enters the
// machine through its one general hook: BINPERSID, which runs the pending step.
type guard struct {
	machine *machine
	survey
	rest    string
	out     []byte
	buffer  [16]byte
	pending step
	steps   int
	pushed  any      // what the pending step pushes, if that is all it does
	stored  []uint64 // the memo ids in use, 64 to a word
	puts    int64    // how many there are, which is how MEMOIZE numbers the next
}

// A step replaces the top of the machine's stack.
type step func(m *machine, top any) (any, error)

// runPending is gopickle's hook.
func (g *guard) runPending(top any) (any, error) {
	if g.pending == nil {
		return g.pushed, nil
	}
	return g.pending(g.machine, top)
}

// ReadByte is how gopickle fetches an opcode. It does not read ahead, so a
// pending step has run by the time the next instruction is rewritten.
func (g *guard) ReadByte() (byte, error) {
	for len(g.out) == 0 {
		in, rest, err := next(g.rest)
		if err != nil {
			return 0, err
		}
		if g.out = g.buffer[:0]; g.machine.err == nil {
			g.machine.fail(g.rewrite(in))
		}
		if g.machine.err != nil {
			return 0, g.machine.err
		}
		g.rest = rest
		// Under wasm nothing else interrupts this loop, so a collection
		// that had begun would free nothing until the whole pickle was read.
		if g.steps++; g.steps%(1<<14) == 0 {
			runtime.Gosched()
		}
	}
	b := g.out[0]
	g.out = g.out[1:]
	return b, nil
}

// Read serves operands, which are always in the buffer.
func (g *guard) Read(p []byte) (int, error) {
	if len(g.out) == 0 {
		return 0, io.ErrUnexpectedEOF
	}
	n := copy(p, g.out)
	g.out = g.out[n:]
	return n, nil
}

func (g *guard) rewrite(in instruction) error {
	m := g.machine
	if value, ok, err := m.literal(in); ok || err != nil {
		g.push(value)
		return err
	}
	switch in.opcode {
	case opFrame, opReadonlyBuffer:
	case opProto:
		if in.operand[0] > 5 {
			return errors.New("its protocol is newer than 5")
		}
	case opPut, opBinPut, opLongBinPut, opMemoize, opGet, opBinGet, opLongBinGet:
		return g.memo(in)
	case opDup:
		g.run(func(m *machine, top any) (any, error) { return m.share(top, 1) })
		g.out = append(g.out, opDup)
	case opStackGlobal:
		g.run((*machine).stackGlobal, opTuple2)
	case opList, opDict, opFrozenSet:
		g.run(func(m *machine, top any) (any, error) { return m.collect(in.opcode, top) }, opTuple)
	case opSetItems: // gopickle would index past an odd number of them.
		g.run((*machine).setItems, opTuple, opTuple2)
	case opInst:
		class := m.box(m.namedGlobal(in.operand))
		g.run(func(_ *machine, args any) (any, error) { return class.Call(*args.(*types.Tuple)...) }, opTuple)
	case opPersID:
		g.run(func(m *machine, _ any) (any, error) { return m.persistent(in.operand) }, opNone)
	case opBinPersID:
		g.run((*machine).persistent)
	default:
		g.out = append(append(g.out, in.opcode), in.operand...)
	}
	return nil
}

// memo keeps only the values that are fetched later. The others would be garbage that stays alive.
func (g *guard) memo(in instruction) (err error) {
	id := g.puts
	if in.opcode != opMemoize {
		if id, err = memoID(in); err != nil {
			return err
		}
	}
	entry := g.fetched[id]
	if in.opcode == opGet || in.opcode == opBinGet || in.opcode == opLongBinGet {
		if !entry.stored {
			return errors.New("it refers to an object that it never stored")
		}
		g.push(entry.value)
		return nil
	}
	if id > maxInstructions {
		return tree.TooLarge("its pickle scatters its memo too widely")
	}
	if missing := int(id/64) + 1 - len(g.stored); missing > 0 {
		g.stored = append(g.stored, make([]uint64, missing)...)
	}
	if bit := uint64(1) << (id % 64); g.stored[id/64]&bit == 0 {
		g.stored[id/64] |= bit
		g.puts++
	}
	if entry != nil {
		g.run(func(m *machine, top any) (any, error) {
			entry.value, entry.stored = top, true
			return m.share(top, entry.uses)
		})
	}
	return nil
}

// run has the machine take a step, after the opcodes that put its operand on top of the stack.
func (g *guard) run(s step, before ...byte) {
	g.out, g.pending = append(append(g.out, before...), opBinPersID), s
}

func (g *guard) push(value any) {
	g.out, g.pending, g.pushed = append(g.out, opNone, opBinPersID), nil, value
}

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
		value = m.namedGlobal(text)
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
