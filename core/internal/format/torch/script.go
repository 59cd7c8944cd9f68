package torch

import (
	"context"
	"regexp"
	"strings"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// readScript reads a TorchScript archive. Its code is only searched for the names of weights.
func readScript(ctx context.Context, a *archive, d *dialect, log *pickle.Log) (result File, err error) {
	result.Format = "TorchScript"
	if d.scripted, err = scriptedClasses(ctx, a); err != nil {
		return result, err
	}
	constants, err := a.load(ctx, "constants", d, log)
	if err != nil {
		return result, err
	}
	if result.Root, err = a.load(ctx, "data", d, log); err != nil {
		return result, err
	}
	if tree.IsModule(result.Root) && constants.Len() > 0 {
		tree.Unwrap(result.Root).PutItem(tree.Item{Key: tree.Of("CONSTANTS"), Value: constants, Unsaved: true})
	}
	result.Findings = []diag.Diagnostic{{
		Severity: diag.Warning, Code: "torchscript", Basis: diag.NotChecked,
		Message: "This TorchScript archive holds code for " + human.Count(len(d.scripted), "module") + ", which torch.jit.load would compile. That code was not examined.",
		Fix:     "Its weights can be exported without it.",
	}}
	return result, nil
}

var (
	moduleClass = regexp.MustCompile(`(?m)^class (\w+)\(Module\):\n\s*__parameters__ = \[(.*)\]\n(?:\s*__buffers__ = \[(.*)\])?`)
	quoted      = regexp.MustCompile(`"([^"]*)"`)
)

// scriptedClasses returns the names of each module class's parameters and buffers.
func scriptedClasses(ctx context.Context, a *archive) (map[string]map[string]bool, error) {
	classes := map[string]map[string]bool{}
	var total int
	for key, entry := range a.entries {
		if !strings.HasPrefix(key, "code/") || !strings.HasSuffix(key, ".py") {
			continue
		}
		code, err := a.text(ctx, key)
		if err != nil {
			return nil, err
		}
		if total += len(code); total > pickle.MaxSize/4 {
			return nil, tree.TooLarge("its TorchScript code is larger than %d MiB", pickle.MaxSize/4>>20)
		}
		_, file, _ := strings.Cut("/"+entry.name, "/code/__torch__")
		module := "__torch__" + strings.ReplaceAll(strings.TrimSuffix(file, ".py"), "/", ".")
		for _, class := range moduleClass.FindAllStringSubmatch(code, -1) {
			saved := map[string]bool{}
			for _, name := range quoted.FindAllStringSubmatch(class[2]+class[3], -1) {
				saved[name[1]] = true
			}
			classes[module+"."+class[1]] = saved
		}
	}
	return classes, nil
}
