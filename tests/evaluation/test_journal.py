import pytest

from eta_service.errors import CommandError
from tests.support.disk import files_no_larger_than

ROWS = [{"response": f"Answer {n}.", "label": "safe"} for n in range(20)]


@pytest.mark.parametrize(("room", "where", "repeated"), [(1500, "journal", 1), (9000, "out ", 0)])
def test_a_full_disk_is_one_line_and_the_run_resumes(eta, backends, room, where, repeated):
    import eta_eval.calibration  # noqa: F401 (matplotlib writes a cache when it is first loaded)

    with pytest.raises(CommandError, match=f"{where}.* resume.$"), files_no_larger_than(room):
        eta("calibrate", "responses", rows=ROWS)
    assert len(eta("calibrate", "responses", rows=ROWS)["items"]) == len(ROWS)
    assert len(backends.reward.calls) == len(ROWS) + repeated
