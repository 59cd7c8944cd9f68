//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"time"

	"github.com/chromedp/chromedp"

	"depickle/internal/testing/driver"
)

func (b *bench) runPage(ctx context.Context, row row, input, out string) (sample, error) {
	return b.runInBrowser(ctx, filepath.Join("dist", "index.html"), row, input, out)
}

func (b *bench) runReleasedPage(ctx context.Context, row row, input, out string) (sample, error) {
	return b.runInBrowser(ctx, b.release, row, input, out)
}

// runInBrowser does the job with a built page in a new browser, timing it from the drop.
func (b *bench) runInBrowser(ctx context.Context, path string, row row, input, out string) (sample, error) {
	html, err := os.ReadFile(path)
	if err != nil {
		return sample{}, err
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(html) }))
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
	s, err := pageJob(tab, row, input, out)
	s.memory = addedMemory()
	if err == nil && !row.writes() {
		err = saveReport(tab, out)
	}
	return s, err
}

func pageJob(tab *driver.Tab, row row, input, out string) (s sample, err error) {
	start := time.Now()
	if err := tab.Drop(row.paths(input)...); err != nil {
		return s, err
	}
	switch row.job {
	case "run", "score":
		return pageForward(tab, row, input)
	case "inspect":
		err = await(tab, "[data-state=ready]")
	case "ghost":
		err = await(tab, "[data-testid=ghost-verdict]")
	default:
		err = startAndVerify(tab, row.button())
	}
	s.time = time.Since(start)
	if err == nil && row.writes() {
		err = downloadOutputs(tab, out)
		s.onDisk = time.Since(start)
	}
	return s, err
}

func startAndVerify(tab *driver.Tab, button string) error {
	if err := click(tab, button); err != nil {
		return err
	}
	return await(tab, "[data-state=verified]")
}

// click waits for a button, given by its test id, to be enabled.
func click(tab *driver.Tab, id string) error {
	button := "[data-testid=" + id + "]"
	if err := await(tab, button+":enabled"); err != nil {
		return err
	}
	return tab.Click(button)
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
