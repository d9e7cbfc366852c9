"""kubexm: a Kubernetes installer for closed networks.

It senses the hosts over SSH, plans a graph of steps, and runs the graph with every host moving at
its own pace. The file reads from top to bottom, and a section names only sections above it.

SECTIONS
"""

from __future__ import annotations

import argparse
import base64
import codecs
import contextlib
import copy
import difflib
import getpass
import hashlib
import heapq
import io
import ipaddress
import itertools
import json
import math
import os
import posixpath
import queue
import re
import resource
import secrets
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tarfile
import tempfile
import textwrap
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace
from datetime import datetime, timezone
from enum import Enum
from functools import partial, reduce
from pathlib import Path
from shlex import join as shell_words
from shlex import quote
from typing import (
    IO,
    Any,
    Callable,
    ClassVar,
    Generic,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    NoReturn,
    Sequence,
    TypeVar,
    Union,
    cast,
)

__version__ = "0.1.0"
__all__ = [
    "Call", "Command", "Engine", "Event", "ExecutionFragment", "ExecutionGraph", "ExecutionNode",
    "Facts", "Fetch", "File", "FragmentBuilder", "GraphResult", "Handle", "Host", "HostResult",
    "InitializationError", "InputError", "KubexmError", "Login", "Module", "NodeResult", "NotYet",
    "Packages", "Pipeline", "Recorder", "ResourceConstraints", "RetryPolicy", "Rolling", "Runner",
    "Runtime", "RuntimeBuilder", "Secret", "Service", "Source", "Status", "Step", "StepContext",
    "Task", "TaskContext", "Upload", "WaitFor", "load_cluster", "main", "parse_yaml", "task",
]


# ==================================================================================================
# Basics: errors, secrets, redaction, events
# ==================================================================================================

T = TypeVar("T")
Config = TypeVar("Config")
CHUNK = 1 << 20


class KubexmError(Exception):
    """A failure whose message is for the operator."""


class InputError(KubexmError):
    """The command line, the cluster file or the bundle is wrong. Nothing was changed."""


class GraphError(KubexmError):
    """A plan is malformed."""


class Interrupted(KubexmError):
    """The run is being stopped."""

    def __init__(self) -> None:
        super().__init__("interrupted")


class Unreachable(KubexmError):
    """A connection could not be made, or broke. Trying again is safe."""


class Refused(KubexmError):
    """A host key, a login, sudo or the lock said no. Never tried again."""


class WrongPassword(Refused):
    """Each further attempt would bring the account closer to being locked."""


class NotYet(KubexmError):
    """A step is waiting. The engine frees its worker and calls it again until its timeout."""


class InitializationError(KubexmError):
    """Hosts that the command cannot do without have failed."""

    def __init__(self, failures: Mapping[str, KubexmError]) -> None:
        self.failures = dict(failures)
        causes = group_by(failures, lambda name: str(failures[name]))
        lines = [f"  {name_some(names)}: {cause}" for cause, names in causes.items()]
        super().__init__("\n".join([f"cannot use {plural(len(failures), 'host')}:", *lines]))


_SECRET_VALUES: set[str] = set()
_SECRET_SHAPES = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)"
    r"|(?<=\b[a-z0-9]{6}\.)[a-z0-9]{16}\b"  # the secret half of a bootstrap token
    r"|(?<=client-key-data: )\S+",
    re.DOTALL,
)


class Secret:
    """Text that never prints. A function is asked for it once, when it is first needed."""

    def __init__(self, value: str | Callable[[], str]) -> None:
        self._value = value
        if isinstance(value, str):
            self.reveal()

    def reveal(self) -> str:
        if not isinstance(self._value, str):
            self._value = self._value()
        if len(self._value) >= 4:  # masking a shorter one everywhere would spell it out
            _SECRET_VALUES.update((self._value, json.dumps(self._value)[1:-1]))
        return self._value

    def __repr__(self) -> str:
        return "***"


def redact(text: str) -> str:
    for value in sorted(_SECRET_VALUES.copy(), key=len, reverse=True):
        text = text.replace(value, "***")
    return _SECRET_SHAPES.sub("***", text)


@dataclass(frozen=True)
class Event:
    """Something that happened.

    `kind` is one of: graph (`detail` is the graph, also after it grew), start, wait, retry,
    command, transfer (`detail` is a count of bytes), finish (`detail` is the HostResult),
    node (`detail` is the NodeResult), notice.
    """

    kind: str
    text: str = ""
    node: str = ""
    host: str = ""
    detail: Any = None


class Recorder:
    """Hands events, redacted and one at a time, to whoever listens."""

    def __init__(self, *listeners: Callable[[Event], None]) -> None:
        self.listeners = list(listeners)
        self._lock = threading.RLock()

    def emit(self, kind: str, text: str = "", node: str = "", host: str = "",
             detail: Any = None) -> None:
        if self.listeners:
            event = Event(kind, text and redact(text), node, host, detail)
            with self._lock:
                for listener in self.listeners:
                    listener(event)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def name_some(names: Iterable[str], most: int = 6) -> str:
    listed = list(names)
    rest = len(listed) - most
    return ", ".join(listed[:most]) + (f" and {rest} more" if rest > 0 else "")


def group_by(items: Iterable[T], key: Callable[[T], str]) -> dict[str, list[T]]:
    groups: dict[str, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def unique(items: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(items))


def last_lines(text: str, count: int = 12) -> str:
    return "\n".join([line[:400] for line in text.splitlines() if line.strip()][-count:])


def digest_of(text: str) -> str:
    return hashlib.sha256(to_bytes(text)).hexdigest()


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def to_json(value: Any) -> str:
    return json.dumps(value, indent=2) + "\n"


def version_tuple(text: str) -> tuple[int, ...]:
    found = re.search(r"\d+(?:\.\d+)+", text)
    return tuple(map(int, found.group().split("."))) if found else ()


def size_text(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o600) -> Iterator[IO[bytes]]:
    """Write a local file whole or not at all."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as out:
            os.fchmod(descriptor, mode)
            yield out
            out.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def save_text(path: Path, text: str) -> None:
    with replacing(path) as out:
        out.write(to_bytes(text))


@dataclass(frozen=True)
class Source:
    """Bytes on this machine: a whole file, or a stretch of one, such as a member of a tar."""

    path: Path
    offset: int
    size: int
    sha256: str = ""
    whole_file: bool = False

    @classmethod
    def of(cls, path: str | Path) -> Source:
        return cls(Path(path).absolute(), 0, os.path.getsize(path), whole_file=True).hashed()

    def chunks(self) -> Iterator[bytes]:
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            left = self.size
            while left:
                chunk = file.read(min(left, CHUNK))
                if not chunk:
                    raise InputError(f"{self.path} is cut short; copy it again")
                left -= len(chunk)
                yield chunk

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def part(self, offset: int, size: int) -> Source:
        return Source(self.path, self.offset + offset, size)

    def hashed(self) -> Source:
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return replace(self, sha256=digest.hexdigest())


# ==================================================================================================
# Documents: JSON and YAML text to values with line numbers
# ==================================================================================================

MAX_DOCUMENT_SIZE = 16 << 20  # characters in one file
MAX_NESTING = 100  # collections inside one another, those that aliases bring included
MAX_ALIAS_EXPANSION = 32 << 20  # characters that writing every alias out would add to a file
MAX_NUMBER_LENGTH = 500  # int() takes quadratic time, and newer Pythons refuse long input


class DocumentError(InputError):
    """Text that cannot be read. The reason never quotes the text: it may be a password."""

    def __init__(self, line: int, column: int, reason: str) -> None:
        super().__init__(line, column, reason)
        self.line = line
        self.column = column
        self.reason = reason

    def __str__(self) -> str:
        return f"line {self.line}, column {self.column}: {self.reason}"


class Value:
    """A value and its line (in a mapping, its key's line). Aliases share data: never change it.

    `text` is a scalar as written, less any quoting, so that a text field can take 012345 or 1.30.
    """

    __slots__ = ("data", "line", "quoted", "text")

    def __init__(
        self,
        data: bool | int | float | str | list[Value] | dict[str, Value] | None,
        line: int,
        text: str | None = None,
        quoted: bool = False,
    ) -> None:
        self.data = data
        self.line = line
        self.text = text
        self.quoted = quoted

    def plain(self) -> Any:
        """The same as ordinary Python values."""
        if isinstance(self.data, dict):
            return {key: value.plain() for key, value in self.data.items()}
        if isinstance(self.data, list):
            return [item.plain() for item in self.data]
        return self.data


def decode_text(data: bytes) -> str:
    """Decode a file, whatever the locale: UTF-8, unless a byte order mark says otherwise."""
    encoding = "UTF-8"
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):  # the first begins as UTF-16's
        encoding = "UTF-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "UTF-16"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        before = _normal_lines(data[: error.start].decode(encoding, "replace"))
        reason = f"this is not valid {encoding}; save the file as UTF-8"
        raise _error_after(before, reason) from None
    return text[1:] if text.startswith("\ufeff") else text


def read_documents(text: str, json_syntax: bool = False) -> list[Value]:
    """Read the documents of a YAML file, or the single one of a JSON file."""
    if len(text) > MAX_DOCUMENT_SIZE:
        raise DocumentError(1, 1, f"the file is over the limit of {MAX_DOCUMENT_SIZE >> 20} MiB")
    return [_JsonReader(text).document()] if json_syntax else _YamlReader(text).documents()


def parse_yaml(text: str) -> list[Any]:
    """Return each YAML 1.2 document in the text as Python values, or raise DocumentError."""
    return [document.plain() for document in read_documents(text)]


def _normal_lines(text: str) -> str:
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _error_after(before: str, reason: str) -> DocumentError:
    return DocumentError(before.count("\n") + 1, len(before) - before.rfind("\n"), reason)


class _TextReader:
    """A position in a text, and what JSON and YAML have in common."""

    # Word processors, web pages and input methods leave these, and the eye cannot tell.
    SMART_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
    ODD_SPACES = "\u00a0\u2002\u2003\u2007\u2009\u200b\u202f\u3000"
    LOOKALIKES = (
        (SMART_QUOTES, "smart quotes: use straight ones"),
        (ODD_SPACES, "a non-breaking or other special space: use ordinary spaces"),
        ("\uff1a", "a full-width colon: use ':' and a space"),
        ("\uff0c", "a full-width comma: use ','"),
    )

    def __init__(self, text: str) -> None:
        text = _normal_lines(text)
        self.unterminated = not text.endswith("\n")
        self.text = text + "\n" if self.unterminated else text  # so no token ends the text
        self.pos = 0
        self.depth = 0
        self.deepest = 0
        self.counted_to = 0
        self.counted_lines = 1

    def line(self) -> int:
        """The current line. Reading only moves forward, so each break is counted once."""
        self.counted_lines += self.text.count("\n", self.counted_to, self.pos)
        self.counted_to = self.pos
        return self.counted_lines

    def peek(self) -> str:
        return self.text[self.pos : self.pos + 1]

    def take(self, pattern: re.Pattern[str]) -> str:
        """Move past what the pattern matches here, if anything, and return that."""
        match = pattern.match(self.text, self.pos)
        if not match:
            return ""
        self.pos = match.end()
        return match[0]

    def refuse(self, reason: str, pos: int) -> NoReturn:
        raise _error_after(self.text[: min(pos, len(self.text) - 1)], reason) from None

    def fail(self, reason: str, pos: int | None = None) -> NoReturn:
        """Refuse bad syntax, naming any look-alike character on the line as a likely cause."""
        pos = self.pos if pos is None else pos
        line = self.text[self.text.rfind("\n", 0, pos) + 1 : self.text.find("\n", pos)]
        for characters, hint in self.LOOKALIKES:
            if any(character in line for character in characters):
                reason += f" (this line has {hint})"
        self.refuse(reason, pos)

    def descend(self, levels: int = 1) -> None:
        self.depth += levels
        if self.depth > self.deepest:
            self.deepest = self.depth
            if self.depth > MAX_NESTING:
                self.refuse(f"nesting is over the limit of {MAX_NESTING} levels", self.pos)

    def check_unique(self, entries: dict[str, Value], key: str, pos: int) -> None:
        if key in entries:
            self.refuse(f"duplicate key, already on line {entries[key].line}; remove one", pos)

    def integer(self, digits: str, base: int = 10) -> int:
        if len(digits) > MAX_NUMBER_LENGTH:
            reason = f"a number is over the limit of {MAX_NUMBER_LENGTH} digits; put it in quotes"
            self.refuse(reason, self.pos - len(digits))
        return int(digits, base)

    def join_surrogates(self, text: str, pos: int) -> str:
        try:
            return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le")
        except UnicodeDecodeError:
            self.refuse("this text has half of a surrogate pair; write the whole character", pos)


class _JsonReader(_TextReader):
    """JSON, plus comments and trailing commas."""

    SPACE = re.compile(r"[ \t\n]*(?:(?://.*|/\*(?s:.*?)\*/)[ \t\n]*)*")
    STRING = re.compile(r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"')
    WORD = re.compile(r"true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")

    def document(self) -> Value:
        self.next_token()
        value = self.value()
        if self.next_token():
            self.expected("the end of the file")
        return value

    def next_token(self) -> str:
        self.take(self.SPACE)
        return self.peek()

    def expected(self, what: str) -> NoReturn:
        if self.text.startswith(("/*", "#"), self.pos):
            self.fail("a comment in JSON starts with //, or with /* and ends with */")
        self.fail(f"expected {what}" if self.peek() else f"the file ends early; expected {what}")

    def value(self) -> Value:
        line, char = self.line(), self.peek()
        if char == '"':
            text = self.string()
            return Value(text, line, text, True)
        if char == "{":
            return Value(self.mapping(), line)
        if char == "[":
            return Value([self.value() for _ in self.members("]")], line)
        word = self.take(self.WORD)
        if not word:
            self.expected("a JSON value; text needs double quotes")
        is_integer = word.lstrip("-").isdigit()
        return Value(self.integer(word) if is_integer else json.loads(word), line, word)

    def members(self, closer: str) -> Iterator[None]:
        """Stop at each member of a collection, for the caller to read it."""
        line = self.line()
        self.descend()
        self.pos += 1
        while self.next_token() != closer:
            yield
            char = self.next_token()
            if char == ",":
                self.pos += 1
            elif char != closer:
                self.expected(f"',' or the '{closer}' for the bracket on line {line}")
        self.pos += 1
        self.depth -= 1

    def mapping(self) -> dict[str, Value]:
        entries: dict[str, Value] = {}
        for _ in self.members("}"):
            start, line = self.pos, self.line()
            if self.peek() != '"':
                self.expected("a key in double quotes")
            key = self.string()
            self.check_unique(entries, key, start)
            if self.next_token() != ":":
                self.expected("':' after the key")
            self.pos += 1
            self.next_token()
            entries[key] = self.value()
            entries[key].line = line
        return entries

    def string(self) -> str:
        start = self.pos
        source = self.take(self.STRING)
        if not source:
            self.fail("this quote is not closed on its line; write a line break as \\n")
        if "\\" not in source and source.isprintable():
            return source[1:-1]
        try:
            return self.join_surrogates(json.loads(source), start)
        except json.JSONDecodeError as error:
            reason = "a bad escape or control character; write a backslash as \\\\, a tab as \\t"
            self.refuse(reason, start + error.pos)


class _YamlScalarReader(_TextReader):
    """YAML's scalars. `parent` is the indentation of the enclosing block collection, or -1."""

    MARKER = re.compile(r"^(?:---|\.\.\.)(?=[ \t\n])", re.M)
    LINE_END = re.compile(r"[ \t]*(?:(?<=[ \t])#.*)?\n")
    BREAKS = re.compile(r"[ \t]*\n[ \t\n]*")

    # One line of a plain scalar, outside and inside brackets. Nothing may be appended to these:
    # they are linear only because they never have to backtrack.
    BLOCK_WORDS = re.compile(r"(?:[^ \t\n:]+|:(?![ \t\n])|[ \t]+(?![ \t\n#]|:[ \t\n]))*")
    FLOW_WORDS = re.compile(
        r"(?:[^][{}, \t\n:]+|:(?![][{}, \t\n])|[ \t]+(?![][{}, \t\n#]|:[][{}, \t\n]))*"
    )
    NOT_PLAIN = frozenset("[]{},#&*!|>%@` \t\n" + _TextReader.SMART_QUOTES + _TextReader.ODD_SPACES)
    CORE_SCHEMA = re.compile(
        r"(?P<null>~|null|Null|NULL)|(?P<true>true|True|TRUE)|(?P<false>false|False|FALSE)"
        r"|(?P<decimal>[-+]?[0-9]+)|(?P<prefixed>0o[0-7]+|0x[0-9a-fA-F]+)"
        r"|(?P<float>[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?)"
        r"|(?P<special>[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))"
    )

    SINGLE_QUOTED = re.compile(r"'[^']*(?:''[^']*)*'(?!')")
    DOUBLE_QUOTED = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"', re.S)
    SINGLE_PIECE = re.compile(r"''|[ \t\n]+")
    DOUBLE_PIECE = re.compile(
        r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|\n[ \t\n]*|.)"
        r"|[ \t\n]+"
    )
    ESCAPES: ClassVar[dict[str, str]] = dict(
        zip('0abt\tnvfre "/\\N_LP', '\0\a\b\t\t\n\v\f\r\x1b "/\\\x85\xa0\u2028\u2029')
    )

    BLOCK_HEADER = re.compile(r"[|>](?:[1-9][+-]?|[+-][1-9]?)?")
    BLANK_LINES = re.compile(r"[ \n]*")
    LINE = re.compile(r"( *)(.*)\n")
    FOLDABLE = re.compile(r"^([^ \t\n].*)\n(\n*)(?=[^ \t\n])", re.M)

    def indentation(self, pos: int) -> int:
        """The spaces that start the line at pos; -1 where the document is over."""
        start = self.text.rfind("\n", 0, pos) + 1
        if pos == len(self.text) or self.MARKER.match(self.text, start):
            return -1
        before = self.text[start:pos]
        return len(before) - len(before.lstrip(" "))

    def plain_scalar(self, parent: int, in_flow: bool) -> Value:
        start, line = self.pos, self.line()
        words = self.FLOW_WORDS if in_flow else self.BLOCK_WORDS
        text = self.take(words)
        if not text or text[0] in self.NOT_PLAIN:
            self.not_a_value(start)
        if text[0] in "-?" and (text[1:2] in ("", " ", "\t") or (in_flow and text[0] == "?")):
            self.not_a_value(start)  # parsers disagree on [?a]
        if self.text[self.pos] in " \t\n":
            text += "".join(self.continuation(parent, words))
        match = self.CORE_SCHEMA.fullmatch(text)
        return Value(self.resolve(text, match.lastgroup) if match else text, line, text)

    def not_a_value(self, pos: int) -> NoReturn:
        char = self.text[pos : pos + 1]
        if char == "!":
            self.fail("tags are not supported; remove the tag, or put the text in quotes", pos)
        if char == "?":
            self.fail("complex keys are not supported; write 'key: value', or use quotes", pos)
        if char == "-":
            self.fail("a list item cannot start here; give it its own line, or use quotes", pos)
        self.fail("expected a key or value; text that starts with punctuation needs quotes", pos)

    def continuation(self, parent: int, words: re.Pattern[str]) -> Iterator[str]:
        """The later lines of a plain scalar, folded."""
        while True:
            gap = self.BREAKS.match(self.text, self.pos)
            if not gap or self.indentation(gap.end()) <= parent or self.text[gap.end()] == "#":
                return
            more = words.match(self.text, gap.end())
            if not more or not more[0]:
                return
            if more[0][0] in self.ODD_SPACES:
                self.fail("bad indentation", gap.end())
            self.pos = more.end()
            yield self.fold(gap[0]) + more[0]

    @staticmethod
    def fold(space: str) -> str:
        breaks = space.count("\n")
        return ("\n" * (breaks - 1) or " ") if breaks else space

    def resolve(self, text: str, kind: str | None) -> bool | int | float | None:
        if kind == "decimal":
            return self.integer(text)
        if kind == "prefixed":
            return self.integer(text, 0)
        if kind == "float":
            return float(text)
        if kind == "special":
            return float(text.replace(".", ""))
        return None if kind == "null" else kind == "true"

    def quoted_scalar(self, parent: int) -> Value:
        start, line, single = self.pos, self.line(), self.peek() == "'"
        source = self.take(self.SINGLE_QUOTED if single else self.DOUBLE_QUOTED)
        if not source:
            self.fail("this quote is never closed; add the closing quote")
        if "\n" in source:
            self.check_quoted_lines(start, parent)
        text = source[1:-1]
        if single:
            text = self.SINGLE_PIECE.sub(lambda m: "'" if m[0] == "''" else self.fold(m[0]), text)
        elif "\\" in text or "\n" in text:
            text = self.DOUBLE_PIECE.sub(lambda m: self.unescape(m[0], start + 1 + m.start()), text)
            text = self.join_surrogates(text, start)
        return Value(text, line, text, True)

    def check_quoted_lines(self, start: int, parent: int) -> None:
        """Keep a forgotten quote from swallowing the entries below it."""
        for space in self.DOUBLE_PIECE.finditer(self.text, start, self.pos):
            if "\n" in space[0] and self.indentation(space.end()) <= parent:
                self.fail("close this quote, or indent the lines that continue it", start)

    def unescape(self, piece: str, pos: int) -> str:
        if piece[0] != "\\":
            return self.fold(piece)
        if piece[1] == "\n":
            return "\n" * (piece.count("\n") - 1)
        if len(piece) > 2:
            return chr(int(piece[2:], 16))
        if piece[1] not in self.ESCAPES:
            self.refuse("unknown escape; write a backslash as \\\\, or use single quotes", pos)
        return self.ESCAPES[piece[1]]

    def block_scalar(self, parent: int) -> Value:
        line = self.line()
        header = self.take(self.BLOCK_HEADER)
        if not self.take(self.LINE_END):
            self.fail("text after | or > belongs on the next line; or put the value in quotes")
        digit = header.strip("|>+-")
        indent = max(parent, 0) + int(digit) if digit else self.detect_indent(parent)
        text = "".join(self.block_lines(indent))
        if header[0] == ">":
            text = self.FOLDABLE.sub(lambda m: m[1] + (m[2] or " "), text)
        if self.unterminated and self.pos == len(self.text):
            text = text[:-1]  # that line break was ours
            last = text.rpartition("\n")[2]
            if last.isspace() or (not last and "+" in header):  # parsers disagree on these
                self.refuse("the file ends in blanks; remove them, or add a line break", self.pos)
        if "+" not in header:
            body = text.rstrip("\n")
            text = text[: len(body) + 1] if body and "-" not in header else body
        return Value(text, line, text, True)

    def detect_indent(self, parent: int) -> int:
        start = self.pos
        *blank, indent = map(len, self.take(self.BLANK_LINES).split("\n"))
        first, self.pos = self.pos, start
        if self.indentation(first) <= parent:  # there is no text
            return max([parent + 1, *blank])
        if max(blank, default=0) > indent:
            self.fail("a blank line is indented more than the text below; remove its spaces")
        return indent

    def block_lines(self, indent: int) -> Iterator[str]:
        while True:
            line = self.LINE.match(self.text, self.pos)
            if not line or self.MARKER.match(self.text, self.pos):
                return
            if line[2] and len(line[1]) < indent:
                if line[2][0] == "\t":
                    self.refuse("a tab cannot indent; use spaces", line.start(2))
                return
            self.pos = line.end()
            yield line[0][indent:] or "\n"


@dataclass
class _YamlAnchor:
    value: Value | None = None  # None while it is being read
    size: int = 0  # in characters, with the aliases in it written out
    height: int = 0


class _YamlReader(_YamlScalarReader):
    """YAML's structure. A block rule ends on the first token of a later line, at `indent`."""

    # U+0085, U+2028 and U+2029 break lines in YAML 1.1 but not in 1.2, so they have no one value.
    UNPRINTABLE = re.compile(
        r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]"
    )
    SPACE = re.compile(r"[ \t\n]*(?:(?<![^ \t\n])#.*[ \t\n]*)*")
    DIRECTIVE = re.compile(r"%YAML[ \t]+1\.[0-9]+")
    DASH = re.compile(r"-(?=[ \t\n])")
    COLON = re.compile(r"[ \t]*:(?=[ \t\n])")
    BLANKS = re.compile(r"[ \t]*")
    NAME = re.compile(r"[&*][\w./-]+(?=[]}, \t\n])")
    BLOCK_ANCHOR = re.compile(r"&[^ \t\n]+(?:[ \t]*\n|[ \t]+[#|>])")
    # These are legal as text, but where a key or a list item may start they are typing mistakes.
    FALSE_SYNTAX = re.compile(rf"[\w./-]+ *(?:\uff1a|:[{_TextReader.ODD_SPACES}])|-\xa0", re.A)

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.indent = -1
        self.anchors: dict[str, _YamlAnchor] = {}
        self.expansion = 0

    def documents(self) -> list[Value]:
        bad = self.UNPRINTABLE.search(self.text)
        if bad:
            reason = "a control or invisible character; remove it, or save the file as UTF-8"
            self.refuse(reason, bad.start())
        documents = []
        self.next_token()
        while self.peek():
            if self.indent < 0 and self.peek() == ".":
                self.take(self.MARKER)
                self.next_line()
            else:
                documents.append(self.document())
        return documents

    def document(self) -> Value:
        self.anchors = {}
        if self.peek() == "%":
            if not self.take(self.DIRECTIVE):
                self.fail("only the %YAML 1.x directive is supported; remove this line")
            self.next_line()
            if self.indent >= 0 or self.peek() != "-":
                self.fail("expected '---' after the directive")
        value = self.block_node(-1, "---") if self.take(self.MARKER) else self.block_content(-1)
        if self.indent >= 0:
            self.misplaced()
        return value

    def next_token(self) -> None:
        self.take(self.SPACE)
        self.indent = self.indentation(self.pos)

    def next_line(self) -> None:
        if not self.take(self.LINE_END):
            self.take(self.BLANKS)
            self.fail("unexpected text after a value; put the whole value in quotes")
        self.next_token()

    def column(self, pos: int) -> int:
        """Where an entry of a block collection starts in its line."""
        start = self.text.rfind("\n", 0, pos) + 1
        tab = self.text.find("\t", start, pos)
        if tab >= 0:
            self.refuse("a tab cannot indent; use spaces", tab)
        return pos - start

    def misplaced(self) -> NoReturn:
        self.column(self.pos)
        self.fail("bad indentation; line this up with the keys or items that it belongs to")

    def block_node(self, parent: int, after: str, anchored: bool = False) -> Value:
        """What follows ':', '-' or '---', on the same line or below."""
        if not self.LINE_END.match(self.text, self.pos):
            self.take(self.BLANKS)
            return self.block_content(parent, after, anchored, may_nest=after == "-")
        line = self.line()
        self.next_token()
        level_list = after == ":" and self.indent == parent and self.DASH.match(self.text, self.pos)
        if self.indent > parent or level_list:
            return self.block_content(parent, after, anchored)
        return Value(None, line, "")

    def block_content(
        self, parent: int, after: str = "---", anchored: bool = False, may_nest: bool = True
    ) -> Value:
        start = self.pos
        char = self.text[start]
        if char == "&" and not anchored and self.BLOCK_ANCHOR.match(self.text, start):
            with self.anchor() as anchor:
                anchor.value = self.block_node(parent, after, anchored=True)
            return anchor.value
        if char in "|>":
            value = self.block_scalar(parent)
            self.next_token()
            return value
        if may_nest and self.DASH.match(self.text, start):
            return self.block_sequence(self.column(start))
        value = self.key_node(parent, False) if may_nest else self.node(parent, False)
        if self.COLON.match(self.text, self.pos):
            if not may_nest or self.text.find("\n", start, self.pos) >= 0:
                self.misplaced_colon()
            return self.block_mapping(value, start)
        if anchored and char in "&*":
            self.fail("an anchor cannot name an alias or another anchor; remove it", start)
        self.next_line()
        return value

    def misplaced_colon(self) -> NoReturn:
        self.column(self.pos)
        self.fail(
            "unexpected ':'; check the indentation and the ': ' of the line above, "
            "or put the value in quotes"
        )

    def block_sequence(self, indent: int) -> Value:
        line, items = self.line(), []
        self.descend()
        while True:
            self.pos += 1
            items.append(self.block_node(indent, "-"))
            if self.indent != indent or not self.DASH.match(self.text, self.pos):
                break
            self.column(self.pos)
        self.depth -= 1
        return Value(items, line)

    def block_mapping(self, key: Value, start: int) -> Value:
        """The mapping whose first key, at start, has just been read."""
        line, indent = key.line, self.column(start)
        entries: dict[str, Value] = {}
        merged: list[Value] = []
        self.descend()
        while True:
            if self.text.find("\n", start, self.pos) >= 0 or not self.take(self.COLON):
                self.fail("expected 'key: value', with a space after the colon", start)
            self.add_entry(entries, merged, key, self.block_node(indent, ":"), start)
            if self.indent < indent:
                break
            start = self.pos
            if self.column(start) > indent or self.DASH.match(self.text, start):
                self.misplaced()
            key = self.key_node(indent, False)
        self.depth -= 1
        return self.mapping(entries, merged, line)

    def add_entry(
        self, entries: dict[str, Value], merged: list[Value], key: Value, value: Value, pos: int
    ) -> None:
        if key.text is None:
            self.fail("a key must be text; put a value such as {{ x }} in quotes", pos)
        self.check_unique(entries, key.text, pos)
        value.line = key.line
        entries[key.text] = value
        if key.text == "<<" and not key.quoted:
            sources = value.data if isinstance(value.data, list) else [value]
            if not sources or not all(isinstance(source.data, dict) for source in sources):
                self.refuse("'<<' takes a mapping or a list of them, as in '<<: *name'", pos)
            merged.extend(sources)

    @staticmethod
    def mapping(entries: dict[str, Value], merged: list[Value], line: int) -> Value:
        """Apply the merge key: the mapping's own entries win, then those merged first."""
        if not merged:
            return Value(entries, line)
        del entries["<<"]
        inherited: dict[str, Value] = {}
        for source in reversed(merged):
            assert isinstance(source.data, dict)
            inherited.update(source.data)
        return Value({**inherited, **entries}, line)

    def key_node(self, parent: int, in_flow: bool) -> Value:
        if self.FALSE_SYNTAX.match(self.text, self.pos):
            self.fail("expected 'key: value' or '- item'; if this is text, put it in quotes")
        return self.node(parent, in_flow)

    def node(self, parent: int, in_flow: bool) -> Value:
        """Anything but a block collection or a block scalar."""
        char = self.peek()
        if char not in ("'", '"', "{", "[", "*", "&"):
            return self.plain_scalar(parent, in_flow)
        if char == "{":
            return self.flow_mapping(parent)
        if char == "[":
            return self.flow_sequence(parent)
        if char == "*":
            return self.alias()
        if char == "&":
            return self.anchored_node(parent, in_flow)
        return self.quoted_scalar(parent)

    def flow_token(self) -> str:
        """Move to the next token inside brackets; return its first character, if there is one."""
        self.take(self.SPACE)
        return "" if self.MARKER.match(self.text, self.pos) else self.peek()

    def flow_members(self, closer: str) -> Iterator[int]:
        """Stop at each member of a collection in brackets, for the caller to read it."""
        start, line = self.pos, self.line()
        self.descend()
        self.pos += 1
        char = self.flow_token()
        while char != closer:
            if not char:
                self.fail(f"this bracket is never closed; add '{closer}'", start)
            yield self.pos
            char = self.flow_token()
            if char == ",":
                self.pos += 1
                char = self.flow_token()
            elif char and char != closer:
                self.fail(
                    f"expected ',' or the '{closer}' for the bracket on line {line}; "
                    "text with brackets or ': ' needs quotes"
                )
        self.pos += 1
        self.depth -= 1

    def check_flow_indent(self, parent: int, since: int) -> None:
        """YAML wants every line in brackets indented. We insist only where the line could be
        taken for part of the block around them: at a bare list item and at a ':'."""
        if self.text.find("\n", since, self.pos) >= 0 and self.indentation(self.pos) <= parent:
            self.column(self.pos)
            self.fail("indent this line further, or close the bracket above it")

    def flow_sequence(self, parent: int) -> Value:
        line, end, items = self.line(), self.pos, []
        for start in self.flow_members("]"):
            if self.text[start] not in "{[\"'":
                self.check_flow_indent(parent, end)
            item = self.node(parent, True)
            end = self.pos
            if self.flow_token() == ":" and self.line() == item.line:
                item = self.flow_pair(parent, item, start)
                end = self.pos
            items.append(item)
        return Value(items, line)

    def flow_pair(self, parent: int, key: Value, start: int) -> Value:
        """[a: b] means [{a: b}]."""
        entries: dict[str, Value] = {}
        merged: list[Value] = []
        self.descend()
        self.add_entry(entries, merged, key, self.flow_value(parent), start)
        self.depth -= 1
        return self.mapping(entries, merged, key.line)

    def flow_mapping(self, parent: int) -> Value:
        line = self.line()
        entries: dict[str, Value] = {}
        merged: list[Value] = []
        for start in self.flow_members("}"):
            key = self.key_node(parent, True)
            if self.text[self.pos] == ":":
                value = self.flow_value(parent)
            else:
                value = self.distant_value(parent, key, start)
            self.add_entry(entries, merged, key, value, start)
        return self.mapping(entries, merged, line)

    def distant_value(self, parent: int, key: Value, start: int) -> Value:
        """The value of a key in braces that no ':' follows at once."""
        end = self.pos
        if self.flow_token() == ":":
            self.check_flow_indent(parent, end)
            return self.flow_value(parent)
        if not key.quoted and ":" in (key.text or ""):  # {port:22} is legal, but never meant
            self.fail("expected 'key: value', with a space after the colon", start)
        return Value(None, key.line, "")

    def flow_value(self, parent: int) -> Value:
        self.pos += 1
        if self.flow_token() in ("", ",", "]", "}"):
            return Value(None, self.line(), "")
        return self.node(parent, True)

    def anchored_node(self, parent: int, in_flow: bool) -> Value:
        with self.anchor() as anchor:
            self.take(self.BLANKS)
            if (self.flow_token() if in_flow else self.peek()) in ("", "\n", "&", "*"):
                self.fail("an anchor must be followed by a value, not an alias or another anchor")
            anchor.value = self.node(parent, in_flow)
        return anchor.value

    @contextlib.contextmanager
    def anchor(self) -> Iterator[_YamlAnchor]:
        """Name the node that the caller reads, and measure what each alias of it will cost."""
        anchor = self.anchors[self.name()] = _YamlAnchor()
        start, deepest = self.pos + self.expansion, self.deepest
        self.deepest = self.depth
        yield anchor
        anchor.size = self.pos + self.expansion - start
        anchor.height = self.deepest - self.depth
        self.deepest = max(deepest, self.deepest)

    def name(self) -> str:
        name = self.take(self.NAME)
        if not name:
            self.fail("not a valid anchor or alias name; text that starts with & or * needs quotes")
        return name[1:]

    def alias(self) -> Value:
        start = self.pos
        anchor = self.anchors.get(self.name())
        if not anchor:
            self.fail("this alias has no anchor above it; text starting with * needs quotes", start)
        if not anchor.value:
            self.refuse("this alias is inside its own anchor; write the value out", start)
        self.expansion += anchor.size
        if self.expansion > MAX_ALIAS_EXPANSION:
            self.refuse(f"aliases expand past the limit of {MAX_ALIAS_EXPANSION >> 20} MiB", start)
        self.descend(anchor.height)
        self.depth -= anchor.height
        return Value(anchor.value.data, self.line(), anchor.value.text, anchor.value.quoted)


