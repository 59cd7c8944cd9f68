package lora

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

// A target is a tensor that the adapter changes.
type target struct {
	*slot
	dtype    tensor.DType   // in which it is written unless another is asked for
	before   *tensor.Tensor // what the updates are added to
	updates  []adapter.Update
	measured measurement
}

// A measurement is what merging did to a target, once that has been verified.
type measurement struct {
	adapter.Effect
	DType uint8 // from 1, in mergedTypes
}

var mergedTypes = []tensor.DType{tensor.F32, tensor.F16, tensor.BF16}

func newTarget(s *slot, dtype tensor.DType) (*target, error) {
	t := &target{slot: s, dtype: cmp.Or(dtype, s.base.DType()), before: s.start(), updates: s.experts}
	switch isFloat := t.before.DType().IsFloat(); {
	case t.before.Err() != nil:
		return nil, about(s.Name, t.before.Err())
	case isFloat != s.base.DType().IsFloat():
		return nil, diag.Errorf("lora-quantized", fixQuantized,
			"%s is %s in the adapter and %s in the base, so one of them is quantized", s.Name, t.before.DType(), s.base.DType())
	case !isFloat && (s.module != nil || s.tokens != nil):
		return nil, diag.Errorf("lora-quantized", fixQuantized, "the base is quantized: %s is %s", s.Name, s.base.DType().Torch())
	case s.tokens != nil:
		t.before = s.tokens.into(t.before)
	}
	if s.module != nil && s.experts == nil {
		u := s.module.update()
		if u.Transposed = u.Transposed || s.isConv1D; s.isBias { // B's bias is an update of rank 1 to a weight of one row.
			bias := s.module.parts[adapter.BiasB]
			u.A, u.B = bias.Reinterpret(bias.DType(), tensor.Shape{1, bias.Elements()}), tensor.FromBytes(tensor.BF16, tensor.Shape{1, 1}, []byte{0x80, 0x3F})
		}
		t.updates = []adapter.Update{u}
	}
	return t, nil
}

// param returns the target as a parameter. A replacement is a plain copy, unless it has to take the base's dtype.
func (t *target) param(keepsBaseDType bool) model.Param {
	p := model.Param{Name: t.Name, Source: t.before}
	if t.updates != nil || t.tokens != nil || keepsBaseDType && t.before.DType() != t.dtype {
		p.Compute = t.compute
	}
	if len(t.updates) == 1 && len(t.before.Shape()) == 2 {
		p.Update = &t.updates[0]
	}
	return p
}

// compute returns the tensor as it is written, with the check of that and of each step that led to it.
func (t *target) compute(dtype tensor.DType) (*tensor.Tensor, model.Verify) {
	values, verify := t.sum(cmp.Or(dtype, t.dtype))
	return values, func(ctx context.Context, stored *tensor.Tensor) error {
		err := verify(ctx, stored)
		if err == nil && t.tokens != nil {
			err = t.tokens.check(ctx, t.before, t.start())
		}
		if err == nil && t.replacement == nil && (t.Transform != nil || t.Compute != nil) {
			base, verifyBase := t.As("")
			err = verifyBase(tensor.WithoutProgress(ctx), base)
		}
		return err
	}
}

func (t *target) sum(dtype tensor.DType) (*tensor.Tensor, model.Verify) {
	switch {
	case t.updates == nil:
		return model.Param{Source: cast(t.before, dtype)}.As("")
	case dtype == tensor.F64:
		narrow, verify := t.sum(tensor.F32)
		return cast(narrow, dtype), func(ctx context.Context, stored *tensor.Tensor) error {
			// Nothing may hide in the bits that float32 lacks.
			if exact, err := stored.Equal(tensor.WithoutProgress(ctx), cast(stored.Cast(tensor.F32), dtype)); !exact {
				return cmp.Or(err, model.ErrDiffers)
			}
			return verify(ctx, stored.Cast(tensor.F32))
		}
	}
	w := adapter.Add(t.before, dtype, t.updates...)
	return w.Tensor, func(ctx context.Context, stored *tensor.Tensor) error {
		err := w.Verify(ctx, stored)
		t.measured = measurement{w.Effect(), uint8(1 + slices.Index(mergedTypes, dtype))}
		return err
	}
}

