package resume

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/train"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

var labels = map[string]string{
	"trainer_step": "Trainer's step", "trainer_updates": "Trainer's updates", "optimizer_step": "Optimizer's step", "scheduler_step": "Scheduler's step",
	"accumulation": "Micro-batches per update", "samples": "Samples consumed", "epoch": "Epochs completed", "offset": "Offset in the epoch",
	"next_lr": "Next learning rate",
}

func unknown(key, why string) Figure {
	return Figure{Key: key, Label: labels[key], Value: diag.Number(math.NaN()), Text: "unknown", Basis: why}
}

// count returns the figure for a whole number, which is unknown if nil.
func count(key string, value *int64, basis string, assumes ...string) Figure {
	if value == nil {
		return unknown(key, "not recorded")
	}
	return Figure{Key: key, Label: labels[key], Value: diag.Number(*value), Text: human.Int(*value), Basis: basis, Assumes: assumes}
}

func derived(key string, c train.Count) Figure {
	if c.Value == nil {
		return unknown(key, c.Basis)
	}
	return count(key, c.Value, c.Basis, c.Assumes...)
}

func (p *planner) show(figures ...Figure) { p.report.Figures = append(p.report.Figures, figures...) }

func (p *planner) reconcile() {
	run, r := p.run, p.report
	if p.lacks(Optimizer) {
		clear(p.steps)
	}
	add := func(from PartName, figure Figure) {
		if p.lacks(from) {
			figure.Basis = p.spell([]PartName{from})
		}
		r.Counters = append(r.Counters, figure)
	}
	if at := run.Progress; run.Trainer == train.Twinkle {
		add(Progress, count("trainer_step", at.Step, "cur_step, in micro-batches"))
		add(Progress, count("trainer_updates", run.Updates(), "cur_step ÷ gradient_accumulation_steps", "The accumulation never changed."))
	} else {
		add(Progress, count("trainer_step", at.Step, at.StepKey))
	}
	add(Optimizer, count("optimizer_step", p.steps.Highest(), "the highest step of any parameter"))
	add(Scheduler, count("scheduler_step", run.SchedulerStep(), "last_epoch"))
	agree, findings := run.Reconcile(p.steps)
	r.Agree, p.findings = agree, append(p.findings, findings...)
}

// locate works out where in the data the run stands.
func (p *planner) locate() {
	var accumulation, samples Figure
	switch at := p.run.Progress; {
	case p.run.Trainer == train.HuggingFace:
		accumulation, samples = p.trainerPosition()
	case p.run.Trainer.Position != nil:
		micro, total := p.run.Trainer.Position(at.Node(), at.Step)
		accumulation, samples = derived("accumulation", micro), derived("samples", total)
	default:
		accumulation, samples = p.recordedPosition()
	}
	if samples.Estimated = p.estimated && samples.Value.Finite(); samples.Estimated {
		samples.Text = about(true) + samples.Text
	}
	p.show(accumulation, samples)
	p.accumulation, p.samples = whole(accumulation), whole(samples)
	switch completed := p.lightningEpochs(); {
	case completed != nil:
		p.show(count("epoch", completed, "the progress of Lightning's fit loop"), unknown("offset", "needs the batch size, which Lightning does not record"))
	case p.samples == nil:
		p.show(unknown("epoch", "needs the samples consumed"), unknown("offset", "needs the samples consumed"))
	case p.size == 0:
		p.show(unknown("epoch", "needs the dataset size"), unknown("offset", "needs the dataset size"))
	default:
		size := p.epochSize()
		assumes := fmt.Sprintf("Every epoch has %s.", human.Count(size, "sample"))
		p.show(count("epoch", new(*p.samples/size), "samples ÷ dataset size", assumes), count("offset", new(*p.samples%size), "the remainder, in samples", assumes))
	}
	if epoch := p.run.Progress.Epoch; epoch != nil && diag.Number(*epoch).Finite() {
		p.show(Figure{Key: "recorded_epoch", Label: "Epoch as recorded", Value: diag.Number(*epoch), Text: fmt.Sprintf("%.6g", *epoch), Basis: "the trainer's epoch"})
	}
}

// lightningEpochs returns the index of the epoch in which Lightning goes on. The
// checkpoint's "epoch" is the one that was running, even if that had seen its last batch.
func (p *planner) lightningEpochs() *int64 {
	loop, stage := p.run.Progress.Node().Get("loops", "fit_loop"), "processed"
	if last, _ := loop.Get("epoch_loop.batch_progress", "is_last_batch").Bool(); last {
		stage = "started"
	}
	if epochs, ok := loop.Get("epoch_progress", "current", stage).Int(); ok && epochs >= 0 && p.run.Trainer == train.Lightning {
		return &epochs
	}
	return nil
}

// about starts a number that is an estimate.
func about(estimated bool) string {
	if estimated {
		return "about "
	}
	return ""
}

func whole(f Figure) *int64 {
	if !f.Value.Finite() {
		return nil
	}
	return new(int64(f.Value))
}

