package browsertests

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"depickle/internal/testing/fixture"
)

// trainerOutput lays out a Trainer's folder with one adapter at its top or at step 40, and another everywhere else.
func trainerOutput(t *testing.T, place int, wanted, others string) string {
	t.Helper()
	out := filepath.Join(t.TempDir(), "out")
	put := func(path string, content []byte) {
		if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, content, 0o666); err != nil {
			t.Fatal(err)
		}
	}
	adapters := map[int]string{0: others, 40: others, 100: others}
	adapters[place] = wanted
	for step, from := range adapters {
		dir := out
		if step > 0 {
			dir = filepath.Join(out, fmt.Sprint("checkpoint-", step))
			put(filepath.Join(dir, "trainer_state.json"), fmt.Appendf(nil, `{"global_step": %d, "log_history": []}`, step))
			put(filepath.Join(dir, "optimizer.pt"), fixture.Read(t, fixture.Path(t, "resume/hf-trainer/checkpoint-6/optimizer.pt")))
		}
		put(filepath.Join(dir, "adapter_model.safetensors"), fixture.Read(t, fixture.Path(t, from)))
		config, err := os.ReadFile(filepath.Join(filepath.Dir(fixture.Path(t, from)), "adapter_config.json"))
		if err == nil {
			put(filepath.Join(dir, "adapter_config.json"), config)
		}
	}
	return out
}

func TestAnAdapterOfARunIsPairedAsPEFTWouldOrAsChosen(t *testing.T) {
	t.Parallel()
	const other = "lora/merge-rslora/adapter/adapter_model.safetensors"
	for job, pair := range map[string]struct{ name, adapter, model string }{
		"merge": {"lora/merge-plain", "adapter/adapter_model.safetensors", "base"},
		"load":  {"lora/load-complete", "lora.safetensors", "model.pt"},
	} {
		c := fixture.Load(t, pair.name)
		model := filepath.Join(c.Dir, pair.model)
		atTop, at40 := trainerOutput(t, 0, pair.name+"/"+pair.adapter, other), trainerOutput(t, 40, pair.name+"/"+pair.adapter, other)
		for name, give := range map[string]func(*page){
			"model first": func(p *page) { p.give("ready", model); p.give("ready", atTop) },
			"together":    func(p *page) { p.give("ready", atTop, model) },
			"run first": func(p *page) {
				p.give("ready", atTop)
				p.waitText(id("trained-as"), "out/checkpoint-100")
				p.give("ready", model)
			},
			"a step on screen": func(p *page) { p.give("ready", at40); p.goTo("out/checkpoint-40"); p.give("ready", model) },
			"a step from the menu": func(p *page) {
				p.drop(model, at40)
				p.wait(element(id("step")))
				p.pick(id("step"), eval[string](p, element(checkpointCalled("out/checkpoint-40"))+".dataset.arg"))
				p.waitText("h1", "checkpoint-40")
				p.look("pairing-" + job)
			},
		} {
			t.Run(job+"/"+name, func(t *testing.T) {
				p := open(t)
				give(p)
				c.CheckOutput(t, p.write(job))
			})
		}
	}
}

func TestAnotherModelsFilesWaitForTheirOwnWeights(t *testing.T) {
	t.Parallel()
	p := open(t)
	a, b := p.copyOf("forward/trained-llama/model"), p.copyOf("forward/trained-llama/model")
	letters := fixture.Read(t, fixture.LetterTokenizer(t))
	p.writeFile(a, "tokenizer.json", letters)
	p.writeFile(b, "tokenizer.json", []byte(strings.NewReplacer(`"a"`, `"d"`, `"d"`, `"a"`).Replace(string(letters))))
	config := fixture.Read(t, filepath.Join(a, "config.json"))
	p.writeFile(b, "config.json", regexp.MustCompile(`"rms_norm_eps": [\d.e-]+`).ReplaceAll(config, []byte(`"rms_norm_eps": 0.125`)))
	carries := func(dir string) {
		t.Helper()
		written := p.write("convert")
		for _, name := range []string{"config.json", "tokenizer.json"} {
			fixture.Holds(t, name, json.RawMessage(fixture.Read(t, filepath.Join(written, name))), json.RawMessage(fixture.Read(t, filepath.Join(dir, name))))
		}
	}

	p.give("ready", a)
	p.give("ready", filepath.Join(b, "config.json"), filepath.Join(b, "tokenizer.json"))
	p.waitText(id("undecided"), "Add 2 files to model, or open")
	p.look("join-question")
	p.give("ready", filepath.Join(b, "model.safetensors"))
	p.waitText(id("notice"), "together with")
	carries(b)
	p.goTo("model")
	carries(a)
}