# ==================================================================================================
# Connectors: SSH, local and the pool; the only place that starts a process
# ==================================================================================================

SESSIONS_PER_HOST = 4
HANDSHAKES_AT_ONCE = 8  # sshd drops new connections from 10 unauthenticated ones on
HEARTBEAT_SECONDS, LEASE_SECONDS = 3, 20
_SIGNAL = re.compile(rb"\[kubexm:(\w+)\]")
# Fixed, and read alike by fish, tcsh and zsh. Whatever rc files print comes before the signal.
_HELLO = """/bin/sh -c 'echo "[kubexm:hello]"; exec /bin/sh'"""
_ENVIRONMENT = """\
export LC_ALL=C LANG=C LANGUAGE=C PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
unset http_proxy https_proxy all_proxy HTTP_PROXY HTTPS_PROXY ALL_PROXY KUBECONFIG; umask 022; cd /
if command -v timeout >/dev/null; then limit() { timeout -k 5 "$@"; }
else limit() { shift; "$@"; }; fi
"""
# ssh runs this for each prompt. It inherits ssh's stdin, so the answer comes down our socket and
# is never in a file, an argument or the environment.
_ASKPASS = """\
#!/bin/sh
case $1 in *yes/no*) kind=hostkey ;; *assphrase*) kind=passphrase ;; *) kind=password ;; esac
echo "[kubexm:$kind]" >&2
IFS= read -r answer && printf '%s\\n' "$answer"
"""
# The holder touches the file at each heartbeat. A contender that sees this gives up at once, and
# otherwise outwaits the lease of a run whose connection died without closing.
_LOCK = """\
{{ exec 9>>{path}; seen=$(stat -c %y {path}); tries=0
until flock -w 1 9; do
  tries=$((tries + 1))
  if [ $tries -gt {patience} ] || [ "$(stat -c %y {path})" != "$seen" ]; then
    cat {path}; echo '[kubexm:busy]'; exit
  fi
done
printf '%s\\n' {holder} >{path}; echo '[kubexm:locked]'
while limit {lease} sh -c 'read beat' 9>&-; do touch {path}; done; exit; }}
"""
_SSH_FAILURES: tuple[tuple[str, type[KubexmError], str], ...] = (
    ("IDENTIFICATION HAS CHANGED|host key .* has changed", Refused,
     "its host key has changed. If the host was reinstalled, forget the old key with "
     "`ssh-keygen -R ADDRESS -f {known_hosts}`; if not, somebody may be intercepting it"),
    ("Host key verification failed", Refused,
     "its host key is not in {known_hosts}. Add it, or set global.hostKeyChecking to accept-new"),
    ("UNPROTECTED PRIVATE KEY", Refused, "others can read the private key; chmod 600 it"),
    ("Permission denied \\(|Too many authentication failures", Refused,
     "the login was refused. Check user, privateKeyPath, passphrase and password"),
    ("password has expired|Password change required", Refused,
     "the account's password has expired; log in by hand and change it"),
    ("Bad configuration option|Bad owner or permissions|bad configuration", Refused,
     "ssh rejects its configuration ({said})"),
    ("", Unreachable, "cannot be reached ({said}). Check its address, port, power and firewall"),
)


@dataclass(frozen=True)
class Login:
    """How to reach a host. What is left empty comes from ~/.ssh/config, and then root on 22."""

    address: str
    user: str = ""
    port: int = 0
    password: Secret | None = None
    private_key_path: Path | None = None
    private_key: Secret | None = None
    passphrase: Secret | None = None
    sudo_password: Secret | None = None
    timeout: float = 10
    jump: Login | None = None


@dataclass(eq=False)
class Host:
    """A machine. `address` is the one that its peers use."""

    name: str
    login: Login = Login("")
    roles: frozenset[str] = frozenset()
    address: str = ""
    local: bool = False
    privileged: bool = True


@dataclass(frozen=True)
class Reply:
    status: int
    stdout: str
    stderr: str


class Shell:
    """A child process on one socket, which is its stdin, stdout and stderr."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        self._socket, theirs = socket.socketpair()
        self._buffer = bytearray()
        try:
            # Its own session: Ctrl-C reaches only us, and ssh has no terminal to prompt on.
            self.process = subprocess.Popen(argv, stdin=theirs.fileno(), stdout=theirs.fileno(),
                                            stderr=theirs.fileno(), env=env, start_new_session=True)
        except OSError as error:
            self._socket.close()
            raise Refused(f"cannot start {argv[0]} here: {error.strerror}") from None
        finally:
            theirs.close()

    def send(self, data: str | bytes, timeout: float = 120) -> None:
        try:
            self._socket.settimeout(timeout)
            self._socket.sendall(to_bytes(data) if isinstance(data, str) else data)
        except OSError:
            raise Unreachable("the connection was lost") from None

    def expect(self, pattern: re.Pattern[bytes], timeout: float,
               sink: Callable[[bytes], object] | None = None) -> tuple[str, str]:
        """Read up to `pattern`. Return its group, and the text before it unless `sink` took it."""
        deadline, start = time.monotonic() + timeout, 0
        while not (found := pattern.search(self._buffer, start)):
            if sink:
                sink(bytes(self._buffer[:-64]))
                del self._buffer[:-64]
            start = max(0, len(self._buffer) - 64)
            self._buffer += self._receive(deadline)
        word, before = found.group(1).decode(), bytes(self._buffer[:found.start()])
        del self._buffer[:found.end()]
        if sink:
            sink(before)
        return word, "" if sink else before.decode("utf-8", "replace")

    def _receive(self, deadline: float) -> bytes:
        try:
            self._socket.settimeout(max(0.01, deadline - time.monotonic()))
            data = self._socket.recv(CHUNK >> 2)
        except socket.timeout:
            raise Unreachable("no answer in time") from None
        except OSError:
            data = b""
        if not data:
            raise Unreachable("the connection was lost")
        return data

    def unread(self) -> str:
        return self._buffer.decode("utf-8", "replace")

    def run(self, script: str, timeout: float, feed: Iterable[bytes] | None = None,
            sink: Callable[[bytes], object] | None = None) -> Reply:
        """Run `script` in a frame. It travels on stdin, so no process list shows it.

        A shell that was fed exits afterwards, so that unread data is never taken for commands.
        """
        mark = secrets.token_hex(12)
        body = quote(f"{{ :\n{script}\n}} {'</dev/null' if feed is None else '<&4'} 4<&-")
        frame = (f"{{ E=$({{ printf %s {body} | limit {timeout:.2f} /bin/sh -e; }} 2>&1 >&3 3>&-);"
                 f""" S=$?; }} 3>&1 4<&0; printf '{mark}%s;%s{mark}0;' $S "$E" """)
        if feed is None:
            self.send(frame + "\n")
        else:
            self.send(f"{{ echo '[kubexm:feed]'; {frame}; exit; }}\n")
            self._feed(feed)
        end = re.compile(mark.encode() + rb"(\d+);")
        status, stdout = self.expect(end, timeout + 15, sink)
        return Reply(int(status), stdout, self.expect(end, 30)[1])

    def _feed(self, chunks: Iterable[bytes]) -> None:
        self.expect(_SIGNAL, 60)
        with contextlib.suppress(Unreachable):  # a script that failed early says why in its reply
            for chunk in chunks:
                self.send(chunk)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def wait(self, timeout: float) -> int:
        """For a plain program: its exit status, with its output left in `unread`."""
        with contextlib.suppress(Unreachable):
            self.expect(re.compile(rb"(?!)"), timeout)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self.close()
        return self.process.returncode

    def close(self) -> None:
        if self.process.poll() is None:
            with contextlib.suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes a thread that is reading
        self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)


class Connector:
    """Kept shells on one host. This class reaches the local one; SSHConnector any other."""

    def __init__(self, host: Host, pool: ConnectionPool) -> None:
        self.host, self.pool = host, pool
        self.round_trips = 0
        self._anchor: Shell | None = None  # owns the connection and the lock; runs no commands
        self._shells: set[Shell] = set()
        self._idle: list[Shell] = []
        self._refusal: Refused | None = None
        self._connecting = threading.Lock()
        self._sessions = threading.Semaphore(SESSIONS_PER_HOST)

    def run(self, script: str, timeout: float, feed: Iterable[bytes] | None = None,
            sink: Callable[[bytes], object] | None = None) -> Reply:
        if "\0" in script:
            raise KubexmError("a command cannot hold a NUL character")
        with self._sessions:
            shell = self._take()
            self.round_trips += 1
            keep = False
            try:
                reply = shell.run(script, timeout, feed, sink)
                keep = feed is None
                return reply
            except Unreachable:
                self.pool.check_open()
                raise
            finally:
                if keep:
                    self._idle.append(shell)
                else:
                    self._discard(shell)

    def copy(self, source: Source, path: str, timeout: float) -> bool:
        """Copy a whole file by the transport's own means. False: stream it instead."""
        return False

    def heartbeat(self) -> None:
        with contextlib.suppress(Unreachable):
            if anchor := self._anchor:
                anchor.send("\n", 1)

    def close(self) -> None:
        self._anchor, self._idle = None, []
        for shell in self._shells.copy():
            self._discard(shell)

    def _take(self) -> Shell:
        with self._connecting:
            if self._refusal:
                raise self._refusal
            if self._anchor is None or self._anchor.process.poll() is not None:
                self._connect()
            while self._idle:
                shell = self._idle.pop()
                if shell.process.poll() is None:
                    return shell
                self._discard(shell)
            return self._ready(self._open_session)

    def _connect(self) -> None:
        self.close()
        locks = bool(self.pool.lock) and self.host.privileged
        self._anchor = self._ready(self._open_anchor, elevate=locks, lock=locks)

    def _ready(self, start: Callable[[], Shell], elevate: bool = True, lock: bool = False) -> Shell:
        try:
            shell = start()
            if elevate and self.host.privileged:
                self._become_root(shell)
            shell.send(_ENVIRONMENT)
            if lock:
                self._lock(shell)
            return shell
        except Refused as refusal:
            self._refusal = refusal
            raise

    def _open_anchor(self) -> Shell:
        return self._open_session()

    def _open_session(self) -> Shell:
        return self._spawn(["/bin/sh"])

    def _spawn(self, argv: Sequence[str], env: Mapping[str, str] | None = None) -> Shell:
        shell = Shell(argv, env)
        self._shells.add(shell)
        if self.pool.closed.is_set():
            self._discard(shell)
            raise Interrupted
        return shell

    def _discard(self, shell: Shell) -> None:
        self._shells.discard(shell)
        shell.close()

    def _become_root(self, shell: Shell) -> None:
        login = self.host.login
        password = login.sudo_password or login.password
        ask = "-S -p '[kubexm:sudo]'" if password else "-n"
        shell.send("""export LC_ALL=C LANGUAGE=C; if [ "$(id -u)" = 0 ]; """
                   f"then echo '[kubexm:hello]'; else exec sudo {ask} {_HELLO}; fi\n")
        try:
            self._converse(shell, login, {"sudo": password})
        except Unreachable:
            said = last_lines(shell.unread(), 2).replace("\n", " ")
            if "sudo" not in said:
                raise
            fix = ("Remove `Defaults requiretty` from its sudoers" if "tty" in said else
                   "Set sudoPassword, or allow NOPASSWD" if "password is required" in said else
                   "Give this user sudo for all commands, or log in as root")
            raise Refused(f"sudo was refused ({said}). {fix}") from None

    def _converse(self, shell: Shell, login: Login, answers: Mapping[str, Secret | None]) -> None:
        """Answer prompts until the shell says hello. The same prompt twice means a wrong answer."""
        answered = set()
        with contextlib.ExitStack() as trials:
            while (prompt := shell.expect(_SIGNAL, login.timeout + 60)[0]) != "hello":
                answer = answers.get(prompt)
                if prompt in answered and answer:
                    self._discard(shell)
                    what = {"sudo": "sudo password"}.get(prompt, prompt)
                    raise WrongPassword(f"the {what} of {login.user or 'root'} was not accepted; "
                                        "correct it in the cluster file")
                answered.add(prompt)
                if answer and prompt != "passphrase":
                    trials.enter_context(self.pool.trial(prompt, login, answer))
                shell.send("yes\n" if prompt == "hostkey" else
                           f"{answer.reveal() if answer else ''}\n")

    def _lock(self, shell: Shell) -> None:
        holder = f"{_local_user()}@{socket.gethostname()} (pid {os.getpid()}, since {time.ctime()})"
        shell.send(_LOCK.format(path=quote(self.pool.lock), holder=quote(holder),
                                lease=LEASE_SECONDS, patience=LEASE_SECONDS + 5))
        verdict, said = shell.expect(_SIGNAL, LEASE_SECONDS + 60)
        if "flock" in said:
            raise Refused("it lacks flock; install util-linux")
        if verdict != "locked":
            raise Refused(f"it is locked by another run: {said.strip()}. Wait for that run to end")


