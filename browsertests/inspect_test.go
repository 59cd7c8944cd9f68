package browsertests

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/chromedp/chromedp/kb"

	"depickle/internal/testing/fixture"
)

func atPath(testID, path string) string { return fmt.Sprintf("%s[data-path=%q]", id(testID), path) }

func TestCallsAndMarkupStayText(t *testing.T) {
	t.Parallel()
	p := open(t)
	c := p.giveCase("page/untrusted")
	p.waitText(id("danger"), "system")
	p.click(id("danger") + " button")
	p.waitText(id("call")+"[data-class=dangerous]", "echo")
	p.waitText(id("call")+"[data-class=dangerous]", "<b>hello</b>")
	p.waitText(id("call")+"[data-class=unknown]", "page.Callback")
	p.waitText(id("tensors"), "<img src=x onerror=alert(1)>")
	p.waitText(id("tensors"), `turned\u202ethgiew`)
	p.click(atPath("branch", "hyper_parameters"))
	p.waitText(atPath("branch", "hyper_parameters.note"), "<script>alert(2)</script>")
	p.check(`!document.querySelector("#app :is(img, script, b)")`, `!/\bsafe\b/i.test(document.body.innerText)`)

	p.show("convert")
	c.CheckOutput(t, p.write("convert"))
	p.waitText(id("danger"), "system")
}

func TestDangerOfAnUnreadableFile(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "model.pt")
	p := open(t)
	p.must(os.WriteFile(path, []byte("\x80\x02cposix\nsystem\nX\x04\x00\x00\x00echo\x85R"), 0o666))
	p.give("failed", path)
	p.waitText(id("danger"), "posix.system")
	p.waitText(id("call"), "echo")
}

func TestValuesOfATensor(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.giveCase("page/untrusted")
	p.show("inspect")
	p.fill(id("search"), "ENCODER bias")
	p.waitText(id("tensor-count"), "1 of 6")
	p.click(id("tensor"))
	p.waitText(id("first-values"), "-2, 0, 0.5, 3, NaN")
	p.waitText(id("stats"), "Min-2Max3Mean0.375")
	if bars := p.count(id("histogram") + " rect"); bars != 4 {
		t.Errorf("the histogram has %d bars for 4 finite values", bars)
	}

	p.click(atPath("branch", "state_dict"))
	p.click(atPath("branch", "state_dict.encoder.weight"))
	p.wait(element(id("matrix")))

	p.click(id("scan"))
	p.waitText(id("findings"), "encoder.bias")
	p.waitText(id("tensor"), "1 NaN")
}

func TestExportFromTheTree(t *testing.T) {
	t.Parallel()
	p := open(t)
	c := p.giveCase("edges/ema")
	p.show("inspect")
	p.click(atPath("branch", "ema"))
	p.click(atPath("export", "ema.shadow"))
	c.CheckOutput(t, p.write("convert"))
}

func TestTableOfAHundredThousandTensors(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("ready", zeros(t, 100_000, 1))
	p.show("inspect")
	p.waitText(id("tensor-count"), "100,000 tensors")
	p.click(id("sort-name"))
	p.wait(element("[aria-sort=ascending]"))

	table := element(id("tensors"))
	p.run(table + ".scrollIntoView(); " + table + ".scrollTop = 32 * 50000")
	p.wait(`(box => document.elementFromPoint(box.x + 40, box.y + 48).textContent === "layers.50000.weight")(` + table + `.getBoundingClientRect())`)
	if rows := p.count(id("tensor")); rows > 100 {
		t.Errorf("the document holds %d rows", rows)
	}

	p.run(table + ".focus()")
	p.press(kb.End + kb.ArrowUp)
	p.waitText(".row.cursor", "layers.99998.weight")
	p.press(kb.Enter)
	p.waitText(id("detail"), "layers.99998.weight")

	p.fill(id("search"), "layers.7777")
	p.waitText(id("tensor-count"), "11 of 100,000")
	p.waitText(id("tensor"), "layers.7777.weight")
	p.click(id("show-more"))
	p.wait(fmt.Sprintf("document.querySelectorAll(%q).length === 200", id("branch")))
}

func TestReportOfAnOpenedCheckpoint(t *testing.T) {
	t.Parallel()
	p := open(t)
	c := p.giveCase("formats/bare-tensor")
	want := c.Tensors["tensor"]
	fixture.Holds(t, "report", p.report(), map[string]any{
		"schema": 1, "tensors": []map[string]any{{"path": "tensor", "dtype": want.DType, "shape": want.Shape}},
	})
}
