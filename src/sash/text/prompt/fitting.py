"""Rewrites a conversation into a form that the template supports. docs/chat.md lists the rewrites.

Each rewrite applies only if the conversation uses something that the template does not support, so
an ordinary conversation gets the same prompt as in transformers.
"""

import hashlib
import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, takewhile

from sash.text.prompt.capabilities import Capabilities
from sash.text.prompt.messages import Call, Turn, joined
from sash.text.prompt.tool_fitting import Tool, described_call

_SYSTEM_ROLES = ("system", "developer")
_LOOK_AHEAD = 128  # how many unanswered calls are searched to match a result with no id
_HOW_TO_CALL = f"""

To call a tool, write:
{described_call("NAME", '{"PARAMETER": VALUE}')}
You will then be given its result. Once you know the answer, reply in plain text."""
# Without it, a small model repeats its call for ever.
_AFTER_RESULT = (
    "\n\nUsing this result, answer my question in a plain sentence. "
    "Only if you need more, call another tool."
)


def fit_turns(turns: Sequence[Turn], tools: Sequence[Tool], can: Capabilities) -> list[Turn]:
    fitted = list(turns)
    if tools and not can.lists_tools:
        fitted = _with_tool_list(fitted, tools, can)
    for rewrite in (
        _name_speakers,
        _calls_as_text,
        _gather_calls,
        _pair_results,
        _place_system_messages,
        _place_reasoning,
        _merge_neighbours,
        _order_results,
        _move_text_from_calls,
        _insert_empty_turns,
    ):
        fitted = list(rewrite(fitted, can))
    return fitted


def _with_tool_list(turns: list[Turn], tools: Sequence[Tool], can: Capabilities) -> list[Turn]:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    text, first = f"You can call these tools:\n{listed}", turns[0]
    text += _HOW_TO_CALL if can.describes_tools else ""
    if first.role in _SYSTEM_ROLES:
        return [replace(first, content=joined([first.content, text])), *turns[1:]]
    return [Turn("system", text), *turns]


def _name_speakers(turns: list[Turn], can: Capabilities) -> Iterator[Turn]:
    """Prefixes content with the speaker's name, if a role has several speakers.

    Many clients send one fixed name for each role, which is left out.
    """
    speakers: dict[str, set[str]] = {}
    for turn in turns:
        if turn.name and turn.role != "tool":
            speakers.setdefault(turn.role, set()).add(turn.name)
    for turn in turns:
        several = len(speakers.get(turn.role, ())) > 1
        if several and turn.name and turn.content and not can.speaker_names:
            turn = replace(turn, content=f"{turn.name}: {turn.content}")
        yield turn


def _calls_as_text(turns: list[Turn], can: Capabilities) -> Iterator[Turn]:
    names: dict[str, str] = {}  # by id, since a result can no longer be paired with its call
    for turn in turns:
        if turn.calls and not can.calls:
            names |= {call.id: call.name for call in turn.calls if call.id}
            texts = (
                described_call(c.name, json.dumps(c.arguments, ensure_ascii=False))
                for c in turn.calls
            )
            turn = replace(turn, content=joined([turn.content, "\n".join(texts)]), calls=())
        elif turn.role == "tool" and not turn.name:
            turn = replace(turn, name=names.get(turn.call_id, ""))
        yield turn


def _gather_calls(turns: list[Turn], can: Capabilities) -> Iterator[Turn]:
    """Some clients send each call of a turn as a message of its own, and then all the results."""
    first, calls, ids = turns[0], list(turns[0].calls), {call.id for call in turns[0].calls}
    for turn in turns[1:]:
        new_ids = {call.id for call in turn.calls}
        if calls and turn.calls and not (turn.content or turn.reasoning or ids & new_ids):
            calls += turn.calls
            ids |= new_ids
        else:
            yield replace(first, calls=tuple(calls))
            first, calls, ids = turn, list(turn.calls), new_ids
    yield replace(first, calls=tuple(calls))


