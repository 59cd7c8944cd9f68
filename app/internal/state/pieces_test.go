package state_test

import (
	"path"
	"slices"
	"strings"
	"testing"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core/source"
	"depickle/internal/testing/fixture"
)

func (s *session) dropFiles(files ...source.File) {
	s.event(s.dropping(files...))
	s.settle()
}

func TestACopyOfAPieceTakesItsPlace(t *testing.T) {
	for name, piece := range map[string]string{
		"meshes/parallel": "parallel_rank_1.pt", "meshes/parallel-dcp": "__1_0.distcp", "formats/bin-shards": "-00002-of",
	} {
		s := newSession(t)
		files := fixture.Files(t, fixture.Load(t, name).Paths()...)
		at := slices.IndexFunc(files, func(f source.File) bool { return strings.Contains(f.Name, piece) })
		sound := make([]byte, files[at].Size)
		if err := files[at].Fill(sound, 0); err != nil {
			t.Fatal(err)
		}
		files[at] = source.Bytes(files[at].Name, fixture.FlipStoredBit(t, sound))
		s.dropFiles(files...)
		s.do(state.Write, "")
		s.expect(state.PhaseFailed, worker.Convert)
		s.dropFiles(source.Bytes(path.Base(files[at].Name), sound))
		if len(s.Entries()) != 1 {
			t.Fatalf("%s: %d checkpoints are open", name, len(s.Entries()))
		}
		s.write(name)
	}
}

func TestARankOfAnotherRunReplacesNothing(t *testing.T) {
	for _, ranks := range []int{4, 3} {
		s := newSession(t)
		s.dropFiles(fixture.Files(t, fixture.Load(t, "meshes/parallel").Paths()...)[:ranks]...)
		other := fixture.Files(t, fixture.Load(t, "meshes/parallel-uneven").Paths()...)[1]
		other.Name = "parallel_rank_1.pt"
		s.dropFiles(other)
		s.expectOpen("parallel_rank_*.pt", "parallel_rank_1.pt")
	}
}
