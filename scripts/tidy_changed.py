"""Prints those of the sources on standard input that clang-tidy needs to see every changed file.

They are the changed sources, and for each changed header that none of those includes, the source
with the fewest headers that does.

    tidy_changed.py BASE_COMMIT CLANG_SCAN_DEPS FOLDER_OF_COMPILE_COMMANDS
"""

import os
import shlex
import subprocess
import sys


def output_of(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return done.stdout


def changed_since(base: str) -> set[str]:
    tracked = output_of("git", "diff", "--name-only", "-z", base, "--")
    untracked = output_of("git", "ls-files", "--others", "--exclude-standard", "-z")
    return set((tracked + untracked).split("\0"))


def files_read_by_each_source(scanner: str, folder: str) -> dict[str, set[str]]:
    rules = output_of(scanner, f"-compilation-database={folder}/compile_commands.json")
    read = {}
    for rule in rules.replace("\\\n", "").splitlines():
        source, *headers = map(os.path.relpath, shlex.split(rule)[1:])
        read[source] = {source, *headers}
    return read


def main() -> None:
    base, scanner, folder = sys.argv[1:]
    sources = sys.stdin.read().splitlines()
    unseen = changed_since(base)
    read = files_read_by_each_source(scanner, folder)
    for source in sorted(sources, key=lambda s: (s not in unseen, len(read.get(s, ())))):
        files = read.get(source, {source})
        if files & unseen:
            print(source)
            unseen -= files


if __name__ == "__main__":
    main()
