import enum

import pytest

from pypto.language import enums
from pypto.language.enums import CachePolicy, CastMode, ConvReLuType, LogLevel, ReLuType, RunMode, StatusType

ALL = [kind for kind in vars(enums).values() if isinstance(kind, enum.EnumType) and kind.__module__ == enums.__name__]


@pytest.mark.parametrize("kind", ALL)
def test_members_print_with_their_class_and_are_distinct(kind):
    for name, member in kind.__members__.items():
        assert str(member) == repr(member) == f"{member}" == f"{kind.__name__}.{name}"
    assert len(set(kind)) == len(kind.__members__)


@pytest.mark.parametrize("kind", [kind for kind in ALL if kind not in (StatusType, CachePolicy)])
def test_members_count_from_zero(kind):
    assert [int(member) for member in kind] == list(range(len(kind)))


def test_the_two_that_do_not_count_from_zero():
    assert int(CachePolicy.NONE_CACHEABLE) == 1
    assert [member.value for member in StatusType] == ["DYN", "DYNAMIC", "STATIC"]
    with pytest.raises(TypeError):
        int(StatusType.STATIC)


def test_only_run_mode_is_an_int():
    assert RunMode.SIM == 1
    assert CastMode.CAST_RINT != 1
    assert ReLuType.RELU != ConvReLuType.RELU


def test_log_levels_are_ordered():
    assert LogLevel.DEBUG < LogLevel.WARN <= LogLevel.WARN < LogLevel.EVENT
    assert max(LogLevel) is LogLevel.NONE
    with pytest.raises(TypeError):
        sorted([LogLevel.DEBUG, 1])
