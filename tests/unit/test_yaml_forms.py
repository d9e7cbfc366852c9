"""The rarer YAML that kubectl takes: tags, `?` keys and folded quotes. And the limit on values."""

import json

import pytest
import yaml
from test_documents import refusal, typed

import kubexm
from kubexm import DocumentError, parse_yaml, read_documents


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("a: !!str 1.10", {"a": "1.10"}),
        ("a: !!str true", {"a": "true"}),
        ("a: !!str\nb: 1", {"a": "", "b": 1}),
        ("a: !!int '0x10'", {"a": 16}),
        ("a: !!float 3", {"a": 3.0}),
        ("a: !!bool 'yes'\nb: !!bool off", {"a": True, "b": False}),
        ("a: !!null ''", {"a": None}),
        ("a: !!map\n  b: !!seq\n  - 1", {"a": {"b": [1]}}),
        ("a: !!str |\n  7\n", {"a": "7\n"}),
        ("{a: !!str , b: !!seq [!!str 2]}", {"a": "", "b": ["2"]}),
        ("a: !!str &x 5\nb: *x", {"a": "5", "b": "5"}),
        ("a: &x !!map\n  k: 1\nb: *x", {"a": {"k": 1}, "b": {"k": 1}}),
        ("? a\n: - 1\n  - 2\nb: 3", {"a": [1, 2], "b": 3}),
        ("? a\n: b: 1\n  c: 2", {"a": {"b": 1, "c": 2}}),
        ("? a\n? b\n: 1", {"a": None, "b": 1}),
        ("- ? long\n    key\n  : 1\n- 2", [{"long key": 1}, 2]),
        ("top:\n  ? 'a: b'\n  : |\n    text\nnext: 1", {"top": {"a: b": "text\n"}, "next": 1}),
        ("{? a, ? b : 2}", {"a": None, "b": 2}),
        ("a:\n  b: 'it''s\nlong\n\n  indeed'\n  c: 1", {"a": {"b": "it's long\nindeed", "c": 1}}),
        ('- "cut\\\nshort"\n- 2', ["cutshort", 2]),
    ],
)
def test_it_is_read_as_pyyaml_reads_it(text, meant):
    assert typed(parse_yaml(text)) == typed([meant]) == typed([yaml.safe_load(text)])


def test_dates_and_binary_become_text():
    text = "day: !!timestamp 2031-02-03\ndata: !!binary |\n  aGVs\n  bG8=\n"
    assert parse_yaml(text) == [{"day": "2031-02-03", "data": "hello"}]


def test_a_tag_overrules_what_kubernetes_makes_of_a_bare_word():
    text = "kind: A\ndata: {a: !!str no, b: no, c: !!str 0644}"
    (document,) = kubexm.manifest_documents(text, "a.yaml")
    assert document["data"] == {"a": "no", "b": False, "c": "0644"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: !!int 1.5", "no !!int"),
        ("a: !!bool 1", "no !!bool"),
        ("a: !!null x", "no !!null"),
        ("a: !!str [1]", "no !!str"),
        ("a: !!map [1]", "no !!map"),
        ("a: !!seq x", "no !!seq"),
        ("a: !!binary '%%'", "no !!binary"),
        ("a: !!set {b}", "tag is not supported"),
        ("a: !vault |\n  text", "tag is not supported"),
        ("a: &x 1\nb: !!str *x", "alias cannot have a tag"),
        ("? [a]\n: 1", "key must be text"),
        ("a: 1\n? a\n: 2", "already on line 1"),
        ("{? ", "never closed"),
    ],
)
def test_refusals(text, words):
    assert words in refusal(text).reason


@pytest.mark.parametrize("rest", ["b: two", "- two"])
def test_only_a_manifest_may_have_an_entry_inside_a_quote(rest):
    text = f'kind: "one\n{rest}"\n'
    assert "close this quote" in refusal(text).reason
    assert kubexm.manifest_documents(text, "a.yaml") == [{"kind": f"one {rest}"}]


def test_no_quote_runs_into_the_next_document():
    with pytest.raises(DocumentError, match="close this quote"):
        read_documents('a: "one\n---\ntwo"\n', for_kubectl=True)


@pytest.mark.parametrize(
    ("write", "json_syntax"),
    [
        (lambda count: json.dumps([0] * count), True),
        (lambda count: json.dumps(dict.fromkeys(range(count))), True),
        (lambda count: json.dumps([0] * count), False),
        (lambda count: "- 0\n" * count, False),
        (lambda count: "-\n" * count, False),
        (lambda count: "".join(f"k{n}:\n" for n in range(count)), False),
        (lambda count: "".join(f"? k{n}\n" for n in range(count)), False),
    ],
)
def test_the_number_of_values_is_limited(monkeypatch, write, json_syntax):
    monkeypatch.setattr(kubexm, "MAX_VALUES", 1000)
    assert len(read_documents(write(990), json_syntax)[0].data) == 990
    assert "limit of 1,000 values" in refusal(write(1010), json_syntax).reason


def test_the_values_that_aliases_bring_count(monkeypatch):
    def nested(depth):
        lines = [f"k{n + 1}: &k{n + 1} [{f'*k{n}, ' * 10}]\n" for n in range(depth)]
        return "k0: &k0 0\n" + "".join(lines)

    monkeypatch.setattr(kubexm, "MAX_VALUES", 1000)
    assert parse_yaml(nested(2))[0]["k2"] == [[0] * 10] * 10
    error = refusal(nested(3))
    assert (error.line, error.reason) == (4, "aliases expand past the limit of 1,000 values")
