package torch

import (
	"path"
	"slices"
	"strings"

	"depickle/internal/diag"
	"depickle/internal/human"
)

// otherArchives are the zips that are mistaken for checkpoints, by how the name of an entry ends.
var otherArchives = []struct{ ending, code, cause, fix string }{
	{"/.data/extern_modules", "torch-package", "this is a torch.package archive, which holds Python code beside its pickles",
		"Loading it runs that code. If you trust it, load it with torch.package.PackageImporter and save the model's state_dict()."},
	{"_stable_baselines3_version", "stable-baselines3", "this is a stable-baselines3 archive, in which the network is a file of its own",
		"Unpack it and open policy.pth."},
	{".weights.h5", "keras", "this is a Keras model, not a PyTorch checkpoint", "Open it with Keras."},
	{".npy", "numpy", "this is a NumPy .npz archive, not a PyTorch checkpoint", "Open it with numpy.load."},
}

// rootFolder finds the folder that holds data.pkl, whose name is arbitrary, or says what the archive is instead.
func rootFolder(entries []*entry) (string, error) {
	var roots []string
	for _, e := range entries {
		if folder, name := path.Split(e.name); strings.EqualFold(name, "data.pkl") {
			roots = append(roots, folder)
		}
	}
	roots = slices.Compact(roots)
	for _, other := range otherArchives {
		// A package may hold a data.pkl of its own, but not at the top.
		couldBe := len(roots) == 0 || other.code == "torch-package" && strings.Count(roots[0], "/") > 1
		if couldBe && slices.ContainsFunc(entries, func(e *entry) bool { return strings.HasSuffix(e.name, other.ending) }) {
			return "", diag.Errorf(other.code, other.fix, "%s", other.cause)
		}
	}
	switch len(roots) {
	case 0:
		var names []string
		for _, e := range entries[:min(len(entries), 3)] {
			names = append(names, e.name)
		}
		return "", diag.Errorf("other-zip", "If a checkpoint is inside, unpack the archive and open that.",
			"this zip archive was not written by torch.save: it has no data.pkl, but holds [%s]", human.List(names, 3))
	case 1:
		return roots[0], nil
	}
	return "", diag.Errorf("other-zip", "Zip each folder by itself.", "the archive holds several checkpoints: %s", human.List(roots, 3))
}
