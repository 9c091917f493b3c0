"""The saving that a record of Megatron calls for."""

import gzip
from dataclasses import replace

import pytest

from reftrain.record.stored import read_record
from reftrain.subjects.megatron.estimate.explain import predicted_savings
from reftrain.subjects.megatron.logs.stdout import read_log
from reftrain.subjects.megatron.suite.expectations import with_expectations
from tests.helpers import DATA


@pytest.fixture
def stored(tmp_path):
    """It is from before ranks counted their elements."""
    (tmp_path / "record.json").write_bytes(gzip.decompress((DATA / "format-1/megatron/record.json.gz").read_bytes()))
    return read_record(tmp_path / "record.json")


def counted(record, release, **arguments):
    ranks = [
        replace(rank, audit=replace(rank.audit, elements={"quantized": 1000 * (rank.rank + 1), "plain": 100}))
        for rank in record.ranks
    ]
    spec = read_log(DATA / f"megatron-dumps/{release}.log").spec | arguments
    return with_expectations(replace(record, spec=spec, ranks=ranks))


def test_a_record_without_counts_goes_by_the_formulas(stored):
    assert with_expectations(stored).expected.gather_saving_bytes == predicted_savings(stored) != {}
    assert not with_expectations(replace(stored, spec=stored.spec | {"multi_latent_attention": "True"})).has("saving")


@pytest.mark.parametrize(
    ("release", "recipe", "first", "last"),
    [("0.21", "mxfp8", 2000, 4000), ("0.16", "mxfp8", 1800, 3800), ("0.15", "blockwise", 3000, 6000)],
)
def test_counts_give_each_ranks_saving_for_any_model(stored, release, recipe, first, last):
    record = counted(stored, release, fp8_recipe=recipe, multi_latent_attention="True")
    assert record.expected.gather_saving_bytes == {0: first, 1: last, None: last}


@pytest.mark.parametrize(
    "arguments", [{"use_megatron_fsdp": "True"}, {"fp8_recipe": "delayed", "use_precision_aware_optimizer": "True"}]
)
def test_counts_predict_nothing_where_gather_changes_more_than_the_weights(stored, arguments):
    assert not counted(stored, "0.21", **arguments).has("saving")


def test_a_live_run_of_a_newer_engine_has_a_warning(stored):
    assert not with_expectations(stored).expected.warnings
    newer = replace(stored, environment=stored.environment | {"transformer_engine": "9.0.0"})
    assert with_expectations(newer).expected.warnings[0].startswith("Transformer Engine 9.0.0 is newer")
