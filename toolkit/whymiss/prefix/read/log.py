"""`read_log`: any source of requests as a `Log`, in the order that they are to be served.

Rows become exchanges first, whatever wrote them. Only then are a server's rules applied.
"""

import warnings
from collections import Counter
from typing import Any

from whymiss import credentials, files, prose
from whymiss.errors import DamagedInputWarning, WhymissError, check_choice
from whymiss.findings import Note, NoteKind
from whymiss.prefix.cache.rules import RELEASES, Rules, as_rules
from whymiss.prefix.cache.simulation import without_garbage_collection
from whymiss.prefix.options import ORDERS, ReplayOptions
from whymiss.prefix.read import accounting, ordering
from whymiss.prefix.read.adapters import Adapters, ModelUse
from whymiss.prefix.read.exchange import AdapterLoad, Exchange, FileSettings, Occurrence
from whymiss.prefix.read.serving.builder import CUT_WORDS, Builder
from whymiss.prefix.read.serving.responses import Chains
from whymiss.prefix.read.shapes.fields import NamedFields
from whymiss.prefix.read.shapes.finder import Finder
from whymiss.prefix.read.shapes.transcripts import Expansion, Transcript
from whymiss.prefix.read.sources import rows
from whymiss.prefix.read.values import BAD_INPUT, Remarks
from whymiss.prefix.requests import tokenizers
from whymiss.prefix.requests.model import Log, Request
from whymiss.prefix.requests.sharing import TokenSharing
from whymiss.quotes import Quote, say


def read_log(source: object, options: ReplayOptions, adapters: Adapters | None = None) -> Log:
    """Read a source. Without `options.rules`, those of the release that the log names apply."""
    check_choice("order", options.order, ORDERS)
    named, template = NamedFields(options.fields), tokenizers.read_template(options.chat_template)
    tokenizer, rules = options.tokenizer, as_rules(options.rules) if options.rules else None
    log = Log(tokenizer=None if tokenizer is None else tokenizers.load(tokenizer, template))
    adapters = adapters or Adapters(options.adapters, options.base_model)
    reading = _Reading(log, adapters, options.skip_bad_lines)
    with without_garbage_collection():
        entries, settings = reading.find(source, named, options.block_size, options.progress)
        log.block_size, log.release = settings.block_size, settings.release
        if log.tokenizer is None and settings.tokenizer:
            log.tokenizer = tokenizers.load(settings.tokenizer, template)
        release = RELEASES[rules.release if rules else log.release or Rules().release]
        builder = Builder(log, release.strips_billing_header, reading.remarks, template)
        builder.looks_for_cuts, builder.is_own_log = reading.may_hold_cuts, settings.order == "file"
        entries = reading.accounted(entries, builder)
        reading.serve(entries, builder, "file" if settings.order == "file" else options.order)
    reading.finish(rows.name_of(source))
    return log


def explained(error: Exception, place: object, line: int | None) -> WhymissError:
    """Turn one of BAD_INPUT into an error that names its place."""
    if isinstance(error, WhymissError) and error.file is not None:
        return error
    too_deep = f"nests deeper than the limit of {files.MAX_NESTING} levels"
    cause = too_deep if isinstance(error, RecursionError) else str(error)
    problem = WhymissError.at(place, line, cause.replace("`$.", "`").rstrip(".") + ".")
    problem.__cause__ = error.__cause__
    return problem


