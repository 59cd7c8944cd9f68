// Package driver works Chromium, Firefox and WebKit for the tests and the benchmark.
package driver

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/chromedp/cdproto/browser"
	"github.com/chromedp/cdproto/cdp"
	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/chromedp"
)

// A Tab is one page of a browser.
type Tab struct {
	// Context is for calling chromedp directly.
	Context context.Context
	// Timeout bounds each method. It starts at a minute.
	Timeout time.Duration
	Close   context.CancelFunc

	browser   *Chrome
	downloads []time.Time // when each was asked for
}

// NewTab opens an empty tab. With chromedp.WithNewBrowserContext it is a private one.
func (b *Chrome) NewTab(options ...chromedp.ContextOption) (*Tab, error) {
	ctx, cancel := chromedp.NewContext(b.ctx, options...)
	err := chromedp.Do(ctx)
	if err == nil {
		err = b.allowDownloads(ctx)
	}
	if err != nil {
		cancel()
		return nil, err
	}
	return &Tab{Context: ctx, Timeout: time.Minute, Close: cancel, browser: b}, nil
}

// Do runs chromedp actions.
func (t *Tab) Do(actions ...chromedp.Action[chromedp.Void]) error {
	ctx, cancel := context.WithTimeout(t.Context, t.Timeout)
	defer cancel()
	return chromedp.Do(ctx, actions...)
}

// Eval returns the value of a JavaScript expression, waiting for it if it is a promise.
func Eval[T any](t *Tab, expression string) (T, error) {
	ctx, cancel := context.WithTimeout(t.Context, t.Timeout)
	defer cancel()
	return chromedp.Run(ctx, chromedp.Evaluate[T](expression, chromedp.EvalAwaitPromise))
}

// Wait returns once a JavaScript expression, or the promise that it gives, is truthy.
func (t *Tab) Wait(expression string) error {
	for deadline := time.Now().Add(t.Timeout); time.Now().Before(deadline); time.Sleep(15 * time.Millisecond) {
		if ok, err := Eval[bool](t, "Promise.resolve("+expression+").then(Boolean)"); ok || err != nil {
			return err
		}
	}
	return fmt.Errorf("waited %v for %s", t.Timeout, expression)
}

// Drop drags files and folders onto the window, with real drag events.
func (t *Tab) Drop(paths ...string) error {
	data := &input.DragData{Items: []*input.DragDataItem{}, DragOperationsMask: 1}
	for _, path := range paths {
		absolute, err := filepath.Abs(path)
		if err != nil {
			return err
		}
		data.Files = append(data.Files, absolute)
	}
	return t.Do(chromedp.Func(func(ctx context.Context, target *chromedp.Target) error {
		for _, kind := range []input.DispatchDragEventType{"dragEnter", "dragOver", "drop"} {
			if _, err := cdp.Call(ctx, target, input.DispatchDragEvent, input.DispatchDragEventParams{Type: kind, X: 100, Y: 100, Data: data}); err != nil {
				return err
			}
		}
		return nil
	}))
}

// Click waits for an enabled, visible element that matches a CSS selector, and clicks it with the mouse.
func (t *Tab) Click(selector string) error {
	element := fmt.Sprintf("document.querySelector(%q)", selector)
	if err := t.Wait(fmt.Sprintf("%[1]s?.checkVisibility() && !%[1]s.disabled", element)); err != nil {
		return err
	}
	at, err := Eval[[2]float64](t, `(element => {
		element.scrollIntoView({block: "center", inline: "center", behavior: "instant"});
		const box = element.getClientRects()[0];
		return [box.x + box.width / 2, box.y + box.height / 2];
	})(`+element+`)`)
	if err != nil {
		return err
	}
	return t.Do(chromedp.MouseClickXY(at[0], at[1]))
}

// Download calls start, waits until this tab has finished count downloads, and
// moves them into dir under the names that the page gave them.
func (t *Tab) Download(dir string, count int, start func() error) error {
	t.paceDownloads(count)
	ctx, cancel := context.WithTimeout(t.Context, t.Timeout)
	defer cancel()
	names, finished := map[string]string{}, make(chan error, count)
	tab := string(chromedp.FromContext(ctx).Target.TargetID)
	err := chromedp.ListenBrowser(ctx, func(event any) {
		switch event := event.(type) {
		case *browser.EventDownloadWillBegin:
			if string(event.FrameID) == tab && len(names) < count {
				names[event.GUID] = event.SuggestedFilename
			}
		case *browser.EventDownloadProgress:
			name := names[event.GUID]
			if name == "" || event.State == browser.DownloadProgressStateInProgress {
				return
			}
			names[event.GUID] = ""
			if event.State == browser.DownloadProgressStateCanceled {
				finished <- fmt.Errorf("the download of %s failed", name)
				return
			}
			finished <- os.Rename(filepath.Join(t.browser.dir, "downloads", event.GUID), filepath.Join(dir, name))
		}
	})
	if err == nil {
		err = start()
	}
	for done := 0; err == nil && done < count; done++ {
		select {
		case err = <-finished:
		case <-ctx.Done():
			err = fmt.Errorf("%d of %d downloads finished: %w", done, count, ctx.Err())
		}
	}
	return err
}

// paceDownloads waits until count more may start. Chromium silently drops those beyond ten in a second.
func (t *Tab) paceDownloads(count int) {
	const most = 10
	if recent := len(t.downloads) + min(count, most) - most; recent > 0 {
		time.Sleep(time.Until(t.downloads[recent-1].Add(1200 * time.Millisecond)))
	}
	t.downloads = append(t.downloads, slices.Repeat([]time.Time{time.Now()}, count)...)
}