// cast is [tensor.Tensor.Cast] for floats only, with float64 as a further choice, for models that are stored so.
func cast(t *tensor.Tensor, dtype tensor.DType) *tensor.Tensor {
	switch {
	case t.DType() == dtype || !t.DType().IsFloat():
		return t
	case dtype != tensor.F64:
		return t.Cast(dtype)
	}
	return t.Map(tensor.F64, 1, func(context.Context) (tensor.MapFunc, error) {
		var values []float64
		return func(dst, src []byte, _ int64) error {
			values = slices.Grow(values[:0], len(dst)/8)[:len(dst)/8]
			t.DType().Decode(values, src)
			_, err := binary.Encode(dst, binary.LittleEndian, values)
			return err
		}, nil
	})
}

// mostRoundingError is how large the error of rounding may be beside the update. On real fine-tunes a merge keeps
// over 99% of the adapter's gain in loss up to here, and less than 98% from about 55% on: see bench/rounding.py.
const mostRoundingError = 1.0 / 3

// keepSmallUpdate chooses float32 for an update of which the base's dtype would lose much, unless the user has chosen.
func (j *job) keepSmallUpdate(ctx context.Context, merged *model.Model, targets []*target) error {
	narrow := lists.Where(targets, func(t *target) bool {
		return t.dtype.IsFloat() && t.dtype.Bits() == 16 && !t.isNew && slices.Equal(t.before.Shape(), t.base.Shape())
	})
	if j.DType != "" || j.Quantize != "" || len(narrow) == 0 {
		return nil
	}
	lost, err := estimateRounding(tensor.WithoutProgress(ctx), narrow)
	if err != nil || lost <= mostRoundingError {
		return err
	}
	var before, after int64
	for _, t := range merged.Tensors() {
		before, after = before+t.Size(), after+cast(t.Tensor, tensor.F32).Size()
	}
	j.DType = string(tensor.F32)
	why := fmt.Sprintf("The update is too small for %s: the rounding error would be about %s of it. So the model is written in float32, and takes %s instead of %s.",
		narrow[0].dtype.Torch(), percent(lost), human.Bytes(after), human.Bytes(before))
	merged.Changes = slices.Insert(merged.Changes, 0, model.Change{Kind: model.Changed, Subject: "the dtype", Text: why})
	merged.Note(diag.Infof("lora-float32", "Load it in float32 too. For the smaller file all the same, choose its dtype (--dtype).", "%s", why).
		Ask(option.DType, strings.ToLower(string(narrow[0].dtype))))
	return nil
}

// estimateRounding returns the error of rounding over the change, from the first elements of some targets.
// Tensors that were trained whole count too, but their larger changes do not hide the loss of the low-rank update.
func estimateRounding(ctx context.Context, targets []*target) (float64, error) {
	const mostTargets, mostElements = 48, 1 << 14
	chosen := rand.New(rand.NewPCG(0, 0)).Perm(len(targets))[:min(len(targets), mostTargets)]
	slices.Sort(chosen)
	var lowRank, all adapter.Effect
	for _, i := range chosen {
		t := targets[i]
		count := min(t.base.Elements(), mostElements)
		exact, _ := t.sum(tensor.F32)
		start, err := exact.Head(ctx, 4*count)
		if err != nil {
			return 0, about(t.Name, err)
		}
		exact = tensor.FromBytes(tensor.F32, tensor.Shape{count}, start)
		var values [3][]float64
		for n, version := range []*tensor.Tensor{t.base, exact, exact.Cast(t.dtype)} {
			if start, err = version.Head(ctx, version.DType().Bytes(count)); err != nil {
				return 0, about(t.Name, err)
			}
			values[n] = make([]float64, count)
			version.DType().Decode(values[n], start)
		}
		var own adapter.Effect
		for n, base := range values[0] {
			if diag.Number(base + values[2][n]).Finite() {
				own.Count(values[2][n], base, values[1][n]-base)
			}
		}
		share := float64(t.base.Elements()) / float64(max(count, 1))
		own.Update, own.Error = share*own.Update, share*own.Error
		if all.Add(own); t.updates != nil {
			lowRank.Add(own)
		}
	}
	return max(lowRank.RoundingError(), all.RoundingError()), nil
}

