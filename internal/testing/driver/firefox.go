package driver

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

// This file drives a headless Firefox for the browser tests. It speaks
// Marionette, which is built into Firefox and so needs no driver program.

const timeout = 3 * time.Minute

// A Firefox is a Firefox with one tab and a fresh profile.
type Firefox struct {
	// Downloads is the folder that downloads go to.
	Downloads string

	process *exec.Cmd
	conn    net.Conn
	replies *bufio.Reader
}

func findFirefox() (string, error) {
	if chosen := os.Getenv("FIREFOX"); chosen != "" {
		return exec.LookPath(chosen)
	}
	for _, name := range []string{"firefox-esr", "firefox", "/Applications/Firefox.app/Contents/MacOS/firefox"} {
		if path, err := exec.LookPath(name); err == nil {
			return path, nil
		}
	}
	return "", errors.New("no Firefox found: install it (on Debian: apt-get install firefox-esr), or set FIREFOX to its path")
}

// LaunchFirefox starts a browser that keeps its profile and downloads in dir.
func LaunchFirefox(dir string) (*Firefox, error) {
	path, err := findFirefox()
	if err != nil {
		return nil, err
	}
	b := &Firefox{Downloads: filepath.Join(dir, "downloads")}
	if err := errors.Join(os.Mkdir(b.Downloads, 0o777), os.WriteFile(filepath.Join(dir, "user.js"), b.preferences(), 0o666)); err != nil {
		return nil, err
	}
	b.process = exec.Command(path, "--headless", "--marionette", "--no-remote", "--profile", dir)
	b.process.Env = append(os.Environ(), "HOME="+dir, "MOZ_REMOTE_SETTINGS_DEVTOOLS=1")
	if err := b.process.Start(); err != nil {
		return nil, err
	}
	if err := b.connect(filepath.Join(dir, "MarionetteActivePort")); err != nil {
		b.Close()
		return nil, fmt.Errorf("starting %s: %w", path, err)
	}
	return b, nil
}

func (b *Firefox) preferences() (script []byte) {
	for name, value := range map[string]any{
		"marionette.port":                        0,
		"browser.download.folderList":            2,
		"browser.download.dir":                   b.Downloads,
		"browser.download.alwaysOpenPanel":       false,
		"network.dns.localDomains":               PlainHost,
		"dom.security.https_first":               false,
		"network.captive-portal-service.enabled": false,
		"network.connectivity-service.enabled":   false,
		"network.proxy.type":                     0,
		"services.settings.server":               "data:,#remote-settings-dummy/v1",
	} {
		literal, _ := json.Marshal(value)
		script = fmt.Appendf(script, "user_pref(%q, %s);\n", name, literal)
	}
	return script
}

func (b *Firefox) connect(portFile string) (err error) {
	var port []byte
	for deadline := time.Now().Add(timeout); len(port) == 0; time.Sleep(50 * time.Millisecond) {
		if port, _ = os.ReadFile(portFile); time.Now().After(deadline) {
			return errors.New("it opened no Marionette port")
		}
	}
	if b.conn, err = net.Dial("tcp", "127.0.0.1:"+strings.TrimSpace(string(port))); err != nil {
		return err
	}
	b.replies = bufio.NewReader(b.conn)
	if err := b.read(new(any)); err != nil { // The greeting.
		return err
	}
	limit := timeout.Milliseconds()
	return b.call("WebDriver:NewSession", params{"timeouts": params{"script": limit, "implicit": limit / 3}}, nil)
}

type params = map[string]any

// read takes one message, which is its length, a colon and JSON.
func (b *Firefox) read(into any) error {
	if err := b.conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		return err
	}
	var length int
	if _, err := fmt.Fscanf(b.replies, "%d:", &length); err != nil {
		return err
	}
	message := make([]byte, length)
	if _, err := io.ReadFull(b.replies, message); err != nil {
		return err
	}
	return json.Unmarshal(message, into)
}

func (b *Firefox) call(command string, arguments params, value any) error {
	message, err := json.Marshal([]any{0, 1, command, arguments})
	if err != nil {
		return err
	}
	if _, err := fmt.Fprintf(b.conn, "%d:%s", len(message), message); err != nil {
		return err
	}
	var failure struct{ Error, Message string }
	result := struct{ Value any }{value}
	if err := b.read(&[]any{nil, nil, &failure, &result}); err != nil {
		return err
	}
	if failure.Error != "" {
		return fmt.Errorf("%s: %s: %s", command, failure.Error, failure.Message)
	}
	return nil
}

// Navigate loads a page.
func (b *Firefox) Navigate(url string) error {
	return b.call("WebDriver:Navigate", params{"url": url}, nil)
}

// Eval stores the value of a JavaScript expression, waiting for it if it is a promise.
func (b *Firefox) Eval(expression string, value any) error {
	return b.call("WebDriver:ExecuteScript", params{"script": "return " + expression, "args": []any{}}, value)
}

// Click waits for an element that matches a CSS selector, and clicks it.
func (b *Firefox) Click(selector string) error {
	return b.onElement(selector, "WebDriver:ElementClick", params{})
}

// Choose gives files to an <input type=file>, as its dialog would. Marionette takes no folders.
func (b *Firefox) Choose(selector string, paths ...string) error {
	return b.onElement(selector, "WebDriver:ElementSendKeys", params{"text": strings.Join(paths, "\n")})
}

func (b *Firefox) onElement(selector, command string, arguments params) error {
	var element map[string]string
	if err := b.call("WebDriver:FindElement", params{"using": "css selector", "value": selector}, &element); err != nil {
		return err
	}
	for _, id := range element { // There is one, under a key that WebDriver fixes.
		arguments["id"] = id
	}
	return b.call(command, arguments, nil)
}

// Close ends the browser and waits for it.
func (b *Firefox) Close() {
	if b.conn != nil {
		defer b.conn.Close()
	}
	if b.conn == nil || b.call("Marionette:Quit", params{"flags": []string{"eForceQuit"}}, nil) != nil {
		_ = b.process.Process.Kill()
	}
	_ = b.process.Wait()
}
