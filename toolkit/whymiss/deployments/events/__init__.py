"""Reads KV events: `wire` decodes them, `stream` puts them in order and `pools` applies them."""
