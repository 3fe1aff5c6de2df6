"""Parses rows of any schema into API calls, cache resets and adapter loads."""

import sys
from typing import Any, Literal

from whymiss import prose
from whymiss.errors import WhymissError, check_choice
from whymiss.findings import Note
from whymiss.prefix.cache.rules import RELEASES
from whymiss.prefix.read import values
from whymiss.prefix.read.calls import (
    AdapterLoad,
    Answer,
    ApiCall,
    FileSettings,
    Labels,
    LogEntry,
    Reply,
    Reset,
)
from whymiss.prefix.read.schemas import message_formats, records, scan, times
from whymiss.prefix.read.schemas.bodies import BodyExtractor, FoundBody, HashTrace
from whymiss.prefix.read.schemas.records import Facts, Record
from whymiss.prefix.read.schemas.scan import FieldRef
from whymiss.prefix.read.schemas.transcripts import (
    SETTINGS,
    Transcript,
    TranscriptReader,
    has_usage,
)
from whymiss.prefix.read.values import (
    InternStore,
    Remarks,
    Row,
    as_text,
    convert,
    objects,
    parse_number,
    plain_name,
)
from whymiss.prefix.requests.packing import pack
from whymiss.prefix.requests.tokenizers import BUILT_IN
from whymiss.sensitive import Sensitive, fill

_SPAN_KEYS = {"type", "span_id", "trace_id", "run_type", "context", "resource_spans", "call_type"}
"""A row with any of these is a span or an event, which need not hold a call to a model."""
_PLAIN_IDS = records.LABELS | {"prompt_token_ids", "output_token_ids"}


class _Operation(FileSettings, kw_only=True):
    op: Literal["reset", "settings"]


