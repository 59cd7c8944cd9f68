package assemble

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/format/safetensors"
	"depickle/core/internal/format/torch"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/lists"
)

// openEach opens by itself every file that no assembler has taken.
func openEach(ctx context.Context, f *Folder) {
	files := f.Files
	f.Files = nil
	for _, file := range files {
		if ctx.Err() != nil {
			return
		}
		switch p := openFile(ctx, file); {
		case p.isCheckpoint(f.Name == Loose):
			p.scanRank()
			f.Parts = append(f.Parts, p)
		case file.LeadsOutside:
			f.Findings = append(f.Findings, diag.Warnf("link-outside", "If it belongs to this model, give its path too, or put a copy in its place.",
				"It is a link that leads out of the folder, so it is neither read nor carried over.").At(file.Name))
		case IsBrokenTokenizer(p.Name, p.Err):
			f.Strays = append(f.Strays, p)
		default:
			f.Files, f.Strays = append(f.Files, file), append(f.Strays, p)
		}
	}
}

// openFile reads one file by its content.
func openFile(ctx context.Context, file source.File) *Part {
	p := newPart(file)
	head, err := file.Head(4 << 10)
	var read torch.File
	switch {
	case err != nil:
	case isSafetensors(head):
		read, p.Metadata, err = readSafetensors(file)
	case torch.IsZip(head):
		read, err = torch.ReadZip(ctx, file)
	case torch.IsLegacy(head):
		read, err = torch.ReadLegacy(file)
	default:
		read.Globals, err = nameWrongFile(file, head)
		p.isWrongFile = true
	}
	p.setContent(read, err)
	if p.Err == nil {
		p.noteZeroTail(ctx, read.Tail)
	}
	return p
}

func openFiles(ctx context.Context, files []source.File) []*Part {
	return mapped(files, func(file source.File) *Part { return openFile(ctx, file) })
}

// attribute marks globals as those of a file, which they stay when it becomes one of a set.
func attribute(globals []diag.Global, file string) []diag.Global {
	for i, global := range globals {
		globals[i].Files = []string{file}
		for j := range global.Uses {
			global.Uses[j].File = file
		}
	}
	return globals
}

// setContent takes over what a reader returned.
func (p *Part) setContent(read torch.File, err error) {
	p.Format, p.savedAs, p.Globals, p.Findings = read.Format, read.SavedAs, attribute(read.Globals, p.Name), read.Findings
	if errors.Is(err, pickle.ErrTruncated) && read.Root.Exists() {
		err = cutError{err, p.Name}
	}
	p.fail(err)
	if err == nil || IsCut(err) {
		p.setRoot(read.Root)
	}
}

func isSafetensors(head []byte) bool {
	return len(head) > 8 && head[8] == '{' && string(head[5:8]) == "\x00\x00\x00"
}

func readSafetensors(file source.File) (torch.File, map[string]string, error) {
	content, err := safetensors.Read(file)
	if content == nil {
		return torch.File{Format: "safetensors"}, nil, err
	}
	root := tree.NewDict()
	for _, t := range content.Tensors {
		root.Put(t.Name, t.Tensor)
	}
	return torch.File{Format: "safetensors", Root: tree.Of(root), Tail: content.Tensors}, content.Metadata, err
}

// isCheckpoint also holds for a failed download, which has to be reported, but not for a data file that happens to end in .bin.
func (p *Part) isCheckpoint(givenByName bool) bool {
	switch code := diag.CodeOf(p.Err); {
	case p.Err == nil, givenByName && IsCut(p.Err), slices.ContainsFunc(p.Globals, IsDangerous):
		return true
	case !hasCheckpointName(p.Name), code == CodeTokenizer, code == codeFlatExport:
		return false
	}
	return givenByName || !errors.Is(p.Err, ErrUnknown) || path.Ext(p.Name) != ".bin" ||
		RoleOfName(p.Name) != Weights || slices.Contains(UsualNames, p.Name)
}