func (p *planner) recordedPosition() (accumulation, samples Figure) {
	at := p.run.Progress
	accumulation, samples = count("accumulation", at.Accumulation(), "gradient_accumulation_steps"), unknown("samples", "not recorded")
	for _, key := range []string{"consumed_samples", "consumed_train_samples"} {
		if value := train.Natural(at.Node().Get(key)); value != nil {
			samples = count("samples", value, key)
		}
	}
	if p.run.Trainer == train.Twinkle && at.Step != nil && *at.Step > 0 && samples.Value == 0 {
		p.add(diag.Warnf("no-samples-recorded", "twinkle writes 0 unless save() is given consumed_train_samples. Put the real number in the file.",
			"consumed_train_samples is 0 after %s, so the data would start over.", human.Count(*at.Step, "step")).At(at.Source))
	}
	return accumulation, samples
}

// arguments returns Trainer's pickled TrainingArguments, which are absent if they cannot be read.
func (p *planner) arguments() checkpoint.Node {
	if part := p.checkpoint.Part(train.ArgumentsFile); part != nil {
		return part.Root
	}
	return checkpoint.Node{}
}

// trainerBatch returns the samples in one micro-batch of all processes together.
func (p *planner) trainerBatch() (batch *int64, basis string, assumes []string) {
	arguments := p.arguments()
	each := cmp.Or(train.Positive(p.run.Progress.Node().Get("train_batch_size")),
		train.Positive(arguments.Get("per_device_train_batch_size")))
	if each == nil {
		return nil, "", nil
	}
	if split, _ := arguments.Get("accelerator_config", "split_batches").Bool(); split {
		return each, fmt.Sprintf("batch %d", *each), nil
	}
	ranks := p.recordedProcesses()
	if ranks == nil {
		ranks = new(int64(max(len(p.run.RNG.Nodes), 1)))
		assumes = append(assumes, fmt.Sprintf("There were %s, going by the RNG files.", processes(*ranks)))
	}
	if *ranks > 1 {
		assumes = append(assumes, "Each process had its own samples: no tensor or context parallelism.")
	}
	return train.Product(each, ranks), fmt.Sprintf("batch %d × %s", *each, processes(*ranks)), assumes
}

func (p *planner) recordedProcesses() *int64 {
	return train.Positive(p.arguments().Get("distributed_state", "num_processes"))
}

// epochSize returns the samples that one epoch really uses.
func (p *planner) epochSize() int64 {
	if drop, _ := p.arguments().Get("dataloader_drop_last").Bool(); drop {
		if batch, _, _ := p.trainerBatch(); batch != nil && *batch <= p.size {
			return p.size - p.size%*batch
		}
	}
	return p.size
}

// trainerPosition derives the samples, which Trainer does not record.
func (p *planner) trainerPosition() (accumulation, samples Figure) {
	at, micro := p.run.Progress, train.Positive(p.arguments().Get("gradient_accumulation_steps"))
	if micro == nil {
		const why = "needs a readable training_args.bin"
		return unknown("accumulation", why), unknown("samples", why)
	}
	accumulation = count("accumulation", micro, "gradient_accumulation_steps in training_args.bin")
	batch, basis, assumes := p.trainerBatch()
	perUpdate, total := train.Product(batch, micro), train.Product(batch, micro, at.Step)
	if total == nil || perUpdate == nil {
		return accumulation, unknown("samples", "needs the step and the batch size")
	}
	p.estimated = len(assumes) > 0
	basis, assumes = fmt.Sprintf("step × %s × accumulation %d", basis, *micro), append(assumes, train.Unchanged)
	if p.size == 0 {
		if inFirstEpoch := at.Epoch != nil && *at.Epoch < 1; !inFirstEpoch {
			assumes = append(assumes, "Every update had full batches. An epoch's last one may not; the dataset size makes this exact.")
			p.estimated = true
		}
		return accumulation, count("samples", total, basis, assumes...)
	}
	size := p.epochSize()
	updatesPerEpoch := (size-1) / *perUpdate + 1
	epochs, updates := *at.Step/updatesPerEpoch, *at.Step%updatesPerEpoch
	offset, batchesPerEpoch := updates*(*perUpdate), (size-1)/(*batch)+1
	reached := float64(epochs) + float64(offset/(*batch))/float64(batchesPerEpoch)
	// Without a length for the data, Trainer's epoch is no share of it, and it plans endless epochs.
	planned, _ := at.Node().Get("num_train_epochs").Int()
	if at.Epoch != nil && planned != math.MaxInt64 && math.Abs(reached-*at.Epoch) > 0.01 {
		p.add(diag.Warnf("dataset-size-misfit", "Count the samples after filtering and packing. If the data has changed, a resume skips to another place.",
			"With %s the run would be at epoch %.4g, but Trainer recorded %.4g.", human.Count(p.size, "sample"), reached, *at.Epoch).At(at.Source))
	}
	return accumulation, count("samples", new(epochs*size+offset), basis+", less the short batches", assumes...)
}

