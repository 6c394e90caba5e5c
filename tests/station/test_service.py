import threading
from concurrent.futures import ThreadPoolExecutor, wait
from unittest.mock import Mock

import pytest
from support.spot_model import detect_blobs, draw_part, encode_image, make_inspector

from castscan.inference.frames import Frame
from castscan.station.queue_slots import QueueFullError
from castscan.station.service import InspectionStation

FAST_FRAME = Frame(encode_image(draw_part()), "fast")
SLOW_FRAME = Frame(encode_image(draw_part(size=(300, 80))), "slow")


@pytest.fixture
def unblock_event():
    return threading.Event()


@pytest.fixture
def blocking_inspector(unblock_event):
    """Blocks on `SLOW_FRAME` until `unblock_event` is set."""
    return make_inspector(lambda pixels: (pixels.shape[2] < 300 or unblock_event.wait(30)) and detect_blobs(pixels))


@pytest.mark.parametrize(("keep_order", "expected_files"), [(True, ["slow", "fast"]), (False, ["fast", "slow"])])
def test_slow_image_delays_others_only_with_keep_order(
    blocking_inspector, unblock_event, database, read_logged_rows, keep_order, expected_files
):
    with InspectionStation(blocking_inspector, database, keep_order=keep_order) as station:
        station.submit_image(SLOW_FRAME)
        done_futures, _ = wait([station.submit_image(FAST_FRAME)], 0.3 if keep_order else 30)
        unblock_event.set()
    assert bool(done_futures) is not keep_order
    assert read_logged_rows("file") == [(file,) for file in expected_files]


def test_submit_waits_for_slot_while_queue_is_full(blocking_inspector, unblock_event):
    with InspectionStation(blocking_inspector, None, queue_size=0) as station, ThreadPoolExecutor(1) as executor:
        futures = [station.submit_image(SLOW_FRAME) for _ in range(2)]
        with pytest.raises(QueueFullError):
            station.slots.reserve_slot(timeout_seconds=0)
        submission = executor.submit(station.submit_image, FAST_FRAME)
        assert not wait([submission], 0.1).done
        assert not futures[0].cancel()
        unblock_event.set()
        assert submission.result(30).result(30).record["verdict"] == "pass"
    assert station.slots.reserved_count == 0


@pytest.mark.parametrize("exception_type", [ZeroDivisionError, SystemExit])
@pytest.mark.parametrize("method_name", ["inspect_frame", "find_first_part_id", "add_rows", "count_record"])
def test_any_exception_resolves_future_and_releases_slot(database, monkeypatch, method_name, exception_type):
    with InspectionStation(make_inspector(), database, keep_order=True) as station:
        owners = {"inspect_frame": station.inspector, "count_record": station.enable_metrics()}
        with monkeypatch.context() as patch:
            patch.setattr(owners.get(method_name, database), method_name, Mock(side_effect=exception_type))
            assert isinstance(station.submit_image(FAST_FRAME, part_id="A").exception(30), exception_type)
        assert station.submit_image(FAST_FRAME, part_id="A").result(30).record["verdict"] == "pass"
    assert station.slots.reserved_count == 0


def test_submit_after_close_raises_and_releases_slot():
    station = InspectionStation(make_inspector(), None)
    station.close()
    with pytest.raises(RuntimeError):
        station.submit_image(FAST_FRAME)
    assert station.slots.reserved_count == 0