// IsBrokenTokenizer finds what a failed download left under a tokenizer's name, lest it be carried over.
func IsBrokenTokenizer(name string, err error) bool {
	code := diag.CodeOf(err)
	return (code == "lfs-pointer" || code == "html") && tokenizerName.MatchString(name)
}

var tokenizerName = regexp.MustCompile(`token|vocab|merges|piece|tekken|spm|bpe`)

// What torch.save and torch.jit.save put at the top of their archive.
var (
	unzippedFiles   = []string{"data.pkl", "constants.pkl", "version", "byteorder", ".format_version", ".storage_alignment"}
	unzippedFolders = []string{"data", "constants", "code", ".data"}
)

func isUnzippedMember(folder, name string) bool {
	within, isBelow := strings.CutPrefix(name, folder+"/")
	first, _, isDeeper := strings.Cut(within, "/")
	return isBelow && (isDeeper && slices.Contains(unzippedFolders, first) || slices.Contains(unzippedFiles, within))
}

// HoistUnzipped lists the subfolders of an unzipped checkpoint with its top, where [Open] finds them.
func HoistUnzipped(byFolder map[string][]source.File) {
	for _, top := range slices.Sorted(maps.Keys(byFolder)) {
		hasPickle := slices.ContainsFunc(byFolder[top], func(file source.File) bool { return file.Name == top+"/data.pkl" })
		// A script's data.pkl may lie beside a folder of data too, but storages are named by number.
		hasStorages := slices.ContainsFunc(byFolder[top+"/data"], func(file source.File) bool { return pattern(path.Base(file.Name)) == "*" })
		if !hasPickle || !hasStorages {
			continue
		}
		for name, below := range byFolder {
			if isUnzippedMember(top, name+"/") {
				byFolder[top] = append(byFolder[top], below...)
				delete(byFolder, name)
			}
		}
	}
}

// openUnzipped opens the folder that a torch.save file was unpacked to.
func openUnzipped(ctx context.Context, f *Folder) {
	files := lists.Where(f.Files, func(file source.File) bool { return isUnzippedMember(f.Name, file.Name) })
	at := slices.IndexFunc(files, func(file source.File) bool { return file.Name == f.Name+"/data.pkl" })
	if at < 0 || !slices.ContainsFunc(files, func(file source.File) bool { return path.Dir(file.Name) != f.Name }) {
		return
	}
	files[0], files[at] = files[at], files[0]
	p := &Part{Name: path.Base(f.Name), Files: files}
	p.setContent(torch.ReadUnzipped(ctx, files))
	f.take(p)
}

const (
	fixDownload   = "Download the file itself (on Hugging Face the link has /resolve/, not /blob/), signed in if the model is gated."
	fixTokenizer  = "Give it together with the checkpoint of the model that it belongs to."
	fixUnpack     = "Unpack it first, then open what is inside."
	fixFlatExport = "Open the checkpoint that it was exported from, which the training script calls ckpt.pt."
	causeLlama2C  = "this is a model in llama2.c's own .bin format, not a PyTorch checkpoint"

	// CodeTokenizer is the code of the error of a file that holds a tokenizer.
	CodeTokenizer = "tokenizer-file"
	// codeFlatExport is that of the bare floats that llama2.c and llm.c write beside their checkpoints, for their programs in C.
	codeFlatExport = "flat-export"
)

