//go:build linux

package main

import (
	"strings"
	"testing"
	"time"
)

func TestTablesGiveMediansWorstMemoryAndMisses(t *testing.T) {
	const s = time.Second
	type times = [figures]time.Duration
	results := []result{{
		row: row{title: "Job", peers: []route{bareLoop, mappedPython}, goals: []goal{{page, bareLoop, done, 0.5}, {page, bareLoop, onDisk, 1}}},
		samples: map[route][]sample{
			bareLoop: {{times: times{90 * s, 91 * s}}, {times: times{4 * s, 8 * s}}, {times: times{3 * s, 7 * s}}},
			page:     {{times{3 * s, 6 * s}, 20 << 20}, {times{s, 2 * s}, 101 << 20}, {times: times{5 * s, 9 * s}}},
		},
	}, {
		row:     row{title: "Model", tokens: 100, goals: []goal{{page, wllama, loaded, 3}}},
		samples: map[route][]sample{page: {{times: times{done: 5 * s, loaded: 2 * s}}}, wllama: {{times: times{loaded: 5 * s}}}},
	}}
	got := goalTable(results) + routeTable(results)
	for _, want := range []string{
		"| Job | page, 3.00 s | bare loop, 4.00 s | **0.75** | At most 0.5: missed |\n",
		"| Job, on disk | page, 6.00 s | bare loop, 8.00 s | **0.75** | At most 1 |\n",
		"| Model | page, 50.0 tokens/s | wllama, 20.0 tokens/s | **2.50** | At least 3: missed |\n",
		"| Job | page | 3.00 s | 6.00 s |  |  | 101 MiB |\n|  | bare loop | 4.00 s | 8.00 s |  |  | 0 MiB |\n| Model |",
	} {
		if !strings.Contains(got, want) {
			t.Errorf("the tables lack %q:\n%s", want, got)
		}
	}
}
