"""Follows a bash script's statements to learn which commands it would run. Nothing is run.

A condition that cannot be decided is followed both ways, and whatever then differs is marked unknown.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from tree_sitter import Node

from reftrain.config import unknown
from reftrain.config.launch_files.shell_syntax import arguments, first_error, here_document, operands, parse, source_of
from reftrain.config.launch_files.shell_words import PARSING_COST, Scope, evaluate_test, negate
from reftrain.errors import InputError
from reftrain.files import read_text

_SHELLS = ("bash", "sh")
_SCRIPT_READERS = {*_SHELLS, "sbatch"}
LONGEST_SCRIPT = 2**20
_MOST_STATEMENTS = 100_000
_DEEPEST = 100
_MOST_TURNS = 1_000
# Nobody uses these to ask a question, so in `mkdir x && ...` they are taken to succeed.
_SUCCEED = {"true", ":", "echo", "set", "cd", "pushd", "popd", "mkdir", "cp", "mv", "rm", "ln", "touch", "ulimit"}

Status = bool | None
Variables = dict[str, list[str]]


@dataclass(frozen=True)
class Command:
    words: list[str]
    place: str
    end: str  # the place of its last line
    doubt: str | None  # the mark of the undecided condition that it runs under
    exported: dict[str, str]  # the variables that the script hands it, which may be marked as unknown


@dataclass
class _Leave(Exception):
    how: str  # exit, return, break or continue
    place: str
    status: Status = None


@dataclass(frozen=True)
class Script:
    commands: list[Command]
    notes: list[str]
    exit: str | None  # where it left early
    variables: Variables  # at its end


def read_script(path: Path, text: str, script_arguments: Sequence[str], environment: Mapping[str, str]) -> Script:
    reader = _Reader(Scope({"@": list(script_arguments), "0": [str(path)]}, environment))
    try:
        reader.source(path, text)
    except _Leave as leave:
        return Script(reader.commands, reader.notes, leave.place, reader.scope.variables)
    except RecursionError:
        raise InputError(f"{path} nests too deeply, or calls itself") from None
    return Script(reader.commands, reader.notes, None, reader.scope.variables)


class _Reader:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.commands: list[Command] = []
        self._functions: dict[str, Node] = {}
        self._exported: set[str] = set()
        self._doubt: str | None = None
        self._statements = self._depth = 0
        self.notes: list[str] = []
        # For each function being called: the values that its local variables hide.
        self._hidden: list[dict[str, list[str]]] = []
        # Undecided branches that left early, waiting to be merged where they would arrive.
        self._left: list[tuple[str, Variables, str]] = []

    def source(self, path: Path, text: str) -> Status:
        outer, self.scope.variables["BASH_SOURCE"] = self.scope.lookup("BASH_SOURCE") or [], [str(path)]
        status = self._until("return", lambda: self.script(text, str(path)))
        self.scope.variables["BASH_SOURCE"] = outer
        return status

    def script(self, text: str, file: str, line_offset: int = 0) -> Status:
        self.scope.spend(PARSING_COST * len(text))
        root = parse(text)
        outer = self.scope.file, self.scope.line_offset
        self.scope.file, self.scope.line_offset = file, line_offset
        try:
            if root.has_error:
                broken = first_error(root)
                line = f"{text}\n".split("\n")[broken.start_point[0] :][:1]
                raise InputError(f"cannot parse {self.scope.place(broken)} as bash: {''.join(line).strip()!r:.80}")
            return self._block(root.named_children)
        finally:
            self.scope.file, self.scope.line_offset = outer

    def _block(self, nodes: Sequence[Node]) -> Status:
        status: Status = True
        for node in nodes:
            if node.type != "comment":
                status = self._statement(node)
        return status

    def _statement(self, node: Node) -> Status:
        self._statements += 1
        if self._statements > _MOST_STATEMENTS:
            raise InputError(f"{self.scope.file} runs more than {_MOST_STATEMENTS:,} statements")
        if self._depth >= _DEEPEST:
            raise InputError(f"{self.scope.place(node)} is more than {_DEEPEST} levels deep, or calls itself")
        self._depth += 1
        try:
            return self._follow(node)
        finally:
            self._depth -= 1

    def _follow(self, node: Node) -> Status:
        children = node.named_children
        match node.type:
            case "variable_assignment":
                self._assign(node)
            case "declaration_command" | "variable_assignments":
                self._declare(node)
            case "unset_command":
                for word in self.scope.words(children):
                    name, element, _ = word.partition("[")
                    self.scope.variables[name] = [self.scope.opaque(node)] if element else []
            case "function_definition":
                self._functions[source_of(children[0])] = children[-1]
            case "command":
                return self._command(node)
            case "redirected_statement":
                return self._redirected(node)
            case "test_command":
                return self._test(node)
            case "negated_command":
                return negate(self._statement(children[0]))
            case "list":
                return self._list(node)
            case "if_statement":
                self._if([node, *(child for child in children if child.type.endswith("_clause"))])
            case "case_statement":
                items = [child for child in children if child.type == "case_item"]
                self._case(self.scope.string(children[0]), items, node)
            case "for_statement":
                self._for(node)
            case "compound_statement" if node.children[0].type == "((":
                return self._arithmetic(node)
            case "compound_statement" | "do_group" | "pipeline":
                return self._block(children)
            case "subshell":
                return self._in_subshell(lambda: self._block(children))
            case "while_statement":
                self._until("break", lambda: self._while(node))
            case "c_style_for_statement":
                self._branch(None, node, lambda: self._block(children[-1:]), lambda: None)
            case _:
                return None
        return True

    def _redirected(self, node: Node) -> Status:
        """A here-document is a script if a shell or sbatch reads it."""
        command, document = node.named_children[0], here_document(node)
        if document and command.type == "command" and _SCRIPT_READERS & set(self.scope.words(arguments(command))):
            text, line, expands = document
            text = self.scope.interpolate(text, line) if expands else text
            return self._in_subshell(lambda: self._nested(text, self.scope.file, line + self.scope.line_offset))
        return self._statement(command)

    def _declare(self, node: Node) -> None:
        options = "".join(text for child in node.children if (text := source_of(child)).startswith("-"))
        is_local = node.children[0].type in ("local", "declare", "typeset") and "g" not in options
        for child in node.named_children:
            assigns = child.type == "variable_assignment"
            name, equals, value = (source_of(child) if assigns else self.scope.string(child)).partition("=")
            if not (name := name.partition("[")[0].removesuffix("+")).isidentifier():
                continue
            if node.children[0].type == "export" or "x" in options:
                self._exported.add(name)
            if is_local and self._hidden and name not in self._hidden[-1]:
                self._hidden[-1][name] = self.scope.lookup(name) or []
                if not equals:
                    self.scope.variables[name] = []
            if set(options) & set("Ailnu"):  # attributes that change what an assignment stores
                self.scope.variables[name] = [self.scope.opaque(node)]
            elif assigns:
                self._assign(child)
            elif equals:
                self.scope.variables[name] = [value]

    def _assign(self, node: Node) -> None:
        target, value = node.children[0], node.child_by_field_name("value")
        name = source_of(target).partition("[")[0]
        before = (self.scope.lookup(name) or []) if node.children[1].type == "+=" else []
        if target.type == "subscript":
            after = [self.scope.opaque(node)]
        elif value and value.type == "array":
            elements = (child for child in value.named_children if child.type != "comment")
            after = before + self.scope.words(elements)
        else:
            after = ["".join(before[:1]) + (self.scope.string(value) if value else ""), *before[1:]]
        self.scope.spend(len(after) + len("".join(after[:1])) // 100)
        self.scope.variables[name] = after

    def _arithmetic(self, node: Node) -> Status:
        value = self.scope.arithmetic(node.named_children[-1])
        for name in _assigned_names(source_of(node)):
            self.scope.variables[name] = [self.scope.opaque(node)]
        if isinstance(value, str):
            bare = source_of(node.named_children[-1]).strip("${}")
            return False if bare.isidentifier() and not (self.scope.lookup(bare) or self.scope.unread) else None
        return bool(value)

    def _command(self, node: Node) -> Status:
        words = self.scope.words(arguments(node))
        here = self.scope.file, node.start_point[0] + self.scope.line_offset
        match words:
            case ["set", "--", *rest]:
                self.scope.variables["@"] = rest
                return True
            case ["shift", *rest] if re.fullmatch(r"\d{1,9}", count := "".join(rest) or "1"):
                self.scope.variables["@"] = self.scope.variables["@"][int(count) :]
                return True
            case _ if not words or words[0] in _SUCCEED:
                return True
            case [flag, *_] if flag.startswith("--"):
                self.notes.append(f"{flag} on {self.scope.place(node)} is cut off from its command, as in bash")
            case ["false"]:
                return False
            case ["exit", code] if code != "0" and not self._doubt:
                return False  # a guard, usually for arguments or files that only the real job has
            case ["exit" | "return" | "break" | "continue" as how, *rest]:
                code = "".join(rest)
                raise _Leave(how, self.scope.place(node), code == "0" if code.isdecimal() else None)
            case ["test", *rest]:
                return evaluate_test(rest, patterns=False)
            case ["source" | ".", file, *_] if os.path.isfile(file):
                return self.source(Path(file), read_text(Path(file), LONGEST_SCRIPT))
            case ["source" | ".", *_]:
                self.scope.unread = f"the file sourced on {self.scope.place(node)}, which was not found"
                self.notes.append(f"not read: {self.scope.unread}")
                return True
            case ["read" | "let" | "mapfile" | "readarray" | "printf" as builtin, *rest]:
                names = _assigned_names(" ".join(rest)) if builtin == "let" else filter(str.isidentifier, rest)
                if builtin != "printf" or "-v" in rest:
                    self.scope.variables.update({name: [self.scope.opaque(node)] for name in names})
            case ["eval", *rest]:
                return self._with_locals(node, lambda: self._nested(" ".join(rest), *here))
            case [*before, option, text] if _runs_a_string(before, option):
                return self._in_subshell(lambda: self._with_locals(node, lambda: self._nested(text, *here)))
            case [name, *rest] if name in self._functions:
                return self._with_locals(node, lambda: self._call(name, rest))
            case _:
                self._with_locals(node, lambda: self._note_command(words, node))
        return None

    def _note_command(self, words: list[str], node: Node) -> None:
        own = (source_of(child.children[0]) for child in node.children if child.type == "variable_assignment")
        exported = {name: values[0] for name in (*self._exported, *own) if (values := self.scope.lookup(name))}
        self.scope.spend(16 * len(self._exported))
        places = self.scope.place(node), self.scope.place(arguments(node)[-1])
        self.commands.append(Command(words, *places, self._doubt, exported))

    def _nested(self, text: str, file: str, line: int) -> Status:
        """Read a string as a script. Its marks ride through the parser in variables."""

        def hide(found: re.Match[str]) -> str:
            name = f"_unknown_{len(self.scope.variables)}"
            self.scope.variables[name] = [found[0]]
            return f"${{{name}}}"

        return self.script(unknown.MARK.sub(hide, text), file, line)

    def _call(self, name: str, words: list[str]) -> Status:
        self._hidden.append({"@": self.scope.variables["@"]})
        self.scope.variables["@"] = words
        try:
            return self._until("return", lambda: self._statement(self._functions[name]))
        finally:
            self.scope.variables.update(self._hidden.pop())

    def _with_locals(self, command: Node, body: Callable[[], Status]) -> Status:
        """`NAME=value command` sets the variable for that command alone."""
        assignments = [child for child in command.children if child.type == "variable_assignment"]
        outer = {name: self.scope.lookup(name) or [] for name in (source_of(one.children[0]) for one in assignments)}
        self._block(assignments)
        status = body()
        self.scope.variables.update(outer)
        return status

    def _in_subshell(self, body: Callable[[], Status]) -> Status:
        outer = dict(self.scope.variables)
        status = self._until("exit", body)
        self.scope.variables = outer
        return status

    def _until(self, how: str, body: Callable[[], Status]) -> Status:
        first = len(self._left)
        try:
            status = body()
        except _Leave as leave:
            if leave.how != how:
                raise
            status = leave.status
        for entry in [entry for entry in self._left[first:] if entry[0] == how]:
            self._left.remove(entry)
            self._merge(self.scope.variables, *entry[1:])
            status = None
        return status

    def _test(self, node: Node) -> Status:
        if node.children[0].type == "((":
            return self._arithmetic(node)
        leaves = [leaf for child in node.children[1:-1] for leaf in operands(child)]
        if node.children[0].type == "[":
            return evaluate_test([self.scope.string(leaf) for leaf in leaves], patterns=False)
        compared = [False, *(leaf.type in ("=", "==", "!=") for leaf in leaves)]
        words = [
            (self.scope.pattern if is_right else self.scope.string)(leaf)
            for leaf, is_right in zip(leaves, compared, strict=False)
        ]
        return evaluate_test(words, patterns=True)

    def _list(self, node: Node) -> Status:
        left, *_, right = node.named_children
        status = self._statement(left)
        goes_on = status if node.children[1].type == "&&" else negate(status)
        if goes_on is None:
            self._branch(None, left, lambda: self._statement(right), lambda: None)
            return None
        return self._statement(right) if goes_on else status

    def _if(self, clauses: list[Node]) -> None:
        if not clauses:
            return
        parts = [child for child in clauses[0].children if not child.type.endswith("_clause")]
        then = next((i for i, part in enumerate(parts) if part.type == "then"), 0)
        condition, body = ([part for part in half if part.is_named] for half in (parts[:then], parts[then:]))
        status = self._block(condition)
        self._branch(status, clauses[0], lambda: self._block(body), lambda: self._if(clauses[1:]))

    def _case(self, value: str, items: list[Node], node: Node) -> None:
        if not items:
            return
        patterns = items[0].children_by_field_name("value")
        globs = [self.scope.pattern(pattern) for pattern in patterns]
        seen = None if unknown.why("".join(globs)) else unknown.as_shell_sees(value)
        status = "*" in globs or (None if seen is None else any(fnmatchcase(seen, glob) for glob in globs))
        body = [child for child in items[0].named_children if child not in patterns]
        self._branch(status, node, lambda: self._block(body), lambda: self._case(value, items[1:], node))

    def _while(self, node: Node) -> Status:
        *condition, body = node.named_children
        for _ in range(_MOST_TURNS):
            status = self._block(condition)
            status = negate(status) if node.children[0].type == "until" else status
            self._branch(status, node, lambda: self._until("continue", lambda: self._statement(body)), lambda: None)
            if not status:
                return None
        return None  # taken to be endless, like a loop that restarts training

    def _for(self, node: Node) -> None:
        name, body = source_of(node.named_children[0]), node.named_children[-1]
        values = self.scope.words(node.children_by_field_name("value"))

        def loop() -> Status:
            for value in values:
                self.scope.variables[name] = [value]
                self._until("continue", lambda: self._statement(body))
            return None

        known = unknown.as_shell_sees("".join(values)) is not None
        self._branch(known or None, node, lambda: self._until("break", loop), lambda: None)

    def _branch(self, status: Status, node: Node, yes: Callable[[], object], no: Callable[[], object]) -> None:
        if status is not None:
            (yes if status else no)()
            return
        doubt = self.scope.opaque(node)
        before, outer_doubt, outcomes = self.scope.variables, self._doubt, []
        for branch in (yes, no):
            self.scope.variables, self._doubt = dict(before), doubt
            try:
                branch()
                outcomes.append(self.scope.variables)
            except _Leave as leave:
                if branch is no and not outcomes:
                    self._doubt = outer_doubt
                    raise
                self._left.append((leave.how, self.scope.variables, doubt))
        self._doubt, self.scope.variables = outer_doubt, before
        self._merge(outcomes[0], outcomes[-1], doubt)

    def _merge(self, first: Variables, second: Variables, doubt: str) -> None:
        self.scope.spend(10 * len(first))
        self.scope.variables = {
            name: self._either(name, first.get(name), second.get(name), doubt) for name in first | second
        }

    def _either(self, name: str, first: list[str] | None, second: list[str] | None, doubt: str) -> list[str]:
        first, second = ((self.scope.lookup(name) or []) if side is None else side for side in (first, second))
        if first == second:
            return first
        self.scope.spend(sum(map(len, first + second)))
        if max(len(first), len(second)) > 1:
            return unknown.either(first, second, doubt)
        # A string of flags keeps the ones that both branches agree on.
        return [" ".join(unknown.either("".join(first).split(), "".join(second).split(), doubt))]


def _runs_a_string(before: list[str], option: str) -> bool:
    """As in `srun bash -x -c STRING`."""
    shell = next((word for word in reversed(before) if not word.startswith("-")), "")
    return os.path.basename(shell) in _SHELLS and bool(re.fullmatch(r"-[a-z]*c[a-z]*", option))


def _assigned_names(arithmetic: str) -> list[str]:
    pairs = re.findall(r"(\w+)\s*(?:[-+*/%]?=(?!=)|\+\+|--)|(?:\+\+|--)(\w+)", arithmetic)
    return [before or after for before, after in pairs]
