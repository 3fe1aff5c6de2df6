"""Recognising a request log, for those who must choose between readers."""

from whymiss.prefix.read.sources.rows import recognises

__all__ = ["recognises"]
