package browsertests

import (
	"fmt"
	"strings"
	"testing"
	"time"

	cdppage "github.com/chromedp/cdproto/page"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
)

// openStage adds an element to the page, for HTML of the test's own.
func openStage(t *testing.T) *page {
	t.Helper()
	p := open(t)
	p.run(`document.body.prepend(Object.assign(document.createElement("div"), {id: "stage"}))`)
	t.Cleanup(func() { p.run("stage.remove()") })
	return p
}

func (p *page) render(html string) { p.t.Helper(); p.run(fmt.Sprintf("morph(stage, %q)", html)) }

func TestRenderKeepsWhatTheUserDid(t *testing.T) {
	t.Parallel()
	p := openStage(t)
	const (
		field = `<p id="row"><input id="field" value="start"></p>`
		rest  = `<details id="shut"><summary>a</summary>%[1]s</details><details id="opened" open><summary>b</summary>%[1]s</details>
			<input type="checkbox" id="box"><textarea id="list" rows="2">1&#10;2&#10;3&#10;4&#10;5&#10;6&#10;7&#10;8</textarea>`
	)
	p.render(field + fmt.Sprintf(rest, "old") + "<hr>")
	for _, selector := range []string{"#shut summary", "#opened summary", "#box"} {
		p.click(selector)
	}
	p.run("list.scrollTop = 20")

	p.render("<h1>new</h1>" + fmt.Sprintf(rest, "new"))
	p.check(`!window.field`, `!document.querySelector("hr")`, `shut.open && !opened.open && box.checked`, `shut.textContent === "anew"`, `list.scrollTop === 20`)

	p.render(field + "<hr><br>")
	p.fill("#field", "typed")
	p.press(kb.ArrowLeft + kb.ArrowLeft)
	for _, html := range []string{"<h1></h1>" + field + "<hr><br>", "<br><hr>" + field, field + "<hr><br>"} {
		p.render(html)
		p.check(`document.activeElement === field && field.value === "typed" && field.selectionStart === 3`, fmt.Sprintf("stage.innerHTML === %q", html))
	}
}

func TestRenderOverrulesTheUserWhenTheViewChanges(t *testing.T) {
	t.Parallel()
	p := openStage(t)
	const view = `<input id="field" value="%s"><input type="checkbox" id="box" %s><details id="more" %s><summary>a</summary></details>
		<select id="menu"><option>a<option %s>b<option>c</select><svg viewBox="0 0 9 9"><rect id="bar" width="%d"/></svg>`
	p.render(fmt.Sprintf(view, "one", "checked", "open", "", 1))
	p.fill("#field", "typed")
	p.click("#box")
	p.click("#box")
	p.pick("#menu", "c")
	p.render(fmt.Sprintf(view, "two", "", "", "selected", 5))
	p.check(`field.value === "two"`, `!box.checked`, `!more.open`, `menu.value === "b"`, `bar.width.baseVal.value === 5`)
}

func TestActions(t *testing.T) {
	t.Parallel()
	p := openStage(t)
	p.render(`<input id="field" data-on-input="type">
		<input id="box" type="checkbox" data-on-change="tick">
		<button data-on-click="follow" data-arg="&lt;7&gt;"><b id="inner">x</b></button>
		<textarea id="list" rows="2" data-on-scroll="roll" data-on-keydown="key" data-keys="ArrowDown Enter">1&#10;2&#10;3&#10;4&#10;5&#10;6&#10;7&#10;8</textarea>`)
	p.run(`window.actions = []; window.deliver = host.deliver; void (host.deliver = event => actions.push(event.action))`)
	defer p.run("void (host.deliver = deliver)")
	expect := func(part string) {
		t.Helper()
		p.wait("actions.length > 0")
		if got := eval[string](p, "actions.shift()"); !strings.Contains(got, part) {
			t.Fatalf("got %s, want it to hold %s", got, part)
		}
	}
	p.click("#field")
	p.press("4")
	expect(`"name":"type","value":"4"`)
	p.click("#box")
	expect(`"checked":true`)
	p.click("#inner")
	expect(`"name":"follow","arg":"<7>"`)
	p.click("#list")
	p.press("x" + kb.ArrowDown)
	expect(`"key":"ArrowDown"`)
	p.run("list.scrollTop = 20")
	expect(`"scrollTop":20`)
}

func TestClipboard(t *testing.T) {
	t.Parallel()
	onRoutes(t, func(p *page) {
		p.giveCase(hostingCase)
		p.convertOnly()
		p.run(`document.body.appendChild(Object.assign(document.createElement("textarea"), {id: "pasted", value: "stale"})).select()`)
		defer p.run("pasted.remove()")
		control := func(key string) { p.must(p.Do(chromedp.KeyEvent(key, chromedp.KeyModifiers(kb.ModifierCtrl)))) }
		control("x") // The clipboard outlasts a tab.
		p.wait(`pasted.value === ""`)
		p.click(id("copy-snippet"))
		p.waitText(id("copy-snippet"), "Copied")
		p.run("pasted.focus()")
		control("v")
		p.wait(`pasted.value.includes("from_pretrained")`)
	}, viaOPFS, viaHTTP)
}

func TestLeaveWarning(t *testing.T) {
	t.Parallel()
	p := openFresh(t)
	p.giveCase(hostingCase)
	p.convertOnly()
	dialogs := chromedp.Events(p.Context, cdppage.JavascriptDialogOpening)
	p.run("window.stayed = setTimeout(() => location.reload())")
	timer := time.AfterFunc(p.Timeout, p.Close)
	for dialog, err := range dialogs {
		p.must(err)
		if dialog.Type != "beforeunload" {
			t.Errorf("got a dialog of type %s", dialog.Type)
		}
		break
	}
	timer.Stop()
	_, err := chromedp.Call(p.Context, cdppage.HandleJavaScriptDialog, cdppage.HandleJavaScriptDialogParams{Accept: false})
	p.must(err)
	p.downloadOutputs()
	p.must(p.Do(chromedp.Reload()))
	p.check("!window.stayed")
}
