"""A `model_config.yaml` of Megatron's functional tests, read as their shell harness reads it, or one of its recipes.

Values are taken as they are written, without YAML's types: to Megatron, `1e-2` and `010` are words like any other.
"""

import re
from collections.abc import Mapping
from pathlib import Path

import yaml  # type: ignore[import-untyped, unused-ignore]

from reftrain.config import catalog, unknown
from reftrain.config.launch_files.command import Launch
from reftrain.config.launch_files.shell_words import Scope
from reftrain.errors import InputError

_RANKS = "8"  # the harness's default
_DEEPEST = 50
_AS_FLAGS = (
    "Give the job as Megatron's flags, in place of the file (--ranks 8 --num-layers 4 --bf16 ...), "
    "or list them under ARGS in a YAML file (num_layers: 4, bf16: true)"
)
_PRIMUS = f"""is an experiment of AMD's Primus, which takes most settings from preset files that reftrain does not read.
{_AS_FLAGS}.
Those are the `overrides`, over the settings of the module's `config` and `model`; write ${{NAME:-1}} for ${{NAME:1}}.
The answer is then for Megatron on NVIDIA's GPUs."""
_BRIDGE = f"""is a configuration of Megatron-Bridge, whose names and defaults are not those of Megatron's flags.
{_AS_FLAGS}.
Megatron-Bridge's `scripts/translate_mlm_to_bridge.py --reverse --yaml FILE` prints most of them. Add those that it
skips, such as --fp8-param-gather."""
Entries = dict[str, yaml.Node]


def read_yaml_launch(path: Path, text: str, environment: Mapping[str, str]) -> Launch:
    config = _Config(path, environment)
    sections = config.entries(_compose(path, text))
    is_recipe = "MODEL_ARGS" not in sections
    arguments = config.recipe(sections.get("ARGS")) if is_recipe else config.entries(sections["MODEL_ARGS"])
    if not arguments:
        raise InputError(f"{path} {_why_no_flags(text)}")
    exported = {}
    for name, node in config.entries(sections.get("ENV_VARS")).items():
        exported[name] = config.word(node)
        if name not in environment:  # the harness substitutes the environment first
            config.scope.variables[name] = [exported[name]]
    flags = [word for flag, node in arguments.items() for word in config.flag(flag, node)]

    notes = [f"not read: {name} in {path}" for name in sections if re.fullmatch(r"MODEL_ARGS_\d+", name)]
    first_run = config.entries(config.entries(sections.get("MODEL_ENV_VARS")).get("MODEL_ARGS"))
    layout = {**environment, **exported, **{name: config.word(node) for name, node in first_run.items()}}
    launcher = ["--nproc-per-node", layout.get("GPUS_PER_NODE", _RANKS), "--nnodes", layout.get("NUM_NODES", "1")]
    if is_recipe:  # only its name says how many GPUs it is for
        launcher = []
    elif "GPUS_PER_NODE" not in layout:
        notes.append(f"{path} names no GPUS_PER_NODE, so --ranks defaults to {_RANKS} a node, as in Megatron's tests")
    is_hybrid = any(f"--{name}" in arguments for name in catalog.HYBRID_PATTERNS)
    program = "pretrain_hybrid.py" if is_hybrid else "pretrain_gpt.py"
    return Launch(launcher, flags, notes, program, exported, states_its_ranks="GPUS_PER_NODE" in layout)


def _why_no_flags(text: str) -> str:
    if re.search(r"_target_: *['\"]?megatron\.bridge\.", text):
        return _BRIDGE
    if re.search(r"(?m)^modules *:", text) and re.search(r"framework: *['\"]?megatron", text):
        return _PRIMUS
    return "has no flags under MODEL_ARGS or ARGS, where Megatron's functional tests and its recipes list them"


def _compose(path: Path, text: str) -> yaml.Node | None:
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _DEEPEST:
                raise InputError(f"{path} is nested more than {_DEEPEST} levels deep")
        root: yaml.Node | None = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{path}, line {line}: not valid YAML ({cause})") from error
    except (yaml.YAMLError, OverflowError, ValueError) as error:  # a control character, or an escape beyond Unicode
        raise InputError(f"{path} is not valid YAML ({str(error).splitlines()[0]})") from error
    return root


class _Config:
    def __init__(self, path: Path, environment: Mapping[str, str]) -> None:
        self.scope = Scope({"@": []}, environment, str(path))

    def _refusal(self, node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{self.scope.file}, line {node.start_mark.line + 1}: {problem}")

    def entries(self, node: yaml.Node | None, depth: int = 0) -> Entries:
        """A mapping, over whatever it merges with `<<`."""
        if node is None or not node.value:
            return {}
        if not isinstance(node, yaml.MappingNode) or not all(isinstance(key.value, str) for key, _ in node.value):
            raise self._refusal(node, "expected `name: value` lines")
        if depth > _DEEPEST:
            raise self._refusal(node, f"`<<` merges are nested more than {_DEEPEST} levels deep")
        self.scope.spend(100 * len(node.value))
        own = {key.value: value for key, value in node.value}
        merged: Entries = {}
        if bases := own.pop("<<", None):
            for base in reversed(bases.value) if isinstance(bases, yaml.SequenceNode) else [bases]:
                merged |= self.entries(base, depth + 1)
        return merged | own

    def recipe(self, node: yaml.Node | None) -> Entries:
        """Its flags have underscores, and no dashes in front."""
        flags = {}
        for name, value in self.entries(node).items():
            flag = name.removeprefix("--").replace("_", "-")
            # Leaving such a one out would leave its feature on.
            opposites = (f"no-{flag}", f"disable-{flag.removeprefix('add-')}")
            opposite = next((known for known in opposites if known in catalog.KINDS), None)
            if opposite and flag not in catalog.KINDS and str(value.value).lower() == "false":
                raise self._refusal(value, f"{name} is on by default: write `{opposite.replace('-', '_')}: true`")
            if value.value:  # an empty one is YAML's null
                flags[f"--{flag}"] = value
        return flags

    def word(self, node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise self._refusal(node, "expected a plain value")
        if re.search("[\0-\3\ud800-\udfff]", node.value):
            raise self._refusal(node, "an escape here is not a character of text")
        return self.scope.interpolate(node.value.strip(), node.start_mark.line)

    def flag(self, flag: str, node: yaml.Node) -> list[str]:
        if not re.fullmatch(r"--\w[\w-]*", flag):
            raise self._refusal(node, f"{flag!r:.60} is not a flag such as --num-layers")
        listed = isinstance(node, yaml.SequenceNode)
        whole = flag[2:].replace("_", "-") in catalog.PYTHON_LISTS
        value = f"[{(',' if whole else ' ').join(map(self.word, node.value))}]" if listed else self.word(node)
        if value and not unknown.known_part(value):
            return [f"{flag}={value}"]  # it could be `false`, so even a switch is unknown
        if value.lower() in ("false", "null", "~"):
            return []
        if value.lower() in ("true", ""):
            return [flag]
        return [flag, *value[1:-1].split()] if re.fullmatch(r"\[[^]]*\]", value) and not whole else [flag, value]