// describeMerge is the last step of verification. Every target has passed
// its own check by then, and what they measured goes into the report.
func (j *job) describeMerge(a *selection, targets []*target) (check model.Check) {
	var total adapter.Effect
	checked, narrowest, baseSquares := 0, tensor.F32, map[*module]float64{}
	for _, t := range targets {
		if t.measured.DType == 0 {
			continue
		}
		effect, dtype := t.measured.Effect, mergedTypes[t.measured.DType-1]
		total.Add(effect)
		if checked++; dtype.Bits() < narrowest.Bits() {
			narrowest = dtype
		}
		if !t.isBias && t.module.Norm != nil {
			baseSquares[t.module] += effect.Base
			t.module.Relative = finite(*t.module.Norm / math.Sqrt(baseSquares[t.module]))
		}
	}
	if checked == 0 { // A model that only runs writes none of them.
		return check
	}
	j.show(a)
	j.Report.Rounding = describeRounding(total, narrowest)
	if lost := j.Report.Rounding.Error; lost > mostRoundingError && narrowest != tensor.F32 {
		check.Findings = append(check.Findings, diag.Warnf("lora-rounding", "Merge to float32 (--dtype f32) to keep it, or keep the adapter separate.",
			"Much of the update is too small for %s: the rounding error is %s of it.", narrowest.Torch(), percent(lost)).Ask(option.DType, "f32"))
	}
	check.Title, check.Detail = "Each target changed by its update", human.Count(checked, "target")+
		" checked without the merge kernel: every row of the update against B·(A·x) for a random x in float64, and every element against"+
		" base + update to half a unit in the last place. What was read back has the checksum of those values."
	return check
}

func describeRounding(e adapter.Effect, dtype tensor.DType) *Rounding {
	r := &Rounding{Elements: e.Moved, Unchanged: e.Unchanged, Error: e.RoundingError(), Summary: "The update is zero, so the targets equal the base."}
	if e.Moved > 0 && e.Update > 0 {
		r.Summary = fmt.Sprintf("The update is %s of the weights. Rounding to %s left %s of their elements unchanged, and its error is %s of the update.",
			percent(math.Sqrt(e.Update/e.Base)), dtype.Torch(), percent(float64(e.Unchanged)/float64(e.Moved)), percent(r.Error))
	}
	return r
}

func percent(fraction float64) string {
	switch value := 100 * fraction; {
	case value > 0 && value < 0.001:
		return "under 0.001%"
	case value >= 99:
		return fmt.Sprintf("%.1f%%", value)
	default:
		return fmt.Sprintf("%.2g%%", value)
	}
}

// The ways in which a layer stores its weight, as option.Layout spells them.
const (
	layoutLinear = "linear" // out × in, as torch.nn.Linear
	layoutConv1D = "conv1d" // in × out, as GPT-2's Conv1D: PEFT's fan_in_fan_out
)

func namesConv1D(s *slot) bool {
	module, _ := splitLeaf(s.Name)
	return hf.NamesConv1D(module)
}

func (am *adaptedModel) biasOf(s *slot) *slot {
	module, _ := splitLeaf(s.Name)
	return am.byName[join(module, "bias")]
}

// mayBeConv1D relies on every Conv1D having a bias.
func (am *adaptedModel) mayBeConv1D(s *slot) bool { return namesConv1D(s) || am.biasOf(s) != nil }

// evident returns the layout of a matrix that is not square, if the factors, a
// bias or the name show which side is the output.
func (am *adaptedModel) evident(s *slot) string {
	module, leaf := splitLeaf(s.Name)
	shape := s.start().Shape()
	if len(shape) != 2 || shape[0] == shape[1] || leaf != "weight" || s.module != nil && s.module.Kind != kindLinear {
		return ""
	}
	var outputs int64
	switch {
	case s.module != nil:
		outputs = s.module.B.Shape()[0]
	case am.biasOf(s) != nil:
		outputs = am.biasOf(s).start().Elements()
	case hf.NamesFusedAttention(module):
		outputs = slices.Max(shape)
	}
	return map[int64]string{shape[0]: layoutLinear, shape[1]: layoutConv1D}[outputs]
}

// layouts returns a function that gives the layout of a linear layer's weight, or "" if that is in doubt.
//
// PEFT goes by the layer's class and overrides fan_in_fan_out. The class is in no file, so for a
// square weight it is inferred from the model's other matrices, and the option is only a last witness.
func (am *adaptedModel) layouts(fanInFanOut bool) func(*slot) string {
	named, others := map[string]bool{}, map[string]bool{} // with and without the name of a Conv1D
	for _, s := range am.slots {
		if layout := am.evident(s); layout != "" && namesConv1D(s) {
			named[layout] = true
		} else if layout != "" {
			others[layout] = true
		}
	}
	builtIn := am.Config.ModelType() != "" && !am.Config.HasOwnCode()
	return func(s *slot) string {
		switch {
		case am.evident(s) != "":
			return am.evident(s)
		case namesConv1D(s) && len(named) == 1 && named[layoutConv1D]:
			return layoutConv1D
		case namesConv1D(s) && len(named) == 2:
			return ""
		case namesConv1D(s) && len(named) == 1, am.biasOf(s) == nil:
			return layoutLinear
		case !others[layoutConv1D] && (!fanInFanOut || named[layoutConv1D] || builtIn && !namesConv1D(s)):
			return layoutLinear
		case !others[layoutLinear] && fanInFanOut:
			return layoutConv1D
		}
		return ""
	}
}

