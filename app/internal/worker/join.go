package worker

import (
	"context"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"depickle/core"
	"depickle/core/checkpoint"
	"depickle/core/convert"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/option"
)

// A drop joins an open checkpoint unasked only if that provably lacks it. Any other drop
// opens by itself, and if it could belong to the checkpoint all the same, the page asks.

// loose is the folder of files that were given by themselves.
const loose = "."

// A need is something that a checkpoint can lack, and one kind of file supplies.
type need struct {
	suppliedBy func(source.File) bool
	of         func(*checkpoint.Checkpoint) bool
}

var needs = []need{
	{named(`^config\.json$`), isModel},
	{named(`^(params|meta_\d+)\.json$|^model_config\.yaml$`), func(c *checkpoint.Checkpoint) bool { return isModel(c) && !has(c, "config.json") }},
	{named(`^adapter_config\.json$`), holdsAdapter},
	{func(f source.File) bool { return checkpoint.IsVocabulary(f) || isCharacterTable(f) }, isModel},
	{named(`^tokenizer_config\.json$`), isModel},
	{named(`^merges\.txt$`), func(c *checkpoint.Checkpoint) bool { return has(c, "vocab.json") && !has(c, "tokenizer.json") }},
	{named(`optim|^training_state\.`), wasTrained},
	{named(`^scheduler\.`), wasTrained},
	{named(`^scaler\.`), wasTrained},
	{named(`^(rng_state|random_states)`), wasTrained},
	{named(`^trainer_state\.json$`), wasTrained},
	{named(`^training_args\.`), wasTrained},
}

var isCharacterTable = named(`^meta.*\.pkl$`)

func named(pattern string) func(source.File) bool {
	name := regexp.MustCompile(pattern)
	return func(f source.File) bool { return name.MatchString(path.Base(f.Name)) }
}

func has(c *checkpoint.Checkpoint, name string) bool { _, ok := c.File(name); return ok }

func isModel(c *checkpoint.Checkpoint) bool { return core.IdentifyLoRA(c).Role != core.LoRARoleAdapter }

// holdsAdapter includes the other methods of PEFT, which are known only by their config.
func holdsAdapter(c *checkpoint.Checkpoint) bool {
	return core.IdentifyLoRA(c).Role != core.LoRARoleNone || strings.HasPrefix(c.Main.Name, "adapter")
}

func wasTrained(c *checkpoint.Checkpoint) bool {
	return !isModel(c) || core.ResumeApplies(c) || slices.ContainsFunc(c.AllFiles(), named(`_model_states\.pt$`))
}

func hasOptimizer(c *checkpoint.Checkpoint) bool {
	return slices.Contains(c.Roles(), checkpoint.RoleOptimizer)
}

// lacks reports whether the other's files supply something that c needs, and nothing that it has already.
// Without weights it cannot tell what it needs.
func lacks(c, other *checkpoint.Checkpoint, offered []source.File) bool {
	own, lacking := c.AllFiles(), c.Main == nil
	for _, n := range needs {
		if !slices.ContainsFunc(offered, n.suppliedBy) {
			continue
		}
		if slices.ContainsFunc(own, n.suppliedBy) {
			return false
		}
		lacking = lacking || n.of(c)
	}
	twoOptimizers := hasOptimizer(c) && hasOptimizer(other)
	return lacking && !twoOptimizers
}

// completedBy returns the set with the drop in it if its checkpoint c lacks that, and otherwise nil.
func (s *set) completedBy(ctx context.Context, c *checkpoint.Checkpoint, drop *set) *set {
	placed, moved := drop.placedBeside(c)
	dropped, members, replaced := drop.at(0), s.members, false
	if !moved && c.Main != nil && !isIncomplete(c) {
		return nil
	}
	for _, m := range placed {
		at := slices.IndexFunc(members, func(other member) bool {
			return other.Name == m.Name || !isIncomplete(c) && other.Name == withoutCopyNumber(m.Name)
		})
		switch {
		case at < 0:
		case isBrokenFile(c, m.Name) && len(members) > 1:
			members, replaced = slices.Delete(slices.Clone(members), at, at+1), true
		case isIncomplete(c) && isIncomplete(dropped): // Ranks that came from a folder each may share a name.
			m.Name = fmt.Sprintf("%s (%d)%s", strings.TrimSuffix(m.Name, path.Ext(m.Name)), m.id, path.Ext(m.Name))
		default:
			return nil
		}
		members = append(slices.Clip(members), m)
	}
	whole := newSet(ctx, members)
	repeatsRank := func(c *checkpoint.Checkpoint) bool { return hasFault(c, "repeated-rank") }
	piecesMet := (moved || isIncomplete(c)) && whole.parts() < s.parts()+drop.parts()
	if replaced || piecesMet && !whole.any(repeatsRank) {
		return whole
	}
	if len(whole.saved) >= len(s.saved)+len(drop.saved) || !s.mayGrow() || !drop.mayGrow() {
		return nil
	}
	isLacking := dropped.Main == nil && lacks(c, dropped, drop.files()) || c.Main == nil && lacks(dropped, c, s.files())
	contradicted := func(c *checkpoint.Checkpoint) bool { return isContradicted(ctx, c) }
	if !isLacking || whole.any(contradicted) && !s.any(contradicted) && !drop.any(contradicted) {
		return nil
	}
	return whole
}

