package browser

import (
	"sync"
	"syscall/js"
)

var echo struct {
	sync.Mutex
	channel js.Value
}

// Yield lets the worker take the requests that came while it computed. Sleeping would too, but a timer takes 4 ms.
func Yield() {
	echo.Lock()
	defer echo.Unlock()
	if echo.channel.IsUndefined() {
		echo.channel = global.Get("MessageChannel").New()
	}
	_, _ = wait(func(resolve, _ js.Func) {
		echo.channel.Get("port1").Set("onmessage", resolve)
		echo.channel.Get("port2").Call("postMessage", nil)
	})
}
