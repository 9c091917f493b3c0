"""The replay of torch's allocator, against an H100's recorded allocations and against each of torch's rules."""

import gzip
import json
from pathlib import Path

import pytest

from reftrain.record.allocations import ALLOCATE, CATCH_UP, EMPTY_CACHE, HOLD_BACK, EventLog, History, PhaseEvents, pack
from reftrain.subjects.megatron.fit.allocator import Allocator, least_budget, not_replayed, read_settings, replay

MIB = 2**20
RECORDED = Path(__file__).parents[4] / "data/allocator"
EXPANDABLE = "expandable_segments:True"
EMPTY = (0, 0, EMPTY_CACHE)


def new(mib, stream=0):
    return int(mib * MIB), stream, ALLOCATE


def free(mib, newer=0):
    return int(mib * MIB), 0, newer


def history(events, *settings, **steady):
    return History((PhaseEvents("step", pack(events), **steady),), settings)


def reserved(events, *settings):
    return replay(history(events, *settings)).reserved_bytes / MIB


@pytest.mark.parametrize("job", ["dense-pp", "moe-fp8-ep"])
@pytest.mark.parametrize(("kind", "settings"), [("default", []), ("expandable", [EXPANDABLE])])
def test_recorded_allocations_reserve_what_they_did_on_the_gpu_after_each_one(job, kind, settings):
    allocator, log = Allocator(read_settings(settings)), EventLog()
    numbers, on_the_gpu, compared = {}, 0, 0
    recorded = json.loads(gzip.decompress((RECORDED / f"{job}.{kind}.events.json.gz").read_bytes()))
    for number, (action, address, size, log.stream) in enumerate(recorded):
        if action in ("segment_alloc", "segment_map"):
            on_the_gpu += size
        elif action in ("segment_free", "segment_unmap"):
            on_the_gpu -= size
            log.emptied_cache()
        elif action == "free_completed":
            log.freed(numbers.pop(address))
        elif action == "alloc":
            numbers[address] = number
            log.allocated(number, size)
            allocator.run(log.events)
            log.events.clear()
            assert allocator.reserved == on_the_gpu, number
            compared += 1
    assert compared > 7000


def test_small_and_middling_blocks_share_segments_but_streams_do_not():
    assert reserved([new(1), new(1), new(1 / MIB)]) == 4
    assert reserved([new(9), new(9), new(11)]) == 20 + 12
    assert reserved([new(9), new(9, stream=1)]) == 40


def test_cached_segments_go_back_before_a_job_fails_unless_a_block_pins_them():
    cached = history([new(100), free(100), new(150)])
    assert replay(cached).reserved_bytes == 250 * MIB
    assert replay(cached, 160 * MIB).reserved_bytes == 150 * MIB
    assert least_budget(cached) == pytest.approx(151 * MIB, abs=MIB)
    assert reserved([new(100), free(100), EMPTY, new(150)]) == 150

    pinned = [new(100), free(100), new(10), new(150)]
    assert replay(history(pinned), 249 * MIB).fails_in == "step"
    assert replay(history(pinned, EXPANDABLE), 160 * MIB).runs
    assert replay(history(pinned, "max_split_size_mb:64"), 160 * MIB).runs


def test_a_block_that_another_stream_used_returns_when_the_gpu_catches_up_or_memory_runs_short():
    held = [new(100), (0, 0, HOLD_BACK), free(100)]
    assert reserved([*held, new(100)]) == 200
    assert reserved([*held, (0, 0, CATCH_UP), new(100)]) == 100
    assert replay(history([*held, new(100)]), 100 * MIB).runs


def test_a_fraction_is_checked_against_a_whole_segment_where_a_page_would_do():
    tail = history([new(5), new(95)], EXPANDABLE)
    assert replay(tail, 100 * MIB).runs
    assert not replay(tail, 100 * MIB, as_fraction=True).runs


def test_an_oversized_block_serves_only_requests_of_nearly_its_size():
    assert reserved([new(200), free(200), new(190)], "max_split_size_mb:64") == 200
    assert reserved([new(200), free(200), new(180)], "max_split_size_mb:64") == 380
    assert reserved([new(200), free(200), new(180)], "max_split_size_mb:64,max_non_split_rounding_mb:32") == 200
    three = history([new(100), new(200), free(100), free(200), new(30)], "max_split_size_mb:64")
    assert replay(three, 310 * MIB).timeline[0][-1] == 230 * MIB


@pytest.mark.parametrize(
    ("divisions", "rounded"),
    [("4", [160, 640, 1280]), ("1", [130, 514, 1026]), ("[256:2,512:8,>:4]", [192, 576, 1280])],
)
def test_sizes_are_rounded_up_to_divisions_of_a_power_of_two(divisions, rounded):
    assert [reserved([new(size)], f"roundup_power2_divisions:{divisions}") for size in (129, 513, 1025)] == rounded


def test_garbage_is_collected_oldest_first_and_only_under_a_fraction():
    job = history([new(100), free(100), new(200), free(200), new(300)], "garbage_collection_threshold:0.25")
    assert replay(job, 1000 * MIB).reserved_bytes == 600 * MIB
    assert replay(job, 1000 * MIB, as_fraction=True).reserved_bytes == 500 * MIB


def test_a_later_microbatch_can_reserve_more_than_the_traced_ones():
    """Its second block settles in the segment that the first microbatch's largest has left."""
    microbatch = [new(100), free(100), new(40), free(40, newer=1)]
    events = [new(40), *microbatch]
    assert reserved(events) == 140
    assert replay(history(events, steady=(1, 5), repeats=6)).reserved_bytes == 240 * MIB


def test_what_a_repeated_stretch_keeps_is_counted_once():
    assert replay(history([new(100), new(40), free(40)], steady=(0, 3), repeats=50)).reserved_bytes == 140 * MIB


@pytest.mark.parametrize(
    ("settings", "left_out"),
    [
        (["backend:native, pinned_num_register_threads:8,expandable_segments:False"], ()),
        ([EXPANDABLE, EXPANDABLE], ()),
        ([f"backend:cudaMallocAsync,{EXPANDABLE}"], ("backend:cudaMallocAsync",)),
        (["expandable_segments:true,max_split_size_mb:8"], ("expandable_segments:true", "max_split_size_mb:8")),
        (["roundup_power2_divisions:[256:3,>:4]"], ("roundup_power2_divisions:[256:3,>:4]",)),
        ([EXPANDABLE, "max_split_size_mb:64"], (f"both {EXPANDABLE} and max_split_size_mb:64",)),
    ],
)
def test_settings_that_cannot_be_replayed_are_named(settings, left_out):
    assert not_replayed(history([], *settings)) == left_out
