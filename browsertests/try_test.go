package browsertests

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"depickle/internal/testing/fixture"
)

// withLetters returns copies of a case's inputs, the first with a tokenizer.
func withLetters(t *testing.T, c fixture.Case) (paths []string) {
	t.Helper()
	dir := t.TempDir()
	for _, name := range c.Inputs {
		paths = append(paths, filepath.Join(dir, name))
	}
	if err := os.CopyFS(dir, os.DirFS(c.Dir)); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(filepath.Join(paths[0], "tokenizer.json"), fixture.Read(t, fixture.LetterTokenizer(t)), 0o666); err != nil {
		t.Fatal(err)
	}
	return paths
}

func (p *page) try() {
	p.t.Helper()
	p.click(id("try"))
	p.wait(element(id("generate")))
	p.waitState("ready")
}

// runModel presses a button, and returns the text of its result.
func (p *page) runModel(button, result string) string {
	p.t.Helper()
	// The work may be over before a poll sees it.
	p.run(`window.worked = false; window.watcher?.disconnect();
		(window.watcher = new MutationObserver(() => { window.worked = true })).observe(` + element(id("status")) +
		`, {attributeFilter: ["data-state"]})`)
	p.click(id(button))
	p.wait("window.worked")
	p.waitState("ready")
	return p.text(id(result))
}

// showsLoss allows for the three decimals on screen.
func showsLoss(tb testing.TB, shown string, want float64) {
	tb.Helper()
	if got, err := strconv.ParseFloat(shown, 64); err != nil || math.Abs(got-want) > 6e-4 {
		tb.Errorf("the loss is %q, want %.4f", shown, want)
	}
}

func (p *page) generatesAndScores(want fixture.Forward) {
	p.t.Helper()
	p.fill(id("prompt"), fixture.Letters(want.IDs[:want.Prompt]))
	p.fill(id("temperature"), "0")
	p.fill(id("tokens"), strconv.Itoa(len(want.Greedy)))
	if got := p.runModel("generate", "generated"); got != fixture.Letters(want.Greedy) {
		p.t.Errorf("it wrote %q, want %q", got, fixture.Letters(want.Greedy))
	}
	p.fill(id("score-text"), fixture.Letters(want.IDs))
	showsLoss(p.t, p.runModel("score", "loss"), want.Loss())
}

func TestTryAModelWhoseTokenizerComesLater(t *testing.T) {
	t.Parallel()
	p := open(t)
	c := p.giveCase("forward/trained-llama")
	p.try()
	p.waitText(id("question"), "tokenizer.json")
	p.look("try-no-tokenizer")
	p.drop(fixture.LetterTokenizer(t))
	p.wait("!" + element(id("question")))
	p.waitState("ready")
	p.generatesAndScores(c.Forward(t))
	p.waitText(id("window-rule"), "one window")
}

func TestTryAnAdapterBesideItsBase(t *testing.T) {
	t.Parallel()
	p, c := open(t), fixture.Load(t, "forward/lora-on-bf16")
	want := c.Forward(t)
	p.give("ready", withLetters(t, c)...)
	p.try()
	p.generatesAndScores(want)
	if got := p.text(id("generated-base")); got != fixture.Letters(want.Base.Greedy) {
		t.Errorf("the base wrote %q, want %q", got, fixture.Letters(want.Base.Greedy))
	}
	showsLoss(t, p.text(id("base-loss")), want.Base.Loss())
	p.waitText(id("change"), fmt.Sprintf("by %.3f ±", math.Abs(want.Loss()-want.Base.Loss())))
	most := 0
	change := func(i int) float64 { return math.Abs(float64(want.Logprobs[i] - want.Base.Logprobs[i])) }
	for i := range want.Logprobs {
		if change(i) > change(most) {
			most = i
		}
	}
	if got := p.text(id("changed-tokens") + " td"); got != fixture.Letters(want.IDs[:most+2]) {
		t.Errorf("the token that changed most ends %q, want token %d", got, most+1)
	}
}

func TestStopKeepsTheModelLoaded(t *testing.T) {
	t.Parallel()
	p, c := open(t), fixture.Load(t, "forward/gpt2")
	paths, want := withLetters(t, c), c.Forward(t)
	p.give("ready", paths...)
	p.try()
	p.fill(id("tokens"), "1000000")
	p.click(id("generate"))
	p.wait(element(id("generated")) + "?.textContent.length > 50")
	p.waitText(id("progress"), "tokens a second")
	p.waitState("working")
	p.screenshot("try-streaming")
	p.click(id("cancel"))
	p.waitState("ready")
	p.waitText(id("generated-note"), "stopped")

	p.must(os.RemoveAll(paths[0])) // Only a worker that still holds the weights can go on.
	p.generatesAndScores(want)
}

func TestScoreADroppedText(t *testing.T) {
	t.Parallel()
	p, c := open(t), fixture.Load(t, "forward/long")
	want, text := c.Forward(t), filepath.Join(t.TempDir(), "mine.txt")
	p.give("ready", withLetters(t, c)...)
	p.try()
	p.must(os.WriteFile(text, []byte(fixture.Letters(want.IDs)), 0o666))
	p.drop(text)
	showsLoss(t, p.text(id("loss")), want.Loss())
	p.waitText(id("findings"), "hardly better than guessing")
	p.look("try-dropped-text")

	endless := filepath.Join(t.TempDir(), "endless.txt")
	p.must(os.WriteFile(endless, []byte(strings.Repeat(fixture.Letters(want.IDs), 2000)), 0o666))
	p.drop(endless)
	p.waitText(id("progress"), "left in this step")
	p.click(id("cancel"))
	p.waitText(id("notice"), "Stopped")
	p.waitState("ready")
}