func (p *planner) addLearningRate(ctx context.Context) {
	if p.run.Trainer.Rate != nil {
		p.show(p.computedRate())
		return
	}
	if p.run.Trainer == train.HuggingFace && (p.lacks(Optimizer) || p.lacks(Scheduler)) {
		p.show(p.restartedRate())
		return
	}
	var own, scheduled []float64
	if !p.lacks(Optimizer) {
		own = rates(ctx, p.run.Optimizer, "param_groups", "lr")
	}
	if !p.lacks(Scheduler) {
		scheduled = rates(ctx, p.run.Scheduler, "_last_lr")
	}
	assumes := []string{"The resume is a full one."}
	switch {
	case len(own) > 0:
		if p.lacks(Scheduler) {
			assumes = append(assumes, "No scheduler or loop sets another rate before the step.")
		}
		p.show(rate(own, "lr of the optimizer's groups", assumes...))
	case len(scheduled) > 0:
		p.show(rate(scheduled, "the scheduler's _last_lr", "The optimizer is given the scheduler's rate."))
	default:
		p.show(unknown("next_lr", "neither optimizer nor scheduler gives it"))
	}
	// The optimizer may keep its rate in float32.
	same := func(a, b float64) bool { return math.Abs(a-b) <= 1e-6*math.Abs(a) }
	// Lightning lists several schedulers in an order of their own.
	inOrder := func(values []float64) []float64 {
		if len(p.run.Scheduler.Nodes) > 1 {
			return slices.Sorted(slices.Values(values))
		}
		return values
	}
	if len(own) > 0 && len(own) == len(scheduled) && !slices.EqualFunc(inOrder(own), inOrder(scheduled), same) {
		p.add(diag.Warnf("lr-disagrees", "The two may come from different checkpoints, or the loop sets the rate itself.",
			"The optimizer's learning rate is %s, but the scheduler last set %s.", spellRates(own), spellRates(scheduled)).At(p.run.Scheduler.Source))
	}
	if len(own) > 0 && slices.Max(own) == 0 && p.run.Progress.Step != nil && *p.run.Progress.Step > 0 {
		p.add(diag.Warnf("lr-zero", "To train further, lengthen the schedule or resume only the weights.",
			"The learning rate is 0, as at the end of a schedule, so the next update of a full resume changes nothing.").At(p.run.Optimizer.Source))
	}
}

// rates returns the number at the end of the path in each element of a list.
func rates(ctx context.Context, s train.Saved, list string, path ...string) (found []float64) {
	const most = 10_000
	for _, n := range s.Nodes {
		for _, element := range n.Get(list).Children() {
			// The part was read through, so an error can only be the context's, which Plan returns.
			value, _ := train.Float(ctx, element.Get(path...))
			if value == nil || len(found) == most {
				return found
			}
			found = append(found, *value)
		}
	}
	return found
}

func spellRates(values []float64) string {
	var words []string
	for _, value := range values {
		words = append(words, fmt.Sprintf("%.4g", value))
	}
	return human.List(slices.Compact(words), 4)
}

// rate has the first group's rate as its value, and every group's in its text.
func rate(values []float64, basis string, assumes ...string) Figure {
	return Figure{Key: "next_lr", Label: labels["next_lr"], Value: diag.Number(values[0]), Text: spellRates(values), Basis: basis, Assumes: assumes}
}

// computedRate asks a trainer whose optimizer holds the rate of the step before.
func (p *planner) computedRate() Figure {
	at := p.run.Progress
	if at.Step == nil {
		return unknown("next_lr", "it follows from the step")
	}
	next := p.run.Trainer.Rate(at.Node(), float64(*at.Step))
	if !next.Known {
		return unknown("next_lr", next.Basis)
	}
	return rate([]float64{next.Value}, next.Basis, "The schedule is "+p.run.Trainer.Name+"'s own, with the saved settings.")
}

// warmsUpFromZero are Trainer's schedules whose warm-up starts at a rate of 0.
var warmsUpFromZero = strings.Fields("linear cosine cosine_with_restarts polynomial constant_with_warmup inverse_sqrt cosine_with_min_lr")

// restartedRate is the first rate of Trainer's schedule. It loads optimizer and scheduler together, or neither.
func (p *planner) restartedRate() Figure {
	const basis = "the schedule starts again, since Trainer loads optimizer and scheduler only together"
	arguments := p.arguments()
	peak, hasPeak := arguments.Get("learning_rate").Float()
	steps, _ := arguments.Get("warmup_steps").Float()
	ratio, _ := arguments.Get("warmup_ratio").Float()
	schedule := arguments.Get("lr_scheduler_type").String()
	if member := tree.Unwrap(arguments.Get("lr_scheduler_type")); member != nil && len(member.Args) > 0 {
		schedule = strings.ToLower(member.Args[len(member.Args)-1].String())
	}
	switch {
	case hasPeak && (steps+ratio == 0 || schedule == "constant"):
		return rate([]float64{peak}, basis, "The arguments are the saved ones.")
	case slices.Contains(warmsUpFromZero, schedule):
		return rate([]float64{0}, basis, "The arguments are the saved ones.")
	}
	return unknown("next_lr", basis)
}
