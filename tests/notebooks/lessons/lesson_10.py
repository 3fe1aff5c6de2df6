from tests.notebooks.claims import claim

BOTH = "causes = ['reordered', 'volatile_text']\n"
SORTS_ONLY_THE_LIST = """
def mend(body):
    system, user = body["messages"]
    opening, ticket, rest = system["content"].split(". ", 2)
    system["content"], user["content"] = f"{opening}. {rest}", f"{user['content']} {ticket}"
    body["tools"].sort(key=lambda tool: tool["function"]["name"])
    return body
"""
ATTEMPTS = {
    "causes = ['evicted']": "Not yet: evicted is not a fault",
    "causes = ['volatile_text']": "Not yet: one fault hides another",
    BOTH: "Not yet: the causes are right",
    BOTH + "def mend(body): return {'messages': body['messages'][1:]}": "Not yet: r0 lost",
    BOTH + SORTS_ONLY_THE_LIST: "Not yet: Compare the keys inside each tool",
    BOTH + "def mend(body): body.pop('nothing')": "Not yet: KeyError at `def mend",
}


@claim("evidence", "Almost nothing does.", "That hides a second fault")
def one_fault_hides_the_other(replay, bodies):
    assert replay.hit_rate < 0.05 and len(bodies) == 40
    assert "reordered" not in {found.cause for found in replay.findings}
    assert list(replay.plan().cause) == ["volatile_text", "reordered"]


@claim("first-look", "No pool is large enough to help.")
def no_pool_helps(replay):
    assert replay.capacity().hit_rate.max() < 0.05
