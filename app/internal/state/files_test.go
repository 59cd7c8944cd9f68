package state_test

import (
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core/source"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

func TestMissingFilesCompleteTheCheckpoint(t *testing.T) {
	for _, name := range []string{"sharded/ranks", "sharded/dcp", "formats/bin-shards", "gpt2/hf-lm-head"} {
		files := fixture.Files(t, fixture.Load(t, name).Paths()...)
		for i, late := range files {
			t.Run(name+"/"+filepath.Base(late.Name), func(t *testing.T) {
				s := newSession(t)
				s.event(s.dropping(slices.Delete(slices.Clone(files), i, i+1)...))
				s.settle()
				late.Name = filepath.Base(late.Name)
				s.event(s.dropping(late))
				s.settle()
				if len(s.Entries()) != 1 {
					t.Fatalf("%d checkpoints are open", len(s.Entries()))
				}
				s.write(name)
			})
		}
	}
}

func TestASoundCopyReplacesABrokenShard(t *testing.T) {
	s := newSession(t)
	files := fixture.Files(t, fixture.Path(t, "formats/bin-shards/model"))
	files[1].Size /= 2
	s.event(s.dropping(files...))
	s.settle()
	s.expect(state.PhaseFailed, worker.Convert)
	s.drop("formats/bin-shards/" + files[1].Name)
	s.expectOpen("model")
	s.write("formats/bin-shards")
}

func TestAnotherModelTakesNothingFromTheFirst(t *testing.T) {
	s := newSession(t)
	s.drop("gpt2/bare-state-dict/weights.pt")
	s.set(option.NHead, "4")
	s.event(s.dropping(source.Bytes("config.json", []byte(`{"model_type": "gpt2", "n_head": 4}`))))
	s.settle()
	s.expectOpen("weights.pt")

	s.drop("gpt2/bare-state-dict/weights.pt")
	s.expectOpen("weights.pt", "weights.pt (2)")
	s.expect(state.PhaseReady, worker.Convert)
	if s.Question() == "" || !slices.Contains(s.Jobs, worker.Compare) {
		t.Errorf("the question is %q and the jobs are %v; want to be asked for the heads, and offered to compare", s.Question(), s.Jobs)
	}
	s.do(state.Write, "")
	s.expect(state.PhaseFailed, worker.Convert)
	s.set(option.NHead, "2")
	s.write("gpt2/bare-state-dict")
}

func TestNamesakesInOneDrop(t *testing.T) {
	s := newSession(t)
	s.drop("formats/tied/model.pt", "formats/nested/model.pt")
	s.expectOpen("model.pt", "model.pt (2)")
	s.write("formats/nested")
	s.do(state.Choose, state.RefText(s.Entries()[0].Ref))
	s.write("formats/tied")
}

func TestAWrongFileIsNeverTakenInSilently(t *testing.T) {
	s := newSession(t)
	s.drop("formats/nested/model.pt")
	s.event(s.dropping(source.Bytes("model.gguf", []byte("GGUF\x03\x00\x00\x00 and so on"))))
	s.settle()
	s.expect(state.PhaseFailed, worker.Inspect)
	s.drop("formats/bin-shards/model")
	s.expectOpen("model.pt", "model")
}

func TestBaseAndAdapterInEitherOrder(t *testing.T) {
	for _, order := range [][]string{{"base", "adapter"}, {"adapter", "base"}} {
		s := newSession(t)
		s.drop("lora/merge-plain/" + order[0])
		s.drop("lora/merge-plain/" + order[1])
		s.expect(state.PhaseReady, worker.Merge)
		s.write("lora/merge-plain")

		s.drop(fixture.Load(t, "lora/merge-dora").Paths()...)
		s.write("lora/merge-dora")
		s.drop("lora/merge-plain/base")
		s.expect(state.PhaseReady, worker.Convert)
	}
}

func TestLooseFilesOfAMergeOneByOne(t *testing.T) {
	s := newSession(t)
	for _, name := range []string{"base/model.safetensors", "adapter/adapter_model.safetensors", "base/config.json", "adapter/adapter_config.json"} {
		s.drop("lora/merge-plain/" + name)
	}
	s.write("lora/merge-plain")
	fixture.Read(t, filepath.Join(s.output, "config.json"))
}

func TestStrangersAreNotMerged(t *testing.T) {
	s := newSession(t)
	s.drop("formats/nested/model.pt")
	s.drop("ghost/warn/adapter")
	s.expect(state.PhaseReady, worker.Health)
	s.drop(fixture.Load(t, "gpt2/karpathy-bias").Paths()...)
	s.expect(state.PhaseReady, worker.Convert)
	s.write("gpt2/karpathy-bias")
}

func TestStateAndAdapterOneAfterTheOther(t *testing.T) {
	for _, order := range [][]string{{"training_state.pt", "adapter_model.safetensors"}, {"adapter_model.safetensors", "training_state.pt"}} {
		s := newSession(t)
		s.drop("ghost/warn/adapter/" + order[0])
		s.drop("ghost/warn/adapter/" + order[1])
		s.shows(`data-verdict="WARN"`)
		s.drop("ghost/fail-steps/adapter/training_state.pt")
		s.shows(`data-verdict="FAIL"`)
	}
}

func TestAFolderOfManyGivesAChoice(t *testing.T) {
	s := newSession(t)
	s.drop("compare/fresh-optimizer")
	s.expectOpen("fresh-optimizer", "fresh-optimizer/after", "fresh-optimizer/before")
	if s.expect(state.PhaseReady, worker.Convert); s.Current.Name != "fresh-optimizer" {
		t.Errorf("%s is shown, want what the command line takes", s.Current.Name)
	}
	s.do(state.Close, state.RefText(s.Entries()[1].Ref))
	s.expectOpen("fresh-optimizer", "fresh-optimizer/before")

	s.drop("formats/nested/model.pt")
	s.do(state.Close, state.RefText(s.Entries()[0].Ref))
	s.write("formats/nested")
}

func TestRemovingFiles(t *testing.T) {
	s := newSession(t)
	s.drop("sharded/ranks/model_rank_0.pt", "sharded/ranks/model_rank_1.pt")
	s.write("sharded/ranks")
	s.do(state.Download, "")
	s.do(state.RemoveFile, strconv.Itoa(s.Sets[0].Files[1].ID))
	if s.expect(state.PhaseFailed, worker.Convert); len(s.Earlier()) != 1 {
		t.Error("the output is gone")
	}
	s.do(state.RemoveFile, strconv.Itoa(s.Sets[0].Files[0].ID))
	s.expect(state.PhaseEmpty, "")
}

func TestTrainingStateJoinsOnlyWhatItCanBelongTo(t *testing.T) {
	s := newSession(t)
	s.drop("lora/merge-plain/base")
	s.drop("ghost/pass/adapter/training_state.pt")
	s.drop("ghost/warn/adapter")
	s.expectOpen("base", "training_state.pt", "adapter")
	s.shows(`data-verdict="WARN"`)

	s.do(state.Clear, "")
	s.drop("ghost/no-state-file/adapter")
	s.drop("ghost/no-adapter-file/adapter")
	s.expectOpen("adapter", "adapter (2)")
}

func TestBeforeAndAfterGoByTheirSteps(t *testing.T) {
	s := newSession(t)
	s.drop("compare/fresh-optimizer/after", "compare/fresh-optimizer/before")
	s.expect(state.PhaseReady, worker.Compare)
	a, b := s.Pair()
	if a.Name != "before" || b.Name != "after" {
		t.Errorf("A is %s and B is %s", a.Name, b.Name)
	}
	s.open(worker.Resume)
	for _, e := range []*worker.Entry{a, b} {
		s.do(state.Choose, state.RefText(e.Ref))
		s.expect(state.PhaseReady, worker.Resume)
	}
}

func TestOptionsOutliveAnAddedOrRemovedFile(t *testing.T) {
	s := newSession(t)
	s.drop("edges/ema/model.pt")
	s.set(option.Select, "ema.shadow")
	s.drop(fixture.LetterTokenizer(t))
	s.write("edges/ema")
	s.do(state.RemoveFile, strconv.Itoa(s.Sets[0].Files[1].ID))
	s.write("edges/ema")
}

func TestAConfigAnswersOnTheTabThatAsked(t *testing.T) {
	s := newSession(t)
	s.drop("adapters/extract-several/state.pt")
	s.open(worker.Extract)
	s.set(option.Alpha, "1")
	s.drop("lora/merge-plain/adapter/adapter_config.json")
	if s.Job != worker.Extract || s.Fields.On(option.Alpha) {
		t.Errorf("%s is shown with the options %v", s.Job, s.Fields)
	}
	s.drop("lora/merge-rslora/adapter/adapter_config.json")
	s.do(state.Join, "")
	s.shows("replaces")
}

func TestCompletingTheBaseKeepsThePair(t *testing.T) {
	s := newSession(t)
	s.drop("lora/merge-plain/base/model.safetensors")
	s.drop("lora/merge-plain/adapter")
	s.drop("lora/merge-rslora/adapter")
	s.do(state.Choose, state.RefText(s.Entries()[1].Ref))
	s.drop("lora/merge-plain/base/config.json")
	s.write("lora/merge-plain")
}

func TestNamesakesAmongOtherFilesAreNotPairedByGuess(t *testing.T) {
	s := newSession(t)
	s.drop("lora/merge-plain/adapter/adapter_config.json", "lora/merge-rslora/adapter/adapter_config.json",
		"lora/merge-plain/adapter/adapter_model.safetensors", "lora/merge-rslora/adapter/adapter_model.safetensors")
	s.expectOpen()
	s.expect(state.PhaseFailed, "")
	s.shows("one checkpoint at a time")
}

func TestAHiddenFieldDoesNotBlockAWrite(t *testing.T) {
	s := newSession(t)
	s.drop(fixture.Load(t, "lora/extract").Paths()...)
	s.open(worker.Extract)
	s.set(option.Alpha, "many")
	s.set(option.Names, "keep")
	s.write("lora/extract")
}

func TestAnAdapterGoesToTheModelThatCameWithIt(t *testing.T) {
	load := fixture.Load(t, "lora/load-complete")
	for name, drops := range map[string][][]string{"together": {load.Paths()}, "in turn": {load.Paths()[:1], load.Paths()[1:]}} {
		t.Run(name, func(t *testing.T) {
			s := newSession(t)
			s.drop("formats/nested/model.pt")
			for _, paths := range drops {
				s.drop(paths...)
			}
			s.expect(state.PhaseReady, worker.Load)
			s.write(load.Name)
		})
	}
}

func TestAnAdapterKeepsItsVerdictBesideAFullState(t *testing.T) {
	s := newSession(t)
	s.drop("formats/nested/model.pt")
	s.drop("lora/load-complete/model.pt")
	s.drop("ghost/warn/adapter")
	s.expect(state.PhaseReady, worker.Load)
	s.shows(`data-testid="ghost-verdict" data-verdict="WARN"`)
}

func TestWeightsNameTheFileThatWaitedForThem(t *testing.T) {
	s := newSession(t)
	s.drop("gpt2/hf-lm-head/model/config.json")
	s.drop("gpt2/hf-lm-head/model/pytorch_model.bin")
	s.shows("Opened pytorch_model.bin together with config.json")
}

func TestAFolderPrefersItsOwnConfigToOneThatWaited(t *testing.T) {
	s := newSession(t)
	s.drop("formats/bin-shards/model/config.json")
	s.drop("gpt2/hf-lm-head/model")
	s.write("gpt2/hf-lm-head")
}

func (s *session) dropFiles(files ...source.File) {
	s.event(s.dropping(files...))
	s.settle()
}

func TestACopyOfAPieceTakesItsPlace(t *testing.T) {
	for name, piece := range map[string]string{
		"meshes/parallel": "parallel_rank_1.pt", "meshes/parallel-dcp": "__1_0.distcp", "formats/bin-shards": "-00002-of",
	} {
		s := newSession(t)
		files := fixture.Files(t, fixture.Load(t, name).Paths()...)
		at := slices.IndexFunc(files, func(f source.File) bool { return strings.Contains(f.Name, piece) })
		sound := make([]byte, files[at].Size)
		if err := files[at].Fill(sound, 0); err != nil {
			t.Fatal(err)
		}
		files[at] = source.Bytes(files[at].Name, fixture.FlipStoredBit(t, sound))
		s.dropFiles(files...)
		s.do(state.Write, "")
		s.expect(state.PhaseFailed, worker.Convert)
		s.dropFiles(source.Bytes(path.Base(files[at].Name), sound))
		s.do(state.Join, "")
		if len(s.Entries()) != 1 {
			t.Fatalf("%s: %d checkpoints are open", name, len(s.Entries()))
		}
		s.write(name)
	}
}

func TestARankOfAnotherRunReplacesNothing(t *testing.T) {
	for _, ranks := range []int{4, 3} {
		s := newSession(t)
		s.dropFiles(fixture.Files(t, fixture.Load(t, "meshes/parallel").Paths()...)[:ranks]...)
		other := fixture.Files(t, fixture.Load(t, "meshes/parallel-uneven").Paths()...)[1]
		other.Name = "parallel_rank_1.pt"
		s.dropFiles(other)
		s.expectOpen("parallel_rank_*.pt", "parallel_rank_1.pt")
	}
}

func TestAFileThatIsNotLackedIsAskedAbout(t *testing.T) {
	for name, content := range map[string]string{
		"config.json": `{"model_type": "llama"}`, "config (1).json": "{}", "tokenizer.json": "{}", "vocab.json": "{}",
		"chat_template.jinja": "{{ messages }}", "adapter_config.json": "{}",
	} {
		s := newSession(t)
		s.drop("forward/trained-llama/model")
		s.drop(fixture.LetterTokenizer(t))
		before := s.Sets[0]
		s.dropBytes(name, content)
		if _, into := s.Undecided(); s.Sets[0] != before || into != s.Current || s.Current.Set != before.ID {
			t.Errorf("%s: the checkpoint has the files %v, and the question is about %v", name, s.Sets[0].Files, into)
		}
		s.do(state.Join, "")
		s.expectOpen("model")
		s.do(state.Undo, "")
		if s.Sets[0] != before {
			t.Errorf("%s: after Undo there are the files %v", name, s.Sets[0].Files)
		}
	}
}

func TestAnAddedOptimizerLeavesTheTab(t *testing.T) {
	s := newSession(t)
	s.drop("ghost/warn/adapter/adapter_model.safetensors")
	s.expect(state.PhaseReady, worker.Check)
	s.drop("ghost/warn/adapter/training_state.pt")
	s.expectOpen("adapter_model.safetensors")
	s.expect(state.PhaseReady, worker.Check)
}

func TestASalvagedModelTakesItsTokenizerAndRuns(t *testing.T) {
	s := newSession(t)
	s.drop("field/nanogpt-cut/ckpt.pt")
	s.do(state.Salvage, "")
	s.drop(fixture.LetterTokenizer(t))
	s.expect(state.PhaseReady, worker.Convert)
	s.hides("Unreadable")
	s.open(worker.Try)
	s.run(worker.Generate)
}

func TestAnAdapterWithANaNIsNotCalledAMisfit(t *testing.T) {
	s := newSession(t)
	files := fixture.Files(t, fixture.Path(t, "lora/merge-plain/adapter"))
	at := slices.IndexFunc(files, func(f source.File) bool { return strings.HasSuffix(f.Name, ".safetensors") })
	spoiled := fixture.Read(t, fixture.Path(t, "lora/merge-plain/"+files[at].Name))
	copy(spoiled[len(spoiled)-4:], "\xff\xff\xff\x7f")
	files[at] = source.Bytes(files[at].Name, spoiled)
	s.dropFiles(files...)
	s.drop("lora/merge-plain/base")
	s.hides("does not fit")
	s.open(worker.Merge)
	s.shows("NaN")
	s.hides("does not fit")
}
