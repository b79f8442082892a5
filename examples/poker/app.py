"""A poker tournament of any size.

python examples/poker/app.py [PLAYERS]

Players buy in by update. Each table is an abandoned child that continues as new, and signals the
tournament when a player busts. The tournament ranks players in the order of those signals, and
closes a table as soon as the other tables have enough free seats for its players.
"""

import asyncio
import random
import sys
from math import ceil

import perdure
from perdure import Failure, activity, workflow

SEATS = 9
BUY_IN = 100
HANDS_PER_RUN = 5

type Stacks = dict[str, int]  # chips by player


@activity.define
async def play_hand(stacks: Stacks, bet: int) -> Stacks:
    """Moves the pot between two randomly chosen players."""
    winner, loser = random.sample(list(stacks), 2)
    pot = min(bet, stacks[loser])
    return stacks | {winner: stacks[winner] + pot, loser: stacks[loser] - pot}


@workflow.define
class Table:
    def __init__(self, tournament_id: str, stacks: Stacks, bet: int) -> None:
        self.stacks = stacks
        self.closing = False

    async def run(self, tournament_id: str, stacks: Stacks, bet: int) -> None:
        tournament, table = workflow.handle(tournament_id), workflow.info().workflow_id
        for _ in range(HANDS_PER_RUN):
            await workflow.wait_until(lambda: self.closing or len(self.stacks) > 1)
            if self.closing:
                break
            new_stacks = await play_hand(self.stacks, bet)
            self.stacks |= new_stacks  # keeps the players who were seated during the hand
            for player in [player for player, chips in new_stacks.items() if chips == 0]:
                del self.stacks[player]
                await tournament.signal(Tournament.busted, table, player)
        if not self.closing:
            workflow.continue_as_new(tournament_id, self.stacks, 2 * bet)
        await tournament.signal(Tournament.table_closed, self.stacks)

    @workflow.signal
    def seat(self, player: str, chips: int) -> None:
        self.stacks[player] = chips

    @workflow.signal
    def close(self) -> None:
        self.closing = True


@workflow.define
class Tournament:
    def __init__(self, size: int) -> None:
        if size < 2:
            raise Failure(f"size must be at least 2, got {size}")
        self.size = size
        self.entrants: list[str] = []
        self.busted_players: list[str] = []  # in signal order
        self.tables: dict[str, int] = {}  # player count by id of each open table
        self.unseated: Stacks = {}  # players whose table has closed

    async def run(self, size: int) -> list[str]:
        """Returns every player, winner first."""
        await workflow.wait_until(lambda: len(self.entrants) == size)
        table_count = ceil(size / SEATS)
        groups = [self.entrants[index::table_count] for index in range(table_count)]
        await asyncio.gather(
            *(self._open_table(index, group) for index, group in enumerate(groups))
        )
        while self.tables:
            await workflow.wait_until(lambda: bool(self.unseated) or self._can_close_table())
            if self.unseated:
                await self._seat_players()
            else:
                await self._close_table(self._find_emptiest_table())
        await workflow.wait_until(lambda: bool(self.unseated))
        return [*self.unseated, *reversed(self.busted_players)]

    async def _open_table(self, index: int, players: list[str]) -> None:
        tournament_id = workflow.info().workflow_id
        table, stacks = f"{tournament_id}-table-{index}", dict.fromkeys(players, BUY_IN)
        self.tables[table] = len(players)
        await workflow.start_child(
            Table, tournament_id, stacks, BUY_IN // 2, id=table, on_parent_close="abandon"
        )

    def _find_emptiest_table(self) -> str:
        return min(self.tables, key=self.tables.__getitem__)

    def _can_close_table(self) -> bool:
        player_count = self.size - len(self.busted_players)
        if len(self.tables) == 1:
            return player_count == 1 == self.tables[self._find_emptiest_table()]
        return player_count <= SEATS * (len(self.tables) - 1)

    async def _close_table(self, table: str) -> None:
        del self.tables[table]
        await workflow.handle(table).signal(Table.close)

    async def _seat_players(self) -> None:
        unseated, self.unseated = self.unseated, {}
        signals = []
        for player, chips in unseated.items():
            table = self._find_emptiest_table()
            self.tables[table] += 1
            signals.append(workflow.handle(table).signal(Table.seat, player, chips))
        await asyncio.gather(*signals)

    @workflow.update
    def buy_in(self, player: str) -> int:
        self.entrants.append(player)
        return BUY_IN

    @buy_in.validator
    def _check_buy_in(self, player: str) -> None:
        if len(self.entrants) == self.size:
            raise Failure("the tournament is full")
        if player in self.entrants:
            raise Failure(f"{player} has already bought in")

    @workflow.signal
    def busted(self, table: str, player: str) -> None:
        self.busted_players.append(player)
        if table in self.tables:
            self.tables[table] -= 1

    @workflow.signal
    def table_closed(self, stacks: Stacks) -> None:
        self.unseated |= stacks


async def play_tournament(client: perdure.Client, size: int) -> list[str]:
    tournament = await client.start(Tournament, size)
    players = (f"player-{number}" for number in range(1, size + 1))
    await asyncio.gather(*(tournament.update(Tournament.buy_in, player) for player in players))
    return await tournament.result()


async def main(size: int) -> None:
    async with perdure.embedded(Tournament, Table, play_hand) as client:
        for rank, player in enumerate(await play_tournament(client, size), 1):
            print(rank, player)


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 20))