class RowParser:
    """Takes a log's rows one by one, and collects the entries that they hold."""

    def __init__(
        self, named: records.NamedFields, remarks: Remarks, block_size: int | None
    ) -> None:
        self.settings = FileSettings()
        self.store = InternStore()
        self.first_refusal: WhymissError | None = None
        """Why the first row that was passed over is no request, for a log that has no others."""
        self._found: list[LogEntry] = []
        self._named = named
        self._remarks = remarks
        self._bodies = BodyExtractor(self.store)
        self._hashes = HashTrace(block_size)
        self._dated: list[tuple[LogEntry, times.Timestamps]] = []
        self._events: dict[str, TranscriptReader] = {}
        self._replies_seen: set[str] = set()
        self.parents: dict[str, str] = {}
        """The parent of each span, whether or not it is a call."""
        self._left_out: set[object] = set()
        """The ids in a batch whose request or result was left out."""
        self._prompt_paths: dict[str, None] = {}
        self._hints: dict[str, set[str]] = {}
        self._place: object = None
        self._line: int | None = None

    def add(self, row: Any, place: object, line: int | None) -> None:
        """Take in what a row holds, or none of it if this raises."""
        self._place, self._line, before = place, line, len(self._found)
        if isinstance(row, list) and row and all(map(message_formats.is_message, row)):
            row = {"messages": row}
        if not isinstance(row, dict):
            raise WhymissError(f"is a {type(row).__name__}, and a request is a JSON object.")
        has_ids = row.get("prompt_token_ids") is not None
        if has_ids and _PLAIN_IDS.issuperset(row) and not self._named:
            # The largest logs have such rows, in which there is nothing to look for.
            answer = _with_ids(row["prompt_token_ids"], row.get("output_token_ids"))
            self._append(ApiCall("tokens", {}, convert(row, Labels), answer))
            return
        record = Record(row, self._named, {}, 0)
        try:
            if row.get("op") in ("reset", "settings") or (row.get("op") and not record.prompt):
                self._apply_operation(record)
            elif not self._read(record):
                self._skip(row)
        except BaseException:
            del self._found[before:]
            raise

    def entries(self) -> list[LogEntry]:
        """Return the entries with their times, in the order of the rows."""
        times.assign_times(self._dated, self._remarks)
        self._dated.clear()
        return [
            each
            for each in self._found
            if not (isinstance(each, ApiCall) and each.labels.custom_id in self._left_out)
        ]

    def notes(self) -> list[Note]:
        notes = []
        if self._prompt_paths:
            places = Sensitive(prose.listing(self._prompt_paths, 3))
            notes.append(fill("Took {} for the prompt. Pass fields= to name another.", places))
        if varying := [path for path, values in self._hints.items() if len(values) > 1]:
            sentence = "{0} was not used. If it is the server, pass fields={{'replica': '{0}'}}."
            notes.append(fill(sentence, Sensitive(varying[0])))
        return list(map(Note, notes))

    def _apply_operation(self, record: Record) -> None:
        operation = convert(record.row, _Operation)
        if operation.op == "reset":
            self._append(Reset(), record)
            return
        if operation.tokenizer is not None:
            # A file may not name any other, or opening it would start a download.
            check_choice("tokenizer", operation.tokenizer, BUILT_IN)
        if operation.release is not None:
            check_choice("release", operation.release, RELEASES)
        operation.tokenizer = self.settings.tokenizer or operation.tokenizer
        self.settings = operation

    def _skip(self, row: Row) -> None:
        """Refuse a row with no request, unless it is a span or an event of some other kind."""
        if row.get("type") in ("session", "session_meta") or row.keys() & {"$set", "projectHash"}:
            return
        if _SPAN_KEYS.isdisjoint(map(plain_name, row)):
            reason = self._named.missing_prompt(row) or records.explain_refusal(row)
            raise WhymissError.at(self._place, self._line, reason, "fields")
        self._remember_refusal(row)
        self._remarks.add("Passed over {} with no call to a model.", noun="row")

    def _remember_refusal(self, row: Row) -> None:
        if self.first_refusal is None:
            self.first_refusal = WhymissError.at(
                self._place, self._line, records.explain_refusal(row), "fields"
            )

    def _read(self, record: Record) -> bool:
        """Read a record, and return whether it held anything."""
        if turn := record.turn():
            if call := self._transcript_reader().add(record, turn):
                self._append(call)
            return True
        if "parent" in record.facts and "id" in record.facts:
            self.parents[str(record.value("id"))] = str(record.value("parent"))
        has_steps = record.found.lists and not (record.is_body or record.is_event)
        if has_steps and self._read_steps(record):
            return True
        if (record.prompt or record.is_a_call) and self._read_call(record):
            return True
        if "type" in record.row and not record.depth:
            self._transcript_reader().add_event(record)
        return False

    def _read_steps(self, record: Record) -> bool:
        """Read the first list that has calls in it. A later one may repeat them."""
        inherited: Facts = record.inherited_facts(len(self._found))
        for steps in record.found.lists if record.depth < values.MAX_DEPTH else ():
            inner = (
                Record(step, self._named, inherited, record.depth + 1)
                for step in objects(steps.value)
            )
            if sum(map(self._read, inner)):
                return True
        return False

    def _transcript_reader(self) -> TranscriptReader:
        file = str(self._place).partition(", item ")[0] if self._line else ""
        if file not in self._events:
            name = str(len(self._events))
            self._events[file] = TranscriptReader(
                self.store, self._remarks, name, self._replies_seen
            )
        return self._events[file]

    def _read_call(self, record: Record) -> bool:
        prompt, answer, api_call = record.prompt, record.answer(self.store), None
        path = record.endpoint() if prompt or not record.depth else ""
        is_named = answer.model or "model" in record.facts
        is_result = "custom_id" in record.facts and bool(record.found.replies)
        if not (prompt or path or is_result or (is_named and answer.usage)):
            return False
        if answer.failed:
            self._remarks.add("Left out {} that the server refused.")
        elif path and not records.GENERATES.search(path):
            self._read_other_endpoint(path, record)
        elif "call_type" in record.row and record.row.get("cache_hit") in (True, "True"):
            self._remarks.add("Left out {} that the gateway answered from its own cache.")
        elif prompt:
            api_call = self._exchange(record, prompt, answer, path)
            self._append(_as_transcript(api_call, record, prompt) or api_call, record)
        elif answer.usage or is_result:
            self._append(api_call := ApiCall("unlogged", {}, record.labels(), answer), record)
        else:
            return False
        if api_call:
            recorder = f"{as_text(record.row.get('name'))} {prompt and prompt.dotted}"
            api_call.recorder = sys.intern(recorder)
            api_call.settings = self.store.intern(record.settings()) if answer.usage else None
        elif "custom_id" in record.facts:
            self._left_out.add(record.value("custom_id"))
        return True

    def _read_other_endpoint(self, path: str, record: Record) -> None:
        if path.endswith("/reset_prefix_cache"):
            if not any(_body_in(ref.value) == {"success": False} for ref in record.found.replies):
                self._append(Reset(), record)
        elif path.endswith("/load_lora_adapter"):
            self._append(convert(_body_in(record.row), AdapterLoad), record)
        elif not path.endswith("/unload_lora_adapter"):
            if record.prompt is None:
                self._remember_refusal(record.row)
            self._remarks.add("Left out {} to other endpoints, such as embeddings.")

    def _exchange(self, record: Record, prompt: FieldRef, answer: Answer, path: str) -> ApiCall:
        labels, holder = record.labels(), prompt.holder
        if prompt.name == "prompt_token_ids" and not prompt.path:
            body = FoundBody("tokens", {"prompt_logprobs": holder.get("prompt_logprobs")})
            output = record.value("output_token_ids") or holder.get("output_token_ids")
            answer = _with_ids(prompt.value, output, answer)
        elif prompt.name == "hash_ids":
            body = FoundBody("hashes", self._hashed(record, prompt))
            if holder.get("chat_id") is not None and labels.id is None:
                labels.id = convert({"id": holder["chat_id"]}, Labels).id
            time = record.facts.get("time")
            if time and "chat_id" not in holder and "timestamp" in holder:
                # As in Mooncake's trace. Bailian's has seconds.
                is_relative = (parse_number(time.value) or 0) < 1e9
                record.facts["time"] = time._replace(name="timestamp_ms" if is_relative else "")
        else:
            body = self._bodies.extract(prompt, record.facts, path)
            if not (record.is_body or body.api == "responses" or self._named.names_the_prompt):
                self._prompt_paths[prompt.dotted] = None
        api_call = ApiCall(body.api, body.body, labels, answer, None, body.is_logged, body.field)
        if answer.usage or labels.custom_id is not None:
            api_call.cache_marks = self._bodies.cache_marks(prompt, body)
        if "hint" in record.facts and labels.replica is None:
            values = self._hints.setdefault(record.facts["hint"].dotted, set())
            if len(values) < 2:
                values.add(str(record.value("hint")))
        return api_call

    def _hashed(self, record: Record, prompt: FieldRef) -> Row:
        facts, scope = record.facts, record.value("hash_id_scope")
        sizes = {name: facts[name].value for name in facts.keys() & {"block_size", "input_length"}}
        # Requests that are listed under one conversation number their blocks for it alone.
        is_listed = "block_size" in facts and facts["block_size"].holder is not prompt.holder
        is_local = scope == "local" or (is_listed and scope != "global")
        session = str(record.value("session_id")) if is_local else None
        return self._hashes.body_of(prompt.holder | sizes | {"hash_ids": prompt.value}, session)

    def _append(self, entry: LogEntry, record: Record | None = None) -> None:
        """Add what happened. `record` gives its times."""
        dated = entry.whole if isinstance(entry, Transcript) else entry
        entry.place, entry.line = dated.place, dated.line = self._place, self._line
        if record and any((stamps := record.stamps(self._remarks))[:2]):
            self._dated.append((dated, stamps))
        self._found.append(entry)


