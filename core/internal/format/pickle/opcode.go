package pickle

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"depickle/core/internal/tree"
	"depickle/internal/human"
)

// The opcodes, named as in Python's pickletools.
const (
	opMark, opStop, opPop, opPopMark, opDup     = '(', '.', '0', '1', '2'
	opProto, opFrame                            = 0x80, 0x95
	opNone, opTrue, opFalse                     = 'N', 0x88, 0x89
	opInt, opBinInt, opBinInt1, opBinInt2       = 'I', 'J', 'K', 'M'
	opLong, opLong1, opLong4                    = 'L', 0x8a, 0x8b
	opFloat, opBinFloat                         = 'F', 'G'
	opString, opBinString, opShortBinString     = 'S', 'T', 'U'
	opUnicode, opBinUnicode                     = 'V', 'X'
	opShortBinUnicode, opBinUnicode8            = 0x8c, 0x8d
	opBinBytes, opShortBinBytes                 = 'B', 'C'
	opBinBytes8, opByteArray8, opReadonlyBuffer = 0x8e, 0x96, 0x98
	opEmptyTuple, opTuple                       = ')', 't'
	opTuple1, opTuple2, opTuple3                = 0x85, 0x86, 0x87
	opEmptyList, opList, opAppend, opAppends    = ']', 'l', 'a', 'e'
	opEmptyDict, opDict, opSetItem, opSetItems  = '}', 'd', 's', 'u'
	opEmptySet, opAddItems, opFrozenSet         = 0x8f, 0x90, 0x91
	opGet, opBinGet, opLongBinGet               = 'g', 'h', 'j'
	opPut, opBinPut, opLongBinPut, opMemoize    = 'p', 'q', 'r', 0x94
	opGlobal, opStackGlobal, opInst, opObj      = 'c', 0x93, 'i', 'o'
	opExt1, opExt2, opExt4                      = 0x82, 0x83, 0x84
	opReduce, opBuild, opNewObj, opNewObjEx     = 'R', 'b', 0x81, 0x92
	opPersID, opBinPersID                       = 'P', 'Q'
)

// An operand says what follows an opcode: that many bytes, or one of these.
type operand int8

const (
	line     operand = -1
	twoLines operand = -2
	counted  operand = 16 // plus the size of the count that comes first
)

// A rule gives an opcode's operand, and its cost: roughly the memory that it
// leaves allocated, in units of a small object. The zero rule is no opcode.
type rule struct {
	valid   bool
	operand operand
	cost    int
}

var rules = func() (rules [256]rule) {
	add := func(operand operand, cost int, opcodes ...byte) {
		for _, opcode := range opcodes {
			rules[opcode] = rule{valid: true, operand: operand, cost: cost}
		}
	}
	add(0, 0, opStop, opPop, opPopMark, opMemoize, opReadonlyBuffer, opAppend, opAppends, opSetItem, opSetItems, opAddItems, opBuild)
	add(0, 1, opNone, opTrue, opFalse, opDup, opMark, opBinPersID, opStackGlobal)
	add(0, 3, opEmptyTuple, opTuple, opTuple1, opTuple2, opTuple3)
	add(0, 3, opReduce, opNewObj, opNewObjEx, opObj)
	add(0, 10, opEmptyList, opList, opEmptyDict, opDict, opEmptySet, opFrozenSet)
	add(1, 0, opProto, opBinPut)
	add(4, 0, opLongBinPut)
	add(8, 0, opFrame)
	add(1, 1, opBinInt1, opBinGet, opExt1)
	add(2, 1, opBinInt2, opExt2)
	add(4, 1, opBinInt, opLongBinGet, opExt4)
	add(8, 1, opBinFloat)
	add(line, 0, opPut)
	add(line, 1, opInt, opLong, opFloat, opString, opUnicode, opGet, opPersID)
	add(twoLines, 4, opGlobal, opInst)
	add(counted+1, 1, opLong1, opShortBinString, opShortBinUnicode, opShortBinBytes)
	add(counted+4, 1, opLong4, opBinString, opBinUnicode, opBinBytes)
	add(counted+8, 1, opBinUnicode8, opBinBytes8, opByteArray8)
	return rules
}()

// An instruction is an opcode and the bytes of its operand, without count or final newline.
type instruction struct {
	opcode  byte
	operand string
}

var (
	errShort     = errors.New("the pickle ends too early")
	errBadOpcode = errors.New("this is no opcode")
)

