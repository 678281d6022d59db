import logging

import pytest

from pypto.compat import log
from pypto.error import InternalError
from pypto.language.enums import LogLevel

EMITTERS = [log.log_debug, log.log_info, log.log_warn, log.log_error, log.log_fatal, log.log_event]


@pytest.fixture(autouse=True)
def restore_level():
    before = log.get_log_level()
    yield
    log.set_log_level(before)


@pytest.mark.parametrize("level", LogLevel)
def test_messages_below_the_level_are_dropped(level, caplog):
    log.set_log_level(level)
    for emit in EMITTERS:
        emit(emit.__name__)
    assert log.get_log_level() is level
    assert caplog.messages == [emit.__name__ for emit in EMITTERS[int(level) :]]


def test_a_record_names_its_caller(caplog):
    log.log_event("100% done")
    [record] = caplog.records
    assert (record.levelname, record.filename, record.getMessage()) == ("EVENT", "test_log.py", "100% done")


def test_stderr_is_used_only_while_logging_is_not_set_up(capsys, monkeypatch):
    log.set_log_level(LogLevel.DEBUG)
    log.log_debug("taken by pytest's handler")
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        log.log_debug("printed")
    assert capsys.readouterr().err == "[pypto DEBUG] printed\n"


@pytest.mark.parametrize(("text", "level"), [("0", LogLevel.DEBUG), ("3", LogLevel.ERROR), ("", LogLevel.WARN)])
def test_the_environment_chooses_the_first_level(text, level, monkeypatch):
    monkeypatch.setenv("ASCEND_GLOBAL_LOG_LEVEL", text)
    assert log._initial_level() is level


def test_a_bad_level_in_the_environment_is_reported(monkeypatch):
    monkeypatch.setenv("ASCEND_GLOBAL_LOG_LEVEL", "loud")
    with pytest.warns(UserWarning, match="loud"):
        assert log._initial_level() is LogLevel.WARN


@pytest.mark.parametrize(("check", "error"), [(log.check, ValueError), (log.internal_check, InternalError)])
def test_checks_raise_only_when_false(check, error):
    check(True, "fine")
    with pytest.raises(error, match="broken"):
        check(False, "broken")


@pytest.mark.parametrize("error", [TypeError, IndexError, NotImplementedError, InternalError])
def test_raise_error_raises_the_named_class(error):
    with pytest.raises(error, match=r"^boom$"):
        log.raise_error(error.__name__, "boom")


@pytest.mark.parametrize("name", ["NoSuchError", "print", "SystemExit"])
def test_raise_error_keeps_the_message_when_the_name_is_no_error(name):
    with pytest.raises(ValueError, match=f"{name}.*boom"):
        log.raise_error(name, "boom")
