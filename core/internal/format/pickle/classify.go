package pickle

import (
	"strings"

	"depickle/internal/diag"
)

// classify goes by exact names. Sharing a module with something known earns nothing.
func classify(name string) (class diag.Class, reason string) {
	name = modern(name)
	if known[name] {
		return diag.Known, ""
	}
	// TorchScript's classes are the archive's own. Python has no such module to import.
	if strings.HasPrefix(name, "__torch__.") {
		return diag.Unknown, ""
	}
	if strings.Count(name, ".") > deepestName {
		return diag.Dangerous, hidden
	}
	// Protocol 4 follows dots, so "torch.serialization.os.system" is os.system.
	parts := strings.Split(strings.ReplaceAll(name, ".__builtin__.", ".builtins."), ".")
	for start := range parts {
		for end := start + 1; end <= min(start+longestThreat, len(parts)); end++ {
			span := strings.Join(parts[start:end], ".")
			if reason := reasons[span]; reason != "" && (start == 0 || end-start > 1 || strings.HasPrefix(span, "__") || reexported[span]) {
				return diag.Dangerous, reason
			}
		}
	}
	return diag.Unknown, ""
}

const (
	longestThreat = 4 // in dotted parts
	deepestName   = 24
	hidden        = "its name is longer than any real one, which hides where it leads"
)

var reasons = func() map[string]string {
	reasons := map[string]string{}
	for _, threat := range threats {
		for name := range strings.FieldsSeq(threat.names) {
			reasons[name] = threat.reason
		}
	}
	return reasons
}()

// reexported are modules that nearly every other module imports, and so exposes.
var reexported = map[string]bool{"os": true, "sys": true, "subprocess": true, "shutil": true, "importlib": true, "pickle": true, "ctypes": true}

// threats name whole modules or single members, both as they are imported and where they are defined.
var threats = []struct{ reason, names string }{
	{"it can start programs or reach the operating system", `
		os posix nt subprocess _posixsubprocess commands popen2 pty sys signal multiprocessing webbrowser ctypes _ctypes cffi
		platform.popen pip venv ensurepip setuptools distutils _osx_support _aix_support asyncio threading _thread thread
		_winapi winreg _multiprocessing concurrent.futures pydoc uuid._get_command_stdout torch.utils.collect_env torch.utils.cpp_extension torch.utils.bottleneck
		numpy.distutils numpy.f2py numpy.ctypeslib torch.ops.load_library torch.classes.load_library`},
	{"it runs code that is given as data", `
		builtins.eval builtins.exec builtins.execfile builtins.compile builtins.apply builtins.breakpoint builtins.input
		code codeop runpy pdb bdb timeit cProfile profile trace doctest idlelib lib2to3 marshal sympy.sympify pandas.eval
		sympy.core.sympify sympy.parsing sympy.utilities.lambdify pandas.core.computation typing.get_type_hints dataclasses._create_fn
		types.FunctionType types.CodeType types.LambdaType dill cloudpickle logging.config
		numpy.testing torch.jit.unsupported_tensor_ops torch._dynamo.guards torch._inductor.codecache
		torch.fx.graph_module torch.fx.experimental.symbolic_shapes`},
	{"it reaches any module or attribute by name, which gets around every list", `
		builtins.getattr builtins.setattr builtins.delattr builtins.globals builtins.locals builtins.vars
		operator.attrgetter operator.methodcaller operator.call _operator.attrgetter _operator.methodcaller _operator.call
		importlib imp _imp _frozen_importlib _frozen_importlib_external zipimport pkgutil inspect gc torch._utils._import_dotted_name
		__import__ __builtins__ __globals__ __subclasses__ __getattribute__ __code__`},
	{"it unpickles more data, which this list does not see", `
		pickle _pickle cPickle shelve joblib.load pandas.read_pickle numpy.load yaml.load yaml.unsafe_load
		torch.load torch.serialization.load torch.serialization._load torch.serialization._legacy_load
		torch.storage._load_from_bytes torch.jit.load torch.package torch.utils._config_module
		torch.jit._serialization torch.export.load joblib.numpy_pickle.load numpy.lib.npyio numpy.lib._npyio_impl`},
	{"it reads, writes or deletes files", `
		builtins.open builtins.file io.open io.FileIO _io.open _io.FileIO _pyio codecs.open shutil tempfile fileinput linecache mmap
		zipfile tarfile gzip bz2 lzma dbm sqlite3 _sqlite3 logging.FileHandler torch.save torch.serialization.save torch.from_file
		numpy.save numpy.savetxt numpy.memmap numpy.fromfile pathlib.Path.write_text pathlib.Path.write_bytes pathlib.Path.unlink`},
	{"it uses the network", `
		socket _socket socketserver ssl _ssl urllib urllib2 urllib3 http httplib requests httpx aiohttp ftplib smtplib telnetlib imaplib xmlrpc xmlrpclib torch.hub`},
}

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
