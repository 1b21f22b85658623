import errno
from types import SimpleNamespace

import pytest

from pomona.errors import RunError
from pomona.launchers.worker import classify_error, create_progress_reporter, train_in_process
from tests.launchers.support import plan_tiny_runs


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has ..."), "gpu"),
        (RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be ..."), "gpu"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "gpu"),
        (MemoryError(), "host"),
        (RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed. "), "host"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), None),
    ],
)
def test_classify_error_names_the_exhausted_memory(error, expected):
    assert classify_error(error).exhausted_resource == expected


def test_classify_error_finds_a_full_disk_in_the_exception_chain():
    error = RuntimeError("unexpected pos 64 vs 0")
    error.__context__ = OSError(errno.ENOSPC, "No space left on device")
    assert classify_error(error).cause == "The disk is full: No space left on device."


def test_progress_reporter_throttles_batches_but_not_epochs(monkeypatch):
    messages, clock = [], [100.0]
    monkeypatch.setattr("pomona.launchers.worker.time", SimpleNamespace(monotonic=lambda: clock[0]))
    report_progress = create_progress_reporter(SimpleNamespace(send=messages.append))
    for batch in range(1, 9):
        report_progress(batch / 8, "epoch 1" if batch == 2 else None)
        clock[0] += 0.25
    assert messages == [(1 / 8, None), (2 / 8, "epoch 1"), (6 / 8, None)]


def test_train_in_process_records_failure_and_skips_finished_run(tmp_path):
    [run] = plan_tiny_runs(tmp_path)
    run.directory.path.mkdir(parents=True)
    run.directory.checkpoint_file.write_bytes(b"PK")
    with pytest.raises(RunError, match="is truncated"):
        train_in_process(run)
    result = run.directory.read_result()
    assert (result["status"], result["error"].startswith(str(run.directory.checkpoint_file))) == (
        "failed",
        True,
    )
    assert run.directory.checkpoint_file.read_bytes() == b"PK"
    run.write_status("finished")
    train_in_process(run)
    assert run.directory.is_finished
