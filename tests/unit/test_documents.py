"""JSON and YAML text to values: the right value or a clear refusal, never anything else."""

import codecs
import json
import math
import random
import time
from pathlib import Path

import pytest
import yaml

import kubexm
from kubexm import DocumentError, decode_text, parse_yaml, read_documents
from support.fixtures.yaml_cases import CASES

FIXTURES = Path(__file__).parents[1] / "support/fixtures"


def refusal(text, json_syntax=False):
    with pytest.raises(DocumentError) as caught:
        read_documents(text, json_syntax)
    return caught.value


def typed(value):
    """A form in which 1, 1.0 and True differ."""
    return json.dumps(value, sort_keys=True)


def texts(value):
    if isinstance(value.data, dict):
        return {key: texts(item) for key, item in value.data.items()}
    if isinstance(value.data, list):
        return [texts(item) for item in value.data]
    return value.text


# Model-written cases and manifests


def cases(wanted):
    return pytest.mark.parametrize("case", list(filter(wanted, CASES)), ids=lambda case: case.name)


@cases(lambda case: case.documents is not None and not case.refused)
def test_valid_yaml_is_read(case):
    assert typed(parse_yaml(case.text)) == typed(case.documents)


@cases(lambda case: case.documents is None)
def test_invalid_yaml_is_refused(case):
    refusal(case.text)


@cases(lambda case: case.refused)
def test_unsupported_yaml_is_refused_with_its_reason(case):
    assert case.refused in refusal(case.text).reason


def test_pyyaml_differs_on_just_the_cases_that_say_so():
    def differs(case):
        try:
            documents = list(yaml.safe_load_all(case.text))
        except yaml.YAMLError:
            documents = None
        return repr(documents) != repr(case.documents)  # not every one has a form in JSON

    assert [case.name for case in CASES if differs(case) != bool(case.pyyaml)] == []


class DecimalLoader(yaml.SafeLoader):
    """Reads 0644 as YAML 1.2 does."""


DecimalLoader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))


@pytest.mark.parametrize("name", ["calico.yaml", "flannel.yaml"])
def test_manifests_read_as_in_pyyaml(name):
    text = (FIXTURES / name).read_text(encoding="utf-8")
    assert typed(parse_yaml(text)) == typed(list(yaml.load_all(text, DecimalLoader)))


# Generated and mutated documents

NAMES = "a node1 10.0.0.1 ::1 http://x/y?z=1 é 节点 😀 true null ~ 12 -3 1.5 no - -- --- ..."
SIGNS = "# : ? , [ ] { } & * ! | > ' \" % @ ` \\ << a:b a#b it's"
WORDS = [
    *NAMES.split(),
    *SIGNS.split(),
    *["", " ", "  ", "\n", "\n\n", "\t", "\x07", ": ", " #", "\n ", "some longer words here"],
]
NOISE = [*" \n\t:-#,[]{}\"'\\|>&*!?%+0a.", "\n  ", ": ", "- ", "\n---\n", "&x ", "*x", "\r", "\xa0"]

SAMPLE = """\
# A cluster
base: &x {user: root, port: 22}
hosts:
- name: a  # first
  roles: [etcd, "worker", k: v,]
  extra: *x
-   - 'it''s
      long'
    - plain
      continued
note: >-
  folded
  text

   kept
key: |+
  line

last: &y
  ok: "a\\tb \\
   c"
"""


def generate(rng, pool, depth=0):
    def text():
        return rng.choice(["", " "]).join(rng.choices(WORDS, k=rng.randint(1, 5)))

    kind = rng.random()
    if depth and (depth > 3 or kind < 0.55):
        return rng.choice([text(), text(), text(), rng.randint(-99, 99), 2.5, True, None])
    if pool and kind < 0.62:
        return rng.choice(pool)  # the same object twice is written as an alias
    items = [generate(rng, pool, depth + 1) for _ in range(rng.randint(0, 4))]
    pool.append(items if kind < 0.8 else {"k" + " ".join(text().split()): i for i in items})
    return pool[-1]


