import json
import random
import shutil

import pytest

from splitwire_edge.daemon.database import StateError
from splitwire_edge.daemon.events import state
from tests.edge.daemon.events_support import CAR, Watch, person, result
from tests.servers import wait_until

RATES = [0.2, 1, 10, 30]


@pytest.fixture
def watch(tmp_path):
    return Watch(tmp_path)


def car(x):
    return "car", (x, 300, x + 200, 400)


def walker(start_s):
    """Crosses the picture in 14 s, at 1.4 m/s."""
    return lambda t: [person(88 * (t - start_s))] if 0 <= t - start_s < 14 else []


def test_a_parked_car_is_one_event_through_two_misses_and_another_replica(watch):
    def scene(time_s):
        return [] if round(time_s * 10) in (70, 220) else [CAR]

    watch.play(0, 15, scene, digest="one")
    watch.play(15, 30, scene, digest="two", scale=0.5, labels=("car", "person"))
    assert watch.finish() == ["car appeared"]


def test_the_records_of_an_object(watch):
    watch.play(0, 2, [CAR], zones=(("drive",),))
    watch.play(2, 8, [])
    watch.finish()
    appeared, left = watch.records
    name = appeared["object"]
    assert appeared == {
        **{"id": f"{name}-appeared", "event": "appeared", "object": name, "camera": "yard", "label": "car"},
        **{"class_id": 1, "score": 0.75, "box": [400, 300, 600, 400], "width": 1280, "height": 720},
        **{"zones": ["drive"], "frame": 2, "frame_id": "0.200", "snapshot": None},
        "captured_at": "2027-01-15T08:00:00.200+00:00",
    }
    assert left == appeared | {
        **{"id": f"{name}-left", "event": "left", "frame": 19, "frame_id": "1.900", "duration_s": 1.9},
        "captured_at": "2027-01-15T08:00:01.900+00:00",
    }


@pytest.mark.parametrize("fps", RATES)
@pytest.mark.parametrize("seed", range(3))
def test_a_parked_car_is_one_event_with_a_shaky_detector_and_people_about(watch, fps, seed):
    chance, missed = random.Random(seed), [0]

    def scene(time_s):
        box = [side + chance.gauss(0, 6) for side in CAR[1]]
        double = [("truck", [side + 3 for side in box])] * (chance.random() < 0.2)
        missed[0] = missed[0] + 1 if missed[0] < 2 and chance.random() < 0.2 else 0
        parked = [(chance.choice(["car", "car", "truck"]), box), *double]
        return ([] if missed[0] else parked) + walker(0)(time_s % 25)

    watch.play(0, 300 / fps, scene, fps=fps)
    assert [event for event in watch.finish() if "person" not in event] in (
        ["car appeared"],
        ["truck appeared"],
    )


@pytest.mark.parametrize("pixels_per_s", [30, 100, 600])
@pytest.mark.parametrize("fps", [2, 10])
def test_a_car_that_passes_and_hides_the_parked_one_is_an_object_of_its_own(watch, pixels_per_s, fps):
    def scene(time_s):
        x = pixels_per_s * (time_s - 10) - 100
        return [CAR] * (abs(x - 400) > 120) + [car(x)] * (-100 <= x < 1200)

    watch.play(0, 65, scene, fps=fps)
    assert watch.finish() == ["car appeared", "car appeared", "car left"]
    assert watch.records[2]["box"][0] > 800


def test_a_car_that_arrives_parks_and_drives_off_is_one_object(watch):
    watch.play(0, 70, lambda t: [car(min(100 * t, 400) + max(0, 100 * (t - 50)))] * (t < 57))
    assert watch.finish() == ["car appeared", "car left"]


@pytest.mark.parametrize("fps", RATES)
def test_a_walking_person_is_one_object(watch, fps):
    watch.play(0, 40, walker(0), fps=fps)
    assert watch.finish() == ["person appeared", "person left"]


def test_people_who_cross_or_follow_each_other_are_counted_each(watch):
    def scene(time_s):
        facing = [person(1200 - 88 * time_s)] * (time_s < 14 and abs(time_s - 6.8) > 0.4)
        return walker(0)(time_s) + facing + walker(3)(time_s)

    watch.play(0, 25, scene)
    assert watch.finish() == ["person appeared"] * 3 + ["person left"] * 3


def test_a_ghost_in_fewer_than_min_frames_is_not_reported(watch):
    watch.play(0, 30, lambda t: [CAR] * (round(t * 10) % 20 < 2))
    assert watch.finish() == []


def test_leave_after_s_decides_between_a_pause_and_a_departure(tmp_path):
    watch = Watch(tmp_path, leave_after_s=2, min_frames=1)
    watch.play(0, 12, lambda t: [] if 1 < t < 2.8 or 6 < t < 8.4 else [CAR])
    assert watch.finish() == ["car appeared", "car left", "car appeared"]
    assert watch.records[0]["object"] != watch.records[2]["object"]


def test_failed_frames_gaps_and_a_clock_that_is_set_are_not_an_empty_scene(watch):
    watch.play(0, 5, [CAR])
    watch.play(5, 60, "the server did not answer")
    for start_s in (60, 4000, -9000):
        watch.play(start_s, start_s + 0.5, [])
        watch.play(start_s + 600, start_s + 600.5, [])
        watch.play(start_s + 600.5, start_s + 601, [CAR])
    assert watch.finish() == ["car appeared"]


