"""Seeded logs of one application each, healthy or with faults put in, and how they are scored."""

import copy
import json
import random
import uuid
from datetime import UTC, datetime, timedelta

import whymiss as wm
from tests.paths import FIXTURES
from tests.prefix.injected.texts import LANGUAGES, Writer
from tests.prefix.traffic import EXPECTED_LOSSES

CONVERSATIONS = 5
# Like many real templates, it refuses a system message that is not the first.
TEMPLATE = (
    "{% for m in messages[1:] if m.role == 'system' %}"
    "{{ raise_exception('System message must be at the beginning.') }}{% endfor %}"
) + (FIXTURES / "prefix" / "field" / "template.jinja").read_text()

# Each fault's cause, and words that its finding must have.
CLIENT_FAULTS = {
    "clock": ("volatile_text", "changes"),
    "session id": ("volatile_text", "changes"),
    "shuffled tools": ("reordered", "another order"),
    "shuffled keys": ("reordered", "another order"),
    "passages": ("reordered", "passages recur"),
    "window": ("history_rewritten", "slides"),
    "blanked turns": ("history_rewritten", "another form"),
    "added tool": ("edited", "was added at turn"),
    "removed tool": ("edited", "was removed at turn"),
    "question first": ("edited", "a question stands before"),
    "recalled notes": ("edited", "a block of the system prompt"),
    "swapped system": ("edited", "swaps its conversation's system prompt"),
    "later system": ("edited", "merges a later system message"),
    "clock in a tool": ("volatile_text", "changes"),
    "shuffled description": ("reordered", "another order"),
    "shuffled enum": ("reordered", "another order"),
    "shuffled names": ("reordered", "another order"),
    "sorted arguments": ("reordered", "another order"),
    "shuffled results": ("reordered", "another order"),
    "refreshed results": ("volatile_text", "changes"),
}
SERVER_FAULTS = {
    "expired": ("expired", "idle"),
    "concurrent": ("concurrent", "began"),
    "uncached": ("uncached", "no cached token"),
    "other replica": ("other_replica", "replica"),
}
FAULTS = CLIENT_FAULTS | SERVER_FAULTS
_IN_TOOLS = {"clock in a tool", "shuffled description", "shuffled enum"}
_IN_CALLS = {"sorted arguments", "shuffled results", "refreshed results"}
_CLASHES = [
    {"passages", "question first"},
    {"window", "blanked turns"},
    {"window", "later system"},
]


def can_combine(one, other):
    """Two faults that have one name, or that edit the same text, cannot be told apart."""
    return FAULTS[one] != FAULTS[other] and {one, other} not in _CLASHES


