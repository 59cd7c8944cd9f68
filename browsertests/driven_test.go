//go:build firefox || webkit

package browsertests

import (
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"depickle/internal/testing/fixture"
)

// A remoteBrowser works the one tab of a browser other than Chromium.
type remoteBrowser interface {
	Navigate(url string) error
	Eval(expression string, value any) error
	Click(selector string) error
	Choose(selector string, paths ...string) error
}

// driven is that tab, which fails its test when a step fails.
type driven struct {
	remoteBrowser
	t *testing.T
}

func drive(t *testing.T, browser remoteBrowser, url string) driven {
	t.Helper()
	d := driven{browser, t}
	d.must(d.Navigate(url))
	d.waitState("empty")
	return d
}

// wait returns once a JavaScript expression, or the promise that it gives, is truthy.
func (d driven) wait(expression string) {
	d.t.Helper()
	d.must(d.Eval("(async () => { while (!await ("+expression+")) await new Promise(go => setTimeout(go, 20)) })()", nil))
}

func (d driven) must(err error) {
	d.t.Helper()
	if err != nil {
		var shown string
		_ = d.Eval("document.body.innerText.slice(0, 3000)", &shown)
		d.t.Fatalf("%v; the page shows:\n%s", err, shown)
	}
}

func (d driven) text(expression string) (text string) {
	d.t.Helper()
	d.wait(expression)
	d.must(d.Eval(expression+".textContent", &text))
	return text
}

func (d driven) waitState(want string) {
	d.t.Helper()
	state, got := element(id("status"))+"?.dataset.state", ""
	d.wait(fmt.Sprintf(`[%q, "failed"].includes(%s)`, want, state))
	d.must(d.Eval(state, &got))
	if got != want {
		d.must(fmt.Errorf("the state is %s, want %s", got, want))
	}
}

// give chooses files, and those in folders. No driver can drag files or work the folder dialog.
func (d driven) give(paths ...string) {
	d.t.Helper()
	var files []string
	for _, path := range paths {
		inside, _ := filepath.Glob(filepath.Join(path, "*"))
		if len(inside) == 0 {
			inside = []string{path}
		}
		files = append(files, inside...)
	}
	d.must(d.Choose(id("file-input"), files...))
	d.waitState("ready")
}

// write runs a job to "verified", and returns the names of its outputs.
func (d driven) write(job string, c fixture.Case) (names []string) {
	d.t.Helper()
	d.give(c.Paths()...)
	d.must(d.Click(id(job)))
	d.waitState("verified")
	d.must(d.Eval(outputNames, &names))
	return names
}

func (d driven) judge(c fixture.Case) {
	d.t.Helper()
	d.give(c.Paths()...)
	if got, want := d.text(element(id("ghost-verdict"))), c.Ghost["verdict"].(string); !strings.Contains(got, want) {
		d.t.Errorf("got the verdict %q, want %s", got, want)
	}
}

// fill sets the text of a field, as typing would.
func (d driven) fill(testID, text string) {
	d.t.Helper()
	d.wait(element(id(testID)))
	d.must(d.Eval(fmt.Sprintf(`((field) => {
		field.value = %q;
		for (const type of ["input", "change"]) field.dispatchEvent(new Event(type, {bubbles: true}));
	})(%s)`, text, element(id(testID))), nil))
}

// tryAdapter stops a generation, and then generates and scores with an adapter and its base.
func (d driven) tryAdapter(c fixture.Case) {
	d.t.Helper()
	want := c.Forward(d.t)
	d.give(append(c.Paths(), fixture.LetterTokenizer(d.t))...)
	d.must(d.Click(id("try")))
	d.fill("prompt", fixture.Letters(want.IDs[:want.Prompt]))
	d.fill("temperature", "0")
	d.fill("tokens", "1000000")
	d.must(d.Click(id("generate")))
	d.wait(element(id("generated")) + "?.textContent.length > 50")
	d.must(d.Click(id("cancel")))
	d.waitState("ready")
	if note := d.text(element(id("generated-note"))); !strings.Contains(note, "stopped") {
		d.t.Errorf("after Stop it says %q", note)
	}

	d.fill("tokens", strconv.Itoa(len(want.Greedy)))
	d.must(d.Click(id("generate")))
	d.wait(element(id("generated-base")) + ".textContent")
	d.waitState("ready")
	for result, ids := range map[string][]int{"generated": want.Greedy, "generated-base": want.Base.Greedy} {
		if got := d.text(element(id(result))); got != fixture.Letters(ids) {
			d.t.Errorf("%s is %q, want %q", result, got, fixture.Letters(ids))
		}
	}
	d.fill("score-text", fixture.Letters(want.IDs))
	d.must(d.Click(id("score")))
	showsLoss(d.t, d.text(element(id("loss"))), want.Loss())
	showsLoss(d.t, d.text(element(id("base-loss"))), want.Base.Loss())
}

// convert takes a file to "verified".
func (d driven) convert(path string) {
	d.t.Helper()
	d.give(path)
	d.must(d.Click(id("convert")))
	d.waitState("verified")
}

// cancelAfter converts a model, and then cancels another conversion once an expression is truthy. The first output is then an earlier one.
func (d driven) cancelAfter(model forged, begun string) {
	d.t.Helper()
	d.convert(model.path)
	d.give(zeros(d.t, 15, 1<<22))
	d.must(d.Click(id("convert")))
	d.wait(fmt.Sprintf("Promise.resolve(%s).then(begun => begun && %s && (%[2]s.click(), true))", begun, element(id("cancel"))))
	d.wait(element(id("notice")) + `?.textContent.includes("Cancelled")`)
}

// diesOf has the worker that follows "Clear" run a script at its first request, and checks what the page says then.
func (d driven) diesOf(script, path, cause string) {
	d.t.Helper()
	d.must(d.Eval(fmt.Sprintf(`void (window.Worker = class extends Worker {
		constructor() {
			window.Worker = Object.getPrototypeOf(Worker);
			super(URL.createObjectURL(new Blob([%q, document.getElementById("runtime").textContent], {type: "text/javascript"})));
		}
	})`, `addEventListener("message", ({data}) => { if (data.body) { `+script+` } });`), nil))
	d.must(d.Click(id("clear")))
	d.waitState("empty")
	d.must(d.Choose(id("file-input"), path))
	if got := d.text(element(id("error"))); !strings.Contains(got, cause) {
		d.t.Errorf("it says %q, want %q", got, cause)
	}
}