class Dumper(yaml.SafeDumper):
    """Writes each string in a style of its own, and neither tags nor complex keys."""

    rng = random.Random()

    def represent_str(self, data):
        is_key = data.startswith("k")
        style = self.rng.choice([None, None, "'", '"', *([] if is_key else "|>")])
        if data[:1] in "-0123456789" and style is None:  # a number in YAML 1.2 only, such as -.5
            style = "'"
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)

    def check_simple_key(self):
        return True


Dumper.add_representer(str, Dumper.represent_str)


def dump(rng):
    Dumper.rng = rng
    return yaml.dump_all(
        [generate(rng, []) for _ in range(rng.randint(1, 2))],
        Dumper=Dumper,
        default_flow_style=rng.choice([False, False, True, None]),
        indent=rng.randint(2, 5),
        width=rng.choice([15, 40, 200]),
        allow_unicode=rng.random() < 0.7,
        explicit_start=rng.random() < 0.3,
        explicit_end=rng.random() < 0.2,
        line_break=rng.choice(["\n", "\n", "\r\n", "\r"]),
    )


def mutate(rng, text):
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice(["", rng.choice(NOISE)]) + text[at + rng.randint(0, 2) :]
    return text[: rng.randint(0, len(text))] if rng.random() < 0.2 else text


def test_generated_documents_agree_with_pyyaml():
    rng = random.Random(1)
    for _ in range(600):
        text = dump(rng)
        assert typed(parse_yaml(text)) == typed(list(yaml.safe_load_all(text))), text


def test_mutated_yaml_is_refused_or_agrees_with_pyyaml():
    rng, compared = random.Random(2), 0
    for _ in range(2000):
        text = mutate(rng, SAMPLE if rng.random() < 0.6 else dump(rng))
        try:
            ours = [texts(document) for document in read_documents(text)]
            theirs = list(yaml.load_all(text, yaml.BaseLoader))
        except (DocumentError, yaml.YAMLError):
            continue
        assert ours == theirs, text
        compared += 1
    assert compared > 300


def test_json_agrees_with_the_standard_library():
    rng = random.Random(3)
    for _ in range(1000):
        data = generate(rng, [])
        text = json.dumps(data, indent=rng.choice([None, 2, "\t"]), ensure_ascii=rng.random() < 0.5)
        assert typed(read_documents(text, True)[0].plain()) == typed(data)
        text = mutate(rng, text)
        try:
            ours = read_documents(text, True)[0].plain()
        except DocumentError:
            continue
        try:
            assert typed(ours) == typed(json.loads(text)), text
        except json.JSONDecodeError as error:
            assert text[error.pos] in ",]}/", text  # a trailing comma or a comment


# Values


@pytest.mark.parametrize(
    ("text", "data"),
    [
        ("012345", 12345),
        ("1.30", 1.3),
        ("1e3", 1000.0),
        ("0x1F", 31),
        ("0o17", 15),
        ("-.inf", -math.inf),
        ("True", True),
        ("~", None),
        ("", None),
        *[(word, word) for word in ("no", "on", "1_000", "22:22", "2024-01-01", "١٢", "a#b")],
    ],
)
def test_plain_scalars_resolve_and_keep_their_text(text, data):
    value = read_documents(f"key: {text}")[0].data["key"]
    assert (value.data, type(value.data)) == (data, type(data))
    assert (value.text, value.quoted) == (text, False)


