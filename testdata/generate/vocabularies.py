"""Small tokenizers of every kind that depickle reads, with the ids that their own libraries give.

`texts.json` holds the strings. Each case has a tokenizer's files and `ids.json`:
- `size`, `bos` and `eos`. `config` is that of the model that it is found for.
- `ids` and `decoded` have one CRC-32 for each BATCH strings: of their ids, as decimals that each end in a
  space with a newline after each string, and of the texts that those decode to, each ending in a zero byte.
- `prompt` is the ids of "Hello" with the special tokens around it.
- `plain` skips the strings that spell a special token, which sentencepiece does not look for in a text,
  and those that start with its mark for a space, which it drops when decoding.

The case `gpt2` has no files. tiktoken downloads that vocabulary, or takes it from TIKTOKEN_CACHE_DIR.
"""

import base64
import io
import json
import random
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import sentencepiece
import tiktoken
import transformers
from common import Case, Family
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

BATCH = 50
WORDS = (
    "the then there these other a an and in into ring string sing aaa aaaa banana model Model MODEL token "
    "naïve café Ångström İstanbul ſ"
)
ATOMS = [
    WORDS.split(),
    WORDS.split(),
    [" ", " ", "  ", "   ", "     ", " " * 19, "\n", "\n\n", "\r\n", "\t", " \n ", "\u00a0", "\u3000", "\u2028", "\x0b", "\x85", "\x1c"],
    ["0", "7", "12", "123", "2026", "1234567", "3.14", "1,000", "٣٤", "½", "²"],
    ["'s", "'S", "'t", "'re", "'LL", "'d", "’s", ".", ",", "...", "!?", "--", "(", ")", "\\", '"', "_", "▁", "\x00", "<0x41>"],
    ["e\u0301", "a\u0308\u0323", "ﬁ", "ß", "Привет", "مرحبا", "नमस्ते", "\ufeff", "\ufffd"],
    ["🙂", "👍🏽", "👩\u200d💻", "🇯🇵", "❤\ufe0f"],
    ["東京", "日本語", "中文", "の", "한국어", "\u1112\u1161\u11ab", "。"],
]
MARKERS = ["<s>", "</s>", "<|endoftext|>", "<|eot_id|>", "<|im_end|>", "<mask>", "<sep>", "<sep>>", "<|end"]
SPECIAL = MARKERS[:5]
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def strings(seed: int, count: int, atoms: list[list[str]]) -> list[str]:
    stream = random.Random(seed)

    def part() -> str:
        return stream.choice(["", " "]) + stream.choice(MARKERS if stream.random() < 0.02 else stream.choice(atoms))

    return ["".join(part() for _ in range(stream.randrange(8))) for _ in range(count)]


TEXTS = strings(1, 3000, ATOMS)
# Without the last two kinds, so that some characters have no token.
CORPUS = [text for text in strings(2, 3000, ATOMS[:-2]) if "<" not in text and "\x00" not in text]


def is_plain(text: str) -> bool:
    return not any(token in text for token in SPECIAL) and not text.lstrip(" ").startswith("▁")


def record(case: Case, about: str, encode: Callable[[str], list[int]], decode: Callable[[list[int]], str], **facts: Any) -> None:
    sums: dict[str, list[int]] = {"ids": [], "decoded": []}
    for start in range(0, len(TEXTS), BATCH):
        batch = [text for text in TEXTS[start : start + BATCH] if not facts.get("plain") or is_plain(text)]
        encoded = [encode(text) for text in batch]
        sums["ids"].append(zlib.crc32("".join("".join(f"{i} " for i in ids) + "\n" for ids in encoded).encode()))
        sums["decoded"].append(zlib.crc32("".join(decode(ids) + "\0" for ids in encoded).encode()))
    case.path("ids.json").write_text(json.dumps({"about": about, **facts, **sums}) + "\n")


def record_tiktoken(case: Case, about: str, encoding: tiktoken.Encoding, **facts: Any) -> None:
    record(case, about, lambda text: encoding.encode(text, allowed_special="all"), encoding.decode, size=encoding.n_vocab, **facts)


