"""What the checks before a launch have found. All problems are reported in one message."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from cumulon.cloud.aws.account.ec2_api import denied_operation, translating_errors
from cumulon.tiles.errors import BadValueError, CumulonError
from cumulon.tiles.units import format_count


class Finding(NamedTuple):
    check: str
    message: str
    remedy: str = ""
    command: str | None = None

    def __str__(self) -> str:
        sentences = ". ".join(filter(None, (self.message.rstrip("."), self.remedy)))
        return f"{sentences}:\n     {self.command}" if self.command else f"{sentences}."


class Findings:
    def __init__(self, ignored_checks: Collection[str] = ()) -> None:
        """The problems of an ignored check become warnings."""
        self.problems: list[Finding] = []
        self.warnings: list[Finding] = []
        self.not_checked: list[Finding] = []
        self.denied_actions: set[str] = set()
        """Those that a launch needs. The check of permissions makes one problem of them."""
        self.vcpu_quotas: dict[str, int] = {}
        self.ignored_checks = ignored_checks

    def problem(
        self, check: str, message: str, remedy: str = "", command: str | None = None
    ) -> None:
        found = self.warnings if check in self.ignored_checks else self.problems
        if (finding := Finding(check, message, remedy, command)) not in found:
            found.append(finding)

    def warning(
        self, check: str, message: str, remedy: str = "", command: str | None = None
    ) -> None:
        self.warnings.append(Finding(check, message, remedy, command))

    def has_problem(self, check: str) -> bool:
        return any(problem.check == check for problem in self.problems)

    def has_found(self, check: str) -> bool:
        """Also if the problem is ignored."""
        is_ignored = check in self.ignored_checks
        return self.has_problem(check) or (
            is_ignored and any(w.check == check for w in self.warnings)
        )

    @contextmanager
    def collecting(self, check: str, remedy: str = "") -> Iterator[None]:
        """An error in the block ends it, and becomes a problem."""
        try:
            yield
        except CumulonError as error:
            if operation := denied_operation(error):
                self.denied_actions.add(f"ec2:{operation}")
            else:
                self.problem(check, str(error), remedy)

    @contextmanager
    def reading(self, check: str, what: str, service: str) -> Iterator[None]:
        """For calls that a launch could do without. If one fails, `what` was not checked."""
        try:
            with translating_errors("answer", service):
                yield
        except CumulonError as error:
            operation = denied_operation(error)
            why = f"that takes the permission {service}:{operation}" if operation else error
            self.not_checked.append(Finding(check, f"{what} could not be checked: {why}"))

    @property
    def cautions(self) -> list[str]:
        return [str(finding) for finding in (*self.warnings, *self.not_checked)]

    def require_no_problem(self) -> None:
        if self.problems:
            lines = [f"{format_count(len(self.problems), 'problem')} would stop a launch:"]
            lines += (f"{n:>2}. {problem}" for n, problem in enumerate(self.problems, 1))
            lines += (f"Also, {caution}" for caution in self.cautions)
            raise BadValueError("\n".join([*lines, "Nothing was started."]))

    def as_json(self) -> dict[str, Any]:
        lists = "problems", "warnings", "not_checked"
        found = {name: [each._asdict() for each in getattr(self, name)] for name in lists}
        return {"ok": not self.problems} | found
