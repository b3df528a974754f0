from scripts.generate import ROOT, generated_files


def test_the_model_repository_and_the_docs_tables_match_the_declarations():
    stale = [
        str(path.relative_to(ROOT))
        for path, content in generated_files().items()
        if path.read_text(encoding="utf-8") != content
    ]
    assert not stale, "run `make generated`"
