package state

import (
	"slices"
	"strconv"

	"depickle/app/internal/browser"
)

// An output that has not been downloaded goes only when the user says so. Until then it is on
// screen, either as the visible job's result or under [State.Waiting].

// Taken reports whether the user has every file of the output.
func (o *Outcome) Taken() bool {
	return o.Folder != "" || !slices.ContainsFunc(o.Outputs, func(f browser.Output) bool { return !o.downloaded[f.Name] })
}

// Waiting lists the outputs that the user did not download on their own screen, but for the one that is there now.
func (s *State) Waiting() []*Outcome {
	onScreen := s.outcome()
	return slices.DeleteFunc(slices.Clone(s.kept), func(o *Outcome) bool { return o.Taken() && !o.fromList || o == onScreen })
}

func (s *State) hasUntaken() bool {
	return slices.ContainsFunc(s.kept, func(o *Outcome) bool { return !o.Taken() })
}

func (s *State) keptByID(id string) *Outcome {
	return find(s.kept, func(o *Outcome) bool { return strconv.Itoa(o.ID) == id })
}

func (s *State) discard(unwanted func(*Outcome) bool) {
	s.kept = slices.DeleteFunc(s.kept, func(o *Outcome) bool {
		if !unwanted(o) {
			return false
		}
		s.inUse = append(s.inUse, o)
		return true
	})
}

// revise goes back to the options of the output on screen.
func (s *State) revise() {
	if o := s.Verified(); o != nil {
		o.setAside = true
		s.discard(func(other *Outcome) bool { return other == o && o.Taken() })
	}
}

// downloadKept leaves the output in the list, since the browser may hold some of its files back.
func (s *State) downloadKept(id string) {
	if o := s.keptByID(id); o != nil {
		o.fromList = true
		s.download(o, "")
	}
}

// download hands over the file of this name, or all if it is empty.
func (s *State) download(o *Outcome, name string) {
	if o == nil || o.Folder != "" {
		return
	}
	var wanted []browser.Output
	for _, output := range o.Outputs {
		if name == "" || name == output.Name {
			wanted, o.downloaded[output.Name] = append(wanted, output), true
		}
	}
	s.host.Download(wanted...)
}
