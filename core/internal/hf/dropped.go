package hf

// UnusedHeads names the tensors that the class drops at no loss, such as a value head.
func (r *FitResult) UnusedHeads() []string {
	if r.match == nil {
		return nil
	}
	return r.match.unused
}
