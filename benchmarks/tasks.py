"""Requests for timing speculation: of each kind, a set to tune on and a set to report."""

import json
import random
from pathlib import Path
from typing import Any, NamedTuple

_DOCUMENT = (Path(__file__).parent.parent / "examples" / "sash-windows.txt").read_text()

# Asked for a plain summary, a small model copies the text, which would flatter lookup.
_SUMMARISE = "Say in your own words what this text is about, for a child of ten."
_INVENTORY = """\
def restock(inventory, orders, threshold=5):
    \"\"\"Applies the orders, and returns the items that must be bought.\"\"\"
    shortages = {}
    for order in orders:
        name, amount = order["item"], order["amount"]
        if name not in inventory:
            raise KeyError(f"unknown item: {name}")
        inventory[name] -= amount
        if inventory[name] < threshold:
            shortages[name] = threshold - inventory[name]
    report = []
    for name, missing in sorted(shortages.items()):
        report.append({"item": name, "missing": missing, "urgent": missing > threshold})
    return report
"""
_ROUTES = """\
def shortest_route(graph, start, goal):
    \"\"\"Finds the cheapest path between two stations.\"\"\"
    queue = [(0, start, [])]
    visited = set()
    while queue:
        cost, station, path = heapq.heappop(queue)
        if station in visited:
            continue
        visited.add(station)
        path = path + [station]
        if station == goal:
            return cost, path
        for neighbour, minutes in graph.get(station, {}).items():
            if neighbour not in visited:
                heapq.heappush(queue, (cost + minutes, neighbour, path))
    raise ValueError(f"no route from {start} to {goal}")
"""


class Task(NamedTuple):
    kind: str
    messages: list[dict[str, Any]]


def tasks(tuning: bool) -> list[Task]:
    def pick(first: Any, second: Any) -> Any:
        return first if tuning else second

    rng, start = random.Random(int(tuning)), _DOCUMENT.index(". ", pick(300, 3500)) + 2
    passage = " ".join(_DOCUMENT[start : _DOCUMENT.index(". ", start + 750) + 1].split())
    misspelt = passage.replace(" the ", " teh ", 2).replace(" and ", " adn ", 1)
    names = pick(["bolt", "hinge", "latch", "pulley"], ["pear", "quince", "damson", "medlar"])
    records = [
        {"id": rng.randrange(1000), "name": name, "price": rng.randrange(90), "in_stock": True}
        for name in names
    ]
    listing, code = json.dumps(records, indent=2), pick(_INVENTORY, _ROUTES)
    old, new = pick(("shortages", "lacking"), ("visited", "seen"))
    asked = {
        "Edit code": f"Rename {old} to {new}. Reply with the whole function.\n\n{code}",
        "Proofread": f"Correct the spelling mistakes, and change nothing else:\n\n{misspelt}",
        "Edit JSON": f"Set the price of {names[2]} to 99. Reply with the whole JSON.\n\n{listing}",
        "Summary": _DOCUMENT[start : start + 1500] + f"\n\n{_SUMMARISE}",
        "Write code": pick(
            "Write a Python class for a stack with push, pop and min in constant time.",
            "Write a Python function that parses a CSV file and averages each numeric column.",
        ),
        "Explain": pick("Explain why the sky is blue.", "Explain how vaccines work."),
        "Story": pick("Tell a story about a lighthouse keeper.", "Tell a story about a lost kite."),
    }
    result = f"The tool list_items returned:\n{listing}\nNow call update_item for each item."
    loop = [
        'Call tools as lines of JSON: {"tool": NAME, "arguments": {...}}. First list the items. '
        "Then call update_item with each one's id and name, and with in_stock set to false.",
        '{"tool": "list_items", "arguments": {}}',
        result,
    ]
    turns = {kind: [question] for kind, question in asked.items()} | {"Tool loop": loop}
    roles = ("user", "assistant")
    return [
        Task(kind, [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)])
        for kind, texts in turns.items()
    ]


def openings(tuning: bool) -> list[str]:
    """The starts of prose for a base model to continue: half in English, and half not."""
    if tuning:
        return [
            "The old lighthouse keeper climbed the stairs one last time, and",
            "Photosynthesis is the process by which green plants",
            "The city council voted on Tuesday to",
            "Am frühen Morgen verließ der Zug den Bahnhof, und",
            "La cuisine française est connue dans le monde entier pour",
            "长江是中国最长的河流。它",
        ]
    return [
        "When Marta opened the letter from her brother, she",
        "The Bronze Age collapse was a period in which",
        "If you are planning a first trip to the mountains, the most useful advice is",
        "Central banks raise interest rates when",
        "Die Geschichte des Buchdrucks beginnt",
        "El viejo pescador salió del puerto antes del amanecer, y",
        "Москва расположена в центре европейской части России. Город",
        "日本の四季はそれぞれに特徴があります。春には",
    ]


def questions(tuning: bool) -> list[str]:
    """Requests for prose, for a chat model."""
    if tuning:
        return ["Describe life in a medieval castle.", "Why do cats purr?"]
    return [
        "Write a letter to a friend about moving to a new city.",
        "Explain how bridges carry their load.",
        "Tell a story about a baker who could not sleep.",
        "Explique pourquoi les saisons changent.",
    ]
