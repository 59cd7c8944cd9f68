package browser

import (
	"syscall/js"
	"time"
)

// Chromium drops downloads beyond the tenth in a second.
const downloadGap = 150 * time.Millisecond

type stagedOutput struct {
	area string // empty in a picked folder
	blob js.Value
}

// saved takes over the outputs that the worker committed.
func (p *Page) saved(message js.Value) Saved {
	p.mu.Lock()
	defer p.mu.Unlock()
	saved, area := Saved{Folder: message.Get("folder").String()}, message.Get("area").String()
	for _, file := range elements(message.Get("files")) {
		p.outputs++
		blob := file.Get("blob")
		saved.Outputs = append(saved.Outputs, Output{ID: p.outputs, Name: file.Get("name").String(), Size: sizeOf(blob)})
		p.staged[p.outputs] = stagedOutput{area, blob}
		if area != "" {
			p.staging.hold(area)
		}
	}
	return saved
}

// Download hands staged outputs to the browser. For more than one, Chromium asks
// the user once whether the site may download several files.
func (p *Page) Download(outputs ...Output) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var total int64
	for i, output := range outputs {
		staged, ok := p.staged[output.ID]
		delay := time.Duration(i) * downloadGap
		if total += output.Size; ok {
			keepForDownload(staged.area, delay, total)
		}
		time.AfterFunc(delay, func() {
			// A browser that is short of disk may evict what a site has stored.
			if !ok || probe(staged.blob) != nil {
				p.fail("output-gone", "Run the job again.", "the browser no longer holds %s", output.Name)
				return
			}
			download(output.Name, staged.blob)
		})
	}
}

// Reopen returns outputs as the files of a folder with this name. They can be read until they are discarded.
func (p *Page) Reopen(folder string, outputs ...Output) (files []File) {
	for _, output := range outputs {
		p.mu.Lock()
		blob := p.staged[output.ID].blob
		p.mu.Unlock()
		files = append(files, File{ID: p.keep(blob), Name: folder + "/" + output.Name, Size: output.Size})
	}
	return files
}

// DownloadText hands a small file, such as a report, to the browser.
func (p *Page) DownloadText(name string, text []byte) {
	download(name, global.Get("Blob").New([]any{toJS(text)}))
}

// SaveOffline downloads the page itself, as it was before anything was opened.
func (p *Page) SaveOffline() {
	download("depickle.html", global.Get("Blob").New([]any{host.Call("source")}))
}

// Discard removes the staged outputs of one job, as soon as their download has had time to finish.
func (p *Page) Discard(outputs ...Output) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, output := range outputs {
		p.staging.release(p.staged[output.ID].area)
		delete(p.staged, output.ID)
	}
}

// Clear removes every staged output, each as soon as its download has had time to finish.
func (p *Page) Clear() {
	p.mu.Lock()
	defer p.mu.Unlock()
	clear(p.staged)
	p.staging.clear()
}

func download(name string, blob js.Value) {
	// Given no type, browsers guess one and may add its extension to the name.
	url := global.Get("URL").Call("createObjectURL", blob.Call("slice", 0, sizeOf(blob), "application/octet-stream"))
	link := document.Call("createElement", "a")
	link.Set("href", url)
	link.Set("download", name)
	link.Call("click")
	time.AfterFunc(time.Second, func() { global.Get("URL").Call("revokeObjectURL", url) })
}
