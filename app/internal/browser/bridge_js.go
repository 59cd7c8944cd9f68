package browser

import (
	"errors"
	"slices"
	"syscall/js"
)

// object is an object literal, as js.ValueOf takes it.
type object = map[string]any

var (
	global     = js.Global()
	navigator  = global.Get("navigator")
	uint8Array = global.Get("Uint8Array")
	host       = global.Get("host") // see web/runtime.js
)

// An exception is something that JavaScript threw.
type exception struct{ name, message string }

func (e *exception) Error() string { return e.message + " (" + e.name + ")" }

func exceptionOf(thrown js.Value) error {
	if thrown.Type() != js.TypeObject {
		return &exception{"Error", global.Call("String", thrown).String()}
	}
	return &exception{thrown.Get("name").String(), thrown.Get("message").String()}
}

// threw reports whether err is an exception with one of these names.
func threw(err error, names ...string) bool {
	e, ok := errors.AsType[*exception](err)
	return ok && slices.Contains(names, e.name)
}

// try calls a method and returns what it throws as an error.
func try(target js.Value, method string, args ...any) (result js.Value, err error) {
	if !target.Truthy() || target.Get(method).Type() != js.TypeFunction {
		return js.Undefined(), &exception{"NotSupportedError", "this browser has no " + method}
	}
	defer func() {
		switch thrown := recover().(type) {
		case nil:
		case js.Error:
			err = exceptionOf(thrown.Value)
		default:
			panic(thrown)
		}
	}()
	return target.Call(method, args...), nil
}

// call calls a method that returns a promise, and waits for it.
func call(target js.Value, method string, args ...any) (js.Value, error) {
	promise, err := try(target, method, args...)
	if err != nil {
		return promise, err
	}
	return await(promise)
}

func await(promise js.Value) (js.Value, error) {
	return wait(func(resolve, reject js.Func) { promise.Call("then", resolve, reject) })
}

// wait blocks until JavaScript calls one of the two functions. Like everything
// that blocks, it must not run inside a callback.
func wait(start func(resolve, reject js.Func)) (value js.Value, err error) {
	done := make(chan struct{})
	resolve := callback(func(v js.Value) { value = v; close(done) })
	reject := callback(func(v js.Value) { err = exceptionOf(v); close(done) })
	defer resolve.Release()
	defer reject.Release()
	start(resolve, reject)
	<-done
	return value, err
}

func callback(f func(js.Value)) js.Func {
	return js.FuncOf(func(_ js.Value, args []js.Value) any {
		f(append(args, js.Undefined())[0])
		return nil
	})
}

func elements(array js.Value) []js.Value {
	values := make([]js.Value, array.Length())
	for i := range values {
		values[i] = array.Index(i)
	}
	return values
}

// collect drains an asynchronous iterator.
func collect(iterator js.Value) (values []js.Value, err error) {
	for {
		step, err := call(iterator, "next")
		if err != nil || step.Get("done").Bool() {
			return values, err
		}
		values = append(values, step.Get("value"))
	}
}

func toJS(data []byte) js.Value {
	array := uint8Array.New(len(data))
	js.CopyBytesToJS(array, data)
	return array
}

func toGo(array js.Value) []byte {
	data := make([]byte, array.Length())
	js.CopyBytesToGo(data, array)
	return data
}

func newBlob(parts ...any) js.Value { return global.Get("Blob").New(parts) }

func sizeOf(blob js.Value) int64 { return int64(blob.Get("size").Float()) }

// A queue is a channel without a bound, because a callback must not block. Closing it drops what waits.
type queue[T any] struct{ in, out chan T }

func newQueue[T any]() queue[T] {
	q := queue[T]{make(chan T), make(chan T)}
	go func() {
		defer close(q.out)
		var waiting []T
		for {
			var out chan T
			var first T
			if len(waiting) > 0 {
				out, first = q.out, waiting[0]
			}
			select {
			case item, open := <-q.in:
				if !open {
					return
				}
				waiting = append(waiting, item)
			case out <- first:
				clear(waiting[:1])
				waiting = waiting[1:]
			}
		}
	}()
	return q
}

// listen passes on the events that waited for the program to start, and all later ones.
func listen(handle func(js.Value)) {
	host.Set("deliver", callback(handle))
	for _, event := range elements(host.Get("inbox").Call("splice", 0)) {
		handle(event)
	}
}