def _pair_results(turns: list[Turn], can: Capabilities) -> Iterator[Turn]:
    """Gives each call a unique id, and each result the id and the name of its call."""
    used: set[str] = set()

    def fitted_id(given: str) -> str:
        if not given or given in used or not (_is_short_id(given) or can.any_call_id):
            # Derived only from earlier turns, so the prompt's prefix is stable as turns are added.
            given = hashlib.sha256(f"{len(used)} {given}".encode()).hexdigest()[:9]
        used.add(given)
        return given

    names: dict[str, str] = {}  # the tool name of every call so far, by the client's id
    for turn, results in _with_following_results(turns):
        calls = tuple(replace(call, id=fitted_id(call.id)) for call in turn.calls)
        unanswered: dict[str, deque[Call]] = {}
        for given, call in zip(turn.calls, calls, strict=True):
            unanswered.setdefault(given.id, deque()).append(call)
            names[given.id] = call.name
        if turn.role == "tool":  # the conversation starts with a tool result
            results = [turn, *results]
        else:
            yield replace(turn, calls=calls)
        orphans = []
        for result in results:
            if answered := _take_call(result, unanswered):
                yield replace(result, call_id=answered.id, name=answered.name)
            else:
                orphans.append(result)
        for result in orphans:
            if (turn.role == "user" or turn.is_answer) and can.results_without_calls:
                yield replace(result, call_id=fitted_id(result.call_id))
            else:
                name = result.name or names.get(result.call_id)
                source = f"the tool {name}" if name else "a tool"
                advice = _AFTER_RESULT if can.describes_tools else ""
                yield Turn("user", f"The result of {source}:\n{result.content}{advice}")


def _with_following_results(turns: list[Turn]) -> list[tuple[Turn, list[Turn]]]:
    grouped: list[tuple[Turn, list[Turn]]] = []
    for turn in turns:
        if turn.role == "tool" and grouped:
            grouped[-1][1].append(turn)
        else:
            grouped.append((turn, []))
    return grouped


def _is_short_id(given: str) -> bool:
    return len(given) == 9 and given.isascii() and given.isalnum()


def _take_call(result: Turn, unanswered: dict[str, deque[Call]]) -> Call | None:
    """Removes and returns the call that `result` answers.

    Matches by id. If either side has no id, takes the first unanswered call of the same tool, or of
    any tool if the result names none.
    """
    if result.call_id in unanswered and result.call_id:
        return _take(unanswered, result.call_id, 0)
    for key in [""] if result.call_id else islice(unanswered, _LOOK_AHEAD):
        for index, call in enumerate(islice(unanswered.get(key, ()), _LOOK_AHEAD)):
            if result.name in ("", call.name):
                return _take(unanswered, key, index)
    return None


def _take(unanswered: dict[str, deque[Call]], key: str, index: int) -> Call:
    call = unanswered[key][index]
    del unanswered[key][index]
    if not unanswered[key]:
        del unanswered[key]
    return call


def _place_system_messages(turns: list[Turn], can: Capabilities) -> Iterator[Turn]:
    """Moves system messages that the template would refuse or drop into the next user turn."""
    turns = [
        replace(turn, role="system")
        if turn.role == "developer" and not can.developer_role
        else turn
        for turn in turns
    ]
    leading = list(takewhile(lambda turn: turn.role in _SYSTEM_ROLES, turns))
    rest, moved = turns[len(leading) :], []
    if len(leading) > 1 and not can.system_twice:
        leading = [_merged(leading)]
    if leading and not _keeps_leading_system(rest, can):
        leading, moved = [], leading
    yield from leading
    for turn in rest:
        if turn.role in _SYSTEM_ROLES:
            if can.system_later:
                yield replace(turn, role="system")
            else:
                moved.append(turn)
            continue
        if moved and turn.role == "user":
            turn = _merged([*moved, turn])
        elif moved:
            yield replace(_merged(moved), role="user")
        moved = []
        yield turn
    if moved:
        yield replace(_merged(moved), role="user")


def _keeps_leading_system(rest: list[Turn], can: Capabilities) -> bool:
    if not rest:
        return can.system_first and can.system_alone
    return can.system_first and (rest[-1].role == "user" or can.system_without_question)


