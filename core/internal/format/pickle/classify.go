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
