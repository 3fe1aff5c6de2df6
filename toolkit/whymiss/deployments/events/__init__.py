"""KV events: `wire` decodes them, `stream` puts them in order, `pools` applies them."""
