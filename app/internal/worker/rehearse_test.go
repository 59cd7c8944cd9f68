package worker

import (
	"path/filepath"
	"testing"

	"depickle/core/source"
	"depickle/internal/testing/fixture"
)

// A sample that no longer reached these jobs would make the page slower, and break nothing else.
func TestRehearsalReachesItsJobs(t *testing.T) {
	sample := fixture.Read(t, filepath.Join(fixture.Root(t), "web", "samples", "nanogpt-run", "ckpt.pt"))
	replies := Rehearse(t.Context(), source.Bytes("ckpt.pt", sample))
	if plan, health := replies[1].Report, replies[2].Report; plan.Plan == nil || health.Ghost == nil || len(health.Ghost.PerParam) == 0 {
		t.Errorf("the plan is %+v, and the health %+v", plan, health)
	}
}
