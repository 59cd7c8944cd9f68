package nn

import "depickle/core/internal/kernel"

// An activation changes values in place.
type activation func(values []float32)

// activations go by the names that transformers has for them.
var activations = map[string]activation{
	"gelu":              kernel.GELU.Apply,
	"gelu_python":       kernel.GELU.Apply,
	"gelu_new":          kernel.TanhGELU.Apply,
	"gelu_fast":         kernel.TanhGELU.Apply,
	"gelu_pytorch_tanh": kernel.TanhGELU.Apply,
	"quick_gelu":        kernel.QuickGELU.Apply,
	"silu":              kernel.SiLU.Apply,
	"swish":             kernel.SiLU.Apply,
	"relu":              relu,
	"relu2":             squaredReLU,
}

func relu(values []float32) {
	for i, v := range values {
		values[i] = max(v, 0)
	}
}

func squaredReLU(values []float32) {
	relu(values)
	kernel.Multiply(values, values, values, 0, 1)
}

func (b *builder) activation(key string) activation {
	name, _ := b.config.Get(key).Text()
	b.refuseUnless(key, activations[name] != nil)
	return activations[name]
}

func (p *pass) activate(x kernel.Grid, activate activation) {
	p.eachRow(x, func(i int) { activate(x.Row(i)) })
}
