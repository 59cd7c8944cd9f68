package worker

import (
	"runtime/debug"
	"testing"

	"depickle/core/source"
	"depickle/internal/testing/fixture"
)

// BenchmarkOpenAndInspect is the worker's share of BenchmarkOpen in browsertests, for a profile.
func BenchmarkOpenAndInspect(b *testing.B) {
	defer debug.SetGCPercent(debug.SetGCPercent(25)) // as the page has it
	files := []source.File{source.Bytes("model.pt", fixture.ManyTensors(b, 100_000))}
	of, replies := Ref{Set: 1}, make(chan Reply, 100)
	b.ReportAllocs()
	for b.Loop() {
		w := New(func(body []byte) {
			if reply, _ := DecodeReply(body); reply.Progress == nil {
				replies <- reply
			}
		})
		var last Reply
		for _, r := range []Request{
			{Open: &Open{Set: 1, Files: []int{0}}},
			{Query: &Query{Job: Convert, Of: of}},
			{Query: &Query{Job: Inspect, Of: of}},
			{Rows: &RowsQuery{Of: of}},
		} {
			r.Keep = []int{1}
			w.Handle(r.Encode(), files, nil)
			last = <-replies
		}
		if last.Rows == nil {
			b.Fatal("no rows")
		}
	}
}
