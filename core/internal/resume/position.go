package resume

import (
	"cmp"
	"fmt"
	"math"

	"depickle/core/checkpoint"
	"depickle/core/internal/train"
	"depickle/internal/diag"
	"depickle/internal/human"
)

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
		p.add(noSamplesRecorded.At(at.Source, human.Count(*at.Step, "step")))
	}
	return accumulation, samples
}

// arguments returns Trainer's pickled TrainingArguments, which are absent if they cannot be read.
func (p *planner) arguments() checkpoint.Node {
	if part := p.checkpoint.Part("training_args.bin"); part != nil {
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
	basis, assumes = fmt.Sprintf("step × %s × accumulation %d", basis, *micro), append(assumes, train.Unchanged)
	if p.size == 0 {
		if inFirstEpoch := at.Epoch != nil && *at.Epoch < 1; !inFirstEpoch {
			assumes = append(assumes, "Every update had full batches. An epoch's last one may not; the dataset size makes this exact.")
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
		p.add(datasetSizeMisfit.At(at.Source, human.Count(p.size, "sample"), reached, *at.Epoch))
	}
	return accumulation, count("samples", new(epochs*size+offset), basis+", less the short batches", assumes...)
}
