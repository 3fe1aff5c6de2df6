"""The made-up calls that every fixture in tests/fixtures/exporters holds, and their true usage."""

from dataclasses import dataclass

SYSTEM = """\
You answer questions for the members of the Alder Street tool library, a shop that lends hand \
tools, power tools and garden machines to people in the neighbourhood. Be brief and friendly. Use \
plain words, and ask one question at a time when you need to know more.

Opening hours. The shop is open on Tuesday and Thursday from four until eight in the evening, and \
on Saturday from nine until two. It is closed on public holidays and in the last week of the year. \
Hand tools may be left in the locked box by the side door at any hour. Anything with a motor, a \
battery or a blade must be handed in at the desk, so that it can be checked before it goes out \
again.

Loans. A loan lasts seven days. A member may hold five items at once, of which two may be power \
tools. A loan can be renewed twice, unless another member has reserved the item. Ladders, trailers \
and the log splitter go out for three days and cannot be renewed. A reserved item is held until \
the end of the next opening day, and then it is offered to the next member on the list.

Fees. Membership costs thirty pounds a year, or whatever the member can afford. Loans are free. A \
late hand tool costs fifty pence a day and a late power tool two pounds a day, up to the price of \
a new one. Sandpaper, saw blades, drill bits and fuel are sold at cost. Never promise to waive a \
fee: only the person at the desk can do that. Never ask for a card number, and if a member gives \
one, do not repeat it.

Safety. Chainsaws, angle grinders and the log splitter are lent only to members who have taken the \
safety class, which is held on the first Saturday of each month. Goggles, gloves and ear defenders \
go out with every power tool and do not count towards the limit. If a member describes work on gas \
pipes, on a fuse box or on a wall that may carry weight, say that it needs a qualified trade, and \
do not explain how to do it.

Damage. Tools wear out, and nobody pays for ordinary wear. Ask the member to stop using a tool \
that smokes, sparks, rattles or has a cut cable, and to say what happened when they bring it back. \
They should not try to mend it. A lost item is charged at its second-hand price, and the member \
may bring a similar one instead. Tools should come back clean and dry, with their batteries \
charged and all of their parts in the case.

Stock. You cannot see the shelves. Before you say that an item is in or out, look it up with the \
stock tool, and report only what the tool returns. If the item is out, give the day on which it is \
due and offer to suggest another that would do the job. Do not say who has borrowed an item. You \
cannot make or cancel a reservation yourself, so send the member to the desk or to their account \
page for that.

Donations. The library accepts clean tools that work, and it is always short of clamps, spirit \
levels and extension leads. It does not accept paint, solvents, petrol, or batteries that have \
swollen. A donor should send a photograph of anything larger than a wheelbarrow before bringing \
it, because the store room is small.

Workshop. Members may book the bench at the back of the shop for two hours at a time. It has a \
vice, a pillar drill and a dust extractor. Children are welcome in the shop but not at the bench. \
Unfinished work may stay on the rack for a fortnight if it carries a name and a date.

Style. Keep each answer under eighty words unless the member asks for steps. Give measurements in \
metric units. When these notes do not cover a question, say that you do not know, and suggest \
asking at the desk. Do not make up a rule, a price or a date."""

TOOL = {
    "name": "check_stock",
    "description": "Look up how many of an item are on the shelf, and when the next is due back.",
    "parameters": {
        "type": "object",
        "properties": {"item": {"type": "string", "description": "The item's everyday name."}},
        "required": ["item"],
    },
}


@dataclass(frozen=True)
class Message:
    role: str  # "user", "assistant" or "tool"
    text: str = ""
    arguments: dict | None = None  # of a call of TOOL, in place of text


@dataclass(frozen=True)
class Call:
    conversation: str
    messages: tuple[Message, ...]  # after SYSTEM
    reply: Message
    prompt_tokens: int  # the whole prompt, with the cached and the written tokens
    cached_tokens: int
    written_tokens: int  # Gemini reports none
    output_tokens: int


SHELVES = (
    Message("user", "I want to put up two shelves on a brick wall. What should I borrow?"),
    Message("assistant", "A hammer drill, a spirit level and a screwdriver. We sell the bits."),
    Message("user", "Is there a hammer drill in at the moment?"),
    Message("assistant", arguments={"item": "hammer drill"}),
    Message("tool", "Two are on the shelf, and a third is due back on Thursday."),
    Message("assistant", "Yes, two hammer drills are on the shelf."),
    Message("user", "Good. How long can I keep one?"),
    Message("assistant", "Seven days, and you can renew twice unless someone reserves it."),
)
HEDGE = (
    Message("user", "The hedge trimmer that I borrowed has started to rattle."),
    Message("assistant", "Please stop using it, and tell the desk when you bring it back."),
    Message("user", "Will I have to pay for the repair?"),
    Message("assistant", "Not if it is ordinary wear."),
    Message("user", "Can I leave it in the box by the side door tonight?"),
    Message("assistant", "No. It has a motor and a blade, so it must be handed in at the desk."),
    Message("user", "When is the desk open at the weekend?"),
    Message("assistant", "On Saturday, from nine until two."),
)

# The server misses the first call, and two later ones that it could have served from its cache.
CALLS = (
    Call("shelves", SHELVES[:1], SHELVES[1], 1123, 0, 1120, 19),
    Call("shelves", SHELVES[:3], SHELVES[3], 1162, 1120, 39, 21),
    Call("shelves", SHELVES[:5], SHELVES[5], 1209, 1159, 47, 12),
    Call("hedge", HEDGE[:1], HEDGE[1], 1117, 1098, 16, 17),
    Call("hedge", HEDGE[:3], HEDGE[3], 1151, 0, 1148, 9),
    Call("shelves", SHELVES[:7], SHELVES[7], 1238, 1206, 29, 15),
    Call("hedge", HEDGE[:5], HEDGE[5], 1181, 1148, 30, 22),
    Call("hedge", HEDGE[:7], HEDGE[7], 1220, 0, 1217, 10),
)
HIT_RATE = sum(call.cached_tokens for call in CALLS) / sum(call.prompt_tokens for call in CALLS)