class Application:
    def __init__(self, seed, faults):
        self.faults = set(faults)
        self.random = random.Random(f"{seed} {sorted(faults)}")
        pick = self.random.choice
        self.write = write = Writer(self.random, pick(LANGUAGES))
        self.work = pick(["chat", "code", "JSON"])
        if self.faults & _IN_CALLS:
            self.work = "JSON"
        self.rules = [write.paragraph(3, 6) for _ in range(self.random.randint(4, 7))]
        self.place = pick([0, 1])
        has_tools = self.work == "JSON" or any("tool" in fault for fault in faults)
        has_tools |= bool(self.faults & _IN_TOOLS)
        self.tools = [write.tool(f"tool_{n}") for n in range(6)] if has_tools else []
        self.profile = {f"field_{n}": write.sentence()[:12] for n in range(5)}
        # Passages that one conversation left behind would outlast the idle gap of the next.
        self.material = pick([None, "document", None if "expired" in faults else "passages"])
        if self.faults & {"passages", "question first"}:
            self.material = "passages" if "passages" in faults else "document"
        self.passages = [write.paragraph(4, 7) for _ in range(pick([5, 6]))]
        self.label, self.gap = pick([("[{}] ", "\n\n"), ("", "\n\n"), ("Source {}: ", "\n---\n")])
        self.document = write.code() * (self.work == "code") + "\n\n" + write.document(5)
        self.clock = pick(["Current time: %Y-%m-%d %H:%M:%S", "It is %H:%M.", "<now>%FT%TZ</now>"])
        self.has_replies, self.has_sessions = (self.random.random() < 0.6 for _ in range(2))
        self.summary = write.paragraph(2)
        self.has_replies |= "sorted arguments" in faults
        self.names = [f"name_{letter}" for letter in "abcdefg"]
        self.lines = [f"- {name}: {rule[:70]}" for name, rule in zip(self.names, self.rules)]  # noqa: B905

    def rows(self, api=None):
        rows = [row for number in range(CONVERSATIONS) for row in self.conversation(number)]
        rows.sort(key=lambda row: row["start_time"])
        # Only this API merges later system messages.
        is_anthropic = "later system" in self.faults or self.random.random() < 0.25
        api = api or ("anthropic" if is_anthropic else "chat")
        return list(map(APIS[api], rows))

    def conversation(self, number):
        past, session = [], str(uuid.UUID(int=self.random.getrandbits(128)))
        start = number * (
            0 if "concurrent" in self.faults else 1400 if "expired" in self.faults else 17
        )
        for turn in range(self.random.randint(6, 7)):
            start += 70 + 900 * ("expired" in self.faults and turn == 3)
            if "later system" in self.faults and turn in (2, 4):
                past.append({"role": "system", "content": self.write.paragraph(2)})
            is_result = bool(past) and "tool_calls" in past[-1]
            past.append(self._result() if is_result else self._question(turn))
            body = {"messages": [self._system(start, session), *self._history(past, start)]}
            if tools := self._tools(turn, start):
                body["tools"] = tools
            past.append(self._answer(is_result))
            row = {"start_time": 1.7e9 + start, "end_time": 1.7e9 + start + 5, "request": body}
            if self.has_sessions:
                row["session_id"] = session
            if "other replica" in self.faults:
                row["replica"] = f"pod-{(number + turn) % 3}"
            if self.has_replies:
                row["response"] = {"choices": [{"message": past[-1]}]}
            yield row
            if "swapped system" in self.faults and turn == 4 and number % 2:
                system = {"role": "system", "content": self.summary}
                ask = {"role": "user", "content": "Summarise the conversation so far."}
                messages = [system, *self._history(past[:-1], start), past[-1], ask]
                later = {"start_time": row["end_time"] + 1, "end_time": row["end_time"] + 4}
                yield {**row, **later, "request": {"messages": messages}, "response": {}}

    def _system(self, seconds, session):
        lines = []
        if "clock" in self.faults:
            lines.append(self._now(seconds))
        if "shuffled names" in self.faults:
            lines.append(f"Modes: {', '.join(self._shuffled(self.names))}.")
        if "session id" in self.faults:
            lines.append(f"Session: {session}")
        rules = [*self.rules[: self.place], *lines, *self.rules[self.place :]]
        if "shuffled keys" in self.faults:
            profile = dict(self.random.sample(list(self.profile.items()), len(self.profile)))
            rules.insert(-2, f"Settings: {json.dumps(profile, ensure_ascii=False)}")
        if "recalled notes" in self.faults:
            rules.insert(-1, f"Recalled notes: {self.write.paragraph(2, 4)}")
        return {"role": "system", "content": "\n\n".join(rules)}

    def _now(self, seconds):
        now = datetime(2026, 3, 1, 9, tzinfo=UTC) + timedelta(seconds=seconds)
        return now.strftime(self.clock)

    def _shuffled(self, items):
        return self.random.sample(list(items), len(items))

    def _tools(self, turn, seconds):
        tools = copy.deepcopy(self.tools[:4])
        if "clock in a tool" in self.faults:
            tools[0]["function"]["description"] += "\n" + self._now(seconds)
        if "shuffled description" in self.faults:
            tools[2]["function"]["description"] += "\n".join(["", *self._shuffled(self.lines)])
        if "shuffled enum" in self.faults:
            mode = {"type": "string", "enum": self._shuffled(self.names)}
            tools[3]["function"]["parameters"]["properties"]["mode"] = mode
        if "added tool" in self.faults and turn >= 2:
            tools = [*tools, self.tools[4]]
        if "removed tool" in self.faults and turn >= 4:
            tools = [tools[0], *tools[2:]]
        return self.random.sample(tools, len(tools)) if "shuffled tools" in self.faults else tools

    def _question(self, turn):
        text = f"{self.write.paragraph(0, 2)} {self.write.sentence('?')}".strip()
        if turn == 0 and self.material == "document":
            parts = [self.document.strip(), text]
            text = "\n\n".join(reversed(parts) if "question first" in self.faults else parts)
        elif turn == 0 and self.material == "passages":
            picked = self.random.sample(self.passages, 4)
            if "passages" not in self.faults:
                picked.sort(key=self.passages.index)
            listed = [self.label.format(at + 1) + one for at, one in enumerate(picked)]
            text = self.gap.join([*listed, text])
        elif self.work == "code":
            text += "\n\n" + self.write.code()
        return {"role": "user", "content": text}

    def _result(self):
        content = self.write.table()
        if self.faults & _IN_CALLS:
            result = {"as_of": "-", "page": 1, "note": self.write.paragraph(4), "ok": True}
            content = json.dumps(result, ensure_ascii=False)
        return {"role": "tool", "tool_call_id": "call", "content": content}

    def _answer(self, follows_a_result):
        if self.work == "JSON" and not follows_a_result:
            arguments = {"order": f"W{self.random.randrange(10**7)}"}
            if self.faults & _IN_CALLS:
                arguments["note"] = self.write.paragraph(12)
            function = {"name": "tool_0", "arguments": json.dumps(arguments, ensure_ascii=False)}
            call = {"id": "call", "type": "function", "function": function}
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        code = "\n\n" + self.write.code() if self.work == "code" else ""
        return {"role": "assistant", "content": self.write.paragraph(2, 5) + code}

    def _sent_back(self, message, seconds):
        message = copy.deepcopy(message)
        for call in message.get("tool_calls", ()) if "sorted arguments" in self.faults else ():
            arguments = json.loads(call["function"]["arguments"])
            call["function"]["arguments"] = json.dumps(arguments, sort_keys=True)
        if message["role"] == "tool" and self.faults & _IN_CALLS:
            result = json.loads(message["content"])
            if "refreshed results" in self.faults:
                result["as_of"] = self._now(seconds)
            if "shuffled results" in self.faults:
                result = dict(self._shuffled(result.items()))
            message["content"] = json.dumps(result, ensure_ascii=False)
        return message

    def _history(self, past, seconds):
        past = [self._sent_back(message, seconds) for message in past]
        if "window" in self.faults:
            return past[-5:]
        if "blanked turns" not in self.faults:
            return list(past)
        old = [at for at, one in enumerate(past) if one["role"] in ("user", "tool")][1:-2]
        return [one | {"content": "[cleared]"} if at in old else one for at, one in enumerate(past)]


