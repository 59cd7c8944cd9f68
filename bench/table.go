//go:build linux

package main

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// A result holds a row's samples by route.
type result struct {
	row     row
	samples map[route][]sample
}

// median returns the middle of each figure, or the greater of the middle two. Memory is the worst round's.
func (r result) median(of route) (middle sample) {
	for f := range figures {
		var times []time.Duration
		for _, s := range r.samples[of] {
			times, middle.memory = append(times, s.times[f]), max(middle.memory, s.memory)
		}
		if slices.Sort(times); len(times) > 0 {
			middle.times[f] = times[len(times)/2]
		}
	}
	return middle
}

// goalTable writes each goal with its ratio, in Markdown.
func goalTable(results []result) string {
	var table strings.Builder
	table.WriteString(heading("Work", "Ours", "Against", "Ratio", "Goal"))
	for _, r := range results {
		for _, g := range r.row.goals {
			ours, peer := r.median(g.ours).times[g.figure], r.median(g.peer).times[g.figure]
			if peer == 0 {
				continue
			}
			title, ratio := r.row.title, float64(ours)/float64(peer)
			if g.figure == onDisk {
				title += ", on disk"
			}
			verdict, met := fmt.Sprintf("At most %g", g.limit), ratio <= g.limit
			if r.row.tokens > 0 {
				ratio = 1 / ratio
				verdict, met = fmt.Sprintf("At least %g", g.limit), ratio >= g.limit
			}
			if !met {
				verdict += ": missed"
			}
			table.WriteString(line(title, string(g.ours)+", "+r.row.spell(ours), string(g.peer)+", "+r.row.spell(peer), fmt.Sprintf("**%.2f**", ratio), verdict))
		}
	}
	return table.String()
}

// routeTable writes every figure of every route.
func routeTable(results []result) string {
	table := heading("Work", "Route", "Done", "On disk", "After imports", "Loaded", "Memory")
	for _, r := range results {
		title := r.row.title
		for _, route := range slices.Concat([]route{page, commandLine}, r.row.peers) {
			if s := r.median(route); s.times[done] > 0 {
				cells := []string{title, string(route)}
				for _, time := range s.times {
					cells = append(cells, r.row.spell(time))
				}
				table, title = table+line(append(cells, mebibytes(s.memory))...), ""
			}
		}
	}
	return table
}

func line(cells ...string) string { return "| " + strings.Join(cells, " | ") + " |\n" }

func heading(cells ...string) string {
	return line(cells...) + line(slices.Repeat([]string{"---"}, len(cells))...)
}

// spell gives a time, or for a row that runs a model the rate.
func (r row) spell(d time.Duration) string {
	if r.tokens > 0 && d > 0 {
		return fmt.Sprintf("%.1f tokens/s", float64(r.tokens)/d.Seconds())
	}
	return seconds(d)
}

func seconds(d time.Duration) string {
	if d == 0 {
		return ""
	}
	return fmt.Sprintf("%.2f s", d.Seconds())
}

func mebibytes(bytes int64) string { return fmt.Sprintf("%d MiB", bytes>>20) }
