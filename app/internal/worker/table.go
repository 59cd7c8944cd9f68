package worker

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"unicode"

	"depickle/core"
	"depickle/internal/wording"
)

// A Column is what the tensor table is sorted by. The zero value keeps the file's order.
type Column string

// The columns.
const (
	ByName  Column = "name"
	ByDType Column = "dtype"
	ByShape Column = "shape"
	BySize  Column = "size"
	ByNote  Column = "note"
)

// An Order selects and sorts the rows of the tensor table.
type Order struct {
	Search     string // words: each is part of the name, a dtype, part of a [shape], "tied", "fault" or one such as "nan"
	Column     Column
	Descending bool
}

// A RowsQuery asks for a window on the tensor table.
type RowsQuery struct {
	Of Ref
	Order
	Offset, Limit int
	Scanned       bool // the rows then tell of NaN and Inf
}

// Rows is a window on the tensor table.
type Rows struct {
	Offset, Matching int
	Rows             []Row
}

// A Row is one tensor.
type Row struct {
	Index int // in the file's order
	core.TensorInfo
}

// Note is what is special about the tensor: a problem, or a tie.
func (r Row) Note() string { return cmp.Or(r.Problem, wording.Tie(r.TensorInfo)) }

type table struct {
	of      Ref
	scanned bool
	tensors []core.TensorInfo
	order   Order
	rows    []int // into tensors
}

// faultsOf returns the rows that only a scan can tell. The page keeps them, since it outlives its workers.
func faultsOf(q Query, r *core.Report) (faults []Row) {
	for i, t := range r.Tensors {
		if q.Scan && t.Problem != "" {
			faults = append(faults, Row{i, t})
		}
	}
	return faults
}

func (w *Worker) newTable(q RowsQuery, faults []Row) table {
	known := w.recall(Inspect)
	if known.query.Of != q.Of || known.query.Scan && !q.Scanned {
		known.report = run(context.Background(), Query{Job: Inspect, Of: q.Of}, inputs{of: w.checkpoint(q.Of)})
	}
	tensors := known.report.Tensors
	if len(faults) > 0 {
		tensors = slices.Clone(tensors)
	}
	for _, fault := range faults {
		if fault.Index < len(tensors) { // The file may have changed since.
			tensors[fault.Index] = fault.TensorInfo
		}
	}
	return table{q.Of, q.Scanned, tensors, q.Order, arrange(tensors, q.Order)}
}

func (w *Worker) rows(q RowsQuery, faults []Row) *Rows {
	if w.table.of != q.Of || w.table.scanned != q.Scanned {
		w.table = w.newTable(q, faults)
	}
	tensors := w.table.tensors
	if w.table.order != q.Order {
		w.table.order, w.table.rows = q.Order, arrange(tensors, q.Order)
	}
	window := &Rows{Offset: min(q.Offset, len(w.table.rows)), Matching: len(w.table.rows)}
	for _, i := range w.table.rows[window.Offset:min(window.Offset+q.Limit, window.Matching)] {
		window.Rows = append(window.Rows, Row{i, tensors[i]})
	}
	return window
}

func arrange(tensors []core.TensorInfo, order Order) (rows []int) {
	words := strings.Fields(strings.ToLower(order.Search))
	for i := range tensors {
		if !slices.ContainsFunc(words, func(word string) bool { return !matches(&tensors[i], word) }) {
			rows = append(rows, i)
		}
	}
	if order.Column == "" {
		return rows
	}
	slices.SortFunc(rows, func(i, j int) int {
		difference := order.Column.compare(&tensors[i], &tensors[j])
		if order.Descending {
			difference = -difference
		}
		return cmp.Or(difference, i-j)
	})
	return rows
}

func matches(t *core.TensorInfo, word string) bool {
	// A bare number means a layer far more often than a dimension.
	isShape := strings.ContainsAny(word, "[],")
	return strings.Contains(strings.ToLower(t.Path), word) || isShape && strings.Contains(t.Shape.String(), word) ||
		strings.EqualFold(string(t.DType), word) || t.DType.Torch() == word || matchesNote(t, word)
}

func matchesNote(t *core.TensorInfo, word string) bool {
	switch word {
	case "tied":
		return t.TiedTo != ""
	case "fault", "faults":
		return t.Fault != ""
	}
	startsWord := func(part string) bool { return strings.HasPrefix(part, word) }
	// A number is left to mean a layer, and not a count of NaN.
	return unicode.IsLetter(rune(word[0])) && slices.ContainsFunc(strings.Fields(strings.ToLower(t.Fault)), startsWord)
}

func (c Column) compare(a, b *core.TensorInfo) int {
	switch c {
	case ByDType:
		return cmp.Compare(a.DType, b.DType)
	case ByShape:
		return cmp.Or(cmp.Compare(len(a.Shape), len(b.Shape)), slices.Compare(a.Shape, b.Shape))
	case BySize:
		return cmp.Compare(a.Bytes, b.Bytes)
	case ByNote:
		return cmp.Or(cmp.Compare(a.Problem, b.Problem), cmp.Compare(a.TiedTo, b.TiedTo))
	default:
		return compareNames(a.Path, b.Path)
	}
}

// compareNames puts layer 2 before layer 10.
func compareNames(a, b string) int {
	same := 0
	for same < min(len(a), len(b)) && a[same] == b[same] {
		same++
	}
	digits := func(name string) (n int) {
		for same+n < len(name) && name[same+n] >= '0' && name[same+n] <= '9' {
			n++
		}
		return n
	}
	return cmp.Or(cmp.Compare(digits(a), digits(b)), cmp.Compare(a[same:], b[same:]))
}

// A BrowseQuery asks for some children of one node of the object tree.
type BrowseQuery struct {
	Of            Ref
	Path          []int // of child indices
	Offset, Limit int
}

// Branches are some of a node's children.
type Branches struct {
	List  []core.Branch
	Total int
}
