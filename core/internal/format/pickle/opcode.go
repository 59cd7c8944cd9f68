package pickle

import (
	"errors"
	"strings"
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