def _local_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())


def _ssh_path(path: Path) -> str:
    """A path as an ssh option's value, where % starts a token and a space ends the word."""
    return '"' + str(path).replace("%", "%%") + '"'


class SSHConnector(Connector):
    """System ssh: the anchor is the ControlMaster, and the other shells ride on it."""

    def __init__(self, host: Host, pool: ConnectionPool) -> None:
        super().__init__(host, pool)
        self._socket = pool.new_path()
        self._scp_refused = False

    def copy(self, source: Source, path: str, timeout: float) -> bool:
        # Older scp hands the path to the remote shell, so only plain ones may go this way.
        if self._scp_refused or not re.fullmatch(r"[\w./-]+", path):
            return False
        with self._sessions, contextlib.suppress(Refused):
            scp = self._spawn(["scp", "-q", *self._ride(), str(source.path), f"master:{path}"])
            self._scp_refused = scp.wait(timeout) != 0
            self._discard(scp)
            return not self._scp_refused
        return False

    def _ride(self) -> list[str]:
        # Without a ProxyCommand that fails, ssh would log in afresh when the master is gone.
        return ["-F", os.devnull, f"-oControlPath={self._socket}", "-oProxyCommand=false"]

    def _open_anchor(self) -> Shell:
        self._socket.unlink(missing_ok=True)
        return self._log_in(["-M", "-S", str(self._socket)], [_HELLO])

    def _open_session(self) -> Shell:
        shell = self._spawn(["ssh", *self._ride(), "-T", "master", _HELLO])
        try:
            shell.expect(_SIGNAL, self.host.login.timeout + 60)
            return shell
        except Unreachable:
            self._discard(shell)
            if "refused by peer" in shell.unread():  # a low MaxSessions
                return self._log_in(["-S", "none"], [_HELLO])
            self.close()
            raise

    def _log_in(self, options: Sequence[str], command: Sequence[str]) -> Shell:
        login = self.host.login
        if login.jump:
            options = [*options, "-oProxyCommand=" + self.pool.jump(login.jump).forwarder()]
        with self.pool.handshake(), self._identity() as identity:
            argv = ["ssh", *self.pool.options(login), *identity, *options, "--", login.address]
            shell = self._spawn([*argv, *command], self.pool.environment)
            try:
                self._converse(shell, login,
                               {"password": login.password, "passphrase": login.passphrase})
            except Unreachable as error:
                self._discard(shell)
                self.pool.check_open()
                raise self._explain(shell.unread() or str(error)) from None
            except KubexmError:
                self._discard(shell)
                raise
        return shell

    @contextlib.contextmanager
    def _identity(self) -> Iterator[list[str]]:
        """Options that name the key. An inline key is on disk only during the handshake."""
        login = self.host.login
        inline = self.pool.new_path()
        try:
            if login.private_key:
                save_text(inline, login.private_key.reveal().strip() + "\n")
            key = inline if login.private_key else login.private_key_path
            yield [f"-oIdentityFile={_ssh_path(key)}", "-oIdentitiesOnly=yes"] if key else []
        finally:
            inline.unlink(missing_ok=True)

    def _explain(self, output: str) -> KubexmError:
        lines = [line for line in output.splitlines() if "Permanently added" not in line]
        said = last_lines("\n".join(lines), 2).replace("\n", "; ")
        kind, message = next(row[1:] for row in _SSH_FAILURES if re.search(row[0], output))
        return kind(message.format(said=said,
                                   known_hosts=self.pool.known_hosts or "~/.ssh/known_hosts"))


class JumpConnector(SSHConnector):
    """One master to a jump host. It asks for no shell, and ends by itself once it is unused."""

    def forwarder(self) -> str:
        """A ProxyCommand through this host."""
        with self._connecting:
            if self._refusal:
                raise self._refusal
            if not self._socket.exists():
                self._start_master()
        return shell_words(["ssh", *self._ride(), "-W", "[%h]:%p", "master"])

    def _start_master(self) -> None:
        try:
            shell = self._log_in(["-M", "-S", str(self._socket), "-f", "-N", "-oControlPersist=30",
                                  "-oPermitLocalCommand=yes",
                                  "-oLocalCommand=echo '[kubexm:hello]'"], [])
            shell.process.wait(30)  # it has forked into the background
        except (Refused, Unreachable) as error:
            explained = type(error)(f"jump host {self.host.login.address}: {error}")
            self._refusal = explained if isinstance(explained, Refused) else None
            raise explained from None

    def close(self) -> None:
        super().close()
        if self._socket.exists():
            Shell(["ssh", *self._ride(), "-O", "exit", "master"]).wait(5)


class ConnectionPool:
    """A connector for each host. With `lock`, a path, each holds that lock while connected."""

    def __init__(self, hosts: Sequence[Host], known_hosts: Path | None = None,
                 strict_host_keys: bool = False, lock: str = "") -> None:
        self.known_hosts, self.lock = known_hosts, lock
        self.closed = threading.Event()
        self._mutex = threading.Lock()
        self._handshakes = threading.Semaphore(HANDSHAKES_AT_ONCE)
        self._trials: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)
        self._verdicts: dict[Hashable, str] = {}
        self._jumps: dict[Login, JumpConnector] = {}
        self._numbers = itertools.count()
        remote = [host.login for host in hosts if not host.local]
        self._host_keys = "yes" if strict_host_keys or not remote else _accept_new_policy()
        self._directory = _private_directory()
        self._write_ssh_files(remote)
        self.environment = {"DISPLAY": "none", **os.environ, "LC_ALL": "C",
                            "SSH_ASKPASS": str(self._directory / "askpass"),
                            "SSH_ASKPASS_REQUIRE": "force"}
        self.connectors = {h.name: (Connector if h.local else SSHConnector)(h, self) for h in hosts}
        _allow_open_files(len(hosts) * (SESSIONS_PER_HOST + 2) + 256)
        if lock:
            threading.Thread(target=self._keep_leases, daemon=True).start()

    def _write_ssh_files(self, logins: Sequence[Login]) -> None:
        """The first value wins: ours that must hold, then the user's own, then our default user."""
        lines = ["BatchMode yes", "ControlPersist no", "ControlPath none", "RequestTTY no",
                 "ForwardAgent no", "ForwardX11 no", "ServerAliveInterval 5",
                 "ServerAliveCountMax 4", "LogLevel INFO", "IgnoreUnknown RemoteCommand,UseKeychain",
                 "RemoteCommand none"]
        lines += [f'Include "{path}"' for path in (os.path.expanduser("~/.ssh/config"),
                                                   "/etc/ssh/ssh_config") if os.path.exists(path)]
        lines += [f"Host {login.address}\n  User root" for login in logins if not login.user]
        save_text(self._directory / "config", "\n".join(lines) + "\n")
        save_text(self._directory / "askpass", _ASKPASS)
        (self._directory / "askpass").chmod(0o700)

    def options(self, login: Login) -> list[str]:
        has_key = login.private_key or login.private_key_path
        prompts = login.password or login.passphrase or self._host_keys == "ask"
        methods = ("" if not prompts else "publickey" if not login.password else
                   "publickey,password,keyboard-interactive" if has_key else
                   "password,keyboard-interactive,publickey")
        values = {
            "User": login.user, "Port": login.port, "ConnectTimeout": math.ceil(login.timeout),
            "StrictHostKeyChecking": self._host_keys, "ClearAllForwardings": "yes",
            "UserKnownHostsFile": self.known_hosts and _ssh_path(self.known_hosts),
            "UpdateHostKeys": "no", "BatchMode": prompts and "no",
            "PreferredAuthentications": methods, "NumberOfPasswordPrompts": 2,
        }
        return ["-T", "-F", str(self._directory / "config"),
                *(f"-o{name}={value}" for name, value in values.items() if value)]

    def new_path(self) -> Path:
        return self._directory / str(next(self._numbers))

    def jump(self, login: Login) -> JumpConnector:
        with self._mutex:
            if login not in self._jumps:
                self._jumps[login] = JumpConnector(Host("jump", login), self)
            return self._jumps[login]

    @contextlib.contextmanager
    def handshake(self) -> Iterator[None]:
        held = self._handshakes.acquire(timeout=3)  # dead hosts must not hold up the living
        try:
            yield
        finally:
            if held:
                self._handshakes.release()

    @contextlib.contextmanager
    def trial(self, prompt: str, login: Login, password: Secret) -> Iterator[None]:
        """Let one host try a shared password before any other does."""
        key = (prompt, login.user, password.reveal())
        with self._mutex:
            gate = self._trials[key]
        with gate:
            if key not in self._verdicts:
                try:
                    yield
                except WrongPassword:
                    self._verdicts[key] = login.address or "this machine"
                    raise
                self._verdicts[key] = ""
                return
        if self._verdicts[key]:
            raise Refused(f"not tried, since {self._verdicts[key]} refused the same password")
        yield

    def _keep_leases(self) -> None:
        last = time.time()
        while not self.closed.wait(HEARTBEAT_SECONDS):
            slept, last = time.time() - last > LEASE_SECONDS, time.time()
            for connector in self.connectors.values():
                if slept:  # the locks have lapsed; connecting again takes them again
                    connector.close()
                else:
                    connector.heartbeat()

    def check_open(self) -> None:
        if self.closed.is_set():
            raise Interrupted

    def close(self) -> None:
        self.closed.set()
        for connector in [*self.connectors.values(), *self._jumps.values()]:
            connector.close()
        shutil.rmtree(self._directory, ignore_errors=True)


def _accept_new_policy() -> str:
    """OpenSSH before 7.6 lacks accept-new, so there the askpass helper says yes to a new key."""
    try:
        ssh = Shell(["ssh", "-V"])
    except Refused:
        raise InputError("this machine has no ssh; install the OpenSSH client") from None
    ssh.wait(10)
    return "ask" if () < version_tuple(ssh.unread()) < (7, 6) else "accept-new"


def _private_directory() -> Path:
    """Short enough for a control socket, plain enough for ssh, and able to run the helper."""
    noexec = getattr(os, "ST_NOEXEC", 0)
    usable = [base for base in (tempfile.gettempdir(), "/tmp", os.getenv("XDG_RUNTIME_DIR", ""),
                                "/var/tmp", "/dev/shm", os.path.expanduser("~"))
              if re.fullmatch(r"[\w./-]{1,50}", base, re.ASCII) and os.access(base, os.W_OK)]
    if not usable:
        raise InputError("no temporary folder is writable; set TMPDIR to a short path")
    base = min(usable, key=lambda base: os.statvfs(base).f_flag & noexec)
    return Path(tempfile.mkdtemp(prefix="kubexm-", dir=base))


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE,
                               (count if hard < 0 else min(count, hard), hard))


# ==================================================================================================
# Runner: facts, and the verbs that act on a host
# ==================================================================================================

STATE_DIR = "/var/lib/kubexm"
_FACT_PROBES = {
    "clock": "date +%s.%N",
    "os": '. /etc/os-release; echo "$ID $VERSION_ID"',
    "uname": "uname -mr",
    "cpus": "nproc --all",
    "memory": "grep MemTotal /proc/meminfo",
    "addresses": "ip -o -4 address",
    "routes": "ip -4 route",
    "manager": "for p in apt-get dnf yum zypper; do command -v $p && break; done",
    "cgroup2": "cat /sys/fs/cgroup/cgroup.controllers",
    "cgroup1": "ls /sys/fs/cgroup",
    "capabilities": "grep CapBnd /proc/self/status",
    "systemd": "ls -d /run/systemd/system",
    "identity": "cat /etc/machine-id; systemd-detect-virt -qc || cat /sys/class/dmi/id/product_uuid",
}
# The ledger says what kubexm put on the host, a line each, written before the change is made.
_LEDGER = """\
noted() { grep -qsxF -e "$1" "$STATE/ledger"; }
note() {
  noted "$1" && return
  [ -d "$STATE" ] || { mkdir -p "$STATE"; chmod 700 "$STATE"; }
  printf '%s\\n' "$1" >>"$STATE/ledger"; sync "$STATE/ledger"
}
own_folder() { [ -d "${1:-/}" ] || { own_folder "${1%/*}"; note "folder $1"; mkdir -p "$1"; }; }
own_file() {
  own_folder "${1%/*}"
  if noted "file $1" || noted "replaced $1"; then :
  elif [ -e "$1" ] || [ -L "$1" ]; then
    note "folder $STATE"; mkdir -p "$STATE/original${1%/*}"; cp -a "$1" "$STATE/original$1"
    note "replaced $1"
  else note "file $1"; fi
}
"""


class CommandError(KubexmError):
    def __init__(self, command: str, reply: Reply) -> None:
        self.command, self.reply = command, reply
        what = "timed out" if reply.status == 124 else f"exit status {reply.status}"
        super().__init__(f"{what}: {last_lines(reply.stderr or reply.stdout)}".rstrip(": "))


@dataclass(frozen=True)
class Facts:
    """What a host said of itself. The defaults are what a dry run assumes."""

    os: str = "linux"
    os_version: str = ""
    kernel: str = ""
    arch: str = "amd64"
    cpus: int = 2
    memory_mb: int = 2048
    addresses: Mapping[str, str] = field(default_factory=dict)  # "192.0.2.11/24": "eth0"
    routes: Sequence[str] = ()
    package_manager: str = ""
    cgroup_version: int = 2
    cgroup_controllers: frozenset[str] = frozenset()
    capabilities: int = -1
    systemd: bool = True
    machine_ids: Sequence[str] = ()
    clock_offset: float = 0  # seconds ahead of this machine
    probes: Mapping[str, str] = field(default_factory=dict)


def gather_facts(connector: Connector, probes: Mapping[str, str]) -> Facts:
    """One round trip. A probe that fails gives whatever it printed."""
    mark = secrets.token_hex(8)
    # The clock comes last, so that it is read just before the reply arrives.
    wanted = {**{f"+{name}": probe for name, probe in probes.items()},
              **dict(reversed(list(_FACT_PROBES.items())))}
    script = "\n".join(f"(\n{probe}\n) 2>/dev/null || :; echo {mark}" for probe in wanted.values())
    reply = connector.run(script, 120)
    answers = reply.stdout.split(mark)
    if len(answers) <= len(wanted):
        raise KubexmError(f"its facts could not be read: {CommandError('', reply)}")
    return _parse_facts({name: text.strip() for name, text in zip(wanted, answers)})


