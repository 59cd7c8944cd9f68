//go:build linux

package main

import (
	"strings"
	"testing"
	"time"
)

func TestTableGivesMedianTimesWorstMemoryAndMisses(t *testing.T) {
	const s = time.Second
	got := table([]result{{
		row: row{title: "Job", page: 0.5, pageToRelease: 0.6, commandLine: 0.25},
		samples: map[string][]sample{
			releasedPage: {{time: 6 * s}},
			mappedPython: {{time: 90 * s, withoutImports: s}, {time: 4 * s, withoutImports: 3 * s}, {time: 3 * s, withoutImports: 2 * s}},
			page:         {{time: 3 * s, memory: 20 << 20}, {time: s, memory: 101 << 20}, {time: 5 * s}},
			commandLine:  {{time: s / 2, memory: 100 << 20}},
		},
	}})
	for _, want := range []string{
		"| Job | 4.00 s | 2.00 s |  | 3.00 s, **0.75×** (misses 0.5×) |  | 500 ms, **0.12×** (goal 0.25×) |\n",
		"| Job |  |  | 101 MiB (misses 100 MiB) | 100 MiB |\n",
		"| Job | 3.00 s, **0.75×** (misses 0.5×) | 6.00 s | 3.00 s, **0.5×** (goal 0.6×) |\n",
	} {
		if !strings.Contains(got, want) {
			t.Errorf("the table lacks %q:\n%s", want, got)
		}
	}
}

func TestForwardTableComparesSpeeds(t *testing.T) {
	const s = time.Second
	got := forwardTable([]result{{
		row: row{title: "Job", job: "score", tokens: 100, page: 0.4, commandLine: 0.6},
		samples: map[string][]sample{
			plainPython: {{time: 9 * s, withoutImports: 2 * s, loaded: s}},
			oneThread:   {{loaded: 2 * s}},
			page:        {{time: 20 * s, loaded: 10 * s, memory: 513 << 20}},
			commandLine: {{time: s, memory: 100 << 20}},
		},
	}})
	const rates = "| Job | 100.0 | 50.0 | 100.0, **2×** (goal 0.6×) | 50.0 | 10.0, **0.2×** (misses 0.4×) |\n"
	if !strings.Contains(got, rates) || !strings.Contains(got, "| Job |  | 513 MiB (misses 512 MiB) | 100 MiB |\n") {
		t.Errorf("got\n%s", got)
	}
}
