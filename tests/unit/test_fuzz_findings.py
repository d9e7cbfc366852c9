"""What tests/fuzz.py has found, and its kin: a text that ends anywhere is read or refused."""

import contextlib

import pytest

import kubexm

EVERY_FORM = """\
? !!str a
: &b !!map {? !!str , c: [!!int 1, 'd', &e !!str "f", *e, g: !!null ], ? h}
? - i
j: !!seq &k
- !!str |
  l
"""


@pytest.mark.parametrize("text", ["a: {\n? !!str", "{!!str", "[!!str", "{a: !!str\n", "{&a !!str"])
def test_a_tag_at_the_end_of_an_open_bracket_is_refused(text):
    with pytest.raises(kubexm.DocumentError, match="never closed"):
        kubexm.parse_yaml(text)


def test_a_text_may_end_anywhere():
    for start in range(len(EVERY_FORM)):
        for end in range(start, len(EVERY_FORM)):
            with contextlib.suppress(kubexm.DocumentError):
                assert isinstance(kubexm.parse_yaml(EVERY_FORM[start:end]), list)
