"""Which subject the options ask for, and which subject a record belongs to."""

from pathlib import Path

from reftrain.record.model import Record
from reftrain.runner.runs import Subject
from reftrain.runner.settings import Settings, Tier
from reftrain.subjects.megatron.logs.folder import read_files
from reftrain.subjects.megatron.suite import expectations as megatron_records
from reftrain.subjects.megatron.suite.subject import Megatron
from reftrain.subjects.reference import records as reference_records
from reftrain.subjects.reference.subject import Reference

_WITH_EXPECTATIONS = {"reftrain": reference_records.with_expectations, "megatron": megatron_records.with_expectations}


def subject_of(settings: Settings, tier: Tier, root: Path) -> Subject:
    """Its runs will be made under `root`."""
    return Megatron(root, tier, settings) if settings.megatron else Reference(root, tier, settings)


def read_run(path: Path) -> Record:
    """From a record, Megatron's files, or a folder of them. Ready for the rules, and named by its path."""
    record = read_files(path)
    return _WITH_EXPECTATIONS[record.subject](record)