def record_folder(case: Case, about: str) -> None:
    loaded = transformers.AutoTokenizer.from_pretrained(case.folder)
    record(
        case, about, lambda text: loaded.encode(text, add_special_tokens=False), loaded.decode,
        size=len(loaded), prompt=loaded("Hello").input_ids, eos=[loaded.eos_token_id],
        bos=-1 if loaded.bos_token_id is None else loaded.bos_token_id,
    )


def train_pieces(case: Case, name: str, **options: Any) -> bytes:
    model = io.BytesIO()
    settings = {"model_type": "bpe", "vocab_size": 520, "byte_fallback": True, "normalization_rule_name": "identity", **options}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), model_writer=model, minloglevel=2, **settings)
    case.path(name).write_bytes(model.getvalue())
    return model.getvalue()


def pieces(case: Case, about: str, name: str, **options: Any) -> None:
    loaded = sentencepiece.SentencePieceProcessor(model_proto=train_pieces(case, name, **options))
    record(
        case, about, loaded.encode, lambda ids: loaded.decode(ids).replace(" ⁇ ", "<unk>"),
        size=loaded.vocab_size(), prompt=loaded.encode("Hello", add_bos=loaded.bos_id() >= 0),
        bos=loaded.bos_id(), eos=[loaded.eos_id()], plain=True,
    )


def trained(pre_tokenizer: Any, special: Sequence[str] = (), **options: Any) -> Tokenizer:
    """A byte-level BPE."""
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=480, initial_alphabet=alphabet, show_progress=False))
    tokenizer.add_special_tokens(list(special))
    return tokenizer


