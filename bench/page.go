//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/chromedp/chromedp"

	"depickle/internal/testing/driver"
)

// inBrowser opens a page in a new browser, and measures the memory that a job adds. The page's host has the cached files too.
func (b *bench) inBrowser(ctx context.Context, html string, job func(*driver.Tab) (sample, error), after func(*driver.Tab) error) (sample, error) {
	host := http.NewServeMux()
	host.Handle("/", http.FileServer(http.Dir(b.dir)))
	host.HandleFunc("/{$}", func(w http.ResponseWriter, r *http.Request) { http.ServeFile(w, r, html) })
	server := httptest.NewServer(host)
	defer server.Close()
	profile := filepath.Join(b.scratch, "browser")
	defer os.RemoveAll(profile)
	browser, err := driver.LaunchChrome(profile)
	if err != nil {
		return sample{}, err
	}
	defer browser.Close()
	tab, err := browser.NewTab()
	if err != nil {
		return sample{}, err
	}
	defer context.AfterFunc(ctx, tab.Close)()
	tab.Timeout = 30 * time.Minute
	if err := errors.Join(tab.Do(chromedp.Navigate(server.URL)), await(tab, "[data-state=empty]")); err != nil {
		return sample{}, err
	}
	time.Sleep(3 * time.Second) // for the browser to become idle, as it would while a user finds the file

	addedMemory := browser.WatchMemory()
	s, err := job(tab)
	if s.memory = addedMemory(); err == nil && after != nil {
		err = after(tab)
	}
	return s, err
}

func (b *bench) runPage(ctx context.Context, row row, input, out string) (sample, error) {
	return b.inBrowser(ctx, b.page, fromDrop(row, input, out), func(tab *driver.Tab) error {
		if row.writes || b.onlyOurs || row.job == "" {
			return nil
		}
		return saveReport(tab, out)
	})
}

// fromDrop times a row's job from the drop on, unless that has its own times.
func fromDrop(row row, input, out string) func(*driver.Tab) (sample, error) {
	return func(tab *driver.Tab) (sample, error) {
		start := time.Now()
		if err := tab.Drop(row.pathsIn(input)...); err != nil {
			return sample{}, err
		}
		s, err := row.inPage(tab, input)
		if s.times[done] == 0 {
			s.times[done] = time.Since(start)
		}
		if err == nil && row.writes {
			err = downloadOutputs(tab, out)
			s.times[onDisk] = time.Since(start)
		}
		return s, err
	}
}

// runBareLoop copies 500 MB whatever the row's input is, since that is what the rows which use it write.
func (b *bench) runBareLoop(ctx context.Context, _ row, _, out string) (sample, error) {
	input, err := b.input(ctx, "plain-500mb.pt")
	if err := errors.Join(err, warm(input)); err != nil {
		return sample{}, err
	}
	return b.inBrowser(ctx, filepath.Join("bench", "bare-loop.html"), fromDrop(row{inPage: writing("convert"), writes: true}, input, out), nil)
}

// runWllama goes by the times that wllama reports, which leave out its loading and its tokenizer.
func (b *bench) runWllama(ctx context.Context, row row, input, _ string) (sample, error) {
	command := func(name string, args ...string) error {
		_, _, err := timed(exec.CommandContext(ctx, name, args...))
		return err
	}
	_, installing := b.cached("wllama", func(path string) error {
		return command("npm", "install", "--ignore-scripts", "--prefix", path, "@wllama/wllama@3.13.0")
	})
	_, converting := b.cached(row.input+"-gguf", func(path string) error {
		return command("bin/depickle", "convert", "--to", "gguf", "--dtype", "f32", row.pathsIn(input)[0], "-o", path)
	})
	text, err := os.ReadFile(filepath.Join(input, "text.txt"))
	if err := errors.Join(installing, converting, err); err != nil {
		return sample{}, err
	}
	job := fmt.Sprintf("complete(%q, %q, 1).then(t => t.prompt_per_second)", row.input, text)
	if row.job == "run" {
		job = fmt.Sprintf("complete(%q, %q, %d).then(t => t.predicted_per_second)", row.input, prompt, newTokens)
	}
	return b.inBrowser(ctx, filepath.Join("bench", "wllama.html"), func(tab *driver.Tab) (s sample, err error) {
		start := time.Now()
		rate, err := driver.Eval[float64](tab, job)
		s.times[done], s.times[loaded] = time.Since(start), time.Duration(float64(row.tokens)/rate*float64(time.Second))
		return s, err
	}, nil)
}

// writing returns the job of a button, given by its test id, that ends in verified files.
func writing(button string) func(*driver.Tab, string) (sample, error) {
	return func(tab *driver.Tab, _ string) (sample, error) {
		if err := click(tab, button); err != nil {
			return sample{}, err
		}
		return sample{}, await(tab, "[data-state=verified]")
	}
}

