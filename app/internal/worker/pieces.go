package worker

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/source"
	"depickle/internal/checksums"
	"depickle/internal/diag"
)

// withPieces returns the set with more of its checkpoint's pieces in it: ranks that come
// one by one under any names, and files that it has already. It returns nil for other drops.
func (s *set) withPieces(ctx context.Context, c *checkpoint.Checkpoint, drop *set) *set {
	var pieces []source.File
	for _, p := range c.Parts {
		if len(p.Files) > 1 || isIncomplete(c) {
			pieces = append(pieces, p.Files...)
		}
	}
	lacksRanks := hasFault(c, "missing-rank") && !slices.ContainsFunc(drop.checkpoints, isWhole)
	isFewer := len(drop.members) < len(pieces)
	if len(pieces) == 0 || !lacksRanks && !isFewer {
		return nil
	}
	members := slices.Clone(s.members)
	placed, _ := drop.placedBeside(c)
	var copies, others int
	for _, m := range placed {
		// Such a copy is read against the same checksums, so it is as good as the first and may be sounder.
		twin := slices.IndexFunc(pieces, func(piece source.File) bool { return piece.Size == m.Size && checksums.Same(piece, m, m.Size) })
		if twin >= 0 {
			m.Name = pieces[twin].Name
			copies++
		} else if !textName.MatchString(m.Name) {
			others++
		}
		members = withMember(members, m, twin >= 0 || textName.MatchString(m.Name) || isBrokenFile(c, m.Name))
	}
	if others == 0 && copies > 0 {
		return newSet(ctx, members)
	}
	if !lacksRanks {
		return nil
	}
	whole := newSet(ctx, members)
	clashes := slices.ContainsFunc(whole.checkpoints, func(c *checkpoint.Checkpoint) bool { return hasFault(c, "repeated-rank") })
	if clashes || whole.parts() >= s.parts()+drop.parts() {
		return nil
	}
	return whole
}

// withMember adds a file. If its name is taken, it replaces that file or else gets a number.
func withMember(members []member, m member, replaces bool) []member {
	extension := path.Ext(m.Name)
	stem := strings.TrimSuffix(m.Name, extension)
	for n := 2; ; n++ {
		switch at := slices.IndexFunc(members, func(other member) bool { return other.Name == m.Name }); {
		case at < 0:
			return append(members, m)
		case replaces:
			members[at] = m
			return members
		}
		m.Name = fmt.Sprintf("%s (%d)%s", stem, n, extension)
	}
}

// isIncomplete reports a set of shards or ranks that waits for more of its files.
func isIncomplete(c *checkpoint.Checkpoint) bool {
	return hasFault(c, "missing-shard", "missing-rank", "missing-metadata")
}

func isWhole(c *checkpoint.Checkpoint) bool { return !isIncomplete(c) }

func hasFault(c *checkpoint.Checkpoint, codes ...string) bool {
	return slices.Contains(codes, diag.CodeOf(c.Err())) || slices.ContainsFunc(c.Findings(), func(f diag.Diagnostic) bool {
		return f.Severity == diag.Error && slices.Contains(codes, f.Code)
	})
}
