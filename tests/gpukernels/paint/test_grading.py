import numpy as np
import pytest

from gpukernels.paint import Grade, grade

RED, BLUE = (200, 0, 0, 255), (0, 0, 200, 255)


@pytest.mark.parametrize("paper", [(9, 9, 9, 0), (255, 255, 255, 255)])
def test_a_grade_sees_a_segment_that_is_partly_wrong(paper):
    # Five segments of 10 rows, 4 columns wide but for the last, which is too small to count.
    lines = np.zeros((1, 10, 21, 4), np.uint8)
    lines[:, :, 4::5, 3] = 255
    truth = np.full(lines.shape, paper, np.uint8)
    truth[:, :, 5:] = RED
    painted, doubtful = truth.copy(), np.zeros(lines.shape[:3], bool)
    painted[:, :, 5] = painted[:, :, 10:] = BLUE
    doubtful[:, :, 5] = doubtful[:, :, 15:18] = True
    found = grade(lines, painted, truth, doubtful)
    assert found == Grade(4, right=2, sure=3, sure_and_wrong=1, pixels=130, right_pixels=30)
    assert found.percentages() == pytest.approx(
        {"seg": 50, "pix": 300 / 13, "sure": 75, "sure_wrong": 100 / 3}
    )
    unscored = np.broadcast_to(np.arange(21) >= 10, doubtful.shape)
    assert grade(lines, painted, truth, doubtful, unscored) == Grade(2, 2, 2, 0, 40, 30)
