package tensor

// Originals returns for each tensor the index of the first that it is tied to, which may be its own.
func Originals(tensors []Named) []int {
	originals := make([]int, len(tensors))
	// Most tensors have a storage to themselves, and that is cheaper to look up than an identity.
	owners := make(map[Storage]int, len(tensors))
	sharers := map[any]int{}
	for i, t := range tensors {
		originals[i] = i
		if t.view != nil {
			owner, isShared := owners[t.view.storage]
			if !isShared {
				owners[t.view.storage] = i
				continue
			}
			sharers[tensors[owner].Identity()] = owner
		}
		identity := t.Identity()
		if first, isTied := sharers[identity]; isTied {
			originals[i] = first
		} else {
			sharers[identity] = i
		}
	}
	return originals
}
