"""Reads any source of requests into a `Log`, in the order that they are to be served.

Rows become API calls first, whatever wrote them. Only then are a server's rules applied.
"""

import math
import warnings
from collections import Counter
from itertools import pairwise
from typing import Any

from whymiss import credentials, files, prose
from whymiss.errors import DamagedInputWarning, WhymissError, check_choice
from whymiss.findings import Note, NoteKind
from whymiss.prefix.cache.rules import RELEASES, Rules, as_rules
from whymiss.prefix.cache.simulation import without_garbage_collection
from whymiss.prefix.options import ORDERS, ReplayOptions
from whymiss.prefix.read import accounting, rows
from whymiss.prefix.read.adapters import Adapters, ModelUse
from whymiss.prefix.read.calls import AdapterLoad, ApiCall, FileSettings, LogEntry
from whymiss.prefix.read.preprocess.builder import CUT_WORDS, RequestBuilder
from whymiss.prefix.read.preprocess.chats import ResponseChains
from whymiss.prefix.read.schemas.parser import RowParser
from whymiss.prefix.read.schemas.records import NamedFields
from whymiss.prefix.read.schemas.transcripts import Transcript, TranscriptExpander
from whymiss.prefix.read.values import BAD_INPUT, Remarks
from whymiss.prefix.requests import tokenizers
from whymiss.prefix.requests.model import Log, Request
from whymiss.prefix.requests.sharing import TokenSharing
from whymiss.sensitive import Sensitive, fill

_SPREADSHEET_DAYS = (43_831, 51_136)
"""2020 and 2040, as a spreadsheet numbers them."""


def read_log(source: object, options: ReplayOptions, adapters: Adapters | None = None) -> Log:
    """Read a source. Without `options.rules`, those of the release that the log names apply."""
    check_choice("order", options.order, ORDERS)
    named, template = NamedFields(options.fields), tokenizers.read_template(options.chat_template)
    tokenizer, rules = options.tokenizer, as_rules(options.rules) if options.rules else None
    log = Log(tokenizer=None if tokenizer is None else tokenizers.load(tokenizer, template))
    adapters = adapters or Adapters(options.adapters, options.base_model)
    reader = _LogReader(log, adapters, options.skip_bad_lines)
    with without_garbage_collection():
        entries, settings = reader.find(source, named, options.block_size, options.progress)
        log.block_size, log.release = settings.block_size, settings.release
        if log.tokenizer is None and settings.tokenizer:
            log.tokenizer = tokenizers.load(settings.tokenizer, template)
        release = RELEASES[rules.release if rules else log.release or Rules().release]
        builder = RequestBuilder(log, release.strips_billing_header, reader.remarks, template)
        builder.looks_for_cuts, builder.text_lengths = reader.may_hold_cuts, reader.text_lengths
        builder.is_own_log = settings.order == "file"
        entries = reader.accounted(entries, builder)
        reader.serve(entries, builder, "file" if settings.order == "file" else options.order)
    reader.finish(rows.name_of(source))
    return log


def with_location(error: Exception, place: object, line: int | None) -> WhymissError:
    """Turn one of BAD_INPUT into an error that names its place."""
    if isinstance(error, WhymissError) and error.file is not None:
        return error
    too_deep = f"nests deeper than the limit of {files.MAX_NESTING} levels"
    cause = too_deep if isinstance(error, RecursionError) else str(error)
    problem = WhymissError.at(place, line, cause.replace("`$.", "`").rstrip(".") + ".")
    problem.__cause__ = error.__cause__
    return problem


