"""The outcome of each check, and the verdict on them all."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

from deviceapi.internal.runtime.text import printable


class Status(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_CHECKED = "not checked"


@dataclass(frozen=True)
class Difference:
    """One value that is not what it should be."""

    subject: str
    found: str
    expected: str


@dataclass(frozen=True)
class Result:
    """One line of the report."""

    check: str
    status: Status
    message: str
    differences: Sequence[Difference] = field(default_factory=tuple)

    def as_text(self) -> str:
        status = "FAILED" if self.status is Status.FAILED else self.status
        lines = [f"{status:<11}  {self.check:<10}  {self.message}"]
        lines += [f"{'':25}{each.subject}: found {each.found}, expected {each.expected}" for each in self.differences]
        return "\n".join(map(printable, lines))


def passed(check: str, message: str) -> Result:
    return Result(check, Status.PASSED, message)


def failed(check: str, message: str, differences: Sequence[Difference] = ()) -> Result:
    return Result(check, Status.FAILED, message, differences)


def not_checked(check: str, reason: str) -> Result:
    return Result(check, Status.NOT_CHECKED, reason)


class Verdict(enum.IntEnum):
    """Its value is the exit code. 2 is taken by errors in the command line."""

    PASSED = 0
    FAILED = 1
    INCOMPLETE = 3


# The main job: the server finds a GPU, a pod is given it, CUDA runs on it, and it returns from a release.
_MAIN_JOB = ("gpus", "allocate", "cuda", "return")


def verdict_on(results: Sequence[Result]) -> tuple[Verdict, str]:
    """Returns the verdict, and a sentence that says it."""
    failures = dict.fromkeys(result.check for result in results if result.status is Status.FAILED)
    if failures:
        return Verdict.FAILED, f"These checks failed: {', '.join(failures)}."
    successes = {result.check for result in results if result.status is Status.PASSED}
    if missing := [check for check in _MAIN_JOB if check not in successes]:
        return Verdict.INCOMPLETE, f"No check failed, but the main job did not run in full: {', '.join(missing)}."
    return Verdict.PASSED, "The main job ran, and no check failed."


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
