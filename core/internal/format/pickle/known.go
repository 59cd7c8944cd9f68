package pickle

import "strings"

// known holds what Python, NumPy, PyTorch, Trainer and accelerate write for plain data, module by module.
var known = func() map[string]bool {
	const (
		storages = `DoubleStorage FloatStorage HalfStorage BFloat16Storage LongStorage IntStorage ShortStorage CharStorage
			ByteStorage BoolStorage ComplexFloatStorage ComplexDoubleStorage`
		arrays     = "_reconstruct scalar"
		placements = "Shard _StridedShard Replicate Partial _Partial DTensorSpec TensorMeta"
	)
	members := map[string]string{
		"builtins":    "set frozenset list tuple dict int long float complex bool str unicode bytes bytearray object range xrange slice",
		"collections": "OrderedDict defaultdict Counter deque",
		"copyreg":     "_reconstructor",
		"_codecs":     "encode",
		"argparse":    "Namespace",
		"types":       "SimpleNamespace",
		"datetime":    "datetime date time timedelta timezone",
		"pathlib":     "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",

		"pathlib._local": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",

		"numpy":                      "ndarray dtype",
		"numpy.core.multiarray":      arrays,
		"numpy._core.multiarray":     arrays,
		"numpy.core.numeric":         "_frombuffer",
		"numpy._core.numeric":        "_frombuffer",
		"numpy.random._pickle":       "__randomstate_ctor __generator_ctor __bit_generator_ctor",
		"numpy.random._mt19937":      "MT19937",
		"numpy.random._pcg64":        "PCG64 PCG64DXSM",
		"numpy.random._philox":       "Philox",
		"numpy.random._sfc64":        "SFC64",
		"numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",

		"torch": storages + ` QInt8Storage QUInt8Storage QInt32Storage QUInt4x2Storage QUInt2x4Storage Size Tensor device
			float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 uint16 uint32 uint64 bool complex32 complex64 complex128
			float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2 qint8 quint8 qint32
			per_tensor_affine per_tensor_symmetric per_channel_affine per_channel_symmetric per_channel_affine_float_qparams
			contiguous_format preserve_format channels_last strided`,
		"torch.cuda":          storages,
		"torch.storage":       "UntypedStorage TypedStorage _UntypedStorage _TypedStorage",
		"torch.serialization": "_get_layout",
		"torch.torch_version": "TorchVersion",
		"torch.nn.parameter":  "Parameter",
		"torch._tensor":       "_rebuild_from_type _rebuild_from_type_v2",
		"torch._utils": `_rebuild_tensor _rebuild_tensor_v2 _rebuild_tensor_v3 _rebuild_parameter _rebuild_parameter_with_state
			_rebuild_qtensor _rebuild_sparse_tensor _rebuild_nested_tensor _rebuild_meta_tensor_no_storage _rebuild_wrapper_subclass
			_rebuild_sparse_csr_tensor _rebuild_xla_tensor _rebuild_device_tensor_from_numpy _rebuild_device_tensor_from_cpu_tensor`,
		"torch.jit._pickle": "build_intlist build_doublelist build_boollist build_tensorlist restore_type_tag",

		"transformers.training_args":          "TrainingArguments OptimizerNames ParallelMode",
		"transformers.training_args_seq2seq":  "Seq2SeqTrainingArguments",
		"transformers.trainer_utils":          "IntervalStrategy EvaluationStrategy SaveStrategy HubStrategy SchedulerType FSDPOption",
		"transformers.trainer_pt_utils":       "AcceleratorConfig",
		"transformers.debug_utils":            "DebugOption",
		"transformers.integrations.deepspeed": "HfTrainerDeepSpeedConfig HfDeepSpeedConfig",
		"accelerate.state":                    "PartialState",
		"accelerate.utils.dataclasses":        "DistributedType DeepSpeedPlugin",
		"accelerate.utils.deepspeed":          "HfDeepSpeedConfig",

		"torch.distributed.tensor":                  "DTensor",
		"torch.distributed.tensor.api":              "DTensor",
		"torch.distributed.tensor._api":             "DTensor",
		"torch.distributed._tensor":                 "DTensor",
		"torch.distributed._tensor.api":             "DTensor",
		"torch.distributed.tensor._dtensor_spec":    "DTensorSpec TensorMeta ShardOrderEntry",
		"torch.distributed.tensor.placement_types":  placements,
		"torch.distributed._tensor.placement_types": placements,
		"torch.distributed.device_mesh":             "DeviceMesh",
		"torch.distributed._mesh_layout":            "_MeshLayout _FlatLayout",
		"torch.distributed.checkpoint.filesystem":   "_StorageInfo",
		"torch.distributed.checkpoint.metadata": `Metadata TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata
			TensorProperties MetadataIndex StorageMeta _MEM_FORMAT_ENCODING`,

		"torch.distributed.remote_device":                            "_remote_device",
		"torch.distributed._shard.metadata":                          "ShardMetadata",
		"torch.distributed._shard.sharded_tensor.api":                "ShardedTensor ShardedTensor.ProcessGroupState",
		"torch.distributed._shard.sharded_tensor.shard":              "Shard",
		"torch.distributed._shard.sharded_tensor.metadata":           "ShardedTensorMetadata TensorProperties MEM_FORMAT_ENCODING",
		"torch.distributed._shard.sharding_spec.api":                 "EnumerableShardingSpec",
		"torch.distributed._shard.sharding_spec.chunk_sharding_spec": "ChunkShardingSpec",
	}
	known := map[string]bool{}
	for module, names := range members {
		for name := range strings.FieldsSeq(names) {
			known[module+"."+name] = true
		}
	}
	return known
}()