class _LogReader:
    """Runs the stages that turn a source into requests, and collects the bad lines."""

    def __init__(self, log: Log, adapters: Adapters, skip_bad_lines: bool | None) -> None:
        self.remarks = Remarks()
        self.may_hold_cuts, self.text_lengths = False, Counter[int]()
        self._log = log
        self._parents: dict[str, str] = {}
        self._adapters = adapters
        self._skips = skip_bad_lines
        self._skipped: list[int | None] = []
        self._first_problem: WhymissError | None = None
        self._refusal: WhymissError | None = None

    def find(
        self, source: Any, named: NamedFields, block_size: int | None, progress: bool
    ) -> tuple[list[LogEntry], FileSettings]:
        """Parse the source's rows into entries, in its own order."""
        parser = RowParser(named, self.remarks, block_size)
        for place, line, row in rows.read_rows(source, self._log.notes, named.columns, progress):
            try:
                if isinstance(row, WhymissError):
                    raise row
                parser.add(row, place, line)
            except BAD_INPUT as error:
                self._fail(error, place, line)
        if self._first_problem is None:
            named.check_all_were_met()
        self._log.notes += parser.notes()
        self._refusal = parser.first_refusal
        self.may_hold_cuts = any(word in text for text in parser.store.texts for word in CUT_WORDS)
        self.text_lengths.update(map(len, parser.store.texts))
        self._parents = parser.parents
        return self._expanded(parser), parser.settings

    def accounted(self, entries: list[LogEntry], builder: RequestBuilder) -> list[LogEntry]:
        """Return each call once, with its usage under one convention."""
        api_calls = [entry for entry in entries if isinstance(entry, ApiCall)]
        accounting.normalize_usage(api_calls, builder.measurer())
        if builder.is_own_log:
            return entries
        return accounting.deduplicate(entries, self._parents, self.remarks)

    def serve(self, entries: list[LogEntry], builder: RequestBuilder, order: str) -> None:
        """Fill the log with requests. `entries` is emptied, so that each is freed once used."""
        log = self._log
        api_calls = [entry for entry in entries if isinstance(entry, ApiCall)]
        log.notes += map(Note, _resolve_ambiguous_times(api_calls))
        indexes, notes = _serving_order(entries, order)
        log.notes += map(Note, notes)
        chains = ResponseChains(
            [each for each in api_calls if each.api == "responses"], self.remarks
        )
        log.hash_only = bool(api_calls) and api_calls[0].api == "hashes"
        builder.prepare(api_calls)
        del api_calls
        entries.reverse()
        built: list[LogEntry | list[ModelUse]] = []
        origins: dict[int, tuple[str, int | None]] = {}
        count, sharing = 0, TokenSharing()
        while entries:
            entry = entries.pop()
            if isinstance(entry, ApiCall):
                origins[len(built)] = str(entry.place), entry.line
                built.append(requests := self._requests(entry, count, builder, chains))
                count += len(requests)
                for request, *_ in requests:
                    sharing.add(request)
            else:
                built.append(entry)
        sharing.finish()
        for index in indexes:
            self._add_to_log(event := built[index])
            if isinstance(event, list):
                log.origins += [origins[index]] * len(event)

    def finish(self, name: object) -> None:
        log = self._log
        # Where most lines fail, the fault is in how the log is read and not in a line.
        is_mostly_bad = self._skips is None and len(self._skipped) > len(log.requests)
        if self._first_problem and (is_mostly_bad or not log.requests):
            raise self._first_problem
        if not log.requests:
            reasons = (str(note.text) for note in self.remarks.notes())
            cause = " ".join(["holds no requests.", *reasons])
            raise self._refusal or WhymissError.at(name, None, cause)
        assumed = self._adapters.assign(log.requests, log.tokenizer.name if log.tokenizer else "")
        log.notes += [*map(Note, assumed), *self.remarks.notes()]
        if self._first_problem:
            lines = prose.listing(sorted(filter(None, self._skipped)))
            skipped = prose.count(len(self._skipped), "bad line") + f" ({lines})" * bool(lines)
            warning = fill("Skipped {}. {}", skipped, Sensitive(self._first_problem, ""))
            log.notes.insert(0, Note(warning, NoteKind.DAMAGE))
            warnings.warn(str(warning), DamagedInputWarning, stacklevel=5)
        _mask_ids(log.requests)
        _make_ids_unique(log.requests)

    def _expanded(self, parser: RowParser) -> list[LogEntry]:
        found = parser.entries()
        transcripts = [entry for entry in found if isinstance(entry, Transcript)]
        if not transcripts:
            return found
        expansion = TranscriptExpander(transcripts, parser.store, self.remarks)
        entries: list[LogEntry] = []
        for entry in found:
            try:
                if isinstance(entry, Transcript):
                    entries += list(expansion.expand(entry, len(entries)))
                else:
                    entries.append(entry)
            except BAD_INPUT as error:
                self._fail(error, entry.place, entry.line)
        return entries

    def _requests(
        self, api_call: ApiCall, number: int, builder: RequestBuilder, chains: ResponseChains
    ) -> list[ModelUse]:
        try:
            if (api_call.api == "hashes") != self._log.hash_only:
                raise WhymissError("a hash-only trace cannot be mixed with other requests.")
            if api_call.api == "responses":
                chains.complete(api_call)
            requests = builder.build(api_call)
        except BAD_INPUT as error:
            self._fail(error, api_call.place, api_call.line)
            return []
        labels, name = api_call.labels, api_call.labels.name
        for index, request in enumerate(requests, number):
            request.id = str(index) if name is None else files.well_formed(name)
            request.base_model = labels.base_model and files.well_formed(labels.base_model)
            request.adapter = self._adapters.named_by(labels)
        return [ModelUse(request, labels.model, api_call.answer.model) for request in requests]

    def _add_to_log(self, event: LogEntry | list[ModelUse]) -> None:
        if isinstance(event, list):
            self._log.requests += [use.request for use in event]
            self._adapters.events += event
        elif isinstance(event, AdapterLoad):
            self._adapters.events.append(event)
        else:
            self._log.resets.add(len(self._log.requests))

    def _fail(self, error: Exception, place: object, line: int | None) -> None:
        problem = with_location(error, place, line)
        if self._skips is False:
            raise problem from problem.__cause__
        self._skipped.append(line)
        self._first_problem = self._first_problem or problem


