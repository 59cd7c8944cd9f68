package worker

import (
	"context"
	"path"
	"slices"
	"strings"

	"depickle/core"
	"depickle/core/checkpoint"
	"depickle/core/convert"
	"depickle/internal/diag"
)

// contradicts tells, for each kind of config, whether the one that a checkpoint has after a drop is not its own.
var contradicts = map[string]func(ctx context.Context, before, after *checkpoint.Checkpoint) bool{
	"config.json":         contradictsModel,
	"adapter_config.json": contradictsAdapter,
}

// misfit names a dropped config that is not of the checkpoint c which it joined in this set, or is empty.
func (s *set) misfit(ctx context.Context, c *checkpoint.Checkpoint, drop *set) string {
	if c.Main == nil || c.Err() != nil || drop.parts() > 0 {
		return ""
	}
	at := slices.IndexFunc(s.checkpoints, func(after *checkpoint.Checkpoint) bool {
		return after.Main != nil && after.Main.Files[0].Name == c.Main.Files[0].Name
	})
	for _, m := range drop.members {
		name := path.Base(m.Name)
		if check := contradicts[name]; at >= 0 && check != nil && check(ctx, c, s.checkpoints[at]) {
			return name
		}
	}
	return ""
}

func contradictsModel(ctx context.Context, before, after *checkpoint.Checkpoint) bool {
	if core.IdentifyLoRA(before).Role == core.LoRARoleAdapter { // It is that of the base, which is yet to come.
		return true
	}
	now := core.PlanConvert(ctx, after, convert.Options{})
	if now.ErrorCode == "config-mismatch" || now.Fit != nil && len(now.Fit.Misshaped) > 0 {
		return true
	}
	// Names that are missing may be the fault of the weights. They tell against a config only if the last one had them right.
	old, _ := before.JSON("config.json")
	fresh, _ := after.JSON("config.json")
	if !old.Exists() || verdictOf(now) == diag.Fits {
		return false
	}
	isOtherKind := old.Get("model_type").String() != fresh.Get("model_type").String()
	isWorse := verdictOf(now) == diag.DoesNotFit && verdictOf(core.PlanConvert(ctx, before, convert.Options{})) != diag.DoesNotFit
	return isOtherKind || isWorse
}

func verdictOf(r *core.Report) (verdict diag.FitVerdict) {
	if r.Fit != nil {
		verdict = r.Fit.Verdict
	}
	return verdict
}

func contradictsAdapter(ctx context.Context, before, after *checkpoint.Checkpoint) bool {
	if core.IdentifyLoRA(before).Role == core.LoRARoleNone { // Other PEFT methods are known only by their config.
		return !strings.HasPrefix(before.Main.Name, "adapter")
	}
	r := core.PlanExtract(ctx, after, core.LoRAOptions{Names: core.LoRANamesPEFT})
	return slices.ContainsFunc(r.Findings, func(f diag.Diagnostic) bool {
		return f.Code == "lora-config-rank" || f.Code == "lora-config-variant" || f.Code == "lora-untargeted"
	})
}