// findConv1D marks the weights of updated linear layers that are stored in × out.
func (j *job) findConv1D(am *adaptedModel, fanInFanOut bool) error {
	layoutOf := am.layouts(fanInFanOut)
	for _, s := range lists.Where(am.slots, func(s *slot) bool { return s.module != nil && s.module.Kind == kindLinear && !s.isBias }) {
		layout := layoutOf(s)
		if shape := s.start().Shape(); j.Layout != "" && shape[0] == shape[1] {
			layout = j.Layout
		}
		if s.isConv1D = layout == layoutConv1D; layout == "" {
			j.Report.NeedsLayout = true
			err := diag.Errorf("lora-layout", "Say which the square layers are (--layout linear or --layout conv1d).",
				"%s is square, and the files do not show whether it is an nn.Linear or a Conv1D, which stores its weight transposed", human.Clip(s.Name, 200))
			return diag.Asking(err, diag.Ask(option.Layout, layoutLinear, layoutConv1D))
		}
	}
	return nil
}

// trainedRows are those of an embedding that were trained under trainable_token_indices.
type trainedRows struct {
	rows   []int64
	values *tensor.Tensor // a row for each
}

// attachTokens gives a slot its trained rows. A full state repeats the embedding's for a tied head, which the config does not name.
func (am *adaptedModel) attachTokens(s *slot, e entry, config adapter.Config) {
	if rows := config.TokenIndices(e.Key.Owner); len(rows) > 0 {
		s.tokens = &trainedRows{rows, e.Tensor}
	} else if s.tiedTo == nil {
		am.match.Unexpected = append(am.match.Unexpected, "place for "+e.Key.Owner+"'s tokens, which trainable_token_indices does not name")
	}
}

func (t *trainedRows) fit(weight tensor.Shape) bool {
	return len(weight) == 2 && weight[1] > 0 && t.values.DType().IsFloat() && slices.Min(t.rows) >= 0 && slices.Max(t.rows) < weight[0] &&
		slices.Equal(t.values.Shape(), tensor.Shape{int64(len(t.rows)), weight[1]})
}

func (t *trainedRows) equal(ctx context.Context, other *trainedRows) (bool, error) {
	if t == nil || other == nil || !slices.Equal(t.rows, other.rows) {
		return t == other, nil
	}
	return equalTensors(ctx, t.values, other.values)
}

// into returns the weight with the rows in their places and in its dtype, as PEFT's forward pass takes them.
func (t *trainedRows) into(weight *tensor.Tensor) *tensor.Tensor {
	columns := weight.Shape()[1]
	size := weight.DType().Bytes(columns)
	return weight.Map(weight.DType(), columns, func(ctx context.Context) (tensor.MapFunc, error) {
		values, err := readWhole(ctx, cast(t.values, weight.DType()))
		return func(dst, src []byte, first int64) error {
			copy(dst, src)
			for i, row := range t.rows {
				if at := (row - first/columns) * size; at >= 0 && at < int64(len(dst)) {
					copy(dst[at:], values[int64(i)*size:][:size])
				}
			}
			return nil
		}, err
	})
}

// check confirms row by row, and by other code, that result is the weight with those rows in it.
func (t *trainedRows) check(ctx context.Context, result, weight *tensor.Tensor) error {
	values, err := readWhole(ctx, cast(t.values, weight.DType()))
	if err != nil {
		return err
	}
	columns, trained := weight.Shape()[1], map[int64][]byte{}
	size := int(weight.DType().Bytes(columns))
	for i, row := range slices.Collect(slices.Chunk(values, size)) {
		trained[t.rows[i]] = row
	}
	return tensor.Stream(tensor.WithoutProgress(ctx), columns, func(first int64, chunks [][]byte) error {
		for i := range len(chunks[0]) / size {
			want, isTrained := trained[first/columns+int64(i)]
			if !isTrained {
				want = chunks[1][i*size:][:size]
			}
			if !bytes.Equal(chunks[0][i*size:][:size], want) {
				return model.ErrDiffers
			}
		}
		return nil
	}, result, weight)
}