def _parse_facts(said: Mapping[str, str]) -> Facts:
    def number(name: str) -> float:
        found = re.search(r"\d+(\.\d+)?", said[name])
        return float(found.group()) if found else 0

    system, _, version = said["os"].partition(" ")
    kernel, _, machine = said["uname"].partition(" ")
    addresses = re.findall(r"^\d+: (\S+)\s+inet ([\d.]+)(/\d+)?", said["addresses"], re.MULTILINE)
    return Facts(
        os=system, os_version=version, kernel=kernel,
        arch={"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine),
        cpus=int(number("cpus")), memory_mb=int(number("memory")) // 1024,
        addresses={address + (prefix or "/32"): link for link, address, prefix in addresses},
        routes=said["routes"].splitlines(), package_manager=posixpath.basename(said["manager"]),
        cgroup_version=2 if said["cgroup2"] else 1,
        cgroup_controllers=frozenset(re.findall(r"\w+", said["cgroup2"] or said["cgroup1"])),
        capabilities=int((said["capabilities"] or "-1").split()[-1], 16),
        systemd=bool(said["systemd"]), machine_ids=said["identity"].split(),
        clock_offset=number("clock") - time.time(),
        probes={name[1:]: text for name, text in said.items() if name.startswith("+")})


def draft_path(path: str) -> str:
    """Where a file is written before it is moved into place. Folder watchers skip dot files."""
    folder, name = posixpath.split(path)
    return f"{folder}/.{name}.kubexm"


@dataclass(frozen=True)
class Runner:
    """Acts on one host, as root. Scripts run under `sh -e`, and are killed at the deadline."""

    connector: Connector
    facts: Facts
    state_dir: str = STATE_DIR
    deadline: float = math.inf
    emit: Callable[..., None] = lambda *_, **__: None

    def attempt(self, script: str, shown: str = "", feed: Iterable[bytes] | None = None,
                sink: Callable[[bytes], object] | None = None) -> Reply:
        """Run a script. With `shown`, the log gets that, and neither the script nor its stdout."""
        prelude = f"STATE={quote(self.state_dir)}\n"
        if re.search(r"\b(noted?|own_file|own_folder) ", script):
            prelude += _LEDGER
        reply = self.connector.run(prelude + script, self.time_left(), feed, sink)
        self.emit("command", shown or script, detail=replace(reply, stdout="") if shown else reply)
        return reply

    def time_left(self) -> float:
        return min(max(self.deadline - time.monotonic(), 0.1), 86400)

    def run(self, script: str, shown: str = "", feed: Iterable[bytes] | None = None,
            sink: Callable[[bytes], object] | None = None) -> str:
        reply = self.attempt(script, shown, feed, sink)
        if reply.status:
            raise CommandError(shown or script, replace(reply, stdout="") if shown else reply)
        return reply.stdout

    def succeeds(self, script: str) -> bool:
        return self.attempt(script).status == 0

    def read(self, path: str) -> str | None:
        """A text file's content, or None if there is no such file."""
        found = self.run(f"[ ! -e {quote(path)} ] || {{ printf +; cat {quote(path)}; }}",
                         f"read {path}")
        return found[1:] if found else None

    def write(self, path: str, content: str, mode: int = 0o644) -> None:
        """Replace a file whole or not at all, keeping what was there before kubexm."""
        data, shown = to_bytes(content), f"write {path}"
        if len(data) < 32768 and "\0" not in content:
            self.run(self._placing(path, mode, len(data), f"printf %s {quote(content)}"), shown)
        else:
            self.run(self._placing(path, mode, len(data), "cat"), shown, [data])

    def upload(self, source: Source, path: str, mode: int = 0o644, then: str = "") -> None:
        copied = False
        if source.whole_file:
            self.run(f"own_file {quote(path)}; umask 077; : >{quote(draft_path(path))}")
            copied = self.connector.copy(source, draft_path(path), self.time_left())
        script = self._placing(path, mode, source.size, "" if copied else "cat") + "\n" + then
        self.run(script, f"upload {path}", None if copied else self._counted(source))

    def pipe(self, source: Source, script: str) -> str:
        """Run a script with `source` as its stdin."""
        return self.run(script, feed=self._counted(source))

    def download(self, path: str, out: IO[bytes]) -> None:
        self.run(f"cat {quote(path)}", sink=out.write)

    def _counted(self, source: Source) -> Iterator[bytes]:
        for chunk in source.chunks():
            yield chunk
            self.emit("transfer", detail=len(chunk))

    @staticmethod
    def _placing(path: str, mode: int, size: int, producer: str) -> str:
        target, draft = quote(path), quote(draft_path(path))
        return "\n".join([
            f"own_file {target}; umask 077; trap {quote(f'rm -f {draft}')} EXIT",
            f"{producer} >{draft}" if producer else "",
            f"[ $(wc -c <{draft}) -eq {size} ] || {{ echo 'cut short' >&2; exit 1; }}",
            f"chmod {mode:o} {draft}; sync {draft}; mv -fT {draft} {target}; trap - EXIT"])

    def start_job(self, name: str, script: str, ticket: str) -> None:
        """Start a script that outlives the connection. One ticket starts it once."""
        wrapper = (f"timeout -k 5 {self.time_left():.0f} sh -e {name}.sh >{name}.log 2>&1 8>&- & "
                   f"echo $! >{name}.pid; wait $!; echo $? >{name}.status")
        program = quote(f"cd /; STATE={quote(self.state_dir)}\n{_LEDGER}{script}\n")
        self.run(f"""note "folder $STATE"; mkdir -p "$STATE/jobs"; cd "$STATE/jobs"
[ "$(cat {name}.ticket 2>/dev/null)" != {ticket} ] || exit 0
exec 8>{name}.lock; flock 8; rm -f {name}.status
printf %s {program} >{name}.sh; echo {ticket} >{name}.ticket
setsid sh -c {quote(wrapper)} >/dev/null 2>&1 &""", script)

    def job_result(self, name: str, patience: float) -> Reply | None:
        """How a job ended, or None if it is still running after `patience` seconds."""
        reply = self.attempt(f"""cd "$STATE/jobs"; flock -w {patience} {name}.lock true || exit 75
cat {name}.status 2>/dev/null || {{ echo 137; echo 'it was killed; did the host restart?' >&2; }}
tail -n 40 {name}.log""")
        if reply.status in (75, 124):
            return None
        if reply.status:
            raise CommandError(f"read the result of {name}", reply)
        status, _, log = reply.stdout.partition("\n")
        return Reply(int(status) if status.isdigit() else 1, log, reply.stderr)

    def stop_job(self, name: str) -> None:
        self.attempt(f"""cd "$STATE/jobs"; flock -n {name}.lock true || kill "$(cat {name}.pid)"
flock -w 10 {name}.lock true""")


# ==================================================================================================
# Plan: steps, the graph, fragments and their linking, results
# ==================================================================================================

CONTROL_NODE = "control-node"


@dataclass(frozen=True)
class RetryPolicy:
    attempts: int = 1
    delay: float = 1
    backoff: float = 2
    max_delay: float = 60

    def pause(self, failures: int) -> float:
        return min(self.delay * self.backoff ** min(failures - 1, 32), self.max_delay)


@dataclass(frozen=True)
class ResourceConstraints:
    """Limits on running a node's jobs. `shared` maps a name to how many jobs may hold it."""

    jobs_per_host: int = SESSIONS_PER_HOST
    hosts_at_once: int = 0  # no limit
    shared: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Rolling:
    """Nodes that share one of these form a chain. A host holds a slot from its first step in the
    chain to its last, and for good if one fails. With `halts`, a failure admits no more hosts."""

    slots: int = 1
    halts: bool = False


@dataclass(frozen=True, eq=False)
class Handle(Generic[T]):
    """Names a value that is known only at run time, in a pipeline, module, task, step or host."""

    name: str
    scope: str = "pipeline"


class Cache:
    """Thread-safe values for one scope."""

    def __init__(self) -> None:
        self._values: dict[Hashable, tuple[float, Any]] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def get(self, key: Hashable, default: Any = None) -> Any:
        return self._values.get(key, (0, default))[1]

    def put(self, key: Hashable, value: Any) -> None:
        self._values[key] = (time.monotonic(), value)

    def drop(self, key: Hashable) -> None:
        with self._locks.setdefault(key, threading.Lock()):
            self._values.pop(key, None)

    def remember(self, key: Hashable, compute: Callable[[], T], max_age: float = math.inf) -> T:
        """The value, computed by one thread for all unless a fresh one is at hand."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._values or time.monotonic() - self._values[key][0] > max_age:
                self.put(key, compute())
            return cast(T, self.get(key))


@dataclass(frozen=True)
class TaskContext(Generic[Config]):
    """All that planning may see. It offers no connection."""

    config: Config
    all_hosts: Sequence[Host]
    facts: Mapping[str, Facts]
    failures: Mapping[str, KubexmError]
    control_node: Host
    work_dir: Path

    def hosts(self, *roles: str) -> list[Host]:
        """The hosts that answered and have any of these roles; with no role named, all of them."""
        return [host for host in self.all_hosts if host.name not in self.failures
                and (not roles or not host.roles.isdisjoint(roles))]


@dataclass
class StepContext(Generic[Config]):
    """What a step gets on one host. It is the only context that reaches a Runner."""

    config: Config
    host: Host
    work_dir: Path
    runner_on: Callable[[Host], Runner]
    cache: Callable[[str], Cache]  # by scope
    emit: Callable[..., None]
    stopping: threading.Event
    via: Host | None = None
    message: str = ""
    memory: dict[str, Any] = field(default_factory=dict)  # this job's own, kept across waits

    @property
    def runner(self) -> Runner:
        return self.runner_on(self.via or self.host)

    @property
    def facts(self) -> Facts:
        return self.runner_on(self.host).facts

    def get(self, handle: Handle[T]) -> T:
        value = self.cache(handle.scope).get(handle, handle)
        if value is handle:
            raise KubexmError(f"the {handle.name} is not known, since no earlier step gave it")
        return cast(T, value)

    def put(self, handle: Handle[T], value: T) -> None:
        self.cache(handle.scope).put(handle, value)

    def notice(self, text: str) -> None:
        """Tell the operator something that the summary repeats."""
        self.emit("notice", text)


class Step:
    """One action on one host. Subclass it, or use the kinds in the Steps section.

    `needs` and `gives` are handles, and order the steps that share them. With `via`, the commands
    run on that host on behalf of each of the node's. `cost` is a guess in seconds, for ranking.
    `diagnose` is a script whose output is added to a failure, and `hint` is the likely fix.
    """

    changes = True  # False: it only looks, so a check may run it

    def __init__(self, name: str, *, needs: Sequence[Handle[Any]] = (),
                 gives: Handle[Any] | None = None, via: Host | None = None,
                 retry: RetryPolicy | None = None, timeout: float = 600,
                 limits: ResourceConstraints | None = None, cost: float = 0.1,
                 expands: bool = False, diagnose: str = "", hint: str = "") -> None:
        self.name, self.needs, self.gives, self.via = name, needs, gives, via
        self.retry, self.limits = retry or RetryPolicy(), limits or ResourceConstraints()
        self.timeout, self.cost, self.expands = timeout, cost, expands
        self.diagnose, self.hint = diagnose, hint

    def precheck(self, c: StepContext[Any]) -> bool:
        """True if the work is already done. It must change nothing."""
        return False

    def run(self, c: StepContext[Any]) -> ExecutionFragment | None:
        """Do the work. A fragment that it returns runs before this step's dependents."""
        raise NotImplementedError

    def rollback(self, c: StepContext[Any]) -> None:
        """Undo what a failed `run` changed, and nothing that was there before."""

    def describe(self, c: StepContext[Any]) -> str:
        """For a check: what `run` would change, beyond what the name says."""
        return ""


@dataclass(eq=False)
class ExecutionNode:
    """One Step on a list of hosts.

    It waits for `dependencies` on all their hosts, and for `host_dependencies` on the same host.
    Those of its dependencies that it `tolerates` need only have settled, even in failure.
    The retry policy, timeout and limits are the Step's unless given.
    """

    id: str
    step: Step
    hosts: Sequence[Host]
    dependencies: list[str] = field(default_factory=list)
    host_dependencies: list[str] = field(default_factory=list)
    tolerates: list[str] = field(default_factory=list)
    rolling: Rolling | None = None
    retry: RetryPolicy | None = None
    timeout: float | None = None
    limits: ResourceConstraints | None = None
    module: str = ""
    task: str = ""

    @property
    def name(self) -> str:
        return f"{self.module}: {self.step.name}" if self.module else self.step.name

    @property
    def parents(self) -> list[str]:
        return self.dependencies + self.host_dependencies


@dataclass
class ExecutionFragment:
    """Nodes with their ways in and out. `awaits` are barriers on other Tasks, still to be tied."""

    nodes: list[ExecutionNode] = field(default_factory=list)
    entry_nodes: list[str] = field(default_factory=list)
    exit_nodes: list[str] = field(default_factory=list)
    awaits: list[tuple[ExecutionNode, Task[Any], bool]] = field(default_factory=list)

    def follow(self, exits: Sequence[str]) -> list[str]:
        """Link the entries to `exits`, per host. Return what a successor should follow."""
        for node in self.nodes:
            if node.id in self.entry_nodes:
                node.host_dependencies = unique([*node.host_dependencies, *exits])
        return list(self.exit_nodes if self.nodes else exits)


class ExecutionGraph:
    def __init__(self, name: str, nodes: Iterable[ExecutionNode] = ()) -> None:
        self.name, self.nodes = name, list(nodes)

    def validate(self) -> list[ExecutionNode]:
        """Raise GraphError, or return the nodes with every parent before its children."""
        by_id = self._index()
        children = defaultdict(list)
        waiting = {node.id: len(node.parents) for node in self.nodes}
        for node in self.nodes:
            self._check_node(node, by_id)
            for parent in node.parents:
                children[parent].append(node)
        order = [node for node in self.nodes if not node.parents]
        for node in order:  # grows as it is walked
            for child in children[node.id]:
                waiting[child.id] -= 1
                if not waiting[child.id]:
                    order.append(child)
        if len(order) < len(self.nodes):
            raise GraphError("the graph has a cycle: " + " -> ".join(self._cycle(by_id, waiting)))
        return order

    def _index(self) -> dict[str, ExecutionNode]:
        by_id: dict[str, ExecutionNode] = {}
        for node in self.nodes:
            if by_id.setdefault(node.id, node) is not node:
                raise GraphError(f"two nodes have the ID {node.id}")
        return by_id

    @staticmethod
    def _check_node(node: ExecutionNode, by_id: Mapping[str, ExecutionNode]) -> None:
        if not node.hosts or len({host.name for host in node.hosts}) < len(node.hosts):
            raise GraphError(f"{node.id} must list at least one host, and each host once")
        for parent in node.parents:
            if parent not in by_id:
                raise GraphError(f"{node.id} depends on {parent}, which is not in the graph")
        if node.rolling and any(by_id[p].rolling is node.rolling for p in node.dependencies):
            raise GraphError(f"{node.id} waits for all hosts inside its own rolling chain")

    @staticmethod
    def _cycle(by_id: Mapping[str, ExecutionNode], waiting: Mapping[str, int]) -> list[str]:
        seen: dict[str, int] = {}
        at = next(name for name, count in waiting.items() if count)
        while at not in seen:
            seen[at] = len(seen)
            at = next(parent for parent in by_id[at].parents if waiting[parent])
        return [at, *reversed(list(seen)[seen[at]:])]

    def resolve(self) -> list[ExecutionNode]:
        """Validate, and pass each per-host edge on to the nearest ancestors that have the host."""
        order = self.validate()
        by_id = {node.id: node for node in order}
        names = {node.id: frozenset(host.name for host in node.hosts) for node in order}
        seen: set[str] = set()
        resolved = {}
        for node in order:
            resolved[node.id] = _nearest(node, names[node.id] & seen, by_id, names)
            seen |= names[node.id]
        for node in order:
            node.host_dependencies = [p for p in resolved[node.id] if p not in node.dependencies
                                      or p in node.tolerates]
        return order

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "nodes": {node.id: {
            "name": node.name, "stepName": node.step.name,
            "hosts": [host.name for host in node.hosts], "dependencies": node.dependencies,
            "hostDependencies": node.host_dependencies,
            **({"expands": True} if node.step.expands else {}),
        } for node in self.nodes}}


def _nearest(node: ExecutionNode, wanted: frozenset[str], by_id: Mapping[str, ExecutionNode],
             names: Mapping[str, frozenset[str]]) -> list[str]:
    found = []
    searched: dict[str, frozenset[str]] = defaultdict(frozenset)
    pending = [(parent, wanted) for parent in node.host_dependencies]
    for parent, hosts in pending:  # grows as it is walked
        hosts -= searched[parent]
        searched[parent] |= hosts
        lacking = hosts - names[parent]
        if lacking != hosts:
            found.append(parent)
        if lacking:
            pending += [(ancestor, lacking) for ancestor in by_id[parent].parents]
    return unique(found)


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


class FragmentBuilder:
    """Collects a Task's steps. Each follows the one before it on the same host."""

    def __init__(self, prefix: str) -> None:
        self.fragment = ExecutionFragment()
        self._prefix = prefix
        self._taken: Counter[str] = Counter()
        self._tails: list[ExecutionNode] = []

    def each_host(self, hosts: Iterable[Host], *steps: Step | None,
                  after: Sequence[Task[Any] | str] = (),
                  after_settled: Sequence[Task[Any] | str] = (),
                  rolling: Rolling | None = None) -> list[str]:
        """Add a chain, leaving out steps that are None. Return its end, for use in `after`.

        `after` are barriers on Tasks or earlier chains. `after_settled` hold even if those fail.
        """
        hosts = list(hosts)
        chain = [self._add(step, hosts, rolling) for step in steps if step and hosts]
        if not chain:
            return []
        for tolerated, barriers in ((False, after), (True, after_settled)):
            for barrier in barriers:
                if isinstance(barrier, str):
                    add_barrier(chain[0], [barrier], tolerated)
                else:
                    self.fragment.awaits.append((chain[0], barrier, tolerated))
        covered = set(hosts)
        self._tails = [tail for tail in self._tails if not covered.issuperset(tail.hosts)]
        self._tails.append(chain[-1])
        self.fragment.exit_nodes = [tail.id for tail in self._tails]
        return [chain[-1].id]

    def _add(self, step: Step, hosts: Sequence[Host], rolling: Rolling | None) -> ExecutionNode:
        name = slug(step.name)
        self._taken[name] += 1
        suffix = f".{self._taken[name]}" if self._taken[name] > 1 else ""
        node = ExecutionNode(f"{self._prefix}.{name}{suffix}", step, hosts, rolling=rolling)
        if self.fragment.nodes:
            node.host_dependencies = [self.fragment.nodes[-1].id]
        else:
            self.fragment.entry_nodes = [node.id]
        self.fragment.nodes.append(node)
        return node


def add_barrier(node: ExecutionNode, parents: Sequence[str], tolerated: bool = False) -> None:
    node.dependencies = unique([*node.dependencies, *parents])
    if tolerated:
        node.tolerates = unique([*node.tolerates, *parents])


class Task(Generic[Config]):
    """Plans one piece of work. Subclass it, or decorate a function with `task`."""

    def __init__(self, name: str,
                 declare: Callable[[TaskContext[Config], FragmentBuilder], None] | None = None,
                 required: Callable[[TaskContext[Config]], object] | None = None) -> None:
        self.name, self._declare, self._required = name, declare, required

    def is_required(self, c: TaskContext[Config]) -> bool:
        return self._required is None or bool(self._required(c))

    def plan(self, c: TaskContext[Config]) -> ExecutionFragment:
        builder = FragmentBuilder(self.name)
        if self._declare:
            self._declare(c, builder)
        return builder.fragment


def task(required: Callable[[TaskContext[Any]], object] | None = None,
         ) -> Callable[[Callable[[TaskContext[Config], FragmentBuilder], None]], Task[Config]]:
    return lambda declare: Task(slug(declare.__name__), declare, required)


class Module(Generic[Config]):
    """Tasks in order. `needs` names the Modules that it follows on each host."""

    def __init__(self, name: str, *tasks: Task[Config], needs: Sequence[str] = ()) -> None:
        self.name, self.tasks, self.needs = name, tasks, needs

    def plan(self, c: TaskContext[Config], exits: Sequence[str],
             planned: dict[Task[Any], ExecutionFragment]) -> list[str]:
        """Add each required Task's fragment to `planned`, following `exits`; return its own."""
        for each in self.tasks:
            if each in planned:
                raise GraphError(f"the task {each.name} is in the pipeline twice")
            fragment = planned[each] = each.plan(c) if each.is_required(c) else ExecutionFragment()
            for node in fragment.nodes:
                node.module, node.task = self.name, each.name
            exits = fragment.follow(exits)
        return list(exits)


class Pipeline(Generic[Config]):
    def __init__(self, name: str, *modules: Module[Config]) -> None:
        self.name, self.modules = name, modules

    def plan(self, c: TaskContext[Config]) -> ExecutionGraph:
        planned: dict[Task[Any], ExecutionFragment] = {}
        exits: dict[str, list[str]] = {}
        for module in self.modules:
            for name in module.needs:
                if name not in exits:
                    raise GraphError(f"the module {module.name} needs {name}; list that one first")
            follows = unique(end for name in module.needs for end in exits[name])
            exits[module.name] = module.plan(c, follows, planned)
        for fragment in planned.values():
            for node, awaited, tolerated in fragment.awaits:
                add_barrier(node, planned.get(awaited, ExecutionFragment()).exit_nodes, tolerated)
        graph = ExecutionGraph(self.name, (n for each in planned.values() for n in each.nodes))
        _link_handles(graph.nodes)
        graph.resolve()
        return graph


def _link_handles(nodes: Sequence[ExecutionNode]) -> None:
    givers = defaultdict(list)
    for node in nodes:
        givers[node.step.gives].append(node.id)
    for node in nodes:
        for handle in node.step.needs:
            if not givers[handle]:
                raise GraphError(f"{node.id} needs the {handle.name}, which no step gives")
            if handle.scope == "host":
                node.host_dependencies = unique([*node.host_dependencies, *givers[handle]])
            else:
                add_barrier(node, givers[handle])


class Status(str, Enum):
    PENDING = "Pending"
    RUNNING = "Running"
    SUCCESS = "Success"
    FAILED = "Failed"
    SKIPPED = "Skipped"


