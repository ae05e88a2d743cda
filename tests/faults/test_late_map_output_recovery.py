"""Races between listing the map outputs of a stage and deleting its directory."""

import asyncio
import os

from tests.support.cluster import find_free_port
from zmr.config import WorkerSettings
from zmr.model.stages import StageInfo
from zmr.protocol.keys import generate_keys
from zmr.protocol.sockets import SocketFactory
from zmr.worker.daemon import WorkerDaemon
from zmr.worker.scratch import ScratchDirectory


def test_stage_closed_immediately_after_listing_leaves_no_directory(tmp_path):
    async def list_and_close_stage():
        with SocketFactory(generate_keys()["worker"]) as socket_factory:
            settings = WorkerSettings(master=f"127.0.0.1:{find_free_port()}", scratch=tmp_path)
            daemon = WorkerDaemon(socket_factory, settings, lambda _: None)
            daemon_task = asyncio.create_task(daemon.run_worker())
            await asyncio.sleep(0)
            daemon.list_map_outputs(StageInfo("0123456789abcdef", 1, 1))
            daemon.close_stage("0123456789abcdef", keep_map_output=False)
            daemon.request_stop()
            await daemon_task

    asyncio.run(list_and_close_stage())

    assert not list(tmp_path.iterdir())


def test_directory_deleted_during_listing_has_no_map_outputs(tmp_path, monkeypatch):
    def raise_not_found(path):
        raise FileNotFoundError(path)

    scratch, stage = ScratchDirectory(tmp_path), StageInfo("0123456789abcdef", 1, 1)
    scratch.open_stage(stage.fingerprint)
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", raise_not_found)
        assert scratch.list_map_outputs(stage) == {}
        scratch.remove_expired_directories(0, 0)
    scratch.close()