@pytest.mark.parametrize(
    ("text", "data"),
    [
        ("1: a\ntrue: b\n01: c", {"1": "a", "true": "b", "01": "c"}),
        ("a:\n- {b: 1,\nc: 2,\n}\n", {"a": [{"b": 1, "c": 2}]}),
        ("a: [\n{b: 1},\n'c',\n  d\n]", {"a": [{"b": 1}, "c", "d"]}),
        ('a: "\\ud83d\\ude00"', {"a": "😀"}),
        ("a: 注意\uff1a\u201cx\u201d # \u201c\xa0", {"a": "注意\uff1a\u201cx\u201d"}),
        ("- &a [&a x]\n- *a", [["x"], "x"]),
        ("'<<': {a: 1}", {"<<": {"a": 1}}),
        ("{a: 0, <<: [{a: 1, b: 1}, {b: 2, c: 2}]}", {"a": 0, "b": 1, "c": 2}),
        ("- &a {x: 1}\n- &b\n  <<: *a\n- <<: *b", [{"x": 1}] * 3),
    ],
)
def test_what_people_write(text, data):
    assert parse_yaml(text) == [data]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_lines(newline):
    top = read_documents(SAMPLE.replace("\n", newline))[0].data
    assert [value.line for value in top.values()] == [2, 3, 11, 16, 19]
    assert [item.line for item in top["hosts"].data] == [4, 7]
    assert top["hosts"].data[0].data["extra"].line == 6
    assert top["note"].quoted


def test_json_with_comments_and_trailing_commas():
    top = read_documents('// x\r\n{"a": /* y\n*/ 1.30,\n"b":\n["//", true,],}', True)[0]
    assert top.plain() == {"a": 1.3, "b": ["//", True]}
    assert (top.data["a"].text, top.data["a"].line, top.data["b"].line) == ("1.30", 2, 4)


# Messages


@pytest.mark.parametrize(
    ("text", "line", "column", "words"),
    [
        ("a: 1\nb: 2\n'a': 3", 3, 1, "already on line 1"),
        ("{hunter2: 1,\n hunter2: 2}", 2, 2, "already on line 1"),
        ("a:\n\tb: hunter2", 2, 1, "tab"),
        ("a:\n  b: 1\n  \tc: 2", 3, 3, "tab"),
        ("a: |\n\thunter2", 2, 1, "tab"),
        ("a: \u201chunter2\u201d", 1, 4, "smart quotes"),
        ("\u2018a\u2019: hunter2", 1, 1, "smart quotes"),
        ('a: "hunter2\u201d', 1, 4, "smart quotes"),
        ("a:\n\xa0\xa0b: hunter2", 2, 1, "non-breaking"),
        ("a:\n  b:\xa0hunter2", 2, 3, "non-breaking"),
        ("a:\n  b\uff1ahunter2", 2, 3, "full-width colon"),
        ("- {a\uff1ahunter2}", 1, 4, "full-width colon"),
        ("a: 1\nb:hunter2", 2, 1, "space after the colon"),
        ("{a:hunter2}", 1, 2, "space after the colon"),
        ("a: hunter2: x", 1, 11, "quotes"),
        ("a: !hunter2", 1, 4, "this tag is not supported"),
        ("a: *hunter2", 1, 4, "no anchor"),
        ("a: &x 1\n---\nb: *x", 3, 4, "no anchor"),
        ("a: &x [*x]", 1, 8, "its own anchor"),
        ("a: @hunter2", 1, 4, "quotes"),
        ("a: ? hunter2", 1, 4, "'?' key cannot start here"),
        ("[?hunter2]", 1, 2, "quotes"),
        ("a: |\n  hunter2\n    ", 3, 5, "ends in blanks"),
        ("a: {{ hunter2 }}", 1, 5, "key must be text"),
        ('a: "hunter2\\q"', 1, 12, "escape"),
        ('a: "hunter2\\ud800"', 1, 4, "surrogate"),
        ("a: 'hunter2\nb: 'x'", 1, 4, "close this quote"),
        ("a: [hunter2", 1, 4, "never closed"),
        ("a: [b,\nc: d]", 2, 1, "indent"),
        ("a:\n    b: 1\n  c: 2", 3, 3, "indentation"),
        ("<<: hunter2", 1, 1, "mapping"),
        ("a: hunter2\0", 1, 11, "control"),
    ],
)
def test_yaml_messages(text, line, column, words):
    error = refusal(text)
    assert str(error) == f"line {line}, column {column}: {error.reason}"
    assert words in error.reason
    assert "hunter2" not in repr(error)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ('{"a": 1,\n"a": 2}', 2, "already on line 1"),
        ('{"a": hunter2}', 1, "double quotes"),
        ("{'a': 1}", 1, "double quotes"),
        ("[NaN]", 1, "JSON value"),
        ("[01]", 1, "expected ','"),
        ("[,]", 1, "JSON value"),
        ("[\u201chunter2\u201d]", 1, "smart quotes"),
        ('["hunter2\\udc00"]', 1, "surrogate"),
        ('["hunter2\t"]', 1, "tab"),
        ("[1,\n# note\n2]", 2, "comment"),
        ("[1 /* note", 1, "comment"),
        ("{}\n{}", 2, "end of the file"),
        ("", 1, "ends early"),
    ],
)
def test_json_messages(text, line, words):
    error = refusal(text, True)
    assert error.line == line
    assert words in error.reason
    assert "hunter2" not in repr(error)