// isContradicted reports weights whose config does not describe them.
func isContradicted(ctx context.Context, c *checkpoint.Checkpoint) bool {
	switch {
	case c.Main == nil || c.Err() != nil:
	case isModel(c) && has(c, "config.json"):
		r := core.PlanConvert(ctx, c, convert.Options{})
		return r.ErrorCode == "config-mismatch" || r.Fit != nil && r.Fit.Verdict == diag.DoesNotFit
	case has(c, "adapter_config.json"):
		r := core.PlanExtract(ctx, c, option.Options{Names: "peft"})
		return slices.ContainsFunc(r.Findings, func(f diag.Diagnostic) bool {
			return f.Code == "lora-config-rank" || f.Code == "lora-config-variant" || f.Code == "lora-untargeted"
		})
	}
	return false
}

// mayJoin reports whether to ask about a drop that c does not provably lack: one of the two is no whole checkpoint.
func (s *set) mayJoin(c *checkpoint.Checkpoint, drop *set) bool {
	_, moved := drop.placedBeside(c)
	dropped := drop.at(0)
	return moved && s.mayGrow() && drop.mayGrow() && len(drop.saved) == 1 && (c.Main == nil || dropped.Main == nil || isIncomplete(dropped))
}

// Browsers number a second download of a file.
var copyNumber = regexp.MustCompile(` ?\(\d+\)(\.\w+)$`)

func withoutCopyNumber(name string) string { return copyNumber.ReplaceAllString(name, "$1") }

// overlaidWith returns the set with the drop in it, at the user's word. A file takes the place of its
// namesake, and a tokenizer that of the one before.
func (s *set) overlaidWith(ctx context.Context, c *checkpoint.Checkpoint, drop *set) *set {
	placed, _ := drop.placedBeside(c)
	members := slices.Clone(s.members)
	for i := range placed {
		m := &placed[i]
		m.Name = withoutCopyNumber(m.Name)
		members = slices.DeleteFunc(members, func(old member) bool {
			areVocabularies := checkpoint.IsVocabulary(m.File) && checkpoint.IsVocabulary(old.File)
			return old.Name == m.Name || areVocabularies && path.Dir(old.Name) == path.Dir(m.Name)
		})
	}
	return newSet(ctx, append(members, placed...))
}

// placedBeside moves loose files, or a folder that holds no tensors, into the folder of c.
func (s *set) placedBeside(c *checkpoint.Checkpoint) (placed []member, moved bool) {
	neighbours, from := c.AllFiles(), path.Dir(s.members[0].Name)
	elsewhere := func(m member) bool { return path.Dir(m.Name) != from }
	if len(neighbours) == 0 || slices.ContainsFunc(s.members, elsewhere) || from != loose && s.parts() > 0 {
		return slices.Clone(s.members), false
	}
	for _, m := range s.members {
		m.Name = path.Join(path.Dir(neighbours[0].Name), path.Base(m.Name))
		placed = append(placed, m)
	}
	return placed, true
}

var isText = named(`(?i)\.(json|txt|jinja|ya?ml|py)$`)

func isCompanion(f source.File) bool {
	return isText(f) || slices.ContainsFunc(needs, func(n need) bool { return n.suppliedBy(f) })
}

// mayGrow is false for a file that is wrong or broken. Among sound ones, its error would go unseen.
func (s *set) mayGrow() bool {
	c := s.at(0)
	if c.Main != nil || isIncomplete(c) || diag.CodeOf(c.Err()) == "tokenizer-file" {
		return true
	}
	isBroken := func(p *checkpoint.Part) bool { return p.Err != nil }
	return !slices.ContainsFunc(c.Parts, isBroken) && (hasOptimizer(c) || slices.ContainsFunc(s.files(), isCompanion))
}

func (s *set) any(test func(*checkpoint.Checkpoint) bool) bool {
	for i := range s.saved {
		if test(s.at(i)) {
			return true
		}
	}
	return false
}

func (s *set) parts() int {
	seen := map[string]bool{}
	for i := range s.saved {
		for _, p := range s.at(i).Parts {
			seen[p.Files[0].Name+"/"+p.Name] = true
		}
	}
	return len(seen)
}

func isBrokenFile(c *checkpoint.Checkpoint, name string) bool {
	return slices.ContainsFunc(c.Parts, func(p *checkpoint.Part) bool {
		return p.Err != nil && !isIncomplete(c) && slices.ContainsFunc(p.Files, func(f source.File) bool { return f.Name == name })
	})
}

// isIncomplete reports a set of shards or ranks that waits for more of its files.
func isIncomplete(c *checkpoint.Checkpoint) bool {
	return hasFault(c, "missing-shard", "missing-rank", "missing-metadata")
}

func hasFault(c *checkpoint.Checkpoint, codes ...string) bool {
	return slices.Contains(codes, diag.CodeOf(c.Err())) || slices.ContainsFunc(c.Findings(), func(f diag.Diagnostic) bool {
		return f.Severity == diag.Error && slices.Contains(codes, f.Code)
	})
}
