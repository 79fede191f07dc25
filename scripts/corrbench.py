#!/usr/bin/env python3
"""Runs MPI-CorrBench on ruccl-rsmpi, and checks every case against its expected outcome.

usage: corrbench.py ARCHIVE LIBRARY [PATTERN]

ARCHIVE has the suite's `micro-benches` and the standard ABI's `abi/mpi.h`. LIBRARY is built from
tests/corrbench. With a PATTERN it runs only the cases whose paths have it, and shows their output.
"""

import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

EXCEPTIONS = Path(__file__).parent.parent / "tests/corrbench/exceptions.txt"
SECONDS_ALLOWED = 120
TWO_RANKS = "two ranks"


@dataclass(frozen=True)
class Result:
    case: str
    # "passes", "reported", "unsupported", "crashes" or "hangs"
    outcome: str
    output: str


class Suite:
    def __init__(self, folder: Path, library: Path) -> None:
        self.folder = folder
        self.cases = folder / "micro-benches/0-level"
        self.link = [str(library), f"-Wl,-rpath,{library.parent}"]
        # The suite is configured for an MPI that reduces `long double`, and most such cases can do without.
        settings = self.cases / "correct/include/mpitestconf.h"
        settings.write_text(re.sub(r"#define \w+_LONG_DOUBLE.*", "", settings.read_text()))
        self.exports = folder / "exports"
        self.exports.write_text("{ global: main; local: *; };")
        self.launcher = folder / "launcher"
        subprocess.run(["cc", "-o", self.launcher, *self.link], check=True)

    def names(self) -> list[str]:
        return sorted(str(path.relative_to(self.cases))[:-2] for path in self.cases.rglob("*.c"))

    def run(self, case: str, kind: str | None) -> Result:
        program = self.cases / f"{case}.so"
        includes = [f"-I{self.folder}/abi", f"-I{self.cases}/correct/include"]
        # USE_STRICT_MPI leaves out what only MPICH allows.
        options = ["-g1", "-w", "-shared", "-fPIC", "-DUSE_STRICT_MPI"]
        # The suite's header has code for calls that most cases never reach.
        options += ["-ffunction-sections", f"-Wl,--gc-sections,--no-undefined,--version-script={self.exports}"]
        command = ["cc", *options, *includes, f"{case}.c", "-o", str(program), *self.link, "-lm"]
        built = subprocess.run(command, cwd=self.cases, capture_output=True, text=True, check=False)
        if built.returncode:
            missing = set(re.findall(r"(?:reference to|error:) .(MPIX?_\w+)", built.stderr))
            return Result(case, "unsupported" if missing else "crashes", " ".join(sorted(missing)) or built.stderr)
        # The erroneous cases are written for two ranks. Inter-communicators need four to be tested.
        sizes = [2, 4] if is_correct(case) and kind != TWO_RANKS else [2]
        results = [self.launch(case, program, ranks) for ranks in sizes]
        return next((result for result in results if result.outcome != "passes"), results[0])

    def launch(self, case: str, program: Path, ranks: int) -> Result:
        variables = {"RUCCL_MPI_RANKS": str(ranks), "RUCCL_MPI_TIME_LIMIT": "0", "RUST_MIN_STACK": str(8 << 20)}
        try:
            ran = subprocess.run(
                [self.launcher, program],
                cwd=self.cases,
                env=os.environ | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                timeout=SECONDS_ALLOWED,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return Result(case, "hangs", "")
        # A correct case counts its own wrong values, and may still return 0.
        if ran.returncode == 0 and re.search(r"Found \d+ errors", ran.stdout):
            return Result(case, "crashes", ran.stdout)
        is_reported = ran.returncode == 1 and "error: " in ran.stdout
        outcome = "passes" if ran.returncode == 0 else "reported" if is_reported else "crashes"
        return Result(case, outcome, f"on {ranks} ranks: {ran.stdout}")


def is_correct(case: str) -> bool:
    return case.startswith("correct/")


def read_exceptions() -> dict[str, str]:
    """The kind of each case that is listed under a `[kind]`."""
    kinds, kind = {}, ""
    for line in EXCEPTIONS.read_text().splitlines():
        if line.startswith("["):
            kind = line.strip("[]")
        elif line and not line.startswith("#"):
            kinds[line.split()[0]] = kind
    return kinds


def verdict(result: Result, kind: str | None) -> tuple[str, bool]:
    """What to count a case as, and whether it went as it should."""
    if kind in (None, TWO_RANKS):
        return result.outcome, result.outcome == ("passes" if is_correct(result.case) else "reported")
    # What an overrun does is up to chance, but it must never hang.
    allowed = {"overrun": {"passes", "reported", "crashes"}, "unsupported": {"unsupported"}}
    return str(kind), result.outcome in allowed.get(str(kind), {"passes"})


def main() -> int:
    archive, library, *pattern = sys.argv[1:]
    kinds, surprises = read_exceptions(), 0
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        with tarfile.open(archive) as files:
            files.extractall(folder, filter="data")
        suite = Suite(Path(folder), Path(library).resolve())
        cases = [case for case in suite.names() if all(part in case for part in pattern)]
        results = list(pool.map(suite.run, cases, map(kinds.get, cases)))
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for result in results:
        counted, is_expected = verdict(result, kinds.get(result.case))
        counts[result.case.split("/")[-1].split("-")[0] if not is_correct(result.case) else "correct"][counted] += 1
        surprises += not is_expected
        if pattern or not is_expected:
            print(f"{result.case} {result.outcome}: {result.output[-1000:].strip()}")
    for name, count in sorted(counts.items()):
        print(f"{name}: {count.total()} cases;", ", ".join(f"{n} {what}" for what, n in count.most_common()))
    print(f"{surprises} went otherwise than expected")
    return 1 if surprises or not results else 0


if __name__ == "__main__":
    sys.exit(main())