@dataclass
class _Outcome:
    status: Status = Status.PENDING
    start_time: float | None = None
    end_time: float | None = None

    @property
    def seconds(self) -> float:
        return self.end_time - self.start_time if self.start_time and self.end_time else 0

    def to_json(self) -> dict[str, Any]:
        def stamp(moment: float | None) -> str | None:
            return None if moment is None else datetime.fromtimestamp(
                moment, timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")

        return {"status": self.status.value, "startTime": stamp(self.start_time),
                "endTime": stamp(self.end_time)}


@dataclass
class HostResult(_Outcome):
    """`skipped` means that the precheck found the work done. Status Skipped means blocked."""

    host_name: str = ""
    message: str = ""
    stdout: str = ""
    stderr: str = ""
    skipped: bool = False
    command: str = ""  # the one that failed

    def to_json(self) -> dict[str, Any]:
        return {"hostName": self.host_name, **super().to_json(), "message": self.message,
                "stdout": self.stdout, "stderr": self.stderr, "skipped": self.skipped}


@dataclass
class NodeResult(_Outcome):
    node_name: str = ""
    step_name: str = ""
    message: str = ""
    host_results: dict[str, HostResult] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {"nodeName": self.node_name, "stepName": self.step_name, **super().to_json(),
                "message": self.message,
                "hostResults": {name: r.to_json() for name, r in self.host_results.items()}}


@dataclass
class GraphResult(_Outcome):
    graph_name: str = ""
    node_results: dict[str, NodeResult] = field(default_factory=dict)
    interrupted: bool = False

    def to_json(self) -> dict[str, Any]:
        return {"graphName": self.graph_name, **super().to_json(),
                "nodeResults": {name: r.to_json() for name, r in self.node_results.items()}}


# ==================================================================================================
# Runtime: connected hosts, their facts and the caches
# ==================================================================================================

WORKERS = 48
# Jobs that a killed run left behind must end before the host can say what state it is in.
_AWAIT_JOBS = 'for job in {}/jobs/*.lock; do [ ! -e "$job" ] || flock -w 100 "$job" true; done'


@dataclass(frozen=True)
class HostRuntime:
    host: Host
    connector: Connector
    facts: Facts
    runner: Runner


@dataclass
class Runtime(Generic[Config]):
    """What the engine executes against. Leaving its `with` block closes every connection."""

    config: Config
    hosts: Sequence[Host]
    control_node: Host
    work_dir: Path
    recorder: Recorder
    pool: ConnectionPool | None = None
    connected: dict[str, HostRuntime] = field(default_factory=dict)
    failures: dict[str, KubexmError] = field(default_factory=dict)
    caches: dict[tuple[str, str], Cache] = field(default_factory=dict)

    def __enter__(self) -> Runtime[Config]:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self.pool:
            self.pool.close()

    def with_config(self, config: T) -> Runtime[T]:
        return replace(cast("Runtime[T]", self), config=config)

    def task_context(self) -> TaskContext[Config]:
        assumed = Facts()
        facts = {host.name: self.connected[host.name].facts if host.name in self.connected
                 else assumed for host in self.hosts}
        return TaskContext(self.config, self.hosts, facts, self.failures, self.control_node,
                           self.work_dir)

    def runner(self, host: Host) -> Runner:
        if host.name not in self.connected:
            raise KubexmError(str(self.failures.get(host.name, f"{host.name} is not connected")))
        return self.connected[host.name].runner

    def require(self, hosts: Iterable[Host]) -> None:
        """Raise one InitializationError for all failed hosts, if any of these is among them."""
        if any(host.name in self.failures for host in hosts):
            raise InitializationError(self.failures)

    def cache(self, node: ExecutionNode, host: Host, scope: str) -> Cache:
        owner = {"pipeline": "", "module": node.module, "task": node.task, "step": node.id,
                 "host": host.name}[scope]
        return self.caches.get((scope, owner)) or self.caches.setdefault((scope, owner), Cache())

    def on_each(self, hosts: Sequence[Host], action: Callable[[Host], T]) -> dict[str, T]:
        """For sensing only: run `action` for all hosts at once."""
        with ThreadPoolExecutor(WORKERS) as threads:
            try:
                return dict(zip((host.name for host in hosts), threads.map(action, hosts)))
            except KeyboardInterrupt:
                self.close()  # or leaving the block would wait for every thread
                raise


@dataclass
class RuntimeBuilder(Generic[Config]):
    """`probes` are extra scripts whose output lands in `Facts.probes`; `lock` is a path."""

    config: Config
    hosts: Sequence[Host]
    work_dir: Path
    probes: Mapping[str, str] = field(default_factory=dict)
    recorder: Recorder = field(default_factory=Recorder)
    known_hosts: Path | None = None
    strict_host_keys: bool = False
    lock: str = ""
    state_dir: str = STATE_DIR

    def offline(self) -> Runtime[Config]:
        """For a dry run: no connection, no folder, and assumed facts."""
        control_node = Host(CONTROL_NODE, local=True, privileged=False)
        return Runtime(self.config, self.hosts, control_node, self.work_dir, self.recorder)

    def build(self, required: Iterable[Host] | None = None) -> Runtime[Config]:
        """Connect to all hosts at once. Unless `required` names fewer, every one must answer."""
        runtime = self.offline()
        self._make_folders()
        pool = runtime.pool = ConnectionPool([*self.hosts, runtime.control_node], self.known_hosts,
                                             self.strict_host_keys, self.lock)
        try:
            for name, outcome in runtime.on_each(self.hosts, partial(self._sense, pool)).items():
                if isinstance(outcome, HostRuntime):
                    runtime.connected[name] = outcome
                else:
                    runtime.failures[name] = outcome
            local = pool.connectors[CONTROL_NODE]
            runtime.connected[CONTROL_NODE] = HostRuntime(
                runtime.control_node, local, Facts(), Runner(local, Facts(), str(self.work_dir)))
            runtime.require(self.hosts if required is None else required)
        except BaseException:
            runtime.close()
            raise
        return runtime

    def _make_folders(self) -> None:
        try:
            self.work_dir.mkdir(0o700, parents=True, exist_ok=True)
            for host in self.hosts:
                (self.work_dir / "hosts" / host.name).mkdir(0o700, parents=True, exist_ok=True)
            if self.known_hosts and not self.strict_host_keys and not self.known_hosts.exists():
                self.known_hosts.parent.mkdir(parents=True, exist_ok=True)
                self.known_hosts.touch(0o600)
        except OSError as error:
            raise InputError(f"cannot make {error.filename}: {error.strerror}. Name a writable "
                             "place in global.workDir or global.knownHostsFile") from None

    def _sense(self, pool: ConnectionPool, host: Host) -> HostRuntime | KubexmError:
        connector = pool.connectors[host.name]
        probes = dict(self.probes)
        if self.lock:
            probes = {"busy": f"({_AWAIT_JOBS.format(quote(self.state_dir))} || echo yes)", **probes}
        try:
            while (facts := gather_facts(connector, probes)).probes.get("busy"):
                self.recorder.emit("notice", f"{host.name} is still finishing an earlier run's step")
        except KubexmError as error:
            return error
        return HostRuntime(host, connector, facts, Runner(connector, facts, self.state_dir))


# ==================================================================================================
# Engine: the scheduler
# ==================================================================================================

POLL_SECONDS = 0.25
RECONNECT = RetryPolicy(attempts=4, delay=2)


class _Limit:
    """Something that only so many jobs may hold. The strictest holder's figure counts."""

    __slots__ = ("caps", "parked")

    def __init__(self) -> None:
        self.caps: list[int] = []
        self.parked: list[tuple[float, int, _Job]] = []

    def admits(self, cap: int) -> bool:
        return len(self.caps) < min([cap, *self.caps])


class _Chain:
    """The state of one rolling chain."""

    def __init__(self) -> None:
        self.limit = _Limit()
        self.left: Counter[str] = Counter()  # unsettled jobs by host
        self.holders: set[str] = set()
        self.stuck: dict[str, str] = {}  # holders that failed, and the cause


class _Stage:
    """The state of one node. A barrier is counted here once, never per pair of hosts."""

    def __init__(self, node: ExecutionNode, parent: _Job | None) -> None:
        self.node, self.parent = node, parent
        self.retry, self.limits = node.retry or node.step.retry, node.limits or node.step.limits
        self.result = NodeResult(node_name=node.name, step_name=node.step.name)
        self.jobs = {host.name: _Job(self, host) for host in node.hosts}
        self.result.host_results = {name: job.result for name, job in self.jobs.items()}
        self.unsettled, self.barriers = len(self.jobs), len(node.dependencies)
        self.children: list[_Stage] = []
        self.host_children: list[_Stage] = []
        self.cause = ""  # of the first job that blocks its dependents
        self.rank = 0.0


class _Job:
    """One node on one host."""

    __slots__ = ("cause", "context", "deadline", "failures", "held", "host", "losses", "rank",
                 "result", "settled", "spliced", "stage", "started", "waiting", "woken_by")

    def __init__(self, stage: _Stage, host: Host) -> None:
        self.stage, self.host = stage, host
        self.result = HostResult(host_name=host.name)
        self.waiting = int(bool(stage.node.dependencies))
        self.cause = ""
        self.rank = self.deadline = 0.0
        self.failures = self.losses = self.spliced = 0
        self.started = self.settled = False  # started: the precheck is behind it
        self.held: list[tuple[_Limit, int]] = []
        self.woken_by: _Limit | None = None
        self.context: StepContext[Any] | None = None


@dataclass
class Engine:
    """Runs graphs. With `check`, it runs only prechecks and the steps that change nothing."""

    workers: int = WORKERS
    fail_fast: bool = False
    ignore_errors: bool = False
    check: bool = False

    def execute(self, context: Runtime[Any], graph: ExecutionGraph,
                dry_run: bool = False) -> GraphResult:
        """Ctrl-C closes the runtime and returns the result so far, marked `interrupted`."""
        run = _Run(self, context, graph)
        return run.result if dry_run else run.coordinate()


class _Worker:
    """One attempt at one job, on a pool thread. It touches no state but the job's own."""

    def __init__(self, job: _Job, runtime: Runtime[Any], stopping: threading.Event) -> None:
        self.job, self.runtime, self.step = job, runtime, job.stage.node.step
        node, host = job.stage.node, job.host
        self.context = job.context = job.context or StepContext(
            runtime.config, host, runtime.work_dir, self._runner, partial(runtime.cache, node, host),
            partial(runtime.recorder.emit, node=node.id, host=host.name), stopping, self.step.via)

    def _runner(self, host: Host) -> Runner:
        return replace(self.runtime.runner(host), deadline=self.job.deadline, emit=self._observe)

    def _observe(self, kind: str, text: str = "", detail: Any = None) -> None:
        if isinstance(detail, Reply):
            detail = Reply(detail.status, redact(detail.stdout)[-4000:],
                           redact(detail.stderr)[-4000:])
            if self.job.started:
                self.job.result.stdout, self.job.result.stderr = detail.stdout, detail.stderr
        self.context.emit(kind, text, detail=detail)

    def attempt(self, check: bool) -> ExecutionFragment | BaseException | None:
        try:
            if not check:
                return self._apply()
            self._check()
            return None
        except (Unreachable, Interrupted) as error:
            return error
        except BaseException as error:  # even SystemExit must reach the coordinator
            if isinstance(error, NotYet):
                if time.monotonic() < self.job.deadline:
                    return error
                error = KubexmError(f"timed out: {error}")
            return self._clean_up(error)

    def _apply(self) -> ExecutionFragment | None:
        if not self.job.started and self.step.precheck(self.context):
            self.job.result.skipped = True
            return None
        self.job.started = True
        return self.step.run(self.context)

    def _check(self) -> None:
        """A step that cannot look yet, because earlier work is missing, would have work too."""
        with contextlib.suppress(KubexmError):
            self.job.result.skipped = self.step.precheck(self.context)
            if not self.job.result.skipped and self.step.changes:
                self.context.message = self.step.describe(self.context)
            elif not self.job.result.skipped:
                self.step.run(self.context)

    def _clean_up(self, error: BaseException) -> BaseException:
        """Gather evidence, then roll back. Both get fresh time, and neither may hide the error."""
        started, self.job.started = self.job.started, False
        self.job.deadline = time.monotonic() + 120
        notes = []
        if self.step.diagnose:
            with contextlib.suppress(KubexmError):
                runner = self.context.runner_on(self.job.host)
                notes.append(last_lines(runner.attempt(self.step.diagnose).stdout, 16))
        try:
            if started:
                self.step.rollback(self.context)
        except Exception as second:
            notes.append(f"the rollback failed too: {second}")
        self.context.message = "\n".join(filter(None, notes))
        return error


class _Run:
    """One execution. The coordinator thread owns all of this; workers only report back."""

    def __init__(self, engine: Engine, runtime: Runtime[Any], graph: ExecutionGraph) -> None:
        self.engine, self.runtime, self.graph = engine, runtime, graph
        self.emit = runtime.recorder.emit
        self.result = GraphResult(graph_name=graph.name)
        self.stages: list[_Stage] = []
        self.ready: list[tuple[float, int, _Job]] = []
        self.sleeping: list[tuple[float, int, _Job]] = []
        self.limits: dict[Hashable, _Limit] = defaultdict(_Limit)
        self.chains: dict[Rolling, _Chain] = defaultdict(_Chain)
        self.reports: queue.SimpleQueue[tuple[_Job, Any] | None] = queue.SimpleQueue()
        self.order = itertools.count()
        self.running, self.halted = 0, ""
        self.stopping = threading.Event()
        self._admit(graph, None)

    def _admit(self, graph: ExecutionGraph, parent: _Job | None) -> None:
        stages = {node.id: _Stage(node, parent) for node in graph.resolve()}
        for stage in stages.values():
            for name in stage.node.dependencies:
                stages[name].children.append(stage)
            for name in stage.node.host_dependencies:
                stages[name].host_children.append(stage)
                for host in stage.jobs.keys() & stages[name].jobs.keys():
                    stage.jobs[host].waiting += 1
            if stage.node.rolling:
                self.chains[stage.node.rolling].left.update(stage.jobs.keys())
        for stage in reversed(list(stages.values())):
            self._rank(stage, parent.rank if parent else 0)
        for node in graph.nodes:
            stage = stages[node.id]
            self.stages.append(stage)
            self.result.node_results[node.id] = stage.result
            for job in stage.jobs.values():
                if not job.waiting:
                    self._enqueue(job)

    @staticmethod
    def _rank(stage: _Stage, floor: float) -> None:
        """A job's rank is the longest path from it to the end."""
        beyond = max([floor, *(child.rank for child in stage.children)])
        for name, job in stage.jobs.items():
            onward = [child.jobs[name].rank for child in stage.host_children if name in child.jobs]
            job.rank = stage.node.step.cost + max([beyond, *onward])
        stage.rank = max(job.rank for job in stage.jobs.values())

    def coordinate(self) -> GraphResult:
        self.result.status, self.result.start_time = Status.RUNNING, time.time()
        self.emit("graph", detail=self.graph)
        with self._catching_signals(), ThreadPoolExecutor(self.engine.workers) as threads:
            try:
                while self._dispatch(threads):
                    self._collect()
            except BaseException:
                self._interrupt()
                raise
        self._abandon_rest()
        failed = any(stage.result.status is not Status.SUCCESS for stage in self.stages)
        self.result.status = Status.FAILED if failed else Status.SUCCESS
        self.result.end_time = time.time()
        return self.result

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """Turn Ctrl-C into a message, so that it never lands in the middle of the bookkeeping."""
        main = threading.current_thread() is threading.main_thread()
        caught = [number for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
                  if main and signal.getsignal(number) is signal.default_int_handler]
        for number in caught:
            signal.signal(number, lambda *_: self.reports.put(None))
        try:
            yield
        finally:
            for number in caught:
                signal.signal(number, signal.default_int_handler)

    def _interrupt(self) -> None:
        self.halted, self.result.interrupted = "the run was interrupted", True
        self.stopping.set()
        self.runtime.close()

    def _enqueue(self, job: _Job) -> None:
        heapq.heappush(self.ready, (-job.rank, next(self.order), job))

    def _dispatch(self, threads: ThreadPoolExecutor) -> bool:
        """Start all that may start. False once there is nothing left to wait for."""
        if self.halted:
            return bool(self.running)
        while self.sleeping and self.sleeping[0][0] <= time.monotonic():
            self._enqueue(heapq.heappop(self.sleeping)[2])
        while self.ready and self.running < self.engine.workers:
            entry = heapq.heappop(self.ready)
            job = entry[2]
            woken_by, job.woken_by = job.woken_by, None
            full = self._acquire(job)
            if full:
                heapq.heappush(full.parked, entry)
            elif not job.settled:
                self._start(job, threads)
            if woken_by and woken_by is not full:
                self._wake(woken_by)
        return bool(self.running or self.sleeping)

    def _acquire(self, job: _Job) -> _Limit | None:
        """Take all of the job's limits or none. Return one that is full."""
        stage, name = job.stage, job.host.name
        wanted = [(self.limits["host", name], stage.limits.jobs_per_host)]
        if not job.held:  # a job keeps these through its waits and retries
            wanted += [(self.limits["shared", key], cap) for key, cap in stage.limits.shared.items()]
            if stage.limits.hosts_at_once:
                wanted.append((self.limits[stage], stage.limits.hosts_at_once))
        rolling = stage.node.rolling
        chain = self.chains[rolling] if rolling else None
        if rolling and chain and name not in chain.holders:
            if len(chain.stuck) >= (1 if rolling.halts else rolling.slots):
                self._block(job, next(iter(chain.stuck.values())))
                return None
            if not chain.limit.admits(rolling.slots):
                return chain.limit
        for limit, cap in wanted:
            if not limit.admits(cap):
                return limit
        for limit, cap in wanted:
            limit.caps.append(cap)
        job.held += wanted[1:]
        if rolling and chain and name not in chain.holders:
            chain.holders.add(name)
            chain.limit.caps.append(rolling.slots)
        return None

    def _release(self, limit: _Limit, cap: int) -> None:
        limit.caps.remove(cap)
        self._wake(limit)

    def _wake(self, limit: _Limit) -> None:
        """Wake one parked job. Unless it parks here again, it wakes the next."""
        if limit.parked:
            entry = heapq.heappop(limit.parked)
            entry[2].woken_by = limit
            heapq.heappush(self.ready, entry)

    def _start(self, job: _Job, threads: ThreadPoolExecutor) -> None:
        stage = job.stage
        if job.result.status is Status.PENDING:
            job.result.status = stage.result.status = Status.RUNNING
            job.result.start_time = time.time()
            stage.result.start_time = stage.result.start_time or job.result.start_time
            self.emit("start", node=stage.node.id, host=job.host.name)
        job.deadline = job.deadline or time.monotonic() + (stage.node.timeout
                                                           or stage.node.step.timeout)
        worker = _Worker(job, self.runtime, self.stopping)
        self.running += 1
        threads.submit(lambda: self.reports.put((job, worker.attempt(self.engine.check))))

    def _collect(self) -> None:
        timer = self.sleeping and not self.halted
        patience = max(0, self.sleeping[0][0] - time.monotonic()) if timer else 1
        try:
            report = self.reports.get(timeout=min(patience, 1))
        except queue.Empty:
            return
        if report is None:
            self._interrupt()
            return
        job, outcome = report
        self.running -= 1
        self._release(self.limits["host", job.host.name], job.stage.limits.jobs_per_host)
        pause = self._pause(job, outcome) if isinstance(outcome, Exception) else None
        if pause is None:
            self._finish(job, outcome)
        else:
            heapq.heappush(self.sleeping, (time.monotonic() + pause, next(self.order), job))

    def _pause(self, job: _Job, error: Exception) -> float | None:
        """How long until the job is called again, or None if it has failed for good."""
        if self.halted or isinstance(error, (Refused, Interrupted)):
            return None
        if isinstance(error, NotYet):
            self.emit("wait", str(error), job.stage.node.id, job.host.name)
            return POLL_SECONDS
        if isinstance(error, Unreachable):
            job.losses += 1
            policy, count = RECONNECT, job.losses
        else:
            job.failures += 1
            policy, count = job.stage.retry, job.failures
        if count >= policy.attempts:
            return None
        self.emit("retry", str(error), job.stage.node.id, job.host.name)
        job.started, job.deadline = False, 0  # look again before repeating anything
        if job.context:
            job.context.message = ""
        return policy.pause(count)

    def _finish(self, job: _Job, outcome: ExecutionFragment | BaseException | None) -> None:
        while job.held:
            self._release(*job.held.pop())
        result, note = job.result, job.context.message if job.context else ""
        result.status, result.end_time, job.context = Status.SUCCESS, time.time(), None
        if isinstance(outcome, ExecutionFragment):
            outcome = self._splice(job, outcome)
        if isinstance(outcome, BaseException):
            known = isinstance(outcome, KubexmError)
            note = f"{'' if known else type(outcome).__name__ + ': '}{outcome}\n{note}".strip()
            result.status = Status.FAILED
            result.command = redact(getattr(outcome, "command", ""))
            job.cause = f"{job.stage.node.name} failed on {job.host.name}"
            if self.engine.fail_fast and not self.halted:
                self.halted = job.cause
        result.message = note and redact(note)
        self.emit("finish", node=job.stage.node.id, host=job.host.name, detail=result)
        if not job.spliced:
            self._settle(job)

    def _splice(self, job: _Job, fragment: ExecutionFragment) -> GraphError | None:
        """Add a step's fragment. The job counts as unsettled until all of that has settled."""
        origin = job.stage.node
        prefix = f"{origin.id}/{job.host.name}/"
        graph = ExecutionGraph(prefix, (replace(
            node, id=prefix + node.id, module=origin.module, task=origin.task,
            dependencies=[prefix + name for name in node.dependencies],
            host_dependencies=[prefix + name for name in node.host_dependencies],
            tolerates=[prefix + name for name in node.tolerates]) for node in fragment.nodes))
        try:
            self._admit(graph, job)
        except GraphError as error:
            return error
        job.spliced = len(graph.nodes)
        self.graph = ExecutionGraph(self.graph.name, [*self.graph.nodes, *graph.nodes])
        self.emit("graph", detail=self.graph)
        return None

    def _skip(self, job: _Job, cause: str) -> None:
        job.result.status, job.result.message, job.cause = Status.SKIPPED, cause, cause
        job.result.end_time = time.time() if job.result.start_time else None
        self.emit("finish", node=job.stage.node.id, host=job.host.name, detail=job.result)

    def _block(self, job: _Job, cause: str) -> None:
        self._skip(job, cause)
        self._settle(job)

    def _settle(self, first: _Job) -> None:
        """Release what waited for a job, and skip what cannot run now, without recursion."""
        settling = [first]
        while settling:
            job = settling.pop()
            job.settled = True
            self._leave_chain(job)
            ignored = self.engine.ignore_errors and job.result.status is not Status.SKIPPED
            cause = "" if ignored else job.cause
            for child, inherited in self._dependents(job, cause, settling):
                child.cause = child.cause or inherited
                child.waiting -= 1
                if not child.waiting and child.cause:
                    self._skip(child, child.cause)
                    settling.append(child)
                elif not child.waiting:
                    self._enqueue(child)

    def _dependents(self, job: _Job, cause: str, settling: list[_Job]) -> Iterator[tuple[_Job, str]]:
        """Each job that now has one thing less to wait for, and what blocks it."""
        stage = job.stage
        for child in stage.host_children:
            if job.host.name in child.jobs:
                yield child.jobs[job.host.name], cause
        stage.cause = stage.cause or cause
        stage.unsettled -= 1
        if stage.unsettled:
            return
        self._conclude(stage)
        for child in stage.children:
            blocks = "" if stage.node.id in child.node.tolerates else stage.cause
            child.cause = child.cause or blocks
            child.barriers -= 1
            if not child.barriers:
                yield from ((each, child.cause) for each in child.jobs.values())
        if parent := stage.parent:
            failed = next((each.cause for each in stage.jobs.values() if each.cause), "")
            parent.cause = parent.cause or failed
            parent.spliced -= 1
            if not parent.spliced:
                settling.append(parent)

    def _leave_chain(self, job: _Job) -> None:
        rolling, name = job.stage.node.rolling, job.host.name
        if not rolling:
            return
        chain = self.chains[rolling]
        chain.left[name] -= 1
        if name not in chain.holders:
            return
        if job.cause:
            chain.stuck.setdefault(name, job.cause)
            self._wake(chain.limit)
        elif not chain.left[name] and name not in chain.stuck:
            chain.holders.remove(name)
            self._release(chain.limit, rolling.slots)

    def _conclude(self, stage: _Stage) -> None:
        result = stage.result
        result.status, result.end_time = Status.SUCCESS, time.time()
        for status in (Status.SKIPPED, Status.FAILED):
            hit = [each for each in result.host_results.values() if each.status is status]
            if hit:
                names = name_some(each.host_name for each in hit)
                result.status, result.message = status, f"{names}: {hit[0].message}"
        self.emit("node", node=stage.node.id, detail=result)

    def _abandon_rest(self) -> None:
        for stage in self.stages:
            for job in stage.jobs.values():
                if job.result.status in (Status.PENDING, Status.RUNNING):
                    self._skip(job, self.halted or "rolling chains were waiting for each other")
            if stage.unsettled:
                self._conclude(stage)


# ==================================================================================================
# Steps: the generic kinds, which carry all the idempotence
# ==================================================================================================

# A value, or a function that makes it for each host at run time.
Lazy = Union[T, Callable[[StepContext[Any]], T]]
# A script that succeeds, or a function that returns true.
Condition = Union[str, Callable[[StepContext[Any]], object]]
UPLOADS = ResourceConstraints(shared={"uploads": 8})
_WOULD_CHANGE = "would change"  # host cache key: the paths that a check found different


def value_of(lazy: Lazy[T], c: StepContext[Any]) -> T:
    return lazy(c) if callable(lazy) else lazy


def holds(condition: Condition | None, c: StepContext[Any]) -> bool:
    """A function may also return a script, which is then run."""
    outcome = condition(c) if callable(condition) else condition
    return c.runner.succeeds(outcome) if outcome and isinstance(outcome, str) else bool(outcome)


def _would_change(c: StepContext[Any]) -> set[str]:
    return c.cache("host").remember(_WOULD_CHANGE, set)


class Call(Step):
    """Python code, skipped when `unless` holds. With `gives`, its return value is kept."""

    def __init__(self, name: str, action: Callable[[StepContext[Any]], Any],
                 unless: Condition | None = None, changes: bool = True, **options: Any) -> None:
        super().__init__(name, **options)
        self.action, self.unless, self.changes = action, unless, changes

    def precheck(self, c: StepContext[Any]) -> bool:
        return holds(self.unless, c)

    def run(self, c: StepContext[Any]) -> ExecutionFragment | None:
        outcome = self.action(c)
        if self.gives:
            c.put(self.gives, outcome)
        return outcome if isinstance(outcome, ExecutionFragment) else None


class Command(Step):
    """A script, skipped when `unless` holds. `undo` runs if it fails.

    With `detach` it outlives the connection, under its own lock on the host, and `watch` is called
    while it runs, to raise an error once there is no hope.
    """

    def __init__(self, name: str, script: Lazy[str], unless: Condition | None = None,
                 undo: Lazy[str] = "", detach: bool = False,
                 watch: Callable[[StepContext[Any]], None] | None = None, **options: Any) -> None:
        super().__init__(name, **options)
        self.script, self.unless, self.undo = script, unless, undo
        self.detach, self.watch = detach, watch

    def precheck(self, c: StepContext[Any]) -> bool:
        return "ticket" not in c.memory and holds(self.unless, c)

    def run(self, c: StepContext[Any]) -> None:
        if self.detach:
            self._run_detached(c)
        else:
            c.runner.run(value_of(self.script, c))

    def _run_detached(self, c: StepContext[Any]) -> None:
        if self.watch:
            self.watch(c)
        if "script" not in c.memory:
            script = value_of(self.script, c)
            c.runner.start_job(slug(self.name), script,
                               c.memory.setdefault("ticket", secrets.token_hex(8)))
            c.memory["script"] = script
        reply = c.runner.job_result(slug(self.name), patience=3)
        if reply is None:
            raise NotYet("still running")
        if reply.status:
            raise CommandError(c.memory["script"], reply)

    def rollback(self, c: StepContext[Any]) -> None:
        if "ticket" in c.memory:
            c.runner.stop_job(slug(self.name))
        c.memory.clear()
        if self.undo:
            c.runner.run(value_of(self.undo, c))


class File(Step):
    """A text file with exactly this content and mode. A private one never shows in a diff."""

    def __init__(self, path: str, content: Lazy[str], mode: int = 0o644, name: str = "",
                 **options: Any) -> None:
        super().__init__(name or f"write {posixpath.basename(path)}", **options)
        self.path, self.content, self.mode = path, content, mode

    def precheck(self, c: StepContext[Any]) -> bool:
        path = quote(self.path)
        found = c.runner.attempt(f"stat -c %a {path}; sha256sum <{path}", f"compare {self.path}")
        return found.stdout.split()[:2] == [f"{self.mode:o}", digest_of(value_of(self.content, c))]

    def run(self, c: StepContext[Any]) -> None:
        c.runner.write(self.path, value_of(self.content, c), self.mode)

    def describe(self, c: StepContext[Any]) -> str:
        _would_change(c).add(self.path)
        old = c.runner.read(self.path)
        if old is None or not self.mode & 0o044:
            return f"{self.path} " + ("is new" if old is None else "differs (private, not shown)")
        diff = difflib.unified_diff(old.splitlines(), value_of(self.content, c).splitlines(),
                                    self.path, self.path, n=1, lineterm="")
        return "\n".join(diff) or f"{self.path} gets mode {self.mode:o}"


class Upload(Step):
    """Files from this machine, by their paths on the host.

    The host notes each one's digest beside its size and time, so that it need not hash it again.
    """

    def __init__(self, name: str, files: Lazy[Mapping[str, Source]], mode: int = 0o644,
                 **options: Any) -> None:
        super().__init__(name, **{"limits": UPLOADS, "cost": 2, "timeout": 3600, **options})
        self.files, self.mode = files, mode

    @staticmethod
    def _stamp(path: str, source: Source) -> tuple[str, str]:
        return (f'"$STATE/stamps/{digest_of(path)[:16]}"',
                f'"{source.sha256} $(stat -c "%s %y" {quote(path)})"')

    def _outdated(self, c: StepContext[Any]) -> dict[str, Source]:
        files = value_of(self.files, c)
        tests = []
        for number, (path, source) in enumerate(files.items()):
            stamp, expected = self._stamp(path, source)
            tests.append(f'{{ [ "$(stat -c %a {quote(path)})" = {self.mode:o} ] && '
                         f'{{ [ "$(cat {stamp})" = {expected} ] || '
                         f'[ "$(sha256sum <{quote(path)})" = "{source.sha256}  -" ]; }}; }} '
                         f"2>/dev/null || echo {number}")
        stale = c.runner.run("\n".join(tests), f"compare {' '.join(files)}").split()
        return {path: files[path] for number, path in enumerate(files) if str(number) in stale}

    def precheck(self, c: StepContext[Any]) -> bool:
        c.memory["outdated"] = self._outdated(c)
        return not c.memory["outdated"]

    def run(self, c: StepContext[Any]) -> None:
        for path, source in c.memory["outdated"].items():
            stamp, expected = self._stamp(path, source)
            c.runner.upload(source, path, self.mode,
                            f'mkdir -p "$STATE/stamps"; echo {expected} >{stamp}')

    def describe(self, c: StepContext[Any]) -> str:
        _would_change(c).update(c.memory["outdated"])
        return ", ".join(c.memory["outdated"])


_DEB_INSTALLED = "dpkg-query -Wf '${db:Status-Status}' \"$p\" 2>/dev/null | grep -qx installed"
_RPM_INSTALLED = 'rpm -q --whatprovides "$p" >/dev/null'
_APT = ("export DEBIAN_FRONTEND=noninteractive; dpkg --configure -a\n"
        'get() { apt-get -qy -oDPkg::Lock::Timeout=120 --no-remove --no-install-recommends "$@"; }\n'
        'get install "$@" || { apt-get -q update; get install "$@"; }')
_PACKAGE_MANAGERS = {
    "apt-get": (_DEB_INSTALLED, _APT),
    "dnf": (_RPM_INSTALLED, 'dnf -y install "$@"'),
    "yum": (_RPM_INSTALLED, 'yum -y --setopt=skip_missing_names_on_install=0 install "$@"'),
    "zypper": (_RPM_INSTALLED, 'zypper -n install --no-recommends "$@"'),
}


class Packages(Step):
    """Packages from the host's own manager and sources."""

    def __init__(self, names: Lazy[Sequence[str]], name: str = "install packages",
                 **options: Any) -> None:
        hint = "Give the host a package source, or put the packages in the bundle."
        super().__init__(name, **{"hint": hint, **options})
        self.names = names

    def _scripts(self, c: StepContext[Any]) -> tuple[str, str]:
        names = shell_words(value_of(self.names, c))
        if c.facts.package_manager not in _PACKAGE_MANAGERS:
            raise KubexmError(f"it has no apt, dnf, yum or zypper; install by hand: {names}")
        installed, install = _PACKAGE_MANAGERS[c.facts.package_manager]
        return f"for p in {names}; do {installed} || exit 1; done", f"set -- {names}\n{install}"

    def precheck(self, c: StepContext[Any]) -> bool:
        return not value_of(self.names, c) or c.runner.succeeds(self._scripts(c)[0])

    def run(self, c: StepContext[Any]) -> None:
        c.runner.run(self._scripts(c)[1])

    def describe(self, c: StepContext[Any]) -> str:
        return " ".join(value_of(self.names, c))


class Service(Step):
    """An enabled, running unit, restarted when `restart_on` differs from its last start.

    The digest is kept on the host, so a run killed between a write and the restart still restarts.
    `verb` may be "reload", or "enable" for a unit that something else starts. `guard` is called
    before a running unit is disturbed, and may raise.
    """

    def __init__(self, unit: str, restart_on: Sequence[str] = (), wait: bool = True,
                 verb: str = "restart", guard: Callable[[StepContext[Any]], None] | None = None,
                 **options: Any) -> None:
        journal = f"journalctl -u {quote(unit)} -n 12 --no-pager -o cat"
        super().__init__(f"{'enable' if verb == 'enable' else 'start'} {unit}",
                         **{"diagnose": journal, "timeout": 180, **options})
        self.unit, self.restart_on = quote(unit), restart_on
        self.wait, self.verb, self.guard = wait, verb, guard
        self._stamp = f'"$STATE/stamps/{slug(unit)}"'
        files = shell_words(restart_on or [os.devnull])
        # Programs are told by size and time: hashing them would take longer than all the rest.
        self._digest = (f'"$(find {files} -type f -size -1024k -exec sha256sum {{}} + -o -type f '
                        '''-printf '%p %s %T@\\n' 2>/dev/null | sort | sha256sum)"''')

    def precheck(self, c: StepContext[Any]) -> bool:
        state = c.runner.run(f"systemctl show -p ActiveState -p UnitFileState {self.unit}\n"
                             f'[ "$(cat {self._stamp} 2>/dev/null)" != {self._digest} ] '
                             "|| echo current").split()
        c.memory["running"] = "ActiveState=active" in state
        return ("UnitFileState=enabled" in state and "current" in state
                and (c.memory["running"] or self.verb == "enable")
                and _would_change(c).isdisjoint(self.restart_on))

    def run(self, c: StepContext[Any]) -> None:
        if self.guard and c.memory["running"]:
            self.guard(c)
        verb = {"enable": "try-restart", "reload": "reload-or-restart"}.get(self.verb, self.verb)
        c.memory["touched"] = True
        c.runner.run(f"""note {quote(f'unit {self.unit}')}; digest={self._digest}
systemctl -q enable {self.unit}  # reloads systemd too
systemctl {'' if self.wait else '--no-block '}{verb} {self.unit}
mkdir -p "$STATE/stamps"; echo "$digest" >{self._stamp}""")

    def rollback(self, c: StepContext[Any]) -> None:
        if c.memory.pop("touched", False) and not c.memory["running"]:
            c.runner.attempt(f"systemctl stop {self.unit}")


class Fetch(Step):
    """A script's output, parsed into the handle that it `gives`. The output is never logged."""

    changes = False

    def __init__(self, name: str, script: Lazy[str], gives: Handle[T],
                 parse: Callable[[str], Any] = str, **options: Any) -> None:
        super().__init__(name, gives=gives, **options)
        self.script, self.parse, self.handle = script, parse, gives

    def run(self, c: StepContext[Any]) -> None:
        c.put(self.handle, self.parse(c.runner.run(value_of(self.script, c), self.name)))


class WaitFor(Step):
    """Polls a condition until the timeout. A function may raise NotYet to say what is missing."""

    changes = False

    def __init__(self, name: str, condition: Condition, timeout: float = 180,
                 **options: Any) -> None:
        super().__init__(name, timeout=timeout, **{"cost": 2, **options})
        self.condition = condition

    def precheck(self, c: StepContext[Any]) -> bool:
        try:
            self.run(c)
        except NotYet:
            return False
        return True

    def run(self, c: StepContext[Any]) -> None:
        outcome = self.condition(c) if callable(self.condition) else self.condition
        if outcome and isinstance(outcome, str):
            reply = c.runner.attempt(outcome)
            if reply.status:
                if reply.status != 124:  # the last try is cut short by the deadline
                    c.memory["said"] = last_lines(reply.stderr or reply.stdout, 3)
                raise NotYet(c.memory.get("said") or "not so yet")
        elif not outcome:
            raise NotYet("not so yet")


# ==================================================================================================
# Settings: documents to dataclasses, with every mistake named by line and path
# ==================================================================================================

MAX_RANGE = 100_000  # names that the ranges in one file may stand for
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Mistake(Exception):
    """What is wrong with one value, and what to write instead."""


@dataclass
class Reading:
    """What has been found while reading one file."""

    path: Path
    errors: list[tuple[int, str]] = field(default_factory=list)
    warnings: list[tuple[int, str]] = field(default_factory=list)
    secrets: list[tuple[Secret, bool]] = field(default_factory=list)  # true: it prompts
    key_files: list[tuple[Entry, Path]] = field(default_factory=list)
    expanded: int = 0

    def raise_errors(self) -> None:
        if self.errors:
            lines = [text for _, text in sorted(set(self.errors))]
            more = [f"and {len(lines) - 100} more"] if len(lines) > 100 else []
            raise InputError("\n  ".join([f"{self.path} has {plural(len(lines), 'mistake')}:",
                                          *lines[:100], *more]))


class Entry:
    """A value, with the path under which the file has it."""

    __slots__ = ("path", "reading", "value")

    def __init__(self, value: Value, path: str, reading: Reading) -> None:
        self.value, self.path, self.reading = value, path, reading

    @property
    def absent(self) -> bool:
        return self.value.data is None or self.value.data == ""

    def _located(self, text: str) -> tuple[int, str]:
        line = f"line {self.value.line}: {self.path or 'the file'}: {text}"
        return self.value.line, _CONTROL_CHARACTERS.sub("?", line)

    def error(self, text: str) -> None:
        self.reading.errors.append(self._located(text))

    def warn(self, text: str) -> None:
        self.reading.warnings.append(self._located(text))

    def read(self, reader: Callable[[Entry], T]) -> T | None:
        try:
            return reader(self)
        except Mistake as mistake:
            self.error(str(mistake))
            return None

    def items(self) -> list[tuple[str, Entry]]:
        if not isinstance(self.value.data, dict):
            raise Mistake("expected a mapping of keys to values")
        prefix = self.path and self.path + "."
        return [(key, Entry(value, prefix + key[:80], self.reading))
                for key, value in self.value.data.items()]

    def elements(self) -> list[Entry]:
        """A list's elements. Anything else stands for a list of one."""
        if not isinstance(self.value.data, list):
            return [self]
        return [Entry(value, f"{self.path}[{index}]", self.reading)
                for index, value in enumerate(self.value.data)]


def suggest(word: str, known: Iterable[str]) -> str:
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower()[:80], by_lower, 1)
    return f"; did you mean {by_lower[close[0]]}?" if close else ""


