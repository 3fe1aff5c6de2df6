"""An entry whose key matched, but whose conditions on dynamic sizes did not."""

import re

from whymiss.changes import Change
from whymiss.compiles import graphs, names
from whymiss.compiles.model import Compile
from whymiss.findings import Cause


def broken_condition(compiled: Compile) -> Change | None:
    lookup = next((one for one in compiled.lookups if one.status == "guard_miss"), None)
    if lookup is None:
        return None
    # The condition calls the graph's dynamic sizes t0, t1 and so on.
    by_name = {symbol.name: symbol for symbol in compiled.symbols}
    condition, values = lookup.detail, {}
    for position, symbol_name in enumerate(graphs.symbol_order(compiled)):
        if (symbol := by_name.get(symbol_name)) and f"L['t{position}']" in condition:
            size = names.of_source(symbol.source, compiled)
            condition, values[size] = condition.replace(f"L['t{position}']", size), symbol.value
    culprit = next(
        (size for size in values if _breaks_a_bound(size, values[size], condition)), None
    )
    size = culprit or next(iter(values), "")
    subject = re.sub(r"\.(size|stride)\(\).*", "", size) or condition or "shape guards"
    now = ", ".join(f"{size} = {value}" for size, value in values.items())
    return Change(Cause.GUARD_MISS, subject, condition or None, now or None)


def _breaks_a_bound(size: str, value: str, condition: str) -> bool:
    if not re.fullmatch(r"\d{1,18}", value):
        return False
    lower = re.findall(rf"(?:^|and )(\d{{1,18}}) <= {re.escape(size)}(?= and|$)", condition)
    upper = re.findall(rf"(?:^|and ){re.escape(size)} <= (\d{{1,18}})(?= and|$)", condition)
    return any(int(value) < int(n) for n in lower) or any(int(value) > int(n) for n in upper)