# Encodings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_byte_order_marks(encoding):
    text = "a: é😀 # 节点\r\n"
    assert decode_text(("\ufeff" + text).encode(encoding)) == decode_text(text.encode()) == text


@pytest.mark.parametrize(
    "data",
    [
        b"a: 1\rb: \xe9\n",
        codecs.BOM_UTF8 + b"a: 1\r\nb: \xe9\n",
        "a: 1\nb: ".encode("utf-16") + b"x",
    ],
)
def test_undecodable_bytes_are_located(data):
    with pytest.raises(DocumentError, match=r"line 2, column 4: .* save the file as UTF-8"):
        decode_text(data)


# Limits


@pytest.mark.parametrize(
    ("nest", "json_syntax"),
    [
        (lambda n: "[" * n + "]" * n, True),
        (lambda n: "&a [" * n + "]" * n, False),
        (lambda n: "{a: " * n + "}" * n, False),
        (lambda n: "- " * n + "x", False),
        (lambda n: "".join(" " * i + "a: &a\n" for i in range(n)), False),
        (lambda n: "- &a0 x\n" + "".join(f"- &a{i + 1} [*a{i}]\n" for i in range(n - 1)), False),
    ],
)
def test_nesting_limit(nest, json_syntax):
    read_documents(nest(kubexm.MAX_NESTING), json_syntax)[0].plain()
    assert "nesting" in refusal(nest(kubexm.MAX_NESTING + 1), json_syntax).reason


@pytest.mark.parametrize("shape", ["[{}]", "{{<<: [{}]}}"])
def test_alias_limit(shape):
    levels = [f"- &a{i + 1} " + shape.format(f"*a{i}, " * 9) for i in range(12)]
    assert "aliases expand" in refusal("\n".join(["- &a0 {x: y}", *levels])).reason


@pytest.mark.parametrize("json_syntax", [False, True])
def test_size_limits(json_syntax):
    assert "MiB" in refusal(" " * (kubexm.MAX_DOCUMENT_SIZE + 1), json_syntax).reason
    assert "digits" in refusal("9" * 100_000, json_syntax).reason


@pytest.mark.parametrize("start", ["", "a: b", "a: '", 'a: "', "a: [", "a: >\n ", "&"])
def test_long_runs_take_linear_time(start):
    began = time.process_time()
    for run in (" ", "\n", "1", ":", "a ", "''", "\\\\", "#\n", "&a\n", "/*", "a,", "a\n "):
        for json_syntax in (False, True):
            try:
                read_documents(start + run * 20_000 + "x", json_syntax)
            except DocumentError as error:
                assert error.line >= 1
    assert time.process_time() - began < 5


def test_five_thousand_hosts_share_an_inline_key():
    hosts = "".join(f"- {{<<: *login, name: n{i}}}\n" for i in range(5000))
    (document,) = parse_yaml(f"login: &login {{privateKey: {'k' * 3400}}}\nhosts:\n{hosts}")
    assert document["hosts"][-1] == {"privateKey": "k" * 3400, "name": "n4999"}
