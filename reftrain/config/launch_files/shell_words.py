"""Bash word expansion over a syntax tree: quotes, variables, arrays, arithmetic and tests. Nothing is run."""

import glob
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tree_sitter import Node

from reftrain.config import unknown
from reftrain.config.launch_files.shell_syntax import arguments, commands_in, parse, source_of
from reftrain.errors import InputError

# Where one word ends and the next begins, in the middle of an expansion.
_BREAK = "\2"
# Keeps a pair of empty quotes alive as a word.
_QUOTES = "\3"
_EXPANSIONS = {"expansion", "simple_expansion", "arithmetic_expansion", "command_substitution"}
_LONGEST_VALUE = 1 << 20
_LONGEST_TRIMMED = 4096  # trimming tries every length
# A few lines can double a value for ever. Work is counted in characters handled, and this is seconds of it.
_MOST_WORK = 1 << 26
PARSING_COST = 16


def _divide(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": lambda left, right: left - right * _divide(left, right),
    "**": lambda left, right: pow(left, right, 2**64),
    "<<": lambda left, right: left << right % 64,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


@dataclass
class Scope:
    """Variables, each a list of words, and the expansions that read them."""

    variables: dict[str, list[str]]
    environment: Mapping[str, str]
    file: str = ""
    line_offset: int = 0
    unread: str | None = None  # a sourced file that could have set anything
    work: int = 0

    def spend(self, work: int) -> None:
        self.work += work
        if self.work > _MOST_WORK:
            raise InputError(
                f"{self.file} expands too far: following it takes more than {_MOST_WORK // 2**20} MiB of text"
            )

    def place(self, node: Node) -> str:
        return f"line {node.start_point[0] + 1 + self.line_offset} of {self.file}"

    def opaque(self, node: Node) -> str:
        return unknown.mark(f"`{source_of(node).splitlines()[0][:60]}` on {self.place(node)}")

    def lookup(self, name: str) -> list[str] | None:
        if name == "#":
            return [str(len(self.variables["@"]))]
        if name in self.variables:
            return self.variables[name]
        return [self.environment[name]] if name in self.environment else None

    def words(self, nodes: Iterable[Node]) -> list[str]:
        """The arguments that `nodes` become."""
        text = _BREAK.join(self._expand(node, split=True) for node in nodes)
        return [word.replace(_QUOTES, "") for word in text.split(_BREAK) if word]

    def string(self, node: Node) -> str:
        """The value of `node` where nothing is split, as in an assignment."""
        return self._expand(node, split=False).replace(_BREAK, " ").replace(_QUOTES, "")

    def interpolate(self, text: str, line: int) -> str:
        """`text` with its variables expanded and its quotes left alone, as in a here-document."""
        self.spend(PARSING_COST * len(text))
        if not set(text) & set("$`"):
            return text
        root = parse(f'text="{_with_literal_quotes(text)}"')
        self.line_offset += line
        try:
            value = None if root.has_error else root.named_children[0].child_by_field_name("value")
            if value is None:
                return unknown.mark(f"{text!r:.60} on {self.place(root)} is not valid bash")
            return self.string(value)
        except RecursionError:
            raise InputError(f"the variables on {self.place(root)} nest too deeply") from None
        finally:
            self.line_offset -= line

    def pattern(self, node: Node) -> str:
        """The same as a glob, in which whatever was quoted stands for itself."""
        if node.type == "concatenation":
            return "".join(map(self.pattern, node.children))
        text = self.string(node)
        return glob.escape(text) if node.type in ("string", "raw_string") and not unknown.why(text) else text

    def _expand(self, node: Node, split: bool) -> str:
        source = source_of(node)
        self.spend(len(source) + 16)
        if node.type in _EXPANSIONS:
            text = self._substitute(node, split)
            self.spend(len(text))
            return text if len(text) < _LONGEST_VALUE else self.opaque(node)
        match node.type:
            case "concatenation" | "command_name":
                return "".join(_gap_before(child, split) + self._expand(child, split) for child in node.children)
            case "raw_string":
                return _QUOTES + source[1:-1]
            case "string":
                text = "".join(self._quoted_parts(node))
                return text if re.fullmatch(r'"\$(@|\{(\w+\[@\]|@)\})"', source) else _QUOTES + text
            case "regex" | "extglob_pattern" if "$" in source:
                pass  # the grammar leaves variables in patterns unparsed
            case "word" | "variable_name" | "number" | "extglob_pattern" | "regex" | "test_operator" if (
                not node.children
            ):
                if source.startswith("~/") and not (node.prev_sibling and _is_joined(node)):
                    source = os.path.expanduser(source)
                # Unquoted blanks occur inside ${name:-a b}.
                return re.sub(r"\\\n|\\(.)|(\s)", lambda m: m[1] or (m[2] and _blank(m[2], split)) or "", source)
        return self.opaque(node) if node.is_named else source

    def _quoted_parts(self, node: Node) -> Iterator[str]:
        source, position = node.text or b"", 1
        for child in node.named_children:
            if child.type in _EXPANSIONS:
                # The grammar counts blanks before a dollar sign as part of the expansion.
                blanks = re.match(rb"[^$`]*", child.text or b"")
                start = child.start_byte - node.start_byte + (blanks.end() if blanks else 0)
                yield _unescape(source[position:start])
                yield self._expand(child, split=False)
                position = child.end_byte - node.start_byte
        yield _unescape(source[position:-1])

    def _substitute(self, node: Node, split: bool) -> str:
        if node.type == "command_substitution":
            path = self._path_from(node.named_children)
            return self.opaque(node) if path is None else re.sub(r"\s+", _BREAK, path) if split else path
        if node.type == "arithmetic_expansion":
            return str(self.arithmetic(node.named_children[-1])) if node.named_children else "0"
        parts = [child for child in node.children[1:] if child.type != "}"]
        if len(parts) == 2 and parts[0].type == "#":
            values, many = self._values(parts[1])[1:]
            joined = "".join(values or [])
            return self.opaque(node) if unknown.why(joined) else str(len(values or [] if many else joined))
        if not parts or not parts[0].is_named:
            return self.opaque(node)
        name, values, many = self._values(parts[0])
        action = parts[1].type if len(parts) > 1 else None
        text = (_BREAK if many == "@" else " ").join(values) if values is not None else self._unset(name, node)
        seen = "" if values is None else unknown.as_shell_sees(text)
        if action and seen is None:
            return text
        absent = values is None or (not seen and str(action).startswith(":"))
        match action:
            case ":-" | "-" if values is None and self.unread and not parts[2:]:
                pass
            case "," | ",," | "^" | "^^" if seen == text and len(parts) == 2:
                cut = None if len(action) == 2 else 1
                text = (text[:cut].lower() if action[0] == "," else text[:cut].upper()) + text[cut or len(text) :]
            case ":-" | "-" if absent:
                return "".join(self._expand(part, split) for part in parts[2:])
            case ":+" | "+":
                return "" if absent else "".join(self._expand(part, split) for part in parts[2:])
            case ":=" | "=" if absent:
                text = "".join(map(self.string, parts[2:]))
                self.variables[name] = [text]
            case "#" | "##" | "%" | "%%" if seen == text and len(text) <= _LONGEST_TRIMMED:
                self.spend(16 * len(text))
                text = _trim(text, action, "".join(map(self.string, parts[2:])))
            case None | ":-" | "-" | ":=" | "=" | ":?" | "?":
                pass
            case _:
                return self.opaque(node)
        return re.sub(r"[ \t\n]+", _BREAK, text) if split else text

    def _path_from(self, statements: list[Node]) -> str | None:
        """The output of the few commands with which scripts find their own folder."""
        words = [word for command in commands_in(statements) for word in self.words(arguments(command)) if word != "--"]
        match [] if unknown.why("".join(words)) else words:
            case ["pwd"]:
                return os.getcwd()
            case ["dirname", path]:
                return os.path.dirname(path.rstrip("/")) or ("/" if path.startswith("/") else ".")
            case ["cd", path, "pwd"]:
                return os.path.abspath(path)
            case ["realpath", path] | ["readlink", "-f", path]:
                return os.path.realpath(path)
        return None

    def _unset(self, name: str, node: Node) -> str:
        if self.unread:
            return unknown.mark(f"${name} on {self.place(node)} may be set by {self.unread}")
        return unknown.mark(f"${name} on {self.place(node)} is not set", unset=True)

    def _values(self, node: Node) -> tuple[str, list[str] | None, str | None]:
        """The name, its values if it is set, and `@` or `*` if the whole array was asked for."""
        name, index = (node.named_children[:2]) if node.type == "subscript" else (node, None)
        selector = source_of(index or name)
        values = self.lookup("@" if source_of(name) == "*" else source_of(name))
        if selector in ("@", "*"):
            if values is None and self.unread:
                values = [self._unset(source_of(name), node)]
            return source_of(name), values or [], selector
        if re.fullmatch(r"\d{1,9}", source_of(name)) and selector != "0" and not index:
            return selector, self.variables["@"][int(selector) - 1 : int(selector)] or None, None
        position = self.arithmetic(index) if index else 0
        if isinstance(position, str):
            return source_of(name), [position], None
        if index and (doubt := unknown.why("".join(values or []))):
            return source_of(name), [unknown.mark(doubt)], None  # an unknown word may stand for several
        return source_of(name), (values or [])[position:][:1] or None, None

    def arithmetic(self, node: Node) -> int | str:
        """An integer, or the mark of why it is unknown."""
        if node.type == "parenthesized_expression":
            return self.arithmetic(node.named_children[0])
        if node.type in ("binary_expression", "unary_expression"):
            operands = [0, *map(self.arithmetic, node.named_children)][-2:]
            left, right = operands
            if isinstance(left, str) or isinstance(right, str):
                return left if isinstance(left, str) else right
            try:
                return (_OPERATORS[node.children[-2].type](left, right) + 2**63) % 2**64 - 2**63
            except (KeyError, ZeroDivisionError, ValueError):
                return self.opaque(node)
        source = source_of(node)
        values = self.lookup(source) if source.isidentifier() else [self.string(node)]
        text = values[0] if values else self._unset(source, node)
        if unknown.why(text):
            return unknown.mark(str(unknown.why(text)))
        return int(text) if re.fullmatch(r"\s*-?(0|[1-9]\d{0,18})\s*", text) else self.opaque(node)


def _with_literal_quotes(text: str) -> str:
    """For use between double quotes. Inside `${...}`, a quote still quotes."""
    parts = []
    open_marks: list[str] = []
    for token in re.findall(r'\\.|\$\{|["}]|[^\\$"}]+|.', text, re.DOTALL):
        innermost = open_marks[-1] if open_marks else None
        if (innermost, token) in (("${", "}"), ('"', '"')):
            open_marks.pop()
        elif token == "${" or (innermost and token == '"'):
            open_marks.append(token)
        elif not innermost and token in ('"', '\\"'):
            token = "".join(f"\\{character}" for character in token)
        parts.append(token)
    return "".join(parts)


def _is_joined(node: Node) -> bool:
    return node.parent is not None and node.parent.type == "concatenation"


def _blank(blank: str, split: bool) -> str:
    return _BREAK if split else blank


def _gap_before(node: Node, split: bool) -> str:
    """Inside ${name:+a "b"}, the grammar leaves the blank out of both parts."""
    before = node.prev_sibling
    return _blank(" ", split) if before and before.end_byte < node.start_byte else ""


def _unescape(quoted: bytes) -> str:
    return re.sub(r'\\\n|\\([$`"\\])', lambda found: found[1] or "", quoted.decode(errors="surrogateescape"))


def _trim(text: str, action: str, pattern: str) -> str:
    """${name#pattern} and its three relatives."""
    lengths = range(len(text), -1, -1) if len(action) == 2 else range(len(text) + 1)
    for length in lengths:
        if action[0] == "#" and fnmatchcase(text[:length], pattern):
            return text[length:]
        if action[0] == "%" and fnmatchcase(text[len(text) - length :], pattern):
            return text[: len(text) - length]
    return text


_UNARY: dict[str, Callable[[str], bool]] = {
    "-z": operator.not_,
    "-n": bool,
    "-e": os.path.exists,
    "-f": os.path.isfile,
    "-d": os.path.isdir,
}
_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def negate(status: bool | None) -> bool | None:
    return None if status is None else not status


def evaluate_test(words: Sequence[str], *, patterns: bool) -> bool | None:
    """`test`, `[ ]` and `[[ ]]` on expanded words. None means that the answer cannot be known.

    With `patterns`, as in `[[ ]]`, the right side of a string comparison is a glob.
    """
    if "(" in words:
        return None
    for joiners, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        for i, word in enumerate(words):
            if word in joiners and 0 < i < len(words) - 1:
                sides = [evaluate_test(side, patterns=patterns) for side in (words[:i], words[i + 1 :])]
                return decisive if decisive in sides else None if None in sides else not decisive
    if len(words) > 1 and words[0] == "!":
        return negate(evaluate_test(words[1:], patterns=patterns))
    match [unknown.as_shell_sees(word) for word in words]:
        case [str(text)]:
            return bool(text)
        case [str(test), str(text)] if test in _UNARY:
            return _UNARY[test](text)
        case [str(left), "=" | "==" | "!=" as test, str(right)]:
            return (fnmatchcase(left, right) if patterns else left == right) != (test == "!=")
        case [str(left), str(test), str(right)] if test in _NUMERIC:
            if not ((left and right) or patterns):
                return False  # `[` calls this an error, and `[[` takes nothing for zero
            try:
                return bool(_NUMERIC[test](int(left or 0), int(right or 0)))
            except ValueError:
                return None
    return None
