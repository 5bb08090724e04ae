"""The manual's links lead somewhere, its index is whole, and its Python blocks run.

They run page by page, in one namespace, in an empty folder.
"""

import importlib
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rnnprim

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^( *)```python\s*?\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
FENCE = re.compile(r"^[ >]*(?:```|~~~)+(.*)", re.MULTILINE)
OTHER_LANGUAGES = {"c", "cython", "sh", "text"}
LINK = re.compile(r"\]\(([\w./-]*)(?:#([\w-]+))?\)")
MENTION = re.compile(r"\b(docs/[\w/-]+\.\w+)(?:#([\w-]+))?")
SOURCE_SUFFIXES = {".py", ".pyi", ".pyx", ".pxd", ".h", ".c"}


def program(markdown):
    """The page's Python blocks with all else blanked, so that tracebacks give the page's lines."""
    code = ""
    for block in BLOCK.finditer(markdown):
        code += "\n" * (markdown.count("\n", 0, block.start(2)) - code.count("\n"))
        code += re.sub(f"^{block[1]}", "", block[2], flags=re.MULTILINE)
    return code


def check_fences(markdown):
    """Each block is closed, and is either one that `program` finds or in another language."""
    fences = [fence.strip() for fence in FENCE.findall(markdown)]
    assert fences[1::2] == [""] * len(fences[::2])
    unknown = [language for language in fences[::2] if language not in OTHER_LANGUAGES]
    assert unknown == ["python"] * len(BLOCK.findall(markdown))


@pytest.mark.parametrize(
    "page",
    ["```py\na\n```", "```\na\n```", "~~~python\na\n~~~", "```python\na\n", " ```python\na\n```"],
)
def test_an_example_that_would_not_run_is_noticed(page):
    with pytest.raises(AssertionError):
        check_fences(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_example_is_found(page):
    check_fences(page.read_text("utf-8"))


def test_blocks_keep_their_line_numbers_and_other_languages_are_left_out():
    page = "text\n```python\na = 1\n```\n```text\nb\n```\n- item\n  ```python\n  c = a\n  ```\n"
    assert program(page) == "\n\na = 1\n\n\n\n\n\n\nc = a\n"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if program(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_python_blocks_run(page, tmp_path):
    """Each page has its own process, since it may set threads or start workers."""
    script, folder = tmp_path / f"{page.stem}_page.py", tmp_path / "empty"
    script.write_text(program(page.read_text("utf-8")), "utf-8")
    folder.mkdir()
    result = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def links(page):
    """(file, anchor) for each relative link."""
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    return [(page.parent / (path or page.name), anchor) for path, anchor in LINK.findall(prose)]


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_to_files_and_headings(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file), file


def test_a_page_links_to_every_example():
    linked = {file for page in PAGES for file, _ in links(page)}
    assert set(ROOT.glob("docs/examples/*.py")) - linked == set()


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) - {file for file, _ in links(PAGES[0])} == set()


def test_the_pages_that_comments_docstrings_and_errors_name_exist():
    folders = "rnnprim", "include", "bench", "tests", "docs/examples"
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*")]
    sources = [path for path in sources if path.suffix in SOURCE_SUFFIXES]
    sources += ROOT / "Makefile", ROOT / "setup.py"
    mentions = [
        (path, *each) for path in sources for each in MENTION.findall(path.read_text("utf-8"))
    ]
    assert mentions
    for source, name, anchor in mentions:
        assert (ROOT / name).exists(), source
        assert not anchor or anchor in anchors(ROOT / name), source


def test_the_index_has_exactly_the_public_names():
    index, module = {}, None
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    for first, names in re.findall(r"^\| (?:`(rnnprim[\w.]*)` )?\| (`.*?) \|", page, re.MULTILINE):
        module = first or module
        index.setdefault(module, set()).update(re.findall(r"`(\w+)`", names))

    inner = [each.name for each in pkgutil.walk_packages(rnnprim.__path__, "rnnprim.")]
    modules = {"rnnprim", *(name for name in inner if "._" not in name)}
    assert index.keys() == modules - {"rnnprim.api", "rnnprim.formats"}  # those are in its prose
    for module, listed in index.items():
        names = importlib.import_module(module).__all__
        assert listed == {name for name in names if f"{module}.{name}" not in modules}, module


def test_the_changelog_starts_with_this_version():
    changelog = (ROOT / "docs" / "changelog.md").read_text("utf-8")
    assert re.search(r"^## (.*)", changelog, re.MULTILINE)[1] == rnnprim.__version__
    assert f'version = "{rnnprim.__version__}"' in (ROOT / "pyproject.toml").read_text("utf-8")


def test_importing_from_a_clone_that_is_not_built_says_what_to_do(tmp_path):
    """The README installs from a clone, so a newcomer's first Python starts there."""
    built = shutil.ignore_patterns("*.so", "*.pyd", "__pycache__")
    shutil.copytree(ROOT / "rnnprim", tmp_path / "rnnprim", ignore=built)
    script = f"import sys; sys.path += {sys.path}; import rnnprim"
    command = [sys.executable, "-S", "-c", script]  # -S leaves out an editable install
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "start Python in another folder" in result.stderr
