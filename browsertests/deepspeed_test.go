package browsertests

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"depickle/internal/testing/fixture"
)

func TestConvertAZeRO3Folder(t *testing.T) {
	t.Parallel()
	c := fixture.Load(t, "field/deepspeed-zero3")
	p := open(t)
	p.give("ready", filepath.Join(c.Dir, "ckpt"))
	p.waitText("main", "gathered from 2 ranks")
	p.screenshot("zero-3-plan")
	c.Steps(t)[0].CheckOutput(t, c, p.write("convert"))
	p.show("resume")
	p.waitText(id("resume-summary"), "A full resume is possible, at step 6")
}

func TestChooseZeROsMasterWeights(t *testing.T) {
	t.Parallel()
	c := fixture.Load(t, "field/deepspeed-zero1")
	p := open(t)
	p.give("ready", filepath.Join(c.Dir, "ckpt"))
	p.waitText("main", "bfloat16 weights that the model ran with")
	p.screenshot("zero-1-choice")
	p.click(id("master-weights"))
	p.waitText("main", "gathered from 3 ranks")
	c.Steps(t)[0].CheckOutput(t, c, p.write("convert"))
}

func TestAMissingZeRORankIsWaitedFor(t *testing.T) {
	t.Parallel()
	c := fixture.Load(t, "field/deepspeed-zero3")
	files, err := filepath.Glob(filepath.Join(c.Dir, "ckpt", "global_step6", "*"))
	p := open(t)
	p.must(err)
	last := slices.IndexFunc(files, func(name string) bool { return strings.HasSuffix(name, "rank_1_mp_rank_00_optim_states.pt") })
	p.give("failed", append(slices.Delete(slices.Clone(files), last, last+1), filepath.Join(c.Dir, "ckpt", "config.json"))...)
	p.waitText(id("error"), "no file of rank 1")
	p.screenshot("zero-3-missing-rank")
	p.drop(files[last])
	p.waitText("main", "gathered from 2 ranks")
}

func TestResumeSaysWhatItDidNotRead(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.giveCase("runs/unknown-forms")
	p.show("resume")
	p.waitText(id("resume-summary"), "is not known")
	p.waitText(id("parts"), "not read")
	p.screenshot("resume-not-read")
}