def _as_transcript(api_call: ApiCall, record: Record, prompt: FieldRef) -> Transcript | None:
    """Return the call as a transcript, if its messages may be a whole conversation."""
    if api_call.api != "chat":
        return None
    is_counted = any(map(has_usage, objects(api_call.body["messages"][-3:])))
    if is_counted and not (record.found.replies or api_call.answer.usage or prompt.path):
        return Transcript(api_call, is_certain=True)
    if prompt.name == "conversations" or not (scan.is_sent(prompt) or api_call.answer.replies):
        return Transcript(api_call, is_certain=True)
    is_one_call = (
        record.found.replies
        or prompt.name != "messages"
        or record.endpoint()
        or not {"request", "response", "custom_id"}.isdisjoint(record.facts)
        or not scan.HTTP_WRAPPERS.isdisjoint(prompt.path)
        or not SETTINGS.isdisjoint(api_call.body)
        or scan.is_traced(prompt)
    )
    return None if is_one_call else Transcript(api_call, is_certain=False)


def _with_ids(prompt: Any, output: Any, answer: Answer | None = None) -> Answer:
    """Make the answer for a row of token ids, in which text counts for nothing."""
    reply = Reply(pack(prompt, "prompt_token_ids"))
    if output is not None:
        reply.output_ids = pack(output, "output_token_ids")
    elif answer:
        reply.output_ids = answer.reply().output_ids
    return Answer({0: reply}, answer.usage if answer else None)


def _body_in(holder: Any) -> Any:
    """Return the body inside the wrappers of a request or a response."""
    for _ in range(values.MAX_DEPTH):
        holder = values.unwrap(holder)
        keys = sorted(scan.HTTP_WRAPPERS, reverse=True) if isinstance(holder, dict) else ()
        if (inner := next((holder[key] for key in keys if holder.get(key)), None)) is None:
            break
        holder = inner
    return holder
