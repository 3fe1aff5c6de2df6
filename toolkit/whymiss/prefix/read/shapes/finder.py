"""`Finder`: from rows of any shape to exchanges, resets and loads of adapters."""

import re
from typing import Any, Literal

import msgspec

from whymiss import prose
from whymiss.errors import WhymissError, check_choice
from whymiss.findings import Note
from whymiss.prefix.cache.rules import RELEASES
from whymiss.prefix.read.exchange import (
    AdapterLoad,
    Answer,
    Exchange,
    FileSettings,
    Labels,
    Occurrence,
    Reply,
    Reset,
)
from whymiss.prefix.read.shapes import dialects, fields, survey, times, transcripts, usage, wrapping
from whymiss.prefix.read.shapes.bodies import Bodies, FoundBody
from whymiss.prefix.read.shapes.events import EventLog
from whymiss.prefix.read.shapes.hashes import HashTrace
from whymiss.prefix.read.shapes.replies import ResponseReader
from whymiss.prefix.read.shapes.survey import Spot, Survey
from whymiss.prefix.read.values import Remarks, Row, Store, objects, plain_name, shaped, word
from whymiss.prefix.requests.model import pack
from whymiss.prefix.requests.tokenizers import BUILT_IN
from whymiss.quotes import Quote, say

Facts = dict[str, Spot]

_GENERATES = re.compile(
    r"(/(completions|messages|responses|invoke[\w-]*|converse[\w-]*|chat|generate)"
    r"|:\w*(generatecontent|rawpredict))$",
    re.I,
)
_NOT_CALLS = {
    *("span", "event", "chain", "tool", "agent", "retriever", "reranker", "guardrail", "parser"),
    *("evaluator", "embedding", "embeddings", "aembedding", "execute_tool", "invoke_agent"),
    *("create_agent", "invoke_workflow", "workflow", "task", "prompt"),
}
"""The kinds of span that wrap a call to a model or stand beside it, and may repeat its text."""
_MARKS_OF_A_RECORD = {"type", "span_id", "trace_id", "run_type", "context", "resource_spans"}
_INHERITED = ("session_id", "replica", "model", "block_size", "hash_id_scope", "tools")
_LABELS = frozenset(Labels.__struct_fields__)
_NO_ANSWER = Answer()


class _Operation(FileSettings, kw_only=True):
    op: Literal["reset", "settings"]


