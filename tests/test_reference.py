import re

from pypto.checker.limits import differences
from tests.pages import DOCS
from tools import write_reference


def test_the_generated_tables_are_current():
    for path, text in write_reference.pages().items():
        assert path.read_text(encoding="utf-8") == text, "run tools/write_reference.py"


def test_the_page_of_differences_has_the_whole_table():
    text = (DOCS / "differences.md").read_text(encoding="utf-8")
    assert all(f"<!-- table: {row.section} -->" in text for row in differences.rows().values())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_every_link_leads_somewhere_and_every_page_has_one_from_the_readme():
    linked, broken = set(), []
    for page in [*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")]:
        text = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", text):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append((page.name, file, anchor))
            if page.name == "README.md":
                linked.add(target)
    assert broken == []
    assert set(DOCS.glob("*.md")) <= linked
