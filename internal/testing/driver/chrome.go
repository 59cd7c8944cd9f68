package driver

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/chromedp/cdproto/browser"
	"github.com/chromedp/chromedp"
)

// This file drives Chrome or Chromium as a user would, for the browser
// tests and the benchmark.

// PlainHost is a name that leads to loopback without counting as a secure origin.
const PlainHost = "depickle.test"

// preferences gives the consent to write to a folder, which a headless browser cannot ask for.
const preferences = `{"profile": {"content_settings": {"exceptions": {"file_system_write_guard": {"127.0.0.1,*": {"setting": 1}}}}}}`

// A Chrome is a headless browser with a fresh profile on disk.
type Chrome struct {
	ctx  context.Context
	stop context.CancelFunc
	dir  string
}

// findChrome returns the browser that $CHROME names, or else the first one installed.
func findChrome() (string, error) {
	if chosen := os.Getenv("CHROME"); chosen != "" {
		return exec.LookPath(chosen)
	}
	for _, name := range []string{
		"chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome",
		"/Applications/Google Chrome.app/Contents/MacOS/Google Chrome", "/Applications/Chromium.app/Contents/MacOS/Chromium",
	} {
		if path, err := exec.LookPath(name); err == nil {
			return path, nil
		}
	}
	return "", errors.New("no Chrome or Chromium found: install one (on Debian: apt-get install chromium), or set CHROME to its path")
}

// LaunchChrome starts a browser that keeps its profile and downloads in dir. An
// incognito profile would not do, because it keeps storage in memory.
func LaunchChrome(dir string, extra ...chromedp.ExecAllocatorOption) (*Chrome, error) {
	path, err := findChrome()
	if err != nil {
		return nil, err
	}
	profile := filepath.Join(dir, "profile")
	settings := filepath.Join(profile, "Default", "Preferences")
	if err := errors.Join(os.MkdirAll(filepath.Dir(settings), 0o777), os.WriteFile(settings, []byte(preferences), 0o666)); err != nil {
		return nil, err
	}
	options := []chromedp.ExecAllocatorOption{
		chromedp.ExecPath(path), chromedp.UserDataDir(profile), chromedp.WindowSize(1280, 900),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0),
		chromedp.Flag("host-resolver-rules", "MAP "+PlainHost+" 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"),
		chromedp.Flag("password-store", "basic"),
		// The toolbar is a web page too, and drawing it unseen takes a third of the tests' time.
		chromedp.Flag("disable-features", "InitialWebUI,PreloadTopChromeWebUI,WebUIOmniboxPopup,WebUIOmniboxAimPopup,WebUIOmniboxFullPopup,WebUIReloadButton"),
	}
	for _, name := range []string{
		"headless", "disable-gpu", "disable-quic", "no-first-run", "no-default-browser-check", "no-proxy-server", "use-mock-keychain",
		"disable-background-networking", "disable-component-update", "disable-sync", "disable-extensions", "disable-breakpad",
		"disable-background-timer-throttling", "disable-renderer-backgrounding", "disable-backgrounding-occluded-windows",
	} {
		options = append(options, chromedp.Flag(name, true))
	}
	allocator, stop := chromedp.NewExecAllocator(context.Background(), append(options, extra...)...)
	ctx, _ := chromedp.NewContext(allocator)
	b := &Chrome{ctx: ctx, stop: stop, dir: dir}
	if err = chromedp.Do(ctx); err == nil {
		err = b.allowDownloads(ctx)
	}
	if err != nil {
		stop()
		return nil, fmt.Errorf("starting %s: %w", path, err)
	}
	return b, nil
}

func (b *Chrome) allowDownloads(ctx context.Context) error {
	_, err := chromedp.CallBrowser(ctx, browser.SetDownloadBehavior, browser.SetDownloadBehaviorParams{
		Behavior:         browser.SetDownloadBehaviorBehaviorAllowAndName,
		BrowserContextID: chromedp.FromContext(ctx).BrowserContextID,
		DownloadPath:     filepath.Join(b.dir, "downloads"),
		EventsEnabled:    new(true),
	})
	return err
}

// PID returns the first process of the browser's process tree.
func (b *Chrome) PID() int { return chromedp.FromContext(b.ctx).Browser.Process().Pid }

// Close ends the browser and waits for it.
func (b *Chrome) Close() {
	_ = chromedp.Cancel(b.ctx)
	b.stop()
}
