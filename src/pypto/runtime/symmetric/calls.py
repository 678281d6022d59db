"""One call of a kernel that communicates: the tensors that it holds, and what becomes of its groups if it fails."""

from __future__ import annotations

from collections.abc import Sequence
from types import TracebackType

from pypto.backends import peers
from pypto.error import PyptoRtError
from pypto.ir import exchanges as ir
from pypto.ir.nodes import Block, Loop, Program, blocks_of
from pypto.runtime.symmetric.copies import Copies
from pypto.runtime.symmetric.layout import CopyFormat
from pypto.runtime.symmetric.team import Team, team_named

_FAILURES = (OSError, LookupError, ValueError, RuntimeError, MemoryError)


class ExchangePlan:
    """A program's exchanges, the lives of its symmetric tensors, and its groups. All of its calls share this."""

    def __init__(self, program: Program) -> None:
        self.sites = ir.exchanges_in(program.body)
        self.lives = _lives(program.body)
        self.openings: dict[str, ir.Create] = {}  # the first in each group; errors of the group cite its line
        for node in self.sites:
            if isinstance(node, ir.Create):
                self.openings.setdefault(node.tensor.group, node)

    def call(self, is_dry_run: bool) -> Exchanger:
        return Exchanger(self, is_dry_run)


def _lives(block: Block) -> dict[ir.Symmetric, range]:
    """The sites after each tensor's creation at which it may still be used. A use in a loop lasts to the loop's end."""
    lives: dict[ir.Symmetric, range] = {}

    def visit(nodes: Block) -> None:
        for node in nodes:
            if isinstance(node, ir.OnTensor):
                start = node.site + 1 if isinstance(node, ir.Create) else lives[node.tensor].start
                lives[node.tensor] = range(start, node.site + 1)
            for inner in blocks_of(node):
                visit(inner)
            inside = ir.exchanges_in(node.body) if isinstance(node, Loop) else []
            for tensor in {each.tensor for each in inside if isinstance(each, ir.OnTensor)}:
                if lives[tensor].start <= inside[0].site:
                    lives[tensor] = range(lives[tensor].start, inside[-1].site + 1)

    visit(block)
    return lives


class Exchanger:
    def __init__(self, plan: ExchangePlan, is_dry_run: bool) -> None:
        self._plan, self._is_dry_run = plan, is_dry_run
        self._teams: dict[str, Team] = {}
        self._held: dict[ir.Symmetric, Copies] = {}
        self._signals_directly = True
        self._in_step: Team | None = None  # a group whose PEs all fail at the same point

    def __enter__(self) -> None:
        for group, node in self._plan.openings.items():
            team = None
            try:
                team = team_named(group)
                team.enter()
            except _FAILURES as error:
                for entered in self._teams.values():
                    entered.leave()
                raise _located(error, team, node) from error
            self._teams[group] = team
        peers.thread.perform = self._perform

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        del peers.thread.perform
        unfinished = dict(self._teams)
        try:
            orderly = [x for x in self._teams.values() if not error or x is self._in_step or len(x.ranks) == 1]
            for copies in self._held.values():
                if copies.team in orderly:
                    copies.release()
            for group, team in self._teams.items():
                if team in orderly:
                    self._finish(team, self._plan.openings[group])
                    del unfinished[group]
        finally:
            for team in unfinished.values():
                team.abandon()
            for team in self._teams.values():
                team.leave()

    @staticmethod
    def _finish(team: Team, opening: ir.Create) -> None:
        try:
            team.finish()
        except _FAILURES as error:
            raise _located(error, team, opening) from error

    def _perform(self, site: int, scalars: Sequence[int]) -> int:
        node = self._plan.sites[site]
        try:
            match node:
                case ir.Member():
                    return (self._teams.get(node.group) or team_named(node.group)).me
                case ir.Create():
                    return self._create(node)
                case ir.Open():
                    return self._held[node.tensor].open(node, *scalars)
                case ir.Close():
                    self._held[node.tensor].close(node, *scalars)
                case ir.Signal():
                    self._signal(node, scalars)
                case ir.Wait():
                    self._held[node.tensor].wait(node, *scalars)
                case ir.ClearCounters():
                    self._held[node.tensor].clear_counters()
        except _FAILURES as error:
            team = self._teams[node.tensor.group] if isinstance(node, ir.OnTensor) else None
            raise _located(error, team, node) from error
        return 0

    def _create(self, node: ir.Create) -> int:
        for dead in [tensor for tensor in self._held if node.site not in self._plan.lives[tensor]]:
            self._held.pop(dead).release()
        team = self._teams[node.tensor.group]
        copies = self._held[node.tensor] = Copies(team, CopyFormat.of(node.tensor, self._is_dry_run))
        if disagreement := copies.disagreement():
            self._in_step = team
            raise ValueError(disagreement)
        # What this PE puts to another host, in whichever group, must land before it signals in any.
        if team.remotes and self._signals_directly:
            self._signals_directly = False
            for each in self._held.values():
                each.fill_table(signals_directly=False)
        return copies.fill_table(self._signals_directly)

    def _signal(self, node: ir.Signal, scalars: Sequence[int]) -> None:
        copies = self._held[node.tensor]
        for team in self._teams.values():
            if team is not copies.team:
                team.flush()
        copies.signal(node, *scalars)


def _located(error: Exception, team: Team | None, node: ir.Exchange) -> PyptoRtError:
    who = f"{team.title}: " if team else ""
    return PyptoRtError(type(error)(f"{who}{error}\n{node.loc.render()}"))