// wrongFiles are what people hold in place of a checkpoint, by how they start.
// Their patterns see each byte as one character.
var wrongFiles = []struct{ pattern, code, cause, fix string }{
	{`^$`, "empty", "the file is empty (0 bytes)", "The download or the save never wrote anything. Get the file again."},
	{`^(\x{ef}\x{bb}\x{bf})?version https?://(git-lfs|hawser)`, "lfs-pointer", "this is a Git LFS pointer, not the file that it points to",
		"Run `git lfs pull` in the repository, or download the file itself."},
	{`(?is)^(\x{ef}\x{bb}\x{bf})?\s*(<!--.*?-->\s*)?<(!doctype|html|head|body|meta|title|script|\?xml|error|h1|div)`, "html",
		"this is an HTML web page, probably an error or a sign-in page that was saved under the model's name", fixDownload},
	{`^(GGUF|lmgg|fmgg|tjgg)`, "gguf", "this is a GGUF (llama.cpp) model, not a PyTorch checkpoint", "It holds no pickle. Open it with llama.cpp's tools."},
	{`^24ka[\x01\x02]\x00{3}`, codeFlatExport, causeLlama2C, fixFlatExport},
	{`^\x{c6}\x{d7}\x34\x01`, codeFlatExport, "this is a model in llm.c's own .bin format, not a PyTorch checkpoint",
		"Convert it with llm.c's export_hf.py, or open the checkpoint that it was exported from."},
	{`^\x{89}HDF\r\n`, "keras", "this is an HDF5 file, as Keras and TensorFlow write, not a PyTorch checkpoint", "Open it with Keras or h5py."},
	{`(?s)^\x08[\x01-\x14][\x12\x1a\x22\x28\x32\x3a\x42]`, "onnx", "this is an ONNX model, not a PyTorch checkpoint", "Open it with onnx or Netron."},
	{`(?s)^....TFL3`, "tflite", "this is a TensorFlow Lite model, not a PyTorch checkpoint", "Open it with LiteRT or Netron."},
	{`^\x{93}NUMPY`, "numpy", "this is a NumPy .npy array, not a PyTorch checkpoint", "Open it with numpy.load."},
	{`(?s)^(\./)?(\./@PaxHeader|sys_info|pickle|tensors|storages)\x00.{230,260}ustar`, "torch-tar",
		"this is a tar archive, which is the format of torch 0.1",
		"If you trust it, load it in an old PyTorch (1.x) and save it again. If it is an ordinary tar archive, unpack it."},
	{`(?s)^.{257}ustar`, "tar", "this is a tar archive", fixUnpack + " (torch 0.1 also wrote tar files: those need an old PyTorch to save them again.)"},
	{`^(\x1f\x{8b}|BZh\d|\x{fd}7zXZ|\x28\x{b5}\x2f\x{fd}|7z\x{bc}\x{af}|Rar!)`, "compressed", "this is a compressed archive (gzip, bzip2, xz, zstd, 7z or rar)", fixUnpack},
	{`^\x00{64}`, "zeros", "the file starts with nothing but zero bytes, as an incomplete download does", "Let the download finish, or get the file again."},
	{`^(P|PK|PK\x03|\x{80}[\x02-\x05]?)$`, "truncated", "the file is truncated: it has only its first few bytes", "Get the file again."},
	{`(?s)^\n.\n.{2,40}\x15....\x18[\x02-\x04]\n`, CodeTokenizer, "this is a SentencePiece tokenizer, not a checkpoint", fixTokenizer},
	{`^(\x{ef}\x{bb}\x{bf})?(\S\S== \d+\s+){2}`, CodeTokenizer, "this is a tiktoken tokenizer, not a checkpoint", fixTokenizer},
	{`^(\x{ef}\x{bb}\x{bf})?\s*[{\[]\s*["{\[]`, "json", "this is JSON, not a checkpoint",
		"If it is a config or an index, give the folder that holds it and the weights. If a download saved it under the model's name, it is the server's error message."},
}

// ErrUnknown is the error of a file that looks like nothing in particular.
var ErrUnknown = diag.Errorf("unknown-format",
	"depickle opens what torch.save, torch.jit.save and safetensors write. Check that this is the right file and that its download finished.",
	"this is not a checkpoint in any format that depickle knows")

var errPlainPickle = diag.Errorf("plain-pickle",
	"Loading a pickle runs code, so do that only if you trust its author. Then save its tensors with torch.save.",
	"this is a plain pickle, written by pickle.dump or joblib and not by torch.save")

var errLoosePickle = diag.Errorf("unzipped-pickle",
	"Give the whole folder that it was unpacked to, or the file as it was before.",
	"this is the pickle from inside a torch.save file, and the bytes of its tensors lie in the folder called data beside it")

