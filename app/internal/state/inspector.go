package state

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"depickle/app/internal/browser"
	"depickle/app/internal/worker"
	"depickle/core"
)

// The tensor table holds only the rows in and around its viewport. style.css has the same heights.
const (
	RowHeight   = 32
	visibleRows = 12
	spareRows   = 24 // above and below
)

const branchesPerPage = 100

// Inspector is what the user has done on the inspect screen.
type Inspector struct {
	Scanning bool // every tensor is to be read
	Table    Table
	Tree     map[Place]*Node
	Picked   *Picked

	seekCalls bool // the keyboard goes to the calls once they are there
}

// Picked is the tensor whose values are shown.
type Picked struct {
	Index int
	Path  string
	Form  string // dtype and shape
	Note  string // a tie or a fault
}

// Table is the tensor table.
type Table struct {
	worker.Order
	Window *worker.Rows // nil until the worker has answered
	Cursor int          // the place of the row that the arrow keys are at

	top   int // the first visible row
	shown worker.RowsQuery
}

// A Place is a path of child indices in the object tree, such as "/2/0". The root's is empty.
type Place string

// Child returns the place of a node's child.
func (p Place) Child(index int) Place { return p + Place("/"+strconv.Itoa(index)) }

func (p Place) indices() (indices []int) {
	for _, step := range strings.Split(string(p), "/")[1:] {
		index, _ := strconv.Atoi(step)
		indices = append(indices, index)
	}
	return indices
}

// A Node is an open node of the object tree, with the children that have been fetched.
type Node struct {
	worker.Branches
	wantsMore bool
}

// rewind forgets the scroll position, which goes with the table's element.
func (t *Table) rewind() { t.top, t.Cursor = 0, 0 }

// Preview returns the values of the picked tensor, or why they cannot be read. Both may be absent.
func (s *State) Preview() (*core.Preview, string) {
	if s.Picked == nil {
		return nil, ""
	}
	known := cmp.Or(s.answerTo(s.previewQuery()), &Result{})
	return known.Preview, cmp.Or(known.Report, &core.Report{}).Error
}

// Scanned reports whether the visible inspection has read every tensor.
func (s *State) Scanned() bool { return s.inspection().Scan }

func (s *State) inspection() Result { return s.results[slot{worker.Inspect, s.Current.Ref}] }

func (s *State) previewQuery() worker.Query {
	return worker.Query{Job: worker.Preview, Of: s.Current.Ref, Tensor: s.Picked.Index}
}

func (s *State) inspect(a browser.Action) {
	switch t, place := &s.Table, Place(a.Arg); Action(a.Name) {
	case Scan:
		s.dismiss()
		s.Scanning = true
	case Search:
		t.Search = a.Value
		s.scrollTable(0)
	case Sort:
		t.sortBy(worker.Column(a.Arg))
		s.scrollTable(0)
	case Scroll:
		t.top = int(a.ScrollTop) / RowHeight
	case MoveCursor:
		s.moveCursor(a.Key)
	case PickRow:
		t.Cursor, _ = strconv.Atoi(a.Arg)
		s.pickRow()
	case PickLeaf:
		s.pickLeaf(place)
	case Toggle:
		if s.Tree[place] != nil {
			delete(s.Tree, place)
		} else if s.Tree != nil {
			s.Tree[place] = &Node{wantsMore: true}
		}
	case ShowMore:
		if node := s.Tree[place]; node != nil {
			node.wantsMore = true
		}
	default:
	}
}

// sortBy goes from one direction to the other, and then back to the file's order.
func (t *Table) sortBy(column worker.Column) {
	first := column == worker.BySize || column == worker.ByNote // The largest and the faulty matter most.
	switch {
	case t.Column != column:
		t.Column, t.Descending = column, first
	case t.Descending == first:
		t.Descending = !first
	default:
		t.Column, t.Descending = "", false
	}
}