class _Reading:
    def __init__(self, log: Log, adapters: Adapters, skip_bad_lines: bool | None) -> None:
        self.remarks = Remarks()
        self.may_hold_cuts = False
        self._log = log
        self._parents: dict[str, str] = {}
        self._adapters = adapters
        self._skips = skip_bad_lines
        self._skipped: list[int | None] = []
        self._first_problem: WhymissError | None = None
        self._refusal: WhymissError | None = None

    def find(
        self, source: Any, named: NamedFields, block_size: int | None, progress: bool
    ) -> tuple[list[Occurrence], FileSettings]:
        """What happened, in the order of the source."""
        finder = Finder(named, self.remarks, block_size)
        for place, line, row in rows.rows_of(source, self._log.notes, named.columns, progress):
            if isinstance(row, WhymissError):
                self._fail(row, line)
                continue
            try:
                finder.add(row, place, line)
            except BAD_INPUT as error:
                self._fail(explained(error, place, line), line)
        if self._first_problem is None:
            named.check_all_were_met()
        self._log.notes += finder.notes()
        self._refusal = finder.first_refusal
        self.may_hold_cuts = finder.store.holds(*CUT_WORDS)
        self._parents = finder.parents
        return self._expanded(finder), finder.settings

    def accounted(self, entries: list[Occurrence], builder: Builder) -> list[Occurrence]:
        """Return each call once, with its usage under one convention."""
        exchanges = [entry for entry in entries if isinstance(entry, Exchange)]
        accounting.settle_usage(exchanges, builder.measurer())
        if builder.is_own_log:
            return entries
        return accounting.once_each(entries, self._parents, self.remarks)

    def serve(self, entries: list[Occurrence], builder: Builder, order: str) -> None:
        """Fill the log with requests. `entries` is emptied, so that each is freed once used."""
        log = self._log
        exchanges = [entry for entry in entries if isinstance(entry, Exchange)]
        log.notes += map(Note, ordering.settle_vague_times(exchanges))
        indexes, notes = ordering.in_order(entries, order)
        log.notes += map(Note, notes)
        chains = Chains([each for each in exchanges if each.api == "responses"], self.remarks)
        log.hash_only = bool(exchanges) and exchanges[0].api == "hashes"
        builder.prepare(exchanges)
        del exchanges
        entries.reverse()
        built: list[Occurrence | list[ModelUse]] = []
        origins: dict[int, tuple[str, int | None]] = {}
        count, sharing = 0, TokenSharing()
        while entries:
            entry = entries.pop()
            if isinstance(entry, Exchange):
                origins[len(built)] = str(entry.place), entry.line
                built.append(requests := self._requests(entry, count, builder, chains))
                count += len(requests)
                for request, *_ in requests:
                    sharing.add(request)
            else:
                built.append(entry)
        sharing.finish()
        for index in indexes:
            self._happen(event := built[index])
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
        assumed = self._adapters.settle(log.requests, log.tokenizer.name if log.tokenizer else "")
        log.notes += [*map(Note, assumed), *self.remarks.notes()]
        if self._first_problem:
            lines = prose.listing(sorted(filter(None, self._skipped)))
            skipped = prose.count(len(self._skipped), "bad line") + f" ({lines})" * bool(lines)
            warning = say("Skipped {}. {}", skipped, Quote(self._first_problem, ""))
            log.notes.insert(0, Note(warning, NoteKind.DAMAGE))
            warnings.warn(str(warning), DamagedInputWarning, stacklevel=5)
        _mask_ids(log.requests)
        _make_ids_unique(log.requests)

    def _expanded(self, finder: Finder) -> list[Occurrence]:
        found = finder.occurrences()
        transcripts = [entry for entry in found if isinstance(entry, Transcript)]
        if not transcripts:
            return found
        expansion = Expansion(transcripts, finder.store, self.remarks)
        entries: list[Occurrence] = []
        for entry in found:
            try:
                if isinstance(entry, Transcript):
                    entries += list(expansion.of(entry, len(entries)))
                else:
                    entries.append(entry)
            except BAD_INPUT as error:
                self._fail(explained(error, entry.place, entry.line), entry.line)
        return entries

    def _requests(
        self, exchange: Exchange, number: int, builder: Builder, chains: Chains
    ) -> list[ModelUse]:
        try:
            if (exchange.api == "hashes") != self._log.hash_only:
                raise WhymissError("a hash-only trace cannot be mixed with other requests.")
            if exchange.api == "responses":
                chains.complete(exchange)
            requests = builder.requests_of(exchange)
        except BAD_INPUT as error:
            self._fail(explained(error, exchange.place, exchange.line), exchange.line)
            return []
        labels, name = exchange.labels, exchange.labels.name
        for index, request in enumerate(requests, number):
            request.id = str(index) if name is None else files.well_formed(name)
            request.base_model = labels.base_model and files.well_formed(labels.base_model)
            request.adapter = self._adapters.of(labels)
        return [ModelUse(request, labels.model, exchange.answer.model) for request in requests]

    def _happen(self, event: Occurrence | list[ModelUse]) -> None:
        if isinstance(event, list):
            self._log.requests += [use.request for use in event]
            self._adapters.events += event
        elif isinstance(event, AdapterLoad):
            self._adapters.events.append(event)
        else:
            self._log.resets.add(len(self._log.requests))

    def _fail(self, problem: WhymissError, line: int | None) -> None:
        if self._skips is False:
            raise problem from problem.__cause__
        self._skipped.append(line)
        self._first_problem = self._first_problem or problem


def _mask_ids(requests: list[Request]) -> None:
    """Mask a credential that names a request or a session, since ids are shown everywhere."""
    names = [name for one in requests for name in (one.id, one.session)]
    if credentials.Secrets("\n".join(filter(None, names))).count:
        masked = iter(credentials.each_sealed(names))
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
