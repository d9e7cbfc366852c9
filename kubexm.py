"""kubexm: a Kubernetes installer for closed networks.

It senses the hosts over SSH, plans a graph of steps, and runs the graph with every host moving at
its own pace. The file reads from top to bottom, and a section names only sections above it.

Knowing nothing of Kubernetes:
    Basics, Documents, Connectors, Runner, Plan, Runtime, Engine, Steps
What the operator brings:
    Settings, Cluster file, Bundle, Manifests, Downloads, Registries, Addon files, Bundle building
What is done to hosts:
    Site; the Recipes for the host, the container runtime, kubeadm, etcd, the control plane, the
    endpoint, the network, a finished cluster, removal, certificates, backups and upgrading;
    Preflight; Status; Pipelines
What prints or exits:
    Reports, CLI
"""

from __future__ import annotations

import argparse
import base64
import codecs
import contextlib
import difflib
import errno
import fcntl
import fnmatch
import getpass
import hashlib
import heapq
import html
import http.client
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
import urllib.error
import urllib.request
import zipfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace
from datetime import datetime, timezone
from enum import Enum
from functools import cached_property, partial, reduce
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
    Tuple,
    TypeVar,
    Union,
    cast,
)
from urllib.parse import urlencode, urljoin, urlsplit

__version__ = "0.1.0"
__all__ = [
    "Call",
    "Command",
    "Engine",
    "Event",
    "ExecutionFragment",
    "ExecutionGraph",
    "ExecutionNode",
    "Facts",
    "Fetch",
    "File",
    "FragmentBuilder",
    "GraphResult",
    "Handle",
    "Host",
    "HostResult",
    "InitializationError",
    "InputError",
    "KubexmError",
    "Login",
    "Module",
    "NodeResult",
    "NotYet",
    "Packages",
    "Pipeline",
    "Recorder",
    "ResourceConstraints",
    "RetryPolicy",
    "Rolling",
    "Runner",
    "Runtime",
    "RuntimeBuilder",
    "Secret",
    "Service",
    "Source",
    "Status",
    "Step",
    "StepContext",
    "Task",
    "TaskContext",
    "Upload",
    "WaitFor",
    "load_cluster",
    "main",
    "parse_yaml",
    "task",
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


class Locked(Refused):
    """Another run is changing the host."""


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
            _SECRET_VALUES.update(
                (self._value, json.dumps(self._value)[1:-1], self._value.replace("'", "'\"'\"'"))
            )  # as a script quotes it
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

    def emit(
        self, kind: str, text: str = "", node: str = "", host: str = "", detail: Any = None
    ) -> None:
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
    lines = redact(text).splitlines()  # first, since a secret cut in two is not recognised
    return "\n".join([line[:400] for line in lines if line.strip()][-count:])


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
# It does not spell the signal out, because sudo quotes a command that it refuses.
_HELLO = """/bin/sh -c 'printf "[kubexm:%s]" hello; exec /bin/sh'"""
_ENVIRONMENT = """\
export LC_ALL=C LANG=C LANGUAGE=C PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
unset http_proxy https_proxy all_proxy HTTP_PROXY HTTPS_PROXY ALL_PROXY KUBECONFIG; umask 022; cd /
if command -v timeout >/dev/null; then limit() { exec timeout -k 5 "$@"; }
else limit() { shift; exec "$@"; }; fi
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
while (limit {lease} sh -c 'read beat') 9>&-; do touch {path}; done; exit; }}
"""
_DENIED = r"Permission denied \(|Too many authentication failures"
_SSH_FAILURES: tuple[tuple[str, type[KubexmError], str], ...] = (
    (
        "IDENTIFICATION HAS CHANGED|host key .* has changed",
        Refused,
        "its host key has changed. If the host was reinstalled, forget the old key with "
        "`ssh-keygen -R ADDRESS -f {known_hosts}`; if not, somebody may be intercepting it",
    ),
    (
        "Host key verification failed",
        Refused,
        "its host key is not in {known_hosts}. Add it, or set global.hostKeyChecking to accept-new",
    ),
    ("UNPROTECTED PRIVATE KEY", Refused, "others can read the private key; chmod 600 it"),
    (
        _DENIED,
        Refused,
        "the login was refused. Check user, privateKeyPath, passphrase and password",
    ),
    (
        "password has expired|Password change required",
        Refused,
        "the account's password has expired; log in by hand and change it",
    ),
    (
        "Bad configuration option|Bad owner or permissions|bad configuration",
        Refused,
        "ssh rejects its configuration ({said})",
    ),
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
            self.process = subprocess.Popen(
                argv,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=theirs.fileno(),
                env=env,
                start_new_session=True,
            )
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

    def expect(
        self,
        pattern: re.Pattern[bytes],
        timeout: float,
        sink: Callable[[bytes], object] | None = None,
    ) -> tuple[str, str]:
        """Read up to `pattern`. Return its group, and the text before it unless `sink` took it."""
        deadline, start = time.monotonic() + timeout, 0
        while not (found := pattern.search(self._buffer, start)):
            if sink:
                sink(bytes(self._buffer[:-64]))
                del self._buffer[:-64]
            start = max(0, len(self._buffer) - 64)
            self._buffer += self._receive(deadline)
        word, before = found.group(1).decode(), bytes(self._buffer[: found.start()])
        del self._buffer[: found.end()]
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

    def run(
        self,
        script: str,
        timeout: float,
        feed: Iterable[bytes] | None = None,
        sink: Callable[[bytes], object] | None = None,
        brief: bool = False,
    ) -> Reply:
        """Run `script` in a frame. It travels on stdin, so no process list shows it.

        A shell that was fed exits afterwards, so that unread data is never taken for commands.
        A `brief` script waits for nothing, and is spared the two programs that could time it out.
        """
        mark = secrets.token_hex(12)
        body = quote(f"{{ :\n{script}\n}} {'</dev/null' if feed is None else '<&4'} 4<&-")
        start = (
            f"set -e; eval {body}"
            if brief
            else f"printf %s {body} | limit {timeout:.2f} /bin/sh -e"
        )
        frame = (
            f"{{ E=$({{ {start}; }} 2>&1 >&3 3>&-);"
            f""" S=$?; }} 3>&1 4<&0; printf '{mark}%s;%s{mark}0;' $S "$E" """
        )
        end = re.compile(mark.encode() + rb"(\d+);")
        self.send(f"{{ printf '{mark}0;'; {frame}; {'' if feed is None else 'exit; '}}}\n")
        self.expect(end, 60)  # what came before is not the script's, and the shell has read all
        if feed is not None:
            self._feed(feed)
        status, stdout = self.expect(end, timeout + 15, sink)
        return Reply(int(status), stdout, self.expect(end, 30)[1])

    def _feed(self, chunks: Iterable[bytes]) -> None:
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

    def run(
        self,
        script: str,
        timeout: float,
        feed: Iterable[bytes] | None = None,
        sink: Callable[[bytes], object] | None = None,
        brief: bool = False,
    ) -> Reply:
        if "\0" in script:
            raise KubexmError("a command cannot hold a NUL character")
        with self._sessions:
            shell = self._take()
            self.round_trips += 1
            keep = False
            try:
                reply = shell.run(script, timeout, feed, sink, brief)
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
        shell.send(
            """export LC_ALL=C LANGUAGE=C; if [ "$(id -u)" = 0 ]; """
            f"then echo '[kubexm:hello]'; else exec sudo {ask} {_HELLO}; fi\n"
        )
        try:
            self._converse(shell, login, {"sudo": password})
        except Unreachable:
            said = last_lines(shell.unread(), 2).replace("\n", " ")
            if not re.search("sudo|not allowed", said):
                raise
            if "tty" in said:
                fix = "Remove `Defaults requiretty` from its sudoers"
            elif "password is required" in said:
                fix = "Set sudoPassword, or allow NOPASSWD"
            else:
                fix = "Give this user sudo for all commands, or log in as root"
            raise Refused(f"sudo was refused ({said}). {fix}") from None

    def _converse(self, shell: Shell, login: Login, answers: Mapping[str, Secret | None]) -> None:
        """Answer prompts until the shell says hello. The same prompt twice means a wrong answer."""
        answered: set[str] = set()
        with contextlib.ExitStack() as trials:
            while (prompt := self._next_prompt(shell, login, answered)) != "hello":
                answer = answers.get(prompt)
                if prompt in answered and answer:
                    self._discard(shell)
                    what = {"sudo": "sudo password"}.get(prompt, prompt)
                    raise WrongPassword(
                        f"the {what} of {login.user or 'root'} was not accepted; "
                        "correct it in the cluster file"
                    )
                answered.add(prompt)
                if answer and prompt != "passphrase":
                    trials.enter_context(self.pool.trial(prompt, login, answer))
                shell.send(
                    "yes\n" if prompt == "hostkey" else f"{answer.reveal() if answer else ''}\n"
                )

    @staticmethod
    def _next_prompt(shell: Shell, login: Login, answered: set[str]) -> str:
        try:
            return shell.expect(_SIGNAL, login.timeout + 60)[0]
        except Unreachable:
            if "password" in answered and login.password and re.search(_DENIED, shell.unread()):
                return "password"  # sshd hung up instead of asking again
            raise

    def _lock(self, shell: Shell) -> None:
        holder = f"{_local_user()}@{socket.gethostname()} (pid {os.getpid()}, since {time.ctime()})"
        shell.send(
            _LOCK.format(
                path=quote(self.pool.lock),
                holder=quote(holder),
                lease=LEASE_SECONDS,
                patience=LEASE_SECONDS + 5,
            )
        )
        verdict, said = shell.expect(_SIGNAL, LEASE_SECONDS + 60)
        if "flock" in said:
            raise Refused("it lacks flock; install util-linux")
        if verdict != "locked":
            raise Locked(f"it is locked by another run: {said.strip()}. Wait for that run to end")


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
                self._converse(
                    shell, login, {"password": login.password, "passphrase": login.passphrase}
                )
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
        return kind(
            message.format(said=said, known_hosts=self.pool.known_hosts or "~/.ssh/known_hosts")
        )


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
            shell = self._log_in(
                [
                    "-M",
                    "-S",
                    str(self._socket),
                    "-f",
                    "-N",
                    "-oControlPersist=30",
                    "-oPermitLocalCommand=yes",
                    "-oLocalCommand=echo '[kubexm:hello]'",
                ],
                [],
            )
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

    def __init__(
        self,
        hosts: Sequence[Host],
        known_hosts: Path | None = None,
        strict_host_keys: bool = False,
        lock: str = "",
    ) -> None:
        self.known_hosts, self.lock = known_hosts, lock
        self.closed = threading.Event()
        self._mutex = threading.Lock()
        self._handshakes = threading.Semaphore(HANDSHAKES_AT_ONCE)
        self._trials: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)
        self._verdicts: dict[Hashable, str] = {}
        self._jumps: dict[Login, JumpConnector] = {}
        self._numbers = itertools.count()
        remote = [host.login for host in hosts if not host.local]
        self._version = _ssh_version() if remote else ()
        # Before 7.6 there is no accept-new, so the askpass helper says yes to a new key.
        accept_new = "ask" if () < self._version < (7, 6) else "accept-new"
        self._host_keys = "yes" if strict_host_keys else accept_new
        self._directory = _private_directory()
        self._write_ssh_files(remote)
        self.environment = {
            "DISPLAY": "none",
            **os.environ,
            "LC_ALL": "C",
            "SSH_ASKPASS": str(self._directory / "askpass"),
            "SSH_ASKPASS_REQUIRE": "force",
        }
        self.connectors = {h.name: (Connector if h.local else SSHConnector)(h, self) for h in hosts}
        _allow_open_files(len(hosts) * (SESSIONS_PER_HOST + 2) + 256)
        if lock:
            threading.Thread(target=self._keep_leases, daemon=True).start()

    def _write_ssh_files(self, logins: Sequence[Login]) -> None:
        """The first value wins: ours that must hold, then the user's own, then our defaults."""
        lines = [
            "BatchMode yes",
            "ControlPersist no",
            "ControlPath none",
            "RequestTTY no",
            "ForwardAgent no",
            "ForwardX11 no",
            "ServerAliveInterval 5",
            "ServerAliveCountMax 4",
            "LogLevel INFO",
            "IgnoreUnknown RemoteCommand,UseKeychain",
            "RemoteCommand none",
        ]
        lines += [
            f'Include "{path}"'
            for path in (os.path.expanduser("~/.ssh/config"), "/etc/ssh/ssh_config")
            if os.path.exists(path)
        ]
        if self._version >= (8, 2):  # processors do AES themselves, which speeds up every upload
            lines.append("Ciphers ^aes128-gcm@openssh.com")
        lines += [f"Host {login.address}\n  User root" for login in logins if not login.user]
        save_text(self._directory / "config", "\n".join(lines) + "\n")
        save_text(self._directory / "askpass", _ASKPASS)
        (self._directory / "askpass").chmod(0o700)

    def options(self, login: Login) -> list[str]:
        has_key = login.private_key or login.private_key_path
        prompts = login.password or login.passphrase or self._host_keys == "ask"
        if not login.password:
            methods = "publickey" if prompts else ""
        elif has_key:
            methods = "publickey,password,keyboard-interactive"
        else:
            methods = "password,keyboard-interactive,publickey"
        values = {
            "User": login.user,
            "Port": login.port,
            "ConnectTimeout": math.ceil(login.timeout),
            "StrictHostKeyChecking": self._host_keys,
            "ClearAllForwardings": "yes",
            "UserKnownHostsFile": self.known_hosts and _ssh_path(self.known_hosts),
            "UpdateHostKeys": "no",
            "BatchMode": prompts and "no",
            "PreferredAuthentications": methods,
            "NumberOfPasswordPrompts": 2,
        }
        return [
            "-T",
            "-F",
            str(self._directory / "config"),
            *(f"-o{name}={value}" for name, value in values.items() if value),
        ]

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


def _ssh_version() -> tuple[int, ...]:
    try:
        ssh = Shell(["ssh", "-V"])
    except Refused:
        raise InputError("this machine has no ssh; install the OpenSSH client") from None
    ssh.wait(10)
    return version_tuple(ssh.unread())


def _private_directory() -> Path:
    """Short enough for a control socket, plain enough for ssh, and able to run the helper."""
    noexec = getattr(os, "ST_NOEXEC", 0)
    usable = [
        base
        for base in (
            tempfile.gettempdir(),
            "/tmp",
            os.getenv("XDG_RUNTIME_DIR", ""),
            "/var/tmp",
            "/dev/shm",
            os.path.expanduser("~"),
        )
        if re.fullmatch(r"[\w./-]{1,50}", base, re.ASCII) and os.access(base, os.W_OK)
    ]
    if not usable:
        raise InputError("no temporary folder is writable; set TMPDIR to a short path")
    base = min(usable, key=lambda base: os.statvfs(base).f_flag & noexec)
    return Path(tempfile.mkdtemp(prefix="kubexm-", dir=base))


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard)
            )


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
    "identity": "cat /etc/machine-id; "
    "systemd-detect-virt -qc || cat /sys/class/dmi/id/product_uuid",
}
# The ledger says what kubexm put on the host, a line each, written before the change is made.
# Whoever only jots a line must sync the ledger before making that change.
_LEDGER = """\
noted() { grep -qsxF -e "$1" "$STATE/ledger"; }
jot() {
  [ -d "$STATE" ] || { mkdir -p "$STATE"; chmod 700 "$STATE"; }
  printf '%s\\n' "$1" >>"$STATE/ledger"
}
note() { noted "$1" || { jot "$1"; sync "$STATE/ledger"; }; }
own_folder() { [ -d "${1:-/}" ] || { own_folder "${1%/*}"; note "folder $1"; mkdir -p "$1"; }; }
own_file() { jot_file "$1"; sync "$STATE/ledger"; }
jot_file() {
  [ ! -d "$1" ] || { echo "$1 is a folder; move it out of the way" >&2; return 1; }
  own_folder "${1%/*}"
  if grep -qsxF -e "file $1" -e "replaced $1" "$STATE/ledger"; then :
  elif [ -e "$1" ] || [ -L "$1" ]; then
    note "folder $STATE"; mkdir -p "$STATE/original${1%/*}"; cp -a "$1" "$STATE/original$1"
    note "replaced $1"
  else jot "file $1"; fi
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

    def link_with(self, address: str) -> str:
        """The interface that has this address, or nothing."""
        return next(
            (link for own, link in self.addresses.items() if own.startswith(address + "/")), ""
        )


def gather_facts(connector: Connector, probes: Mapping[str, str]) -> Facts:
    """One round trip. A probe that fails gives whatever it printed."""
    mark = secrets.token_hex(8)
    # The clock comes last, so that it is read just before the reply arrives.
    wanted = {
        **{f"+{name}": probe for name, probe in probes.items()},
        **dict(reversed(list(_FACT_PROBES.items()))),
    }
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
        os=system,
        os_version=version,
        kernel=kernel,
        arch={"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine),
        cpus=int(number("cpus")),
        memory_mb=int(number("memory")) // 1024,
        addresses={address + (prefix or "/32"): link for link, address, prefix in addresses},
        routes=said["routes"].splitlines(),
        package_manager=posixpath.basename(said["manager"]),
        cgroup_version=2 if said["cgroup2"] else 1,
        cgroup_controllers=frozenset(re.findall(r"\w+", said["cgroup2"] or said["cgroup1"])),
        capabilities=int((said["capabilities"] or "-1").split()[-1], 16),
        systemd=bool(said["systemd"]),
        machine_ids=said["identity"].split(),
        clock_offset=number("clock") - time.time(),
        probes={name[1:]: text for name, text in said.items() if name.startswith("+")},
    )


def printing(text: str) -> str:
    """A command that prints text. printf is built into sh, so no process list shows it."""
    return f"printf %s {quote(text)}"


def draft_path(path: str) -> str:
    """Where a file is written before it is moved into place. Folder watchers skip dot files."""
    if not path.startswith("/") or "\n" in path:  # the ledger has a line for each path
        raise KubexmError(f"{path!r} is not an absolute path on one line")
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

    def attempt(
        self,
        script: str,
        shown: str = "",
        feed: Iterable[bytes] | None = None,
        sink: Callable[[bytes], object] | None = None,
    ) -> Reply:
        """Run a script. With `shown`, the log gets that, and neither the script nor its stdout."""
        reply = self.connector.run(self._prepared(script), self.time_left(), feed, sink)
        self.emit("command", shown or script, detail=replace(reply, stdout="") if shown else reply)
        return reply

    def _prepared(self, script: str) -> str:
        uses_ledger = re.search(r"\b(noted?|jot_file|own_file|own_folder) ", script)
        return f"STATE={quote(self.state_dir)}\n{_LEDGER if uses_ledger else ''}{script}"

    def time_left(self) -> float:
        return min(max(self.deadline - time.monotonic(), 0.1), 86400)

    def run(
        self,
        script: str,
        shown: str = "",
        feed: Iterable[bytes] | None = None,
        sink: Callable[[bytes], object] | None = None,
    ) -> str:
        reply = self.attempt(script, shown, feed, sink)
        if reply.status:
            raise CommandError(shown or script, replace(reply, stdout="") if shown else reply)
        return reply.stdout

    def run_unless(self, guard: str, script: str, shown: str = "", brief: bool = False) -> bool:
        """In one round trip. True if the guard failed, so that the script was run."""
        mark = secrets.token_hex(8)
        # As the condition of an `if`, the guard would go on after a line had failed.
        reply = self.connector.run(
            self._prepared(
                f"set +e; (set -e; eval {quote(guard)}) >/dev/null 2>&1\n"
                f"[ $? != 0 ] || {{ printf {mark}; exit 0; }}; set -e\n{script}"
            ),
            self.time_left(),
            brief=brief,
        )
        held = reply.stdout == mark
        reply = replace(reply, stdout="") if held or shown else reply
        self.emit("command", shown or (guard if held else script), detail=reply)
        if reply.status:
            raise CommandError(shown or script, reply)
        return not held

    def succeeds(self, script: str) -> bool:
        return self.attempt(script).status == 0

    def read(self, path: str) -> str | None:
        """A text file's content, or None if there is no such file."""
        found = self.run(
            f"[ ! -e {quote(path)} ] || {{ printf +; cat {quote(path)}; }}", f"read {path}"
        )
        return found[1:] if found else None

    def holds(self, path: str, content: str, mode: int = 0o644) -> bool:
        return not self.attempt(self._comparing(path, content, mode), f"compare {path}").status

    def write(self, path: str, content: str, mode: int = 0o644) -> bool:
        """Replace a file whole or not at all, keeping what was there before kubexm.

        True if that changed it.
        """
        data, shown = to_bytes(content), f"ensure {path}"
        if len(data) < 32768 and "\0" not in content:
            return self.run_unless(
                self._comparing(path, content, mode),
                self._placing(path, mode, printing(content)),
                shown,
                brief=True,
            )
        if self.holds(path, content, mode):
            return False
        self.run(self._placing(path, mode, "cat", len(data)), shown, [data])
        return True

    def upload(self, source: Source, path: str, mode: int = 0o644, then: str = "") -> None:
        copied = False
        if source.whole_file:
            self.run(f"own_file {quote(path)}; umask 077; : >{quote(draft_path(path))}")
            copied = self.connector.copy(source, draft_path(path), self.time_left())
        if copied:
            self.emit("transfer", detail=source.size)
        script = self._placing(path, mode, "" if copied else "cat", source.size) + "\n" + then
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
    def _comparing(path: str, content: str, mode: int) -> str:
        target = quote(path)
        return (
            f'[ -f {target} ]; [ "$(stat -c %a {target})" = {mode:o} ]\n'
            f'[ "$(sha256sum <{target})" = "{digest_of(content)}  -" ]'
        )

    @staticmethod
    def _placing(path: str, mode: int, producer: str, size: int | None = None) -> str:
        """`size` is for content that comes as a stream, whose early end looks like its end."""
        target, draft = quote(path), quote(draft_path(path))
        return "\n".join(
            [
                f"jot_file {target}; umask 077; trap {quote(f'rm -f {draft}')} EXIT",
                f"{producer} >{draft}" if producer else "",
                ""
                if size is None
                else f"[ $(wc -c <{draft}) -eq {size} ] || {{ echo 'cut short' >&2; exit 1; }}",
                f'chmod {mode:o} {draft}; sync "$STATE/ledger" {draft}',
                f"mv -fT {draft} {target}; trap - EXIT",
            ]
        )

    def start_job(self, name: str, script: str, ticket: str) -> None:
        """Start a script that outlives the connection. One ticket starts it once."""
        wrapper = (
            f"timeout -k 5 {self.time_left():.1f} sh -e {name}.sh >{name}.log 2>&1 8>&- & "
            f"echo $! >{name}.pid; wait $!; echo $? >{name}.status"
        )
        program = quote(f"cd /; STATE={quote(self.state_dir)}\n{_LEDGER}{script}\n")
        self.run(
            f"""note "folder $STATE"; mkdir -p "$STATE/jobs"; cd "$STATE/jobs"
[ "$(cat {name}.ticket 2>/dev/null)" != {ticket} ] || exit 0
exec 8>{name}.lock; flock 8; rm -f {name}.status {name}.pid
printf %s {program} >{name}.sh; echo {ticket} >{name}.ticket
setsid sh -c {quote(wrapper)} >/dev/null 2>&1 &""",
            script,
        )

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
        self.attempt(f"""cd "$STATE/jobs"
until flock -n {name}.lock true || [ -s {name}.pid ]; do sleep 0.1; done
flock -n {name}.lock true || kill "$(cat {name}.pid)"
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
        return [
            host
            for host in self.all_hosts
            if host.name not in self.failures and (not roles or not host.roles.isdisjoint(roles))
        ]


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

    def __init__(
        self,
        name: str,
        *,
        needs: Sequence[Handle[Any]] = (),
        gives: Handle[Any] | None = None,
        via: Host | None = None,
        retry: RetryPolicy | None = None,
        timeout: float = 600,
        limits: ResourceConstraints | None = None,
        cost: float = 0.1,
        expands: bool = False,
        diagnose: str = "",
        hint: str = "",
    ) -> None:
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

    def ensure(self, c: StepContext[Any]) -> bool | None:
        """`precheck` and `run` in one round trip, for work that needs no rollback.

        True if it was already done, or None to have those two called instead.
        """
        return None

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
        return [at, *reversed(list(seen)[seen[at] :])]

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
            node.host_dependencies = [
                p for p in resolved[node.id] if p not in node.dependencies or p in node.tolerates
            ]
        return order

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "nodes": {
                node.id: {
                    "name": node.name,
                    "stepName": node.step.name,
                    "hosts": [host.name for host in node.hosts],
                    "dependencies": node.dependencies,
                    "hostDependencies": node.host_dependencies,
                    **({"expands": True} if node.step.expands else {}),
                }
                for node in self.nodes
            },
        }


def _nearest(
    node: ExecutionNode,
    wanted: frozenset[str],
    by_id: Mapping[str, ExecutionNode],
    names: Mapping[str, frozenset[str]],
) -> list[str]:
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

    def each_host(
        self,
        hosts: Iterable[Host],
        *steps: Step | None,
        after: Sequence[Task[Any] | str] = (),
        after_settled: Sequence[Task[Any] | str] = (),
        rolling: Rolling | None = None,
    ) -> list[str]:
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

    def __init__(
        self,
        name: str,
        declare: Callable[[TaskContext[Config], FragmentBuilder], None] | None = None,
        required: Callable[[TaskContext[Config]], object] | None = None,
    ) -> None:
        self.name, self._declare, self._required = name, declare, required

    def is_required(self, c: TaskContext[Config]) -> bool:
        return self._required is None or bool(self._required(c))

    def plan(self, c: TaskContext[Config]) -> ExecutionFragment:
        builder = FragmentBuilder(self.name)
        if self._declare:
            self._declare(c, builder)
        return builder.fragment


def task(
    required: Callable[[TaskContext[Any]], object] | None = None,
) -> Callable[[Callable[[TaskContext[Config], FragmentBuilder], None]], Task[Config]]:
    return lambda declare: Task(slug(declare.__name__), declare, required)


class Module(Generic[Config]):
    """Tasks in order. `needs` names the Modules that it follows on each host."""

    def __init__(self, name: str, *tasks: Task[Config], needs: Sequence[str] = ()) -> None:
        self.name, self.tasks, self.needs = name, tasks, needs

    def plan(
        self,
        c: TaskContext[Config],
        exits: Sequence[str],
        planned: dict[Task[Any], ExecutionFragment],
    ) -> list[str]:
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
            return (
                None
                if moment is None
                else datetime.fromtimestamp(moment, timezone.utc)
                .isoformat(timespec="milliseconds")
                .replace("+00:00", "Z")
            )

        return {
            "status": self.status.value,
            "startTime": stamp(self.start_time),
            "endTime": stamp(self.end_time),
        }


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
        return {
            "hostName": self.host_name,
            **super().to_json(),
            "message": self.message,
            "stdout": self.stdout,
            "stderr": self.stderr,
            "skipped": self.skipped,
        }


@dataclass
class NodeResult(_Outcome):
    node_name: str = ""
    step_name: str = ""
    message: str = ""
    host_results: dict[str, HostResult] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {
            "nodeName": self.node_name,
            "stepName": self.step_name,
            **super().to_json(),
            "message": self.message,
            "hostResults": {name: r.to_json() for name, r in self.host_results.items()},
        }


@dataclass
class GraphResult(_Outcome):
    graph_name: str = ""
    node_results: dict[str, NodeResult] = field(default_factory=dict)
    interrupted: bool = False

    def to_json(self) -> dict[str, Any]:
        return {
            "graphName": self.graph_name,
            **super().to_json(),
            "nodeResults": {name: r.to_json() for name, r in self.node_results.items()},
        }


# ==================================================================================================
# Runtime: connected hosts, their facts and the caches
# ==================================================================================================

WORKERS = 48
# Jobs that a killed run left behind must end before the host can say what state it is in.
JOB_PATIENCE = 30
_AWAIT_JOBS = """for job in {}/jobs/*.lock; do
  [ ! -e "$job" ] || flock -w {} "$job" true || {{ echo yes; break; }}
done"""


def make_folders(*folders: Path) -> None:
    try:
        for folder in folders:
            folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot make {error.filename}: {error.strerror}. Name a writable place "
            "in global.workDir or global.knownHostsFile"
        ) from None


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
        facts = {
            host.name: self.connected[host.name].facts if host.name in self.connected else assumed
            for host in self.hosts
        }
        return TaskContext(
            self.config, self.hosts, facts, self.failures, self.control_node, self.work_dir
        )

    def runner(self, host: Host) -> Runner:
        if host.name not in self.connected:
            raise KubexmError(str(self.failures.get(host.name, f"{host.name} is not connected")))
        return self.connected[host.name].runner

    def require(self, hosts: Iterable[Host]) -> None:
        """Raise one InitializationError for all failed hosts, if any of these is among them."""
        if any(host.name in self.failures for host in hosts):
            raise InitializationError(self.failures)

    def cache(self, node: ExecutionNode, host: Host, scope: str) -> Cache:
        owner = {
            "pipeline": "",
            "module": node.module,
            "task": node.task,
            "step": node.id,
            "host": host.name,
        }[scope]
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
        make_folders(self.work_dir, *(self.work_dir / "hosts" / host.name for host in self.hosts))
        if self.known_hosts and not self.strict_host_keys:
            make_folders(self.known_hosts.parent)
        pool = runtime.pool = ConnectionPool(
            [*self.hosts, runtime.control_node], self.known_hosts, self.strict_host_keys, self.lock
        )
        try:
            for name, outcome in runtime.on_each(self.hosts, partial(self._sense, pool)).items():
                if isinstance(outcome, HostRuntime):
                    runtime.connected[name] = outcome
                else:
                    runtime.failures[name] = outcome
            local = pool.connectors[CONTROL_NODE]
            runtime.connected[CONTROL_NODE] = HostRuntime(
                runtime.control_node, local, Facts(), Runner(local, Facts(), str(self.work_dir))
            )
            runtime.require(self.hosts if required is None else required)
        except BaseException:
            runtime.close()
            raise
        return runtime

    def _sense(self, pool: ConnectionPool, host: Host) -> HostRuntime | KubexmError:
        connector = pool.connectors[host.name]
        probes = dict(self.probes)
        if self.lock:
            probes = {"busy": _AWAIT_JOBS.format(quote(self.state_dir), JOB_PATIENCE), **probes}
        try:
            while (facts := gather_facts(connector, probes)).probes.get("busy"):
                self.recorder.emit(
                    "notice", f"{host.name} is still finishing an earlier run's step"
                )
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
        self.hypothetical = False  # in a check: work before this one was found undone


class _Job:
    """One node on one host."""

    __slots__ = (
        "cause",
        "context",
        "deadline",
        "failures",
        "held",
        "host",
        "losses",
        "rank",
        "result",
        "settled",
        "spliced",
        "stage",
        "started",
        "waiting",
        "woken_by",
    )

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

    def execute(
        self, context: Runtime[Any], graph: ExecutionGraph, dry_run: bool = False
    ) -> GraphResult:
        """Ctrl-C closes the runtime and returns the result so far, marked `interrupted`."""
        run = _Run(self, context, graph)
        return run.result if dry_run else run.coordinate()


class _Worker:
    """One attempt at one job, on a pool thread. It touches no state but the job's own."""

    def __init__(self, job: _Job, runtime: Runtime[Any], stopping: threading.Event) -> None:
        self.job, self.runtime, self.step = job, runtime, job.stage.node.step
        self.capturing = False  # a result holds the work's output, not that of looking or undoing
        node, host = job.stage.node, job.host
        self.context = job.context = job.context or StepContext(
            runtime.config,
            host,
            runtime.work_dir,
            self._runner,
            partial(runtime.cache, node, host),
            partial(runtime.recorder.emit, node=node.id, host=host.name),
            stopping,
            self.step.via,
        )

    def _runner(self, host: Host) -> Runner:
        return replace(self.runtime.runner(host), deadline=self.job.deadline, emit=self._observe)

    def _observe(self, kind: str, text: str = "", detail: Any = None) -> None:
        if isinstance(detail, Reply):
            detail = Reply(
                detail.status, redact(detail.stdout)[-4000:], redact(detail.stderr)[-4000:]
            )
            if self.capturing:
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
        if not self.job.started:
            self.capturing = True
            done = self.step.ensure(self.context)
            self.capturing = False
            self.job.result.skipped = self.step.precheck(self.context) if done is None else done
            if done is not None or self.job.result.skipped:
                return None
        self.job.started = self.capturing = True
        return self.step.run(self.context)

    def _check(self) -> None:
        """A step that cannot look yet, because earlier work is missing, would have work too."""
        try:
            self.job.result.skipped = self.step.precheck(self.context)
            if not self.job.result.skipped and self.step.changes:
                self.context.message = self.step.describe(self.context)
            elif not self.job.result.skipped:
                self.step.run(self.context)
        except KubexmError as error:
            excused = self.step.changes or self.job.stage.hypothetical or isinstance(error, NotYet)
            if not excused or isinstance(error, (Unreachable, Refused, Interrupted)):
                raise

    def _clean_up(self, error: BaseException) -> BaseException:
        """Gather evidence, then roll back. Both get fresh time, and neither may hide the error."""
        started, self.job.started, self.capturing = self.job.started, False, False
        self.job.deadline = time.monotonic() + 120
        notes = []
        if self.step.diagnose:
            with contextlib.suppress(Exception):
                runner = self.context.runner_on(self.job.host)
                notes.append(last_lines(runner.attempt(self.step.diagnose).stdout, 16))
        try:
            if started:
                self.step.rollback(self.context)
        except BaseException as second:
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
        caught = [
            number
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
            if main and signal.getsignal(number) is signal.default_int_handler
        ]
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
            wanted += [
                (self.limits["shared", key], cap) for key, cap in stage.limits.shared.items()
            ]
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
            self._unpark(chain.limit, name)
        return None

    def _unpark(self, limit: _Limit, host: str) -> None:
        """A host that has its slot must not leave its other jobs queuing for one."""
        for entry in [entry for entry in limit.parked if entry[2].host.name == host]:
            limit.parked.remove(entry)
            heapq.heapify(limit.parked)
            heapq.heappush(self.ready, entry)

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
        job.deadline = job.deadline or time.monotonic() + (
            stage.node.timeout or stage.node.step.timeout
        )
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
        if isinstance(error, NotYet):
            self.emit("wait", str(error), job.stage.node.id, job.host.name)
            return POLL_SECONDS
        if self.halted or isinstance(error, (Refused, Interrupted)):
            return None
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
        stage = job.stage
        changed = stage.node.step.changes and not result.skipped
        if self.engine.check and (stage.hypothetical or changed):
            for child in (*stage.children, *stage.host_children):
                child.hypothetical = True
        self.emit("finish", node=job.stage.node.id, host=job.host.name, detail=result)
        if not job.spliced:
            self._settle(job)

    def _splice(self, job: _Job, fragment: ExecutionFragment) -> GraphError | None:
        """Add a step's fragment. The job counts as unsettled until all of that has settled."""
        origin = job.stage.node
        prefix = f"{origin.id}/{job.host.name}/"
        graph = ExecutionGraph(
            prefix,
            (
                replace(
                    node,
                    id=prefix + node.id,
                    module=origin.module,
                    task=origin.task,
                    dependencies=[prefix + name for name in node.dependencies],
                    host_dependencies=[prefix + name for name in node.host_dependencies],
                    tolerates=[prefix + name for name in node.tolerates],
                )
                for node in fragment.nodes
            ),
        )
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

    def _dependents(
        self, job: _Job, cause: str, settling: list[_Job]
    ) -> Iterator[tuple[_Job, str]]:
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
                others = f" (and {len(hit) - 1} more)" if len(hit) > 1 else ""
                result.status = status
                result.message = f"{hit[0].host_name}{others}: {hit[0].message}"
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


def would_change(c: StepContext[Any]) -> set[str]:
    return c.cache("host").remember(_WOULD_CHANGE, set)


class Call(Step):
    """Python code, skipped when `unless` holds. With `gives`, its return value is kept."""

    def __init__(
        self,
        name: str,
        action: Callable[[StepContext[Any]], Any],
        unless: Condition | None = None,
        changes: bool = True,
        **options: Any,
    ) -> None:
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

    def __init__(
        self,
        name: str,
        script: Lazy[str],
        unless: Condition | None = None,
        undo: Lazy[str] = "",
        detach: bool = False,
        watch: Callable[[StepContext[Any]], None] | None = None,
        **options: Any,
    ) -> None:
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

    def ensure(self, c: StepContext[Any]) -> bool | None:
        """Not for a subclass, whose own methods must be called, nor for a script made on demand."""
        if (
            type(self) is Command
            and not (self.detach or self.undo)
            and self.unless
            and (isinstance(self.unless, str) and isinstance(self.script, str))
        ):
            return not c.runner.run_unless(self.unless, self.script)
        return None

    def _run_detached(self, c: StepContext[Any]) -> None:
        if self.watch:
            self.watch(c)
        if "script" not in c.memory:
            script = value_of(self.script, c)
            c.runner.start_job(
                slug(self.name), script, c.memory.setdefault("ticket", secrets.token_hex(8))
            )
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

    def __init__(
        self, path: str, content: Lazy[str], mode: int = 0o644, name: str = "", **options: Any
    ) -> None:
        super().__init__(name or f"write {posixpath.basename(path)}", **options)
        self.path, self.content, self.mode = path, content, mode

    def precheck(self, c: StepContext[Any]) -> bool:
        return c.runner.holds(self.path, value_of(self.content, c), self.mode)

    def run(self, c: StepContext[Any]) -> None:
        self._write(c)

    def ensure(self, c: StepContext[Any]) -> bool | None:
        return not self._write(c) if type(self) is File else None

    def _write(self, c: StepContext[Any]) -> bool:
        return c.runner.write(self.path, value_of(self.content, c), self.mode)

    def describe(self, c: StepContext[Any]) -> str:
        would_change(c).add(self.path)
        old = c.runner.read(self.path)
        if old is None or not self.mode & 0o044:
            return f"{self.path} " + ("is new" if old is None else "differs (private, not shown)")
        diff = difflib.unified_diff(
            old.splitlines(),
            value_of(self.content, c).splitlines(),
            self.path,
            self.path,
            n=1,
            lineterm="",
        )
        return "\n".join(diff) or f"{self.path} gets mode {self.mode:o}"


class Upload(Step):
    """Files from this machine, by their paths on the host.

    The host notes each one's digest beside its size and time, so that it need not hash it again.
    """

    def __init__(
        self, name: str, files: Lazy[Mapping[str, Source]], mode: int = 0o644, **options: Any
    ) -> None:
        super().__init__(name, **{"limits": UPLOADS, "cost": 2, "timeout": 3600, **options})
        self.files, self.mode = files, mode

    @staticmethod
    def _stamp(path: str, source: Source) -> str:
        return f'"$STATE/stamps/{source.sha256}-$(stat -c %s-%i-%.9Y {quote(path)})"'

    def outdated(self, c: StepContext[Any]) -> dict[str, Source]:
        files = {
            path: source if source.sha256 else source.hashed()
            for path, source in value_of(self.files, c).items()
        }
        tests = []
        for number, (path, source) in enumerate(files.items()):
            tests.append(
                f'{{ [ "$(stat -c %a {quote(path)})" = {self.mode:o} ] && '
                f"{{ [ -e {self._stamp(path, source)} ] || "
                f'[ "$(sha256sum <{quote(path)})" = "{source.sha256}  -" ]; }}; }} '
                f"2>/dev/null || echo {number}"
            )
        if not files:
            return {}
        stale = c.runner.run("\n".join(tests), f"compare {' '.join(files)}").split()
        return {path: files[path] for number, path in enumerate(files) if str(number) in stale}

    def precheck(self, c: StepContext[Any]) -> bool:
        c.memory["outdated"] = self.outdated(c)
        return not c.memory["outdated"]

    def run(self, c: StepContext[Any]) -> None:
        for path, source in c.memory["outdated"].items():
            c.runner.upload(
                source, path, self.mode, f'mkdir -p "$STATE/stamps"; : >{self._stamp(path, source)}'
            )

    def describe(self, c: StepContext[Any]) -> str:
        would_change(c).update(c.memory["outdated"])
        return ", ".join(c.memory["outdated"])


_DEB_INSTALLED = "dpkg-query -Wf '${db:Status-Status}' \"$p\" 2>/dev/null | grep -qx installed"
_RPM_INSTALLED = 'rpm -q --whatprovides "$p" >/dev/null'
_APT = (
    "export DEBIAN_FRONTEND=noninteractive; dpkg --configure -a\n"
    "get() { apt-get -qy -oDPkg::Lock::Timeout=120 --no-remove --no-install-recommends "
    '"$@"; }\n'
    'get install "$@" || { apt-get -q update; get install "$@"; }'
)
_PACKAGE_MANAGERS = {
    "apt-get": (_DEB_INSTALLED, _APT),
    "dnf": (_RPM_INSTALLED, 'dnf -y install "$@"'),
    "yum": (_RPM_INSTALLED, 'yum -y --setopt=skip_missing_names_on_install=0 install "$@"'),
    "zypper": (_RPM_INSTALLED, 'zypper -n install --no-recommends "$@"'),
}


class Packages(Step):
    """Packages from the host's own manager and sources."""

    def __init__(
        self, names: Lazy[Sequence[str]], name: str = "install packages", **options: Any
    ) -> None:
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

    def __init__(
        self,
        unit: str,
        restart_on: Sequence[str] = (),
        wait: bool = True,
        verb: str = "restart",
        guard: Callable[[StepContext[Any]], None] | None = None,
        **options: Any,
    ) -> None:
        journal = f"journalctl -u {quote(unit)} -n 12 --no-pager -o cat"
        super().__init__(
            f"{'enable' if verb == 'enable' else 'start'} {unit}",
            **{"diagnose": journal, "timeout": 180, **options},
        )
        self.unit, self.restart_on = quote(unit), restart_on
        self.wait, self.verb, self.guard = wait, verb, guard
        self._stamp = f'"$STATE/stamps/{slug(unit)}"'
        files = shell_words(restart_on or [os.devnull])
        # Programs are told by size and time: hashing them would take longer than all the rest.
        self._digest = (
            f'"$(find {files} -type f -size -1024k -exec sha256sum {{}} + -o -type f '
            '''-printf '%p %s %T@\\n' 2>/dev/null | sort | sha256sum)"'''
        )

    def precheck(self, c: StepContext[Any]) -> bool:
        state = c.runner.run(
            f"systemctl show -p ActiveState -p UnitFileState {self.unit}\n"
            f'[ "$(cat {self._stamp} 2>/dev/null)" != {self._digest} ] '
            "|| echo current"
        ).split()
        c.memory["running"] = "ActiveState=active" in state
        return (
            "UnitFileState=enabled" in state
            and "current" in state
            and (c.memory["running"] or self.verb == "enable")
            and would_change(c).isdisjoint(self.restart_on)
        )

    def run(self, c: StepContext[Any]) -> None:
        if self.guard and c.memory["running"]:
            self.guard(c)
        verb = {"enable": "try-restart", "reload": "reload-or-restart"}.get(self.verb, self.verb)
        c.memory["touched"] = True
        c.runner.run(f"""note {quote(f"unit {self.unit}")}; digest={self._digest}
systemctl -q enable {self.unit}  # reloads systemd too
systemctl {"" if self.wait else "--no-block "}{verb} {self.unit}
mkdir -p "$STATE/stamps"; echo "$digest" >{self._stamp}""")

    def rollback(self, c: StepContext[Any]) -> None:
        if c.memory.pop("touched", False) and not c.memory["running"]:
            c.runner.attempt(f"systemctl stop {self.unit}")


class Fetch(Step):
    """A script's output, parsed into the handle that it `gives`. The output is never logged."""

    changes = False

    def __init__(
        self,
        name: str,
        script: Lazy[str],
        gives: Handle[T],
        parse: Callable[[str], Any] = str,
        **options: Any,
    ) -> None:
        super().__init__(name, gives=gives, **options)
        self.script, self.parse, self.handle = script, parse, gives

    def run(self, c: StepContext[Any]) -> None:
        c.put(self.handle, self.parse(c.runner.run(value_of(self.script, c), self.name)))


class WaitFor(Step):
    """Polls a condition until the timeout. A function may raise NotYet to say what is missing."""

    changes = False

    def __init__(
        self, name: str, condition: Condition, timeout: float = 180, **options: Any
    ) -> None:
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
            raise InputError(
                "\n  ".join(
                    [f"{self.path} has {plural(len(lines), 'mistake')}:", *lines[:100], *more]
                )
            )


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
        return [
            (key, Entry(value, prefix + key[:80], self.reading))
            for key, value in self.value.data.items()
        ]

    def elements(self) -> list[Entry]:
        """A list's elements. Anything else stands for a list of one."""
        if not isinstance(self.value.data, list):
            return [self]
        return [
            Entry(value, f"{self.path}[{index}]", self.reading)
            for index, value in enumerate(self.value.data)
        ]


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
    number = r"[0-9]{1,9}(?:\.[0-9]+)?"
    if re.fullmatch(f"{number}|({number}(ms|s|m|h))+", text):
        parts = re.findall(f"({number})(ms|s|m|h|)", text)
        return sum(float(count) * units[unit] for count, unit in parts)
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
    return lambda entry: [
        item
        for each in entry.elements()
        if not each.absent and (item := each.read(reader)) is not None
    ]


def map_of(
    read_key: Callable[[Entry], str], reader: Callable[[Entry], T]
) -> Callable[[Entry], dict[str, T]]:
    def read(entry: Entry) -> dict[str, T]:
        pairs = []
        for name, child in entry.items():
            as_entry = Entry(Value(name, child.value.line, name), child.path, child.reading)
            pairs.append((as_entry.read(read_key), child.read(reader)))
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
    ((kind, argument),) = sources.items()
    if not as_text(argument) or (kind == "prompt" and not as_flag(argument)):
        raise Mistake("expected {env: NAME}, {file: PATH} or {prompt: true}")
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
    if re.fullmatch(r"[-+]?0[0-9]+|yes|no|on|off", text.lower()) or (
        isinstance(data, float) and not math.isfinite(data)
    ):
        raise Mistake(
            f"programs disagree on what {text} means; quote it, or write true, false "
            "or a decimal number"
        )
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
        """A key's place, or where it would go: on the line of the nearest section that exists."""
        if key.lower() in self.places:
            return self.places[key.lower()]
        parent = self.at(key.rpartition(".")[0])
        return Entry(parent.value, f"{parent.path}.{key.rpartition('.')[2]}", parent.reading)

    def has(self, key: str) -> bool:
        return key.lower() in self.places


class Schema(Generic[T]):
    """Reads a mapping into a dataclass.

    An alias maps another spelling to a key, or with KEY/NAME to one entry of a mapping. Keys in
    `ignored` belong to a dialect but do nothing here, and warn when they ask for something.
    """

    def __init__(
        self, kind: type[T], aliases: Mapping[str, str] | None = None, ignored: str = ""
    ) -> None:
        self.kind = kind
        self.leaves: dict[str, tuple[list[str], Callable[[Entry], Any]]] = {}
        self.spellings = [*self._declare(kind, "", []), *(aliases or {})]
        self.aliases = {key.lower(): target for key, target in (aliases or {}).items()}
        self.ignored = set(ignored.lower().split())
        self.sections = {
            key[:at]
            for key in [*self.leaves, *self.aliases, *self.ignored]
            for at, character in enumerate(key)
            if character == "."
        }

    def _declare(self, kind: type[Any], prefix: str, attributes: list[str]) -> Iterator[str]:
        for each in fields(kind):
            key = prefix + re.sub(r"_(\w?)", lambda found: found.group(1).upper(), each.name)
            if "section" in each.metadata:
                yield from self._declare(
                    each.metadata["section"], key + ".", [*attributes, each.name]
                )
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
        previous = entry
        for name, child in entry.items():
            spelled = prefix + name.lower()
            key, _, inner = self.aliases.get(spelled, spelled).partition("/")
            key = key.lower()
            if key in self.leaves:
                self._store(result, child, key, inner, places)
            elif key in self.sections:
                if not child.absent:
                    places.setdefault(key, child)
                    child.read(partial(self._fill, result, prefix=key + ".", places=places))
            elif child.absent and _is_bare_password(previous, child.value.line):
                previous.error("a comma ends it early; put it in quotes")  # `name` is its rest
                continue
            elif key not in self.ignored:
                near = [
                    each[len(prefix) :].partition(".")[0]
                    for each in self.spellings
                    if each.lower().startswith(prefix)
                ]
                child.warn(
                    "unknown key, ignored" + (suggest(name, near) or suggest(name, self.spellings))
                )
            elif _asks_for_something(child.value):
                child.warn("not implemented, ignored")
            previous = child

    def _store(
        self, result: T, entry: Entry, key: str, inner: str, places: dict[str, Entry]
    ) -> None:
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


def _is_bare_password(entry: Entry, line: int) -> bool:
    return (
        entry.path.lower().endswith(("password", "passphrase"))
        and entry.value.line == line
        and bool(entry.value.text)
        and not entry.value.quoted
    )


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
CHECKS = (
    "cpu",
    "memory",
    "disk",
    "systemd",
    "cgroups",
    "programs",
    "swap",
    "clock",
    "clones",
    "address",
    "forwarding",
    "subnet",
    "ports",
    "firewall",
    "ranges",
    "foreign",
    "selinux",
    "bundle",
)
_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_LABEL_VALUE = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_SYSTEM_FOLDERS = re.compile(
    r"(/(bin|boot|dev|etc|lib|lib64|proc|run|sbin|sys|usr)(/.*)?"
    r"|/(home|mnt|opt|root|srv|tmp|var|var/lib|var/log))"
)

as_port = between(1, 65535)
as_domain = matching(
    rf"(?=.{{1,253}}$){_LABEL}(\.{_LABEL})*", "a lower-case name of letters, digits, - and ."
)
as_word = matching(r"\w[\w.+:=~@/-]*", "a plain name")
as_url = matching(r"https?://[^\s\"'<>\\]+", "an http or https URL")
as_server = matching(r"\w[\w.-]*(:\d+)?", "a host[:port]")
as_registry = matching(r"(https?://)?\w[\w.-]*(:\d+)?(/[\w.-]+)*/?", "a registry's host[:port]")
as_label_key = matching(rf"({_LABEL}(\.{_LABEL})*/)?{_LABEL_VALUE}", "a valid label key")
as_label_value = matching(
    f"({_LABEL_VALUE})?", "a label value: up to 63 letters, digits, - _ and ."
)
as_package = matching(r"\w[\w.+:-]*", "a package's name")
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
    name: str = setting(
        matching(
            r"(?=.{1,63}$)" + rf"{_LABEL}(\.{_LABEL})*",
            "a node name: up to 63 lower-case letters, digits, - and .",
        ),
        "",
    )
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
        return (
            self.internal_loadbalancer
            or self.external_loadbalancer
            or ("external" if self.address or self.external_dns else "")
        )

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
        list_of(
            matching(
                rf"(\*\.)?{_LABEL}(\.{_LABEL})*|[0-9a-f]*:[0-9a-f:.]+",
                "an address or a lower-case name",
            )
        ),
        list,
    )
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
    type: str = setting(
        one_of("kubexm", "kubeadm", "external", kubekey="kubexm", exists="external"), "kubexm"
    )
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
    kube_pods_cidr: ipaddress.IPv4Network = setting(
        as_network, ipaddress.IPv4Network("10.244.0.0/16")
    )
    kube_service_cidr: ipaddress.IPv4Network = setting(
        as_network, ipaddress.IPv4Network("10.96.0.0/16")
    )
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
        matching(r"\w[\w.-]*(:\d+)?(/[a-z0-9][a-z0-9._-]*)*", "host[:port][/path]"), ""
    )
    namespace_override: str = setting(matching(r"[a-z0-9][a-z0-9._/-]*", "a namespace"), "")
    registry_mirrors: list[str] = setting(list_of(as_url), list)
    insecure_registries: list[str] = setting(list_of(as_registry), list)
    auths: dict[str, RegistryAuth] = setting(
        map_of(as_server, Schema(RegistryAuth, ignored="certsPath certFile keyFile auth")), dict
    )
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
    debs: list[str] = setting(list_of(as_package), list)
    rpms: list[str] = setting(list_of(as_package), list)
    modules: list[str] = setting(list_of(matching(r"\w[\w-]*", "a module's name")), list)
    sysctl_params: dict[str, str] = setting(
        map_of(matching(r"\w[\w-]*(\.[\w-]+)+", "a sysctl's name"), as_text), dict
    )
    pre_install: list[Hook] = setting(list_of(as_hook), list)
    post_cluster_install: list[Hook] = setting(list_of(as_hook), list)
    post_install: list[Hook] = setting(list_of(as_hook), list)

    @property
    def hooks(self) -> list[Hook]:
        return [*self.pre_install, *self.post_cluster_install, *self.post_install]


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
    sources: list[AddonSource] = setting(
        list_of(Schema(AddonSource, {"yaml.path": "manifests"}, "yaml.values")), list
    )

    @property
    def charts(self) -> list[Chart]:
        return [each.chart for each in self.sources if each.chart.name or each.chart.path]

    @property
    def manifests(self) -> list[str]:
        return [location for each in self.sources for location in each.manifests]


# What a bundle is built from, unless `artifacts.versions` says otherwise.
DEFAULT_VERSIONS = {
    "kubernetes": "v1.34.3",
    "containerd": "2.1.5",
    "runc": "1.4.3",
    "cni": "1.9.1",
    "etcd": "3.5.33",
    "helm": "3.19.0",
    "haproxy": "3.2-alpine",
    "kube-vip": "1.2.3",
    "calico": "3.32.1",
    "flannel": "0.28.9",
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
    versions: dict[str, str] = setting(
        map_of(
            one_of(*list(DEFAULT_VERSIONS)[1:], *KUBEADM_IMAGE_TAGS[29]),
            matching(r"\w[\w.-]*", "a version"),
        ),
        dict,
    )
    mirrors: dict[str, str] = setting(map_of(as_server, as_url), dict)
    proxy: Secret | None = setting(as_secret)
    ca_file: Path | None = setting(as_path)
    images: list[str] = setting(list_of(as_word), list)
    packages: dict[str, Path] = setting(
        map_of(
            matching(
                r"(amd64|arm64)/[a-z][\w.-]*-[\w.]+", "ARCH/OS-VERSION, such as amd64/debian-12"
            ),
            as_path,
        ),
        dict,
    )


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
        strict = self.global_.host_key_checking == "strict"
        return RuntimeBuilder(
            self,
            self.hosts,
            self.work_dir,
            strict_host_keys=strict,
            known_hosts=self.global_.known_hosts_file,
            **options,
        )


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
    **_aliases(
        "",
        "",
        """hosts=hostSpecs preflight.skip=waive
        global.connectionTimeout=global.timeout
        etcd.version=artifacts.versions/etcd certs.certDuration=kubernetes.certificateValidity
        kubernetes.containerRuntime.version=artifacts.versions/containerd
        kubernetes.containerRuntime.containerd.root=registry.containerdDataDir""",
    ),
    **_aliases(
        "controlPlaneEndpoint.",
        "controlPlaneEndpoint.",
        """lb_address=address
        internalLoadBalancerType=internalLoadbalancer externalLoadBalancerType=externalLoadbalancer
        kubevip.mode=kubevipMode""",
    ),
    **_aliases(
        "kubernetes.",
        "kubernetes.",
        """containerRuntime.type=containerManager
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
        kubeProxy.featureGates=kubeProxyConfiguration/featureGates""",
    ),
    **_aliases(
        "kubernetes.apiServer.",
        "kubernetes.apiserverArgs/",
        """
        serviceNodePortRange=service-node-port-range authorizationModes=authorization-mode
        admissionPlugins=enable-admission-plugins allowPrivileged=allow-privileged
        etcdPrefix=etcd-prefix tlsCipherSuites=tls-cipher-suites""",
    ),
    **_aliases(
        "kubernetes.kubelet.",
        "kubernetes.kubeletConfiguration/",
        """featureGates
        kubeReserved systemReserved evictionHard evictionSoft evictionSoftGracePeriod cgroupDriver
        evictionMaxPodGracePeriod evictionPressureTransitionPeriod cpuManagerPolicy hairpinMode
        containerLogMaxSize containerLogMaxFiles""",
    ),
    **_aliases("etcd.", "etcd.extraArgs/", _ETCD_TUNING),
    **_aliases("etcd.performance.", "etcd.extraArgs/", _ETCD_TUNING),
    **_aliases(
        "etcd.",
        "etcd.",
        """cluster.clientPort=port cluster.peerPort=peerPort
        cluster.dataDir=dataDir cluster.extraArgs=extraArgs backup.dir=backupDir
        backup.periodHours=backupPeriodHours backup.keepNumber=keepBackupNumber""",
    ),
    **_aliases(
        "network.",
        "network.",
        """podNetworkCidr=kubePodsCIDR
        serviceNetworkCidr=kubeServiceCIDR calico.networking=calico
        flannel.backend.type=flannel.backendMode""",
    ),
    **_aliases("registry.mirroring.", "registry.", "privateRegistry namespaceOverride"),
    **_aliases("system.", "system.", "preInstallScripts=preInstall postInstallScripts=postInstall"),
}
_NOT_IMPLEMENTED = """dns storage gateway helmRepo extra kubesphere certs.caDuration
    global.hostWorkDir system.packageManager controlPlaneEndpoint.highAvailability
    kubernetes.imageRepo kubernetes.nodelocaldns kubernetes.audit kubernetes.kata kubernetes.addons
    kubernetes.nodeFeatureDiscovery kubernetes.nvidiaRuntime kubernetes.containerRuntimeEndpoint
    kubernetes.nodeCidrMaskSizeIPv6 kubernetes.apiServer.audit kubernetes.apiServer.bindAddress
    kubernetes.controllerManager.nodeCidrMaskSizeIPv6
    kubernetes.controllerManager.podEvictionTimeout
    etcd.backupScript etcd.backup.scriptPath etcd.cluster.clusterToken network.multusCNI
    network.multus network.kubeovn network.hybridnet network.cilium network.calico.typha
    network.calico.controller network.calico.ipam network.calico.felix network.calico.bgp
    network.calico.defaultIPPOOL network.calico.ipv4NatOutgoing network.calico.ipv6NatOutgoing
    registry.type registry.local registry.namespaceRewrite registry.mirroring.namespaceRewrite
    registry.remoteMirrors registry.dockerDataDir registry.registryDataDir registry.bridgeIP"""
_KUBEKEY = {
    "controlPlaneEndpoint.domain": "lb.kubesphere.local",
    "network.plugin": "calico",
    "network.kubePodsCIDR": "10.233.64.0/18",
    "network.kubeServiceCIDR": "10.233.0.0/18",
}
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
    name: str = setting(
        matching(r"[A-Za-z0-9][\w.-]{0,62}", "a name of letters, digits, - _ and .")
    )
    spec: Cluster | None = setting(_SPEC)


def load_cluster(path: str | Path) -> Cluster:
    """Read and check a cluster file, or raise one InputError that lists all its mistakes."""
    reading = Reading(Path(path))
    schema = Schema(
        _Envelope,
        {"metadata.name": "name"},
        "status metadata.labels metadata.annotations metadata.creationTimestamp",
    )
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
    for check in (
        _check_hosts,
        _check_roles,
        _check_endpoint,
        _check_ranges,
        _check_version,
        _check_extras,
    ):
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
    clusters = [
        each
        for each in entries
        if len(entries) == 1
        or (
            isinstance(each.value.data, dict)
            and each.value.data.get("kind", Value(None, 0)).data == "Cluster"
        )
    ]
    if len(clusters) != 1:
        raise InputError(
            f"{reading.path} must hold one document of kind Cluster, and holds "
            f"{len(clusters)}; `kubexm init` writes one to start from"
        )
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
    ours = {
        "kubernetes.containerManager": "the runtime is containerd",
        "kubernetes.proxyMode": "kube-proxy uses iptables",
        "kubernetes.version": "the Kubernetes version is the bundle's",
    }
    left_out = [text for key, text in ours.items() if not cluster.has(key)]
    cluster.at().warn("; ".join(["what this file leaves out gets kubexm's defaults", *left_out]))
    endpoint = cluster.control_plane_endpoint
    if (
        dialect == _GO_KUBEXM
        and endpoint.address
        and not (endpoint.internal_loadbalancer or endpoint.external_loadbalancer)
    ):
        cluster.at("controlPlaneEndpoint.address").warn(
            "ignored, as in Go kubexm; for an existing balancer add externalLoadBalancer: external"
        )
        endpoint.address = ""


def _login(spec: Access, address: str, shared: Access) -> Login:
    keyed = spec if spec.private_key or spec.private_key_path else shared
    return Login(
        address,
        spec.user or shared.user,
        spec.port or shared.port,
        spec.password or shared.password,
        keyed.private_key_path,
        keyed.private_key,
        spec.passphrase or keyed.passphrase,
        timeout=spec.timeout or shared.timeout or 10,
    )


def _host(spec: HostSpec, roles: Iterable[str], shared: Global) -> Host:
    login = _login(spec, spec.address or spec.internal_address, shared)
    jump = spec.jump_host or shared.jump_host
    login = replace(
        login,
        sudo_password=spec.sudo_password or shared.sudo_password,
        jump=_login(jump, jump.address, Access()) if jump else None,
    )
    usable = is_ipv4(spec.address) and not spec.address.startswith(("127.", "0."))
    return Host(
        spec.name,
        login,
        frozenset(roles),
        spec.internal_address or (spec.address if usable else ""),
        spec.type == "local",
    )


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
            members[0][1].warn(
                f"nothing is installed for the group {group}; only hooks can name it{near}"
            )
    return roles


def _put_etcd_on_control_planes(cluster: Cluster, roles: dict[str, set[str]]) -> None:
    for name, each in roles.items():
        if ETCD in each and PLANE not in each:
            cluster.specs[name].at().warn(
                f"the etcd role of {name} is ignored, since etcd.type is {cluster.etcd.type}"
            )
        each.discard(ETCD)
        if PLANE in each and cluster.etcd.type != "external":
            each.add(ETCD)


def _check_hosts(cluster: Cluster) -> None:
    seen: dict[Hashable, str] = {}
    for host in cluster.hosts:
        spec, login = cluster.specs[host.name], host.login
        may_lack_address = host.local or spec.has("internalAddress")
        if not may_lack_address and not spec.has("address"):
            spec.at("address").error("is required")
        elif not may_lack_address and spec.address and not host.address:
            spec.at("address").error(
                f"other hosts cannot use {spec.address}; correct it, or add "
                "internalAddress with the host's IPv4 address"
            )
        route = (login.address, login.port or 22, login.jump and login.jump.address)
        for key, shown in (
            (host.address, host.address),
            ("local" if host.local else login.address and route, "this login"),
        ):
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
    if not cluster.having(PLANE) and not any(PLANE in spec.roles for spec in cluster.host_specs):
        cluster.at("hostSpecs" if cluster.has("hostSpecs") else "hosts").error(
            f"no host has the role {PLANE}; give it to one, or to three"
        )
    members = len(cluster.having(ETCD))
    if members and members % 2 == 0:
        cluster.at("etcd").warn(
            f"{members} etcd members survive no more failures than {members - 1}; use an odd number"
        )
    etcd = cluster.etcd
    if etcd.type == "external" and not cluster.has("etcd.external.endpoints"):
        cluster.at("etcd.external.endpoints").error("is required when etcd.type is external")
    files = [etcd.external.ca_file, etcd.external.cert_file, etcd.external.key_file]
    if etcd.type == "external" and any(files) and not all(files):
        cluster.at("etcd.external").error("give all of caFile, certFile and keyFile, or none")
    if etcd.type != "external" and etcd.external.endpoints:
        cluster.at("etcd.external.endpoints").warn("ignored, since etcd.type is not external")
    if etcd.port == etcd.peer_port:
        cluster.at("etcd.peerPort").error("must differ from etcd.port")
    if etcd.type == "kubeadm" and (etcd.port, etcd.peer_port) != (2379, 2380):
        cluster.at("etcd.port").error("kubeadm's etcd has fixed ports; remove port and peerPort")


def _check_endpoint(cluster: Cluster) -> None:
    endpoint, address = cluster.control_plane_endpoint, cluster.at("controlPlaneEndpoint.address")
    if is_ipv4(endpoint.domain):
        cluster.at("controlPlaneEndpoint.domain").error("must be a name; put an IP under address")
    if endpoint.internal_loadbalancer and endpoint.external_loadbalancer:
        cluster.at("controlPlaneEndpoint.externalLoadbalancer").error(
            "cannot go with internalLoadbalancer; keep one"
        )
    rivals = cluster.hosts if endpoint.balancer == "kube-vip" else cluster.having(PLANE)
    owners = [host.name for host in rivals if host.address == endpoint.address]
    if endpoint.address and owners and endpoint.balancer == "kube-vip":
        address.error(f"belongs to {owners[0]}; kube-vip needs a free address")
    elif endpoint.address and owners and endpoint.port == 6443:
        address.warn(
            f"is {owners[0]} itself, not a balancer; nodes reach any control plane instead"
        )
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
        inside = [
            host.name
            for host in cluster.hosts
            if host.address and ipaddress.IPv4Address(host.address) in network
        ]
        vip = cluster.control_plane_endpoint.address
        inside += ["the endpoint"] if vip and ipaddress.IPv4Address(vip) in network else []
        if inside:
            place.error(f"{network} holds the address of {name_some(inside)}; choose another range")
    mask, nodes = cluster.kubernetes.node_cidr_mask_size, len(cluster.having(PLANE, WORKER))
    needed = mask - max(nodes - 1, 0).bit_length()
    if pods.prefixlen > needed:
        at_pods.error(
            f"{pods} is too small for {plural(nodes, 'node')} with a /{mask} each; "
            f"name a /{needed} or wider"
        )
    elif mask - pods.prefixlen > 16:
        at_pods.error(
            f"{pods} is too wide for Kubernetes to split; name a /{mask - 16} or narrower"
        )
    if not 12 <= services.prefixlen <= 28:
        at_services.error("must be from a /12 to a /28")
    if cluster.kubernetes.max_pods > 2 ** (32 - mask) - 3 and cluster.network.plugin != "calico":
        cluster.at("kubernetes.maxPods").warn(f"a /{mask} has fewer addresses than that")


def _check_version(cluster: Cluster) -> None:
    kubernetes = cluster.kubernetes
    if not kubernetes.version or version_tuple(kubernetes.version) >= (1, 31):
        return
    if kubernetes.certificate_validity:
        cluster.at("kubernetes.certificateValidity").warn(
            "ignored before v1.31, whose certificates last a year"
        )
    gates = kubernetes.kube_proxy_configuration.get("featureGates")
    if kubernetes.proxy_mode == "nftables" and not (
        kubernetes.feature_gates.get("NFTablesProxyMode") or gates
    ):
        cluster.at("kubernetes.proxyMode").error(
            "nftables needs v1.31, or the feature gate NFTablesProxyMode"
        )


def _check_extras(cluster: Cluster) -> None:
    calico, system = cluster.network.calico, cluster.system
    calico.ipip_mode = calico.ipip_mode or ("Always" if calico.vxlan_mode == "Never" else "Never")
    if "Never" not in (calico.ipip_mode, calico.vxlan_mode):
        cluster.at("network.calico.vxlanMode").error("set either this or ipipMode to Never")
    if cluster.kubernetes.kubelet_configuration.get("cgroupDriver", "systemd") != "systemd":
        key = "kubernetes.kubeletConfiguration"
        cluster.places.get(f"{key.lower()}/cgroupDriver", cluster.at(key)).error(
            "cgroupDriver must be systemd"
        )
    if "root-dir" in cluster.kubernetes.kubelet_args:
        cluster.at("kubernetes.kubeletArgs").error(
            "root-dir is not supported; mount the disk at /var/lib/kubelet instead"
        )
    for key in ("modules", "sysctlParams", "ntpServers", "timezone", "debs", "rpms"):
        if system.skip_configure_os and cluster.has(f"system.{key}"):
            cluster.at(f"system.{key}").warn("ignored, since skipConfigureOS is true")
    known = {PLANE, WORKER, ETCD, *cluster.role_groups}
    for hook in system.hooks:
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
PLANE_PODS = (*PLANE_IMAGES, "etcd")  # with stacked etcd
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


def registry_server(host: str) -> str:
    return "registry-1.docker.io" if host == "docker.io" else host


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
    return {
        **{name: f"registry.k8s.io/{name}:{version}" for name in (*PLANE_IMAGES, "kube-proxy")},
        "pause": f"registry.k8s.io/pause:{tag('pause')}",
        "coredns": f"registry.k8s.io/coredns/coredns:{tag('coredns')}",
        "etcd": f"registry.k8s.io/etcd:{tag('etcd-image')}",
        "haproxy": f"docker.io/library/haproxy:{tag('haproxy')}",
        "kube-vip": f"ghcr.io/kube-vip/kube-vip:v{tag('kube-vip').lstrip('v')}",
    }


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
            raise InputError(
                f"{label} is cut short or damaged at {list(members)[-1]} ({error}); copy it again"
            ) from None
        raise InputError(
            f"{label} is not an uncompressed tar; if it is compressed, unpack that layer first"
        ) from None
    return members


def _note_member(
    members: dict[str, Source], member: tarfile.TarInfo, archive: Source, label: str
) -> None:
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
            raise InputError(
                f"{folder}: {name} is a link to a folder or out of this one; "
                "put a copy in its place"
            )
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
            self.images = {
                arch: self._read_images(arch) for arch in ARCHITECTURES if self.folder(arch)
            }
        except OSError as error:
            raise InputError(f"cannot read the bundle {error.filename}: {error.strerror}") from None
        if not self.images:
            raise InputError(f"{path} is not a bundle: it has no amd64 or arm64 folder")
        versions = unique(
            split_image(image.name)[1]
            for images in self.images.values()
            for image in images
            if short_name(image.name) == "kube-apiserver"
        )
        if len(versions) > 1:
            raise InputError(f"{path} mixes Kubernetes {' and '.join(versions)}; keep one")
        self.version: str = (
            versions[0] if versions else self.index.get("versions", {}).get("kubernetes", "")
        )

    def _list(self) -> dict[str, Source]:
        found = (
            folder_members(self.path)
            if self.path.is_dir()
            else tar_members(
                Source(self.path.absolute(), 0, self.path.stat().st_size), str(self.path)
            )
        )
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
            version_tuple(index.get("versions", {}).get("kubernetes", ""))  # it must be text
        for name in sorted(sizes.keys() | self.files.keys()):
            if name not in self.files:
                fault = "is missing"
            elif name not in sizes:
                fault = f"is not listed in {BUNDLE_INDEX}"
            elif self.files[name].size != sizes[name]:
                fault = "has the wrong size"
            else:
                continue
            raise InputError(f"{self.path}: {name} {fault}; {self._remedy()}")
        return index

    def _remedy(self) -> str:
        edited = f", or delete its {BUNDLE_INDEX} if you changed it on purpose"
        return "copy the bundle again" + (edited if self.path.is_dir() else "")

    @contextlib.contextmanager
    def _damaged(self, name: str) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
            raise InputError(
                f"{self.path}: {name} is damaged, or not of the expected format; "
                "copy or pack the bundle again"
            ) from None

    def _read_images(self, arch: str) -> list[Image]:
        images = []
        for archive in self.folder(f"{arch}/images"):
            with self._damaged(f"{archive} (an OCI image archive)"):
                listing = self.blobs(archive)["index.json"]
                found = []
                text = listing.part(0, min(listing.size, CHUNK)).read()
                for entry in json.loads(text)["manifests"]:
                    notes = entry.get("annotations", {})
                    name = notes.get(IMAGE_NAME) or notes.get(
                        "org.opencontainers.image.ref.name", ""
                    )
                    if _IMAGE_REFERENCE.fullmatch(name) and "/" in name and entry["digest"]:
                        found.append(Image(name, entry, archive))
            if not found:
                raise InputError(
                    f"{self.path}: {archive} names no image in full; save it again "
                    "under a name such as docker.io/library/nginx:1.27"
                )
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

    def find_image(self, usual: str) -> str:
        """The image here that stands for `usual`: that one, another tag, or another source."""
        names = [
            image.name
            for images in self.images.values()
            for image in images
            if short_name(image.name) == short_name(usual)
        ]
        return max(
            names,
            default=usual,
            key=lambda name: (
                name == usual,
                split_image(name)[0] == split_image(usual)[0],
                version_tuple(split_image(name)[1]),
            ),
        )

    def verify(self, memo: Path | None = None) -> None:
        """`memo` is a file that spares hashing what has not been touched since the last time."""
        known: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            known = dict(json.loads(memo.read_text())) if memo else {}
        keys = {name: self._fingerprint(source) for name, source in self.files.items()}

        def digest(name: str) -> Source:
            source, key = self.files[name], keys[name]
            return replace(source, sha256=known[key]) if key in known else source.hashed()

        with ThreadPoolExecutor(4) as threads:
            self.files = dict(zip(self.files, threads.map(digest, self.files)))
        for name, source in self.files.items():
            if self.index and self.index["files"][name]["sha256"] != source.sha256:
                raise InputError(
                    f"{self.path}: {name} is corrupt (wrong SHA-256); " + self._remedy()
                )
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
        if (
            arch in ARCHITECTURES
            and header.startswith(b"\x7fELF")
            and (int.from_bytes(header[18:], "little") != ARCHITECTURES[arch])
        ):
            raise InputError(f"{self.path}: {name} is not a program for {arch}; replace it")

    def pack(self, output: Path, versions: Mapping[str, str] | None = None) -> None:
        """Write a tar, with the same bytes for the same files."""
        self.verify()
        index = to_bytes(
            to_json(
                {
                    "format": BUNDLE_FORMAT,
                    "versions": {
                        **self.index.get("versions", {}),
                        **(versions or {}),
                        "kubernetes": self.version,
                    },
                    "images": {
                        arch: [image.name for image in each] for arch, each in self.images.items()
                    },
                    "files": {
                        name: {"size": each.size, "sha256": each.sha256}
                        for name, each in sorted(self.files.items())
                    },
                }
            )
        )
        with replacing(output, 0o644) as out:
            write_tar(out, [(BUNDLE_INDEX, index), *sorted(self.files.items())])


def write_tar(out: IO[bytes], members: Iterable[tuple[str, bytes | Source]]) -> None:
    """Stream a tar whose bytes depend only on the members' names and contents."""
    for name, content in members:
        header = tarfile.TarInfo(name)
        header.size = content.size if isinstance(content, Source) else len(content)
        header.mode = 0o755 if re.match(r"\w+/(bin|cni)/|kubexm\.pyz", name) else 0o644
        out.write(header.tobuf(tarfile.PAX_FORMAT, "utf-8"))
        for chunk in content.chunks() if isinstance(content, Source) else [content]:
            out.write(chunk)
        out.write(bytes(-header.size % tarfile.BLOCKSIZE))
    out.write(bytes(2 * tarfile.BLOCKSIZE))


# ==================================================================================================
# Manifests: Kubernetes documents, and our edits to the network plugins' own
# ==================================================================================================

_OLD_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}


def _as_kubernetes_reads(value: Value) -> Any:
    """Kubernetes reads YAML 1.1, where 0644 is octal and yes is true."""
    if isinstance(value.data, dict):
        return {key: _as_kubernetes_reads(each) for key, each in value.data.items()}
    if isinstance(value.data, list):
        return [_as_kubernetes_reads(each) for each in value.data]
    bare = "" if value.quoted else value.text or ""
    if re.fullmatch("0[0-7]+", bare):
        return int(bare, 8)
    return _OLD_BOOLEANS.get(bare.lower(), value.data)


def manifest_documents(text: str, label: str) -> list[dict[str, Any]]:
    try:
        documents = [
            _as_kubernetes_reads(each) for each in read_documents(text) if each.data is not None
        ]
    except DocumentError as error:
        raise InputError(f"{label}: {error}") from None
    if not all(isinstance(each, dict) and "kind" in each for each in documents):
        raise InputError(f"{label} is not a Kubernetes manifest: a document has no kind")
    return documents


def _containers(value: Any) -> Iterator[dict[str, Any]]:
    """At any depth, since every kind of workload keeps its pod somewhere else."""
    if isinstance(value, list):
        for each in value:
            yield from _containers(each)
    elif isinstance(value, dict):
        for key, child in value.items():
            if key in ("containers", "initContainers") and isinstance(child, list):
                yield from (
                    each
                    for each in child
                    if isinstance(each, dict) and isinstance(each.get("image"), str)
                )
            else:
                yield from _containers(child)


def manifest_images(documents: Iterable[Mapping[str, Any]]) -> list[str]:
    return unique(full_image_name(each["image"]) for each in _containers(list(documents)))


def _object(documents: Sequence[dict[str, Any]], kind: str, name: str) -> dict[str, Any]:
    for each in documents:
        if each["kind"] == kind and each["metadata"]["name"] == name:
            return each
    raise KeyError(f"{kind} {name}")


def _daemon(documents: Sequence[dict[str, Any]], daemon_set: str, name: str) -> dict[str, Any]:
    pod = _object(documents, "DaemonSet", daemon_set)["spec"]["template"]["spec"]
    containers: dict[str, dict[str, Any]] = {each["name"]: each for each in pod["containers"]}
    return containers[name]


def _overwrite(place: dict[str, Any], **values: Any) -> None:
    """A key that upstream has dropped is one that its programs no longer read."""
    for key, value in values.items():
        if key not in place:
            raise KeyError(key)
        place[key] = value


def _edit_calico(network: Network, documents: Sequence[dict[str, Any]]) -> None:
    calico, node = network.calico, _daemon(documents, "calico-node", "calico-node")
    settings = _object(documents, "ConfigMap", "calico-config")["data"]
    _overwrite(settings, veth_mtu=str(calico.veth_mtu))
    env = {each["name"]: each for each in node["env"]}
    _overwrite(env["CALICO_IPV4POOL_IPIP"], value=calico.ipip_mode)
    _overwrite(env["CALICO_IPV4POOL_VXLAN"], value=calico.vxlan_mode)
    _overwrite(env["IP"], value="autodetect")
    for name, value in (
        ("CALICO_IPV4POOL_CIDR", str(network.kube_pods_cidr)),
        ("IP_AUTODETECTION_METHOD", calico.ip_auto_detection_method),
    ):
        env[name] = {"name": name, "value": value}  # upstream ships without these two
    node["env"] = list(env.values())
    if calico.vxlan_mode != "Never":  # no BGP then, and a probe of its daemon would never pass
        _overwrite(settings, calico_backend="vxlan")
        for probe in (node["livenessProbe"]["exec"], node["readinessProbe"]["exec"]):
            probe["command"] = [word for word in probe["command"] if not word.startswith("-bird-")]


def _edit_flannel(network: Network, documents: Sequence[dict[str, Any]]) -> None:
    settings = _object(documents, "ConfigMap", "kube-flannel-cfg")["data"]
    backend: dict[str, Any] = {"Type": network.flannel.backend_mode}
    if network.flannel.direct_routing and backend["Type"] == "vxlan":
        backend["DirectRouting"] = True
    net = json.loads(settings["net-conf.json"])
    _overwrite(net, Network=str(network.kube_pods_cidr), Backend=backend)
    settings["net-conf.json"] = to_json(net)
    # Left alone, flannel takes the default route's interface, and a closed network may have none.
    daemon = _daemon(documents, "kube-flannel-ds", "kube-flannel")
    daemon["env"].append(
        {"name": "KUBEXM_NODE_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}}
    )
    daemon["args"].append("--iface=$(KUBEXM_NODE_IP)")


def network_manifest(cluster: Cluster, text: str) -> list[dict[str, Any]]:
    """The upstream manifest of the cluster's plugin, holding the cluster's settings."""
    plugin = cluster.network.plugin
    edit = {"calico": _edit_calico, "flannel": _edit_flannel}[plugin]
    documents = manifest_documents(text, f"manifests/{plugin}.yaml")
    try:
        edit(cluster.network, documents)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        fault = f"has no {error.args[0]}" if isinstance(error, KeyError) else "has another shape"
        raise InputError(
            f"manifests/{plugin}.yaml {fault}, so kubexm cannot configure it; bundle "
            f"{plugin} {DEFAULT_VERSIONS[plugin]} as published, or set network.plugin "
            "to none and make yours an addon"
        ) from None
    for container in _containers(documents):
        container["image"] = private_image_name(cluster.registry, container["image"])
    return documents


# ==================================================================================================
# Downloads: HTTP, and a cache by checksum; the only place that opens a socket to the outside
# ==================================================================================================

HTTP_PATIENCE = 20  # seconds of silence; also how long a stalled transfer can delay Ctrl-C
UPLOAD_PATIENCE = 300  # a registry may move a whole layer before it answers
_REDIRECTS = (301, 302, 303, 307, 308)
_SHA256 = "[0-9a-f]{64}"


def shown_url(url: str) -> str:
    """Without its login and its query, where storage hosts put signatures."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", url)


def _origin(url: str) -> str:
    return "://".join(urlsplit(url)[:2])


class Web:
    """One job's requests. A KubexmError is worth another attempt, unless it is Refused.

    A login or token goes only to the origin that asked for it, whatever redirects there are.
    """

    def __init__(self, c: StepContext[Any], registry: Registry, artifacts: Artifacts) -> None:
        self.c, self.registry, self.artifacts = c, registry, artifacts
        self._openers: dict[str, urllib.request.OpenerDirector] = {}
        self._authorizations: dict[str, str] = {}  # by origin

    def settings(self, host: str) -> RegistryAuth:
        """All that the cluster file says about a host[:port]."""
        host = "docker.io" if host == "registry-1.docker.io" else host
        auth = self.registry.auths.get(host) or RegistryAuth({})
        for entry in self.registry.insecure_registries:
            if entry.split("://")[-1].partition("/")[0] == host:
                return replace(
                    auth,
                    skip_tls_verify=True,
                    plain_http=auth.plain_http or entry.startswith("http://"),
                )
        return auth

    def mirrored(self, url: str) -> str:
        mirror = self.artifacts.mirrors.get(urlsplit(url).netloc)
        return mirror.rstrip("/") + url[len(_origin(url)) :] if mirror else url

    def onward(self, url: str, location: str) -> str:
        """Where a server sends us next."""
        target = urljoin(url, location)
        if urlsplit(target).netloc != urlsplit(url).netloc:
            target = self.mirrored(target)
        if (
            not target.startswith("https://")
            and url.startswith("https://")
            and (not self.settings(urlsplit(target).netloc).plain_http)
        ):
            raise Refused(
                f"{shown_url(url)} leads to {shown_url(target)}, which is not encrypted; "
                "to allow that, set plainHTTP for that host in registry.auths"
            )
        return target

    def open(
        self,
        url: str,
        method: str = "GET",
        headers: Mapping[str, str] | None = None,
        body: bytes | Source | None = None,
        allow: Sequence[int] = (),
    ) -> http.client.HTTPResponse:
        """Follow redirects and log in, until a success or a status in `allow`."""
        challenged = set()
        for _ in range(12):
            reply = self._send(
                url, method, headers or {}, body, self._authorizations.get(_origin(url), "")
            )
            if reply.status < 300 or reply.status in allow:
                return reply
            with reply:
                if reply.status in _REDIRECTS and reply.headers["Location"]:
                    url = self.onward(url, reply.headers["Location"])
                elif reply.status == 401 and url not in challenged:
                    challenged.add(url)
                    self._log_in(url, reply.headers.get("WWW-Authenticate", ""))
                else:
                    self._fail(url, reply)
        raise Refused(f"{shown_url(url)} redirects without end")

    def _fail(self, url: str, reply: http.client.HTTPResponse) -> NoReturn:
        text = f"{shown_url(url)} answered {reply.status} {reply.reason}"
        if reply.status in (408, 429) or reply.status >= 500:
            pause = reply.headers.get("Retry-After", "")
            self.c.stopping.wait(min(int(pause), 60) if pause.isdecimal() else 0)
            raise KubexmError(text)
        login = "; check the name, and the host's login in registry.auths"
        raise Refused(
            text
            + {401: login, 403: login, 404: "; check the name and the version"}.get(
                reply.status, ""
            )
        )

    def _log_in(self, url: str, challenge: str) -> None:
        auth, authorization = self.settings(urlsplit(url).netloc), ""
        if auth.username and auth.password:
            pair = to_bytes(f"{auth.username}:{auth.password.reveal()}")
            authorization = "Basic " + Secret(base64.b64encode(pair).decode()).reveal()
        terms = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        if challenge.lower().startswith("bearer") and "realm" in terms:
            realm = self.onward(url, terms["realm"])
            query = urlencode({key: terms[key] for key in ("service", "scope") if key in terms})
            realm += ("&" if "?" in realm else "?") + query
            with self._send(realm, "GET", {}, None, authorization) as reply:
                if reply.status != 200:
                    self._fail(realm, reply)
                grant = json.loads(self.read(reply))
            authorization = "Bearer " + (grant.get("token") or grant["access_token"])
        self._authorizations[_origin(url)] = authorization

    def _send(
        self,
        url: str,
        method: str,
        headers: Mapping[str, str],
        body: bytes | Source | None,
        authorization: str,
    ) -> http.client.HTTPResponse:
        host = urlsplit(url).netloc
        if "@" in host:
            raise Refused(f"move the login for {shown_url(url)} from the URL to registry.auths")
        self.check_stopping()
        request = urllib.request.Request(url, None, dict(headers), method=method)
        request.add_header("User-Agent", f"kubexm/{__version__}")
        if authorization:
            request.add_header("Authorization", authorization)
        request.data = self._counted(body.chunks()) if isinstance(body, Source) else body
        if isinstance(body, Source):
            request.add_header("Content-Length", str(body.size))
        if host not in self._openers:
            self._openers[host] = self._opener(self.settings(host))
        try:
            reply = self._openers[host].open(
                request, timeout=UPLOAD_PATIENCE if body else HTTP_PATIENCE
            )
        except (OSError, http.client.HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            if hasattr(cause, "verify_message"):
                raise Refused(
                    f"the certificate of {host} is not trusted ({cause.verify_message}); "
                    "name its CA in artifacts.caFile or registry.auths"
                ) from None
            raise KubexmError(f"cannot reach {shown_url(url)}: {cause}") from None
        return cast(http.client.HTTPResponse, reply)

    def _opener(self, auth: RegistryAuth) -> urllib.request.OpenerDirector:
        """Without urllib's own redirects, which hand credentials on, and without file: URLs."""
        import ssl

        context = ssl.create_default_context()
        for path in filter(None, (self.artifacts.ca_file, auth.ca_file)):
            try:
                context.load_verify_locations(path)
            except OSError as error:
                raise Refused(f"cannot use {path} as a CA: {error.strerror}") from None
        if auth.skip_tls_verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        proxy = self.artifacts.proxy
        proxies = dict.fromkeys(("http", "https"), proxy.reveal()) if proxy else None
        opener = urllib.request.OpenerDirector()
        for handler in (
            urllib.request.ProxyHandler(proxies),
            urllib.request.UnknownHandler(),
            urllib.request.HTTPHandler(),
            urllib.request.HTTPSHandler(context=context),
        ):
            opener.add_handler(handler)
        return opener

    def check_stopping(self, wait: float = 0) -> None:
        if self.c.stopping.wait(wait):
            raise Interrupted

    def _counted(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        untold = 0
        for chunk in chunks:
            self.check_stopping()
            yield chunk
            untold += len(chunk)
            if untold >= CHUNK:
                self.c.emit("transfer", detail=untold)
                untold = 0
        self.c.emit("transfer", detail=untold)

    def chunks(self, reply: http.client.HTTPResponse) -> Iterator[bytes]:
        try:
            yield from self._counted(iter(partial(reply.read1, CHUNK), b""))
        except (OSError, http.client.HTTPException) as error:
            raise KubexmError(f"{shown_url(reply.url)} broke off: {error}") from None
        if reply.length:  # http.client takes an early end for the end
            raise KubexmError(f"{shown_url(reply.url)} broke off before its end")

    def read(self, reply: http.client.HTTPResponse) -> bytes:
        data = bytearray()
        for chunk in self.chunks(reply):
            data += chunk
            if len(data) > MAX_DOCUMENT_SIZE:
                raise Refused(f"{shown_url(reply.url)} is over {size_text(MAX_DOCUMENT_SIZE)}")
        return bytes(data)


class Store:
    """A cache of files named by their SHA-256, which builds may share, even at the same time.

    A file gets its name only when it is whole, and is hashed again whenever it is used.
    """

    def __init__(self, root: Path, web: Web) -> None:
        self.root, self.web = root, web
        root.mkdir(0o700, parents=True, exist_ok=True)  # an addon's values may hold passwords
        for name in ("sha256", "notes", "drafts", "locks"):
            (root / name).mkdir(exist_ok=True)

    def get(self, sha256: str) -> Source | None:
        path = self.root / "sha256" / sha256
        found = Source.of(path) if path.is_file() else None
        return found if found and found.sha256 == sha256 else None

    def _admit(self, draft: Source) -> Source:
        path = self.root / "sha256" / draft.sha256
        if not self.get(draft.sha256):
            os.replace(draft.path, path)
        return replace(draft, path=path.absolute())

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.root / "drafts") as folder:
            yield Path(folder)

    def keep(self, write: Callable[[IO[bytes]], object]) -> Source:
        with self.scratch() as folder:
            with open(folder / "draft", "wb") as out:
                write(out)
            return self._admit(Source.of(folder / "draft"))

    def keep_chunks(self, chunks: Iterable[bytes]) -> Source:
        return self.keep(lambda out: out.writelines(chunks))

    @contextlib.contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        with open(self.root / "locks" / name, "wb") as lock:
            while True:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                self.web.check_stopping(wait=0.05)
            yield

    def remember(self, key: str, make: Callable[[], Source]) -> Source:
        """What `make` gave the first time. So a second build need not even ask for a checksum."""
        note = self.root / "notes" / digest_of(key)
        with self._locked(f"note-{note.name}"):
            found = self.get(note.read_text(errors="replace")) if note.exists() else None
            if not found:
                found = make()
                save_text(note, found.sha256)
            return found

    def download(self, url: str, sha256: str = "") -> Source:
        """Only a file with a checksum resumes: nothing else could tell that its halves match."""
        if not sha256:
            with self.web.open(url) as reply:
                return self.keep_chunks(self.web.chunks(reply))
        if not re.fullmatch(_SHA256, sha256):
            raise Refused(f"the checksum given for {shown_url(url)} is not a SHA-256")
        with self._locked(sha256):
            return self.get(sha256) or self._resume(url, sha256)

    def _resume(self, url: str, sha256: str) -> Source:
        part = self.root / "drafts" / f"{sha256}.part"
        have = part.stat().st_size if part.exists() else 0
        headers = {"Range": f"bytes={have}-"} if have else {}
        with self.web.open(url, headers=headers, allow=[416] if have else []) as reply:
            resumed = have and reply.status != 200
            if reply.status != 416:  # which says that nothing is left to fetch
                with open(part, "ab" if resumed else "wb") as out:
                    out.writelines(self.web.chunks(reply))
        draft = Source.of(part)
        try:
            if draft.sha256 == sha256:
                return self._admit(draft)
        finally:
            part.unlink(missing_ok=True)
        if resumed:  # the fault may lie in our half
            raise KubexmError(f"{shown_url(url)} did not resume cleanly")
        raise Refused(
            f"{shown_url(url)} has the wrong checksum: SHA-256 {draft.sha256}, where "
            f"{sha256} is published; do not trust this source"
        )

    def fetch(self, url: str, checksums: str = "") -> Source:
        """An upstream file, once. `checksums` is the URL of its SHA-256, or of a list with it."""

        def download() -> Source:
            sha256 = self._published(checksums, posixpath.basename(url)) if checksums else ""
            return self.download(self.web.mirrored(url), sha256)

        return self.remember(url, download)

    def _published(self, checksums: str, name: str) -> str:
        with self.web.open(self.web.mirrored(checksums)) as reply:
            text = self.web.read(reply).decode(errors="replace").strip()
        found = re.fullmatch(f"({_SHA256})", text) or re.search(
            rf"^({_SHA256}) +\*?(\S*/)?{re.escape(name)}\s*$", text, re.MULTILINE
        )
        if not found:
            raise Refused(f"{shown_url(reply.url)} holds no checksum for {name}")
        return found[1]

    def link(self, source: Source, target: Path) -> None:
        """Give a cached file a second name, in one step, for another build may be reading it."""
        if target.is_file() and not target.is_symlink() and target.samefile(source.path):
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with self.scratch() as folder:
            try:
                os.link(source.path, folder / "link")
            except OSError:  # a USB stick's file system has no links
                shutil.copyfile(source.path, folder / "link")
            os.replace(folder / "link", target)


# ==================================================================================================
# Registries: pulling and pushing images by the OCI distribution protocol
# ==================================================================================================

OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
# Each kind of manifest, and the kind of index that lists it.
INDEX_TYPES = {
    OCI_MANIFEST: "application/vnd.oci.image.index.v1+json",
    DOCKER_MANIFEST: "application/vnd.docker.distribution.manifest.list.v2+json",
}


@dataclass(frozen=True)
class ImageManifest:
    """A manifest or an index. Its bytes are its identity, so they are never written anew."""

    data: bytes

    @property
    def content(self) -> dict[str, Any]:
        return dict(json.loads(self.data))

    @property
    def digest(self) -> str:
        return "sha256:" + hashlib.sha256(self.data).hexdigest()

    @property
    def media_type(self) -> str:
        implied = INDEX_TYPES[OCI_MANIFEST] if "manifests" in self.content else OCI_MANIFEST
        return str(self.content.get("mediaType", implied))  # only OCI lets it be left out

    @property
    def blobs(self) -> list[str]:
        """Digests, the config's first."""
        return unique(each["digest"] for each in [self.content["config"], *self.content["layers"]])

    def descriptor(self, arch: str) -> dict[str, Any]:
        return {
            "mediaType": self.media_type,
            "digest": self.digest,
            "size": len(self.data),
            "platform": {"architecture": arch, "os": "linux"},
        }

    def narrowed(
        self, image: str, arch: str, load: Callable[[str], ImageManifest]
    ) -> ImageManifest:
        """The manifest for one architecture, if this is an index."""
        if "manifests" not in self.content:
            return self
        for entry in self.content["manifests"]:
            platform = entry.get("platform", {"os": "linux", "architecture": arch})
            if (platform["os"], platform["architecture"]) == ("linux", arch):
                return load(entry["digest"]).narrowed(image, arch, load)
        raise Refused(f"{image} is not published for linux/{arch}")


def _blob_path(digest: str) -> str:
    return "blobs/" + digest.replace(":", "/")


class Repository:
    """The place of one image, named in full, in its registry or in that registry's mirror."""

    def __init__(self, web: Web, image: str) -> None:
        self.web, self.image = web, image
        repository, self.reference = split_image(image)
        host, _, path = repository.partition("/")
        base = (web.artifacts.mirrors.get(host) or self._address(host)).rstrip("/")
        # A mirror such as Harbor keeps each upstream in a project: https://harbor/v2/PROJECT.
        self.url = f"{base}/{path}" if "/v2/" in urlsplit(base).path + "/" else f"{base}/v2/{path}"

    def _address(self, host: str) -> str:
        plain = self.web.settings(host).plain_http
        if not plain and host in (
            each.partition("/")[0] for each in self.web.registry.insecure_registries
        ):
            try:  # as for Docker, "insecure" means TLS unchecked if there is any, else none
                self.web.open(f"https://{host}/v2/", allow=range(400, 600)).close()
            except KubexmError:
                plain = True
        return self.web.mirrored(f"{'http' if plain else 'https'}://{registry_server(host)}")

    def manifest(self, reference: str, allow: Sequence[int] = ()) -> ImageManifest:
        """An empty one for a status in `allow`."""
        accept = {"Accept": ", ".join([*INDEX_TYPES, *INDEX_TYPES.values()])}
        url = f"{self.url}/manifests/{reference}"
        with self.web.open(url, headers=accept, allow=allow) as reply:
            if reply.status in allow:
                return ImageManifest(b"{}")
            found = ImageManifest(self.web.read(reply))
        promised = reference if ":" in reference else reply.headers["Docker-Content-Digest"]
        if promised and promised != found.digest:
            raise Refused(
                f"the manifest of {self.image} has the wrong checksum: {found.digest}, "
                f"not {promised}; do not trust this source"
            )
        return found

    def pull(self, store: Store, arch: str) -> Source:
        """An OCI archive of the image for one architecture."""
        manifest = self.manifest(self.reference).narrowed(self.image, arch, self.manifest)

        def blob(digest: str) -> Source:
            return store.download(f"{self.url}/blobs/{digest}", digest.partition(":")[2] or "none")

        built_for = json.loads(blob(manifest.blobs[0]).read())["architecture"]
        if built_for != arch:
            raise Refused(f"{self.image} is published only for {built_for}, not for {arch}")
        names = dict.fromkeys((IMAGE_NAME, "org.opencontainers.image.ref.name"), self.image)
        index = {
            "schemaVersion": 2,
            "manifests": [{**manifest.descriptor(arch), "annotations": names}],
        }
        members: list[tuple[str, bytes | Source]] = [
            ("oci-layout", b'{"imageLayoutVersion":"1.0.0"}'),
            ("index.json", to_bytes(to_json(index))),
            (_blob_path(manifest.digest), manifest.data),
            *((_blob_path(digest), blob(digest)) for digest in manifest.blobs),
        ]
        return store.keep(lambda out: write_tar(out, members))

    def has(self, reference: str, manifests: Iterable[ImageManifest]) -> bool:
        """An index that lists more counts too: an amd64 bundle must not evict the arm64 image."""
        found = self.manifest(reference, allow=[404])
        listed = {found.digest, *(each["digest"] for each in found.content.get("manifests", []))}
        return all(each.digest in listed for each in manifests)

    def push_blob(self, digest: str, source: Source) -> None:
        with self.web.open(f"{self.url}/blobs/{digest}", "HEAD", allow=[404]) as reply:
            if reply.status != 404:
                return
        with self.web.open(f"{self.url}/blobs/uploads/", "POST", body=b"") as reply:
            url = self.web.onward(reply.url, reply.headers["Location"])
        url += ("&" if "?" in url else "?") + urlencode({"digest": digest})
        self.web.open(url, "PUT", {"Content-Type": "application/octet-stream"}, source).close()

    def push_manifest(self, reference: str, manifest: ImageManifest) -> None:
        self.web.open(
            f"{self.url}/manifests/{reference}",
            "PUT",
            {"Content-Type": manifest.media_type},
            manifest.data,
        ).close()


# ==================================================================================================
# Addon files: charts, values and manifests, from this machine or from a chart repository
# ==================================================================================================


def _is_url(location: str) -> bool:
    return "://" in location


def addon_locations(addon: Addon) -> dict[str, str]:
    """Where each file comes from, by its name in a bundle. Empty for a chart in a repository."""
    places = {}
    for chart in addon.charts:
        places["chart.tgz"] = chart.path or (chart.name if _is_url(chart.name) else "")
        if chart.values_file:
            places["values.yaml"] = chart.values_file
    places.update({f"{number}.yaml": each for number, each in enumerate(addon.manifests)})
    return {f"addons/{addon.name}/{name}": place for name, place in places.items()}


def local_addon_files(addon: Addon, scratch: Path) -> dict[str, Source]:
    """Those that are on this machine now. A chart's folder is packed into `scratch`."""
    found = {name: _local_addon_file(addon, name, scratch) for name in addon_locations(addon)}
    return {name: source for name, source in found.items() if source}


def _local_addon_file(addon: Addon, name: str, scratch: Path) -> Source | None:
    location = addon_locations(addon)[name]
    if not location or _is_url(location):
        return None
    is_chart = name.endswith("/chart.tgz")
    # KubeKey's `path` is the folder that holds the chart called `name`.
    for path in (Path(location, addon.charts[0].name if is_chart else ""), Path(location)):
        if path.is_file():
            return Source.of(path)
        if is_chart and (path / "Chart.yaml").is_file():
            return _pack_chart(path, scratch / f"{addon.name}.tgz")
    return None


def _chart_files(folder: Path, ignored: Sequence[str], below: str = "") -> Iterator[str]:
    """Less what .helmignore names: helm applies that to a folder, but not to an archive."""
    for path in sorted((folder / below).iterdir()):
        name = below + path.name
        spellings = [
            each + end
            for each in (path.name, name, f"/{name}")
            for end in ("", "/" if path.is_dir() else "")
        ]
        if not any(fnmatch.filter(spellings, pattern) for pattern in ignored):
            yield from _chart_files(folder, ignored, f"{name}/") if path.is_dir() else [name]


def _pack_chart(folder: Path, output: Path) -> Source:
    """The same bytes for the same files, so that an unchanged chart is not installed again."""
    import gzip

    rules = folder / ".helmignore"
    lines = decode_text(read_limited(rules)).splitlines() if rules.is_file() else []
    names = _chart_files(folder, [".git", ".DS_Store", "._*", *map(str.strip, lines)])
    output.parent.mkdir(parents=True, exist_ok=True)
    with replacing(output) as out, gzip.GzipFile("", "wb", fileobj=out, mtime=0) as packed:
        write_tar(
            cast("IO[bytes]", packed),
            ((f"chart/{name}", Source.of(folder / name)) for name in names),
        )
    return Source.of(output)


def _index_entries(lines: Iterable[str], chart: str) -> Iterator[str]:
    """The text of each release of one chart. A whole index.yaml can be too large to parse."""
    lines = itertools.dropwhile(lambda line: not line.startswith("entries:"), lines)
    entry: list[str] = []
    inside, margin, dash = False, 0, 0  # the indents of the charts' names and of their releases
    for line in itertools.islice(lines, 1, None):
        text = line.strip()
        indent = len(line) - len(line.lstrip(" "))
        if text and not text.startswith("#"):
            margin = margin or indent
            if indent <= margin and not text.startswith("-"):
                if inside:
                    break
                inside = text.rstrip(":").strip("\"'") == chart
                continue
            dash = dash or (indent if inside else 0)
            if entry and indent == dash:
                yield "".join(entry)
                entry = []
        if dash:
            entry.append(line)
    if entry:
        yield "".join(entry)


def download_chart(store: Store, chart: Chart) -> Source:
    """With no version named, the newest that is not a pre-release, as helm would take."""
    url, wanted = chart.repo.rstrip("/") + "/index.yaml", chart.version.lstrip("v")
    index = store.download(store.web.mirrored(url))
    releases = {}
    with open(index.path, encoding="utf-8", errors="replace") as lines:
        for text in _index_entries(lines, chart.name):
            if wanted in text:
                release = parse_yaml(text)[0][0]
                version = str(release["version"]).lstrip("v")
                if version == wanted or not (wanted or "-" in version):
                    releases[version] = {key: release.get(key) for key in ("urls", "digest")}
    if not releases:
        raise Refused(f"{shown_url(url)} lists no chart {chart.name} {chart.version}".strip())
    release = releases[max(releases, key=version_tuple)]
    return store.download(
        store.web.mirrored(urljoin(url, release["urls"][0])),
        (release["digest"] or "").rpartition(":")[2],
    )


# ==================================================================================================
# Bundle building: the pipelines that fill a bundle, and that load a registry from one
# ==================================================================================================

TRANSFER_RETRY = RetryPolicy(attempts=6)
_TRANSFERS = ResourceConstraints(jobs_per_host=6)


@dataclass(frozen=True)
class Release:
    """Programs as upstream publishes them. {v} is the version, {a} the architecture."""

    component: str
    url: str
    checksums: str  # relative to the URL; {file} is the last part of that
    programs: Sequence[str]
    folder: str = "bin"


def _on_github(project: str, file: str) -> str:
    return f"https://github.com/{project}/releases/download/v{{v}}/{file}"


RELEASES = {
    **{
        name: Release(
            "kubernetes",
            "https://dl.k8s.io/release/v{v}/bin/linux/{a}/" + name,
            "{file}.sha256",
            [name],
        )
        for name in ("kubeadm", "kubelet", "kubectl")
    },
    # The static build, since the other needs a newer glibc than RHEL has.
    "containerd": Release(
        "containerd",
        _on_github("containerd/containerd", "containerd-static-{v}-linux-{a}.tar.gz"),
        "{file}.sha256sum",
        [name for name in CONTAINERD_PROGRAMS if name != "runc"],
    ),
    "runc": Release(
        "runc", _on_github("opencontainers/runc", "runc.{a}"), "runc.sha256sum", ["runc"]
    ),
    "etcd": Release(
        "etcd",
        _on_github("etcd-io/etcd", "etcd-v{v}-linux-{a}.tar.gz"),
        "SHA256SUMS",
        ["etcd", "etcdctl", "etcdutl"],
    ),
    "cni": Release(
        "cni",
        _on_github("containernetworking/plugins", "cni-plugins-linux-{a}-v{v}.tgz"),
        "{file}.sha256",
        BRIDGE_PLUGINS,
        folder="cni",
    ),
    "helm": Release(
        "helm", "https://get.helm.sh/helm-v{v}-linux-{a}.tar.gz", "{file}.sha256sum", ["helm"]
    ),
}
NETWORK_MANIFESTS = {
    "calico": "https://raw.githubusercontent.com/projectcalico/calico/v{v}/manifests/calico.yaml",
    "flannel": _on_github("flannel-io/flannel", "kube-flannel.yml"),
}
# Any Python must be able to parse this, to say what is wrong before kubexm.py is a SyntaxError.
ZIPAPP_MAIN = b"""\
import sys

if sys.version_info < (3, 8):
    sys.stderr.write("kubexm needs Python 3.8 or later; this is %d.%d\\n" % sys.version_info[:2])
    sys.exit(2)

import kubexm

sys.exit(kubexm.main())
"""


@dataclass
class Order:
    """What one bundle is to hold."""

    cluster: Cluster
    version: str
    architectures: Sequence[str]
    cache: Path

    @property
    def releases(self) -> dict[str, Release]:
        charts = any(addon.charts for addon in self.cluster.addons)
        return {name: each for name, each in RELEASES.items() if charts or name != "helm"}

    @property
    def versions(self) -> dict[str, str]:
        used = [each.component for each in self.releases.values()]
        used += NETWORK_MANIFESTS.keys() & {self.cluster.network.plugin}
        return {
            **{name: self.cluster.version_of(name, self.version) for name in used},
            "kubernetes": self.version,
        }

    @property
    def images(self) -> list[str]:
        """All but those that manifests name."""
        balancer = self.cluster.control_plane_endpoint.balancer
        needed = {
            "etcd": self.cluster.etcd.type == "kubeadm",
            "kube-vip": balancer == "kube-vip",
            "haproxy": balancer not in ("external", "kube-vip"),
        }  # a cluster may grow
        ours = [
            image
            for name, image in upstream_images(self.cluster, self.version).items()
            if needed.get(name, True)
        ]
        return unique(map(full_image_name, [*ours, *self.cluster.artifacts.images]))

    @property
    def folder(self) -> Path:
        """Named after the order, so that builds of different ones cannot disturb each other."""
        addons = [
            (
                addon_locations(addon),
                [(each.repo, each.name, each.version) for each in addon.charts],
            )
            for addon in self.cluster.addons
        ]
        wishes = (
            self.versions,
            sorted(self.architectures),
            self.images,
            addons,
            self.cluster.artifacts.packages,
            __file__,
        )
        return self.cache / "orders" / f"{self.version}-{digest_of(repr(wishes))[:16]}"


def _side_by_side(prefix: str, host: Host, steps: Iterable[Step]) -> ExecutionFragment:
    """A FragmentBuilder would chain these, since they are all on one host."""
    nodes = [
        ExecutionNode(f"{prefix}.{name}" + (f".{number}" if number > 1 else ""), step, [host])
        for name, alike in group_by(steps, lambda step: slug(step.name)).items()
        for number, step in enumerate(alike, 1)
    ]
    return ExecutionFragment(nodes, [node.id for node in nodes], [node.id for node in nodes])


class _LocalTask(Task[Config]):
    """Steps on the control node that need nothing from each other."""

    def __init__(self, name: str, steps: Callable[[Config], Iterable[Step]]) -> None:
        super().__init__(name)
        self._steps = steps

    def plan(self, c: TaskContext[Config]) -> ExecutionFragment:
        return _side_by_side(self.name, c.control_node, self._steps(c.config))


@contextlib.contextmanager
def _only_the_network_is_retried() -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        raise Refused(str(error)) from None
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        EOFError,
        tarfile.TarError,
    ) as error:
        raise Refused(
            f"what came is not of the expected format ({type(error).__name__}: {error}); "
            "check its source, and any mirror or proxy on the way"
        ) from None


def _placed(c: StepContext[Order]) -> set[str]:
    """The names that this run has put in the order's folder."""
    return c.cache("pipeline").remember("placed", set)


class _Gather(Step):
    """Put files in the order's folder. `files` finds them in the cache, or brings them there.

    With `expands` they are manifests, and the images that they name are pulled next.
    """

    def __init__(
        self, name: str, files: Callable[[Store], Mapping[str, Source]], expands: bool = False
    ) -> None:
        super().__init__(
            name, retry=TRANSFER_RETRY, limits=_TRANSFERS, expands=expands, cost=2 if expands else 1
        )
        self.files = files

    def run(self, c: StepContext[Order]) -> ExecutionFragment | None:
        order, images = c.config, []
        with _only_the_network_is_retried():
            store = Store(order.cache, Web(c, order.cluster.registry, order.cluster.artifacts))
            for name, source in self.files(store).items():
                store.link(source, order.folder / name)
                _placed(c).add(name)
                if self.expands:
                    text = decode_text(read_limited(source.path))
                    images += manifest_images(manifest_documents(text, name))
        further = [image for image in unique(images) if image not in order.images]
        return _side_by_side("images", c.host, _pulls(order, further)) if further else None


def _programs(release: Release, version: str, arch: str, store: Store) -> dict[str, Source]:
    url = release.url.format(v=version.lstrip("v"), a=arch)
    file = store.fetch(url, urljoin(url, release.checksums.format(file=posixpath.basename(url))))
    found = _unpack(store, file, release) if url.endswith("gz") else {release.programs[0]: file}
    if lacking := [name for name in release.programs if name not in found]:
        raise Refused(f"{url} holds no {name_some(lacking)}; choose another version")
    return {f"{arch}/{release.folder}/{name}": source for name, source in found.items()}


def _unpack(store: Store, archive: Source, release: Release) -> dict[str, Source]:
    """The release's programs; of the CNI plugins, all. An archive's own paths are never used."""
    found = {}
    with tarfile.open(archive.path, "r:gz") as tar:
        for member in tar:
            store.web.check_stopping()
            name = posixpath.basename(member.name)
            plugin = release.folder == "cni" and re.fullmatch(r"[a-z][a-z0-9-]*", name)
            if member.isreg() and (plugin or name in release.programs):
                content = cast("IO[bytes]", tar.extractfile(member))
                found[name] = store.keep(partial(shutil.copyfileobj, content))
    return found


def _image(image: str, arch: str, store: Store) -> dict[str, Source]:
    if not _IMAGE_REFERENCE.fullmatch(image):
        raise Refused(f"{image!r} is not an image's name")
    archive = store.remember(
        f"{arch} {image}", lambda: Repository(store.web, image).pull(store, arch)
    )
    label = slug(image.rpartition("/")[2])[:60]
    return {f"{arch}/images/{label}-{digest_of(image)[:8]}.tar": archive}


def _pulls(order: Order, images: Sequence[str]) -> list[Step]:
    return [
        _Gather(f"pull {image} for {arch}", partial(_image, image, arch))
        for arch in order.architectures
        for image in images
    ]


def _network_manifest(order: Order, store: Store) -> dict[str, Source]:
    plugin = order.cluster.network.plugin
    source = store.fetch(NETWORK_MANIFESTS[plugin].format(v=order.versions[plugin].lstrip("v")))
    network_manifest(order.cluster, decode_text(read_limited(source.path)))  # fail on this side
    return {f"manifests/{plugin}.yaml": source}


def _addon_file(addon: Addon, name: str, store: Store) -> dict[str, Source]:
    location = addon_locations(addon)[name]
    chart = addon.charts[0] if name.endswith("/chart.tgz") else Chart()
    with store.scratch() as scratch:
        if local := _local_addon_file(addon, name, scratch):
            return {name: store.keep_chunks(local.chunks())}
    if location.startswith(("http://", "https://")):
        return {name: store.fetch(location)}
    if chart.repo and not _is_url(location):
        key = f"{chart.repo} {chart.name} {chart.version}"
        return {name: store.remember(key, partial(download_chart, store, chart))}
    raise Refused(
        f"the addon {addon.name} needs {location or chart.name}, which is not on this "
        "machine; give a path, an http(s) URL or, for a chart, its repo"
    )


def _packages(system: str, folder: Path, store: Store) -> dict[str, Source]:
    files = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix in (".deb", ".rpm") and not _DESKTOP_LITTER.search(path.name)
    )
    if not files:
        raise Refused(f"artifacts.packages: there is no .deb or .rpm file in {folder}")
    below = system.replace("/", "/packages/")
    return {f"{below}/{path.name}": store.keep_chunks(Source.of(path).chunks()) for path in files}


def write_zipapp(out: IO[bytes]) -> None:
    """This very program, with the same bytes on every machine."""
    module = Path(__file__)
    if module.parent.is_file():  # running from a .pyz
        out.write(module.parent.read_bytes())
        return
    out.write(b"#!/usr/bin/env python3\n")
    with zipfile.ZipFile(out, "w") as archive:
        for name, content in (("__main__.py", ZIPAPP_MAIN), ("kubexm.py", module.read_bytes())):
            header = zipfile.ZipInfo(name)
            header.create_system, header.external_attr = 3, 0o100644 << 16
            archive.writestr(header, content.replace(b"\r\n", b"\n"))


def _gather_programs(order: Order) -> Iterator[Step]:
    yield _Gather("copy kubexm.pyz", lambda store: {"kubexm.pyz": store.keep(write_zipapp)})
    for arch in order.architectures:
        for name, release in order.releases.items():
            version = order.versions[release.component]
            yield _Gather(f"download {name} for {arch}", partial(_programs, release, version, arch))
    for system, folder in order.cluster.artifacts.packages.items():
        if system.partition("/")[0] in order.architectures:
            yield _Gather(f"copy the packages for {system}", partial(_packages, system, folder))


def _gather_manifests(order: Order) -> Iterator[Step]:
    if order.cluster.network.plugin in NETWORK_MANIFESTS:
        yield _Gather(
            f"download the {order.cluster.network.plugin} manifest",
            partial(_network_manifest, order),
            expands=True,
        )
    for addon in order.cluster.addons:
        for name in addon_locations(addon):
            yield _Gather(
                f"get {name}", partial(_addon_file, addon, name), expands=Path(name).stem.isdigit()
            )


def _sweep(c: StepContext[Order]) -> None:
    """An edited manifest or a folder of packages may ask for less than it did the last time."""
    folder, placed = c.config.folder, _placed(c)
    for path in list(folder.rglob("*")):
        if path.relative_to(folder).as_posix() not in placed and (
            path.is_symlink() or not path.is_dir()
        ):
            path.unlink(missing_ok=True)
    for draft in (c.config.cache / "drafts").iterdir():  # what killed builds left
        with contextlib.suppress(OSError):
            if draft.is_dir() and draft.stat().st_mtime < time.time() - 24 * 3600:
                shutil.rmtree(draft)


BUILD_BUNDLE: Pipeline[Order] = Pipeline(
    "bundle build",
    Module("programs", _LocalTask("programs", _gather_programs)),
    Module("manifests", _LocalTask("manifests", _gather_manifests)),
    Module("images", _LocalTask("images", lambda order: _pulls(order, order.images))),
    Module(
        "finish",
        _LocalTask("finish", lambda _: [Call("remove stale files", _sweep)]),
        needs=["programs", "manifests", "images"],
    ),
)


class _Push(Step):
    """One image, in every architecture that the bundle has of it."""

    def __init__(self, target: str, images: Mapping[str, Image]) -> None:
        super().__init__(f"push {target}", retry=TRANSFER_RETRY, limits=_TRANSFERS)
        self.target, self.images = target, images

    def _repository(self, c: StepContext[tuple[Cluster, Bundle]]) -> Repository:
        cluster = c.config[0]  # its mirrors and its proxy are for the other side of the gap
        web = Web(c, cluster.registry, Artifacts(ca_file=cluster.artifacts.ca_file))
        return Repository(web, self.target)

    def _manifest(self, bundle: Bundle, arch: str) -> ImageManifest:
        image = self.images[arch]
        blobs = bundle.blobs(image.archive)

        def load(digest: str) -> ImageManifest:
            return ImageManifest(blobs[_blob_path(digest)].read())

        return load(image.descriptor["digest"]).narrowed(image.name, arch, load)

    def _reference(self, manifests: Mapping[str, ImageManifest]) -> str:
        """A digest that names an upstream index cannot be had again from only some of its parts."""
        reference = split_image(self.target)[1]
        exact = [each.digest for each in manifests.values()] == [reference]
        return reference if exact else reference.replace("sha256:", "pinned-")

    def precheck(self, c: StepContext[tuple[Cluster, Bundle]]) -> bool:
        with _only_the_network_is_retried():
            manifests = {arch: self._manifest(c.config[1], arch) for arch in self.images}
            repository, reference = self._repository(c), self._reference(manifests)
            if reference != repository.reference:
                c.notice(
                    f"{self.target} pins an index that a bundle holds only a part of; "
                    f"name it {split_image(self.target)[0]}:{reference} instead"
                )
            return repository.has(reference, manifests.values())

    def run(self, c: StepContext[tuple[Cluster, Bundle]]) -> None:
        with _only_the_network_is_retried():
            bundle, repository = c.config[1], self._repository(c)
            manifests = {arch: self._manifest(bundle, arch) for arch in self.images}
            for arch, manifest in manifests.items():
                blobs = bundle.blobs(self.images[arch].archive)
                for digest in manifest.blobs:
                    repository.push_blob(digest, blobs[_blob_path(digest)])
                repository.push_manifest(manifest.digest, manifest)
            repository.push_manifest(self._reference(manifests), _joined(manifests))


def _joined(manifests: Mapping[str, ImageManifest]) -> ImageManifest:
    """An index of the architectures, if there are several."""
    first, *others = manifests.values()
    if not others:
        return first
    return ImageManifest(
        to_bytes(
            to_json(
                {
                    "schemaVersion": 2,
                    "mediaType": INDEX_TYPES[first.media_type],
                    "manifests": [each.descriptor(arch) for arch, each in manifests.items()],
                }
            )
        )
    )


def _pushes(config: tuple[Cluster, Bundle]) -> list[Step]:
    registry, bundle = config[0].registry, config[1]
    if not registry.private_registry:
        raise InputError("there is nowhere to push to; set registry.privateRegistry")
    targets: dict[str, dict[str, Image]] = defaultdict(dict)
    for arch, images in bundle.images.items():
        for image in images:
            target = private_image_name(registry, image.name)
            first = targets[target].setdefault(arch, image)
            if first.descriptor["digest"] != image.descriptor["digest"]:
                raise InputError(
                    f"{first.name} and {image.name} would both become {target}; "
                    "drop one of them, or registry.namespaceOverride"
                )
    return [_Push(target, images) for target, images in targets.items()]


PUSH_BUNDLE: Pipeline[tuple[Cluster, Bundle]] = Pipeline(
    "bundle push", Module("images", _LocalTask("images", _pushes))
)


# ==================================================================================================
# Site: the file, the bundle and what the hosts say, as one view for the recipes
# ==================================================================================================

RECORD_FORMAT = 1
BIN = "/usr/local/bin"
UNITS = "/etc/systemd/system"
OURS = "/etc/kubexm"
KUBE = "/etc/kubernetes"
PKI = f"{KUBE}/pki"
MANIFESTS = f"{KUBE}/manifests"
ADMIN_CONF = f"{KUBE}/admin.conf"
RECORD = f"{STATE_DIR}/cluster.json"
APPLIED = f"{STATE_DIR}/applied"  # what each setting was when it last took effect on this host
LOCK = "/run/kubexm.lock"


def state_probes(cluster: Cluster) -> dict[str, str]:
    marks = {
        "joined": f"-e {APPLIED}/joined -a -s {KUBE}/kubelet.conf",
        "founder": f"-e {APPLIED}/founder",
        "etcd-ca": f"-s {PKI}/etcd/ca.crt -a -s {PKI}/etcd/ca.key",
        "etcd-member": f"-e {APPLIED}/etcd-member -a -d {cluster.etcd.data_dir}/member/wal",
        "haproxy": f"-e {MANIFESTS}/haproxy.yaml",
        "deleting": f"-e {APPLIED}/deleting",
        "restoring": f"-e {APPLIED}/restoring",
    }
    return {
        "record": f"cat {RECORD}",
        "marks": "; ".join(f"[ ! \\( {test} \\) ] || echo {name}" for name, test in marks.items()),
        "authorities": f"sha256sum {PKI}/ca.crt {PKI}/etcd/ca.crt",
        "serving": f"[ -s {ADMIN_CONF} ] && {kubectl(cluster, 'get --raw /readyz', 3)}",
    }


def kubectl(cluster: Cluster, arguments: str, timeout: int = 30) -> str:
    """A command for a control plane, against its own API server."""
    return (
        f"kubectl --kubeconfig {ADMIN_CONF} --cache-dir {STATE_DIR}/cache "
        f"--server https://127.0.0.1:{cluster.control_plane_endpoint.bind_port} "
        f"--request-timeout {timeout}s {arguments}"
    )


def is_whole_record(record: Any) -> bool:
    def has(mapping: Any, **kinds: type) -> bool:
        return isinstance(mapping, dict) and all(
            isinstance(mapping.get(key), kind) for key, kind in kinds.items()
        )

    return (
        has(record, name=str, id=str, version=str, images=dict, fixed=dict, host=dict)
        and has(record["host"], name=str, address=str, roles=list)
        and has(record.get("upgradingFrom", record), version=str, images=dict)
        and len(version_tuple(record["version"])) == 3
    )


@dataclass(frozen=True)
class HostState:
    """How far a host has come, by its own records."""

    record: Mapping[str, Any] = field(default_factory=dict)
    marks: frozenset[str] = frozenset()
    authorities: Mapping[str, str] = field(default_factory=dict)  # digests by path

    @classmethod
    def read(cls, name: str, probes: Mapping[str, str]) -> HostState:
        try:
            record = json.loads(probes["record"] or "{}")
            if record and record["format"] > RECORD_FORMAT:
                raise InputError(f"{name} is managed by a newer kubexm; use that one")
            if record and not is_whole_record(record):
                raise ValueError
        except (ValueError, KeyError, TypeError):
            raise KubexmError(
                f"{name}: {RECORD} is damaged; copy it from another host of the "
                "cluster and correct its `host` part"
            ) from None
        marks = [*probes["marks"].split(), *(["serving"] if probes["serving"] == "ok" else [])]
        sums = map(str.split, probes["authorities"].splitlines())
        digests = {path: digest for digest, path in sums if digest != digest_of("")}
        return cls(record, frozenset(marks), digests) if record else cls()


@dataclass
class Request:
    """What the command line asks for, beyond the file."""

    node: str = ""  # to remove
    leaving: Sequence[Host] = ()  # that node, if the file lists it
    drain_timeout: float = 300
    force_drain: bool = False
    max_unavailable: int = 1
    archive: Path = Path()  # the backup to write, or to restore
    backup: Any = None  # that backup, opened


@dataclass
class Site:
    """The config that every recipe plans and runs with."""

    cluster: Cluster
    states: Mapping[str, HostState]  # of the hosts that answered
    id: str
    version: str
    images: Mapping[str, str]  # by short name
    bundle: Bundle | None = None  # a dry run has none, so only lazy values may use it
    request: Request = field(default_factory=Request)
    restoring: bool = False

    def has(self, host: Host, mark: str) -> bool:
        return host.name in self.states and mark in self.states[host.name].marks

    def marked(self, mark: str, *roles: str) -> list[Host]:
        hosts = self.cluster.having(*roles) if roles else self.cluster.hosts
        return [host for host in hosts if self.has(host, mark)]

    def takes_part(self, host: Host) -> bool:
        return self.has(host, "joined") or self.has(host, "etcd-member")

    def lacking(self, mark: str, *roles: str) -> list[Host]:
        return [
            host
            for host in self.cluster.having(*roles)
            if host.name in self.states and not self.has(host, mark)
        ]

    @cached_property
    def founded(self) -> bool:
        return bool(self.marked("joined", PLANE))

    @cached_property
    def upgrading(self) -> bool:
        """An upgrade was begun and has not finished."""
        return any("upgradingFrom" in state.record for state in self.states.values())

    @cached_property
    def founders(self) -> list[Host]:
        """Those that run kubeadm init. On restored data all do, and so keep their Nodes."""
        if self.founded:
            return []
        return self.planes if self.restoring else [self.leader]

    @cached_property
    def leader(self) -> Host:
        """The control plane to work through, chosen by evidence and not by the file's order."""
        planes = [host for host in self.planes if host.name in self.states] or self.planes
        return max(
            planes,
            key=lambda host: [
                self.has(host, "joined"),
                self.has(host, "serving"),
                not self.founded and self.has(host, "founder"),
                self.has(host, "etcd-ca"),
            ],
        )

    @cached_property
    def planes(self) -> list[Host]:
        """By name, so that reordering the file changes no setting."""
        return sorted(self.cluster.having(PLANE), key=lambda host: host.name)

    @cached_property
    def members(self) -> list[Host]:
        return sorted(self.cluster.having(ETCD), key=lambda host: host.name)

    @cached_property
    def has_workers(self) -> bool:
        return bool(self.cluster.having(WORKER))

    @property
    def minor(self) -> int:
        return version_tuple(self.version)[1]

    @property
    def files(self) -> Bundle:
        assert self.bundle
        return self.bundle

    def kubectl(self, arguments: str, timeout: int = 30) -> str:
        return kubectl(self.cluster, arguments, timeout)

    def runs_haproxy(self, host: Host) -> bool:
        balancer = self.cluster.control_plane_endpoint.balancer
        by_default = not balancer and (len(self.planes) > 1 or self.has(host, "haproxy"))
        return (
            PLANE not in host.roles
            and WORKER in host.roles
            and (balancer == "haproxy" or by_default)
        )


Planning = TaskContext[Site]
Running = StepContext[Site]


def is_node(host: Host) -> bool:
    """It runs a kubelet, as a host that is only an etcd member does not."""
    return PLANE in host.roles or WORKER in host.roles


def node_hosts(c: Planning) -> list[Host]:
    return c.hosts(PLANE, WORKER)


def fixed_settings(cluster: Cluster) -> dict[str, Any]:
    """What cannot change under a running cluster, by its key in the file."""
    network, endpoint, etcd = cluster.network, cluster.control_plane_endpoint, cluster.etcd
    return {
        "network.kubePodsCIDR": str(network.kube_pods_cidr),
        "network.kubeServiceCIDR": str(network.kube_service_cidr),
        "network.plugin": network.plugin,
        "kubernetes.dnsDomain": cluster.kubernetes.dns_domain,
        "kubernetes.nodeCidrMaskSize": cluster.kubernetes.node_cidr_mask_size,
        "controlPlaneEndpoint.domain": endpoint.domain,
        "controlPlaneEndpoint.port": endpoint.port,
        "etcd.type": etcd.type,
        "etcd.port": etcd.port,
        "etcd.peerPort": etcd.peer_port,
        "etcd.dataDir": etcd.data_dir,
        "registry.containerdDataDir": cluster.registry.containerd_data_dir,
    }


def host_record(c: Running, **extra: Any) -> str:
    site = c.config
    return to_json(
        {
            "format": RECORD_FORMAT,
            "name": site.cluster.name,
            "id": site.id,
            "version": site.version,
            "images": site.images,
            "fixed": fixed_settings(site.cluster),
            "host": {
                "name": c.host.name,
                "address": c.host.address,
                "roles": sorted(c.host.roles & {PLANE, WORKER, ETCD}),
            },
            **extra,
        }
    )


def read_states(runtime: Runtime[Cluster]) -> dict[str, HostState]:
    """Each answering host's state. A host of another cluster stops everything."""
    cluster = runtime.config
    states = {
        host.name: HostState.read(host.name, runtime.connected[host.name].facts.probes)
        for host in cluster.hosts
        if host.name in runtime.connected
    }
    owned = {name: state for name, state in states.items() if state.record}
    for name, state in owned.items():
        if state.record["name"] != cluster.name:
            raise InputError(
                f"{name} belongs to the cluster {state.record['name']}, not to "
                f"{cluster.name}; take it out of the file, or correct metadata.name"
            )
    identities = [{name: state.record["id"] for name, state in owned.items()}]
    identities += [
        {
            name: state.authorities[path]
            for name, state in owned.items()
            if path in state.authorities
        }
        for path in (f"{PKI}/ca.crt", f"{PKI}/etcd/ca.crt")
    ]
    for identity in identities:
        groups = group_by(identity, identity.__getitem__)
        if len(groups) > 1:
            raise InputError(
                "the file mixes hosts of different clusters: "
                + "; ".join(map(name_some, groups.values()))
                + ". List only one's"
            )
    return states


def assumed_states(cluster: Cluster, running: str) -> dict[str, HostState]:
    """For a dry run: a healthy cluster of the `running` version, or else fresh hosts."""
    marks = {
        WORKER: ["joined"],
        PLANE: ["joined", "serving", "etcd-ca"],
        ETCD: ["etcd-member", "etcd-ca"],
    }
    return {
        host.name: HostState(
            {
                "name": cluster.name,
                "id": "",
                "version": running,
                "images": {},
                "fixed": {},
                "host": {"name": host.name, "address": host.address, "roles": host.roles},
            },
            frozenset(mark for role in host.roles for mark in marks.get(role, ())),
        )
        if running
        else HostState()
        for host in cluster.hosts
    }


def make_site(
    cluster: Cluster,
    states: Mapping[str, HostState],
    bundle: Bundle | None = None,
    version: str = "",
) -> Site:
    """Without a bundle, the version and the images are those that the hosts recorded."""
    known = sorted(
        (state for state in states.values() if state.record),
        key=lambda state: ("joined" in state.marks, "serving" in state.marks),
    )
    record = known[-1].record if known else {}
    version = (
        version
        or (bundle and bundle.version)
        or record.get("version")
        or cluster.kubernetes.version
        or DEFAULT_VERSIONS["kubernetes"]
    )
    images = {
        name: private_image_name(cluster.registry, bundle.find_image(usual) if bundle else usual)
        for name, usual in upstream_images(cluster, version).items()
    }
    if not bundle and record.get("version") == version:
        images.update(record["images"])
    return Site(cluster, states, record.get("id") or secrets.token_hex(8), version, images, bundle)


def unsafe_changes(site: Site) -> list[str]:
    """Differences between the file and the hosts that no command can apply."""
    problems = []
    for host in filter(site.takes_part, site.cluster.hosts):
        record = site.states[host.name].record
        for key, wanted in fixed_settings(site.cluster).items():
            was = record["fixed"].get(key, wanted)
            if (
                was != wanted
                and (key, was) != ("network.plugin", "none")
                and (site.founded or key.startswith("etcd."))
            ):
                problems.append(
                    f"spec.{key} is {was} in the cluster and cannot become {wanted}; "
                    "set it back, or delete the cluster first"
                )
        was, again = record["host"], "remove-node takes it out, and create adds it anew"
        if (was["name"], was["address"]) != (host.name, host.address):
            problems.append(
                f"{host.name} ({host.address}) joined as {was['name']} "
                f"({was['address']}); set it back. To change it, {again}"
            )
        lost = {PLANE, ETCD} & set(was["roles"]) - host.roles
        promoted = PLANE in host.roles and PLANE not in was["roles"]
        if site.has(host, "joined") and (promoted or not is_node(host)):
            lost.add(WORKER)
        if lost:
            problems.append(f"{host.name} cannot give up the role {min(lost)} in place; {again}")
    return unique(problems)


@dataclass(frozen=True)
class View:
    """What the API server says, each kind by name. Pods are those of kube-system."""

    nodes: Mapping[str, Any]
    pods: Mapping[str, Any]
    deployments: Mapping[str, Any]
    marks: Mapping[str, str]  # digests of what has been applied to the cluster as a whole

    @classmethod
    def fetch(cls, site: Site, runner: Runner) -> View:
        command = site.kubectl("get nodes,pods,deployments,configmaps -n kube-system -o json", 20)
        kinds: dict[str, dict[str, Any]] = defaultdict(dict)
        for item in json.loads(runner.run(command, "read the nodes and system pods"))["items"]:
            kinds[item["kind"]][item["metadata"]["name"]] = item
        return cls(
            kinds["Node"],
            kinds["Pod"],
            kinds["Deployment"],
            kinds["ConfigMap"].get("kubexm", {}).get("data", {}),
        )

    @cached_property
    def pods_by_node(self) -> dict[str, list[Any]]:
        return group_by(self.pods.values(), lambda pod: pod["spec"].get("nodeName", ""))


def look(c: Running) -> View:
    """One recent answer serves every host's job, and an API server that is away is waited for."""
    site = c.config

    def fetch() -> View | CommandError:
        try:
            return View.fetch(site, c.runner_on(site.leader))
        except CommandError as error:
            return error

    view = c.cache("pipeline").remember("view", fetch, 0.5 + len(site.states) / 100)
    if isinstance(view, CommandError):
        raise NotYet(f"the API server on {site.leader.name} does not answer: {view}")
    return view


def node_of(c: Running) -> Any:
    node = look(c).nodes.get(c.host.name)
    if not node:
        raise NotYet("the node has not registered")
    return node


def not_ready(item: Any) -> str:
    """Why a node or a pod is not Ready, or nothing if it is."""
    status = item.get("status", {})
    conditions = status.get("conditions", ())
    ready: Any = next((each for each in conditions if each["type"] == "Ready"), {})
    if ready.get("status") == "True" and not item["metadata"].get("deletionTimestamp"):
        return ""
    waiting = [each["state"].get("waiting", {}) for each in status.get("containerStatuses", ())]
    causes = [
        f"{each.get('reason', '')} {each.get('message', '')}".strip()
        for each in [*waiting, ready, *conditions]
    ]
    return next(filter(None, causes), "not ready")


def node_address(node: Any) -> str:
    return str(
        next(
            (
                each["address"]
                for each in node["status"].get("addresses", ())
                if each["type"] == "InternalIP"
            ),
            "",
        )
    )


def once_in_cluster(
    site: Site, name: str, content: Lazy[str], script: Lazy[str], **options: Any
) -> Command:
    """A command that runs when `content` differs from the last time, whichever host ran it."""
    key = slug(name)

    def with_mark(c: Running) -> str:
        mark = {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": "kubexm", "namespace": "kube-system"},
            "data": {key: digest_of(value_of(content, c))},
        }
        return f"{value_of(script, c)}\n{applying(site, mark, f'kubexm-{key}')}"

    return Command(
        name,
        with_mark,
        lambda c: look(c).marks.get(key) == digest_of(value_of(content, c)),
        **{"retry": RetryPolicy(3, 2), "timeout": 300, **options},
    )


def applying(site: Site, item: Any, manager: str = "kubexm") -> str:
    apply = f"apply --server-side --force-conflicts --validate=false --field-manager {manager} -f -"
    return f"{printing(json.dumps(item))} | {site.kubectl(apply, 120)}"


def marking(name: str, content: str = "") -> str:
    """A script that notes on the host that something has taken effect."""
    return (
        f"mkdir -p {APPLIED}; echo {digest_of(content)} >{APPLIED}/.{name}; "
        f"sync {APPLIED}/.{name}; mv {APPLIED}/.{name} {APPLIED}/{name}"
    )


def is_marked(name: str, content: str = "") -> str:
    return f'[ "$(cat {APPLIED}/{name} 2>/dev/null)" = {digest_of(content)} ]'


def once_on_host(
    name: str, content: Lazy[str], script: Lazy[str], key: str = "", **options: Any
) -> Command:
    """A command that runs when `content` differs from the last time on this host."""
    key = key or slug(name)
    return Command(
        name,
        lambda c: f"{value_of(script, c)}\n{marking(key, value_of(content, c))}",
        lambda c: is_marked(key, value_of(content, c)),
        **options,
    )


def bundled(c: Running, folder: str, destination: str, *names: str) -> dict[str, Source]:
    """Files of the bundle for this host, by their paths on it. With no bundle, it keeps its own."""
    found = c.config.bundle.folder(f"{c.facts.arch}/{folder}") if c.config.bundle else {}
    return {
        f"{destination}/{posixpath.basename(name)}": source
        for name, source in found.items()
        if not names or posixpath.basename(name) in names
    }


def programs(name: str, *names: str) -> Upload:
    return Upload(name, lambda c: bundled(c, "bin", BIN, *names), 0o755)


def by_tenths(hosts: Sequence[Host]) -> Rolling:
    """For restarts on running nodes, so that a bad setting stops at the first few."""
    return Rolling(max(1, len(hosts) // 10))


def unit_file(description: str, service: Sequence[str], after: str = "") -> str:
    return "\n".join(
        [
            "[Unit]",
            f"Description={description}",
            "Wants=network-online.target",
            f"After=network-online.target {after}".strip(),
            "StartLimitIntervalSec=0",
            "",
            "[Service]",
            *service,
            "",
            "[Install]",
            "WantedBy=multi-user.target",
            "",
        ]
    )


def exec_start(program: str, flags: Mapping[str, str], *more: str) -> str:
    """Each flag stays one literal word, whatever systemd would otherwise expand in it."""
    words = (
        '"'
        + re.sub(r'["\\]', r"\\\g<0>", f"--{name}={value}").replace("%", "%%").replace("$", "$$")
        + '"'
        for name, value in flags.items()
    )
    return " \\\n  ".join([f"ExecStart={program}", *more, *words])


def listens_on(port: int) -> str:
    return f"grep -qs ':{port:04X} [0-9A-F]*:0000 0A ' /proc/net/tcp /proc/net/tcp6"


def read_files(paths: Sequence[str]) -> str:
    return "\n".join(f"echo '==> {path}'; cat {path}" for path in paths)


def split_files(text: str) -> dict[str, str]:
    parts = re.split(r"^==> (\S+)\n", text, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2]))


def share_files(
    plan: FragmentBuilder, what: str, source: Host, targets: Sequence[Host], paths: Sequence[str]
) -> None:
    """Copy keys between hosts through this machine's memory, never its disk."""
    handle: Handle[dict[str, str]] = Handle(what)
    if targets:
        plan.each_host([source], Fetch(f"read the {what}", read_files(paths), handle, split_files))
        plan.each_host(
            targets,
            Call(f"copy the {what}", lambda c: write_keys(c, c.get(handle)), needs=[handle]),
        )


def write_keys(c: Running, files: Mapping[str, str]) -> None:
    for path, content in files.items():
        c.runner.write(path, content, 0o644 if path.endswith((".crt", ".pub")) else 0o600)


# ==================================================================================================
# Recipes for the host: ownership, the system's settings, names, hooks
# ==================================================================================================

HOSTS_SCRIPT, ENDPOINT_FILE = f"{OURS}/sync-hosts", f"{OURS}/endpoint"
RESOLV_CONF = f"{OURS}/resolv.conf"
# A folder is ours to delete only if it was missing or empty when we came.
_OWN_TREES = """\
for tree in {trees}; do
  if noted "tree $tree" || noted "contents $tree" || noted "kept $tree"; then continue; fi
  {on_change}
  if [ ! -e "$tree" ]; then own_folder "${{tree%/*}}"; note "tree $tree"
  elif find "$tree/" ! -type d | grep -q .; then note "kept $tree"
  else note "contents $tree"; fi
done"""
_SYNC_HOSTS = f"""\
# Keeps kubexm's block in /etc/hosts, also after cloud-init has rewritten that file, and in the
# copies that host-network pods took when they started. With "check", fails if anything differs.
set -e
block=$(echo '# BEGIN kubexm'; cat {ENDPOINT_FILE} {OURS}/hosts; echo '# END kubexm')
range='/^# BEGIN kubexm$/,/^# END kubexm$/'
for file in /etc/hosts /var/lib/kubelet/pods/*/etc-hosts; do
  current=$(sed -n "${{range}}p" "$file" 2>/dev/null) || :
  [ "$file" = /etc/hosts ] || [ -n "$current" ] || continue
  [ "$current" != "$block" ] || continue
  [ "$1" != check ] || exit 1
  case $current in
    '' | *'# END kubexm') ;;
    *) echo "$file has lost its '# END kubexm' line; put it back" >&2; exit 1 ;;
  esac
  rest=$(sed "${{range}}d" "$file")
  cp -p "$file" "$file.kubexm"
  printf '%s\\n%s\\n' "$rest" "$block" >"$file.kubexm"
  sync "$file.kubexm"
  # A file that is mounted somewhere can only be rewritten in place.
  if [ "$file" != /etc/hosts ] || [ -L "$file" ] || ! mv "$file.kubexm" "$file" 2>/dev/null; then
    cat "$file.kubexm" >"$file"; rm "$file.kubexm"
  fi
done
"""
_MODULE_EVIDENCE = {
    "overlay": "grep -qw overlay /proc/filesystems",
    "br_netfilter": "[ -e /proc/sys/net/bridge ]",
    "ip_vs": "[ -e /proc/net/ip_vs ]",
}
_BUNDLED_PACKAGES = {
    "apt-get": """\
set --
for deb in ./*.deb; do
  have=$(dpkg-query -Wf '${db:Status-Status} ${Version}' "$(dpkg-deb -f "$deb" Package)" 2>&1) || :
  case $have in installed*)
    dpkg --compare-versions "${have#* }" lt "$(dpkg-deb -f "$deb" Version)" || continue ;;
  esac
  set -- "$@" "$deb"
done
export DEBIAN_FRONTEND=noninteractive; dpkg --configure -a
apt-get -qy -oDPkg::Lock::Timeout=120 -oDir::Etc::SourceList=/dev/null -oDir::Etc::SourceParts=- \\
  -oAPT::Sandbox::User=root --no-remove --no-install-recommends install "$@"
""",
    "dnf": "dnf -y --disablerepo='*' install ./*.rpm",
    "yum": "yum -y --disablerepo='*' localinstall ./*.rpm",
    "zypper": "zypper -n --disable-repositories install --allow-unsigned-rpm ./*.rpm",
}
# Programs that a node needs, and the package that has each for apt and for the others.
NODE_PACKAGES = {
    "ip": ("iproute2", "iproute"),
    "iptables": ("iptables", "iptables"),
    "mount": ("mount", "util-linux"),
    "losetup": ("mount", "util-linux"),
    "nsenter": ("util-linux", "util-linux"),
    "setsid": ("util-linux", "util-linux"),
    "find": ("findutils", "findutils"),
    "sed": ("sed", "sed"),
    "grep": ("grep", "grep"),
    "conntrack": ("conntrack", "conntrack-tools"),
}
HOST_PROBES = {
    "programs": f"for p in {' '.join(NODE_PACKAGES)} chronyd; do ! command -v $p >/dev/null "
    "|| echo $p; done",
    "mtu": "grep -H . /sys/class/net/*/mtu",
    "timesyncd": "ls /lib/systemd/systemd-timesyncd /usr/lib/systemd/systemd-timesyncd",
    "resolvers": "grep -H '^nameserver' /etc/resolv.conf /run/systemd/resolve/resolv.conf",
}


def owned_trees(c: Running) -> str:
    cluster = c.config.cluster
    trees = [OURS, KUBE, *([cluster.etcd.data_dir] if ETCD in c.host.roles else [])]
    if is_node(c.host):
        trees += [
            cluster.registry.containerd_data_dir,
            "/etc/containerd",
            "/run/containerd",
            "/opt/containerd",
            "/opt/cni/bin",
            "/etc/cni/net.d",
            "/var/lib/cni",
            "/run/cni",
            "/var/lib/kubelet",
            "/var/log/pods",
            "/var/log/containers",
            "/usr/libexec/kubernetes",
        ]
        trees += {
            "calico": ["/var/lib/calico", "/run/calico", "/var/log/calico"],
            "flannel": ["/run/flannel"],
        }.get(cluster.network.plugin, [])
    return shell_words(trees)


def claim_steps() -> list[Step]:
    return [
        File(RECORD, host_record, name="record the cluster's identity"),
        Command(
            "record the folders that it will own",
            lambda c: _OWN_TREES.format(trees=owned_trees(c), on_change=""),
            lambda c: _OWN_TREES.format(trees=owned_trees(c), on_change="exit 1"),
        ),
    ]


@task()
def claim_hosts(c: Planning, plan: FragmentBuilder) -> None:
    """Ownership is recorded before any change, so that a half-made host is never a stranger's."""
    plan.each_host(c.hosts(), *claim_steps())


@task(required=lambda c: c.failures)
def report_dead_hosts(c: Planning, plan: FragmentBuilder) -> None:
    """They are left out of all other work, and this step fails for them with the reason."""
    plan.each_host(
        [host for host in c.all_hosts if host.name in c.failures], Command("reach the host", "true")
    )


def bundled_packages(bundle: Bundle | None, facts: Facts) -> dict[str, Source]:
    for version in (facts.os_version, facts.os_version.partition(".")[0]):
        if bundle and (found := bundle.folder(f"{facts.arch}/packages/{facts.os}-{version}")):
            return {posixpath.basename(name): source for name, source in found.items()}
    return {}


def missing_programs(site: Site, host: Host, facts: Facts) -> list[str]:
    needed = set(NODE_PACKAGES if is_node(host) else ("setsid", "find", "sed", "grep"))
    if site.minor >= 32:
        needed.discard("conntrack")
    return sorted(needed - set(facts.probes.get("programs", "").split()))


def wanted_packages(c: Running) -> list[str]:
    system, manager = c.config.cluster.system, c.facts.package_manager
    names = []
    for program in missing_programs(c.config, c.host, c.facts):
        for_apt, for_others = NODE_PACKAGES[program]
        as_for_apt = manager == "apt-get" or (program, manager) == ("ip", "zypper")
        names.append(for_apt if as_for_apt else for_others)
    if system.ntp_servers and not uses_timesyncd(c.config, c.host, c.facts):
        names.append("chrony")
    return unique([*names, *(system.debs if manager == "apt-get" else system.rpms)])


def configures_os(c: Planning) -> bool:
    return not c.config.cluster.system.skip_configure_os


@task(required=configures_os)
def install_packages(c: Planning, plan: FragmentBuilder) -> None:
    def files(c: Running) -> dict[str, Source]:
        found = bundled_packages(c.config.bundle, c.facts)
        folder = digest_of("".join(source.sha256 for source in found.values()))[:12]
        return {f"{STATE_DIR}/packages/{folder}/{name}": source for name, source in found.items()}

    def folder(c: Running) -> str:
        return posixpath.dirname(next(iter(files(c))))

    plan.each_host(
        [
            host
            for host in c.hosts()
            if bundled_packages(c.config.bundle, c.facts[host.name])
            and c.facts[host.name].package_manager
        ],
        Upload("upload the bundled packages", files),
        once_on_host(
            "install the bundled packages",
            folder,
            lambda c: f"cd {folder(c)}\n" + _BUNDLED_PACKAGES[c.facts.package_manager],
            detach=True,
            hint="Add the packages that these depend on to the bundle.",
        ),
    )
    plan.each_host(c.hosts(), Packages(wanted_packages))


def keeps_swap(cluster: Cluster) -> bool:
    return cluster.kubernetes.kubelet_configuration.get("failSwapOn") is False


def kernel_steps(cluster: Cluster) -> list[Step]:
    modules = unique(
        [
            "overlay",
            "br_netfilter",
            *(["ip_vs"] if cluster.kubernetes.proxy_mode == "ipvs" else []),
            *cluster.system.modules,
        ]
    )
    # A feature may be built in, where modprobe fails; so look for the feature first.
    present = {
        name: _MODULE_EVIDENCE.get(name) or f"[ -d /sys/module/{name.replace('-', '_')} ]"
        for name in modules
    }
    sysctls = {
        "net.ipv4.ip_forward": "1",
        "net.bridge.bridge-nf-call-iptables": "1",
        **cluster.system.sysctl_params,
    }
    knobs = {
        "/proc/sys/" + key.replace(".", "/"): quote(" ".join(value.split()))
        for key, value in sysctls.items()
    }
    is_set = {
        path: f"""[ "$(tr -s '\\t' ' ' <{path})" = {value} ]""" for path, value in knobs.items()
    }
    return [
        File(
            "/etc/modules-load.d/kubexm.conf",
            "".join(f"{name}\n" for name in modules),
            name="list kernel modules for boot",
        ),
        Command(
            "load kernel modules",
            "\n".join(f"{test} || modprobe {name}" for name, test in present.items()),
            "\n".join(present.values()),
        ),
        # Named to sort last, after a hardening file that turns forwarding off.
        File(
            "/etc/sysctl.d/zz-kubexm.conf",
            "".join(f"{key} = {value}\n" for key, value in sysctls.items()),
            name="list sysctls for boot",
        ),
        Command(
            "set sysctls",
            "\n".join(
                f'{is_set[path]} || {{ note "sysctl {path} $(cat {path})"; '
                f"printf '%s\\n' {value} >{path}; }}"
                for path, value in knobs.items()
            ),
            "\n".join(is_set.values()),
        ),
    ]


@task(required=configures_os)
def configure_kernel(c: Planning, plan: FragmentBuilder) -> None:
    """Swap stays off after a reboot through the kubelet's unit, so /etc/fstab is never edited."""
    swap = Command(
        "turn swap off",
        "note 'swap on'; swapoff -a",
        "! grep -q '^/' /proc/swaps",
        hint="To keep swap, set kubernetes.kubeletConfiguration.failSwapOn to false.",
    )
    plan.each_host(
        node_hosts(c),
        None if keeps_swap(c.config.cluster) else swap,
        *kernel_steps(c.config.cluster),
    )


def serves_time(site: Site, host: Host) -> bool:
    return not {host.name, host.address}.isdisjoint(site.cluster.system.ntp_servers)


def uses_timesyncd(site: Site, host: Host, facts: Facts) -> bool:
    return (
        bool(facts.probes.get("timesyncd"))
        and not serves_time(site, host)
        and "chronyd" not in facts.probes["programs"].split()
    )


def time_servers(c: Running) -> list[str]:
    addresses = {host.name: host.address for host in c.config.cluster.hosts}
    named = (addresses.get(name, name) for name in c.config.cluster.system.ntp_servers)
    return [server for server in named if server != c.host.address]


def chrony_conf(c: Running) -> str:
    lines = [
        *(f"server {name} iburst" for name in time_servers(c)),
        "driftfile /var/lib/chrony/drift",
        "makestep 1 3",
        "rtcsync",
    ]
    if serves_time(c.config, c.host):
        lines += ["local stratum 10", *(f"allow {host.address}" for host in c.config.cluster.hosts)]
    return "\n".join(lines) + "\n"


@task(required=configures_os)
def configure_time(c: Planning, plan: FragmentBuilder) -> None:
    system = c.config.cluster.system
    if system.timezone:
        zone = f"/usr/share/zoneinfo/{system.timezone}"
        plan.each_host(
            c.hosts(),
            Command(
                "set the time zone",
                f"ls {zone}; own_file /etc/localtime; ln -sfn {zone} /etc/localtime",
                f"[ /etc/localtime -ef {zone} ]",
                hint="Check system.timezone, and that tzdata is there.",
            ),
        )

    def daemon(host: Host) -> str:
        facts = c.facts[host.name]
        if uses_timesyncd(c.config, host, facts):
            return "systemd-timesyncd"
        return "chrony" if facts.package_manager == "apt-get" else "chronyd"

    configs: dict[str, tuple[str, Lazy[str]]] = {
        "systemd-timesyncd": (
            "/etc/systemd/timesyncd.conf.d/kubexm.conf",
            lambda c: f"[Time]\nNTP={' '.join(time_servers(c))}\n",
        ),
        "chrony": ("/etc/chrony/chrony.conf", chrony_conf),
        "chronyd": ("/etc/chrony.conf", chrony_conf),
    }
    for unit, hosts in group_by(c.hosts() if system.ntp_servers else [], daemon).items():
        plan.each_host(hosts, File(*configs[unit]), Service(unit, [configs[unit][0]]))


def endpoint_line(c: Running, joining: bool = False) -> str:
    """Where the endpoint's name leads on this host: in the end, or while it is `joining`."""
    site, host = c.config, c.host
    endpoint = site.cluster.control_plane_endpoint
    if endpoint.balancer == "external" and (
        PLANE not in host.roles or endpoint.port != endpoint.bind_port
    ):
        address = endpoint.address
    elif joining and host not in site.founders:
        address = site.leader.address
    elif PLANE in host.roles:
        address = host.address
    elif site.runs_haproxy(host):
        address = "127.0.0.1"
    else:
        address = endpoint.address or site.planes[0].address
    return f"{address} {endpoint.domain}\n" if address else ""


def sync_hosts_file() -> Command:
    return Command(
        "update /etc/hosts",
        f"note 'block /etc/hosts'; sh {HOSTS_SCRIPT}",
        lambda c: (
            not would_change(c) & {ENDPOINT_FILE, f"{OURS}/hosts"} and f"sh {HOSTS_SCRIPT} check"
        ),
    )


def resolver_step(c: Running) -> tuple[str, str]:
    """How to make the pods' resolver file, and how to tell that it is made.

    A loopback resolver would send CoreDNS round in a circle, and with none it does not start.
    """
    listed = re.findall(r"^(\S+):nameserver\s+([\w.:]+)", c.facts.probes["resolvers"], re.MULTILINE)
    looping = [each for each in listed if each[1].startswith("127.") or each[1] == "::1"]
    for path, _ in listed:
        if path not in dict(looping):
            return f"ln -sfn {path} {RESOLV_CONF}", f'[ "$(readlink {RESOLV_CONF})" = {path} ]'
    servers = [each[1] for each in listed if each not in looping] or [c.host.address]
    lines = "\n".join(f"nameserver {server}" for server in unique(servers))
    return (
        f"rm -f {RESOLV_CONF}; echo '{lines}' >{RESOLV_CONF}",
        f"[ ! -L {RESOLV_CONF} ]; [ \"$(cat {RESOLV_CONF})\" = '{lines}' ]",
    )


@task()
def configure_names(c: Planning, plan: FragmentBuilder) -> None:
    site = c.config
    names = "".join(sorted(f"{host.address} {host.name}\n" for host in site.cluster.hosts))
    plan.each_host(
        site.lacking("joined", PLANE, WORKER),
        File(
            ENDPOINT_FILE, partial(endpoint_line, joining=True), name="map the endpoint for joining"
        ),
    )
    plan.each_host(
        node_hosts(c),
        File(HOSTS_SCRIPT, _SYNC_HOSTS),
        File(f"{OURS}/hosts", names, name="list the hosts' names"),
        sync_hosts_file(),
        Command(
            "choose the pods' resolver",
            lambda c: resolver_step(c)[0],
            lambda c: resolver_step(c)[1],
        ),
    )


def hook_steps(hook: Hook, key: str) -> list[Step | None]:
    """A hook runs once on a host, and again if its script or its materials change."""
    folder = f"{STATE_DIR}/hooks/{digest_of(key + hook.bash)[:12]}"

    def materials(c: Running) -> dict[str, Source]:
        def read() -> dict[str, Source]:
            files = {path.name: Source.of(path) for path in hook.materials if not path.is_dir()}
            files.update(
                (f"{path.name}/{name}", source.hashed())
                for path in hook.materials
                if path.is_dir()
                for name, source in folder_members(path).items()
            )
            return {f"{folder}/{name}": source for name, source in files.items()}

        return c.cache("task").remember(folder, read)

    name = f"run the hook {hook.name or digest_of(hook.bash)[:6]}"
    return [
        Upload("upload a hook's materials", materials, 0o755) if hook.materials else None,
        once_on_host(
            name,
            lambda c: "".join(each.sha256 for each in materials(c).values()),
            f"mkdir -p {folder}; cd {folder}; {printing(hook.bash)} >.hook\n"
            '"$(command -v bash || echo sh)" .hook',
            key=f"hook-{posixpath.basename(folder)}",
            detach=True,
            timeout=3600,
        ),
    ]


def hooks(key: str, after: Sequence[Task[Site]] = ()) -> Task[Site]:
    def declare(c: Planning, plan: FragmentBuilder) -> None:
        for hook in getattr(c.config.cluster.system, key):
            plan.each_host(c.hosts(*hook.roles), *hook_steps(hook, key), after=after)

    return Task(slug(f"{key} hooks"), declare)


# ==================================================================================================
# Recipes for the container runtime: containerd, registries, images
# ==================================================================================================

CONTAINERD_CONFIG, REGISTRY_HOSTS = "/etc/containerd/config.toml", "/etc/containerd/certs.d"
CONTAINERD_UNIT = f"{UNITS}/containerd.service"
TASKS = "/run/containerd/io.containerd.runtime.v2.task/k8s.io"
RUNC_ROOT = "/run/containerd/runc/k8s.io"
CTR = "ctr -n k8s.io"
PINNED = "io.cri-containerd.pinned"
CAP_SYS_RESOURCE = 1 << 24


def toml(tables: Mapping[str, Mapping[str, Any]]) -> str:
    """JSON's strings, numbers, booleans and lists are TOML's too."""
    return "\n".join(
        (name and f"[{name}]\n")
        + "".join(
            f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in table.items()
        )
        for name, table in tables.items()
    )


def containerd_config(c: Running) -> str:
    """Version 2, which 1.7 reads as it is and 2.x migrates when it starts."""
    cri, registry = 'plugins."io.containerd.grpc.v1.cri"', c.config.cluster.registry
    return toml(
        {
            "": {"version": 2, "root": registry.containerd_data_dir},
            cri: {
                "sandbox_image": c.config.images["pause"],
                # In a container without this capability, no pod could start otherwise.
                "restrict_oom_score_adj": not c.facts.capabilities & CAP_SYS_RESOURCE,
            },
            f"{cri}.cni": {"bin_dir": "/opt/cni/bin", "conf_dir": "/etc/cni/net.d"},
            f"{cri}.containerd.runtimes.runc": {"runtime_type": "io.containerd.runc.v2"},
            f"{cri}.containerd.runtimes.runc.options": {
                "SystemdCgroup": True,
                "BinaryName": f"{BIN}/runc",
            },
            f"{cri}.registry": {"config_path": REGISTRY_HOSTS},
            **{
                f'{cri}.registry.configs."{registry_server(host)}".auth': {
                    "username": auth.username,
                    "password": auth.password.reveal(),
                }
                for host, auth in registry.auths.items()
                if auth.password
            },
        }
    )


def registry_files(registry: Registry) -> Iterator[File]:
    """A hosts.toml for each registry that needs more than HTTPS with a public CA, and one that
    finds pushed images under their upstream names."""
    insecure = unique(re.sub(r"^\w+://|/.*", "", name) for name in registry.insecure_registries)

    def trust(host: str) -> dict[str, Any]:
        auth = registry.auths.get(host, RegistryAuth())
        return {
            **({"ca": f"{REGISTRY_HOSTS}/{host}/ca.crt"} if auth.ca_file else {}),
            **({"skip_verify": True} if auth.skip_tls_verify or host in insecure else {}),
        }

    mirrored = ["docker.io"] if registry.registry_mirrors else []
    for host in unique([*registry.auths, *insecure, *mirrored]):
        auth = registry.auths.get(host, RegistryAuth())
        served = registry_server(host)
        urls = [
            *(registry.registry_mirrors if host == "docker.io" else []),
            *([] if auth.plain_http else [f"https://{served}"]),
            *([f"http://{served}"] if auth.plain_http or host in insecure else []),
        ]
        if auth.ca_file:
            yield File(
                f"{REGISTRY_HOSTS}/{host}/ca.crt",
                local_text(auth.ca_file),
                name=f"trust the CA of {host}",
            )
        tables = {"": {"server": urls[-1], **trust(host)}}
        for url in urls:
            tables[f'host."{url}"'] = {
                "capabilities": ["pull", "resolve"],
                **trust(host if served in url else url.split("/")[2]),
            }
        yield File(
            f"{REGISTRY_HOSTS}/{host}/hosts.toml",
            toml(tables),
            name=f"configure the registry {host}",
        )
    if registry.private_registry and not registry.namespace_override:
        host, slash, path = registry.private_registry.partition("/")
        plain = registry.auths.get(host, RegistryAuth()).plain_http
        mirror = f'host."{"http" if plain else "https"}://{host}/v2{slash}{path}"'
        yield File(
            f"{REGISTRY_HOSTS}/_default/hosts.toml",
            toml(
                {
                    mirror: {
                        "capabilities": ["pull", "resolve"],
                        "override_path": True,
                        **trust(host),
                    }
                }
            ),
            name="look for every image in the private registry first",
        )


def local_text(path: Path) -> Callable[[Running], str]:
    return lambda _: decode_text(read_limited(path))


def containerd_steps(site: Site) -> list[Step]:
    """Restarting containerd leaves its containers running."""
    unit = unit_file(
        "containerd",
        [
            "Type=notify",
            f"ExecStart={BIN}/containerd",
            "Delegate=yes",
            "KillMode=process",
            "Restart=always",
            "RestartSec=2",
            "LimitNOFILE=1048576",
            "LimitNPROC=infinity",
            "TasksMax=infinity",
            "OOMScoreAdjust=-999",
        ],
        "local-fs.target",
    )
    files = list(registry_files(site.cluster.registry))
    stale = f"""\
for file in {REGISTRY_HOSTS}/*/*; do [ -e "$file" ] && noted "file $file" || continue
  case ' {" ".join(each.path for each in files)} ' in *" $file "*) ;; *) %s ;; esac
done"""
    return [
        *files,
        Command("forget unlisted registries", stale % 'rm "$file"', stale % "exit 1"),
        File(CONTAINERD_CONFIG, containerd_config, 0o600, "configure containerd"),
        File(CONTAINERD_UNIT, unit),
        Service(
            "containerd",
            [CONTAINERD_CONFIG, CONTAINERD_UNIT, f"{BIN}/containerd"],
            hint="If the program does not start at all, bundle a static build of it.",
        ),
    ]


@task()
def install_containerd(c: Planning, plan: FragmentBuilder) -> None:
    *files, service = containerd_steps(c.config)
    running = [host for host in node_hosts(c) if c.config.has(host, "joined")]
    plan.each_host(
        node_hosts(c), programs("install containerd and runc", *CONTAINERD_PROGRAMS), *files
    )
    plan.each_host(c.config.lacking("joined", PLANE, WORKER), service)
    plan.each_host(running, service, rolling=by_tenths(running))


def needed_images(site: Site, host: Host) -> list[str]:
    """Short names of kubexm's own images that this host's roles need."""
    cluster, is_plane = site.cluster, PLANE in host.roles
    needs = {
        "pause": True,
        "coredns": True,
        "kube-proxy": cluster.kubernetes.kube_proxy,
        **dict.fromkeys(PLANE_IMAGES, is_plane),
        "haproxy": site.runs_haproxy(host),
        "etcd": is_plane and cluster.etcd.type == "kubeadm",
        "kube-vip": is_plane and cluster.control_plane_endpoint.balancer == "kube-vip",
    }
    return [name for name, needed in needs.items() if needed]


def images_for(c: Running, first: bool) -> list[Image]:
    """The host's images: `first` those that it needs to join, then the rest of the bundle's."""
    site = c.config
    needed = {site.images[name] for name in needed_images(site, c.host)}
    unneeded = (
        set(site.images.values())
        - needed
        - set(map(full_image_name, site.cluster.artifacts.images))
    )
    early = {site.images[name] for name in (*PLANE_PODS, "pause")}
    return [
        image
        for image in (site.bundle.images[c.facts.arch] if site.bundle else ())
        if image.name not in unneeded and (image.name in early) == first
    ]


def pinned_images(c: Running) -> dict[str, str]:
    rows = map(str.split, c.runner.run(f"{CTR} images ls").splitlines())
    return {row[0]: row[2] for row in rows if row and f"{PINNED}=pinned" in row[-1]}


def import_step(name: str, first: bool) -> Call:
    """Images are pinned, or the kubelet would delete unused ones that it cannot pull again."""

    def all_there(c: Running) -> bool:
        pinned = pinned_images(c)
        c.memory["lacking"] = [
            image
            for image in images_for(c, first)
            if pinned.get(image.name) != image.descriptor["digest"]
        ]
        return not c.memory["lacking"]

    def load(c: Running) -> None:
        for archive, images in group_by(c.memory["lacking"], lambda image: image.archive).items():
            c.runner.pipe(
                c.config.files.files[archive],
                "\n".join(
                    [
                        f"{CTR} images import --local - >/dev/null",
                        *(
                            f"{CTR} images label {quote(image.name)} {PINNED}=pinned"
                            for image in images
                        ),
                    ]
                ),
            )

    return Call(name, load, all_there, limits=UPLOADS, cost=6, timeout=3600)


def imports_images(c: Planning) -> bool:
    return not c.config.cluster.registry.private_registry


@task(required=imports_images)
def import_first_images(c: Planning, plan: FragmentBuilder) -> None:
    plan.each_host(node_hosts(c), import_step("import the images for joining", True))


@task()
def import_other_images(c: Planning, plan: FragmentBuilder) -> None:
    plugins = Upload("install the CNI plugins", lambda c: bundled(c, "cni", "/opt/cni/bin"), 0o755)
    plan.each_host(
        node_hosts(c),
        plugins,
        import_step("import the other images", False) if imports_images(c) else None,
    )


# ==================================================================================================
# Recipes for kubeadm: its configuration, in the version that each Kubernetes needs
# ==================================================================================================

KUBEADM_CONFIG, ETCD_PKI_CONFIG = f"{OURS}/kubeadm.yaml", f"{OURS}/etcd-pki.yaml"
TOKEN_NOTE = "made by kubexm"
PLANE_TAINT = {"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"}


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in over.items():
        both_nest = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_nest else value
    return result


def given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value}


def documents(*items: Mapping[str, Any]) -> str:
    return "---\n".join(map(to_json, items))


def kubeadm_object(site: Site, kind: str, **body: Any) -> dict[str, Any]:
    version = "v1beta4" if site.minor >= 31 else "v1beta3"
    return {"apiVersion": f"kubeadm.k8s.io/{version}", "kind": kind, **body}


def extra_args(site: Site, flags: Mapping[str, str]) -> dict[str, Any]:
    listed = [{"name": name, "value": value} for name, value in sorted(flags.items())]
    return given(extraArgs=listed if site.minor >= 31 else dict(sorted(flags.items())))


def component_flags(site: Site) -> dict[str, dict[str, str]]:
    """The flags that the file adds to each control-plane program."""
    kubernetes = site.cluster.kubernetes
    gates = ",".join(f"{name}={str(on).lower()}" for name, on in kubernetes.feature_gates.items())
    flags = {
        # It fails its health check for longer than haproxy takes to notice, and then stops without
        # lingering for open watches.
        "kube-apiserver": {
            "shutdown-delay-duration": "5s",
            "shutdown-send-retry-after": "true",
            **kubernetes.apiserver_args,
        },
        "kube-controller-manager": {
            "node-cidr-mask-size": str(kubernetes.node_cidr_mask_size),
            **kubernetes.controller_manager_args,
        },
        "kube-scheduler": dict(kubernetes.scheduler_args),
    }
    for each in flags.values() if gates else ():
        each["feature-gates"] = ",".join(filter(None, [gates, each.get("feature-gates")]))
    return flags


def image_meta(image: str) -> dict[str, str]:
    """Pinned to the bundle's, since the tags that kubeadm asks for change between patches."""
    repository, tag = split_image(image)
    return {"imageRepository": repository.rpartition("/")[0], "imageTag": tag}


def client_url(site: Site, host: Host) -> str:
    return f"https://{host.address}:{site.cluster.etcd.port}"


def etcd_section(site: Site) -> dict[str, Any]:
    etcd = site.cluster.etcd
    if etcd.type == "kubeadm":
        return {
            "local": {
                **image_meta(site.images["etcd"]),
                "dataDir": etcd.data_dir,
                **extra_args(site, etcd.extra_args),
            }
        }
    if etcd.type == "kubexm":
        return {
            "external": {
                "endpoints": [client_url(site, host) for host in site.members],
                "caFile": f"{PKI}/etcd/ca.crt",
                "certFile": f"{PKI}/apiserver-etcd-client.crt",
                "keyFile": f"{PKI}/apiserver-etcd-client.key",
            }
        }
    return {
        "external": {
            "endpoints": etcd.external.endpoints,
            **{key: path for key, (path, _) in external_etcd_files(etcd).items()},
        }
    }


def external_etcd_files(etcd: Etcd) -> dict[str, tuple[str, Path]]:
    """Each file's place on a control plane, and on this machine."""
    files = {
        "caFile": ("ca.crt", etcd.external.ca_file),
        "certFile": ("client.crt", etcd.external.cert_file),
        "keyFile": ("client.key", etcd.external.key_file),
    }
    return {
        key: (f"{PKI}/external-etcd/{name}", path)
        for key, (name, path) in files.items()
        if path and etcd.type == "external"
    }


def certificate_names(site: Site) -> list[str]:
    endpoint = site.cluster.control_plane_endpoint
    names = {
        "localhost",
        "127.0.0.1",
        endpoint.domain,
        endpoint.address,
        *(name for host in site.planes for name in (host.name, host.address)),
        *site.cluster.kubernetes.apiserver_cert_extra_sans,
    }
    return sorted(names - {""})


def certificate_validity(site: Site) -> dict[str, Any]:
    seconds = site.cluster.kubernetes.certificate_validity
    return given(certificateValidityPeriod=seconds and site.minor >= 31 and f"{seconds:.0f}s")


def cluster_configuration(site: Site) -> dict[str, Any]:
    cluster, flags = site.cluster, component_flags(site)
    endpoint, network = cluster.control_plane_endpoint, cluster.network
    without_proxy = site.minor >= 31 and not cluster.kubernetes.kube_proxy
    return kubeadm_object(
        site,
        "ClusterConfiguration",
        kubernetesVersion=site.version,
        clusterName=cluster.kubernetes.cluster_name or cluster.name,
        controlPlaneEndpoint=f"{endpoint.domain}:{endpoint.port}",
        imageRepository=image_meta(site.images["kube-apiserver"])["imageRepository"],
        networking={
            "podSubnet": str(network.kube_pods_cidr),
            "serviceSubnet": str(network.kube_service_cidr),
            "dnsDomain": cluster.kubernetes.dns_domain,
        },
        etcd=etcd_section(site),
        dns=image_meta(site.images["coredns"]),
        apiServer={
            "certSANs": certificate_names(site),
            **extra_args(site, flags["kube-apiserver"]),
        },
        controllerManager=extra_args(site, flags["kube-controller-manager"]),
        scheduler=extra_args(site, flags["kube-scheduler"]),
        **certificate_validity(site),
        **given(proxy=without_proxy and {"disabled": True}),
    )


def kubelet_configuration(site: Site) -> dict[str, Any]:
    kubernetes = site.cluster.kubernetes
    return merged(
        {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "cgroupDriver": "systemd",
            "resolvConf": RESOLV_CONF,
            **given(
                maxPods=kubernetes.max_pods,
                podPidsLimit=kubernetes.pod_pids_limit,
                featureGates=kubernetes.feature_gates,
            ),
        },
        kubernetes.kubelet_configuration,
    )


def proxy_configuration(site: Site) -> dict[str, Any]:
    kubernetes = site.cluster.kubernetes
    masquerade = {
        "nftables" if kubernetes.proxy_mode == "nftables" else "iptables": kubernetes.masquerade_all
        and {"masqueradeAll": True}
    }
    return merged(
        {
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "mode": kubernetes.proxy_mode,
            **given(featureGates=kubernetes.feature_gates, **masquerade),
        },
        kubernetes.kube_proxy_configuration,
    )


def node_taints(site: Site, host: Host) -> list[dict[str, str]]:
    """A control plane takes workloads if it is a worker too, or if there is no worker."""
    own = [
        given(key=taint.key, value=taint.value, effect=taint.effect)
        for taint in site.cluster.specs[host.name].taints
    ]
    return [*([PLANE_TAINT] if WORKER not in host.roles and site.has_workers else []), *own]


def node_registration(site: Site, host: Host) -> dict[str, Any]:
    """kubeadm pulls nothing: the images are there, or the kubelet pulls them with our logins."""
    return {
        "name": host.name,
        "criSocket": "unix:///run/containerd/containerd.sock",
        "taints": node_taints(site, host),
        "imagePullPolicy": "Never",
    }


def api_endpoint(site: Site, host: Host) -> dict[str, Any]:
    return {
        "localAPIEndpoint": {
            "advertiseAddress": host.address,
            "bindPort": site.cluster.control_plane_endpoint.bind_port,
        }
    }


def init_configuration(site: Site, host: Host) -> dict[str, Any]:
    return kubeadm_object(
        site,
        "InitConfiguration",
        **api_endpoint(site, host),
        nodeRegistration=node_registration(site, host),
        bootstrapTokens=[{"description": TOKEN_NOTE, "ttl": "10m"}],
    )


def kubeadm_config(site: Site, host: Host) -> str:
    return documents(
        init_configuration(site, host),
        cluster_configuration(site),
        kubelet_configuration(site),
        proxy_configuration(site),
    )


def etcd_pki_config(site: Site, host: Host) -> str:
    """To kubeadm, etcd under systemd is external. This has it issue the certificates anyway."""
    return documents(
        init_configuration(site, host),
        kubeadm_object(
            site,
            "ClusterConfiguration",
            kubernetesVersion=site.version,
            etcd={"local": {"dataDir": site.cluster.etcd.data_dir}},
            **certificate_validity(site),
        ),
    )


def join_config(site: Site, host: Host, token: str) -> str:
    return documents(
        kubeadm_object(
            site,
            "JoinConfiguration",
            nodeRegistration=node_registration(site, host),
            discovery={
                "file": {"kubeConfigPath": f"{OURS}/discovery.conf"},
                "tlsBootstrapToken": token,
            },
            **given(controlPlane=PLANE in host.roles and api_endpoint(site, host)),
        )
    )


def kubeadm_config_step() -> File:
    return File(KUBEADM_CONFIG, lambda c: kubeadm_config(c.config, c.host))


def issuing(config: str, certificates: Mapping[str, str]) -> str:
    """A script that makes each missing certificate, given as kubeadm's name and the file's."""
    return "\n".join(
        f"[ -s {PKI}/{file}.crt -a -s {PKI}/{file}.key ] || "
        f"{{ rm -f {PKI}/{file}.crt {PKI}/{file}.key; "
        f"kubeadm init phase certs {name} --config {config}; "
        f"sync {PKI}/{file}.crt {PKI}/{file}.key; }}"
        for name, file in certificates.items()
    )


def issue_step(name: str, config: str, certificates: Mapping[str, str]) -> Command:
    return Command(
        name,
        issuing(config, certificates),
        "\n".join(
            f"[ -s {PKI}/{file}.crt -a -s {PKI}/{file}.key ]" for file in certificates.values()
        ),
        detach=True,
        cost=2,
    )


@task()
def install_kubeadm(c: Planning, plan: FragmentBuilder) -> None:
    plan.each_host(c.hosts(), programs("install kubeadm", "kubeadm"))


# ==================================================================================================
# Recipes for etcd: under systemd, and the membership of either kind
# ==================================================================================================

ETCD_UNIT, ETCD_BOOTSTRAP = f"{UNITS}/etcd.service", f"{OURS}/etcd-bootstrap.env"
ETCD_TOOLS = ("etcdctl", "etcdutl")
ETCD_PROGRAMS = ("etcd", *ETCD_TOOLS)
ETCD_AUTHORITY = (f"{PKI}/etcd/ca.key", f"{PKI}/etcd/ca.crt")
ETCD_CERTIFICATES = {
    "etcd-server": "etcd/server",
    "etcd-peer": "etcd/peer",
    "etcd-healthcheck-client": "etcd/healthcheck-client",
}
ETCD_CLIENT_CERTIFICATE = {"apiserver-etcd-client": "apiserver-etcd-client"}
ETCD_JOURNAL = "journalctl -u etcd -n 8 --no-pager -o cat"


def etcd_programs(cluster: Cluster) -> Sequence[str]:
    """What a member's host needs. A stacked member runs from an image."""
    return ETCD_PROGRAMS if cluster.etcd.type == "kubexm" else ETCD_TOOLS


def peer_url(site: Site, address: str) -> str:
    return f"https://{address}:{site.cluster.etcd.peer_port}"


def etcdctl(urls: Iterable[str], arguments: str, ca: str = "ca") -> str:
    return (
        f"etcdctl --cacert {PKI}/etcd/{ca}.crt --cert {PKI}/etcd/healthcheck-client.crt "
        f"--key {PKI}/etcd/healthcheck-client.key --dial-timeout 2s "
        f"--endpoints {quote(','.join(urls))} {arguments}"
    )


def etcd_is_healthy(c: Running) -> str:
    return etcdctl([client_url(c.config, c.host)], "endpoint health --command-timeout 2s")


def await_etcd() -> WaitFor:
    return WaitFor(
        "wait for etcd",
        etcd_is_healthy,
        120,
        diagnose=ETCD_JOURNAL,
        hint="Most members must be up and reach each other on the peer port. A member "
        "that was removed while it was down must be cleaned with remove-node.",
    )


def etcd_unit(c: Running) -> str:
    site, etcd = c.config, c.config.cluster.etcd
    flags = {
        "name": c.host.name,
        "data-dir": etcd.data_dir,
        "listen-client-urls": f"{client_url(site, c.host)},https://127.0.0.1:{etcd.port}",
        "advertise-client-urls": client_url(site, c.host),
        "listen-peer-urls": peer_url(site, c.host.address),
        "initial-advertise-peer-urls": peer_url(site, c.host.address),
    }
    for prefix, name in (("", "server"), ("peer-", "peer")):
        flags.update(
            {
                f"{prefix}client-cert-auth": "true",
                f"{prefix}trusted-ca-file": f"{PKI}/etcd/ca.crt",
                f"{prefix}cert-file": f"{PKI}/etcd/{name}.crt",
                f"{prefix}key-file": f"{PKI}/etcd/{name}.key",
            }
        )
    # The first members are listed in a file of their own, so that growth changes no unit.
    return unit_file(
        "etcd",
        [
            "Type=notify",
            f"EnvironmentFile={ETCD_BOOTSTRAP}",
            exec_start(f"{BIN}/etcd", {**flags, **etcd.extra_args}),
            "Restart=always",
            "RestartSec=2",
            "TimeoutStartSec=0",
            "LimitNOFILE=65536",
        ],
        "local-fs.target",
    )


def etcd_bootstrap(site: Site, peers: Mapping[str, str], state: str) -> str:
    return (
        f"ETCD_INITIAL_CLUSTER={','.join(f'{name}={url}' for name, url in peers.items())}\n"
        f"ETCD_INITIAL_CLUSTER_STATE={state}\nETCD_INITIAL_CLUSTER_TOKEN={site.id}\n"
    )


def first_peers(site: Site) -> dict[str, str]:
    return {host.name: peer_url(site, host.address) for host in site.members}


def etcd_service(**options: Any) -> Service:
    """Never waited for by systemd, to which a member is not ready before there is a quorum."""
    return Service("etcd", [ETCD_UNIT, f"{BIN}/etcd"], wait=False, **options)


@dataclass(frozen=True)
class Member:
    id: str
    name: str  # empty until it has started once
    peer_url: str
    client_url: str
    learner: bool


def settled_members(site: Site) -> list[Host]:
    """The hosts that hold etcd's data, and its client."""
    mark = "etcd-member" if site.cluster.etcd.type == "kubexm" else "joined"
    return site.marked(mark, ETCD) or [host for host in [site.leader] if ETCD in host.roles]


def ask_etcd(site: Site, runner: Runner, arguments: str) -> str:
    """Membership changes are refused for some seconds after another, so failure means waiting."""
    try:
        return runner.run(
            etcdctl((client_url(site, host) for host in settled_members(site)), arguments)
        )
    except CommandError as error:
        raise NotYet(f"etcd says: {last_lines(error.reply.stderr, 1)}") from None


def list_members(site: Site, runner: Runner) -> list[Member]:
    listing = json.loads(ask_etcd(site, runner, "member list -w json"))
    return [
        Member(
            f"{each['ID']:x}",
            each.get("name", ""),
            each["peerURLs"][0],
            each.get("clientURLs", [""])[0],
            each.get("isLearner", False),
        )
        for each in listing["members"]
    ]


def healthy_members(members: Sequence[Member], runner: Runner) -> list[Member]:
    urls = [member.client_url for member in members if member.client_url]
    reply = runner.attempt(etcdctl(urls, "endpoint health --command-timeout 3s -w json"))
    healthy = {each["endpoint"] for each in json.loads(reply.stdout or "[]") if each["health"]}
    return [member for member in members if member.client_url in healthy]


def own_member(c: Running) -> Member | None:
    url = peer_url(c.config, c.host.address)
    return next((each for each in list_members(c.config, c.runner) if each.peer_url == url), None)


def spare_quorum(c: Running) -> None:
    """Refuse to stop this member if the others could not carry on. With two, they never could."""
    voters = [member for member in list_members(c.config, c.runner) if not member.learner]
    others = [member for member in healthy_members(voters, c.runner) if member.name != c.host.name]
    if len(voters) > 2 and len(others) <= len(voters) // 2:
        raise KubexmError(
            f"restarting it would cost etcd its quorum: only {len(others)} of the "
            f"other {len(voters) - 1} members are healthy. "
            "Repair or remove those first"
        )


def drop_wiped_member(c: Running) -> None:
    """A member that once ran here and has lost its data can only come back as a new one."""
    member = own_member(c)
    data = f"{c.config.cluster.etcd.data_dir}/member/wal"
    if member and member.name and not c.runner_on(c.host).succeeds(f"[ -d {data} ]"):
        ask_etcd(c.config, c.runner, f"member remove {member.id}")


def add_learner(c: Running) -> None:
    site, url = c.config, peer_url(c.config, c.host.address)
    drop_wiped_member(c)
    if not own_member(c):
        # Data from a membership that has ended would keep it from starting.
        data = f"{site.cluster.etcd.data_dir}/member"
        c.runner.run(
            f"systemctl stop etcd 2>/dev/null || :; "
            f"[ ! -d {data} ] || mv {data} {data}.removed-$(date +%s)"
        )
        ask_etcd(site, c.runner, f"member add {c.host.name} --learner --peer-urls {url}")
    peers = {
        c.host.name if member.peer_url == url else member.name or member.id: member.peer_url
        for member in list_members(site, c.runner)
    }
    if c.host.name not in peers:
        raise NotYet("the new member is not listed yet")
    c.runner.write(ETCD_BOOTSTRAP, etcd_bootstrap(site, peers, "existing"))


def promote_learner(c: Running) -> None:
    member = own_member(c)
    if member and member.learner:
        ask_etcd(c.config, c.runner, f"member promote {member.id}")


def note_member() -> Command:
    """Should it ever find its data gone, it must then refuse to start, not found a new cluster."""
    return once_on_host(
        "note the member",
        "",
        f"sed -i 's/STATE=new$/STATE=existing/' {ETCD_BOOTSTRAP}; sync {ETCD_BOOTSTRAP}",
        "etcd-member",
    )


def etcd_under_systemd(c: Planning) -> bool:
    return c.config.cluster.etcd.type == "kubexm"


def etcd_has_formed(c: Planning) -> bool:
    return bool(c.config.marked("etcd-member"))


def etcd_pki_step() -> File:
    return File(ETCD_PKI_CONFIG, lambda c: etcd_pki_config(c.config, c.host))


@task(required=etcd_under_systemd)
def issue_etcd_certificates(c: Planning, plan: FragmentBuilder) -> None:
    """Every control plane and member keeps the CA's key, so that any of them can be lost."""
    site = c.config
    holders = site.marked("etcd-ca", PLANE, ETCD)
    source = holders[0] if holders else site.leader
    plan.each_host(c.hosts(PLANE, ETCD), etcd_pki_step())
    if not holders and not site.founded:
        plan.each_host(
            [source], issue_step("create the etcd CA", ETCD_PKI_CONFIG, {"etcd-ca": "etcd/ca"})
        )
    share_files(
        plan,
        "etcd CA",
        source,
        [host for host in site.lacking("etcd-ca", PLANE, ETCD) if host is not source],
        ETCD_AUTHORITY,
    )
    plan.each_host(
        c.hosts(ETCD),
        issue_step("issue the member's certificates", ETCD_PKI_CONFIG, ETCD_CERTIFICATES),
    )
    plan.each_host(
        c.hosts(PLANE),
        issue_step(
            "issue the API server's etcd certificate", ETCD_PKI_CONFIG, ETCD_CLIENT_CERTIFICATE
        ),
    )


@task()
def install_etcd_client(c: Planning, plan: FragmentBuilder) -> None:
    """kubeadm runs stacked etcd itself, and external etcd needs only its certificates."""
    etcd = c.config.cluster.etcd
    if etcd.type == "kubeadm":
        plan.each_host(c.hosts(ETCD), programs("install etcdctl", *ETCD_TOOLS))
    plan.each_host(
        c.hosts(PLANE),
        *(
            File(path, local_text(local), 0o600)
            for path, local in external_etcd_files(etcd).values()
        ),
    )


@task(required=etcd_under_systemd)
def install_etcd(c: Planning, plan: FragmentBuilder) -> None:
    """A running member keeps its program, which only `upgrade` replaces."""
    plan.each_host(
        c.config.lacking("etcd-member", ETCD),
        programs("install etcd", *ETCD_PROGRAMS),
        File(ETCD_UNIT, etcd_unit),
    )


@task(required=lambda c: etcd_under_systemd(c) and not etcd_has_formed(c) and not c.config.founded)
def bootstrap_etcd(c: Planning, plan: FragmentBuilder) -> None:
    """Start all members together: none reports ready before there is a quorum."""
    plan.each_host(
        c.hosts(ETCD),
        File(ETCD_BOOTSTRAP, etcd_bootstrap(c.config, first_peers(c.config), "new")),
        etcd_service(),
        await_etcd(),
        note_member(),
    )


@task(required=lambda c: etcd_under_systemd(c) and etcd_has_formed(c))
def grow_etcd(c: Planning, plan: FragmentBuilder) -> None:
    """New members come one at a time, as learners, which cannot cost the others their quorum."""
    site = c.config
    started = plan.each_host(
        site.marked("etcd-member", ETCD),
        Command(
            "start stopped members",
            "systemctl --no-block start etcd",
            "systemctl is-active etcd | grep -q '^activ'",
        ),
    )
    plan.each_host(
        site.lacking("etcd-member", ETCD),
        Call("add as a learner", add_learner, timeout=120),
        etcd_service(),
        Call("promote the learner", promote_learner, timeout=300, diagnose=ETCD_JOURNAL),
        await_etcd(),
        note_member(),
        after=started,
        rolling=Rolling(),
    )


@task(required=etcd_under_systemd)
def reconfigure_etcd(c: Planning, plan: FragmentBuilder) -> None:
    plan.each_host(
        c.config.marked("etcd-member", ETCD),
        File(ETCD_UNIT, etcd_unit),
        etcd_service(guard=spare_quorum),
        await_etcd(),
        after=[grow_etcd],
        rolling=Rolling(),
    )


# ==================================================================================================
# Recipes for the control plane: founding, joining and changed settings
# ==================================================================================================

KUBELET_UNIT = f"{UNITS}/kubelet.service"
KUBELET_PKI = "/var/lib/kubelet/pki"
KUBELET_CLIENT = f"{KUBELET_PKI}/kubelet-client-current.pem"
KUBELET_SETTINGS = f"{OURS}/kubelet-configuration.json"
AUTHORITIES = [
    f"{PKI}/{name}"
    for name in ("ca.key", "ca.crt", "sa.key", "sa.pub", "front-proxy-ca.key", "front-proxy-ca.crt")
]
JOIN_TICKET: Handle[tuple[Secret, str]] = Handle("join token")  # with the CA, in base64
KUBELET_JOURNAL = "journalctl -u kubelet -n 200 --no-pager -o cat | grep -v '^I[0-9]' | tail -n 3"
# A program that rejects a flag says so in its first line, and then prints its usage.
PLANE_EVIDENCE = f"""{KUBELET_JOURNAL}
for name in etcd {" ".join(PLANE_IMAGES)}; do
  log=$(ls -t /var/log/pods/kube-system_$name-*/$name/*.log 2>/dev/null | head -n 1)
  [ -z "$log" ] || grep -qsF "\\"io.kubernetes.cri.container-name\\":\\"$name\\"" \\
    {TASKS}/*/config.json || {{ sed -n '1{{/stderr . [a-z]/p}}' "$log"; tail -n 3 "$log"; }} |
    cut -d' ' -f4- | sed "/./!d; s/^/$name: /"
done"""
PLANE_HINT = (
    "Look for a flag or setting from the cluster file in the lines above. The whole logs "
    "are in `journalctl -u kubelet` and under /var/log/pods on the host."
)
# What kubexm's own preflight has judged, or what a resumed attempt has itself left there.
_CHECKED_ALREADY = [
    "NumCPU",
    "Mem",
    "Swap",
    "Hostname",
    "Port-10250",
    "Port-10257",
    "Port-10259",
    "Port-2379",
    "Port-2380",
    "DirAvailable--etc-kubernetes-manifests",
    "FileAvailable--etc-kubernetes-pki-ca.crt",
    *(f"FileAvailable--etc-kubernetes-manifests-{name}.yaml" for name in PLANE_PODS),
]
# Prints the task folder of a static pod's running container.
CONTAINER_OF = f"""container_of() {{
  for spec in $(grep -lsF "\\"io.kubernetes.cri.sandbox-name\\":\\"$1\\"" {TASKS}/*/config.json); do
    ! grep -qsF '"io.kubernetes.cri.container-type":"container"' $spec || echo ${{spec%/*}}
  done
}}
started_since() {{ [ -n "$(find "$(container_of $1)/init.pid" -newer $2 2>/dev/null)" ]; }}
"""


def signalling(pod: str, signal_name: str) -> str:
    """After CONTAINER_OF: a script that signals a static pod's container, if it runs."""
    return (
        f"for task in $(container_of {pod}); do "
        f"runc --root {RUNC_ROOT} kill ${{task##*/}} {signal_name}; done"
    )


def kubelet_unit(c: Running) -> str:
    cluster = c.config.cluster
    flags = {
        "bootstrap-kubeconfig": f"{KUBE}/bootstrap-kubelet.conf",
        "kubeconfig": f"{KUBE}/kubelet.conf",
        "config": "/var/lib/kubelet/config.yaml",
        "hostname-override": c.host.name,
        "node-ip": c.host.address,
        **cluster.kubernetes.kubelet_args,
    }
    swap = (
        []
        if keeps_swap(cluster) or cluster.system.skip_configure_os
        else ["ExecStartPre=-/bin/sh -c 'swapoff -a'"]
    )
    return unit_file(
        "kubelet",
        [
            "EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env",
            *swap,
            f"ExecStartPre=-/bin/sh {HOSTS_SCRIPT}",
            exec_start(f"{BIN}/kubelet", flags, "$KUBELET_KUBEADM_ARGS"),
            "Restart=always",
            "RestartSec=2",
        ],
        "containerd.service swap.target",
    )


def kubelet_settings(c: Running) -> str:
    return to_json(kubelet_configuration(c.config))


def kubelet_service(verb: str = "restart") -> Service:
    """It restarts when the endpoint moves too, or would cling to a control plane that may die."""
    return Service(
        "kubelet", [KUBELET_UNIT, KUBELET_SETTINGS, ENDPOINT_FILE, f"{BIN}/kubelet"], verb=verb
    )


def await_kubelet(site: Site) -> WaitFor:
    port = site.cluster.kubernetes.kubelet_configuration.get("port", 10250)
    return WaitFor(
        "wait for the kubelet",
        listens_on(int(port)),
        60,
        diagnose=KUBELET_JOURNAL,
        hint="Check kubernetes.kubeletArgs and kubernetes.kubeletConfiguration.",
    )


@task()
def install_kubelet(c: Planning, plan: FragmentBuilder) -> None:
    plan.each_host(c.hosts(PLANE), programs("install kubectl", "kubectl"))
    plan.each_host(node_hosts(c), programs("install kubelet", "kubelet"))
    plan.each_host(
        c.config.lacking("joined", PLANE, WORKER),
        File(KUBELET_UNIT, kubelet_unit),
        File(KUBELET_SETTINGS, kubelet_settings),
        kubelet_service("enable"),
    )


def stop_when_crashing(c: Running) -> None:
    """kubeadm would wait four minutes for a program that keeps dying."""
    names = " ".join(f"/var/log/pods/kube-system_{name}-*/{name}/*.log" for name in PLANE_PODS)
    seen = c.runner.run(f"systemctl show -p NRestarts kubelet; ls {names} 2>/dev/null || :")
    starts = c.memory.setdefault("starts", {})
    for entry in seen.split():
        # A log is numbered by its start, and those before it may be gone before we look.
        log = re.fullmatch(r"(.*/)(\d+)\.log", entry)
        for start in [f"{log[1]}{n}" for n in range(int(log[2]) + 1)] if log else [entry]:
            starts.setdefault(start, "ticket" in c.memory)
    counts = Counter(
        entry.split("/")[-2] if "/" in entry else "the kubelet"
        for entry, since_we_began in starts.items()
        if since_we_began
    )
    for name, count in counts.items():
        if count > 3 or (
            count == 3
            and name != "etcd"
            and not c.runner.succeeds(
                f'{CONTAINER_OF}[ -n "$(container_of {quote(f"{name}-{c.host.name}")})" ]'
            )
        ):
            raise KubexmError(f"{name} keeps crashing")


def plane_command(
    name: str, script: Lazy[str], unless: Condition | None = None, **options: Any
) -> Command:
    """A long command that starts or restarts Kubernetes programs on its host."""
    return Command(
        name,
        script,
        unless,
        detach=True,
        watch=stop_when_crashing,
        **{"diagnose": PLANE_EVIDENCE, "hint": PLANE_HINT, "cost": 20, **options},
    )


def waived_by_kubeadm(cluster: Cluster) -> list[str]:
    old_cgroups = cluster.kubernetes.kubelet_configuration.get("failCgroupV1") is False
    return ["SystemVerification"] if old_cgroups or "cgroups" in cluster.waive else []


def kubeadm_checks(site: Site, skip: Sequence[str] = ()) -> str:
    cluster = site.cluster
    ignored = [
        *_CHECKED_ALREADY,
        f"Port-{cluster.control_plane_endpoint.bind_port}",
        "DirAvailable-" + cluster.etcd.data_dir.replace("/", "-"),
        *waived_by_kubeadm(cluster),
        *(["ExternalEtcdVersion"] if site.founded else []),
    ]  # fails if one member is down
    if site.minor < 31 or cluster.global_.skip_preflight:  # before 1.31 they need crictl
        skip = [*skip, "preflight"]
    return f"--ignore-preflight-errors {','.join(ignored)} --skip-phases={','.join(skip)}"


def plane_settings(site: Site) -> str:
    """What the static pods are made from."""
    configuration = cluster_configuration(site)
    return to_json(
        [
            component_flags(site),
            configuration["etcd"].get("external"),
            site.images["kube-apiserver"],
        ]
    )


def noting_plane(site: Site) -> str:
    """Keeps the manifests as kubeadm wrote them, so that an edit by hand can be told later."""
    return f"mkdir -p {APPLIED}/manifests; cp {MANIFESTS}/*.yaml {APPLIED}/manifests\n" + marking(
        "control-plane", plane_settings(site)
    )


def noting_join(c: Running) -> str:
    site = c.config
    plane = [
        noting_plane(site),
        marking("names", " ".join(certificate_names(site))),
        marking("stacked-etcd", to_json(etcd_section(site).get("local"))),
    ]
    return "\n".join(
        [
            *(plane if PLANE in c.host.roles else []),
            marking("kubelet", kubelet_settings(c)),
            f"sync -f {KUBE} /var/lib/kubelet",
            marking("joined"),
        ]
    )


# All but the CAs is made again: a power cut may have left half a file, or the settings changed.
_CLEAR_ATTEMPT = (
    "systemctl stop kubelet\n"
    f"rm -f {KUBE}/*.conf {PKI}/apiserver.* {PKI}/apiserver-kubelet-client.* "
    f"{PKI}/front-proxy-client.* /var/lib/kubelet/pki/kubelet*\n"
    f"mkdir -p {MANIFESTS}; find {KUBE} -type f -name '[!.]*' -empty -delete"
)


def init_script(c: Running) -> str:
    """Add-ons come later, once there are nodes to spread them over."""
    authorities = {"ca": "ca", "front-proxy-ca": "front-proxy-ca"}
    if c.config.cluster.etcd.type == "kubeadm":
        authorities["etcd-ca"] = "etcd/ca"
    return "\n".join(
        [
            marking("founder"),
            _CLEAR_ATTEMPT,
            f"[ -s {PKI}/sa.pub ] || rm -f {PKI}/sa.key",
            issuing(KUBEADM_CONFIG, authorities),
            f"kubeadm init --config {KUBEADM_CONFIG} --skip-token-print "
            + kubeadm_checks(c.config, ["addon", "show-join-command"]),
            noting_join(c),
        ]
    )


def may_change_settings(c: Planning) -> bool:
    """A dead node can be removed in the middle of an upgrade, which then owns the settings."""
    return not (c.config.request.node and c.config.upgrading)


@task(required=may_change_settings)
def configure_kubeadm(c: Planning, plan: FragmentBuilder) -> None:
    plan.each_host(
        c.hosts(PLANE),
        kubeadm_config_step(),
        Command(
            "validate it",
            f"kubeadm config validate --config {KUBEADM_CONFIG}\n"
            f"cp {KUBEADM_CONFIG} {STATE_DIR}/valid.yaml",
            lambda c: (
                KUBEADM_CONFIG not in would_change(c)
                and f'[ "$(cat {KUBEADM_CONFIG})" = "$(cat {STATE_DIR}/valid.yaml)" ]'
            ),
            hint="Check kubernetes.kubeletConfiguration and kubernetes.kubeProxyConfiguration.",
        ),
    )


def refuse_old_data(c: Running) -> None:
    if ask_etcd(c.config, c.runner, "get /registry --prefix --keys-only --limit 1").strip():
        raise KubexmError(
            "etcd holds a cluster whose control planes are gone, and a new CA would "
            "not fit it; `restore` a backup, or `delete` first"
        )


@task()
def found_cluster(c: Planning, plan: FragmentBuilder) -> None:
    site = c.config
    if site.founders and etcd_has_formed(c) and not site.has(site.leader, "founder"):
        plan.each_host(
            [site.leader],
            Call(
                "see that etcd is empty",
                refuse_old_data,
                changes=False,
                via=settled_members(site)[0],
                timeout=120,
            ),
        )
    plan.each_host(
        site.founders, plane_command("kubeadm init", init_script), after=[bootstrap_etcd, grow_etcd]
    )


def plane_is_healthy(c: Running) -> str:
    site, flags = c.config, component_flags(c.config)
    checks = [site.kubectl("get --raw /readyz", 3)]
    for name, port in (("kube-controller-manager", "10257"), ("kube-scheduler", "10259")):
        bound = flags[name].get("bind-address", "0.0.0.0").replace("0.0.0.0", "127.0.0.1")
        server = quote(f"https://{bound}:{flags[name].get('secure-port', port)}")
        probe = f"--server {server} --insecure-skip-tls-verify get --raw /healthz"
        checks.append(site.kubectl(probe, 3))
    return " && ".join(checks)


def await_plane() -> WaitFor:
    return WaitFor(
        "wait for the control plane", plane_is_healthy, diagnose=PLANE_EVIDENCE, hint=PLANE_HINT
    )


def stored_settings(site: Site) -> str:
    return to_json([cluster_configuration(site), kubelet_configuration(site)])


@task(required=may_change_settings)
def publish_settings(c: Planning, plan: FragmentBuilder) -> None:
    """Joining hosts read their settings from the cluster, so these go first."""
    site = c.config
    upload = "\n".join(
        f"kubeadm init phase upload-config {part} --config {KUBEADM_CONFIG}"
        for part in ("kubeadm", "kubelet")
    )
    plan.each_host(
        [site.leader],
        once_in_cluster(
            site, "store the settings", stored_settings(site), upload if site.founded else ""
        ),
        after=[grow_etcd],
    )


def joiners(c: Planning) -> list[Host]:
    site = c.config
    return [host for host in site.lacking("joined", PLANE, WORKER) if host not in site.founders]


def joining_planes(c: Planning) -> list[Host]:
    return [host for host in joiners(c) if PLANE in host.roles]


def make_ticket(c: Running) -> tuple[Secret, str]:
    token, ca = c.runner.run(
        f"kubeadm token create --kubeconfig {ADMIN_CONF} --ttl 2h "
        f"--description {quote(TOKEN_NOTE)}; base64 -w0 {PKI}/ca.crt",
        "kubeadm token create",
    ).split()
    return Secret(token), ca


def clear_old_node(c: Running) -> None:
    """kubeadm refuses a name that is still registered, as after a power cut or a reinstall."""
    address = node_address(node_of(c))
    if address not in ("", c.host.address):
        raise KubexmError(
            f"the cluster has a node of this name at {address}; take that one out "
            "with remove-node, or choose another name"
        )
    c.runner_on(c.host).run("systemctl stop kubelet")
    c.runner.run(c.config.kubectl(f"delete node {c.host.name} --ignore-not-found"))


def kubeconfig_for(name: str, servers: Mapping[str, Any], user: Mapping[str, str]) -> str:
    return to_json(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": next(iter(servers)),
            "clusters": [{"name": key, "cluster": server} for key, server in servers.items()],
            "contexts": [
                {"name": key, "context": {"cluster": key, "user": name}} for key in servers
            ],
            "users": [{"name": name, "user": user}],
        }
    )


def issuing_kubelet_client(host: Host) -> str:
    """For a control plane: prints a certificate and key for that host's kubelet."""
    return (
        f"issued=$(kubeadm kubeconfig user --config {KUBEADM_CONFIG} --org system:nodes "
        f"--client-name system:node:{host.name})\n"
        """for part in $(echo "$issued" | sed -n 's/.*client-.*-data: //p'); do """
        "echo $part | base64 -d; done"
    )


def own_kubelet_client(host: Host) -> str:
    """A joining control plane's kubelet would ask its own API server for one before that is up,
    and then back off for half a minute."""
    path = f"{KUBELET_PKI}/kubelet-client-first.pem"
    return (
        f"mkdir -p {KUBELET_PKI}; (umask 077; {{ {issuing_kubelet_client(host)}; }} >{path})\n"
        f"ln -s {path} {KUBELET_CLIENT}"
    )


def join_script(c: Running) -> str:
    site, (token, ca) = c.config, c.get(JOIN_TICKET)
    endpoint = site.cluster.control_plane_endpoint
    discovery = kubeconfig_for(
        "join",
        {
            "join": {
                "server": f"https://{endpoint.domain}:{endpoint.port}",
                "certificate-authority-data": ca,
            }
        },
        {"token": token.reveal()},
    )
    # A worker's kubelet is refused until it has its certificate. It would go on backing off, and
    # meanwhile fail its first pods for want of the list of Services.
    start_afresh = "" if PLANE in c.host.roles else "systemctl restart kubelet"
    # A half-joined stacked member may already count towards the quorum, so it must keep running.
    return "\n".join(
        [
            f"trap 'rm -f {OURS}/discovery.conf {OURS}/join.yaml' EXIT",
            _CLEAR_ATTEMPT,
            f"(umask 077; {printing(discovery)} >{OURS}/discovery.conf",
            f"{printing(join_config(site, c.host, token.reveal()))} >{OURS}/join.yaml)",
            own_kubelet_client(c.host) if PLANE in c.host.roles else "",
            f"kubeadm join --config {OURS}/join.yaml {kubeadm_checks(site)}",
            start_afresh,
            noting_join(c),
        ]
    )


def join_steps(site: Site) -> list[Step]:
    return [
        Call(
            "clear an earlier attempt",
            clear_old_node,
            lambda c: c.host.name not in look(c).nodes,
            via=site.leader,
            needs=[JOIN_TICKET],
        ),
        plane_command("kubeadm join", join_script, cost=10),
    ]


@task(required=joiners)
def prepare_joins(c: Planning, plan: FragmentBuilder) -> None:
    site = c.config
    stacked = ETCD_AUTHORITY if site.cluster.etcd.type == "kubeadm" else ()
    plan.each_host(
        [site.leader],
        Call("make a join token", make_ticket, gives=JOIN_TICKET, retry=RetryPolicy(5, 2)),
    )
    share_files(plan, "cluster's CAs", site.leader, joining_planes(c), [*AUTHORITIES, *stacked])


@task(required=joiners)
def join_nodes(c: Planning, plan: FragmentBuilder) -> None:
    """All at once, but for stacked etcd, which admits one learner at a time."""
    site, stacked = c.config, c.config.cluster.etcd.type == "kubeadm"
    drop = Call("drop a wiped etcd member", drop_wiped_member, via=site.leader, timeout=120)
    plan.each_host(
        joining_planes(c),
        drop if stacked else None,
        *join_steps(site),
        rolling=Rolling() if stacked else None,
    )
    plan.each_host([host for host in joiners(c) if PLANE not in host.roles], *join_steps(site))


@task()
def revoke_tokens(c: Planning, plan: FragmentBuilder) -> None:
    """Also those of a run that was killed."""
    site, note = c.config, base64.b64encode(TOKEN_NOTE.encode()).decode()
    ours = site.kubectl(
        "-n kube-system get secrets --field-selector type=bootstrap.kubernetes.io/token "
        f"""-o 'jsonpath={{.items[?(@.data.description=="{note}")].metadata.name}}'"""
    )
    plan.each_host(
        [site.leader],
        Command(
            "revoke the join tokens",
            f"names=$({ours})\n"
            + site.kubectl("-n kube-system delete secret --ignore-not-found $names"),
            f'names=$({ours}); [ -z "$names" ]',
            retry=RetryPolicy(5, 2),
        ),
        after_settled=[join_nodes],
    )


def hand_edits(c: Running) -> list[str]:
    """Lines that somebody added to the static pods, which writing them anew would lose."""
    wanted = {**component_flags(c.config), "etcd": c.config.cluster.etcd.extra_args}
    edits = []
    for name, flags in wanted.items():
        written = c.runner.read(f"{APPLIED}/manifests/{name}.yaml")
        known = {
            *map(str.strip, (written or "").splitlines()),
            *(f"- --{flag}={value}" for flag, value in flags.items()),
        }
        now = c.runner.read(f"{MANIFESTS}/{name}.yaml") if written else ""
        edits += [
            f"{name}.yaml: {line.strip()}"
            for line in (now or "").splitlines()
            if line.strip() and line.strip() not in known
        ]
    return edits


def refuse_hand_edits(c: Running) -> None:
    # While a change of ours is unfinished, the manifests differ for that reason.
    edits = [] if c.runner.succeeds(f"[ -d {STATE_DIR}/previous ]") else hand_edits(c)
    if edits:
        raise KubexmError(
            "\n".join(
                [
                    f"{MANIFESTS} has edits that this would erase:",
                    *edits,
                    "Put them in the cluster file (kubernetes.apiserverArgs and "
                    "the like), or undo them",
                ]
            )
        )


KEEP_PREVIOUS = (
    f"[ -d {STATE_DIR}/previous ] || {{ rm -rf {STATE_DIR}/.previous; "
    f"cp -a {MANIFESTS} {STATE_DIR}/.previous; : >{STATE_DIR}/.previous/began; "
    f"mv {STATE_DIR}/.previous {STATE_DIR}/previous; }}"
)
DROP_PREVIOUS = f"rm -rf {STATE_DIR}/previous"
_RESTORE_PREVIOUS = (
    f"[ ! -d {STATE_DIR}/previous ] || "
    f"{{ cp -p {STATE_DIR}/previous/*.yaml {MANIFESTS}; {DROP_PREVIOUS}; }}"
)


def rewrite_pods(
    name: str, key: str, settings: str, phase: str, guard: Callable[[Running], None] | None = None
) -> Command:
    """Have kubeadm write static pods anew, and wait for those that changed to be replaced."""

    def script(c: Running) -> str:
        refuse_hand_edits(c)
        if guard:
            guard(c)
        return f"""{CONTAINER_OF}{KEEP_PREVIOUS}
kubeadm init phase {phase} --config {KUBEADM_CONFIG}
for pod in {" ".join(PLANE_PODS)}; do
  new={MANIFESTS}/$pod.yaml old={STATE_DIR}/previous/$pod.yaml
  [ "$(cat $new 2>&-)" != "$(cat $old 2>&-)" ] || continue
  until started_since $pod-{c.host.name} {STATE_DIR}/previous/began; do sleep 0.5; done
done
until {{ {plane_is_healthy(c)}; }} >/dev/null 2>&1; do sleep 0.5; done
cp {MANIFESTS}/*.yaml {APPLIED}/manifests; {marking(key, settings)}; {DROP_PREVIOUS}
"""

    return plane_command(
        name, script, is_marked(key, settings), undo=_RESTORE_PREVIOUS, timeout=300
    )


# Issued aside and then moved, since the running API server reloads it at once.
_REISSUE_SERVING = f"""rm -rf {STATE_DIR}/pki; mkdir {STATE_DIR}/pki; cp {PKI}/ca.* {STATE_DIR}/pki
sed 's|"kind": "ClusterConfiguration",|& "certificatesDir": "{STATE_DIR}/pki",|' {KUBEADM_CONFIG} \\
  >{STATE_DIR}/pki/config
kubeadm init phase certs apiserver --config {STATE_DIR}/pki/config; sync {STATE_DIR}/pki/*
mv {STATE_DIR}/pki/apiserver.* {PKI}; rm -rf {STATE_DIR}/pki"""


@task(required=may_change_settings)
def reconfigure_planes(c: Planning, plan: FragmentBuilder) -> None:
    """One at a time, and after any new ones have joined, which then carry the load."""
    site, stacked = c.config, etcd_section(c.config).get("local")
    plan.each_host(
        site.marked("joined", PLANE),
        once_on_host(
            "update the API server's certificate",
            " ".join(certificate_names(site)),
            _REISSUE_SERVING,
            "names",
            detach=True,
        ),
        rewrite_pods(
            "apply etcd's settings", "stacked-etcd", to_json(stacked), "etcd local", spare_quorum
        )
        if stacked
        else None,
        rewrite_pods(
            "apply the control plane's settings",
            "control-plane",
            plane_settings(site),
            "control-plane all",
        ),
        await_plane(),
        after=[publish_settings, reconfigure_etcd],
        after_settled=[join_nodes],
        rolling=Rolling(),
    )


# ==================================================================================================
# Recipes for the endpoint: the balancers, and moving each node onto them
# ==================================================================================================

HAPROXY_CONFIG = f"{OURS}/haproxy/haproxy.cfg"  # the pod mounts its folder, to see a new file


def static_pod(name: str, container: Mapping[str, Any], path: str, kind: str, **spec: Any) -> str:
    """A pod on the host's network, which sees one `path` of the host, a File or a Directory."""
    mount = {"name": "settings", "mountPath": path, "readOnly": True}
    return to_json(
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "namespace": "kube-system"},
            "spec": {
                "hostNetwork": True,
                "priorityClassName": "system-node-critical",
                "terminationGracePeriodSeconds": 1,
                **spec,
                "containers": [
                    {
                        "name": name,
                        "imagePullPolicy": "IfNotPresent",
                        **container,
                        "volumeMounts": [mount],
                    }
                ],
                "volumes": [{"name": "settings", "hostPath": {"path": path, "type": kind}}],
            },
        }
    )


def haproxy_config(site: Site) -> str:
    port = site.cluster.control_plane_endpoint.port
    servers = "".join(f"  server {host.name} {host.address}:{port}\n" for host in site.planes)
    return f"""\
global
  maxconn 1000
  nbthread 1
  hard-stop-after 5s
listen kubernetes
  bind 127.0.0.1:{port}
  mode tcp
  balance leastconn
  retries 3
  option redispatch 1
  timeout connect 2s
  timeout check 5s
  timeout client 4h
  timeout server 4h
  option httpchk GET /readyz
  default-server check check-ssl verify none inter 2s fastinter 1s fall 3 rise 1 \
on-marked-down shutdown-sessions
{servers}"""


def haproxy_pod(site: Site) -> str:
    low_port = site.cluster.control_plane_endpoint.port < 1024  # the image's user cannot bind it
    return static_pod(
        "haproxy",
        {
            "image": site.images["haproxy"],
            **given(securityContext=low_port and {"runAsUser": 0}),
            "command": ["haproxy", "-W", "-db", "-f", HAPROXY_CONFIG],
        },
        posixpath.dirname(HAPROXY_CONFIG),
        "Directory",
    )


def kube_vip_pod(site: Site, host: Host, facts: Facts) -> str:
    endpoint = site.cluster.control_plane_endpoint
    link = facts.link_with(host.address)
    recent = version_tuple(split_image(site.images["kube-vip"])[1]) >= (0, 9)
    variables = {
        "address": endpoint.address,
        "port": str(endpoint.port),
        "vip_interface": link,
        "vip_arp": "true",
        "cp_enable": "true",
        "cp_namespace": "kube-system",
        "vip_leaderelection": "true",
        "vip_nodename": host.name,
        "vip_subnet" if recent else "vip_cidr": "32",
    }
    return static_pod(
        "kube-vip",
        {
            "image": site.images["kube-vip"],
            "args": ["manager"],
            "env": [{"name": name, "value": value} for name, value in variables.items()],
            "securityContext": {"capabilities": {"add": ["NET_ADMIN", "NET_RAW"]}},
        },
        ADMIN_CONF,
        "File",
        hostAliases=[{"ip": "127.0.0.1", "hostnames": ["kubernetes"]}],
    )


@task(required=lambda c: c.config.cluster.control_plane_endpoint.balancer == "kube-vip")
def start_kube_vip(c: Planning, plan: FragmentBuilder) -> None:
    """After init, which reaches its own API server by name and so needs no virtual address."""
    site, endpoint = c.config, c.config.cluster.control_plane_endpoint
    entry = f"'address {endpoint.address}/32'"
    plan.each_host(
        c.hosts(PLANE),
        Command("record the virtual address", f"note {entry}", f"noted {entry}"),
        File(f"{MANIFESTS}/kube-vip.yaml", lambda c: kube_vip_pod(c.config, c.host, c.facts)),
    )
    plan.each_host(
        [site.leader],
        WaitFor(
            "wait for the virtual address",
            site.kubectl(
                f"--server https://{endpoint.address}:{endpoint.port} get --raw /readyz", 3
            ),
        ),
    )


@task()
def start_haproxy(c: Planning, plan: FragmentBuilder) -> None:
    site, manifest = c.config, f"{MANIFESTS}/haproxy.yaml"
    port = site.cluster.control_plane_endpoint.port
    # A new list of servers is reloaded: replacing the pod would cut the node off for a while.
    reload = once_on_host(
        "reload haproxy",
        haproxy_config(site),
        lambda c: CONTAINER_OF + signalling(f"haproxy-{c.host.name}", "USR2"),
    )
    steps = [
        File(HAPROXY_CONFIG, haproxy_config(site)),
        reload,
        File(manifest, haproxy_pod(site)),
        WaitFor(
            "wait for haproxy",
            lambda c: (
                f"{CONTAINER_OF}started_since haproxy-{c.host.name} {manifest}; {listens_on(port)}"
            ),
            diagnose=f"{KUBELET_JOURNAL}; tail -qn 4 /var/log/pods/*haproxy*/*/*.log",
        ),
    ]
    plan.each_host(filter(site.runs_haproxy, site.lacking("haproxy", WORKER)), *steps)
    relying = list(filter(site.runs_haproxy, site.marked("haproxy", WORKER)))
    plan.each_host(relying, *steps, rolling=by_tenths(relying))


@task()
def map_endpoint(c: Planning, plan: FragmentBuilder) -> None:
    site, balancer = c.config, c.config.cluster.control_plane_endpoint.balancer
    plan.each_host(joining_planes(c), await_plane())
    plan.each_host(
        node_hosts(c),
        File(ENDPOINT_FILE, endpoint_line, name="map the endpoint"),
        sync_hosts_file(),
        after=[start_kube_vip],
    )
    unused = [f"{MANIFESTS}/{name}.yaml" for name in ("haproxy", "kube-vip") if balancer != name]
    plan.each_host(
        site.marked("joined", PLANE, WORKER) if balancer else [],
        Command(
            "remove unused balancers",
            "\n".join(f'! noted "file {path}" || rm -f {path}' for path in unused),
            "\n".join(f'[ ! -e {path} ] || ! noted "file {path}" || exit 1' for path in unused),
        ),
    )


def refresh_kubelet_settings() -> Command:
    return once_on_host(
        "fetch the kubelet's settings",
        kubelet_settings,
        "kubeadm upgrade node phase kubelet-config",
        "kubelet",
        retry=RetryPolicy(5, 2),
    )


@task(required=may_change_settings)
def reconfigure_kubelets(c: Planning, plan: FragmentBuilder) -> None:
    site, running = c.config, c.config.marked("joined", PLANE, WORKER)
    plan.each_host(site.lacking("joined", PLANE, WORKER), kubelet_service(), await_kubelet(site))
    plan.each_host(
        running,
        File(KUBELET_UNIT, kubelet_unit),
        refresh_kubelet_settings(),
        File(KUBELET_SETTINGS, kubelet_settings),
        after=[publish_settings],
    )
    plan.each_host(running, kubelet_service(), await_kubelet(site), rolling=by_tenths(running))


# ==================================================================================================
# Recipes for the network: the bridge and its routes, Calico and flannel, kube-proxy
# ==================================================================================================

ROUTES_SCRIPT, ROUTES_UNIT = f"{OURS}/routes", f"{UNITS}/kubexm-routes.service"
ROUTE_PROTOCOL = 107  # marks our routes, so that no others are ever removed
_ROUTES = """\
# Routes to the other nodes' pods, and masquerading only for traffic that leaves the cluster.
set -e
rule() {{ table=$1; shift; iptables -w -t $table -C "$@" 2>/dev/null || \
iptables -w -t $table -A "$@"; }}
iptables -w -t nat -N KUBEXM-MASQUERADE 2>/dev/null || :
rule nat KUBEXM-MASQUERADE -s {pods} ! -d {pods} -j MASQUERADE
rule nat POSTROUTING -j KUBEXM-MASQUERADE
iptables -w -N KUBEXM-FORWARD 2>/dev/null || :
rule filter KUBEXM-FORWARD -s {pods} -j ACCEPT
rule filter KUBEXM-FORWARD -d {pods} -j ACCEPT
rule filter FORWARD -j KUBEXM-FORWARD
wanted='{routes}'
ip -4 route show proto {protocol} | while read -r range _; do
  case " $wanted" in *[!0-9]"$range via"*) ;; *) ip route del "$range" proto {protocol} ;; esac
done
printf '%s\\n' "$wanted" | sed '/./!d; s/.*/route replace & proto {protocol}/' | ip -force -batch -
"""


def uses_bridge(c: Planning) -> bool:
    return c.config.cluster.network.plugin == "bridge"


def bridge_config(c: Running) -> str:
    pod_range = node_of(c)["spec"].get("podCIDR")
    if not pod_range:
        raise NotYet("the controller manager has not given the node a range")
    return to_json(
        {
            "cniVersion": "1.0.0",
            "name": "kubexm",
            "plugins": [
                {
                    "type": "bridge",
                    "bridge": "cni0",
                    "isGateway": True,
                    "hairpinMode": True,
                    "mtu": link_mtu(c),
                    "ipam": {
                        "type": "host-local",
                        "ranges": [[{"subnet": pod_range}]],
                        "routes": [{"dst": "0.0.0.0/0"}],
                        "dataDir": "/run/cni/networks",
                    },
                },  # leases end with a reboot
                {"type": "portmap", "capabilities": {"portMappings": True}},
            ],
        }
    )


def link_mtu(c: Running) -> int:
    link = c.facts.link_with(c.host.address)
    found = re.search(rf"/{re.escape(link)}/mtu:(\d+)", c.facts.probes["mtu"])
    return int(found[1]) if found else 1500


def routes_script(c: Running) -> str:
    gone = (c.host.name, c.config.request.node)
    routes = [
        f"{node['spec']['podCIDR']} via {node_address(node)}"
        for name, node in sorted(look(c).nodes.items())
        if name not in gone
        and is_ipv4(node_address(node))
        and re.fullmatch(r"[\d./]+", node["spec"].get("podCIDR", ""))
    ]
    return _ROUTES.format(
        routes="\n".join(routes),
        protocol=ROUTE_PROTOCOL,
        pods=c.config.cluster.network.kube_pods_cidr,
    )


@task(required=uses_bridge)
def configure_bridge(c: Planning, plan: FragmentBuilder) -> None:
    plan.each_host(
        node_hosts(c),
        File(
            "/etc/cni/net.d/10-kubexm.conflist",
            bridge_config,
            name="configure the pod bridge",
            timeout=180,
            cost=3,
        ),
    )


@task(required=uses_bridge)
def install_routes(c: Planning, plan: FragmentBuilder) -> None:
    """For all who have joined. The service sets them again, as a network restart drops them."""
    unit = unit_file(
        "Routes to the pods of other nodes",
        [
            f"ExecStartPre=/bin/sh {ROUTES_SCRIPT}",
            f"ExecStart=/bin/sh -c 'while sleep 30; do sh {ROUTES_SCRIPT}; done'",
            f"ExecReload=/bin/sh {ROUTES_SCRIPT}",
            "Restart=always",
            "RestartSec=2",
        ],
    )
    plan.each_host(
        node_hosts(c),
        File(ROUTES_SCRIPT, routes_script),
        File(ROUTES_UNIT, unit),
        Service("kubexm-routes", [ROUTES_SCRIPT, ROUTES_UNIT], verb="reload"),
        after_settled=[configure_bridge],
    )  # a join can end before its Node exists


def network_documents(site: Site) -> list[Any]:
    plugin = site.cluster.network.plugin
    if plugin in ("bridge", "none"):
        return []
    return network_manifest(site.cluster, site.files.text(f"manifests/{plugin}.yaml"))


@task(required=lambda c: c.config.cluster.network.plugin in ("calico", "flannel"))
def apply_network(c: Planning, plan: FragmentBuilder) -> None:
    site, path = c.config, f"{OURS}/network.json"

    def manifest(c: Running) -> str:
        return c.cache("task").remember(
            "manifest",
            lambda: json.dumps(
                {"apiVersion": "v1", "kind": "List", "items": network_documents(site)}
            ),
        )

    apply = site.kubectl(
        f"apply --server-side --force-conflicts --field-manager kubexm -f {path}", 120
    )
    plan.each_host(
        [site.leader],
        File(path, manifest),
        once_in_cluster(site, f"apply {site.cluster.network.plugin}", manifest, apply),
    )


@task()
def install_kube_proxy(c: Planning, plan: FragmentBuilder) -> None:
    site, kubernetes = c.config, c.config.cluster.kubernetes
    flags = [f"--{name}={value}" for name, value in kubernetes.kube_proxy_args.items()]
    settings = to_json(
        [proxy_configuration(site), flags, site.images["kube-proxy"], kubernetes.kube_proxy]
    )
    # Its pods read their settings once, so a digest of them makes a change roll out.
    patch = {
        "spec": {
            "template": {
                "metadata": {"annotations": {"kubexm.io/settings": digest_of(settings)}},
                "spec": {"containers": [{"name": "kube-proxy", "args": flags}]},
            }
        }
    }
    script = f"kubeadm init phase addon kube-proxy --config {KUBEADM_CONFIG}"
    if not kubernetes.kube_proxy:
        script = site.kubectl("-n kube-system delete daemonset kube-proxy --ignore-not-found")
    elif flags or site.founded:
        script += f"\n{printing(json.dumps(patch))} | " + site.kubectl(
            "-n kube-system patch daemonset kube-proxy --patch-file /dev/stdin"
        )
    plan.each_host([site.leader], once_in_cluster(site, "apply kube-proxy", settings, script))


# ==================================================================================================
# Recipes for a finished cluster: labels, add-ons, DNS, health, the kubeconfig
# ==================================================================================================

MANAGED = "kubexm.io/managed"  # lists the labels and taints that came from the file
_PLAIN_ASSIGNMENT = re.compile(r"([\w.-]+)=(?!\{)([^,\\]*)")  # no list, index or escape


def node_patch(c: Running) -> dict[str, Any]:
    """What brings the node in line with the file, leaving alone what others have put on it."""
    site, node = c.config, node_of(c)
    labels = {
        **({"node-role.kubernetes.io/worker": ""} if WORKER in c.host.roles else {}),
        **site.cluster.specs[c.host.name].labels,
    }
    taints = {f"{each['key']}:{each['effect']}": each for each in node_taints(site, c.host)}
    managed, metadata = " ".join(sorted([*labels, *taints])), node["metadata"]
    before = metadata.get("annotations", {}).get(MANAGED, "")
    changes: dict[str, Any] = {
        key: labels.get(key)
        for key in [*before.split(), *labels]
        if metadata["labels"].get(key) != labels.get(key)
    }
    now = {f"{each['key']}:{each['effect']}": each for each in node["spec"].get("taints", ())}
    wanted = {**{key: each for key, each in now.items() if key not in before.split()}, **taints}
    return given(
        spec=wanted != now and {"taints": list(wanted.values())},
        metadata=given(
            labels=changes,
            annotations=managed != before and {MANAGED: managed},
            resourceVersion=wanted != now and metadata["resourceVersion"],
        ),
    )


@task()
def label_nodes(c: Planning, plan: FragmentBuilder) -> None:
    plan.each_host(
        node_hosts(c),
        Command(
            "set labels and taints",
            lambda c: c.config.kubectl(
                f"patch node {c.host.name} --type merge -p {quote(json.dumps(node_patch(c)))}"
            ),
            lambda c: not node_patch(c),
            via=c.config.leader,
            retry=RetryPolicy(6, 1),
            timeout=180,
        ),
    )


def addon_files(site: Site, addon: Addon, scratch: Path) -> dict[str, Source]:
    """Files beside the cluster file come before the bundle's copies."""
    packed = {
        name: site.files.files[name] for name in addon_locations(addon) if name in site.files.files
    }
    return {**packed, **local_addon_files(addon, scratch)}


def chart_values(chart: Chart) -> str:
    """Plain assignments go by file, typed as --set would, since they may hold a password."""
    values: dict[str, Any] = {}
    for found in filter(None, map(_PLAIN_ASSIGNMENT.fullmatch, chart.values)):
        typed = re.fullmatch(r"true|false|null|0|-?[1-9][0-9]{0,17}", found[2].lower())
        value: Any = json.loads(typed[0]) if typed else found[2]
        for key in reversed(found[1].split(".")):
            value = {key: value}
        values = merged(values, value)
    return to_json(values)


def addon_script(site: Site, addon: Addon) -> str:
    folder = f"{STATE_DIR}/addons/{addon.name}"
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": addon.namespace}}
    where = f"-n {addon.namespace}" if addon.namespace else ""
    lines = [applying(site, namespace)] if addon.namespace else []
    for chart in addon.charts:
        options = [
            *(["--wait"] if chart.wait else []),
            *(["-f", f"{folder}/values.yaml"] if chart.values_file else []),
            "-f",
            f"{folder}/set.json",
            *(f"--set={value}" for value in chart.values if not _PLAIN_ASSIGNMENT.fullmatch(value)),
        ]
        lines.append(
            f"HOME={folder} helm upgrade --install {addon.name} {folder}/chart.tgz "
            f"{where} --kubeconfig {ADMIN_CONF} {shell_words(options)}"
        )
    for index in range(len(addon.manifests)):
        lines.append(
            site.kubectl(
                f"apply --server-side --force-conflicts {where} "
                f"--field-manager kubexm -f {folder}/{index}.yaml",
                120,
            )
        )
    return "\n".join(lines)


def addon_steps(site: Site, addon: Addon) -> list[Step | None]:
    def files(c: Running) -> dict[str, Source]:
        found = c.cache("task").remember(addon.name, lambda: addon_files(site, addon, c.work_dir))
        return {f"{STATE_DIR}/{name}": source for name, source in found.items()}

    script = addon_script(site, addon)
    values = "".join(map(chart_values, addon.charts))
    return [
        Upload(f"upload the addon {addon.name}", files, 0o600),
        File(f"{STATE_DIR}/addons/{addon.name}/set.json", values, 0o600) if values else None,
        once_in_cluster(
            site,
            f"apply the addon {addon.name}",
            lambda c: script + values + "".join(each.sha256 for each in files(c).values()),
            script,
            retry=RetryPolicy(addon.retries + 1, addon.delay, 1),
            detach=True,
            timeout=900,
        ),
    ]


@task()
def install_addons(c: Planning, plan: FragmentBuilder) -> None:
    """Before the wait for Ready, since one of them may be the network."""
    site = c.config
    charts = any(addon.charts for addon in site.cluster.addons)
    plan.each_host(
        [site.leader],
        programs("install helm", "helm") if charts else None,
        *(step for addon in site.cluster.addons for step in addon_steps(site, addon)),
        after_settled=[label_nodes],
    )


def has_network(site: Site) -> bool:
    return site.cluster.network.plugin != "none" or bool(site.cluster.addons)


def node_is_ready(c: Running, before_addons: bool = False) -> bool:
    site, node = c.config, node_of(c)
    problem = not_ready(node)
    networked = site.cluster.network.plugin != "none" if before_addons else has_network(site)
    if problem and (networked or "NetworkPluginNotReady" not in problem):
        raise NotYet(problem)
    proxies = [
        pod
        for pod in look(c).pods_by_node.get(c.host.name, ())
        if pod["metadata"].get("labels", {}).get("k8s-app") == "kube-proxy"
    ]
    if site.cluster.kubernetes.kube_proxy and (not proxies or any(map(not_ready, proxies))):
        raise NotYet("kube-proxy: " + (max(map(not_ready, proxies)) if proxies else "no pod yet"))
    return True


def await_node(before_addons: bool = False) -> WaitFor:
    condition = partial(node_is_ready, before_addons=before_addons)
    return WaitFor(
        "wait for Ready and kube-proxy",
        condition,
        300,
        cost=5,
        diagnose=(f"{KUBELET_JOURNAL}; tail -qn 3 /var/log/pods/kube-system_kube-proxy*/*/*.log"),
        hint="Most often the network plugin has not started; `kubectl get pods -A` shows why.",
    )


@task()
def await_nodes(c: Planning, plan: FragmentBuilder) -> None:
    plan.each_host(node_hosts(c), await_node())


def dns_is_ready(c: Running) -> bool:
    view = look(c)
    deployment = view.deployments.get("coredns")
    if not deployment:
        raise NotYet("there is no coredns Deployment in kube-system")
    pods = [
        pod
        for pod in view.pods.values()
        if pod["metadata"].get("labels", {}).get("k8s-app") == "kube-dns"
    ]
    # A pod on a dead node is replaced only after minutes, and that node is reported anyway.
    stranded = [
        pod
        for pod in pods
        if pod["spec"].get("nodeName") in view.nodes
        and not_ready(view.nodes[pod["spec"]["nodeName"]])
    ]
    ready = [pod for pod in pods if pod not in stranded and not not_ready(pod)]
    if not ready or len(ready) + len(stranded) < deployment["spec"]["replicas"]:
        raise NotYet("CoreDNS: " + max(map(not_ready, pods), default="no pod yet"))
    return True


@task()
def install_dns(c: Planning, plan: FragmentBuilder) -> None:
    """Once the nodes are up: its two pods then land on different ones, and their first connection
    is not lost for half a minute because kube-proxy had yet to write its rules."""
    site = c.config
    up = plan.each_host(
        node_hosts(c), await_node(before_addons=True), after=[install_kube_proxy, apply_network]
    )
    plan.each_host(
        [site.leader],
        once_in_cluster(
            site,
            "apply CoreDNS",
            site.images["coredns"],
            f"kubeadm init phase addon coredns --config {KUBEADM_CONFIG}",
        ),
        after_settled=up,
    )


@task(required=lambda c: has_network(c.config))
def await_dns(c: Planning, plan: FragmentBuilder) -> None:
    plan.each_host(
        [c.config.leader],
        WaitFor(
            "wait for CoreDNS",
            dns_is_ready,
            300,
            cost=8,
            diagnose=c.config.kubectl("-n kube-system logs -l k8s-app=kube-dns --tail 4 2>&1"),
        ),
    )


def report_strays(c: Running) -> None:
    listed = c.config.cluster.specs
    for name in sorted(look(c).nodes.keys() - listed.keys()):
        c.notice(
            f"{name} is in the cluster but not in the file. It was left alone; "
            f"`remove-node {name}` takes it out"
        )
    if not has_network(c.config):
        c.notice("the nodes have registered; they become Ready once you install a network")


@task()
def compare_nodes(c: Planning, plan: FragmentBuilder) -> None:
    plan.each_host(
        [c.config.leader],
        Call("look for unlisted nodes", report_strays, changes=False, timeout=180),
    )


def bastion_kubeconfig(site: Site, runner: Runner) -> str:
    """It names addresses, since this machine does not know the endpoint's name.

    Beside the first context there is one for each control plane, for the day that one is lost.
    """
    cluster, endpoint = site.cluster, site.cluster.control_plane_endpoint
    admin = parse_yaml(runner.run(f"cat {ADMIN_CONF}", f"read {ADMIN_CONF}"))[0]

    def server(address: str, port: int) -> dict[str, str]:
        return {
            **admin["clusters"][0]["cluster"],
            "server": f"https://{address}:{port}",
            "tls-server-name": endpoint.domain,
        }

    def direct(host: Host) -> dict[str, str]:
        address = host.login.address
        return server(address if is_ipv4(address) else host.address, endpoint.bind_port)

    shared = endpoint.address or (endpoint.external_dns and endpoint.domain)
    return kubeconfig_for(
        f"{cluster.name}-admin",
        {
            cluster.name: server(shared, endpoint.port) if shared else direct(site.leader),
            **{f"{cluster.name}@{host.name}": direct(host) for host in site.planes},
        },
        admin["users"][0]["user"],
    )


@task()
def save_kubeconfig(c: Planning, plan: FragmentBuilder) -> None:
    path = c.work_dir / "kubeconfig"

    def is_current(c: Running) -> bool:
        c.memory["text"] = bastion_kubeconfig(c.config, c.runner)
        return path.exists() and path.read_bytes() == to_bytes(c.memory["text"])

    plan.each_host(
        [c.config.leader],
        Call("save the kubeconfig here", lambda c: save_text(path, c.memory["text"]), is_current),
    )


# ==================================================================================================
# Recipes for removal: cleaning a host, and taking a node out
# ==================================================================================================

_OUR_CHAINS = r"(?:KUBE-|KUBEXM-|CNI-HOSTPORT-|CNI-DN-|CNI-SN-|cali-|FLANNEL-)\S*"
# What the kubelet mounts from memory or from elsewhere in its own tree. Other mounts hold data.
_KUBELET_MOUNTS = re.compile(
    r"/run/containerd/.*|/var/lib/kubelet/pods/[^/]+/(volume-subpaths/.*|"
    r"volumes/kubernetes\.io~(secret|projected|configmap|downward-api|"
    r"empty-dir)/[^/]+)"
)
# Through runc, since containerd may be what is broken.
_STOP_CONTAINERS = f"""\
for unit in kubelet kubexm-routes containerd; do
  ! noted "unit $unit" || systemctl stop $unit 2>/dev/null || :
done
noted 'unit containerd' && [ -x {BIN}/runc ] || exit 0
for space in $(grep -sho 'netns/cni-[0-9a-f-]*' {TASKS}/*/config.json); do
  note "netns ${{space#*/}}"
done
for task in $(ls {RUNC_ROOT} 2>/dev/null); do runc --root {RUNC_ROOT} delete --force $task; done
for process in $(find /proc/[0-9]*/exe -lname '{BIN}/containerd-shim-runc-v2*' 2>/dev/null); do
  process=${{process%/exe}}
  ! grep -qszx k8s.io $process/cmdline || kill -9 ${{process#/proc/}} || :
done
! noted 'unit kubelet' || systemctl stop kubepods.slice 2>/dev/null || :
"""
_REMOVE_LINKS = f"""\
ip route flush proto {ROUTE_PROTOCOL} 2>/dev/null || :
! noted 'tree /var/lib/calico' || ip route flush proto bird 2>/dev/null || :
for link in cni0 kube-ipvs0 flannel.1 flannel-wg vxlan.calico; do \
ip link del $link 2>/dev/null || :; done
for family in ip ip6; do nft delete table $family kube-proxy 2>/dev/null || :; done
"""


def read_ledger(c: Running) -> list[tuple[str, str]]:
    lines = (c.runner.read(f"{STATE_DIR}/ledger") or "").splitlines()
    return [(kind, subject) for kind, _, subject in (line.partition(" ") for line in lines)]


def rule_removals(saved: str) -> str:
    """From iptables-save's output, input for iptables-restore that removes only our chains."""
    script = []
    for table, body in re.findall(r"^\*(\w+)\n(.*?)^COMMIT", saved, re.MULTILINE | re.DOTALL):
        chains = re.findall(rf"^:({_OUR_CHAINS}) ", body, re.MULTILINE)
        ours = re.compile(rf' -[jg] {_OUR_CHAINS}( |$)|--comment "cali:')
        jumps = [
            "-D" + line[2:]
            for line in body.splitlines()
            if line.startswith("-A ") and line.split()[1] not in chains and ours.search(line)
        ]
        if chains or jumps:
            script += [
                f"*{table}",
                *jumps,
                *(f"-F {chain}" for chain in chains),
                *(f"-X {chain}" for chain in chains),
                "COMMIT",
            ]
    return "".join(f"{line}\n" for line in script)


def remove_network(c: Running) -> None:
    ledger = read_ledger(c)
    if ("unit", "kubelet") not in ledger:
        return
    c.runner.run(
        _REMOVE_LINKS
        + "".join(
            f"ip netns del {quote(name)} 2>/dev/null || :\n"
            for kind, name in ledger
            if kind == "netns"
        )
    )
    for tool in (
        f"{family}tables{backend}"
        for family in ("ip", "ip6")
        for backend in ("", "-nft", "-legacy")
    ):
        if removals := rule_removals(c.runner.attempt(f"{tool}-save").stdout):
            c.runner.run(f"{printing(removals)} | {tool}-restore --noflush")


def mounts_below(c: Running, tree: str) -> list[str]:
    table = c.runner.run("cat /proc/self/mountinfo", "read the mount table")
    points = (
        re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), line.split()[4])
        for line in table.splitlines()
    )
    return sorted((point for point in points if point.startswith(tree + "/")), reverse=True)


def empty_tree(c: Running, tree: str) -> None:
    """Never across a mount, bind mounts included: whatever stays mounted is stepped around."""
    real = c.runner.run(f"[ ! -d {quote(tree)} ] || readlink -f {quote(tree)}").strip()
    if not real:
        return
    for point in mounts_below(c, real):
        if _KUBELET_MOUNTS.fullmatch(tree + point[len(real) :]):
            c.runner.attempt(f"umount {quote(point)} || umount -l {quote(point)}")
    kept = unique(mounts_below(c, real))
    for point in kept:
        c.notice(f"{c.host.name}: {point} is a mounted volume, and was left as it is")
    spared = " -o ".join(
        "-path " + quote(re.sub(r"[][*?\\]", r"\\\g<0>", point))
        for point in [*kept, f"{real}/lost+found"]
    )
    walk = f"find {quote(real)} -mindepth 1 \\( {spared} \\) -prune -o"
    c.runner.run(
        f"{walk} ! -type d -exec rm -f {{}} +\n"
        f"{walk} -type d -print0 | sort -rz | xargs -0r rmdir --ignore-fail-on-non-empty"
    )


_UNDO = {
    "file": "rm -f {0}",
    "replaced": '[ ! -e "$STATE/original"{0} -a ! -L "$STATE/original"{0} ] || '
    'cp -a --remove-destination "$STATE/original"{0} {0}',
    "tree": "rmdir {0} 2>/dev/null || :",
    "folder": "rmdir {0} 2>/dev/null || :",
    "block": "if grep -qx '# END kubexm' {0}; then "
    "rest=$(sed '/^# BEGIN kubexm$/,/^# END kubexm$/d' {0}); "
    "printf '%s\\n' \"$rest\" >{0}; fi",
    "sysctl": 'entry={0}; printf \'%s\\n\' "${{entry#* }}" >"${{entry%% *}}" || :',
    "swap": "swapon -a || :",
    "address": "ip -4 address flush to {0} || :",
}


def undo_ledger(c: Running) -> None:
    """Units that kubexm made go. Those that it only configured restart with their old files."""
    ledger = read_ledger(c)
    written = {
        posixpath.basename(path)
        for kind, path in ledger
        if kind in ("file", "replaced") and path.startswith(UNITS)
    }
    units = [name for kind, name in ledger if kind == "unit"]
    ours = [name for name in units if not written.isdisjoint((name, f"{name}.service"))]
    c.runner.run(
        "".join(f"systemctl -q disable --now {quote(name)} 2>/dev/null || :\n" for name in ours)
    )
    trees = [path for kind, path in ledger if kind in ("tree", "contents")]
    for tree in trees:
        empty_tree(c, tree)
    for path in (path for kind, path in ledger if kind == "kept"):
        c.notice(f"{c.host.name}: {path} held files before kubexm came, and was not emptied")
    inside = tuple(f"{tree}/" for tree in [*trees, STATE_DIR])
    c.runner.run(
        "\n".join(
            [
                *(
                    _UNDO[kind].format(quote(subject))
                    for kind, subject in reversed(ledger)
                    if kind in _UNDO
                    and not f"{subject}/".startswith(inside if kind != "tree" else ())
                ),
                "systemctl daemon-reload",
                *(
                    f"systemctl reset-failed {quote(name)} 2>/dev/null || :"
                    if name in ours
                    else f"systemctl try-restart {quote(name)} || :"
                    for name in units
                ),
            ]
        )
    )


def cleaning_steps() -> list[Step]:
    """The record goes last, so that an interrupted run finds the host still ours."""
    return [
        Command(
            "stop the node's containers", f"{marking('deleting')}\n{_STOP_CONTAINERS}", timeout=300
        ),
        Call("remove the cluster's links, routes and rules", remove_network),
        Call("remove what was added and restore what was replaced", undo_ledger),
        Command(
            "remove the records",
            f"find {STATE_DIR} -mindepth 1 -maxdepth 1 ! -name applied "
            f"! -name cluster.json -exec rm -rf {{}} +; rm -rf {RECORD} {STATE_DIR}",
        ),
    ]


def owned_hosts(c: Planning) -> list[Host]:
    return [
        host
        for host in c.hosts()
        if host.name in c.config.states and c.config.states[host.name].record
    ]


@task()
def clean_hosts(c: Planning, plan: FragmentBuilder) -> None:
    cleaned = plan.each_host(owned_hosts(c), *cleaning_steps())
    kubeconfig = c.work_dir / "kubeconfig"
    remove = Call(
        "remove the kubeconfig here",
        lambda _: kubeconfig.unlink(),
        lambda _: not kubeconfig.exists(),
    )
    plan.each_host([c.control_node], remove, after=cleaned)


def leaving_member(c: Running) -> tuple[Member | None, list[Member]]:
    """The leaving node's etcd member, by its exact name or peer URL, and all members."""
    site, name = c.config, c.config.request.node
    if site.cluster.etcd.type == "external":
        return None, []
    members = list_members(site, c.runner_on(settled_members(site)[0]))
    urls = [peer_url(site, host.address) for host in site.request.leaving]
    leaving = (each for each in members if each.name == name or each.peer_url in urls)
    return next(leaving, None), members


def check_removal(c: Running) -> None:
    site, name = c.config, c.config.request.node
    member, members = leaving_member(c)
    if member and not member.learner:
        rest = [each for each in members if each is not member and not each.learner]
        healthy = healthy_members(rest, c.runner_on(settled_members(site)[0]))
        if len(healthy) <= len(rest) // 2:
            down = name_some(each.name or each.peer_url for each in rest if each not in healthy)
            raise KubexmError(
                f"etcd's quorum needs {name}: only {len(healthy)} of the other "
                f"{len(rest)} members are healthy. First repair or remove {down}"
            )
    if not member and name not in look(c).nodes and not site.request.leaving:
        raise KubexmError(
            f"neither the cluster nor the file has a node {name}" + suggest(name, look(c).nodes)
        )


def draining(site: Site, name: str, options: str) -> str:
    """kubectl repeats itself while it waits, so only its distinct complaints are kept."""
    drain = site.kubectl(
        f"drain {name} --ignore-daemonsets --delete-emptydir-data {options} "
        f"--timeout {site.request.drain_timeout:.0f}s",
        0,
    )
    return (
        f'said=$({drain} 2>&1) || {{ printf "%s\\n" "$said" | grep -iE "error|cannot" '
        "| sort -u | tail -n 10 >&2; exit 1; }"
    )


DRAIN_HINT = (
    "The pods named above would not leave. Relax their disruption budget or add "
    "replicas, then run the same command again."
)


def drain_leaving_node(c: Running) -> str:
    site, name = c.config, c.config.request.node
    # Pods on a dead node never confirm that they have gone, and no budget protects them.
    if not_ready(look(c).nodes[name]):
        return draining(site, name, "--force --disable-eviction --skip-wait-for-delete-timeout 1")
    if name not in site.states:  # it cannot be reached
        return draining(site, name, "--force --skip-wait-for-delete-timeout 30")
    return draining(site, name, "--force")


def remove_member(c: Running) -> None:
    member, _ = leaving_member(c)
    if member:
        ask_etcd(c.config, c.runner_on(settled_members(c.config)[0]), f"member remove {member.id}")


def node_is_gone(c: Running) -> bool:
    return c.config.request.node not in look(c).nodes


@task()
def evacuate_node(c: Planning, plan: FragmentBuilder) -> None:
    site = c.config
    plan.each_host(
        [site.leader],
        Call("check the quorum", check_removal, changes=False, timeout=30),
        Command(
            f"drain {site.request.node}",
            drain_leaving_node,
            node_is_gone,
            timeout=site.request.drain_timeout + 60,
            hint=DRAIN_HINT,
        ),
    )


@task()
def await_evacuation(c: Planning, plan: FragmentBuilder) -> None:
    """Nothing changes on the other hosts unless the removal may go ahead."""
    plan.each_host(c.hosts(), WaitFor("wait for the drain", lambda _: True), after=[evacuate_node])


@task()
def retire_node(c: Planning, plan: FragmentBuilder) -> None:
    """The Node goes last: until then, an interrupted removal can be told from a mistyped name."""
    site = c.config
    removed = plan.each_host(
        [site.leader],
        Call(
            "remove its etcd member", remove_member, lambda c: not leaving_member(c)[0], timeout=120
        ),
        after_settled=[map_endpoint],
    )
    reachable = [
        host
        for host in site.request.leaving
        if host.name in site.states and site.states[host.name].record
    ]
    plan.each_host(reachable, *cleaning_steps(), after=removed)


@task()
def delete_node(c: Planning, plan: FragmentBuilder) -> None:
    site = c.config
    plan.each_host(
        [site.leader],
        Command(
            f"delete the Node {site.request.node}",
            site.kubectl(f"delete node {site.request.node} --ignore-not-found"),
            node_is_gone,
            retry=RetryPolicy(5, 2),
        ),
        after=[retire_node],
    )


# ==================================================================================================
# Recipes for certificates: reading their dates, and renewing them
# ==================================================================================================

RENEW_SCRIPT = f"{OURS}/renew-certificates"
CERTIFICATE_PROBE = f"""\
first() {{ sed -n '/BEGIN CERT/,${{/END CERT/q; /-----/!p}}' | tr -d '\\n'; echo; }}
for file in {PKI}/*.crt {PKI}/*/*.crt {KUBELET_CLIENT} {KUBELET_PKI}/kubelet.crt; do
  [ ! -s $file ] || {{ printf '%s ' $file; first <$file; }}
done
for file in $(grep -ls client-certificate-data {KUBE}/*.conf); do
  printf '%s ' $file; sed -n 's/.*client-certificate-data: //p' $file | base64 -d | first
done"""
# DER for the two times of a certificate's validity, each with a year of two digits or of four.
_VALIDITY = re.compile(rb"(?:\x17\x0d|\x18\x0f\d\d)\d{12}Z(?:\x17\x0d(\d{12})|\x18\x0f(\d{14}))Z")
# Fewer than 90 days left, in kubeadm's table.
_DUE = r"UTC +(<invalid>|[0-9]+[hms]|[1-8]?[0-9]d) "


def expiry_dates(facts: Facts) -> dict[str, datetime]:
    dates = {}
    for line in facts.probes.get("certificates", "").splitlines():
        path, _, body = line.partition(" ")
        with contextlib.suppress(ValueError):
            if found := _VALIDITY.search(base64.b64decode(body)):
                digits = (found[2] or b"20" + found[1]).decode()
                dates[path] = datetime.strptime(digits + "+0000", "%Y%m%d%H%M%S%z")
    return dates


def days_left(date: datetime) -> int:
    return (date - datetime.now(timezone.utc)).days


def renewing(config: str, names: Iterable[str]) -> str:
    return "\n".join(f"kubeadm certs renew {name} --config {config}" for name in names)


def etcd_renewal(c: Running) -> str:
    """etcd reads its certificates anew for each connection, so it needs no restart."""
    kind = c.config.cluster.etcd.type
    names = [
        *(ETCD_CERTIFICATES if ETCD in c.host.roles else ()),
        *(ETCD_CLIENT_CERTIFICATE if PLANE in c.host.roles and kind != "external" else ()),
    ]
    return renewing(ETCD_PKI_CONFIG if kind == "kubexm" else KUBEADM_CONFIG, names)


def plane_renewal(c: Running) -> str:
    """Restarting the kubelet ends any back-off, and has it sign itself a new server certificate."""
    began = f"{STATE_DIR}/renewed"
    return f"""{CONTAINER_OF}{
        renewing(
            KUBEADM_CONFIG,
            (
                "apiserver",
                "apiserver-kubelet-client",
                "front-proxy-client",
                "admin.conf",
                "controller-manager.conf",
                "scheduler.conf",
            ),
        )
    }
[ ! -e {KUBE}/super-admin.conf ] || {renewing(KUBEADM_CONFIG, ["super-admin.conf"])}
: >{began}; rm -f {KUBELET_PKI}/kubelet.crt {KUBELET_PKI}/kubelet.key; systemctl restart kubelet
for pod in {" ".join(PLANE_IMAGES)}; do
  {signalling(f"$pod-{c.host.name}", "TERM")} || :
done
for pod in {" ".join(PLANE_IMAGES)}; do
  until started_since $pod-{c.host.name} {began}; do sleep 0.5; done
done"""


def serves_new_certificate(c: Running) -> str:
    """Trusting nothing but the file itself succeeds only if that very certificate is served."""
    return c.config.kubectl(f"--certificate-authority {PKI}/apiserver.crt get --raw /readyz", 3)


def reissue_kubelet_client(c: Running) -> None:
    """A kubelet renews its own certificate, but not once that has expired."""
    issued = c.runner_on(c.config.leader).run(
        issuing_kubelet_client(c.host), "issue a kubelet's certificate"
    )
    path = f"{KUBELET_PKI}/kubelet-client-{time.strftime('%Y-%m-%d-%H-%M-%S')}.pem"
    c.runner.write(path, issued, 0o600)
    c.runner.run(
        f"ln -sf {path} {KUBELET_CLIENT}; rm -f {KUBELET_PKI}/kubelet.crt "
        f"{KUBELET_PKI}/kubelet.key; systemctl restart kubelet"
    )


@task()
def renew_etcd_certificates(c: Planning, plan: FragmentBuilder) -> None:
    """On all members together, since expired ones have no quorum until most are renewed."""
    site = c.config
    plan.each_host(c.hosts(PLANE), kubeadm_config_step())
    if site.cluster.etcd.type != "external":
        plan.each_host(
            c.hosts(PLANE, ETCD),
            etcd_pki_step() if etcd_under_systemd(c) else None,
            Command("renew etcd's certificates", etcd_renewal, detach=True),
        )


@task()
def renew_kubelet_certificates(c: Planning, plan: FragmentBuilder) -> None:
    """Before the control planes, whose programs only a working kubelet can restart."""
    plan.each_host(
        c.config.marked("joined", PLANE, WORKER),
        Call("renew the kubelet's certificates", reissue_kubelet_client),
        await_kubelet(c.config),
        after=[renew_etcd_certificates],
    )


@task()
def renew_plane_certificates(c: Planning, plan: FragmentBuilder) -> None:
    served = plan.each_host(
        c.hosts(ETCD),
        WaitFor(
            "see etcd serve the new one",
            lambda c: etcdctl([client_url(c.config, c.host)], "endpoint health", "server"),
            diagnose=ETCD_JOURNAL,
        ),
        after=[renew_etcd_certificates],
    )
    plan.each_host(
        c.config.marked("joined", PLANE),
        plane_command("renew and restart the control plane", plane_renewal, timeout=300),
        await_plane(),
        WaitFor("see it serve the new one", serves_new_certificate),
        after=served,
        rolling=Rolling(),
    )


def renewal_script(c: Running) -> str:
    configs = [
        *([KUBEADM_CONFIG] if PLANE in c.host.roles else []),
        *([ETCD_PKI_CONFIG] if c.config.cluster.etcd.type == "kubexm" else []),
    ]
    listing = "; ".join(f"kubeadm certs check-expiration --config {path}" for path in configs)
    unfinished = f"{STATE_DIR}/renewing"
    return "\n".join(
        [
            "# Renews this host's certificates once any has fewer than 90 days left.",
            "set -e",
            f"table=$({listing})",
            f"""echo "$table" | grep -vE '^(ca|etcd-ca|front-proxy-ca) ' | grep -qE '{_DUE}' """
            f"|| [ -e {unfinished} ] || exit 0",
            f": >{unfinished}",
            etcd_renewal(c),
            plane_renewal(c) if PLANE in c.host.roles else "",
            f"rm {unfinished}",
            "",
        ]
    )


def timer_steps(
    name: str, description: str, script: File, schedule: Lazy[str], wanted: bool
) -> list[Step]:
    """A script that systemd runs from time to time, or the end of one that is no longer wanted."""
    timer = f"{UNITS}/{name}.timer"
    if not wanted:
        stop = f"systemctl -q disable --now {name}.timer; rm {timer}"
        return [Command(f"remove the timer {name}", stop, f"[ ! -e {timer} ]")]
    return [
        script,
        File(
            f"{UNITS}/{name}.service",
            f"[Unit]\nDescription={description}\n\n"
            "[Service]\nType=oneshot\nTimeoutStartSec=900\n"
            f"Environment=PATH={BIN}:/usr/sbin:/usr/bin:/sbin:/bin\n"
            f"ExecStart=/bin/sh {script.path}\n",
        ),
        File(
            timer,
            lambda c: f"[Timer]\n{value_of(schedule, c)}\n\n[Install]\nWantedBy=timers.target\n",
        ),
        Service(f"{name}.timer", [timer]),
    ]


@task()
def schedule_renewal(c: Planning, plan: FragmentBuilder) -> None:
    """Each host has its own hour, and catches up at a random time after it has been down."""
    site = c.config
    hours = {host: index % 24 for index, host in enumerate(unique([*site.planes, *site.members]))}
    wanted = site.cluster.kubernetes.auto_renew_certs
    plan.each_host(
        c.hosts(PLANE, ETCD) if wanted or site.founded else [],
        *timer_steps(
            "kubexm-renew",
            "Renew Kubernetes certificates",
            File(RENEW_SCRIPT, renewal_script),
            lambda c: (
                f"OnCalendar=*-*-* {hours[c.host]:02}:00\nRandomizedDelaySec=45min\nPersistent=true"
            ),
            wanted,
        ),
    )


# ==================================================================================================
# Recipes for backups: taking them, and restoring from them
# ==================================================================================================

BACKUP_FORMAT = 1
BACKUP_INDEX, SNAPSHOT = "backup.json", "snapshot.db"
BACKED_UP = [*AUTHORITIES, *ETCD_AUTHORITY]
HOST_SNAPSHOT = f"{STATE_DIR}/{SNAPSHOT}"
_SNAPSHOT_SCRIPT = """\
# Takes a snapshot, proves it, and only then removes the oldest of those that it took itself.
set -e; umask 077
mkdir -p {folder}; draft={folder}/.draft; list={folder}/.kubexm-snapshots
trap 'rm -f $draft $draft.part' EXIT
{save}
etcdutl snapshot status $draft; sync $draft
name={folder}/snapshot-$(date -u +%Y%m%dT%H%M%S.%NZ).db
echo $name >>$list; mv $draft $name
for old in $(head -n -{keep} $list); do
  case $old in {folder}/snapshot-*.db) rm -f "$old" ;; esac
done
tail -n {keep} $list >$list.new; mv $list.new $list
"""


def is_whole_snapshot(snapshot: Source) -> bool:
    body = snapshot.size - 32  # etcd ends a snapshot with the SHA-256 of the rest
    return body > 0 and (
        snapshot.part(0, body).hashed().sha256 == snapshot.part(body, 32).read().hex()
    )


class Backup:
    """An archive that has been read through and found whole."""

    def __init__(self, path: Path) -> None:
        try:
            self.files = tar_members(Source(path.absolute(), 0, path.stat().st_size), str(path))
            self.index = json.loads(
                self.files[BACKUP_INDEX].part(0, min(self.files[BACKUP_INDEX].size, CHUNK)).read()
            )
            if self.index["format"] > BACKUP_FORMAT:
                raise InputError(f"{path} has format {self.index['format']}; use a newer kubexm")
            self.record, self.revision = self.index["cluster"], int(self.index["revision"])
            if not is_whole_record(self.record):
                raise ValueError
            for name in unique([SNAPSHOT, *(each[1:] for each in BACKED_UP), *self.index["files"]]):
                self.files[name] = self.files[name].hashed()
                if self.files[name].sha256 != self.index["files"][name]:
                    raise InputError(f"{path}: {name} is corrupt (wrong SHA-256); use another copy")
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except (KeyError, TypeError, ValueError, RecursionError):
            raise InputError(f"{path} is not a whole backup made by `kubexm backup`") from None

    def keys(self) -> dict[str, str]:
        return {path: self.files[path[1:]].read().decode() for path in BACKED_UP}

    def use_snapshot(self, path: Path) -> None:
        """Take the data from one of the timer's snapshots. Its cluster shows by the CA in it."""
        if not path.is_file() or not is_whole_snapshot(snapshot := Source.of(path)):
            raise InputError(f"{path} is not a whole etcd snapshot; use another")
        ca, tail = self.files[f"{PKI[1:]}/ca.crt"].read().strip(), b""
        for chunk in snapshot.chunks():
            if ca in tail + chunk:
                self.files[SNAPSHOT] = snapshot
                return
            tail = chunk[-len(ca) :]
        raise InputError(f"{path} is a snapshot of another cluster than the backup's")


def saving_snapshot(c: Running, path: str) -> str:
    return etcdctl([client_url(c.config, c.host)], f"snapshot save {path}")


def fetch_snapshot(c: Running, out: IO[bytes]) -> int:
    """From the first member that can serve one. Return its revision."""
    site = c.config
    for host in settled_members(site):
        runner = c.runner_on(host)
        if runner.succeeds(etcdctl([client_url(site, host)], "endpoint health")):
            try:
                status = runner.run(
                    f"{saving_snapshot(replace(c, host=host), HOST_SNAPSHOT)} >&2\n"
                    f"etcdutl snapshot status {HOST_SNAPSHOT} -w json"
                )
                runner.download(HOST_SNAPSHOT, out)
            finally:
                runner.attempt(f"rm -f {HOST_SNAPSHOT} {HOST_SNAPSHOT}.part")
            return int(json.loads(status)["revision"])
    raise KubexmError("no etcd member is healthy, so there is nothing sound to back up")


def write_backup(c: Running, output: Path) -> None:
    """`output` is replaced only by an archive that has been read back whole."""
    texts = split_files(c.runner.run(read_files([*BACKED_UP, KUBEADM_CONFIG]), "read the CAs"))
    files: dict[str, bytes | Source] = {path[1:]: to_bytes(text) for path, text in texts.items()}
    digests = {path[1:]: digest_of(text) for path, text in texts.items()}
    try:
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=".kubexm-") as scratch:
            with replacing(Path(scratch, SNAPSHOT)) as out:
                revision = fetch_snapshot(c, out)
            snapshot = files[SNAPSHOT] = Source.of(Path(scratch, SNAPSHOT))
            if not is_whole_snapshot(snapshot):
                raise KubexmError("the snapshot arrived damaged; run the command again")
            index = {
                "format": BACKUP_FORMAT,
                "created": datetime.now(timezone.utc).isoformat(),
                "cluster": c.config.states[c.host.name].record,
                "revision": revision,
                "files": {**digests, SNAPSHOT: snapshot.sha256},
            }
            with replacing(Path(scratch, "archive")) as out:
                write_tar(out, [(BACKUP_INDEX, to_bytes(to_json(index))), *files.items()])
            Backup(Path(scratch, "archive"))
            os.replace(Path(scratch, "archive"), output)
    except OSError as error:
        raise KubexmError(
            f"cannot write {output}: {error.strerror}; any earlier file of that name is untouched"
        ) from None
    c.notice(f"the backup is {output}; it holds the cluster's keys, so keep it safe")


@task()
def take_backup(c: Planning, plan: FragmentBuilder) -> None:
    plan.each_host(
        [c.config.leader],
        Call(
            "save etcd, the CAs and the settings",
            lambda c: write_backup(c, c.config.request.archive),
            timeout=3600,
        ),
    )


@task()
def schedule_snapshots(c: Planning, plan: FragmentBuilder) -> None:
    etcd = c.config.cluster.etcd
    minutes = etcd.backup_period_hours * 60 or etcd.backup_period
    script = File(
        f"{OURS}/snapshot-etcd",
        lambda c: _SNAPSHOT_SCRIPT.format(
            folder=etcd.backup_dir, keep=etcd.keep_backup_number, save=saving_snapshot(c, "$draft")
        ),
    )
    plan.each_host(
        c.hosts(ETCD),
        *timer_steps(
            "kubexm-snapshot",
            "Take an etcd snapshot",
            script,
            f"OnActiveSec={min(minutes, 60)}min\nOnUnitActiveSec={minutes}min",
            bool(minutes),
        ),
    )


RESTORED_REVISION: Handle[int] = Handle("revision to restore at")


def next_revision(c: Running) -> int:
    """Above any that a client has seen, also after earlier restores, so every watch starts anew."""
    return max(int(c.config.request.backup.revision) + 10**9, int(time.time()) * 10**4)


def unpacking_snapshot(c: Running) -> str:
    site, data = c.config, c.config.cluster.etcd.data_dir
    peers = ",".join(f"{name}={url}" for name, url in first_peers(site).items())
    revision = c.get(RESTORED_REVISION)
    return (
        f"rm -rf {data}/restored; mkdir -p {data}; chmod 700 {data}\n"
        f"taken_at=$(etcdutl snapshot status {HOST_SNAPSHOT} | cut -d, -f2)\n"
        f"etcdutl snapshot restore {HOST_SNAPSHOT} --data-dir {data}/restored "
        f"--name {c.host.name} --initial-cluster {peers} "
        f"--initial-cluster-token {site.id}-{revision} "
        f"--initial-advertise-peer-urls {peer_url(site, c.host.address)} --mark-compacted "
        f"--bump-revision $(({revision} - taken_at))\n"
        f"rm {HOST_SNAPSHOT}"
    )


def stopping_plane(c: Running) -> str:
    """The kubelet may be dead already, so the containers are ended directly."""
    return f"""{CONTAINER_OF}\
for unit in kubelet etcd; do ! noted "unit $unit" || systemctl stop $unit; done
for pod in {" ".join(PLANE_PODS)}; do
  rm -f {MANIFESTS}/$pod.yaml
  {signalling(f"$pod-{c.host.name}", "KILL")} || :
done"""


def swapping_data(c: Running) -> str:
    data = c.config.cluster.etcd.data_dir
    aside = f"{data}/member.before-{c.get(RESTORED_REVISION)}"
    c.notice(f"etcd's earlier data, where there was any, is kept in {aside}")
    return (
        f"[ -d {data}/restored/member ] || exit 0\n"
        f"[ ! -d {data}/member ] || mv {data}/member {aside}\n"
        f"mv {data}/restored/member {data}; rmdir {data}/restored"
    )


@task()
def claim_new_hosts(c: Planning, plan: FragmentBuilder) -> None:
    plan.each_host(
        [host for host in c.hosts() if not c.config.states[host.name].record], *claim_steps()
    )


@task()
def begin_restore(c: Planning, plan: FragmentBuilder) -> None:
    """What an upgrade noted on the hosts is no longer so after this."""
    plan.each_host(
        c.hosts(),
        Command(
            "note the restore",
            f"{marking('restoring')}\nrm -rf {APPLIED}/*-upgrade {STATE_DIR}/previous",
        ),
        after=[prove_snapshot],
    )


@task()
def prove_snapshot(c: Planning, plan: FragmentBuilder) -> None:
    """Every member unpacks it beside its live data, before anything stops."""
    plan.each_host(
        [c.control_node],
        Call("choose the revision", next_revision, changes=False, gives=RESTORED_REVISION),
    )
    plan.each_host(
        c.hosts(ETCD),
        programs("install etcdutl", "etcdutl"),
        Upload(
            "upload the snapshot",
            lambda c: {HOST_SNAPSHOT: c.config.request.backup.files[SNAPSHOT]},
            0o600,
        ),
        Command("unpack the snapshot", unpacking_snapshot, needs=[RESTORED_REVISION], timeout=3600),
    )


@task()
def replace_data(c: Planning, plan: FragmentBuilder) -> None:
    def write_authorities(c: Running) -> None:
        keys = c.config.request.backup.keys()
        write_keys(
            c,
            {path: keys[path] for path in (BACKED_UP if PLANE in c.host.roles else ETCD_AUTHORITY)},
        )

    stopped = plan.each_host(
        c.hosts(PLANE, ETCD), Command("stop the control plane and etcd", stopping_plane)
    )
    plan.each_host(c.hosts(ETCD), Command("swap the data in", swapping_data), after=stopped)
    plan.each_host(c.hosts(PLANE, ETCD), Call("write the CAs", write_authorities))


def holds_restored_data(c: Running) -> bool:
    command = etcdctl([client_url(c.config, c.host)], "endpoint status -w json")
    status = json.loads(c.runner.run(command))
    if status[0]["Status"]["header"]["revision"] < c.get(RESTORED_REVISION):
        raise KubexmError("etcd is not serving the restored data")
    return True


@task()
def wake_nodes(c: Planning, plan: FragmentBuilder) -> None:
    """A node that joined after the backup has to register again, and may get another range."""
    site = c.config
    plan.each_host(
        c.hosts(ETCD),
        Call("see the restored data served", holds_restored_data, changes=False),
        after=[found_cluster],
    )
    plan.each_host(
        site.marked("joined", WORKER),
        Command("restart the kubelet", "systemctl restart kubelet"),
        after=[found_cluster],
    )


@task(required=uses_bridge)
def drop_stale_bridge(c: Planning, plan: FragmentBuilder) -> None:
    def fits(c: Running) -> str:
        gateway = ipaddress.IPv4Network(node_of(c)["spec"]["podCIDR"])[1]
        return (
            f"[ ! -e /sys/class/net/cni0 ] || ip -o -4 address show cni0 | grep -qF ' {gateway}/'"
        )

    plan.each_host(
        node_hosts(c), Command("drop a bridge of another range", "ip link del cni0", fits)
    )


@task()
def finish_restore(c: Planning, plan: FragmentBuilder) -> None:
    site = c.config
    plan.each_host(
        [site.leader],
        Command(
            "replace CoreDNS's pods",
            site.kubectl("-n kube-system delete pods -l k8s-app=kube-dns --wait=false"),
        ),
        after_settled=[await_nodes],
    )
    plan.each_host(c.hosts(), Command("note the restore as done", f"rm -f {APPLIED}/restoring"))


# ==================================================================================================
# Recipes for upgrading: staging first, then etcd, the control planes and the nodes
# ==================================================================================================

NODE_PROGRAMS = ("kubelet", *CONTAINERD_PROGRAMS)
_IN_HAND = f"{APPLIED}/node-upgrade"  # holds "cordoned" if the operator had done so before us
# The last patch of a minor that etcd must have run before it moves to the next minor.
_ETCD_STEPPING_STONES = {(3, 5): 32, (3, 6): 11}


def running_version(record: Mapping[str, Any]) -> str:
    return str(record.get("upgradingFrom", record)["version"])


def changes_version(site: Site) -> bool:
    """An upgrade may also bring only a new containerd or etcd."""
    return any(running_version(state.record) != site.version for state in site.states.values())


def stage(c: Running) -> str:
    """Beside the programs, so that moving them in is instant. Each bundle has its own folder."""
    digests = "".join(source.sha256 for source in bundled(c, "bin", "").values())
    return f"{BIN}/.kubexm-{digest_of(digests)[:12]}"


def programs_to_stage(c: Running) -> dict[str, Source]:
    cluster, roles = c.config.cluster, c.host.roles
    names = [
        "kubeadm",
        *(NODE_PROGRAMS if is_node(c.host) else ()),
        *(["kubectl"] if PLANE in roles else ()),
        *(etcd_programs(cluster) if ETCD in roles else ()),
    ]
    outdated = Upload("", bundled(c, "bin", BIN, *names), 0o755).outdated(c)
    return {f"{stage(c)}/{posixpath.basename(path)}": source for path, source in outdated.items()}


def any_staged(c: Running, names: Sequence[str]) -> str:
    return " || ".join(f"[ -e {stage(c)}/{name} ]" for name in names)


def move_in(name: str, *names: str) -> Command:
    return Command(
        name,
        lambda c: "\n".join(
            f"[ ! -e {stage(c)}/{each} ] || {{ own_file {BIN}/{each}; mv {stage(c)}/{each} {BIN}; }}"
            for each in names
        ),
        lambda c: f"! {{ {any_staged(c, names)}; }}",
    )


def check_staged_programs(c: Running) -> None:
    def version(folder: str, name: str, flag: str = "--version") -> tuple[int, ...]:
        path = f"{folder}/{name}"
        return version_tuple(c.runner.run(f"[ ! -e {path} ] || {path} {flag}"))

    for name, flag in (("kubeadm", "version -o short"), ("kubelet", "--version")):
        if version(stage(c), name, flag) not in ((), version_tuple(c.config.version)):
            raise KubexmError(f"the bundle's {name} is not {c.config.version}; build it again")
    version(stage(c), "containerd")  # fails if it cannot run on this host
    if new := version(stage(c), "etcd"):
        check_etcd_step(version(BIN, "etcd"), new)


def check_etcd_step(old: tuple[int, ...], new: tuple[int, ...]) -> None:
    stone = _ETCD_STEPPING_STONES.get((old[0], old[1]), 0)
    if new[:2] != old[:2] and (new[:2] != (old[0], old[1] + 1) or old[2] < stone):
        was, wanted = (".".join(map(str, each)) for each in (old, new))
        raise KubexmError(
            f"etcd cannot go from {was} to {wanted}. It moves up one minor at a "
            f"time, and from {old[0]}.{old[1]}.{stone} or later; "
            "set artifacts.versions.etcd"
        )


def check_health(c: Running) -> None:
    """A resumed upgrade may find the node that it was working on still down."""
    site = c.config
    for name, node in look(c).nodes.items():
        kubelet = version_tuple(node["status"]["nodeInfo"]["kubeletVersion"])
        if kubelet[1] < site.minor - 3 or kubelet[1] > site.minor:
            raise KubexmError(
                f"the kubelet of {name} is 1.{kubelet[1]}, out of the range that "
                f"{site.version} supports; upgrade or remove that node first"
            )
        if not_ready(node) and has_network(site) and not site.upgrading:
            raise KubexmError(f"{name} is not Ready ({not_ready(node)}); repair or remove it first")
    if site.cluster.etcd.type != "external" and not site.upgrading:
        runner = c.runner_on(settled_members(site)[0])
        members = list_members(site, runner)
        healthy = healthy_members(members, runner)
        if down := [each.name or each.peer_url for each in members if each not in healthy]:
            raise KubexmError(
                f"etcd on {name_some(down)} is not healthy; repair or remove it first"
            )


@task()
def check_cluster(c: Planning, plan: FragmentBuilder) -> None:
    plan.each_host(
        [c.config.leader],
        Call("check the cluster's health", check_health, changes=False, timeout=120),
    )
    plan.each_host(c.hosts(PLANE), Call("look for edits by hand", refuse_hand_edits, changes=False))


@task()
def stage_programs(c: Planning, plan: FragmentBuilder) -> None:
    """Nothing that runs is replaced yet: a reboot now must not start a kubelet that is too new."""
    plan.each_host(
        c.hosts(),
        Upload("stage the new programs", programs_to_stage, 0o755),
        Call("try them", check_staged_programs, changes=False),
        after=[check_cluster],
    )


@task()
def begin_upgrade(c: Planning, plan: FragmentBuilder) -> None:
    """From here until the end, the hosts' records make `create` point to `upgrade`."""
    site, leader = c.config, c.config.leader

    def record(c: Running) -> str:
        was = site.states[c.host.name].record
        return host_record(
            c,
            upgradingFrom=was.get("upgradingFrom")
            or {"version": was["version"], "images": was["images"]},
        )

    def back_up(c: Running) -> None:
        if site.cluster.etcd.type == "external":
            c.notice("etcd is external, so no backup was taken")
        else:
            now = time.strftime("%Y%m%d-%H%M%S")
            write_backup(c, c.work_dir / f"before-{site.version}-{now}.tar")

    saved = plan.each_host(
        [leader],
        Call("take a backup", back_up, lambda _: site.upgrading, timeout=3600),
        after=[stage_programs, import_first_images, import_other_images],
    )
    plan.each_host(
        c.hosts(),
        File(RECORD, record, name="record the upgrade"),
        move_in("install the new tools", "kubeadm", "kubectl", *ETCD_TOOLS),
        after=saved,
    )


@task(required=etcd_under_systemd)
def upgrade_etcd(c: Planning, plan: FragmentBuilder) -> None:
    plan.each_host(c.hosts(PLANE, ETCD), etcd_pki_step())
    plan.each_host(
        c.hosts(ETCD),
        move_in("install the new etcd", "etcd"),
        File(ETCD_UNIT, etcd_unit),
        etcd_service(guard=spare_quorum),
        await_etcd(),
        after=[begin_upgrade],
        rolling=Rolling(),
    )


def upgrading_plane(c: Running, first: bool) -> str:
    """kubeadm reads the stored settings, so the first host gives those the new images' tags."""
    site = c.config
    if site.cluster.etcd.type == "kubeadm":
        spare_quorum(c)
    # Health has been checked already, in a way that lets an upgrade resume.
    ignored = [
        "CreateJob",
        "ControlPlaneNodesReady",
        *waived_by_kubeadm(site.cluster),
        *([] if site.cluster.registry.private_registry else ["ImagePull"]),
    ]
    # Before 1.31 kubeadm insists on finding crictl, though only to pull images.
    crictl = (
        f"mkdir -p {stage(c)}/path; echo '#!/bin/sh' >{stage(c)}/path/crictl; "
        f"chmod +x {stage(c)}/path/crictl; PATH=$PATH:{stage(c)}/path"
    )
    return "\n".join(
        [
            KEEP_PREVIOUS,
            crictl if site.minor < 31 else "",
            f"kubeadm init phase upload-config kubeadm --config {KUBEADM_CONFIG}" if first else "",
            f"kubeadm upgrade {f'apply {site.version} --yes' if first else 'node'} "
            f"--ignore-preflight-errors {','.join(ignored)}",
            f"rm -rf {KUBE}/tmp/kubeadm-backup-*",  # a copy of etcd's data, at every upgrade
            noting_plane(site),
            marking("stacked-etcd", to_json(etcd_section(site).get("local"))),
            DROP_PREVIOUS,
            marking("kubeadm-upgrade", site.version),
        ]
    )


@task(required=lambda c: changes_version(c.config))
def upgrade_planes(c: Planning, plan: FragmentBuilder) -> None:
    site = c.config
    long: dict[str, Any] = {
        "detach": True,
        "timeout": 900,
        "retry": RetryPolicy(),
        "diagnose": PLANE_EVIDENCE,
        "hint": PLANE_HINT,
    }
    apply = once_in_cluster(
        site, "kubeadm upgrade apply", site.version, partial(upgrading_plane, first=True), **long
    )
    first = plan.each_host(
        [site.leader], apply, await_plane(), after=[begin_upgrade, upgrade_etcd, configure_kubeadm]
    )
    follow = Command(
        "kubeadm upgrade node",
        partial(upgrading_plane, first=False),
        is_marked("kubeadm-upgrade", site.version),
        **long,
    )
    plan.each_host(c.hosts(PLANE), follow, await_plane(), after=first, rolling=Rolling())


def node_is_in_hand(c: Running) -> bool:
    return c.runner_on(c.host).succeeds(f"[ -e {_IN_HAND} ]")


def taking_in_hand(c: Running) -> str:
    return f"echo {'cordoned' if node_of(c)['spec'].get('unschedulable') else ''} >{_IN_HAND}"


def uncordoning(c: Running) -> str:
    cordoned = "cordoned" in (c.runner_on(c.host).read(_IN_HAND) or "")
    return "" if cordoned else c.config.kubectl(f"uncordon {c.host.name}")


def runs_new_kubelet(c: Running) -> bool:
    found = node_of(c)["status"]["nodeInfo"]["kubeletVersion"]
    if version_tuple(found) != version_tuple(c.config.version):
        raise NotYet(f"the node still reports {found}")
    return node_is_ready(c)


def handing_over(c: Running) -> str:
    """Left to the new kubelet, an API server would be killed before any balancer had dropped it."""
    if c.config.cluster.etcd.type == "kubeadm":
        spare_quorum(c)
    return f"""{CONTAINER_OF}trap 'systemctl start kubelet' EXIT; systemctl stop kubelet
for pod in {" ".join(PLANE_PODS)}; do
  {signalling(f"$pod-{c.host.name}", "TERM")} || :
  for _ in $(seq 120); do [ -n "$(container_of $pod-{c.host.name})" ] || break; sleep 0.25; done
done"""


def has_adopted_plane(c: Running) -> bool:
    """A kubelet of another minor may give the static pods new IDs, and then replaces them some
    seconds after the node is Ready. The next host must not be touched before that."""

    def identity(pod: Any) -> str:
        return str(pod["metadata"].get("annotations", {}).get("kubernetes.io/config.hash"))

    reply = c.runner.attempt(
        c.config.kubectl(f"get --raw /api/v1/nodes/{c.host.name}/proxy/pods"),
        "list the kubelet's pods",
    )
    if reply.status:
        raise NotYet(last_lines(reply.stderr, 1))
    own = {pod["metadata"]["name"]: pod for pod in json.loads(reply.stdout)["items"] or ()}
    stacked = c.config.cluster.etcd.type == "kubeadm"
    for name in (f"{pod}-{c.host.name}" for pod in (PLANE_PODS if stacked else PLANE_IMAGES)):
        mirror = look(c).pods.get(name)
        if not (name in own and mirror and identity(mirror) == identity(own[name])):
            raise NotYet(f"the kubelet has not taken over {name}")
        if problem := not_ready(mirror):
            raise NotYet(f"{name}: {problem}")
    return True


def plane_takeover_steps(site: Site) -> list[Step | None]:
    hand_over = once_on_host(
        "hand the control plane to the new kubelet",
        site.version,
        handing_over,
        "kubelet-upgrade",
        detach=True,
        timeout=300,
    )
    return [
        hand_over if changes_version(site) and len(site.planes) > 2 else None,
        WaitFor("wait for its static pods", has_adopted_plane, 300, diagnose=PLANE_EVIDENCE),
        await_plane(),
    ]


def node_upgrade_steps(site: Site, after_restart: Sequence[Step | None] = ()) -> list[Step | None]:
    """A node is drained only if it has programs to change and its pods have a place to go."""
    force = "--force" if site.request.force_drain else ""
    drain = Command(
        "drain the node",
        lambda c: draining(site, c.host.name, force),
        lambda c: not node_is_in_hand(c),
        undo=uncordoning,
        via=site.leader,
        timeout=site.request.drain_timeout + 60,
        hint=f"{DRAIN_HINT} --force-drain also deletes pods that no controller would bring back.",
    )
    return [
        Command(
            "take the node in hand",
            taking_in_hand,
            lambda c: f"[ -e {_IN_HAND} ] || ! {{ {any_staged(c, NODE_PROGRAMS)}; }}",
        ),
        drain if len(site.cluster.having(WORKER) or site.planes) > 1 else None,
        once_on_host(
            "upgrade the kubelet's settings",
            site.version,
            "kubeadm upgrade node",
            "kubeadm-upgrade",
            retry=RetryPolicy(3, 2),
        )
        if changes_version(site)
        else None,
        move_in("install the new kubelet and containerd", *NODE_PROGRAMS),
        *containerd_steps(site),
        File(KUBELET_UNIT, kubelet_unit),
        refresh_kubelet_settings(),
        File(KUBELET_SETTINGS, kubelet_settings),
        kubelet_service(),
        await_kubelet(site),
        *after_restart,
        WaitFor("wait for the new version", runs_new_kubelet, 300, diagnose=KUBELET_JOURNAL),
        Command(
            "uncordon the node",
            uncordoning,
            lambda c: not node_is_in_hand(c),
            via=site.leader,
            retry=RetryPolicy(5, 2),
        ),
        Command("note the node as done", f"rm {_IN_HAND}", lambda c: not node_is_in_hand(c)),
    ]


@task()
def upgrade_plane_nodes(c: Planning, plan: FragmentBuilder) -> None:
    plan.each_host(
        c.hosts(PLANE),
        *node_upgrade_steps(c.config, plane_takeover_steps(c.config)),
        after=[upgrade_etcd, upgrade_planes, publish_settings],
        rolling=Rolling(),
    )


@task()
def upgrade_workers(c: Planning, plan: FragmentBuilder) -> None:
    plan.each_host(
        [host for host in c.hosts(WORKER) if PLANE not in host.roles],
        *node_upgrade_steps(c.config),
        after=[upgrade_plane_nodes],
        rolling=Rolling(c.config.request.max_unavailable, halts=True),
    )


def tidying_upgrade(c: Running) -> str:
    """Images that were replaced lose their pin, so that the kubelet may collect them."""
    site, was = c.config, c.config.states[c.host.name].record
    replaced = set(was.get("upgradingFrom", was)["images"].values()) - set(site.images.values())
    return "\n".join(
        [
            f"rm -rf {BIN}/.kubexm-*",
            *(
                f"{CTR} images label {quote(name)} {PINNED}= >/dev/null 2>&1 || :"
                for name in sorted(replaced)
                if is_node(c.host)
            ),
        ]
    )


@task()
def finish_upgrade(c: Planning, plan: FragmentBuilder) -> None:
    plan.each_host(
        c.hosts(),
        Command("release the old images", tidying_upgrade),
        File(RECORD, host_record, name="record the new version"),
        after=[upgrade_plane_nodes, upgrade_workers, await_dns],
    )


# ==================================================================================================
# Preflight: what would make a change fail, found before making it
# ==================================================================================================

PREFLIGHT_PROBES = {
    "disk": "df -Pk /var/lib | tail -n 1",
    "swap": "grep '^/' /proc/swaps",
    "forwarding": "cat /proc/sys/net/ipv4/ip_forward",
    "listening": "grep -h ':0000 0A ' /proc/net/tcp /proc/net/tcp6",
    "selinux": "cat /sys/fs/selinux/enforce",
    "names": "sed '/^# BEGIN kubexm$/,/^# END kubexm$/d; s/#.*//' /etc/hosts",
    "sources": "grep -rqsE '^(deb |URIs:|baseurl|mirrorlist|metalink)' /etc/apt/sources.list* "
    "/etc/yum.repos.d /etc/zypp/repos.d && echo yes",
}
MAX_CLOCK_SKEW = 30
_CONNECT = """\
if command -v bash >/dev/null; then try() { timeout 3 bash -c ": </dev/tcp/$1/$2"; }
elif command -v nc >/dev/null; then try() { timeout 3 nc -z $1 $2; }
else echo none; exit; fi
"""


def preflight_probes(cluster: Cluster) -> dict[str, str]:
    foreign = (
        f"ls -d {KUBE}/*.conf {MANIFESTS}/* {PKI}/* {cluster.etcd.data_dir}/[!l]* "
        "/etc/rancher /var/lib/k0s /etc/cni/net.d/*.conf*; "
        "for unit in containerd docker crio kubelet etcd; "
        "do ! systemctl -q is-active $unit || echo $unit.service; done"
    )
    return {**PREFLIGHT_PROBES, "foreign": foreign}


@dataclass(frozen=True)
class Finding:
    host: str
    check: str
    problem: str
    fix: str
    fatal: bool = True


Findings = Iterator[Union["tuple[str, str, str]", "tuple[str, str, str, bool]"]]


def check_size(site: Site, host: Host, facts: Facts) -> Findings:
    cpus, memory = (2, 1700) if PLANE in host.roles else (1, 900)
    if facts.cpus < cpus:
        yield "cpu", f"has {plural(facts.cpus, 'CPU')}", f"give it {cpus}"
    if facts.memory_mb < memory:
        yield "memory", f"has {facts.memory_mb} MiB", f"give it {memory} MiB or more"
    available = re.search(r"(\d+)\s+\d+%", facts.probes["disk"])
    if available and not site.states[host.name].record:
        free = int(available[1]) * 1024
        needed = 4 * 2**30
        if site.bundle:  # images are kept both packed and unpacked
            needed = 2**30 + 3 * sum(each.size for each in site.bundle.folder(facts.arch).values())
        if free < needed:
            yield "disk", f"/var/lib has {size_text(free)} free", f"free {size_text(needed)}"


def check_system(site: Site, host: Host, facts: Facts) -> Findings:
    cluster, skips = site.cluster, site.cluster.system.skip_configure_os
    if not facts.systemd:
        yield "systemd", "does not run systemd", "use a distribution that does"
    if missing := missing_programs(site, host, facts):
        fillable = not skips and (facts.probes["sources"] or bundled_packages(site.bundle, facts))
        yield (
            "programs",
            f"lacks {', '.join(missing)}",
            "create installs them"
            if fillable
            else "install them, or put their packages in the bundle",
            not fillable,
        )
    if not is_node(host):
        return
    if lacking := {"cpu", "cpuset", "memory", "pids"} - facts.cgroup_controllers:
        yield (
            "cgroups",
            f"lacks the controllers {', '.join(sorted(lacking))}",
            "enable them on the kernel's command line",
        )
    if (
        facts.cgroup_version == 1
        and site.minor >= 35
        and cluster.kubernetes.kubelet_configuration.get("failCgroupV1") is not False
    ):
        yield (
            "cgroups",
            f"has cgroup v1, which {site.version} refuses",
            "boot with "
            "systemd.unified_cgroup_hierarchy=1, or set kubeletConfiguration.failCgroupV1 false",
        )
    if skips and facts.probes["swap"] and not keeps_swap(cluster):
        yield "swap", "has swap on", "turn it off, or drop system.skipConfigureOS"
    if skips and facts.probes["forwarding"] != "1":
        yield "forwarding", "does not forward packets", "set net.ipv4.ip_forward to 1"
    if facts.probes["selinux"] == "1":
        yield (
            "selinux",
            "enforces SELinux, which kubexm leaves on and has not been tried with",
            "if pods fail, look for denials in the audit log",
            False,
        )


def check_addresses(site: Site, host: Host, facts: Facts) -> Findings:
    cluster = site.cluster
    own = {each.ip: each.network for each in map(ipaddress.IPv4Interface, facts.addresses)}
    network = own.get(ipaddress.IPv4Address(host.address))
    if own and not network:
        has = name_some(str(address) for address in own if not address.is_loopback)
        yield "address", f"does not have {host.address}", f"set internalAddress to one of {has}"
    if not is_node(host):
        return
    if (
        network
        and cluster.network.plugin == "bridge"
        and ipaddress.IPv4Address(site.leader.address) not in network
    ):
        yield (
            "subnet",
            f"is on {network}, and {site.leader.name} is not",
            "the bridge network needs one subnet; use calico or flannel",
        )
    domain = cluster.control_plane_endpoint.domain
    if domain in facts.probes["names"].split() and not cluster.control_plane_endpoint.external_dns:
        yield "address", f"/etc/hosts already has {domain}", "remove that line"
    routes = re.findall(r"^(\d[\d./]+) ", "\n".join(facts.routes), re.MULTILINE)
    for key, wanted in (
        ("kubePodsCIDR", cluster.network.kube_pods_cidr),
        ("kubeServiceCIDR", cluster.network.kube_service_cidr),
    ):
        for route in map(ipaddress.IPv4Network, [] if site.has(host, "joined") else routes):
            # A wide route through a gateway is like a default route: ours simply go before it.
            local = route in own.values() or route.prefixlen >= wanted.prefixlen
            if route.overlaps(wanted) and local and not site.states[host.name].record:
                yield (
                    "ranges",
                    f"its route {route} overlaps {wanted}",
                    f"choose another network.{key}",
                )


def own_ports(site: Site, host: Host) -> list[int]:
    cluster = site.cluster
    ports = [10250] if is_node(host) else []
    if PLANE in host.roles:
        ports += [cluster.control_plane_endpoint.bind_port, 10257, 10259]
    elif site.runs_haproxy(host):
        ports.append(cluster.control_plane_endpoint.bind_port)
    if ETCD in host.roles:
        ports += [cluster.etcd.port, cluster.etcd.peer_port]
    return ports


def ports_in_use(facts: Facts) -> set[int]:
    ports = re.findall(r":(\w{4}) \w+:0000 0A ", facts.probes["listening"])
    return {int(port, 16) for port in ports}


def check_strangers(site: Site, host: Host, facts: Facts) -> Findings:
    if site.states[host.name].record:
        return
    if taken := sorted(ports_in_use(facts).intersection(own_ports(site, host))):
        yield (
            "ports",
            f"something listens on {name_some(map(str, taken))}",
            "stop it (see `ss -ltnp`)",
        )
    if found := facts.probes["foreign"].split():
        yield (
            "foreign",
            f"has another cluster or runtime: {name_some(found, 3)}",
            "remove that with the tool that installed it",
        )


def bundle_gaps(site: Site, host: Host, arch: str) -> list[str]:
    cluster, names = site.cluster, ["bin/kubeadm"]
    if is_node(host):
        names += [f"bin/{name}" for name in NODE_PROGRAMS]
        names += [f"cni/{name}" for name in BRIDGE_PLUGINS if cluster.network.plugin != "none"]
    if PLANE in host.roles:
        names.append("bin/kubectl")
        if any(addon.charts for addon in cluster.addons):
            names.append("bin/helm")
    if ETCD in host.roles:
        names += [f"bin/{name}" for name in etcd_programs(cluster)]
    gaps = [f"{arch}/{name}" for name in names if f"{arch}/{name}" not in site.files.files]
    if is_node(host) and not cluster.registry.private_registry:
        present = {image.name for image in site.files.images.get(arch, ())}
        gaps += [
            f"the image {site.images[name]} for {arch}"
            for name in needed_images(site, host)
            if site.images[name] not in present
        ]
    return gaps


def addon_images(site: Site) -> Iterator[str]:
    """Those that manifests name. A chart's are known only once helm has rendered it."""
    for addon in site.cluster.addons:
        for name, source in addon_files(site, addon, site.cluster.work_dir).items():
            if re.search(r"/\d+\.yaml$", name):
                yield from manifest_images(manifest_documents(decode_text(source.read()), name))


def check_bundle(site: Site, facts: Mapping[str, Facts]) -> Iterator[Finding]:
    cluster, plugin = site.cluster, site.cluster.network.plugin
    fix = f"add it to {site.files.path}, or build that anew with `bundle build`"
    shared = [
        name
        for addon in cluster.addons
        for name in addon_locations(addon)
        if name not in addon_files(site, addon, cluster.work_dir)
    ]
    if plugin in ("calico", "flannel") and f"manifests/{plugin}.yaml" not in site.files.files:
        shared.append(f"manifests/{plugin}.yaml")
    images = (
        []
        if shared
        else [
            *manifest_images(network_documents(site)),
            *addon_images(site),
            *cluster.artifacts.images,
        ]
    )
    for host in filter(lambda host: host.name in facts, cluster.hosts):
        arch, declared = facts[host.name].arch, cluster.specs[host.name].arch
        if declared not in ("", arch):
            yield Finding(
                host.name,
                "bundle",
                f"is {arch}, where the file says {declared}",
                f"correct its arch; {arch} is used",
                False,
            )
        gaps = [f"the folder {arch}"]
        if arch in site.files.images:
            gaps = bundle_gaps(site, host, arch)
        if not cluster.registry.private_registry:
            present = {image.name for image in site.files.images.get(arch, ())}
            gaps += [
                f"the image {name} for {arch}"
                for name in images
                if is_node(host) and full_image_name(name) not in present
            ]
        for gap in unique([*gaps, *shared]):
            yield Finding(host.name, "bundle", f"the bundle lacks {gap}", fix)


def check_peers(facts: Mapping[str, Facts]) -> Iterator[Finding]:
    middle = statistics.median_low(each.clock_offset for each in facts.values())
    first: dict[str, str] = {}
    for name, each in facts.items():
        if abs(skew := each.clock_offset - middle) > MAX_CLOCK_SKEW:
            yield Finding(
                name,
                "clock",
                f"its clock is {skew:+.0f} s from the others'",
                "set it, or new certificates may not be valid yet",
            )
        for twin in {first.setdefault(identity, name) for identity in each.machine_ids} - {name}:
            yield Finding(
                name,
                "clones",
                f"has the same machine ID or product UUID as {twin}",
                "remove /etc/machine-id and run systemd-machine-id-setup, or give the "
                "virtual machine a new UUID",
            )


def paths_to_probe(site: Site, source: Host) -> list[tuple[Host, int]]:
    """The connections that `source` will make, where either end is new."""
    cluster = site.cluster
    paths = [
        (host, cluster.control_plane_endpoint.bind_port) for host in site.planes if is_node(source)
    ]
    etcd_ports = ((cluster.etcd.port, {PLANE, ETCD}), (cluster.etcd.peer_port, {ETCD}))
    paths += [
        (host, port) for host in site.members for port, users in etcd_ports if source.roles & users
    ]
    if source is site.leader:
        paths += [(host, 10250) for host in cluster.having(PLANE, WORKER)]
    return [
        (host, port)
        for host, port in paths
        if host is not source
        and host.name in site.states
        and not (site.has(host, "joined") and site.has(source, "joined"))
        and not (site.has(host, "etcd-member") and site.states[source.name].record)
    ]


def check_paths(runtime: Runtime[Site], facts: Mapping[str, Facts]) -> Iterator[Finding]:
    """A port that nothing listens on looks blocked, so systemd's own tool listens for a moment."""
    site = runtime.config
    paths = {host: paths_to_probe(site, host) for host in site.cluster.hosts if host.name in facts}
    idle: dict[Host, set[int]] = defaultdict(set)
    for target, port in itertools.chain(*paths.values()):
        if port not in ports_in_use(facts[target.name]):
            idle[target].add(port)

    def listen(host: Host) -> str:
        sockets = " ".join(f"-l {host.address}:{port}" for port in idle[host])
        return (
            runtime.runner(host)
            .attempt(
                f"setsid timeout {15 + len(paths) // 5} systemd-socket-activate -a {sockets} true "
                ">/dev/null 2>&1 &\n"
                f"until {' && '.join(map(listens_on, idle[host]))}; do kill -0 $!; sleep 0.02; done; "
                "echo $!"
            )
            .stdout.strip()
        )

    def probe(host: Host) -> list[str]:
        script = _CONNECT
        for index, (target, port) in enumerate(paths[host]):
            if listeners.get(target.name, True):
                script += (
                    f"{{ try {target.address} {port} 2>/dev/null "
                    f"|| echo {target.name}:{port}; }} &\n"
                )
            script += "wait\n" if index % 50 == 49 else ""
        return runtime.runner(host).attempt(script + "wait").stdout.split()

    listeners = runtime.on_each(list(idle), listen)
    blocked = runtime.on_each([host for host in paths if paths[host]], probe)
    runtime.on_each(
        [host for host in idle if listeners[host.name]],
        lambda host: runtime.runner(host).attempt(f"kill {listeners[host.name]}"),
    )
    for name, targets in blocked.items():
        if targets == ["none"]:
            yield Finding(
                name, "firewall", "was not probed", "install bash or nc to have it so", fatal=False
            )
        elif targets:
            yield Finding(
                name,
                "firewall",
                f"cannot connect to {name_some(sorted(targets))}",
                "open these TCP ports between the hosts",
            )


def preflight(runtime: Runtime[Site]) -> list[Finding]:
    """It changes nothing. A waived check still shows what it found, as a warning."""
    site, cluster = runtime.config, runtime.config.cluster
    facts = {name: runtime.connected[name].facts for name in site.states}
    findings = list(check_bundle(site, facts)) if site.bundle else []
    if facts and not cluster.global_.skip_preflight:
        findings += [
            Finding(host.name, *found)
            for host in cluster.hosts
            if host.name in facts
            for check in (check_size, check_system, check_addresses, check_strangers)
            for found in check(site, host, facts[host.name])
        ]
        findings += check_peers(facts)
        # A wrong address is not a host of ours, and is never probed.
        if "firewall" not in cluster.waive and all(each.check != "address" for each in findings):
            findings += check_paths(runtime, facts)
    return [
        replace(each, fatal=False, fix=f"waived; {each.fix}")
        if each.check in cluster.waive
        else each
        for each in findings
    ]


# ==================================================================================================
# Status: the health of a cluster, as far as its hosts answer
# ==================================================================================================


def certificate_status(runtime: Runtime[Site]) -> list[dict[str, Any]]:
    return [
        {
            "host": name,
            "path": path,
            "expires": date.strftime("%Y-%m-%dT%H:%M:%SZ"),
            "daysLeft": days_left(date),
        }
        for name in runtime.config.states
        for path, date in expiry_dates(runtime.connected[name].facts).items()
    ]


def etcd_status(runtime: Runtime[Site]) -> list[dict[str, Any]]:
    site = runtime.config
    if site.cluster.etcd.type == "external":
        return []
    try:
        runner = runtime.runner(settled_members(site)[0])
        members = list_members(site, runner)
    except KubexmError:  # without a quorum not even the list is to be had
        return [
            {
                "name": host.name,
                "id": None,
                "healthy": False,
                "leader": False,
                "learner": False,
                "version": None,
            }
            for host in site.members
        ]
    healthy = healthy_members(members, runner)
    urls = [each.client_url for each in healthy]
    reply = runner.attempt(etcdctl(urls, "endpoint status -w json"))
    said = {each["Endpoint"]: each["Status"] for each in json.loads(reply.stdout or "[]") or ()}
    leaders = {f"{each.get('leader', 0):x}" for each in said.values()}
    return [
        {
            "name": each.name or each.peer_url,
            "id": each.id,
            "healthy": each in healthy,
            "leader": each.id in leaders,
            "learner": each.learner,
            "version": said.get(each.client_url, {}).get("version"),
        }
        for each in sorted(members, key=lambda member: member.name)
    ]


def differences(site: Site, view: View | None, etcd: Sequence[Mapping[str, Any]]) -> list[str]:
    found = unsafe_changes(site)
    if site.upgrading:
        found.append("an upgrade is unfinished; run upgrade again")
    wanted = site.cluster.kubernetes.version
    if wanted and wanted != site.version:
        found.append(f"the file says {wanted}, and the cluster is {site.version}")
    listed = {host.name for host in site.cluster.having(PLANE, WORKER)}
    if view:
        found += [
            f"{name} is in the file but has not joined" for name in sorted(listed - set(view.nodes))
        ]
        found += [
            f"{name} is in the cluster but not in the file"
            for name in sorted(set(view.nodes) - listed)
        ]
        if view.marks.get("store-the-settings") != digest_of(stored_settings(site)):
            found.append(
                "the file's Kubernetes settings are not the cluster's; `create --check` shows them"
            )
    members = {each["name"] for each in etcd} ^ {host.name for host in site.members}
    return found + [
        f"the file and etcd disagree on whether {name} is a member" for name in sorted(members)
    ]


def node_status(runtime: Runtime[Site], name: str, view: View | None) -> dict[str, Any]:
    site = runtime.config
    host = next((host for host in site.cluster.hosts if host.name == name), None)
    node = view.nodes.get(name) if view else None
    info = node["status"]["nodeInfo"] if node else {}
    dates = expiry_dates(runtime.connected[name].facts) if name in site.states else {}
    return {
        "name": name,
        "address": host.address if host else node_address(node),
        "roles": sorted(host.roles) if host else [],
        "reachable": name in site.states if host else None,
        "error": str(runtime.failures.get(name, "")) or None,
        "ready": bool(node and not not_ready(node)) if not host or is_node(host) else None,
        "kubelet": info.get("kubeletVersion"),
        "runtime": info.get("containerRuntimeVersion"),
        "api": site.has(host, "serving") if host and PLANE in host.roles else None,
        "certificateDaysLeft": min(map(days_left, dates.values()), default=None),
    }


def cluster_status(runtime: Runtime[Site]) -> dict[str, Any]:
    site, view = runtime.config, None
    if site.has(site.leader, "serving"):
        with contextlib.suppress(KubexmError):
            view = View.fetch(site, runtime.runner(site.leader))
    names = unique([*(host.name for host in site.cluster.hosts), *(view.nodes if view else ())])
    nodes, etcd = [node_status(runtime, name, view) for name in names], etcd_status(runtime)
    healthy = all(each["healthy"] for each in etcd) and not any(
        False in (each["reachable"], each["ready"], each["api"])
        or (each["certificateDaysLeft"] or 0) < 0
        for each in nodes
    )
    founded = any(state.record for state in site.states.values())
    return {
        "name": site.cluster.name,
        "version": site.version if founded else None,
        "healthy": healthy,
        "nodes": nodes,
        "etcd": etcd,
        "differences": differences(site, view, etcd)
        if founded
        else ["no host that answered belongs to this cluster"],
    }


# ==================================================================================================
# Pipelines: each command as its Modules, and what must hold before it starts
# ==================================================================================================

CREATE = Pipeline(
    "create",
    Module("claim", report_dead_hosts, claim_hosts, hooks("pre_install")),
    Module(
        "host", install_packages, configure_kernel, configure_time, configure_names, needs=["claim"]
    ),
    Module("kubeadm", install_kubeadm, configure_kubeadm, needs=["claim"]),
    Module(
        "etcd",
        issue_etcd_certificates,
        install_etcd_client,
        install_etcd,
        bootstrap_etcd,
        grow_etcd,
        reconfigure_etcd,
        needs=["kubeadm"],
    ),
    Module("runtime", install_containerd, import_first_images, needs=["host"]),
    Module("kubelet", install_kubelet, needs=["host"]),
    Module(
        "control plane",
        found_cluster,
        publish_settings,
        prepare_joins,
        needs=["etcd", "runtime", "kubelet"],
    ),
    Module("images", import_other_images, needs=["runtime"]),
    Module("join", join_nodes, needs=["control plane", "images"]),
    Module("network", configure_bridge, install_routes, needs=["join"]),
    Module("services", install_kube_proxy, apply_network, needs=["join"]),
    Module("dns", install_dns, needs=["services", "network"]),
    Module(
        "endpoint",
        start_kube_vip,
        start_haproxy,
        map_endpoint,
        reconfigure_kubelets,
        needs=["join"],
    ),
    Module("settings", reconfigure_planes, needs=["endpoint"]),
    Module("upkeep", schedule_snapshots, schedule_renewal, revoke_tokens, needs=["join"]),
    Module("labels", label_nodes, needs=["join"]),
    Module(
        "add-ons",
        hooks("post_cluster_install"),
        install_addons,
        needs=["settings", "dns", "labels"],
    ),
    Module(
        "verify",
        save_kubeconfig,
        compare_nodes,
        await_nodes,
        await_dns,
        hooks("post_install", after=[await_dns]),
        needs=["add-ons"],
    ),
)
REMOVE_NODE = Pipeline(
    "remove-node",
    Module("evacuate", report_dead_hosts, evacuate_node, await_evacuation),
    Module("endpoint", configure_names, start_haproxy, map_endpoint, needs=["evacuate"]),
    Module("retire", retire_node, needs=["endpoint"]),
    Module(
        "settings",
        configure_kubeadm,
        publish_settings,
        reconfigure_planes,
        reconfigure_kubelets,
        install_routes,
        needs=["retire"],
    ),
    Module("finish", delete_node, save_kubeconfig, needs=["settings"]),
)
DELETE = Pipeline("delete", Module("clean", report_dead_hosts, clean_hosts))
KUBECONFIG = Pipeline("kubeconfig", Module("kubeconfig", save_kubeconfig))
UPGRADE = Pipeline(
    "upgrade",
    Module("check", check_cluster),
    Module("stage", stage_programs, import_first_images, import_other_images, needs=["check"]),
    Module("begin", begin_upgrade, configure_kubeadm, needs=["stage"]),
    Module("etcd", upgrade_etcd, needs=["begin"]),
    Module("control plane", upgrade_planes, publish_settings, needs=["etcd"]),
    Module("nodes", upgrade_plane_nodes, upgrade_workers, needs=["control plane"]),
    Module(
        "services",
        install_kube_proxy,
        apply_network,
        install_dns,
        start_kube_vip,
        start_haproxy,
        needs=["nodes"],
    ),
    Module("verify", await_nodes, await_dns, save_kubeconfig, finish_upgrade, needs=["services"]),
)
RENEW = Pipeline(
    "certs-renew",
    Module(
        "renew",
        report_dead_hosts,
        renew_etcd_certificates,
        renew_kubelet_certificates,
        renew_plane_certificates,
    ),
    Module("verify", save_kubeconfig, await_nodes, needs=["renew"]),
)
BACKUP = Pipeline("backup", Module("backup", take_backup))
RESTORE = Pipeline(
    "restore",
    Module("prove", report_dead_hosts, claim_new_hosts, hooks("pre_install"), prove_snapshot),
    Module(
        "host",
        begin_restore,
        claim_hosts,
        install_kubeadm,
        configure_kubeadm,
        install_etcd_client,
        install_etcd,
        install_packages,
        configure_kernel,
        configure_time,
        install_containerd,
        import_first_images,
        import_other_images,
        needs=["prove"],
    ),
    Module(
        "restore",
        replace_data,
        configure_names,
        install_kubelet,
        issue_etcd_certificates,
        bootstrap_etcd,
        needs=["host"],
    ),
    Module(
        "control plane",
        found_cluster,
        wake_nodes,
        publish_settings,
        prepare_joins,
        join_nodes,
        needs=["restore"],
    ),
    Module(
        "endpoint",
        start_kube_vip,
        start_haproxy,
        map_endpoint,
        reconfigure_kubelets,
        needs=["control plane"],
    ),
    Module("network", configure_bridge, drop_stale_bridge, install_routes, needs=["endpoint"]),
    Module("upkeep", schedule_snapshots, schedule_renewal, revoke_tokens, needs=["control plane"]),
    Module(
        "verify",
        label_nodes,
        save_kubeconfig,
        compare_nodes,
        await_nodes,
        finish_restore,
        await_dns,
        needs=["network"],
    ),
)


def refuse(problems: Sequence[str]) -> None:
    if problems:
        raise InputError(
            "\n  ".join(["nothing was changed, because:", *problems])
            if len(problems) > 1
            else problems[0]
        )


def unfinished_work(site: Site, allowed: str = "") -> list[str]:
    pending = {
        "delete": site.marked("deleting"),
        "restore": site.marked("restoring", PLANE, ETCD),
        "upgrade": [
            host
            for host in site.cluster.hosts
            if host.name in site.states and "upgradingFrom" in site.states[host.name].record
        ],
    }
    remedies = {"delete": "delete or remove-node"}
    return [
        f"{name_some(host.name for host in hosts)}: an earlier {command} is unfinished; "
        f"run {remedies.get(command, command)} again"
        for command, hosts in pending.items()
        if hosts and command not in allowed
    ]


def need_cluster(site: Site, runtime: Runtime[Any]) -> Site:
    if not site.founded:
        runtime.require(site.planes)
        raise InputError(
            "no control plane in the file runs this cluster; `create` makes one, and "
            "`restore` brings one back from a backup"
        )
    return site


def admit_create(site: Site, runtime: Runtime[Any]) -> Site:
    """A cluster is founded only if no host belongs to one, and every control plane has said so."""
    if site.marked("joined"):
        need_cluster(site, runtime)
    else:
        runtime.require(site.cluster.having(PLANE, ETCD))
    running = {site.states[host.name].record["version"] for host in site.marked("joined")}
    others = [
        f"the cluster runs {version}, not {site.version}; `upgrade` changes its version"
        for version in running - {site.version}
    ]
    if (
        site.cluster.kubernetes.certificate_validity
        and site.minor < 31
        and not site.cluster.kubernetes.version
    ):  # with a version, the file has said so
        runtime.recorder.emit("notice", "kubernetes.certificateValidity is ignored before v1.31")
    refuse(unfinished_work(site) or [*others, *unsafe_changes(site)])
    return site


def present_hosts(site: Site) -> list[Host]:
    """Without those that the file lists but that have yet to join."""
    return [
        host for host in site.cluster.hosts if host.name not in site.states or site.takes_part(host)
    ]


def admit_renewal(site: Site, runtime: Runtime[Any]) -> Site:
    need_cluster(site, runtime)
    refuse([*unfinished_work(site, "upgrade"), *unsafe_changes(site)])
    runtime.hosts = present_hosts(site)
    return site


def admit_removal(site: Site, runtime: Runtime[Any]) -> Site:
    """The rest of the pipeline sees the cluster as it will be, without the node."""
    cluster, name = site.cluster, site.request.node
    need_cluster(site, runtime)
    site.request.leaving = [host for host in cluster.hosts if host.name == name]
    staying = [host for host in present_hosts(site) if host.name != name]
    site = replace(site, cluster=replace(cluster, hosts=staying))
    for role in (PLANE, *([ETCD] if cluster.etcd.type != "external" else [])):
        if not any(host.name in site.states for host in site.cluster.having(role)):
            raise InputError(
                f"{name} is the last working host with the role {role}; add another "
                "first, or use `delete` to end the whole cluster"
            )
    refuse([*unfinished_work(site, "delete upgrade"), *unsafe_changes(site)])
    runtime.hosts = staying
    return site


def admit_upgrade(site: Site, runtime: Runtime[Any]) -> Site:
    need_cluster(site, runtime)
    runtime.require(site.cluster.hosts)
    problems = [
        f"{host.name} has not joined; run `create` with the cluster's present version first"
        for host in site.cluster.hosts
        if not site.takes_part(host)
    ]
    records = [state.record for state in site.states.values() if state.record]
    oldest = min(map(running_version, records), key=version_tuple)
    newest = max((str(record["version"]) for record in records), key=version_tuple)
    if version_tuple(site.version) < version_tuple(newest):
        problems.append(
            f"{site.version} is older than the cluster's {newest}; the only way back is `restore`"
        )
    elif site.minor > version_tuple(oldest)[1] + 1:
        problems.append(
            f"{oldest} to {site.version} skips a minor; upgrade to "
            f"v1.{version_tuple(oldest)[1] + 1} first"
        )
    refuse([*problems, *unfinished_work(site, "upgrade"), *unsafe_changes(site)])
    return site


def admit_backup(site: Site, runtime: Runtime[Any]) -> Site:
    if site.cluster.etcd.type == "external":
        raise InputError("etcd is external, so its owner must back it up and restore it")
    return need_cluster(site, runtime)


def admit_restore(site: Site, runtime: Runtime[Any]) -> Site:
    """Control planes and members are planned as new ones that already hold the CAs."""
    cluster, backup = site.cluster, site.request.backup
    if cluster.etcd.type == "external":
        admit_backup(site, runtime)
    runtime.require(cluster.having(PLANE, ETCD))
    if backup:
        refuse(
            [
                *backup_mismatches(site, backup),
                *unfinished_work(site, "restore upgrade"),
                *unsafe_changes(site),
            ]
        )
        site = replace(site, id=backup.record["id"])
    states = {
        host.name: replace(site.states[host.name], marks=frozenset(["etcd-ca"]))
        for host in cluster.having(PLANE, ETCD)
    }
    for host in site.marked("joined", ETCD):
        if PLANE not in host.roles:
            states[host.name] = replace(states[host.name], marks=frozenset(["etcd-ca", "joined"]))
    return replace(site, states={**site.states, **states}, restoring=True)


def backup_mismatches(site: Site, backup: Backup) -> list[str]:
    made, path = backup.record, site.request.archive
    if made["name"] != site.cluster.name or any(
        state.record and state.record["id"] != made["id"] for state in site.states.values()
    ):
        return [
            f"{path} is a backup of another cluster ({made['name']}, ID {made['id']}); to put "
            "that one on these hosts, `delete` this one first"
        ]
    versions = {
        site.version,
        *(
            state.record["version"]
            for state in site.states.values()
            if state.record and not site.bundle
        ),
    }
    return [
        *(
            f"{path} is of {made['version']}, not {version}; name a bundle of that version"
            for version in versions - {made["version"]}
        ),
        *(
            f"spec.{key} was {made['fixed'][key]} in the backup; set it back"
            for key, value in fixed_settings(site.cluster).items()
            if made["fixed"].get(key, value) != value
        ),
    ]


@dataclass(frozen=True)
class Operation:
    """A command that works on hosts. `admit` refuses it, or returns the Site to plan with."""

    pipeline: Pipeline[Site]
    admit: Callable[[Site, Runtime[Any]], Site]
    assumes: str = "a healthy cluster, as in the file"
    installs: bool = False  # it takes a bundle, and runs the preflight
    destroys: bool = False  # it asks first
    locks: bool = True


OPERATIONS = {
    "create": Operation(CREATE, admit_create, "fresh hosts", installs=True),
    "remove-node": Operation(REMOVE_NODE, admit_removal, destroys=True),
    "delete": Operation(DELETE, lambda site, _: site, destroys=True),
    "kubeconfig": Operation(KUBECONFIG, need_cluster, locks=False),
    "upgrade": Operation(
        UPGRADE, admit_upgrade, "a healthy cluster, one minor behind the file", installs=True
    ),
    "certs renew": Operation(RENEW, admit_renewal),
    "backup": Operation(BACKUP, admit_backup),
    "restore": Operation(RESTORE, admit_restore, installs=True, destroys=True),
}


def plan_dry_run(operation: Operation, cluster: Cluster, request: Request) -> ExecutionGraph:
    runtime = cluster.runtime_builder().offline()
    version = cluster.kubernetes.version or DEFAULT_VERSIONS["kubernetes"]
    behind = f"v1.{version_tuple(version)[1] - 1}.0" if operation.pipeline is UPGRADE else version
    states = assumed_states(cluster, "" if operation.pipeline is CREATE else behind)
    site = replace(make_site(cluster, states, None, version), request=request)
    site = operation.admit(site, runtime)
    return operation.pipeline.plan(runtime.with_config(site).task_context())


def sense(
    cluster: Cluster, recorder: Recorder, probes: Mapping[str, str], lock: bool = False
) -> Runtime[Cluster]:
    """Connect to whichever hosts answer. Each command then says which it cannot do without."""
    wanted = {**state_probes(cluster), **HOST_PROBES, **probes}
    runtime = cluster.runtime_builder(
        probes=wanted, recorder=recorder, lock=LOCK if lock else ""
    ).build(required=())
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(runtime.close)
        if any(isinstance(error, Locked) for error in runtime.failures.values()):
            runtime.require(cluster.hosts)
        for host in cluster.hosts:
            host.address = host.address or own_address(host, runtime)
        on_failure.pop_all()
    return runtime


def own_address(host: Host, runtime: Runtime[Cluster]) -> str:
    """For a local host that the file gives none: that of its default route, or else its first."""
    facts = runtime.runner(host).facts
    links = re.findall(r"^default .*?dev (\S+)", "\n".join(facts.routes), re.MULTILINE)
    usable = [address for address in facts.addresses if not address.startswith("127.")]
    if not usable:
        raise InputError(f"{host.name} has no IPv4 address but loopback; set its internalAddress")
    return min(usable, key=lambda address: facts.addresses[address] not in links).partition("/")[0]


def find_bundle(cluster: Cluster, named: Path | None) -> Bundle | None:
    beside = cluster.path.parent / "bundle.tar"
    path = named or cluster.global_.bundle or (beside if beside.exists() else None)
    if not path:
        return None
    bundle, wanted = Bundle(path), cluster.kubernetes.version
    if bundle.version and wanted and bundle.version != wanted:
        raise InputError(
            f"{path} holds Kubernetes {bundle.version}, and {cluster.path} asks for "
            f"{wanted}; correct spec.kubernetes.version, or name another bundle"
        )
    if not (bundle.version or wanted):
        raise InputError(
            f"{path} has no kube-apiserver image to tell its version by; add the "
            "images, or set spec.kubernetes.version"
        )
    if version_tuple(bundle.version or wanted) < OLDEST_KUBERNETES:
        raise InputError(f"{path} holds Kubernetes {bundle.version}; use v1.29.0 or later")
    return bundle


def missing_local_files(cluster: Cluster) -> list[str]:
    paths = [
        *(path for _, path in external_etcd_files(cluster.etcd).values()),
        *(auth.ca_file for auth in cluster.registry.auths.values() if auth.ca_file),
        *(path for hook in cluster.system.hooks for path in hook.materials),
    ]
    return [
        f"{cluster.path} names {path}, which cannot be read"
        for path in paths
        if not os.access(path, os.R_OK)
    ]


# ==================================================================================================
# Reports: the plan, the progress and the outcome, for people to read
# ==================================================================================================

REDRAW_SECONDS = 0.25
_ESCAPE_SEQUENCES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# What became of a job, from best to worst, with its mark and colour on a terminal.
_VERDICTS = {
    "already done": ("ok", 32),
    "passed": ("ok", 32),
    "looked": ("ok", 32),
    "changed": ("+", 33),
    "would change": ("~", 33),
    "blocked": ("-", 90),
    "interrupted": ("-", 90),
    "failed": ("FAIL", 31),
}


def printable(text: str) -> str:
    """Redacted, and without anything that a terminal would obey."""
    text = _ESCAPE_SEQUENCES.sub("", redact(text)).replace("\r\n", "\n").replace("\r", "\n")
    return redact(_UNPRINTABLE.sub("?", text))  # again: a colour may have split a secret


def _write(text: str, stream: IO[str]) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        # What is still in the buffer would fail again when Python exits.
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        if stream is sys.stdout and error.errno not in (errno.EPIPE, errno.EIO):
            raise KubexmError(f"cannot write the output: {error.strerror}") from None


def say(text: str, stream: IO[str] | None = None) -> None:
    """Print a line. A reader that has left is no error; a result lost to a full disk is."""
    stream = stream or sys.stdout
    if stream:  # None when the program was started with it closed
        _write(printable(text) + "\n", stream)


def table(rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns. The first row is the header."""
    cells = [[_one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in itertools.zip_longest(*cells, fillvalue="")]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _one_line(text: str, width: int = 400) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= width else line[: width - 3] + "..."


def _indented(text: str, spaces: int = 4) -> str:
    return textwrap.indent(text, " " * spaces)


def duration_text(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes else f"{seconds:.1f}s"


def _verdict(step: Step, job: HostResult, check: bool = False) -> str:
    if job.status is Status.FAILED:
        return "interrupted" if job.message == str(Interrupted()) else "failed"
    if job.status is not Status.SUCCESS:
        return "blocked"
    if not step.changes:
        return "looked" if check else "passed"  # a check does not judge what it sees
    if job.skipped:
        return "already done"
    return "would change" if check else "changed"


def _tally(verdicts: Counter[str]) -> str:
    return ", ".join(f"{verdicts[each]} {each}" for each in _VERDICTS if verdicts[each])


# --- The plan -------------------------------------------------------------------------------------


def _by_module(graph: ExecutionGraph) -> dict[str, list[ExecutionNode]]:
    return group_by(graph.nodes, lambda node: node.module or graph.name)


def _host_names(graph: ExecutionGraph) -> list[str]:
    return unique(host.name for node in graph.nodes for host in node.hosts)


def _traits(node: ExecutionNode) -> Iterator[str]:
    if node.rolling:
        yield f"rolling, {node.rolling.slots} at a time"
    if node.step.expands:
        yield "adds steps at run time"


def plan_text(graph: ExecutionGraph) -> str:
    by_id = {node.id: node for node in graph.nodes}
    width = min(max((len(node.step.name) for node in graph.nodes), default=0), 44)
    machines = [name for name in _host_names(graph) if name != CONTROL_NODE]
    where = (
        f"{plural(len(machines), 'host')}. Each host moves at its own pace, except where a "
        "step waits."
        if machines
        else "this machine."
    )
    lines = [f"{graph.name}: {plural(len(by_id), 'step')} on {where}"]
    for module, nodes in _by_module(graph).items():
        lines += ["", module]
        for node in nodes:
            names = [host.name for host in node.hosts]
            hosts = ", ".join(names) if len(names) <= 3 else plural(len(names), "host")
            lines.append(f"  {node.step.name:{width}}  {'; '.join([hosts, *_traits(node)])}")
            for parent in node.dependencies:
                regardless = " (even if it fails)" if parent in node.tolerates else ""
                lines.append(f"      waits for {by_id[parent].name}{regardless}")
    return "\n".join(lines)


class _Precedence:
    """Finds the edges that no others imply. A set of hosts is the bits of an integer."""

    def __init__(self, graph: ExecutionGraph) -> None:
        bits = {name: 1 << number for number, name in enumerate(_host_names(graph))}
        self.hosts = {node.id: sum(bits[host.name] for host in node.hosts) for node in graph.nodes}
        # For each node: the ancestors that are over before it starts anywhere, and for the rest,
        # the hosts on which it follows them.
        self.over: dict[str, set[str]] = {}
        self.follows: dict[str, dict[str, int]] = {}
        self.edges = [edge for node in graph.validate() for edge in self._add(node)]

    def _add(self, node: ExecutionNode) -> list[tuple[str, ExecutionNode]]:
        mine, over = self.hosts[node.id], set()
        follows: dict[str, int] = defaultdict(int)
        for parent in node.dependencies:
            over |= self.over[parent]
            over |= {
                ancestor
                for ancestor, hosts in self.follows[parent].items()
                if hosts == self.hosts[ancestor]
            }
        for parent in node.host_dependencies:
            if not mine & ~self.hosts[parent]:
                over |= self.over[parent]
            for ancestor, hosts in self.follows[parent].items():
                follows[ancestor] |= hosts & mine
        needed = [
            parent
            for parent in unique(node.parents)
            if parent not in over
            and (parent in node.dependencies or mine & self.hosts[parent] & ~follows[parent])
        ]
        for parent in node.host_dependencies:
            follows[parent] |= mine & self.hosts[parent]
        self.over[node.id], self.follows[node.id] = over | set(node.dependencies), follows
        return [(parent, node) for parent in needed]


_DOT_HOST_EDGE = 'color="#667085"'
_DOT_BARRIER = 'color="#c2410c", style=dashed, penwidth=1.6'
_DOT_DEFAULTS = """\
  graph [fontname=Helvetica, labelloc=t, newrank=true, ranksep=0.3, nodesep=0.25];
  node [fontname=Helvetica, fontsize=11, shape=box, style="rounded,filled", fillcolor=white];
  edge [arrowsize=0.7];
  legend [shape=plaintext, label=<<table border="0">
    <tr><td align="left"><font color="#667085">solid: waits on the same host</font></td></tr>
    <tr><td align="left"><font color="#c2410c">dashed: waits for all hosts</font></td></tr>
    <tr><td align="left">Edges that others imply are left out.</td></tr></table>>];"""


def _dot_label(*lines: str) -> str:
    """Graphviz reads entities and backslashes even between quotes."""
    text = "\\n".join(html.escape(_one_line(line)).replace("\\", "\\\\") for line in lines)
    return f'label="{text.encode("ascii", "xmlcharrefreplace").decode()}"'


def plan_dot(graph: ExecutionGraph) -> str:
    ids = {node.id: f"n{number}" for number, node in enumerate(graph.nodes)}
    lines = ["digraph plan {", f"  {_dot_label(graph.name)};", _DOT_DEFAULTS]
    for number, (module, nodes) in enumerate(_by_module(graph).items()):
        lines += [
            f"  subgraph cluster_{number} {{",
            f'    {_dot_label(module)}; labeljust=l; style="rounded,filled";',
            '    color="#d0d5dd"; fillcolor="#f2f4f7";',
        ]
        for node in nodes:
            local = node.hosts[0].name == CONTROL_NODE and len(node.hosts) == 1
            hosts = CONTROL_NODE if local else plural(len(node.hosts), "host")
            label = _dot_label(node.step.name, hosts, *_traits(node))
            lines.append(f"    {ids[node.id]} [{label}];")
        lines.append("  }")
    for parent, node in _Precedence(graph).edges:
        style = _DOT_BARRIER if parent in node.dependencies else _DOT_HOST_EDGE
        lines.append(f"  {ids[parent]} -> {ids[node.id]} [{style}];")
    return "\n".join([*lines, "}"])


# --- The progress ---------------------------------------------------------------------------------


@dataclass
class _Activity:
    """What one running job is doing."""

    step: str
    since: float = field(default_factory=time.monotonic)
    note: str = ""
    sent: int = 0

    def text(self) -> str:
        if self.sent:
            rate = self.sent / max(time.monotonic() - self.since, REDRAW_SECONDS) / 2**20
            return f"{self.step}: {size_text(self.sent)}, {rate:.1f} MiB/s"
        return f"{self.step}: {self.note}" if self.note else self.step


class _Progress:
    """How far one graph has come, and the picture of that."""

    def __init__(self) -> None:
        self.nodes: dict[str, ExecutionNode] = {}
        self.total: Counter[str] = Counter()  # jobs by Module
        self.done: Counter[str] = Counter()
        self.verdicts: dict[str, Counter[str]] = defaultdict(Counter)  # by node
        self.busy: dict[tuple[str, str], _Activity] = {}  # by host and node, the oldest first
        self.open_nodes = self.failed = 0

    def extend(self, graph: ExecutionGraph) -> None:
        for node in graph.nodes[len(self.nodes) :]:
            self.nodes[node.id] = node
            self.total[node.module] += len(node.hosts)
            self.open_nodes += 1

    def finish(self, node: ExecutionNode, host: str, verdict: str) -> None:
        self.busy.pop((host, node.id), None)
        self.done[node.module] += 1
        self.verdicts[node.id][verdict] += 1
        self.failed += verdict == "failed"

    def picture(self, title: str, width: int, height: int) -> list[str]:
        done, total = sum(self.done.values()), sum(self.total.values())
        failed = f", {self.failed} failed" if self.failed else ""
        lines = ["", f"[{'#' * (24 * done // total):.<24}] {100 * done // total}%  {title}{failed}"]
        lines += [*self._module_lines(width)[: height // 3], ""]
        lines += self._busy_lines(height - len(lines))
        # In ASCII a character is a column, so no line wraps and all can be erased again.
        return [
            printable(line).encode("ascii", "replace").decode()[:width] for line in lines[:height]
        ]

    def _module_lines(self, width: int) -> list[str]:
        cells = [
            f"{_one_line(name, 18)} {self.done[name]}/{count}"
            for name, count in self.total.items()
            if name and self.done[name] < count
        ]
        across = max(width // (max(map(len, cells), default=0) + 2), 1)
        rows = [cells[at : at + across] for at in range(0, len(cells), across)]
        return _indented(table(rows), 2).splitlines()

    def _busy_lines(self, room: int) -> list[str]:
        """A line for each job, or for each step when they are too many."""
        crowded = len(self.busy) > room
        groups = list(group_by(self.busy, lambda key: key[1] if crowded else str(key)).values())
        shown = groups if len(groups) <= room else groups[: max(room - 1, 0)]
        rows = []
        for keys in shown:
            oldest, others = self.busy[keys[0]], f" +{len(keys) - 1}" if keys[1:] else ""
            together = replace(oldest, sent=sum(self.busy[key].sent for key in keys))
            rows.append(
                (
                    _one_line(keys[0][0], 24) + others,
                    duration_text(time.monotonic() - oldest.since),
                    together.text(),
                )
            )
        hidden = sum(map(len, groups[len(shown) :]))
        return _indented(table(rows), 2).splitlines() + ([f"  and {hidden} more"] if hidden else [])


class Terminal:
    """Listens, and shows progress on stderr: plain lines, and on a terminal a live view below."""

    def __init__(self, verbose: bool = False, check: bool = False) -> None:
        self.verbose, self.check = verbose, check
        self.graph = ExecutionGraph("")
        self.notices: list[str] = []
        self._stream = sys.stderr
        capable = bool(self._stream) and self._stream.isatty() and os.getenv("TERM") != "dumb"
        self._live, self._coloured = capable, capable and not os.getenv("NO_COLOR")
        self._progress, self._began = _Progress(), time.monotonic()
        self._unwritten: list[str] = []
        self._drawn = 0  # lines of the live view now on the screen
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._painter = threading.Thread(target=self._keep_painting, daemon=True)

    def __enter__(self) -> Terminal:
        if self._live:
            self._painter.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        with self._lock:
            self._paint()

    def __call__(self, event: Event) -> None:
        with self._lock:
            if event.kind == "graph":
                self._follow(event.detail)
            elif event.kind == "notice":
                self.notices.append(f"{event.host}: {event.text}" if event.host else event.text)
                self._print("note", 36, self.notices[-1])
            elif event.node in self._progress.nodes:
                self._observe(event, self._progress.nodes[event.node])
            if not self._viewing():  # or else the lines go out with the next frame
                self._paint()

    def _follow(self, graph: ExecutionGraph) -> None:
        known = self.graph.nodes
        grew = self._progress.open_nodes and graph.nodes and graph.nodes[0] is known[0]
        if not grew:
            self._progress = _Progress()
        self.graph = graph
        self._progress.extend(graph)

    def _observe(self, event: Event, node: ExecutionNode) -> None:
        activity = self._progress.busy.get((event.host, node.id))
        if event.kind == "start":
            self._progress.busy[event.host, node.id] = _Activity(node.step.name)
        elif event.kind == "finish":
            self._job_finished(node, event.detail)
        elif event.kind == "node":
            self._node_finished(node, event.detail)
        elif activity and event.kind == "transfer":
            activity.sent += event.detail
        elif activity and event.kind == "wait":
            activity.note, activity.sent = last_lines(event.text, 1), 0
        elif activity and event.kind == "retry":
            activity.note, activity.sent = "trying again", 0
            self._print("retry", 33, f"{node.name} on {event.host}: {_one_line(event.text, 160)}")

    def _job_finished(self, node: ExecutionNode, job: HostResult) -> None:
        verdict = _verdict(node.step, job, self.check)
        self._progress.finish(node, job.host_name, verdict)
        where = f"{node.name} on {job.host_name}"
        if verdict == "failed":
            self._print("error", 31, f"{where}: {_one_line(job.message, 160)}")
        elif self.verbose:
            self._print("", 0, f"  {where}: {verdict} ({duration_text(job.seconds)})")

    def _node_finished(self, node: ExecutionNode, result: NodeResult) -> None:
        self._progress.open_nodes -= 1
        verdicts = self._progress.verdicts[node.id]
        mark, colour = _VERDICTS[max(verdicts, key=list(_VERDICTS).index)]
        took = f" ({duration_text(result.seconds)})" if result.start_time else ""
        self._print(mark, colour, f"{node.name:41}  {_tally(verdicts)}{took}")

    def _elapsed(self) -> str:
        return duration_text(time.monotonic() - self._began)

    def _print(self, mark: str, colour: int, text: str) -> None:
        mark = f"\x1b[{colour}m{mark:5}\x1b[0m" if self._coloured else f"{mark:5}"
        self._unwritten.append(f"{self._elapsed():>6} {mark} {printable(text)}")

    def _viewing(self) -> bool:
        """Only while a graph runs, so that a prompt or a summary has the screen to itself."""
        painting = self._painter.is_alive() and not self._closing.is_set()
        return painting and self._progress.open_nodes > 0

    def _keep_painting(self) -> None:
        while not self._closing.wait(REDRAW_SECONDS):
            with self._lock:
                self._paint()

    def _paint(self) -> None:
        """Replace the view in one write, so that it does not flicker."""
        view = self._view() if self._viewing() else []
        erase = f"\r\x1b[{self._drawn}A\x1b[J" if self._drawn else ""
        text = erase + "".join(f"{line}\n" for line in [*self._unwritten, *view])
        self._unwritten, self._drawn = [], len(view)
        if text and self._stream:
            _write(text, self._stream)

    def _view(self) -> list[str]:
        try:
            columns, rows = os.get_terminal_size(self._stream.fileno())
        except OSError:
            columns = rows = 0  # as a serial console also says
        return self._progress.picture(
            f"{self.graph.name}, {self._elapsed()}",
            (columns or 80) - 1,
            min((rows or 24) * 2 // 3, 30),
        )


class LogFile:
    """Listens, and appends every event to a private file. `error` is why some could not be."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.error: OSError | None = None
        self._file: IO[bytes] | None = None
        self._waits: dict[tuple[str, str], str] = {}
        with self._surviving():
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            self._file = os.fdopen(descriptor, "ab")
            os.fchmod(descriptor, 0o600)

    def __enter__(self) -> LogFile:
        return self

    def __exit__(self, *_: object) -> None:
        file, self._file = self._file, None
        if file:
            with self._surviving():
                file.close()

    def __call__(self, event: Event) -> None:
        if not self._file or event.kind == "transfer" or self._repeats(event):
            return
        stamp = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
        heading = " ".join(filter(None, [stamp, event.kind, event.node, event.host]))
        # Indented, so that nothing a host prints can pass for an event.
        body = _indented(printable("\n".join(filter(None, self._details(event)))).rstrip())
        with self._surviving():
            self._file.write(to_bytes(f"{printable(heading)}\n{body}".rstrip() + "\n"))
            self._file.flush()

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = error

    def _repeats(self, event: Event) -> bool:
        """A job that waits says the same several times a second."""
        if event.kind != "wait":
            return False
        before = self._waits.get((event.node, event.host))
        self._waits[event.node, event.host] = event.text
        return before == event.text

    @staticmethod
    def _details(event: Event) -> list[str]:
        detail = event.detail
        if isinstance(detail, Reply):
            streams = (("out| ", detail.stdout), ("err| ", detail.stderr))
            output = [textwrap.indent(text.rstrip(), label) for label, text in streams]
            return [f"$ {event.text.strip()}", *output, f"exit status {detail.status}"]
        if isinstance(detail, (HostResult, NodeResult)):
            skipped = " (already done)" if getattr(detail, "skipped", False) else ""
            return [f"{detail.status.value}{skipped} in {detail.seconds:.3f}s", detail.message]
        if isinstance(detail, ExecutionGraph):
            return [f"{detail.name}: {plural(len(detail.nodes), 'step')}"]
        return [event.text]


# --- The outcome ----------------------------------------------------------------------------------

_Done = Tuple[ExecutionNode, HostResult]
_INCIDENTALS = re.compile(
    r"\b\d{1,3}(?:\.\d{1,3}){3}(?::\d{5})?"  # an address, with a port that the kernel chose
    r"|\d{4}[-/]\d\d[-/]\d\d|\b[IWEF]\d{4}(?= \d\d:)"  # dates, klog's too
    r"|\d\d:\d\d:\d\d(?:[.,]\d+)?(?: +\d+(?= \S+\.go:))?"  # a time, and klog's process ID
    r"|(?<=\w)\[\d+\](?=:)"  # the journal's process ID
)


def _jobs(graph: ExecutionGraph, result: GraphResult) -> list[_Done]:
    return [
        (node, job)
        for node in graph.nodes
        for job in result.node_results[node.id].host_results.values()
    ]


def _cause_of(done: _Done) -> str:
    node, job = done
    message = re.sub(rf"(?<![^\W_]){re.escape(job.host_name)}(?![^\W_])", "HOST", job.message)
    return f"{node.name}\n{_INCIDENTALS.sub('', message)}"


def _failures(jobs: Sequence[_Done]) -> list[list[_Done]]:
    failed = [(node, job) for node, job in jobs if _verdict(node.step, job) == "failed"]
    return list(group_by(failed, _cause_of).values())


def _failure_blocks(jobs: Sequence[_Done]) -> Iterator[tuple[str, HostResult]]:
    """For each distinct cause, its description and the first job that it struck."""
    blocked = defaultdict(set)  # node IDs, by the engine's wording of the cause
    for node, job in jobs:
        if job.status is Status.SKIPPED:
            blocked[job.message].add(node.id)
    for group in _failures(jobs):
        node, first = group[0]
        hosts = unique(job.host_name for _, job in group)
        steps = {step for host in hosts for step in blocked[f"{node.name} failed on {host}"]}
        # Of a long script, the line that the step is named after says the most.
        command = next(
            (line for line in first.command.splitlines() if line.startswith(f"{node.step.name} ")),
            first.command,
        )
        facts = {
            "Command": _one_line(command, 200),
            "Error": _message_ends(first.message),
            "Fix": node.step.hint,
            "Blocked": plural(len(steps), "step") if steps else "",
        }
        lines = [
            f"  {label + ':':9}{_indented(text, 11).lstrip()}"
            for label, text in facts.items()
            if text
        ]
        yield "\n".join([f"{node.name} failed on {name_some(hosts)}", *lines]), first


def _message_ends(message: str) -> str:
    """The first line names the error, and the evidence comes last."""
    first, _, rest = message.partition("\n")
    gap = "..." if len(rest.splitlines()) > 20 else ""
    return "\n".join(filter(None, [first[:400], gap, last_lines(rest, 20)]))


def _headline(graph: ExecutionGraph, result: GraphResult) -> str:
    outcome = "succeeded in" if result.status is Status.SUCCESS else "failed after"
    if result.interrupted:
        outcome = "was interrupted after"
    return f"{graph.name} {outcome} {duration_text(result.seconds)}"


def _counts(jobs: Sequence[_Done]) -> str:
    if not jobs:
        return "There was nothing to do."
    return f"Steps, counted on each host: {_tally(Counter(_verdict(n.step, j) for n, j in jobs))}."


def summary(graph: ExecutionGraph, result: GraphResult, log_path: Path | None) -> str:
    jobs = _jobs(graph, result)
    blocks = [text for text, _ in _failure_blocks(jobs)]
    lines = [f"{_headline(graph, result)}.", _counts(jobs)]
    if result.interrupted:
        lines.append("Run the same command again to resume.")
    elif blocks:
        lines.append("After the repair, the same command carries on from here.")
    elif result.status is not Status.SUCCESS:  # nothing failed, so only the blocked know why
        lines += unique(f"Stopped: {j.message}." for _, j in jobs if j.status is Status.SKIPPED)
    if log_path:
        lines.append(f"Log: {log_path}")
    return printable("\n\n".join([*blocks, "\n".join(lines)]))


def check_report(graph: ExecutionGraph, result: GraphResult) -> tuple[str, bool]:
    """What a run would change, and whether that is anything. Failures are for `summary`."""
    pending = [
        (node, job)
        for node, job in _jobs(graph, result)
        if _verdict(node.step, job, check=True) == "would change"
    ]
    lines = []
    for group in group_by(pending, lambda done: f"{done[0].id}\n{done[1].message}").values():
        node, first = group[0]
        lines.append(f"{node.name} on {name_some(job.host_name for _, job in group)}")
        lines += _indented(first.message).splitlines()
    steps, hosts = {node.id for node, _ in pending}, {job.host_name for _, job in pending}
    if pending:
        lines += ["", f"{plural(len(steps), 'step')} would change {plural(len(hosts), 'host')}."]
    if result.status is not Status.SUCCESS:
        lines.append("The check did not finish, so more may need to change.")
    return printable("\n".join(lines) or "Nothing would change."), bool(pending)


def critical_path(graph: ExecutionGraph, result: GraphResult) -> list[_Done]:
    """The jobs that decided the run's length, in order: each is what the next waited for last."""
    ran: dict[str, list[_Done]] = defaultdict(list)  # by node and by job, with what they spliced in
    own: dict[str, _Done] = {}
    for node, job in _jobs(graph, result):
        if job.start_time:
            own[f"{node.id}/{job.host_name}"] = (node, job)
            for owner in {node.id, f"{node.id}/{job.host_name}", *_prefixes(node.id)}:
                ran[owner].append((node, job))
    path: dict[int, _Done] = {}
    candidates = list(own.values())
    while candidates := [done for done in candidates if id(done[1]) not in path]:
        node, job = path_end = max(candidates, key=lambda done: done[1].end_time or 0)
        path[id(job)] = path_end
        awaited = [*node.dependencies, *(f"{p}/{job.host_name}" for p in node.host_dependencies)]
        candidates = [done for owner in awaited for done in ran[owner]]
        candidates += [own[origin] for origin in _prefixes(node.id) if origin in own]
    return list(path.values())[::-1]


def _prefixes(node_id: str) -> list[str]:
    """A spliced node's ID is NODE/HOST/NAME, so these name the node and the job that added it."""
    return [node_id[: slash.start()] for slash in re.finditer("/", node_id)]


_PAGE = """\
<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ font: 14px system-ui, sans-serif; color: #1d2939; max-width: 80em; margin: 2em auto;
       padding: 0 1em }}
pre {{ background: #f2f4f7; padding: .8em; overflow-x: auto }}
.cause {{ border-left: 4px solid #d92d20; white-space: pre-wrap }}
.row {{ display: flex; font-size: 12px; line-height: 14px; border-bottom: 1px solid #eaecf0 }}
.row:hover {{ background: #f2f4f7 }}
.row > span {{ width: 12em; overflow: hidden; text-overflow: ellipsis; white-space: nowrap }}
.row > div {{ flex: 1; position: relative }}
.axis {{ position: sticky; top: 0; z-index: 2; background: white }}
.axis div div {{ float: left; width: 20%; box-shadow: -1px 0 #98a2b3; text-indent: 3px }}
i {{ position: absolute; height: 10px; min-width: 2px; box-shadow: inset -1px 0 #fff8 }}
.key i {{ position: static; display: inline-block; width: 14px; margin: 0 .3em 0 .8em }}
.key span {{ white-space: nowrap }}
.critical {{ outline: 1.5px solid #101828; z-index: 1 }}
.already-done {{ opacity: .35 }}
.failed {{ background: #d92d20 !important; min-width: 6px; z-index: 1 }}
</style>
<h1>{title}</h1>
<p>{counts}</p>
{failures}
<h2>Timeline</h2>
<p class="key">{key}<br><i class="critical"></i>critical path <i class="failed"></i>failed.
Pale bars were already done. Point at a bar for its step.</p>
<div>{timeline}</div>
<h2>Critical path</h2>
<pre>{path}</pre>
</html>
"""


def _html(text: str) -> str:
    return html.escape(printable(text))


class _Timeline:
    """A row of bars for each host, coloured by Module."""

    def __init__(self, graph: ExecutionGraph, result: GraphResult, path: Sequence[_Done]) -> None:
        self.start, self.length = result.start_time or 0, result.seconds or 1
        self.critical = {id(job) for _, job in path}
        # The hues leave out red, and a long stride keeps neighbours apart.
        self.colours = {
            module: f"hsl({35 + number * 107 % 270},60%,{(48, 66)[number % 2]}%)"
            for number, module in enumerate(unique(n.module for n in graph.nodes))
        }

    def key(self) -> str:
        return " ".join(
            f'<span><i style="background:{colour}"></i>{_html(module)}</span>'
            for module, colour in self.colours.items()
            if module
        )

    def rows(self, jobs: Sequence[_Done]) -> Iterator[str]:
        ticks = "".join(f"<div>{duration_text(self.length * n / 5)}</div>" for n in range(5))
        yield f'<div class="row axis"><span></span><div>{ticks}</div></div>'
        for host, its_jobs in group_by(jobs, lambda done: done[1].host_name).items():
            bars = []
            lanes: dict[int, float] = {}  # when each is free; overlapping jobs are stacked
            for node, job in sorted(its_jobs, key=lambda done: done[1].start_time or 0):
                if job.start_time:
                    lane = next(n for n in itertools.count() if lanes.get(n, 0) <= job.start_time)
                    lanes[lane] = job.start_time + job.seconds
                    bars.append(self._bar(node, job, lane))
            yield (
                f'<div class="row"><span>{_html(host)}</span>'
                f'<div style="height:{12 * len(lanes) + 2}px">{"".join(bars)}</div></div>'
            )

    def _bar(self, node: ExecutionNode, job: HostResult, lane: int) -> str:
        verdict, left = _verdict(node.step, job), (job.start_time or 0) - self.start
        classes = slug(verdict) + (" critical" if id(job) in self.critical else "")
        title = _html(f"{node.name}: {verdict}, {duration_text(job.seconds)}")
        return (
            f'<i class="{classes}" title="{title}" style="left:{left / self.length:.2%};'
            f"width:{job.seconds / self.length:.2%};top:{12 * lane + 2}px;"
            f'background:{self.colours[node.module]}"></i>'
        )


def _path_table(path: Sequence[_Done], start: float) -> str:
    """`Queued` is time spent behind a limit, a rolling slot or the other hosts' work."""
    rows, ready = [("Start", "Queued", "Took", "Host", "Step")], start
    for node, job in path:
        began = job.start_time or ready
        rows.append(
            (
                duration_text(began - start),
                duration_text(max(began - ready, 0)),
                duration_text(job.seconds),
                job.host_name,
                node.name,
            )
        )
        ready = began + job.seconds
    return table(rows)


def _failures_html(jobs: Sequence[_Done]) -> Iterator[str]:
    for block, job in _failure_blocks(jobs):
        yield f'<pre class="cause">{_html(block)}</pre>'
        evidence = {"command": job.command, "stdout": job.stdout, "stderr": job.stderr}
        for name, text in evidence.items():
            if text:
                yield (
                    f"<details><summary>The {name} on {_html(job.host_name)}</summary>"
                    f"<pre>{_html(text)}</pre></details>"
                )


def html_report(graph: ExecutionGraph, result: GraphResult) -> str:
    """One page that needs no other file, and has no script."""
    jobs, path = _jobs(graph, result), critical_path(graph, result)
    timeline, failures = _Timeline(graph, result, path), "\n".join(_failures_html(jobs))
    return _PAGE.format(
        title=_html(_headline(graph, result)),
        counts=_counts(jobs),
        failures=failures and f"<h2>Failures</h2>\n{failures}",
        key=timeline.key(),
        timeline="\n".join(timeline.rows(jobs)),
        path=_html(_path_table(path, timeline.start)),
    )


# ==================================================================================================
# CLI: arguments, questions and exit codes
# ==================================================================================================

EXIT_FAILED, EXIT_INPUT, EXIT_WOULD_CHANGE, EXIT_INTERRUPTED = 1, 2, 3, 130
_EXAMPLES = """\
examples:
  kubexm init 192.0.2.11 192.0.2.12 192.0.2.13 -o cluster.yaml
  kubexm bundle build -f cluster.yaml -o bundle.tar    where there is a network
  kubexm create -f cluster.yaml                        uses bundle.tar beside the file
  kubexm create -f cluster.yaml --dry-run --dot | dot -Tsvg >plan.svg
  kubexm status -f cluster.yaml

exit codes: 0 done, 1 failed, 2 bad usage or input, 3 --check found work, 130 interrupted"""
_STARTER = """\
apiVersion: {api_version}
kind: Cluster
metadata:
  name: {name}
spec:
  global:
    user: {user}  # any other user than root needs sudo
    # Without these, ssh uses your agent and ~/.ssh/config.
    # privateKeyPath: ~/.ssh/id_ed25519
    # password: {{env: SSH_PASSWORD}}  # or {{file: PATH}}, or {{prompt: true}}
    # jumpHost: {{address: 192.0.2.1, user: ops}}
  hosts:  # add internalAddress if the hosts reach each other on another address
{hosts}
  kubernetes:
    # version: {version}  # by default, the bundle's
    autoRenewCerts: true
  network:
    plugin: bridge  # needs all nodes on one subnet; or calico, flannel, none
    # Neither range can change later, and neither may overlap your own networks.
    kubePodsCIDR: {pods}
    kubeServiceCIDR: {services}
"""


def warn(text: str) -> None:
    say(text, sys.stderr)


def open_cluster(args: argparse.Namespace) -> Cluster:
    cluster = load_cluster(args.file)
    for warning in cluster.warnings:
        warn(f"warning: {cluster.path}: {warning}")
    return cluster


class Console:
    """One command's terminal, log file and saved results."""

    def __init__(self, args: argparse.Namespace, cluster: Cluster, name: str) -> None:
        self.args, self.cluster = args, cluster
        self.stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{slug(name)}"
        self.folder = cluster.work_dir / "runs"
        make_folders(cluster.work_dir, self.folder)
        (cluster.work_dir / "result.json").unlink(missing_ok=True)  # it is not this run's
        self.terminal = Terminal(args.verbose or cluster.global_.verbose, args.check)
        self.log = LogFile(self.folder / f"{self.stem}.log")
        self.recorder = Recorder(self.terminal, self.log)

    @contextlib.contextmanager
    def listening(self) -> Iterator[Console]:
        with self.terminal, self.log:
            yield self

    def execute(self, runtime: Runtime[Any], graph: ExecutionGraph, check: bool = False) -> int:
        ignore = self.cluster.global_.ignore_err
        if ignore and graph.name not in (CREATE.name, DELETE.name):
            ignore = False  # elsewhere a failed step is what guards the next
            warn(f"warning: global.ignoreErr does not apply to {graph.name}")
        engine = Engine(fail_fast=self.args.fail_fast, check=check, ignore_errors=ignore)
        self.result = result = engine.execute(runtime, graph)
        self.graph = self.terminal.graph or graph
        self._save()
        if result.interrupted:
            return EXIT_INTERRUPTED
        return 0 if result.status is Status.SUCCESS else EXIT_FAILED

    def _save(self) -> None:
        try:
            save_text(self.cluster.work_dir / "result.json", to_json(self.result.to_json()))
            save_text(self.folder / f"{self.stem}.html", html_report(self.graph, self.result))
        except OSError as error:
            warn(f"warning: the result was not saved in {self.folder}: {error.strerror}")

    def conclude(self, status: int, closing: Sequence[str] = ()) -> int:
        """With --json, stdout holds the result alone and the words go to stderr."""
        text = summary(self.graph, self.result, None if self.log.error else self.log.path)
        if self.args.check and not status:
            text, would_change = check_report(self.graph, self.result)
            status, closing = EXIT_WOULD_CHANGE if would_change else 0, ()
        lines = [
            text,
            *(f"Note: {notice}" for notice in unique(self.terminal.notices)),
            *([] if status else closing),
        ]
        say("\n".join(lines), sys.stderr if self.args.json or status == EXIT_FAILED else None)
        if self.args.json:
            say_json(self.result.to_json())
        return status


def say_json(value: Any) -> None:
    say(json.dumps(value, indent=2))


def show_plan(args: argparse.Namespace, graph: ExecutionGraph, assumed: str) -> int:
    if args.dot:
        say(plan_dot(graph))
    elif args.json:
        say_json(graph.to_json())
    else:
        say(plan_text(graph))
    warn(f"Dry run: nothing was contacted or written. It assumes {assumed}.")
    return 0


def findings_table(findings: Sequence[Finding]) -> str:
    groups = group_by(findings, lambda each: f"{each.check} {each.problem} {each.fix}")
    return table(
        [
            ["HOSTS", "CHECK", "RESULT", "PROBLEM", "FIX"],
            *(
                [
                    name_some((each.host for each in same), 3),
                    same[0].check,
                    "error" if same[0].fatal else "warning",
                    same[0].problem,
                    same[0].fix,
                ]
                for same in groups.values()
            ),
        ]
    )


def confirm(name: str, site: Site, runtime: Runtime[Site], yes: bool) -> None:
    cluster, request = site.cluster, site.request
    owned = owned_hosts(runtime.task_context())
    what, word = {
        "delete": (
            "This ends the cluster and erases its data on:\n"
            + "\n".join(f"  {host.name} ({host.address})" for host in owned),
            cluster.name,
        ),
        "remove-node": (
            f"This drains {request.node}, takes it out of {cluster.name} and erases "
            "what kubexm put on it.",
            request.node,
        ),
        "restore": (
            f"This stops {cluster.name} and sets all its objects back to {request.archive}.",
            cluster.name,
        ),
    }[name]
    if name == "delete" and not owned:
        return
    warn(what)
    if not yes:
        warn(f"Type {word} to go on:")
        if not sys.stdin or sys.stdin.readline().strip() != word:
            raise InputError("not confirmed, so nothing was changed; --yes skips the question")


def obtain_bundle(console: Console, runtime: Runtime[Cluster], site: Site) -> Bundle:
    """With none at hand, fetch one for the hosts' architectures, as `bundle build` would."""
    cluster = site.cluster
    if cluster.global_.offline_mode or console.args.check:
        raise InputError(
            f"there is no bundle.tar beside {cluster.path}; name one with --bundle, "
            "or make one with `bundle build`"
        )
    console.recorder.emit(
        "notice",
        f"there is no bundle.tar beside {cluster.path}, so the parts "
        "are downloaded; on a closed network, name a bundle with --bundle",
    )
    found = {runtime.connected[name].facts.arch for name in site.states}
    order = Order(
        cluster,
        cluster.kubernetes.version or site.version,
        sorted(found & ARCHITECTURES.keys()),
        cache_folder(console.args, cluster),
    )
    building = runtime.with_config(order)
    if status := console.execute(building, BUILD_BUNDLE.plan(building.task_context())):
        raise SystemExit(console.conclude(status))
    bundle = Bundle(order.folder)
    bundle.verify(cluster.work_dir / "verified.json")
    return bundle


def cache_folder(args: argparse.Namespace, cluster: Cluster) -> Path:
    return Path(getattr(args, "cache", None) or cluster.work_dir / "cache").absolute()


@contextlib.contextmanager
def admitted(console: Console, name: str, request: Request) -> Iterator[Runtime[Site]]:
    """Everything up to the first change: bundle, connections, the hosts' own account, refusals."""
    args, cluster, operation = console.args, console.cluster, OPERATIONS[name]
    bundle = find_bundle(cluster, args.bundle) if operation.installs else None
    if bundle:
        bundle.verify(cluster.work_dir / "verified.json")
    refuse(missing_local_files(cluster) if operation.installs else [])
    cluster.resolve_secrets()
    probes = preflight_probes(cluster) if operation.installs else {}
    with sense(cluster, console.recorder, probes, operation.locks and not args.check) as runtime:
        states = read_states(runtime)
        runtime.require([] if states else cluster.hosts)
        version = cluster.kubernetes.version if operation.installs else ""
        site = make_site(
            cluster,
            states,
            bundle,
            version or (request.backup.record["version"] if request.backup and not bundle else ""),
        )
        equipped = request.backup and all(state.record for state in states.values())
        if operation.installs and not bundle and not equipped:
            operation.admit(replace(site, request=request), runtime)  # before a long download
            site = make_site(cluster, states, obtain_bundle(console, runtime, site), site.version)
        site = operation.admit(replace(site, request=request), runtime)
        yield runtime.with_config(site)


def make_request(args: argparse.Namespace) -> Request:
    return Request(
        **{
            each.name: getattr(args, each.name)
            for each in fields(Request)
            if getattr(args, each.name, None) is not None
        }
    )


def run_operation(name: str, args: argparse.Namespace) -> int:
    cluster, operation, request = open_cluster(args), OPERATIONS[name], make_request(args)
    if args.dry_run or args.dot:
        return show_plan(args, plan_dry_run(operation, cluster, request), operation.assumes)
    if name == "restore":
        request.backup = Backup(request.archive)
        if args.snapshot:
            request.backup.use_snapshot(args.snapshot)
    if getattr(args, "bundle", None) and not operation.installs:
        warn(f"warning: {name} installs nothing, so --bundle is not used")
    with Console(args, cluster, name).listening() as console, admitted(
        console, name, request
    ) as runtime:
        if operation.installs and (findings := preflight(runtime)):
            warn(findings_table(findings))
            if any(each.fatal for each in findings):
                raise KubexmError(
                    "the preflight failed, and nothing was changed. To waive a "
                    "check, list its name under spec.preflight.skip"
                )
        graph = operation.pipeline.plan(runtime.task_context())
        if operation.destroys and not args.check:
            confirm(name, runtime.config, runtime, args.yes)
        status = console.execute(runtime, graph, args.check)
    return console.conclude(status, closing_words(name, runtime.config))


def closing_words(name: str, site: Site) -> list[str]:
    cluster, request = site.cluster, site.request
    if name == "remove-node":
        words = []
        if request.leaving:
            words.append(f"Take {request.node} out of {cluster.path}, or `create` adds it again.")
        if not (request.leaving and request.node in site.states):
            words.append(
                f"{request.node} itself was not cleaned. Should it come back, "
                "list it in the file and run remove-node again."
            )
        return words
    if name in ("delete", "backup"):
        return []
    lines = [f"export KUBECONFIG={quote(str(cluster.work_dir / 'kubeconfig'))}"]
    if jump := site.leader.login.jump:
        port = cluster.control_plane_endpoint.bind_port
        lines += [
            "Behind the jump host, open a tunnel and use it:",
            f"  ssh -N -L {port}:{site.leader.address}:{port} -p {jump.port or 22} "
            + quote(f"{jump.user}@{jump.address}".lstrip("@")),
            f"  kubectl --server https://127.0.0.1:{port} "
            f"--tls-server-name {cluster.control_plane_endpoint.domain} get nodes",
        ]
    return lines


def run_preflight(args: argparse.Namespace) -> int:
    cluster = open_cluster(args)
    bundle = find_bundle(cluster, args.bundle)
    if bundle:
        bundle.verify()
    else:
        warn("warning: there is no bundle to check; name one with --bundle")
    refuse(missing_local_files(cluster))
    with surveyed(cluster, preflight_probes(cluster), bundle) as runtime:
        findings = [
            Finding(name, "login", str(error), "") for name, error in runtime.failures.items()
        ]
        findings += preflight(runtime)
    if args.json:
        say_json([vars(each) for each in findings])
    else:
        say(
            findings_table(findings)
            if findings
            else f"{plural(len(cluster.hosts), 'host')} passed every check."
        )
    return EXIT_FAILED if any(each.fatal for each in findings) else 0


@contextlib.contextmanager
def surveyed(
    cluster: Cluster, probes: Mapping[str, str], bundle: Bundle | None = None
) -> Iterator[Runtime[Site]]:
    """For the commands that only look, and that answer whichever hosts are down."""
    cluster.resolve_secrets()
    with sense(cluster, Recorder(), probes) as runtime:
        yield runtime.with_config(make_site(cluster, read_states(runtime), bundle))


def run_status(args: argparse.Namespace) -> int:
    with surveyed(open_cluster(args), {"certificates": CERTIFICATE_PROBE}) as runtime:
        status = cluster_status(runtime)
    if args.json:
        say_json(status)
    else:
        say(status_text(status))
    return 0 if status["healthy"] else EXIT_FAILED


def status_text(status: Mapping[str, Any]) -> str:
    def word(value: Any, yes: str, no: str) -> str:
        if value is None:
            return "-"
        return yes if value else no

    parts = [
        f"{status['name']} {status['version'] or ''}: "
        + word(status["healthy"], "healthy", "NOT healthy"),
        table(
            [
                ["NODE", "ROLES", "SSH", "READY", "API", "KUBELET", "RUNTIME", "CERT DAYS"],
                *(
                    [
                        each["name"],
                        ",".join(each["roles"]) or "-",
                        word(each["reachable"], "ok", "DOWN"),
                        word(each["ready"], "yes", "NO"),
                        word(each["api"], "ok", "DOWN"),
                        each["kubelet"] or "-",
                        each["runtime"] or "-",
                        word(each["certificateDaysLeft"], str(each["certificateDaysLeft"]), "0"),
                    ]
                    for each in status["nodes"]
                ),
            ]
        ),
    ]
    if status["etcd"]:
        parts.append(
            table(
                [
                    ["ETCD MEMBER", "ID", "HEALTHY", "ROLE", "VERSION"],
                    *(
                        [
                            each["name"],
                            each["id"] or "-",
                            word(each["healthy"], "yes", "NO"),
                            "leader" if each["leader"] else "learner" if each["learner"] else "-",
                            each["version"] or "-",
                        ]
                        for each in status["etcd"]
                    ),
                ]
            )
        )
    notes = [
        *(f"{each['name']}: {each['error']}" for each in status["nodes"] if each["error"]),
        *status["differences"],
    ]
    return "\n\n".join(filter(None, [*parts, "\n".join(notes)]))


def run_certs_check(args: argparse.Namespace) -> int:
    with surveyed(open_cluster(args), {"certificates": CERTIFICATE_PROBE}) as runtime:
        found = certificate_status(runtime)
    for name, error in runtime.failures.items():
        warn(f"{name}: {error}")
    due = [each for each in found if each["daysLeft"] < args.warn_days]
    if args.json:
        say_json({"certificates": found, "unreachable": list(runtime.failures)})
    else:
        say(
            table(
                [
                    ["HOST", "CERTIFICATE", "EXPIRES", "DAYS LEFT"],
                    *(
                        [
                            each["host"],
                            each["path"],
                            each["expires"],
                            "EXPIRED" if each["daysLeft"] < 0 else str(each["daysLeft"]),
                        ]
                        for each in found
                    ),
                ]
            )
        )
    if due or not found:
        warn(
            f"{plural(len(due), 'certificate')} within {args.warn_days} days of expiry; "
            "`certs renew` renews all but the CAs"
            if due
            else "no host has a certificate"
        )
    return EXIT_FAILED if due or not found or runtime.failures else 0


def run_validate(args: argparse.Namespace) -> int:
    cluster = open_cluster(args)
    try:
        cluster.resolve_secrets(prompt=False)
        refuse(missing_local_files(cluster))
    except InputError as error:  # the file may be meant for another machine
        warn(f"warning: {error}")
    say(
        f"{cluster.path} is valid: {plural(len(cluster.having(PLANE)), 'control plane')}, "
        f"{plural(len(cluster.having(WORKER)), 'worker')}, "
        f"{plural(len(cluster.having(ETCD)), 'etcd member')}."
    )
    return 0


def run_init(args: argparse.Namespace) -> int:
    addresses = args.addresses
    refuse([f"{each!r} is not an IPv4 address" for each in addresses if not is_ipv4(each)])
    planes = args.control_planes or (3 if len(addresses) >= 5 else 1)
    if planes > len(addresses):
        raise InputError(f"--control-planes {planes} needs as many addresses")
    hosts = [
        f"    - {{name: node{number}, address: {address}, roles: ["
        f"{f'{PLANE}, {ETCD}' if number <= planes else WORKER}]}}"
        for number, address in enumerate(addresses, 1)
    ]
    free = [
        each
        for each in ("10.244.0.0/16", "10.96.0.0/16", "172.28.0.0/16", "172.29.0.0/16")
        if all(ipaddress.IPv4Address(a) not in ipaddress.IPv4Network(each) for a in addresses)
    ]
    if len(free) < 2:
        raise InputError("these addresses overlap the usual ranges; write the file by hand")
    pods, services = free[:2]
    text = _STARTER.format(
        api_version=API_VERSION,
        name=json.dumps(args.name),
        user=json.dumps(args.user),
        hosts="\n".join(hosts),
        version=DEFAULT_VERSIONS["kubernetes"],
        pods=pods,
        services=services,
    )
    with tempfile.TemporaryDirectory() as scratch:
        save_text(Path(scratch, "cluster.yaml"), text)
        try:
            load_cluster(Path(scratch, "cluster.yaml"))
        except InputError as error:
            mistakes = re.sub(r"line \d+: ", "", str(error).partition("\n")[2])
            raise InputError(f"these arguments make no valid cluster file:\n{mistakes}") from None
    if not args.output:
        say(text.rstrip("\n"))
    elif args.output.exists():
        raise InputError(f"{args.output} exists; name another file, or remove that one")
    else:
        is_json = args.output.suffix.lower() == ".json"
        save_text(args.output, to_json(parse_yaml(text)[0]) if is_json else text)
        warn(f"Wrote {args.output}. Next: kubexm preflight -f {quote(str(args.output))}")
    return 0


def run_local(
    args: argparse.Namespace,
    cluster: Cluster,
    pipeline: Pipeline[T],
    config: T,
    then: Callable[[], Sequence[str]] = tuple,
) -> int:
    """A pipeline that needs no host but this one."""
    builder = RuntimeBuilder(config, [], cluster.work_dir)
    if args.dry_run or args.dot:
        return show_plan(
            args,
            pipeline.plan(builder.offline().task_context()),
            "that nothing has been transferred yet",
        )
    with Console(args, cluster, pipeline.name).listening() as console, replace(
        builder, recorder=console.recorder
    ).build() as runtime:
        status = console.execute(runtime, pipeline.plan(runtime.task_context()))
    return console.conclude(status, () if status else then())


def run_bundle_build(args: argparse.Namespace) -> int:
    cluster = open_cluster(args)
    architectures = (
        args.arch
        or cluster.artifacts.architectures
        or sorted({spec.arch or "amd64" for spec in cluster.specs.values()})
    )
    order = Order(
        cluster,
        cluster.kubernetes.version or DEFAULT_VERSIONS["kubernetes"],
        unique(architectures),
        cache_folder(args, cluster),
    )

    def pack() -> list[str]:
        Bundle(order.folder).pack(args.output, order.versions)
        return [describe_bundle(Bundle(args.output))]

    return run_local(args, cluster, BUILD_BUNDLE, order, pack)


def run_bundle_push(args: argparse.Namespace) -> int:
    cluster = open_cluster(args)
    bundle = find_bundle(cluster, args.bundle)
    if not bundle or not cluster.registry.private_registry:
        raise InputError("bundle push needs a bundle (--bundle) and spec.registry.privateRegistry")
    if not (args.dry_run or args.dot):
        bundle.verify()
    return run_local(args, cluster, PUSH_BUNDLE, (cluster, bundle))


def describe_bundle(bundle: Bundle) -> str:
    images = unique(image.name for each in bundle.images.values() for image in each)
    return (
        f"{bundle.path}: Kubernetes {bundle.version or 'of unknown version'} for "
        f"{' and '.join(bundle.images)}, {plural(len(bundle.files), 'file')}, "
        f"{plural(len(images), 'image')}, "
        f"{size_text(sum(each.size for each in bundle.files.values()))}"
    )


def run_bundle_pack(args: argparse.Namespace) -> int:
    if args.folder.resolve() in args.output.resolve().parents:
        raise InputError(f"{args.output} is inside {args.folder}; write it somewhere else")
    Bundle(args.folder).pack(args.output)
    say(describe_bundle(Bundle(args.output)))
    return 0


def run_bundle_verify(args: argparse.Namespace) -> int:
    bundle = Bundle(args.path)
    bundle.verify()
    say(describe_bundle(bundle))
    say(
        "Every checksum matches."
        if bundle.index
        else f"It has no {BUNDLE_INDEX}, so only its layout was checked; `bundle pack` adds checksums."
    )
    return 0


def run_completion(args: argparse.Namespace) -> int:
    """One function for both shells, made from the parser so that it cannot fall behind."""

    def cases(parser: argparse.ArgumentParser, words: str) -> Iterator[str]:
        offered = []
        for action in parser._actions:
            offered += [
                *action.option_strings,
                *(action.choices if action.choices and not action.option_strings else ()),
            ]
            if isinstance(action, argparse._SubParsersAction):
                for name, child in action.choices.items():
                    yield from cases(child, f"{words}{name} ")
        yield f"    '{words}'*) words='{' '.join(offered)}' ;;"

    say(
        "\n".join(
            [
                *(
                    ["autoload -U +X compinit bashcompinit && compinit && bashcompinit"]
                    if args.shell == "zsh"
                    else []
                ),
                "_kubexm() {",
                "  local words",
                '  case "${COMP_WORDS[*]:1:$((COMP_CWORD - 1))} " in',
                *cases(make_parser(), ""),
                "  esac",
                '  case "${COMP_WORDS[COMP_CWORD-1]}" in '
                "-f|--file|-o|--output|--bundle|--cache) return ;; esac",
                '  COMPREPLY=($(compgen -W "$words" -- "${COMP_WORDS[COMP_CWORD]}"))',
                "}",
                "complete -o default -F _kubexm kubexm kubexm.pyz",
            ]
        )
    )
    return 0


def positive(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _option(*flags: str, **settings: Any) -> tuple[Sequence[str], Mapping[str, Any]]:
    return flags, settings


def _switch(flag: str, text: str) -> tuple[Sequence[str], Mapping[str, Any]]:
    return _option(*flag.split(), action="store_true", help=text)


_FILE = _option("-f", "--file", type=Path, required=True, help="the cluster file, JSON or YAML")
_BUNDLE = _option(
    "--bundle",
    type=Path,
    help="a folder or a tar (default: global.bundle, else bundle.tar beside the file)",
)
_JSON = _switch("--json", "print the result as JSON")
_OUTPUT = _option(
    "-o", "--output", type=Path, required=True, metavar="FILE", help="where to write it"
)
_DRAIN = _option(
    "--drain-timeout",
    type=positive,
    metavar="SECONDS",
    help="how long a node's pods may take to leave (default: 300)",
)
_RUNS = [
    _FILE,
    _switch("--dry-run", "show the plan; connect to nothing and write nothing"),
    _switch("--dot", "show the plan as a Graphviz graph (implies --dry-run)"),
    _JSON,
    _switch("--fail-fast", "start nothing more after the first failure"),
    _switch("-v --verbose", "a line for each host, not only for each step"),
]
_CHANGES = [
    *_RUNS,
    _BUNDLE,
    _switch("--check", "connect, change nothing, and list what would change"),
    _switch("-y --yes", "do not ask before destroying"),
]
_GROUPS = {
    "bundle": "make, check and load the file that crosses the air gap",
    "certs": "check or renew certificates",
}
# Each command: what it does, its arguments, and its function unless it is one of the OPERATIONS.
_COMMANDS: dict[str, tuple[str, Sequence[Any], Callable[[argparse.Namespace], int] | None]] = {
    "init": (
        "write a cluster file to start from",
        [
            _option(
                "addresses", nargs="+", metavar="ADDRESS", help="the hosts, control planes first"
            ),
            _option("--name", default="my-cluster", help="the cluster's name"),
            _option("--user", default="root", help="whom to log in as"),
            _option(
                "--control-planes", type=positive, metavar="N", help="default: 3 from five hosts on"
            ),
            _option("-o", "--output", type=Path, metavar="FILE", help="default: stdout"),
        ],
        run_init,
    ),
    "validate": ("check a cluster file", [_FILE], run_validate),
    "preflight": ("check the hosts, changing nothing", [_FILE, _BUNDLE, _JSON], run_preflight),
    "create": ("build the cluster, or bring it in line with the file", _CHANGES, None),
    "add-nodes": ("the same as create", _CHANGES, partial(run_operation, "create")),
    "status": (
        "show the cluster's health; exit 1 if it is not healthy",
        [_FILE, _JSON],
        run_status,
    ),
    "kubeconfig": ("fetch a working kubeconfig into the work directory", _RUNS, None),
    "remove-node": (
        "take a node out, alive or dead",
        [_option("node", metavar="NAME", help="the node's name"), *_CHANGES, _DRAIN],
        None,
    ),
    "delete": ("remove the cluster from its hosts", _CHANGES, None),
    "upgrade": (
        "bring the cluster to the file's version",
        [
            *_CHANGES,
            _DRAIN,
            _switch("--force-drain", "also evict pods that have no controller"),
            _option(
                "--max-unavailable",
                type=positive,
                metavar="N",
                help="workers to upgrade at once (default: 1)",
            ),
        ],
        None,
    ),
    "certs check": (
        "list when each certificate expires",
        [
            _FILE,
            _JSON,
            _option(
                "--warn-days",
                type=int,
                default=30,
                metavar="N",
                help="exit 1 if any expires sooner (default: 30)",
            ),
        ],
        run_certs_check,
    ),
    "certs renew": ("renew every certificate but the CAs, even after expiry", _CHANGES, None),
    "backup": (
        "save etcd, the CAs and the settings in one archive",
        [*_RUNS, (_OUTPUT[0], {**_OUTPUT[1], "dest": "archive"})],
        None,
    ),
    "restore": (
        "set the cluster back to a backup, on the same hosts or on fresh ones",
        [
            _option("archive", type=Path, metavar="BACKUP", help="made by backup"),
            *_CHANGES,
            _option(
                "--snapshot",
                type=Path,
                metavar="FILE",
                help="take etcd's data from this later snapshot, such as the timer's",
            ),
        ],
        None,
    ),
    "bundle build": (
        "download all that a cluster file needs into one tar",
        [
            *_RUNS,
            _OUTPUT,
            _option(
                "--arch",
                action="append",
                choices=list(ARCHITECTURES),
                help="may be repeated (default: the hosts' arch, else amd64)",
            ),
            _option("--cache", type=Path, metavar="DIR", help="default: in the work directory"),
        ],
        run_bundle_build,
    ),
    "bundle pack": (
        "make a tar, with checksums, of a folder in the bundle's layout",
        [_option("folder", type=Path, metavar="DIR"), _OUTPUT],
        run_bundle_pack,
    ),
    "bundle verify": (
        "read a bundle through and check it",
        [_option("path", type=Path, metavar="BUNDLE")],
        run_bundle_verify,
    ),
    "bundle push": (
        "load a bundle's images into registry.privateRegistry",
        [*_RUNS, _BUNDLE],
        run_bundle_push,
    ),
    "completion": (
        "print shell completion: source <(kubexm completion bash)",
        [_option("shell", choices=["bash", "zsh"])],
        run_completion,
    ),
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "kubexm",
        description="A Kubernetes installer for closed networks.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"kubexm {__version__}")
    parser.set_defaults(check=False)
    groups = {"": parser.add_subparsers(dest="command", metavar="COMMAND", required=True)}
    for name, (text, options, function) in _COMMANDS.items():
        group, _, word = name.rpartition(" ")
        if group not in groups:
            groups[group] = (
                groups[""]
                .add_parser(group, help=_GROUPS[group])
                .add_subparsers(dest="action", metavar="ACTION", required=True)
            )
        command = groups[group].add_parser(word, help=text, description=text, allow_abbrev=False)
        for flags, settings in options:
            command.add_argument(*flags, **settings)
        command.set_defaults(function=function or partial(run_operation, name))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    for number in (signal.SIGTERM, signal.SIGHUP):  # as clean a stop as Ctrl-C, except under nohup
        if (
            signal.getsignal(number) == signal.SIG_DFL
            and threading.current_thread() is threading.main_thread()
        ):
            signal.signal(number, signal.default_int_handler)
    try:
        for output in (getattr(args, "output", None), args.command == "backup" and args.archive):
            if output and (output.is_dir() or not output.parent.is_dir()):  # not after the work
                raise InputError(f"cannot write {output}; name a file in a folder that exists")
        return int(args.function(args))
    except (KeyboardInterrupt, Interrupted):
        warn("kubexm: interrupted; the same command carries on")
        return EXIT_INTERRUPTED
    except KubexmError as error:
        warn(f"kubexm: {error}")
        return EXIT_INPUT if isinstance(error, InputError) else EXIT_FAILED
    except OSError as error:
        warn(f"kubexm: {error.filename or 'this machine'}: {error.strerror or error}")
        return EXIT_FAILED


if __name__ == "__main__":
    sys.exit(main())
