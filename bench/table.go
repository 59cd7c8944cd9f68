//go:build linux

package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
)

// A result holds a row's samples by route.
type result struct {
	row     row
	samples map[string][]sample
}

// median returns the middle of each figure, or the greater of the middle two. Memory is the worst round's.
func (r result) median(route string) sample {
	samples := slices.Clone(r.samples[route])
	if len(samples) == 0 {
		return sample{}
	}
	middle := func(figure func(sample) time.Duration) time.Duration {
		slices.SortFunc(samples, func(a, b sample) int { return cmp.Compare(figure(a), figure(b)) })
		return figure(samples[len(samples)/2])
	}
	return sample{
		time:           middle(func(s sample) time.Duration { return s.time }),
		withoutImports: middle(func(s sample) time.Duration { return s.withoutImports }),
		onDisk:         middle(func(s sample) time.Duration { return s.onDisk }),
		loaded:         middle(func(s sample) time.Duration { return s.loaded }),
		memory:         slices.MaxFunc(samples, func(a, b sample) int { return cmp.Compare(a.memory, b.memory) }).memory,
	}
}

// table writes the times, those beside the release's if it ran, and the peaks of memory in Markdown.
func table(results []result) string {
	times := heading("Work", "Python with mmap", "Without imports", "Without mmap", "Page", "Page, on disk", "Command line")
	memory := heading("Peak memory", "Python with mmap", "Without mmap", "Page, added", "Command line")
	var targets []string
	for _, r := range results {
		mapped, plain, inPage, command := r.median(mappedPython), r.median(plainPython), r.median(page), r.median(commandLine)
		toPython := ratio(inPage.time, mapped.time, r.row.page)
		times = append(times, line(r.row.title, seconds(mapped.time), seconds(mapped.withoutImports), seconds(plain.time),
			toPython, ratio(inPage.onDisk, mapped.time, r.row.pageOnDisk), ratio(command.time, mapped.time, r.row.commandLine)))
		memory = append(memory, line(r.row.title, mebibytes(mapped.memory), mebibytes(plain.memory),
			capped(inPage.memory, cmp.Or(r.row.pageMemory, memoryGoal)), capped(command.memory, memoryGoal)))
		if released := r.median(releasedPage).time; released > 0 {
			targets = append(targets, line(r.row.title, toPython, seconds(released), ratio(inPage.time, released, r.row.pageToRelease)))
		}
	}
	tables := []string{strings.Join(times, ""), strings.Join(memory, "")}
	if len(targets) > 0 {
		top := heading("To “Verified” in the page", "Against Python with mmap", "Release "+releaseCommit, "Against that release")
		tables = slices.Insert(tables, 0, strings.Join(append(top, targets...), ""))
	}
	return strings.Join(tables, "\n")
}

func line(cells ...string) string { return "| " + strings.Join(cells, " | ") + " |\n" }

func heading(cells ...string) []string {
	return []string{line(cells...), line(slices.Repeat([]string{"---"}, len(cells))...)}
}

func ratio(ours, baseline time.Duration, goal float64) string {
	if ours == 0 {
		return ""
	}
	share := float64(ours) / float64(baseline)
	return fmt.Sprintf("%s, **%.2g×**%s", seconds(ours), share, goalNote(goal, share <= goal))
}

func goalNote(goal float64, met bool) string {
	switch {
	case goal == 0:
		return ""
	case met:
		return fmt.Sprintf(" (goal %g×)", goal)
	default:
		return fmt.Sprintf(" (misses %g×)", goal)
	}
}

func capped(bytes, limit int64) string {
	if bytes > limit {
		return fmt.Sprintf("%s (misses %s)", mebibytes(bytes), mebibytes(limit))
	}
	return mebibytes(bytes)
}

func seconds(d time.Duration) string {
	switch {
	case d == 0:
		return ""
	case d < time.Second:
		return fmt.Sprintf("%d ms", d.Round(time.Millisecond).Milliseconds())
	default:
		return fmt.Sprintf("%.2f s", d.Seconds())
	}
}

func mebibytes(bytes int64) string {
	if bytes == 0 {
		return ""
	}
	return fmt.Sprintf("%d MiB", bytes>>20)
}