class Finder:
    def __init__(self, named: fields.NamedFields, remarks: Remarks, block_size: int | None) -> None:
        self.entries: list[Occurrence] = []
        self.settings = FileSettings()
        self.store = Store()
        self.first_refusal: WhymissError | None = None
        """Why the first row that was passed over is no request, for a log that has no others."""
        self._named = named
        self._remarks = remarks
        self._bodies = Bodies(self.store)
        self._hashes = HashTrace(block_size)
        self._batch: dict[str, Exchange | None] = {}
        """Each request of a batch, until its output comes. None if it was left out."""
        self._events: dict[str, EventLog] = {}
        self._found_at: dict[str, None] = {}
        self._hints: dict[str, set[str]] = {}
        self._place: object = None
        self._line: int | None = None
        self._rows = 0

    def add(self, row: Any, place: object, line: int | None) -> None:
        """Add what a row holds to `entries`, or nothing if it raises."""
        self._place, self._line, before = place, line, len(self.entries)
        self._rows += 1
        if isinstance(row, list) and row and all(map(dialects.is_message, row)):
            row = {"messages": row}
        if not isinstance(row, dict):
            raise WhymissError(f"is a {type(row).__name__}, and a request is a JSON object.")
        try:
            if row.get("op") is not None and self._is_operation(row):
                self._operate(row)
            elif not self._read(row, {}, 0):
                self._pass_over(row)
        except BaseException:
            del self.entries[before:]
            raise

    def notes(self) -> list[Note]:
        notes = []
        if self._found_at:
            places = Quote(prose.listing(self._found_at, 3))
            notes.append(say("Took {} for the prompt. Pass fields= to name another.", places))
        if varying := [path for path, values in self._hints.items() if len(values) > 1]:
            sentence = "{0} was not used. If it is the server, pass fields={{'replica': '{0}'}}."
            notes.append(say(sentence, Quote(varying[0])))
        return list(map(Note, notes))

    def _is_operation(self, row: Row) -> bool:
        # A tracer may also call the name of a span its op.
        return row["op"] in ("reset", "settings") or not Survey(row).prompts

    def _operate(self, row: Row) -> None:
        operation = shaped(row, _Operation)
        if operation.op == "reset":
            self._append(Reset(start=self._times(Survey(row).facts(()))[0]))
            return
        if operation.tokenizer is not None:
            # A file may not name any other, or opening it would start a download.
            check_choice("tokenizer", operation.tokenizer, BUILT_IN)
        if operation.release is not None:
            check_choice("release", operation.release, RELEASES)
        operation.tokenizer = self.settings.tokenizer or operation.tokenizer
        self.settings = operation

    def _pass_over(self, row: Row) -> None:
        """Refuse a row with no request, unless it is a span or an event of some other kind."""
        if row.get("type") in ("session", "session_meta"):
            return
        if self._named.names_the_prompt or _MARKS_OF_A_RECORD.isdisjoint(map(plain_name, row)):
            raise WhymissError(self._named.missing_prompt(row) or fields.refusal(row))
        if self.first_refusal is None:
            self.first_refusal = WhymissError.at(self._place, self._line, fields.refusal(row))
        self._remarks.add("Passed over {} with no call to a model.", noun="row")

    def _read(self, given: Row, inherited: Facts, depth: int) -> bool:
        """Read a row, or one step or span of it, and return whether it held anything."""
        record = wrapping.opened(given)
        found = Survey(record)
        named = self._named.found_in(record) if self._named else {}
        prompt = _named_prompt(named, record) if self._named.names_the_prompt else found.prompt()
        is_event = prompt is None and (found.message or dialects.is_message(record))
        spine = prompt.path if prompt else ("request", "body")
        facts = found.facts(spine)
        if inherited or named:
            facts = inherited | {fact: facts[fact] for fact in facts if fact not in self._named}
            facts |= named
        is_body = prompt is not None and survey.is_http(prompt) and prompt.name != "input"
        is_whole = is_event or (is_body and prompt and survey.is_sent(prompt))
        if found.lists and not is_whole and self._read_steps(found, facts, depth):
            return True
        kind = plain_name(facts["kind"].value) if "kind" in facts else ""
        if kind in _NOT_CALLS and not is_body and not self._named.names_the_prompt:
            prompt = None
        if prompt and isinstance(prompt.value, str) and not is_body:
            prompt = prompt if named or _is_whole_text(prompt, found, facts, depth) else None
        if prompt or ("path" in facts and not depth) or "custom_id" in facts:
            return self._read_call(prompt, found, facts)
        return not self._named.names_the_prompt and self._read_event(found, facts, depth)

    def _read_steps(self, found: Survey, facts: Facts, depth: int) -> bool:
        if depth >= wrapping.MAX_DEPTH:
            return False
        inherited = {fact: facts[fact] for fact in _INHERITED if fact in facts}
        if "block_size" in facts and "session_id" not in facts:
            # The hashes of one conversation, which its own id names.
            name = facts["id"].value if "id" in facts else self._rows
            inherited["session_id"] = Spot(name, "id", "id", found.record, ())
        for steps in found.lists:
            # Not `any`, which would stop at the first. A later list may repeat an earlier one.
            if sum(self._read(step, inherited, depth + 1) for step in objects(steps.value)):
                return True
        return False

    def _read_event(self, found: Survey, facts: Facts, depth: int) -> bool:
        record = found.record
        message = found.message.value if found.message else record
        is_turn = found.message is not None or ("role" in record and dialects.is_message(record))
        name = str(self._place).partition(", item ")[0] if self._line else "rows"
        if depth or not (is_turn or "type" in record):
            return False
        if name not in self._events:
            self._events[name] = EventLog(self.store, self._remarks, str(len(self._events)))
        events, labels = self._events[name], _labels(facts)
        if not is_turn:
            events.note(record, labels, found.counts)
        elif call := events.add(record, message, labels, self._times(facts)[0], found.counts):
            self._append(call)
        return is_turn

    def _read_call(self, prompt: Spot | None, found: Survey, facts: Facts) -> bool:
        path = word(facts["path"].value).partition("?")[0].rstrip("/") if "path" in facts else ""
        if prompt and not prompt.path and not re.search(r"/v\d", path):
            path = ""  # Beside a bare prompt, it may be where the text came from.
        answer, status = self._answer(found, facts, prompt)
        batch_id = str(facts["custom_id"].value) if "custom_id" in facts else None
        if batch_id is not None and not prompt and not path and "body" not in found.record:
            self._answer_batch(batch_id, answer)
            return True
        if batch_id is not None:
            self._batch[batch_id] = None
        if answer.failed or re.fullmatch(r"[45]\d\d\b.*", status):
            self._remarks.add("Left out {} that the server refused.")
        elif path and not _GENERATES.search(path):
            self._read_other_endpoint(path, found, facts)
        elif prompt is None:
            return False
        elif status in ("error", "failure", "failed") and found.replies and not answer.replies:
            self._remarks.add("Left out {} that the server refused.")
        else:
            exchange = self._exchange(prompt, facts, answer, path)
            if batch_id is not None:
                self._batch[batch_id] = exchange
            self._append(self._as_entry(exchange, prompt, found, facts))
        return True

    def _read_other_endpoint(self, path: str, found: Survey, facts: Facts) -> None:
        start = self._times(facts)[0]
        if path.endswith("/reset_prefix_cache"):
            if not any(_body_in(spot.value) == {"success": False} for spot in found.replies):
                self._append(Reset(start=start))
        elif path.endswith("/load_lora_adapter"):
            load = shaped(_body_in(found.record), _LoadBody)
            self._append(AdapterLoad(*msgspec.structs.astuple(load), start=start))
        elif not path.endswith("/unload_lora_adapter"):
            self._remarks.add("Left out {} to other endpoints, such as embeddings.")

    def _answer_batch(self, batch_id: str, answer: Answer) -> None:
        if batch_id not in self._batch:
            raise WhymissError(
                "is a batch's output, with no input before it. Pass both files: [input, output]."
            )
        if (exchange := self._batch[batch_id]) and not answer.failed:
            exchange.answer = answer

    def _answer(self, found: Survey, facts: Facts, prompt: Spot | None) -> tuple[Answer, str]:
        """The answer, and the status that the row or its response gives."""
        status = facts["status"].value if "status" in facts else ""
        if not (found.replies or found.counts or self._named):
            return _NO_ANSWER, str(status).lower()
        reader = ResponseReader()
        if "response" in self._named:
            reader.add(facts["response"].value if "response" in facts else None, is_http=False)
        else:
            for spot in found.replies:
                is_http = spot.key in survey.HTTP_REPLIES and bool(
                    prompt and survey.is_http(prompt)
                )
                reader.add(spot.value, is_http or prompt is None)
        # An API's own usage is whole, and a wrapper's may be a part of it under other names.
        own = usage.of(reader.counts) if reader.counts else None
        if own is None or own.cached is None or "cached_tokens" in found.counts:
            reader.counts |= found.counts
        if "usage" in facts:
            reader.counts = usage.counts_in(shaped(wrapping.opened(facts["usage"].value), Row))
        reader.counts |= usage.counts_in({n: facts[n].value for n in fields.COUNTS if n in facts})
        is_traced = own is None and prompt is not None and "gen_ai" in prompt.path
        return reader.answer(self.store, is_traced), str(status or reader.status).lower()

    def _exchange(self, prompt: Spot, facts: Facts, answer: Answer, path: str) -> Exchange:
        labels, holder = _labels(facts), prompt.holder
        per_second = 1
        if prompt.name == "prompt_token_ids" and not prompt.path:
            body = FoundBody("tokens", {})
            output = facts.get("output_token_ids")
            answer = _with_ids(
                answer, prompt.value, output.value if output else holder.get("output_token_ids")
            )
            if "prompt_logprobs" in holder:
                body.body["prompt_logprobs"] = holder["prompt_logprobs"]
        elif prompt.name == "hash_ids":
            body = FoundBody("hashes", self._hashed(prompt, facts))
            if holder.get("chat_id") is None:
                per_second = 1000 if "timestamp" in holder and "start" not in facts else 1
            elif labels.id is None:
                labels.id = shaped(holder["chat_id"], str | int, "chat_id")  # type: ignore[arg-type]
        else:
            body = self._bodies.of(prompt, facts, path)
            is_usual = survey.is_http(prompt) and prompt.name in (
                "messages",
                "prompt",
                "conversations",
            )
            if not (is_usual or body.api == "responses" or self._named.names_the_prompt):
                self._found_at[prompt.dotted] = None
        if "hint" in facts and labels.replica is None:
            values = self._hints.setdefault(facts["hint"].dotted, set())
            if len(values) < 2:
                values.add(str(facts["hint"].value))
        start, end, is_vague = self._times(facts, per_second)
        return Exchange(
            body.api,
            body.body,
            labels,
            answer,
            end,
            body.is_logged,
            body.field,
            is_vague,
            start=start,
        )

    def _hashed(self, prompt: Spot, facts: Facts) -> Row:
        given = {
            name: facts[name].value for name in ("block_size", "input_length") if name in facts
        }
        # Requests that are listed under one conversation number their blocks for it alone.
        is_listed = "block_size" in facts and facts["block_size"].holder is not prompt.holder
        scope = facts["hash_id_scope"].value if "hash_id_scope" in facts else None
        is_local = scope == "local" or (is_listed and scope != "global")
        session = str(facts["session_id"].value) if is_local and "session_id" in facts else None
        return self._hashes.body_of(prompt.holder | given | {"hash_ids": prompt.value}, session)

    def _as_entry(
        self, exchange: Exchange, prompt: Spot, found: Survey, facts: Facts
    ) -> Occurrence:
        """The exchange, or a transcript if its messages may be a whole conversation."""
        if exchange.api != "chat":
            return exchange
        is_certain = prompt.name == "conversations" or not (
            survey.is_sent(prompt) or exchange.answer.replies
        )
        is_bare = prompt.name == "messages" and not (
            found.replies
            or "response" in facts
            or "custom_id" in facts
            or "request" in self._named
            or not survey.HTTP_WRAPPERS.isdisjoint(prompt.path)
            or not transcripts.SETTINGS.isdisjoint(exchange.body)
        )
        if not (is_certain or is_bare):
            return exchange
        exchange.place, exchange.line = self._place, self._line
        return transcripts.Transcript(exchange, is_certain)

    def _times(self, facts: Facts, per_second: int = 1) -> tuple[float | None, float | None, bool]:
        """The start, the end, and whether the row leaves open which of them its time is."""
        if "start" not in facts and "time" not in facts and "end" not in facts:
            return None, None, False
        start = self._moment(facts.get("start") or facts.get("time"), per_second)
        end = self._moment(facts.get("end"), per_second)
        spot = facts.get("duration")
        if spot is None or (start is None) == (end is None):
            return (end if start is None else start), end, False
        seconds = times.duration(spot.value, spot.name)
        if seconds is None and ("duration" in self._named or spot.name == "api_time"):
            seconds = times.duration(spot.value, "s")
        if seconds is None:
            self._remarks.add(
                "The duration of {} was not used, because it has no unit. Pass it in fields= as "
                "duration, for seconds, or as duration_ms."
            )
            return (end if start is None else start), end, False
        if start is not None:
            return start, start + seconds, "start" not in facts
        return end and end - seconds, end, False

    def _moment(self, spot: Spot | None, per_second: int) -> float | None:
        seconds = times.moment(spot.value, spot.name, per_second) if spot else None
        if spot and seconds is None:
            self._remarks.add("Could not read {}, as a date or as a number.", noun="time")
        return seconds

    def _append(self, entry: Occurrence) -> None:
        entry.place, entry.line = self._place, self._line
        self.entries.append(entry)


