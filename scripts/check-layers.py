"""check-layers.py SRC BUILD: checks the folders in SRC, and their objects in BUILD, against the rules of the layers."""
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Iterator, NamedTuple

# Each may use only those before it.
LAYERS = ["base", "wire", "transport", "cm", "os", "fabric", "link", "engine", "diag", "verbs", "ucma", "preload",
          "broker", "cli"]
WITHOUT_SYSTEM = {"base", "wire", "transport", "cm"}
WITHOUT_GLOBALS = {"transport", "link", "engine"}

# All that the layers without system calls, clocks and threads may take from libraries and the compiler's runtime.
PURE = re.compile(r"""(__)?(mem(chr|cmp|cpy|move|set)|bcmp|str(n?len|n?cmp|r?chr)|v?snprintf)(_chk)?
    | malloc|calloc|realloc|reallocarray|aligned_alloc|free|qsort|bsearch|libdeflate_crc32
    | inet_ntop|__sigsetjmp|siglongjmp|__longjmp_chk|abort
    | __assert_fail|__stack_chk_\w+|__errno_location|_GLOBAL_OFFSET_TABLE_
    | __(start|stop)_uroce_short_copy|__popcount\w+|__aarch64_\w+|__cpu_(model|features2|indicator_init)""", re.VERBOSE)
# A macro counts too, because an #include can name one.
INCLUDE = re.compile(r'^\s*#\s*(?:include\w*|define\s+\w+)\s*["<](.+?)[">]', re.MULTILINE)
WRITABLE = re.compile(r"\.bss|\.data(?!\.rel\.ro)|\*COM\*")
OBJDUMP_LINE = re.compile(r"^\w+ (.{7}) (\S+)\t\w+ +(\.hidden )?(\S+)$", re.MULTILINE)


class Symbol(NamedTuple):
    file: Path  # the source, from SRC
    flags: str
    section: str
    hidden: bool
    name: str


def is_below(file: Path, user: Path) -> bool:
    return LAYERS.index(file.parts[0]) > LAYERS.index(user.parts[0])


def include_faults(src: Path) -> Iterator[str]:
    for path in sorted(filter(Path.is_file, src.glob("*/**/*"))):
        text = re.sub(r"\\\n|/\*.*?\*/", "", path.read_text(errors="replace"), flags=re.DOTALL)
        for name in INCLUDE.findall(text):
            found = [(folder / name).resolve() for folder in (path.parent, src) if (folder / name).is_file()]
            if found and src in found[0].parents and is_below(found[0].relative_to(src), path.relative_to(src)):
                yield f"{path.relative_to(src)}: includes {found[0].relative_to(src)}, of a layer below"


def read_symbols(src: Path, build: Path) -> Iterator[Symbol]:
    """Uses objdump because nm omits the statics of an object that was built for link-time optimisation."""
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source, words = Path(entry["file"]).resolve(), shlex.split(entry["command"])
        if src in source.parents:
            table = subprocess.check_output(["objdump", "--syms", words[words.index("-o") + 1]],
                                            cwd=entry["directory"], text=True)
            for flags, section, hidden, name in OBJDUMP_LINE.findall(table):
                yield Symbol(source.relative_to(src), flags, section, bool(hidden), name)


def symbol_faults(symbols: list[Symbol]) -> Iterator[str]:
    # What preload/ exports stands in for libc's functions, so a call to one of those is no call to preload/.
    homes = {each.name: each.file for each in symbols if each.section != "*UND*" and each.flags[0] != "l"
             and (each.hidden or each.file.parts[0] != "preload" or each.name.startswith("ibv_"))}
    for file, flags, section, _, name in symbols:
        layer = file.parts[0]
        if section != "*UND*":
            if layer in WITHOUT_GLOBALS and flags.endswith("O") and WRITABLE.match(section):
                yield f"{file}: {name} is a mutable global or static"
        elif name in homes:
            if is_below(homes[name], file):
                yield f"{file}: uses {name} from {homes[name]}, of a layer below"
        elif layer in WITHOUT_SYSTEM and not PURE.fullmatch(name):
            yield f"{file}: uses {name}, which is not listed as free of system calls, clocks and threads"


def find_faults(src: Path, build: Path) -> list[str]:
    if unknown := [path.name for path in src.iterdir() if path.name not in LAYERS]:
        return [f"{name}: is not a layer" for name in unknown]
    symbols = list(read_symbols(src, build))
    if not symbols:
        return [f"{build}: has no objects of {src}"]
    return [*include_faults(src), *symbol_faults(symbols)]


if __name__ == "__main__":
    sys.exit("\n".join(find_faults(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))) or 0)
