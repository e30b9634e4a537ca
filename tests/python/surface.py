"""Lists Garfish's public surface, one fact on a line, so that a compatible change only adds lines."""

import ast
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from headers import CHECKOUT, compile_source


def c_functions():
    headers = [*CHECKOUT.glob("include/garfish/*.h"), *CHECKOUT.glob("integrations/*/include/garfish/*.h")]
    for header in headers:
        pattern = r"^(?:GARFISH_API|typedef) ([^;{(]+(?:\(\*\w+\))?)\(([^;()]*)\);"
        for start, parameters in re.findall(pattern, header.read_text(), re.MULTILINE):
            types = (re.sub(r"\s+\w+$", "", each.strip()) for each in parameters.split(","))
            yield f"{start}({', '.join(types)})"


@dataclass
class DebugEntry:
    tag: str
    attributes: dict = field(default_factory=dict)
    children: list = field(default_factory=list)


def read_debug_entries(object_file):
    """The top level of the object's DWARF."""
    dump = subprocess.check_output(["readelf", "--debug-dump=info", object_file], text=True)
    parents = [DebugEntry("file")]
    for line in dump.splitlines():
        if start := re.match(r" <(\d+)><\w+>: .*\(DW_TAG_(\w+)\)", line):
            parents[int(start[1]) + 1 :] = [DebugEntry(start[2])]
            parents[-2].children.append(parents[-1])
        elif attribute := re.match(r" +<\w+> +DW_AT_(\w+) *: (?:\(.*?\): )?(.*)", line):
            parents[-1].attributes[attribute[1]] = attribute[2].strip()
    return parents[0].children[0].children


def facts_in(entries, scope, is_private_by_default=False):
    for entry in entries:
        attributes = entry.attributes
        name = attributes.get("name", "").replace("void const", "const void")
        access = attributes.get("accessibility", "private" if is_private_by_default else "public")
        is_internal = name == "reserved" or scope + name == "garfish::detail"
        if "public" not in access or "artificial" in attributes or is_internal:
            continue
        if entry.tag in ("structure_type", "class_type") and "byte_size" in attributes:
            yield f"sizeof {scope}{name} = {attributes['byte_size']}"
        if entry.tag in ("namespace", "structure_type", "class_type", "enumeration_type"):
            yield from facts_in(
                entry.children, f"{scope}{name}::" if name else scope, entry.tag == "class_type"
            )
        elif entry.tag == "member" and "data_member_location" in attributes:
            yield f"{scope}{name} at {attributes['data_member_location']}"
        elif entry.tag == "enumerator":
            yield f"{scope}{name} = {attributes['const_value']}"
        elif entry.tag in ("member", "subprogram", "variable", "typedef") and name:
            yield scope + name


def types(folder):
    """The names, sizes, offsets and enumerators of C and C++, as the compiler sees them."""
    source = """
        #include <garfish/garfish.h>
        #include <garfish/garfish.hpp>
        template struct garfish::MatrixView<void>;
        template struct garfish::MatrixView<const void>;
    """
    every_type = ("-gdwarf-5", "-fno-eliminate-unused-debug-types", "-femit-class-debug-always")
    compile_source("c++", source, *every_type, "-c", "-o", folder / "types.o")
    for fact in facts_in(read_debug_entries(folder / "types.o"), ""):
        if re.match(r"(sizeof )?garfish", fact, re.IGNORECASE):
            yield fact


def command_line(command):
    commands = re.findall(r"^  ([a-z-]+)  ", command("--help").lower().split("subcommands:")[1], re.MULTILINE)
    for words in ([], *([name] for name in commands)):
        start = " ".join(["garfish", *words])
        yield start
        pattern = r"^\s+(?:(-\w), *|\w+,)?(--[\w-]+)(?: (\S+\|\S+))?"
        for letter, option, choices in re.findall(pattern, command(*words, "--help"), re.MULTILINE):
            spellings = [letter, option, *(f"{option} {each}" for each in choices.split("|") if each)]
            yield from (f"{start} {each}" for each in spellings if each)


def is_public(name):
    return not name.startswith("_") or name.endswith("__")


def facts_of(node, name):
    yield name
    if isinstance(node, ast.ClassDef):
        for member in node.body:
            if isinstance(member, ast.FunctionDef) and is_public(member.name):
                yield from facts_of(member, f"{name}.{member.name}")
        return
    arguments = node.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    for argument, default in zip(
        positional + arguments.kwonlyargs, defaults + arguments.kw_defaults, strict=True
    ):
        if argument.arg not in ("self", "cls"):
            place = f"at {positional.index(argument)}" if argument in positional else "by name"
            yield f"{name}({argument.arg}{'=' + ast.unparse(default) if default else ''}) {place}"


def python(package):
    """Reads the sources and the stub, and so needs no PyTorch."""
    root = Path(package.__file__).parents[1]
    for module in ("garfish", "garfish.torch"):
        body = ast.parse(root.joinpath(*module.split("."), "__init__.py").read_text()).body
        for statement in body:
            if isinstance(statement, ast.ImportFrom) and statement.module != "garfish":
                (source,) = root.glob(statement.module.replace(".", "/") + ".py*")
                names = {alias.name for alias in statement.names}
                for node in ast.parse(source.read_text()).body:
                    if getattr(node, "name", None) in names:
                        yield from facts_of(node, f"{module}.{node.name}")