// quantizing returns the job of converting to GGUF.
func quantizing(mix string) func(*driver.Tab, string) (sample, error) {
	return func(tab *driver.Tab, input string) (sample, error) {
		for _, choice := range [][2]string{{"to", "gguf"}, {"quantize", mix}} {
			if err := fill(tab, map[string]string{choice[0]: choice[1]}); err != nil {
				return sample{}, err
			}
		}
		return writing("convert")(tab, input)
	}
}

// averaging takes every checkpoint of a run.
func averaging(tab *driver.Tab, input string) (sample, error) {
	if err := click(tab, "average-ticked"); err != nil {
		return sample{}, err
	}
	if _, err := driver.Eval[bool](tab, `(document.querySelectorAll("[data-testid=tick-step]:not(:checked)").forEach(box => box.click()), true)`); err != nil {
		return sample{}, err
	}
	return writing("average")(tab, input)
}

// showing returns a job that ends when an element is there.
func showing(id string) func(*driver.Tab, string) (sample, error) {
	return func(tab *driver.Tab, _ string) (sample, error) { return sample{}, await(tab, testID(id)) }
}

func listing(tab *driver.Tab, _ string) (sample, error) {
	if err := click(tab, "job-inspect"); err != nil {
		return sample{}, err
	}
	return sample{}, await(tab, testID("tensor-count"))
}

func scoring(tab *driver.Tab, input string) (s sample, err error) {
	text, err := os.ReadFile(filepath.Join(input, "text.txt"))
	if err := errors.Join(err, click(tab, "try")); err != nil {
		return s, err
	}
	s.times[done], err = submit(tab, "score", map[string]string{"score-text": string(text)})
	s.times[loaded] = s.times[done]
	return s, err
}

// generating does so twice, since the first time loads the weights.
func generating(prompt string) func(*driver.Tab, string) (sample, error) {
	return func(tab *driver.Tab, _ string) (s sample, err error) {
		if err := click(tab, "try"); err != nil {
			return s, err
		}
		fields := map[string]string{"prompt": prompt, "tokens": fmt.Sprint(newTokens), "temperature": "0"}
		if s.times[done], err = submit(tab, "generate", fields); err == nil {
			s.times[loaded], err = submit(tab, "generate", nil)
		}
		return s, err
	}
}

// submit fills in fields by their test ids, and returns how long the page works after a click on the button.
func submit(tab *driver.Tab, button string, fields map[string]string) (time.Duration, error) {
	if err := fill(tab, fields); err != nil {
		return 0, err
	}
	start := time.Now()
	if err := click(tab, button); err != nil {
		return 0, err
	}
	if err := await(tab, "[data-state=working]"); err != nil {
		return 0, err
	}
	err := await(tab, "[data-state=ready]")
	return time.Since(start), err
}

// fill sets fields by their test ids, and waits until the page has taken them in.
func fill(tab *driver.Tab, fields map[string]string) error {
	for id, value := range fields {
		if err := await(tab, testID(id)); err != nil {
			return err
		}
		if _, err := driver.Eval[bool](tab, fmt.Sprintf(`((field) => {
			field.value = %q;
			for (const type of ["input", "change"]) field.dispatchEvent(new Event(type, {bubbles: true}));
			return true;
		})(document.querySelector(%q))`, value, testID(id))); err != nil {
			return err
		}
	}
	return await(tab, "[data-state=ready]")
}

func testID(id string) string { return "[data-testid=" + id + "]" }

// click waits for a button, given by its test id, to be enabled.
func click(tab *driver.Tab, id string) error {
	if err := await(tab, testID(id)+":not(:disabled)"); err != nil {
		return err
	}
	return tab.Click(testID(id))
}

// await returns as soon as an element matches, or with the page's error. Polling would add its interval to the time.
func await(tab *driver.Tab, selector string) error {
	_, err := driver.Eval[bool](tab, fmt.Sprintf(`new Promise((resolve, reject) => {
		const look = () => {
			if (document.querySelector(%q)) resolve(true);
			else if (document.querySelector("[data-state=failed]")) reject(new Error(document.querySelector("[data-testid=error]")?.textContent));
			else return;
			observer.disconnect();
		};
		const observer = new MutationObserver(look);
		observer.observe(document, {subtree: true, childList: true, attributes: true});
		look();
	})`, selector))
	return err
}

func downloadOutputs(tab *driver.Tab, out string) error {
	names, err := driver.Eval[[]string](tab, `Array.from(document.querySelectorAll("[data-testid=download]"), e => e.dataset.name)`)
	if err != nil {
		return err
	}
	return tab.Download(out, len(names), func() (err error) {
		for _, name := range names {
			err = errors.Join(err, tab.Click(fmt.Sprintf("[data-testid=download][data-name=%q]", name)))
		}
		return err
	})
}

func saveReport(tab *driver.Tab, out string) error {
	if err := tab.Download(out, 1, func() error { return tab.Click("[data-testid=download-report]") }); err != nil {
		return err
	}
	files, err := os.ReadDir(out)
	if err != nil {
		return err
	}
	return os.Rename(filepath.Join(out, files[0].Name()), filepath.Join(out, "report.json"))
}
