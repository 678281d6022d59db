from tools import write_reference


def test_the_operation_reference_is_current():
    assert write_reference.PAGE.read_text(encoding="utf-8") == write_reference.page(), "run tools/write_reference.py"
