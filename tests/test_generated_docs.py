import pytest

from tools.generate_docs import generators, pages_of


@pytest.mark.parametrize("generator", generators())
def test_generated_pages_are_current(generator):
    pages = pages_of(generator)
    assert pages
    for path, text in pages.items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name} is stale: run `make docs`"
