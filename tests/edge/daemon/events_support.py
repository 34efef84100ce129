"""A camera whose detections the test dictates."""

from concurrent.futures import Future

from splitwire_common.detections import Detections
from splitwire_edge.daemon.config import EventsConfig
from splitwire_edge.daemon.events import Events
from splitwire_edge.daemon.results import FrameInfo, FrameResult

LABELS = ("person", "car", "truck")
EPOCH_S = 1_800_000_000
CAR = ("car", (400, 300, 600, 400))


def person(x):
    return "person", (x, 420, x + 40, 530)


def result(time_s, things, *, camera="yard", scale=1, labels=LABELS, **fields):
    """`things` are labels with boxes in a picture of 1280 x 720, or why the frame failed."""
    info = FrameInfo(f"{time_s:.3f}", camera, round(time_s * 10), "", EPOCH_S + time_s, EPOCH_S + time_s)
    if isinstance(things, str):
        return FrameResult(info, things)
    found = Detections(
        class_ids=[labels.index(label) for label, _ in things],
        scores=[0.75] * len(things),
        boxes=[[scale * side for side in box] for _, box in things],
        class_names=labels,
        width=round(1280 * scale),
        height=round(720 * scale),
    )
    return FrameResult(info, found, **fields)


class Watch:
    def __init__(self, folder, **settings):
        self.records = []
        self.events = Events(EventsConfig(**settings), folder, self._publish)

    def play(self, start_s, end_s, scene, *, fps=10, rgb=None, **fields):
        """`scene` is a list of things, or a function of the time that gives one."""
        for number in range(round((end_s - start_s) * fps)):
            time_s = start_s + number / fps
            self.events.observe(result(time_s, scene(time_s) if callable(scene) else scene, **fields), rgb)

    def finish(self):
        self.events.close()
        return [f"{record['label']} {record['event']}" for record in self.records]

    def _publish(self, camera, record):
        assert camera == record["camera"]
        self.records.append(record)
        future = Future()
        future.set_result(None)
        return future