def _place_reasoning(turns: list[Turn], can: Capabilities) -> Iterator[Turn]:
    for turn in turns:
        if turn.reasoning and turn.role != "assistant":
            turn = replace(turn, reasoning="", content=joined([turn.reasoning, turn.content]))
        elif turn.reasoning and can.reasoning == "content":
            turn = replace(turn, reasoning="", content=can.tagged(turn.reasoning) + turn.content)
        yield turn


def _merge_neighbours(turns: list[Turn], can: Capabilities) -> Iterator[Turn]:
    def merges(previous: Turn, turn: Turn) -> bool:
        if previous.role == turn.role == "user":
            return not can.user_twice
        if previous.is_answer and turn.role == "assistant" and not turn.reasoning:
            return not (can.calls_after_answer if turn.calls else can.assistant_twice)
        return False

    run = turns[:1]
    for turn in turns[1:]:
        if not merges(run[-1], turn):
            yield _merged(run)
            run = []
        run.append(turn)
    yield _merged(run)


def _merged(turns: Sequence[Turn]) -> Turn:
    content = joined([turn.content for turn in turns])
    return replace(turns[-1], content=content, reasoning=joined([turn.reasoning for turn in turns]))


def _order_results(turns: list[Turn], can: Capabilities) -> Iterator[Turn]:
    """Orders the results of parallel calls, so that none is attributed to the wrong call."""
    for turn, results in _with_following_results(turns):
        yield from _with_results(turn, results, can) if len(turn.calls) > 1 else (turn, *results)


def _with_results(turn: Turn, results: list[Turn], can: Capabilities) -> Iterator[Turn]:
    by_id = {result.call_id: result for result in results}
    if not can.several_calls:
        for call in turn.calls:
            yield replace(turn, calls=(call,))
            turn = Turn("assistant")
            if call.id in by_id:
                yield by_id[call.id]
        return
    yield turn
    if can.results_by_id:
        yield from results
        return
    for call in turn.calls:
        if by_id:  # an empty result keeps the later ones in their places
            yield by_id.pop(call.id, Turn("tool", name=call.name, call_id=call.id))


def _move_text_from_calls(turns: list[Turn], can: Capabilities) -> Iterator[Turn]:
    """Moves text out of a turn with calls, if the template cannot render both.

    Normally the text becomes a separate turn. In the tool loop that is still open, it joins the
    reasoning instead: a separate turn would end the loop, and the template would drop the loop's
    reasoning.
    """
    closing = [index for index, turn in enumerate(turns) if turn.role == "user" or turn.is_answer]
    open_from = max(closing, default=-1) + 1
    for index, turn in enumerate(turns):
        if not (turn.calls and turn.content) or can.text_beside_calls:
            yield turn
        elif index >= open_from and can.reasoning_before_calls:
            yield replace(turn, reasoning=joined([turn.reasoning, turn.content]), content="")
        else:
            yield replace(turn, calls=())
            yield Turn("assistant", calls=turn.calls)


def _insert_empty_turns(turns: list[Turn], can: Capabilities) -> Iterator[Turn]:
    """Inserts an empty turn between two turns that the template does not allow to be adjacent."""

    def missing_role(previous: Turn | None, turn: Turn) -> str | None:
        if turn.role == "user" and previous and (previous.calls or previous.role == "tool"):
            return None if can.user_after_calls else "assistant"
        if turn.role == "assistant" and not previous:
            return None if can.assistant_first else "user"
        if turn.role == "assistant" and previous and previous.is_answer:
            return (
                None if (can.calls_after_answer if turn.calls else can.assistant_twice) else "user"
            )
        return None

    def filled(turn: Turn) -> Turn:
        empty = not (turn.content or turn.calls)
        return replace(turn, content=" ") if empty and not can.empty_turns else turn

    previous = None
    for turn in turns:
        if role := missing_role(previous, turn):
            yield filled(Turn(role))
        yield filled(turn)
        if previous or turn.role not in _SYSTEM_ROLES:
            previous = turn
