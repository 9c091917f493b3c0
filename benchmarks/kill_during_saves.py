"""Kills a rank in the middle of a save, again and again, and sees that the job always resumes with the same bits.

    python -m benchmarks.kill_during_saves [KILLS [SEED]]

Saves are synchronous or asynchronous, and add a checkpoint or replace the latest. Half of the kills come after a
random time. The others come just before a random rename or removal, which are too quick to be hit by chance.
"""

import random
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.common import parser_for
from tests.integration.kills import Kill, Trials


def random_kill(choose: random.Random) -> Kill:
    asynchronous, replacing = choose.random() < 0.5, choose.random() < 0.5
    if choose.random() < 0.5:
        return Kill(asynchronous, replacing, choose.randrange(2), share_of_save=choose.uniform(0, 1.2))
    return Kill(asynchronous, replacing, operation=choose.randrange(13 if replacing else 7))


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("kills", type=int, nargs="?", default=100, metavar="KILLS")
    parser.add_argument("seed", type=int, nargs="?", default=0, metavar="SEED")
    options = parser.parse_args()
    choose, outcomes = random.Random(options.seed), Counter[str]()
    with tempfile.TemporaryDirectory(prefix="reftrain-kills-") as folder:
        trials = Trials(Path(folder))
        for number in range(options.kills):
            kill = random_kill(choose)
            outcomes[f"{'async' if kill.asynchronous else ' sync'}  {trials.run(f'kill-{number}', kill)}"] += 1
    for outcome, count in sorted(outcomes.items()):
        print(f"{count:4}  {outcome}")
    print(f"All {options.kills} killed jobs resumed with the same bits.")


if __name__ == "__main__":
    main()