func TestRunTheWrittenFiles(t *testing.T) {
	t.Parallel()
	for job, name := range map[string]string{"convert": "forward/trained-gpt2", "merge": "forward/dora-conv1d"} {
		t.Run(job, func(t *testing.T) {
			p, c := open(t), fixture.Load(t, name)
			p.give("ready", withLetters(t, c)...)
			p.write(job)
			p.runModel("run-written", "generated")
			if p.text("h1") != "written" || p.count(id("generated-base")) > 0 {
				t.Errorf("it runs %s", p.text("main"))
			}
			p.look("try-written-" + job)
			p.generatesAndScores(c.Forward(t))
		})
	}
}

// A model's weights are a hole on disk here, and are never read.
func TestAModelOverTheBudgetSaysSoBeforeStarting(t *testing.T) {
	t.Parallel()
	const rows, width = 20_000_000, 16 // Two matrices of 1.28 GB.
	dir := withLetters(t, fixture.Load(t, "forward/trained-llama"))[0]
	weights, config := filepath.Join(dir, "model.safetensors"), filepath.Join(dir, "config.json")
	tensors, _ := fixture.Safetensors(t, weights)
	var entries []string
	var size int64
	for name, tensor := range tensors {
		shape, start, bytes := tensor.Shape, size, int64(4)
		if strings.Contains(name, "embed_tokens") || strings.Contains(name, "lm_head") {
			shape = []int64{rows, width}
		}
		for _, n := range shape {
			bytes *= n
		}
		size += bytes
		entries = append(entries, fmt.Sprintf(`%q:{"dtype":"F32","shape":%s,"data_offsets":[%d,%d]}`,
			name, strings.ReplaceAll(fmt.Sprint(shape), " ", ","), start, size))
	}
	p := open(t)
	writeHollow(t, weights, entries, size)
	widened := regexp.MustCompile(`"vocab_size": \d+`).ReplaceAll(fixture.Read(t, config), fmt.Append(nil, `"vocab_size": `, rows))
	p.must(os.WriteFile(config, widened, 0o666))
	p.give("ready", dir)
	p.click(id("try"))
	p.waitText(id("too-large"), "depickle run")
	p.waitState("ready")
	if p.count(id("generate")) != 0 || p.count(id("score")) != 1 {
		t.Error("it has to offer scoring alone")
	}
	p.look("try-too-large")
}

func TestWalkHearTheFirstSampleTalk(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.click(id("sample-nanogpt-run"))
	p.waitState("ready")
	p.look("sample")
	if tale := p.runModel("run-sample", "generated"); !strings.Contains(tale, " there was a ") || !strings.Contains(tale, " and found a ") {
		t.Errorf("it tells no tale: %q", tale)
	}
	p.runModel("score", "loss")
	if p.count(id("findings")) > 0 {
		t.Errorf("the example text brings up: %s", p.text(id("findings")))
	}
	p.look("try")
	p.show("health")
	p.click(id("health-try"))
	p.wait(element(id("loss")))
}

func TestWalkSeeWhatTheSampleAdapterChanges(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.click(id("sample-base-and-adapter"))
	p.waitState("ready")
	p.try()
	if p.runModel("generate", "generated") == p.text(id("generated-base")) {
		t.Error("the adapter changes nothing")
	}
	p.runModel("score", "loss")
	p.wait(element(id("change") + ".good"))
	p.look("try-adapter")
}

func TestATwoTurnConversation(t *testing.T) {
	t.Parallel()
	p, dir := open(t), fixture.Path(t, "field/chat-qwen3")
	p.give("ready", filepath.Join(dir, "model"), filepath.Join(dir, "adapter"))
	p.try()
	p.fill(id("message"), "What does the frog say?")
	if got := p.runModel("send", "reply"); got != "It goes croak croak!" || p.text(id("reply-base")) != "The frog says croak." {
		t.Errorf("the adapter answers %q, and the base %q", got, p.text(id("reply-base")))
	}
	p.wait(`document.activeElement.id === "message" && document.activeElement.value === ""`)
	p.press("What does the owl say?\r")
	p.wait(`document.querySelectorAll(".turn").length === 2`)
	p.waitState("ready")

	var report struct {
		Run struct {
			Text     string
			Messages []any
			Cached   int `json:"cached_tokens"`
		}
	}
	p.must(json.Unmarshal(fixture.Read(t, filepath.Join(p.download(id("download-report"), 1), "depickle-chat.json")), &report))
	if run := report.Run; run.Text == "" || run.Text != p.text(id("reply")) || len(run.Messages) != 3 || run.Cached == 0 {
		t.Errorf("the second turn is %+v", run)
	}

	p.choose(id("text-input"), filepath.Join(dir, "sharegpt.json"))
	showsLoss(t, p.text(id("loss")), 0.99826)
	p.waitText(id("change"), "better")
	p.look("try-conversations")
}

func TestWalkTalkToTheChatSample(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.look("welcome")
	p.click(id("sample-chat"))
	p.wait(element(id("send")))
	p.waitState("ready")
	p.look("chat-sample")
	if got := p.runModel("send", "reply"); !strings.Contains(got, "Arr") || !strings.Contains(got, "hoot") {
		t.Errorf("it answers %q", got)
	}
	p.fill(id("message"), "Where does it live?")
	if got := p.runModel("send", "reply-base"); !strings.Contains(got, "owl lives") {
		t.Errorf("it has lost the first turn, and answers %q", got)
	}
	p.look("chat-sample-talking")
}
