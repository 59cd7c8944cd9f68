package model

import (
	"context"
	"fmt"
	"math"

	"depickle/core/internal/tree"
	"depickle/internal/diag"
)

// runRecord returns what nano-gpt's own exporter keeps of the run.
func runRecord(ctx context.Context, root tree.Node) (*tree.Container, error) {
	record, tasks := tree.NewDict(), tree.NewDict()
	if !root.Exists() {
		return record, nil
	}
	values := map[string]tree.Node{}
	for _, key := range []string{"val_loss_accum", "step", "train_config", "dataset_config", "eval_config", "sample_config"} {
		value, err := plainValue(ctx, root.Get(key), 0)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", key, err)
		}
		values[key] = value
	}
	record.Put("val_loss_accum", nil)
	if _, isNumber := values["val_loss_accum"].Float(); isNumber {
		record.Put("val_loss_accum", values["val_loss_accum"])
	}
	if train := values["train_config"]; train.Kind() == tree.Dict && values["step"].IsSet() {
		resumed := tree.Copy(train)
		resumed.Put("step", values["step"])
		values["train_config"] = tree.Of(resumed)
	}
	keep := func(into *tree.Container, keys ...string) {
		for _, key := range keys {
			if values[key].IsSet() {
				into.Put(key, values[key])
			}
		}
	}
	keep(record, "train_config", "dataset_config")
	keep(tasks, "eval_config", "sample_config")
	if len(tasks.Items) > 0 {
		record.Put("task_specific_params", tasks)
	}
	return record, nil
}

// plainValue copies a setting as JSON can hold it: a tensor of one element becomes
// a number, a config object a dict, and a float that is not finite None.
func plainValue(ctx context.Context, value tree.Node, depth int) (tree.Node, error) {
	if t := value.Tensor(); t != nil && t.Elements() == 1 {
		number, err := t.Item(ctx)
		if !t.DType().IsFloat() && number == math.Trunc(number) {
			return tree.Of(int64(number)), err
		}
		return plainNumber(number), err
	}
	if number, _ := value.Float(); value.Kind() == tree.Float {
		return plainNumber(number), nil
	}
	// Deeper values are rare, and could be cyclic: the JSON writer copes with them as they are.
	if depth == 2 || value.Kind() != tree.Dict && (value.Kind() != tree.Object || len(tree.Unwrap(value).Args) > 0) || value.Len() > 1000 {
		return value, nil
	}
	dict := tree.NewDict()
	for key, child := range value.Children() {
		child, err := plainValue(ctx, child, depth+1)
		if err != nil {
			return tree.Node{}, err
		}
		dict.Put(key, child)
	}
	return tree.Of(dict), nil
}

func plainNumber(number float64) tree.Node {
	if diag.Number(number).Finite() {
		return tree.Of(number)
	}
	return tree.Of(nil)
}