def as_lines(entry: Entry) -> str:
    if entry.value.text is None:
        raise Mistake("expected text, not a list or a mapping")
    if "\0" in entry.value.text:
        raise Mistake("remove the NUL character")
    return entry.value.text


def as_text(entry: Entry) -> str:
    text = as_lines(entry)
    if _CONTROL_CHARACTERS.search(text):
        raise Mistake("must be one line, without control characters")
    return text


def matching(pattern: str, expected: str) -> Callable[[Entry], str]:
    compiled = re.compile(pattern, re.ASCII)

    def read(entry: Entry) -> str:
        text = as_text(entry)
        if not compiled.fullmatch(text):
            raise Mistake(f"{text[:80]!r} is not {expected}")
        return text

    return read


def as_flag(entry: Entry) -> bool:
    if as_text(entry).lower() not in _WORDS:
        raise Mistake("expected true or false")
    return _WORDS[as_text(entry).lower()]


def between(low: int, high: int) -> Callable[[Entry], int]:
    def read(entry: Entry) -> int:
        text = as_text(entry)
        if not re.fullmatch(r"-?[0-9]{1,18}", text) or not low <= int(text) <= high:
            raise Mistake(f"expected a whole number from {low} to {high}")
        return int(text)

    return read


def as_seconds(entry: Entry) -> float:
    units = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "": 1}
    text = as_text(entry)
    if re.fullmatch(r"[0-9.]{1,9}|([0-9]{1,9}(\.[0-9]+)?(ms|s|m|h))+", text):
        parts = re.findall(r"([0-9]+(?:\.[0-9]+)?)(ms|s|m|h|)", text)
        if seconds := sum(float(count) * units[unit] for count, unit in parts):
            return seconds
    raise Mistake("expected a number of seconds, or a duration such as 30s or 8760h")


def one_of(*allowed: str, **spelled: str) -> Callable[[Entry], str]:
    """`spelled` maps other names, with _ for -, to the allowed ones."""

    def read(entry: Entry) -> str:
        text = as_text(entry)
        names = {**{name.lower().replace("-", "_"): name for name in allowed}, **spelled}
        if text.lower().replace("-", "_") not in names:
            raise Mistake(f"{text[:80]!r} is not supported; write {' or '.join(allowed)}")
        return names[text.lower().replace("-", "_")]

    return read


def list_of(reader: Callable[[Entry], T]) -> Callable[[Entry], list[T]]:
    return lambda entry: [item for each in entry.elements()
                          if not each.absent and (item := each.read(reader)) is not None]


def map_of(read_key: Callable[[Entry], str],
           reader: Callable[[Entry], T]) -> Callable[[Entry], dict[str, T]]:
    def read(entry: Entry) -> dict[str, T]:
        pairs = [(Entry(Value(key, child.value.line, key), child.path, child.reading).read(read_key),
                  child.read(reader)) for key, child in entry.items()]
        return {key: value for key, value in pairs if key is not None and value is not None}

    return read


def as_path(entry: Entry) -> Path:
    """A path on this machine, relative to the cluster file."""
    return entry.reading.path.absolute().parent / os.path.expanduser(as_text(entry))


def as_ssh_file(entry: Entry) -> Path:
    path = as_path(entry)
    if re.search(r'["\\]|\$\{', str(path)):
        raise Mistake('ssh cannot take a path that holds ", \\ or ${; move the file')
    return path


def as_key_file(entry: Entry) -> Path:
    entry.reading.key_files.append((entry, as_ssh_file(entry)))
    return as_ssh_file(entry)


def as_secret(entry: Entry, one_line: bool = True) -> Secret:
    """Text, or {env: NAME}, {file: PATH} or {prompt: true}, looked up before the first login."""
    if entry.value.text is not None:
        return Secret(as_text(entry) if one_line else as_lines(entry))
    sources = dict(entry.items()) if isinstance(entry.value.data, dict) else {}
    if len(sources) != 1 or not sources.keys() <= {"env", "file", "prompt"}:
        raise Mistake("expected text in quotes, {env: NAME}, {file: PATH} or {prompt: true}")
    (kind, argument), = sources.items()
    as_text(argument)
    secret = Secret(partial(_look_up_secret, kind, argument, one_line))
    entry.reading.secrets.append((secret, kind == "prompt"))
    return secret


def _look_up_secret(kind: str, argument: Entry, one_line: bool) -> str:
    place = f"{argument.reading.path}: line {argument.value.line}: {argument.path}"
    try:
        if kind == "env":
            value = os.environ.get(as_text(argument), "")
        elif kind == "file":
            value = decode_text(read_limited(as_path(argument))).replace("\r\n", "\n").rstrip("\n")
        else:
            with open("/dev/tty"):  # without one, getpass would echo
                value = getpass.getpass(argument.path.rpartition(".")[0] + ": ")
    except (OSError, EOFError):
        raise InputError(f"{place}: there is no terminal to ask on; use env or file") from None
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    if not value or (one_line and _CONTROL_CHARACTERS.search(value)):
        raise InputError(f"{place}: {as_text(argument)} is unset, empty or more than one line")
    return value


def read_limited(path: Path) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_DOCUMENT_SIZE + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_DOCUMENT_SIZE:
        raise InputError(f"{path} is over the limit of {size_text(MAX_DOCUMENT_SIZE)}")
    return data


def as_passthrough(entry: Entry) -> Any:
    """A value for another program, which reads it by its own schema."""
    data, text = entry.value.data, entry.value.text or ""
    if isinstance(data, dict):
        return {key: child.read(as_passthrough) for key, child in entry.items()}
    if isinstance(data, list):
        return [child.read(as_passthrough) for child in entry.elements()]
    if entry.value.quoted:
        return data
    if re.fullmatch(r"0[0-9]+|[-+]?\.(inf|nan)|yes|no|on|off", text.lower()):
        raise Mistake(f"programs disagree on what {text} means; quote it, or write true, false "
                      "or a decimal number")
    return data


def as_configuration(entry: Entry) -> dict[str, Any]:
    entry.items()
    return cast("dict[str, Any]", as_passthrough(entry))


def as_arguments(entry: Entry) -> dict[str, str]:
    """Flags, as a mapping or as a list of name=value."""

    def flatten(child: Entry) -> str:
        if isinstance(child.value.data, dict):
            return ",".join(f"{key}={as_text(each)}" for key, each in child.items())
        return ",".join(as_text(each) for each in child.elements())

    if isinstance(entry.value.data, dict):
        pairs = [(key, child.read(flatten) or "") for key, child in entry.items()]
    else:
        split = [text.partition("=") for text in list_of(as_text)(entry)]
        pairs = [(name, value if equals else "true") for name, equals, value in split]
    flags = {name.lstrip("-"): value for name, value in pairs}
    for name, value in flags.items():
        if not re.fullmatch(r"[a-z0-9][a-z0-9.-]*", name) or _CONTROL_CHARACTERS.search(value):
            raise Mistake(f"{name[:40]!r} is not a flag; write name=value on one line")
    if len(flags) < len(pairs):
        raise Mistake("a flag is given twice; join its values with commas")
    return flags


def setting(reader: Callable[[Entry], Any], default: Any = None) -> Any:
    """A field whose key is its name in camelCase. Keys match whatever their case."""
    factory = default if callable(default) else lambda: default
    return field(default_factory=factory, metadata={"reader": reader})


def section(kind: type[T]) -> T:
    return field(default_factory=kind, metadata={"section": kind})


@dataclass
class Located:
    """Settings that remember where the file has them."""

    places: dict[str, Entry] = field(default_factory=dict, repr=False, compare=False)

    def at(self, key: str = "") -> Entry:
        """A key's place, or where it would go."""
        whole = self.places[""]
        return self.places.get(key.lower()) or Entry(whole.value, f"{whole.path}.{key}",
                                                     whole.reading)

    def has(self, key: str) -> bool:
        return key.lower() in self.places


class Schema(Generic[T]):
    """Reads a mapping into a dataclass.

    An alias maps another spelling to a key, or with KEY/NAME to one entry of a mapping. Keys in
    `ignored` belong to a dialect but do nothing here, and warn when they ask for something.
    """

    def __init__(self, kind: type[T], aliases: Mapping[str, str] | None = None,
                 ignored: str = "") -> None:
        self.kind = kind
        self.leaves: dict[str, tuple[list[str], Callable[[Entry], Any]]] = {}
        self.spellings = [*self._declare(kind, "", []), *(aliases or {})]
        self.aliases = {key.lower(): target for key, target in (aliases or {}).items()}
        self.ignored = set(ignored.lower().split())
        self.sections = {key[:at] for key in [*self.leaves, *self.aliases, *self.ignored]
                         for at, character in enumerate(key) if character == "."}

    def _declare(self, kind: type[Any], prefix: str, attributes: list[str]) -> Iterator[str]:
        for each in fields(kind):
            key = prefix + re.sub(r"_(\w?)", lambda found: found.group(1).upper(), each.name)
            if "section" in each.metadata:
                yield from self._declare(each.metadata["section"], key + ".",
                                         [*attributes, each.name])
            elif "reader" in each.metadata:
                self.leaves[key.lower()] = ([*attributes, each.name], each.metadata["reader"])
            if each.metadata:
                yield re.sub("Cidr|Dns|Os$|Http|Tls", lambda found: found.group().upper(), key)

    def __call__(self, entry: Entry) -> T:
        result, places = self.kind(), {"": entry}
        self._fill(result, entry, "", places)
        if isinstance(result, Located):
            result.places = places
        return result

    def _fill(self, result: T, entry: Entry, prefix: str, places: dict[str, Entry]) -> None:
        for name, child in entry.items():
            spelled = prefix + name.lower()
            key, _, inner = self.aliases.get(spelled, spelled).partition("/")
            key = key.lower()
            if key in self.leaves:
                self._store(result, child, key, inner, places)
            elif key in self.sections:
                if not child.absent:
                    child.read(partial(self._fill, result, prefix=key + ".", places=places))
            elif key not in self.ignored:
                near = [each[len(prefix):].partition(".")[0] for each in self.spellings
                        if each.lower().startswith(prefix)]
                child.warn("unknown key, ignored" + (suggest(name, near)
                                                     or suggest(name, self.spellings)))
            elif _asks_for_something(child.value):
                child.warn("not implemented, ignored")

    def _store(self, result: T, entry: Entry, key: str, inner: str,
               places: dict[str, Entry]) -> None:
        if entry.absent:
            if key.endswith("password") and entry.value.text == "" and not entry.value.quoted:
                entry.warn("is empty; a password that starts with # or & needs quotes")
            return
        first = places.setdefault(f"{key}/{inner}" if inner else key, entry)
        if first is not entry:
            entry.error(f"says the same as {first.path} on line {first.value.line}; keep one")
            return
        (*parents, attribute), reader = self.leaves[key]
        if inner:
            entry = Entry(Value({inner: entry.value}, entry.value.line), entry.path, entry.reading)
        value, owner = entry.read(reader), reduce(getattr, parents, result)
        if isinstance(value, dict):
            value = {**getattr(owner, attribute), **value}
        if value is not None:
            setattr(owner, attribute, value)


def _asks_for_something(value: Value) -> bool:
    if isinstance(value.data, dict):
        return any(map(_asks_for_something, value.data.values()))
    return bool(value.data)


# ==================================================================================================
# Cluster file: the model, its dialects and its rules
# ==================================================================================================

API_VERSION = "kubexm.io/v1alpha1"
OLDEST_KUBERNETES = (1, 29)
PLANE, WORKER, ETCD = "control-plane", "worker", "etcd"
CHECKS = ("cpu", "memory", "disk", "systemd", "cgroups", "programs", "swap", "clock", "clones",
          "address", "subnet", "ports", "firewall", "ranges", "foreign", "selinux", "bundle")
_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_LABEL_VALUE = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_SYSTEM_FOLDERS = re.compile(r"(/(bin|boot|dev|etc|lib|lib64|proc|run|sbin|sys|usr)(/.*)?"
                             r"|/(home|mnt|opt|root|srv|tmp|var|var/lib|var/log))")

as_port = between(1, 65535)
as_domain = matching(rf"(?=.{{1,253}}$){_LABEL}(\.{_LABEL})*",
                     "a lower-case name of letters, digits, - and .")
as_word = matching(r"\w[\w.+:=~@/-]*", "a plain name")
as_url = matching(r"https?://[^\s\"'<>\\]+", "an http or https URL")
as_registry = matching(r"(https?://)?\w[\w.-]*(:\d+)?(/[\w.-]+)*/?", "a registry's host[:port]")
as_label_key = matching(rf"({_LABEL}(\.{_LABEL})*/)?{_LABEL_VALUE}", "a valid label key")
as_label_value = matching(f"({_LABEL_VALUE})?", "a label value: up to 63 letters, digits, - _ and .")
as_ssh_address = matching(r"[\w:][\w.:-]*", "an address or a host name")


def is_ipv4(text: str) -> bool:
    try:
        ipaddress.IPv4Address(text)
    except ValueError:
        return False
    return not re.search(r"\b0\d", text)  # some programs would read it as octal


def _single_stack(entry: Entry) -> str:
    if re.search("[,:]", as_text(entry)):
        raise Mistake("IPv6 and dual stack are not supported; write the IPv4 part alone")
    return as_text(entry)


def as_ip(entry: Entry) -> str:
    if not is_ipv4(_single_stack(entry)):
        raise Mistake(f"{as_text(entry)[:80]!r} is not an IPv4 address such as 192.0.2.11")
    return as_text(entry)


def as_network(entry: Entry) -> ipaddress.IPv4Network:
    address, _, length = _single_stack(entry).partition("/")
    if not is_ipv4(address) or length not in map(str, range(1, 33)):
        raise Mistake(f"{as_text(entry)[:80]!r} is not a range such as 10.244.0.0/16")
    network = ipaddress.IPv4Network(as_text(entry), strict=False)
    if str(network) != as_text(entry):
        raise Mistake(f"{address} is not the start of a range; write {network}")
    return network


def as_version(entry: Entry) -> str:
    text = as_text(entry)
    if re.search("k3s|k8e", text):
        raise Mistake("k3s and k8e are not supported; write a plain version such as v1.34.3")
    if not re.fullmatch(r"v?1\.[0-9]{1,3}\.[0-9]{1,3}", text):
        raise Mistake(f"{text[:40]!r} is not a full version; write one such as v1.34.3")
    if version_tuple(text) < OLDEST_KUBERNETES:
        raise Mistake(f"{text} is too old; write v1.29.0 or later")
    return "v" + text.lstrip("v")


def as_data_dir(entry: Entry) -> str:
    path = matching(r"(/[\w@+-][\w.@+-]*)+/?", "an absolute path of plain names")(entry).rstrip("/")
    if _SYSTEM_FOLDERS.fullmatch(path):
        raise Mistake(f"{path} belongs to the system; name a folder of its own")
    return path


def as_location(entry: Entry) -> str:
    """A URL, or a path on this machine."""
    return as_url(entry) if "://" in as_text(entry) else str(as_path(entry))


def as_names(entry: Entry) -> list[tuple[str, Entry]]:
    """Host names, where node[01:10] stands for node01 to node10."""
    names = []
    for each in entry.elements():
        text = "" if each.absent else each.read(as_text) or ""
        found = re.fullmatch(r"(.*)\[([0-9]{1,9}):([0-9]{1,9})\](.*)", text)
        if not found:
            names += [(text, each)] if text else []
            continue
        head, first, last, tail = found.groups()
        numbers = range(int(first), int(last) + 1)
        entry.reading.expanded += len(numbers)
        if not numbers or entry.reading.expanded > MAX_RANGE:
            each.error(f"a range must rise, and all ranges may name at most {MAX_RANGE} hosts")
        else:
            names += [(f"{head}{number:0{len(first)}}{tail}", each) for number in numbers]
    return names


@dataclass
class Access(Located):
    user: str = setting(matching(r"\w[\w.@-]*\$?", "a user name"), "")
    port: int = setting(as_port, 0)
    password: Secret | None = setting(as_secret)
    private_key: Secret | None = setting(partial(as_secret, one_line=False))
    private_key_path: Path | None = setting(as_key_file)
    passphrase: Secret | None = setting(as_secret)
    timeout: float = setting(as_seconds, 0)


