import pytest
from rig import ASK, eventually, questions, reason

from seatgate.access.in_flight import InFlightLimiter
from seatgate.access.quota import Bucket
from seatgate.errors import Refusal


def test_the_wait_that_a_bucket_names_is_true():
    bucket = Bucket()
    assert bucket.take(50, 60, now=0) == 0
    assert bucket.take(30, 60, now=0) == 20
    assert bucket.take(30, 60, now=19.5) == 0.5
    assert bucket.take(30, 60, now=20) == 0


def test_idling_fills_a_bucket_no_further_than_the_quota():
    bucket = Bucket()
    assert [bucket.take(60, 60, now=1000), bucket.take(1, 60, now=1000)] == [0, 1]


def test_more_than_the_quota_passes_a_full_bucket_and_is_paid_off():
    bucket = Bucket()
    assert [
        bucket.take(180, 60, now=0),
        bucket.take(180, 60, now=0),
        bucket.take(1, 60, now=0),
    ] == [0, 180, 121]


def test_one_of_five_parallel_calls_fits_the_quota(rigs):
    rig = rigs(keys={"a": {"tpm": 5000}})
    futures = [
        rig.post_later(ASK, questions(1, f"{index}" + " word" * 2950), key="a")
        for index in range(5)
    ]
    responses = sorted(
        (future.result() for future in futures), key=lambda response: response.status_code
    )
    assert [response.status_code for response in responses] == [200, 429, 429, 429, 429]
    assert (reason(responses[1]), len(rig.asked())) == ("token_quota", 1)
    milliseconds = int(responses[1].headers["retry-after-ms"])
    assert 0 < milliseconds < 14_000 and int(responses[1].headers["Retry-After"]) == -(
        -milliseconds // 1000
    )
    assert rig.post(ASK, questions(1, " word" * 2950)).status_code == 200


def test_mistakes_are_free_but_the_tokenizers_time_is_not(rigs):
    rig = rigs(keys={"a": {"rpm": 2}}, cap=200)
    assert [rig.post(ASK, {}, key="a").status_code for _ in range(3)] == [422] * 3
    assert rig.post("/v1/count", questions(), key="a").status_code == 200
    assert reason(rig.post(ASK, questions(1, " word" * 300), key="a")) == "max_tokens_exceeded"
    rig.vllm.seen.clear()
    assert reason(rig.post(ASK, questions(1, " word" * 300), key="a")) == "request_quota"
    assert not rig.vllm.seen


def test_work_that_is_never_sent_is_refunded(rigs):
    rig = rigs(keys={"a": {"rpm": 1, "tpm": 100}}, max_calls=1)
    release = rig.hold()
    rig.post_later(ASK, questions())
    eventually(rig.asked)
    assert (
        rig.post(
            ASK, questions(1, "late"), key="a", headers={"X-Request-Timeout": "0.2"}
        ).status_code
        == 504
    )
    release.set()
    assert [rig.post(ASK, questions(), key="a").status_code for _ in range(2)] == [200, 429]


def fill(room, key, held):
    """How many requests the key gets in, and why the next is refused."""
    before = len(held)
    with pytest.raises(Refusal) as refused:
        while True:
            (place := room.enter(key)).__enter__()
            held.append(place)
    return len(held) - before, refused.value.status


def test_flooding_keys_leave_room_for_a_quiet_one():
    room, held = InFlightLimiter(64, 1000), []
    assert [fill(room, key, held) for key in "abcde"] == [
        (48, 429),
        (12, 429),
        (3, 429),
        (1, 429),
        (0, 503),
    ]
    for place in held:
        place.__exit__(None, None, None)
    assert room.occupancy() == ({}, 0)


def test_bytes_are_bounded_like_requests():
    room = InFlightLimiter(64, 1000)
    with room.enter("a") as reserve_a, room.enter("b") as reserve_b:
        reserve_a(700)
        for reserve, size, status in (reserve_a, 100, 429), (reserve_b, 301, 503):
            with pytest.raises(Refusal) as refused:
                reserve(size)
            assert refused.value.status == status
        reserve_b(300)
    assert room.occupancy() == ({}, 0)
