import re

from scripts.generate import ROOT, generated_files


def test_the_model_repository_and_the_docs_tables_match_the_declarations():
    stale = [
        str(path.relative_to(ROOT))
        for path, content in generated_files().items()
        if path.read_text(encoding="utf-8") != content
    ]
    assert not stale, "run `make generated`"


def test_every_link_in_the_docs_leads_to_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, name, anchor))
    assert not broken
