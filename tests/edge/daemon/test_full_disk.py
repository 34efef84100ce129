"""A disk that fills for a while must cost no more than it has to, and leave no trace."""

import asyncio
import contextlib
import math
import shutil
import time
import zipfile

from splitwire_common.bundle import Bundle
from splitwire_edge.daemon import spool as spool_module
from splitwire_edge.daemon.waiting import Changes
from tests.daemons import DaemonProcess
from tests.edge.daemon.sinks_support import counts, drain, frames, jsonl, lines_of, running, send
from tests.edge.daemon.test_spool import frame
from tests.graphs import square_finder
from tests.servers import free_address, server


@contextlib.contextmanager
def filled(disk, but_for_bytes=0):
    (filler := disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - but_for_bytes))
    yield
    filler.unlink()


def test_records_that_come_one_by_one_wait_in_memory_and_push_out_no_other(small_disk):
    with running(small_disk, jsonl(small_disk / "out")) as sinks:
        with filled(small_disk):
            for number in range(12):
                (safe,) = send(sinks, [number], durable=True, padding=900)
                time.sleep(0.25 if number == 0 else 0.05)
            assert counts(sinks) == (0, 12, 0)
            assert not safe.done(), "files and the replay have to pause"
        drain(sinks)
    assert frames(lines_of(small_disk / "out")) == list(range(12))


def test_a_version_whose_download_found_no_room_is_taken_as_soon_as_there_is(squares, small_disk, tmp_path):
    address, cameras = free_address(), {"none": "rtsp://" + free_address()}
    with DaemonProcess(tmp_path, address, cameras, state_dir=small_disk, model_check_s=1) as daemon:
        with server(squares, listen=address):
            daemon.wait_for((small_disk / "models/running.json").exists)
        with Bundle(newer := square_finder(tmp_path, loudness=2)) as bundle:
            digest = bundle.digest
        # The manifest and its name still fit, so it is the nets that find no room.
        with zipfile.ZipFile(newer) as archive:
            manifest_pages = math.ceil(archive.getinfo("manifest.json").file_size / 4096)
        with contextlib.ExitStack() as full, contextlib.ExitStack() as serving:
            full.enter_context(filled(small_disk, but_for_bytes=4096 * (manifest_pages + 1)))
            serving.enter_context(server(newer, listen=address))
            daemon.wait_for(lambda: "has room" in daemon.log)
            assert "fetching version " + digest[:12] in daemon.log
            full.close()
            daemon.wait_for(lambda: daemon.metric("model_ready", digest=digest), timeout_s=20)


def test_the_spools_problem_ends_when_there_is_room_though_nothing_more_is_spooled(small_disk, monkeypatch):
    monkeypatch.setattr(spool_module, "_RECHECK_S", 0.05)

    async def outage():
        changes = Changes()
        spool = spool_module.Spool(small_disk / "spool.sqlite", 10**8, changes, lambda camera: None)
        storing = asyncio.create_task(spool.run())

        def problem():
            return spool.status(lambda digest: False).problem

        with filled(small_disk):
            for number in range(2):
                assert not await spool.add(frame(number))
            assert not await changes.until(lambda: not problem(), 0.8)
        assert await changes.until(lambda: not problem(), 10)
        assert spool.has_room_for_files
        spool.close()
        await storing

    asyncio.run(outage())


def test_a_spool_that_takes_no_writes_keeps_its_problem_though_its_disk_has_room(tmp_path, monkeypatch):
    monkeypatch.setattr(spool_module, "_RECHECK_S", 0.05)

    async def outage():
        changes = Changes()
        spool = spool_module.Spool(tmp_path / "spool.sqlite", 10**8, changes, lambda camera: None)
        (connection := spool._file.database.connection).execute("PRAGMA query_only = 1")
        storing = asyncio.create_task(spool.run())
        assert not await spool.add(frame(0))
        assert not await changes.until(lambda: spool.has_room_for_files, 1.2)
        await spool._stage.run(connection.execute, "PRAGMA query_only = 0")
        assert await changes.until(lambda: spool.has_room_for_files, 10)
        spool.close()
        await storing

    asyncio.run(outage())
