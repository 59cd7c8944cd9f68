"""What apply_chat_template and AutoTokenizer give. Needs `go` on the PATH, to find the templates of real models.

templates/conversations.json holds the conversations. templates/snippets.json has small templates of our own with their texts for the first
of them. templates/real.json has, for each template in the test data of the Jinja module, the CRC-32 of the ids of each conversation,
without and with the generation prompt, or null where transformers fails. Its tokenizer is vocabularies/json-qwen, and its date is DATE.
steps/ has the ids that each kind of Split gives, and long runs of marks in each Unicode form.
"""

import json
import subprocess
import unicodedata
import zlib
from pathlib import Path
from typing import Any

import common
from common import Family
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer

ROOT = Path(__file__).resolve().parents[2]
DATE = "today"
TOOL = {"type": "function", "function": {
    "name": "weather", "description": "Says <what> it's like in 東京",
    "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]},
}}
CALL = {"id": "call12345", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo", "days": 1.0}}}


def turns(*contents: str, first: int = 0) -> list[dict[str, Any]]:
    return [{"role": ("user", "assistant")[(first + i) % 2], "content": content} for i, content in enumerate(contents)]


CONVERSATIONS: list[dict[str, Any]] = [
    {"messages": turns(" Où est  東京? ", "In Japan.\n", "Thanks")},
    {"messages": turns("Hello")},
    {"messages": [{"role": "system", "content": "Be brief.\n"}, *turns("{{ 1 }} <b>", "<think>\nhm\n</think>\n\nNo.", "Why?", "Because.")]},
    {"tools": [TOOL], "messages": [
        *turns("Is it cold?"), {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "name": "weather", "tool_call_id": "call12345", "content": "-3"}, *turns("Yes.", first=1),
    ]},
]
SNIPPETS = [
    "a \n{{ 1 }}{%- if true -%}{{ 2 }} \n{% endif %}\n  {# note #}\n  {%+ if true +%}\n b\n  {% endif %}\n",
    "x\r\n{% raw %} {{ y }} {% if %}{% endraw %}\r\nz\n\n",
    r"""{{ '\r\u00e9\x41\q\'' "\"" '}}' }}{{ {'a': {'b': none}} }}{{ none }}{{ missing }}{{ 1.0 }}{{ 2 ** 3 * 2 > 15 }}""",
    "{% set x = 0 %}{% for m in messages %}{% if loop.first %}{% set x = 1 %}{% endif %}{{ x }}{% endfor %}{{ x }}",
    "{% for k, v in messages.0.items() if k != 'role' %}{{ loop.index }}{{ k }}={{ v }}{% else %}none{% endfor %}",
    "{% set a, b = 'x y z'.split(' ', 1) %}{{ b }}|{{ ' x  y z '.split(none, 1) }}|{{ 'a-b'.split('-')[-1] }}",
    "{% set c = messages[0].content %}{{ c[c.find('東'):] }}{{ c.strip().startswith(('x', 'O')) }}{{ c.rstrip('? ') }}{{ c[::-1] }}",
    "{{ '-' * 3 }}{{ 7 // 2 * 3 }}{{ 2 * -3 }}{{ 'a{}c'.format(1) }}{{ 'aaa'.replace('a', 'b', 2) }}{{ 'a\nb\n\nc'|indent(2, true) }}",
    "{{ messages|map(attribute='content')|map('trim')|join('/') }}{{ messages|selectattr('role', 'equalto', 'user')|list|length }}",
    "{{ {'z': [1, 2.5, {}], 'a': '<é>'}|tojson(indent=2) }}{{ {'z': true, 'é': []}|tojson(sort_keys=true, ensure_ascii=true) }}",
    "{{ 'a' is sequence }}{{ 1 is not equalto 2 }}{{ tools is none }}{{ 'ab'|list }}{{ range(5, 0, -2)|list }}{{ (1, ) | length }}",
    "{% macro f(n, s='.') %}{{ s }}{{ f(n - 1) if n }}{% endmacro %}{{ f(2, s='!') }}{% set t %} a {% endset %}{{ t|trim }}",
    "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}{% if ns.n == 2 %}{% break %}{% endif %}"
    "{% generation %}{{ m.role }}{% endgeneration %}{% endfor %}{{ ns.n }}{{ eos_token }}{{ bos_token is defined }}",
]


def checksums(tokenizer: Any, template: str) -> list[int | None]:
    sums: list[int | None] = []
    for record in CONVERSATIONS:
        for prompt in False, True:
            try:
                ids = tokenizer.apply_chat_template(
                    record["messages"], record.get("tools"), chat_template=template, add_generation_prompt=prompt, return_dict=False,
                    strftime_now=lambda _: DATE,
                )
                sums.append(zlib.crc32(json.dumps(ids, separators=(",", ":")).encode()))
            except Exception:  # A template may raise anything.
                sums.append(None)
    return sums


def write_lines(path: Path, items: list[Any]) -> None:
    path.write_text("[\n" + ",\n".join(json.dumps(item, ensure_ascii=False) for item in items) + "\n]\n", encoding="utf-8")


def steps(family: Family) -> None:
    vocabulary = {token: i for i, token in enumerate(["a", "b", "-", "a-", "-b", "--", "ab"])}
    merges = [("-", "-"), ("a", "-"), ("-", "b"), ("a", "b")]
    splits = []
    for behavior in "removed", "isolated", "merged_with_previous", "merged_with_next":
        for invert in False, True:
            tokenizer = Tokenizer(models.BPE(vocabulary, merges))
            tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("-"), behavior, invert)
            ids = {text: tokenizer.encode(text).ids for text in ("a-b", "-ab--b-", "a---b", "-")}
            splits.append({"tokenizer": json.loads(tokenizer.to_str()), "ids": ids})
    case = family("steps")
    write_lines(case.path("splits.json"), splits)
    texts = ["ㅠ" * 32 + "e\u0301", "e" + "\u0301\u0316" * 20 + "한\u034f", "\u1100\u1161\u11a8" + "ㅏ" * 40 + "ﬁ"]
    forms: tuple[Any, ...] = ("NFC", "NFD", "NFKC", "NFKD")
    common.write_json(case.path("forms.json"), {form: {text: unicodedata.normalize(form, text) for text in texts} for form in forms})


def generate(family: Family) -> None:
    tokenizer = AutoTokenizer.from_pretrained(ROOT / "testdata/cases/vocabularies/json-qwen")
    module = subprocess.check_output(["go", "list", "-m", "-f", "{{.Dir}}", "github.com/ardanlabs/jinja"], cwd=ROOT, text=True).strip()
    case = family("templates")
    write_lines(case.path("conversations.json"), CONVERSATIONS)
    first = CONVERSATIONS[0]["messages"]
    write_lines(case.path("snippets.json"), [[s, tokenizer.apply_chat_template(first, chat_template=s, tokenize=False)] for s in SNIPPETS])
    paths = sorted(Path(module).glob("testdata/templates/*.jinja"))
    write_lines(case.path("real.json"), [{"name": path.name, "sums": checksums(tokenizer, path.read_text())} for path in paths])
    steps(family)
