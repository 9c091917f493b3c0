"""What pytest's options ask for. Subjects are imported only when there is something to ask of them."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from reftrain.errors import InputError
from reftrain.files import make_folder
from reftrain.runner.leases import visible_gpus
from reftrain.runner.platforms import missing_hardware, refuse_where_megatron_cannot_run
from reftrain.runner.settings import Settings, Tier

PREFIX = "reftrain-"


def settings_of(config: pytest.Config) -> Settings:
    return Settings.from_options(config.option, PREFIX)


def settings_of_the_other(settings: Settings) -> Settings:
    """For the Megatron that --reftrain-against names."""
    return replace(settings, megatron=settings.against, against=None, known_failures=None)


def megatron_tier(config: pytest.Config) -> Tier:
    """The one that `-m` names; or else real GPUs if there are any, and the emulator if not."""
    ruled_out = set(re.findall(r"\bnot\s+(\w+)", config.option.markexpr))
    named = set(re.findall(r"\w+", config.option.markexpr)) - ruled_out
    tiers: tuple[Tier, ...] = ("gb200", "gpu", "cpu")
    chosen = [tier for tier in tiers if tier in named]
    if len(chosen) == 1:
        return chosen[0]
    if "cpu" in ruled_out:
        return "gpu"
    return "gpu" if "gpu" not in ruled_out and (settings_of(config).launcher or visible_gpus()) else "cpu"


def why_not_here(tier: str, settings: Settings) -> str | None:
    if not settings.megatron:
        return missing_hardware(tier, rehearsal=settings.rehearsal)
    # A launcher may find GPUs elsewhere, and Megatron has no rehearsal to suggest.
    reason = None if settings.launcher else missing_hardware(tier, rehearsal=False)
    return reason and reason.partition(";")[0]


def report_folder(config: pytest.Config) -> Path | None:
    """None also if pytest was asked only for a list, which leaves an earlier report alone."""
    only_lists = config.option.collectonly or config.option.help
    return None if only_lists else config.getoption("reftrain_report")


def refuse_bad_options(config: pytest.Config) -> None:
    """Whatever can be refused is refused before any run."""
    baselines, report = config.getoption("reftrain_baselines"), report_folder(config)
    if baselines and not baselines.is_dir():
        raise InputError(f"--{PREFIX}baselines: {baselines} is not a folder")
    if report:
        make_folder(report, f"--{PREFIX}report")

    settings = settings_of(config)
    refuse_where_megatron_cannot_run(settings.megatron, settings.against)
    if settings.megatron:
        from reftrain.subjects.megatron.suite.subject import Megatron

        Megatron(Path(), megatron_tier(config), settings)
        if settings.against:
            Megatron(Path(), megatron_tier(config), settings_of_the_other(settings))
    elif settings.launch or settings.flags:
        from reftrain.subjects.reference.scenario import scenario_of

        scenario_of(settings, "cpu").check()
        if settings.rehearsal:
            scenario_of(settings, "gb200").check()
