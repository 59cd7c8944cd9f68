package pickle

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"depickle/core/internal/tree"
	"depickle/internal/human"
)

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