@dataclass
class JumpHost(Access):
    address: str = setting(as_ssh_address, "")


@dataclass
class HostAccess(Access):
    sudo_password: Secret | None = setting(as_secret)
    jump_host: JumpHost | None = setting(Schema(JumpHost, {"host": "address"}))


@dataclass
class Global(HostAccess):
    known_hosts_file: Path | None = setting(as_ssh_file)
    host_key_checking: str = setting(one_of("accept-new", "strict"), "accept-new")
    work_dir: Path | None = setting(as_path)
    bundle: Path | None = setting(as_path)
    ignore_err: bool = setting(as_flag, False)
    verbose: bool = setting(as_flag, False)
    skip_preflight: bool = setting(as_flag, False)
    offline_mode: bool = setting(as_flag, False)


@dataclass
class Taint(Located):
    key: str = setting(as_label_key, "")
    value: str = setting(as_label_value, "")
    effect: str = setting(one_of("NoSchedule", "PreferNoSchedule", "NoExecute"), "NoSchedule")


@dataclass
class HostSpec(HostAccess):
    name: str = setting(matching(r"(?=.{1,63}$)" + rf"{_LABEL}(\.{_LABEL})*",
                                 "a node name: up to 63 lower-case letters, digits, - and ."), "")
    address: str = setting(as_ssh_address, "")
    internal_address: str = setting(as_ip, "")
    type: str = setting(one_of("ssh", "local"), "ssh")
    arch: str = setting(one_of("amd64", "arm64", x86_64="amd64", aarch64="arm64"), "")
    roles: list[str] = setting(list_of(one_of(PLANE, WORKER, ETCD, master=PLANE)), list)
    labels: dict[str, str] = setting(map_of(as_label_key, as_label_value), dict)
    taints: list[Taint] = setting(list_of(Schema(Taint)), list)


@dataclass
class Endpoint:
    domain: str = setting(as_domain, "api.kubexm.internal")
    address: str = setting(as_ip, "")
    port: int = setting(as_port, 6443)
    internal_loadbalancer: str = setting(one_of("haproxy", "kube-vip"), "")
    external_loadbalancer: str = setting(one_of("external", "kube-vip", exists="external"), "")
    external_dns: bool = setting(as_flag, False)
    kubevip_mode: str = setting(one_of("ARP"), "ARP")

    @property
    def balancer(self) -> str:
        """haproxy, kube-vip, external, or empty: haproxy once there are several control planes."""
        return (self.internal_loadbalancer or self.external_loadbalancer
                or ("external" if self.address or self.external_dns else ""))

    @property
    def bind_port(self) -> int:
        return 6443 if self.balancer == "external" else self.port


@dataclass
class Kubernetes:
    version: str = setting(as_version, "")
    type: str = setting(one_of("kubeadm", kubernetes="kubeadm"), "kubeadm")
    container_manager: str = setting(one_of("containerd"), "containerd")
    cluster_name: str = setting(as_domain, "")
    dns_domain: str = setting(as_domain, "cluster.local")
    proxy_mode: str = setting(one_of("iptables", "nftables", "ipvs"), "iptables")
    disable_kube_proxy: bool = setting(as_flag, False)
    enable_kube_proxy: bool = setting(as_flag, True)
    masquerade_all: bool = setting(as_flag, False)
    max_pods: int = setting(between(1, 100_000), 0)
    pod_pids_limit: int = setting(between(-1, 2**31), 0)
    node_cidr_mask_size: int = setting(between(8, 30), 24)
    auto_renew_certs: bool = setting(as_flag, False)
    certificate_validity: float = setting(as_seconds, 0)
    apiserver_cert_extra_sans: list[str] = setting(
        list_of(matching(r"(\*\.)?[a-z0-9:][a-z0-9.:-]*", "an address or a lower-case name")), list)
    feature_gates: dict[str, bool] = setting(map_of(matching(r"\w+", "a gate"), as_flag), dict)
    apiserver_args: dict[str, str] = setting(as_arguments, dict)
    controller_manager_args: dict[str, str] = setting(as_arguments, dict)
    scheduler_args: dict[str, str] = setting(as_arguments, dict)
    kubelet_args: dict[str, str] = setting(as_arguments, dict)
    kube_proxy_args: dict[str, str] = setting(as_arguments, dict)
    kubelet_configuration: dict[str, Any] = setting(as_configuration, dict)
    kube_proxy_configuration: dict[str, Any] = setting(as_configuration, dict)

    @property
    def kube_proxy(self) -> bool:
        return self.enable_kube_proxy and not self.disable_kube_proxy


@dataclass
class ExternalEtcd:
    endpoints: list[str] = setting(list_of(as_url), list)
    ca_file: Path | None = setting(as_path)
    cert_file: Path | None = setting(as_path)
    key_file: Path | None = setting(as_path)


@dataclass
class Etcd:
    type: str = setting(one_of("kubexm", "kubeadm", "external", kubekey="kubexm",
                               exists="external"), "kubexm")
    external: ExternalEtcd = section(ExternalEtcd)
    port: int = setting(as_port, 2379)
    peer_port: int = setting(as_port, 2380)
    data_dir: str = setting(as_data_dir, "/var/lib/etcd")
    extra_args: dict[str, str] = setting(as_arguments, dict)
    backup_dir: str = setting(as_data_dir, "/var/backups/etcd")
    backup_period: int = setting(between(0, 10**6), 1440)  # minutes; 0 is never
    backup_period_hours: int = setting(between(1, 10**4), 0)
    keep_backup_number: int = setting(between(1, 10**4), 5)


@dataclass
class Calico:
    ipip_mode: str = setting(one_of("Always", "CrossSubnet", "Never"), "")
    vxlan_mode: str = setting(one_of("Always", "CrossSubnet", "Never"), "Never")
    veth_mtu: int = setting(between(0, 65535), 0)
    ip_auto_detection_method: str = setting(as_text, "kubernetes-internal-ip")


@dataclass
class Flannel:
    backend_mode: str = setting(one_of("vxlan", "host-gw", "wireguard"), "vxlan")
    direct_routing: bool = setting(as_flag, False)


@dataclass
class Network:
    plugin: str = setting(one_of("bridge", "calico", "flannel", "none"), "bridge")
    kube_pods_cidr: ipaddress.IPv4Network = setting(as_network,
                                                    ipaddress.IPv4Network("10.244.0.0/16"))
    kube_service_cidr: ipaddress.IPv4Network = setting(as_network,
                                                       ipaddress.IPv4Network("10.96.0.0/16"))
    calico: Calico = section(Calico)
    flannel: Flannel = section(Flannel)


@dataclass
class RegistryAuth(Located):
    username: str = setting(as_text, "")
    password: Secret | None = setting(as_secret)
    ca_file: Path | None = setting(as_path)
    plain_http: bool = setting(as_flag, False)
    skip_tls_verify: bool = setting(as_flag, False)


@dataclass
class Registry:
    private_registry: str = setting(
        matching(r"\w[\w.-]*(:\d+)?(/[a-z0-9][a-z0-9._-]*)*", "host[:port][/path]"), "")
    namespace_override: str = setting(matching(r"[a-z0-9][a-z0-9._/-]*", "a namespace"), "")
    registry_mirrors: list[str] = setting(list_of(as_url), list)
    insecure_registries: list[str] = setting(list_of(as_registry), list)
    auths: dict[str, RegistryAuth] = setting(
        map_of(matching(r"\w[\w.-]*(:\d+)?", "a registry's host[:port]"),
               Schema(RegistryAuth, ignored="certsPath certFile keyFile auth")), dict)
    containerd_data_dir: str = setting(as_data_dir, "/var/lib/containerd")


@dataclass
class Hook(Located):
    name: str = setting(as_text, "")
    bash: str = setting(as_lines, "")
    role: str = setting(as_text, "")
    materials: list[Path] = setting(list_of(as_path), list)

    @property
    def roles(self) -> list[str]:
        return [PLANE if role == "master" else role for role in re.findall(r"[^\s,|]+", self.role)]


def as_hook(entry: Entry) -> Hook:
    if entry.value.text is not None:
        return Hook({"": entry}, bash=as_lines(entry))
    return Schema(Hook)(entry)


@dataclass
class System:
    skip_configure_os: bool = setting(as_flag, False)
    ntp_servers: list[str] = setting(list_of(as_ssh_address), list)
    timezone: str = setting(matching(r"\w[\w+/-]*", "a time zone such as Europe/Paris"), "")
    debs: list[str] = setting(list_of(matching(r"\w[\w.+:-]*", "a package's name")), list)
    rpms: list[str] = setting(list_of(matching(r"\w[\w.+:-]*", "a package's name")), list)
    modules: list[str] = setting(list_of(matching(r"\w[\w-]*", "a module's name")), list)
    sysctl_params: dict[str, str] = setting(
        map_of(matching(r"\w[\w-]*(\.[\w-]+)+", "a sysctl's name"), as_text), dict)
    pre_install: list[Hook] = setting(list_of(as_hook), list)
    post_cluster_install: list[Hook] = setting(list_of(as_hook), list)
    post_install: list[Hook] = setting(list_of(as_hook), list)


@dataclass
class Chart:
    name: str = setting(as_word, "")
    repo: str = setting(as_url, "")
    path: str = setting(as_location, "")
    version: str = setting(as_word, "")
    values_file: str = setting(as_location, "")
    values: list[str] = setting(list_of(as_text), list)  # as for helm's --set
    wait: bool = setting(as_flag, False)


@dataclass
class AddonSource:
    chart: Chart = section(Chart)
    manifests: list[str] = setting(list_of(as_location), list)


@dataclass
class Addon(Located):
    name: str = setting(matching(rf"(?=.{{1,53}}$){_LABEL}", "a lower-case name"), "")
    namespace: str = setting(matching(_LABEL, "a namespace"), "")
    retries: int = setting(between(0, 100), 2)
    delay: float = setting(as_seconds, 3)
    sources: list[AddonSource] = setting(list_of(Schema(
        AddonSource, {"yaml.path": "manifests"}, "yaml.values")), list)

    @property
    def charts(self) -> list[Chart]:
        return [each.chart for each in self.sources if each.chart.name or each.chart.path]

    @property
    def manifests(self) -> list[str]:
        return [location for each in self.sources for location in each.manifests]


# What a bundle is built from, unless `artifacts.versions` says otherwise.
DEFAULT_VERSIONS = {
    "kubernetes": "v1.34.3", "containerd": "2.1.5", "runc": "1.4.3", "cni": "1.9.1",
    "etcd": "3.5.33", "helm": "3.19.0", "haproxy": "3.2-alpine", "kube-vip": "1.2.3",
    "calico": "3.32.1", "flannel": "0.28.9",
}
# The image tags that each minor's kubeadm asks for. A later minor takes the last row.
KUBEADM_IMAGE_TAGS = {
    29: {"pause": "3.9", "coredns": "v1.11.1", "etcd-image": "3.5.12-0"},
    30: {"pause": "3.9", "coredns": "v1.11.1", "etcd-image": "3.5.12-0"},
    31: {"pause": "3.10", "coredns": "v1.11.3", "etcd-image": "3.5.15-0"},
    32: {"pause": "3.10", "coredns": "v1.11.3", "etcd-image": "3.5.16-0"},
    33: {"pause": "3.10", "coredns": "v1.12.0", "etcd-image": "3.5.21-0"},
    34: {"pause": "3.10.1", "coredns": "v1.12.1", "etcd-image": "3.6.5-0"},
    35: {"pause": "3.10.1", "coredns": "v1.13.1", "etcd-image": "3.6.6-0"},
    36: {"pause": "3.10.2", "coredns": "v1.14.2", "etcd-image": "3.6.8-0"},
}


@dataclass
class Artifacts:
    """Where a bundle's parts come from. `mirrors` maps an upstream host to a URL."""

    architectures: list[str] = setting(list_of(one_of("amd64", "arm64")), list)
    versions: dict[str, str] = setting(map_of(
        one_of(*list(DEFAULT_VERSIONS)[1:], *KUBEADM_IMAGE_TAGS[29]),
        matching(r"\w[\w.-]*", "a version")), dict)
    mirrors: dict[str, str] = setting(map_of(as_domain, as_url), dict)
    proxy: Secret | None = setting(as_secret)
    ca_file: Path | None = setting(as_path)
    images: list[str] = setting(list_of(as_word), list)
    packages: dict[str, Path] = setting(map_of(
        matching(r"(amd64|arm64)/[a-z][\w.-]*-[\w.]+", "ARCH/OS-VERSION, such as amd64/debian-12"),
        as_path), dict)


@dataclass
class Cluster(Located):
    """A cluster file. `hosts` are its machines, in its order, with their logins and roles."""

    global_: Global = section(Global)
    host_specs: list[HostSpec] = setting(list_of(Schema(HostSpec)), list)
    role_groups: dict[str, list[tuple[str, Entry]]] = setting(map_of(as_word, as_names), dict)
    control_plane_endpoint: Endpoint = section(Endpoint)
    kubernetes: Kubernetes = section(Kubernetes)
    etcd: Etcd = section(Etcd)
    network: Network = section(Network)
    registry: Registry = section(Registry)
    system: System = section(System)
    artifacts: Artifacts = section(Artifacts)
    addons: list[Addon] = setting(list_of(Schema(Addon, ignored="preInstall postInstall")), list)
    waive: list[str] = setting(list_of(one_of(*CHECKS)), list)
    name: str = ""
    path: Path = Path()
    hosts: list[Host] = field(default_factory=list)
    specs: dict[str, HostSpec] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def work_dir(self) -> Path:
        return self.global_.work_dir or self.path.absolute().parent / ".kubexm" / self.name

    def having(self, *roles: str) -> list[Host]:
        return [host for host in self.hosts if not host.roles.isdisjoint(roles)]

    def version_of(self, component: str, kubernetes: str) -> str:
        tags = KUBEADM_IMAGE_TAGS[min(version_tuple(kubernetes)[1], max(KUBEADM_IMAGE_TAGS))]
        return {**DEFAULT_VERSIONS, **tags, **self.artifacts.versions}[component]

    def resolve_secrets(self, prompt: bool = True) -> None:
        """Look up every secret and key now, so that none is found missing halfway."""
        reading = self.at().reading
        for entry, path in reading.key_files:
            if not os.access(path, os.R_OK) or path.is_dir():
                entry.error(f"cannot read {path}; name your private key's file")
        reading.raise_errors()
        for secret, prompts in reading.secrets:
            if prompt or not prompts:
                secret.reveal()

    def runtime_builder(self, **options: Any) -> RuntimeBuilder[Cluster]:
        return RuntimeBuilder(self, self.hosts, self.work_dir,
                              known_hosts=self.global_.known_hosts_file,
                              strict_host_keys=self.global_.host_key_checking == "strict", **options)


def _aliases(prefix: str, target: str, names: str) -> dict[str, str]:
    """`names` are OLD=NEW, or one name for both, below the two prefixes."""
    pairs = (name.partition("=") for name in names.split())
    return {prefix + old: target + (new or old) for old, _, new in pairs}


_ETCD_TUNING = """heartbeatInterval=heartbeat-interval electionTimeout=election-timeout
    snapshotCount=snapshot-count autoCompactionRetention=auto-compaction-retention metrics
    quotaBackendBytes=quota-backend-bytes maxRequestBytes=max-request-bytes logLevel=log-level
    maxSnapshots=max-snapshots maxWals=max-wals"""
# Every other spelling, from KubeKey and from Go kubexm, by the key that it means here.
ALIASES = {
    **_aliases("", "", """hosts=hostSpecs preflight.skip=waive global.connectionTimeout=global.timeout
        etcd.version=artifacts.versions/etcd certs.certDuration=kubernetes.certificateValidity
        kubernetes.containerRuntime.version=artifacts.versions/containerd
        kubernetes.containerRuntime.containerd.root=registry.containerdDataDir"""),
    **_aliases("controlPlaneEndpoint.", "controlPlaneEndpoint.", """lb_address=address
        internalLoadBalancerType=internalLoadbalancer externalLoadBalancerType=externalLoadbalancer
        kubevip.mode=kubevipMode"""),
    **_aliases("kubernetes.", "kubernetes.", """containerRuntime.type=containerManager
        apiServer.certExtraSans=apiserverCertExtraSans apiServer.autoRenewCerts=autoRenewCerts
        apiServer.extraArgs=apiserverArgs apiServer.featureGates=apiserverArgs/feature-gates
        controllerManager.extraArgs=controllerManagerArgs scheduler.extraArgs=schedulerArgs
        controllerManager.featureGates=controllerManagerArgs/feature-gates
        controllerManager.nodeMonitorGracePeriod=controllerManagerArgs/node-monitor-grace-period
        controllerManager.nodeCidrMaskSize=nodeCidrMaskSize
        scheduler.featureGates=schedulerArgs/feature-gates
        kubelet.maxPods=maxPods kubelet.podPidsLimit=podPidsLimit kubelet.extraArgs=kubeletArgs
        kubelet.configuration=kubeletConfiguration kubeProxy.enable=enableKubeProxy
        kubeProxy.mode=proxyMode kubeProxy.masqueradeAll=masqueradeAll
        kubeProxy.extraArgs=kubeProxyArgs kubeProxy.configuration=kubeProxyConfiguration
        kubeProxy.featureGates=kubeProxyConfiguration/featureGates"""),
    **_aliases("kubernetes.apiServer.", "kubernetes.apiserverArgs/", """
        serviceNodePortRange=service-node-port-range authorizationModes=authorization-mode
        admissionPlugins=enable-admission-plugins allowPrivileged=allow-privileged
        etcdPrefix=etcd-prefix tlsCipherSuites=tls-cipher-suites"""),
    **_aliases("kubernetes.kubelet.", "kubernetes.kubeletConfiguration/", """featureGates
        kubeReserved systemReserved evictionHard evictionSoft evictionSoftGracePeriod cgroupDriver
        evictionMaxPodGracePeriod evictionPressureTransitionPeriod cpuManagerPolicy hairpinMode
        containerLogMaxSize containerLogMaxFiles"""),
    **_aliases("etcd.", "etcd.extraArgs/", _ETCD_TUNING),
    **_aliases("etcd.performance.", "etcd.extraArgs/", _ETCD_TUNING),
    **_aliases("etcd.", "etcd.", """cluster.clientPort=port cluster.peerPort=peerPort
        cluster.dataDir=dataDir cluster.extraArgs=extraArgs backup.dir=backupDir
        backup.periodHours=backupPeriodHours backup.keepNumber=keepBackupNumber"""),
    **_aliases("network.", "network.", """podNetworkCidr=kubePodsCIDR
        serviceNetworkCidr=kubeServiceCIDR calico.networking=calico
        flannel.backend.type=flannel.backendMode"""),
    **_aliases("registry.mirroring.", "registry.", "privateRegistry namespaceOverride"),
    **_aliases("system.", "system.", "preInstallScripts=preInstall postInstallScripts=postInstall"),
}
_NOT_IMPLEMENTED = """dns storage gateway helmRepo extra kubesphere certs.caDuration
    global.hostWorkDir system.packageManager controlPlaneEndpoint.highAvailability
    kubernetes.imageRepo kubernetes.nodelocaldns kubernetes.audit kubernetes.kata kubernetes.addons
    kubernetes.nodeFeatureDiscovery kubernetes.nvidiaRuntime kubernetes.containerRuntimeEndpoint
    kubernetes.nodeCidrMaskSizeIPv6 kubernetes.apiServer.audit kubernetes.apiServer.bindAddress
    kubernetes.controllerManager.nodeCidrMaskSizeIPv6 kubernetes.controllerManager.podEvictionTimeout
    etcd.backupScript etcd.backup.scriptPath etcd.cluster.clusterToken network.multusCNI
    network.multus network.kubeovn network.hybridnet network.cilium network.calico.typha
    network.calico.controller network.calico.ipam network.calico.felix network.calico.bgp
    network.calico.defaultIPPOOL network.calico.ipv4NatOutgoing network.calico.ipv6NatOutgoing
    registry.type registry.local registry.namespaceRewrite registry.mirroring.namespaceRewrite
    registry.remoteMirrors registry.dockerDataDir registry.registryDataDir registry.bridgeIP"""
_KUBEKEY = {"controlPlaneEndpoint.domain": "lb.kubesphere.local", "network.plugin": "calico",
            "network.kubePodsCIDR": "10.233.64.0/18", "network.kubeServiceCIDR": "10.233.0.0/18"}
_GO_KUBEXM = "kubexms.io/v1alpha1"
# What a file in each dialect inherits from it. All its other defaults are ours.
DIALECTS: dict[str, dict[str, str]] = {
    API_VERSION: {},
    _GO_KUBEXM: {"controlPlaneEndpoint.domain": "local.kubexm.io", "network.plugin": "calico"},
    "kubekey.kubesphere.io/v1alpha1": _KUBEKEY,
    "kubekey.kubesphere.io/v1alpha2": _KUBEKEY,
}
_SPEC = Schema(Cluster, ALIASES, _NOT_IMPLEMENTED)


@dataclass
class _Envelope(Located):
    api_version: str = setting(one_of(*DIALECTS), API_VERSION)
    kind: str = setting(one_of("Cluster"), "Cluster")
    name: str = setting(matching(r"[A-Za-z0-9][\w.-]{0,62}", "a name of letters, digits, - _ and ."))
    spec: Cluster | None = setting(_SPEC)


def load_cluster(path: str | Path) -> Cluster:
    """Read and check a cluster file, or raise one InputError that lists all its mistakes."""
    reading = Reading(Path(path))
    schema = Schema(_Envelope, {"metadata.name": "name"},
                    "status metadata.labels metadata.annotations metadata.creationTimestamp")
    envelope = _cluster_document(reading).read(schema)
    for key, written in (("name", "metadata.name"), ("spec", "spec")):
        if envelope and not envelope.has(key):
            Entry(envelope.at().value, written, reading).error("is required")
    if not envelope or not envelope.spec:
        reading.errors += reading.warnings  # a misspelt key is the likely cause
        reading.raise_errors()
    assert envelope and envelope.spec
    cluster = envelope.spec
    cluster.name, cluster.path = envelope.name, reading.path
    _apply_dialect(cluster, envelope.api_version)
    _assemble_hosts(cluster, envelope.api_version)
    for check in (_check_hosts, _check_roles, _check_endpoint, _check_ranges, _check_extras):
        check(cluster)
    if reading.errors:
        reading.errors += [each for each in reading.warnings if "did you mean" in each[1]]
    reading.raise_errors()
    cluster.warnings = [text for _, text in sorted(set(reading.warnings))]
    return cluster


def _cluster_document(reading: Reading) -> Entry:
    data = read_limited(reading.path)
    try:
        documents = read_documents(decode_text(data), reading.path.suffix.lower() == ".json")
    except DocumentError as error:
        raise InputError(f"{reading.path}: {error}") from None
    entries = [Entry(each, "", reading) for each in documents if each.data is not None]
    clusters = [each for each in entries if len(entries) == 1 or (
        isinstance(each.value.data, dict)
        and each.value.data.get("kind", Value(None, 0)).data == "Cluster")]
    if len(clusters) != 1:
        raise InputError(f"{reading.path} must hold one document of kind Cluster, and holds "
                         f"{len(clusters)}; `kubexm init` writes one to start from")
    for other in entries:
        if other is not clusters[0]:
            other.warn("this document is not the Cluster, and is ignored")
    return clusters[0]