func TestAConfigReplacesAnotherOnlyOnRequest(t *testing.T) {
	t.Parallel()
	p := open(t)
	c := p.giveCase("lora/merge-plain")
	own := fixture.Read(t, filepath.Join(c.Dir, "adapter", "adapter_config.json"))
	stronger := p.writeFile(t.TempDir(), "adapter_config.json", bytes.Replace(own, []byte(`"lora_alpha": 6`), []byte(`"lora_alpha": 9`), 1))
	p.give("ready", stronger)
	p.waitText("main", "alpha / r = 6 / 2")
	p.click(id("join"))
	p.waitText("main", "alpha / r = 9 / 2")
	p.look("replaced")
	p.click(id("undo"))
	p.waitText("main", "alpha / r = 6 / 2")
	c.CheckOutput(t, p.write("merge"))

	p.drop(stronger)
	p.click(id("separate"))
	p.waitText("h1", "adapter_config.json")
}

func TestAStrayFileDoesNotOpenInPlaceOfTheModel(t *testing.T) {
	t.Parallel()
	dir := fixture.Path(t, "field/nanogpt-char")
	inside, _ := filepath.Glob(filepath.Join(dir, "*"))
	for name, paths := range map[string][]string{"the folder": {dir}, "what it holds": inside} {
		t.Run(name, func(t *testing.T) {
			p := open(t)
			p.give("ready", paths...)
			p.waitText(id("summary"), "GPT-2")
			p.waitFit("fits")
		})
	}
}

func TestSoundFilesThatWaitAreNotCalledBroken(t *testing.T) {
	t.Parallel()
	p := open(t)
	zero := p.copyOf("field/deepspeed-zero3/ckpt")
	ranks, _ := filepath.Glob(filepath.Join(zero, "global_step6", "*rank_1_*optim_states.pt"))
	p.must(os.Remove(ranks[0]))
	for name, path := range map[string]string{
		"config": fixture.Path(t, "forward/trained-llama/model/config.json"), "rank": zero, "cut": fixture.Path(t, "field/nanogpt-cut/ckpt.pt"),
	} {
		p.give("failed", path)
		p.check(`!/Unreadable|Failed/.test(document.body.innerText)`, "!"+element(".callout.bad"))
		p.look("waits-" + name)
		p.click(id("clear"))
		p.waitState("empty")
	}
}

func TestResumeIsOfferedForZeROWithoutItsOptimizerFiles(t *testing.T) {
	t.Parallel()
	p := open(t)
	zero, aside := p.copyOf("field/deepspeed-zero1/ckpt"), t.TempDir()
	ranks, _ := filepath.Glob(filepath.Join(zero, "global_step6", "*optim_states.pt"))
	for i, rank := range ranks {
		ranks[i] = filepath.Join(aside, filepath.Base(rank))
		p.must(os.Rename(rank, ranks[i]))
	}
	p.give("ready", zero)
	p.show("resume")
	p.waitText("main", "optimizer")
	p.look("resume-zero-without-optimizer")
	p.give("ready", ranks...)
	p.expectOneCheckpoint()
	p.check(element(id("job-resume")+"[aria-current]") + " !== null")
}

func TestTheSidebarShowsTheChosenCheckpointAndWholeFileNames(t *testing.T) {
	t.Parallel()
	p := open(t)
	run := filepath.Join(t.TempDir(), "run")
	for step := range 12 {
		dir := filepath.Join(run, fmt.Sprint("checkpoint-", step))
		p.must(os.CopyFS(dir, os.DirFS(fixture.Path(t, "forward/trained-llama/model"))))
		p.writeFile(dir, "trainer_state.json", fmt.Appendf(nil, `{"global_step": %d}`, step))
	}
	p.emulate(1280, 800, "light")
	p.give("ready", run)
	p.waitText("h1", "checkpoint-11")
	p.check(inView(id("checkpoint") + "[aria-current]"))

	p.give("ready", fixture.Path(t, "field/deepspeed-zero1/ckpt"))
	p.click(id("file-list") + " summary")
	p.waitText(id("file-list"), "bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt")
	p.look("sidebar")
}

func TestTheDangerBannerNamesTheVeryFile(t *testing.T) {
	t.Parallel()
	p := open(t)
	dir := p.copyOf("forward/trained-llama/model")
	p.writeFile(dir, "training_args.bin", fixture.TorchZip(t, "cos\nsystem\n"+fixture.Text("echo")+"\x85R", nil))
	p.give("ready", dir)
	p.waitText(id("danger"), "training_args.bin in Python would reach os.system")
}