def _mask_ids(requests: list[Request]) -> None:
    """Mask a credential that names a request or a session, since ids are shown everywhere."""
    names = [name for one in requests for name in (one.id, one.session)]
    if credentials.Secrets("\n".join(filter(None, names))).count:
        masked = iter(credentials.each_hidden_with_digest(names))
        for request in requests:
            request.id, request.session = next(masked), next(masked)


def _make_ids_unique(requests: list[Request]) -> None:
    taken = {request.id for request in requests}
    if len(taken) == len(requests):
        return
    seen: Counter[str] = Counter()
    for request in requests:
        given = request.id
        seen[given] += 1
        if seen[given] > 1:
            while (numbered := f"{given}#{seen[given]}") in taken:
                seen[given] += 1
            request.id = numbered


def _resolve_ambiguous_times(api_calls: list[ApiCall]) -> list[str]:
    """Decide whether a time that comes with a duration is the start or the end, and say so.

    A turn cannot start before the turn that it continues has ended.
    """
    spans = [
        (each.start, each.end - each.start, each)
        for each in api_calls
        if each.time_is_ambiguous and each.start is not None and each.end is not None
    ]
    ending_in: dict[int, tuple[float, float]] = {}
    against_start = against_end = 0
    for time, seconds, each in sorted(spans, key=lambda span: span[0]):
        messages = each.body.get("messages") or [None]
        earlier = (ending_in.get(id(message)) for message in reversed(messages[:-1]))
        if before := next(filter(None, earlier), None):
            against_start += time < before[0] + before[1]
            against_end += time - seconds < before[0]
        ending_in[id(messages[-1])] = time, seconds
    if against_start <= against_end:
        return ["Took each row's time for the start of its call."] if spans else []
    for time, seconds, each in spans:
        each.start, each.end = time - seconds, time
    return ["Took each row's time for the end of its call, because turns would otherwise overlap."]


def _serving_order(entries: list[LogEntry], order: str) -> tuple[list[int], list[str]]:
    """Return the indexes of the entries as they are to be served, and notes on that order."""
    indexes = list(range(len(entries)))
    times = [entry.start for entry in entries if entry.start is not None]
    if not times:
        return indexes, []
    is_sorted = all(one <= other for one, other in pairwise(times))
    notes = []
    if _SPREADSHEET_DAYS[0] < min(times) and max(times) < _SPREADSHEET_DAYS[1]:
        notes.append("Took the times for seconds. If a spreadsheet made days of them, write dates.")
    if order == "file":
        note = "The log is not in time order, and was served in the order of the file."
        return indexes, notes if is_sorted else [*notes, note]
    if untimed := sum(isinstance(each, ApiCall) and each.start is None for each in entries):
        count = prose.count(untimed, "request")
        notes.append(
            f"There is no time for {count}, so each stays beside its neighbour in the log."
        )
    if is_sorted:
        return indexes, notes
    # What has no time comes just after its earlier neighbour, which is below it if newest is first.
    is_reversed = all(one >= other for one, other in pairwise(times))
    keys, latest = {}, -math.inf
    for step, index in enumerate(reversed(indexes) if is_reversed else indexes):
        start = entries[index].start
        latest = latest if start is None else start
        keys[index] = latest, step + 1 if is_reversed and start is None else 0
    notes.append(
        'The log is not in time order, so it was sorted. Pass order="file" to serve it as it is.'
    )
    return sorted(indexes, key=keys.__getitem__), notes
