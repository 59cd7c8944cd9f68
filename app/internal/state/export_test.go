package state

import "depickle/app/internal/worker"

// JobsWithOptions lists the job of every row, with repeats.
func JobsWithOptions() (all []worker.Job) {
	for _, o := range options {
		all = append(all, o.Jobs...)
	}
	return all
}
