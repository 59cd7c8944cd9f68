package view

import (
	"slices"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/diag"
	"depickle/internal/human"
)

func inspectScreen(s *state.State) Node {
	r := s.Report(worker.Inspect)
	if r == nil || r.Summary == nil {
		return Group{problem(s, proposals(s)), pending(s)}
	}
	// Calls that need a look come before everything else.
	suspect := slices.ContainsFunc(r.Globals, func(g diag.Global) bool { return g.Class != diag.Known })
	hasTensors := r.Summary.Tensors > 0
	return Group{
		problemAndProposals(s),
		If(suspect, calls(r.Globals)),
		If(hasTensors, overview(s, r.Summary)),
		wholeness(s, r),
		findings(s, r),
		If(hasTensors, tensorTable(s)),
		tensorDetail(s),
		objectTree(s, r.Settings),
		If(!suspect && (len(r.Globals) > 0 || r.Status == core.Done), calls(r.Globals)),
	}
}

func overview(s *state.State, x *core.Summary) Node {
	return card("Overview", testID("overview"),
		facts(
			fact("Format", x.Format), fact("On disk", human.Bytes(x.Bytes)),
			fact("Parameters", human.Int(x.Parameters)), fact("Tensors", human.Int(x.Tensors)),
		),
		shareBar("Where the bytes go", []share{{"Weights", x.WeightBytes}, {"Optimizer", x.OptimizerBytes}, {"Other", x.OtherBytes}}),
		Ul(Class("legend"), Aria("label", "Bytes by dtype"), Map(x.DTypes, func(d core.DTypeShare) Node {
			return Li(Span(Class("name"), text(d.DType.Torch())), Textf("%s in %s", human.Bytes(d.Bytes), human.Count(d.Tensors, "tensor")))
		})),
		Div(Class("actions"),
			button("plain", "Scan all tensors", click(state.Scan), testID("scan"), If(s.Scanning, Aria("disabled", "true"))),
			If(!s.Scanned(), Span(Class("caption"), basisBadge("not-checked"), Text(" NaN, Inf and checksums: only headers have been read."))),
		),
	)
}
