"""kubexm: a Kubernetes installer for closed networks.

It reads the hosts over SSH, plans a graph of steps, and runs the graph with every host moving at
its own pace. The file reads from top to bottom, and a section names only sections above it.

Knowing nothing of Kubernetes:
    Basics, Documents, Scripts, Connectors, Runner, Plan, Runtime, Engine, Steps
What the operator brings:
    Settings, Versions, Security settings, Cluster file, Signatures, Bundle, Partial bundles,
    Manifests, Downloads, Registries, Image archives, Addon files, Chart values
What a cluster is:
    Cluster state, Backup archive, Kubernetes API, Component, Node maintenance
Its parts, a class for each:
    Host OS, Container runtime, Kubeadm, Etcd, Load balancer, Pod network, Kubelet, Add-ons,
    Control plane, Timers, Hardening, Encryption, Installation
The Tasks:
    Bundle building, Bundle contents, Diagnosis, Proof, Create, Reset, Removal, Certificates,
    Backup, Defragmenting, Key changes, Upgrade, Power, Image loading, Exec
The commands:
    Preflight, Status, Support, Arguments, Connecting, Operations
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
import gzip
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
import ssl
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
import warnings
import zipfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace
from datetime import date, datetime, timezone
from enum import Enum
from functools import cached_property, partial, reduce
from pathlib import Path
from shlex import join as shell_words
from shlex import quote
from typing import (
    IO,
    TYPE_CHECKING,
    Any,
    Callable,
    ClassVar,
    Collection,
    Dict,
    Generic,
    Hashable,
    Iterable,
    Iterator,
    Literal,
    Mapping,
    NoReturn,
    Sequence,
    Tuple,
    TypedDict,
    TypeVar,
    Union,
    cast,
)
from urllib.parse import quote as url_quote
from urllib.parse import quote_plus, urlencode, urljoin, urlsplit

if TYPE_CHECKING:
    from typing import Unpack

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
JsonObject = Dict[str, Any]  # another program's document, whose schema is that program's
CHUNK = 1 << 20
LINES_SHOWN = 12  # of a failed command's output


class KubexmError(Exception):
    """A failure whose message is for the operator. `pause` is how long a new try should wait."""

    pause: float = 0

    def __init__(self, *arguments: object, pause: float = 0) -> None:
        super().__init__(*arguments)
        self.pause = pause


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


class Blocked(KubexmError):
    """A step cannot be done, through another host's fault. Its job ends as Skipped, not Failed."""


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


ESCAPE_SEQUENCES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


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
    """For free text, such as a host's output or an error, where it enters a result or an event.

    Never for our own words or serialised output: a password may be "kubexm" or "false".
    """
    if "\x1b" in text:  # a colour may split a secret
        plain = ESCAPE_SEQUENCES.sub("", text)
        if (masked := _mask(plain)) != plain:
            return masked
    return _mask(text)


def _mask(text: str) -> str:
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


def last_lines(text: str, count: int = LINES_SHOWN) -> str:
    lines = redact(text).splitlines()  # first, since a secret cut in two is not recognised
    return "\n".join([line[:400] for line in lines if line.strip()][-count:])


def digest_of(text: str) -> str:
    return hashlib.sha256(to_bytes(text)).hexdigest()


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def to_json(value: object) -> str:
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
# Scripts: shell code as a type, and the one place that quotes data into it
# ==================================================================================================


class Script(str):
    """Shell code. Any other string is data, and so is `str(script)`."""


def sh(template: Script, /, **values: str | float | Sequence[str]) -> Script:
    """Fill each @name@: text as one quoted word, a list as several, and a Script as code.

    A placeholder must never stand inside quotes.
    """

    def word(value: str | float) -> str:
        return value if isinstance(value, Script) else quote(str(value))

    def fill(found: re.Match[str]) -> str:
        value = values[found[1]]
        return word(value) if isinstance(value, (str, int, float)) else " ".join(map(word, value))

    return Script(re.sub(r"@([a-z_]+)@", fill, template))


WORDS = Script("@words@")
PRINT = Script("printf %s @text@")  # printf is built into sh, so no process list shows the text
NOTHING = Script()


def sh_command(*words: str) -> Script:
    return sh(WORDS, words=words)


def sh_lines(*scripts: Script | None, separator: str = "\n") -> Script:
    """One after the other, leaving out those that are None or empty."""
    return Script(separator.join(script for script in scripts if script))


def print_script(text: str) -> Script:
    return sh(PRINT, text=str(text))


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
_ENVIRONMENT = Script("""\
export LC_ALL=C LANG=C LANGUAGE=C PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
unset http_proxy https_proxy all_proxy HTTP_PROXY HTTPS_PROXY ALL_PROXY KUBECONFIG; umask 022; cd /
if command -v timeout >/dev/null; then limit() { exec timeout -k 5 "$@"; }
else limit() { shift; exec "$@"; }; fi
""")
# ssh runs this for each prompt. It inherits ssh's stdin, so the answer comes down our socket and
# is never in a file, an argument or the environment.
_ASKPASS = Script("""\
#!/bin/sh
case $1 in *yes/no*) kind=hostkey ;; *assphrase*) kind=passphrase ;; *) kind=password ;; esac
echo "[kubexm:$kind]" >&2
IFS= read -r answer && printf '%s\\n' "$answer"
""")
# The holder touches the file at each heartbeat. A contender that sees this gives up at once, and
# otherwise outwaits the lease of a run whose connection died without closing. The file keeps the
# last holder's name, by which a run that connects again knows whether another came in between.
_LOCK = Script("""\
{ exec 9>>@path@; seen=$(stat -c %y @path@); tries=0
until flock -w 1 9; do
  tries=$((tries + 1))
  if [ $tries -gt @patience@ ] || [ "$(stat -c %y @path@)" != "$seen" ]; then
    cat @path@; echo '[kubexm:busy]'; exit
  fi
done
if @held_before@ && [ -s @path@ ] && [ "$(cat @path@)" != @holder@ ]; then
  cat @path@; echo '[kubexm:lost]'; exit
fi
printf '%s\\n' @holder@ >@path@; echo '[kubexm:locked]'
while (limit @lease@ sh -c 'read beat') 9>&-; do touch @path@; done; exit; }
""")
_DENIED = r"Permission denied \(|Too many authentication failures"
_NO_LOGINS = "System is (booting up|going down)"  # pam_nologin, which then refuses any password
_SSH_FAILURES: tuple[tuple[str, type[KubexmError], str], ...] = (
    (_NO_LOGINS, Unreachable, "it takes no logins while it boots or shuts down"),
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
        self._leased_at = 0.0  # by the wall clock, which also runs while this machine sleeps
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
        if not (anchor := self._anchor):
            return
        if self._lease_has_lapsed():
            self.close()  # connecting again asks for the lock again
            return
        with contextlib.suppress(Unreachable):
            anchor.send("\n", 1)
            self._leased_at = self._leased_at and time.time()

    def _lease_has_lapsed(self) -> bool:
        return bool(self._leased_at) and time.time() - self._leased_at > LEASE_SECONDS - 1

    def close(self) -> None:
        self._anchor, self._idle = None, []
        for shell in self._shells.copy():
            self._discard(shell)

    def _take(self) -> Shell:
        with self._connecting:
            if refusal := self._refusal or self.pool.lost_lock:
                raise refusal
            is_down = self._anchor is None or self._anchor.process.poll() is not None
            if is_down or self._lease_has_lapsed():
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
            if not re.search("sudo|not allowed|can't do that", said):
                raise
            if "tty" in said:
                fix = "Remove `Defaults requiretty` from its sudoers"
            elif re.search("(password|authentication) is required", said):  # sudo's, or sudo-rs's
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
            prompt, said = shell.expect(_SIGNAL, login.timeout + 60)
        except Unreachable:
            prompt, said = "password", shell.unread()  # sshd may hang up instead of asking again
            if not (prompt in answered and login.password and re.search(_DENIED, said)):
                raise
        if prompt == "password" and (found := re.search(_NO_LOGINS, said)):
            raise Unreachable(found[0])
        return prompt

    def _lock(self, shell: Shell) -> None:
        script = sh(
            _LOCK,
            path=self.pool.lock,
            holder=self.pool.holder,
            held_before="true" if self._leased_at else "false",
            lease=LEASE_SECONDS,
            patience=LEASE_SECONDS + 5,
        )
        shell.send(script)
        verdict, said = shell.expect(_SIGNAL, LEASE_SECONDS + 60)
        if "flock" in said:
            raise Refused("it lacks flock; install util-linux")
        if verdict == "locked":
            self._leased_at = time.time()
        elif self._leased_at:  # the plan was made for hosts that may have changed since
            self.pool.lost_lock = Locked(
                f"this run lost its lock on {self.host.name} to another: {said.strip()}. "
                "Once that has ended, run the command again"
            )
            raise self.pool.lost_lock
        else:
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
                raise self._explain(shell.unread().strip() or str(error)) from None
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
        process = f"pid {os.getpid()}, since {time.ctime()}"
        self.holder = f"{_local_user()}@{socket.gethostname()} ({process})"
        self.lost_lock: Locked | None = None  # on any host, which ends the work on all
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
        while not self.closed.wait(HEARTBEAT_SECONDS):
            for connector in self.connectors.values():
                connector.heartbeat()

    def check_open(self) -> None:
        if self.closed.is_set():
            raise Interrupted

    def close(self) -> None:
        self.closed.set()
        for connector in [*self.connectors.values(), *self._jumps.values()]:
            connector.close()
        shutil.rmtree(self._directory, ignore_errors=True)


def run_program(argv: Sequence[str], stdin: bytes = b"") -> Reply:
    """On this machine. Unlike a Shell it keeps the terminal, on which it may ask for a PIN."""
    try:
        done = subprocess.run(argv, input=stdin, capture_output=True)
    except OSError as error:
        raise InputError(f"cannot start {argv[0]} here: {error.strerror}") from None
    return Reply(
        done.returncode, *(each.decode(errors="replace") for each in (done.stdout, done.stderr))
    )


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
    "clock": Script("date +%s.%N"),
    "os": Script('. /etc/os-release; echo "$ID $VERSION_ID"'),
    "uname": Script("uname -mr"),
    "cpus": Script("nproc --all"),
    "memory": Script("grep MemTotal /proc/meminfo"),
    "addresses": Script("ip -o -4 address"),
    "routes": Script("ip -4 route"),
    "manager": Script("for p in apt-get dnf yum zypper; do command -v $p && break; done"),
    "cgroup2": Script("cat /sys/fs/cgroup/cgroup.controllers"),
    "cgroup1": Script("ls /sys/fs/cgroup"),
    "capabilities": Script("grep CapBnd /proc/self/status"),
    "systemd": Script("ls -d /run/systemd/system"),
    "identity": Script(
        "cat /etc/machine-id; systemd-detect-virt -qc || cat /sys/class/dmi/id/product_uuid"
    ),
}
_PROBE = Script("(\n@probe@\n) 2>/dev/null || :; echo @mark@")
# The ledger says what kubexm put on the host, a line each, written before the change is made.
# Whoever only jots a line must sync the ledger before making that change.
_LEDGER = Script("""\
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
""")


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
    parts = [sh(_PROBE, probe=Script(probe or ":"), mark=mark) for probe in wanted.values()]
    reply = connector.run(sh_lines(*parts), 120)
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


def draft_path(path: str) -> str:
    """Where a file is written before it is moved into place. Folder watchers skip dot files."""
    if not path.startswith("/") or "\n" in path:  # the ledger has a line for each path
        raise KubexmError(f"{path!r} is not an absolute path on one line")
    folder, name = posixpath.split(path)
    return f"{folder}/.{name}.kubexm"


_WITH_STATE = Script("STATE=@state@\n@ledger@@script@")
# As the condition of an `if`, the guard would go on after a line had failed.
_RUN_UNLESS = Script("""\
set +e; (set -e; eval @guard@) >/dev/null 2>&1; failed=$?; set -e
[ $failed != 0 ] || { printf @mark@; exit 0; }; unset failed
@script@""")
_READ_FILE = Script("[ ! -e @path@ ] || { printf +; cat @path@; }")
_FILE_HOLDS = Script("""\
[ -f @path@ ]; [ "$(stat -c %a @path@)" = @mode@ ]
[ "$(sha256sum <@path@)" = @digest@'  -' ]""")
_PREPARE_DRAFT = Script("own_file @path@; umask 077; : >@draft@")
_FILL_DRAFT = Script("@producer@ >@draft@")
_CHECK_SIZE = Script("""[ "$(wc -c <@draft@)" -eq @size@ ] || { echo 'cut short' >&2; exit 1; }""")
_PLACE_FILE = Script("""\
draft=@draft@; jot_file @path@; umask 077; trap 'rm -f "$draft"' EXIT
@fill@
chmod @mode@ "$draft"; sync "$STATE/ledger" "$draft"
mv -fT "$draft" @path@; trap - EXIT""")
_JOB_PROGRAM = Script("cd /; STATE=@state@\n@ledger@@script@\n")
_JOB_WRAPPER = Script("""\
timeout -k 5 @seconds@ sh -e @name@.sh >@name@.log 2>&1 8>&- &
echo $! >@name@.pid; wait $!; echo $? >@name@.status""")
_START_JOB = Script("""\
note "folder $STATE"; mkdir -p "$STATE/jobs"; cd "$STATE/jobs"
[ "$(cat @name@.ticket 2>/dev/null)" != @attempt@ ] || exit 0
exec 8>@name@.lock; flock 8; rm -f @name@.status @name@.pid
printf %s @program@ >@name@.sh; echo @attempt@ >@name@.ticket
setsid sh -c @wrapper@ >/dev/null 2>&1 &""")
_JOB_RESULT = Script("""\
cd "$STATE/jobs"; flock -w @patience@ @name@.lock true || exit 75
cat @name@.status 2>/dev/null || { echo 137; echo 'it was killed; did the host restart?' >&2; }
tail -n 40 @name@.log""")
_JOB_LOG = Script('cat "$STATE"/jobs/@name@.log')
# The whole process group, if `timeout` has made one yet: the Rust one passes no signal on.
_STOP_JOB = Script("""\
cd "$STATE/jobs"
until flock -n @name@.lock true || [ -s @name@.pid ]; do sleep 0.1; done
flock -n @name@.lock true || { pid=$(cat @name@.pid); kill -s TERM -- "-$pid" || kill "$pid"; }
flock -w 10 @name@.lock true""")


@dataclass(frozen=True)
class Runner:
    """Acts on one host, as root. Scripts run under `sh -e`, and are killed at the deadline."""

    connector: Connector
    facts: Facts
    state_dir: str = STATE_DIR
    deadline: float = math.inf
    emit: Callable[..., None] = lambda *_, **__: None
    abandoned: Callable[[], bool] = lambda: False  # its job has failed, and must not act any more
    before_change: Script = NOTHING  # see Runtime
    is_changing: bool = False  # every script counts as a change, and not only what writes

    def attempt(
        self,
        script: str,
        shown: str = "",
        feed: Iterable[bytes] | None = None,
        sink: Callable[[bytes], object] | None = None,
    ) -> Reply:
        """Run a script. With `shown`, the log gets that, and neither the script nor its stdout."""
        reply = self._send(script, feed, sink)
        self.emit("command", shown or script, detail=replace(reply, stdout="") if shown else reply)
        return reply

    def _send(
        self,
        script: str,
        feed: Iterable[bytes] | None = None,
        sink: Callable[[bytes], object] | None = None,
        brief: bool = False,
    ) -> Reply:
        if self.abandoned():
            raise KubexmError("timed out")
        uses_ledger = re.search(r"\b(noted?|jot_file|own_file|own_folder) ", script)
        ledger = _LEDGER if uses_ledger else NOTHING
        script = sh_lines(self.before_change if self.is_changing else None, Script(script))
        whole = sh(_WITH_STATE, state=self.state_dir, ledger=ledger, script=script)
        return self.connector.run(whole, self.time_left(), feed, sink, brief)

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
        change = sh_lines(self.before_change, Script(script))
        both = sh(_RUN_UNLESS, guard=str(guard), mark=mark, script=change)
        reply = self._send(both, brief=brief)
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
        found = self.run(sh(_READ_FILE, path=path), f"read {path}")
        return found[1:] if found else None

    def holds(self, path: str, content: str, mode: int = 0o644) -> bool:
        return not self.attempt(self._holds_script(path, content, mode), f"compare {path}").status

    def write(self, path: str, content: str, mode: int = 0o644) -> bool:
        """Replace a file whole or not at all, keeping what was there before kubexm.

        True if that changed it.
        """
        data, shown = to_bytes(content), f"ensure {path}"
        if len(data) < 32768 and "\0" not in content:
            place = self._place_script(path, mode, print_script(content))
            return self.run_unless(self._holds_script(path, content, mode), place, shown, True)
        if self.holds(path, content, mode):
            return False
        place = self._place_script(path, mode, sh_command("cat"), len(data))
        self.run(sh_lines(self.before_change, place), shown, [data])
        return True

    def upload(self, source: Source, path: str, mode: int = 0o644, then: str = "") -> None:
        copied = False
        if source.whole_file:
            self.run(sh(_PREPARE_DRAFT, path=path, draft=draft_path(path)))
            copied = self.connector.copy(source, draft_path(path), self.time_left())
        if copied:
            self.emit("transfer", detail=source.size)
        place = self._place_script(path, mode, None if copied else sh_command("cat"), source.size)
        feed = None if copied else self._counted(source.chunks())
        self.run(sh_lines(place, Script(then)), f"upload {path}", feed)

    def pipe(self, source: Source | Iterable[bytes], script: str) -> str:
        """Run a script with `source` as its stdin."""
        chunks = source.chunks() if isinstance(source, Source) else source
        return self.run(script, feed=self._counted(chunks))

    def download(self, path: str, out: IO[bytes]) -> None:
        self.run(sh_command("cat", path), sink=out.write)

    def _counted(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            yield chunk
            self.emit("transfer", detail=len(chunk))

    @staticmethod
    def _holds_script(path: str, content: str, mode: int) -> Script:
        return sh(_FILE_HOLDS, path=path, mode=f"{mode:o}", digest=digest_of(content))

    @staticmethod
    def _place_script(
        path: str, mode: int, producer: Script | None, size: int | None = None
    ) -> Script:
        """`size` is for content that comes as a stream, whose early end looks like its end."""
        draft = draft_path(path)
        fill = sh_lines(
            sh(_FILL_DRAFT, producer=producer, draft=draft) if producer else None,
            None if size is None else sh(_CHECK_SIZE, draft=draft, size=size),
        )
        return sh(_PLACE_FILE, path=path, draft=draft, fill=fill, mode=f"{mode:o}")

    def start_job(self, name: str, script: str, ticket: str) -> None:
        """Start a script that outlives the connection, once for each `ticket`, a random word."""
        wrapper = sh(_JOB_WRAPPER, name=name, seconds=round(self.time_left(), 1))
        program = sh(_JOB_PROGRAM, state=self.state_dir, ledger=_LEDGER, script=Script(script))
        start = sh(
            _START_JOB, name=name, attempt=ticket, program=str(program), wrapper=str(wrapper)
        )
        self.run(start, script)

    def job_result(self, name: str, patience: float = 0) -> Reply | None:
        """How a job ended, or None if it is still running after `patience` seconds."""
        script = sh(_JOB_RESULT, name=name, patience=patience)
        reply = self._send(script, brief=not patience)
        if reply.status in (75, 124):
            return None
        self.emit("command", script, detail=reply)
        if reply.status:
            raise CommandError(f"read the result of {name}", reply)
        status, _, log = reply.stdout.partition("\n")
        return Reply(int(status) if status.isdigit() else 1, log, reply.stderr)

    def job_log(self, name: str) -> str:
        """All that a job has printed, on both its outputs."""
        return self._send(sh(_JOB_LOG, name=name), brief=True).stdout

    def stop_job(self, name: str) -> None:
        self.attempt(sh(_STOP_JOB, name=name))


# ==================================================================================================
# Plan: steps, the graph, fragments and their linking, results
# ==================================================================================================

CONTROL_NODE = "control-node"


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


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

    def forget(self, key: Hashable) -> None:
        """Also a value that another thread is computing just now."""
        with self._locks.setdefault(key, threading.Lock()):
            self._values.pop(key, None)


@dataclass(frozen=True)
class TaskContext(Generic[Config]):
    """All that planning may see. It offers no connection."""

    config: Config
    all_hosts: Sequence[Host]
    facts: Mapping[str, Facts]
    failures: Mapping[str, KubexmError]
    control_node: Host
    work_dir: Path
    limit: Collection[str] | None = None  # the names of the only hosts to plan for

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
    phase: Literal["", "precheck", "run", "rollback"] = ""

    @property
    def host_dir(self) -> Path:
        """This host's own folder on this machine."""
        return self.work_dir / "hosts" / self.host.name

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


class _CommonOptions(TypedDict, total=False):
    id: str
    needs: Sequence[Handle[Any]]
    via: Host | None
    retry: RetryPolicy | None
    limits: ResourceConstraints | None
    cost: float
    expands: bool
    diagnose: str
    hint: str


class _TimedOptions(_CommonOptions, total=False):
    timeout: float


class _GivingOptions(_CommonOptions, total=False):
    gives: Handle[Any] | None


class StepOptions(_TimedOptions, _GivingOptions):
    """The keywords of Step, which its kinds pass on."""


class Step:
    """One action on one host. Subclass it, or use the kinds in the Steps section.

    `name` is for people. `id` names the step in node IDs and on hosts; by default it is the name's
    slug. `needs` and `gives` are handles, and order the steps that share them. With `via`, the
    commands run on that host on behalf of each of the node's. `cost` is a guess in seconds, for
    ranking. `diagnose` is a script whose output is added to a failure, and `hint` the likely fix.
    """

    changes = True  # False: it only looks, so a check may run it
    abandonable = False  # True: at its timeout the job fails, even if its Python code goes on

    def __init__(
        self,
        name: str,
        *,
        id: str = "",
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
        if id != slug(id):
            raise GraphError(f"the step ID {id!r} is not lower-case words joined by -")
        self.name, self._step_id = name, id
        self.needs, self.gives, self.via = needs, gives, via
        self.retry, self.limits = retry or RetryPolicy(), limits or ResourceConstraints()
        self.timeout, self.cost, self.expands = timeout, cost, expands
        self.diagnose, self.hint = diagnose, hint

    @property
    def step_id(self) -> str:
        return self._step_id or slug(self.name)

    def ensure(self, c: StepContext[Any]) -> bool | ExecutionFragment | None:
        """What the engine calls, again after each wait. True if the work was already done.

        Work that needs no rollback may override it, to look and act in one round trip.
        """
        if c.phase != "run":
            c.phase = "precheck"
            if self.precheck(c):
                return True
        c.phase = "run"
        fragment = self.run(c)
        return fragment if isinstance(fragment, ExecutionFragment) else False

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


Barrier = Union["Task[Any]", str]  # a Task, or the ID of a node


class FragmentBuilder:
    """Collects a Task's steps. Each follows the one before it on the same host."""

    def __init__(self, prefix: str, limit: Collection[str] | None = None) -> None:
        self.fragment = ExecutionFragment()
        self._prefix, self._limit = prefix, limit
        self._taken: Counter[str] = Counter()
        self._tails: list[ExecutionNode] = []

    def admit(self, hosts: Iterable[Host]) -> None:
        """Plan for these too in a limited run, since the hosts that it names need that."""
        if self._limit is not None:
            self._limit = {*self._limit, *(host.name for host in hosts)}

    def each_host(
        self,
        hosts: Iterable[Host],
        *steps: Step | None,
        after: Sequence[Barrier] = (),
        after_settled: Sequence[Barrier] = (),
        rolling: Rolling | None = None,
    ) -> list[str]:
        """Add a chain, leaving out steps that are None. Return its end, for use in `after`.

        `after` are barriers on Tasks or earlier chains. `after_settled` hold even if those fail.
        Hosts outside a run's limit are left out.
        """
        hosts = list(hosts)
        if self._limit is not None:
            hosts = [
                each for each in hosts if each.name in self._limit or each.name == CONTROL_NODE
            ]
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
        self._taken[step.step_id] += 1
        suffix = f".{self._taken[step.step_id]}" if self._taken[step.step_id] > 1 else ""
        node = ExecutionNode(f"{self._prefix}.{step.step_id}{suffix}", step, hosts, rolling=rolling)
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
        builder = FragmentBuilder(self.name, c.limit)
        if self._declare:
            self._declare(c, builder)
        return builder.fragment

    def if_listed(self) -> Task[Config]:
        """For `after`, in a Task that some pipelines list without this one."""
        return _IfListed(self)


class _IfListed(Task[Config]):
    def __init__(self, task: Task[Config]) -> None:
        super().__init__(task.name)
        self.task = task


def task(
    required: Callable[[TaskContext[Any]], object] | None = None, *, id: str = ""
) -> Callable[[Callable[[TaskContext[Config], FragmentBuilder], None]], Task[Config]]:
    """`id` starts the IDs of its nodes; by default it is the slug of the function's name."""
    return lambda declare: Task(id or slug(declare.__name__), declare, required)


class Module(Generic[Config]):
    """Tasks in order. `needs` names the Modules that it follows on each host."""

    def __init__(self, name: str, *tasks: Task[Config], needs: Sequence[str] = ()) -> None:
        self.name, self.tasks, self.needs = name, tasks, needs

    def plan(
        self,
        c: TaskContext[Config],
        exits: Sequence[str],
        planned: dict[Task[Config], ExecutionFragment],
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
        planned: dict[Task[Config], ExecutionFragment] = {}
        exits: dict[str, list[str]] = {}
        for module in self.modules:
            for name in module.needs:
                if name not in exits:
                    raise GraphError(f"the module {module.name} needs {name}; list that one first")
            follows = unique(end for name in module.needs for end in exits[name])
            exits[module.name] = module.plan(c, follows, planned)
        for fragment in planned.values():
            for node, awaited, tolerated in fragment.awaits:
                add_barrier(node, self._exits(node, awaited, planned), tolerated)
        graph = ExecutionGraph(self.name, (n for each in planned.values() for n in each.nodes))
        _link_handles(graph.nodes)
        graph.resolve()
        return graph

    def _exits(
        self,
        node: ExecutionNode,
        awaited: Task[Config],
        planned: Mapping[Task[Config], ExecutionFragment],
    ) -> list[str]:
        if isinstance(awaited, _IfListed):
            awaited = awaited.task
        elif awaited not in planned:
            warnings.warn(
                f"{node.id} is to run after the task {awaited.name}, which the pipeline "
                f"{self.name} does not list; list it, or write after=[TASK.if_listed()]",
                stacklevel=3,
            )
        return planned.get(awaited, ExecutionFragment()).exit_nodes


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
_AWAIT_JOBS = Script("""\
for job in @state@/jobs/*.lock; do
  [ ! -e "$job" ] || flock -w @patience@ "$job" true || { echo yes; break; }
done""")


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
    """What the engine executes against. Leaving its `with` block closes every connection.

    `before_change` runs on a host ahead of anything that a step changes there, in the same script.
    """

    config: Config
    hosts: Sequence[Host]
    control_node: Host
    work_dir: Path
    recorder: Recorder
    pool: ConnectionPool | None = None
    connected: dict[str, HostRuntime] = field(default_factory=dict)
    failures: dict[str, KubexmError] = field(default_factory=dict)
    caches: dict[tuple[str, str], Cache] = field(default_factory=dict)
    before_change: Script = NOTHING
    limit: Collection[str] | None = None  # see TaskContext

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
        facts = dict.fromkeys((host.name for host in [*self.hosts, self.control_node]), Facts())
        facts.update((name, each.facts) for name, each in self.connected.items())
        return TaskContext(
            self.config,
            self.hosts,
            facts,
            self.failures,
            self.control_node,
            self.work_dir,
            self.limit,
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

    @property
    def shared(self) -> Cache:
        """What steps have as the pipeline's cache."""
        return self.caches.setdefault(("pipeline", ""), Cache())

    def on_each(self, hosts: Sequence[Host], action: Callable[[Host], T]) -> dict[str, T]:
        """For looking, outside a graph: run `action` for all hosts at once."""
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
        hosts = [*self.hosts, runtime.control_node]
        make_folders(self.work_dir, *(self.work_dir / "hosts" / host.name for host in hosts))
        if self.known_hosts and not self.strict_host_keys:
            make_folders(self.known_hosts.parent)
        runtime.pool = ConnectionPool(hosts, self.known_hosts, self.strict_host_keys, self.lock)
        try:
            connect = partial(self._connect, runtime.pool, runtime.control_node)
            for name, outcome in runtime.on_each(hosts, connect).items():
                if isinstance(outcome, HostRuntime):
                    runtime.connected[name] = outcome
                else:
                    runtime.failures[name] = outcome
            runtime.require([*(self.hosts if required is None else required), runtime.control_node])
        except BaseException:
            runtime.close()
            raise
        return runtime

    def _connect(
        self, pool: ConnectionPool, control_node: Host, host: Host
    ) -> HostRuntime | KubexmError:
        connector = pool.connectors[host.name]
        try:
            if host is control_node:  # the probes and the state folder are meant for the hosts
                facts, state_dir = gather_facts(connector, {}), str(self.work_dir)
            else:
                facts, state_dir = self._facts_when_idle(connector), self.state_dir
        except KubexmError as error:
            return error
        return HostRuntime(host, connector, facts, Runner(connector, facts, state_dir))

    def _facts_when_idle(self, connector: Connector) -> Facts:
        probes = dict(self.probes)
        if self.lock:
            busy = sh(_AWAIT_JOBS, state=self.state_dir, patience=JOB_PATIENCE)
            probes = {"busy": busy, **probes}
        while (facts := gather_facts(connector, probes)).probes.get("busy"):
            name = connector.host.name
            self.recorder.emit("notice", f"{name} is still finishing an earlier run's step")
        return facts


# ==================================================================================================
# Engine: the scheduler
# ==================================================================================================

POLL_SECONDS = 0.25
OVERRUN_SECONDS = 1  # for a command that was killed at the timeout to report that itself
RECONNECT = RetryPolicy(attempts=4, delay=2)


class _Limit:
    """Something that only so many jobs may hold. The strictest holder's figure counts."""

    __slots__ = ("caps", "parked", "parked_hosts")

    def __init__(self) -> None:
        self.caps: list[int] = []
        self.parked: list[tuple[float, int, _Job]] = []
        self.parked_hosts: dict[str, int] = defaultdict(int)  # so that few hosts need a search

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
        "failures",
        "held",
        "host",
        "losses",
        "rank",
        "result",
        "settled",
        "spliced",
        "stage",
        "waiting",
        "woken_by",
        "worker",
    )

    def __init__(self, stage: _Stage, host: Host) -> None:
        self.stage, self.host = stage, host
        self.result = HostResult(host_name=host.name)
        self.waiting = int(bool(stage.node.dependencies))
        self.cause = ""
        self.rank = 0.0
        self.failures = self.losses = self.spliced = 0
        self.settled = False
        self.held: list[tuple[_Limit, int]] = []
        self.woken_by: _Limit | None = None
        self.worker: _Worker | None = None


@dataclass
class Engine:
    """Runs graphs. With `check`, it runs only prechecks and the steps that change nothing."""

    workers: int = WORKERS
    fail_fast: bool = False
    ignore_errors: bool = False
    check: bool = False

    def execute(
        self, context: Runtime[Config], graph: ExecutionGraph, dry_run: bool = False
    ) -> GraphResult:
        """Ctrl-C closes the runtime and returns the result so far, marked `interrupted`.

        A dry run validates the graph, calls no step, and leaves every job Pending.
        """
        if dry_run:
            return _pending_result(graph)
        return _Run(self, cast("Runtime[object]", context), graph).coordinate()


def _pending_result(graph: ExecutionGraph) -> GraphResult:
    """Nothing will change a host's result, so one serves all its nodes: big fleets stay cheap."""
    graph.resolve()
    names = {host.name for node in graph.nodes for host in node.hosts}
    pending = {name: HostResult(host_name=name) for name in names}
    result = GraphResult(graph_name=graph.name)
    for node in graph.nodes:
        result.node_results[node.id] = NodeResult(
            node_name=node.name,
            step_name=node.step.name,
            host_results={host.name: pending[host.name] for host in node.hosts},
        )
    return result


_Attempt = Union[ExecutionFragment, BaseException, None]  # what became of one call of a step


class _Worker:
    """Makes a job's attempts, on the pool's threads. It writes to no state but its own."""

    def __init__(self, job: _Job, runtime: Runtime[object], stopping: threading.Event) -> None:
        self.job, self.runtime, self.step = job, runtime, job.stage.node.step
        self.context = StepContext(
            runtime.config,
            job.host,
            runtime.work_dir,
            self._runner,
            self._cache,
            self._emit,
            stopping,
            self.step.via,
        )
        self.deadline = self.called_at = 0.0
        self.skipped = self.abandoned = self.returned = False
        self.output = Reply(0, "", "")  # of the work's last command, not of looking or undoing
        self.missing = ""  # what it last waited for

    def start_over(self) -> None:
        """Look again before repeating anything. The job's memory stays, for a detached command."""
        self.deadline, self.output, self.missing = 0, Reply(0, "", ""), ""
        self.context.phase, self.context.message = "", ""

    def is_overdue(self) -> bool:
        last = max(self.deadline, self.called_at) + OVERRUN_SECONDS
        return self.step.abandonable and not self.returned and time.monotonic() > last

    def _runner(self, host: Host) -> Runner:
        return replace(
            self.runtime.runner(host),
            deadline=self.deadline,
            emit=self._observe,
            abandoned=lambda: self.abandoned,
            before_change=self.runtime.before_change,
            is_changing=self.step.changes and self.context.phase == "run",
        )

    def _cache(self, scope: str) -> Cache:
        """Code that was given up on must not overwrite what a retry has given."""
        if self.abandoned:
            return Cache()
        return self.runtime.cache(self.job.stage.node, self.job.host, scope)

    def _emit(self, kind: str, text: str = "", detail: object = None, **place: str) -> None:
        if not self.abandoned:
            place = {"node": self.job.stage.node.id, "host": self.job.host.name, **place}
            self.runtime.recorder.emit(kind, text, detail=detail, **place)

    def _observe(self, kind: str, text: str = "", detail: object = None) -> None:
        if isinstance(detail, Reply):
            stdout, stderr = redact(detail.stdout)[-4000:], redact(detail.stderr)[-4000:]
            detail = Reply(detail.status, stdout, stderr)
            if self.context.phase not in ("precheck", "rollback"):
                self.output = detail
        self.context.emit(kind, text, detail=detail)

    def attempt(self, check: bool) -> _Attempt:
        try:
            if not check:
                return self._apply()
            self._check()
            return None
        except (Unreachable, Interrupted, Blocked) as error:
            return error
        except BaseException as error:  # even SystemExit must reach the coordinator
            if isinstance(error, NotYet):
                if time.monotonic() < self.deadline:
                    self.missing = str(error)
                    return error
                # The deadline may have cut this last look short, and with that falsified it.
                error = KubexmError(f"timed out: {self.missing or error}")
            return error if self.abandoned else self._clean_up(error)

    def _apply(self) -> ExecutionFragment | None:
        outcome = self.step.ensure(self.context)
        if outcome is None:  # an override may leave the work to the usual way
            outcome = Step.ensure(self.step, self.context)
        if self.step.abandonable and time.monotonic() > self.deadline:
            raise KubexmError("timed out")
        if isinstance(outcome, ExecutionFragment):
            return outcome
        self.skipped = bool(outcome)
        return None

    def _check(self) -> None:
        """A step that cannot look yet, because earlier work is missing, would have work too."""
        self.context.phase = "precheck"
        try:
            self.skipped = self.step.precheck(self.context)
            if not self.skipped and self.step.changes:
                self.context.message = self.step.describe(self.context)
            elif not self.skipped:
                self.step.run(self.context)
        except KubexmError as error:
            excused = self.step.changes or self.job.stage.hypothetical or isinstance(error, NotYet)
            if not excused or isinstance(error, (Unreachable, Refused, Interrupted)):
                raise

    def _clean_up(self, error: BaseException) -> BaseException:
        """Gather evidence, then roll back. Both get fresh time, and neither may hide the error."""
        has_run, self.context.phase = self.context.phase == "run", "rollback"
        self.deadline = time.monotonic() + 120
        notes = []
        if self.step.diagnose:
            with contextlib.suppress(Exception):
                runner = self.context.runner_on(self.job.host)
                notes.append(last_lines(runner.attempt(self.step.diagnose).stdout, 16))
        try:
            if has_run:
                self.step.rollback(self.context)
        except BaseException as second:
            notes.append(f"the rollback failed too: {second}")
        self.context.message = "\n".join(filter(None, notes))
        return error


class _Pool:
    """Threads for workers. Python cannot end a thread, so one that overruns is left behind.

    concurrent.futures would wait for it when the program exits, and never replace it.
    """

    def __init__(self, check: bool) -> None:
        self.check = check
        self.busy: set[_Worker] = set()
        self.reports: queue.SimpleQueue[tuple[_Worker, _Attempt] | None] = queue.SimpleQueue()
        self._assigned: queue.SimpleQueue[_Worker | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._left_behind = 0
        self._next_look = 0.0

    def submit(self, worker: _Worker) -> None:
        worker.called_at, worker.returned = time.monotonic(), False
        self.busy.add(worker)
        self._assigned.put(worker)
        if len(self.busy) > len(self._threads) - self._left_behind:
            self._threads.append(threading.Thread(target=self._serve, daemon=True))
            self._threads[-1].start()

    def _serve(self) -> None:
        while worker := self._assigned.get():
            outcome = worker.attempt(self.check)
            worker.returned = True  # its report may have to wait for a coordinator that is held up
            self.reports.put((worker, outcome))

    def abandon_overdue(self) -> list[_Worker]:
        if time.monotonic() < self._next_look:
            return []
        self._next_look = time.monotonic() + POLL_SECONDS
        overdue = [worker for worker in self.busy if worker.is_overdue()]
        for worker in overdue:
            worker.abandoned = True
        self._left_behind += len(overdue)
        return overdue

    def close(self) -> None:
        for _ in self._threads:
            self._assigned.put(None)
        if not self._left_behind:
            for thread in self._threads:
                thread.join()


class _Run:
    """One execution. The coordinator thread owns all of this; workers only report back."""

    def __init__(self, engine: Engine, runtime: Runtime[object], graph: ExecutionGraph) -> None:
        self.engine, self.runtime, self.graph = engine, runtime, graph
        self.emit = runtime.recorder.emit
        self.result = GraphResult(graph_name=graph.name)
        self.stages: list[_Stage] = []
        self.ready: list[tuple[float, int, _Job]] = []
        self.sleeping: list[tuple[float, int, _Job]] = []
        self.limits: dict[Hashable, _Limit] = defaultdict(_Limit)
        self.chains: dict[Rolling, _Chain] = defaultdict(_Chain)
        self.pool = _Pool(engine.check)
        self.order = itertools.count()
        self.halted = ""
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
        with self._catching_signals(), contextlib.closing(self.pool):
            try:
                while self._dispatch():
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
            signal.signal(number, lambda *_: self.pool.reports.put(None))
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

    def _dispatch(self) -> bool:
        """Start all that may start. False once there is nothing left to wait for."""
        if self.halted:
            return bool(self.pool.busy)
        while self.sleeping and self.sleeping[0][0] <= time.monotonic():
            self._enqueue(heapq.heappop(self.sleeping)[2])
        while self.ready and len(self.pool.busy) < self.engine.workers:
            entry = heapq.heappop(self.ready)
            job = entry[2]
            woken_by, job.woken_by = job.woken_by, None
            full = self._acquire(job)
            if full:
                heapq.heappush(full.parked, entry)
                full.parked_hosts[job.host.name] += 1
            elif not job.settled:
                self._start(job)
            if woken_by and woken_by is not full:
                self._wake(woken_by)
        return bool(self.pool.busy or self.sleeping)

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
        if not limit.parked_hosts.pop(host, 0):
            return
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
            limit.parked_hosts[entry[2].host.name] -= 1
            entry[2].woken_by = limit
            heapq.heappush(self.ready, entry)

    def _start(self, job: _Job) -> None:
        stage, node = job.stage, job.stage.node
        if job.result.status is Status.PENDING:
            job.result.status = stage.result.status = Status.RUNNING
            job.result.start_time = time.time()
            stage.result.start_time = stage.result.start_time or job.result.start_time
            self.emit("start", node=node.id, host=job.host.name)
        worker = job.worker = job.worker or _Worker(job, self.runtime, self.stopping)
        worker.deadline = worker.deadline or time.monotonic() + (node.timeout or node.step.timeout)
        self.pool.submit(worker)

    def _collect(self) -> None:
        patience = POLL_SECONDS
        if self.sleeping and not self.halted:
            patience = min(patience, max(0, self.sleeping[0][0] - time.monotonic()))
        try:
            report = self.pool.reports.get(timeout=patience)
        except queue.Empty:
            pass
        else:
            if report is None:
                self._interrupt()
            elif not report[0].abandoned:
                self._take_back(*report)
        for worker in self.pool.abandon_overdue():
            worker.job.worker = None  # a retry must share nothing with code that still runs
            self._take_back(worker, KubexmError("timed out"))

    def _take_back(self, worker: _Worker, outcome: _Attempt) -> None:
        job = worker.job
        self.pool.busy.remove(worker)
        self._release(self.limits["host", job.host.name], job.stage.limits.jobs_per_host)
        job.result.skipped = worker.skipped
        job.result.stdout, job.result.stderr = worker.output.stdout, worker.output.stderr
        pause = self._pause(job, outcome) if isinstance(outcome, Exception) else None
        if pause is None:
            self._finish(job, outcome, worker.context.message)
        else:
            heapq.heappush(self.sleeping, (time.monotonic() + pause, next(self.order), job))

    def _pause(self, job: _Job, error: Exception) -> float | None:
        """How long until the job is called again, or None if it has failed for good."""
        if isinstance(error, NotYet):
            self.emit("wait", str(error), job.stage.node.id, job.host.name)
            return error.pause or POLL_SECONDS
        if self.halted or isinstance(error, (Refused, Interrupted, Blocked)):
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
        if job.worker:
            job.worker.start_over()
        return max(policy.pause(count), error.pause if isinstance(error, KubexmError) else 0)

    def _finish(self, job: _Job, outcome: _Attempt, note: str) -> None:
        while job.held:
            self._release(*job.held.pop())
        result = job.result
        result.status, result.end_time, job.worker = Status.SUCCESS, time.time(), None
        if isinstance(outcome, ExecutionFragment):
            outcome = self._splice(job, outcome)
        if isinstance(outcome, Blocked):
            result.status, note, job.cause = Status.SKIPPED, str(outcome), str(outcome)
        elif isinstance(outcome, BaseException):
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

RunContext = StepContext[object]  # for code that has no use for the config
# A value, or a function that makes it for each host at run time.
Lazy = Union[T, Callable[[StepContext[Any]], T]]
# A script that succeeds, or a function that returns true.
Condition = Union[str, Callable[[StepContext[Any]], object]]
Action = Callable[[StepContext[Any]], object]
UPLOADS = ResourceConstraints(shared={"uploads": 8})
WATCH_SECONDS = 3
_WOULD_CHANGE = "would change"  # host cache key: the paths that a check found different


def value_of(lazy: Lazy[T], c: RunContext) -> T:
    return lazy(c) if callable(lazy) else lazy


def holds(condition: Condition | None, c: RunContext) -> bool:
    """A function may also return a script, which is then run."""
    outcome = condition(c) if callable(condition) else condition
    return c.runner.succeeds(outcome) if outcome and isinstance(outcome, str) else bool(outcome)


def would_change(c: RunContext) -> set[str]:
    return c.cache("host").remember(_WOULD_CHANGE, set)


def _has_methods_of(kind: type[Step], step: Step) -> bool:
    """A shortcut in `ensure` stands for its own kind's methods, not for any that replace them."""
    methods = ("precheck", "run", "rollback")
    return all(getattr(type(step), name) is getattr(kind, name) for name in methods)


class Call(Step):
    """Python code, skipped when `unless` holds. With `gives`, its return value is kept."""

    abandonable = True

    def __init__(
        self,
        name: str,
        action: Action,
        unless: Condition | None = None,
        changes: bool = True,
        **options: Unpack[StepOptions],
    ) -> None:
        super().__init__(name, **options)
        self.action, self.unless, self.changes = action, unless, changes

    def precheck(self, c: RunContext) -> bool:
        return holds(self.unless, c)

    def run(self, c: RunContext) -> ExecutionFragment | None:
        outcome = self.action(c)
        if self.gives:
            c.put(self.gives, outcome)
        return outcome if isinstance(outcome, ExecutionFragment) else None


class Command(Step):
    """A script, skipped when `unless` holds. `guard` is called just before it, and may raise.

    `undo` runs if it fails. It `gives` its output, which is empty if it was skipped. With `detach`
    it outlives the connection, under its own lock on the host, and `watch` is called while it runs,
    to raise an error once there is no hope.
    """

    def __init__(
        self,
        name: str,
        script: Lazy[str],
        unless: Condition | None = None,
        undo: Lazy[str] = "",
        detach: bool = False,
        watch: Action | None = None,
        guard: Action | None = None,
        **options: Unpack[StepOptions],
    ) -> None:
        super().__init__(name, **options)
        self.script, self.unless, self.undo = script, unless, undo
        self.detach, self.watch, self.guard = detach, watch, guard

    def ensure(self, c: RunContext) -> bool | ExecutionFragment | None:
        """A plain script and its plain condition share a round trip."""
        extras = self.detach or self.undo or self.guard or self.gives
        plain = not extras and _has_methods_of(Command, self)
        if plain and self.unless and isinstance(self.unless, str) and isinstance(self.script, str):
            return not c.runner.run_unless(self.unless, self.script)
        return super().ensure(c)

    def precheck(self, c: RunContext) -> bool:
        done = "attempt" not in c.memory and holds(self.unless, c)
        if done and self.gives:
            c.put(self.gives, "")
        return done

    def run(self, c: RunContext) -> None:
        if self.guard and "script" not in c.memory:
            self.guard(c)
        if self.detach:
            self._start_and_poll(c)
            output = c.runner.job_log(self.step_id) if self.gives else ""
        else:
            output = c.runner.run(value_of(self.script, c))
        if self.gives:
            c.put(self.gives, output)

    def _start_and_poll(self, c: RunContext) -> None:
        now = time.monotonic()
        if self.watch and now >= c.memory.get("next watch", now):
            c.memory["next watch"] = now + WATCH_SECONDS
            self.watch(c)
        if "script" not in c.memory:
            script = value_of(self.script, c)
            c.runner.start_job(
                self.step_id, script, c.memory.setdefault("attempt", secrets.token_hex(8))
            )
            c.memory.update(script=script, began=now)
        reply = c.runner.job_result(self.step_id)
        if reply is None:
            # Noticing its end late then adds about a fortieth to the command's time.
            pause = min(max((now - c.memory["began"]) / 40, 0.05), WATCH_SECONDS)
            raise NotYet("still running", pause=pause)
        if reply.status:
            self._keep_log(c, reply)
            raise CommandError(c.memory["script"], reply)

    def _keep_log(self, c: RunContext, reply: Reply) -> None:
        """An error shows only the last lines, and the cause may be in the first."""
        if len(reply.stdout.splitlines()) > LINES_SHOWN:
            path = c.host_dir / f"{self.step_id}.log"
            with contextlib.suppress(OSError):
                save_text(path, redact(c.runner.job_log(self.step_id)))
                c.notice(f"the whole output of the failed step is in {path}")

    def rollback(self, c: RunContext) -> None:
        if "attempt" in c.memory:
            c.runner.stop_job(self.step_id)
        c.memory.clear()
        if self.undo:
            c.runner.run(value_of(self.undo, c))


class File(Step):
    """A text file with exactly this content and mode. A private one never shows in a diff."""

    def __init__(
        self,
        path: str,
        content: Lazy[str],
        mode: int = 0o644,
        name: str = "",
        **options: Unpack[StepOptions],
    ) -> None:
        file = posixpath.basename(path)
        if not name:
            options.setdefault("id", slug(f"write-{file}"))
        super().__init__(name or f"write {file}", **options)
        self.path, self.content, self.mode = path, content, mode

    def ensure(self, c: RunContext) -> bool | ExecutionFragment | None:
        """Writing compares first, in the same round trip."""
        if _has_methods_of(File, self):
            return not c.runner.write(self.path, value_of(self.content, c), self.mode)
        return super().ensure(c)

    def precheck(self, c: RunContext) -> bool:
        return c.runner.holds(self.path, value_of(self.content, c), self.mode)

    def run(self, c: RunContext) -> None:
        c.runner.write(self.path, value_of(self.content, c), self.mode)

    def describe(self, c: RunContext) -> str:
        would_change(c).add(self.path)
        old = c.runner.read(self.path)
        if old is None or not self.mode & 0o044:
            return f"{self.path} " + ("is new" if old is None else "differs (private, not shown)")
        before, after = old.splitlines(), value_of(self.content, c).splitlines()
        diff = difflib.unified_diff(before, after, self.path, self.path, n=1, lineterm="")
        return "\n".join(diff) or f"{self.path} gets mode {self.mode:o}"


_UPLOAD_STAMP = Script('"$STATE"/stamps/@digest@-"$(stat -c %s-%i-%.9Y @path@)"')
_STAMP_UPLOAD = Script('mkdir -p "$STATE/stamps"; : >@stamp@')
_NAME_IF_OUTDATED = Script("""\
{ [ "$(stat -c %a @path@)" = @mode@ ] &&
  { [ -e @stamp@ ] || [ "$(sha256sum <@path@)" = @digest@'  -' ]; }
} 2>/dev/null || echo @number@""")


class Upload(Step):
    """Files from this machine, by their paths on the host. With `mode` None, each keeps its own.

    The host notes each one's digest beside its size and time, so that it need not hash it again.
    """

    def __init__(
        self,
        name: str,
        files: Lazy[Mapping[str, Source]],
        mode: int | None = 0o644,
        **options: Unpack[StepOptions],
    ) -> None:
        options.setdefault("limits", UPLOADS)
        options.setdefault("cost", 2)
        options.setdefault("timeout", 3600)
        super().__init__(name, **options)
        self.files, self.mode = files, mode

    def outdated(self, c: RunContext) -> dict[str, Source]:
        return outdated_files(c, value_of(self.files, c), self.mode)

    def precheck(self, c: RunContext) -> bool:
        c.memory["outdated"] = self.outdated(c)
        return not c.memory["outdated"]

    def run(self, c: RunContext) -> None:
        for path, source in c.memory["outdated"].items():
            stamp = sh(_UPLOAD_STAMP, digest=source.sha256, path=path)
            c.runner.upload(
                source, path, _mode_of(source, self.mode), sh(_STAMP_UPLOAD, stamp=stamp)
            )

    def describe(self, c: RunContext) -> str:
        would_change(c).update(c.memory["outdated"])
        return ", ".join(c.memory["outdated"])


def _mode_of(source: Source, mode: int | None) -> int:
    return source.path.stat().st_mode & 0o777 if mode is None else mode


def outdated_files(
    c: RunContext, files: Mapping[str, Source], mode: int | None
) -> dict[str, Source]:
    """Those that the host lacks, or has with other bytes or another mode."""
    hashed, tests = {}, []
    for number, (path, source) in enumerate(files.items()):
        if not source.sha256:  # once for all the step's hosts
            source = c.cache("step").remember(source, source.hashed)
        hashed[path], digest = source, source.sha256
        stamp = sh(_UPLOAD_STAMP, digest=digest, path=path)
        tests.append(
            sh(
                _NAME_IF_OUTDATED,
                path=path,
                mode=f"{_mode_of(source, mode):o}",
                stamp=stamp,
                digest=digest,
                number=number,
            )
        )
    stale = c.runner.run(sh_lines(*tests), f"compare {' '.join(files)}").split() if files else []
    return {path: hashed[path] for number, path in enumerate(files) if str(number) in stale}


_DEBS_INSTALLED = Script("""\
for package in @names@; do
  dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null | grep -qx installed || exit 1
done""")
_RPMS_INSTALLED = Script("""\
for package in @names@; do rpm -q --whatprovides "$package" >/dev/null || exit 1; done""")
# Updates that run after a boot hold locks, which dpkg and `apt-get update` never wait for.
# Nothing is removed but timesyncd, which Debian allows beside no other time daemon.
WITH_APT_FUNCTIONS = Script("""\
export DEBIAN_FRONTEND=noninteractive
patiently() {
  for _ in $(seq 150); do
    ! said=$("$@" 2>&1) || return 0
    case $said in *'Could not get lock'* | *'locked by another'*) sleep 2 ;; *) break ;; esac
  done
  echo "$said" >&2; return 1
}
install() {
  set -- --no-install-recommends install "$@"
  [ "$(apt-get -s "$@" | grep ^Remv | cut -d' ' -f2)" = systemd-timesyncd ] ||
    set -- --no-remove "$@"
  patiently apt-get -qy "$@"
}
patiently dpkg --configure -a
@script@""")
_INSTALL_PACKAGES = {
    "apt-get": sh(
        WITH_APT_FUNCTIONS,
        script=Script("install @names@ || { patiently apt-get -q update; install @names@; }"),
    ),
    "dnf": Script("dnf -y install @names@"),
    "yum": Script("yum -y --setopt=skip_missing_names_on_install=0 install @names@"),
    "zypper": Script("zypper -n install --no-recommends @names@"),
}


class Packages(Step):
    """Packages from the host's own manager and sources."""

    def __init__(
        self,
        names: Lazy[Sequence[str]],
        name: str = "install packages",
        **options: Unpack[StepOptions],
    ) -> None:
        hint = "Give the host a package source, or put the packages in the bundle."
        options.setdefault("hint", hint)
        super().__init__(name, **options)
        self.names = names

    def _manager(self, c: RunContext) -> str:
        if c.facts.package_manager not in _INSTALL_PACKAGES:
            names = shell_words(value_of(self.names, c))
            raise KubexmError(f"it has no apt, dnf, yum or zypper; install by hand: {names}")
        return c.facts.package_manager

    def precheck(self, c: RunContext) -> bool:
        names = value_of(self.names, c)
        if not names:
            return True
        installed = _DEBS_INSTALLED if self._manager(c) == "apt-get" else _RPMS_INSTALLED
        return c.runner.succeeds(sh(installed, names=names))

    def run(self, c: RunContext) -> None:
        c.runner.run(sh(_INSTALL_PACKAGES[self._manager(c)], names=value_of(self.names, c)))

    def describe(self, c: RunContext) -> str:
        return " ".join(value_of(self.names, c))


JOURNAL = Script("journalctl -u @unit@ -n @lines@ --no-pager -o cat")
# Programs are told by size and time: hashing them would take longer than all the rest.
_SERVICE_DIGEST = Script("""\
digest=$(find @files@ -type f -size -1024k -exec sha256sum {} + \\
  -o -type f -printf '%p %s %T@\\n' 2>/dev/null | sort | sha256sum)""")
_SERVICE_STATE = Script("""\
systemctl show -p ActiveState -p UnitFileState @unit@
@set_digest@
[ "$(cat "$STATE"/stamps/@stamp@ 2>/dev/null)" != "${digest:?}" ] || echo current""")
_START_SERVICE = Script("""\
note @entry@
@set_digest@
systemctl -q enable @unit@  # reloads systemd too
systemctl @verb@ @unit@
mkdir -p "$STATE/stamps"; echo "${digest:?}" >"$STATE"/stamps/@stamp@""")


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
        guard: Action | None = None,
        **options: Unpack[StepOptions],
    ) -> None:
        action = "enable" if verb == "enable" else "start"
        options.setdefault("id", slug(f"{action}-{unit}"))
        options.setdefault("diagnose", sh(JOURNAL, unit=unit, lines=12))
        options.setdefault("timeout", 180)
        super().__init__(f"{action} {unit}", **options)
        self._name, self.unit, self.restart_on = unit, sh_command(unit), restart_on
        self.wait, self.verb, self.guard = wait, verb, guard

    def _script(self, template: Script) -> Script:
        verb = {"enable": "try-restart", "reload": "reload-or-restart"}.get(self.verb, self.verb)
        return sh(
            template,
            unit=self.unit,
            entry=f"unit {self.unit}",
            verb=[verb] if self.wait else ["--no-block", verb],
            stamp=slug(self._name),
            set_digest=sh(_SERVICE_DIGEST, files=list(self.restart_on or [os.devnull])),
        )

    def precheck(self, c: RunContext) -> bool:
        state = c.runner.run(self._script(_SERVICE_STATE)).split()
        c.memory["running"] = "ActiveState=active" in state
        return (
            "UnitFileState=enabled" in state
            and "current" in state
            and (c.memory["running"] or self.verb == "enable")
            and would_change(c).isdisjoint(self.restart_on)
        )

    def run(self, c: RunContext) -> None:
        if self.guard and c.memory["running"]:
            self.guard(c)
        c.memory["touched"] = True
        c.runner.run(self._script(_START_SERVICE))

    def rollback(self, c: RunContext) -> None:
        if c.memory.pop("touched", False) and not c.memory["running"]:
            c.runner.attempt(sh_command("systemctl", "stop", self.unit))


class Fetch(Step):
    """A script's output, parsed into the handle that it `gives`. The output is never logged."""

    changes = False

    def __init__(
        self,
        name: str,
        script: Lazy[str],
        gives: Handle[T],
        parse: Callable[[str], object] = str,
        **options: Unpack[_TimedOptions],
    ) -> None:
        super().__init__(name, gives=gives, **options)
        self.script, self.parse, self.handle = script, parse, gives

    def run(self, c: RunContext) -> None:
        output = c.runner.run(value_of(self.script, c), self.name)
        c.cache(self.handle.scope).put(self.handle, self.parse(output))


class WaitFor(Step):
    """Polls a condition until the timeout. A function may raise NotYet to say what is missing."""

    changes = False

    def __init__(
        self,
        name: str,
        condition: Condition,
        timeout: float = 180,
        **options: Unpack[_GivingOptions],
    ) -> None:
        options.setdefault("cost", 2)
        super().__init__(name, timeout=timeout, **options)
        self.condition = condition

    def precheck(self, c: RunContext) -> bool:
        try:
            self.run(c)
        except NotYet:
            return False
        return True

    def run(self, c: RunContext) -> None:
        outcome = self.condition(c) if callable(self.condition) else self.condition
        if outcome and isinstance(outcome, str):
            reply = c.runner.attempt(outcome)
            if reply.status:
                raise NotYet(last_lines(reply.stderr or reply.stdout, 3) or "not so yet")
        elif not outcome:
            raise NotYet("not so yet")


# ==================================================================================================
# Settings: documents to dataclasses, with every mistake named by line and path
# ==================================================================================================

MAX_RANGE = 100_000  # names that the ranges in one file may stand for
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# The release 79db149 passed over these keys. So that its files keep opening, a mistake below them
# stops only the commands that would apply it.
_LATER_KEYS = re.compile(
    r"spec\.(containerd|dns|pools|security|kubernetes\.(files|(apiserver\.)?audit))\b", re.I
)


class Mistake(Exception):
    """What is wrong with one value, and what to write instead."""


@dataclass
class Reading:
    """What has been found while reading one file."""

    path: Path
    errors: list[tuple[int, str]] = field(default_factory=list)
    deferred: list[tuple[int, str]] = field(default_factory=list)  # errors below _LATER_KEYS
    warnings: list[tuple[int, str]] = field(default_factory=list)
    unreadable: list[Path] = field(default_factory=list)  # files whose text is a setting
    secrets: list[tuple[Secret, bool]] = field(default_factory=list)  # true: it prompts
    key_files: list[tuple[Entry, Path]] = field(default_factory=list)
    expanded: int = 0

    def raise_errors(self, also_deferred: bool = False) -> None:
        if self.errors or (also_deferred and self.deferred):
            lines = [text for _, text in sorted({*self.errors, *self.deferred})]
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
        found = self.reading.deferred if _LATER_KEYS.match(self.path) else self.reading.errors
        found.append(self._located(text))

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


def seconds_in(text: str) -> float:
    units = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "": 1}
    number = r"[0-9]{1,9}(?:\.[0-9]+)?"
    if re.fullmatch(f"{number}|({number}(ms|s|m|h|d))+", text):
        parts = re.findall(f"({number})(ms|s|m|h|d|)", text)
        return sum(float(count) * units[unit] for count, unit in parts)
    raise Mistake("expected a number of seconds, or a duration such as 30s or 8760h")


def as_seconds(entry: Entry) -> float:
    return seconds_in(as_text(entry))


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


def as_file_text(entry: Entry) -> str:
    """The text of a file on this machine. Not every command needs it, so it may be missing."""
    path = as_path(entry)
    if not os.access(path, os.R_OK):
        entry.warn(f"cannot read {path}")
        entry.reading.unreadable.append(path)
        return ""
    try:
        text = _normal_lines(decode_text(read_limited(path)))
    except DocumentError as error:
        raise Mistake(f"{path}: {error}") from None
    except InputError as error:
        raise Mistake(str(error)) from None
    if not text.strip():
        raise Mistake(f"{path} is empty")
    return text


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


def as_content(entry: Entry) -> str:
    """A file's text, or a mapping, which becomes JSON."""
    if entry.value.text is not None:
        return as_lines(entry)
    return json.dumps(as_configuration(entry), indent=2, sort_keys=True) + "\n"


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
            if key.endswith("signers"):  # as an unset variable leaves it, and nothing is checked
                entry.error("is empty; name the file, or take the key out")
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
# Versions: what a bundle is built from, what goes with what, and when each ends
# ==================================================================================================

OLDEST_KUBERNETES = (1, 29)
NEWEST_RUN = {"kubernetes": (1, 34), "containerd": (2, 1)}  # as in docs/tested.md
# What a bundle is built from, unless `artifacts.versions` says otherwise.
DEFAULT_VERSIONS = {
    "kubernetes": "v1.36.4",
    "containerd": "2.3.4",
    "runc": "1.4.3",
    "cni": "1.9.1",
    "etcd": "3.5.33",
    "helm": "3.21.1",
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
    37: {"pause": "3.10.2", "coredns": "v1.14.6", "etcd-image": "3.7.0-0"},
}
# Defaults for Kubernetes up to each minor. So a cluster keeps what it was made with, and its
# containerd moves one supported step with each upgrade.
OLDER_DEFAULTS = {
    35: {"containerd": "2.2.7"},
    34: {"containerd": "2.1.5", "helm": "3.19.0"},
    30: {"calico": "3.31.7"},
}
# As upstream planned them.
END_OF_LIFE: dict[str, dict[tuple[int, ...], str]] = {
    "kubernetes": {
        (1, 29): "2025-02-28",
        (1, 30): "2025-06-28",
        (1, 31): "2025-10-28",
        (1, 32): "2026-02-28",
        (1, 33): "2026-06-28",
        (1, 34): "2026-10-27",
        (1, 35): "2027-02-28",
        (1, 36): "2027-06-28",
        (1, 37): "2027-10-28",
    },
    "containerd": {
        (1, 7): "2026-09-30",
        (2, 1): "2026-07-03",
        (2, 2): "2026-11-06",
        (2, 3): "2028-04-30",
        (2, 4): "2027-04-30",
    },
}
# Each with the minor of Kubernetes that no longer has it.
REMOVED_KUBELET_FLAGS = {
    "keep-terminated-pod-volumes": 31,
    "cloud-config": 34,
    "register-schedulable": 34,
    "pod-infra-container-image": 35,
    "containerd": 37,
}
CALICO_NEEDS = {(3, 32): 31, (3, 33): 32}  # from that Calico on, at least this minor
# Besides the next minor, containerd supports a step from one long-term release to the next.
CONTAINERD_LEAPS = {((1, 7), (2, 0)), ((1, 7), (2, 3))}


def default_versions(kubernetes: str) -> dict[str, str]:
    minor = version_tuple(kubernetes)[1]
    versions = {**DEFAULT_VERSIONS, **KUBEADM_IMAGE_TAGS[min(minor, max(KUBEADM_IMAGE_TAGS))]}
    versions["crictl"] = f"1.{min(minor, max(KUBEADM_IMAGE_TAGS))}.0"
    for last, older in OLDER_DEFAULTS.items():
        versions.update(older if minor <= last else {})
    return versions


def version_notes(versions: Mapping[str, str], today: date) -> list[str]:
    """About those that have ended, or that are newer than any which kubexm was run with."""
    notes = []
    for name, ends in END_OF_LIFE.items():
        line = version_tuple(versions.get(name, ""))[:2]
        title = f"{name.replace('kube', 'Kube')} {'.'.join(map(str, line))}"
        if line in ends and date.fromisoformat(ends[line]) < today:
            notes.append(f"{title} reached its end of life on {ends[line]}, and gets no more fixes")
        if line > NEWEST_RUN[name]:
            newest = ".".join(map(str, NEWEST_RUN[name]))
            notes.append(f"{title} is newer than any that this kubexm was run with, up to {newest}")
    return notes


def removed_flag_problems(flags: Iterable[str], kubernetes: str) -> list[str]:
    minor = version_tuple(kubernetes)[1]
    return [
        f"the kubelet has no --{flag} from v1.{REMOVED_KUBELET_FLAGS[flag]} on, and would not start"
        for flag in flags
        if minor >= REMOVED_KUBELET_FLAGS.get(flag, math.inf)
    ]


def calico_problem(calico: str, kubernetes: str) -> str:
    line = version_tuple(calico)[:2]
    least = max((minor for first, minor in CALICO_NEEDS.items() if line >= first), default=0)
    is_too_new = version_tuple(kubernetes)[1] < least
    return f"Calico {calico} needs Kubernetes v1.{least} or later" if is_too_new else ""


def containerd_problem(running: str, new: str, kubernetes: str) -> str:
    """What its makers do not support, though it may work. An unknown version is empty."""
    old, line = version_tuple(running)[:2], version_tuple(new)[:2]
    if line and line < (2, 2) and version_tuple(kubernetes) >= (1, 36):
        return f"containerd {new} does not support Kubernetes {kubernetes}, which needs 2.2"
    if old and line > (old[0], old[1] + 1) and (old, line) not in CONTAINERD_LEAPS:
        return f"containerd supports no upgrade from {old[0]}.{old[1]} straight to {new}"
    return ""


# ==================================================================================================
# Security settings: telling whether an audit policy and a site's CA are what they claim to be
# ==================================================================================================

_AUDIT_LEVELS = ("None", "Metadata", "Request", "RequestResponse")
_AUDIT_STAGES = ("RequestReceived", "ResponseStarted", "ResponseComplete", "Panic")
_AUDIT_FILTERS = ("users", "userGroups", "verbs", "namespaces", "nonResourceURLs")
_AUDIT_RULE = {
    **dict.fromkeys((*_AUDIT_FILTERS, "resources", "omitStages"), list),
    "level": str,
    "omitManagedFields": bool,
}
_AUDIT_RESOURCE = {"group": str, "resources": list, "resourceNames": list}
_AUDIT_POLICY = {
    "apiVersion": str,
    "kind": str,
    "metadata": dict,
    "rules": list,
    "omitStages": list,
    "omitManagedFields": bool,
}
_KIND_NAMES = {list: "a list", dict: "a mapping", str: "text", bool: "true or false"}
_PEM_BLOCK = re.compile(r"-----BEGIN ([A-Z ]+)-----(.*?)-----END \1-----", re.DOTALL)
# The identifiers of RSA and of elliptic-curve keys, in DER. kubeadm can sign with no others.
_KEY_TYPES = (bytes.fromhex("06092a864886f70d010101"), bytes.fromhex("06072a8648ce3d0201"))


def _members(item: object, known: Mapping[str, type], place: str, mappings: str = "") -> JsonObject:
    """The API server passes over a misspelt key, and the rule then matches more than was meant.

    Every list holds words, but the one under the key `mappings`.
    """
    if not isinstance(item, dict):
        raise Mistake(f"{place} must be a mapping")
    members = {key: value for key, value in item.items() if value is not None}
    for key, value in members.items():
        if key not in known:
            raise Mistake(f"{place} has the unknown key {key[:40]}{suggest(key, known)}")
        if not isinstance(value, known[key]):
            raise Mistake(f"{key} of {place} must be {_KIND_NAMES[known[key]]}")
        words = value if isinstance(value, list) and key != mappings else []
        if not all(isinstance(each, str) for each in words):
            raise Mistake(f"{key} of {place} must be a list of words")
    if any(stage not in _AUDIT_STAGES for stage in members.get("omitStages", ())):
        raise Mistake(f"omitStages of {place} may hold only {', '.join(_AUDIT_STAGES)}")
    return members


def audit_rules(text: str) -> list[JsonObject]:
    """Those of a policy that the API server would accept."""
    try:
        [policy] = [each for each in parse_yaml(text) if each is not None]
        is_policy = (policy["apiVersion"], policy["kind"]) == ("audit.k8s.io/v1", "Policy")
    except DocumentError as error:
        raise Mistake(f"the policy cannot be read: {error}") from None
    except (ValueError, TypeError, KeyError):
        is_policy = False
    if not is_policy or not _members(policy, _AUDIT_POLICY, "the policy", "rules").get("rules"):
        raise Mistake(
            "this is no audit policy; write one document with apiVersion: audit.k8s.io/v1, "
            "kind: Policy and at least one of rules"
        )
    return [_audit_rule(item, f"rule {n}") for n, item in enumerate(policy["rules"], 1)]


def _audit_rule(item: object, place: str) -> JsonObject:
    rule = _members(item, _AUDIT_RULE, place, "resources")
    if rule.get("level") not in _AUDIT_LEVELS:
        raise Mistake(f"{place} needs a level: {' or '.join(_AUDIT_LEVELS)}")
    if rule.get("nonResourceURLs") and (rule.get("resources") or rule.get("namespaces")):
        raise Mistake(f"{place} names both URLs and resources; make two rules of it")
    listed = rule.get("resources", ())
    rule["resources"] = [_members(each, _AUDIT_RESOURCE, f"{place}'s resources") for each in listed]
    if not all(re.fullmatch(r"/[^*]*\*?|\*", url) for url in rule.get("nonResourceURLs", ())):
        raise Mistake(f"each URL of {place} must begin with /, and may have * only at its end")
    for each in rule["resources"]:
        if not re.fullmatch(r"[a-z0-9.-]*|\*", each.get("group", "")):
            raise Mistake(
                f"{place} names a group with its version or in capitals; write it as apps"
            )
        if each.get("resourceNames") and not each.get("resources"):
            raise Mistake(f"{place} has resourceNames; name their resources too")
    return rule


def rule_that_records_secrets(rules: Sequence[JsonObject]) -> int:
    """The number of the first that can put a Secret's body in the log, or 0."""
    for number, rule in enumerate(rules, 1):
        matches = [
            each
            for each in rule["resources"] or [{}]
            if each.get("group", "") in ("", "*")
            and any(
                name in ("secrets", "secrets/*", "*") for name in each.get("resources") or ["*"]
            )
        ]
        if not matches or rule.get("nonResourceURLs"):
            continue
        if rule["level"].startswith("Request"):
            return number
        takes_all = not all(each.get("resourceNames") for each in matches)
        if takes_all and not any(map(rule.get, _AUDIT_FILTERS)):
            break
    return 0


def pem_blocks(text: str, kind: str) -> list[str]:
    """Those whose label ends with `kind`, in the form in which Kubernetes writes them."""
    blocks = []
    for label, body in _PEM_BLOCK.findall(text):
        if label.endswith(kind):
            lines = textwrap.wrap("".join(body.split()), 64)
            blocks.append(
                "\n".join([f"-----BEGIN {label}-----", *lines, f"-----END {label}-----\n"])
            )
    return blocks


def _describe_authority(certificate: str, place: str) -> Mapping[str, object]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(cadata=certificate)
    except (ssl.SSLError, TypeError):
        raise Mistake(f"{place} is damaged; copy the file again") from None
    if not context.get_ca_certs():
        raise Mistake(f"{place} may not sign others; ask for one with CA:TRUE and keyCertSign")
    return context.get_ca_certs()[0]


def as_ca_chain(entry: Entry) -> list[str]:
    """A CA's certificate, and then each one's issuer."""
    text = as_file_text(entry)
    chain = pem_blocks(text, "CERTIFICATE")
    if text and not chain:
        raise Mistake("the file holds no certificate; name one in PEM form")
    facts = [_describe_authority(each, f"certificate {n}") for n, each in enumerate(chain, 1)]
    for number, (own, following) in enumerate(zip(facts, facts[1:]), 1):
        if own["issuer"] != following["subject"]:
            raise Mistake(
                f"certificate {number} was not issued by the next; put the cluster's CA first, "
                "and after each certificate its issuer"
            )
    return chain


def read_ca_key(path: Path, chain: Sequence[str]) -> Secret:
    """The key of the chain's first certificate, if a new cluster can be made with the two."""
    for number, certificate in enumerate(chain, 1):
        facts = _describe_authority(certificate, f"certificate {number}")
        start, end = str(facts["notBefore"]), str(facts["notAfter"])
        if not ssl.cert_time_to_seconds(start) <= time.time() < ssl.cert_time_to_seconds(end):
            raise Mistake(f"certificate {number} is valid only from {start} to {end}; renew it")
    if not any(each in ssl.PEM_cert_to_DER_cert(chain[0]) for each in _KEY_TYPES):
        raise Mistake("kubeadm signs only with RSA and ECDSA keys; use a CA with one of those")
    text = decode_text(read_limited(path))
    keys = pem_blocks(text, "PRIVATE KEY")
    if len(keys) != 1 or "ENCRYPTED" in text:
        raise Mistake(f"{path} must hold one key in PEM form, without a passphrase")
    with tempfile.TemporaryDirectory() as scratch:  # ssl reads keys only from files
        save_text(Path(scratch, "pair"), chain[0] + keys[0])
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(Path(scratch, "pair"))
        except ssl.SSLError as error:
            is_weak = "TOO_" in str(error.reason)
            cause = "is too weak" if is_weak else "is not the key of the first certificate"
            raise Mistake(f"{path} {cause}; name the CA's own key, of 2048 bits or more") from None
    return Secret(keys[0])


# ==================================================================================================
# Cluster file: the model, its dialects and its rules
# ==================================================================================================

API_VERSION = "kubexm.io/v1alpha1"
CONTROL_PLANE, WORKER, ETCD = "control-plane", "worker", "etcd"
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
    "etcd",
    "mounts",
    "units",
    "kernel",
    "fapolicyd",
    "versions",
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
        raise Mistake("k3s and k8e are not supported; write a plain version such as v1.36.4")
    if not re.fullmatch(r"v?1\.[0-9]{1,3}(\.[0-9]{1,3})?", text):
        raise Mistake(f"{text[:40]!r} is not a version; write one such as v1.36.4, or v1.36")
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
        try:
            expanded = names_in_range(text, MAX_RANGE - entry.reading.expanded)
        except Mistake as mistake:
            each.error(str(mistake))
            continue
        entry.reading.expanded += len(expanded) if expanded != [text] else 0
        names += [(name, each) for name in expanded if name]
    return names


def names_in_range(text: str, most: int = MAX_RANGE) -> list[str]:
    found = re.fullmatch(r"(.*)\[([0-9]{1,9}):([0-9]{1,9})\](.*)", text)
    if not found:
        return [text]
    head, first, last, tail = found.groups()
    numbers = range(int(first), int(last) + 1)
    if not 0 < len(numbers) <= most:
        raise Mistake(f"a range must rise, and all ranges may name at most {MAX_RANGE} hosts")
    return [f"{head}{number:0{len(first)}}{tail}" for number in numbers]


def unpadded(name: str) -> str:
    """As KubeKey reads a range: node01 may stand for node1."""
    return re.sub(r"(?<!\d)0+(?=\d+\D*$)", "", name)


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
class GlobalSpec(HostAccess):
    known_hosts_file: Path | None = setting(as_ssh_file)
    host_key_checking: str = setting(one_of("accept-new", "strict"), "accept-new")
    work_dir: Path | None = setting(as_path)
    bundle: Path | None = setting(as_path)
    ignore_err: bool = setting(as_flag, False)
    verbose: bool = setting(as_flag, False)
    skip_preflight: bool = setting(as_flag, False)
    offline_mode: bool = setting(as_flag, False)
    signers: Path | None = setting(as_path)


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
    roles: list[str] = setting(
        list_of(one_of(CONTROL_PLANE, WORKER, ETCD, master=CONTROL_PLANE)), list
    )
    labels: dict[str, str] = setting(map_of(as_label_key, as_label_value), dict)
    taints: list[Taint] = setting(list_of(Schema(Taint)), list)


@dataclass
class EndpointSpec:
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


def as_file_in_pod(entry: Entry) -> str:
    return matching(r"(/[\w@+-][\w.@+-]*){2,}", "a file's absolute path, of plain names")(entry)


def as_log_path(entry: Entry) -> str:
    if as_text(entry) == "-":  # the pod's own log
        return "-"
    if _SYSTEM_FOLDERS.fullmatch(folder := posixpath.dirname(as_file_in_pod(entry))):
        raise Mistake(f"{folder} belongs to the system; give the log a folder of its own")
    return as_text(entry)


@dataclass
class AuditSpec:
    enabled: bool | None = setting(as_flag)
    policy: str = setting(as_content, "")
    policy_file: str = setting(as_file_text, "")
    log_path: str = setting(as_log_path, "/var/log/kubernetes/audit/audit.log")
    max_age: int = setting(between(0, 10**5), 30)  # days
    max_backups: int = setting(between(0, 10**5), 10)
    max_size: int = setting(between(0, 10**6), 100)  # megabytes


@dataclass
class ControlPlaneFile(Located):
    path: str = setting(as_file_in_pod, "")
    source: str = setting(as_file_text, "")
    content: str = setting(as_content, "")


@dataclass
class KubernetesSpec:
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
    audit: AuditSpec = section(AuditSpec)
    files: list[ControlPlaneFile] = setting(list_of(Schema(ControlPlaneFile)), list)

    @property
    def kube_proxy(self) -> bool:
        return self.enable_kube_proxy and not self.disable_kube_proxy

    @property
    def full_version(self) -> str:
        """Nothing, if the file names only a minor."""
        return self.version if len(version_tuple(self.version)) == 3 else ""

    @property
    def assumed_version(self) -> str:
        """For when there is neither a bundle nor a cluster to ask."""
        default = DEFAULT_VERSIONS["kubernetes"]
        return self.full_version or (default if self.allows(default) else f"{self.version}.0")

    def allows(self, version: str) -> bool:
        wanted = version_tuple(self.version)
        return version_tuple(version)[: len(wanted)] == wanted


@dataclass
class ExternalEtcdSpec:
    endpoints: list[str] = setting(list_of(as_url), list)
    ca_file: Path | None = setting(as_path)
    cert_file: Path | None = setting(as_path)
    key_file: Path | None = setting(as_path)


@dataclass
class EtcdSpec:
    type: str = setting(
        one_of("kubexm", "kubeadm", "external", kubekey="kubexm", exists="external"), "kubexm"
    )
    external: ExternalEtcdSpec = section(ExternalEtcdSpec)
    port: int = setting(as_port, 2379)
    peer_port: int = setting(as_port, 2380)
    data_dir: str = setting(as_data_dir, "/var/lib/etcd")
    extra_args: dict[str, str] = setting(as_arguments, dict)
    backup_dir: str = setting(as_data_dir, "/var/backups/etcd")
    backup_period: int = setting(between(0, 10**6), 1440)  # minutes; 0 is never
    backup_period_hours: int = setting(between(1, 10**4), 0)
    keep_backup_number: int = setting(between(1, 10**4), 5)


@dataclass
class CalicoSpec:
    ipip_mode: str = setting(one_of("Always", "CrossSubnet", "Never"), "")
    vxlan_mode: str = setting(one_of("Always", "CrossSubnet", "Never"), "Never")
    veth_mtu: int = setting(between(0, 65535), 0)
    ip_auto_detection_method: str = setting(as_text, "kubernetes-internal-ip")


@dataclass
class FlannelSpec:
    backend_mode: str = setting(one_of("vxlan", "host-gw", "wireguard"), "vxlan")
    direct_routing: bool = setting(as_flag, False)


@dataclass
class BridgeSpec:
    mode: str = setting(one_of("routed", "vxlan"), "")


@dataclass
class NetworkSpec:
    plugin: str = setting(one_of("bridge", "calico", "flannel", "none"), "bridge")
    kube_pods_cidr: ipaddress.IPv4Network = setting(
        as_network, ipaddress.IPv4Network("10.244.0.0/16")
    )
    kube_service_cidr: ipaddress.IPv4Network = setting(
        as_network, ipaddress.IPv4Network("10.96.0.0/16")
    )
    bridge: BridgeSpec = section(BridgeSpec)
    calico: CalicoSpec = section(CalicoSpec)
    flannel: FlannelSpec = section(FlannelSpec)


@dataclass
class RegistryAuth(Located):
    username: str = setting(as_text, "")
    password: Secret | None = setting(as_secret)
    ca_file: Path | None = setting(as_path)
    plain_http: bool = setting(as_flag, False)
    skip_tls_verify: bool = setting(as_flag, False)


@dataclass
class RegistrySpec:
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
        return [
            CONTROL_PLANE if role == "master" else role
            for role in re.findall(r"[^\s,|]+", self.role)
        ]


def as_hook(entry: Entry) -> Hook:
    if entry.value.text is not None:
        return Hook({"": entry}, bash=as_lines(entry))
    return Schema(Hook)(entry)


@dataclass
class SystemSpec:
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


def as_oci_url(entry: Entry) -> str:
    """Nothing for a text that does not claim to be one."""
    if not as_text(entry).startswith("oci://"):
        return ""
    return matching(r"oci://\w[\w.-]*(:\d+)?(/[\w.-]+)*(:\w[\w.+-]*)?/?", "oci://HOST/PATH")(entry)


@dataclass
class Chart:
    name: str = setting(as_word, "")
    repo: str = setting(lambda entry: as_oci_url(entry) or as_url(entry), "")
    path: str = setting(lambda entry: as_oci_url(entry) or as_location(entry), "")
    version: str = setting(as_word, "")
    values_file: str = setting(as_location, "")
    values: list[str] = setting(list_of(as_text), list)  # as for helm's --set
    wait: bool = setting(as_flag, False)

    @property
    def oci_reference(self) -> str:
        """Its place in a registry, if it is in one."""
        places = (self.path, self.name, f"{self.repo.rstrip('/')}/{self.name}")
        return next((each[6:].rstrip("/") for each in places if each.startswith("oci://")), "")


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


@dataclass
class Artifacts:
    """Where a bundle's parts come from. `mirrors` maps an upstream host to a URL."""

    architectures: list[str] = setting(list_of(one_of("amd64", "arm64")), list)
    versions: dict[str, str] = setting(
        map_of(
            one_of(*list(DEFAULT_VERSIONS)[1:], *KUBEADM_IMAGE_TAGS[29], "crictl"),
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
class AuthoritySpec:
    cert_file: list[str] = setting(as_ca_chain, list)
    key_file: Path | None = setting(as_path)


@dataclass
class SecuritySpec:
    """A switch that is None was neither written, nor turned on by the profile."""

    profile: str = setting(one_of("cis", "none"), "none")
    encrypt_secrets: bool | None = setting(as_flag)
    kubelet_serving_certificates: bool | None = setting(as_flag)
    etcd_user: bool | None = setting(as_flag)
    ca: AuthoritySpec = section(AuthoritySpec)

    @property
    def unit_mode(self) -> int:
        return 0o600 if self.profile == "cis" else 0o644


def as_toml(entry: Entry) -> JsonObject:
    def refuse_empty_values(each: Entry) -> None:
        if isinstance(each.value.data, dict):
            for _, child in each.items():
                refuse_empty_values(child)
        elif isinstance(each.value.data, list):
            for child in each.elements():
                refuse_empty_values(child)
        elif each.value.data is None:
            each.error("needs a value, since TOML has no null")

    refuse_empty_values(entry)
    return as_configuration(entry)


def as_containerd_config(entry: Entry) -> JsonObject:
    ours = {
        "version": "kubexm writes version 2",
        "root": "set registry.containerdDataDir",
        "imports": "files in /etc/containerd/conf.d are imported",
    }
    for key, child in entry.items():
        if key in ours:
            child.error(f"take it out: {ours[key]}")
        elif "." in key:
            child.error("write each part of the name as a key of its own, one below the other")
        for plugin, place in (child.read(Entry.items) or ()) if key == "plugins" else ():
            if not re.fullmatch(r"io\.containerd\.(?!cri\.)[\w-]+\.v\d+\.[\w-]+", plugin):
                place.error("name the plugin as version 2 does, such as io.containerd.grpc.v1.cri")
    return as_toml(entry)


def as_proxy(entry: Entry) -> Secret:
    if entry.value.text is not None and not re.fullmatch(
        r"(\w+://)?(.*@)?\w[\w.:-]*/?", as_text(entry)
    ):
        raise Mistake("expected a URL such as http://proxy.example:3128")
    return as_secret(entry)


RUNC_SHIM = "io.containerd.runc.v2"


@dataclass
class RuntimeSpec(Located):
    type: str = setting(as_word, RUNC_SHIM)
    binary: str = setting(matching(r"(/[\w.@+-]+)+", "a program's absolute path"), "")
    options: JsonObject = setting(as_toml, dict)


@dataclass
class ContainerdSpec:
    config: JsonObject = setting(as_containerd_config, dict)
    runtimes: dict[str, RuntimeSpec] = setting(
        map_of(matching(_LABEL, "a lower-case name"), Schema(RuntimeSpec)), dict
    )
    proxy: Secret | None = setting(as_proxy)
    no_proxy: list[str] = setting(
        list_of(matching(r"[\w.:/*-]+(, ?[\w.:/*-]+)*", "a name, an address or a range")), list
    )


@dataclass
class Pool(Located):
    kubelet_configuration: JsonObject = setting(as_configuration, dict)
    kubelet_args: dict[str, str] = setting(as_arguments, dict)
    containerd: ContainerdSpec = section(ContainerdSpec)
    labels: dict[str, str] = setting(map_of(as_label_key, as_label_value), dict)
    taints: list[Taint] = setting(list_of(Schema(Taint)), list)


def as_name_server(entry: Entry) -> str:
    found = re.fullmatch(r"(?:dns://|tls://)?([\d.]+)(?::([0-9]{1,5}))?", as_text(entry))
    is_address = found and is_ipv4(found[1]) and 0 < int(found[2] or 53) < 2**16
    if not is_address and as_text(entry) != "/etc/resolv.conf":
        raise Mistake(f"{as_text(entry)[:80]!r} is not an IPv4 address, with or without :PORT")
    return as_text(entry)


def as_hosts_lines(entry: Entry) -> list[str]:
    """As in /etc/hosts: one text, or a list of lines."""
    lines = []
    for line in "\n".join(list_of(as_lines)(entry)).splitlines():
        if not (words := line.partition("#")[0].split()):
            continue
        has_address = is_ipv4(words[0]) or re.fullmatch(r"(?i)[0-9a-f]*:[0-9a-f:]+", words[0])
        if not (has_address and re.fullmatch(r"\w[\w. -]*", " ".join(words[1:]), re.ASCII)):
            raise Mistake(f"{line[:80]!r} is not an address followed by names")
        lines.append(" ".join(words))
    return lines


def as_corefile_lines(entry: Entry) -> str:
    text = "\n".join(each.strip("\n") for each in list_of(as_lines)(entry))
    if text.count("{") != text.count("}"):
        raise Mistake("its braces do not pair up")
    return text


@dataclass
class ExternalZone(Located):
    zones: list[str] = setting(list_of(matching(r"\w[\w./-]*(:53)?", "a zone's name")), list)
    nameservers: list[str] = setting(list_of(as_name_server), list)
    cache: int = setting(between(0, 86400), 30)  # seconds
    rewrite: list[str] = setting(list_of(as_corefile_lines), list)


@dataclass
class CoreDnsSpec:
    upstream_dns_servers: list[str] = setting(list_of(as_name_server), list)
    external_zones: list[ExternalZone] = setting(list_of(Schema(ExternalZone)), list)
    rewrite_block: str = setting(as_corefile_lines, "")
    additional_configs: str = setting(as_corefile_lines, "")


@dataclass
class DnsSpec:
    dns_etc_hosts: list[str] = setting(as_hosts_lines, list)
    node_etc_hosts: list[str] = setting(as_hosts_lines, list)
    coredns: CoreDnsSpec = section(CoreDnsSpec)


@dataclass
class Cluster(Located):
    """A cluster file. `hosts` are its machines, in its order, with their logins and roles."""

    global_: GlobalSpec = section(GlobalSpec)
    host_specs: list[HostSpec] = setting(list_of(Schema(HostSpec)), list)
    role_groups: dict[str, list[tuple[str, Entry]]] = setting(map_of(as_word, as_names), dict)
    control_plane_endpoint: EndpointSpec = section(EndpointSpec)
    kubernetes: KubernetesSpec = section(KubernetesSpec)
    etcd: EtcdSpec = section(EtcdSpec)
    network: NetworkSpec = section(NetworkSpec)
    registry: RegistrySpec = section(RegistrySpec)
    system: SystemSpec = section(SystemSpec)
    security: SecuritySpec = section(SecuritySpec)
    containerd: ContainerdSpec = section(ContainerdSpec)
    pools: dict[str, Pool] = setting(map_of(as_word, Schema(Pool)), dict)
    dns: DnsSpec = section(DnsSpec)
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

    def names_matching(self, limit: str) -> frozenset[str]:
        """Hosts, ranges, roles and groups, separated by commas."""
        known = {host.name: [host.name] for host in self.hosts}
        for role in {role for host in self.hosts for role in host.roles}:
            known[role] = [*known.get(role, ()), *(host.name for host in self.having(role))]
        known.setdefault("master", known[CONTROL_PLANE])
        names = set()
        for word in map(str.strip, limit.split(",")):
            try:
                listed = names_in_range(word)
            except Mistake as mistake:
                raise InputError(f"--limit {word}: {mistake}") from None
            for name in listed:
                found = known.get(name) or (name != word and known.get(unpadded(name)))
                if not found:
                    what = f"{self.path} has no host, role or group {name[:80]!r}"
                    raise InputError(f"--limit: {what}{suggest(name, known)}")
                names.update(found)
        return frozenset(names)

    def pools_of(self, host: Host) -> list[Pool]:
        """In the file's order, in which the later wins."""
        named = {*host.roles, *(["master"] if CONTROL_PLANE in host.roles else [])}
        return [pool for group, pool in self.pools.items() if group in named]

    def labellers_of(self, host: Host) -> list[Pool | HostSpec]:
        """Those that give it labels and taints. The later wins."""
        return [*self.pools_of(host), self.specs[host.name]]

    @property
    def all_containerd(self) -> list[ContainerdSpec]:
        return [self.containerd, *(pool.containerd for pool in self.pools.values())]

    def ca_key(self) -> Secret:
        """Of the site's CA. Only a new cluster needs it."""
        path, chain = self.security.ca.key_file, self.security.ca.cert_file
        try:
            if not path:
                raise Mistake("a new cluster needs the CA's keyFile too")
            return read_ca_key(path, chain)
        except (Mistake, InputError) as error:
            line = self.at("security.ca").value.line
            raise InputError(f"{self.path}: line {line}: spec.security.ca: {error}") from None

    def version_of(self, component: str, kubernetes: str) -> str:
        return {**default_versions(kubernetes), **self.artifacts.versions}[component]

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
        apiServer.audit=audit audit.policyFileContent=audit.policy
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
_NOT_IMPLEMENTED = """dns.nodelocaldns storage gateway helmRepo extra kubesphere certs.caDuration
    global.hostWorkDir system.packageManager controlPlaneEndpoint.highAvailability
    kubernetes.imageRepo kubernetes.nodelocaldns kubernetes.kata kubernetes.addons
    kubernetes.nodeFeatureDiscovery kubernetes.nvidiaRuntime kubernetes.containerRuntimeEndpoint
    kubernetes.nodeCidrMaskSizeIPv6 kubernetes.apiServer.bindAddress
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
        _apply_profile,
        _check_audit,
        _check_security,
        _check_files,
        _check_pools,
        _check_runtimes,
        _check_zones,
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


def _host(spec: HostSpec, roles: Iterable[str], shared: GlobalSpec) -> Host:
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
        if roles[name] & {CONTROL_PLANE, WORKER, ETCD}:
            cluster.hosts.append(_host(spec, roles[name], cluster.global_))
        elif dialect != API_VERSION:
            spec.at().warn(f"{name} is no control plane, worker or etcd host, and is ignored")
        elif spec.roles or not spec.has("roles") or not spec.at("roles").value.data:
            spec.at("roles").error(
                f"{name} has no role; give it {CONTROL_PLANE}, {WORKER} or {ETCD}"
            )


def _roles_by_host(cluster: Cluster) -> dict[str, set[str]]:
    roles = {name: set(spec.roles) for name, spec in cluster.specs.items()}
    for group, members in cluster.role_groups.items():
        undefined: dict[Entry, list[str]] = defaultdict(list)
        for name, place in members:
            if name not in roles and "[" in (place.value.text or "") and unpadded(name) in roles:
                name = unpadded(name)
            if name in roles:
                roles[name].add(CONTROL_PLANE if group == "master" else group)
            else:
                undefined[place].append(name)
        for place, names in undefined.items():
            place.error(f"spec.hosts has no {name_some(names)}")
        near = suggest(group, (CONTROL_PLANE, WORKER, ETCD, "master"))
        if members and group not in (CONTROL_PLANE, WORKER, ETCD, "master", *cluster.pools):
            members[0][1].warn(
                f"nothing is installed for the group {group}; hooks and pools can name it{near}"
            )
    return roles


def _put_etcd_on_control_planes(cluster: Cluster, roles: dict[str, set[str]]) -> None:
    for name, each in roles.items():
        if ETCD in each and CONTROL_PLANE not in each:
            cluster.specs[name].at().warn(
                f"the etcd role of {name} is ignored, since etcd.type is {cluster.etcd.type}"
            )
        each.discard(ETCD)
        if CONTROL_PLANE in each and cluster.etcd.type != "external":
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
    if not cluster.having(CONTROL_PLANE) and not any(
        CONTROL_PLANE in spec.roles for spec in cluster.host_specs
    ):
        cluster.at("hostSpecs" if cluster.has("hostSpecs") else "hosts").error(
            f"no host has the role {CONTROL_PLANE}; give it to one, or to three"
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
    rivals = cluster.hosts if endpoint.balancer == "kube-vip" else cluster.having(CONTROL_PLANE)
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
    mask, nodes = cluster.kubernetes.node_cidr_mask_size, len(cluster.having(CONTROL_PLANE, WORKER))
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
    if not kubernetes.version:
        return
    # Only warnings, since `delete` must still read the file. The preflight refuses them.
    for problem in removed_flag_problems(kubernetes.kubelet_args, kubernetes.version):
        cluster.at("kubernetes.kubeletArgs").warn(f"{problem}; take it out")
    calico = cluster.version_of("calico", kubernetes.version)
    if cluster.network.plugin == "calico" and (
        problem := calico_problem(calico, kubernetes.version)
    ):
        cluster.at("artifacts.versions").warn(f"{problem}; name an older one")
    if kubernetes.proxy_mode == "ipvs" and version_tuple(kubernetes.version) >= (1, 35):
        cluster.at("kubernetes.proxyMode").warn("ipvs is deprecated from v1.35; use nftables")
    if version_tuple(kubernetes.version) >= (1, 31):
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
    if cluster.network.bridge.mode and cluster.network.plugin != "bridge":
        cluster.at("network.bridge.mode").warn("ignored, since network.plugin is not bridge")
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
    known = {CONTROL_PLANE, WORKER, ETCD, *cluster.role_groups}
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


ENCRYPTION_FLAG = "encryption-provider-config"
# The kubelet sets these as it starts, or with protectKernelDefaults insists on them.
KUBELET_SYSCTLS = {
    "vm.overcommit_memory": "1",
    "vm.panic_on_oom": "0",
    "kernel.panic": "10",
    "kernel.panic_on_oops": "1",
    "kernel.keys.root_maxkeys": "1000000",
    "kernel.keys.root_maxbytes": "25000000",
}
# The folders of the host that kubeadm shows to the API server and the controller manager.
KUBEADM_MOUNTS = (
    "/etc/kubernetes/pki",
    "/etc/ssl/certs",
    "/etc/pki",
    "/etc/ca-certificates",
    "/usr/share/ca-certificates",
    "/usr/local/share/ca-certificates",
)
# kubexm prepares hosts by these, and so takes them only for the whole cluster.
_NOT_FOR_A_POOL = (
    *("apiVersion", "kind", "cgroupDriver", "port", "failSwapOn", "failCgroupV1"),
    *("serverTLSBootstrap", "protectKernelDefaults"),
)


def is_within(path: str, places: Iterable[str]) -> bool:
    return any(f"{posixpath.normpath(path)}/".startswith(f"{place}/") for place in places)


def _apply_profile(cluster: Cluster) -> None:
    """It turns on the parts that the file does not mention, or set up by other means."""
    security, kubernetes = cluster.security, cluster.kubernetes
    if security.profile != "cis":
        return
    if kubernetes.audit.enabled is None:
        kubernetes.audit.enabled = True
    if security.encrypt_secrets is None and ENCRYPTION_FLAG not in kubernetes.apiserver_args:
        security.encrypt_secrets = True
    if security.kubelet_serving_certificates is None:
        bootstraps = kubernetes.kubelet_configuration.get("serverTLSBootstrap")
        security.kubelet_serving_certificates = bootstraps is not False
    if security.etcd_user is None:
        security.etcd_user = True


def _check_audit(cluster: Cluster) -> None:
    audit = cluster.kubernetes.audit
    key = "kubernetes.audit." + ("policy" if audit.policy else "policyFile")
    if audit.enabled is None and cluster.has("kubernetes.audit"):
        cluster.at("kubernetes.audit").warn("ignored, since it lacks enabled: true")
    if audit.policy and cluster.has("kubernetes.audit.policyFile"):
        cluster.at("kubernetes.audit.policyFile").error("the policy is given here too; keep one")
    if text := audit.enabled and (audit.policy or audit.policy_file):
        rules = cluster.at(key).read(lambda _: audit_rules(text))
        if number := rule_that_records_secrets(rules or ()):
            cluster.at(key).warn(
                f"rule {number} can put Secrets' values in the log; put a rule before it that "
                "gives secrets the level Metadata"
            )


def _check_security(cluster: Cluster) -> None:
    security, kubelet = cluster.security, cluster.kubernetes.kubelet_configuration
    if security.kubelet_serving_certificates and kubelet.get("serverTLSBootstrap") is False:
        cluster.at("security.kubeletServingCertificates").error(
            "needs serverTLSBootstrap, which kubeletConfiguration turns off; keep one"
        )
    if security.ca.key_file and not cluster.has("security.ca.certFile"):
        cluster.at("security.ca.certFile").error("is required beside keyFile")
    if security.profile == "cis" and kubelet.get("protectKernelDefaults") is not False:
        for key, value in cluster.system.sysctl_params.items():
            if KUBELET_SYSCTLS.get(key, value) != value:
                cluster.at("security.profile").error(
                    f"the kubelet would not start with {key} at {value}; take that out of "
                    "system.sysctlParams, or set kubeletConfiguration.protectKernelDefaults false"
                )


def _check_files(cluster: Cluster) -> None:
    kubeconfigs = [f"/etc/kubernetes/{name}.conf" for name in ("controller-manager", "scheduler")]
    taken = [*KUBEADM_MOUNTS, *kubeconfigs]
    for file in cluster.kubernetes.files:
        if file.has("source") == file.has("content"):
            file.at().error("give either source, a file on this machine, or content")
        if not file.has("path"):
            file.at("path").error("is required: where the programs are to find the file")
        elif is_within(file.path, [*KUBEADM_MOUNTS, "/proc", "/sys", "/dev"]):
            file.at("path").error("is in a folder that is mounted already; use /etc/kubernetes")
        elif is_within(file.path, taken) or any(is_within(each, [file.path]) for each in taken):
            file.at("path").error(
                "collides with an earlier file, or with one of kubeadm's; choose another"
            )
        taken += filter(None, [file.path])


def _check_pools(cluster: Cluster) -> None:
    known = {CONTROL_PLANE, WORKER, "master", *cluster.role_groups}
    for group, pool in cluster.pools.items():
        if group not in known:
            pool.at().error(f"roleGroups has no group {group}{suggest(group, known)}")
        if key := name_some(key for key in _NOT_FOR_A_POOL if key in pool.kubelet_configuration):
            pool.at("kubeletConfiguration").error(
                f"{key} cannot differ between nodes; move it to kubernetes.kubeletConfiguration"
            )
        if key := name_some(
            sorted({"root-dir", "config", "config-dir"} & pool.kubelet_args.keys())
        ):
            pool.at("kubeletArgs").error(f"{key} is not supported; take it out")
        if pool.kubelet_configuration and "config-dir" in cluster.kubernetes.kubelet_args:
            pool.at("kubeletConfiguration").error("needs the kubelet's config-dir for itself")
        for taint in pool.taints:
            if not taint.has("key"):
                taint.at("key").error("is required")


def _check_runtimes(cluster: Cluster) -> None:
    for each in cluster.all_containerd:
        for name, runtime in each.runtimes.items():
            if name == "runc":
                runtime.at().error("is kubexm's own; change it under containerd.config")
            elif runtime.type == RUNC_SHIM and not runtime.has("binary"):
                runtime.at("binary").error("is required: the runtime's program on the hosts")
            elif runtime.type != RUNC_SHIM and runtime.binary:
                runtime.at("binary").error(f"only {RUNC_SHIM} takes one; use options")
    has_proxy = any(each.proxy for each in cluster.all_containerd)
    if cluster.containerd.no_proxy and not has_proxy:
        cluster.at("containerd.noProxy").warn("ignored, since there is no containerd.proxy")


def _check_zones(cluster: Cluster) -> None:
    seen = {cluster.kubernetes.dns_domain}
    for zone in cluster.dns.coredns.external_zones:
        if not (zone.zones and zone.nameservers):
            zone.at().error("give both zones and nameservers")
        for written in zone.zones:
            name = written.partition(":")[0].rstrip(".").lower()
            if name in seen:
                zone.at("zones").error(f"{name} is served already; name each zone once")
            seen.add(name)


# ==================================================================================================
# Signatures: made and checked by ssh-keygen, so that kubexm has no cryptography of its own
# ==================================================================================================

SIGNATURE_NAMESPACE = "kubexm-bundle"  # so that nothing else which a key signs can pass for one
MAX_SIGNATURE_SIZE = 65536
_ARMOUR = re.compile(rb"-----BEGIN SSH SIGNATURE-----\n[\w+/=\n]+-----END SSH SIGNATURE-----\n")


def ssh_keygen(action: str, *arguments: str, stdin: bytes = b"") -> Reply:
    reply = run_program(["ssh-keygen", "-Y", action, *arguments], stdin)
    if re.search("^usage:|(unknown|illegal) option|Unsupported operation", reply.stderr, re.M):
        raise InputError("signatures need OpenSSH 8.2 or later, and this machine's is older")
    return reply


def signature_of(data: bytes, key: Path) -> bytes:
    reply = ssh_keygen("sign", "-f", str(key.absolute()), "-n", SIGNATURE_NAMESPACE, stdin=data)
    if reply.status or not reply.stdout:
        raise InputError(f"cannot sign with {key}: {last_lines(reply.stderr, 1)}")
    return reply.stdout.encode()


def signer_of(data: bytes, signature: bytes, signers: Path) -> str:
    """Who among the `signers` has signed exactly this. A Mistake says why nobody has."""
    listed = decode_text(read_limited(signers)).replace("\r\n", "\n")
    if not re.search(r"^[^#\s]\S*\s.*\b(ssh|ecdsa|sk)-\S+ AAAA", listed, re.MULTILINE):
        raise InputError(
            f"{signers} lists no signer; give each a line with a name, and then its public key"
        )
    if signature and not _ARMOUR.fullmatch(signature):  # ssh-keygen passes over what follows it
        raise Mistake("was changed after it was signed")
    with tempfile.TemporaryDirectory() as scratch:
        save_text(Path(scratch, "signers"), listed)
        Path(scratch, "signature").write_bytes(signature)
        files = ["-f", f"{scratch}/signers", "-s", f"{scratch}/signature"]
        names = ssh_keygen("find-principals", *files).stdout.splitlines()
        for name in names:
            options = ["-I", name, "-n", SIGNATURE_NAMESPACE]
            if not ssh_keygen("verify", *files, *options, stdin=data).status:
                return name
    if names:
        raise Mistake("was changed after it was signed")
    raise Mistake(f"has no signature by anybody in {signers}")


# ==================================================================================================
# Bundle: programs and images, read in place from a folder or a tar
# ==================================================================================================

BUNDLE_FORMAT, PARTIAL_FORMAT = 1, 2
BUNDLE_INDEX, WHOLE_INDEX = "bundle.json", "whole.json"  # the second is in a partial bundle
SIGNED = (BUNDLE_INDEX, WHOLE_INDEX)  # each by the member of its name and .sig
ARCHITECTURES = {"amd64": 62, "arm64": 183}  # with their machine numbers in an ELF header
CONTAINERD_BINARIES = ("containerd", "containerd-shim-runc-v2", "ctr", "runc")
BRIDGE_PLUGINS = ("bridge", "host-local", "loopback", "portmap")
CONTROL_PLANE_IMAGES = ("kube-apiserver", "kube-controller-manager", "kube-scheduler")
CONTROL_PLANE_PODS = (*CONTROL_PLANE_IMAGES, "etcd")  # with stacked etcd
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


def private_image_name(registry: RegistrySpec, image: str) -> str:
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
        **{
            name: f"registry.k8s.io/{name}:{version}"
            for name in (*CONTROL_PLANE_IMAGES, "kube-proxy")
        },
        "pause": f"registry.k8s.io/pause:{tag('pause')}",
        "coredns": f"registry.k8s.io/coredns/coredns:{tag('coredns')}",
        "etcd": f"registry.k8s.io/etcd:{tag('etcd-image')}",
        "haproxy": f"docker.io/library/haproxy:{tag('haproxy')}",
        "kube-vip": f"ghcr.io/kube-vip/kube-vip:v{tag('kube-vip').lstrip('v')}",
    }


def tar_members(archive: Source, label: str, follows_links: bool = False) -> dict[str, Source]:
    """Where each file lies inside an uncompressed tar. Nothing is ever unpacked."""
    members: dict[str, Source] = {}
    try:
        with open(archive.path, "rb") as file:
            file.seek(archive.offset)
            with tarfile.open(fileobj=file, mode="r:") as tar:
                links = {}
                for member in tar:
                    if follows_links and member.issym():
                        target = posixpath.join(posixpath.dirname(member.name), member.linkname)
                        links[posixpath.normpath(member.name)] = posixpath.normpath(target)
                    else:
                        _note_member(members, member, archive, label)
                members.update({name: members[to] for name, to in links.items() if to in members})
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


TarContent = Union[bytes, Source, Sequence[Source]]


def tar_parts(members: Iterable[tuple[str, TarContent]]) -> Iterator[bytes | Source]:
    """A tar whose bytes depend only on the members' names and contents."""
    for name, content in members:
        parts: Sequence[bytes | Source] = (
            [content] if isinstance(content, (bytes, Source)) else content
        )
        header = tarfile.TarInfo(name)
        header.size = sum(each.size if isinstance(each, Source) else len(each) for each in parts)
        header.mode = 0o755 if re.match(r"\w+/(bin|cni)/|kubexm\.pyz", name) else 0o644
        yield header.tobuf(tarfile.PAX_FORMAT, "utf-8")
        yield from parts
        yield bytes(-header.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def tar_chunks(members: Iterable[tuple[str, TarContent]]) -> Iterator[bytes]:
    for part in tar_parts(members):
        yield from part.chunks() if isinstance(part, Source) else [part]


def write_tar(out: IO[bytes], members: Iterable[tuple[str, TarContent]]) -> None:
    for chunk in tar_chunks(members):
        out.write(chunk)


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


def _blob_path(digest: str) -> str:
    return "blobs/" + digest.replace(":", "/")


def image_architectures(blobs: Mapping[str, Source], digest: str) -> set[str]:
    """By each image's own config. An index may list more images than its archive holds."""
    blob = blobs.get(_blob_path(digest))
    content = json.loads(blob.part(0, min(blob.size, CHUNK)).read()) if blob else {}
    if "architecture" in content:
        return {content["architecture"]}
    parts = [content["config"]] if "config" in content else content.get("manifests", ())
    return {arch for part in parts for arch in image_architectures(blobs, part["digest"])}


class Package:
    """Files under an index with their checksums, which may be signed: a bundle, whole or partial.

    Opening reads only headers. `verify` reads every byte, and gives each file its digest.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._readable():
            self.files = self._list()
            self.signatures = {
                name: found.part(0, min(found.size, MAX_SIGNATURE_SIZE)).read()
                for name in SIGNED
                if (found := self.files.pop(f"{name}.sig", None))
            }
            self.listing = b""  # the index, as it is stored and signed
            self.index = self._read_index()

    @property
    def is_partial(self) -> bool:
        return self.index.get("format") == PARTIAL_FORMAT

    @contextlib.contextmanager
    def _readable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot read the bundle {error.filename}: {error.strerror}") from None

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
        with self.damaged(BUNDLE_INDEX):
            index: dict[str, Any] = json.loads(self.text(BUNDLE_INDEX))
            self.listing = self.files.pop(BUNDLE_INDEX).read()
            if index["format"] > PARTIAL_FORMAT:
                raise InputError(f"{self.path} has format {index['format']}; use a newer kubexm")
            sizes = {name: int(each["size"]) for name, each in index["files"].items()}
            if not all(each["sha256"] for each in index["files"].values()):
                raise ValueError
            version_tuple(index.get("versions", {}).get("kubernetes", ""))  # it must be text
            if index["format"] == PARTIAL_FORMAT and WHOLE_INDEX not in sizes:
                raise ValueError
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
    def damaged(self, name: str) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
            raise InputError(
                f"{self.path}: {name} is damaged, or not of the expected format; "
                "copy or pack the bundle again"
            ) from None

    def text(self, name: str) -> str:
        if self.files[name].size > MAX_DOCUMENT_SIZE:
            raise InputError(f"{self.path}: {name} is over {size_text(MAX_DOCUMENT_SIZE)}")
        return decode_text(self.files[name].read())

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
        if memo and not known.keys() >= set(keys.values()):
            save_text(memo, to_json({keys[name]: each.sha256 for name, each in self.files.items()}))

    @staticmethod
    def _fingerprint(source: Source) -> str:
        info = source.path.stat()
        return f"{info.st_dev}:{info.st_ino}:{info.st_ctime_ns}:{source.offset}:{source.size}"

    def members(self) -> list[tuple[str, TarContent]]:
        signatures = [(f"{name}.sig", each) for name, each in self.signatures.items()]
        return [(BUNDLE_INDEX, self.listing), *signatures, *sorted(self.files.items())]

    def _signed_texts(self) -> dict[str, bytes]:
        """A partial bundle's second signature is for the whole one that is made of it."""
        if not self.index:
            raise InputError(f"{self.path} has no {BUNDLE_INDEX} to sign; `bundle pack` adds one")
        whole = {WHOLE_INDEX: self.files[WHOLE_INDEX].read()} if self.is_partial else {}
        return {BUNDLE_INDEX: self.listing, **whole}

    def sign(self, key: Path) -> None:
        self.verify()
        self.signatures = {name: signature_of(t, key) for name, t in self._signed_texts().items()}
        if self.path.is_dir():
            for name, signature in self.signatures.items():
                with replacing(self.path / f"{name}.sig", 0o644) as out:
                    out.write(signature)
        else:
            with replacing(self.path.resolve(), self.path.stat().st_mode & 0o777) as out:
                write_tar(out, self.members())

    def signer(self, signers: Path) -> str:
        """Of the index. `verify` then holds the files to that."""
        try:
            if not (self.index and self.signatures):
                raise Mistake("is not signed")
            texts = self._signed_texts().items()
            names = [
                signer_of(text, self.signatures.get(name, b""), signers) for name, text in texts
            ]
            has_more = self.signatures.keys() != self._signed_texts().keys()
            if has_more or (self.path.is_file() and not self._has_only_its_members()):
                raise Mistake("was changed after it was signed")
        except Mistake as mistake:
            raise InputError(f"{self.path} {mistake}; do not use it, and ask its maker") from None
        return names[0]

    def _has_only_its_members(self) -> bool:
        """No checksum covers a tar's headers and padding, but `sign` writes them in one way."""
        with open(self.path, "rb") as file:
            for part in tar_parts(self.members()):
                if isinstance(part, Source):
                    file.seek(part.size, os.SEEK_CUR)
                elif file.read(len(part)) != part:
                    return False
            return not file.read(1)


class Bundle(Package):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        if self.is_partial:
            raise InputError(
                f"{path} holds only what its base lacks; make a whole bundle with "
                f"`bundle merge BASE {path} -o FILE`"
            )
        with self._readable():
            self.images = {
                arch: self._read_images(arch) for arch in ARCHITECTURES if self.folder(arch)
            }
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

    def _read_images(self, arch: str) -> list[Image]:
        images = []
        for archive in self.folder(f"{arch}/images"):
            with self.damaged(f"{archive} (an OCI image archive)"):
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
        super().verify(memo)
        for name, source in self.files.items():
            self._check_architecture(name, source)
        for arch, images in self.images.items():
            for image in images:
                self._check_platform(arch, image)

    def _check_architecture(self, name: str, source: Source) -> None:
        arch = name.partition("/")[0]
        header = source.part(0, min(source.size, 20)).read()
        if (
            arch in ARCHITECTURES
            and header.startswith(b"\x7fELF")
            and (int.from_bytes(header[18:], "little") != ARCHITECTURES[arch])
        ):
            raise InputError(f"{self.path}: {name} is not a program for {arch}; replace it")

    def _check_platform(self, arch: str, image: Image) -> None:
        with self.damaged(image.archive):
            found = image_architectures(self.blobs(image.archive), image.descriptor["digest"])
        if found and arch not in found:
            raise InputError(
                f"{self.path}: {image.name} in {image.archive} is for {name_some(sorted(found))}, "
                f"not {arch}; save it again for linux/{arch}"
            )

    def new_listing(
        self, versions: Mapping[str, str] | None = None, origins: Mapping[str, str] | None = None
    ) -> bytes:
        """Its index, after `verify`. The same files give the same bytes."""
        index = {
            "format": BUNDLE_FORMAT,
            "versions": {
                **self.index.get("versions", {}),
                **(versions or {}),
                "kubernetes": self.version,
            },
            "images": {arch: [image.name for image in each] for arch, each in self.images.items()},
            "files": checksums_of(self.files),
        }
        if origins := origins or self.index.get("origins"):
            index["origins"] = origins
        return to_bytes(to_json(index))

    def pack(
        self,
        output: Path,
        versions: Mapping[str, str] | None = None,
        origins: Mapping[str, str] | None = None,
    ) -> None:
        self.verify()
        listing = self.new_listing(versions, origins)
        if listing != self.listing:
            self.listing, self.signatures = listing, {}
        with replacing(output, 0o644) as out:
            write_tar(out, self.members())


def open_trusted(path: Path, signers: Path | None) -> Bundle:
    bundle = Bundle(path)
    if signers:
        bundle.signer(signers)
    bundle.verify()
    return bundle


def checksums_of(files: Mapping[str, Source]) -> dict[str, object]:
    return {
        name: {"size": each.size, "sha256": each.sha256} for name, each in sorted(files.items())
    }


# ==================================================================================================
# Partial bundles: only what an earlier bundle lacks, and making a whole one of the two
# ==================================================================================================


def identity_of(bundle: Bundle) -> str:
    """After `verify`. It does not depend on how the bundle was packed or signed."""
    return digest_of(to_json(checksums_of(bundle.files)))


def pieces_of(bundle: Bundle, name: str) -> list[Source]:
    """A file's stretches, in order. An image archive is cut around its blobs, since a new version
    of an image has most of the old one's layers."""
    file, pieces, at = bundle.files[name], [], 0
    is_image = re.match(r"\w+/images/", name)
    blobs = bundle.blobs(name).values() if is_image else ()
    for blob in sorted({each for each in blobs if each.size > 4096}, key=lambda each: each.offset):
        start = blob.offset - file.offset
        pieces += [file.part(at, start - at), blob]
        at = start + blob.size
    if not pieces:
        return [file]
    return [each.hashed() for each in [*pieces, file.part(at, file.size - at)]]


def stock_of(base: Bundle) -> dict[str, Source]:
    """All that it offers a partial bundle, by SHA-256."""
    pieces = [piece for name in base.files for piece in pieces_of(base, name)]
    return {each.sha256: each for each in [*pieces, *base.files.values()]}


def write_partial(output: Path, whole: Bundle, listing: bytes, base: Bundle) -> None:
    """Both have been verified. `listing` is the index that the merged bundle is to have."""
    stock, recipes, files = stock_of(base), {}, {}
    for name, file in sorted(whole.files.items()):
        pieces = [file] if file.sha256 in stock else pieces_of(whole, name)
        recipes[name] = [each.sha256 for each in pieces]
        files.update({f"pieces/{each.sha256}": each for each in pieces if each.sha256 not in stock})
    of_listing = {"size": len(listing), "sha256": hashlib.sha256(listing).hexdigest()}
    index = {
        "format": PARTIAL_FORMAT,
        "base": identity_of(base),
        "recipes": recipes,
        "files": {**checksums_of(files), WHOLE_INDEX: of_listing},
    }
    members: list[tuple[str, TarContent]] = [(BUNDLE_INDEX, to_bytes(to_json(index)))]
    with replacing(output, 0o644) as out:
        write_tar(out, [*members, *sorted(files.items()), (WHOLE_INDEX, listing)])


def merge_bundles(base: Bundle, part: Package, output: Path) -> None:
    """`output` is replaced only by a bundle that has been read back whole."""
    if not part.is_partial:
        raise InputError(
            f"{part.path} is a whole bundle; name the base first, then the partial one"
        )
    base.verify()
    part.verify()
    if part.index.get("base") != identity_of(base):
        raise InputError(
            f"{part.path} was not built on {base.path}; name the bundle that --base named"
        )
    stock = {**stock_of(base), **{each.sha256: each for each in part.files.values()}}
    with part.damaged(BUNDLE_INDEX):
        members: list[tuple[str, TarContent]] = [(BUNDLE_INDEX, part.files[WHOLE_INDEX])]
        if WHOLE_INDEX in part.signatures:
            members.append((f"{BUNDLE_INDEX}.sig", part.signatures[WHOLE_INDEX]))
        for name, digests in sorted(part.index["recipes"].items()):
            members.append((name, [stock[digest] for digest in digests]))
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".kubexm-") as scratch:
        draft = Path(scratch, output.name)
        with replacing(draft, 0o644) as out:
            write_tar(out, members)
        Bundle(draft).verify()
        os.replace(draft, output)


# ==================================================================================================
# Manifests: reading Kubernetes documents, and finding places in them
# ==================================================================================================

_OLD_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}


def as_kubernetes_reads(value: Value) -> Any:
    """Kubernetes reads YAML 1.1, where 0644 is octal and yes is true."""
    if isinstance(value.data, dict):
        return {key: as_kubernetes_reads(each) for key, each in value.data.items()}
    if isinstance(value.data, list):
        return [as_kubernetes_reads(each) for each in value.data]
    bare = "" if value.quoted else value.text or ""
    if re.fullmatch("0[0-7]+", bare):
        return int(bare, 8)
    return _OLD_BOOLEANS.get(bare.lower(), value.data)


def manifest_documents(text: str, label: str) -> list[JsonObject]:
    try:
        documents = [
            as_kubernetes_reads(each) for each in read_documents(text) if each.data is not None
        ]
    except DocumentError as error:
        raise InputError(f"{label}: {error}") from None
    if not all(isinstance(each, dict) and "kind" in each for each in documents):
        raise InputError(f"{label} is not a Kubernetes manifest: a document has no kind")
    return documents


def containers_in(value: Any) -> Iterator[JsonObject]:
    """At any depth, since every kind of workload keeps its pod somewhere else."""
    if isinstance(value, list):
        for each in value:
            yield from containers_in(each)
    elif isinstance(value, dict):
        for key, child in value.items():
            if key in ("containers", "initContainers") and isinstance(child, list):
                yield from (
                    each
                    for each in child
                    if isinstance(each, dict) and isinstance(each.get("image"), str)
                )
            else:
                yield from containers_in(child)


def manifest_images(documents: Iterable[JsonObject]) -> list[str]:
    return unique(full_image_name(each["image"]) for each in containers_in(list(documents)))


def find_object(documents: Sequence[JsonObject], kind: str, name: str) -> JsonObject:
    for each in documents:
        if each["kind"] == kind and each["metadata"]["name"] == name:
            return each
    raise KeyError(f"{kind} {name}")


def daemon_container(documents: Sequence[JsonObject], daemon_set: str, name: str) -> JsonObject:
    pod = find_object(documents, "DaemonSet", daemon_set)["spec"]["template"]["spec"]
    containers: dict[str, JsonObject] = {each["name"]: each for each in pod["containers"]}
    return containers[name]


def overwrite(place: JsonObject, **values: Any) -> None:
    """A key that upstream has dropped is one that its programs no longer read."""
    for key, value in values.items():
        if key not in place:
            raise KeyError(key)
        place[key] = value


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


def registry_errors(reply: http.client.HTTPResponse) -> str:
    """What a registry's refusal says in its body, in brackets; nothing for any other body."""
    try:
        errors = json.loads(reply.read(8192))["errors"]
        said = "; ".join(f"{each['code']}: {each.get('message', '')}" for each in errors)
    except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError, RecursionError):
        return ""
    return said and f" ({said[:300]})"


class Web:
    """One job's requests. A KubexmError is worth another attempt, unless it is Refused.

    A login or token goes only to the origin that asked for it, whatever redirects there are.
    """

    def __init__(self, c: StepContext[Any], registry: RegistrySpec, artifacts: Artifacts) -> None:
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
        text = f"{shown_url(url)} answered {reply.status} {reply.reason}{registry_errors(reply)}"
        if reply.status in (408, 429) or reply.status >= 500:
            pause = reply.headers.get("Retry-After", "")
            raise KubexmError(text, pause=min(int(pause), 60) if pause.isdecimal() else 0)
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
        context = ssl.create_default_context()
        # From Python 3.13 on, this flag refuses a CA from a plain `openssl req -x509`.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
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
    def content(self) -> JsonObject:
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

    def descriptor(self, arch: str) -> JsonObject:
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


def archive_heading(descriptor: Mapping[str, object], *names: str) -> list[tuple[str, TarContent]]:
    """What comes before the blobs, in an OCI archive of one image."""
    keys = (IMAGE_NAME, "org.opencontainers.image.ref.name")
    entries = [{**descriptor, "annotations": dict.fromkeys(keys, name)} for name in names]
    index = to_bytes(to_json({"schemaVersion": 2, "manifests": entries}))
    return [("oci-layout", b'{"imageLayoutVersion":"1.0.0"}'), ("index.json", index)]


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
        members: list[tuple[str, TarContent]] = [
            *archive_heading(manifest.descriptor(arch), self.image),
            (_blob_path(manifest.digest), manifest.data),
            *((_blob_path(digest), blob(digest)) for digest in manifest.blobs),
        ]
        return store.keep(lambda out: write_tar(out, members))

    def tags(self) -> list[str]:
        url = f"{self.url}/tags/list"
        tags: list[str] = []
        while url and len(tags) < MAX_RANGE:
            with self.web.open(url) as reply:
                page = json.loads(self.web.read(reply))["tags"] or []
                following = re.match(r'<([^>]+)>; *rel="?next', reply.headers.get("Link", ""))
            url = self.web.onward(url, following[1]) if following and page else ""
            tags += page
        return tags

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
# Image archives: what `images load` is given, as OCI archives, `docker save` files or bundles
# ==================================================================================================

OCI_CONFIG = "application/vnd.oci.image.config.v1+json"
OCI_LAYER = "application/vnd.oci.image.layer.v1.tar"


@dataclass(frozen=True)
class StoredImage:
    """An image for one architecture, with all the blobs of its archive."""

    name: str
    arch: str
    descriptor: Mapping[str, object]
    blobs: Mapping[str, Source]
    is_bundled: bool = False

    @classmethod
    def of(cls, bundle: Bundle, arch: str, image: Image) -> StoredImage:
        return cls(image.name, arch, image.descriptor, bundle.blobs(image.archive), True)

    @property
    def digest(self) -> str:
        return str(self.descriptor["digest"])

    def manifests(self) -> list[ImageManifest]:
        """From the one that its name stands for, which may be an index, down to its own."""
        found: list[ImageManifest] = []

        def load(digest: str) -> ImageManifest:
            found.append(ImageManifest(self.blobs[_blob_path(digest)].read()))
            return found[-1]

        load(self.digest).narrowed(self.name, self.arch, load)
        return found

    def names(self) -> list[str]:
        """By tag and by digest. A pod may ask for either, and containerd knows only those given."""
        return unique([self.name, f"{split_image(self.name)[0]}@{self.digest}"])

    def members(self) -> list[tuple[str, TarContent]]:
        """Of an archive that holds this image alone."""
        manifests = self.manifests()
        paths = map(_blob_path, [*(each.digest for each in manifests), *manifests[-1].blobs])
        blobs = [(path, self.blobs[path]) for path in paths]
        return [*archive_heading(self.descriptor, *self.names()), *blobs]


def images_of(bundle: Bundle) -> list[StoredImage]:
    return [StoredImage.of(bundle, arch, i) for arch, each in bundle.images.items() for i in each]


def _json_in(source: Source) -> Any:
    return json.loads(source.part(0, min(source.size, MAX_DOCUMENT_SIZE)).read())


def _oci_images(files: Mapping[str, Source]) -> Iterator[StoredImage]:
    for entry in _json_in(files["index.json"])["manifests"]:
        notes = entry.get("annotations", {})
        name = notes.get(IMAGE_NAME) or notes.get("org.opencontainers.image.ref.name", "")
        if re.search("[:/]", name):  # and not a tag alone
            for arch in sorted(image_architectures(files, entry["digest"]) & ARCHITECTURES.keys()):
                yield StoredImage(full_image_name(name), arch, entry, files)


def _docker_images(files: Mapping[str, Source], scratch: Path) -> Iterator[StoredImage]:
    """This older layout has no manifest, so one is made: the same for the same archive."""

    def describe(blob: Source, kind: str) -> JsonObject:
        return {"mediaType": kind, "digest": f"sha256:{blob.sha256}", "size": blob.size}

    def kind_of(layer: Source) -> str:
        return OCI_LAYER + ("+gzip" if layer.part(0, 2).read() == b"\x1f\x8b" else "")

    for entry in _json_in(files["manifest.json"]):
        config, *layers = (files[name].hashed() for name in (entry["Config"], *entry["Layers"]))
        for layer, digest in zip(layers, _json_in(config)["rootfs"]["diff_ids"]):
            if kind_of(layer) == OCI_LAYER and digest != f"sha256:{layer.sha256}":
                raise ValueError  # a packed one is left to gzip's own checksum
        content = {
            "schemaVersion": 2,
            "mediaType": OCI_MANIFEST,
            "config": describe(config, OCI_CONFIG),
            "layers": [describe(layer, kind_of(layer)) for layer in layers],
        }
        save_text(path := scratch / digest_of(to_json(content)), to_json(content))
        manifest, arch = Source.of(path), _json_in(config)["architecture"]
        blobs = {f"blobs/sha256/{each.sha256}": each for each in (manifest, config, *layers)}
        for name in entry["RepoTags"] or ():
            yield StoredImage(full_image_name(name), arch, describe(manifest, OCI_MANIFEST), blobs)


def archive_images(path: Path, files: Mapping[str, Source], scratch: Path) -> list[StoredImage]:
    """Each has been found whole. `scratch` is a folder that outlives them."""
    try:
        images = list(_oci_images(files)) if "index.json" in files else []
        if not images and "manifest.json" in files:
            images = list(_docker_images(files, scratch))
        parts = {name: each for image in images for name, each in image.members()}
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, Refused):
        raise InputError(f"{path} is damaged, or lacks a part of an image; save it again") from None
    for name, blob in parts.items():
        if isinstance(blob, Source) and not name.endswith(blob.sha256 or blob.hashed().sha256):
            raise InputError(f"{path}: {name} is corrupt (wrong SHA-256); copy the archive again")
    if not images or not all(_IMAGE_REFERENCE.fullmatch(image.name) for image in images):
        raise InputError(
            f"{path} names no image for amd64 or arm64; save it again under a name such as "
            "registry.example/app:1.0"
        )
    return images


def read_images(path: Path, signers: Path | None, scratch: Path) -> list[StoredImage]:
    try:
        whole = Source(path.absolute(), 0, path.stat().st_size)
        files = {} if path.is_dir() else tar_members(whole, str(path), follows_links=True)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if files.keys() & {"index.json", "manifest.json"}:
        if signers:
            raise InputError(
                f"{path} is not signed, and global.signers asks for that; bring its images in a "
                "signed bundle"
            )
        return archive_images(path, files, scratch)
    return images_of(open_trusted(path, signers))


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


HELM_CHART_LAYER = "application/vnd.cncf.helm.chart.content.v1.tar+gzip"


def pull_chart(store: Store, chart: Chart) -> Source:
    """From a registry. With no version named, the newest that is not a pre-release."""
    place, tag = split_image(chart.oci_reference)
    repository = Repository(store.web, place)
    if (version := chart.version or tag) == "latest":
        releases = [each for each in repository.tags() if re.fullmatch(r"v?[\d.]+(_.*)?", each)]
        if not releases:
            raise Refused(f"oci://{place} has no release; name the chart's version")
        version = max(releases, key=version_tuple)
    # A tag cannot hold the + of a version, so helm writes _ for it.
    layers = repository.manifest(version.replace("+", "_")).content.get("layers", ())
    for digest in (each["digest"] for each in layers if each["mediaType"] == HELM_CHART_LAYER):
        return store.download(f"{repository.url}/blobs/{digest}", digest.partition(":")[2])
    raise Refused(f"oci://{place}:{version} is not a Helm chart")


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
# Chart values: helm's --set syntax, read here so that no value reaches a process list
# ==================================================================================================

MAX_LIST_INDEX = 65536  # as in helm
_ASSIGNMENT = re.compile(
    r"((?:\\.|[^=,\\])+)=(?:\{((?:\\.|[^}\\])*)\}|(?!\{)((?:\\.|[^,\\])*))(?:,|$)"
)
_KEY_PART = re.compile(r"((?:\\.|[^.\[\\])+)((?:\[[0-9]{1,9}\])*)(?:\.(?!$)|$)")
_LIST_ITEM = re.compile(r"((?:\\.|[^,\\])*),")
ValuePath = Sequence[Union[str, int]]


def _whole_matches(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    """Matches that follow each other to the end of the text, or ValueError."""
    matches: list[re.Match[str]] = []
    while (at := matches[-1].end() if matches else 0) < len(text):
        if not (found := pattern.match(text, at)):
            raise ValueError
        matches.append(found)
    return matches


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text)


def _typed_value(written: str) -> object:
    text = _unescaped(written)
    typed = re.fullmatch(r"true|false|null|0|-?[1-9][0-9]{0,17}", text.lower())
    return json.loads(typed[0]) if typed else text


def _value_path(key: str) -> ValuePath:
    path: list[str | int] = []
    for part in _whole_matches(_KEY_PART, key):
        indexes = [int(index) for index in re.findall("[0-9]+", part[2])]
        path += [_unescaped(part[1]), *indexes]
        if max(indexes, default=0) > MAX_LIST_INDEX or len(path) > MAX_NESTING:
            raise ValueError
    return path


def chart_assignments(addon: Addon) -> list[tuple[ValuePath, object]]:
    """The error never quotes a value, which may be a password."""
    assignments = []
    for number, text in enumerate(addon.charts[0].values, 1):
        try:
            for found in _whole_matches(_ASSIGNMENT, text):
                key, items, scalar = found.groups()
                if items is None:
                    value = _typed_value(scalar)
                else:
                    value = [
                        _typed_value(item[1]) for item in _whole_matches(_LIST_ITEM, f"{items},")
                    ]
                assignments.append((_value_path(key), value))
        except ValueError:
            raise InputError(
                f"the addon {addon.name}: entry {number} of its chart's values is not KEY=VALUE, "
                "as helm's --set takes it; write a comma in a value as \\,"
            ) from None
    return assignments


def _assigned(tree: object, below: object, path: ValuePath, value: object) -> object:
    """`tree` with one value set. `below` is the same place in the values file.

    helm merges the mappings of two files, but replaces a list whole. So a list that is changed in
    one place starts as the values file's.
    """
    if not path:
        return value
    key, rest = path[0], path[1:]
    if isinstance(key, str):
        mapping = tree if isinstance(tree, dict) else {}
        inner = below.get(key) if isinstance(below, dict) else None
        return {**mapping, key: _assigned(mapping.get(key), inner, rest, value)}
    start = below if tree is None else tree
    items = list(start) if isinstance(start, list) else []
    items += [None] * (key + 1 - len(items))
    items[key] = _assigned(items[key], None, rest, value)
    return items


def chart_values(addon: Addon, values_file: Callable[[], str]) -> str:
    """A second values file that does what --set would. The first is read only for its lists."""
    assignments = chart_assignments(addon)
    below: object = None
    if any(isinstance(part, int) for path, _ in assignments for part in path):
        try:
            below = next(map(as_kubernetes_reads, read_documents(values_file())), None)
        except DocumentError as error:
            raise InputError(f"the valuesFile of the addon {addon.name}: {error}") from None
    values: object = {}
    for path, value in assignments:
        values = _assigned(values, below, path, value)
    return to_json(values)


# ==================================================================================================
# Cluster state: what the hosts say of themselves, and the model that joins it to the file
# ==================================================================================================

RECORD_FORMAT = 2  # only with encrypted Secrets, which an older kubexm would make unreadable
# Hosts keep these places from release to release, so scripts spell them out.
BIN = "/usr/local/bin"
UNITS = "/etc/systemd/system"
KUBEXM_DIR = "/etc/kubexm"
KUBERNETES_DIR = "/etc/kubernetes"
PKI = f"{KUBERNETES_DIR}/pki"
MANIFESTS = f"{KUBERNETES_DIR}/manifests"
ADMIN_CONF = f"{KUBERNETES_DIR}/admin.conf"
RECORD = f"{STATE_DIR}/cluster.json"
APPLIED = f"{STATE_DIR}/applied"  # markers: what each setting was when it last took effect here
ENDPOINT_FILE = f"{KUBEXM_DIR}/endpoint"  # its line of /etc/hosts
LOCK = "/run/kubexm.lock"
CNI_BIN = "/opt/cni/bin"
CLUSTER_KEY_FILES = tuple(
    f"{PKI}/{name}"
    for name in ("ca.key", "ca.crt", "sa.key", "sa.pub", "front-proxy-ca.key", "front-proxy-ca.crt")
)
ETCD_CA_FILES = (f"{PKI}/etcd/ca.key", f"{PKI}/etcd/ca.crt")
CA_CERTIFICATES = (f"{PKI}/ca.crt", f"{PKI}/etcd/ca.crt")
KEYRING = f"{KUBEXM_DIR}/encryption-keys.json"  # every key that Secrets have had
KEY_NAME = "kubexm-[0-9]{4}-[0-9a-f]{8}"  # with its number, by which the newest sorts last
ENCRYPTED, PLAIN = "encrypted", "plain"  # how Secrets are stored, once they have been encrypted

KUBECTL = Script(
    "kubectl --kubeconfig /etc/kubernetes/admin.conf --cache-dir /var/lib/kubexm/cache "
    "--server https://127.0.0.1:@port@ --request-timeout @timeout@s @arguments@"
)
_API_IS_READY = Script("[ -s /etc/kubernetes/admin.conf ] && @readyz@")
_LIST_MARKS = Script("""\
applied=/var/lib/kubexm/applied kubernetes=/etc/kubernetes
[ -e $applied/joined ] && [ -s $kubernetes/kubelet.conf ] && echo joined
[ -e $applied/founder ] && echo founder
[ -s $kubernetes/pki/etcd/ca.crt ] && [ -s $kubernetes/pki/etcd/ca.key ] && echo etcd-ca
[ -e $applied/etcd-member ] && [ -d @etcd_data@/member/wal ] && echo etcd-member
[ -e $kubernetes/manifests/haproxy.yaml ] && echo haproxy
[ -e $applied/deleting ] && echo deleting
[ -e $applied/restoring ] && echo restoring
[ -e $applied/stopped ] && echo stopped
[ -e /var/lib/kubexm/unproved ] && echo unproved
[ -e $applied/node-upgrade ] && echo in-maintenance
[ ! -e $applied/joined ] && ls $applied/reboot-* >/dev/null && echo in-maintenance
[ -e /etc/kubexm/snapshot-etcd ] && [ ! -e /etc/kubexm/holds-cluster ] && echo unguarded-timer
ls /etc/systemd/system/*.service.d/00-kubexm.conf >/dev/null && echo drop-ins
if [ -e /etc/kubexm/encryption-keys.json ]; then
  loaded=$(cat $applied/loaded-keys) rewritten=$(cat $applied/rewritten-with)
  [ -n "$rewritten" ] && [ "${loaded% identity}" = "$rewritten" ] || echo changing-keys
fi
[ -e /etc/systemd/system/kubexm-approve.timer ] && echo approver
ls /etc/containerd/conf.d/*.toml >/dev/null && echo containerd-drop-ins
routes=/etc/kubexm/routes
if grep -qs 'type vxlan' $routes; then echo vxlan; elif [ -e $routes ]; then echo routed; fi
grep -qs '^rule nat KUBEXM-MASQUERADE -s [0-9]' $routes && echo old-routes
for name in apiserver controller-manager scheduler; do
  [ -s $kubernetes/manifests/kube-$name.yaml ] && [ ! -d /var/lib/kubexm/previous ] ||
    echo unsettled
done""")
_LIST_PATH_FLAGS = Script("""\
sed -nE 's/^ *- --([a-z-]*(file|path|config|certificate|key|authority)=.*)/\\1/p' \\
  /etc/kubernetes/manifests/kube-*.yaml""")


def kubectl(spec: Cluster, *arguments: str, timeout: int = 30) -> Script:
    """For a control plane, against its own API server."""
    port = spec.control_plane_endpoint.bind_port
    return sh(KUBECTL, port=port, timeout=timeout, arguments=arguments)


def state_probes(spec: Cluster) -> dict[str, Script]:
    """What HostState is read from."""
    return {
        "record": sh_command("cat", RECORD),
        "endpoint": sh_command("cat", ENDPOINT_FILE),
        "marks": sh(_LIST_MARKS, etcd_data=spec.etcd.data_dir),
        "authorities": sh_command("sha256sum", *CA_CERTIFICATES),
        "path flags": _LIST_PATH_FLAGS,
        "keys": sh_command("grep", "-oE", KEY_NAME, KEYRING),
        "serving": sh(_API_IS_READY, readyz=kubectl(spec, "get", "--raw", "/readyz", timeout=3)),
    }


def typed_member(document: object, key: str, kind: type[T]) -> T:
    """One member of a JSON object, or ValueError."""
    value = document.get(key) if isinstance(document, dict) else None
    if not isinstance(value, kind):
        raise ValueError(key)
    return value


@dataclass(frozen=True)
class Installed:
    """A version of Kubernetes, with the images that came with it, by short name."""

    version: str
    images: Mapping[str, str]

    @classmethod
    def from_json(cls, document: object) -> Installed:
        version = typed_member(document, "version", str)
        if len(version_tuple(version)) != 3:
            raise ValueError("version")
        return cls(version, typed_member(document, "images", dict))

    def to_json(self) -> dict[str, object]:
        return {"version": self.version, "images": self.images}


@dataclass(frozen=True)
class HostRecord:
    """A host's cluster.json: which cluster it belongs to, and as what."""

    cluster_name: str
    cluster_id: str
    installed: Installed
    fixed: Mapping[str, object]  # settings that cannot change, by their keys in the file
    name: str
    address: str
    roles: frozenset[str]
    upgrading_from: Installed | None = None
    secrets: str = ""  # ENCRYPTED or PLAIN

    @property
    def running(self) -> Installed:
        """What the host can be relied on to run, while an upgrade may be under way."""
        return self.upgrading_from or self.installed

    @classmethod
    def from_json(cls, document: JsonObject) -> HostRecord:
        """Raise ValueError or TypeError unless it is whole."""
        host = typed_member(document, "host", dict)
        upgrading = "upgradingFrom" in document
        return cls(
            cluster_name=typed_member(document, "name", str),
            cluster_id=typed_member(document, "id", str),
            installed=Installed.from_json(document),
            fixed=typed_member(document, "fixed", dict),
            name=typed_member(host, "name", str),
            address=typed_member(host, "address", str),
            roles=frozenset(typed_member(host, "roles", list)),
            upgrading_from=Installed.from_json(document["upgradingFrom"]) if upgrading else None,
            secrets=typed_member({"secrets": "", **document}, "secrets", str),
        )

    def to_json(self) -> dict[str, object]:
        document = {
            "format": RECORD_FORMAT if self.secrets else 1,
            "name": self.cluster_name,
            "id": self.cluster_id,
            **self.installed.to_json(),
            "fixed": self.fixed,
            "host": {"name": self.name, "address": self.address, "roles": sorted(self.roles)},
        }
        if self.upgrading_from:
            document["upgradingFrom"] = self.upgrading_from.to_json()
        if self.secrets:
            document["secrets"] = self.secrets
        return document


Unfinished = Literal["delete", "restore", "upgrade"]


@dataclass(frozen=True)
class HostState:
    """What a host reported, parsed once and never edited. The defaults are a fresh host."""

    record: HostRecord | None = None
    damage: str = ""  # why the record cannot be read
    joined: bool = False
    began_init: bool = False
    etcd_member: bool = False  # of etcd under systemd
    etcd_loss: str = ""  # its member's data is "lost", "empty" of any cluster, or "unmounted"
    has_etcd_ca: bool = False
    has_haproxy: bool = False
    has_unguarded_timer: bool = False  # it takes snapshots without a look at what they hold
    has_drop_ins: bool = False  # the release 79db149 wrote none
    has_old_routes: bool = False  # that release's script
    has_approver: bool = False  # of kubelets' certificates
    has_containerd_drop_ins: bool = False
    path_flags: Sequence[str] = ()  # those of its static pods that name a path, as name=value
    key_names: Sequence[str] = ()  # in its KEYRING
    is_changing_keys: bool = False
    is_unproved: bool = False
    is_stopped: bool = False  # by `stop`, which may not have finished
    is_in_maintenance: bool = False  # a node has yet to be uncordoned; any other host was rebooted
    bridge_mode: str = ""
    api_ready: bool = False
    pods_unsettled: bool = False  # a control plane's manifest is gone, or half-way through a change
    endpoint_address: str | None = None  # where the endpoint's name leads; empty if left to DNS
    unfinished: frozenset[Unfinished] = frozenset()
    ca_digests: Mapping[str, str] = field(default_factory=dict)  # by path
    subnet: ipaddress.IPv4Network | None = None  # of its address
    kernel: tuple[int, ...] = ()

    @property
    def is_ours(self) -> bool:
        """kubexm has worked on it, so its ledger says what to undo."""
        return bool(self.record or self.damage)

    @property
    def in_cluster(self) -> bool:
        return self.joined or self.etcd_member

    @classmethod
    def read(cls, name: str, probes: Mapping[str, str]) -> HostState:
        sums = map(str.split, probes["authorities"].splitlines())
        ca_digests = {path: digest for digest, path in sums if digest != digest_of("")}
        try:
            document = json.loads(probes["record"] or "{}")
            if not document:
                return cls()
            if document["format"] > RECORD_FORMAT:
                raise InputError(f"{name} is managed by a newer kubexm; use that one")
            record = HostRecord.from_json(document)
        except (ValueError, KeyError, TypeError, RecursionError):
            damage = (
                f"{RECORD} is damaged. `remove-node {name}` cleans the host, and `create` then "
                "adds it anew. For the last control plane, copy that file from another host, or "
                "from `cluster` in a backup's backup.json, and correct its `host` part"
            )
            return cls(damage=damage, ca_digests=ca_digests)
        marks = probes["marks"].split()
        under_way: dict[Unfinished, bool] = {
            "delete": "deleting" in marks,
            "restore": "restoring" in marks,
            "upgrade": bool(record.upgrading_from),
        }
        return cls(
            record,
            joined="joined" in marks,
            began_init="founder" in marks,
            etcd_member="etcd-member" in marks,
            etcd_loss=probes.get("etcd", ""),
            has_etcd_ca="etcd-ca" in marks,
            has_haproxy="haproxy" in marks,
            has_unguarded_timer="unguarded-timer" in marks,
            has_drop_ins="drop-ins" in marks,
            has_old_routes="old-routes" in marks,
            has_approver="approver" in marks,
            has_containerd_drop_ins="containerd-drop-ins" in marks,
            path_flags=probes.get("path flags", "").splitlines(),
            is_changing_keys="changing-keys" in marks,
            is_unproved="unproved" in marks,
            is_stopped="stopped" in marks,
            is_in_maintenance="in-maintenance" in marks,
            key_names=probes.get("keys", "").split(),
            bridge_mode=next((mode for mode in ("routed", "vxlan") if mode in marks), ""),
            api_ready=probes["serving"] == "ok",
            pods_unsettled="unsettled" in marks,
            endpoint_address=probes["endpoint"].partition(" ")[0],
            unfinished=frozenset(command for command, so in under_way.items() if so),
            ca_digests=ca_digests,
        )

    @classmethod
    def assumed(cls, spec: Cluster, host: Host, version: str) -> HostState:
        """For a dry run: a healthy host of a cluster that runs `version`."""
        installed = Installed(version, {})
        record = HostRecord(spec.name, "", installed, {}, host.name, host.address, host.roles)
        return cls(
            replace(record, secrets=ENCRYPTED if spec.security.encrypt_secrets else ""),
            joined=is_node(host),
            etcd_member=ETCD in host.roles,
            has_etcd_ca=CONTROL_PLANE in host.roles or ETCD in host.roles,
            api_ready=CONTROL_PLANE in host.roles,
            has_drop_ins=True,
        )


FRESH_HOST = HostState()


def is_node(host: Host) -> bool:
    """It runs a kubelet, as a host that is only an etcd member does not."""
    return CONTROL_PLANE in host.roles or WORKER in host.roles


def own_networks(facts: Facts) -> dict[str, ipaddress.IPv4Network]:
    return {str(each.ip): each.network for each in map(ipaddress.IPv4Interface, facts.addresses)}


def _state_of(host: Host, facts: Facts) -> HostState:
    subnet, kernel = own_networks(facts).get(host.address), version_tuple(facts.kernel)
    return replace(HostState.read(host.name, facts.probes), subnet=subnet, kernel=kernel)


def read_states(runtime: Runtime[Cluster]) -> dict[str, HostState]:
    """Each answering host's state. A host of another cluster stops everything."""
    spec = runtime.config
    states = {
        host.name: _state_of(host, runtime.connected[host.name].facts)
        for host in spec.hosts
        if host.name in runtime.connected
    }
    records = {name: state.record for name, state in states.items() if state.record}
    for name, record in records.items():
        if record.cluster_name != spec.name:
            raise InputError(
                f"{name} belongs to the cluster {record.cluster_name}, not to {spec.name}; "
                "take it out of the file, or correct metadata.name"
            )
    _require_agreement({name: record.cluster_id for name, record in records.items()})
    for path in CA_CERTIFICATES:
        holders = [name for name, state in states.items() if path in state.ca_digests]
        _require_agreement({name: states[name].ca_digests[path] for name in holders})
    return states


def _require_agreement(identities: Mapping[str, str]) -> None:
    groups = group_by(identities, identities.__getitem__)
    if len(groups) > 1:
        listed = "; ".join(map(name_some, groups.values()))
        raise InputError(f"the file mixes hosts of different clusters: {listed}. List only one's")


def set_aside_damaged(
    runtime: Runtime[Cluster],
    states: Mapping[str, HostState],
    needs_no_record: Callable[[str], bool],
) -> dict[str, HostState]:
    """A host whose record cannot be read counts as one that has failed, so it stops only itself."""
    usable = {}
    for name, state in states.items():
        if state.damage and not needs_no_record(name):
            runtime.failures[name] = KubexmError(state.damage)
            del runtime.connected[name]
        else:
            usable[name] = state
    return usable


@dataclass(frozen=True)
class ClusterModel:
    """All that components are built from."""

    spec: Cluster
    states: Mapping[str, HostState]  # of the hosts that answered
    id: str
    version: str
    images: Mapping[str, str]  # by short name
    bundle: Bundle | None = None  # a dry run has none, so only code that runs later may use it
    restored_secrets: str = ""  # how a backup that is being restored has them

    @cached_property
    def recorded_secrets(self) -> str:
        said = {self.restored_secrets, *(record.secrets for record in self.records)}
        return next((each for each in (ENCRYPTED, PLAIN) if each in said), "")

    @property
    def secrets(self) -> str:
        """How they are to be stored, or nothing in a cluster that has never encrypted them."""
        return ENCRYPTED if self.spec.security.encrypt_secrets else self.recorded_secrets and PLAIN

    @property
    def has_key_change_due(self) -> bool:
        is_under_way = any(state.is_changing_keys for state in self.states.values())
        return is_under_way or self.secrets != self.recorded_secrets

    def state(self, host: Host) -> HostState:
        return self.states.get(host.name, FRESH_HOST)

    def answering(self, *roles: str) -> list[Host]:
        """The hosts that answered and have any of these roles; with no role named, all of them."""
        hosts = self.spec.having(*roles) if roles else self.spec.hosts
        return [host for host in hosts if host.name in self.states]

    @cached_property
    def control_planes(self) -> list[Host]:
        """By name, so that reordering the file changes no setting."""
        return sorted(self.spec.having(CONTROL_PLANE), key=lambda host: host.name)

    @cached_property
    def etcd_hosts(self) -> list[Host]:
        return sorted(self.spec.having(ETCD), key=lambda host: host.name)

    @cached_property
    def has_workers(self) -> bool:
        return bool(self.spec.having(WORKER))

    @cached_property
    def records(self) -> list[HostRecord]:
        return [state.record for state in self.states.values() if state.record]

    @cached_property
    def initialized(self) -> bool:
        return any(self.state(host).joined for host in self.control_planes)

    def has_lost_etcd_data(self, host: Host) -> bool:
        """Until the cluster runs, there is none to lose. Nor in a folder that was never its own."""
        state, folder = self.state(host), self.spec.etcd.data_dir
        if not (state.etcd_loss and state.record and self.initialized):
            return False
        return state.record.fixed.get("etcd.dataDir", folder) == folder

    @cached_property
    def upgrading(self) -> bool:
        """An upgrade was begun and has not finished."""
        return any(record.upgrading_from for record in self.records)

    @cached_property
    def primary(self) -> Host:
        """The control plane to work through, chosen by evidence and not by the file's order."""

        def merit(host: Host) -> tuple[bool, ...]:
            state = self.state(host)
            resumes_init = state.began_init and not self.initialized
            is_sound = not self.has_lost_etcd_data(host)  # its API might serve an empty cluster
            return state.joined, is_sound, state.api_ready, resumes_init, state.has_etcd_ca

        answering = [host for host in self.control_planes if host.name in self.states]
        return max(answering or self.control_planes, key=merit)

    @property
    def minor(self) -> int:
        return version_tuple(self.version)[1]

    @property
    def versions(self) -> dict[str, str]:
        """Of its parts, as far as they are known."""
        bundled = self.bundle.index.get("versions", {}) if self.bundle else {}
        return {**{name: str(each) for name, each in bundled.items()}, "kubernetes": self.version}

    @property
    def opened_bundle(self) -> Bundle:
        assert self.bundle
        return self.bundle


def make_model(
    spec: Cluster, states: Mapping[str, HostState], bundle: Bundle | None = None, version: str = ""
) -> ClusterModel:
    """Without a bundle, the version and the images are those that the hosts recorded."""
    ranked = sorted(states.values(), key=lambda state: (state.joined, state.api_ready))
    record = next((state.record for state in reversed(ranked) if state.record), None)
    version = (
        version
        or (bundle.version if bundle else "")
        or (record.installed.version if record else "")
        or spec.kubernetes.assumed_version
    )
    images = {
        name: private_image_name(spec.registry, bundle.find_image(usual) if bundle else usual)
        for name, usual in upstream_images(spec, version).items()
    }
    if record and not bundle and record.installed.version == version:
        images.update(record.installed.images)
    cluster_id = (record.cluster_id if record else "") or secrets.token_hex(8)
    return ClusterModel(spec, states, cluster_id, version, images, bundle)


# ==================================================================================================
# Backup archive: opening one, and finding it whole
# ==================================================================================================

BACKUP_FORMAT = 2  # only with a KEYRING, which an older kubexm would leave behind
BACKUP_INDEX, SNAPSHOT = "backup.json", "snapshot.db"
BACKUP_CHECKSUM = f"{BACKUP_INDEX}.sha256"  # the first member, where there is one
BACKUP_KEY_FILES = (*CLUSTER_KEY_FILES, *ETCD_CA_FILES)  # what every backup holds


def is_whole_snapshot(snapshot: Source) -> bool:
    body = snapshot.size - 32  # etcd ends a snapshot with the SHA-256 of the rest
    if body <= 0:
        return False
    return snapshot.part(0, body).hashed().sha256 == snapshot.part(body, 32).read().hex()


class Backup:
    """An archive that has been read through and found whole."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.files = tar_members(Source(path.absolute(), 0, path.stat().st_size), str(path))
            if BACKUP_CHECKSUM in self.files:
                self._verify_member(BACKUP_INDEX, self._text(BACKUP_CHECKSUM).partition(" ")[0])
            index = json.loads(self._text(BACKUP_INDEX))
            if index["format"] > BACKUP_FORMAT:
                raise InputError(f"{path} has format {index['format']}; use a newer kubexm")
            self.record = HostRecord.from_json(index["cluster"])
            self.revision = int(index["revision"])
            self._verify(index["files"])
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except (KeyError, TypeError, ValueError, RecursionError):
            raise InputError(f"{path} is not a whole backup made by `kubexm backup`") from None

    def _text(self, name: str) -> str:
        return self.files[name].part(0, min(self.files[name].size, CHUNK)).read().decode()

    def _verify(self, digests: Mapping[str, str]) -> None:
        for name in unique([SNAPSHOT, *(path[1:] for path in BACKUP_KEY_FILES), *digests]):
            self._verify_member(name, digests[name])

    def _verify_member(self, name: str, digest: str) -> None:
        self.files[name] = self.files[name].hashed()
        if self.files[name].sha256 != digest:
            raise InputError(f"{self.path}: {name} is corrupt (wrong SHA-256); use another copy")

    def keys(self, paths: Iterable[str] = BACKUP_KEY_FILES) -> dict[str, str]:
        """Those of them that it holds: it may be older than a component."""
        return {path: self._text(path[1:]) for path in paths if path[1:] in self.files}

    @property
    def keyring(self) -> str:
        return self.keys([KEYRING]).get(KEYRING, "")

    def keys_in_use(self) -> set[str]:
        """The names of those with which Secrets in the snapshot are encrypted."""
        pattern, tail = re.compile(f"k8s:enc:secretbox:v1:({KEY_NAME}):".encode()), b""
        names = set()
        for chunk in self.files[SNAPSHOT].chunks():
            names.update(pattern.findall(tail + chunk))
            tail = chunk[-64:]
        return {name.decode() for name in names}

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


# ==================================================================================================
# Kubernetes API: kubectl on a control plane, and what the API server says
# ==================================================================================================

PIPE = Script("@producer@ | @consumer@")
# kubectl repeats itself while it waits, so only its distinct complaints are kept.
_DRAIN = Script("""\
said=$(@drain@ 2>&1) || {
  printf '%s\\n' "$said" | grep -iE 'error|cannot' | sort -u | tail -n 10 >&2; exit 1
}""")
DRAIN_HINT = (
    "The pods named above would not leave. Relax their disruption budget or add replicas, then "
    "run the same command again."
)


def why_not_ready(item: JsonObject) -> str:
    """Why a node or a pod is not Ready, or nothing if it is."""
    status = item.get("status", {})
    conditions = status.get("conditions", ())
    ready: JsonObject = next((each for each in conditions if each["type"] == "Ready"), {})
    if ready.get("status") == "True" and not item["metadata"].get("deletionTimestamp"):
        return ""
    waiting = [each["state"].get("waiting", {}) for each in status.get("containerStatuses", ())]
    for each in [*waiting, ready, *conditions, status]:
        if cause := f"{each.get('reason', '')} {each.get('message', '')}".strip():
            return cause
    return "not ready"


@dataclass(frozen=True)
class Node:
    name: str
    address: str = ""
    pod_cidr: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    taints: Sequence[Mapping[str, str]] = ()
    cordoned: bool = False
    resource_version: str = ""
    kubelet_version: str = ""
    runtime_version: str = ""
    problem: str = ""  # why it is not Ready
    boot_id: str = ""

    @classmethod
    def from_json(cls, item: JsonObject) -> Node:
        metadata, spec, status = item["metadata"], item.get("spec", {}), item.get("status", {})
        internal = [each for each in status.get("addresses", ()) if each["type"] == "InternalIP"]
        return cls(
            name=metadata["name"],
            address=internal[0]["address"] if internal else "",
            pod_cidr=spec.get("podCIDR", ""),
            labels=metadata.get("labels", {}),
            annotations=metadata.get("annotations", {}),
            taints=spec.get("taints", ()),
            cordoned=spec.get("unschedulable", False),
            resource_version=metadata["resourceVersion"],
            kubelet_version=status.get("nodeInfo", {}).get("kubeletVersion", ""),
            runtime_version=status.get("nodeInfo", {}).get("containerRuntimeVersion", ""),
            problem=why_not_ready(item),
            boot_id=status.get("nodeInfo", {}).get("bootID", ""),
        )


@dataclass(frozen=True)
class Pod:
    name: str
    node: str = ""
    app: str = ""  # the label k8s-app
    config_hash: str = ""  # of a static pod, and of its mirror
    problem: str = ""  # why it is not Ready
    address: str = ""

    @classmethod
    def from_json(cls, item: JsonObject) -> Pod:
        metadata = item["metadata"]
        return cls(
            name=metadata["name"],
            node=item["spec"].get("nodeName", ""),
            app=metadata.get("labels", {}).get("k8s-app", ""),
            config_hash=metadata.get("annotations", {}).get("kubernetes.io/config.hash", ""),
            problem=why_not_ready(item),
            address=item.get("status", {}).get("podIP", ""),
        )


@dataclass(frozen=True)
class Rollout:
    """Of a DaemonSet or a Deployment."""

    name: str
    updated: int = 0  # pods of the current template
    problem: str = ""  # why it is not complete

    @classmethod
    def from_json(cls, item: JsonObject) -> Rollout:
        name, status = item["metadata"]["name"], item.get("status", {})
        if status.get("observedGeneration", 0) < item["metadata"]["generation"]:
            return cls(name, problem="the controller manager has not seen the change")
        if item["kind"] == "DaemonSet":
            wanted = status["desiredNumberScheduled"]
            updated = status.get("updatedNumberScheduled", 0)
            available = status.get("numberAvailable", 0)
        else:  # CoreDNS has a wait of its own, which knows what nodes are broken
            wanted = available = item["spec"]["replicas"]
            updated = status.get("updatedReplicas", 0)
        if updated < wanted:
            return cls(name, updated, f"{updated} of {wanted} pods are up to date")
        if available < wanted:
            return cls(name, updated, f"{available} of {wanted} pods are available")
        return cls(name, updated)


@dataclass(frozen=True)
class ApiSnapshot:
    """The nodes, and what is in kube-system, each kind by name."""

    nodes: Mapping[str, Node]
    pods: Mapping[str, Pod] = field(default_factory=dict)
    replicas: Mapping[str, int] = field(default_factory=dict)  # that each Deployment asks for
    markers: Mapping[str, str] = field(default_factory=dict)  # the ConfigMap kubexm
    kubelet_config: str = ""  # what kubeadm gives each kubelet

    @classmethod
    def from_json(cls, listing: JsonObject) -> ApiSnapshot:
        kinds: dict[str, dict[str, JsonObject]] = defaultdict(dict)
        for item in listing["items"]:
            kinds[item["kind"]][item["metadata"]["name"]] = item
        return cls(
            {name: Node.from_json(item) for name, item in kinds["Node"].items()},
            {name: Pod.from_json(item) for name, item in kinds["Pod"].items()},
            {name: item["spec"]["replicas"] for name, item in kinds["Deployment"].items()},
            kinds["ConfigMap"].get("kubexm", {}).get("data", {}),
            kinds["ConfigMap"].get("kubelet-config", {}).get("data", {}).get("kubelet", ""),
        )

    @cached_property
    def nodes_not_ready(self) -> set[str]:
        return {node.name for node in self.nodes.values() if node.problem}

    @cached_property
    def pods_by_node(self) -> dict[str, list[Pod]]:
        return group_by(self.pods.values(), lambda pod: pod.node)


@dataclass(frozen=True)
class KubernetesApi:
    """Its scripts are for a control plane. It reads through the primary one."""

    model: ClusterModel

    def kubectl(self, *arguments: str, timeout: int = 30) -> Script:
        return kubectl(self.model.spec, *arguments, timeout=timeout)

    def readyz(self, *options: str) -> Script:
        return self.kubectl(*options, "get", "--raw", "/readyz", timeout=3)

    def fetch(self, runner: Runner) -> ApiSnapshot:
        kinds = "nodes,pods,deployments,configmaps"
        script = self.kubectl("get", kinds, "-n", "kube-system", "-o", "json", timeout=20)
        listing = runner.run(script, "read the nodes and system pods")
        return ApiSnapshot.from_json(json.loads(listing))

    def snapshot(self, c: RunContext) -> ApiSnapshot:
        """One recent answer serves every host's job. An API server that is away is waited for."""
        primary = self.model.primary

        def fetch() -> ApiSnapshot | CommandError:
            try:
                return self.fetch(c.runner_on(primary))
            except CommandError as error:
                if error.reply.status == 124:  # this job's own deadline, which is no news to others
                    raise NotYet(f"the API server on {primary.name} does not answer") from None
                return error

        max_age = 0.5 + len(self.model.states) / 100
        answer = c.cache("pipeline").remember(ApiSnapshot, fetch, max_age)
        if isinstance(answer, CommandError):
            raise NotYet(f"the API server on {primary.name} does not answer: {answer}")
        return answer

    def node(self, c: RunContext) -> Node:
        node = self.snapshot(c).nodes.get(c.host.name)
        if not node:
            raise NotYet("the node has not registered")
        return node

    def rollouts(self, c: RunContext, namespace: str, label: str) -> list[Rollout]:
        kinds = "daemonsets,deployments"
        script = self.kubectl("get", kinds, "-n", namespace, "-l", label, "-o", "json")
        reply = c.runner.attempt(script)
        if reply.status:
            raise NotYet(f"the API server does not answer: {last_lines(reply.stderr, 1)}")
        return [Rollout.from_json(item) for item in json.loads(reply.stdout)["items"]]

    def delete_pods(self, app: str, c: RunContext) -> None:
        """A wait that follows must not see the old pods as Ready."""
        pods = ["pods", "-n", "kube-system", "-l", f"k8s-app={app}"]
        c.runner.run(self.kubectl("delete", *pods, "--wait=false"))
        c.cache("pipeline").forget(ApiSnapshot)

    def apply_script(self, item: Mapping[str, object], manager: str = "kubexm") -> Script:
        options = ["--server-side", "--force-conflicts", "--validate=false"]
        apply = self.kubectl("apply", *options, "--field-manager", manager, "-f", "-", timeout=120)
        return sh(PIPE, producer=print_script(json.dumps(item)), consumer=apply)

    def drain_script(self, name: str, timeout: float, *options: str) -> Script:
        always = ["--ignore-daemonsets", "--delete-emptydir-data", "--timeout", f"{timeout:.0f}s"]
        return sh(_DRAIN, drain=self.kubectl("drain", name, *always, *options, timeout=0))

    def apply_on_change(
        self,
        name: str,
        content: Lazy[str],
        script: Lazy[Script],
        detach: bool = False,
        guard: Action | None = None,
        only_undoes: bool = False,
        **options: Unpack[StepOptions],
    ) -> Command:
        """A command that runs when `content` differs from the last time, whichever host ran it.

        The digest is kept in the ConfigMap kubexm, under the step's ID. With `only_undoes` it is
        skipped if there was no last time.
        """
        key = options["id"]

        def with_marker(c: RunContext) -> Script:
            marker = {
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "metadata": {"name": "kubexm", "namespace": "kube-system"},
                "data": {key: digest_of(value_of(content, c))},
            }
            return sh_lines(value_of(script, c), self.apply_script(marker, f"kubexm-{key}"))

        def is_applied(c: RunContext) -> bool:
            wanted = digest_of(value_of(content, c))
            return self.snapshot(c).markers.get(key, wanted if only_undoes else "") == wanted

        options.setdefault("retry", RetryPolicy(3, 2))
        options.setdefault("timeout", 300)
        return Command(name, with_marker, is_applied, detach=detach, guard=guard, **options)


# ==================================================================================================
# Component: what each part of a cluster answers, and the renderers and steps that they share
# ==================================================================================================

Steps = Sequence[Union[Step, None]]  # None stands for a step that is not needed


@dataclass(frozen=True)
class Needs:
    """What a component takes from the bundle. Images go by short name."""

    binaries: Sequence[str] = ()
    cni_plugins: Sequence[str] = ()
    images: Sequence[str] = ()
    manifests: Sequence[str] = ()


@dataclass(frozen=True)
class Port:
    number: int
    clients: Sequence[str] = ()  # the roles that connect from other hosts


@dataclass(frozen=True)
class HostFile:
    """A file on a host. Its step is named after the file, unless it has a `name` and an `id`."""

    path: str
    content: str | Callable[[Host, Facts], str]
    mode: int = 0o644
    name: str = ""
    id: str = ""

    def text(self, host: Host, facts: Facts) -> str:
        return self.content if isinstance(self.content, str) else self.content(host, facts)

    def step(self) -> File:
        options: StepOptions = {"id": self.id} if self.id else {}
        return File(
            self.path, lambda c: self.text(c.host, c.facts), self.mode, self.name, **options
        )


API_SERVER, CONTROLLER_MANAGER, SCHEDULER = CONTROL_PLANE_IMAGES
MOUNTED_FILES = f"{KUBEXM_DIR}/mounted"


@dataclass(frozen=True)
class Volume:
    """What programs of the control plane see at `path`: a file's `content`, or the host's folder.

    On the host a file is named after its content. So a change makes another static pod, which
    rolls out and is taken back like one with a changed flag.
    """

    path: str
    content: str | None = None
    programs: Sequence[str] = (API_SERVER,)
    writable: bool = False

    @property
    def host_path(self) -> str:
        if self.content is None:
            return self.path
        return f"{MOUNTED_FILES}/{digest_of(self.content)[:12]}-{posixpath.basename(self.path)}"

    def to_json(self) -> dict[str, object]:
        return {
            "name": f"kubexm-{digest_of(self.path)[:8]}",
            "hostPath": self.host_path,
            "mountPath": self.path,
            "readOnly": not self.writable,
            "pathType": "DirectoryOrCreate" if self.content is None else "File",
        }


class Component:
    """One part of a cluster. Its answers do no I/O, and by default are nothing.

    It says what a host gets; Tasks choose the hosts and the order.
    """

    links: ClassVar[Sequence[str]] = ()  # network interfaces that it leaves behind
    units: ClassVar[Sequence[str]] = ()  # those whose names another installer uses too
    admin_pods: ClassVar[Sequence[str]] = ()  # static pods that read admin.conf once, as they start

    def __init__(self, model: ClusterModel) -> None:
        self.model, self.spec, self.api = model, model.spec, KubernetesApi(model)

    def runs_on(self, host: Host) -> bool:
        return is_node(host)

    def needs(self) -> Needs:
        return Needs()

    def ports(self) -> list[Port]:
        return []

    def files(self) -> list[HostFile]:
        return []

    def drop_ins(self) -> list[HostFile]:
        """Additions to its units, whose own text may not change."""
        return []

    def steps(self) -> Steps:
        """How one host gets it, or is brought in line."""
        return [file.step() for file in self.files()]

    def health_step(self) -> Step | None:
        """Waits until it serves."""
        return None

    def control_plane_flags(self) -> dict[str, dict[str, str]]:
        """By program. They are defaults, which kubernetes.apiserverArgs and the like override."""
        return {}

    def volumes(self) -> list[Volume]:
        return []

    def kubelet_settings(self) -> dict[str, object]:
        """Defaults, which kubernetes.kubeletConfiguration overrides."""
        return {}

    def problems(self) -> list[str]:
        """Why the file may not be applied to the hosts as they are."""
        return []

    def fixed_settings(self) -> dict[str, object]:
        """What cannot change under a running cluster, by its key in the file."""
        return {}

    def may_change(self, key: str, recorded: object) -> bool:
        """Whether one of its fixed settings may differ from a host's record after all."""
        return not self.model.initialized

    def shared_keys(self) -> Sequence[str]:
        """Files that joining control planes and backups get."""
        return ()

    def data_dirs(self) -> list[str]:
        """Folders that `delete` empties, if they held nothing before kubexm came."""
        return []


def given(**values: object) -> dict[str, object]:
    return {key: value for key, value in values.items() if value}


def merged(base: Mapping[str, object], over: Mapping[str, object]) -> dict[str, object]:
    result = dict(base)
    for key, value in over.items():
        below = base.get(key)
        if isinstance(below, dict) and isinstance(value, dict):
            value = merged(below, value)
        result[key] = value
    return result


def local_file(path: Path) -> Callable[[Host, Facts], str]:
    """The content of a file on this machine, which a dry run does not read."""
    return lambda host, facts: decode_text(read_limited(path))


def unit_file(description: str, service: Sequence[str], after: str = "") -> str:
    unit = [
        f"Description={description}",
        "Wants=network-online.target",
        f"After=network-online.target {after}".strip(),
        "StartLimitIntervalSec=0",
    ]
    install = ["[Install]", "WantedBy=multi-user.target"]
    return "\n".join(["[Unit]", *unit, "", "[Service]", *service, "", *install, ""])


# systemd hands its DefaultEnvironment to every unit, and the cluster's own traffic needs no proxy.
NO_PROXY = "Environment=http_proxy= https_proxy= all_proxy= HTTP_PROXY= HTTPS_PROXY= ALL_PROXY="


def drop_in_path(unit: str) -> str:
    return f"{UNITS}/{unit}.service.d/00-kubexm.conf"  # first, so that a site's own drop-ins win


def drop_in(
    unit: str,
    content: str | Callable[[Host, Facts], str] = f"[Service]\n{NO_PROXY}\n",
    mode: int = 0o644,
) -> HostFile:
    name = f"write the drop-in of {unit}"
    return HostFile(drop_in_path(unit), content, mode, name, id=f"write-{unit}-drop-in")


def exec_start(program: str, flags: Mapping[str, str], *more: str) -> str:
    """Each flag stays one literal word, whatever systemd would otherwise expand in it."""

    def literal(word: str) -> str:
        escaped = re.sub(r'["\\]', r"\\\g<0>", word).replace("%", "%%").replace("$", "$$")
        return f'"{escaped}"'

    words = [literal(f"--{name}={value}") for name, value in flags.items()]
    return " \\\n  ".join([f"ExecStart={program}", *more, *words])


def static_pod(
    name: str, container: Mapping[str, object], path: str, kind: str, **more: object
) -> str:
    """A pod on the host's network, which sees one `path` of the host, a File or a Directory."""
    mount = {"name": "settings", "mountPath": path, "readOnly": True}
    spec = {
        "hostNetwork": True,
        "priorityClassName": "system-node-critical",
        "terminationGracePeriodSeconds": 1,
        **more,
        "containers": [
            {"name": name, "imagePullPolicy": "IfNotPresent", **container, "volumeMounts": [mount]}
        ],
        "volumes": [{"name": "settings", "hostPath": {"path": path, "type": kind}}],
    }
    metadata = {"name": name, "namespace": "kube-system"}
    return to_json({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})


LISTENS_ON = Script("grep -qs :@port@' [0-9A-F]*:0000 0A ' /proc/net/tcp /proc/net/tcp6")

DEFINE_CONNECT = Script("""\
if command -v bash >/dev/null; then connect() { timeout 3 bash -c ": </dev/tcp/$1/$2"; }
elif command -v nc >/dev/null; then connect() { timeout 3 nc -z "$1" "$2"; }
else echo none; exit; fi""")
KUBELET_ERRORS = Script(
    "journalctl -u kubelet -n 200 --no-pager -o cat | grep -v '^I[0-9]' | tail -n 3"
)
# container_of prints the task folder of a static pod's running container. Hosts have this text,
# and that of SIGNAL_POD, in renew-certificates, so neither may change.
WITH_POD_FUNCTIONS = Script("""\
container_of() {
  for spec in $(grep -lsF "\\"io.kubernetes.cri.sandbox-name\\":\\"$1\\"" \
/run/containerd/io.containerd.runtime.v2.task/k8s.io/*/config.json); do
    ! grep -qsF '"io.kubernetes.cri.container-type":"container"' $spec || echo ${spec%/*}
  done
}
started_since() { [ -n "$(find "$(container_of $1)/init.pid" -newer $2 2>/dev/null)" ]; }
@script@""")
SIGNAL_POD = Script(
    "for task in $(container_of @pod@); do "
    "runc --root /run/containerd/runc/k8s.io kill ${task##*/} @signal@; done"
)
PRINT_POD_UID = Script("""\
grep -so 'cri.sandbox-uid":"[0-9a-f]*' "$(container_of @pod@)/config.json" | cut -d'"' -f3""")
POD_OF_LOOP = Script("$pod-@host@")  # inside `for pod in`


def listens_on(port: int) -> Script:
    return sh(LISTENS_ON, port=f"{port:04X}")


def with_pod_functions(script: Script) -> Script:
    return sh(WITH_POD_FUNCTIONS, script=script)


def signal_each_pod(host: Host, name: str) -> Script:
    return sh(SIGNAL_POD, pod=sh(POD_OF_LOOP, host=host.name), signal=name)


WRITE_MARKER = Script("""\
mkdir -p /var/lib/kubexm/applied; echo @digest@ >/var/lib/kubexm/applied/.@name@
sync /var/lib/kubexm/applied/.@name@
mv /var/lib/kubexm/applied/.@name@ /var/lib/kubexm/applied/@name@""")
HAS_MARKER = Script('[ "$(cat /var/lib/kubexm/applied/@name@ 2>/dev/null)" = @digest@ ]')
# It is there from before a host's first change until the proof has passed on it.
UNPROVED = f"{STATE_DIR}/unproved"
MARK_UNPROVED = Script("""\
[ -e "$STATE/unproved" ] || [ ! -e "$STATE/cluster.json" ] ||
  { : >"$STATE/unproved"; sync "$STATE/unproved"; }""")
_MARK_ALL_UNPROVED = Script('echo all >"$STATE/unproved"; sync "$STATE/unproved"')
UNMARK = Script('rm -f "$STATE/unproved"')
UNMARK_ONLY_THIS_HOST = Script('[ -s "$STATE/unproved" ] || rm -f "$STATE/unproved"')


def write_marker(name: str, content: str = "") -> Script:
    """Records on the host that something has taken effect."""
    return sh(WRITE_MARKER, name=name, digest=digest_of(content))


def has_marker(name: str, content: str = "") -> Script:
    return sh(HAS_MARKER, name=name, digest=digest_of(content))


def mark_all_unproved(c: RunContext) -> None:
    """A guard for a change that is made through one control plane, and acts on every node."""
    c.runner.run(_MARK_ALL_UNPROVED)


def run_on_change(
    name: str,
    content: Lazy[str],
    script: Lazy[Script],
    marker: str = "",
    detach: bool = False,
    guard: Action | None = None,
    **options: Unpack[StepOptions],
) -> Command:
    """A command that runs when `content` differs from the last time on this host.

    The digest is kept in a marker, which by default is named by the step's ID.
    """
    marker = marker or options["id"]
    return Command(
        name,
        lambda c: sh_lines(value_of(script, c), write_marker(marker, value_of(content, c))),
        lambda c: has_marker(marker, value_of(content, c)),
        detach=detach,
        guard=guard,
        **options,
    )


def bundled_files(
    model: ClusterModel, folder: str, destination: str, names: Sequence[str] = ()
) -> dict[str, Source]:
    """Files of a bundle's folder, by their paths on a host. Without one, a host keeps its own."""
    found = {}
    for path, source in (model.bundle.folder(folder) if model.bundle else {}).items():
        name = posixpath.basename(path)
        if not names or name in names:
            found[f"{destination}/{name}"] = source
    return found


def install_binaries(model: ClusterModel, name: str, binaries: Sequence[str], id: str) -> Upload:
    return Upload(
        name, lambda c: bundled_files(model, f"{c.facts.arch}/bin", BIN, binaries), 0o755, id=id
    )


_PRINT_FILES = Script('for file in @paths@; do echo "==> $file"; cat "$file"; done')


def print_files_script(paths: Sequence[str]) -> Script:
    return sh(_PRINT_FILES, paths=list(paths))


def split_files(printed: str) -> dict[str, str]:
    parts = re.split(r"^==> (\S+)\n", printed, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2]))


def write_keys(runner: Runner, files: Mapping[str, str]) -> None:
    for path, content in files.items():
        runner.write(path, content, 0o644 if path.endswith((".crt", ".pub")) else 0o600)


def copy_keys(
    plan: FragmentBuilder,
    what: str,
    paths: Sequence[str],
    source: Host,
    targets: Sequence[Host],
    id: str,
) -> None:
    """Between hosts, through this machine's memory and never its disk."""
    if not targets:
        return
    keys: Handle[dict[str, str]] = Handle(what)
    read = Fetch(f"read the {what}", print_files_script(paths), keys, split_files, id=f"read-{id}")
    copy = Call(
        f"copy the {what}",
        lambda c: write_keys(c.runner, c.get(keys)),
        needs=[keys],
        id=f"copy-{id}",
    )
    plan.admit([source])
    plan.each_host([source], read)
    plan.each_host(targets, copy)


# ==================================================================================================
# Node maintenance: the one way to change a host that is serving
# ==================================================================================================

ALL_AT_ONCE = 0
MAINTENANCE = f"{APPLIED}/node-upgrade"  # holds "cordoned" if the operator had done so before us
_BEGIN_MAINTENANCE = Script("echo @was@ >/var/lib/kubexm/applied/node-upgrade")
_BEGUN_OR_NEEDLESS = Script("[ -e /var/lib/kubexm/applied/node-upgrade ] || ! { @has_work@; }")


def a_tenth_of(hosts: Sequence[Host]) -> int:
    """Slots for restarts on nodes, so that a bad setting stops at the first few."""
    return max(1, len(hosts) // 10)


@dataclass(frozen=True)
class Drain:
    """Takes a node out of service and back. A marker on the host lets a later run finish that."""

    api: KubernetesApi
    has_work: Callable[[RunContext], Script]  # a node for which this fails is left in service
    timeout: float
    force: bool = False
    evicts: bool = True  # False where the pods would have no place to go
    guard: Action | None = None  # may keep a node in service
    owner: str = ""  # with one, it ends only a maintenance that it began

    def before(self) -> Steps:
        begin = Command(
            "begin maintenance",
            self._begin_script,
            lambda c: sh(_BEGUN_OR_NEEDLESS, has_work=self.has_work(c)),
            guard=self.guard,
            id="take-the-node-in-hand",
        )
        drain = Command(
            "drain the node",
            self._drain_script,
            self._is_in_service,
            undo=self._uncordon_script,
            via=self.api.model.primary,
            timeout=self.timeout + 60,
            hint=f"{DRAIN_HINT} --force-drain also deletes pods that no controller would bring "
            "back.",
            id="drain-the-node",
        )
        return [begin, drain if self.evicts else None]

    def after(self) -> Steps:
        uncordon = Command(
            "uncordon the node",
            self._uncordon_script,
            self._is_in_service,
            via=self.api.model.primary,
            retry=RetryPolicy(5, 2),
            id="uncordon-the-node",
        )
        end = Command(
            "end maintenance",
            sh_command("rm", MAINTENANCE),
            self._is_in_service,
            id="note-the-node-as-done",
        )
        return [uncordon, end]

    def _begin_script(self, c: RunContext) -> Script:
        was = "cordoned" if self.api.node(c).cordoned else ""
        return sh(_BEGIN_MAINTENANCE, was=f"{was} {self.owner}".strip())

    def _is_in_service(self, c: RunContext) -> bool:
        test = ("grep", "-qsw", self.owner) if self.owner else ("test", "-e")
        return not c.runner_on(c.host).succeeds(sh_command(*test, MAINTENANCE))

    def _drain_script(self, c: RunContext) -> Script:
        options = ["--force"] if self.force else []
        if self.api.node(c).problem:  # its pods may never confirm that they have gone
            options += ["--skip-wait-for-delete-timeout", "30"]
        return self.api.drain_script(c.host.name, self.timeout, *options)

    def _uncordon_script(self, c: RunContext) -> Script:
        was_cordoned = "cordoned" in (c.runner_on(c.host).read(MAINTENANCE) or "")
        return NOTHING if was_cordoned else self.api.kubectl("uncordon", c.host.name)


def node_maintenance(
    plan: FragmentBuilder,
    hosts: Sequence[Host],
    steps: Steps,
    *,
    slots: int,
    health: Steps = (),
    drain: Drain | None = None,
    halts: bool = False,
    after: Sequence[Barrier] = (),
    after_settled: Sequence[Barrier] = (),
) -> list[str]:
    """Each host takes a slot, is drained, runs the steps, shows health, and is uncordoned.

    A host that fails keeps its slot, and with `halts` no other is begun. A step that stops an etcd
    member brings its own `guard`, which is so asked only when that step has work to do.
    """
    before, afterwards = (drain.before(), drain.after()) if drain else ((), ())
    return plan.each_host(
        hosts,
        *before,
        *steps,
        *health,
        *afterwards,
        after=after,
        after_settled=after_settled,
        rolling=None if slots == ALL_AT_ONCE else Rolling(slots, halts),
    )


# ==================================================================================================
# Host OS: packages, the kernel, time, names and hooks
# ==================================================================================================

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
_LIST_PROGRAMS = Script('for p in @names@; do ! command -v "$p" >/dev/null || echo "$p"; done')
HOST_PROBES = {
    "programs": sh(_LIST_PROGRAMS, names=[*NODE_PACKAGES, "chronyd"]),
    "mtu": Script("grep -H . /sys/class/net/*/mtu"),
    "timesyncd": Script("ls /lib/systemd/systemd-timesyncd /usr/lib/systemd/systemd-timesyncd"),
    "services": Script("""\
systemctl list-units --plain --no-legend --state active firewalld.service NetworkManager.service \\
  fapolicyd.service 'nm-cloud-setup.*' | sed 's/[.].*//'
! { grep -q ^ENABLED=yes /etc/ufw/ufw.conf && command -v ufw >/dev/null; } || echo ufw"""),
    "modules": Script("[ -e /proc/sys/net/bridge ] || modinfo br_netfilter >/dev/null || echo few"),
    # A proxy's address may hold a password.
    "proxy": Script("""\
systemctl show-environment | sed -nE '/^no_proxy=/Ip; s/^(https?|all)_proxy=.+/proxy/Ip'"""),
}
_INSTALL_BUNDLED_PACKAGES = {
    "apt-get": sh(
        WITH_APT_FUNCTIONS,
        script=Script("""\
cd @folder@; set --
for deb in ./*.deb; do
  have=$(dpkg-query -Wf '${db:Status-Status} ${Version}' "$(dpkg-deb -f "$deb" Package)" 2>&1) || :
  case $have in installed*)
    dpkg --compare-versions "${have#* }" lt "$(dpkg-deb -f "$deb" Version)" || continue ;;
  esac
  set -- "$@" "$deb"
done
install -oDir::Etc::SourceList=/dev/null -oDir::Etc::SourceParts=- -oAPT::Sandbox::User=root "$@"
"""),
    ),
    "dnf": Script("cd @folder@; dnf -y --disablerepo='*' install ./*.rpm"),
    "yum": Script("cd @folder@; yum -y --disablerepo='*' localinstall ./*.rpm"),
    "zypper": Script(
        "cd @folder@; zypper -n --disable-repositories install --allow-unsigned-rpm ./*.rpm"
    ),
}
_SET_TIME_ZONE = Script("ls @zone@; own_file /etc/localtime; ln -sfn @zone@ /etc/localtime")


def active_services(facts: Facts) -> list[str]:
    """Of those that can get in a cluster's way."""
    return facts.probes.get("services", "").split()


def link_mtu(host: Host, facts: Facts) -> int:
    link = re.escape(facts.link_with(host.address))
    found = re.search(rf"/{link}/mtu:(\d+)", facts.probes["mtu"])
    return int(found[1]) if found else 1500


class Clock(Component):
    """The time zone, and NTP by timesyncd where a host has only that, or else by chrony."""

    def runs_on(self, host: Host) -> bool:
        return True

    def zone_step(self) -> Step | None:
        if not self.spec.system.timezone:
            return None
        zone = f"/usr/share/zoneinfo/{self.spec.system.timezone}"
        return Command(
            "set the time zone",
            sh(_SET_TIME_ZONE, zone=zone),
            sh_command("test", "/etc/localtime", "-ef", zone),
            hint="Check system.timezone, and that tzdata is there.",
            id="set-the-time-zone",
        )

    def daemon(self, host: Host, facts: Facts) -> str:
        """The unit that keeps this host's time, or nothing if the file names no server."""
        if not self.spec.system.ntp_servers:
            return ""
        has_chrony = "chronyd" in facts.probes.get("programs", "").split()
        if facts.probes.get("timesyncd") and not has_chrony and not self.serves_time(host):
            return "systemd-timesyncd"
        return "chrony" if facts.package_manager == "apt-get" else "chronyd"

    def daemon_steps(self, daemon: str) -> Steps:
        config = {
            "systemd-timesyncd": HostFile(
                "/etc/systemd/timesyncd.conf.d/kubexm.conf", self.timesyncd_conf
            ),
            "chrony": HostFile("/etc/chrony/chrony.conf", self.chrony_conf),
            "chronyd": HostFile("/etc/chrony.conf", self.chrony_conf),
        }[daemon]
        return [config.step(), Service(daemon, [config.path])]

    def serves_time(self, host: Host) -> bool:
        return not {host.name, host.address}.isdisjoint(self.spec.system.ntp_servers)

    def servers(self, host: Host) -> list[str]:
        addresses = {each.name: each.address for each in self.spec.hosts}
        named = [addresses.get(name, name) for name in self.spec.system.ntp_servers]
        return [server for server in named if server != host.address]

    def timesyncd_conf(self, host: Host, facts: Facts) -> str:
        return f"[Time]\nNTP={' '.join(self.servers(host))}\n"

    def chrony_conf(self, host: Host, facts: Facts) -> str:
        lines = [f"server {name} iburst" for name in self.servers(host)]
        lines += ["driftfile /var/lib/chrony/drift", "makestep 1 3", "rtcsync"]
        if self.serves_time(host):
            lines += ["local stratum 10", *(f"allow {each.address}" for each in self.spec.hosts)]
        return "\n".join(lines) + "\n"


class SystemPackages(Component):
    """The bundle's packages, then what is still missing from the host's own sources."""

    def runs_on(self, host: Host) -> bool:
        return True

    def missing_programs(self, host: Host, facts: Facts) -> list[str]:
        needed = set(NODE_PACKAGES if is_node(host) else ("setsid", "find", "sed", "grep"))
        if self.model.minor >= 32:
            needed.discard("conntrack")
        return sorted(needed - set(facts.probes.get("programs", "").split()))

    def missing_modules(self, host: Host, facts: Facts) -> list[str]:
        """RHEL 10 keeps br_netfilter and iptables' matches apart. The package's bare name could
        bring those of another kernel."""
        is_lacking = (
            is_node(host) and facts.package_manager == "dnf" and facts.probes.get("modules")
        )
        return [f"kernel-modules-extra-{facts.kernel}"] if is_lacking else []

    def names(self, host: Host, facts: Facts) -> list[str]:
        manager, names = facts.package_manager, []
        for program in self.missing_programs(host, facts):
            for_apt, for_others = NODE_PACKAGES[program]
            as_for_apt = manager == "apt-get" or (program, manager) == ("ip", "zypper")
            names.append(for_apt if as_for_apt else for_others)
        if Clock(self.model).daemon(host, facts).startswith("chrony"):
            names.append("chrony")
        listed = self.spec.system.debs if manager == "apt-get" else self.spec.system.rpms
        return unique([*names, *self.missing_modules(host, facts), *listed])

    def bundled(self, facts: Facts) -> dict[str, Source]:
        """By their paths on the host, in a folder that is named after their contents."""
        for version in (facts.os_version, facts.os_version.partition(".")[0]):
            found = bundled_files(self.model, f"{facts.arch}/packages/{facts.os}-{version}", "")
            if found:
                name = digest_of("".join(source.sha256 for source in found.values()))[:12]
                return {f"{STATE_DIR}/packages/{name}{path}": each for path, each in found.items()}
        return {}

    def bundled_steps(self) -> Steps:
        def folder(c: RunContext) -> str:
            return posixpath.dirname(next(iter(self.bundled(c.facts))))

        upload = Upload(
            "upload the bundled packages",
            lambda c: self.bundled(c.facts),
            id="upload-the-bundled-packages",
        )
        install = run_on_change(
            "install the bundled packages",
            folder,
            lambda c: sh(_INSTALL_BUNDLED_PACKAGES[c.facts.package_manager], folder=folder(c)),
            detach=True,
            hint="Add the packages that these depend on to the bundle.",
            id="install-the-bundled-packages",
        )
        return [upload, install]

    def steps(self) -> Steps:
        return [Packages(lambda c: self.names(c.host, c.facts), id="install-packages")]


def keeps_swap(spec: Cluster) -> bool:
    return spec.kubernetes.kubelet_configuration.get("failSwapOn") is False


SYSCTL_FILE = "/etc/sysctl.d/zz-kubexm.conf"  # after a hardening file that turns forwarding off
_TURN_SWAP_OFF = Script("note 'swap on'; swapoff -a")
_SWAP_IS_OFF = Script("! grep -q '^/' /proc/swaps")
# A feature may be built in, where modprobe fails; so look for the feature first.
_HAS_FEATURE = {
    "overlay": Script("grep -qw overlay /proc/filesystems"),
    "br_netfilter": Script("[ -e /proc/sys/net/bridge ]"),
    "ip_vs": Script("[ -e /proc/net/ip_vs ]"),
}
_HAS_MODULE = Script("[ -d /sys/module/@name@ ]")
_LOAD_MODULE = Script("@is_loaded@ || modprobe @name@")
_SYSCTL_IS = Script("""[ "$(tr -s '\\t' ' ' <@path@)" = @value@ ]""")
_SET_SYSCTL = Script(
    """@is_set@ || { note 'sysctl '@path@" $(cat @path@)"; printf '%s\\n' @value@ >@path@; }"""
)


def sysctl_file(path: str, values: Mapping[str, str]) -> HostFile:
    text = "".join(f"{key} = {value}\n" for key, value in values.items())
    return HostFile(path, text, name="list sysctls for boot", id="list-sysctls-for-boot")


def set_sysctls_step(values: Mapping[str, str]) -> Step:
    tests, writes = [], []
    for key, written in values.items():
        path, value = "/proc/sys/" + key.replace(".", "/"), " ".join(written.split())
        tests.append(sh(_SYSCTL_IS, path=path, value=value))
        writes.append(sh(_SET_SYSCTL, is_set=tests[-1], path=path, value=value))
    return Command("set sysctls", sh_lines(*writes), sh_lines(*tests), id="set-sysctls")


class Kernel(Component):
    """Swap stays off after a reboot through the kubelet's unit, so /etc/fstab is never edited."""

    def modules(self) -> list[str]:
        for_proxy = ["ip_vs"] if self.spec.kubernetes.proxy_mode == "ipvs" else []
        return unique(["overlay", "br_netfilter", *for_proxy, *self.spec.system.modules])

    def sysctls(self) -> dict[str, str]:
        ours = {"net.ipv4.ip_forward": "1", "net.bridge.bridge-nf-call-iptables": "1"}
        return {**ours, **self.spec.system.sysctl_params}

    def files(self) -> list[HostFile]:
        modules = HostFile(
            "/etc/modules-load.d/kubexm.conf",
            "".join(f"{name}\n" for name in self.modules()),
            name="list kernel modules for boot",
            id="list-kernel-modules-for-boot",
        )
        return [modules, sysctl_file(SYSCTL_FILE, self.sysctls())]

    def steps(self) -> Steps:
        modules, sysctls = self.files()
        set_sysctls = set_sysctls_step(self.sysctls())
        return [self._swap(), modules.step(), self._load(), sysctls.step(), set_sysctls]

    def _swap(self) -> Step | None:
        if keeps_swap(self.spec):
            return None
        hint = "To keep swap, set kubernetes.kubeletConfiguration.failSwapOn to false."
        return Command("turn swap off", _TURN_SWAP_OFF, _SWAP_IS_OFF, hint=hint, id="turn-swap-off")

    def _load(self) -> Step:
        tests, loads = [], []
        for name in self.modules():
            tests.append(_HAS_FEATURE.get(name) or sh(_HAS_MODULE, name=name.replace("-", "_")))
            loads.append(sh(_LOAD_MODULE, is_loaded=tests[-1], name=name))
        return Command(
            "load kernel modules", sh_lines(*loads), sh_lines(*tests), id="load-kernel-modules"
        )


# Without a reload, which would drop the rules of others. A range that has a zone keeps it.
_TRUST_IN_FIREWALLD = Script("""\
for range in @ranges@; do
  for store in --permanent ''; do
    ! firewall-cmd $store --get-zone-of-source="$range" >/dev/null 2>&1 || continue
    @if_untrusted@
    [ -z "$store" ] || note "firewalld $range"
    firewall-cmd -q $store --zone=trusted --add-source="$range"
  done
done""")
_TRUST_IN_UFW = Script("""\
for range in @ranges@; do
  ! ufw show added | sed 's/ comment .*//' | grep -qxF "ufw allow from $range" || continue
  @if_untrusted@
  note "ufw $range"; ufw allow from "$range"
done""")
UNMANAGED_LINKS = "cni0 veth* vxlan.kubexm cali* tunl* vxlan.calico flannel* kube-ipvs0"


class NetworkDaemons(Component):
    """What firewalld, ufw and NetworkManager are told about the pods, on hosts that run them."""

    def steps_by_daemon(self) -> dict[str, Steps]:
        return {
            "firewalld": [self._trust_step("firewalld", _TRUST_IN_FIREWALLD)],
            "ufw": [self._trust_step("ufw", _TRUST_IN_UFW)],
            "NetworkManager": self._unmanage_steps(),
        }

    def _trust_step(self, daemon: str, template: Script) -> Step:
        ranges = [str(self.spec.network.kube_pods_cidr), str(self.spec.network.kube_service_cidr)]
        return Command(
            f"let pods through {daemon}",
            sh(template, ranges=ranges, if_untrusted=NOTHING),
            sh(template, ranges=ranges, if_untrusted=sh_command("exit", "1")),
            id=f"trust-in-{daemon}",
        )

    def network_manager_conf(self) -> str:
        names = ";".join(f"interface-name:{name}" for name in UNMANAGED_LINKS.split())
        return f"[keyfile]\nunmanaged-devices+={names}\n"

    def _unmanage_steps(self) -> Steps:
        name, text = "keep NetworkManager off the pods' links", self.network_manager_conf()
        file = File("/etc/NetworkManager/conf.d/kubexm.conf", text, name=name, id="unmanage-links")
        script = sh_command("systemctl", "reload", "NetworkManager")
        return [
            file,
            run_on_change("reload NetworkManager", text, script, id="reload-network-manager"),
        ]


HOSTS_SCRIPT, HOSTS_LIST = f"{KUBEXM_DIR}/sync-hosts", f"{KUBEXM_DIR}/hosts"
RESOLV_CONF = f"{KUBEXM_DIR}/resolv.conf"
SYNC_HOSTS = Script("""\
# Keeps kubexm's block in /etc/hosts, also after cloud-init has rewritten that file, and in the
# copies that host-network pods took when they started. With "check", fails if anything differs.
set -e
block=$(echo '# BEGIN kubexm'; cat /etc/kubexm/endpoint /etc/kubexm/hosts; echo '# END kubexm')
range='/^# BEGIN kubexm$/,/^# END kubexm$/'
for file in /etc/hosts /var/lib/kubelet/pods/*/etc-hosts; do
  current=$(sed -n "${range}p" "$file" 2>/dev/null) || :
  [ "$file" = /etc/hosts ] || [ -n "$current" ] || continue
  [ "$current" != "$block" ] || continue
  [ "$1" != check ] || exit 1
  case $current in
    '' | *'# END kubexm') ;;
    *) echo "$file has lost its '# END kubexm' line; put it back" >&2; exit 1 ;;
  esac
  rest=$(sed "${range}d" "$file")
  cp -p "$file" "$file.kubexm"
  printf '%s\\n%s\\n' "$rest" "$block" >"$file.kubexm"
  sync "$file.kubexm"
  # A file that is mounted somewhere can only be rewritten in place.
  if [ "$file" != /etc/hosts ] || [ -L "$file" ] || ! mv "$file.kubexm" "$file" 2>/dev/null; then
    cat "$file.kubexm" >"$file"; rm "$file.kubexm"
  fi
done
""")
_UPDATE_HOSTS = Script("note 'block /etc/hosts'; sh /etc/kubexm/sync-hosts")
RESOLVER_SCRIPT = f"{KUBEXM_DIR}/choose-resolver"
CHOOSE_RESOLVER = Script("""\
# Chooses the pods' resolver file: a loopback resolver would send CoreDNS round in a circle, and
# with none it does not start. With "check", fails if the choice would change.
set -e
chosen=/etc/kubexm/resolv.conf usable='' text=''
servers() { sed -nE 's/^nameserver[[:space:]]+([[:alnum:]_.:]+).*/\\1/p' "$1" 2>/dev/null || :; }
for file in /etc/resolv.conf /run/systemd/resolve/resolv.conf; do
  remote=$(servers $file | grep -vE '^(127[.]|::1$)') || continue
  usable="$usable $remote"
  [ "$remote" = "$(servers $file)" ] || continue
  [ "$(readlink $chosen)" != $file ] || exit 0
  [ "$1" != check ] || exit 1
  ln -sfn $file $chosen; exit
done
# At boot a file may be empty only until DHCP has answered.
if [ "$1" = start ] && [ -e $chosen ] && [ -z "$usable$(servers $chosen)" ]; then exit 0; fi
[ -n "$usable" ] || usable=@address@
for server in $usable; do
  echo "$text" | grep -qxF "nameserver $server" || text=$(echo "$text"; echo "nameserver $server")
done
text=$(echo "$text" | grep .)
if [ ! -L $chosen ] && [ "$(cat $chosen 2>/dev/null)" = "$text" ]; then exit 0; fi
[ "$1" != check ] || exit 1
echo "$text" >$chosen.new; mv $chosen.new $chosen
""")
_WITH_ARGUMENT = Script("set -- @argument@\n@script@")


def resolver_script(host: Host) -> Script:
    return sh(CHOOSE_RESOLVER, address=host.address)


class NameResolution(Component):
    """Our block of /etc/hosts, and the resolver file that pods get."""

    def files(self) -> list[HostFile]:
        names = "".join(sorted(f"{host.address} {host.name}\n" for host in self.spec.hosts))
        names += "".join(f"{line}\n" for line in self.spec.dns.node_etc_hosts)
        return [
            HostFile(HOSTS_SCRIPT, SYNC_HOSTS),
            HostFile(HOSTS_LIST, names, name="list the hosts' names", id="list-the-hosts-names"),
        ]

    def steps(self) -> Steps:
        def choose(argument: str, c: RunContext) -> Script:
            return sh(_WITH_ARGUMENT, argument=argument, script=resolver_script(c.host))

        resolver = Command(
            "choose the pods' resolver",
            partial(choose, "now"),
            partial(choose, "check"),
            id="choose-the-pods-resolver",
        )
        return [*super().steps(), self.update_step(), resolver]

    def update_step(self, id: str = "update-etc-hosts") -> Step:
        def is_current(c: RunContext) -> Script | bool:
            if would_change(c) & {ENDPOINT_FILE, HOSTS_LIST}:
                return False
            return sh_command("sh", HOSTS_SCRIPT, "check")

        return Command("update /etc/hosts", _UPDATE_HOSTS, is_current, id=id)


_RUN_HOOK = Script("""\
mkdir -p @folder@; cd @folder@; printf %s @text@ >.hook
"$(command -v bash || echo sh)" .hook""")

_STATE_IS_PRIVATE = Script('[ "$(stat -c %a /var/lib/kubexm)" = 700 ]')


def hook_materials(hook: Hook) -> dict[str, Source]:
    """By their paths below the hook's folder. The order is part of a stored digest."""
    files = {path.name: Source.of(path) for path in hook.materials if not path.is_dir()}
    for folder in filter(Path.is_dir, hook.materials):
        for name, source in folder_members(folder).items():
            files[f"{folder.name}/{name}"] = source.hashed()
    return files


def hook_keys(hooks: Sequence[Hook], moment: str, home: Path) -> list[str]:
    """Each names a hook's folder and marker. Materials tell apart those that share a script."""
    keys = []
    first: dict[str, str] = {}  # each script's first materials
    for hook in hooks:
        materials = "".join(f"\n{os.path.relpath(path, home)}" for path in hook.materials)
        is_first = first.setdefault(hook.bash, materials) == materials
        keys.append(digest_of(moment + hook.bash + ("" if is_first else f"\0{materials}"))[:12])
    return keys


def hook_steps(hook: Hook, key: str) -> Steps:
    """A hook runs once on a host, and again if its script or its materials change."""
    folder, title = f"{STATE_DIR}/hooks/{key}", hook.name or digest_of(hook.bash)[:6]

    def materials(c: RunContext) -> dict[str, Source]:
        files = c.cache("task").remember(folder, partial(hook_materials, hook))
        return {f"{folder}/{name}": source for name, source in files.items()}

    restrict = Command(
        "keep the hook's folder for root alone",
        sh_command("chmod", "700", STATE_DIR),
        _STATE_IS_PRIVATE,
        id="restrict-the-state-folder",
    )
    upload = Upload("upload a hook's materials", materials, None, id="upload-a-hook-s-materials")
    run = run_on_change(
        f"run the hook {title}",
        lambda c: "".join(source.sha256 for source in materials(c).values()),
        sh(_RUN_HOOK, folder=folder, text=hook.bash),
        marker=f"hook-{key}",
        detach=True,
        timeout=3600,
        id=slug(f"run-the-hook-{title}"),
    )
    return [restrict, upload, run] if hook.materials else [run]


# ==================================================================================================
# Container runtime: containerd, its registries and its images
# ==================================================================================================

CONTAINERD_CONFIG, REGISTRY_HOSTS = "/etc/containerd/config.toml", "/etc/containerd/certs.d"
CONTAINERD_UNIT = f"{UNITS}/containerd.service"
CONTAINERD_DROP_INS = "/etc/containerd/conf.d"  # for vendors' files, which kubexm never touches
CONTAINERD_PROXY = f"{KUBEXM_DIR}/containerd-proxy.env"  # in a unit, any user could read it
CONTAINERD_AS_WRITTEN = f"{STATE_DIR}/containerd.toml"  # by which an edit by hand is told
CRI_TABLE = 'plugins."io.containerd.grpc.v1.cri"'
RUNC_TABLE = f"{CRI_TABLE}.containerd.runtimes.runc"
RUNTIME_LABEL = "runtime.kubexm.io/"  # with a runtime's name, on the nodes that have it
# What containerd makes of a configuration and its drop-ins may hold logins, and is not printed.
_TRY_CONTAINERD_CONFIG = Script("""\
for program in @programs@; do
  [ -x "$program" ] || { echo "the runtime $program is not installed" >&2; exit 1; }
done
draft=$(mktemp /var/lib/kubexm/containerd-XXXXXX); trap 'rm -f "$draft"' EXIT
@print@ >"$draft"
merged=$(containerd --config "$draft" config dump)
echo "$merged" | grep -qF -e @runc@ || {
  echo 'a file in /etc/containerd/conf.d would replace all settings for Kubernetes' >&2; exit 1
}
echo "$merged" | grep -qF -e @pause@ || echo masked""")
PINNED = "io.cri-containerd.pinned"
CAP_SYS_RESOURCE = 1 << 24
_EACH_UNLISTED_REGISTRY_FILE = Script("""\
for file in /etc/containerd/certs.d/*/*; do
  { [ -e "$file" ] && noted "file $file"; } || continue
  case " "@listed@" " in *" $file "*) ;; *) @action@ ;; esac
done""")
_REMOVE_THE_FILE = Script('rm "$file"')
# Under cgroup v1, systemd moves a node's first containers out of their devices cgroups. runc then
# lists no process for them, so the next containerd to start would discard them as leaked.
_REUNITE_CGROUPS = Script("""\
cgroups=/sys/fs/cgroup
grep -sho '"devices":"/[^"]*' /run/containerd/runc/k8s.io/*/state.json | while read -r entry; do
  group=${entry#*"$cgroups"/devices/}
  ! grep -qs . "$cgroups/devices/$group/cgroup.procs" || continue
  while read -r pid; do
    echo "$pid" >"$cgroups/devices/$group/cgroup.procs" || :
  done <"$cgroups/systemd/$group/cgroup.procs" || :
done""")
_IMPORT_IMAGES = Script("ctr -n k8s.io images import --local - >/dev/null")
_UNPIN_IMAGE = Script(
    "ctr -n k8s.io images label @image@ io.cri-containerd.pinned= >/dev/null 2>&1 || :"
)
CRICTL_CONFIG = "/etc/crictl.yaml"
CRICTL_SETTINGS = "runtime-endpoint: unix:///run/containerd/containerd.sock\ntimeout: 10\n"
_EXISTS = Script("[ -e @path@ ] || [ -L @path@ ]")
_LINK_KUBECONFIG = Script(
    "own_file /root/.kube/config; ln -s /etc/kubernetes/admin.conf /root/.kube/config"
)


def toml_key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else toml_value(key)


def toml_value(value: object) -> str:
    """JSON's strings, numbers and booleans are TOML's too."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml_key(k)} = {toml_value(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml_value, value))}]"
    return json.dumps(value, ensure_ascii=False)


def toml(tables: Mapping[str, Mapping[str, object]]) -> str:
    parts = []
    for name, table in tables.items():
        lines = [f"[{name}]"] if name else []
        lines += [f"{toml_key(key)} = {toml_value(each)}" for key, each in table.items()]
        parts.append("".join(f"{line}\n" for line in lines))
    return "\n".join(parts)


def merge_into_tables(
    tables: dict[str, dict[str, object]], settings: Mapping[str, object], name: str = ""
) -> None:
    for key, value in settings.items():
        if isinstance(value, dict):
            merge_into_tables(tables, value, f"{name}.{toml_key(key)}".lstrip("."))
        else:
            tables.setdefault(name, {})[key] = value


def toml_settings(text: str) -> list[str]:
    """Each with its table, less layout and quotes: a vendor's tool writes the file anew."""
    table, settings, statement = "", [], ""
    for line in text.splitlines():
        statement += re.sub(r"""(^|\s)#[^"']*$|^\s*#.*""", "", line)
        is_quoting = len(re.findall(r"\"{3}|'{3}", statement)) % 2
        if is_quoting or statement.count("[") > statement.count("]"):
            continue
        bare, statement = re.sub(r"""["'\s]""", "", statement).replace(",]", "]"), ""
        if header := re.fullmatch(r"\[+(.+?)\]+", bare):
            table = f"{header[1]}."
        elif bare and bare not in ("imports=[]", f"imports=[{CONTAINERD_DROP_INS}/*.toml]"):
            settings.append(table + bare)
    return [*settings, *([table + statement] if statement else [])]


def containerd_edits(written: str | None, present: str, wanted: str) -> list[str]:
    """What somebody changed in the file that was `written`, and that the `wanted` one would undo.

    The release 79db149 kept no copy. There, what kubexm itself may have changed is passed over.
    """
    before, now, after = map(toml_settings, (written or wanted, present, wanted))
    edits = [line for line in now if line not in before and line not in after]
    keys = {line.partition("=")[0] for line in now}
    if written:
        gone = [line for line in before if line in after and line.partition("=")[0] not in keys]
        edits += [f"{line.partition('=')[0]} (taken out)" for line in gone if now]
    else:
        ours = r"\.(sandbox_image|restrict_oom_score_adj|auth\.username|auth\.password)="
        edits = [line for line in edits if not re.search(ours, line)]
    return list(map(without_login, edits))


def without_login(setting: str) -> str:
    key, equals, value = setting.partition("=")
    if not equals and not setting.endswith("(taken out)"):
        return "(a line that is no setting, not shown)"
    if re.search(r"(?i)auth|passw|token|secret|user|header|key", setting) or "@" in value:
        return f"{key}=***" if equals else setting
    return setting


class ContainerdFile(File):
    """containerd's configuration. `guard` may keep it from being written."""

    def __init__(self, file: HostFile, guard: Action) -> None:
        super().__init__(
            file.path, lambda c: file.text(c.host, c.facts), file.mode, file.name, id=file.id
        )
        self.guard = guard

    def run(self, c: RunContext) -> None:
        self.guard(c)
        c.runner.run(sh_command("rm", "-f", CONTAINERD_AS_WRITTEN))
        super().run(c)
        c.runner.run(sh_command("cp", "-p", self.path, CONTAINERD_AS_WRITTEN))


def ctr(*arguments: str) -> Script:
    return sh_command("ctr", "-n", "k8s.io", *arguments)


class Containerd(Component):
    """Restarting it leaves its containers running."""

    units = ("containerd",)

    def needs(self) -> Needs:
        return Needs(binaries=CONTAINERD_BINARIES, images=["pause"])

    def fixed_settings(self) -> dict[str, object]:
        return {"registry.containerdDataDir": self.spec.registry.containerd_data_dir}

    def data_dirs(self) -> list[str]:
        root = self.spec.registry.containerd_data_dir
        return [root, "/etc/containerd", "/run/containerd", "/opt/containerd"]

    def files(self) -> list[HostFile]:
        return [*self.registry_files(), *self._own_files()]

    def _own_files(self) -> list[HostFile]:
        name, id = "configure containerd", "configure-containerd"
        config = HostFile(CONTAINERD_CONFIG, self.config, 0o600, name, id)
        return [config, HostFile(CONTAINERD_UNIT, self.unit)]

    def settings_of(self, host: Host) -> ContainerdSpec:
        """The cluster's, with those of the host's pools over them."""
        own = self.spec.containerd
        for pool in self.spec.pools_of(host):
            over = pool.containerd
            own = ContainerdSpec(
                merged(own.config, over.config),
                {**own.runtimes, **over.runtimes},
                over.proxy or own.proxy,
                [*own.no_proxy, *over.no_proxy],
            )
        return own

    def imports(self, host: Host) -> bool:
        """Only where it is of use, so that the other hosts keep their file as it is."""
        own = self.settings_of(host)
        return bool(own.config or own.runtimes) or self.model.state(host).has_containerd_drop_ins

    def config(self, host: Host, facts: Facts) -> str:
        return toml(self._tables(host, facts))

    def _tables(self, host: Host, facts: Facts) -> dict[str, dict[str, object]]:
        """Version 2, which 1.7 reads as it is and 2.x migrates when it starts."""
        registry = self.spec.registry
        tables: dict[str, dict[str, object]] = {
            "": {"version": 2, "root": registry.containerd_data_dir},
            CRI_TABLE: {
                "sandbox_image": self.model.images["pause"],
                # In a container without this capability, no pod could start otherwise.
                "restrict_oom_score_adj": not facts.capabilities & CAP_SYS_RESOURCE,
            },
            f"{CRI_TABLE}.cni": {"bin_dir": "/opt/cni/bin", "conf_dir": "/etc/cni/net.d"},
            RUNC_TABLE: {"runtime_type": RUNC_SHIM},
            f"{RUNC_TABLE}.options": {"SystemdCgroup": True, "BinaryName": f"{BIN}/runc"},
            f"{CRI_TABLE}.registry": {"config_path": REGISTRY_HOSTS},
        }
        for server, auth in registry.auths.items():
            if auth.password:
                name = f'{CRI_TABLE}.registry.configs."{registry_server(server)}".auth'
                tables[name] = {"username": auth.username, "password": auth.password.reveal()}
        if self.imports(host):
            tables[""]["imports"] = [f"{CONTAINERD_DROP_INS}/*.toml"]
        own = self.settings_of(host)
        for name, runtime in own.runtimes.items():
            ours = {"SystemdCgroup": True, "BinaryName": runtime.binary} if runtime.binary else {}
            table = {"runtime_type": runtime.type, "options": {**ours, **runtime.options}}
            merge_into_tables(tables, table, f"{CRI_TABLE}.containerd.runtimes.{name}")
        merge_into_tables(tables, own.config)
        return tables

    def _guard_config(self, c: RunContext) -> None:
        if self.model.state(c.host).joined:
            self.refuse_edits(c)
        if self.imports(c.host):
            self._try_config(c)

    def _try_config(self, c: RunContext) -> None:
        """A drop-in of another version can make containerd forget our settings, without a word."""
        tables, runtimes = self._tables(c.host, c.facts), self.settings_of(c.host).runtimes
        pause = str(tables[CRI_TABLE]["sandbox_image"])
        script = sh(
            _TRY_CONTAINERD_CONFIG,
            programs=[each.binary for each in runtimes.values() if each.binary],
            print=print_script(toml(tables)),
            runc=str(tables[f"{RUNC_TABLE}.options"]["BinaryName"]),
            pause=pause,
        )
        reply = c.runner.attempt(script, "try containerd's new configuration")
        if reply.status:
            raise KubexmError(
                f"{last_lines(reply.stderr, 3)}\nThe file was left as it was. Check "
                "containerd.config and containerd.runtimes. A vendor's file must have version = 2, "
                "and before containerd 2.0 repeat the whole table of each plugin that it names"
            )
        if reply.stdout:
            c.notice(
                f"on {c.host.name}, a file in {CONTAINERD_DROP_INS} names another pause image "
                f"than {pause}; have its tool write it anew"
            )
        for key in unique(re.findall(r'unknown key in TOML.* key="?([^"=\n]+)', reply.stderr)):
            c.notice(f"containerd does not know the key {key}, and ignores it")

    def refuse_edits(self, c: RunContext) -> None:
        present, wanted = c.runner.read(CONTAINERD_CONFIG) or "", self.config(c.host, c.facts)
        if present == wanted:
            return
        if edits := containerd_edits(c.runner.read(CONTAINERD_AS_WRITTEN), present, wanted):
            fix = (
                "Put them in the cluster file (containerd.config, containerd.runtimes, "
                f"registry.auths) or in a file in {CONTAINERD_DROP_INS}. Or remove "
                f"{CONTAINERD_CONFIG}, to have it written anew"
            )
            heading = f"{CONTAINERD_CONFIG} has edits that this would erase:"
            raise KubexmError("\n".join([heading, *unique(edits)[:LINES_SHOWN], fix]))

    def edits_step(self) -> Step:
        name, id = "look for edits to containerd's file", "look-for-edits-to-containerd"
        return Call(name, self.refuse_edits, changes=False, id=id)

    def proxy_environment(self, host: Host, facts: Facts) -> str:
        """Its CNI plugins inherit it, and must reach the API and the pods directly."""
        own, spec = self.settings_of(host), self.spec
        endpoint, network = spec.control_plane_endpoint, spec.network
        direct = [
            *("localhost", "127.0.0.0/8", endpoint.domain, endpoint.address),
            str(own_networks(facts).get(host.address, host.address)),
            *map(str, (network.kube_pods_cidr, network.kube_service_cidr)),
            *(".svc", f".{spec.kubernetes.dns_domain}"),
            spec.registry.private_registry.partition("/")[0],
            *re.findall(r"[^, ]+", ",".join(own.no_proxy)),
        ]
        url = url_quote(own.proxy.reveal(), safe=":/@%[]") if own.proxy else ""
        url = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", url)  # one in a password
        values = {"http": url, "https": url, "no": ",".join(unique(filter(None, direct)))}
        lines = [f"{kind}_proxy={v}\n{kind.upper()}_PROXY={v}\n" for kind, v in values.items()]
        return "".join(lines) if url else ""

    @cached_property
    def _has_proxy(self) -> bool:
        return any(each.proxy for each in self.spec.all_containerd)

    def unit(self, host: Host, facts: Facts) -> str:
        service = [
            "Type=notify",
            *([f"EnvironmentFile={CONTAINERD_PROXY}"] if self.settings_of(host).proxy else []),
            f"ExecStart={BIN}/containerd",
            "Delegate=yes",
            "KillMode=process",
            "Restart=always",
            "RestartSec=2",
            "LimitNOFILE=1048576",
            "LimitNPROC=infinity",
            "TasksMax=infinity",
            "OOMScoreAdjust=-999",
        ]
        return unit_file("containerd", service, "local-fs.target")

    def drop_ins(self) -> list[HostFile]:
        return [drop_in("containerd", self.proxy_settings)]

    def proxy_settings(self, host: Host, facts: Facts) -> str:
        """It keeps the host's proxy, for registries. Its CNI plugins call the API without one."""
        listed = re.findall(r"^no_proxy=(.*)", facts.probes.get("proxy", ""), re.I | re.M)
        ours = [self.spec.control_plane_endpoint.domain, str(self.spec.network.kube_service_cidr)]
        names = unique([*re.findall(r"[\w.:/*-]+", " ".join(listed), re.ASCII), *ours])
        return f"[Service]\nEnvironment=NO_PROXY= no_proxy={','.join(names)}\n"

    def registry_files(self) -> Iterator[HostFile]:
        """For each registry that needs more than HTTPS with a public CA."""
        registry = self.spec.registry
        mirrored = ["docker.io"] if registry.registry_mirrors else []
        for server in unique([*registry.auths, *self._insecure_servers(), *mirrored]):
            if ca_file := self._auth(server).ca_file:
                yield HostFile(
                    f"{REGISTRY_HOSTS}/{server}/ca.crt",
                    local_file(ca_file),
                    name=f"trust the CA of {server}",
                    id=slug(f"trust-the-ca-of-{server}"),
                )
            yield HostFile(
                f"{REGISTRY_HOSTS}/{server}/hosts.toml",
                self.hosts_toml(server),
                name=f"configure the registry {server}",
                id=slug(f"configure-the-registry-{server}"),
            )
        if registry.private_registry and not registry.namespace_override:
            yield HostFile(
                f"{REGISTRY_HOSTS}/_default/hosts.toml",
                self.default_hosts_toml(),
                name="use the private registry first for every image",
                id="look-for-every-image-in-the-private-registry-first",
            )

    def hosts_toml(self, server: str) -> str:
        served, plain = registry_server(server), self._auth(server).plain_http
        urls = list(self.spec.registry.registry_mirrors) if server == "docker.io" else []
        if not plain:
            urls.append(f"https://{served}")
        if plain or server in self._insecure_servers():
            urls.append(f"http://{served}")
        tables = {"": {"server": urls[-1], **self._trust(server)}}
        for url in urls:
            trust = self._trust(server if served in url else url.split("/")[2])
            tables[f'host."{url}"'] = {"capabilities": ["pull", "resolve"], **trust}
        return toml(tables)

    def default_hosts_toml(self) -> str:
        """Finds pushed images under their upstream names."""
        server, slash, path = self.spec.registry.private_registry.partition("/")
        scheme = "http" if self._auth(server).plain_http else "https"
        mirror = {"capabilities": ["pull", "resolve"], "override_path": True, **self._trust(server)}
        return toml({f'host."{scheme}://{server}/v2{slash}{path}"': mirror})

    def _auth(self, server: str) -> RegistryAuth:
        return self.spec.registry.auths.get(server, RegistryAuth())

    def _insecure_servers(self) -> list[str]:
        listed = self.spec.registry.insecure_registries
        return [re.sub(r"^\w+://|/.*", "", name) for name in listed]

    def _trust(self, server: str) -> dict[str, object]:
        auth = self._auth(server)
        return given(
            ca=auth.ca_file and f"{REGISTRY_HOSTS}/{server}/ca.crt",
            skip_verify=auth.skip_tls_verify or server in self._insecure_servers(),
        )

    def install_step(self) -> Step:
        name = "install containerd and runc"
        return install_binaries(
            self.model, name, CONTAINERD_BINARIES, "install-containerd-and-runc"
        )

    def steps(self) -> Steps:
        """Its files. They take effect with `service`."""
        registries = list(self.registry_files())
        listed = " ".join(file.path for file in registries)
        remove_unlisted = Command(
            "remove the files of unlisted registries",
            sh(_EACH_UNLISTED_REGISTRY_FILE, listed=listed, action=_REMOVE_THE_FILE),
            sh(_EACH_UNLISTED_REGISTRY_FILE, listed=listed, action=["exit", "1"]),
            id="forget-unlisted-registries",
        )
        config, unit = self._own_files()
        proxy = HostFile(CONTAINERD_PROXY, self.proxy_environment, 0o600)
        return [
            *(file.step() for file in registries),
            remove_unlisted,
            ContainerdFile(config, self._guard_config),
            proxy.step() if self._has_proxy else None,
            unit.step(),
        ]

    def service(self) -> Step:
        """systemd returns from the start only once containerd serves."""
        hint = "If the program does not start at all, bundle a static build of it."
        restart_on = [
            CONTAINERD_CONFIG,
            CONTAINERD_UNIT,
            f"{BIN}/containerd",
            *([CONTAINERD_PROXY] if self._has_proxy else []),
            drop_in_path("containerd"),
        ]
        return Service(
            "containerd", restart_on, guard=lambda c: c.runner.run(_REUNITE_CGROUPS), hint=hint
        )

    def import_step(
        self, name: str, images: Callable[[Host, Facts], list[Image]], id: str
    ) -> Step | None:
        """Images are pinned, or the kubelet would delete unused ones that it cannot pull again."""
        if self.spec.registry.private_registry:
            return None

        def has_all(c: RunContext) -> bool:
            pinned = pinned_images(c.runner.run(ctr("images", "ls")))
            c.memory["lacking"] = [
                image
                for image in images(c.host, c.facts)
                if pinned.get(image.name) != image.descriptor["digest"]
            ]
            return not c.memory["lacking"]

        def load(c: RunContext) -> None:
            for archive, held in group_by(c.memory["lacking"], lambda each: each.archive).items():
                pins = [ctr("images", "label", image.name, f"{PINNED}=pinned") for image in held]
                source = self.model.opened_bundle.files[archive]
                c.runner.pipe(source, sh_lines(_IMPORT_IMAGES, *pins))

        return Call(name, load, has_all, limits=UPLOADS, cost=6, timeout=3600, id=id)

    def unpin_script(self, images: Iterable[str]) -> Script:
        return sh_lines(*(sh(_UNPIN_IMAGE, image=image) for image in images))


class OperatorTools(Component):
    """crictl, where the bundle has it, and kubectl for root. A site's own settings are kept."""

    def crictl_steps(self) -> Steps:
        def is_needless(c: RunContext) -> object:
            is_bundled = bundled_files(self.model, f"{c.facts.arch}/bin", BIN, ["crictl"])
            return not is_bundled or sh(_EXISTS, path=CRICTL_CONFIG)

        configure = Call(
            "configure crictl",
            lambda c: c.runner.write(CRICTL_CONFIG, CRICTL_SETTINGS),
            is_needless,
            id="configure-crictl",
        )
        install = install_binaries(self.model, "install crictl", ["crictl"], "install-crictl")
        return [install, configure]

    def kubectl_step(self) -> Step:
        """A link, since a copy would outlive its certificate."""
        has_one = sh(_EXISTS, path="/root/.kube/config")
        return Command("give root a kubeconfig", _LINK_KUBECONFIG, has_one, id="link-kubeconfig")


class RuntimeClasses(Component):
    """One for each further runtime, which sends its pods to the nodes that have that."""

    def names(self) -> list[str]:
        return sorted({name for each in self.spec.all_containerd for name in each.runtimes})

    def item(self, name: str) -> dict[str, object]:
        return {
            "apiVersion": "node.k8s.io/v1",
            "kind": "RuntimeClass",
            "metadata": {"name": name, "labels": {f"{RUNTIME_LABEL}name": name}},
            "handler": name,
            "scheduling": {"nodeSelector": {RUNTIME_LABEL + name: "true"}},
        }

    def steps(self) -> Steps:
        """For one control plane."""
        names = self.names()
        unlisted = [f"{RUNTIME_LABEL}name", *(f"{RUNTIME_LABEL}name!={name}" for name in names)]
        script = sh_lines(
            *(self.api.apply_script(self.item(name)) for name in names),
            self.api.kubectl("delete", "runtimeclasses", "-l", ",".join(unlisted)),
        )
        apply = self.api.apply_on_change(
            "apply the RuntimeClasses",
            " ".join(names),
            script,
            only_undoes=not names,
            id="apply-runtime-classes",
        )
        return [apply]


def pinned_images(listing: str) -> dict[str, str]:
    """From the output of `ctr images ls`: each pinned image's digest, by its name."""
    rows = map(str.split, listing.splitlines())
    return {row[0]: row[2] for row in rows if row and f"{PINNED}=pinned" in row[-1]}


# ==================================================================================================
# Kubeadm: its documents, in the version that each Kubernetes needs, and its certificates
# ==================================================================================================

KUBEADM_CONFIG = f"{KUBEXM_DIR}/kubeadm.yaml"
DISCOVERY_CONF = f"{KUBEXM_DIR}/discovery.conf"
TOKEN_DESCRIPTION = "made by kubexm"
CONTROL_PLANE_TAINT = {"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"}
_HAS_CERTIFICATE = Script("{ [ -s @file@.crt ] && [ -s @file@.key ]; } || exit 1")
_ISSUE_CERTIFICATE = Script("""\
if [ ! -s @file@.crt ] || [ ! -s @file@.key ]; then
  rm -f @file@.crt @file@.key
  kubeadm init phase certs @name@ --config @config@; sync @file@.crt @file@.key
fi""")


class Kubeadm(Component):
    """It issues etcd's certificates too, so every host has it."""

    def runs_on(self, host: Host) -> bool:
        return True

    def needs(self) -> Needs:
        return Needs(binaries=["kubeadm"])

    def data_dirs(self) -> list[str]:
        return [KUBEXM_DIR, KUBERNETES_DIR]

    def steps(self) -> Steps:
        return [install_binaries(self.model, "install kubeadm", ["kubeadm"], "install-kubeadm")]

    def document(self, kind: str, **body: object) -> dict[str, object]:
        version = "v1beta4" if self.model.minor >= 31 else "v1beta3"
        return {"apiVersion": f"kubeadm.k8s.io/{version}", "kind": kind, **body}

    def extra_args(self, flags: Mapping[str, str]) -> dict[str, object]:
        listed = [{"name": name, "value": value} for name, value in sorted(flags.items())]
        return given(extraArgs=listed if self.model.minor >= 31 else dict(sorted(flags.items())))

    def certificate_validity(self) -> dict[str, object]:
        seconds = self.spec.kubernetes.certificate_validity
        if not seconds or self.model.minor < 31:
            return {}
        return {"certificateValidityPeriod": f"{seconds:.0f}s"}

    def taints(self, host: Host) -> list[Mapping[str, object]]:
        """A control plane takes workloads if it is a worker too, or if there is no worker."""
        owners = self.spec.labellers_of(host)
        listed = {(taint.key, taint.effect): taint for each in owners for taint in each.taints}
        own = [
            given(key=each.key, value=each.value, effect=each.effect) for each in listed.values()
        ]
        takes_workloads = WORKER in host.roles or not self.model.has_workers
        return [*([] if takes_workloads else [CONTROL_PLANE_TAINT]), *own]

    def _node_registration(self, host: Host) -> dict[str, object]:
        """kubeadm pulls nothing: the images are there, or the kubelet pulls with our logins."""
        return {
            "name": host.name,
            "criSocket": "unix:///run/containerd/containerd.sock",
            "taints": self.taints(host),
            "imagePullPolicy": "Never",
        }

    def _api_endpoint(self, host: Host) -> dict[str, object]:
        port = self.spec.control_plane_endpoint.bind_port
        return {"localAPIEndpoint": {"advertiseAddress": host.address, "bindPort": port}}

    def init_configuration(self, host: Host) -> dict[str, object]:
        return self.document(
            "InitConfiguration",
            **self._api_endpoint(host),
            nodeRegistration=self._node_registration(host),
            bootstrapTokens=[{"description": TOKEN_DESCRIPTION, "ttl": "10m"}],
        )

    def join_configuration(self, host: Host, token: str) -> dict[str, object]:
        return self.document(
            "JoinConfiguration",
            nodeRegistration=self._node_registration(host),
            discovery={"file": {"kubeConfigPath": DISCOVERY_CONF}, "tlsBootstrapToken": token},
            **given(controlPlane=CONTROL_PLANE in host.roles and self._api_endpoint(host)),
        )


def yaml_documents(*documents: Mapping[str, object]) -> str:
    return "---\n".join(map(to_json, documents))


def image_meta(image: str) -> dict[str, str]:
    """Pinned to the bundle's, since the tags that kubeadm asks for change between patches."""
    repository, tag = split_image(image)
    return {"imageRepository": repository.rpartition("/")[0], "imageTag": tag}


def init_phase(*phase: str, config: str = KUBEADM_CONFIG) -> Script:
    return sh_command("kubeadm", "init", "phase", *phase, "--config", config)


def issue_certs_script(config: str, certificates: Mapping[str, str]) -> Script:
    """Makes each missing certificate, given as kubeadm's name and the file's."""
    return sh_lines(
        *(
            sh(_ISSUE_CERTIFICATE, name=name, file=f"{PKI}/{file}", config=config)
            for name, file in certificates.items()
        )
    )


def issue_certs_step(name: str, config: str, certificates: Mapping[str, str], id: str) -> Step:
    tests = [sh(_HAS_CERTIFICATE, file=f"{PKI}/{file}") for file in certificates.values()]
    script = issue_certs_script(config, certificates)
    return Command(name, script, sh_lines(*tests), detach=True, cost=2, id=id)


def renew_certs_script(config: str, names: Iterable[str]) -> Script:
    renew = ["kubeadm", "certs", "renew"]
    return sh_lines(*(sh_command(*renew, name, "--config", config) for name in names))


def kubeconfig_text(user: str, clusters: Mapping[str, object], login: Mapping[str, str]) -> str:
    """A context for each cluster entry. The first is the current one."""
    contexts = [{"name": name, "context": {"cluster": name, "user": user}} for name in clusters]
    return to_json(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": next(iter(clusters)),
            "clusters": [{"name": name, "cluster": entry} for name, entry in clusters.items()],
            "contexts": contexts,
            "users": [{"name": user, "user": login}],
        }
    )


# ==================================================================================================
# Etcd: under systemd, stacked or external, and its membership
# ==================================================================================================

ETCD_UNIT, ETCD_BOOTSTRAP = f"{UNITS}/etcd.service", f"{KUBEXM_DIR}/etcd-bootstrap.env"
ETCD_PKI_CONFIG = f"{KUBEXM_DIR}/etcd-pki.yaml"
ETCD_TOOLS = ("etcdctl", "etcdutl")
ETCD_BINARIES = ("etcd", *ETCD_TOOLS)
# Certificates, by kubeadm's name and the file's.
ETCD_CA = {"etcd-ca": "etcd/ca"}
ETCD_CERTIFICATES = {
    "etcd-server": "etcd/server",
    "etcd-peer": "etcd/peer",
    "etcd-healthcheck-client": "etcd/healthcheck-client",
}
ETCD_CLIENT_CERTIFICATE = {"apiserver-etcd-client": "apiserver-etcd-client"}
ETCD_JOURNAL = sh(JOURNAL, unit="etcd", lines=8)
ETCD_POD_LOGS = Script("tail -qn 4 /var/log/pods/kube-system_etcd-*/etcd/*.log")
# Hosts have this text in snapshot-etcd, so it may not change.
ETCDCTL = Script(
    "etcdctl --cacert /etc/kubernetes/pki/etcd/@trusted@.crt "
    "--cert /etc/kubernetes/pki/etcd/healthcheck-client.crt "
    "--key /etc/kubernetes/pki/etcd/healthcheck-client.key --dial-timeout 2s "
    "--endpoints @endpoints@ @arguments@"
)
_ETCD_IS_STARTED = Script("systemctl is-active etcd | grep -q '^activ'")
_ETCD_IS_STOPPED = Script("systemctl is-active etcd | grep -qE '^(inactive|failed)'")

# Its restart is only queued, and until that job has ended the old process may be what answers.
_NEW_ETCD_IS_HEALTHY = Script("""\
if systemctl list-jobs --no-legend etcd.service | grep -q etcd; then
  echo 'its start has not finished' >&2; exit 1
fi
@is_healthy@""")
# Data from a membership that has ended would keep the new member from starting.
_SET_OLD_MEMBER_ASIDE = Script("""\
@stop@
[ ! -d @data@/member ] || mv @data@/member @data@/member.removed-"$(date +%s)"
""")
_STOP_ETCD_UNIT = Script("systemctl stop etcd 2>/dev/null || :")
# Its API server goes too: it may have cached what an empty member told it.
_STOP_ETCD_POD = Script("""\
rm -f /etc/kubernetes/manifests/etcd.yaml
for pod in etcd kube-apiserver; do @kill@ || :; done""")
# A member that finds its folder empty may make a new log, and is then turned away by the leader.
# One that has served and is a learner now was being added back.
_ETCD_LOSS = Script("""\
applied=/var/lib/kubexm/applied
is_stacked() {
  [ -e $applied/manifests/etcd.yaml ] && [ -e $applied/joined ] &&
    [ -s /etc/kubernetes/kubelet.conf ]
}
lacks_mount() {
  findmnt --fstab -nro TARGET | while read -r point; do
    case @data@/ in "$point"/*) mountpoint -q "$point" || echo "$point" ;; esac
  done | grep -q .
}
last_word() {
  { journalctl -b -u etcd -n 300 -o cat
    find /var/log/pods/kube-system_etcd-*/etcd -name '*.log' -printf '%T@ %p\\n' | sort -n |
      cut -d' ' -f2 | xargs -r tail -qn 300
  } | grep -oE 'truncated, or lost|permanently removed|ready to serve client' | tail -n 1
}
report() { if lacks_mount; then echo unmounted; else echo "$1"; fi; }
if [ ! -e $applied/etcd-member ] && ! is_stacked; then :
elif [ ! -d @data@/member/wal ]; then report lost
elif ! keys=$(@find_cluster@); then last_word | grep -qv ready && report lost
elif [ -z "$keys" ]; then report empty
elif @status@ | grep -q '"isLearner":true'; then echo lost
fi""")
# The second look, at every key, is for a file that names another prefix than the cluster has.
_FIND_CLUSTER = Script("""\
found=$(@get_usual@) && { [ -n "$found" ] || found=$(@get_all@); } &&
  echo "$found" | sed -nE '/configmaps.kube-system.(kubeadm-config|kubexm)$/p'""")
ETCD_PATCHES, PATCHED_CONFIG = f"{STATE_DIR}/patches", f"{STATE_DIR}/patched.yaml"
_WRITE_ETCD_PATCH = Script("""\
mkdir -p /var/lib/kubexm/patches; @print_patch@ >/var/lib/kubexm/patches/etcd+json.json
sed 's|"kind": "InitConfiguration",|& "patches": {"directory": "/var/lib/kubexm/patches"},|' \\
  /etc/kubexm/kubeadm.yaml >/var/lib/kubexm/patched.yaml""")
NO_BOOTSTRAP_FLAG = "--initial-cluster-state=existing"
DEFAULT_ETCD_QUOTA = 2**31
# The patch of each minor that etcd must have run before it moves to the next minor.
ETCD_MIN_PATCH_FOR_UPGRADE = {(3, 5): 32, (3, 6): 11}
QUORUM_HINT = "Most of etcd's members must be up. If most have lost their data, `restore` a backup."
_NEVER_BOOTSTRAP_AGAIN = Script("""\
sed -i 's/STATE=new$/STATE=existing/' /etc/kubexm/etcd-bootstrap.env
sync /etc/kubexm/etcd-bootstrap.env""")

_WILL_NOT_BOOTSTRAP = Script("grep -q 'STATE=existing$' /etc/kubexm/etcd-bootstrap.env")

# etcdctl comes on stdin, and goes again with the keys. /tmp may be mounted noexec.
_FIRST_EXTERNAL_KEY = Script("""\
umask 077; folder=$(mktemp -d /usr/local/bin/.kubexm-XXXXXX); trap 'rm -rf "$folder"' EXIT
cd "$folder"; cat >etcdctl; chmod 700 etcdctl
@write_files@
./etcdctl @options@ --dial-timeout 5s get @prefix@ --prefix --keys-only --limit 1""")
_WRITE_HERE = Script("@print@ >@name@")


def etcdctl(urls: Iterable[str], *arguments: str, trusted: str = "ca") -> Script:
    return sh(ETCDCTL, trusted=trusted, endpoints=",".join(urls), arguments=arguments)


def etcd_step_problem(old: tuple[int, ...], new: tuple[int, ...]) -> str:
    least_patch = ETCD_MIN_PATCH_FOR_UPGRADE.get((old[0], old[1]), 0)
    if new[:2] == old[:2] or (new[:2] == (old[0], old[1] + 1) and old[2] >= least_patch):
        return ""
    was, wanted = (".".join(map(str, each)) for each in (old, new))
    return (
        f"etcd cannot go from {was} to {wanted}. It moves up one minor at a time, and from "
        f"{old[0]}.{old[1]}.{least_patch} or later"
    )


@dataclass(frozen=True)
class Member:
    id: str
    name: str  # empty until it has started once
    peer_url: str
    client_url: str
    learner: bool

    @classmethod
    def from_json(cls, item: JsonObject) -> Member:
        return cls(
            id=f"{item['ID']:x}",
            name=item.get("name", ""),
            peer_url=item["peerURLs"][0],
            client_url=item.get("clientURLs", [""])[0],
            learner=item.get("isLearner", False),
        )

    @property
    def title(self) -> str:
        return self.name or self.peer_url


class Etcd(Component):
    """What the three kinds share. The methods that take a Runner ask the running members."""

    managed = True  # kubexm backs it up and restores it
    static_pods: ClassVar[Sequence[str]] = ()
    made_by_init: ClassVar[Mapping[str, str]] = {}  # the CAs that kubeadm init is to make
    joins_at_once = ALL_AT_ONCE  # of control planes
    pki_config = KUBEADM_CONFIG  # the file by which kubeadm issues its certificates
    logs = ETCD_POD_LOGS

    def runs_on(self, host: Host) -> bool:
        return ETCD in host.roles

    def ports(self) -> list[Port]:
        etcd = self.spec.etcd
        return [Port(etcd.port, [CONTROL_PLANE, ETCD]), Port(etcd.peer_port, [ETCD])]

    def fixed_settings(self) -> dict[str, object]:
        etcd = self.spec.etcd
        return {
            "etcd.type": etcd.type,
            "etcd.port": etcd.port,
            "etcd.peerPort": etcd.peer_port,
            "etcd.dataDir": etcd.data_dir,
        }

    def may_change(self, key: str, recorded: object) -> bool:
        return False  # etcd runs before the cluster does

    def shared_keys(self) -> Sequence[str]:
        return ETCD_CA_FILES

    def data_dirs(self) -> list[str]:
        return [self.spec.etcd.data_dir]

    def kubeadm_section(self) -> dict[str, object]:
        """The `etcd` of the ClusterConfiguration."""
        raise NotImplementedError

    def client_steps(self) -> Steps:
        """What a control plane needs in order to reach it."""
        return []

    def pki_steps(self) -> Steps:
        """Write `pki_config`, if that is a file of its own."""
        return []

    def before_join_steps(self) -> Steps:
        """For a control plane that is about to join."""
        return []

    def guard_static_pods(self, c: RunContext) -> None:
        """Raise if this control plane's static pods may not stop now."""

    def first_use_problems(self, runner: Runner) -> Iterator[tuple[str, str, bool]]:
        """Before a cluster is begun, from a control plane: each problem, its fix, and if fatal."""
        return iter(())

    def image_problems(self) -> list[str]:
        """Why a running cluster may not take the bundle's image of it."""
        return []

    def local_files(self) -> list[Path]:
        return []

    def manifest_script(self, *flags: str) -> Script:
        """Has kubeadm write its static pod, if it has one."""
        return NOTHING

    def patch_script(self, *flags: str) -> Script:
        """Makes ETCD_PATCHES and PATCHED_CONFIG, if it has a static pod."""
        return NOTHING

    def renew_script(self, host: Host) -> Script:
        """etcd reads its certificates anew for each connection, so it needs no restart."""
        names = [*ETCD_CERTIFICATES] if ETCD in host.roles else []
        if CONTROL_PLANE in host.roles:
            names += ETCD_CLIENT_CERTIFICATE
        return renew_certs_script(self.pki_config, names)

    @property
    def prefix(self) -> str:
        """Where the API server keeps its keys."""
        return f"/{self.spec.kubernetes.apiserver_args.get('etcd-prefix', 'registry').strip('/')}/"

    @property
    def quota(self) -> int:
        written = self.spec.etcd.extra_args.get("quota-backend-bytes", "")
        return (int(written) if written.isdecimal() else 0) or DEFAULT_ETCD_QUOTA

    def find_cluster_script(self, url: str, needs_quorum: bool = True) -> Script:
        """Prints a key if the member holds a cluster that kubexm made, and not just Kubernetes'
        own defaults. A read shows that, and works when etcd is out of space."""
        options = ["--keys-only", *([] if needs_quorum else ["--consistency", "s"])]
        key = f"{self.prefix}configmaps/kube-system/kubeadm-config"
        return sh(
            _FIND_CLUSTER,
            get_usual=etcdctl([url], "get", key, *options),
            get_all=etcdctl([url], "get", "/", "--prefix", *options),
        )

    def loss_probe(self) -> Script:
        """What HostState.etcd_loss is read from."""
        url = f"https://127.0.0.1:{self.spec.etcd.port}"
        return sh(
            _ETCD_LOSS,
            data=self.spec.etcd.data_dir,
            find_cluster=self.find_cluster_script(url, needs_quorum=False),
            status=etcdctl([url], "endpoint", "status", "-w", "json"),
        )

    def lost_hosts(self) -> list[Host]:
        return list(filter(self.model.has_lost_etcd_data, self.model.etcd_hosts))

    def _unmounted_hosts(self) -> list[Host]:
        return [
            each for each in self.lost_hosts() if self.model.state(each).etcd_loss == "unmounted"
        ]

    def _lacks_a_quorum_with_data(self) -> bool:
        """A member that does not answer may still have its data."""
        lost, states = self.lost_hosts(), self.model.states
        hosts = self.model.etcd_hosts
        others = [host for host in hosts if self.has_member_on(host) or host.name not in states]
        return bool(lost) and len(others) <= len(lost)

    def refuse_unmendable_loss(self) -> None:
        if self._unmounted_hosts() or self._lacks_a_quorum_with_data():
            raise InputError(self.loss_report())

    def loss_report(self) -> str:
        """What has happened and what to do, or nothing."""
        if names := name_some(host.name for host in self._unmounted_hosts()):
            volume = f"the volume that /etc/fstab names for {self.spec.etcd.data_dir}"
            return f"on {names}, {volume} is not mounted; mount it"
        if self._lacks_a_quorum_with_data():
            remedy = "too few members still have it; `restore` a backup"
        elif self.model.upgrading:
            remedy = "`remove-node` that host, finish the upgrade, and `create` adds it anew"
        else:
            remedy = "`create` adds it back from the other members"
        names = name_some(host.name for host in self.lost_hosts())
        return names and f"etcd on {names} has lost this cluster's data; {remedy}"

    def client_url(self, host: Host) -> str:
        return f"https://{host.address}:{self.spec.etcd.port}"

    def peer_url(self, host: Host) -> str:
        return f"https://{host.address}:{self.spec.etcd.peer_port}"

    def initial_peers(self) -> dict[str, str]:
        return {host.name: self.peer_url(host) for host in self.model.etcd_hosts}

    def etcdctl_on(self, host: Host, *arguments: str, trusted: str = "ca") -> Script:
        return etcdctl([self.client_url(host)], *arguments, trusted=trusted)

    def has_member_on(self, host: Host) -> bool:
        return self.model.state(host).joined and not self.model.has_lost_etcd_data(host)

    def existing_hosts(self) -> list[Host]:
        """Those that hold its data, and so can reach it. Before any does, the primary will.

        A control plane whose API is down comes last: it may be cut off from the others.
        """

        def is_doubtful(host: Host) -> bool:
            return CONTROL_PLANE in host.roles and not self.model.state(host).api_ready

        holding = [host for host in self.spec.having(ETCD) if self.has_member_on(host)]
        return sorted(holding, key=is_doubtful) or [self.model.primary]

    def run_etcdctl(self, runner: Runner, *arguments: str) -> str:
        """Membership changes are refused for some seconds after another, so failure means wait."""
        try:
            return runner.run(etcdctl(map(self.client_url, self.existing_hosts()), *arguments))
        except CommandError as error:
            raise NotYet(f"etcd says: {last_lines(error.reply.stderr, 1)}") from None

    def members(self, runner: Runner) -> list[Member]:
        listing = json.loads(self.run_etcdctl(runner, "member", "list", "-w", "json"))
        return [Member.from_json(item) for item in listing["members"]]

    def healthy(self, members: Sequence[Member], runner: Runner) -> list[Member]:
        """One that is only out of space still counts: it votes, and serves reads."""
        urls = [member.client_url for member in members if member.client_url]
        if not urls:
            return []
        script = etcdctl(urls, "endpoint", "health", "--command-timeout", "3s", "-w", "json")
        healthy = {
            each["endpoint"]
            for each in json.loads(runner.attempt(script).stdout or "[]")
            if each["health"]
            or re.fullmatch(r"Active Alarm.*: (NOSPACE ?)+", each.get("error", ""))
        }
        return [member for member in members if member.client_url in healthy]

    def statuses(self, members: Sequence[Member], runner: Runner) -> dict[Member, JsonObject]:
        """What `endpoint status` says of those that answer."""
        by_url = {member.client_url: member for member in members}
        script = etcdctl(by_url, "endpoint", "status", "-w", "json")
        answers = json.loads(runner.attempt(script).stdout or "[]") if by_url else ()
        return {by_url[each["Endpoint"]]: each["Status"] for each in answers or ()}

    def alarms(self, runner: Runner) -> dict[str, list[str]]:
        """By member ID."""
        raised = defaultdict(list)
        listing = self.run_etcdctl(runner, "alarm", "list")
        for member, alarm in re.findall(r"memberID:(\d+) alarm:(\w+)", listing):
            raised[f"{int(member):x}"].append(alarm)
        return raised

    def member_on(self, host: Host, runner: Runner) -> Member | None:
        url = self.peer_url(host)
        return next((each for each in self.members(runner) if each.peer_url == url), None)

    def require_quorum_without(self, c: RunContext) -> None:
        """Refuse to stop this member if the others could not carry on. With two, they never can."""
        voters = [member for member in self.members(c.runner) if not member.learner]
        others = [each for each in self.healthy(voters, c.runner) if each.name != c.host.name]
        if len(voters) > 2 and len(others) <= len(voters) // 2:
            raise KubexmError(
                f"restarting it would cost etcd its quorum: only {len(others)} of the other "
                f"{len(voters) - 1} members are healthy. Repair or remove those first"
            )

    def health(self, host: Host) -> Script:
        """A read needs a quorum, but no space."""
        return self.etcdctl_on(host, "get", "health", "--command-timeout", "2s")

    def health_step(self) -> Step:
        return WaitFor(
            "wait for etcd",
            lambda c: self.health(c.host),
            120,
            diagnose=self.logs,
            hint="Most members must be up and reach each other on the peer port. A member that was "
            "removed while it was down must be cleaned with remove-node.",
            id="wait-for-etcd",
        )

    # Adding a member.

    def stop_script(self, host: Host) -> Script:
        raise NotImplementedError

    def configure_member(self, runner: Runner, peers: Mapping[str, str]) -> None:
        """So that it joins these, itself among them."""
        raise NotImplementedError

    def make_way(self, c: RunContext) -> None:
        """For a host that is to become a member. etcd admits one learner at a time, so one that an
        earlier run left must go. A member that lost its data can only come back as a new one.

        Nothing stops here before etcd has agreed to go on without it.
        """
        on_host, url, data = c.runner_on(c.host), self.peer_url(c.host), self.spec.etcd.data_dir
        has_log = on_host.succeeds(sh_command("test", "-d", f"{data}/member/wal"))
        is_wiped = not has_log or self.model.has_lost_etcd_data(c.host)
        for member in self.members(c.runner):
            if member.learner or (member.peer_url == url and member.name and is_wiped):
                self.run_etcdctl(c.runner, "member", "remove", member.id)
                c.notice(f"etcd's stale member {member.title} was removed")
        if not self.member_on(c.host, c.runner):
            on_host.run(sh(_SET_OLD_MEMBER_ASIDE, stop=self.stop_script(c.host), data=data))

    def make_way_step(self, via: Host | None = None) -> Step:
        name, id = "remove stale etcd members", "drop-a-wiped-etcd-member"
        return Call(name, self.make_way, via=via, timeout=120, hint=QUORUM_HINT, id=id)

    def start_member_step(self) -> Step | None:
        return None

    def record_member_step(self) -> Step | None:
        return None

    def stop_step(self) -> Step | None:
        """For a member that is no pod."""
        return None

    def add_member_steps(self) -> Steps:
        """As a learner first, which cannot cost the others their quorum."""
        add = Call("add as a learner", self._add_learner, timeout=120, id="add-as-a-learner")
        promote = Call(
            "promote the learner",
            self._promote_learner,
            timeout=300,
            diagnose=self.logs,
            id="promote-the-learner",
        )
        start, record = self.start_member_step(), self.record_member_step()
        return [self.make_way_step(), add, start, promote, self.health_step(), record]

    def _add_learner(self, c: RunContext) -> None:
        name, url = c.host.name, self.peer_url(c.host)
        if not self.member_on(c.host, c.runner):
            self.run_etcdctl(c.runner, "member", "add", name, "--learner", "--peer-urls", url)
        peers = {}
        for member in self.members(c.runner):
            peers[name if member.peer_url == url else member.name or member.id] = member.peer_url
        if name not in peers:
            raise NotYet("the new member is not listed yet")
        self.configure_member(c.runner, peers)

    def _promote_learner(self, c: RunContext) -> None:
        member = self.member_on(c.host, c.runner)
        if member and member.learner:
            self.run_etcdctl(c.runner, "member", "promote", member.id)


class SystemdEtcd(Etcd):
    """To kubeadm this is external, so a second configuration has it issue the certificates."""

    pki_config = ETCD_PKI_CONFIG
    units = ("etcd",)
    logs = ETCD_JOURNAL

    def needs(self) -> Needs:
        return Needs(binaries=ETCD_BINARIES)

    def has_member_on(self, host: Host) -> bool:
        return self.model.state(host).etcd_member and not self.model.has_lost_etcd_data(host)

    def kubeadm_section(self) -> dict[str, object]:
        return {
            "external": {
                "endpoints": [self.client_url(host) for host in self.model.etcd_hosts],
                "caFile": f"{PKI}/etcd/ca.crt",
                "certFile": f"{PKI}/apiserver-etcd-client.crt",
                "keyFile": f"{PKI}/apiserver-etcd-client.key",
            }
        }

    def pki_configuration(self, host: Host, facts: Facts) -> str:
        kubeadm = Kubeadm(self.model)
        cluster = kubeadm.document(
            "ClusterConfiguration",
            kubernetesVersion=self.model.version,
            etcd={"local": {"dataDir": self.spec.etcd.data_dir}},
            **kubeadm.certificate_validity(),
        )
        return yaml_documents(kubeadm.init_configuration(host), cluster)

    def pki_steps(self) -> Steps:
        return [HostFile(ETCD_PKI_CONFIG, self.pki_configuration).step()]

    def create_ca_step(self) -> Step:
        return issue_certs_step(
            "create the etcd CA", ETCD_PKI_CONFIG, ETCD_CA, "create-the-etcd-ca"
        )

    def member_certificates_step(self) -> Step:
        name, id = "issue the member's certificates", "issue-the-member-s-certificates"
        return issue_certs_step(name, ETCD_PKI_CONFIG, ETCD_CERTIFICATES, id)

    def client_certificate_step(self) -> Step:
        name, id = (
            "issue the API server's etcd certificate",
            "issue-the-api-server-s-etcd-certificate",
        )
        return issue_certs_step(name, ETCD_PKI_CONFIG, ETCD_CLIENT_CERTIFICATE, id)

    def files(self) -> list[HostFile]:
        return [HostFile(ETCD_UNIT, self.unit, self.spec.security.unit_mode)]

    def drop_ins(self) -> list[HostFile]:
        return [drop_in("etcd", mode=self.spec.security.unit_mode)]

    def _as_its_own_user(self) -> list[str]:
        """Its keys stay root's, and it reads them anew for each connection: hence the capability.
        Its data is handed over at each start, since a restore or an earlier run wrote as root."""
        if not self.spec.security.etcd_user:
            return []
        return [
            "User=etcd",
            "Group=etcd",
            "AmbientCapabilities=CAP_DAC_READ_SEARCH CAP_NET_BIND_SERVICE",
            "NoNewPrivileges=yes",
            f"ExecStartPre=-+/bin/chown -Rf etcd:etcd {self.spec.etcd.data_dir}/member",
        ]

    def unit(self, host: Host, facts: Facts) -> str:
        etcd = self.spec.etcd
        flags = {
            "name": host.name,
            "data-dir": etcd.data_dir,
            "listen-client-urls": f"{self.client_url(host)},https://127.0.0.1:{etcd.port}",
            "advertise-client-urls": self.client_url(host),
            "listen-peer-urls": self.peer_url(host),
            "initial-advertise-peer-urls": self.peer_url(host),
        }
        for prefix, name in (("", "server"), ("peer-", "peer")):
            flags[f"{prefix}client-cert-auth"] = "true"
            flags[f"{prefix}trusted-ca-file"] = f"{PKI}/etcd/ca.crt"
            flags[f"{prefix}cert-file"] = f"{PKI}/etcd/{name}.crt"
            flags[f"{prefix}key-file"] = f"{PKI}/etcd/{name}.key"
        service = [
            "Type=notify",
            # The first members are listed in a file of their own, so that growth changes no unit.
            f"EnvironmentFile={ETCD_BOOTSTRAP}",
            *self._as_its_own_user(),
            exec_start(f"{BIN}/etcd", {**flags, **etcd.extra_args}),
            "Restart=always",
            "RestartSec=2",
            "TimeoutStartSec=0",
            "LimitNOFILE=65536",
        ]
        return unit_file("etcd", service, "local-fs.target")

    def bootstrap_env(self, peers: Mapping[str, str], state: str) -> str:
        return (
            f"ETCD_INITIAL_CLUSTER={initial_cluster(peers)}\n"
            f"ETCD_INITIAL_CLUSTER_STATE={state}\n"
            f"ETCD_INITIAL_CLUSTER_TOKEN={self.model.id}\n"
        )

    def health(self, host: Host) -> Script:
        return sh(_NEW_ETCD_IS_HEALTHY, is_healthy=super().health(host))

    def _service(self, guard: Action | None = None) -> Step:
        """Never waited for by systemd, to which a member is not ready before there is a quorum."""
        restart_on = [ETCD_UNIT, f"{BIN}/etcd", drop_in_path("etcd")]
        return Service("etcd", restart_on, wait=False, guard=guard)

    def steps(self) -> Steps:
        """For a member that runs."""
        return [*super().steps(), self._service(self.require_quorum_without)]

    def install_steps(self) -> Steps:
        binaries = install_binaries(self.model, "install etcd", ETCD_BINARIES, "install-etcd")
        return [binaries, *super().steps()]

    def bootstrap_steps(self) -> Steps:
        env = HostFile(ETCD_BOOTSTRAP, self.bootstrap_env(self.initial_peers(), "new"))
        return [env.step(), self._service(), self.health_step(), self.record_member_step()]

    def start_step(self) -> Step:
        start = sh_command("systemctl", "--no-block", "start", "etcd")
        return Command("start stopped members", start, _ETCD_IS_STARTED, id="start-stopped-members")

    def stop_step(self) -> Step:
        stop = sh_command("systemctl", "stop", "etcd")
        return Command("stop etcd", stop, _ETCD_IS_STOPPED, id="stop-etcd")

    def stop_script(self, host: Host) -> Script:
        return _STOP_ETCD_UNIT

    def configure_member(self, runner: Runner, peers: Mapping[str, str]) -> None:
        runner.write(ETCD_BOOTSTRAP, self.bootstrap_env(peers, "existing"))

    def start_member_step(self) -> Step:
        return self._service()

    def record_member_step(self) -> Step:
        """Should it ever find its data gone, it must refuse to start, not begin a new cluster.

        The marker alone does not tell: a restore writes the file anew.
        """
        return Command(
            "record the etcd member",
            sh_lines(_NEVER_BOOTSTRAP_AGAIN, write_marker("etcd-member")),
            sh_lines(has_marker("etcd-member"), _WILL_NOT_BOOTSTRAP),
            id="note-the-member",
        )


def initial_cluster(peers: Mapping[str, str]) -> str:
    return ",".join(f"{name}={url}" for name, url in peers.items())


class StackedEtcd(Etcd):
    """A static pod on each control plane, which kubeadm writes and joins."""

    static_pods = ("etcd",)
    made_by_init = ETCD_CA
    joins_at_once = 1  # etcd admits one learner at a time

    def needs(self) -> Needs:
        return Needs(binaries=ETCD_TOOLS, images=["etcd"])

    def kubeadm_section(self) -> dict[str, object]:
        return {
            "local": {
                **image_meta(self.model.images["etcd"]),
                "dataDir": self.spec.etcd.data_dir,
                **Kubeadm(self.model).extra_args(self.spec.etcd.extra_args),
            }
        }

    def client_steps(self) -> Steps:
        return [install_binaries(self.model, "install etcdctl", ETCD_TOOLS, "install-etcdctl")]

    def image_problems(self) -> list[str]:
        """kubeadm does not keep etcd's rule for upgrades, and its own tags break it."""
        image, olds = self.model.images["etcd"], set()
        for state in map(self.model.state, self.model.control_planes):
            if state.joined and state.record and state.record.installed.images.get("etcd") != image:
                olds.add(version_tuple(split_image(state.record.running.images.get("etcd", ""))[1]))
        new = version_tuple(split_image(image)[1])
        problems = [etcd_step_problem(old, new) for old in olds if len(old) == len(new) == 3]
        fix = (
            "; first upgrade with a bundle whose artifacts.versions.etcd-image is such a version, "
            "with -0 added"
        )
        return [problem + fix for problem in problems if problem]

    def before_join_steps(self) -> Steps:
        return [self.make_way_step(via=self.model.primary)]

    def patch_script(self, *flags: str) -> Script:
        """Should the member ever find its data gone, it must refuse to start, not begin a new
        cluster. The flag for that cannot be in kubeadm's configuration, which init uses too."""
        path = "/spec/containers/0/command/-"
        patch = [{"op": "add", "path": path, "value": flag} for flag in (*flags, NO_BOOTSTRAP_FLAG)]
        return sh(_WRITE_ETCD_PATCH, print_patch=print_script(json.dumps(patch)))

    def manifest_script(self, *flags: str) -> Script:
        return sh_lines(
            self.patch_script(*flags), init_phase("etcd", "local", config=PATCHED_CONFIG)
        )

    def stop_script(self, host: Host) -> Script:
        return with_pod_functions(sh(_STOP_ETCD_POD, kill=signal_each_pod(host, "KILL")))

    def configure_member(self, runner: Runner, peers: Mapping[str, str]) -> None:
        manifest = self.manifest_script(f"--initial-cluster={initial_cluster(peers)}")
        record = sh_command("cp", f"{MANIFESTS}/etcd.yaml", f"{APPLIED}/manifests")
        # A restart of the kubelet ends any back-off.
        runner.run(sh_lines(manifest, record, sh_command("systemctl", "restart", "kubelet")))

    def guard_static_pods(self, c: RunContext) -> None:
        self.require_quorum_without(c)


class ExternalEtcd(Etcd):
    """Somebody else's. Control planes get only its endpoints and certificates."""

    managed = False

    def shared_keys(self) -> Sequence[str]:
        return ()

    def _tls_files(self) -> dict[str, tuple[str, Path]]:
        """By kubeadm's key: each file's place on a control plane, and on this machine."""
        external = self.spec.etcd.external
        files = {
            "caFile": ("ca.crt", external.ca_file),
            "certFile": ("client.crt", external.cert_file),
            "keyFile": ("client.key", external.key_file),
        }
        return {
            key: (f"{PKI}/external-etcd/{name}", local)
            for key, (name, local) in files.items()
            if local
        }

    def kubeadm_section(self) -> dict[str, object]:
        paths = {key: path for key, (path, _) in self._tls_files().items()}
        return {"external": {"endpoints": self.spec.etcd.external.endpoints, **paths}}

    def local_files(self) -> list[Path]:
        return [local for _, local in self._tls_files().values()]

    def client_steps(self) -> Steps:
        files = self._tls_files().values()
        return [HostFile(path, local_file(local), 0o600).step() for path, local in files]

    def first_use_problems(self, runner: Runner) -> Iterator[tuple[str, str, bool]]:
        """Two clusters under one prefix would overwrite each other's objects."""
        prefix, name, bundle = self.prefix, f"{runner.facts.arch}/bin/etcdctl", self.model.bundle
        if not bundle or name not in bundle.files:
            yield f"{prefix} in etcd was not looked at", f"that needs a bundle with {name}", False
            return
        script, tool = self.first_key_script(prefix), bundle.files[name].chunks()
        reply = runner.attempt(script, "look for keys in the external etcd", tool)
        if reply.status:
            problem = f"cannot read the external etcd ({last_lines(reply.stderr, 1)})"
            yield problem, "check etcd.external, and that etcd is up", True
        elif reply.stdout.strip():
            fix = (
                "delete those if their cluster is gone, or set another etcd-prefix in apiserverArgs"
            )
            yield f"the external etcd has keys under {prefix}", fix, True

    def first_key_script(self, prefix: str) -> Script:
        flags = {"caFile": "--cacert", "certFile": "--cert", "keyFile": "--key"}
        options, writes = ["--endpoints", ",".join(self.spec.etcd.external.endpoints)], []
        for key, (_, local) in self._tls_files().items():
            text = decode_text(read_limited(local))
            writes.append(sh(_WRITE_HERE, print=print_script(text), name=key))
            options += [flags[key], key]
        return sh(
            _FIRST_EXTERNAL_KEY, write_files=sh_lines(*writes), options=options, prefix=prefix
        )

    def renew_script(self, host: Host) -> Script:
        return NOTHING

    def members(self, runner: Runner) -> list[Member]:
        return []

    def alarms(self, runner: Runner) -> dict[str, list[str]]:
        return {}

    def loss_probe(self) -> Script:
        return NOTHING


# ==================================================================================================
# Load balancer: how each node reaches the API servers
# ==================================================================================================

HAPROXY_CONFIG = f"{KUBEXM_DIR}/haproxy/haproxy.cfg"  # the pod mounts its folder, to see a new file
HAPROXY_TEMPLATE = """\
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
HAPROXY_MANIFEST, KUBE_VIP_MANIFEST = f"{MANIFESTS}/haproxy.yaml", f"{MANIFESTS}/kube-vip.yaml"
_POD_IS_UP = Script("started_since @pod@ @manifest@; @is_listening@")
# The file keeps its time, by which a pod is told from the one before it.
_PIN_HAPROXY_UID = Script("""\
cd /etc/kubernetes/manifests
uid=$(@print_uid@)
[ -n "$uid" ] || exit 0
sed 's/^  "metadata": {$/&\\n    "uid": "'"$uid"'",/' haproxy.yaml >.haproxy
touch -r haproxy.yaml .haproxy; sync .haproxy; mv .haproxy haproxy.yaml""")
_HAPROXY_NEEDS_NO_PIN = Script("""\
manifest=/etc/kubernetes/manifests/haproxy.yaml; [ ! -e $manifest ] || grep -q '"uid"' $manifest""")
_HAPROXY_LOGS = Script("tail -qn 4 /var/log/pods/*haproxy*/*/*.log")
_REMOVE_OUR_FILE = Script("! noted 'file '@path@ || rm -f @path@")
_LACKS_OUR_FILE = Script("[ ! -e @path@ ] || ! noted 'file '@path@ || exit 1")

_KUBE_VIP_IS_CURRENT = Script(
    '[ -z "$(container_of @pod@)" ] || started_since @pod@ /etc/kubernetes/admin.conf'
)
_RESTART_KUBE_VIP = Script("""\
@terminate@
until started_since @pod@ /etc/kubernetes/admin.conf; do sleep 0.5; done""")
_CONNECT = Script("connect @address@ @port@")


class LoadBalancer(Component):
    """The endpoint is a name, which each node maps to an address in its own /etc/hosts."""

    replaces: ClassVar[Sequence[str]] = ()  # the static pods of other balancers

    def __init__(self, model: ClusterModel) -> None:
        super().__init__(model)
        self.endpoint = model.spec.control_plane_endpoint

    def fixed_settings(self) -> dict[str, object]:
        return {
            "controlPlaneEndpoint.domain": self.endpoint.domain,
            "controlPlaneEndpoint.port": self.endpoint.port,
        }

    def control_plane_flags(self) -> dict[str, dict[str, str]]:
        """An API server fails its health check for longer than a balancer takes to notice, and
        then stops without lingering for open watches."""
        return {API_SERVER: {"shutdown-delay-duration": "5s", "shutdown-send-retry-after": "true"}}

    def address_for(self, host: Host) -> str:
        """Where the name leads on a node that has joined."""
        if CONTROL_PLANE in host.roles:
            return host.address
        return self.endpoint.address or self.model.control_planes[0].address

    def address_for_joining(self, host: Host) -> str:
        """Neither a node's own API server nor its static pods run before it has joined."""
        return self.model.primary.address

    def hosts_line(self, address: str) -> str:
        return f"{address} {self.endpoint.domain}\n" if address else ""

    def endpoint_step(self, id: str = "map-the-endpoint") -> Step:
        return File(
            ENDPOINT_FILE,
            lambda c: self.hosts_line(self.address_for(c.host)),
            name="set the API endpoint's address",
            id=id,
        )

    def moves(self, host: Host) -> bool:
        return self.model.state(host).endpoint_address not in (None, self.address_for(host))

    def move_steps(self) -> Steps:
        """For a serving node. Its kubelet and its old balancer are left until this has passed."""

        def leads_to_the_api(c: RunContext) -> bool:
            address, port = self.address_for(c.host), self.endpoint.port
            if not address:  # the name resolves by DNS only once our line for it has gone
                return True
            connect = sh_lines(DEFINE_CONNECT, sh(_CONNECT, address=address, port=port))
            if not c.runner.succeeds(connect):
                raise NotYet(f"it cannot connect to {address}:{port}")
            if address == "127.0.0.1":  # its own haproxy, whose servers are ours
                return True
            server = ["--server", f"https://{address}:{port}"]
            readyz = self.api.readyz(*server, "--tls-server-name", self.endpoint.domain)
            reply = c.runner_on(self.model.primary).attempt(readyz)
            if reply.status:
                said = last_lines(reply.stderr, 1)
                raise NotYet(f"{address}:{port} is not this cluster's API: {said}")
            return True

        check = WaitFor(
            "check the new path to the API",
            leads_to_the_api,
            30,
            hint="Correct controlPlaneEndpoint, or that balancer. The node keeps its old path.",
            id="check-the-new-path",
        )
        return [check, self.endpoint_step("move-the-endpoint")]

    def first_endpoint_step(self, initializing: Sequence[Host]) -> Step:
        def line(c: RunContext) -> str:
            choose = self.address_for if c.host in initializing else self.address_for_joining
            return self.hosts_line(choose(c.host))

        name = "set the API endpoint's address for joining"
        return File(ENDPOINT_FILE, line, name=name, id="map-the-endpoint-for-joining")

    def before_new_kubelet_steps(self) -> Steps:
        """For a worker."""
        return []

    def remove_others_step(self) -> Step | None:
        if not self.replaces:
            return None
        return Command(
            "remove unused balancers",
            sh_lines(*(sh(_REMOVE_OUR_FILE, path=path) for path in self.replaces)),
            sh_lines(*(sh(_LACKS_OUR_FILE, path=path) for path in self.replaces)),
            id="remove-unused-balancers",
        )


class HAProxy(LoadBalancer):
    """A static pod on each worker."""

    replaces: ClassVar[Sequence[str]] = (KUBE_VIP_MANIFEST,)

    def runs_on(self, host: Host) -> bool:
        return WORKER in host.roles and CONTROL_PLANE not in host.roles

    def needs(self) -> Needs:
        return Needs(images=["haproxy"])

    def ports(self) -> list[Port]:
        return [Port(self.endpoint.port)]

    def address_for(self, host: Host) -> str:
        return "127.0.0.1" if self.runs_on(host) else super().address_for(host)

    def config(self) -> str:
        port, peers = self.endpoint.port, self.model.control_planes
        servers = "".join(f"  server {peer.name} {peer.address}:{port}\n" for peer in peers)
        return HAPROXY_TEMPLATE.format(port=port, servers=servers)

    def pod(self) -> str:
        container: dict[str, object] = {"image": self.model.images["haproxy"]}
        if self.endpoint.port < 1024:  # the image's user cannot bind it
            container["securityContext"] = {"runAsUser": 0}
        container["command"] = ["haproxy", "-W", "-db", "-f", HAPROXY_CONFIG]
        return static_pod("haproxy", container, posixpath.dirname(HAPROXY_CONFIG), "Directory")

    def files(self) -> list[HostFile]:
        return [HostFile(HAPROXY_CONFIG, self.config()), HostFile(HAPROXY_MANIFEST, self.pod())]

    def steps(self) -> Steps:
        def send_usr2(c: RunContext) -> Script:  # replacing the pod would cut the node off
            return with_pod_functions(sh(SIGNAL_POD, pod=f"haproxy-{c.host.name}", signal="USR2"))

        def manifest(c: RunContext) -> str:
            is_there = self.model.state(c.host).has_haproxy
            return self.keeping_uid(c.runner.read(HAPROXY_MANIFEST) if is_there else None)

        reload = run_on_change("reload haproxy", self.config(), send_usr2, id="reload-haproxy")
        return [
            self.files()[0].step(),
            reload,
            File(HAPROXY_MANIFEST, manifest, id="write-haproxy-yaml"),
        ]

    def keeping_uid(self, present: str | None) -> str:
        """The manifest that a host is to have. A pinned UID lasts until the pod has to change."""
        unpinned = re.sub(r'\n    "uid": "\w+",', "", present or "")
        return present if present and unpinned == self.pod() else self.pod()

    def pin_script(self, host: Host) -> Script:
        print_uid = sh(PRINT_POD_UID, pod=f"haproxy-{host.name}")
        return with_pod_functions(sh(_PIN_HAPROXY_UID, print_uid=print_uid))

    def before_new_kubelet_steps(self) -> Steps:
        """A kubelet derives a static pod's UID from its own version's fields, so one of another
        minor would replace haproxy, and cut itself off meanwhile."""
        pin = Command(
            "pin haproxy's UID",
            lambda c: self.pin_script(c.host),
            _HAPROXY_NEEDS_NO_PIN,
            id="pin-haproxy-uid",
        )
        return [pin]

    def health(self, host: Host) -> Script:
        pod, listening = f"haproxy-{host.name}", listens_on(self.endpoint.port)
        is_up = sh(_POD_IS_UP, pod=pod, manifest=HAPROXY_MANIFEST, is_listening=listening)
        return with_pod_functions(is_up)

    def health_step(self) -> Step:
        return WaitFor(
            "wait for haproxy",
            lambda c: self.health(c.host),
            diagnose=sh_lines(KUBELET_ERRORS, _HAPROXY_LOGS),
            id="wait-for-haproxy",
        )


class HAProxyWhenNeeded(HAProxy):
    """The default: none for a single control plane, but in the bundle, since a cluster may grow."""

    replaces = ()

    def runs_on(self, host: Host) -> bool:
        needed = len(self.model.control_planes) > 1 or self.model.state(host).has_haproxy
        return needed and super().runs_on(host)


class KubeVip(LoadBalancer):
    """A static pod on each control plane, one of which announces the address by ARP."""

    replaces = (HAPROXY_MANIFEST,)
    admin_pods = ("kube-vip",)

    def runs_on(self, host: Host) -> bool:
        return CONTROL_PLANE in host.roles

    def needs(self) -> Needs:
        return Needs(images=["kube-vip"])

    def pod(self, host: Host, facts: Facts) -> str:
        image = self.model.images["kube-vip"]
        recent = version_tuple(split_image(image)[1]) >= (0, 9)
        variables = {
            "address": self.endpoint.address,
            "port": str(self.endpoint.port),
            "vip_interface": facts.link_with(host.address),
            "vip_arp": "true",
            "cp_enable": "true",
            "cp_namespace": "kube-system",
            "vip_leaderelection": "true",
            "vip_nodename": host.name,
            "vip_subnet" if recent else "vip_cidr": "32",
        }
        container = {
            "image": image,
            "args": ["manager"],
            "env": [{"name": name, "value": value} for name, value in variables.items()],
            "securityContext": {"capabilities": {"add": ["NET_ADMIN", "NET_RAW"]}},
        }
        aliases = [{"ip": "127.0.0.1", "hostnames": ["kubernetes"]}]
        return static_pod("kube-vip", container, ADMIN_CONF, "File", hostAliases=aliases)

    def files(self) -> list[HostFile]:
        return [HostFile(KUBE_VIP_MANIFEST, self.pod)]

    def steps(self) -> Steps:
        entry = f"address {self.endpoint.address}/32"
        record = Command(
            "record the virtual address",
            sh_command("note", entry),
            sh_command("noted", entry),
            id="record-the-virtual-address",
        )
        restart = Command(
            "restart kube-vip for its new certificate",
            lambda c: self._script(_RESTART_KUBE_VIP, c.host),
            lambda c: self._script(_KUBE_VIP_IS_CURRENT, c.host),
            timeout=330,
            id="restart-kube-vip",
        )
        return [record, restart, *super().steps()]

    def _script(self, template: Script, host: Host) -> Script:
        pod = f"kube-vip-{host.name}"
        terminate = sh(SIGNAL_POD, pod=pod, signal="TERM")
        return with_pod_functions(sh(template, pod=pod, terminate=terminate))

    def health_step(self) -> Step:
        server = f"https://{self.endpoint.address}:{self.endpoint.port}"
        answers = self.api.readyz("--server", server)
        return WaitFor("wait for the virtual address", answers, id="wait-for-the-virtual-address")


class ExternalBalancer(LoadBalancer):
    """Somebody else's. With externalDNS it has no address, and the name is left to DNS."""

    replaces = (HAPROXY_MANIFEST, KUBE_VIP_MANIFEST)

    def runs_on(self, host: Host) -> bool:
        return False

    def _can_use_itself(self, host: Host) -> bool:
        return CONTROL_PLANE in host.roles and self.endpoint.port == self.endpoint.bind_port

    def address_for(self, host: Host) -> str:
        return host.address if self._can_use_itself(host) else self.endpoint.address

    def address_for_joining(self, host: Host) -> str:
        return self.model.primary.address if self._can_use_itself(host) else self.endpoint.address


# ==================================================================================================
# Pod network: the bridge and its routes, Calico, flannel, or none; and a route for Services
# ==================================================================================================

ROUTES_SCRIPT, ROUTES_UNIT = f"{KUBEXM_DIR}/routes", f"{UNITS}/kubexm-routes.service"
# Protocol 107 marks our routes, so that no others are ever removed.
ROUTES = Script("""\
# Routes to the other nodes' pods, and masquerading only for traffic that leaves the cluster.
set -e
pods=@pods@
rule() {
  table=$1; shift; iptables -w -t "$table" -C "$@" 2>/dev/null || iptables -w -t "$table" -A "$@"
}
iptables -w -t nat -N KUBEXM-MASQUERADE 2>/dev/null || :
rule nat KUBEXM-MASQUERADE -s $pods ! -d $pods -j MASQUERADE
rule nat POSTROUTING -j KUBEXM-MASQUERADE
iptables -w -N KUBEXM-FORWARD 2>/dev/null || :
rule filter KUBEXM-FORWARD -s $pods -j ACCEPT
rule filter KUBEXM-FORWARD -d $pods -j ACCEPT
rule filter FORWARD -j KUBEXM-FORWARD
@set_up_link@
wanted=@routes@
# The first words of the lines that are on stdin and not in $1.
unwanted() { { cat; echo "$1"; echo "$1"; } | cut -d' ' -f1 | sort | uniq -u | grep . || :; }
{
  ip -4 route show proto 107 | unwanted "$wanted" | sed 's/.*/route del & proto 107/'
  echo "$wanted" | sed '/./!d; s/.*/route replace & proto 107/'
} | ip -force -batch -
@list_neighbours@
""")
_REMOVE_TUNNEL = Script("[ ! -e /sys/class/net/vxlan.kubexm ] || ip link del vxlan.kubexm")
_SET_UP_TUNNEL = Script("""\
[ -e /sys/class/net/vxlan.kubexm ] ||
  ip link add vxlan.kubexm address @mac@ type vxlan id 107 local @address@ dstport @port@ nolearning
ip link set vxlan.kubexm mtu @mtu@ up
ip -o -4 address show vxlan.kubexm | grep -qF ' '@gateway@/ ||
  { ip -4 address flush vxlan.kubexm; ip address add @gateway@/32 dev vxlan.kubexm; }""")
_LIST_NEIGHBOURS = Script("""\
neighbours=@neighbours@
ends=@ends@
{
  ip -4 neigh show dev vxlan.kubexm nud permanent | unwanted "$neighbours" | sed 's/^/neigh del /'
  echo "$neighbours" | sed '/./!d; s/^/neigh replace /'
} | sed 's/$/ dev vxlan.kubexm/' | ip -force -batch -
{
  bridge fdb show dev vxlan.kubexm | unwanted "$ends" | sed 's/^/fdb del /'
  echo "$ends" | sed '/./!d; s/^/fdb replace /'
} | sed 's/$/ dev vxlan.kubexm/' | bridge -force -batch -""")
VXLAN_PORT, VXLAN_HEADERS = 4789, 50
_BRIDGE_FITS = Script("""\
[ ! -e /sys/class/net/cni0 ] || ip -o -4 address show cni0 | grep -qF ' '@gateway@/""")


class PodNetwork(Component):
    carries_traffic = True
    bridges = False  # a node's pods meet on cni0
    daemon: ClassVar[Sequence[str]] = ()  # the namespace and the label of its pods

    @property
    def needs_one_subnet(self) -> bool:
        return False

    @property
    def tunnel_port(self) -> int:
        """By UDP, where kubexm makes the tunnel itself."""
        return 0

    def advice(self) -> str:
        """For when pods cannot reach each other, and their hosts show no cause."""
        return "The network between the hosts must carry the plugin's own protocol and ports."

    def route_faults(
        self, host: Host, facts: Facts, peers: Iterable[Node], routes: Sequence[str]
    ) -> Iterator[str]:
        """`routes` are the host's into the pods' range."""
        return iter(())

    def needs(self) -> Needs:
        return Needs(cni_plugins=BRIDGE_PLUGINS)

    def fixed_settings(self) -> dict[str, object]:
        network, kubernetes = self.spec.network, self.spec.kubernetes
        return {
            "network.kubePodsCIDR": str(network.kube_pods_cidr),
            "network.kubeServiceCIDR": str(network.kube_service_cidr),
            "network.plugin": network.plugin,
            "kubernetes.dnsDomain": kubernetes.dns_domain,
            "kubernetes.nodeCidrMaskSize": kubernetes.node_cidr_mask_size,
        }

    def may_change(self, key: str, recorded: object) -> bool:
        has_none_yet = (key, recorded) == ("network.plugin", "none")
        return has_none_yet or super().may_change(key, recorded)

    def data_dirs(self) -> list[str]:
        return [CNI_BIN, "/etc/cni/net.d", "/var/lib/cni", "/run/cni"]

    def plugins(self, c: RunContext) -> dict[str, Source]:
        return bundled_files(self.model, f"{c.facts.arch}/cni", CNI_BIN)

    def plugins_step(self) -> Step:
        return Upload("install the CNI plugins", self.plugins, 0o755, id="install-the-cni-plugins")

    def bundled_documents(self) -> list[JsonObject]:
        """What it applies to the cluster."""
        return []

    def version_problems(self, documents: Sequence[JsonObject]) -> list[str]:
        """Why those would not run on this Kubernetes."""
        return []


class NoNetwork(PodNetwork):
    """The operator brings one, perhaps as an addon."""

    carries_traffic = False

    def needs(self) -> Needs:
        return Needs()


def tunnel_mac(node: Node) -> str:
    """Made from the node's address, so that every host knows it without asking."""
    return ":".join(f"{byte:02x}" for byte in (2, 107, *socket.inet_aton(node.address)))


def tunnel_address(node: Node) -> str:
    """The first of its range, which no pod gets."""
    return node.pod_cidr.partition("/")[0]


def routable(nodes: Iterable[Node]) -> list[Node]:
    usable = [n for n in nodes if is_ipv4(n.address) and re.fullmatch(r"[\d./]+", n.pod_cidr)]
    return sorted(usable, key=lambda node: node.name)


class Bridge(PodNetwork):
    """The reference CNI plugins, and a route to each other node's range. It needs no image.

    A route leads to the node itself, or in the mode vxlan into a tunnel.
    """

    links = ("cni0", "vxlan.kubexm")
    bridges = True

    @cached_property
    def mode(self) -> str:
        """The file's, or else the running cluster's, or else the one that its subnets need."""
        states = [self.model.state(host) for host in self.model.answering(CONTROL_PLANE, WORKER)]
        running = max((state.bridge_mode for state in states), default="")  # vxlan wins
        nodes = [host for host in self.spec.having(CONTROL_PLANE, WORKER) if host.address]
        addresses = sorted(ipaddress.IPv4Address(host.address) for host in nodes)
        subnets = {state.subnet for state in states if state.subnet}
        spans = any(addresses[0] not in each or addresses[-1] not in each for each in subnets)
        return self.spec.network.bridge.mode or running or ("vxlan" if spans else "routed")

    @property
    def needs_one_subnet(self) -> bool:
        return self.mode == "routed"

    @property
    def tunnel_port(self) -> int:
        return VXLAN_PORT if self.mode == "vxlan" else 0

    def advice(self) -> str:
        if self.tunnel_port:
            return f"UDP port {VXLAN_PORT} must be open between the nodes."
        return (
            "If the network drops packets with pods' addresses, as clouds do, set "
            "network.bridge.mode to vxlan."
        )

    def route_faults(
        self, host: Host, facts: Facts, peers: Iterable[Node], routes: Sequence[str]
    ) -> Iterator[str]:
        ours = {route.split()[0] for route in routes if " proto 107" in route}
        if lacking := name_some(node.name for node in routable(peers) if node.pod_cidr not in ours):
            yield f"it has no route to the pods of {lacking}; see `systemctl status kubexm-routes`"
        for route in routes:
            if " proto 107" not in route and " dev cni0 " not in route:
                yield f"its route `{route}` takes packets for pods elsewhere"

    def pod_mtu(self, host: Host, facts: Facts) -> int:
        return link_mtu(host, facts) - (VXLAN_HEADERS if self.tunnel_port else 0)

    def conflist(self, host: Host, facts: Facts, pod_cidr: str) -> str:
        bridge = {
            "type": "bridge",
            "bridge": "cni0",
            "isGateway": True,
            "hairpinMode": True,
            "mtu": self.pod_mtu(host, facts),
            "ipam": {
                "type": "host-local",
                "ranges": [[{"subnet": pod_cidr}]],
                "routes": [{"dst": "0.0.0.0/0"}],
                "dataDir": "/run/cni/networks",  # leases end with a reboot
            },
        }
        portmap = {"type": "portmap", "capabilities": {"portMappings": True}}
        return to_json({"cniVersion": "1.0.0", "name": "kubexm", "plugins": [bridge, portmap]})

    def routes(self, peers: Iterable[Node]) -> str:
        def next_hop(node: Node) -> str:
            tunnel = f"{tunnel_address(node)} dev vxlan.kubexm onlink"
            return tunnel if self.tunnel_port else node.address

        return "\n".join(f"{node.pod_cidr} via {next_hop(node)}" for node in routable(peers))

    def routes_script(self, own: Node, mtu: int, peers: Sequence[Node]) -> Script:
        link, neighbours, pods = _REMOVE_TUNNEL, NOTHING, str(self.spec.network.kube_pods_cidr)
        if self.tunnel_port:
            link = sh(
                _SET_UP_TUNNEL,
                mac=tunnel_mac(own),
                address=own.address,
                port=VXLAN_PORT,
                mtu=mtu,
                gateway=tunnel_address(own),
            )
            macs = {tunnel_mac(node): node for node in routable(peers)}.items()
            neighbours = sh(
                _LIST_NEIGHBOURS,
                neighbours="\n".join(f"{tunnel_address(node)} lladdr {mac}" for mac, node in macs),
                ends="\n".join(f"{mac} dst {node.address}" for mac, node in macs),
            )
        routes = self.routes(peers)
        return sh(ROUTES, pods=pods, set_up_link=link, routes=routes, list_neighbours=neighbours)

    def routes_unit(self) -> str:
        """It sets them again and again, since a restart of the network drops them."""
        service = [
            f"ExecStartPre=/bin/sh {ROUTES_SCRIPT}",
            f"ExecStart=/bin/sh -c 'while sleep 30; do sh {ROUTES_SCRIPT}; done'",
            f"ExecReload=/bin/sh {ROUTES_SCRIPT}",
            "Restart=always",
            "RestartSec=2",
        ]
        return unit_file("Routes to the pods of other nodes", service)

    def _pod_cidr(self, c: RunContext) -> str:
        pod_cidr = self.api.node(c).pod_cidr
        if not pod_cidr:
            raise NotYet("the controller manager has not given the node a range")
        return pod_cidr

    def steps(self) -> Steps:
        conflist = File(
            "/etc/cni/net.d/10-kubexm.conflist",
            lambda c: self.conflist(c.host, c.facts, self._pod_cidr(c)),
            name="configure the pod bridge",
            timeout=180,
            cost=3,
            id="configure-the-pod-bridge",
        )
        return [conflist]

    def routes_steps(self, leaving: str) -> Steps:
        def routes(c: RunContext) -> str:
            nodes = self.api.snapshot(c).nodes
            peers = [node for node in nodes.values() if node.name not in (c.host.name, leaving)]
            if self.model.state(c.host).has_old_routes:  # which stays until it has to change
                present = c.runner.read(ROUTES_SCRIPT) or ""
                if not self.tunnel_port and f"\nwanted={quote(self.routes(peers))}\n" in present:
                    return present
            own = Node(c.host.name, c.host.address, self._pod_cidr(c) if self.tunnel_port else "")
            return self.routes_script(own, self.pod_mtu(c.host, c.facts), peers)

        return [
            File(ROUTES_SCRIPT, routes),
            File(ROUTES_UNIT, self.routes_unit()),
            Service("kubexm-routes", [ROUTES_SCRIPT, ROUTES_UNIT], verb="reload"),
        ]

    def remove_stale_step(self) -> Step:
        def fits(c: RunContext) -> Script:
            return sh(_BRIDGE_FITS, gateway=str(ipaddress.IPv4Network(self._pod_cidr(c))[1]))

        return Command(
            "remove a bridge of another range",
            sh_command("ip", "link", "del", "cni0"),
            fits,
            id="drop-a-bridge-of-another-range",
        )


class ManifestNetwork(PodNetwork):
    """A plugin that upstream publishes as one manifest, which gets the cluster's settings."""

    name: ClassVar[str]
    url: ClassVar[str]  # {v} is the version

    @property
    def manifest(self) -> str:
        return f"manifests/{self.name}.yaml"

    def needs(self) -> Needs:
        return Needs(cni_plugins=BRIDGE_PLUGINS, manifests=[self.manifest])

    def edit(self, documents: Sequence[JsonObject]) -> None:
        raise NotImplementedError

    def documents(self, published: str) -> list[JsonObject]:
        documents = manifest_documents(published, self.manifest)
        try:
            self.edit(documents)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            fault = f"no {error.args[0]}" if isinstance(error, KeyError) else "another shape"
            raise InputError(
                f"{self.manifest} has {fault}, so kubexm cannot configure it; bundle {self.name} "
                f"{DEFAULT_VERSIONS[self.name]} as published, or set network.plugin to none and "
                "make yours an addon"
            ) from None
        for container in containers_in(documents):
            container["image"] = private_image_name(self.spec.registry, container["image"])
        return documents

    def bundled_documents(self) -> list[JsonObject]:
        return self.documents(self.model.opened_bundle.text(self.manifest))

    def steps(self) -> Steps:
        """For one control plane."""

        def render() -> str:
            items = self.bundled_documents()
            return json.dumps({"apiVersion": "v1", "kind": "List", "items": items})

        def manifest(c: RunContext) -> str:
            return c.cache("task").remember("manifest", render)

        path = f"{KUBEXM_DIR}/network.json"
        options = ["--server-side", "--force-conflicts", "--field-manager", "kubexm"]
        apply = self.api.kubectl("apply", *options, "-f", path, timeout=120)
        return [
            File(path, manifest),
            self.api.apply_on_change(
                f"apply {self.name}",
                manifest,
                apply,
                guard=mark_all_unproved,
                id=f"apply-{self.name}",
            ),
        ]


CALICO_PLUGINS = ("host-local", "loopback", "portmap", "tuning", "bandwidth", "flannel")


class Calico(ManifestNetwork):
    name = "calico"
    url = "https://raw.githubusercontent.com/projectcalico/calico/v{v}/manifests/calico.yaml"
    links = ("vxlan.calico",)
    daemon = ("kube-system", "k8s-app=calico-node")

    def plugins(self, c: RunContext) -> dict[str, Source]:
        """Its pods overwrite some with builds of their own, so those that are there stay."""
        present = c.runner.attempt(sh_command("ls", CNI_BIN)).stdout.split()
        theirs = {f"{CNI_BIN}/{name}" for name in CALICO_PLUGINS if name in present}
        return {path: each for path, each in super().plugins(c).items() if path not in theirs}

    def version_problems(self, documents: Sequence[JsonObject]) -> list[str]:
        image = daemon_container(documents, "calico-node", "calico-node")["image"]
        return [*filter(None, [calico_problem(split_image(image)[1], self.model.version)])]

    def data_dirs(self) -> list[str]:
        return [*super().data_dirs(), "/var/lib/calico", "/run/calico", "/var/log/calico"]

    def edit(self, documents: Sequence[JsonObject]) -> None:
        calico = self.spec.network.calico
        node = daemon_container(documents, "calico-node", "calico-node")
        settings = find_object(documents, "ConfigMap", "calico-config")["data"]
        overwrite(settings, veth_mtu=str(calico.veth_mtu))
        env = {each["name"]: each for each in node["env"]}
        overwrite(env["CALICO_IPV4POOL_IPIP"], value=calico.ipip_mode)
        overwrite(env["CALICO_IPV4POOL_VXLAN"], value=calico.vxlan_mode)
        overwrite(env["IP"], value="autodetect")
        not_published = {
            "CALICO_IPV4POOL_CIDR": str(self.spec.network.kube_pods_cidr),
            "IP_AUTODETECTION_METHOD": calico.ip_auto_detection_method,
        }
        for name, value in not_published.items():
            env[name] = {"name": name, "value": value}
        node["env"] = list(env.values())
        if calico.vxlan_mode != "Never":  # no BGP then, and a probe of its daemon would never pass
            overwrite(settings, calico_backend="vxlan")
            for probe in (node["livenessProbe"]["exec"], node["readinessProbe"]["exec"]):
                words = probe["command"]
                probe["command"] = [word for word in words if not word.startswith("-bird-")]


class Flannel(ManifestNetwork):
    name = "flannel"
    url = "https://github.com/flannel-io/flannel/releases/download/v{v}/kube-flannel.yml"
    links = ("flannel.1", "flannel-wg")
    bridges = True
    daemon = ("kube-flannel", "app=flannel")

    def data_dirs(self) -> list[str]:
        return [*super().data_dirs(), "/run/flannel"]

    def edit(self, documents: Sequence[JsonObject]) -> None:
        flannel = self.spec.network.flannel
        settings = find_object(documents, "ConfigMap", "kube-flannel-cfg")["data"]
        backend: dict[str, object] = {"Type": flannel.backend_mode}
        if flannel.direct_routing and flannel.backend_mode == "vxlan":
            backend["DirectRouting"] = True
        net = json.loads(settings["net-conf.json"])
        overwrite(net, Network=str(self.spec.network.kube_pods_cidr), Backend=backend)
        settings["net-conf.json"] = to_json(net)
        # Left alone, flannel takes the default route's interface. A closed network may have none.
        daemon = daemon_container(documents, "kube-flannel-ds", "kube-flannel")
        host_ip = {"fieldRef": {"fieldPath": "status.hostIP"}}
        daemon["env"].append({"name": "KUBEXM_NODE_IP", "valueFrom": host_ip})
        daemon["args"].append("--iface=$(KUBEXM_NODE_IP)")


class ServiceRoute(Component):
    """A host must have some route for a packet before kube-proxy's rules can redirect it."""

    unit_name = "kubexm-service-route"

    def is_needed(self, facts: Facts) -> bool:
        return bool(facts.routes) and not any(line.startswith("default") for line in facts.routes)

    def unit(self, host: Host, facts: Facts) -> str:
        """It sets the route again and again, since a restart of the network drops it."""
        route = f"{self.spec.network.kube_service_cidr} via {host.address} src {host.address}"
        service = [
            f"ExecStartPre=/bin/sh -c 'ip route replace {route}'",
            f"ExecStart=/bin/sh -c 'while sleep 30; do ip route replace {route}; done'",
            f"ExecStopPost=-/bin/sh -c 'ip route del {route}'",
            "Restart=always",
            "RestartSec=2",
        ]
        return unit_file("A route for Kubernetes Services", service)

    def files(self) -> list[HostFile]:
        return [HostFile(f"{UNITS}/{self.unit_name}.service", self.unit)]

    def steps(self) -> Steps:
        return [*super().steps(), Service(self.unit_name, [file.path for file in self.files()])]


# ==================================================================================================
# Kubelet: its unit, settings and certificates, and its Node's labels and taints
# ==================================================================================================

KUBELET_UNIT = f"{UNITS}/kubelet.service"
KUBELET_PKI = "/var/lib/kubelet/pki"
KUBELET_SETTINGS = f"{KUBEXM_DIR}/kubelet-configuration.json"
KUBELET_CONFIG = "/var/lib/kubelet/config.yaml"  # kubeadm's, and the same on every node
POOL_SETTINGS = f"{KUBEXM_DIR}/kubelet.conf.d/50-pools.conf"  # the kubelet lays it over that
MANAGED = "kubexm.io/managed"  # lists the labels and taints that came from the file
# For a control plane: prints a certificate and key for a node's kubelet.
PRINT_KUBELET_CLIENT = Script("""\
issued=$(kubeadm kubeconfig user --config /etc/kubexm/kubeadm.yaml --org system:nodes \\
  --client-name system:node:@node@)
for part in $(echo "$issued" | sed -n 's/.*client-.*-data: //p'); do
  echo "$part" | base64 -d
done""")
_DROP_PAUSE_FLAG = Script(
    """sed -i -E 's/ ?--pod-infra-container-image=[^ "]*//' /var/lib/kubelet/kubeadm-flags.env"""
)
_LACKS_PAUSE_FLAG = Script(
    "! grep -qs pod-infra-container-image /var/lib/kubelet/kubeadm-flags.env"
)
_USE_KUBELET_CLIENT = Script("""\
cd /var/lib/kubelet/pki; ln -sf @path@ kubelet-client-current.pem
rm -f kubelet.crt kubelet.key; systemctl restart kubelet""")
# Without its marker and its stamp, the steps that follow fetch it anew and restart the kubelet.
_FORGET_KUBELET_CONFIG = Script("""\
cp /var/lib/kubelet/config.yaml /var/lib/kubexm/edited-kubelet.yaml || :
rm -f /var/lib/kubexm/stamps/kubelet /var/lib/kubexm/applied/kubelet""")
_HAS_CPU_POLICY = Script(
    "[ ! -e /var/lib/kubelet/cpu_manager_state ] || "
    "grep -qF -e @policy@ /var/lib/kubelet/cpu_manager_state"
)
_FORGET_CPU_POLICY = Script("systemctl stop kubelet; rm /var/lib/kubelet/cpu_manager_state")


def changed_keys(text: str, original: str) -> list[str]:
    """Between a node's KubeletConfiguration and the cluster's, to which kubeadm adds a socket."""
    try:
        now, before = (dict(parse_yaml(each)[0]) for each in (text, original))
    except (DocumentError, LookupError, TypeError, ValueError):
        return ["the whole file"]
    keys = {*now, *before} - {"containerRuntimeEndpoint"}
    return sorted(key for key in keys if now.get(key) != before.get(key))


class Kubelet(Component):
    """Its configuration holds the settings of all `peers`."""

    units = ("kubelet",)

    def __init__(self, model: ClusterModel, peers: Sequence[Component] = ()) -> None:
        super().__init__(model)
        self.peers = peers

    @property
    def port(self) -> int:
        return int(self.spec.kubernetes.kubelet_configuration.get("port", 10250))

    def needs(self) -> Needs:
        return Needs(binaries=["kubelet"])

    def ports(self) -> list[Port]:
        return [Port(self.port, [CONTROL_PLANE])]

    def data_dirs(self) -> list[str]:
        logs = ["/var/log/pods", "/var/log/containers"]
        return ["/var/lib/kubelet", *logs, "/usr/libexec/kubernetes"]

    def configuration(self) -> dict[str, object]:
        kubernetes = self.spec.kubernetes
        ours = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "cgroupDriver": "systemd",
            "resolvConf": RESOLV_CONF,
            **given(
                maxPods=kubernetes.max_pods,
                podPidsLimit=kubernetes.pod_pids_limit,
                featureGates=kubernetes.feature_gates,
            ),
        }
        for peer in self.peers:
            ours.update(peer.kubelet_settings())
        return merged(ours, kubernetes.kubelet_configuration)

    def pool_configuration(self, host: Host) -> dict[str, object]:
        own = [pool.kubelet_configuration for pool in self.spec.pools_of(host)]
        return reduce(merged, own, {})

    def pool_settings(self, host: Host, facts: Facts) -> str:
        heading = {"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration"}
        return to_json({**heading, **self.pool_configuration(host)})

    def pool_file(self) -> HostFile:
        name, id = "write the pool's kubelet settings", "write-pool-settings"
        return HostFile(POOL_SETTINGS, self.pool_settings, 0o600, name, id)

    def flags(self, host: Host) -> dict[str, str]:
        """Those that the cluster file adds."""
        flags = dict(self.spec.kubernetes.kubelet_args)
        for pool in self.spec.pools_of(host):
            flags.update(pool.kubelet_args)
        return flags

    def settings(self) -> str:
        return to_json(self.configuration())

    def unit(self, host: Host, facts: Facts) -> str:
        flags = {
            "bootstrap-kubeconfig": f"{KUBERNETES_DIR}/bootstrap-kubelet.conf",
            "kubeconfig": f"{KUBERNETES_DIR}/kubelet.conf",
            "config": KUBELET_CONFIG,
            "hostname-override": host.name,
            "node-ip": host.address,
            **self.flags(host),
        }
        service = ["EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env"]
        if self.pool_configuration(host):
            flags["config-dir"] = posixpath.dirname(POOL_SETTINGS)
            # With this digest in its unit, it restarts on new settings and no other kubelet does.
            service.append(f"# pools: {digest_of(self.pool_settings(host, facts))}")
            if self.model.minor < 30:
                service.append("Environment=KUBELET_CONFIG_DROPIN_DIR_ALPHA=on")
        if self.spec.security.unit_mode == 0o600:  # kubeadm writes it for all to read
            service.append(f"ExecStartPre=-/bin/chmod 600 {KUBELET_CONFIG}")
        if not (keeps_swap(self.spec) or self.spec.system.skip_configure_os):
            service.append("ExecStartPre=-/bin/sh -c 'swapoff -a'")
        service += [
            f"ExecStartPre=-/bin/sh {HOSTS_SCRIPT}",
            exec_start(f"{BIN}/kubelet", flags, "$KUBELET_KUBEADM_ARGS"),
            "Restart=always",
            "RestartSec=2",
        ]
        return unit_file("kubelet", service, "containerd.service swap.target")

    def unit_file(self) -> HostFile:
        return HostFile(KUBELET_UNIT, self.unit, self.spec.security.unit_mode)

    def files(self) -> list[HostFile]:
        return [self.unit_file(), HostFile(KUBELET_SETTINGS, self.settings())]

    def drop_ins(self) -> list[HostFile]:
        lines = [
            "[Unit]",
            "After=systemd-resolved.service",
            "[Service]",
            NO_PROXY,
            f"ExecStartPre=-/bin/sh {RESOLVER_SCRIPT} start",
        ]
        resolver = HostFile(RESOLVER_SCRIPT, lambda host, _: resolver_script(host))
        return [resolver, drop_in("kubelet", "\n".join([*lines, ""]), self.spec.security.unit_mode)]

    def install_step(self) -> Step:
        return install_binaries(self.model, "install kubelet", ["kubelet"], "install-kubelet")

    def before_join_steps(self) -> Steps:
        """kubeadm writes its configuration and starts it."""
        return [*super().steps(), self.service("enable")]

    def steps(self) -> Steps:
        """For a node that has joined. They take effect with `service`."""
        fetch = run_on_change(
            "fetch the kubelet's configuration",
            self.settings(),
            sh_command("kubeadm", "upgrade", "node", "phase", "kubelet-config"),
            marker="kubelet",
            retry=RetryPolicy(5, 2),
            id="fetch-the-kubelet-s-settings",
        )
        unit, settings = self.files()
        return [unit.step(), fetch, settings.step()]

    def drift_step(self, is_uploaded: Callable[[ApiSnapshot], bool]) -> Step:
        """Before `steps`, for a node whose configuration is not about to be replaced anyway."""

        def is_unchanged(c: RunContext) -> bool:
            present = c.runner.read(KUBELET_CONFIG) or ""
            if not is_uploaded(self.api.snapshot(c)):  # it may be from before this run's upload
                c.cache("pipeline").forget(ApiSnapshot)
            snapshot = self.api.snapshot(c)
            original = snapshot.kubelet_config if is_uploaded(snapshot) else ""
            keys = changed_keys(present, original) if original else []
            if not keys or not c.runner.succeeds(has_marker("kubelet", self.settings())):
                return True
            c.notice(
                f"{KUBELET_CONFIG} on {c.host.name} differs from the cluster's in "
                f"{name_some(keys)}; `create` sets it back, and keeps a copy in {STATE_DIR}"
            )
            return False

        name, id = "undo edits to the kubelet's configuration", "undo-edits-to-the-kubelet"
        return Command(name, _FORGET_KUBELET_CONFIG, is_unchanged, id=id)

    def cpu_policy_step(self) -> Step | None:
        """Just before `service`. A kubelet refuses to start on the state of another policy."""
        of_pools = [pool.kubelet_configuration for pool in self.spec.pools.values()]
        if not any("cpuManagerPolicy" in each for each in [self.configuration(), *of_pools]):
            return None

        def has_it(c: RunContext) -> Script:
            settings = {**self.configuration(), **self.pool_configuration(c.host)}
            policy = self.flags(c.host).get("cpu-manager-policy", settings.get("cpuManagerPolicy"))
            return sh(_HAS_CPU_POLICY, policy=f'"policyName":"{policy or "none"}"')

        name, id = "forget the CPU manager's old policy", "forget-the-cpu-policy"
        return Command(name, _FORGET_CPU_POLICY, has_it, id=id)

    def service(self, verb: str = "restart") -> Step:
        """It restarts when the endpoint moves too, or would cling to a control plane that dies."""
        restart_on = [KUBELET_UNIT, KUBELET_SETTINGS, ENDPOINT_FILE, f"{BIN}/kubelet"]
        return Service("kubelet", [*restart_on, drop_in_path("kubelet")], verb=verb)

    def health_step(self) -> Step:
        return WaitFor(
            "wait for the kubelet",
            listens_on(self.port),
            60,
            diagnose=KUBELET_ERRORS,
            hint="Check kubernetes.kubeletArgs and kubernetes.kubeletConfiguration.",
            id="wait-for-the-kubelet",
        )

    def drop_removed_flag_step(self) -> Step | None:
        """kubeadm wrote it for earlier kubelets, and this one would refuse to start."""
        if self.model.minor < REMOVED_KUBELET_FLAGS["pod-infra-container-image"]:
            return None
        name, id = "drop a removed flag of the kubelet", "drop-removed-kubelet-flag"
        return Command(name, _DROP_PAUSE_FLAG, _LACKS_PAUSE_FLAG, id=id)

    def renew_step(self) -> Step:
        """A kubelet renews its own certificate, but not once that has expired."""

        def renew(c: RunContext) -> None:
            script = sh(PRINT_KUBELET_CLIENT, node=c.host.name)
            issued = c.runner_on(self.model.primary).run(script, "issue a kubelet's certificate")
            path = f"{KUBELET_PKI}/kubelet-client-{time.strftime('%Y-%m-%d-%H-%M-%S')}.pem"
            c.runner.write(path, issued, 0o600)
            c.runner.run(sh(_USE_KUBELET_CLIENT, path=path))

        return Call(
            "renew the kubelet's certificates", renew, id="renew-the-kubelet-s-certificates"
        )

    def node_patch(self, host: Host, node: Node) -> dict[str, object]:
        """What brings the Node in line with the file, leaving alone what others have put on it."""
        labels = {"node-role.kubernetes.io/worker": ""} if WORKER in host.roles else {}
        for runtime in Containerd(self.model).settings_of(host).runtimes:
            labels[RUNTIME_LABEL + runtime] = "true"
        for owner in self.spec.labellers_of(host):
            labels.update(owner.labels)
        taints = _by_key_and_effect(Kubeadm(self.model).taints(host))
        ours, ours_before = sorted([*labels, *taints]), node.annotations.get(MANAGED, "").split()

        changed_labels = {
            key: labels.get(key)  # None removes it
            for key in [*ours_before, *labels]
            if node.labels.get(key) != labels.get(key)
        }
        metadata = given(
            labels=changed_labels, annotations=ours != ours_before and {MANAGED: " ".join(ours)}
        )

        present = _by_key_and_effect(node.taints)
        wanted = {key: taint for key, taint in present.items() if key not in ours_before}
        wanted.update(taints)
        if wanted == present:
            return given(metadata=metadata)
        # The list is replaced whole, so the patch must fail if another has changed it meanwhile.
        metadata["resourceVersion"] = node.resource_version
        return {"spec": {"taints": list(wanted.values())}, "metadata": metadata}

    def label_step(self) -> Step:
        def script(c: RunContext) -> Script:
            patch = json.dumps(self.node_patch(c.host, self.api.node(c)))
            return self.api.kubectl("patch", "node", c.host.name, "--type", "merge", "-p", patch)

        return Command(
            "set labels and taints",
            script,
            lambda c: not self.node_patch(c.host, self.api.node(c)),
            via=self.model.primary,
            retry=RetryPolicy(6, 1),
            timeout=180,
            id="set-labels-and-taints",
        )


def _by_key_and_effect(taints: Iterable[Mapping[str, object]]) -> dict[str, Mapping[str, object]]:
    return {f"{taint['key']}:{taint['effect']}": taint for taint in taints}


# ==================================================================================================
# Add-ons: kube-proxy, CoreDNS, and the file's charts and manifests
# ==================================================================================================

# The cluster keeps a digest of an addon's script, so this text and KUBECTL's may not change.
HELM_INSTALL = Script(
    "HOME=@folder@ helm upgrade --install @name@ @folder@/chart.tgz @namespace@ "
    "--kubeconfig /etc/kubernetes/admin.conf @options@"
)
WITH_OUTPUT_AND_ERRORS = Script("@script@ 2>&1")


class KubeProxy(Component):
    links = ("kube-ipvs0",)

    def runs_on(self, host: Host) -> bool:
        return self.spec.kubernetes.kube_proxy and is_node(host)

    def needs(self) -> Needs:
        return Needs(images=["kube-proxy"])

    def configuration(self) -> dict[str, object]:
        kubernetes = self.spec.kubernetes
        ours: dict[str, object] = {
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "mode": kubernetes.proxy_mode,
            **given(featureGates=kubernetes.feature_gates),
        }
        if kubernetes.masquerade_all:
            backend = "nftables" if kubernetes.proxy_mode == "nftables" else "iptables"
            ours[backend] = {"masqueradeAll": True}
        return merged(ours, kubernetes.kube_proxy_configuration)

    def flags(self) -> list[str]:
        return [f"--{name}={value}" for name, value in self.spec.kubernetes.kube_proxy_args.items()]

    def settings(self) -> str:
        image, enabled = self.model.images["kube-proxy"], self.spec.kubernetes.kube_proxy
        return to_json([self.configuration(), self.flags(), image, enabled])

    def apply_script(self, is_running: bool) -> Script:
        daemon_set = ["daemonset", "kube-proxy", "-n", "kube-system"]
        if not self.spec.kubernetes.kube_proxy:
            return self.api.kubectl("delete", *daemon_set, "--ignore-not-found")
        if not (is_running or self.flags()):
            return init_phase("addon", "kube-proxy")
        # Its pods read their settings once, so a digest of them makes a change roll out.
        template = {
            "metadata": {"annotations": {"kubexm.io/settings": digest_of(self.settings())}},
            "spec": {"containers": [{"name": "kube-proxy", "args": self.flags()}]},
        }
        patch = sh(
            PIPE,
            producer=print_script(json.dumps({"spec": {"template": template}})),
            consumer=self.api.kubectl("patch", *daemon_set, "--patch-file", "/dev/stdin"),
        )
        return sh_lines(init_phase("addon", "kube-proxy"), patch)

    def apply_step(self, is_running: bool) -> Step:
        script = self.apply_script(is_running)
        return self.api.apply_on_change(
            "apply kube-proxy",
            self.settings(),
            script,
            guard=mark_all_unproved,
            id="apply-kube-proxy",
        )

    def problem_on(self, host: Host, snapshot: ApiSnapshot) -> str:
        if not self.runs_on(host):
            return ""
        pods = [pod for pod in snapshot.pods_by_node.get(host.name, ()) if pod.app == "kube-proxy"]
        return max((pod.problem for pod in pods), default="no pod yet")

    def restart_step(self) -> Step:
        """Its rules stay in place meanwhile."""
        delete = partial(self.api.delete_pods, "kube-proxy")
        return Call("replace kube-proxy's pods", delete, id="replace-kube-proxy-pods")


# A Corefile that was made by hand is kept. New pods show a mistake, where a reload would hide it.
_APPLY_COREFILE = Script("""\
before=/var/lib/kubexm/Corefile.before
[ -s $before ] || @print_corefile@ >$before
@apply@
deployment=$(@find@)
[ -z "$deployment" ] || @restart@""")


def corefile_block(heading: str, *parts: str) -> str:
    body = textwrap.indent("\n".join(filter(None, parts)), "    ")
    return f"{heading} {{\n{body}\n}}"


class CoreDNS(Component):
    def needs(self) -> Needs:
        return Needs(images=["coredns"])

    @property
    def has_site_settings(self) -> bool:
        return bool(self.spec.dns.dns_etc_hosts) or self.spec.dns.coredns != CoreDnsSpec()

    def _hosts_block(self) -> str:
        lines = self.spec.dns.dns_etc_hosts
        return corefile_block("hosts", *lines, "fallthrough") if lines else ""

    def _zone_block(self, zone: ExternalZone) -> str:
        return corefile_block(
            " ".join(zone.zones),
            "errors",
            *(re.sub(r"^(rewrite )?", "rewrite ", rule) for rule in zone.rewrite),
            self._hosts_block(),
            f"forward . {' '.join(zone.nameservers)}",
            f"cache {zone.cache}" if zone.cache else "",
            "loadbalance",
        )

    def corefile(self) -> str:
        """kubeadm's, with the site's settings."""
        site, domain = self.spec.dns.coredns, self.spec.kubernetes.dns_domain
        upstream = " ".join(site.upstream_dns_servers) or "/etc/resolv.conf"
        reverse = "in-addr.arpa ip6.arpa"
        main = corefile_block(
            ".:53",
            site.additional_configs,
            "errors",
            corefile_block("health", "lameduck 5s"),
            "ready",
            site.rewrite_block,
            self._hosts_block(),
            corefile_block(
                f"kubernetes {domain} {reverse}",
                "pods insecure",
                f"fallthrough {reverse}",
                "ttl 30",
            ),
            "prometheus :9153",
            corefile_block(f"forward . {upstream}", "max_concurrent 1000"),
            corefile_block("cache 30", f"disable success {domain}", f"disable denial {domain}"),
            *("loop", "reload", "loadbalance"),
        )
        return "\n".join([*map(self._zone_block, site.external_zones), main, ""])

    def corefile_step(self) -> Step:
        """kubeadm keeps a Corefile that it finds, but an upgrade may reword it."""
        item = {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": "coredns", "namespace": "kube-system"},
            "data": {"Corefile": self.corefile()},
        }
        get = ["get", "-n", "kube-system", "--ignore-not-found"]
        script = sh(
            _APPLY_COREFILE,
            print_corefile=self.api.kubectl(*get, "cm/coredns", "-o", "jsonpath={.data.Corefile}"),
            apply=self.api.apply_script(item),
            find=self.api.kubectl(*get, "deploy/coredns", "-o", "name"),
            restart=self.api.kubectl("rollout", "restart", "-n", "kube-system", "deploy/coredns"),
        )
        return self.api.apply_on_change(
            "configure CoreDNS",
            self.model.version + self.corefile() if self.has_site_settings else "",
            script,
            guard=mark_all_unproved,
            only_undoes=not self.has_site_settings,
            id="configure-coredns",
        )

    def steps(self) -> Steps:
        """For one control plane."""
        image, script = self.model.images["coredns"], init_phase("addon", "coredns")
        may_have_settings = self.has_site_settings or self.model.initialized
        return [
            self.corefile_step() if may_have_settings else None,
            self.api.apply_on_change("apply CoreDNS", image, script, id="apply-coredns"),
        ]

    def pods(self, snapshot: ApiSnapshot) -> list[Pod]:
        return [pod for pod in snapshot.pods.values() if pod.app == "kube-dns"]

    def outage(self, snapshot: ApiSnapshot, broken: Collection[str] = ()) -> str:
        """Why no pod of it serves, leaving aside those on `broken` nodes; or nothing."""
        if "coredns" not in snapshot.replicas:
            return "there is no coredns Deployment in kube-system"
        if not snapshot.replicas["coredns"]:
            return (
                "CoreDNS is scaled to 0; `kubectl -n kube-system scale deploy/coredns --replicas 2`"
            )
        out = {*broken, *snapshot.nodes_not_ready}
        problems = [
            f"its pod is on {pod.node}, which does not work" if pod.node in out else pod.problem
            for pod in self.pods(snapshot)
        ]
        return "" if "" in problems else "CoreDNS: " + max(problems, default="no pod yet")

    def problem(self, snapshot: ApiSnapshot, broken: Collection[str] = ()) -> str:
        """Why not all its pods are ready. One on a dead or `broken` node is not waited for, since
        that node is reported anyway."""
        pods, out = self.pods(snapshot), {*broken, *snapshot.nodes_not_ready}
        settled = [pod for pod in pods if pod.node in out or not pod.problem]
        if len(settled) < snapshot.replicas.get("coredns", 0):
            return "CoreDNS: " + (max((pod.problem for pod in pods), default="") or "no pod yet")
        if pods and all(pod.node in broken for pod in pods):
            raise Blocked(f"CoreDNS runs only on {name_some(unique(pod.node for pod in pods))}")
        return self.outage(snapshot, broken)

    def health_step(self, broken: Callable[[RunContext], Collection[str]] = lambda _: ()) -> Step:
        def is_ready(c: RunContext) -> bool:
            if problem := self.problem(self.api.snapshot(c), broken(c)):
                raise NotYet(problem)
            return True

        logs = self.api.kubectl(
            "logs", "-n", "kube-system", "-l", "k8s-app=kube-dns", "--tail", "4"
        )
        diagnose = sh(WITH_OUTPUT_AND_ERRORS, script=logs)
        return WaitFor(
            "wait for CoreDNS", is_ready, 300, cost=8, diagnose=diagnose, id="wait-for-coredns"
        )

    def restart_step(self) -> Step:
        delete = partial(self.api.delete_pods, "kube-dns")
        return Call("replace CoreDNS's pods", delete, id="replace-coredns-s-pods")


class Addons(Component):
    """They are applied from one control plane."""

    def runs_on(self, host: Host) -> bool:
        return CONTROL_PLANE in host.roles

    def needs(self) -> Needs:
        has_charts = any(addon.charts for addon in self.spec.addons)
        return Needs(binaries=["helm"] if has_charts else [])

    def sources(self, addon: Addon) -> dict[str, Source]:
        """Files beside the cluster file come before the bundle's copies."""
        bundled = self.model.opened_bundle.files
        packed = {name: bundled[name] for name in addon_locations(addon) if name in bundled}
        return {**packed, **local_addon_files(addon, self.spec.work_dir)}

    def script(self, addon: Addon) -> Script:
        folder, lines = f"{STATE_DIR}/addons/{addon.name}", []
        namespace = sh_command("-n", addon.namespace) if addon.namespace else NOTHING
        if addon.namespace:
            item = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": addon.namespace}}
            lines.append(self.api.apply_script(item))
        for chart in addon.charts:
            options = self._helm_options(chart, folder)
            lines.append(
                sh(
                    HELM_INSTALL,
                    name=addon.name,
                    folder=folder,
                    namespace=namespace,
                    options=options,
                )
            )
        apply = ["apply", "--server-side", "--force-conflicts", namespace]
        for index in range(len(addon.manifests)):
            file = ["--field-manager", "kubexm", "-f", f"{folder}/{index}.yaml"]
            lines.append(self.api.kubectl(*apply, *file, timeout=120))
        return sh_lines(*lines)

    @staticmethod
    def _helm_options(chart: Chart, folder: str) -> list[str]:
        options = ["--wait"] if chart.wait else []
        if chart.values_file:
            options += ["-f", f"{folder}/values.yaml"]
        return [*options, "-f", f"{folder}/set.json"]

    def steps(self) -> Steps:
        steps: list[Step | None] = []
        if binaries := self.needs().binaries:
            steps.append(install_binaries(self.model, "install helm", binaries, "install-helm"))
        for addon in self.spec.addons:
            steps += self._steps_of(addon)
        return steps

    def _steps_of(self, addon: Addon) -> Steps:
        script, folder = self.script(addon), f"{STATE_DIR}/addons/{addon.name}"
        if addon.charts:
            chart_assignments(addon)  # so that a mistake is refused before anything changes

        def files(c: RunContext) -> dict[str, Source]:
            found = c.cache("task").remember(addon.name, partial(self.sources, addon))
            return {f"{STATE_DIR}/{name}": source for name, source in found.items()}

        def values(c: RunContext) -> str:
            def values_file() -> str:
                source = files(c).get(f"{folder}/values.yaml")
                return decode_text(source.read()) if source else ""

            return chart_values(addon, values_file) if addon.charts else ""

        upload = Upload(
            f"upload the addon {addon.name}",
            files,
            0o600,
            id=slug(f"upload-the-addon-{addon.name}"),
        )
        set_values = File(f"{folder}/set.json", values, 0o600)
        apply = self.api.apply_on_change(
            f"apply the addon {addon.name}",
            lambda c: script + values(c) + "".join(source.sha256 for source in files(c).values()),
            script,
            detach=True,
            retry=RetryPolicy(addon.retries + 1, addon.delay, 1),
            timeout=900,
            id=slug(f"apply-the-addon-{addon.name}"),
        )
        return [upload, set_values if addon.charts else None, apply]


# ==================================================================================================
# Control plane: kubeadm's init and join, changed settings, and its certificates
# ==================================================================================================

BOOTSTRAP_TOKEN: Handle[tuple[Secret, str]] = Handle("bootstrap token")  # with the CA, in base64
JOINS = ResourceConstraints(hosts_at_once=50)  # each asks the API server for a certificate
CONTROL_PLANE_HINT = (
    "Look for a flag or setting from the cluster file in the lines above. The whole logs are in "
    "`journalctl -u kubelet` and under /var/log/pods on the host."
)
# What kubexm's own preflight has judged, or what a resumed attempt has itself left there.
_CHECKED_ALREADY = [
    *("NumCPU", "Mem", "Swap", "Hostname"),
    *(f"Port-{port}" for port in (10250, 10257, 10259, 2379, 2380)),
    "DirAvailable--etc-kubernetes-manifests",
    "FileAvailable--etc-kubernetes-pki-ca.crt",
    *(f"FileAvailable--etc-kubernetes-manifests-{name}.yaml" for name in CONTROL_PLANE_PODS),
]
# A program that rejects a flag says so in its first line, and then prints its usage.
_LOGS_OF_STOPPED_PODS = Script("""\
for name in etcd kube-apiserver kube-controller-manager kube-scheduler; do
  log=$(ls -t /var/log/pods/kube-system_"$name"-*/"$name"/*.log 2>/dev/null | head -n 1)
  [ -z "$log" ] || grep -qsF "\\"io.kubernetes.cri.container-name\\":\\"$name\\"" \\
    /run/containerd/io.containerd.runtime.v2.task/k8s.io/*/config.json ||
    { sed -n '1{/stderr . [a-z]/p}' "$log"; tail -n 3 "$log"; } |
    cut -d' ' -f4- | sed "/./!d; s/^/$name: /"
done""")
CONTROL_PLANE_LOGS = sh_lines(KUBELET_ERRORS, _LOGS_OF_STOPPED_PODS)
_LIST_STARTS = Script("""\
systemctl show -p NRestarts kubelet
for name in @pods@; do
  ls /var/log/pods/kube-system_"$name"-*/"$name"/*.log 2>/dev/null || :
done""")
_POD_RUNS = Script('[ -n "$(container_of @pod@)" ]')
_CONTROL_PLANE_ANSWERS = Script("@api_server@ && @controller_manager@ && @scheduler@")
# All but the CAs is made again: a power cut may have left half a file, or the settings changed.
_CLEAR_ATTEMPT = Script("""\
systemctl stop kubelet
pki=/etc/kubernetes/pki
rm -f /etc/kubernetes/*.conf /var/lib/kubelet/pki/kubelet* \\
  $pki/apiserver.* $pki/apiserver-kubelet-client.* $pki/front-proxy-client.*
mkdir -p /etc/kubernetes/manifests; find /etc/kubernetes -type f -name '[!.]*' -empty -delete""")
# Add-ons come later, once there are nodes to spread them over.
_INIT = Script("""\
[ -s /etc/kubernetes/pki/sa.pub ] || rm -f /etc/kubernetes/pki/sa.key
@issue_cas@
config=/etc/kubexm/kubeadm.yaml
@choose_config@
kubeadm init --config $config --skip-token-print @checks@""")
_PATCH_IF_ETCD_HAS_DATA = Script("""\
if [ -d @data@/member/wal ]; then
  @patch@
  config=/var/lib/kubexm/patched.yaml
fi""")
# With its UID pinned the pod runs on, and the flag holds from its next start.
_END_BOOTSTRAP = Script("""\
manifest=/etc/kubernetes/manifests/etcd.yaml draft=/etc/kubernetes/manifests/.etcd
if ! grep -qF -e @flag@ $manifest; then
  uid=$(@print_uid@)
  sed -e "s/^metadata:$/&\\n  uid: '$uid'/" -e 's/^    - etcd$/&\\n    - '@flag@/ $manifest >$draft
  chmod 600 $draft; sync $draft; mv $draft $manifest
  @await_restart@
fi""")
_AWAIT_RESTART = Script("""\
until started_since @pod@ /etc/kubernetes/manifests/etcd.yaml && { @is_healthy@; } >/dev/null 2>&1
do sleep 0.5; done""")
_WRITE_JOIN_FILES = Script("""\
trap 'rm -f /etc/kubexm/discovery.conf /etc/kubexm/join.yaml' EXIT
(umask 077
printf %s @discovery@ >/etc/kubexm/discovery.conf
printf %s @configuration@ >/etc/kubexm/join.yaml)""")
# Its kubelet would ask its own API server for a certificate before that is up, and then back off
# for half a minute.
_JOIN_CONTROL_PLANE = Script("""\
first=/var/lib/kubelet/pki/kubelet-client-first.pem
mkdir -p /var/lib/kubelet/pki; (umask 077; { @print_client@; } >$first)
ln -s $first /var/lib/kubelet/pki/kubelet-client-current.pem
kubeadm join --config /etc/kubexm/join.yaml @checks@""")
# Its kubelet is refused until it has its certificate. It would go on backing off, and meanwhile
# fail its first pods for want of the list of Services.
_JOIN_WORKER = Script("""\
kubeadm join --config /etc/kubexm/join.yaml @checks@
systemctl restart kubelet""")
_CREATE_TOKEN = Script("""\
kubeadm token create --kubeconfig /etc/kubernetes/admin.conf --ttl 2h --description @description@
base64 -w0 /etc/kubernetes/pki/ca.crt""")
_DELETE_TOKENS = Script('names=$(@list@)\nfor name in $names; do @delete@ "$name"; done')
_PRINTS_NOTHING = Script('printed=$(@script@); [ -z "$printed" ]')
_VALIDATE_CONFIG = Script("""\
kubeadm config validate --config /etc/kubexm/kubeadm.yaml
cp /etc/kubexm/kubeadm.yaml /var/lib/kubexm/valid.yaml""")
_CONFIG_IS_VALIDATED = Script(
    '[ "$(cat /etc/kubexm/kubeadm.yaml)" = "$(cat /var/lib/kubexm/valid.yaml)" ]'
)
# As kubeadm wrote them, so that an edit by hand can be told later.
_RECORD_MANIFESTS = Script("""\
mkdir -p /var/lib/kubexm/applied/manifests
cp /etc/kubernetes/manifests/*.yaml /var/lib/kubexm/applied/manifests""")
PREVIOUS_MANIFESTS = (
    f"{STATE_DIR}/previous"  # there while a change to the static pods is unfinished
)
_KEEP_PREVIOUS = Script("""\
if [ ! -d /var/lib/kubexm/previous ]; then
  draft=/var/lib/kubexm/.previous
  rm -rf $draft; cp -a /etc/kubernetes/manifests $draft; : >$draft/began
  mv $draft /var/lib/kubexm/previous
fi""")
_DROP_PREVIOUS = Script("rm -rf /var/lib/kubexm/previous")
_DROP_UNMOUNTED_FILES = Script("""\
for file in /etc/kubexm/mounted/*; do
  grep -qsF -e "$file" /etc/kubernetes/manifests/*.yaml || rm -f "$file"
done""")
_VALIDATE_TEXT = Script("@print@ | kubeadm config validate --config /dev/stdin")
_NAMES_A_FILE = re.compile(r"(?!runtime-config).*(file|path|config|certificate|key|authority)$")
_RESTORE_PREVIOUS = Script("""\
if [ -d /var/lib/kubexm/previous ]; then
  cp -p /var/lib/kubexm/previous/*.yaml /etc/kubernetes/manifests
  rm -rf /var/lib/kubexm/previous
fi""")
_HAS_CLUSTER_NAME = Script("""\
sed -n 's/^ *- --cluster-name=//p' /var/lib/kubexm/applied/manifests/kube-controller-manager.yaml |
  grep -qxF -e @name@""")

# It gives up on a pod's fourth start, for the case that no bastion is left to see it crash.
_AWAIT_CHANGED_PODS = Script("""\
began=/var/lib/kubexm/previous/began logs=
pause() {
  sleep 0.5
  logs=$(for name in @pods@; do
    find /var/log/pods/kube-system_"$name"-* -name '*.log' -newer $began 2>/dev/null || :
  done; echo "$logs")
  logs=$(echo "$logs" | sort -u)
  if echo "$logs" | sed 's|/[^/]*$||' | uniq -c | grep '^ *[4-9] '; then
    echo 'it keeps crashing'; exit 1
  fi
}
for pod in @pods@; do
  new=/etc/kubernetes/manifests/$pod.yaml old=/var/lib/kubexm/previous/$pod.yaml
  [ "$(cat "$new" 2>&-)" != "$(cat "$old" 2>&-)" ] || continue
  until started_since "$pod"-@host@ $began; do pause; done
done
until { @is_healthy@; } >/dev/null 2>&1; do pause; done""")
_HAS_MANIFESTS = Script("""\
(for pod in @pods@; do [ -s /etc/kubernetes/manifests/"$pod".yaml ] || exit 1; done)""")
_ISSUE_KUBECONFIGS = Script("""\
for name in admin controller-manager scheduler; do
  [ ! -s /etc/kubernetes/$name.conf ] || continue
  rm -f /etc/kubernetes/$name.conf
  kubeadm init phase kubeconfig $name --config /etc/kubexm/kubeadm.yaml
done""")
# A member that serves is left as it is, unless a change to it was cut off.
_REPAIR_ETCD_POD = Script("""\
if ! @is_healthy@ >/dev/null 2>&1 ||
  [ "$(cat /etc/kubernetes/manifests/etcd.yaml)" != "$(cat /var/lib/kubexm/previous/etcd.yaml)" ]
then
  @rewrite@
  rewrote_etcd=yes
fi""")
# Of etcd's manifest only if it was rewritten, or an edit by hand would pass for ours.
_RECORD_REPAIR = Script("""\
applied=/var/lib/kubexm/applied/manifests
mkdir -p $applied; cp /etc/kubernetes/manifests/kube-*.yaml $applied
@write_marker@
if [ -n "${rewrote_etcd:-}" ]; then
  cp /etc/kubernetes/manifests/etcd.yaml $applied
  @write_etcd_marker@
fi""")
# With the old processes gone, only new ones can answer the health check.
_REPAIR_CONTROL_PLANE = Script("""\
systemctl daemon-reload; systemctl start containerd
kubeadm init phase control-plane all --config /etc/kubexm/kubeadm.yaml
kubeadm init phase kubelet-start --config /etc/kubexm/kubeadm.yaml
(@stop_pods@)
until { @is_healthy@; } >/dev/null 2>&1; do sleep 0.5; done""")
BOOT_PATIENCE = 60  # for a control plane that looks whole to come up by itself
# Issued aside and then moved, since the running API server reloads it at once.
_REISSUE_SERVING_CERTIFICATE = Script("""\
aside=/var/lib/kubexm/pki
rm -rf $aside; mkdir $aside; cp /etc/kubernetes/pki/ca.* $aside
sed 's|"kind": "ClusterConfiguration",|& "certificatesDir": "/var/lib/kubexm/pki",|' \\
  /etc/kubexm/kubeadm.yaml >$aside/config
kubeadm init phase certs apiserver --config $aside/config; sync $aside/*
mv $aside/apiserver.* /etc/kubernetes/pki; rm -rf $aside""")
# Restarting the kubelet ends any back-off, and has it sign itself a new server certificate.
# Hosts have this text in renew-certificates, so it may not change.
_RENEW_CONTROL_PLANE = Script("""\
@renew@
[ ! -e /etc/kubernetes/super-admin.conf ] || @renew_super_admin@
: >/var/lib/kubexm/renewed; rm -f /var/lib/kubelet/pki/kubelet.crt \
/var/lib/kubelet/pki/kubelet.key; systemctl restart kubelet
for pod in @pods@; do
  @terminate@ || :
done
for pod in @pods@; do
  until started_since $pod-@host@ /var/lib/kubexm/renewed; do sleep 0.5; done
done""")
# Before 1.31 kubeadm insists on finding crictl, though only to pull images.
_STAND_IN_FOR_CRICTL = Script("""\
mkdir -p @folder@; echo '#!/bin/sh' >@folder@/crictl; chmod +x @folder@/crictl
PATH=$PATH:@folder@""")
_DROP_KUBEADM_BACKUPS = Script("rm -rf /etc/kubernetes/tmp/kubeadm-backup-*")  # all of etcd's data
_STOP_PODS_GRACEFULLY = Script("""\
trap 'systemctl start kubelet' EXIT; systemctl stop kubelet
for pod in @pods@; do
  @terminate@ || :
  for _ in $(seq 120); do [ -n "$(container_of "$pod"-@host@)" ] || break; sleep 0.25; done
done""")
# The kubelet may be dead already, so the containers are ended directly.
_KILL_PODS_AND_ETCD = Script("""\
for unit in kubelet etcd; do ! noted "unit $unit" || systemctl stop $unit; done
for pod in @pods@; do
  rm -f /etc/kubernetes/manifests/"$pod".yaml
  @kill@ || :
done""")


def stop_when_crashing(c: RunContext) -> None:
    """kubeadm would wait four minutes for a program that keeps dying."""
    is_new: dict[tuple[str, str], bool] = c.memory.setdefault("starts", {})  # since the step began
    for entry in c.runner.run(sh(_LIST_STARTS, pods=CONTROL_PLANE_PODS)).split():
        starts = [("the kubelet", entry)]
        # A log is numbered by its start, and those before it may be gone before we look.
        if log := re.fullmatch(r"(.*/([^/]+)/)(\d+)\.log", entry):
            starts = [(log[2], f"{log[1]}{number}") for number in range(int(log[3]) + 1)]
        for start in starts:
            is_new.setdefault(start, "attempt" in c.memory)
    for name, count in Counter(name for (name, _), new in is_new.items() if new).items():
        runs = with_pod_functions(sh(_POD_RUNS, pod=f"{name}-{c.host.name}"))
        if count > 3 or (count == 3 and name != "etcd" and not c.runner.succeeds(runs)):
            raise KubexmError(f"{name} keeps crashing")


def watched_command(
    name: str,
    script: Lazy[Script],
    unless: Condition | None = None,
    undo: Script = NOTHING,
    guard: Action | None = None,
    **options: Unpack[StepOptions],
) -> Command:
    """A long command that starts or restarts Kubernetes programs on its host."""
    options.setdefault("cost", 20)
    options.update({"diagnose": CONTROL_PLANE_LOGS, "hint": CONTROL_PLANE_HINT})
    return Command(
        name, script, unless, undo, detach=True, watch=stop_when_crashing, guard=guard, **options
    )


def manifest_drift(
    written: str, present: str, flags: Mapping[str, str], flags_changed: bool = False
) -> list[str]:
    """Lines that somebody added to a static pod or took out of it, and that the file does not have.

    A manifest that is gone holds no edit to lose. With `flags_changed`, a flag that is gone may be
    one that the file has dropped too.
    """
    before, now = (unique(map(str.strip, text.splitlines())) for text in (written, present))
    wanted = [f"- --{flag}={value}" for flag, value in flags.items()]
    added = [line for line in now if line and line not in before and line not in wanted]
    removed = []
    for line in before if now else ():
        flag = re.match(r"- --([^=]+)=", line)
        is_overridden = flag and (flags_changed or flag[1] in flags) and line not in wanted
        if line and line not in now and not is_overridden:
            removed.append(f"{line} (taken out)")
    return [*added, *removed]


def site_flags(spec: Cluster) -> dict[str, dict[str, str]]:
    """The cluster file's, by program."""
    return {
        API_SERVER: spec.kubernetes.apiserver_args,
        CONTROLLER_MANAGER: spec.kubernetes.controller_manager_args,
        SCHEDULER: spec.kubernetes.scheduler_args,
    }


class ControlPlane(Component):
    """The API server, the controller manager and the scheduler, as kubeadm runs them.

    Its configuration holds that of etcd, the kubelet and kube-proxy, and the flags of all `peers`.
    """

    def __init__(
        self,
        model: ClusterModel,
        etcd: Etcd,
        kubelet: Kubelet,
        kube_proxy: KubeProxy,
        peers: Sequence[Component],
    ) -> None:
        super().__init__(model)
        self.etcd, self.kubelet, self.kube_proxy, self.peers = etcd, kubelet, kube_proxy, peers
        self.kubeadm, self.endpoint = Kubeadm(model), model.spec.control_plane_endpoint
        self.cluster_name = model.spec.kubernetes.cluster_name or model.spec.name

    def runs_on(self, host: Host) -> bool:
        return CONTROL_PLANE in host.roles

    def needs(self) -> Needs:
        return Needs(binaries=["kubectl"], images=CONTROL_PLANE_IMAGES)

    def ports(self) -> list[Port]:
        return [Port(self.endpoint.bind_port, [CONTROL_PLANE, WORKER]), Port(10257), Port(10259)]

    def shared_keys(self) -> Sequence[str]:
        return CLUSTER_KEY_FILES

    def install_step(self) -> Step:
        return install_binaries(self.model, "install kubectl", ["kubectl"], "install-kubectl")

    # The configuration.

    def flags(self) -> dict[str, dict[str, str]]:
        """What is added to kubeadm's own, for each program."""
        kubernetes = self.spec.kubernetes
        flags: dict[str, dict[str, str]] = {
            API_SERVER: {},
            CONTROLLER_MANAGER: {"node-cidr-mask-size": str(kubernetes.node_cidr_mask_size)},
            SCHEDULER: {},
        }
        for layer in [*(peer.control_plane_flags() for peer in self.peers), site_flags(self.spec)]:
            for program, added in layer.items():
                flags[program].update(added)
        gates = [f"{name}={str(on).lower()}" for name, on in kubernetes.feature_gates.items()]
        if gates:
            for own in flags.values():
                own["feature-gates"] = ",".join(filter(None, [*gates, own.get("feature-gates")]))
        return flags

    def volumes_of(self, *programs: str) -> list[Volume]:
        volumes = [volume for peer in self.peers for volume in peer.volumes()]
        return [each for each in volumes if not set(programs).isdisjoint(each.programs)]

    def unmounted_flags(self) -> dict[str, str]:
        """The file's flags that name a path which their program cannot see, with what to do."""
        kubeadm_mounts = {
            API_SERVER: KUBEADM_MOUNTS,
            CONTROLLER_MANAGER: (*KUBEADM_MOUNTS, f"{KUBERNETES_DIR}/controller-manager.conf"),
            SCHEDULER: (f"{KUBERNETES_DIR}/scheduler.conf",),
        }
        found = {}
        for program, flags in site_flags(self.spec).items():
            volumes = self.volumes_of(program)
            for name, value in flags.items():
                places = [*kubeadm_mounts[program], *(each.path for each in volumes)]
                fix = "list the file under kubernetes.files"
                if name == "audit-log-path":
                    places = [each.path for each in volumes if each.writable]
                    fix = "take the flag out, and set kubernetes.audit's enabled and logPath"
                named = value.partition(":")[0].split(",") if _NAMES_A_FILE.match(name) else []
                unseen = [each for each in named if not is_within(each, [*places, "/dev"])]
                if path := name_some(each for each in unseen if each not in ("", "-")):
                    found[f"{name}={value}"] = (
                        f"{program}'s flag {name} names {path}, which is outside every mount of "
                        f"its container; {fix}"
                    )
        return found

    def new_unmounted_flags(self) -> list[str]:
        """One that a cluster already runs with stops no command."""
        states = map(self.model.state, self.model.control_planes)
        running = {flag for state in states for flag in state.path_flags}
        return [text for flag, text in self.unmounted_flags().items() if flag not in running]

    def problems(self) -> list[str]:
        paths = Counter(each.path for each in self.volumes_of(*CONTROL_PLANE_IMAGES))
        folders = [each.path for each in self.volumes_of(API_SERVER) if each.content is None]
        return [
            f"kubernetes.files: kubexm itself mounts something at {file.path}; choose another path"
            for file in self.spec.kubernetes.files
            if paths[file.path] > 1 or is_within(file.path, folders)
        ]

    def _extra_volumes(self, program: str) -> dict[str, object]:
        return given(extraVolumes=[each.to_json() for each in self.volumes_of(program)])

    def certificate_names(self) -> list[str]:
        names = {"localhost", "127.0.0.1", self.endpoint.domain, self.endpoint.address}
        for host in self.model.control_planes:
            names.update((host.name, host.address))
        names.update(self.spec.kubernetes.apiserver_cert_extra_sans)
        return sorted(names - {""})

    def cluster_configuration(self) -> dict[str, object]:
        kubernetes, network, images = self.spec.kubernetes, self.spec.network, self.model.images
        args = {
            name: {**self.kubeadm.extra_args(flags), **self._extra_volumes(name)}
            for name, flags in self.flags().items()
        }
        without_proxy = self.model.minor >= 31 and not kubernetes.kube_proxy
        return self.kubeadm.document(
            "ClusterConfiguration",
            kubernetesVersion=self.model.version,
            clusterName=self.cluster_name,
            controlPlaneEndpoint=f"{self.endpoint.domain}:{self.endpoint.port}",
            imageRepository=image_meta(images["kube-apiserver"])["imageRepository"],
            networking={
                "podSubnet": str(network.kube_pods_cidr),
                "serviceSubnet": str(network.kube_service_cidr),
                "dnsDomain": kubernetes.dns_domain,
            },
            etcd=self.etcd.kubeadm_section(),
            dns=image_meta(images["coredns"]),
            apiServer={"certSANs": self.certificate_names(), **args["kube-apiserver"]},
            controllerManager=args["kube-controller-manager"],
            scheduler=args["kube-scheduler"],
            **self.kubeadm.certificate_validity(),
            **given(proxy=without_proxy and {"disabled": True}),
        )

    def kubeadm_config(self, host: Host, facts: Facts) -> str:
        return yaml_documents(
            self.kubeadm.init_configuration(host),
            self.cluster_configuration(),
            self.kubelet.configuration(),
            self.kube_proxy.configuration(),
        )

    def files(self) -> list[HostFile]:
        mounted = [
            HostFile(each.host_path, each.content, 0o600, f"place {each.path}", "place-a-file")
            for each in self.volumes_of(*CONTROL_PLANE_IMAGES)
            if each.content is not None
        ]
        return [*mounted, HostFile(KUBEADM_CONFIG, self.kubeadm_config)]

    def validate_pools_step(self) -> Step | None:
        """Each as laid over the cluster's settings, before any kubelet gets it."""
        pools = {name: pool for name, pool in self.spec.pools.items() if pool.kubelet_configuration}

        def validate(c: RunContext) -> None:
            for name, pool in pools.items():
                settings = merged(self.kubelet.configuration(), pool.kubelet_configuration)
                text = yaml_documents(
                    self.kubeadm.init_configuration(c.host), self.cluster_configuration(), settings
                )
                reply = c.runner.attempt(sh(_VALIDATE_TEXT, print=print_script(text)))
                if reply.status:
                    said = last_lines(reply.stderr, 3)
                    raise KubexmError(f"pools.{name}.kubeletConfiguration is not valid: {said}")

        name, id = "check the pools' kubelet settings", "validate-the-pools"
        return Call(name, validate, changes=False, id=id) if pools else None

    def validate_step(self) -> Step:
        return Command(
            "validate kubeadm's configuration",
            _VALIDATE_CONFIG,
            lambda c: KUBEADM_CONFIG not in would_change(c) and _CONFIG_IS_VALIDATED,
            hint="Check kubernetes.kubeletConfiguration and kubernetes.kubeProxyConfiguration.",
            id="validate-it",
        )

    def uploaded_settings(self) -> str:
        return to_json([self.cluster_configuration(), self.kubelet.configuration()])

    def is_uploaded(self, snapshot: ApiSnapshot) -> bool:
        return snapshot.markers.get("store-the-settings") == digest_of(self.uploaded_settings())

    def upload_config_step(self, by_init: bool) -> Step:
        """Joining hosts read their settings from the cluster."""
        upload = [init_phase("upload-config", part) for part in ("kubeadm", "kubelet")]
        return self.api.apply_on_change(
            "upload kubeadm's configuration",
            self.uploaded_settings(),
            NOTHING if by_init else sh_lines(*upload),
            id="store-the-settings",
        )

    def markers(self) -> dict[str, str]:
        """What its certificate and its static pods are made from, by the marker of each."""
        etcd, image = self.etcd.kubeadm_section(), self.model.images["kube-apiserver"]
        volumes = filter(None, map(self._extra_volumes, CONTROL_PLANE_IMAGES))
        return {
            "names": " ".join(self.certificate_names()),
            "stacked-etcd": to_json(etcd.get("local")),
            "control-plane": to_json([self.flags(), etcd.get("external"), image, *volumes]),
        }

    def _write_markers(self, *names: str) -> Script:
        markers = self.markers()
        return sh_lines(_RECORD_MANIFESTS, *(write_marker(name, markers[name]) for name in names))

    # Health.

    def health(self) -> Script:
        def healthz(name: str, port: str) -> Script:
            flags = self.flags()[name]
            address = flags.get("bind-address", "0.0.0.0").replace("0.0.0.0", "127.0.0.1")
            server = f"https://{address}:{flags.get('secure-port', port)}"
            options = ["--server", server, "--insecure-skip-tls-verify"]
            return self.api.kubectl(*options, "get", "--raw", "/healthz", timeout=3)

        return sh(
            _CONTROL_PLANE_ANSWERS,
            api_server=self.api.readyz(),
            controller_manager=healthz("kube-controller-manager", "10257"),
            scheduler=healthz("kube-scheduler", "10259"),
        )

    def health_step(self) -> Step:
        return WaitFor(
            "wait for the control plane",
            self.health(),
            diagnose=CONTROL_PLANE_LOGS,
            hint=CONTROL_PLANE_HINT,
            id="wait-for-the-control-plane",
        )

    # Init and join.

    def _waived_checks(self) -> list[str]:
        old_cgroups = self.spec.kubernetes.kubelet_configuration.get("failCgroupV1") is False
        old_kernel = any(map(self.refuses_kernel, self.model.states.values()))
        is_waived = old_cgroups or old_kernel or "cgroups" in self.spec.waive
        return ["SystemVerification"] if is_waived else []

    def refuses_kernel(self, state: HostState) -> bool:
        """kubeadm of these two minors refuses RHEL 8's, which those before and after accept."""
        return self.model.minor in (32, 33) and state.kernel[:2] == (4, 18)

    def _check_options(self, is_running: bool, *skipped: str) -> list[str]:
        ignored = [
            *_CHECKED_ALREADY,
            f"Port-{self.endpoint.bind_port}",
            "DirAvailable-" + self.spec.etcd.data_dir.replace("/", "-"),
            *self._waived_checks(),
        ]
        if is_running:
            ignored.append("ExternalEtcdVersion")  # it fails if one member is down
        if self.model.minor < 31 or self.spec.global_.skip_preflight:  # before 1.31: needs crictl
            skipped = (*skipped, "preflight")
        return [
            "--ignore-preflight-errors",
            ",".join(ignored),
            f"--skip-phases={','.join(skipped)}",
        ]

    def _write_join_markers(self, host: Host) -> Script:
        return sh_lines(
            self._write_markers(*self.markers()) if self.runs_on(host) else None,
            write_marker("kubelet", self.kubelet.settings()),
            sh_command("sync", "-f", KUBERNETES_DIR, "/var/lib/kubelet"),
            write_marker("joined"),
        )

    def init_script(self, host: Host) -> Script:
        cas = {"ca": "ca", "front-proxy-ca": "front-proxy-ca", **self.etcd.made_by_init}
        is_stacked, data = bool(self.etcd.static_pods), self.spec.etcd.data_dir
        patch = sh(_PATCH_IF_ETCD_HAS_DATA, data=data, patch=self.etcd.patch_script())
        init = sh(
            _INIT,
            issue_cas=issue_certs_script(KUBEADM_CONFIG, cas),
            choose_config=patch if is_stacked else NOTHING,
            checks=self._check_options(False, "addon", "show-join-command"),
        )
        return sh_lines(
            write_marker("founder"),
            _CLEAR_ATTEMPT,
            init,
            self._end_bootstrap_script(host) if is_stacked else None,
            self._write_join_markers(host),
        )

    def _end_bootstrap_script(self, host: Host) -> Script:
        """The first stacked member had to start with the right to begin a cluster."""
        pod = f"etcd-{host.name}"
        wait = sh(_AWAIT_RESTART, pod=pod, is_healthy=self.health())
        end = sh(
            _END_BOOTSTRAP,
            flag=NO_BOOTSTRAP_FLAG,
            print_uid=sh(PRINT_POD_UID, pod=pod),
            # Before 1.31 a kubelet restarts a container whose command has changed.
            await_restart=wait if self.model.minor < 31 else NOTHING,
        )
        return with_pod_functions(end)

    def init_step(self) -> Step:
        return watched_command(
            "kubeadm init", lambda c: self.init_script(c.host), id="kubeadm-init"
        )

    def join_script(self, host: Host, token: Secret, ca: str, is_running: bool) -> Script:
        """A half-joined stacked member may count towards the quorum, so its pod is left running."""
        server = f"https://{self.endpoint.domain}:{self.endpoint.port}"
        cluster = {"server": server, "certificate-authority-data": ca}
        files = sh(
            _WRITE_JOIN_FILES,
            discovery=kubeconfig_text("join", {"join": cluster}, {"token": token.reveal()}),
            configuration=yaml_documents(self.kubeadm.join_configuration(host, token.reveal())),
        )
        join = sh(
            _JOIN_CONTROL_PLANE if self.runs_on(host) else _JOIN_WORKER,
            print_client=sh(PRINT_KUBELET_CLIENT, node=host.name),
            checks=self._check_options(is_running),
        )
        return sh_lines(_CLEAR_ATTEMPT, files, join, self._write_join_markers(host))

    def join_steps(self, is_running: bool) -> Steps:
        """For a worker too. `is_running` is whether the cluster was there before this run."""
        delete = Call(
            "delete a stale Node",
            self._delete_stale_node,
            lambda c: c.host.name not in self.api.snapshot(c).nodes,
            via=self.model.primary,
            needs=[BOOTSTRAP_TOKEN],
            id="clear-an-earlier-attempt",
        )
        join = watched_command(
            "kubeadm join",
            lambda c: self.join_script(c.host, *c.get(BOOTSTRAP_TOKEN), is_running=is_running),
            cost=10,
            limits=JOINS,
            id="kubeadm-join",
        )
        return [delete, join]

    def _delete_stale_node(self, c: RunContext) -> None:
        """kubeadm refuses a name that is still registered, as after a power cut or a reinstall."""
        address = self.api.node(c).address
        if address not in ("", c.host.address):
            raise KubexmError(
                f"the cluster has a node of this name at {address}; take that one out with "
                "remove-node, or choose another name"
            )
        c.runner_on(c.host).run(sh_command("systemctl", "stop", "kubelet"))
        c.runner.run(self.api.kubectl("delete", "node", c.host.name, "--ignore-not-found"))

    def create_token_step(self) -> Step:
        def create(c: RunContext) -> tuple[Secret, str]:
            script = sh(_CREATE_TOKEN, description=TOKEN_DESCRIPTION)
            token, ca = c.runner.run(script, "kubeadm token create").split()
            return Secret(token), ca

        return Call(
            "create a bootstrap token",
            create,
            gives=BOOTSTRAP_TOKEN,
            retry=RetryPolicy(5, 2),
            id="make-a-join-token",
        )

    def delete_tokens_step(self) -> Step:
        """Also those of a run that was killed."""
        description = base64.b64encode(TOKEN_DESCRIPTION.encode()).decode()
        names = f'jsonpath={{.items[?(@.data.description=="{description}")].metadata.name}}'
        tokens = ["--field-selector", "type=bootstrap.kubernetes.io/token"]
        listing = self.api.kubectl("get", "secrets", "-n", "kube-system", *tokens, "-o", names)
        delete = self.api.kubectl("delete", "secret", "-n", "kube-system", "--ignore-not-found")
        return Command(
            "delete the bootstrap tokens",
            sh(_DELETE_TOKENS, list=listing, delete=delete),
            sh(_PRINTS_NOTHING, script=listing),
            retry=RetryPolicy(5, 2),
            id="revoke-the-join-tokens",
        )

    def issue_kubeconfig_script(self, user: str, groups: Sequence[str], seconds: float) -> Script:
        options = [f"--client-name={user}", *(f"--org={group}" for group in groups)]
        options += ["--validity-period", f"{seconds:.0f}s", "--config", KUBEADM_CONFIG]
        return sh_command("kubeadm", "kubeconfig", "user", *options)

    def portable_kubeconfig(self, issued: str, user: str = "admin") -> str:
        """For this machine, which does not know the endpoint's name, so it names addresses.

        Beside the first context there is one for each control plane, for the day that one is lost.
        """
        original, endpoint, name = parse_yaml(issued)[0], self.endpoint, self.spec.name
        trust = original["clusters"][0]["cluster"]
        if chain := "".join(self.spec.security.ca.cert_file):
            trust["certificate-authority-data"] = base64.b64encode(chain.encode()).decode()

        def entry(address: str, port: int) -> dict[str, str]:
            server = {"server": f"https://{address}:{port}", "tls-server-name": endpoint.domain}
            return {**trust, **server}

        def direct(host: Host) -> dict[str, str]:
            address = host.login.address
            return entry(address if is_ipv4(address) else host.address, endpoint.bind_port)

        shared = endpoint.address or (endpoint.domain if endpoint.external_dns else "")
        clusters = {name: entry(shared, endpoint.port) if shared else direct(self.model.primary)}
        for host in self.model.control_planes:
            clusters[f"{name}@{host.name}"] = direct(host)
        return kubeconfig_text(f"{name}-{user}", clusters, original["users"][0]["user"])

    # Changed settings.

    def hand_edits(self, runner: Runner, flags_changed: bool) -> list[str]:
        if runner.succeeds(sh_command("test", "-d", PREVIOUS_MANIFESTS)):
            return []  # a change of ours is unfinished, and the manifests differ for that reason
        edits = []
        for name, flags in {**self.flags(), "etcd": self.spec.etcd.extra_args}.items():
            if written := runner.read(f"{APPLIED}/manifests/{name}.yaml"):
                present = runner.read(f"{MANIFESTS}/{name}.yaml") or ""
                edits += [
                    f"{name}.yaml: {line}"
                    for line in manifest_drift(written, present, flags, flags_changed)
                ]
        return edits

    def refuse_drift(self, c: RunContext, flags_changed: bool = False) -> None:
        if edits := self.hand_edits(c.runner, flags_changed):
            fix = (
                "Put them in the cluster file (kubernetes.apiserverArgs and the like), or undo them"
            )
            raise KubexmError(
                "\n".join([f"{MANIFESTS} has edits that this would erase:", *edits, fix])
            )

    def guard_all_pods(self, c: RunContext, flags_changed: bool = False) -> None:
        """Before kubeadm writes etcd's static pod anew, and perhaps the others."""
        self.refuse_drift(c, flags_changed)
        self.etcd.guard_static_pods(c)

    def reconfigure_steps(self) -> Steps:
        certificate = run_on_change(
            "update the API server's certificate",
            self.markers()["names"],
            _REISSUE_SERVING_CERTIFICATE,
            marker="names",
            detach=True,
            id="update-the-api-server-s-certificate",
        )
        own = self._regenerate_static_pods(
            "apply the control plane's settings",
            init_phase("control-plane", "all"),
            lambda host: self.health(),
            marker="control-plane",
            guard=partial(self.refuse_drift, flags_changed=True),
            id="apply-the-control-plane-s-settings",
            also=self._has_cluster_name(),
            then=_DROP_UNMOUNTED_FILES,
        )
        return [certificate, self.etcd_settings_step(lambda host: self.health()), own]

    def etcd_settings_step(self, health: Callable[[Host], Script]) -> Step | None:
        if not self.etcd.static_pods:
            return None
        return self._regenerate_static_pods(
            "apply etcd's settings",
            self.etcd.manifest_script(),
            health,
            marker="stacked-etcd",
            guard=partial(self.guard_all_pods, flags_changed=True),
            id="apply-etcd-s-settings",
        )

    def _has_cluster_name(self) -> Script:
        """It is read from the manifest: as a part of the marker it would change every cluster's."""
        if "cluster-name" in self.flags()["kube-controller-manager"]:
            return NOTHING  # that flag wins, and the marker has it
        return sh(_HAS_CLUSTER_NAME, name=self.cluster_name)

    def _regenerate_static_pods(
        self,
        name: str,
        phase: Script,
        health: Callable[[Host], Script],
        marker: str,
        guard: Action,
        id: str,
        also: Script = NOTHING,
        then: Script = NOTHING,
    ) -> Step:
        """Have kubeadm write them anew, and wait for those that changed to be replaced."""

        def script(c: RunContext) -> Script:
            wait = self._await_changed_pods(c.host, health(c.host))
            record = self._write_markers(marker)
            lines = [_KEEP_PREVIOUS, phase, wait, record, _DROP_PREVIOUS, then]
            return with_pod_functions(sh_lines(*lines))

        is_current = sh_lines(has_marker(marker, self.markers()[marker]), also)
        return watched_command(
            name, script, is_current, undo=_RESTORE_PREVIOUS, guard=guard, timeout=300, id=id
        )

    def _await_changed_pods(self, host: Host, health: Script) -> Script:
        return sh(_AWAIT_CHANGED_PODS, pods=CONTROL_PLANE_PODS, host=host.name, is_healthy=health)

    # Repair.

    def may_need_repair(self, host: Host) -> bool:
        if self.etcd.static_pods and self.model.has_lost_etcd_data(host):
            return False  # it cannot come up before its member is back
        state = self.model.state(host)
        return state.pods_unsettled or not state.api_ready

    def repair_steps(self) -> Steps:
        """Makes it anew from the file, and needs no API server."""
        wait = WaitFor("wait for it to come up", self._has_had_time, id="wait-for-it-to-come-up")
        repair = watched_command(
            "repair the control plane",
            lambda c: self.repair_script(c.host),
            sh_lines(self._looks_whole(), self.health(), separator=" && "),
            # An older etcd may not open data that a newer one has had.
            undo=NOTHING if self.model.upgrading else _RESTORE_PREVIOUS,
            guard=self._keep_edits,
            timeout=300,
            id="repair-the-control-plane",
        )
        return [wait, self.kubelet.unit_file().step(), repair]

    def _looks_whole(self) -> Script:
        """An upgrade takes up its own unfinished change."""
        has_manifests = sh(_HAS_MANIFESTS, pods=[*CONTROL_PLANE_IMAGES, *self.etcd.static_pods])
        is_settled = sh_command("test", "!", "-d", PREVIOUS_MANIFESTS)
        return sh_lines(
            has_manifests, None if self.model.upgrading else is_settled, separator=" && "
        )

    def _has_had_time(self, c: RunContext) -> bool:
        """A host that is only booting keeps its edits, and gets any new settings in its turn."""
        deadline = c.memory.setdefault("deadline", time.monotonic() + BOOT_PATIENCE)
        if time.monotonic() > deadline or not c.runner.succeeds(self._looks_whole()):
            return True
        return c.runner.succeeds(self.health())

    def _keep_edits(self, c: RunContext) -> None:
        if edits := self.hand_edits(c.runner, flags_changed=True):
            copy = f"{STATE_DIR}/edited-{time.strftime('%Y%m%d-%H%M%S')}"
            c.runner.run(sh_command("cp", "-a", MANIFESTS, copy))
            c.notice(
                f"it was down with edits by hand ({name_some(edits, 3)}). The repair "
                f"may drop them, so a copy is kept in {copy}"
            )

    def repair_script(self, host: Host) -> Script:
        names = ("apiserver", "apiserver-kubelet-client", "front-proxy-client")
        rewrite, markers = self.etcd.manifest_script(), self.markers()
        etcd = sh(_REPAIR_ETCD_POD, is_healthy=self.etcd.health(host), rewrite=rewrite)
        stop = self.stop_pods_script(host, CONTROL_PLANE_IMAGES)
        record = sh(
            _RECORD_REPAIR,
            write_marker=write_marker("control-plane", markers["control-plane"]),
            write_etcd_marker=write_marker("stacked-etcd", markers["stacked-etcd"]),
        )
        script = sh_lines(
            issue_certs_script(KUBEADM_CONFIG, {name: name for name in names}),
            _ISSUE_KUBECONFIGS,
            _KEEP_PREVIOUS,
            etcd if self.etcd.static_pods else None,
            sh(_REPAIR_CONTROL_PLANE, stop_pods=stop, is_healthy=self.health()),
            record,
            _DROP_PREVIOUS,
        )
        return with_pod_functions(script)

    def stop_pods_script(self, host: Host, pods: Sequence[str]) -> Script:
        terminate = signal_each_pod(host, "TERM")
        return sh(_STOP_PODS_GRACEFULLY, pods=pods, terminate=terminate, host=host.name)

    # Certificates.

    def renew_script(self, host: Host) -> Script:
        names = ["apiserver", "apiserver-kubelet-client", "front-proxy-client"]
        names += ["admin.conf", "controller-manager.conf", "scheduler.conf"]
        renew = sh(
            _RENEW_CONTROL_PLANE,
            renew=renew_certs_script(KUBEADM_CONFIG, names),
            renew_super_admin=renew_certs_script(KUBEADM_CONFIG, ["super-admin.conf"]),
            pods=[*CONTROL_PLANE_IMAGES, *(pod for peer in self.peers for pod in peer.admin_pods)],
            terminate=signal_each_pod(host, "TERM"),
            host=host.name,
        )
        return with_pod_functions(renew)

    def renew_step(self) -> Step:
        return watched_command(
            "renew and restart the control plane",
            lambda c: self.renew_script(c.host),
            timeout=300,
            id="renew-and-restart-the-control-plane",
        )

    def new_certificate_step(self) -> Step:
        """Trusting nothing but the file itself succeeds only if that very certificate is served."""
        serves_it = self.api.readyz("--certificate-authority", f"{PKI}/apiserver.crt")
        name = "check the API server's new certificate"
        return WaitFor(name, serves_it, id="see-it-serve-the-new-one")

    # Upgrade and restore.

    def upgrade_script(self, scratch: str, first: bool) -> Script:
        """kubeadm reads the uploaded settings, so the first host gives those the new tags."""
        version = self.model.version
        # Health has been checked already, in a way that lets an upgrade resume.
        ignored = ["CreateJob", "ControlPlaneNodesReady", *self._waived_checks()]
        if not self.spec.registry.private_registry:
            ignored.append("ImagePull")
        action = ["apply", version, "--yes"] if first else ["node"]
        if self.etcd.static_pods:
            action += ["--patches", ETCD_PATCHES]
        return sh_lines(
            _KEEP_PREVIOUS,
            self.etcd.patch_script(),
            sh(_STAND_IN_FOR_CRICTL, folder=f"{scratch}/path") if self.model.minor < 31 else None,
            init_phase("upload-config", "kubeadm") if first else None,
            sh_command(
                "kubeadm", "upgrade", *action, "--ignore-preflight-errors", ",".join(ignored)
            ),
            _DROP_KUBEADM_BACKUPS,
            self._write_markers("control-plane", "stacked-etcd"),
            _DROP_PREVIOUS,
            write_marker("kubeadm-upgrade", version),
        )

    def stop_for_new_kubelet_step(self) -> Step:
        """Left to that kubelet, an API server would be killed before any balancer dropped it."""
        return run_on_change(
            "stop the static pods for the new kubelet",
            self.model.version,
            lambda c: with_pod_functions(self.stop_pods_script(c.host, CONTROL_PLANE_PODS)),
            marker="kubelet-upgrade",
            detach=True,
            guard=self.etcd.guard_static_pods,
            timeout=300,
            id="hand-the-control-plane-to-the-new-kubelet",
        )

    def mirror_pods_are_current(self, c: RunContext) -> bool:
        """A kubelet of another minor may give the static pods new IDs, and then replaces them some
        seconds after the node is Ready. The next host must not be touched before that."""
        listing = self.api.kubectl("get", "--raw", f"/api/v1/nodes/{c.host.name}/proxy/pods")
        reply = c.runner.attempt(listing, "list the kubelet's pods")
        if reply.status:
            raise NotYet(last_lines(reply.stderr, 1))
        pods = map(Pod.from_json, json.loads(reply.stdout)["items"] or ())
        hashes = {pod.name: pod.config_hash for pod in pods}
        for program in (*CONTROL_PLANE_IMAGES, *self.etcd.static_pods):
            name = f"{program}-{c.host.name}"
            mirror = self.api.snapshot(c).pods.get(name)
            if not mirror or mirror.config_hash != hashes.get(name):
                raise NotYet(f"the kubelet has not taken over {name}")
            if mirror.problem:
                raise NotYet(f"{name}: {mirror.problem}")
        return True

    def kill_script(self, host: Host) -> Script:
        kill = signal_each_pod(host, "KILL")
        return with_pod_functions(sh(_KILL_PODS_AND_ETCD, pods=CONTROL_PLANE_PODS, kill=kill))


# ==================================================================================================
# Timers: snapshots and certificate renewal, which hosts do by themselves
# ==================================================================================================

_REMOVE_TIMER = Script("systemctl -q disable --now @unit@; rm /etc/systemd/system/@unit@")
SNAPSHOT_ETCD = Script("""\
# Takes a snapshot, proves it, and only then removes the oldest of those that it took itself.
set -e; umask 077
mkdir -p @folder@; draft=@folder@/.draft; list=@folder@/.kubexm-snapshots
trap 'rm -f $draft $draft.part' EXIT
@etcdctl@ $draft
etcdutl snapshot status $draft; sync $draft
name=@folder@/snapshot-$(date -u +%Y%m%dT%H%M%S.%NZ).db
echo $name >>$list; mv $draft $name
for old in $(head -n -@keep@ $list); do
  case $old in @folder@/snapshot-*.db) rm -f "$old" ;; esac
done
tail -n @keep@ $list >$list.new; mv $list.new $list
""")
HOLDS_CLUSTER = Script("""\
# Runs before each snapshot, so that one of an empty etcd never displaces a good one.
keys=$(@find_cluster@) || exit 1
[ -n "$keys" ] || { echo 'etcd has lost this cluster, so no snapshot is taken' >&2; exit 1; }
""")
RENEW_CERTIFICATES = Script("""\
# Renews this host's certificates once any has fewer than 90 days left.
set -e
table=$(@list_dates@)
echo "$table" | grep -vE '^(ca|etcd-ca|front-proxy-ca) ' | \
grep -qE 'UTC +(<invalid>|[0-9]+[hms]|[1-8]?[0-9]d) ' || [ -e /var/lib/kubexm/renewing ] || exit 0
: >/var/lib/kubexm/renewing
@renew_etcd@
@renew_control_plane@
rm /var/lib/kubexm/renewing
""")


class Timer(Component):
    """A script that systemd runs from time to time. One that is not wanted is removed."""

    name: ClassVar[str]
    description: ClassVar[str]
    path: ClassVar[str]

    def is_wanted(self) -> bool:
        raise NotImplementedError

    def script(self, host: Host, facts: Facts) -> str:
        raise NotImplementedError

    def schedule(self, host: Host) -> list[str]:
        raise NotImplementedError

    def service_unit(self) -> str:
        return (
            f"[Unit]\nDescription={self.description}\n\n"
            "[Service]\nType=oneshot\nTimeoutStartSec=900\n"
            f"Environment=PATH={BIN}:/usr/sbin:/usr/bin:/sbin:/bin\n"
            f"ExecStart=/bin/sh {self.path}\n"
        )

    def timer_unit(self, host: Host, facts: Facts) -> str:
        install = ["[Install]", "WantedBy=timers.target"]
        return "\n".join(["[Timer]", *self.schedule(host), "", *install, ""])

    def files(self) -> list[HostFile]:
        return [
            HostFile(self.path, self.script),
            HostFile(f"{UNITS}/{self.name}.service", self.service_unit()),
            HostFile(f"{UNITS}/{self.name}.timer", self.timer_unit),
        ]

    def drop_ins(self) -> list[HostFile]:
        return [drop_in(self.name)] if self.is_wanted() else []

    def steps(self) -> Steps:
        unit = f"{self.name}.timer"
        if self.is_wanted():
            return [*super().steps(), Service(unit, [f"{UNITS}/{unit}"])]
        remove = Command(
            f"remove the timer {self.name}",
            sh(_REMOVE_TIMER, unit=unit),
            sh_command("test", "!", "-e", f"{UNITS}/{unit}"),
            id=f"remove-the-timer-{self.name}",
        )
        return [remove]


class SnapshotTimer(Timer):
    name = "kubexm-snapshot"
    description = "Take an etcd snapshot"
    path = f"{KUBEXM_DIR}/snapshot-etcd"

    def __init__(self, model: ClusterModel, etcd: Etcd) -> None:
        super().__init__(model)
        self.etcd = etcd
        self.minutes = model.spec.etcd.backup_period_hours * 60 or model.spec.etcd.backup_period

    def runs_on(self, host: Host) -> bool:
        return self.etcd.runs_on(host)

    def is_wanted(self) -> bool:
        return bool(self.minutes)

    def script(self, host: Host, facts: Facts) -> str:
        return sh(
            SNAPSHOT_ETCD,
            folder=self.spec.etcd.backup_dir,
            keep=self.spec.etcd.keep_backup_number,
            etcdctl=self.etcd.etcdctl_on(host, "snapshot", "save"),
        )

    def schedule(self, host: Host) -> list[str]:
        return [f"OnActiveSec={min(self.minutes, 60)}min", f"OnUnitActiveSec={self.minutes}min"]

    def guard_script(self, host: Host, facts: Facts) -> str:
        url = self.etcd.client_url(host)
        return sh(
            HOLDS_CLUSTER, find_cluster=self.etcd.find_cluster_script(url, needs_quorum=False)
        )

    def guard_steps(self) -> Steps:
        path, reload = f"{KUBEXM_DIR}/holds-cluster", sh_command("systemctl", "daemon-reload")
        drop_in = f"[Service]\nExecStartPre=/bin/sh {path}\n"
        return [
            HostFile(path, self.guard_script).step(),
            File(f"{UNITS}/{self.name}.service.d/guard.conf", drop_in, id="write-snapshot-guard"),
            run_on_change("load the snapshots' guard", drop_in, reload, id="load-snapshot-guard"),
        ]


class RenewalTimer(Timer):
    name = "kubexm-renew"
    description = "Renew Kubernetes certificates"
    path = f"{KUBEXM_DIR}/renew-certificates"

    def __init__(self, model: ClusterModel, control_plane: ControlPlane) -> None:
        super().__init__(model)
        self.control_plane, self.etcd = control_plane, control_plane.etcd

    def runs_on(self, host: Host) -> bool:
        return self.control_plane.runs_on(host) or self.etcd.runs_on(host)

    def is_wanted(self) -> bool:
        return self.spec.kubernetes.auto_renew_certs

    def script(self, host: Host, facts: Facts) -> str:
        is_control_plane = self.control_plane.runs_on(host)
        configs = unique([*([KUBEADM_CONFIG] if is_control_plane else []), self.etcd.pki_config])
        check = ["kubeadm", "certs", "check-expiration", "--config"]
        return sh(
            RENEW_CERTIFICATES,
            list_dates=sh_lines(*(sh_command(*check, path) for path in configs), separator="; "),
            renew_etcd=self.etcd.renew_script(host),
            renew_control_plane=self.control_plane.renew_script(host)
            if is_control_plane
            else NOTHING,
        )

    def schedule(self, host: Host) -> list[str]:
        """Each host has its own hour, and catches up at a random time after it has been down."""
        hour = unique([*self.model.control_planes, *self.model.etcd_hosts]).index(host) % 24
        return [f"OnCalendar=*-*-* {hour:02}:00", "RandomizedDelaySec=45min", "Persistent=true"]


# ==================================================================================================
# Hardening: the audit log, a site's files and CA, kubelets' certificates, the CIS profile
# ==================================================================================================

AUDIT_POLICY = f"{KUBERNETES_DIR}/audit-policy.yaml"
CA_CHAIN = f"{KUBERNETES_DIR}/ca-chain.crt"
# Only changes to rights are logged with their bodies: any other object may hold a password.
DEFAULT_AUDIT_POLICY = """\
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
omitManagedFields: true
rules:
  - level: None
    nonResourceURLs: ["/healthz*", "/livez*", "/readyz*", /version]
  - level: None
    verbs: [get, update]
    resources: [{group: coordination.k8s.io, resources: [leases]}]
  - level: Request
    verbs: [create, update, patch, delete, deletecollection]
    resources: [{group: rbac.authorization.k8s.io}]
  - level: Metadata
"""


class ControlPlaneAddition(Component):
    def runs_on(self, host: Host) -> bool:
        return CONTROL_PLANE in host.roles


class AuditLog(ControlPlaneAddition):
    """The API server rotates the log itself. `delete` leaves it, as evidence."""

    def control_plane_flags(self) -> dict[str, dict[str, str]]:
        audit = self.spec.kubernetes.audit
        flags = {
            "audit-policy-file": AUDIT_POLICY,
            "audit-log-path": audit.log_path,
            "audit-log-maxage": str(audit.max_age),
            "audit-log-maxbackup": str(audit.max_backups),
            "audit-log-maxsize": str(audit.max_size),
        }
        return {API_SERVER: flags}

    def volumes(self) -> list[Volume]:
        audit = self.spec.kubernetes.audit
        policy = Volume(AUDIT_POLICY, audit.policy or audit.policy_file or DEFAULT_AUDIT_POLICY)
        folder = posixpath.dirname(audit.log_path)
        return [policy, Volume(folder, writable=True)] if folder else [policy]


class SiteFiles(ControlPlaneAddition):
    def volumes(self) -> list[Volume]:
        """A file goes to the programs whose flags name it. One that only another file names is
        taken to be the API server's."""
        volumes = []
        for file in self.spec.kubernetes.files:
            users = [
                name for name, own in site_flags(self.spec).items() if file.path in own.values()
            ]
            volumes.append(Volume(file.path, file.content or file.source, users or [API_SERVER]))
        return volumes


class SiteAuthority(ControlPlaneAddition):
    """ca.crt gets only the first certificate, since every one in that file may issue logins.
    Pods and kubeconfigs get the whole chain, without which OpenSSL trusts no intermediate."""

    @property
    def chain(self) -> list[str]:
        return self.spec.security.ca.cert_file

    def control_plane_flags(self) -> dict[str, dict[str, str]]:
        return {CONTROLLER_MANAGER: {"root-ca-file": CA_CHAIN}} if self.chain[1:] else {}

    def volumes(self) -> list[Volume]:
        chain = Volume(CA_CHAIN, "".join(self.chain), [CONTROLLER_MANAGER])
        return [chain] if self.chain[1:] else []

    def problems(self) -> list[str]:
        held = [state.ca_digests.get(f"{PKI}/ca.crt") for state in self.model.states.values()]
        if set(held) <= {None, digest_of(self.chain[0])}:
            return []
        return [
            "spec.security.ca is not the CA that the cluster has, and kubexm does not rotate "
            "CAs; set it back, or delete the cluster first"
        ]

    def steps(self) -> Steps:
        """For the control plane that begins the cluster. kubeadm keeps what it finds."""
        return [
            File(f"{PKI}/ca.key", lambda _: self.spec.ca_key().reveal(), 0o600),
            File(f"{PKI}/ca.crt", self.chain[0]),
        ]


KUBELET_REQUESTS = f"{KUBEXM_DIR}/kubelet-requests"
KUBELET_CA_FLAG = "kubelet-certificate-authority"
APPROVE_KUBELETS = Script("""\
# Approves a kubelet's request for a serving certificate only if it is, but for its key and its
# signature, byte for byte one of those in /etc/kubexm/kubelet-requests.
set -e
pending=$(@list@)
approved=$(echo "$pending" | while read -r name user groups usages request; do
  case $name in *[!a-z0-9-]*) continue ;; csr-*) ;; *) continue ;; esac
  expected=$(grep -F -e "$user " /etc/kubexm/kubelet-requests) || continue
  body=$(echo "$request" | base64 -d | sed '1d; $d')
  # Behind a header or a second block, Kubernetes could read another request than we do.
  ! echo "$body" | LC_ALL=C grep -q '[^A-Za-z0-9+/=]' || continue
  bytes=$(echo "$body" | base64 -d | od -An -v -tx1 | tr -d ' \\n')
  ! echo "$user $groups $usages $bytes" | grep -qx -e "$expected" || echo "$name"
done)
[ -z "$approved" ] || echo "$approved" | xargs @approve@
""")
# What a requester chooses is escaped, so that it cannot pass for another field or line.
_PENDING_REQUESTS = (
    "go-template={{range .items}}{{if not .status.conditions}}{{urlquery .metadata.name}} "
    "{{urlquery .spec.username}} {{urlquery .spec.groups}} {{urlquery .spec.usages}} "
    '{{.spec.request}}{{"\\n"}}{{end}}{{end}}'
)
_HAS_SERVING_CERTIFICATE = Script("[ -s /var/lib/kubelet/pki/kubelet-server-current.pem ]")
_DROP_SELF_SIGNED = Script(
    "rm -f /var/lib/kubelet/pki/kubelet.crt /var/lib/kubelet/pki/kubelet.key"
)
_ASK_FOR_SERVING_CERTIFICATE = Script(
    "rm -f /var/lib/kubelet/pki/kubelet-server-*.pem; systemctl restart kubelet"
)


def der(tag: int, *parts: str) -> str:
    """One ASN.1 value in hex, where a dot stands for any digit."""
    body = "".join(parts)
    size = len(body) // 2
    length = f"{size:02x}" if size < 128 else f"81{size:02x}" if size < 256 else f"82{size:04x}"
    return f"{tag:02x}{length}{body}"


def serving_request_pattern(host: Host) -> str:
    """The PKCS #10 request that this host's kubelet makes. Comparing bytes needs no parser on the
    control planes, and leaves no room for a name that a parser would overlook."""
    sequence, set_of, identifier = partial(der, 0x30), partial(der, 0x31), partial(der, 0x06)

    def attribute(kind: str, text: str) -> str:
        return set_of(sequence(identifier(kind), der(0x13, text.encode().hex())))

    organization, common_name, alt_names = "55040a", "550403", "551d11"
    extension_request, ec_key, p256 = "2a864886f70d01090e", "2a8648ce3d0201", "2a8648ce3d030107"
    subject = sequence(
        attribute(organization, "system:nodes"), attribute(common_name, f"system:node:{host.name}")
    )
    key = sequence(sequence(identifier(ec_key), identifier(p256)), der(0x03, "0004", "." * 128))
    address = socket.inet_aton(host.address).hex()
    names = sequence(der(0x82, host.name.encode().hex()), der(0x87, address))
    extensions = sequence(sequence(identifier(alt_names), der(0x04, names)))
    attributes = der(0xA0, sequence(identifier(extension_request), set_of(extensions)))
    return f"3082....{sequence(der(0x02, '00'), subject, key, attributes)}.*"


class KubeletCertificates(Timer):
    """Kubelets ask for serving certificates, and for their renewal. Kubernetes approves neither,
    so each control plane does, from a timer."""

    name = "kubexm-approve"
    description = "Approve the serving certificates of listed kubelets"
    path = f"{KUBEXM_DIR}/approve-kubelets"

    def runs_on(self, host: Host) -> bool:
        return CONTROL_PLANE in host.roles

    @property
    def is_verified(self) -> bool:
        return bool(self.spec.security.kubelet_serving_certificates)

    def is_wanted(self) -> bool:
        """Also for a file that only has the kubelets ask, unless it leaves approving to others."""
        asks = self.spec.kubernetes.kubelet_configuration.get("serverTLSBootstrap") is True
        return self.is_verified or (
            asks and self.spec.security.kubelet_serving_certificates is None
        )

    def begins_to_verify(self) -> bool:
        states = map(self.model.state, self.model.control_planes)
        flag = f"{KUBELET_CA_FLAG}={PKI}/ca.crt"
        return self.is_verified and any(s.joined and flag not in s.path_flags for s in states)

    def control_plane_flags(self) -> dict[str, dict[str, str]]:
        return {API_SERVER: {KUBELET_CA_FLAG: f"{PKI}/ca.crt"}} if self.is_verified else {}

    def kubelet_settings(self) -> dict[str, object]:
        return given(serverTLSBootstrap=self.is_verified)

    def requests(self, host: Host, facts: Facts) -> str:
        groups, usages = "[system:nodes system:authenticated]", "[digital signature server auth]"
        lines = []
        for node in sorted(self.spec.having(CONTROL_PLANE, WORKER), key=lambda each: each.name):
            fields = map(quote_plus, (f"system:node:{node.name}", groups, usages))
            lines.append(f"{' '.join(fields)} {serving_request_pattern(node)}\n")
        return "".join(lines)

    def script(self, host: Host, facts: Facts) -> str:
        signer = "spec.signerName=kubernetes.io/kubelet-serving"
        return sh(
            APPROVE_KUBELETS,
            list=self.api.kubectl(
                "get", "csr", "--field-selector", signer, "-o", _PENDING_REQUESTS
            ),
            approve=self.api.kubectl("certificate", "approve"),
        )

    def schedule(self, host: Host) -> list[str]:
        return ["OnActiveSec=1min", "OnUnitActiveSec=1min", "AccuracySec=10s"]

    def files(self) -> list[HostFile]:
        return [HostFile(KUBELET_REQUESTS, self.requests), *super().files()]

    def approval_step(self) -> Step | None:
        """For a node whose kubelet has started. It does not wait for the timer."""

        def approve(c: RunContext) -> None:
            if c.runner.succeeds(sh_lines(_HAS_SERVING_CERTIFICATE, _DROP_SELF_SIGNED)):
                return
            run = partial(c.runner_on(self.model.primary).attempt, sh_command("sh", self.path))
            said = last_lines(c.cache("pipeline").remember(self.path, run, max_age=1).stderr, 1)
            raise NotYet(said or "the kubelet has no serving certificate")

        approval = Call(
            "approve the kubelet's certificate",
            approve,
            _HAS_SERVING_CERTIFICATE,
            timeout=300,
            diagnose=KUBELET_ERRORS,
            hint="A request is approved only if it has just the node's name and internalAddress; "
            "`kubectl describe csr` shows what this one has.",
            id="approve-the-kubelet",
        )
        return approval if self.is_wanted() else None

    def renew_steps(self) -> Steps:
        name, id = "ask for a new serving certificate", "ask-for-a-serving-certificate"
        return [Command(name, _ASK_FOR_SERVING_CERTIFICATE, id=id), self.approval_step()]


STRONG_CIPHERS = [
    f"TLS_ECDHE_{key}_WITH_{cipher}"
    for cipher in ("AES_128_GCM_SHA256", "AES_256_GCM_SHA384", "CHACHA20_POLY1305")
    for key in ("ECDSA", "RSA")
]
_KUBELET_CONFIG_IS_PRIVATE = Script("""\
config=/var/lib/kubelet/config.yaml; [ ! -e $config ] || [ "$(stat -c %a $config)" = 600 ]""")


class CisProfile(Component):
    """What the CIS Kubernetes Benchmark asks beyond kubeadm's defaults and the other components."""

    @property
    def protects_kernel(self) -> bool:
        wanted = self.spec.kubernetes.kubelet_configuration.get("protectKernelDefaults", True)
        return bool(wanted) and not self.spec.system.skip_configure_os

    def control_plane_flags(self) -> dict[str, dict[str, str]]:
        flags = {program: {"profiling": "false"} for program in CONTROL_PLANE_IMAGES}
        flags[API_SERVER]["service-account-extend-token-expiration"] = "false"
        flags[API_SERVER]["tls-cipher-suites"] = ",".join(STRONG_CIPHERS)
        return flags

    def kubelet_settings(self) -> dict[str, object]:
        return given(tlsCipherSuites=STRONG_CIPHERS, protectKernelDefaults=self.protects_kernel)

    def files(self) -> list[HostFile]:
        sysctls = sysctl_file("/etc/sysctl.d/zz-kubexm-kubelet.conf", KUBELET_SYSCTLS)
        return [sysctls] if self.protects_kernel else []

    def steps(self) -> Steps:
        restrict = Command(
            "keep the kubelet's configuration for root alone",
            sh_command("chmod", "600", KUBELET_CONFIG),
            _KUBELET_CONFIG_IS_PRIVATE,
            id="restrict-the-kubelet-s-configuration",
        )
        set_sysctls = set_sysctls_step(KUBELET_SYSCTLS) if self.protects_kernel else None
        return [*super().steps(), set_sysctls, restrict]


_ADD_ETCD_USER = Script("""\
getent group etcd >/dev/null || { note 'group etcd'; groupadd -r etcd; }
getent passwd etcd >/dev/null ||
  { note 'user etcd'; useradd -r -M -g etcd -d /nonexistent -s /sbin/nologin etcd; }
noted 'tree '@data@ || [ ! -d @data@ ] || [ "$(stat -Lc %U @data@)" = etcd ] ||
  note "owner $(stat -Lc %u:%g @data@) "@data@
mkdir -p @data@; chown etcd:etcd @data@; chmod 700 @data@""")
_ETCD_OWNS_ITS_DATA = Script("""[ "$(stat -Lc '%U:%G %a' @data@)" = 'etcd:etcd 700' ]""")


class EtcdUser(Component):
    """It owns etcd's folder. Under systemd etcd also runs as it; kubeadm's pod stays root."""

    def runs_on(self, host: Host) -> bool:
        return ETCD in host.roles

    def steps(self) -> Steps:
        data = self.spec.etcd.data_dir
        script, is_done = sh(_ADD_ETCD_USER, data=data), sh(_ETCD_OWNS_ITS_DATA, data=data)
        return [Command("give etcd its own user", script, is_done, id="add-the-etcd-user")]


# ==================================================================================================
# Encryption: the keys of Secrets in etcd, and how the API servers go from one to the next
# ==================================================================================================

ENCRYPTION_CONFIG = f"{KUBERNETES_DIR}/encryption/config.yaml"
KEYRING_FORMAT = 1
IDENTITY = "identity"  # stands among the keys' names for plain text
# The names of the keys that the running API server has, and of the one that all Secrets are in.
LOADED_KEYS, REWRITTEN_WITH = f"{APPLIED}/loaded-keys", f"{APPLIED}/rewritten-with"
_USES_ENCRYPTION_CONFIG = Script("""\
grep -qsF =/etc/kubernetes/encryption/config.yaml /etc/kubernetes/manifests/kube-apiserver.yaml""")
_PRINT_LOADED_KEYS = Script("""\
if @is_used@ && [ ! -d /var/lib/kubexm/previous ]; then
  cat /var/lib/kubexm/applied/loaded-keys 2>/dev/null || :
fi""")
_RECORD_LOADED_KEYS = Script("""\
mkdir -p /var/lib/kubexm/applied; echo @names@ >/var/lib/kubexm/applied/loaded-keys
sync /var/lib/kubexm/applied/loaded-keys""")
# No API server runs with the file yet, so the first that does will have loaded this.
_RECORD_FIRST_KEYS = Script("""\
if [ -z "$(container_of @pod@)" ] || ! @is_used@; then
  @record@
fi""")
_FORGET = Script("rm -f @paths@; [ ! -d /var/lib/kubexm/applied ] || sync /var/lib/kubexm/applied")
_RESTART_API_SERVER = Script("""\
(@stop@)
until { @is_healthy@; } >/dev/null 2>&1; do sleep 0.5; done
@record@""")
# An empty patch stores a Secret anew if its key is not the first. `replace` would also change
# what `kubectl apply` has noted on it.
_REWRITE_SECRETS = Script("""\
secrets=$(@list@)
[ -n "$secrets" ] || exit 0
said=$(echo "$secrets" | @patch@ 2>&1 >/dev/null) ||
  ! echo "$said" | grep -v '(NotFound)' >&2""")
_NAMES_OF_SECRETS = (
    'go-template={{range .items}}{"apiVersion": "v1", "kind": "Secret", "metadata": {"namespace": '
    '"{{.metadata.namespace}}", "name": "{{.metadata.name}}"}}{{"\\n"}}{{end}}'
)
_COUNT_OTHER_SECRETS = Script("""\
{ @get@ || echo '"value":"unread"'; } | grep -o '"value":"[^"]*' | grep -vcF -e @wanted@ || :""")


def keyring_text(keys: Mapping[str, Secret]) -> str:
    listed = {name: keys[name].reveal() for name in sorted(keys)}
    return to_json({"format": KEYRING_FORMAT, "keys": listed})


def keys_in(text: str) -> dict[str, Secret]:
    """Of a keyring or an EncryptionConfiguration, even of one that is damaged in part."""
    if (found := re.search(r'"format": (\d+)', text)) and int(found[1]) > KEYRING_FORMAT:
        raise InputError("the Secrets' keys were written by a newer kubexm; use that one")
    pairs = re.findall(rf'({KEY_NAME})(?:": "|\s+secret: )([A-Za-z0-9+/]{{43}}=)', text)
    return {name: Secret(key) for name, key in pairs}


def key_order(config: str) -> list[str]:
    """The first writes, and all read."""
    return re.findall(rf"{KEY_NAME}|(?<=- ){IDENTITY}", config)


def encryption_config(order: Sequence[str], keys: Mapping[str, Secret]) -> str:
    lines = ["apiVersion: apiserver.config.k8s.io/v1", "kind: EncryptionConfiguration"]
    lines += ["resources:", "- resources: [secrets]", "  providers:"]
    for is_plain, names in itertools.groupby(order, IDENTITY.__eq__):
        lines += ["  - identity: {}"] if is_plain else ["  - secretbox:", "      keys:"]
        for name in () if is_plain else names:
            lines += [f"      - name: {name}", f"        secret: {keys[name].reveal()}"]
    return "\n".join([*lines, ""])


def with_new_key(keys: Mapping[str, Secret]) -> dict[str, Secret]:
    number = max((int(name.split("-")[1]) for name in keys), default=0) + 1
    key = Secret(base64.b64encode(secrets.token_bytes(32)).decode())
    return {**keys, f"kubexm-{number:04}-{secrets.token_bytes(4).hex()}": key}


@dataclass(frozen=True)
class KeyUse:
    """What a control plane that serves has on its disk."""

    order: Sequence[str] = ()
    loaded: Sequence[str] = ()
    rewritten_with: str = ""

    def has_settled_on(self, key: str) -> bool:
        final = unique([key, IDENTITY])
        return self.rewritten_with == key and list(self.order) == list(self.loaded) == final


@dataclass(frozen=True)
class KeyChange:
    """The way from what the hosts have to every Secret being in `target`, a key or IDENTITY.

    It is worked out anew by each run, so any run finishes what another began.
    """

    keys: Mapping[str, Secret]
    target: str
    writers: Mapping[str, str]  # by host; "" is for one that has no configuration
    is_rewritten: bool

    @classmethod
    def towards(
        cls, target: str, keys: Mapping[str, Secret], uses: Mapping[str, KeyUse], is_empty: bool
    ) -> KeyChange:
        """With `is_empty`, etcd has no Secret yet."""
        writers = {name: use.order[0] for name, use in uses.items() if use.order}
        # A key is written with only once all can read it, so any host's writer will do.
        writers[""] = next(iter(writers.values()), IDENTITY if uses else target)
        is_rewritten = is_empty or (
            bool(uses)
            and set(writers.values()) == {target}
            and all(use.rewritten_with == target for use in uses.values())
        )
        return cls(keys, target, writers, is_rewritten)

    def _order(self, writer: str) -> list[str]:
        """Until the rewriting, a Secret may be in any key that there has ever been."""
        others = [] if self.is_rewritten else sorted(self.keys, reverse=True)
        return unique([writer, *others, IDENTITY])

    def reading(self, host: Host) -> list[str]:
        return self._order(self.writers.get(host.name, self.writers[""]))

    def writing(self, host: Host) -> list[str]:
        return self._order(self.target)

    def final(self, host: Host) -> list[str]:
        return unique([self.target, IDENTITY])


Phase = Callable[[KeyChange, Host], Sequence[str]]


class Encryption(ControlPlaneAddition):
    """Once turned on, it stays with the cluster: turned off, it has only IDENTITY to write with.

    Each step asks the hosts whether it is safe, since global.ignoreErr lets one follow a failure.
    """

    def control_plane_flags(self) -> dict[str, dict[str, str]]:
        return {API_SERVER: {ENCRYPTION_FLAG: ENCRYPTION_CONFIG}}

    def volumes(self) -> list[Volume]:
        return [Volume(posixpath.dirname(ENCRYPTION_CONFIG))]

    def is_in_use_on(self, host: Host) -> bool:
        return f"{ENCRYPTION_FLAG}={ENCRYPTION_CONFIG}" in self.model.state(host).path_flags

    def problems(self) -> list[str]:
        if self.spec.security.encrypt_secrets is None and self.model.recorded_secrets == ENCRYPTED:
            return [
                "the cluster's Secrets are encrypted, and the file no longer says so; set "
                "spec.security.encryptSecrets to true, or to false to decrypt them"
            ]
        flags = [*self.spec.kubernetes.apiserver_args]
        for host in self.model.control_planes:
            if not self.is_in_use_on(host):
                flags += [flag.partition("=")[0] for flag in self.model.state(host).path_flags]
        if ENCRYPTION_FLAG in flags:
            return [
                f"the API server has an {ENCRYPTION_FLAG} of the site's own, and kubexm cannot "
                "manage keys beside it. Keep to that flag alone, or to security.encryptSecrets; "
                "to go from one to the other, decrypt first"
            ]
        return []

    def loaded_keys(self, runner: Runner) -> list[str]:
        return runner.run(sh(_PRINT_LOADED_KEYS, is_used=_USES_ENCRYPTION_CONFIG)).split()

    def read_keys(self, c: RunContext) -> dict[str, Secret]:
        keys = {}
        for host in self.model.answering(CONTROL_PLANE):
            for path in (ENCRYPTION_CONFIG, KEYRING):
                keys.update(keys_in(c.runner_on(host).read(path) or ""))
        return keys

    def read_use(self, runner: Runner) -> KeyUse:
        order = key_order(runner.read(ENCRYPTION_CONFIG) or "")
        return KeyUse(order, self.loaded_keys(runner), runner.read(REWRITTEN_WITH) or "")

    def require_everywhere(self, c: RunContext, key: str, to_write: bool) -> None:
        """Every API server reads with the key, or with `to_write` also writes with it."""
        for node in self.api.snapshot(c).nodes.values():
            if CONTROL_PLANE_TAINT["key"] in node.labels and node.name not in self.spec.specs:
                raise KubexmError(
                    f"the control plane {node.name} is not in the file, and would not get the "
                    "key; list it, or take it out with remove-node"
                )
        for host in self.model.control_planes:
            loaded = self.loaded_keys(c.runner_on(host)) if host.name in self.model.states else []
            if key not in loaded[: 1 if to_write else None]:
                raise KubexmError(
                    f"the API server on {host.name} has not taken up the new key, so the change "
                    "stops here, with every Secret readable. Bring that host back, or take it "
                    "out with remove-node, and run `create`"
                )

    def write_first(self, c: RunContext, change: KeyChange) -> None:
        order, pod = change.reading(c.host), f"{API_SERVER}-{c.host.name}"
        c.runner.run(sh(_FORGET, paths=[LOADED_KEYS, REWRITTEN_WITH]))
        c.runner.write(ENCRYPTION_CONFIG, encryption_config(order, change.keys), 0o600)
        if change.is_rewritten:
            c.runner.write(REWRITTEN_WITH, change.target)
        record = sh(_RECORD_LOADED_KEYS, names=order)
        script = sh(_RECORD_FIRST_KEYS, pod=pod, is_used=_USES_ENCRYPTION_CONFIG, record=record)
        c.runner.run(with_pod_functions(script))

    def set_order(self, c: RunContext, change: KeyChange, order: Sequence[str]) -> None:
        use, outdated = self.read_use(c.runner), [LOADED_KEYS]
        if use.order and order[0] != use.order[0]:
            self.require_everywhere(c, order[0], to_write=False)
            outdated.append(REWRITTEN_WITH)
        if set(use.order) - set(order):
            marks = {c.runner_on(host).read(REWRITTEN_WITH) for host in self.model.control_planes}
            if marks != {change.target}:
                raise KubexmError("the old key stays, since Secrets may still be in it")
        c.runner.run(sh(_FORGET, paths=outdated))
        c.runner.write(ENCRYPTION_CONFIG, encryption_config(order, change.keys), 0o600)

    def rewrite_script(self) -> Script:
        patch = ["patch", "-f", "-", "--type", "merge", "-p", "{}"]
        return sh(
            _REWRITE_SECRETS,
            list=self.api.kubectl("get", "secrets", "-A", "-o", _NAMES_OF_SECRETS, timeout=300),
            patch=self.api.kubectl(*patch),
        )

    def count_others_script(self, etcd: Etcd, host: Host, key: str) -> Script:
        """Prints how many Secrets in etcd are not in this key, or 1 if it cannot tell."""
        start = b"k8s\0" if key == IDENTITY else f"k8s:enc:secretbox:v1:{key}:".encode()
        encoded = base64.b64encode(start).decode()[: len(start) * 8 // 6]
        get = ["get", f"{etcd.prefix}secrets/", "--prefix", "-w", "json", "--command-timeout", "5m"]
        return sh(
            _COUNT_OTHER_SECRETS, get=etcd.etcdctl_on(host, *get), wanted=f'"value":"{encoded}'
        )


# ==================================================================================================
# Installation: the components that the file chooses, and what a command is to change
# ==================================================================================================

# The only place where these three settings decide anything.
ETCD_TYPES: dict[str, type[Etcd]] = {
    "kubexm": SystemdEtcd,
    "kubeadm": StackedEtcd,
    "external": ExternalEtcd,
}
LOAD_BALANCERS: dict[str, type[LoadBalancer]] = {
    "": HAProxyWhenNeeded,
    "haproxy": HAProxy,
    "kube-vip": KubeVip,
    "external": ExternalBalancer,
}
POD_NETWORKS: dict[str, type[PodNetwork]] = {
    "bridge": Bridge,
    "calico": Calico,
    "flannel": Flannel,
    "none": NoNetwork,
}
Part = TypeVar("Part", bound=Component)


@dataclass(frozen=True)
class OperationOptions:
    """What the command line asks for, beyond the file. Arguments arrive by their names."""

    node: str = ""  # to remove
    drain_timeout: float = 300
    force_drain: bool = False
    max_unavailable: int = 1
    archive: Path = Path()  # the backup to write, or to restore
    snapshot: Path | None = None
    no_verify: bool = False
    check: bool = False
    deep: bool = False  # the proof is for every node, and marks none
    user: str = ""  # for whom a kubeconfig is issued
    groups: Sequence[str] = ()
    valid: float = 0  # seconds
    output: Path | None = None
    limit: str | None = None  # as it was typed
    script: Path | None = None  # to run before a reboot
    timeout: float = 900  # for a reboot, or for a command
    grace: int = 60  # for containers to end
    words: Sequence[str] = ()  # of a command
    archives: Sequence[Path] = ()  # of images


@dataclass(frozen=True)
class Changes:
    """What a command intends, whatever the hosts have reported."""

    init: Sequence[Host] = ()  # these run kubeadm init
    join: Sequence[Host] = ()
    new_etcd_members: Sequence[Host] = ()
    remove: str = ""  # a node, by the name under which it joined
    remove_address: str = ""  # and by its address, if the file lists it
    leaving: Host | None = None  # that node, if the file lists it
    restores: bool = False  # the keys and etcd's data come from a backup
    upgrades: bool = False
    rotates_key: bool = False
    backup: Backup | None = None  # that backup, which a dry run does not open
    script: str = ""  # that each host runs before its reboot
    images: Sequence[StoredImage] = ()  # to load


def hardening(model: ClusterModel) -> list[Component]:
    """Those that the file asks for, or that the hosts still have."""
    spec, security = model.spec, model.spec.security
    has_approver = any(state.has_approver for state in model.states.values())
    is_decrypted = model.secrets == PLAIN and not model.has_key_change_due
    has_handed_over = is_decrypted and ENCRYPTION_FLAG in spec.kubernetes.apiserver_args
    wanted: dict[type[Component], object] = {
        CisProfile: security.profile == "cis",
        EtcdUser: security.etcd_user,
        AuditLog: spec.kubernetes.audit.enabled,
        Encryption: model.secrets and not has_handed_over,
        KubeletCertificates: has_approver or KubeletCertificates(model).is_wanted(),
        SiteAuthority: security.ca.cert_file,
        SiteFiles: spec.kubernetes.files,
    }
    return [kind(model) for kind, is_wanted in wanted.items() if is_wanted]


class Installation:
    """The config of every Task."""

    def __init__(
        self,
        model: ClusterModel,
        changes: Changes | None = None,
        options: OperationOptions | None = None,
    ) -> None:
        spec = model.spec
        self.model, self.spec, self.api = model, spec, KubernetesApi(model)
        self.changes, self.options = changes or Changes(), options or OperationOptions()
        self.network = POD_NETWORKS[spec.network.plugin](model)
        self.balancer = LOAD_BALANCERS[spec.control_plane_endpoint.balancer](model)
        self.etcd = ETCD_TYPES[spec.etcd.type](model)
        hardened = hardening(model)
        self.runtime, self.kubelet = Containerd(model), Kubelet(model, hardened)
        self.kube_proxy, self.dns = KubeProxy(model), CoreDNS(model)
        self.names, self.addons = NameResolution(model), Addons(model)
        host_os = [SystemPackages(model), Kernel(model), Clock(model), NetworkDaemons(model)]
        peers = [
            Kubeadm(model),
            *([] if spec.system.skip_configure_os else host_os),
            self.names,
            # In the order of their fixed settings in a host's record.
            self.network,
            self.balancer,
            self.etcd,
            self.runtime,
            self.kubelet,
            self.kube_proxy,
            self.dns,
            self.addons,
            ServiceRoute(model),
            RuntimeClasses(model),
            OperatorTools(model),
            SnapshotTimer(model, self.etcd),
            *hardened,
        ]
        self.control_plane = ControlPlane(model, self.etcd, self.kubelet, self.kube_proxy, peers)
        self.components = [self.control_plane, *peers, RenewalTimer(model, self.control_plane)]

    def find(self, kind: type[Part]) -> Part | None:
        return next((each for each in self.components if isinstance(each, kind)), None)

    def on(self, host: Host) -> list[Component]:
        return [each for each in self.components if each.runs_on(host)]

    # What the components say together.

    def needs(self, host: Host | None = None) -> Needs:
        """Those of one host, or all that any host may come to have."""
        each = [part.needs() for part in (self.on(host) if host else self.components)]
        return Needs(
            binaries=[name for needs in each for name in needs.binaries],
            cni_plugins=[name for needs in each for name in needs.cni_plugins],
            images=[name for needs in each for name in needs.images],
            manifests=[name for needs in each for name in needs.manifests],
        )

    def ports(self, host: Host) -> list[Port]:
        return [port for each in self.on(host) for port in each.ports()]

    def data_dirs(self, host: Host) -> list[str]:
        return [folder for each in self.on(host) for folder in each.data_dirs()]

    def links(self) -> list[str]:
        """Every network's, since the file may have changed."""
        others = [network(self.model) for network in POD_NETWORKS.values()]
        return unique(link for each in [*self.components, *others] for link in each.links)

    def shared_keys(self) -> list[str]:
        return [path for each in self.components for path in each.shared_keys()]

    @cached_property
    def fixed_settings(self) -> dict[str, object]:
        settings = {}
        for each in self.components:
            settings.update(each.fixed_settings())
        return settings

    @property
    def has_network(self) -> bool:
        return self.network.carries_traffic or bool(self.spec.addons)

    def record_of(self, host: Host, upgrading_from: Installed | None = None) -> HostRecord:
        return HostRecord(
            self.spec.name,
            self.model.id,
            Installed(self.model.version, self.model.images),
            self.fixed_settings,
            host.name,
            host.address,
            host.roles & {CONTROL_PLANE, WORKER, ETCD},
            upgrading_from,
            self.model.secrets,
        )

    def host_record(self, host: Host, upgrading_from: Installed | None = None) -> str:
        return to_json(self.record_of(host, upgrading_from).to_json())

    def unsafe_changes(self) -> list[str]:
        """Differences between the file and the hosts that no command can apply."""
        owners = {key: each for each in self.components for key in each.fixed_settings()}
        problems = [problem for each in self.components for problem in each.problems()]
        for host in self.spec.hosts:
            state = self.model.state(host)
            if not (state.record and state.in_cluster):
                continue
            for key, wanted in self.fixed_settings.items():
                was = state.record.fixed.get(key, wanted)
                if was != wanted and not owners[key].may_change(key, was):
                    problems.append(
                        f"spec.{key} is {was} in the cluster and cannot become {wanted}; "
                        "set it back, or delete the cluster first"
                    )
            problems += _identity_changes(host, state.record, state.joined)
        return unique(problems)

    def kubelet_health(self) -> Steps:
        certificates = self.find(KubeletCertificates)
        return [self.kubelet.health_step(), certificates.approval_step() if certificates else None]

    @property
    def schedulable(self) -> list[Host]:
        return self.spec.having(WORKER) or self.model.control_planes

    def drain(self, has_work: Callable[[RunContext], Script]) -> Drain:
        timeout, force = self.options.drain_timeout, self.options.force_drain
        return Drain(self.api, has_work, timeout, force, evicts=len(self.schedulable) > 1)

    # The hosts, by what is to become of them.

    @property
    def is_running(self) -> bool:
        """The cluster was there before this run, and stays."""
        return not self.changes.init

    @cached_property
    def _arriving(self) -> set[Host]:
        return {*self.changes.init, *self.changes.join}

    def new_nodes(self) -> list[Host]:
        return [host for host in self.spec.hosts if host in self._arriving]

    def is_serving(self, host: Host) -> bool:
        return self.model.state(host).joined and host not in self._arriving

    def serving_nodes(self, *roles: str) -> list[Host]:
        return list(filter(self.is_serving, self.spec.having(*(roles or (CONTROL_PLANE, WORKER)))))

    def joining(self, control_planes: bool) -> list[Host]:
        return [
            host for host in self.changes.join if (CONTROL_PLANE in host.roles) == control_planes
        ]

    def existing_etcd_members(self) -> list[Host]:
        members = filter(self.etcd.has_member_on, self.spec.having(ETCD))
        return [host for host in members if host not in self.changes.new_etcd_members]


def _identity_changes(host: Host, record: HostRecord, joined: bool) -> Iterator[str]:
    again = "remove-node takes it out, and create adds it anew"
    if (record.name, record.address) != (host.name, host.address):
        yield (
            f"{host.name} ({host.address}) joined as {record.name} ({record.address}); "
            f"set it back. To change it, {again}"
        )
    lost = {CONTROL_PLANE, ETCD} & (record.roles - host.roles)
    promoted = CONTROL_PLANE in host.roles - record.roles
    if joined and (promoted or not is_node(host)):
        lost.add(WORKER)
    if lost:
        yield f"{host.name} cannot give up the role {min(lost)} in place; {again}"


PlanContext = TaskContext[Installation]


def component_task(
    kind: type[Part], *, id: str
) -> Callable[[Callable[[Part, PlanContext, FragmentBuilder], None]], Task[Installation]]:
    """For a Task that is planned only in a cluster that has a component of this class."""

    def decorate(
        declare: Callable[[Part, PlanContext, FragmentBuilder], None],
    ) -> Task[Installation]:
        def with_component(c: PlanContext, plan: FragmentBuilder) -> None:
            if component := c.config.find(kind):
                declare(component, c, plan)

        return Task(id, with_component)

    return decorate


def hosts_of(component: Component, c: PlanContext) -> list[Host]:
    return list(filter(component.runs_on, c.hosts()))


def install_component(kind: type[Component], *, id: str) -> Task[Installation]:
    """A Task that runs a component's steps on all its hosts, for one whose changes stop nothing."""

    @component_task(kind, id=id)
    def install(component: Component, c: PlanContext, plan: FragmentBuilder) -> None:
        plan.each_host(hosts_of(component, c), *component.steps(), component.health_step())

    return install


def node_hosts(c: PlanContext) -> list[Host]:
    return c.hosts(CONTROL_PLANE, WORKER)


def is_within_limit(limit: Collection[str] | None, *hosts: Host) -> bool:
    return limit is None or all(host.name in limit for host in hosts)


def is_for_all(c: PlanContext) -> bool:
    """Only then may a run change what acts on every node."""
    return is_within_limit(c.limit, *c.hosts())


def on_primary(c: PlanContext, plan: FragmentBuilder) -> list[Host]:
    """For work that any host may need of the cluster, whatever the run's limit."""
    plan.admit([c.config.model.primary])
    return [c.config.model.primary]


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
        [name for name in CONTAINERD_BINARIES if name != "runc"],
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
    "crictl": Release(
        "crictl",
        _on_github("kubernetes-sigs/cri-tools", "crictl-v{v}-linux-{a}.tar.gz"),
        "{file}.sha256",
        ["crictl"],
    ),
    "helm": Release(
        "helm", "https://get.helm.sh/helm-v{v}-linux-{a}.tar.gz", "{file}.sha256sum", ["helm"]
    ),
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
class BundleSpec:
    """What one bundle is to hold."""

    cluster: Cluster
    version: str
    architectures: Sequence[str]
    cache: Path

    @cached_property
    def install(self) -> Installation:
        return Installation(make_model(self.cluster, {}, None, self.version))

    @property
    def network(self) -> ManifestNetwork | None:
        return self.install.find(ManifestNetwork)

    @property
    def releases(self) -> dict[str, Release]:
        """etcd's too where it is external, and the CNI plugins where there is no network yet."""
        needs_helm = "helm" in self.install.needs().binaries
        return {name: each for name, each in RELEASES.items() if needs_helm or name != "helm"}

    @property
    def versions(self) -> dict[str, str]:
        used = [each.component for each in self.releases.values()]
        if self.network:
            used.append(self.network.name)
        versions = {name: self.cluster.version_of(name, self.version) for name in used}
        return {**versions, "kubernetes": self.version}

    @property
    def images(self) -> list[str]:
        """All but those that manifests name."""
        needed, known = self.install.needs().images, upstream_images(self.cluster, self.version)
        ours = [image for name, image in known.items() if name in needed]
        return unique(map(full_image_name, [*ours, *self.cluster.artifacts.images]))

    @property
    def origins(self) -> dict[str, str]:
        """Where files came from, by their names, or by their folder's. An image's name says so."""
        found = {}
        for arch, release in itertools.product(self.architectures, self.releases.values()):
            url = release.url.format(v=self.versions[release.component].lstrip("v"), a=arch)
            names = [f"bin/{name}" for name in release.programs]
            for name in names if release.folder == "bin" else [release.folder]:
                found[f"{arch}/{name}"] = url
        if network := self.network:
            found[network.manifest] = network.url.format(v=self.versions[network.name].lstrip("v"))
        for addon in self.cluster.addons:
            for name, location in addon_locations(addon).items():
                if _is_url(place := location or addon.charts[0].repo):
                    found[name] = shown_url(place)
        return dict(sorted(found.items()))

    @property
    def folder(self) -> Path:
        """Named after what it holds, so that builds of different ones cannot disturb each other."""
        addons = []
        for addon in self.cluster.addons:
            charts = [(chart.repo, chart.name, chart.version) for chart in addon.charts]
            addons.append((addon_locations(addon), charts))
        architectures, packages = sorted(self.architectures), self.cluster.artifacts.packages
        contents = (self.versions, architectures, self.images, addons, packages, __file__)
        return self.cache / "orders" / f"{self.version}-{digest_of(repr(contents))[:16]}"


def _side_by_side(prefix: str, host: Host, steps: Iterable[Step]) -> ExecutionFragment:
    """A FragmentBuilder would chain these, since they are all on one host."""
    nodes = []
    for id, alike in group_by(steps, lambda step: step.step_id).items():
        for number, step in enumerate(alike, 1):
            suffix = f".{number}" if number > 1 else ""
            nodes.append(ExecutionNode(f"{prefix}.{id}{suffix}", step, [host]))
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


def _placed(c: StepContext[BundleSpec]) -> set[str]:
    """The names that this run has put in the bundle's folder."""
    return c.cache("pipeline").remember("placed", set)


class _Gather(Step):
    """Put files in the bundle's folder. `files` finds them in the cache, or brings them there.

    With `expands` they are manifests, and the images that they name are pulled next.
    """

    def __init__(
        self,
        name: str,
        files: Callable[[Store], Mapping[str, Source]],
        id: str,
        expands: bool = False,
    ) -> None:
        cost = 2 if expands else 1
        super().__init__(
            name, id=slug(id), retry=TRANSFER_RETRY, limits=_TRANSFERS, expands=expands, cost=cost
        )
        self.files = files

    def run(self, c: StepContext[BundleSpec]) -> ExecutionFragment | None:
        wanted, images = c.config, []
        with _only_the_network_is_retried():
            store = Store(wanted.cache, Web(c, wanted.cluster.registry, wanted.cluster.artifacts))
            for name, source in self.files(store).items():
                store.link(source, wanted.folder / name)
                _placed(c).add(name)
                if self.expands:
                    text = decode_text(read_limited(source.path))
                    images += manifest_images(manifest_documents(text, name))
        further = [image for image in unique(images) if image not in wanted.images]
        return _side_by_side("images", c.host, _pulls(wanted, further)) if further else None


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


def _pulls(wanted: BundleSpec, images: Sequence[str]) -> list[Step]:
    return [
        _Gather(
            f"pull {image} for {arch}", partial(_image, image, arch), f"pull-{image}-for-{arch}"
        )
        for arch, image in itertools.product(wanted.architectures, images)
    ]


def _network_manifest(network: ManifestNetwork, version: str, store: Store) -> dict[str, Source]:
    source = store.fetch(network.url.format(v=version.lstrip("v")))
    network.documents(decode_text(read_limited(source.path)))  # so that it fails on this side
    return {network.manifest: source}


def _addon_file(addon: Addon, name: str, store: Store) -> dict[str, Source]:
    location = addon_locations(addon)[name]
    chart = addon.charts[0] if name.endswith("/chart.tgz") else Chart()
    with store.scratch() as scratch:
        if local := _local_addon_file(addon, name, scratch):
            return {name: store.keep_chunks(local.chunks())}
    if location.startswith(("http://", "https://")):
        return {name: store.fetch(location)}
    if chart.oci_reference:
        key = f"oci://{chart.oci_reference} {chart.version}"
        return {name: store.remember(key, partial(pull_chart, store, chart))}
    if chart.repo and not _is_url(location):
        key = f"{chart.repo} {chart.name} {chart.version}"
        return {name: store.remember(key, partial(download_chart, store, chart))}
    raise Refused(
        f"the addon {addon.name} needs {location or chart.name}, which is not on this "
        "machine; give a path, an http(s) URL or, for a chart, its repo or an oci:// URL"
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


def _gather_binaries(wanted: BundleSpec) -> Iterator[Step]:
    def itself(store: Store) -> dict[str, Source]:
        return {"kubexm.pyz": store.keep(write_zipapp)}

    yield _Gather("copy kubexm.pyz", itself, "copy-kubexm-pyz")
    for arch in wanted.architectures:
        for name, release in wanted.releases.items():
            files = partial(_programs, release, wanted.versions[release.component], arch)
            yield _Gather(f"download {name} for {arch}", files, f"download-{name}-for-{arch}")
    for system, folder in wanted.cluster.artifacts.packages.items():
        if system.partition("/")[0] in wanted.architectures:
            files = partial(_packages, system, folder)
            yield _Gather(
                f"copy the packages for {system}", files, f"copy-the-packages-for-{system}"
            )


def _gather_manifests(wanted: BundleSpec) -> Iterator[Step]:
    if network := wanted.network:
        name, files = (
            network.name,
            partial(_network_manifest, network, wanted.versions[network.name]),
        )
        yield _Gather(f"download the {name} manifest", files, f"download-the-{name}-manifest", True)
    for addon in wanted.cluster.addons:
        for name in addon_locations(addon):
            is_manifest = Path(name).stem.isdigit()
            yield _Gather(
                f"get {name}", partial(_addon_file, addon, name), f"get-{name}", is_manifest
            )


def _sweep(c: StepContext[BundleSpec]) -> None:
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


BUILD_BUNDLE: Pipeline[BundleSpec] = Pipeline(
    "bundle build",
    Module("programs", _LocalTask("programs", _gather_binaries)),
    Module("manifests", _LocalTask("manifests", _gather_manifests)),
    Module("images", _LocalTask("images", lambda wanted: _pulls(wanted, wanted.images))),
    Module(
        "finish",
        _LocalTask(
            "finish", lambda _: [Call("remove stale files", _sweep, id="remove-stale-files")]
        ),
        needs=["programs", "manifests", "images"],
    ),
)


NEWEST_PATCH: Handle[str] = Handle("newest patch")


def _ask_for_newest_patch(c: StepContext[Cluster]) -> str:
    kubernetes, web = c.config.kubernetes, Web(c, c.config.registry, c.config.artifacts)
    url = web.mirrored(f"https://dl.k8s.io/release/stable-{kubernetes.version[1:]}.txt")
    with web.open(url) as reply:
        version = web.read(reply).decode(errors="replace").strip()
    if not (re.fullmatch(r"v1\.\d+\.\d+", version) and kubernetes.allows(version)):
        raise Refused(f"{shown_url(url)} names no release of {kubernetes.version}")
    return version


def _resolving(cluster: Cluster) -> list[Step]:
    name, id = "ask for the newest patch", "ask-for-the-newest-patch"
    return [Call(name, _ask_for_newest_patch, gives=NEWEST_PATCH, retry=TRANSFER_RETRY, id=id)]


RESOLVE_VERSION: Pipeline[Cluster] = Pipeline(
    "resolve", Module("version", _LocalTask("version", _resolving))
)


class _Push(Step):
    """One image, in every architecture that there is of it."""

    def __init__(self, cluster: Cluster, target: str, images: Mapping[str, StoredImage]) -> None:
        super().__init__(
            f"push {target}", id=slug(f"push-{target}"), retry=TRANSFER_RETRY, limits=_TRANSFERS
        )
        self.cluster, self.target, self.images = cluster, target, images

    def _repository(self, c: RunContext) -> Repository:
        """The file's mirrors and its proxy are for the other side of the gap."""
        web = Web(c, self.cluster.registry, Artifacts(ca_file=self.cluster.artifacts.ca_file))
        return Repository(web, self.target)

    def _manifests(self) -> dict[str, ImageManifest]:
        return {arch: image.manifests()[-1] for arch, image in self.images.items()}

    def names(self, arch: str) -> list[str]:
        """By which the registry then serves it."""
        repository, manifests = split_image(self.target)[0], self._manifests()
        references = unique([self._reference(manifests), manifests[arch].digest])
        return [f"{repository}{'@' if ':' in each else ':'}{each}" for each in references]

    def _reference(self, manifests: Mapping[str, ImageManifest]) -> str:
        """A digest that names an upstream index cannot be had again from only some of its parts."""
        reference = split_image(self.target)[1]
        exact = [each.digest for each in manifests.values()] == [reference]
        return reference if exact else reference.replace("sha256:", "pinned-")

    def precheck(self, c: RunContext) -> bool:
        with _only_the_network_is_retried():
            manifests = self._manifests()
            repository, reference = self._repository(c), self._reference(manifests)
            if reference != repository.reference:
                c.notice(
                    f"{self.target} pins an index that a bundle holds only a part of; "
                    f"name it {split_image(self.target)[0]}:{reference} instead"
                )
            return repository.has(reference, manifests.values())

    def run(self, c: RunContext) -> None:
        with _only_the_network_is_retried():
            repository, manifests = self._repository(c), self._manifests()
            for arch, manifest in manifests.items():
                for digest in manifest.blobs:
                    repository.push_blob(digest, self.images[arch].blobs[_blob_path(digest)])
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


def push_steps(cluster: Cluster, images: Iterable[StoredImage]) -> list[_Push]:
    targets: dict[str, dict[str, StoredImage]] = defaultdict(dict)
    for image in images:
        target = private_image_name(cluster.registry, image.name)
        first = targets[target].setdefault(image.arch, image)
        if first.digest != image.digest:
            raise InputError(
                f"{first.name} and {image.name} would both become {target}; "
                "drop one of them, or registry.namespaceOverride"
            )
    return [_Push(cluster, target, each) for target, each in targets.items()]


def _pushes(config: tuple[Cluster, Bundle]) -> list[_Push]:
    cluster, bundle = config
    if not cluster.registry.private_registry:
        raise InputError("there is nowhere to push to; set registry.privateRegistry")
    return push_steps(cluster, images_of(bundle))


PUSH_BUNDLE: Pipeline[tuple[Cluster, Bundle]] = Pipeline(
    "bundle push", Module("images", _LocalTask("images", _pushes))
)


# ==================================================================================================
# Bundle contents: what a bundle holds, for people and as a bill of materials
# ==================================================================================================


class BundlePart(TypedDict):
    """None stands for what the bundle does not say."""

    kind: str  # program, image or file
    name: str
    architecture: str | None
    version: str | None
    origin: str | None
    digest: str


def _file_part(index: JsonObject, path: str, source: Source) -> BundlePart:
    arch, folder, name = (["", "", *path.split("/")])[-3:]
    is_program = arch in ARCHITECTURES and folder in ("bin", "cni")
    by_program = {name: each.component for each in RELEASES.values() for name in each.programs}
    component = "cni" if folder == "cni" else by_program.get(name) if is_program else None
    if folder == "manifests":
        component = Path(name).stem
    origins, top = index.get("origins", {}), path.partition("/")[0]
    return BundlePart(
        kind="program" if is_program else "file",
        name=name if is_program else path,
        architecture=top if top in ARCHITECTURES else None,
        version=index.get("versions", {}).get(component) or None,
        origin=origins.get(path) or origins.get(posixpath.dirname(path)),
        digest=f"sha256:{source.sha256}",
    )


def _image_part(arch: str, image: Image) -> BundlePart:
    repository, tag = split_image(image.name)
    return BundlePart(
        kind="image",
        name=repository,
        architecture=arch,
        version=tag,
        origin=repository.partition("/")[0],
        digest=image.descriptor["digest"],
    )


def bundle_parts(bundle: Bundle) -> list[BundlePart]:
    """After `verify`."""
    parts = [_image_part(arch, image) for arch, each in bundle.images.items() for image in each]
    archives = {image.archive for each in bundle.images.values() for image in each}
    index = {**bundle.index, "versions": {**bundle.index.get("versions", {})}}
    index["versions"]["kubernetes"] = bundle.version
    with bundle.damaged(BUNDLE_INDEX):
        parts += [
            _file_part(index, *each) for each in bundle.files.items() if each[0] not in archives
        ]
    order = ("program", "image", "file")
    return sorted(parts, key=lambda part: (order.index(part["kind"]), part["name"]))


def _component(part: BundlePart) -> dict[str, object]:
    algorithm, _, content = part["digest"].partition(":")
    name, arch, origin = part["name"], part["architecture"], part["origin"] or ""
    component: dict[str, object] = {
        "type": {"program": "application", "image": "container", "file": "file"}[part["kind"]],
        "name": name,
        **given(version=part["version"]),
        "hashes": [{"alg": algorithm.upper().replace("SHA", "SHA-"), "content": content}],
        **given(properties=arch and [{"name": "kubexm:architecture", "value": arch}]),
    }
    if part["kind"] == "image":
        terms = urlencode({"arch": arch, "repository_url": name, "tag": part["version"]}, safe="/")
        component["purl"] = f"pkg:oci/{short_name(name)}@{algorithm}%3A{content}?{terms}"
    elif origin:
        component["externalReferences"] = [{"type": "distribution", "url": origin}]
    return component


def bill_of_materials(bundle: Bundle) -> dict[str, object]:
    """CycloneDX, with no date or serial number, so that the same bundle gives the same bytes."""
    itself = {"type": "platform", "name": "kubernetes", **given(version=bundle.version)}
    tool = {"type": "application", "name": "kubexm", "version": __version__}
    components = {json.dumps(each): each for each in map(_component, bundle_parts(bundle))}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {"tools": {"components": [tool]}, "component": itself},
        "components": list(components.values()),
    }


# ==================================================================================================
# Diagnosis: what on a host stops pods or their traffic, for the preflight, the proof and status
# ==================================================================================================

FORWARDING_PROBES = {
    "forwarding": Script("cat /proc/sys/net/ipv4/ip_forward"),
    "bridging": Script("cat /proc/sys/net/bridge/bridge-nf-call-iptables"),
    "sysctls": Script("""\
keys='ipv4[./](ip_forward|conf[./]all[./]forwarding)|bridge[./]bridge-nf-call-iptables'
grep -HnE "^\\s*-?net[./]($keys)\\s*=\\s*0" /etc/sysctl.conf /etc/sysctl.d/z*.conf"""),
}
FIREWALL_PROBES = {
    "iptables": Script("""\
{ iptables-save; iptables-legacy-save; } | grep -vE '^(#|:|-A (KUBE|cali-|CNI-|FLANNEL-))'"""),
    "nftables": Script("""\
nft list tables | grep -vE ' ip6 | ip nat$| kube-proxy$| firewalld$' |
  while read -r _ family name; do nft list table "$family" "$name" || :; done"""),
    "rules": Script("ip -4 rule | grep -vE 'from all lookup (local|main|default) *$'"),
}
# For each folder: the mount that will hold it, that mount's options, and its free blocks.
_DESCRIBE_FOLDERS = Script("""\
for folder in @folders@; do
  at=$folder; until [ -e "$at" ]; do at=$(dirname "$at"); done
  echo "$folder $(findmnt -nr -T "$at" -o TARGET,OPTIONS | tail -n 1) $(stat -fc '%a %S' "$at")"
done""")
_IPTABLES_CHAIN = re.compile(r"ip (filter|mangle|raw|security) [A-Z]+")  # as nft shows one


@dataclass(frozen=True)
class Mount:
    point: str
    options: Sequence[str]
    free: int


def folders_probe(folders: Iterable[str]) -> Script:
    return sh(_DESCRIBE_FOLDERS, folders=unique(folders))


def mounts_of(facts: Facts) -> dict[str, Mount]:
    """By the folders that were probed."""
    rows = re.findall(r"^(\S+) (\S+) (\S+) (\d+) (\d+)$", facts.probes["folders"], re.MULTILINE)
    return {
        folder: Mount(point, options.split(","), int(blocks) * int(size))
        for folder, point, options, blocks, size in rows
    }


def mount_faults(facts: Facts, written: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each problem with its fix, for the folders that a host is to have."""
    mounts, seen = mounts_of(facts), set()
    for folder in filter(mounts.__contains__, written):
        mount = mounts[folder]
        wrong = {"ro": "rw", "noexec": "exec"} if folder in (BIN, CNI_BIN) else {"ro": "rw"}
        for option, right in wrong.items():
            if option in mount.options and (mount.point, option) not in seen:
                seen.add((mount.point, option))
                fix = f"`mount -o remount,{right} {mount.point}`, and correct /etc/fstab"
                yield f"{folder} is on {mount.point}, which is mounted {option}", fix


def late_sysctl_lines(facts: Facts) -> list[str]:
    """Those that undo ours under `sysctl --system` and tuned, which read /etc/sysctl.conf last."""
    lines = facts.probes["sysctls"].splitlines()
    return [line for line in lines if line.startswith("/etc/sysctl.conf") or line > SYSCTL_FILE]


def forwarding_fault(facts: Facts, bridges: bool) -> str:
    """`bridges` is whether pods of one node meet on a bridge, where Services need iptables."""
    off = ["net.ipv4.ip_forward"] if facts.probes["forwarding"] == "0" else []
    if bridges and facts.probes["bridging"] == "0":
        off.append("net.bridge.bridge-nf-call-iptables")
    blamed = [f"remove {line}" for line in late_sysctl_lines(facts)]
    return "; ".join([f"{' and '.join(off)} is 0", *blamed, "`create` sets it"]) if off else ""


def iptables_rules(facts: Facts) -> Iterator[tuple[str, list[str]]]:
    """Each table, with the rules of it that are not Kubernetes' own."""
    pattern = r"^\*(\w+)\n(.*?)^COMMIT"
    for table, body in re.findall(pattern, facts.probes["iptables"], re.MULTILINE | re.DOTALL):
        yield table, body.splitlines()


@dataclass(frozen=True)
class NftChain:
    name: str  # with its family and table
    hook: str
    drops_by_default: bool
    rules: Sequence[str]

    @property
    def title(self) -> str:
        table, _, chain = self.name.rpartition(" ")
        return f"the nftables chain {chain} of table {table}"


def nftables_chains(facts: Facts) -> Iterator[NftChain]:
    """Those that the kernel enters, less the ones that are iptables' own."""
    flags = re.MULTILINE | re.DOTALL
    for table, chains in re.findall(
        r"^table (\S+ \S+) \{(.*?)^\}", facts.probes["nftables"], flags
    ):
        pattern = r"^\tchain (\S+) \{[^}]*?hook (\w+)[^\n]*policy (\w+);(.*?)^\t\}"
        for chain, hook, policy, body in re.findall(pattern, chains, flags):
            if not _IPTABLES_CHAIN.fullmatch(f"{table} {chain}"):
                rules = [line.strip() for line in body.splitlines() if line.strip()]
                yield NftChain(f"{table} {chain}", hook, policy == "drop", rules)


def _may_let_pods_through(rule: str) -> bool:
    is_for_replies = "established" in rule.lower() and "new" not in rule.lower()
    passes = re.search(r"-[jg] (?!KUBE-|DROP|REJECT|LOG)|\b(accept|jump|goto|return)\b", rule)
    return bool(passes) and not is_for_replies


def forward_blocks(facts: Facts, pods: str) -> Iterator[tuple[str, str]]:
    """Rules that are sure to stop every forwarded packet, each with its fix."""
    for table, rules in iptables_rules(facts):
        forward = [rule for rule in rules if rule.startswith("-A FORWARD ")]
        for rule in itertools.takewhile(lambda rule: not _may_let_pods_through(rule), forward):
            if re.match(r'-A FORWARD (-m comment --comment ("[^"]*"|\S+) )?-j (DROP|REJECT)', rule):
                problem = f"the iptables rule `{rule}` in table {table} stops all pod traffic"
                yield problem, f"remove it, or accept what comes from or goes to {pods} before it"
    for chain in nftables_chains(facts):
        is_open = chain.hook != "forward" or any(map(_may_let_pods_through, chain.rules))
        bare_drop = r"(counter packets \d+ bytes \d+ )?(drop|reject)\b"
        drops = chain.drops_by_default or any(re.match(bare_drop, rule) for rule in chain.rules)
        if drops and not is_open:
            fix = f"add `ip saddr {pods} accept` and `ip daddr {pods} accept` to it"
            yield f"{chain.title} drops all pod traffic", fix


def _passed_by_forwarded_packets(rules: Sequence[str]) -> list[str]:
    """Those of a table's rules that are not only for the host's own packets."""
    by_chain = group_by(rules, lambda rule: rule.split()[1])
    chains = ["PREROUTING", "FORWARD", "POSTROUTING"]
    for chain in chains:  # it grows
        targets = re.findall(r"-[jg] (\S+)", "\n".join(by_chain.get(chain, [])))
        chains += [target for target in unique(targets) if target not in chains]
    return [rule for rule in rules if rule.split()[1] in chains]


def dropping_rules(facts: Facts, to_host: bool) -> list[str]:
    """Rules that may stop pods' packets; with `to_host`, also the host's own."""
    found = []
    for table, rules in iptables_rules(facts):
        for rule in rules if to_host else _passed_by_forwarded_packets(rules):
            if re.search(r"-j (DROP|REJECT)\b", rule):
                found.append(f"`iptables -t {table} {rule}`")
    for chain in nftables_chains(facts):
        drops = chain.drops_by_default or re.search(r"\b(drop|reject)\b", " ".join(chain.rules))
        if drops and (to_host or chain.hook not in ("input", "output")):
            found.append(chain.title)
    return unique(found)


def routes_into(facts: Facts, wanted: ipaddress.IPv4Network) -> Iterator[str]:
    """The routes that would take packets for a range."""
    attached = [ipaddress.IPv4Interface(address).network for address in facts.addresses]
    for line in facts.routes:
        if found := re.match(r"(?:blackhole |unreachable |prohibit )?(\d[\d./]+)", line):
            route = ipaddress.IPv4Network(found[1])
            # A wide route through a gateway is like a default route: ours simply go before it.
            if route.overlaps(wanted) and (
                route in attached or route.prefixlen >= wanted.prefixlen
            ):
                yield line.strip()


def start_causes(install: Installation, host: Host, facts: Facts, pod_cidr: str) -> Iterator[str]:
    """What would keep a pod from starting."""
    for problem, fix in mount_faults(facts, [BIN, *install.data_dirs(host)]):
        yield f"{problem}; {fix}"
    for address, link in facts.addresses.items():
        if link == "cni0" and str(ipaddress.IPv4Interface(address).network) != pod_cidr:
            yield f"cni0 holds {address}, not the node's range {pod_cidr}; `ip link del cni0`"
    if "fapolicyd" in active_services(facts):
        yield "fapolicyd runs, and may deny the programs"


def traffic_causes(
    install: Installation, host: Host, facts: Facts, peers: Iterable[Node]
) -> Iterator[str]:
    """What would stop its pods' packets."""
    pods, network = install.spec.network.kube_pods_cidr, install.network
    if fault := forwarding_fault(facts, network.bridges):
        yield fault
    for problem, fix in forward_blocks(facts, str(pods)):
        yield f"{problem}; {fix}"
    for rule in facts.probes["rules"].splitlines():
        if any(
            word in rule for word in ("blackhole", "unreachable", "prohibit", "from all lookup")
        ):
            yield f"`ip rule` has `{' '.join(rule.split())}`"
    yield from network.route_faults(host, facts, peers, list(routes_into(facts, pods)))


# ==================================================================================================
# Proof: that a pod starts on a node, and that its traffic, DNS, Services and logs work
# ==================================================================================================

# Each pod runs only the pause image. The host's own tools listen and connect in its namespaces.
PROOF_APP, PROOF_PORT = "kubexm-proof", 8080
PROOF_PEERS = 2  # that a node tries at first, and that are taken in beside the changed nodes
PROOF_MORE_PEERS = 5  # that it tries while no node is known to be good
PROOF_LIFETIME = 900  # seconds, and one more for each pod; then Kubernetes removes it all
# Once the API has been down, the kubelet, kube-proxy and CoreDNS back off for up to a minute before
# they watch again, and for another when they are told to list anew.
WATCH_BACK_OFF = 120
# Seconds that each part may take to come right. DNS may have cached a denial for 30.
START_PATIENCE = SERVICE_PATIENCE = WATCH_BACK_OFF + 30
PATH_PATIENCE, LOGS_PATIENCE = 20, 15
TCP_HEADERS, BULK = 52, 65536
_IN_PROOF_POD = Script("""\
pid=$(cat "$(container_of @pod@)/init.pid")
in_pod() { nsenter -t "$pid" -n "$@"; }
@script@""")
# In the pod's process namespace too, so that it ends with the pod.
_START_ECHO = Script("""\
for tool in bash getent nsenter systemd-socket-activate unshare; do
  command -v $tool >/dev/null || { echo "the proof needs $tool; install it" >&2; exit 1; }
done
listens() { grep -qs :@hex_port@' [0-9A-F]*:0000 0A ' /proc/"$pid"/net/tcp /proc/"$pid"/net/tcp6; }
if ! listens; then
  setsid nsenter -t "$pid" -n -p -S 65534 -G 65534 \\
    systemd-socket-activate -l 0.0.0.0:@port@ -a --inetd "$(command -v cat)" >/dev/null 2>&1 &
fi
until listens; do kill -0 $!; sleep 0.02; done
in_pod ip -o link show eth0 | grep -o 'mtu [0-9]*'""")
_WRITE_TO_LOG = Script('echo @text@ >>/proc/"$pid"/fd/1')
# It prints the first size that does not come back.
_ECHO_EACH_SIZE = Script("""\
exchange='exec 3<>"/dev/tcp/$0/$1" || exit; head -c $2 /dev/zero >&3 & head -c $2 <&3 | wc -c'
for size in @sizes@; do
  came=$(@enter@ timeout 3 bash -c "$exchange" @address@ @port@ "$size" 2>/dev/null) || :
  [ "$came" = "$size" ] || { echo "$size"; break; }
done""")
_IN_POD = Script("in_pod")
# With the pod's resolver file, in a mount namespace that ends with the question.
_RESOLVE_IN_POD = Script("""\
ask='mount -t tmpfs etc /etc; printf "%s\\noptions timeout:1 attempts:2\\n" "$0" >/etc/resolv.conf
getent -s dns ahostsv4 "$1"'
in_pod unshare -m sh -ec "$ask" "$(grep ^nameserver /proc/"$pid"/root/etc/resolv.conf)" @name@""")
_AWAIT_POD_END = Script("""\
@kill@ 2>/dev/null || :
while grep -qsF -e @pod@ /run/containerd/io.containerd.runtime.v2.task/k8s.io/*/config.json; do
  sleep 0.1
done""")


def bear_with(c: RunContext, problem: str, seconds: float, pause: float = 0) -> None:
    """Waits for that long. Unlike a step's timeout, it leaves time to look for the cause."""
    if time.monotonic() < c.memory.setdefault("deadline", time.monotonic() + seconds):
        raise NotYet(problem, pause=pause)


def fail_with(problem: str, causes: Iterable[str]) -> NoReturn:
    raise KubexmError("\n".join([problem, *causes]))


class Paths:
    """Which pods got an answer from which, by their nodes' names, and whose fault a failure is."""

    def __init__(self) -> None:
        self._failures: dict[str, dict[tuple[str, str], str]] = {}
        self._callers: set[str] = set()
        self._answerers: set[str] = set()

    def record(self, source: str, target: str, failure: str) -> None:
        if failure:
            for end in (source, target):
                self._failures.setdefault(end, {})[source, target] = failure
        else:
            self._callers.add(source)
            self._answerers.add(target)

    def is_good(self, name: str) -> bool:
        """Its pod has both reached another and been reached."""
        return name in self._callers and name in self._answerers

    def faults_of(self, name: str, suspicion: Callable[[str], tuple[bool, ...]]) -> list[str]:
        """A failed path is the fault of the end that is more suspect, and of both if neither is."""
        faults = []
        for (source, target), failure in sorted(self._failures.get(name, {}).items()):
            other = target if source == name else source
            if self.is_good(name) != self.is_good(other):
                is_its_own = self.is_good(other)
            else:
                is_its_own = suspicion(name) >= suspicion(other)
            if is_its_own:
                faults.append(failure)
        return faults


def choose_witnesses(
    changed: Collection[str], ready: Iterable[str], dns: Collection[str]
) -> list[str]:
    """Unchanged nodes to test against. CoreDNS's come first, or a fault there would look like
    everybody else's."""
    others = [name for name in ready if name not in changed]
    return sorted(others, key=lambda name: (name not in dns, name))[:PROOF_PEERS]


class ProofObjects:
    """What one proof puts in kube-system. A Job that runs nothing owns the rest, and expires."""

    def __init__(self, model: ClusterModel) -> None:
        self.name, self.image = f"{PROOF_APP}-{secrets.token_hex(4)}", model.images["pause"]
        self.dns_name = f"{self.name}.kube-system.svc.{model.spec.kubernetes.dns_domain}"

    def pod_name(self, node: str) -> str:
        return f"{self.name}-{node}"

    def item(self, version: str, kind: str, name: str, owner: str, spec: object) -> JsonObject:
        job = {"apiVersion": "batch/v1", "kind": "Job", "name": self.name, "uid": owner}
        metadata = {
            "name": name,
            "namespace": "kube-system",
            "labels": {"k8s-app": PROOF_APP},
            **given(ownerReferences=owner and [job]),
        }
        return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}

    def pod_spec(self) -> dict[str, object]:
        """It passes restricted Pod Security, and every taint."""
        container = {
            "name": "pause",
            "image": self.image,
            "imagePullPolicy": "IfNotPresent",
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
            },
        }
        security = {
            "runAsNonRoot": True,
            "runAsUser": 65534,
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        return {
            "containers": [container],
            "securityContext": security,
            "tolerations": [{"operator": "Exists"}],
            "automountServiceAccountToken": False,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 0,
        }

    def job(self, pods: int) -> JsonObject:
        spec = {
            "parallelism": 0,
            "completions": 1,
            "activeDeadlineSeconds": PROOF_LIFETIME + pods,
            "ttlSecondsAfterFinished": 0,
            "template": {"spec": self.pod_spec()},
        }
        return self.item("batch/v1", "Job", self.name, "", spec)

    def owned(self, owner: str, nodes: Iterable[str], has_network: bool) -> JsonObject:
        """The Service has no pod until some are labelled, which those on broken nodes never are."""
        service = {"selector": {PROOF_APP: self.name}, "ports": [{"port": PROOF_PORT}]}
        policy = {  # against one that denies all
            "podSelector": {"matchLabels": {"k8s-app": PROOF_APP}},
            "ingress": [{"ports": [{"port": PROOF_PORT}]}],
            "egress": [{}],
        }
        items = [
            self.item("v1", "Service", self.name, owner, service),
            self.item("networking.k8s.io/v1", "NetworkPolicy", self.name, owner, policy),
        ]
        for node in nodes:
            spec = {**self.pod_spec(), "nodeName": node, **given(hostNetwork=not has_network)}
            items.append(self.item("v1", "Pod", self.pod_name(node), owner, spec))
        return {"apiVersion": "v1", "kind": "List", "items": items}


@dataclass(frozen=True)
class Listener:
    address: str
    mtu: int


class Proof:
    """One run's. Each method that takes a context is a step, and they are taken in this order."""

    def __init__(self, install: Installation) -> None:
        self.install, self.api, self.primary = install, install.api, install.model.primary
        self.objects, self.paths, self.evidence = ProofObjects(install.model), Paths(), Cache()
        self.marks: dict[Host, str | None] = {}  # of the nodes that have come this far
        self.hosts: dict[str, Host] = {}  # those that take part
        self.marked: set[str] = set()
        self.has_network = False
        self.listeners: dict[str, Listener] = {}
        self.broken: set[str] = set()
        self.service_address = ""
        self.resolving: set[str] = set()  # this and the next two: those that passed a leg
        self.served: set[str] = set()
        self.logged: set[str] = set()

    @classmethod
    def of(cls, c: StepContext[Any]) -> Proof:
        return c.cache("pipeline").remember("proof", lambda: cls(c.config))

    def _kubectl(self, c: RunContext, *arguments: str) -> str:
        script = self.api.kubectl("-n", "kube-system", *arguments)
        return c.runner_on(self.primary).run(script).strip()

    def _in_pod(self, name: str, script: Script) -> Script:
        pod = self.objects.pod_name(name)
        return with_pod_functions(sh(_IN_PROOF_POD, pod=pod, script=script))

    # Pods.

    def read_mark(self, c: RunContext) -> None:
        self.marks[c.host] = "" if self.install.options.deep else c.runner.read(UNPROVED)

    def read_mark_within(self, c: RunContext, limit: Collection[str] | None) -> None:
        """A node that the run does not name takes part only if it is in service."""
        if not is_within_limit(limit, c.host):
            node = self.api.snapshot(c).nodes.get(c.host.name)
            if not node or node.problem or self.install.model.state(c.host).is_stopped:
                return
        self.read_mark(c)

    def is_needless(self) -> bool:
        return all(mark is None for mark in self.marks.values())

    def create_pods(self, c: RunContext) -> None:
        snapshot, is_for_all = self.api.snapshot(c), any(self.marks.values())
        ready = {host.name: host for host in self.marks}
        changed = {host.name for host, mark in self.marks.items() if is_for_all or mark is not None}
        dns = [pod.node for pod in self.install.dns.pods(snapshot)]
        chosen = [*changed, *choose_witnesses(changed, ready, dns)]
        is_any_ready = not snapshot.nodes_not_ready.issuperset(snapshot.nodes)
        self.has_network = self.install.has_network or is_any_ready
        if not self.has_network:
            c.notice("with no network yet, the proof leaves out pod traffic, DNS and Services")
        self.remove_objects(c)  # those of a run that was killed
        runner, objects = c.runner_on(self.primary), self.objects
        runner.run(self.api.apply_script(objects.job(len(chosen))))
        owner = self._kubectl(c, "get", "job", objects.name, "-o", "jsonpath={.metadata.uid}")
        runner.run(self.api.apply_script(objects.owned(owner, chosen, self.has_network)))
        self.hosts = {name: ready[name] for name in chosen}

    def start_pod(self, c: RunContext) -> None:
        name = c.host.name
        if name not in self.marked:  # a witness too may need another try, or a node in `status`
            c.runner.run(MARK_UNPROVED)
            self.marked.add(name)
        pod = self.api.snapshot(c).pods.get(self.objects.pod_name(name))
        if not pod or pod.problem or not pod.address:
            problem = f"no pod starts on it: {pod.problem if pod else 'the pod is gone'}"
            bear_with(c, problem, START_PATIENCE + len(self.hosts) / 20)
            self.broken.add(name)
            facts, pod_cidr = self._facts(c, name), self.api.node(c).pod_cidr
            fail_with(problem, start_causes(self.install, c.host, facts, pod_cidr))
        c.runner.run(self._in_pod(name, sh(_WRITE_TO_LOG, text=self.objects.name)))
        if self.has_network:
            script = sh(_START_ECHO, port=PROOF_PORT, hex_port=f"{PROOF_PORT:04X}")
            mtu = c.runner.run(self._in_pod(name, script), "listen in the pod").split()[-1]
            self.listeners[name] = Listener(pod.address, int(mtu))

    # Paths between them.

    @cached_property
    def ring(self) -> list[str]:
        """By address, so that it crosses from each subnet to the next."""
        return sorted(self.listeners, key=lambda name: socket.inet_aton(self.hosts[name].address))

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.ring)}

    def _following(self, name: str, count: int) -> list[str]:
        steps = range(1, min(count + 1, len(self.ring)))
        return [self.ring[(self._places[name] + step) % len(self.ring)] for step in steps]

    def _lost_size(
        self,
        c: RunContext,
        source: str,
        target: Listener,
        port: int = PROOF_PORT,
        sizes: Sequence[int] = (),
        from_host: bool = False,
    ) -> int | None:
        """The first size that does not come back. One full segment goes by itself, since a virtual
        link may carry a burst without ever cutting it into packets."""
        segment = min(self.listeners[source].mtu, target.mtu) - TCP_HEADERS
        script = sh(
            _ECHO_EACH_SIZE,
            sizes=[str(size) for size in sizes or (1, segment, BULK)],
            enter=NOTHING if from_host else _IN_POD,
            address=target.address,
            port=port,
        )
        lost = c.runner_on(self.hosts[source]).run(self._in_pod(source, script)).strip()
        return int(lost) if lost else None

    def _path_failure(self, c: RunContext, source: str, target: str) -> str:
        lost = self._lost_size(c, source, self.listeners[target])
        if lost is None:
            return ""
        if lost == 1:
            return f"a pod on {source} cannot reach one on {target}"
        mtu = min(self.listeners[source].mtu, self.listeners[target].mtu)
        return (
            f"from a pod on {source} to one on {target}, small packets pass and those of the pods' "
            f"MTU, {mtu}, are lost"
        )

    def try_next_peers(self, c: RunContext) -> None:
        name = c.host.name
        failures = c.memory.setdefault("failures", {})
        for peer in self._following(name, PROOF_PEERS):
            if failures.get(peer) != "":
                failures[peer] = self._path_failure(c, name, peer)
        if failure := max(failures.values(), default=""):
            bear_with(c, failure, PATH_PATIENCE)
        for peer, failure in failures.items():
            self.paths.record(name, peer, failure)

    def try_other_peers(self, c: RunContext) -> None:
        """Its neighbours may all be broken."""
        name = c.host.name
        good = self.evidence.remember("good", lambda: list(filter(self.paths.is_good, self.ring)))
        for peer in good[:PROOF_PEERS] or self._following(name, PROOF_MORE_PEERS):
            if self.paths.is_good(name):
                return
            for source, target in ((name, peer), (peer, name)):
                failure = self._path_failure(c, source, target)
                self.paths.record(source, target, failure)
                if failure:
                    break

    def _facts(self, c: RunContext, name: str) -> Facts:
        host = self.hosts[name]
        folders = folders_probe([BIN, *self.install.data_dirs(host)])
        probes = {**HOST_PROBES, **FORWARDING_PROBES, **FIREWALL_PROBES, "folders": folders}
        gather = partial(gather_facts, c.runner_on(host).connector, probes)
        return self.evidence.remember(("facts", name), gather)

    def _causes(self, c: RunContext, name: str) -> list[str]:
        nodes = self.api.snapshot(c).nodes
        peers = [node for node in nodes.values() if node.name != name]
        return list(traffic_causes(self.install, self.hosts[name], self._facts(c, name), peers))

    def _guesses(self, c: RunContext, name: str, to_host: bool = False) -> list[str]:
        """Most hosts drop some packets, so this alone settles little."""
        to_host = to_host or bool(self.install.network.tunnel_port)
        rules = dropping_rules(self._facts(c, name), to_host)
        return [f"the firewall drops packets by {name_some(rules, 3)}"] if rules else []

    def _talks_to_hosts(self, c: RunContext, name: str) -> bool:
        """Both ways between its pod and other hosts, which takes no other node's forwarding."""
        others = self._following(name, PROOF_MORE_PEERS)
        if name == self.primary.name:
            address, port = self.hosts[others[0]].address, self.install.kubelet.port
        else:
            address, port = self.primary.address, self.install.spec.control_plane_endpoint.bind_port
        if self._lost_size(c, name, Listener(address, BULK), port, sizes=[0]) is not None:
            return False
        own = self.listeners[name]
        return any(self._lost_size(c, other, own, from_host=True) is None for other in others)

    def _suspicion(self, c: RunContext, name: str) -> tuple[bool, ...]:
        def weigh() -> tuple[bool, ...]:
            causes, guesses = self._causes(c, name), self._guesses(c, name)
            return not self._talks_to_hosts(c, name), bool(causes), bool(guesses)

        return self.evidence.remember(("suspicion", name), weigh)

    def judge_paths(self, c: RunContext) -> None:
        name = c.host.name
        if faults := self.paths.faults_of(name, partial(self._suspicion, c)):
            self.broken.add(name)
            causes = self._causes(c, name)
            if any("MTU" in fault for fault in faults):
                causes += [*self._guesses(c, name), mtu_advice(c.host, self._facts(c, name))]
            advice = f"The host shows no sure cause. {self.install.network.advice()}"
            fail_with("; ".join(faults[:2]), causes or [*self._guesses(c, name), advice])
        if (
            not self.paths.is_good(name)
            and len(self.install.spec.having(CONTROL_PLANE, WORKER)) > 1
        ):
            self._excuse(c, "no other node works to test it against")

    @staticmethod
    def _excuse(c: RunContext, reason: str) -> NoReturn:
        c.notice(f"{c.host.name} showed no fault, but is not proved: {reason}")
        raise Blocked(reason)

    # DNS, the Service and logs.

    def open_service(self, c: RunContext) -> None:
        sound = [name for name in self.ring if name not in self.broken]
        if pods := [self.objects.pod_name(name) for name in sound[:PROOF_PEERS]]:
            name = self.objects.name
            self._kubectl(c, "label", "--overwrite", "pods", *pods, f"{PROOF_APP}={name}")
            address = self._kubectl(c, "get", "service", name, "-o", "jsonpath={.spec.clusterIP}")
            self.service_address = address

    def check_service(self, c: RunContext) -> None:
        name = c.host.name
        if name not in self.resolving:
            self._check_dns(c)
        service = Listener(self.service_address, self.listeners[name].mtu)
        if self._lost_size(c, name, service) is not None:
            problem = f"its pod gets no answer through the Service at {service.address}"
            bear_with(c, problem, SERVICE_PATIENCE)
            fail_with(problem, self._service_causes(c))
        self.served.add(name)

    def _check_dns(self, c: RunContext) -> None:
        name, dns, snapshot = c.host.name, self.install.dns, self.api.snapshot(c)
        if outage := dns.outage(snapshot, self.broken):
            if not self.broken:  # a pod of it may be starting
                bear_with(c, outage, SERVICE_PATIENCE)
            self._excuse(c, outage)
        resolve = self._in_pod(name, sh(_RESOLVE_IN_POD, name=f"{self.objects.dns_name}."))
        if self.service_address in c.runner.attempt(resolve).stdout.split():
            self.resolving.add(name)
            return
        problem = f"its pod cannot resolve {self.objects.dns_name} through the cluster's DNS"
        bear_with(c, problem, SERVICE_PATIENCE)
        servers = {pod.node for pod in dns.pods(snapshot)} & set(self.listeners) - self.broken
        if servers and not self.resolving and name not in servers:
            self._excuse(c, f"DNS fails even where CoreDNS runs, on {name_some(sorted(servers))}")
        fail_with(problem, self._service_causes(c))

    def _service_causes(self, c: RunContext) -> list[str]:
        if proxy := self.install.kube_proxy.problem_on(c.host, self.api.snapshot(c)):
            return [f"kube-proxy: {proxy}"]
        return self._causes(c, c.host.name) or self._guesses(c, c.host.name)

    def check_logs(self, c: RunContext) -> None:
        pod = self.objects.pod_name(c.host.name)
        script = self.api.kubectl("logs", "-n", "kube-system", pod, timeout=5)
        reply = c.runner_on(self.primary).attempt(script)
        if self.objects.name not in reply.stdout:
            said = last_lines(reply.stderr, 1) or "they are empty"
            problem = f"the API server on {self.primary.name} cannot read its pod's logs: {said}"
            bear_with(c, problem, LOGS_PATIENCE)
            fail_with(problem, self._guesses(c, c.host.name, to_host=True))
        self.logged.add(c.host.name)

    # The end.

    def remove_objects(self, c: RunContext) -> None:
        kinds = "pods,services,networkpolicies,jobs"
        self._kubectl(c, "delete", kinds, "-l", f"k8s-app={PROOF_APP}", "--wait=false")

    def has_passed(self, name: str) -> bool:
        """Under global.ignoreErr, a node comes this far though it has failed."""
        is_served = name in self.served or not self.has_network
        return is_served and name in self.logged and name not in self.broken

    @cached_property
    def _misses_a_node(self) -> bool:
        """Whether one has neither passed, nor a mark of its own for the next run to find."""
        names = [host.name for host in self.install.spec.having(CONTROL_PLANE, WORKER)]
        return not all(name in self.marked or self.has_passed(name) for name in names)

    def record(self, c: RunContext) -> None:
        pod = self.objects.pod_name(c.host.name)
        end = sh(_AWAIT_POD_END, pod=pod, kill=sh(SIGNAL_POD, pod=pod, signal="KILL"))
        unmark = UNMARK_ONLY_THIS_HOST if self._misses_a_node else UNMARK
        c.runner.run(with_pod_functions(sh_lines(end, unmark)))


def mtu_advice(host: Host, facts: Facts) -> str:
    link = facts.link_with(host.address)
    return (
        f"{link} has the MTU {link_mtu(host, facts)}; if the network carries less, lower it. Pods "
        "take theirs when they start, after `create` has run"
    )


def proof_step(
    name: str,
    action: Callable[[Proof, RunContext], None],
    applies: Callable[[Proof, str], object],
    **options: Unpack[StepOptions],
) -> Step:
    """It leaves a host as it found it, and so does not count as a change."""
    return Call(
        name,
        lambda c: action(Proof.of(c), c),
        lambda c: not applies(Proof.of(c), c.host.name),
        changes=False,
        **options,
    )


def _has_pod(proof: Proof, name: str) -> bool:
    return name in proof.hosts


def _has_listener(proof: Proof, name: str) -> bool:
    return name in proof.listeners


def _has_begun(proof: Proof, name: str) -> bool:
    return not proof.is_needless()


def wants_proof(c: PlanContext) -> bool:
    return not (c.config.options.no_verify or c.config.options.check)


def plan_pods_proof(c: PlanContext, plan: FragmentBuilder, after: Sequence[Barrier]) -> None:
    """Each round waits for all nodes to settle, so that one that fails holds up no verdict."""
    nodes, retry = node_hosts(c), RetryPolicy(3, 2)
    plan.admit(nodes)
    read_mark = partial(Proof.read_mark_within, limit=c.limit)
    look = proof_step("look for changes", read_mark, lambda *_: True, id="look-for-changes")
    create = proof_step(
        "create the test pods", Proof.create_pods, _has_begun, retry=retry, id="create-the-pods"
    )
    start = proof_step(
        "start a pod",
        Proof.start_pod,
        _has_pod,
        diagnose=KUBELET_ERRORS,
        id="start-a-pod",
    )
    rounds = [
        proof_step("call the next pods", Proof.try_next_peers, _has_listener, id="call-peers"),
        proof_step("call other pods", Proof.try_other_peers, _has_listener, id="call-other-peers"),
        proof_step("check pod traffic", Proof.judge_paths, _has_listener, id="check-pod-traffic"),
    ]
    looked = plan.each_host(nodes, look, after_settled=after)
    created = plan.each_host([c.control_node], create, after_settled=looked)
    settled = plan.each_host(nodes, start, after=created)
    for step in rounds:
        settled = plan.each_host(nodes, step, after_settled=settled)


def plan_services_proof(c: PlanContext, plan: FragmentBuilder, after: Sequence[Barrier]) -> None:
    nodes, retry = node_hosts(c), RetryPolicy(3, 2)
    plan.admit(nodes)
    offer = proof_step(
        "open the test Service", Proof.open_service, _has_begun, retry=retry, id="open-the-service"
    )
    service = proof_step(
        "check DNS and a Service",
        Proof.check_service,
        _has_listener,
        id="check-dns-and-a-service",
    )
    logs = proof_step("check logs", Proof.check_logs, _has_pod, id="check-logs")
    remove = proof_step(
        "remove the test pods", Proof.remove_objects, _has_begun, retry=retry, id="remove-the-pods"
    )
    record = proof_step(
        "record the proof", Proof.record, Proof.has_passed, timeout=120, id="record-the-proof"
    )
    opened = plan.each_host([c.control_node], offer, after_settled=after)
    checked = plan.each_host(nodes, service, logs, after=opened)
    removed = plan.each_host([c.control_node], remove, after_settled=checked)
    plan.each_host(nodes, record, after=removed)


# ==================================================================================================
# Create: the Tasks that bring hosts and the cluster in line with the file
# ==================================================================================================

# A folder is ours to delete only if it was missing or empty when we came. Of any other, only etcd's
# own part is ours; or, in those that Kubernetes alone writes to, all that was not there yet. What
# was there is listed for that, if it is at most 1,000 names of one line each.
_OWN_FOLDERS = Script("""\
for tree in @trees@; do
  if noted "tree $tree" || noted "contents $tree" || noted "kept $tree"; then continue; fi
  @if_unrecorded@
  if [ ! -e "$tree" ]; then own_folder "${tree%/*}"; note "tree $tree"
  elif find "$tree/" ! -type d | grep -q .; then
    [ "$tree" != @etcd_data@ ] || [ -e "$tree/member" ] || note "tree $tree/member"
    case $tree in /etc/kubernetes | /etc/kubexm | /var/lib/kubelet)
      count=$(find "$tree/" -mindepth 1 -printf . | wc -c)
      theirs=$(find "$tree/" -mindepth 1 -printf 'theirs %p\\n' | head -n 1000)
      if [ "$(printf '%s\\n' "$theirs" | grep -c '^theirs /')" = "$count" ] &&
        [ "$(printf '%s\\n' "$theirs" | wc -l)" = "$count" ]; then
        jot "$theirs"; note "listed $tree"
      fi ;;
    esac
    note "kept $tree"
  else note "contents $tree"; fi
done""")
_KUBE_PROXY_LOGS = Script("tail -qn 3 /var/log/pods/kube-system_kube-proxy*/*/*.log")


@task(id="report-dead-hosts")
def report_unreachable_hosts(c: PlanContext, plan: FragmentBuilder) -> None:
    """They are left out of all other work, and this step fails for them with the reason."""
    unreachable = [host for host in c.all_hosts if host.name in c.failures]
    plan.each_host(unreachable, Command("reach the host", sh_command("true"), id="reach-the-host"))


@task(id="check-containerd")
def check_containerd_file(c: PlanContext, plan: FragmentBuilder) -> None:
    """Before anything changes on the host."""
    joined = [host for host in node_hosts(c) if c.config.model.state(host).joined]
    plan.each_host(joined, c.config.runtime.edits_step())


def record_steps(install: Installation) -> Steps:
    """Ownership is recorded before any change, so that a half-made host is always known as ours."""
    identity = File(
        RECORD,
        lambda c: install.host_record(c.host),
        name="record the cluster's identity",
        id="record-the-cluster-s-identity",
    )

    def own_folders(if_unrecorded: Script, c: RunContext) -> Script:
        trees, etcd_data = install.data_dirs(c.host), install.spec.etcd.data_dir
        return sh(_OWN_FOLDERS, trees=trees, etcd_data=etcd_data, if_unrecorded=if_unrecorded)

    folders = Command(
        "record the folders that it will own",
        partial(own_folders, NOTHING),
        partial(own_folders, sh_command("exit", "1")),
        id="record-the-folders-that-it-will-own",
    )
    return [identity, folders]


@task(id="claim-hosts")
def record_hosts(c: PlanContext, plan: FragmentBuilder) -> None:
    plan.each_host(c.hosts(), *record_steps(c.config))


def hooks_task(moment: str, id: str, after: Sequence[Barrier] = ()) -> Task[Installation]:
    """`moment` is a field of SystemSpec. It is part of each hook's marker."""

    def declare(c: PlanContext, plan: FragmentBuilder) -> None:
        spec = c.config.spec
        hooks = getattr(spec.system, moment)
        for hook, key in zip(hooks, hook_keys(hooks, moment, spec.path.parent)):
            plan.each_host(c.hosts(*hook.roles), *hook_steps(hook, key), after=after)

    return Task(id, declare)


run_pre_install_hooks = hooks_task("pre_install", id="pre-install-hooks")
run_post_cluster_install_hooks = hooks_task("post_cluster_install", id="post-cluster-install-hooks")
configure_kernel = install_component(Kernel, id="configure-kernel")
install_kubeadm = install_component(Kubeadm, id="install-kubeadm")
apply_cis_profile = install_component(CisProfile, id="apply-cis-profile")
add_etcd_user = install_component(EtcdUser, id="add-etcd-user")


@component_task(KubeletCertificates, id="schedule-approval")
def schedule_approval(approver: KubeletCertificates, c: PlanContext, plan: FragmentBuilder) -> None:
    """Every control plane must know a new node."""
    plan.admit(hosts_of(approver, c))
    plan.each_host(hosts_of(approver, c), *approver.steps())


@component_task(SystemPackages, id="install-packages")
def install_packages(packages: SystemPackages, c: PlanContext, plan: FragmentBuilder) -> None:
    def has_bundled(host: Host) -> bool:
        facts = c.facts[host.name]
        return bool(facts.package_manager and packages.bundled(facts))

    plan.each_host(filter(has_bundled, c.hosts()), *packages.bundled_steps())
    plan.each_host(c.hosts(), *packages.steps())


@component_task(Clock, id="configure-time")
def configure_time(clock: Clock, c: PlanContext, plan: FragmentBuilder) -> None:
    plan.each_host(c.hosts(), clock.zone_step())
    by_daemon = group_by(c.hosts(), lambda host: clock.daemon(host, c.facts[host.name]))
    for daemon, hosts in by_daemon.items():
        if daemon:
            plan.each_host(hosts, *clock.daemon_steps(daemon))


def takes_additions(c: PlanContext, host: Host) -> bool:
    """A host of the release 79db149 gets what that one left out with an upgrade or a restore, so
    that `create` finds no work on it; or at once, if a proxy would come between its programs."""
    state, changes = c.config.model.state(host), c.config.changes
    has_proxy = "proxy" in c.facts[host.name].probes.get("proxy", "").split()
    is_recent = state.has_drop_ins or not state.in_cluster
    return is_recent or changes.upgrades or changes.restores or has_proxy


@task(id="configure-units")
def write_drop_ins(c: PlanContext, plan: FragmentBuilder) -> None:
    """They take effect when each unit is started, or restarted in its turn."""
    hosts = [host for host in c.hosts() if takes_additions(c, host)]
    for component in c.config.components:
        if files := component.drop_ins():
            plan.each_host(filter(component.runs_on, hosts), *(file.step() for file in files))


@component_task(NetworkDaemons, id="configure-network-daemons")
def configure_network_daemons(
    daemons: NetworkDaemons, c: PlanContext, plan: FragmentBuilder
) -> None:
    nodes = [host for host in node_hosts(c) if takes_additions(c, host)]
    for daemon, steps in daemons.steps_by_daemon().items():
        plan.each_host(
            [host for host in nodes if daemon in active_services(c.facts[host.name])], *steps
        )


@component_task(ServiceRoute, id="route-services")
def route_services(route: ServiceRoute, c: PlanContext, plan: FragmentBuilder) -> None:
    hosts = [host for host in node_hosts(c) if route.is_needed(c.facts[host.name])]
    plan.each_host(hosts, *route.steps())


@task(id="configure-names")
def configure_names(c: PlanContext, plan: FragmentBuilder) -> None:
    install = c.config
    plan.each_host(install.new_nodes(), install.balancer.first_endpoint_step(install.changes.init))
    plan.each_host(node_hosts(c), *install.names.steps())


@task(id="install-containerd")
def install_containerd(c: PlanContext, plan: FragmentBuilder) -> None:
    runtime, serving = c.config.runtime, c.config.serving_nodes()
    plan.each_host(node_hosts(c), runtime.install_step(), *runtime.steps())
    plan.each_host(c.config.new_nodes(), runtime.service())
    node_maintenance(plan, serving, [runtime.service()], slots=a_tenth_of(serving))


def images_to_import(install: Installation, first: bool, host: Host, facts: Facts) -> list[Image]:
    """The host's images: `first` those that it needs to join, then the rest of the bundle's."""
    model = install.model
    needed = {model.images[name] for name in install.needs(host).images}
    needed.update(map(full_image_name, install.spec.artifacts.images))
    unneeded = set(model.images.values()) - needed
    early = {model.images[name] for name in (*CONTROL_PLANE_PODS, "pause")}
    bundled = model.bundle.images[facts.arch] if model.bundle else []
    wanted = [image for image in bundled if image.name not in unneeded]
    return [image for image in wanted if (image.name in early) == first]


@task(id="import-first-images")
def import_first_images(c: PlanContext, plan: FragmentBuilder) -> None:
    step = c.config.runtime.import_step(
        "import the images for joining",
        partial(images_to_import, c.config, True),
        id="import-the-images-for-joining",
    )
    plan.each_host(node_hosts(c), step)


@task(id="import-other-images")
def import_other_images(c: PlanContext, plan: FragmentBuilder) -> None:
    step = c.config.runtime.import_step(
        "import the other images",
        partial(images_to_import, c.config, False),
        id="import-the-other-images",
    )
    plan.each_host(node_hosts(c), c.config.network.plugins_step(), step)


@component_task(OperatorTools, id="install-tools")
def install_tools(tools: OperatorTools, c: PlanContext, plan: FragmentBuilder) -> None:
    nodes = [host for host in node_hosts(c) if takes_additions(c, host)]
    plan.each_host(nodes, *tools.crictl_steps())
    plan.each_host([host for host in nodes if CONTROL_PLANE in host.roles], tools.kubectl_step())


@task(id="install-kubelet")
def install_kubelet(c: PlanContext, plan: FragmentBuilder) -> None:
    install = c.config
    plan.each_host(c.hosts(CONTROL_PLANE), install.control_plane.install_step())
    plan.each_host(node_hosts(c), install.kubelet.install_step())
    plan.each_host(install.new_nodes(), *install.kubelet.before_join_steps())


@component_task(SystemdEtcd, id="issue-etcd-certificates")
def issue_etcd_certificates(etcd: SystemdEtcd, c: PlanContext, plan: FragmentBuilder) -> None:
    """Every control plane and member keeps the CA's key, so that any of them can be lost."""
    install, hosts = c.config, c.hosts(CONTROL_PLANE, ETCD)
    plan.each_host(hosts, *etcd.pki_steps())
    if not install.changes.restores:
        holders = [host for host in hosts if install.model.state(host).has_etcd_ca]
        source = holders[0] if holders else install.model.primary
        if not holders and not install.is_running:
            plan.each_host([source], etcd.create_ca_step())
        lacking = [host for host in hosts if host not in holders and host is not source]
        copy_keys(plan, "etcd CA", ETCD_CA_FILES, source, lacking, id="the-etcd-ca")
    plan.each_host(c.hosts(ETCD), etcd.member_certificates_step())
    plan.each_host(c.hosts(CONTROL_PLANE), etcd.client_certificate_step())


@task(id="install-etcd-client")
def install_etcd_client(c: PlanContext, plan: FragmentBuilder) -> None:
    plan.each_host(c.hosts(CONTROL_PLANE), *c.config.etcd.client_steps())


@component_task(SystemdEtcd, id="install-etcd")
def install_etcd(etcd: SystemdEtcd, c: PlanContext, plan: FragmentBuilder) -> None:
    """A running member keeps its binary, which only `upgrade` replaces."""
    plan.each_host(c.config.changes.new_etcd_members, *etcd.install_steps())


@component_task(SystemdEtcd, id="bootstrap-etcd")
def bootstrap_etcd(etcd: SystemdEtcd, c: PlanContext, plan: FragmentBuilder) -> None:
    """Start all members together: none reports ready before there is a quorum."""
    if not c.config.existing_etcd_members() and not c.config.is_running:
        plan.each_host(c.hosts(ETCD), *etcd.bootstrap_steps())


@component_task(SystemdEtcd, id="grow-etcd")
def add_etcd_members(etcd: SystemdEtcd, c: PlanContext, plan: FragmentBuilder) -> None:
    if existing := c.config.existing_etcd_members():
        started = plan.each_host(existing, etcd.start_step())
        new = c.config.changes.new_etcd_members
        node_maintenance(plan, new, etcd.add_member_steps(), slots=1, after=started)


@component_task(SystemdEtcd, id="reconfigure-etcd")
def reconfigure_etcd(etcd: SystemdEtcd, c: PlanContext, plan: FragmentBuilder) -> None:
    node_maintenance(
        plan,
        c.config.existing_etcd_members(),
        etcd.steps(),
        health=[etcd.health_step()],
        slots=1,
        after=[add_etcd_members.if_listed()],
    )
    plan.each_host(c.config.existing_etcd_members(), etcd.record_member_step())


def may_change_settings(c: PlanContext) -> bool:
    """A dead node can be removed in the middle of an upgrade, which then owns the settings."""
    return not (c.config.changes.remove and c.config.model.upgrading)


@task(id="configure-kubeadm", required=may_change_settings)
def configure_kubeadm(c: PlanContext, plan: FragmentBuilder) -> None:
    control_plane = c.config.control_plane
    plan.admit([c.config.model.primary])  # the cluster gets its copy, from which nodes take theirs
    plan.each_host(c.hosts(CONTROL_PLANE), *control_plane.steps(), control_plane.validate_step())


@task(id="validate-pools")
def validate_pools(c: PlanContext, plan: FragmentBuilder) -> None:
    plan.each_host(on_primary(c, plan), c.config.control_plane.validate_pools_step())


@component_task(SiteAuthority, id="place-the-ca")
def place_site_ca(authority: SiteAuthority, c: PlanContext, plan: FragmentBuilder) -> None:
    plan.each_host(c.config.changes.init, *authority.steps())


@task(id="configure-pools")
def configure_pools(c: PlanContext, plan: FragmentBuilder) -> None:
    """A kubelet takes them up when its unit changes."""
    kubelet = c.config.kubelet
    members = list(filter(kubelet.pool_configuration, node_hosts(c)))
    plan.each_host(members, kubelet.pool_file().step(), after=[validate_pools])


def empty_etcd_step(etcd: Etcd) -> Step:
    def refuse_old_data(c: RunContext) -> None:
        first_key = ["get", etcd.prefix, "--prefix", "--keys-only", "--limit", "1"]
        if etcd.run_etcdctl(c.runner, *first_key).strip():
            raise KubexmError(
                "etcd holds a cluster whose control planes are gone, and a new CA would not fit "
                "it; `restore` a backup, or `delete` first"
            )

    return Call(
        "check that etcd is empty",
        refuse_old_data,
        changes=False,
        via=etcd.existing_hosts()[0],
        timeout=120,
        id="see-that-etcd-is-empty",
    )


@task(id="found-cluster", required=lambda c: c.config.changes.init)
def init_control_plane(c: PlanContext, plan: FragmentBuilder) -> None:
    install, primary = c.config, c.config.model.primary
    if install.existing_etcd_members() and not install.model.state(primary).began_init:
        plan.each_host([primary], empty_etcd_step(install.etcd))
    plan.each_host(
        install.changes.init,
        install.control_plane.init_step(),
        after=[bootstrap_etcd, add_etcd_members.if_listed()],
    )


def changes_version(model: ClusterModel) -> bool:
    """An upgrade may also bring only a new containerd or etcd."""
    return any(record.running.version != model.version for record in model.records)


def is_repairable(c: PlanContext) -> bool:
    """An upgrade that has yet to begin must leave the change of version to kubeadm."""
    return c.config.model.upgrading or not changes_version(c.config.model)


@task(id="repair-planes", required=is_repairable)
def repair_control_planes(c: PlanContext, plan: FragmentBuilder) -> None:
    """Before anything asks the API. All together: stacked members come up only with a quorum."""
    control_plane = c.config.control_plane
    node_maintenance(
        plan,
        list(filter(control_plane.may_need_repair, c.config.serving_nodes(CONTROL_PLANE))),
        control_plane.repair_steps(),
        slots=ALL_AT_ONCE,
        after=[add_etcd_members.if_listed()],
    )


@component_task(StackedEtcd, id="replace-etcd-members")
def replace_lost_members(etcd: StackedEtcd, c: PlanContext, plan: FragmentBuilder) -> None:
    """Once the others are repaired, since it takes a quorum. The host keeps its Node and pods."""
    steps, repaired = etcd.add_member_steps(), [repair_control_planes]
    node_maintenance(plan, etcd.lost_hosts(), steps, slots=1, after_settled=repaired)


@task(id="publish-settings", required=may_change_settings)
def upload_config(c: PlanContext, plan: FragmentBuilder) -> None:
    step = c.config.control_plane.upload_config_step(by_init=not c.config.is_running)
    members = [add_etcd_members.if_listed(), replace_lost_members.if_listed()]
    plan.each_host(on_primary(c, plan), step, after=members)


@task(id="prepare-joins", required=lambda c: c.config.changes.join)
def prepare_joins(c: PlanContext, plan: FragmentBuilder) -> None:
    install, primary = c.config, c.config.model.primary
    plan.each_host(on_primary(c, plan), install.control_plane.create_token_step())
    keys, joining = install.shared_keys(), install.joining(control_planes=True)
    copy_keys(plan, "cluster's CAs", keys, primary, joining, id="the-cluster-s-cas")


@task(id="join-nodes")
def join_nodes(c: PlanContext, plan: FragmentBuilder) -> None:
    install, etcd = c.config, c.config.etcd
    join = install.control_plane.join_steps(install.is_running)
    control_planes = install.joining(control_planes=True)
    node_maintenance(
        plan, control_planes, [*etcd.before_join_steps(), *join], slots=etcd.joins_at_once
    )
    plan.each_host(install.joining(control_planes=False), *join)


@task(id="revoke-tokens")
def delete_bootstrap_tokens(c: PlanContext, plan: FragmentBuilder) -> None:
    step = c.config.control_plane.delete_tokens_step()
    plan.each_host(on_primary(c, plan), step, after_settled=[join_nodes])


@task(id="reconfigure-planes", required=may_change_settings)
def reconfigure_control_planes(c: PlanContext, plan: FragmentBuilder) -> None:
    """After any new ones have joined, which then carry the load."""
    control_plane, certificates = c.config.control_plane, c.config.find(KubeletCertificates)
    ready = [upload_config, reconfigure_etcd.if_listed()]
    if certificates and certificates.begins_to_verify() and not c.config.changes.remove:
        ready.append(reconfigure_kubelets)
    node_maintenance(
        plan,
        c.config.serving_nodes(CONTROL_PLANE),
        control_plane.reconfigure_steps(),
        health=[control_plane.health_step()],
        slots=1,
        after=ready,
        after_settled=[join_nodes.if_listed()],
    )


@component_task(KubeVip, id="start-kube-vip")
def start_kube_vip(kube_vip: KubeVip, c: PlanContext, plan: FragmentBuilder) -> None:
    """After init, which reaches its own API server by name and so needs no virtual address."""
    hosts = hosts_of(kube_vip, c)
    slots = 1 if c.config.is_running else ALL_AT_ONCE
    node_maintenance(plan, hosts, kube_vip.steps(), slots=slots)
    plan.each_host([c.config.model.primary], kube_vip.health_step())


@component_task(HAProxy, id="start-haproxy")
def start_haproxy(haproxy: HAProxy, c: PlanContext, plan: FragmentBuilder) -> None:
    hosts, state = hosts_of(haproxy, c), c.config.model.state
    steps, health = haproxy.steps(), haproxy.health_step()
    plan.each_host([host for host in hosts if not state(host).has_haproxy], *steps, health)
    relying = [host for host in hosts if state(host).has_haproxy]
    node_maintenance(plan, relying, steps, health=[health], slots=a_tenth_of(relying))


@task(id="map-endpoint")
def set_endpoint_address(c: PlanContext, plan: FragmentBuilder) -> None:
    install = c.config
    balancer, ready = install.balancer, [start_kube_vip.if_listed()]
    plan.each_host(install.joining(control_planes=True), install.control_plane.health_step())
    moving = list(filter(balancer.moves, install.serving_nodes()))
    move = [*balancer.move_steps(), install.names.update_step("move-in-etc-hosts")]
    node_maintenance(plan, moving, move, slots=a_tenth_of(moving), after=ready)
    plan.each_host(
        node_hosts(c), balancer.endpoint_step(), install.names.update_step(), after=ready
    )
    plan.each_host(install.serving_nodes(), balancer.remove_others_step())


@task(id="reconfigure-kubelets", required=may_change_settings)
def reconfigure_kubelets(c: PlanContext, plan: FragmentBuilder) -> None:
    kubelet, serving = c.config.kubelet, c.config.serving_nodes()
    service, health = kubelet.service(), c.config.kubelet_health()
    may_drift = c.config.is_running and not c.config.changes.remove
    drift = kubelet.drift_step(c.config.control_plane.is_uploaded) if may_drift else None
    plan.each_host(c.config.new_nodes(), service, *health)
    plan.each_host(serving, drift, *kubelet.steps(), after=[upload_config])
    restart = [kubelet.cpu_policy_step(), service]
    node_maintenance(plan, serving, restart, health=health, slots=a_tenth_of(serving))


configure_bridge = install_component(Bridge, id="configure-bridge")


def may_add_a_node(c: PlanContext) -> bool:
    """Also if a run that was killed has joined a node, which is then still unproved."""
    named = [each for each in node_hosts(c) if is_within_limit(c.limit, each)]
    states = map(c.config.model.state, named)
    return any(state.is_unproved or not state.joined for state in states)


@component_task(Bridge, id="install-routes")
def install_routes(bridge: Bridge, c: PlanContext, plan: FragmentBuilder) -> None:
    """All at once: a reload stops nothing, and a new node is cut off until its peers have it."""
    if may_add_a_node(c):
        plan.admit(c.config.serving_nodes())
    node_maintenance(
        plan,
        node_hosts(c),
        bridge.routes_steps(leaving=c.config.changes.remove),
        slots=ALL_AT_ONCE,
        after_settled=[configure_bridge.if_listed()],  # a join can end before its Node exists
    )


@component_task(ManifestNetwork, id="apply-network")
def apply_network(network: ManifestNetwork, c: PlanContext, plan: FragmentBuilder) -> None:
    if is_for_all(c):
        plan.each_host([c.config.model.primary], *network.steps())


@task(id="install-kube-proxy", required=is_for_all)
def install_kube_proxy(c: PlanContext, plan: FragmentBuilder) -> None:
    install = c.config
    plan.each_host([install.model.primary], install.kube_proxy.apply_step(install.is_running))


@task(id="label-nodes")
def label_nodes(c: PlanContext, plan: FragmentBuilder) -> None:
    plan.each_host(node_hosts(c), c.config.kubelet.label_step())


@component_task(RuntimeClasses, id="apply-runtime-classes")
def apply_runtime_classes(classes: RuntimeClasses, c: PlanContext, plan: FragmentBuilder) -> None:
    has_work = classes.names() or c.config.is_running  # or there is none to remove
    if has_work and is_for_all(c):
        plan.each_host([c.config.model.primary], *classes.steps())


@task(id="install-addons", required=is_for_all)
def install_addons(c: PlanContext, plan: FragmentBuilder) -> None:
    """Before the wait for Ready, since one of them may be the network."""
    plan.each_host([c.config.model.primary], *c.config.addons.steps(), after_settled=[label_nodes])


def is_out(node: Node, has_network: bool) -> bool:
    return bool(node.problem) and (has_network or "NetworkPluginNotReady" not in node.problem)


def node_is_ready(install: Installation, has_network: bool, c: RunContext) -> bool:
    if is_out(node := install.api.node(c), has_network):
        raise NotYet(node.problem)
    if problem := install.kube_proxy.problem_on(c.host, install.api.snapshot(c)):
        raise NotYet(f"kube-proxy: {problem}")
    return True


def node_ready_step(install: Installation, has_network: bool) -> Step:
    return WaitFor(
        "wait for Ready and kube-proxy",
        partial(node_is_ready, install, has_network),
        300,
        cost=5,
        diagnose=sh_lines(KUBELET_ERRORS, _KUBE_PROXY_LOGS),
        hint="Most often the network plugin has not started; `kubectl get pods -A` shows why.",
        id="wait-for-ready-and-kube-proxy",
    )


@task(id="await-nodes")
def wait_for_nodes(c: PlanContext, plan: FragmentBuilder) -> None:
    plan.each_host(node_hosts(c), node_ready_step(c.config, c.config.has_network))


ROLLOUT_PATIENCE = 300  # seconds for each next pod


def is_rolled_out(install: Installation, c: RunContext) -> bool:
    selectors = [("kube-system", "k8s-app in (kube-proxy,kube-dns)"), install.network.daemon]
    rollouts = [each for where in selectors if where for each in install.api.rollouts(c, *where)]
    if not (problem := "; ".join(f"{r.name}: {r.problem}" for r in rollouts if r.problem)):
        c.cache("pipeline").forget(ApiSnapshot)  # it may hold the old pods
        return True
    snapshot = install.api.snapshot(c)
    # A DaemonSet does not roll past a node that is down, and the file may not even list that one.
    if out := [node.name for node in snapshot.nodes.values() if is_out(node, install.has_network)]:
        c.notice(f"not waiting, with {name_some(out)} not Ready, for {problem}")
        return True
    if (updated := sum(each.updated for each in rollouts)) > c.memory.get("updated", 0):
        c.memory.update(updated=updated, deadline=time.monotonic() + ROLLOUT_PATIENCE)
    bear_with(c, problem, ROLLOUT_PATIENCE)
    stuck = [pod for pod in snapshot.pods.values() if pod.problem and pod.node]
    fail_with(problem, [f"{pod.name} on {pod.node}: {pod.problem}" for pod in stuck[:5]])


def may_roll_out(c: PlanContext) -> bool:
    return c.config.is_running and is_for_all(c) and not c.config.options.check


@task(id="await-rollouts", required=may_roll_out)
def wait_for_rollouts(c: PlanContext, plan: FragmentBuilder) -> None:
    """A node looks ready, and would pass the proof, with pods that are about to be replaced."""
    step = WaitFor(
        "wait for the system pods to roll out",
        partial(is_rolled_out, c.config),
        ROLLOUT_PATIENCE * (len(node_hosts(c)) + 2),
        hint="If a new setting is the cause, change it in the file and run `create`.",
        id="wait-for-rollouts",
    )
    plan.each_host([c.config.model.primary], step, after=[wait_for_nodes])


@task(id="install-dns", required=is_for_all)
def install_dns(c: PlanContext, plan: FragmentBuilder) -> None:
    """Once the nodes are up: its two pods then land on different ones, and their first connection
    is not lost for half a minute because kube-proxy had yet to write its rules."""
    install = c.config
    ready = node_ready_step(install, install.network.carries_traffic)  # the addons come later
    up = plan.each_host(node_hosts(c), ready, after=[install_kube_proxy, apply_network])
    plan.each_host([install.model.primary], *install.dns.steps(), after_settled=up)


@task(id="await-dns", required=lambda c: c.config.has_network)
def wait_for_dns(c: PlanContext, plan: FragmentBuilder) -> None:
    """A pod of it on a broken node never gets ready, so the proof names those nodes first. Hooks
    turn that round: they wait for DNS, and the proof for them."""
    step = c.config.dns.health_step(lambda c: Proof.of(c).broken)
    proved = [] if c.config.spec.system.post_install else [prove_pods]
    plan.each_host(
        on_primary(c, plan), step, after_settled=[wait_for_rollouts.if_listed(), *proved]
    )


run_post_install_hooks = hooks_task("post_install", id="post-install-hooks", after=[wait_for_dns])


@task(id="prove-pods", required=wants_proof)
def prove_pods(c: PlanContext, plan: FragmentBuilder) -> None:
    plan_pods_proof(
        c, plan, after=[wait_for_rollouts.if_listed(), run_post_install_hooks.if_listed()]
    )


@task(id="prove-services", required=wants_proof)
def prove_services(c: PlanContext, plan: FragmentBuilder) -> None:
    plan_services_proof(c, plan, after=[prove_pods, wait_for_dns.if_listed()])


@component_task(SnapshotTimer, id="schedule-snapshots")
def schedule_snapshots(timer: SnapshotTimer, c: PlanContext, plan: FragmentBuilder) -> None:
    """A timer from before there was a guard gets it with an upgrade or a restore, so that `create`
    finds no work in such a cluster."""
    install, hosts = c.config, hosts_of(timer, c)
    if timer.is_wanted():
        left = [host for host in hosts if install.model.state(host).has_unguarded_timer]
        guarded = [host for host in hosts if install.changes.restores or host not in left]
        plan.each_host(guarded, *timer.guard_steps())
    plan.each_host(hosts, *timer.steps())


@component_task(RenewalTimer, id="schedule-renewal")
def schedule_renewal(timer: RenewalTimer, c: PlanContext, plan: FragmentBuilder) -> None:
    if timer.is_wanted() or c.config.is_running:  # or there is none to remove
        plan.each_host(hosts_of(timer, c), *timer.steps())


@task(id="compare-nodes")
def report_unlisted_nodes(c: PlanContext, plan: FragmentBuilder) -> None:
    install = c.config

    def report(c: RunContext) -> None:
        for name in sorted(install.api.snapshot(c).nodes.keys() - install.spec.specs.keys()):
            c.notice(
                f"{name} is in the cluster but not in the file. It was left alone; "
                f"`remove-node {name}` takes it out"
            )
        if not install.has_network:
            c.notice("the nodes have registered; they become Ready once you install a network")

    name, id = "look for unlisted nodes", "look-for-unlisted-nodes"
    plan.each_host([install.model.primary], Call(name, report, changes=False, timeout=180, id=id))


@task(id="issue-kubeconfig", required=lambda c: c.config.options.user)
def issue_kubeconfig(c: PlanContext, plan: FragmentBuilder) -> None:
    control_plane, options = c.config.control_plane, c.config.options

    def issue(c: RunContext) -> None:
        script = control_plane.issue_kubeconfig_script(options.user, options.groups, options.valid)
        issued = c.runner.run(script, "kubeadm kubeconfig user")
        assert options.output
        save_text(options.output, control_plane.portable_kubeconfig(issued, options.user))

    step = Call("issue a kubeconfig", issue, id="issue-a-kubeconfig")
    plan.each_host([c.config.model.primary], step)


@task(id="save-kubeconfig", required=lambda c: not c.config.options.user)
def save_kubeconfig(c: PlanContext, plan: FragmentBuilder) -> None:
    control_plane, path = (
        c.config.control_plane,
        c.config.options.output or c.work_dir / "kubeconfig",
    )

    def is_current(c: RunContext) -> bool:
        admin_conf = c.runner.run(sh_command("cat", ADMIN_CONF), f"read {ADMIN_CONF}")
        c.memory["text"] = control_plane.portable_kubeconfig(admin_conf)
        return path.exists() and path.read_bytes() == to_bytes(c.memory["text"])

    save = Call(
        "save the kubeconfig here",
        lambda c: save_text(path, c.memory["text"]),
        is_current,
        id="save-the-kubeconfig-here",
    )
    plan.each_host(on_primary(c, plan), save)


# ==================================================================================================
# Reset: undoing, by its ledger, all that kubexm did to a host
# ==================================================================================================

_OUR_CHAINS = r"(?:KUBE-|KUBEXM-|CNI-HOSTPORT-|CNI-DN-|CNI-SN-|cali-|FLANNEL-)\S*"
# What the kubelet mounts from memory or from elsewhere in its own tree. Other mounts hold data.
_KUBELET_MOUNTS = re.compile(
    r"/run/containerd/.*|/var/lib/kubelet/pods/[^/]+/(volume-subpaths/.*|"
    r"volumes/kubernetes\.io~(secret|projected|configmap|downward-api|empty-dir)/[^/]+)"
)
_SYNC_ENABLED_UNITS = Script("sync /etc/systemd/system/*.wants 2>/dev/null || :")
# Through runc, since containerd may be what is broken.
_STOP_CONTAINERS = Script("""\
for unit in kubelet kubexm-routes containerd; do
  ! noted "unit $unit" || systemctl stop $unit 2>/dev/null || :
done
{ noted 'unit containerd' && [ -x /usr/local/bin/runc ]; } || exit 0
tasks=/run/containerd/io.containerd.runtime.v2.task/k8s.io root=/run/containerd/runc/k8s.io
grep -sho 'netns/cni-[0-9a-f-]*' $tasks/*/config.json | while read -r space; do
  note "netns ${space#*/}"
done
for task in "$root"/*; do
  [ ! -e "$task" ] || runc --root $root delete --force "${task##*/}"
done
shim='/usr/local/bin/containerd-shim-runc-v2*'
find /proc/[0-9]*/exe -lname "$shim" 2>/dev/null | while read -r process; do
  process=${process%/exe}
  ! grep -qszx k8s.io "$process/cmdline" || kill -9 "${process#/proc/}" || :
done
! noted 'unit kubelet' || systemctl stop kubepods.slice 2>/dev/null || :""")
_REMOVE_NETWORK = Script("""\
ip route flush proto 107 2>/dev/null || :
! noted 'tree /var/lib/calico' || ip route flush proto bird 2>/dev/null || :
for link in @links@; do ip link del "$link" 2>/dev/null || :; done
for family in ip ip6; do nft delete table $family kube-proxy 2>/dev/null || :; done
for space in @namespaces@; do ip netns del "$space" 2>/dev/null || :; done""")
_REAL_FOLDER = Script("[ ! -d @path@ ] || readlink -f @path@")
_UNMOUNT = Script("umount @path@ || umount -l @path@")
_EMPTY_FOLDER = Script("""\
ours() {
  find @path@ -mindepth 1 \\( @unentered@ \\) -prune -o ! \\( @spared@ \\) "$@"
}
ours ! -type d -exec rm -f {} +
ours -type d -print0 | sort -rz | xargs -0r rmdir --ignore-fail-on-non-empty""")
# What the timer has written, in whichever folder the file named at the time.
SNAPSHOT_NAME = "snapshot-????????T??????.*Z.db"
_IF_POSSIBLE = Script("@command@ 2>/dev/null || :")
# By the kind of the ledger's entry.
_UNDO = {
    "file": Script("rm -f @subject@"),
    "replaced": Script("""\
original="$STATE/original"@subject@
if [ -e "$original" ] || [ -L "$original" ]; then
  cp -a --remove-destination "$original" @subject@
fi"""),
    "tree": Script("rmdir @subject@ 2>/dev/null || :"),
    "folder": Script("rmdir @subject@ 2>/dev/null || :"),
    "block": Script("""\
if grep -qx '# END kubexm' @subject@; then
  rest=$(sed '/^# BEGIN kubexm$/,/^# END kubexm$/d' @subject@); printf '%s\\n' "$rest" >@subject@
fi"""),
    "sysctl": Script("""entry=@subject@; printf '%s\\n' "${entry#* }" >"${entry%% *}" || :"""),
    "swap": Script("swapon -a || :"),
    "owner": Script("""entry=@subject@; chown "${entry%% *}" "${entry#* }" || :"""),
    "user": Script("userdel @subject@ || :"),
    "group": Script("groupdel @subject@ || :"),
    "address": Script("ip -4 address flush to @subject@ || :"),
    "firewalld": Script("""\
firewall-cmd -q --zone=trusted --remove-source=@subject@ || :
firewall-cmd -q --permanent --zone=trusted --remove-source=@subject@ ||
  firewall-offline-cmd -q --zone=trusted --remove-source=@subject@ || :"""),
    "ufw": Script("ufw delete allow from @subject@ || :"),
}
_REMOVE_RECORDS = Script("""\
find /var/lib/kubexm -mindepth 1 -maxdepth 1 ! -name applied ! -name cluster.json -exec rm -rf {} +
rm -rf /var/lib/kubexm/cluster.json /var/lib/kubexm""")


class Ledger:
    """What kubexm put on a host, in order: each entry's kind and subject."""

    def __init__(self, text: str) -> None:
        parts = (line.partition(" ") for line in text.split("\n"))  # a name may hold \r
        self.entries = [(kind, subject) for kind, _, subject in parts]

    @classmethod
    def read(cls, runner: Runner) -> Ledger:
        return cls(runner.read(f"{STATE_DIR}/ledger") or "")

    def subjects(self, *kinds: str) -> list[str]:
        return [subject for kind, subject in self.entries if kind in kinds]

    def own_units(self) -> list[str]:
        """Those whose unit files kubexm wrote. The others it only configured."""
        files = {path for path in self.subjects("file", "replaced") if path.startswith(UNITS)}
        written = set(map(posixpath.basename, files))
        return [unit for unit in self.subjects("unit") if written & {unit, f"{unit}.service"}]

    def disable_script(self, *options: str) -> Script:
        disable = ["systemctl", "-q", "disable", *options]
        return sh_lines(*(sh(_IF_POSSIBLE, command=[*disable, unit]) for unit in self.own_units()))

    def undo_script(self) -> Script:
        """For once our units have stopped and our folders have been emptied."""
        trees, theirs = self.subjects("tree", "contents", "listed"), set(self.subjects("theirs"))
        emptied = tuple(f"{tree}/" for tree in [*trees, STATE_DIR])
        lines = []
        for kind, subject in reversed(self.entries):
            is_gone = kind != "tree" and f"{subject}/".startswith(emptied) and subject not in theirs
            if kind in _UNDO and not is_gone:
                lines.append(sh(_UNDO[kind], subject=subject))
        lines.append(sh_command("systemctl", "daemon-reload"))
        for unit in self.subjects("unit"):
            verb = "reset-failed" if unit in self.own_units() else "try-restart"
            lines.append(sh(_IF_POSSIBLE, command=["systemctl", verb, unit]))
        return sh_lines(*lines)


def rule_removals(saved: str) -> str:
    """From iptables-save's output, input for iptables-restore that removes only our chains."""
    jump_to_ours = re.compile(rf' -[jg] {_OUR_CHAINS}( |$)|--comment "cali:')
    script = []
    for table, body in re.findall(r"^\*(\w+)\n(.*?)^COMMIT", saved, re.MULTILINE | re.DOTALL):
        chains = re.findall(rf"^:({_OUR_CHAINS}) ", body, re.MULTILINE)
        rules = [line for line in body.splitlines() if line.startswith("-A ")]
        theirs = [rule for rule in rules if rule.split()[1] not in chains]
        removals = ["-D" + rule[2:] for rule in theirs if jump_to_ours.search(rule)]
        removals += [f"-F {chain}" for chain in chains]
        removals += [f"-X {chain}" for chain in chains]
        if removals:
            script += [f"*{table}", *removals, "COMMIT"]
    return "".join(f"{line}\n" for line in script)


def remove_network(links: Sequence[str], c: RunContext) -> None:
    ledger = Ledger.read(c.runner)
    if "kubelet" not in ledger.subjects("unit"):
        return
    c.runner.run(sh(_REMOVE_NETWORK, links=links, namespaces=ledger.subjects("netns")))
    for family, backend in itertools.product(("ip", "ip6"), ("", "-nft", "-legacy")):
        tool = f"{family}tables{backend}"
        if removals := rule_removals(c.runner.attempt(sh_command(f"{tool}-save")).stdout):
            restore = [f"{tool}-restore", "--noflush"]
            c.runner.run(sh(PIPE, producer=print_script(removals), consumer=restore))


def mounts_below(runner: Runner, tree: str) -> list[str]:
    table = runner.run(sh_command("cat", "/proc/self/mountinfo"), "read the mount table")
    escaped = [line.split()[4] for line in table.splitlines()]
    points = [re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), each) for each in escaped]
    return sorted((point for point in points if point.startswith(tree + "/")), reverse=True)


def _any_path(paths: Iterable[str]) -> list[str]:
    """An expression for find."""
    words = ["-false"]
    for path in paths:
        words += ["-o", "-path", re.sub(r"[][*?\\]", r"\\\g<0>", path)]
    return words


def empty_tree(c: RunContext, tree: str, theirs: Sequence[str], backup_dir: str) -> None:
    """Never across a mount, bind mounts included: whatever stays mounted is stepped around."""
    real = c.runner.run(sh(_REAL_FOLDER, path=tree)).strip()
    if not real:
        return

    def inside(paths: Iterable[str]) -> list[str]:
        return [real + path[len(tree) :] for path in paths if path.startswith(f"{tree}/")]

    for point in mounts_below(c.runner, real):
        if _KUBELET_MOUNTS.fullmatch(tree + point[len(real) :]):
            c.runner.attempt(sh(_UNMOUNT, path=point))
    mounted = unique(mounts_below(c.runner, real))
    for point in mounted:
        c.notice(f"{point} is a mounted volume, and was left as it is")
    others = [backup_dir, *inside([backup_dir, CONTAINERD_DROP_INS])]
    unentered = _any_path([*mounted, f"{real}/lost+found", *others])
    spared = [*_any_path(inside(theirs)), "-o", "-name", SNAPSHOT_NAME]
    c.runner.run(sh(_EMPTY_FOLDER, path=real, unentered=unentered, spared=spared))


def begin_reset(c: RunContext) -> None:
    """A host that boots midway must not start again what the next steps take for stopped."""
    disable = Ledger.read(c.runner).disable_script()
    c.runner.run(sh_lines(write_marker("deleting"), disable, _SYNC_ENABLED_UNITS))


def undo_ledger(backup_dir: str, c: RunContext) -> None:
    """Units that kubexm made go. Those that it only configured restart with their old files."""
    ledger = Ledger.read(c.runner)
    c.runner.run(ledger.disable_script("--now"))
    # Without its list, the timer of a later cluster never prunes this one's snapshots.
    c.runner.run(sh(_IF_POSSIBLE, command=["rm", f"{backup_dir}/.kubexm-snapshots"]))
    for tree in ledger.subjects("tree", "contents", "listed"):
        empty_tree(c, tree, ledger.subjects("theirs"), backup_dir)
    for path in ledger.subjects("kept"):
        outcome = "those were left" if path in ledger.subjects("listed") else "was not emptied"
        c.notice(f"{path} held files before kubexm came, and {outcome}")
    c.runner.run(ledger.undo_script())


def reset_steps(install: Installation) -> Steps:
    """The record goes last, so that an interrupted run finds the host still ours."""
    return [
        Call("disable kubexm's units", begin_reset, id="disable-the-units"),
        Command(
            "stop the node's containers",
            _STOP_CONTAINERS,
            timeout=300,
            id="stop-the-node-s-containers",
        ),
        Call(
            "remove the cluster's links, routes and rules",
            partial(remove_network, install.links()),
            id="remove-the-cluster-s-links-routes-and-rules",
        ),
        Call(
            "remove what was added and restore what was replaced",
            partial(undo_ledger, install.spec.etcd.backup_dir),
            id="remove-what-was-added-and-restore-what-was-replaced",
        ),
        Command("remove the records", _REMOVE_RECORDS, id="remove-the-records"),
    ]


# ==================================================================================================
# Removal: the Tasks that delete a cluster, or take one node out
# ==================================================================================================


def recorded_hosts(model: ClusterModel) -> list[Host]:
    return [host for host in model.spec.hosts if model.state(host).is_ours]


@task(id="clean-hosts")
def reset_hosts(c: PlanContext, plan: FragmentBuilder) -> None:
    reset = plan.each_host(recorded_hosts(c.config.model), *reset_steps(c.config))
    kubeconfig = c.work_dir / "kubeconfig"
    remove = Call(
        "remove the kubeconfig here",
        lambda _: kubeconfig.unlink(),
        lambda _: not kubeconfig.exists(),
        id="remove-the-kubeconfig-here",
    )
    plan.each_host([c.control_node], remove, after=reset)


class Removal:
    """What is asked of the cluster about the node that leaves it."""

    def __init__(self, install: Installation) -> None:
        self.install, self.api, self.etcd = install, install.api, install.etcd
        self.name, self.host = install.changes.remove, install.changes.leaving
        self.address = install.changes.remove_address

    def _on_etcd(self, c: RunContext) -> Runner:
        return c.runner_on(self.etcd.existing_hosts()[0])

    def _member_among(self, members: Sequence[Member]) -> Member | None:
        """By its exact name, or by its peer URL, since one that has never started has no name."""
        url = self.etcd.peer_url(Host(self.name, address=self.address)) if self.address else None
        return next(
            (each for each in members if self.name == each.name or url == each.peer_url), None
        )

    def member(self, c: RunContext) -> Member | None:
        return self._member_among(self.etcd.members(self._on_etcd(c)))

    def _refuse_a_namesake(self, c: RunContext) -> None:
        if self.host and self.host.name != self.name:
            node = self.api.snapshot(c).nodes.get(self.name)
            if node and node.address not in ("", self.address):
                raise KubexmError(
                    f"{self.host.name} joined as {self.name}, but that node is now the host at "
                    f"{node.address}; list that one in the file too"
                )

    def check(self, c: RunContext) -> None:
        self._refuse_a_namesake(c)
        members = self.etcd.members(self._on_etcd(c))
        member = self._member_among(members)
        if member and not member.learner:
            rest = [each for each in members if each is not member and not each.learner]
            healthy = self.etcd.healthy(rest, self._on_etcd(c))
            if len(healthy) <= len(rest) // 2:
                down = name_some(each.title for each in rest if each not in healthy)
                raise KubexmError(
                    f"etcd's quorum needs {self.name}: only {len(healthy)} of the other "
                    f"{len(rest)} members are healthy. First repair or remove {down}"
                )
        if not member and self.node_is_gone(c) and not self.host:
            near = suggest(self.name, self.api.snapshot(c).nodes)
            raise KubexmError(f"neither the cluster nor the file has a node {self.name}{near}")

    def node_is_gone(self, c: RunContext) -> bool:
        return self.name not in self.api.snapshot(c).nodes

    def drain_script(self, c: RunContext) -> Script:
        options = ["--force"]
        if self.api.snapshot(c).nodes[self.name].problem:
            # Pods on a dead node never confirm that they have gone, and no budget protects them.
            options += ["--disable-eviction", "--skip-wait-for-delete-timeout", "1"]
        elif not (self.host and self.host.name in self.install.model.states):  # it is not reached
            options += ["--skip-wait-for-delete-timeout", "30"]
        return self.api.drain_script(self.name, self.install.options.drain_timeout, *options)

    def remove_member(self, c: RunContext) -> None:
        if member := self.member(c):
            self.etcd.run_etcdctl(self._on_etcd(c), "member", "remove", member.id)


@task(id="evacuate-node")
def drain_node(c: PlanContext, plan: FragmentBuilder) -> None:
    removal = Removal(c.config)
    check = Call(
        "check the quorum", removal.check, changes=False, timeout=30, id="check-the-quorum"
    )
    drain = Command(
        f"drain {removal.name}",
        removal.drain_script,
        removal.node_is_gone,
        timeout=c.config.options.drain_timeout + 60,
        hint=DRAIN_HINT,
        id=slug(f"drain-{removal.name}"),
    )
    plan.each_host([c.config.model.primary], check, drain)


@task(id="await-evacuation")
def wait_for_drain(c: PlanContext, plan: FragmentBuilder) -> None:
    """Nothing changes on the other hosts unless the removal may go ahead."""
    step = WaitFor("wait for the drain", lambda _: True, id="wait-for-the-drain")
    plan.each_host(c.hosts(), step, after=[drain_node])


@task(id="retire-node")
def remove_member_and_reset(c: PlanContext, plan: FragmentBuilder) -> None:
    removal, model = Removal(c.config), c.config.model
    remove = Call(
        "remove its etcd member",
        removal.remove_member,
        lambda c: not removal.member(c),
        timeout=120,
        id="remove-its-etcd-member",
    )
    removed = plan.each_host([model.primary], remove, after_settled=[set_endpoint_address])
    if removal.host and model.state(removal.host).is_ours:
        plan.each_host([removal.host], *reset_steps(c.config), after=removed)


@task(id="delete-node")
def delete_node(c: PlanContext, plan: FragmentBuilder) -> None:
    """It goes last: until then, an interrupted removal can be told from a mistyped name."""
    removal = Removal(c.config)
    delete = Command(
        f"delete the Node {removal.name}",
        c.config.api.kubectl("delete", "node", removal.name, "--ignore-not-found"),
        removal.node_is_gone,
        retry=RetryPolicy(5, 2),
        id=slug(f"delete-the-node-{removal.name}"),
    )
    plan.each_host([c.config.model.primary], delete, after=[remove_member_and_reset])


# ==================================================================================================
# Certificates: reading their dates, and the Tasks that renew them
# ==================================================================================================

CERTIFICATE_PROBE = Script("""\
first() { sed -n '/BEGIN CERT/,${/END CERT/q; /-----/!p}' | tr -d '\\n'; echo; }
serving=kubelet.crt
! grep -q '^serverTLSBootstrap: true' /var/lib/kubelet/config.yaml ||
  serving=kubelet-server-current.pem
for file in /etc/kubernetes/pki/*.crt /etc/kubernetes/pki/*/*.crt \\
  /var/lib/kubelet/pki/kubelet-client-current.pem /var/lib/kubelet/pki/$serving; do
  [ ! -s "$file" ] || { printf '%s ' "$file"; first <"$file"; }
done
grep -ls client-certificate-data /etc/kubernetes/*.conf | while read -r file; do
  printf '%s ' "$file"; sed -n 's/.*client-certificate-data: //p' "$file" | base64 -d | first
done""")
# DER for the two times of a certificate's validity, each with a year of two digits or of four.
_VALIDITY = re.compile(rb"(?:\x17\x0d|\x18\x0f\d\d)\d{12}Z(?:\x17\x0d(\d{12})|\x18\x0f(\d{14}))Z")


def expiry_dates(facts: Facts) -> dict[str, datetime]:
    dates = {}
    for line in facts.probes.get("certificates", "").splitlines():
        path, _, body = line.partition(" ")
        with contextlib.suppress(ValueError):
            if found := _VALIDITY.search(base64.b64decode(body)):
                digits = (found[2] or b"20" + found[1]).decode()
                dates[path] = datetime.strptime(digits + "+0000", "%Y%m%d%H%M%S%z")
    return dates


def days_left(end: datetime) -> int:
    return (end - datetime.now(timezone.utc)).days


@task(id="renew-etcd-certificates")
def renew_etcd_certificates(c: PlanContext, plan: FragmentBuilder) -> None:
    """On all members together, since expired ones have no quorum until most are renewed."""
    etcd = c.config.etcd
    plan.each_host(c.hosts(CONTROL_PLANE), *c.config.control_plane.steps())
    if etcd.managed:
        renew = Command(
            "renew etcd's certificates",
            lambda c: etcd.renew_script(c.host),
            detach=True,
            id="renew-etcd-s-certificates",
        )
        plan.each_host(c.hosts(CONTROL_PLANE, ETCD), *etcd.pki_steps(), renew)


@task(id="renew-kubelet-certificates")
def renew_kubelet_certificates(c: PlanContext, plan: FragmentBuilder) -> None:
    """Before the control planes, whose programs only a working kubelet can restart."""
    kubelet = c.config.kubelet
    node_maintenance(
        plan,
        c.config.serving_nodes(),
        [kubelet.renew_step()],
        health=[kubelet.health_step()],
        slots=ALL_AT_ONCE,  # no setting changes, and containers keep running
        after=[renew_etcd_certificates],
    )


@task(id="renew-plane-certificates")
def renew_control_plane_certificates(c: PlanContext, plan: FragmentBuilder) -> None:
    etcd, control_plane = c.config.etcd, c.config.control_plane
    check = WaitFor(
        "check etcd's new certificate",
        lambda c: etcd.etcdctl_on(c.host, "endpoint", "health", trusted="server"),
        diagnose=ETCD_JOURNAL,
        id="see-etcd-serve-the-new-one",
    )
    checked = plan.each_host(c.hosts(ETCD), check, after=[renew_etcd_certificates])
    node_maintenance(
        plan,
        c.config.serving_nodes(CONTROL_PLANE),
        [control_plane.renew_step()],
        health=[control_plane.health_step(), control_plane.new_certificate_step()],
        slots=1,
        after=checked,
    )


@component_task(KubeletCertificates, id="renew-serving-certificates")
def renew_serving_certificates(
    certificates: KubeletCertificates, c: PlanContext, plan: FragmentBuilder
) -> None:
    """Last, since only a working API server issues them."""
    nodes, ready = c.config.serving_nodes(), [renew_control_plane_certificates]
    if certificates.is_wanted() and c.config.model.state(c.config.model.primary).has_approver:
        steps = certificates.renew_steps()
        node_maintenance(plan, nodes, steps, slots=ALL_AT_ONCE, after=ready)


# ==================================================================================================
# Backup: the Tasks that take one, and that restore from one
# ==================================================================================================

HOST_SNAPSHOT = f"{STATE_DIR}/{SNAPSHOT}"
RESTORED_REVISION: Handle[int] = Handle("revision to restore at")
_SAVE_SNAPSHOT = Script("@save@ >&2\netcdutl snapshot status /var/lib/kubexm/snapshot.db -w json")
_UNPACK_SNAPSHOT = Script("""\
snapshot=/var/lib/kubexm/snapshot.db revision=@revision@
rm -rf @data@/restored; mkdir -p @data@; chmod 700 @data@
taken_at=$(etcdutl snapshot status $snapshot | cut -d, -f2)
etcdutl snapshot restore $snapshot --data-dir @data@/restored --name @name@ \\
  --initial-cluster @peers@ --initial-cluster-token @token@ \\
  --initial-advertise-peer-urls @peer_url@ --mark-compacted \\
  --bump-revision $((revision - taken_at))
rm $snapshot""")
_SWAP_DATA = Script("""\
[ -d @data@/restored/member ] || exit 0
[ ! -d @data@/member ] || mv @data@/member @aside@
mv @data@/restored/member @data@; rmdir @data@/restored""")
_FORGET_UPGRADE = Script("rm -rf /var/lib/kubexm/applied/*-upgrade /var/lib/kubexm/previous")


def member_to_back_up(install: Installation, c: RunContext) -> Host:
    """The first that has a quorum and holds this cluster."""
    etcd = install.etcd
    problem = "no etcd member is healthy, so there is nothing sound to back up"
    for host in etcd.existing_hosts() if install.is_running else install.model.etcd_hosts:
        reply = c.runner_on(host).attempt(etcd.find_cluster_script(etcd.client_url(host)))
        if not reply.status and reply.stdout.strip():
            return host
        if not reply.status:
            problem = "etcd is empty, so it has lost this cluster; `restore` an earlier backup"
    raise KubexmError(problem)


def fetch_snapshot(install: Installation, c: RunContext, out: IO[bytes]) -> int:
    """Return its revision."""
    etcd, host = install.etcd, member_to_back_up(install, c)
    runner = c.runner_on(host)
    try:
        save = etcd.etcdctl_on(host, "snapshot", "save", HOST_SNAPSHOT)
        status = runner.run(sh(_SAVE_SNAPSHOT, save=save))
        runner.download(HOST_SNAPSHOT, out)
    finally:
        runner.attempt(sh_command("rm", "-f", HOST_SNAPSHOT, f"{HOST_SNAPSHOT}.part"))
    return int(json.loads(status)["revision"])


def write_archive(install: Installation, c: RunContext, scratch: Path) -> Path:
    script = print_files_script([*install.shared_keys(), KUBEADM_CONFIG])
    texts = split_files(c.runner.run(script, "read the CAs"))
    if keyring := c.runner.read(KEYRING):
        texts[KEYRING] = keyring
    with replacing(scratch / SNAPSHOT) as out:
        revision = fetch_snapshot(install, c, out)
    snapshot = Source.of(scratch / SNAPSHOT)
    if not is_whole_snapshot(snapshot):
        raise KubexmError("the snapshot arrived damaged; run the command again")
    record = install.model.state(c.host).record if install.is_running else install.record_of(c.host)
    assert record
    if keyring and not record.secrets:  # this very run has begun to encrypt
        record = replace(record, secrets=ENCRYPTED)
    digests = {path[1:]: digest_of(text) for path, text in texts.items()}
    index = {
        "format": BACKUP_FORMAT if keyring else 1,
        "created": datetime.now(timezone.utc).isoformat(),
        "cluster": record.to_json(),
        "revision": revision,
        "files": {**digests, SNAPSHOT: snapshot.sha256},
    }
    listing = to_json(index)
    members = {BACKUP_CHECKSUM: f"{digest_of(listing)}  {BACKUP_INDEX}\n", BACKUP_INDEX: listing}
    members.update((path[1:], text) for path, text in texts.items())
    files = [(name, to_bytes(text)) for name, text in members.items()]
    with replacing(scratch / "archive") as out:
        write_tar(out, [*files, (SNAPSHOT, snapshot)])
    return scratch / "archive"


def write_backup(install: Installation, output: Path, c: RunContext) -> None:
    """`output` is replaced only by an archive that has been read back whole."""
    try:
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=".kubexm-") as scratch:
            os.replace(Backup(write_archive(install, c, Path(scratch))).path, output)
    except OSError as error:
        raise KubexmError(
            f"cannot write {output}: {error.strerror}; any earlier file of that name is untouched"
        ) from None
    c.notice(f"the backup is {output}; it holds the cluster's keys, so keep it safe")


def back_up_before(install: Installation, change: str, c: RunContext) -> None:
    now = time.strftime("%Y%m%d-%H%M%S")
    write_backup(install, c.work_dir / f"before-{change}-{now}.tar", c)


@task(id="take-backup")
def take_backup(c: PlanContext, plan: FragmentBuilder) -> None:
    save = Call(
        "save etcd, the CAs and the settings",
        partial(write_backup, c.config, c.config.options.archive),
        timeout=3600,
        id="save-etcd-the-cas-and-the-settings",
    )
    plan.each_host([c.config.model.primary], save)


def opened_backup(install: Installation) -> Backup:
    assert install.changes.backup
    return install.changes.backup


def next_revision(backup: Backup) -> int:
    """Above any that a client has seen, also after earlier restores, so every watch starts anew."""
    return max(backup.revision + 10**9, int(time.time()) * 10**4)


def unpack_script(etcd: Etcd, host: Host, revision: int) -> Script:
    return sh(
        _UNPACK_SNAPSHOT,
        data=etcd.spec.etcd.data_dir,
        name=host.name,
        peers=initial_cluster(etcd.initial_peers()),
        token=f"{etcd.model.id}-{revision}",
        peer_url=etcd.peer_url(host),
        revision=revision,
    )


@task(id="claim-new-hosts")
def record_fresh_hosts(c: PlanContext, plan: FragmentBuilder) -> None:
    fresh = [host for host in c.hosts() if not c.config.model.state(host).record]
    plan.each_host(fresh, *record_steps(c.config))


@task(id="prove-snapshot")
def unpack_snapshot(c: PlanContext, plan: FragmentBuilder) -> None:
    """Every member unpacks it beside its live data, before anything stops."""
    install = c.config
    choose = Call(
        "choose the revision",
        lambda _: next_revision(opened_backup(install)),
        changes=False,
        gives=RESTORED_REVISION,
        id="choose-the-revision",
    )
    etcdutl = install_binaries(install.model, "install etcdutl", ["etcdutl"], "install-etcdutl")
    upload = Upload(
        "upload the snapshot",
        lambda _: {HOST_SNAPSHOT: opened_backup(install).files[SNAPSHOT]},
        0o600,
        id="upload-the-snapshot",
    )
    unpack = Command(
        "unpack the snapshot",
        lambda c: unpack_script(install.etcd, c.host, c.get(RESTORED_REVISION)),
        needs=[RESTORED_REVISION],
        timeout=3600,
        id="unpack-the-snapshot",
    )
    plan.each_host([c.control_node], choose)
    plan.each_host(c.hosts(ETCD), etcdutl, upload, unpack)


@task(id="begin-restore")
def begin_restore(c: PlanContext, plan: FragmentBuilder) -> None:
    """What an upgrade recorded on the hosts is no longer so after this."""
    script = sh_lines(write_marker("restoring"), _FORGET_UPGRADE)
    step = Command("record the restore", script, id="note-the-restore")
    plan.each_host(c.hosts(), step, after=[unpack_snapshot])


@task(id="replace-data")
def replace_etcd_data(c: PlanContext, plan: FragmentBuilder) -> None:
    install, data = c.config, c.config.spec.etcd.data_dir

    def swap_script(c: RunContext) -> Script:
        aside = f"{data}/member.before-{c.get(RESTORED_REVISION)}"
        c.notice(f"etcd's earlier data, where there was any, is kept in {aside}")
        return sh(_SWAP_DATA, data=data, aside=aside)

    def write_cas(c: RunContext) -> None:
        holder = install if CONTROL_PLANE in c.host.roles else install.etcd
        write_keys(c.runner, opened_backup(install).keys(holder.shared_keys()))

    stop = Command(
        "stop the control plane and etcd",
        lambda c: install.control_plane.kill_script(c.host),
        id="stop-the-control-plane-and-etcd",
    )
    swap = Command("replace etcd's data", swap_script, id="swap-the-data-in")
    stopped = plan.each_host(c.hosts(CONTROL_PLANE, ETCD), stop)
    plan.each_host(c.hosts(ETCD), swap, after=stopped)
    plan.each_host(
        c.hosts(CONTROL_PLANE, ETCD), Call("write the CAs", write_cas, id="write-the-cas")
    )


@task(id="wake-nodes")
def restart_kubelets(c: PlanContext, plan: FragmentBuilder) -> None:
    """A node that joined after the backup has to register again, and may get another range."""
    etcd = c.config.etcd

    def check_revision(c: RunContext) -> None:
        status = json.loads(
            c.runner.run(etcd.etcdctl_on(c.host, "endpoint", "status", "-w", "json"))
        )
        if status[0]["Status"]["header"]["revision"] < c.get(RESTORED_REVISION):
            raise KubexmError("etcd is not serving the restored data")

    check = Call(
        "check that etcd serves the restored data",
        check_revision,
        changes=False,
        id="see-the-restored-data-served",
    )
    script = sh_command("systemctl", "restart", "kubelet")
    restart = Command("restart the kubelet", script, id="restart-the-kubelet")
    plan.each_host(c.hosts(ETCD), check, after=[init_control_plane])
    workers = c.config.serving_nodes(WORKER)
    node_maintenance(plan, workers, [restart], slots=ALL_AT_ONCE, after=[init_control_plane])


@component_task(Bridge, id="drop-stale-bridge")
def remove_stale_bridge(bridge: Bridge, c: PlanContext, plan: FragmentBuilder) -> None:
    plan.each_host(node_hosts(c), bridge.remove_stale_step())


@task(id="finish-restore")
def finish_restore(c: PlanContext, plan: FragmentBuilder) -> None:
    """kube-proxy and CoreDNS would go on with what they knew, for up to two minutes."""
    install, script = c.config, sh_command("rm", "-f", f"{APPLIED}/restoring")
    done = Command("record the restore as done", script, id="note-the-restore-as-done")
    primary = [install.model.primary]
    ready: Sequence[Barrier] = [wait_for_nodes]
    if install.spec.kubernetes.kube_proxy:
        replaced = plan.each_host(primary, install.kube_proxy.restart_step(), after_settled=ready)
        wait = node_ready_step(install, install.has_network)
        ready = plan.each_host(node_hosts(c), wait, after=replaced)
    plan.each_host(primary, install.dns.restart_step(), after_settled=ready)
    plan.each_host(c.hosts(), done)


# ==================================================================================================
# Defragmenting: the Tasks that give etcd its space back, without the API
# ==================================================================================================

NOSPACE = "NOSPACE"
WRITE_TEST_KEY = "/kubexm/write-test"
LARGEST_WRITE = 2 * 2**20
SLOW = ("--command-timeout", "600s")


def refuse_other_alarms(etcd: Etcd, c: RunContext) -> None:
    """etcdctl clears all alarms or none."""
    raised = {alarm for alarms in etcd.alarms(c.runner).values() for alarm in alarms}
    if others := name_some(sorted(raised - {NOSPACE})):
        raise KubexmError(
            f"etcd has the alarm {others}, which space does not cure. `status` names the member: "
            "replace it with remove-node and create, or `restore` a backup"
        )


def compact_history(etcd: Etcd, c: RunContext) -> None:
    status = json.loads(c.runner.run(etcd.etcdctl_on(c.host, "endpoint", "status", "-w", "json")))
    revision = status[0]["Status"]["header"]["revision"]
    try:
        c.runner.run(etcd.etcdctl_on(c.host, "compact", str(revision), "--physical", *SLOW))
    except CommandError as error:
        if "has been compacted" not in error.reply.stderr:
            raise


def clear_alarm(etcd: Etcd, c: RunContext) -> None:
    """Only if every member fits, or the next write would raise it again."""
    for member, status in etcd.statuses(etcd.members(c.runner), c.runner).items():
        size = f"{size_text(status['dbSize'])} of {size_text(etcd.quota)}"
        if status["dbSize"] + LARGEST_WRITE > etcd.quota:
            raise KubexmError(
                f"{member.title} still uses {size}. Delete objects, which works meanwhile, or "
                "raise etcd.quotaBackendBytes; then run this again"
            )
        c.notice(f"etcd on {member.title} now uses {size}")
    etcd.run_etcdctl(c.runner, "alarm", "disarm")


@task(id="back-up-first")
def back_up_before_defrag(c: PlanContext, plan: FragmentBuilder) -> None:
    install = c.config
    check = Call(
        "check etcd's alarms",
        partial(refuse_other_alarms, install.etcd),
        changes=False,
        timeout=30,
        hint=QUORUM_HINT,
        id="check-the-alarms",
    )
    backup = Call(
        "take a backup",
        partial(back_up_before, install, "defrag"),
        timeout=3600,
        id="take-a-backup",
    )
    checked = plan.each_host(install.etcd.existing_hosts()[:1], check)
    saved = plan.each_host([install.model.primary], backup, after=checked)
    wait = WaitFor("wait for the backup", lambda _: True, id="wait-for-the-backup")
    plan.each_host(install.existing_etcd_members(), wait, after=saved)


@component_task(StackedEtcd, id="reconfigure-stacked-etcd")
def reconfigure_stacked_etcd(etcd: StackedEtcd, c: PlanContext, plan: FragmentBuilder) -> None:
    """`create` cannot raise the quota of a full etcd, since it writes to the API first."""
    if c.config.model.upgrading:  # kubeadm's configuration would bring the new image too
        return
    control_plane, members = c.config.control_plane, c.config.existing_etcd_members()
    steps = [*control_plane.steps(), control_plane.etcd_settings_step(etcd.health)]
    node_maintenance(plan, members, steps, slots=1)


def defragment_step(etcd: Etcd, unless: Condition | None = None, is_guarded: bool = True) -> Step:
    """A member serves nothing meanwhile, so each is treated as if it were restarted."""
    return Command(
        "defragment the member",
        lambda c: etcd.etcdctl_on(c.host, "defrag", *SLOW),
        unless,
        detach=True,
        guard=etcd.require_quorum_without if is_guarded else None,
        timeout=660,
        id="defragment",
    )


@task(id="defragment")
def defragment_members(c: PlanContext, plan: FragmentBuilder) -> None:
    etcd, members = c.config.etcd, c.config.existing_etcd_members()
    compact = Call(
        "compact etcd's history", partial(compact_history, etcd), timeout=660, id="compact"
    )
    settled = [reconfigure_etcd, reconfigure_stacked_etcd]
    compacted = plan.each_host(members[:1], compact, after=settled)
    node_maintenance(
        plan,
        members,
        [defragment_step(etcd)],
        health=[etcd.health_step()],
        slots=1,
        after=compacted,
    )


@task(id="reopen-etcd")
def reopen_etcd(c: PlanContext, plan: FragmentBuilder) -> None:
    etcd = c.config.etcd

    def write_script(c: RunContext) -> Script:
        put = etcd.etcdctl_on(c.host, "put", WRITE_TEST_KEY, "ok")
        return sh_lines(put, etcd.etcdctl_on(c.host, "del", WRITE_TEST_KEY))

    clear = Call("clear the alarm", partial(clear_alarm, etcd), timeout=60, id="clear-the-alarm")
    write = Command("prove a write", write_script, retry=RetryPolicy(3, 2), id="prove-a-write")
    plan.each_host(etcd.existing_hosts()[:1], clear, write, after=[defragment_members])


# ==================================================================================================
# Key changes: the Tasks that encrypt Secrets, move them to a new key, or decrypt them
# ==================================================================================================

SECRETS_REWRITTEN: Handle[str] = Handle("rewriting of the Secrets")
SECRETS_CHECKED: Handle[None] = Handle("check of the Secrets")


def work_out_key_change(install: Installation, c: RunContext) -> KeyChange:
    model, changes, encryption = install.model, install.changes, Encryption(install.model)
    keys = {**keys_in(changes.backup.keyring if changes.backup else ""), **encryption.read_keys(c)}
    serving = [host for host in install.serving_nodes(CONTROL_PLANE) if host.name in model.states]
    uses = {host.name: encryption.read_use(c.runner_on(host)) for host in serving}
    told = [uses[host.name] for host in serving if encryption.is_in_use_on(host)]
    if not keys and any(list(use.order) != [IDENTITY] for use in told):
        raise KubexmError(f"the Secrets' keys are gone; put {KEYRING} back from a backup")
    if model.secrets == ENCRYPTED:
        is_settled = keys and all(use.has_settled_on(max(keys)) for use in uses.values())
        if not keys or (changes.rotates_key and is_settled):
            keys = with_new_key(keys)
    is_empty = not (install.is_running or changes.restores or model.state(model.primary).began_init)
    target = max(keys) if model.secrets == ENCRYPTED else IDENTITY
    return KeyChange.towards(target, keys, uses, is_empty)


def key_change(c: StepContext[Any]) -> KeyChange:
    """One for the whole run. Every step that writes asks for it first."""
    return c.cache("pipeline").remember(KeyChange, partial(work_out_key_change, c.config, c))


def is_rewritten(c: StepContext[Any]) -> bool:
    return key_change(c).is_rewritten


@component_task(Encryption, id="place-keys")
def place_keys(encryption: Encryption, c: PlanContext, plan: FragmentBuilder) -> None:
    """Before an API server is told of the file. One that serves keeps the file that it has."""
    install = c.config
    keyring = File(KEYRING, lambda c: keyring_text(key_change(c).keys), 0o600)
    first = Call(
        "write the first encryption configuration",
        lambda c: encryption.write_first(c, key_change(c)),
        lambda c: install.is_serving(c.host) and c.host.name in key_change(c).writers,
        id="write-the-first-configuration",
    )
    plan.each_host(c.hosts(CONTROL_PLANE), keyring, first)


def plan_phase(
    c: PlanContext,
    plan: FragmentBuilder,
    name: str,
    phase: Phase,
    after: Sequence[Barrier] = (),
    after_settled: Sequence[Barrier] = (),
) -> list[str]:
    """One API server at a time gets the keys in this order."""
    control_plane, encryption = c.config.control_plane, Encryption(c.config.model)

    def order(c: StepContext[Any]) -> Sequence[str]:
        return phase(key_change(c), c.host)

    def is_written(c: StepContext[Any]) -> bool:
        text = encryption_config(order(c), key_change(c).keys)
        return c.runner.holds(ENCRYPTION_CONFIG, text, 0o600)

    def restart_script(c: StepContext[Any]) -> Script:
        written = key_order(c.runner.read(ENCRYPTION_CONFIG) or "")
        script = sh(
            _RESTART_API_SERVER,
            stop=control_plane.stop_pods_script(c.host, [API_SERVER]),
            is_healthy=control_plane.health(),
            record=sh(_RECORD_LOADED_KEYS, names=written),
        )
        return with_pod_functions(script)

    def write(c: StepContext[Any]) -> None:
        encryption.set_order(c, key_change(c), order(c))

    restart = watched_command(
        "restart the API server",
        restart_script,
        lambda c: encryption.loaded_keys(c.runner) == order(c),
        timeout=300,
        id="restart-the-api-server",
    )
    steps = [Call(name, write, is_written, timeout=180, id=phase.__name__), restart]
    hosts = c.hosts(CONTROL_PLANE)
    return node_maintenance(plan, hosts, steps, slots=1, after=after, after_settled=after_settled)


def plan_rewrite(c: PlanContext, plan: FragmentBuilder, after: Sequence[Barrier]) -> list[str]:
    install, etcd, encryption = c.config, c.config.etcd, Encryption(c.config.model)

    def check(c: StepContext[Any]) -> None:
        c.get(SECRETS_REWRITTEN)
        if members:
            script = encryption.count_others_script(etcd, members[0], key_change(c).target)
            if (left := c.runner_on(members[0]).run(script).strip()) != "0":
                raise KubexmError(f"etcd does not show all Secrets as rewritten ({left} not)")
            compact_history(etcd, replace(c, via=members[0], host=members[0]))

    members = install.existing_etcd_members() or c.hosts(ETCD)
    rewrite = Command(
        "rewrite every Secret",
        encryption.rewrite_script(),
        is_rewritten,
        detach=True,
        guard=lambda c: encryption.require_everywhere(c, key_change(c).target, to_write=True),
        gives=SECRETS_REWRITTEN,
        retry=RetryPolicy(6, 4),  # a webhook's pod may be starting
        timeout=3600,
        hint="An admission webhook may be refusing. Once that is mended, `create` carries on.",
        id="rewrite-the-secrets",
    )
    name, id = "check the Secrets in etcd, and compact it", "check-and-compact"
    checked = Call(name, check, is_rewritten, gives=SECRETS_CHECKED, timeout=1200, id=id)
    done = plan.each_host([install.model.primary], rewrite, checked, after_settled=after)
    # Until then the database keeps what the Secrets were.
    steps = [defragment_step(etcd, is_rewritten, is_guarded=install.is_running)]
    health = [etcd.health_step()]
    return (
        node_maintenance(plan, members, steps, health=health, slots=1, after_settled=done) or done
    )


def back_up_key_step(install: Installation) -> Step | None:
    """No earlier backup could open the snapshots that the timer takes from here on."""

    def back_up(c: RunContext) -> None:
        if install.etcd.managed:
            back_up_before(install, "new-key", c)
        else:
            c.notice(f"the Secrets' keys are in {KEYRING}; keep a copy with etcd's backups")

    def is_needless(c: StepContext[Any]) -> bool:
        restored = install.changes.backup
        covered = [IDENTITY, *keys_in(restored.keyring if restored else "")]
        return is_rewritten(c) or key_change(c).target in covered

    return Call("back up the key", back_up, is_needless, timeout=3600, id="back-up-the-key")


def record_rewrite(c: StepContext[Any]) -> None:
    c.get(SECRETS_CHECKED)
    change = key_change(c)
    c.runner.write(REWRITTEN_WITH, change.target)
    if change.target != IDENTITY and c.config.is_running and len(change.keys) == 1:
        c.notice(
            "Secrets are now encrypted. What they held until now is still in earlier snapshots "
            "and backups, and for a while in etcd's write-ahead log; change those that matter"
        )


@component_task(Encryption, id="change-keys")
def change_keys(encryption: Encryption, c: PlanContext, plan: FragmentBuilder) -> None:
    """All read with the new key before any writes with it, and the old one goes last. With no
    change to make, each step finds its work done."""
    install = c.config
    plan.admit(c.hosts(CONTROL_PLANE, ETCD))  # a limited run is refused while a change is due
    settled = [reconfigure_control_planes.if_listed()]
    saved = plan.each_host(
        [install.model.primary], back_up_key_step(install), after_settled=settled
    )
    reading = plan_phase(c, plan, "add the new key", KeyChange.reading, after=saved)
    writing = plan_phase(
        c, plan, "write with the new key", KeyChange.writing, after_settled=reading
    )
    rewritten = plan_rewrite(c, plan, writing)
    record = Call("record the rewriting", record_rewrite, is_rewritten, id="record-the-rewriting")
    recorded = plan.each_host(c.hosts(CONTROL_PLANE), record, after_settled=rewritten)
    plan_phase(c, plan, "drop the old key", KeyChange.final, after_settled=recorded)


# ==================================================================================================
# Upgrade: the Tasks that stage binaries, and then move etcd, the control planes and the nodes
# ==================================================================================================

NODE_BINARIES = ("kubelet", *CONTAINERD_BINARIES)
_ANY_EXISTS = Script('(for file in @paths@; do [ ! -e "$file" ] || exit 0; done; exit 1)')
_NOT = Script("! @condition@")
_INSTALL_STAGED = Script("""\
for name in @names@; do
  [ -e @folder@/"$name" ] || continue
  own_file /usr/local/bin/"$name"; mv @folder@/"$name" /usr/local/bin
done""")
_PRINT_VERSION = Script("[ ! -e @path@ ] || @path@ @arguments@")
_REMOVE_STAGING_DIRS = Script("rm -rf /usr/local/bin/.kubexm-*")


class Staging:
    """New binaries wait beside the old, so that moving them in is instant.

    Nothing that runs is replaced early: a reboot must not start a kubelet that is too new.
    """

    def __init__(self, install: Installation) -> None:
        self.install, self.model = install, install.model

    def folder(self, facts: Facts) -> str:
        """Each bundle has its own."""
        binaries = bundled_files(self.model, f"{facts.arch}/bin", BIN).values()
        return f"{BIN}/.kubexm-{digest_of(''.join(each.sha256 for each in binaries))[:12]}"

    def files(self, c: RunContext) -> dict[str, Source]:
        for_addons = self.install.addons.needs().binaries  # which are left to the next create
        names = [name for name in self.install.needs(c.host).binaries if name not in for_addons]
        wanted = bundled_files(self.model, f"{c.facts.arch}/bin", BIN, names)
        outdated, folder = outdated_files(c, wanted, 0o755), self.folder(c.facts)
        return {f"{folder}/{posixpath.basename(path)}": each for path, each in outdated.items()}

    def check(self, c: RunContext) -> None:
        def version(folder: str, name: str, *arguments: str) -> tuple[int, ...]:
            script = sh(
                _PRINT_VERSION, path=f"{folder}/{name}", arguments=arguments or ["--version"]
            )
            return version_tuple(c.runner.run(script))

        staged, wanted = self.folder(c.facts), self.model.version
        found = {
            "kubeadm": version(staged, "kubeadm", "version", "-o", "short"),
            "kubelet": version(staged, "kubelet"),
        }
        for name, number in found.items():
            if number not in ((), version_tuple(wanted)):
                raise KubexmError(f"the bundle's {name} is not {wanted}; build it again")
        version(staged, "containerd")  # fails if it cannot run on this host
        new = version(staged, "etcd")
        if new and (problem := etcd_step_problem(version(BIN, "etcd"), new)):
            raise KubexmError(f"{problem}; set artifacts.versions.etcd")

    def has_any(self, names: Sequence[str], c: RunContext) -> Script:
        folder = self.folder(c.facts)
        return sh(_ANY_EXISTS, paths=[f"{folder}/{name}" for name in names])

    def install_step(self, name: str, names: Sequence[str], id: str) -> Step:
        return Command(
            name,
            lambda c: sh(_INSTALL_STAGED, names=names, folder=self.folder(c.facts)),
            lambda c: sh(_NOT, condition=self.has_any(names, c)),
            id=id,
        )


def check_health(install: Installation, c: RunContext) -> None:
    """A resumed upgrade may find the node that it was working on still down, or the whole API."""
    model, etcd = install.model, install.etcd
    if model.upgrading and not model.state(model.primary).api_ready:
        return
    for node in install.api.snapshot(c).nodes.values():
        minor = version_tuple(node.kubelet_version)[1]
        if not model.minor - 3 <= minor <= model.minor:
            raise KubexmError(
                f"the kubelet of {node.name} is 1.{minor}, out of the range that {model.version} "
                "supports; upgrade or remove that node first"
            )
        if node.problem and install.has_network and not model.upgrading:
            raise KubexmError(
                f"{node.name} is not Ready ({node.problem}); repair or remove it first"
            )
    if not model.upgrading:
        runner = c.runner_on(etcd.existing_hosts()[0])
        members = etcd.members(runner)
        healthy = etcd.healthy(members, runner)
        if down := name_some(each.title for each in members if each not in healthy):
            raise KubexmError(f"etcd on {down} is not healthy; repair or remove it first")


@task(id="check-cluster")
def check_cluster(c: PlanContext, plan: FragmentBuilder) -> None:
    health = Call(
        "check the cluster's health",
        partial(check_health, c.config),
        changes=False,
        timeout=120,
        hint="`create`, with the cluster's present version, repairs a control plane that is down.",
        id="check-the-cluster-s-health",
    )
    drift = Call(
        "look for edits by hand",
        c.config.control_plane.refuse_drift,
        changes=False,
        id="look-for-edits-by-hand",
    )
    plan.each_host([c.config.model.primary], health)
    plan.each_host(c.hosts(CONTROL_PLANE), drift)
    plan.each_host(node_hosts(c), c.config.runtime.edits_step())


@task(id="stage-programs")
def stage_binaries(c: PlanContext, plan: FragmentBuilder) -> None:
    staging = Staging(c.config)
    upload = Upload("upload the new binaries", staging.files, 0o755, id="stage-the-new-programs")
    check = Call("check the new binaries", staging.check, changes=False, id="try-them")
    plan.each_host(c.hosts(), upload, check, after=[check_cluster])


def running_on(model: ClusterModel, host: Host) -> Installed:
    record = model.state(host).record
    assert record  # an upgrade is refused for a host that is not in the cluster
    return record.running


@task(id="begin-upgrade")
def begin_upgrade(c: PlanContext, plan: FragmentBuilder) -> None:
    """From here until the end, the hosts' records make `create` point to `upgrade`."""
    install, model = c.config, c.config.model

    def back_up(c: RunContext) -> None:
        if install.etcd.managed:
            back_up_before(install, model.version, c)
        else:
            c.notice("etcd is external, so no backup was taken")

    backup = Call(
        "take a backup", back_up, lambda _: model.upgrading, timeout=3600, id="take-a-backup"
    )
    record = File(
        RECORD,
        lambda c: install.host_record(c.host, upgrading_from=running_on(model, c.host)),
        name="record the upgrade",
        id="record-the-upgrade",
    )
    tools = Staging(install).install_step(
        "install the new tools", ["kubeadm", "kubectl", *ETCD_TOOLS], id="install-the-new-tools"
    )
    staged = [stage_binaries, import_first_images, import_other_images]
    saved = plan.each_host([model.primary], backup, after=staged)
    plan.each_host(c.hosts(), record, tools, after=saved)


@component_task(SystemdEtcd, id="upgrade-etcd")
def upgrade_etcd(etcd: SystemdEtcd, c: PlanContext, plan: FragmentBuilder) -> None:
    staging = Staging(c.config)
    binary = staging.install_step("install the new etcd", ["etcd"], id="install-the-new-etcd")
    plan.each_host(c.hosts(CONTROL_PLANE, ETCD), *etcd.pki_steps())
    node_maintenance(
        plan,
        c.hosts(ETCD),
        [binary, *etcd.steps()],
        health=[etcd.health_step()],
        slots=1,
        after=[begin_upgrade],
    )


@component_task(StackedEtcd, id="upgrade-stacked-etcd")
def upgrade_stacked_etcd(etcd: StackedEtcd, c: PlanContext, plan: FragmentBuilder) -> None:
    """With a new Kubernetes, kubeadm does this."""
    if not changes_version(c.config.model):
        control_plane = c.config.control_plane
        step = control_plane.etcd_settings_step(lambda _: control_plane.health())
        ready = [begin_upgrade, repair_control_planes]
        node_maintenance(plan, c.hosts(CONTROL_PLANE), [step], slots=1, after=ready)


@task(id="upgrade-planes", required=lambda c: changes_version(c.config.model))
def upgrade_control_planes(c: PlanContext, plan: FragmentBuilder) -> None:
    install, control_plane, version = c.config, c.config.control_plane, c.config.model.version
    guard, health = control_plane.guard_all_pods, [control_plane.health_step()]

    def script(first: bool, c: RunContext) -> Script:
        return control_plane.upgrade_script(Staging(install).folder(c.facts), first)

    def options(id: str) -> StepOptions:
        return StepOptions(
            id=id,
            timeout=900,
            retry=RetryPolicy(),
            diagnose=CONTROL_PLANE_LOGS,
            hint=CONTROL_PLANE_HINT,
        )

    apply = install.api.apply_on_change(
        "kubeadm upgrade apply",
        version,
        partial(script, True),
        detach=True,
        guard=guard,
        **options("kubeadm-upgrade-apply"),
    )
    follow = Command(
        "kubeadm upgrade node",
        partial(script, False),
        has_marker("kubeadm-upgrade", version),
        detach=True,
        guard=guard,
        **options("kubeadm-upgrade-node"),
    )
    ready = [begin_upgrade, upgrade_etcd, configure_kubeadm, repair_control_planes]
    first = node_maintenance(
        plan, [install.model.primary], [apply], health=health, slots=1, after=ready
    )
    node_maintenance(plan, c.hosts(CONTROL_PLANE), [follow], health=health, slots=1, after=first)


def upgrade_drain(install: Installation) -> Drain:
    """A node is drained only if it has binaries to change."""
    return install.drain(partial(Staging(install).has_any, NODE_BINARIES))


def node_upgrade_steps(install: Installation) -> Steps:
    runtime, kubelet = install.runtime, install.kubelet
    settings = run_on_change(
        "upgrade the kubelet's configuration",
        install.model.version,
        sh_command("kubeadm", "upgrade", "node"),
        marker="kubeadm-upgrade",
        retry=RetryPolicy(3, 2),
        id="upgrade-the-kubelet-s-settings",
    )
    binaries = Staging(install).install_step(
        "install the new kubelet and containerd",
        NODE_BINARIES,
        id="install-the-new-kubelet-and-containerd",
    )
    return [
        settings if changes_version(install.model) else None,
        kubelet.drop_removed_flag_step(),
        binaries,
        *runtime.steps(),
        runtime.service(),
        *kubelet.steps(),
        kubelet.cpu_policy_step(),
        kubelet.service(),
        *install.kubelet_health(),
    ]


def new_version_step(install: Installation) -> Step:
    def runs_new_kubelet(c: RunContext) -> bool:
        found = install.api.node(c).kubelet_version
        if version_tuple(found) != version_tuple(install.model.version):
            raise NotYet(f"the node still reports {found}")
        return node_is_ready(install, install.has_network, c)

    name, id = "wait for the new version", "wait-for-the-new-version"
    return WaitFor(name, runs_new_kubelet, 300, diagnose=KUBELET_ERRORS, id=id)


@task(id="upgrade-plane-nodes")
def upgrade_control_plane_nodes(c: PlanContext, plan: FragmentBuilder) -> None:
    install, control_plane = c.config, c.config.control_plane
    steps = list(node_upgrade_steps(install))
    if changes_version(install.model) and len(install.model.control_planes) > 2:
        steps.append(control_plane.stop_for_new_kubelet_step())
    static_pods = WaitFor(
        "wait for its static pods",
        control_plane.mirror_pods_are_current,
        300,
        diagnose=CONTROL_PLANE_LOGS,
        id="wait-for-its-static-pods",
    )
    node_maintenance(
        plan,
        c.hosts(CONTROL_PLANE),
        steps,
        health=[static_pods, control_plane.health_step(), new_version_step(install)],
        drain=upgrade_drain(install),
        slots=1,
        after=[upgrade_etcd, upgrade_stacked_etcd, upgrade_control_planes, upload_config],
    )


@task(id="upgrade-workers")
def upgrade_workers(c: PlanContext, plan: FragmentBuilder) -> None:
    install = c.config
    node_maintenance(
        plan,
        [host for host in c.hosts(WORKER) if CONTROL_PLANE not in host.roles],
        [*install.balancer.before_new_kubelet_steps(), *node_upgrade_steps(install)],
        health=[new_version_step(install)],
        drain=upgrade_drain(install),
        slots=install.options.max_unavailable,
        halts=True,
        after=[upgrade_control_plane_nodes],
    )


@component_task(SnapshotTimer, id="guard-snapshots")
def guard_snapshots(timer: SnapshotTimer, c: PlanContext, plan: FragmentBuilder) -> None:
    if timer.is_wanted():
        plan.each_host(hosts_of(timer, c), *timer.guard_steps())


@task(id="finish-upgrade")
def finish_upgrade(c: PlanContext, plan: FragmentBuilder) -> None:
    install, model = c.config, c.config.model

    def release_script(c: RunContext) -> Script:
        """Images that were replaced lose their pin, so that the kubelet may collect them."""
        replaced = set(running_on(model, c.host).images.values()) - set(model.images.values())
        unpin = install.runtime.unpin_script(sorted(replaced))
        return sh_lines(_REMOVE_STAGING_DIRS, unpin if install.runtime.runs_on(c.host) else None)

    release = Command("unpin the old images", release_script, id="release-the-old-images")
    record = File(
        RECORD,
        lambda c: install.host_record(c.host),
        name="record the new version",
        id="record-the-new-version",
    )
    upgraded = [upgrade_control_plane_nodes, upgrade_workers, install_dns]
    plan.each_host(c.hosts(), release, record, after=upgraded)


# ==================================================================================================
# Power: the Tasks that reboot hosts in turn, and that stop and start a cluster
# ==================================================================================================

BOOT_ID = "/proc/sys/kernel/random/boot_id"
# The marker holds the ID of the boot that is to end. A rollout that was given up counts for three
# days, or next month's would pass over the hosts that it had done.
_IS_PREPARED = Script('[ -n "$(find @marker@ -mtime -3 2>/dev/null)" ]')
_RECORD_BOOT = Script("""\
cat /proc/sys/kernel/random/boot_id >/var/lib/kubexm/applied/.boot
sync /var/lib/kubexm/applied/.boot; mv /var/lib/kubexm/applied/.boot @marker@; sync @marker@""")
_HAS_REBOOTED = Script(
    '{ @is_prepared@ && [ "$(cat @marker@)" != "$(cat /proc/sys/kernel/random/boot_id)" ]; }'
)
_RUN_SITE_SCRIPT = Script("""\
case $(head -n 1 @path@) in '#!'*) with=$(head -n 1 @path@ | cut -c 3-) ;; *) with='sh -e' ;; esac
$with @path@""")
# It looks once more, since a connection may have broken just as an earlier try got through.
_REBOOT = Script("""\
if @has_rebooted@ || [ "$(systemctl is-system-running)" = stopping ]; then exit 0; fi
@stop_pods@
systemctl --no-block reboot; trap - EXIT""")
_FORGET_REBOOT = Script("rm -f /var/lib/kubexm/applied/reboot-* /var/lib/kubexm/before-reboot")
SITE_SCRIPT, SITE_SCRIPT_TIMEOUT = f"{STATE_DIR}/before-reboot", 4 * 3600


def members_of(model: ClusterModel, *roles: str) -> list[Host]:
    """The hosts that answered and are in the cluster."""
    return [host for host in model.answering(*roles) if model.state(host).in_cluster]


class Reboots:
    """One rollout's. The same steps serve every host, and each looks at the host's roles."""

    def __init__(self, install: Installation) -> None:
        self.install, self.etcd, self.script = install, install.etcd, install.changes.script
        self.marker = f"{APPLIED}/reboot-{digest_of(self.script)[:12]}"
        self.is_prepared = sh(_IS_PREPARED, marker=self.marker)
        self.has_rebooted = sh(_HAS_REBOOTED, is_prepared=self.is_prepared, marker=self.marker)

    def _has_joined(self, c: RunContext) -> bool:
        return self.install.model.state(c.host).joined

    def _holds_etcd(self, c: RunContext) -> bool:
        return self.etcd.runs_on(c.host) and self.etcd.has_member_on(c.host)

    def guard_quorum(self, c: RunContext) -> None:
        if self._holds_etcd(c):
            self.etcd.require_quorum_without(c)

    def drain(self) -> Drain:
        def has_work(c: RunContext) -> Script:
            is_due = sh(_NOT, condition=self.has_rebooted)
            return is_due if self._has_joined(c) else sh_command("false")

        return replace(self.install.drain(has_work), guard=self.guard_quorum)

    def steps(self) -> Steps:
        record = sh(_RECORD_BOOT, marker=self.marker)
        prepare = Command(
            "run the script" if self.script else "record the boot",
            sh_lines(sh(_RUN_SITE_SCRIPT, path=SITE_SCRIPT) if self.script else None, record),
            self.is_prepared,
            detach=bool(self.script),
            guard=self.guard_quorum,
            timeout=SITE_SCRIPT_TIMEOUT if self.script else 120,
            hint="The node stays cordoned until `reboot` has passed on it.",
            id="prepare-for-the-reboot",
        )
        reboot = Call(
            "reboot",
            self.reboot,
            self.has_rebooted,
            timeout=self.install.options.timeout + 300,
            cost=60,
            hint="Look at the host's console. No other host was begun after this.",
            id="reboot",
        )
        upload = File(SITE_SCRIPT, self.script, 0o600, "upload the script", id="upload-the-script")
        return [upload if self.script else None, prepare, reboot]

    def reboot_script(self, host: Host) -> Script:
        """An API server that is told first leaves the balancers time to drop it."""
        stop = self.install.control_plane.stop_pods_script(host, CONTROL_PLANE_PODS)
        stop = with_pod_functions(stop) if CONTROL_PLANE in host.roles else NOTHING
        return sh(_REBOOT, has_rebooted=self.has_rebooted, stop_pods=stop)

    def reboot(self, c: RunContext) -> None:
        problem = "it was told to reboot, and has not gone down"
        if "guarded" not in c.memory:
            self.guard_quorum(c)
            c.memory["guarded"] = True
        try:
            if "told" not in c.memory:
                c.runner.run(self.reboot_script(c.host))
                c.memory["told"] = True
            if c.runner.succeeds(self.has_rebooted):
                return
        except Unreachable as error:
            problem = f"it has not come back: {error}"
        except CommandError as error:
            if error.reply.status < 128:  # or else a signal of the shutdown has ended it
                raise
        bear_with(c, problem, self.install.options.timeout, pause=1)
        raise KubexmError(problem)

    def health_steps(self) -> Steps:
        control_plane = self.install.control_plane

        def etcd_answers(c: RunContext) -> object:
            return not self._holds_etcd(c) or self.etcd.health(c.host)

        def api_answers(c: RunContext) -> object:
            return not (self._has_joined(c) and control_plane.runs_on(c.host)) or (
                control_plane.health()
            )

        return [
            WaitFor(
                "wait for etcd", etcd_answers, 300, diagnose=self.etcd.logs, id="wait-for-etcd"
            ),
            WaitFor(
                "wait for the control plane",
                api_answers,
                300,
                diagnose=CONTROL_PLANE_LOGS,
                id="wait-for-the-control-plane",
            ),
            fresh_ready_step(self.install),
        ]


def is_freshly_ready(install: Installation, c: RunContext) -> bool:
    """For a while the cluster goes on saying of a node and its pods what it last heard."""
    if not install.model.state(c.host).joined:
        return True
    if install.api.node(c).boot_id != (c.runner.read(BOOT_ID) or "").strip():
        raise NotYet("its kubelet has not reported since the boot")
    for pod in install.api.snapshot(c).pods_by_node.get(c.host.name, ()):
        runs = with_pod_functions(sh(_POD_RUNS, pod=pod.name))
        if pod.app == "kube-proxy" and not c.runner.succeeds(runs):
            raise NotYet("kube-proxy has not started")
    return node_is_ready(install, install.has_network, c)


def fresh_ready_step(install: Installation) -> Step:
    name, condition = "wait for a fresh Ready", partial(is_freshly_ready, install)
    return WaitFor(name, condition, 300, diagnose=KUBELET_ERRORS, id="wait-for-a-fresh-ready")


@task(id="await-api")
def wait_for_api(c: PlanContext, plan: FragmentBuilder) -> None:
    """An interrupted run may have left the only control plane booting."""
    plan.each_host(on_primary(c, plan), c.config.control_plane.health_step())


def reboot_task(
    id: str,
    chooses: Callable[[Host, HostState], bool],
    after: Sequence[Barrier],
    is_for_workers: bool = False,
) -> Task[Installation]:
    def declare(c: PlanContext, plan: FragmentBuilder) -> None:
        reboots, model = Reboots(c.config), c.config.model
        node_maintenance(
            plan,
            [host for host in members_of(model) if chooses(host, model.state(host))],
            reboots.steps(),
            health=reboots.health_steps(),
            drain=reboots.drain(),
            slots=c.config.options.max_unavailable if is_for_workers else 1,
            halts=True,
            after=after,
        )

    return Task(id, declare)


def is_only_a_worker(host: Host) -> bool:
    return host.roles.isdisjoint((CONTROL_PLANE, ETCD))


# Named hosts that an earlier run took out of service must be back before another leaves it.
resume_reboots = reboot_task(
    "resume-reboots", lambda host, state: state.is_in_maintenance, after=[wait_for_api]
)
reboot_control_planes = reboot_task(
    "reboot-planes",
    lambda host, state: not (state.is_in_maintenance or is_only_a_worker(host)),
    after=[wait_for_api, resume_reboots],
)
reboot_workers = reboot_task(
    "reboot-workers",
    lambda host, state: is_only_a_worker(host) and not state.is_in_maintenance,
    after=[wait_for_api, resume_reboots, reboot_control_planes],
    is_for_workers=True,
)


@task(id="await-reboots")
def wait_for_reboots(c: PlanContext, plan: FragmentBuilder) -> None:
    """The proof needs every node, also as a witness, and runs only if all have come back."""
    step = WaitFor("wait for the other hosts", lambda _: True, id="wait-for-the-others")
    plan.admit(c.hosts())
    plan.each_host(c.hosts(), step, after=[resume_reboots, reboot_control_planes, reboot_workers])


@task(id="finish-reboots")
def finish_reboots(c: PlanContext, plan: FragmentBuilder) -> None:
    """From here on, `reboot` begins a new rollout. This leaves a node as proved as it was."""
    forget = Call(
        "end the rollout",
        lambda c: c.runner.run(_FORGET_REBOOT),
        changes=False,
        id="end-the-rollout",
    )
    plan.each_host(members_of(c.config.model), forget, after=[wait_for_reboots, prove_services])


# Stopping and starting.

# containerd stays, and starts no container by itself.
_EACH_STARTING_UNIT = Script("""\
for path in /etc/systemd/system/kubexm-*.timer /etc/systemd/system/kubelet.service \\
  /etc/systemd/system/etcd.service; do
  unit=${path##*/}
  { [ -e "$path" ] && noted "unit ${unit%.service}"; } || continue
  @action@
done
sync /etc/systemd/system/*.wants""")
_DISABLE_UNIT = Script(
    'systemctl -q disable "$unit"; [ "$unit" = etcd.service ] || systemctl stop "$unit"'
)
_ENABLE_UNIT = Script(
    'systemctl -q enable "$unit"; case $unit in *.timer) systemctl start "$unit" ;; esac'
)
_IS_HALTED = Script("""\
@is_marked@
for unit in kubelet etcd; do
  if noted "unit $unit" && systemctl -q is-enabled $unit; then exit 1; fi
done
if noted 'unit kubelet' && systemctl -q is-active kubelet; then exit 1; fi""")
_WITH_RUNNING = Script("""\
running() {
  for spec in /run/containerd/io.containerd.runtime.v2.task/k8s.io/*/config.json; do
    grep -qsF '"io.kubernetes.cri.container-type":"container"' "$spec" || continue
    grep -qsE -e @spared@ "$spec" || echo "${spec%/*}"
  done
}
@script@""")
_NONE_RUNS = Script('[ -z "$(running)" ]')
# It prints the pods that had to be killed. Their volumes stay mounted, hence the sync.
_END_CONTAINERS = Script("""\
end() {
  for task in $(running); do ctr -n k8s.io tasks kill -s "$1" "${task##*/}" 2>/dev/null || :; done
  last=$(($(date +%s) + $2))
  while [ -n "$(running)" ]; do [ "$(date +%s)" -lt $last ] || return 1; sleep 0.25; done
}
systemctl start containerd
if ! end TERM @grace@; then
  for task in $(running); do
    grep -so 'cri.sandbox-name":"[^"]*' "$task/config.json" | cut -d'"' -f3
  done
  end KILL 30 || { echo 'some containers outlive SIGKILL; is a volume hung?' >&2; exit 1; }
fi
timeout 60 sync || :""")


def end_containers_step(install: Installation, what: str, spared: str, id: str) -> Step:
    """`spared` is a pattern for the OCI specs of those that go later; {} is the host's name."""

    def among_running(script: Script, c: RunContext) -> Script:
        return sh(_WITH_RUNNING, spared=spared.format(c.host.name), script=script)

    def end(c: RunContext) -> None:
        killed = c.runner.run(among_running(sh(_END_CONTAINERS, grace=grace), c)).split()
        if killed:
            c.notice(f"{name_some(unique(killed))} did not end within {grace} s, and was killed")

    grace = install.options.grace
    has_ended = partial(among_running, _NONE_RUNS)
    return Call(f"stop {what}", end, has_ended, timeout=grace + 180, id=id)


@task(id="back-up-before-stop", required=is_for_all)
def back_up_before_stop(c: PlanContext, plan: FragmentBuilder) -> None:
    install, primary = c.config, c.config.model.primary

    def back_up(c: RunContext) -> None:
        if install.etcd.managed:
            back_up_before(install, "stop", c)
        else:
            c.notice("etcd is external, so no backup was taken, and it is left running")

    is_taken = install.model.state(primary).is_stopped  # no host is marked before that
    step = Call("take a backup", back_up, lambda _: is_taken, timeout=3600, id="take-a-backup")
    plan.each_host([primary], step)


def stop_drain(install: Installation) -> Drain:
    return replace(install.drain(lambda _: sh_command("true")), owner="stop")


def require_quorum_beyond(etcd: Etcd, stopping: Collection[str], c: RunContext) -> None:
    runner = c.runner_on(etcd.existing_hosts()[0])
    voters = [member for member in etcd.members(runner) if not member.learner]
    left = [member for member in etcd.healthy(voters, runner) if member.name not in stopping]
    if voters and len(left) <= len(voters) // 2:
        raise KubexmError(
            f"that would cost etcd its quorum: only {len(left)} of its {len(voters)} members are "
            "healthy and would go on. Repair the others first"
        )


@task(id="drain-before-stop", required=lambda c: not is_for_all(c))
def drain_before_stop(c: PlanContext, plan: FragmentBuilder) -> None:
    """While the rest of the cluster runs on, it takes their pods. `start` ends the maintenance."""
    install, state = c.config, c.config.model.state
    serving = [host for host in install.serving_nodes() if not state(host).is_stopped]
    has_room = not is_within_limit(c.limit, *set(install.schedulable) & set(serving))
    check = Call(
        "check the quorum",
        partial(require_quorum_beyond, install.etcd, c.limit or ()),
        changes=False,
        timeout=60,
        id="check-the-quorum",
    )
    checked = plan.each_host(on_primary(c, plan), check)
    named = [host for host in serving if is_within_limit(c.limit, host)]
    plan.each_host(named, *replace(stop_drain(install), evicts=has_room).before(), after=checked)


@task(id="stop-hosts")
def stop_hosts(c: PlanContext, plan: FragmentBuilder) -> None:
    """Each layer ends on all hosts while the next still serves it."""
    install, model = c.config, c.config.model
    nodes, planes = members_of(model, CONTROL_PLANE, WORKER), members_of(model, CONTROL_PLANE)
    halt = Command(
        "stop the kubelet, and disable the units",
        sh_lines(write_marker("stopped"), sh(_EACH_STARTING_UNIT, action=_DISABLE_UNIT)),
        sh(_IS_HALTED, is_marked=has_marker("stopped")),
        id="disable-the-units",
    )
    layers = [
        (nodes, "the workloads", 'sandbox-namespace":"kube-system"', "stop-the-workloads"),
        (nodes, "the system pods", 'sandbox-name":"(kube-apiserver|etcd)-{}"', "stop-system-pods"),
        (planes, "the API server", 'sandbox-name":"etcd-{}"', "stop-the-api-server"),
    ]
    done = plan.each_host(members_of(model), halt, after=[back_up_before_stop, drain_before_stop])
    for hosts, what, spared, id in layers:
        step = end_containers_step(install, what, spared, id)
        done = plan.each_host(hosts, step, after_settled=done) or done
    last = end_containers_step(install, "etcd", "^$", "stop-etcd-pod")
    stop = last if install.etcd.static_pods else install.etcd.stop_step()
    plan.each_host(members_of(model, ETCD), stop, after_settled=done)


@task(id="release-hosts")
def release_hosts(c: PlanContext, plan: FragmentBuilder) -> None:
    """First of all, so that other commands may mend a cluster that does not come up."""
    marker = f"{APPLIED}/stopped"
    enable = Command(
        "enable the units",
        sh_lines(sh(_EACH_STARTING_UNIT, action=_ENABLE_UNIT), sh_command("rm", marker)),
        sh_command("test", "!", "-e", marker),
        id="enable-the-units",
    )
    plan.each_host(members_of(c.config.model), enable)


@component_task(SystemdEtcd, id="start-etcd")
def start_etcd(etcd: SystemdEtcd, c: PlanContext, plan: FragmentBuilder) -> None:
    plan.each_host(c.config.existing_etcd_members(), etcd.start_step(), etcd.health_step())


def start_kubelet_step() -> Step:
    start = sh_command("systemctl", "start", "containerd", "kubelet")
    is_active = sh_command("systemctl", "-q", "is-active", "kubelet")
    return Command("start the kubelet", start, is_active, id="start-the-kubelet")


@task(id="start-planes")
def start_control_planes(c: PlanContext, plan: FragmentBuilder) -> None:
    steps = [start_kubelet_step(), c.config.control_plane.health_step()]
    plan.each_host(members_of(c.config.model, CONTROL_PLANE), *steps, after_settled=[start_etcd])


@task(id="start-nodes")
def start_nodes(c: PlanContext, plan: FragmentBuilder) -> None:
    install = c.config
    plan.each_host(
        [host for host in install.serving_nodes() if host.name not in c.failures],
        start_kubelet_step(),
        fresh_ready_step(install),
        *stop_drain(install).after(),
        after_settled=[start_etcd, start_control_planes],
    )


# ==================================================================================================
# Image loading: the Tasks that bring further images to the nodes, or to their registry
# ==================================================================================================

_TAG_IMAGE = Script("ctr -n k8s.io images tag --force @source@ @name@ >/dev/null")
# The kubelet asks for a container's image before it reads its settings. So this is what it says of
# one whose image resolves and whose ConfigMap does not exist, and nothing in the image has run.
IMAGE_RESOLVES = "CreateContainerConfigError"
_IMAGE_FAILURES = ("ErrImageNeverPull", "InvalidImageName", "ImageInspectError", "ImagePullBackOff")


def images_for(install: Installation, host: Host, arch: str) -> list[StoredImage]:
    """Only a control plane gets a bundle's images of the control plane."""
    unneeded = () if CONTROL_PLANE in host.roles else CONTROL_PLANE_IMAGES
    wanted = [image for image in install.changes.images if image.arch == arch]
    return [each for each in wanted if not (each.is_bundled and short_name(each.name) in unneeded)]


def load_step(install: Installation) -> Step:
    def has_all(c: RunContext) -> bool:
        pinned = c.memory["pinned"] = pinned_images(c.runner.run(ctr("images", "ls")))
        c.memory["lacking"] = [
            image
            for image in images_for(install, c.host, c.facts.arch)
            if any(pinned.get(name) != image.digest for name in image.names())
        ]
        return not c.memory["lacking"]

    def load(c: RunContext) -> None:
        names_by_digest = {digest: name for name, digest in c.memory["pinned"].items()}
        for image in c.memory["lacking"]:
            names = image.names()
            pins = [ctr("images", "label", name, f"{PINNED}=pinned") for name in names]
            if source := names_by_digest.get(image.digest):
                tags = [sh(_TAG_IMAGE, source=source, name=n) for n in names if n != source]
                c.runner.run(sh_lines(*tags, *pins))
            else:
                c.runner.pipe(tar_chunks(image.members()), sh_lines(_IMPORT_IMAGES, *pins))

    return Call(
        "import the images", load, has_all, limits=UPLOADS, timeout=3600, id="import-the-images"
    )


@task(id="load-images")
def load_images(c: PlanContext, plan: FragmentBuilder) -> None:
    install = c.config

    def push(c: RunContext) -> ExecutionFragment:
        return _side_by_side("images", c.host, push_steps(install.spec, install.changes.images))

    if install.spec.registry.private_registry:
        step = Call("list the images", push, changes=False, expands=True, id="push-the-images")
        plan.each_host([c.control_node], step)
    else:
        plan.each_host(members_of(install.model, CONTROL_PLANE, WORKER), load_step(install))


class ImageProof:
    """Each node's kubelet asks its runtime for every name, for a pod that can never start."""

    def __init__(self, install: Installation) -> None:
        self.install, self.api, self.objects = install, install.api, ProofObjects(install.model)
        self.pulls = bool(install.spec.registry.private_registry)

    def names(self, host: Host, arch: str) -> list[str]:
        images = images_for(self.install, host, arch)
        if not self.pulls:
            return unique(name for image in images for name in image.names())
        pushes = push_steps(self.install.spec, self.install.changes.images)
        return [n for push in pushes if push.images.get(arch) in images for n in push.names(arch)]

    def pod(self, owner: str, host: Host, names: Sequence[str]) -> JsonObject:
        spec: JsonObject = self.objects.pod_spec()
        container = {
            **spec["containers"][0],
            "imagePullPolicy": "Always" if self.pulls else "Never",
            "envFrom": [{"configMapRef": {"name": self.objects.name}}],
        }
        containers = [
            {**container, "name": f"image-{number}", "image": name}
            for number, name in enumerate(names)
        ]
        spec.update(containers=containers, nodeName=host.name)
        spec.update(given(hostNetwork=not self.install.has_network))
        return self.objects.item("v1", "Pod", self.objects.pod_name(host.name), owner, spec)

    def _create_job(self, c: RunContext) -> str:
        c.runner.run(self.api.apply_script(self.objects.job(3600)))
        get = ["get", "job", self.objects.name, "-o", "jsonpath={.metadata.uid}"]
        return c.runner.run(self.api.kubectl("-n", "kube-system", *get)).strip()

    def check(self, c: RunContext) -> None:
        """On the primary control plane, for one node."""
        names, pod = self.names(c.host, c.facts.arch), self.objects.pod_name(c.host.name)
        if not names:
            c.notice(f"none of the images is for this node, which is {c.facts.arch}")
            return
        if "created" not in c.memory:
            owner = c.cache("task").remember("owner", partial(self._create_job, c))
            c.runner.run(self.api.apply_script(self.pod(owner, c.host, names)))
            c.memory["created"] = True
        get = self.api.kubectl("-n", "kube-system", "get", "pod", pod, "-o", "json")
        status = json.loads(c.runner.run(get, "read the test pod"))["status"]
        self.judge(c, names, status)

    def judge(self, c: RunContext, names: Sequence[str], status: JsonObject) -> None:
        statuses = status.get("containerStatuses", ())
        waiting = {each["name"]: each["state"].get("waiting", {}) for each in statuses}
        said = {name: waiting.get(f"image-{number}", {}) for number, name in enumerate(names)}
        for name, state in said.items():
            if (reason := state.get("reason")) != IMAGE_RESOLVES:
                cause = state.get("message") or reason or status.get("message", "no word yet")
                problem = f"its kubelet does not find {name}: {cause}"
                is_pulling = self.pulls and reason == "ContainerCreating"
                if is_pulling:
                    raise NotYet(problem, pause=1)
                bear_with(c, problem, 30 if reason in _IMAGE_FAILURES else START_PATIENCE, pause=1)
                raise KubexmError(problem)


@task(id="prove-images", required=wants_proof)
def prove_images(c: PlanContext, plan: FragmentBuilder) -> None:
    """From a registry, one node of each architecture pulls them."""
    install, proof = c.config, ImageProof(c.config)
    nodes = members_of(install.model, CONTROL_PLANE, WORKER)
    nodes = [host for host in nodes if is_within_limit(c.limit, host)]
    if proof.pulls:
        nodes.sort(key=lambda host: WORKER in host.roles)
        nodes = list({c.facts[host.name].arch: host for host in nodes}.values())
    check = Call(
        "check that tag and digest resolve",
        proof.check,
        changes=False,
        via=install.model.primary,
        retry=RetryPolicy(3, 2),
        timeout=3600,
        id="check-the-images",
    )
    remove = Call(
        "remove the test pods",
        lambda c: Proof.of(c).remove_objects(c),
        changes=False,
        retry=RetryPolicy(3, 2),
        id="remove-the-pods",
    )
    checked = plan.each_host(nodes, check, after=[load_images] if proof.pulls else [])
    plan.each_host([c.control_node], remove, after_settled=checked)


# ==================================================================================================
# Exec: the Task that runs an operator's command on the hosts
# ==================================================================================================

MAX_OUTPUT = 2**20  # of each stream, on each host
# One byte more than is kept shows that there was more. The command is never cut off for that. A
# child that it leaves behind may hold its output open, so the readers have a limit too.
_RUN_WORDS = Script("""\
keep() { timeout $((@limit@ + 6)) cat | { head -c @most@; cat >/dev/null; }; }
run() { set +e; timeout -k 5 @limit@ @words@ 3>&- 4>&- 5>&-; echo $? >&4; }
exec 5>&1
status=$({ { run 2>&1 >&3 | keep >&2; } 3>&1 | keep >&5; } 4>&1)
exit "$status\"""")


class CommandOutput(TypedDict):
    exitStatus: int
    stdout: str
    stderr: str
    truncated: bool


def command_outputs(shared: Cache) -> dict[str, CommandOutput]:
    """By host."""
    return shared.remember(CommandOutput, dict)


def run_words(options: OperationOptions, c: RunContext) -> None:
    seconds = math.ceil(options.timeout)
    script = sh(_RUN_WORDS, most=MAX_OUTPUT + 1, limit=seconds, words=options.words)
    try:
        reply = c.runner.attempt(script)
    except Unreachable as error:  # the engine would try again, and it may not be safe to repeat
        raise KubexmError(f"{error}; the command may have run") from None
    streams = (reply.stdout, reply.stderr)
    stdout, stderr = (redact(each)[:MAX_OUTPUT] for each in streams)
    command_outputs(c.cache("pipeline"))[c.host.name] = CommandOutput(
        exitStatus=reply.status,
        stdout=stdout,
        stderr=stderr,
        truncated=any(len(to_bytes(each)) > MAX_OUTPUT for each in streams),
    )
    if reply.status:
        raise CommandError(shell_words(options.words), replace(reply, stdout="", stderr=""))


@task(id="exec")
def run_command(c: PlanContext, plan: FragmentBuilder) -> None:
    options = c.config.options
    step = Call(
        "run the command", partial(run_words, options), timeout=options.timeout + 30, id="run"
    )
    plan.each_host(c.hosts(), step)


def grouped_outputs(outputs: Mapping[str, CommandOutput]) -> str:
    blocks = []
    for names in group_by(outputs, lambda name: json.dumps(outputs[name])).values():
        output = outputs[names[0]]
        lines = [
            f"== {', '.join(names)}: exit status {output['exitStatus']}",
            output["stdout"].rstrip("\n"),
            output["stderr"] and "-- stderr\n" + output["stderr"].rstrip("\n"),
            f"-- cut off at {size_text(MAX_OUTPUT)}" if output["truncated"] else "",
        ]
        blocks.append("\n".join(filter(None, lines)))
    return "\n".join(blocks)


# ==================================================================================================
# Preflight: what would make a change fail, found before making it
# ==================================================================================================

PREFLIGHT_PROBES = {
    **FORWARDING_PROBES,
    **FIREWALL_PROBES,
    "swap": Script("grep '^/' /proc/swaps"),
    "resolvers": Script("grep -h '^nameserver' /etc/resolv.conf /run/systemd/resolve/resolv.conf"),
    "containerd": Script("/usr/local/bin/containerd --version"),
    "fapolicyd": Script("""\
grep -rqE '^permissive *= *1|^allow.*/usr/local/bin|^/usr/local/bin/kubelet ' /etc/fapolicyd &&
  echo allows"""),
    # With the number of lines in each that replace the unit's program.
    "drop-ins": Script("""\
for unit in containerd etcd kubelet; do
  for folder in /etc /run /usr/local/lib /usr/lib; do
    grep -Hc '^ExecStart=.' $folder/systemd/system/$unit.service.d/*.conf
  done
done | grep -v /00-kubexm.conf:"""),
    "listening": Script("grep -h ':0000 0A ' /proc/net/tcp /proc/net/tcp6"),
    "selinux": Script("cat /sys/fs/selinux/enforce"),
    "names": Script("sed '/^# BEGIN kubexm$/,/^# END kubexm$/d; s/#.*//' /etc/hosts"),
    "sources": Script("""\
grep -rqsE '^(deb |URIs:|baseurl|mirrorlist|metalink)' \\
  /etc/apt/sources.list* /etc/yum.repos.d /etc/zypp/repos.d && echo yes"""),
}
_LIST_EXISTING_INSTALL = Script("""\
ls -d /etc/kubernetes/*.conf /etc/kubernetes/manifests/* /etc/kubernetes/pki/* @etcd_data@/[!l]* \\
  /etc/rancher /var/lib/k0s /etc/cni/net.d/*.conf*
for unit in containerd docker crio kubelet etcd; do
  ! systemctl -q is-active $unit || echo $unit.service
done""")
OWN_FOLDERS = (BIN, UNITS, STATE_DIR)
MAX_CLOCK_SKEW = 30
CONNECTIONS_AT_ONCE = 50
# A port that nothing listens on looks blocked, so systemd's own tool listens for a moment.
_LISTEN = Script("""\
setsid timeout @seconds@ systemd-socket-activate -a @sockets@ true >/dev/null 2>&1 &
until @is_listening@; do kill -0 $!; sleep 0.02; done; echo $!""")
_STOP_LISTENING = Script("kill -s TERM -- -@pid@")  # the group, as for a job
_NAME_IF_BLOCKED = Script("{ connect @address@ @port@ 2>/dev/null || echo @name@:@port@; } &")


def preflight_probes(spec: Cluster) -> dict[str, Script]:
    components = Installation(make_model(spec, {})).components
    folders = [*OWN_FOLDERS, *(folder for each in components for folder in each.data_dirs())]
    return {
        **PREFLIGHT_PROBES,
        "foreign": sh(_LIST_EXISTING_INSTALL, etcd_data=spec.etcd.data_dir),
        "folders": folders_probe(folders),
    }


@dataclass(frozen=True)
class Finding:
    host: str
    check: str
    problem: str
    fix: str
    fatal: bool = True


def check_size(install: Installation, host: Host, facts: Facts) -> Iterator[Finding]:
    found = partial(Finding, host.name)
    cpus, memory = (2, 1700) if CONTROL_PLANE in host.roles else (1, 900)
    if facts.cpus < cpus:
        yield found("cpu", f"has {plural(facts.cpus, 'CPU')}", f"give it {cpus}")
    if facts.memory_mb < memory:
        yield found("memory", f"has {facts.memory_mb} MiB", f"give it {memory} MiB or more")


def space_needed(install: Installation, host: Host, arch: str) -> dict[str, int]:
    """By folder. Without a bundle, its sizes are guessed."""
    bundle, spec, half = install.model.bundle, install.spec, 2**29

    def size(folder: str, guess: int) -> int:
        return (
            sum(each.size for each in bundle.folder(f"{arch}/{folder}").values())
            if bundle
            else guess
        )

    needed = {BIN: size("bin", half)}
    if is_node(host):
        images = 3 * size("images", half + half // 2)  # they are kept both packed and unpacked
        needed.update({spec.registry.containerd_data_dir: images, CNI_BIN: size("cni", half // 4)})
        needed["/var/lib/kubelet"] = half
    if install.etcd.runs_on(host):
        needed[spec.etcd.data_dir] = half
    return needed


def check_disks(install: Installation, host: Host, facts: Facts) -> Iterator[Finding]:
    found, mounts, state = partial(Finding, host.name), mounts_of(facts), install.model.state(host)
    written = [*OWN_FOLDERS, *install.data_dirs(host)]
    if CONTROL_PLANE not in host.roles:  # only the controller manager cannot do without it
        written = [folder for folder in written if folder != "/usr/libexec/kubernetes"]
    for problem, fix in mount_faults(facts, written):
        yield found("mounts", problem, fix, not state.in_cluster or install.changes.upgrades)
    needed = {} if state.record else space_needed(install, host, facts.arch)
    probed = [folder for folder in needed if folder in mounts]
    for point, folders in group_by(probed, lambda folder: mounts[folder].point).items():
        free, total = mounts[folders[0]].free, sum(needed[folder] for folder in folders)
        if free < total:
            problem = f"{point} has {size_text(free)} free, for {name_some(folders)}"
            yield found("disk", problem, f"free {size_text(total)}")


def check_programs(install: Installation, host: Host, facts: Facts) -> Iterator[Finding]:
    found, packages = partial(Finding, host.name), SystemPackages(install.model)
    if not facts.systemd:
        yield found("systemd", "does not run systemd", "use a distribution that does")
    if missing := [*packages.missing_programs(host, facts), *packages.missing_modules(host, facts)]:
        problem = f"lacks {', '.join(missing)}"
        has_source = facts.probes["sources"] or packages.bundled(facts)
        if has_source and not install.spec.system.skip_configure_os:
            yield found("programs", problem, "create installs them", fatal=False)
        else:
            yield found("programs", problem, "install them, or put their packages in the bundle")


def check_kernel(install: Installation, host: Host, facts: Facts) -> Iterator[Finding]:
    if not is_node(host):
        return
    found, spec, model = partial(Finding, host.name), install.spec, install.model
    if lacking := {"cpu", "cpuset", "memory", "pids"} - facts.cgroup_controllers:
        problem = f"lacks the controllers {', '.join(sorted(lacking))}"
        yield found("cgroups", problem, "enable them on the kernel's command line")
    allows_v1 = spec.kubernetes.kubelet_configuration.get("failCgroupV1") is False
    if facts.cgroup_version == 1 and model.minor >= 35 and not allows_v1:
        yield found(
            "cgroups",
            f"has cgroup v1, which {model.version} refuses",
            "boot with systemd.unified_cgroup_hierarchy=1, or set "
            "kubeletConfiguration.failCgroupV1 false",
        )
    if spec.system.skip_configure_os:
        if facts.probes["swap"] and not keeps_swap(spec):
            yield found("swap", "has swap on", "turn it off, or drop system.skipConfigureOS")
        if facts.probes["forwarding"] != "1":
            yield found("forwarding", "does not forward packets", "set net.ipv4.ip_forward to 1")
    if install.control_plane.refuses_kernel(model.state(host)):
        problem = f"has Linux 4.18, which kubeadm {model.version} refuses"
        yield found("kernel", problem, "kubexm has it skip its SystemVerification", False)
    if facts.probes["selinux"] == "1":
        problem = "enforces SELinux, which kubexm leaves on and has not been tried with"
        yield found("selinux", problem, "if pods fail, look for denials in the audit log", False)


def check_forwarding(install: Installation, host: Host, facts: Facts) -> Iterator[Finding]:
    """Other networks may put rules of their own first. A node that serves is left to the proof."""
    if not is_node(host):
        return
    found = partial(Finding, host.name, "forwarding")
    is_sure = bool(install.find(Bridge)) and not install.model.state(host).joined
    for problem, fix in forward_blocks(facts, str(install.spec.network.kube_pods_cidr)):
        yield found(problem, fix, is_sure)
    for line in late_sysctl_lines(facts):
        yield found(f"{line} wins under `sysctl --system` and tuned", "remove that line", False)


def check_services(install: Installation, host: Host, facts: Facts) -> Iterator[Finding]:
    found, is_new = partial(Finding, host.name), not install.model.state(host).in_cluster
    services = active_services(facts)
    if "fapolicyd" in services and not facts.probes["fapolicyd"]:
        problem = "runs fapolicyd, which denies programs that no RPM installed"
        fix = f"stop it, or allow {BIN}, /opt/cni and containers in /etc/fapolicyd/rules.d"
        yield found("fapolicyd", problem, fix, is_new)
    if "nm-cloud-setup" in services and is_node(host):
        problem = "runs nm-cloud-setup, whose routing table cuts pods off"
        yield found("forwarding", problem, "disable its service and its timer, and reboot", is_new)
    units = [unit for each in install.on(host) for unit in each.units]
    pattern = r"^(\S+/(\w+)\.service\.d/.*):(\d+)$"
    for path, unit, starts in re.findall(pattern, facts.probes["drop-ins"], re.MULTILINE):
        if unit in units and int(starts):
            problem = f"{path} replaces the command line of kubexm's {unit}.service"
            yield found("units", problem, "remove it, with the package that brought it", is_new)
        elif unit in units and is_new:
            problem = f"{path} will apply to kubexm's {unit}.service"
            yield found("units", problem, "remove it, unless that is meant", False)


def check_versions(install: Installation, host: Host, facts: Facts) -> Iterator[Finding]:
    if not is_node(host):
        return
    found, model = partial(Finding, host.name, "versions"), install.model
    for problem in removed_flag_problems(install.kubelet.flags(host), model.version):
        yield found(problem, "take it out of kubernetes.kubeletArgs")
    new = model.versions.get("containerd", "")
    if problem := containerd_problem(facts.probes["containerd"], new, model.version):
        yield found(problem, "choose another with artifacts.versions.containerd", False)


def check_addresses(install: Installation, host: Host, facts: Facts) -> Iterator[Finding]:
    found, own = partial(Finding, host.name), own_networks(facts)
    network = own.get(host.address)
    if own and not network:
        has = name_some(address for address in own if not address.startswith("127."))
        yield found(
            "address", f"does not have {host.address}", f"set internalAddress to one of {has}"
        )
    if not is_node(host):
        return
    primary, endpoint = install.model.primary, install.spec.control_plane_endpoint
    is_apart = network and ipaddress.IPv4Address(primary.address) not in network
    if is_apart and install.network.needs_one_subnet:
        fix = "routed pod traffic needs one subnet; set network.bridge.mode to vxlan"
        yield found("subnet", f"is on {network}, and {primary.name} is not", fix)
    if endpoint.domain in facts.probes["names"].split() and not endpoint.external_dns:
        yield found("address", f"/etc/hosts already has {endpoint.domain}", "remove that line")


def check_routes(install: Installation, host: Host, facts: Facts) -> Iterator[Finding]:
    if not is_node(host) or install.model.state(host).record:
        return
    found, network = partial(Finding, host.name), install.spec.network
    stale = {link: address for address, link in facts.addresses.items() if link in install.links()}
    for link, address in stale.items():
        yield found("foreign", f"has the link {link}, with {address}", f"`ip link del {link}`")
    resolvers = unique(filter(is_ipv4, facts.probes["resolvers"].split()))
    ranges = {"kubePodsCIDR": network.kube_pods_cidr, "kubeServiceCIDR": network.kube_service_cidr}
    for key, wanted in ranges.items():
        fix = f"choose another network.{key}"
        for route in routes_into(facts, wanted):
            if stale.keys().isdisjoint(route.split()):
                yield found("ranges", f"its route `{route}` overlaps {wanted}", fix)
        for resolver in resolvers:
            if ipaddress.IPv4Address(resolver) in wanted:
                yield found("ranges", f"its DNS server {resolver} lies in {wanted}", fix)


def ports_in_use(facts: Facts) -> set[int]:
    ports = re.findall(r":(\w{4}) \w+:0000 0A ", facts.probes["listening"])
    return {int(port, 16) for port in ports}


def holds_snapshots(path: str, backup_dir: str) -> bool:
    """It is what `delete` leaves of an earlier cluster."""
    is_snapshot = fnmatch.fnmatch(posixpath.basename(path), SNAPSHOT_NAME)
    return is_snapshot or f"{backup_dir}/".startswith(f"{path}/")


def check_existing_install(install: Installation, host: Host, facts: Facts) -> Iterator[Finding]:
    if install.model.state(host).record:
        return
    found = partial(Finding, host.name)
    if taken := sorted(ports_in_use(facts) & {port.number for port in install.ports(host)}):
        problem = f"something listens on {name_some(map(str, taken))}"
        yield found("ports", problem, "stop it (see `ss -ltnp`)")
    traces = facts.probes["foreign"].split()
    if traces := [
        path for path in traces if not holds_snapshots(path, install.spec.etcd.backup_dir)
    ]:
        problem = f"has another cluster or runtime: {name_some(traces, 3)}"
        yield found("foreign", problem, "remove that with the tool that installed it")


HOST_CHECKS = (
    check_size,
    check_disks,
    check_programs,
    check_kernel,
    check_forwarding,
    check_services,
    check_versions,
    check_addresses,
    check_routes,
    check_existing_install,
)


def missing_manifests(install: Installation) -> list[str]:
    """The network's and the addons' files, which serve every architecture."""
    bundled = install.model.opened_bundle.files
    missing = [name for name in install.needs().manifests if name not in bundled]
    for addon in install.spec.addons:
        present = install.addons.sources(addon)
        missing += [name for name in addon_locations(addon) if name not in present]
    return missing


def workload_images(install: Installation) -> list[str]:
    """Those that manifests and the file name. A chart's are known only once helm renders it."""
    documents = install.network.bundled_documents()
    for addon in install.spec.addons:
        for name, source in install.addons.sources(addon).items():
            if re.search(r"/\d+\.yaml$", name):
                documents += manifest_documents(decode_text(source.read()), name)
    return [*manifest_images(documents), *install.spec.artifacts.images]


def bundle_gaps(
    install: Installation, host: Host, arch: str, workloads: Sequence[str]
) -> list[str]:
    bundle, needs = install.model.opened_bundle, install.needs(host)
    if arch not in bundle.images:
        return [f"the folder {arch}"]
    files = [f"{arch}/bin/{name}" for name in needs.binaries]
    files += [f"{arch}/cni/{name}" for name in needs.cni_plugins]
    gaps = [name for name in files if name not in bundle.files]
    if is_node(host) and not install.spec.registry.private_registry:
        present = {image.name for image in bundle.images[arch]}
        lacking = [install.model.images[name] for name in needs.images]
        lacking = [name for name in lacking if name not in present]
        lacking += [name for name in workloads if full_image_name(name) not in present]
        gaps += [f"the image {name} for {arch}" for name in lacking]
    return gaps


def check_bundle(install: Installation, facts: Mapping[str, Facts]) -> Iterator[Finding]:
    fix = f"add it to {install.model.opened_bundle.path}, or build that anew with `bundle build`"
    manifests = missing_manifests(install)
    workloads = [] if manifests else workload_images(install)
    documents = [] if manifests else install.network.bundled_documents()
    for problem in install.network.version_problems(documents) if documents else ():
        older = "name an older one in artifacts.versions, and build the bundle anew"
        yield Finding(install.model.primary.name, "versions", problem, older)
    for host in install.model.answering():
        arch, declared = facts[host.name].arch, install.spec.specs[host.name].arch
        if declared not in ("", arch):
            problem = f"is {arch}, where the file says {declared}"
            yield Finding(host.name, "bundle", problem, f"correct its arch; {arch} is used", False)
        for gap in unique([*bundle_gaps(install, host, arch, workloads), *manifests]):
            yield Finding(host.name, "bundle", f"the bundle lacks {gap}", fix)


def check_peers(facts: Mapping[str, Facts]) -> Iterator[Finding]:
    middle = statistics.median_low(each.clock_offset for each in facts.values())
    first: dict[str, str] = {}
    for name, each in facts.items():
        if abs(skew := each.clock_offset - middle) > MAX_CLOCK_SKEW:
            problem = f"its clock is {skew:+.0f} s from the others'"
            yield Finding(
                name, "clock", problem, "set it, or new certificates may not be valid yet"
            )
        for twin in {first.setdefault(identity, name) for identity in each.machine_ids} - {name}:
            yield Finding(
                name,
                "clones",
                f"has the same machine ID or product UUID as {twin}",
                "remove /etc/machine-id and run systemd-machine-id-setup, or give the virtual "
                "machine a new UUID",
            )


Target = Tuple[Host, int]


def paths_to_probe(install: Installation) -> dict[Host, list[Target]]:
    """By their source: the connections that hosts will make, where either end is new."""
    model = install.model
    members = {host for host in install.existing_etcd_members() if model.state(host).etcd_member}
    clients = {role: model.answering(role) for role in (CONTROL_PLANE, WORKER, ETCD)}

    def is_in_use(source: Host, target: Host) -> bool:
        if install.is_serving(source) and install.is_serving(target):
            return True
        return target in members and bool(model.state(source).record)

    paths = defaultdict(list)
    for target in model.answering():
        for port in install.ports(target):
            for source in unique(host for role in port.clients for host in clients[role]):
                if source is not target and not is_in_use(source, target):
                    paths[source].append((target, port.number))
    return paths


def listen_script(host: Host, ports: Sequence[int], seconds: int) -> Script:
    """It prints the listener's process ID."""
    sockets = [word for port in ports for word in ("-l", f"{host.address}:{port}")]
    is_listening = sh_lines(*map(listens_on, ports), separator=" && ")
    return sh(_LISTEN, seconds=seconds, sockets=sockets, is_listening=is_listening)


def connect_script(targets: Sequence[Target]) -> Script:
    """It prints each target that is blocked, or "none" if the host has no tool to try them with."""
    lines = [DEFINE_CONNECT]
    for number, (host, port) in enumerate(targets, 1):
        lines.append(sh(_NAME_IF_BLOCKED, address=host.address, port=port, name=host.name))
        if number % CONNECTIONS_AT_ONCE == 0:
            lines.append(sh_command("wait"))
    return sh_lines(*lines, sh_command("wait"))


@contextlib.contextmanager
def listeners(
    runtime: Runtime[Installation], targets: Iterable[Target], facts: Mapping[str, Facts]
) -> Iterator[set[Host]]:
    """Have something listen on each idle target. It gives the hosts on which that failed."""
    idle: dict[Host, list[int]] = defaultdict(list)
    for host, port in unique(targets):
        if port not in ports_in_use(facts[host.name]):
            idle[host].append(port)

    def start(host: Host) -> str:
        script = listen_script(host, idle[host], seconds=15 + len(facts) // 5)
        return runtime.runner(host).attempt(script).stdout.strip()

    def stop(host: Host) -> None:
        runtime.runner(host).attempt(sh(_STOP_LISTENING, pid=process_ids[host.name]))

    process_ids = runtime.on_each(list(idle), start)
    yield {host for host in idle if not process_ids[host.name]}
    runtime.on_each([host for host in idle if process_ids[host.name]], stop)


def check_firewalls(
    runtime: Runtime[Installation], facts: Mapping[str, Facts]
) -> Iterator[Finding]:
    paths = paths_to_probe(runtime.config)
    sources = [host for host in runtime.config.spec.hosts if host in paths]
    with listeners(runtime, itertools.chain(*paths.values()), facts) as deaf:

        def probe(source: Host) -> list[str]:
            targets = [target for target in paths[source] if target[0] not in deaf]
            return runtime.runner(source).attempt(connect_script(targets)).stdout.split()

        blocked = runtime.on_each(sources, probe)
    for name, targets in blocked.items():
        if targets == ["none"]:
            yield Finding(
                name, "firewall", "was not probed", "install bash or nc to have it so", False
            )
        elif targets:
            problem = f"cannot connect to {name_some(sorted(targets))}"
            port = runtime.config.network.tunnel_port
            fix = "open these TCP ports between the hosts" + (f", and UDP {port}" if port else "")
            yield Finding(name, "firewall", problem, fix)


def check_etcd(runtime: Runtime[Installation]) -> Iterator[Finding]:
    """Once kubeadm init has begun, the keys may be this cluster's own."""
    model, primary = runtime.config.model, runtime.config.model.primary
    is_new = not any(state.began_init or state.joined for state in model.states.values())
    if is_new and primary.name in model.states:
        for problem, fix, fatal in runtime.config.etcd.first_use_problems(runtime.runner(primary)):
            yield Finding(primary.name, "etcd", problem, fix, fatal)


def preflight(runtime: Runtime[Installation]) -> list[Finding]:
    """It changes nothing. A waived check still shows what it found, as a warning."""
    install, spec, model = runtime.config, runtime.config.spec, runtime.config.model
    facts = {name: runtime.connected[name].facts for name in model.states}
    findings = list(check_bundle(install, facts)) if model.bundle else []
    if facts and not spec.global_.skip_preflight:
        for host in model.answering():
            if damage := model.state(host).damage:
                findings.append(Finding(host.name, "record", damage, ""))
                continue
            for check in HOST_CHECKS:
                findings += check(install, host, facts[host.name])
        findings += check_peers(facts)
        if "etcd" not in spec.waive:
            findings += check_etcd(runtime)
        # A wrong address is not a host of ours, and is never probed.
        if "firewall" not in spec.waive and all(each.check != "address" for each in findings):
            findings += check_firewalls(runtime, facts)
    if (limit := runtime.limit) is not None:  # these two checks are of pairs of hosts
        findings = [f for f in findings if f.host in limit or f.check in ("firewall", "clones")]
    return [
        replace(each, fatal=False, fix=f"waived; {each.fix}") if each.check in spec.waive else each
        for each in findings
    ]


# ==================================================================================================
# Status: the health of a cluster, as far as its hosts answer
# ==================================================================================================


STATUS_PROBES = {
    **FORWARDING_PROBES,
    "certificates": CERTIFICATE_PROBE,
    "routes unit": Script("systemctl is-active kubexm-routes"),
    "resolver": Script("[ -e /etc/kubexm/resolv.conf ] || echo missing"),
}


class CertificateStatus(TypedDict):
    host: str
    path: str
    expires: str
    daysLeft: int


class MemberStatus(TypedDict):
    name: str
    id: str | None
    healthy: bool
    leader: bool
    learner: bool
    version: str | None
    dataLost: bool
    sizeBytes: int | None
    inUseBytes: int | None  # what is left after defragmenting
    quotaBytes: int
    alarms: list[str]


class NodeStatus(TypedDict):
    """None stands for what does not apply, or is not known."""

    name: str
    address: str
    roles: list[str]
    reachable: bool | None
    error: str | None
    ready: bool | None
    kubelet: str | None
    runtime: str | None
    api: bool | None
    certificateDaysLeft: int | None
    proved: bool | None  # by --deep
    stopped: bool | None  # by `stop`


class ClusterStatus(TypedDict):
    name: str
    version: str | None
    healthy: bool
    stopped: bool  # every host that answers is
    nodes: list[NodeStatus]
    etcd: list[MemberStatus]
    problems: list[str]  # with pods' traffic and DNS
    differences: list[str]


def certificate_status(runtime: Runtime[Installation]) -> list[CertificateStatus]:
    found = []
    for name in runtime.config.model.states:
        for path, end in expiry_dates(runtime.connected[name].facts).items():
            expires = end.strftime("%Y-%m-%dT%H:%M:%SZ")
            found.append(
                CertificateStatus(host=name, path=path, expires=expires, daysLeft=days_left(end))
            )
    return found


def member_status(etcd: Etcd, member: Member, said: JsonObject, alarms: list[str]) -> MemberStatus:
    """`said` is its own answer, which is empty unless it is part of a quorum."""
    has_lost = member.name in [host.name for host in etcd.lost_hosts()]
    return MemberStatus(
        name=member.title,
        id=member.id or None,
        healthy=bool(said) and not alarms and not has_lost,
        leader=member.id == f"{said.get('leader', 0):x}",
        learner=member.learner,
        version=said.get("version"),
        dataLost=has_lost,
        sizeBytes=said.get("dbSize"),
        inUseBytes=said.get("dbSizeInUse"),
        quotaBytes=said.get("dbSizeQuota") or etcd.quota,  # members tell it from 3.6 on
        alarms=alarms,
    )


def members_seen_from(etcd: Etcd, runner: Runner) -> list[MemberStatus]:
    members, alarms = etcd.members(runner), etcd.alarms(runner)
    said = etcd.statuses(etcd.healthy(members, runner), runner)
    return [
        member_status(etcd, member, said.get(member, {}), alarms.get(member.id, []))
        for member in sorted(members, key=lambda member: member.name)
    ]


def etcd_status(runtime: Runtime[Installation]) -> list[MemberStatus]:
    """A host that is cut off sees no quorum, though the others may have one."""
    etcd = runtime.config.etcd
    for host in etcd.existing_hosts():
        if etcd.model.state(host).is_stopped:
            continue
        with contextlib.suppress(KubexmError):  # without a quorum not even the list is to be had
            return members_seen_from(etcd, runtime.runner(host))
    listed = [Member("", host.name, "", "", False) for host in etcd.model.etcd_hosts]
    return [member_status(etcd, member, {}, []) for member in listed]


def etcd_problems(etcd: Etcd, members: Sequence[MemberStatus]) -> Iterator[str]:
    if report := etcd.loss_report():
        yield report
    if any(NOSPACE in member["alarms"] for member in members):
        yield "etcd is out of space, and takes no writes; `etcd defrag` frees it"


def differences(
    install: Installation, snapshot: ApiSnapshot | None, etcd: Sequence[MemberStatus]
) -> list[str]:
    model, found = install.model, install.unsafe_changes()
    if not model.records:
        return ["no host that answered belongs to this cluster"]
    found += etcd_problems(install.etcd, etcd)
    if model.upgrading:
        found.append("an upgrade is unfinished; run upgrade again")
    if model.has_key_change_due:
        found.append("the Secrets' encryption is not yet as the file says; `create` finishes it")
    wanted = install.spec.kubernetes.version
    if not install.spec.kubernetes.allows(model.version):
        found.append(f"the file says {wanted}, and the cluster is {model.version}")
    if snapshot:
        listed = {host.name for host in install.spec.having(CONTROL_PLANE, WORKER)}
        for name in sorted(listed - snapshot.nodes.keys()):
            found.append(f"{name} is in the file but has not joined")
        for name in sorted(snapshot.nodes.keys() - listed):
            found.append(f"{name} is in the cluster but not in the file")
        if not install.control_plane.is_uploaded(snapshot):
            found.append(
                "the file's Kubernetes settings are not the cluster's; `create --check` shows them"
            )
    for name in sorted({each["name"] for each in etcd} ^ {host.name for host in model.etcd_hosts}):
        found.append(f"the file and etcd disagree on whether {name} is a member")
    return found


def node_status(
    runtime: Runtime[Installation], name: str, host: Host | None, node: Node | None
) -> NodeStatus:
    """For a host of the file, a node of the cluster, or one that is both."""
    model, known = runtime.config.model, node or Node(name, problem="not registered")
    state = model.states.get(name, FRESH_HOST)
    dates = expiry_dates(runtime.connected[name].facts) if name in model.states else {}
    return NodeStatus(
        name=name,
        address=host.address if host else known.address,
        roles=sorted(host.roles) if host else [],
        reachable=name in model.states if host else None,
        error=redact(str(runtime.failures.get(name, ""))) or state.damage or None,
        ready=not known.problem if not host or is_node(host) else None,
        kubelet=known.kubelet_version or None,
        runtime=known.runtime_version or None,
        api=state.api_ready if host and CONTROL_PLANE in host.roles else None,
        certificateDaysLeft=min(map(days_left, dates.values()), default=None),
        proved=None,
        stopped=state.is_stopped if name in model.states else None,
    )


def is_healthy(node: NodeStatus) -> bool:
    has_expired = (node["certificateDaysLeft"] or 0) < 0
    answers = False not in (node["reachable"], node["ready"], node["api"])
    return answers and not has_expired and not node["error"]


def network_pods(runtime: Runtime[Installation]) -> dict[str, Pod]:
    """The plugin's own, by node."""
    install = runtime.config
    namespace, label = install.network.daemon
    script = install.api.kubectl("get", "pods", "-n", namespace, "-l", label, "-o", "json")
    listing = runtime.runner(install.model.primary).run(script, "read the network's pods")
    return {pod.node: pod for pod in map(Pod.from_json, json.loads(listing)["items"])}


def node_problems(
    install: Installation, host: Host, facts: Facts, snapshot: ApiSnapshot, pods: Mapping[str, Pod]
) -> Iterator[str]:
    """What keeps a node that is Ready from carrying traffic."""
    if fault := forwarding_fault(facts, install.network.bridges):
        yield fault
    if facts.probes["resolver"]:
        yield f"{RESOLV_CONF} leads nowhere, so no pod starts; `create` mends it"
    if install.find(Bridge) and facts.probes["routes unit"] != "active":
        yield "kubexm-routes.service is not running; `create` starts it"
    if problem := install.kube_proxy.problem_on(host, snapshot):
        yield f"kube-proxy: {problem}"
    if install.network.daemon and (problem := pods.get(host.name, Pod("", problem="none")).problem):
        yield f"the network's pod: {problem}"


def traffic_problems(runtime: Runtime[Installation], snapshot: ApiSnapshot) -> list[str]:
    install = runtime.config
    problems = [*filter(None, [install.dns.outage(snapshot)])]
    pods = network_pods(runtime) if install.network.daemon else {}
    for host in install.model.answering(CONTROL_PLANE, WORKER):
        if host.name in snapshot.nodes and host.name not in snapshot.nodes_not_ready:
            facts = runtime.connected[host.name].facts
            found = node_problems(install, host, facts, snapshot, pods)
            problems += [f"{host.name}: {redact(problem)}" for problem in found]
    return problems


def cluster_status(runtime: Runtime[Installation]) -> ClusterStatus:
    install, model, snapshot, problems = runtime.config, runtime.config.model, None, []
    if model.state(model.primary).api_ready:
        with contextlib.suppress(KubexmError):
            snapshot = install.api.fetch(runtime.runner(model.primary))
    if snapshot:
        problems = traffic_problems(runtime, snapshot)
    stopped = [name for name, state in model.states.items() if state.is_stopped]
    if stopped:
        problems.insert(0, f"{name_some(stopped)}: stopped, until `start`")
    listed = {host.name: host for host in install.spec.hosts}
    registered = snapshot.nodes if snapshot else {}
    nodes = [
        node_status(runtime, name, listed.get(name), registered.get(name))
        for name in unique([*listed, *registered])
    ]
    etcd = etcd_status(runtime)
    return ClusterStatus(
        name=install.spec.name,
        version=model.version if model.records else None,
        healthy=all(each["healthy"] for each in etcd)
        and all(map(is_healthy, nodes))
        and not problems,
        stopped=bool(stopped) and all(model.state(h).is_stopped for h in members_of(model)),
        nodes=nodes,
        etcd=etcd,
        problems=problems,
        differences=differences(install, snapshot, etcd),
    )


DEEP_STATUS = Pipeline("status", Module("proof", prove_pods, prove_services))


def deep_runtime(runtime: Runtime[Installation], status: ClusterStatus) -> Runtime[Installation]:
    """For the proof, on the nodes that answer and are Ready. The others are reported already."""
    ready = {n["name"] for n in status["nodes"] if n["ready"] and not (n["error"] or n["stopped"])}
    install = Installation(runtime.config.model, options=OperationOptions(deep=True))
    hosts = [host for host in install.model.answering() if host.name in ready]
    return replace(runtime.with_config(install), hosts=hosts)


def add_proof(status: ClusterStatus, result: GraphResult) -> None:
    """A node that could not be tested stays None, and the cluster is then not called healthy."""
    jobs = [job for node in result.node_results.values() for job in node.host_results.values()]
    unfinished = [job for job in jobs if job.status is not Status.SUCCESS]
    by_host, verdicts = group_by(unfinished, lambda job: job.host_name), {}
    for name in unique(job.host_name for job in jobs):
        if name not in by_host:
            verdicts[name] = True
        elif (first := by_host[name][0]).status is Status.FAILED:
            verdicts[name] = False
            status["problems"].append(f"{name}: {first.message}")
        elif name != CONTROL_NODE:
            status["problems"].append(f"{name} was not proved: {first.message}")
    for node in status["nodes"]:
        node["proved"] = verdicts.get(node["name"])
    status["healthy"] = status["healthy"] and not unfinished


# ==================================================================================================
# Support: an archive of what explains a fault, and of nothing that opens a door
# ==================================================================================================

SUPPORT_SIZE, SUPPORT_FILE_SIZE, SUPPORT_FILES = 2**27, 2**18, 120  # in all, each, and on each host
SUPPORT_COMMANDS = {
    **{
        f"journal-{unit}.log": sh(Script("journalctl -u @unit@ -n 3000 -o short-iso"), unit=unit)
        for unit in ("kubelet", "containerd", "etcd")
    },
    "journal-kubexm.log": Script("journalctl -u 'kubexm-*' -n 1000 -o short-iso"),
    "journal-kernel.log": Script("journalctl -k -n 1000 -o short-iso"),
    "units.txt": Script("systemctl list-units --all containerd.service 'etcd*' 'kube*'"),
    "resources.txt": Script("uptime; free -m; df -lh; df -li"),
    "network.txt": Script("ip address; ip route; ip rule; ss -ltn"),
    "iptables.txt": Script("iptables-save"),
    "containers.txt": Script("ctr -n k8s.io tasks ls; ctr -n k8s.io images ls"),
}
# Only what is known to hold no key. Other pods' logs, even in kube-system, may hold anything.
_LIST_SUPPORT_FILES = Script("""\
for pod in etcd kube-apiserver kube-controller-manager kube-scheduler haproxy kube-vip kube-proxy \\
  coredns calico kube-flannel cilium; do
  for folder in /var/log/pods/kube-system_"$pod"-*/* /var/log/pods/kube-flannel_"$pod"-*/*; do
    ls -t "$folder"/*.log | head -n 2
  done
done
cd /etc/systemd/system
ls -d /etc/kubernetes/manifests/* /etc/kubexm/kubeadm.yaml /etc/kubexm/kubelet-configuration.json \\
  /etc/kubexm/kubelet.conf.d/* /etc/kubexm/haproxy/haproxy.cfg /etc/kubexm/routes \\
  /var/lib/kubelet/config.yaml /var/lib/kubelet/kubeadm-flags.env /etc/containerd/config.toml \\
  /etc/containerd/certs.d/*/hosts.toml /etc/cni/net.d/*.conflist "$PWD"/kube*.service \\
  "$PWD"/containerd.service "$PWD"/etcd.service /etc/hosts /etc/resolv.conf \\
  /var/lib/kubexm/cluster.json /var/lib/kubexm/ledger""")
# A program that rejects a flag says so in its first line. No line is cut, or a secret might be.
_PRINT_ENDS = Script("""\
size=@size@
if [ "$(wc -c <@path@)" -le "$size" ]; then cat @path@
else
  head -c $((size / 8)) @path@ | sed '$d'; echo '[...]'
  tail -c $((size * 7 / 8 - 8)) @path@ | sed 1d
fi""")
_PRINT_TAIL = Script("""\
{ echo; timeout 20 sh -c @command@ 2>&1 || :; } | tail -c @size@ | sed 1d""")
_OBJECTS_OF_EVENTS = (
    "custom-columns=LAST:.lastTimestamp,NAMESPACE:.metadata.namespace,TYPE:.type,REASON:.reason,"
    "KIND:.involvedObject.kind,NAME:.involvedObject.name"
)
# A workload's events may quote its probes' output, so only the system's keep their messages.
SUPPORT_QUERIES = {
    "readyz.txt": ("get", "--raw", "/readyz?verbose"),
    "nodes.txt": ("get", "nodes", "-o", "wide"),
    "pods.txt": ("get", "pods", "-A", "-o", "wide"),
    "system-workloads.txt": ("get", "daemonsets,deployments,services", "-n", "kube-system"),
    "system-events.txt": ("get", "events", "-n", "kube-system", "--sort-by", ".lastTimestamp"),
    "node-events.txt": ("get", "events", "-A", "--field-selector", "involvedObject.kind=Node"),
    "events.txt": ("get", "events", "-A", "--sort-by", ".lastTimestamp", "-o", _OBJECTS_OF_EVENTS),
}
_SECRET_NAME = (
    r"(?:passw(?:or)?d|passphrase|[_-]pass|[_-]pwd|token|secret|credentials?|auth(?:orization)?"
    r"|(?:api|access|secret|private|certificate)[-_]?key(?:[-_](?:base|id|data))?)"
)
_QUOTE = r"""\\{0,3}["']?"""
_SECRET_VALUE = (
    r"""(?:"(?:[^"\\\n]|\\.)*"|\\"[^"\n]*"|'[^'\n]*'|\[[^]\n]{0,4096}\]"""
    r"|(?!/[\w.-]+/|(?:true|false)\b)(?:(?:Bearer|Basic|Token) +)?\S+)"
)
# The group that matches is kept, and the rest is masked.
_SECRETS_BY_CONTEXT = re.compile(
    r"(^ {0,80}[\w-]{0,40}password: )(?:[|>].*(?:\n +\S.*){1,99}|.+)"  # as YAML may have one
    rf"|({_SECRET_NAME}{_QUOTE}[ \t]*[:=][ \t]*){_SECRET_VALUE}"
    rf"|(name{_QUOTE}: *{_QUOTE}[\w-]{{0,80}}?{_SECRET_NAME}[\w-]{{0,80}}{_QUOTE},?\s{{0,80}}"
    rf"{_QUOTE}value{_QUOTE}: *){_SECRET_VALUE}"
    rf"|(\bBearer +|--[\w-]{{0,40}}(?:password|certificate-key)\s{{1,80}}(?:- )?){_SECRET_VALUE}"
    r"|(://)(?:[^\s/]+|[\w.-]{1,80}:(?![0-9]+/)[^\s@]{1,200})(?=@)"  # a login in a URL
    r"|(&Container\{Name:[\w-]*,).*?(?= start failed in pod|$)",  # the kubelet prints a whole spec
    re.IGNORECASE | re.MULTILINE,
)
_SECRETS_BY_SHAPE = re.compile(
    r"(?<![\w-])eyJ[\w-]+\.[\w-]+\.[\w-]*"  # a JSON web token
    r"|(?<![\w+/])(?!/(?:var|etc|run|usr|sys)/)"  # or base64, unless it is a path
    r"(?=[a-z0-9+/]*[A-Z])(?=[A-Za-z+/]*[0-9])[A-Za-z0-9+/]{40,}=*(?![\w.-])"
)


def scrub(text: str) -> str:
    """Beyond the secrets that kubexm knows, whatever looks like one."""
    text = _SECRETS_BY_CONTEXT.sub(lambda found: "".join(found.groups("")) + "***", redact(text))
    return _SECRETS_BY_SHAPE.sub("***", text)


def scrubbed(value: object) -> object:
    """Each text in it, so that it stays JSON."""
    if isinstance(value, dict):
        return {key: scrubbed(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(scrubbed, value))
    return scrub(value) if isinstance(value, str) else value


def support_files(shared: Cache) -> dict[str, str]:
    """By their names in the archive."""
    return shared.remember("support", dict)


def print_tail(runner: Runner, name: str, command: Script, size: int) -> str:
    return runner.run(sh(_PRINT_TAIL, command=str(command), size=size), f"collect {name}")


def collect_from_host(size: int, c: RunContext) -> None:
    """Each file is kept as it arrives, since a sick host may not last to the end."""

    def keep(name: str, text: str) -> None:
        support_files(c.cache("pipeline"))[f"hosts/{c.host.name}/{name}"] = scrub(text)

    known = {key: each for key, each in vars(c.facts).items() if key != "probes"}
    keep("facts.json", json.dumps(known, indent=2, default=sorted)[:size])
    for name, command in SUPPORT_COMMANDS.items():
        keep(name, print_tail(c.runner, name, command, size))
    paths = c.runner.attempt(_LIST_SUPPORT_FILES, "list the files").stdout.splitlines()
    for path in paths[: SUPPORT_FILES - len(SUPPORT_COMMANDS) - 1]:
        reply = c.runner.attempt(sh(_PRINT_ENDS, path=path, size=size), f"collect {path}")
        keep(f"files{posixpath.normpath('/' + path.lstrip('/'))}", reply.stdout or reply.stderr)


def collect_from_api(install: Installation, c: RunContext) -> None:
    """Its readiness check says why it is not ready, if it answers at all."""
    is_up, files = install.model.state(c.host).api_ready, support_files(c.cache("pipeline"))
    for name, arguments in list(SUPPORT_QUERIES.items())[: None if is_up else 1]:
        script = install.api.kubectl(*arguments, timeout=15)
        files[f"cluster/{name}"] = scrub(print_tail(c.runner, name, script, 4 * SUPPORT_FILE_SIZE))
    if not is_up:
        c.notice("the API server is not ready, so the archive has no nodes, pods or events")


def write_support_archive(output: Path, c: RunContext) -> None:
    files = sorted(support_files(c.cache("pipeline")).items())
    with replacing(output) as out, gzip.GzipFile("", "wb", 6, out) as packed:
        for chunk in tar_chunks((f"support/{name}", to_bytes(text)) for name, text in files):
            packed.write(chunk)


@task(id="collect")
def collect_support(c: PlanContext, plan: FragmentBuilder) -> None:
    install, output = c.config, c.config.options.output
    assert output
    hosts = [host for host in c.hosts() if is_within_limit(c.limit, host)]
    size = min(SUPPORT_FILE_SIZE, SUPPORT_SIZE // (SUPPORT_FILES * max(len(hosts), 1)))

    def step(name: str, action: Action, id: str) -> Step:
        return Call(name, action, changes=False, id=id)

    from_host = step("collect logs and files", partial(collect_from_host, size), "read-the-host")
    from_api = step("collect nodes and events", partial(collect_from_api, install), "read-the-api")
    write = Call(
        "write the archive", partial(write_support_archive, output), id="write-the-archive"
    )
    collected = plan.each_host(hosts, from_host)
    if install.model.initialized:
        collected += plan.each_host(on_primary(c, plan), from_api)
    plan.each_host([c.control_node], write, after_settled=collected)


# ==================================================================================================
# Arguments: the flags that commands share
# ==================================================================================================


class Argument:
    """What ArgumentParser.add_argument is to be given."""

    def __init__(self, *flags: str, **settings: Any) -> None:
        self.flags, self.settings = flags, settings


def switch(flags: str, text: str) -> Argument:
    return Argument(*flags.split(), action="store_true", help=text)


def positive(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def node_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", text):
        raise argparse.ArgumentTypeError(
            f"{text[:80]!r} is not a node's name: lower-case letters, digits, - and ."
        )
    return text


def subject_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w .:@+/=-]{0,63}", text):
        raise argparse.ArgumentTypeError(
            f"{text[:80]!r} is not a name: up to 64 letters, digits, spaces and _ . : @ + / = -"
        )
    if text.startswith("system:"):
        raise argparse.ArgumentTypeError(
            f"{text} is Kubernetes' own; choose another name, and give it rights by a RoleBinding"
        )
    return text


def lifetime(text: str) -> float:
    with contextlib.suppress(Mistake):
        if text[-1:].isalpha() and 60 <= seconds_in(text) <= 3650 * 86400:
            return seconds_in(text)
    raise argparse.ArgumentTypeError(f"{text[:80]!r} is not a duration from 1m to 3650d")


FILE_FLAG = Argument(
    "-f", "--file", type=Path, required=True, help="the cluster file, JSON or YAML"
)
BUNDLE_FLAG = Argument(
    "--bundle",
    type=Path,
    help="a folder or a tar (default: global.bundle, else bundle.tar beside the file)",
)
JSON_FLAG = switch("--json", "print the result as JSON")
OUTPUT_FLAG = Argument(
    "-o", "--output", type=Path, required=True, metavar="FILE", help="where to write it"
)
DRAIN_FLAG = Argument(
    "--drain-timeout",
    type=positive,
    metavar="SECONDS",
    help="how long a node's pods may take to leave (default: 300)",
)
RUN_FLAGS = (
    FILE_FLAG,
    switch("--dry-run", "show the plan; connect to nothing and write nothing"),
    switch("--dot", "show the plan as a Graphviz graph (implies --dry-run)"),
    JSON_FLAG,
    switch("--fail-fast", "start nothing more after the first failure"),
    switch("-v --verbose", "a line for each host, not only for each step"),
)
YES_FLAG = switch("-y --yes", "do not ask first")
CHANGE_FLAGS = (
    *RUN_FLAGS,
    BUNDLE_FLAG,
    switch("--check", "connect, change nothing, and list what would change"),
    YES_FLAG,
)
FORCE_DRAIN_FLAG = switch("--force-drain", "also evict pods that have no controller")
MAX_UNAVAILABLE_FLAG = Argument(
    "--max-unavailable",
    type=positive,
    metavar="N",
    help="workers that may be out of service at once (default: 1)",
)
LIMIT_FLAG = Argument(
    "--limit",
    metavar="NAMES",
    help="only these hosts, ranges, roles or groups, with commas between",
)
NO_VERIFY_FLAG = switch("--no-verify", "skip the proof that pods work on the changed nodes")


# ==================================================================================================
# Connecting: what every command reads before it decides anything
# ==================================================================================================


def connect(
    spec: Cluster, recorder: Recorder, probes: Mapping[str, str], lock: bool = False
) -> Runtime[Cluster]:
    """To whichever hosts answer. Each command then says which it cannot do without."""
    etcd = Installation(make_model(spec, {})).etcd
    wanted = {**state_probes(spec), "etcd": etcd.loss_probe(), **HOST_PROBES, **probes}
    builder = spec.runtime_builder(probes=wanted, recorder=recorder, lock=LOCK if lock else "")
    runtime = builder.build(required=())
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(runtime.close)
        if any(isinstance(error, Locked) for error in runtime.failures.values()):
            runtime.require(spec.hosts)
        for host in spec.hosts:
            host.address = host.address or own_address(host, runtime.runner(host).facts)
        runtime.connected = {
            name: look_again_at_empty_etcd(each, etcd.loss_probe())
            for name, each in runtime.connected.items()
        }
        on_failure.pop_all()
    return runtime


def look_again_at_empty_etcd(host: HostRuntime, probe: Script) -> HostRuntime:
    """A killed run's `kubeadm init` may have filled it while that other host was waited for."""
    if host.facts.probes.get("etcd") != "empty":
        return host
    reply = host.runner.attempt(probe)
    if reply.status:
        return host
    probes = {**host.facts.probes, "etcd": reply.stdout.strip()}
    return replace(host, facts=replace(host.facts, probes=probes))


@contextlib.contextmanager
def connect_read_only(
    spec: Cluster, probes: Mapping[str, str], bundle: Bundle | None = None, lock: bool = False
) -> Iterator[Runtime[Installation]]:
    """For the commands that only look, and that answer whichever hosts are down."""
    spec.resolve_secrets()
    with connect(spec, Recorder(), probes, lock) as runtime:
        model = make_model(spec, read_states(runtime), bundle)
        yield runtime.with_config(Installation(model))


def own_address(host: Host, facts: Facts) -> str:
    """For a local host that the file gives none: that of its default route, or else its first."""
    links = re.findall(r"^default .*?dev (\S+)", "\n".join(facts.routes), re.MULTILINE)
    usable = [address for address in facts.addresses if not address.startswith("127.")]
    if not usable:
        raise InputError(f"{host.name} has no IPv4 address but loopback; set its internalAddress")
    return min(usable, key=lambda address: facts.addresses[address] not in links).partition("/")[0]


def find_bundle(spec: Cluster, named: Path | None) -> Bundle | None:
    beside = spec.path.parent / "bundle.tar"
    path = named or spec.global_.bundle or (beside if beside.exists() else None)
    if not path:
        return None
    bundle, wanted = Bundle(path), spec.kubernetes.version
    if spec.global_.signers:
        bundle.signer(spec.global_.signers)
    if bundle.version and not spec.kubernetes.allows(bundle.version):
        raise InputError(
            f"{path} holds Kubernetes {bundle.version}, and {spec.path} asks for {wanted}; "
            "correct spec.kubernetes.version, or name another bundle"
        )
    if not (bundle.version or spec.kubernetes.full_version):
        raise InputError(
            f"{path} has no kube-apiserver image to tell its version by; add the images, or set "
            "spec.kubernetes.version in full"
        )
    if version_tuple(bundle.version or wanted) < OLDEST_KUBERNETES:
        raise InputError(f"{path} holds Kubernetes {bundle.version}; use v1.29.0 or later")
    return bundle


def require_known_patch(model: ClusterModel) -> None:
    """With no bundle, a minor in the file can only stand for the cluster's own version."""
    kubernetes = model.spec.kubernetes
    if kubernetes.version and not (model.records and kubernetes.allows(model.version)):
        raise InputError(
            f"{model.spec.path} names only the minor {kubernetes.version}; make a bundle with "
            "`bundle build`, which takes its newest patch, or write the version in full"
        )


def missing_local_files(spec: Cluster) -> list[str]:
    paths = Installation(make_model(spec, {})).etcd.local_files()
    paths += [auth.ca_file for auth in spec.registry.auths.values() if auth.ca_file]
    paths += [path for hook in spec.system.hooks for path in hook.materials]
    return unreadable_files(spec, paths)


def unreadable_files(spec: Cluster, paths: Iterable[Path]) -> list[str]:
    unreadable = [path for path in paths if not os.access(path, os.R_OK)]
    return [f"{spec.path} names {path}, which cannot be read" for path in unreadable]


# ==================================================================================================
# Operations: each command that works on hosts, with its pipeline, refusals and words
# ==================================================================================================


def refuse(problems: Sequence[str]) -> None:
    if len(problems) > 1:
        raise InputError("\n  ".join(["nothing was changed, because:", *problems]))
    if problems:
        raise InputError(problems[0])


def stopped_hosts(model: ClusterModel, limit: Collection[str] | None = None) -> list[str]:
    """A problem, if there is one among those that a run would work on."""
    hosts = [h for h in model.spec.hosts if is_within_limit(limit, h) or h is model.primary]
    names = name_some(host.name for host in hosts if model.state(host).is_stopped)
    return [f"{names}: stopped by `stop`; run `start` first"] if names else []


def unfinished_work(model: ClusterModel, *allowed: Unfinished) -> list[str]:
    concerned: dict[Unfinished, tuple[list[Host], str]] = {
        "delete": (model.spec.hosts, "delete or remove-node"),
        "restore": (model.spec.having(CONTROL_PLANE, ETCD), "restore"),
        "upgrade": (model.spec.hosts, "upgrade"),
    }
    problems = []
    for command, (hosts, remedy) in concerned.items():
        names = name_some(host.name for host in hosts if command in model.state(host).unfinished)
        if names and command not in allowed:
            problems.append(f"{names}: an earlier {command} is unfinished; run {remedy} again")
    return problems


def require_cluster(model: ClusterModel, runtime: Runtime[Cluster]) -> None:
    if not model.initialized:
        runtime.require(model.control_planes)
        refuse([each.damage for each in map(model.state, model.control_planes) if each.damage])
        raise InputError(
            "no control plane in the file runs this cluster; `create` makes one, and `restore` "
            "brings one back from a backup"
        )


def require_managed_etcd(install: Installation, work: str = "back it up and restore it") -> None:
    if not install.etcd.managed:
        raise InputError(f"etcd is external, so its owner must {work}")


def present_hosts(model: ClusterModel) -> list[Host]:
    """Without those that the file lists but that have yet to join."""
    waiting = {host for host in model.answering() if not model.state(host).in_cluster}
    return [host for host in model.spec.hosts if host not in waiting]


def lacks_a_role(install: Installation, host: Host) -> bool:
    """The file gives it a part in the cluster that it has yet to take."""
    lacks_member = install.etcd.runs_on(host) and not install.etcd.has_member_on(host)
    return lacks_member or (is_node(host) and not install.model.state(host).joined)


@dataclass(frozen=True)
class Question:
    warning: str
    answer: str  # what must be typed to go on


@dataclass(frozen=True)
class Output:
    text: str
    members: JsonObject  # the same, to add to the result's JSON


class Operation:
    """One run of one command. Its methods are called in the order in which they stand here."""

    name: ClassVar[str]
    summary: ClassVar[str]
    pipeline: ClassVar[Pipeline[Installation]]
    arguments: ClassVar[Sequence[Argument]] = CHANGE_FLAGS
    assumes = "a healthy cluster, as in the file"  # in a dry run
    installs = False  # it takes a bundle, runs the preflight, and ends with the proof
    proves = False  # it ends with the proof, though it installs nothing
    takes_stopped_hosts = False
    probes: ClassVar[Mapping[str, Script]] = {}
    upgrades = False  # with no bundle it takes today's defaults, not the versions that run
    locks = True
    configures = True  # it applies the whole file, and so needs all of it sound
    may_ignore_errors = False  # where a failed step is not what guards the next

    def __init__(self, spec: Cluster, options: OperationOptions) -> None:
        self.spec, self.options = spec, options
        self.limit = None if options.limit is None else spec.names_matching(options.limit)

    def named(self, hosts: Iterable[Host]) -> list[Host]:
        return [host for host in hosts if is_within_limit(self.limit, host)]

    def assumed_state(self, host: Host, version: str) -> HostState:
        """For a dry run."""
        return HostState.assumed(self.spec, host, version)

    def open_inputs(self) -> None:
        """Read what the arguments name, before any host is contacted. A dry run does not."""

    def resets(self, name: str) -> bool:
        """Whether it only cleans this host, which it can even if the host's record is damaged."""
        return False

    def target_version(self, bundle: Bundle | None) -> str:
        """Empty for the bundle's, or else the cluster's."""
        return self.spec.kubernetes.full_version if self.installs else ""

    def needs_bundle(self, model: ClusterModel) -> bool:
        return self.installs

    def scope(self, model: ClusterModel, runtime: Runtime[Cluster]) -> ClusterModel:
        """The cluster as the pipeline is to see it."""
        return model

    def validate(self, install: Installation, runtime: Runtime[Cluster]) -> None:
        """Raise, if it may not begin."""
        require_cluster(install.model, runtime)

    def changes(self, install: Installation) -> Changes:
        return Changes()

    def hosts(self, model: ClusterModel) -> list[Host]:
        return model.spec.hosts

    def question(self, install: Installation) -> Question | None:
        return None

    def begin(self, runtime: Runtime[Installation]) -> None:
        """Just before the graph runs."""

    def output(self, runtime: Runtime[Installation]) -> Output | None:
        """For a command that has more to say than how its steps went."""
        return None

    def closing_words(self, install: Installation) -> list[str]:
        primary, endpoint = install.model.primary, self.spec.control_plane_endpoint
        path = self.options.output or self.spec.work_dir / "kubeconfig"
        lines = [f"export KUBECONFIG={quote(str(path.absolute()))}"]
        if jump := primary.login.jump:
            port, login = endpoint.bind_port, quote(f"{jump.user}@{jump.address}".lstrip("@"))
            lines += [
                "Behind the jump host, open a tunnel and use it:",
                f"  ssh -N -L {port}:{primary.address}:{port} -p {jump.port or 22} {login}",
                f"  kubectl --server https://127.0.0.1:{port} "
                f"--tls-server-name {endpoint.domain} get nodes",
            ]
        return lines


def prepare_operation(
    operation: Operation, model: ClusterModel, runtime: Runtime[Cluster]
) -> Runtime[Installation]:
    """Refuse the operation, or return the runtime to plan and execute it with."""
    model = operation.scope(model, runtime)
    as_found = Installation(model)
    if not operation.takes_stopped_hosts:
        refuse(stopped_hosts(model, operation.limit))
    operation.validate(as_found, runtime)
    install = Installation(model, operation.changes(as_found), operation.options)
    return replace(
        runtime.with_config(install),
        hosts=operation.hosts(model),
        before_change=MARK_UNPROVED if operation.installs or operation.proves else NOTHING,
        limit=operation.limit,
    )


def prepare_dry_run(operation: Operation) -> Runtime[Installation]:
    spec = operation.spec
    version = spec.kubernetes.assumed_version
    states = {host.name: operation.assumed_state(host, version) for host in spec.hosts}
    model = make_model(spec, states, None, version)
    return prepare_operation(operation, model, spec.runtime_builder().offline())


class Create(Operation):
    name = "create"
    summary = "build the cluster, or bring it in line with the file"
    arguments = (*CHANGE_FLAGS, NO_VERIFY_FLAG, LIMIT_FLAG)
    assumes = "fresh hosts"
    installs = True
    may_ignore_errors = True
    pipeline = Pipeline(
        "create",
        Module(
            "record",
            report_unreachable_hosts,
            check_containerd_file,
            record_hosts,
            run_pre_install_hooks,
            write_drop_ins,
        ),
        Module(
            "host",
            install_packages,
            configure_kernel,
            configure_time,
            configure_network_daemons,
            route_services,
            configure_names,
            apply_cis_profile,
            needs=["record"],
        ),
        Module(
            "kubeadm",
            install_kubeadm,
            configure_kubeadm,
            validate_pools,
            place_site_ca,
            place_keys,
            schedule_approval,
            needs=["record"],
        ),
        Module(
            "etcd",
            add_etcd_user,
            issue_etcd_certificates,
            install_etcd_client,
            install_etcd,
            bootstrap_etcd,
            add_etcd_members,
            reconfigure_etcd,
            needs=["kubeadm"],
        ),
        Module("runtime", install_containerd, import_first_images, needs=["host"]),
        Module("kubelet", configure_pools, install_kubelet, needs=["host"]),
        Module(
            "control plane",
            init_control_plane,
            repair_control_planes,
            replace_lost_members,
            upload_config,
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
            set_endpoint_address,
            reconfigure_kubelets,
            needs=["join"],
        ),
        Module("settings", reconfigure_control_planes, needs=["endpoint"]),
        Module(
            "upkeep", schedule_snapshots, schedule_renewal, delete_bootstrap_tokens, needs=["join"]
        ),
        Module("tools", install_tools, needs=["join"]),
        Module("labels", label_nodes, apply_runtime_classes, needs=["join"]),
        Module(
            "add-ons",
            run_post_cluster_install_hooks,
            install_addons,
            needs=["settings", "dns", "labels"],
        ),
        Module("secrets", change_keys, needs=["add-ons"]),
        Module("verify", save_kubeconfig, report_unlisted_nodes, wait_for_nodes, needs=["secrets"]),
        Module("rollouts", wait_for_rollouts, needs=["verify"]),
        Module("finish", wait_for_dns, run_post_install_hooks, needs=["verify"]),
        Module("proof", prove_pods, prove_services, needs=["verify", "upkeep", "tools"]),
    )

    def assumed_state(self, host: Host, version: str) -> HostState:
        """Unless the limit holds every control plane, the hosts outside it are a cluster."""
        is_first = is_within_limit(self.limit, *self.spec.having(CONTROL_PLANE, ETCD))
        is_fresh = is_first or is_within_limit(self.limit, host)
        return FRESH_HOST if is_fresh else super().assumed_state(host, version)

    def scope(self, model: ClusterModel, runtime: Runtime[Cluster]) -> ClusterModel:
        """Without the hosts that have yet to join, and that the limit does not name."""
        if self.limit is None:
            return model
        left_out = {host.name for host in self.spec.having(CONTROL_PLANE, ETCD)} - self.limit
        if left_out and not any(state.joined for state in model.states.values()):
            runtime.require(self.spec.having(CONTROL_PLANE, ETCD))
            raise InputError(
                "a new cluster needs all its control planes and etcd members; add "
                f"{name_some(sorted(left_out))} to --limit"
            )
        kept = {*present_hosts(model), *self.named(self.spec.hosts)}
        hosts = [host for host in self.spec.hosts if host in kept]
        return replace(model, spec=replace(self.spec, hosts=hosts))

    def changes_for_all(self, install: Installation) -> Iterator[str]:
        """Those that are due, and that some hosts cannot make without the others."""
        model = install.model
        others = [model.state(h) for h in model.answering() if not is_within_limit(self.limit, h)]
        if not others:
            return
        if model.secrets != model.recorded_secrets or any(s.is_changing_keys for s in others):
            yield "the Secrets' encryption"
        certificates = install.find(KubeletCertificates)
        if certificates and certificates.begins_to_verify():
            yield "verifying the kubelets' certificates"
        bridge = install.find(Bridge)
        if bridge and any(state.bridge_mode not in ("", bridge.mode) for state in others):
            yield "the bridge's mode"

    def validate(self, install: Installation, runtime: Runtime[Cluster]) -> None:
        """A cluster is begun only if no host belongs to one, and every control plane says so."""
        model, kubernetes = install.model, self.spec.kubernetes
        joined = [state.record for state in model.states.values() if state.joined and state.record]
        if joined:
            require_cluster(model, runtime)
        else:
            runtime.require(self.spec.having(CONTROL_PLANE, ETCD))
        other_versions = [
            f"the cluster runs {version}, not {model.version}; `upgrade` changes its version"
            for version in {record.installed.version for record in joined} - {model.version}
        ]
        # With a version in the file, reading it has given this warning.
        if kubernetes.certificate_validity and model.minor < 31 and not kubernetes.version:
            runtime.recorder.emit(
                "notice", "kubernetes.certificateValidity is ignored before v1.31"
            )
        problems = other_versions or install.etcd.image_problems()
        problems += install.control_plane.new_unmounted_flags()
        for change in self.changes_for_all(install) if runtime.connected else ():
            problems.append(f"{change} can change only on all hosts; run `create` without --limit")
        refuse(unfinished_work(model) or [*problems, *install.unsafe_changes()])
        install.etcd.refuse_unmendable_loss()
        for problem in install.control_plane.unmounted_flags().values():
            runtime.recorder.emit("notice", problem)
        if install.find(SiteAuthority) and not joined and runtime.connected:  # not in a dry run
            self.spec.ca_key()

    def changes(self, install: Installation) -> Changes:
        model = install.model
        init = [] if model.initialized else [model.primary]
        new = [
            host for host in model.answering(CONTROL_PLANE, WORKER) if not model.state(host).joined
        ]
        members = [host for host in model.answering(ETCD) if not install.etcd.has_member_on(host)]
        return Changes(init, [host for host in new if host not in init], members)

    def closing_words(self, install: Installation) -> list[str]:
        lines = super().closing_words(install)
        if not is_within_limit(self.limit, *self.spec.hosts):
            lines.append("`create --check`, without --limit, shows what is left for the rest.")
        return lines


class AddNodes(Create):
    name = "add-nodes"
    summary = "the same as create"


class Kubeconfig(Operation):
    name = "kubeconfig"
    summary = "fetch the admin's kubeconfig, or issue one for a person"
    arguments = (
        *RUN_FLAGS,
        Argument("--user", type=subject_name, metavar="NAME", help="whom to issue one for"),
        Argument(
            "--group",
            dest="groups",
            type=subject_name,
            action="append",
            metavar="GROUP",
            help="a group of that user's; may be repeated",
        ),
        Argument("--valid", type=lifetime, metavar="DURATION", help="such as 30d (default: 8h)"),
        Argument(
            "-o", "--output", type=Path, metavar="FILE", help="default: in the work directory"
        ),
    )
    locks = False
    configures = False
    takes_stopped_hosts = True
    pipeline = Pipeline("kubeconfig", Module("kubeconfig", save_kubeconfig, issue_kubeconfig))

    def __init__(self, spec: Cluster, options: OperationOptions) -> None:
        if options.user and not options.output:
            raise InputError("--user needs -o FILE, the place for that person's kubeconfig")
        if (options.groups or options.valid) and not options.user:
            raise InputError("--group and --valid need --user NAME")
        super().__init__(spec, replace(options, valid=options.valid or 8 * 3600))

    def closing_words(self, install: Installation) -> list[str]:
        lines = super().closing_words(install)
        if user := self.options.user:
            lines.append(
                f"{user} has only the rights that RoleBindings give to that user or to its groups. "
                "The file cannot be revoked before it expires."
            )
        return lines


class RemoveNode(Operation):
    name = "remove-node"
    summary = "take a node out, alive or dead"
    arguments = (
        Argument("node", type=node_name, metavar="NAME", help="the node's name"),
        *CHANGE_FLAGS,
        DRAIN_FLAG,
    )
    pipeline = Pipeline(
        "remove-node",
        Module("drain", report_unreachable_hosts, drain_node, wait_for_drain),
        Module("endpoint", configure_names, start_haproxy, set_endpoint_address, needs=["drain"]),
        Module("reset", remove_member_and_reset, needs=["endpoint"]),
        Module(
            "settings",
            configure_kubeadm,
            place_keys,
            schedule_approval,
            apply_cis_profile,
            validate_pools,
            configure_pools,
            upload_config,
            reconfigure_control_planes,
            reconfigure_kubelets,
            install_routes,
            needs=["reset"],
        ),
        Module("finish", delete_node, save_kubeconfig, needs=["settings"]),
    )

    def _leaving(self, states: Mapping[str, HostState]) -> Host | None:
        """The host that is listed under the name, or else the one that joined under it."""
        joined_as = {name: state.record.name for name, state in states.items() if state.record}
        listed = [host for host in self.spec.hosts if host.name == self.options.node]
        listed += [
            host for host in self.spec.hosts if joined_as.get(host.name) == self.options.node
        ]
        return listed[0] if listed else None

    def resets(self, name: str) -> bool:
        return name == self.options.node

    def scope(self, model: ClusterModel, runtime: Runtime[Cluster]) -> ClusterModel:
        """As it will be, without the node."""
        require_cluster(model, runtime)
        leaving = self._leaving(model.states)
        staying = [host for host in present_hosts(model) if host is not leaving]
        return replace(model, spec=replace(self.spec, hosts=staying))

    def validate(self, install: Installation, runtime: Runtime[Cluster]) -> None:
        for role in (CONTROL_PLANE, ETCD) if install.etcd.managed else (CONTROL_PLANE,):
            if not install.model.answering(role):
                raise InputError(
                    f"{self.options.node} is the last working host with the role {role}; add "
                    "another first, or use `delete` to end the whole cluster"
                )
        problems = [*install.unsafe_changes(), *install.control_plane.new_unmounted_flags()]
        refuse([*unfinished_work(install.model, "delete", "upgrade"), *problems])

    def changes(self, install: Installation) -> Changes:
        """The file may have renamed the host, and the cluster knows it by its record.

        If another host has since joined under that name or address, this one is only cleaned.
        """
        leaving = self._leaving(install.model.states)
        record = install.model.state(leaving).record if leaving else None
        taken = {each for host in install.spec.hosts for each in (host.name, host.address)}
        if record and taken.isdisjoint((record.name, record.address)):
            return Changes(remove=record.name, remove_address=record.address, leaving=leaving)
        address = leaving.address if leaving else ""
        return Changes(remove=self.options.node, remove_address=address, leaving=leaving)

    def question(self, install: Installation) -> Question:
        typed, joined_as = self.options.node, install.changes.remove
        node = typed if typed == joined_as else f"{typed}, which joined as {joined_as}"
        return Question(
            f"This drains {node}, takes it out of {self.spec.name} and erases what kubexm put on "
            "it.",
            answer=typed,
        )

    def closing_words(self, install: Installation) -> list[str]:
        leaving, lines = install.changes.leaving, []
        if leaving:
            lines.append(f"Take {leaving.name} out of {self.spec.path}, or `create` adds it again.")
        if not (leaving and leaving.name in install.model.states):
            lines.append(
                f"{self.options.node} itself was not cleaned. Should it come back, list it in the "
                "file and run remove-node again."
            )
        return lines


class Delete(Operation):
    name = "delete"
    summary = "remove the cluster from its hosts"
    may_ignore_errors = True
    configures = False
    takes_stopped_hosts = True
    pipeline = Pipeline("delete", Module("reset", report_unreachable_hosts, reset_hosts))

    def resets(self, name: str) -> bool:
        return True

    def validate(self, install: Installation, runtime: Runtime[Cluster]) -> None:
        """Whatever is left of a cluster may be deleted."""

    def question(self, install: Installation) -> Question | None:
        lines = ["This ends the cluster and erases its data on:"]
        for host in recorded_hosts(install.model):
            doubt = ", whose record is damaged" if install.model.state(host).damage else ""
            lines.append(f"  {host.name} ({host.address}){doubt}")
        return Question("\n".join(lines), answer=self.spec.name) if lines[1:] else None

    def closing_words(self, install: Installation) -> list[str]:
        return []


class Upgrade(Operation):
    name = "upgrade"
    summary = "bring the cluster to the file's version"
    upgrades = True
    arguments = (
        *CHANGE_FLAGS,
        NO_VERIFY_FLAG,
        DRAIN_FLAG,
        FORCE_DRAIN_FLAG,
        MAX_UNAVAILABLE_FLAG,
    )
    assumes = "a healthy cluster, one minor behind the file"
    installs = True
    pipeline = Pipeline(
        "upgrade",
        Module("check", check_cluster),
        Module("upload", stage_binaries, import_first_images, import_other_images, needs=["check"]),
        Module(
            "begin",
            begin_upgrade,
            write_drop_ins,
            configure_network_daemons,
            apply_cis_profile,
            add_etcd_user,
            configure_kubeadm,
            place_keys,
            schedule_approval,
            validate_pools,
            configure_pools,
            needs=["upload"],
        ),
        Module("etcd", upgrade_etcd, needs=["begin"]),
        Module(
            "control plane",
            repair_control_planes,
            upgrade_stacked_etcd,
            upgrade_control_planes,
            upload_config,
            needs=["etcd"],
        ),
        Module("nodes", upgrade_control_plane_nodes, upgrade_workers, needs=["control plane"]),
        Module(
            "services",
            install_kube_proxy,
            apply_network,
            install_dns,
            start_kube_vip,
            start_haproxy,
            guard_snapshots,
            install_tools,
            needs=["nodes"],
        ),
        Module("verify", save_kubeconfig, wait_for_nodes, needs=["services"]),
        Module("finish", finish_upgrade, needs=["verify"]),
        # After the finish, so that `create` may be used to mend what these three find.
        Module("rollouts", wait_for_rollouts, needs=["finish"]),
        Module("dns", wait_for_dns, needs=["finish"]),
        Module("proof", prove_pods, prove_services, needs=["finish"]),
    )

    def assumed_state(self, host: Host, version: str) -> HostState:
        return super().assumed_state(host, f"v1.{version_tuple(version)[1] - 1}.0")

    def validate(self, install: Installation, runtime: Runtime[Cluster]) -> None:
        model = install.model
        require_cluster(model, runtime)
        runtime.require(self.spec.hosts)
        if install.etcd.lost_hosts():
            raise InputError(install.etcd.loss_report())
        problems = [
            f"{host.name} has not joined in all its roles; run `create` first, with the cluster's "
            "present version"
            for host in self.spec.hosts
            if lacks_a_role(install, host)
        ]
        oldest = min((record.running.version for record in model.records), key=version_tuple)
        newest = max((record.installed.version for record in model.records), key=version_tuple)
        next_minor = version_tuple(oldest)[1] + 1
        if version_tuple(model.version) < version_tuple(newest):
            problems.append(
                f"{model.version} is older than the cluster's {newest}; the only way back is "
                "`restore`"
            )
        elif model.minor > next_minor:
            problems.append(
                f"{oldest} to {model.version} skips a minor; upgrade to v1.{next_minor} first"
            )
        if model.has_key_change_due and not model.upgrading:
            problems.append(
                "the Secrets' encryption is not yet as the file says; run `create` first, with "
                "the cluster's present version"
            )
        problems += [*install.etcd.image_problems(), *install.control_plane.new_unmounted_flags()]
        refuse([*problems, *unfinished_work(model, "upgrade"), *install.unsafe_changes()])

    def changes(self, install: Installation) -> Changes:
        return Changes(upgrades=True)


class RenewCertificates(Operation):
    name = "certs renew"
    summary = "renew every certificate but the CAs, even after expiry"
    configures = False
    pipeline = Pipeline(
        "certs-renew",
        Module(
            "renew",
            report_unreachable_hosts,
            renew_etcd_certificates,
            renew_kubelet_certificates,
            renew_control_plane_certificates,
            renew_serving_certificates,
        ),
        Module("verify", save_kubeconfig, wait_for_nodes, needs=["renew"]),
    )

    def validate(self, install: Installation, runtime: Runtime[Cluster]) -> None:
        require_cluster(install.model, runtime)
        problems = [*unfinished_work(install.model, "upgrade"), *install.unsafe_changes()]
        for host in install.spec.having(ETCD):
            state = install.model.state(host)
            if state.in_cluster and state.record and ETCD not in state.record.roles:
                problems.append(
                    f"{host.name} is no etcd member yet; run `create` first, or take that role out"
                )
        refuse(problems)

    def hosts(self, model: ClusterModel) -> list[Host]:
        return present_hosts(model)


class TakeBackup(Operation):
    name = "backup"
    summary = "save etcd, the CAs and the settings in one archive"
    arguments = (*RUN_FLAGS, Argument(*OUTPUT_FLAG.flags, **OUTPUT_FLAG.settings, dest="archive"))
    configures = False
    takes_stopped_hosts = True
    pipeline = Pipeline("backup", Module("backup", take_backup))

    def validate(self, install: Installation, runtime: Runtime[Cluster]) -> None:
        require_managed_etcd(install)
        require_cluster(install.model, runtime)

    def closing_words(self, install: Installation) -> list[str]:
        return []


class Defragment(Operation):
    name = "etcd defrag"
    summary = "give etcd its space back, also when it is full and the API is down"
    arguments = RUN_FLAGS
    configures = False
    pipeline = Pipeline(
        "etcd-defrag",
        Module("backup", report_unreachable_hosts, back_up_before_defrag),
        Module(
            "settings", add_etcd_user, reconfigure_etcd, reconfigure_stacked_etcd, needs=["backup"]
        ),
        Module("defragment", defragment_members, reopen_etcd, needs=["settings"]),
    )

    def validate(self, install: Installation, runtime: Runtime[Cluster]) -> None:
        require_managed_etcd(install, "defragment it")
        require_cluster(install.model, runtime)
        refuse([*unfinished_work(install.model, "upgrade"), *install.unsafe_changes()])
        install.etcd.refuse_unmendable_loss()

    def hosts(self, model: ClusterModel) -> list[Host]:
        return model.spec.having(CONTROL_PLANE, ETCD)

    def closing_words(self, install: Installation) -> list[str]:
        return []


class RotateKey(Operation):
    name = "secrets rotate-key"
    summary = "encrypt every Secret with a new key, or finish doing so"
    arguments = RUN_FLAGS
    configures = False
    pipeline = Pipeline(
        "secrets-rotate-key", Module("secrets", report_unreachable_hosts, place_keys, change_keys)
    )

    def assumed_state(self, host: Host, version: str) -> HostState:
        flags = [f"{ENCRYPTION_FLAG}={ENCRYPTION_CONFIG}"]
        return replace(super().assumed_state(host, version), path_flags=flags)

    def validate(self, install: Installation, runtime: Runtime[Cluster]) -> None:
        model = install.model
        require_cluster(model, runtime)
        runtime.require(model.control_planes)
        if model.secrets != ENCRYPTED:
            raise InputError("the file asks for no encryption; set spec.security.encryptSecrets")
        problems = [
            f"the API server on {host.name} is down or does not encrypt yet; run `create` first"
            for host in model.control_planes
            if not (Encryption(model).is_in_use_on(host) and model.state(host).api_ready)
        ]
        refuse(unfinished_work(model) or problems)

    def changes(self, install: Installation) -> Changes:
        return Changes(rotates_key=True)

    def hosts(self, model: ClusterModel) -> list[Host]:
        return [host for host in present_hosts(model) if host.roles & {CONTROL_PLANE, ETCD}]

    def closing_words(self, install: Installation) -> list[str]:
        return ["Every Secret is in the new key. Backups from now on also hold the old ones."]


class Restore(Operation):
    name = "restore"
    summary = "set the cluster back to a backup, on the same hosts or on fresh ones"
    arguments = (
        Argument("archive", type=Path, metavar="BACKUP", help="made by backup"),
        *CHANGE_FLAGS,
        NO_VERIFY_FLAG,
        Argument(
            "--snapshot",
            type=Path,
            metavar="FILE",
            help="take etcd's data from this later snapshot, such as the timer's",
        ),
    )
    installs = True
    takes_stopped_hosts = True  # a control plane may not have survived the power work
    pipeline = Pipeline(
        "restore",
        Module(
            "unpack",
            report_unreachable_hosts,
            check_containerd_file,
            record_fresh_hosts,
            run_pre_install_hooks,
            unpack_snapshot,
        ),
        Module(
            "host",
            begin_restore,
            release_hosts,
            record_hosts,
            write_drop_ins,
            install_kubeadm,
            configure_kubeadm,
            schedule_approval,
            validate_pools,
            configure_pools,
            apply_cis_profile,
            add_etcd_user,
            install_etcd_client,
            install_etcd,
            install_packages,
            configure_kernel,
            configure_time,
            configure_network_daemons,
            route_services,
            install_containerd,
            import_first_images,
            import_other_images,
            needs=["unpack"],
        ),
        Module(
            "restore",
            replace_etcd_data,
            place_keys,
            configure_names,
            install_kubelet,
            issue_etcd_certificates,
            bootstrap_etcd,
            needs=["host"],
        ),
        Module(
            "control plane",
            init_control_plane,
            restart_kubelets,
            upload_config,
            prepare_joins,
            join_nodes,
            needs=["restore"],
        ),
        Module(
            "endpoint",
            start_kube_vip,
            start_haproxy,
            set_endpoint_address,
            reconfigure_kubelets,
            needs=["control plane"],
        ),
        Module(
            "network", configure_bridge, remove_stale_bridge, install_routes, needs=["endpoint"]
        ),
        Module(
            "upkeep",
            schedule_snapshots,
            schedule_renewal,
            install_tools,
            delete_bootstrap_tokens,
            needs=["control plane"],
        ),
        Module(
            "verify",
            label_nodes,
            save_kubeconfig,
            report_unlisted_nodes,
            wait_for_nodes,
            finish_restore,
            needs=["network"],
        ),
        # After the restore is recorded as done, so that `create` may be used to finish this.
        Module("secrets", change_keys, needs=["verify"]),
        Module("finish", wait_for_dns, needs=["secrets"]),
        Module("proof", prove_pods, prove_services, needs=["secrets", "upkeep"]),
    )
    backup: Backup | None = None

    def open_inputs(self) -> None:
        self.backup = Backup(self.options.archive)
        if self.options.snapshot:
            self.backup.use_snapshot(self.options.snapshot)

    def target_version(self, bundle: Bundle | None) -> str:
        of_backup = self.backup.record.installed.version if self.backup and not bundle else ""
        return super().target_version(bundle) or of_backup

    def needs_bundle(self, model: ClusterModel) -> bool:
        return not all(state.record for state in model.states.values())

    def scope(self, model: ClusterModel, runtime: Runtime[Cluster]) -> ClusterModel:
        if not self.backup:
            return model
        saved = self.backup.record
        return replace(model, id=saved.cluster_id, restored_secrets=saved.secrets)

    def validate(self, install: Installation, runtime: Runtime[Cluster]) -> None:
        require_managed_etcd(install)
        runtime.require(self.spec.having(CONTROL_PLANE, ETCD))
        if self.backup:
            mismatches = self._mismatches(install, self.backup.record)
            mismatches = mismatches or list(self._key_problems(install, self.backup))
            unfinished = unfinished_work(install.model, "restore", "upgrade")
            refuse([*mismatches, *unfinished, *install.unsafe_changes()])

    def _key_problems(self, install: Installation, backup: Backup) -> Iterator[str]:
        """A snapshot may be newer than the backup, and the hosts may still have its keys."""
        held = {name for state in install.model.states.values() for name in state.key_names}
        if lacking := name_some(sorted(backup.keys_in_use() - held - {*keys_in(backup.keyring)})):
            yield (
                f"the snapshot has Secrets in the key {lacking}, which neither {backup.path} nor a "
                "host has; name a backup that was taken after that key was made"
            )
        if install.spec.security.ca.cert_file[:1] not in (
            [],
            [*backup.keys([f"{PKI}/ca.crt"]).values()],
        ):
            yield f"spec.security.ca is not the CA in {backup.path}; set it back"

    def _mismatches(self, install: Installation, saved: HostRecord) -> list[str]:
        model, path = install.model, self.options.archive
        other_ids = {record.cluster_id for record in model.records} - {saved.cluster_id}
        if saved.cluster_name != self.spec.name or other_ids:
            return [
                f"{path} is a backup of another cluster ({saved.cluster_name}, ID "
                f"{saved.cluster_id}); to put that one on these hosts, `delete` this one first"
            ]
        versions = {model.version}
        if not model.bundle:  # so the hosts keep the binaries that they have
            versions.update(record.installed.version for record in model.records)
        problems = [
            f"{path} is of {saved.installed.version}, not {version}; name a bundle of that version"
            for version in versions - {saved.installed.version}
        ]
        for key, value in install.fixed_settings.items():
            if saved.fixed.get(key, value) != value:
                problems.append(f"spec.{key} was {saved.fixed[key]} in the backup; set it back")
        return problems

    def changes(self, install: Installation) -> Changes:
        """On restored data every control plane runs kubeadm init, and so keeps its Node."""
        model = install.model
        workers = [host for host in model.answering(WORKER) if CONTROL_PLANE not in host.roles]
        return Changes(
            init=model.control_planes,
            join=[host for host in workers if not model.state(host).joined],
            new_etcd_members=model.answering(ETCD),
            restores=True,
            backup=self.backup,
        )

    def question(self, install: Installation) -> Question:
        name, archive = self.spec.name, self.options.archive
        return Question(f"This stops {name} and sets all its objects back to {archive}.", name)


class Chore(Operation):
    """Work on a cluster as it is, which applies nothing of the file."""

    configures = False

    def validate(self, install: Installation, runtime: Runtime[Cluster]) -> None:
        require_cluster(install.model, runtime)
        refuse(unfinished_work(install.model, "upgrade"))
        for host in self.named(install.model.answering()):
            if not install.model.state(host).in_cluster:
                runtime.recorder.emit("notice", f"{host.name} has not joined, and is left out")

    def hosts(self, model: ClusterModel) -> list[Host]:
        return present_hosts(model)

    def closing_words(self, install: Installation) -> list[str]:
        return []


class Reboot(Chore):
    name = "reboot"
    summary = "drain, patch and reboot the hosts in turn"
    arguments = (
        *RUN_FLAGS,
        LIMIT_FLAG,
        Argument(
            "--run",
            dest="script",
            type=Path,
            metavar="SCRIPT",
            help="a file on this machine, to run as root on each host once it is drained",
        ),
        MAX_UNAVAILABLE_FLAG,
        DRAIN_FLAG,
        FORCE_DRAIN_FLAG,
        Argument(
            "--timeout",
            type=positive,
            metavar="SECONDS",
            help="how long a host may take to come back (default: 900)",
        ),
        NO_VERIFY_FLAG,
    )
    proves = True
    pipeline = Pipeline(
        "reboot",
        Module("check", wait_for_api),
        Module("resume", resume_reboots, needs=["check"]),
        Module("control planes", reboot_control_planes, needs=["resume"]),
        Module("workers", reboot_workers, needs=["control planes"]),
        Module("verify", wait_for_reboots, needs=["workers"]),
        Module("proof", prove_pods, prove_services, needs=["verify"]),
        Module("finish", finish_reboots, needs=["proof"]),
    )

    def __init__(self, spec: Cluster, options: OperationOptions) -> None:
        super().__init__(spec, options)
        self.script = ""
        if options.script:
            try:
                self.script = decode_text(read_limited(options.script)).replace("\r\n", "\n")
            except DocumentError as error:
                raise InputError(f"--run {options.script}: {error}") from None
            if not self.script.strip() or "\0" in self.script:
                raise InputError(f"--run {options.script} is empty, or not text; name a script")

    def validate(self, install: Installation, runtime: Runtime[Cluster]) -> None:
        super().validate(install, runtime)
        named = self.named(self.spec.hosts)
        runtime.require(named)
        local = [host.name for host in named if host.local]
        refuse([f"kubexm runs on {name} itself; leave it out with --limit" for name in local])
        refuse(unfinished_work(install.model))

    def changes(self, install: Installation) -> Changes:
        return Changes(script=self.script)


class Stop(Chore):
    name = "stop"
    summary = "stop the workloads and then the cluster, until start"
    arguments = (
        *RUN_FLAGS,
        LIMIT_FLAG,
        YES_FLAG,
        Argument(
            "--grace",
            type=positive,
            metavar="SECONDS",
            help="how long containers may take to end (default: 60)",
        ),
        DRAIN_FLAG,
        FORCE_DRAIN_FLAG,
    )
    takes_stopped_hosts = True
    pipeline = Pipeline(
        "stop",
        Module("prepare", report_unreachable_hosts, back_up_before_stop, drain_before_stop),
        Module("stop", stop_hosts, needs=["prepare"]),
    )

    def validate(self, install: Installation, runtime: Runtime[Cluster]) -> None:
        super().validate(install, runtime)
        model = install.model
        rest = [host for host in members_of(model) if not is_within_limit(self.limit, host)]
        if not rest:
            return
        running = [host for host in rest if not model.state(host).is_stopped]
        members = [host for host in running if host in install.existing_etcd_members()]
        loses_quorum = model.etcd_hosts and len(members) <= len(model.etcd_hosts) // 2
        if loses_quorum or not any(model.state(host).api_ready for host in running):
            raise InputError(
                "the other hosts would have no control plane, or etcd no quorum; name fewer hosts, "
                "or stop the whole cluster without --limit"
            )

    def question(self, install: Installation) -> Question | None:
        hosts = self.named(members_of(install.model))
        if all(install.model.state(host).is_stopped for host in hosts):
            return None
        names = name_some(host.name for host in hosts)
        return Question(f"This stops every pod on {names}, until `start`.", self.spec.name)

    def closing_words(self, install: Installation) -> list[str]:
        return ["The hosts may be shut down now. They stay stopped until `start`."]


class Start(Chore):
    name = "start"
    summary = "start what stop has stopped"
    arguments = (*RUN_FLAGS, LIMIT_FLAG, NO_VERIFY_FLAG)
    proves = True
    takes_stopped_hosts = True
    pipeline = Pipeline(
        "start",
        Module("etcd", report_unreachable_hosts, release_hosts, start_etcd),
        Module("control planes", start_control_planes, needs=["etcd"]),
        Module("nodes", start_nodes, needs=["control planes"]),
        Module("proof", prove_pods, prove_services, needs=["nodes"]),
    )

    def validate(self, install: Installation, runtime: Runtime[Cluster]) -> None:
        super().validate(install, runtime)
        model = install.model
        left = [h for h in model.spec.hosts if not is_within_limit(self.limit, h)]
        down = {host for host in left if model.state(host).is_stopped}
        members = set(model.etcd_hosts)
        if down >= set(model.control_planes) or 2 * len(down & members) >= len(members) > 0:
            raise InputError(
                "no control plane would run, or too few members of etcd; add them to --limit"
            )


class LoadImages(Chore):
    name = "images load"
    summary = "bring images to the nodes, or to registry.privateRegistry"
    arguments = (
        Argument(
            "archives",
            nargs="+",
            type=Path,
            metavar="ARCHIVE",
            help="an OCI archive, a file from `docker save`, or a bundle",
        ),
        *RUN_FLAGS,
        LIMIT_FLAG,
        NO_VERIFY_FLAG,
    )
    pipeline = Pipeline(
        "images-load",
        Module("load", report_unreachable_hosts, load_images),
        Module("proof", prove_images, needs=["load"]),
    )
    images: Sequence[StoredImage] = ()

    def open_inputs(self) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        found: dict[tuple[str, str], StoredImage] = {}
        for path in self.options.archives:
            for image in read_images(path, self.spec.global_.signers, Path(self.scratch.name)):
                if found.setdefault((image.name, image.arch), image).digest != image.digest:
                    raise InputError(
                        f"{path}: {image.name} is given twice, with different contents; load one"
                    )
        self.images = list(found.values())
        if self.spec.registry.private_registry:
            push_steps(self.spec, self.images)  # it refuses names that would collide

    def validate(self, install: Installation, runtime: Runtime[Cluster]) -> None:
        super().validate(install, runtime)
        nodes = self.named(members_of(install.model, CONTROL_PLANE, WORKER))
        if not nodes:
            runtime.require(self.named(self.spec.hosts))
            raise InputError("--limit names no node of the cluster")
        facts = runtime.task_context().facts
        have = {facts[host.name].arch for host in nodes}
        for name, images in group_by(self.images, lambda image: image.name).items():
            if have.isdisjoint(image.arch for image in images):
                raise InputError(
                    f"{name} is for {images[0].arch}, and no node is; save it again for "
                    f"linux/{min(have)}"
                )

    def changes(self, install: Installation) -> Changes:
        return Changes(images=self.images)

    def closing_words(self, install: Installation) -> list[str]:
        registry = self.spec.registry
        lines = [f"{private_image_name(registry, i.name)} ({i.arch})" for i in self.images]
        if not registry.private_registry:
            lines = [f"{line}: {image.digest}" for line, image in zip(lines, self.images)]
            lines.append("A node that joins later needs the same command.")
        return lines


class Inspection(Chore):
    """It takes no lock, and works on whichever hosts answer, in whatever state they are."""

    locks = False
    takes_stopped_hosts = True

    def resets(self, name: str) -> bool:
        return True

    def validate(self, install: Installation, runtime: Runtime[Cluster]) -> None:
        """There need not be a cluster."""

    def hosts(self, model: ClusterModel) -> list[Host]:
        return model.spec.hosts


class Exec(Inspection):
    name = "exec"
    summary = "run a command as root on all hosts at once"
    arguments = (
        *RUN_FLAGS,
        LIMIT_FLAG,
        Argument(
            "--timeout",
            type=positive,
            metavar="SECONDS",
            help="when to end the command (default: 900)",
        ),
        Argument(
            "words", nargs="+", metavar="WORD", help="the command, after --; no shell reads it"
        ),
    )
    pipeline = Pipeline("exec", Module("exec", report_unreachable_hosts, run_command))

    def output(self, runtime: Runtime[Installation]) -> Output:
        found = command_outputs(runtime.shared)
        outputs = {host.name: found[host.name] for host in self.spec.hosts if host.name in found}
        return Output(grouped_outputs(outputs), {"outputs": outputs})


class Support(Inspection):
    name = "support"
    summary = "collect logs, settings and events in one archive, without secrets"
    arguments = (*RUN_FLAGS, LIMIT_FLAG, OUTPUT_FLAG)
    probes = STATUS_PROBES
    pipeline = Pipeline("support", Module("support", collect_support))

    def begin(self, runtime: Runtime[Installation]) -> None:
        files = support_files(runtime.shared)
        files["kubexm.txt"] = f"kubexm {__version__}, {datetime.now(timezone.utc):%F %T} UTC\n"
        for name, error in runtime.failures.items():
            files[f"hosts/{name}/unreachable.txt"] = scrub(f"{error}\n")
            runtime.recorder.emit("notice", f"nothing was collected from {name}: {error}")
        try:
            files["status.json"] = to_json(scrubbed(cluster_status(runtime)))
        except KubexmError as error:  # an API server that keeps crashing may answer only at first
            files["status.txt"] = scrub(f"{error}\n")

    def closing_words(self, install: Installation) -> list[str]:
        return [f"Wrote {self.options.output}. It names your hosts, addresses and pods."]


OPERATIONS: Sequence[type[Operation]] = (
    Create,
    AddNodes,
    Kubeconfig,
    RemoveNode,
    Delete,
    Upgrade,
    RenewCertificates,
    TakeBackup,
    Restore,
    Defragment,
    RotateKey,
    Reboot,
    Stop,
    Start,
    LoadImages,
    Exec,
    Support,
)


# ==================================================================================================
# Reports: the plan, the progress and the outcome, for people to read
# ==================================================================================================

REDRAW_SECONDS = 0.25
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
    """Without anything that a terminal would obey."""
    text = ESCAPE_SEQUENCES.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    return _UNPRINTABLE.sub("?", text)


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


# --- The hosts and the cluster --------------------------------------------------------------------


def findings_table(findings: Sequence[Finding]) -> str:
    rows = [["HOSTS", "CHECK", "RESULT", "PROBLEM", "FIX"]]
    for same in group_by(findings, lambda each: f"{each.check} {each.problem} {each.fix}").values():
        first, hosts = same[0], name_some((each.host for each in same), 3)
        result = "error" if first.fatal else "warning"
        rows.append([hosts, first.check, result, first.problem, first.fix])
    return table(rows)


def parts_table(parts: Sequence[BundlePart]) -> str:
    rows: list[Sequence[object]] = [["KIND", "NAME", "ARCH", "VERSION", "ORIGIN", "DIGEST"]]
    return table([*rows, *([each or "-" for each in part.values()] for part in parts)])


def certificates_table(certificates: Sequence[CertificateStatus]) -> str:
    rows = [["HOST", "CERTIFICATE", "EXPIRES", "DAYS LEFT"]]
    for each in certificates:
        left = "EXPIRED" if each["daysLeft"] < 0 else str(each["daysLeft"])
        rows.append([each["host"], each["path"], each["expires"], left])
    return table(rows)


def _yes_or_no(value: bool | None, yes: str, no: str) -> str:
    if value is None:
        return "-"
    return yes if value else no


def _nodes_table(nodes: Sequence[NodeStatus]) -> str:
    rows = [["NODE", "ROLES", "SSH", "READY", "API", "KUBELET", "RUNTIME", "CERT DAYS"]]
    for node in nodes:
        days = node["certificateDaysLeft"]
        row = [
            node["name"],
            ",".join(node["roles"]) or "-",
            _yes_or_no(node["reachable"], "ok", "DOWN"),
            _yes_or_no(node["ready"], "yes", "NO"),
            _yes_or_no(node["api"], "ok", "DOWN"),
            node["kubelet"] or "-",
            node["runtime"] or "-",
            "-" if days is None else str(days),
        ]
        rows.append(row)
    if any(node["proved"] is not None for node in nodes):
        proved = ["PROVED", *(_yes_or_no(node["proved"], "yes", "NO") for node in nodes)]
        rows = [[*row, cell] for row, cell in zip(rows, proved)]
    return table(rows)


def _members_table(members: Sequence[MemberStatus]) -> str:
    rows = [
        ["ETCD MEMBER", "ID", "HEALTHY", "ROLE", "VERSION", "SIZE", "IN USE", "QUOTA", "ALARMS"]
    ]
    for each in members:
        sizes = (each["sizeBytes"], each["inUseBytes"], each["quotaBytes"])
        row = [
            each["name"],
            each["id"] or "-",
            _yes_or_no(each["healthy"], "yes", "NO"),
            "leader" if each["leader"] else _yes_or_no(each["learner"], "learner", "-"),
            each["version"] or "-",
            *("-" if size is None else size_text(size) for size in sizes),
            ",".join(each["alarms"]) or "-",
        ]
        rows.append(row)
    return table(rows) if members else ""


def status_text(status: ClusterStatus) -> str:
    verdict = _yes_or_no(status["healthy"], "healthy", "NOT healthy")
    verdict = "stopped" if status["stopped"] else verdict
    errors = [f"{node['name']}: {node['error']}" for node in status["nodes"] if node["error"]]
    parts = [
        f"{status['name']} {status['version'] or ''}: {verdict}",
        _nodes_table(status["nodes"]),
        _members_table(status["etcd"]),
        "\n".join([*errors, *status["problems"], *status["differences"]]),
    ]
    return "\n\n".join(filter(None, parts))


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
    {version}
    autoRenewCerts: true
  security:
    profile: cis  # with an audit log, encrypted Secrets and verified kubelets; or none
  network:
    plugin: bridge  # or calico, flannel, none
    # bridge: {{mode: vxlan}}  # for a cloud that drops packets with pods' addresses
    # Neither range can change later, and neither may overlap your own networks.
    kubePodsCIDR: {pods}
    kubeServiceCIDR: {services}
"""


_COMPLETION = """\
_kubexm() {
  local words
  case "${COMP_WORDS[*]:1:$((COMP_CWORD - 1))} " in
@cases@
  esac
  case "${COMP_WORDS[COMP_CWORD-1]}" in -f|--file|-o|--output|--bundle|--cache) return ;; esac
  COMPREPLY=($(compgen -W "$words" -- "${COMP_WORDS[COMP_CWORD]}"))
}
complete -o default -F _kubexm kubexm kubexm.pyz"""


def warn(text: str) -> None:
    say(text, sys.stderr)


def open_cluster(args: argparse.Namespace, to_apply: bool = False) -> Cluster:
    cluster = load_cluster(args.file)
    reading = cluster.at().reading
    reading.raise_errors(also_deferred=to_apply)
    for warning in [*cluster.warnings, *(text for _, text in sorted(set(reading.deferred)))]:
        warn(f"warning: {cluster.path}: {redact(warning)}")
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

    def execute(
        self, runtime: Runtime[T], graph: ExecutionGraph, may_ignore_errors: bool = False
    ) -> int:
        ignore = self.cluster.global_.ignore_err
        if ignore and not may_ignore_errors:
            ignore = False
            warn(f"warning: global.ignoreErr does not apply to {graph.name}")
        engine = Engine(fail_fast=self.args.fail_fast, check=self.args.check, ignore_errors=ignore)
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

    def conclude(
        self, status: int, closing: Sequence[str] = (), output: Output | None = None
    ) -> int:
        """With --json or an `output`, stdout holds that alone and the words go to stderr."""
        if output and output.text and not self.args.json:
            say(output.text)
        text = summary(self.graph, self.result, None if self.log.error else self.log.path)
        if self.args.check and not status:
            text, would_change = check_report(self.graph, self.result)
            status, closing = EXIT_WOULD_CHANGE if would_change else 0, ()
        lines = [
            text,
            *(f"Note: {notice}" for notice in unique(self.terminal.notices)),
            *([] if status else closing),
        ]
        is_aside = self.args.json or output or status == EXIT_FAILED
        say("\n".join(lines), sys.stderr if is_aside else None)
        if self.args.json:
            say_json({**self.result.to_json(), **(output.members if output else {})})
        return status


def execute_quietly(runtime: Runtime[T], graph: ExecutionGraph) -> GraphResult:
    """For a command that has an output of its own."""
    result = Engine().execute(runtime, graph)
    if result.interrupted:
        raise Interrupted
    return result


def warn_of_versions(versions: Mapping[str, str]) -> None:
    for note in version_notes(versions, date.today()):
        warn(f"warning: {note}")


def say_json(value: object) -> None:
    say(json.dumps(value, indent=2))


def dry_run(
    args: argparse.Namespace, pipeline: Pipeline[T], runtime: Runtime[T], assumed: str
) -> int:
    graph = pipeline.plan(runtime.task_context())
    Engine().execute(runtime, graph, dry_run=True)
    if args.dot:
        say(plan_dot(graph))
    elif args.json:
        say_json(graph.to_json())
    else:
        say(plan_text(graph))
    warn(f"Dry run: nothing was contacted or written. It assumes {assumed}.")
    return 0


def confirm(question: Question, yes: bool) -> None:
    warn(question.warning)
    if not yes:
        warn(f"Type {question.answer} to go on:")
        typed = sys.stdin.readline().strip() if sys.stdin else ""
        if not typed or typed != question.answer:
            raise InputError("not confirmed, so nothing was changed; --yes skips the question")


def with_running_versions(model: ClusterModel, facts: Facts) -> Cluster:
    """The file, naming what the cluster runs, so that a kubexm with newer defaults changes none."""
    cluster, state = model.spec, model.state(model.primary)
    if not (state.joined and state.record):
        return cluster
    running = {
        "containerd": re.search(r" v?(\d+\.\d+\.\d+) ", facts.probes["containerd"]),
        "etcd-image": re.search(r":([\d.]+-\d+)$", state.record.installed.images.get("etcd", "")),
    }
    versions = {name: found[1] for name, found in running.items() if found}
    versions.update(cluster.artifacts.versions)
    return replace(cluster, artifacts=replace(cluster.artifacts, versions=versions))


def download_bundle(
    console: Console, runtime: Runtime[Cluster], model: ClusterModel, cluster: Cluster
) -> Bundle:
    """With none at hand, fetch one for the hosts' architectures, as `bundle build` would."""
    if cluster.global_.signers:
        raise InputError(
            f"there is no bundle.tar beside {cluster.path}, and global.signers allows no download; "
            "name a signed bundle with --bundle"
        )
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
    found = {runtime.connected[name].facts.arch for name in model.states}
    architectures, cache = sorted(found & ARCHITECTURES.keys()), cache_folder(console.args, cluster)
    wanted = BundleSpec(cluster, model.version, architectures, cache)
    building = runtime.with_config(wanted)
    if status := console.execute(building, BUILD_BUNDLE.plan(building.task_context())):
        raise SystemExit(console.conclude(status))
    bundle = Bundle(wanted.folder)
    bundle.verify(cluster.work_dir / "verified.json")
    return bundle


def cache_folder(args: argparse.Namespace, cluster: Cluster) -> Path:
    return Path(getattr(args, "cache", None) or cluster.work_dir / "cache").absolute()


@contextlib.contextmanager
def connect_for(operation: Operation, console: Console) -> Iterator[Runtime[Installation]]:
    """Everything up to the preflight: the bundle, connections, the hosts' states, refusals."""
    args, cluster = console.args, console.cluster
    bundle, probes = None, operation.probes
    if operation.installs:
        bundle, probes = find_bundle(cluster, args.bundle), preflight_probes(cluster)
        if bundle:
            bundle.verify(cluster.work_dir / "verified.json")
        refuse(missing_local_files(cluster))
    cluster.resolve_secrets()
    with connect(cluster, console.recorder, probes, operation.locks and not args.check) as runtime:
        states = set_aside_damaged(runtime, read_states(runtime), operation.resets)
        runtime.require([] if states else cluster.hosts)
        version = operation.target_version(bundle)
        model = make_model(cluster, states, bundle, version)
        if operation.installs and not (bundle or version):
            require_known_patch(model)
        if not bundle and operation.needs_bundle(model):
            prepare_operation(operation, model, runtime)  # any refusal comes before the download
            facts = runtime.connected[model.primary.name].facts
            wanted = cluster if operation.upgrades else with_running_versions(model, facts)
            bundle = download_bundle(console, runtime, model, wanted)
            model = make_model(cluster, states, bundle, model.version)
        if operation.installs:
            warn_of_versions(model.versions)
        yield prepare_operation(operation, model, runtime)


def require_preflight(runtime: Runtime[Installation]) -> None:
    if findings := preflight(runtime):
        warn(findings_table(findings))
    if any(each.fatal for each in findings):
        raise KubexmError(
            "the preflight failed, and nothing was changed. To waive a check, list its name under "
            "spec.preflight.skip"
        )


def operation_options(args: argparse.Namespace) -> OperationOptions:
    known = {each.name for each in fields(OperationOptions)}
    named = {key: value for key, value in vars(args).items() if key in known and value is not None}
    return OperationOptions(**named)


def run_operation(kind: type[Operation], args: argparse.Namespace) -> int:
    operation = kind(open_cluster(args, kind.configures), operation_options(args))
    if args.dry_run or args.dot:
        return dry_run(args, kind.pipeline, prepare_dry_run(operation), operation.assumes)
    if kind.configures:
        refuse(unreadable_files(operation.spec, operation.spec.at().reading.unreadable))
    operation.open_inputs()
    if getattr(args, "bundle", None) and not operation.installs:
        warn(f"warning: {kind.name} installs nothing, so --bundle is not used")
    console = Console(args, operation.spec, kind.pipeline.name)
    with console.listening(), connect_for(operation, console) as runtime:
        if operation.installs:
            require_preflight(runtime)
        graph = kind.pipeline.plan(runtime.task_context())
        if not args.check and (question := operation.question(runtime.config)):
            confirm(question, args.yes)
        operation.begin(runtime)
        status = console.execute(runtime, graph, operation.may_ignore_errors)
    closing = operation.closing_words(runtime.config)
    return console.conclude(status, closing, operation.output(runtime))


def run_preflight(args: argparse.Namespace) -> int:
    cluster = open_cluster(args, to_apply=True)
    bundle = find_bundle(cluster, args.bundle)
    if bundle:
        bundle.verify()
    else:
        warn("warning: there is no bundle to check; name one with --bundle")
    refuse(missing_local_files(cluster))
    with connect_read_only(cluster, preflight_probes(cluster), bundle) as runtime:
        findings = [
            Finding(name, "login", redact(str(why)), "") for name, why in runtime.failures.items()
        ]
        findings += preflight(runtime)
    if args.json:
        say_json([vars(each) for each in findings])
    elif findings:
        say(findings_table(findings))
    else:
        say(f"{plural(len(cluster.hosts), 'host')} passed every check.")
    return EXIT_FAILED if any(each.fatal for each in findings) else 0


def run_status(args: argparse.Namespace) -> int:
    with connect_read_only(open_cluster(args), STATUS_PROBES, lock=args.deep) as runtime:
        status = cluster_status(runtime)
        if args.deep and (proving := deep_runtime(runtime, status)).hosts:
            add_proof(status, execute_quietly(proving, DEEP_STATUS.plan(proving.task_context())))
    warn_of_versions({"kubernetes": status["version"] or ""})
    if args.json:
        say_json(status)
    else:
        say(status_text(status))
    return 0 if status["healthy"] else EXIT_FAILED


def run_certs_check(args: argparse.Namespace) -> int:
    with connect_read_only(open_cluster(args), {"certificates": CERTIFICATE_PROBE}) as runtime:
        found = certificate_status(runtime)
    for name, error in runtime.failures.items():
        warn(f"{name}: {redact(str(error))}")
    if args.json:
        say_json({"certificates": found, "unreachable": list(runtime.failures)})
    else:
        say(certificates_table(found))
    due = [each for each in found if each["daysLeft"] < args.warn_days]
    if due:
        warn(
            f"{plural(len(due), 'certificate')} within {args.warn_days} days of expiry; "
            "`certs renew` renews all but the CAs"
        )
    elif not found:
        warn("no host has a certificate")
    return EXIT_FAILED if due or not found or runtime.failures else 0


def run_validate(args: argparse.Namespace) -> int:
    cluster = open_cluster(args, to_apply=True)
    install = Installation(make_model(cluster, {}))
    refuse([*install.unsafe_changes(), *install.control_plane.new_unmounted_flags()])
    authority = cluster.security.ca
    if authority.cert_file and authority.key_file and os.access(authority.key_file, os.R_OK):
        cluster.ca_key()
    elif authority.cert_file:
        warn("warning: there is no key for spec.security.ca; only a running cluster can do without")
    for addon in cluster.addons:
        if addon.charts:  # not on reading: a file with such a mistake must still serve `delete`
            chart_assignments(addon)
    try:
        cluster.resolve_secrets(prompt=False)
        refuse(missing_local_files(cluster))
    except InputError as error:  # the file may be meant for another machine
        warn(f"warning: {redact(str(error))}")
    warn_of_versions({**cluster.artifacts.versions, "kubernetes": cluster.kubernetes.version})
    say(
        f"{cluster.path} is valid: {plural(len(cluster.having(CONTROL_PLANE)), 'control plane')}, "
        f"{plural(len(cluster.having(WORKER)), 'worker')}, "
        f"{plural(len(cluster.having(ETCD)), 'etcd member')}."
    )
    return 0


def free_ranges(addresses: Sequence[str]) -> list[str]:
    """For the pods and the Services: the first two usual ranges that hold none of the hosts."""
    hosts = [ipaddress.IPv4Address(address) for address in addresses]
    usual = ("10.244.0.0/16", "10.96.0.0/16", "172.28.0.0/16", "172.29.0.0/16")
    free = [
        each for each in usual if not any(host in ipaddress.IPv4Network(each) for host in hosts)
    ]
    if len(free) < 2:
        raise InputError("these addresses overlap the usual ranges; write the file by hand")
    return free[:2]


def starter_file(
    name: str, user: str, addresses: Sequence[str], control_planes: int, version: str = ""
) -> str:
    hosts = []
    for number, address in enumerate(addresses, 1):
        roles = f"{CONTROL_PLANE}, {ETCD}" if number <= control_planes else WORKER
        hosts.append(f"    - {{name: node{number}, address: {address}, roles: [{roles}]}}")
    pods, services = free_ranges(addresses)
    unnamed = f"# version: {DEFAULT_VERSIONS['kubernetes']}  # by default, the bundle's"
    return _STARTER.format(
        api_version=API_VERSION,
        name=json.dumps(name),
        user=json.dumps(user),
        hosts="\n".join(hosts),
        version=f"version: {json.dumps(version)}" if version else unnamed,
        pods=pods,
        services=services,
    )


def require_valid_starter(text: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        save_text(Path(scratch, "cluster.yaml"), text)
        try:
            load_cluster(Path(scratch, "cluster.yaml"))
        except InputError as error:
            mistakes = re.sub(r"line \d+: ", "", str(error).partition("\n")[2])
            raise InputError(f"these arguments make no valid cluster file:\n{mistakes}") from None


def save_starter(path: Path, text: str) -> None:
    if path.exists():
        raise InputError(f"{path} exists; name another file, or remove that one")
    save_text(path, to_json(parse_yaml(text)[0]) if path.suffix.lower() == ".json" else text)
    warn(f"Wrote {path}. Next: kubexm preflight -f {quote(str(path))}")


def run_init(args: argparse.Namespace) -> int:
    addresses = args.addresses
    refuse([f"{each!r} is not an IPv4 address" for each in addresses if not is_ipv4(each)])
    control_planes = args.control_planes or (3 if len(addresses) >= 5 else 1)
    if control_planes > len(addresses):
        raise InputError(f"--control-planes {control_planes} needs as many addresses")
    text = starter_file(args.name, args.user, addresses, control_planes, args.kubernetes)
    require_valid_starter(text)
    warn_of_versions({"kubernetes": args.kubernetes})
    if args.output:
        save_starter(args.output, text)
    else:
        say(text.rstrip("\n"))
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
        return dry_run(args, pipeline, builder.offline(), "that nothing has been transferred yet")
    console = Console(args, cluster, pipeline.name)
    with console.listening(), replace(builder, recorder=console.recorder).build() as runtime:
        status = console.execute(runtime, pipeline.plan(runtime.task_context()))
    return console.conclude(status, () if status else then())


def newest_patch(cluster: Cluster) -> str:
    with RuntimeBuilder(cluster, [], cluster.work_dir).build() as runtime:
        graph = RESOLVE_VERSION.plan(runtime.task_context())
        [result] = execute_quietly(runtime, graph).node_results.values()
        if result.status is not Status.SUCCESS:
            cause = result.host_results[CONTROL_NODE].message
            raise KubexmError(f"{cause}. Or write spec.kubernetes.version in full")
        return str(
            runtime.cache(graph.nodes[0], runtime.control_node, "pipeline").get(NEWEST_PATCH)
        )


def refuse_to_overwrite(output: Path, *inputs: Path) -> None:
    for path in inputs:
        if path.resolve() == output.resolve():
            raise InputError(f"{output} is also read by this command; write to another file")
        if path.resolve() in output.resolve().parents:
            raise InputError(f"{output} is inside {path}; write it somewhere else")


def run_bundle_build(args: argparse.Namespace) -> int:
    cluster = open_cluster(args)
    architectures = (
        args.arch
        or cluster.artifacts.architectures
        or sorted({spec.arch or "amd64" for spec in cluster.specs.values()})
    )
    wanted = BundleSpec(
        cluster,
        cluster.kubernetes.assumed_version,
        unique(architectures),
        cache_folder(args, cluster),
    )
    is_real, base = not (args.dry_run or args.dot), None
    if args.base and is_real:
        refuse_to_overwrite(args.output, args.base)
        base = open_trusted(args.base, cluster.global_.signers)
    if cluster.kubernetes.version and not cluster.kubernetes.full_version and is_real:
        keeps_patch = base and base.version and cluster.kubernetes.allows(base.version)
        version = base.version if base and keeps_patch else newest_patch(cluster)
        wanted = replace(wanted, version=version)

    def pack() -> list[str]:
        whole = Bundle(wanted.folder)
        if base:
            whole.verify()
            write_partial(
                args.output, whole, whole.new_listing(wanted.versions, wanted.origins), base
            )
        else:
            whole.pack(args.output, wanted.versions, wanted.origins)
        warn_of_versions(wanted.versions)
        return [describe_package(args.output)]

    return run_local(args, cluster, BUILD_BUNDLE, wanted, pack)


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


def open_package(path: Path) -> Package:
    package = Package(path)
    return package if package.is_partial else Bundle(path)


def describe_package(path: Path) -> str:
    package = open_package(path)
    if isinstance(package, Bundle):
        return describe_bundle(package)
    size = size_text(sum(each.size for each in package.files.values()))
    return f"{path}: a partial bundle of {size}; `bundle merge` joins it to its base"


def run_bundle_pack(args: argparse.Namespace) -> int:
    if args.folder.resolve() in args.output.resolve().parents:
        raise InputError(f"{args.output} is inside {args.folder}; write it somewhere else")
    Bundle(args.folder).pack(args.output)
    say(describe_bundle(Bundle(args.output)))
    return 0


def run_bundle_verify(args: argparse.Namespace) -> int:
    bundle = open_package(args.path)
    signer = bundle.signer(args.signers) if args.signers else ""
    bundle.verify()
    say(describe_package(args.path))
    if signer:
        say(f"It is signed by {signer}.")
    elif bundle.signatures:
        say("Its signature was not checked; --signers FILE does that.")
    if bundle.index:
        say("Every checksum matches.")
    else:
        say(
            f"It has no {BUNDLE_INDEX}, so only its layout was checked; `bundle pack` adds "
            "checksums."
        )
    return 0


def run_bundle_sign(args: argparse.Namespace) -> int:
    open_package(args.path).sign(args.key)
    say(f"{args.path} is signed.")
    return 0


def run_bundle_merge(args: argparse.Namespace) -> int:
    refuse_to_overwrite(args.output, args.base, args.partial)
    part = Package(args.partial)
    signer = part.signer(args.signers) if args.signers else ""
    if Package(args.base).is_partial:
        raise InputError(f"{args.base} is partial; name the whole base first, then the partial one")
    merge_bundles(Bundle(args.base), part, args.output)
    say(describe_package(args.output))
    if signer:
        say(f"It is signed by {signer}.")
    return 0


def run_bundle_list(args: argparse.Namespace) -> int:
    bundle = open_trusted(args.path, args.signers)
    if args.sbom:
        say_json(bill_of_materials(bundle))
    elif args.json:
        say_json(bundle_parts(bundle))
    else:
        say(parts_table(bundle_parts(bundle)))
    return 0


def completion_cases(parser: argparse.ArgumentParser, typed: str = "") -> Iterator[str]:
    """Made from the parser, so that they cannot fall behind. The longest command comes first."""
    offered: list[str] = []
    for action in parser._actions:
        offered += action.option_strings or action.choices or ()
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                yield from completion_cases(child, f"{typed}{name} ")
    yield f"    '{typed}'*) words='{' '.join(offered)}' ;;"


def run_completion(args: argparse.Namespace) -> int:
    if args.shell == "zsh":
        say("autoload -U +X compinit bashcompinit && compinit && bashcompinit")
    say(_COMPLETION.replace("@cases@", "\n".join(completion_cases(make_parser()))))
    return 0


@dataclass(frozen=True)
class Subcommand:
    name: str
    summary: str
    run: Callable[[argparse.Namespace], int]
    arguments: Sequence[Argument]


_INIT_ARGUMENTS = [
    Argument("addresses", nargs="+", metavar="ADDRESS", help="the hosts, control planes first"),
    Argument("--name", default="my-cluster", help="the cluster's name"),
    Argument("--user", default="root", help="whom to log in as"),
    Argument(
        "--version",
        dest="kubernetes",
        default="",
        metavar="VERSION",
        help="of Kubernetes, such as v1.36.4 or v1.36 (default: the bundle's)",
    ),
    Argument("--control-planes", type=positive, metavar="N", help="default: 3 from five hosts on"),
    Argument("-o", "--output", type=Path, metavar="FILE", help="default: stdout"),
]
_WARN_DAYS_FLAG = Argument(
    "--warn-days",
    type=int,
    default=30,
    metavar="N",
    help="exit 1 if any expires sooner (default: 30)",
)
_ARCH_FLAG = Argument(
    "--arch",
    action="append",
    choices=list(ARCHITECTURES),
    help="may be repeated (default: the hosts' arch, else amd64)",
)
_CACHE_FLAG = Argument("--cache", type=Path, metavar="DIR", help="default: in the work directory")
_BASE_FLAG = Argument(
    "--base", type=Path, metavar="OLD", help="write only what this earlier bundle lacks"
)
_BUNDLE_ARGUMENT = Argument("path", type=Path, metavar="BUNDLE")
_SIGNERS_FLAG = Argument(
    "--signers",
    type=Path,
    metavar="FILE",
    help="refuse it unless one of these has signed it; in ssh-keygen's allowed signers format",
)
_GROUPS = {
    "bundle": "make, check and load the file that crosses the air gap",
    "certs": "check or renew certificates",
    "etcd": "look after etcd's database",
    "images": "bring further images to a cluster",
    "secrets": "look after the key with which Secrets are encrypted",
}
SUBCOMMANDS = [
    Subcommand("init", "write a cluster file to start from", run_init, _INIT_ARGUMENTS),
    Subcommand("validate", "check a cluster file", run_validate, [FILE_FLAG]),
    Subcommand(
        "preflight",
        "check the hosts, changing nothing",
        run_preflight,
        [FILE_FLAG, BUNDLE_FLAG, JSON_FLAG],
    ),
    *(
        Subcommand(kind.name, kind.summary, partial(run_operation, kind), kind.arguments)
        for kind in OPERATIONS
    ),
    Subcommand(
        "status",
        "show the cluster's health; exit 1 if it is not healthy",
        run_status,
        [
            FILE_FLAG,
            JSON_FLAG,
            switch("--deep", "also prove, with a pod on each node, that traffic works"),
        ],
    ),
    Subcommand(
        "certs check",
        "list when each certificate expires",
        run_certs_check,
        [FILE_FLAG, JSON_FLAG, _WARN_DAYS_FLAG],
    ),
    Subcommand(
        "bundle build",
        "download all that a cluster file needs into one tar",
        run_bundle_build,
        [*RUN_FLAGS, OUTPUT_FLAG, _ARCH_FLAG, _CACHE_FLAG, _BASE_FLAG],
    ),
    Subcommand(
        "bundle pack",
        "make a tar, with checksums, of a folder in the bundle's layout",
        run_bundle_pack,
        [Argument("folder", type=Path, metavar="DIR"), OUTPUT_FLAG],
    ),
    Subcommand(
        "bundle verify",
        "read a bundle through and check it",
        run_bundle_verify,
        [_BUNDLE_ARGUMENT, _SIGNERS_FLAG],
    ),
    Subcommand(
        "bundle sign",
        "sign a bundle, in place, with an SSH key",
        run_bundle_sign,
        [
            _BUNDLE_ARGUMENT,
            Argument(
                "--key", type=Path, required=True, help="a private key, or an agent's public one"
            ),
        ],
    ),
    Subcommand(
        "bundle merge",
        "make a whole bundle of a partial one and its base",
        run_bundle_merge,
        [
            Argument("base", type=Path, metavar="BASE"),
            Argument("partial", type=Path, metavar="PARTIAL"),
            OUTPUT_FLAG,
            _SIGNERS_FLAG,
        ],
    ),
    Subcommand(
        "bundle list",
        "show a bundle's programs and images, with versions, origins and digests",
        run_bundle_list,
        [_BUNDLE_ARGUMENT, JSON_FLAG, switch("--sbom", "print them as CycloneDX"), _SIGNERS_FLAG],
    ),
    Subcommand(
        "bundle push",
        "load a bundle's images into registry.privateRegistry",
        run_bundle_push,
        [*RUN_FLAGS, BUNDLE_FLAG],
    ),
    Subcommand(
        "completion",
        "print shell completion: source <(kubexm completion bash)",
        run_completion,
        [Argument("shell", choices=["bash", "zsh"])],
    ),
]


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
    for command in SUBCOMMANDS:
        group, _, word = command.name.rpartition(" ")
        if group not in groups:
            parent = groups[""].add_parser(group, help=_GROUPS[group])
            groups[group] = parent.add_subparsers(dest="action", metavar="ACTION", required=True)
        child = groups[group].add_parser(
            word, help=command.summary, description=command.summary, allow_abbrev=False
        )
        for argument in command.arguments:
            child.add_argument(*argument.flags, **argument.settings)
        child.set_defaults(function=command.run)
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
            if output and "file" in args and output.resolve() == args.file.resolve():
                raise InputError(f"{output} is the cluster file; write to another")
        return int(args.function(args))
    except (KeyboardInterrupt, Interrupted):
        warn("kubexm: interrupted; the same command carries on")
        return EXIT_INTERRUPTED
    except KubexmError as error:
        warn(f"kubexm: {redact(str(error))}")
        return EXIT_INPUT if isinstance(error, InputError) else EXIT_FAILED
    except OSError as error:
        warn(f"kubexm: {error.filename or 'this machine'}: {error.strerror or error}")
        return EXIT_FAILED


if __name__ == "__main__":
    sys.exit(main())