func (s *State) scrollTable(top int) {
	s.Table.top, s.Table.Cursor = top, min(max(s.Table.Cursor, top), top+visibleRows-1)
	s.afterRender = append(s.afterRender, func() { s.host.ScrollTo("#"+TableID, float64(top*RowHeight)) })
}

func (s *State) moveCursor(key string) {
	t := &s.Table
	if t.Window == nil {
		return
	}
	if key == "Enter" {
		s.pickRow()
		return
	}
	all := t.Window.Matching
	steps := map[string]int{"ArrowUp": -1, "ArrowDown": 1, "PageUp": -visibleRows, "PageDown": visibleRows, "Home": -all, "End": all}
	t.Cursor = max(min(t.Cursor+steps[key], all-1), 0)
	s.scrollTable(max(min(t.top, t.Cursor), t.Cursor-visibleRows+1))
}

func (s *State) pickRow() {
	if w := s.Table.Window; w != nil && s.Table.Cursor >= w.Offset && s.Table.Cursor < w.Offset+len(w.Rows) {
		row := w.Rows[s.Table.Cursor-w.Offset]
		s.pick(Picked{row.Index, row.Path, row.DType.Torch() + " " + row.Shape.String(), row.Note()})
	}
}

func (s *State) pickLeaf(place Place) {
	parent := s.Tree[place[:max(strings.LastIndex(string(place), "/"), 0)]]
	if indices := place.indices(); parent != nil && len(indices) > 0 && indices[len(indices)-1] < len(parent.List) {
		leaf := parent.List[indices[len(indices)-1]]
		s.pick(Picked{Index: leaf.Tensor, Path: leaf.Path, Form: leaf.Value})
		s.focus("#" + DetailID)
	}
}

func (s *State) pick(tensor Picked) {
	s.dismiss()
	s.Picked = &tensor
	s.afterRender = append(s.afterRender, func() { s.host.Reveal("#" + DetailID) })
}

// lookUp asks for the rows or branches that the inspect screen lacks. One request
// at a time keeps fast scrolling and typing from piling up work.
func (s *State) lookUp() {
	if s.Job != worker.Inspect || s.Report(worker.Inspect) == nil || s.link.lookup != nil {
		return
	}
	if s.Tree == nil {
		s.Tree = map[Place]*Node{"": {wantsMore: true}}
	}
	if s.seekCalls {
		s.seekCalls = false
		s.focus("#" + CallsID)
	}
	if request, ok := s.nextLookup(); ok {
		s.remindWorker()
		s.link.lookup = new(s.send(request, nil, nil))
	}
}

func (s *State) nextLookup() (worker.Request, bool) {
	const step = spareRows / 2
	rows := worker.RowsQuery{
		Of: s.Current.Ref, Order: s.Table.Order, Scanned: s.Scanned(),
		Offset: max(s.Table.top-spareRows, 0) / step * step, Limit: visibleRows + 2*spareRows + step,
	}
	if rows != s.Table.shown {
		request := worker.Request{Rows: &rows}
		if last := s.link.rows; last.Of != rows.Of || last.Scanned != rows.Scanned {
			request.Faults = s.inspection().Faults
		}
		s.link.rows = rows
		return request, true
	}
	for place, node := range s.Tree {
		if node.wantsMore {
			return worker.Request{Browse: &worker.BrowseQuery{Of: s.Current.Ref, Path: place.indices(), Offset: len(node.List), Limit: branchesPerPage}}, true
		}
	}
	return worker.Request{}, false
}

func (s *State) lookedUp(reply worker.Reply) {
	request := s.link.lookup
	s.link.lookup = nil
	if request.Rows != nil && request.Rows.Of == s.Current.Ref {
		s.Table.Window, s.Table.shown = reply.Rows, *request.Rows
	}
	for place, node := range s.Tree {
		if q := request.Browse; q != nil && q.Of == s.Current.Ref && q.Offset == len(node.List) && slices.Equal(q.Path, place.indices()) {
			node.List, node.Total, node.wantsMore = append(node.List, reply.Branches.List...), reply.Branches.Total, false
		}
	}
}
