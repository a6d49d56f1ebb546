"""The commands that a reader of a plan can type next."""

from typing import NamedTuple


class Commands(NamedTuple):
    run: str
    before_run: str
    """The sentence that leads to `run`."""
    program_file: str | None = None
    plan: str | None = None
    """What made the plan, without its --out and --pick. None if Python did."""

    def pick_argument(self, primary: int, transient: int, bid: float | None) -> str:
        numbers = [str(each) for each in (primary, transient, bid) if each is not None]
        return f"--pick {','.join(numbers)}" if self.plan else f"pick({', '.join(numbers)})"

    def pick(self, primary: int, transient: int, bid: float | None) -> str:
        argument = self.pick_argument(primary, transient, bid)
        if self.plan:
            return f"{self.plan} {argument} --out picked"
        return f'advice.{argument}.save("picked")'