def words(pattern: str, **options: Any) -> Any:
    split = pre_tokenizers.Split(Regex(pattern), **{"behavior": "isolated", **options})
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def with_byte_fallback(normalizer: Any, pre_tokenizer: Any) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=520, special_tokens=first, show_progress=False))
    model = json.loads(tokenizer.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    tokenizer = Tokenizer(models.BPE(model["vocab"], merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens(first[:3])
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def save(case: Case, about: str, tokenizer: Tokenizer, *, old_merges: bool = False, **settings: Any) -> None:
    content = json.loads(tokenizer.to_str())
    if old_merges:
        content["model"]["merges"] = [" ".join(pair) for pair in content["model"]["merges"]]
    case.path("tokenizer.json").write_text(json.dumps(content, ensure_ascii=False, separators=(",", ":")), encoding="utf-8")
    case.path("tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **settings}))
    record_folder(case, about)


def save_pair(case: Case, about: str, tokenizer: Tokenizer, **settings: Any) -> None:
    tokenizer.model.save(str(case.folder))
    added = {i: {"content": token.content, "special": True} for i, token in tokenizer.get_added_tokens_decoder().items()}
    case.path("tokenizer_config.json").write_text(json.dumps({**settings, "added_tokens_decoder": added}))
    record_folder(case, about)


def ranks(case: Case) -> None:
    """Llama 3's ranks go on where those that were trained end, so merging alone does not reach every token."""
    visible = [byte for byte in range(256) if chr(byte) in pre_tokenizers.ByteLevel.alphabet()]
    hidden = [byte for byte in range(256) if byte not in visible]
    byte_of = {chr(byte): byte for byte in visible} | {chr(256 + i): byte for i, byte in enumerate(hidden)}
    vocabulary = trained(words(LLAMA3)).get_vocab()
    tokens = [bytes(byte_of[c] for c in token) for token in sorted(vocabulary, key=vocabulary.__getitem__)]
    tokens += [word.encode() for word in ["東京", " 한국어", "🙂"]]
    case.path("tokenizer.model").write_text("".join(f"{base64.b64encode(token).decode()} {i}\n" for i, token in enumerate(tokens)))
    size = len(tokens)
    special = {"<|begin_of_text|>": size, "<|eot_id|>": size + 9, "<|reserved_special_token_247|>": size + 255}
    encoding = tiktoken.Encoding("small", pat_str=LLAMA3, mergeable_ranks={t: i for i, t in enumerate(tokens)}, special_tokens=special)
    record_tiktoken(
        case, "A rank file, read as Llama 3.1 reads its own.", encoding, config={"rope_scaling": {"rope_type": "llama3"}},
        prompt=[size, *encoding.encode("Hello")], bos=size, eos=[size + 1, size + 8, size + 9],
    )


def generate(new: Family) -> None:
    gpt2 = tiktoken.get_encoding("r50k_base")
    record_tiktoken(new("gpt2"), "The built-in vocabulary.", gpt2, prompt=gpt2.encode("Hello"), bos=gpt2.eot_token, eos=[gpt2.eot_token])
    (new.folder / "texts.json").write_text(json.dumps(TEXTS, ensure_ascii=False, indent=0) + "\n", encoding="utf-8")
    ranks(new("ranks"))

    like_llama = {"split_digits": True, "allow_whitespace_only_pieces": True}
    pieces(new("pieces-llama"), "Trained as Llama 2's was.", "tokenizer.model", remove_extra_whitespaces=False, **like_llama)
    pieces(new("pieces-trimming"), "Trained as llama2.c does, which drops extra spaces.", "tok520.model", **like_llama)
    pieces(
        new("pieces-symbols"), "User-defined symbols, no byte fallback, no start token and no dummy prefix.", "spm",
        user_defined_symbols=["<sep>", "<sep>>", "\n"], byte_fallback=False, vocab_size=260, bos_id=-1, eos_id=1, add_dummy_prefix=False,
    )
    train_pieces(new("pieces-unigram"), "spiece.model", model_type="unigram", byte_fallback=False, vocab_size=120)
    Path("rules.tsv").write_text("41\t61\n")  # The usual rules, nmt_nfkc, take 240 kB.
    train_pieces(new("pieces-rules"), "tokenizer.model", normalization_rule_tsv="rules.tsv", byte_fallback=False, vocab_size=120)

    end = {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"}
    small = trained(pre_tokenizers.ByteLevel(add_prefix_space=False), ["<|endoftext|>"])
    save_pair(new("pair-gpt2"), "vocab.json and merges.txt of GPT-2's class.", small, tokenizer_class="GPT2Tokenizer")
    small.add_tokens([AddedToken("<mask>", lstrip=True), AddedToken("<sep>", rstrip=True), AddedToken("ring", single_word=True), "<sep>>"])
    small.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel()])
    about = "GPT-2's words after single digits, a prefix space, and every kind of added token."
    save(new("json-gpt2"), about, small, old_merges=True, **end)

    qwen = trained(words(LLAMA3.replace("{1,3}", "")), ["<|endoftext|>", "<|im_end|>"])
    qwen.normalizer = normalizers.NFC()
    save_pair(new("pair-qwen"), "vocab.json and merges.txt of Qwen2's class.", qwen, tokenizer_class="Qwen2Tokenizer")
    save(new("json-qwen"), "As Qwen2's and Qwen3's.", qwen, eos_token="<|im_end|>", chat_template="{{ messages }}")

    llama3 = trained(words(LLAMA3), ["<s>", "<|eot_id|>"], ignore_merges=True)
    template = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", llama3.token_to_id("<s>"))])
    llama3.post_processor = processors.Sequence([processors.ByteLevel(), template])
    save(new("json-llama3"), "As Llama 3's.", llama3, bos_token="<s>", eos_token="<|eot_id|>")

    tekken = trained(words(TEKKEN, behavior="removed", invert=True), ["</s>"])
    tekken.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase(), normalizers.Strip()])
    save(new("json-tekken"), "The words of Mistral's Tekken, as an inverted split, and more normalizers.", tekken, eos_token="</s>")

    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    llama2 = with_byte_fallback(normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None)
    llama2.add_tokens([AddedToken("<sep>", normalized=True)])
    save(new("json-llama2"), "As Llama 2's, with a normalized added token.", llama2, **ends)
    mistral = with_byte_fallback(None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False))
    save(new("json-mistral"), "As Mistral 7B's.", mistral, **ends)
    metaspace = with_byte_fallback(None, pre_tokenizers.Metaspace())
    metaspace.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    save(new("json-metaspace"), "A Metaspace that splits.", metaspace, **ends)
