"""Random programs in Triton's interpreter, with each grid shuffled. These run only with `pytest --triton`."""

import os
from unittest import mock

import pytest

from tests.fuzz import programs


@pytest.mark.triton
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(1, 5))
def test_a_random_program_agrees_with_the_interpreter(seed):
    with mock.patch.dict(os.environ), programs.shuffled_grids():
        programs.check(seed, "triton")