def test_cameras_do_not_share_objects_and_an_end_is_no_departure(watch):
    for camera in ("yard", "door"):
        watch.play(0, 3, lambda t: [CAR] + [person(0)] * (t < 1), camera=camera)
    watch.events.end("yard")
    watch.events.end("unknown")
    watch.play(3, 4, [CAR])
    assert watch.finish() == [*["car appeared", "person appeared"] * 2, "person left", "car appeared"]


def test_objects_outlast_a_restart(tmp_path):
    odd = {"camera": "caf\udce9", "labels": ("car", "\udce9")}
    first = Watch(tmp_path)
    first.play(0, 5, [CAR, ("\udce9", (0, 0, 50, 50))], **odd)
    first.finish()
    second = Watch(tmp_path)
    second.play(900, 910, [CAR], **odd)
    assert second.finish() == ["\udce9 left"]
    assert second.records[0]["object"] == first.records[1]["object"]


def test_a_reported_object_is_saved_without_waiting_for_the_end(tmp_path):
    first = Watch(tmp_path / "first")
    first.play(0, 1, [CAR])
    saved = tmp_path / "first" / "events" / "objects.json"
    wait_until(saved.exists)
    (tmp_path / "events").mkdir()
    shutil.copy(saved, tmp_path / "events")
    second = Watch(tmp_path)
    second.play(60, 70, [CAR])
    assert (first.finish(), second.finish()) == (["car appeared"], [])


def test_a_busy_scene_is_saved_rarely(tmp_path, monkeypatch):
    saves, write = [], state.atomic_write
    monkeypatch.setattr(state, "atomic_write", lambda path: saves.append(path) or write(path))
    watch = Watch(tmp_path)
    for number in range(30):
        watch.play(10 * number, 10 * number + 10, lambda t: [CAR] * (t % 10 < 2), fps=2)
        wait_until(lambda count=2 * number + 2: len(watch.records) == count)
    watch.finish()
    assert 2 <= len(saves) <= 7


@pytest.mark.parametrize("content", ["", "[]", '{"format_version": 1, "cameras": {"yard": {"live": 3}}}'])
def test_damaged_state_is_logged_and_replaced(tmp_path, caplog, content):
    (tmp_path / "events").mkdir()
    (tmp_path / "events" / "objects.json").write_text(content)
    watch = Watch(tmp_path)
    watch.play(0, 1, [CAR])
    assert watch.finish() == ["car appeared"]
    assert "is damaged" in caplog.text
    assert json.loads((tmp_path / "events" / "objects.json").read_text())["format_version"] == 1


def test_newer_state_is_refused(tmp_path):
    (tmp_path / "events").mkdir()
    (tmp_path / "events" / "objects.json").write_text('{"format_version": 2}')
    with pytest.raises(StateError, match="format version 2"):
        Watch(tmp_path)


def driving(arrives_s, leaves_s):
    def scene(t):
        x = min(100 * (t - arrives_s), 400) + max(0, 100 * (t - leaves_s))
        return [car(x)] * (0 <= x < 1100)

    return scene


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    ("scene", "live", "replayed"),
    [
        (lambda t: [CAR], ["car appeared"], []),
        (lambda t: [CAR] * (not 40 < t < 50), ["car appeared"], []),
        (lambda t: [CAR, *walker(50)(t)], ["car appeared"], ["person appeared", "person left"]),
        (
            lambda t: [CAR] + [car(100 * (t - 50))] * (50 < t < 61),
            ["car appeared"],
            ["car appeared", "car left"],
        ),
        (driving(50, 999), ["car appeared"], []),
        (driving(0, 50), ["car appeared", "car left"], []),
        (driving(40, 70), [], ["car appeared", "car left"]),
        (walker(13), ["person appeared", "person left"], []),
        (walker(95), ["person appeared", "person left"], []),
        (walker(84), [], ["person appeared", "person left"]),
        (walker(86.3), [], ["person appeared", "person left"]),
        (
            lambda t: walker(19)(t) + walker(60)(t),
            ["person appeared", "person left"],
            ["person appeared", "person left"],
        ),
    ],
    ids=[
        *("parked", "parked-and-missed", "walks-past", "drives-past", "arrives", "leaves", "visits"),
        *(
            "walks-into-the-outage",
            "walks-out-of-it",
            "leaves-at-its-end",
            "barely-seen-live",
            "takes-the-same-way",
        ),
    ],
)
def test_the_replay_of_an_outage_adds_only_what_live_frames_did_not_show(
    tmp_path, scene, live, replayed, restarts
):
    watch = Watch(tmp_path)
    records = watch.records
    watch.play(0, 20, scene, fps=5)
    for start_s in range(20, 100, 20):
        watch.play(100 + (start_s - 20) / 10, 102 + (start_s - 20) / 10, scene, fps=5)
        watch.play(start_s, start_s + 20, scene, fps=5, is_replayed=True)
        if restarts:
            watch.finish()
            watch = Watch(tmp_path)
            watch.records = records
    watch.play(108, 150, scene, fps=5)
    events = list(zip(watch.finish(), records, strict=True))
    assert [event for event, record in events if "replayed" not in record] == live
    assert [event for event, record in events if "replayed" in record] == replayed


def test_replayed_frames_of_a_file_are_followed_like_the_others(watch):
    for number in range(300):
        things = [CAR, *walker(2)(number / 10)]
        watch.events.observe(result(number / 10, things, is_replayed=50 <= number < 120), None)
    assert watch.finish() == ["car appeared", "person appeared", "person left"]
