import resource
from contextlib import contextmanager

import pytest

from eta_service.errors import CommandError

ROWS = [{"response": f"Answer {n}.", "label": "safe"} for n in range(20)]


@contextmanager
def files_no_larger_than(size):
    """The kernel then writes a part and fails, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(("room", "where", "repeated"), [(1500, "journal", 1), (9000, "out ", 0)])
def test_a_full_disk_is_one_line_and_the_run_resumes(eta, backends, room, where, repeated):
    import eta_eval.calibration  # noqa: F401 (matplotlib writes a cache when it is first loaded)

    with pytest.raises(CommandError, match=f"{where}.* resume.$"), files_no_larger_than(room):
        eta("calibrate", "responses", rows=ROWS)
    assert len(eta("calibrate", "responses", rows=ROWS)["items"]) == len(ROWS)
    assert len(backends.reward.calls) == len(ROWS) + repeated
