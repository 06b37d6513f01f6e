"""A tool loop on ten small tasks, none of which can be answered without a tool.

python examples/agent.py HuggingFaceTB/SmolLM2-1.7B-Instruct
"""

import inspect
import json
import sys

import sash

MAX_TURNS = 4


def get_weather(city: str) -> object:
    """Get the current weather in a city."""
    celsius = {"Oslo": -7, "Lima": 23, "Cairo": 31}
    return {"city": city, "celsius": celsius[city]}


def get_stock(item: str) -> object:
    """Get how many of an item the shop has in stock."""
    return {"item": item, "count": {"cord": 412, "pulley": 57}[item.lower().removesuffix("s")]}


def get_order(order_id: int) -> object:
    """Get an order's customer and city, by its number."""
    return {
        18: {"customer": "Ashgrove Joinery", "city": "Lima"},
        25: {"customer": "Fenwick Glass", "city": "Oslo"},
    }[order_id]


def multiply(a: int, b: int) -> object:
    """Multiply two numbers."""
    return a * b


TOOLS = {function.__name__: function for function in (get_weather, get_stock, get_order, multiply)}
# Each with what its answer must hold. The last two take a call that needs another's result.
TASKS = {
    "What is the temperature in Oslo?": ["-7"],
    "How warm is it in Cairo right now?": ["31"],
    "How many cords are in stock?": ["412"],
    "Do we have a pulley in stock, and how many?": ["57"],
    "Who is the customer of order 18?": ["Ashgrove"],
    "Which city does order 25 go to?": ["Oslo"],
    "What is 3917 times 482?": ["1887994"],
    "Give me the temperatures in Lima and in Cairo.": ["23", "31"],
    "What is the temperature in the city of order 18?": ["23"],
    "Multiply the number of pulleys in stock by 86.": ["4902"],
}


def described(function) -> dict:
    parameters = inspect.signature(function).parameters
    kinds = {name: "integer" if p.annotation is int else "string" for name, p in parameters.items()}
    schema = {
        "type": "object",
        "properties": {name: {"type": kind} for name, kind in kinds.items()},
    }
    schema |= {"required": list(kinds), "additionalProperties": False}
    fields = {"name": function.__name__, "description": function.__doc__, "parameters": schema}
    return {"type": "function", "function": fields}


def answer(llm: sash.LLM, task: str) -> str:
    messages, tools = [{"role": "user", "content": task}], list(map(described, TOOLS.values()))
    for _ in range(MAX_TURNS):
        reply = llm.chat(messages, tools=tools, temperature=0, max_tokens=100)
        if reply.finish_reason != "tool_calls":
            return reply.text
        messages.append(
            {"role": "assistant", "content": reply.text, "tool_calls": reply.tool_calls}
        )
        for call in reply.tool_calls:
            try:
                result = TOOLS[call.name](**json.loads(call.arguments))
            except KeyError as error:
                result = {"error": f"there is no {error}"}
            print(f"  {call.name} {call.arguments} -> {result}")
            messages.append(
                {"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)}
            )
    return ""


if __name__ == "__main__":
    with sash.LLM(sys.argv[1]) as model:
        completed = 0
        for question, facts in TASKS.items():
            print(question)
            print(f"  {(text := answer(model, question))!r}")
            completed += all(fact in text.replace(",", "") for fact in facts)
    print(f"{completed} of {len(TASKS)} tasks completed")
