package browsertests

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"depickle/core/source"
	"depickle/internal/testing/fixture"
)

// saveAs writes a case's files under other names, and returns the folder above them.
func saveAs(t *testing.T, c fixture.Case, name func(i int, old string) string) string {
	t.Helper()
	files := fixture.Files(t, c.Paths()...)
	for i := range files {
		files[i].Name = name(i, files[i].Name)
	}
	return fixture.Save(t, files...)
}

func (p *page) expectOneCheckpoint() {
	p.t.Helper()
	if got := p.count(id("checkpoint")); got != 1 {
		p.t.Fatalf("%d checkpoints are open", got)
	}
}

// add drops more files, and waits until the set on screen has so many.
func (p *page) add(path string, files int) {
	p.t.Helper()
	p.drop(path)
	p.wait(fmt.Sprintf("document.querySelectorAll(%q).length === %d", id("remove-file"), files))
	p.wait(element(id("status")) + `.dataset.state !== "working"`)
}

func TestCacheFolderWithoutItsLinks(t *testing.T) {
	t.Parallel()
	c := fixture.Load(t, "formats/bin-shards")
	cache := filepath.Join(saveAs(t, c, func(i int, _ string) string { return fmt.Sprintf("models--a--b/blobs/%064x", i) }), "models--a--b")
	blob, snapshot := filepath.Join(cache, "blobs", fmt.Sprintf("%064x", 1)), filepath.Join(cache, "snapshots", "1f")
	p := open(t)
	p.must(os.MkdirAll(snapshot, 0o777))
	p.must(os.Symlink(blob, filepath.Join(snapshot, "pytorch_model.bin")))
	p.give("ready", cache)
	p.expectOneCheckpoint()
	p.waitText(id("findings"), "without the links")
	p.screenshot("cache")
	c.CheckOutput(t, p.write("convert"))

	// A second revision of one shard leaves no way to tell which is meant.
	p.must(os.WriteFile(filepath.Join(cache, "blobs", strings.Repeat("f", 64)), fixture.Read(t, blob), 0o666))
	p = open(t)
	p.give("failed", cache)
	p.waitText(id("error"), "several revisions")
	p.check("!" + element(id("convert")))
}

func TestASourceDroppedWithItsExport(t *testing.T) {
	t.Parallel()
	p := open(t)
	c := p.giveCase("gpt2/nano-gpt-plain")
	export := p.write("convert")
	config := filepath.Join(export, "config.json")
	together := append(c.Paths(), filepath.Join(export, "model.safetensors"), config)
	compare := func() string {
		p := open(t)
		p.give("ready", together...)
		p.show("compare")
		return p.text("main")
	}
	if shown := compare(); !strings.Contains(shown, "The same model") {
		t.Errorf("a sound pair shows %s", shown)
	}
	p.must(os.WriteFile(config, regexp.MustCompile(`"n_head": \d+`).ReplaceAll(fixture.Read(t, config), []byte(`"n_head": 1`)), 0o666))
	if shown := compare(); strings.Contains(shown, "The same model") || !strings.Contains(shown, "n_head") {
		t.Errorf("an edited head count shows %s", shown)
	}
}

func TestRanksInAFolderEach(t *testing.T) {
	t.Parallel()
	c := fixture.Load(t, "meshes/parallel")
	run := filepath.Join(saveAs(t, c, func(i int, _ string) string { return fmt.Sprintf("run/rank_%d/model.pt", i) }), "run")
	p := open(t)
	p.give("ready", run)
	p.expectOneCheckpoint()
	c.CheckOutput(t, p.write("convert"))

	for _, inside := range []string{"", "model.pt"} {
		p := open(t)
		for i, rank := range []string{"rank_2", "rank_0", "rank_3"} {
			p.add(filepath.Join(run, rank, inside), i+1)
		}
		p.waitText(id("checkpoint"), "Incomplete")
		p.screenshot("ranks-incomplete")
		p.add(filepath.Join(run, "rank_1", inside), 4)
		p.expectOneCheckpoint()
		c.CheckOutput(t, p.write("convert"))
	}
}

