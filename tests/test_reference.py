from pypto.checker.limits import differences
from tools import write_reference


def test_the_operation_reference_is_current():
    assert write_reference.PAGE.read_text(encoding="utf-8") == write_reference.page(), "run tools/write_reference.py"


def test_the_page_of_differences_has_the_whole_table():
    text = write_reference.DIFFERENCES.read_text(encoding="utf-8")
    assert text == write_reference.differences_page(), "run tools/write_reference.py"
    assert all(f"<!-- table: {row.section} -->" in text for row in differences.rows().values())
