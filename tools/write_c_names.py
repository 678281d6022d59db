"""Writes the names that exported code must avoid, by asking gcc about the C library's headers. It needs Debian."""

import ctypes
import re
import subprocess
import textwrap
from pathlib import Path

from pypto.backends.cpu.export import names

# Those of ISO C and POSIX, and the common extensions.
HEADERS = """aio alloca arpa/inet assert byteswap complex ctype dirent dlfcn endian err errno error execinfo fcntl fenv
    float fmtmsg fnmatch ftw getopt glob grp iconv inttypes langinfo libgen limits locale malloc math monetary mqueue
    net/if netdb netinet/in netinet/tcp nl_types poll pthread pwd regex sched search semaphore setjmp signal spawn
    stdalign stdarg stdatomic stdbool stddef stdint stdio stdlib string strings sys/epoll sys/ioctl sys/ipc sys/mman
    sys/msg sys/param sys/resource sys/select sys/sem sys/shm sys/socket sys/stat sys/statvfs sys/sysmacros sys/time
    sys/times sys/types sys/uio sys/un sys/utsname sys/wait syslog termios tgmath threads time uchar ulimit unistd utime
    utmpx wchar wctype wordexp"""
INCLUDES = "".join(f"#include <{name}.h>\n" for name in HEADERS.split())


def compiled(language: str, source: str, *flags: str) -> subprocess.CompletedProcess[str]:
    command = ["gcc", "-D_GNU_SOURCE", "-O1", "-x", language, *flags, "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True)


def found_in(language: str) -> tuple[set[str], set[str]]:
    """The macros without parameters, and all the names that no function can have."""
    definitions = re.findall(r"^#define (\w+)(\(?)", compiled(language, INCLUDES, "-E", "-dM").stdout, re.M)
    macros = {name for name, _ in definitions}
    words = sorted(set(re.findall(r"\b[A-Za-z]\w*", compiled(language, INCLUDES, "-E", "-P").stdout)) - macros)
    words = [word for word in words if not names.is_reserved(word)]
    declarations = "".join(f'#line {n} "word"\nLINKAGE int {word}(float ***);\n' for n, word in enumerate(words, 1))
    linkage = '-DLINKAGE=extern "C"' if language == "c++" else "-DLINKAGE="
    errors = compiled(language, INCLUDES + declarations, linkage, "-fsyntax-only").stderr
    declared = {words[int(line) - 1] for line in re.findall(r"^word:(\d+):\d+: error", errors, re.M)}
    return {name for name, parenthesis in definitions if not parenthesis}, macros | declared


def header_stems() -> set[str]:
    files = subprocess.check_output(["dpkg", "-L", "libc6-dev"], text=True)
    own = Path(subprocess.check_output(["gcc", "-print-file-name=include"], text=True).strip())
    paths = [*own.glob("*.h"), *Path("/usr/include/c++").glob("*/*.h")]
    stems = {*re.findall(r"^/usr/include/(?:\w+-linux-gnu/)?(\w+)\.h$", files, re.M), *(path.stem for path in paths)}
    return {stem for stem in stems if stem.isidentifier() and not stem.endswith("intrin")}


def main() -> None:
    (c_macros, c_names), (cpp_macros, cpp_names) = found_in("c"), found_in("c++")
    macros = {name for name in c_macros | cpp_macros if not names.is_reserved(name)}
    libraries = [ctypes.CDLL(name) for name in ("libc.so.6", "libm.so.6")]
    others = {name for name in (c_names | cpp_names) - macros if not names.is_reserved(name)}
    unlinked = {name for name in others if not any(hasattr(library, name) for library in libraries)}
    sections = {"macros": macros, "declared": unlinked, "headers": header_stems()}
    text = "# Written by tools/write_c_names.py. It leaves out what names.py can tell by a pattern, or by a symbol.\n"
    for key, found in sections.items():
        text += f'\n{key} = """\n{textwrap.fill(" ".join(sorted(found)), 120)}\n"""\n'
    names.LIBRARY_NAMES.write_text(text)


if __name__ == "__main__":
    main()