class _LoadBody(msgspec.Struct):
    lora_name: str
    lora_path: str
    load_inplace: bool = False


def _labels(facts: Facts) -> Labels:
    return shaped({fact: spot.value for fact, spot in facts.items() if fact in _LABELS}, Labels)


def _with_ids(answer: Answer, prompt: Any, output: Any) -> Answer:
    """The answer of a row of token ids, in which text counts for nothing."""
    output_ids = answer.reply().output_ids if output is None else pack(output, "output_token_ids")
    return Answer({0: Reply(pack(prompt, "prompt_token_ids"), output_ids)}, answer.usage)


def _named_prompt(named: Facts, record: Row) -> Spot | None:
    """The prompt that `fields` names, as if it stood in a body."""
    request = wrapping.opened(named["request"].value) if "request" in named else None
    for name in fields.PROMPTS:
        if name in named:
            value = named[name].value
            holder = request if isinstance(request, dict) else record
            return Spot(
                value if name == "prompt" else wrapping.opened(value), name, name, holder, ()
            )
    if request is None:
        return None
    if not isinstance(request, dict):
        return Spot(request, "prompt", "prompt", {}, ())
    prompt = Survey(request).prompt()
    if prompt:  # Its labels count, wherever the request stands.
        inner = Survey(request).facts(prompt.path)
        named |= {fact: spot for fact, spot in inner.items() if fact not in named}
    return prompt


def _is_whole_text(prompt: Spot, found: Survey, facts: Facts, depth: int) -> bool:
    """Whether text under `input` or a nested `prompt` is all that a model was sent."""
    model = word(facts["model"].value) if "model" in facts else ""
    if "instruction" in prompt.holder or "embed" in model:
        return False
    is_traced = depth or "kind" in facts or prompt.path
    return bool(
        model
        or found.counts
        or "path" in facts
        or "instructions" in prompt.holder
        or (found.replies and not is_traced)
        or (prompt.name == "prompt" and found.replies)
    )


def _body_in(holder: Any) -> Any:
    """What is inside the wrappers of a request or a response."""
    for _ in range(wrapping.MAX_DEPTH):
        holder = wrapping.opened(holder)
        keys = ("request", "request_json", "body") if isinstance(holder, dict) else ()
        if (inner := next((holder[key] for key in keys if holder.get(key)), None)) is None:
            break
        holder = inner
    return holder
