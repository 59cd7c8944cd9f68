package pickle

import (
	"errors"
	"fmt"
	"strconv"

	"depickle/core/internal/tree"
	"depickle/internal/human"
)

// Limits on one pickle. docs/formats.md lists them.
const (
	// MaxSize bounds the pickle, which is read whole. Tensor data lies outside it.
	MaxSize = 256 << 20

	maxCost         = 12_000_000 // a tensor costs about 43
	maxInstructions = 3 * maxCost
	maxOpenMarks    = 10_000
)

// A survey is what the guard's first pass learns, without building anything.
type survey struct {
	length  int            // of the sound instructions, which end with STOP unless there is an error
	fetched map[int64]bool // the memo ids that are ever read; storing the others would only keep garbage alive
}

// surveyPickle validates the instructions and holds them to the budget.
func surveyPickle(data string) (survey, error) {
	s := survey{fetched: map[int64]bool{}}
	var cost, marks, count int
	for rest := data; ; s.length = len(data) - len(rest) {
		in, after, err := next(rest)
		if err != nil {
			return s, err
		}
		rest, cost, count = after, cost+rules[in.opcode].cost, count+1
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
			if !s.fetched[id] {
				s.fetched[id], cost = true, cost+2
			}
		}
		if marks > maxOpenMarks {
			return survey{}, tree.TooLarge("its pickle nests more than %s levels deep", human.Int(maxOpenMarks))
		}
		if cost > maxCost || count > maxInstructions {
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
