package checkpoint

import (
	"fmt"
	"path"
	"slices"
)

// joinRecipeState gives the folder recipe_state, which torchtune writes anew after every epoch, to the weights of that epoch.
func joinRecipeState(folders []*folder) []*folder {
	return slices.DeleteFunc(slices.Clone(folders), func(f *folder) bool {
		if path.Base(f.name) != "recipe_state" || len(f.weights) > 0 || len(f.state) != 1 {
			return false
		}
		epochs, _ := f.state[0].Root.Get("epochs_run").Int()
		name := path.Join(path.Dir(f.name), fmt.Sprintf("epoch_%d", epochs-1))
		owner := slices.IndexFunc(folders, func(other *folder) bool { return other.name == name })
		if owner >= 0 {
			folders[owner].absorb(f)
		}
		return owner >= 0
	})
}
