"""The examples in the docs compile or run as they stand, and the docs' links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from headers import CHECKOUT, compile_source

PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{page.name}" for page in CHECKOUT.glob("docs/*.md"))]


def examples_in(page, language):
    """Each one's first line number and its text."""
    text = (CHECKOUT / page).read_text()
    found = re.finditer(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return [(text.count("\n", 0, each.start(1)) + 1, each[1]) for each in found]


def run_python_examples(page, folder):
    pytest.importorskip("transformers")
    program = "\n".join(example for _, example in examples_in(page, "python"))
    result = subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def as_functions(language, pages):
    """One function for each example, whose errors name the page and the line."""
    examples = [(page, *example) for page in pages for example in examples_in(page, language)]
    assert examples
    source = ""
    for number, (page, line, example) in enumerate(examples):
        include = r"#include .*"
        source += "".join(f"{each}\n" for each in re.findall(include, example))
        source += f'void example_{number}(void) {{\n#line {line} "{page}"\n{re.sub(include, "", example)}}}\n'
    return source


@pytest.fixture
def with_sample_checkpoint(command, tmp_path):
    """A folder with the checkpoint that the examples name, made without a download."""
    command("sample-model", "-o", tmp_path / "model", "--hidden-size", 64, "--blocks", 1)
    command("quantize", tmp_path / "model", "-o", tmp_path / "model-w4a16")
    return tmp_path


def test_readme(real_checkpoint):
    assert re.match(r"The garfish is( \S+){3}", run_python_examples("README.md", real_checkpoint.parent))


def test_transformers_guide(with_sample_checkpoint):
    run_python_examples("docs/transformers.md", with_sample_checkpoint)
    assert "quantization_config" in (with_sample_checkpoint / "model-saved" / "config.json").read_text()


def test_python_layers(with_sample_checkpoint, monkeypatch):
    """The variables are torchrun's, for one rank on a free port."""
    for name, value in {
        "RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert run_python_examples("docs/python.md", with_sample_checkpoint).startswith("(8, 512)")


@pytest.mark.parametrize("with_mpi", [False, True])
def test_cpp(with_mpi):
    options = ["-fsyntax-only", "-include", Path(__file__).with_name("example_context.hpp")]
    if with_mpi:
        if not shutil.which("mpicc"):
            pytest.skip("there is no MPI")
        flags = subprocess.check_output(["mpicc", "-show"], text=True).split()
        options += [flag for flag in flags if flag.startswith("-I")]
    needs_mpi = {page: "#include <garfish/mpi.hpp>" in (CHECKOUT / page).read_text() for page in PAGES}
    compile_source(
        "c++", as_functions("cpp", [page for page in PAGES if needs_mpi[page] == with_mpi]), *options
    )


def test_c():
    context = "#include <garfish/garfish.h>\n#include <stdio.h>\n"
    compile_source("c", context + as_functions("c", PAGES), "-fsyntax-only", "-Werror")


@pytest.mark.parametrize("page", ["docs/command-line.md", "docs/tuning.md"])
def test_commands(command, page, with_sample_checkpoint, monkeypatch):
    monkeypatch.chdir(with_sample_checkpoint)
    lines = [shlex.split(line) for _, example in examples_in(page, "sh") for line in example.splitlines()]
    assert {program for program, *_ in lines} == {"garfish"}
    for _, *arguments in lines:
        command(*arguments)


def test_commands_name_only_options_that_exist(command):
    """`--help` is the reference for options, so the docs need not name them all."""
    usage = command("--help")
    names = re.findall(r"^  ([a-z-]+)  ", usage.lower().split("subcommands:")[1], re.MULTILINE)
    option = r"--\w[\w-]*"
    options = {name: set(re.findall(option, usage + command(name, "--help"))) for name in names}
    text = "".join((CHECKOUT / page).read_text() for page in PAGES)
    calls = re.findall(rf"\bgarfish ({'|'.join(names)})\b([^`\n]*)", text)
    assert calls
    for name, arguments in calls:
        assert set(re.findall(option, arguments)) <= options[name], name + arguments

    reference = (CHECKOUT / "docs/command-line.md").read_text()
    assert set(re.findall(option, reference)) <= set().union(*options.values())
    assert all(f"`{name}`" in reference for name in names)


def prose_of(page):
    """Without code blocks, whose comments look like headings."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(link, source):
    name, _, anchor = link.partition("#")
    target = source.parent / name if name else source
    return target.exists() and (not anchor or anchor in anchors_in(target))


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    source = CHECKOUT / page
    links = re.findall(r"\]\((?!https?:)([^)]*)\)", prose_of(source))
    assert [link for link in links if not leads_somewhere(link, source)] == []


def test_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(([^)#]*)", prose_of(CHECKOUT / "README.md")))
    assert set(PAGES) - linked == {"README.md"}
