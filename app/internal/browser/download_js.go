package browser

import (
	"syscall/js"
	"time"
)

// Chromium drops downloads beyond the tenth in a second.
const downloadGap = 150 * time.Millisecond

// Download hands staged outputs to the browser. For more than one, Chromium asks
// the user once whether the site may download several files.
func (p *Page) Download(outputs ...Output) {
	for i, output := range outputs {
		p.staging.downloading(p.handle(output.ID).Get("area").String(), time.Duration(i)*downloadGap, outputs)
	}
	go func() {
		for _, output := range outputs {
			blob := p.handle(output.ID).Get("blob")
			if err := probe(blob); err != nil {
				p.fail("output-gone", "Run the job again.", "the browser no longer holds %s", output.Name)
				return
			}
			download(output.Name, blob)
			time.Sleep(downloadGap)
		}
	}()
}

// DownloadText hands a small file, such as a report, to the browser.
func (p *Page) DownloadText(name string, text []byte) {
	download(name, global.Get("Blob").New([]any{toJS(text)}))
}

// SaveOffline downloads the page itself, as it was before anything was opened.
func (p *Page) SaveOffline() {
	download("depickle.html", global.Get("Blob").New([]any{host.Call("source")}, object{"type": "text/html"}))
}

// Clear removes every staged output, each as soon as its download has had time to finish.
func (p *Page) Clear() { p.staging.clear() }

func download(name string, blob js.Value) {
	url := global.Get("URL").Call("createObjectURL", blob)
	link := document.Call("createElement", "a")
	link.Set("href", url)
	link.Set("download", name)
	link.Call("click")
	time.AfterFunc(10*time.Second, func() { global.Get("URL").Call("revokeObjectURL", url) })
}
