package kernel

import "math"

// expTable is all that every route knows of eˣ. With n the whole number nearest to x/ln 2, and r what is
// left of x, eˣ is 2ⁿ times Taylor's series in r.
var expTable = [...]float32{
	-60, 60, // x is held between these, so that no result, nor its product with a weight, is subnormal and slow
	math.Log2E,
	3<<22 + 127,                          // Adding this rounds to n, and leaves the exponent of 2ⁿ in the last bits.
	-0.693359375, 0.693359375 - math.Ln2, // −ln 2, as a part whose multiples are exact and the rest
	1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 1.0 / 2, 1, 1,
}

func exp(x float32) float32 {
	t := &expTable
	x = min(max(x, t[0]), t[1])
	shifted := float32(x*t[2]) + t[3]
	n := shifted - t[3]
	r := x + n*t[4] + n*t[5]
	series := (((((t[6]*r+t[7])*r+t[8])*r+t[9])*r+t[10])*r+t[11])*r + t[12]
	return series * math.Float32frombits(math.Float32bits(shifted)<<23)
}

// Exponentiate is a softmax but for the division. It replaces each value v with exp(scale·(v−most)), where most
// is the largest, and returns their sum. Scale is positive. A NaN among the values makes the sum NaN.
func Exponentiate(values []float32, scale float32) (most, sum float32) {
	n := bulk(vector.exp != nil, len(values), floatStep)
	most = values[0]
	if n > 0 {
		most = vector.most(&values[0], uintptr(n))
	}
	for _, v := range values[n:] {
		if v > most {
			most = v
		}
	}
	var total float64
	if n > 0 {
		total = float64(vector.exp(&values[0], uintptr(n), most, scale, &expTable[0]))
	}
	for i := n; i < len(values); i++ {
		values[i] = exp(scale * (values[i] - most))
		total += float64(values[i])
	}
	return most, float32(total)
}

// An Activation is a function v / (1 + exp(v·p(v²))). It holds the largest square that p is given, and then
// p's coefficients, from the highest power down.
type Activation [8]float32

// The activations, each within 1e-6 of its definition, or of that share of it.
var (
	SiLU      = &Activation{0, 0, 0, 0, 0, 0, 0, -1}
	QuickGELU = &Activation{0, 0, 0, 0, 0, 0, 0, -1.702}
	// TanhGELU is GPT-2's. It has this form because (1 + tanh u)/2 = 1/(1 + exp −2u).
	TanhGELU = &Activation{36, 0, 0, 0, 0, 0, -0.044715 * twiceRootOf2OverPi, -twiceRootOf2OverPi}
	// GELU is v·Φ(v). Its polynomial is a minimax fit, up to |v| = 6, to the logit of Φ.
	GELU = &Activation{36, -3.61273863e-9, 2.67052738e-7, -7.94271809e-6, 1.10532848e-4, 6.59786944e-5, -0.0726679069, -1.59576896}
)

const twiceRootOf2OverPi = 2 * math.Sqrt2 / math.SqrtPi

// Apply replaces each value with its activation.
func (a *Activation) Apply(values []float32) {
	n := bulk(vector.activate != nil, len(values), floatStep)
	if n > 0 {
		vector.activate(&values[0], uintptr(n), &a[0], &expTable[0])
	}
	for i := n; i < len(values); i++ {
		v := values[i]
		s := min(v*v, a[0])
		p := (((((a[1]*s+a[2])*s+a[3])*s+a[4])*s+a[5])*s+a[6])*s + a[7]
		values[i] = v / (1 + exp(v*p))
	}
}

// Multiply sets dst to (x − shift) · factor · y, which is a norm as well as a plain product. It may be x or y.
func Multiply(dst, x, y []float32, shift, factor float32) {
	x, y = first(x, len(dst)), first(y, len(dst))
	i := bulk(vector.multiply != nil, len(dst), floatStep)
	if i > 0 {
		vector.multiply(&dst[0], &x[0], &y[0], uintptr(i), shift, factor)
	}
	for ; i < len(dst); i++ {
		dst[i] = (x[i] - shift) * factor * y[i]
	}
}
