package lora

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
	"depickle/core/internal/export"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// Average plans one PEFT adapter whose update is the mean of those of several, which are given oldest first. That
// is not the mean of their factors, so the factors are joined: A below A and B beside B, at the sum of the ranks.
func Average(ctx context.Context, sources []*checkpoint.Checkpoint, options option.Options) (Result, error) {
	options.Strength = nil
	return run(options, func(j *job) error {
		if j.To != "" || j.DType != "" {
			return diag.Errorf("bad-option", "Merge that into the base, with those options (depickle lora merge).",
				"the mean of adapters is a PEFT adapter in float32, which takes no other format or dtype")
		}
		var all []*selection
		var taken [][]entry
		var names []string
		var size int64
		for _, c := range sources {
			a, tensors, err := j.openToAverage(ctx, c)
			if err != nil || j.isFaulty() {
				j.Report.Summary = c.Name + " cannot be averaged, so nothing is written."
				return about(c.Name, err)
			}
			all, taken, names, size = append(all, a), append(taken, tensors), append(names, c.Name), size+c.Size()
		}
		parts, err := pairUp(all, taken)
		if err != nil {
			return err
		}
		last := len(all) - 1
		mean, params := *all[last], make([]model.Param, len(taken[last]))
		mean.config, mean.modules = mean.config.WithOneAlpha(), nil
		joined := map[*tensor.Tensor]*tensor.Tensor{}
		for i, m := range all[last].modules {
			sum := joinModules(all, i, *mean.config.DefaultAlpha())
			mean.modules, joined[m.A], joined[m.B] = append(mean.modules, sum), sum.A, sum.B
		}
		for i, e := range taken[last] {
			if params[i].Source = joined[e.Tensor]; !e.Key.Part.IsLoRA() {
				params[i] = model.MeanOf(e.Name, parts[e.Key.InFile()], names)
			}
		}
		j.show(&mean)
		j.Report.Summary = fmt.Sprintf("The mean of %s is one of rank %d.", human.Count(len(all), "adapter"), mean.modules[0].Rank)
		text := "The factors are joined, so that the update is exactly the mean of the updates. Tensors that were trained whole are averaged."
		return j.planPEFT(export.Recipe{
			Title: "The mean of the adapters, as a PEFT adapter", SourceBytes: size, Checks: []export.WrittenCheck{checkMean(all, taken[last])},
			Changes: []model.Change{model.NewChange(model.Changed, "the adapter", text, named(taken[last]))},
		}, &mean, taken[last], params)
	})
}

func (j *job) openToAverage(ctx context.Context, c *checkpoint.Checkpoint) (*selection, []entry, error) {
	a, err := j.openAdapter(ctx, c, j.Select)
	if err != nil {
		return nil, nil, err
	}
	taken, err := j.tensorsForPEFT(a)
	if err = cmp.Or(err, a.mergeable()); err != nil {
		return nil, nil, err
	}
	if err := j.examine(ctx, a, taken, failOnAny); err != nil || j.isFaulty() {
		return nil, nil, err
	}
	const code, fix = "lora-average", "Merge each adapter into its base, and average the merged models."
	switch irregular := a.modulesWith(func(m *module) bool { return m.DoRA || m.hasBias() || m.bare }); {
	case a.needsAlpha():
		err = a.askForAlpha()
	case len(irregular) > 0:
		err = diag.Errorf(code, fix, "the mean of updates with DoRA, lora_bias or target_parameters is no adapter of that kind: %s", irregular)
	case a.config.AltersBase() != "":
		err = diag.Errorf(code, fix, "PEFT could not repeat the initialisation %q at another rank", a.config.AltersBase())
	}
	return a, taken, err
}

// pairUp lists the versions of each tensor by its name in PEFT's files, and refuses by name what does not pair.
func pairUp(all []*selection, taken [][]entry) (map[string][]*tensor.Tensor, error) {
	parts := map[string][]*tensor.Tensor{}
	for i, tensors := range taken {
		for _, e := range tensors {
			if name := e.Key.InFile(); len(parts[name]) <= i {
				parts[name] = append(parts[name], e.Tensor)
			}
		}
	}
	var unpaired nameList
	for name, versions := range parts {
		differs := func(t *tensor.Tensor) bool { return !slices.Equal(t.Shape(), versions[0].Shape()) }
		if len(versions) != len(all) || !adapter.Parse(name).Part.IsLoRA() && slices.ContainsFunc(versions, differs) {
			unpaired = append(unpaired, name)
		}
	}
	if slices.Sort(unpaired); len(unpaired) == 0 {
		for i, m := range all[0].modules {
			if slices.ContainsFunc(all, func(a *selection) bool { return !slices.Equal(a.modules[i].weightShape(), m.weightShape()) }) {
				unpaired = append(unpaired, m.Name)
			}
		}
	}
	if len(unpaired) > 0 {
		return nil, diag.Errorf("lora-average", "Give adapters of one run.", "these are missing from some of the adapters, or differ in shape: %s", unpaired)
	}
	return parts, nil
}

// joinModules joins the module at one index of each adapter. In one run the scales agree, and no value changes.
func joinModules(all []*selection, index int, alpha float64) *module {
	sum := new(*all[len(all)-1].modules[index])
	sum.Rank, sum.rsLoRA, sum.Alpha, sum.alphaUncertain, sum.Norm = 0, false, &alpha, false, nil
	for _, a := range all {
		sum.Rank += a.modules[index].Rank
	}
	sum.deriveScale(1)
	var as, bs []*tensor.Tensor
	for _, a := range all {
		m := a.modules[index]
		as, bs = append(as, m.A.Cast(tensor.F32)), append(bs, times(m.B.Cast(tensor.F32), float32(*m.Scale / *sum.Scale / float64(len(all)))))
	}
	sum.A, sum.B = tensor.Concat(0, as...), tensor.Concat(1, bs...)
	return sum
}

func times(t *tensor.Tensor, factor float32) *tensor.Tensor {
	if factor == 1 {
		return t
	}
	return t.Map(tensor.F32, 1, func(context.Context) (tensor.MapFunc, error) {
		return func(dst, src []byte, _ int64) error {
			for i := 0; i < len(src); i += 4 {
				binary.LittleEndian.PutUint32(dst[i:], math.Float32bits(factor*math.Float32frombits(binary.LittleEndian.Uint32(src[i:]))))
			}
			return nil
		}, nil
	})
}

// checkMean holds the written factors, at the written config's scale, against the adapters' own.
func checkMean(all []*selection, taken []entry) export.WrittenCheck {
	return func(ctx context.Context, written *export.Written) (model.Check, error) {
		config, err := writtenConfig(written)
		if err != nil {
			return model.Check{}, err
		}
		stored := map[*tensor.Tensor]*tensor.Tensor{}
		for _, e := range taken {
			stored[e.Tensor] = written.Tensors[e.Key.InFile()]
		}
		for i, m := range all[len(all)-1].modules {
			var updates []adapter.Update
			for _, a := range all {
				updates = append(updates, a.modules[i].update())
			}
			mean := adapter.Update{A: stored[m.A], B: stored[m.B], Scale: config.Alphas(m.owner)[0] / config.Ranks(m.owner)[0]}
			if err := mean.CheckIsMean(ctx, updates); err != nil {
				return model.Check{}, about(m.Name, err)
			}
		}
		return model.Check{
			Title:  "The update is the mean",
			Detail: "In every module, the written update times a random vector equals the mean of the adapters' updates times that vector.",
		}, nil
	}
}