// needsStorages reports whether a pickle rebuilds tensors whose bytes it does not hold.
func needsStorages(globals []diag.Global) bool {
	has := func(part string) bool {
		return slices.ContainsFunc(globals, func(g diag.Global) bool { return strings.Contains(g.Name, part) })
	}
	return has("torch._utils._rebuild_tensor") && !has("._load_from_bytes")
}

// wrongPatterns are compiled on first use, to keep the page's start quick.
var wrongPatterns = sync.OnceValue(func() (patterns []*regexp.Regexp) {
	for _, wrong := range wrongFiles {
		patterns = append(patterns, regexp.MustCompile(wrong.pattern))
	}
	return patterns
})

// nameWrongFile says what a file is that is no checkpoint. Of a plain pickle it also lists the globals.
func nameWrongFile(file source.File, head []byte) ([]diag.Global, error) {
	globals, err := readPlainPickle(file, head)
	switch {
	case needsStorages(globals):
		return globals, errLoosePickle
	case slices.ContainsFunc(globals, IsDangerous):
		return globals, errPlainPickle
	case isLlama2CExport(head, file.Size):
		return nil, diag.Errorf(codeFlatExport, fixFlatExport, causeLlama2C)
	}
	text := string(mapped(head[:min(len(head), 512)], func(b byte) rune { return rune(b) }))
	if i := slices.IndexFunc(wrongPatterns(), func(pattern *regexp.Regexp) bool { return pattern.MatchString(text) }); i >= 0 {
		return nil, diag.Errorf(wrongFiles[i].code, wrongFiles[i].fix, "%s", wrongFiles[i].cause)
	}
	return globals, err
}

// isLlama2CExport knows the first version of llama2.c's format, which has no magic number,
// by the size that the seven numbers at its start add up to.
func isLlama2CExport(head []byte, size int64) bool {
	var h struct{ Dim, Hidden, Layers, Heads, KVHeads, Vocabulary, Context int32 }
	if _, err := binary.Decode(head, binary.LittleEndian, &h); err != nil || h.Heads <= 0 || h.Dim <= 0 {
		return false
	}
	dim, headSize := int64(h.Dim), int64(h.Dim/h.Heads)
	layer := 2*dim + 2*dim*dim + 2*dim*headSize*int64(h.KVHeads) + 3*dim*int64(h.Hidden)
	embeddings := max(int64(h.Vocabulary), -2*int64(h.Vocabulary)) * dim // The sign says that the head is not tied.
	return size == int64(binary.Size(h))+4*(embeddings+int64(h.Layers)*layer+dim+headSize*int64(h.Context))
}

// readPlainPickle tries any file, because torch.load runs whatever parses as a
// pickle before it finds that the file is not one of its own.
func readPlainPickle(file source.File, head []byte) ([]diag.Global, error) {
	hasProtocol := len(head) > 1 && head[0] == 0x80 && head[1] >= 2 && head[1] <= 5
	likely := hasProtocol || bytes.IndexAny(head, "(c}]") == 0
	if !likely {
		file = source.Bytes(file.Name, head)
	}
	read, err := torch.ReadPickle(file)
	switch {
	case errors.Is(err, pickle.ErrTruncated) && hasProtocol && len(read.Globals) == 0 && file.Size < 32:
		return nil, err
	case err == nil && read.Root.Get("itos").Len()+read.Root.Get("stoi").Len() > 0:
		return read.Globals, diag.Errorf(CodeTokenizer, fixTokenizer, "this is the table of a model's characters, not a checkpoint")
	case hasProtocol, likely && err == nil, slices.ContainsFunc(read.Globals, IsDangerous):
		return read.Globals, errPlainPickle
	}
	return nil, ErrUnknown
}

// IsDangerous reports whether loading the file in Python would run what it should not.
func IsDangerous(global diag.Global) bool { return global.Class == diag.Dangerous }
