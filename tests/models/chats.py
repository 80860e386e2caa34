"""Made-up chats of mixed lengths, for tests and benchmarks."""

import json
import random

THINGS = "apples pears lamps boats kites drums coins maps".split()  # noqa: SIM905


def write_chats(path, count, most_turns=3):
    dice = random.Random(0)

    def turn():
        thing, amounts = (
            dice.choice(THINGS),
            [dice.randint(2, 40) for _ in range(dice.randint(2, 4))],
        )
        question = " ".join(f"A box holds {each} {thing}." for each in amounts)
        answer = f"Add them up: {' + '.join(map(str, amounts))} = {sum(amounts)}."
        answer += f" So the {len(amounts)} boxes hold {sum(amounts)} {thing} together."
        return [
            {"role": "user", "content": f"{question} How many are there?"},
            {"role": "assistant", "content": answer},
        ]

    chats = ([x for _ in range(dice.randint(1, most_turns)) for x in turn()] for _ in range(count))
    path.write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats))
    return path