// next splits off the first instruction. It compares every declared length with
// the bytes that are left, and allocates nothing.
func next(data string) (in instruction, rest string, err error) {
	if data == "" {
		return in, "", errShort
	}
	in.opcode, rest = data[0], data[1:]
	var size uint64
	var skip int
	switch rule := rules[in.opcode]; {
	case !rule.valid:
		return in, "", errBadOpcode
	case rule.operand < 0:
		end := -1
		for range -rule.operand {
			newline := strings.IndexByte(rest[end+1:], '\n')
			if newline < 0 {
				return in, "", errShort
			}
			end += 1 + newline
		}
		size, skip = uint64(end), 1
	case rule.operand > counted:
		width := int(rule.operand - counted)
		if len(rest) < width {
			return in, "", errShort
		}
		size, rest = littleEndian(rest[:width]), rest[width:]
	default:
		size = uint64(rule.operand)
	}
	if size > uint64(len(rest)) {
		return in, "", errShort
	}
	in.operand = rest[:size]
	return in, rest[int(size)+skip:], nil
}

func littleEndian(data string) (value uint64) {
	for i := len(data) - 1; i >= 0; i-- {
		value = value<<8 | uint64(data[i])
	}
	return value
}

// Limits on one pickle. docs/formats.md lists them.
const (
	// MaxSize bounds the pickle, which is read whole. Tensor data lies outside it.
	MaxSize = 256 << 20

	maxCost         = 12_000_000 // a tensor costs about 43
	maxInstructions = 3 * maxCost
	maxValues       = 6_000_000 // numbers and references, which cost more once they are in a list; a tensor has about 16
	maxOpenMarks    = 10_000
	maxGlobals      = 50_000    // tracing makes a class of every module
	maxRepeats      = 2_000_000 // of tensors and containers, each of which is another path to list

	// What one record of a RecordDialect may take besides.
	recordCost, recordValues, recordInstructions = 45, 16, 30
)

// A survey is what the guard's first pass learns, without building anything.
type survey struct {
	length  int                  // of the sound instructions, which end with STOP unless there is an error
	fetched map[int64]*memoEntry // by id
	records int
}

// A memoEntry is a value that the pickle refers to again.
type memoEntry struct {
	uses   int
	stored bool
	value  any
}

// surveyPickle validates the instructions and holds them to the budget.
func surveyPickle(data string, dialect Dialect) (survey, error) {
	s := survey{fetched: map[int64]*memoEntry{}}
	records, hasRecords := dialect.(RecordDialect)
	var cost, marks, count, values int
	for rest := data; ; s.length = len(data) - len(rest) {
		in, after, err := next(rest)
		if err != nil {
			return s, err
		}
		rest, cost, count = after, cost+rules[in.opcode].cost, count+1
		if rules[in.opcode].cost == 1 && in.opcode != opMark {
			values++
		}
		switch in.opcode {
		case opStop:
			s.length = len(data) - len(rest)
			return s, nil
		case opMark:
			marks++
		case opPopMark, opTuple, opList, opDict, opFrozenSet, opAppends, opSetItems, opAddItems, opInst, opObj:
			marks = max(marks-1, 0)
		case opGet, opBinGet, opLongBinGet:
			id, err := memoID(in)
			if err != nil {
				return s, err
			}
			entry := s.fetched[id]
			if entry == nil {
				entry, cost = new(memoEntry), cost+2
				s.fetched[id] = entry
			}
			entry.uses++
		case opBuild:
			if !hasRecords {
				break
			}
			s.records++
			cost, values, count = cost-recordCost, values-recordValues, count-recordInstructions
			if s.records > records.MostRecords() {
				return survey{}, ErrTooManyRecords
			}
		}
		if marks > maxOpenMarks {
			return survey{}, tree.TooLarge("its pickle nests more than %s levels deep", human.Int(maxOpenMarks))
		}
		if cost > maxCost || values > maxValues || count > maxInstructions {
			return survey{}, tree.TooLarge("its pickle holds too many objects (more than 250,000 tensors' worth)")
		}
	}
}

func memoID(in instruction) (int64, error) {
	if rules[in.opcode].operand != line {
		return int64(littleEndian(in.operand)), nil
	}
	id, err := strconv.ParseUint(in.operand, 10, 32)
	if err != nil {
		return 0, fmt.Errorf("bad memo id: %w", errors.Unwrap(err))
	}
	return int64(id), nil
}

// skim notes the globals in instructions that were not run. Python accepts some
// of what is refused here, so a fault must not hide what comes after it.
func (l *Log) skim(data string) {
	var pushed []string // the strings that are known to be on top of the stack
	for range maxInstructions {
		in, rest, err := next(data)
		if err != nil || in.opcode == opStop || len(l.entries) > maxGlobals {
			return
		}
		switch data = rest; in.opcode {
		case opPut, opBinPut, opLongBinPut, opMemoize, opFrame:
			continue
		case opShortBinUnicode, opBinUnicode, opBinUnicode8, opUnicode:
			pushed = append(append(pushed[:0], pushed[max(len(pushed)-1, 0):]...), in.operand)
			continue
		case opGlobal, opInst:
			module, name, _ := strings.Cut(in.operand, "\n")
			l.mention(module, name)
		case opStackGlobal:
			if len(pushed) == 2 {
				l.mention(pushed[0], pushed[1])
			}
		}
		pushed = pushed[:0]
	}
}
