package browsertests

import (
	"fmt"
	"testing"
	"time"

	cdppage "github.com/chromedp/cdproto/page"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
)

func (e *exercise) render(html string) { e.t.Helper(); e.send(command{"do": "render", "text": html}) }

func (p *page) check(claims ...string) {
	p.t.Helper()
	for _, claim := range claims {
		if !eval[bool](p, claim) {
			p.t.Errorf("not so: %s", claim)
		}
	}
}

func TestRenderKeepsWhatTheUserDid(t *testing.T) {
	e := openExercise(t, exerciseSite.serve(t))
	const (
		field = `<p id="row"><input id="field" value="start"></p>`
		rest  = `<details id="shut"><summary>a</summary>%[1]s</details><details id="opened" open><summary>b</summary>%[1]s</details>
			<input type="checkbox" id="box"><textarea id="list" rows="2">1&#10;2&#10;3&#10;4&#10;5&#10;6&#10;7&#10;8</textarea>`
	)
	e.render(field + fmt.Sprintf(rest, "old") + "<hr>")
	for _, selector := range []string{"#shut summary", "#opened summary", "#box"} {
		e.click(selector)
	}
	e.run("list.scrollTop = 20")

	e.render("<h1>new</h1>" + fmt.Sprintf(rest, "new"))
	e.check(`!window.field`, `!document.querySelector("hr")`, `shut.open && !opened.open && box.checked`, `shut.textContent === "anew"`, `list.scrollTop === 20`)

	e.render(field + "<hr><br>")
	e.fill("#field", "typed")
	e.press(kb.ArrowLeft + kb.ArrowLeft)
	for _, html := range []string{"<h1></h1>" + field + "<hr><br>", "<br><hr>" + field, field + "<hr><br>"} {
		e.render(html)
		e.check(`document.activeElement === field && field.value === "typed" && field.selectionStart === 3`, fmt.Sprintf("stage.innerHTML === %q", html))
	}
}

func TestRenderOverrulesTheUserWhenTheViewChanges(t *testing.T) {
	e := openExercise(t, exerciseSite.serve(t))
	const view = `<input id="field" value="%s"><input type="checkbox" id="box" %s><details id="more" %s><summary>a</summary></details>
		<select id="menu"><option>a<option %s>b<option>c</select><svg viewBox="0 0 9 9"><rect id="bar" width="%d"/></svg>`
	e.render(fmt.Sprintf(view, "one", "checked", "open", "", 1))
	e.fill("#field", "typed")
	e.click("#box")
	e.click("#box")
	e.pick("#menu", "c")
	e.render(fmt.Sprintf(view, "two", "", "", "selected", 5))
	e.check(`field.value === "two"`, `!box.checked`, `!more.open`, `menu.value === "b"`, `bar.width.baseVal.value === 5`)
}

func TestActions(t *testing.T) {
	e := openExercise(t, exerciseSite.serve(t))
	e.render(`<input id="field" data-on-input="type">
		<input id="box" type="checkbox" data-on-change="tick">
		<button data-on-click="follow" data-arg="&lt;7&gt;"><b id="inner">x</b></button>
		<textarea id="list" rows="2" data-on-scroll="roll" data-on-keydown="key" data-keys="ArrowDown Enter">1&#10;2&#10;3&#10;4&#10;5&#10;6&#10;7&#10;8</textarea>`)
	e.click("#field")
	e.press("4")
	e.expect("Action", `"Name":"type","Arg":"","Value":"4"`)
	e.click("#box")
	e.expect("Action", `"Checked":true`)
	e.click("#inner")
	e.expect("Action", `"Name":"follow","Arg":"\u003c7\u003e"`)
	e.click("#list")
	e.press("x" + kb.ArrowDown)
	e.expect("Action", `"Key":"ArrowDown"`)
	e.run("list.scrollTop = 20")
	e.expect("Action", `"ScrollTop":20`)
}

func TestClipboard(t *testing.T) {
	for _, r := range []route{viaOPFS, viaHTTP} {
		t.Run(r.name, func(t *testing.T) {
			e := openExercise(t, r.url(t, exerciseSite))
			e.render(fmt.Sprintf(`<button id="copier" data-on-click="run" data-arg='{"do": "clipboard", "text": "from %s"}'>copy</button><input id="field">`, r.name))
			e.click("#copier")
			e.click("#field")
			e.must(e.Do(chromedp.KeyEvent("v", chromedp.KeyModifiers(kb.ModifierCtrl))))
			e.wait(fmt.Sprintf(`field.value === "from %s"`, r.name))
		})
	}
}

func TestLeaveWarning(t *testing.T) {
	e := openExercise(t, exerciseSite.serve(t))
	e.click("body") // Browsers ask only on a page that was used.
	e.send(command{"do": "warn", "text": "yes"})
	dialogs := chromedp.Events(e.Context, cdppage.JavascriptDialogOpening)
	e.run("window.stayed = setTimeout(() => location.reload())")
	timer := time.AfterFunc(e.Timeout, e.Close)
	for dialog, err := range dialogs {
		e.must(err)
		if dialog.Type != "beforeunload" {
			t.Errorf("got a dialog of type %s", dialog.Type)
		}
		break
	}
	timer.Stop()
	_, err := chromedp.Call(e.Context, cdppage.HandleJavaScriptDialog, cdppage.HandleJavaScriptDialogParams{Accept: false})
	e.must(err)
	e.send(command{"do": "warn"})
	e.must(e.Do(chromedp.Reload()))
	e.check("!window.stayed")
}
