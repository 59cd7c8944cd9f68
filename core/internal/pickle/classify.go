package pickle

import (
	"strings"

	"depickle/core/finding"
)

// classify goes by exact names. Sharing a module with something known earns nothing.
func classify(name string) (class finding.Class, reason string) {
	name = modern(name)
	if known[name] {
		return finding.Known, ""
	}
	// Protocol 4 follows dots, so "torch.serialization.os.system" is os.system.
	padded := "." + strings.ReplaceAll(name, ".__builtin__.", ".builtins.") + "."
	for _, threat := range threats {
		for module := range strings.FieldsSeq(threat.names) {
			anywhere := strings.Contains(module, ".") || strings.HasPrefix(module, "__") || reexported[module]
			if strings.HasPrefix(padded, "."+module+".") || anywhere && strings.Contains(padded, "."+module+".") {
				return finding.Dangerous, threat.reason
			}
		}
	}
	return finding.Unknown, ""
}

// reexported are modules that nearly every other module imports, and so exposes.
var reexported = map[string]bool{"os": true, "sys": true, "subprocess": true, "shutil": true, "importlib": true, "pickle": true, "ctypes": true}

// threats name whole modules or single members.
var threats = []struct{ reason, names string }{
	{"it can start programs or reach the operating system", `
		os posix nt subprocess _posixsubprocess commands popen2 pty sys signal multiprocessing webbrowser ctypes _ctypes cffi
		platform.popen pip venv ensurepip setuptools distutils _osx_support _aix_support asyncio threading _thread
		pydoc uuid._get_command_stdout torch.utils.collect_env torch.utils.cpp_extension torch.utils.bottleneck
		numpy.distutils numpy.f2py numpy.ctypeslib torch.ops.load_library torch.classes.load_library`},
	{"it runs code that is given as data", `
		builtins.eval builtins.exec builtins.execfile builtins.compile builtins.apply builtins.breakpoint builtins.input
		code codeop runpy pdb bdb timeit cProfile profile trace doctest idlelib lib2to3 marshal sympy.sympify pandas.eval
		types.FunctionType types.CodeType types.LambdaType dill cloudpickle logging.config
		numpy.testing torch.jit.unsupported_tensor_ops torch._dynamo.guards torch._inductor.codecache
		torch.fx.graph_module torch.fx.experimental.symbolic_shapes`},
	{"it reaches any module or attribute by name, which gets around every list", `
		builtins.getattr builtins.setattr builtins.delattr builtins.globals builtins.locals builtins.vars
		operator.attrgetter operator.methodcaller operator.call _operator.attrgetter _operator.methodcaller _operator.call
		importlib imp zipimport pkgutil inspect gc torch._utils._import_dotted_name
		__import__ __builtins__ __globals__ __subclasses__ __getattribute__ __code__`},
	{"it unpickles more data, which this list does not see", `
		pickle _pickle cPickle shelve joblib.load pandas.read_pickle numpy.load yaml.load yaml.unsafe_load
		torch.load torch.serialization.load torch.serialization._load torch.serialization._legacy_load
		torch.storage._load_from_bytes torch.jit.load torch.package torch.utils._config_module`},
	{"it reads, writes or deletes files", `
		builtins.open builtins.file io.open io.FileIO _io.open _io.FileIO codecs.open shutil tempfile fileinput linecache mmap
		zipfile tarfile sqlite3 logging.FileHandler torch.save torch.serialization.save torch.from_file
		numpy.save numpy.savetxt numpy.memmap numpy.fromfile pathlib.Path.write_text pathlib.Path.write_bytes pathlib.Path.unlink`},
	{"it uses the network", `
		socket _socket ssl urllib urllib2 urllib3 http httplib requests httpx aiohttp ftplib smtplib telnetlib imaplib xmlrpc torch.hub`},
}
