// Package lists has the operations on slices that the standard library lacks.
package lists

// Where returns the values to keep, in a new slice.
func Where[V any](values []V, keep func(V) bool) (kept []V) {
	for _, value := range values {
		if keep(value) {
			kept = append(kept, value)
		}
	}
	return kept
}

// GroupBy puts values with equal keys together, in order of first appearance.
func GroupBy[V any, K comparable](values []V, key func(V) K) (groups [][]V) {
	index := map[K]int{}
	for _, value := range values {
		k := key(value)
		i, ok := index[k]
		if !ok {
			i, groups = len(groups), append(groups, nil)
			index[k] = i
		}
		groups[i] = append(groups[i], value)
	}
	return groups
}
