package driver

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"
)

// This file drives WebKitGTK, which has Safari's engine, for the browser tests.
// It speaks WebDriver to WebKitWebDriver, and needs a display.

const webKitTimeout = 3 * time.Minute

// A WebKit is a WebKit with one tab. Like Safari's private windows, it keeps nothing on disk.
type WebKit struct {
	driver  *exec.Cmd
	session string // the address that commands are relative to
}

type webKitParams = map[string]any

// LaunchWebKit starts a browser that takes dir for its home.
func LaunchWebKit(dir string) (*WebKit, error) {
	path, err := exec.LookPath(cmp.Or(os.Getenv("WEBKIT"), "WebKitWebDriver"))
	if err != nil {
		return nil, errors.New("no WebKitWebDriver found: install it (on Debian: apt-get install webkit2gtk-driver), or set WEBKIT to its path")
	}
	port, err := freePort()
	if err != nil {
		return nil, err
	}
	b := &WebKit{driver: exec.Command(path, "--host=127.0.0.1", "--port="+port), session: "http://127.0.0.1:" + port}
	b.driver.Env = append(os.Environ(), "HOME="+dir, "WEBKIT_DISABLE_COMPOSITING_MODE=1", "NO_AT_BRIDGE=1")
	if err := b.driver.Start(); err != nil {
		return nil, err
	}
	if err := b.connect(); err != nil {
		b.stopDriver()
		return nil, fmt.Errorf("starting %s: %w", path, err)
	}
	return b, nil
}

// freePort is needed because the driver cannot choose a port and tell it.
func freePort() (string, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	return strconv.Itoa(listener.Addr().(*net.TCPAddr).Port), listener.Close()
}

func (b *WebKit) connect() error {
	for deadline := time.Now().Add(webKitTimeout); b.call(http.MethodGet, "/status", nil, nil) != nil; time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			return errors.New("it does not answer")
		}
	}
	limit := webKitTimeout.Milliseconds()
	wanted := webKitParams{"timeouts": webKitParams{"script": limit / 2, "implicit": limit / 3}, "proxy": webKitParams{"proxyType": "direct"}}
	var session struct{ SessionID string }
	err := b.call(http.MethodPost, "/session", webKitParams{"capabilities": webKitParams{"alwaysMatch": wanted}}, &session)
	b.session += "/session/" + session.SessionID
	return err
}

func (b *WebKit) call(method, command string, arguments webKitParams, value any) error {
	var body bytes.Buffer
	if arguments != nil {
		if err := json.NewEncoder(&body).Encode(arguments); err != nil {
			return err
		}
	}
	request, err := http.NewRequest(method, b.session+command, &body)
	if err != nil {
		return err
	}
	response, err := (&http.Client{Timeout: webKitTimeout}).Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		var failure struct {
			Value struct{ Error, Message string }
		}
		_ = json.NewDecoder(response.Body).Decode(&failure)
		return fmt.Errorf("%s: %s: %s", command, failure.Value.Error, failure.Value.Message)
	}
	return json.NewDecoder(response.Body).Decode(&struct{ Value any }{value})
}

// Navigate loads a page.
func (b *WebKit) Navigate(url string) error {
	return b.call(http.MethodPost, "/url", webKitParams{"url": url}, nil)
}

// Eval stores the value of a JavaScript expression, waiting for it if it is a promise.
func (b *WebKit) Eval(expression string, value any) error {
	return b.call(http.MethodPost, "/execute/sync", webKitParams{"script": "return " + expression, "args": []any{}}, value)
}

// Click waits for an element that matches a CSS selector, and clicks it.
func (b *WebKit) Click(selector string) error { return b.onElement(selector, "/click", webKitParams{}) }

// Choose gives files to an <input type=file>, as its dialog would.
func (b *WebKit) Choose(selector string, paths ...string) error {
	return b.onElement(selector, "/value", webKitParams{"text": strings.Join(paths, "\n")})
}

func (b *WebKit) onElement(selector, command string, arguments webKitParams) error {
	var element struct {
		ID string `json:"element-6066-11e4-a52e-4f735466cecf"` // WebDriver fixes this key.
	}
	if err := b.call(http.MethodPost, "/element", webKitParams{"using": "css selector", "value": selector}, &element); err != nil {
		return err
	}
	return b.call(http.MethodPost, "/element/"+element.ID+command, arguments, nil)
}

// Screenshot returns the window's content as a PNG.
func (b *WebKit) Screenshot() (png []byte, err error) {
	err = b.call(http.MethodGet, "/screenshot", nil, &png)
	return png, err
}

// PID is that of the driver, from which the browser's processes descend.
func (b *WebKit) PID() int { return b.driver.Process.Pid }

// Close ends the browser and its driver.
func (b *WebKit) Close() {
	_ = b.call(http.MethodDelete, "", nil, nil)
	b.stopDriver()
}

func (b *WebKit) stopDriver() {
	_ = b.driver.Process.Kill()
	_ = b.driver.Wait()
}
