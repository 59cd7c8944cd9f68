package browsertests

import (
	"testing"

	"depickle/internal/fixture"
)

func TestDropReachesTheWorker(t *testing.T) {
	p := open(t)
	p.drop(fixture.Path(t, "formats/bin-shards/model"))
	p.waitState("ready")
}