def _for_anthropic(row):
    def converted(message):
        blocks = [{"type": "text", "text": message["content"]}]
        if message["role"] == "tool":
            blocks = [{"type": "tool_result", "tool_use_id": "call", "content": message["content"]}]
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"].values()
            blocks = [
                {"type": "tool_use", "id": "call", "name": name, "input": json.loads(arguments)}
            ]
        return {"role": message["role"].replace("tool", "user"), "content": blocks}

    system, *messages = row["request"]["messages"]
    body = {"system": system["content"], "messages": list(map(converted, messages))}
    body["cache_control"] = {"type": "ephemeral"}
    for tool in row["request"].get("tools", ()):
        values = tool["function"].values()
        converted_tool = dict(zip(("name", "description", "input_schema"), values, strict=True))
        body.setdefault("tools", []).append(converted_tool)
    if row.get("response"):
        row["response"] = {"type": "message", **converted(row["response"]["choices"][0]["message"])}
    return row | {"request": body}


def _for_responses(row):
    def items(message):
        for call in message.get("tool_calls", ()):
            yield {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"}
            yield {"type": "function_call", "call_id": "call", **call["function"]}
        if message["role"] == "tool":
            yield {"type": "function_call_output", "call_id": "call", "output": message["content"]}
        elif message["content"]:
            kind = "output_text" if message["role"] == "assistant" else "input_text"
            content = [{"type": kind, "text": message["content"]}]
            yield {"type": "message", "role": message["role"], "content": content}

    system, *messages = row["request"]["messages"]
    body = {"instructions": system["content"], "input": [i for one in messages for i in items(one)]}
    for tool in row["request"].get("tools", ()):
        body.setdefault("tools", []).append({"type": "function", **tool["function"]})
    if row.get("response"):
        output = list(items(row["response"]["choices"][0]["message"]))
        row["response"] = {"object": "response", "output": output}
    return row | {"request": body}


APIS = {"chat": lambda row: row, "anthropic": _for_anthropic, "responses": _for_responses}


def replayed(seed, faults=(), tokenizer="words"):
    def replay(rows):
        return wm.replay(rows, 16, tokenizer=tokenizer, chat_template=TEMPLATE)

    application = Application(seed, faults)
    rows = application.rows()
    found = replay(rows)
    if not application.faults & SERVER_FAULTS.keys() and application.random.random() < 0.5:
        return found
    return replay(_with_usage(rows, found.requests, application))


def _with_usage(rows, predicted, application):
    """The rows as a hosted API would bill them: in its own tokens, and in units of 128."""
    scale = application.random.uniform(0.9, 1.2)
    if application.faults & SERVER_FAULTS.keys():
        # Only a prefix over a hosted API's minimum length can be said to have been missed.
        scale *= 2000 / predicted.cached_tokens[predicted.cached_tokens > 0].min()
    started = {}
    for row, ours in zip(rows, predicted.itertuples(), strict=True):
        start = row["start_time"]
        is_first_of_a_wave = started.setdefault(start, row) is row
        is_lost = {
            "uncached": True,
            "expired": start - max((one for one in started if one < start), default=start) > 300,
            "concurrent": len(started) == 1 and not is_first_of_a_wave,
        }
        lost = any(is_lost.get(fault) for fault in application.faults)
        cached = 0 if lost else int(ours.cached_tokens * scale) // 128 * 128
        usage = {"prompt_tokens": round(ours.prompt_tokens * scale), "cached_tokens": cached}
        row["usage"] = usage
    return rows


def faults_in(replay):
    return [found for found in replay.findings if found.cause not in EXPECTED_LOSSES]


def names(finding, fault):
    cause, words = FAULTS[fault]
    return finding.cause == cause and words in finding.summary


def score(replay, faults):
    """The faults that went unnamed, and the findings that name none of them.

    A fault that another hides counts as named if it shows once the plan has mended that one.
    """
    findings = faults_in(replay)
    wrong = [one for one in findings if not any(names(one, fault) for fault in faults)]
    unnamed = [fault for fault in faults if not any(names(one, fault) for one in findings)]
    for fix in replay.plan().fix if unnamed else ():
        replay = replay.edited(fix)
        findings = faults_in(replay)
        unnamed = [fault for fault in unnamed if not any(names(one, fault) for one in findings)]
    return unnamed, wrong