def _apply_dialect(cluster: Cluster, dialect: str) -> None:
    for key, text in DIALECTS[dialect].items():
        if not cluster.has(key):
            (parent, attribute), reader = _SPEC.leaves[key.lower()]
            value = reader(Entry(Value(text, 0, text), key, cluster.at().reading))
            setattr(getattr(cluster, parent), attribute, value)
    if dialect == API_VERSION:
        return
    ours = {"kubernetes.containerManager": "the runtime is containerd",
            "kubernetes.proxyMode": "kube-proxy uses iptables",
            "kubernetes.version": "the Kubernetes version is the bundle's"}
    left_out = [text for key, text in ours.items() if not cluster.has(key)]
    cluster.at().warn("; ".join(["what this file leaves out gets kubexm's defaults", *left_out]))
    endpoint = cluster.control_plane_endpoint
    if dialect == _GO_KUBEXM and endpoint.address and not (endpoint.internal_loadbalancer
                                                           or endpoint.external_loadbalancer):
        cluster.at("controlPlaneEndpoint.address").warn(
            "ignored, as in Go kubexm; for an existing balancer add externalLoadBalancer: external")
        endpoint.address = ""


def _login(spec: Access, address: str, shared: Access) -> Login:
    keyed = spec if spec.private_key or spec.private_key_path else shared
    return Login(address, spec.user or shared.user, spec.port or shared.port,
                 spec.password or shared.password, keyed.private_key_path, keyed.private_key,
                 spec.passphrase or keyed.passphrase, timeout=spec.timeout or shared.timeout or 10)


def _host(spec: HostSpec, roles: Iterable[str], shared: Global) -> Host:
    login = _login(spec, spec.address or spec.internal_address, shared)
    jump = spec.jump_host or shared.jump_host
    login = replace(login, sudo_password=spec.sudo_password or shared.sudo_password,
                    jump=_login(jump, jump.address, Access()) if jump else None)
    usable = is_ipv4(spec.address) and not spec.address.startswith(("127.", "0."))
    return Host(spec.name, login, frozenset(roles),
                spec.internal_address or (spec.address if usable else ""), spec.type == "local")


def _assemble_hosts(cluster: Cluster, dialect: str) -> None:
    for spec in cluster.host_specs:
        if not spec.has("name"):
            spec.at("name").error("is required")
        elif spec.name == CONTROL_NODE:
            spec.at("name").error("stands for the machine that runs kubexm; choose another")
        elif spec.name and (first := cluster.specs.setdefault(spec.name, spec)) is not spec:
            spec.at("name").error(f"{spec.name} is also the name of {first.at().path}")
    roles = _roles_by_host(cluster)
    if cluster.etcd.type != "kubexm" or not any(ETCD in each for each in roles.values()):
        _put_etcd_on_control_planes(cluster, roles)
    for name, spec in cluster.specs.items():
        if roles[name] & {PLANE, WORKER, ETCD}:
            cluster.hosts.append(_host(spec, roles[name], cluster.global_))
        elif dialect != API_VERSION:
            spec.at().warn(f"{name} is no control plane, worker or etcd host, and is ignored")
        elif spec.roles or not spec.has("roles") or not spec.at("roles").value.data:
            spec.at("roles").error(f"{name} has no role; give it {PLANE}, {WORKER} or {ETCD}")


def _roles_by_host(cluster: Cluster) -> dict[str, set[str]]:
    roles = {name: set(spec.roles) for name, spec in cluster.specs.items()}
    for group, members in cluster.role_groups.items():
        undefined: dict[Entry, list[str]] = defaultdict(list)
        for name, place in members:
            unpadded = re.sub(r"(?<!\d)0+(?=\d+\D*$)", "", name)  # as KubeKey reads a range
            if name not in roles and "[" in (place.value.text or "") and unpadded in roles:
                name = unpadded
            if name in roles:
                roles[name].add(PLANE if group == "master" else group)
            else:
                undefined[place].append(name)
        for place, names in undefined.items():
            place.error(f"spec.hosts has no {name_some(names)}")
        near = suggest(group, (PLANE, WORKER, ETCD, "master"))
        if members and group not in (PLANE, WORKER, ETCD, "master"):
            members[0][1].warn(f"nothing is installed for the group {group}; only hooks can name "
                               f"it{near}")
    return roles


def _put_etcd_on_control_planes(cluster: Cluster, roles: dict[str, set[str]]) -> None:
    for name, each in roles.items():
        if ETCD in each and PLANE not in each:
            cluster.specs[name].at().warn(f"the etcd role of {name} is ignored, since etcd.type "
                                          f"is {cluster.etcd.type}")
        each.discard(ETCD)
        if PLANE in each and cluster.etcd.type != "external":
            each.add(ETCD)


def _check_hosts(cluster: Cluster) -> None:
    seen: dict[Hashable, str] = {}
    for host in cluster.hosts:
        spec, login = cluster.specs[host.name], host.login
        if not host.local and not spec.has("address") and not spec.has("internalAddress"):
            spec.at("address").error("is required")
        elif not host.local and spec.address and not host.address and not spec.has("internalAddress"):
            spec.at("address").error(f"other hosts cannot use {spec.address}; correct it, or add "
                                     "internalAddress with the host's IPv4 address")
        route = (login.address, login.port or 22, login.jump and login.jump.address)
        for key, shown in ((host.address, host.address),
                           ("local" if host.local else login.address and route, "this login")):
            if key and seen.setdefault(key, host.name) != host.name:
                spec.at("address").error(f"{shown} also belongs to {seen[key]}")
                break
        for taint in spec.taints:
            if not taint.has("key"):
                taint.at("key").error("is required")
    accesses: list[HostAccess] = [cluster.global_, *cluster.host_specs]
    for access in accesses:
        if access.jump_host and not access.jump_host.has("address"):
            access.jump_host.at("address").error("is required")


def _check_roles(cluster: Cluster) -> None:
    if not cluster.having(PLANE) and not any(
            PLANE in spec.roles for spec in cluster.host_specs):
        cluster.at("hostSpecs" if cluster.has("hostSpecs") else "hosts").error(
            f"no host has the role {PLANE}; give it to one, or to three")
    members = len(cluster.having(ETCD))
    if members and members % 2 == 0:
        cluster.at("etcd").warn(f"{members} etcd members survive no more failures than "
                                f"{members - 1}; use an odd number")
    etcd = cluster.etcd
    if etcd.type == "external" and not cluster.has("etcd.external.endpoints"):
        cluster.at("etcd.external.endpoints").error("is required when etcd.type is external")
    files = [etcd.external.ca_file, etcd.external.cert_file, etcd.external.key_file]
    if etcd.type == "external" and any(files) and not all(files):
        cluster.at("etcd.external").error("give all of caFile, certFile and keyFile, or none")
    if etcd.type != "external" and etcd.external.endpoints:
        cluster.at("etcd.external.endpoints").warn("ignored, since etcd.type is not external")
    if etcd.type == "kubeadm" and (etcd.port, etcd.peer_port) != (2379, 2380):
        cluster.at("etcd.port").error("kubeadm's etcd has fixed ports; remove port and peerPort")


def _check_endpoint(cluster: Cluster) -> None:
    endpoint, address = cluster.control_plane_endpoint, cluster.at("controlPlaneEndpoint.address")
    if is_ipv4(endpoint.domain):
        cluster.at("controlPlaneEndpoint.domain").error("must be a name; put an IP under address")
    if endpoint.internal_loadbalancer and endpoint.external_loadbalancer:
        cluster.at("controlPlaneEndpoint.externalLoadbalancer").error(
            "cannot go with internalLoadbalancer; keep one")
    owners = [host.name for host in cluster.having(PLANE) if host.address == endpoint.address]
    if endpoint.address and owners and endpoint.balancer == "kube-vip":
        address.error(f"belongs to {owners[0]}; kube-vip needs a free address")
    elif endpoint.address and owners and endpoint.port == 6443:
        address.warn(f"is {owners[0]} itself, not a balancer; nodes reach any control plane instead")
        endpoint.address = endpoint.external_loadbalancer = ""
    elif endpoint.balancer == "haproxy" and (endpoint.address or endpoint.external_dns):
        address.error("names an existing balancer, but internalLoadbalancer is haproxy; keep one")
    elif endpoint.balancer == "kube-vip" and not endpoint.address:
        address.error("is required for kube-vip: a free address on the control planes' subnet")
    elif endpoint.balancer == "external" and not (endpoint.address or endpoint.external_dns):
        address.error("is required for an existing balancer")


def _check_ranges(cluster: Cluster) -> None:
    pods, services = cluster.network.kube_pods_cidr, cluster.network.kube_service_cidr
    at_pods, at_services = cluster.at("network.kubePodsCIDR"), cluster.at("network.kubeServiceCIDR")
    if pods.overlaps(services):
        at_pods.error(f"{pods} overlaps the Service range {services}; choose separate ranges")
    for network, place in ((pods, at_pods), (services, at_services)):
        inside = [host.name for host in cluster.hosts
                  if host.address and ipaddress.IPv4Address(host.address) in network]
        if inside:
            place.error(f"{network} holds the address of {name_some(inside)}; choose another range")
    mask, nodes = cluster.kubernetes.node_cidr_mask_size, len(cluster.having(PLANE, WORKER))
    needed = mask - max(nodes - 1, 0).bit_length()
    if pods.prefixlen > needed:
        at_pods.error(f"{pods} is too small for {plural(nodes, 'node')} with a /{mask} each; "
                      f"name a /{needed} or wider")
    elif mask - pods.prefixlen > 16:
        at_pods.error(f"{pods} is too wide for Kubernetes to split; name a /{mask - 16} or narrower")
    if not 12 <= services.prefixlen <= 28:
        at_services.error("must be from a /12 to a /28")
    if cluster.kubernetes.max_pods > 2 ** (32 - mask) - 3 and cluster.network.plugin != "calico":
        cluster.at("kubernetes.maxPods").warn(f"a /{mask} has fewer addresses than that")


def _check_extras(cluster: Cluster) -> None:
    calico, system = cluster.network.calico, cluster.system
    calico.ipip_mode = calico.ipip_mode or ("Always" if calico.vxlan_mode == "Never" else "Never")
    if "Never" not in (calico.ipip_mode, calico.vxlan_mode):
        cluster.at("network.calico.vxlanMode").error("set either this or ipipMode to Never")
    if cluster.kubernetes.kubelet_configuration.get("cgroupDriver", "systemd") != "systemd":
        cluster.at("kubernetes.kubeletConfiguration").error("cgroupDriver must be systemd")
    if "root-dir" in cluster.kubernetes.kubelet_args:
        cluster.at("kubernetes.kubeletArgs").error(
            "root-dir is not supported; mount the disk at /var/lib/kubelet instead")
    for key in ("modules", "sysctlParams", "ntpServers", "timezone", "debs", "rpms"):
        if system.skip_configure_os and cluster.has(f"system.{key}"):
            cluster.at(f"system.{key}").warn("ignored, since skipConfigureOS is true")
    known = {PLANE, WORKER, ETCD, *cluster.role_groups}
    for hook in (*system.pre_install, *system.post_cluster_install, *system.post_install):
        if not hook.bash:
            hook.at("bash").error("is required: the script to run")
        for role in sorted(set(hook.roles) - known):
            hook.at("role").error(f"there is no group {role}{suggest(role, known)}")
    for name, addons in group_by(cluster.addons, lambda addon: addon.name).items():
        if not addons[-1].has("name") or (name and len(addons) > 1):
            addons[-1].at("name").error("each addon needs a name of its own")
        if len(addons[-1].charts) > 1 or not (addons[-1].charts or addons[-1].manifests):
            addons[-1].at("sources").error("give one chart, or yaml.path, or both")


# ==================================================================================================
# Bundle: programs and images, read in place from a folder or a tar
# ==================================================================================================

BUNDLE_FORMAT = 1
BUNDLE_INDEX = "bundle.json"
ARCHITECTURES = {"amd64": 62, "arm64": 183}  # with their machine numbers in an ELF header
CONTAINERD_PROGRAMS = ("containerd", "containerd-shim-runc-v2", "ctr", "runc")
BRIDGE_PLUGINS = ("bridge", "host-local", "loopback", "portmap")
PLANE_IMAGES = ("kube-apiserver", "kube-controller-manager", "kube-scheduler")
IMAGE_NAME = "io.containerd.image.name"
_IMAGE_REFERENCE = re.compile(r"[a-z0-9][\w.:/@-]*", re.ASCII)
_DESKTOP_LITTER = re.compile(r"(^|/)(\._[^/]*|\.DS_Store|Thumbs\.db)$")


def split_image(name: str) -> tuple[str, str]:
    """An image's repository, and its tag or digest."""
    found = re.fullmatch(r"(.*?)(?::([^:/@]+))?(?:@(.+))?", name)
    assert found
    return found[1], found[3] or found[2] or "latest"


def short_name(image: str) -> str:
    return split_image(image)[0].rpartition("/")[2]


def full_image_name(name: str) -> str:
    """As a kubelet reads it: nginx is docker.io/library/nginx:latest."""
    repository, tag = split_image(name)
    first, slash, _ = repository.partition("/")
    if not slash or not (re.search("[.:]", first) or first == "localhost"):
        repository = f"docker.io/{repository}"
    repository = re.sub(r"^docker\.io/(?=[^/]+$)", "docker.io/library/", repository)
    return f"{repository}{'@' if ':' in tag else ':'}{tag}"


def private_image_name(registry: Registry, image: str) -> str:
    """Where `bundle push` puts an image, and where nodes then look for it."""
    if not registry.private_registry or image.startswith(registry.private_registry + "/"):
        return image
    path = full_image_name(image).partition("/")[2]
    if registry.namespace_override:
        path = f"{registry.namespace_override}/{path.rpartition('/')[2]}"
    return f"{registry.private_registry}/{path}"


def upstream_images(cluster: Cluster, version: str) -> dict[str, str]:
    """The images that kubexm itself runs, by short name, as a bundle is built with them."""
    tag = partial(cluster.version_of, kubernetes=version)
    return {**{name: f"registry.k8s.io/{name}:{version}" for name in (*PLANE_IMAGES, "kube-proxy")},
            "pause": f"registry.k8s.io/pause:{tag('pause')}",
            "coredns": f"registry.k8s.io/coredns/coredns:{tag('coredns')}",
            "etcd": f"registry.k8s.io/etcd:{tag('etcd-image')}",
            "haproxy": f"docker.io/library/haproxy:{tag('haproxy')}",
            "kube-vip": f"ghcr.io/kube-vip/kube-vip:v{tag('kube-vip').lstrip('v')}"}


def tar_members(archive: Source, label: str) -> dict[str, Source]:
    """Where each file lies inside an uncompressed tar. Nothing is ever unpacked."""
    members: dict[str, Source] = {}
    try:
        with open(archive.path, "rb") as file:
            file.seek(archive.offset)
            with tarfile.open(fileobj=file, mode="r:") as tar:
                for member in tar:
                    _note_member(members, member, archive, label)
    except tarfile.TarError as error:
        if members:
            raise InputError(f"{label} is cut short or damaged at {list(members)[-1]} ({error}); "
                             "copy it again") from None
        raise InputError(f"{label} is not an uncompressed tar; if it is compressed, unpack that "
                         "layer first") from None
    return members


def _note_member(members: dict[str, Source], member: tarfile.TarInfo, archive: Source,
                 label: str) -> None:
    name = posixpath.normpath(member.name)
    if name.startswith(("/", "../")) or _CONTROL_CHARACTERS.search(name):
        raise InputError(f"{label}: the path {member.name!r} leaves its folder; pack it again")
    if member.islnk() and posixpath.normpath(member.linkname) in members:
        members[name] = members[posixpath.normpath(member.linkname)]
    elif member.isreg() and not member.issparse():
        members[name] = Source(archive.path, member.offset_data, member.size)
        if member.offset_data + member.size > archive.offset + archive.size:
            raise tarfile.ReadError("the data ends early")
    elif not member.isdir():
        raise InputError(f"{label}: {name} is a link or a special file; pack it with `bundle pack`")


def folder_members(folder: Path) -> dict[str, Source]:
    members = {}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_symlink() and (path.is_dir() or folder.resolve() not in path.resolve().parents):
            raise InputError(f"{folder}: {name} is a link to a folder or out of this one; "
                             "put a copy in its place")
        if _CONTROL_CHARACTERS.search(name):
            raise InputError(f"{folder}: rename {name!r}")
        if path.is_file():
            members[name] = Source(path.absolute(), 0, path.stat().st_size)
    return members


@dataclass(frozen=True)
class Image:
    name: str
    descriptor: Mapping[str, Any]  # its entry in the archive's index.json
    archive: str  # a file of the bundle


class Bundle:
    """Opening reads only headers. `verify` reads every byte, and gives each file its digest."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.files = self._list()
            self.index = self._read_index()
            self.images = {arch: self._read_images(arch) for arch in ARCHITECTURES
                           if self.folder(arch)}
        except OSError as error:
            raise InputError(f"cannot read the bundle {error.filename}: {error.strerror}") from None
        if not self.images:
            raise InputError(f"{path} is not a bundle: it has no amd64 or arm64 folder")
        versions = unique(split_image(image.name)[1] for images in self.images.values()
                          for image in images if short_name(image.name) == "kube-apiserver")
        if len(versions) > 1:
            raise InputError(f"{path} mixes Kubernetes {' and '.join(versions)}; keep one")
        self.version: str = versions[0] if versions else self.index.get("versions", {}).get(
            "kubernetes", "")

    def _list(self) -> dict[str, Source]:
        found = (folder_members(self.path) if self.path.is_dir() else
                 tar_members(Source(self.path.absolute(), 0, self.path.stat().st_size),
                             str(self.path)))
        found = {name: each for name, each in found.items() if not _DESKTOP_LITTER.search(name)}
        tops = {name.partition("/")[0] for name in found}
        if len(tops) == 1 and not tops & {*ARCHITECTURES, BUNDLE_INDEX}:  # tar -cf FILE FOLDER
            return {name.partition("/")[2]: each for name, each in found.items()}
        return found

    def _read_index(self) -> dict[str, Any]:
        if BUNDLE_INDEX not in self.files:
            return {}
        with self._damaged(BUNDLE_INDEX):
            index: dict[str, Any] = json.loads(self.text(BUNDLE_INDEX))
            del self.files[BUNDLE_INDEX]
            if index["format"] > BUNDLE_FORMAT:
                raise InputError(f"{self.path} has format {index['format']}; use a newer kubexm")
            sizes = {name: int(each["size"]) for name, each in index["files"].items()}
            if not all(each["sha256"] for each in index["files"].values()):
                raise ValueError
        for name in sorted(sizes.keys() | self.files.keys()):
            if name not in self.files or self.files[name].size != sizes.get(name):
                fault = ("is missing" if name not in self.files else "has the wrong size"
                         if name in sizes else f"is not listed in {BUNDLE_INDEX}")
                raise InputError(f"{self.path}: {name} {fault}; copy or pack the bundle again")
        return index

    @contextlib.contextmanager
    def _damaged(self, name: str) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
            raise InputError(f"{self.path}: {name} is damaged, or not of the expected format; "
                             "copy or pack the bundle again") from None

    def _read_images(self, arch: str) -> list[Image]:
        images = []
        for archive in self.folder(f"{arch}/images"):
            with self._damaged(f"{archive} (an OCI image archive)"):
                listing = self.blobs(archive)["index.json"]
                found = []
                for entry in json.loads(listing.part(0, min(listing.size, CHUNK)).read())["manifests"]:
                    notes = entry.get("annotations", {})
                    name = notes.get(IMAGE_NAME) or notes.get("org.opencontainers.image.ref.name", "")
                    if _IMAGE_REFERENCE.fullmatch(name) and "/" in name and entry["digest"]:
                        found.append(Image(name, entry, archive))
            if not found:
                raise InputError(f"{self.path}: {archive} names no image in full; save it again "
                                 "under a name such as docker.io/library/nginx:1.27")
            images += found
        return images

    def blobs(self, archive: str) -> dict[str, Source]:
        return tar_members(self.files[archive], f"{self.path}: {archive}")

    def folder(self, name: str) -> dict[str, Source]:
        return {path: each for path, each in self.files.items() if path.startswith(name + "/")}

    def text(self, name: str) -> str:
        if self.files[name].size > MAX_DOCUMENT_SIZE:
            raise InputError(f"{self.path}: {name} is over {size_text(MAX_DOCUMENT_SIZE)}")
        return decode_text(self.files[name].read())

    def image_names(self) -> dict[str, str]:
        """By short name. Where several share one, an upstream name wins over the user's own."""
        names = sorted((image.name for images in self.images.values() for image in images),
                       key=lambda name: (name.startswith("registry.k8s.io/"), version_tuple(
                           split_image(name)[1])))
        return {short_name(name): name for name in names}

    def verify(self, memo: Path | None = None) -> None:
        """`memo` is a file that spares hashing what has not been touched since the last time."""
        known: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            known = dict(json.loads(memo.read_text())) if memo else {}
        keys = {name: self._fingerprint(source) for name, source in self.files.items()}

        def digest(name: str) -> Source:
            source = self.files[name]
            return replace(source, sha256=known[keys[name]]) if keys[name] in known else source.hashed()

        with ThreadPoolExecutor(4) as threads:
            self.files = dict(zip(self.files, threads.map(digest, self.files)))
        for name, source in self.files.items():
            if self.index and self.index["files"][name]["sha256"] != source.sha256:
                raise InputError(f"{self.path}: {name} is corrupt (wrong SHA-256); copy it again")
            self._check_architecture(name, source)
        if memo and not known.keys() >= set(keys.values()):
            save_text(memo, to_json({keys[name]: each.sha256 for name, each in self.files.items()}))

    @staticmethod
    def _fingerprint(source: Source) -> str:
        info = source.path.stat()
        return f"{info.st_dev}:{info.st_ino}:{info.st_ctime_ns}:{source.offset}:{source.size}"

    def _check_architecture(self, name: str, source: Source) -> None:
        arch = name.partition("/")[0]
        header = source.part(0, min(source.size, 20)).read()
        if arch in ARCHITECTURES and header.startswith(b"\x7fELF") and (
                int.from_bytes(header[18:], "little") != ARCHITECTURES[arch]):
            raise InputError(f"{self.path}: {name} is not a program for {arch}; replace it")

    def pack(self, output: Path, versions: Mapping[str, str] | None = None) -> None:
        """Write a tar, with the same bytes for the same files."""
        self.verify()
        index = to_bytes(to_json({
            "format": BUNDLE_FORMAT,
            "versions": {**self.index.get("versions", {}), **(versions or {}),
                         "kubernetes": self.version},
            "images": {arch: [image.name for image in each] for arch, each in self.images.items()},
            "files": {name: {"size": each.size, "sha256": each.sha256}
                      for name, each in sorted(self.files.items())}}))
        with replacing(output, 0o644) as out:
            write_tar(out, [(BUNDLE_INDEX, index), *sorted(self.files.items())])


def write_tar(out: IO[bytes], members: Iterable[tuple[str, bytes | Source]]) -> None:
    """Stream a tar whose bytes depend only on the members' names and contents."""
    for name, content in members:
        header = tarfile.TarInfo(name)
        header.size = content.size if isinstance(content, Source) else len(content)
        header.mode = 0o755 if re.match(r"\w+/(bin|cni)/", name) else 0o644
        out.write(header.tobuf(tarfile.PAX_FORMAT, "utf-8"))
        for chunk in content.chunks() if isinstance(content, Source) else [content]:
            out.write(chunk)
        out.write(bytes(-header.size % tarfile.BLOCKSIZE))
    out.write(bytes(2 * tarfile.BLOCKSIZE))