func TestASoundCopyReplacesAShardThatFailedItsChecksum(t *testing.T) {
	t.Parallel()
	c := fixture.Load(t, "formats/bin-shards")
	model := filepath.Join(saveAs(t, c, func(_ int, old string) string { return old }), "model")
	p := open(t)
	shards, err := filepath.Glob(filepath.Join(model, "*.bin"))
	p.must(err)
	sound := fixture.Read(t, shards[0])
	p.must(os.WriteFile(shards[0], fixture.FlipStoredBit(t, sound), 0o666))
	p.give("ready", model)
	p.click(id("convert"))
	p.waitState("failed")
	p.waitText(id("error"), "checksum")

	again := strings.Replace(filepath.Base(shards[0]), ".bin", " (1).bin", 1)
	p.drop(filepath.Join(fixture.Save(t, source.Bytes(again, sound)), again))
	p.click(id("join"))
	p.waitText(id("replaced"), "replaces the earlier")
	p.waitState("ready")
	p.expectOneCheckpoint()
	c.CheckOutput(t, p.write("convert"))
}

func TestABrokenSetIsMarkedAndNotChosen(t *testing.T) {
	t.Parallel()
	shard := fixture.Files(t, fixture.Path(t, "formats/bin-shards/model"))[1]
	shard.Name = "all/z/" + strings.Replace(filepath.Base(shard.Name), ".bin", " (1).bin", 1)
	c := fixture.Load(t, "formats/tied")
	whole, rank := fixture.Files(t, c.Paths()...)[0], fixture.Ranks(t, 2, 1)[0]
	whole.Name, rank.Name = "all/a/model.pt", "all/y/model.pt"
	p := open(t)
	p.give("ready", filepath.Join(fixture.Save(t, shard, whole, rank, source.Bytes("all/x/model.pt", []byte("PK"))), "all"))
	p.waitText(id("checkpoint")+"[aria-current]", "all/a")
	marks := eval[[]string](p, fmt.Sprintf("Array.from(document.querySelectorAll(%q), e => e.textContent)", id("checkpoint")+" .tags"))
	if want := []string{"Unreadable", "Incomplete", "Incomplete", ""}; !slices.Equal(marks, want) {
		t.Errorf("the marks are %q, want %q", marks, want)
	}
	p.screenshot("broken-sets")
	c.CheckOutput(t, p.write("convert"))
}

func TestPartsAndTheirConfigAreFound(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("ready", fixture.Path(t, "field/numbered-parts/model"))
	p.expectOneCheckpoint()
	p.waitText(id("findings"), "read as one model")
	p.wait(element(id("fit") + "[data-verdict=fits]"))

	p = open(t)
	p.give("ready", fixture.Path(t, "field/config-in-subfolder/actor"))
	p.waitText(id("findings"), "actor/huggingface")
	p.screenshot("config-from-elsewhere")
	fixture.Read(t, filepath.Join(p.write("convert"), "config.json"))
}

func TestARunTooLargeForThePage(t *testing.T) {
	t.Parallel()
	metadata := "\x80\x02ctorch.distributed.checkpoint.metadata\nMetadata\n)\x81" + strings.Repeat("Nb", 1_600_000) + "."
	p := open(t)
	p.give("failed", filepath.Join(fixture.Save(t, source.Bytes("run/.metadata", []byte(metadata))), "run"))
	p.waitText(id("error"), "more than the page can hold")
}

// BenchmarkLargeRun opens a distributed checkpoint of an 8B model with Adam, and one at the page's limit.
func BenchmarkLargeRun(b *testing.B) {
	for _, ranks := range []int{256, 572} {
		b.Run(strconv.Itoa(ranks), func(b *testing.B) {
			p, run := openFresh(b), filepath.Join(fixture.Save(b, fixture.Distributed(b, ranks, 873)...), "run")
			added := browserOf(b).WatchMemory()
			for b.Loop() {
				p.give("ready", run)
			}
			b.ReportMetric(float64(added()>>20), "MiB-added")
		})
	}
}
